"""What happened in one run, from either back end, with no user values.

All times but `Trace.started_ns` count from the run's start. None is a stage never reached.
Never change a part of a trace. They are not frozen only because that triples the time to make one.
They have no `__slots__`, so a field at its default need not be set, and then takes no room.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from issue_spec.errors import TraceError
from issue_spec.limits import (
    NS_PER_SECOND,
    BatchPolicy,
    CauseKind,
    Enclosing,
    Ending,
    FailureKind,
    FanOut,
    OnFault,
    OpStatus,
    RateLimit,
    RefusalKind,
    RetryPolicy,
    RunStatus,
    UndoPolicy,
)

FORMAT = 1
RULES = 2  # The edition of the rules that new traces follow.

Spend = Mapping[str, float | int]  # A whole number stays one.


@dataclass(unsafe_hash=True)
class Correction:
    """At `at_ns` the work replaced its charge for these units with the true amounts."""

    at_ns: int
    spend: Spend


@dataclass(unsafe_hash=True)
class GroupTrace:
    """The port's `number`th batch, of `size` ops. It was served for the op that `leads` it."""

    number: int
    size: int
    leads: bool = False


@dataclass(unsafe_hash=True)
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
class Timing:
    """Seconds from a run's start to an op's settling, by what the op was doing."""

    blocked: float = 0.0
    held: float = 0.0
    queue: float = 0.0
    run: float = 0.0
    backoff: float = 0.0


def split_time(
    ready_ns: int | None, attempts: Iterable[Attempt], fell_back_ns: int | None, until_ns: int
) -> Timing:
    """Split the time up to `until_ns`. Whatever no other stage accounts for, the op was held."""
    blocked = until_ns if ready_ns is None else ready_ns
    if ready_ns is not None and fell_back_ns is not None:
        blocked += until_ns - fell_back_ns  # On its fallback.
    queue = run = backoff = 0
    for attempt in attempts:
        left_queue = attempt.ended_ns if attempt.issued_ns is None else attempt.issued_ns
        queue += left_queue - attempt.queued_ns
        run += attempt.ended_ns - left_queue
        if attempt.backoff_until_ns is not None:
            backoff += min(attempt.backoff_until_ns, until_ns) - attempt.ended_ns
    held = until_ns - blocked - queue - run - backoff
    second = NS_PER_SECOND
    return Timing(blocked / second, held / second, queue / second, run / second, backoff / second)


@dataclass(unsafe_hash=True)
class Cause:
    """Why an op was squashed. `label` is the op whose failure led to it, if one did."""

    kind: CauseKind
    label: str | None = None


@dataclass(unsafe_hash=True)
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
    slots: int = 1
    priority: int = 0
    spend: Spend | None = None
    timeout_ns: int | None = None
    retry: RetryPolicy | None = None
    fan_out: FanOut | None = None
    parent: str | None = None
    index: int | None = None
    cause: Cause | None = None
    refused: bool = False
    pauses: bool = False
    launch_ns: int | None = None
    other_ports: tuple[str, ...] = ()
    max_wait_ns: int | None = None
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


@dataclass(unsafe_hash=True)
class Call:
    """One call of a participant."""

    began_ns: int
    ended_ns: int
    ok: bool


@dataclass(unsafe_hash=True)
class EffectTrace:
    """One request whose prepare began. `undone` is compensation in the op's own slot (L7, L8).

    Under an undo policy, `compensate` spans all of `undo_attempts`. `is_undo` marks U1's entry.
    """

    op: str
    request: int
    attempt: int
    prepare: Call
    commit: Call | None = None
    compensate: Call | None = None
    undone: bool = False
    is_undo: bool = False
    undo_attempts: tuple[Attempt, ...] = ()


@dataclass(unsafe_hash=True)
class PortChange:
    """From `at_ns` on the port has this size, and issues nothing before `held_until_ns`.

    `rates` are given if they changed. `headroom` is what was left of those of `unit` at most (L11).
    """

    at_ns: int
    slots: int | None
    held_until_ns: int | None = None
    rates: tuple[RateLimit, ...] | None = None
    headroom: float | int | None = None
    unit: str | None = None


@dataclass(unsafe_hash=True)
class PortTrace:
    """A port as the run found it, and how it changed until the run ended.

    Traces mean the same port when their `id`s are equal or, lacking ids, their names are. Changes
    made during a suspension appear as one, at its end. A port whose size follows a schedule
    judges claims by its `largest` size, and may have no slots for a time. `revision` counts the
    earlier changes of its rates. If `unlisted`, more may have held ops up than `changes` say.
    """

    slots: int | None
    rates: tuple[RateLimit, ...] = ()
    changes: tuple[PortChange, ...] = ()
    adopted: bool = False
    id: str | None = None
    per_key: int | None = None
    max_pending: int | None = None
    shared: bool = False
    largest: int | None = None
    revision: int = 0
    unlisted: bool = False


@dataclass(unsafe_hash=True)
class Pause:
    """A pause took hold, the run was suspended, and it was resumed or abandoned."""

    began_ns: int
    suspended_ns: int | None = None
    ended_ns: int | None = None


@dataclass(unsafe_hash=True)
class FailureTrace:
    """One failure, and the label of the op that it is charged to."""

    kind: FailureKind
    label: str


@dataclass(frozen=True)
class Trace:
    """One run.

    `started_ns` is Unix time on a real clock, and the clock's own time on a virtual one. `ops` is
    in canonical order, `issued` in the order of first attempts, `effects` in journal order and
    `failures` by rank. `prepared`, `committed` and `compensated` are keys in order of time.
    A run has an `id` if another started inside it. `cancelled_ns` is when its work was cancelled,
    and `expired` says that its abort was its deadline's. A `recalled` run was undone after it had
    succeeded (M6), so this is its second trace. `rules` is the edition of the rules.
    """

    started_ns: int
    wall_ns: int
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
    window: int | None = None
    aborted_ns: int | None = None
    pauses: tuple[Pause, ...] = ()
    failures: tuple[FailureTrace, ...] = ()
    effects: tuple[EffectTrace, ...] = ()
    key: str | None = None
    deadline_ns: int | None = None
    expired: bool = False
    cancelled_ns: int | None = None
    undo: UndoPolicy | None = None
    id: str | None = None
    inside: Enclosing | None = None
    recalled: bool = False
    rules: int = 1

    def to_dict(self) -> dict[str, Any]:
        """One line of a trace file. Keys that have their default value are left out."""
        import json

        line: dict[str, Any] = json.loads(to_json(self))
        return line

    @classmethod
    def from_dict(cls, line: Mapping[str, Any]) -> "Trace":
        """The inverse of `to_dict`. Raises `TraceError` for anything that is no trace."""
        import issue_spec.plain_data as plain_data  # Programs that keep no trace need no msgspec.

        version = line.get("format") if isinstance(line, Mapping) else None
        if type(version) is not int:
            raise TraceError('not a trace, which is an object with a whole number under "format"')
        if version != FORMAT:
            raise TraceError(f"trace format {version} is unknown; this release reads {FORMAT}")
        return checked(plain_data.from_plain(line, Trace, _ITEM_KINDS), line.get("order"))


_ITEM_KINDS = {"ops": OpTrace, "ports": PortTrace, "spend": float}


class _Unread(Trace):
    """It has only some fields, and becomes a plain `Trace` once anything else is asked for."""

    if not TYPE_CHECKING:  # A type checker would take this for leave to read any name.

        def __getattribute__(self, name):
            known = object.__getattribute__(self, "__dict__")
            if name not in known and (rest := known.get("_rest")) is not None:
                known.update(rest())
                object.__setattr__(self, "__class__", Trace)
                known.pop("_rest", None)
            return object.__getattribute__(self, name)


def deferred_trace(head: dict[str, Any], rest: Callable[[], dict[str, Any]]) -> Trace:
    """A trace with the fields in `head`, which makes the `rest` when one is first read."""
    head["_rest"] = rest
    trace = object.__new__(_Unread)
    object.__setattr__(trace, "__dict__", head)
    return trace


def to_json(trace: Trace, name: str | None = None) -> str:
    """The trace in ASCII, perhaps under another name."""
    import issue_spec.plain_data as plain_data

    line = {"format": FORMAT, **plain_data.to_plain(trace)}
    if name:
        line["name"] = name
    if trace.rules > 1 and len(trace.ops) > 1:
        line["order"] = list(trace.ops)  # A tool may sort the keys of an object.
    return plain_data.encoder.encode(line)


def checked(trace: Trace, order: Any) -> Trace:
    """A trace as just read, with its ops in canonical order and its ports by first use."""
    import issue_spec.plain_data as plain_data

    if fault := plain_data.out_of_bounds(trace):
        raise TraceError(fault.removeprefix("."))
    _check_ops(trace)
    if order is not None:
        is_list = isinstance(order, list | tuple) and all(type(it) is str for it in order)
        if not is_list or sorted(order) != sorted(trace.ops):
            raise TraceError("order: expected each label under ops, once")
        vars(trace)["ops"] = {label: trace.ops[label] for label in order}
    if trace.rules > 1 and len(trace.ports) > 1:
        ops = trace.ops.values()
        names = [op.port for op in ops] + [name for op in ops for name in op.other_ports]
        vars(trace)["ports"] = {name: trace.ports[name] for name in [*names, *trace.ports]}
    return trace


def _check_ops(trace: Trace) -> None:
    """Each claims a slot, and every name of an op or a port leads to one."""
    ops, ports = trace.ops, trace.ports
    for label, op in ops.items():
        if op.slots < 1:  # A port's `slots` may be 0.
            raise TraceError(f"ops.{label}.slots: expected 1 or more, found {op.slots}")
        for port in (op.port, *op.other_ports):
            if port not in ports:
                raise TraceError(f"ops.{label}.port: {port!r} is not under ports")
        for other in (*op.deps, op.parent, op.fallback):
            if other is not None and other not in ops:
                key = "deps" if other in op.deps else "parent" if other == op.parent else "fallback"
                raise TraceError(f"ops.{label}.{key}: {other!r} is not under ops")
    effects = [effect.op for effect in trace.effects]
    for place, labels in ("issued", trace.issued), ("settled", trace.settled), ("effects", effects):
        for label in labels:
            if label not in ops:
                raise TraceError(f"{place}: {label!r} is not under ops")
