"""How ops settle, and what that does to the others (S1 to S5, L6, L8, B1, B3, U4, U5)."""

from issue_spec.machine.records import OP_MASK, Failure, Reason, Refusal, Run, Step, plus, put
from issue_spec.machine.rules import journal
from issue_spec.machine.rules.waiting import withdraw
from issue_spec.machine.states import UNISSUED, Act, State


def settle(
    step: Step, run: Run, op: int, state: State, is_failure: bool = False, is_news: bool = True
) -> None:
    """S1: once and for good. Whatever waited for just this is ready (I1).

    `is_failure` is for a fallback to pass on to its op (B3).
    """
    at = step.now - run.origin
    run.states[op] = state
    run.settled_at = run.dated(run.settled_at, op, at)
    run.settled = plus(run.settled, op)
    run.unsettled -= 1
    if (undoing := run.compensation) is not None:
        if (entry := undoing.entries[op]) is not None:
            journal.begin_call(step, undoing.of, entry, undoing.stage)  # It may never have issued.
            journal.end_call(step, undoing.of, entry, undoing.stage, state is State.RETIRED)
    elif is_news:
        step.actions.append((Act.SETTLED, run, op))
    serves_all = state is State.RETIRED or (state is State.FAULTED and run.is_tolerated(op))
    for dependent in run.dependents[op]:
        if serves_all or run.terms[dependent].always:
            _count_down(run, dependent, at)
    served = run.graph.stands_in_for.get(op) if run.graph.branches else None
    if served is not None and run.states[served] is State.FALLING_BACK:
        run.fallen_back = plus(run.fallen_back, (served, is_failure))


def _count_down(run: Run, op: int, at: int) -> None:
    """I1: the op has one more of the things that it waits for."""
    run.missing[op] -= 1
    if not run.missing[op] and run.states[op] is State.BLOCKED:
        run.states[op], run.ready_at[op] = State.READY, at
        run.newly_ready = plus(run.newly_ready, op)


def retire(step: Step, run: Run, op: int, is_news: bool = True) -> None:
    """Settle an op as retired, and skip the fallbacks that it has not needed (B3)."""
    settle(step, run, op, State.RETIRED, False, is_news)
    while run.graph.branches and _may_fall_back(run, op):
        op = run.graph.fallbacks[op]
        run.skipped = put(run.skipped, op, True)
        settle(step, run, op, State.RETIRED)


def may_outlive_fault(run: Run, op: int) -> bool:
    """Whether the run could still commit if the op faulted for good."""
    return run.is_tolerated(op) or _may_fall_back(run, op) or _would_stall(run)


def fault(step: Step, run: Run, op: int) -> None:
    """The op has failed for good. That is tolerated (L8), made good (B3), put off (U5) or final."""
    at = step.now - run.origin
    if run.is_tolerated(op):
        settle(step, run, op, State.FAULTED)
    elif _may_fall_back(run, op):
        run.states[op] = State.FALLING_BACK
        run.fell_back_at = put(run.fell_back_at, op, at)
        _count_down(run, run.graph.fallbacks[op], at)
    elif _would_stall(run):
        run.states[op] = State.STALLED
        run.stalled = plus(run.stalled, op)
        run.stalled_at = put(run.stalled_at, op, (*run.stalled_at.get(op, ()), at))
    else:
        fault_finally(step, run, op, is_failure=True)


def fault_finally(step: Step, run: Run, op: int, is_failure: bool) -> None:
    """S2, and perhaps S4. A fallback leaves the failure to the op that it stands in for."""
    is_failure = _settle_faulted(step, run, op, is_failure)
    reason = Reason("upstream", op)
    for dependent in sorted(_blocked_behind(run, op)):
        _squash(step, run, dependent, reason)
    if is_failure and run.on_fault in ("halt", "cancel"):
        stop(step, run, Reason("halted", op))
        run.cancel_due |= run.on_fault == "cancel"


def refuse(step: Step, run: Run, op: int, refusal: Refusal) -> None:
    """Fault an op outside any attempt."""
    run.refusals = put(run.refusals, op, refusal)
    withdraw(step, run, op)
    fault(step, run, op)
    step.touch(run)


def follow_fallbacks(step: Step, run: Run) -> None:
    """B3: the ops whose fallbacks have settled do likewise, and so on up a chain of them."""
    for op, is_failure in run.fallen_back:
        if run.states[run.graph.fallbacks[op]] is State.RETIRED:
            run.owner.gather(op)
            retire(step, run, op)
        else:
            fault_finally(step, run, op, is_failure)
    run.fallen_back.clear()


def stop(step: Step, run: Run, reason: Reason) -> None:
    """S4, S5: settle every unissued op. One between attempts faults, and is no failure (L6)."""
    if run.stopped is not None:
        return
    run.stopped = reason
    for op in run.in_canonical_order():
        if run.states[op] is State.STALLED:
            _settle_faulted(step, run, op, is_failure=True)
        elif run.states[op] in UNISSUED and not run.terms[op].always:
            withdraw(step, run, op)
            if op in run.failed_attempts:
                settle(step, run, op, State.FAULTED)
            else:
                _squash(step, run, op, reason)
    run.stalled.clear()
    run.newly_ready = [op for op in run.newly_ready if run.states[op] is State.READY]
    run.held = sorted([held for held in run.held if run.states[held & OP_MASK] is State.READY])


def _may_fall_back(run: Run, op: int) -> bool:
    return op in run.graph.fallbacks and run.states[run.graph.fallbacks[op]] is State.BLOCKED


def _would_stall(run: Run) -> bool:
    return run.on_fault == "suspend" and run.stopped is None


def _settle_faulted(step: Step, run: Run, op: int, is_failure: bool) -> bool:
    """Return whether that has failed the run."""
    settle(step, run, op, State.FAULTED, is_failure)
    if not is_failure or op in run.graph.stands_in_for:
        return False
    run.failures = plus(run.failures, Failure("op", op))
    while op in run.fell_back_at:
        op = run.graph.fallbacks[op]
        if run.states[op] is State.FAULTED:
            run.failures = plus(run.failures, Failure("op", op))
    return True


def _squash(step: Step, run: Run, op: int, reason: Reason) -> None:
    run.reasons = put(run.reasons, op, reason)
    settle(step, run, op, State.SQUASHED, is_failure=reason.kind == "upstream")


def _blocked_behind(run: Run, op: int) -> set[int]:
    """What can no longer run: the op's dependents, and theirs, each with its fallback."""
    found: set[int] = set()
    frontier = [op]
    while frontier:
        doomed = frontier.pop()
        behind = list(run.dependents[doomed])
        if doomed in run.graph.fallbacks:
            behind.append(run.graph.fallbacks[doomed])
        for other in behind:
            if (
                run.states[other] is State.BLOCKED
                and other not in found
                and not run.terms[other].always
            ):
                found.add(other)
                frontier.append(other)
    return found
