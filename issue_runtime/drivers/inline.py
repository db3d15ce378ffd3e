"""Jobs with no loop, one after another on the caller's stack, until one has to wait (M8)."""

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TypeVar

from issue_runtime.drivers.jobs import Alarm, Call, Driver, Interruptible, Job, carry, give_way

T = TypeVar("T")


class InlineDriver:
    """Keeps whatever it cannot do without a loop, for the driver that succeeds it."""

    def __init__(self) -> None:
        self._unstarted: deque[Job] = deque()
        self._alarms: list[Alarm] = []
        self._successor: Driver | None = None

    def start(self, job: Job) -> None:
        """See `Driver`."""
        self._unstarted.append(job)

    def has_backlog(self) -> bool:
        """See `Driver`."""
        return bool(self._unstarted)

    def drive(self, between_jobs: Callable[[], None], give_up: bool = False) -> None:
        """Run jobs until one waits or none is left. With `give_up`, every wait is cancelled."""
        while self._unstarted:
            job = self._unstarted.popleft()
            context, steps = job.context.copy(), _perform(job).__await__()
            try:
                context.run(next, steps)
                while give_up:
                    context.run(next, steps)
            except StopIteration:
                between_jobs()
            else:
                self._unstarted.appendleft(Call(context, job.name, partial(carry, context, steps)))
                return

    def hand_over(self, successor: Driver) -> None:
        """Pass on the alarms and the jobs, the one that waits first."""
        self._successor = successor
        for alarm in self._alarms:
            if alarm.ring is not None:
                successor.arm(alarm)
        while self._unstarted:
            successor.start(self._unstarted.popleft())

    def arm(self, alarm: Alarm) -> None:
        """See `Driver`. It cannot ring until there is a loop."""
        self._alarms.append(alarm)

    async def wait(self, awaitable: Awaitable[T], guard: Interruptible | None = None) -> T:
        """See `Driver`. The awaitable is not touched until there is a loop."""
        await give_way()
        if self._successor is None:
            if isinstance(awaitable, Coroutine):
                awaitable.close()
            raise CancelledError("the run was never awaited")
        return await self._successor.wait(awaitable, guard)

    def interrupt(self, guard: Interruptible) -> None:
        """See `Driver`."""
        guard.owed_cancel = True

    def shield(self, guard: Interruptible) -> None:
        """See `Driver`. No wait has begun here."""

    async def checkpoint(self) -> None:
        """See `Driver`. The caller asked for no turns."""


async def _perform(job: Job) -> None:
    await job.perform()
