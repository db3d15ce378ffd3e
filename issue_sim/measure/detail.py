"""What only whole traces tell: the use of ports, the ops on the critical path, example runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from issue_sim.measure.closing import closing_stages
from issue_sim.measure.periods import ByTime, Period
from issue_sim.measure.port_log import PortLog, PortTotals, load_curve
from issue_sim.measure.results import Example, LoadCurve
from issue_sim.measure.run_times import RunTimes, rank
from issue_sim.model.script import Workload
from issue_spec.analysis import critical_path, visits
from issue_spec.limits import Spend
from issue_spec.trace import Attempt, OpTrace, Trace

_MOST_EXAMPLE_WORKLOADS = 4
_MOST_KEPT_OPS = 50_000


class OpKey(NamedTuple):
    """An op of a workload. The children of a fan-out share the fan-out's key.

    The op is one of the `inner` workload if that ran inside the workload's own ops.
    """

    workload: str | None
    label: str
    port: str
    inner: str | None = None

    @property
    def owner(self) -> str | None:
        """The workload whose graph has the op."""
        return self.inner or self.workload

    @property
    def title(self) -> str:
        """What results call the op."""
        return f"{self.inner}: {self.label}" if self.inner else self.label


@dataclass(slots=True)
class OpTotals:
    """Sums over the measured runs. `spent` has each unit's amount, and under None the issues.

    Each of the `attempts` in a batch has its share of the batch's slot time and of its one issue.
    The calls of a parallel undo are counted apart.
    """

    ops: int = 0
    attempts: int = 0
    run_ns: int = 0
    queue_ns: int = 0
    slot_ns: float = 0
    undo_calls: int = 0
    undo_slot_ns: int = 0
    refused: int = 0
    failed_runs: int = 0
    critical_runs: int = 0
    path_run: float = 0.0
    path_queue: float = 0.0
    path_held: float = 0.0
    path_backoff: float = 0.0
    spent: dict[str | None, float] = field(default_factory=dict)

    def add(self, other: "OpTotals") -> None:
        for name in self.__slots__[:-1]:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.spend(other.spent.items())

    def spend(self, amounts: Iterable[tuple[str | None, float]]) -> None:
        for unit, amount in amounts:
            self.spent[unit] = self.spent.get(unit, 0) + amount


@dataclass
class Detail:
    """Sums over any number of replications, with the pictures' material from the first.

    `work_squares` sums, by workload and port, the square of each run's slot-nanoseconds.
    `other_ports` are those that an op needs beside the one in its key.
    """

    ops: defaultdict[OpKey, OpTotals] = field(default_factory=lambda: defaultdict(OpTotals))
    ports: defaultdict[str, PortTotals] = field(default_factory=lambda: defaultdict(PortTotals))
    work_squares: defaultdict[tuple[str | None, str], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    other_ports: dict[OpKey, tuple[str, ...]] = field(default_factory=dict)
    by_time: ByTime = field(default_factory=ByTime)
    measured_ns: float = 0.0
    journal_ns: Counter[str | None] = field(default_factory=Counter)  # By workload.
    nested_runs_wait: bool = False
    examples: tuple[Example, ...] = ()
    load: dict[str, LoadCurve] = field(default_factory=dict)

    def add(self, other: "Detail") -> None:
        for key, op in other.ops.items():
            self.ops[key].add(op)
        for name, port in other.ports.items():
            self.ports[name].add(port)
        for where, squares in other.work_squares.items():
            self.work_squares[where] += squares
        self.other_ports |= other.other_ports
        self.by_time.add(other.by_time)
        self.measured_ns += other.measured_ns
        self.journal_ns += other.journal_ns
        self.nested_runs_wait |= other.nested_runs_wait
        self.examples = self.examples or other.examples
        self.load = self.load or other.load


class DetailReader:
    """Reads the traces of one replication after another into a `Detail`."""

    def __init__(self, *, for_pictures: bool, period: Period | None = None) -> None:
        self._period = period
        self._detail = Detail()
        self._for_pictures = for_pictures
        self._samples: dict[str | None, _Sample] = {}
        self._begin_replication()

    def _begin_replication(self) -> None:
        self._logs: defaultdict[tuple[str, str | None], PortLog] = defaultdict(PortLog)
        self._origin_ns: int | None = 0 if self._period else None
        self._walls_by_step: defaultdict[int, list[int]] = defaultdict(list)
        self._begin_ns, self._end_ns = inf, -inf

    def read(
        self, trace: Trace, measured: bool = True, origin: str = "", outer: Workload | None = None
    ) -> None:
        """Take in one run. One that is not `measured` only adds to the load on its ports.

        The ops of one that ran inside a run of the `outer` workload count as ops of that run.
        """
        if self._origin_ns is None:
            self._origin_ns = trace.started_ns  # Unix time in nanoseconds is too fine for a float.
        start_ns = trace.started_ns - self._origin_ns
        end_ns = start_ns + trace.wall_ns
        logs = {name: self._logs[name, port.id] for name, port in trace.ports.items()}
        for name, log in logs.items():
            log.meet(trace.ports[name], start_ns, end_ns)
        work = dict.fromkeys(logs, 0.0)
        for label, op in trace.ops.items():
            attempts = visits(op)
            _log_visits(logs, op, attempts, start_ns, measured)
            if measured and (attempts or op.refused):
                key = _key(trace, label, outer)
                work[op.port] += _count_op(self._detail.ops[key], op, attempts)
                if trace.inside and any(each.issued_ns != each.queued_ns for each in attempts):
                    self._detail.nested_runs_wait = True
                if op.other_ports:
                    self._detail.other_ports[key] = op.other_ports
        for effect in trace.effects if trace.undo and trace.undo.parallel else ():
            if not effect.undone:  # U3: these calls go through the op's ports.
                op = replace(trace.ops[effect.op], slots=1, spend=None)
                _log_visits(logs, op, effect.undo_attempts, start_ns, measured)
                if measured:
                    totals = self._detail.ops[_key(trace, effect.op, outer)]
                    work[op.port] += _count_undo(totals, effect.undo_attempts)
        if measured and outer is None:
            self._begin_ns, self._end_ns = min(self._begin_ns, start_ns), max(self._end_ns, end_ns)
            self._count_run(trace, origin)
            for name, slot_ns in work.items():
                self._detail.work_squares[trace.name, name] += slot_ns**2

    @property
    def until_ns(self) -> int:
        """The end of what has been measured of this replication, on its own clock."""
        last_ns = (self._origin_ns or 0) + int(max(self._end_ns, 0))
        return max(last_ns, self._period.end_ns if self._period else 0)

    def _totals(self, trace: Trace, label: str) -> OpTotals:
        return self._detail.ops[_key(trace, label)]

    def _count_run(self, trace: Trace, origin: str) -> None:
        previous, path = None, critical_path(trace)
        if self._period:
            when = self._period.step_at(trace.started_ns)
            self._walls_by_step[when].append(trace.wall_ns)
            self._detail.by_time.waits[when] += sum(step.timing.queue for step in path)
        for step in path:
            totals = self._totals(trace, step.label)
            totals.critical_runs += totals is not previous  # A child comes just before its fan-out.
            totals.path_run += step.timing.run
            totals.path_queue += step.timing.queue
            totals.path_held += step.timing.held
            totals.path_backoff += step.timing.backoff
            previous = totals
        if trace.primary is not None and trace.primary in trace.ops:
            self._totals(trace, trace.primary).failed_runs += 1
        for stage in closing_stages(trace):
            self._detail.journal_ns[trace.name] += stage.ended_ns - stage.began_ns
        if self._for_pictures:
            if len(self._samples) < _MOST_EXAMPLE_WORKLOADS:
                self._samples.setdefault(trace.name, _Sample())
            if trace.name in self._samples:
                self._samples[trace.name].offer(Example("", trace, origin))

    def end_replication(self, sizes: Mapping[str, Iterable[tuple[int, int]]] | None = None) -> None:
        """Add up the ports, over whole periods or else from the first measured run to the last.

        `sizes` has the (time, size) readings of any ports whose size changes between runs too.
        """
        if self._period:
            self._begin_ns, self._end_ns = self._period.begin_ns, self._period.end_ns
        times = self._detail.by_time.times
        for step, walls in self._walls_by_step.items():
            times[step] = times.get(step, RunTimes()) + RunTimes.of(walls, ["ended"] * len(walls))
        detail, window = self._detail, (float(self._begin_ns), float(self._end_ns))
        detail.measured_ns += self._end_ns - self._begin_ns
        namesakes = defaultdict(list)
        for (name, _), log in self._logs.items():
            namesakes[name].append(log)
            if sizes and name in sizes:
                log.resize((time - (self._origin_ns or 0), size) for time, size in sizes[name])
        for name, logs in namesakes.items():
            # Ports of one name in several processes each count for the time that they were seen.
            for log in sorted(logs, key=lambda log: log.last_ns):
                span = window if len(logs) == 1 else (log.first_ns, log.last_ns)
                detail.ports[name].add(log.totals(*span))
            detail.ports[name].uniform &= len(logs) == 1
        if self._for_pictures and not detail.load:
            detail.load = {name: load_curve(logs, *window) for name, logs in namesakes.items()}
        self._begin_replication()

    def result(self) -> Detail:
        """All that was read."""
        by_size = sorted(self._samples.items(), key=lambda named: -named[1].offered)
        self._detail.examples = tuple(
            example
            for name, sample in by_size
            for example in sample.examples(f" of {name}" if name and len(by_size) > 1 else "")
        )
        return self._detail


def _key(trace: Trace, label: str, outer: Workload | None = None) -> OpKey:
    op = trace.ops[label]
    if outer is None:
        return OpKey(trace.name, op.parent or label, op.port)
    return OpKey(outer.name, op.parent or label, op.port, trace.name)


def _log_visits(
    logs: Mapping[str, PortLog],
    op: OpTrace,
    attempts: tuple[Attempt, ...],
    start_ns: int,
    measured: bool,
) -> None:
    for port in (op.port, *op.other_ports) if attempts else ():
        log = logs[port]
        log.ops += measured
        if op.other_ports:
            log.other_causes.add("another port")
        for attempt in attempts:
            log.visit(attempt, start_ns, op.slots, _spent(op, attempt), measured)


def _spent(op: OpTrace, attempt: Attempt) -> Spend | None:
    spend = op.spend
    for correction in attempt.corrections:
        spend = {**(spend or {}), **correction.spend}
    return spend


def _count_op(totals: OpTotals, op: OpTrace, attempts: tuple[Attempt, ...]) -> float:
    """Add the op to the totals, and return its slot-nanoseconds."""
    before = totals.slot_ns
    totals.ops += 1
    totals.refused += op.refused
    for attempt in attempts:
        if attempt.issued_ns is None:
            totals.queue_ns += attempt.ended_ns - attempt.queued_ns
            continue
        run_ns = attempt.ended_ns - attempt.issued_ns
        totals.queue_ns += attempt.issued_ns - attempt.queued_ns
        totals.run_ns += run_ns
        share = 1 / attempt.group.size if attempt.group else 1
        totals.attempts += 1
        totals.slot_ns += run_ns * op.slots * share
        totals.spent[None] = totals.spent.get(None, 0) + share
        if spend := _spent(op, attempt):
            totals.spend(spend.items())
    return totals.slot_ns - before


def _count_undo(totals: OpTotals, calls: tuple[Attempt, ...]) -> int:
    """Add the calls to their op's totals, and return their slot-nanoseconds."""
    times = [call.ended_ns - call.issued_ns for call in calls if call.issued_ns is not None]
    totals.undo_calls += len(times)
    totals.undo_slot_ns += sum(times)
    return sum(times)


class _Sample:
    """Every so many of a workload's runs, thinned out as they come so that memory is bounded."""

    def __init__(self) -> None:
        self.offered = 0
        self._kept: list[Example] = []
        self._first_success: list[Example] = []
        self._stride = 1

    def offer(self, run: Example) -> None:
        if not self._first_success and run.trace.status == "succeeded":
            self._first_success.append(run)
        if self.offered % self._stride == 0:
            self._kept.append(run)
            if len(self._kept) > max(2, _MOST_KEPT_OPS // (len(run.trace.ops) + 100)):
                self._kept = self._kept[::2]
                self._stride *= 2
        self.offered += 1

    def examples(self, of_workload: str) -> list[Example]:
        """The median of the runs that succeeded, if any did, and the p95 of all."""
        ranked = sorted(self._kept, key=lambda run: run.trace.wall_ns)
        whole = [run for run in ranked if run.trace.status == "succeeded"]
        whole = whole or self._first_success or ranked
        typical, slow = whole[rank(0.5, len(whole)) - 1], ranked[rank(0.95, len(ranked)) - 1]
        chosen = {"A run" if self.offered == 1 else "A typical run": typical}
        if slow.trace.wall_ns > typical.trace.wall_ns:
            chosen["A slow run"] = slow
        # The copies are plain data, where a simulated trace still refers to its whole run.
        return [
            Example(title + of_workload, replace(run.trace), run.origin)
            for title, run in chosen.items()
        ]
