"""The judge of a scheduler that has its own order. It predicts nothing, and checks what it sees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.state import Op
from issue_sim.conformance.reference.steps import Event, Step

AFTER_DEPS = "no op starts before its deps"
ONCE = "no op starts twice"
WITHIN_SIZE = "no port is over its size"
NOT_AFTER_FAULT = "no dependent of a fault runs"
ALL_RUN = "every op that can run does"
STATUS = "a run reports failure if and only if an op failed"
NO_IDLE_SLOT = "a ready op starts while its port has room"


class Violation(NamedTuple):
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

    def violations(self, seen: Sequence[Event]) -> Iterator[Violation]:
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
        for name, port in self.ports.items():
            holders = self.holders(name, "running")
            if port.slots is not None and len(holders) > port.slots:
                listed = ", ".join(map(str, holders))
                yield Violation(WITHIN_SIZE, f"{name!r} has {port.slots}, and runs {listed}")
            self.world.reach(WITHIN_SIZE, "full port", len(holders) == port.slots)

    def holders(self, port: str, *states: str) -> list[Op]:
        return [op for op in self.those(*states) if op.plan.port == port]

    def cancellable(self) -> list[int]:
        return [run.number for run in self.live() if self.cancels and run not in self.cancelled]

    def may_stop(self, run: Run) -> bool:
        return run in self.cancelled or (self.fail_fast and bool(run.those("faulted")))

    def issued(self, run: Run, op: Op) -> Iterator[Violation]:
        if op.state != "waiting":
            yield Violation(ONCE, f"{op} started again")
        for needed in op.upstream():
            if needed.state == "faulted":
                yield Violation(NOT_AFTER_FAULT, f"{op} started, though {needed} had failed")
        for dep in op.deps:
            if dep.state != "retired":
                yield Violation(AFTER_DEPS, f"{op} started before {dep} had returned")
        op.state, op.at_work = "running", True
        if run.phase == "ended":
            self.leave(op)

    def leave(self, op: Op) -> None:
        if not self.cancels:
            op.state, op.at_work = "left", False

    def stopped(self, run: Run, op: Op, kind: str) -> Iterator[Violation]:
        """Settlements are optional, so they count only as news that work was cut short.

        Work can also be cancelled just as a step ends it, and then it has not ended so.
        """
        if op.state in ("running", "left") or (self.cancels and kind == "cancelled"):
            if not self.may_stop(run):
                yield Violation(ALL_RUN, f"{op} was cut short")
            self.world.reach(ALL_RUN, "cancelled work")
            op.state, op.at_work = "cancelled", False

    def ended(self, run: Run, status: str) -> Iterator[Violation]:
        name, faulted = f"run {run.number}", run.those("faulted")
        if run.phase == "ended":
            yield Violation(STATUS, f"{name} ended twice")
        if run in self.cancelled:
            unfinished = [op for op in run.ops if op.state != "retired"]
            if status == "succeeded" and unfinished:
                yield Violation(STATUS, f"{name} succeeded, though {unfinished[0]} had not")
        elif status != ("failed" if faulted else "succeeded"):
            truth = f"{faulted[0]} had failed" if faulted else "no op had failed"
            truth = "its caller had not" if status == "cancelled" else truth
            yield Violation(STATUS, f"{name} {status}, though {truth}")
        for op in self.owed(run):
            yield Violation(ALL_RUN, f"{name} {status}, though {op} never started")
        for op in run.those("running"):
            if not self.may_stop(run):
                yield Violation(ALL_RUN, f"{name} {status} while {op} was still at work")
            self.leave(op)
        run.phase = "ended"

    def owed(self, run: Run) -> list[Op]:
        """The ready ops that the run has yet to start."""
        return [] if self.may_stop(run) else [op for op in run.ops if op.ready()]

    def delays(self) -> Iterator[Violation]:
        """What is wrong unless the scheduler goes on by itself, with no further step."""
        live = self.live()
        owed = [op for run in live for op in self.owed(run)]
        if live and not self.those("running"):
            # Work that was left may have gone on, and hold the slots that the others wait for.
            if left := self.those("left"):
                left[0].at_work = True
            elif owed:
                yield Violation(ALL_RUN, f"nothing is at work, and {owed[0]} does not start")
            else:
                yield Violation(
                    STATUS, f"nothing is at work, and run {live[0].number} does not end"
                )
        for op in owed if self.no_idle_slot else ():
            port = op.plan.port
            slots = self.ports[port].slots
            if slots is None or len(self.holders(port, "running", "left")) < slots:
                yield Violation(NO_IDLE_SLOT, f"{port!r} has room, and {op} does not start")
