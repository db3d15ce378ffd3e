"""Measures variants of a model on the same replications, so that all meet the same luck.

Effort is counted in ops and never in seconds, so the same call always does the same work.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from issue_sim.backends import collected_rarely
from issue_sim.backends.simulator import Playing
from issue_sim.errors import InputError
from issue_sim.measure.detail import Detail, MeasuredPeriods, detail_of
from issue_sim.measure.estimates import BATCHES
from issue_sim.measure.measurement import Measurement, bills_of, run_times_of, trend_of, waits_of
from issue_sim.measure.tabulating import Tabulator
from issue_sim.measure.workers import Workers
from issue_sim.model import Model, Script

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


class _WorkerJob(NamedTuple):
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
def _measure(job: _WorkerJob, report: Callable[[int], object] | None = None) -> Measurement:
    """`report` hears how many runs of a replication have ended."""
    model, period, batch = job.model, MeasuredPeriods.of(job.model), job.numbers[0] % BATCHES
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

    def _jobs(self, model: Model, numbers: Sequence[int], in_detail: bool) -> Iterator[_WorkerJob]:
        """The replications cut into jobs, in a way that the number of workers has no part in."""
        model = replace(model, source=None)  # A worker process has no use for it.
        size = max(1, int(_JOB_EFFORT / self.effort))
        how = self.play, self.keeps_tables, in_detail
        for first in range(min(BATCHES, len(numbers))):
            batch = numbers[first::BATCHES]
            for start in range(0, len(batch), size):
                part = batch[start : start + size]
                yield _WorkerJob(model, self.seed, part, self.waits, *how, first == start == 0)
