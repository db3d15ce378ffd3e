"""One run: how it starts, suspends and ends, and its ops' way from admission to settling."""

from functools import partial

from issue_sim.conformance.reference.journal import Entry, Journal
from issue_sim.conformance.reference.ports import Claim, Issue, Queues
from issue_sim.conformance.reference.state import ADMITTED, SETTLED, Op, Process, canonical_order
from issue_sim.conformance.reference.steps import Finish, Start, UndoPlan, entries

_RULE_OF_ABORT = {"queued": "S5", "running": "S5", "backoff": "L6", "compensate": "J6"}


class Run:
    """`phase` is active, suspended, closing (commits and compensations) or ended."""

    def __init__(self, queues: Queues, start: Start, outer: "Run | None" = None) -> None:
        self.queues, self.world, self.reach = queues, queues.world, queues.world.reach
        self.start, self.number, self.key = start, start.run, start.key
        self.ops = canonical_order(start.run, start.ops)
        self.deadline = None if start.deadline is None else self.world.now + start.deadline
        if outer and start.inside:
            self.inherit(outer, outer.op(start.inside[1]))
        self.journal = Journal(queues, start.undo or UndoPlan(), self.key)
        self.phase, self.signal_aborted = "active", start.aborted
        self.aborted = self.abandoned = self.stopped = self.must_cancel = False
        self.attempts: dict[Op, Attempt] = {}  # each op's latest
        self.failed_ops: list[Op] = []
        self.late_prepares: list[Op] = []
        self.pausing: list[Op] = []
        # Ops whose fallbacks have not retired, and whether their faults will be failures.
        self.unsaved: list[tuple[Op, bool]] = []
        in_order = [op.plan for op in self.ops if not op.serves] == entries(start.ops)
        self.reach("G3", "op listed before its dep", not in_order)
        self.reach("G2", "dep listed twice", any(len({*p.deps}) < len(p.deps) for p in start.ops))

    def inherit(self, outer: "Run", op: Op) -> None:
        """B6."""
        if self.key is None and outer.key is not None:
            self.reach("B6", "inherited key")
            self.key = outer.key
        deadline = None if op.plan.always else outer.deadline
        if deadline is not None and (self.deadline is None or deadline < self.deadline):
            self.reach("B6", "inherited deadline")
            self.deadline = deadline

    def those(self, *states: str) -> list[Op]:
        return [op for op in self.ops if op.state in states]

    def op(self, label: str) -> Op:
        return next(op for op in self.ops if op.label == label)

    def failures(self) -> list[str]:
        """S8, J2, B3."""

        def rank(op: Op) -> tuple[tuple[int, float], int]:
            behind = 0
            while op.serves and op.state == "faulted":
                op, behind = op.serves, behind + 1
            return op.place, behind

        ops = sorted(self.failed_ops + self.late_prepares, key=rank)
        return [op.label for op in ops] + self.journal.failures

    def status(self) -> str:
        """S7."""
        if self.abandoned:
            return "abandoned"
        if self.failures():
            return "failed"
        return "aborted" if self.aborted else "succeeded"

    # Admitting

    def admit(self) -> None:
        """I2, L3: one thing at a time, since each may settle ops."""
        while self.phase == "active":
            ready = [op for op in self.ops if op.ready()]
            queueing = [] if self.pausing else [op for op in ready if not op.is_fan_out]
            is_full = self.start.window and len(self.those(*ADMITTED)) >= self.start.window
            if self.unsaved:
                self.fault(*self.unsaved.pop(0))
            elif due := [op for op in ready if _needs_a_look(op)]:
                self.look_at(due[0])
            elif queueing and not is_full:
                self.join(min(queueing, key=lambda op: (-op.plan.priority, op.place)))
            elif self.must_cancel:  # U4, K5: only after any `when` that has fallen due.
                self.must_cancel = False
                for op in self.those("running"):
                    self.attempts[op].cancel()
            else:
                self.reach("I2", "full window", queueing)
                return

    def look_at(self, op: Op) -> None:
        """L8, B2: list a fan-out's items or retire it, or ask a `when`."""
        if op.children is not None:
            self.retire(op, len(op.children))
        elif op.is_fan_out and (items := op.deps[0].items) is not None:
            self.reach("L8", "fan-out" if items else "empty fan-out")
            tolerated = op.plan.fan_out == "tolerant"
            op.children = [
                Op(op.run, op.plan, f"{op.label}[{n}]", (op.place[0], n), op.deps, False, tolerated)
                for n in range(items)
            ]
            self.ops = sorted(self.ops + op.children, key=lambda op: op.place)
        elif op.is_fan_out or op.plan.when == "raises":
            self.fault(op)
        elif op.plan.when:
            op.wanted = True
        else:
            self.reach("B2", "skip")
            self.retire(op, None)

    def join(self, op: Op) -> None:
        """I3, I5, L1, K4."""

        def wait_no_longer() -> None:
            self.reach("K4", "wait too long")
            self.fault(op)

        plan, ports = op.plan, [self.queues.ports[name] for name in op.plan.ports]
        spend = plan.spend if isinstance(plan.spend, dict) else {}
        claim = Claim(op.run, self.key, ports, op, plan.priority, plan.slots, spend)
        self.reach("L1", "computed claim", plan.computes_slots)
        if "raises" in (plan.computes_slots, plan.spend) or any(p.never_fits(claim) for p in ports):
            self.reach("L1", "refused claim")
            self.fault(op)
            return
        op.state = "queued"
        self.reach("I1", "op with several deps", len(set(op.deps)) > 1)
        if plan.max_wait is not None:
            self.world.set_timer(op, self.world.now + plan.max_wait, wait_no_longer)
        self.queues.join(claim)

    def back_off(self, op: Op) -> None:
        """L6."""

        def rejoin() -> None:
            self.withdraw(op, "waiting")
            if not self.pausing:
                self.join(op)

        op.state = "backoff"
        self.world.set_timer(op, op.backoff_until, rejoin)

    # Settling

    def withdraw(self, op: Op, state: str) -> None:
        for claim in [claim for claim in self.queues.waiting if claim.op is op]:
            self.queues.leave(claim)
        self.world.cancel_timer(op)
        self.world.touch(self.number)
        op.state = state

    def settle(self, op: Op, state: str, *cause: str) -> None:
        """S1, B3."""
        self.withdraw(op, state)
        self.world.tell(op.run, state, op.label, cause)
        if state != "retired" and op.serves and op.serves.state == "replaced":
            self.reach("B3", f"{state} fallback")
            self.unsaved.append((op.serves, op in self.failed_ops or cause[:1] == ("upstream",)))

    def retire(self, op: Op, items: int | None, pauses: bool = False) -> None:
        """P1, B3."""
        op.items = items
        self.settle(op, "retired")
        if op.fallback and op.fallback.state == "waiting":
            self.reach("B3", "fallback not needed")
            self.retire(op.fallback, None)
        if op.serves and op.serves.state == "replaced":
            self.reach("B3", "saved by a fallback")
            self.retire(op.serves, items)
        if pauses:
            self.pausing.append(op)
            for queued in self.those("queued"):
                self.reach("P1", "pause while ops are queued")
                self.withdraw(queued, "waiting")

    def instead_of_a_fault(self, op: Op, is_failure: bool) -> str | None:
        """B3, U5: the state that an op would go to if it faulted for good now."""
        if op.fallback and op.fallback.state == "waiting":
            return "replaced"
        stalls = self.start.on_fault == "suspend" and not self.stopped and not op.tolerated
        return "stalled" if stalls and is_failure else None

    def fault(self, op: Op, is_failure: bool = True) -> None:
        """S2 to S4, L8, B3, U4."""
        if state := self.instead_of_a_fault(op, is_failure):
            self.reach("U5" if state == "stalled" else "B3", f"{state} op")
            self.withdraw(op, state)
            return
        if is_failure and not op.tolerated:
            self.failed_ops.append(op)
        self.settle(op, "faulted")
        self.reach("L8", "tolerated fault", op.tolerated)
        if op.tolerated or op.serves:
            return
        self.squash_dependents(op)
        if is_failure and self.start.on_fault in ("halt", "cancel"):
            self.stop("halted", op.label)
            self.must_cancel |= self.start.on_fault == "cancel"
            self.reach(*("U4", "fault that cancels") if self.must_cancel else ("S4", "halt"))
        elif not self.stopped:
            self.reach("S3", "op that outlives a fault", self.those("waiting", "queued"))

    def squash_dependents(self, faulted: Op) -> None:
        """S2, B1, B3."""
        doomed = [faulted]
        for gone in doomed:
            for op in self.those("waiting"):
                needs_it = gone in op.deps + (op.children or []) and not op.plan.always
                if op not in doomed and (needs_it or op.serves is gone):
                    doomed.append(op)
        for op in sorted(doomed[1:], key=lambda op: op.place):
            self.reach("S2", "squashed dependent")
            self.settle(op, "squashed", "upstream", faulted.label)

    def stop(self, *cause: str) -> None:
        """S4, S5, L6, B1, U5: settle whatever is not running, in one canonical pass."""
        self.stopped = True
        self.world.touch(self.number)
        self.reach("S6", "stop while work runs", self.those("running"))
        for op in self.those("waiting", "queued", "backoff", "stalled"):
            if op.state == "stalled":
                self.reach("U5", "stop while stalled")
                self.failed_ops.append(op)
                self.settle(op, "faulted")
            elif op.plan.always:
                self.reach("B1", "always op after a stop")
            elif op.attempts:
                self.reach("L6", "stop between attempts")
                self.settle(op, "faulted")
            else:
                self.settle(op, "squashed", *cause)

    # The run as a whole

    def begin(self) -> None:
        """At the start, on resuming and on abandoning."""
        self.phase, self.pausing = "active", []
        if self.deadline is not None and self.deadline > self.world.now:
            self.world.set_timer(self, self.deadline, self.reach_deadline)
        self.go_on_counting_backoffs()
        is_late = self.deadline is not None and self.deadline <= self.world.now
        self.reach("K5", "resumed too late", is_late)
        if self.signal_aborted or is_late:
            self.abort()

    def go_on_counting_backoffs(self) -> None:
        self.world.touch(self.number)
        for op in self.those("backoff"):
            if op.backoff_until > self.world.now:
                self.back_off(op)
            else:
                op.state = "waiting"

    def abort(self) -> None:
        """S5. A suspended run does not listen."""
        if self.phase in ("active", "closing") and not (self.aborted or self.abandoned):
            calls = [stage for stage, _ in self.journal.calls.values()]
            for doing in {*calls, *[op.state for op in self.those(*ADMITTED)]}:
                self.reach(_RULE_OF_ABORT.get(doing, "J7"), f"abort during {doing}")
            self.aborted = True
            self.stop("aborted")

    def reach_deadline(self) -> None:
        """K5."""
        self.reach("K5", "deadline")
        self.world.touch(self.number)
        self.abort()
        self.must_cancel = True

    def resume(self, new_signal: bool) -> None:
        """P4, U5."""
        self.reach("P4", "resume")
        self.signal_aborted &= not new_signal
        self.begin()
        for op in self.those("stalled"):
            self.reach("U5", "resume of a stalled op")
            op.state, op.attempts_before_stall = "waiting", op.attempts

    def abandon(self) -> None:
        """P4, K5."""
        self.reach("P4", "abandon")
        self.abandoned, self.deadline = True, None
        self.begin()
        self.stop("abandoned")

    def comes_to_rest(self) -> bool:
        """S6: end a drain or close the run, if it is time to. Returns whether it was."""
        if self.phase != "active" or self.those("running"):
            return False
        if self.pausing or (self.those("stalled") and not self.those(*ADMITTED)):
            self.end_drain()
        elif self.those(*SETTLED) == self.ops:
            self.world.drive(self.close())
        else:
            return False
        return True

    def end_drain(self) -> None:
        """P2 to P4, B1."""
        several = sorted(self.pausing, key=lambda op: op.place) if len(self.pausing) > 1 else []
        self.pausing = []
        if several and self.start.on_fault == "halt":
            self.reach("P3", "double pause")
            self.failed_ops += several[1:]
        for op in self.those("backoff"):
            self.world.cancel_timer(op)
        if self.failures():
            self.stop("halted", self.failures()[0])
        if self.stopped:
            self.reach("P2", "drain that does not suspend")
            self.go_on_counting_backoffs()
        else:
            self.reach("P3", "pauses that suspend together", several)
            self.phase = "suspended"
            self.world.cancel_timer(self)
            causes = tuple(op.label for op in several + self.those("stalled"))
            self.world.tell(self.number, "suspended", detail=causes)

    def close(self) -> Process:
        """J4, J5, U3."""
        self.phase, journal = "closing", self.journal
        if self.status() == "succeeded":
            yield from journal.commit(lambda: self.aborted)
        if self.status() != "succeeded" and journal.policy.parallel:
            yield from journal.compensate_in_parallel()
        elif self.status() != "succeeded":
            yield from journal.compensate(journal.entries)
        self.phase = "ended"
        self.reach("S8", "several failures", len(self.failures()) > 1)
        self.reach("S7", "aborted run that failed", self.aborted and self.status() == "failed")
        self.world.cancel_timer(self)
        self.world.tell(self.number, self.status(), detail=tuple(self.failures()))


def _needs_a_look(op: Op) -> bool:
    if op.is_fan_out:
        return all(child.state in SETTLED for child in op.children or ())
    return op.plan.when is not None and not op.wanted


class Attempt:
    """An op's time in its slot. `cut_short_by` is "timeout", "cancellation" or None."""

    def __init__(self, run: Run, op: Op, issue: Issue) -> None:
        self.run, self.op, self.issue, self.world, self.reach = run, op, issue, run.world, run.reach
        self.prepared: list[Entry] = []
        self.cut_short_by: str | None = None
        self.working, self.prepare_failed = True, False
        run.attempts[op] = self
        run.world.cancel_timer(op)
        op.state, op.attempts, op.last_group_size = "running", op.attempts + 1, len(issue.ops)

    def flow(self) -> Process:
        finish = yield from self.work()
        self.working = False
        requests, ending = self.request(finish.effects), finish.ending
        if ending == "returns":
            for undo in self.request(self.op.plan.undo):  # U1
                self.reach("U1", "undo of an op")
                undo.is_undo = True
                self.enter(undo)
            yield from self.prepare(requests)
        if (self.prepare_failed and ending != "raises_abort") or self.cut_short_by == "timeout":
            ending = "fails"
        if ending == "returns":
            self.leave_slot()
            self.run.retire(self.op, 0 if self.op.plan.batch else self.op.plan.items, finish.pauses)
        else:
            yield from self.fail(ending != "fails_for_good", is_failure=ending != "raises_abort")

    def work(self) -> Process:
        """Follow the steps for the op's work until it ends, and return how it did.

        An end by cancellation counts as raising the abort's reason does: a fault, but no failure.
        """
        op = self.op
        while not self.cut_short_by:
            op.at_work = not op.plan.batch
            step = yield op
            op.at_work = False
            if self.cut_short_by:
                break
            if isinstance(step, Finish):
                return step
            self.reach("L7", "prepare on the spot")
            all_prepared = yield from self.prepare(self.request(step.effects + 1))
            if not (all_prepared or step.catches or self.cut_short_by):
                return Finish(op.run, op.label, "fails" if self.prepare_failed else "raises_abort")
        self.reach("U1", "late return", op.plan.swallows)
        return Finish(op.run, op.label, "returns" if op.plan.swallows else "raises_abort")

    def cancel(self) -> None:
        """K5, B1, B5."""
        if self.op.plan.always:
            return
        if len(self.issue.remaining) == 1:
            self.cut_short("cancellation")
        elif self.working and not self.cut_short_by:
            self.reach("B5", "cancelled out of a group")
            self.cut_short_by = "cancellation"
            self.world.wake(self.op)

    def cut_short(self, reason: str) -> None:
        """L5, K5. A prepare under way is not cancelled: the work ends when that has."""
        if self.working and not self.cut_short_by:
            self.reach(*("L5", "timeout") if reason == "timeout" else ("K5", "cancelled work"))
            self.cut_short_by = reason
            if self.op in self.world.flows:
                self.world.next_inputs.append(partial(self.world.wake, self.op))

    def request(self, count: int) -> list[Entry]:
        """J3: every request takes a number, whatever becomes of it."""
        self.op.requests += count
        return [Entry(self.op, n) for n in range(self.op.requests - count, self.op.requests)]

    def prepare(self, requests: list[Entry]) -> Process:
        """J2, J7, L5. Returns whether all were prepared."""
        for entry in requests:
            survives = self.cut_short_by == "cancellation" and self.op.plan.swallows
            if self.run.aborted or self.prepare_failed or (self.cut_short_by and not survives):
                return False
            if not (yield from self.run.journal.call("prepare", entry)):
                self.prepare_failed = True
                return False
            self.enter(entry)
        return True

    def enter(self, entry: Entry) -> None:
        self.prepared.append(entry)
        self.run.journal.entries.append(entry)

    def fail(self, may_retry: bool, is_failure: bool) -> Process:
        """L6, L7, J2."""
        run, op = self.run, self.op

        def is_stopped() -> bool:
            return run.stopped and not op.plan.always

        def run_goes_on() -> bool:
            return bool(retries or op.tolerated or run.instead_of_a_fault(op, is_failure))

        has_attempts = op.attempts - op.attempts_before_stall < op.plan.attempts
        retries = may_retry and has_attempts and not is_stopped()
        self.reach("L6", "error that is not retried", not may_retry and op.plan.attempts > 1)
        if self.prepared and run_goes_on():
            self.reach("L7", "undo in the slot")
            retries &= yield from run.journal.compensate(self.prepared)
        self.leave_slot()
        timed_out = self.cut_short_by == "timeout"
        if self.prepare_failed and (not run_goes_on() if timed_out else not is_failure):
            self.reach("J2", "prepare that fails late")
            run.late_prepares.append(op)
        if not retries or is_stopped():
            run.fault(op, is_failure and not retries)
        else:
            self.reach("L6", "retry")
            op.backoff_until = self.world.now + self.world.backoff(op)
            run.back_off(op)

    def leave_slot(self) -> None:
        """B5: the last op of a group frees it."""
        self.world.touch(self.op.run)
        self.issue.remaining.remove(self.op)
        if not self.issue.remaining:
            self.world.cancel_timer(self.issue)
            for port in self.issue.head.ports:
                port.release(self.issue.head)
