"""Exact squash sets: all that a fault, a halt or an abort must squash, and nothing else."""

from collections.abc import Iterator
from itertools import pairwise

from issue_spec.laws.run import Run, Violation, seconds
from issue_spec.laws.timeline import NEVER
from issue_spec.trace import Cause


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
