"""When a workload's runs arrive."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import ceil, sqrt
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from issue_sim.errors import InputError, quoted
from issue_sim.model import schema
from issue_sim.model.distributions import (
    Duration,
    Empirical,
    Exponential,
    Ints,
    PositiveCount,
    RandomStream,
    Time,
)
from issue_sim.model.files import parse_rate
from issue_sim.model.traffic import check_count, fuller_periods, more_arrivals
from issue_sim.model.validation import read_at
from issue_spec.limits import NS_PER_SECOND

FEWEST_IN_A_STREAM = 10

_DRAWS_FOR_A_MEAN = 50_000


def is_stream(runs: int, span_ns: float, first_wall_ns: int = 0) -> bool:
    """Whether runs that arrive over `span_ns` are taken to keep coming. If not, they are a burst.

    Recorded runs, which state no rate, are also a burst if all came while the first was running.
    """
    return runs >= FEWEST_IN_A_STREAM and span_ns > first_wall_ns


@dataclass(frozen=True, eq=False)
class Arrivals:
    """When a workload's runs arrive. The first `warmup` of the `runs` are left out of the figures.

    - By default, at the times `at_ns`.
    - With a `gap`, that far apart, from the first of those times unless they are `poisson`.
    - With `period_ns`, at the `rates` (per second) of its equal steps, or at the times in one of
      the `samples`. Whole periods are played, so `runs` and `warmup` are means.
    - With `concurrent`, so many at 0, and each other one `think` after a run has ended.

    Each arrival brings `together` runs. `runs` and `warmup` are `derived` if the file has neither.
    """

    runs: int = 1
    warmup: int = 0
    gap: Duration | None = None
    at_ns: tuple[int, ...] = (0,)
    poisson: bool = False
    period_ns: int | None = None
    rates: tuple[float, ...] = ()
    samples: tuple[Ints, ...] = ()
    together: PositiveCount = field(default_factory=PositiveCount)
    concurrent: int | None = None
    think: Duration = field(default_factory=Duration)
    derived: bool = False

    @property
    def per_second(self) -> float | None:
        """The long-run rate of runs. A list of times, a burst and a closed loop have none."""
        if self.period_ns:
            return self.per_period * NS_PER_SECOND / self.period_ns
        gap_ns = self.gap.mean / self.group if self.gap else 0
        return NS_PER_SECOND / gap_ns if is_stream(self.runs, self.runs * gap_ns) else None

    @cached_property
    def group(self) -> float:
        """The mean of `together`, which rounding moves away from that of its distribution."""
        if isinstance(self.together.value, Empirical):
            return float(self.together.value.values.round().clip(1).mean())
        draws = 1 if self.together.is_fixed else _DRAWS_FOR_A_MEAN
        return float(self.together.draw_whole(RandomStream("mean"), draws).mean())

    @cached_property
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
        fixed = all(each.is_fixed for each in (self.gap, self.together, self.think) if each)
        return not fixed or bool(self.rates) or len(self.samples) > 1

    def lasting(self, runs: int, warmup: int) -> "Arrivals":
        """The arrivals with these counts, rounded up to whole periods and checked."""
        changed = replace(self, runs=runs, warmup=warmup)
        if changed.period_ns:
            warmup, runs = (round(periods * self.per_period) for periods in changed.periods)
            changed = replace(self, runs=max(runs, warmup + 1), warmup=warmup)
        check_count(changed.runs)
        check_count(changed.periods[1] if self.samples else 0, "periods")
        return changed

    def shortened(self, share: float) -> "Arrivals":
        """That share of the warm-up, and of the other runs."""
        warmup = round(share * self.warmup)
        return self.lasting(warmup + ceil(share * (self.runs - self.warmup)), warmup)

    def with_traffic(self, factor: float) -> "Arrivals":
        """So many times the runs, over the same span and in the same pattern."""
        if self.derived and self.per_second:  # The counts will be worked out anew.
            self = self.lasting(FEWEST_IN_A_STREAM, 0)
        check_count(factor * self.runs)
        if self.period_ns:
            samples = self.samples and tuple(fuller_periods(self.samples, factor, self.period_ns))
            more = replace(self, rates=tuple(rate * factor for rate in self.rates), samples=samples)
            warmup, runs = (int(periods * more.per_period) for periods in self.periods)
            return more.lasting(runs, warmup)
        if self.concurrent or self.gap:
            concurrent = self.concurrent and max(round(self.concurrent * factor), 1)
            gap = self.gap and self.gap.scaled(1 / factor)
            more = replace(self, gap=gap, concurrent=concurrent)
            runs = max(round(self.runs * factor), min(self.runs, FEWEST_IN_A_STREAM))
        else:
            times, _, _ = more_arrivals(np.array(self.at_ns, np.int64), factor)
            more = replace(self, at_ns=tuple(times.tolist()))
            runs = round(len(times) * self.group)
        return more.lasting(runs, min(round(self.warmup * factor), runs - 1))

    def times(self, stream: RandomStream, shared: RandomStream) -> tuple[NDArray[Any], int]:
        """Each run's arrival, and how many of them are the warm-up.

        In a closed loop, an arrival is the time since another run's end. `shared` is the same for
        every workload, so that all pick the same sample.
        """
        if self.concurrent:
            thinking = self.think.draw_whole(stream, self.runs - self.concurrent)
            return np.concatenate([np.zeros(self.concurrent, np.int64), thinking]), self.warmup
        warmup = self.warmup
        if self.period_ns:
            times = self._in_periods(self.period_ns, stream, shared)
        elif self.gap:
            gaps = self.gap.draw_whole(stream, self.runs)
            if not self.poisson:
                gaps[0] = self.at_ns[0]
            times = _wide_enough(gaps, gaps.sum(dtype=float)).cumsum()
        else:
            times = np.array(self.at_ns, np.int64)
            # Groups of random size may bring fewer runs than the mean, but never fewer than this.
            warmup = warmup if self.together.is_fixed else min(warmup, len(times) - 1)
        if self.together.value != 1:
            groups = self.together.draw_whole(stream.part("together"), len(times))
            if self.gap:
                groups = np.diff(groups.cumsum().clip(max=self.runs), prepend=0)
            times = times.repeat(groups)
        if self.period_ns:
            warmup = int(np.count_nonzero(times < self.periods[0] * self.period_ns))
        return times, warmup

    def _in_periods(
        self, period_ns: int, stream: RandomStream, shared: RandomStream
    ) -> NDArray[Any]:
        warmup, periods = self.periods
        drawn = periods
        while True:
            if self.samples:
                period, within_ns = self._sampled(drawn, shared)
            else:
                period, within_ns = self._paced(drawn, period_ns, stream)
            if len(measured := period[period >= warmup]):
                break
            drawn *= 2
        # If no run came in time, go on to the end of the period of the first that does.
        kept = period < max(periods, measured[0] + 1)
        starts_ns = _wide_enough(period[kept], drawn * period_ns) * period_ns
        times_ns: NDArray[Any] = starts_ns + within_ns[kept]
        return times_ns

    def _sampled(self, periods: int, shared: RandomStream) -> tuple[Ints, Ints]:
        """The period of each arrival in so many periods, and its time within that period."""
        picks = (shared.uniform(periods) * len(self.samples)).astype(np.int64)
        picked = [self.samples[pick] for pick in picks.tolist()]
        return np.arange(periods).repeat(list(map(len, picked))), np.concatenate(picked)

    def _paced(self, periods: int, period_ns: int, stream: RandomStream) -> tuple[Ints, Ints]:
        """As `_sampled`: a Poisson process of rate 1, on a clock that counts expected arrivals."""
        step_ns = period_ns / len(self.rates)
        expected = np.array([0, *self.rates]).cumsum() * step_ns / NS_PER_SECOND
        total = periods * expected[-1]
        positions = Exponential(1.0).sample(stream, int(total + 10 * sqrt(total)) + 30).cumsum()
        period, within = np.divmod(positions[positions < total], expected[-1])
        step = expected.searchsorted(within, "right") - 1
        share = (within - expected[step]) / np.diff(expected)[step]
        within_ns = ((step + share) * step_ns).astype(np.int64).clip(max=period_ns - 1)
        return period.astype(np.int64), within_ns


def _wide_enough(values: Ints, largest_result: float) -> NDArray[Any]:
    """The values as Python's own integers, if 64 bits would not do: those hold 292 years."""
    return values.astype(object) if largest_result > 2**62 else values


def arrivals_from(keys: schema.Arrivals) -> Arrivals:
    """The arrivals that the table `arrivals` describes."""
    _check_keys(keys)
    derived = keys.runs is None and keys.warmup is None and keys.at is None
    arrivals = replace(_timing(keys), together=keys.together, derived=derived)
    runs = round(arrivals.runs * arrivals.group) if keys.at else arrivals.runs
    if (warmup := keys.warmup or 0) >= runs:
        raise InputError(f"a warm-up of {quoted(warmup)} leaves none of {runs:,} runs", "warmup")
    return arrivals.lasting(runs, warmup)


def _check_keys(keys: schema.Arrivals) -> None:
    if [keys.rate, keys.every, keys.at, keys.concurrent, keys.samples].count(None) != 4:
        raise InputError("give exactly one of 'rate', 'every', 'at', 'concurrent' and 'samples'")
    repeats, grouped = isinstance(keys.rate, list) or keys.samples, keys.together.value != 1
    for key, is_wrong, cause in (
        ("first", keys.first and not keys.every, "this goes with 'every' only"),
        ("think", keys.think and not keys.concurrent, "this goes with 'concurrent' only"),
        (None, repeats and not keys.period, "say how long a 'period' the list spans, such as '1d'"),
        ("period", keys.period and not repeats, "this goes with a list of rates or 'samples'"),
        ("together", keys.together.value == 0, "an arrival brings at least one run"),
        ("together", grouped and keys.concurrent, "in a closed loop, runs start one by one"),
        ("runs", grouped and keys.at and keys.runs, "with 'together', all of 'at' is played"),
    ):
        if is_wrong:
            raise InputError(cause, key)


def _timing(keys: schema.Arrivals) -> Arrivals:
    runs = keys.runs or len(keys.at or ()) or schema.DEFAULT_RUNS
    if keys.period:
        return _pattern(keys, keys.period.ns, runs)
    if isinstance(keys.rate, float | str):
        gap_ns = NS_PER_SECOND / read_at("rate", parse_rate, keys.rate)
        return Arrivals(runs, gap=Duration(Exponential(gap_ns)), poisson=True)
    if keys.every:
        return Arrivals(runs, gap=keys.every, at_ns=(keys.first.ns if keys.first else 0,))
    if keys.concurrent:
        runs = keys.runs or max(runs, schema.DEFAULT_ROUNDS * keys.concurrent)
        if runs < keys.concurrent:
            raise InputError(f"{runs:,} runs cannot keep {keys.concurrent:,} under way", "runs")
        return Arrivals(runs, concurrent=keys.concurrent, think=keys.think or Duration())
    if runs > len(times_ns := _in_order(keys.at or ())):
        raise InputError(f"'at' lists only {len(times_ns):,} times", "runs")
    return Arrivals(runs, at_ns=tuple(times_ns[:runs]))


def _pattern(keys: schema.Arrivals, period_ns: int, runs: int) -> Arrivals:
    steps = enumerate(keys.rate if isinstance(keys.rate, list) else ())
    rates = tuple(read_at(f"rate[{n}]", partial(parse_rate, or_zero=True), r) for n, r in steps)
    samples = tuple(np.array(_in_order(times), np.int64) for times in keys.samples or ())
    for index, times_ns in enumerate(samples):
        if times_ns.max(initial=0) >= period_ns:
            cause = "times count from the start of the period, and one is past its end"
            raise InputError(cause, f"samples[{index}]")
    if not any(rates) and not any(map(len, samples)):
        raise InputError("nothing ever arrives", "rate" if rates else "samples")
    return Arrivals(runs, period_ns=period_ns, rates=rates, samples=samples)


def _in_order(times: Iterable[Time]) -> list[int]:
    return sorted(time.ns for time in times)
