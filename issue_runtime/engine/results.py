"""The user's values and errors, which the spec never sees, and the settlements made of them."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from issue_runtime.api import arguments
from issue_runtime.api.errors import (
    Abandoned,
    ClaimTooLarge,
    Halted,
    PauseConflict,
    UpstreamFault,
)
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.engine.layout import Layout
from issue_spec.limits import Spend
from issue_spec.machine import Failure, Labels, Reason, Run, State, timing_of

MOST_CHILDREN = 10_000_000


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
                len(dependents) + (id(op) in named)
                for op, dependents in zip(layout.ops, layout.graph.dependents, strict=True)
            ]

    # Values

    def call(self, function: Callable[..., Any], op: int, *first: Any) -> Any:
        """Call a function with an op's dep values, by position and by name."""
        if op in self.child_arguments:
            values = self.child_arguments[op]
        else:
            values = tuple([self.values[dep] for dep in self.layout.graph.deps[op]])
        options = self.layout.nodes[op].options
        if options is None or not options.names:
            return function(*first, *values)
        split = len(values) - len(options.names)
        by_name = dict(zip(options.names, values[split:], strict=True))
        return function(*first, *values[:split], **by_name)

    def spend_of(self, op: int) -> Spend | None:
        """L2: what the op spends, fixed or computed from its dep values."""
        options = self.layout.nodes[op].options
        spend = None if options is None else options.spend
        return arguments.spend(self.call(spend, op)) if callable(spend) else spend

    def list_items(self, fan_out: int) -> int:
        """L8: give each child its item and the other deps' values. Return how many there are."""
        options = self.layout.nodes[fan_out].options
        assert options is not None
        others = [self.values[dep] for dep in self.layout.graph.deps[fan_out]]
        source = others.pop(0) if options.items is None else options.items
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

    def gather(self, fan_out: int) -> None:
        """L8: a fan-out's value is its children's values or, if it is tolerant, settlements."""
        tolerant = self.spec.terms[fan_out].fan_out == "tolerant"
        read = self.settlement if tolerant else self.values.__getitem__
        self.values[fan_out] = list(map(read, self.spec.children[fan_out]))

    def release(self, op: int) -> None:
        """M7: the op has settled. Drop the values that nobody wants any more."""
        readers, values = self.readers, self.values
        if readers is None:
            return
        if self.child_arguments.pop(op, None) is None:
            deps = self.layout.graph.deps[op]
            for dep in (*deps, *self.spec.children[op]) if op in self.spec.children else deps:
                readers[dep] -= 1
                if not readers[dep]:
                    values[dep] = None
        if not readers[op]:
            values[op] = None

    # Settlements

    def settlement(self, op: int) -> Settled[Any]:
        """The settlement of a settled op."""
        state, label, timing = self.spec.states[op], self.labels[op], timing_of(self.spec, op)
        if state is State.RETIRED:
            return Retired(self.values[op], label, timing)
        if state is State.FAULTED:
            return Faulted(self._fault(op), label, timing)
        return Squashed(self.cause(self.spec.reasons[op]), label, timing)

    def error_of(self, failure: Failure) -> BaseException:
        """The exception behind a failure."""
        if failure.kind == "op":
            return self._fault(failure.op)
        if failure.kind == "pause":
            return self.errors.setdefault(failure, PauseConflict(self.labels[failure.op]))
        return self.errors[failure if failure.entry is None else (failure.entry, failure.kind)]

    def cause(self, reason: Reason) -> BaseException:
        """The one exception that all ops squashed for this reason share."""
        if reason not in self.errors:
            self.errors[reason] = self._new_cause(reason)
        return self.errors[reason]

    def _new_cause(self, reason: Reason) -> BaseException:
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
        objection = self.spec.objections.get(op)
        if objection is None:
            return self.errors[op]
        return self.errors.setdefault(
            (op, "claim"), ClaimTooLarge(f"{self.labels[op]!r} {objection}")
        )
