"""From ops in listed order to a numbered graph, for every kind of input."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.model.parts import OPEN, STAGING, OpModel, PortModel
from issue_sim.model.script import Workload
from issue_spec.errors import CycleError
from issue_spec.limits import Terms
from issue_spec.machine.graph import Graph, Labeller, canonical_order

BYTES_PER_GB = 10**9


def number_ops(
    name: str | None, ops: Sequence[OpModel], place: str | None
) -> tuple[Workload, list[OpModel]]:
    """The graph of `ops`, whose labels differ, and the ops by ordinal. `place` is for errors."""
    by_label = {op.label: op for op in ops}

    def deps_of(op: OpModel) -> list[OpModel]:
        try:
            return [by_label[dep] for dep in _needs(op)]
        except KeyError as error:
            others = (label for label in by_label if label != op.label)
            cause = f"{quoted(op.label)} needs the {unknown('op', error.args[0], others)}"
            raise InputError(cause, place) from None

    try:
        ordered, deps = canonical_order(ops, deps_of, lambda op: op.label)
    except CycleError as cycle:
        raise InputError(str(cycle), place) from None
    _check_fallbacks(ordered, place)
    graph = Graph(deps, [_terms(op) if op.after or op.fallback else op.terms for op in ordered])
    labels, ports = [op.label for op in ordered], [op.port for op in ordered]
    others = {ordinal: op.other_ports for ordinal, op in enumerate(ordered) if op.other_ports}
    return Workload(name, graph, labels, ports, other_ports=others), ordered


def _needs(op: OpModel) -> Sequence[str]:
    """In the order that `Terms` expects."""
    return op.deps + op.after + ((op.fallback,) if op.fallback else ())


def _terms(op: OpModel) -> Terms:
    return dataclasses.replace(op.terms, after=len(op.after), fallback=bool(op.fallback))


def _check_fallbacks(ops: Sequence[OpModel], place: str | None) -> None:
    if not (served := {op.fallback: op.label for op in ops if op.fallback}):
        return
    uses = Counter(needed for op in ops for needed in _needs(op))
    for op in ops:
        if op.label in served and (uses[op.label] > 1 or op.terms.always):
            cause = "it cannot run always" if op.terms.always else "no op can need it otherwise"
            raise InputError(
                f"{quoted(op.label)} is the fallback of {quoted(served[op.label])}, so {cause}",
                place,
            )


def with_staging(ops: Sequence[OpModel], ns_per_gb: int) -> Sequence[OpModel]:
    """Put before each op that has input an op that brings it in, on the port `staging`."""
    if not ns_per_gb:
        return ops
    labeller = Labeller()
    for op in ops:
        labeller.take(op.label)
    staged = []
    for op in ops:
        if op.input_bytes:
            label = labeller.take(f"{op.label} ({STAGING})")
            # Bytes stand in for the duration, and `scale` turns them into nanoseconds.
            scale = ns_per_gb / BYTES_PER_GB
            staged.append(OpModel(label, STAGING, op.deps + op.after, op.input_bytes, scale=scale))
            op = replace(op, deps=(*op.deps, label))
        staged.append(op)
    return staged


def with_built_in_ports(declared: Mapping[str, PortModel], used: set[str]) -> dict[str, PortModel]:
    """The declared ports, and the built-in ones that are used without being declared."""
    ports = dict(declared)
    for name, slots in ((OPEN, None), (STAGING, 1)):
        if name in used:
            ports.setdefault(name, PortModel(slots, price=0.0, built_in=True))
    return ports
