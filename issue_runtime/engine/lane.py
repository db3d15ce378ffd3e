"""The asyncio task in which jobs take turns."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from issue_runtime.drivers.jobs import Routine


class Usage:
    """The context of a lane's present job, and whether anybody has changed the lane."""

    __slots__ = ("changed", "context")

    changed: bool
    context: Context


class Lane(asyncio.Task[None]):
    """A new task for every op would cost more than all the rest, so a lane runs job after job.

    No job may be able to tell. One that keeps hold of its task, however weakly, or changes it, is
    the lane's last: the task then ends with the job, and a late `cancel` finds nothing to hit.
    The driver sees a hold in the reference counts, and a change in `usage`.
    """

    usage: Usage

    def __init__(self, routine: Routine, loop: asyncio.AbstractEventLoop) -> None:
        usage = Usage()
        usage.changed, usage.context = False, Context()
        object.__setattr__(self, "usage", usage)
        super().__init__(routine, loop=loop, name="issue", context=usage.context)

    def __setattr__(self, name: str, value: object) -> None:
        self.usage.changed = True
        super().__setattr__(name, value)

    def cancel(self, msg: Any = None) -> bool:
        """As asyncio's."""
        self.usage.changed = True
        return super().cancel(msg)

    def add_done_callback(
        self, fn: Callable[[Any], object], /, *, context: Context | None = None
    ) -> None:
        """As asyncio's."""
        self.usage.changed = True
        super().add_done_callback(fn, context=context)

    def set_name(self, value: object, /) -> None:
        """As asyncio's."""
        self.usage.changed = True
        super().set_name(value)

    def get_context(self) -> Context:
        """The job's context, in place of the empty one that the task was made with."""
        return self.usage.context
