"""Recorded runs played again with their own task times, and with given overheads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from issue_sim.backends.simulator import play, play_runs
from issue_sim.fitting.records.nesting import is_ordered, is_tolerant, window_of
from issue_sim.fitting.records.observed import (
    ObservedEffect,
    ObservedOp,
    ObservedRun,
    ObservedTry,
    ObservedWork,
)
from issue_sim.model import RecordedRun, Records, draw, replay
from issue_sim.model.assembly import BYTES_PER_GB
from issue_sim.model.parts import STAGING
from issue_sim.model.script import (
    Effect,
    InnerRuns,
    OpScript,
    RunScript,
    Script,
    Try,
    Work,
    Workload,
)
from issue_spec.limits import PLAIN
from issue_spec.machine import Graph

Sizes = Mapping[str, int | None]


def replay_tasks(runs: Sequence[RecordedRun], overhead_ns: int, staging_ns: int) -> list[int]:
    """How long each of another engine's runs takes with these terms."""
    walls = [0] * len(runs)
    for group in played_together([run.started_ns for run in runs], [run.pools for run in runs]):
        records = Records(tuple(runs[index] for index in group))
        model = replay(records, overhead_ns=overhead_ns, staging_ns_per_gb=staging_ns)
        for index, trace in zip(group, play(draw(model)), strict=True):
            walls[index] = trace.wall_ns
    return walls


def replay_traces(runs: Sequence[ObservedRun], overheads_ns: Mapping[str, int]) -> list[int]:
    """How long each of our own runs takes with these overheads, by port."""
    walls = [0] * len(runs)
    for group in played_together([run.started_ns for run in runs], list(map(sizes_of, runs))):
        ports = {name: port for index in group for name, port in runs[index].ports.items()}
        origin = runs[group[0]].started_ns or 0
        scripts = (
            script_of(runs[index], (runs[index].started_ns or 0) - origin, overheads_ns)
            for index in group
        )
        for index, wall_ns in zip(group, walls_of(Script(ports, scripts)), strict=True):
            walls[index] = wall_ns
    return walls


def walls_of(script: Script) -> list[int]:
    """How long each run takes that is inside no other, in order of starting."""
    ended = ((index, trace.wall_ns) for index, run, trace in play_runs(script) if not run.outer)
    return [wall_ns for _, wall_ns in sorted(ended)]


def sizes_of(run: ObservedRun) -> Sizes:
    """The size of each port that the run used."""
    return {name: port.slots for name, port in run.ports.items()}


def played_together(starts: Sequence[int | None], sizes: Sequence[Sizes]) -> Iterator[list[int]]:
    """The runs that are played together, by start: those on one clock, until a size changes."""
    yield from ([index] for index, start in enumerate(starts) if start is None)
    groups: dict[int, list[int]] = defaultdict(list)
    current: dict[str, int | None] = {}
    changes = 0
    for _, index in sorted((start, n) for n, start in enumerate(starts) if start is not None):
        changes += any(current.get(port, slots) != slots for port, slots in sizes[index].items())
        current |= sizes[index]
        groups[changes].append(index)
    yield from groups.values()


def with_staging(run: ObservedRun, ns_per_gb: int) -> ObservedRun:
    """The run with an op before each that has input, which brings it in, as in a model."""
    if not ns_per_gb:
        return run
    ops: list[ObservedOp] = []
    ordinals: list[int] = []
    for op in run.ops:
        deps = tuple(ordinals[dep] for dep in op.deps)
        if op.input_bytes:
            work = ObservedWork([ObservedTry(op.input_bytes * ns_per_gb // BYTES_PER_GB)])
            ops.append(ObservedOp(f"{op.label} ({STAGING})", STAGING, STAGING, deps, PLAIN, [work]))
            deps += (len(ops) - 1,)
        ordinals.append(len(ops))
        ops.append(op._replace(deps=deps))
    return replace(run, ops=ops)


def script_of(run: ObservedRun, arrival_ns: int, overheads_ns: Mapping[str, int]) -> RunScript:
    """The run with its own times, and with these overheads by port."""
    # A timeout is played as the failure that it caused.
    terms = [
        replace(op.terms, timeout_ns=None) if op.terms.timeout_ns else op.terms for op in run.ops
    ]
    graph = Graph([op.deps for op in run.ops], terms)
    workload = Workload(
        run.name,
        graph,
        [op.label for op in run.ops],
        [op.port for op in run.ops],
        run.on_fault,
        run.window,
        "abandon" if run.abandoned and not run.stalls else "resume",
        {ordinal: op.other_ports for ordinal, op in enumerate(run.ops) if op.other_ports},
        run.deadline_ns,
        run.undo,
        max(0, run.stalls - run.abandoned),
    )
    ops: list[OpScript | list[OpScript]] = []
    for op in run.ops:
        works: list[OpScript] = [_work(op, work, overheads_ns) for work in op.works or ()]
        ops.append(works if op.terms.fan_out else works[0])
    pause_ns = sum(run.suspensions_ns) // max(1, len(run.suspensions_ns))
    return RunScript(arrival_ns, workload, ops, run.aborted_ns, pause_ns, key=run.key)


def _work(op: ObservedOp, work: ObservedWork, overheads_ns: Mapping[str, int]) -> OpScript:
    overhead_ns = overheads_ns.get(op.port, 0)
    is_plain = op.terms is PLAIN and not (work.effects or work.pauses)
    if is_plain and len(work.tries) == 1 and work.tries[0].is_timed:
        return work.tries[0].duration_ns + overhead_ns
    effects = list(map(_effect, work.effects))
    # An attempt that failed in a prepare got as far as that call.
    prepared = work.tries[-1] if any(each.fails == "prepare" for each in effects) else None
    tries = [
        Try(
            one.duration_ns + overhead_ns,
            one.ending != "returned" and one is not prepared and not one.inner,
            one.jitter,
            bool(one.retried),
            one.item_ns,
            _inner(one, overheads_ns) if one.inner else None,
        )
        for one in work.tries
    ]
    undo = _effect(work.undo or {})
    return Work(tries or [Try(0)], effects, work.pauses, work.spend, work.wanted is not False, undo)


def _inner(one: ObservedTry, overheads_ns: Mapping[str, int]) -> InnerRuns:
    runs = [script_of(run, 0, overheads_ns) for run in one.inner]
    return InnerRuns(runs, window_of(one), is_ordered(one), is_tolerant(one))


def _effect(calls: ObservedEffect) -> Effect:
    prepare_ns, commit_ns = (sum(ns for ns, _ in calls.get(s, ())) for s in ("prepare", "commit"))
    failed = next((stage for stage, made in calls.items() if not made[-1][1]), None)
    compensations = [Try(ns, not ok) for ns, ok in calls.get("compensate", ())]
    return Effect(prepare_ns, commit_ns, 0, failed, compensations)
