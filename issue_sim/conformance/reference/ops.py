"""The ops of a run and the ports that they visit."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from issue_sim.conformance.reference.clock import Timer
from issue_sim.conformance.reference.steps import OpPlan, RatePlan

# A flow is a stretch of the rules written as a generator: `yield` waits for the next step.
Flow = Generator[None, Any, Any]

ADMITTED = ("queued", "running", "backoff")
SETTLED = ("retired", "faulted", "squashed")


@dataclass
class Charge:
    at: int
    spend: dict[str, int]


@dataclass(eq=False)
class Op:
    """`place` sorts in canonical order. An op is `waiting` until it is admitted."""

    run: int
    plan: OpPlan
    label: str
    place: tuple[int, float]
    deps: list["Op"]
    state: str = "waiting"
    is_fan_out: bool = False
    children: list["Op"] | None = None
    tolerated: bool = False
    joined: int = 0
    attempts: int = 0
    requests: int = 0
    backoff_until: int = 0
    timer: Timer | None = None
    # The rest is about the attempt under way.
    flow: Flow | None = None
    charge: Charge | None = None
    at_work: bool = False
    timed_out: bool = False
    prepare_failed: bool = False

    def __str__(self) -> str:
        return f"{self.run}/{self.label}"

    def upstream(self) -> list["Op"]:
        """Its deps, theirs, and so on."""
        found = list(dict.fromkeys(self.deps))
        for op in found:
            found += [dep for dep in dict.fromkeys(op.deps) if dep not in found]
        return found

    @property
    def spend(self) -> dict[str, int]:
        return self.plan.spend if isinstance(self.plan.spend, dict) else {}

    def turn(self) -> tuple[int, int]:
        """I3, L3: by priority, then first come, first served."""
        return -self.plan.priority, self.joined

    def ready(self) -> bool:
        """I1."""
        return self.state == "waiting" and all(dep.state == "retired" for dep in self.deps)

    def items(self) -> int | None:
        return self.plan.items if self.children is None else len(self.children)


def number(run: int, plans: Sequence[OpPlan]) -> list[Op]:
    """G3: the entries as listed, each after its deps as listed."""
    by_label = {plan.label: plan for plan in plans}
    ops: dict[str, Op] = {}
    for entry in plans:
        path = [entry]
        while entry.label not in ops:
            plan = path[-1]
            if missing := [dep for dep in plan.deps if dep not in ops]:
                path.append(by_label[missing[0]])
                continue
            deps = [ops[dep] for dep in plan.deps]
            ops[plan.label] = Op(run, plan, plan.label, (len(ops), math.inf), deps)
            ops[plan.label].is_fan_out = plan.fan_out is not None
            path.pop()
    return list(ops.values())


def amount(rate: RatePlan, spend: dict[str, int]) -> int:
    return 1 if rate.unit is None else spend.get(rate.unit, 0)


@dataclass(eq=False)
class Port:
    slots: int | None
    rates: tuple[RatePlan, ...]
    queue: list[Op] = field(default_factory=list)
    running: list[Op] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)
    held_until: int = 0
    timer: Timer | None = None
    timer_is_for: tuple[Op, int] | None = None

    def never_fits(self, op: Op) -> bool:
        """L1."""
        too_wide = self.slots is not None and op.plan.slots > self.slots
        return too_wide or any(amount(rate, op.spend) > rate.limit for rate in self.rates)

    def next_up(self, now: int) -> tuple[Op, int] | None:
        """The head of the queue if its slots are free, and when holds and rates let it go."""
        if not self.queue:
            return None
        head = min(self.queue, key=Op.turn)
        wanted = head.plan.slots + sum(op.plan.slots for op in self.running)
        if self.slots is not None and wanted > self.slots:
            return None
        earliest = max(now, self.held_until)
        expiries = [charge.at + rate.per for charge in self.charges for rate in self.rates]
        moments = sorted(at for at in [earliest, *expiries] if at >= earliest)
        return head, next(at for at in moments if self.rates_allow(head, at))

    def rates_allow(self, op: Op, at: int) -> bool:
        """L2. A rate does not delay an op that spends none of its unit."""
        for rate in self.rates:
            if not amount(rate, op.spend):
                continue
            counted = [charge.spend for charge in self.charges if at < charge.at + rate.per]
            if sum(amount(rate, spend) for spend in [*counted, op.spend]) > rate.limit:
                return False
        return True
