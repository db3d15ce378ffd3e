"""`buffer`: items go in one at a time, and out in batches (M4)."""

import reprlib
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from inspect import isawaitable
from threading import get_ident
from typing import Any, Generic, Self, TypeVar

import anyio

from issue_runtime.api import arguments
from issue_runtime.api.contexts import EffectContext, Signal
from issue_runtime.api.settlements import Faulted, Retired, Settled
from issue_runtime.drivers.jobs import Alarm, Call
from issue_runtime.drivers.loops import clock_of, running_loop
from issue_runtime.drivers.on_loop import driver_for
from issue_runtime.drivers.tasks import wait_out
from issue_runtime.errors import Aborted, BufferDrained, Misuse, log, noted
from issue_spec import IssueError, Timing
from issue_spec.limits import NS_PER_SECOND

Item = TypeVar("Item")

# The buffer whose flush the present code is part of.
_flushing: ContextVar[object] = ContextVar("flushing", default=None)


class FlushFailed(IssueError):
    """A buffer's flushes failed with `errors`. `items` are all that they were given, in order."""

    def __init__(self, label: str, items: list[Any], errors: list[BaseException]) -> None:
        super().__init__(label, items, errors)
        self.label, self.items, self.errors = label, items, errors
        self.__cause__ = errors[0] if len(errors) == 1 else BaseExceptionGroup("flushes", errors)

    def __str__(self) -> str:
        lost = f"{len(self.items):,} of its items, {reprlib.repr(self.items)}"
        return f"buffer {self.label!r} could not flush {lost}: {self.errors[0]!r}"


@dataclass(frozen=True, slots=True)
class BufferState:
    """Items pushed, `flushed` without an error, and `pending` until a flush takes them."""

    pushed: int
    flushed: int
    pending: int
    flushing: bool
    failures: tuple[BaseException, ...]


class Buffer(Generic[Item]):
    """For `async with`: call `flush(ctx, items)` by size, by age in seconds, and on leaving.

    `max_items` is a trigger and no cap: a flush takes all that is pending. For a cap, see `Batch`.
    Leaving raises `FlushFailed` for the failed flushes, unless a `drain` has returned them.
    A flush is never cancelled; its signal says if the block was.
    """

    def __init__(
        self,
        flush: Callable[[EffectContext[Any], list[Item]], object],
        *,
        label: str,
        max_items: int | None = None,
        max_wait: float | None = None,
        opts: object = None,
    ) -> None:
        if not callable(flush):
            raise TypeError(f"flush must be a function, not {flush!r}; pass it without calling it")
        if not isinstance(label, str):
            raise TypeError(f"a label is text, not {label!r}")
        self._flush = flush
        self._ctx = EffectContext(opts, Signal(), label)
        self._size = None if max_items is None else arguments.whole_number("max_items", max_items)
        self._wait_ns = None if max_wait is None else arguments.nanoseconds("max_wait", max_wait)
        self._thread: int | None = None
        self._pending: list[Item] = []
        self._oldest_at = 0
        self._alarm: Alarm | None = None
        self._due = False
        self._has_job = False
        self._flushing = False
        self._draining = False
        self._pushed = 0
        self._flushed = 0
        self._settlements: list[Settled[Any]] = []
        self._failures: list[BaseException] = []
        self._lost: list[Item] = []  # The items of failed flushes, until `drain` reports those.

    @property
    def state(self) -> BufferState:
        """The counts at this moment."""
        pending, failures = len(self._pending), tuple(self._failures)
        return BufferState(self._pushed, self._flushed, pending, self._flushing, failures)

    def push(self, item: Item) -> None:
        """Store the item. A flush that this makes due starts later, never within the call."""
        if self._draining:
            raise BufferDrained(f"buffer {self._ctx.label!r} is drained; push before drain()")
        self._refuse_elsewhere("push")
        if not self._pending:
            self._oldest_at = self._now()
            if self._wait_ns is not None:
                self._alarm = Alarm(self._oldest_at + self._wait_ns, self._trigger)
                self._driver.arm(self._alarm)
        self._pending.append(item)
        self._pushed += 1
        if len(self._pending) == self._size:
            self._trigger()

    async def drain(self) -> list[Settled[Any]]:
        """Flush what is left and take no more. Gives the settlement of every flush so far."""
        if _flushing.get() is self and self._flushing:
            raise Misuse("drain() inside a flush would wait for itself; call it from outside")
        if not self._draining:
            self._refuse_elsewhere("drain")
            self._close()
        await self._drained.wait()
        self._lost = []
        return list(self._settlements)

    async def __aenter__(self) -> Self:
        if self._thread is not None:
            raise Misuse("a buffer is entered once; make a new one")
        self._thread, self._context = get_ident(), copy_context()
        self._drained = anyio.Event()
        loop = running_loop()
        clock = clock_of(loop)
        self._now = clock.now
        self._driver = driver_for(loop, clock, lambda _: self._drained.set())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is not None and not isinstance(error, Exception):
            self._tell_cancelled()
        self._close()
        try:
            await wait_out(self._drained, self._tell_cancelled)
            for failure in self._failures:
                if isinstance(failure, KeyboardInterrupt | SystemExit):
                    raise failure
        except BaseException as ending:
            self._report_lost(ending)
            raise
        self._report_lost(error)

    def _report_lost(self, under_way: BaseException | None) -> None:
        """Raise, or log if that would mask an error or a cancellation that is under way."""
        if not self._lost:
            return
        failed = FlushFailed(self._ctx.label, self._lost, self._failures)
        if under_way is None:
            raise failed
        noted(under_way, f"Also, {failed}")
        message = "buffer %r could not flush these items: %r"
        log.error(message, failed.label, failed.items, exc_info=failed)

    def _refuse_elsewhere(self, call: str) -> None:
        if get_ident() != self._thread:
            raise Misuse(f"call {call} inside `async with buffer(...)`, in that block's thread")

    def _tell_cancelled(self) -> None:
        self._ctx.signal.abort(Aborted("the buffer's block was cancelled"))

    def _close(self) -> None:
        self._draining = True
        if self._pending:
            self._trigger()
        elif not self._has_job:
            self._drained.set()

    def _trigger(self) -> None:
        self._due = True
        if not self._has_job:
            self._has_job = True
            self._driver.start(Call(self._context, f"flush {self._ctx.label}", self._flush_pending))

    async def _flush_pending(self) -> None:
        items, self._pending, self._due, self._flushing = self._pending, [], False, True
        if self._alarm is not None:
            self._alarm.cancel()
        self._settlements.append(await self._settle(items, self._oldest_at))
        self._flushing = self._has_job = False
        if self._due:
            self._trigger()
        elif self._draining:
            self._drained.set()

    async def _settle(self, items: list[Item], oldest_at: int) -> Settled[Any]:
        began = self._now()

        def timing() -> Timing:
            blocked, run = began - oldest_at, self._now() - began
            return Timing(blocked / NS_PER_SECOND, 0.0, 0.0, run / NS_PER_SECOND, 0.0)

        _flushing.set(self)
        try:
            value = self._flush(self._ctx, items.copy())  # It may use the list up.
            if isawaitable(value):
                value = await value
        except GeneratorExit:
            raise
        except BaseException as error:
            self._failures.append(error)
            self._lost += items
            return Faulted(error, self._ctx.label, timing())
        self._flushed += len(items)
        return Retired(value, self._ctx.label, timing())


buffer = Buffer
