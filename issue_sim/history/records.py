"""A history: the jobs that some system ran, as columns, whatever file they came in."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any, Final, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from issue_sim.measure import Flags as Flags
from issue_sim.model import Floats, Ints
from issue_sim.model.script import Effect
from issue_spec.limits import PLAIN, OnFault, RateLimit, Terms, UndoPolicy

UNKNOWN: Final = -(2**63)  # a time that the record does not give; it is below every other
FIRST_DATE_NS: Final = 10**17  # A time before 1973 is an offset from its own file's origin.
FINDINGS: Final = ("startup", "wait", "held", "lag")
TIMES: Final = ("queued", "eligible", "started", "ended")

# What tells like jobs apart: a repeat's suffix, a hexadecimal id, or any number.
_SERIAL = re.compile(r"~\d+$|(?<![^\W_])(?=[a-f]{0,40}\d)[\da-f]{4,}+(?![^\W_])|\d+")


def stem(name: str) -> str:
    """What `test-1`, `test-2` and `test-2~2` have in common."""
    return re.sub(r"[\W_]+", " ", _SERIAL.sub("", name)).strip()


class Ending(IntEnum):
    """How a job ended."""

    FINISHED = 0
    FAILED = 1
    CANCELLED = 2  # while it ran, so it held its slots for its duration
    GAVE_UP = 3  # in the queue: it has no start or duration, and `ended` is when it left
    TIMED_OUT = 4
    NO_WORK = 5  # a fan-out itself, an op that was skipped, or a row that only joins deps
    NOT_REACHED = 6  # an op of ours that was squashed
    WAIT = 7  # in a replay only: a recorded wait of the job in the next row


@dataclass(frozen=True)
class Words:
    """A column of texts, each stored once. Row n reads `texts[codes[n]]`."""

    codes: Ints
    texts: Sequence[str]

    @classmethod
    def of(cls, column: "Texts", rows: int) -> "Words":
        """From a text for each row, or one for all."""
        if isinstance(column, Words):
            return column
        if isinstance(column, str):
            return cls(np.zeros(rows, np.int64), [column])
        codes = {text: code for code, text in enumerate(dict.fromkeys(column))}
        return cls(np.fromiter(map(codes.__getitem__, column), np.int64, rows), list(codes))

    def __getitem__(self, rows: Ints | Flags) -> "Words":
        return Words(self.codes[rows], self.texts)

    def at(self, row: int) -> str:
        """One row's text."""
        return self.texts[int(self.codes[row])]

    def tolist(self) -> list[str]:
        """Each row's text."""
        return list(map(self.texts.__getitem__, self.codes.tolist()))

    def used(self) -> list[str]:
        """The texts that some row has, sorted."""
        return sorted(self.texts[code] for code in np.flatnonzero(np.bincount(self.codes)).tolist())

    def where(self, rows: Ints | Flags, text: str) -> "Words":
        """The column with this text in these rows."""
        texts = self.texts if text in self.texts else [*self.texts, text]
        codes = self.codes.copy()
        codes[rows] = texts.index(text)
        return Words(codes, texts)

    def equal(self, text: str) -> Flags:
        """Which rows have this text."""
        return self.among({text})

    def among(self, texts: Container[str]) -> Flags:
        """Which rows have one of these texts."""
        return np.array([each in texts for each in self.texts], bool)[self.codes]

    def ranks(self) -> Ints:
        """A number for each row that sorts as its text does, with 9 before 10."""
        keys = [(len(text), text) if text.isdecimal() else (10**9, text) for text in self.texts]
        ranks = np.empty(len(keys), np.int64)
        ranks[sorted(range(len(keys)), key=keys.__getitem__)] = np.arange(len(keys))
        return ranks[self.codes]


Texts = Words | Sequence[str] | str


class JobDetail(NamedTuple):
    """What only our own traces say of a job. Its duration leaves out effects and runs inside it."""

    terms: Terms = PLAIN  # but for its claim and priority, which are columns
    parent: int = -1  # the row of its fan-out
    wanted: bool | None = None  # the answer of a `when`, if it was asked
    retried: bool | None = None  # known only of a failure that had attempts left
    jitter: float = 0.0  # the draw that cut its backoff
    effects: tuple[Effect, ...] = ()
    undo: Effect | None = None
    pauses: bool = False
    batch_size: int = 0
    leads: bool = True  # In a batch, one job stands for the slot.
    item_ns: int = 0  # what each op added to the batch's duration
    window: int = 1  # This and the next two are of the runs inside it.
    ordered: bool = False
    tolerant: bool = False
    used: Mapping[str, float] | None = None  # what the work reported in place of its spend


class RunSettings(NamedTuple):
    """What only our own traces say of a run."""

    on_fault: OnFault = "squash"
    window: int | None = None
    deadline_ns: int | None = None
    undo: UndoPolicy | None = None
    abort_at_ns: int | None = None
    pause_for_ns: int = 0
    on_pause: Literal["resume", "abandon"] = "resume"
    stalls: int = 0  # the faults that suspended it
    succeeded: bool = True


@dataclass(frozen=True)
class Pool:
    """What a record says of a pool of slots. A replay makes a port of it."""

    slots: int | None = None  # None if the record does not state it
    slot: str | None = None  # what one is, such as "GPU"
    for_sale: bool = True  # If not, it only limits jobs that run elsewhere.
    on_one_machine: bool = False  # Its jobs compete for the `cores`.
    cores: int | None = None
    exact: bool = False  # It is a port of ours, so no size means that it had no bound.
    disturbed: bool = False  # by holds, resizing or other users, so our rules miss some waits
    rates: tuple[RateLimit, ...] = ()
    per_key: int | None = None
    max_pending: int | None = None


@dataclass(frozen=True)
class _Columns:
    def taken(self, rows: Ints | Flags) -> Self:
        """These rows, in this order. Columns that hold rows or runs keep their numbers."""
        return replace(self, **{c.name: getattr(self, c.name)[rows] for c in fields(self)})


@dataclass(frozen=True)
class JobColumns(_Columns):
    """A row for each attempt at some work. Times are nanoseconds on the record's clock."""

    run: Ints
    name: Words
    kind: Words  # what like jobs share
    pool: Words
    pool_size: Ints  # 0 unless it was stated for this job
    claim: Ints
    priority: Ints
    duration: Ints
    queued: Ints
    eligible: Ints
    started: Ints
    ended: Ints
    ending: Ints
    input_bytes: Ints
    retry_of: Ints  # the row of the attempt before, or -1
    # The rest are findings, and 0 as read.
    startup: Ints  # It held its slots for so long before its work began.
    wait: Ints  # from being ready to getting those slots
    held: Ints  # the part of that wait until its pool last had room for it
    lag: Ints  # the part that it would have had at any size

    def __len__(self) -> int:
        return len(self.run)

    def last_ends(self, of: Flags | slice = slice(None)) -> Ints:
        """For each run, when the last of these jobs ended."""
        ends = np.full(self.run.max() + 1, UNKNOWN)
        np.maximum.at(ends, self.run[of], self.ended[of])
        return ends


@dataclass(frozen=True)
class RunColumns(_Columns):
    """A row for each run."""

    title: Words
    workload: Words
    key: Words  # "" if it had none
    start: Ints
    wall: Ints  # how long it really took
    outer: Ints  # the row of the job inside which it started, or -1

    def __len__(self) -> int:
        return len(self.start)


@dataclass(frozen=True, eq=False)
class History:
    """Runs in order of starting, and their jobs run by run, each after its deps."""

    name: str
    jobs: JobColumns
    runs: RunColumns
    deps: Ints  # two rows: jobs, in order, and a dep of each
    pools: Mapping[str, Pool]
    spend: Mapping[str, Floats] = field(default_factory=dict)  # a column for each unit
    other_pools: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # that a job needs too
    details: Mapping[int, JobDetail] = field(default_factory=dict)
    settings: Mapping[int, RunSettings] = field(default_factory=dict)
    alone: bool = False  # Runs shared no clock and no slots, so they are laid end to end.
    notes: tuple[str, ...] = ()

    @property
    def first_jobs(self) -> Ints:
        """Run n has the jobs from `first_jobs[n]` up to `first_jobs[n + 1]`."""
        return np.searchsorted(self.jobs.run, np.arange(len(self.runs) + 1))

    @property
    def deps_ended(self) -> Ints:
        """When the last of each job's deps ended, or else its run started."""
        jobs = self.jobs
        times: Ints = self.runs.start[jobs.run]
        np.maximum.at(times, self.deps[0], jobs.ended[self.deps[1]])
        return times

    @property
    def ready(self) -> Ints:
        """When each job began to wait for slots. A retry with no such time waited for none."""
        jobs = self.jobs
        is_untimed_retry = (jobs.queued == UNKNOWN) & (jobs.retry_of >= 0)
        queued = np.where(is_untimed_retry, jobs.started, jobs.queued)
        return np.maximum(self.deps_ended, np.maximum(queued, jobs.eligible))

    @property
    def outermost(self) -> Ints:
        """For each run, the outermost run that it is nested in, or itself if it is not nested."""
        runs, outer = np.arange(len(self.runs)), self.runs.outer
        while (inside := outer[runs] >= 0).any():
            runs[inside] = self.jobs.run[outer[runs[inside]]]
        return runs

    @property
    def in_exact_pools(self) -> Flags:
        """Which jobs our own scheduler ran."""
        return self.jobs.pool.among({name for name, pool in self.pools.items() if pool.exact})

    def users_of(self, pool: str) -> Flags:
        """The jobs that take slots in this pool."""
        users = self.jobs.pool.equal(pool)
        users[[row for row, others in self.other_pools.items() if pool in others]] = True
        return users

    def detailed(self, is_chosen: Callable[[JobDetail], object]) -> Flags:
        """The jobs that have such details."""
        chosen = np.zeros(len(self.jobs), bool)
        chosen[[row for row, detail in self.details.items() if is_chosen(detail)]] = True
        return chosen

    def fan_outs(self) -> Flags:
        """The fan-outs themselves, and not their children."""
        return self.detailed(lambda detail: detail.terms.fan_out and detail.parent < 0)

    def with_jobs(self, **columns: Any) -> "History":
        """The history with these columns of its jobs replaced."""
        return replace(self, jobs=replace(self.jobs, **columns))

    def with_cells(self, rows: Ints | Flags, **values: Any) -> "History":
        """The history in which these jobs have these values: one for each, or one for all."""
        columns: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(old := getattr(self.jobs, name), Words):
                columns[name] = old.where(rows, value)
            else:
                columns[name] = old.copy()
                columns[name][rows] = value
        return self.with_jobs(**columns)

    def with_notes(self, notes: Iterable[str]) -> "History":
        """The history with these notes after its own."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def with_copies(self, rows: Ints, deps: ArrayLike = ()) -> "History":
        """With copies of these jobs at the end, and further `deps`. `taken` then sorts them in."""
        every = np.concatenate([np.arange(len(self.jobs)), rows])
        return replace(
            self._gathered(np.arange(len(self.runs)), every),
            deps=np.concatenate([self.deps, np.asarray(deps, np.int64).reshape(-1, 2).T], axis=1),
        )

    def taken(self, runs: Ints | None = None, rows: Ints | None = None) -> "History":
        """These runs or all, in this order, with the jobs in these `rows` or else all of theirs."""
        runs = np.arange(len(self.runs)) if runs is None else runs
        run = _places(runs, len(self.runs))[self.jobs.run]
        if rows is None:
            rows = np.argsort(run, kind="stable")[np.count_nonzero(run < 0) :]
        places = _places(rows, len(self.jobs))
        return self.renumbered(runs, rows, run[rows], lambda old, _: places[old])

    def repeated(self, chosen: Ints, starts: Ints) -> "History":
        """These outermost runs, each as often as it is listed, moved to these `starts`."""
        history, nests = self, self.outermost
        if (self.runs.outer >= 0).any():  # Those inside a run must come straight after it.
            order = np.lexsort((self.runs.outer >= 0, nests))
            history, nests = self.taken(order), nests[order]
        runs, copy = _spans(*np.searchsorted(nests, [chosen, chosen + 1]))
        first = history.first_jobs
        rows, run = _spans(first[runs], first[runs + 1])
        moves = np.searchsorted(run, np.arange(len(runs))) - first[runs]
        copies = history.renumbered(runs, rows, run, lambda old, its_run: old + moves[its_run])
        return copies.later((starts - self.runs.start[chosen])[copy])

    def renumbered(
        self, runs: Ints, rows: Ints, run: Ints, new_row: Callable[[Any, Any], Any]
    ) -> "History":
        """These runs, and the jobs in these rows, each of which is in its new `run`.

        Where a run refers to a row, `new_row(row, new run)` says where that has gone, or is -1.
        """
        own, deps = self._gathered(runs, rows), self.deps[:, self.deps[0].argsort(kind="stable")]
        edges, jobs = _spans(*np.searchsorted(deps[0], [rows, rows + 1]))
        deps = np.array([jobs, new_row(deps[1, edges], run[jobs])])
        retry_of = np.where(own.jobs.retry_of < 0, -1, new_row(own.jobs.retry_of, run))
        outer = np.where(own.runs.outer < 0, -1, new_row(own.runs.outer, np.arange(len(runs))))
        children = {
            row: detail._replace(parent=int(new_row(detail.parent, run[row])))
            for row, detail in own.details.items()
            if detail.parent >= 0
        }
        return replace(
            own.with_jobs(run=run, retry_of=retry_of),
            runs=replace(own.runs, outer=outer),
            deps=deps[:, deps[1] >= 0],
            details={**own.details, **children},
        )

    def _gathered(self, runs: Ints, rows: Ints) -> "History":
        """These runs and jobs, which still refer to others by their old numbers."""
        return replace(
            self,
            jobs=self.jobs.taken(rows),
            runs=self.runs.taken(runs),
            spend={unit: amounts[rows] for unit, amounts in self.spend.items()},
            other_pools=_taken(self.other_pools, rows),
            details=_taken(self.details, rows),
            settings=_taken(self.settings, runs),
        )

    def later(self, by: Ints) -> "History":
        """The history with each run moved later by its own amount."""
        old, shifts = {name: getattr(self.jobs, name) for name in TIMES}, by[self.jobs.run]
        new = {name: np.where(old[name] == UNKNOWN, UNKNOWN, old[name] + shifts) for name in old}
        return replace(self.with_jobs(**new), runs=replace(self.runs, start=self.runs.start + by))


def classes_of(*columns: Ints) -> Ints:
    """A number from 0 for each combination of values, in the order of the columns' values."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, own = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + own, return_inverse=True)[1]
    return numbers


def means_by(classes: Ints, values: Floats) -> Floats:
    """For each value, the mean of its class."""
    return (np.bincount(classes, values) / np.maximum(1, np.bincount(classes)))[classes]


def mixed(hashes: Ints, values: Ints) -> Ints:
    """Mix one more value into each hash, by the steps of SplitMix64."""
    hashes = (hashes * 0x2545F4914F6CDD1D + values + 1) * -0x40A7B892E31B1A47
    hashes = (hashes ^ hashes >> 27) * -0x6B2FB644ECCEEE15
    hashes ^= hashes >> 31
    return hashes


def _places(chosen: Ints, count: int) -> Ints:
    """For each of so many numbers, its place among the `chosen`, or -1."""
    places = np.full(count, -1, np.int64)
    places[chosen] = np.arange(len(chosen))
    return places


def _spans(begins: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The numbers of these spans in a row, and the span that each is from."""
    spans = np.repeat(np.arange(len(begins)), ends - begins)
    return np.arange(len(spans)) + (ends - np.cumsum(ends - begins))[spans], spans


def _taken(sparse: Mapping[int, Any], rows: Ints) -> dict[int, Any]:
    places = np.flatnonzero(np.isin(rows, list(sparse))) if sparse else rows[:0]
    return dict(zip(places.tolist(), map(sparse.__getitem__, rows[places].tolist()), strict=True))
