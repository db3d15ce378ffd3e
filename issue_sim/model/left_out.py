"""The recorded rows that a model does not use, and why."""

from typing import NamedTuple

from issue_spec.limits import NS_PER_SECOND


class LeftOut(NamedTuple):
    """The rows of a table that were not used for one reason, by line number.

    `work_ns` is the slot time that they state and no other row holds, and `share` is its part of
    the whole table's. `unmeasured` of them may have done work, and do not say how much.
    """

    reason: str
    lines: tuple[int, ...]
    work_ns: int = 0
    share: float = 0.0
    unmeasured: int = 0

    def __str__(self) -> str:
        plural = "s" if len(self.lines) > 1 else ""
        lines = ", ".join(map(str, self.lines[:5])) + (", ..." if len(self.lines) > 5 else "")
        text = f"{len(self.lines):,} row{plural} left out: {self.reason} (line{plural} {lines})"
        if self.work_ns:
            seconds = self.work_ns / NS_PER_SECOND
            work = (
                f"{seconds / 3600:,.1f} slot-hours"
                if seconds >= 3600
                else f"{seconds:.4g} slot-seconds"
            )
            text += f", with {work} of work, {100 * self.share:.3g}% of the table's"
        if self.unmeasured:
            text += f"; the work of {self.unmeasured:,} is unknown"
        return text
