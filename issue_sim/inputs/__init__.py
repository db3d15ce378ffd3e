"""The readers, each of which makes a `History`. `loading` chooses one.

Rows of any origin go through `tables`. A record that comes with a graph goes through the jobs here,
which are objects that point to their deps.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from issue_sim.errors import MAX_DEPS, MAX_OPS, InputError, quoted
from issue_sim.history import history_of, jobs_of, runs_of
from issue_sim.history.records import UNKNOWN, Ending, History, JobDetail, RunSettings
from issue_sim.model import OPEN, Floats
from issue_spec.errors import CycleError
from issue_spec.machine.graph import canonical_order

Node = TypeVar("Node", bound=Hashable)

_MOST_LINES = 5
_MOST_PASSED_ON = 256
_USUAL = RunSettings()


class Job(Struct, eq=False):
    """A row of a history's `JobColumns`. A fan-out's child has the fan-out as its `parent`."""

    name: str
    pool: str
    duration: int = 0
    kind: str = ""
    claim: int = 1
    priority: int = 0
    input_bytes: int = 0
    pool_size: int = 0
    queued: int = UNKNOWN
    started: int = UNKNOWN
    ended: int = UNKNOWN
    ending: Ending = Ending.FINISHED
    deps: Sequence["Job"] = ()
    retry_of: "Job | None" = None
    parent: "Job | None" = None
    other_pools: tuple[str, ...] = ()
    spend: Mapping[str, float] | None = None
    detail: JobDetail | None = None

    @property
    def deps_ended(self) -> int:
        """When the last of its deps ended."""
        return max((dep.ended for dep in self.deps), default=UNKNOWN)


class RecordedRun(NamedTuple):
    """Its `jobs` stand in the order that breaks ties. It may have started inside an `outer` job."""

    title: str
    workload: str
    jobs: Sequence[Job]
    start: int = UNKNOWN
    wall: int = UNKNOWN
    key: str = ""
    outer: Job | None = None
    settings: RunSettings = _USUAL


def history_of_runs(name: str, runs: Sequence[RecordedRun], **rest: Any) -> History:
    """The `rest` is as for `history_of`."""
    every = [job for run in runs for job in run.jobs]
    rows: dict[Job | None, int] = {None: -1} | {job: row for row, job in enumerate(every)}
    plain = Job.__struct_fields__[: Job.__struct_fields__.index("deps")]
    columns = {column: list(map(attrgetter(column), every)) for column in plain}
    columns["kind"] = [job.kind or job.name for job in every]
    columns["retry_of"] = [rows[job.retry_of] for job in every]
    jobs = jobs_of(run=[n for n, run in enumerate(runs) for _ in run.jobs], **columns)
    title, workload, _, start, wall, key, outer, settings = zip(*runs, strict=True)
    of_runs = {"workload": workload, "title": title, "key": key, "start": start, "wall": wall}
    spend: dict[str, Floats] = defaultdict(lambda: np.zeros(len(every)))
    for row, job in enumerate(every):
        for unit, amount in job.spend.items() if job.spend else ():
            spend[unit][row] = amount
    return history_of(
        name,
        jobs,
        runs_of(jobs, outer=[rows[job] for job in outer], **of_runs),
        deps=[(row, rows[dep]) for row, job in enumerate(every) for dep in job.deps],
        ordered=True,
        spend=dict(spend),
        other_pools={rows[job]: job.other_pools for job in every if job.other_pools},
        details={rows[j]: j.detail._replace(parent=rows[j.parent]) for j in every if j.detail},
        settings={number: own for number, own in enumerate(settings) if own != _USUAL},
        **rest,
    )


def deps_first(nodes: Iterable[Node], deps_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes and all that they depend on, each after its deps."""
    known: dict[Node, Node] = {}  # `canonical_order` tells nodes apart by identity

    def distinct(some: Iterable[Node]) -> list[Node]:
        return [known.setdefault(node, node) for node in some]

    try:
        return canonical_order(distinct(nodes), lambda node: distinct(deps_of(node)), str)[0]
    except CycleError as cycle:
        raise InputError(str(cycle)) from None


def linked(jobs: dict[Node, Job], deps_of: Callable[[Node], Iterable[Node]]) -> list[Job]:
    """The jobs, now with their deps. Deps pass through a node of the graph that has no job.

    Where very many would pass, the node gets a job that takes no time and no slot.
    """
    if len(jobs) > MAX_OPS:
        raise InputError(f"a run has more than the limit of {MAX_OPS:,} tasks")
    stands_for: dict[Node, list[Job]] = {}
    count = 0
    for node in deps_first(jobs, deps_of):
        deps = list(dict.fromkeys(job for dep in deps_of(node) for job in stands_for[dep]))
        if (count := count + len(deps)) > MAX_DEPS:
            raise InputError(f"a run has more than the limit of {MAX_DEPS:,} deps")
        if node not in jobs and len(deps) > _MOST_PASSED_ON:
            jobs[node] = Job(f"{node} (joined)", OPEN, kind="joined", ending=Ending.NO_WORK)
        if job := jobs.get(node):
            job.deps = deps
            if job.ended == UNKNOWN and not job.duration:  # It happened as its last dep ended.
                job.started = job.ended = max(0, job.deps_ended)
        stands_for[node] = [job] if job else deps
    return list(jobs.values())


def with_graph_checked(history: History, graph_file: str, clock_error_ns: int) -> History:
    """With a note if jobs began before a dep ended, as they can if the graph is out of date."""
    jobs = history.jobs
    early = (jobs.started != UNKNOWN) & (jobs.started + clock_error_ns < history.deps_ended)
    what = f"{graph_file} seems to have changed. Tasks that began before a dep ended"
    return history.with_notes(note_on(what, jobs.name[early].tolist()))


def note_on(what: str, names: Sequence[str]) -> Iterator[str]:
    """A note with the number of `names` and the first of them, if there are any."""
    if names:
        yield f"{what}: {len(names):,}, such as {quoted(names[0])}."


def left_out(reason: str, lines: Sequence[int], counted: str = "line", work: str = "") -> str:
    """That the rows on these `lines` are not used. `counted` is what the numbers count."""
    plural = "s" if len(lines) > 1 else ""
    shown = ", ".join(map(str, lines[:_MOST_LINES])) + (", ..." if lines[_MOST_LINES:] else "")
    return f"{len(lines):,} row{plural} left out: {reason} ({counted}{plural} {shown}){work}."
