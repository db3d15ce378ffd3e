"""How long a replication must last to show the steady state, from the model's own time scales.

A replication starts with empty queues and fresh quotas, which flatters it. The estimates here use
mean values, and decide only how many runs are played. Every figure comes from the playing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import ceil, floor, inf, log, sqrt
from statistics import fmean
from typing import NamedTuple

from issue_sim.errors import quoted
from issue_sim.formatting import duration
from issue_sim.model.arrivals import FEWEST_IN_A_STREAM, Arrivals
from issue_sim.model.ports import PortModel
from issue_sim.model.schema import DEFAULT_ROUNDS, DEFAULT_RUNS
from issue_sim.model.workloads import WorkloadModel
from issue_spec.limits import NS_PER_SECOND, RateLimit

# With anything random a queue has no steady state at a load of exactly 1, and a load that was
# itself sampled cannot be told from 1 when it is this near.
FULL_IF_RANDOM = 0.99

_WARMUPS = 5  # So many times the longest time scale is measured.
_CYCLES = 2  # Or so many of one that repeats: whole ones leave no bias to dilute.
_NEGLIGIBLE = 0.02  # of the span that is measured
_DERIVED_TOLERANCE = 0.1
_MOST_OPS = 1_000_000  # that are played in one replication for the sake of the steady state
_MOST_OPS_FOR_RARE_RUNS = 50_000


class _TimeScale(NamedTuple):
    """The start lasts so many `seconds`, for that `cause`.

    Figures can be trusted if the warm-up leaves at most `tolerance` times the measured span of it.
    If it `repeats`, the span must also cover it once.
    """

    seconds: float
    cause: str
    tolerance: float = 1 / 3
    repeats: bool = False


@dataclass
class Use:
    """What runs ask of a port, on average: by run, or by second.

    `busy` is in slot-seconds, and `squares` sums the claim times the squared duration. `spent` has
    each unit, and under None the issues. An op gives up waiting after `patience` seconds.
    """

    busy: float = 0.0
    squares: float = 0.0
    spent: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    patience: float = inf

    def add(self, other: "Use", times: float) -> None:
        self.busy += other.busy * times
        self.squares += other.squares * times
        for unit, amount in other.spent.items():
            self.spent[unit] += amount * times
        self.patience = min(self.patience, other.patience)

    def of_rate(self, rate: RateLimit) -> float:
        return self.spent[rate.unit] * rate.per_ns / NS_PER_SECOND / rate.limit

    def of_port(self, port: PortModel) -> float:
        return max([port.load(self.busy), *map(self.of_rate, port.rates)])


class _MeanRun(NamedTuple):
    """A mean run: how long it takes if nothing waits, and what it asks of each port."""

    seconds: float
    uses: Mapping[str, Use]


class _Flow(NamedTuple):
    """The runs of a workload that have no end: a mean `run`, its `ops`, and how many a second."""

    arrivals: Arrivals
    run: _MeanRun
    ops: float
    rate: float


class SteadyState:
    """The time scales of these workloads at these ports."""

    def __init__(
        self,
        workloads: Sequence[WorkloadModel],
        inner: Mapping[str, WorkloadModel],
        ports: Mapping[str, PortModel],
    ) -> None:
        self._arrivals, self._ports = [each.arrivals for each in workloads], ports
        self._flows: dict[Arrivals, _Flow] = {}
        endless = [w for w in workloads if w.arrivals.per_second or w.arrivals.concurrent]
        inside: dict[str, _MeanRun] = {}
        for name, each in inner.items() if endless else ():  # The innermost come first.
            inside[name] = _mean_run(each, inside, ports)
        for each in endless:
            arrivals, run = each.arrivals, _mean_run(each, inside, ports)
            # A closed loop goes as fast as its users or its tightest port allow.
            cycle = (run.seconds + arrivals.think.mean / NS_PER_SECOND) / (arrivals.concurrent or 1)
            gap = max(cycle, *(use.of_port(ports[name]) for name, use in run.uses.items()))
            if rate := arrivals.per_second or (gap and 1 / gap):
                self._flows[arrivals] = _Flow(arrivals, run, max(each.ops_per_run, 1), rate)

    def mean_uses(self) -> Mapping[str, Use]:
        """What the steady streams ask of each port in a second. Faults may make it too much."""
        uses = {name: Use() for name in self._ports}
        for arrivals, run, _, rate in self._flows.values():
            for name, use in run.uses.items() if arrivals.per_second else ():
                uses[name].add(use, rate)
        return uses

    def derived(self, traffic: float) -> list[Arrivals]:
        """Each workload's arrivals, with `runs` and `warmup` worked out if it gives neither."""
        flows = [each for each in self._flows.values() if each.arrivals.derived]
        warmup, measured = self._spans(flows, DEFAULT_RUNS * traffic) if flows else (0, 0)
        changed = {}
        for arrivals, _, ops, rate in flows:
            fewest = max(FEWEST_IN_A_STREAM, DEFAULT_ROUNDS * (arrivals.concurrent or 0))
            runs = max(round(rate * measured), 1 if arrivals.period_ns else fewest)
            # Whole periods can outlast what there is time to play of a busy workload.
            most = round(max(2 * _MOST_OPS / ops, DEFAULT_RUNS * traffic, fewest))
            first = round(rate * warmup) if round(rate * warmup) <= most / 2 else 0
            changed[arrivals] = arrivals.lasting(first + min(runs, most), first)
        return [changed.get(each, each) for each in self._arrivals]

    def _spans(self, flows: Sequence[_Flow], usual_runs: float) -> tuple[float, float]:
        """The seconds of warm-up and of measuring, which are the same for all these flows."""
        ops, rates = sum(each.rate * each.ops for each in flows), [each.rate for each in flows]
        given = [f.arrivals.runs / f.rate for f in self._flows.values() if not f.arrivals.derived]
        measured = max(
            usual_runs / max(rates),
            min(usual_runs / min(rates), _MOST_OPS_FOR_RARE_RUNS / ops),
            min(max(given, default=0), _MOST_OPS / ops),
        )
        if period := max(each.arrivals.period_ns or 0 for each in flows) / NS_PER_SECOND:
            measured = ceil(measured / period - 1e-9) * period
        scales = self._time_scales
        if not scales or scales[0].seconds < _NEGLIGIBLE * measured:
            return 0, measured
        longest = max(measured, _MOST_OPS / ops)
        warmup = min(scales[0].seconds, longest / 2)
        wanted = (s.seconds * (_CYCLES if s.repeats else _WARMUPS) for s in scales)
        measured = max(measured, min(max(wanted), longest - warmup))
        if 0 < (cycle := max([period, *(s.seconds for s in scales if s.repeats)])) <= measured:
            measured = floor(measured / cycle + 1e-9) * cycle
        if len(self._flows) < len(self._arrivals):  # A warm-up would hide what a burst does.
            return 0, measured + warmup
        return (ceil(warmup / period - 1e-9) * period if period else warmup), measured

    def why_not_shown(self, *, strictly: bool = False) -> str | None:
        """Why the runs of a replication are too few to show the steady state, if they are."""
        for scale in self._time_scales:
            arrivals, _, _, rate = max(self._flows.values(), key=lambda f: f.arrivals.runs / f.rate)
            warmup, measured = arrivals.warmup / rate, (arrivals.runs - arrivals.warmup) / rate
            is_partial = scale.repeats and measured < 0.99 * scale.seconds
            tolerance = _DERIVED_TOLERANCE if strictly else scale.tolerance
            if is_partial or scale.seconds - warmup > tolerance * measured:
                advice = "Give a `warmup` that lasts as long, and several times as many `runs`"
                if not all(each.derived for each in self._flows):
                    advice += ", or leave both out"
                return (
                    f"The runs of a replication last {duration(warmup + measured)}, which is too"
                    f" short to show the steady state: {scale.cause} {duration(scale.seconds)}."
                    f" {advice}."
                )
        return None

    @cached_property
    def _time_scales(self) -> list[_TimeScale]:
        """The longest first."""
        flows = list(self._flows.values())
        scales = (_of_port(name, port, flows) for name, port in self._ports.items())
        return sorted(chain(*scales), reverse=True)


def _of_port(name: str, port: PortModel, flows: Sequence[_Flow]) -> Iterator[_TimeScale]:
    flows, use = [each for each in flows if name in each.run.uses], Use()
    for each in flows:
        use.add(each.run.uses[name], each.rate)
    if not use.spent[None]:
        return
    name, arrivals, runs = quoted(name), [f.arrivals for f in flows], sum(f.rate for f in flows)
    peak = max(max(each.rates) / fmean(each.rates) if each.rates else 1 for each in arrivals)
    is_open = any(each.per_second for each in arrivals)
    for rate in port.rates:
        window = rate.per_ns / NS_PER_SECOND
        chance = 4 / sqrt(runs * window)  # by which the runs in one window may pass their mean
        if rate.burst is None and peak * use.of_rate(rate) * (1 + chance) >= 1 - rate.reserve:
            yield _TimeScale(window, f"a rate of port {name} spans", repeats=True)
    if port.schedule:
        seconds = port.schedule.period_ns / NS_PER_SECOND
        yield _TimeScale(seconds, f"the schedule of port {name} spans", inf, repeats=True)
    if port.autoscale:
        seconds = (port.autoscale.startup_ns + port.autoscale.idle_ns) / NS_PER_SECOND
        yield _TimeScale(seconds, f"port {name} finds its size in", 1)
    load = use.of_port(port)
    if use.busy:
        # An empty pool of n busy slots lacks n exp(-t / residual), which must fall to sqrt(n).
        residual = use.squares / use.busy / 2
        seconds = max(each.run.seconds for each in flows)
        seconds += residual * log(max(use.busy, 1)) / 2
        may_fill = peak * port.load(use.busy + 4 * sqrt(use.busy)) >= 1 or port.slows
        tolerance = 1 / 3 if is_open and may_fill and use.busy > FEWEST_IN_A_STREAM else inf
        yield _TimeScale(seconds, f"port {name} fills in", tolerance)
    if not is_open:
        return
    if peak > 1 and peak * load >= 1:
        seconds = max(each.period_ns or 0 for each in arrivals) / NS_PER_SECOND
        yield _TimeScale(seconds, f"the queue at port {name} may outlast", inf)
    yield from _of_queue(name, port, use, runs, max(map(_burstiness, arrivals)))


def _of_queue(
    name: str, port: PortModel, use: Use, runs: float, burstiness: float
) -> Iterator[_TimeScale]:
    """A queue relaxes as a random walk does, with so many `runs` a second as its steps."""
    load, issues = use.of_port(port), use.spent[None]
    room = min(
        use.patience * runs, inf if port.max_pending is None else port.max_pending * runs / issues
    )
    if room == inf and load >= FULL_IF_RANDOM:
        return  # It has no steady state, which the offered load tells.
    for rate in port.rates:
        if rate.burst is not None and use.spent[rate.unit] and use.of_rate(rate) >= load:
            room += rate.burst * runs / use.spent[rate.unit]
    spread = max(use.squares * issues / use.busy**2 - 1, 0) if use.busy else 0
    variance = (burstiness + spread / max(issues / runs, 1)) / 2
    by_chance = room**2 / (4 * variance) if variance else inf
    if load > 1:
        steps = min(room * load / (load - 1), by_chance)
        yield _TimeScale(steps / runs, f"the backlog at port {name} builds in")
    elif variance:
        steps = min(2 * variance * load / max(1 - load, 1e-9) ** 2, by_chance)
        yield _TimeScale(steps / runs, f"the queue at port {name} builds in", 1)


def _burstiness(arrivals: Arrivals) -> float:
    """The variance of the number of runs in a long span, over its mean."""
    gaps = arrivals.gap.variability if arrivals.gap else 1
    return arrivals.group * (gaps + arrivals.together.variability)


def _mean_run(
    each: WorkloadModel, inside: Mapping[str, _MeanRun], ports: Mapping[str, PortModel]
) -> _MeanRun:
    uses: dict[str, Use] = defaultdict(Use)
    ends: list[float] = []
    deadline = _seconds(each.workload.deadline_ns)
    for ordinal, (op, deps) in enumerate(zip(each.ops, each.workload.graph.deps, strict=True)):
        again, most = min(op.fails + op.times_out, 1) * (1 - op.not_retried), each.most_attempts(op)
        attempts = most if again == 1 else (1 - again**most) / (1 - again)
        times = op.mean_count * op.when * attempts
        seconds = _mean_attempt_ns(each, ordinal, ports[op.port]) / NS_PER_SECOND
        for name in op.run:
            seconds += inside[name].seconds * ceil(op.mean_turns / op.window)
            for port, use in inside[name].uses.items():
                uses[port].add(use, times * op.mean_turns)
        seconds = min(seconds, _seconds(op.terms.timeout_ns), deadline)
        share = 1 / op.terms.batch.size if op.terms.batch else 1
        busy = share * seconds * op.slots.mean
        squares = busy * seconds * (1 + op.duration.variability)
        spent: dict[str | None, float] = {None: share}
        for unit, amount in {**(op.spend or {}), **(op.spent or {})}.items():
            spent[unit] = amount.mean
        patience = min(_seconds(op.terms.max_wait_ns), deadline)
        for port in op.ports:
            uses[port].add(Use(busy, squares, spent, patience), times)
        ends.append(max((ends[dep] for dep in deps), default=0) + seconds * attempts)
    return _MeanRun(min(max(ends), deadline), uses)


def _mean_attempt_ns(each: WorkloadModel, ordinal: int, port: PortModel) -> float:
    """Without the runs inside it."""
    op, scale = each.ops[ordinal], each.settings.scale
    recorded = [time for sample in each.samples for time in sample.get(ordinal, ())]
    work_ns = fmean(recorded) * op.scale if recorded else op.mean_duration_ns
    if op.batch:
        work_ns += op.batch.per_item.mean * op.batch.size
    return work_ns * (scale.mean if scale else 1) + port.overhead.mean


def _seconds(time_ns: int | None) -> float:
    return inf if time_ns is None else time_ns / NS_PER_SECOND
