"""Random timed scenarios full of ties, as scripts, and their traces held against the judge."""

from dataclasses import replace
from random import Random

from issue_sim.conformance.choices import Chooser
from issue_sim.conformance.rules import Rules
from issue_sim.conformance.translation import graph_of, rate_limits
from issue_sim.model.script import Effect, PortScript, RunScript, Script, Try, Work, Workload
from issue_spec.limits import NS_PER_SECOND as SECOND
from issue_spec.machine import Graph
from tests.conformance.timed import (
    Scenario,
    TimedEffect,
    TimedRun,
    TimedTry,
    TimedWork,
    TimedWorld,
)

# Plain graphs take short cuts in the spec and in both back ends, so they get their share.
MIXES = (
    Rules.ALL,
    Rules.ALL,
    Rules.ALL & ~Rules.CLAIMS & ~Rules.WINDOWS,
    Rules.HALT | Rules.ABORT | Rules.EFFECTS | Rules.PAUSES,
    Rules.BASIC,
)


def random_scenario(seed, most_runs=3):
    random = Random(seed)
    chooser = Chooser(random.choice, random.choice(MIXES))
    scenario = Scenario(chooser.ports())
    arrival = 0
    for number in range(random.randint(1, most_runs)):
        arrival += random.choice((0, 0, 1, 2))
        start = chooser.start(number, [port.port for port in scenario.ports])
        start = replace(start, ops=tuple(map(_scriptable, start.ops)), aborted=False)
        scenario.runs.append(
            TimedRun(
                start,
                {label: _work(chooser) for plan in start.ops for label in _issued_as(plan, start)},
                arrival,
                abort_at=chooser.under(Rules.ABORT, (*[None] * 14, 0, 1, 2, 3, 4, 6)),
                on_pause=random.choice(("resume", "resume", "abandon")),
                pause_for=random.choice((0, 1, 2)),
                jitter=random.choice((0.0, 0.0, 0.0, 1.0)),
            )
        )
    return scenario


def _scriptable(plan):
    """A script has no user code that could raise."""
    if plan.spend == "raises" or plan.items is None:
        return replace(plan, spend=None, items=1)
    return plan


def _issued_as(plan, start):
    if not plan.fan_out:
        return [plan.label]
    source = plan
    while source.fan_out:
        source = next(other for other in start.ops if other.label == source.deps[0])
    return [f"{plan.label}[{index}]" for index in range(source.items)]


def _work(chooser):
    pick = chooser.pick
    tries = [
        TimedTry(pick((0, 0, 1, 1, 2)), pick((*[False] * 6, True)), pick((0.0, 0.5)))
        for _ in range(pick((1, 2, 3)))
    ]
    effects = [
        TimedEffect(
            *[pick((0, 1)) for _ in range(3)],
            fails=pick((*[None] * 15, "prepare", "commit", "compensate")),
        )
        for _ in range(chooser.under(Rules.EFFECTS, (0, 0, 0, 1, 2)))
    ]
    return TimedWork(tuple(tries), tuple(effects), chooser.under(Rules.PAUSES, (0,) * 7 + (1,)) > 0)


def script_of(scenario):
    ports = {port.port: PortScript(port.slots, rate_limits(port.rates)) for port in scenario.ports}
    return Script(ports, [_run_script(run) for run in scenario.runs])


def _run_script(run):
    plans, graph = graph_of(run.start.ops)
    if run.jitter:
        terms = [
            replace(one, retry=replace(one.retry, jitter=run.jitter)) if one.retry else one
            for one in graph.terms
        ]
        graph = Graph(graph.deps, terms)
    workload = Workload(
        None,
        graph,
        [plan.label for plan in plans],
        [plan.port for plan in plans],
        run.start.on_fault,
        run.start.window,
        run.on_pause,
    )
    ops = []
    for plan in plans:
        works = [_op_script(run.work[label], plan) for label in _issued_as(plan, run.start)]
        ops.append(works if plan.fan_out else works[0])
    abort_at_ns = None if run.abort_at is None else run.abort_at * SECOND
    return RunScript(run.arrival * SECOND, workload, ops, abort_at_ns, run.pause_for * SECOND)


def _op_script(work, plan):
    tries = [Try(one.duration * SECOND, one.fails, one.draw) for one in work.tries]
    matters = tries[0].fails or work.effects or work.pauses or plan.spend or plan.attempts > 1
    if len(tries) == 1 and not matters:
        return tries[0].duration_ns
    effects = [Effect(*[time * SECOND for time in one[:3]], one.fails) for one in work.effects]
    return Work(tries, effects, work.pauses, plan.spend)


def assert_as_judged(scenario, traces):
    """Every order and every time in the traces is the judge's. Returns what the judge reached."""
    world = TimedWorld(scenario).play()
    assert len(traces) == len(scenario.runs), "a run never ended"
    for number, trace in enumerate(traces):
        events = [event for event in world.events if event.run == number]
        judged = _from_events(events, scenario.runs[number])
        traced = _from_trace(trace)
        for part in judged:
            assert traced[part] == judged[part], (
                f"run {number}, {part}: {traced[part]}, but the rules say {judged[part]}"
            )
    return world.reached


def _from_events(events, run):
    def of(*kinds):
        return [event for event in events if event.kind in kinds]

    return {
        "issued": list(dict.fromkeys(event.name for event in of("issued"))),
        "attempts": sorted((event.name, event.at) for event in of("issued")),
        "settled": [event[1:] for event in of("retired", "faulted", "squashed")],
        "prepares": sorted((event.name, event.at) for event in of("prepare")),
        "commits": [(event.name, event.at) for event in of("commit")],
        "compensations": sorted((event.name, event.at) for event in of("compensate")),
        "compensated": [
            event.name for event in of("compensate") if run.effect(event.name).fails != "compensate"
        ],
        "suspensions": [event.at for event in of("suspended")],
        "end": (events[-1].kind, events[-1].at, events[-1].detail),
    }


def _from_trace(trace):
    def at(offset_ns):
        return (trace.started_ns + offset_ns) / SECOND

    def settlement(label):
        op = trace.ops[label]
        cause = () if op.cause is None else tuple(filter(None, (op.cause.kind, op.cause.label)))
        return op.status, label, at(op.settled_ns), cause

    def calls(stage):
        return {
            f"{effect.op}#{effect.request}": at(call.began_ns)
            for effect in trace.effects
            if (call := getattr(effect, stage))
        }

    commits = calls("commit")
    return {
        "issued": list(trace.issued),
        "attempts": sorted(
            (label, at(attempt.issued_ns))
            for label, op in trace.ops.items()
            for attempt in op.attempts
            if attempt.issued_ns is not None
        ),
        "settled": [settlement(label) for label in trace.settled],
        "prepares": sorted(calls("prepare").items()),
        "commits": [(key, commits[key]) for key in trace.committed],
        "compensations": sorted(calls("compensate").items()),
        "compensated": list(trace.compensated),
        "suspensions": [at(p.suspended_ns) for p in trace.pauses if p.suspended_ns is not None],
        "end": (trace.status, at(trace.wall_ns), tuple(one.label for one in trace.failures)),
    }
