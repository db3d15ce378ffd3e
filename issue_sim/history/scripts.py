"""A history's jobs as the script that a back end plays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from issue_sim.history import records
from issue_sim.history.demand import Loop
from issue_sim.history.records import (
    FINDINGS,
    UNKNOWN,
    Ending,
    History,
    JobDetail,
    RunSettings,
    Words,
)
from issue_sim.model import Ints, RunScript, Try, Work, Workload
from issue_sim.model.ports import OPEN
from issue_sim.model.script import Effect, InnerRuns, OpScript, from_columns
from issue_spec.limits import PLAIN, Terms
from issue_spec.machine import Graph, Labeller

_MOST_NAMES = 1_000  # of the jobs that are runs by themselves; past it, ids in them are dropped
_DELAY_WORTH_PLAYING = 0.02  # of a job's duration
_RUNS_AT_ONCE = 4_096
_OF_A_STEP = dict.fromkeys((*FINDINGS, "priority", "input_bytes"), 0) | {"claim": 1, "retry_of": -1}
_PLAIN, _USUAL = JobDetail(), RunSettings()


def runs_to_play(
    history: History, kept: Set[str], held: Set[str], loops: Mapping[str | None, Loop]
) -> Iterable[RunScript]:
    """The outermost runs, each tagged with its row. They can be read many times.

    Jobs on the `kept` ports wait as long as they did. On the `held` ones they are held for as long
    as the pool had room, and queue in the order of their recorded starts. In a closed loop, each
    run after the first few starts when another ends. Any other arrives when it did.
    """
    runs = _RunScripts(_with_waits(with_short_names(history), kept, held))
    if not loops:
        return runs
    arriving: list[RunScript] = []
    later: dict[str | None, list[RunScript]] = {name: [] for name in loops}
    clients = {name: loop.clients for name, loop in loops.items()}
    for run in runs:
        name = None if None in loops else run.workload.name
        if name not in loops:
            arriving.append(run)
        elif clients[name]:
            clients[name] -= 1
            arriving.append(run._replace(then=later[name]))
        else:
            later[name].append(run._replace(arrival_ns=loops[name].think_ns))
    return arriving


def _with_waits(history: History, kept: Set[str], held: Set[str]) -> History:
    """The history with start-up in its durations, and an added step for each wait to replay."""
    jobs, ready = history.jobs, history.ready
    keeps, holds = jobs.pool.among(kept), jobs.pool.among(held - kept)
    # What a job waited for after its deps can be told only if their ends are known.
    known = ~history.in_exact_pools
    known[history.deps[0, jobs.ended[history.deps[1]] == UNKNOWN]] = False
    delays = (ready - history.deps_ended) * known
    long = delays > _DELAY_WORTH_PLAYING * np.maximum(jobs.duration, jobs.duration.mean())
    turns = np.maximum(np.where(jobs.ending == Ending.GAVE_UP, jobs.ended, jobs.started), ready)
    history = history.with_jobs(
        duration=jobs.duration + jobs.startup,
        priority=np.where(holds, history.runs.start.min() - turns + jobs.startup, jobs.priority),
        wait=np.maximum(jobs.wait * keeps + jobs.held * holds, jobs.lag),
    )
    history = with_steps_before(history, delays * (keeps | holds | long), "held")
    return with_steps_before(history, history.jobs.wait, "waiting", ending=Ending.WAIT)


def with_steps_before(
    history: History, durations: Ints, what: str, pool: str = OPEN, ending: Ending = Ending.NO_WORK
) -> History:
    """Insert a step on `pool` between each job and its deps, where `durations` is above 0."""
    chosen = (durations > 0) & ~history.detailed(lambda detail: detail.parent >= 0)
    if history.details:
        chosen &= history.jobs.retry_of < 0
    if not len(rows := np.flatnonzero(chosen)):
        return history
    count, deps, names = len(history.jobs), history.deps, history.jobs.name
    new = np.arange(count, count + len(rows))
    # An op's fallback is its last dep, and is not one to wait for.
    falls_back = [row for row, detail in history.details.items() if detail.terms.fallback]
    waited_for = chosen[deps[0]]
    waited_for[np.searchsorted(deps[0], falls_back, "right") - 1] = False
    of_steps = [new[rows.searchsorted(deps[0, waited_for])], deps[1, waited_for]]
    cells = _OF_A_STEP | {"duration": durations[rows], "pool": pool, "ending": ending}
    codes = np.append(names.codes, names.codes[rows] + len(names.texts))
    texts = [*names.texts, *(f"{name} ({what})" for name in names.texts)]
    longer = replace(
        history.with_copies(rows).with_cells(new, **cells).with_jobs(name=Words(codes, texts)),
        deps=np.concatenate([[rows, new], of_steps, deps], axis=1),
        spend={unit: np.append(each, 0 * new) for unit, each in history.spend.items()},
        details=history.details,
        other_pools=history.other_pools,
    )
    return longer.taken(rows=np.append(np.arange(count), rows - 0.5).argsort(kind="stable"))


class _RunScripts:
    """Most runs only take time and spend. Those stay in columns until they are played."""

    def __init__(self, history: History) -> None:
        builder, jobs, runs = _Builder(history), history.jobs, history.runs
        self._first, self._durations, self._spend = history.first_jobs, jobs.duration, history.spend
        self._outer = outer = np.flatnonzero(runs.outer < 0)
        self._arrivals = runs.start - runs.start[outer[0]]
        self._keys = np.array([key or None for key in runs.key.texts], object)[runs.key.codes]
        _, examples, shapes = np.unique(builder.shapes, return_index=True, return_inverse=True)
        self._workloads = np.array(list(map(builder.workload, examples.tolist())), object)[shapes]
        detailed = jobs.run[[*history.details, *runs.outer[runs.outer >= 0]]].tolist()
        self._scripts = {
            run: builder.script(run, self._arrivals.item(run))
            for run in {*detailed, *history.settings}
            if runs.outer[run] < 0
        }

    def __iter__(self) -> Iterator[RunScript]:
        blocks = np.array_split(self._outer, len(self._outer) // _RUNS_AT_ONCE + 1)
        return chain.from_iterable(map(self._block, blocks))

    def _block(self, runs: Ints) -> Iterator[RunScript]:
        begins, ends = self._first[runs], self._first[runs + 1]
        works, keys = self._works(slice(begins[0], ends[-1])), self._keys[runs].tolist()
        spans = map(slice, (begins - begins[0]).tolist(), (ends - begins[0]).tolist())
        plain = from_columns(
            RunScript,
            arrival_ns=self._arrivals[runs].tolist(),
            workload=self._workloads[runs].tolist(),
            ops=zip(works) if len(works) == len(runs) else map(works.__getitem__, spans),
            tenant=keys,
            key=keys,
            tag=runs.tolist(),
        )
        return map(self._scripts.get, runs.tolist(), plain) if self._scripts else plain

    def _works(self, rows: slice) -> Sequence[OpScript]:
        durations: list[int] = self._durations[rows].tolist()
        if not self._spend:
            return durations
        amounts = zip(*(column[rows].tolist() for column in self._spend.values()), strict=True)
        spends = map(dict, map(partial(zip, self._spend), amounts))
        tries = zip(from_columns(Try, duration_ns=durations))
        return list(from_columns(Work, tries=tries, spend=spends))


@lru_cache(maxsize=4_096)
def _terms(own: Terms, priority: int, claim: int, spends: bool, computes: bool) -> Terms:
    computes |= own.computes_slots
    terms = replace(own, priority=priority, slots=claim, spends=spends, computes_slots=computes)
    return PLAIN if terms == PLAIN else terms


class _Builder:
    """Makes the graph of each shape of run once. `shapes` has a hash of each run's."""

    def __init__(self, history: History) -> None:
        self._history, jobs = history, history.jobs
        self._first = history.first_jobs
        self._first_deps = np.searchsorted(history.deps[0], np.arange(len(jobs) + 1))
        self._names = jobs.name
        self._spends = sum(history.spend.values(), np.zeros(len(jobs))) > 0
        self._computes = np.zeros(len(jobs), bool)  # fan-outs whose children differ in claim
        self._is_op = np.ones(len(jobs), bool)  # Later attempts and children are not in the graph.
        for row, detail in history.details.items():
            self._is_op[row] = detail.parent < 0 and jobs.retry_of[row] < 0
            if detail.parent >= 0:
                self._spends[detail.parent] |= self._spends[row]
                self._computes[detail.parent] |= jobs.claim[row] != jobs.claim[detail.parent]
        ordinals = np.cumsum(self._is_op) - 1
        self._ordinals = ordinals - ordinals[self._first[:-1]][jobs.run]
        is_hold = jobs.pool.equal(OPEN) & np.isin(jobs.ending, [Ending.NO_WORK, Ending.WAIT])
        self._holds = jobs.ending * (is_hold & ~history.detailed(lambda _: True))
        self._inner: dict[int, list[int]] = {}
        for run in np.flatnonzero(history.runs.outer >= 0).tolist():
            self._inner.setdefault(history.runs.outer.item(run), []).append(run)
        self._workloads: dict[int, Workload] = {}
        self.shapes = self._hashes()

    def _hashes(self) -> Ints:
        history, jobs, mixed = self._history, self._history.jobs, records.mixed
        (job, dep), needs = history.deps, np.zeros(len(jobs), np.int64)
        places = np.arange(len(job)) - self._first_deps[job]  # of each dep among its job's
        np.add.at(needs, job, mixed(self._ordinals[dep], places))
        terms = {row: detail.terms for row, detail in history.details.items()}
        for by_row in terms, history.other_pools:
            needs[list(by_row)] ^= np.array(list(map(hash, by_row.values())), int)
        hashes = self._ordinals
        columns = (self._names.codes, jobs.pool.codes, jobs.claim, jobs.priority, self._holds)
        for column in (*columns, self._spends + 2 * self._computes, needs):
            hashes = mixed(hashes, column)
        shapes = np.add.reduceat(hashes * self._is_op, self._first[:-1])
        for run, settings in history.settings.items():
            shapes[run] ^= hash(settings._replace(abort_at_ns=None, pause_for_ns=0, succeeded=True))
        return mixed(shapes, history.runs.workload.codes)

    def workload(self, run: int) -> Workload:
        if (shape := self.shapes.item(run)) not in self._workloads:
            self._workloads[shape] = self._new_workload(run)
        return self._workloads[shape]

    def _rows(self, run: int) -> range:
        return range(self._first.item(run), self._first.item(run + 1))

    def _new_workload(self, run: int) -> Workload:
        history, jobs = self._history, self._history.jobs
        labeller, settings = Labeller(), history.settings.get(run, _USUAL)
        labels, ports, terms, deps, others, holds = [], [], [], [], {}, {}
        for op, row in enumerate(filter(self._is_op.item, self._rows(run))):
            labels.append(labeller.take(self._names.at(row)))
            ports.append(jobs.pool.at(row))
            columns = (jobs.priority, jobs.claim, self._spends, self._computes)
            own = history.details.get(row, _PLAIN).terms
            terms.append(_terms(own, *(column.item(row) for column in columns)))
            needs = history.deps[1, self._first_deps.item(row) : self._first_deps.item(row + 1)]
            deps.append(tuple(self._ordinals[needs].tolist()))
            if row in history.other_pools:
                others[op] = history.other_pools[row]
            if ending := self._holds.item(row):
                holds[op] = op + 1 if ending == Ending.WAIT else -1
        return Workload(
            history.runs.workload.at(run) or labels[-1],
            Graph(deps, terms),
            labels,
            ports,
            settings.on_fault,
            settings.window,
            settings.on_pause,
            others,
            settings.deadline_ns,
            settings.undo,
            settings.stalls,
            holds,
        )

    def script(self, run: int, arrival_ns: int = 0) -> RunScript:
        """The script of a run with details. It recurses, but the depth of nesting has a limit."""
        history, jobs = self._history, self._history.jobs
        attempts: list[list[int]] = []
        for row in self._rows(run):
            if jobs.retry_of.item(row) < 0 or row not in history.details:
                attempts.append([])
            attempts[-1].append(row)
        ops: list[OpScript | list[OpScript]] = []
        children: list[OpScript] = []
        for rows in attempts:
            detail = history.details.get(rows[0], _PLAIN)
            if detail.parent >= 0:
                children.append(self._work(rows))
            else:
                ops.append((children := []) if detail.terms.fan_out else self._work(rows))
        settings, key = history.settings.get(run, _USUAL), history.runs.key.at(run) or None
        endings = [jobs.ending.item(rows[-1]) for rows in attempts]
        return RunScript(
            arrival_ns,
            self.workload(run),
            ops,
            settings.abort_at_ns,
            settings.pause_for_ns,
            tenant=key,
            key=key,
            tag=run,
            as_recorded=not settings.succeeded and Ending.TIMED_OUT not in endings,
        )

    def _work(self, rows: Sequence[int]) -> OpScript:
        history, last = self._history, rows[-1]
        spend = {unit: each.item(last) for unit, each in history.spend.items() if each.item(last)}
        if not (last in history.details or last in self._inner or spend):
            return int(history.jobs.duration.item(last))
        detail = history.details.get(last, _PLAIN)
        return Work(
            list(map(self._try, rows)),
            detail.effects,
            detail.pauses,
            spend,
            detail.wanted is not False,
            detail.undo or Effect(),
            history.jobs.claim.item(last),
            spent=detail.used,
        )

    def _try(self, row: int) -> Try:
        jobs, detail = self._history.jobs, self._history.details.get(row, _PLAIN)
        duration_ns, ending = jobs.duration.item(row), jobs.ending.item(row)
        inner = None
        if row in self._inner:
            runs = list(map(self.script, self._inner[row]))
            inner = InnerRuns(runs, detail.window, detail.ordered, detail.tolerant)
        # One that failed in a prepare, or through a run inside it, fails there again.
        by_itself = not (inner or any(effect.fails == "prepare" for effect in detail.effects))
        failed = ending in (Ending.FAILED, Ending.TIMED_OUT) and row in self._history.details
        if ending == Ending.TIMED_OUT and detail.terms.timeout_ns and not inner:
            duration_ns = max(duration_ns, detail.terms.timeout_ns + 1)
        retried = detail.retried is not False
        return Try(duration_ns, failed and by_itself, detail.jitter, retried, detail.item_ns, inner)


def with_short_names(history: History) -> History:
    """With the jobs' names made alike if nearly all differ, since each name needs its own graph."""
    names, most = history.jobs.name, max(_MOST_NAMES, len(history.runs) / 4)
    if len(history.jobs) <= 3 * len(history.runs):
        for shorter in records.stem, lambda name: "job":
            if len(names.texts) > most and len(names.used()) > most:
                short = [shorter(name) or "job" for name in names.texts]
                names = Words.of(short, len(short))[names.codes]
    return history if names is history.jobs.name else history.with_jobs(name=names)
