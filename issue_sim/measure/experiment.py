"""A set of draws, and the measuring of any number of variants of a model on them.

Effort is counted in ops and never in seconds, so the same call always does the same work.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

from issue_sim.backends.simulator import play_runs
from issue_sim.errors import InputError
from issue_sim.measure.replications import Job, Measurement, Player, measure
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


def effort_of(model: Model) -> float:
    """About how many ops' worth of work one replication is."""
    return _REPLICATION_EFFORT + sum(
        workload.arrivals.runs * (_RUN_EFFORT + sum(op.mean_count for op in workload.ops))
        for workload in model.workloads
    )


def measured_runs(model: Model, workload: str | None = None) -> int:
    """The runs in one replication that count: those of this workload, or of all, after warm-up."""
    chosen = [each.arrivals for each in model.workloads if workload in (None, each.name)]
    return sum(arrivals.runs - arrivals.warmup for arrivals in chosen)


@dataclass(frozen=True)
class Experiment:
    """`replications` of `model` from `seed`, numbered from `first`."""

    model: Model
    seed: int
    replications: int
    effort: float
    workers: Workers
    first: int = 0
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
            most = max(BATCHES, 1_000 // measured_runs(model))
            replications = max(fewest, min(most, int(_DEFAULT_EFFORT / effort)))
        return cls(model, seed, replications, effort, workers)

    def within(self, effort: float, fewest: int = FEWEST_REPLICATIONS) -> Self:
        """The first of these replications: as many as `effort` pays for, but `fewest` or more."""
        affordable = max(fewest, int(effort / self.effort))
        return replace(self, replications=min(self.replications, affordable))

    def fresh(self) -> Self:
        """As many replications again, sharing no draw with these."""
        return replace(self, first=self.first + self.replications)

    def measure(self, stage: str, model: Model, *, in_detail: bool = False) -> Measurement:
        """One variant of the model."""
        [measurement] = self.measure_all(stage, [model], in_detail=in_detail)
        return measurement

    def measure_all(
        self, stage: str, models: Sequence[Model], *, in_detail: bool = False
    ) -> Iterator[Measurement]:
        """Each of the variants, in order."""
        done, total = 0, len(models) * self.replications
        self.workers.progress(stage, 0)
        results = self.workers.map(measure, self._jobs(models, in_detail, set()), ahead=2)
        with closing(results):
            measurement = Measurement()
            for _, part in results:
                measurement.add(part)
                done += part.replications
                self.workers.progress(stage, done / total)
                if measurement.replications == self.replications:
                    yield measurement
                    measurement = Measurement()

    def screen(
        self, models: Iterable[Model], hopeless: Callable[[Measurement], bool]
    ) -> Generator[tuple[Model, Measurement], None, None]:
        """Each variant in order, measured in full or until what it shows is `hopeless`."""
        dropped: set[int] = set()
        results = self.workers.map(measure, self._jobs(models, False, dropped), ahead=1)
        with closing(results):
            measurement = Measurement()
            for job, part in results:
                if job.variant in dropped:
                    continue
                measurement.add(part)
                if measurement.replications == self.replications or hopeless(measurement):
                    dropped.add(job.variant)
                    yield job.model, measurement
                    measurement = Measurement()

    def _jobs(self, models: Iterable[Model], in_detail: bool, dropped: set[int]) -> Iterator[Job]:
        for variant, model in enumerate(models):
            for batch, replications in self._shares():
                if variant in dropped:
                    break
                pictures = in_detail and replications.start == self.first
                yield Job(
                    variant, batch, model, self.seed, replications, self.play, in_detail, pictures
                )

    def _shares(self) -> Iterator[tuple[int, range]]:
        """The replications cut into jobs, in a way that the number of workers has no part in."""
        batches = min(BATCHES, self.replications)
        size = max(1, int(_JOB_EFFORT / self.effort))
        for batch in range(batches):
            begin, end = (self.first + n * self.replications // batches for n in (batch, batch + 1))
            for start in range(begin, end, size):
                yield batch, range(start, min(start + size, end))
