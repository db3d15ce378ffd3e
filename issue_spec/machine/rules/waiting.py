"""How an op comes to wait at a port, and stops: in its queue, in a group or for a lease."""

from bisect import bisect_right, insort

from issue_spec.limits import PLAIN, BatchPolicy
from issue_spec.machine.meter import scaled
from issue_spec.machine.records import Claim, Group, Lease, Port, Run, Step
from issue_spec.machine.states import Act, State, TimerKind


def join(step: Step, claim: Claim) -> None:
    """I3: an admitted op begins to wait at its first port."""
    run, op, port = claim.run, claim.op, claim.ports[0]
    run.claims[op] = claim
    run.states[op] = State.QUEUED
    run.queued_at = run.dated(run.queued_at, op, step.now - run.origin)
    run.admitted += 1
    _count(port, claim, 1)
    if run.observed or port.max_pending is not None or run.other_ports:
        step.joined.append(claim)
    if len(claim.ports) > 1:
        step.open_claims[claim] = None
    terms = run.terms[op]
    if terms is not PLAIN and terms.max_wait_ns is not None:
        claim.timer = step.set_timer(TimerKind.WAIT_LIMIT, step.now + terms.max_wait_ns, run, op)
    if port.adopted:  # The limiter has the queue, which its other users wait in too.
        ask(step, claim, Lease(claim, [], {}))
    elif terms is not PLAIN and terms.batch is not None:
        _join_group(step, claim, terms.batch)
    else:
        _enqueue(step, claim)


def move(step: Step, claim: Claim, to: Port) -> None:
    """K8: a head cannot be served at `to`. It waits there next, or starts or stops insisting."""
    for port in claim.at:
        port.queue.remove(claim, step.now)
        _count(port, claim, -1)
        step.look_at(port)
    if not claim.insists:
        claim.left += claim.at
    claim.insists = to in claim.left and not claim.insists
    claim.at = claim.ports if claim.insists else (to,)
    for port in claim.at:
        port.queue.add(claim, step.now)
        _count(port, claim, 1)
        step.look_at(port)


def leave(step: Step, claim: Claim) -> None:
    """The op stops waiting, whether it is to issue or not."""
    was_queued, claim.is_queued = claim.is_queued, False
    step.clear_timer(claim.timer)
    if len(claim.ports) > 1:
        del step.open_claims[claim]
    for port in claim.at:
        _count(port, claim, -1)
        if was_queued:
            port.queue.remove(claim, step.now)
            step.look_at(port)
            if step.issuing_deferred and port.timer_ticket == claim.ticket:
                step.clear_timer(port.timer)  # Or it would outlive its run.
                port.timer = None
    if claim.group is not None:
        _leave_group(step, claim, claim.group)
    if claim.lease is not None and claim.lease.is_asked:
        unask(step, claim.lease)


def withdraw(step: Step, run: Run, op: int) -> None:
    """Take an op out of its queue or its backoff, if it is in one, and so out of the window."""
    if (claim := run.claims[op]) is None:
        return
    if run.states[op] is State.QUEUED:
        leave(step, claim)
        claim.ending = "withdrawn"
        claim.record(step.now - run.origin)
    step.clear_timer(claim.timer)
    run.states[op], run.claims[op] = State.READY, None
    run.admitted -= 1


def wanting(step: Step, port: Port) -> list[Claim]:
    """All that wait for the port: its queue, and then those in a group or another port's queue."""
    found = port.queue.waiters()
    for group in port.groups.values():
        found += group.claims
    return found + [claim for claim in step.open_claims if port in claim.ports]


def is_queue_full(port: Port, claim: Claim) -> bool:
    """K3: whether too many ops of other runs wait with its key and at least its priority."""
    if port.max_pending is None:
        return False
    of_key, of_run = port.waiting[claim.key], port.waiting[claim.run]
    return bisect_right(of_key, claim.rank) - bisect_right(of_run, claim.rank) >= port.max_pending


def _count(port: Port, claim: Claim, by: int) -> None:
    port.pending += by
    port.claimed += by * claim.slots
    if port.max_pending is None or claim.run.compensation is not None:
        return
    for whose in (claim.key, claim.run):
        ranks = port.waiting.setdefault(whose, [])
        if by > 0:
            insort(ranks, claim.rank)
        elif len(ranks) > 1:
            del ranks[bisect_right(ranks, claim.rank) - 1]
        else:
            del port.waiting[whose]


def _enqueue(step: Step, claim: Claim) -> None:
    step.last_ticket += 1
    claim.ticket, claim.is_queued = step.last_ticket, True
    claim.ports[0].queue.add(claim, step.now)
    step.look_at(claim.ports[0])


# Leases (L4, K9)


def ask(step: Step, claim: Claim, lease: Lease) -> None:
    """Have the back end ask for a lease."""
    claim.lease = lease
    step.actions.append((Act.ASK, claim.run, lease))


def end_asking(lease: Lease) -> Claim:
    """The lease has been granted, refused or withdrawn. Return the claim that it was for."""
    claim = lease.run.claim_of(lease.op)
    lease.is_asked = False
    lease.port.asked = claim.lease = None
    return claim


def unask(step: Step, lease: Lease) -> None:
    """Withdraw the request for a lease."""
    end_asking(lease)
    step.actions.append((Act.UNASK, lease.run, lease))


# Groups (B4)


def make_due(step: Step, group: Group) -> None:
    """The group's ops join the queue, unless they have."""
    if not group.due:
        group.due = True
        step.clear_timer(group.timer)
        for claim in group.claims:
            _enqueue(step, claim)


def close_group(group: Group) -> None:
    """No more ops may join it."""
    if group.port.groups.get(group.name) is group:
        del group.port.groups[group.name]


def _join_group(step: Step, claim: Claim, policy: BatchPolicy) -> None:
    port, size = claim.ports[0], _group_size(claim.run, claim.op, policy)
    name = (policy, claim.run.terms[claim.op].timeout_ns, size)
    group = port.groups.get(name)
    if group is not None and _would_pass_cap(group, claim):
        make_due(step, group)
        group = None
    if group is None or len(group.claims) == size:
        group = port.groups[name] = Group(port, name)
    else:
        port.sharing += 1
    group.claims[claim] = None
    claim.group = group
    is_capped = _add_spend(group, claim, 1)
    if group.due:
        _enqueue(step, claim)
    elif is_capped or len(group.claims) == size or not policy.max_wait_ns:
        make_due(step, group)
    elif len(group.claims) == 1:
        _time_group(step, group)
    if port.autoscaler is not None:
        step.look_at(port)


def _group_size(run: Run, op: int, policy: BatchPolicy) -> int:
    """B8: halving finds an item that sinks its batch. A first failure may be nobody's fault."""
    if run.attempt(op) > 2:
        for visit in reversed(run.visits[op]):
            if visit.group is not None:
                return (visit.group.size + 1) // 2
    return policy.size


def _would_pass_cap(group: Group, claim: Claim) -> bool:
    caps = group.policy.max_spend
    return any(group.spend[unit] + claim.amounts.get(unit, 0) > scaled(cap) for unit, cap in caps)


def _add_spend(group: Group, claim: Claim, sign: int) -> bool:
    """B7. Return whether the group has reached a cap."""
    is_capped = False
    for unit, cap in group.policy.max_spend:
        group.spend[unit] = group.spend.get(unit, 0) + sign * claim.amounts.get(unit, 0)
        is_capped |= group.spend[unit] >= scaled(cap)
    return is_capped


def _leave_group(step: Step, claim: Claim, group: Group) -> None:
    del group.claims[claim]
    claim.group = group.load = None
    _add_spend(group, claim, -1)
    if group.claims:
        group.port.sharing -= 1
    else:
        close_group(group)
        if group.port.autoscaler is not None:
            step.look_at(group.port)
    timer = group.timer  # It is that of the oldest op.
    if timer is not None and not group.due and timer.run is claim.run and timer.op == claim.op:
        step.clear_timer(timer)
        if group.claims:
            _time_group(step, group)


def _time_group(step: Step, group: Group) -> None:
    oldest: Claim = next(iter(group.claims))
    due = oldest.joined_at + group.policy.max_wait_ns
    group.timer = step.set_timer(TimerKind.BATCH, max(due, step.now), oldest.run, oldest.op)
