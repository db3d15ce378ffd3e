"""Hypothesis strategies for the parts of a case."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

from issue_sim.conformance.choices import OPEN, Chooser
from issue_sim.conformance.moves import Move
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.plans import OpPlan
from issue_sim.conformance.reference.steps import AddPort, Start, Step
from issue_sim.conformance.rules import Rules, claimed

T = TypeVar("T")


@cache
def _index_below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


def _chooser(draw: st.DrawFn, rules: Rules) -> Chooser:
    def pick(options: Sequence[T]) -> T:
        return options[draw(_index_below(len(options)))]

    return Chooser(pick, claimed(rules))


@st.composite
def ports(draw: st.DrawFn, rules: Rules = Rules.ALL) -> list[AddPort]:
    """One or two small ports, "p" and "q", and the unbounded port "open"."""
    return _chooser(draw, rules).ports()


@st.composite
def graphs(
    draw: st.DrawFn, rules: Rules = Rules.ALL, ports: Sequence[str] = ("p", OPEN)
) -> tuple[OpPlan, ...]:
    """A DAG of up to seven ops on these ports, listed in any order."""
    return _chooser(draw, rules).graph(ports)


@st.composite
def starts(
    draw: st.DrawFn, rules: Rules = Rules.ALL, ports: Sequence[str] = ("p", OPEN), run: int = 0
) -> Start:
    """A graph with the settings of its run."""
    return _chooser(draw, rules).start(run, ports)


@st.composite
def next_steps(draw: st.DrawFn, move: Move, judge: Judge, rules: Rules) -> Step:
    """A step of this kind that can come next."""
    return move.step(_chooser(draw, rules), judge)
