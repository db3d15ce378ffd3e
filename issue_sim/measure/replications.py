"""One job: play some replications of a model, and keep only sums of what happened."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from issue_sim.errors import InputError, quoted
from issue_sim.measure.bills import MOST_BILLS, Bill, Meter
from issue_sim.measure.detail import Detail, DetailReader
from issue_sim.measure.estimates import Control
from issue_sim.measure.periods import Period
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.measure.trend import Trend, stages_of
from issue_sim.model import Model, draw
from issue_sim.model.draws import port_scripts
from issue_sim.model.script import RunScript, Script, Sizes
from issue_spec.trace import Trace

Player = Callable[[Script], Iterable[tuple[int, RunScript, Trace]]]
Group = TypeVar("Group")

_SHEDDING = ("queue_full", "wait_too_long")


class Drawn:
    """The runs of the first replications, so that all sizes play them from one drawing."""

    def __init__(self, most: int = 0) -> None:
        self._most = most
        self._runs: dict[tuple[int, bool], list[RunScript]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Drawn, ()  # Another process draws them sooner than it could be sent them.

    def script(self, model: Model, seed: int, replication: int, flat: bool) -> Script:
        """The replication. All calls give the same seed, and models that draw alike."""
        if replication >= self._most:
            return draw(model, seed, replication, flat=flat)
        if (key := (replication, flat)) not in self._runs:
            self._runs[key] = list(draw(model, seed, replication, flat=flat).runs)
        return Script(port_scripts(model), self._runs[key])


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
    """What some replications showed: each workload's run times by batch, and any detail read.

    `bills` has those of the first replications, by their numbers.
    """

    replications: int = 0
    times: dict[str | None, dict[int, RunTimes]] = field(default_factory=dict)
    tenants: dict[tuple[str | None, str], dict[int, RunTimes]] = field(default_factory=dict)
    trend: Trend = field(default_factory=Trend)
    detail: Detail = field(default_factory=Detail)
    bills: dict[int, Bill] = field(default_factory=dict)

    def add(self, other: "Measurement") -> None:
        self.replications += other.replications
        _add_batches(self.times, other.times)
        _add_batches(self.tenants, other.tenants)
        self.trend.add(other.trend)
        self.bills |= other.bills
        self.detail.add(other.detail)

    def of(
        self, workload: str | None = None, control: Control | None = None, tenant: str | None = None
    ) -> Batches:
        """The run times of the workload with this name, or of all: of one `tenant`, or of all."""
        chosen = list(self.times.values()) if workload is None else [self.times[workload]]
        if tenant is not None:
            groups = self.tenants.items()
            chosen = [each for (w, t), each in groups if t == tenant and workload in (None, w)]
        by_batch = defaultdict(list)
        for batches in chosen:
            for batch, times in batches.items():
                by_batch[batch].append(times)
        parts = [by_batch[batch] for batch in sorted(by_batch)]
        if not parts:
            cause = f"no run of the tenant {quoted(tenant)} was played: raise `runs` or its share"
            raise InputError(cause)
        if control is not None and len(control.excess) != len(parts):
            control = None
        return Batches([RunTimes.pooled(each) if each[1:] else each[0] for each in parts], control)

    def count(self, workload: str | None) -> int:
        """The number of runs that bear exactly this name."""
        return sum(times.count for times in self.times[workload].values())


def _add_batches(
    ours: dict[Group, dict[int, RunTimes]], theirs: Mapping[Group, Mapping[int, RunTimes]]
) -> None:
    for group, batches in theirs.items():
        kept = ours.setdefault(group, {})
        for batch, times in batches.items():
            kept[batch] = kept[batch] + times if batch in kept else times


@dataclass(slots=True)
class _Ended:
    """The runs of one workload and tenant so far."""

    walls_ns: list[int] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    shed: int = 0


def _was_turned_away(trace: Trace) -> bool:
    return trace.status != "succeeded" and any(op.refusal in _SHEDDING for op in trace.ops.values())


def _sizes_over_time(script: Script, until_ns: int) -> dict[str, Sizes]:
    """Those of the ports that autoscale or follow a schedule."""
    sizes = dict(script.sizes or {})
    for name, port in script.ports.items():
        now = 0
        while port.schedule and now <= until_ns:
            size, following = port.schedule.at(now)
            sizes.setdefault(name, []).append((now, size))
            now = following
    return sizes


def measure(job: Job) -> Measurement:
    """Play the job's replications. Unless it asks for detail, only the head of a trace is read."""
    measurement = Measurement(len(job.replications))
    reader = None
    if job.in_detail:
        reader = DetailReader(for_pictures=job.for_pictures, period=Period.of(job.model))
    stages = stages_of(job.model)
    ended: defaultdict[tuple[str | None, str | None], _Ended] = defaultdict(_Ended)
    sheds = any(port.max_pending is not None for port in job.model.ports.values()) or any(
        op.terms.max_wait_ns is not None for op in job.model.ops()
    )
    flat = not (job.in_detail or sheds)
    for replication in job.replications:
        meter = Meter(job.model)
        script = job.drawn.script(job.model, job.seed, replication, flat)
        script = script._replace(sizes=meter.sizes)
        turned_away: dict[int, RunScript] = {}
        for _, run, trace in job.play(script):
            if sheds and _was_turned_away(trace):
                turned_away[id(run.outer or run)] = run.outer or run
            if reader:
                outer = run.outer.workload if run.outer else None
                reader.read(trace, measured=not run.warmup, outer=outer)
            if run.warmup or run.outer:
                continue
            name, started_ns, wall_ns = trace.name, trace.started_ns, trace.wall_ns
            meter.count(started_ns, wall_ns)
            runs = ended[name, run.tenant]
            runs.walls_ns.append(wall_ns)
            runs.statuses.append(trace.status)
            if id(run) in turned_away:
                del turned_away[id(run)]
                runs.shed += trace.status != "succeeded"
            if name in stages:
                measurement.trend.count(stages[name], started_ns, wall_ns)
        if replication < MOST_BILLS:
            measurement.bills[replication] = meter.bill()
        if reader:
            reader.end_replication(_sizes_over_time(script, reader.until_ns))
    for (name, tenant), runs in ended.items():
        batches = {job.batch: RunTimes.of(runs.walls_ns, runs.statuses, runs.shed)}
        _add_batches(measurement.times, {name: batches})
        if tenant is not None:
            measurement.tenants[name, tenant] = batches
    if reader:
        measurement.detail = reader.result()
    return measurement
