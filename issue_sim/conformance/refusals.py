"""Why a step cannot be taken. The kit's own steps always can; those written by hand may not."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from issue_sim.conformance.choices import OPEN
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.ops import Op
from issue_sim.conformance.reference.plans import OpPlan
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.safety import SafetyJudge


def refusals(judge: Judge, step: steps.Step) -> Iterator[str]:
    """Nothing, if the step can come next."""
    if isinstance(judge, SafetyJudge) and not _is_plain(step):
        yield "Rules.SAFETY has only plain ports, ops and endings"
    match step:
        case steps.Together():
            if not (isinstance(judge, SafetyJudge) and judge.same_tick):
                yield "it needs Rules.SAFETY, and a back end that has `take_together`"
            if len({(each.run, each.op) for each in step.finishes}) < len(step.finishes):
                yield "an op ends twice"
            for finish in step.finishes:
                yield from refusals(judge, finish)
        case steps.AddPort():
            if step.port in judge.world.ports:
                yield f"there is a port {step.port!r} already"
        case steps.Resize() | steps.Hold() | steps.SetRates():
            if step.port not in judge.world.ports:
                yield f"there is no port {step.port!r}"
        case steps.Start():
            yield from _to_start(judge, step)
        case steps.FinishBatch():
            if step.nth not in range(len(judge.batches_at_work())):
                yield "there is no such batch at work"
        case steps.Advance():
            pass
        case _ if step.run not in judge.runs:
            yield f"there is no run {step.run}"
        case _:
            yield from _to_step_of_run(judge.runs[step.run], step)
    if isinstance(step, steps.AddPort | steps.Resize) and step.slots is not None and step.slots < 1:
        yield "a port has 1 or more slots"
    if isinstance(step, steps.Advance | steps.Hold) and step.seconds < 0:
        yield "time cannot go back"


def _is_plain(step: steps.Step) -> bool:
    match step:
        case steps.AddPort(port, slots):
            return step == steps.AddPort(port, slots)
        case steps.Start(run, ops):
            plain = tuple(OpPlan(op.label, op.port, op.deps) for op in ops)
            return step == steps.Start(run, plain)
        case steps.Finish(run, op):
            return step in (steps.Finish(run, op), steps.Finish(run, op, "fails"))
    return isinstance(step, steps.Together)


def _to_start(judge: Judge, start: steps.Start) -> Iterator[str]:
    deps = {plan.label: plan.numbered_after for plan in start.ops}
    if start.run in judge.runs:
        yield f"there is a run {start.run} already"
    if len(deps) < len(start.ops):
        yield "a label is used twice"
    for plan in start.ops:
        yield from (f"there is no port {p!r}" for p in plan.ports if p not in judge.world.ports)
        yield from (f"there is no op {dep!r}" for dep in plan.numbered_after if dep not in deps)
        yield from _to_plan(plan, start.ops)
    if start.inside:
        run, label = start.inside
        if not any(
            op.label == label and can_nest(judge, op)
            for op in judge.those("running")
            if op.run == run
        ):
            yield f"{label!r} is not at work on the port {OPEN!r}, or its run is nested"
    try:
        TopologicalSorter(deps).prepare()
    except CycleError:
        yield "the ops form a cycle"


def _to_plan(plan: OpPlan, plans: tuple[OpPlan, ...]) -> Iterator[str]:
    needing = [other for other in plans for dep in other.numbered_after if dep == plan.label]
    served = [other for other in needing if other.fallback == plan.label]
    if plan.fan_out and not plan.deps:
        yield f"the fan-out {plan.label!r} needs a dep to list its items"
    if plan.fan_out and (plan.always or plan.fallback or served):
        yield f"the fan-out {plan.label!r} cannot be `always`, or have or be a fallback"
    if served and (len(needing) > 1 or plan.always):
        yield f"the fallback {plan.label!r} serves one op alone, and cannot be `always`"
    if len(set(plan.ports)) < len(plan.ports) or (plan.other_ports and OPEN in plan.ports):
        yield f"{plan.label!r} names a port twice, or {OPEN!r} among several"
    if plan.batch and (len(plan.deps) != 1 or plan.slots > 1 or plan.other_ports):
        yield f"the batched op {plan.label!r} needs one dep, and one slot of one port"
    if plan.batch and (plan.undo or plan.swallows):
        yield f"the batched op {plan.label!r} cannot have an undo or swallow a cancellation"


def can_nest(judge: Judge, op: Op) -> bool:
    """The kit nests runs only where L9 has nothing to refuse."""
    return op.at_work and op.plan.ports == (OPEN,) and not judge.runs[op.run].start.inside


def _to_step_of_run(run: Run, step: steps.Step) -> Iterator[str]:
    match step:
        case steps.Finish() | steps.PrepareNow() | steps.Correct():
            if not any(op.label == step.op and op.at_work for op in run.ops):
                yield f"{step.op!r} is not at work"
            if isinstance(step, steps.Finish) and step.ending == "raises_abort" and not run.aborted:
                yield "the run is not aborted"
        case steps.Answer() if step.key not in run.journal.calls:
            yield f"no call is under way for {step.key!r}"
        case steps.Resume() | steps.Abandon() if run.phase != "suspended":
            yield "the run is not suspended"
