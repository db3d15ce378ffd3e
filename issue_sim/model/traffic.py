"""The same arrivals at so many times the traffic, over the same span and in the same pattern."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, sqrt
from random import Random

from issue_sim.errors import InputError
from issue_sim.model.arrival_keys import checked
from issue_sim.model.arrivals import FEWEST_IN_A_STREAM, Arrivals
from issue_sim.model.distributions import scaled
from issue_sim.model.limits import MAX_RUNS
from issue_spec.limits import NS_PER_SECOND

_DAY_NS = 86_400 * NS_PER_SECOND
_LIKE_BY_CHANCE = 3  # standard deviations between the counts of two days that are alike


def multiplied(history: Sequence[Arrivals], factor: float) -> list[Arrivals | None]:
    """Each of the arrivals, or None if none of its runs is left.

    They are those of one workload, or the recorded runs of a replay, which make one history.
    """
    if (runs := factor * sum(each.runs for each in history)) > MAX_RUNS:
        raise InputError(f"a replication has {runs:,.0f} runs, and the limit is {MAX_RUNS:,}")
    first = history[0]
    if first.period_ns or first.concurrent or first.gap_ns is not None:
        return [checked(_faster(each, factor)) for each in history]
    listed = sorted((time, owner) for owner, each in enumerate(history) for time in each.at_ns)
    times = defaultdict(list)
    for time, original in _copies([time for time, _ in listed], factor, _DAY_NS, listed[-1][0]):
        times[listed[original][1]].append(time)
    return [
        _listed(each, times[owner], factor) if owner in times else None
        for owner, each in enumerate(history)
    ]


def _listed(arrivals: Arrivals, times: Sequence[int], factor: float) -> Arrivals:
    runs = round(len(times) * arrivals.group)
    warmup = min(round(arrivals.warmup * factor), runs - 1)
    return replace(arrivals, runs=runs, warmup=warmup, at_ns=tuple(times))


def _faster(arrivals: Arrivals, factor: float) -> Arrivals:
    if arrivals.period_ns:
        periods = arrivals.periods
        rates = tuple(rate * factor for rate in arrivals.rates)
        samples = _fuller(arrivals.samples, factor, arrivals.period_ns)
        arrivals = replace(arrivals, rates=rates, samples=samples)
        warmup, runs = (int(count * arrivals.per_period) for count in periods)
        return replace(arrivals, runs=runs, warmup=warmup)
    runs = max(round(arrivals.runs * factor), min(arrivals.runs, FEWEST_IN_A_STREAM))
    return replace(
        arrivals,
        runs=runs,
        warmup=min(round(arrivals.warmup * factor), runs - 1),
        gap_ns=arrivals.gap_ns and scaled(arrivals.gap_ns, 1 / factor),
        concurrent=arrivals.concurrent and max(round(arrivals.concurrent * factor), 1),
    )


def _fuller(
    samples: Sequence[Sequence[int]], factor: float, period_ns: int
) -> tuple[tuple[int, ...], ...]:
    if not samples:
        return ()
    history = [n * period_ns + time for n, times in enumerate(samples) for time in times]
    fuller: list[list[int]] = [[] for _ in samples]
    for time, _ in _copies(history, factor, period_ns, len(samples) * period_ns, apart=True):
        fuller[time // period_ns].append(time % period_ns)
    return tuple(map(tuple, fuller))


def _copies(
    times: Sequence[int], factor: float, day_ns: int, end_ns: int, *, apart: bool = False
) -> list[tuple[int, int]]:
    """`factor` times as many arrivals, in order, each with the index of the one that it copies.

    A copy beside its original would turn every chance cluster into a larger one. So it goes to the
    same time on a like day and, only if there is none, into the gap after its original. If the days
    are `apart`, no gap reaches into the next.
    """
    total = max(round(len(times) * factor), 1)
    layers, rest = divmod(total, len(times))
    extra = Random(0).sample(range(len(times)), rest)
    width = ceil(total / len(times))
    like_days = {day: days for days in _like_days(times, day_ns, end_ns, width) for day in days}

    def moved(index: int, layer: int) -> int:
        time, following = times[index], times[min(index + 1, len(times) - 1)]
        day = time // day_ns
        days = like_days.get(day, [day])
        rounds, step = divmod(layer, len(days))
        gap_ns = 0 if apart and following // day_ns != day else following - time
        time += gap_ns * rounds // ceil(width / len(days))
        time += (days[(days.index(day) + step) % len(days)] - day) * day_ns
        return time

    whole = ((index, layer) for layer in range(layers) for index in range(len(times)))
    return sorted(
        (moved(index, layer), index) for index, layer in (*whole, *((n, layers) for n in extra))
    )


def _like_days(times: Sequence[int], day_ns: int, end_ns: int, width: int) -> Iterator[list[int]]:
    """The whole days, in groups that were about as busy: up to twice `width` in each."""
    counts: dict[int, int] = defaultdict(int)
    for time in times:
        if time // day_ns < end_ns // day_ns:
            counts[time // day_ns] += 1
    days: list[int] = []
    for day in sorted(counts, key=counts.__getitem__, reverse=True):
        most = counts[days[0]] if days else counts[day]
        by_chance = _LIKE_BY_CHANCE * sqrt(most + counts[day])
        if len(days) == 2 * width or most - counts[day] > max(by_chance, most / 4):
            yield days
            days = []
        days.append(day)
    yield days
