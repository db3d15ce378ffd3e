"""WfFormat 1.5 and 1.6, in which the WfCommons project records workflow runs."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from issue_sim.errors import MAX_AMOUNT, MAX_DURATION_NS, MAX_SLOTS, InputError, quoted, unknown
from issue_sim.history.assembling import Job, RecordedRun, history_of_runs
from issue_sim.history.records import UNKNOWN, History, Pool
from issue_sim.model.files import parse_duration
from issue_sim.model.validation import validate

POOL = "cores"

_Cores = Annotated[float, Meta(ge=0, le=MAX_SLOTS)] | None
_Seconds = Annotated[float, Meta(ge=0, le=MAX_DURATION_NS // 10**9)]


class _Task(Struct, rename="camel"):
    id: Annotated[str, Meta(min_length=1)]
    name: str = ""
    parents: tuple[str, ...] = ()
    children: tuple[str, ...] = ()
    input_files: frozenset[str] = frozenset()


class _File(Struct, rename="camel"):
    id: str
    size_in_bytes: Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]


class _Specification(Struct):
    tasks: Annotated[list[_Task], Meta(min_length=1)]
    files: tuple[_File, ...] = ()


class _Record(Struct, rename="camel"):
    id: str
    runtime_in_seconds: _Seconds
    core_count: _Cores = None
    command: dict[str, Any] | None = None


class _Cpu(Struct, rename="camel"):
    core_count: _Cores = None


class _Machine(Struct, rename="camel"):
    node_name: str | None = None
    cpu: _Cpu | None = None


class _Execution(Struct, rename="camel"):
    tasks: list[_Record]
    makespan_in_seconds: _Seconds | None = None
    machines: tuple[_Machine, ...] = ()


class _Workflow(Struct):
    specification: _Specification
    execution: _Execution


class _Instance(Struct):
    workflow: _Workflow
    name: str | None = None


def read_wfformat(data: Mapping[str, Any], title: str) -> History:
    """The one run in an instance."""
    if isinstance(old := data.get("workflow"), dict) and {"tasks", "jobs"} & old.keys():
        cause = "this layout is older than WfFormat 1.5; convert it with the WfCommons tools"
        raise InputError(cause, "workflow")
    instance = validate(data, _Instance)
    name, execution = instance.name or title, instance.workflow.execution
    jobs = _jobs(instance.workflow.specification, execution.tasks)
    cores, notes = _pool_size(execution.machines, max(job.claim for job in jobs))
    wall = parse_duration(execution.makespan_in_seconds or 0) or UNKNOWN
    run = RecordedRun(title, name, jobs, wall=wall)
    return history_of_runs(name, [run], pools={POOL: Pool(cores)}, notes=notes)


def _jobs(specification: _Specification, executed: Sequence[_Record]) -> list[Job]:
    tasks, records = specification.tasks, {record.id: record for record in executed}
    for ids in Counter(task.id for task in tasks), Counter(record.id for record in executed):
        if len(ids) < ids.total():
            raise InputError(f"two tasks have the id {quoted(ids.most_common(1)[0][0])}")
    sizes = {file.id: file.size_in_bytes for file in specification.files}
    jobs = {task.id: Job(task.id, POOL) for task in tasks}
    deps = {task.id: list(task.parents) for task in tasks}
    for number, task in enumerate(tasks):
        if absent := [other for other in (*task.parents, *task.children) if other not in jobs]:
            place = f"workflow.specification.tasks[{number}]"
            raise InputError(unknown("task", absent[0], jobs), place)
        for child in task.children:  # An edge counts if either of its ends states it.
            deps[child].append(task.id)
    for task, job in zip(tasks, jobs.values(), strict=True):
        if not (record := records.get(task.id)):
            raise InputError(f"no run time is recorded for task {quoted(task.id)}")
        job.duration = parse_duration(record.runtime_in_seconds)
        job.deps = [jobs[dep] for dep in dict.fromkeys(deps[task.id])]
        job.claim = math.ceil(record.core_count or 1)
        job.input_bytes = min(sum(sizes.get(file, 0) for file in task.input_files), MAX_AMOUNT)
        # Some engines give like tasks one name; others number the names and record a program.
        program = str((record.command or {}).get("program") or "")
        by_program = task.name in ("", task.id) and not re.search(r"\s", program)
        job.kind = program if by_program else task.name
    return list(jobs.values())


def _pool_size(machines: Sequence[_Machine], widest: int) -> tuple[int | None, tuple[str, ...]]:
    by_name: dict[str | int, float] = {}  # A machine that is listed twice counts once.
    for position, machine in enumerate(machines):
        name, stated = machine.node_name or position, machine.cpu and machine.cpu.core_count
        by_name[name] = max(by_name.get(name, 0), stated or 0)
    if not (cores := math.ceil(sum(by_name.values()))):
        return None, (f"No machine states its cores, so the port '{POOL}' is unbounded.",)
    if cores < widest:
        return widest, (f"A task claims {widest} cores of {cores}, so '{POOL}' has {widest}.",)
    if not all(by_name.values()):
        return cores, ("Machines that do not state their cores are not counted.",)
    return cores, ()
