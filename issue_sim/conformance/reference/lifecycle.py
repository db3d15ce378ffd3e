"""A run's start, abort, suspension and end (S5, S6, J4, J5, P2 to P4, K5, U5)."""

from functools import partial

from issue_sim.conformance.reference.admitting import admit, back_off
from issue_sim.conformance.reference.flows import Flow, drive
from issue_sim.conformance.reference.ops import ADMITTED, SETTLED
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.settling import cancel_work, stop


def begin(run: Run) -> None:
    """At the start, and on resuming."""
    clock = run.world.clock
    if run.deadline is not None and run.deadline > clock.now:
        run.deadline_timer = clock.set(run.deadline, partial(_reach_deadline, run))
    _go_on_counting_backoffs(run)
    hear_signal(run)
    if run.deadline is not None and run.deadline <= clock.now:
        run.world.reached["resumed too late"] += 1
        _abort(run)


def hear_signal(run: Run) -> None:
    """S5. A suspended run does not listen."""
    if run.signal_aborted and run.phase in ("active", "closing"):
        _abort(run)


def _abort(run: Run) -> None:
    run.world.concern(run.start.run)
    if run.aborted or run.abandoned:
        return
    doing = {op.state for op in run.those(*ADMITTED)}
    doing |= {stage for stage, _ in run.journal.calls.values()}
    run.world.reached.update(f"abort during {what}" for what in doing)
    run.aborted = True
    stop(run, "aborted")


def _reach_deadline(run: Run) -> None:
    """K5."""
    run.world.reached["deadline"] += 1
    _abort(run)
    admit(run)
    cancel_work(run)


def resume(run: Run, new_signal: bool) -> None:
    """P4, U5."""
    run.world.reached["resume"] += 1
    run.phase, run.pausing = "active", []
    run.signal_aborted = run.signal_aborted and not new_signal
    begin(run)
    for op in run.those("stalled"):
        run.world.reached["resume of a stalled op"] += 1
        op.state, op.attempts_before_stall = "waiting", op.attempts


def abandon(run: Run) -> None:
    run.world.reached["abandon"] += 1
    run.phase, run.pausing, run.abandoned, run.deadline = "active", [], True, None
    _go_on_counting_backoffs(run)
    stop(run, "abandoned")


def _go_on_counting_backoffs(run: Run) -> None:
    for op in run.those("backoff"):
        if op.backoff_until > run.world.clock.now:
            back_off(run, op, op.backoff_until)
        else:
            op.state = "waiting"


def review(run: Run) -> bool:
    """S6: see whether the run has come to rest. Tells whether that changed anything."""
    if run.phase != "active" or run.those("running"):
        return False
    if run.pausing or (run.those("stalled") and not run.those(*ADMITTED)):
        _end_drain(run)
    elif run.those(*SETTLED) == run.ops:
        run.phase = "closing"
        drive(_close(run))
    else:
        return False
    return True


def _end_drain(run: Run) -> None:
    """P2 to P4, B1."""
    if len(run.pausing) > 1:
        run.world.reached["double pause"] += 1
        run.failed_ops += sorted(run.pausing, key=lambda op: op.place)[1:]
    run.pausing = []
    for op in run.those("backoff"):
        run.world.clock.cancel(op.timer)
    if run.failures():
        stop(run, "halted", run.failures()[0])
    elif not run.stopped:
        run.phase = "suspended"
        run.world.clock.cancel(run.deadline_timer)
        stalled = tuple(op.label for op in run.those("stalled"))
        run.world.tell(run.start.run, "suspended", detail=stalled)
        return
    run.world.concern(run.start.run)
    _go_on_counting_backoffs(run)  # Lifting the pause does that just as resuming does.


def _close(run: Run) -> Flow:
    """J4, J5, U3."""
    journal = run.journal
    if run.status() == "succeeded":
        yield from journal.commit(lambda: run.aborted)
    if run.status() != "succeeded" and journal.policy.parallel:
        yield from journal.compensate_in_parallel()
    elif run.status() != "succeeded":
        yield from journal.compensate(journal.entries)
    run.phase = "ended"
    run.world.clock.cancel(run.deadline_timer)
    run.world.tell(run.start.run, run.status(), detail=tuple(run.failures()))
