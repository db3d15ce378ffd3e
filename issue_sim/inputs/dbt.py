"""dbt's `run_results.json` and `manifest.json`, as a recorded run.

dbt has a priority queue, but its main thread empties that at once into a pool of threads. So nodes
are served first come, first served. Those that become ready together go by depth and then by id.
"""

import heapq
import re
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from math import exp, lgamma, log
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, field

from issue_sim.errors import MAX_DURATION_NS, MAX_SLOTS, InputError, naming, quoted
from issue_sim.history.assembling import Job, RecordedRun, deps_first, history_of_runs, linked
from issue_sim.history.records import UNKNOWN, Ending, History, Pool
from issue_sim.inputs import note_on, with_graph_checked
from issue_sim.measure import Steps
from issue_sim.model.files import parse_duration, parse_json, read_text
from issue_sim.model.validation import validate

POOL = "threads"
MANIFEST = "manifest.json"

_CLOCK_ERROR_NS = 10**8
_UNLIKELY = 0.05
_Moment = Annotated[datetime, Meta(tz=True)] | None


class _Metadata(Struct):
    dbt_version: str = ""
    invocation_id: str | None = None
    invocation_started_at: _Moment = None
    generated_at: _Moment = None
    project_name: str | None = None


class _Timing(Struct):
    started_at: _Moment = None
    completed_at: _Moment = None


class _Result(Struct):
    unique_id: str
    status: str
    execution_time: Annotated[float, Meta(ge=0, le=MAX_DURATION_NS // 10**9)]
    timing: tuple[_Timing, ...] = ()
    thread_id: str = ""
    batch_results: Any = None

    @property
    def times(self) -> list[datetime]:
        return [at for each in self.timing for at in (each.started_at, each.completed_at) if at]


class _Arguments(Struct):
    which: str = ""
    threads: Annotated[int, Meta(ge=0, le=MAX_SLOTS)] | None = None
    select: Any = None
    selector: Any = None


class _RunResults(Struct):
    results: list[_Result]
    elapsed_time: float = 0.0
    metadata: _Metadata = field(default_factory=_Metadata)
    args: _Arguments = field(default_factory=_Arguments)

    @property
    def is_dbt_2(self) -> bool:
        return bool(re.match(r"[2-9]\.", self.metadata.dbt_version))


class _DependsOn(Struct):
    nodes: tuple[str, ...] = ()


class _Node(Struct):
    depends_on: _DependsOn = field(default_factory=_DependsOn)
    config: dict[str, Any] = {}


class _Manifest(Struct):
    nodes: dict[str, _Node]
    metadata: _Metadata = field(default_factory=_Metadata)
    unit_tests: dict[str, _Node] = {}
    exposures: dict[str, _Node] = {}
    metrics: dict[str, _Node] = {}
    saved_queries: dict[str, _Node] = {}
    semantic_models: dict[str, _Node] = {}
    functions: dict[str, _Node] = {}

    def parents(self) -> dict[str, list[str]]:
        """By node. A source is no node, and has none."""
        nodes = self.nodes | self.unit_tests | self.exposures | self.metrics
        nodes |= self.saved_queries | self.semantic_models | self.functions
        return defaultdict(list, {name: list(nodes[name].depends_on.nodes) for name in nodes})


def read_dbt(data: Mapping[str, Any], path: Path, encoding: str | None) -> History:
    """The one run in `data`, which was read from `path`."""
    if "results" not in data:
        raise InputError("of dbt's files, name run_results.json, which has the times")
    record = validate(data, _RunResults)
    if record.args.which in ("compile", "generate", "show", "run-operation"):
        raise InputError(
            f"this is the record of dbt's {quoted(record.args.which)}, which builds nothing;"
            " copy the file straight after 'dbt run' or 'dbt build'"
        )
    # Hooks run on the main thread, before and after the nodes.
    record.results = [x for x in record.results if not x.unique_id.startswith("operation.")]
    ran = [each for each in record.results if each.status != "skipped"]
    if not (times := sorted(time for result in ran for time in result.times)):
        raise InputError("no node ran, or none has its times")
    jobs = {result.unique_id: _job(result, times[0]) for result in ran}
    wall, threads = max(job.ended for job in jobs.values()), record.args.threads or 0
    notes: list[str] = []
    if record.is_dbt_2:
        threads, notes = _take_out_waits(list(jobs.values()), threads)
    elif not threads:
        threads = len({result.thread_id for result in ran} - {""})
        notes = [f"The command had no --threads, so '{POOL}' has as many as were used."]
    with naming(path.with_name(MANIFEST)):
        manifest = validate(parse_json(read_text(path.with_name(MANIFEST), encoding)), _Manifest)
        if absent := sorted(jobs.keys() - manifest.parents().keys()):
            raise InputError(f"it does not belong to {path}, which ran {quoted(absent[0])}")
        ordered = _in_order(jobs, manifest, record.args)
    name = manifest.metadata.project_name or "dbt"
    run = RecordedRun(record.metadata.invocation_id or path.name, name, ordered, 0, wall)
    notes += _notes(record, manifest, times[0], times[-1])
    pools = {POOL: Pool(threads or None)}
    history = history_of_runs(name, [run], pools=pools, alone=True, notes=tuple(notes))
    return with_graph_checked(history, MANIFEST, _CLOCK_ERROR_NS)


def _job(result: _Result, origin: datetime) -> Job:
    times = [parse_duration((time - origin).total_seconds()) for time in result.times]
    job = Job(result.unique_id, POOL, parse_duration(result.execution_time))
    job.started, job.ended = min(times, default=UNKNOWN), max(times, default=UNKNOWN)
    if result.status in ("error", "fail", "runtime error"):
        job.ending = Ending.FAILED
    return job


def _take_out_waits(jobs: list[Job], threads: int) -> tuple[int, list[str]]:
    """Make each node of dbt 2 start when it had a connection. Return their number or 0, and notes.

    A node's times begin before it waits for one. Previews of dbt 2 count that wait in
    `execution_time` too, and then only the order in which nodes ended gives it away.
    """
    unknown = "dbt 2 does not record its threads"
    queue = sorted((job for job in jobs if job.ended != UNKNOWN), key=lambda job: job.started)
    if any(job.ended - job.started > job.duration + _CLOCK_ERROR_NS for job in queue):
        for job in queue:
            job.started = max(job.started, job.ended - job.duration)
        return threads, [] if threads else [f"{unknown}."]
    queue, ends, fewest = [job for job in queue if job.duration], list[int](), 1
    for job in queue:  # A node ran beside all those before it that ended no sooner.
        fewest = max(fewest, 1 + len(ends) - bisect_left(ends, job.ended))
        insort(ends, job.ended)
    times = np.array([(job.started, job.ended, 1) for job in queue], np.int64).reshape(-1, 3)
    most = max(fewest, Steps.of_spans(*times.T).peak)
    # Of the n! orders in which n nodes that never waited can end, k! * k**(n - k) need only k.
    by_chance = exp(lgamma(fewest + 1) + (most - fewest) * log(fewest) - lgamma(most + 1))
    if not threads and by_chance > _UNLIKELY:
        doubt = "If some did, a preview of dbt 2 counted that as work, and the replay is too long."
        return 0, [f"{unknown}, and no node seems to have waited for one. {doubt}"]
    threads, freed = max(threads, fewest), list[int]()
    for job in queue:
        job.started = max(job.started, heapq.heappop(freed) if len(freed) == threads else 0)
        job.duration = job.ended - job.started
        heapq.heappush(freed, job.ended)
    cause = "and that wait, which previews of dbt 2 count as work, was taken out of their times"
    return threads, [f"The nodes ended as if they had queued for {threads} threads, {cause}."]


def _in_order(jobs: dict[str, Job], manifest: _Manifest, arguments: _Arguments) -> list[Job]:
    """The jobs with their deps, in the order that breaks ties."""
    parents = manifest.parents()
    if arguments.which == "clone":
        return [jobs[name] for name in sorted(jobs)]
    if arguments.which in ("run", "build") and not (arguments.select or arguments.selector):
        # An ephemeral model has no result, but it waits its turn for a thread, to be compiled.
        for name in manifest.nodes.keys() & deps_first(jobs, parents.__getitem__):
            if manifest.nodes[name].config.get("materialized") == "ephemeral":
                jobs.setdefault(name, Job(name, POOL, kind="ephemeral"))
    unit_tests: dict[str, list[Job]] = defaultdict(list)
    if arguments.which not in ("run", "test"):
        _wait_for_tests(parents, manifest, [name for name in jobs if name.startswith("test.")])
        for name in [name for name in jobs if name in manifest.unit_tests and parents[name]]:
            if (model := parents[name][0]) in jobs:
                unit_tests[model].append(jobs.pop(name))
            else:  # It failed, and so its model was skipped.
                parents[name] = parents[model]
    depths: dict[Job, int] = {}
    for job in deps_first(linked(jobs, parents.__getitem__), lambda job: job.deps):
        depths[job] = 1 + max((depths[dep] for dep in job.deps), default=0)
    ordered = []
    for job in sorted(depths, key=lambda job: (depths[job], job.name)):
        # A model's unit tests and then the model keep one thread: none queues afresh.
        ordered += (in_turn := [*unit_tests[job.name], job])
        in_turn[0].deps = job.deps
        for earlier, later in pairwise(in_turn):
            later.deps, later.priority = [earlier], 1
    return ordered


def _wait_for_tests(
    parents: dict[str, list[str]], manifest: _Manifest, tests: Sequence[str]
) -> None:
    """In `dbt build`, a node waits for each test whose parents are all upstream of it.

    Only the first such nodes get the dep, as the others wait for those. Sets of nodes are bits.
    """
    waiters = (name for name in manifest.nodes if not name.startswith("test."))
    order, downstream = deps_first(waiters, parents.__getitem__), defaultdict[str, int](int)
    for place, name in reversed(list(enumerate(order))):
        for parent in parents[name]:
            downstream[parent] |= downstream[name] | 1 << place
    for test in tests:
        waiting = -1 if parents[test] else 0
        for parent in parents[test]:
            waiting &= downstream[parent]
        while waiting:
            first = waiting & -waiting
            name = order[first.bit_length() - 1]
            parents[name].append(test)
            waiting &= ~(first | downstream[name])


def _notes(
    record: _RunResults, manifest: _Manifest, first: datetime, last: datetime
) -> Iterator[str]:
    if manifest.metadata.invocation_id != record.metadata.invocation_id:
        yield f"{MANIFEST} was written by another dbt command, and is taken to have the same graph."
    skipped = [each.unique_id for each in record.results if each.status == "skipped"]
    yield from note_on("Skipped nodes, which a complete run would add", skipped)
    batched = [each.unique_id for each in record.results if each.batch_results]
    yield from note_on("Microbatch models, each played as if on one thread", batched)
    began, ended = record.metadata.invocation_started_at, record.metadata.generated_at
    span = "A run's time is the span of its nodes."
    if began and ended:
        before, after = (first - began).total_seconds(), (ended - last).total_seconds()
        yield f"{span} dbt also took {before:,.1f} s for start-up and {after:,.1f} s to end."
    elif record.is_dbt_2:  # Its `elapsed_time` is the sum of the nodes' times.
        yield f"{span} The record does not say how long start-up took."
    else:  # Older versions do not say when the command began.
        rest = max(0, record.elapsed_time - (last - first).total_seconds())
        yield f"{span} The command also took {rest:,.1f} s for start-up and hooks, and its parsing."
    yield (
        "Nodes keep their recorded times, though a busier warehouse may be slower."
        " `fit` measures that from runs at several --threads."
    )
