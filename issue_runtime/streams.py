"""`stream`: a run for each item of a source, with only so many items in hand at once."""

import sys
from asyncio import CancelledError
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sized
from contextvars import copy_context
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Generic, Required, Self, TypeVar, Unpack, overload

import anyio

from issue_runtime.api import arguments
from issue_runtime.api.nodes import RunOptions
from issue_runtime.drivers.ctrl_c import defers_ctrl_c
from issue_runtime.drivers.jobs import Call
from issue_runtime.drivers.loops import Clock, call_from_any_thread, clock_of, running_loop
from issue_runtime.drivers.on_loop import Wakeup, driver_for, new_wakeup, wake
from issue_runtime.drivers.tasks import new_event, outlast
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import cancel_and_undo
from issue_runtime.errors import Misuse, log
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome
from issue_runtime.running import SettingsButWindow
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import StreamWindow

Item = TypeVar("Item")
Opts = TypeVar("Opts")

_END: Any = object()  # Of the source.


@dataclass(frozen=True, slots=True)
class Progress:
    """The items handed over, how many of their runs did not succeed, and the length if known.

    `rate` is items a second since the start, and `remaining` the seconds left at that rate.
    """

    done: int
    failed: int
    total: int | None
    rate: float | None
    remaining: float | None

    def __str__(self) -> str:
        parts = [
            f"{self.done:,} done" if self.total is None else f"{self.done:,} of {self.total:,}"
        ]
        if self.failed:
            parts.append(f"{self.failed:,} not succeeded")
        if self.rate is not None:
            parts.append(f"{self.rate:,.{0 if self.rate >= 100 else 2}f} a second")
        if self.remaining:
            parts.append(f"{timedelta(seconds=round(self.remaining))} left")
        return ", ".join(parts)


class _ProgressMeter:
    """Reports as items are handed over, once a second at most, and at the end."""

    def __init__(self, report: object, total: int | None, clock: Clock) -> None:
        self._report, self._total, self._clock = report, total, clock
        self._done = self._failed = 0
        self._began = self._reported = clock.now()

    def count(self, succeeded: bool) -> None:
        """One more item has been handed over."""
        self._done += 1
        self._failed += not succeeded
        if self._clock.now() - self._reported >= NS_PER_SECOND:
            self.report(is_last=False)

    def report(self, is_last: bool) -> None:
        """Call the user's function, or else write to stderr."""
        now = self._reported = self._clock.now()
        rate = self._done * NS_PER_SECOND / (now - self._began) if now > self._began else None
        left = None if not rate or self._total is None else max(self._total - self._done, 0) / rate
        progress = Progress(self._done, self._failed, self._total, rate, left)
        if callable(self._report):
            self._report(progress)
        elif sys.stderr.isatty():  # Write over the last report.
            print(f"\r{progress}\x1b[K", end="\n" if is_last else "", file=sys.stderr, flush=True)
        else:
            print(progress, file=sys.stderr, flush=True)


class _Keywords(SettingsButWindow, total=False):
    window: Required[int]
    ordered: bool
    progress: bool | Callable[[Progress], object]


@overload
def stream(
    items: Iterable[Item] | AsyncIterable[Item],
    build: Callable[[Item], Mapping[str, Op[object, None]]],
    **options: Unpack[_Keywords],
) -> "Stream[Item]": ...
@overload
def stream(
    items: Iterable[Item] | AsyncIterable[Item],
    build: Callable[[Item], Mapping[str, Op[object, Opts]]],
    *,
    opts: Opts,
    **options: Unpack[_Keywords],
) -> "Stream[Item]": ...
def stream(
    items: Iterable[Item] | AsyncIterable[Item],
    build: Callable[[Item], Mapping[str, Op[object, Any]]],
    *,
    window: int,
    ordered: bool = False,
    opts: object = None,
    progress: bool | Callable[[Progress], object] = False,
    **settings: Unpack[SettingsButWindow],
) -> "Stream[Item]":
    """Run `build(item)` for each item. Use it with `async with`, and then with `async for`.

    At most `window` items have been pulled and not yet handed over. Leaving the block undoes the
    runs that have not been. The options of `retire` apply to each run, and an aborted `signal`
    also ends the pulling. `progress` writes to stderr or, if it is a function, is called.
    """
    if not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be a plain or an async iterable, not {items!r:.80}")
    arguments.refuse_text(items, "stream")
    arguments.function("build", build)
    if not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress is True, or a function of a Progress, not {progress!r}")
    in_hand = StreamWindow[LiveRun](arguments.whole_number("window", window), bool(ordered))
    return Stream(items, build, opts, RunOptions(**settings), in_hand, progress)


class Stream(Generic[Item]):
    """What `stream` gives: each item with its `Outcome`, as its run ends or in the items' order.

    One job pulls items and starts their runs, and another undoes those that were never read. A run
    has no task of its own to wait for it.
    """

    def __init__(
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        build: Callable[[Item], object],
        opts: object,
        options: RunOptions,
        window: StreamWindow[LiveRun],
        progress: object,
    ) -> None:
        self._items, self._build, self._opts, self._options = items, build, opts, options
        self._signal, self._window, self._progress = options.signal, window, progress
        self._item_of: dict[LiveRun, Item] = {}
        self._waiting: dict[Wakeup, None] = {}  # The readers, and the job that pulls.
        self._meter: _ProgressMeter | None = None
        self._error: BaseException | None = None
        self._is_entered = self._is_stopping = self._is_closed = False

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise Misuse("a stream is entered once; call stream again")
        self._is_entered = True
        self._loop = loop = running_loop()
        self._pulling_ended, self._undoing_ended = new_event(loop), new_event(loop)
        self._driver = driver_for(loop, clock_of(loop), self._fail)
        if self._progress is not False:
            total = len(self._items) if isinstance(self._items, Sized) else None
            self._meter = _ProgressMeter(self._progress, total, clock_of(loop))
        if self._signal is not None:
            self._signal._listeners[self._hear_abort] = None
        self._pulling = Call(copy_context(), "stream", self._pull_all)
        self._driver.start(self._pulling)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        """An error that no reader has been given is raised, unless that would mask another."""
        try:
            await self._close()
            if self._meter is not None:
                self._meter.report(is_last=True)
            if self._error is not None and (kind is None or not isinstance(self._error, Exception)):
                raise self._take_error()
        finally:
            if self._error is not None:
                _log_unraised(self._take_error())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Outcome]:
        if not self._is_entered:
            raise Misuse("read a stream inside `async with stream(...) as results`")
        while not self._is_closed:
            if (run := self._window.peek()) is not None:
                if self._meter is not None:  # First, so that the run is undone if this raises.
                    self._meter.count(run.record.status == "succeeded")
                self._window.take()
                if self._waiting:
                    self._note_change()
                return self._item_of.pop(run), Outcome(run)
            if self._error is not None or (self._pulling_ended.is_set() and not self._item_of):
                await self._close()
            else:
                await self._next_change()
        raise StopAsyncIteration if self._error is None else self._take_error()

    def _take_error(self) -> BaseException:
        error, self._error = self._error, None
        assert error is not None
        if isinstance(error, StopAsyncIteration):  # It must not pass for the stream's own end.
            wrapped = RuntimeError("the stream's source or build raised StopAsyncIteration")
            wrapped.__cause__, error = error, wrapped
        return error

    async def _next_change(self) -> None:
        wakeup, waiting = new_wakeup(self._driver)
        self._waiting[wakeup] = None
        try:
            await waiting
        finally:
            self._waiting.pop(wakeup, None)

    def _note_change(self) -> None:
        for wakeup in self._waiting:
            wake(wakeup)
        self._waiting.clear()

    # Pulling

    async def _pull_all(self) -> None:
        try:
            await self._driver.wait(self._pull_and_start(), self._pulling)
        except BaseException as error:
            if not (self._is_stopping and isinstance(error, CancelledError)):
                self._fail(error)
        finally:
            del self._pulling  # It leads back here, and the stream's items are to go with it.
            self._pulling_ended.set()
            self._note_change()

    async def _pull_and_start(self) -> None:
        items = self._items
        is_async = isinstance(items, AsyncIterable)
        source: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        try:
            while not self._is_stopping and not (self._signal is not None and self._signal.aborted):
                if not self._window.has_room:
                    await self._next_change()
                elif self._driver.owes_turn():
                    await self._driver.give_turn()
                else:
                    item = await anext(source, _END) if is_async else next(source, _END)
                    if item is _END:
                        return
                    self._start(item)
        finally:
            self._driver.shield(self._pulling)  # Or stopping would cut the source's cleanup short.
            if isinstance(source, AsyncGenerator):
                with anyio.CancelScope(shield=True):
                    await source.aclose()

    def _start(self, item: Item) -> None:
        run = LiveRun(self._build(item), self._opts, self._options)
        run.start()
        self._window.add(run)
        self._item_of[run] = item
        run.wake = partial(self._end, run)

    def _end(self, run: LiveRun) -> None:
        run.wake = None
        if run.fatal is not None:
            self._fail(run.fatal)
        else:
            self._window.end(run)
        if self._waiting:
            self._note_change()

    # Stopping

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        elif error is not self._error:
            if isinstance(self._error, Exception) and not isinstance(error, Exception):
                self._error, error = error, self._error  # Ctrl-C must not be lost.
            _log_unraised(error)
        self._stop_pulling()

    def _hear_abort(self) -> None:
        call_from_any_thread(self._loop, self._stop_pulling)

    def _stop_pulling(self) -> None:
        if not self._is_stopping and not self._pulling_ended.is_set():
            self._driver.interrupt(self._pulling)
        self._is_stopping = True
        self._note_change()

    @defers_ctrl_c
    async def _close(self) -> None:
        """Wait until the unread runs are undone, however often this is cancelled."""
        if not self._is_closed:
            self._is_closed = True
            self._stop_pulling()
            if self._signal is not None:
                self._signal._listeners.pop(self._hear_abort, None)
            self._driver.start(Call(copy_context(), "stream", self._undo_unread))
        if (cancelled := await outlast(self._undoing_ended)) is not None:
            raise cancelled

    async def _undo_unread(self) -> None:
        try:
            while self._item_of or not self._pulling_ended.is_set():
                runs, self._item_of = self._window.drop_all(), {}
                await cancel_and_undo(runs)
                await outlast(self._pulling_ended)
                if fatal := next((run.fatal for run in runs if run.fatal), None):
                    self._fail(fatal)
        finally:
            self._undoing_ended.set()


def _log_unraised(error: BaseException) -> None:
    if isinstance(error, Exception):
        log.error("a stream's source or build raised, but another error came first", exc_info=error)
