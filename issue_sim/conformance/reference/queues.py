"""The queues of all ports together: joining, leaving and being served (I5, K3, K8, B4, B7, B8)."""

import math
from functools import partial

from issue_sim.conformance.reference.ports import Claim, Group, Issue, Port, summed_spend
from issue_sim.conformance.reference.state import Op, Seconds, World
from issue_sim.conformance.reference.steps import BatchPlan


class Queues:
    """`waiting` has all claims in queues or groups, and `newcomers` those that K3 has not seen."""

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
            reach(
                "K1", "turn of a later key", other.order() < head.order() and other.key != head.key
            )
        if own := port.shares.get(head.share):
            for share in [s for s in shares[: shares.index(own)] if s.service() > own.service()]:
                by_rate = share.rate_time > share.slot_time
                reach("K1", "key with less rate time" if by_rate else "key with less slot time")
