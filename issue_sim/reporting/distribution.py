"""The histogram of run times."""

from collections.abc import Sequence
from dataclasses import astuple
from itertools import pairwise

from issue_sim.measure import formatting
from issue_sim.measure.results import Analysis, Target
from issue_sim.reporting import style, tables
from issue_sim.reporting.parts import Chart, Key, Section
from issue_sim.reporting.text import shortened

MOST_WORKLOADS = 4


def distribution_section(analysis: Analysis, targets: Sequence[Target] = ()) -> Section:
    """A histogram for each of a few workloads, or one of all runs."""
    wall, apart = analysis.wall, 0 < len(analysis.workloads) <= MOST_WORKLOADS
    names: list[str | None] = [*analysis.workloads] if apart else [None]
    limits = {
        name: [each.limit for each in targets if each.workload == name or not analysis.workloads]
        for name in names
    }
    intro = "How long each run took, from its arrival to its end. Failed runs are included."
    if not wall.steady:
        intro += (
            " Under overload each run waits longer than the one before, so this shape depends on "
            "how many were played and predicts nothing."
        )
    elif wall.p50 < wall.max:
        intro += " Half of them end by p50, 95% by p95 and 99% by p99."
    elif analysis.runs == 1:
        intro += " There is only one here."
    return Section(
        "distribution",
        "Run times",
        intro,
        keys=[Key("Target", style.RED, "dashes")] if any(limits.values()) else [],
        charts=[_chart(analysis, name, limits[name]) for name in names],
        columns=2,
        tables=[tables.workloads(analysis.workloads)],
    )


def _chart(analysis: Analysis, workload: str | None, limits: list[float]) -> Chart:
    wall = analysis.wall if workload is None else analysis.workloads[workload].wall
    edges, counts = astuple(analysis.histograms[workload])
    unit = style.time_unit(edges[-1])
    bins = list(pairwise(edges))
    bars = {
        "type": "bar",
        "x": [(low + high) / 2 / unit.seconds for low, high in bins],
        "width": [(high - low) / unit.seconds for low, high in bins],
        "y": list(counts),
        "marker": {"color": "#8fc0dd", "line": {"color": style.BLUE, "width": 0.5}},
        "hovertext": [
            f"{formatting.span(stretch)}<br>{formatting.counted(count, 'run')}"
            for stretch, count in zip(bins, counts, strict=True)
        ],
        "hoverinfo": "text",
    }
    # A target far beyond the slowest run would squeeze the bars into a corner.
    limits = [limit for limit in limits if limit <= 3 * edges[-1]]
    low = 0.0 if len(bins) == 1 else min([edges[0], *limits])
    high = max([edges[-1], *limits])
    percentiles = {"p50": wall.p50, "p95": wall.p95, "p99": wall.p99} if wall.steady else {}
    shapes = [
        style.rule("x", at / unit.seconds, style.INK, names, xanchor="center")
        for at, names in _spaced(percentiles, (high - low) / 14)
    ]
    for limit in limits:
        caption = {
            "xanchor": "left" if limit < low + 0.8 * (high - low) else "right",
            "yanchor": "top",
        }
        shapes.append(style.rule("x", limit / unit.seconds, style.RED, "target", **caption))
    margin = (high - low) / 25
    shown = [max(low - margin, 0) / unit.seconds, (high + margin) / unit.seconds]
    whole_runs = {"dtick": 1} if max(counts) < 6 else {}
    frame = style.layout(
        160 if len(bins) == 1 else 300,
        xaxis=style.axis(f"run time in {unit.name}", range=shown, showgrid=False),
        yaxis=style.axis("runs", fixedrange=True, **whole_runs),
        shapes=shapes,
    )
    return Chart(shortened(workload or ""), {"data": [bars], "layout": frame})


def _spaced(marks: dict[str, float], least_gap: float) -> list[tuple[float, str]]:
    """Each mark with its caption. Of marks that stand too close, the first names them all."""
    clusters: list[list[str]] = []
    for name, at in marks.items():
        if clusters and at - marks[clusters[-1][0]] < least_gap:
            clusters[-1].append(name)
        else:
            clusters.append([name])
    captions = {cluster[0]: ", ".join(cluster) for cluster in clusters}
    return [(at, captions.get(name, "")) for name, at in marks.items()]
