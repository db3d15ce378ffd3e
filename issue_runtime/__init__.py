"""Run graphs of async work: `op` builds, `Port` bounds, and `retire` runs."""

from typing import TYPE_CHECKING

from issue_runtime.api.contexts import Context, EffectContext, HookContext, Receipt
from issue_runtime.errors import (
    Abandoned,
    Aborted,
    BufferDrained,
    ClaimTooLarge,
    Halted,
    NotAnOp,
    OpReused,
    PauseConflict,
    PortReentry,
    SuspensionSpent,
    UpstreamFault,
)
from issue_runtime.api.events import EffectChanged, Event, OpIssued, OpSettled, RunEnded
from issue_runtime.api.options import Retry
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.api.signals import Signal
from issue_runtime.building import fan_out, op
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome, Suspension, critical_path, summarize
from issue_runtime.ports import OPEN, Port
from issue_runtime.running import abandon, all, resume, retire
from issue_runtime.api.batches import Batch
from issue_runtime.api.contexts import Participant
from issue_runtime.api.events import Observer, ObserverFailure, OpQueued
from issue_runtime.api.options import Rate, Undo
from issue_runtime.errors import DeadlineExceeded, Deadlock, QueueFull, WaitTooLong
from issue_runtime.monitoring import Observation, PortLoad, observe, scoreboard
from issue_runtime.outcome import Failure, LeftBehind
from issue_spec.trace import RunStatus
from issue_spec import CycleError, IssueError
from issue_spec.lazy import on_first_use

if TYPE_CHECKING:
    from issue_runtime import maybe, testing
    from issue_runtime.blocking import WorkerDied, in_process, in_thread, on_executor
    from issue_runtime.buffering import Buffer, buffer
    from issue_runtime.recording import Recorder, RecordingFailed, record_to
    from issue_runtime.steps import Step, serial
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "blocking": ["WorkerDied", "in_process", "in_thread", "on_executor"],
            "buffering": ["Buffer", "buffer"],
            "maybe": ["maybe"],
            "recording": ["Recorder", "RecordingFailed", "record_to"],
            "steps": ["Step", "serial"],
            "testing": ["testing"],
        },
    )

__all__ = [
    "Batch",
    "Deadlock",
    "DeadlineExceeded",
    "Failure",
    "LeftBehind",
    "Observation",
    "Observer",
    "ObserverFailure",
    "OpQueued",
    "Participant",
    "PortLoad",
    "QueueFull",
    "RunStatus",
    "Undo",
    "WaitTooLong",
    "observe",
    "OPEN",
    "Abandoned",
    "Aborted",
    "Buffer",
    "BufferDrained",
    "ClaimTooLarge",
    "Context",
    "CycleError",
    "EffectChanged",
    "EffectContext",
    "Event",
    "Faulted",
    "Halted",
    "HookContext",
    "IssueError",
    "NotAnOp",
    "Op",
    "OpIssued",
    "OpReused",
    "OpSettled",
    "Outcome",
    "PauseConflict",
    "Port",
    "PortReentry",
    "Rate",
    "Receipt",
    "Recorder",
    "RecordingFailed",
    "Retired",
    "Retry",
    "RunEnded",
    "Settled",
    "Signal",
    "Squashed",
    "Step",
    "Suspension",
    "SuspensionSpent",
    "UpstreamFault",
    "WorkerDied",
    "abandon",
    "all",
    "buffer",
    "critical_path",
    "fan_out",
    "in_process",
    "in_thread",
    "maybe",
    "on_executor",
    "op",
    "record_to",
    "resume",
    "retire",
    "scoreboard",
    "serial",
    "summarize",
    "testing",
]
