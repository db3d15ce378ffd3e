"""What visits and critical paths tell: the use of ports, why ops wait there, and when."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from functools import reduce
from math import inf
from typing import Any, NamedTuple, Self

import numpy as np

from issue_sim.measure.run_times import RunTimes
from issue_sim.measure.tables import Flags, Numbers, Steps, VisitTable
from issue_sim.measure.tabulating import OpKey, OpTotals, Tables
from issue_sim.model import Floats, Model
from issue_sim.results import Example, LoadCurve
from issue_spec.limits import NS_PER_SECOND, RateLimit

BATCH_TO_FILL = "a batch to fill"
HOUR = 3_600
DAY, WEEK = 24 * HOUR, 168 * HOUR

_CURVE_BINS = 400
_USUAL_STEPS, _MOST_STEPS = 24, 168


def added(one: Any, other: Any) -> Any:
    """The sums of two measurements: by key, by field, as a union, or else by `+`."""
    if isinstance(one, dict):
        return one | {key: added(one[key], n) if key in one else n for key, n in other.items()}
    if hasattr(one, "_fields"):
        return one._make(map(added, one, other))
    if isinstance(one, OpTotals):
        return OpTotals(*(added(getattr(one, f.name), getattr(other, f.name)) for f in fields(one)))
    return one | other if isinstance(one, frozenset) else one + other


class RateTotals(NamedTuple):
    """What was charged to a rate, the most that could have been, and the wait that it caused."""

    charged: float
    allowed: float
    wait_ns: float


class PortTotals(NamedTuple):
    """Sums over the measured time. An area is slots or ops, times nanoseconds."""

    sizes: frozenset[float]
    last_sizes: tuple[float, ...]  # one for each port of this name
    peaks: frozenset[int]
    ops: int
    busy_area: float
    size_area: float
    queue_area: float
    wait_ns: float
    slot_wait_ns: float
    other_wait_ns: float  # that neither slots nor rates explain
    other_causes: frozenset[str]
    rates: Mapping[RateLimit, RateTotals]


class StepTotals(NamedTuple):
    """The runs that arrived in one step of a period, and the queueing on their critical paths."""

    times: RunTimes
    wait_ns: float


class Detail(NamedTuple):
    """Sums over any number of replications, with the pictures' material from the first."""

    ops: Mapping[OpKey, OpTotals] = {}
    ports: Mapping[str, PortTotals] = {}
    work: Mapping[tuple[str | None, str], Floats] = {}  # by workload and port: see `_PortVisits`
    closing_ns: Mapping[str | None, float] = {}
    by_time: Mapping[int, StepTotals] = {}
    measured_ns: float = 0.0
    nested_wait_ns: float = 0.0
    examples: tuple[Example, ...] = ()
    load: Mapping[str, LoadCurve] = {}


class MeasuredPeriods(NamedTuple):
    """A model's longest period, cut into `steps`, and measured from `begin_ns` to `end_ns`."""

    length_ns: int
    steps: int
    begin_ns: int
    end_ns: int

    @classmethod
    def of(cls, model: Model) -> Self | None:
        patterned = [each.arrivals for each in model.workloads if each.arrivals.period_ns]
        if not patterned:
            return None
        longest = max(patterned, key=lambda arrivals: arrivals.period_ns or 0)
        length_ns, steps = longest.period_ns or 0, len(longest.rates)
        if length_ns / NS_PER_SECOND in (DAY, WEEK):
            steps = length_ns // (HOUR * NS_PER_SECOND)
        elif not 1 < steps <= _MOST_STEPS:
            steps = _USUAL_STEPS
        warmup, periods = longest.periods
        return cls(length_ns, steps, warmup * length_ns, periods * length_ns)


def measured_spans(
    tables: Tables, period: MeasuredPeriods | None, *, drains: bool
) -> tuple[Floats, Floats]:
    """When measuring begins and ends in each replication.

    It covers whole periods, or else goes from the first counted run's arrival to the last one's.
    If it `drains`, it goes on until that run has ended.
    """
    runs, offsets_ns = tables.runs, tables.offsets_ns
    if period:
        return offsets_ns + period.begin_ns, offsets_ns + period.end_ns
    arrivals = np.where(runs.counted, runs.arrival_ns, np.nan)
    first = np.fmin.reduceat(arrivals, tables.first_runs)
    last = np.fmax.reduceat(arrivals, tables.first_runs)
    end = np.fmax.reduceat(arrivals + runs.wall_ns, tables.first_runs)
    return offsets_ns + first, offsets_ns + np.where(drains | (last == first), end, last)


def detail_of(tables: Tables, model: Model | None) -> Detail:
    """The detail of replications, or of a record. Only tables with examples get load curves."""
    period, runs, visits = MeasuredPeriods.of(model) if model else None, tables.runs, tables.visits
    # Where the filling of the queues is left out, their draining would dilute the figures.
    warms_up = model and model.runs_per_second and model.runs_measured() < model.runs_played
    begins_ns, ends_ns = measured_spans(tables, period, drains=not warms_up)
    namesakes = defaultdict(list)
    for code, name in enumerate(tables.ports):
        namesakes[name].append(_PortVisits(tables, code))
    is_nested = (runs.nested & runs.measured)[visits.run]
    return Detail(
        ops={key: op for key, op in tables.ops.items() if op.ops or op.critical_runs or op.refused},
        ports={name: _port_totals(each, begins_ns, ends_ns) for name, each in namesakes.items()},
        work={key: sums for [port, *_] in namesakes.values() for key, sums in port.work().items()},
        closing_ns=tables.closing_ns,
        by_time=_by_time(tables, period) if period else {},
        measured_ns=float((ends_ns - begins_ns).sum()),
        nested_wait_ns=float((visits.issued_ns - visits.queued_ns) @ is_nested),
        examples=tables.examples,
        load={
            name: _load_curve(each, begins_ns[0], ends_ns[0])
            for name, each in (namesakes.items() if tables.examples else ())
        },
    )


def _by_time(tables: Tables, period: MeasuredPeriods) -> dict[int, StepTotals]:
    runs, totals = tables.runs, {}
    steps = (runs.arrival_ns % period.length_ns * period.steps // period.length_ns).astype(np.int64)
    for step in np.unique(steps[runs.counted]).tolist():
        rows = runs.counted & (steps == step)
        times = RunTimes.of(runs.wall_ns[rows], runs.succeeded[rows])
        totals[step] = StepTotals(times, float(runs.waited_ns[rows].sum()))
    return totals


class _PortVisits:
    """The visits to the port with this code, and its slots and queue over time."""

    def __init__(self, tables: Tables, code: int) -> None:
        is_own = tables.visits.port == code
        rows = slice(None) if is_own.all() else np.flatnonzero(is_own)
        self._tables, self.log = tables, tables.logs[code]
        self._visits = visits = VisitTable._make(column[rows] for column in tables.visits)
        self._measured, self._ops = tables.runs.measured[visits.run], tables.queued[code]
        self._charges = {
            rate: tables.spent.get(rate.unit, 0 * is_own)[rows] if rate.unit else visits.slots > 0
            for rate in self.log.rates
        }
        self.busy = Steps.of_spans(visits.issued_ns, visits.freed_ns, visits.slots)
        waited = visits.issued_ns > visits.queued_ns
        queued_ns, issued_ns = visits.queued_ns[waited], visits.issued_ns[waited]
        self.waiting = Steps.of_spans(queued_ns, issued_ns, np.ones(len(queued_ns)))
        self.size = Steps.of_readings(self.log.sizes)

    def work(self) -> dict[tuple[str | None, str], Floats]:
        """By workload, the sum of its counted runs' slot-nanoseconds, and of their squares."""
        runs, visits = self._tables.runs, self._visits
        slot_ns = (visits.freed_ns - visits.issued_ns) * visits.slots
        by_run = np.bincount(visits.run, slot_ns, len(runs.counted)) * runs.counted
        sums = np.array([np.bincount(runs.workload, each) for each in (by_run, by_run**2)], float)
        return {(name, self.log.name): sums[:, n] for n, name in enumerate(self._tables.workloads)}

    def totals(self, begins_ns: Floats, ends_ns: Floats) -> PortTotals:
        """Use in these spans, which are in order, and the waiting of the measured runs."""
        visits, log, size = self._visits, self.log, self.size
        causes = {
            "a key's limit": log.limits_keys,
            "another port": log.shares_ops,
            BATCH_TO_FILL: visits.batch.any(),
        }
        others = frozenset(cause for cause in causes if causes[cause] and not log.was_held)
        wait_ns = float((visits.issued_ns - visits.queued_ns) @ self._measured)
        slot_wait_ns, rate_waits_ns = wait_ns, dict.fromkeys(log.rates, 0.0)
        if wait_ns and (log.rates or log.was_held or others) and visits.slots.any():
            slot_wait_ns, rate_waits_ns = self._waits_by_cause()
        unexplained_ns = max(0.0, wait_ns - slot_wait_ns - sum(rate_waits_ns.values()))
        rates = {}
        for rate, charges in self._charges.items():
            span = np.maximum(begins_ns.searchsorted(visits.issued_ns, "right") - 1, 0)
            within = (visits.issued_ns >= begins_ns[span]) & (visits.issued_ns <= ends_ns[span])
            allowed = _allowed(rate, ends_ns - begins_ns)
            rates[rate] = RateTotals(float(charges[within].sum()), allowed, rate_waits_ns[rate])
        return PortTotals(
            sizes=frozenset(size.levels.tolist()),
            last_sizes=(float(size.levels[-1]),),
            peaks=frozenset([int(self.busy.levels.max())]),
            ops=self._ops,
            busy_area=float(self.busy.areas(begins_ns, ends_ns).sum()),
            size_area=inf if inf in size.levels else float(size.areas(begins_ns, ends_ns).sum()),
            queue_area=float(self.waiting.areas(begins_ns, ends_ns).sum()),
            wait_ns=wait_ns,
            slot_wait_ns=min(slot_wait_ns, wait_ns),
            other_wait_ns=unexplained_ns if others else 0.0,
            other_causes=others,
            rates=rates,
        )

    def _waits_by_cause(self) -> tuple[float, dict[RateLimit, float]]:
        """Charge each moment of waiting to whatever then kept the port's next issue back.

        That is the slots if its claim did not fit, and else the rate that it came nearest to.
        """
        visits = self._visits
        issues = np.flatnonzero(visits.slots + visits.batch)
        # A batch's slot comes first, so that it is what the next issue claims.
        issues = issues[np.lexsort((visits.slots[issues] == 0, visits.issued_ns[issues]))]
        times = visits.issued_ns[issues]
        moments = np.union1d(self.busy.times, self.size.times)
        next_issue = times.searchsorted(moments, "right").clip(0, len(issues) - 1)
        no_slot = self.busy.at(moments) + visits.slots[issues][next_issue] > self.size.at(moments)

        def waited(during: Flags) -> float:
            waits_ns = Steps(moments, during).areas(visits.queued_ns, visits.issued_ns)
            return float(waits_ns @ self._measured)

        # A batch fills a rate with all its ops.
        last_at_once = times.searchsorted(times, "right") - 1
        place = np.where(visits.batch[issues], last_at_once, np.arange(len(issues)))
        fullness = [_fullness(r, times, each[issues])[place] for r, each in self._charges.items()]
        by_rate = {}
        for index, rate in enumerate(self._charges):
            fullest = (np.argmax(fullness, axis=0) == index) & (fullness[index] > 1 - rate.reserve)
            by_rate[rate] = waited(~no_slot & fullest[next_issue])
        return waited(no_slot), by_rate


def _allowed(rate: RateLimit, spans_ns: Floats) -> float:
    if rate.burst is None:
        return float(rate.limit * (spans_ns // rate.per_ns + 1).sum())
    return float((rate.burst + rate.limit * spans_ns / rate.per_ns).sum())


def _fullness(rate: RateLimit, times_ns: Floats, charges: Numbers) -> Floats:
    """The share of the rate that each issue would have filled, had it come a moment sooner."""
    so_far = np.concatenate([[0], charges.cumsum()])
    if rate.burst is None:
        oldest = times_ns.searchsorted(times_ns - rate.per_ns * 1.001)
        return np.asarray((so_far[1:] - so_far[oldest]) / rate.limit)
    refilled = times_ns * rate.limit / rate.per_ns
    missing: Floats = so_far[1:] - refilled - np.minimum.accumulate(so_far[:-1] - refilled)
    return missing / rate.burst * 1.001


def _port_totals(namesakes: list[_PortVisits], begins_ns: Floats, ends_ns: Floats) -> PortTotals:
    """Ports of one name in several processes each count for the time that they were seen."""
    if len(namesakes) == 1:
        return namesakes[0].totals(begins_ns, ends_ns)
    ports = sorted(namesakes, key=lambda port: port.log.last_ns)
    spans = (np.array([[port.log.first_ns], [port.log.last_ns]], float) for port in ports)
    return reduce(added, (port.totals(*span) for port, span in zip(ports, spans, strict=True)))


def _load_curve(ports: list[_PortVisits], begin_ns: float, end_ns: float) -> LoadCurve:
    """The load on these ports together, in equal bins, with times counted from `begin_ns`."""
    edges = np.linspace(begin_ns, max(end_ns, begin_ns + _CURVE_BINS), _CURVE_BINS + 1)

    def means(*parts: Steps) -> tuple[float, ...]:
        areas = np.sum([steps.areas(edges[:-1], edges[1:]) for steps in parts], axis=0)
        return tuple((areas.clip(0) / (edges[1] - edges[0])).round(6).tolist())

    size = ports[0].size
    varies = len(ports) == 1 and size.levels.min() < size.levels.max() < inf
    return LoadCurve(
        tuple(((edges - begin_ns) / NS_PER_SECOND).tolist()),
        means(*(port.busy for port in ports)),
        means(*(port.waiting for port in ports)),
        means(size) if varies else (),
    )
