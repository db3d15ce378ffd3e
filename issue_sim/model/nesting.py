"""The checks on workloads that run inside the ops of others."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from issue_sim.errors import InputError, quoted
from issue_sim.model.distributions import mean
from issue_sim.model.limits import MAX_RUN_DEPTH
from issue_sim.model.parts import OPEN, InnerModel, OpModel, WorkloadModel
from issue_sim.model.validation import place_of


def linked(inner: Mapping[str, WorkloadModel]) -> dict[str, WorkloadModel]:
    """The workloads that ops run, innermost first, each with its `inner_ops` counted."""
    needs = {
        name: [needed for _, runs in _enclosing_ops(each) for needed in runs.workloads]
        for name, each in inner.items()
    }
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = " runs ".join(map(quoted, reversed(error.args[1])))
        raise InputError(f"a workload cannot run inside itself: {cycle}", "workloads") from None
    done: dict[str, WorkloadModel] = {}
    depths: dict[str, int] = {}
    for name in order:
        each, place = inner[name], place_of("workloads", name)
        depths[name] = 1 + max((depths[needed] for needed in needs[name]), default=0)
        if depths[name] > MAX_RUN_DEPTH:
            raise InputError(f"runs are nested too deeply; the limit is {MAX_RUN_DEPTH}", place)
        if each.workload.on_fault == "suspend" or any(op.pauses for op in each.ops):
            raise InputError("a workload that runs inside an op cannot pause or suspend", place)
        done[name] = with_inner_ops(each, done)
    return done


def with_inner_ops(each: WorkloadModel, inner: Mapping[str, WorkloadModel]) -> WorkloadModel:
    """The workload, with the ops and ports of the runs inside it noted."""
    ops, ports = 0.0, set[str]()
    for op, runs in _enclosing_ops(each):
        for name in runs.workloads:
            needed = inner[name].inner_ports | inner[name].workload.used_ports
            for port in sorted(needed & {op.port, *op.other_ports} - {OPEN}):
                raise InputError(
                    f"{quoted(name)} needs port {quoted(port)} while {quoted(op.label)} holds a"
                    " slot there, which could deadlock (L9); put that op on another port",
                    place_of("workloads", each.name),
                )
            ops += op.mean_count * mean(runs.turns) * inner[name].ops_per_run
            ports |= needed
    return replace(each, inner_ops=ops, inner_ports=frozenset(ports)) if ports else each


def _enclosing_ops(each: WorkloadModel) -> Iterator[tuple[OpModel, InnerModel]]:
    ops = (each.ops[ordinal] for ordinal in each.elaborate)
    return ((op, op.inner) for op in ops if op.inner)
