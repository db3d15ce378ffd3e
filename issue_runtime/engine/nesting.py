"""Runs inside ops: finding the op, taking after it (B6), and refusing re-entry (L9)."""

from contextvars import ContextVar
from weakref import ref

from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.leases import AdoptedLimiter
from issue_runtime.engine.state import Enclosing, RunState
from issue_runtime.errors import PortReentry
from issue_spec import machine, trace
from issue_spec.machine.states import IN_SLOT, SETTLED

# The op in whose slot the present code runs. Its run is held weakly, as any task that the op
# leaves behind inherits this.
enclosing_op: ContextVar[tuple[ref[RunState], int] | None] = ContextVar("enclosing", default=None)


def find_enclosing() -> Enclosing | None:
    """The op that the present code is part of, if it is still in its slot."""
    known = enclosing_op.get()
    if known is None or (run := known[0]()) is None:
        return None
    found: Enclosing | None = Enclosing(run, known[1])
    while found is not None and found.run.spec.states[found.op] not in IN_SLOT:
        found = found.run.enclosing
    return found


def take_after(run: RunState, enclosing: Enclosing) -> None:
    """B6, for a run that is about to start."""
    outer, op = enclosing
    clock = outer.dispatcher.clock
    machine.inherit(run.spec, outer.spec, op, clock.now())
    outer.spec.id = outer.spec.id or clock.run_id()
    label, attempt = outer.results.labels[op], outer.spec.attempt(op)
    run.spec.inside = trace.Enclosing(outer.spec.id, label, attempt)


def refuse_reentry(run: RunState, enclosing: Enclosing | None) -> None:
    """Raise if the run needs a bounded port in which any enclosing op has a slot."""
    spec = run.spec
    unsettled = [op for op, state in enumerate(spec.states) if state not in SETTLED]
    ports = {port for op in unsettled for port in spec.ports_of(op)}
    needed = {_bound_of(run.bindings.get(port)) for port in ports} - {None}
    while enclosing is not None:
        outer, op = enclosing
        for port in outer.spec.ports_of(op) if outer.spec.states[op] in IN_SLOT else ():
            if _bound_of(outer.bindings.get(port)) in needed:
                raise PortReentry(
                    f"{outer.results.labels[op]!r} holds a slot of port {port.name!r}, "
                    "so a run inside it that needs that port could deadlock; use fan_out instead"
                )
        enclosing = outer.enclosing


def _bound_of(binding: PortBinding | None) -> object:
    """What has the slots, if they can run out. Two ports may have adopted one limiter."""
    if binding is not None and isinstance(binding.lessor, AdoptedLimiter):
        return binding.lessor.limiter
    return None if binding is None or binding.spec.slots is None else binding
