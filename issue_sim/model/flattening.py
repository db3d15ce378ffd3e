"""Runs in which nothing goes wrong, put as plain graphs, which are far cheaper to schedule.

A retry that is never needed changes nothing, and the children of a fan-out queue as so many ops in
its place would (L8). So each run ends when it would have, but its trace has other ops.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from issue_sim.model.parts import WorkloadModel
from issue_sim.model.script import OpScript, RunScript, Work, Workload
from issue_spec.limits import PLAIN
from issue_spec.machine import Graph

_FEWEST_RUNS = 10  # that pay for another graph
_MOST_DEPS_PER_OP = 16


def flattened(each: WorkloadModel, runs: Iterator[RunScript]) -> Iterator[RunScript]:
    """The workload's runs, for ports that turn no op away."""
    flat = _flat_workload(each) if _can_be_flat(each) else None
    return runs if flat is None else _on(flat, runs)


def _can_be_flat(each: WorkloadModel) -> bool:
    """Whether its fan-outs have fixed widths, and only an op's own work can go wrong."""
    workload = each.workload
    if workload.graph.plain or each.arrivals.runs < _FEWEST_RUNS or each.samples:
        return False
    if workload.window or workload.other_ports:
        return False
    if workload.deadline_ns is not None or each.abort_at_ns is not None:
        return False
    return all(
        replace(terms, retry=None, fan_out=None) == PLAIN
        and (op.count is None or (isinstance(op.count, int) and op.count > 0))
        for op, terms in zip(each.ops, workload.graph.terms, strict=True)
    )


def _flat_workload(each: WorkloadModel) -> Workload | None:
    """None if that would take too many deps, as one wide fan-out after another does."""
    workload = each.workload
    widths = [op.count if isinstance(op.count, int) else 1 for op in each.ops]
    ops = list(zip(each.ops, workload.graph.deps, widths, strict=True))
    links = sum(width * widths[dep] for _, needs, width in ops for dep in needs)
    if links > _MOST_DEPS_PER_OP * sum(widths):
        return None
    places: list[range] = []
    deps: list[list[int]] = []
    labels: list[str] = []
    ports: list[str] = []
    for op, needs, width in ops:
        places.append(range(len(deps), len(deps) + width))
        deps += [[place for dep in needs for place in places[dep]]] * width
        labels += [op.label] * width
        ports += [op.port] * width
    return Workload(workload.name, Graph(deps), labels, ports)


def _on(flat: Workload, runs: Iterable[RunScript]) -> Iterator[RunScript]:
    for run in runs:
        ops: list[OpScript] = []
        for op in run.ops:
            ops += op if isinstance(op, list) else (op,)
        yield run if Work in map(type, ops) else RunScript(run.arrival_ns, flat, ops, *run[3:])
