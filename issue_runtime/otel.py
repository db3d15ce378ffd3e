"""An observer that gives OpenTelemetry a span for each op. It needs the extra `otel`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from opentelemetry.trace import Link, SpanContext, StatusCode, TracerProvider, get_tracer

from issue_runtime.api.events import Event, Observer, OpSettled, RunEnded
from issue_runtime.api.settlements import Faulted, Settled
from issue_spec import Timing, Trace

__all__ = ["spans"]

MOST_SUSPENDED = 10_000


def spans(tracer_provider: TracerProvider | None = None) -> Observer:
    """An observer for any number of runs. The spans are children of the one around `retire`.

    They are sent when a run ends or is suspended, with the times at which things happened.
    """
    return _Spans(tracer_provider)


@dataclass
class _Run:
    unsent: list[tuple[str, Timing, BaseException | None]] = field(default_factory=list)
    sent: dict[str, SpanContext] = field(default_factory=dict)


class _Spans:
    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = get_tracer("issue_runtime", tracer_provider=provider)
        self._live: dict[int, _Run] = {}
        self._suspended: dict[int, _Run] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, OpSettled):
            self._note(self._run(event.run_id), event.settlement)
        elif isinstance(event, RunEnded):
            run = self._run(event.run_id)
            del self._live[event.run_id]
            for settled in run.unsent:
                self._send(run, event.trace, *settled)
            if event.status == "suspended":
                self._suspended[event.run_id] = _Run(sent=run.sent)
                if len(self._suspended) > MOST_SUSPENDED:  # Some are never taken up again.
                    del self._suspended[next(iter(self._suspended))]

    def _run(self, run_id: int) -> _Run:
        if run_id not in self._live:
            self._live[run_id] = self._suspended.pop(run_id, _Run())
        return self._live[run_id]

    def _note(self, run: _Run, settlement: Settled[Any]) -> None:
        error = settlement.error if isinstance(settlement, Faulted) else None
        run.unsent.append((settlement.label, settlement.timing, error))

    def _send(
        self, run: _Run, trace: Trace, label: str, timing: Timing, error: BaseException | None
    ) -> None:
        op = trace.ops[label]
        ended = trace.started_ns + (op.settled_ns or 0)
        span = self._tracer.start_span(
            label,
            start_time=ended if op.issued_ns is None else trace.started_ns + op.issued_ns,
            links=[Link(run.sent[dep]) for dep in dict.fromkeys(op.deps) if dep in run.sent],
            attributes={
                "issue.status": op.status,
                "issue.port": op.port,
                "issue.attempts": sum(visit.issued_ns is not None for visit in op.attempts),
                **{f"issue.{stage}": seconds for stage, seconds in asdict(timing).items()},
            },
        )
        if error is not None:
            span.record_exception(error, timestamp=ended)
            span.set_status(StatusCode.ERROR, type(error).__name__)
        span.end(ended)
        run.sent[label] = span.get_span_context()
