"""The driver for each kind of loop."""

from collections.abc import Callable

from issue_runtime.drivers.jobs import Driver
from issue_runtime.drivers.loops import Clock, Loop, is_asyncio
from issue_runtime.drivers.on_asyncio import AsyncioDriver
from issue_runtime.drivers.on_trio import TrioDriver


def driver_for(loop: Loop, clock: Clock, crash: Callable[[BaseException], None]) -> Driver:
    """`crash` is told if a job raises, which none is meant to."""
    if is_asyncio(loop):
        return AsyncioDriver(loop, clock.now, crash)
    return TrioDriver(clock.now, crash)
