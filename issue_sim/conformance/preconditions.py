"""Whether a step can come next. The kit's own always can, but not those cut or written by hand."""

from graphlib import CycleError, TopologicalSorter

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.safety import SafetyJudge
from issue_sim.conformance.reference.steps import OPEN, OpPlan, Step


class Impossible(ValueError):
    """The step cannot come next, and has changed nothing."""


def _need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Impossible(otherwise)


def check_step(judge: Judge, step: Step) -> None:
    """Raise `Impossible` unless it can."""
    safety = judge if isinstance(judge, SafetyJudge) else None
    _need(not safety or _is_plain(step), "Rules.SAFETY has only plain ports, ops and endings")
    if isinstance(step, steps.PortStep):
        _need(step.port in judge.ports, f"there is no port {step.port!r}")
    match step:
        case steps.AddPort() | steps.Resize() if step.slots is not None and step.slots < 1:
            raise Impossible("a port has 1 or more slots")
        case steps.AddPort():
            _need(step.port not in judge.ports, f"there is a port {step.port!r} already")
        case steps.Advance() | steps.Hold():
            _need(step.seconds >= 0, "time cannot go back")
        case steps.SetHeadroom():
            units = [rate.plan.unit for rate in judge.ports[step.port].rates]
            _need(step.unit in units, f"there is no port {step.port!r} with a rate of that unit")
        case steps.Start():
            _check_start(judge, step)
        case steps.FinishBatch():
            _need(0 <= step.nth < len(judge.batches_at_work()), "there is no such batch at work")
        case steps.Cancel():
            can = safety and step.run in safety.cancellable()
            _need(can, "it needs an AsyncBackend, and a run that has not ended or been cancelled")
        case steps.Together():
            _need(safety and safety.same_tick, "it needs Rules.SAFETY, and `take_together`")
            _need(not step.turns or (safety and safety.cancels), "only an AsyncBackend has turns")
            ending = [(end.run, end.op) for end in step.finishes if isinstance(end, steps.Finish)]
            _need(len(set(ending)) == len(ending), "an op ends twice")
            for each in step.finishes:
                check_step(judge, each)
        case _ if isinstance(step, steps.RunStep):
            _need(step.run in judge.runs, f"there is no run {step.run}")
            _check_step_of_run(judge.runs[step.run], step)


def _is_plain(step: Step) -> bool:
    match step:
        case steps.AddPort(port, slots):
            return step == steps.AddPort(port, slots)
        case steps.Start(run, ops):
            return step == steps.Start(run, tuple(OpPlan(op.label, op.port, op.deps) for op in ops))
        case steps.Finish(run, op):
            return step in (steps.Finish(run, op), steps.Finish(run, op, "fails"))
    return isinstance(step, steps.Together | steps.Cancel)


def _check_step_of_run(run: Run, step: steps.RunStep) -> None:
    match step:
        case steps.Finish(ending="raises_abort") if not run.aborted:
            raise Impossible("the run is not aborted")
        case steps.Finish() | steps.PrepareNow() | steps.Correct():
            at_work = [op.label for op in run.ops if op.at_work]
            _need(step.op in at_work, f"{step.op!r} is not at work")
        case steps.Answer():
            _need(step.key in run.journal.calls, f"no call is under way for {step.key!r}")
        case steps.Resume() | steps.Abandon():
            _need(run.phase == "suspended", "the run is not suspended")


def _check_start(judge: Judge, start: steps.Start) -> None:
    needs = {plan.label: plan.numbered_after for plan in start.ops}
    _need(start.run not in judge.runs, f"there is a run {start.run} already")
    _need(len(needs) == len(start.ops), "a label is used twice")
    if start.inside and start.inside not in enclosing_ops(judge):
        raise Impossible(f"{start.inside} is not at work on the port {OPEN!r}, or is nested itself")
    for plan in start.ops:
        for port in plan.ports:
            _need(port in judge.ports, f"there is no port {port!r}")
        for dep in plan.numbered_after:
            _need(dep in needs, f"there is no op {dep!r}")
        _check_op(plan, [op for op in start.ops for dep in needs[op.label] if dep == plan.label])
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        raise Impossible("the ops form a cycle") from None


def _check_op(plan: OpPlan, dependents: list[OpPlan]) -> None:
    name, is_fallback = repr(plan.label), any(op.fallback == plan.label for op in dependents)
    _need(len(set(plan.ports)) == len(plan.ports), f"{name} names a port twice")
    _need(OPEN not in plan.ports or not plan.other_ports, f"{name} has {OPEN!r} among several")
    if is_fallback:
        _need(len(dependents) == 1, f"the fallback {name} serves one op alone")
        _need(not (plan.always or plan.fan_out), f"the fallback {name} is `always` or a fan-out")
    if plan.fan_out:
        _need(plan.deps, f"the fan-out {name} needs a dep to list its items")
        _need(not (plan.always or plan.fallback), f"the fan-out {name} has `always` or a fallback")
    if plan.batch:
        is_wide = plan.slots > 1 or plan.computes_slots or plan.other_ports
        _need(len(plan.deps) == 1 and not is_wide, f"the batched {name} needs one dep and one slot")
        _need(not (plan.undo or plan.swallows), f"the batched {name} has `undo` or `swallows`")


def enclosing_ops(judge: Judge) -> list[tuple[int, str]]:
    """Those that can start a run inside them. The kit nests only where L9 has nothing to refuse."""
    outermost = [op for op in judge.at_work() if not judge.runs[op.run].start.inside]
    return [(op.run, op.label) for op in outermost if op.plan.ports == (OPEN,)]
