"""How attempts end, and how runs do."""

from issue_spec.machine.records import Claim, Compensation, Failure, Reason, Run, Step, plus, put
from issue_spec.machine.rules import capacity, journal, nesting, settling
from issue_spec.machine.rules.waiting import withdraw
from issue_spec.machine.states import Act, Phase, State, TimerKind
from issue_spec.trace import Pause

# An attempt retires, times out or is cancelled, and is undone and retried (L5 to L7, K5, B5)


def retire(step: Step, claim: Claim) -> None:
    """The attempt has succeeded."""
    run, op = claim.run, claim.op
    if claim.corrections or (run.visits and op in run.visits):
        claim.record(step.now - run.origin)
    elif claim.group_trace is not None:
        run.group_traces = put(run.group_traces, op, claim.group_trace)
    _free_slot(step, claim)
    run.claims[op] = None
    run.admitted -= 1
    settling.retire(step, run, op, run.observed or run.graph.branches)


def end_work(step: Step, claim: Claim) -> None:
    """L5: the timeout no longer runs. Work that kept its timer from firing is late all the same."""
    claim.work_ended = True
    if claim.timer is not None and claim.timer.is_set and claim.timer.due < step.now:
        claim.timed_out = True
    step.clear_timer(claim.timer)


def time_out(step: Step, claim: Claim) -> None:
    """L5, U2: cancel the work or the call. A group times out as one (B5)."""
    for late in [claim] if claim.group is None else claim.group.claims:
        late.timed_out = True
        step.clear_timer(late.timer)
    if (undoing := claim.run.compensation) is None:
        step.actions.append((Act.CANCEL, claim.run, [claim.op]))
    else:
        step.actions.append((Act.CANCEL_CALL, undoing.of, undoing.entries[claim.op]))


def cancel_running(step: Step, run: Run) -> None:
    """K5, U4, M6. An op leaves a group that has others, so that they still get their results."""
    run.cancel_due = False
    if run.cancelled_at is not None:
        return
    run.cancelled_at = step.now - run.origin
    cancelled = []
    for op in run.in_canonical_order():
        claim = run.claims[op] if run.states[op] is State.RUNNING else None
        if claim is None or claim.work_ended or run.terms[op].always:
            continue
        if claim.group is not None and len(claim.group.claims) > 1:
            claim.ending = "aborted"
            end_failed(step, claim)
        else:
            cancelled.append(op)
    if cancelled:
        step.actions.append((Act.CANCEL, run, cancelled))


def fail(step: Step, claim: Claim) -> None:
    """Drop the waiting requests. Undo the prepared ones if the run may yet commit without them."""
    run, op = claim.run, claim.op
    step.clear_timer(claim.timer)
    if (ledger := run.ledgers.get(op)) is not None:
        ledger.waiting.clear()
        ledger.closed, ledger.first = False, ledger.requests
        if ledger.prepared and _may_commit(claim):
            run.states[op] = State.UNDOING
            nesting.watch(step, journal.undo_attempt(step, claim))
            return
    end_failed(step, claim)


def _may_commit(claim: Claim) -> bool:
    """Whether the run could still commit after this failed attempt."""
    return claim.backoff_ns is not None or settling.may_outlive_fault(claim.run, claim.op)


def end_failed(step: Step, claim: Claim) -> None:
    """The failed attempt leaves its slot, for a backoff or for good."""
    run, op, backoff_ns = claim.run, claim.op, claim.backoff_ns
    if (ledger := run.ledgers.get(op)) is not None and ledger.failed is not None:
        # J2: the attempt's own error says nothing of the prepare's.
        if claim.ending == "aborted" or (claim.timed_out and not _may_commit(claim)):
            run.failures = plus(run.failures, Failure("prepare", op, ledger.failed))
        ledger.failed = None
    at = step.now - run.origin
    until = None if backoff_ns is None or run.is_stopped(op) else at + backoff_ns
    claim.record(at, until)
    _free_slot(step, claim)
    run.failed_attempts = put(run.failed_attempts, op, run.attempt(op))
    if until is not None:
        run.states[op] = State.BACKOFF
        if not run.pausers:
            claim.timer = step.set_timer(TimerKind.BACKOFF, run.origin + until, run, op)
        return
    run.claims[op] = None
    run.admitted -= 1
    if claim.ending == "aborted" or backoff_ns is not None:  # S7, L6: the stop is to blame.
        settling.fault_finally(step, run, op, is_failure=False)
    else:
        settling.fault(step, run, op)


def _free_slot(step: Step, claim: Claim) -> None:
    """B5: a group's slot is freed by the last of its ops."""
    claim.run.running -= 1
    step.clear_timer(claim.timer)
    if (group := claim.group) is None:
        capacity.free(step, claim, claim.run)
        return
    del group.claims[claim]
    if not group.claims:
        capacity.free(step, claim.holder, claim.run)
    claim.group = None


# A run comes to rest: suspend, commit, compensate, end (P1 to P4, J4 to J7)


def is_idle(run: Run) -> bool:
    """Whether every op has settled, a pause has drained, or only stalled ops are in the way."""
    if run.running or run.phase is not Phase.LIVE:
        return False
    return not run.unsettled or bool(run.pausers) or not run.admitted


def close(step: Step, run: Run) -> None:
    """An idle run commits, is suspended or, if a drain has stopped it, goes on."""
    if run.compensation is not None:
        _end_compensation(step, run, run.compensation)
    elif not run.pausers and not run.stalled:
        run.phase = Phase.COMMITTING
        if run.ledgers:
            run.agenda = journal.in_journal_order(run)[::-1]
        call_next(step, run)
    elif _end_drain(step, run):
        _end(step, run, Phase.SUSPENDED)
    else:
        step.touch(run)


def call_next(step: Step, run: Run) -> None:
    """J4: one commit at a time, off the end of the agenda, for as long as all is well."""
    if run.ledgers and run.status != "succeeded":
        compensate(step, run)
        return
    while run.agenda:
        entry = run.agenda.pop()
        journal.begin_call(step, run, entry, "commit")
        if not entry.is_undo:
            step.actions.append((Act.COMMIT, run, entry))
            return
        journal.end_call(step, run, entry, "commit", ok=True)
    _end(step, run, Phase.ENDED)


def compensate(step: Step, run: Run) -> None:
    """J5: commit no more, and undo the whole journal."""
    run.phase = Phase.COMPENSATING
    run.agenda.clear()
    nesting.watch(step, journal.undo_journal(step, run))


def _end_compensation(step: Step, run: Run, compensation: Compensation) -> None:
    _leave_ports(step, run, Phase.ENDED)
    of = compensation.of
    # Entries keep this run for its record alone, so its last actions go to the run that it undid.
    run.compensation = run.owner = None
    step.actions[:] = [(act, of if its is run else its, on) for act, its, on in step.actions]
    if compensation.failed is None:
        _end(step, of, Phase.ENDED)
        return
    if run.failures:  # L7: after a compensation that failed there is no retry.
        compensation.failed.backoff_ns = None
    end_failed(step, compensation.failed)
    step.touch(of)


def _end(step: Step, run: Run, phase: Phase) -> None:
    if run.deadline_timer is not None:
        step.clear_timer(run.deadline_timer)
        run.deadline_timer = None
    _leave_ports(step, run, phase)
    step.actions.append((Act.END, run, None))


def _leave_ports(step: Step, run: Run, phase: Phase) -> None:
    run.phase = phase
    run.ended_at = step.now - run.origin
    for port in run.used_ports:
        capacity.leave_port(run, port)
        if step.issuing_deferred and not port.runs:  # It may go to another scheduler meanwhile.
            if port.is_dirty:
                step.dirty.remove(port)
            port.vacate()
    if run.outer is not None:
        nesting.unwatch(step, run)
        run.outer = None


# A pause takes hold, drains and is lifted, and a run stalls (U5)


def pause(step: Step, run: Run, op: int) -> None:
    """P1: queued ops leave their queues unsettled, and no backoff ends in a new attempt."""
    run.pausers = plus(run.pausers, op)
    run.paused_by = plus(run.paused_by, op)
    if len(run.pausers) > 1:
        return
    run.pauses = plus(run.pauses, Pause(step.now - run.origin))
    for other in run.in_canonical_order():
        if run.states[other] is State.BACKOFF:
            step.clear_timer(run.claim_of(other).timer)
        elif run.states[other] is State.QUEUED:
            withdraw(step, run, other)
            run.newly_ready = plus(run.newly_ready, other)


def _end_drain(step: Step, run: Run) -> bool:
    """Nothing more can run. Return whether the run is to be suspended (P4), or P2 or P3."""
    at = step.now - run.origin
    for op in sorted(run.pausers, key=run.rank)[1:] if run.on_fault == "halt" else []:
        run.failures = plus(run.failures, Failure("pause", op))
    if run.failures:
        settling.stop(step, run, Reason("halted", run.ranked_failures()[0].op))
    if run.stopped is None:
        began = run.pauses.pop().began_ns if run.pausers else at
        run.pauses = plus(run.pauses, Pause(began, at))
    elif run.pausers and run.unsettled:  # B1: some ops run all the same.
        lift_pause(step, run)
    else:
        run.pausers.clear()
    return run.stopped is None


def lift_pause(step: Step, run: Run) -> None:
    """P4: ops whose backoff has time left wait out the rest; all others are admitted afresh."""
    at = step.now - run.origin
    run.pausers.clear()
    last = run.pauses[-1]
    run.pauses[-1] = Pause(last.began_ns, last.suspended_ns, at)
    # What the pause held waits in `held`, so admitting must look there from now on.
    run.plain = False
    backing_off = [op for op in run.failed_attempts if run.states[op] is State.BACKOFF]
    for op in sorted(backing_off, key=run.rank):
        until = run.visits[op][-1].backoff_until_ns
        if until is not None and until > at:
            run.claim_of(op).timer = step.set_timer(TimerKind.BACKOFF, run.origin + until, run, op)
        else:
            withdraw(step, run, op)
            run.newly_ready = plus(run.newly_ready, op)
    for op in run.stalled:
        run.states[op] = State.READY
        run.forgiven = put(run.forgiven, op, run.failed_attempts.get(op, 0))
        run.refusals.pop(op, None)
        run.newly_ready = plus(run.newly_ready, op)
    run.stalled.clear()
