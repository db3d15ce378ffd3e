"""How far a stream has come."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from issue_spec.limits import NS_PER_SECOND


@dataclass(frozen=True, slots=True)
class Progress:
    """The items handed over, how many of their runs did not succeed, and the length if known.

    `rate` is items a second since the start, and `remaining` the seconds left at that rate.
    """

    done: int
    failed: int
    total: int | None
    rate: float | None
    remaining: float | None

    def __str__(self) -> str:
        parts = [
            f"{self.done:,} done" if self.total is None else f"{self.done:,} of {self.total:,}"
        ]
        if self.failed:
            parts.append(f"{self.failed:,} not succeeded")
        if self.rate is not None:
            parts.append(f"{self.rate:,.{0 if self.rate >= 100 else 2}f} a second")
        if self.remaining:
            parts.append(f"{timedelta(seconds=round(self.remaining))} left")
        return ", ".join(parts)


class ProgressMeter:
    """Reports as items are handed over, once a second at most, and at the end."""

    def __init__(self, report: bool | Callable[[Progress], object], total: int | None) -> None:
        if not isinstance(report, bool) and not callable(report):
            raise TypeError(f"progress is True, or a function of a Progress, not {report!r}")
        self._report, self._total = report, total
        self._done = self._failed = self._began = self._reported = 0

    def begin(self, now: int) -> None:
        """The stream starts."""
        self._began = self._reported = now

    def count(self, succeeded: bool, now: int) -> None:
        """One more item has been handed over."""
        self._done += 1
        self._failed += not succeeded
        if self._report is not False and now - self._reported >= NS_PER_SECOND:
            self._tell(now, is_last=False)

    def end(self, now: int) -> None:
        """The stream's block is left."""
        if self._report is not False:
            self._tell(now, is_last=True)

    def _tell(self, now: int, is_last: bool) -> None:
        self._reported = now
        rate = self._done * NS_PER_SECOND / (now - self._began) if now > self._began else None
        left = None if not rate or self._total is None else max(self._total - self._done, 0) / rate
        progress = Progress(self._done, self._failed, self._total, rate, left)
        if callable(self._report):
            self._report(progress)
        elif sys.stderr.isatty():  # Write over the last report.
            print(f"\r{progress}\x1b[K", end="\n" * is_last, file=sys.stderr, flush=True)
        else:
            print(progress, file=sys.stderr, flush=True)
