"""From recorded values to the shortest thing that a model can say and that does them justice."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc, ndtr, ndtri

from issue_sim.fitting.arrays import Floats
from issue_sim.fitting.document import three_figures
from issue_sim.model.distributions import Z95

Write = Callable[[float], Any]

_FEWEST_FOR_A_CURVE = 13
_SAMPLE_COUNTS = (10, 20, 50, 100)
_AS_GOOD_AS_FIXED = 0.02  # the deviation over the mean
_KOLMOGOROV = 1.1  # times 1/sqrt(n): values drawn from a curve seldom stray further from its fit
_BEYOND_DOUBT = 0.001


class Fitted(NamedTuple):
    """A distribution by its name and parameters or, with no name, one `value`."""

    dist: str | None
    parameters: dict[str, Any]

    def written(self, write: Write) -> Any:
        """What stands in the model, with each number as `write` gives it."""
        keys = {
            key: list(map(write, value)) if isinstance(value, list) else write(value)
            for key, value in self.parameters.items()
        }
        return {"dist": self.dist, **keys} if self.dist else keys["value"]


class _Curve(NamedTuple):
    distribution: Fitted
    quantiles: Floats


def distribution_of(values: Sequence[float] | Floats, below: float = math.inf) -> Fitted:
    """A fixed value, a curve or some samples, with the mean of `values`.

    A curve is not taken if, in a hundred such records, it would once reach `below`.
    """
    ordered = np.sort(np.asarray(values, dtype=np.float64))
    if ordered.std() <= _AS_GOOD_AS_FIXED * ordered.mean():
        return Fitted(None, {"value": float(ordered.mean())})
    if len(ordered) < _FEWEST_FOR_A_CURVE:
        return Fitted("empirical", {"samples": ordered.tolist()})
    curves = [each for each in _curves(ordered, below) if _fits(each.quantiles, ordered)]
    if curves:
        return min(curves, key=lambda each: _distance(each.quantiles, ordered)).distribution
    for count in _SAMPLE_COUNTS:
        means = _slice_means(ordered, min(count, len(ordered)))
        # Of all the variance, so much lies within the slices and is lost.
        if math.sqrt(max(0, ordered.var() - means.var())) <= _tolerance(ordered, 0.05):
            break
    return Fitted("empirical", {"samples": means.tolist()})


def distribution_of_counts(counts: Sequence[int]) -> Fitted:
    """As `distribution_of`, in whole numbers that all lie within the recorded ones."""
    ordered = np.sort(np.asarray(counts, dtype=np.float64))
    least, most = ordered[0], ordered[-1]
    if least == most:
        return Fitted(None, {"value": least})
    even = np.floor(least + _midpoints(len(ordered)) * (most - least + 1))
    convincing = len(ordered) >= _FEWEST_FOR_A_CURVE and most > least + 1
    if convincing and _fits(even, ordered):
        return Fitted("uniform", {"min": least, "max": most})
    for count in _SAMPLE_COUNTS:
        picks = ordered[(_midpoints(min(count, len(ordered))) * len(ordered)).astype(np.intp)]
        if _same_mean(picks, ordered) and picks.std() >= 0.9 * ordered.std():
            break
    tally = Counter(picks.tolist())
    common = math.gcd(*tally.values())
    return Fitted("empirical", {"samples": [n for n in tally for _ in range(tally[n] // common)]})


def allowing_for(cut_short: Sequence[float], whole: Sequence[float]) -> Floats:
    """The `whole` values, with long ones made as common as they would have been uncut.

    A value that was cut short says only that it would have been longer (Kaplan and Meier).
    """
    ordered = np.sort(np.asarray(whole, dtype=np.float64))
    if not cut_short:
        return ordered
    still_going = len(cut_short) - np.searchsorted(np.sort(cut_short), ordered)
    at_risk = np.arange(len(ordered), 0, -1) + still_going
    ended = 1 - np.cumprod(1 - 1 / at_risk)
    return ordered[np.searchsorted(ended / ended[-1], _midpoints(len(ordered)))]


def tail_past(timeout: float, timed_out: int, whole: Floats) -> Fitted | None:
    """The lognormal, if there is one, that explains both the `whole` values and the timeouts."""
    if len(whole) < _FEWEST_FOR_A_CURVE or not 0 < whole[0] < whole[-1]:
        return None
    attempts = len(whole) + timed_out
    share = timed_out / attempts
    scores = ndtri(_midpoints(len(whole)) * (1 - share))
    sigma, mu = np.polyfit(scores, np.log(whole), 1)
    expected = ndtr((mu - math.log(timeout)) / sigma)
    if abs(expected - share) > 2.5 * math.sqrt(expected * (1 - expected) / attempts):
        return None
    return _lognormal(mu, sigma) if _fits(np.exp(mu + sigma * scores), whole) else None


def differ(some: Sequence[float], others: Sequence[float]) -> bool:
    """Whether their means are apart by more than a tenth, and by more than chance."""
    gap = abs(np.mean(some) - np.mean(others))
    noise = math.sqrt(np.var(others) * (1 / len(some) + 1 / len(others)))
    return bool(gap > max(0.1 * float(np.mean(others)), 2 * noise))


def weights_of(by_position: Sequence[Sequence[float]]) -> list[float] | None:
    """Each position's mean over the mean of all, if positions really differ (one-way ANOVA).

    With one value for each position there is no telling, and they are taken to.
    """
    if not all(by_position):
        return None
    positions, count = len(by_position), sum(map(len, by_position))
    means = np.array([np.mean(values) for values in by_position])
    if means.std() <= _AS_GOOD_AS_FIXED * means.mean():
        return None
    within = sum(np.var(values) * len(values) for values in by_position)
    if within:
        between = means.var() * count
        ratio = between / (positions - 1) / (within / (count - positions))
        if between < within / 10 or fdtrc(positions - 1, count - positions, ratio) > _BEYOND_DOUBT:
            return None
    return [three_figures(weight) for weight in means / means.mean()]


def _curves(ordered: Floats, below: float) -> Iterator[_Curve]:
    shares, mean = _midpoints(len(ordered)), float(ordered.mean())
    rare = 0.01 / len(ordered)
    reach = math.sqrt(3) * float(ordered.std())
    least = max(mean - reach, 0)
    if (most := 2 * mean - least) < below:
        yield _Curve(
            Fitted("uniform", {"min": least, "max": most}), least + shares * (most - least)
        )
    if -mean * math.log(rare) < below:
        yield _Curve(Fitted("exponential", {"mean": mean}), -mean * np.log1p(-shares))
    if ordered[0] > 0:
        sigma = float(np.log(ordered).std())
        mu = math.log(mean) - sigma**2 / 2
        if sigma < 5 and math.exp(mu - sigma * ndtri(rare)) < below:
            yield _Curve(_lognormal(mu, sigma), np.exp(mu + sigma * ndtri(shares)))


def _lognormal(mu: float, sigma: float) -> Fitted:
    return Fitted("lognormal", {"p50": math.exp(mu), "p95": math.exp(mu + Z95 * sigma)})


def _fits(quantiles: Floats, ordered: Floats) -> bool:
    """Whether a curve is too close to matter, or as close as so few values can show."""
    if _distance(quantiles, ordered) <= _tolerance(ordered, _AS_GOOD_AS_FIXED):
        return True
    ranks = [np.searchsorted(each, ordered, "right") for each in (quantiles, ordered)]
    deviates = np.abs(ranks[0] - ranks[1]).max() > _KOLMOGOROV * math.sqrt(len(ordered))
    # Ranks are blind to a few values far out in the tail, and those decide a p95.
    return not deviates and _distance(quantiles, ordered) <= 0.4 * float(ordered.std())


def _same_mean(picks: Floats, ordered: Floats) -> bool:
    return bool(abs(picks.mean() - ordered.mean()) <= _AS_GOOD_AS_FIXED * ordered.mean())


def _distance(quantiles: Floats, ordered: Floats) -> float:
    return math.sqrt(np.mean((quantiles - ordered) ** 2))


def _tolerance(ordered: Floats, of_mean: float) -> float:
    return float(max(0.12 * ordered.std(), of_mean * ordered.mean()))


def _midpoints(count: int) -> Floats:
    return (np.arange(count, dtype=np.float64) + 0.5) / count


def _slice_means(ordered: Floats, count: int) -> Floats:
    """The means of `count` equal slices, which keep the mean of all."""
    sums = np.concatenate([[0], np.cumsum(ordered)])
    cuts = np.interp(np.linspace(0, len(ordered), count + 1), np.arange(len(sums)), sums)
    means: Floats = np.diff(cuts) * count / len(ordered)
    return means.clip(0)
