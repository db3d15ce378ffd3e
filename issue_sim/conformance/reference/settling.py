"""Retiring, faulting, squashing, and what comes instead of a fault (S1 to S5, B1, B3, U4, U5)."""

from functools import partial

from issue_sim.conformance.reference import queueing
from issue_sim.conformance.reference.ops import Op
from issue_sim.conformance.reference.run import Run


def withdraw(run: Run, op: Op, state: str = "waiting") -> None:
    for claim in [claim for claim in run.world.waiting if claim.op is op]:
        queueing.leave(run.world, claim)
    run.world.clock.cancel(op.timer)
    run.world.concern(op.run)
    op.state = state


def _settle(run: Run, op: Op, state: str, cause: tuple[str, ...] = ()) -> None:
    withdraw(run, op, state)
    op.cause = cause
    if state != "retired" and op.serves and op.serves.state == "replaced":
        run.lost_fallbacks.append(op)
    run.world.tell(op.run, state, op.label, cause)


def retire(run: Run, op: Op, items: int | None, pauses: bool = False) -> None:
    """P1, B3. `items` is the length of its value."""
    op.items = items
    _settle(run, op, "retired")
    if op.fallback and op.fallback.state == "waiting":
        run.world.reached["fallback not needed"] += 1
        retire(run, op.fallback, None)
    if op.serves and op.serves.state == "replaced":
        run.world.reached["saved by a fallback"] += 1
        retire(run, op.serves, items)
    if pauses:
        run.pausing.append(op)
        for queued in run.those("queued"):
            withdraw(run, queued)


def instead_of_a_fault(run: Run, op: Op, is_failure: bool) -> str | None:
    """B3, U5: the state that an op would go to if it faulted for good now."""
    if op.fallback and op.fallback.state == "waiting":
        return "replaced"
    stalls = run.start.on_fault == "suspend" and not run.stopped and not op.tolerated
    return "stalled" if stalls and is_failure else None


def fault(run: Run, op: Op, is_failure: bool = True) -> None:
    """S2 to S4, B3, U4."""
    if state := instead_of_a_fault(run, op, is_failure):
        run.world.reached[f"{state} op"] += 1
        withdraw(run, op, state)
        return
    _settle(run, op, "faulted")
    if op.tolerated:
        run.world.reached["tolerated fault"] += 1
        return
    if is_failure:
        run.failed_ops.append(op)
    if op.serves is None:
        for other in _doomed_by(run, op):
            _settle(run, other, "squashed", ("upstream", op.label))
        if is_failure and run.start.on_fault in ("halt", "cancel"):
            stop(run, "halted", op.label)
            run.must_cancel = run.start.on_fault == "cancel"
    give_up_on_fallbacks(run)


def _doomed_by(run: Run, faulted: Op) -> list[Op]:
    """S2, B1, B3."""
    doomed = [faulted]
    for gone in doomed:
        for op in run.those("waiting"):
            needs_it = gone in op.deps + (op.children or []) and not op.plan.always
            if op not in doomed and (needs_it or op.serves is gone):
                doomed.append(op)
    return sorted(doomed[1:], key=lambda op: op.place)


def give_up_on_fallbacks(run: Run) -> None:
    """B3: the ops that waited for them fault, in the order in which their fallbacks settled."""
    while run.lost_fallbacks and not run.world.is_refusing:
        lost = run.lost_fallbacks.pop(0)
        assert lost.serves is not None
        run.world.reached[f"{lost.state} fallback"] += 1
        fault(
            run, lost.serves, is_failure=lost in run.failed_ops or lost.cause[:1] == ("upstream",)
        )


def stop(run: Run, *cause: str) -> None:
    """S4, S5, L6, B1, U5: settle whatever is not running, in one canonical pass."""
    run.stopped = True
    for op in run.those("waiting", "queued", "backoff", "stalled"):
        if op.state == "stalled":
            run.world.reached["stop while stalled"] += 1
            run.failed_ops.append(op)
            _settle(run, op, "faulted")
        elif op.plan.always:
            run.world.reached["always op after a stop"] += 1
        elif op.attempts:
            run.world.reached["stop between attempts"] += 1
            _settle(run, op, "faulted")
        else:
            _settle(run, op, "squashed", cause)
    give_up_on_fallbacks(run)


def cancel_work(run: Run) -> None:
    """K5, B1, B5."""
    for op in run.ops:
        if op.working and not op.plan.always and not op.cut_short_by:
            if len(op.slot_sharers) > 1:
                run.world.reached["cancelled out of a group"] += 1
                op.cut_short_by = "cancellation"
                op.wake(None)
            else:
                run.world.reached["cancelled work"] += 1
                cut_short(run, op, "cancellation")


def cut_short(run: Run, op: Op, reason: str) -> None:
    """L5, K5. A prepare under way is not cancelled: the work ends when that has."""
    op.cut_short_by = reason
    if op.go_on:
        run.world.next_inputs.append(partial(op.wake, None))
