"""An observer that gives OpenTelemetry a span for each op. It needs the extra `otel`."""

import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Thread
from time import monotonic
from traceback import format_exception

import anyio
from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanContext, StatusCode, TracerProvider

from issue_runtime.api.events import BuiltInObserver, Event, Observer, OpIssued, OpSettled, RunEnded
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

    Each lasts from its op's first issue to its settling, and is the parent of the op's own spans.
    """
    return _Spans(tracer_provider)


@dataclass(slots=True)
class _Run:
    """By label: the open spans of ops that have issued, their attempts, and the ended spans."""

    open: dict[str, tuple[Span, float]] = field(default_factory=dict)
    attempts: dict[str, int] = field(default_factory=dict)
    sent: dict[str, SpanContext] = field(default_factory=dict)


class _Spans(BuiltInObserver):
    wants = (OpIssued, OpSettled, RunEnded)

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("issue_runtime", tracer_provider=provider)
        self._flusher = _Flusher(provider)
        self._live: dict[int, _Run] = {}
        self._suspended: dict[int, _Run] = {}

    def enter(self, event: OpIssued) -> Callable[[], object]:
        span, _ = self._open(self._run(event.run_id), event)
        return partial(context.detach, context.attach(trace.set_span_in_context(span)))

    def __call__(self, event: Event) -> Awaitable[None] | None:
        if isinstance(event, OpIssued):
            self._open(run := self._run(event.run_id), event)  # A batched op is never entered.
            run.attempts[event.label] = run.attempts.get(event.label, 0) + 1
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
                    for span, _ in self._suspended.pop(next(iter(self._suspended))).open.values():
                        span.end()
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

    def _open(self, run: _Run, event: OpIssued | OpSettled) -> tuple[Span, float]:
        """The op's span, and when it began."""
        if event.label not in run.open:
            label = _as_text(event.label)
            name, attributes = _INDEX.sub("", label), {"issue.port": _as_text(event.port)}
            if name != label:
                attributes["issue.label"] = label
            if event.key is not None:
                attributes["issue.key"] = _as_text(event.key)
            began = round(event.time * NS_PER_SECOND)
            span = self._tracer.start_span(name, attributes=attributes, start_time=began)
            run.open[event.label] = span, event.time
        return run.open[event.label]

    def _send(self, event: OpSettled) -> None:
        run, settlement = self._run(event.run_id), event.settlement
        (span, began), timing = self._open(run, event), settlement.timing
        del run.open[event.label]
        ended = round(max(began, event.time) * NS_PER_SECOND)  # A wall clock can be set back.
        for dep in dict.fromkeys(event.deps):
            if dep in run.sent:
                span.add_link(run.sent[dep])
        span.set_attributes(
            {
                "issue.status": settlement.status,
                "issue.attempts": run.attempts.pop(event.label, 0),
                "issue.blocked": timing.blocked,
                "issue.held": timing.held,
                "issue.queue": timing.queue,
                "issue.run": timing.run,
                "issue.backoff": timing.backoff,
            }
        )
        run.sent[event.label] = span.get_span_context()
        try:
            if isinstance(settlement, Faulted):
                _record_fault(span, settlement.error, ended)
        finally:
            span.end(ended)
        self._flusher.count_span()


def _record_fault(span: Span, error: BaseException, at: int) -> None:
    kind = type(error)
    span.set_status(StatusCode.ERROR, kind.__name__)
    full_name = f"{kind.__module__}.{kind.__qualname__}"
    span.set_attribute("error.type", full_name.removeprefix("builtins."))
    texts = {
        "exception.message": _as_text(str(error)),
        "exception.stacktrace": _as_text("".join(format_exception(error))),
    }
    span.record_exception(error, texts, at)


def _as_text(text: str) -> str:
    """A lone surrogate is escaped, as an exporter would drop its whole batch of spans."""
    return text.encode(errors="backslashreplace").decode()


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
            getattr(self._provider or trace.get_tracer_provider(), "force_flush", lambda: None)()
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
