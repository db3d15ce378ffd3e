"""Jobs on asyncio, in lanes that each take the next job as soon as their last one ends."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import Context
from sys import getrefcount
from types import coroutine
from typing import Any, TypeVar
from weakref import getweakrefcount

from issue_runtime.drivers.jobs import Alarm, Interruptible, Job, carry, give_way
from issue_runtime.engine.lane import Lane
from issue_runtime.engine.stretch import Stretch
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")

MOST_FREE_LANES = 1024
# Jobs that never wait need only one lane, and any others would spin beside it.
MOST_FREE_LANES_WHEN_TIRED = 16
SHORTEST_SNOOZE = 0.001  # The tick of uvloop's timers.

_ENDED = object()


class AsyncioDriver:
    """A `LoopDriver`. A lane is *free* while it is on its way to take a job.

    `unstarted` bounds nothing and reorders nothing: a lane that takes a job sends for more lanes.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        now: Callable[[], int],
        crash: Callable[[BaseException], None],
    ) -> None:
        self._loop = loop
        self._now = now
        self._crash = crash
        self._unstarted: deque[Job] = deque()
        self._lanes: set[object] = set()
        self._free_lanes = 0
        self._stretch = Stretch(loop, now)
        self.start: Callable[[Job], None] = self._unstarted.append

    def staff(self) -> None:
        """See `LoopDriver`."""
        most = MOST_FREE_LANES_WHEN_TIRED if self._stretch.tired else MOST_FREE_LANES
        while len(self._unstarted) > self._free_lanes < most:
            routine = self._run_lane()
            routine.send(None)  # A task cancelled before its first step would run no `except`.
            self._free_lanes += 1
            # Not `create_task`: an eager factory would start work in the midst of an input.
            self._lanes.add(Lane(routine, self._loop))

    async def _run_lane(self) -> None:
        lane = None
        try:
            try:  # noqa: SIM105  # Every lane passes here, and `suppress` is slower.
                await give_way()
            except asyncio.CancelledError:
                pass
            self._free_lanes -= 1
            lane = asyncio.current_task(self._loop)
            assert isinstance(lane, Lane)
            if not lane.cancelling():
                await self._take_jobs(lane)
            if self._unstarted:
                self.staff()
        except GeneratorExit:
            raise
        except BaseException as error:
            self._crash(error)
            raise
        finally:
            self._lanes.discard(lane)

    @coroutine
    def _take_jobs(self, lane: Lane) -> Generator[Any, None, None]:
        unstarted, stretch, usage = self._unstarted, self._stretch, lane.usage
        holds = getrefcount(lane) + getweakrefcount(lane)
        while unstarted:
            if usage.changed or getrefcount(lane) + getweakrefcount(lane) != holds:  # See `Lane`.
                return
            if stretch.winded:
                if self._free_lanes >= MOST_FREE_LANES_WHEN_TIRED:
                    return
                yield from self._rest()
                continue
            context, job = unstarted.popleft()
            usage.context = context
            if unstarted and len(unstarted) > self._free_lanes:
                self.staff()
            # Until something is thrown in, `next` does what `carry` does, and for less.
            steps = job.__await__()
            request = context.run(next, steps, _ENDED)
            if request is _ENDED and unstarted:
                stretch.count()
            while request is not _ENDED:
                try:
                    yield request
                except GeneratorExit:
                    job.close()
                    raise
                except BaseException as thrown:
                    rest = carry(context, job, thrown)
                else:
                    request = context.run(next, steps, _ENDED)
                    continue
                yield from rest
                break

    @coroutine
    def _rest(self) -> Generator[None, None, None]:
        self._free_lanes += 1
        with suppress(asyncio.CancelledError):
            yield
        self._free_lanes -= 1

    async def breathe(self) -> None:
        """See `Driver`."""
        self._stretch.count()
        if self._stretch.winded:
            with suppress(asyncio.CancelledError):
                await give_way()

    def arm(self, alarm: Alarm, shortest: float = 0.0) -> None:
        """See `Driver`."""
        delay = max((alarm.due - self._now()) / NS_PER_SECOND, shortest)
        alarm.handle = self._loop.call_later(delay, self._ring, alarm, context=Context())

    def _ring(self, alarm: Alarm) -> None:
        if self._now() < alarm.due:
            self.arm(alarm, SHORTEST_SNOOZE)
        else:
            alarm.go_off()

    def wait(self, awaitable: Awaitable[T], guard: Interruptible | None = None) -> Awaitable[T]:
        """See `Driver`."""
        if guard is not None:
            guard.waiter = asyncio.current_task(self._loop)
            if guard.owed_cancel:
                self.interrupt(guard)
        return awaitable

    def interrupt(self, job: Interruptible) -> None:
        """See `Driver`. It waits a turn: a task that cancels itself could hit a later wait."""
        job.owed_cancel = True
        self._loop.call_soon(self._cancel, job)

    def _cancel(self, job: Interruptible) -> None:
        if job.owed_cancel and job.waiter is not None:
            job.owed_cancel = False
            job.waiter.cancel()

    def shelter(self, job: Interruptible) -> None:
        """See `Driver`."""
        task, job.waiter = job.waiter, None
        while task is not None and task.uncancel():
            pass
