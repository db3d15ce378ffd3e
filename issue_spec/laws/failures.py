"""The laws of a run that goes wrong: what is squashed, cancelled or stalled, and how it ends."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from issue_spec.laws.run import NEVER, Run, Violation, or_never, seconds
from issue_spec.trace import Cause, FailureTrace

# All that a fault, a halt or an abort must squash, and nothing else


def faults_squash_their_dependents(run: Run) -> Iterator[Violation]:
    """S2: at once, and with a cause that names the op which faulted."""
    for label, op in run.ops.items():
        dep = _first_lost_dep(run, label)
        if dep is None:
            continue
        at_ns = run.settled_ns(dep)
        if op.status != "squashed" or run.settled_ns(label) > at_ns:
            message = f"was not squashed when its dep {dep!r} was {run.ops[dep].status}"
            yield run.broke("S2", label, run.ops[dep].settled_ns, message)
        elif run.detailed and (cause := _cause_from_upstream(run, label)) and cause != op.cause:
            yield run.broke("S2", label, op.settled_ns, f"its cause should name {cause.label!r}")


def _first_lost_dep(run: Run, label: str) -> str | None:
    op = run.ops[label]
    if op.always or (op.skipped and run.is_spare(label)):
        return None
    lost = [dep for dep in op.deps if run.ops[dep].status != "pending" and not run.delivered(dep)]
    return min(lost, key=lambda dep: run.settle_turn.get(dep, NEVER), default=None)


def _cause_from_upstream(run: Run, label: str) -> Cause | None:
    """The cause that S2 gives an op, if a fault reached it before anything else settled it."""
    dep = _first_lost_dep(run, label)
    if dep is None or run.settle_turn.get(dep, NEVER) > run.settle_turn.get(label, NEVER):
        return None
    if run.ops[dep].status == "faulted":
        by_stop = run.between_attempts(dep) or run.ops[dep].stalled_ns
        return None if by_stop else Cause("upstream", dep)
    cause = run.ops[dep].cause
    return cause if cause and cause.kind == "upstream" else None


def squashes_have_a_cause(run: Run) -> Iterator[Violation]:
    """S3: an op is squashed, or denied its retry, only by a fault upstream or its run's stop."""
    stops = _stops(run)
    stop_times = set(stops.values())
    for label, op in run.ops.items():
        if op.status == "faulted" and run.between_attempts(label):
            if op.always or op.settled_ns not in stop_times:
                yield run.broke("L6", label, op.settled_ns, "was denied its retry for no reason")
        elif op.status == "squashed" and not _may_be_squashed(run, label, stops):
            message = "was squashed, but no fault upstream, halt or abort accounts for it"
            yield run.broke("S3", label, op.settled_ns, message)


def _stops(run: Run) -> dict[Cause, int]:
    """The causes with which this run could squash all its unissued ops, and when."""
    trace = run.trace
    stops = {}
    if (at_ns := _halted_by_a_drain(run)) is not None:
        for failure in trace.failures[: None if run.may_outlast_a_drain else 1]:
            stops[Cause("halted", failure.label)] = at_ns
    if trace.on_fault in ("halt", "cancel"):
        for label, op in run.ops.items():
            if op.status == "faulted" and run.settled_ns(label) == run.stop[0]:
                stops[Cause("halted", label)] = run.stop[0]
    if trace.aborted_ns is not None:
        stops[Cause("aborted")] = trace.aborted_ns
    if run.abandoned_ns is not None:
        stops[Cause("abandoned")] = run.abandoned_ns
    return stops


def _halted_by_a_drain(run: Run) -> int | None:
    """P2, U5: when the run came to rest with a failure, if that may have happened."""
    drains = [pause for pause in run.trace.pauses if pause.suspended_ns is None]
    stalled = [label for label, op in run.ops.items() if op.stalled_ns]
    if not run.trace.failures or not (drains or stalled):
        return None
    visits = [visit for visits in run.visits.values() for visit in visits]
    if not run.may_outlast_a_drain:
        return max((visit.ended_ns for visit in visits), default=0)
    # Only its victims date this halt. Nothing can have been running across it.
    victims = [label for label, op in run.ops.items() if op.cause and op.cause.kind == "halted"]
    victims += [
        label
        for label, op in run.ops.items()
        if op.status == "faulted" and (run.between_attempts(label) or op.stalled_ns)
    ]
    at_ns = min(map(run.settled_ns, victims), default=NEVER)
    running = (it.issued_ns is not None and it.issued_ns < at_ns < it.ended_ns for it in visits)
    return None if any(running) else at_ns


def _may_be_squashed(run: Run, label: str, stops: dict[Cause, int]) -> bool:
    op = run.ops[label]
    at_ns = run.settled_ns(label)
    if op.cause is not None and op.cause.kind != "upstream":
        return stops.get(op.cause) == at_ns
    served = run.ops.get(run.stands_in_for.get(label, ""))
    if served and op.cause and (served.cause, served.settled_ns) == (op.cause, at_ns):
        return True
    dep = _first_lost_dep(run, label)
    if not run.detailed:
        return dep is not None or run.trace.status not in ("succeeded", "suspended")
    if dep is None or _cause_from_upstream(run, label) is None:
        return False
    return run.settled_ns(dep) == at_ns


def squashed_in_canonical_order(run: Run) -> Iterator[Violation]:
    """S2, S4, S5: ops with one cause settle lowest ordinal first."""
    squashed = [label for label in run.trace.settled if label in run.ops and run.ops[label].cause]
    for first, second in pairwise(squashed):
        op = run.ops[second]
        if op.cause == run.ops[first].cause and run.ordinal[second] < run.ordinal[first]:
            message = f"was squashed after {first!r}, against canonical order"
            yield run.broke("S2", second, op.settled_ns, message)


def nothing_issues_after_a_stop(run: Run) -> Iterator[Violation]:
    """S4, S5: a halt or an abort settles, at once, every op that is not running."""
    stop_ns, rule = run.stop
    if not run.detailed:
        # A squash that no fault explains is the only sign of a stop in such a trace.
        for label, op in run.ops.items():
            if op.status == "squashed" and _first_lost_dep(run, label) is None:
                stop_ns = min(stop_ns, run.settled_ns(label))
    for label, op in run.ops.items():
        if op.always or (op.fell_back_ns is not None and op.fell_back_ns <= stop_ns):
            continue
        if run.settled_ns(label) > stop_ns and not any(
            attempt.issued_ns is not None
            and attempt.issued_ns <= stop_ns
            and attempt.ended_ns == op.settled_ns
            for attempt in run.visits[label]
        ):
            message = f"was neither running nor settled when its run stopped at {seconds(stop_ns)}"
            yield run.broke(rule, label, op.settled_ns, message)


# Deadlines, cancelling and stalls


def deadlines_are_kept(run: Run) -> Iterator[Violation]:
    """K5: a run is aborted and cancelled at its deadline, or when it is resumed after that."""
    trace = run.trace
    due_ns, aborted_ns = or_never(trace.deadline_ns), or_never(trace.aborted_ns)
    if trace.expired and not due_ns <= aborted_ns < NEVER:
        yield run.ended_wrongly("K5", "the run expired, but no deadline had passed at its abort")
    if trace.clock != "virtual":
        return
    for pause in run.suspensions:
        if or_never(pause.suspended_ns) <= due_ns:
            due_ns = max(due_ns, or_never(pause.ended_ns))
    if due_ns >= min(trace.wall_ns, or_never(run.abandoned_ns)):
        return
    is_busy = any(visit.ended_ns > due_ns for visits in run.visits.values() for visit in visits)
    if aborted_ns > due_ns or (is_busy and or_never(trace.cancelled_ns) > due_ns):
        message = f"the run was not aborted and cancelled at its deadline, {seconds(due_ns)}"
        yield run.ended_wrongly("K5", message)


def cancelled_for_a_reason(run: Run) -> Iterator[Violation]:
    """U4, K5, S7: work is cancelled at a failure if the policy says so, and else by an abort."""
    trace = run.trace
    cancelled_ns, aborted_ns = or_never(trace.cancelled_ns), or_never(trace.aborted_ns)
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
    resumings = sorted(or_never(pause.ended_ns) for pause in run.suspensions)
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


# The status and the failures


def status_is_the_first_that_applies(run: Run) -> Iterator[Violation]:
    """S7: the status follows from the failures, the abort and the pauses."""
    trace = run.trace
    if not run.detailed:
        for label, op in run.ops.items():
            if op.status == "faulted" and trace.status in ("succeeded", "suspended"):
                yield run.broke("S7", label, op.settled_ns, f"faulted in a run that {trace.status}")
    elif trace.status != (expected := _status(run)):
        yield run.ended_wrongly("S7", f"the run's status is {trace.status}, not {expected}")


def _status(run: Run) -> str:
    trace = run.trace
    pause = trace.pauses[-1] if trace.pauses else None
    if run.abandoned_ns is not None:
        # Only the status says that a suspension was abandoned. Nothing may contradict it.
        ends = (it.ended_ns for op in run.ops.values() if not op.always for it in op.attempts)
        if max(ends, default=0) <= run.abandoned_ns:
            return "abandoned"
    if trace.failures:
        return "failed"
    if trace.aborted_ns is not None:
        return "aborted"
    return "suspended" if pause and pause.ended_ns is None else "succeeded"


def primary_is_the_first_failure(run: Run) -> Iterator[Violation]:
    """S8: ops' failures rank by ordinal, then the commit's, then the compensations'."""
    trace = run.trace
    if (trace.primary in run.ops) != (trace.status == "failed"):
        message = f"the run's status is {trace.status}, yet its primary is {trace.primary!r}"
        yield run.ended_wrongly("S8", message)
    elif trace.status == "failed" and trace.failures and trace.primary != trace.failures[0].label:
        message = f"the primary failure is {trace.primary!r}, not {trace.failures[0].label!r}"
        yield run.ended_wrongly("S8", message)
    places = _places(run)
    for first, second in pairwise(trace.failures):
        if _rank(places, second) < _rank(places, first):
            message = f"its failure outranks that of {first.label!r}"
            yield run.broke("S8", second.label, None, message)


def _places(run: Run) -> dict[str, tuple[int, int]]:
    """Each op's ordinal. A fallback comes behind the op that it stands in for (B3)."""
    places: dict[str, tuple[int, int]] = {}
    for label in reversed(list(run.ops)):
        served = places.get(run.stands_in_for.get(label, ""))
        places[label] = (run.ordinal[label], 0) if served is None else (served[0], served[1] + 1)
    return places


def _rank(places: dict[str, tuple[int, int]], failure: FailureTrace) -> tuple[int, ...]:
    if failure.kind in ("commit", "compensate"):
        return 1, failure.kind == "compensate"
    return 0, *places.get(failure.label, (0, 0))


def every_failure_is_kept(run: Run) -> Iterator[Violation]:
    """S8, J6, P3: the failures listed are the ones that happened."""
    if not run.detailed:
        return
    listed = dict.fromkeys(run.trace.failures)
    happened = dict(_failures(run))
    for failure, certain in happened.items():
        if certain and failure not in listed:
            rule = "P3" if failure.kind == "pause" else "S8"
            yield run.broke(rule, failure.label, None, f"its {failure.kind} failure is not kept")
    for failure in listed:
        if failure not in happened and failure.kind != "hook":
            message = f"its {failure.kind} failure did not happen"
            yield run.broke("S8", failure.label, None, message)


def _failures(run: Run) -> Iterator[tuple[FailureTrace, bool]]:
    """What may have failed the run, and whether it surely did."""
    for label, certain in failed_ops(run).items():
        yield FailureTrace("op", label), certain
    for effect in run.trace.effects:
        if not effect.prepare.ok:  # J2: only the user's error tells whether it is kept.
            yield FailureTrace("prepare", effect.op), False
        if effect.commit and not effect.commit.ok:
            yield FailureTrace("commit", effect.op), True
        if effect.compensate and not effect.compensate.ok:
            yield FailureTrace("compensate", effect.op), True
    if run.trace.on_fault != "halt" and run.trace.rules > 1:
        return
    pausing = [label for label in run.settle_turn if label in run.ops and run.ops[label].pauses]
    # Each suspension used up one pause, and the others all fell in the last drain. But a stall
    # suspends without one, and an `always` op can bring on a further drain.
    certain = run.trace.on_fault == "halt" and not run.may_outlast_a_drain
    last_drain = pausing[len(run.suspensions) :] if certain else pausing
    for label in sorted(last_drain, key=run.ordinal.__getitem__)[1:]:
        yield FailureTrace("pause", label), certain


def failed_ops(run: Run) -> dict[str, bool]:
    """The ops whose fault may be a failure, and whether it surely is."""
    failed: dict[str, bool] = {}
    for label, op in run.ops.items():
        if op.status != "faulted" or run.tolerated(label) or run.between_attempts(label):
            continue
        if op.fallback is not None and op.fell_back_ns is not None:
            cause = run.ops[op.fallback].cause
            if op.fallback in failed or (cause and cause.kind == "upstream"):
                failed[label] = failed.get(op.fallback, True)
        elif op.stalled_ns and not op.refused:  # Once resumed, it is between attempts.
            resumed = [it.ended_ns or 0 for it in run.suspensions if it.ended_ns is not None]
            resumed = resumed[: None if run.abandoned_ns is None else -1]
            failed[label] = max(resumed, default=-1) < op.stalled_ns[-1]
        elif op.refused or not op.attempts or op.attempts[-1].ending != "aborted":
            # A stop during the undo before a retry looks just like a last attempt.
            failed[label] = op.retry is None or run.settled_ns(label) < run.stop[0]
    return failed
