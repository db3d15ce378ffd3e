"""When each workload's runs arrive: as a stream, at the recorded times, or one at a time."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median, pstdev

from issue_sim.fitting.distributions import distribution_of
from issue_sim.fitting.document import Noted, Table, about, exactly, figure
from issue_sim.fitting.observed import ObservedRun
from issue_sim.measure.formatting import counted, duration
from issue_sim.model.arrivals import FEWEST_IN_A_STREAM, is_stream
from issue_sim.model.durations import UNITS

_FEWEST_FOR_A_SCHEDULE = 4
_MOST_LISTED = 50
_MOST_TURNS = 20
_STREAM_RUNS = 2_000
_STREAM_OPS = 100_000
_BREAK = 20  # A gap so many times the 95th percentile is a break in the recording.


def arrivals_of(
    cohorts: Sequence[Sequence[ObservedRun]], overhead_ns: int, notes: list[str]
) -> list[Noted | None]:
    """The table of arrivals for each cohort of runs, which are in order. None is a single run."""
    runs = sorted((run for each in cohorts for run in each), key=lambda run: run.started_ns or 0)
    on_one_clock = all(run.started_ns is not None and run.wall_ns is not None for run in runs)
    if not (on_one_clock and _started_independently(runs, cohorts)):
        if len(runs) > 1:
            notes.append("No arrivals were fitted: each run has the ports to itself.")
        return _in_turns(cohorts, overhead_ns) if len(cohorts) > 1 else [None]

    origin = runs[0].started_ns or 0
    gaps = [_gaps(each) for each in cohorts]
    if breaks := sum(len(each) - 1 for each in cohorts) - sum(map(len, gaps)):
        notes.append(f"Left out of the arrivals: {counted(breaks, 'long break')}.")
    streams = {
        n: fmean(gaps[n])
        for n, each in enumerate(cohorts)
        if is_stream(len(each), sum(gaps[n]), each[0].wall_ns or 0)
    }
    # All streams last equally long: for as many runs and ops as simulate in a few seconds.
    per_ns = sum(1 / gap for gap in streams.values())
    ops_per_ns = sum(fmean(len(r.works) for r in cohorts[n]) / gap for n, gap in streams.items())
    span_ns = min(_STREAM_RUNS / per_ns, _STREAM_OPS / max(ops_per_ns, per_ns)) if streams else 0
    return [
        _stream(gaps[n], _starts(each)[0] - origin, span_ns)
        if n in streams
        else _as_recorded(each, origin)
        for n, each in enumerate(cohorts)
    ]


def _started_independently(
    runs: Sequence[ObservedRun], cohorts: Sequence[Sequence[ObservedRun]]
) -> bool:
    """Otherwise each run may have waited for the last, and would come later on fewer slots."""
    if _overlap(runs):
        return True
    if len(runs) == 1 or median(_idle_times(runs)) <= median(r.wall_ns or 0 for r in runs) / 4:
        return False
    return _came_by_clock_or_chance(runs) or all(map(_came_by_clock_or_chance, cohorts))


def _starts(runs: Sequence[ObservedRun]) -> list[int]:
    return [run.started_ns or 0 for run in runs]


def _idle_times(runs: Sequence[ObservedRun]) -> list[int]:
    """Before each run but the first, how long ago all earlier ones had ended."""
    ends = accumulate(((run.started_ns or 0) + (run.wall_ns or 0) for run in runs), max)
    return [start - end for start, end in zip(_starts(runs)[1:], ends, strict=False)]


def _overlap(runs: Sequence[ObservedRun]) -> bool:
    """By more than the clocks of two processes, or rounded times, could account for."""
    slack_ns = median(run.wall_ns or 0 for run in runs) / 100
    return any(idle < -slack_ns for idle in _idle_times(runs))


def _gaps(runs: Sequence[ObservedRun]) -> list[int]:
    gaps = [later - earlier for earlier, later in pairwise(_starts(runs))]
    if len(gaps) < FEWEST_IN_A_STREAM:
        return gaps
    usual = max(sorted(gaps)[int(0.95 * (len(gaps) - 2))], *(run.wall_ns or 0 for run in runs))
    return [gap for gap in gaps if gap <= _BREAK * usual]


def _came_by_clock_or_chance(runs: Sequence[ObservedRun]) -> bool:
    """For runs that never overlapped."""
    if len(runs) < _FEWEST_FOR_A_SCHEDULE:
        return False
    gaps, idle = _gaps(runs), _idle_times(runs)
    wall = median(run.wall_ns or 0 for run in runs)
    if pstdev(gaps) <= max(0.01 * fmean(gaps), 0.2 * pstdev(run.wall_ns or 0 for run in runs)):
        return True
    return len(runs) >= FEWEST_IN_A_STREAM and median(idle) > wall and _is_irregular(gaps)


def _is_irregular(gaps: Sequence[int]) -> bool:
    return pstdev(gaps) > fmean(gaps) / 3


def _stream(gaps: Sequence[int], first_ns: int, span_ns: float) -> Noted:
    distribution, gap_ns = distribution_of(gaps), fmean(gaps)
    # The gaps of a Poisson process deviate by as much as their mean.
    poisson = abs(pstdev(gaps) / gap_ns - 1) < max(0.1, 2 / len(gaps) ** 0.5) and _is_irregular(
        gaps
    )
    keys: Table = {"every": distribution.written(about)}
    if poisson or distribution.dist == "exponential":
        unit = next((unit for unit in ("s", "min", "h") if UNITS[unit] >= gap_ns), "d")
        keys = {"rate": f"{figure(UNITS[unit] / gap_ns)}/{unit}"}
    elif phase_ns := first_ns % gap_ns:
        keys["first"] = about(phase_ns)
    runs = max(FEWEST_IN_A_STREAM, round(float(f"{span_ns / gap_ns:.2g}")))
    comment = f"From {counted(len(gaps) + 1, 'run')} in {duration(sum(gaps) / 1e9)}."
    return Noted({**keys, "runs": runs, "warmup": runs // 10}, comment)


def _as_recorded(runs: Sequence[ObservedRun], origin: int) -> Noted:
    starts = [start - origin for start in _starts(runs)]
    keys: Table = {"at": list(map(about, starts))}
    if len(runs) > _MOST_LISTED and starts[-1] - starts[0] <= (runs[0].wall_ns or 0) / 100:
        keys = {"every": 0, "first": about(starts[0]), "runs": len(runs)}
    return Noted(keys, "As recorded.")


def _in_turns(cohorts: Sequence[Sequence[ObservedRun]], overhead_ns: int) -> list[Noted | None]:
    """Each workload as often as its share says, so far apart that runs never meet on one slot."""
    fewest, total = min(map(len, cohorts)), sum(map(len, cohorts))
    unit = max(fewest, total / _MOST_TURNS)
    longest = max(_serial_ns(run, overhead_ns) for each in cohorts for run in each)
    turn_ns = round(float(f"{3 * longest:.0e}")) or UNITS["s"]
    counts = [max(1, round(len(each) / unit)) for each in cohorts]
    return [
        Noted({"at": [exactly(n * turn_ns) for n in range(begin, end)]}, "One run at a time.")
        for begin, end in pairwise(accumulate(counts, initial=0))
    ]


def _serial_ns(run: ObservedRun, overhead_ns: int) -> int:
    tries = (one.duration_ns + overhead_ns for _, work in run.works for one in work.tries)
    return (run.wall_ns or 0) + sum(tries)
