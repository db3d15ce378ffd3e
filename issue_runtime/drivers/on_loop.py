"""Jobs on asyncio and on Trio, each in a new task, since libraries keep state by task."""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from typing import Any, Final, TypeAlias, TypeVar

from issue_runtime.drivers import tasks
from issue_runtime.drivers.ctrl_c import protect_from_ctrl_c
from issue_runtime.drivers.jobs import Alarm, Call, Driver, Job, Waits
from issue_runtime.drivers.loops import Clock, Loop, is_asyncio
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")
Crash: TypeAlias = Callable[[BaseException], None]

# So that the loop stays responsive, each of its turns does only so much.
LONGEST_TURN_NS: Final = 2_000_000
FEWEST_JOBS_PER_TURN: Final = 16
MOST_JOBS_PER_TURN: Final = 128
MOST_CALLS_PER_TURN: Final = 128
SHORTEST_SNOOZE: Final = 0.001  # The tick of uvloop's timers.

_carry: Final = tasks.carry


class LoopDriver(Driver):
    """Jobs are started, then given a task, and then begin, always in the same order.

    Only the next few have tasks. That bounds nothing: as one job begins, another gets its task.
    """

    def __init__(self, clock: Clock, crash: Crash) -> None:
        self._now = clock.now
        self._crash = crash
        self._started = self._created = self._begun = 0  # How many jobs have got so far.
        self._without_task: deque[Job] = deque()
        self._jobs_per_turn = FEWEST_JOBS_PER_TURN  # It doubles while turns end in time.
        self._first_of_next_turn = 0
        self._turn_began = 0
        self._calls: deque[tuple[int, Callable[[], None]]] = deque()  # Each behind so many jobs.
        self._is_calling = False
        self._calls_in_turn = 0
        self._calls_began = 0

    def start(self, job: Job) -> None:
        job.serial = self._started
        self._started += 1
        if job.serial == self._created < self._begun + self._jobs_per_turn and self._may_create():
            self._created += 1
            self._create_task(job)
        else:
            self._without_task.append(job)

    def _may_create(self) -> bool:
        return True

    def _create_task(self, job: Job) -> None:
        raise NotImplementedError

    def begin(self, job: Job) -> bool:
        if job.serial > self._begun:
            return False
        if job.serial >= self._first_of_next_turn:
            self._first_of_next_turn, self._turn_began = self._created, self._now()
        elif self._now() - self._turn_began > LONGEST_TURN_NS:
            self._first_of_next_turn, self._jobs_per_turn = job.serial, FEWEST_JOBS_PER_TURN
            return False
        elif job.serial + 1 == self._first_of_next_turn and self._without_task:
            self._jobs_per_turn = min(2 * self._jobs_per_turn, MOST_JOBS_PER_TURN)
        self._begun += 1
        if self._may_create():
            while self._created < min(self._started, self._begun + self._jobs_per_turn):
                self._created += 1
                self._create_task(self._without_task.popleft())
        return True

    def call_soon(self, call: Callable[[], None]) -> None:
        """See `Driver`. The calls share a task, as some libraries see no loop without one."""
        self._calls.append((self._started, call))
        if not self._is_calling:
            self._is_calling = True
            self.start(_Calling(self))

    def make_calls(self) -> bool:
        """Make those that are due in this turn. Return whether any are left."""
        calls, began = self._calls, self._now()
        for _ in range(len(calls)):
            if calls[0][0] > self._begun or self._now() - began > LONGEST_TURN_NS:
                break
            calls.popleft()[1]()
        self._is_calling = bool(calls)
        return self._is_calling

    def owes_turn(self) -> bool:
        if not self._calls_in_turn:
            self._calls_began = self._now()
        is_late = self._now() - self._calls_began > LONGEST_TURN_NS
        is_owed = is_late or self._calls_in_turn == MOST_CALLS_PER_TURN
        self._calls_in_turn = 0 if is_owed else self._calls_in_turn + 1
        return is_owed


class _Calling(Job):
    def __init__(self, driver: LoopDriver) -> None:
        super().__init__(Context(), "issue")
        self._driver = driver

    def perform(self) -> Waits:
        while self._driver.make_calls():
            yield self._driver.give_turn()


class AsyncioDriver(LoopDriver):
    """Its tasks come from the loop's factory."""

    def __init__(self, loop: Loop, clock: Clock, crash: Crash) -> None:
        super().__init__(clock, crash)
        self._loop = loop
        self._on_early_end = self._replace_task
        self._no_context = Context()
        self._with_task: dict[Job, None] = {}  # The loop itself holds tasks only weakly.
        self._is_creating = False

    def has_backlog(self) -> bool:
        return self._created < self._started

    def _create_task(self, job: Job) -> None:
        self._is_creating = True
        try:
            # Not `context=`, which many task factories do not take.
            task = job.context.copy().run(self._loop.create_task, _carry(self, job))
        finally:
            self._is_creating = False
        task.set_name(job.name)
        job.task = task
        self._with_task[job] = None
        task.add_done_callback(self._on_early_end, context=self._no_context)

    def _replace_task(self, ended: object) -> None:
        """A task that is cancelled before its first step runs nothing, and its job is still due."""
        for job in reversed(self._with_task):
            if job.task is ended:
                self._create_task(job)
                return

    def begin(self, job: Job) -> bool:
        """See `Driver`. An eager factory takes a task's first step in the midst of an input."""
        if self._is_creating or not super().begin(job):
            return False
        job.task.remove_done_callback(self._on_early_end)
        return True

    def crash(self, error: BaseException) -> None:
        self._crash(error)
        raise error

    def forget(self, job: Job) -> None:
        self._with_task.pop(job, None)
        job.task = None

    def current_task(self) -> Any:
        return asyncio.current_task(self._loop)

    def give_turn(self) -> Awaitable[None]:
        return tasks.give_asyncio_a_turn()

    def arm(self, alarm: Alarm, shortest: float = 0.0) -> None:
        delay = max((alarm.due - self._now()) / NS_PER_SECOND, shortest)
        alarm.handle = self._loop.call_later(delay, self._ring, alarm, context=Context())

    def _ring(self, alarm: Alarm) -> None:
        if self._now() < alarm.due:
            self.arm(alarm, SHORTEST_SNOOZE)
        else:
            alarm.go_off()

    def wait(self, awaitable: Awaitable[T], job: Job | None = None) -> Awaitable[T]:
        if job is not None:
            job.waiter = self.current_task() if job.task is None else job.task
            if job.is_cancel_due:
                self.interrupt(job)
        return awaitable

    def interrupt(self, job: Job) -> None:
        """See `Driver`. It waits a turn: a task that cancels itself could hit a later wait."""
        job.is_cancel_due = True
        self._loop.call_soon(self._cancel, job)

    def _cancel(self, job: Job) -> None:
        if job.is_cancel_due and job.waiter is not None:
            job.is_cancel_due = False
            job.waiter.cancel()

    def shield(self, job: Job) -> None:
        task, job.waiter = job.waiter, None
        while task is not None and task.uncancel():
            pass


class TrioDriver(LoopDriver):
    """Its tasks are system tasks, which no caller's scope reaches: cancelling is a run's business.

    Trio runs a turn's tasks forwards or backwards, at random. One that comes too early tries again
    in the next turn. No more are made meanwhile, as a mixed order would take many tries.
    """

    def __init__(self, clock: Clock, crash: Crash) -> None:
        super().__init__(clock, crash)
        self._trio: Any = sys.modules["trio"]
        self._spawn = self._trio.lowlevel.spawn_system_task
        self._alarms = _TrioAlarms(clock.now)
        protect_from_ctrl_c()

    def has_backlog(self) -> bool:
        return self._begun < self._started

    def _may_create(self) -> bool:
        return self._begun == self._created

    def _create_task(self, job: Job) -> None:
        # Other jobs wait only through `wait` and `give_turn`, which have shields of their own.
        carry = tasks.carry_shielded if isinstance(job, Call) else _carry
        self._spawn(carry, self, job, name=job.name, context=job.context.copy())

    def crash(self, error: BaseException) -> None:
        """See `Driver`. A system task may not raise."""
        self._crash(error)

    def current_task(self) -> Any:
        return self._trio.lowlevel.current_task()

    def give_turn(self) -> Awaitable[None]:
        turn: Awaitable[None] = self._trio.lowlevel.cancel_shielded_checkpoint()
        return turn

    def arm(self, alarm: Alarm) -> None:
        if self._alarms.add(alarm):
            self._spawn(tasks.ring_on_trio, self._alarms.ring_due, name="issue")

    def wait(self, awaitable: Awaitable[T], job: Job | None = None) -> Awaitable[T]:
        return tasks.wait_on_trio(awaitable, job)

    def interrupt(self, job: Job) -> None:
        job.is_cancel_due = True
        if job.waiter is not None:
            job.waiter.cancel()


class _TrioAlarms:
    """Trio has no timers but tasks, so one task rings all the alarms, and ends with the last."""

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._heap: list[Any] = []  # Cancelled alarms stay until they are most of it.
        self._added = 0
        self._live = 0
        self._has_task = False
        self._sleep: Any = None  # The scope in which the task sleeps.

    def add(self, alarm: Alarm) -> bool:
        """Return whether the task has to be started."""
        alarm.handle = self
        self._added += 1
        self._live += 1
        heappush(self._heap, (alarm.due, self._added, alarm))
        if self._sleep is not None and self._heap[0][2] is alarm:
            self._sleep.cancel()
        had_task, self._has_task = self._has_task, True
        return not had_task

    def cancel(self) -> None:
        """Each alarm has this object as its `handle`, and calls this when it is cancelled."""
        self._live -= 1
        if 2 * self._live < len(self._heap):
            self._heap[:] = [entry for entry in self._heap if entry[2].ring is not None]
            heapify(self._heap)
        if not self._live and self._sleep is not None:
            self._sleep.cancel()

    def ring_due(self, sleep: Any) -> float | None:
        """Return the seconds that the task is to sleep in this scope, or None if it is to end."""
        self._sleep, heap, now = sleep, self._heap, self._now()
        for _ in range(MOST_CALLS_PER_TURN):
            while heap and heap[0][2].ring is None:
                heappop(heap)
            if not heap:
                self._has_task, self._sleep = False, None
                return None
            alarm: Alarm = heap[0][2]
            if alarm.due > now:
                return (alarm.due - now) / NS_PER_SECOND
            heappop(heap)
            self._live -= 1
            alarm.go_off()
        return 0.0


def driver_for(loop: Loop, clock: Clock, crash: Crash) -> Driver:
    """`crash` is told if a job raises, which none is meant to."""
    return AsyncioDriver(loop, clock, crash) if is_asyncio(loop) else TrioDriver(clock, crash)


# What ends one task's one wait: a future, or else a function. An event would cost far more.
Wakeup: TypeAlias = Any


def new_wakeup(driver: Driver) -> tuple[Wakeup, Awaitable[object]]:
    """What to give to `wake`, and what to await."""
    if isinstance(driver, AsyncioDriver):
        future = driver._loop.create_future()
        return future, future
    event = sys.modules["trio"].Event()
    return event.set, event.wait()


def wake(wakeup: Wakeup | None) -> None:
    """End the wait, if there is one and it has not been cancelled."""
    if callable(wakeup):
        wakeup()
    elif wakeup is not None and not wakeup.done():
        wakeup.set_result(None)
