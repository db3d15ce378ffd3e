"""What is kept of some replications once their tables are gone: times, bills, trend and detail."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from issue_sim.errors import InputError, quoted
from issue_sim.measure.detail import HOUR, Detail, MeasuredPeriods, added, measured_spans
from issue_sim.measure.estimates import Control
from issue_sim.measure.run_times import Batches, RunTimes
from issue_sim.measure.tables import Steps
from issue_sim.measure.tabulating import Tables
from issue_sim.model import Floats, Ints, Model
from issue_spec.limits import NS_PER_SECOND

HOURS_A_MONTH = 730

_MOST_BILLS = 1_000  # The first replications have one each.
_STAGES = 4
_FEWEST_FOR_A_TREND = 40  # runs


class RunGroup(NamedTuple):
    """The runs of one workload and tenant, in one batch of replications."""

    workload: str | None
    tenant: str | None
    batch: int


Grouped = dict[RunGroup, RunTimes]


class Bill(NamedTuple):
    """In so many `hours` there were so many `runs`, and the ports that autoscale cost `charge`."""

    hours: float
    runs: int
    charge: float


class Trend(NamedTuple):
    """The runs that arrived in each of a few equal stages of a stream, and their total time."""

    runs: Floats = np.zeros(_STAGES)
    total_ns: Floats = np.zeros(_STAGES)

    def _means(self) -> list[float]:
        return list(self.total_ns[self.runs > 0] / self.runs[self.runs > 0])

    def rises(self, factor: float) -> bool:
        """Whether run times grew from each stage to the next, by `factor` in all."""
        means = self._means()
        steadily = len(means) > 1 and all(early < late for early, late in pairwise(means))
        return steadily and means[-1] >= factor * means[0]

    def keeps_growing(self) -> bool:
        """Whether they rose steeply and without slowing, as behind a queue that grows for ever."""
        means = self._means()
        steep = self.rises(1 + (len(means) - 1) / 2)
        return steep and means[-1] - means[-2] >= 0.7 * (means[1] - means[0])


@dataclass
class Measurement:
    """What some replications showed."""

    replications: int = 0
    run_times: Grouped = field(default_factory=dict)
    op_waits: dict[str | None, Grouped] = field(default_factory=dict)  # by port, or None for all
    trend: Trend = field(default_factory=Trend)
    bills: dict[int, Bill] = field(default_factory=dict)  # by replication
    detail: Detail = field(default_factory=Detail)
    tables: Tables | None = None  # of the first job, if they were asked for
    _pooled: dict[object, Batches] = field(default_factory=dict, repr=False)

    def add(self, other: "Measurement") -> None:
        """Take in further replications. The pictures stay those of the first."""
        pictures = self.detail if self.detail.examples else other.detail
        detail = added(self.detail, other.detail._replace(examples=(), load={}))
        self.detail = detail._replace(examples=pictures.examples, load=pictures.load)
        for name in "replications", "run_times", "op_waits", "trend", "bills":
            setattr(self, name, added(getattr(self, name), getattr(other, name)))
        self.tables = self.tables or other.tables
        self._pooled.clear()

    @property
    def runs(self) -> dict[str | None, int]:
        """How many runs of each workload were measured."""
        counts: dict[str | None, int] = defaultdict(int)
        for group, times in self.run_times.items():
            counts[group.workload] += times.count
        return dict(counts)

    def of(
        self, workload: str | None = None, control: Control | None = None, tenant: str | None = None
    ) -> Batches:
        """The run times of the workload with this name, or of all: of one `tenant`, or of all."""
        return self._batches("run", self.run_times, (workload, tenant), control)

    def waits(
        self,
        port: str | None = None,
        workload: str | None = None,
        control: Control | None = None,
        tenant: str | None = None,
    ) -> Batches:
        """As `of`, for each op's wait over all its attempts. One that gave up is a miss."""
        what = "op" if port is None else f"op on port {quoted(port)}"
        return self._batches(what, self.op_waits[port], (workload, tenant), control)

    def _batches(
        self, what: str, groups: Grouped, whose: tuple[str | None, ...], control: Control | None
    ) -> Batches:
        (workload, tenant), key = whose, (what, whose, control and control.excess.tobytes())
        if key in self._pooled:
            return self._pooled[key]
        by_batch = defaultdict(list)
        for group, times in groups.items():
            if workload in (None, group.workload) and tenant in (None, group.tenant):
                by_batch[group.batch].append(times)
        if not by_batch:
            what += "".join(f" of {quoted(name)}" for name in whose if name)
            raise InputError(f"no {what} was played: raise `runs`, or a tenant's share")
        if control is not None and len(control.excess) != len(by_batch):
            control = None
        parts = [RunTimes.pooled(by_batch[batch]) for batch in sorted(by_batch)]
        return self._pooled.setdefault(key, Batches(parts, control))

    # These need the detail.

    def peak(self, port: str) -> int:
        """The most slots that were in use at once."""
        return max(self.detail.ports[port].peaks)

    def busy(self, port: str) -> float:
        """The mean number of slots in use."""
        return self.detail.ports[port].busy_area / (self.detail.measured_ns or 1)

    def work_variability(self) -> dict[tuple[str | None, str], float]:
        """By workload and port, the squared coefficient of variation of a run's own work."""
        runs = self.runs
        return {
            (workload, port): max(squares * runs[workload] / total**2 - 1, 0)
            for (workload, port), (total, squares) in self.detail.work.items()
            if total
        }


def run_times_of(tables: Tables, batches: Ints | int) -> Grouped:
    """The times of the counted runs. `batches` has the batch of each run, or one for all."""
    runs, rows = tables.runs, np.flatnonzero(tables.runs.counted)
    return {
        group: RunTimes.of(runs.wall_ns[own], runs.succeeded[own], runs.status[own], runs.shed[own])
        for group, own in _groups(tables, rows, rows, batches)
    }


def waits_of(tables: Tables, port: str | None, batch: int) -> Grouped:
    """The waits of the measured ops at this port, or at every port."""
    waits = tables.waits
    rows = np.flatnonzero(waits.port == tables.ports.index(port) if port else waits.first_port)
    return {
        group: RunTimes.of(waits.wait_ns[own], ~waits.gave_up[own])
        for group, own in _groups(tables, rows, waits.run[rows], batch)
    }


def _groups(
    tables: Tables, rows: Ints, runs: Ints, batch: Ints | int
) -> Iterator[tuple[RunGroup, Ints]]:
    """The rows, by the group of the run that each belongs to."""
    tenants: list[str | None] = [*tables.tenants, None]
    workload, tenant = tables.runs.workload[runs], tables.runs.tenant[runs]
    batches = np.broadcast_to(batch, len(tables.runs.counted))[runs]
    codes = (workload * len(tenants) + tenant) * (np.max(batch) + 1) + batches
    order = codes.argsort(kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(rows) else ():
        one = places[0]
        group = RunGroup(tables.workloads[workload[one]], tenants[tenant[one]], int(batches[one]))
        yield group, rows[places]


def trend_of(tables: Tables, model: Model) -> Trend:
    """How run times change along a stream. Stages are whole periods, so that a peak is no trend."""
    runs, period, trend = tables.runs, MeasuredPeriods.of(model), Trend()
    streams = [
        each.name
        for each in model.workloads
        if each.arrivals.per_second and (each.arrivals.period_ns or not period)
    ]
    for code, name in enumerate(tables.workloads):
        own = runs.counted & (runs.workload == code)
        if name not in streams or model.runs_measured(name) < _FEWEST_FOR_A_TREND or not own.any():
            continue
        times = runs.arrival_ns[own]
        stages, begin_ns, length_ns = _STAGES, times.min(), (np.ptp(times) + 1) / _STAGES
        if period:
            periods = (period.end_ns - period.begin_ns) // period.length_ns
            stages = min(stages, periods)
            begin_ns, length_ns = period.begin_ns, periods // stages * period.length_ns
        stage = np.floor((times - begin_ns) / length_ns).astype(np.int64)
        rows = (stage >= 0) & (stage < stages)
        total_ns = np.bincount(stage[rows], runs.wall_ns[own][rows], _STAGES)
        trend = added(trend, (np.bincount(stage[rows], None, _STAGES), total_ns))
    return trend


def bills_of(tables: Tables, model: Model, numbers: Sequence[int]) -> dict[int, Bill]:
    """The bill of each replication in the tables, which have these `numbers`."""
    periods = MeasuredPeriods.of(model)
    begins_ns, ends_ns = measured_spans(tables, periods, drains=not model.runs_per_second)
    hour_ns, charges = HOUR * NS_PER_SECOND, np.zeros(len(numbers))
    for log in tables.logs:
        if (port := model.ports.get(log.name)) and port.autoscale:
            charges += port.price * Steps.of_readings(log.sizes).areas(begins_ns, ends_ns) / hour_ns
    hours = np.maximum(ends_ns - begins_ns, 1) / hour_ns
    runs = np.add.reduceat(tables.runs.counted, tables.first_runs)
    bills = map(Bill, hours.tolist(), runs.tolist(), charges.tolist())
    return {n: bill for n, bill in zip(numbers, bills, strict=True) if n < _MOST_BILLS}


def costs(model: Model, fixed: float, bills: Iterable[Bill]) -> tuple[float, float]:
    """The cost of an hour and of a run, given the `fixed` part of an hour's."""
    hours, runs, charge = map(sum, zip(*bills, strict=True))
    hourly = float(f"{fixed + charge / hours:.12g}")
    return hourly, hourly / (HOUR * rate if (rate := model.runs_per_second) else runs / hours)
