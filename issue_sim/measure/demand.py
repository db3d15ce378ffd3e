"""The work that arrives at each port, and whether the port can keep up with it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import floor, sqrt
from typing import Self

from issue_sim.measure.experiment import Experiment
from issue_sim.measure.measurement import Measurement
from issue_sim.measure.tabulating import OpKey, OpTotals
from issue_sim.model import Model, PortModel
from issue_sim.model.steady_state import FULL_IF_RANDOM, SteadyState, Use
from issue_spec.limits import NS_PER_SECOND, RateLimit

_LEAST_SAMPLE, _MOST_SAMPLE = 10_000, 100_000  # in ops
_FULL = 1 + 1e-9
_ERRORS_BY_CHANCE = 4  # standard errors
_MOST_WITH_FAULTS = 0.03


def without_limits(model: Model) -> Model:
    """The model with no port that bounds or slows anything."""
    ports = {
        name: PortModel(None, port.price, port.overhead_ns, built_in=port.built_in, slot=port.slot)
        for name, port in model.ports.items()
    }
    return replace(model, ports=ports)


def sample_without_limits(experiment: Experiment, wanted_error: float = 0.005) -> Measurement:
    """Replications in which nothing waits, so that no queue hides or sheds any work.

    There are as many as it takes to know the work of steady streams to that relative error. The
    measurement keeps the `tables` of the first.
    """
    model, sample = without_limits(experiment.model), Measurement()
    most = experiment.within(_MOST_SAMPLE, fewest=1).replications
    wanted = experiment.within(_LEAST_SAMPLE, fewest=1).replications
    while sample.replications < wanted:
        experiment.workers.progress("Sizing up", sample.replications / wanted)
        replace(experiment, keeps_tables=True).extend(sample, model, wanted, in_detail=True)
        wanted = min(most, floor(wanted * _variance(model, sample) / wanted_error**2) + 1)
    return sample


def _variance(model: Model, sample: Measurement) -> float:
    """The squared relative error of the sample's work, for the steady stream that is least sure."""
    streams = {each.name for each in model.workloads if each.arrivals.per_second}
    runs, spreads = sample.runs, sample.work_variability().items()
    return max((v / runs[name] for (name, _), v in spreads if name in streams), default=0)


@dataclass(frozen=True)
class Demand:
    """What steady streams of runs ask of each port: slots kept busy, and units per second.

    `per_run` has the demand of each workload if one of its runs arrived a second. Batches count as
    full, which they are when a port falls behind. The `shedding` ports turn work away, or have it
    give up, so that a load above 1 need not make their queues grow.
    """

    busy: Mapping[str, float] = field(default_factory=dict)
    spent: Mapping[tuple[str, str | None], float] = field(default_factory=dict)
    full: float = _FULL
    shedding: frozenset[str] = frozenset()
    per_run: Mapping[str | None, "Demand"] = field(default_factory=dict)
    expected: Mapping[str, Use] = field(default_factory=dict)  # from the model's mean values
    by_chance: float = 0.0

    @classmethod
    def of(cls, experiment: Experiment, sample: Measurement | None = None) -> Self:
        """The demand of a model. Give any `sample` of it in detail that is already at hand."""
        model = experiment.model
        rates = {each.name: rate for each in model.workloads if (rate := each.arrivals.per_second)}
        if not rates:
            return cls()
        if sample is None or not (sample.tables or _shows_all_work(model, sample)):
            sample = sample_without_limits(experiment)
        return replace(
            cls.at_rates(rates, sample, model),
            full=FULL_IF_RANDOM if model.is_random else _FULL,
            shedding=frozenset(model.shedding_ports),
            per_run={name: cls.at_rates({name: 1}, sample, model) for name in rates},
            expected=SteadyState(model.workloads, model.inner, model.ports).mean_uses(),
            by_chance=_by_chance(model, sample) if model.is_random else 0,
        )

    @classmethod
    def at_rates(
        cls, per_second: Mapping[str | None, float], sample: Measurement, model: Model | None = None
    ) -> Self:
        """The demand if so many runs like those of the `sample` keep arriving."""
        busy: dict[str, float] = defaultdict(float)
        spent: dict[tuple[str, str | None], float] = defaultdict(float)
        runs = sample.runs
        for key, op in sample.detail.ops.items():
            if key.workload not in per_second:
                continue
            weight = per_second[key.workload] / runs[key.workload]
            slot_ns, issues = op.slot_ns, op.issues
            if model and op.batched:
                slot_ns, issues = _in_full_batches(model, key, op)
            for port in op.ports:
                busy[port] += weight * slot_ns / NS_PER_SECOND
                for unit, amount in [(None, issues), *op.spent.items()]:
                    spent[port, unit] += weight * amount
        return cls(dict(busy), dict(spent))

    def on_slots(self, name: str, port: PortModel) -> float | None:
        """The offered load, as a fraction of what the port's slots serve when all are in use."""
        if name not in self.busy or not (port.slots or port.slows):
            return None
        expected = self.expected.get(name, Use()).busy
        return self._likely(port.load(self.busy[name]), port.load(expected))

    def on_rate(self, port: str, rate: RateLimit) -> float | None:
        """The offered load, as a fraction of what `rate` lets through."""
        if port not in self.busy:
            return None
        sampled = self.spent.get((port, rate.unit), 0) * rate.per_ns / NS_PER_SECOND / rate.limit
        return self._likely(sampled, self.expected.get(port, Use()).of_rate(rate))

    def _likely(self, sampled: float, expected: float) -> float:
        """The sampled load, unless it is only by chance that it hides a full port."""
        is_hidden = sampled < self.full <= expected <= sampled * (1 + self.by_chance)
        return expected if is_hidden else sampled

    def load(self, name: str, port: PortModel) -> float:
        """The heaviest load on the port's slots and rates. Under a pattern, it is the mean."""
        loads = [self.on_slots(name, port), *(self.on_rate(name, rate) for rate in port.rates)]
        return max(load or 0 for load in loads)

    def loads_per_run(self, model: Model) -> list[dict[str | None, float]]:
        """For each port, its load from each workload if one run of that arrived a second."""
        return [
            {workload: own.load(name, port) for workload, own in self.per_run.items()}
            for name, port in model.ports.items()
        ]

    def fewest_slots(self, name: str, port: PortModel) -> int:
        """The least size that may keep up. With a slowdown it can take more."""
        if name in self.shedding:
            return 1
        fastest = min(port.slowdown.factors) if port.slowdown else 1
        return floor(self.busy.get(name, 0) * fastest / self.full) + 1

    def overloads(self, name: str, port: PortModel) -> bool:
        """Whether work arrives faster than the port can serve it."""
        return name not in self.shedding and self.load(name, port) >= self.full

    def exceeds(self, model: Model) -> bool:
        """Whether it overloads some port of the model."""
        return any(map(self.overloads, model.ports, model.ports.values()))

    def overloaded_ports(self, model: Model, measurement: Measurement) -> list[str]:
        """The ports that cannot keep up.

        Wide claims and large spends do not pack perfectly, so their port can fall behind at a load
        between a half and 1. So can one whose batches do not fill, or that has ops which need other
        ports too, or that keeps back some of itself from a key or a priority, or that sheds too
        little. That shows as run times which keep growing.
        """
        loads = {name: self.load(name, port) for name, port in model.ports.items()}
        overloaded = [name for name, port in model.ports.items() if self.overloads(name, port)]
        if overloaded or not measurement.trend.keeps_growing():
            return overloaded
        suspects = [name for name in loads if loads[name] >= _least_to_fall_behind(model, name)]
        return [max(suspects, key=loads.__getitem__)] if suspects else []


def _by_chance(model: Model, sample: Measurement) -> float:
    """By what share a sample may fall short of mean values. With faults, those are too high."""
    variance = _variance(model, sample)
    if any(rate.unit for port in model.ports.values() for rate in port.rates):
        variance = max(variance, 1 / sum(sample.runs.values()))  # Spends vary too.
    faults = sample.of().figures(steady=False).shares["succeeded"] < 1
    faults |= any(op.terms.timeout_ns for op in model.ops())
    return min(_ERRORS_BY_CHANCE * sqrt(variance), _MOST_WITH_FAULTS if faults else 1)


def _least_to_fall_behind(model: Model, name: str) -> float:
    """The least load at which the port may fail to keep up."""
    port = model.ports[name]
    ops = [op for op in model.ops() if name in op.ports]
    withholds = port.per_key or any(rate.reserve for rate in port.rates)
    if withholds or any(op.terms.batch or op.other_ports for op in ops):
        return 1e-9
    return 0.5 if model.widest_claim(name) > 1 or any(rate.unit for rate in port.rates) else 1


def _shows_all_work(model: Model, sample: Measurement) -> bool:
    """Whether limits only made its work wait, and neither slowed any nor cut any short."""
    slows = any(port.slows for port in model.ports.values())
    refuses = any(op.refused for op in sample.detail.ops.values())
    return not (slows or refuses or sample.of().figures(steady=False).shares["aborted"])


def _in_full_batches(model: Model, key: OpKey, totals: OpTotals) -> tuple[float, float]:
    """The slot-nanoseconds and the issues that a batched op would have taken at the least."""
    graphs = {each.name: each for each in (*model.workloads, *model.inner.values())}
    graph = graphs[key.inner or key.workload]
    batch = graph.ops[graph.workload.labels.index(key.label)].batch
    assert batch is not None
    items_ns, issues = totals.batched * batch.per_item.mean, totals.batched / batch.size
    return items_ns + max(totals.slot_ns - items_ns, 0) * issues / totals.issues, issues
