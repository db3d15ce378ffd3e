"""A whole history, ready to be played on the ports of its model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from issue_sim.fitting.checks.agreement import has_sizes_of, mean_and_p95
from issue_sim.fitting.checks.completing import completed
from issue_sim.fitting.document import as_name
from issue_sim.fitting.evidence import Evidence
from issue_sim.fitting.keys.arrivals import share_ports
from issue_sim.fitting.keys.patterns import typical_few
from issue_sim.fitting.records.observed import (
    ObservedOp,
    ObservedRun,
    attempts_in,
    latest_ports,
    with_inner,
)
from issue_sim.fitting.replays import script_of, walls_of, with_staging
from issue_sim.model import Model, port_scripts
from issue_sim.model.distributions import Whole, mean
from issue_sim.model.script import RunScript, Script
from issue_spec.limits import NS_PER_SECOND

_MOST_REPLAYED = 25_000  # ops, for one size
_PARTS = 40
_APART_NS = 10**17


class Replay:
    """The recorded runs with their own times, ready to be played at any sizes.

    `loads` has, by port, the slots that the stream of runs would keep busy with no slowdown.
    """

    def __init__(
        self, model: Model, evidence: Evidence, recorded: Mapping[str, Sequence[ObservedRun]]
    ) -> None:
        self._model = model
        self._evidence = evidence
        recorded = {name: completed(runs) for name, runs in recorded.items()}
        self._together = share_ports(list(recorded.values()))
        arrivals = {each.name: each.arrivals for each in model.workloads}
        self.loads: dict[str, float] = defaultdict(float)
        for name, runs in recorded.items():
            per_ns = (arrivals[name].per_second or 0) / len(runs) / NS_PER_SECOND
            for port, work_ns in self._work(runs).items():
                self.loads[as_name(port)] += work_ns * per_ns
        self._played: list[ObservedRun] = []
        self._scripts = self._open(
            [run for name in recorded if not arrivals[name].concurrent for run in recorded[name]]
        )
        for name, runs in recorded.items():
            if clients := arrivals[name].concurrent:
                self._scripts[:0] = self._closed(runs, clients, arrivals[name].think_ns)

    def walls(self, model: Model) -> list[int]:
        """How long each run takes on the ports of this model."""
        ports = port_scripts(model)
        used = {port for run in self._evidence.runs for port in run.ports}
        unnamed = {port: ports[as_name(port)] for port in used if as_name(port) in ports}
        script = Script(latest_ports(self._evidence.runs) | ports | unnamed, self._scripts)
        return walls_of(script)

    @property
    def recorded_mean(self) -> float | None:
        """Of the runs that are played, if all were timed and had the sizes of the model."""
        walls = [
            r.wall_ns
            for r in self._played
            if r.wall_ns is not None and has_sizes_of(self._model, r)
        ]
        return mean_and_p95(walls)[0] if len(walls) == len(self._played) else None

    def load_at(self, port: str, slots: int) -> float:
        """The share of so many slots that the runs ask for, when all are in use."""
        slowdown = self._model.ports[port].slowdown
        return self.loads[port] * (slowdown.at(slots) if slowdown else 1) / slots

    def overloaded(self, model: Model) -> dict[str, float]:
        """The ports whose queues grow without end, with their loads."""
        loads = {}
        sheds = any(each.workload.deadline_ns is not None for each in model.workloads) or any(
            op.terms.max_wait_ns is not None for op in model.ops()
        )
        for name, port in model.ports.items():
            if port.slots and not sheds and port.max_pending is None:
                # A large pool that slows down may never fill, so it is judged at its recorded use.
                slots = min(port.slots, port.slowdown.in_use[-1]) if port.slowdown else port.slots
                loads[name] = self.load_at(name, slots)
        return {name: load for name, load in loads.items() if load >= 1}

    def _work(self, runs: Sequence[ObservedRun]) -> Counter[str]:
        overheads, work = self._evidence.overheads.by_pool, Counter[str]()
        for op, _, one, _ in attempts_in(runs):
            held_ns = one.held_ns + overheads.get(op.port, 0)
            if op.terms.batch:  # Under load, batches fill.
                held_ns = held_ns // op.terms.batch.size + one.item_ns
            for port in op.ports:
                work[port] += held_ns * op.terms.slots
        for op, held_ns in _slot_time_of_effects(runs):
            for port in op.ports:
                work[port] += held_ns
        return work

    def _script(self, run: ObservedRun, arrival_ns: int) -> RunScript:
        self._played.append(run)
        by_pool, staging_ns = self._evidence.overheads
        return script_of(with_staging(run, staging_ns), arrival_ns, by_pool)

    def _open(self, runs: list[ObservedRun]) -> list[RunScript]:
        """Of a long history, a typical few of its periods or stretches."""
        runs.sort(key=lambda run: run.started_ns or 0)
        first = (runs[0].started_ns or 0) if runs else 0
        together = self._together
        times = [
            (r.started_ns or 0) - first if together else n * _APART_NS for n, r in enumerate(runs)
        ]
        length = period_of(self._model) or (times[-1] // _PARTS + 1 if runs else 1)
        parts: dict[int, list[int]] = defaultdict(list)
        for position, time in enumerate(times):
            parts[time // length].append(position)
        listed = list(parts.values())
        sizes = [sum(len(runs[position].works) + 2 for position in part) for part in listed]
        chosen = list(range(len(listed)))
        if sum(sizes) > _MOST_REPLAYED and (not together or any(self.loads.values())):
            chosen = typical_few(sizes, _MOST_REPLAYED)
        return [self._script(runs[n], times[n]) for part in chosen for n in listed[part]]

    def _closed(
        self, runs: Sequence[ObservedRun], clients: int, think_ns: Whole
    ) -> list[RunScript]:
        most = max(10 * clients, _MOST_REPLAYED // (len(runs[0].works) + 2))
        rest = [self._script(run, round(mean(think_ns))) for run in runs[clients:most]]
        return [self._script(run, 0)._replace(then=rest) for run in runs[:clients]]


def _slot_time_of_effects(runs: Sequence[ObservedRun]) -> Iterator[tuple[ObservedOp, int]]:
    """A prepare holds its op's slots (J2), and each call of a parallel undo takes one (U3)."""
    for run in with_inner(runs):
        for op, work in run.works:
            for effect in (*work.effects, work.undo or {}):
                yield op, op.terms.slots * sum(ns for ns, _ in effect.get("prepare", ()))
                if run.undo and run.undo.parallel:
                    yield op, sum(ns for ns, _ in effect.get("compensate", ()))


def period_of(model: Model) -> int:
    """The longest period of its arrivals in nanoseconds, or 0."""
    return max(each.arrivals.period_ns or 0 for each in model.workloads)
