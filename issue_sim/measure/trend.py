"""Whether run times rise from one stage of a stream to the next."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from issue_sim.model import Model
from issue_spec.limits import NS_PER_SECOND

_STAGES = 4
_FEWEST_RUNS = 40


class Stages(NamedTuple):
    """So many spans of one length, from the end of a workload's warm-up."""

    begin_ns: float
    length_ns: float
    number: int


def stages_of(model: Model) -> dict[str | None, Stages]:
    """Those of each stream. Under a pattern they are whole periods, so a peak is no trend."""
    streams = {each.name: each.arrivals for each in model.workloads if each.arrivals.per_second}
    patterned = any(arrivals.period_ns for arrivals in streams.values())
    stages = {}
    for name, arrivals in streams.items():
        measured = arrivals.runs - arrivals.warmup
        if measured < _FEWEST_RUNS:
            continue
        if period_ns := arrivals.period_ns:
            warmup, periods = arrivals.periods
            number = min(_STAGES, periods - warmup)
            length_ns = (periods - warmup) // number * period_ns
            stages[name] = Stages(warmup * period_ns, length_ns, number)
        elif not patterned and arrivals.per_second:
            gap_ns = NS_PER_SECOND / arrivals.per_second
            begin_ns = arrivals.at_ns[0] + arrivals.warmup * gap_ns
            stages[name] = Stages(begin_ns, measured * gap_ns / _STAGES, _STAGES)
    fewest = min((each.number for each in stages.values()), default=0)
    return {name: each._replace(number=fewest) for name, each in stages.items()}


@dataclass
class Trend:
    """The runs that arrived in each stage, and the sum of their times."""

    runs: list[int] = field(default_factory=lambda: [0] * _STAGES)
    total_ns: list[int] = field(default_factory=lambda: [0] * _STAGES)

    def count(self, stages: Stages, started_ns: int, wall_ns: int) -> None:
        stage = int((started_ns - stages.begin_ns) // stages.length_ns)
        if 0 <= stage < stages.number:
            self.runs[stage] += 1
            self.total_ns[stage] += wall_ns

    def add(self, other: "Trend") -> None:
        for stage in range(_STAGES):
            self.runs[stage] += other.runs[stage]
            self.total_ns[stage] += other.total_ns[stage]

    def _means(self) -> list[float]:
        return [total / runs for total, runs in zip(self.total_ns, self.runs, strict=True) if runs]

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
