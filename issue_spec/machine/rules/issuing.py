"""From waiting to running: each port serves its head while it can (I3, I5, K8, K9, B4, B5)."""

from heapq import heappop, heappush
from itertools import islice

from issue_spec.limits import PLAIN
from issue_spec.machine.meter import Amounts, exceeded_meter
from issue_spec.machine.queues import order
from issue_spec.machine.records import NO_LIST, Claim, Group, Lease, Load, Port, Step, plus
from issue_spec.machine.rules import capacity, journal, waiting
from issue_spec.machine.states import Act, State, TimerKind
from issue_spec.trace import GroupTrace


def issue(step: Step) -> None:
    """I3, I5: the dirty ports fill their free slots; the ops go by priority, then by joining."""
    if step.issuing_deferred:
        for port in step.dirty if step.now > step.deferred_at else []:
            capacity.note_unlisted(port, step.now)
        return
    served: list[Claim] = []
    is_in_order = len(step.dirty) == 1 and not step.open_claims
    if step.open_claims:
        _serve_together(step, served)
    else:
        for port in step.dirty:
            if not (port.plain and _serve_line(step, port, served)):
                is_in_order = False
                while (head := _servable_head(step, port)) is not None:
                    _serve(step, head, served)
    for port in step.dirty:
        port.is_dirty = False
        if port.timer is not None:
            _clear_stale_timer(step, port, port.timer.due)
        if port.autoscaler is not None:
            capacity.autoscale_at(step, port, step.now)
    step.dirty.clear()
    if step.waits:
        _set_rate_timers(step)
    if not is_in_order:
        served.sort(key=order)
    for claim in served:
        _start(step, claim)


def grant(step: Step, lease: Lease) -> None:
    """L4, K9: the op for which the lease was asked issues."""
    claim = waiting.end_asking(lease)
    # A hold or a change of head would have withdrawn the request, but others of a group may go.
    _take(step, claim, lease.parts, [other for other in lease.claims if other.is_waiting])
    claim.lease = lease
    _start(step, claim)


def _serve_line(step: Step, port: Port, served: list[Claim]) -> bool:
    """The common case, spelt out for speed: one line waits for slots. Return if that is all."""
    queue = port.queue
    while (claim := queue.line.first) is not None:
        if not isinstance(claim, Claim) or claim.group is not None or claim.timer is not None:
            return False
        if port.slots is not None and port.active + claim.slots > port.slots:
            port.obstacle = "slots"
            return True
        claim.is_queued = False
        queue.line.remove(claim)
        queue.note_held(claim, claim.slots, step.now)
        port.pending -= 1
        port.claimed -= claim.slots
        port.active += claim.slots
        served.append(claim)
    port.obstacle = None
    return not queue.tiers


def _serve_together(step: Step, served: list[Claim]) -> None:
    """K8: what one head does may change what another port can do, so the first head acts first."""
    ports: dict[Port, int] = {}
    heads: dict[Port, Claim | None] = {}
    servable: list[tuple[tuple[int, int], int, Port]] = []
    insisted_at: list[Port] = []
    while True:
        # A head that insists depends on other ports too. Any other changes only with its own.
        changed, step.dirty = dict.fromkeys(insisted_at + step.dirty), []
        for port in changed:
            port.is_dirty = False
            ports.setdefault(port, len(ports))
        for port in sorted(changed, key=ports.__getitem__):
            head = heads[port] = _servable_head(step, port)
            if head is not None:
                heappush(servable, (order(head), ports[port], port))
        insisted_at = [port for port in changed if port.queue.insisting]
        head = None
        while servable and head is None:
            turn, _, port = heappop(servable)
            if (present := heads[port]) is not None and order(present) == turn:
                head = present
        if head is None:
            step.dirty = list(ports)
            return
        if (unable := _unable_port(step, head, port)) is not None:
            waiting.move(step, head, unable)
        else:
            _serve(step, head, served)


def _servable_head(step: Step, port: Port) -> Claim | None:
    """The port's head, if it would issue it now. Otherwise note what it waits for."""
    step.waits.pop(port, None)
    head = port.queue.head()
    if head is None:
        port.obstacle = None if port.queue.is_empty() else "key"
    else:
        amounts = head.amounts if head.group is None else _load(head, head.group).amounts
        port.obstacle, due = capacity.obstacle(port, head, amounts, step.now)
        if due > step.now:
            step.waits[port] = head, due
        if head.insists and port.obstacle is None and (other := _unable_port(step, head, port)):
            port.obstacle = other.obstacle or "slots"
    servable = head if port.obstacle is None else None
    if port.shared:
        _ask_server(step, port, servable)
        return None
    return servable


def _unable_port(step: Step, claim: Claim, able: Port) -> Port | None:
    """K8: the first of the op's other ports that has no room for it, or has a head before it."""
    for port in claim.ports:
        if port is able:
            continue
        if capacity.obstacle(port, claim, claim.amounts, step.now)[0] is not None:
            return port
        head = port.queue.head()
        if head is not None and _precedence(head) < _precedence(claim):
            return port
    return None


def _precedence(claim: Claim) -> tuple[int, bool, int]:
    return claim.rank, not claim.insists, claim.ticket


def _ask_server(step: Step, port: Port, head: Claim | None) -> None:
    """K9: have a lease asked for this head and no other."""
    if port.asked is not None and (head is None or head.lease is None):
        waiting.unask(step, port.asked)
    if head is None:
        return
    port.obstacle = "server"
    if port.asked is None:
        load = None if head.group is None else _load(head, head.group)
        port.asked = Lease(head, load.claims[:] if load else [], (load or head).amounts)
        waiting.ask(step, head, port.asked)


def _load(leader: Claim, group: Group) -> Load:
    """B4: the ops that would issue if this one were served, and what they would spend."""
    load, port = group.load, group.port
    if load is None or load.leader is not leader or load.revision != port.revision:
        load = group.load = Load(leader, port.revision)
    newcomers = list(islice(reversed(group.claims), len(group.claims) - load.seen))
    load.seen = len(group.claims)
    for claim in reversed(newcomers):
        if load.has_room and claim is not leader and claim.amounts:
            summed = load.amounts.copy()
            for unit, amount in claim.amounts.items():
                summed[unit] = summed.get(unit, 0) + amount
            load.has_room = exceeded_meter(port.meters, summed, -leader.rank) is None
            load.amounts = summed if load.has_room else load.amounts
        if load.has_room or claim is leader:
            load.claims.append(claim)
    return load


def _serve(step: Step, head: Claim, served: list[Claim]) -> None:
    served.append(head)
    if head.group is None:
        _take(step, head, head.amounts, NO_LIST)
    else:
        load = _load(head, head.group)
        _take(step, head, load.amounts, load.claims)


def _take(step: Step, head: Claim, amounts: Amounts, batch: list[Claim]) -> None:
    """The head leaves the queue, with the rest of any `batch`, and takes its slots."""
    waited = head.group
    waiting.leave(step, head)
    if waited is not None:
        waiting.close_group(waited)
        waited.port.batches += 1
        group = Group(waited.port, waited.name, batch)
        group.leader, along = head, GroupTrace(waited.port.batches, len(batch))
        for claim in batch:
            if claim is not head:
                waiting.leave(step, claim)
            claim.group, claim.group_trace = group, along
        head.group_trace = GroupTrace(along.number, along.size, leads=True)
    if not head.insists:
        head.at[0].queue.note_served(head)
    capacity.take(step, head, amounts)


def _clear_stale_timer(step: Step, port: Port, due: int) -> None:
    wait = step.waits.get(port)
    if wait is None or wait[0].ticket != port.timer_ticket or wait[1] != due:
        step.clear_timer(port.timer)
        port.timer = None


def _set_rate_timers(step: Step) -> None:
    """I7: timers that one input sets go in the order of the ops that wait for them."""
    waits = [(order(head), head.ports.index(port), port) for port, (head, _) in step.waits.items()]
    for _, _, port in sorted(waits):
        head, due = step.waits.pop(port)
        if port.timer is None:
            port.timer = step.set_timer(TimerKind.RATE, due, head.run, port=port)
            port.timer_ticket = head.ticket


def _start(step: Step, claim: Claim) -> None:
    """The op has its slots. From here on it always runs (I6)."""
    run, undoing = claim.run, claim.run.compensation
    if claim.group is not None:
        for member in claim.group.claims:
            _begin_attempt(step, member)
        step.actions.append((Act.ISSUE_BATCH, run, claim.group))
        return
    _begin_attempt(step, claim)
    if undoing is not None and (entry := undoing.entries[claim.op]) is not None:
        journal.begin_call(step, undoing.of, entry, undoing.stage)
        step.actions.append((Act.COMPENSATE, undoing.of, entry))
    else:
        step.actions.append((Act.ISSUE, run, claim.op))


def _begin_attempt(step: Step, claim: Claim) -> None:
    run, op = claim.run, claim.op
    run.states[op] = State.RUNNING
    run.issued_at = run.dated(run.issued_at, op, step.now - run.origin)
    run.running += 1
    if not run.failed_attempts or op not in run.failed_attempts:
        run.issued = plus(run.issued, op)
    terms = run.terms[op]
    if terms is not PLAIN and terms.timeout_ns is not None:
        claim.timer = step.set_timer(TimerKind.TIMEOUT, step.now + terms.timeout_ns, run, op)
