"""When each workload's runs arrive: as a stream, at the recorded times, or one at a time."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median

import numpy as np

from issue_sim.fitting.arrays import Floats
from issue_sim.fitting.document import Noted, Table, about, exactly, three_figures
from issue_sim.fitting.keys import patterns, streams
from issue_sim.fitting.keys.patterns import DAY, is_irregular
from issue_sim.fitting.keys.streams import Stream
from issue_sim.fitting.records.observed import ObservedRun, Runs, in_order
from issue_sim.fitting.records.reading import FIRST_DATE_NS
from issue_sim.measure.formatting import counted, duration, some_of
from issue_sim.model.arrivals import FEWEST_IN_A_STREAM, is_stream
from issue_sim.model.durations import UNITS

_FEWEST_FOR_A_SCHEDULE = 4
_MOST_LISTED = 50
_MOST_TURNS = 20
_STREAM_RUNS = 2_000
_STREAM_OPS = 100_000
_ROUNDS = 20  # A closed loop plays at least so many runs for each client.


def arrivals_of(cohorts: Mapping[str, Runs], overhead_ns: int, notes: list[str]) -> list[Table]:
    """For each workload's runs, which are in order, the keys that say when they arrive."""
    listed = list(cohorts.values())
    if not share_ports(listed):
        if sum(map(len, listed)) > 1:
            notes.append("No arrivals were fitted: each run has the ports to itself.")
        return [{"arrivals": t} for t in _in_turns(listed, overhead_ns)] if listed[1:] else [{}]

    first = min(runs[0].started_ns or 0 for runs in listed)
    # Unix time begins on a Thursday.
    monday = first - (first + (3 * DAY if first >= FIRST_DATE_NS else 0)) % (7 * DAY)
    found = _streams(cohorts, monday, first)
    if breaks := sum(stream.breaks for stream in found.values()):
        notes.append(f"Left out of the arrivals: {counted(breaks, 'long break')}.")
    findings = defaultdict(list)
    for name, stream in found.items():
        findings[stream.finding].append(name)
    notes += (f"Runs of {some_of(names)} {text}." for text, names in findings.items() if text)
    lengths = _lengths(found, cohorts)
    return [
        _stream(found[name], runs, *lengths)
        if name in found
        else {"arrivals": _as_recorded(runs, first)}
        for name, runs in cohorts.items()
    ]


def share_ports(cohorts: Sequence[Runs]) -> bool:
    """Whether the runs are to be played together. If not, each has the ports to itself."""
    runs = in_order(run for each in cohorts for run in each)
    on_one_clock = all(run.started_ns is not None for run in runs)
    return (
        on_one_clock
        and any(run.wall_ns is not None for run in runs)
        and _started_independently(runs, cohorts)
    )


def _streams(cohorts: Mapping[str, Runs], monday: int, first: int) -> dict[str, Stream]:
    """For each workload whose runs keep coming. If one needs recorded days, all get them."""
    starts = {name: _starts(runs, monday) for name, runs in cohorts.items()}
    streaming = [
        name
        for name, runs in cohorts.items()
        if is_stream(len(runs), _gaps(runs).sum(), runs[0].wall_ns or 0)
    ]
    loops = _loops({name: cohorts[name] for name in streaming}, monday)
    formulas: dict[str, Stream | None] = {}
    by_chance = []
    for name in streaming:
        if name not in loops:
            walls = _walls(cohorts[name])
            times, unit_ns = patterns.unrounded(starts[name], median(walls))
            groups = patterns.groups_in(times, median(walls), unit_ns)
            phase_ns = starts[name][0] + monday - first
            formulas[name] = streams.by_formula(groups, walls.max(), phase_ns)
            if len(groups.times) > 1 and is_irregular(np.diff(groups.times)):
                by_chance.append((groups.times, median(walls)))
    if all(formulas.values()) and not _set_off_together(by_chance):
        return loops | {name: stream for name, stream in formulas.items() if stream}
    names = [name for name in cohorts if name not in loops]
    played = streams.resampled([starts[name] for name in names])
    return loops | {name: stream for name, stream in zip(names, played, strict=True) if stream}


def _set_off_together(workloads: Sequence[tuple[Floats, float]]) -> bool:
    """Whether one event starts runs of several workloads, given their arrivals and run times."""
    if len(workloads) < 2:
        return False
    times, walls = zip(*workloads, strict=True)
    everything, unit_ns = patterns.unrounded(np.sort(np.concatenate(times)), median(walls))
    return len(patterns.groups_in(everything, median(walls), unit_ns).times) < len(everything)


def _loops(cohorts: Mapping[str, Runs], origin: int) -> dict[str, Stream]:
    """Clients that run one workload each or, failing that, clients that run any of them."""

    def loop_in(runs: Runs) -> patterns.Loop | None:
        timed = runs and all(run.wall_ns is not None for run in runs)
        return patterns.loop_in(_starts(runs, origin), _walls(runs)) if timed else None

    loops = {name: loop for name, runs in cohorts.items() if (loop := loop_in(runs))}
    everything = in_order(run for runs in cohorts.values() for run in runs)
    if not loops and len(cohorts) > 1 and (shared := loop_in(everything)):
        for name, runs in cohorts.items():
            share = _walls(runs).sum() / _walls(everything).sum()
            loops[name] = shared._replace(clients=max(1, round(share * shared.clients)))
    return {n: streams.closed_loop(loop, _walls(cohorts[n]).mean()) for n, loop in loops.items()}


def _lengths(found: Mapping[str, Stream], cohorts: Mapping[str, Runs]) -> tuple[float, float]:
    """How long all streams last, and their warm-up: for what simulates in a few seconds."""
    if not found:
        return 0, 0
    per_ns = sum(1 / stream.gap_ns for stream in found.values())
    ops_per_ns = sum(fmean(len(r.works) for r in cohorts[n]) / s.gap_ns for n, s in found.items())
    span_ns = min(_STREAM_RUNS / per_ns, _STREAM_OPS / max(ops_per_ns, per_ns))
    for stream in found.values():
        span_ns = max(span_ns, _ROUNDS * stream.keys.get("concurrent", 0) * stream.gap_ns)
    if not (period_ns := max(stream.period_ns or 0 for stream in found.values())):
        return span_ns, span_ns / 10
    if period_ns % DAY:  # The whole record, which began with no queue.
        return period_ns, 0
    return period_ns * (1 + max(1, round(span_ns / period_ns))), period_ns


def _stream(stream: Stream, runs: Runs, span_ns: float, warmup_ns: float) -> Table:
    count = span_ns / stream.gap_ns
    if stream.period_ns:  # Rounded down, since the model rounds up to whole periods.
        warmup = int(0.99 * warmup_ns / stream.gap_ns + 0.5)
        count = max(int(0.99 * count + 0.5), warmup + 1)
    else:
        count = max(FEWEST_IN_A_STREAM, round(three_figures(count)))
        warmup = int(count * warmup_ns / span_ns + 1e-6)
    comment = f"From {counted(len(runs), 'run')} in {duration(len(runs) * stream.gap_ns / 1e9)}."
    keys: Table = {"arrivals": Noted({**stream.keys, "runs": count, "warmup": warmup}, comment)}
    if "concurrent" not in stream.keys:
        rate = streams.written_rate(stream.gap_ns)
        keys["recorded_rate"] = Noted([rate, rate], "other traffic gets a warning")
    return keys


def _started_independently(runs: Runs, cohorts: Sequence[Runs]) -> bool:
    """Otherwise each run may have waited for the last, and would come later on fewer slots."""
    if _overlap(runs):
        return True
    if len(runs) == 1 or median(_idle_times(runs)) <= median(r.wall_ns or 0 for r in runs) / 4:
        return False
    return _came_by_clock_or_chance(runs) or all(map(_came_by_clock_or_chance, cohorts))


def _starts(runs: Runs, origin: int) -> Floats:
    return np.array([(run.started_ns or 0) - origin for run in runs], dtype=np.float64)


def _walls(runs: Runs) -> Floats:
    """Of the runs that say how long they took."""
    walls = [run.wall_ns for run in runs if run.wall_ns is not None]
    return np.array(walls or [0], dtype=np.float64)


def _idle_times(runs: Runs) -> list[int]:
    """Before each run but the first, how long ago all earlier ones had ended."""
    ends = accumulate(((run.started_ns or 0) + (run.wall_ns or 0) for run in runs), max)
    return [(run.started_ns or 0) - end for run, end in zip(runs[1:], ends, strict=False)]


def _overlap(runs: Runs) -> bool:
    """By more than the clocks of two processes, or rounded times, could account for."""
    slack_ns = median(run.wall_ns or 0 for run in runs) / 100
    return any(idle < -slack_ns for idle in _idle_times(runs))


def _gaps(runs: Runs) -> Floats:
    gaps = np.diff(_starts(runs, runs[0].started_ns or 0))
    return streams.without_breaks(gaps, _walls(runs).max())


def _came_by_clock_or_chance(runs: Runs) -> bool:
    """For runs that never overlapped."""
    if len(runs) < _FEWEST_FOR_A_SCHEDULE:
        return False
    gaps, walls = _gaps(runs), _walls(runs)
    if gaps.std() <= max(0.01 * gaps.mean(), 0.2 * walls.std()):
        return True
    idle = median(_idle_times(runs)) > np.median(walls)
    return len(runs) >= FEWEST_IN_A_STREAM and bool(idle) and is_irregular(gaps)


def _as_recorded(runs: Runs, origin: int) -> Noted:
    starts = [(run.started_ns or 0) - origin for run in runs]
    keys: Table = {"at": list(map(about, starts))}
    if len(runs) > _MOST_LISTED and starts[-1] - starts[0] <= (runs[0].wall_ns or 0) / 100:
        keys = {"every": 0, "first": about(starts[0]), "runs": len(runs)}
    return Noted(keys, "As recorded.")


def _in_turns(cohorts: Sequence[Runs], overhead_ns: int) -> list[Noted]:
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
