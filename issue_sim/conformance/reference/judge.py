"""The rules as a back end: steps in, events out, one input at a time and each in full (I5)."""

from collections.abc import Callable
from functools import partial

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.ports import Claim, Issue, Port, Spend
from issue_sim.conformance.reference.queues import Queues
from issue_sim.conformance.reference.run import Attempt, Run
from issue_sim.conformance.reference.state import SETTLED, Op, Seconds, World
from issue_sim.conformance.reference.steps import Event, Step


class Judge:
    def __init__(self, world: World | None = None) -> None:
        self.world = world or World()
        self.queues = Queues(self.world)
        self.ports = self.queues.ports
        self.runs: dict[int, Run] = {}
        self.events: list[Event] = []
        # Each group that has issued, with the ops that its work began with.
        self.batches: dict[Issue, list[Op]] = {}

    def take(self, step: Step) -> list[Event]:
        """Handle the step and every timer that is then due, and return the events."""
        self.events = []
        if not isinstance(step, steps.Advance):
            self.handle(partial(self.apply, step))
        self.pass_time(self.world.now + (step.seconds if isinstance(step, steps.Advance) else 0))
        return self.events

    def live(self) -> list[Run]:
        return [run for run in self.runs.values() if run.phase != "ended"]

    def those(self, *states: str) -> list[Op]:
        return [op for run in self.runs.values() for op in run.those(*states)]

    def at_work(self) -> list[Op]:
        return [op for run in self.runs.values() for op in run.ops if op.at_work]

    def batches_at_work(self) -> list[Issue]:
        return [issue for issue in self.batches if issue.remaining]

    def pass_time(self, until: Seconds) -> None:
        """I7: timers that are due together fire in the order in which they were set."""
        world = self.world
        while world.timers and (due := min(each.due for each in world.timers.values())) <= until:
            owners = [owner for owner, timer in world.timers.items() if timer.due == due]
            world.reach("I7", "tie", len(owners) > 1)
            world.now = due
            self.handle(world.timers.pop(owners[0]).fire)
        world.now = until

    def handle(self, first_half: Callable[[], object]) -> None:
        """Handle an input, and those that follow from it at once."""
        self.world.next_inputs.append(first_half)
        while self.world.next_inputs:
            self.world.next_inputs.pop(0)()
            self.conclude()

    # The first half of an input

    def apply(self, step: Step) -> None:
        match step:
            case steps.AddPort():
                self.ports[step.port] = Port(self.world, step)
            case steps.Start():
                outer = self.runs[step.inside[0]] if step.inside else None
                self.runs[step.run] = Run(self.queues, step, outer)
                self.runs[step.run].begin()
            case steps.FinishBatch():
                self.finish_batch(self.batches_at_work()[step.nth], step)
            case _ if isinstance(step, steps.PortStep):
                self.apply_to_port(self.ports[step.port], step)
            case _ if isinstance(step, steps.RunStep):
                self.apply_to_run(self.runs[step.run], step)

    def apply_to_port(self, port: Port, step: steps.PortStep) -> None:
        port.touched = True
        match step:
            case steps.Resize():
                port.before_change()
                port.slots = step.slots
                self.refuse_misfits(port, "L1", "shrink below a claim")
            case steps.SetRates():
                port.set_rates(step.rates)
                self.refuse_misfits(port, "K7", "new rates below a claim")
            case steps.SetHeadroom():
                port.set_headroom(step.amount, step.unit)
            case steps.Hold():
                port.held_until = max(port.held_until, self.world.now + step.seconds)

    def apply_to_run(self, run: Run, step: steps.RunStep) -> None:
        self.world.touch(run.number)
        match step:
            case steps.Finish() | steps.PrepareNow():
                self.world.wake(run.op(step.op), step)
            case steps.Answer():
                self.world.wake(run.journal.calls[step.key][1], step.ok)
            case steps.Correct():
                self.correct(run.attempts[run.op(step.op)].issue, step.spend)
            case steps.Abort():
                run.signal_aborted = True
                run.abort()
            case steps.Resume():
                run.resume(step.new_signal)
            case steps.Abandon():
                run.abandon()

    def correct(self, issue: Issue, spend: Spend) -> None:
        """L2."""
        self.world.reach("L2", "corrected charge")
        for port in issue.head.ports:
            port.correct(issue, issue.spend | spend)
        issue.spend = issue.spend | spend

    def finish_batch(self, issue: Issue, step: steps.FinishBatch) -> None:
        """B5."""
        if step.spend:
            self.correct(issue, step.spend)
        for op in issue.remaining:
            self.runs[op.run].attempts[op].working = False
            fails_alone = step.ending == "returns" and self.batches[issue].index(op) in step.failing
            finish = steps.Finish(op.run, op.label, "fails" if fails_alone else step.ending)
            self.world.next_inputs.append(partial(self.world.wake, op, finish))

    def refuse_misfits(self, port: Port, rule: str, situation: str) -> None:
        """L1, K7, K8: first in its queue, then in its groups, then wherever else they stand."""
        waiting = self.queues.waiting
        gathering = [claim for claim in waiting if claim.group]
        for claim in [*sorted(port.queue, key=Claim.order), *gathering, *waiting]:
            if claim.op and claim in waiting and port in claim.ports and port.never_fits(claim):
                self.world.reach(rule, situation)
                self.runs[claim.run].fault(claim.op)

    # The second half

    def conclude(self) -> None:
        """Admit, issue, shed, and only then see what has ended; in rounds, while ops settle."""
        world, issues = self.world, []
        while True:
            for number in world.touched_runs:
                self.runs[number].admit()
            issues += self.issue()
            if not (self.shed() or any(self.runs[n].comes_to_rest() for n in world.touched_runs)):
                break
        world.reach("I5", "several issues in one input", len(issues) > 1)
        # Settlements are seen first, then what ports issued, and then other calls and ends.
        earlier, world.news = world.news, []
        for issue in issues:
            self.begin(issue)
        self.events += sorted(world.news + earlier, key=lambda event: event.kind not in SETTLED)
        world.news, world.touched_runs = [], []
        for port in self.ports.values():
            port.touched = False

    def issue(self) -> list[Issue]:
        """One round's issues, in order of joining. Their timeouts follow the ports' timers (I7)."""
        world, issues = self.world, []
        while issue := self.queues.serve_next():
            issues.append(issue)
            for op in issue.ops:
                world.drive(Attempt(self.runs[op.run], op, issue).flow())
        self.queues.set_timers()
        issues.sort(key=lambda issue: issue.head.order())
        for issue in issues:
            if not issue.ops:
                world.wake(issue.head)
            elif (timeout := issue.ops[0].plan.timeout) is not None:
                world.set_timer(issue, world.now + timeout, partial(self.time_out, issue))
        return issues

    def time_out(self, issue: Issue) -> None:
        for op in issue.remaining:
            self.runs[op.run].attempts[op].cut_short("timeout")

    def shed(self) -> bool:
        """K3. Returns whether any op was shed."""
        queues, waited = self.queues, len(self.queues.waiting)
        while queues.newcomers:
            claim = queues.newcomers.pop(0)
            if claim.op and claim in queues.waiting and queues.is_one_too_many(claim):
                self.world.reach("K3", "queue full")
                self.runs[claim.run].fault(claim.op)
        return len(queues.waiting) < waited

    def begin(self, issue: Issue) -> None:
        if not issue.ops:
            self.world.wake(issue.head)
        elif issue.head.group:  # The input that issued it may have cancelled some of its ops since.
            self.batches[issue] = list(issue.remaining)
            self.world.tell(steps.NO_RUN, "batch", str(len(issue.remaining)))
        else:
            self.world.tell(issue.ops[0].run, "issued", issue.ops[0].label)
