"""The order in which ports serve: by priority, keys in turn, and then by joining."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from issue_spec.laws.run import Run, Violation
from issue_spec.laws.timeline import NEVER, Wait, overtakings
from issue_spec.laws.usage import Usage, Visit


def first_come_first_served(usage: Usage) -> Iterator[Violation]:
    """I3, L1, L3: within a key only a higher priority overtakes, also between runs."""
    for visits in usage.waits_by_key.values():
        waits = [it.wait(-it.priority, it.queued_ns) for it in visits if it.keeps_its_place]
        served = [
            # K8: one that insists goes ahead of its priority.
            it.wait(-it.priority, -NEVER if it.is_on_several else it.queued_ns)
            for it in visits
            if _was_served(usage, it)
        ]
        for wait, passed in overtakings(waits, served):
            visit = wait.who
            yield jumped_queue(
                visit.run, visit.label, visit.attempt.issued_ns, _name(passed, visit)
            )


def keys_take_turns(usage: Usage) -> Iterator[Violation]:
    """K1, K2: a key is passed over only for a higher priority, or while it is at its limit."""
    if len(usage.waits_by_key) < 2 or (usage.per_key and not usage.complete):
        return
    # A missing run may have had its key's turn, and so may an op that is not always in the queue.
    knows_turns = usage.complete and all(visit.keeps_its_place for visit in usage.visits)
    lanes = defaultdict(list)
    for visit in usage.waits:
        lanes[visit.run.trace.key, visit.priority].append(visit)
    freed = defaultdict(list)
    for holding in usage.holdings if usage.per_key else ():
        if holding.visit.leads:
            freed[holding.visit.run.trace.key, holding.visit.priority].append(holding.ended_ns)
    waits: list[Wait[Visit]] = []
    served: list[Wait[Visit]] = []
    for (key, priority), visits in lanes.items():
        if knows_turns:
            waits += _latest_turns(visits, freed[key, priority])
            served += _earliest_turns(visits, sorted(freed[key, priority]))
        else:
            waits += [it.wait(-priority) for it in visits if it.keeps_its_place]
            served += [it.wait(-priority) for it in visits if _was_served(usage, it)]
    for wait, passed in overtakings(waits, served):
        visit, key = wait.who, passed.run.trace.key
        if key != visit.run.trace.key and not usage.may_be_at_its_limit(key, wait.until_ns):
            yield visit.broke("K1", wait.until_ns, f"issued when it was the turn of key {key!r}")


def _was_served(usage: Usage, visit: Visit) -> bool:
    """Whether it issued because this port had nothing that went before it."""
    return visit.issued and visit.leads and not (visit.is_on_several and usage.per_key)


def _latest_turns(lane: list[Visit], freed: list[int]) -> Iterator[Wait[Visit]]:
    """The spans in which a key surely waited, each ranked by when it may last have gone back."""
    moves = [(visit.left_ns, NEVER, visit) for visit in lane if visit.issued]
    moves += [(visit.queued_ns, visit.left_ns, visit) for visit in lane]
    moves += [(at_ns, NEVER, lane[0]) for at_ns in freed]
    since_ns = until_ns = -NEVER
    who = lane[0]
    for at_ns, left_ns, visit in sorted(moves, key=lambda move: move[:2]):
        if left_ns == NEVER and at_ns > until_ns:  # The key was not waiting.
            continue
        if left_ns == NEVER or at_ns >= until_ns:
            yield Wait((-who.priority, since_ns), since_ns, min(at_ns, until_ns), who)
            since_ns = at_ns
        if until_ns < left_ns < NEVER:
            until_ns, who = left_ns, visit
    yield Wait((-who.priority, since_ns), since_ns, until_ns, who)


def _earliest_turns(lane: list[Visit], freed: list[int]) -> Iterator[Wait[Visit]]:
    """Each issue, ranked by when its key had surely gone to the back."""
    began: dict[int, int] = {}
    since_ns = until_ns = -NEVER
    for visit in sorted(lane, key=lambda visit: visit.queued_ns):
        if visit.queued_ns > until_ns:
            since_ns = visit.queued_ns
        began[visit.queued_ns], until_ns = since_ns, max(until_ns, visit.left_ns)
    served_ns = -NEVER
    for visit in sorted((it for it in lane if it.issued), key=lambda visit: visit.left_ns):
        earlier = bisect_left(freed, visit.left_ns)
        freed_ns = freed[earlier - 1] if earlier else -NEVER
        yield visit.wait(-visit.priority, max(began[visit.queued_ns], served_ns, freed_ns))
        served_ns = visit.left_ns


def _name(passed: Visit, by: Visit) -> str:
    return repr(passed.label) + ("" if passed.run is by.run else " of another run")


def issued_in_order_of_joining(run: Run) -> Iterator[Violation]:
    """I3, L3: the orders of a trace show who overtook whom even where the times are equal."""
    by_port = defaultdict(list)
    for label in joining_order(run):
        by_port[run.ops[label].port].append(label)
    for port, labels in by_port.items():
        if not run.trace.ports[port].adopted:
            for first, second in pairwise(labels):
                if overtook(run, second, first):
                    yield jumped_queue(run, second, run.ops[second].issued_ns, repr(first))


def joining_order(run: Run) -> list[str]:
    """The ops that issued from the first queue they joined, in the likeliest order of joining."""
    keys = {
        label: (visits[0].queued_ns, run.ready_turn[label], -run.ops[label].priority)
        for label, visits in run.visits.items()
        if visits and visits[0].issued_ns is not None and label in run.issue_turn
        if run.follows_its_deps(label) and not (run.ops[label].batch or run.ops[label].other_ports)
    }
    return sorted(keys, key=keys.__getitem__)


def overtook(run: Run, second: str, first: str) -> bool:
    """Whether `second` issued before `first`, which precedes it in `joining_order`, for sure."""
    if run.issue_turn[first] < run.issue_turn[second]:
        return False
    lead = run.ops[first].priority - run.ops[second].priority
    if lead < 0:
        return False
    if run.detailed and run.visits[first][0].queued_ns < run.visits[second][0].queued_ns:
        return True
    return run.admits_as_ready or lead > 0 or run.ordinal[first] < run.ordinal[second]


def jumped_queue(run: Run, label: str, at_ns: int | None, passed: str) -> Violation:
    """The violation of queue order, worded alike by the laws that can find it."""
    return run.broke("I3", label, at_ns, f"issued before {passed}, which was ahead in the queue")


def issued_on_joining(usage: Usage) -> Iterator[Visit]:
    """The first visits that issued in the input that admitted them, as no other input could."""
    if usage.shared or usage.per_key or not all(it.keeps_its_place for it in usage.visits):
        return
    departures = {visit.ended_ns for visit in usage.visits}
    for visit in usage.issues:
        at_ns = visit.left_ns
        if visit.queued_ns != at_ns or visit.port.has_rates or visit.port.change_times:
            continue
        unbounded = visit.port.size_after(at_ns) == NEVER
        first = visit.attempt is visit.run.visits[visit.label][0]
        if first and (unbounded or (usage.complete and at_ns not in departures)):
            yield visit


def one_input_issues_in_order(run: Run, unhindered: set[str]) -> Iterator[Violation]:
    """I5: an op that did not have to wait issues before those that joined any queue after it."""
    first = None
    for label in joining_order(run):
        op = run.ops[label]
        if first is not None and run.ops[first].port != op.port and overtook(run, label, first):
            message = f"issued before {first!r}, which was admitted first and had a slot"
            yield run.broke("I5", label, op.issued_ns, message)
        if label in unhindered:
            first = label
