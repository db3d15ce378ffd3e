"""Steps in, events out: one input at a time, each in full (I5)."""

from contextlib import suppress
from functools import partial

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.attempt import Attempt
from issue_sim.conformance.reference.ops import Charge, Flow, Op, Port
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.steps import Event, Step
from issue_sim.conformance.reference.world import World


def _wake(flow: Flow | None, step: Step | None) -> None:
    assert flow is not None
    with suppress(StopIteration):
        flow.send(step)


class Judge:
    """The rules, as a back end."""

    def __init__(self, world: World | None = None) -> None:
        self.world = world or World()
        self.clock = self.world.clock
        self.runs: dict[int, Run] = {}

    def take(self, step: Step) -> list[Event]:
        """Handle the step and every timer that is then due, and tell what was seen."""
        seen_before = len(self.world.events)
        if isinstance(step, steps.Advance):
            self.pass_time(self.clock.now + step.seconds)
        else:
            self.handle(step)
            self.pass_time(self.clock.now)
        return self.world.events[seen_before:]

    def those(self, *states: str) -> list[Op]:
        return [op for run in self.runs.values() for op in run.those(*states)]

    def add_run(self, start: steps.Start) -> Run:
        if any(len(set(plan.deps)) < len(plan.deps) for plan in start.ops):
            self.world.reached["dep listed twice"] += 1
        run = self.runs[start.run] = Run(self.world, start, self.conclude)
        return run

    def pass_time(self, until: int) -> None:
        while timer := self.clock.pop_due(until):
            if any(other.due == timer.due for other in self.clock.timers):
                self.world.reached["tie"] += 1
            timer.fire()

    def handle(self, step: Step) -> None:
        world = self.world
        match step:
            case steps.AddPort():
                world.ports[step.port] = Port(step.slots, step.rates)
            case steps.Resize():
                self.resize(world.touch(step.port), step.slots)
            case steps.Hold():
                port = world.touch(step.port)
                port.held_until = max(port.held_until, self.clock.now + step.seconds)
                self.conclude()
            case steps.Start():
                run = self.add_run(step)
                run.hear_signal()
                self.conclude(run)
            case steps.Advance() | steps.Together():
                raise ValueError(f"{step} is not one input")
            case _:
                self.tell(self.runs[step.run], step)
                self.conclude(self.runs[step.run])

    def tell(self, run: Run, step: Step) -> None:
        match step:
            case steps.Finish() | steps.PrepareNow():
                _wake(run.op(step.op).flow, step)
            case steps.Answer():
                _, op = run.journal.calls[step.key]
                _wake(run.closing or op.flow, step)
            case steps.Correct():
                self.world.reached["corrected charge"] += 1
                op = run.op(step.op)
                assert op.charge is not None
                op.charge.spend.update(step.spend)
                self.world.touch(op.plan.port)
            case steps.Abort():
                run.signal_aborted = True
                run.hear_signal()
            case steps.Resume():
                run.resume(step.new_signal)
            case steps.Abandon():
                run.abandon()

    def resize(self, port: Port, slots: int) -> None:
        """L1, L4."""
        port.slots = slots
        concerned = []
        for op in sorted(port.queue, key=Op.turn):
            if op.state == "queued" and port.never_fits(op):
                self.world.reached["shrink below a claim"] += 1
                self.runs[op.run].fault(op)
                concerned.append(self.runs[op.run])
        self.conclude(*concerned)

    def conclude(self, *runs: Run) -> None:
        """The second half of every input: admit, issue, and only then see what has ended."""
        for run in runs:
            if run.phase == "active":
                run.admit()
        issued = [op for port in self.world.touched for op in self.issue(port)]
        self.set_port_timers()
        self.world.touched.clear()
        for op in sorted(issued, key=Op.turn):
            self.begin(op)
        for run in runs:
            run.end_if_done()

    def issue(self, port: Port) -> list[Op]:
        """I3, L1, L2, L4."""
        now, issued = self.clock.now, []
        while (next_up := port.next_up(now)) and next_up[1] == now:
            op = next_up[0]
            op.state, op.charge = "running", Charge(now, dict(op.spend))
            port.queue.remove(op)
            port.running.append(op)
            port.charges.append(op.charge)
            issued.append(op)
        if port.queue and not next_up:
            self.world.reached["contention"] += 1
            if len({op.run for op in port.queue + port.running}) > 1:
                self.world.reached["contention between runs"] += 1
        return issued

    def set_port_timers(self) -> None:
        """A timer stands while its head and due time do. New ones go in their heads' order."""
        new = []
        for port in self.world.touched:
            if (next_up := port.next_up(self.clock.now)) != port.timer_is_for:
                self.clock.cancel(port.timer)
                port.timer_is_for = next_up
                if next_up:
                    new.append((*next_up, port))
        for _, due, port in sorted(new, key=lambda wait: wait[0].turn()):
            self.world.reached["hold" if due == port.held_until else "rate wait"] += 1
            port.timer = self.clock.set(due, partial(self.look_again, port))

    def look_again(self, port: Port) -> None:
        self.world.touched.append(port)
        self.conclude()

    def begin(self, op: Op) -> None:
        op.flow = Attempt(self.runs[op.run], op).flow()
        next(op.flow)
        if op.plan.timeout is not None:
            op.timer = self.clock.set(self.clock.now + op.plan.timeout, lambda: self.time_out(op))
        self.world.see(op.run, "issued", op.label)

    def time_out(self, op: Op) -> None:
        """L5. A prepare under way is not cancelled: the attempt fails when that has ended."""
        self.world.reached["timeout"] += 1
        op.timed_out = True
        if op.at_work:
            _wake(op.flow, None)
            self.conclude(self.runs[op.run])
