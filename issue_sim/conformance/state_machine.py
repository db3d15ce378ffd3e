"""The Hypothesis state machine: it takes random steps in lockstep, and shrinks what diverges."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from hypothesis import event
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from issue_sim.conformance import strategies
from issue_sim.conformance.lockstep import Backend, Lockstep
from issue_sim.conformance.moves import MOVES, succeed_all
from issue_sim.conformance.rules import Rules
from issue_sim.conformance.shrinking import Case, kind_of, replay, smallest


def _rule(name: str) -> Any:
    move = MOVES[name]

    def possible(machine: "ConformanceMachine") -> bool:
        return move.allowed(machine.follows) and bool(move.targets(machine.lockstep.judge))

    def make(machine: "ConformanceMachine", data: st.DataObject) -> None:
        lockstep = machine.lockstep
        step = data.draw(strategies.next_steps(move, lockstep.judge, lockstep.rules))
        with machine._shrinking():
            lockstep.take(step)

    make.__name__ = name
    return precondition(possible)(rule(data=st.data())(make))


class ConformanceMachine(RuleBasedStateMachine):
    """Subclass it with `backends`, each a class or a function that makes one, and `follows`."""

    backends: ClassVar[Sequence[Callable[[], Backend]]] = ()
    follows: ClassVar[Rules] = Rules.ALL
    # Hypothesis meets one kind of failure many times, and one shrinking serves them all.
    _smallest: ClassVar[dict[object, Case]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._smallest = {}

    def __init__(self) -> None:
        if not self.backends:
            raise TypeError("subclass ConformanceMachine and set `backends = [YourBackend]`")
        super().__init__()
        self.lockstep = Lockstep(*self.backends, rules=self.follows)

    @contextmanager
    def _shrinking(self) -> Iterator[None]:
        """Hypothesis alone shrinks badly here, as each draw depends on all the steps before."""
        try:
            yield
        except Exception as found:
            known = self._smallest.get(kind_of(found))
            failing = replay(self.lockstep, known, found) if known else None
            failing = failing or smallest(self.lockstep, found)
            self._smallest[kind_of(found)] = failing.case
            raise failing.error from None

    @initialize(data=st.data())
    def add_ports(self, data: st.DataObject) -> None:
        for port in data.draw(strategies.ports(self.follows)):
            self.lockstep.take(port)

    start = _rule("start")
    finish = _rule("finish")
    fail = _rule("fail")
    finish_batch = _rule("finish_batch")
    together = _rule("together")
    pause = _rule("pause")
    prepare_on_the_spot = _rule("prepare_on_the_spot")
    correct_charge = _rule("correct_charge")
    prepare = _rule("prepare")
    commit = _rule("commit")
    compensate = _rule("compensate")
    abort = _rule("abort")
    abort_a_commit = _rule("abort_a_commit")
    resume = _rule("resume")
    abandon = _rule("abandon")
    advance = _rule("advance")
    resize = _rule("resize")
    hold = _rule("hold")
    set_rates = _rule("set_rates")
    start_inside = _rule("start_inside")

    @precondition(lambda machine: Rules.EFFECTS in machine.follows)
    @rule()
    def head_for_the_commits(self) -> None:
        """Rules are picked evenly, so otherwise nearly every run fails or aborts before them."""
        with self._shrinking():
            for step in succeed_all(self.lockstep.judge, effects=1):
                self.lockstep.take(step)

    def teardown(self) -> None:
        with self.lockstep, self._shrinking():
            if self.lockstep.in_step:
                self.lockstep.finish()
                for situation in self.lockstep.reached:
                    event(f"reached {situation}")
