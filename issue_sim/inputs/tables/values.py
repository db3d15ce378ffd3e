"""From a column's cells to numbers, durations and times, as any locale or tool writes them."""

import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone
from functools import cached_property, lru_cache, partial
from math import nan
from typing import Any
from unicodedata import normalize

import numpy as np

from issue_sim.errors import InputError, quoted
from issue_sim.history.records import FIRST_DATE_NS, Flags
from issue_sim.inputs.tables.headers import MOMENTS, NUMERIC, PLAIN_TIMES, Column
from issue_sim.inputs.tables.sheet import Sheet
from issue_sim.model import Floats
from issue_sim.model.files import UNITS, DateOrder, parse_duration

# A table's times are floats, so that NaN can stand for a blank. In microseconds, dates are exact.
NS_PER_US = 1_000
SECOND, HOUR, DAY = (UNITS[unit] / NS_PER_US for unit in "shd")
_FIRST_DATE, _LAST_DATE = FIRST_DATE_NS / NS_PER_US, 5e15  # 1973 and 2128
_SERIAL_DAYS = (36_526, 55_000)  # as a spreadsheet numbers the days of 2000 to 2050

_LONGEST_CELL = 100
_NUMERAL = re.compile(r"[-+]?[0-9]*(?:[.,][0-9]*)*(?:[eE][-+]?[0-9]+)?")
_GROUP_SPACE = re.compile(r"(?<=[0-9])[ '\N{RIGHT SINGLE QUOTATION MARK}](?=[0-9]{3}(?![0-9]))")
_MARKED = re.compile(r"[0-9]+(?:[.,][0-9]+)+")
# By decimal mark, the numerals that make sense with it.
_NUMERALS = {
    mark: re.compile(rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:\{group}[0-9]{{3}})+)(?:\{mark}[0-9]+)?")
    for mark, group in (".,", ",.")
}
_TWO_PART_CLOCK = re.compile(r"([0-9]+):([0-5][0-9](?:[.,][0-9]+)?)")
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}(?::[0-9]{2}){1,2}(?:[.,][0-9]+)?(?: ?[ap]m)?", re.I)
_NUMERIC_DATE = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}(?![0-9])")
_COMPACT_DATE = re.compile(r"(?:19|20)[0-9]{2}[01][0-9][0-3][0-9](?:T?[0-9]{6}|$)(?![0-9])")
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.I)
_USUAL_ORDERS = {".": ("dmy",), "/": ("dmy", "mdy"), "-": ("dmy", "mdy", "ymd")}
_ZONE_HOURS = {"EST": -5, "EDT": -4, "PST": -8, "PDT": -7, "CET": 1, "CEST": 2}

_Parser = Callable[[str], float]


class _Ambiguous(InputError):
    """A cell with two readings. It stops the reading, where an unreadable one costs its row."""


class Values:
    """Reads one table's columns. Numbers with one reading settle the likes of 1,234.

    A cell that is blank or cannot be read gives NaN. The `unreadable` rows are kept by header,
    with the cause for the first. In the columns `with_units`, some cell is no bare number.
    """

    def __init__(self, sheet: Sheet, date_order: DateOrder | None) -> None:
        self._sheet, self._dates = sheet, _Dates(sheet, date_order)
        self._numeric = [role for role in sheet.columns if role.startswith(NUMERIC)]
        self.unreadable: dict[str, tuple[str, list[int]]] = {}
        self.with_units: set[str] = set()
        commas = sheet.separator == ";" or any(sheet.has(r, ",[0-9]") for r in self._numeric)
        self._quick_number: _Parser = int if commas and self._decimal_mark != "." else float

    def numbers(self, column: Column, *, whole: bool = False) -> Floats:
        """Plain numbers, or their sum. Among `whole` ones, the comma of 1,234 groups digits."""
        if column.terms:
            return self._sum(column, of_times=False)
        # A count is seldom a fraction, and where semicolons separate, points often group digits.
        points_may_group = self._sheet.separator == ";" or (whole and self._sheet.separator)
        unclear = ("" if whole else ",") + ("." if points_may_group else "")
        quick = int if points_may_group else self._quick_number
        return self._read(column, quick, partial(self._number, unclear=unclear))

    def durations(self, column: Column) -> Floats:
        """Bare numbers count in seconds if nothing else says."""
        if column.terms:
            return self._sum(column, of_times=True)
        values = self._read(column, self._quick_number, partial(self._duration, column))
        return values * ((column.unit_ns or UNITS["s"]) / NS_PER_US)

    def times(self, column: Column, days: Column | None = None, sure: bool = True) -> Floats:
        """Times of day take their dates from `days`. Offsets are seconds if the user is `sure`."""
        if column.terms:
            return self._sum(column, of_times=True)
        cells, unit_ns = self._sheet.texts(column.header), column.unit_ns
        if days and _TIME_OF_DAY.fullmatch(next(filter(None, cells), "")):
            cells = list(map(_on_day, self._sheet.texts(days.header), cells))
        compact = not unit_ns and all(map(_COMPACT_DATE.match, filter(None, cells)))
        is_iso = not unit_ns and (compact or next(filter(None, cells))[4:5] == "-")
        quick = self._dates.iso if is_iso else self._quick_number
        thorough = self._dates.read if compact else partial(self._time, column)
        values = self._read(column, quick, thorough, cells)
        bare = column.header not in self.with_units
        if not unit_ns and len(positive := values[values > 0]):
            unit_ns = _unix_unit(positive)
            if bare and not unit_ns:
                _check_offsets(column, positive, sure)
        values *= (unit_ns or UNITS["s"]) / NS_PER_US
        self.refuse(column, values, values > _LAST_DATE, "is after 2128")
        if not has_dates(values):
            if is_iso or not bare:  # Tools write a date before 1970 for a time that never came.
                values[values < 0] = nan
            return self.refuse(column, values, values < 0, "is negative")
        values[values <= 0] = nan
        if len(undated := np.flatnonzero(values < _FIRST_DATE)):
            cause = f"{quoted(cells[undated[0]])} has no date, and other times have"
            raise InputError(cause, self._sheet.place(undated[0], column))
        return np.rint(values)

    def refuse(self, column: Column, values: Floats, wrong: Flags, cause: str) -> Floats:
        """Count the `wrong` values as unreadable, and return the `values` without them."""
        if rows := np.flatnonzero(wrong).tolist():
            what = "the sum" if column.terms else quoted(self._sheet.texts(column.header)[rows[0]])
            self.unreadable.setdefault(column.header, (f"{what} {cause}", []))[1].extend(rows)
            values[wrong] = nan
        return values

    def _sum(self, column: Column, of_times: bool) -> Floats:
        """A sum of times counts in seconds. A column with no factor may hold times of any kind."""
        total, unit = np.zeros(len(self._sheet)), SECOND if of_times else 1
        for factor, part in column.terms:
            if part and of_times and abs(factor) == 1:
                total += factor * self.times(part)
            else:
                total += factor * unit * (self.numbers(part) if part else 1)
        return self.refuse(column, total, of_times & (abs(total) > _LAST_DATE), "is too large")

    def _read(
        self, column: Column, quick: _Parser, thorough: _Parser, cells: list[str] | None = None
    ) -> Floats:
        """Each cell as `quick` reads it or, if that fails, as `thorough` does."""

        @lru_cache(2**17)
        def remembered(cell: str) -> float:
            if len(cell) > _LONGEST_CELL:
                raise InputError(f"{quoted(cell)} is too long for a number or a time")
            if (value := thorough(typed := _as_typed(cell))) and not _NUMERAL.fullmatch(typed):
                self.with_units.add(column.header)
            return value

        def slowly(cell: str) -> float:
            try:
                return remembered(cell)
            except _Ambiguous as error:
                raise InputError(error.cause, self._sheet.place(len(values), column)) from None
            except InputError as error:
                self.unreadable.setdefault(column.header, (error.cause, []))[1].append(len(values))
                return nan

        values = array("d")
        for cell in cells or self._sheet.texts(column.header):
            try:
                values.append(quick(cell) if cell else nan)
            except (ValueError, TypeError, OverflowError):
                values.append(slowly(cell))
        numbers = np.array(values)
        return self.refuse(column, numbers, np.isinf(numbers), "is no finite number")

    def _number(self, cell: str, unclear: str = ",") -> float:
        try:
            return float(self._plain(cell, unclear))
        except ValueError:
            raise InputError(f"{quoted(cell)} is no number") from None

    def _duration(self, column: Column, cell: str) -> float:
        """In the column's unit."""
        if _NUMERAL.fullmatch(cell):
            return self._number(cell)
        unit_ns = column.unit_ns or UNITS["s"]
        if clock := _TWO_PART_CLOCK.fullmatch(cell):
            if unit_ns == UNITS["h"]:
                cell = f"{clock[1]}h{clock[2]}m"
            elif unit_ns == UNITS["m"] or self._sheet.tool == "Slurm":  # [DD-[HH:]]MM:SS
                cell = f"{clock[1]}m{clock[2]}s"
            else:
                advice = "end the header with (h:mm) or (m:ss)"
                raise _Ambiguous(f"{quoted(cell)} could be h:mm or m:ss; {advice}")
        return parse_duration(self._plain(cell)) / unit_ns

    def _time(self, column: Column, cell: str) -> float:
        """In the column's unit."""
        per_second = UNITS["s"] / (column.unit_ns or UNITS["s"])
        is_compact = _COMPACT_DATE.match(cell) and "T" in cell
        if is_compact or _NUMERIC_DATE.match(cell) or _MONTH_NAME.search(cell):
            return self._dates.read(cell) * per_second
        if column.unit_ns != UNITS["m"] and _TIME_OF_DAY.fullmatch(cell):
            with suppress(InputError):  # 25:00:00 is no time of day, but it is an offset
                return _seconds(_parse(cell)) % (DAY / SECOND) * per_second
        try:
            return self._duration(column, cell)
        except InputError as error:
            raise error if isinstance(error, _Ambiguous) else _no_time(cell) from None

    def _plain(self, cell: str, unclear: str = ",") -> str:
        """`cell` with its numerals spelled as Python spells them.

        If no other numeral of the table settles it, one such as 1.234 or 1,234 is refused where
        its mark is `unclear`, and is else read as in English.
        """

        def spelled(match: re.Match[str]) -> str:
            if not (marks := _decimal_marks(numeral := match[0])):
                return numeral
            mark = marks if len(marks) == 1 else self._decimal_mark
            if len(marks) > 1 and cell.startswith(("e", "E"), match.end()):  # as in 1,234E+03
                mark = numeral[-4]
            if not mark and numeral[-4] in unclear:
                raise _Ambiguous(
                    f"the mark in {quoted(numeral)} could be for decimals or thousands;"
                    " write decimals with a point, and thousands with no separator"
                )
            if not mark and "." in numeral and self._sheet.separator == ";":
                self._sheet.notes.append("A point, as in 1.234, was read as the decimal mark.")
            return numeral.replace("." if mark == "," else ",", "").replace(",", ".")

        return cell.replace(",", ".") if re.search(r":\d\d,", cell) else _MARKED.sub(spelled, cell)

    @cached_property
    def _decimal_mark(self) -> str:
        """The one that all numerals with a single reading have, or else ""."""
        columns = (self._sheet.columns.get(role) for role in self._numeric)
        headers = (h for each in columns if each and not each.resource for h in each.sources)
        cells = (cell for header in headers for cell in set(self._sheet.texts(header)))
        texts = (_as_typed(c) for c in cells if ":" not in c and len(c) <= _LONGEST_CELL)
        marks = {_decimal_marks(numeral) for text in texts for numeral in _MARKED.findall(text)}
        return marks.pop() if len(marks := marks - {"", ".,"}) == 1 else ""


def has_dates(times: Floats) -> bool:
    """Whether these are Unix times, and not offsets."""
    return bool((times >= _FIRST_DATE).any())


def _as_typed(cell: str) -> str:
    """In the characters of a keyboard, and with no spaces between groups of digits."""
    return _GROUP_SPACE.sub("", normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))


def _decimal_marks(numeral: str) -> str:
    return "".join(mark for mark, pattern in _NUMERALS.items() if pattern.fullmatch(numeral))


def _unix_unit(numbers: Floats) -> int | None:
    """That in which most of these numbers are dates of our era, if any."""
    middle = np.sort(numbers)[len(numbers) // 2] / NS_PER_US
    units = (UNITS[unit] for unit in ("s", "ms", "us", "ns"))
    return next((unit for unit in units if _FIRST_DATE <= middle * unit <= _LAST_DATE), None)


def _check_offsets(column: Column, numbers: Floats, sure: bool) -> None:
    """Refuse bare numbers that may well not be seconds."""
    place = f"column {quoted(column.header)}"
    if not sure and column.stem in PLAIN_TIMES:
        raise InputError(
            f"its numbers have no unit; add --column 'queued={column.header}' for seconds, or"
            f" --column 'queued=0.001*{column.header}' for milliseconds",
            place,
        )
    in_range = _SERIAL_DAYS[0] <= numbers.min() <= numbers.max() <= _SERIAL_DAYS[1]
    if in_range and ((numbers % 1).any() or not sure):
        raise InputError(
            f"{numbers[0]:g} could be a spreadsheet's serial date or a number of seconds; format"
            " the cells as dates, or end the headers with (days) or (s)",
            place,
        )


def _on_day(day: str, time: str) -> str:
    day = re.split(r"(?:^|[ T])[0-9]{1,2}:[0-9]{2}", day)[0]  # It may be saved as its midnight.
    return f"{day} {time}" if time and re.search("[0-9]", day) else time


class _Dates:
    """Reads one table's dates as Unix seconds. All have one order, and all or none have a zone."""

    def __init__(self, sheet: Sheet, order: DateOrder | None) -> None:
        self._sheet, self._given_order = sheet, order
        self._first: tuple[str, str] | None = None  # the first date's kind of zone, and its cell
        self._epoch: Any = None  # of that kind, once it is known

    def iso(self, cell: str) -> float:
        """A quick way with most dates. It fails for the first, and for another kind of zone."""
        since: timedelta = datetime.fromisoformat(cell) - self._epoch
        return since.total_seconds()

    def read(self, cell: str) -> float:
        """A date in any spelling, with or without a time."""
        text = cell
        if written := _NUMERIC_DATE.match(cell):
            order = "ymd" if cell[:4].isdigit() else self._order
            if not (day := _day(written[0], order)):
                raise _no_time(cell)
            text = day.isoformat() + cell[written.end() :]
        try:
            moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
        except ValueError:
            moment = _parse(text)
        if moment.year > 1970:  # An earlier one stands for "never", in whatever zone.
            self._check_zone(moment, cell)
        return _seconds(moment)

    def _check_zone(self, moment: datetime, cell: str) -> None:
        name = moment.tzname()
        zone = "none" if name is None else name if name.startswith("?") else "known"
        first_zone, first = self._first = self._first or (zone, cell)
        if zone != first_zone:
            raise _Ambiguous(
                f"the time zones of {quoted(cell)} and {quoted(first)} cannot be compared;"
                " give every time an offset such as +01:00, or none"
            )
        if not zone.startswith("?"):
            self._epoch = _epoch_for(moment)

    @cached_property
    def _order(self) -> str:
        """The one order in which the table's dates make sense."""
        if self._given_order:
            return self._given_order
        columns = (c for r, c in self._sheet.columns.items() if r.startswith(MOMENTS))
        cells = (cell for each in columns for h in each.sources for cell in self._sheet.texts(h))
        found = filter(None, map(_NUMERIC_DATE.match, map(_as_typed, cells)))
        dates = {each[0]: each[1] for each in found if not each[0][:4].isdigit()}
        orders = ["dmy", "mdy", "ymd"]
        for text, separator in dates.items():
            possible = [order for order in _USUAL_ORDERS[separator] if _day(text, order)]
            if not (orders := [order for order in orders if order in (possible or orders)]):
                cause = f"{quoted(text)} has day and month in another order than other dates"
                raise _Ambiguous(f"{cause}; write all dates alike")
        unclear = [text for text in dates if len({_day(text, order) for order in orders}) > 1]
        if unclear and len(dates) > 1:
            flags = " or ".join(f"--date-order {order}" for order in orders)
            cause = f"the order of day and month in {quoted(unclear[0])} is unclear"
            raise _Ambiguous(f"{cause}; add {flags}")
        if unclear:  # With one date in the table, no span of time depends on its reading.
            note = f"{unclear[0]} was read as {orders[0]}; --date-order changes that."
            self._sheet.notes.append(note)
        return orders[0]


@lru_cache(2**14)
def _day(text: str, order: str) -> date | None:
    parts = dict(zip(order, re.split("[-/.]", text), strict=True))
    century = 2000 if len(parts["y"]) < 3 else 0
    try:
        return date(century + int(parts["y"]), int(parts["m"]), int(parts["d"]))
    except ValueError:
        return None


def _epoch_for(moment: datetime) -> datetime:
    return datetime(1970, 1, 1, tzinfo=UTC if moment.tzinfo else None)


def _seconds(moment: datetime) -> float:
    return (moment - _epoch_for(moment)).total_seconds()


def _parse(text: str) -> datetime:
    import dateutil.parser  # It is slow to load, and most tables do without it.

    # dateutil reads GMT+1 as POSIX does, an hour behind. In an export it means an hour ahead.
    signed = re.sub(r"(?:GMT|UTC) ?(?=[-+][0-9])| \([A-Za-z ]+\)$", "", text)
    try:
        return dateutil.parser.parse(signed, default=datetime(2000, 1, 1), tzinfos=_zone)
    except (ValueError, ArithmeticError):
        raise _no_time(text) from None


def _zone(name: str | None, offset_seconds: int | None) -> timezone | None:
    """Never the machine's own zone. An unknown one gets a name that starts with `?`."""
    if offset_seconds is not None:
        return timezone(timedelta(seconds=offset_seconds))
    if name in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[name]))
    return timezone(timedelta(0), f"?{name}") if name else None


def _no_time(cell: str) -> InputError:
    return InputError(f"{quoted(cell)} is no time; write one like 2024-03-14 10:00:05")
