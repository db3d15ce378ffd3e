"""A set of draws, and the measuring of any number of variants of a model on them.

Effort is counted in ops and never in seconds, so the same call always does the same work.

Its jobs run in this process, in processes of our own, or on the caller's executor.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeVar

from issue_sim.backends import collected_rarely
from issue_sim.backends.simulator import Playing
from issue_sim.errors import InputError
from issue_sim.measure.detail import Detail, Period, detail_of
from issue_sim.measure.measurement import Measurement, bills_of, run_times_of, trend_of, waits_of
from issue_sim.measure.run_times import BATCHES
from issue_sim.measure.tabulating import Tabulator
from issue_sim.model import Model, Script

Result = TypeVar("Result")
Progress = Callable[[str, float], None]

# Starting processes takes about this many seconds, so shorter work is done without them.
_START_UP = 0.5
# A search asks for a few short jobs at a time, which gain little, so they must add up to more.
_START_UPS_IN_ALL = 6
_JOBS_AHEAD = 2  # for each worker


def cores() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    """Runs jobs and gives their results in order, so that no figure depends on where they ran."""

    def __init__(
        self, executor: Executor | None, count: int | None, progress: Progress | None
    ) -> None:
        if count is not None and count < 1:
            raise InputError(f"there must be at least one, not {count}", "workers")
        # More processes of our own than there are cores would only take memory.
        self.count = min(count or 1, cores()) if executor is None else count or cores()
        self.progress: Progress = progress or (lambda stage, done: None)
        self._executor = executor
        self._pool: ProcessPoolExecutor | None = None
        self._seconds_alone = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            # A job that is still running is wanted by nobody, and may be long. Before Python 3.14
            # a pool has no public way to end one.
            for process in list(self._pool._processes.values()):
                process.terminate()
            self._pool.shutdown(cancel_futures=True)

    def map(
        self, function: Callable[..., Result], jobs: Iterable[Any], is_long: bool, **local: Any
    ) -> Generator[Result, None, None]:
        """Each job's result. Only a call in this process gets the `local` arguments too.

        Our own processes start once the work has proved long, or at once if it `is_long`.
        """
        pending: deque[Future[Result]] = deque()
        patience = min(self._seconds_alone + _START_UP, _START_UPS_IN_ALL * _START_UP)
        try:
            for job in jobs:
                is_early = self._pool is None and not is_long and self._seconds_alone < patience
                if self._executor is None and (self.count == 1 or is_early):
                    began = time.thread_time()
                    result = function(job, **local)
                    self._seconds_alone += time.thread_time() - began
                    yield result
                    continue
                pending.append(self._submit(function, job))
                if len(pending) >= _JOBS_AHEAD * self.count:
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()
        finally:
            if self._pool is None:  # Our own pool's jobs end with its processes.
                for future in pending:
                    future.cancel()

    def _submit(self, function: Callable[..., Result], job: Any) -> Future[Result]:
        if self._executor is not None:
            return self._executor.submit(function, job)
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self.count, context, _serve_the_parent)
        with _interrupts_deferred():
            return self._pool.submit(function, job)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A process started in here inherits the deferral, so Ctrl-C cannot catch it starting up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve_the_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


MAX_REPLICATIONS = 10_000_000
_FEWEST_REPLICATIONS = 5

# What a run and a replication cost the simulator, as so many ops.
_RUN_EFFORT = 5
_REPLICATION_EFFORT = 150
_JOB_EFFORT = 50_000
_LONG_WORK = 2_000_000  # for which other processes are worth starting at once
_DEFAULT_EFFORT = 300_000
_USUAL_REPLICATIONS = 20


def effort_of(model: Model) -> float:
    """About how many ops' worth of work one replication is."""
    return _REPLICATION_EFFORT + _RUN_EFFORT * model.runs_played + model.ops_played


class _Job(NamedTuple):
    """Replications of a model that all count toward one batch. See `Experiment` for the rest."""

    model: Model
    seed: int
    numbers: Sequence[int]
    waits: tuple[str | None, ...]
    play: Callable[[Script], Playing] | None
    keeps_tables: bool
    in_detail: bool
    is_first: bool


@collected_rarely()
def _measure(job: _Job, report: Callable[[int], object] | None = None) -> Measurement:
    """`report` hears how many runs of a replication have ended."""
    model, period, batch = job.model, Period.of(job.model), job.numbers[0] % BATCHES
    tabulator = Tabulator(waits=bool(job.waits), paths=job.in_detail, examples=job.is_first)
    for number in job.numbers:
        script, until_ns = model.script(job.seed, number), period.end_ns if period else 0
        if job.play:
            tabulator.read_playing(script, job.play(script), until_ns)
        else:
            tabulator.simulate(script, until_ns, report)
    tables = tabulator.tables()
    return Measurement(
        len(job.numbers),
        run_times_of(tables, batch),
        {port: waits_of(tables, port, batch) for port in job.waits},
        trend_of(tables, model),
        bills_of(tables, model, job.numbers),
        detail_of(tables, model) if job.in_detail else Detail(),
        tables if job.keeps_tables and job.is_first else None,
    )


@dataclass(frozen=True)
class Experiment:
    """`replications` of `model` from `seed`, on the simulator or on whatever will `play` a script.

    The ops' `waits` are measured at these ports, where None stands for all together.
    """

    model: Model
    seed: int
    replications: int
    effort: float
    workers: Workers
    waits: tuple[str | None, ...] = ()
    play: Callable[[Script], Playing] | None = None
    keeps_tables: bool = False

    @classmethod
    def of(
        cls,
        model: Model,
        seed: int,
        replications: int | None,
        workers: Workers,
        waits: Sequence[str | None] = (),
    ) -> Self:
        """By default, as many replications as take a second or so. Without randomness, one."""
        if seed < 0:
            raise InputError(f"a seed is 0 or more, not {seed}", "seed")
        if replications is not None and not 1 <= replications <= MAX_REPLICATIONS:
            raise InputError(f"choose from 1 to {MAX_REPLICATIONS:,}", "replications")
        effort = effort_of(model)
        if not model.is_random:
            replications = 1
        elif replications is None:
            fewest = _FEWEST_REPLICATIONS * (2 if effort < _DEFAULT_EFFORT / 4 else 1)
            most = max(_USUAL_REPLICATIONS, 1_000 // model.runs_measured())
            replications = max(fewest, min(most, int(_DEFAULT_EFFORT / effort)))
        return cls(model, seed, replications, effort, workers, tuple(dict.fromkeys(waits)))

    def within(self, effort: float, fewest: int = _FEWEST_REPLICATIONS) -> Self:
        """The first of these replications: as many as `effort` pays for, but `fewest` or more."""
        affordable = max(fewest, int(effort / self.effort))
        return replace(self, replications=min(self.replications, affordable))

    def abridged(self, effort: float, fewest: int) -> Self:
        """As `within`, with a `model` of fewer runs if even the fewest replications cost more."""
        brief = self.within(effort, fewest)
        if (share := effort / (brief.effort * brief.replications)) > 0.5:
            return brief
        model = self.model.shortened(share)
        return replace(brief, model=model, effort=effort_of(model))

    def measure(self, stage: str, model: Model, *, in_detail: bool = False) -> Measurement:
        """One variant of the model."""
        [measurement] = self.measure_all(stage, [model], in_detail=in_detail)
        return measurement

    def measure_all(
        self,
        stage: str | None,
        models: Sequence[Model],
        numbers: Sequence[int] | None = None,
        *,
        in_detail: bool = False,
    ) -> Iterator[Measurement]:
        """Each of the variants in order, on all replications or on those with these `numbers`.

        Progress is reported if the `stage` has a name.
        """
        numbers = range(self.replications) if numbers is None else numbers
        done, total = 0, len(models) * len(numbers)

        def report(runs_ended: int = 0) -> None:
            if stage:
                share_of_next = min(runs_ended / (self.model.runs_played or 1), 1)
                self.workers.progress(stage, (done + share_of_next) / (total or 1))

        report()
        jobs = (job for model in models for job in self._jobs(model, numbers, in_detail))
        is_long = total > 1 and total * self.effort > _LONG_WORK
        with closing(self.workers.map(_measure, jobs, is_long, report=report)) as parts:
            measurement = Measurement()
            for part in parts:
                measurement.add(part)
                done += part.replications
                report()
                if measurement.replications == len(numbers):
                    yield measurement
                    measurement = Measurement()

    def extend(
        self, so_far: Measurement, model: Model, replications: int, *, in_detail: bool = False
    ) -> None:
        """Play on until so many replications have been measured."""
        numbers = range(so_far.replications, replications)
        for more in self.measure_all(None, [model], numbers, in_detail=in_detail):
            so_far.add(more)

    def _jobs(self, model: Model, numbers: Sequence[int], in_detail: bool) -> Iterator[_Job]:
        """The replications cut into jobs, in a way that the number of workers has no part in."""
        model = replace(model, source=None)  # A worker process has no use for it.
        size, how = (
            max(1, int(_JOB_EFFORT / self.effort)),
            (self.play, self.keeps_tables, in_detail),
        )
        for first in range(min(BATCHES, len(numbers))):
            batch = numbers[first::BATCHES]
            for start in range(0, len(batch), size):
                part = batch[start : start + size]
                yield _Job(model, self.seed, part, self.waits, *how, first == start == 0)
