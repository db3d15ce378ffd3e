"""What a run hands to its driver: coroutines to start in order, waits to cut short, and alarms."""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from types import coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

Routine = Coroutine[Any, Any, None]
# A routine that raises nothing, and the contextvars context to run it in.
Job = tuple[Context, Routine]


class Interruptible:
    """A job that can be cancelled, but only inside a wait that its driver guards.

    Jobs run in tasks that nobody else holds, so all other waits are shielded as they stand.
    """

    __slots__ = ("owed_cancel", "waiter")

    def __init__(self) -> None:
        self.waiter: Any = None  # The task or cancel scope of the guarded wait, during one.
        self.owed_cancel = False


class Alarm:
    """A call that is due at a time on the host's clock, and is never made early."""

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

    @property
    def start(self) -> Callable[[Job], None]:
        """Start the job after all those given before it, and not within this call."""

    def arm(self, alarm: Alarm) -> None:
        """Ring the alarm when it is due."""

    def wait(self, awaitable: Awaitable[T], guard: Interruptible | None = None) -> Awaitable[T]:
        """Wait for something of the user's. Interrupting `guard` raises `CancelledError` here."""

    def interrupt(self, job: Interruptible) -> None:
        """Cancel the job's guarded wait, or else its next one."""

    def shelter(self, job: Interruptible) -> None:
        """The job's guarded wait is over."""

    async def breathe(self) -> None:
        """Between two calls of the user's in one job: give the loop a turn, if it needs one."""


class LoopDriver(Driver, Protocol):
    """The driver of an event loop, which all the runs on that loop share."""

    def staff(self) -> None:
        """Send tasks for the started jobs. A job that is ending need not: its task comes free."""


@coroutine
def carry(
    context: Context, job: Routine, thrown: BaseException | None = None
) -> Generator[Any, Any, None]:
    """Await a job with each of its steps in its own context (M5), the first perhaps a throw."""
    send: Callable[[Any], Any] = job.send
    step: Callable[[Any], Any] = send if thrown is None else job.throw
    answer, thrown = thrown, None
    while True:
        try:
            request = context.run(step, answer)
        except StopIteration:
            return
        try:
            answer = yield request
            step = send
        except GeneratorExit:
            job.close()
            raise
        except BaseException as error:
            step, answer = job.throw, error


@coroutine
def give_way() -> Generator[None, None, None]:
    """Suspend the coroutine once, with no loop needed."""
    yield
