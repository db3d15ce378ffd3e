"""An op's own undo, and the policy under which entries are compensated."""

from collections import defaultdict
from collections.abc import Iterator

from issue_spec.laws.attempts import broken_retries, early_timeouts
from issue_spec.laws.journal import is_parallel, key_of
from issue_spec.laws.run import Run, Violation


def returned_work_can_be_undone(run: Run) -> Iterator[Violation]:
    """U1: an op with an `undo` has an entry for work that returned, which takes no time to make."""
    entered = set()
    for effect in run.trace.effects:
        if effect.is_undo:
            calls = [call for call in (effect.prepare, effect.commit) if call]
            is_plain = all(call.ok and call.began_ns == call.ended_ns for call in calls)
            if not is_plain or (effect.op, effect.attempt) in entered:
                message = f"{key_of(effect)!r} is not its attempt's one undo, made with no call"
                yield run.broke("U1", effect.op, effect.prepare.began_ns, message)
            entered.add((effect.op, effect.attempt))
    for label, op in run.ops.items():
        for number, attempt in enumerate(run.attempts(label), 1) if op.undo else ():
            if attempt.ending == "returned" and (label, number) not in entered:
                message = "its work returned, and its undo never entered the journal"
                yield run.broke("U1", label, attempt.ended_ns, message)


def calls_keep_their_policy(run: Run) -> Iterator[Violation]:
    """U2: a compensation is retried and timed as work is, and ends as its last call did."""
    policy = run.trace.undo
    for effect in run.trace.effects:
        if policy is None or effect.compensate is None or not effect.undo_attempts:
            continue
        calls = [call for call in effect.undo_attempts if call.issued_ns is not None]
        faults = [
            *broken_retries(run, calls, policy.retry),
            *early_timeouts(calls, policy.timeout_ns),
        ]
        last, whole = effect.undo_attempts[-1], effect.compensate
        if (whole.ended_ns, whole.ok) != (last.ended_ns, last.ending == "returned"):
            faults.append((whole.ended_ns, "did not end as its last call did"))
        for at_ns, message in faults:
            message = f"the compensation of {key_of(effect)!r} {message}"
            yield run.broke("U2", effect.op, at_ns, message)


def parallel_follows_the_graph_back(run: Run) -> Iterator[Violation]:
    """U3: an entry waits for its op's later entries and for its dependents', and for no others."""
    if not is_parallel(run):
        return
    spans = defaultdict(list)
    for effect in run.trace.effects:
        if effect.compensate and not effect.undone:
            call, tries = effect.compensate, effect.undo_attempts
            spans[effect.op].append((tries[0].queued_ns if tries else call.began_ns, call, effect))
    start_ns = min((span[0] for own in spans.values() for span in own), default=0)
    free: dict[str, int] = {}
    for label, op in reversed(list(run.ops.items())):
        free_ns = free.get(label, start_ns)
        for ready_ns, call, effect in reversed(spans[label]):
            if ready_ns < free_ns:
                message = f"{key_of(effect)!r} was compensated before all that depends on it"
                yield run.broke("U3", label, ready_ns, message)
            elif ready_ns > free_ns and effect.undo_attempts:
                message = f"{key_of(effect)!r} waited, with nothing left that depends on it"
                yield run.broke("U3", label, free_ns, message)
            free_ns = max(free_ns, call.ended_ns)
        for dep in op.deps if op.fallback is None else (*op.deps, op.fallback):
            free[dep] = max(free.get(dep, start_ns), free_ns)
