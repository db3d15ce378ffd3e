"""An observer that gives OpenTelemetry a span for each op. It needs the extra `otel`."""

import re
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from threading import Thread
from time import monotonic

import anyio
from opentelemetry.trace import (
    Link,
    SpanContext,
    StatusCode,
    TracerProvider,
    get_tracer,
    get_tracer_provider,
)

from issue_runtime.api.events import Event, Observer, OpIssued, OpSettled, RunEnded
from issue_runtime.api.settlements import Faulted
from issue_runtime.drivers.loops import call_from_any_thread, clock_of, running_loop
from issue_spec.limits import NS_PER_SECOND

__all__ = ["spans"]

MOST_SUSPENDED = 10_000
# The SDK's batch processor drops spans once 2,048 wait, and two flushes' worth can be waiting.
FLUSH_AFTER, WAIT_AFTER = 500, 1000
LONGEST_FLUSH = 2.0

_INDEX = re.compile(r"(?<=.)\[\d+\](~\d+)?$")


def spans(tracer_provider: TracerProvider | None = None) -> Observer:
    """An observer for any number of runs. The spans are children of the one around `retire`.

    Each is sent when its op settles, with the times at which things happened.
    """
    return _Spans(tracer_provider)


@dataclass
class _Run:
    """By label: when unsettled ops first issued and how often, and the spans of settled ones."""

    issues: dict[str, tuple[float, int]] = field(default_factory=dict)
    sent: dict[str, SpanContext] = field(default_factory=dict)


class _Spans:
    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = get_tracer("issue_runtime", tracer_provider=provider)
        self._flusher = _Flusher(provider)
        self._live: dict[int, _Run] = {}
        self._suspended: dict[int, _Run] = {}

    def __call__(self, event: Event) -> Awaitable[None] | None:
        if isinstance(event, OpIssued):
            issues = self._run(event.run_id).issues
            began, attempts = issues.get(event.label, (event.time, 0))
            issues[event.label] = began, attempts + 1
        elif isinstance(event, OpSettled):
            if self._flusher.is_behind():
                loop = running_loop()
                if loop is not None and not clock_of(loop).virtual:
                    return self._send_later(event)
                self._flusher.block()
            self._send(event)
        elif isinstance(event, RunEnded):
            run = self._run(event.run_id)
            del self._live[event.run_id]
            if event.status == "suspended":
                self._suspended[event.run_id] = run
                if len(self._suspended) > MOST_SUSPENDED:  # Some are never taken up again.
                    del self._suspended[next(iter(self._suspended))]
        return None

    def _run(self, run_id: int) -> _Run:
        if run_id not in self._live:
            self._live[run_id] = self._suspended.pop(run_id, _Run())
        return self._live[run_id]

    async def _send_later(self, event: OpSettled) -> None:
        try:
            while self._flusher.is_behind():
                await self._flusher.wait()
        finally:
            self._send(event)

    def _send(self, event: OpSettled) -> None:
        run, settlement = self._run(event.run_id), event.settlement
        began, attempts = run.issues.pop(event.label, (event.time, 0))
        ended = round(max(began, event.time) * NS_PER_SECOND)  # A wall clock can be set back.
        name = _INDEX.sub("", event.label)
        span = self._tracer.start_span(
            name,
            start_time=round(began * NS_PER_SECOND),
            links=[Link(run.sent[dep]) for dep in dict.fromkeys(event.deps) if dep in run.sent],
            attributes={
                "issue.status": settlement.status,
                "issue.port": event.port,
                "issue.attempts": attempts,
                **{f"issue.{stage}": time for stage, time in asdict(settlement.timing).items()},
                **({} if name == event.label else {"issue.label": event.label}),
            },
        )
        if isinstance(settlement, Faulted):
            kind = type(settlement.error)
            span.record_exception(settlement.error, timestamp=ended)
            span.set_status(StatusCode.ERROR, kind.__name__)
            full_name = f"{kind.__module__}.{kind.__qualname__}"
            span.set_attribute("error.type", full_name.removeprefix("builtins."))
        span.end(ended)
        run.sent[event.label] = span.get_span_context()
        self._flusher.count_span()


class _Flusher:
    """Keeps a burst of spans from outrunning the exporter. One that hangs is not waited for."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._provider = provider
        self._since_flush = 0
        self._flush: Future[None] = Future()
        self._flush.set_result(None)
        self._give_up_at = 0.0

    def count_span(self) -> None:
        self._since_flush += 1
        if self._since_flush >= FLUSH_AFTER and self._flush.done():
            self._since_flush, self._give_up_at = 0, monotonic() + LONGEST_FLUSH
            flush: Future[None] = Future()
            with suppress(RuntimeError):  # No more threads can be started.
                Thread(target=self._run, args=(flush,), name="issue-otel", daemon=True).start()
                self._flush = flush

    def _run(self, flush: Future[None]) -> None:
        try:
            # Only the SDK's providers have it.
            getattr(self._provider or get_tracer_provider(), "force_flush", lambda: None)()
        finally:
            flush.set_result(None)

    def is_behind(self) -> bool:
        is_flushing = not self._flush.done() and monotonic() < self._give_up_at
        return is_flushing and self._since_flush >= WAIT_AFTER

    def block(self) -> None:
        wait([self._flush], self._give_up_at - monotonic())

    async def wait(self) -> None:
        flushed, loop = anyio.Event(), running_loop()
        self._flush.add_done_callback(lambda _: call_from_any_thread(loop, flushed.set))
        with anyio.move_on_after(self._give_up_at - monotonic()):
            await flushed.wait()
