"""What observers are told (M3). `run_id` tells apart the runs of one process.

`port` is the name of the op's first port, `key` the run's, and `time` is Unix time or a virtual
clock's own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from issue_runtime.api.settlements import Settled
from issue_spec import Trace
from issue_spec.limits import RunStatus

EffectState = Literal[
    "prepared", "prepare_failed", "committed", "commit_failed", "compensated", "compensate_failed"
]


@dataclass(frozen=True)
class OpQueued:
    """An op has joined its port, and could not issue at once. Only `observe` tells of this."""

    label: str
    attempt: int
    run_id: int
    port: str
    key: str | None
    time: float


@dataclass(frozen=True)
class OpIssued:
    """An attempt has begun, after it `waited` so many seconds at its port."""

    label: str
    attempt: int
    run_id: int
    port: str
    key: str | None
    time: float
    waited: float


@dataclass(frozen=True)
class OpSettled:
    """An op has retired, faulted or been squashed. `deps` are labels, as in its trace."""

    label: str
    settlement: Settled[Any]
    run_id: int
    port: str
    key: str | None
    time: float
    deps: tuple[str, ...]


@dataclass(frozen=True)
class EffectChanged:
    """A participant's call for the entry `key`, of the op `label`, has ended."""

    key: str
    state: EffectState
    label: str
    run_id: int
    port: str
    run_key: str | None
    time: float


@dataclass(frozen=True)
class RunEnded:
    """The run has ended. More events follow under its id if it is resumed, or recalled (M6)."""

    status: RunStatus
    trace: Trace = field(repr=False)
    run_id: int
    key: str | None
    time: float


Event: TypeAlias = OpQueued | OpIssued | OpSettled | EffectChanged | RunEnded
Observer: TypeAlias = Callable[[Event], object]


class BuiltInObserver:
    """An observer of ours. Events of classes that no observer `wants` are never built."""

    wants: tuple[type, ...] = (OpIssued, OpSettled, EffectChanged, RunEnded)

    def __call__(self, event: Event) -> object:
        raise NotImplementedError

    def enter(self, event: OpIssued) -> Callable[[], object] | None:
        """Called in an attempt's own context as it begins, unless it is a batch's.

        A slot's block runs in its caller's context, so what this returns is called on leaving it.
        """
        return None


@dataclass(frozen=True, slots=True)
class ObserverFailure:
    """An observer raised `error` when it was told of `event`."""

    error: BaseException
    observer: Observer
    event: Event
