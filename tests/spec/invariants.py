"""What must hold between any two inputs, worked out afresh from the ops' states."""

from collections.abc import Iterable

from issue_spec.machine.records import NO_DICT, NO_LIST, NO_REQUESTS, Claim, Port, Run
from issue_spec.machine.states import ADMITTED, IN_SLOT, SETTLED, UNISSUED, Phase, State


def check_invariants(runs: Iterable[Run]) -> None:
    """Check these started runs and their ports. This takes time in proportion to their size."""
    assert not (NO_DICT or NO_LIST or NO_REQUESTS), "what runs share stays empty"
    ports: dict[Port, None] = {}
    for run in runs:
        _check_counts(run)
        _check_progress(run)
        for op in range(len(run.states)):
            _check_op(run, op)
        ports.update(dict.fromkeys(run.used_ports))
    for port in ports:
        _check_port(port)


def _ops_in(run: Run, states: tuple[object, ...]) -> list[int]:
    return [op for op, state in enumerate(run.states) if state in states]


def _check_counts(run: Run) -> None:
    assert run.graph.zeros == [0] * len(run.graph.deps), "a run leaves its graph as it was"
    assert run.graph.slots == [terms.slots for terms in run.graph.terms], "and its claims"
    assert sorted(run.settled) == _ops_in(run, SETTLED), "S1: each op settles once"
    assert run.unsettled == len(run.states) - len(run.settled), "S1: the unsettled are counted"
    assert run.running == len(_ops_in(run, IN_SLOT)), "S6: the running are counted"
    assert run.admitted == len(_ops_in(run, ADMITTED)), "I2: the admitted are counted"
    assert run.window is None or run.admitted <= run.window, "I2: the window holds"


def _check_progress(run: Run) -> None:
    assert run.is_touched is run.cancel_due is False, "I5: an input leaves nothing to the next"
    if run.phase is Phase.LIVE:
        assert run.running or (run.admitted and not run.pausers), "S6: an idle run closes"
    else:
        assert run.phase in Phase
        assert not run.running, "S6: a run closes only when nothing is running"
        assert not run.unsettled or run.phase is Phase.SUSPENDED, "S1: every op settles"
    assert sorted(run.stalled) == _ops_in(run, (State.STALLED,)), "U5: the stalled are listed"
    if run.stopped:
        left = [op for op in _ops_in(run, UNISSUED) if not run.terms[op].always]
        assert not left and not run.stalled, "S4, S5: a stopped run has nothing left to issue"
    resting = _ops_in(run, (State.BACKOFF,))
    timed = [op for op in resting if run.claims[op].timer and run.claims[op].timer.is_set]
    if run.pausers:
        assert not _ops_in(run, (State.QUEUED,)) and not timed, "P1: a pause empties the queues"
    else:
        assert run.admitted == run.window or not _ops_in(run, (State.READY,)), "I2: ready ops go in"
        assert timed == resting, "L6: a backoff has its timer"
    claimed = [op for op, claim in enumerate(run.claims) if claim is not None]
    assert all(run.group_of(op) is run.lease_of(op) is None for op in resting), "L6: no slot"
    assert claimed == _ops_in(run, ADMITTED), "I2: just the admitted ops have claims"


def _check_op(run: Run, op: int) -> None:
    deps = [*run.graph.deps[run.parents.get(op, op)], *run.children.get(op, ())]
    missing = [
        run.states[dep]
        for dep in deps
        if run.states[dep] is not State.RETIRED
        and not (run.states[dep] is State.FAULTED and run.is_tolerated(dep))
        and not (run.states[dep] in SETTLED and run.terms[op].always)
    ]
    served = run.graph.stands_in_for.get(op)
    if served is not None and served not in run.fell_back_at:
        missing.append(run.states[served])
    if run.states[op] is State.BLOCKED:
        assert missing, "I1: an op whose deps have retired is ready"
        assert not any(state in SETTLED for state in missing), "S2: a fault squashes dependents"
    elif run.states[op] is State.FALLING_BACK:
        assert run.states[run.graph.fallbacks[op]] not in SETTLED, "B3: an op follows its fallback"
    elif run.states[op] is not State.SQUASHED and not (served is not None and run.skipped.get(op)):
        assert not missing, "I1: an op waits for its deps"


def _check_port(port: Port) -> None:
    def here(states: tuple[object, ...]) -> list[Claim]:
        claims = [run.claims[op] for run in port.runs for op in _ops_in(run, states)]
        return [claim for claim in claims if port in claim.ports]

    assert port.is_dirty is False, "I5: an input leaves nothing to the next"
    is_limited = port.revision or port.rates or port.held_until is not None or port.per_key
    is_special = is_limited or port.adopted or port.shared or port.max_pending is not None
    assert port.plain is (not is_special), "a port is plain if it is only a number of slots"
    queue, holders = port.queue, {claim.holder for claim in here(IN_SLOT)}
    held = sum([holder.slots for holder in holders])
    assert port.active == held, "I3: a port's slots are held by running ops"
    lanes = [lane for tier in queue.tiers.values() for lane in tier.lanes.values()]
    assert queue.lane_count == len(lanes), "K1: the lanes are counted"
    for lane in lanes:
        own = [it.slots for it in holders if (it.rank, it.key) == (lane.rank, lane.key)]
        assert lane.held == sum(own), "K1: a waiting key's slots are counted"
    if port.per_key is not None:
        assert sum(queue.held_by_key.values()) == held, "K2: each key's slots are counted"
        assert max(queue.held_by_key.values(), default=0) <= port.per_key, "K2: a key's limit holds"
    waiting = [claim for claim in here((State.QUEUED,)) if port in claim.at]
    assert port.pending == len(waiting), "I3: a port counts its queued ops"
    counts = (
        sum([it.slots for it in waiting]),
        len(waiting) - len({it.group or it for it in waiting}),
    )
    assert (port.claimed, port.sharing) == counts, "L1, B4: a port counts their claims"
    if not waiting:
        kept = queue.tiers or queue.passed_over or port.waiting or port.groups
        assert not kept and port.asked is None, "K1: nothing is kept for a key that has no ops"
    if not port.adopted:
        _check_queue(port, waiting)


def _check_queue(port: Port, waiting: list[Claim]) -> None:
    queue, head = port.queue.waiters(), port.queue.head()
    due = {claim for claim in waiting if claim.group is None or claim.group.due}
    assert set(queue) == due and len(queue) == len(due), "I3: every queued op has a place"
    head_fits = head is not None and (port.slots is None or port.active + head.slots <= port.slots)
    is_excused = head is not None and (port.asked is not None or head.insists)
    has_timer = port.timer is not None
    assert head_fits == has_timer or is_excused, "I3: a head that fits waits only for a timer"
