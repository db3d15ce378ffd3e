"""A port serves by priority, the least served key and then joining, and leaves no slot idle."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import pairwise
from operator import itemgetter

from issue_spec.laws.capacity import Bucket, capacity_of, limit_outside_reserve
from issue_spec.laws.run import NEVER, Run, Violation
from issue_spec.laws.sweeps import Amount, Area, Level, Line, Wait, overtakings
from issue_spec.laws.usage import Key, Usage, Visit
from issue_spec.limits import RateLimit, exact


def first_come_first_served(usage: Usage) -> Iterator[Violation]:
    """I3, L1, L3: within a key only a higher priority overtakes, also between runs."""
    for visits in usage.waits_by_key.values():
        waits = [it.wait(-it.priority, it.queued_ns) for it in visits if it.keeps_its_place]
        # K8: one that insists goes ahead of its priority.
        served = [wait for wait in waits if wait.who.issued] + [
            it.wait(-it.priority, -NEVER if it.is_on_several else it.queued_ns)
            for it in visits
            if not it.keeps_its_place and _was_served(usage, it)
        ]
        for wait, passed in overtakings(waits, served):
            visit = wait.who
            yield jumped_queue(
                visit.run, visit.label, visit.attempt.issued_ns, _name(passed, visit)
            )


def priorities_hold_across_keys(usage: Usage) -> Iterator[Violation]:
    """L3, K2: a key with a higher priority is passed over only while it is at its limit."""
    if len(usage.waits_by_key) < 2 or (usage.per_key and (usage.shared or not usage.complete)):
        return
    waits = [it.wait(-it.priority) for it in usage.waits if it.keeps_its_place]
    served = [it.wait(-it.priority) for it in usage.waits if _was_served(usage, it)]
    for wait, passed in overtakings(waits, served):
        visit, key = wait.who, passed.run.trace.key
        if key != visit.run.trace.key and not usage.may_be_at_its_limit(key, wait.until_ns):
            yield visit.broke("K1", wait.until_ns, f"issued when it was the turn of key {key!r}")


class Share:
    """What one key got of a port at one priority: slot time, or else rate time (K1)."""

    def __init__(self, visits: list[Visit], rates: tuple[RateLimit, ...]) -> None:
        self.key = visits[0].run.trace.key
        self.issues = [visit for visit in visits if visit.issued]
        self._by_rates = bool(rates)
        self._slots = Area.of_spans((it.left_ns, it.ended_ns, it.slots) for it in self.issues)
        self._rate_time = Level((it.left_ns, _rate_time(it, rates)) for it in self.issues if rates)
        self._departures = {visit.left_ns for visit in visits}
        # When it surely waited without a break.
        self._since: list[int] = []
        self._until: list[int] = []
        for visit in sorted(visits, key=lambda visit: (visit.queued_ns, -visit.left_ns)):
            if self._until and visit.queued_ns < self._until[-1]:
                self._until[-1] = max(self._until[-1], visit.left_ns)
            elif visit.queued_ns < visit.left_ns:
                self._since.append(visit.queued_ns)
                self._until.append(visit.left_ns)

    def waiting_since(self, at_ns: int) -> int:
        """Since when it had surely waited, if it did both before and after this instant."""
        position = bisect_left(self._since, at_ns) - 1
        return self._since[position] if position >= 0 and self._until[position] > at_ns else NEVER

    def waited_since(self, visit: Visit) -> int:
        """Since when it had surely waited as this visit issued, even if that was its last."""
        if visit.queued_ns == visit.left_ns:
            return self.waiting_since(visit.left_ns)
        return self._since[bisect_left(self._since, visit.left_ns) - 1]

    def began_to_wait(self, at_ns: int) -> bool:
        """Whether a wait since this instant surely was a new one."""
        return at_ns not in self._departures

    def between(self, since_ns: int, until_ns: int, *, at_most: bool) -> Amount:
        """Its service in a span. What it got in the two instants at its ends may count or not."""
        if not self._by_rates:
            return self._slots.up_to(until_ns) - self._slots.up_to(since_ns)
        before_ns, last_ns = (since_ns - 1, until_ns) if at_most else (since_ns, until_ns - 1)
        return self._rate_time.at(last_ns) - self._rate_time.at(before_ns)


def _rate_time(visit: Visit, rates: tuple[RateLimit, ...]) -> int:
    costs = [(1 if rate.unit is None else visit.spend(rate.unit), rate) for rate in rates]
    return max(-(-cost * rate.per_ns // exact(rate.limit)) for cost, rate in costs)


def the_least_served_goes_first(usage: Usage) -> Iterator[Violation]:
    """K1: no key is served that has had more than another since that one was level or behind."""
    if len(usage.waits_by_key) < 2 or not _shows_service(usage):
        return
    lanes: defaultdict[int, defaultdict[Key, list[Visit]]] = defaultdict(lambda: defaultdict(list))
    for visit in usage.waits:
        lanes[visit.priority][visit.run.trace.key].append(visit)
    for by_key in lanes.values():
        shares = [Share(visits, usage.known[0].rates[0]) for visits in by_key.values()]
        issues = [(visit, share) for share in shares for visit in share.issues]
        last: tuple[int, Share] | None = None
        last_of_another: tuple[int, Share] | None = None
        for visit, share in sorted(issues, key=lambda issue: issue[0].left_ns):
            at_ns = visit.left_ns
            if last is not None and last[1] is not share:
                last_of_another = last
            last = at_ns, share
            for since_ns, other in _times_level(shares, share, last_of_another, visit):
                own = share.between(since_ns, at_ns, at_most=False)
                if own > other.between(since_ns, at_ns, at_most=True):
                    yield visit.broke("K1", at_ns, f"issued when key {other.key!r} was less served")


def _times_level(
    shares: list[Share], share: Share, served: tuple[int, Share] | None, visit: Visit
) -> Iterator[tuple[int, Share]]:
    """Times at which another key had no more service than this one. Both have waited since."""
    own_ns, at_ns = share.waited_since(visit), visit.left_ns
    if served is not None and max(own_ns, served[1].waiting_since(at_ns)) < served[0]:
        yield served
    if len(shares) == 2:  # The second key to wait starts level with the first.
        other = shares[shares[0] is share]
        since_ns, second = max(
            (own_ns, share), (other.waiting_since(at_ns), other), key=itemgetter(0)
        )
        if since_ns < NEVER and second.began_to_wait(since_ns):
            yield since_ns, other


def _shows_service(usage: Usage) -> bool:
    """Whether the traces tell all service, and it is only slot time or only rate time."""
    first = usage.known[0].trace
    if not usage.complete or usage.per_key or usage.shared or (first.slots and first.rates):
        return False
    return all(
        (port.trace.slots, port.trace.rates, port.trace.changes) == (first.slots, first.rates, ())
        and not port.trace.unlisted
        for port in usage.known
    ) and all(
        it.run.trace.rules > 1 and it.keeps_its_place and not it.attempt.corrections
        for it in usage.visits
    )


def _was_served(usage: Usage, visit: Visit) -> bool:
    """Whether it issued because this port had nothing that went before it."""
    return visit.issued and visit.leads and not (visit.is_on_several and usage.per_key)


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
    if usage.shared or usage.per_key or not usage.is_one_queue:
        return
    departures = {visit.ended_ns for visit in usage.visits}
    for visit in usage.issues:
        at_ns = visit.left_ns
        if len(visit.run.trace.ports) < 2:  # I5 adds nothing to the order of one port.
            continue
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


# No op waits beside a slot that it could use. This needs every run of a bounded port.


class Room:
    """Whether a port could serve its head, whichever op that was. Times must never go back."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._waits = [visit for visit in usage.waits if visit.queued_ns < visit.left_ns]
        self._is_one_line = len(usage.waits_by_key) < 2 and all(
            visit.keeps_its_place for visit in self._waits
        )
        self._dearest = cache(lambda unit: self._hardest(partial(_charge, unit)))
        self._charges = cache(partial(usage.charges, at_most=True))
        self._buckets = cache(partial(Bucket, usage, at_most=True))
        self._is_unlisted = any(port.trace.unlisted for port in usage.known)
        # K8: where ops take it with other ports, one of a missing run may be insisting.
        self._is_combined = any(visit.is_on_several for visit in usage.visits)
        self._were_rates_set = any(port.rate_times or port.trace.revision for port in usage.known)

    @cached_property
    def _widest(self) -> Line[Visit]:
        return self._hardest(lambda visit: visit.slots)

    @cached_property
    def _lowest(self) -> Line[Visit]:
        return self._hardest(lambda visit: -visit.priority)

    def rank(self, visit: Visit) -> tuple[int, ...]:
        """Its place among the possible heads. With keys, groups or several ports, any may be it."""
        return (-visit.priority, visit.queued_ns) if self._is_one_line else ()

    def is_free(self, visit: Visit, at_ns: int) -> bool:
        """Whether nothing explains a wait beyond this instant. `visit` is one that waits."""
        usage, port = self._usage, visit.port
        size, rates = port.size_after(at_ns), port.rates[port.rate_changes_by(at_ns)]
        if usage.shared or self._is_unlisted:
            return False
        if not usage.complete and (size != NEVER or rates or usage.per_key or self._is_combined):
            return False
        widest = self._widest.head(at_ns, at_ns)
        if widest is None or usage.busy.at(at_ns) + widest.who.slots > size:
            return False
        is_held = at_ns < port.held_until(at_ns + 1)
        return not is_held and not any(self._may_block(rate, at_ns) for rate in rates)

    def _hardest(self, difficulty: Callable[[Visit], Amount]) -> Line[Visit]:
        return Line(visit.wait(*self.rank(visit), -difficulty(visit)) for visit in self._waits)

    def _may_block(self, rate: RateLimit, at_ns: int) -> bool:
        dearest, lowest = (it.head(at_ns, at_ns) for it in (self._dearest(rate.unit), self._lowest))
        is_low = lowest is not None and lowest.who.priority < 0
        limit = limit_outside_reserve(rate) if is_low else capacity_of(rate)
        charge = min(_charge(rate.unit, dearest.who), capacity_of(rate)) if dearest else 0
        if rate.burst is None:
            used = self._charges(rate.unit).total(at_ns - rate.per_ns + 1, at_ns)
        else:
            used = NEVER if self._were_rates_set else self._buckets(rate).used(-NEVER, at_ns)
        return charge > 0 and used + charge > limit


def _charge(unit: str | None, visit: Visit) -> Amount:
    """The most that serving it may cost. A group takes along as much as the rate allows (B4)."""
    return 1 if unit is None else NEVER if visit.op.batch else visit.spend(unit)


def no_slot_is_left_free(usage: Usage) -> Iterator[Violation]:
    """I3, L1, L2, K2, B4: the head of a queue waits only for slots, a rate or a hold."""
    if all(visit.queued_ns == visit.left_ns for visit in usage.waits):
        return
    largest = max(port.largest_ever for port in usage.known)
    waiting = Level.of_spans((visit.queued_ns, visit.left_ns, 1) for visit in usage.waits)
    moments = [
        at_ns
        for at_ns in _moments_of_decision(usage)
        if waiting.at(at_ns) and usage.busy.at(at_ns) < largest
    ]
    if not moments:
        return
    room = Room(usage)
    surely_queued = Line(
        Wait((*room.rank(visit), -visit.slots), since_ns, until_ns, visit)
        for visit, since_ns, until_ns in _servable_spans(usage)
    )
    # K8: an op on several ports may insist, and hold up the others.
    insisting = Level.of_spans(
        (it.queued_ns, it.left_ns, 1) for it in usage.waits if it.is_on_several
    )
    reported = None
    for at_ns in moments:
        head = surely_queued.head(at_ns, at_ns)
        if head is None or head.who is reported or insisting.at(at_ns):
            continue
        if room.is_free(head.who, at_ns):
            reported = head.who
            message = f"waited though {reported.port.name!r} had room, unless runs are missing here"
            yield reported.broke("I3", at_ns, message)


def _servable_spans(usage: Usage) -> Iterator[tuple[Visit, int, int]]:
    """When ops were surely in the queue, and not passed over for their key."""
    if usage.per_key:
        for key, visits in usage.waits_by_key.items():
            line = Line(
                Wait((since,), since, until, it) for it, since, until in _queued(usage, visits)
            )
            room = usage.key_room[key]
            times = {at_ns for it in visits for at_ns in (_due_ns(usage, it), it.left_ns)}
            for at_ns, next_ns in pairwise(sorted(times.union(room.moments))):
                if room.at(at_ns) >= 0 and (head := line.head(at_ns, at_ns)):
                    yield head.who, at_ns, next_ns
        return
    yield from _queued(usage, usage.waits)
    batches = defaultdict(list)
    for visit in usage.waits:
        if visit.op.batch is not None:
            batches[visit.op.batch, visit.op.timeout_ns, visit.batch_size].append(visit)
    for (_, _, size), visits in batches.items():  # Of so many, some are in a group that is due.
        count = Level.of_spans((visit.queued_ns, visit.left_ns, 1) for visit in visits)
        oldest = Line(visit.wait(visit.queued_ns) for visit in visits)
        for at_ns, next_ns in pairwise(count.moments):
            if count.at(at_ns) >= size and (head := oldest.head(at_ns, at_ns)):
                yield head.who, at_ns, next_ns


def _queued(usage: Usage, visits: list[Visit]) -> Iterator[tuple[Visit, int, int]]:
    return ((it, _due_ns(usage, it), it.left_ns) for it in visits if not it.is_on_several)


def _due_ns(usage: Usage, visit: Visit) -> int:
    """When it had surely joined the queue itself. A batch's real timer may be late."""
    if visit.op.batch is None:
        return visit.queued_ns
    return visit.queued_ns + visit.op.batch.max_wait_ns if usage.virtual else NEVER


def _moments_of_decision(usage: Usage) -> list[int]:
    """When the port surely looked at its queue. A real timer may be late by any amount."""
    moments = {at_ns for it in usage.visits for at_ns in (it.queued_ns, it.left_ns, it.ended_ns)}
    has_timers = any(port.has_timers for port in usage.known)
    if has_timers and not usage.virtual:
        # Joining or leaving a group, or a queue of another port, is no news to this one.
        lined_up = [visit for visit in usage.visits if visit.keeps_its_place]
        return sorted({at for it in lined_up for at in (it.queued_ns, it.left_ns, it.ended_ns)})
    for port in usage.known:
        moments.update(port.change_times, port.hold_ends)
    moments.update(_due_ns(usage, visit) for visit in usage.waits if visit.op.batch)
    for visit in usage.issues if has_timers else ():
        rates = visit.port.rates[visit.port.rate_changes_by(visit.left_ns)]
        # A bucket only refills, so the last moment of a wait is the one to judge.
        moments.update(visit.left_ns + (-1 if rate.burst else rate.per_ns) for rate in rates)
        moments.update(visit.run.trace.started_ns + it.at_ns for it in visit.attempt.corrections)
    return sorted(moments)


def lone_waits_with_room(usage: Usage) -> Iterator[tuple[Visit, int, int]]:
    """The spans in which this port could have served an op on several, and had no other waiting."""
    if not usage.virtual or not usage.complete or not any(it.is_on_several for it in usage.waits):
        return
    room = Room(usage)
    count = Level.of_spans((visit.queued_ns, visit.left_ns, 1) for visit in usage.waits)
    line = Line(visit.wait() for visit in usage.waits if visit.is_on_several)
    for at_ns, next_ns in pairwise(_moments_of_decision(usage)):
        if count.at(at_ns) == 1 and (head := line.head(at_ns, at_ns)):
            has_share = not usage.per_key or usage.key_room[head.who.run.trace.key].at(at_ns) >= 0
            if has_share and room.is_free(head.who, at_ns):
                yield head.who, at_ns, next_ns


def served_when_all_have_room(spans: list[tuple[Visit, int, int]]) -> Iterator[Violation]:
    """K8: no op waits at a time at which every one of its ports gave such a span."""
    by_attempt = defaultdict(list)
    for span in spans:
        by_attempt[span[0].run, id(span[0].attempt)].append(span)
    for own in by_attempt.values():
        visit, ports = own[0][0], Level.of_spans((since, until, 1) for _, since, until in own)
        times = [at_ns for at_ns in ports.moments if ports.at(at_ns) > len(visit.op.other_ports)]
        if times:
            message = "waited though all its ports had room, unless runs are missing here"
            yield visit.broke("K8", times[0], message)
