"""The user's values and errors, which the spec never sees, and the settlements made of them."""

from collections.abc import Callable, Mapping
from inspect import iscoroutine
from itertools import islice
from types import MappingProxyType
from typing import Any, Final, Literal
from weakref import ref

from issue_runtime import errors
from issue_runtime.api import arguments
from issue_runtime.api.nodes import NO_OPTIONS
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.drivers.loops import ClockReading
from issue_runtime.engine.iterators import SharedIterator, can_run_out, count_reads
from issue_runtime.engine.layout import Layout
from issue_spec import Trace, machine
from issue_spec.limits import NS_PER_SECOND, Spend
from issue_spec.machine import IN_SLOT, SETTLED, Failure, Labels, Reason, Refusal, Run, State

MOST_CHILDREN: Final = 10_000_000
EMPTY: Final[dict[Any, Any]] = {}  # Shared, to save making one. Replace it before adding anything.
NO_ANSWERS: Final[Mapping[str, Any]] = MappingProxyType({})

_SHARED: Final = SharedIterator  # Compiled code finds a constant sooner than an import.
_REFUSALS: Final = {
    None: errors.ClaimTooLarge,
    "queue_full": errors.QueueFull,
    "wait_too_long": errors.WaitTooLong,
    "deadlock": errors.Deadlock,
}


class Results:
    """`values` goes by op. `errors` is keyed by op, or by the entry or failure that it is of."""

    def __init__(self, layout: Layout, spec: Run) -> None:
        self.layout = layout
        self.spec = spec
        self.values: list[Any] = [None] * len(layout.nodes)
        self.errors: dict[object, BaseException] = {}
        self.abort_reason: BaseException | None = None
        self.answers = NO_ANSWERS
        self.pause_reasons: dict[int, object] = EMPTY
        # The arguments of ops that have an item, which a fan-out's source or `all` has given them.
        self.item_arguments: dict[int, tuple[Any, ...]] = EMPTY
        self.started_ns = 0
        self.clock: Literal["real", "virtual"] = "real"
        self.last_reading: ClockReading | None = None  # Of the clock at its end, if it may go on.
        self._unfinished = ""
        self._readers = layout.shape.readers.copy()
        self._labels: Labels | None = None
        self._shared: dict[int, tuple[object, ref[SharedIterator]]] = EMPTY

    @property
    def labels(self) -> Labels:
        """The labels of the ops, and the keys of entries."""
        if self._labels is None:
            self._labels = Labels(self.spec, self.layout.wanted_labels)
        return self._labels

    def trace(self, record: Run) -> Trace:
        """The trace of the run, or of a snapshot of it."""
        epoch_ns = self.started_ns - record.origin
        return machine.trace_of(record, self.labels, clock=self.clock, epoch_ns=epoch_ns)

    # Values

    def keep(self, op: int, value: Any) -> None:
        """The op retires with this value. An iterator with several readers is kept for them all."""
        layout = self.layout
        kind: type = type(value)
        may_be_reread = self._readers[op] > 1 or not layout.graph.plain
        if may_be_reread and op < len(layout.ops) and can_run_out(kind):
            is_named = layout.find(layout.ops[op]) is not None
            if is_named + count_reads(layout.graph, op) > 1:
                value = self._share(value)
        self.values[op] = value

    def _share(self, source: Any) -> SharedIterator:
        """Two ops may return one iterator, each for a fan-out of its own."""
        known = self._shared.get(id(source))
        shared = (known and known[1]()) or SharedIterator(source, was_read=known is not None)
        if len(self.layout.graph.child_terms) > 1:
            self._shared = self._shared or {}
            self._shared[id(source)] = source, ref(shared)
        return shared

    def value(self, op: int) -> Any:
        """That of an op that has retired."""
        return _for_reader(self.values[op])

    def arguments(self, op: int, to: list[Any]) -> list[Any]:
        """Append the values of the op's deps, with a child's item in the place of its source."""
        if self.item_arguments and op in self.item_arguments:
            for value in self.item_arguments[op]:
                to.append(_for_reader(value))
            return to
        is_always = self.layout.graph.branches and self.spec.terms[op].always
        for dep in self._valued_deps(op):
            to.append(self.settlement(dep) if is_always else self.value(dep))
        return to

    def _valued_deps(self, op: int) -> tuple[int, ...]:
        deps, options = self.layout.shape.deps[op], self.layout.nodes[op].options
        return deps if options is NO_OPTIONS else deps[: len(deps) - options.terms.after]

    def _compute(self, function: Callable[..., Any] | None, op: int, option: str) -> Any:
        """Call a function of the op's dep values."""
        assert function is not None
        values = self.arguments(op, [])
        named = take_named(values, self.layout.nodes[op].options.names)
        answer = function(*values) if named is None else function(*values, **named)
        if type(answer) is not bool and iscoroutine(answer):
            answer.close()
            raise TypeError(f"{option} must be a plain function; await in an op, and use its value")
        return answer

    def is_wanted(self, op: int) -> bool:
        """B2: what the op's `when` says of its dep values."""
        return bool(self._compute(self.layout.nodes[op].options.when, op, "when"))

    def slots_of(self, op: int) -> int:
        """L1: the op's computed claim."""
        computed = self._compute(self.layout.nodes[op].options.slots, op, "slots")
        return arguments.whole_number("slots", computed)

    def spend_of(self, op: int) -> Spend | None:
        """L2: what the op spends, fixed or computed from its dep values."""
        node = self.layout.nodes[op]
        if not callable(node.options.spend):
            return node.options.spend
        computed = arguments.spend(self._compute(node.options.spend, op, "spend"))
        node.check_units(computed)
        return computed

    def list_items(self, fan_out: int) -> int:
        """L8: give each child its item and the other deps' values. Return how many there are."""
        node = self.layout.nodes[fan_out]
        others = [self.values[dep] for dep in self._valued_deps(fan_out)]
        source = others.pop(0) if node.options.items is None else node.options.items
        arguments.refuse_text(source, f"fan-out {self.labels[fan_out]!r}")
        items = list(islice(source, MOST_CHILDREN + 1))
        if len(items) > MOST_CHILDREN:
            raise ValueError(f"a fan-out has at most {MOST_CHILDREN:,} items; batch them")
        self.item_arguments = self.item_arguments or {}
        for item in items:
            self.item_arguments[len(self.values)] = (item, *others)
            self.values.append(None)
        self.layout.nodes += [node] * len(items)
        self._readers += [1] * len(items)
        return len(items)

    def gather(self, op: int) -> None:
        """B3, L8: the op's value is its fallback's, or its children's values or settlements."""
        if op in self.spec.fell_back_at:
            self.keep(op, self.values[self.spec.graph.fallbacks[op]])
        elif self.spec.terms[op].fan_out == "tolerant":
            self.values[op] = [self.settlement(child) for child in self.spec.children[op]]
        else:
            self.values[op] = [self.values[child] for child in self.spec.children[op]]

    def release(self, op: int) -> None:
        """M7: the op has settled. Drop the values that nobody wants any more."""
        if not self.item_arguments or self.item_arguments.pop(op, None) is None:
            for dep in self.layout.shape.deps[op]:
                self._lose_reader(dep)
            if self.spec.children and op in self.spec.children:
                for child in self.spec.children[op]:
                    self._lose_reader(child)
            elif self.layout.graph.branches and op in self.layout.graph.fallbacks:
                self._lose_reader(self.layout.graph.fallbacks[op])
        if not self._readers[op]:
            self.values[op] = None

    def _lose_reader(self, op: int) -> None:
        self._readers[op] -= 1
        if not self._readers[op]:
            self.values[op] = None

    # Settlements and errors

    def settlement(self, op: int) -> Settled[Any]:
        """The settlement of an op that has settled, or stalled."""
        state, label = self.spec.states[op], self.labels[op]
        timing = machine.timing_of(self.spec, op)
        if state is State.RETIRED:
            return Retired(self.value(op), label, timing)
        if state is State.SQUASHED:
            return Squashed(self.cause(self.spec.reasons[op]), label, timing)
        return Faulted(self.fault_of(op), label, timing, _attempt=self.last_attempt(op))

    def last_attempt(self, op: int) -> int:
        """The number of the op's last attempt, or of the one that was refused."""
        is_failed = op in self.spec.failed_attempts and op not in self.spec.refusals
        return self.spec.attempt(op) - is_failed

    def fault_of(self, op: int) -> BaseException:
        """The error of an op that has faulted."""
        refusal = self.spec.refusals.get(op)
        if refusal is not None and refusal.words is not None:
            return self._refusal_error(op, self.labels[op], refusal)
        if op in self.errors or self.spec.stopped is None:
            return self.errors[op]
        return self.cause(self.spec.stopped)  # B5: it was cancelled, and left its group.

    def error_of(self, failure: Failure) -> BaseException:
        """The exception behind a failure."""
        if failure.kind == "op":
            return self.fault_of(failure.op)
        if failure.kind == "pause":
            return self.errors.setdefault(failure, errors.PauseConflict(self.labels[failure.op]))
        if (entry := failure.entry) is None:
            return self.errors[failure]
        if entry.compensation is not None and failure.kind == "compensate":
            undoing, op = entry.compensation
            if (refusal := undoing.refusals.get(op)) is not None and refusal.words is not None:
                return self._refusal_error(entry, self.labels.key(entry), refusal)
        return self.errors[entry, failure.kind]

    def _refusal_error(self, subject: object, label: str, refusal: Refusal) -> BaseException:
        error = _REFUSALS[refusal.kind](f"{label!r} {refusal.words}")
        return self.errors.setdefault((subject, refusal), error)

    def cause(self, reason: Reason) -> BaseException:
        """The one exception that all ops squashed for this reason share."""
        if reason not in self.errors:
            self.errors[reason] = self._new_cause(reason)
        return self.errors[reason]

    def _new_cause(self, reason: Reason) -> BaseException:
        if reason.kind == "aborted" and self.spec.expired:
            seconds = (self.spec.deadline_ns or 0) / NS_PER_SECOND
            whose = "" if self.spec.inside is None else ", which an enclosing run may have set"
            words = f"the run passed its deadline of {seconds:g} s{whose}{self._unfinished}"
            return errors.DeadlineExceeded(words)
        if reason.op is None:
            aborted = self.abort_reason if reason.kind == "aborted" else None
            return errors.Abandoned("the run was abandoned") if aborted is None else aborted
        kind = errors.UpstreamFault if reason.kind == "upstream" else errors.Halted
        cause = kind(self.labels[reason.op])
        if self.spec.states[reason.op] is State.FAULTED:
            cause.__cause__ = self.fault_of(reason.op)
        else:  # P2, P3: it retired or is between attempts, but was charged with a failure.
            charged = [failure for failure in self.spec.failures if failure.op == reason.op]
            cause.__cause__ = self.error_of(charged[0])
        return cause

    def note_unfinished(self) -> None:
        """K5: the deadline may be about to pass. Its error names the ops that are unsettled now."""
        states = self.spec.states
        ops = [op for op in self.spec.in_canonical_order() if states[op] not in SETTLED]
        ops.sort(key=lambda op: states[op] is State.BLOCKED)
        running = [self.labels[op] for op in ops if states[op] in IN_SLOT]
        waiting = [self.labels[op] for op in ops if states[op] not in IN_SLOT]
        self._unfinished = f"; still running: {errors.some_of(running)}" if running else ""
        self._unfinished += f"; still waiting: {errors.some_of(waiting)}" if waiting else ""


def _for_reader(value: Any) -> Any:
    return value.for_reader() if type(value) is _SHARED else value


def take_named(values: list[Any], names: tuple[str, ...]) -> dict[str, Any] | None:
    """Take the last of an op's dep values out of the list, as they are passed by these names."""
    if not names:
        return None
    named = dict(zip(names, values[-len(names) :], strict=True))
    del values[-len(names) :]
    return named
