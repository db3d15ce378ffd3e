"""Random timed scenarios full of ties, as scripts, and their traces held against the judge."""

from dataclasses import replace
from fractions import Fraction
from random import Random

from issue_sim.backends.rehearsal import rehearse_script
from issue_sim.backends.simulator import play
from issue_sim.conformance.campaign import assert_equal, assert_lawful, rules_of_case
from issue_sim.conformance.choices import Chooser
from issue_sim.conformance.reference.steps import Rules
from issue_sim.conformance.simulator_backend import graph_of, nanoseconds, rate_limits, undo_policy
from issue_sim.model import Effect, PortModel, RunScript, Script, Try, Work, Workload
from issue_spec.limits import NS_PER_SECOND as SECOND
from issue_spec.machine import Graph
from tests.conformance.timed import (
    FOR_EVER,
    MAX_RESUMES,
    Scenario,
    TimedEffect,
    TimedJudge,
    TimedRun,
    TimedTry,
    TimedWork,
)

# Plain graphs take short cuts in the spec and in both back ends, so they get their share.
MIXES = (
    Rules.ALL,
    Rules.ALL,
    Rules.ALL & ~Rules.CLAIMS & ~Rules.WINDOWS,
    Rules.HALT | Rules.ABORT | Rules.EFFECTS | Rules.PAUSES,
    Rules.BASIC,
)


def random_scenario(seed, most_runs=3, rules=None):
    random = Random(seed)
    chooser = Chooser(random, random.choice(MIXES) if rules is None else rules, may_crowd=True)
    scenario = Scenario(chooser.ports())
    arrival = 0
    for number in range(random.randint(1, most_runs)):
        arrival += random.choice((0, 0, 1, 2))
        start = chooser.start(number, [port.port for port in scenario.ports])
        start = replace(
            start, ops=tuple(_scriptable(plan, start) for plan in start.ops), aborted=False
        )
        scenario.runs.append(
            TimedRun(
                start,
                {name: _work(chooser, op) for op in start.ops for name in _issued_as(op, start)},
                arrival,
                abort_at=chooser.under(Rules.ABORT, (*[None] * 14, 0, 1, 2, 3, 4, 6)),
                on_pause=random.choice(("resume", "resume", "abandon")),
                pause_for=random.choice((0, 1, 2)),
                jitter=random.choice((0.0, 0.0, 0.0, 1.0)),
            )
        )
    return scenario


def _scriptable(plan, start):
    """A script has no user code that could raise, and knows the width of each fan-out."""
    plan = replace(plan, swallows=False, when=None if plan.when == "raises" else plan.when)
    plan = replace(plan, computes_slots=plan.computes_slots is True)
    if plan.spend == "raises" or plan.items is None:
        plan = replace(plan, spend=None, items=1)
    source = _source_of(plan, start)
    if source.batch or source.fallback or source.when is False:
        return replace(plan, fan_out=None, items=plan.items if source is plan else 1)
    return plan


def _source_of(plan, start):
    """The op whose value has the items."""
    while plan.fan_out:
        plan = next(other for other in start.ops if other.label == plan.deps[0])
    return plan


def _issued_as(plan, start):
    if not plan.fan_out:
        return [plan.label]
    return [f"{plan.label}[{index}]" for index in range(_source_of(plan, start).items)]


def _work(chooser, plan):
    pick = chooser.pick

    def effect(*stages):
        times = [pick((0, 1)) for _ in range(3)]
        return TimedEffect(*times, fails=pick((*[None] * 5 * len(stages), *stages)))

    tries = [
        TimedTry(pick((0, 0, 1, 1, 2)), pick((*[False] * 6, True)), pick((0.0, 0.5)))
        for _ in range(pick((1, 2, 3)))
    ]
    if plan.batch:  # A batch's timeout is one error, with one draw for all its ops.
        return TimedWork(tuple(one._replace(draw=0.0) for one in tries))
    count = chooser.under(Rules.EFFECTS, (0, 0, 0, 1, 2))
    effects = tuple(effect("prepare", "commit", "compensate") for _ in range(count))
    pauses = chooser.under(Rules.PAUSES, (0,) * 7 + (1,)) > 0
    return TimedWork(tuple(tries), effects, pauses, effect("compensate") if plan.undo else None)


def script_of(scenario):
    ports = {
        port.port: PortModel(
            port.slots,
            rates=rate_limits(port.rates),
            per_key=port.per_key,
            max_pending=port.max_pending,
        )
        for port in scenario.ports
    }
    return Script(ports, [_run_script(run) for run in scenario.runs])


def _run_script(run):
    plans, graph = graph_of(run.start.ops)
    if run.jitter:
        terms = [
            replace(one, retry=replace(one.retry, jitter=run.jitter)) if one.retry else one
            for one in graph.terms
        ]
        labels = [plan.label for plan in plans]
        graph = Graph([list(map(labels.index, plan.numbered_after)) for plan in plans], terms)
    workload = Workload(
        None,
        graph,
        [plan.label for plan in plans],
        [plan.port for plan in plans],
        run.start.on_fault,
        run.start.window,
        run.on_pause,
        {ordinal: plan.other_ports for ordinal, plan in enumerate(plans) if plan.other_ports},
        nanoseconds(run.start.deadline),
        run.start.undo and undo_policy(run.start.undo),
        MAX_RESUMES,
    )
    ops = []
    for plan in plans:
        works = [_op_script(run.work[label], plan) for label in _issued_as(plan, run.start)]
        ops.append(works if plan.fan_out else works[0])
    times = nanoseconds(run.abort_at), nanoseconds(run.pause_for)
    return RunScript(run.arrival * SECOND, workload, ops, *times, key=run.start.key)


def _op_script(work, plan):
    tries = [Try(one.duration * SECOND, one.fails, one.draw) for one in work.tries]
    matters = tries[0].fails or work.effects or work.pauses or plan.spend or plan.attempts > 1
    if len(tries) == 1 and not (matters or plan.computes_slots or work.undo or plan.when is False):
        return tries[0].duration_ns
    *effects, undo = [
        Effect(*[time * SECOND for time in one[:3]], one.fails)
        for one in (*work.effects, work.undo or TimedEffect())
    ]
    return Work(tries, effects, work.pauses, plan.spend, plan.when is not False, undo, plan.slots)


def timed_case(seed, most_runs=3):
    """A script full of ties, on the simulator, the runtime and the judge."""
    scenario = random_scenario(seed, most_runs, rules_of_case(seed))
    script = script_of(scenario)
    traces = play(script)
    reached = assert_as_judged(scenario, traces)
    assert_equal(traces, rehearse_script(script))
    assert_lawful(traces)
    return reached


def assert_as_judged(scenario, traces):
    """Every order and every time in the traces is the judge's. Returns what the judge reached."""
    judge = TimedJudge(scenario).play()
    assert len(traces) == len(scenario.runs), "a run never ended"
    for number, trace in enumerate(traces):
        events = [event for event in judge.seen if event.run == number]
        judged = _from_events(events, scenario.runs[number])
        traced = _from_trace(trace)
        for part in judged:
            assert traced[part] == judged[part], (
                f"run {number}, {part}: {traced[part]}, but the rules say {judged[part]}"
            )
    return set(judge.world.reached)


def _from_events(events, run):
    def of(*kinds):
        return [event for event in events if event.kind in kinds]

    def succeeds(key):
        effect, timeout = run.effect(key), run.start.undo and run.start.undo.timeout
        return effect.fails != "compensate" and effect.compensate < (timeout or FOR_EVER)

    return {
        "issued": list(dict.fromkeys(event.name for event in of("issued"))),
        "attempts": sorted((event.name, event.at) for event in of("issued")),
        "settled": [event[1:] for event in of("retired", "faulted", "squashed")],
        "prepares": sorted((event.name, event.at) for event in of("prepare")),
        "commits": [(event.name, event.at) for event in of("commit")],
        "compensations": sorted((event.name, event.at) for event in of("compensate")),
        "compensated": [event.name for event in of("compensate") if succeeds(event.name)],
        "suspensions": [event.at for event in of("suspended")],
        "end": (events[-1].kind, events[-1].at, events[-1].detail),
    }


def _from_trace(trace):
    def at(offset_ns):
        return Fraction(trace.started_ns + offset_ns, SECOND)

    def settlement(label):
        op = trace.ops[label]
        cause = () if op.cause is None else tuple(filter(None, (op.cause.kind, op.cause.label)))
        return op.status, label, at(op.settled_ns), cause

    def calls(stage):
        return {
            f"{effect.op}#{effect.request}": at(call.began_ns)
            for effect in trace.effects
            if (call := getattr(effect, stage)) and (stage == "compensate" or not effect.is_undo)
        }

    retries = [
        (f"{effect.op}#{effect.request}", at(attempt.issued_ns))
        for effect in trace.effects
        for attempt in effect.undo_attempts[1:]
    ]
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
        "commits": [(key, commits[key]) for key in trace.committed if key in commits],
        "compensations": sorted([*calls("compensate").items(), *retries]),
        "compensated": list(trace.compensated),
        "suspensions": [at(p.suspended_ns) for p in trace.pauses if p.suspended_ns is not None],
        "end": (trace.status, at(trace.wall_ns), tuple(one.label for one in trace.failures)),
    }
