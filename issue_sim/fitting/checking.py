"""The model beside a replay of the history itself, at the recorded sizes and at others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import ceil

import numpy as np

from issue_sim.fitting.agreement import End, mean_and_p95, simulated
from issue_sim.fitting.arrivals import share_ports
from issue_sim.fitting.completing import completed
from issue_sim.fitting.document import as_name
from issue_sim.fitting.evidence import Evidence
from issue_sim.fitting.observed import ObservedRun, attempts_in, latest_ports
from issue_sim.fitting.patterns import typical_few
from issue_sim.fitting.replays import script_of, walls_of, with_staging
from issue_sim.fitting.results import CLOSE, FEWEST_FOR_A_P95, Check, Verdict, relative_error
from issue_sim.fitting.usage import Floats
from issue_sim.model import Model, port_scripts
from issue_sim.model.distributions import Whole, mean
from issue_sim.model.script import RunScript, Script
from issue_spec.limits import NS_PER_SECOND

_MOST_REPLAYED = 25_000  # ops, for one size
_BUSIEST = 0.85  # Nearer to overload, run times depend on how long the history is.
_STRETCHES = 10
_CLOSER_LOOK = 6  # times the effort, before a difference is reported
_CHANCE = 3.5  # standard errors, and so many because the waits in a queue are skewed
_APART_NS = 10**17

Sizes = dict[str, int | None]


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
            held_ns = one.duration_ns + one.inner_ns + overheads.get(op.port, 0)
            if op.terms.batch:  # Under load, batches fill.
                held_ns = held_ns // op.terms.batch.size + one.item_ns
            for port in op.ports:
                work[port] += held_ns * op.terms.slots
        return work

    def _script(self, run: ObservedRun, arrival_ns: int) -> RunScript:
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
        length = _period_ns(self._model) or (times[-1] // (4 * _STRETCHES) + 1 if runs else 1)
        parts: dict[int, list[int]] = defaultdict(list)
        for place, time in enumerate(times):
            parts[time // length].append(place)
        listed = list(parts.values())
        sizes = [sum(len(runs[place].works) + 2 for place in part) for part in listed]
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


def checks_of(
    model: Model,
    own_ends: list[End],
    replay: Replay,
    evidence: Evidence,
    seed: int,
    replications: int | None,
) -> Iterator[Check]:
    """From the fewest slots to the most. Sizes that the runs would overload are passed over."""
    for sizes in _sizes_to_try(model, replay, evidence):
        sized, own = model.with_slots(sizes), _is_own(model, sizes)
        if replay.overloaded(sized):
            continue
        replayed = replay.walls(sized)
        ends = own_ends if own else simulated(sized, seed, replications)
        if not replications and _verdict(replayed, ends, _period_ns(model)) != "agree":
            ends = simulated(sized, seed, None, _CLOSER_LOOK)
        figures = (*mean_and_p95(replayed), *mean_and_p95([end.wall_ns for end in ends]))
        verdict = _verdict(replayed, ends, _period_ns(model))
        yield Check(sizes, own, len(replayed), *figures, verdict)


def _is_own(model: Model, sizes: Sizes) -> bool:
    return all(model.ports[name].slots == slots for name, slots in sizes.items())


def _period_ns(model: Model) -> int:
    return max(each.arrivals.period_ns or 0 for each in model.workloads)


def _sizes_to_try(model: Model, replay: Replay, evidence: Evidence) -> list[Sizes]:
    """The smaller ones are near the use that was usual, since that is where a queue begins."""
    usages = {as_name(name): usage for name, usage in evidence.usages.items()}
    ladders: dict[str, list[int | None]] = {}
    for name, port in model.ports.items():
        known = port.slots or (usages[name].peak if name in usages else None)
        if port.built_in or not port.price or known is None:
            continue
        least = max(model.widest_claim(name), ceil(replay.loads[name] / _BUSIEST))
        while port.slowdown and least < known and replay.load_at(name, least) > _BUSIEST:
            least += 1
        tight = min(usages[name].usual if name in usages else known, ceil(0.7 * known))
        smaller = [min(known, max(least, slots)) for slots in (ceil(tight / 2), tight)]
        larger = [port.slots and times * max(port.slots, least) for times in (1, 2)]
        ladders[name] = [*smaller, port.slots, *larger]
    steps = dict.fromkeys(zip(*ladders.values(), strict=True)) or {(): None}
    return [dict(zip(ladders, step, strict=True)) for step in steps]


def _verdict(replayed: Sequence[int], ends: Sequence[End], period_ns: int) -> Verdict:
    """A history is one sample. It may differ from the model as much as the model's own parts do."""
    walls = np.array([end.wall_ns for end in ends], dtype=np.float64)
    length = period_ns or max(end.started_ns for end in ends) // _STRETCHES + 1
    keys = [(end.replication, end.started_ns // length) for end in ends]
    parts = np.unique(keys, axis=0, return_inverse=True)[1].ravel()

    def margin(values: Floats) -> float:
        """By how much the means of the model and of the history may differ by chance."""
        sums = np.bincount(parts, values - values.mean())
        variance = max(values.var(), sums @ sums / len(values) * len(sums) / max(1, len(sums) - 1))
        return _CHANCE * float(np.sqrt(variance * (1 / len(values) + 1 / len(replayed))))

    average, p95 = (NS_PER_SECOND * figure for figure in mean_and_p95(replayed))
    figures = [(walls.mean(), average, abs(walls.mean() - average) <= margin(walls))]
    if len(replayed) >= FEWEST_FOR_A_P95:
        ours = np.quantile(walls, 0.95, method="inverted_cdf")
        reach = margin((walls > ours).astype(np.float64))
        low, high = np.quantile(walls, np.clip([0.95 - reach, 0.95 + reach], 0, 1))
        figures.append((ours, p95, low <= p95 <= high))
    apart = [
        chance for ours, theirs, chance in figures if abs(relative_error(ours, theirs)) > CLOSE
    ]
    return "agree" if not apart else "unsure" if all(apart) else "disagree"
