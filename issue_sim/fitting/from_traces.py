"""Our own traces as observed runs."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from issue_sim.errors import InputError
from issue_sim.fitting.observed import (
    ObservedEffect,
    ObservedOp,
    ObservedRun,
    ObservedTry,
    ObservedWork,
    stem,
)
from issue_sim.fitting.timelines import TracedRun, on_one_set_of_ports
from issue_sim.inputs.traces import Recording, on_one_clock
from issue_sim.measure import formatting
from issue_sim.model.parts import OPEN
from issue_sim.model.script import PortScript, Stage
from issue_spec import CycleError, Trace
from issue_spec.limits import PLAIN, RetryPolicy, Spend, Terms
from issue_spec.machine.graph import Labeller, canonical_order
from issue_spec.trace import Attempt, Call, EffectTrace, OpTrace

_UNNAMED = re.compile(r"port(~\d+)?")


def observed_in_traces(recordings: Sequence[Recording], notes: list[str]) -> list[ObservedRun]:
    """The runs that ended, in the order given. What is left out is added to `notes`."""
    places = {(each.file, each.number): place for place, each in enumerate(recordings)}
    runs = sorted(on_one_clock(recordings), key=lambda each: places[each.file, each.number])
    names, observed = _PortNames(), []
    for trace, file, number in runs:
        if trace.status != "suspended" and trace.ops:
            title, port_names = f"{file.name if file else 'run'} #{number}", names.of(trace)
            observed.append(TracedRun(_run(title, trace, port_names), trace, port_names))
    if not observed:
        raise InputError("every run in these traces is still suspended or has no ops")
    if skipped := len(runs) - len(observed):
        notes.append(
            f"Left out: {formatting.counted(skipped, 'run')} still suspended or with no ops."
        )
    ports = [port for each in observed for port in each.trace.ports.values()]
    if any(port.changes for port in ports):
        notes.append("Left out: the resizing and holding of ports during runs.")
    if any(port.adopted for port in ports):
        notes.append("Left out: other code's use of an adopted limiter.")
    return on_one_set_of_ports(observed, notes)


class _PortNames:
    """One name for each port over all traces. An unnamed one is known by its ops, or its id."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str] = {}
        self._labeller = Labeller()
        self._labeller.take(OPEN)

    def of(self, trace: Trace) -> dict[str, str]:
        names: dict[str, str] = {}
        for name, port in trace.ports.items():
            if name == OPEN and not (port.slots or port.rates):
                names[name] = OPEN
                continue
            marks: list[Hashable] = [name]
            if port.id is not None and _UNNAMED.fullmatch(name):
                ops = {stem(label) for label, op in trace.ops.items() if op.port == name}
                marks = [("id", port.id), *(("op", op, name) for op in sorted(ops))]
            known = (self._known[mark] for mark in marks if mark in self._known)
            found = next((each for each in known if each not in names.values()), None)
            names[name] = found or self._labeller.take(name or "port")
            for mark in marks:
                self._known.setdefault(mark, names[name])
        return names


def _run(title: str, trace: Trace, ports: Mapping[str, str]) -> ObservedRun:
    effects: dict[str, list[EffectTrace]] = defaultdict(list)
    for effect in trace.effects:
        effects[effect.op].append(effect)
    children: dict[str | None, list[str]] = defaultdict(list)
    for label, op in sorted(trace.ops.items(), key=lambda named: named[1].index or 0):
        children[op.parent].append(label)
    own = {label: label for label in children[None]}  # Nodes are told apart by identity.
    try:
        labels, deps = canonical_order(
            own, lambda label: [own[dep] for dep in trace.ops[label].deps if dep in own], str
        )
    except CycleError as cycle:
        raise InputError(str(cycle), title) from None
    stopped_ns = _stopped_ns(trace)
    ops = []
    for label, needs in zip(labels, deps, strict=True):
        op = trace.ops[label]
        workers = children[label] if op.fan_out else [label]
        works = [_work(trace.ops[each], effects[each], stopped_ns) for each in workers]
        spends = any(work.spend for work in works)
        terms = Terms(op.priority, op.slots, spends, op.timeout_ns, op.retry, op.fan_out)
        listed = works if works or op.status == "retired" else None
        ops.append(
            ObservedOp(
                label, label, ports[op.port], needs, PLAIN if terms == PLAIN else terms, listed
            )
        )
    retries = [op.terms.retry for op in ops if op.terms.retry]
    waits = (ns for each in retries for ns in (each.backoff_ns, each.max_backoff_ns, each.factor))
    if any(number and number < 0 for number in (trace.wall_ns, trace.aborted_ns, *waits)):
        raise InputError("a time is negative, so this trace is damaged", title)
    return ObservedRun(
        title,
        trace.name,
        trace.started_ns,
        trace.wall_ns,
        ops,
        {ports[name]: PortScript(port.slots, port.rates) for name, port in trace.ports.items()},
        on_fault=trace.on_fault,
        window=trace.window,
        aborted_ns=trace.aborted_ns,
        suspensions_ns=[
            max(0, pause.ended_ns - pause.suspended_ns)
            for pause in trace.pauses
            if pause.ended_ns is not None and pause.suspended_ns is not None
        ],
        abandoned=trace.status == "abandoned",
        succeeded=trace.status == "succeeded",
    )


def _stopped_ns(trace: Trace) -> float:
    """From this time on, nothing could be retried (L6)."""
    stops = [] if trace.aborted_ns is None else [trace.aborted_ns]
    if trace.on_fault == "halt":
        blamed = (trace.ops[each.label] for each in trace.failures if each.label in trace.ops)
        stops += (op.settled_ns + 1 for op in blamed if op.settled_ns is not None)
    return min(stops, default=float("inf"))


def _issued(op: OpTrace) -> list[tuple[int, Attempt]]:
    """Each attempt and its time of issue. A trace with only the required keys shows one."""
    if op.attempts or op.issued_ns is None or op.settled_ns is None:
        return [(visit.issued_ns, visit) for visit in op.attempts if visit.issued_ns is not None]
    visit = Attempt(op.ready_ns or 0, op.issued_ns, op.settled_ns, "returned")
    return [(op.issued_ns, visit if op.status == "retired" else replace(visit, ending="failed"))]


def _work(op: OpTrace, effects: Sequence[EffectTrace], stopped_ns: float) -> ObservedWork:
    tries = []
    spend: Spend | None = op.spend
    for number, (issued_ns, visit) in enumerate(_issued(op), 1):
        own = [effect for effect in effects if effect.attempt == number]
        calls = [effect.prepare for effect in own]
        calls += (effect.compensate for effect in own if effect.undone and effect.compensate)
        work_ns = visit.ended_ns - issued_ns - sum(map(_length, calls)) - (op.launch_ns or 0)
        retried: bool | None = visit.backoff_until_ns is not None
        attempts_left = op.retry is not None and number < op.retry.attempts
        failed = visit.ending in ("failed", "timed_out")
        if not (retried or (failed and attempts_left and visit.ended_ns < stopped_ns)):
            retried = None
        jitter, started_ns = _jitter(op.retry, number, visit), issued_ns + (op.launch_ns or 0)
        tries.append(ObservedTry(max(0, work_ns), visit.ending, jitter, retried, started_ns))
        for correction in visit.corrections:
            spend = {**(spend or {}), **correction.spend}
    if op.refused:  # Such as a computed spend that raised.
        tries.append(ObservedTry(0, "failed", retried=False if op.retry else None))
    last = [_effect(effect) for effect in effects if effect.attempt == len(tries)]
    return ObservedWork(tries, last, op.pauses, spend, op.launch_ns)


def _jitter(retry: RetryPolicy | None, number: int, visit: Attempt) -> float:
    """The draw that gave the recorded backoff."""
    if not retry or not retry.jitter or visit.backoff_until_ns is None:
        return 0.0
    cut = 1 - (visit.backoff_until_ns - visit.ended_ns) / max(1, retry.wait_ns(number, 0))
    return min(1.0, max(0.0, cut / retry.jitter))


def _effect(effect: EffectTrace) -> ObservedEffect:
    stages: tuple[Stage, ...] = ("prepare", "commit", "compensate")
    calls = {stage: call for stage in stages if (call := getattr(effect, stage))}
    failed = next((stage for stage, call in calls.items() if not call.ok), None)
    return ObservedEffect({stage: _length(call) for stage, call in calls.items()}, failed)


def _length(call: Call) -> int:
    return max(0, call.ended_ns - call.began_ns)
