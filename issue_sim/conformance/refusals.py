"""Why a step cannot be taken. The kit's own steps always can; those written by hand may not."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.safety import SafetyJudge


def objections(judge: Judge, step: steps.Step) -> Iterator[str]:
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
                yield from objections(judge, finish)
        case steps.AddPort():
            if step.port in judge.world.ports:
                yield f"there is a port {step.port!r} already"
        case steps.Resize() | steps.Hold():
            if step.port not in judge.world.ports:
                yield f"there is no port {step.port!r}"
        case steps.Start():
            yield from _to_start(judge, step)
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
            plain = tuple(steps.OpPlan(op.label, op.port, op.deps) for op in ops)
            return step == steps.Start(run, plain)
        case steps.Finish(run, op):
            return step in (steps.Finish(run, op), steps.Finish(run, op, "fails"))
    return isinstance(step, steps.Together)


def _to_start(judge: Judge, start: steps.Start) -> Iterator[str]:
    deps = {plan.label: plan.deps for plan in start.ops}
    if start.run in judge.runs:
        yield f"there is a run {start.run} already"
    if len(deps) < len(start.ops):
        yield "a label is used twice"
    for plan in start.ops:
        if plan.port not in judge.world.ports:
            yield f"there is no port {plan.port!r}"
        if plan.fan_out and not plan.deps:
            yield f"the fan-out {plan.label!r} needs a dep to list its items"
        yield from (f"there is no op {dep!r}" for dep in plan.deps if dep not in deps)
    try:
        TopologicalSorter(deps).prepare()
    except CycleError:
        yield "the ops form a cycle"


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
