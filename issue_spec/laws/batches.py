"""Batched ops issue in groups that fit their batch, and no sooner than those are due."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

from issue_spec.laws.run import Run, Violation
from issue_spec.laws.usage import Holding, Usage


def batched_ops_issue_in_groups(run: Run) -> Iterator[Violation]:
    """B4, B5: just these ops do, in groups no larger than the batch, with no effects or pauses."""
    with_effects = {effect.op for effect in run.trace.effects}
    for label, op in run.ops.items():
        for attempt in op.attempts:
            size = attempt.group.size if attempt.group else 0
            if size > (allowed := op.batch.size if op.batch else 0):
                message = f"issued in a group of {size}, and its batch allows {allowed}"
                yield run.broke("B4", label, attempt.issued_ns, message)
            elif op.batch and not size and attempt.issued_ns is not None:
                yield run.broke(
                    "B4", label, attempt.issued_ns, "is batched, but issued in no group"
                )
        if op.batch and (op.pauses or label in with_effects):
            yield run.broke("B5", label, op.settled_ns, "is batched, but had an effect or paused")


def groups_are_one_attempt(usage: Usage) -> Iterator[Violation]:
    """B4, B5: a group's ops issue together, with one batch and timeout, and one of them leads."""
    for holding in usage.holdings:
        visit, members = holding.visit, holding.members
        if (group := visit.attempt.group) is None:
            continue
        kinds = {
            (it.op.batch, it.op.timeout_ns, it.attempt.group.size)
            for it in members
            if it.attempt.group
        }
        leaders = sum(member.leads for member in members)
        if len(members) > group.size or (usage.complete and not holding.is_whole):
            message = f"its group has {group.size} ops, but {len(members)} issued in it"
            yield visit.broke("B5", visit.left_ns, message)
        elif len(kinds) > 1 or leaders > 1 or (holding.is_whole and not leaders):
            message = "its group's ops do not have one batch, timeout and size, and one leader"
            yield visit.broke("B5", visit.left_ns, message)


def groups_wait_until_they_are_due(usage: Usage) -> Iterator[Violation]:
    """B4: a group that is not full waits its batch's `max_wait`, unless it has lost some ops."""
    if not usage.complete or usage.shared:  # A lease is for the ops that waited when it was asked.
        return
    may_split = any(rate.unit for port in usage.known for rates in port.rates for rate in rates)
    losses = defaultdict(list)
    for visit in sorted(usage.visits, key=lambda visit: visit.left_ns):
        if visit.op.batch is not None and (not visit.issued or may_split):
            losses[visit.op.batch].append(visit.left_ns)
    for holding in usage.holdings:
        visit = holding.visit
        if visit.op.batch is not None and _is_early(holding, losses[visit.op.batch], may_split):
            message = "issued before its group was full or had waited its batch's max_wait"
            yield visit.broke("B4", visit.left_ns, message)


def _is_early(holding: Holding, losses: list[int], includes_own: bool) -> bool:
    visit, members = holding.visit, holding.members
    batch, oldest_ns = visit.op.batch, min(member.queued_ns for member in members)
    lost = bisect_right(losses, visit.left_ns) - bisect_left(losses, oldest_ns)
    if batch is None or not holding.is_whole or lost > len(members) * includes_own:
        return False
    return len(members) < batch.size and visit.left_ns < oldest_ns + batch.max_wait_ns
