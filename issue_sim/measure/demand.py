"""The work that arrives at each port, and whether the port can keep up with it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import floor
from typing import Self

from issue_sim.measure.experiment import Experiment
from issue_sim.measure.replications import Measurement
from issue_sim.model import Model
from issue_spec.limits import NS_PER_SECOND, RateLimit

_SAMPLE_EFFORT = 100_000
# With anything random a queue has no steady state at a load of exactly 1, and a load that was
# itself sampled cannot be told from 1 when it is this near.
_FULL_IF_RANDOM = 0.99
_FULL = 1 + 1e-9


def without_limits(model: Model) -> Model:
    """The model with no port that bounds anything."""
    ports = {name: replace(port, slots=None, rates=()) for name, port in model.ports.items()}
    return replace(model, ports=ports)


def sample_without_limits(experiment: Experiment) -> Measurement:
    """A few replications in which nothing waits, so that no queue hides or sheds any work."""
    model = without_limits(experiment.model)
    return experiment.within(_SAMPLE_EFFORT, fewest=1).measure("Sizing up", model, in_detail=True)


@dataclass(frozen=True)
class Demand:
    """What steady streams of runs ask of each port: slots kept busy, and units per second."""

    busy: Mapping[str, float] = field(default_factory=dict)
    spent: Mapping[tuple[str, str | None], float] = field(default_factory=dict)
    full: float = _FULL

    @classmethod
    def of(cls, experiment: Experiment, sample: Measurement | None = None) -> Self:
        """The demand of a model. Give the `sample_without_limits` if it is already at hand."""
        model = experiment.model
        rates = {each.name: rate for each in model.workloads if (rate := each.arrivals.per_second)}
        if not rates:
            return cls()
        demand = cls.at_rates(rates, sample or sample_without_limits(experiment))
        return replace(demand, full=_FULL_IF_RANDOM if model.is_random else _FULL)

    @classmethod
    def at_rates(cls, runs_per_second: Mapping[str | None, float], seen: Measurement) -> Self:
        """The demand if runs like those `seen` keep arriving at these rates."""
        busy: dict[str, float] = defaultdict(float)
        spent: dict[tuple[str, str | None], float] = defaultdict(float)
        weights = {name: rate / seen.count(name) for name, rate in runs_per_second.items()}
        for key, totals in seen.detail.ops.items():
            if weight := weights.get(key.workload):
                busy[key.port] += weight * totals.slot_ns / NS_PER_SECOND
                for unit, amount in totals.spent.items():
                    spent[key.port, unit] += weight * amount
        return cls(dict(busy), dict(spent))

    def on_slots(self, port: str, slots: int | None) -> float | None:
        """The offered load, as a fraction of what `slots` can serve."""
        return self.busy[port] / slots if slots and port in self.busy else None

    def on_rate(self, port: str, rate: RateLimit) -> float | None:
        """The offered load, as a fraction of what `rate` lets through."""
        if port not in self.busy:
            return None
        return self.spent.get((port, rate.unit), 0) * rate.per_ns / NS_PER_SECOND / rate.limit

    def fewest_slots(self, port: str) -> int:
        """The smallest size that keeps up."""
        return floor(self.busy.get(port, 0) / self.full) + 1

    def overloads(self, port: str, slots: int | None, rates: tuple[RateLimit, ...]) -> bool:
        """Whether work arrives faster than these slots or rates can serve it."""
        return self._heaviest(port, slots, rates) >= self.full

    def exceeds(self, model: Model) -> bool:
        """Whether it overloads some port of the model."""
        return any(self.overloads(name, p.slots, p.rates) for name, p in model.ports.items())

    def _heaviest(self, port: str, slots: int | None, rates: tuple[RateLimit, ...]) -> float:
        loads = [self.on_slots(port, slots), *(self.on_rate(port, rate) for rate in rates)]
        return max(load or 0 for load in loads)

    def overloaded_ports(self, model: Model, measurement: Measurement) -> list[str]:
        """The ports that cannot keep up.

        Wide claims and large spends do not pack perfectly, so their port can fall behind at a load
        between a half and 1. That shows as run times which keep growing.
        """
        loads = {name: self._heaviest(name, p.slots, p.rates) for name, p in model.ports.items()}
        overloaded = [name for name, load in loads.items() if load >= self.full]
        if overloaded or not measurement.keeps_growing():
            return overloaded
        lumpy = [
            name
            for name, port in model.ports.items()
            if loads[name] >= 0.5
            and (model.widest_claim(name) > 1 or any(rate.unit for rate in port.rates))
        ]
        return [max(lumpy, key=loads.__getitem__)] if lumpy else []
