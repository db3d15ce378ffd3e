"""One job: play some replications of a model, and keep only sums of what happened."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from issue_sim.measure.detail import Detail, DetailReader
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.model import Arrivals, Model, draw
from issue_sim.model.script import RunScript, Script
from issue_spec.trace import Trace

Player = Callable[[Script], Iterable[tuple[int, RunScript, Trace]]]

_QUARTERS = 4
_FEWEST_RUNS_FOR_A_TREND = 40
_NO_TREND = -1


class Job(NamedTuple):
    """Replications of one `variant` of a model, which all count toward one `batch`."""

    variant: int
    batch: int
    model: Model
    seed: int
    replications: range
    play: Player
    in_detail: bool
    for_pictures: bool


@dataclass
class Measurement:
    """What some replications showed: each workload's run times by batch and, if read, the detail.

    `quarters` sums the run times of steady streams by the quarter of the stream that they came in.
    """

    replications: int = 0
    times: dict[str | None, dict[int, RunTimes]] = field(default_factory=dict)
    quarters: list[int] = field(default_factory=lambda: [0] * _QUARTERS)
    detail: Detail = field(default_factory=Detail)

    def add(self, other: "Measurement") -> None:
        self.replications += other.replications
        for workload, batches in other.times.items():
            ours = self.times.setdefault(workload, {})
            for batch, times in batches.items():
                ours[batch] = ours[batch] + times if batch in ours else times
        self.quarters = [a + b for a, b in zip(self.quarters, other.quarters, strict=True)]
        self.detail.add(other.detail)

    def of(self, workload: str | None = None) -> Batches:
        """The run times of the workload with this name, or of all."""
        by_batch = defaultdict(list)
        for batches in self.times.values() if workload is None else [self.times[workload]]:
            for batch, times in batches.items():
                by_batch[batch].append(times)
        return Batches([RunTimes.pooled(by_batch[batch]) for batch in sorted(by_batch)])

    def count(self, workload: str | None) -> int:
        """The number of runs that bear exactly this name."""
        return sum(times.count for times in self.times[workload].values())

    def rises(self, factor: float) -> bool:
        """Whether run times grew from each quarter to the next, by `factor` in all."""
        first, second, third, last = self.quarters
        return first < second < third < last and last >= factor * first

    def keeps_growing(self) -> bool:
        """Whether they rose steeply and without slowing, as behind a queue that grows for ever."""
        first, second, third, last = self.quarters
        return self.rises(2.5) and last - third >= 0.7 * (second - first)


def measure(job: Job) -> Measurement:
    """Play the job's replications. Unless it asks for detail, only the head of a trace is read."""
    measurement = Measurement(len(job.replications))
    reader = DetailReader(for_pictures=job.for_pictures) if job.in_detail else None
    walls: defaultdict[str | None, list[int]] = defaultdict(list)
    statuses: defaultdict[str | None, list[str]] = defaultdict(list)
    streams = {each.name: each.arrivals for each in job.model.workloads}
    for replication in job.replications:
        placed: defaultdict[str | None, list[tuple[int, int]]] = defaultdict(list)
        for index, run, trace in job.play(draw(job.model, job.seed, replication)):
            if not run.warmup:
                walls[trace.name].append(trace.wall_ns)
                statuses[trace.name].append(trace.status)
                placed[trace.name].append((index, trace.wall_ns))
            if reader:
                reader.read(trace, measured=not run.warmup)
        for name, runs in placed.items():
            for place, (_, wall_ns) in enumerate(sorted(runs)):
                if (quarter := _quarter(place, streams[name])) != _NO_TREND:
                    measurement.quarters[quarter] += wall_ns
        if reader:
            reader.end_replication()
    for name in walls:
        measurement.times[name] = {job.batch: RunTimes.of(walls[name], statuses[name])}
    if reader:
        measurement.detail = reader.result()
    return measurement


def _quarter(place: int, stream: Arrivals) -> int:
    """Which quarter of a steady stream the measured run with this number lies in."""
    measured = stream.runs - stream.warmup
    if not stream.gap_ns or measured < _FEWEST_RUNS_FOR_A_TREND:
        return _NO_TREND
    quarter = place // (measured // _QUARTERS)
    return quarter if quarter < _QUARTERS else _NO_TREND
