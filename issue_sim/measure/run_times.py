"""Run times in bounded memory, and their mean and percentiles, each with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log, sqrt
from typing import Self

import numpy as np

from issue_sim.measure.estimates import Control, Estimate, ratio
from issue_sim.measure.tables import STATUSES, Flags
from issue_sim.model import Floats, Ints
from issue_sim.results import Histogram, Interval, Runs, Wall
from issue_spec.limits import NS_PER_SECOND

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
# Past this many different times in a batch, they are rounded by at most one part in 4,096.
MOST_EXACT_TIMES = 20_000
_ROUNDED_BITS = 12
_FEWEST_BEYOND = 4
_STAKE = 0.8
_RARE = 0.025
# A tail is bounded from above only by several spells of long queues: see `Batches._highest`.
_FEWEST_BATCHES_BEYOND = 5
_FEWEST_SPELLS, _MANY_SPELLS = 1.5, 20


@dataclass(frozen=True)
class RunTimes:
    """Sorted `seconds`, with the runs that took each and those of them that succeeded.

    The waits of ops are kept in the same form.
    """

    seconds: Floats
    runs: Floats
    succeeded: Floats
    total_ns: float
    statuses: Floats  # how many runs ended in each way
    shed: float

    @classmethod
    def of(
        cls, walls_ns: Floats, succeeded: Flags, statuses: Ints | None = None, shed: Flags | int = 0
    ) -> Self:
        """The runs that took these times. Without the codes of `statuses`, only times are known."""
        statuses = np.zeros(len(walls_ns), int) if statuses is None else statuses
        distinct_ns, runs = np.unique(walls_ns, return_counts=True)
        missed = np.bincount(distinct_ns.searchsorted(walls_ns[~succeeded]), minlength=len(runs))
        by_time = distinct_ns / NS_PER_SECOND, runs.astype(float), (runs - missed).astype(float)
        ended = np.bincount(statuses, minlength=len(STATUSES)).astype(float)
        return cls(*by_time, float(walls_ns.sum()), ended, int(np.sum(shed)))

    @classmethod
    def pooled(cls, parts: Sequence["RunTimes"], weights: Floats | None = None) -> "RunTimes":
        """All the runs of `parts`, each of which counts for its part's weight."""
        if len(parts) == 1 and weights is None:
            return parts[0]
        weights = np.ones(len(parts)) if weights is None else weights
        seconds = np.concatenate([part.seconds for part in parts])
        order, each = seconds.argsort(), weights.repeat([len(part.seconds) for part in parts])
        runs = np.concatenate([part.runs for part in parts]) * each
        succeeded = np.concatenate([part.succeeded for part in parts]) * each
        return cls(
            *_grouped(seconds[order], runs[order], succeeded[order]),
            float(weights @ [part.total_ns for part in parts]),
            weights @ np.array([part.statuses for part in parts]),
            float(weights @ [part.shed for part in parts]),
        )

    def __add__(self, other: "RunTimes") -> "RunTimes":
        both = RunTimes.pooled([self, other])
        if len(both.seconds) <= MOST_EXACT_TIMES:
            return both
        mantissa, exponent = np.frexp(both.seconds)
        rounded = np.ldexp(np.round(mantissa * 2**_ROUNDED_BITS), exponent - _ROUNDED_BITS)
        seconds, runs, succeeded = _grouped(rounded, both.runs, both.succeeded)
        return replace(both, seconds=seconds, runs=runs, succeeded=succeeded)

    @cached_property
    def count(self) -> int:
        return round(float(self.statuses.sum()))

    @property
    def unsuccessful(self) -> float:
        """The runs that are a miss whatever their time."""
        return float((self.runs - self.succeeded).sum())

    @property
    def mean(self) -> float:
        return self.total_ns / self.count / NS_PER_SECOND

    @cached_property
    def _so_far(self) -> tuple[Floats, Floats]:
        return self.runs.cumsum(), self.succeeded.cumsum()

    def within(self, limit: float, *, misses: bool) -> float:
        """How many runs took at most `limit`. With `misses`, only those that succeeded count."""
        place = self.seconds.searchsorted(limit, "right")
        return float(self._so_far[misses][place - 1]) if place else 0.0

    def quantile(self, share: float, *, misses: bool = False) -> float:
        """The least time within which `share` of the runs ended or, with `misses`, succeeded."""
        so_far = self._so_far[misses]
        place = so_far.searchsorted(max(share * self._so_far[0][-1] * (1 - 1e-11), 1e-9))
        return float(self.seconds[place]) if place < len(so_far) else inf

    def histogram(self, bins: int = 60) -> Histogram:
        """Equal bins from the shortest run to the longest."""
        low, high = self.seconds[0], self.seconds[-1]
        if high - low <= high * 1e-9:
            half = high / 100 or 0.5
            return Histogram((float(max(low - half, 0)), float(high + half)), (self.count,))
        bins = min(bins, max(10, round(2 * sqrt(self.count))))
        counts, edges = np.histogram(self.seconds, bins, weights=self.runs)
        return Histogram(tuple(edges.tolist()), tuple(map(round, counts.tolist())))


def _grouped(seconds: Floats, runs: Floats, succeeded: Floats) -> tuple[Floats, Floats, Floats]:
    """Merge the equal ones of these sorted times."""
    firsts = np.flatnonzero(np.diff(seconds, prepend=-inf))
    return seconds[firsts], np.add.reduceat(runs, firsts), np.add.reduceat(succeeded, firsts)


def rank(share: float, count: int) -> int:
    """The fewest of `count` runs that make up `share` of them."""
    return max(1, int(np.ceil(round(share * count, 6))))


def _with_width(interval: Interval) -> Interval | None:
    """The interval, unless it is a point: replications that all agree give no confidence."""
    low, high = interval
    return interval if high - low > abs(low) * 1e-9 else None


class Batches:
    """Independent batches of run times, and the figures of them all.

    With a `control` for each batch, `all` weighs them so as to be as busy as the long run is.
    """

    def __init__(self, batches: Sequence[RunTimes], control: Control | None = None) -> None:
        self.batches = batches
        self._counts = [batch.count for batch in batches]
        self._control = control
        weights = None
        if control is not None:
            weights = control.weights()
            weights *= sum(self._counts) / (weights @ self._counts)
        self.all = RunTimes.pooled(batches, weights)

    @property
    def several(self) -> bool:
        """Whether there are enough batches for an estimate."""
        return len(self.batches) > 1

    def mean(self) -> Estimate:
        """The mean run time."""
        return self._skewed_up([batch.total_ns / NS_PER_SECOND for batch in self.batches])

    def _skewed_up(self, totals: Sequence[float]) -> Estimate:
        """For a figure that rare long queues move by more than the control can tell."""
        estimate = ratio(totals, self._counts, self._control)
        if self._control is None:
            return estimate
        plain = ratio(totals, self._counts)
        return replace(estimate, skew=max(estimate.skew, plain.skew, 1 / (6 * sqrt(len(totals)))))

    def beyond(self, limit: float, near: float, *, misses: bool) -> Estimate:
        """The share of runs that are not within `limit`, which is to be compared with `near`."""
        return self._share(self._beyond(limit, misses), near)

    def shed(self, near: float) -> Estimate:
        """The share of runs that were shed, which is to be compared with `near`."""
        return self._share([batch.shed for batch in self.batches], near)

    def _share(self, runs: Sequence[float], near: float) -> Estimate:
        """The share that so many runs of each batch make."""
        is_rare = near < _RARE
        estimate = self._skewed_up(runs) if is_rare else ratio(runs, self._counts, self._control)
        # Batches that happen to agree are no evidence of more precision than independent runs give.
        least = sqrt(near * (1 - near) / self.all.count)
        # A small share has rare high values, and is skewed the other way only by chance.
        skew = max(estimate.skew, 0) if near < 0.5 else estimate.skew
        return replace(estimate, least=least, skew=skew)

    def odds_beyond(self, limit: float, share: float) -> float:
        """The odds that more than `share` of runs miss `limit`, from betting on it in each batch.

        If no more do, they pass N with a chance of at most 1 in N, however the batches vary
        (Ville's inequality). So a few replications can rule out a size that is far too small.
        """
        missed = np.divide(self._beyond(limit, misses=True), self._counts)
        return float(np.prod(1 - _STAKE + _STAKE * missed / share))

    def _beyond(self, limit: float, misses: bool) -> list[float]:
        pairs = zip(self.batches, self._counts, strict=True)
        return [count - batch.within(limit, misses=misses) for batch, count in pairs]

    def mean_interval(self) -> Interval | None:
        if not self.several:
            return None
        low, high = self.mean().interval()
        return _with_width((max(low, 0.0), high))

    def has_tail(self, share: float) -> bool:
        """Whether enough runs lie beyond this quantile to say anything of its error."""
        return self.all.count * (1 - share) >= _FEWEST_BEYOND

    def quantile_interval(self, share: float, *, misses: bool = False) -> Interval | None:
        """Woodruff's: bound the share of runs beyond the estimate, and map that back to times."""
        if not (self.several and self.has_tail(share)):
            return None
        value = self.all.quantile(share, misses=misses)
        if value == self.all.quantile(0) == self.all.quantile(1):
            return None
        tail = self.beyond(value, 1 - share, misses=misses)
        low, high = self._lowest(share, tail, misses), self._highest(share, tail, misses)
        if self._control is not None and 1 - share < _RARE:
            plain = Batches(self.batches).quantile_interval(share, misses=misses)
            high = max(high, plain[1] if plain else 0)
        return _with_width((low, high))

    def _lowest(self, share: float, tail: Estimate, misses: bool) -> float:
        """The lower end. One long queue can be a whole tail, so go down until others join it."""
        margin = tail.value - tail.interval()[0]
        within = share - margin
        while within > 0:
            time = self.all.quantile(within, misses=misses)
            least, _ = self.beyond(time, 1 - share, misses=misses).interval()
            if least >= (1 - share) / 2 or time == self.all.quantile(within - margin):
                return time
            within -= max(margin, 1 - within) / 4
        return self.all.quantile(0)

    def _highest(self, share: float, tail: Estimate, misses: bool) -> float:
        """The upper end. The longest runs seen are no bound, so the tail is taken as exponential.

        If it comes from too few separate long queues to tell its rate, there is no upper end.
        """
        rest, margin = 1 - share, tail.interval()[1] - tail.value
        value = self.all.quantile(share, misses=misses)
        observed = self.all.quantile(min(share + margin, 1 - rest / 4), misses=misses)
        if 4 * rest >= 1:
            return observed if margin < rest else inf
        spells = (rest / max(tail.error, tail.least)) ** 2
        reached = np.count_nonzero(np.round(self._beyond(value * (1 - 1e-9), misses)))
        if spells < (_FEWEST_SPELLS if reached >= _FEWEST_BATCHES_BEYOND else _MANY_SPELLS):
            return inf
        fall = (value - self.all.quantile(1 - 4 * rest, misses=misses)) / log(4)
        return max(observed, value + fall * margin / rest)

    def figures(self, *, steady: bool) -> Runs:
        """The run times' mean and percentiles, and the share of runs that ended in each way."""
        intervals = {"mean": self.mean_interval()} if steady else {}
        if steady:
            intervals |= {name: self.quantile_interval(at) for name, at in PERCENTILES.items()}
        wall = Wall(
            mean=self.all.mean,
            **{name: self.all.quantile(share) for name, share in PERCENTILES.items()},
            max=self.all.quantile(1),
            intervals={name: interval for name, interval in intervals.items() if interval},
            steady=steady,
        )
        total = float(self.all.statuses.sum())
        ended = dict(zip(STATUSES, (self.all.statuses / total).tolist(), strict=True))
        return Runs(self.all.count, wall, ended, self.all.shed / total)
