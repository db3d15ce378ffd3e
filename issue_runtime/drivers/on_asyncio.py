"""Jobs on asyncio, each in a task from the loop's factory, since libraries keep state by task."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Final, TypeVar

from issue_runtime.drivers.asyncio_tasks import carry, checkpoint, uncancel
from issue_runtime.drivers.jobs import Alarm, Interruptible, Job
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")

# The yield budget: what one turn of the loop may spend on beginning jobs, or on calls within one.
LONGEST_TURN_NS: Final = 2_000_000
FEWEST_PER_TURN: Final = 16
MOST_PER_TURN: Final = 256
SHORTEST_SNOOZE = 0.001  # The tick of uvloop's timers.


class AsyncioDriver:
    """A `Driver`. Jobs begin in order, and only so many in a turn that the loop stays responsive.

    That bounds and reorders nothing: as one job begins, the next gets its task.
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
        self._no_context = Context()
        self._on_early_end = self._replace_task
        self._started = 0
        self._without_task: deque[Job] = deque()
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._is_creating = False
        self._begun = 0
        self._per_turn = FEWEST_PER_TURN
        self._latest_created = -1
        self._last_of_turn = -1
        self._turn_began = 0
        self._is_throttled = True  # Until a whole turn has kept to the budget.
        self._calls = 0
        self._calls_began = 0

    def start(self, job: Job) -> None:
        """See `Driver`."""
        job.serial = serial = self._started
        self._started += 1
        if self._without_task or serial - self._begun >= self._per_turn:
            self._without_task.append(job)
        else:
            self._create_task(job)

    def has_backlog(self) -> bool:
        """See `Driver`."""
        return bool(self._without_task)

    def _create_task(self, job: Job) -> None:
        self._is_creating = True
        try:
            # Not `context=`, which many task factories do not take.
            task = job.context.copy().run(self._loop.create_task, carry(self, job), name=job.name)
        finally:
            self._is_creating = False
        self._latest_created = job.serial
        self._tasks[job] = task
        task.add_done_callback(self._on_early_end, context=self._no_context)

    def _replace_task(self, ended: "asyncio.Task[None]") -> None:
        """A task that is cancelled before its first step runs nothing, and its job is still due."""
        for job, task in reversed(self._tasks.items()):
            if task is ended:
                self._create_task(job)
                return

    def begin(self, job: Job) -> bool:
        """The job's task has a turn. Return whether the job may begin in it."""
        if not self._may_begin(job):
            return False
        self._tasks[job].remove_done_callback(self._on_early_end)
        self._begun += 1
        waiting = self._without_task
        while waiting and waiting[0].serial - self._begun < self._per_turn:
            self._create_task(waiting.popleft())
        return True

    def crash(self, error: BaseException) -> None:
        """A job has raised."""
        self._crash(error)

    def forget(self, job: Job) -> None:
        """The job's task is ending."""
        self._tasks.pop(job, None)

    def _may_begin(self, job: Job) -> bool:
        # An eager factory takes a task's first step at once, in the midst of an input.
        if self._is_creating or job.serial > self._begun:
            return False
        if job.serial > self._last_of_turn:
            self._last_of_turn, self._turn_began = self._latest_created, self._now()
            if self._without_task and not self._is_throttled:
                self._per_turn = min(2 * self._per_turn, MOST_PER_TURN)
            self._is_throttled = False
        elif self._now() - self._turn_began > LONGEST_TURN_NS:
            self._last_of_turn, self._is_throttled = -1, True
            self._per_turn = max(self._per_turn // 2, FEWEST_PER_TURN)
            return False
        return True

    def checkpoint(self) -> Awaitable[None]:
        """See `Driver`."""
        if not self._calls:
            self._calls_began = self._now()
            self._loop.call_soon(self._forget_calls, context=self._no_context)
        self._calls += 1
        is_late = self._now() - self._calls_began > LONGEST_TURN_NS
        return checkpoint(is_late or self._calls > MOST_PER_TURN)

    def _forget_calls(self) -> None:
        self._calls = 0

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

    def interrupt(self, guard: Interruptible) -> None:
        """See `Driver`. It waits a turn: a task that cancels itself could hit a later wait."""
        guard.owed_cancel = True
        self._loop.call_soon(self._cancel, guard)

    def _cancel(self, guard: Interruptible) -> None:
        if guard.owed_cancel and guard.waiter is not None:
            guard.owed_cancel = False
            guard.waiter.cancel()

    def shield(self, guard: Interruptible) -> None:
        """See `Driver`."""
        task, guard.waiter = guard.waiter, None
        uncancel(task)
