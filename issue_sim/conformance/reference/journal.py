"""The effect journal (J1 to J7, U1 to U3)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from issue_sim.conformance.reference.ports import Claim, Queues
from issue_sim.conformance.reference.state import Op, Process
from issue_sim.conformance.reference.steps import Stage, UndoPlan

RULE_OF_STAGE = {"prepare": "J2", "commit": "J5", "compensate": "J6"}


@dataclass(eq=False)
class Entry:
    op: Op
    request: int
    is_undo: bool = False
    has_receipt: bool = False

    @property
    def key(self) -> str:
        return f"{self.op.label}#{self.request}"

    def is_undone_before(self, other: "Entry") -> bool:
        """U3."""
        if self.op is other.op:
            return self.request > other.request
        return other.op in self.op.upstream()


def _in_order(entries: list[Entry]) -> list[Entry]:
    """J3."""
    return sorted(entries, key=lambda entry: (entry.op.place, entry.request))


class Journal:
    """`calls` has those under way. `failures` has the op of each failed commit or compensation."""

    def __init__(self, queues: Queues, policy: UndoPlan, run_key: str | None) -> None:
        self.world, self.queues, self.policy, self.run_key = queues.world, queues, policy, run_key
        self.entries: list[Entry] = []
        self.calls: dict[str, tuple[Stage, Entry]] = {}
        self.failures: list[str] = []

    def call(self, stage: Stage, entry: Entry) -> Process:
        """Wait for the participant's answer, and return whether it went well."""
        self.world.tell(entry.op.run, stage, entry.key, ("receipt",) if entry.has_receipt else ())
        self.calls[entry.key] = stage, entry
        ok = yield entry
        del self.calls[entry.key]
        self.world.cancel_timer(entry)
        self.world.touch(entry.op.run)
        self.world.reach(RULE_OF_STAGE[stage], f"failed {stage}", not ok)
        return ok

    def commit(self, aborted: Callable[[], bool]) -> Process:
        """J4, J7, U1."""
        in_order = _in_order(self.entries)
        self.world.reach("J3", "entries prepared out of order", self.entries != in_order)
        for entry in in_order:
            if not (entry.is_undo or self.failures or aborted()):
                self.world.reach("J4", "commit")
                entry.has_receipt = yield from self.call("commit", entry)
                if not entry.has_receipt:
                    self.failures.append(entry.op.label)

    def compensate(self, entries: list[Entry]) -> Process:
        """J5, J6, L7: in reverse, and on past a failure. Returns whether all went well."""
        all_ok = True
        for entry in reversed(_in_order(entries)):
            all_ok &= yield from self.compensate_one(entry, self.call_at_once)
        return all_ok

    def compensate_in_parallel(self) -> Process:
        """U3."""
        begun: list[Entry] = []

        def compensate(entry: Entry) -> Process:
            yield from self.compensate_one(entry, self.call_in_a_slot)
            self.world.wake(self)

        while self.entries:
            for entry in reversed(_in_order(self.entries)):
                if entry not in begun and not any(e.is_undone_before(entry) for e in self.entries):
                    begun.append(entry)
                    self.world.drive(compensate(entry))
            yield self

    def compensate_one(self, entry: Entry, call: Callable[[Entry], Process]) -> Process:
        """U2."""
        world, ok = self.world, (yield from call(entry))
        for retry in range(self.policy.attempts - 1):
            if not ok:
                world.reach("U2", "retry of a compensation")
                due = world.now + (self.policy.backoff << retry)
                world.set_timer(entry, due, partial(world.wake, entry))
                yield entry
                ok = yield from call(entry)
        if not ok:
            self.failures.append(entry.op.label)
        self.entries.remove(entry)
        return ok

    def call_at_once(self, entry: Entry) -> Process:
        self.set_timeout(entry)
        return self.call("compensate", entry)

    def call_in_a_slot(self, entry: Entry) -> Process:
        """U3. It is woken once in the round that issues it, and again after the last round (I5)."""
        ports = [self.queues.ports[name] for name in entry.op.plan.ports]
        self.queues.join(claim := Claim(entry.op.run, self.run_key, ports))
        yield claim
        self.set_timeout(entry)
        yield claim
        self.world.reach("U3", "compensations side by side", self.calls)
        ok = yield from self.call("compensate", entry)
        for port in ports:
            port.release(claim)
        return ok

    def set_timeout(self, entry: Entry) -> None:
        def time_out() -> None:
            self.world.reach("U2", "timeout of a compensation")
            self.world.wake(entry, False)

        if self.policy.timeout is not None:
            self.world.set_timer(entry, self.world.now + self.policy.timeout, time_out)
