"""Jobs with no loop, one after another on the caller's stack, until one has to wait (M8)."""

from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from functools import partial
from types import coroutine
from typing import Any, TypeVar

from issue_runtime.drivers.jobs import Alarm, Call, Driver, Interruptible, Job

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
                self._unstarted.appendleft(Call(context, job.name, partial(_carry, context, steps)))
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
        await _give_way()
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


@coroutine
def _carry(context: Context, steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
    """Go on with a job that has begun elsewhere, with each of its steps in its own context."""
    step: Callable[[Any], Any] = steps.send
    answer = None
    while True:
        try:
            request = context.run(step, answer)
        except StopIteration:
            return
        try:
            answer = yield request
            step = steps.send
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:
            step, answer = steps.throw, error


@coroutine
def _give_way() -> Generator[None, None, None]:
    """Suspend the coroutine once, with no loop needed."""
    yield
