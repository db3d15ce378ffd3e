"""Small jobs for compiled code, which leaves coroutines to modules that tools can follow."""

from collections.abc import Awaitable, Callable, Iterable

from issue_runtime.drivers.jobs import Driver, Interruptible


async def do_and_then(job: Callable[[], Awaitable[None]] | None, then: Callable[[], None]) -> None:
    """Await the job, if there is one, and make the call."""
    if job is not None:
        await job()
    then()


async def interrupt_slowly(driver: Driver, guards: Iterable[Interruptible]) -> None:
    """Cancel these waits, giving the loop a turn when it needs one."""
    for guard in guards:
        driver.interrupt(guard)
        await driver.checkpoint()
