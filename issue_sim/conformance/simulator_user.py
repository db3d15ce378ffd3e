"""What stands in for user code on the simulator under the kit: a run's values, and its work."""

from issue_sim.conformance.reference import steps
from issue_sim.conformance.translation import graph_of, nanoseconds, undo_policy
from issue_spec.limits import Spend
from issue_spec.machine import Entry, Labels, Port, Run, Scheduler


class Owner:
    """Answers the spec from a run's plans, and holds what waits for a step."""

    def __init__(self, start: steps.Start, ports: dict[str, Port]) -> None:
        self.number = start.run
        self.plans, graph = graph_of(start.ops)
        self.run = Run(
            graph,
            [ports[plan.port] for plan in self.plans],
            self,
            start.on_fault,
            start.window,
            observed=True,
            key=start.key,
            deadline_ns=nanoseconds(start.deadline),
            undo=undo_policy(start.undo) if start.undo else None,
            other_ports={
                op: tuple(ports[name] for name in plan.other_ports)
                for op, plan in enumerate(self.plans)
                if plan.other_ports
            },
        )
        self.labels = Labels(self.run, [plan.label for plan in self.plans].__iter__)
        self.aborted = start.aborted
        self.lengths: dict[int, int | None] = {}  # of the values so far
        self.work: dict[str, Work] = {}
        self.calls: dict[str, tuple[steps.Stage, Entry]] = {}
        self.receipts: set[Entry] = set()

    def spend_of(self, op: int) -> Spend | None:
        spend = self.plans[op].spend
        return spend if isinstance(spend, dict) else None

    def is_wanted(self, op: int) -> bool | None:
        when = self.plans[op].when
        return when if isinstance(when, bool) else None

    def list_items(self, fan_out: int) -> int | None:
        count = self.lengths[fan_out] = self.lengths.get(self.run.graph.deps[fan_out][0])
        self.plans += [self.plans[fan_out]] * (count or 0)
        return count

    def gather(self, op: int) -> None:
        if fallback := self.plans[op].fallback:
            ordinal = [plan.label for plan in self.plans].index(fallback)
            self.lengths[op] = self.lengths.get(ordinal)


class Work:
    """An attempt. It gives the spec the inputs that the runtime would for the same steps."""

    def __init__(self, scheduler: Scheduler, owner: Owner, op: int) -> None:
        self.scheduler, self.owner, self.run, self.op = scheduler, owner, owner.run, op
        # The step whose prepares are under way, and the entry that `PrepareNow` waits for.
        self.step: steps.Finish | steps.PrepareNow | None = None
        self.awaited: Entry | None = None
        self.prepare_failed = False

    def take(self, step: steps.Finish | steps.PrepareNow, now: int) -> None:
        scheduler, run, op = self.scheduler, self.run, self.op
        is_preparing, self.step = self.step is not None, step
        for _ in range(step.effects):
            scheduler.request(run, op)
        if isinstance(step, steps.PrepareNow):
            self.awaited = scheduler.request(run, op)
            scheduler.prepare(run, op, now)
            return
        scheduler.work_ended(run, op, now, returned=step.ending == "returns")
        if is_preparing:
            if step.ending != "returns":
                scheduler.drop_requests(run, op)
        elif step.effects and step.ending == "returns":
            scheduler.prepare(run, op, now)
        else:
            self.go_on(now)

    def cancel(self, now: int) -> None:
        if not isinstance(self.step, steps.Finish):
            self.end("returns" if self.owner.plans[self.op].swallows else "raises_abort", now)

    def end(self, ending: steps.Ending, now: int) -> None:
        self.take(steps.Finish(self.owner.number, self.owner.labels[self.op], ending), now)

    def prepare_ended(self, entry: Entry, ok: bool) -> None:
        self.prepare_failed = not ok
        if ok and entry is self.awaited:
            self.awaited = None

    def go_on(self, now: int) -> None:
        """No prepare is under way any more."""
        run, op, step = self.run, self.op, self.step
        if not isinstance(step, steps.Finish):
            self.step = None
            if step and self.awaited and not step.catches:
                self.end("fails" if self.prepare_failed else "raises_abort", now)
        elif op in run.timed_out or (step.ending == "returns" and self.prepare_failed):
            self.scheduler.fail(run, op, now)
        elif step.ending == "returns":
            self.owner.lengths[op] = self.owner.plans[op].items
            self.scheduler.finish(run, op, now, step.pauses)
        else:
            by_stop, retryable = step.ending == "raises_abort", step.ending != "fails_for_good"
            self.scheduler.fail(run, op, now, by_stop, retryable)
