"""What the starts of runs show beyond a steady rate: a closed loop, groups, a period or bursts.

Times are sorted arrays of nanoseconds. Each test asks for an effect that is both large enough to
matter and too large for chance, so that steady and independent arrivals pass none of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from issue_sim.fitting.arrays import Floats, Wholes, means_by
from issue_sim.model.durations import UNITS

HOUR, DAY = UNITS["h"], UNITS["d"]

_BEYOND_DOUBT = 0.0001
_WORTH_MODELLING = 0.1  # a rate's deviation over its mean
_FEWEST_ROUNDS = 4
_MOST_THINKING = 200  # clients of a closed loop that are between two runs
_FEWEST_WINDOWS = 8
_FEWEST_ON_A_DAY = 10  # Where a usual day has so many runs, one with none is a break.


class Loop(NamedTuple):
    """So many clients, each of which starts a run `think_ns` after its last has ended."""

    clients: int
    think_ns: float


class Groups(NamedTuple):
    """The time of each arrival, and how many runs it brought."""

    times: Floats
    sizes: Wholes


class Period(NamedTuple):
    """The arrivals in each hour of a day or a week, without the `days_off` of the recording."""

    per_hour: Floats
    days_off: Wholes

    def expected_by(self, times: Floats) -> Floats:
        """How many arrivals it expects up to each of these times."""
        hours = np.arange(int(times[-1] // HOUR) + 1)
        rates = self.per_hour[hours % len(self.per_hour)] * ~np.isin(hours // 24, self.days_off)
        so_far: Floats = np.interp(times / HOUR, np.arange(len(hours) + 1), np.cumsum([0, *rates]))
        return so_far


def is_irregular(gaps: Floats) -> bool:
    """Whether these are not the gaps of a schedule."""
    return bool(gaps.std() > gaps.mean() / 3)


def loop_in(starts: Floats, walls: Floats) -> Loop | None:
    """With n clients, the k-th start follows the (k - n)-th end, always by the same time."""
    ends, wall = np.sort(starts + walls), float(np.median(walls))
    gap = float(np.diff(starts).mean())
    under_way = np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts + gap / 100, "right")
    fewest = int(np.quantile(under_way, 0.95, method="higher"))
    most = min(fewest + _MOST_THINKING, len(starts) // _FEWEST_ROUNDS)
    if fewest < 2 or most < fewest or not wall:
        return None
    tried = range(fewest, most + 1)
    lags = np.array([np.quantile(starts[n:] - ends[:-n], [0.1, 0.5, 0.9]) for n in tried])
    best = int(np.argmin((lags[:, 2] - lags[:, 0]).round()))
    clients, (short, usual, long) = tried[best], lags[best]
    if long - short > min(gap * clients**0.5 / 4, (wall + usual) / 10):
        return None
    # Runs that come by the clock and take a fixed time look the same.
    began_together = starts[clients - 1] - starts[0] <= wall / 10
    by_chance = is_irregular(np.diff(starts)) and long - short < walls.std() / 4
    if by_chance or (began_together and usual <= wall / 20):
        return Loop(clients, max(0.0, float(usual)))
    return None


def unrounded(starts: Floats, wall_ns: float) -> tuple[Floats, float]:
    """Starts that were cut to a second or a minute are scattered over it, or they would be groups.

    The second result is that unit, or 0.
    """
    gaps = np.diff(starts)
    for unit in (UNITS["m"], UNITS["s"]):
        if 4 * unit <= wall_ns and not (gaps % unit).any() and {0, unit} <= set(gaps.tolist()):
            return np.sort(starts + np.random.default_rng(0).random(len(starts)) * unit), unit
    return starts, 0


def groups_in(starts: Floats, wall_ns: float, unit_ns: float = 0) -> Groups:
    """Runs came together if very short gaps are far commoner than slightly longer ones."""
    gaps = np.diff(starts)
    near = max(min(wall_ns / 20, gaps.mean() / 10), unit_ns)
    within, next_to = int(np.sum(gaps <= near)), int(np.sum((gaps > near) & (gaps <= 2 * near)))
    convincing = within >= max(len(gaps) / 20, 4 * next_to + 8) and near <= gaps.mean() / 3
    # No more is needed if the longer of those gaps are only as common as chance makes them.
    by_chance = next_to + 3 * next_to**0.5
    near = next(n for n in (near / 16, near / 4, near) if within - np.sum(gaps <= n) <= by_chance)
    firsts = np.flatnonzero([True, *(gaps > near)]) if convincing else np.arange(len(starts))
    return Groups(starts[firsts], np.diff([*firsts, len(starts)]))


def period_in(times: Floats) -> Period | None:
    """A pattern that repeats by the day or the week. Times count from a Monday's midnight."""
    hours = np.arange(int(times[0] // HOUR), int(times[-1] // HOUR) + 1)
    counts = np.bincount((times // HOUR).astype(np.int64))[hours[0] :].astype(np.float64)
    days = hours // 24
    by_day = np.bincount(days - days[0], counts).astype(np.float64)
    inner = np.arange(days[0] + 1, days[-1])  # The first and the last may be partly recorded.
    weekly = len(inner) >= 12 and differ_by(inner % 7, np.sqrt(by_day[1:-1]), by_day[1:-1])
    days_off = inner[by_day[1:-1] == 0]
    if weekly or np.median(by_day[by_day > 0]) < _FEWEST_ON_A_DAY:
        days_off = days_off[:0]
    recorded = ~np.isin(days, days_off)
    hours, counts = hours[recorded], counts[recorded]
    daily = len(hours) >= 44 and differ_by(hours % 24, np.sqrt(counts), counts)
    if not (daily or weekly):
        return None
    per_hour = np.full(24, counts.mean())
    if daily:
        per_hour = np.bincount(hours % 24, counts) / np.bincount(hours % 24)
    if weekly:
        weekdays = hours // 24 % 7
        factors = np.bincount(weekdays, counts) / np.bincount(weekdays, per_hour[hours % 24])
        per_hour = np.outer(factors, per_hour).ravel()
    return Period(per_hour, days_off)


def differ_by(classes: Wholes, steadied: Floats, values: Floats) -> bool:
    """Whether `values` differ by class. `steadied` are the same with like variances (ANOVA)."""
    classes = np.unique(classes, return_inverse=True)[1]
    count, means = classes.max() + 1, means_by(classes, steadied)
    if not 1 < count < len(values):
        return False
    within = np.sum((steadied - means) ** 2) / (len(values) - count)
    between = np.sum((means - steadied.mean()) ** 2) / (count - 1)
    by_chance = fdtrc(count - 1, len(values) - count, between / max(within, 1e-12))
    large = means_by(classes, values).std() > _WORTH_MODELLING * values.mean()
    return bool(large and by_chance < _BEYOND_DOUBT)


def is_poisson(gaps: Floats) -> bool:
    """The gaps of a Poisson process deviate by as much as their mean."""
    close = abs(gaps.std() / gaps.mean() - 1) < max(0.1, 3 / len(gaps) ** 0.5)
    return bool(close) and is_irregular(gaps)


def come_in_bursts(gaps: Floats) -> bool:
    """Whether the counts in windows of some length vary more than independent gaps would make."""
    times = np.cumsum(gaps) / gaps.mean()
    expected = max(1.0, float(gaps.var() / gaps.mean() ** 2))
    length = 4
    while (windows := len(gaps) // length) >= _FEWEST_WINDOWS:
        counts = np.bincount((times // length).astype(np.int64), minlength=windows)[:windows]
        found = counts.var(ddof=1) / length
        large = found > max(1.4 * expected, expected + length * _WORTH_MODELLING**2)
        if large and chdtrc(windows - 1, (windows - 1) * found / expected) < _BEYOND_DOUBT:
            return True
        length *= 4
    return False


def typical_few(sizes: Sequence[int], most: int) -> list[int]:
    """The positions, in order, of sizes that add up to about `most` and are typical of all."""
    count = max(1, min(len(sizes), len(sizes) * most // max(1, sum(sizes))))
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    return sorted(by_size[(2 * n + 1) * len(sizes) // (2 * count)] for n in range(count))
