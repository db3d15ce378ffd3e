"""The terms of an op's attempts: how many, how far apart, and how long a wait for each."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from issue_spec.laws.run import Run, Violation, seconds
from issue_spec.limits import RetryPolicy
from issue_spec.trace import Attempt


def retries_keep_their_terms(run: Run) -> Iterator[Violation]:
    """L5, L6, L8. Each resuming of a stalled op brings a fresh allowance (U5)."""
    for label, op in run.ops.items():
        attempts = run.attempts(label)
        if op.fan_out and attempts:
            yield run.broke("L8", label, op.issued_ns, "was issued, though it is a fan-out")
        series: list[list[Attempt]] = [[]]
        for attempt in attempts:
            series[-1].append(attempt)
            is_last = attempt.backoff_until_ns is None
            if is_last and len(series) <= len(op.stalled_ns) and attempt.ended_ns in op.stalled_ns:
                series.append([])
        # A refusal between attempts stalls an op too, and no attempt shows it.
        allowances = 1 + len(op.stalled_ns) - (len(series) - 1)
        for tries in series:
            for at_ns, message in broken_retries(run, tries, op.retry, allowances):
                yield run.broke("L6", label, at_ns, message)
        for at_ns, message in early_timeouts(attempts, op.timeout_ns):
            yield run.broke("L5", label, at_ns, message)


def broken_retries(
    run: Run, attempts: Sequence[Attempt], retry: RetryPolicy | None, allowances: int = 1
) -> Iterator[tuple[int | None, str]]:
    """No more attempts than allowed, each after a failure and its backoff."""
    if len(attempts) > (allowed := allowances * (retry.attempts if retry else 1)):
        yield attempts[0].issued_ns, f"made {len(attempts)} attempts, and may make {allowed}"
    for attempt, following in pairwise(attempts):
        due_ns = attempt.backoff_until_ns
        if due_ns is None or attempt.ending == "returned":
            yield following.issued_ns, "was tried again after its last attempt"
        elif following.queued_ns < due_ns and run.trace.clock == "virtual":
            # A real loop's timer may fire a little early.
            yield following.queued_ns, f"rejoined before its backoff ended at {seconds(due_ns)}"


def early_timeouts(
    attempts: Sequence[Attempt], timeout_ns: int | None
) -> Iterator[tuple[int, str]]:
    """An attempt times out no sooner than its timeout says."""
    for attempt in attempts:
        took_ns = attempt.ended_ns - (attempt.issued_ns or 0)
        if attempt.ending == "timed_out" and timeout_ns is not None and took_ns < timeout_ns:
            yield attempt.ended_ns, f"timed out before its timeout of {seconds(timeout_ns)}"


def waits_keep_their_limit(run: Run) -> Iterator[Violation]:
    """K4: an op faults when it has queued for its `max_wait`, and no sooner."""
    for label, op in run.ops.items():
        limit_ns = op.max_wait_ns
        if op.refusal == "wait_too_long":
            last = op.attempts[-1] if op.attempts else None
            waited_ns = last.ended_ns - last.queued_ns if last and last.issued_ns is None else -1
            if limit_ns is None or waited_ns < limit_ns:
                message = "faulted for its wait, but had not queued for its max_wait"
                yield run.broke("K4", label, op.settled_ns, message)
        if limit_ns is not None and run.trace.clock == "virtual":
            for visit in op.attempts:
                left_ns = visit.ended_ns if visit.issued_ns is None else visit.issued_ns
                if left_ns > visit.queued_ns + limit_ns:
                    message = f"queued for longer than its max_wait of {seconds(limit_ns)}"
                    yield run.broke("K4", label, visit.queued_ns + limit_ns, message)


def leases_are_for_one_port(run: Run) -> Iterator[Violation]:
    """K9: only a shared or an adopted port refuses a lease, and neither is one of several."""
    leased = {name for name, port in run.trace.ports.items() if port.shared or port.adopted}
    for label, op in run.ops.items():
        if op.refusal == "lease" and op.port not in leased:
            yield run.broke("K9", label, op.settled_ns, f"{op.port!r} has no lease to refuse it")
        if op.other_ports and not leased.isdisjoint((op.port, *op.other_ports)):
            message = "has several ports, and one of them is shared or adopted"
            yield run.broke("K9", label, op.ready_ns, message)
