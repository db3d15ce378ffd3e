"""The ops of one of our own traces, as observed ops."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from issue_sim.fitting.records.observed import (
    ObservedEffect,
    ObservedOp,
    ObservedRun,
    ObservedTry,
    ObservedWork,
)
from issue_sim.model.script import Stage
from issue_spec import Trace
from issue_spec.limits import PLAIN, RetryPolicy, Spend, Terms
from issue_spec.machine.graph import canonical_order
from issue_spec.trace import Attempt, Call, EffectTrace, OpTrace

# The runs inside each attempt, by its op's label and its number. They start from the outer run's.
Inside = Mapping[tuple[str, int], Sequence[ObservedRun]]

_SHED = ("queue_full", "wait_too_long")


def ops_in(trace: Trace, ports: Mapping[str, str], inside: Inside) -> list[ObservedOp]:
    """Each after its deps, with its ports under the names in `ports`. Raises `CycleError`."""
    children: dict[str | None, list[str]] = defaultdict(list)
    for label, op in sorted(trace.ops.items(), key=lambda named: named[1].index or 0):
        children[op.parent].append(label)
    own = {label: label for label in children[None]}  # Nodes are told apart by identity.

    def needs(label: str) -> list[str]:
        op = trace.ops[label]
        return [own[dep] for dep in (*op.deps, op.fallback) if dep in own]

    labels, deps = canonical_order(own, needs, str)
    works, fallbacks = _Works(trace, inside), {op.fallback for op in trace.ops.values()}
    ops = []
    for label, ordinals in zip(labels, deps, strict=True):
        op = trace.ops[label]
        done = list(map(works.of, children[label] if op.fan_out else [label]))
        ops.append(
            ObservedOp(
                label,
                label,
                ports[op.port],
                ordinals,
                _terms(op, spends=any(work.spend for work in done)),
                done if done or (op.status == "retired" and not op.skipped) else None,
                other_ports=tuple(ports[port] for port in op.other_ports),
                stands_in=label in fallbacks,
            )
        )
    return ops


def _terms(op: OpTrace, spends: bool) -> Terms:
    terms = Terms(
        op.priority,
        op.slots,
        spends,
        op.timeout_ns,
        op.retry,
        op.fan_out,
        op.max_wait_ns,
        op.batch,
        len(op.after),
        op.conditional,
        op.always,
        op.fallback is not None,
        op.undo,
    )
    return PLAIN if terms == PLAIN else terms


class _Works:
    def __init__(self, trace: Trace, inside: Inside) -> None:
        self._trace = trace
        self._inside = inside
        self._effects: dict[str, list[EffectTrace]] = defaultdict(list)
        for effect in trace.effects:
            self._effects[effect.op].append(effect)
        self._not_needed = {op.fallback for op in trace.ops.values() if op.fell_back_ns is None}
        self._stopped_ns = _stopped_ns(trace)

    def of(self, label: str) -> ObservedWork:
        op, effects = self._trace.ops[label], self._effects[label]
        tries = []
        spend: Spend | None = op.spend
        for number, (issued_ns, visit) in enumerate(_issued(op), 1):
            own = [effect for effect in effects if effect.attempt == number]
            one = self._try(op, number, issued_ns, visit, own)
            tries.append(_around(one, self._inside.get((label, number), ())))
            for correction in visit.corrections:
                spend = {**(spend or {}), **correction.spend}
        shed = op.refusal in _SHED
        if op.refused and not shed:  # Such as a computed spend that raised.
            tries.append(ObservedTry(0, "failed", retried=False if op.retry else None))
        last = [effect for effect in effects if effect.attempt == len(tries)]
        asked = op.attempts or op.refused or (op.skipped and label not in self._not_needed)
        return ObservedWork(
            tries,
            [_effect(effect) for effect in last if not effect.is_undo],
            op.pauses,
            spend,
            op.launch_ns,
            not op.skipped if op.conditional and asked else None,
            next((_effect(effect) for effect in last if effect.is_undo), None),
            shed,
        )

    def _try(
        self, op: OpTrace, number: int, issued_ns: int, visit: Attempt, own: Sequence[EffectTrace]
    ) -> ObservedTry:
        calls = [effect.prepare for effect in own]
        calls += (effect.compensate for effect in own if effect.undone and effect.compensate)
        started_ns = issued_ns + (op.launch_ns or 0)
        work_ns = visit.ended_ns - started_ns - sum(map(_length, calls))
        retried: bool | None = visit.backoff_until_ns is not None
        attempts_left = op.retry is not None and number < op.retry.attempts
        failed = visit.ending in ("failed", "timed_out")
        went_on = op.always or visit.ended_ns < self._stopped_ns
        if not (retried or (failed and attempts_left and went_on)):
            retried = None
        jitter = _jitter(op.retry, number, visit)
        one = ObservedTry(max(0, work_ns), visit.ending, jitter, retried, started_ns)
        if group := visit.group:  # One op of a batch stands for its slot.
            one = one._replace(
                batch_size=group.size, started_ns=started_ns if group.leads else None
            )
        return one


def _around(one: ObservedTry, inner: Sequence[ObservedRun]) -> ObservedTry:
    """The attempt with its own time only, beside the runs inside it."""
    if not inner:
        return one
    begin_ns = reached_ns = one.started_ns or 0
    end_ns, inner_ns = begin_ns + one.duration_ns, 0
    for run in inner:
        since_ns = max(reached_ns, run.started_ns or 0)
        reached_ns = max(reached_ns, min(end_ns, (run.started_ns or 0) + (run.wall_ns or 0)))
        inner_ns += max(0, reached_ns - since_ns)
    return one._replace(duration_ns=one.duration_ns - inner_ns, inner=inner, inner_ns=inner_ns)


def _stopped_ns(trace: Trace) -> float:
    """From this time on, nothing could be retried (L6)."""
    stops = [] if trace.aborted_ns is None else [trace.aborted_ns]
    if trace.on_fault in ("halt", "cancel"):
        blamed = (trace.ops[each.label] for each in trace.failures if each.label in trace.ops)
        stops += (op.settled_ns + 1 for op in blamed if op.settled_ns is not None)
    return min(stops, default=float("inf"))


def _issued(op: OpTrace) -> list[tuple[int, Attempt]]:
    """Each attempt and its time of issue. A trace with only the required keys shows one."""
    if op.attempts or op.issued_ns is None or op.settled_ns is None:
        return [(visit.issued_ns, visit) for visit in op.attempts if visit.issued_ns is not None]
    visit = Attempt(op.ready_ns or 0, op.issued_ns, op.settled_ns, "returned")
    return [(op.issued_ns, visit if op.status == "retired" else replace(visit, ending="failed"))]


def _jitter(retry: RetryPolicy | None, number: int, visit: Attempt) -> float:
    """The draw that gave the recorded backoff."""
    if not retry or not retry.jitter or visit.backoff_until_ns is None:
        return 0.0
    cut = 1 - (visit.backoff_until_ns - visit.ended_ns) / max(1, retry.wait_ns(number, 0))
    return min(1.0, max(0.0, cut / retry.jitter))


def _effect(effect: EffectTrace) -> ObservedEffect:
    made: dict[Stage, Call | None] = {"prepare": effect.prepare, "commit": effect.commit}
    calls = {stage: [(_length(call), call.ok)] for stage, call in made.items() if call}
    if retried := [each for each in effect.undo_attempts if each.issued_ns is not None]:
        calls["compensate"] = [
            (max(0, each.ended_ns - (each.issued_ns or 0)), each.ending == "returned")
            for each in retried
        ]
    elif effect.compensate:
        calls["compensate"] = [(_length(effect.compensate), effect.compensate.ok)]
    return calls


def _length(call: Call) -> int:
    return max(0, call.ended_ns - call.began_ns)
