"""The judge of a scheduler that has its own order. It predicts nothing, and checks what it sees."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.ops import Op
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.steps import Event, Step

AFTER_DEPS = "no op starts before its deps"
ONCE = "no op starts twice"
WITHIN_SIZE = "no port is over its size"
NOT_AFTER_FAULT = "no dependent of a fault runs"
ALL_RUN = "every op that can run does"
STATUS = "a run reports failure if and only if an op failed"


class Violation(NamedTuple):
    rule: str
    what: str


class SafetyJudge(Judge):
    """An op is `waiting`, `running`, `retired`, `faulted`, `cancelled` or `left`.

    Work is `left` if its run stopped at a fault and did not say what became of it.
    """

    def __init__(self, fail_fast: bool, same_tick: bool) -> None:
        super().__init__()
        self.fail_fast, self.same_tick = fail_fast, same_tick

    def take(self, step: Step) -> list[Event]:
        """Note what the step itself does. No event is expected in particular."""
        match step:
            case steps.AddPort():
                self.handle(step)
            case steps.Start():
                self.add_run(step)
            case steps.Finish():
                op = self.runs[step.run].op(step.op)
                op.state, op.at_work = "retired" if step.ending == "returns" else "faulted", False
            case steps.Together():
                self.world.reached["same tick"] += 1
                for finish in step.finishes:
                    self.take(finish)
        return []

    def violations(self, seen: Sequence[Event]) -> Iterator[Violation]:
        """Follow the events of one step, which may interleave in any way."""
        for event in sorted(seen, key=lambda event: event.kind != "issued"):
            run = self.runs.get(event.run)
            if run is None or (event.name and all(op.label != event.name for op in run.ops)):
                raise ValueError(f"{event} names a run or an op that was never started")
            if event.kind == "issued":
                yield from self.issued(run, run.op(event.name))
            elif event.kind in ("cancelled", "squashed", "faulted"):
                yield from self.stopped(run, run.op(event.name))
            elif event.kind != "retired":
                yield from self.ended(run, event.kind)
        yield from self.overfull_ports()
        yield from self.standstill()

    def may_stop(self, run: Run) -> bool:
        return self.fail_fast and bool(run.those("faulted"))

    def issued(self, run: Run, op: Op) -> Iterator[Violation]:
        if op.state != "waiting":
            yield Violation(ONCE, f"{op} started again")
        for needed in op.upstream():
            if needed.state == "faulted":
                yield Violation(NOT_AFTER_FAULT, f"{op} started, though {needed} had failed")
        for dep in op.deps:
            if dep.state != "retired":
                yield Violation(AFTER_DEPS, f"{op} started before {dep} had returned")
        op.state, op.at_work = ("left", False) if run.phase == "ended" else ("running", True)

    def stopped(self, run: Run, op: Op) -> Iterator[Violation]:
        """Settlements are optional, so they count only as news that work was cut short."""
        if op.state in ("running", "left"):
            if not self.may_stop(run):
                yield Violation(ALL_RUN, f"{op} was cut short")
            self.world.reached["cancelled work"] += 1
            op.state, op.at_work = "cancelled", False

    def ended(self, run: Run, status: str) -> Iterator[Violation]:
        name, faulted = f"run {run.start.run}", run.those("faulted")
        if run.phase == "ended":
            yield Violation(STATUS, f"{name} ended twice")
        if status != ("failed" if faulted else "succeeded"):
            truth = f"{faulted[0]} had failed" if faulted else "no op had failed"
            yield Violation(STATUS, f"{name} {status}, though {truth}")
        for op in run.ops:
            if op.ready() and not self.may_stop(run):
                yield Violation(ALL_RUN, f"{name} {status}, though {op} never started")
            if op.state == "running":
                if not self.may_stop(run):
                    yield Violation(ALL_RUN, f"{name} {status} while {op} was still at work")
                op.state, op.at_work = "left", False
        run.phase = "ended"

    def overfull_ports(self) -> Iterator[Violation]:
        for name, port in self.world.ports.items():
            holders = [op for op in self.those("running") if op.plan.port == name]
            if port.slots is not None and len(holders) > port.slots:
                listed = ", ".join(map(str, holders))
                yield Violation(WITHIN_SIZE, f"{name!r} has {port.slots}, and runs {listed}")
            self.world.reached["full port"] += len(holders) == port.slots

    def standstill(self) -> Iterator[Violation]:
        """An op may start late, but not when no step is left that could set it off."""
        live = [run for run in self.runs.values() if run.phase != "ended"]
        if not live or self.those("running"):
            return
        # Work that was left may have gone on, and hold the slots that the others wait for.
        if left := self.those("left"):
            left[0].at_work = True
            return
        for run in live:
            for op in run.ops:
                if op.ready() and not self.may_stop(run):
                    yield Violation(ALL_RUN, f"nothing is at work, and {op} does not start")
        yield Violation(STATUS, f"nothing is at work, and run {live[0].start.run} does not end")
