"""The scheduling rules as a pure state machine, the trace of a run, and what can be read off it."""

from typing import TYPE_CHECKING

from issue_spec.errors import CycleError, IssueError, TraceError
from issue_spec.lazy import on_first_use
from issue_spec.limits import BatchPolicy, Enclosing, RateLimit, RetryPolicy, UndoPolicy
from issue_spec.trace import (
    Attempt,
    Call,
    Cause,
    Correction,
    EffectTrace,
    FailureTrace,
    GroupTrace,
    OpTrace,
    Pause,
    PortChange,
    PortTrace,
    Timing,
    Trace,
)

if TYPE_CHECKING:
    from issue_spec.analysis import PathStep, Summary, critical_path, summarize
    from issue_spec.laws import Violation, check_traces
    from issue_spec.trace_file import TornTraceWarning, read_traces, write_traces
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "analysis": ["PathStep", "Summary", "critical_path", "summarize"],
            "laws": ["Violation", "check_traces"],
            "trace_file": ["TornTraceWarning", "read_traces", "write_traces"],
        },
    )

__all__ = [
    "Attempt",
    "BatchPolicy",
    "Call",
    "Cause",
    "Correction",
    "CycleError",
    "EffectTrace",
    "Enclosing",
    "FailureTrace",
    "GroupTrace",
    "IssueError",
    "OpTrace",
    "PathStep",
    "Pause",
    "PortChange",
    "PortTrace",
    "RateLimit",
    "RetryPolicy",
    "Summary",
    "Timing",
    "TornTraceWarning",
    "Trace",
    "TraceError",
    "UndoPolicy",
    "Violation",
    "check_traces",
    "critical_path",
    "read_traces",
    "summarize",
    "write_traces",
]
