"""What differs between event loops: finding the running one, waking it, and reading its clock."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from itertools import count
from typing import Any, NamedTuple

from issue_spec.limits import NS_PER_SECOND

Loop = Any  # An asyncio loop, Trio's token for its run, or None where there is no loop.

_PROCESS = os.urandom(4).hex()
_run_serials = count(1)
# The packages whose loops keep real time. Any other `time` method is taken for a virtual clock.
_REAL_LOOPS = ("asyncio", "uvloop", "winloop", "rloop")


def running_loop() -> Loop:
    """The loop that is running in this thread."""
    loop = asyncio._get_running_loop()
    if loop is None and "trio" in sys.modules:
        # Not through AnyIO, which trusts a context variable that a thread may have inherited.
        with suppress(RuntimeError):
            return sys.modules["trio"].lowlevel.current_trio_token()
    return loop


def is_asyncio(loop: Loop) -> bool:
    """Whether it is asyncio's kind, which uvloop is too."""
    return isinstance(loop, asyncio.AbstractEventLoop)


def call_from_any_thread(loop: Loop, callback: Callable[[], object]) -> None:
    """Have the loop call back soon. A loop that has closed has nobody left to tell."""
    with suppress(RuntimeError):
        if is_asyncio(loop):
            loop.call_soon_threadsafe(callback)
        elif loop is not None:
            loop.run_sync_soon(callback)


class ClockReading(NamedTuple):
    """How far a clock was ahead of the real one, when it was read."""

    source: object
    lead: int


_REAL_READING = ClockReading(None, 0)


class Clock:
    """Integer nanoseconds, and the draws for jitter. Clocks of one `source` agree."""

    def __init__(
        self, now: Callable[[], int], source: object, virtual: bool, epoch_ns: int = 0
    ) -> None:
        self.now = now
        self.source = source
        self.virtual = virtual
        self.epoch_ns = epoch_ns

    def draw(self) -> float:
        """A random number from [0, 1). It comes from the system, so forked workers differ."""
        return (int.from_bytes(os.urandom(7)) >> 3) / 2**53

    def port_id(self, serial: int, named: bool) -> str | None:
        """What tells a port from its namesakes, in this process and others, in traces."""
        return f"{os.getpid()}-{_PROCESS}-{serial}"

    def run_id(self) -> str:
        """The same for a run."""
        return f"{os.getpid()}-{_PROCESS}-{next(_run_serials)}"

    def wall_time(self) -> float:
        """Unix time, or a virtual clock's own seconds."""
        return self.now() / NS_PER_SECOND if self.virtual else time.time()

    def reading(self) -> ClockReading:
        """What `lead_over` needs to carry times from this clock over to another."""
        if self.source is None:
            return _REAL_READING
        return ClockReading(self.source, self.now() - time.monotonic_ns())

    def lead_over(self, other: ClockReading) -> int:
        """How far this clock is ahead of the other, had that one gone on in real time."""
        return 0 if other.source is self.source else self.reading().lead - other.lead

    def going_on_from(self, earlier: "Clock") -> "Clock":
        """This clock, set to carry on from where `earlier` stands."""
        if self.source is earlier.source:
            return earlier
        now, offset = self.now, earlier.now() - self.now()
        shifted = copy(self)  # A test's clock keeps its seed.
        shifted.now, shifted.source = lambda: now() + offset, object()
        shifted.epoch_ns = earlier.epoch_ns
        return shifted


# Finer than uvloop's own, which moves in milliseconds.
REAL_CLOCK = Clock(time.monotonic_ns, None, False, time.time_ns() - time.monotonic_ns())


def clock_of(loop: Loop) -> Clock:
    """The real clock, unless the loop keeps a virtual time of its own."""
    if loop is None:
        return REAL_CLOCK
    if not is_asyncio(loop):
        trio_clock = sys.modules["trio"].lowlevel.current_clock()
        if type(trio_clock).__name__ == "SystemClock":
            return REAL_CLOCK
        seconds = trio_clock.current_time
    elif isinstance(own := getattr(loop, "issue_clock", None), Clock):
        return own
    else:
        seconds = loop.time
        module = getattr(seconds, "__module__", None) or ""
        if module.partition(".")[0] in _REAL_LOOPS:
            return REAL_CLOCK
    return Clock(lambda: round(seconds() * NS_PER_SECOND), loop, virtual=True)
