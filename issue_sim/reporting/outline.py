"""The outline of the report on each kind of result, and the sections that only one kind has."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from issue_sim import formatting, results
from issue_sim.formatting import cost, counted, listed, shortened
from issue_sim.reporting import charts, runs
from issue_sim.reporting.charts import GREEN, INK, MUTED, RED, Chart, Pen, Unit, axis, unit_for
from issue_sim.reporting.histories import periods_section, range_section, record_section
from issue_sim.reporting.parts import Report, Section, Table, Tile, interval_detail
from issue_sim.reporting.points import along, by_cost, in_words, point_charts, points_table, varied
from issue_sim.results import Analysis, Difference, Plan, Point, Study, Sweep, Target

Reportable = Analysis | Sweep | Plan | Study

_MOST_TILES = 6


def outline(result: Reportable) -> Report:
    """A result's conclusion, what that rests on, and the figures behind it."""
    if isinstance(result, Analysis) and result.simulated:
        return _rehearsal(result, result.simulated)
    if not isinstance(result, Reportable):
        raise TypeError(f"a {type(result).__name__} is not a result of the planner")
    report = partial(Report, result.name, result.conclusion, result.notes)
    record = [record_section(result.record)] if result.record else []
    if isinstance(result, Analysis):
        kind, tiles = f"{result.source.capitalize()} runs", [*runs.analysis_tiles(result)]
        sections = [*record, *runs.analysis_sections(result)]
        return report(
            kind, _runs_behind(result), tiles, sections, "bad" if result.overloaded else "plain"
        )
    if isinstance(result, Sweep):
        best = next(p for p in result.points if varied(p) == {**result.best, **result.settings})
        sections = [_curve(result, best), *record, *_closer_look(result.analysis, best)]
        return report("Sweep", _basis(result), [], sections)
    if isinstance(result, Plan):
        shown = result.confirmation or result.points[-1]
        sections = [range_section(result)] if result.range else []
        sections.append(_curve(result, shown))
        sections += [periods_section(result)] if len(result.periods) > 1 else []
        sections += [*record, *_closer_look(result.analysis, shown, printed=("by-time", "load"))]
        tiles, basis = [*_plan_tiles(result)], _basis(result)
        return report("Capacity plan", basis, tiles, sections, "good" if result.feasible else "bad")
    levels = {"Most traffic": result.traffic, "Safe traffic": result.safe_traffic}
    tiles = [Tile(name, f"{at:g} times", "That of today") for name, at in levels.items() if at]
    kind, sections_of = _STUDIES[result.question]
    sections = sections_of(result) if result.points else []
    return report(kind, _basis(result), tiles, [*sections, *record])


def _runs_behind(analysis: Analysis) -> str:
    played = counted(analysis.runs, f"{analysis.source} run")
    if not analysis.random:
        return f"{played}, the same for every seed"
    if analysis.replications == 1:
        return played
    return f"{played} in {analysis.replications:,} replications from seed {analysis.seed}"


def _basis(result: Sweep | Plan | Study) -> str:
    counts = [point.replications for point in result.points if not point.overloaded]
    least, most = min(counts, default=1), max(counts, default=1)
    each = "for each row" if isinstance(result, Study) else "at each size"
    if most == 1:
        return f"played once {each}"
    how_many = f"the same {most:,}" if least == most else f"{least:,} to {most:,}"
    return f"{how_many} replications from seed {result.seed} {each}"


def _rehearsal(real: Analysis, simulated: Analysis) -> Report:
    """The report on the real runs, with the simulated ones beside them in its tables."""
    report = outline(replace(real, simulated=None))
    sides = [("rehearsed", real), ("simulated", simulated)]
    tables = {
        "distribution": [] if real.overloaded else [runs.run_times_table(sides)],
        "load": [runs.ports_table(analysis, f"port, {side}") for side, analysis in sides],
    }
    sections = [
        replace(each, tables=tables.get(each.id, each.tables), is_printed=each.id in tables)
        for each in report.sections
    ]
    speed = formatting.number(real.speed or 1)
    basis = f"{counted(real.runs, 'run')} on the real runtime at speed {speed}"
    return replace(report, basis=basis, sections=sections)


# Sweeps and plans


def _curve(result: Sweep | Plan, held: Point) -> Section:
    """A chart for each port or setting that varies, with the others as in `held`."""
    points, targets, centre = result.points, result.targets, varied(held)
    names = [name for name in centre if len({varied(point)[name] for point in points}) > 1]
    axes = [along(points, name, held) for name in (names or [*centre])[: charts.MOST_SUBJECTS]]
    is_off_those = any(len(varied(point).items() - centre.items()) > 1 for point in points)
    if is_off_those and (result.priced or len(held.slots) > 1):
        axes.append(by_cost(points, priced=result.priced))
    intro = "The choices share their draws."
    if not all(target.wait for target in targets):
        intro += " A run that does not succeed counts as a miss, unless a history recorded that."
    if max(len(targets), len(names)) > charts.MOST_SUBJECTS:
        intro += f" At most {charts.MOST_SUBJECTS} targets and as many ports are drawn."
    title = f"{_what_is_drawn(targets)} by {'setting' if held.settings else 'number of slots'}"
    safe = _safe(result) if isinstance(result, Plan) else None
    drawn = point_charts(axes, lambda point: "safe" if point is safe else "")
    return _points_section(result, title, intro, drawn)


def _what_is_drawn(targets: Sequence[Target]) -> str:
    if targets and all(target.statistic == "shed" for target in targets):
        return "Runs shed"
    return "Waiting" if targets and all(target.wait for target in targets) else "Run time"


def _points_section(
    result: Sweep | Plan | Study, title: str, intro: str, drawn: Iterable[Chart]
) -> Section:
    if any(point.wall.intervals for point in result.points):
        intro += " Whiskers are 95% intervals."
    return Section("curve", title, intro, [points_table(result)], drawn)


def _closer_look(
    analysis: Analysis | None, point: Point, printed: Sequence[str] = ()
) -> Iterator[Section]:
    """The runs of one point. Their times stand once, in the table of points."""
    if analysis is not None:
        title = f"With {shortened(formatting.chosen(point), 120)}"
        yield Section("rest", title, "The rest of this page shows the runs with this choice.")
        for each in runs.analysis_sections(analysis, point.verdicts):
            tables = [] if each.id == "distribution" else each.tables
            yield replace(each, tables=tables, is_printed=each.id in printed)


def _safe(plan: Plan) -> Point | None:
    wanted = {**(plan.safe or {}), **plan.safe_settings}
    return next((point for point in plan.points if wanted and varied(point) == wanted), None)


def _plan_tiles(plan: Plan) -> Iterator[Tile]:
    """The sizes to buy, what they cost, and how they do against each target."""
    answer, safe = plan.confirmation, _safe(plan)
    if answer is None:
        finding = "Unproven" if plan.unsupported else "Not met"
        yield from (Tile("Target", target.text, finding) for target in plan.targets)
        return
    for port, size in [*answer.slots.items()][:_MOST_TILES]:
        noun = plan.slot.get(port, "slot")
        yield Tile(f"{noun[0].upper()}{noun[1:]}s on {shortened(port)}", in_words(size))
    for key, value in [*answer.settings.items()][:_MOST_TILES]:
        yield Tile(shortened(formatting.key(key)), in_words(value))
    if plan.priced:
        longer = f"{cost(answer.cost_per_month)} a month, {cost(answer.cost_per_run)} a run"
        yield Tile("Cost per hour", cost(answer.cost), longer)
    for verdict in answer.verdicts:
        target = verdict.target
        bounds = interval_detail(formatting.figure_span(target, verdict.interval))
        yield Tile(target.text, formatting.figure(target, verdict.value), bounds)
    if plan.likelihood is not None:
        yield Tile("Chance that it meets", formatting.likelihood(plan.likelihood))
    if safe and varied(safe) != varied(answer):
        monthly = f", for {cost(safe.cost_per_month)} a month" if plan.priced else ""
        yield Tile("To be safe", shortened(_label(safe)), formatting.chosen(safe) + monthly)


def _label(point: Point) -> str:
    return " + ".join(map(in_words, varied(point).values()))


# Studies


def _headroom(study: Study) -> list[Section]:
    def label(point: Point) -> str:
        levels = {"most": study.traffic, "safe": study.safe_traffic}
        return ", ".join(name for name, at in levels.items() if at == point.settings["traffic"])

    drawn = point_charts([along(study.points, "traffic", study.points[0])], label)
    intro = "The same ports, with so many times as many runs."
    return [_points_section(study, f"{_what_is_drawn(study.targets)} by traffic", intro, drawn)]


def _tradeoff(study: Study) -> list[Section]:
    first = study.points[0]
    names = [*(f"slots on {port}" for port in first.slots), *map(formatting.key, first.settings)]
    intro = f"The cheapest choice that meets each level. A label gives the {listed(names)}."
    drawn = point_charts([by_cost(study.points, priced=study.priced, is_joined=True)], _label)
    return [_points_section(study, "The cost of each level", intro, drawn)]


def _comparison(study: Study) -> list[Section]:
    axes = [by_cost(study.points, priced=True)] if study.priced else []
    drawn = point_charts(axes, _label, baseline=study.points[0])
    rows = [
        [name, key, "removed" if to is None else json.dumps(to, ensure_ascii=False, default=str)]
        for name, keys in study.variants.items()
        for key, to in keys.items()
    ]
    changes = Table(["variant", "key", "value"], rows, left=3)
    intro = "All else is as in the model."
    return [
        _points_section(study, "The variants", "Each played the same draws.", drawn),
        Section("changes", "What each variant changes", intro, [changes], is_printed=False),
        _differences(study.differences),
    ]


_STUDIES = {
    "compare": ("Comparison", _comparison),
    "headroom": ("Headroom", _headroom),
    "tradeoff": ("Cost against service", _tradeoff),
}


def _differences(differences: Sequence[Difference]) -> Section:
    rows = []
    for each in differences:
        bounds = " to ".join(_signed(each, end) for end in each.interval or ())
        rows.append([each.variant, _what_changed(each), _signed(each, each.change), bounds])
    table = Table(["variant", "figure", "change", "95% interval"], rows, left=2)
    by_subject = groupby(sorted(differences, key=_what_changed), _what_changed)
    drawn = (_differences_chart(subject, [*found]) for subject, found in by_subject)
    intro = "An interval that leaves out zero is a difference that chance does not explain."
    return Section("differences", "Differences from the model as it is", intro, [table], drawn)


def _differences_chart(subject: str, found: Sequence[Difference]) -> Chart:
    ends = [each.interval or (each.change, each.change) for each in found]
    largest, statistic = max(abs(end) for both in ends for end in both), found[0].statistic
    unit = Unit("cost", 1) if statistic == results.COST else unit_for(largest, statistic)
    changes = axis(f"change in {unit.name}")
    names = charts.named_rows([each.variant for each in found])
    chart = Chart(subject, height=110 + 30 * len(found), xaxis=changes, yaxis=names)
    chart.rule(Pen("", INK), "x", 0)
    for row, (each, (low, high)) in enumerate(zip(found, ends, strict=True)):
        pen = Pen("Higher", RED, "●") if low > 0 else Pen("Lower", GREEN, "●")
        if low <= 0 <= high:
            pen = Pen("No clear difference", MUTED, "●")
        at, tip = unit.scaled([each.change]), charts.literal(_signed(each, each.change))
        chart.draw(pen, at, [row], [tip], error_x=charts.whiskers(at, [unit.scaled([low, high])]))
    return chart


def _what_changed(change: Difference) -> str:
    """The figure that changed, as a target writes it, and whose it is."""
    figure = ".".join(filter(None, (change.port, "wait" if change.wait else "", change.statistic)))
    name = "cost a month" if change.statistic == results.COST else figure
    return ": ".join(filter(None, (change.workload, change.tenant, name)))


def _signed(change: Difference, amount: float) -> str:
    """An amount of the figure that changed, with its sign."""
    size = formatting.figure(Target(change.statistic, 0), abs(amount))
    size = cost(abs(amount)) if change.statistic == results.COST else size
    return f"{'-' if amount < 0 else '+'}{size}" if amount else "none"
