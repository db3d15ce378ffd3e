"""Runs inside ops: what they inherit (B6), and how they could wait for each other for ever (L9)."""

from collections import Counter
from graphlib import CycleError, TopologicalSorter

from issue_spec.machine.queues import Key, order
from issue_spec.machine.records import Claim, Port, Refusal, Run, Step
from issue_spec.machine.rules.capacity import obstacle
from issue_spec.machine.rules.settling import refuse
from issue_spec.machine.rules.waiting import move
from issue_spec.machine.states import IN_SLOT, State


def inherit(run: Run, outer: Run, op: int, now: int) -> None:
    """B6: a new run is about to start inside an op. `now` is on the outer run's clock."""
    if outer.group_of(op) is not None:  # That work is done for other runs too.
        return
    if run.key is None:
        run.key = outer.key
    left = outer.time_left(now)
    if left is not None and outer.states[op] is State.RUNNING and not outer.terms[op].always:
        run.deadline_ns = left if run.deadline_ns is None else min(left, run.deadline_ns)


def watch(step: Step, run: Run) -> None:
    """The run goes live. A deadlock takes a circle of ports, which is rare and cheap to see."""
    if run.outer is None:
        return
    held = [port for holder in _holders(run) for port in holder.ports if _is_bounded(port)]
    # An unbounded port is in no circle, but an op that insists there can hold the run up.
    pairs = step.nested[run] = [(port, needed) for port in held for needed in run.used_ports]
    _count_pairs(step, pairs, 1)


def watch_anew(step: Step) -> None:
    """A port has got a bound, which may close a circle."""
    for run in list(step.nested):
        unwatch(step, run)
        watch(step, run)


def unwatch(step: Step, run: Run) -> None:
    """The run has ended, or is suspended."""
    if run in step.nested:
        _count_pairs(step, step.nested.pop(run), -1)


def end_insisting(step: Step) -> bool:
    """K8: no op may hold up a nested run while it waits for a slot that may be held for one."""
    held = {port for port, _ in step.waits_for}
    for _, needed in step.waits_for:
        head = needed.queue.head()
        if head is None or not head.insists:
            continue
        for port in head.ports:
            is_full = obstacle(port, head, {}, step.now)[0] in ("slots", "key")
            if is_full and port in held and port is not needed:
                move(step, head, port)
                return True
    return False


def break_deadlock(step: Step) -> bool:
    """Fault the op that last joined a circle of waits. Return whether there was one."""
    stuck = [claim for run in step.nested for claim in run.claims if claim and claim.is_waiting]
    while len(still := _still_stuck(stuck)) < len(stuck):
        stuck = still
    if stuck:
        last = max(stuck, key=lambda claim: (claim.joined_at, claim.ticket))
        words = (
            f"waits for port {last.at[0].name!r}, whose slots are held by ops that wait for runs "
            "inside them, in a circle; take the ports in one order everywhere"
        )
        refuse(step, last.run, last.op, Refusal("deadlock", words))
    return bool(stuck)


def _still_stuck(suspects: list[Claim]) -> list[Claim]:
    """Those that cannot issue until a suspect has, and whose own holders keep a suspect waiting."""
    held: Counter[Port] = Counter()
    held_by_key: Counter[tuple[Port, Key]] = Counter()
    for holder in {holder for claim in suspects for holder in _holders(claim.run)}:
        for port in holder.ports:
            held[port] += holder.slots
            held_by_key[port, holder.key] += holder.slots
    wanted = {port for claim in suspects for port in claim.at}
    return [
        claim
        for claim in suspects
        if any(_cannot_issue(at, claim, held[at], held_by_key[at, claim.key]) for at in claim.at)
        and any(port in wanted for holder in _holders(claim.run) for port in holder.ports)
    ]


def _cannot_issue(port: Port, claim: Claim, held: int, held_by_key: int) -> bool:
    """Whether the op waits for good if so many slots are never freed.

    The port's head holds up all the others, and a key's first op holds up the rest of that key.
    """
    if port.per_key is not None and held_by_key:
        firsts = port.queue.waiters(only_firsts=True)
        ahead = [it.slots for it in firsts if it.key == claim.key and order(it) < order(claim)]
        if held_by_key + max([claim.slots, *ahead[:1]]) > port.per_key:
            return True
    slots = max(claim.slots, (port.queue.head() or claim).slots)
    size = port.largest or port.slots or port.lent_slots
    return size is not None and held + slots > size


def _holders(run: Run) -> list[Claim]:
    """The claims by which the ops around the run hold their slots."""
    holders = []
    while run.outer is not None:
        run, op = run.outer
        if run.states[op] in IN_SLOT:
            holders.append(run.claim_of(op).holder)
    return holders


def _is_bounded(port: Port) -> bool:
    return port.slots is not None or port.per_key is not None or port.adopted


def _count_pairs(step: Step, pairs: list[tuple[Port, Port]], by: int) -> None:
    known = len(step.waits_for)
    for pair in pairs:
        step.waits_for[pair] = step.waits_for.get(pair, 0) + by
        if not step.waits_for[pair]:
            del step.waits_for[pair]
    if len(step.waits_for) != known and step.may_deadlock == (by < 0):
        sorter: TopologicalSorter[Port] = TopologicalSorter()
        for held, needed in step.waits_for:
            sorter.add(held, needed)
        try:
            sorter.prepare()
        except CycleError:
            step.may_deadlock = True
        else:
            step.may_deadlock = False
