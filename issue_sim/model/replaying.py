"""The model that plays another engine's recorded runs again."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from issue_sim.model.arrivals import Arrivals
from issue_sim.model.assembly import number_ops, with_built_in_ports, with_staging
from issue_sim.model.parts import (
    Model,
    OpModel,
    PortModel,
    Replay,
    WorkloadModel,
)
from issue_sim.model.recorded import (
    RecordedRun,
    Records,
    Task,
    about_unfinished,
    only_further_pools,
    with_drawn_durations,
    with_holds,
)
from issue_spec.limits import PLAIN, Terms


def replay(records: Records, *, overhead_ns: int = 0, staging_ns_per_gb: int = 0) -> Model:
    """The model that plays the recorded task times again, each run arriving when it did.

    Runs with no known start follow one another. Given an overhead or a cost of staging, the model
    is a calibrated one and no longer marked as a replay.
    """
    runs = with_holds(with_drawn_durations(records.runs))
    graphs = [
        number_ops(run.application, with_staging(_ops(run.tasks), staging_ns_per_gb), None)
        for run in runs
    ]
    starts = [run.started_ns for run in runs if run.started_ns is not None]
    if len(starts) < len(runs):
        work = (sum(op.mean_duration_ns + overhead_ns for op in ops) for _, ops in graphs[:-1])
        starts = list(accumulate(map(round, work), initial=0))
    first = min(starts)
    workloads = tuple(
        WorkloadModel(workload, ops, Arrivals(at_ns=(start - first,)))
        for (workload, ops), start in zip(graphs, starts, strict=True)
    )
    limits = only_further_pools(runs)
    declared = {
        pool: PortModel(slots, price=0.0, built_in=True)
        if pool in limits
        else PortModel(slots, overhead_ns=overhead_ns)
        for pool, slots in _sizes(runs).items()
    }
    ports = with_built_in_ports(declared, {port for graph, _ in graphs for port in graph.ports})
    notes = (*records.notes, *records.replay_notes, *about_unfinished(runs))
    drawn = any(task.ending == "gave up" for run in runs for task in run.tasks)
    label = Replay(tuple(run.makespan_ns for run in runs), records.left_out, notes, ports, drawn)
    calibrated = overhead_ns or staging_ns_per_gb
    return Model(runs[0].application, ports, workloads, None if calibrated else label)


def check_graph(tasks: Sequence[Task], place: str | None) -> None:
    """Refuse a missing dep or a cycle."""
    number_ops(None, _ops(tasks), place)


def _ops(tasks: Iterable[Task]) -> list[OpModel]:
    return [
        OpModel(
            task.name,
            task.pool,
            task.deps,
            task.duration_ns,
            Terms(task.priority, task.claim) if task.priority or task.claim != 1 else PLAIN,
            input_bytes=task.input_bytes,
            other_ports=task.further_pools,
        )
        for task in tasks
    ]


def _sizes(runs: Iterable[RecordedRun]) -> dict[str, int | None]:
    """Each pool at the largest size stated for it."""
    sizes: dict[str, int | None] = {}
    for run in runs:
        for pool, slots in run.pools.items():
            sizes[pool] = max(sizes.get(pool) or 0, slots or 0) or None
    return sizes
