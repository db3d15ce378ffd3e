"""Steps in, verdicts out.

One judge predicts every event. The other, for a scheduler with its own order, checks what it sees.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.ports import Claim, Issue, Port, Queues, Spend
from issue_sim.conformance.reference.run import Attempt, Run
from issue_sim.conformance.reference.state import SETTLED, Op, Seconds, World
from issue_sim.conformance.reference.steps import Event, Step


class Judge:
    """The rules as a back end. It handles one input at a time, each in full (I5)."""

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


AFTER_DEPS = "no op starts before its deps"
ONCE = "no op starts twice"
WITHIN_SIZE = "no port is over its size"
NOT_AFTER_FAULT = "no dependent of a fault runs"
ALL_RUN = "every op that can run does"
STATUS = "a run reports failure if and only if an op failed"
NO_IDLE_SLOT = "a ready op starts while its port has room"


class BrokenRule(NamedTuple):
    rule: str
    what: str


class SafetyJudge(Judge):
    """An op is `waiting`, `running`, `retired`, `faulted`, `cancelled` or `left`.

    A back end that `cancels` takes the step `Cancel`, and tells of all work that is cancelled. With
    any other, work is `left` if its run stopped at a fault and did not say what became of it.
    """

    def __init__(self, fail_fast: bool, no_idle_slot: bool, same_tick: bool, cancels: bool) -> None:
        super().__init__()
        self.fail_fast, self.no_idle_slot = fail_fast, no_idle_slot
        self.same_tick, self.cancels = same_tick, cancels
        self.cancelled: list[Run] = []

    def take(self, step: Step) -> list[Event]:
        """Note what the step itself does. No event is expected in particular."""
        match step:
            case steps.AddPort():
                super().take(step)
            case steps.Start():
                self.runs[step.run] = Run(self.queues, step)
            case steps.Finish():
                op = self.runs[step.run].op(step.op)
                op.state, op.at_work = "retired" if step.ending == "returns" else "faulted", False
            case steps.Cancel():
                self.world.reach(STATUS, "cancelled run")
                self.cancelled.append(self.runs[step.run])
            case steps.Together():
                self.world.reach(ONCE, "same tick")
                for each in step.finishes:
                    self.take(each)
        return []

    def violations(self, seen: Sequence[Event]) -> Iterator[BrokenRule]:
        """Follow the events of one step, which may interleave in any way."""
        for event in sorted(seen, key=lambda event: event.kind != "issued"):
            run = self.runs.get(event.run)
            if run is None or (event.name and all(op.label != event.name for op in run.ops)):
                raise ValueError(f"{event} names a run or an op that was never started")
            if not event.name:
                yield from self.ended(run, event.kind)
            elif event.kind == "issued":
                yield from self.issued(run, run.op(event.name))
            elif event.kind != "retired":
                yield from self.stopped(run, run.op(event.name), event.kind)
        running = self.those("running")
        for name, port in self.ports.items():
            holders = [op for op in running if op.plan.port == name]
            if port.slots is not None and len(holders) > port.slots:
                listed = ", ".join(map(str, holders))
                yield BrokenRule(WITHIN_SIZE, f"{name!r} has {port.slots}, and runs {listed}")
            self.world.reach(WITHIN_SIZE, "full port", len(holders) == port.slots)

    def cancellable(self) -> list[int]:
        return [run.number for run in self.live() if self.cancels and run not in self.cancelled]

    def may_stop(self, run: Run) -> bool:
        return run in self.cancelled or (self.fail_fast and bool(run.those("faulted")))

    def issued(self, run: Run, op: Op) -> Iterator[BrokenRule]:
        if op.state != "waiting":
            yield BrokenRule(ONCE, f"{op} started again")
        for needed in op.upstream():
            if needed.state == "faulted":
                yield BrokenRule(NOT_AFTER_FAULT, f"{op} started, though {needed} had failed")
        for dep in op.deps:
            if dep.state != "retired":
                yield BrokenRule(AFTER_DEPS, f"{op} started before {dep} had returned")
        op.state, op.at_work = "running", True
        if run.phase == "ended":
            self.leave(op)

    def leave(self, op: Op) -> None:
        if not self.cancels:
            op.state, op.at_work = "left", False

    def stopped(self, run: Run, op: Op, kind: str) -> Iterator[BrokenRule]:
        """Settlements are optional, so they count only as news that work was cut short.

        Work can also be cancelled just as a step ends it, and then it has not ended so.
        """
        if op.state in ("running", "left") or (self.cancels and kind == "cancelled"):
            if not self.may_stop(run):
                yield BrokenRule(ALL_RUN, f"{op} was cut short")
            self.world.reach(ALL_RUN, "cancelled work")
            op.state, op.at_work = "cancelled", False

    def ended(self, run: Run, status: str) -> Iterator[BrokenRule]:
        name, faulted = f"run {run.number}", run.those("faulted")
        if run.phase == "ended":
            yield BrokenRule(STATUS, f"{name} ended twice")
        if run in self.cancelled:
            unfinished = [op for op in run.ops if op.state != "retired"]
            if status == "succeeded" and unfinished:
                yield BrokenRule(STATUS, f"{name} succeeded, though {unfinished[0]} had not")
        elif status != ("failed" if faulted else "succeeded"):
            truth = f"{faulted[0]} had failed" if faulted else "no op had failed"
            truth = "its caller had not" if status == "cancelled" else truth
            yield BrokenRule(STATUS, f"{name} {status}, though {truth}")
        for op in self.owed(run):
            yield BrokenRule(ALL_RUN, f"{name} {status}, though {op} never started")
        for op in run.those("running"):
            if not self.may_stop(run):
                yield BrokenRule(ALL_RUN, f"{name} {status} while {op} was still at work")
            self.leave(op)
        run.phase = "ended"

    def owed(self, run: Run) -> list[Op]:
        """The ready ops that the run has yet to start."""
        return [] if self.may_stop(run) else [op for op in run.ops if op.ready()]

    def delays(self) -> Iterator[BrokenRule]:
        """What is wrong unless the scheduler goes on by itself, with no further step."""
        live = self.live()
        owed = [op for run in live for op in self.owed(run)]
        if live and not self.those("running"):
            # Work that was left may have gone on, and hold the slots that the others wait for.
            if left := self.those("left"):
                left[0].at_work = True
            elif owed:
                yield BrokenRule(ALL_RUN, f"nothing is at work, and {owed[0]} does not start")
            else:
                name = f"run {live[0].number}"
                yield BrokenRule(STATUS, f"nothing is at work, and {name} does not end")
        for op in owed if self.no_idle_slot else ():
            port, slots = op.plan.port, self.ports[op.plan.port].slots
            held = sum(other.plan.port == port for other in self.those("running", "left"))
            if slots is None or held < slots:
                yield BrokenRule(NO_IDLE_SLOT, f"{port!r} has room, and {op} does not start")
