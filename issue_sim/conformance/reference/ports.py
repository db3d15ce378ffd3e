"""Ports, their rates and queues: whose turn it is, and when there is room (I3, L, K, B4)."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from issue_sim.conformance.reference.state import Op, Seconds, World
from issue_sim.conformance.reference.steps import AddPort, BatchPlan, RatePlan

Spend = dict[str, int]


@dataclass(eq=False)
class Claim:
    """What an op asks of its ports or, with no op, a compensation."""

    run: int
    key: str | None
    ports: list["Port"]
    op: Op | None = None
    priority: int = 0
    slots: int = 1
    spend: Spend = field(default_factory=dict)
    since: Seconds = 0
    joined: int = 0
    has_queued_at: list["Port"] = field(default_factory=list)
    insists: bool = False
    group: "Group | None" = None

    @property
    def share(self) -> tuple[int, str | None]:
        return self.priority, self.key

    def order(self) -> tuple[int, int]:
        """I5, L3: by priority, then first come."""
        return -self.priority, self.joined

    def precedence(self) -> tuple[int, bool, int]:
        """K8."""
        return -self.priority, not self.insists, self.joined

    def waits_at(self) -> list["Port"]:
        return self.ports if self.insists else self.has_queued_at[-1:] or self.ports[:1]


@dataclass(eq=False)
class Group:
    """B4. Its claims stand in no queue until it is due."""

    claims: list[Claim] = field(default_factory=list)
    due: bool = False
    issued: bool = False


@dataclass(eq=False)
class Issue:
    """One taking of slots, in the turn of `head`. Of its `ops`, those `remaining` still hold them.

    All its ports and rates share it, so a correction of its `spend` reaches them all.
    """

    head: Claim
    at: Seconds
    spend: Spend
    ops: list[Op]
    remaining: list[Op]


def summed_spend(claims: Sequence[Claim]) -> Spend:
    return dict(sum((Counter(claim.spend) for claim in claims), Counter[str]()))


def _whole_nanoseconds(seconds: Seconds) -> Seconds:
    return Fraction(math.ceil(seconds * 10**9), 10**9)


@dataclass(eq=False)
class Rate:
    """A window counts `issues`, and what L11 `lowered` it by. A bucket had `used` so much `at`."""

    plan: RatePlan
    issues: list[Issue] = field(default_factory=list)
    lowered: list[tuple[Seconds, Fraction]] = field(default_factory=list)
    used: int | Fraction = 0
    at: Seconds = 0

    def amount(self, spend: Spend) -> int:
        return 1 if self.plan.unit is None else spend.get(self.plan.unit, 0)

    def allowance(self, priority: int) -> Fraction:
        """K6."""
        reserve = Fraction(str(self.plan.reserve)) if priority < 0 else Fraction(0)
        return (self.plan.burst or self.plan.limit) * (1 - reserve)

    def charges(self) -> list[tuple[Seconds, int | Fraction]]:
        return [*[(issue.at, self.amount(issue.spend)) for issue in self.issues], *self.lowered]

    def counts(self, now: Seconds) -> int | Fraction:
        """L2, L10."""
        plan = self.plan
        if plan.burst:
            return max(self.used - (now - self.at) * Fraction(plan.limit, plan.per), Fraction(0))
        return sum(amount for at, amount in self.charges() if now < at + plan.per)

    def allows_at(self, spend: Spend, priority: int, now: Seconds) -> Seconds:
        plan, most = self.plan, self.allowance(priority) - self.amount(spend)
        if not self.amount(spend) or self.counts(now) <= most:
            return now
        if plan.burst:
            return now + _whole_nanoseconds((self.counts(now) - most) * plan.per / plan.limit)
        return min(at + plan.per for at, _ in self.charges() if self.counts(at + plan.per) <= most)

    def charge(self, issue: Issue) -> None:
        self.issues.append(issue)
        self.use(self.amount(issue.spend), issue.at)

    def use(self, amount: int | Fraction, now: Seconds) -> None:
        if self.plan.burst:
            self.used, self.at = max(self.counts(now) + amount, 0), now

    def succeed(self, old: list["Rate"], now: Seconds) -> None:
        """K7: take over what the old rates count."""
        recent = {each for rate in old for each in rate.issues if now < each.at + rate.plan.per}
        for issue in sorted(recent, key=lambda issue: issue.at):
            self.charge(issue)
        plan = self.plan
        alike = [o for o in old if (o.plan.unit, not o.plan.burst) == (plan.unit, not plan.burst)]
        if before := min(alike, key=lambda other: other.plan.per != plan.per, default=None):
            self.used, self.at = before.counts(now), now
            self.lowered = [each for each in before.lowered if now < each[0] + before.plan.per]


@dataclass(eq=False)
class Share:
    """K1: what a key has had at one priority while it waits. `issues` make up its rate time."""

    slot_time: Seconds
    rate_time: Seconds
    was_served: bool = False
    issues: dict[Issue, Seconds] = field(default_factory=dict)

    def service(self) -> Seconds:
        return max(self.slot_time, self.rate_time)

    def raise_to(self, least: Seconds) -> None:
        self.slot_time, self.rate_time = max(self.slot_time, least), max(self.rate_time, least)


class Port:
    """An input looks only at the ports that it has `touched`. Others wait for their timers."""

    def __init__(self, world: World, step: AddPort) -> None:
        self.world, self.rates = world, [Rate(plan) for plan in step.rates]
        self.slots, self.per_key, self.max_pending = step.slots, step.per_key, step.max_pending
        self.queue: list[Claim] = []
        self.running: list[Claim] = []
        self.charged: list[Issue] = []
        # By priority and key. Of those with equal service, the first is served first.
        self.shares: dict[tuple[int, str | None], Share] = {}
        self.levels: dict[int, Seconds] = {}
        self.counted_until: Seconds = 0
        self.held_until: Seconds = 0
        self.touched = False
        self.timer_is_for: tuple[Claim, Seconds] | None = None

    # Whose turn it is

    def before_change(self) -> None:
        """K1: count slot time up to now."""
        for claim in self.running:
            if self.slots is not None and (share := self.shares.get(claim.share)):
                share.slot_time += claim.slots * (self.world.now - self.counted_until)
        self.counted_until, self.touched = self.world.now, True

    def shares_at(self, priority: int) -> list[Share]:
        return [share for (own, _), share in self.shares.items() if own == priority]

    def enqueue(self, claim: Claim) -> None:
        """K1."""
        self.before_change()
        self.queue.append(claim)
        if claim.insists or claim.share in self.shares:
            return
        if len(others := self.shares_at(claim.priority)) == 1:
            self.levels[claim.priority] = others[0].slot_time = others[0].rate_time = 0
            others[0].was_served, others[0].issues = True, {}
        level = self.levels.setdefault(claim.priority, 0)
        self.shares[claim.share] = Share(level, level)

    def dequeue(self, claim: Claim) -> None:
        if claim in self.queue:
            self.before_change()
            self.queue.remove(claim)
            if all(other.insists or other.share != claim.share for other in self.queue):
                self.shares.pop(claim.share, None)

    def set_level(self, head: Claim) -> None:
        """K1: the head's ops have left the queue, and have taken nothing yet."""
        if share := self.shares.pop(head.share, None):
            self.shares[head.share], share.was_served = share, True
            self.levels[head.priority] = share.service()
        elif served := [share for share in self.shares_at(head.priority) if share.was_served]:
            self.levels[head.priority] = min(map(Share.service, served))

    def head(self) -> Claim | None:
        """K1, K2, K8."""

        def place(claim: Claim) -> tuple[int, bool, Seconds, int, int]:
            if claim.insists:
                return -claim.priority, False, 0, 0, claim.joined
            service, turn = self.shares[claim.share].service(), list(self.shares).index(claim.share)
            return -claim.priority, True, service, turn, claim.joined

        passed_over = []
        for claim in sorted(self.queue, key=place):
            if claim.insists or not (self.takes_key_over(claim) or claim.key in passed_over):
                return claim
            passed_over.append(claim.key)
        return None

    def takes_key_over(self, claim: Claim) -> bool:
        held = sum(other.slots for other in self.running if other.key == claim.key)
        return self.per_key is not None and held + claim.slots > self.per_key

    def served_with(self, claim: Claim) -> list[Claim]:
        """B4: the claim and those that it takes along, oldest first."""
        group, taken = claim.group.claims if claim.group else [claim], [claim]
        for other in [other for other in group if other is not claim]:
            if self.above_a_rate(summed_spend([*taken, other]), claim.priority):
                break
            taken.append(other)
        return [each for each in group if each in taken]

    # Taking and giving back

    def take(self, issue: Issue) -> None:
        """L2, K1."""
        self.before_change()
        self.running.append(issue.head)
        if not self.rates:
            return
        self.charged.append(issue)
        for rate in self.rates:
            rate.charge(issue)
        if share := self.shares.get(issue.head.share):
            longest = max(rate.plan.per for rate in self.rates)
            share.raise_to(share.service() - (self.slots or 1) * longest)
            share.issues[issue] = self.rate_time(issue.spend)
            share.rate_time += share.issues[issue]

    def rate_time(self, spend: Spend) -> Seconds:
        times = [Fraction(r.amount(spend) * r.plan.per, r.plan.limit) for r in self.rates]
        return _whole_nanoseconds(max(times, default=0) * (self.slots or 1))

    def correct(self, issue: Issue, spend: Spend) -> None:
        """L10, K1. The issue's spend is about to be replaced, which is all that a window needs."""
        self.touched = True
        for rate in self.rates if issue in self.charged else ():
            rate.use(rate.amount(spend) - rate.amount(issue.spend), self.world.now)
        for share in self.shares.values():
            if issue in share.issues:
                share.rate_time += self.rate_time(spend) - share.issues[issue]
                share.issues[issue] = self.rate_time(spend)

    def release(self, claim: Claim) -> None:
        """K2."""
        self.before_change()
        self.running.remove(claim)
        if self.per_key is not None and self.rates and (share := self.shares.get(claim.share)):
            share.raise_to(self.levels[claim.priority])

    # When there is room

    def never_fits(self, claim: Claim) -> bool:
        """L1, K2, K6."""
        too_wide = any(most and claim.slots > most for most in (self.slots, self.per_key))
        return too_wide or self.above_a_rate(claim.spend, claim.priority)

    def above_a_rate(self, spend: Spend, priority: int) -> bool:
        return any(rate.amount(spend) > rate.allowance(priority) for rate in self.rates)

    def room_at(self, claim: Claim) -> Seconds | None:
        """When holds and rates let the claim go, or None if it lacks slots."""
        wanted = claim.slots + sum(other.slots for other in self.running)
        if (self.slots is not None and wanted > self.slots) or self.takes_key_over(claim):
            return None
        return max(self.held_until, self.rates_allow_at(claim, claim.priority))

    def rates_allow_at(self, claim: Claim, priority: int) -> Seconds:
        spend, now = summed_spend(self.served_with(claim)), self.world.now
        return max((rate.allows_at(spend, priority, now) for rate in self.rates), default=now)

    def set_rates(self, plans: Sequence[RatePlan]) -> None:
        """K7."""
        if list(plans) != [rate.plan for rate in self.rates]:
            old, self.rates = self.rates, [Rate(plan) for plan in plans]
            for rate in self.rates:
                rate.succeed(old, self.world.now)
                self.world.reach("K7", "charge under new rates", rate.issues)

    def set_headroom(self, amount: int, unit: str | None) -> None:
        """L11."""
        for rate in self.rates:
            excess = rate.allowance(0) - rate.counts(self.world.now) - amount
            if rate.plan.unit == unit and excess > 0:
                self.world.reach("L11", "lowered bucket" if rate.plan.burst else "lowered window")
                rate.lowered.append((self.world.now, excess))
                rate.use(excess, self.world.now)


class Queues:
    """All ports together: joining, leaving and being served (I5, K3, K8, B4, B7, B8).

    `waiting` has all claims in queues or groups, and `newcomers` those that K3 has not yet seen.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.ports: dict[str, Port] = {}
        self.waiting: list[Claim] = []
        self.newcomers: list[Claim] = []
        self.newest_groups: dict[object, Group] = {}
        self.joinings = 0

    def touched(self) -> list[Port]:
        return [port for port in self.ports.values() if port.touched]

    def join(self, claim: Claim) -> None:
        claim.since = self.world.now
        self.waiting.append(claim)
        self.newcomers.append(claim)
        if claim.op and claim.op.plan.batch:
            self.join_a_group(claim, claim.op, claim.op.plan.batch)
        else:
            self.enqueue(claim)

    def enqueue(self, claim: Claim) -> None:
        self.joinings += 1
        claim.joined, claim.has_queued_at = self.joinings, claim.ports[:1]
        claim.ports[0].enqueue(claim)

    def leave(self, claim: Claim) -> None:
        self.waiting.remove(claim)
        for port in claim.ports:
            port.dequeue(claim)
        if group := claim.group:
            was_oldest = claim is group.claims[0]
            group.claims.remove(claim)
            if was_oldest and not group.due:
                self.time_the_oldest(group)

    def is_one_too_many(self, claim: Claim) -> bool:
        """K3."""
        rivals = [
            other
            for other in self.waiting
            if other.op and other.run != claim.run and other.key == claim.key
            if other.priority >= claim.priority
        ]
        return any(
            sum(port in other.waits_at() for other in rivals) >= port.max_pending
            for port in claim.waits_at()
            if port.max_pending is not None
        )

    # Groups

    def join_a_group(self, claim: Claim, op: Op, batch: BatchPlan) -> None:
        """B4, B7, B8."""
        reach, cap = self.world.reach, batch.max_tokens or math.inf
        size = math.ceil(op.last_group_size / 2) if op.attempts >= 2 else batch.size
        reach("B8", "halved group", op.attempts >= 2 and op.last_group_size > 1)
        kind = claim.ports[0], batch, op.plan.timeout, size
        group = self.newest_groups.get(kind)
        if group is None or group.issued or len(group.claims) in (0, size):
            group = Group()
        elif summed_spend([*group.claims, claim]).get("tokens", 0) > cap:
            reach("B7", "group closed by its cap")
            self.fall_due(group)
            group = Group()
        claim.group = self.newest_groups[kind] = group
        group.claims.append(claim)
        is_capped = summed_spend(group.claims).get("tokens", 0) >= cap
        if group.due:
            reach("B4", "late member of a group")
            self.enqueue(claim)
        elif len(group.claims) == size or is_capped or batch.max_wait == 0:
            reach("B4", "full group", len(group.claims) == size)
            reach("B7", "group at its cap", is_capped)
            self.fall_due(group)
        elif len(group.claims) == 1:
            self.time_the_oldest(group)

    def time_the_oldest(self, group: Group) -> None:
        self.world.cancel_timer(group)
        if group.claims and (op := group.claims[0].op) and op.plan.batch:
            due = group.claims[0].since + op.plan.batch.max_wait
            self.world.set_timer(group, due, partial(self.fall_due, group))

    def fall_due(self, group: Group) -> None:
        self.world.cancel_timer(group)
        for claim in () if group.due else group.claims:
            self.enqueue(claim)
        group.due = True

    # Being served

    def serve_next(self) -> Issue | None:
        """K8: let heads act, the first by priority and joining first, until one of them issues."""
        while heads := [head for port in self.touched() if (head := self.acting_head(port))]:
            head = min(heads, key=Claim.order)
            if (obstacle := self.first_obstacle(head)) is None:
                return self.serve(head)
            for port in head.ports:
                port.dequeue(head)
            head.insists = obstacle in head.has_queued_at
            self.world.reach("K8", "insisting" if head.insists else "move to another port")
            head.has_queued_at.append(obstacle)
            for port in head.waits_at():
                port.enqueue(head)
        return None

    def acting_head(self, port: Port) -> Claim | None:
        head = port.head()
        if head is None or port.room_at(head) != self.world.now:
            return None
        return None if head.insists and self.first_obstacle(head) else head

    def first_obstacle(self, claim: Claim) -> Port | None:
        for port in claim.ports:
            is_behind = (head := port.head()) and head.precedence() < claim.precedence()
            if is_behind or port.room_at(claim) != self.world.now:
                return port
        return None

    def serve(self, head: Claim) -> Issue:
        claims = head.ports[0].served_with(head)
        ops = [claim.op for claim in claims if claim.op]
        issue = Issue(head, self.world.now, summed_spend(claims), ops, list(ops))
        for port in head.ports:
            self.count_why_first(port, head)
        for claim in claims:
            self.leave(claim)
        for port in head.ports:
            if not head.insists and port in head.waits_at():
                port.set_level(head)
            port.take(issue)
        if head.group:
            head.group.issued = True
            self.world.reach("B5", "group of several runs", len({op.run for op in ops}) > 1)
            self.world.reach("B4", "group split by a rate", head.group.claims)
        return issue

    def set_timers(self) -> None:
        """A port's timer stands while its head and due time do. New ones go in the heads' order."""
        world, new = self.world, []
        for port in self.touched():
            head = port.head()
            due = port.room_at(head) if head else None
            wait = (head, due) if head and due is not None and due > world.now else None
            self.count_why_waiting(port, head, due)
            if wait != port.timer_is_for:
                world.cancel_timer(port)
                port.timer_is_for = wait
                new += [(*wait, port)] if wait else []
        for _, due, port in sorted(new, key=lambda wait: wait[0].order()):
            world.reach(*("L4", "hold") if due == port.held_until else ("L2", "rate wait"))
            world.set_timer(port, due, partial(setattr, port, "touched", True))

    def count_why_waiting(self, port: Port, head: Claim | None, due: Seconds | None) -> None:
        reach, runs = self.world.reach, {claim.run for claim in port.queue + port.running}
        reach("K2", "key at its limit", any(map(port.takes_key_over, port.queue)))
        if head and due is None:
            reach("I3", "contention")
            reach("I4", "contention between runs", len(runs) > 1)
        elif head and due and due > max(self.world.now, port.held_until):
            reach("K6", "wait for a reserve", port.rates_allow_at(head, 0) < due)
            reach("L10", "wait for a bucket", any(rate.plan.burst for rate in port.rates))

    def count_why_first(self, port: Port, head: Claim) -> None:
        reach, shares = self.world.reach, port.shares_at(head.priority)
        for other in [other for other in port.queue if other.joined < head.joined]:
            reach("L3", "higher priority passes", other.priority < head.priority)
            is_rival = other.priority >= head.priority and other.key != head.key
            reach("K1", "turn of a later key", is_rival)
        if own := port.shares.get(head.share):
            for share in [s for s in shares[: shares.index(own)] if s.service() > own.service()]:
                by_rate = share.rate_time > share.slot_time
                reach("K1", "key with less rate time" if by_rate else "key with less slot time")
