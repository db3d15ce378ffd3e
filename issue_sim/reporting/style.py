"""Colours and axes that all charts share."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from issue_sim.reporting.parts import Key

INK = "#1c2430"
MUTED = "#5b6675"
GRID = "#e9ecf0"
AXIS = "#c3cad3"
PAPER = "#ffffff"
# From Okabe and Ito's palette, which most colour-blind readers can tell apart.
BLUE = "#0072b2"
ORANGE = "#e69f00"
RED = "#d55e00"
GREEN = "#009e73"
PINK = "#cc79a7"
PALE_BLUE = "#8fc0dd"
PALE_ORANGE = "#f5d590"

STAGES = {
    "blocked": Key("Blocked: waiting for its deps", "#dde2e8"),
    "held": Key("Held by the window or a pause", "#a9d8f3"),
    "queued": Key("Queued at its port", ORANGE),
    "running": Key("Running", BLUE),
    "failed": Key("Running an attempt that failed", RED),
    "backoff": Key("Backoff before a retry", PINK),
    "retrying": Key("Further attempts, not drawn singly", "#8a5a78"),
    "committing": Key("Committing effects", GREEN),
    "compensating": Key("Compensating (undoing) effects", "#6b4fa0"),
}

# What stands for a colour in the dark theme. The others serve in both.
_DARK = {
    INK: "#e4e9ef",
    MUTED: "#9aa6b5",
    GRID: "#2a333e",
    AXIS: "#4a5563",
    PAPER: "#1a2028",
    BLUE: "#3d9fdb",
    RED: "#f07a2b",
    PALE_BLUE: "#24506d",
    PALE_ORANGE: "#6b5119",
    STAGES["blocked"].colour: "#39434f",
    STAGES["held"].colour: "#3d6078",
    STAGES["compensating"].colour: "#9a80d0",
}


def dark_rules() -> Iterator[str]:
    """CSS that recolours the charts and legends, so that a change of theme needs no redrawing."""
    for light, dark in _DARK.items():
        drawn = f"rgb{tuple(bytes.fromhex(light[1:]))}"
        for name in ("fill", "stroke"):
            yield f'.plot [style*="{name}: {drawn}"] {{ {name}: {dark} !important; }}'
        for name in ("color", "background"):
            yield f'span[style*="{name}: {light}"] {{ {name}: {dark} !important; }}'


class TimeUnit(NamedTuple):
    """The unit of an axis."""

    name: str
    seconds: float


_UNITS = (
    TimeUnit("days", 86_400),
    TimeUnit("hours", 3600),
    TimeUnit("minutes", 60),
    TimeUnit("seconds", 1),
    TimeUnit("milliseconds", 1e-3),
    TimeUnit("microseconds", 1e-6),
)


def time_unit(longest: float) -> TimeUnit:
    """The largest unit of which `longest` seconds make at least three."""
    fitting = (unit for unit in _UNITS if longest >= 3 * unit.seconds)
    return next(fitting, _UNITS[-1] if longest else TimeUnit("seconds", 1))


def unit_of(statistic: str, largest: float) -> TimeUnit:
    """The unit for values of this statistic. That of `shed` is no time."""
    return TimeUnit("percent of runs", 0.01) if statistic == "shed" else time_unit(largest)


def axis(title: str, **settings: Any) -> dict[str, Any]:
    """An axis of numbers. Left to guess, Plotly would take some for dates or categories."""
    return {
        "title": {"text": title, "font": {"size": 12, "color": MUTED}, "standoff": 8},
        "type": "linear",
        "gridcolor": GRID,
        "linecolor": AXIS,
        "zeroline": False,
        "automargin": True,
        "exponentformat": "none",
        "separatethousands": True,
        **settings,
    }


def layout(height: int, **settings: Any) -> dict[str, Any]:
    """A chart's frame. Titles and legends are the page's own, where they can wrap."""
    return {
        "height": height,
        "margin": {"l": 56, "r": 16, "t": 48, "b": 44},  # The toolbar has the top 26 to itself.
        "paper_bgcolor": PAPER,
        "plot_bgcolor": PAPER,
        "modebar": {"bgcolor": PAPER, "color": MUTED, "activecolor": BLUE},
        "font": {"family": "system-ui, Helvetica, Arial, sans-serif", "size": 12, "color": INK},
        "hoverlabel": {"bgcolor": PAPER, "bordercolor": MUTED, "font": {"color": INK}},
        "hovermode": "closest",
        "showlegend": False,
        **settings,
    }


def whiskers(above: Sequence[float], below: Sequence[float], colour: str) -> dict[str, Any]:
    """Error bars that reach so far from each point."""
    return {
        "visible": any(above) or any(below),
        "array": above,
        "arrayminus": below,
        "color": colour,
        "thickness": 1,
        "width": 3,
    }


def open_ends(x: Sequence[float], y: Sequence[float], arrow: str, colour: str) -> dict[str, Any]:
    """Arrows for the whiskers that have no end."""
    return {
        "type": "scatter",
        "name": "open ends",
        "mode": "text",
        "x": x,
        "y": y,
        "cliponaxis": False,
        "text": arrow,
        "textfont": {"size": 18, "color": colour},
        "hoverinfo": "skip",
    }


def rule(along: str, at: float, colour: str, text: str = "", **label: Any) -> dict[str, Any]:
    """A dashed line across the chart, where the axis `along` ("x" or "y") reads `at`."""
    across = "y" if along == "x" else "x"
    return {
        "type": "line",
        f"{along}0": at,
        f"{along}1": at,
        f"{across}ref": f"{across} domain",
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": colour, "width": 1.5, "dash": "6px,4px"},
        "label": {
            "text": text,
            "font": {"color": colour, "size": 12},
            "textposition": "end",
            "textangle": 0,
            "yanchor": "bottom",
            **label,
        },
    }
