"""A back end for any asyncio scheduler, which leaves only the call of that scheduler to write."""

import asyncio
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent import futures
from contextlib import closing
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from issue_runtime.testing.virtual_loop import Ready, Select, SteeredLoop
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.steps import Event, Finish, OpPlan, Step

T = TypeVar("T")

_SECONDS_AFTER_A_STEP = 2.5
_SECONDS_OF_PATIENCE = 7 * 24 * 3600
_REAL_SECONDS_FOR_AN_EXECUTOR = 1
# Time also passes on a loop that is never idle, because a scheduler polls with `sleep(0)`.
_BUSY_TURNS_A_SECOND = 200
_TRIES_TO_CANCEL = 10


class CannotJudge(RuntimeError):
    """The scheduler waits for a thread, for I/O or for a real clock. That need not be a bug."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The kit cannot judge this scheduler, because {what}. It runs on one event loop with "
            "a virtual clock, and cannot tell whether a thread or a real wait is slow or stuck. "
            "Await `work` on that loop, and read the time from `loop.time()`."
        )


class _WorkFailed(Exception):
    """A step asked for this."""


class _CountingLoop(SteeredLoop):
    """A loop whose turns can be counted, and whose clock moves only when it is told to."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0
        self.turn: asyncio.Future[float | None] = self.create_future()
        self.thread = threading.current_thread()
        self.executor = futures.ThreadPoolExecutor()
        self.set_default_executor(self.executor)
        self.refusal: str | None = None
        self.closing = False

    def time(self) -> float:
        return self.now

    def take_turn(self, select: Select, timeout: float | None) -> Ready:
        ready = select(0)
        if not self.turn.done():
            self.turn.set_result(0 if ready else timeout)
        return ready

    def next_turn(self) -> "asyncio.Future[float | None]":
        """Goes on last in that turn, with 0 if it was busy, or else the time to the next timer."""
        self.turn = self.create_future()
        return self.turn

    async def pass_time(self, seconds: float, until: Callable[[], object] = bool) -> bool:
        """Fire the timers of so long. Tells whether the loop still has anything to do."""
        began, busy_turns = self.now, 0
        while not until():
            gap = await self.next_turn()
            if gap is None:
                return False
            busy_turns = 0 if gap else busy_turns + 1
            if busy_turns % _BUSY_TURNS_A_SECOND:
                continue
            waited, gap = self.now - began, gap or 1
            if waited + gap > seconds:
                break
            # Timers may fire late. The growing stride makes a long wait cheap beside a fast poll.
            self.now += max(gap, waited / 8)
        return True

    def run_in_executor(  # type: ignore[override]
        self, executor: futures.Executor | None, func: Callable[..., T], *args: Any
    ) -> "asyncio.Future[T]":
        """A call that returns by itself takes no virtual time."""
        call = (executor or self.executor).submit(func, *args)
        if not self.refusal and futures.wait([call], _REAL_SECONDS_FOR_AN_EXECUTOR).not_done:
            self.refusal = "it blocks a thread of an executor"
        return asyncio.wrap_future(call, loop=self)

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        if threading.current_thread() is not self.thread:
            self.refusal = "another thread calls into its event loop"
        return super().call_soon_threadsafe(callback, *args, context=context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        """Work that was left may fail with nobody to hear, and a stuck task is never awaited."""
        if not self.closing and not isinstance(context.get("exception"), _WorkFailed):
            super().default_exception_handler(context)


class AsyncBackend(ABC):
    """Subclass it with `run`. It is checked under `Rules.SAFETY`, and its callers also cancel.

    A scheduler may take as much virtual time as it likes. Before one that could be waiting for
    something else is called stuck, it also gets `real_seconds`.
    """

    real_seconds = 3.0

    def __init__(self) -> None:
        self.ports: dict[str, Any] = {}
        self._loop = _CountingLoop()
        self._gates: dict[tuple[int, str], asyncio.Future[Finish]] = {}
        self._runs: dict[int, asyncio.Task[None]] = {}
        self._observed: list[Event] = []

    def make_port(self, slots: int | None) -> Any:
        """What `self.ports` holds for a port, which all runs share. None means no bound."""
        return asyncio.Semaphore(slots or sys.maxsize)

    @abstractmethod
    async def run(self, ops: Sequence[OpPlan], work: Callable[[str], Awaitable[None]]) -> None:
        """Have the scheduler await `work(op.label)` for each op. Raise unless all succeeded."""

    def take(self, step: Step) -> list[Event]:
        """Carry out the step, and return the events observed."""
        return self.take_together([step])

    def take_together(self, together: Sequence[Step], turns: int = 0) -> list[Event]:
        """Carry out the steps in order, so many turns of the loop apart."""
        return self._observe(self._take(together, turns))

    def wait_for_events(self, in_real_time_too: bool) -> list[Event]:
        """Let time pass until something happens. No events mean that the scheduler is stuck."""
        return self._observe(self._wait(in_real_time_too))

    def close(self) -> None:
        """Cancel whatever is left, and close the loop."""
        self._loop.closing = True
        with closing(self._loop):
            self._loop.run_until_complete(self._end_all())

    def _observe(self, doing: Coroutine[Any, Any, None]) -> list[Event]:
        self._observed = []
        self._loop.run_until_complete(doing)
        if self._loop.refusal:
            raise CannotJudge(self._loop.refusal)
        return self._observed

    async def _take(self, together: Sequence[Step], turns: int) -> None:
        for position, step in enumerate(together):
            for _ in range(turns if position else 0):
                self._loop.now += min(await self._loop.next_turn() or 0, _SECONDS_AFTER_A_STEP)
            self._apply(step)
        await self._loop.pass_time(_SECONDS_AFTER_A_STEP)

    def _apply(self, step: Step) -> None:
        match step:
            case steps.AddPort():
                self.ports[step.port] = self.make_port(step.slots)
            case steps.Start():
                task = asyncio.create_task(self.run(step.ops, partial(self._work, step.run)))
                task.add_done_callback(partial(self._report, step.run))
                self._runs[step.run] = task
            case Finish():
                # An earlier one of the steps that come together may have cancelled this work.
                if not (gate := self._gates.pop((step.run, step.op))).done():
                    gate.set_result(step)
            case steps.Cancel():
                self._runs[step.run].cancel()
            case _:
                raise ValueError(f"an AsyncBackend follows Rules.SAFETY, which has no {step}")

    async def _wait(self, in_real_time_too: bool) -> None:
        loop = self._loop
        is_busy = await loop.pass_time(_SECONDS_OF_PATIENCE, until=lambda: self._observed)
        if self._observed:
            await loop.pass_time(_SECONDS_AFTER_A_STEP)
        elif in_real_time_too and (is_busy or loop.could_be_woken()):
            await self._in_real_time(until=lambda: self._observed or loop.refusal)
            if self._observed:
                loop.refusal = "it goes on only in real time, as with threads or I/O"

    async def _end_all(self) -> None:
        """A scheduler with a bug may never end, so this gives up after some tries."""
        if self._loop.refusal:  # A thread cannot be cancelled, and would keep the process alive.
            for (run, label), gate in self._gates.items():
                if not gate.done():
                    gate.set_result(Finish(run, label, "fails"))
            await self._in_real_time(until=lambda: len(asyncio.all_tasks()) == 1)
        for _ in range(_TRIES_TO_CANCEL):
            if not (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                return
            for task in tasks:
                task.cancel()
            await self._loop.pass_time(_SECONDS_AFTER_A_STEP)

    async def _in_real_time(self, until: Callable[[], object]) -> None:
        give_up_at = time.monotonic() + self.real_seconds
        while time.monotonic() < give_up_at and not until():
            time.sleep(0.01)
            await self._loop.pass_time(_SECONDS_AFTER_A_STEP)

    def _report(self, run: int, task: "asyncio.Task[None]") -> None:
        if task.cancelled():
            self._observed.append(Event(run, "cancelled"))
        elif error := task.exception():
            # An error that no step asked for is likely the cause of what is found next.
            _, unasked = BaseExceptionGroup("errors", [error]).split(_WorkFailed)
            detail = tuple(map(repr, unasked.exceptions)) if unasked else ()
            self._observed.append(Event(run, "failed", detail=detail))
        else:
            self._observed.append(Event(run, "succeeded"))

    async def _work(self, run: int, label: str) -> None:
        if threading.current_thread() is not self._loop.thread:
            self._loop.refusal = "it runs work in another thread"
        if self._loop.refusal or self._loop.closing:
            raise _WorkFailed(label)
        self._observed.append(Event(run, "issued", label))
        gate = self._gates[run, label] = self._loop.create_future()
        try:
            finish = await gate
        except asyncio.CancelledError:
            self._observed.append(Event(run, "cancelled", label))
            raise
        if finish.ending != "returns":
            raise _WorkFailed(label)
