"""One job: play some replications of a model, and keep only sums of what happened."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from issue_sim.measure.detail import Detail, DetailReader
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.model import Model, draw
from issue_sim.model.script import RunScript, Script
from issue_spec.trace import Trace

Player = Callable[[Script], Iterable[tuple[int, Trace]]]

_QUARTERS = 4
_FEWEST_RUNS_FOR_A_TREND = 40
_WARM_UP = -2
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
    for replication in job.replications:
        script = draw(job.model, job.seed, replication)
        quarters: dict[int, int] = {}
        runs = _placed(script.runs, job.model, quarters)
        for index, trace in job.play(script._replace(runs=runs)):
            quarter = quarters.pop(index)
            if quarter != _WARM_UP:
                walls[trace.name].append(trace.wall_ns)
                statuses[trace.name].append(trace.status)
            if quarter >= 0:
                measurement.quarters[quarter] += trace.wall_ns
            if reader:
                reader.read(trace, measured=quarter != _WARM_UP)
        if reader:
            reader.end_replication()
    for name in walls:
        measurement.times[name] = {job.batch: RunTimes.of(walls[name], statuses[name])}
    if reader:
        measurement.detail = reader.result()
    return measurement


def _placed(
    runs: Iterable[RunScript], model: Model, quarters: dict[int, int]
) -> Iterator[RunScript]:
    """Pass the runs on, noting in `quarters` where in its workload's stream each one lies."""
    arrivals = {workload.name: workload.arrivals for workload in model.workloads}
    seen = Counter[str | None]()
    for index, run in enumerate(runs):
        stream = arrivals[run.workload.name]
        place, measured = seen[run.workload.name] - stream.warmup, stream.runs - stream.warmup
        seen[run.workload.name] += 1
        if place < 0:
            quarters[index] = _WARM_UP
        elif stream.gap_ns and measured >= _FEWEST_RUNS_FOR_A_TREND:
            quarter = place // (measured // _QUARTERS)
            quarters[index] = quarter if quarter < _QUARTERS else _NO_TREND
        else:
            quarters[index] = _NO_TREND
        yield run
