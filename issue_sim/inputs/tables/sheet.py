"""A table's cells as text, by column: from CSV, SWF, JSON objects, mappings or a frame."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import chain, islice
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from issue_sim.errors import MAX_NESTING, MAX_OPS, MAX_TITLE_ROWS, InputError, quoted
from issue_sim.inputs import left_out
from issue_sim.inputs.tables.headers import (
    MOMENTS,
    Column,
    may_have_a_role,
    roles_of,
    tool_of,
    unit_in,
)

_BLANK_WORDS = ["", "-", "\N{EM DASH}", "n/a", "#n/a", "na", "nan", "nat", "null", "none", "\\n"]
_BLANK_WORDS += ["<null>", "[null]", "<na>", "NaN", "NaT"]
BLANKS = frozenset(case(word) for word in _BLANK_WORDS for case in (str, str.upper, str.title))
_NO_VALUE = BLANKS | {"Unknown"}  # Slurm's word for a time that has not come
_DATED = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]|1[0-9]{9}(?:[0-9]{3})*(?![0-9])")

_BLOCK_ROWS = 500  # Rows are taken so many at a time, and only their text is kept.
_MOST_FIELDS = 10_000

_Block = tuple[Sequence[int], Iterable[tuple[str, Sequence[Any]]]]  # some lines, and their columns
_Row = tuple[int, list[str]]  # a line and its cells
_Flaws = dict[str, list[int]]  # the lines that are no rows, by reason


class Sheet:
    """The `cells` by header, of the columns that may be needed, and the `columns` by role.

    A column is one string with a NUL after each cell, which takes a tenth of the memory of a list.
    `lines` number the rows for messages, and `counted` says what they count. Apart from its rows,
    a file may state the pool's `size`, and the Unix time from which its offsets count.
    """

    def __init__(
        self, blocks: Iterable[_Block], chosen: Mapping[str, str], counted: str, flaws: _Flaws
    ) -> None:
        parts: dict[str, list[str]] = {}  # empty for a column that is not needed
        lines: list[int] = []
        for numbers, columns in blocks:
            check_rows(len(lines) + len(numbers))
            found = {}
            for header, values in columns:
                if header not in parts:
                    needed = may_have_a_role(header, chosen) or seem_times(values)
                    parts[header] = ["\0" * len(lines)] if needed else []
                if len(parts) > _MOST_FIELDS:
                    raise InputError(f"rows have more fields than the limit of {_MOST_FIELDS:,}")
                found[header] = _joined(values, header) if parts[header] else ""
            for header in filter(parts.get, parts):
                parts[header].append(found.get(header) or "\0" * len(numbers))
            lines += numbers
        self.notes = [left_out(reason, flaws[reason]) for reason in flaws]
        if not lines:
            raise InputError(" ".join(["there are no rows under the header.", *self.notes]))
        self.cells = {header: "".join(texts) for header, texts in parts.items() if texts}
        self.headers = list(parts)
        self.tool, self.columns = tool_of(self.headers), roles_of(self.headers, chosen)
        self.lines, self.counted, self.chosen = np.array(lines), counted, chosen
        self.size: int | None = None
        self.origin_s, self.separator = 0, ""

    def __len__(self) -> int:
        return len(self.lines)

    def texts(self, header: str, blanks: frozenset[str] = _NO_VALUE) -> list[str]:
        """A column's cells without their padding, and with "" for each way of writing nothing."""
        cells = map(str.strip, self.cells[header][:-1].split("\0"))
        return ["" if cell in blanks else cell for cell in cells]

    def has(self, role: str, pattern: str) -> bool:
        """Whether any cell of this role holds the regular expression."""
        headers = self.columns[role].sources if role in self.columns else []
        return any(re.search(pattern, self.cells[header]) for header in headers)

    def place(self, row: int, column: Column | None = None) -> str:
        """Where a row or a cell is, for a message."""
        line = f"{self.counted} {self.lines[row]}"
        return f"{line}, column {quoted(column.header)}" if column else line


def check_rows(rows: int) -> None:
    """Refuse a table of too many rows."""
    if rows > MAX_OPS:
        raise InputError(f"the table has more rows than the limit of {MAX_OPS:,}; split it by time")


def _in_blocks(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[list[int], list[Any]]]:
    while block := list(islice(rows, _BLOCK_ROWS)):
        yield [line for line, _ in block], [row for _, row in block]


def seem_times(values: Sequence[Any]) -> bool:
    """Whether the first that is not blank begins as most dates and Unix times do."""
    texts = (_text(value).strip() for value in values)
    return bool(_DATED.match(next((text for text in texts if text not in _NO_VALUE), "")))


def _joined(values: Sequence[Any], header: str) -> str:
    try:
        text = "\0".join(values)
    except TypeError:
        text = "\0".join(map(_text, values))
    if text.count("\0") >= len(values):
        raise InputError("a NUL character is no text; remove it", f"column {quoted(header)}")
    return normalize("NFC", text) + "\0"


def _text(value: Any) -> str:
    """A value as a CSV file would have it."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):  # pandas turns whole numbers into these if one is missing.
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, timedelta):
        return f"{value.total_seconds()}s"
    try:
        if isinstance(value, list | tuple | set | np.ndarray):
            return json.dumps(list(map(str, value)), ensure_ascii=False) if len(value) else ""
        return "" if (text := str(value)) in ("<NA>", "NaT") else text
    except (ValueError, RecursionError):
        raise InputError("a value is too large to be a cell") from None


# Objects and frames


def frame_sheet(frame: Any, chosen: Mapping[str, str]) -> Sheet:
    """A frame of pandas or Polars. A named index is a column too."""
    if hasattr(type(frame), "collect"):  # a lazy frame of Polars
        frame = frame.collect()
    check_rows(len(frame))
    if hasattr(type(frame), "index"):
        levels = [name for name in frame.index.names if name and name not in frame.columns]
        frame = (frame.reset_index(levels) if levels else frame).reset_index(drop=True)
    if len(set(frame.columns)) < len(frame.columns):
        raise InputError("two columns have the same name; rename one")

    def block(at: int) -> _Block:
        part = frame[at : at + _BLOCK_ROWS]
        columns = ((header, part[header].to_list()) for header in part.columns)
        return range(at + 1, at + 1 + len(part)), _flattened(columns)

    return Sheet(map(block, range(0, len(frame), _BLOCK_ROWS)), chosen, "row", {})


def objects_sheet(objects: Iterable[Any], chosen: Mapping[str, str]) -> Sheet:
    """A row for each object or, if it lists `jobs`, for each of those, with itself as `run`."""
    blocks = _in_blocks(enumerate(_mappings(objects), 1))
    return Sheet(((lines, _flattened(_by_key(rows))) for lines, rows in blocks), chosen, "row", {})


def _mappings(objects: Iterable[Any]) -> Iterator[Mapping[Any, Any]]:
    pages = (x if type(x) is list and x and type(x[0]) is dict else [x] for x in objects)
    for number, row in enumerate(chain.from_iterable(pages), 1):
        if not hasattr(row, "keys"):
            cause = f"expected an object that maps headers to cells, not {quoted(row)}"
            raise InputError(cause, f"row {number}")
        row = row if type(row) is dict else dict(row)
        jobs = row.get("jobs")
        if isinstance(jobs, list) and all(isinstance(job, Mapping) for job in jobs):
            run = {key: value for key, value in row.items() if key != "jobs"}
            yield from ({"run": run, **job} for job in jobs)
        else:
            yield row


def _by_key(rows: Sequence[Mapping[Any, Any]]) -> Iterator[tuple[Any, list[Any]]]:
    keys = dict.fromkeys(chain.from_iterable(rows))
    return ((key, [row.get(key) for row in rows]) for key in keys)


def _flattened(
    columns: Iterable[tuple[Any, list[Any]]], path: tuple[str, ...] = ()
) -> Iterator[tuple[str, list[Any]]]:
    """The columns that hold a value. Those of nested mappings have dotted names."""
    if len(path) > MAX_NESTING:
        raise InputError(f"values are nested too deeply; the limit is {MAX_NESTING} levels")
    for key, values in columns:
        kinds = set(map(type, values)) - {type(None)}
        if nested := {kind for kind in kinds if issubclass(kind, Mapping)}:
            inner: list[Any] = [value if type(value) in nested else {} for value in values]
            yield from _flattened(_by_key(inner), (*path, str(key)))
            values = [None if type(value) in nested else value for value in values]
        if kinds - nested:
            yield ".".join((*path, str(key))), values


# CSV

_HEAD_CHARACTERS, _LONGEST_CELL = 100_000, 10_000_000
_FILLER = " \t\n\N{NO-BREAK SPACE}-`"  # all that an empty row, a rule or a code fence holds
_SACCT_FOR_THE_EYE = re.compile(r"\bJob(?:ID|IDRaw|Name)\b.{0,999}\n *-++(?: +-++)+ *\n")
_SACCT_FREE_TEXT = re.compile(r"jobname|constraints|\w*comment|submitline|workdir|extra", re.I)
_SACCT_TIME = re.compile(r"[0-9][-0-9T:]{9,}|Unknown|None|")


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]


def csv_sheet(text: str, chosen: Mapping[str, str]) -> Sheet:
    """Find the header and read what is under it. `chosen` maps roles to the user's headers."""

    def score(header: _Header) -> tuple[bool, int, int]:
        """The row with the most roles wins. If none will do, the widest is to blame."""
        with suppress(InputError):
            return True, len(roles_of(header.cells, chosen)), -header.line
        return False, sum(map(bool, header.cells)), -header.line

    if _SACCT_FOR_THE_EYE.search(head := text[:_HEAD_CHARACTERS]):
        raise InputError("sacct's fixed-width output cuts its cells short; export it with sacct -P")
    if not (header := max(_possible_headers(head), key=score, default=None)):
        raise InputError(f"there is no header in the first {MAX_TITLE_ROWS} rows")
    columns, flaws = roles_of(header.cells, chosen), defaultdict[str, list[int]](list)
    usual = csv.field_size_limit(_LONGEST_CELL)  # One task may have thousands of deps.
    try:
        rows = _csv_rows(text, header, columns, flaws)
        first = list(islice(rows, 1))
        cells = dict(zip(header.cells, first[0][1], strict=True)) if first else {}
        timed = columns.keys() & {*MOMENTS, "duration", "wait"}
        units = {r: unit for r in timed if (unit := unit_in(cells.get(columns[r].header, "")))}
        blocks = _blocks(header.cells, rows if units else chain(first, rows))
        sheet = Sheet(blocks, chosen, "line", flaws)
    finally:
        csv.field_size_limit(usual)
    sheet.columns |= {role: columns[role]._replace(unit_ns=unit) for role, unit in units.items()}
    sheet.separator = header.separator
    return sheet


def _possible_headers(head: str) -> Iterator[_Header]:
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):
            for row in islice(reader, MAX_TITLE_ROWS):
                if any(row) and (len(row) > 1 or separator == ","):
                    yield _Header(separator, reader.line_num, list(map(str.strip, row)))


def _lines(text: str) -> Iterator[str]:
    """Piece by piece, since a `StringIO` takes four bytes for each character."""
    pieces = re.finditer(r"(?s:.{1,100000})[^\n]*\n?", text)
    return chain.from_iterable(io.StringIO(piece[0]) for piece in pieces)


def _blocks(headers: Sequence[str], rows: Iterator[_Row]) -> Iterator[_Block]:
    for lines, cells in _in_blocks(rows):
        yield lines, zip(headers, zip(*cells, strict=True), strict=True)


def _csv_rows(
    text: str, header: _Header, columns: Mapping[str, Column], flaws: _Flaws
) -> Iterator[_Row]:
    """The rows under the header that hold something, each as wide as the header."""
    is_sacct = header.separator == "|" and tool_of(header.cells) == "Slurm"
    *_, written = islice(lines := _lines(text), header.line)
    reader = csv.reader(
        lines,
        delimiter=header.separator,
        skipinitialspace=True,
        strict=True,  # or a quote that is never closed would swallow the rest of the file
        quoting=csv.QUOTE_NONE if is_sacct and '"' not in written else csv.QUOTE_MINIMAL,
    )
    width, corner, line = len(header.cells), header.cells[0], header.line + 1
    try:
        for row in reader:
            if len(row) == width and row[0] != corner and row[0].strip(_FILLER):
                yield line, row
            elif "".join(row).strip(_FILLER) and list(map(str.strip, row)) != header.cells:
                if len(row) > width and (is_sacct or "".join(row[width:]).strip()):
                    row = _rejoined(row, header, columns, is_sacct)
                if "".join(row[width:]).strip():
                    flaws["more cells than the header has"].append(line)
                elif is_sacct and len(row) < width - 1:  # A field held a line break.
                    flaws["fewer cells than the header has"].append(line)
                else:
                    yield line, row[:width] + [""] * (width - len(row))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cause = f"not valid CSV ({error}); look for a quote that is not closed or not doubled"
        raise InputError(cause, f"line {line}") from None


def _rejoined(
    row: list[str], header: _Header, columns: Mapping[str, Column], is_sacct: bool
) -> list[str]:
    """Mend a row in which a cell's own separators are not quoted: sacct's text, or last deps."""

    def joined(at: int) -> list[str]:
        end = at + len(row) - len(header.cells) + 1
        return [*row[:at], header.separator.join(row[at:end]), *row[end:]]

    if not is_sacct:
        ends_in_deps = "deps" in columns and columns["deps"].header == header.cells[-1]
        return joined(len(header.cells) - 1) if ends_in_deps else row
    times = [header.cells.index(h) for r in MOMENTS if r in columns for h in columns[r].sources]
    mended = (joined(at) for at, h in enumerate(header.cells) if _SACCT_FREE_TEXT.fullmatch(h))
    return next((r for r in mended if all(_SACCT_TIME.fullmatch(r[at]) for at in times)), row)


# The Standard Workload Format 2.2

_SWF_FIELDS = (
    "id, submit (s), wait (s), run time (s), cpus, cpu time, memory, req cpus, requested time,"
    " requested memory, status, user, group, executable, queue, partition, preceding job,"
    " think time"
)
_SWF_STATUSES = {"0": "failed", "4": "failed", "5": "cancelled"}
_SWF_PARTS = ("2", "3", "4")  # the statuses of a job's stretches between being swapped out


def swf_sheet(text: str, chosen: Mapping[str, str]) -> Sheet:
    """A log of batch jobs, whose queues and partitions share one machine."""
    headers, flaws = _SWF_FIELDS.split(", "), defaultdict[str, list[int]](list)

    def rows() -> Iterator[_Row]:
        status, summed_up = headers.index("status"), None
        for line, cells in enumerate(map(str.split, _lines(text)), 1):
            if not cells or cells[0].startswith(";"):
                continue
            if len(cells) < len(headers):
                flaws[f"fewer than the {len(headers)} fields of SWF"].append(line)
            elif cells[status] in _SWF_PARTS and cells[0] == summed_up:
                flaws["a part of a job that has its own row"].append(line)
            else:
                summed_up = summed_up if cells[status] in _SWF_PARTS else cells[0]
                cells[status] = _SWF_STATUSES.get(cells[status], "")
                yield line, ["" if cell == "-1" else cell for cell in cells[: len(headers)]]

    def stated(name: str) -> int:
        found = re.search(rf"^ *; *{name}: *([0-9]{{1,10}})\b", text[:_HEAD_CHARACTERS], re.M)
        return int(found[1]) if found else 0

    sheet = Sheet(_blocks(headers, rows()), {"pool": "", **chosen}, "line", flaws)
    sheet.origin_s = stated("UnixStartTime")
    if "pool" not in sheet.columns and "slots" not in chosen:
        sheet.size = stated("MaxProcs") or stated("MaxNodes") or None
    return sheet
