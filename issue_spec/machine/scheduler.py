"""Every input that the rules know. Each is checked first, and then handled in full (I5)."""

from collections.abc import Iterable
from typing import Protocol

from issue_spec.errors import IssueError
from issue_spec.limits import NS_PER_SECOND, RateLimit, Spend
from issue_spec.machine.meter import amounts_of
from issue_spec.machine.queues import Key
from issue_spec.machine.records import (
    Claim,
    Entry,
    Failure,
    Group,
    Lease,
    Port,
    Reason,
    Refusal,
    Run,
    Step,
    Timer,
    plus,
    put,
)
from issue_spec.machine.rules import (
    admitting,
    capacity,
    endings,
    issuing,
    journal,
    nesting,
    settling,
    waiting,
)
from issue_spec.machine.states import Act, Phase, State, TimerKind
from issue_spec.trace import Correction


class Owner(Protocol):
    """A run's back end, for what only the user's values can tell in the midst of an input (I5)."""

    def slots_of(self, op: int) -> int | None:
        """The op's computed claim, which is 1 or more, or None if working that out raised."""

    def spend_of(self, op: int) -> Spend | None:
        """What the op spends, or None if working that out raised."""

    def is_wanted(self, op: int) -> bool | None:
        """The answer of the op's `when`, or None if that raised."""

    def list_items(self, fan_out: int) -> int | None:
        """How many children the fan-out has, or None if listing its items raised."""

    def gather(self, op: int) -> None:
        """The op retires with the values of its children or its fallback: make its own."""


class Refused(IssueError):
    """An input that cannot happen in this state. Nothing was changed."""


class Scheduler(Step):
    """Decides for all the runs on one clock. After each input, carry out and clear `actions`.

    A back end sets the timers among them before it begins any work (I7).
    """

    # Runs

    def start(self, run: Run, now: int) -> None:
        """A run starts."""
        self._accept(now, run.phase is Phase.NEW, "the run has started already")
        run.origin = now
        self._go_live(run)

    def abort(self, run: Run, now: int, cancel: bool = False) -> None:
        """S5, M6: abort the run, and perhaps `cancel` its work. If it is not live, that waits."""
        self._accept(now, run.phase is not Phase.ENDED, "the run has ended")
        if run.phase is Phase.NEW or run.phase is Phase.SUSPENDED:
            run.abort_due = True
        elif not run.abandoned:  # That run listens to no signal any more.
            self.touch(run)
            self._stop_for_abort(run, cancel)
            advance(self)

    def resume(self, run: Run, now: int) -> None:
        """P4, U5: go on with a suspended run."""
        self._accept(now, run.phase is Phase.SUSPENDED, "the run is not suspended")
        self._go_live(run)

    def abandon(self, run: Run, now: int) -> None:
        """P4: squash the rest of a suspended run, and compensate."""
        self._accept(now, run.phase is Phase.SUSPENDED, "the run is not suspended")
        run.abandoned = True
        settling.stop(self, run, Reason("abandoned"))
        self._go_live(run)

    def recall(self, run: Run, now: int) -> None:
        """M6: the run has succeeded, but its caller was cancelled before hearing of it."""
        succeeded = run.phase is Phase.ENDED and run.status == "succeeded"
        self._accept(now, succeeded, "the run has not succeeded")
        run.recalled = True
        capacity.enter_ports(run, self.now)
        self._stop_for_abort(run, cancel=False)
        endings.compensate(self, run)
        advance(self)

    def defer_issuing(self, deferred: bool, now: int) -> None:
        """Issue nothing meanwhile. So many aborts can count as one, and still be given in parts."""
        self._accept(now)
        if deferred and not self.issuing_deferred:
            self.deferred_at = now
        elif self.issuing_deferred:
            issuing.issue(self)  # Only to note which ports were kept waiting.
        self.issuing_deferred = deferred
        advance(self)

    # Attempts

    def launched(self, run: Run, op: int, now: int) -> None:
        """For the record only: the work has begun, this much later than its issue."""
        self._running(run, op, now)
        run.launches = put(run.launches, op, now - run.origin - run.issued_at[op])

    def work_ended(self, run: Run, op: int, now: int, returned: bool) -> Entry | None:
        """The work is over, though the attempt is not. Return the entry of its `undo`, if any (U1).

        Afterwards `run.has_timed_out` tells whether it was late. This input may be left out if the
        op has no undo, and `finish` or `fail` follows at once.
        """
        claim = self._running(run, op, now)
        self.now = now
        endings.end_work(self, claim)
        if not returned:
            self.drop_requests(run, op)
        return journal.enter_undo(self, run, op) if returned and run.terms[op].undo else None

    def end_group(self, group: Group, now: int, returned: bool) -> list[tuple[Run, int]]:
        """B5: a batch's work is over. Answer `finish` or `fail` for each op that this returns.

        All are told first, so that one op's fault cannot cancel another whose result is here.
        """
        ops = group.ops
        for run, op in ops:
            self.work_ended(run, op, now, returned)
        return ops

    def finish(self, run: Run, op: int, now: int, pause: bool = False) -> None:
        """The work has returned in time and its requests are prepared, so the op retires."""
        claim = self._running(run, op, now)
        ledger = run.ledgers.get(op) if run.ledgers else None
        if ledger is not None and (ledger.waiting or ledger.preparing or ledger.closed):
            raise Refused("the op has requests that are not prepared")
        self._accept(now, not claim.timed_out, "the attempt has timed out")
        self.touch(run)
        endings.retire(self, claim)
        if pause:
            endings.pause(self, run, op)
        advance(self)

    def fail(
        self,
        run: Run,
        op: int,
        now: int,
        by_stop: bool = False,
        retryable: bool = True,
        draw: float = 0.0,
    ) -> None:
        """The attempt has failed. `draw`, from [0, 1), is the chance that jitter needs (L6).

        `by_stop` says that the work raised the abort's reason, or was cancelled (S7). A timeout
        outranks that (L5).
        """
        claim = self._running(run, op, now)
        self._expect_no_prepare(run, op)
        is_stopping = run.aborted_at is not None or run.cancelled_at is not None
        is_explained = is_stopping or claim.timed_out or not by_stop
        self._accept(now, is_explained, "the run is not aborted or cancelled")
        claim.ending = "timed_out" if claim.timed_out else "aborted" if by_stop else "failed"
        if retryable and run.may_retry(op) and (retry := run.terms[op].retry) is not None:
            claim.backoff_ns = retry.wait_ns(run.attempt(op) - run.forgiven.get(op, 0), draw)
        self.touch(run)
        endings.fail(self, claim)
        advance(self)

    def blame(self, run: Run, op: int) -> Failure:
        """M2: a hook of this attempt raised. That fails the run and schedules nothing."""
        self._running(run, op, self.now)
        run.failures = plus(run.failures, Failure("hook", op))
        return run.failures[-1]

    def spent(self, run: Run, op: int, spend: Spend, now: int) -> None:
        """L2: replace the charge of the op's attempt, or of its group, for these units."""
        claim = self._running(run, op, now)
        self.now = now
        claim.corrections = plus(claim.corrections, Correction(now - run.origin, spend))
        capacity.correct(self, claim.holder, amounts_of(spend))
        advance(self)

    # Effects

    def request(self, run: Run, op: int) -> Entry:
        """J1: the attempt asks for an effect."""
        self._running(run, op, self.now)
        return journal.request(run, op)

    def drop_requests(self, run: Run, op: int) -> None:
        """J2: the attempt is going to fail, so no more of its requests are prepared."""
        self._running(run, op, self.now)
        if op in run.ledgers:
            run.ledgers[op].closed = True

    def prepare(self, run: Run, op: int, now: int) -> None:
        """J2, L7: prepare the op's requests one by one, any that it makes meanwhile too."""
        self._running(run, op, now)
        self._expect_no_prepare(run, op)
        self.now = now
        journal.prepare_next(self, run, op)

    def called(
        self,
        run: Run,
        entry: Entry,
        now: int,
        ok: bool,
        retryable: bool = True,
        draw: float = 0.0,
        by_stop: bool = False,
    ) -> None:
        """A prepare, a commit or a compensation has ended. Only the last may be retried (U2).

        `by_stop` says that a prepare raised the abort's reason (J2).
        """
        stage = entry.stage
        if stage is None or (entry, stage) not in run.calls:
            raise Refused("no participant is being called for this entry")
        if entry.compensation is not None:
            undoing, op = entry.compensation
            if ok:
                self._running(undoing, op, now).timed_out = False
                self.finish(undoing, op, now)
            else:
                self.fail(undoing, op, now, False, retryable, draw)
            return
        self._accept(now)
        journal.end_call(self, run, entry, stage, ok)
        if stage == "prepare":
            if not ok and not by_stop:
                run.ledgers[entry.op].failed = entry
            journal.prepare_next(self, run, entry.op)
        else:
            endings.call_next(self, run)
            advance(self)

    # Timers and leases

    def fire(self, timer: Timer, now: int) -> None:
        """A timer is due."""
        self._accept(now, timer.is_set and timer.due <= now, "the timer is not set, or not due")
        timer.is_set = False
        kind, run, op = timer.kind, timer.run, timer.op
        self.touch(run)
        if kind is TimerKind.AUTOSCALE:
            assert timer.port is not None and timer.port.autoscaler is not None
            capacity.autoscale(self, timer.port, timer.port.autoscaler)
        elif timer.port is not None:
            timer.port.timer = None
            self.look_at(timer.port)
        elif kind is TimerKind.BACKOFF:
            waiting.withdraw(self, run, op)
            admitting.admit_op(self, run, op)
        elif kind is TimerKind.TIMEOUT:
            endings.time_out(self, run.claim_of(op))
        elif kind is TimerKind.WAIT_LIMIT:
            seconds = (run.terms[op].max_wait_ns or 0) / NS_PER_SECOND
            words = f"waited {seconds:g} s for port {run.ports[op].name!r}, which is its max_wait"
            settling.refuse(self, run, op, Refusal("wait_too_long", words))
        elif kind is TimerKind.BATCH:
            group = run.group_of(op)
            assert group is not None
            waiting.make_due(self, group)
        else:
            self._expire(run)
        advance(self)

    def grant(self, lease: Lease, now: int) -> None:
        """L4, K9: the lease is granted."""
        self._accept(now, lease.is_asked, "the lease is not being asked for")
        issuing.grant(self, lease)
        advance(self)

    def deny(self, lease: Lease, now: int) -> None:
        """K9: the lease never will be. The back end keeps the error."""
        self._accept(now, lease.is_asked, "the lease is not being asked for")
        waiting.end_asking(lease)
        settling.refuse(self, lease.run, lease.op, Refusal("lease"))
        advance(self)

    # Ports

    def resize(self, port: Port, slots: int, now: int) -> None:
        """L4. Queued ops that no longer fit fault (L1); running ops are left alone."""
        possible = slots >= 1 if port.largest is None else 0 <= slots <= port.largest
        self._accept(now, possible and not port.adopted, "the port cannot have this size")
        shrinks = port.largest is None and (port.slots is None or slots < port.slots)
        has_wide_claims = port.claimed > port.pending or bool(self.open_claims)
        was_unbounded = port.slots is None
        capacity.resize(self, port, slots)
        if was_unbounded:
            nesting.watch_anew(self)
        self._follow_new_limits(port, shrinks and has_wide_claims)

    def set_rates(self, port: Port, rates: Iterable[RateLimit], now: int) -> None:
        """K7: the port has these rates from now on."""
        self._accept(now, not port.adopted, "an adopted port has no rates")
        new_rates = tuple(rates)
        is_change = new_rates != port.rates
        if is_change:
            capacity.set_rates(self, port, new_rates)
        self._follow_new_limits(port, shrinks=is_change)

    def hold(self, port: Port, duration_ns: int, now: int) -> None:
        """L4: issue nothing for a time. A hold never shortens an earlier one."""
        self._accept(now, duration_ns >= 0 and not port.adopted, "the port cannot be so held")
        capacity.hold(self, port, duration_ns)
        advance(self)

    def set_headroom(self, port: Port, amount: float | int, unit: str | None, now: int) -> None:
        """L11: the port's rates of this unit, or of issues, have no more than so much left."""
        has_rate = unit in [meter.unit for meter in port.meters]
        self._accept(now, has_rate and amount >= 0, "the port cannot have this headroom")
        capacity.set_headroom(self, port, amount, unit)
        advance(self)

    def set_full_keys(self, port: Port, keys: frozenset[Key], now: int) -> None:
        """K9: the server finds just these keys at their limit."""
        self._accept(now, port.shared, "the port is not shared")
        port.queue.set_full_keys(keys)
        self.look_at(port)
        advance(self)

    # What inputs share

    def _go_live(self, run: Run) -> None:
        was_suspended, run.phase = run.phase is Phase.SUSPENDED, Phase.LIVE
        self.touch(run)
        capacity.enter_ports(run, self.now)
        if run.outer is not None:
            nesting.watch(self, run)
        if run.abort_due and not run.abandoned:
            self._stop_for_abort(run, cancel=False)
        if run.deadline_ns is not None and not run.abandoned:
            due = run.origin + run.deadline_ns
            if due > self.now:
                run.deadline_timer = self.set_timer(TimerKind.DEADLINE, due, run)
            else:
                self._expire(run)
        if was_suspended:
            endings.lift_pause(self, run)
        advance(self)

    def _expire(self, run: Run) -> None:
        if run.aborted_at is None:
            run.expired = True
            self.actions.append((Act.EXPIRED, run, None))
        self._stop_for_abort(run, cancel=True)

    def _stop_for_abort(self, run: Run, cancel: bool) -> None:
        if run.aborted_at is None:
            run.aborted_at = self.now - run.origin
        settling.stop(self, run, Reason("aborted"))
        run.cancel_due = cancel

    def _follow_new_limits(self, port: Port, shrinks: bool) -> None:
        """The port's size or rates have changed. If it `shrinks`, claims may no longer fit (L1)."""
        if port.asked is not None:  # K9: that was under the old limits.
            waiting.unask(self, port.asked)
        self.look_at(port)
        for claim in waiting.wanting(self, port) if shrinks else []:
            if claim.is_waiting and (error := capacity.claim_error(port, claim)):
                settling.refuse(self, claim.run, claim.op, Refusal(None, error))
        advance(self)

    def _accept(self, now: int, possible: bool = True, otherwise: str = "") -> None:
        if not possible:
            raise Refused(otherwise)
        if now < self.now:
            raise Refused("time cannot go back")
        self.now = now

    def _running(self, run: Run, op: int, now: int) -> Claim:
        """The claim of an op that must be running."""
        if not 0 <= op < len(run.states):
            raise Refused(f"the run has no op {op}")
        if run.states[op] is not State.RUNNING:
            raise Refused(f"op {op} is {run.states[op].name.lower()}, not running")
        if now < self.now:
            raise Refused("time cannot go back")
        return run.claim_of(op)

    def _expect_no_prepare(self, run: Run, op: int) -> None:
        if op in run.ledgers and run.ledgers[op].preparing:
            raise Refused("a prepare of the op is under way")


def advance(step: Step) -> None:
    """The second half of every input (I5): admit, issue, shed, and close the runs that are idle.

    Each of these may touch more runs, so it goes round until nothing more follows.
    """
    touched, admitted, closed = step.touched, 0, 0
    while True:
        while admitted < len(touched):
            _admit(step, touched[admitted])
            admitted += 1
        if step.dirty:
            issuing.issue(step)
        if not step.issuing_deferred and (
            (step.open_claims and nesting.end_insisting(step))
            or (step.joined and _shed(step))
            or (step.may_deadlock and nesting.break_deadlock(step))
        ):
            continue
        while closed < admitted:
            if not touched[closed].is_touched and endings.is_idle(touched[closed]):
                endings.close(step, touched[closed])
            closed += 1
        if closed == len(touched):
            touched.clear()
            return


def _admit(step: Step, run: Run) -> None:
    admitting.admit(step, run)
    while run.cancel_due:
        endings.cancel_running(step, run)
        admitting.admit(step, run)
    run.is_touched = False


def _shed(step: Step) -> bool:
    """K3: look at the ops that have to wait. Return whether any was shed."""
    joined, step.joined, touched = step.joined, [], len(step.touched)
    for claim in joined:
        if not claim.is_waiting or claim.run.compensation is not None:
            continue
        port = claim.at[0]
        if waiting.is_queue_full(port, claim):
            words = f"was shed: {port.max_pending} ops or more already wait at port {port.name!r}"
            settling.refuse(step, claim.run, claim.op, Refusal("queue_full", words))
        elif claim.run.observed:
            step.actions.append((Act.QUEUED, claim.run, claim.op))
    return len(step.touched) > touched
