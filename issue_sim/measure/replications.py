"""One job: play some replications of a model, and keep only sums of what happened."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from issue_sim.measure.detail import Detail, DetailReader
from issue_sim.measure.estimates import Control
from issue_sim.measure.periods import Period
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.measure.trend import Trend, stages_of
from issue_sim.model import Model, draw
from issue_sim.model.draws import port_scripts
from issue_sim.model.script import RunScript, Script
from issue_spec.trace import Trace

Player = Callable[[Script], Iterable[tuple[int, RunScript, Trace]]]


class Drawn:
    """The runs of the first replications, so that all sizes play them from one drawing."""

    def __init__(self, most: int = 0) -> None:
        self._most = most
        self._runs: dict[int, list[RunScript]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Drawn, ()  # Another process draws them sooner than it could be sent them.

    def script(self, model: Model, seed: int, replication: int) -> Script:
        """The replication. All calls give the same seed, and models that draw alike."""
        if replication >= self._most:
            return draw(model, seed, replication)
        if replication not in self._runs:
            self._runs[replication] = list(draw(model, seed, replication).runs)
        return Script(port_scripts(model), self._runs[replication])


class Job(NamedTuple):
    """Replications of a model, which all count toward one `batch`."""

    batch: int
    model: Model
    seed: int
    replications: Sequence[int]
    drawn: Drawn
    play: Player
    in_detail: bool
    for_pictures: bool


@dataclass
class Measurement:
    """What some replications showed: each workload's run times by batch, and any detail read."""

    replications: int = 0
    times: dict[str | None, dict[int, RunTimes]] = field(default_factory=dict)
    trend: Trend = field(default_factory=Trend)
    detail: Detail = field(default_factory=Detail)

    def add(self, other: "Measurement") -> None:
        self.replications += other.replications
        for workload, batches in other.times.items():
            ours = self.times.setdefault(workload, {})
            for batch, times in batches.items():
                ours[batch] = ours[batch] + times if batch in ours else times
        self.trend.add(other.trend)
        self.detail.add(other.detail)

    def of(self, workload: str | None = None, control: Control | None = None) -> Batches:
        """The run times of the workload with this name, or of all."""
        by_batch = defaultdict(list)
        for batches in self.times.values() if workload is None else [self.times[workload]]:
            for batch, times in batches.items():
                by_batch[batch].append(times)
        parts = [by_batch[batch] for batch in sorted(by_batch)]
        if control is not None and len(control.excess) != len(parts):
            control = None
        return Batches([RunTimes.pooled(each) if each[1:] else each[0] for each in parts], control)

    def count(self, workload: str | None) -> int:
        """The number of runs that bear exactly this name."""
        return sum(times.count for times in self.times[workload].values())


def measure(job: Job) -> Measurement:
    """Play the job's replications. Unless it asks for detail, only the head of a trace is read."""
    measurement = Measurement(len(job.replications))
    reader = None
    if job.in_detail:
        reader = DetailReader(for_pictures=job.for_pictures, period=Period.of(job.model))
    stages = stages_of(job.model)
    walls: defaultdict[str | None, list[int]] = defaultdict(list)
    statuses: defaultdict[str | None, list[str]] = defaultdict(list)
    for replication in job.replications:
        for _, run, trace in job.play(job.drawn.script(job.model, job.seed, replication)):
            if reader:
                outer = run.outer.workload if run.outer else None
                reader.read(trace, measured=not run.warmup, outer=outer)
            if run.warmup or run.outer:
                continue
            walls[trace.name].append(trace.wall_ns)
            statuses[trace.name].append(trace.status)
            if trace.name in stages:
                measurement.trend.count(stages[trace.name], trace.started_ns, trace.wall_ns)
        if reader:
            reader.end_replication()
    for name in walls:
        measurement.times[name] = {job.batch: RunTimes.of(walls[name], statuses[name])}
    if reader:
        measurement.detail = reader.result()
    return measurement
