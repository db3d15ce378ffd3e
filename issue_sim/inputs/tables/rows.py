"""From a sheet's cells to the values of its rows, and the reason why any row is left out."""

import re
from collections.abc import Callable, Iterator
from math import nan
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy import isnan

from issue_sim.errors import MAX_AMOUNT, MAX_SLOTS, MAX_YEARS, InputError, folded, quoted
from issue_sim.history.records import Ending, Flags, Words, classes_of
from issue_sim.inputs import left_out
from issue_sim.inputs.tables.headers import MOMENTS, SPEND, Column
from issue_sim.inputs.tables.sheet import BLANKS, Sheet, seem_times
from issue_sim.inputs.tables.values import DAY, HOUR, SECOND, Values, has_dates
from issue_sim.model import Floats, Ints
from issue_sim.model.files import DateOrder

_NOT_WANTED = (
    "skipped, skip, upstream failed, removed, manual, not run, not built, stale, action required,"
    " cached, revoked, broken, waiting failed, blocked failed, unblocked, unblocked failed"
)
_WAITING = (
    "not started, created, new, pending, queued, submitted, scheduled, waiting,"
    " waiting for resource, requested, blocked, preparing"
)
_UNDER_WAY = "running, in progress, deferred, up for reschedule, suspended, completing"
_CANCELLED = "cancelled, canceled, canceling, cancelling, aborted, killed, expired"
_REQUEUED = "up for retry, restarting, preempted, requeued, resizing"  # by the engine itself
_FAILED = (
    f"{_REQUEUED}, failed, failure, fail, error, errored, timed out, timing out, timeout,"
    " out of memory, node fail, boot fail, deadline, startup failure"
)
_LONGEST = MAX_YEARS * 365 * DAY
_MOST_NUMBERED_POOLS = 100
_AMOUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)([KMGTP]?)")


def mapped(words: Words, change: Callable[[str], str]) -> Words:
    """The column with each text changed. Those that become equal get one code."""
    return Words.of(list(map(change, words.texts)), len(words.texts))[words.codes]


def where(words: Words, test: Callable[[str], object]) -> Flags:
    """The rows whose text passes the test."""
    return np.array([bool(test(text)) for text in words.texts])[words.codes]


def groups_of(*columns: Words | Ints | Floats) -> Ints:
    """Numbers from 0, which are equal for rows that are equal in all these columns."""
    keys = [c.codes if isinstance(c, Words) else c.view(np.int64) for c in columns]
    return classes_of(*([key for key in keys if (key != key[:1]).any()] or keys[:1]))


class Rows:
    """Every row of a sheet, of which only the `used` ones count.

    Times are in microseconds, and NaN if unknown. After a row that was `requeued`, the engine
    itself began another attempt.
    """

    @np.errstate(all="ignore")  # What overflows is left out as too large.
    def __init__(self, sheet: Sheet, date_order: DateOrder | None = None) -> None:
        self.sheet, self.columns, self.notes = sheet, sheet.columns, sheet.notes
        self.values = Values(sheet, date_order)
        self.used = np.ones(len(sheet), bool)
        self._words: dict[str, Words] = {}
        self._left_out: list[tuple[str, Ints, bool]] = []
        self._read_times()
        self._read_amounts()
        self._drop_a_pool_of_waits()
        self._leave_out_repeats()
        self._leave_out_other_rows()
        self._read_endings()
        self._settle_durations()
        self._settle_waits()
        self._read_priorities()

    def words(self, role: str) -> Words:
        """The cells of a role that is text, each in one spelling. All are "" if it has none."""
        if not (column := self.columns.get(role)):
            return Words.of("", len(self.sheet))
        if role not in self._words:
            blanks = frozenset() if role in ("name", "deps") else BLANKS  # "None" may be a task.
            words = Words.of(self.sheet.texts(column.header, blanks), len(self.sheet))
            self._words[role] = mapped(words, _SPELLERS[role]) if role in _SPELLERS else words
        return self._words[role]

    def has(self, role: str) -> Flags:
        """The rows with a cell for a role that is text."""
        return ~self.words(role).equal("")

    def job_ids(self) -> Words:
        """The ids, if their header says that they are of jobs and not of steps or rows."""
        are_of_jobs = "id" in self.columns and self.columns["id"].key.startswith("jobid")
        return self.words("id" if are_of_jobs else "")

    def leave_out(self, rows: Flags, reason: str, *, is_work: bool = True) -> None:
        """A row that `is_work` may have held a slot, or be waiting to. Its first reason counts."""
        if (rows := rows & self.used).any():
            self._left_out.append((reason, np.flatnonzero(rows), is_work))
            self.used = self.used & ~rows

    def remark(self, rows: Flags | list[int], what: str) -> None:
        """Note how many rows something holds for, if any."""
        if len(lines := self.sheet.lines[rows]):
            first = f"{self.sheet.counted} {lines.min()}"
            self.notes.append(f"{what}: {len(lines):,}, first on {first}.")

    def about_left_out(self) -> Iterator[str]:
        """The rows that are not used, by reason, with their work."""
        work = np.maximum(_first(self.duration, self.end - self.start), 0) * self.claim / SECOND
        sums = [np.nansum(work[rows]) * is_work for _, rows, is_work in self._left_out]
        total = sum(sums) + np.nansum(work[self.used])
        for (reason, rows, is_work), seconds in zip(self._left_out, sums, strict=True):
            words = ""
            if seconds:
                hours = f"{seconds / 3600:,.1f} slot-hours"
                amount = f"{seconds:.4g} slot-seconds" if seconds < 3600 else hours
                words = f", with {amount} of work, {100 * seconds / total:.3g}% of the table's"
            if is_work and (unknown := np.count_nonzero(~(work[rows] > 0))):
                words += f"; the work of {unknown:,} is unknown"
            yield left_out(reason, self.sheet.lines[rows].tolist(), self.sheet.counted, words)

    def _status_is(self, statuses: str) -> Flags:
        return self.words("status").among(statuses.split(", "))

    def _read_times(self) -> None:
        """A header only suggests a role. The cells under it may show that it has another."""
        sheet, columns = self.sheet, self.columns
        optional = {"queued", "eligible", "wait", "slots", "pool_size", "input_bytes"}
        optional |= {"start", "end"} if "duration" in columns else set()
        for role in (columns.keys() & optional) - sheet.chosen.keys():
            if not sheet.has(role, r"\d"):  # "Completed" may hold yes and no.
                del columns[role]
        wait = columns.get("wait")
        if wait and not wait.terms and seem_times(sheet.texts(wait.header)):
            columns.setdefault("queued", columns.pop("wait"))  # "Queue time" may be when.
        times = {
            role: self.values.times(columns[role], columns.get(f"{role}_day"), role in sheet.chosen)
            for role in MOMENTS
            if role in columns
        }
        dated = {role: has_dates(each) for role, each in times.items() if not isnan(each).all()}
        first = next(iter(dated), "")
        for role in [role for role in dated if dated[role] != dated[first]]:
            if role == "queued" and dated[first] and "queue" in columns[role].key:
                columns.setdefault("wait", columns[role])  # "Queued time" may be how long.
            elif role == "end" or role in sheet.chosen or dated[first]:
                pair = f"{quoted(columns[first].header)} and {quoted(columns[role].header)}"
                raise InputError(f"only one of {pair} has dates; mend it, or add --column {role}=")
            del times[role], columns[role]
        origin = 0 if dated.get(first) else sheet.origin_s * SECOND
        self.dated = bool(dated.get(first) or origin)
        self.start, self.end, self.queued, self.eligible = (
            times.get(role, np.full(len(sheet), nan)) + origin for role in MOMENTS
        )
        self.duration, self._wait = self._lengths("duration"), self._lengths("wait")
        self.end = _first(self.end, self.queued + self._lengths("turnaround"))

    def _lengths(self, role: str) -> Floats:
        if not (column := self.columns.get(role)):
            return np.full(len(self.sheet), nan)
        values = self.values.durations(column)
        if role == "wait":  # Clocks that disagree make it negative. The job still ran.
            values[values < 0] = nan
        self.values.refuse(column, values, values < 0, "is negative")
        return self.values.refuse(column, values, values > _LONGEST, f"is over {MAX_YEARS} years")

    def _read_amounts(self) -> None:
        allotted, asked = self._amounts("slots", MAX_SLOTS), self._amounts("asked", MAX_SLOTS)
        # A job that never ran was allotted nothing, but says what it asked for.
        self._stated_claim = np.where(allotted > 0, allotted, _first(asked, allotted))
        self.claim = _rounded_up(np.fmax(self._stated_claim, 1))
        self.input_bytes = _rounded_up(self._amounts("input_bytes", MAX_AMOUNT))
        self.pool_size = _rounded_up(self._amounts("pool_size", MAX_SLOTS))
        self.spend = {
            role.removeprefix(SPEND): np.nan_to_num(self._amounts(role, MAX_AMOUNT))
            for role in self.columns
            if role.startswith(SPEND)
        }

    def _amounts(self, role: str, most: int) -> Floats:
        if not (column := self.columns.get(role)):
            return np.full(len(self.sheet), nan)
        if role in ("slots", "asked") and not column.terms and self.sheet.has(role, "=|[0-9]K"):
            lists = self.words(role)
            amounts = [_amount_of(column.resource or "cpu", x) if x else nan for x in lists.texts]
            return np.minimum(amounts, most)[lists.codes]
        values = self.values.numbers(column, whole=not role.startswith(SPEND))
        wrong = (values < 0) | (values > most)
        return self.values.refuse(column, values, wrong, f"is not from 0 up to {most:,}")

    def _drop_a_pool_of_waits(self) -> None:
        """A column headed "queue" may hold how long each job queued, and not where."""
        cells, is_numeral = self.words("pool"), re.compile(r"(?:-?[0-9]+\.?[0-9]*)?").fullmatch
        if "pool" not in self.sheet.chosen and all(map(is_numeral, cells.texts)):
            numbers = np.array([float(text or nan) for text in cells.texts])[cells.codes]
            are_waits = abs(numbers * SECOND - (self.start - self.queued)) <= SECOND
            if len(cells.texts) > _MOST_NUMBERED_POOLS or are_waits.mean() > 1 / 2:
                self.notes.append(
                    f"{quoted(self.columns.pop('pool').header)} holds amounts, and was not taken"
                    " for the pool; --column pool=HEADER names that."
                )

    def _leave_out_repeats(self) -> None:
        """Rows whose work is also another row's."""
        words, started = self.words, ~isnan(self.start)
        # Slurm lists job 7, then its steps as 7.batch, 7.extern and 7.0, with no partition.
        ids = set(self.job_ids().texts)
        steps = where(self.job_ids(), lambda id: "." in id and id.partition(".")[0] in ids)
        if self.sheet.tool == "Slurm":
            unplaced = where(words("id"), lambda id: not id or "." in id) & ~self.has("pool")
            steps |= unplaced & (self.has("pool").any() | words("name").among(("batch", "extern")))
        job = [words(role) for role in ("application", "run", "name")]
        if (is_step := self.has("step")).any():  # A row that names no step is for the whole job.
            jobs = groups_of(*job, words("run_attempt"))
            steps |= is_step & np.isin(jobs, jobs[~is_step])
        self.leave_out(steps, "a step of a job that has its own row", is_work=False)
        work = (*job, words("step"), words("map_index"), self.start, self.end, self.duration)
        if (rerun := ~words("run_attempt").among(("", "1"))).any():
            # When failed jobs are run again, GitHub lists the others again, with their old times.
            same, attempts = groups_of(*work), words("run_attempt").ranks()
            first = np.full(len(same), attempts.max())
            np.minimum.at(first, same, attempts)
            old = (started & (attempts > first[same])) | (rerun & (self.queued > self.end))
            self.leave_out(old, "carried over from an earlier attempt of the run", is_work=False)
        if "id" in self.columns and len(words("id").texts) < len(self.sheet):
            # The pages of an export overlap if jobs start meanwhile. Rows with no id may be copies.
            same = groups_of(*work, words("id"), words("run_attempt"), self.queued)
            again = started & self.has("id")
            again[np.unique(same, return_index=True)[1]] = False
            self.leave_out(again, "the same job again", is_work=False)

    def _leave_out_other_rows(self) -> None:
        """Those that are no job, or have not run, or cannot be read."""
        sheet = self.sheet
        if sheet.tool == "Buildkite":
            no_command = self.words("type").among(("waiter", "manual", "trigger"))
            self.leave_out(no_command, "a step that takes no agent", is_work=False)
        if sheet.tool == "Jenkins":
            self.leave_out((self.duration == 0) & ~self.has("status"), "it is still building")
        worked = (self.duration > 0) | (self.end > self.start)
        not_wanted = self._status_is(_NOT_WANTED)
        if sheet.tool == "Airflow":  # A task may run, and then decide that it is skipped.
            not_wanted &= ~(worked & self._status_is("skipped"))
        self._by_status(self._status_is(_WAITING) | (not_wanted & worked))
        self._by_status(not_wanted, is_work=False)
        if (untimed := isnan(self.start) & ~self.has("deps")).any():
            is_total = re.compile(r"(?:totals?|grand total|subtotal):*", re.I).fullmatch
            for words in map(self.words, ("name", "id", "run")):
                self.leave_out(where(words, is_total) & untimed, "a row of totals", is_work=False)
        if self.has("name").any():
            self.leave_out(untimed & isnan(self.queued) & ~self.has("name"), "no name")
        if self.has("run").any():
            self.leave_out(~self.has("run"), "no run")
        for header, (cause, rows) in self.values.unreadable.items():
            unreadable = np.isin(np.arange(len(sheet)), rows)
            self.leave_out(unreadable, f"column {quoted(header)}: {cause}")
        if "slots" in sheet.chosen and (column := self.columns.get("slots")):
            what = quoted(column.resource or column.header)
            self.leave_out(self._stated_claim == 0, f"it takes no {what}", is_work=False)
            if column.resource not in ("", "cpu", "node"):
                self.leave_out(isnan(self._stated_claim), f"no ReqTRES says if it asked for {what}")

    def _by_status(self, rows: Flags, *, is_work: bool = True) -> None:
        statuses = self.words("status")
        for status in statuses[rows].used():
            reason = f"the status is {status}"
            self.leave_out(rows & statuses.equal(status), reason, is_work=is_work)

    def _read_endings(self) -> None:
        """A job that gave up in the queue gets no start, and its end is when it left."""
        columns, start, end, duration = self.columns, self.start, self.end, self.duration
        cancelled, failed = self._status_is(_CANCELLED), self._status_is(_FAILED)
        unstarted = isnan(start) & ~(duration > 0)
        # GitHub gives a start to a job that no runner took, and Slurm may give it its end as one.
        # GitLab, which has stages, forgets a runner that is gone.
        no_runner = self.words("runner").among(("", "0"))
        no_runner &= not no_runner.all() and "stage" not in columns
        gave_up = cancelled & (unstarted | no_runner | (duration == 0) | (start == end))
        gave_up |= failed & (no_runner | (unstarted & (end >= self.queued) & ("start" in columns)))
        gave_up &= ~self.has("step")
        self.ending = np.select(
            [gave_up, cancelled | self._status_is(_UNDER_WAY), failed],
            [Ending.GAVE_UP, Ending.CANCELLED, Ending.FAILED],
            Ending.FINISHED,
        )
        self.requeued = self._status_is(_REQUEUED)
        # GitLab creates the jobs of all stages at once, and gives a wait only to those that queued.
        unqueued = isnan(self.eligible) & ("eligible" in columns)
        unqueued |= isnan(self._wait) & self.has("stage") & ("wait" in columns)
        self.leave_out(gave_up & unqueued, "it ended before it joined a queue", is_work=False)
        waited = self.queued + self._wait
        queued = _first(self.queued, end - np.nan_to_num(self._wait))
        self.leave_out(gave_up & isnan(queued), "it never ran, and has no times")
        self.queued = np.where(gave_up, queued, self.queued)
        self.end = np.where(gave_up, np.maximum(_first(end, waited), queued), end)
        self.start = np.where(gave_up, nan, _first(start, np.where(isnan(end), waited, nan)))
        self.duration = np.where(gave_up, 0, duration)

    def _settle_durations(self) -> None:
        """Complete each row's start, end and duration from any two of them."""
        span = self.end - self.start
        self.leave_out(span > _LONGEST, "the end is too long after the start")
        self.leave_out(isnan(self.duration) & (span < 0), "the end is before the start")
        untimed = isnan(self.duration) & isnan(span)
        self._by_status(untimed & (self.ending == Ending.CANCELLED))
        self.leave_out(untimed, "no duration, nor a start and an end")
        if column := self.columns.get("duration"):
            self._compare_with_spans(column, span)
        self.duration = _first(self.duration, self.end - self.start)
        ran = self.ending != Ending.GAVE_UP
        self.start = np.where(ran, _first(self.start, self.end - self.duration), nan)
        self.end = _first(self.end, self.start + self.duration)

    def _compare_with_spans(self, column: Column, span: Floats) -> None:
        """Durations are often finer than times, and stay right when the clocks change.

        But bare numbers that mostly disagree with the times are in another unit than seconds.
        """
        header, error = quoted(column.header), abs(span - self.duration)
        has_unit = column.unit_ns or column.header in self.values.with_units
        has_unit = has_unit or "duration" in self.sheet.chosen
        changed = self.used & ~isnan(error) & ((span < 0) | (abs(error - HOUR) < SECOND))
        self.end = np.where(changed, nan, self.end)
        self.remark(changed, "Rows that kept their duration, as the clocks changed while they ran")
        if (both := self.used & ~isnan(error) & ~changed).any():
            times = np.concatenate([self.start[both], self.end[both]])
            tick = next((unit for unit in (DAY, 60 * SECOND) if not (times % unit).any()), SECOND)
            off, won = both & (error > tick), "durations"
            if not has_unit and 2 * off.sum() >= both.sum():
                unit = span[both].sum() / (self.duration[both].sum() or 1)
                self.duration = np.where(both, span, np.minimum(self.duration * unit, _LONGEST))
                won = "start and end times"
            self.remark(off, f"The {won} were used where {header} is not the end less the start")
        elif not has_unit and any(
            self.sheet.has(role, "(?<![.,0-9])1[0-9]{12}") for role in MOMENTS
        ):
            self.notes.append(
                f"The unit of {header} is unclear: it was read as seconds, but the times count"
                f" in something finer. --column 'duration=0.001*{column.header}' reads ms."
            )

    def _settle_waits(self) -> None:
        start, queued = self.start, self.queued
        if self.sheet.tool == "Airflow":
            deferred = self.used & (start + SECOND < queued) & (queued <= self.end)
            self.remark(
                deferred,
                "Tasks that were queued again after their start were deferred, and hold a slot only"
                " from then on, since the table does not say how long they ran before",
            )
            self.start = np.where(deferred, queued, start)
            self.duration = np.where(deferred, self.end - queued, self.duration)
            self.eligible = np.where(deferred, queued, self.eligible)
        latest = _first(self.start, self.end)
        queued = _first(start - self._wait, np.where(queued > start, start, queued))
        self.eligible = np.where(self.eligible > latest, latest, self.eligible)
        self.queued = _first(queued, self.eligible)

    def _read_priorities(self) -> None:
        """Words such as P1 have no known order, and cost no row."""
        self.priority = np.zeros(len(self.sheet), np.int64)
        if not (column := self.columns.get("priority")):
            return
        chosen = "priority" in self.sheet.chosen
        self.values.unreadable.clear()
        values = np.nan_to_num(self.values.numbers(column, whole=True)) * self.used
        for _, rows in self.values.unreadable.values():
            values[rows] = np.where(self.used[rows], nan, 0)
        if (wrong := values != np.rint(values)).any():
            place = self.sheet.place(int(wrong.argmax()), column)
            if chosen:
                raise InputError("a priority is a whole number", place)
            self.notes.append(f"Priorities were ignored, since one is no whole number ({place}).")
            return
        if not (self.sheet.tool or chosen) and len(np.unique(values[self.used])) > 1:
            self.notes.append("The higher priority goes first; --column priority= ignores them.")
        if abs(values).max() >= MAX_SLOTS:  # too large for a model, which needs only their order
            known = np.unique(np.append(values, 0))
            values[:] = np.searchsorted(known, values) - np.searchsorted(known, 0)
        self.priority[:] = values


def _status(cell: str) -> str:
    """Slurm adds who cancelled a job, or + for lack of room. In JSON it writes a list."""
    return folded(cell.replace("_", " ")).strip('.+["]').partition(" by ")[0]


def _tidied(cell: str) -> str:
    return " ".join(normalize("NFKC", cell).split())


_SPELLERS = {"status": _status, "stage": folded}
_SPELLERS |= dict.fromkeys(("run", "application", "run_attempt", "key"), _tidied)


def _first(values: Floats, otherwise: Any) -> Floats:
    return np.where(isnan(values), otherwise, values)


def _rounded_up(values: Floats) -> Ints:
    """0 for a blank. A product such as 0.1 * 30 is not rounded up for its last bit."""
    return np.ceil(np.nan_to_num(values) * (1 - 1e-15)).astype(np.int64)


def _amount_of(resource: str, cell: str) -> float:
    """How much a list of Slurm's such as cpu=4,gres/gpu=1,mem=16G has of a resource.

    Memory is in GB. A cell that is no list is the amount, maybe shortened to the likes of 2K.
    """
    amounts, items = {}, cell if "=" in cell else f"{resource}={cell}"
    for name, _, amount in (item.partition("=") for item in items.split(",")):
        if number := _AMOUNT.fullmatch(amount.strip()):
            power = " KMGTP".index(number[2] or ("M" if resource == "mem" else " "))
            amounts[name.strip().casefold()] = float(number[1]) * 1024.0**power
    # gres/gpu is the total, but a site may list only its kinds, such as gres/gpu:a100.
    kinds = sum(amount for name, amount in amounts.items() if name.startswith(f"{resource}:"))
    return amounts.get(resource, kinds) / (1024**3 if resource == "mem" else 1)
