"""Runs that another engine recorded, whatever file they came in."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from random import Random
from typing import Literal, NamedTuple

from issue_sim.model.left_out import LeftOut
from issue_sim.model.limits import MAX_DURATION_NS
from issue_sim.model.occupancy import Occupancy
from issue_sim.model.parts import (
    OPEN,
)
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

    @property
    def pools(self) -> tuple[str, ...]:
        """All that it takes its claim on."""
        return (self.pool, *self.further_pools)

    def deps_ended_ns(self, by_name: Mapping[str, "Task"]) -> int:
        """When the last of its deps ended."""
        return max((by_name[dep].ended_ns or 0 for dep in self.deps), default=0)

    def ready_ns(self, by_name: Mapping[str, "Task"]) -> int:
        """When it was queued, eligible and past its deps."""
        return max(self.queued_ns or 0, self.eligible_ns or 0, self.deps_ended_ns(by_name))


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
    by_name = {labeller.take(task.name): task for task in tasks}
    for task in tasks:
        since_ns, until_ns = task.deps_ended_ns(by_name), task.eligible_ns or 0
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

    A task waits from when it is ready until it starts or gives up.
    """
    pools: dict[str, Occupancy] = defaultdict(Occupancy)
    for index, run in enumerate(runs):
        origin = -(index + 1) * 2 * MAX_DURATION_NS if run.started_ns is None else run.started_ns
        by_name = {task.name: task for task in run.tasks}
        for task in run.tasks:
            started_ns = task.ended_ns if task.ending == "gave up" else task.started_ns
            if started_ns is not None and task.ended_ns is not None:
                ready_ns = task.ready_ns(by_name)
                for pool in task.pools:
                    pools[pool].add(origin, ready_ns, started_ns, task.ended_ns, task.claim)
    return dict(pools)


def unix_ns(moment: datetime) -> int:
    """A time with a zone, as Unix time."""
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 1_000
