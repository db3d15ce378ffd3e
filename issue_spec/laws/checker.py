"""Apply the laws of one run to each trace, and the laws of a port to all runs that shared it."""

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
from issue_spec.laws.repeats import latest_of_each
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
    violations += ports.judge(latest_of_each(usable), complete)
    violations += nesting.judge(usable)
    return sorted(dict.fromkeys(violations), key=lambda found: (found.run, found.at_ns))
