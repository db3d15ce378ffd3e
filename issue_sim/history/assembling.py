"""Puts a history together: from columns, from other histories, or from jobs as objects."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, Final, NamedTuple, TypeVar
from zlib import crc32

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from issue_sim.errors import MAX_DEPS, MAX_OPS, InputError, quoted
from issue_sim.history.records import (
    FINDINGS,
    FIRST_DATE_NS,
    TIMES,
    UNKNOWN,
    Ending,
    History,
    JobColumns,
    JobDetail,
    Pool,
    RunColumns,
    RunSettings,
    Texts,
    Words,
    mixed,
)
from issue_sim.model import OPEN, Floats, Ints
from issue_spec.errors import CycleError
from issue_spec.machine.graph import canonical_order

Node = TypeVar("Node", bound=Hashable)

_MOST_PASSED_ON = 256
_USUAL = RunSettings()
_USUAL_JOB: Final = (
    dict.fromkeys(("run", "pool_size", "priority", "ending", "input_bytes", *FINDINGS), 0)
    | dict.fromkeys(TIMES, UNKNOWN)
    | {"claim": 1, "retry_of": -1}
)


# From columns


def _column(values: ArrayLike, rows: int) -> Ints:
    return np.broadcast_to(np.asarray(values, np.int64), rows)


def jobs_of(
    *, name: Texts, pool: Texts, kind: Texts | None = None, **numbers: ArrayLike
) -> JobColumns:
    """Each column has a value for every `duration`, or one for all. Names may repeat in a run."""
    rows = np.size(numbers["duration"])
    names, columns = Words.of(name, rows), {**_USUAL_JOB, **numbers}.items()
    return JobColumns(
        name=names,
        kind=names if kind is None else Words.of(kind, rows),
        pool=Words.of(pool, rows),
        **{column: _column(values, rows) for column, values in columns},
    )


def runs_of(
    jobs: JobColumns,
    *,
    workload: Texts,
    title: Texts = "",
    key: Texts = "",
    start: ArrayLike | None = None,
    wall: ArrayLike | None = None,
    outer: ArrayLike = -1,
) -> RunColumns:
    """The runs that `jobs.run` numbers from 0, each of which has a job.

    By default a run starts at the first of its jobs' times. Its `wall` then lasts to the last, if
    every job that was not left waiting has a start.
    """
    count, latest = int(jobs.run.max()) + 1, np.iinfo(np.int64).max
    if start is None:
        start = np.full(count, latest)
        for times in jobs.queued, jobs.started, jobs.ended:
            np.minimum.at(start, jobs.run, np.where(times == UNKNOWN, latest, times))
        start[start == latest] = UNKNOWN
    starts = _column(start, count)
    if wall is None:
        ends, untimed = jobs.last_ends(), (jobs.started == UNKNOWN) & (jobs.ending < Ending.NO_WORK)
        timed = (np.bincount(jobs.run, untimed) == 0) & (ends != UNKNOWN) & (starts != UNKNOWN)
        wall = np.where(timed, ends - starts, UNKNOWN)
    titles, workloads, keys = (Words.of(each, count) for each in (title, workload, key))
    return RunColumns(titles, workloads, keys, starts, _column(wall, count), _column(outer, count))


def history_of(
    name: str,
    jobs: JobColumns,
    runs: RunColumns,
    *,
    deps: ArrayLike = (),
    pools: Mapping[str, Pool] | None = None,
    ordered: bool = False,
    **rest: Any,
) -> History:
    """The history of rows in any order. `deps` are pairs of rows: a job, and a dep in its run.

    The order of a run's jobs breaks ties in a replay. It is kept if they are `ordered`, as when an
    engine's own order is known, and else follows from what the rows hold. `pools` may leave out
    those of which nothing is known. The `rest` are fields of `History`. Runs are `alone` if any has
    no start. Raises `InputError` for a cycle.
    """
    edges = np.asarray(deps, np.int64).reshape(-1, 2).T
    history = History(name, jobs, runs, edges, {}, **rest)
    used = {*jobs.pool.used(), *(pool for each in history.other_pools.values() for pool in each)}
    history = replace(history, pools={p: (pools or {}).get(p, Pool()) for p in sorted(used)})
    history = _in_order(history, ordered)
    alone = history.alone or bool((runs.start == UNKNOWN).any())
    return _end_to_end(history) if alone else history


def _in_order(history: History, ordered: bool) -> History:
    jobs, runs = history.jobs, history.runs
    # Ties in time go by a hash. By duration, they would put the shortest job first.
    hashes = np.array([crc32(each.encode(errors="replace")) for each in jobs.name.texts], np.int64)
    content = hashes[jobs.name.codes]
    others = (jobs.claim, jobs.priority, jobs.ending, jobs.input_bytes, jobs.eligible, jobs.ended)
    spends = (history.spend[unit].astype(np.int64) for unit in sorted(history.spend))
    for column in (jobs.duration, jobs.pool.ranks(), *others, *spends):
        content = mixed(content, column)
    first, whole = np.full(len(runs), np.iinfo(np.int64).max), np.zeros(len(runs), np.int64)
    np.minimum.at(first, jobs.run[jobs.started != UNKNOWN], jobs.started[jobs.started != UNKNOWN])
    np.add.at(whole, jobs.run, content)
    ties = (runs.workload.ranks(), runs.key.ranks(), whole, runs.title.ranks(), first)
    by_start = np.lexsort((runs.start,) if ordered else (*ties, runs.start))
    rows = None
    if not ordered and len(jobs) > len(runs):
        by_run = np.argsort(by_start)[jobs.run]
        keys = (content, jobs.pool.ranks(), jobs.name.ranks(), jobs.queued, jobs.started, by_run)
        rows = np.lexsort(keys)
    history = history.taken(by_start, rows)
    if not ordered:
        history = replace(history, deps=np.unique(history.deps, axis=1))
    return _with_deps_first(history) if (history.deps[1] >= history.deps[0]).any() else history


def _with_deps_first(history: History) -> History:
    jobs = history.jobs
    rows = list(range(len(jobs)))  # Nodes are told apart by identity.
    needs = [rows[dep] for dep in history.deps[1].tolist()]
    cuts = np.searchsorted(history.deps[0], np.arange(len(jobs) + 1)).tolist()
    in_cycle = []

    def label_of(row: int) -> str:
        in_cycle.append(row)
        return jobs.name.at(row)

    try:
        order, _ = canonical_order(rows, lambda row: needs[cuts[row] : cuts[row + 1]], label_of)
    except CycleError as cycle:
        title = history.runs.title.at(jobs.run[in_cycle[0]])
        raise InputError(str(cycle), f"run {quoted(title)}" if title else None) from None
    return history.taken(rows=np.array(order, np.int64))


def _end_to_end(history: History) -> History:
    """With times in which no two outermost runs overlap."""
    runs, ends = history.runs, history.jobs.last_ends()
    origins = np.where(runs.start == UNKNOWN, 0, runs.start)
    lengths = np.maximum(runs.wall, np.maximum(ends, origins) - origins)
    lengths = np.where(runs.outer < 0, lengths + 1, 0)
    history = replace(history, runs=replace(runs, start=origins), alone=True)
    return history.later((np.cumsum(lengths) - lengths - origins)[history.outermost])


# From other histories


def joined(histories: Sequence[History], name: str) -> History:
    """One history of several files. Only dates put the runs of two files on one clock."""
    if len(histories) == 1:
        return histories[0]
    row = run = 0
    parts, others, details, settings = [], dict[int, Any](), dict[int, Any](), dict[int, Any]()
    for each in histories:
        # Files may be of different sizes of one pool, so each job takes its own along.
        jobs = each.jobs
        stated = np.array([each.pools.get(pool, Pool()).slots or 0 for pool in jobs.pool.texts])
        sizes = np.where(jobs.pool_size > 0, jobs.pool_size, stated[jobs.pool.codes])
        parts.append(part := _numbered_from(each.with_jobs(pool_size=sizes), row, run))
        others |= {n + row: own for n, own in part.other_pools.items()}
        details |= {n + row: own for n, own in part.details.items()}
        settings |= {n + run: own for n, own in part.settings.items()}
        row, run = row + len(jobs), run + len(each.runs)
    units = dict.fromkeys(unit for each in histories for unit in each.spend)
    return history_of(
        name,
        _stacked([each.jobs for each in parts]),
        _stacked([each.runs for each in parts]),
        deps=np.concatenate([each.deps for each in parts], axis=1).T,
        pools={pool: own for each in parts for pool, own in each.pools.items() if own != Pool()},
        ordered=True,
        spend={
            unit: np.concatenate([h.spend.get(unit, np.zeros(len(h.jobs))) for h in histories])
            for unit in units
        },
        other_pools=others,
        details=details,
        settings=settings,
        alone=any(each.alone or each.runs.start[0] < FIRST_DATE_NS for each in histories),
        notes=tuple(dict.fromkeys(note for each in histories for note in each.notes)),
    )


def _numbered_from(history: History, row: int, run: int) -> History:
    """With references as they will be after so many other jobs and runs."""
    jobs, runs = np.arange(len(history.jobs)), np.arange(len(history.runs))
    moved = history.renumbered(runs, jobs, history.jobs.run + run, lambda old, _: old + row)
    return replace(moved, deps=history.deps + row)


def _stacked(parts: Sequence[Any]) -> Any:
    """Tables, or columns, end to end."""
    if isinstance(first := parts[0], Words):
        texts = [text for part in parts for text in part.tolist()]
        return Words.of(texts, len(texts))
    if isinstance(first, np.ndarray):
        return np.concatenate(parts)
    columns = ([getattr(part, each.name) for part in parts] for each in fields(first))
    return type(first)(*map(_stacked, columns))


# From jobs that point to their deps, for records that come with a graph


class Job(Struct, eq=False):
    """A row of a history's `JobColumns`. A fan-out's child has the fan-out as its `parent`."""

    name: str
    pool: str
    duration: int = 0
    kind: str = ""
    claim: int = 1
    priority: int = 0
    input_bytes: int = 0
    pool_size: int = 0
    queued: int = UNKNOWN
    started: int = UNKNOWN
    ended: int = UNKNOWN
    ending: Ending = Ending.FINISHED
    deps: Sequence["Job"] = ()
    retry_of: "Job | None" = None
    parent: "Job | None" = None
    other_pools: tuple[str, ...] = ()
    spend: Mapping[str, float] | None = None
    detail: JobDetail | None = None

    @property
    def deps_ended(self) -> int:
        """When the last of its deps ended."""
        return max((dep.ended for dep in self.deps), default=UNKNOWN)


class RecordedRun(NamedTuple):
    """Its `jobs` stand in the order that breaks ties. It may have started inside an `outer` job."""

    title: str
    workload: str
    jobs: Sequence[Job]
    start: int = UNKNOWN
    wall: int = UNKNOWN
    key: str = ""
    outer: Job | None = None
    settings: RunSettings = _USUAL


def history_of_runs(name: str, runs: Sequence[RecordedRun], **rest: Any) -> History:
    """The `rest` is as for `history_of`."""
    every = [job for run in runs for job in run.jobs]
    rows: dict[Job | None, int] = {None: -1} | {job: row for row, job in enumerate(every)}
    plain = Job.__struct_fields__[: Job.__struct_fields__.index("deps")]
    columns = {column: list(map(attrgetter(column), every)) for column in plain}
    columns["kind"] = [job.kind or job.name for job in every]
    columns["retry_of"] = [rows[job.retry_of] for job in every]
    jobs = jobs_of(run=[n for n, run in enumerate(runs) for _ in run.jobs], **columns)
    title, workload, _, start, wall, key, outer, settings = zip(*runs, strict=True)
    of_runs = {"workload": workload, "title": title, "key": key, "start": start, "wall": wall}
    spend: dict[str, Floats] = defaultdict(lambda: np.zeros(len(every)))
    details = {}
    for row, job in enumerate(every):
        if detail := job.detail:
            details[row] = detail._replace(parent=rows[job.parent]) if job.parent else detail
        for unit, amount in job.spend.items() if job.spend else ():
            spend[unit][row] = amount
    return history_of(
        name,
        jobs,
        runs_of(jobs, outer=[rows[job] for job in outer], **of_runs),
        deps=[(row, rows[dep]) for row, job in enumerate(every) for dep in job.deps],
        ordered=True,
        spend=dict(spend),
        other_pools={rows[job]: job.other_pools for job in every if job.other_pools},
        details=details,
        settings={number: own for number, own in enumerate(settings) if own != _USUAL},
        **rest,
    )


def deps_first(nodes: Iterable[Node], deps_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes and all that they depend on, each after its deps."""
    known: dict[Node, Node] = {}  # `canonical_order` tells nodes apart by identity

    def distinct(some: Iterable[Node]) -> list[Node]:
        return [known.setdefault(node, node) for node in some]

    try:
        return canonical_order(distinct(nodes), lambda node: distinct(deps_of(node)), str)[0]
    except CycleError as cycle:
        raise InputError(str(cycle)) from None


def linked(jobs: dict[Node, Job], deps_of: Callable[[Node], Iterable[Node]]) -> list[Job]:
    """The jobs, now with their deps. Deps pass through a node of the graph that has no job.

    Where very many would pass, the node gets a job that takes no time and no slot.
    """
    if len(jobs) > MAX_OPS:
        raise InputError(f"a run has more than the limit of {MAX_OPS:,} tasks")
    stands_for: dict[Node, list[Job]] = {}
    count = 0
    for node in deps_first(jobs, deps_of):
        deps = list(dict.fromkeys(job for dep in deps_of(node) for job in stands_for[dep]))
        if (count := count + len(deps)) > MAX_DEPS:
            raise InputError(f"a run has more than the limit of {MAX_DEPS:,} deps")
        if node not in jobs and len(deps) > _MOST_PASSED_ON:
            jobs[node] = Job(f"{node} (joined)", OPEN, kind="joined", ending=Ending.NO_WORK)
        if job := jobs.get(node):
            job.deps = deps
            if job.ended == UNKNOWN and not job.duration:  # It happened as its last dep ended.
                job.started = job.ended = max(0, job.deps_ended)
        stands_for[node] = [job] if job else deps
    return list(jobs.values())
