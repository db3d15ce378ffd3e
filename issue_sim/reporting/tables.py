"""The figures of a result as tables, the same in a terminal and on a page."""

from collections.abc import Sequence
from itertools import groupby

from issue_sim.measure import formatting
from issue_sim.measure.formatting import duration, percent, span
from issue_sim.measure.results import Analysis, Plan, Point, Runs, Sweep
from issue_sim.reporting.parts import Table

STATISTICS = ("mean", "p50", "p95", "p99")

_MOST_ROWS = 8
_MOST_STEPS = 16
_MOST_ALIKE = 3
_BAD_ENDINGS = ("failed", "aborted", "abandoned", "suspended")


def busiest(analysis: Analysis, most: int) -> list[tuple[str, Runs]]:
    """The workloads with the most runs."""
    return sorted(analysis.workloads.items(), key=lambda named: -named[1].runs)[:most]


def workloads(analysis: Analysis) -> Table:
    """The run times of each workload, and of all."""
    whole = "all runs" if analysis.workloads else "run time"
    return run_times([*busiest(analysis, _MOST_ROWS), (whole, analysis)])


def run_times(groups: Sequence[tuple[str, Runs | Analysis]]) -> Table:
    """A row for each group of runs, and under it the intervals if it has any."""
    several = any(runs.runs > 1 for _, runs in groups)
    figures = STATISTICS if several else STATISTICS[:1]
    seen = [each for each in _BAD_ENDINGS if any(runs.shares[each] for _, runs in groups)]
    rows = []
    for name, runs in groups:
        wall = runs.wall
        times = [duration(getattr(wall, figure)) for figure in figures]
        rows.append([name, *times, *(percent(runs.shares[each]) for each in seen)])
        for end, title in enumerate(("  95% interval from", "  to") if wall.intervals else ()):
            ends = [wall.intervals.get(figure) for figure in figures]
            rows.append([title, *(_bound(each[end]) if each else "" for each in ends)])
    return Table.of(["", *(figures if several else ["run time"]), *seen], rows)


def _bound(seconds: float) -> str:
    return "unknown" if seconds == float("inf") else duration(seconds)


def ports(analysis: Analysis, title: str = "port") -> Table:
    """Each port's use and waiting, and under it those of its rates."""
    rows = []
    for name, port in analysis.ports.items():
        use = [percent(port.utilization), percent(port.offered_load), duration(port.queue.mean)]
        rows.append(
            [name, formatting.size(port.slots), f"{port.busy:,.1f}", f"{port.peak:,}", *use]
        )
        for rate in port.rates:
            use = [percent(rate.utilization), percent(rate.offered_load), duration(rate.wait)]
            rows.append([f"  {formatting.rate(rate.limit, rate.per, rate.unit)}", "", "", "", *use])
    legend = []
    if any(port.offered_load is not None for port in analysis.ports.values()):
        legend.append("Offered load is the work that arrives, as a share of what can be served.")
    if any(port.rates for port in analysis.ports.values()):
        legend.append("The wait for a rate is part of its port's wait.")
    headers = [title, "slots", "mean busy", "peak", "use", "offered load", "wait per op"]
    return Table.of(headers, rows, legend=" ".join(legend))


def path(analysis: Analysis) -> Table:
    """The steps of the only run's critical path."""
    trace, stages = analysis.examples[0].trace, ("held", "queue", "run", "backoff")
    shown = [stage for stage in stages if stage == "run" or getattr(analysis.path_time, stage)]
    rows = [
        [step.label, trace.ops[step.label].port]
        + [duration(getattr(step.timing, stage)) for stage in shown]
        for step in analysis.critical_path
    ]
    if len(rows) > _MOST_STEPS:
        half = _MOST_STEPS // 2
        rows[half:-half] = [[f"({len(rows) - 2 * half:,} more)"]]
    if analysis.journal_time:
        journal = [duration(analysis.journal_time) if stage == "run" else "" for stage in shown]
        rows.append(["(commit and undo)", "", *journal])
    return Table.of(["critical path", "port", *shown], rows, left=2)


def ops(analysis: Analysis) -> Table:
    """The ops that add most to the critical path."""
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
        rows.append([f"({len(analysis.ops) - _MOST_ROWS:,} more in --json)"])
    headers = ["op", "port", "queue", "run", "on critical path", "time on it"]
    return Table.of(headers, rows, left=2, legend="A fan-out's children count as one op.")


def gains(analysis: Analysis) -> Table:
    """What each change saved."""
    several = analysis.runs > 1
    rows = [
        [gain.change, duration(gain.mean), span(gain.interval), duration(gain.p95) * several]
        for gain in analysis.gains
    ]
    return Table.of(["what if", "saves", "95% interval", "off p95"], rows)


def outcome(point: Point, result: Sweep | Plan) -> str:
    """The one word for a choice of sizes."""
    if point.overloaded:
        return "overloaded"
    if isinstance(result, Plan) and point.slots == result.slots:
        return "chosen"
    if isinstance(result, Plan) and point.slots in result.unconfirmed:
        return "unconfirmed"
    return "" if not point.verdicts else "meets" if point.met else "misses"


def points(result: Sweep | Plan) -> Table:
    """A row for each point. Of many in a row that read alike, only the first and the last."""
    spread = any(point.wall.mean != point.wall.max for point in result.points)
    rows = []
    for point in result.points:
        figures = _figures(point, spread=spread)
        missed = 1 - point.shares["succeeded"]
        figures.append(("not succeeded", percent(missed) if missed else ""))
        headers = [*point.slots, "cost", *(header for header, _ in figures), ""]
        sizes = [*map(formatting.size, point.slots.values()), formatting.cost(point.cost)]
        findings = ["" if point.overloaded else figure for _, figure in figures]
        rows.append((sizes, [*findings, outcome(point, result)]))
    shown = []
    for _, group in groupby(rows, key=lambda row: (row[0][:-2], row[1])):
        alike = [[*sizes, *findings] for sizes, findings in group]
        if len(alike) > _MOST_ALIKE:
            alike[1:-1] = [["..."]]
        shown += alike
    chosen = next((place for place, row in enumerate(shown) if row[-1] == "chosen"), None)
    return Table.of(headers, shown, left=0, marked=chosen)


def _figures(point: Point, *, spread: bool) -> list[tuple[str, str]]:
    """What the targets ask about or, with none, the usual figures."""
    wall = point.wall
    if point.verdicts:
        return [
            cell
            for verdict in point.verdicts
            for cell in (
                (verdict.target.text, duration(verdict.value)),
                ("95% interval", span(verdict.interval)),
            )
        ]
    if not spread:
        return [("run time", duration(wall.mean))]
    return [
        ("mean", duration(wall.mean)),
        ("p50", duration(wall.p50)),
        ("p95", duration(wall.p95)),
        ("95% interval", span(wall.intervals.get("p95"))),
        *((f"{name} p95", duration(runs.wall.p95)) for name, runs in point.workloads.items()),
    ]
