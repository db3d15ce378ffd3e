"""Models with every key, and many ties, have one trace on the simulator and on the runtime."""

from collections import Counter

from tests.conformance.campaigns import model_case


def reached_by(trace):
    yield trace.status
    yield from (name for name in ("expired", "inside", "key") if getattr(trace, name))
    if trace.inside and trace.cancelled_ns is not None:
        yield "inner run cancelled"
    if any(change.slots == 0 for port in trace.ports.values() for change in port.changes):
        yield "no slots"
    if any(len(effect.undo_attempts) > 1 for effect in trace.effects):
        yield "undo retried"
    for op in trace.ops.values():
        yield op.refusal
        yield from (n for n in ("skipped", "fell_back_ns", "stalled_ns") if getattr(op, n))
        for attempt in op.attempts:
            if attempt.group and attempt.group.size > 1:
                yield f"batch {attempt.ending}"
            if op.other_ports and (attempt.issued_ns or 0) > attempt.queued_ns:
                yield "waited for several ports"


def test_both_back_ends_give_the_same_traces():
    reached = Counter()
    for seed in range(80):
        for trace in model_case(seed):
            reached.update(reached_by(trace))
    wanted = {
        "abandoned", "aborted", "batch failed", "batch returned", "expired", "fell_back_ns",
        "inner run cancelled", "key", "no slots", "queue_full", "skipped", "stalled_ns",
        "undo retried", "wait_too_long", "waited for several ports",
    }  # fmt: skip
    assert not wanted - reached.keys()
