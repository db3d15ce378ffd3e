"""What observers are told (M3). `run_id` tells apart the runs of one process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from issue_runtime.api.settlements import Settled
from issue_spec import Trace
from issue_spec.trace import RunStatus

EffectState = Literal[
    "prepared", "prepare_failed", "committed", "commit_failed", "compensated", "compensate_failed"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class _Stamped:
    """`port` is the name of the op's first port. `time` is Unix time, or a virtual clock's own."""

    port: str | None = field(default=None, compare=False)
    time: float = field(default=0.0, compare=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Keyed(_Stamped):
    key: str | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class OpQueued(_Keyed):
    """An op has joined its port, and could not issue at once."""

    label: str
    attempt: int
    run_id: int


@dataclass(frozen=True, slots=True)
class OpIssued(_Keyed):
    """An attempt has begun, after it `waited` so many seconds at its port."""

    label: str
    attempt: int
    run_id: int
    waited: float = field(default=0.0, compare=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class OpSettled(_Keyed):
    """An op has retired, faulted or been squashed. `deps` are labels, as in its trace."""

    label: str
    settlement: Settled[Any]
    run_id: int
    deps: tuple[str, ...] = field(default=(), compare=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class EffectChanged(_Stamped):
    """A participant's call for the entry `key`, of the op `label`, has ended."""

    key: str
    state: EffectState
    label: str
    run_id: int
    run_key: str | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class RunEnded(_Keyed):
    """The run has ended. More events follow under its id if it is resumed, or recalled (M6)."""

    status: RunStatus
    trace: Trace = field(repr=False)
    run_id: int


Event: TypeAlias = OpQueued | OpIssued | OpSettled | EffectChanged | RunEnded
Observer: TypeAlias = Callable[[Event], object]


@dataclass(frozen=True, slots=True)
class ObserverFailure:
    """An observer raised `error` when it was told of `event`."""

    error: BaseException
    observer: Observer
    event: Event
