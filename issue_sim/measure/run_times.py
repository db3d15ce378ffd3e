"""Run times in bounded memory, and figures with intervals taken across batches of them.

Runs in one replication are correlated, so an interval comes from how whole batches of replications
differ. There are at most `BATCHES`, however many replications are played.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from math import cbrt, inf, sqrt
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray

from issue_sim.measure.results import Histogram, Interval, Runs, Wall
from issue_spec.limits import NS_PER_SECOND
from issue_spec.trace import RunStatus

Floats = NDArray[np.float64]

BATCHES = 20
# Past this many different times in a batch, they are rounded by at most one part in 4,096.
MOST_EXACT_TIMES = 20_000
_ROUNDED_BITS = 12
_FEWEST_BEYOND = 4
_NORMAL = 1.96


@dataclass(frozen=True)
class RunTimes:
    """Sorted distinct `seconds`, with the runs that took each and those of them that succeeded."""

    seconds: Floats = field(default_factory=lambda: np.zeros(0))
    runs: Floats = field(default_factory=lambda: np.zeros(0))
    succeeded: Floats = field(default_factory=lambda: np.zeros(0))
    total_ns: int = 0
    statuses: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, walls_ns: Sequence[int], statuses: Sequence[str]) -> Self:
        """The runs that took these times and ended in these ways."""
        seconds = np.array(walls_ns, dtype=float) / NS_PER_SECOND
        succeeded = np.array([status == "succeeded" for status in statuses], dtype=float)
        grouped = _grouped(seconds, np.ones(len(seconds)), succeeded)
        return cls(*grouped, sum(walls_ns), Counter(statuses))

    @classmethod
    def pooled(cls, parts: Sequence["RunTimes"]) -> Self:
        """All the runs of `parts`."""
        grouped = _grouped(
            np.concatenate([part.seconds for part in parts]),
            np.concatenate([part.runs for part in parts]),
            np.concatenate([part.succeeded for part in parts]),
        )
        statuses = sum((part.statuses for part in parts), Counter[str]())
        return cls(*grouped, sum(part.total_ns for part in parts), statuses)

    def __add__(self, other: "RunTimes") -> "RunTimes":
        both = RunTimes.pooled([self, other])
        if len(both.seconds) <= MOST_EXACT_TIMES:
            return both
        mantissa, exponent = np.frexp(both.seconds)
        rounded = np.ldexp(np.round(mantissa * 2**_ROUNDED_BITS), exponent - _ROUNDED_BITS)
        return RunTimes(*_grouped(rounded, both.runs, both.succeeded), both.total_ns, both.statuses)

    @property
    def count(self) -> int:
        return self.statuses.total()

    @property
    def unsuccessful(self) -> int:
        return self.count - self.statuses["succeeded"]

    @property
    def mean(self) -> float:
        return self.total_ns / self.count / NS_PER_SECOND

    def within(self, limit: float, *, misses: bool) -> float:
        """How many runs took at most `limit`. With `misses`, only those that succeeded count."""
        return float((self.succeeded if misses else self.runs)[self.seconds <= limit].sum())

    def quantile(self, share: float, *, misses: bool = False) -> float:
        """The least time within which `share` of the runs ended or, with `misses`, succeeded."""
        so_far = np.cumsum(self.succeeded if misses else self.runs)
        place = np.searchsorted(so_far, rank(share, self.count))
        return float(self.seconds[place]) if place < len(so_far) else inf

    def histogram(self, bins: int = 60) -> Histogram:
        """Equal bins from the shortest run to the longest."""
        low, high = self.seconds[0], self.seconds[-1]
        if high - low <= high * 1e-9:
            half = high / 100 or 0.5
            return Histogram((float(max(low - half, 0)), float(high + half)), (self.count,))
        bins = min(bins, max(10, round(2 * sqrt(self.count))))
        counts, edges = np.histogram(self.seconds, bins, weights=self.runs)
        return Histogram(tuple(edges.tolist()), tuple(map(int, counts)))


def _grouped(seconds: Floats, runs: Floats, succeeded: Floats) -> tuple[Floats, Floats, Floats]:
    distinct, group = np.unique(seconds, return_inverse=True)
    runs, succeeded = (np.bincount(group, each).astype(float) for each in (runs, succeeded))
    return distinct, runs, succeeded


def rank(share: float, count: int) -> int:
    """The fewest of `count` runs that make up `share` of them."""
    return max(1, int(np.ceil(round(share * count, 6))))


@cache
def _student(batches: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(batches - 1, 0.975))


def _margins(totals: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """How far below and above the ratio of all totals to all counts its true value may lie.

    This is Student's interval, widened on the side to which the batches are skewed (Hall's cubic
    transformation). A queue has rare long jams, and a sample that missed them looks too sure.
    """
    batches, runs = len(counts), sum(counts)
    residuals = np.array(totals) - sum(totals) / runs * np.array(counts)
    spread = float(np.std(residuals, ddof=1))
    if not spread:
        return 0.0, 0.0
    student = _student(batches)
    skew = float(np.mean((residuals / spread) ** 3)) / (6 * sqrt(batches))
    lean = abs(skew)
    far = (1 - cbrt(1 - 6 * lean * (student + lean))) / (2 * lean) if lean > 1e-6 else student
    error = spread * sqrt(batches) / runs
    return (student * error, far * error) if skew > 0 else (far * error, student * error)


def mean_interval(totals: Sequence[float], counts: Sequence[int]) -> Interval | None:
    """The interval for a mean, from each batch's total and its number of runs."""
    if len(counts) < 2:
        return None
    mean, (below, above) = sum(totals) / sum(counts), _margins(totals, counts)
    return mean - below, mean + above


class Batches:
    """Independent batches of run times, and the figures of them all."""

    def __init__(self, batches: Sequence[RunTimes]) -> None:
        self.batches = [batch for batch in batches if batch.count]
        self.all = RunTimes.pooled(self.batches)
        self._counts = [batch.count for batch in self.batches]

    def mean_interval(self) -> Interval | None:
        totals = [batch.total_ns / NS_PER_SECOND for batch in self.batches]
        interval = mean_interval(totals, self._counts)
        return interval and (max(interval[0], 0.0), interval[1])

    def quantile_interval(self, share: float, *, misses: bool = False) -> Interval | None:
        """Woodruff's interval: bound the share of runs within the estimate, and map that to times.

        It is None if there are too few runs beyond the estimate to bound it from above.
        """
        if len(self.batches) < 2 or self.all.count * (1 - share) < _FEWEST_BEYOND:
            return None
        estimate = self.all.quantile(share, misses=misses)
        beyond = [batch.count - batch.within(estimate, misses=misses) for batch in self.batches]
        # Batches that happen to agree are no evidence of more precision than independent runs give.
        least = _NORMAL * sqrt(share * (1 - share) / self.all.count)
        below, above = (max(least, margin) for margin in _margins(beyond, self._counts))
        low, high = max(share - below, 0.0), min(share + above, 1.0)
        return self.all.quantile(low, misses=misses), self.all.quantile(high, misses=misses)

    def figures(self, *, steady: bool) -> Runs:
        """The run times' mean and percentiles, and the share of runs that ended in each way."""
        shares = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
        intervals: dict[str, Interval | None] = {}
        if steady:
            intervals["mean"] = self.mean_interval()
            intervals |= {name: self.quantile_interval(share) for name, share in shares.items()}
        wall = Wall(
            mean=self.all.mean,
            **{name: self.all.quantile(share) for name, share in shares.items()},
            max=self.all.quantile(1),
            intervals={name: interval for name, interval in intervals.items() if interval},
            steady=steady,
        )
        count = self.all.count
        ended = {status: self.all.statuses[status] / count for status in get_args(RunStatus)}
        return Runs(count, wall, ended)
