"""Run graphs of async work: `op` builds, `Port` bounds, and `retire` runs."""

from typing import TYPE_CHECKING

from issue_runtime.api.contexts import (
    Context,
    EffectContext,
    HookContext,
    Participant,
    Receipt,
    Signal,
)
from issue_runtime.api.events import (
    EffectChanged,
    EffectState,
    Event,
    Observer,
    ObserverFailure,
    OpIssued,
    OpQueued,
    OpSettled,
    RunEnded,
)
from issue_runtime.api.options import Batch, Key, Rate, Retry, Spend, Undo
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.dispatch.leases import SharedLimits
from issue_runtime.errors import (
    Abandoned,
    Aborted,
    BufferDrained,
    ClaimTooLarge,
    DeadlineExceeded,
    Deadlock,
    Halted,
    NotAnOp,
    OpReused,
    PauseConflict,
    PortReentry,
    QueueFull,
    SuspensionSpent,
    UpstreamFault,
    WaitTooLong,
)
from issue_runtime.ops import Op, fan_out, op
from issue_runtime.outcome import Failure, LeftBehind, Outcome, Suspension, critical_path, summarize
from issue_runtime.ports import OPEN, Port
from issue_runtime.running import RunSettings, abandon, all, resume, retire, run
from issue_spec import CycleError, IssueError
from issue_spec.lazy import on_first_use
from issue_spec.limits import OnFault, RunStatus

if TYPE_CHECKING:
    from issue_runtime import maybe, testing
    from issue_runtime.blocking import WorkerDied, in_process, in_thread, on_executor
    from issue_runtime.buffering import Buffer, BufferState, FlushFailed, buffer
    from issue_runtime.mermaid import to_mermaid
    from issue_runtime.monitoring import Observation, PortLoad, observe, scoreboard
    from issue_runtime.recording import Recorder, RecordingFailed, record_to
    from issue_runtime.snapshots import Holder, OpSnapshot, RunSnapshot, Snapshot, snapshot
    from issue_runtime.steps import Step, serial
    from issue_runtime.streams import Progress, Stream, stream
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "blocking": ["WorkerDied", "in_process", "in_thread", "on_executor"],
            "buffering": ["Buffer", "BufferState", "FlushFailed", "buffer"],
            "maybe": ["maybe"],
            "mermaid": ["to_mermaid"],
            "monitoring": ["Observation", "PortLoad", "observe", "scoreboard"],
            "recording": ["Recorder", "RecordingFailed", "record_to"],
            "snapshots": ["Holder", "OpSnapshot", "RunSnapshot", "Snapshot", "snapshot"],
            "steps": ["Step", "serial"],
            "streams": ["Progress", "Stream", "stream"],
            "testing": ["testing"],
        },
    )

__all__ = [
    "OPEN",
    "Abandoned",
    "Aborted",
    "Batch",
    "Buffer",
    "BufferDrained",
    "BufferState",
    "ClaimTooLarge",
    "Context",
    "CycleError",
    "DeadlineExceeded",
    "Deadlock",
    "EffectChanged",
    "EffectContext",
    "EffectState",
    "Event",
    "Failure",
    "Faulted",
    "FlushFailed",
    "Halted",
    "Holder",
    "HookContext",
    "IssueError",
    "Key",
    "LeftBehind",
    "NotAnOp",
    "Observation",
    "Observer",
    "ObserverFailure",
    "OnFault",
    "Op",
    "OpIssued",
    "OpQueued",
    "OpReused",
    "OpSettled",
    "OpSnapshot",
    "Outcome",
    "Participant",
    "PauseConflict",
    "Port",
    "PortLoad",
    "PortReentry",
    "Progress",
    "QueueFull",
    "Rate",
    "Receipt",
    "Recorder",
    "RecordingFailed",
    "Retired",
    "Retry",
    "RunEnded",
    "RunSettings",
    "RunSnapshot",
    "RunStatus",
    "Settled",
    "SharedLimits",
    "Signal",
    "Snapshot",
    "Spend",
    "Squashed",
    "Step",
    "Stream",
    "Suspension",
    "SuspensionSpent",
    "Undo",
    "UpstreamFault",
    "WaitTooLong",
    "WorkerDied",
    "abandon",
    "all",
    "buffer",
    "critical_path",
    "fan_out",
    "in_process",
    "in_thread",
    "maybe",
    "observe",
    "on_executor",
    "op",
    "record_to",
    "resume",
    "retire",
    "run",
    "scoreboard",
    "serial",
    "snapshot",
    "stream",
    "summarize",
    "testing",
    "to_mermaid",
]
