"""A trace under judgement: the look-ups that the laws share, and how they report on it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from issue_spec.analysis import visits
from issue_spec.limits import NS_PER_SECOND
from issue_spec.trace import Attempt, OpTrace, Pause, Trace

NEVER = 2**128  # Later than any time that a trace file can hold.


@dataclass(frozen=True, slots=True)
class Violation:
    """`op` broke `rule` at `at_ns` from the start of the trace at index `run` of those checked.

    What is wrong with a whole run is charged to its last op to settle, or to None if it has none.
    """

    rule: str
    run: int
    op: str | None
    at_ns: int
    message: str

    def __str__(self) -> str:
        return f"{self.rule}: {self.op!r} at {seconds(self.at_ns)}: {self.message}"


def or_never(at_ns: int | None) -> int:
    """A time that can be compared, even if it never came."""
    return NEVER if at_ns is None else at_ns


def seconds(ns: int) -> str:
    """A time for a message, with every digit that matters."""
    sign = "-" if ns < 0 else ""
    whole, fraction = divmod(abs(ns), NS_PER_SECOND)
    return f"{sign}{whole}.{fraction:09}".rstrip("0").rstrip(".") + " s"


class Run:
    """One trace and its place among those checked. Its look-ups are made when a law asks."""

    def __init__(self, number: int, trace: Trace) -> None:
        self.number = number
        self.trace = trace
        self.ops = trace.ops
        self.undoes_in_parallel = trace.undo is not None and trace.undo.parallel
        self.visits: dict[str, Sequence[Attempt]] = {}
        self.stands_in_for: dict[str, str] = {}
        # With only the required keys, a trace may have had a window, a halt or an abort unsaid.
        self.detailed = trace.aborted_ns is not None
        for label, op in trace.ops.items():
            self.visits[label] = _visits(op)
            if op.fallback:
                self.stands_in_for[op.fallback] = label
            if op.attempts or op.refused or op.fan_out or op.skipped or op.stalled_ns:
                self.detailed = True

    @cached_property
    def ordinal(self) -> dict[str, int]:
        return _positions(self.ops)

    @cached_property
    def issue_turn(self) -> dict[str, int]:
        return _positions(self.trace.issued)

    @cached_property
    def settle_turn(self) -> dict[str, int]:
        return _positions(self.trace.settled)

    @cached_property
    def suspensions(self) -> list[Pause]:
        return [pause for pause in self.trace.pauses if pause.suspended_ns is not None]

    def broke(self, rule: str, label: str, at_ns: int | None, message: str) -> Violation:
        """A violation by an op. One with no time of its own is dated at the end of the trace."""
        at_ns = self.trace.wall_ns if at_ns is None else at_ns
        return Violation(rule, self.number, label, at_ns, message)

    def ended_wrongly(self, rule: str, message: str) -> Violation:
        """A violation by the run as a whole."""
        last = self.trace.settled[-1] if self.trace.settled else None
        return Violation(rule, self.number, last, self.trace.wall_ns, message)

    def settled_ns(self, label: str) -> int:
        """When an op settled; `NEVER` if it is pending."""
        return or_never(self.ops[label].settled_ns)

    def attempts(self, label: str) -> list[Attempt]:
        """The visits on which an op was issued."""
        return [visit for visit in self.visits[label] if visit.issued_ns is not None]

    def tolerated(self, label: str) -> bool:
        """Whether this is a tolerant fan-out's child that faulted (L8)."""
        op = self.ops[label]
        if op.parent is None or op.status != "faulted":
            return False
        return self.ops[op.parent].fan_out == "tolerant"

    def delivered(self, label: str) -> bool:
        """Whether an op gave its dependents what they wait for."""
        return self.ops[label].status == "retired" or self.tolerated(label)

    def is_spare(self, label: str) -> bool:
        """Whether this is a fallback whose op never fell back (B3)."""
        served = self.stands_in_for.get(label)
        return served is not None and self.ops[served].fell_back_ns is None

    def follows_its_deps(self, label: str) -> bool:
        """Whether its deps alone decided when an op was ready, and no fault or resuming."""
        first = self.ops[label].parent or label
        return first not in self.stands_in_for and not self.ops[first].stalled_ns

    def between_attempts(self, label: str) -> bool:
        """Whether an op was last waiting to be tried again (L6)."""
        attempts = self.attempts(label)
        if not attempts or self.ops[label].refused:
            return False
        return attempts[-1].backoff_until_ns is not None

    @cached_property
    def ready_turn(self) -> dict[str, int]:
        """How many ops had settled when each became ready, which orders those of one instant."""
        return {
            label: max((self.settle_turn.get(dep, NEVER) + 1 for dep in op.deps), default=0)
            for label, op in self.ops.items()
        }

    @cached_property
    def admits_as_ready(self) -> bool:
        """Whether ops joined their queues just in the order in which they became ready."""
        if not self.detailed or self.trace.window or self.trace.pauses:
            return False
        ops = self.ops.values()
        if any(op.always for op in ops) and any(op.status != "retired" for op in ops):
            return False  # One input may settle several ops, and so make several ready at once.
        return not any(op.fan_out or op.conditional or op.fallback for op in ops)

    @cached_property
    def abandoned_ns(self) -> int | None:
        """When the run was abandoned, if its status says so."""
        pauses = self.suspensions or self.trace.pauses
        return pauses[-1].ended_ns if pauses and self.trace.status == "abandoned" else None

    @cached_property
    def may_outlast_a_drain(self) -> bool:
        """Whether ops may have run, or failed, after a drain had halted the run (B1, U5)."""
        return any(op.always or op.stalled_ns for op in self.ops.values())

    @cached_property
    def stop(self) -> tuple[int, str]:
        """When the run was aborted, halted or abandoned, else `NEVER`, and by which rule."""
        stops = [(NEVER, "S4")]
        if self.trace.aborted_ns is not None:
            stops.append((self.trace.aborted_ns, "S5"))
        if self.abandoned_ns is not None:
            stops.append((self.abandoned_ns, "P4"))
        if self.trace.on_fault in ("halt", "cancel"):
            stops += [
                (self.settled_ns(label), "S4")
                for label, op in self.ops.items()
                if op.status == "faulted" and not self.tolerated(label)
            ]
        return min(stops)


def _positions(labels: Iterable[str]) -> dict[str, int]:
    return {label: position for position, label in enumerate(labels)}


def _visits(op: OpTrace) -> Sequence[Attempt]:
    """Where the op and its first attempt disagree about the issue, the op's own key is judged."""
    if op.attempts and op.attempts[0].issued_ns == op.issued_ns:
        return op.attempts
    found = list(visits(op))
    for index, visit in enumerate(found):
        if visit.issued_ns is not None:
            if op.issued_ns not in (None, visit.issued_ns):
                found[index] = replace(visit, issued_ns=op.issued_ns)
            break
    return found
