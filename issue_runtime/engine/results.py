"""The user's values and errors, which the spec never sees, and the settlements made of them."""

import warnings
from collections.abc import Callable
from inspect import iscoroutine
from itertools import islice
from typing import Any, Literal

from issue_runtime.api import arguments
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.engine.layout import Layout
from issue_runtime.errors import (
    Abandoned,
    ClaimTooLarge,
    DeadlineExceeded,
    Deadlock,
    Halted,
    PauseConflict,
    QueueFull,
    UpstreamFault,
    WaitTooLong,
)
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND, Spend
from issue_spec.machine import Failure, Labels, Reason, Run, State, timing_of, trace_of
from issue_spec.machine.records import Refusal

MOST_CHILDREN = 10_000_000

_REFUSALS = {
    None: ClaimTooLarge,
    "queue_full": QueueFull,
    "wait_too_long": WaitTooLong,
    "deadlock": Deadlock,
}


class Results:
    """`values` goes by op. `errors` is keyed by op, or by the entry or failure that it is of."""

    __slots__ = (
        "abort_reason",
        "child_arguments",
        "errors",
        "labels",
        "layout",
        "readers",
        "spec",
        "values",
    )

    def __init__(self, layout: Layout, spec: Run) -> None:
        self.layout = layout
        self.spec = spec
        self.labels = Labels(spec, layout.wanted_labels)
        self.values: list[Any] = [None] * len(layout.nodes)
        self.errors: dict[object, BaseException] = {}
        self.child_arguments: dict[int, tuple[Any, ...]] = {}
        self.abort_reason: BaseException | None = None
        # M7: how many still want each value. The outcome wants those of named ops for good.
        self.readers: list[int] | None = None
        if not (layout.graph.plain and layout.names_all()):
            named = layout.named()
            self.readers = [
                len(layout.graph.dependents[at]) + (id(op) in named)
                for at, op in enumerate(layout.ops)
            ]
            for fallback in layout.graph.stands_in_for:
                self.readers[fallback] += 1

    # Values

    def call(self, function: Callable[..., Any], op: int, *first: Any) -> Any:
        """Call a function with an op's dep values, by position and by name."""
        values = self.child_arguments.get(op) or self._dep_values(op)
        options = self.layout.nodes[op].options
        if options is None or not options.names:
            return function(*first, *values)
        split = len(values) - len(options.names)
        by_name = dict(zip(options.names, values[split:], strict=True))
        return function(*first, *values[:split], **by_name)

    def first_argument(self, op: int) -> Any:
        """The item of a child, or of an op of a batch."""
        return (self.child_arguments.get(op) or self._dep_values(op))[0]

    def _dep_values(self, op: int) -> tuple[Any, ...]:
        deps, terms = self.layout.graph.deps[op], self.spec.terms[op]
        passed = deps[: len(deps) - terms.after]
        if terms.always:
            return tuple([self.settlement(dep) for dep in passed])
        return tuple([self.values[dep] for dep in passed])

    def is_wanted(self, op: int) -> bool:
        """B2."""
        options = self.layout.nodes[op].options
        assert options is not None and options.when is not None
        answer = self.call(options.when, op)
        if iscoroutine(answer):
            answer.close()
            raise TypeError("when must be a plain function; await in an op, and test its value")
        return bool(answer)

    def spend_of(self, op: int) -> Spend | None:
        """L2: what the op spends, fixed or computed from its dep values."""
        options = self.layout.nodes[op].options
        spend = None if options is None else options.spend
        return arguments.spend(self.call(spend, op)) if callable(spend) else spend

    def list_items(self, fan_out: int) -> int:
        """L8: give each child its item and the other deps' values. Return how many there are."""
        options = self.layout.nodes[fan_out].options
        assert options is not None
        others = list(self._dep_values(fan_out))
        source = others.pop(0) if options.items is None else options.items
        if isinstance(source, str | bytes):
            warnings.warn(
                f"fan-out {self.labels[fan_out]!r} was given a {type(source).__name__}, so it "
                "makes a call per character; return a list, such as [text] or list(text)",
                RuntimeWarning,
                stacklevel=1,
            )
        items = list(islice(source, MOST_CHILDREN + 1))
        if len(items) > MOST_CHILDREN:
            raise ValueError(f"a fan-out has at most {MOST_CHILDREN:,} items; batch them")
        for child, item in enumerate(items, len(self.values)):
            self.child_arguments[child] = (item, *others)
        assert self.readers is not None
        self.layout.nodes += [self.layout.nodes[fan_out]] * len(items)
        self.values += [None] * len(items)
        self.readers += [1] * len(items)
        return len(items)

    def gather(self, op: int) -> None:
        """B3, L8: the op's value is its fallback's, or its children's values or settlements."""
        if op in self.spec.fell_back_at:
            self.values[op] = self.values[self.spec.graph.fallbacks[op]]
            return
        tolerant = self.spec.terms[op].fan_out == "tolerant"
        read = self.settlement if tolerant else self.values.__getitem__
        self.values[op] = list(map(read, self.spec.children[op]))

    def release(self, op: int) -> None:
        """M7: the op has settled. Drop the values that nobody wants any more."""
        readers, values = self.readers, self.values
        if readers is None:
            return
        if self.child_arguments.pop(op, None) is None:
            graph = self.layout.graph
            deps = graph.deps[op]
            if op in self.spec.children:
                deps = (*deps, *self.spec.children[op])
            elif op in graph.fallbacks:
                deps = (*deps, graph.fallbacks[op])
            for dep in deps:
                readers[dep] -= 1
                if not readers[dep]:
                    values[dep] = None
        if not readers[op]:
            values[op] = None

    # Settlements

    def settlement(self, op: int) -> Settled[Any]:
        """The settlement of an op that has settled, or stalled."""
        state, label, timing = self.spec.states[op], self.labels[op], timing_of(self.spec, op)
        if state is State.RETIRED:
            return Retired(self.values[op], label, timing)
        if state is not State.SQUASHED:
            return Faulted(self._fault(op), label, timing)
        return Squashed(self.cause(self.spec.reasons[op]), label, timing)

    def error_of(self, failure: Failure) -> BaseException:
        """The exception behind a failure."""
        if failure.kind == "op":
            return self._fault(failure.op)
        if failure.kind == "pause":
            return self.errors.setdefault(failure, PauseConflict(self.labels[failure.op]))
        if (entry := failure.entry) is None:
            return self.errors[failure]
        if entry.compensation is not None and failure.kind == "compensate":
            undoing, op = entry.compensation
            if (refusal := undoing.refusals.get(op)) is not None and refusal.words is not None:
                return self._refusal_error(entry, self.labels.key(entry), refusal)
        return self.errors[entry, failure.kind]

    def cause(self, reason: Reason) -> BaseException:
        """The one exception that all ops squashed for this reason share."""
        if reason not in self.errors:
            self.errors[reason] = self._new_cause(reason)
        return self.errors[reason]

    def _new_cause(self, reason: Reason) -> BaseException:
        if reason.kind == "aborted" and self.spec.expired:
            seconds = (self.spec.deadline_ns or 0) / NS_PER_SECOND
            whose = "" if self.spec.inside is None else ", which an enclosing run may have set"
            return DeadlineExceeded(f"the run passed its deadline of {seconds:g} s{whose}")
        if reason.op is None:
            aborted = self.abort_reason if reason.kind == "aborted" else None
            return Abandoned("the run was abandoned") if aborted is None else aborted
        cause = (UpstreamFault if reason.kind == "upstream" else Halted)(self.labels[reason.op])
        if self.spec.states[reason.op] is State.FAULTED:
            cause.__cause__ = self._fault(reason.op)
        else:  # P2, P3: it retired or is between attempts, but was charged with a failure.
            charged = (failure for failure in self.spec.failures if failure.op == reason.op)
            cause.__cause__ = self.error_of(next(charged))
        return cause

    def _fault(self, op: int) -> BaseException:
        refusal = self.spec.refusals.get(op)
        if refusal is not None and refusal.words is not None:
            return self._refusal_error(op, self.labels[op], refusal)
        if op in self.errors or self.spec.stopped is None:
            return self.errors[op]
        return self.cause(self.spec.stopped)  # B5: it was cancelled, and left its group.

    def _refusal_error(self, subject: object, label: str, refusal: Refusal) -> BaseException:
        error = _REFUSALS[refusal.kind](f"{label!r} {refusal.words}")
        return self.errors.setdefault((subject, refusal), error)

    def trace(self, record: Run, started_ns: int, is_virtual: bool) -> Trace:
        """The trace of the run, or of a snapshot of it."""
        clock: Literal["real", "virtual"] = "virtual" if is_virtual else "real"
        return trace_of(record, self.labels, clock=clock, epoch_ns=started_ns - record.origin)
