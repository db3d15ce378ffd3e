"""The coroutines of the asyncio driver. They are never compiled, so that tools can follow them."""

import asyncio
from contextlib import suppress
from typing import Protocol

from issue_runtime.drivers.jobs import Job


class Starter(Protocol):
    """What a task needs of the driver that made it."""

    def begin(self, job: Job) -> bool: ...
    def crash(self, error: BaseException) -> None: ...
    def forget(self, job: Job) -> None: ...


async def carry(starter: Starter, job: Job) -> None:
    """The whole of a job's task."""
    try:
        while not starter.begin(job):
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                uncancel(asyncio.current_task())
        await job.perform()
    except GeneratorExit:
        raise
    except BaseException as error:
        starter.crash(error)
        raise
    finally:
        starter.forget(job)


async def checkpoint(must_yield: bool) -> None:
    """Give the loop a turn, if need be."""
    if must_yield:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)


def uncancel(task: "asyncio.Task[None] | None") -> None:
    """Withdraw all requests to cancel the task."""
    while task is not None and task.uncancel():
        pass
