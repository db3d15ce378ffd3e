"""From rows of cells to rows of values, and the reason why each of the others is left out."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from issue_sim.errors import InputError, folded, quoted
from issue_sim.inputs.tables.numbers import Ambiguous, Numbers
from issue_sim.inputs.tables.repeats import CARRIED_OVER, repeats
from issue_sim.inputs.tables.sheet import Row, Sheet, is_blank
from issue_sim.inputs.tables.times import Moment, Times
from issue_sim.model.durations import UNITS
from issue_sim.model.files import ReadOptions
from issue_sim.model.limits import MAX_AMOUNT, MAX_DURATION_NS, MAX_SLOTS
from issue_sim.model.parts import LeftOut

Value = TypeVar("Value")

_NOT_RUN = (
    "skipped, skip, upstream failed, removed, manual, not run, not started, not built, created,"
    " pending, queued, scheduled, waiting, waiting for resource, requested, blocked, stale,"
    " preparing, action required, cached"
)
_CUT_SHORT = (
    "cancelled, canceled, canceling, aborted, running, in progress, deferred, restarting,"
    " up for reschedule, preempted, requeued, suspended"
)
_LEFT_OUT = frozenset(f"{_NOT_RUN}, {_CUT_SHORT}".split(", "))
_FAILED = frozenset(["failed", "failure", "fail", "error", "errored", "timed out", "up for retry"])
_FAILED |= {"timeout", "out of memory", "node fail", "boot fail", "deadline", "startup failure"}
_TOTALS = frozenset(["total", "totals", "grand total", "subtotal"])


@dataclass(slots=True)
class Entry:
    """A usable row. Its times are Unix time if it is `dated`."""

    row: Row
    duration_ns: int
    queued_ns: int | None
    started_ns: int | None
    ended_ns: int | None
    dated: bool
    claim: int
    input_bytes: int
    pool_size: int | None
    failed: bool


class _Unusable(Exception):
    """Its arguments are the reason, which like rows share, and maybe this row's own detail."""


class EntryReader:
    """Reads a sheet into `entries`, and accounts for every other row in `left_out`."""

    def __init__(self, sheet: Sheet, options: ReadOptions) -> None:
        self._sheet = sheet
        self._numbers = Numbers(sheet)
        self._times = Times(sheet, self._numbers, options.date_order)
        self._has_runs = any("run" in row.cells for row in sheet.rows)
        self._repeats = dict(repeats(sheet))
        self.entries: list[Entry] = []
        lines: dict[str, list[int]] = defaultdict(list)
        wordings: dict[str, str] = {}
        for row in sheet.rows:
            try:
                self.entries.append(self._entry(row))
            except _Unusable as unusable:
                lines[unusable.args[0]].append(row.line)
                wordings.setdefault(unusable.args[0], ": ".join(unusable.args))
        self.left_out = tuple(LeftOut(wordings[why], tuple(lines[why])) for why in lines)
        self.notes = [*self._numbers.notes, *self._times.notes]
        self._reconcile(trusted="duration" in options.columns)

    def _entry(self, row: Row) -> Entry:
        cells = row.cells
        status = folded(cells.get("status", "").replace("_", " ")).rstrip(".")
        status = status.partition(" by ")[0]  # Slurm says who cancelled a job.
        if flaw := row.flaw or self._repeats.get(row.line):
            raise _Unusable(flaw)
        if status in _LEFT_OUT:
            raise _Unusable(f"the status is {status}")
        if "name" not in cells or (is_blank(cells["name"]) and len(cells) == 1):
            raise _Unusable("no name")
        if cells["name"].casefold().rstrip(":") in _TOTALS and not cells.keys() & {"deps", "start"}:
            raise _Unusable("a row of totals")
        if self._has_runs and "run" not in cells:
            raise _Unusable("no run")

        start, end = self._moment(row, "start"), self._moment(row, "end")
        duration_ns = self._duration_ns(row, "duration")
        if start and end:
            if start.dated != end.dated:
                raise _Unusable("only one of start and end has a date")
            if end.ns < start.ns:
                raise _Unusable("the end is before the start")
            if end.ns - start.ns > MAX_DURATION_NS:
                raise _Unusable("the end is too long after the start")
            duration_ns = end.ns - start.ns if duration_ns is None else duration_ns
        elif duration_ns is None:
            raise _Unusable("no duration, nor a start and an end")
        elif start:
            end = start._replace(ns=start.ns + duration_ns)
        elif end:
            start = end._replace(ns=end.ns - duration_ns)
        if end and end.dated and cells.get("run_attempt", "1") != "1":
            queued = self._moment(row, "queued")
            if queued and queued.ns > end.ns:
                raise _Unusable(CARRIED_OVER)
        return Entry(
            row,
            duration_ns,
            self._queued_ns(row, start) if start else None,
            start.ns if start else None,
            end.ns if end else None,
            dated=bool(start and start.dated),
            claim=self._whole(row, "slots", MAX_SLOTS) or 1,
            input_bytes=self._whole(row, "input_bytes", MAX_AMOUNT) or 0,
            pool_size=self._whole(row, "pool_size", MAX_SLOTS) or None,
            failed=status in _FAILED,
        )

    def _queued_ns(self, row: Row, start: Moment) -> int | None:
        """Beside a dated start, either column may hold the time of queueing or the wait."""
        role = "wait" if "wait" in row.cells else "queued"
        if role == "wait" and not start.dated:
            return start.ns - (self._duration_ns(row, role) or 0)
        queued = self._moment(row, role)
        if queued is None or (queued.dated and not start.dated):
            return None
        return min(queued.ns, start.ns) if queued.dated == start.dated else start.ns - queued.ns

    def _moment(self, row: Row, role: str) -> Moment | None:
        return self._read(row, role, self._times.moment)

    def _duration_ns(self, row: Row, role: str) -> int | None:
        return self._read(row, role, self._numbers.duration_ns)

    def _whole(self, row: Row, role: str, most: int) -> int | None:
        return self._read(row, role, lambda cell, _: self._numbers.whole(cell, most))

    def _read(self, row: Row, role: str, parse: Callable[[str, int | None], Value]) -> Value | None:
        if role not in row.cells:
            return None
        column = self._sheet.columns[role]
        try:
            return parse(row.cells[role], column.unit_ns)
        except Ambiguous as error:
            raise InputError(error.cause, error.place or self._sheet.place(row, role)) from None
        except InputError as error:
            raise _Unusable(f"column {quoted(column.header)}", error.cause) from None

    def _reconcile(self, trusted: bool) -> None:
        """Where rows have both, choose between the durations and the times.

        Durations are often the finer. But bare ones that mostly disagree are in an unknown unit.
        """
        spans = [
            (entry, entry.started_ns, entry.ended_ns)
            for entry in self.entries
            if entry.started_ns is not None and entry.ended_ns is not None
            if entry.row.cells.keys() >= {"duration", "start", "end"}
        ]
        times = [time for _, start, end in spans for time in (start, end)]
        coarse = (UNITS[unit] for unit in "dm" if not any(time % UNITS[unit] for time in times))
        tolerance_ns = next(coarse, UNITS["s"])
        off = [e for e, start, end in spans if abs(end - start - e.duration_ns) > tolerance_ns]
        if not off:
            return
        column = self._sheet.columns["duration"]
        trusted = trusted or bool(column.unit_ns) or 2 * len(off) < len(spans)
        if not trusted:
            for entry, start, end in spans:
                entry.duration_ns = end - start
        self.notes.append(
            f"In {len(off):,} of {len(spans):,} rows (first on line {off[0].row.line}),"
            f" {quoted(column.header)} is not the time from start to end."
            f" The {'durations' if trusted else 'start and end times'} were used."
        )
