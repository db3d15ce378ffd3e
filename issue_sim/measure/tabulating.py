"""Writes runs down as they end: rows for the tables, and sums for each op.

A simulated run is read from the machine's own lists, which is ten times quicker than making its
trace. Any other run is read from its trace.
"""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from issue_sim.backends import collected_rarely
from issue_sim.backends.simulator import Playing, ScriptedRun, Simulator
from issue_sim.backends.work import Sizes
from issue_sim.measure.examples import MOST_SAMPLES, TraceSample, examples_of, without_holds
from issue_sim.measure.tables import (
    DTYPES,
    STATUSES,
    PortLog,
    RunTable,
    SpendTable,
    VisitTable,
    WaitTable,
)
from issue_sim.model import Floats, Ints, RunScript, Script, Workload
from issue_sim.results import Example
from issue_spec import Timing, Trace, analysis
from issue_spec.limits import NS_PER_SECOND, RefusalKind, Spend
from issue_spec.machine import Run, only_visit, timing_of, visits_of
from issue_spec.trace import Attempt, GroupTrace

_VALUES_AT_ONCE: Final = 2_048
_RUNS_BETWEEN_REPORTS: Final = 16_384
_STATUS_CODES: Final = {status: code for code, status in enumerate(STATUSES)}
# How far a lack of capacity hurt a run: not at all, an op gave up, or a port turned one away.
_UNHURT: Final = 0
_GAVE_UP: Final = 1
_SHED: Final = 2

_Times = tuple[int, int, int]  # when a visit was queued, issued and ended
_Kinds = list[RefusalKind | None] | None


class OpKey(NamedTuple):
    """An op of a `workload`, or of an `inner` one inside it. A child has its fan-out's key."""

    workload: str | None
    label: str
    port: str
    inner: str | None


@dataclass
class OpTotals:
    """Sums over the measured runs. A parallel undo counts in `issues` and `slot_ns` only."""

    ports: frozenset[str] = frozenset()
    ops: int = 0  # that joined a queue
    refused: int = 0
    run_ns: int = 0
    queue_ns: int = 0
    batched: int = 0  # attempts, each of which has its share of the batch's issue and slot
    issues: float = 0.0
    slot_ns: float = 0.0
    spent: dict[str, float] = field(default_factory=dict)
    failed_runs: int = 0  # for which it is to blame
    critical_runs: int = 0
    path_held_ns: int = 0
    path_queue_ns: int = 0
    path_run_ns: int = 0
    path_backoff_ns: int = 0


@dataclass(frozen=True)
class Tables:
    """All that was read, and the names for which the tables have codes.

    Replications lie end to end on one clock. Each begins at its one of `offsets_ns`, and at its
    one of the `first_runs`.
    """

    runs: RunTable
    visits: VisitTable
    waits: WaitTable
    spent: Mapping[str, Floats]  # by visit
    first_runs: Ints
    offsets_ns: Floats
    workloads: Sequence[str | None]
    tenants: Sequence[str]
    ports: Sequence[str]  # In a record, several may have one name.
    logs: Sequence[PortLog]
    queued: Sequence[int]  # by port, the measured ops that joined its queue
    ops: Mapping[OpKey, OpTotals]
    closing_ns: Mapping[str | None, int]  # committing and compensating, by workload
    examples: tuple[Example, ...]


def tabulate(script: Script, *, visits: bool = True) -> Tables:
    """Play the script, and return the tables of its runs and, unless told not to, its visits."""
    tabulator = Tabulator(visits=visits)
    with collected_rarely():
        tabulator.simulate(script)
    return tabulator.tables()


class _GrowingTable:
    """A table of this `kind` that grows as a flat list, and moves to NumPy in small blocks."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._values: list[object] = []
        self._blocks: list[Any] = []
        self.count = 0

    def add(self, row: tuple[object, ...]) -> None:
        self._values.extend(row)
        self.count += 1
        if len(self._values) >= _VALUES_AT_ONCE:
            self._move()

    def _move(self) -> None:
        values, self._values = self._values, []
        try:  # This is several times quicker than NumPy's own conversion.
            block = np.frombuffer(struct.Struct(f"{len(values)}q").pack(*values), np.int64)
        except struct.error:  # Amounts, or times past 292 years.
            block = np.array(values, float)
        self._blocks.append(block.reshape(-1, len(self._kind._fields)).T)

    def table(self) -> Any:
        self._move()
        columns, self._blocks = np.concatenate(self._blocks, axis=1), []
        types = [DTYPES[column] for column in self._kind.__annotations__.values()]
        return self._kind._make(map(np.ndarray.astype, columns, types))


class _OpEntry:
    """Where an op is written down: its sums, and the codes of its ports."""

    def __init__(self, totals: OpTotals, ports: list[int]) -> None:
        self.totals = totals
        self.ports = ports


class _WorkloadOps:
    """A workload that counts under this `name`, and its ops by ordinal, with None for each hold."""

    def __init__(self, workload: Workload, name: str | None) -> None:
        self.workload = workload
        self.name = name
        self.holds = workload.holds
        self.ops: list[_OpEntry | None] = []

    def op(self, run: Run, op: int) -> _OpEntry | None:
        return self.ops[op if op < len(self.ops) else run.parents[op]]


class Tabulator:
    """Makes `Tables` of replications or of a record. Parts that are not asked for stay empty."""

    def __init__(
        self,
        *,
        waits: bool = False,
        visits: bool = False,
        paths: bool = False,
        examples: bool = False,
    ) -> None:
        self._with_ops = waits or visits or paths
        self._with_waits = waits
        self._with_visits = visits or paths
        self._with_paths = paths
        self._most_samples = MOST_SAMPLES if examples else 0
        self._runs = _GrowingTable(RunTable)
        self._visits = _GrowingTable(VisitTable)
        self._waits = _GrowingTable(WaitTable)
        self._spends: dict[str, _GrowingTable] = defaultdict(lambda: _GrowingTable(SpendTable))
        self._workloads: dict[str | None, int] = {}
        self._tenants: dict[str, int] = {}
        self._ports: dict[tuple[str, str | None], int] = {}
        self._logs: list[PortLog] = []
        self._queued: list[int] = []
        self._totals: dict[OpKey, OpTotals] = {}
        self._closing_ns: dict[str | None, int] = {}
        self._samples: dict[str | None, TraceSample] = {}
        self._replications: list[tuple[int, int]] = []  # each one's first run and offset
        self._epoch_ns = self._offset_ns = self._end_ns = 0
        self._graphs: dict[object, _WorkloadOps] = {}
        self._last_graph: _WorkloadOps | None = None
        self._hurt_inside: dict[int, int] = {}  # by the id of the outermost run's script
        # Of the run that is being read:
        self._start_ns = self._waited_ns = 0
        self._held_ns = 0  # by a hold before the next op
        self._measured = self._nested = self._expired = False
        self._last_on_path: OpTotals | None = None

    def tables(self) -> Tables:
        """All that was read. The tabulator is then used up."""
        first_runs, offsets_ns = zip(*self._replications, strict=True)
        spent = {unit: np.zeros(self._visits.count) for unit in self._spends}
        for unit, rows in self._spends.items():
            np.put(spent[unit], *rows.table())
        return Tables(
            self._runs.table(),
            _with_batch_slots(self._visits.table()),
            self._waits.table(),
            spent,
            np.array(first_runs),
            np.array(offsets_ns, float),
            list(self._workloads),
            list(self._tenants),
            [log.name for log in self._logs],
            self._logs,
            self._queued,
            self._totals,
            self._closing_ns,
            examples_of(self._samples),
        )

    # Replications

    def simulate(
        self, script: Script, until_ns: int = 0, report: Callable[[int], object] | None = None
    ) -> None:
        """Play a replication, which lasts `until_ns` at least. `report` hears of the runs ended."""
        self._begin_replication(script)
        simulator, ended = Simulator(script), 0
        while (owner := simulator.next_end()) is not None:
            self._read_run(owner)
            ended += owner.script.outer is None
            if report is not None and ended % _RUNS_BETWEEN_REPORTS == 0:
                report(ended)
        self._end_replication(script, simulator.ports.sizes, until_ns)

    def read_playing(self, script: Script, playing: Playing, until_ns: int = 0) -> None:
        """Read a replication that another back end has played."""
        self._begin_replication(script)
        for run, trace in reversed(playing.runs):  # An inner run comes before its outer one.
            self._read_trace(trace, run, trace.started_ns)
        self._end_replication(script, playing.sizes, until_ns)

    def read_recorded(self, trace: Trace, origin: str) -> None:
        """Read one more run of a record. `origin` says where it can be found."""
        if not self._replications:  # Unix time in nanoseconds is too fine for a float.
            self._replications.append((0, 0))
            self._epoch_ns = trace.started_ns
        start_ns = trace.started_ns - self._epoch_ns
        for name, port in trace.ports.items():
            log = self._logs[self._port(name, port.id)]
            log.add_recorded(port, start_ns, start_ns + trace.wall_ns)
        self._read_trace(trace, None, start_ns, origin)

    def _begin_replication(self, script: Script) -> None:
        self._replications.append((self._runs.count, self._offset_ns))
        self._end_ns = 0
        for name in script.ports:
            self._port(name)

    def _end_replication(self, script: Script, sizes: Mapping[str, Sizes], until_ns: int) -> None:
        end_ns, gap_ns = max(self._end_ns, until_ns), 1
        for name, port in script.ports.items():
            self._logs[self._port(name)].add_played(port, sizes.get(name), self._offset_ns, end_ns)
            # No rate's window may reach from one replication into the next.
            gap_ns = max([gap_ns, *[2 * rate.per_ns for rate in port.rates]])
        self._offset_ns += end_ns + gap_ns

    def _port(self, name: str, identity: str | None = None) -> int:
        code = self._ports.setdefault((name, identity), len(self._ports))
        if code == len(self._logs):
            self._logs.append(PortLog(name))
            self._queued.append(0)
        return code

    def _op(
        self, name: str | None, outer: RunScript | None, label: str, ports: list[int]
    ) -> _OpEntry:
        port = self._logs[ports[0]].name
        key = OpKey(_counts_as(name, outer), label, port, None if outer is None else name)
        if key not in self._totals:
            self._totals[key] = OpTotals(frozenset([self._logs[each].name for each in ports]))
        return _OpEntry(self._totals[key], ports)

    # From the machine's lists

    def _read_run(self, owner: ScriptedRun) -> None:
        run, script = owner.run, owner.script
        if self._with_ops and (run.graph.fallbacks or (run.undo is not None and run.calls)):
            self._read_trace(owner.trace(), script, run.origin)
            return
        graph = self._graph_of(script.workload, script.outer)
        is_counted = self._begin_run(script, run.origin, run.expired)
        if self._with_ops:
            self._read_visits(run, graph)
        if is_counted and self._with_paths:
            self._read_path(run, graph)
            if run.failures or run.calls:
                self._read_ending(run, graph)
            if (sample := self._sample_wanting(graph.name)) is not None:
                sample.keep(owner.trace(), "", graph.holds, len(run.states))
        refusals = [each.kind for each in run.refusals.values()] if run.refusals else None
        self._end_run(script, graph.name, run.ended_at, run.status, refusals)

    def _graph_of(self, workload: Workload, outer: RunScript | None) -> _WorkloadOps:
        last = self._last_graph
        if last is not None and last.workload is workload and outer is None:
            return last
        name = _counts_as(workload.name, outer)
        if (graph := self._graphs.get((id(workload), name, outer is None))) is None:
            graph = self._graphs[id(workload), name, outer is None] = _WorkloadOps(workload, name)
            for op, label in enumerate(workload.labels if self._with_ops else ()):
                ports = [self._port(port) for port in workload.ports_of(op)]
                is_hold = op in graph.holds
                graph.ops.append(None if is_hold else self._op(workload.name, outer, label, ports))
        self._last_graph = graph if outer is None else None
        return graph

    def _read_visits(self, run: Run, graph: _WorkloadOps) -> None:
        for op in range(len(run.states)):
            if (own := graph.op(run, op)) is None:  # A hold comes just before the op that it holds.
                self._held_ns = _time_of(run, op) if graph.holds[op] >= 0 else 0
                continue
            slots, spend = run.slots[op], run.spends.get(op) if run.spends else None
            if only_visit(run, op):
                queued, issued = run.queued_at[op] - self._held_ns, run.issued_at[op]
                self._add_visit(own, (queued, issued, run.settled_at[op]), slots, spend, None)
                self._add_op(own, issued - queued, run.settled_at[op] - issued)
            else:
                self._add_attempts(own, visits_of(run, op), slots, spend, op in run.refusals)
            self._held_ns = 0

    def _read_path(self, run: Run, graph: _WorkloadOps) -> None:
        """S10 for a graph with no fallbacks, from the last op to settle backward."""
        turns, turn = [0] * len(run.states), -1
        for op in run.settled:
            turn += 1
            turns[op] = turn
        while turn >= 0:
            op = run.settled[turn]
            if (own := graph.op(run, op)) is None:
                wait_ns = _time_of(run, op) if graph.holds[op] >= 0 else 0
                if (following := self._last_on_path) is not None:  # It gets the hold's time.
                    self._add_step(following, _time_of(run, op) - wait_ns, wait_ns, 0, 0)
            elif only_visit(run, op):
                queued, issued = run.queued_at[op], run.issued_at[op]
                held = queued - (run.ready_at[op] or 0)
                self._add_step(own.totals, held, issued - queued, run.settled_at[op] - issued, 0)
            else:
                self._add_timing(own.totals, timing_of(run, op))
            before, turn = turn, -1
            if before:
                for dep in run.deps_of(op):
                    if turn < turns[dep] < before:
                        turn = turns[dep]

    def _read_ending(self, run: Run, graph: _WorkloadOps) -> None:
        is_failure = run.failures and not run.abandoned
        if is_failure and (own := graph.op(run, run.ranked_failures()[0].op)) is not None:
            own.totals.failed_runs += 1
        for stage in "commit", "compensate":
            calls = [call for (_, its), call in run.calls.items() if its == stage]
            self._add_closing(graph.name, calls)

    # From a trace

    def _read_trace(
        self, trace: Trace, script: RunScript | None, start_ns: int, origin: str = ""
    ) -> None:
        """A recorded run has no `script`."""
        if script is not None and script.workload.holds:
            trace = without_holds(trace, script.workload.holds)
        outer = None if script is None else script.outer
        name = _counts_as(trace.name, outer)
        is_counted = self._begin_run(script, start_ns, trace.expired)
        ports = {n: self._port(n, p.id if script is None else None) for n, p in trace.ports.items()}
        ops: dict[str, _OpEntry] = {}
        for label, op in trace.ops.items():
            codes = [ports[port] for port in (op.port, *op.other_ports)]
            own = ops[label] = self._op(trace.name, outer, op.parent or label, codes)
            self._add_attempts(own, analysis.visits(op), op.slots, op.spend, op.refused)
        kept = [effect for effect in trace.effects if not effect.undone]
        for effect in kept if trace.undo and trace.undo.parallel else ():
            for attempt in effect.undo_attempts:  # U3: these calls go through the op's ports.
                self._add_attempt(ops[effect.op], attempt, 1, None)
        if is_counted and self._with_paths:
            self._read_traced_path(trace, ops)
            if trace.primary in ops:
                ops[trace.primary].totals.failed_runs += 1
            self._add_closing(name, [effect.commit for effect in kept if effect.commit])
            self._add_closing(name, [effect.compensate for effect in kept if effect.compensate])
            if (sample := self._sample_wanting(name)) is not None:
                sample.keep(trace, origin, {}, len(ops))
        self._nested |= script is None and trace.inside is not None
        refusals = [op.refusal for op in trace.ops.values() if op.refused]
        self._end_run(script, name, trace.wall_ns, trace.status, refusals)

    def _read_traced_path(self, trace: Trace, ops: dict[str, _OpEntry]) -> None:
        if len(ops) == 1:  # Many records are of lone calls, whose paths need no search.
            [(label, op)] = trace.ops.items()
            if op.status == "retired" and len(op.attempts) == 1 and op.issued_ns is not None:
                queued, issued = op.attempts[0].queued_ns, op.issued_ns
                held, run = queued - (op.ready_ns or 0), op.attempts[0].ended_ns - issued
                self._add_step(ops[label].totals, held, issued - queued, run, 0)
                return
        for step in analysis.critical_path(trace):
            self._add_timing(ops[step.label].totals, step.timing)

    # Writing

    def _begin_run(self, script: RunScript | None, start_ns: int, expired: bool) -> bool:
        """Return whether the run counts in the figures: it is past the warm-up, and not nested."""
        self._start_ns, self._waited_ns, self._last_on_path = self._offset_ns + start_ns, 0, None
        self._measured, self._expired = script is None or not script.warmup, expired
        self._nested = script is not None and script.outer is not None
        return self._measured and not self._nested

    def _end_run(
        self, script: RunScript | None, name: str | None, wall_ns: int, status: str, kinds: _Kinds
    ) -> None:
        """`kinds` are those of the refusals that its ops met."""
        hurt = _GAVE_UP if self._expired else _UNHURT
        if kinds and status != "succeeded":
            hurt = _SHED if "queue_full" in kinds or "wait_too_long" in kinds else _GAVE_UP
        start_ns, succeeded = self._start_ns - self._offset_ns, status == "succeeded"
        tenant, tag, is_counted, is_excused = -1, 0, self._measured, False
        if script is not None:
            if (outer := script.outer) is not None:
                self._hurt_inside[id(outer)] = max(hurt, self._hurt_inside.get(id(outer), _UNHURT))
            elif self._hurt_inside:
                hurt = max(hurt, self._hurt_inside.pop(id(script), _UNHURT))
            if script.tenant is not None:
                tenant = self._tenants.setdefault(script.tenant, len(self._tenants))
            tag, is_counted = script.tag, is_counted and outer is None
            is_excused = script.as_recorded and hurt == _UNHURT
        self._end_ns = max(self._end_ns, start_ns + wall_ns)
        self._runs.add(
            (
                start_ns,
                wall_ns,
                self._waited_ns,
                _STATUS_CODES[status],
                self._workloads.setdefault(name, len(self._workloads)),
                tenant,
                tag,
                succeeded or is_excused,
                hurt == _SHED and not succeeded,
                self._nested,
                self._measured,
                is_counted,
            )
        )

    def _add_attempts(
        self,
        op: _OpEntry,
        attempts: Sequence[Attempt],
        slots: int,
        spend: Spend | None,
        refused: bool,
    ) -> None:
        """Write down an op that did not simply retire at its first attempt."""
        op.totals.refused += refused and self._measured
        if not attempts:
            if refused:  # It waited in no queue, so it is a miss but no part of any mean wait.
                self._add_wait(op, 0, True)
            return
        queue_ns, run_ns = self._held_ns, 0
        for attempt in attempts:
            issued_ns = self._add_attempt(op, attempt, slots, spend)
            queue_ns += issued_ns - attempt.queued_ns
            run_ns += attempt.ended_ns - issued_ns
        is_late = self._expired and attempts[-1].issued_ns is None
        self._add_op(op, queue_ns, run_ns, refused or is_late)

    def _add_attempt(self, op: _OpEntry, attempt: Attempt, slots: int, spend: Spend | None) -> int:
        """Write down one attempt, and return when it left the queue."""
        queued, self._held_ns = attempt.queued_ns - self._held_ns, 0
        issued, ended = attempt.issued_ns, attempt.ended_ns
        for correction in attempt.corrections:
            spend = {**(spend or {}), **correction.spend}
        if issued is None:
            issued, slots, spend = ended, 0, None
        self._add_visit(op, (queued, issued, ended), slots, spend, attempt.group)
        return issued

    def _add_visit(
        self, op: _OpEntry, times: _Times, slots: int, spend: Spend | None, group: GroupTrace | None
    ) -> None:
        if not self._with_visits:
            return
        queued, issued, ended = times
        run, start, totals = self._runs.count, self._start_ns, op.totals
        batch: int = 0 if group is None else group.number
        for port in op.ports:
            if spend is not None:
                for unit, amount in spend.items():
                    self._spends[unit].add((self._visits.count, amount))
            row = run, port, start + queued, start + issued, start + ended, slots, batch
            self._visits.add(row)
        if self._measured and slots:
            share = 1.0 if group is None else 1 / group.size
            totals.batched += batch > 0
            totals.issues += share
            totals.slot_ns += float(ended - issued) * (share if batch else float(slots))
            if spend is not None:
                for unit, amount in spend.items():
                    totals.spent[unit] = totals.spent.get(unit, 0.0) + amount

    def _add_op(self, op: _OpEntry, queue_ns: int, run_ns: int, gave_up: bool = False) -> None:
        if self._measured:
            op.totals.ops += 1
            op.totals.queue_ns += queue_ns
            op.totals.run_ns += run_ns
            for port in op.ports:
                self._queued[port] += 1
                if len(op.ports) > 1:
                    self._logs[port].shares_ops = True
        self._add_wait(op, queue_ns, gave_up)

    def _add_wait(self, op: _OpEntry, wait_ns: int, gave_up: bool) -> None:
        if self._with_waits and self._measured:
            for port in op.ports:
                self._waits.add((self._runs.count, port, wait_ns, gave_up, port == op.ports[0]))

    def _add_step(self, totals: OpTotals, held: int, queue: int, run: int, backoff: int) -> None:
        """Add a step of the critical path. A fan-out and its child count as one op on it."""
        totals.critical_runs += totals is not self._last_on_path
        totals.path_held_ns += held
        totals.path_queue_ns += queue
        totals.path_run_ns += run
        totals.path_backoff_ns += backoff
        self._waited_ns += queue
        self._last_on_path = totals

    def _add_timing(self, totals: OpTotals, timing: Timing) -> None:
        stages = (timing.held, timing.queue, timing.run, timing.backoff)
        held, queue, run, backoff = [round(seconds * NS_PER_SECOND) for seconds in stages]
        self._add_step(totals, held, queue, run, backoff)

    def _add_closing(self, name: str | None, calls: Sequence[Any]) -> None:
        """Add the time from the first to the last of a run's commits, or of its compensations."""
        if calls:
            length_ns = max([c.ended_ns for c in calls]) - min([c.began_ns for c in calls])
            self._closing_ns[name] = self._closing_ns.get(name, 0) + length_ns

    def _sample_wanting(self, name: str | None) -> TraceSample | None:
        sample = self._samples.get(name)
        if sample is None and len(self._samples) < self._most_samples:
            sample = self._samples[name] = TraceSample()
        return sample if sample is not None and sample.wants() else None


def _counts_as(name: str | None, outer: RunScript | None) -> str | None:
    """A run inside an op is part of the outermost run's workload."""
    return name if outer is None else outer.workload.name


def _time_of(run: Run, op: int) -> int:
    """From its being ready to its settling."""
    ready = run.ready_at[op]
    return 0 if ready is None else run.settled_at[op] - ready


def _with_batch_slots(visits: VisitTable) -> VisitTable:
    """Each batch's one slot goes to the first of its visits."""
    if len(rows := np.flatnonzero(visits.batch)):
        names = np.array([visits.port[rows], visits.batch[rows], visits.issued_ns[rows]])
        _, firsts, batches = np.unique(names, return_index=True, return_inverse=True, axis=1)
        holders = rows[firsts][batches.ravel()]
        np.maximum.at(visits.freed_ns, holders, visits.freed_ns[rows])
        visits.slots[rows] = rows == holders
    return visits
