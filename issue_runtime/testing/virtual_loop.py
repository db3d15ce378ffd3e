"""asyncio loops with clocks of their own. The virtual one jumps from timer to timer (I7)."""

import asyncio
import selectors
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextvars import Context, copy_context
from heapq import heappop, heappush
from itertools import count
from math import isinf
from random import Random
from typing import Any, NamedTuple, TypeVar

from issue_runtime.api import arguments
from issue_runtime.blocking.calls import is_awaited_on
from issue_runtime.drivers.loops import Clock, running_loop
from issue_runtime.errors import Misuse
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")
Callback = Callable[..., object]

REST = 2  # The rank of ordinary timers. At one instant, arrivals and then aborts come before them.
_LONGEST_SELECT = 24 * 3600


class _SeededClock(Clock):
    """Nothing about it differs from one run of a test to the next."""

    def __init__(self, now: Callable[[], int], seed: int) -> None:
        super().__init__(now, source=object(), virtual=True)
        self._random = Random(seed)
        self._port_numbers: dict[int, int] = {}
        self._run_numbers = count(1)

    def run_id(self) -> str:
        return str(next(self._run_numbers))

    def draw(self) -> float:
        return self._random.random()

    def port_id(self, serial: int, named: bool) -> str | None:
        numbers = self._port_numbers
        return None if named else str(numbers.setdefault(serial, len(numbers) + 1))


class Timer(NamedTuple):
    """Timers sort in the order in which they fire."""

    due_ns: int
    rank: int
    number: int
    handle: asyncio.TimerHandle
    callback: Callback
    args: tuple[Any, ...]
    context: Context


Ready = list[tuple[selectors.SelectorKey, int]]
Select = Callable[[float | None], Ready]


class _Selector(selectors.DefaultSelector):
    take_turn: Callable[[Select, float | None], Ready]

    def select(self, timeout: float | None = None) -> Ready:
        return self.take_turn(super().select, timeout)


class SteeredLoop(asyncio.SelectorEventLoop):
    """A loop that decides for itself, at each turn, how long to wait for real I/O."""

    def __init__(self) -> None:
        self._steering = _Selector()
        self._steering.take_turn = self.take_turn
        super().__init__(self._steering)

    def take_turn(self, select: Select, timeout: float | None) -> Ready:
        """asyncio would call `select(timeout)`. That is 0 unless the loop is idle."""
        raise NotImplementedError

    def could_be_woken(self) -> bool:
        """Whether there is another thread, or any file to watch beside the loop's own."""
        return threading.active_count() > 1 or len(self._steering.get_map()) > 1


class VirtualLoop(SteeredLoop):
    """Fires one timer at a time, each when nothing else is left to do."""

    def __init__(self, seed: int = 0) -> None:
        self.now_ns = 0
        self.issue_clock = _SeededClock(lambda: self.now_ns, seed)
        self._timers: list[Timer] = []
        self._sequence = count()
        self._in_executors: set[asyncio.Future[Any]] = set()
        super().__init__()

    def take_turn(self, select: Select, timeout: float | None) -> Ready:
        """Take real I/O if there is any. An idle loop otherwise skips ahead to its next timer."""
        if (ready := select(0)) or timeout == 0:
            return ready
        if (timer := self.next_timer()) is None:
            return select(None)
        if self.awaits_blocking_work():
            jump = (timer.due_ns - self.now_ns) / NS_PER_SECOND
            ready = select(min(jump, _LONGEST_SELECT))
        if not ready:
            self.fire(heappop(self._timers))
        return ready

    def next_timer(self) -> Timer | None:
        while self._timers and self._timers[0].handle.cancelled():
            heappop(self._timers)
        return self._timers[0] if self._timers else None

    def add_timer(self, timer: Timer) -> None:
        heappush(self._timers, timer)

    def fire(self, timer: Timer) -> None:
        self.now_ns = max(self.now_ns, timer.due_ns)
        self.call_soon(timer.callback, *timer.args, context=timer.context)

    def awaits_blocking_work(self) -> bool:
        """Whether a thread or a process is at work for this loop, which takes real time."""
        return bool(self._in_executors) or is_awaited_on(self)

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> "asyncio.Future[T]":
        future = super().run_in_executor(executor, func, *args)
        self._in_executors.add(future)
        future.add_done_callback(self._in_executors.discard)
        return future

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        """As asyncio's, without the limit that Python 3.12 added: time would jump right to it."""
        await super().shutdown_default_executor()

    def time(self) -> float:
        """Virtual seconds, from 0."""
        return self.now_ns / NS_PER_SECOND

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callback, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callback, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        """A delay above zero takes at least a nanosecond, so that time moves on."""
        if delay > 0 and isinf(delay):
            return asyncio.TimerHandle(delay, callback, args, self, context)
        delay_ns = max(round(delay * NS_PER_SECOND), 1) if delay > 0 else 0
        return self.call_after_ns(delay_ns, REST, callback, *args, context=context)

    def call_after_ns(
        self, delay_ns: int, rank: int, call: Callback, *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        """A timer with its rank among those of one instant."""
        due = self.now_ns + delay_ns
        context = copy_context() if context is None else context
        handle = asyncio.TimerHandle(due / NS_PER_SECOND, call, args, self, context)
        self.add_timer(Timer(due, rank, next(self._sequence), handle, call, args, context))
        return handle


def run(main: Coroutine[Any, Any, T] | Callable[[], Coroutine[Any, Any, T]], *, seed: int = 0) -> T:
    """Run a coroutine, or an async function, on a virtual clock. `seed` decides retries' jitter."""
    refuse_running_loop("testing.run")
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(seed)) as runner:
        return runner.run(main() if callable(main) else main)


def refuse_running_loop(call: str) -> None:
    """A thread runs one loop at a time."""
    if running_loop() is not None:
        raise Misuse(f"{call} runs an event loop of its own; call it from a plain `def` test")


async def sleep(seconds: float) -> None:
    """Sleep. Unlike asyncio's, a sleep of zero is a timer too, and waits its turn (I7)."""
    arguments.amount("a sleep, in seconds,", seconds)
    loop = asyncio.get_running_loop()
    woken = loop.create_future()
    timer = loop.call_later(seconds, wake, woken)
    try:
        await woken
    finally:
        timer.cancel()


def wake(woken: "asyncio.Future[None]") -> None:
    """End a sleep, unless it has been cancelled."""
    if not woken.done():
        woken.set_result(None)
