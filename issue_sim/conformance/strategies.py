"""The kit for Hypothesis: strategies, and a state machine that takes random steps in lockstep."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, ClassVar

from issue_sim.conformance.async_backend import CannotJudge
from issue_sim.conformance.cases import Player
from issue_sim.conformance.choices import Chooser, ModelChooser
from issue_sim.conformance.lockstep import Backend, Lockstep
from issue_sim.conformance.reference.steps import OPEN, AddPort, OpPlan, Rules, Start
from issue_sim.conformance.shrinking import Case, kind_of, retry_steps, smallest
from issue_sim.model import Model, from_dict

try:
    from hypothesis import event
    from hypothesis import strategies as st
    from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
except ModuleNotFoundError as missing:
    missing.add_note("These names need an extra: pip install '.[conformance]' in a clone")
    raise


@st.composite
def ports(draw: st.DrawFn, rules: Rules = Rules.ALL) -> list[AddPort]:
    """One or two small ports, "p" and "q", and the unbounded port "open"."""
    return Chooser(draw(st.randoms()), rules).ports()


@st.composite
def graphs(
    draw: st.DrawFn, rules: Rules = Rules.ALL, ports: Sequence[str] = ("p", OPEN)
) -> tuple[OpPlan, ...]:
    """A DAG of up to seven ops on these ports, listed in any order."""
    return Chooser(draw(st.randoms()), rules).graph(ports)


@st.composite
def starts(
    draw: st.DrawFn, rules: Rules = Rules.ALL, ports: Sequence[str] = ("p", OPEN), run: int = 0
) -> Start:
    """A graph with the settings of its run."""
    return Chooser(draw(st.randoms()), rules).start(run, ports)


def models() -> st.SearchStrategy[Model]:
    """Small models, from plain ones to those that mix every feature. They are full of ties."""
    keys = st.composite(lambda draw: ModelChooser(draw(st.randoms())).model())
    return st.builds(from_dict, keys())


@cache
def _refusal_of(machine: type["ConformanceMachine"]) -> CannotJudge | None:
    """Tried before any case, or Hypothesis would wait for threads in each step of its shrinking."""
    # The cases will find any other error again, and shrink it.
    with Lockstep(*machine.backends, rules=machine.follows) as lockstep, suppress(Exception):
        try:
            lockstep.take(AddPort("p", 1))
            lockstep.take(Start(0, (OpPlan("a", "p"), OpPlan("b", "p"))))
            lockstep.finish()
        except CannotJudge as refusal:
            return refusal
    return None


class ConformanceMachine(RuleBasedStateMachine):
    """Subclass it with `backends`, each a class or a function that makes one, and `follows`."""

    backends: ClassVar[Sequence[Callable[[], Backend]]] = ()
    follows: ClassVar[Rules | None] = None
    # Hypothesis meets one kind of failure many times, and one shrinking serves them all.
    _smallest: ClassVar[dict[object, Case]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._smallest = {}

    def __init__(self) -> None:
        if not self.backends:
            raise TypeError("subclass ConformanceMachine and set `backends = [YourBackend]`")
        if refusal := _refusal_of(type(self)):
            raise refusal
        super().__init__()
        self.lockstep = Lockstep(*self.backends, rules=self.follows)
        self.lockstep.confirms = not self._smallest

    @initialize(seed=st.integers(min_value=0))
    def open(self, seed: int) -> None:
        self._player = Player(self.lockstep, seed)
        with self._shrinking():
            self._player.open()

    @rule()
    def move(self) -> None:
        with self._shrinking():
            self._player.move()

    def teardown(self) -> None:
        with self.lockstep, self._shrinking():
            if not self.lockstep.step_failed:
                self.lockstep.finish()
                for situation in self.lockstep.reached:
                    event(f"reached {situation}")

    @contextmanager
    def _shrinking(self) -> Iterator[None]:
        """Hypothesis cannot shrink the steps, as each depends on all those before."""
        try:
            yield
        except CannotJudge:
            raise
        except Exception as found:
            known = self._smallest.get(kind_of(found))
            failing = retry_steps(self.lockstep, known, found) if known else None
            failing = failing or smallest(self.lockstep, found)
            self._smallest[kind_of(found)] = failing.case
            raise failing.error from None
