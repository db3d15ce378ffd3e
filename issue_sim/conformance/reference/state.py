"""What every rule works on: the clock (I7), rules that wait for later inputs, and ops (G3)."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from issue_sim.conformance.reference.steps import Event, OpPlan, entries

# Steps take whole seconds, but a bucket may allow an issue between them.
Seconds = int | Fraction
# A rule that takes several inputs is a generator. It yields what it waits for, such as an op.
Process = Generator[object, Any, Any]

ADMITTED = ("queued", "running", "backoff")
SETTLED = ("retired", "faulted", "squashed")


class Timer(NamedTuple):
    due: Seconds
    fire: Callable[[], object]


class World:
    """What all runs share. An op, a port or any other owner has one timer at most."""

    def __init__(self) -> None:
        self.now: Seconds = 0
        self.timers: dict[object, Timer] = {}
        self.flows: dict[object, Process] = {}
        # Inputs that follow this one before any timer, such as the end of work that it cancels.
        self.next_inputs: list[Callable[[], object]] = []
        # The runs that the input in hand has touched, and the events that it has caused.
        self.touched_runs: list[int] = []
        self.news: list[Event] = []
        # How often each rare situation came up, by rule. Cases that meet none prove little.
        self.reached: Counter[tuple[str, str]] = Counter()

    def set_timer(self, owner: object, due: Seconds, fire: Callable[[], object]) -> None:
        self.cancel_timer(owner)
        self.timers[owner] = Timer(due, fire)

    def cancel_timer(self, owner: object) -> None:
        self.timers.pop(owner, None)

    def drive(self, flow: Process, value: object = None) -> None:
        """Let a flow go on until it waits or ends."""
        with suppress(StopIteration):
            self.flows[flow.send(value)] = flow

    def wake(self, awaited: object, value: object = None) -> None:
        self.drive(self.flows.pop(awaited), value)

    def touch(self, run: int) -> None:
        if run not in self.touched_runs:
            self.touched_runs.append(run)

    def tell(self, run: int, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        self.news.append(Event(run, kind, name, int(self.now), detail))

    def reach(self, rule: str, situation: str, if_so: object = True) -> None:
        if if_so:
            self.reached[rule, situation] += 1

    def backoff(self, op: "Op") -> Seconds:
        return op.plan.backoff << (op.attempts - op.attempts_before_stall - 1)


@dataclass(eq=False)
class Op:
    """`place` sorts in canonical order, and `items` is the length of its value.

    It is `waiting` until it is admitted. It has left the window unsettled if it is `replaced` by
    its fallback (B3) or `stalled` (U5). While it is `at_work`, it waits for a step that names it.
    """

    run: int
    plan: OpPlan
    label: str
    place: tuple[int, float]
    deps: list["Op"]
    is_fan_out: bool = False
    tolerated: bool = False
    children: list["Op"] | None = None
    fallback: "Op | None" = None
    serves: "Op | None" = None
    state: str = "waiting"
    wanted: bool = False
    items: int | None = None
    attempts: int = 0
    attempts_before_stall: int = 0
    requests: int = 0
    backoff_until: Seconds = 0
    last_group_size: int = 0
    at_work: bool = False

    def __str__(self) -> str:
        return f"{self.run}/{self.label}"

    def upstream(self) -> list["Op"]:
        """All that it depends on, however indirectly. That includes children and a fallback."""
        found = [self]
        for op in found:
            needed = [*op.deps, *(op.children or ()), *([op.fallback] if op.fallback else ())]
            found += [each for each in dict.fromkeys(needed) if each not in found]
        return found[1:]

    def ready(self) -> bool:
        """I1, B1, B3."""
        if self.state != "waiting" or (self.serves and self.serves.state != "replaced"):
            return False
        enough = SETTLED if self.plan.always else ("retired",)
        return all(dep.state in enough for dep in self.deps)


def canonical_order(run: int, plans: Sequence[OpPlan]) -> list[Op]:
    """G3: the entries as listed, each after its deps as listed."""
    by_label = {plan.label: plan for plan in plans}
    ops: dict[str, Op] = {}
    path = entries(plans)[::-1]
    while path:
        plan = path.pop()
        if missing := [dep for dep in plan.numbered_after if dep not in ops]:
            path += plan, by_label[missing[0]]
        elif plan.label not in ops:
            deps, place = [ops[dep] for dep in plan.deps + plan.after], (len(ops), math.inf)
            op = ops[plan.label] = Op(run, plan, plan.label, place, deps, bool(plan.fan_out))
            if plan.fallback:
                op.fallback, ops[plan.fallback].serves = ops[plan.fallback], op
    return list(ops.values())
