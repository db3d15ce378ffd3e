"""Jobs with no loop, one after another on the caller's stack, until one has to wait (M8)."""

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import TypeVar

from issue_runtime.drivers.jobs import Alarm, Driver, Interruptible, Job, give_way

T = TypeVar("T")


class InlineDriver:
    """Keeps whatever it cannot do without a loop, for the driver that succeeds it."""

    def __init__(self) -> None:
        self._unstarted: deque[Job] = deque()
        self._alarms: list[Alarm] = []
        self._successor: Driver | None = None
        self.start: Callable[[Job], None] = self._unstarted.append

    def drive(self, between_jobs: Callable[[], None], give_up: bool = False) -> None:
        """Run jobs until one waits or none is left. With `give_up`, every wait is cancelled."""
        unstarted = self._unstarted
        while unstarted:
            context, job = unstarted.popleft()
            try:
                context.run(job.send, None)
                while give_up:
                    context.run(job.send, None)
            except StopIteration:
                between_jobs()
            else:
                unstarted.appendleft((context, job))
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

    def interrupt(self, job: Interruptible) -> None:
        """See `Driver`."""
        job.owed_cancel = True

    def shelter(self, job: Interruptible) -> None:
        """See `Driver`. No wait has begun here."""

    async def breathe(self) -> None:
        """See `Driver`. The caller asked for no turns."""
