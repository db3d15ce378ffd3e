"""Runs inside ops, and the one way in which they could deadlock (L9)."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

from issue_runtime.api.errors import PortReentry
from issue_spec.machine.states import IN_SLOT, SETTLED

if TYPE_CHECKING:
    from issue_runtime.engine.run import LiveRun
    from issue_runtime.ports import Port

# The op in whose slot the present code runs. Its run is held weakly, as any task that the op
# leaves behind inherits this.
enclosing_op: ContextVar[tuple[ref[LiveRun], int] | None] = ContextVar("enclosing_op", default=None)


class Enclosing(NamedTuple):
    """The op inside which a run was started or resumed."""

    run: LiveRun
    op: int


def find_enclosing() -> Enclosing | None:
    """The op that the present code is part of, if any."""
    known = enclosing_op.get()
    if known is None or (run := known[0]()) is None:
        return None
    return Enclosing(run, known[1])


def refuse_reentry(run: LiveRun, enclosing: Enclosing | None) -> None:
    """Raise if the run needs a bounded port in which any enclosing op has a slot."""
    states = run.spec.states
    ports = {node.port for op, node in enumerate(run.nodes) if states[op] not in SETTLED}
    needed = set(map(_bound_of, ports)) - {None}
    while enclosing is not None:
        outer, op = enclosing
        if outer.spec.states[op] in IN_SLOT and _bound_of(outer.nodes[op].port) in needed:
            raise PortReentry(
                f"{outer.results.labels[op]!r} holds a slot of port {outer.spec.ports[op].name!r}, "
                "so a run inside it that needs that port could deadlock; use fan_out instead"
            )
        enclosing = outer.enclosing


def _bound_of(port: Port) -> object:
    """What has the slots, if they can run out. Two ports may have adopted one limiter."""
    tenancy = port._tenancy
    return tenancy.limiter if tenancy.spec.slots is None else port
