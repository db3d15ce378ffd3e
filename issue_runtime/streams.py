"""`stream`: a run for each item of a source, with only so many items in hand at once."""

from asyncio import CancelledError
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping, Sized
from contextvars import copy_context
from functools import partial
from types import TracebackType
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

import anyio

from issue_runtime.api import arguments
from issue_runtime.api.events import Observer
from issue_runtime.api.options import Key, Undo
from issue_runtime.api.progress import Progress, ProgressMeter
from issue_runtime.api.signals import Signal
from issue_runtime.api.terms import RunOptions
from issue_runtime.drivers.choice import driver_for
from issue_runtime.drivers.jobs import Call, Interruptible
from issue_runtime.drivers.loops import call_from_any_thread, clock_of, running_loop
from issue_runtime.drivers.shielding import Event, new_event, outlast
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import cancel_and_undo
from issue_runtime.engine.opening import bind, open_on_loop
from issue_runtime.errors import Misuse
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome
from issue_spec.limits import OnFault

Item = TypeVar("Item")
Opts = TypeVar("Opts")


class _Keywords(TypedDict, total=False):
    ordered: bool
    signal: Signal | None
    on_fault: OnFault
    observers: Iterable[Observer]
    key: Key
    deadline: float | None
    undo: Undo | None
    progress: bool | Callable[[Progress], object]


@overload
def stream(
    items: Iterable[Item] | AsyncIterable[Item],
    build: Callable[[Item], Mapping[str, Op[object, None]]],
    *,
    window: int,
    **options: Unpack[_Keywords],
) -> "Stream[Item]": ...
@overload
def stream(
    items: Iterable[Item] | AsyncIterable[Item],
    build: Callable[[Item], Mapping[str, Op[object, Opts]]],
    *,
    window: int,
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
    signal: Signal | None = None,
    on_fault: OnFault = "squash",
    observers: Iterable[Observer] = (),
    key: Key = None,
    deadline: float | None = None,
    undo: Undo | None = None,
    progress: bool | Callable[[Progress], object] = False,
) -> "Stream[Item]":
    """Run `build(item)` for each item. Use it with `async with`, and then with `async for`.

    At most `window` items have been pulled and not yet handed over. Leaving the block undoes the
    runs that have not been. The options of `retire` apply to each run, and an aborted `signal`
    also ends the pulling. `progress` writes to stderr or, if it is a function, is called.
    """
    if not isinstance(items, Iterable | AsyncIterable):
        raise TypeError(f"items must be a plain or an async iterable, not {items!r:.80}")
    if not callable(build):
        raise TypeError(f"build is a function from an item to a graph, not {build!r:.80}")
    if not isinstance(signal, Signal | None):
        raise TypeError(f"signal must be a Signal, not {signal!r}")
    options = RunOptions(on_fault, None, observers, key, deadline, undo)
    meter = ProgressMeter(progress, len(items) if isinstance(items, Sized) else None)
    size = arguments.whole_number("window", window)
    return Stream(
        items, lambda item: LiveRun(build(item), opts, options), size, ordered, signal, meter
    )


class Stream(Generic[Item]):
    """What `stream` gives: each item with its `Outcome`, as its run ends or in the items' order.

    One job pulls items and starts their runs. A run has no task of its own to wait for it.
    """

    def __init__(
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        make_run: Callable[[Item], LiveRun],
        window: int,
        ordered: bool,
        signal: Signal | None,
        meter: ProgressMeter,
    ) -> None:
        self._items, self._make_run, self._window = items, make_run, window
        self._ordered, self._signal, self._meter = ordered, signal, meter
        self._in_hand: dict[LiveRun, Item] = {}
        self._next_out: deque[LiveRun] = deque()  # In order of pulling if ordered, else of ending.
        self._pull = Interruptible()
        self._pulling_ended: anyio.Event | None = None
        self._change: Event | None = None
        self._undoing_ended: anyio.Event | None = None
        self._error: BaseException | None = None
        self._is_stopping = self._is_closed = False

    async def __aenter__(self) -> Self:
        if self._pulling_ended is not None:
            raise Misuse("a stream is entered once; call stream again")
        self._loop, self._pulling_ended = running_loop(), anyio.Event()
        self._clock = clock_of(self._loop)
        self._driver = driver_for(self._loop, self._clock, self._fail)
        self._meter.begin(self._clock.now())
        if self._signal is not None:
            self._signal._listeners[self._hear_abort] = None
        self._driver.start(Call(copy_context(), "stream", self._pull_all))
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close()
        self._meter.end(self._clock.now())
        if self._error is not None and not isinstance(self._error, Exception):
            raise self._error  # Ctrl-C must not be lost because nobody read on.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Outcome]:
        if self._pulling_ended is None:
            raise Misuse("read a stream inside `async with stream(...) as results`")
        while not self._is_closed:
            if self._next_out and (run := self._next_out[0]).done and run.fatal is None:
                # First, so that the run is still undone if the user's `progress` raises.
                self._meter.count(run.record.status == "succeeded", self._clock.now())
                outcome = Outcome(self._next_out.popleft())
                item = self._in_hand.pop(run)
                self._note_change()
                return item, outcome
            if self._error is not None or (self._pulling_ended.is_set() and not self._in_hand):
                await self._close()
            else:
                await self._next_change()
        error, self._error = self._error, None
        if isinstance(error, StopAsyncIteration):  # It must not pass for the stream's own end.
            raise RuntimeError("the stream's source or build raised StopAsyncIteration") from error
        raise StopAsyncIteration if error is None else error

    async def _pull_all(self) -> None:
        assert self._pulling_ended is not None
        try:
            await self._driver.wait(self._pull_and_start(), self._pull)
        except BaseException as error:
            if not (self._is_stopping and isinstance(error, CancelledError)):
                self._fail(error)
        finally:
            self._pulling_ended.set()
            self._note_change()

    async def _pull_and_start(self) -> None:
        if not isinstance(self._items, AsyncIterable):
            items = iter(self._items)
            while await self._has_room() and (item := next(items, self)) is not self:
                self._start(item)
            return
        source = aiter(self._items)
        try:
            while await self._has_room() and (item := await anext(source, self)) is not self:
                self._start(item)
        finally:
            self._driver.shield(self._pull)  # Or stopping would cut the source's cleanup short.
            if isinstance(source, AsyncGenerator):
                with anyio.CancelScope(shield=True):
                    await source.aclose()

    async def _has_room(self) -> bool:
        """Wait for room in the window. Return False if nothing more is to be pulled."""
        await self._driver.checkpoint()
        while len(self._in_hand) >= self._window and not self._is_stopping:
            await self._next_change()
        return not self._is_stopping and not (self._signal is not None and self._signal.aborted)

    def _start(self, item: Any) -> None:
        run = self._make_run(item)
        bind(run, "start", self._signal)
        self._in_hand[run] = item
        if self._ordered:
            self._next_out.append(run)
        run.wake = partial(self._end, run)
        open_on_loop(run, "start")

    def _end(self, run: LiveRun) -> None:
        run.wake = None
        if run.fatal is not None:
            self._fail(run.fatal)
        elif not self._ordered:
            self._next_out.append(run)
        self._note_change()

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._stop_pulling()

    def _hear_abort(self) -> None:
        call_from_any_thread(self._loop, self._stop_pulling)

    def _stop_pulling(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            if self._pulling_ended is not None and not self._pulling_ended.is_set():
                self._driver.interrupt(self._pull)
        self._note_change()

    async def _close(self) -> None:
        """Undo the runs that have not been handed over, however often this is cancelled."""
        if self._undoing_ended is None:
            self._undoing_ended = anyio.Event()
            try:
                cancelled = await self._stop_and_undo()
            finally:
                self._undoing_ended.set()
        else:  # A reader in another task may still be at it.
            cancelled = await outlast(self._undoing_ended)
        if cancelled is not None:
            raise cancelled

    async def _stop_and_undo(self) -> BaseException | None:
        assert self._pulling_ended is not None
        self._is_closed = True
        self._stop_pulling()
        if self._signal is not None:
            self._signal._listeners.pop(self._hear_abort, None)
        cancelled = None
        while self._in_hand or not self._pulling_ended.is_set():
            runs, self._in_hand = list(self._in_hand), {}
            cancelled = await cancel_and_undo(runs) or cancelled
            cancelled = await outlast(self._pulling_ended) or cancelled
            self._error = self._error or next((run.fatal for run in runs if run.fatal), None)
        self._next_out.clear()
        return cancelled

    async def _next_change(self) -> None:
        if self._change is None:
            self._change = new_event(self._loop)
        await self._change.wait()

    def _note_change(self) -> None:
        change, self._change = self._change, None
        if change is not None:
            change.set()
