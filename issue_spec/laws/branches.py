"""When an op is ready, and the ways round running it: conditions and fallbacks."""

from collections.abc import Iterator

from issue_spec.laws.run import Run, Violation, seconds
from issue_spec.laws.timeline import NEVER


def deps_before_issue(run: Run) -> Iterator[Violation]:
    """I1, L8, B1, B3: an op is ready just when it has all it waits for, and gets nowhere before."""
    for label, op in run.ops.items():
        started = op.issued_ns is not None or op.status == "retired"
        if not started and op.ready_ns is None and op.status != "pending":
            continue
        if op.skipped and run.is_spare(label):
            continue
        times = {
            dep: run.settled_ns(dep) if op.always or run.delivered(dep) else NEVER
            for dep in op.deps
        }
        deps_ns = max(times.values(), default=0)
        due_ns = max(deps_ns, _called_on_ns(run, label))
        ready_ns = NEVER if op.ready_ns is None else op.ready_ns
        began_ns = run.settled_ns(label) if op.issued_ns is None else op.issued_ns
        out_of_turn = run.settle_turn.get(label, NEVER) < run.ready_turn[label]
        # A fan-out that has stalled lists its items only when the run is resumed.
        if op.parent is not None and run.ops[op.parent].stalled_ns and op.ready_ns is not None:
            due_ns = max(due_ns, ready_ns)
        if started and op.deps and (began_ns < deps_ns or out_of_turn):
            last = max(op.deps, key=lambda dep: (times[dep], run.settle_turn.get(dep, NEVER)))
            yield run.broke("I1", label, began_ns, f"went ahead before its dep {last!r} retired")
        elif due_ns != ready_ns and due_ns > deps_ns:
            yield run.broke("B3", label, op.ready_ns, "was not ready just when its op fell back")
        elif due_ns != ready_ns:
            when = "never all retired" if due_ns == NEVER else f"had retired at {seconds(due_ns)}"
            yield run.broke("I1", label, op.ready_ns, f"its ready time is wrong: its deps {when}")
        elif run.settled_ns(label) != ready_ns and not op.stalled_ns:
            if op.fan_out:
                yield run.broke("L8", label, due_ns, "did not settle with the last of its children")
            elif op.skipped:
                yield run.broke("B2", label, due_ns, "was not skipped as it became ready")


def _called_on_ns(run: Run, label: str) -> int:
    """When a fallback's op fell back, or that of a child's fan-out. Any other op waits for none."""
    served = run.stands_in_for.get(run.ops[label].parent or label)
    at_ns = 0 if served is None else run.ops[served].fell_back_ns
    return NEVER if at_ns is None else at_ns


def skipped_for_a_reason(run: Run) -> Iterator[Violation]:
    """B1, B2: only a `when` skips an op, which then never queues. None squashes an `always` op."""
    for label, op in run.ops.items():
        if op.skipped and not (op.conditional or run.is_spare(label)):
            message = "was skipped, but has no `when` and is no fallback that was not needed"
            yield run.broke("B2", label, op.settled_ns, message)
        if op.skipped and run.visits[label]:
            yield run.broke("B2", label, op.settled_ns, "was skipped, yet joined a queue")
        if op.always and op.status == "squashed":
            yield run.broke("B1", label, op.settled_ns, "was squashed, though it always runs")


def fallbacks_follow_their_ops(run: Run) -> Iterator[Violation]:
    """B3: an op that faults for good falls back if it can, and settles as its fallback does."""
    for label, op in run.ops.items():
        if op.fallback is None:
            if op.fell_back_ns is not None:
                yield run.broke("B3", label, op.fell_back_ns, "fell back, but has no fallback")
            continue
        other = run.ops[op.fallback]
        at_ns, its_ns = run.settled_ns(label), run.settled_ns(op.fallback)
        is_first = run.settle_turn.get(op.fallback, NEVER) <= run.settle_turn.get(label, NEVER)
        if op.fell_back_ns is not None:
            if any(visit.ending == "returned" for visit in op.attempts):
                yield run.broke("B3", label, op.fell_back_ns, "fell back, though its work returned")
            status = "faulted" if other.status == "squashed" else other.status
            if (op.status, at_ns, is_first) != (status, its_ns, True):
                message = f"did not settle as, and right after, its fallback {op.fallback!r} did"
                yield run.broke("B3", label, other.settled_ns, message)
        elif op.status == "faulted" and not (other.status == "squashed" and its_ns <= at_ns):
            yield run.broke("B3", label, at_ns, f"faulted without falling back on {op.fallback!r}")
        elif op.status != "pending":
            is_skipped = op.status == "retired" and other.skipped and its_ns == at_ns
            if not is_skipped and not (other.status == "squashed" and its_ns <= at_ns):
                message = f"was not skipped or squashed when {label!r} had no more need of it"
                yield run.broke("B3", op.fallback, at_ns, message)
