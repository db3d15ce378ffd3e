"""What happened in one run, from either back end, with no user values.

All times but `Trace.started_ns` count from the run's start. None is a stage never reached.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self

from issue_spec.errors import TraceError
from issue_spec.limits import (
    BatchPolicy,
    Count,
    FanOut,
    Natural,
    OnFault,
    RateLimit,
    RetryPolicy,
    Spend,
    UndoPolicy,
)
from issue_spec.plain_data import from_plain, to_plain

FORMAT = 1

RunStatus = Literal["abandoned", "failed", "aborted", "suspended", "succeeded"]
OpStatus = Literal["retired", "faulted", "squashed", "pending"]
Ending = Literal["returned", "failed", "timed_out", "aborted", "withdrawn"]
CauseKind = Literal["upstream", "halted", "aborted", "abandoned"]
RefusalKind = Literal["queue_full", "wait_too_long", "deadlock", "lease"]
FailureKind = Literal["op", "hook", "pause", "commit", "compensate"]


@dataclass(frozen=True, slots=True)
class Correction:
    """At `at_ns` the work replaced its charge for these units with the true amounts."""

    at_ns: int
    spend: Spend


@dataclass(frozen=True, slots=True)
class GroupTrace:
    """The port's `number`th batch, of `size` ops. It was served for the op that `leads` it."""

    number: Count
    size: Count
    leads: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    """One visit to a port: from joining its queue to leaving the queue or freeing the slot.

    A visit that left the queue unissued ends `withdrawn` and is not counted as an attempt by
    retries. `aborted` is work that raised the abort's reason or was cancelled with its run.
    The slot is also held while the attempt's effects are prepared, or undone before a retry.
    The attempts of one `group` share one slot, until the last of them ends.
    """

    queued_ns: int
    issued_ns: int | None
    ended_ns: int
    ending: Ending
    backoff_until_ns: int | None = None
    corrections: tuple[Correction, ...] = ()
    group: GroupTrace | None = None


@dataclass(frozen=True, slots=True)
class Cause:
    """Why an op was squashed. `label` is the op whose failure led to it, if one did."""

    kind: CauseKind
    label: str | None = None


@dataclass(frozen=True, slots=True)
class OpTrace:
    """One op.

    A fan-out has `fan_out` set and no attempts; its `deps` are those it was given, then its
    children, and `ready_ns` is when the last of them all settled. A child has `parent` and
    `index`, and the deps that its fan-out was given. `refused` marks a fault outside any attempt:
    a claim that can never fit, user code that raised in the midst of an input, or `refusal`.
    `after` is a part of `deps`, and `fallback` is not. `stalled_ns` are the times of U5.
    `launch_ns` is from the last issue to the work's start, kept by observed runs on a real clock.
    """

    status: OpStatus
    port: str
    deps: tuple[str, ...]
    ready_ns: int | None
    issued_ns: int | None
    settled_ns: int | None
    attempts: tuple[Attempt, ...] = ()
    slots: Count = 1
    priority: int = 0
    spend: Spend | None = None
    timeout_ns: Count | None = None
    retry: RetryPolicy | None = None
    fan_out: FanOut | None = None
    parent: str | None = None
    index: Natural | None = None
    cause: Cause | None = None
    refused: bool = False
    pauses: bool = False
    launch_ns: Natural | None = None
    other_ports: tuple[str, ...] = ()
    max_wait_ns: Natural | None = None
    refusal: RefusalKind | None = None
    batch: BatchPolicy | None = None
    after: tuple[str, ...] = ()
    conditional: bool = False
    skipped: bool = False
    always: bool = False
    fallback: str | None = None
    fell_back_ns: int | None = None
    undo: bool = False
    stalled_ns: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Call:
    """One call of a participant."""

    began_ns: int
    ended_ns: int
    ok: bool


@dataclass(frozen=True, slots=True)
class EffectTrace:
    """One request whose prepare began. `undone` is compensation in the op's own slot (L7, L8).

    Under an undo policy, `compensate` spans all of `undo_attempts`. `is_undo` marks U1's entry.
    """

    op: str
    request: Natural
    attempt: Count
    prepare: Call
    commit: Call | None = None
    compensate: Call | None = None
    undone: bool = False
    is_undo: bool = False
    undo_attempts: tuple[Attempt, ...] = ()


@dataclass(frozen=True, slots=True)
class PortChange:
    """From `at_ns` on the port has this size, and issues nothing before `held_until_ns`.

    `rates` are given if they changed.
    """

    at_ns: int
    slots: Natural | None
    held_until_ns: int | None = None
    rates: tuple[RateLimit, ...] | None = None


@dataclass(frozen=True, slots=True)
class PortTrace:
    """A port as the run found it, and how it changed until the run ended.

    Traces mean the same port when their `id`s are equal or, lacking ids, their names are. Changes
    made during a suspension appear as one, at its end. A port whose size follows a schedule
    judges claims by its `largest` size, and may have no slots for a time.
    """

    slots: Natural | None
    rates: tuple[RateLimit, ...] = ()
    changes: tuple[PortChange, ...] = ()
    adopted: bool = False
    id: str | None = None
    per_key: Count | None = None
    max_pending: Natural | None = None
    shared: bool = False
    largest: Count | None = None


@dataclass(frozen=True, slots=True)
class Pause:
    """A pause took hold, the run was suspended, and it was resumed or abandoned."""

    began_ns: int
    suspended_ns: int | None = None
    ended_ns: int | None = None


@dataclass(frozen=True, slots=True)
class FailureTrace:
    """One failure, and the label of the op that it is charged to."""

    kind: FailureKind
    label: str


@dataclass(frozen=True, slots=True)
class Enclosing:
    """The attempt inside which a run started (B6). `run` is the `id` of its trace."""

    run: str
    label: str
    attempt: Count = 1


@dataclass(frozen=True)
class Trace:
    """One run.

    `started_ns` is Unix time on a real clock, and the clock's own time on a virtual one. `ops` is
    in canonical order, `issued` in the order of first attempts, `effects` in journal order and
    `failures` by rank. `prepared`, `committed` and `compensated` are keys in order of time.
    A run has an `id` if another started inside it. `cancelled_ns` is when its work was cancelled,
    and `expired` says that its abort was its deadline's. A `recalled` run was undone after it had
    succeeded (M6), so this is its second trace.
    """

    started_ns: int
    wall_ns: Natural
    status: RunStatus
    primary: str | None
    ports: Mapping[str, PortTrace]
    issued: tuple[str, ...]
    settled: tuple[str, ...]
    ops: Mapping[str, OpTrace]
    prepared: tuple[str, ...]
    committed: tuple[str, ...]
    compensated: tuple[str, ...]
    name: str | None = None
    clock: Literal["real", "virtual"] = "real"
    on_fault: OnFault = "squash"
    window: Count | None = None
    aborted_ns: int | None = None
    pauses: tuple[Pause, ...] = ()
    failures: tuple[FailureTrace, ...] = ()
    effects: tuple[EffectTrace, ...] = ()
    key: str | None = None
    deadline_ns: Natural | None = None
    expired: bool = False
    cancelled_ns: int | None = None
    undo: UndoPolicy | None = None
    id: str | None = None
    inside: Enclosing | None = None
    recalled: bool = False

    def to_dict(self) -> dict[str, Any]:
        """One line of a trace file. Keys that have their default value are left out."""
        return {"format": FORMAT, **to_plain(self)}

    @classmethod
    def from_dict(cls, line: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Raises `TraceError` for anything that is no trace."""
        version = line.get("format") if isinstance(line, Mapping) else None
        if type(version) is not int:
            raise TraceError('not a trace, which is an object with a whole number under "format"')
        if version != FORMAT:
            raise TraceError(f"trace format {version} is unknown; this release reads {FORMAT}")
        trace = from_plain(cls, line)
        trace._check_names()
        return trace

    def _check_names(self) -> None:
        named = {"issued": self.issued, "settled": self.settled}
        named["effects"] = tuple(effect.op for effect in self.effects)
        for label, op in self.ops.items():
            named[f"ops.{label}.deps"] = op.deps
            if op.parent is not None:
                named[f"ops.{label}.parent"] = (op.parent,)
            if op.fallback is not None:
                named[f"ops.{label}.fallback"] = (op.fallback,)
            for port in (op.port, *op.other_ports):
                if port not in self.ports:
                    raise TraceError(f"ops.{label}.port: {port!r} is not under ports")
        for place, labels in named.items():
            for label in labels:
                if label not in self.ops:
                    raise TraceError(f"{place}: {label!r} is not under ops")

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), tuple(getattr(self, part.name) for part in fields(self))

    # A type checker would take this for leave to read any name.
    if not TYPE_CHECKING:  # pragma: no branch

        def __getattr__(self, name):
            rest = self.__dict__.get("_rest")
            if rest is not None and name in self.__dataclass_fields__:
                self.__dict__.update(rest(), _rest=None)
            return object.__getattribute__(self, name)


def deferred_trace(rest: Callable[[], dict[str, Any]], **head: Any) -> Trace:
    """A trace that builds its other fields when one is first read, as most never are."""
    trace = object.__new__(Trace)
    trace.__dict__.update(head, _rest=rest)
    return trace


# A default left on the class would answer for a deferred field before `__getattr__` is asked.
for _part in fields(Trace):
    if _part.name in vars(Trace):
        delattr(Trace, _part.name)
