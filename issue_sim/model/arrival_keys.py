"""From the keys of `[arrivals]` to `Arrivals`. An error's place counts from that table."""

from collections.abc import Sequence
from dataclasses import replace

from issue_sim.errors import InputError, quoted
from issue_sim.model import quantities, schema
from issue_sim.model.arrivals import Arrivals, mean_group
from issue_sim.model.limits import MAX_RUNS
from issue_sim.model.quantities import duration, fixed_duration, positive_duration

_KINDS = ("rate", "every", "at", "concurrent", "samples")
_GOES_WITH = {"first": "every", "think": "concurrent"}


def arrivals_from(written: schema.Arrivals) -> Arrivals:
    """The arrivals that these keys describe."""
    _check_keys(written)
    together = quantities.count(written.together, "together")
    if together == 0:
        raise InputError("an arrival brings at least one run", "together")
    arrivals = replace(_timing(written), together=together, group=mean_group(together))
    if written.at:
        arrivals = replace(arrivals, runs=round(arrivals.runs * arrivals.group))
    if arrivals.warmup >= arrivals.runs:
        cause = f"a warm-up of {quoted(written.warmup)} leaves none of the {arrivals.runs:,} runs"
        raise InputError(cause, "warmup")
    return checked(arrivals)


def checked(arrivals: Arrivals) -> Arrivals:
    """The arrivals, with their counts rounded up to whole periods, if they are within limits."""
    if arrivals.period_ns:
        warmup, runs = (round(periods * arrivals.per_period) for periods in arrivals.periods)
        arrivals = replace(arrivals, runs=max(runs, warmup + 1), warmup=warmup)
    if arrivals.runs > MAX_RUNS:
        raise InputError(f"a replication has {arrivals.runs:,} runs, and the limit is {MAX_RUNS:,}")
    return arrivals


def _check_keys(written: schema.Arrivals) -> None:
    if sum(getattr(written, kind) is not None for kind in _KINDS) != 1:
        raise InputError("give exactly one of 'rate', 'every', 'at', 'concurrent' and 'samples'")
    for key, kind in _GOES_WITH.items():
        if getattr(written, key) is not None and getattr(written, kind) is None:
            raise InputError(f"this goes with {kind!r} only", key)
    repeats = isinstance(written.rate, list) or written.samples is not None
    if repeats and written.period is None:
        raise InputError("say how long a 'period' the list stands for, such as '1d' or '1w'")
    if written.period is not None and not repeats:
        raise InputError("this goes with a list of rates, or with 'samples'", "period")
    if written.together != 1 and written.concurrent:
        raise InputError("in a closed loop, runs start one by one", "together")
    if written.together != 1 and written.at and written.runs:
        raise InputError("with 'together', all of 'at' is played; leave this out", "runs")


def _timing(written: schema.Arrivals) -> Arrivals:
    runs, warmup = written.runs or len(written.at or ()) or schema.DEFAULT_RUNS, written.warmup
    if written.period is not None:
        return _pattern(written, positive_duration(written.period, "period"), runs)
    if isinstance(written.rate, float | str):
        return Arrivals.at_random(quantities.rate(written.rate, "rate"), runs, warmup)
    if written.every is not None:
        first_ns = fixed_duration(written.first or 0, "first")
        return Arrivals(runs, warmup, duration(written.every, "every"), (first_ns,))
    if written.concurrent:
        runs = written.runs or max(runs, schema.DEFAULT_ROUNDS * written.concurrent)
        if runs < written.concurrent:
            raise InputError(f"{runs:,} runs cannot keep {written.concurrent:,} under way", "runs")
        think_ns = duration(written.think or 0, "think")
        return Arrivals(runs, warmup, concurrent=written.concurrent, think_ns=think_ns)
    times = _times(written.at or (), "at")
    if runs > len(times):
        raise InputError(f"'at' lists only {len(times):,} times", "runs")
    return Arrivals(runs, warmup, at_ns=times[:runs])


def _pattern(written: schema.Arrivals, period_ns: int, runs: int) -> Arrivals:
    steps = enumerate(written.rate if isinstance(written.rate, list) else ())
    rates = tuple(quantities.rate(rate, f"rate[{n}]", or_zero=True) for n, rate in steps)
    samples = tuple(_times(times, f"samples[{n}]") for n, times in enumerate(written.samples or ()))
    for index, times in enumerate(samples):
        if times and times[-1] >= period_ns:
            cause = "times count from the start of the period, and one is past its end"
            raise InputError(cause, f"samples[{index}]")
    if not any(rates) and not any(samples):
        raise InputError("nothing ever arrives", "rate" if rates else "samples")
    return Arrivals(runs, written.warmup, period_ns=period_ns, rates=rates, samples=samples)


def _times(written: Sequence[schema.Value], key: str) -> tuple[int, ...]:
    return tuple(sorted(fixed_duration(time, f"{key}[{n}]") for n, time in enumerate(written)))
