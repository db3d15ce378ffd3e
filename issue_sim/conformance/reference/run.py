"""One run: admitting, settling, pausing and ending (I2, S, P, L6, L8)."""

from collections.abc import Callable

from issue_sim.conformance.reference.journal import Journal
from issue_sim.conformance.reference.ops import ADMITTED, SETTLED, Flow, Op, number
from issue_sim.conformance.reference.steps import Start
from issue_sim.conformance.reference.world import World


class Run:
    """`phase` is active, suspended, closing (commits and compensations) or ended."""

    def __init__(self, world: World, start: Start, conclude: Callable[["Run"], None]) -> None:
        self.world, self.start, self.conclude = world, start, conclude
        self.ops = number(start.run, start.ops)
        self.journal = Journal(world)
        self.phase = "active"
        self.closing: Flow | None = None
        self.signal_aborted = start.aborted
        self.aborted = self.abandoned = self.stopped = False
        self.failed_ops: list[Op] = []
        self.pausing: list[Op] = []

    def those(self, *states: str) -> list[Op]:
        return [op for op in self.ops if op.state in states]

    def op(self, label: str) -> Op:
        return next(op for op in self.ops if op.label == label)

    def failures(self) -> list[str]:
        """S8."""
        ops = [op.label for op in self.ops if op in self.failed_ops]
        return ops + self.journal.failed_commits + self.journal.failed_compensations

    # Admitting

    def admit(self) -> None:
        """I2, L3: one at a time, since an op may fault as it joins."""
        while True:
            self.unfold()
            ready = [op for op in self.ops if op.ready() and not op.is_fan_out]
            if not ready or self.pausing:
                return
            if self.start.window is not None and len(self.those(*ADMITTED)) >= self.start.window:
                self.world.reached["full window"] += 1
                return
            self.join(min(ready, key=lambda op: (-op.plan.priority, op.place)))

    def join(self, op: Op) -> None:
        """I3, I5, L1."""
        if op.plan.spend == "raises" or self.world.ports[op.plan.port].never_fits(op):
            self.world.reached["refused claim"] += 1
            self.fault(op)
            return
        self.world.joinings += 1
        op.state, op.joined = "queued", self.world.joinings
        self.world.touch(op.plan.port).queue.append(op)

    def unfold(self) -> None:
        """L8: list the ready fan-outs, and retire those whose children have all settled."""
        while due := [
            op
            for op in self.ops
            if op.is_fan_out
            and op.ready()
            and all(child.state in SETTLED for child in op.children or ())
        ]:
            fan_out, items = due[0], due[0].deps[0].items()
            if fan_out.children is not None:
                self.settle(fan_out, "retired")
            elif items is None:
                self.fault(fan_out)
            else:
                self.world.reached["fan-out" if items else "empty fan-out"] += 1
                fan_out.children = [self.child(fan_out, index) for index in range(items)]
                self.ops = sorted(self.ops + fan_out.children, key=lambda op: op.place)

    def child(self, fan_out: Op, index: int) -> Op:
        label, place = f"{fan_out.label}[{index}]", (fan_out.place[0], index)
        tolerated = fan_out.plan.fan_out == "tolerant"
        return Op(fan_out.run, fan_out.plan, label, place, fan_out.deps, tolerated=tolerated)

    def back_off(self, op: Op, until: int) -> None:
        """L6."""

        def rejoin() -> None:
            if self.pausing:
                op.state = "waiting"
            else:
                self.join(op)
            self.conclude(self)

        op.state, op.backoff_until = "backoff", until
        op.timer = self.world.clock.set(until, rejoin)

    # Settling

    def withdraw(self, op: Op) -> None:
        if op.state == "queued":
            self.world.touch(op.plan.port).queue.remove(op)
        self.world.clock.cancel(op.timer)
        op.state = "waiting"

    def settle(self, op: Op, state: str, cause: tuple[str, ...] = ()) -> None:
        self.withdraw(op)
        op.state = state
        self.world.see(op.run, state, op.label, cause)

    def retire(self, op: Op, pauses: bool) -> None:
        """P1."""
        self.settle(op, "retired")
        if pauses:
            self.pausing.append(op)
            for queued in self.those("queued"):
                self.withdraw(queued)

    def fault(self, op: Op, is_failure: bool = True) -> None:
        """S2 to S4."""
        self.settle(op, "faulted")
        if op.tolerated:
            self.world.reached["tolerated fault"] += 1
            return
        doomed = [op]
        for other in self.those("waiting"):
            if any(dep in doomed for dep in other.deps + (other.children or [])):
                doomed.append(other)
                self.settle(other, "squashed", ("upstream", op.label))
        if is_failure:
            self.failed_ops.append(op)
            if self.start.on_fault == "halt":
                self.stop("halted", op.label)

    def stop(self, *cause: str) -> None:
        """S4, S5, L6: settle whatever is not running, in one canonical pass."""
        self.stopped = True
        for op in self.those("waiting", "queued", "backoff"):
            if op.attempts:
                self.world.reached["stop between attempts"] += 1
                self.settle(op, "faulted")
            else:
                self.settle(op, "squashed", cause)

    def hear_signal(self) -> None:
        """S5. A suspended run does not listen."""
        if not self.signal_aborted or self.aborted or self.phase not in ("active", "closing"):
            return
        doing = {op.state for op in self.those(*ADMITTED)}
        doing |= {stage for stage, _ in self.journal.calls.values()}
        self.world.reached.update(f"abort during {what}" for what in doing)
        self.aborted = True
        self.stop("aborted")

    # Pausing and ending

    def end_if_done(self) -> None:
        """S6, P2 to P4."""
        if self.phase != "active" or self.those("running"):
            return
        if len(self.pausing) > 1:
            self.world.reached["double pause"] += 1
            self.failed_ops += sorted(self.pausing, key=lambda op: op.place)[1:]
        if self.pausing and self.failures():
            self.stop("halted", self.failures()[0])
        elif self.pausing and not self.aborted:
            self.phase = "suspended"
            for op in self.those("backoff"):
                self.world.clock.cancel(op.timer)
            self.world.see(self.start.run, "suspended")
            return
        if self.those(*SETTLED) == self.ops:
            self.phase, self.closing = "closing", self.close()
            next(self.closing, None)

    def resume(self, new_signal: bool) -> None:
        self.world.reached["resume"] += 1
        self.phase, self.pausing = "active", []
        self.signal_aborted = self.signal_aborted and not new_signal
        for op in self.those("backoff"):
            if op.backoff_until > self.world.clock.now:
                self.back_off(op, op.backoff_until)
            else:
                op.state = "waiting"
        self.hear_signal()

    def abandon(self) -> None:
        self.world.reached["abandon"] += 1
        self.phase, self.pausing, self.abandoned = "active", [], True
        self.stop("abandoned")

    def close(self) -> Flow:
        """J4, J5."""
        if self.status() == "succeeded":
            yield from self.journal.commit(lambda: self.aborted)
        if self.status() != "succeeded":
            yield from self.journal.compensate(self.journal.in_order())
        self.phase = "ended"
        self.world.see(self.start.run, self.status(), detail=tuple(self.failures()))

    def status(self) -> str:
        """S7."""
        if self.abandoned:
            return "abandoned"
        if self.failures():
            return "failed"
        return "aborted" if self.aborted else "succeeded"
