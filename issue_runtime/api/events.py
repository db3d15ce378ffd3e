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


@dataclass(frozen=True, slots=True)
class OpIssued:
    """An attempt has begun."""

    label: str
    attempt: int
    run_id: int


@dataclass(frozen=True, slots=True)
class OpSettled:
    """An op has retired, faulted or been squashed."""

    label: str
    settlement: Settled[Any]
    run_id: int


@dataclass(frozen=True, slots=True)
class EffectChanged:
    """A participant's call for the entry `key`, of the op `label`, has ended."""

    key: str
    state: EffectState
    label: str
    run_id: int


@dataclass(frozen=True, slots=True)
class RunEnded:
    """The run has ended. If `status` is "suspended", more events may follow under its id."""

    status: RunStatus
    trace: Trace = field(repr=False)
    run_id: int


Event: TypeAlias = OpIssued | OpSettled | EffectChanged | RunEnded
Observer: TypeAlias = Callable[[Event], object]
