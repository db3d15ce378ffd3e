"""Whether a model gives the answers that the replay gives, at every size that is worth asking.

A history is one sample, so even the true model differs from it. A difference is let pass if chance
explains it and it is too small to move a plan by more than a slot.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Literal, NamedTuple

import numpy as np

from issue_sim.fitting.distributions import NoFormula
from issue_sim.fitting.document import Table
from issue_sim.fitting.formulas import Formulas
from issue_sim.fitting.results import Check, relative_error
from issue_sim.formatting import duration, percent, shortened, sizes
from issue_sim.history.replay import Replay
from issue_sim.measure import Steps, Tables, tabulate
from issue_sim.measure.tables import STATUSES
from issue_sim.model import Floats, Ints, Model, from_dict
from issue_sim.results import Slots
from issue_spec.limits import NS_PER_SECOND

CLOSE = 0.15  # Of the differences that pass, a larger one is pointed out.

_SAME = 0.01  # Figures that differ by less need no explaining.
_SAME_SHARE = 0.002  # of the runs
_MOST_REPLAYED, _FEWEST_REPLAYED = 10_000, 200  # ops and runs, at every size
_SHORT_RECORD = 500  # runs
_KNEE = 1.25  # times the mean with no bounds
_SUCCEEDED = STATUSES.index("succeeded")
_EFFORT = 100_000  # ops of the model, at all sizes together
_ENOUGH_RUNS, _ENOUGH_REPLICATIONS = 100, 12
_FEWEST_PARTS = 10  # to estimate a standard error from
_BEYOND_CHANCE, _USUAL_CHANCE = 4, 2.5  # standard errors
_MOST_BY_CHANCE = 0.04
_FEWEST_FOR = {0.95: 2, 0.5: 20, 0.99: 500}  # values, by quantile


class Series(NamedTuple):
    """What is measured: the times, waits or misses `of` all runs, a workload, tenant or port."""

    kind: Literal["time", "tenant", "wait", "missed", "failed"]
    of: str = ""

    @property
    def is_share(self) -> bool:
        """Whether each value is 0 or 1."""
        return self.kind in ("missed", "failed")


ALL = Series("time")


class Playing:
    """Some replications at one choice of sizes: in each, every series in order of time."""

    def __init__(self) -> None:
        self.series: dict[Series, list[Floats]] = defaultdict(list)
        self.busy: dict[str, float] = {}
        self.peaks: dict[str, int] = {}

    def add(self, tables: Tables, workloads: Mapping[str, Ints] | None = None) -> "Playing":
        """A replay's runs are of the `workloads` that have their tags."""
        runs, visits = tables.runs, tables.visits
        counts = runs.counted
        groups = {"": counts}
        for name, tags in (workloads or {}).items():
            groups[name] = counts & np.isin(runs.tag, tags)
        for code, workload in enumerate(() if workloads else tables.workloads):
            groups[workload or ""] = counts & (runs.workload == code)
        for name, own in groups.items():
            self._keep(Series("time", name), runs.wall_ns[own] / NS_PER_SECOND)
            self._keep(Series("missed", name), (~runs.succeeded[own]).astype(float))
            self._keep(Series("failed", name), (runs.status[own] != _SUCCEEDED).astype(float))
        for code in np.flatnonzero(np.bincount(runs.tenant + 1)[1:] >= len(counts) / 100).tolist():
            own = counts & (runs.tenant == code)
            self._keep(Series("tenant", tables.tenants[code]), runs.wall_ns[own] / NS_PER_SECOND)
        span_ns = max(1.0, np.ptp(runs.arrival_ns[counts]))
        for code, port in enumerate(tables.ports):
            own = visits.port == code
            issued, ended, slots = visits.issued_ns[own], visits.freed_ns[own], visits.slots[own]
            self._keep(Series("wait", port), (issued - visits.queued_ns[own]) / NS_PER_SECOND)
            if workloads and own.any():
                self.busy[port] = float((ended - issued) @ slots / span_ns)
                self.peaks[port] = Steps.of_spans(issued, ended, slots).peak
        return self

    def _keep(self, series: Series, values: Floats) -> None:
        if len(values):
            self.series[series].append(values)

    def figure(self, series: Series, share: float | None = None) -> float:
        """A quantile, or else the mean."""
        return statistic(np.concatenate(self.series.get(series, [np.zeros(1)])), share)

    def deviation(self, series: Series, share: float | None, unit: float) -> float:
        """The standard error of the log of one replication's figure, with `unit` added to it."""
        replications = self.series[series]
        count = min(math.ceil(_FEWEST_PARTS / len(replications)), *map(len, replications))
        parts = (part for values in replications for part in np.array_split(values, count))
        logs = np.log([statistic(part, share) + unit for part in parts])
        return float(np.std(logs, ddof=1) / math.sqrt(count)) if len(logs) > 1 else 0.0

    def error(self, series: Series, share: float | None, unit: float) -> float:
        """The same for the figure of all replications together."""
        return self.deviation(series, share, unit) / math.sqrt(len(self.series[series]))


def statistic(values: Floats, share: float | None = None) -> float:
    """A quantile, by rank as every command gives it, or else the mean."""
    if share is None:
        return round(float(values.mean()), 9)
    return float(np.quantile(values, share, method="inverted_cdf"))


class _Replays:
    """Plays a replay, each choice of sizes once. `workloads` has the runs of each, by name."""

    def __init__(self, replay: Replay, workloads: Mapping[str, Ints]) -> None:
        self.replay, self.workloads = replay, workloads
        self._played: dict[tuple[int | None, ...], Playing] = {}

    def at(self, slots: Slots) -> Playing:
        if (key := tuple(slots.values())) not in self._played:
            tables = tabulate(self.replay.with_slots(slots).script())
            self._played[key] = Playing().add(tables, self.workloads)
        return self._played[key]

    def first(self, span_ns: int) -> "_Replays":
        """Of the runs that arrive within this time of the first."""
        part = self.replay.between(0, span_ns)
        ours, theirs = (np.flatnonzero(each.work.runs.outer < 0) for each in (self.replay, part))
        places = {name: np.searchsorted(ours, runs) for name, runs in self.workloads.items()}
        return _Replays(
            part, {name: theirs[own[own < len(theirs)]] for name, own in places.items()}
        )

    def neighbours(self, slots: Slots) -> Iterator[Playing | None]:
        """With a slot more, and one fewer, on each bounded port. None if that is too few."""
        for step in (1, -1):
            moved = {port: size and size + step for port, size in slots.items()}
            fits = (n is None or n >= self.replay.widest_claim(port) for port, n in moved.items())
            yield self.at(moved) if all(fits) else None


class Checker:
    """Compares models with the replay of the history whose runs the `formulas` describe.

    Of a long stream, the first part is compared at every size, and the whole where queues begin.
    """

    def __init__(self, replay: Replay, formulas: Formulas) -> None:
        ports = replay.ports.items()
        self.recorded = {n: port.slots for n, port in ports if port.price and not port.built_in}
        self._unbounded: Slots = dict.fromkeys(self.recorded)
        self._whole = self._part = _Replays(replay, formulas.runs)
        share = max(_MOST_REPLAYED / replay.ops_played, _FEWEST_REPLAYED / replay.runs_played)
        if share < 1 / 2 and all("runs" in each for each in formulas.as_long.values()):
            span_ns, period_ns = share * np.ptp(replay.starts), formulas.period_ns or 1
            self._part = self._whole.first(math.ceil((span_ns + 1) / period_ns) * period_ns)
        self._as_long = {
            name: keys
            | ({"runs": max(1, len(self._part.workloads[name]))} if "runs" in keys else {})
            for name, keys in formulas.as_long.items()
        }
        self._sizes = list(self._sizes_to_try(formulas.keep_coming))

    def as_long(self, keys: Table) -> Model:
        """The model of these keys, with replications of as many runs as are replayed."""
        keys = deepcopy(keys)
        for name, arrivals in self._as_long.items():
            workload = keys["workloads"][name] if "workloads" in keys else keys
            workload["arrivals"] = workload.get("arrivals", {}) | arrivals
        return from_dict(keys)

    def played(
        self, model: Model, slots: Slots, seed: int = 0, replications: int | None = None
    ) -> Playing:
        """By default, for as many replications as take a moment."""
        replay = self._part.replay
        affordable = int(_EFFORT / replay.ops_played / len(self._sizes))
        enough = max(_ENOUGH_REPLICATIONS, _ENOUGH_RUNS // replay.runs_played)
        count = replications or max(1, min(affordable, enough))
        sized, playing = model.with_slots(slots), Playing()
        for replication in range(count if model.is_random else 1):
            playing.add(tabulate(sized.script(seed, replication)))
        return playing

    def check(self, slots: Slots, playing: Playing) -> Check:
        """The figures that are shown."""
        replayed = self._part.at(slots)
        theirs = replayed.figure(ALL), replayed.figure(ALL, 0.95)
        ours = playing.figure(ALL), playing.figure(ALL, 0.95)
        close = all(abs(error) <= CLOSE for error in map(relative_error, ours, theirs))
        runs, as_recorded = len(replayed.series[ALL][0]), slots == self.recorded
        return Check(slots, as_recorded, runs, *theirs, *ours, "agree" if close else "unsure")

    def compared(self, model: Model, *, patterned: bool) -> list[tuple[Slots, Playing]]:
        """The model's playing at each size. Raises `NoFormula` if it would change an answer.

        Steady, independent runs may stray by a slot. A pattern that was estimated from the history
        may stray half as far, and less the longer that is. A burst is one event, and may not stray.
        """
        for port in self.recorded:
            if model.widest_claim(port) != self._whole.replay.widest_claim(port):
                raise NoFormula(f"formulas would lose the widest job on {shortened(port)}")
        leeway = float(model.is_random and any(self._as_long.values()))
        if patterned:
            leeway *= min(0.5, math.sqrt(_SHORT_RECORD / self._whole.replay.runs_played) / 2)
        floor, playings = self.played(model, self._unbounded), []
        for slots in self._sizes:
            playing = floor if slots == self._unbounded else self.played(model, slots)
            _compare(self._part, slots, playing, floor, leeway)
            playings.append((slots, playing))
        playings = playings[1:] + playings[:1]
        if self._part is not self._whole:
            knee = _KNEE * floor.figure(ALL)
            near = [(slots, playing) for slots, playing in playings if playing.figure(ALL) <= knee]
            first_by_port = {tuple(map(bool, each[0].values())): each for each in reversed(near)}
            for slots, playing in first_by_port.values():
                if slots != self._unbounded or len(first_by_port) == 1:
                    _compare(self._whole, slots, playing, floor, leeway)
        return playings

    def _sizes_to_try(self, keep_coming: bool) -> Iterator[Slots]:
        """No bounds, and then each port from the least size that keeps up until nothing waits."""
        unbounded, steps = self._unbounded, []
        for port, recorded in self.recorded.items():
            busy = self._part.at(self.recorded).busy.get(port, 0) if keep_coming else 0
            least = max(self._whole.replay.widest_claim(port), math.floor(busy) + 1)
            sizes = {recorded} if recorded and len(self.recorded) == 1 else set()
            # Waits fall off over a range of sizes that grows with the root of the load.
            step, spare = max(1, round(math.sqrt(busy) / 2)), 0
            while least + spare < self._part.at(unbounded).peaks.get(port, 0):
                sizes.add(least + spare)
                spare += max(step, spare * 2 // 3)
            steps += [{**unbounded, port: size} for size in sorted(sizes)]
        yield from (unbounded, *steps)
        if self.recorded not in [unbounded, *steps]:
            yield self.recorded


def _compare(
    replays: _Replays, slots: Slots, playing: Playing, floor: Playing, leeway: float
) -> None:
    """Raise `NoFormula` unless each figure is the replay's at these sizes, within `leeway` slots.

    `floor` is the model with no bounds. Its noise is one that no number of slots takes away.
    """
    replayed = replays.at(slots)
    for series, share in _figures(replayed, playing):
        ours, theirs = playing.figure(series, share), replayed.figure(series, share)
        unit = _SAME_SHARE if series.is_share else _SAME * replayed.figure(ALL) + 1e-9
        slack = _SAME * theirs * (5 if share == 0.99 else 1)
        slack = max(slack, unit if series.is_share or series.kind == "wait" else 1e-9)
        if abs(ours - theirs) <= slack:
            continue
        if leeway and _by_chance(playing, series, share, theirs, unit):
            own = series if series in floor.series and series.kind != "wait" else ALL
            of_floor = floor.deviation(own, share, unit) * (floor.figure(own, share) + unit)
            of_ours = playing.error(series, share, unit) * (ours + unit)
            chance = _USUAL_CHANCE * leeway * max(of_floor, of_ours)
            if series == ALL and share != 0.99 and replays.replay.runs_played >= _SHORT_RECORD:
                # Where a slot gains little, a few percent in a figure is worth several slots.
                chance = min(chance, _MOST_BY_CHANCE * theirs)
            slack = max(slack, chance)
            if abs(ours - theirs) <= slack:
                continue
            near = (n.figure(series, share) if n else math.inf for n in replays.neighbours(slots))
            ends = (theirs + leeway * (each - theirs) for each in near)
            if any(min(end, theirs) - slack <= ours <= max(end, theirs) + slack for end in ends):
                continue
        raise NoFormula(_in_words(slots, series, share, ours, theirs))


def _by_chance(
    playing: Playing, series: Series, share: float | None, theirs: float, unit: float
) -> bool:
    """Only a mean time can say no: a quantile jumps, so a few parts cannot show its spread."""
    if share is not None or series.is_share:
        return True
    error = math.hypot(playing.deviation(series, None, unit), playing.error(series, None, unit))
    return (
        abs(math.log((playing.figure(series) + unit) / (theirs + unit))) <= _BEYOND_CHANCE * error
    )


def _figures(replayed: Playing, playing: Playing) -> Iterator[tuple[Series, float | None]]:
    """All that a target can name, of the series that both have."""
    for series, [values] in replayed.series.items():
        if series in playing.series:
            yield series, None
            for share, fewest in _FEWEST_FOR.items():
                if not series.is_share and len(values) >= fewest:
                    yield series, share


def _in_words(slots: Slots, series: Series, share: float | None, ours: float, theirs: float) -> str:
    what = "mean" if share is None else f"p{share * 100:.0f}"
    if series.is_share:
        what = f"share of {series.kind} runs"
    elif series.kind == "wait":
        what += " wait"
    whose = f" for {shortened(series.of)}" if series.of else ""
    write = percent if series.is_share else duration
    bounded = {port: size for port, size in slots.items() if size}
    return (
        f"with {sizes(bounded) if bounded else 'slots for all'}, formulas give a {what} of"
        f" {write(ours)}{whose} and the replay {write(theirs)}"
    )
