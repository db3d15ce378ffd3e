"""What is known of one run."""

from issue_sim.conformance.reference.clock import Timer
from issue_sim.conformance.reference.journal import Journal
from issue_sim.conformance.reference.ops import Op, number
from issue_sim.conformance.reference.plans import UndoPlan
from issue_sim.conformance.reference.steps import Start
from issue_sim.conformance.reference.world import World


class Run:
    """`phase` is active, suspended, closing (commits and compensations) or ended."""

    def __init__(self, world: World, start: Start, outer: "Run | None" = None) -> None:
        self.world, self.start = world, start
        self.ops = number(start.run, start.ops)
        self.key = start.key
        self.deadline = None if start.deadline is None else world.clock.now + start.deadline
        self.deadline_timer: Timer | None = None
        if outer and start.inside:
            self.inherit(outer, outer.op(start.inside[1]))
        self.journal = Journal(world, start.undo or UndoPlan(), self.key)
        self.phase = "active"
        self.signal_aborted = start.aborted
        self.aborted = self.abandoned = self.stopped = self.must_cancel = False
        self.failed_ops: list[Op] = []
        self.lost_fallbacks: list[Op] = []
        self.pausing: list[Op] = []

    def inherit(self, outer: "Run", op: Op) -> None:
        """B6."""
        if self.key is None and outer.key is not None:
            self.world.reached["inherited key"] += 1
            self.key = outer.key
        deadline = None if op.plan.always else outer.deadline
        if deadline is not None and (self.deadline is None or deadline < self.deadline):
            self.world.reached["inherited deadline"] += 1
            self.deadline = deadline

    def those(self, *states: str) -> list[Op]:
        return [op for op in self.ops if op.state in states]

    def op(self, label: str) -> Op:
        return next(op for op in self.ops if op.label == label)

    def failures(self) -> list[str]:
        """S8, B3."""
        ops = [op.label for op in sorted(self.failed_ops, key=self.rank)]
        return ops + self.journal.failed_commits + self.journal.failed_compensations

    def rank(self, op: Op) -> tuple[tuple[int, float], int]:
        behind = 0
        while op.serves and op.state == "faulted":
            op, behind = op.serves, behind + 1
        return op.place, behind

    def status(self) -> str:
        """S7."""
        if self.abandoned:
            return "abandoned"
        if self.failures():
            return "failed"
        return "aborted" if self.aborted else "succeeded"
