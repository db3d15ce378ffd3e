"""Judge traces by what happened alone. Nothing here knows the state machine.

Several inputs may share a timestamp, so a law is broken only if no order of them explains it.

The laws of a run apply to each trace, and those of a port to all runs that shared it. A run that
is missing can only have taken more slots and more of a rate. So limits and queue order are judged
on any set of runs. Laws that would take its place for empty need them all.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from issue_spec.laws import capacity, failures, journal, ops, order
from issue_spec.laws.latest import latest_of_each
from issue_spec.laws.run import Run, Violation
from issue_spec.laws.usage import Visit, usages_of
from issue_spec.trace import Trace

MOST_OPS_IN_A_PATTERN = 16

Law = Callable[[Run], Iterable[Violation]]


def _is_eventful(run: Run) -> bool:
    """Whether anything happened but that each op retired, by its first attempt if it had one."""
    trace = run.trace
    if trace.status != "succeeded" or trace.failures or trace.pauses or trace.expired:
        return True
    if (trace.primary, trace.aborted_ns, trace.cancelled_ns, trace.deadline_ns) != (None,) * 4:
        return True
    for op in run.ops.values():
        if op.status != "retired" or op.pauses or op.stalled_ns or op.refusal or op.cause:
            return True
        if op.attempts and (len(op.attempts) > 1 or op.attempts[0].ending != "returned"):
            return True
    return False


def _has_options(run: Run) -> bool:
    for op in run.ops.values():
        if op.skipped or op.fan_out or op.always or op.other_ports or op.batch or op.refusal:
            return True
        if (op.fallback, op.fell_back_ns, op.max_wait_ns) != (None,) * 3:
            return True
        for attempt in op.attempts:
            if attempt.group:
                return True
    return False


def _has_entries(run: Run) -> bool:
    trace = run.trace
    if trace.effects or trace.prepared or trace.committed or trace.compensated:
        return True
    return any(op.undo for op in run.ops.values())


def _pattern(run: Run) -> object:
    """All that the laws read of an uneventful run with no options or entries.

    They only compare its times, so those are given as ranks. Runs with one pattern are judged once.
    """
    trace = run.trace
    times: list[int | None] = [0, trace.wall_ns]
    parts: list[object] = [trace.window, trace.issued, trace.settled]
    for label, op in run.ops.items():
        port = trace.ports.get(op.port)
        parts += label, op.port, port and port.adopted, op.deps, op.priority, op.parent, op.refused
        times += op.ready_ns, op.issued_ns, op.settled_ns
        parts += op.conditional, len(op.attempts)
        for it in op.attempts:
            times += it.queued_ns, it.issued_ns, it.ended_ns, it.backoff_until_ns
    distinct = sorted({at_ns for at_ns in times if at_ns is not None})
    return *parts, *[None if at_ns is None else bisect_left(distinct, at_ns) for at_ns in times]


@cache
def _laws_for(is_eventful: bool, has_options: bool, has_entries: bool) -> list[Law]:
    """The laws that such a run could break. Most runs can break few."""
    laws: list[Law] = [
        ops.one_settlement_each,
        ops.orders_follow_time,
        ops.stages_follow_each_other,
        ops.deps_before_issue,
        ops.admitted_when_there_is_room,
        ops.window_never_exceeded,
        ops.admitted_in_order,
        order.issued_in_order_of_joining,
    ]
    if is_eventful or has_options:
        laws += [
            ops.retries_keep_their_terms,
            ops.waits_keep_their_limit,
            ops.leases_are_for_one_port,
            ops.skipped_for_a_reason,
            ops.fallbacks_follow_their_ops,
            capacity.batched_ops_issue_in_groups,
        ]
    if is_eventful:
        laws += [
            ops.pauses_drain_the_run,
            failures.faults_squash_their_dependents,
            failures.squashes_have_a_cause,
            failures.squashed_in_canonical_order,
            failures.nothing_issues_after_a_stop,
            failures.deadlines_are_kept,
            failures.cancelled_for_a_reason,
            failures.faults_stall_until_resumed,
            failures.status_is_the_first_that_applies,
            failures.primary_is_the_first_failure,
        ]
    if is_eventful or has_entries:
        laws += [failures.every_failure_is_kept]
    if has_entries:
        laws += [
            journal.lists_match_the_calls,
            journal.prepared_in_order,
            journal.committed_in_order,
            journal.nothing_left_prepared,
            journal.calls_come_in_their_turn,
            journal.failed_attempts_are_undone,
            journal.returned_work_can_be_undone,
            journal.calls_keep_their_policy,
            journal.parallel_follows_the_graph_back,
        ]
    return laws


# Each process that shares a port has a queue of its own, and their server dates the charges.
SHARED_LAWS = (capacity.slots_never_exceeded, capacity.holds_are_kept)
PORT_LAWS = (
    *SHARED_LAWS,
    capacity.keys_keep_to_their_share,
    capacity.rates_never_exceeded,
    order.first_come_first_served,
    order.priorities_hold_across_keys,
    order.the_least_served_goes_first,
    order.no_slot_is_left_free,
    capacity.full_queues_shed,
    capacity.groups_are_one_attempt,
    capacity.groups_keep_their_caps,
    capacity.groups_wait_until_they_are_due,
)


def check_traces(traces: Iterable[Trace], *, complete: bool | None = None) -> list[Violation]:
    """The laws that `traces` break, by run and then by time.

    `complete` says whether they include every run that shared their ports. Only then can a slot
    be known to be free. By default traces from a virtual clock do, and those from a real one don't.
    """
    violations: list[Violation] = []
    usable = []
    lawful: set[object] = set()
    for number, trace in enumerate(traces):
        run = Run(number, trace)
        has = _is_eventful(run), _has_options(run), _has_entries(run)
        pattern = None if any(has) or len(run.ops) > MOST_OPS_IN_A_PATTERN else _pattern(run)
        if pattern in lawful:
            usable.append(run)
        elif unknown := list(ops.names_are_known(run)):
            violations += unknown
        else:
            usable.append(run)
            found = [violation for law in _laws_for(*has) for violation in law(run)]
            violations += found
            if pattern is not None and not found:
                lawful.add(pattern)
    violations += _judge_ports(latest_of_each(usable), complete)
    violations += ops.nested_runs_keep_to_their_ops(usable)
    return sorted(dict.fromkeys(violations), key=lambda found: (found.run, found.at_ns))


def _judge_ports(runs: Iterable[Run], complete: bool | None) -> Iterator[Violation]:
    unhindered: defaultdict[Run, set[str]] = defaultdict(set)
    lone_waits: list[tuple[Visit, int, int]] = []
    for usage in usages_of(runs, complete):
        # An adopted limiter has its own order, and a size and other users that no trace shows.
        if not usage.adopted:
            for law in SHARED_LAWS if usage.shared and not usage.virtual else PORT_LAWS:
                yield from law(usage)
            lone_waits += order.lone_waits_with_room(usage)
            for visit in order.issued_on_joining(usage):
                unhindered[visit.run].add(visit.label)
    yield from order.served_when_all_have_room(lone_waits)
    for run, labels in unhindered.items():
        yield from order.one_input_issues_in_order(run, labels)
