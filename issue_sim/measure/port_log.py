"""Every visit to one port, and what they add up to: use, waiting and its cause, load over time."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

import numpy as np
from numpy.typing import NDArray

from issue_sim.measure.estimates import Floats
from issue_sim.measure.results import LoadCurve
from issue_spec.limits import NS_PER_SECOND, RateLimit, Spend
from issue_spec.trace import Attempt, PortTrace

BATCH_TO_FILL = "a batch to fill"

_CURVE_BINS = 400


@dataclass
class RateTotals:
    """What was charged to a rate, the most that could have been, and the wait that it caused."""

    charged: float = 0.0
    allowed: float = 0.0
    wait_ns: float = 0.0


@dataclass
class PortTotals:
    """Sums over the measured time of any number of replications. Areas are slots or ops by time.

    `slots` is the last size seen. A `uniform` port was one port, of one size throughout.
    `other_wait_ns` is the waiting that neither slots nor rates explain, and `other_causes` its
    possible causes in words.
    """

    slots: int | None = None
    uniform: bool = True
    ops: int = 0
    peak: int = 0
    busy_area: float = 0.0
    size_area: float = 0.0
    queue_area: float = 0.0
    wait_ns: float = 0.0
    slot_wait_ns: float = 0.0
    other_wait_ns: float = 0.0
    other_causes: frozenset[str] = frozenset()
    rates: defaultdict[RateLimit, RateTotals] = field(
        default_factory=lambda: defaultdict(RateTotals)
    )

    def add(self, other: "PortTotals") -> None:
        self.slots = other.slots
        self.uniform &= other.uniform
        self.ops += other.ops
        self.peak = max(self.peak, other.peak)
        self.busy_area += other.busy_area
        self.size_area += other.size_area
        self.queue_area += other.queue_area
        self.wait_ns += other.wait_ns
        self.slot_wait_ns += other.slot_wait_ns
        self.other_wait_ns += other.other_wait_ns
        self.other_causes |= other.other_causes
        for rate, totals in other.rates.items():
            self.rates[rate].charged += totals.charged
            self.rates[rate].allowed += totals.allowed
            self.rates[rate].wait_ns += totals.wait_ns


class PortLog:
    """The visits of all runs that shared one port, on one clock, in nanoseconds."""

    def __init__(self) -> None:
        self.ops = 0
        self.first_ns, self.last_ns = inf, -inf
        self._visits = array("d")
        self._sizes: list[tuple[float, float]] = []
        self._rates: dict[RateLimit, None] = {}
        self._spent: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._ever_held = False
        self._batches: dict[tuple[int, int], int] = {}
        self.other_causes: set[str] = set()

    def meet(self, port: PortTrace, start_ns: int, end_ns: int) -> None:
        """Note the port as a run found it, and what changed it during that run."""
        self.first_ns, self.last_ns = min(self.first_ns, start_ns), max(self.last_ns, end_ns)
        self._sizes.append((start_ns, _size(port.slots)))
        for change in port.changes:
            self._sizes.append((start_ns + change.at_ns, _size(change.slots)))
            self._ever_held |= change.held_until_ns is not None
        for rate in port.rates:
            self._rates[rate] = None
        if port.per_key:
            self.other_causes.add("a key's limit")

    def resize(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Take these (time, size) readings for all there are. Runs see only those of their time."""
        self._sizes = list(sizes)

    def visit(
        self, attempt: Attempt, start_ns: int, claim: int, spend: Spend | None, measured: bool
    ) -> None:
        """Note one visit by an op of the run that began at `start_ns`."""
        issued = attempt.issued_ns is not None
        left_ns = attempt.ended_ns if attempt.issued_ns is None else attempt.issued_ns
        times = start_ns + attempt.queued_ns, start_ns + left_ns, start_ns + attempt.ended_ns
        this = holder = len(self._visits) // 5
        if attempt.group:
            # A batch's first visit holds the one slot until the last ends, and pays for them all.
            holder = self._batches.setdefault((attempt.group.number, times[1]), this)
            self.other_causes.add(BATCH_TO_FILL)
        self._visits.extend((*times, claim if issued and holder == this else 0, measured))
        if holder != this:
            self._visits[5 * holder + 2] = max(self._visits[5 * holder + 2], times[2])
        if spend:
            for unit, amount in spend.items():
                self._spent[unit].extend((holder, amount))

    def columns(self) -> Floats:
        """By visit: when it joined the queue, left it and ended, its slots, and if it counts."""
        return np.array(self._visits).reshape(-1, 5).T

    def size(self) -> "_Steps":
        """The port's size over time."""
        return _Steps.latest(self._sizes)

    def totals(self, begin_ns: float, end_ns: float) -> PortTotals:
        """Use between these times, and the waiting of the measured runs."""
        queued, left, ended, claims, measured = columns = self.columns()
        busy, size = _Steps.count(left, ended, claims), self.size()
        waiting = _Steps.count(queued, left, np.ones(len(queued)))
        unbounded = bool(np.isinf(size.levels).any())
        totals = PortTotals(
            slots=None if np.isinf(size.levels[-1]) else int(size.levels[-1]),
            uniform=bool(size.levels.min() == size.levels.max()),
            ops=self.ops,
            peak=int(busy.levels.max()),
            busy_area=busy.area(begin_ns, end_ns),
            size_area=inf if unbounded else size.area(begin_ns, end_ns),
            queue_area=waiting.area(begin_ns, end_ns),
            wait_ns=float((left - queued) @ measured),
        )
        charges = {rate: self._charges(rate, claims) for rate in self._rates}
        for rate, charge in charges.items():
            totals.rates[rate].charged = float(charge[(left >= begin_ns) & (left <= end_ns)].sum())
            totals.rates[rate].allowed = rate.limit * ((end_ns - begin_ns) // rate.per_ns + 1)
        totals.slot_wait_ns = totals.wait_ns
        if totals.wait_ns and (charges or self._ever_held or self.other_causes) and claims.any():
            _share_out_waiting(totals, columns, busy, size, charges)
        if self.other_causes and not self._ever_held:
            explained = totals.slot_wait_ns + sum(rate.wait_ns for rate in totals.rates.values())
            totals.other_wait_ns = max(0.0, totals.wait_ns - explained)
            totals.other_causes = frozenset(self.other_causes)
        return totals

    def _charges(self, rate: RateLimit, claims: Floats) -> Floats:
        if rate.unit is None:
            return np.sign(claims)
        visits, amounts = np.array(self._spent[rate.unit]).reshape(-1, 2).T
        return np.where(claims, np.bincount(visits.astype(int), amounts, len(claims)), 0.0)


def _size(slots: int | None) -> float:
    return inf if slots is None else slots


def load_curve(logs: list[PortLog], begin_ns: float, end_ns: float) -> LoadCurve:
    """The load on these ports together, in equal bins, with times counted from `begin_ns`."""
    queued, left, ended, claims, _ = np.hstack([log.columns() for log in logs])
    edges = np.linspace(begin_ns, max(end_ns, begin_ns + _CURVE_BINS), _CURVE_BINS + 1)
    width = edges[1] - edges[0]
    busy, waiting = (
        np.diff(steps.area_until(edges)).clip(0) / width
        for steps in (
            _Steps.count(left, ended, claims),
            _Steps.count(queued, left, np.ones(len(left))),
        )
    )
    seconds = (edges - begin_ns) / NS_PER_SECOND
    size, slots = logs[0].size(), np.zeros(0)
    if len(logs) == 1 and size.levels.min() < size.levels.max() < inf:
        slots = np.diff(size.area_until(edges)) / width
    levels = (each.round(6) for each in (busy, waiting, slots))
    return LoadCurve(*(tuple(each.tolist()) for each in (seconds, *levels)))


@dataclass(frozen=True)
class _Steps:
    """A step function: `levels[i]` from `times[i]` on, and the first level before that."""

    times: Floats
    levels: Floats

    @classmethod
    def count(cls, starts: Floats, ends: Floats, weights: Floats) -> "_Steps":
        """The weight of the spans that are open at each time."""
        before = starts.min(initial=0) - 1
        times, place = np.unique(np.concatenate([[before], starts, ends]), return_inverse=True)
        return cls(times, np.cumsum(np.bincount(place, np.concatenate([[0], weights, -weights]))))

    @classmethod
    def latest(cls, readings: list[tuple[float, float]]) -> "_Steps":
        """The most recent of these (time, level) readings."""
        return cls(*np.array(sorted(readings, key=lambda reading: reading[0]), dtype=float).T)

    def _places(self, times: Floats) -> NDArray[np.intp]:
        return (np.searchsorted(self.times, times, side="right") - 1).clip(0)

    def at(self, times: Floats) -> Floats:
        return self.levels[self._places(times)]

    def area_until(self, times: Floats) -> Floats:
        at_steps = np.concatenate([[0], np.cumsum(self.levels[:-1] * np.diff(self.times))])
        places = self._places(times)
        areas: Floats = at_steps[places] + self.levels[places] * (times - self.times[places])
        return areas

    def area(self, begin: float, end: float) -> float:
        return float(np.diff(self.area_until(np.array([begin, end], dtype=float)))[0])


def _share_out_waiting(
    totals: PortTotals,
    columns: Floats,
    busy: _Steps,
    size: _Steps,
    charges: dict[RateLimit, Floats],
) -> None:
    """Charge each moment of waiting to whatever then kept the port's next issue back.

    That is the slots if its claim did not fit, and else the rate that it came nearest to breaking.
    """
    queued, left, _, claims, measured = columns
    issues = np.flatnonzero(claims)
    issues = issues[np.argsort(left[issues], kind="stable")]
    issue_times = left[issues]
    moments = np.unique(np.concatenate([busy.times, size.times]))
    next_issue = np.searchsorted(issue_times, moments, side="right").clip(0, len(issues) - 1)
    no_slot = busy.at(moments) + claims[issues][next_issue] > size.at(moments)

    def waited(during: NDArray[np.bool_]) -> float:
        steps = _Steps(moments, during.astype(float))
        return float((steps.area_until(left) - steps.area_until(queued)) @ measured)

    totals.slot_wait_ns = min(waited(no_slot), totals.wait_ns)
    fullness = []
    for rate, charge in charges.items():
        so_far = np.concatenate([[0], np.cumsum(charge[issues])])
        # Looking back a little too far takes in the charge whose expiry let this issue through.
        oldest = np.searchsorted(issue_times, issue_times - rate.per_ns * 1.001)
        fullness.append((so_far[1:] - so_far[oldest]) / rate.limit)
    for index, rate in enumerate(charges):
        fullest = (np.argmax(fullness, axis=0) == index) & (fullness[index] > 1)
        totals.rates[rate].wait_ns = waited(~no_slot & fullest[next_issue])
