"""What a page is made of. All text here is plain, except inside a chart's `figure`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Figure = dict[str, Any]


class Key(NamedTuple):
    """An entry of a legend. `mark` is a character, or names a shape in the style sheet."""

    text: str
    colour: str
    mark: Literal["box", "line", "dashes", "◆", "✕", "○", "●", "★", "▲"] = "box"


@dataclass(frozen=True)
class Chart:
    """A Plotly figure. With `rows` it is a timeline, whose bars are drawn as they come in view."""

    title: str
    figure: Figure
    caption: str = ""
    rows: Sequence[Any] | None = None


@dataclass(frozen=True)
class Table:
    """The first `left` columns are text, the rest figures. The row `marked` stands out."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1
    marked: int | None = None
    caption: str = ""


class Share(NamedTuple):
    """One part of a bar that is split."""

    key: Key
    share: float


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it. `columns` is how many charts may share a line."""

    id: str
    title: str
    intro: str
    keys: Sequence[Key] = ()
    split: Sequence[Share] = ()
    charts: Sequence[Chart] = ()
    columns: int = 1
    tables: Sequence[Table] = ()
    remark: str = ""


class Tile(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Page:
    """`kind` says what was asked and `basis` what the answer rests on."""

    name: str
    kind: str
    basis: str
    conclusion: str
    tone: Literal["plain", "good", "bad"]
    tiles: Sequence[Tile]
    notes: Sequence[str]
    sections: Sequence[Section]
    after_first_section: str = ""
