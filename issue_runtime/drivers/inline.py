"""Jobs with no loop, one after another on the caller's stack, until one has to wait (M8)."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from issue_runtime.drivers.jobs import Alarm, Call, Driver, Job
from issue_runtime.drivers.tasks import carry, carry_on_from, wait_for_a_loop

T = TypeVar("T")


class InlineDriver(Driver):
    """Keeps whatever it cannot do without a loop, for the driver that succeeds it."""

    def __init__(self) -> None:
        self._due: deque[Job | Callable[[], None]] = deque()
        self._alarms: list[Alarm] = []
        self._successor: Driver | None = None

    def start(self, job: Job) -> None:
        self._due.append(job)

    def call_soon(self, call: Callable[[], None]) -> None:
        self._due.append(call)

    def has_backlog(self) -> bool:
        return bool(self._due)

    def arm(self, alarm: Alarm) -> None:
        self._alarms.append(alarm)

    def wait(self, awaitable: Awaitable[T], job: Job | None = None) -> Awaitable[T]:
        return wait_for_a_loop(lambda: self._successor, awaitable, job)

    def drive(self, between_jobs: Callable[[], None], give_up: bool) -> None:
        """Run jobs until one waits or none is left. With `give_up`, every wait is cancelled."""
        while self._due:
            job = self._due.popleft()
            if not isinstance(job, Job):
                job()
            elif not self._run(job, give_up):
                return
            between_jobs()

    def _run(self, job: Job, give_up: bool) -> bool:
        """Return whether the job has ended. If not, the rest of it is first in line."""
        context, steps = job.context.copy(), carry(self, job).__await__()
        try:
            context.run(next, steps)
            while give_up:
                context.run(next, steps)
        except StopIteration:
            return True
        self._due.appendleft(Call(context, job.name, partial(carry_on_from, context, steps)))
        return False

    def hand_over(self, successor: Driver) -> None:
        """Pass on the alarms and all that is due."""
        self._successor = successor
        for alarm in self._alarms:
            if alarm.ring is not None:
                successor.arm(alarm)
        while self._due:
            job = self._due.popleft()
            if isinstance(job, Job):
                successor.start(job)
            else:
                successor.call_soon(job)
