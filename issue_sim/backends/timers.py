"""The timers by which a script is played, and their order within one instant (I7).

The two back ends set some of them at different moments, so those have ranks of their own.
"""

from collections.abc import Callable
from typing import Protocol

(
    CANCELLED,  # Work that was cancelled ends.
    INNER,  # An attempt starts, cancels or hears of a run inside it.
    SCHEDULE,  # A port takes its next size.
    ARRIVAL,
    ABORT,
    REST,  # All of the spec's timers, and the ends of work.
    AFTER_END,  # A closed loop starts its next run.
    PORTS,  # And upward: each port's slowed work in turn, and then each port's autoscaler.
) = range(-3, 5)

Cancel = Callable[[], object]


class Timers(Protocol):
    """A back end's clock, in the script's nanoseconds."""

    @property
    def now(self) -> int:
        """The time since the script began."""

    def call_after(self, rank: int, delay_ns: int, call: Callable[[], object]) -> Cancel:
        """Set a timer, and return what cancels it."""
