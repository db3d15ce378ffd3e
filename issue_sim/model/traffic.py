"""More traffic for a list of arrival times, in the same pattern and no burstier than it was."""

from collections.abc import Sequence
from math import ceil, inf, sqrt

import numpy as np
from numpy.typing import NDArray

from issue_sim.errors import MAX_RUNS, InputError
from issue_sim.model.distributions import Floats, Ints, RandomStream
from issue_sim.model.files import UNITS

_LIKE_BY_CHANCE = 3  # standard deviations between the counts of two days that are alike
_NEIGHBOURS = 15  # on each side of a gap
_LULL = 10  # times as long as those gaps
_TREND = 1.6  # Kolmogorov's statistic passes this by chance once in a hundred times
_PEAK = 3.5  # standard deviations


def check_count(count: float, what: str = "runs") -> None:
    """Refuse a replication that would not fit in memory."""
    if count > MAX_RUNS:
        raise InputError(f"a replication has {count:,.0f} {what}, and the limit is {MAX_RUNS:,}")


def more_arrivals(times_ns: Ints, factor: float) -> tuple[Ints, Ints, bool]:
    """`factor` times as many of these sorted times, in order, and the index that each one copies.

    The flag says that most copies are near their originals, which makes peaks taller. Otherwise
    they are on other days, which makes more peaks.
    """
    check_count(factor * len(times_ns))
    day, within_ns = np.divmod(times_ns, UNITS["d"])
    gaps_ns = np.append(np.diff(times_ns), inf)
    day, within_ns, originals, beside = _copies(day, within_ns, gaps_ns, factor, day[-1])
    times_ns = (day * UNITS["d"] + within_ns).clip(times_ns[0])
    order = np.lexsort((originals, times_ns))
    return times_ns[order], originals[order], beside


def fuller_periods(samples: Sequence[Ints], factor: float, period_ns: int) -> list[Ints]:
    """`factor` times as many arrivals in these sample periods, which are treated as days are."""
    period = np.arange(len(samples)).repeat(list(map(len, samples)))
    within_ns = np.concatenate(samples)
    gaps_ns = np.where(np.diff(period, append=-1), inf, np.diff(within_ns, append=0))
    period, within_ns, _, _ = _copies(period, within_ns, gaps_ns, factor, len(samples))
    within_ns = within_ns.clip(0, period_ns - 1)
    order = np.lexsort((within_ns, period))
    return np.split(within_ns[order], period[order].searchsorted(np.arange(1, len(samples))))


def _copies(
    day: Ints, within_ns: Ints, gaps_ns: Floats, factor: float, whole_days: int
) -> tuple[Ints, Ints, Ints, bool]:
    """Each copy's day, its time from that day's start and its original, in no order.

    A copy beside its original would turn every chance cluster into a larger one. So it goes to the
    same time on a like day and, if there is none, elsewhere in its original's stretch of time.
    """
    count = len(day)
    total = max(round(count * factor), 1)
    layer, originals = np.divmod(np.arange(total), count)
    if rest := total % count:
        originals[-rest:] = RandomStream("traffic").uniform(count).argsort()[:rest]
    layers = ceil(total / count)
    days, own, counts = np.unique(day, return_inverse=True, return_counts=True)
    first, size, place = (np.zeros(len(days), np.int64) for _ in range(3))
    ranked: list[int] = []
    for group in _like_days(counts.tolist(), int(days.searchsorted(whole_days)), 2 * layers):
        first[group], size[group], place[group] = len(ranked), len(group), range(len(group))
        ranked += group
    first, size, place = (column[own[originals]] for column in (first, size, place))
    rounds, step = np.divmod(layer, size)
    later_ns = _turned(gaps_ns, originals, rounds / np.ceil(layers / size))
    day = days[ranked][first + (place + step) % size]
    beside = 2 * int(np.count_nonzero(rounds)) > max(total - count, 0)
    return day, within_ns[originals] + later_ns, originals, beside


def _turned(gaps_ns: Floats, originals: Ints, turns: Floats) -> Ints:
    """How far each copy moves, if its stretch is a circle that is turned by so much of a whole.

    A stretch lasts as long as the rate is steady, and ends at any lull.
    """
    count = len(gaps_ns)
    finite_ns = np.where(gaps_ns < inf, gaps_ns, 0)
    positions_ns = np.concatenate([[0], finite_ns.cumsum()])
    low, high = ((np.arange(count) + n).clip(0, count) for n in (-_NEIGHBOURS, _NEIGHBOURS + 1))
    around_ns = (positions_ns[high] - positions_ns[low] - finite_ns) / (high - low - 1).clip(1)
    is_last = gaps_ns > _LULL * around_ns
    _cut_until_steady(positions_ns, is_last, max(2 * _NEIGHBOURS, round(sqrt(count))))
    lasts = np.flatnonzero(is_last)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    sizes, inner_ns = lasts - firsts + 1, positions_ns[lasts] - positions_ns[firsts]
    mean_gaps_ns = np.where(sizes > 1, inner_ns / (sizes - 1).clip(1), around_ns[lasts])
    spans_ns = inner_ns + np.minimum(gaps_ns[lasts], mean_gaps_ns)
    own = lasts.searchsorted(originals)
    # Whole gaps and a part of one, so that evenly spaced arrivals stay evenly spaced.
    lags_ns = (np.floor(sizes[own] * turns) + turns) * spans_ns[own] / sizes[own]
    offsets_ns = positions_ns[originals] - positions_ns[firsts[own]]
    moves_ns = (offsets_ns + lags_ns) % spans_ns[own].clip(1) - offsets_ns
    return np.where(turns > 0, np.rint(moves_ns), 0).astype(np.int64)


def _cut_until_steady(positions_ns: Floats, is_last: NDArray[np.bool_], shortest: int) -> None:
    """Halve each stretch that has a trend (Kolmogorov-Smirnov) or a peak (a scan of its spans)."""
    lasts = np.flatnonzero(is_last).tolist()
    stretches = list(zip([0, *(last + 1 for last in lasts)], lasts, strict=False))
    while stretches:
        first, last = stretches.pop()
        if (gaps := last - first) <= shortest or positions_ns[last] == positions_ns[first]:
            continue
        times_ns = positions_ns[first : last + 1] - positions_ns[first]
        times = times_ns * gaps / times_ns[-1]  # In mean gaps.
        has_trend = np.abs(times - np.arange(gaps + 1)).max() > _TREND * sqrt(gaps)
        has_peak = (times[shortest:] - times[:-shortest]).min() < shortest - _PEAK * sqrt(shortest)
        if has_trend or has_peak:
            is_last[middle := (first + last) // 2] = True
            stretches += [(first, middle), (middle + 1, last)]


def _like_days(counts: Sequence[int], whole: int, largest: int) -> list[list[int]]:
    """The days in groups that were about as busy. Only the first `whole` have any like them."""
    groups: list[list[int]] = []
    for day in sorted(range(whole), key=counts.__getitem__, reverse=True):
        most = counts[groups[-1][0]] if groups else 0
        by_chance = _LIKE_BY_CHANCE * sqrt(most + counts[day])
        if groups and len(groups[-1]) < largest and most - counts[day] <= max(by_chance, most / 4):
            groups[-1].append(day)
        else:
            groups.append([day])
    return groups + [[day] for day in range(whole, len(counts))]
