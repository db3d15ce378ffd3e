"""What the slots that existed cost, by the hour, the month and the run."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from issue_sim.model import Model
from issue_sim.model.script import Sizes, mean_size
from issue_spec.limits import NS_PER_SECOND

HOURS_A_MONTH = 730
MOST_BILLS = 1_000  # The first replications have one each.

_HOUR_NS = 3600 * NS_PER_SECOND


class Bill(NamedTuple):
    """In so many `hours` there were so many `runs`, and the ports that autoscale cost `charge`."""

    hours: float
    runs: int
    charge: float


@dataclass
class Meter:
    """Follows one replication. Playing it fills in the `sizes`."""

    model: Model
    sizes: dict[str, Sizes] = field(default_factory=dict)
    runs: int = 0
    first_ns: float = inf
    last_ns: int = 0
    end_ns: int = 0

    def count(self, started_ns: int, wall_ns: int) -> None:
        """Take in a run after the warm-up."""
        self.runs += 1
        if started_ns < self.first_ns:
            self.first_ns = started_ns
        if started_ns > self.last_ns:
            self.last_ns = started_ns
        if started_ns + wall_ns > self.end_ns:
            self.end_ns = started_ns + wall_ns

    def bill(self) -> Bill:
        begin_ns, end_ns = self._span()
        hours = max(end_ns - begin_ns, 1) / _HOUR_NS
        ports = self.model.ports
        hourly = sum(
            ports[name].price * mean_size(sizes, begin_ns, end_ns)
            for name, sizes in self.sizes.items()
        )
        return Bill(hours, self.runs, hourly * hours)

    def _span(self) -> tuple[int, int]:
        """Whole periods, or a stream without the lull after its last arrival, or else all."""
        arrivals = [each.arrivals for each in self.model.workloads]
        for each in arrivals:
            if each.period_ns:
                warmup, periods = each.periods
                return warmup * each.period_ns, periods * each.period_ns
        steady = all(each.per_second for each in arrivals) and self.last_ns > self.first_ns
        return int(self.first_ns), self.last_ns if steady else self.end_ns


def costs(model: Model, fixed: float, bills: Iterable[Bill]) -> tuple[float, float]:
    """The cost of an hour and of a run, given the `fixed` part of an hour's."""
    hours, runs, charge = map(sum, zip(*bills, strict=True))
    hourly = float(f"{fixed + charge / hours:.12g}")
    rates = [each.arrivals.per_second or 0 for each in model.workloads]
    return hourly, hourly / (3600 * sum(rates) if all(rates) else runs / hours)
