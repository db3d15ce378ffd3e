"""The keys of arrivals that keep coming: a formula where one holds, and else recorded days."""

from collections.abc import Sequence
from math import ceil
from statistics import fmean
from typing import NamedTuple

import numpy as np

from issue_sim.fitting.arrays import Floats
from issue_sim.fitting.document import Table, about, exactly, figure, three_figures
from issue_sim.fitting.keys import patterns
from issue_sim.fitting.keys.distributions import distribution_of, distribution_of_counts
from issue_sim.fitting.keys.patterns import DAY, HOUR, Groups, Loop, Period
from issue_sim.model.arrivals import FEWEST_IN_A_STREAM
from issue_sim.model.durations import UNITS

_BREAK = 20  # A gap so many times the 95th percentile is a break in the recording.
_MOST_TIMES_LISTED = 20_000


class Stream(NamedTuple):
    """Arrivals but for how many are played, and the mean gap between their runs.

    `finding` completes the sentence "Runs ...", if they are not just steady and independent.
    """

    keys: Table
    gap_ns: float
    finding: str = ""
    period_ns: int | None = None
    breaks: int = 0


def written_rate(gap_ns: float) -> str:
    """The rate of things that are so far apart."""
    unit = next((unit for unit in ("s", "min", "h") if UNITS[unit] >= gap_ns), "d")
    return f"{figure(UNITS[unit] / gap_ns)}/{unit}"


def without_breaks(gaps: Floats, longest_wall_ns: float) -> Floats:
    """The gaps, without those in which the recording seems to have stopped."""
    if len(gaps) < FEWEST_IN_A_STREAM:
        return gaps
    usual = max(np.sort(gaps)[int(0.95 * (len(gaps) - 2))], longest_wall_ns)
    return gaps[gaps <= _BREAK * usual]


def closed_loop(loop: Loop, wall_ns: float) -> Stream:
    """For runs that take `wall_ns` on average."""
    keys: Table = {"concurrent": loop.clients}
    if loop.think_ns > wall_ns / 1_000:
        keys["think"] = about(loop.think_ns)
    finding = (
        f"are a closed loop: {loop.clients:,} clients each start one when their last has ended"
    )
    return Stream(keys, (wall_ns + loop.think_ns) / loop.clients, finding)


def by_formula(groups: Groups, longest_wall_ns: float, first_ns: float) -> Stream | None:
    """None if no formula does these arrivals justice. `first_ns` places a schedule."""
    times, sizes = groups
    if len(times) < 3:
        return None
    all_gaps = np.diff(times)
    period = patterns.period_in(times) if patterns.is_irregular(all_gaps) else None
    if period:
        stream = _periodic(period, times)
    else:
        gaps = without_breaks(all_gaps, longest_wall_ns)
        stream = _steady(gaps, first_ns, len(all_gaps) - len(gaps))
    return _in_groups(stream, groups) if stream and sizes.max() > 1 else stream


def _steady(gaps: Floats, first_ns: float, breaks: int) -> Stream | None:
    if not gaps.any() or patterns.come_in_bursts(gaps):
        return None
    distribution, gap_ns = distribution_of(gaps), float(gaps.mean())
    keys: Table = {"every": distribution.written(about)}
    if patterns.is_poisson(gaps) or distribution.dist == "exponential":
        keys = {"rate": written_rate(gap_ns)}
    elif phase_ns := first_ns % gap_ns:
        keys["first"] = about(phase_ns)
    return Stream(keys, gap_ns, breaks=breaks)


def _periodic(period: Period, times: Floats) -> Stream | None:
    # On a clock that runs at the pattern's rate, what is left must be steady and independent.
    gaps = np.diff(period.expected_by(times))
    if not patterns.is_poisson(gaps) or patterns.come_in_bursts(gaps):
        return None
    rates, name = period.per_hour, "day" if len(period.per_hour) == 24 else "week"
    written = [f"{three_figures(rate):g}/h" if rate else 0 for rate in rates]
    return Stream(
        {"rate": written, "period": "1d" if name == "day" else "7d"},
        HOUR / float(rates.mean()),
        f"vary over the {name}, and the busiest hour has {rates.max() / rates.mean():.1f} times"
        " the mean rate",
        len(rates) * HOUR,
        int(np.sum(np.diff(period.days_off, prepend=-2) > 1)),
    )


def _in_groups(stream: Stream, groups: Groups) -> Stream | None:
    """None if the sizes of the groups go by the hour, or a rare large one would be lost."""
    sizes = groups.sizes.astype(np.float64)
    together = distribution_of_counts(groups.sizes.tolist())
    [values] = [each for each in together.parameters.values() if isinstance(each, list)] or [
        list(together.parameters.values())
    ]
    by_hour = patterns.differ_by((groups.times // HOUR % 24).astype(np.int64), np.log(sizes), sizes)
    if by_hour or abs(fmean(values) / sizes.mean() - 1) > 0.05:
        return None
    finding = f"come in groups of {sizes.mean():.3g} on average"
    return stream._replace(
        keys={**stream.keys, "together": together.written(round)},
        gap_ns=stream.gap_ns / float(sizes.mean()),
        finding=f"{finding}; they {stream.finding}" if stream.finding else finding,
    )


def resampled(starts: Sequence[Floats]) -> list[Stream | None]:
    """For each workload, its times on the same recorded days, or in the whole of a short record.

    A workload that has no run on the days that are kept gets None.
    """
    everything = np.sort(np.concatenate(starts))
    first, span = everything[0], everything[-1] - everything[0]
    if span >= 2 * DAY:
        period_ns, origin = DAY, 0.0
        finding = "come in bursts that no formula holds, so whole recorded days are played"
    else:
        period_ns, origin = ceil(span * (1 + 1 / len(everything)) / 1e6 + 1) * 10**6, first
        finding = "come in bursts that no formula holds, so their recorded times are played"
    days, counts = np.unique((everything - origin) // period_ns, return_counts=True)
    kept = days[patterns.typical_few(counts.tolist(), _MOST_TIMES_LISTED)]
    # Days on which nothing came are played too, or the rate would be too high.
    empty = round(len(kept) * ((days[-1] - days[0] + 1) / len(days) - 1))
    streams: list[Stream | None] = []
    for each in starts:
        day, times = np.divmod(each - origin, period_ns)
        # To a thousandth of the usual gap or finer, since `about` would blur late times.
        unit = 10.0 ** min(9, max(0, int(np.log10(span / len(everything) + 1)) - 2))
        samples = [[exactly(ns // unit * unit) for ns in times[day == n]] for n in kept]
        samples += [[] for _ in range(min(empty, len(kept)))]
        count = sum(map(len, samples))
        keys = {"period": exactly(period_ns), "samples": samples}
        gap_ns = period_ns * len(samples) / max(count, 1)
        streams.append(Stream(keys, gap_ns, finding, period_ns) if count else None)
    return streams
