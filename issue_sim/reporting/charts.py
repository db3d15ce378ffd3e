"""A chart for Plotly, built from series that each name their entry of the legend."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from issue_sim.formatting import printable, shortened

INK = "#1c2430"
MUTED = "#5b6675"
GRID = "#e9ecf0"
AXIS = "#c3cad3"
PAPER = "#ffffff"
PALE_GREY = "#dde2e8"
PALE_BLUE = "#a9d8f3"
PURPLE = "#6b4fa0"
# From Okabe and Ito's palette, which most colour-blind readers can tell apart.
BLUE = "#0072b2"
ORANGE = "#e69f00"
RED = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"

# What stands for a colour in the dark theme. The others serve in both.
_DARK = {
    INK: "#e4e9ef",
    MUTED: "#9aa6b5",
    GRID: "#2a333e",
    AXIS: "#4a5563",
    PAPER: "#1a2028",
    PALE_GREY: "#39434f",
    PALE_BLUE: "#3d6078",
    PURPLE: "#9a80d0",
    BLUE: "#3d9fdb",
    RED: "#f07a2b",
}
_SYMBOLS = {
    "●": "circle",
    "○": "circle-open",
    "★": "star",
    "◆": "diamond",
    "■": "square",
    "▲": "triangle-up",
    "↑": "arrow-up",
    "✕": "x",
    "|": "line-ns-open",
}
_FRAME = {
    "margin": {"l": 56, "r": 16, "t": 40, "b": 44},  # The toolbar has the top 26 to itself.
    "paper_bgcolor": PAPER,
    "plot_bgcolor": PAPER,
    "modebar": {"bgcolor": PAPER, "color": MUTED, "activecolor": BLUE},
    "font": {"family": "system-ui, Helvetica, Arial, sans-serif", "size": 12, "color": INK},
    "hoverlabel": {"bgcolor": PAPER, "bordercolor": MUTED, "font": {"color": INK}},
    "showlegend": False,  # Titles and legends are the page's own, where they can wrap.
    "barmode": "overlay",
}
# Plotly reads tags and entities in every text, `%{...}` as a template and `$...$` as TeX.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;", "$": "&#36;"})
_UNITS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 1e-3}

LONGEST_LABEL = 120
MOST_SUBJECTS = 4  # Of the targets or the ports that each get a chart of points or of periods.


class Pen(NamedTuple):
    """How a series looks, and what the legend says of it, if anything.

    `mark` is "bar", "area", "line", "dashes", or a character of `_SYMBOLS`.
    """

    text: str
    colour: str
    mark: str = "bar"


class Unit(NamedTuple):
    """The unit of an axis, and its `size` in seconds or as a share."""

    name: str
    size: float

    def scaled(self, values: Iterable[float]) -> list[float]:
        return [value / self.size for value in values]


def unit_for(largest: float, statistic: str = "") -> Unit:
    """The largest unit of time of which `largest` makes three or more. `shed` is a share."""
    if statistic == "shed":
        return Unit("percent of runs", 0.01)
    fitting = (Unit(name, size) for name, size in _UNITS.items() if (largest or 3) >= 3 * size)
    return next(fitting, Unit("microseconds", 1e-6))


def literal(label: str, longest: int = LONGEST_LABEL) -> str:
    """What to give Plotly so that it shows just this text."""
    return printable(shortened(label, longest)).translate(_ENTITIES)


def tooltip(title: str, *lines: str) -> str:
    """A bold title over those of the lines that are not empty."""
    return "<br>".join([f"<b>{literal(title)}</b>", *map(literal, filter(None, lines))])


def axis(title: str, **options: Any) -> dict[str, Any]:
    """An axis of numbers. Left to guess, Plotly would take some for dates or categories."""
    return {
        "title": {"text": literal(title, 60), "font": {"size": 12, "color": MUTED}, "standoff": 8},
        "type": "linear",
        "gridcolor": GRID,
        "linecolor": AXIS,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "none",
        "separatethousands": True,
        **options,
    }


def named_rows(names: Sequence[str]) -> dict[str, Any]:
    """A vertical axis that has these names at 0, 1, 2 and so on, from the top."""
    ticks = {"tickvals": [*range(len(names))], "ticktext": [literal(name, 24) for name in names]}
    return axis("", range=[len(names) - 0.5, -0.5], showgrid=False, **ticks)


def whiskers(values: Sequence[float], ends: Iterable[Sequence[float]]) -> dict[str, Any]:
    """Error bars from each value to the two ends of its interval."""
    lengths = [(high - at, at - low) for at, (low, high) in zip(values, ends, strict=True)]
    above, below = zip(*lengths, strict=True)
    looks = {"color": MUTED, "thickness": 1, "width": 3}
    return {"array": above, "arrayminus": below, "visible": any(above + below), **looks}


class Chart:
    """A figure with its title and caption. `layout` and each series' `options` are Plotly's."""

    def __init__(self, title: str, caption: str = "", *, height: int = 320, **layout: Any) -> None:
        self.title, self.caption = title, caption
        self.layout: dict[str, Any] = {**_FRAME, "height": height, "shapes": [], **layout}
        self.data: list[dict[str, Any]] = []
        self.legend: list[Pen] = []
        self.rows: Sequence[Any] = ()  # A timeline's, which the page draws as they come in view.

    def draw(
        self, pen: Pen, x: Iterable[Any], y: Iterable[Any], tips: Iterable[str] = (), **options: Any
    ) -> None:
        """Add a series, with a tooltip for each point or for none."""
        series = {"name": pen.text, "x": [*x], "y": [*y], "hovertext": [*tips]}
        hoverinfo = "text" if series["hovertext"] else "skip"
        self.data.append({**series, "hoverinfo": hoverinfo, **_looks(pen), **options})
        self.legend.append(pen)

    def rule(self, pen: Pen, along: Literal["x", "y"], at: float, text: str = "") -> None:
        """Add a dashed line across the chart, where the axis `along` reads `at`."""
        shapes, across = self.layout["shapes"], "y" if along == "x" else "x"
        label = {
            "text": "<br>" * len(shapes) + literal(text),  # A line each, as rules may stand close.
            "font": {"color": pen.colour},
            "textposition": "end",
            "textangle": 0,
            "xanchor": "right",
            "yanchor": "top" if along == "x" else "bottom",
        }
        ends = {f"{along}0": at, f"{along}1": at, f"{across}0": 0, f"{across}1": 1}
        ends_in = {f"{across}ref": f"{across} domain"}
        shapes.append({"type": "line", **ends, **ends_in, "line": _dashes(pen), "label": label})
        self.legend.append(pen)


def _looks(pen: Pen) -> dict[str, Any]:
    colour = {"color": pen.colour}
    match pen.mark:
        case "bar":
            return {"type": "bar", "marker": colour | {"line": {"width": 0}}}
        case "area":
            steps = {"shape": "hv", "width": 1}
            return {"mode": "lines", "fill": "tozeroy", "line": colour | steps}
        case "line":
            return {"mode": "lines+markers", "line": colour, "marker": {"size": 4}}
        case "dashes":
            return {"mode": "lines", "line": _dashes(pen) | {"shape": "hv"}}
    marker = {"symbol": _SYMBOLS[pen.mark], "size": 18 if pen.mark == "★" else 10}
    return {"mode": "markers", "marker": colour | marker, "cliponaxis": False}


def _dashes(pen: Pen) -> dict[str, Any]:
    return {"color": pen.colour, "width": 1.5, "dash": "6px,4px"}


def dark_rules() -> Iterator[str]:
    """CSS that recolours the charts and legends, so that a change of theme needs no redrawing."""
    for light, dark in _DARK.items():
        drawn = f"rgb{tuple(bytes.fromhex(light[1:]))}"
        for name in ("fill", "stroke"):
            yield f'.plot [style*="{name}: {drawn}"] {{ {name}: {dark} !important; }}'
        yield f'.legend [style="color: {light}"] {{ color: {dark} !important; }}'
