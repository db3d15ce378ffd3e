"""Jobs on Trio, one system task each. Trio is in use by then, so it need not be imported."""

import sys
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel

from issue_runtime.drivers.jobs import Alarm, Interruptible, Job
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

SHORTEST_SLEEP = 1e-9

_to_protect: list[Callable[..., Any]] = []


def defers_ctrl_c(function: Function) -> Function:
    """Trio raises Ctrl-C at any line of a user's task. In this function, it waits for an await."""

    def in_a_frame(*args: Any) -> Any:
        return function(*args)

    # Trio goes by frames, and compiled code has none.
    protected: Any = function if isinstance(function, FunctionType) else in_a_frame
    _to_protect.append(protected)
    return cast(Function, protected)


def protect_from_ctrl_c() -> None:
    """Tell Trio of the functions that defer Ctrl-C. Its system tasks do so as they stand."""
    lowlevel = sys.modules["trio"].lowlevel
    while _to_protect:
        lowlevel.enable_ki_protection(_to_protect.pop())
        lowlevel.disable_ki_protection(_await_user)


class TrioDriver:
    """A `Driver`. No scope of a caller's reaches its tasks: cancelling is a run's business."""

    def __init__(self, now: Callable[[], int], crash: Callable[[BaseException], None]) -> None:
        self._spawn = sys.modules["trio"].lowlevel.spawn_system_task
        self._now = now
        self._crash = crash
        self._last_began: anyio.Event | None = None
        protect_from_ctrl_c()

    def start(self, job: Job) -> None:
        """See `Driver`. Trio starts tasks in random order, so each waits for the one before it."""
        turn, began = self._last_began, anyio.Event()
        self._last_began = began
        self._spawn(self._carry, job, turn, began, name=job.name, context=job.context.copy())

    def has_backlog(self) -> bool:
        """See `Driver`. Trio keeps no order."""
        return True

    async def _carry(self, job: Job, turn: anyio.Event | None, began: anyio.Event) -> None:
        with anyio.CancelScope(shield=True):
            if turn is not None and not turn.is_set():
                await turn.wait()
            began.set()
            try:
                await job.perform()
            except BaseException as error:
                self._crash(error)

    async def checkpoint(self) -> None:
        """See `Driver`."""
        await anyio.lowlevel.checkpoint()

    def arm(self, alarm: Alarm) -> None:
        """See `Driver`."""
        alarm.handle = scope = anyio.CancelScope(shield=True)
        self._spawn(self._ring, alarm, scope, name="issue")

    async def _ring(self, alarm: Alarm, scope: anyio.CancelScope) -> None:
        with scope:
            while (left := alarm.due - self._now()) > 0:
                await anyio.sleep(max(left / NS_PER_SECOND, SHORTEST_SLEEP))
        alarm.go_off()

    async def wait(self, awaitable: Awaitable[T], guard: Interruptible | None = None) -> T:
        """See `Driver`."""
        if guard is None:
            return await _await_user(awaitable)
        with anyio.CancelScope() as guard.waiter:
            if guard.owed_cancel:
                guard.waiter.cancel()
            return await _await_user(awaitable)
        raise CancelledError

    def interrupt(self, guard: Interruptible) -> None:
        """See `Driver`."""
        guard.owed_cancel = True
        if guard.waiter is not None:
            guard.waiter.cancel()

    def shield(self, guard: Interruptible) -> None:
        """See `Driver`."""
        guard.waiter = None


async def _await_user(awaitable: Awaitable[T]) -> T:
    """Ctrl-C may break in here, as it may in any other async code of the user's."""
    return await awaitable
