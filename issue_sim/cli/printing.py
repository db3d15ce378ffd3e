"""The planner's results as text: the conclusion first, then the figures behind it."""

from collections.abc import Sequence
from itertools import groupby

from issue_sim.cli.terminal import print_table, say
from issue_sim.measure import formatting
from issue_sim.measure.formatting import duration, percent, span
from issue_sim.measure.results import Analysis, Plan, Point, Runs, Sweep, Verdict

_MOST_ROWS = 8
_MOST_STEPS = 16
_MOST_ALIKE = 3
_FIGURES = ("mean", "p50", "p95", "p99")
_BAD_ENDINGS = ("failed", "aborted", "abandoned", "suspended")


def print_analysis(analysis: Analysis) -> None:
    """What `run` and `report` print."""
    how = [f"{formatting.counted(analysis.runs, f'{analysis.source} run')}"]
    if analysis.replications > 1:
        how.append(f"in {analysis.replications:,} replications from seed {analysis.seed}")
    _print_opening(f"{analysis.name}: {' '.join(how)}", analysis.conclusion)
    if analysis.runs > 1 and not analysis.overloaded:
        whole = "all runs" if analysis.workloads else "run time"
        busiest = sorted(analysis.workloads.items(), key=lambda named: -named[1].runs)
        _print_run_times([*busiest[:_MOST_ROWS], (whole, analysis)])
    _print_ports(analysis)
    if analysis.runs == 1:
        _print_path(analysis)
    elif not analysis.overloaded:
        _print_ops(analysis)
    _print_gains(analysis)
    _print_notes(analysis.notes)


def print_comparison(rehearsed: Analysis, simulated: Analysis, speed: float) -> None:
    """What `rehearse` prints."""
    runs = formatting.counted(rehearsed.runs, "run")
    heading = f"{rehearsed.name}: {runs} on the real runtime at speed {formatting.number(speed)}"
    _print_opening(heading, rehearsed.conclusion)
    if not rehearsed.overloaded:
        _print_run_times([("rehearsed", rehearsed), ("simulated", simulated)])
    _print_ports(rehearsed, "port, rehearsed")
    _print_ports(simulated, "port, simulated")
    _print_notes(rehearsed.notes)


def _print_opening(heading: str, conclusion: str) -> None:
    """What a result is of, and then what it says."""
    say(heading, style="dim")
    say()
    say(conclusion, style="bold")


def _print_notes(notes: Sequence[str]) -> None:
    """The caveats, if there are any."""
    if notes:
        say()
    for note in notes:
        say(f"Note: {note}")


def _print_run_times(groups: Sequence[tuple[str, Runs | Analysis]]) -> None:
    """A row for each group of runs, and under it the intervals if it has any."""
    several = any(runs.runs > 1 for _, runs in groups)
    figures = _FIGURES if several else _FIGURES[:1]
    seen = [each for each in _BAD_ENDINGS if any(runs.shares[each] for _, runs in groups)]
    rows = []
    for name, runs in groups:
        wall = runs.wall
        times = [duration(getattr(wall, figure)) for figure in figures]
        rows.append([name, *times, *(percent(runs.shares[each]) for each in seen)])
        for end, title in enumerate(("  95% interval from", "  to") if wall.intervals else ()):
            ends = [wall.intervals.get(figure) for figure in figures]
            rows.append([title, *(duration(e[end]) if e else "" for e in ends), *[""] * len(seen)])
    print_table(["", *(figures if several else ["run time"]), *seen], rows)


def _print_ports(analysis: Analysis, title: str = "port") -> None:
    """Each port's use and waiting, and under it those of its rates."""
    rows = []
    for name, port in analysis.ports.items():
        wait = port.queue.for_slots if port.rates else port.queue.mean
        use = [percent(port.utilization), percent(port.offered_load), duration(wait)]
        rows.append(
            [name, formatting.size(port.slots), f"{port.busy:,.1f}", f"{port.peak:,}", *use]
        )
        for rate in port.rates:
            use = [percent(rate.utilization), percent(rate.offered_load), duration(rate.wait)]
            rows.append([f"  {formatting.rate(rate.limit, rate.per, rate.unit)}", "", "", "", *use])
    print_table([title, "slots", "mean busy", "peak", "use", "offered load", "wait per op"], rows)


def _print_path(analysis: Analysis) -> None:
    trace, stages = analysis.examples[0].trace, ("held", "queue", "run", "backoff")
    shown = [stage for stage in stages if stage == "run" or getattr(analysis.path_time, stage)]
    rows = [
        [step.label, trace.ops[step.label].port]
        + [duration(getattr(step.timing, stage)) for stage in shown]
        for step in analysis.critical_path
    ]
    if len(rows) > _MOST_STEPS:
        half = _MOST_STEPS // 2
        rows[half:-half] = [[f"({len(rows) - 2 * half:,} more)", "", *[""] * len(shown)]]
    if analysis.journal_time:
        journal = [duration(analysis.journal_time) if stage == "run" else "" for stage in shown]
        rows.append(["(commit and undo)", "", *journal])
    print_table(["critical path", "port", *shown], rows, left=2)


def _print_ops(analysis: Analysis) -> None:
    rows = [
        [
            f"{op.workload}: {op.label}" if analysis.workloads and op.workload else op.label,
            op.port,
            duration(op.queue),
            duration(op.run),
            percent(op.critical),
            duration(op.on_path),
        ]
        for op in analysis.ops[:_MOST_ROWS]
    ]
    if len(analysis.ops) > _MOST_ROWS:
        rows.append([f"({len(analysis.ops) - _MOST_ROWS:,} more in --json)", *[""] * 5])
    headers = ["op", "port", "queue", "run", "on critical path", "time on it"]
    print_table(headers, rows, left=2)


def _print_gains(analysis: Analysis) -> None:
    several = analysis.runs > 1
    rows = [
        [
            gain.change,
            duration(gain.mean),
            span(gain.interval),
            duration(gain.p95) if several else "",
        ]
        for gain in analysis.gains
    ]
    if rows:
        print_table(["what if", "saves", "95% interval", "off p95"], rows)


def print_sweep(sweep: Sweep) -> None:
    """What `sweep` prints."""
    _print_opening(_heading(sweep), sweep.conclusion)
    _print_points([(point, _outcome(point)) for point in sweep.points])
    _print_notes(sweep.notes)


def print_plan(plan: Plan) -> None:
    """What `plan` prints."""
    _print_opening(_heading(plan), plan.conclusion)
    rows = []
    for point in plan.points:
        if point.slots != plan.slots:
            rows.append(
                (point, "unconfirmed" if point.slots in plan.unconfirmed else _outcome(point))
            )
            continue
        rows.append((point, "chosen"))
        if plan.confirmation and plan.confirmation != point:
            rows.append((plan.confirmation, "fresh seeds"))
    _print_points(rows)
    _print_ports(plan.analysis)
    _print_notes(plan.notes)


def _heading(result: Sweep | Plan) -> str:
    if result.replications == 1:
        return f"{result.name}: one replication at each size"
    draws = f"{result.replications:,} replications from seed {result.seed}"
    return f"{result.name}: the same {draws} at each size"


def _outcome(point: Point) -> str:
    if point.overloaded:
        return "overloaded"
    return "" if not point.verdicts else "meets" if point.met else "misses"


def _print_points(remarked: Sequence[tuple[Point, str]]) -> None:
    """A row for each point. Of many in a row that read alike, only the first and the last."""
    spread = any(point.wall.mean != point.wall.max for point, _ in remarked)
    rows = []
    for point, remark in remarked:
        figures = _figures(point, spread=spread)
        missed = 1 - point.shares["succeeded"]
        figures.append(("not succeeded", percent(missed) if missed else ""))
        headers = [*point.slots, "cost", *(header for header, _ in figures), ""]
        sizes = [*map(formatting.size, point.slots.values()), formatting.cost(point.cost)]
        findings = ["" if point.overloaded else figure for _, figure in figures]
        rows.append((sizes, [*findings, remark]))
    shown = []
    for _, group in groupby(rows, key=lambda row: (row[0][:-2], row[1])):
        alike = [[*sizes, *findings] for sizes, findings in group]
        if len(alike) > _MOST_ALIKE:
            alike[1:-1] = [["...", *[""] * (len(headers) - 1)]]
        shown += alike
    print_table(headers, shown, left=0)


def _figures(point: Point, *, spread: bool) -> list[tuple[str, str]]:
    """What the targets ask about or, with none, the usual figures."""
    wall = point.wall
    if point.verdicts:
        return [cell for verdict in point.verdicts for cell in _verdict_cells(verdict)]
    if not spread:
        return [("run time", duration(wall.mean))]
    return [
        ("mean", duration(wall.mean)),
        ("p50", duration(wall.p50)),
        ("p95", duration(wall.p95)),
        ("95% interval", span(wall.intervals.get("p95"))),
        *((f"{name} p95", duration(runs.wall.p95)) for name, runs in point.workloads.items()),
    ]


def _verdict_cells(verdict: Verdict) -> list[tuple[str, str]]:
    return [
        (verdict.target.text, duration(verdict.value)),
        ("95% interval", span(verdict.interval)),
    ]
