"""Back ends and the judge, taking the same steps and compared after each."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Protocol, Self

from issue_sim.conformance.explaining import describe_steps, differences
from issue_sim.conformance.moves import fill_ports, finish_runs
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.safety import SafetyJudge
from issue_sim.conformance.reference.steps import Event, Step, Together
from issue_sim.conformance.refusals import refusals
from issue_sim.conformance.rules import ANY_ORDER, Rules, claimed


class Backend(Protocol):
    """A scheduler under test, with work and participants that wait for the kit's steps.

    Under `Rules.SAFETY`, one that also has `take_together(finishes)` is given work that ends in
    the same tick.
    """

    def take(self, step: Step) -> Iterable[Event]:
        """Carry out the step, let everything happen that then can, and return the events."""

    def close(self) -> None:
        """Release what is held. It is called once, in the middle of a case if that diverged."""


class Divergence(AssertionError):
    """A back end broke `rule`. The message lists the steps that led there."""

    def __init__(self, *message: object, rule: str = "") -> None:
        super().__init__(*message)
        self.rule = rule


class Lockstep:
    """One case. As a context manager it makes the back ends, and closes them."""

    def __init__(self, *backends: Callable[[], Backend], rules: Rules = Rules.ALL) -> None:
        rules = claimed(rules)
        if rules & ANY_ORDER and rules not in ANY_ORDER:
            raise ValueError("Rules.SAFETY and Rules.FAIL_FAST go with no other member of Rules")
        if rules & ANY_ORDER and len(backends) != 1:
            raise ValueError("Rules.SAFETY takes one back end, since the steps follow its order")
        self.rules, self.makers = rules, backends
        self.transcript: list[tuple[Step, list[Event]]] = []
        self.in_step = True
        self.backends: list[Backend] = []
        with ExitStack() as stack:
            for make in backends:
                self.backends.append(make())
                stack.callback(self.backends[-1].close)
            self.close = stack.pop_all().close
        self.judge = Judge()
        if rules & ANY_ORDER:
            same_tick = hasattr(self.backends[0], "take_together")
            self.judge = SafetyJudge(Rules.FAIL_FAST in rules, same_tick)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def reached(self) -> Counter[str]:
        """How often the case met each rare situation, such as "tie" or "double pause"."""
        return +self.judge.world.reached

    def take(self, step: Step) -> list[Event]:
        """Give everyone the step, and return the events that it led to. Raises `Divergence`."""
        for refusal in refusals(self.judge, step):
            raise ValueError(f"{step} cannot come next: {refusal}")
        events = self._comparable(self.judge.take(step))
        self.transcript.append((step, events))
        self.in_step = False
        for backend in self.backends:
            name, observed = type(backend).__name__, self._observe(backend, step)
            if isinstance(self.judge, SafetyJudge):
                events += observed
                self._check_safety(self.judge, name, observed)
            else:
                self._compare(name, events, self._comparable(observed))
        self.in_step = True
        return events

    def finish(self) -> None:
        """Bring every run to its end, then show that all slots are free."""
        for ending in (finish_runs, fill_ports):
            for step in ending(self.judge):
                self.take(step)

    def _observe(self, backend: Any, step: Step) -> list[Event]:
        try:
            if isinstance(step, Together):
                return list(backend.take_together(step.finishes))
            return list(backend.take(step))
        except Exception as error:
            error.add_note(self._steps_so_far())
            raise

    def _comparable(self, events: list[Event]) -> list[Event]:
        if Rules.BLAME in self.rules:
            return events
        return [e if e.kind == "compensate" else e._replace(detail=()) for e in events]

    def _compare(self, name: str, expected: list[Event], observed: list[Event]) -> None:
        if observed != expected and (found := differences(expected, observed)):
            heading = f"{name} diverged from the rules at step {len(self.transcript)}"
            lines = [heading, *[text for _, text in found], self._steps_so_far()]
            divergence = Divergence("\n".join(lines), rule=found[0][0])
            divergence.add_note(f"See the rules for {divergence.rule}, in docs/spec.md.")
            raise divergence

    def _check_safety(self, judge: SafetyJudge, name: str, observed: list[Event]) -> None:
        for rule, what in judge.violations(observed):
            raise Divergence(
                f"{name} broke the rule that {rule}\n  {what}\n{self._steps_so_far()}", rule=rule
            )

    def _steps_so_far(self) -> str:
        shown = "what was seen" if self.rules & ANY_ORDER else "what the rules expect"
        return f"The steps, each with {shown}:\n{describe_steps(self.transcript)}"
