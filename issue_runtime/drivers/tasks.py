"""The coroutines of tasks and waits. They are never compiled, as tools and Trio go by frames."""

import asyncio
import sys
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import Context
from types import coroutine
from typing import Any, Protocol, TypeVar

import anyio

from issue_runtime.drivers.ctrl_c import allowing_ctrl_c
from issue_runtime.drivers.jobs import Driver, Job
from issue_runtime.drivers.loops import Loop, is_asyncio

T = TypeVar("T")


async def carry(driver: Driver, job: Job) -> None:
    """The whole of a job's task."""
    try:
        while not driver.begin(job):
            await driver.give_turn()
        for awaitable in job.perform():
            try:
                job.value = await awaitable
            except BaseException as error:
                job.catch(error)
    except GeneratorExit:
        raise
    except BaseException as error:
        driver.crash(error)
    finally:
        driver.forget(job)


# Waits that no cancellation cuts short


class Event(Protocol):
    """What those of asyncio, Trio and AnyIO have in common."""

    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


def new_event(loop: Loop) -> Event:
    """The loop's own kind, as AnyIO's takes several times as long to make."""
    event: Event = asyncio.Event() if is_asyncio(loop) else sys.modules["trio"].Event()
    return event


async def wait_out(ended: Event, when_cancelled: Callable[[], object] | None = None) -> None:
    """Wait for the event, however often this task is cancelled; then let the cancellation go on."""
    try:
        await ended.wait()
        return
    except GeneratorExit:
        raise
    except BaseException as error:
        cancellation = error
    if when_cancelled is not None:
        when_cancelled()
    raise await outlast(ended) or cancellation


async def outlast(ended: Event) -> BaseException | None:
    """Wait for the event under a shield. Return the last cancellation that came through it.

    Those are asyncio's own, and Ctrl-C on Trio. Unlike a scope's, they are raised only once.
    """
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not ended.is_set():
            try:
                await ended.wait()
            except (CancelledError, KeyboardInterrupt) as error:
                cancellation = error
    return cancellation


# No loop


async def wait_for_a_loop(
    successor: Callable[[], Driver | None], awaitable: Awaitable[T], job: Job | None
) -> T:
    """Stop the job. When it goes on, it either has a loop's driver or is being given up."""
    await _give_way()
    driver = successor()
    if driver is None:
        if isinstance(awaitable, Coroutine):
            awaitable.close()
        raise CancelledError("the run was never awaited")
    return await driver.wait(awaitable, job)


@coroutine
def _give_way() -> Generator[None, None, None]:
    yield


@coroutine
def carry_on_from(context: Context, steps: Generator[Any, Any, None]) -> Generator[Any, Any, None]:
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


# asyncio


async def give_asyncio_a_turn() -> None:
    """See `Driver.give_turn`."""
    try:
        await asyncio.sleep(0)
    except CancelledError:
        task = asyncio.current_task()
        while task is not None and task.uncancel():
            pass


# Trio, which is in use by the time that any of these is called, and so need not be imported


async def carry_shielded(driver: Driver, job: Job) -> None:
    """A shield keeps out the cancellation of system tasks that follows the main task's end."""
    with sys.modules["trio"].CancelScope(shield=True):
        await carry(driver, job)


async def wait_on_trio(awaitable: Awaitable[T], job: Job | None) -> T:
    """See `Driver.wait`."""
    with sys.modules["trio"].CancelScope(shield=True) as scope:
        if job is not None:
            job.waiter = scope
            if job.is_cancel_due:
                scope.cancel()
        return await allowing_ctrl_c(awaitable)
    raise CancelledError


async def ring_on_trio(ring_due: Callable[[Any], float | None]) -> None:
    """The whole of the task that rings alarms."""
    trio = sys.modules["trio"]
    while (seconds := ring_due(scope := trio.CancelScope(shield=True))) is not None:
        with scope:
            await trio.sleep(seconds)
