"""A set of draws, and the measuring of any number of variants of a model on them.

Effort is counted in ops and never in seconds, so the same call always does the same work.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from issue_sim.backends.simulator import play_runs
from issue_sim.errors import InputError
from issue_sim.measure.replications import Drawn, Job, Measurement, Player, measure
from issue_sim.measure.run_times import BATCHES
from issue_sim.measure.workers import Workers
from issue_sim.model import Model

MAX_REPLICATIONS = 10_000_000
FEWEST_REPLICATIONS = 5

# What a run and a replication cost the simulator, as so many ops.
_RUN_EFFORT = 5
_REPLICATION_EFFORT = 60
_JOB_EFFORT = 50_000
_DEFAULT_EFFORT = 300_000
_USUAL_REPLICATIONS = 20
_KEPT_DRAWN = 400_000


def effort_of(model: Model) -> float:
    """About how many ops' worth of work one replication is."""
    return _REPLICATION_EFFORT + sum(
        workload.arrivals.runs * (_RUN_EFFORT + workload.ops_per_run)
        for workload in model.workloads
    )


def measured_runs(model: Model, workload: str | None = None) -> int:
    """The runs in one replication that count: those of this workload, or of all, after warm-up."""
    chosen = [each.arrivals for each in model.workloads if workload in (None, each.name)]
    return sum(arrivals.runs - arrivals.warmup for arrivals in chosen)


@dataclass(frozen=True)
class Experiment:
    """`replications` of `model` from `seed`."""

    model: Model
    seed: int
    replications: int
    effort: float
    workers: Workers
    drawn: Drawn
    play: Player = play_runs

    @classmethod
    def of(cls, model: Model, seed: int, replications: int | None, workers: Workers) -> Self:
        """By default, as many replications as take a few seconds. Without randomness, one."""
        if seed < 0:
            raise InputError(f"a seed is 0 or more, not {seed}", "seed")
        if replications is not None and not 1 <= replications <= MAX_REPLICATIONS:
            raise InputError(f"choose from 1 to {MAX_REPLICATIONS:,}", "replications")
        effort = effort_of(model)
        if not model.is_random:
            replications = 1
        elif replications is None:
            fewest = (
                2 * FEWEST_REPLICATIONS if effort < _DEFAULT_EFFORT / 4 else FEWEST_REPLICATIONS
            )
            most = max(_USUAL_REPLICATIONS, 1_000 // measured_runs(model))
            replications = max(fewest, min(most, int(_DEFAULT_EFFORT / effort)))
        return cls(model, seed, replications, effort, workers, Drawn())

    def within(self, effort: float, fewest: int = FEWEST_REPLICATIONS) -> Self:
        """The first of these replications: as many as `effort` pays for, but `fewest` or more."""
        affordable = max(fewest, int(effort / self.effort))
        return replace(self, replications=min(self.replications, affordable))

    def drawing_once(self) -> Self:
        """For measuring many sizes: it keeps as many replications as fit in a little memory."""
        kept = int(_KEPT_DRAWN / self.effort) if self.model.is_random else 0
        return replace(self, drawn=Drawn(kept))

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
        jobs = (job for model in models for job in self._jobs(model, numbers, in_detail))
        done, total = 0, len(models) * len(numbers)
        if stage:
            self.workers.progress(stage, 0)
        with closing(self.workers.map(measure, jobs, ahead=2)) as results:
            measurement = Measurement()
            for _, part in results:
                measurement.add(part)
                done += part.replications
                if stage:
                    self.workers.progress(stage, done / total)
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

    def _jobs(self, model: Model, numbers: Sequence[int], in_detail: bool) -> Iterator[Job]:
        """The replications cut into jobs, in a way that the number of workers has no part in."""
        drawn = self.drawn if _draw_alike(model, self.model) else Drawn()
        model = replace(model, source=None)  # A worker process has no use for it.
        size = max(1, int(_JOB_EFFORT / self.effort))
        for first in range(min(BATCHES, len(numbers))):
            batch = numbers[first::BATCHES]
            for start in range(0, len(batch), size):
                part, pictures = batch[start : start + size], in_detail and first == start == 0
                yield Job(
                    batch[0] % BATCHES,
                    model,
                    self.seed,
                    part,
                    drawn,
                    self.play,
                    in_detail,
                    pictures,
                )


def _draw_alike(one: Model, other: Model) -> bool:
    overheads = ([port.overhead_ns for port in each.ports.values()] for each in (one, other))
    return (
        one.workloads is other.workloads
        and one.inner is other.inner
        and next(overheads) == next(overheads)
    )
