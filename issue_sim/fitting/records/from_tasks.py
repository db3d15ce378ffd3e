"""Another engine's runs as observed runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median_low

from issue_sim.fitting.records.observed import ObservedOp, ObservedRun, ObservedTry, ObservedWork
from issue_sim.model import RecordedRun, Task
from issue_sim.model.limits import MAX_ATTEMPTS
from issue_sim.model.parts import OPEN
from issue_sim.model.script import PortScript
from issue_spec.limits import PLAIN, RetryPolicy, Terms
from issue_spec.machine.graph import canonical_order
from issue_spec.trace import Ending

Attempts = list[Task]


def observed_in_tasks(runs: Sequence[RecordedRun], *, by_application: bool) -> list[ObservedRun]:
    """The runs, with the rows of a task that was tried again made into one op."""
    graphs = [_attempts(run.tasks) for run in runs]
    retries = dict(_retry_policies([attempts for graph in graphs for attempts in graph.values()]))
    observed = []
    for run, graph in zip(runs, graphs, strict=True):
        ops = _ops(graph, retries)
        succeeded = all(work.duration_ns is not None for op in ops for work in op.works or ())
        whole = succeeded and all(task.ending != "gave up" for task in run.tasks)
        name = run.application if by_application else None
        times = run.started_ns, run.makespan_ns
        observed.append(
            ObservedRun(run.name, name, *times, ops, _ports(run), whole, succeeded=succeeded)
        )
    return observed


def _ports(run: RecordedRun) -> dict[str, PortScript]:
    ports = {pool: PortScript(slots) for pool, slots in run.pools.items()}
    if any(task.pool == OPEN for task in run.tasks):
        ports[OPEN] = PortScript(None)
    return ports


def _attempts(tasks: Sequence[Task]) -> dict[str, Attempts]:
    """By each task's name, the attempts that it is one of. A retry waits for its failed row."""
    by_name = {task.name: task for task in tasks}
    if all(task.started_ns is not None for task in tasks):  # Rows may stand in any order.
        tasks = sorted(tasks, key=lambda task: (task.started_ns, task.kind))
    ordered, _ = canonical_order(tasks, lambda task: [by_name[dep] for dep in task.deps], _name)
    attempts: dict[str, Attempts] = {}
    for task in ordered:
        earlier = (attempts[dep] for dep in task.deps if by_name[dep].kind == task.kind)
        attempts[task.name] = next((each for each in earlier if each[-1].failed), [])
        attempts[task.name].append(task)
    return attempts


def _retry_policies(tasks: Sequence[Attempts]) -> Iterator[tuple[str | None, RetryPolicy]]:
    """By kind, the most attempts that were made and the usual wait between two."""
    retried: dict[str | None, list[Attempts]] = defaultdict(list)
    for attempts in tasks:
        if len(attempts) > 1:
            retried[attempts[0].kind].append(attempts)
    for kind, each in retried.items():
        waits = [(b.queued_ns or b.started_ns or 0) - (a.ended_ns or 0) for a, b, *_ in each]
        most = min(max(map(len, each)), MAX_ATTEMPTS)
        yield kind, RetryPolicy(most, max(0, median_low(waits)), factor=1.0)


def _ops(
    graph: Mapping[str, Attempts], retries: Mapping[str | None, RetryPolicy]
) -> list[ObservedOp]:
    firsts = [attempts for name, attempts in graph.items() if attempts[0].name == name]
    ordinals = {task.name: ordinal for ordinal, attempts in enumerate(firsts) for task in attempts}
    needed = {ordinals[dep] for attempts in firsts for dep in attempts[0].deps}
    ops = []
    for ordinal, attempts in enumerate(firsts):
        task = attempts[0]
        tries = [_try(row, retried=row is not attempts[-1] or None) for row in attempts]
        if ordinal in needed:  # A failure that held nothing back was no fault.
            tries[-1] = tries[-1]._replace(ending="returned")
        terms = _terms(task.priority, task.claim, retries.get(task.kind))
        if tries[-1].ending == "failed" and terms.retry and len(tries) < terms.retry.attempts:
            tries[-1] = tries[-1]._replace(retried=False)
        ops.append(
            ObservedOp(
                task.name,
                task.kind or task.name,
                task.pool,
                tuple(dict.fromkeys(ordinals[dep] for dep in task.deps)),
                terms,
                [ObservedWork(tries)],
                task.input_bytes,
                task.further_pools,
            )
        )
    return ops


@lru_cache(maxsize=1_024)
def _terms(priority: int, claim: int, retry: RetryPolicy | None) -> Terms:
    terms = Terms(priority, claim, retry=retry)
    return PLAIN if terms == PLAIN else terms


def _try(row: Task, retried: bool | None) -> ObservedTry:
    """A task that was cancelled held its slots for so long, and counts as one that finished."""
    ending: Ending = "failed" if row.failed else "returned"
    return ObservedTry(
        row.duration_ns, ending, 0.0, retried, row.started_ns, row.ending == "gave up"
    )


def _name(task: Task) -> str:
    return task.name
