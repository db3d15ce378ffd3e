"""What a history shows of the system that ran it, and how a replay plays that."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from issue_sim.formatting import counted, duration, shortened
from issue_sim.history.demand import about_unfinished, as_it_went, completed, loops_in
from issue_sim.history.pools import (
    MANY_RUNS,
    PoolTimes,
    by_sizes,
    on_cores,
    slowdown_of,
    stated_sizes,
    times_by_pool,
    with_possible_sizes,
)
from issue_sim.history.records import UNKNOWN, Ending, History
from issue_sim.history.scripts import runs_to_play
from issue_sim.measure import tabulate
from issue_sim.model import Floats, Ints
from issue_sim.model.ports import OPEN, PortModel, with_built_in_ports
from issue_sim.model.script import Script
from issue_sim.results import Record
from issue_spec.limits import NS_PER_SECOND

# Each of these is a share of the time that a pool's jobs took, waits included.
_WORTH_KEEPING = 0.005
_WORTH_EXPLAINING = 0.05

_NEAR_THE_RECORD = 0.05


class _Replayed(NamedTuple):
    """The record beside a replay. `misfit` is how far runs are off, as a share of their times."""

    record: Record
    misfit: float


class Findings:
    """A history's `ports`, and the `work` that they are asked for.

    Unless it is `measured`, only the jobs' durations and the stated sizes are taken from it.
    """

    def __init__(self, history: History, measured: bool) -> None:
        self.history = history = with_possible_sizes(history) if measured else history
        self.times = times_by_pool(history) if measured else {}
        self.loops = loops_in(history) if measured or history.alone else {}
        self.ports = {name: self._port(name) for name in history.pools if name != OPEN}
        self._as_timed = _with_times(history, self.times)
        if not measured:
            self._as_timed = history.with_jobs(queued=np.full(len(history.jobs), UNKNOWN))
        self._unslowed = self._without_slowdowns(self._as_timed)
        self.work = completed(self._unslowed)
        self._records: dict[Hashable, _Replayed | None] = {}
        for name, port in self.ports.items():
            own = self.work.jobs.pool.equal(name) & (self.work.jobs.ending < Ending.NO_WORK)
            if own.any():
                overhead_ns = round(self.work.jobs.startup[own].mean())
                self.ports[name] = replace(port, overhead_ns=overhead_ns)

    def _port(self, name: str) -> PortModel:
        history, pool, times = self.history, self.history.pools[name], self.times.get(name)
        users = history.users_of(name)
        sizes = [size for size in np.unique(stated_sizes(history, name)[users]).tolist() if size]
        if times and times.inferred:
            sizes = [times.peak]
        slots = pool.slots  # One of ours is as the last run found it.
        if sizes and not pool.exact:
            slots = max(sizes[-1], int(history.jobs.claim[users].max()))
        return PortModel(
            slots,
            price=1.0 if pool.for_sale else 0.0,
            rates=pool.rates,
            built_in=not pool.for_sale,
            recorded_slots=(sizes[0], max(slots, sizes[-1])) if slots and sizes else None,
            recorded_use=times.peak if times else None,
            per_key=pool.per_key,
            max_pending=pool.max_pending,
            cores=pool.cores,
            slot=pool.slot,
        )

    def _without_slowdowns(self, history: History) -> History:
        """As if each job had had its pool to itself. The ports get what was taken out."""
        jobs, factors = history.jobs, np.ones(len(history.jobs))
        for name, times in self.times.items():
            if not (own := jobs.pool.equal(name)).any():
                continue
            if cores := self.ports[name].cores:
                alone = on_cores(history, times, cores)
            elif slowed := slowdown_of(history, times):
                alone = slowed.alone
                self.ports[name] = replace(self.ports[name], slowdown=slowed.slowdown)
            else:
                continue
            together = np.maximum(jobs.ended[times.rows] - times.begins, 1)
            factors[own] = alone.sum() / together.sum()  # for jobs with no times
            factors[times.rows] = np.where(own[times.rows], alone / together, factors[times.rows])
        if (factors == 1).all():
            return history
        durations, startup = np.rint([jobs.duration * factors, jobs.startup * factors]).astype(int)
        return history.with_jobs(duration=durations, startup=startup)

    # Waits

    def _share(self, name: str, part: Ints) -> float:
        """As a share of the time that the pool's jobs took, waits included."""
        times = self.times[name]
        whole = self.history.jobs.ended[times.rows] - times.begins + times.waits
        return float(part.sum(dtype=float) / (whole.sum(dtype=float) or 1))

    @cached_property
    def waited_at(self) -> frozenset[str]:
        """The ports at which jobs waited, unless one of our own rules may be the cause."""
        jobs, details = self.history.jobs, self.history.details
        other_causes = {jobs.pool.at(row) for row in details if details[row].terms.batch}
        other_causes |= {n for n, p in self.ports.items() if p.built_in or p.rates or p.per_key}
        other_causes |= {n for n, p in self.history.pools.items() if p.exact and not p.disturbed}
        return frozenset(n for n, times in self.times.items() if times.waits.any()) - other_causes

    @cached_property
    def _waited_long_at(self) -> frozenset[str]:
        shares = {name: self._share(name, self.times[name].waits) for name in self.waited_at}
        return frozenset(name for name in shares if shares[name] > _WORTH_KEEPING)

    @cached_property
    def of_unknown_size(self) -> frozenset[str]:
        """The ports that keep their recorded waits until they are given a size."""
        return frozenset(name for name in self._waited_long_at if self.ports[name].slots is None)

    @cached_property
    def doubts(self) -> frozenset[str]:
        """The ports at which a full pool does not explain the waits."""
        doubts = frozenset(filter(self._held_with_room, self.waited_at))
        doubts -= {name for name in doubts if self._is_a_plain_queue(name, doubts)}
        others = self._waited_long_at - doubts - self.of_unknown_size
        # No replay has the changes of size, and so none can show that they explain the waits.
        others -= {name for name in others if self.least_size(name) != self.ports[name].slots}
        played = self._played(doubts, as_timed=True) if others else None
        is_far = played is not None and abs(error_of(played.record)) > _NEAR_THE_RECORD
        return doubts | others if is_far else doubts

    def _held_with_room(self, name: str) -> bool:
        times = self.times[name]
        return self._share(name, np.maximum(times.held - times.lags, 0)) > _WORTH_EXPLAINING

    def _is_a_plain_queue(self, name: str, doubts: frozenset[str]) -> bool:
        """Whether a plain queue gives the record. It too leaves slots idle, behind a wide job."""
        played = self._played(doubts - {name}, as_timed=True) if self.ports[name].slots else None
        return played is not None and played.misfit < _NEAR_THE_RECORD

    def least_size(self, name: str) -> int:
        """The least that a port had in the record or, if that is unknown, the most in use."""
        sizes = self.ports[name].recorded_slots
        return sizes[0] if sizes else self.times[name].peak

    def usable_share(self, name: str) -> float:
        """The share of a pool's slots on which a plain queue is as slow as the record."""
        size = self.ports[name].slots or self.times[name].peak

        def keeps_up(slots: int) -> bool:
            played = self._played(self.doubts - {name}, as_timed=True, resized=(name, slots))
            return played is not None and played.record.replay_mean <= played.record.mean

        widest = int(self.history.jobs.claim[self.times[name].rows].max())
        return min(bisect_left(range(size), True, min(widest, size), key=keeps_up), size) / size

    # The record

    @property
    def record(self) -> Record | None:
        """The recorded run times beside the replay's, for the runs that had the `ports`' sizes."""
        played = self._played(self.doubts, as_timed=False)
        return played.record if played else None

    def _played(
        self, held: frozenset[str], as_timed: bool, resized: tuple[str, int] | None = None
    ) -> _Replayed | None:
        """The replay at the recorded sizes. `as_timed`, it has no closed loops or slowdown."""
        ports, loops, kept = dict(self.ports), self.loops, self.of_unknown_size
        as_timed &= self._unslowed is not self._as_timed or bool(loops and not self.history.alone)
        if (key := (held, as_timed, resized)) in self._records:
            return self._records[key]
        if as_timed:
            ports = {name: replace(port, slowdown=None, cores=None) for name, port in ports.items()}
            loops = loops if self.history.alone else {}
        if resized:
            ports[resized[0]] = replace(ports[resized[0]], slots=resized[1])
            kept -= {resized[0]}
        work = self._at_these_sizes(self._as_timed if as_timed else self._unslowed)
        if work is None or not (timed := (work.runs.wall >= 0) & (work.runs.outer < 0)).any():
            return self._records.setdefault(key, None)
        runs = runs_to_play(work, kept, held, loops)
        walls = walls_in(Script(with_built_in_ports(ports, {OPEN}), runs), len(work.runs))
        sizes = {name: port.slots for name, port in ports.items()}
        recorded, walls = work.runs.wall[timed], walls[timed]
        record = Record(sizes, *_figures(recorded), *_figures(walls))
        misfit = float(np.abs(walls - recorded).mean() / (recorded.mean() or 1))
        return self._records.setdefault(key, _Replayed(record, misfit))

    def _at_these_sizes(self, history: History) -> History | None:
        """The runs that were recorded at the sizes of the `ports`, as they went."""
        if len(stretches := by_sizes(history)) > 1:
            jobs = history.jobs
            sizes = [self.ports.get(name, PortModel()).slots or 0 for name in jobs.pool.texts]
            differs = (jobs.pool_size > 0) & (jobs.pool_size != np.take(sizes, jobs.pool.codes))
            others = np.bincount(jobs.run, differs)
            if not (stretches := [runs for runs in stretches if not others[runs].any()]):
                return None
            history = history.taken(np.sort(np.concatenate(stretches)))
        return as_it_went(history) if (history.runs.wall > 0).any() else None

    # In words

    def notes(self) -> Iterator[str]:
        """What was read into the history, a sentence each."""
        yield from self.work.notes
        yield from about_unfinished(self.work)
        for name in self.times:
            yield from self._about_pool(name)
        for workload, loop in self.loops.items():
            runs = f"Runs of {shortened(workload)}" if workload else "Runs"
            if loop.clients > 1:
                yield (
                    f"{runs} come from a closed loop of {loop.clients:,} clients: each starts when"
                    " another has ended."
                )
            else:
                yield f"{runs} are played one after another."

    def _about_pool(self, name: str) -> Iterator[str]:
        port, times, pool = self.ports[name], self.times[name], shortened(name)
        least = _WORTH_KEEPING * self.history.jobs.duration[times.rows].mean()
        if times.inferred:
            size = counted(times.peak, port.slot or "slot")
            yield f"{pool} is taken to have {size}: jobs waited while so many were in use."
        if times.startup.mean() > least:
            startup = duration(times.startup.mean() / NS_PER_SECOND)
            yield f"A job on {pool} holds its slot for {startup} before it starts, on average."
        if times.lags.mean() > least:
            lag = duration(times.lags.mean() / NS_PER_SECOND)
            yield f"A job on {pool} waits for {lag} on average at any size, and holds no slot then."
        if slowdown := port.slowdown:
            yield (
                f"Work on {pool} takes {slowdown.factors[-1]:.3g} times as long with"
                f" {slowdown.in_use[-1]:,} slots in use as with {slowdown.in_use[0]:,}. Outside"
                " that range it is a guess: the trend goes on above it, and stops below it."
            )
            if len(self.history.runs) < MANY_RUNS:
                yield "In so few runs, another difference between them would look like that too."

    def about_unbounded(self, name: str) -> str:
        """The note for a port that has no size yet."""
        use = f" (at most {self.times[name].peak:,} in use)" if name in self.times else ""
        until = "keeps its recorded waits" if name in self.of_unknown_size else "is unbounded"
        return f"The record has no size for {shortened(name)}{use}: it {until} until it gets one."


def _with_times(history: History, times: Mapping[str, PoolTimes]) -> History:
    """With the columns of findings filled in. A job with no times has the gaps of the others."""
    jobs = history.jobs
    startup, wait, held, lag = np.zeros((4, len(jobs)), np.int64)
    for name, own in times.items():
        is_first_pool = jobs.pool.equal(name)
        if (mine := is_first_pool[own.rows]).any():
            real = is_first_pool & (jobs.ending < Ending.NO_WORK)
            startup[real], lag[real] = own.startup[mine].mean(), own.lags[mine].mean()
            found = (own.startup, own.waits, own.held, own.lags)
            for column, values in zip((startup, wait, held, lag), found, strict=True):
                column[own.rows[mine]] = values[mine]
    for own in times.values():  # A job was not held back while another of its pools was full.
        held[own.rows] = np.minimum(held[own.rows], own.held)
    return history.with_jobs(startup=startup, wait=wait, held=held, lag=lag)


def error_of(record: Record) -> float:
    """How much longer the replay is, in its mean or its p95, whichever is further off."""
    return max(record.replay_mean / record.mean - 1, record.replay_p95 / record.p95 - 1, key=abs)


def _figures(walls_ns: Ints | Floats) -> tuple[float, float]:
    """The mean and the p95, in seconds."""
    walls = walls_ns / NS_PER_SECOND
    return float(walls.mean()), float(np.quantile(walls, 0.95, method="inverted_cdf"))


def walls_in(script: Script, runs: int) -> Floats:
    """How long each outermost run of the script takes, indexed by tag. Other runs get NaN."""
    played, walls = tabulate(script, visits=False).runs, np.full(runs, np.nan)
    walls[played.tag[~played.nested]] = played.wall_ns[~played.nested]
    return walls
