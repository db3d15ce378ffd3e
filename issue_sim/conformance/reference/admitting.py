"""From ready to queued (I2, L1, L3, L6, L8, K4, B2)."""

from issue_sim.conformance.reference import queueing
from issue_sim.conformance.reference.ops import ADMITTED, SETTLED, Op
from issue_sim.conformance.reference.ports import Claim
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.settling import fault, give_up_on_fallbacks, retire


def admit(run: Run) -> None:
    """I2, L3: one at a time, since an op may fault as it joins."""
    give_up_on_fallbacks(run)
    while True:
        while due := [op for op in run.ops if op.ready() and _needs_a_look(op)]:
            _look_at(run, due[0])
        ready = [op for op in run.ops if op.ready() and not op.is_fan_out]
        if not ready or run.pausing:
            return
        if run.start.window is not None and len(run.those(*ADMITTED)) >= run.start.window:
            run.world.reached["full window"] += 1
            return
        _join(run, min(ready, key=lambda op: (-op.plan.priority, op.place)))


def _needs_a_look(op: Op) -> bool:
    if op.is_fan_out:
        return all(child.state in SETTLED for child in op.children or ())
    return op.plan.when is not None and not op.wanted


def _look_at(run: Run, op: Op) -> None:
    """L8, B2: list a fan-out's items or retire it, or ask a `when`."""
    if op.children is not None:
        retire(run, op, len(op.children))
    elif op.is_fan_out:
        _list_items(run, op)
    elif op.plan.when == "raises":
        fault(run, op)
    elif op.plan.when:
        op.wanted = True
    else:
        run.world.reached["skip"] += 1
        retire(run, op, None)


def _list_items(run: Run, fan_out: Op) -> None:
    items, plan = fan_out.deps[0].items, fan_out.plan
    if items is None:
        fault(run, fan_out)
        return
    run.world.reached["fan-out" if items else "empty fan-out"] += 1
    fan_out.children = [
        Op(fan_out.run, plan, f"{plan.label}[{index}]", (fan_out.place[0], index), fan_out.deps)
        for index in range(items)
    ]
    for child in fan_out.children:
        child.tolerated = plan.fan_out == "tolerant"
    run.ops = sorted(run.ops + fan_out.children, key=lambda op: op.place)


def _join(run: Run, op: Op) -> None:
    """I3, I5, L1, K4."""
    world, plan = run.world, op.plan
    claim = Claim(op.run, run.key, [world.ports[name] for name in plan.ports], op)
    claim.priority, claim.slots = plan.priority, plan.slots
    claim.spend = plan.spend if isinstance(plan.spend, dict) else {}
    if plan.spend == "raises" or any(port.never_fits(claim) for port in claim.ports):
        world.reached["refused claim"] += 1
        fault(run, op)
        return

    def wait_no_longer() -> None:
        world.reached["wait too long"] += 1
        fault(run, op)

    op.state = "queued"
    if plan.max_wait is not None:
        op.timer = world.clock.set(world.clock.now + plan.max_wait, wait_no_longer)
    queueing.join(world, claim)


def back_off(run: Run, op: Op, until: int) -> None:
    """L6."""

    def rejoin() -> None:
        run.world.concern(op.run)
        if run.pausing:
            op.state = "waiting"
        else:
            _join(run, op)

    op.state, op.backoff_until = "backoff", until
    op.timer = run.world.clock.set(until, rejoin)
