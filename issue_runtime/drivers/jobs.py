"""What a driver is handed: jobs to start in order, waits to cut short, and alarms."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Protocol, TypeVar

from mypy_extensions import mypyc_attr

T = TypeVar("T")


@mypyc_attr(weakrefs=True)
class Interruptible:
    """Something that can be cancelled, but only inside a wait that its driver guards.

    Jobs run in tasks that nobody else holds, so all other waits are shielded as they stand.
    """

    __slots__ = ("owed_cancel", "waiter")

    def __init__(self) -> None:
        self.waiter: Any = None  # The task or cancel scope of the guarded wait, during one.
        self.owed_cancel = False


class Job(Interruptible):
    """It gets a task of its own, called `name`, and its own copy of `context` (M5)."""

    __slots__ = ("context", "name", "serial")

    context: Context
    name: str
    serial: int  # The driver's own note.

    def perform(self) -> Awaitable[None]:
        """Do the job, and raise nothing."""
        raise NotImplementedError


class Call(Job):
    """A job that awaits a function."""

    __slots__ = ("_function",)

    def __init__(
        self, context: Context, name: str, function: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__()
        self.context, self.name, self._function = context, name, function

    def perform(self) -> Awaitable[None]:
        """See `Job`."""
        return self._function()


class Alarm:
    """A call that is due at a time on the driver's clock, and is never made early."""

    __slots__ = ("due", "handle", "ring")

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


class Driver(Protocol):
    """Runs jobs on one kind of loop, or on none. It decides nothing."""

    def start(self, job: Job) -> None:
        """Start the job after all those given before it, and not within this call."""

    def has_backlog(self) -> bool:
        """Whether a task that is woken now might go on before a job that was started earlier."""

    def arm(self, alarm: Alarm) -> None:
        """Ring the alarm when it is due."""

    def wait(self, awaitable: Awaitable[T], guard: Interruptible | None = None) -> Awaitable[T]:
        """Wait for something of the user's. Interrupting `guard` raises `CancelledError` here."""

    def interrupt(self, guard: Interruptible) -> None:
        """Cancel the guarded wait, or else the next one."""

    def shield(self, guard: Interruptible) -> None:
        """The guarded wait is over."""

    def checkpoint(self) -> Awaitable[None]:
        """Between two calls in one job: give the loop a turn, if it needs one."""
