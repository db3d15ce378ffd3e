"""Run times by the time of day or week, or of any other period over which arrivals repeat."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from issue_sim.measure.formatting import duration
from issue_sim.measure.results import TimeOfPeriod
from issue_sim.measure.run_times import RunTimes
from issue_sim.model import Model
from issue_spec.limits import NS_PER_SECOND

_HOUR = 3_600
_DAY, _WEEK = 24 * _HOUR, 168 * _HOUR
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_USUAL_STEPS, _MOST_STEPS = 24, 168
_FEWEST_RUNS = 5  # in a step that is called the worst
_NEARLY_WORST = 0.75


class Period(NamedTuple):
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
        if length_ns / NS_PER_SECOND in (_DAY, _WEEK):
            steps = length_ns // (_HOUR * NS_PER_SECOND)
        elif not 1 < steps <= _MOST_STEPS:
            steps = _USUAL_STEPS
        warmup, periods = longest.periods
        return cls(length_ns, steps, warmup * length_ns, periods * length_ns)

    def step_at(self, time_ns: int) -> int:
        return time_ns % self.length_ns * self.steps // self.length_ns


def time_of_period(seconds: float, period: float) -> str:
    """`09:00` of a day, `Mon 09:00` of a week, or how far into any other period."""
    if period not in (_DAY, _WEEK):
        return duration(seconds)
    days, hours = divmod(round(seconds / _HOUR), 24)
    if period == _DAY:
        return f"{days * 24 + hours:02}:00"
    return f"{_DAYS[days % 7]} {hours:02}:00"


@dataclass
class ByTime:
    """For each step of a period, the runs that arrived in it and their critical paths' queueing."""

    times: dict[int, RunTimes] = field(default_factory=dict)
    waits: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "ByTime") -> None:
        for step, times in other.times.items():
            self.times[step] = self.times.get(step, RunTimes()) + times
            self.waits[step] += other.waits[step]

    def rows(self, period: Period) -> tuple[TimeOfPeriod, ...]:
        """A row for each step in which runs arrived."""
        seconds, runs = period.length_ns / NS_PER_SECOND, sum(t.count for t in self.times.values())
        rows = {}
        for step, times in sorted(self.times.items()):
            begin, end = (seconds * edge / period.steps for edge in (step, step + 1))
            figures = times.mean, times.quantile(0.95), self.waits[step] / times.count
            label = time_of_period(begin, seconds)
            rows[step] = TimeOfPeriod(label, begin, end, times.count / runs, *figures)
        waits = {n: row.wait for n, row in rows.items() if self.times[n].count >= _FEWEST_RUNS}
        worst = _worst(waits, period.steps)
        return tuple(replace(row, worst=step in worst) for step, row in rows.items())


def _worst(waits: dict[int, float], steps: int) -> set[int]:
    """The steps around the longest wait that are nearly as bad, unless most steps are."""
    longest = max(waits.values(), default=0)
    if not longest:
        return set()
    peak = max(waits, key=waits.__getitem__)
    worst = {peak}
    for direction in (1, -1):
        step = (peak + direction) % steps
        while step not in worst and waits.get(step, 0) >= _NEARLY_WORST * longest:
            worst.add(step)
            step = (step + direction) % steps
    return worst if len(worst) < len(waits) and 2 * len(worst) <= steps else set()
