"""What a driver is, and what it is handed: jobs and alarms."""

from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context
from typing import Any, TypeAlias, TypeVar

from mypy_extensions import mypyc_attr

T = TypeVar("T")

Waits: TypeAlias = Iterator[Awaitable[Any]]


@mypyc_attr(weakrefs=True)
class Job:
    """Something that gets a task of its own, called `name`, and a copy of `context` (M5).

    It is a generator of waits, and not a coroutine. So it can be compiled, and yet tools can follow
    its task straight into the user's code. After a wait, `value` is what that gave.
    """

    def __init__(self, context: Context, name: str) -> None:
        self.context = context
        self.name = name
        self.value: Any = None
        self.serial = 0  # Its place in the order of starting.
        self.task: Any = None
        self.waiter: Any = None  # The task or cancel scope of a wait that may be interrupted.
        self.is_cancel_due = False

    def perform(self) -> Waits:
        """Do the job, yielding whatever has to be awaited. Raise nothing."""
        raise NotImplementedError

    def catch(self, error: BaseException) -> None:
        """A wait has raised. Unless this raises too, the job goes on."""
        raise error


class Call(Job):
    """A job that awaits a function."""

    def __init__(self, context: Context, name: str, call: Callable[[], Awaitable[None]]) -> None:
        super().__init__(context, name)
        self._call = call

    def perform(self) -> Waits:
        yield self._call()


class Alarm:
    """A call that is due at a time on the driver's clock, and is never made early."""

    def __init__(self, due: int, ring: Callable[[], None]) -> None:
        self.due = due
        self.ring: Callable[[], None] | None = ring
        self.handle: Any = None

    def go_off(self) -> None:
        """Make the call, unless the alarm has been cancelled."""
        ring, self.ring, self.handle = self.ring, None, None
        if ring is not None:
            ring()

    def cancel(self) -> None:
        """Do not make the call."""
        handle, self.ring, self.handle = self.handle, None, None
        if handle is not None:
            handle.cancel()


class Driver:
    """Runs jobs on one kind of loop, or on none. It decides nothing.

    Nobody else holds a job's task, so only `interrupt` cancels it, in a wait that allows that.
    """

    def start(self, job: Job) -> None:
        """Start the job after all those given before it, and not within this call."""
        raise NotImplementedError

    def call_soon(self, call: Callable[[], None]) -> None:
        """Make the call once the jobs given so far have begun, with no task of its own."""
        raise NotImplementedError

    def has_backlog(self) -> bool:
        """Whether a task that is woken now might go on before a job that was started earlier."""
        raise NotImplementedError

    def arm(self, alarm: Alarm) -> None:
        """Ring the alarm when it is due."""
        raise NotImplementedError

    def wait(self, awaitable: Awaitable[T], job: Job | None = None) -> Awaitable[T]:
        """Wait for something of the user's. Interrupting `job` raises `CancelledError` here."""
        raise NotImplementedError

    def interrupt(self, job: Job) -> None:
        """Cancel the job's wait or, if that may not be interrupted, the next one that may."""
        job.is_cancel_due = True

    def shield(self, job: Job) -> None:
        """The job's wait is over, and an interruption must not reach any later one."""
        job.waiter = None

    def current_task(self) -> Any:
        """The task that is running, if any."""
        return None

    def owes_turn(self) -> bool:
        """Between two calls in one job: whether it is time to `give_turn`."""
        return False

    def give_turn(self) -> Awaitable[None]:
        """Let the loop's other tasks run. This wait raises no cancellation."""
        raise NotImplementedError

    # What a job's task asks of the driver that made it

    def begin(self, job: Job) -> bool:
        """The task has a turn. Return whether the job may begin in it."""
        return True

    def crash(self, error: BaseException) -> None:
        """The job has raised, which none is meant to."""
        raise error

    def forget(self, job: Job) -> None:
        """The task is ending."""
