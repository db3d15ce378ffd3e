"""The figures behind the charts, as tables. A column with nothing in it is left out."""

from collections.abc import Mapping, Sequence

from issue_sim.measure import formatting
from issue_sim.measure.results import (
    Gain,
    Interval,
    OpUse,
    Point,
    PortUse,
    Runs,
    Slots,
    Target,
    Verdict,
    Wall,
)
from issue_sim.reporting.parts import Table
from issue_sim.reporting.text import shortened

MOST_ROWS = 200
MOST_OPS = 15
STATISTICS = ("mean", "p50", "p95", "p99")


def target_text(target: Target) -> str:
    """`p95 ≤ 20m`, after the workload's name if it has one."""
    bound = (
        f"{target.statistic} {'<' if target.strict else '≤'} {formatting.duration(target.limit)}"
    )
    return bound if target.workload is None else f"{shortened(target.workload)}: {bound}"


def ports(uses: Mapping[str, PortUse]) -> Table:
    """How busy each port is, the longest queue first."""
    headers = ("Port", "Slots", "Used", "Offered load", "Mean in use", "Peak", "Mean wait per op")
    rows = [
        (
            name,
            formatting.size(use.slots),
            formatting.percent(use.utilization),
            formatting.percent(use.offered_load),
            f"{use.busy:,.1f}",
            f"{use.peak:,}",
            formatting.duration(use.queue.mean),
            formatting.duration(use.queue.for_rates) if use.queue.for_rates else "",
            "overloaded" if use.overloaded else "",
        )
        for name, use in sorted(uses.items(), key=lambda named: -named[1].waiting)
    ]
    offered = any(use.offered_load is not None for use in uses.values())
    caption = "Offered load is the work that arrives, as a share of what can be served." * offered
    return _table((*headers, "Of it, for a rate or hold", ""), rows, caption=caption)


def rates(uses: Mapping[str, PortUse]) -> Table:
    """How much of each rate limit is used."""
    rows = [
        (
            name,
            formatting.rate(rate.limit, rate.per, rate.unit),
            formatting.percent(rate.utilization),
            formatting.percent(rate.offered_load),
            formatting.duration(rate.wait),
        )
        for name, use in uses.items()
        for rate in use.rates
    ]
    return _table(("Port", "Rate limit", "Used", "Offered load", "Mean wait per op"), rows, left=2)


def ops(uses: Sequence[OpUse], *, by_workload: bool) -> Table:
    """The ops that add most to the critical path."""
    headers = ("Op", "Workload", "Port", "On the path in", "Adds per run", "Mean run", "Mean wait")
    rows = [
        (
            use.label,
            use.workload or "" if by_workload else "",
            use.port,
            f"{formatting.percent(use.critical)} of runs",
            *map(formatting.duration, (use.on_path, use.run, use.queue)),
        )
        for use in uses
    ]
    return _table(headers, rows, left=3, most=MOST_OPS)


def gains(found: Sequence[Gain], *, steady: bool) -> Table:
    """What each change saved."""
    rows = [
        (gain.change, _estimate(gain.mean, gain.interval), formatting.duration(gain.p95) * steady)
        for gain in found
    ]
    return _table(("Change", "Saves on the mean run", "Saves on p95"), rows)


def workloads(runs: Mapping[str, Runs]) -> Table:
    """Run times of each workload."""
    rows = [
        (
            name,
            f"{part.runs:,}",
            *_times(part.wall),
            formatting.percent(part.shares.get("succeeded")),
        )
        for name, part in runs.items()
    ]
    return _table(("Workload", "Runs", *STATISTICS, "Succeeded"), rows)


def points(tried: Sequence[Point], targets: Sequence[Target], answer: Slots | None) -> Table:
    """Each choice of sizes, and how it did."""
    varied = list(tried[0].slots)
    chosen = next((place for place, point in enumerate(tried) if point.slots == answer), None)
    rows = [
        (
            *[formatting.size(point.slots[port]) for port in varied],
            formatting.cost(point.cost),
            *_times(point.wall),
            formatting.percent(point.shares.get("succeeded")),
            *["overloaded" if point.overloaded else _verdict(each) for each in point.verdicts],
        )
        for point in tried
    ]
    sizes = [f"Slots on {port}" for port in varied]
    headers = (*sizes, "Cost per hour", *STATISTICS, "Succeeded", *map(target_text, targets))
    return _table(headers, rows, left=0, marked=chosen)


def _verdict(verdict: Verdict) -> str:
    return f"{_estimate(verdict.value, verdict.interval)}, {'met' if verdict.met else 'missed'}"


def _estimate(seconds: float, interval: Interval | None) -> str:
    return formatting.duration(seconds) + (f" ({formatting.span(interval)})" if interval else "")


def _times(wall: Wall) -> list[str]:
    if not wall.steady:
        return ["overloaded", *[""] * (len(STATISTICS) - 1)]
    return [formatting.duration(getattr(wall, statistic)) for statistic in STATISTICS]


def _table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    left: int = 1,
    marked: int | None = None,
    caption: str = "",
    most: int = MOST_ROWS,
) -> Table:
    shown = rows[:most]
    if len(rows) > most:
        caption = f"{caption} The first {most} of {len(rows):,} rows; --json has them all.".strip()
    filled = [column for column in range(len(headers)) if any(row[column] for row in shown)]
    return Table(
        [shortened(headers[column]) for column in filled],
        [[shortened(row[column]) for column in filled] for row in shown],
        sum(column < left for column in filled),
        marked,
        caption,
    )
