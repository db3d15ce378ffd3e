"""Runs that another engine recorded, whatever file they came in, and their replay."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from random import Random
from typing import Literal, NamedTuple

from issue_sim.model.arrivals import Arrivals
from issue_sim.model.assembly import number_ops, with_built_in_ports, with_staging
from issue_sim.model.left_out import LeftOut
from issue_sim.model.limits import MAX_DURATION_NS
from issue_sim.model.occupancy import Occupancy
from issue_sim.model.parts import (
    OPEN,
    Model,
    OpModel,
    PortModel,
    Replay,
    WorkloadModel,
)
from issue_spec.limits import PLAIN, Terms
from issue_spec.machine.graph import Labeller

Ending = Literal["finished", "failed", "cancelled", "gave up"]


class Task(NamedTuple):
    """One recorded task. `name` is unique in its run. Times count from the run's start.

    `kind` is what like tasks share, such as their program, if the file tells. `input_bytes` is
    all that it read. A higher `priority` goes first. It takes its `claim` on each of its
    `further_pools` too. Before `eligible_ns` it was held back by something other than a pool.

    A task that was "cancelled" held its slots for `duration_ns`. One that "gave up" never ran: it
    has no start and a duration of 0, and `ended_ns`, if known, is when it left the queue. Any task
    is replayed as one that finished, since its dependents' rows are there.
    """

    name: str
    deps: tuple[str, ...]
    pool: str
    duration_ns: int
    claim: int = 1
    input_bytes: int = 0
    queued_ns: int | None = None
    started_ns: int | None = None
    ended_ns: int | None = None
    kind: str | None = None
    ending: Ending = "finished"
    priority: int = 0
    further_pools: tuple[str, ...] = ()
    eligible_ns: int | None = None

    @property
    def failed(self) -> bool:
        """Whether this was an attempt that failed."""
        return self.ending == "failed"


@dataclass(frozen=True, slots=True)
class RecordedRun:
    """One run, with no cycle and no missing dep. `started_ns` is Unix time.

    `pools` has every pool that a task uses, with None for a size that the file does not state.
    """

    name: str
    application: str
    tasks: Sequence[Task]
    pools: Mapping[str, int | None]
    makespan_ns: int | None = None
    started_ns: int | None = None


@dataclass(frozen=True, slots=True)
class Records:
    """The runs in one file (at least one), the rows left out, and what had to be assumed.

    `replay_notes` are true of a replay only, and not of a fitted model. Runs on `own_machines`
    shared no pool with those of other files.
    """

    runs: tuple[RecordedRun, ...]
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[str, ...] = ()
    replay_notes: tuple[str, ...] = ()
    own_machines: bool = False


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
    label = Replay(tuple(run.makespan_ns for run in runs), records.left_out, notes, ports)
    calibrated = overhead_ns or staging_ns_per_gb
    return Model(runs[0].application, ports, workloads, None if calibrated else label)


def only_further_pools(runs: Sequence[RecordedRun]) -> set[str]:
    """The pools that limit tasks which run elsewhere, as ninja's do. They are not for sale."""
    further = {pool for run in runs for task in run.tasks for pool in task.further_pools}
    return further and further - {task.pool for run in runs for task in run.tasks}


def with_drawn_durations(runs: Sequence[RecordedRun]) -> Sequence[RecordedRun]:
    """The runs with a duration for each task that gave up, since that task was demand too.

    It is drawn from the finished tasks of its kind or, failing those, of its pool or of any pool.
    The same runs always get the same draws.
    """
    if not any(task.ending == "gave up" for run in runs for task in run.tasks):
        return runs

    def groups(run: RecordedRun, task: Task) -> list[tuple[str | None, ...]]:
        return [(task.pool, run.application, task.kind), (task.pool,), ()]

    samples: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
    for run in runs:
        for task in run.tasks:
            if task.ending == "finished":
                for group in groups(run, task):
                    samples[group].append(task.duration_ns)
    random = Random(0)

    def drawn(run: RecordedRun, task: Task) -> Task:
        if task.ending != "gave up":
            return task
        like = next((samples[group] for group in groups(run, task) if group in samples), [0])
        return task._replace(duration_ns=like[int(random.random() * len(like))])

    return [replace(run, tasks=[drawn(run, task) for task in run.tasks]) for run in runs]


def with_holds(runs: Iterable[RecordedRun]) -> list[RecordedRun]:
    """The runs with a task on the port `open` for the time that each other was not eligible."""
    return [
        replace(run, tasks=list(_held(run.tasks)))
        if any(task.eligible_ns for task in run.tasks)
        else run
        for run in runs
    ]


def _held(tasks: Sequence[Task]) -> Iterator[Task]:
    labeller = Labeller()
    ends = {labeller.take(task.name): task.ended_ns or 0 for task in tasks}
    for task in tasks:
        since_ns, until_ns = max((ends[dep] for dep in task.deps), default=0), task.eligible_ns or 0
        if until_ns > since_ns:
            name, kind = labeller.take(f"{task.name} (held)"), f"{task.kind or task.name} (held)"
            hold = Task(name, task.deps, OPEN, until_ns - since_ns, kind=kind)
            yield hold._replace(started_ns=since_ns, ended_ns=until_ns)
            task = task._replace(deps=(*task.deps, name))
        yield task


def about_unfinished(runs: Iterable[RecordedRun]) -> Iterator[str]:
    """The share of the tasks that gave up or were cancelled. `runs` have their drawn durations."""
    counts, work = Counter[Ending](), Counter[Ending]()
    for run in runs:
        for task in run.tasks:
            if task.pool != OPEN:
                counts[task.ending] += 1
                work[task.ending] += task.duration_ns * task.claim

    def share(ending: Ending) -> str:
        return (
            f"{counts[ending]:,} of {counts.total():,} tasks"
            f" ({100 * counts[ending] / counts.total():.3g}%, and"
            f" {100 * work[ending] / (work.total() or 1):.3g}% of the work)"
        )

    if counts["gave up"]:
        yield (
            f"{share('gave up')} gave up before they ran. They count as load, with durations drawn"
            " from like tasks that finished. A recorded time covers only the runs without them."
        )
    if counts["cancelled"]:
        yield (
            f"{share('cancelled')} were cut short while running. They count for as long as they"
            " held their slots, and would have needed longer to finish."
        )


def occupancy_of(runs: Iterable[RecordedRun]) -> dict[str, Occupancy]:
    """For each pool whose tasks have times. A run with no known start overlaps no other.

    A task waits from when it is queued, eligible and past its deps, until it starts or gives up.
    """
    pools: dict[str, Occupancy] = defaultdict(Occupancy)
    for index, run in enumerate(runs):
        origin = -(index + 1) * 2 * MAX_DURATION_NS if run.started_ns is None else run.started_ns
        ends = {task.name: task.ended_ns or 0 for task in run.tasks}
        for task in run.tasks:
            started_ns = task.ended_ns if task.ending == "gave up" else task.started_ns
            if started_ns is not None and task.ended_ns is not None:
                ready_ns = max(
                    task.queued_ns or 0, task.eligible_ns or 0, *(ends[dep] for dep in task.deps)
                )
                for pool in (task.pool, *task.further_pools):
                    pools[pool].add(origin, ready_ns, started_ns, task.ended_ns, task.claim)
    return dict(pools)


def check_graph(tasks: Sequence[Task], place: str | None) -> None:
    """Refuse a missing dep or a cycle."""
    number_ops(None, _ops(tasks), place)


def unix_ns(moment: datetime) -> int:
    """A time with a zone, as Unix time."""
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 1_000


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
