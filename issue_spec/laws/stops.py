"""Deadlines, the cancelling of running work, and faults that stall a run."""

from bisect import bisect_left
from collections.abc import Iterator

from issue_spec.laws.run import Run, Violation, seconds
from issue_spec.laws.timeline import NEVER
from issue_spec.laws.verdict import failed_ops


def deadlines_are_kept(run: Run) -> Iterator[Violation]:
    """K5: a run is aborted and cancelled at its deadline, or when it is resumed after that."""
    trace = run.trace
    due_ns, aborted_ns = _or_never(trace.deadline_ns), _or_never(trace.aborted_ns)
    if trace.expired and not due_ns <= aborted_ns < NEVER:
        yield run.ended_wrongly("K5", "the run expired, but no deadline had passed at its abort")
    if trace.clock != "virtual":
        return
    for pause in run.suspensions:
        if _or_never(pause.suspended_ns) <= due_ns:
            due_ns = max(due_ns, _or_never(pause.ended_ns))
    if due_ns >= min(trace.wall_ns, _or_never(run.abandoned_ns)):
        return
    is_busy = any(visit.ended_ns > due_ns for visits in run.visits.values() for visit in visits)
    if aborted_ns > due_ns or (is_busy and _or_never(trace.cancelled_ns) > due_ns):
        message = f"the run was not aborted and cancelled at its deadline, {seconds(due_ns)}"
        yield run.ended_wrongly("K5", message)


def cancelled_for_a_reason(run: Run) -> Iterator[Violation]:
    """U4, K5, S7: work is cancelled at a failure if the policy says so, and else by an abort."""
    trace = run.trace
    cancelled_ns, aborted_ns = _or_never(trace.cancelled_ns), _or_never(trace.aborted_ns)
    cancels = trace.on_fault == "cancel"
    if cancelled_ns < (run.stop[0] if cancels else aborted_ns):
        yield run.ended_wrongly("U4", "the run's work was cancelled, with no abort or halt")
    for label, certain in failed_ops(run).items() if cancels else ():
        if certain and run.settled_ns(label) < cancelled_ns:
            message = "its failure did not cancel the running work"
            yield run.broke("U4", label, run.ops[label].settled_ns, message)
    for label, visits in run.visits.items():
        for visit in visits:
            if visit.ending == "aborted" and visit.ended_ns < min(aborted_ns, cancelled_ns):
                message = "was ended by an abort or a cancellation that had not happened"
                yield run.broke("S7", label, visit.ended_ns, message)


def faults_stall_until_resumed(run: Run) -> Iterator[Violation]:
    """U5: under that policy a fault stalls its op, until the run is resumed or stopped."""
    stalls = run.trace.on_fault == "suspend"
    # Only a failure of another kind can halt such a run, at a time that the trace does not give.
    may_halt = any(failure.kind != "op" for failure in run.trace.failures)
    stop_ns = run.stop[0] if stalls and not may_halt else 0
    resumings = sorted(_or_never(pause.ended_ns) for pause in run.suspensions)
    for label, op in run.ops.items():
        if op.status == "faulted" and not run.tolerated(label) and run.settled_ns(label) < stop_ns:
            yield run.broke("U5", label, op.settled_ns, "faulted where it should have stalled")
        for at_ns in op.stalled_ns:
            if not stalls or at_ns > run.stop[0]:
                message = "stalled, though its run does not suspend on a fault, or had stopped"
                yield run.broke("U5", label, at_ns, message)
            position = bisect_left(resumings, at_ns)
            resumed_ns = resumings[position] if position < len(resumings) else NEVER
            if any(at_ns < visit.queued_ns < resumed_ns for visit in op.attempts):
                yield run.broke("U5", label, at_ns, "stalled, and went on before any resuming")


def _or_never(at_ns: int | None) -> int:
    return NEVER if at_ns is None else at_ns
