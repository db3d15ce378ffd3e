"""The sections and headline figures of an analysis: how runs went at one choice of sizes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf, isfinite
from statistics import fmean

from issue_sim import formatting
from issue_sim.formatting import counted, duration, percent, shortened, span
from issue_sim.reporting.charts import BLUE, GREEN, INK, ORANGE, Chart, Pen, axis, tooltip, unit_for
from issue_sim.reporting.parts import Section, Table, Tile, interval_detail, rows_left_out
from issue_sim.reporting.points import TARGET
from issue_sim.reporting.timeline import STAGES, timeline_section
from issue_sim.results import Analysis, Histogram, LoadCurve, PortUse, Runs, TimeOfPeriod, Verdict

_MOST_ROWS = 8
_MOST_STEPS = 16
_MOST_STRETCHES = 6
_MOST_TICKS = 7
_MOST_PORTS = 12
_MOST_GROUPS = 4
_STATISTICS = {
    "mean": "Mean run time",
    "p50": "Median (p50)",
    "p95": "95% end within (p95)",
    "p99": "99% end within (p99)",
}
_SIZE = Pen("The port's size", INK, "dashes")


def analysis_sections(analysis: Analysis, verdicts: Sequence[Verdict] = ()) -> Iterator[Section]:
    """The sections of an analysis. Overload leaves out those whose times are not steady."""
    if analysis.examples:
        yield timeline_section(analysis.examples)
    yield _distribution(analysis, verdicts)
    if analysis.by_time and not analysis.overloaded:
        yield _by_time(analysis.by_time)
    if analysis.ports:
        yield _load(analysis)
    if analysis.ops and (analysis.runs == 1 or not analysis.overloaded):
        yield _path(analysis)
    if analysis.gains:
        yield _gains(analysis)


def analysis_tiles(analysis: Analysis) -> Iterator[Tile]:
    """Run times and success, for each workload or tenant if there are several."""
    tenants = analysis.tenants if len(analysis.tenants) <= _MOST_GROUPS else {}
    if not analysis.wall.steady:
        yield Tile("Run time", "Overloaded", "It grows as long as runs arrive")
        yield from _tiles(analysis, [])
    elif groups := _busiest(analysis, _MOST_GROUPS) or tenants:
        for name, runs in groups.items():
            for tile in _tiles(runs, ["mean", "p95"]):
                yield tile._replace(name=f"{shortened(name)}: {tile.name.lower()}")
    else:
        yield from _tiles(analysis, [*_STATISTICS])


def _tiles(runs: Runs, statistics: Sequence[str]) -> Iterator[Tile]:
    if runs.runs == 1 and statistics:
        yield Tile("Run time", duration(runs.wall.mean))
    for name in statistics if runs.runs > 1 else ():
        bounds = interval_detail(span(runs.wall.intervals.get(name)))
        yield Tile(_STATISTICS[name], duration(getattr(runs.wall, name)), bounds)
    others = [f"{percent(share)} {ending}" for ending, share in _failures(runs).items() if share]
    yield Tile("Runs that succeed", percent(runs.shares["succeeded"]), ", ".join(others))


def _failures(runs: Runs) -> dict[str, float]:
    shares = {ending: share for ending, share in runs.shares.items() if ending != "succeeded"}
    return {**shares, "shed": runs.shed}


def _busiest(analysis: Analysis, most: int) -> dict[str, Runs]:
    return dict(sorted(analysis.workloads.items(), key=lambda named: -named[1].runs)[:most])


# Run times


def _distribution(analysis: Analysis, verdicts: Sequence[Verdict]) -> Section:
    intro = "How long each run took, from its arrival to its end. Failed runs are included."
    if not analysis.wall.steady:
        intro += (
            " Under overload each run waits longer than the one before, so this shape depends on "
            "how many were played and predicts nothing."
        )
    tenants = [(f"tenant {name}", runs) for name, runs in analysis.tenants.items()][:_MOST_ROWS]
    groups = [*_busiest(analysis, _MOST_ROWS).items(), *tenants]
    groups.append(("all runs" if groups else "run time", analysis))
    tables = [run_times_table(groups)] if analysis.runs > 1 and not analysis.overloaded else []
    return Section("distribution", "Run times", intro, tables, _histograms(analysis, verdicts))


def run_times_table(groups: Sequence[tuple[str, Runs]]) -> Table:
    """A row for each group of runs, and under it the intervals if it has any."""
    statistics = [*_STATISTICS] if any(runs.runs > 1 for _, runs in groups) else ["mean"]
    failures = [_failures(runs) for _, runs in groups]
    endings = [ending for ending in failures[0] if any(each[ending] for each in failures)]
    rows = []
    for (name, runs), shares in zip(groups, failures, strict=True):
        times = [duration(getattr(runs.wall, statistic)) for statistic in statistics]
        rows.append([name, *times, *(percent(shares[ending]) for ending in endings)])
        intervals = [runs.wall.intervals.get(statistic) for statistic in statistics]
        for end, title in enumerate(("  95% interval from", "  to") if any(intervals) else ()):
            rows.append([title, *(_bound(each[end]) if each else "" for each in intervals)])
    return Table(["", *statistics, *endings], rows)


def _bound(seconds: float) -> str:
    return "unknown" if seconds == inf else duration(seconds)


def _histograms(analysis: Analysis, verdicts: Sequence[Verdict]) -> Iterator[Chart]:
    """One for each of a few workloads, or one of all runs.

    A target counts a failed run as endless, so its p95 is not that of the bars. Where there are
    verdicts, theirs are the only figures marked.
    """
    few = analysis.workloads if len(analysis.workloads) <= _MOST_GROUPS else {}
    groups: Sequence[tuple[str | None, Runs]] = [*few.items()] or [(None, analysis)]
    for name, runs in groups:
        own = [
            each
            for each in verdicts
            if each.target.statistic != "shed" and not (each.target.tenant or each.target.wait)
            if each.target.workload == name or not analysis.workloads
        ]
        marks = {each.target.statistic: each.value for each in own}
        if not own and runs.runs > 1:
            marks = {"p50": runs.wall.p50, "p95": runs.wall.p95, "p99": runs.wall.p99}
        limits, steady = [each.target.limit for each in own], marks if analysis.wall.steady else {}
        yield _histogram(name or "", analysis.histograms[name], steady, limits)


def _histogram(
    title: str, histogram: Histogram, marks: Mapping[str, float], limits: Sequence[float]
) -> Chart:
    edges, counts, bins = histogram.edges, histogram.counts, list(pairwise(histogram.edges))
    limits = [limit for limit in limits if limit <= 3 * edges[-1]]  # Others would squeeze the bars.
    low, high = min([edges[0] if bins[1:] else 0, *limits]), max([edges[-1], *limits])
    unit, margin = unit_for(edges[-1]), (high - low) / 8  # Room for the labels of rules.
    times = axis(f"run time in {unit.name}", range=unit.scaled([low - margin, high + margin / 4]))
    runs = axis("runs", fixedrange=True, dtick=1 if max(counts) < 6 else None)
    chart = Chart(title, height=300 if bins[1:] else 190, xaxis=times, yaxis=runs)
    tips = [tooltip(span(each), counted(n, "run")) for each, n in zip(bins, counts, strict=True)]
    middles, widths = unit.scaled(map(fmean, bins)), unit.scaled(end - begin for begin, end in bins)
    chart.draw(Pen("", BLUE), middles, counts, tips, width=widths, opacity=0.5)
    for name, at in marks.items():
        if isfinite(at):
            chart.rule(Pen("", INK), "x", at / unit.size, name)
    for limit in limits:
        chart.rule(TARGET, "x", limit / unit.size, "target")
    return chart


def _by_time(stretches: Sequence[TimeOfPeriod]) -> Section:
    """The section on times of arrival. Of many stretches, its table has the longest waits."""
    longest = sorted(stretches, key=lambda each: (not each.worst, -each.wait))[:_MOST_STRETCHES]
    rows = []
    for each in sorted(longest, key=lambda each: each.begin):
        times = map(duration, (each.wait, each.mean, each.p95))
        rows.append([each.label, percent(each.share), *times, "worst" if each.worst else ""])
    rows += rows_left_out(len(stretches) - len(longest))
    table = Table(["arriving from", "of runs", "wait", "mean", "p95", ""], rows)
    intro = "Traffic follows a pattern, so a figure for all runs hides the busy hours."
    return Section("by-time", "By time of arrival", intro, [table], _by_time_chart(stretches))


def _by_time_chart(stretches: Sequence[TimeOfPeriod]) -> Iterator[Chart]:
    unit = unit_for(max(each.p95 for each in stretches))
    begins, labels = [each.begin for each in stretches], [each.label for each in stretches]
    stride = 1 + (len(stretches) - 1) // _MOST_TICKS
    arrivals = axis("time of arrival", tickvals=begins[::stride], ticktext=labels[::stride])
    chart = Chart("", xaxis=arrivals, yaxis=axis(unit.name, rangemode="tozero"))
    for pen, times in (
        (Pen("Mean wait on the critical path", ORANGE), [each.wait for each in stretches]),
        (Pen("Mean run time", GREEN, "line"), [each.mean for each in stretches]),
        (Pen("p95", BLUE, "line"), [each.p95 for each in stretches]),
    ):
        tips = [
            tooltip(f"from {label}", f"{pen.text}: {duration(seconds)}")
            for label, seconds in zip(labels, times, strict=True)
        ]
        chart.draw(pen, begins, unit.scaled(times), tips)
    yield chart


# Ports


def _load(analysis: Analysis) -> Section:
    def pressure(name: str) -> tuple[bool, float, float, float]:
        use = analysis.ports[name]
        return use.overloaded, use.waiting, use.utilization or 0.0, use.busy

    loaded = [name for name in analysis.ports if name in analysis.load and analysis.load[name].busy]
    drawn = sorted(loaded, key=pressure, reverse=True)[:_MOST_PORTS]
    intro = "How full each port was, and how many ops stood in its queue."
    if analysis.replications > 1:
        intro += " The charts show the first replication; the table covers them all."
    if len(drawn) < len(loaded):
        intro += f" The {len(drawn)} most crowded of {len(loaded):,} ports are drawn."
    charts = (_load_chart(name, analysis.ports[name], analysis.load[name]) for name in drawn)
    return Section("load", "Port load", intro, [ports_table(analysis)], charts)


def ports_table(analysis: Analysis, title: str = "port") -> Table:
    """Each port's use and waiting, and under it those of its rates."""
    rows = []
    for name, port in analysis.ports.items():
        use = [percent(port.utilization), percent(port.offered_load), duration(port.queue.mean)]
        size = [formatting.size(port.slots), f"{port.busy:,.1f}", f"{port.peak:,}"]
        rows.append([f"{name} ({port.slot}s)" if port.slot else name, *size, *use])
        if port.queue.other and port.queue.for_other:
            rows.append([f"  {port.queue.other}", *[""] * 5, duration(port.queue.for_other)])
        for rate in port.rates:
            use = [percent(rate.utilization), percent(rate.offered_load), duration(rate.wait)]
            rows.append([f"  {formatting.rate(rate.limit, rate.per, rate.unit)}", "", "", "", *use])
    notes = []
    if any(port.offered_load is not None for port in analysis.ports.values()):
        notes.append("Offered load is the work that arrives, as a share of what can be served.")
    if len(rows) > len(analysis.ports):
        notes.append("The waits under a port are parts of its own.")
    headers = [title, "slots", "mean busy", "peak", "use", "offered load", "wait per op"]
    return Table(headers, rows, note=" ".join(notes))


def _load_chart(name: str, use: PortUse, curve: LoadCurve) -> Chart:
    caption = "Unbounded" if use.slots is None else counted(use.slots, "slot")
    if curve.slots:
        caption = f"Its size varies, with a mean of {fmean(curve.slots):,.1f}"
    if use.utilization is not None:
        caption += f", {percent(use.utilization)} used"
    unit = unit_for(curve.edges[-1])
    chart = Chart(
        name,
        f"{caption}, overloaded." if use.overloaded else f"{caption}.",
        height=280,
        xaxis=axis(f"{unit.name} since the first run began", anchor="y2"),
        yaxis=axis("in use", domain=[0.44, 1], rangemode="tozero", fixedrange=True),
        yaxis2=axis("queued", domain=[0, 0.35], range=[0, max(1, *curve.waiting)], fixedrange=True),
        hovermode="x",
    )
    edges, stretches = unit.scaled(curve.edges), pairwise(curve.edges)
    tips = [
        tooltip(span(stretch), f"{busy:,.1f} slots in use", f"{waiting:,.1f} ops queued")
        for stretch, busy, waiting in zip(stretches, curve.busy, curve.waiting, strict=True)
    ]
    # A step is drawn up to the next point, so the last level is given twice.
    for pen, levels, yaxis in (
        (Pen("Slots in use", BLUE, "area"), curve.busy, "y"),
        (Pen("Ops queued", ORANGE, "area"), curve.waiting, "y2"),
    ):
        chart.draw(pen, edges, [*levels, levels[-1]], [*tips, tips[-1]], yaxis=yaxis)
    if curve.slots:
        chart.draw(_SIZE, edges, [*curve.slots, curve.slots[-1]])
    elif use.slots is not None:
        chart.rule(_SIZE, "y", use.slots)
    return chart


# Where the time goes, and what would save some


def _path(analysis: Analysis) -> Section:
    tables = [_steps_table(analysis) if analysis.runs == 1 else _ops_table(analysis)]
    if analysis.workloads:  # The mean run of unlike workloads is like none of them.
        intro = "The ops that add most to their workload's critical path."
        return Section("path", "Where the time goes", intro, tables)
    intro = "The mean critical path, split by what its ops were doing, and the ops that add to it."
    return Section("path", "Where the time goes", intro, tables, _path_chart(analysis))


def _path_chart(analysis: Analysis) -> Iterator[Chart]:
    path = analysis.path_time
    times = {
        STAGES["held"]: path.held,
        STAGES["queued"]: path.queue,
        STAGES["running"]: path.run,
        STAGES["backoff"]: path.backoff,
        Pen("Committing or undoing effects", GREEN): analysis.journal_time,
    }
    unit = unit_for(sum(times.values()))
    chart = Chart("", height=120, xaxis=axis(unit.name), yaxis={"visible": False}, barmode="stack")
    for pen, seconds in times.items():
        if seconds:
            text = f"{pen.text}: {duration(seconds)}"
            chart.draw(Pen(text, pen.colour), [seconds / unit.size], [0], [text], orientation="h")
    yield chart


def _steps_table(analysis: Analysis) -> Table:
    """The critical path of the only run."""
    ops, stages = analysis.examples[0].trace.ops, ("held", "queue", "run", "backoff")
    shown = [stage for stage in stages if stage == "run" or getattr(analysis.path_time, stage)]
    rows = [
        [step.label, ops[step.label].port, *(duration(getattr(step.timing, s)) for s in shown)]
        for step in analysis.critical_path
    ]
    if len(rows) > _MOST_STEPS:
        half = _MOST_STEPS // 2
        rows[half:-half] = [[f"({len(rows) - _MOST_STEPS:,} more)"]]
    if analysis.journal_time:
        journal = [duration(analysis.journal_time) if stage == "run" else "" for stage in shown]
        rows.append(["(commit and undo)", "", *journal])
    return Table(["critical path", "port", *shown], rows, left=2)


def _ops_table(analysis: Analysis) -> Table:
    rows = []
    for op in analysis.ops[:_MOST_ROWS]:
        name = f"{op.workload}: {op.label}" if analysis.workloads and op.workload else op.label
        on_path = [] if op.nested else [percent(op.critical), duration(op.on_path)]
        rows.append([name, op.port, duration(op.queue), duration(op.run), *on_path])
    rows += rows_left_out(len(analysis.ops) - _MOST_ROWS)
    note = "A fan-out's children count as one op."
    if any(op.nested for op in analysis.ops):
        note += " The time of a nested run counts towards the op that it runs inside."
    return Table(["op", "port", "queue", "run", "on critical path", "time on it"], rows, 2, note)


def _gains(analysis: Analysis) -> Section:
    rows = []
    for gain in analysis.gains:
        p95 = duration(gain.p95) if analysis.runs > 1 else ""
        rows.append([gain.change, duration(gain.mean), span(gain.interval), p95])
    table = Table(["what if", "saves", "95% interval", "off p95"], rows)
    intro = "Each change was simulated on the same draws. A negative saving is a slowdown."
    return Section("gains", "What would help", intro, [table])
