"""WfFormat 1.5 and 1.6, in which the WfCommons project records workflow runs."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from issue_sim.errors import MAX_AMOUNT, MAX_OPS, MAX_SLOTS, InputError, quoted, unknown
from issue_sim.history.records import UNKNOWN, History, Pool
from issue_sim.inputs import note_on
from issue_sim.inputs.engines import Run, Task, history_of_runs
from issue_sim.model.files import parse_duration
from issue_sim.model.validation import read_at, validate

POOL = "cores"

_SPECIFIED = "workflow.specification.tasks"
_EXECUTED = "workflow.execution.tasks"
_Cores = Annotated[float, Meta(ge=0, le=MAX_SLOTS)]


class _Keys(msgspec.Struct, rename="camel", kw_only=True):
    pass


class _SpecifiedTask(_Keys):
    id: Annotated[str, Meta(min_length=1)]
    name: str = ""
    parents: tuple[str, ...] = ()
    children: tuple[str, ...] = ()
    input_files: tuple[str, ...] = ()


class _File(_Keys):
    id: str
    size_in_bytes: Annotated[int, Meta(ge=0, le=MAX_AMOUNT)]


class _Specification(_Keys):
    tasks: Annotated[list[_SpecifiedTask], Meta(min_length=1, max_length=MAX_OPS)]
    files: tuple[_File, ...] = ()


class _Command(_Keys):
    program: str | None = None


class _ExecutedTask(_Keys):
    id: str
    runtime_in_seconds: float
    core_count: _Cores | None = None
    command: _Command | None = None


class _Cpu(_Keys):
    core_count: _Cores | None = None


class _Machine(_Keys):
    node_name: str | None = None
    cpu: _Cpu | None = None


class _Execution(_Keys):
    tasks: list[_ExecutedTask]
    makespan_in_seconds: float | None = None
    machines: tuple[_Machine, ...] = ()


class _Workflow(_Keys):
    specification: _Specification
    execution: _Execution


class _Instance(_Keys):
    workflow: _Workflow
    name: str | None = None


def is_wfformat(data: object) -> bool:
    """Whether this JSON document means to be an instance and not a model."""
    return isinstance(data, dict) and ("workflow" in data or "schemaVersion" in data)


def read_wfformat(data: Mapping[str, Any], name: str) -> History:
    """The one run in an instance, under this `name`."""
    if isinstance(old := data.get("workflow"), dict) and {"tasks", "jobs"} & old.keys():
        cause = "this layout is older than WfFormat 1.5; convert it with the WfCommons tools"
        raise InputError(cause, "workflow")
    instance = validate(data, _Instance)
    execution = instance.workflow.execution
    tasks = list(_tasks(instance.workflow))
    cores, notes = _pool_size(execution.machines, max(task.claim for task in tasks))
    makespan = execution.makespan_in_seconds
    wall = (
        read_at("workflow.execution.makespanInSeconds", parse_duration, makespan)
        if makespan
        else UNKNOWN
    )
    return history_of_runs(
        [Run(name, instance.name or name, tasks, wall=wall)],
        pools={POOL: Pool(cores)},
        notes=(*notes, *_file_notes(instance.workflow.specification)),
    )


def _tasks(workflow: _Workflow) -> Iterator[Task]:
    specified, executed = workflow.specification.tasks, workflow.execution.tasks
    _positions((task.id for task in specified), _SPECIFIED)
    positions = _positions((task.id for task in executed), _EXECUTED)
    deps = _deps(specified)
    sizes = {file.id: file.size_in_bytes for file in workflow.specification.files}
    for task in specified:
        if task.id not in positions:
            raise InputError(f"no run time is recorded for task {quoted(task.id)}", _EXECUTED)
        position = positions[task.id]
        record = executed[position]
        yield Task(
            task.id,
            POOL,
            read_at(
                f"{_EXECUTED}[{position}].runtimeInSeconds",
                parse_duration,
                record.runtime_in_seconds,
            ),
            tuple(deps[task.id]),
            claim=math.ceil(record.core_count or 1),
            input_bytes=min(sum(sizes.get(file, 0) for file in set(task.input_files)), MAX_AMOUNT),
            kind=_kind(task, record),
        )


def _positions(ids: Iterable[str], place: str) -> dict[str, int]:
    positions: dict[str, int] = {}
    for position, task_id in enumerate(ids):
        if positions.setdefault(task_id, position) != position:
            raise InputError(f"two tasks have the id {quoted(task_id)}", f"{place}[{position}]")
    return positions


def _deps(tasks: list[_SpecifiedTask]) -> dict[str, dict[str, None]]:
    """Each task's deps in order. An edge counts if either of its ends states it."""
    deps = {task.id: dict.fromkeys(task.parents) for task in tasks}
    for position, task in enumerate(tasks):
        for key, others in ("parents", task.parents), ("children", task.children):
            if absent := [other for other in others if other not in deps]:
                raise InputError(
                    unknown("task", absent[0], deps), f"{_SPECIFIED}[{position}].{key}"
                )
        for child in task.children:
            deps[child].setdefault(task.id)
    return deps


def _kind(task: _SpecifiedTask, record: _ExecutedTask) -> str:
    """Some engines give like tasks one name; others number the names and record a program."""
    program = record.command.program if record.command else None
    if program and not re.search(r"\s", program) and task.name in ("", task.id):
        return program
    return task.name or task.id


def _pool_size(machines: Iterable[_Machine], widest: int) -> tuple[int | None, tuple[str, ...]]:
    by_name: dict[str | int, float] = {}  # A machine that is listed twice counts once.
    for position, machine in enumerate(machines):
        name, stated = machine.node_name or position, machine.cpu and machine.cpu.core_count
        by_name[name] = max(by_name.get(name, 0), stated or 0)
    counts = by_name.values()
    cores = math.ceil(sum(counts))
    if not cores:
        return None, (f"No machine states its cores, so the port '{POOL}' is unbounded.",)
    if cores < widest:
        return widest, (
            f"A task claims {widest} cores of {cores}, so '{POOL}' has {widest} slots.",
        )
    if not all(counts):
        return cores, ("Machines that do not state their cores are not counted.",)
    return cores, ()


def _file_notes(specification: _Specification) -> Iterator[str]:
    inputs = {file for task in specification.tasks for file in task.input_files}
    unsized = sorted(inputs - {file.id for file in specification.files})
    return note_on("Input files with no stated size count as empty", unsized)
