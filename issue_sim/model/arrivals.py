"""When a workload's runs arrive, and the drawing of those times."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, count, islice, repeat, takewhile
from math import ceil
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Self

from issue_sim.model.distributions import Empirical, Exponential, Whole, is_fixed, mean
from issue_sim.model.limits import MAX_COUNT
from issue_sim.model.streams import Streams
from issue_spec.limits import NS_PER_SECOND

if TYPE_CHECKING:
    from issue_sim.model.streams import Values

FEWEST_IN_A_STREAM = 10

_DRAWS_FOR_A_MEAN = 50_000

Arrival = tuple[int, bool]  # a run's time, and whether it is part of the warm-up


def is_stream(runs: int, span_ns: float, first_wall_ns: int = 0) -> bool:
    """Whether runs that arrive over `span_ns` are taken to keep coming. If not, they are a burst.

    Recorded runs, which state no rate, are also a burst if all came while the first was running.
    """
    return runs >= FEWEST_IN_A_STREAM and span_ns > first_wall_ns


@dataclass(frozen=True, slots=True)
class Arrivals:
    """When a workload's runs arrive. The first `warmup` of the `runs` are left out of the figures.

    - By default, at the times `at_ns`.
    - With `gap_ns`, that far apart from the first of those.
    - With `period_ns`, at the `rates` (per second) of its equal steps, or at the times in one of
      the `samples`. Whole periods are played, so `runs` and `warmup` are means.
    - With `concurrent`, so many at 0, and each other `think_ns` after a run has ended.

    Each arrival brings `together` runs, which is `group` on average. `recorded_rate` is the least
    and the greatest rate of runs, per second, in the records that the model was made from.
    """

    runs: int = 1
    warmup: int = 0
    gap_ns: Whole | None = None
    at_ns: tuple[int, ...] = (0,)
    poisson: bool = False
    period_ns: int | None = None
    rates: tuple[float, ...] = ()
    samples: tuple[tuple[int, ...], ...] = ()
    together: Whole = 1
    group: float = 1
    concurrent: int | None = None
    think_ns: Whole = 0
    recorded_rate: tuple[float, float] | None = None

    @classmethod
    def at_random(cls, per_second: float, runs: int, warmup: int = 0) -> Self:
        """A Poisson process."""
        return cls(runs, warmup, Exponential(NS_PER_SECOND / per_second), poisson=True)

    @property
    def per_second(self) -> float | None:
        """The long-run rate of runs. A list of times, a burst and a closed loop have none."""
        if self.period_ns:
            return self.per_period * NS_PER_SECOND / self.period_ns
        gap_ns = 0 if self.gap_ns is None else mean(self.gap_ns) / self.group
        return NS_PER_SECOND / gap_ns if is_stream(self.runs, self.runs * gap_ns) else None

    @property
    def per_period(self) -> float:
        """The mean number of runs in one period."""
        if self.samples:
            return self.group * fmean(map(len, self.samples))
        return self.group * fmean(self.rates) * (self.period_ns or 0) / NS_PER_SECOND

    @property
    def periods(self) -> tuple[int, int]:
        """How many periods the warm-up lasts, and how many a replication does."""
        # A count that was itself rounded from whole periods must give those periods again.
        warmup = max(ceil((self.warmup - 0.5) / self.per_period), 0)
        return warmup, max(ceil((self.runs - 0.5) / self.per_period), warmup + 1)

    @property
    def is_random(self) -> bool:
        """Whether anything must be drawn."""
        fixed = all(map(is_fixed, (self.gap_ns, self.together, self.think_ns)))
        return not fixed or bool(self.rates) or len(self.samples) > 1

    def draw(self, streams: Streams, shared: Streams) -> Iterator[Arrival]:
        """Each run's arrival. In a closed loop, that is the time since another run's end.

        `shared` gives every workload the same values, so that they pick the same sample.
        """
        groups = group_sizes(self.together, streams)
        if self.period_ns:
            return self._in_periods(self.period_ns, streams, shared, groups)
        times: Iterator[int]
        if self.concurrent:
            times = chain(repeat(0, self.concurrent), streams.wholes(self.think_ns))
        elif self.gap_ns is None:
            times = iter(self.at_ns)
        else:
            first_ns = None if self.poisson else self.at_ns[0]
            times = accumulate(streams.wholes(self.gap_ns), initial=first_ns)
        if self.together != 1:
            times = chain.from_iterable(map(repeat, times, groups))
        if self.concurrent or self.gap_ns is not None:
            times = islice(times, self.runs)
        # Groups of random size may bring fewer runs than the mean, but never fewer than this.
        warmup = self.warmup if self.gap_ns or self.concurrent else self._listed_warmup
        return zip(times, chain(repeat(True, warmup), repeat(False)), strict=False)

    def times(self, streams: Streams, shared: Streams) -> "Values":
        """The times that `draw` gives. A plan wants those of a thousand replications."""
        import numpy as np

        if self.poisson and self.together == 1 and isinstance(self.gap_ns, Exponential):
            return streams.block(self.gap_ns, self.runs).round().cumsum()
        return np.fromiter(map(itemgetter(0), self.draw(streams, shared)), float)

    @property
    def _listed_warmup(self) -> int:
        return self.warmup if is_fixed(self.together) else min(self.warmup, len(self.at_ns) - 1)

    def _in_periods(
        self, period_ns: int, streams: Streams, shared: Streams, groups: Iterator[int]
    ) -> Iterator[Arrival]:
        warmup, periods = self.periods
        times = self._sampled(period_ns, shared) if self.samples else self._paced(streams)
        for time in times:
            if time >= warmup * period_ns:
                # If no run came in time, go on to the end of the period of the first that does.
                end_ns = max(periods, time // period_ns + 1) * period_ns
                for later in takewhile(end_ns.__gt__, chain([time], times)):
                    yield from repeat((later, False), next(groups))
                return
            yield from repeat((time, True), next(groups))

    def _sampled(self, period_ns: int, shared: Streams) -> Iterator[int]:
        picks = shared.fractions(len(self.samples) > 1)
        for start_ns in count(0, period_ns):
            for time in self.samples[int(next(picks) * len(self.samples))]:
                yield start_ns + time

    def _paced(self, streams: Streams) -> Iterator[int]:
        """A Poisson process of rate 1, on a clock that counts the arrivals expected so far."""
        period_ns = self.period_ns or 0
        step_ns = period_ns / len(self.rates)
        expected = [0.0, *accumulate(rate * step_ns / NS_PER_SECOND for rate in self.rates)]
        for position in accumulate(streams.amounts(Exponential(1.0))):
            periods, within = divmod(position, expected[-1])
            step = bisect_right(expected, within) - 1
            share = (within - expected[step]) / (expected[step + 1] - expected[step])
            yield int(periods) * period_ns + min(int((step + share) * step_ns), period_ns - 1)


def group_sizes(together: Whole, streams: Streams) -> Iterator[int]:
    """How many runs one arrival after another brings: at least one."""
    return map(max, streams.wholes(together, MAX_COUNT), repeat(1))


def mean_group(together: Whole) -> float:
    """The mean of `group_sizes`, which rounding moves away from that of the distribution."""
    if isinstance(together, int):
        return together
    if isinstance(together, Empirical):
        return fmean(max(round(size), 1) for size in together.samples)
    return fmean(islice(group_sizes(together, Streams(0)), _DRAWS_FOR_A_MEAN))
