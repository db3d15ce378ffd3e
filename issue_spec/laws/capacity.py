"""No port gives more than it has: slots, a key's share, rates, holds, its queue and batches."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise

from issue_spec.laws.run import NEVER, Run, Violation, seconds
from issue_spec.laws.sweeps import Amount, Level
from issue_spec.laws.usage import Holding, Key, KnownPort, Spending, Usage, Visit, slots_in_use
from issue_spec.limits import RateLimit, exact

# Rates, with the number of changes that led to them.
Rates = tuple[int, tuple[RateLimit, ...]]


def slots_never_exceeded(usage: Usage) -> Iterator[Violation]:
    """I3, L1, L4, K8: no issue takes a port over the size that it had at that time."""
    for visit, taken in _slots_at_each_issue(usage.holdings, usage.busy):
        if taken > (size := visit.port.largest_size(visit.left_ns)):
            message = (
                f"its issue makes {taken} slots in use on {visit.port.name!r}, which has {size}"
            )
            yield visit.broke("I3", visit.left_ns, message)


def keys_keep_to_their_share(usage: Usage) -> Iterator[Violation]:
    """K2: no issue gives a key more slots than the port's `per_key`."""
    for key, holdings in usage.holdings_by_key.items() if usage.per_key else ():
        for visit, taken in _slots_at_each_issue(holdings, slots_in_use(holdings)):
            if taken > usage.per_key:
                message = (
                    f"its issue gives key {key!r} {taken} slots of {visit.port.name!r}, "
                    f"which allows a key {usage.per_key}"
                )
                yield visit.broke("K2", visit.left_ns, message)


def _slots_at_each_issue(holdings: list[Holding], busy: Level) -> Iterator[tuple[Visit, Amount]]:
    to_come: defaultdict[int, int] = defaultdict(int)
    for visit, _, ended_ns in holdings:
        to_come[visit.left_ns] += visit.slots if ended_ns > visit.left_ns else 0
    at_first = dict(to_come)
    for visit, _, ended_ns in holdings:
        at_ns = visit.left_ns
        if ended_ns > at_ns:
            to_come[at_ns] -= visit.slots
            yield visit, busy.at(at_ns) - to_come[at_ns]
        else:  # Work that took no time may have gone before all the rest of its instant.
            yield visit, busy.at(at_ns) - at_first[at_ns] + visit.slots


def holds_are_kept(usage: Usage) -> Iterator[Violation]:
    """L4: nothing issues while a port is held."""
    for visit in usage.issues:
        if visit.port.has_timers and visit.left_ns < visit.port.held_until(visit.left_ns):
            yield visit.broke("L4", visit.left_ns, f"issued while {visit.port.name!r} was held")


def rates_never_exceeded(usage: Usage) -> Iterator[Violation]:
    """L2, L10, L11, K6, K7: no issue takes a rate over its limit, by the charges then known."""
    if not any(port.has_rates for port in usage.known):
        return
    history = RateHistory(usage)
    charges = cache(partial(usage.charges, at_most=False))
    buckets = cache(partial(Bucket, usage, at_most=False))
    instants = defaultdict(list)
    for holding in usage.holdings:
        instants[holding.visit.left_ns].append(holding)
    for at_ns, holdings in sorted(instants.items()):
        rates, counted_ns = history.in_force(holdings[0].visit, at_ns)
        for rate in dict.fromkeys(rates):
            payers = [it for it in holdings if it.charge(rate.unit) > 0]
            low = [it for it in payers if it.visit.leads and it.visit.priority < 0]
            if rate.burst is None:
                total = charges(rate.unit).total(max(counted_ns, at_ns - rate.per_ns + 1), at_ns)
            else:
                total = buckets(rate).used(history.unchanged_since(at_ns), at_ns)
            # Those that may use the reserve may have been the last of this instant.
            low_total = total - _sum(payers, rate) + _sum(low, rate)
            if payers and total > capacity_of(rate):
                yield _overspent("L2", payers[-1].visit, rate, total, capacity_of(rate))
            elif low and low_total > limit_outside_reserve(rate):
                yield _overspent("K6", low[-1].visit, rate, low_total, limit_outside_reserve(rate))


def capacity_of(rate: RateLimit) -> Amount:
    """The most that a rate allows at once."""
    return exact(rate.limit if rate.burst is None else rate.burst)


def limit_outside_reserve(rate: RateLimit) -> Amount:
    """K6: the most that a rate allows an op of negative priority."""
    return capacity_of(rate) * (1 - exact(rate.reserve))


class Bucket:
    """L10, L11: the most or the least that a bucket had used. Ask at times that never go back.

    The most is for the end of an instant, and the least for just after its last issue.
    """

    def __init__(self, usage: Usage, rate: RateLimit, *, at_most: bool) -> None:
        self._pace = Fraction(exact(rate.limit), rate.per_ns)
        self._at_most = at_most
        self._changes: defaultdict[int, list[Spending]] = defaultdict(list)
        changes = usage.changes(rate.unit, at_most=at_most)
        # A refund by a run that is missing would explain any excess.
        is_open = not usage.complete and any(it.is_correction and it.more < 0 for it in changes)
        for change in () if is_open else changes:
            self._changes[change.at_ns].append(change)
        self._floors = {
            at_ns: capacity_of(rate) - exact(lowering.headroom or 0)
            for port in (() if is_open else usage.known)
            for at_ns, lowering in port.lowerings
            if lowering.unit == rate.unit
        }
        self._coming = sorted({*self._changes, *self._floors}, reverse=True)
        self._used: Amount = 0
        self._at_ns = -NEVER

    def used(self, since_ns: int, at_ns: int) -> Amount:
        """What it had used, if it was full at `since_ns`."""
        if self._at_ns < since_ns:
            self._used = 0
        after_issues = None
        while self._coming and self._coming[-1] <= at_ns:
            if (moment := self._coming.pop()) >= since_ns:
                after_issues = self._pass(moment, since_ns)
        if after_issues is not None and self._at_ns == at_ns and not self._at_most:
            return after_issues
        return self._refilled(at_ns)

    def _refilled(self, at_ns: int) -> Amount:
        used = self._used - (at_ns - self._at_ns) * self._pace
        return used if used > 0 else 0

    def _pass(self, at_ns: int, since_ns: int) -> Amount:
        changes = self._changes.get(at_ns, ())
        charged = sum(it.more for it in changes if not it.is_correction)
        refunded = sum(it.more for it in changes if it.more < 0)
        raised = sum(
            max(it.more, 0) for it in changes if it.is_correction and it.date_ns >= since_ns
        )
        used = self._refilled(at_ns) + refunded
        used = (max(used, 0) if self._at_most else used) + charged
        floor = self._floors[at_ns] + refunded if at_ns in self._floors else 0
        self._at_ns, self._used = at_ns, max(used + raised, floor, 0)
        return used


def _sum(holdings: list[Holding], rate: RateLimit) -> Amount:
    return sum(holding.charge(rate.unit) for holding in holdings)


def _overspent(rule: str, visit: Visit, rate: RateLimit, total: Amount, limit: Amount) -> Violation:
    span = f"within {seconds(rate.per_ns)}" if rate.burst is None else "out of a bucket"
    message = (
        f"its issue makes {float(total):.12g} {rate.unit or 'issues'!r} {span} "
        f"on {visit.port.name!r}, which allows {float(limit):.12g}"
    )
    if rule == "K6":
        message += " outside its reserve"
    elif rate.burst is not None:
        rule = "L10"
    return visit.broke(rule, visit.left_ns, message)


class RateHistory:
    """K7: which rates a port had, as far as its runs saw. Equal ones are taken to have lasted."""

    def __init__(self, usage: Usage) -> None:
        seen: defaultdict[int, set[Rates]] = defaultdict(set)
        for visit in usage.issues:
            seen[visit.left_ns].add(visit.port.revisions[visit.port.rate_changes_by(visit.left_ns)])
        self._changes: defaultdict[int, set[tuple[Rates, Rates]]] = defaultdict(set)
        for port in usage.known:
            for at_ns, change in zip(port.rate_times, pairwise(port.revisions), strict=True):
                seen[at_ns].update(change)
                self._changes[at_ns].add(change)
        self._seen = seen
        self._times = sorted(seen)
        # For each of those times, the first since which no other rates were seen.
        self._since: list[int] = []
        for position, at_ns in enumerate(self._times):
            before_ns = self._times[max(position - 1, 0)]
            if len(seen[at_ns]) > 1:
                self._since.append(at_ns + 1)
            elif seen[at_ns] <= seen[before_ns]:
                self._since.append(self._since[-1] if position else -NEVER)
            else:
                self._since.append(at_ns)
        self._carried: dict[KnownPort, list[int]] = {}

    def in_force(self, visit: Visit, at_ns: int) -> tuple[tuple[RateLimit, ...], int]:
        """The rates that surely held at this issue, and the first date that they surely counted."""
        if len(self._seen[at_ns]) > 1:
            return (), at_ns
        port = visit.port
        if port not in self._carried:
            self._carried[port] = list(self._carry(visit))
        position = port.rate_changes_by(at_ns)
        return port.rates[position], min(self.unchanged_since(at_ns), self._carried[port][position])

    def _carry(self, visit: Visit) -> Iterator[int]:
        """For each of the rates that one run saw, the first date that they took over."""
        port, started_ns = visit.port, visit.run.trace.started_ns
        resumings = {started_ns + (pause.ended_ns or 0) for pause in visit.run.suspensions}
        since_ns = NEVER
        yield since_ns
        for at_ns, old in zip(port.rate_times, port.revisions, strict=False):
            # One change may stand for all those of a suspension, and several hide their order.
            if at_ns in resumings or len(self._changes[at_ns]) > 1:
                since_ns = NEVER
            else:
                position = bisect_right(self._times, at_ns - 1) - 1
                if position >= 0 and self._seen[self._times[position]] == {old}:
                    since_ns = min(since_ns, self._since[position])
                longest_ns = max((rate.per_ns for rate in old[1]), default=0)
                since_ns = max(since_ns, at_ns - longest_ns + 1)
            yield since_ns

    def unchanged_since(self, at_ns: int) -> int:
        """The first time since which no other rates were seen."""
        return self._since[bisect_right(self._times, at_ns) - 1]


# A port with `max_pending` sheds the ops that find its queue full, and no others


class Crowd:
    """How many ops of other runs waited with an op's key, at its priority or a higher one."""

    def __init__(self, spans: Iterable[tuple[Visit, int, int]]) -> None:
        grouped: defaultdict[Key | Run, defaultdict[int, list[tuple[int, int, int]]]]
        grouped = defaultdict(lambda: defaultdict(list))
        for visit, since_ns, until_ns in spans:
            for whose in (visit.run.trace.key, visit.run):
                grouped[whose][visit.priority].append((since_ns, until_ns, 1))
        self._levels = {
            whose: {priority: Level.of_spans(own) for priority, own in by_priority.items()}
            for whose, by_priority in grouped.items()
        }

    def around(self, visit: Visit, at_ns: int) -> int:
        return self._count(visit.run.trace.key, visit, at_ns) - self._count(visit.run, visit, at_ns)

    def _count(self, whose: Key | Run, visit: Visit, at_ns: int) -> int:
        levels = self._levels.get(whose, {}).items()
        return int(sum(level.at(at_ns) for priority, level in levels if priority >= visit.priority))


def full_queues_shed(usage: Usage) -> Iterator[Violation]:
    """K3: just the ops that find a full queue are shed. Ops on several ports are not judged."""
    visits = [visit for visit in usage.waits if not visit.is_undo]
    single = [visit for visit in visits if not visit.is_on_several]
    if all(it.port.trace.max_pending is None and it.op.refusal != "queue_full" for it in single):
        return
    surely = Crowd((visit, visit.queued_ns + 1, visit.left_ns) for visit in single)
    perhaps = Crowd((visit, visit.queued_ns, visit.left_ns + 1) for visit in visits)
    for visit in single:
        limit, name = visit.port.trace.max_pending, visit.port.name
        if visit.op.refusal == "queue_full" and visit.attempt is visit.run.visits[visit.label][-1]:
            has_room = limit is None or (
                usage.complete and perhaps.around(visit, visit.left_ns) < limit
            )
            if has_room or visit.issued:
                message = f"was shed though the queue of {name!r} had room, unless runs are missing"
                yield visit.broke("K3", visit.left_ns, message)
        elif limit is not None and visit.queued_ns < visit.left_ns:
            count = surely.around(visit, visit.queued_ns)
            if count >= limit:
                message = f"waited behind {count} ops of other runs on {name!r}, and was not shed"
                yield visit.broke("K3", visit.queued_ns, message)


# Batched ops issue in groups that fit their batch, and no sooner than those are due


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
                message = "is batched, but issued in no group"
                yield run.broke("B4", label, attempt.issued_ns, message)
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


def groups_keep_their_caps(usage: Usage) -> Iterator[Violation]:
    """B7, B8: several ops stay within their batch's `max_spend`, and later retries are halved."""
    for visit, members, _ in usage.holdings:
        batch, group = visit.op.batch, visit.attempt.group
        if batch is None or group is None or group.size < 2:
            continue
        if (size := min(it.batch_size for it in members)) < group.size <= batch.size:
            message = f"issued in a group of {group.size}, though halving allows {size}"
            yield visit.broke("B8", visit.left_ns, message)
        for unit, cap in batch.max_spend:
            if sum(it.spend(unit) for it in members) > exact(cap):
                message = f"its group spends more than its batch's {cap:.12g} {unit!r}"
                yield visit.broke("B7", visit.left_ns, message)


def groups_wait_until_they_are_due(usage: Usage) -> Iterator[Violation]:
    """B4: a group that is not full waits its `max_wait`, unless it may have had other ops."""
    if not usage.complete:
        return
    joined, left = defaultdict(list), defaultdict(list)
    for visit in usage.visits:
        if visit.op.batch is not None:
            joined[visit.op.batch].append(visit.queued_ns)
            left[visit.op.batch].append(visit.left_ns)
    for times in (*joined.values(), *left.values()):
        times.sort()
    for visit, members, _ in usage.holdings:
        batch, oldest_ns = visit.op.batch, min(member.queued_ns for member in members)
        if batch is not None and visit.left_ns < oldest_ns + batch.max_wait_ns:
            seen = bisect_right(joined[batch], visit.left_ns) - bisect_left(left[batch], oldest_ns)
            caps = (
                sum(it.spend(unit) for it in members) >= exact(cap) for unit, cap in batch.max_spend
            )
            if seen == len(members) < visit.batch_size and not any(caps):
                message = "issued before its group was full or had waited its batch's max_wait"
                yield visit.broke("B4", visit.left_ns, message)
