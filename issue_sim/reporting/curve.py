"""Run time against slots and, if that leaves points of a grid out, against cost."""

from collections.abc import Callable, Sequence
from math import inf, isfinite
from typing import Any, NamedTuple

from issue_sim.measure import formatting
from issue_sim.measure.results import Interval, Plan, Point, Slots, Sweep, Target
from issue_sim.reporting import style
from issue_sim.reporting.parts import Chart, Key, Section
from issue_sim.reporting.text import literal, shortened

MOST_TARGETS = 4
MOST_PORTS = 4
MOST_DRAWN_POINTS = 2000
# Times or sizes that span more than this factor get a logarithmic axis.
_WIDEST_LINEAR = 25

_TARGET = Key("Target", style.RED, "dashes")
_ANSWER = Key("The answer", style.GREEN, "★")
_MEETS = Key("Meets the target", style.BLUE, "●")
_UNCONFIRMED = Key("Misses it on fresh seeds", style.ORANGE, "●")
_MISSES = Key("Misses it", style.BLUE, "○")
_OVERLOADED = Key("Overloaded: run times grow without bound", style.RED, "▲")
_UNMET = Key("Too few runs succeed", style.RED, "✕")

# The sizes that stand out, and how.
_Marks = Sequence[tuple[Slots | None, Key]]


class _Reading(NamedTuple):
    value: float
    interval: Interval | None
    met: bool = True


class _Line(NamedTuple):
    name: str
    colour: str
    read: Callable[[Point], _Reading]


class _Subject(NamedTuple):
    """What one chart shows: a target's statistic, or with no target the usual ones."""

    target: Target | None
    lines: Sequence[_Line]


class _Across(NamedTuple):
    """A horizontal axis, and the points at their places on it."""

    title: str
    axis: dict[str, Any]
    places: list[tuple[float, Point]]
    joined: bool


def curve_section(result: Sweep | Plan, held: Slots) -> Section:
    """A chart for each target and each port that varies, the others `held`."""
    points, targets = result.points, result.targets
    answer = result.slots if isinstance(result, Plan) else None
    unconfirmed = result.unconfirmed if isinstance(result, Plan) else ()
    ports = list(points[0].slots)
    varied = [port for port in ports if len({point.slots[port] for point in points}) > 1]
    axes = [_by_slots(points, port, held) for port in (varied or ports)[:MOST_PORTS]]
    if any(sum(point.slots[port] != held[port] for port in ports) > 1 for point in points):
        axes.append(_by_cost(points, answer))
    subjects = [_for_target(place, target) for place, target in enumerate(targets[:MOST_TARGETS])]
    subjects = subjects or [_Subject(None, _USUAL)]
    marks = [(answer, _ANSWER), *((slots, _UNCONFIRMED) for slots in unconfirmed)]
    charts = [_chart(subject, across, marks) for subject in subjects for across in axes]

    readings = [
        verdict.value for point in points if not point.overloaded for verdict in point.verdicts
    ]
    keys = [_TARGET, _MEETS, _MISSES]
    if not targets:
        keys = [Key(line.name, line.colour, "line") for line in _USUAL]
    keys += dict.fromkeys(key for slots, key in marks if any(p.slots == slots for p in points))
    keys += [_OVERLOADED] * any(point.overloaded for point in points)
    keys += [_UNMET] * (inf in readings)
    intro = "Every size was given the same work."
    if any(point.wall.intervals for point in points):
        intro += " Whiskers are 95% intervals."
    if targets:
        intro += " A run that does not succeed counts as a miss."
    cut = len(targets) > MOST_TARGETS or len(varied) > MOST_PORTS
    return Section(
        "curve",
        "Run time by number of slots",
        intro,
        keys=keys,
        charts=charts,
        columns=2,
        remark=f"At most {MOST_TARGETS} targets and {MOST_PORTS} ports are drawn." if cut else "",
    )


def _usual(statistic: str, colour: str) -> _Line:
    def read(point: Point) -> _Reading:
        return _Reading(getattr(point.wall, statistic), point.wall.intervals.get(statistic))

    return _Line(statistic, colour, read)


_USUAL = (_usual("p99", style.PINK), _usual("p95", style.BLUE), _usual("p50", style.GREEN))


def _for_target(place: int, target: Target) -> _Subject:
    def read(point: Point) -> _Reading:
        verdict = point.verdicts[place]
        return _Reading(verdict.value, verdict.interval, verdict.met)

    return _Subject(target, [_Line(target.statistic, style.BLUE, read)])


def _by_slots(points: Sequence[Point], port: str, held: Slots) -> _Across:
    """The points that differ from `held` in this port only. Unbounded stands after the largest."""
    others = {name: size for name, size in held.items() if name != port}
    line = [point for point in points if others.items() <= point.slots.items()]
    line = _thinned(sorted(line, key=lambda point: point.slots[port] or inf), held)
    sizes = [size for point in line if (size := point.slots[port]) is not None]
    least, most = min(sizes, default=0), max(sizes, default=0)
    doubling = (
        len(sizes) > 2 and most > _WIDEST_LINEAR * least and sizes[len(sizes) // 2] < most / 4
    )
    beyond = 2 * most if doubling else most + max(1, (most - least) / 8)
    places = [(point.slots[port] or beyond, point) for point in line]
    axis = style.axis(f"slots on {literal(port, 40)}", type="log" if doubling else "linear")
    if len(line) <= 20 or len(sizes) < len(line):
        ticks = places[:: -(1 + len(places) // 21)]
        names = [formatting.size(point.slots[port]) for _, point in ticks]
        axis |= {"tickvals": [at for at, _ in ticks], "ticktext": names}
    title = f"with {shortened(formatting.sizes(others))}" if others else ""
    return _Across(title, axis, places, joined=True)


def _by_cost(points: Sequence[Point], answer: Slots | None) -> _Across:
    bounded = [point for point in points if None not in point.slots.values()]
    shown = _thinned(sorted(bounded, key=lambda point: point.cost), answer)
    places = [(point.cost, point) for point in shown]
    return _Across("against cost", style.axis("cost per hour"), places, joined=False)


def _thinned(points: list[Point], kept: Slots | None) -> list[Point]:
    stride = 1 + (len(points) - 1) // MOST_DRAWN_POINTS
    return [
        point for place, point in enumerate(points) if not place % stride or point.slots == kept
    ]


def _chart(subject: _Subject, across: _Across, marks: _Marks) -> Chart:
    target = subject.target
    lines = subject.lines if across.joined or target else _USUAL[1:2]
    steady = [point for _, point in across.places if not point.overloaded]
    values = [line.read(point).value for line in lines for point in steady]
    values = [value for value in values if isfinite(value)] + ([target.limit] if target else [])
    low, high = min(values, default=0.0), max(values, default=0.0)
    logarithmic = low > 0 and high > _WIDEST_LINEAR * low
    unit = style.time_unit(3 * low if logarithmic else high)
    data = [_trace(line, across, unit, marks, target is not None) for line in lines]
    data.append(_off_the_chart(lines[0], across))
    name = literal(target.statistic) if target else "run time"
    scale = {"type": "log", "dtick": "D2"} if logarithmic else {"rangemode": "tozero"}
    frame = style.layout(
        340,
        xaxis=across.axis,
        yaxis=style.axis(f"{name} in {unit.name}{', log scale' * logarithmic}", **scale),
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
    )
    if target:
        text = f"target {formatting.duration(target.limit)}"
        limit = target.limit / unit.seconds
        frame["yaxis"]["autorangeoptions"] = {"include": 1.1 * limit}  # Room for its caption.
        frame["shapes"] = [style.rule("y", limit, style.RED, text, xanchor="right")]
    title = shortened(target.text) if target else "Run time" if across.joined else "p95"
    return Chart(f"{title} {across.title}".strip(), {"data": data, "layout": frame})


def _trace(
    line: _Line, across: _Across, unit: style.TimeUnit, marks: _Marks, judged: bool
) -> dict[str, Any]:
    times, above, below, markers, hovers = [], [], [], [], []
    for _, point in across.places:
        value, interval, met = line.read(point)
        drawn = isfinite(value) and not point.overloaded
        low, high = interval if interval and drawn else (value, value)
        times.append(value / unit.seconds if drawn else None)
        above.append((high - value) / unit.seconds if drawn and isfinite(high) else 0)
        below.append((value - low) / unit.seconds if drawn else 0)
        key = next((key for slots, key in marks if slots == point.slots), None)
        colour = key.colour if key else line.colour
        if key is _ANSWER:
            markers.append(("star", 18, colour, colour))
        else:
            markers.append(("circle", 9 if judged else 5, colour if met else style.PAPER, colour))
        spread = f" ({formatting.span(interval)})" if interval else ""
        hovers.append(_hover(point, f"{literal(line.name)} {formatting.duration(value)}{spread}"))
    symbols, sizes, fills, outlines = zip(*markers, strict=True) if markers else ((),) * 4
    return {
        "type": "scatter",
        "mode": "lines+markers" if across.joined else "markers",
        "x": [at for at, _ in across.places],
        "y": times,
        "line": {"color": line.colour, "width": 2},
        "marker": {
            "symbol": symbols,
            "size": sizes,
            "color": fills,
            "opacity": 1,
            "line": {"color": outlines, "width": 1.5},
        },
        "error_y": {
            "visible": any(above) or any(below),
            "array": above,
            "arrayminus": below,
            "color": line.colour,
            "thickness": 1,
            "width": 3,
        },
        "hovertext": hovers,
        "hoverinfo": "text",
    }


def _off_the_chart(line: _Line, across: _Across) -> dict[str, Any]:
    """Points that have no time to show are marked along the top."""
    marked = [
        (at, point, _OVERLOADED if point.overloaded else _UNMET)
        for at, point in across.places
        if point.overloaded or not isfinite(line.read(point).value)
    ]
    symbols = ["triangle-up" if key is _OVERLOADED else "x" for _, _, key in marked]
    return {
        "type": "scatter",
        "mode": "markers",
        "x": [at for at, _, _ in marked],
        "y": [1] * len(marked),
        "yaxis": "y2",
        "cliponaxis": False,
        "marker": {"symbol": symbols, "size": 10, "color": style.RED},
        "hovertext": [_hover(point, key.text) for _, point, key in marked],
        "hoverinfo": "text",
    }


def _hover(point: Point, finding: str) -> str:
    cost = f"<br>{formatting.cost(point.cost)} per hour" if isfinite(point.cost) else ""
    return f"<b>{literal(formatting.sizes(point.slots))}</b><br>{finding}{cost}"
