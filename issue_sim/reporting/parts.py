"""What a report is made of. A terminal prints its words and tables, and a page shows it all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from issue_sim.reporting.charts import Chart

VERDICT = "verdict"


class Table:
    """The first `left` columns are text, and the rest figures. A `note` is for the page.

    A row may end early, and a column with nothing in it is left out.
    """

    def __init__(
        self, headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1, note: str = ""
    ) -> None:
        cells = [[*row, *[""] * (len(headers) - len(row))] for row in rows]
        filled = [column for column in range(len(headers)) if any(row[column] for row in cells)]
        self.headers = [headers[column] for column in filled]
        self.rows = [[row[column] for column in filled] for row in cells]
        self.left = sum(column < left for column in filled)
        self.note = note

    def verdict_first(self) -> "Table":
        """The table with its verdicts first, for a page: a phone shows each row as a card."""
        if self.headers[-1] != VERDICT:
            return self
        headers, *rows = ([row[-1], *row[:-1]] for row in (self.headers, *self.rows))
        return Table(headers, rows, self.left + 1, self.note)


def rows_left_out(count: int) -> list[list[str]]:
    """The last row of a table that lacks so many, if it lacks any."""
    return [[f"({count:,} more in --json)"]] if count > 0 else []


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it. `charts` is lazy, since a terminal needs none."""

    id: str
    title: str
    intro: str
    tables: Sequence[Table] = ()
    charts: Iterable[Chart] = ()
    is_printed: bool = True


class Tile(NamedTuple):
    """A headline figure."""

    name: str
    value: str
    detail: str = ""


def interval_detail(bounds: str) -> str:
    """The detail of a tile whose figure has these bounds, if it has any."""
    return "95% interval: " + bounds.replace(" ", "\N{NO-BREAK SPACE}") if bounds else ""


@dataclass(frozen=True)
class Report:
    """`kind` says what was asked, and `basis` what the conclusion rests on."""

    name: str
    conclusion: str
    notes: Sequence[str]
    kind: str
    basis: str
    tiles: Sequence[Tile]
    sections: Sequence[Section]
    tone: Literal["plain", "good", "bad"] = "plain"

    def printed_tables(self) -> list[Table]:
        """The tables for a terminal. A history's record leads: the rest depends on its replay."""
        sections = sorted(self.sections, key=lambda section: section.id != "record")
        return [table for section in sections if section.is_printed for table in section.tables]
