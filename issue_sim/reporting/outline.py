"""What the page says for each kind of result, and in which order."""

from collections.abc import Sequence

from issue_sim.measure import formatting
from issue_sim.measure.results import Analysis, Interval, Plan, Slots, Sweep, Target
from issue_sim.reporting import style, tables
from issue_sim.reporting.curve import curve_section
from issue_sim.reporting.distribution import distribution_section
from issue_sim.reporting.load import load_section
from issue_sim.reporting.parts import Page, Section, Share, Tile
from issue_sim.reporting.text import shortened
from issue_sim.reporting.timeline import timeline_section

_MOST_SIZE_TILES = 6


def outline(result: Analysis | Sweep | Plan) -> Page:
    """The page for a result."""
    match result:
        case Analysis():
            return _analysis_page(result)
        case Sweep():
            return _sweep_page(result)
        case Plan():
            return _plan_page(result)
    raise TypeError(f"a page shows an Analysis, a Sweep or a Plan, not {type(result).__name__}")


def _analysis_page(analysis: Analysis) -> Page:
    return Page(
        analysis.name,
        f"{analysis.source.capitalize()} runs",
        _basis(formatting.counted(analysis.runs, "run"), analysis.replications, analysis.seed),
        analysis.conclusion,
        "bad" if analysis.overloaded else "plain",
        _analysis_tiles(analysis),
        analysis.notes,
        _analysis_sections(analysis),
    )


def _sweep_page(sweep: Sweep) -> Page:
    closer = _analysis_sections(sweep.analysis, sweep.targets) if sweep.analysis else []
    return Page(
        sweep.name,
        "Sweep",
        _basis(formatting.counted(len(sweep.points), "size"), sweep.replications, sweep.seed),
        sweep.conclusion,
        "plain",
        (),
        sweep.notes,
        [curve_section(sweep.points, sweep.targets, held=sweep.best), *closer],
        _the_rest(sweep.best) if closer else "",
    )


def _plan_page(plan: Plan) -> Page:
    """A plan's curve is the evidence for its conclusion, so it comes first."""
    shown = plan.slots or plan.points[-1].slots
    curve = curve_section(
        plan.points, plan.targets, held=shown, answer=plan.slots, unconfirmed=plan.unconfirmed
    )
    return Page(
        plan.name,
        "Capacity plan",
        _basis(
            formatting.counted(max(plan.tried, len(plan.points)), "size"),
            plan.replications,
            plan.seed,
        ),
        plan.conclusion,
        "good" if plan.feasible else "bad",
        _plan_tiles(plan),
        plan.notes,
        [curve, *_analysis_sections(plan.analysis, plan.targets)],
        _the_rest(shown),
    )


def _the_rest(slots: Slots) -> str:
    return f"The rest of this page shows the runs with {shortened(formatting.sizes(slots))}."


def _basis(what: str, replications: int, seed: int | None) -> str:
    parts = [what]
    if replications > 1:
        parts.append(formatting.counted(replications, "replication"))
    if seed is not None:
        parts.append(f"seed {seed}")
    return " · ".join(parts)


def _spread(interval: Interval | None) -> str:
    unbroken = formatting.span(interval).replace(" ", "\N{NO-BREAK SPACE}")
    return f"95% interval: {unbroken}" if interval else ""


def _analysis_tiles(analysis: Analysis) -> list[Tile]:
    wall = analysis.wall
    if not wall.steady:
        tiles = [Tile("Run time", "Overloaded", "It grows as long as runs arrive")]
    elif analysis.runs == 1:
        tiles = [Tile("Run time", formatting.duration(wall.mean))]
    else:
        tiles = [
            Tile(title, formatting.duration(getattr(wall, name)), _spread(wall.intervals.get(name)))
            for name, title in zip(
                tables.STATISTICS,
                ("Mean run time", "Median (p50)", "95% end within (p95)", "99% end within (p99)"),
                strict=True,
            )
        ]
    if analysis.recorded is not None:
        tiles.append(Tile("Recorded run time", formatting.duration(analysis.recorded)))
    return [*tiles, _success_tile(analysis)]


def _success_tile(analysis: Analysis) -> Tile:
    others = [
        f"{formatting.percent(share)} {status}"
        for status, share in analysis.shares.items()
        if share and status != "succeeded"
    ]
    share = formatting.percent(analysis.shares.get("succeeded", 0.0))
    return Tile("Runs that succeed", share, ", ".join(others))


def _plan_tiles(plan: Plan) -> list[Tile]:
    if plan.slots is None:
        return [Tile("Target", tables.target_text(target), "Not met") for target in plan.targets]
    tiles = [
        Tile(f"Slots on {shortened(port, 40)}", formatting.size(size))
        for port, size in list(plan.slots.items())[:_MOST_SIZE_TILES]
    ]
    if plan.cost is not None:
        tiles.append(Tile("Cost per hour", formatting.cost(plan.cost), "Of all bounded ports"))
    tiles += [
        Tile(
            tables.target_text(verdict.target),
            formatting.duration(verdict.value),
            _spread(verdict.interval),
        )
        for verdict in (plan.confirmation.verdicts if plan.confirmation else ())
    ]
    return [*tiles, _success_tile(plan.analysis)]


def _analysis_sections(analysis: Analysis, targets: Sequence[Target] = ()) -> list[Section]:
    sections = [timeline_section(analysis.examples)] if analysis.examples else []
    if analysis.ports:
        sections.append(load_section(analysis))
    sections.append(distribution_section(analysis, targets))
    if analysis.ops:
        sections.append(_path_section(analysis))
    if analysis.gains:
        intro = "Each change was simulated on the same draws. A negative saving is a slowdown."
        gains = tables.gains(analysis.gains, steady=analysis.wall.steady)
        sections.append(Section("gains", "What would help", intro, tables=[gains]))
    return sections


def _path_section(analysis: Analysis) -> Section:
    path, stages = analysis.path_time, style.STAGES
    times = {
        stages["held"]: path.held,
        stages["queued"]: path.queue,
        stages["running"]: path.run,
        stages["backoff"]: path.backoff,
        stages["committing"]._replace(text="Committing or undoing effects"): analysis.journal_time,
    }
    total = sum(times.values())
    split = [
        Share(key._replace(text=f"{key.text}: {formatting.duration(seconds)}"), seconds / total)
        for key, seconds in times.items()
        if seconds > 0
    ]
    return Section(
        "path",
        "Where the time goes",
        "The mean run's critical path, split by what its ops were doing, and the ops that add most "
        "to it. A fan-out's children count as one op.",
        keys=[part.key for part in split],
        split=split,
        tables=[tables.ops(analysis.ops, by_workload=bool(analysis.workloads))],
    )
