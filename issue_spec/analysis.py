"""Where a run's time went: timings (S9), the critical path (S10) and the summary."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from issue_spec.limits import NS_PER_SECOND
from issue_spec.trace import Attempt, OpTrace, Timing, Trace, split_time

SHORTEST_RANKED_WAIT = 0.001


@dataclass(frozen=True, slots=True)
class PathStep:
    """An op and its timing, as a step of the critical path or a row of a ranking."""

    label: str
    timing: Timing


@dataclass(frozen=True, slots=True)
class Summary:
    """A run's `wall` time and total `work` in seconds, their ratio, and its ops ranked.

    `left_behind` are the labels of the entries whose compensation failed.
    """

    wall: float
    work: float
    parallelism: float
    path: list[PathStep]
    by_run: list[PathStep]
    by_queue: list[PathStep]
    left_behind: list[str] = field(default_factory=list)


def visits(op: OpTrace) -> tuple[Attempt, ...]:
    """An op's attempts. A trace with only the required keys implies one, queued when ready."""
    if op.attempts or op.issued_ns is None or op.settled_ns is None:
        return op.attempts
    queued_ns = op.issued_ns if op.ready_ns is None else op.ready_ns
    returned = op.status == "retired"
    return (Attempt(queued_ns, op.issued_ns, op.settled_ns, "returned" if returned else "failed"),)


def timing(trace: Trace, label: str) -> Timing:
    """One op's timing; for an op still pending, up to the end of the trace."""
    op = trace.ops[label]
    until_ns = trace.wall_ns if op.settled_ns is None else op.settled_ns
    return split_time(op.ready_ns, visits(op), op.fell_back_ns, until_ns)


def critical_path(trace: Trace) -> list[PathStep]:
    """The last op to settle, preceded by the last thing that it waited for, and so on."""
    ops = trace.ops
    turn = {label: position for position, label in enumerate(trace.settled)}
    served = {op.fallback: label for label, op in ops.items() if op.fallback is not None}
    unneeded = {spare for spare, label in served.items() if ops[label].fell_back_ns is None}

    def last_to_settle(labels: Iterable[str], before: int) -> str | None:
        """An op that fell back only waited at the end, so its fallback takes its place."""
        last = None
        while settled := [label for label in labels if turn.get(label, before) < before]:
            last = max(settled, key=turn.__getitem__)
            spare, before = ops[last].fallback, turn[last]
            labels = [] if spare is None or spare in unneeded else [spare]
        return last

    path: dict[str, Timing] = {}
    label = last_to_settle(turn.keys() - unneeded, len(turn))
    while label is not None and label not in path:
        path[label] = timing(trace, label)
        # A squashed op may have deps that settled after it. It never waited for those.
        dep = last_to_settle(ops[label].deps, turn.get(label, len(turn)))
        failed = served.get(ops[label].parent or label)
        if failed is None or (fell_back_ns := ops[failed].fell_back_ns) is None:
            label = dep
        else:
            label = failed if dep is None or (ops[dep].settled_ns or 0) < fell_back_ns else dep
    return [PathStep(*step) for step in reversed(path.items())]


def summarize(trace: Trace) -> Summary:
    """The run's totals, its critical path, and its ops by run time and by wait at their port."""
    steps = [PathStep(label, timing(trace, label)) for label in trace.ops]
    ran = [step for step in steps if trace.ops[step.label].issued_ns is not None]
    waited = [step for step in steps if step.timing.queue >= SHORTEST_RANKED_WAIT]
    wall = trace.wall_ns / NS_PER_SECOND
    work = sum((step.timing.run for step in ran), 0.0)
    return Summary(
        wall=wall,
        work=work,
        parallelism=work / wall if wall else 0.0,
        path=critical_path(trace),
        by_run=sorted(ran, key=lambda step: -step.timing.run),
        by_queue=sorted(waited, key=lambda step: -step.timing.queue),
        left_behind=[
            f"{effect.op}#{effect.request}"
            for effect in trace.effects
            if effect.compensate is not None and not effect.compensate.ok
        ],
    )
