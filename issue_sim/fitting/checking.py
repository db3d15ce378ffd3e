"""Whether a model gives the answers that the replay gives, at every size that is worth asking.

A history is one sample, so even the true model differs from it. A difference is let pass if chance
explains it and it is less than a slot makes up for.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from issue_sim.fitting.arrivals import take_turns
from issue_sim.fitting.backtesting import relative_error
from issue_sim.fitting.distributions import NoFormula
from issue_sim.formatting import duration, percent, shortened, sizes
from issue_sim.history.replay import Replay
from issue_sim.measure import Tables, tabulate
from issue_sim.measure.tables import STATUSES
from issue_sim.model import Arrivals, Floats, Ints, Model
from issue_sim.results import Slots
from issue_spec.limits import NS_PER_SECOND

CLOSE = 0.15  # Of the differences that pass, a larger one is pointed out.

_SAME = 0.01  # Figures that differ by less need no explaining.
_SAME_SHARE = 0.002  # of the runs
_NO_WAIT = 0.001  # of the mean run time
_LONG_RECORD = 500  # runs
_LARGE = 20_000  # ops: a larger record gets fewer sizes, and shorter replications than itself
_EFFORT = 14_000  # ops of the model, at each size
_ENOUGH_RUNS, _ENOUGH_REPLICATIONS = 100, 12
_PARTS = 10  # to estimate a standard error from
_BEYOND_CHANCE, _USUAL_CHANCE = 4, 2.5  # standard errors
_MOST_BY_CHANCE, _MOST_TOO_LOW = 0.04, 0.025  # of a metric of a long record
_MOST_WITHOUT_BOUNDS = 0.1  # of a metric of any record
_OVERLOADED = 2  # times the mean run time without bounds
_FEWEST_FOR = {0.95: 2, 0.5: 20, 0.99: 500}  # values, by quantile


@dataclass(frozen=True)
class Check:
    """The model beside a replay of so many `runs` of the history, with these `slots`.

    They "agree" if their means and their p95s are close. They are further apart only where chance
    explains that, and the verdict is then "unsure".
    """

    slots: Mapping[str, int | None]
    as_recorded: bool
    runs: int
    replay_mean: float
    replay_p95: float
    model_mean: float
    model_p95: float
    verdict: Literal["agree", "unsure"]


class Metric(NamedTuple):
    """A `quantile`, or else the mean, `of` all runs or of one workload, tenant or port."""

    kind: Literal["time", "tenant", "wait", "missed", "failed"]
    of: str = ""
    quantile: float | None = None

    @property
    def is_share(self) -> bool:
        """Whether each value is 0 or 1."""
        return self.kind in ("missed", "failed")


MEAN, P50, P95 = (Metric("time", "", quantile) for quantile in (None, 0.5, 0.95))


def quantile_or_mean(values: Floats, quantile: float | None = None) -> float:
    """A quantile, by rank as every command gives it, or else the mean."""
    if quantile is None:
        return round(float(values.mean()), 9)
    return float(np.quantile(values, quantile, method="inverted_cdf"))


class Observed:
    """Some replications at one choice of sizes. A replay's workloads have their runs' `tags`.

    `values` are in order of time, under the metric that is their mean. `slot_ns` goes by port.
    """

    def __init__(self, played: Iterable[Tables], tags: Mapping[str, Ints] | None = None) -> None:
        parts = defaultdict(list)
        self.slot_ns: dict[str, float] = defaultdict(float)
        for tables in played:
            held_ns = (tables.visits.freed_ns - tables.visits.issued_ns) * tables.visits.slots
            for code, port in enumerate(tables.ports):
                self.slot_ns[port] += held_ns[tables.visits.port == code].sum()
            for mean, values in _series(tables, tags):
                if len(values):
                    parts[mean].append(values)
        self.values = {mean: np.concatenate(each, dtype=float) for mean, each in parts.items()}

    def metrics(self) -> Iterator[Metric]:
        """All that a target can name."""
        for mean, values in self.values.items():
            yield mean
            for quantile, fewest in _FEWEST_FOR.items():
                if not mean.is_share and len(values) >= fewest:
                    yield mean._replace(quantile=quantile)

    def _values_of(self, metric: Metric) -> Floats:
        return self.values.get(metric._replace(quantile=None), np.zeros(0))

    def count(self, metric: Metric) -> int:
        """How many values it rests on."""
        return len(self._values_of(metric))

    def __getitem__(self, metric: Metric) -> float:
        return (
            quantile_or_mean(self._values_of(metric), metric.quantile) if self.count(metric) else 0
        )

    def error(self, metric: Metric, unit: float, count: int | None = None) -> float:
        """The relative standard error of the metric plus `unit`, by the method of batch means.

        With a `count`, it is that of a sample of so many values.
        """
        if len(values := self._values_of(metric)) < 2:
            return 0
        parts = np.array_split(values, min(_PARTS, len(values)))
        logs = np.log([quantile_or_mean(part, metric.quantile) + unit for part in parts])
        variance = logs.var() / (len(parts) - 1)
        return math.sqrt(variance * len(values) / (count or len(values)))


def _series(tables: Tables, tags: Mapping[str, Ints] | None) -> Iterator[tuple[Metric, Any]]:
    runs, visits = tables.runs, tables.visits
    groups = {name or "": runs.workload == code for code, name in enumerate(tables.workloads)}
    if tags:
        groups = {name: np.isin(runs.tag, own) for name, own in tags.items()}
    seconds, failed = runs.wall_ns / NS_PER_SECOND, runs.status != STATUSES.index("succeeded")
    for name, own in (groups | {"": runs.counted}).items():
        yield Metric("time", name), seconds[own & runs.counted]
        yield Metric("missed", name), ~runs.succeeded[own & runs.counted]
        yield Metric("failed", name), failed[own & runs.counted]
    for code in np.flatnonzero(np.bincount(runs.tenant + 1)[1:] >= len(seconds) / 100).tolist():
        yield Metric("tenant", tables.tenants[code]), seconds[runs.counted & (runs.tenant == code)]
    waits = (visits.issued_ns - visits.queued_ns) / NS_PER_SECOND
    for code, port in enumerate(tables.ports):
        yield Metric("wait", port), waits[visits.port == code]


class Checker:
    """Compares a model with a replay. `workloads` has the recorded runs of each, by name."""

    def __init__(self, replay: Replay, workloads: Mapping[str, Ints]) -> None:
        self._replay, self._workloads = replay, workloads
        self.recorded = {n: p.slots for n, p in replay.ports.items() if p.price and not p.built_in}
        self._replayed: dict[tuple[int | None, ...], Observed] = {}

    def replayed(self, slots: Slots) -> Observed:
        """Each choice of sizes is played once."""
        if (key := tuple(slots.values())) not in self._replayed:
            tables = tabulate(self._replay.with_slots(slots).script())
            self._replayed[key] = Observed([tables], self._workloads)
        return self._replayed[key]

    def played(
        self, model: Model, slots: Slots, seed: int = 0, replications: int | None = None
    ) -> Observed:
        """Replications that are as long as the record, or as there is time for."""
        replay, workloads = self._replay, []
        share = max(_LARGE / replay.ops_played, _LONG_RECORD / replay.runs_played)
        for each in model.workloads:
            runs = math.ceil(min(share, 1) * len(self._workloads[each.name or ""]))
            if (own := each.arrivals).derived:
                own = own.lasting(max(runs, own.concurrent or 1), 0)
            elif own.runs == 1 < runs:  # The one run of a model with no arrivals, again and again.
                own = Arrivals(runs, concurrent=1)
            workloads.append(replace(each, arrivals=own))
        sized = replace(model.with_slots(slots), workloads=tuple(workloads))
        enough = max(_ENOUGH_REPLICATIONS, _ENOUGH_RUNS // replay.runs_played)
        count = replications or min(math.ceil(_EFFORT / replay.ops_played), enough)
        numbers = range(count if model.is_random else 1)
        return Observed(tabulate(sized.script(seed, number)) for number in numbers)

    def check(self, slots: Slots, observed: Observed) -> Check:
        """The figures that are shown."""
        replayed = self.replayed(slots)
        theirs, ours = (replayed[MEAN], replayed[P95]), (observed[MEAN], observed[P95])
        close = all(abs(error) <= CLOSE for error in map(relative_error, ours, theirs))
        runs, as_recorded = self._replay.runs_played, slots == self.recorded
        return Check(slots, as_recorded, runs, *theirs, *ours, "agree" if close else "unsure")

    def compared(self, model: Model) -> list[tuple[Slots, Observed]]:
        """What the model gives at each size. Raises `NoFormula` if it would change an answer."""
        for port in self.recorded:
            if model.widest_claim(port) != self._replay.widest_claim(port):
                raise NoFormula(f"formulas would lose the widest job on {shortened(port)}")
        leeway, by_size = self._leeway(model), list[tuple[Slots, Observed]]()
        for slots in self._sizes(model):
            by_size.append((slots, observed := self.played(model, slots)))
            for metric in (replayed := self.replayed(slots)).metrics():
                if not self._agrees(slots, metric, observed, by_size[0][1], leeway):
                    raise NoFormula(_in_words(slots, metric, observed[metric], replayed[metric]))
        return sorted(by_size, key=lambda each: [size or math.inf for size in each[0].values()])

    def _leeway(self, model: Model) -> float:
        """By how many slots the model may stray.

        A burst is one event, and may not. A pattern that was estimated from the history may stray
        half as far as steady and independent runs, and less the longer the history is.
        """
        is_burst = not any(each.arrivals.derived for each in model.workloads)
        if not model.is_random or (is_burst and not take_turns(self._replay)):
            return 0
        patterns: list[object] = [port.slowdown for port in model.ports.values()]
        for each in model.workloads:
            patterns += [each.settings.scale, each.arrivals.period_ns, each.arrivals.group > 1]
        shortness = min(1, math.sqrt(_LONG_RECORD / self._replay.runs_played))
        return shortness / 2 if any(patterns) else 1

    def _sizes(self, model: Model) -> Iterator[Slots]:
        """No bounds, each port from the least that keeps up until none wait, and as recorded."""
        replay, unbounded = self._replay, dict.fromkeys(self.recorded)
        tried = [unbounded]
        yield unbounded
        keep_coming = any(each.arrivals.per_second for each in model.workloads)
        span_ns = np.ptp(replay.starts) if keep_coming else math.inf
        is_large = replay.ops_played > _LARGE
        for port in self.recorded:
            busy = self.replayed(unbounded).slot_ns[port] / span_ns
            least = max(replay.widest_claim(port), math.floor(busy) + 1)
            if port not in model.shedding_ports:
                self._check_overload(port, least - max(2, least // 10))
            # Waits fall off over a range of sizes that grows with the root of the load.
            step = max(1, round(math.sqrt(busy) / 2))
            spare, is_ample = 2 * step if is_large else 0, False
            while not is_ample:
                tried.append(slots := unbounded | {port: least + spare})
                yield slots
                is_ample = self._is_ample(slots, port)
                spare += 2 * spare if is_large else max(step, spare * 2 // 3)
        if self.recorded not in tried:
            yield self.recorded

    def _check_overload(self, port: str, too_few: int) -> None:
        """Endless runs overload so few slots. A record that ends soon may do well on them."""
        unbounded = dict.fromkeys(self.recorded)
        if too_few >= self._replay.widest_claim(port):
            sized, floor = self.replayed(unbounded | {port: too_few}), self.replayed(unbounded)
            if sized[MEAN] < _OVERLOADED * floor[MEAN]:
                slots = sizes({port: too_few})
                raise NoFormula(f"they do well on {slots}, which an endless stream would overload")

    def _is_ample(self, slots: Slots, port: str) -> bool:
        """Whether the port makes hardly any work wait, and turns hardly any away."""
        sized, floor = self.replayed(slots), self.replayed(dict.fromkeys(slots))
        wait, missed = Metric("wait", port), Metric("missed")
        is_prompt = sized[wait] <= floor[wait] + _NO_WAIT * floor[MEAN]
        return is_prompt and sized[missed] <= floor[missed] + _SAME_SHARE

    def _agrees(
        self, slots: Slots, metric: Metric, observed: Observed, floor: Observed, leeway: float
    ) -> bool:
        """Whether the metric is the replay's, within `leeway` slots.

        `floor` is the model with no bounds. Its noise is one that no number of slots takes away.
        """
        replayed = self.replayed(slots)
        ours, theirs, count = observed[metric], replayed[metric], replayed.count(metric)
        unit = _SAME_SHARE if metric.is_share else _SAME * replayed[MEAN] + 1e-9
        slack = _SAME * theirs * (5 if metric.quantile == 0.99 else 1)
        slack = max(slack, unit if metric.is_share or metric.kind == "wait" else 1e-9)
        if abs(ours - theirs) <= slack or not observed.count(metric):
            return True
        error = observed.error(metric, unit)
        # Only a mean time can rule chance out: a quantile jumps, so few parts hide its spread.
        if not (metric.quantile or metric.is_share):
            spread = math.hypot(error, observed.error(metric, unit, count))
            if abs(math.log((ours + unit) / (theirs + unit))) > _BEYOND_CHANCE * spread:
                return False
        own = MEAN._replace(quantile=metric.quantile) if metric.kind == "wait" else metric
        of_floor = floor.error(own, unit, replayed.count(own)) * (floor[own] + unit)
        chance = _USUAL_CHANCE * leeway * max(of_floor, error * (ours + unit))
        if metric in (MEAN, P50, P95) and count >= _LONG_RECORD:
            # Where a slot gains little, a few percent in a metric is worth several slots.
            chance = min(chance, _MOST_BY_CHANCE * theirs)
            if ours < theirs:  # A slot too few costs more than a slot too many.
                chance, leeway = min(chance, _MOST_TOO_LOW * theirs), min(leeway, 0.5)
        if observed is floor and (metric == MEAN or (metric == P95 and count >= _ENOUGH_RUNS)):
            # No slot makes up for this, so a target between the two would get opposite answers.
            chance = min(chance, max(_MOST_WITHOUT_BOUNDS * theirs, _USUAL_CHANCE * error * ours))
        if (beyond := abs(ours - theirs) - max(slack, chance)) <= 0:
            return True
        return leeway > 0 and beyond <= leeway * self._slot(slots, metric, more=ours < theirs)

    def _slot(self, slots: Slots, metric: Metric, more: bool) -> float:
        """What a slot `more` on each bounded port takes off the metric, or a slot fewer adds."""
        moved = {port: size and size + (1 if more else -1) for port, size in slots.items()}
        if any(n is not None and n < self._replay.widest_claim(port) for port, n in moved.items()):
            return math.inf
        change = self.replayed(moved)[metric] - self.replayed(slots)[metric]
        return -change if more else change


def _in_words(slots: Slots, metric: Metric, ours: float, theirs: float) -> str:
    what = f"p{metric.quantile * 100:.0f}" if metric.quantile else "mean"
    if metric.is_share:
        what = f"share of {metric.kind} runs"
    elif metric.kind == "wait":
        what += " wait"
    whose = f" for {shortened(metric.of)}" if metric.of else ""
    write = percent if metric.is_share else duration
    bounded = {port: size for port, size in slots.items() if size}
    return (
        f"with {sizes(bounded) if bounded else 'slots for all'}, formulas give a {what} of"
        f" {write(ours)}{whose} and the replay {write(theirs)}"
    )
