"""Estimates with intervals, from independent replications.

Runs in one replication are correlated, so an interval comes from how whole batches of replications
differ. There are at most `BATCHES`, however many replications are played.

How crowded a replication's arrivals are explains most of how its run times differ, and arrivals are
far cheaper to draw than runs are to play. So the few replications that are played are weighed to be
as crowded as many: a control variate. Every run time still comes from the scheduler.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import atan, cbrt, cos, isfinite, pi, sin, sqrt, tan
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from issue_sim.model import Floats, Ints, Model
from issue_sim.results import Interval
from issue_spec.limits import NS_PER_SECOND

# A figure from some of the independent parts (batches or replications), given their places.
Statistic = Callable[[Sequence[int]], float]

BATCHES = 32
FEWEST_CONTROLLED = 4  # replications

_MOST_DRAWN, _FEWEST_DRAWN = 1_024, 32  # replications
_MOST_ARRIVALS = 2_000_000
_FEWEST_RUNS = 50
_MOST_GROUPS = 20
_LEAST_WEIGHT = 0.05
_NORMAL = 1.96


class Control(NamedTuple):
    """A control variate: a quantity that moves with the run times, and whose mean is nearly known.

    `excess` is how far each batch lies above that mean, and `error` the standard error that the
    mean itself gives their sum.
    """

    excess: Floats
    error: float

    def weights(self) -> Floats:
        """Weights about 1 for the batches, under which they have no excess in all."""
        centred = self.excess - self.excess.mean()
        weights: Floats = 1 - self.excess.sum() * centred / (centred @ centred)
        weights = weights.clip(_LEAST_WEIGHT)
        return weights / float(weights.mean())


@dataclass(frozen=True)
class Estimate:
    """`value` with its standard `error`, on so many degrees of `freedom`.

    A queue is rarely very long, and a sample that missed them looks too sure. So Student's
    distribution is stretched on the side of the batches' `skew` (Hall's cubic transformation).
    It is never surer than a normal distribution with the `least` error.
    """

    value: float
    error: float
    freedom: int
    skew: float = 0.0
    least: float = 0.0

    def interval(self) -> Interval:
        """The 95% interval."""
        near, skew = student_quantile(self.freedom, 0.975), abs(self.skew)
        far = (1 - cbrt(1 - 6 * skew * (near + skew))) / (2 * skew) if skew > 1e-6 else near
        below, above = (near, far) if self.skew > 0 else (far, near)
        below, above = (max(each * self.error, _NORMAL * self.least) for each in (below, above))
        return self.value - below, self.value + above

    def chance_within(self, limit: float) -> float:
        """How likely it is that the truth is at most `limit`."""
        gap, sure = limit - self.value, 1.0
        if self.error:
            errors, skew = abs(gap) / self.error, abs(self.skew)
            if gap * self.skew > 0:
                stretched = errors - 2 * skew * errors**2 + 4 / 3 * skew**2 * errors**3 - skew
                errors = min(errors, max(0.0, stretched))
            sure = student_cdf(self.freedom, errors)
        if self.least:
            sure = min(sure, NormalDist().cdf(abs(gap) / self.least))
        return sure if gap >= 0 else 1 - sure


def ratio(
    totals: Sequence[float], counts: Sequence[float], control: Control | None = None
) -> Estimate:
    """All totals over all counts, from two batches or more, or from three with a `control`."""
    batches = len(counts)
    weights = np.ones(batches) if control is None else control.weights()
    count = float(weights @ counts)
    value = float(weights @ totals) / count
    residuals = np.array(totals) - value * np.array(counts)
    leverage, inherited = np.full(batches, 1 / batches), 0.0
    if control is not None:
        centred = control.excess - control.excess.mean()
        slope = residuals @ centred / (centred @ centred)
        residuals = residuals - residuals.mean() - slope * centred
        leverage += centred**2 / (centred @ centred)
        inherited = float(slope) * control.error
    # Least squares understates a residual by the factor sqrt(1 - leverage): the HC2 correction.
    parts = weights * residuals / np.sqrt((1 - leverage).clip(1e-9))
    spread = sqrt(parts @ parts)
    if spread <= abs(value) * count * 1e-12:
        spread = 0.0
    skew = float(np.sum((parts / spread) ** 3)) / 6 if spread else 0.0
    freedom = batches - (1 if control is None else 2)
    return Estimate(value, sqrt(spread**2 + inherited**2) / count, freedom, skew)


def difference(before: Statistic, after: Statistic, parts: int) -> tuple[float, Interval | None]:
    """`after` less `before`, and a 95% interval by the jackknife.

    Each group of parts is left out of both sides in turn, so the luck that they share cancels.
    Most of a difference can come from a few long queues, so the interval is skewed as they are.
    """

    def change(places: Sequence[int]) -> float:
        return after(places) - before(places)

    whole, groups = change(range(parts)), min(parts, _MOST_GROUPS)
    if groups < 2 or not isfinite(whole):
        return whole, None
    changes = [change([n for n in range(parts) if n % groups != out]) for out in range(groups)]
    if not all(map(isfinite, changes)):
        return whole, None
    error = sqrt(groups - 1) * float(np.std(changes))
    if error <= 1e-9 * abs(whole):
        return whole, None
    pulls = np.mean(changes) - np.array(changes)
    skew = float(np.sum((pulls / np.linalg.norm(pulls)) ** 3)) / 6
    return whole, Estimate(whole, error, groups - 1, skew).interval()


@dataclass(frozen=True)
class ControlVariate:
    """The `seconds` at which runs arrive, and the index in `names` of each one's workload.

    A replication with fewer runs than others is padded with runs of no workload.
    """

    names: list[str | None]
    seconds: NDArray[np.float32]  # by replication, and then by arrival
    workloads: NDArray[np.int16]
    warmup: int

    @classmethod
    def of(cls, model: Model, seed: int, most: int, effort: float = 1) -> Self | None:
        """For playing at `most` so many replications. None if no stream arrives at random."""
        streams = {n: each for n, each in enumerate(model.workloads) if each.arrivals.per_second}
        runs = sum(each.arrivals.runs for each in streams.values())
        if runs < _FEWEST_RUNS or not any(each.arrivals.is_random for each in streams.values()):
            return None
        count = int(min(_MOST_DRAWN * max(1, sqrt(effort)), _MOST_ARRIVALS / runs, 32 * most))
        if count < _FEWEST_DRAWN or most < FEWEST_CONTROLLED:
            return None
        rows = [_arrivals(model, seed, replication, [*streams]) for replication in range(count)]
        shape = count, max(len(times) for times, _ in rows)
        seconds, workloads = np.empty(shape, np.float32), np.full(shape, len(streams), np.int16)
        for replication, (times, places) in enumerate(rows):
            seconds[replication] = times[-1]
            seconds[replication, : len(times)] = times
            workloads[replication, : len(times)] = places
        warmup = sum(each.arrivals.warmup for each in streams.values())
        return cls([each.name for each in streams.values()], seconds, workloads, warmup)

    def scores(self, loads: Sequence[Mapping[str | None, float]], tail: float | None) -> Floats:
        """For each replication, a stand-in for its share of runs in the `tail`, or for its mean.

        Each port is taken for one fast server that gets a run's mean work as the run arrives.
        `loads` has that work for each port, by workload.
        """
        delays = np.zeros(self.seconds.shape, np.float32)
        for of_port in loads:
            work = [of_port[each] for each in self.names]
            if any(work):
                ahead = np.array([*work, 0], np.float32).take(self.workloads).cumsum(1)
                ahead -= self.seconds
                ahead -= np.minimum.accumulate(ahead, 1)
                np.maximum(delays, ahead, out=delays)
        delays = delays[:, self.warmup :]
        if tail is not None and (edge := np.quantile(delays[::4, ::4], 1 - 0.8 * tail)) > 0:
            steep = np.square(np.square(delays / np.float32(edge)).clip(max=1e9))
            delays = steep / (1 + steep)
        scores: Floats = delays.mean(1, dtype=float)
        return scores


def _arrivals(model: Model, seed: int, replication: int, streams: list[int]) -> tuple[Floats, Ints]:
    """When the runs of these workloads arrive, and the place in `streams` of each run's."""
    each = [model.arrivals(seed, replication, n)[0] for n in streams]
    times = np.concatenate(each).astype(float) / NS_PER_SECOND
    order = times.argsort(kind="stable")
    return times[order], np.repeat(range(len(each)), list(map(len, each)))[order]


def control_for(scores: Floats | None, played: int) -> Control | None:
    """The control for the batches of the first replications, if there are neither few nor most."""
    if scores is None or not FEWEST_CONTROLLED <= played <= len(scores) * 0.75:
        return None
    excess = np.bincount(np.arange(played) % BATCHES, scores[:played] - scores.mean())
    if excess.std() <= scores.std() / 100:
        return None
    return Control(excess.astype(float), played * float(scores.std()) / sqrt(len(scores)))


def typical(scores: Floats | None, count: int) -> Sequence[int]:
    """Replications that stand for all: the most usual one of each band of crowding."""
    if scores is None or len(scores) < 2 * count or not scores.std():
        return range(count)
    bands = np.array_split(scores.argsort(kind="stable"), count)
    chosen = [int(band[np.abs(scores[band] - scores[band].mean()).argmin()]) for band in bands]
    return chosen[count // 2 :] + chosen[: count // 2]  # The pictures are of the first.


# Student's distribution. Importing SciPy for it would take as long as a small plan does.


def student_cdf(freedom: int, value: float) -> float:
    """The chance of at most `value`, by the finite series in Abramowitz and Stegun, 26.7.3-4."""
    angle, odd = atan(value / sqrt(freedom)), freedom % 2
    total, term = 0.0, cos(angle) if odd else 1.0
    for power in range(odd + 2, freedom + 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power - 1) / power
    within = (angle + sin(angle) * total) * 2 / pi if odd else sin(angle) * total
    return min(max((1 + within) / 2, 0.0), 1.0)


@cache
def student_quantile(freedom: int, chance: float) -> float:
    """The inverse of `student_cdf`. It is found by halving the angle's range, which has ends."""
    low, high = -pi / 2, pi / 2
    while low < (middle := (low + high) / 2) < high:
        if student_cdf(freedom, tan(middle)) < chance:
            low = middle
        else:
            high = middle
    return tan(high)
