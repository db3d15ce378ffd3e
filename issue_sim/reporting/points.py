"""The table and the charts of points: the sizes, settings, traffic or variants that were tried."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from math import inf, isfinite, log10
from typing import NamedTuple

from issue_sim import formatting
from issue_sim.formatting import cost, duration, percent, span
from issue_sim.reporting import charts
from issue_sim.reporting.charts import BLUE, RED, Chart, Pen, axis, literal, tooltip, unit_for
from issue_sim.reporting.parts import VERDICT, Table
from issue_sim.results import Interval, Period, Plan, Point, Runs, Study, Sweep, Target, Verdict

_MOST_TENANTS = 4
_MOST_ALIKE = 3
_WIDEST_LINEAR = 25  # The largest value on a linear axis, as a multiple of the least.
_LOG_AXIS = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}

TARGET = Pen("Target", RED, "dashes")
_OUTCOMES = {
    "chosen": Pen("The answer", charts.GREEN, "★"),
    "meets": Pen("Meets", BLUE, "●"),
    "misses": Pen("Misses", BLUE, "○"),
}
_IN_DOUBT = Pen("In doubt", charts.ORANGE, "◆")
_BASELINE = Pen("The model as it is", charts.MUTED, "■")
_OVERLOADED = Pen("Overloaded: run times grow without bound", RED, "▲")
_UNMET = Pen("Too few runs succeed", RED, "✕")
_OPEN_ENDED = Pen("The interval has no upper end", charts.MUTED, "↑")

Setting = int | float | str | None


def varied(point: Point | Period) -> dict[str, Setting]:
    """The value of each port and setting that varies."""
    return {**(point.slots or {}), **point.settings}


def in_words(value: Setting) -> str:
    """A size or a setting's value, as text."""
    if value is None:
        return "open"
    return value if isinstance(value, str) else formatting.number(value)


def header(name: str, slot: Mapping[str, str]) -> str:
    """The header of the column for a port or a setting."""
    return f"{name} ({slot[name]}s)" if name in slot else formatting.key(name)


def _outcome(point: Point) -> str:
    """The word for a point's verdict. A pass on too few runs is "unproven" instead."""
    return "unproven" if point.unsupported and point.verdicts else point.outcome or ""


# The table


def points_table(result: Sweep | Plan | Study) -> Table:
    """A row for each point: its choice, its cost, its figures and its verdict."""
    points, question = result.points, result.question if isinstance(result, Study) else None
    has_costs = result.priced and question != "headroom"
    groups = [*{name: None for point in points for name in _groups(point)}]
    varies = any(point.wall.mean != point.wall.max for point in points)
    rows, alike = [], []
    for point in points:
        cells = [(header(name, point.slot), in_words(at)) for name, at in varied(point).items()]
        figures, verdict = _figures(point, groups, varies), _outcome(point)
        alike.append((cells[:-1], figures, verdict))
        if question == "tradeoff":  # Each row has a target of its own, which it meets.
            level, achieved = figures[0]
            cells.insert(0, ("level", level))
            figures[0], verdict = ("achieved", achieved), "close call" if point.in_doubt else ""
        if has_costs:
            cells.append(("cost a month", cost(point.cost_per_month)))
            cells.append(("cost a run", cost(point.cost_per_run) if question else ""))
        cells += [(name, "" if point.overloaded else cell) for name, cell in figures]
        headers = [*(name for name, _ in cells), VERDICT]
        rows.append([*(cell for _, cell in cells), verdict])
    notes = ["A month is 730 hours like those played."] if has_costs else []
    if any(point.likelihood is not None for point in points):
        notes.append("A chance is that of meeting the targets over endless runs.")
    shown = rows if question else _abridged(rows, alike)
    return Table(headers, shown, left=1 if question else 0, note=" ".join(notes))


def _abridged(rows: Sequence[list[str]], kinds: Sequence[object]) -> Iterator[list[str]]:
    """Of many rows in a row that are of one kind, only the first and the last."""
    for _, group in groupby(zip(rows, kinds, strict=True), key=lambda pair: pair[1]):
        alike = [row for row, _ in group]
        yield from [alike[0], ["..."], alike[-1]] if len(alike) > _MOST_ALIKE else alike


def _groups(point: Point) -> dict[str, Runs]:
    return {**dict([*point.tenants.items()][:_MOST_TENANTS]), **point.workloads}


def _figures(point: Point, groups: Sequence[str], varies: bool) -> list[tuple[str, str]]:
    """Headers and cells: what the targets ask about or, with none, the usual figures."""
    wall, cells = point.wall, []
    for verdict in point.verdicts:
        cells.append((verdict.target.text, formatting.figure(verdict.target, verdict.value)))
        cells.append(("95% interval", formatting.figure_span(verdict.target, verdict.interval)))
    if not cells and not varies:
        cells = [("run time", duration(wall.mean))]
    elif not cells:
        cells = [(name, duration(getattr(wall, name))) for name in ("mean", "p50", "p95")]
        cells.append(("95% interval", span(wall.intervals.get("p95"))))
        # Variants need not have the same workloads or tenants.
        p95s = {name: duration(runs.wall.p95) for name, runs in _groups(point).items()}
        cells += [(f"{name} p95", p95s.get(name, "")) for name in groups]
    missed = 1 - point.shares["succeeded"]
    is_asked = any(verdict.target.statistic == "shed" for verdict in point.verdicts)
    return [
        *cells,
        ("not succeeded", percent(missed) if missed else ""),
        ("shed", percent(point.shed) if point.shed and not is_asked else ""),
        ("chance to meet", formatting.likelihood(point.likelihood)),
    ]


# The charts


class Across(NamedTuple):
    """A horizontal axis, with points at their places on it. Words are spaced evenly."""

    title: str
    caption: str
    places: Sequence[float | str]
    points: Sequence[Point]
    is_joined: bool


def along(points: Sequence[Point], name: str, held: Point) -> Across:
    """The points that differ from `held` in this port or setting alone."""
    others = {other: value for other, value in varied(held).items() if other != name}
    line = [point for point in points if others.items() <= varied(point).items()]
    if not any(isinstance(varied(point)[name], str) for point in line):
        line.sort(key=lambda point: inf if (at := varied(point)[name]) is None else float(at))
    values = [varied(point)[name] for point in line]
    numbers = [value for value in values if isinstance(value, int | float)]
    is_linear = numbers == values and numbers[-1] <= _WIDEST_LINEAR * numbers[0]
    places = numbers if is_linear else [literal(in_words(value)) for value in values]
    slots = {port: size for port, size in held.slots.items() if port != name}
    settings = {key: value for key, value in held.settings.items() if key != name}
    caption = f"with {formatting.choice(slots, settings, held.slot)}" if others else ""
    return Across(f"slots on {name}" if name in held.slots else name, caption, places, line, True)


def by_cost(points: Sequence[Point], *, priced: bool, is_joined: bool = False) -> Across:
    """The points that have a cost. With no prices, slots stand for it."""
    bounded = sorted((p for p in points if isfinite(p.cost)), key=lambda point: point.cost)
    costs = [point.cost_per_month if priced else point.cost for point in bounded]
    title = "cost a month" if priced else "slots in all"
    return Across(title, f"against {title}", costs, bounded, is_joined)


class _Dot(NamedTuple):
    """A point as it is drawn, with its `value` for one target. `number` counts from the left."""

    number: int
    target: Target
    value: float
    ends: Interval
    pen: Pen
    label: str
    tip: str


def point_charts(
    axes: Sequence[Across], label: Callable[[Point], str], baseline: Point | None = None
) -> Iterator[Chart]:
    """A chart for each target and each axis or, with no target, of the p95."""

    def dot(number: int, point: Point, verdict: Verdict) -> _Dot:
        value = inf if point.overloaded else verdict.value
        ends = verdict.interval if verdict.interval and value < inf else (value, value)
        pen, tip = _pen(point, value, baseline), _tip(point, verdict)
        return _Dot(number, verdict.target, value, ends, pen, label(point), tip)

    for target, across in product(range(charts.MOST_SUBJECTS), axes):
        if across.points and target < len(_verdicts(across.points[0])):
            dots = [dot(n, at, _verdicts(at)[target]) for n, at in enumerate(across.points)]
            yield _chart(across, dots)


def _verdicts(point: Point) -> Sequence[Verdict]:
    usual = Verdict(Target("p95", inf), point.wall.p95, point.wall.intervals.get("p95"), True)
    return point.verdicts or [usual]


class _ValueAxis:
    """The vertical axis. What is endless is drawn at its top, and a logarithmic one has no 0."""

    def __init__(self, dots: Sequence[_Dot], limit: float) -> None:
        target = dots[0].target
        values = [value for value in (limit, *(dot.value for dot in dots)) if value < inf] or [0]
        least = min(values) or limit / 10
        is_log = max(values) > _WIDEST_LINEAR * least > 0
        self._unit = unit_for(3 * least if is_log else max(values), target.statistic)
        highest = max(values + [dot.ends[1] for dot in dots if dot.ends[1] < inf])
        self.has_zero = not is_log
        self._bottom = least / 2 if is_log else 0
        self._top = (1.6 if is_log else 1.15) * highest or self._unit.size
        title = f"{formatting.statistic(target).removeprefix('the ')} in {self._unit.name}"
        self.axis = axis(title, rangemode="tozero")
        if is_log:
            ends = [log10(self.height(0) / 1.3), log10(self.height(inf))]
            self.axis = axis(f"{title}, log scale", range=ends, **_LOG_AXIS)

    def height(self, value: float) -> float:
        return min(max(value, self._bottom), self._top) / self._unit.size


def _chart(across: Across, dots: Sequence[_Dot]) -> Chart:
    target, places = dots[0].target, across.places
    limit = target.limit if all(dot.target == target for dot in dots) else inf
    scale = _ValueAxis(dots, limit)
    title = target.text if limit < inf else formatting.statistic(target).removeprefix("the ")
    chart = Chart(title, across.caption, height=360, xaxis=_x_axis(across), yaxis=scale.axis)
    if limit < inf:
        chart.rule(TARGET, "y", scale.height(limit), f"target {formatting.figure(target, limit)}")
    heights = [scale.height(dot.value) for dot in dots]
    line = [heights[dot.number] if dot.value < inf else None for dot in dots]
    bars = charts.whiskers(heights, [[*map(scale.height, dot.ends)] for dot in dots])
    mode = "lines" if across.is_joined else "none"
    chart.draw(Pen("", BLUE, "line"), places, line, mode=mode, error_y=bars)
    if endless := [places[dot.number] for dot in dots if dot.value < dot.ends[1] == inf]:
        chart.draw(_OPEN_ENDED, endless, [scale.height(inf)] * len(endless))
    is_by_a_target = across.is_joined and limit < inf
    for pen in dict.fromkeys(dot.pen for dot in dots):
        own = [dot for dot in dots if dot.pen == pen]
        chart.draw(
            pen,
            [places[dot.number] for dot in own],
            [heights[dot.number] for dot in own],
            [dot.tip for dot in own],
            mode="markers+text",
            text=[_label(dot, scale) for dot in own],
            textposition=[_side(dot, len(dots), is_by_a_target) for dot in own],
        )
    return chart


def _label(dot: _Dot, scale: _ValueAxis) -> str:
    """The text beside a dot. It spells out a zero, which a logarithmic axis cannot show."""
    zero = "" if dot.value or scale.has_zero else formatting.figure(dot.target, 0)
    return f"<b>{literal(', '.join(filter(None, (dot.label, zero))), 30)}</b>"


def _side(dot: _Dot, total: int, is_by_a_target: bool) -> str:
    """Where a dot's label goes: clear of a target's line, or else above and below by turns."""
    lean = "right" if 2 * dot.number < total - 1 else "left"
    if is_by_a_target:
        return "bottom center" if dot.value else "top center"
    return f"{'bottom' if dot.number % 2 else 'top'} {lean}"


def _x_axis(across: Across) -> dict[str, object]:
    first, last = across.places[0], across.places[-1]
    if isinstance(first, str):
        return axis(across.title, type="category")
    are_few_and_whole = isinstance(first, int) and isinstance(last, int) and last - first <= 12
    return axis(across.title, dtick=1 if are_few_and_whole else None)


def _pen(point: Point, value: float, baseline: Point | None) -> Pen:
    if value == inf:
        return _OVERLOADED if point.overloaded else _UNMET
    if point is baseline:
        return _BASELINE
    if _outcome(point) == "unproven" or (point.in_doubt and point.outcome != "chosen"):
        return _IN_DOUBT
    return _OUTCOMES.get(point.outcome or "", Pen("", BLUE, "●"))


def _tip(point: Point, verdict: Verdict) -> str:
    target, chance = verdict.target, formatting.likelihood(point.likelihood)
    figure = f"{target.statistic} {formatting.figure(target, verdict.value)}"
    if bounds := formatting.figure_span(target, verdict.interval):
        figure += f" ({bounds})"
    doubt = f"a close call, {chance} likely to meet" if point.in_doubt else ""
    lines = [] if point.overloaded else [figure]
    return tooltip(formatting.chosen(point), *lines, _outcome(point), doubt)
