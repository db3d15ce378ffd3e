"""Runs inside ops: finding the op, inheriting from it (B6), and refusing re-entry (L9)."""

from contextvars import ContextVar
from typing import Any, Final
from weakref import ref

from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.leases import AdoptedLimiter
from issue_runtime.engine.state import RunState, Slot
from issue_runtime.engine.user_code import RunJob
from issue_runtime.errors import PortReentry
from issue_spec import limits, machine
from issue_spec.machine import IN_SLOT, SETTLED

# The jobs that the present code is part of, innermost first: any blocks, and an attempt or a
# compensation. They are held weakly, as any task that they leave behind inherits this.
_jobs: Final[ContextVar[tuple[Any, ...]]] = ContextVar("enclosing", default=())


def enter(job: RunJob) -> None:
    """From here on, this task's code is part of the job."""
    _jobs.set((ref(job),))


def enter_block(job: RunJob) -> None:
    """Likewise. A block may be left in another task, or out of turn, so nothing undoes this."""
    _jobs.set((ref(job), *[weak for weak in _jobs.get() if _slot_of(weak) is not None]))


def present_slot() -> Slot | None:
    """The innermost slot that the present code is still in."""
    for weak in _jobs.get():
        if (slot := _slot_of(weak)) is not None:
            return slot
    return None


def _slot_of(weak: Any) -> Slot | None:
    job: RunJob | None = weak()
    slot = None if job is None else job.slot()
    return slot if slot is not None and slot.spec.states[slot.op] in IN_SLOT else None


def inherit(run: RunState, enclosing: Slot) -> None:
    """B6, for a run that is about to start."""
    machine.inherit(run.spec, enclosing.spec, enclosing.op, enclosing.run.dispatcher.clock.now())
    named: Slot | None = enclosing
    while named is not None and named.spec.compensation is not None:  # It is no op of a trace.
        named = named.run.enclosing
    if named is not None:
        outer, op = named.run, named.op
        outer.spec.id = outer.spec.id or outer.dispatcher.clock.run_id()
        label, attempt = outer.results.labels[op], outer.spec.attempt(op)
        run.spec.inside = limits.Enclosing(outer.spec.id, label, attempt)


def refuse_reentry(run: RunState, slot: Slot | None) -> None:
    """Raise if the run needs a bounded port in which any enclosing op has a slot."""
    while slot is not None:
        for port in slot.spec.ports_of(slot.op) if slot.spec.states[slot.op] in IN_SLOT else ():
            if (bound := _bound_of(slot.run.binding_of(port))) is not None and _needs(run, bound):
                raise PortReentry(
                    f"{_name_of(slot)} holds a slot of port {port.name!r}, "
                    "so a run inside it that needs that port could deadlock; use fan_out instead"
                )
        slot = slot.run.enclosing


def _name_of(slot: Slot) -> str:
    labels, undoing = slot.run.results.labels, slot.spec.compensation
    entry = None if undoing is None else undoing.entries[slot.op]
    return repr(labels[slot.op]) if entry is None else f"the undo of {labels.key(entry)!r}"


def _needs(run: RunState, bound: object) -> bool:
    for binding in run.bindings:
        if _bound_of(binding) is bound:
            for op, state in enumerate(run.spec.states):
                if state not in SETTLED and binding.spec in run.spec.ports_of(op):
                    return True
    return False


def _bound_of(binding: PortBinding | None) -> object:
    """What has the slots, if they can run out. Two ports may have adopted one limiter."""
    if binding is not None and isinstance(binding.lessor, AdoptedLimiter):
        return binding.lessor.limiter
    return None if binding is None or binding.spec.slots is None else binding
