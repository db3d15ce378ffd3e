"""From recorded values to a distribution that a model can state, and tests for patterns in them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc, fdtrc, ndtr, ndtri

from issue_sim.fitting.document import Keys, about
from issue_sim.history.records import means_by
from issue_sim.model import Floats, Ints

_BY_CHANCE = 0.0001  # A pattern that chance makes more often than this is not believed.
_FEWEST_FOR_A_CURVE = 13
_SAMPLE_COUNTS = (10, 20, 50, 100, 200)
_NEGLIGIBLE = 0.02  # of a value
_FEWEST_BLOCKS = 8
_SHARES_COMPARED = np.array([0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.95, 0.99])


class NoFormula(Exception):
    """Why no formula describes some runs, as a clause that can follow "since"."""


def distribution_of(
    values: ArrayLike, write: Callable[[float], Any] = about, below: float = math.inf
) -> Any:
    """A fixed value, a curve or some samples, with the mean of `values` and as `write` spells it.

    A curve is not taken if, in a hundred such records, it would once reach `below`.
    """
    ordered = np.sort(np.asarray(values, np.float64))
    if np.ptp(ordered) <= _NEGLIGIBLE * ordered.mean():
        return write(float(ordered.mean()))
    curves = [curve for curve in _curves(ordered, below) if _fits(curve[2], ordered)]
    if curves and len(ordered) >= _FEWEST_FOR_A_CURVE:
        dist, parameters, _ = min(curves, key=lambda curve: np.linalg.norm(curve[2] - ordered))
        return {"dist": dist} | {key: write(value) for key, value in parameters.items()}
    return {"dist": "empirical", "samples": list(map(write, _samples(ordered, _slice_means)))}


def distribution_of_counts(counts: ArrayLike) -> int | Keys:
    """As `distribution_of`, in whole numbers that all lie within the recorded ones."""
    ordered = np.sort(np.asarray(counts, np.float64))
    least, most = int(ordered[0]), int(ordered[-1])
    if least == most:
        return least
    even = np.floor(least + _midpoints(len(ordered)) * (most - least + 1))
    convincing = len(ordered) >= _FEWEST_FOR_A_CURVE and most > least + 1
    error = ordered.std() / math.sqrt(len(ordered))
    if convincing and abs(even.mean() - ordered.mean()) <= 3 * error and _fits(even, ordered, 3):
        return {"dist": "uniform", "min": least, "max": most}
    return {"dist": "empirical", "samples": list(map(round, _samples(ordered, _spread_over)))}


def censored_lognormal(whole: Floats, timeout: float, timed_out: int) -> Keys | None:
    """The lognormal, if there is one, that explains both the whole durations and the timeouts."""
    ordered, attempts = np.sort(whole), len(whole) + timed_out
    if len(ordered) < _FEWEST_FOR_A_CURVE or not 0 < ordered[0] < ordered[-1]:
        return None
    scores = ndtri(_midpoints(len(ordered)) * len(ordered) / attempts)
    sigma, mu = np.polyfit(scores, np.log(ordered), 1)
    late = ndtr((mu - math.log(timeout)) / sigma)
    is_likely = abs(late * attempts - timed_out) <= 2.5 * math.sqrt(late * (1 - late) * attempts)
    if is_likely and _fits(np.exp(mu + sigma * scores), ordered):
        return {"dist": "lognormal"} | {key: about(ns) for key, ns in _lognormal(mu, sigma).items()}
    return None


def differ_by(classes: Ints, values: Floats) -> bool:
    """Whether the classes differ in their mean value by more than chance (one-way ANOVA)."""
    classes = np.unique(classes, return_inverse=True)[1]
    count, means = classes.max() + 1, means_by(classes, values)
    if not 1 < count < len(values) or np.allclose(means, means[0]):
        return False
    within = np.sum((values - means) ** 2) / (len(values) - count)
    between = np.sum((means - values.mean()) ** 2) / (count - 1)
    return bool(fdtrc(count - 1, len(values) - count, between / max(within, 1e-12)) < _BY_CHANCE)


def come_in_spells(values: Floats | Ints) -> bool:
    """Whether high values follow high ones, so that independent draws cannot stand for them.

    The means of blocks of some length then vary too much. Ranks keep one outlier from deciding.
    """
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    length = 4
    while (blocks := len(ranks) // length) >= _FEWEST_BLOCKS and np.ptp(ranks):
        means = ranks[: blocks * length].reshape(blocks, length).mean(axis=1)
        ratio = means.var(ddof=1) * length / ranks.var()
        if ratio > 1.2 and chdtrc(blocks - 1, (blocks - 1) * ratio) < _BY_CHANCE:
            return True
        length *= 4
    return False


def _curves(ordered: Floats, below: float) -> Iterator[tuple[str, dict[str, float], Floats]]:
    """Each one's name, its parameters, and the quantile that it expects in each value's place."""
    shares, mean, rare = _midpoints(len(ordered)), float(ordered.mean()), 0.01 / len(ordered)
    least = max(mean - math.sqrt(3) * float(ordered.std()), 0)
    if (most := 2 * mean - least) < below:
        yield "uniform", {"min": least, "max": most}, least + shares * (most - least)
    if -mean * math.log(rare) < below:
        yield "exponential", {"mean": mean}, -mean * np.log1p(-shares)
    if ordered[0] > 0:
        sigma = float(np.log(ordered).std())
        mu = math.log(mean) - sigma**2 / 2
        if sigma < 5 and math.exp(mu - sigma * ndtri(rare)) < below:
            yield "lognormal", _lognormal(mu, sigma), np.exp(mu + sigma * ndtri(shares))


def _lognormal(mu: float, sigma: float) -> dict[str, float]:
    return {"p50": math.exp(mu), "p95": math.exp(mu + ndtri(0.95) * sigma)}


def _samples(ordered: Floats, summary: Callable[[Floats, int], Floats]) -> list[float]:
    """The shortest summary that has the mean and the quantiles of the values."""
    for count in _SAMPLE_COUNTS:
        samples = summary(ordered, len(ordered) if len(ordered) < 1.3 * count else count)
        same_mean = abs(samples.mean() - ordered.mean()) <= _NEGLIGIBLE * ordered.mean()
        if same_mean and _fits(_spread_over(samples, len(ordered)), ordered, errors=1):
            break
    return list(samples.tolist())


def _fits(expected: Floats, ordered: Floats, errors: float = 2) -> bool:
    """Whether each quantile is close, or within so many standard errors of the recorded one."""
    shares, last = _SHARES_COMPARED, len(ordered) - 1
    reach = errors * np.sqrt(shares * (1 - shares) / len(ordered))
    low = ordered[np.floor((shares - reach).clip(0) * last).astype(np.intp)]
    high = ordered[np.ceil((shares + reach).clip(max=1) * last).astype(np.intp)]
    high[shares ** len(ordered) > 0.05] = np.inf  # So few values may all lie below it.
    ours, slack = expected[(shares * last).round().astype(np.intp)], _NEGLIGIBLE * ordered.mean()
    # Quantiles are blind to a few values far out in the tail.
    same_tail = np.std(expected - ordered) <= 0.4 * ordered.std()
    return bool(same_tail and np.all((low - slack <= ours) & (ours <= high + slack)))


def _midpoints(count: int) -> Floats:
    return (np.arange(count, dtype=np.float64) + 0.5) / count


def _spread_over(ordered: Floats, count: int) -> Floats:
    """So many of the values, at evenly spaced quantiles."""
    return ordered[(_midpoints(count) * len(ordered)).astype(np.intp)]


def _slice_means(ordered: Floats, count: int) -> Floats:
    """The means of `count` equal slices, which keep the mean of all."""
    sums = np.concatenate([[0], np.cumsum(ordered)])
    cuts = np.interp(np.linspace(0, len(ordered), count + 1), np.arange(len(sums)), sums)
    means: Floats = np.diff(cuts) * count / len(ordered)
    return means.clip(0)
