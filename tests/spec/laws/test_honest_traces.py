"""No false alarm: whatever the machine really does keeps the laws, however little of it is seen."""

from collections import Counter

import issue_sim
from issue_spec import check_traces
from issue_spec.machine import Act
from tests.spec.random_play import RandomPlay
from tests.spec.trace_lines import minimal

# What the plays must have met, or they show nothing about it.
OF_A_RUN = {
    "a deadline that cancels": lambda run: run.expired and run.issued,
    "a failure that cancels": lambda run: run.aborted_ns is None and run.cancelled_ns is not None,
    "a nested run with a key": lambda run: run.inside and run.key,
    "an abandoned run": lambda run: run.status == "abandoned",
    "a drain that is lifted": lambda run: any(
        it.suspended_ns is None and it.ended_ns is not None for it in run.pauses
    ),
    "new rates": lambda run: any(it.rates for port in run.ports.values() for it in port.changes),
    "a lowered headroom": lambda run: any(
        it.headroom is not None for port in run.ports.values() for it in port.changes
    ),
    "a late prepare": lambda run: any(it.kind == "prepare" for it in run.failures),
    "a port with no slots": lambda run: any(port.slots == 0 for port in run.ports.values()),
    "an undo that is retried": lambda run: any(it.undo_attempts[1:] for it in run.effects),
    "an undo that queues": lambda run: any(
        call.issued_ns != call.queued_ns for it in run.effects for call in it.undo_attempts
    ),
}
OF_AN_OP = {
    "a shed op": lambda op: op.refusal == "queue_full",
    "a wait too long": lambda op: op.refusal == "wait_too_long",
    "a refused lease": lambda op: op.refusal == "lease",
    "a deadlock": lambda op: op.refusal == "deadlock",
    "a wait for several ports": lambda op: (
        op.other_ports and (op.issued_ns or 0) > (op.ready_ns or 0)
    ),
    "a skip": lambda op: op.skipped and op.conditional,
    "a fallback that serves": lambda op: op.fell_back_ns is not None and op.status == "retired",
    "a fallback that fails": lambda op: op.fell_back_ns is not None and op.status == "faulted",
    "a stall that is made good": lambda op: op.stalled_ns and op.status == "retired",
    "a timeout": lambda op: any(it.ending == "timed_out" for it in op.attempts),
    "an op taken along": lambda op: any(it.group and not it.group.leads for it in op.attempts),
    "a halved batch": lambda op: op.batch and op.attempts[2:],
}


def assert_lawful(seeds):
    """Return how often each situation and each action was met."""
    met = Counter()
    for seed in seeds:
        play = RandomPlay(seed, clock="real" if seed % 2 else "virtual")
        traces = play.play()
        assert check_traces(traces, complete=True) == [], seed
        assert check_traces(traces[1::2], complete=False) == [], seed
        if not play.features:  # What is left is windows, halts, aborts, pauses and effects.
            assert check_traces(map(minimal, traces), complete=True) == [], seed
        ops = [op for trace in traces for op in trace.ops.values()]
        for situations, subjects in ((OF_A_RUN, traces), (OF_AN_OP, ops)):
            met.update(name for name, test in situations.items() if any(map(test, subjects)))
        met.update(play.acts)
    return met


def test_many_random_inputs_break_no_invariant_and_no_law():
    met = assert_lawful(range(10, 1000))
    assert [name for name in (*OF_A_RUN, *OF_AN_OP, *Act) if not met[name]] == [], met


def test_a_few_do_not_either():
    """These are quick enough to face every mutant."""
    assert_lawful(range(10))


def test_ops_that_one_fault_makes_ready_may_go_in_the_order_of_the_graph():
    """`late` is ready only once `lost` is squashed, and yet is listed, and so issued, first."""
    ops = {
        "fails": {"port": "open", "duration": 1, "fails": True},
        "lost": {"port": "open", "duration": 1, "deps": ["fails"]},
        "late": {"port": "open", "duration": 1, "deps": ["lost"], "always": True},
        "soon": {"port": "open", "duration": 1, "deps": ["fails"], "always": True},
    }
    [trace] = issue_sim.simulate(issue_sim.from_dict({"ops": ops}))
    assert list(trace.issued) == ["fails", "late", "soon"]
    assert check_traces([trace], complete=True) == []
