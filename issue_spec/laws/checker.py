"""Apply the laws of one run to each trace, and the laws of a port to all runs that shared it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from issue_spec.laws import (
    admission,
    attempts,
    batches,
    branches,
    journal,
    nesting,
    order,
    ports,
    record,
    squashes,
    stops,
    undo,
    verdict,
)
from issue_spec.laws.run import Run, Violation
from issue_spec.trace import Trace

RUN_LAWS = (
    record.one_settlement_each,
    record.orders_follow_time,
    record.stages_follow_each_other,
    attempts.retries_keep_their_terms,
    attempts.waits_keep_their_limit,
    attempts.leases_are_for_one_port,
    branches.deps_before_issue,
    branches.skipped_for_a_reason,
    branches.fallbacks_follow_their_ops,
    admission.window_never_exceeded,
    admission.admitted_when_there_is_room,
    admission.admitted_in_order,
    order.issued_in_order_of_joining,
    admission.pauses_drain_the_run,
    squashes.faults_squash_their_dependents,
    squashes.squashes_have_a_cause,
    squashes.squashed_in_canonical_order,
    squashes.nothing_issues_after_a_stop,
    stops.deadlines_are_kept,
    stops.cancelled_for_a_reason,
    stops.faults_stall_until_resumed,
    batches.batched_ops_issue_in_groups,
    verdict.status_is_the_first_that_applies,
    verdict.primary_is_the_first_failure,
    verdict.every_failure_is_kept,
    journal.lists_match_the_calls,
    journal.prepared_in_order,
    journal.committed_in_order,
    journal.nothing_left_prepared,
    journal.calls_come_in_their_turn,
    journal.failed_attempts_are_undone,
    undo.returned_work_can_be_undone,
    undo.calls_keep_their_policy,
    undo.parallel_follows_the_graph_back,
)


def check_traces(traces: Iterable[Trace], *, complete: bool | None = None) -> list[Violation]:
    """The laws that `traces` break, by run and then by time.

    `complete` says whether they include every run that shared their ports. Only then can a slot
    be known to be free. By default traces from a virtual clock do, and those from a real one don't.
    """
    violations: list[Violation] = []
    usable = []
    for number, trace in enumerate(traces):
        run = Run(number, trace)
        if unknown := list(record.names_are_known(run)):
            violations += unknown
            continue
        usable.append(run)
        for law in RUN_LAWS:
            violations += law(run)
    violations += ports.judge(_latest_of_each(usable), complete)
    violations += nesting.judge(usable)
    return sorted(dict.fromkeys(violations), key=lambda found: (found.run, found.at_ns))


def _latest_of_each(runs: list[Run]) -> list[Run]:
    """Leave out a suspended or recalled trace that another extends, or its slots count twice."""
    suspended: defaultdict[int, deque[Run]] = defaultdict(deque)
    extended = set()
    for run in sorted(runs, key=_progress):
        history = _history(run.trace)
        for mark in reversed(history):
            earlier = suspended.get(mark)
            if earlier and _progress(earlier[0]) < _progress(run):
                extended.add(earlier.popleft())
                break
        if _is_suspended(run):
            suspended[history[-1]].append(run)
    recalled = Counter(_success(run) for run in runs if _may_be_recalled(run))
    for run in runs if recalled else ():
        if run.trace.status == "succeeded" and recalled[mark := _success(run)]:
            recalled[mark] -= 1
            extended.add(run)
    return [run for run in runs if run not in extended]


def _may_be_recalled(run: Run) -> bool:
    """M6: whether the run was aborted only once it had done all that success takes."""
    trace = run.trace
    if trace.aborted_ns is None:
        return False
    ends = [op.settled_ns or 0 for op in run.ops.values()]
    ends += [effect.commit.ended_ns for effect in trace.effects if effect.commit]
    return trace.aborted_ns >= max(ends, default=0)


def _success(run: Run) -> int:
    return hash((_history(run.trace)[-1], run.trace.committed))


def _progress(run: Run) -> tuple[int, bool, int]:
    """It grows with each trace of a run. One that stalls again has settled nothing more (U5)."""
    return len(run.trace.settled), not _is_suspended(run), len(run.trace.pauses)


def _is_suspended(run: Run) -> bool:
    return run.trace.status == "suspended"


def _history(trace: Trace) -> list[int]:
    """A mark for the run's start and for each settlement, which stands for all up to then."""
    ports = [port.id for port in trace.ports.values()]
    marks = [hash((trace.started_ns, trace.name, trace.key, *ports))]
    for label in trace.settled:
        if op := trace.ops.get(label):
            marks.append(hash((marks[-1], label, op.issued_ns, op.settled_ns, op.pauses)))
    return marks
