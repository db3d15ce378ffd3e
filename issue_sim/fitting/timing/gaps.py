"""How long another engine took to start each task, once nothing stood in its way."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from issue_sim.fitting.replays import played_together
from issue_sim.model import RecordedRun, Task


class Gap(NamedTuple):
    """What one task of the run with the index `run` cost its pool beyond its own `duration_ns`."""

    run: int
    pool: str
    ns: int
    duration_ns: int


class _Visit(NamedTuple):
    """A task's times, on the clock of all the runs that shared its pools."""

    started_ns: int
    ended_ns: int
    ready_ns: int | None
    run: int
    task: Task


def gaps_in(runs: Sequence[RecordedRun]) -> Iterator[Gap]:
    """For each task with times: from when it was ready and its slots were free, to its start."""
    for group in played_together([run.started_ns for run in runs], [run.pools for run in runs]):
        visits = [visit for index in group for visit in _visits(index, runs[index])]
        visits.sort(key=lambda visit: visit[:2])
        sizes = {pool: slots for index in group for pool, slots in runs[index].pools.items()}
        for visit, free_ns in zip(visits, _times_free(visits, sizes), strict=True):
            if visit.ready_ns is not None:
                own_ns = visit.task.duration_ns
                gap_ns = visit.ended_ns - own_ns - max(visit.ready_ns, free_ns or visit.ready_ns)
                yield Gap(visit.run, visit.task.pool, max(0, gap_ns), own_ns)


def _visits(index: int, run: RecordedRun) -> Iterator[_Visit]:
    origin = run.started_ns or 0
    by_name = {task.name: task for task in run.tasks}
    ends = sorted(task.ended_ns or 0 for task in run.tasks)
    for task in run.tasks:
        if task.started_ns is None or task.ended_ns is None or not task.duration_ns:
            continue
        deps = [by_name[dep] for dep in task.deps]
        ready_ns = task.ready_ns(by_name)
        if task.queued_ns is None and not deps and not run.pools[task.pool]:
            # It may have had deps that the records leave out.
            ended_before = bisect_right(ends, task.started_ns)
            ready_ns = max(ready_ns, ends[ended_before - 1] if ended_before else 0)
        after_backoff = any(dep.failed and dep.kind == task.kind for dep in deps)
        known_ns = None if after_backoff else origin + ready_ns
        yield _Visit(origin + task.started_ns, origin + task.ended_ns, known_ns, index, task)


def _times_free(visits: Sequence[_Visit], sizes: dict[str, int | None]) -> list[int | None]:
    """For visits in order of their starts, when enough others had ended to make room for each."""
    users: dict[str, list[int]] = defaultdict(list)
    for position, visit in enumerate(visits):
        for pool in visit.task.pools:
            users[pool].append(position)
    free: list[int | None] = [None] * len(visits)
    for pool, positions in users.items():
        if (slots := sizes[pool]) is None:
            continue
        ends = sorted(
            (visits[position].ended_ns, visits[position].task.claim) for position in positions
        )
        released = list(accumulate(claim for _, claim in ends))
        claimed = accumulate(visits[position].task.claim for position in positions)
        for position, so_far in zip(positions, claimed, strict=True):
            if so_far > slots:
                free_ns = ends[bisect_left(released, so_far - slots)][0]
                free[position] = max(free[position] or free_ns, free_ns)
    return free
