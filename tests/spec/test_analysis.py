"""Rules S9 and S10: where a run's time went."""

from dataclasses import astuple, replace

import pytest

from issue_spec import PathStep, Summary, Timing, critical_path, summarize
from issue_spec.analysis import timing, visits
from issue_spec.limits import NS_PER_SECOND, RetryPolicy
from issue_spec.machine import timing_of
from issue_spec.trace import Attempt
from tests.spec.desk import Desk
from tests.spec.random_play import RandomPlay
from tests.spec.trace_lines import minimal

TWICE = {"retry": RetryPolicy(3, backoff_ns=10 * NS_PER_SECOND)}


def played(desk, inputs):
    """The last trace, of inputs whose times are in seconds."""
    timed = [given.split(maxsplit=1) for given in inputs.split(",")]
    return desk.play(",".join(f"{round(float(at) * 1e9)} {rest}" for at, rest in timed))[-1]


def test_s9_the_five_parts_add_up_to_the_time_of_settling():
    desk = Desk(p=1).add("a b@p c(a) d@p(a)", window=2, d=TWICE)
    trace = played(
        desk,
        "1 start, 2 finish a, 4 finish c, 7 finish b, 11 fail d, 21 wake d, 22 fail d, 42 wake d,"
        "43 finish d",
    )
    expected = Timing(blocked=1, held=2, queue=3, run=6, backoff=30)
    assert timing(trace, "d") == timing_of(*desk.find("d")) == expected
    assert sum(astuple(expected)) == 42


def test_s9_a_squash_ends_the_stage_that_the_op_was_in():
    desk = Desk(p=1).add("resting running@p queued@p held blocked(held)", window=3, resting=TWICE)
    trace = played(desk, "0 start, 1 fail resting, 5 abort, 6 finish running")
    assert [timing(trace, label) for label in trace.ops] == [
        Timing(run=1, backoff=4),
        Timing(run=6),
        Timing(queue=5),
        Timing(held=5),
        Timing(blocked=5),
    ]


def test_s9_a_pause_holds_an_op_and_is_no_wait_at_its_port():
    desk = Desk(p=1).add("a b@p c@p")
    suspended = played(desk, "0 start, 2 pause a, 3 finish b")
    assert timing(suspended, "c") == Timing(queue=2, held=1)
    assert timing(played(desk, "7 resume, 8 finish c"), "c") == Timing(queue=2, held=5, run=1)


def test_the_required_keys_imply_one_attempt_that_queued_when_it_was_ready():
    desk = Desk(p=1).add("a@p b@p c(b)")
    trace = minimal(desk.play("0 start, 2 finish a, 5 fail b")[0])
    a, b, c = trace.ops.values()
    assert visits(a) == (Attempt(0, 0, 2, "returned"),)
    assert visits(b) == (Attempt(0, 2, 5, "failed"),)
    assert visits(c) == visits(replace(b, settled_ns=None)) == ()
    assert visits(replace(b, ready_ns=None)) == (Attempt(2, 2, 5, "failed"),)


def path_of(trace):
    return [step.label for step in critical_path(trace)]


def test_s10_the_critical_path_goes_back_by_the_dep_that_settled_last():
    desk = Desk().add("a x y c(a) d(x c y) e")
    inputs = "0 start, 1 finish a, 1 finish x, 2 finish y, 2 finish c, 3 finish e, 3 finish d"
    trace = played(desk, inputs)
    assert path_of(trace) == ["a", "c", "d"]
    assert critical_path(trace)[1] == PathStep("c", Timing(blocked=1, run=1))
    assert path_of(played(Desk().add("a"), "0 start, 1 finish a")) == ["a"]


def test_s10_the_critical_path_of_a_squash_passes_over_deps_that_had_not_settled():
    desk = Desk().add("a b(a) c d(c b)")
    assert path_of(played(desk, "0 start, 1 pause a, 2 fail c")) == ["a", "b"]
    desk = Desk().add("a b(a) c d(c b) e(d)")
    trace = played(desk, "0 start, 1 pause a, 2 fail c")
    assert path_of(replace(trace, settled=("a", "c", "d", "b", "e"))) == ["c", "d", "e"]
    assert path_of(replace(trace, settled=("a", "c", "d", "e"))) == ["c", "d", "e"]


def test_the_summary_ranks_runs_and_waits_of_a_millisecond_or_more():
    desk = Desk(p=1).add("a@p b@p c@p d@p e f(e)")
    inputs = "0 start, 0.0009 finish a, 0.001 finish b, 1 finish c, 3 fail e, 4 finish d"
    summary = summarize(played(desk, inputs))
    assert (summary.wall, round(summary.work, 9), round(summary.parallelism, 9)) == (4, 7, 1.75)
    assert [step.label for step in summary.path] == ["d"]
    assert [step.label for step in summary.by_run] == ["d", "e", "c", "a", "b"]
    assert [(step.label, step.timing.queue) for step in summary.by_queue] == [
        ("d", 1),
        ("c", 0.001),
    ]


def test_a_run_of_nothing_has_an_empty_summary():
    assert summarize(played(Desk().add(""), "0 start")) == Summary(0, 0, 0, [], [], [])


@pytest.mark.parametrize(
    ("graph", "inputs", "expected"),
    [
        (
            "z spare a(z spare) y(a)",
            "1 finish z, 2 fail a, 3 finish spare, 4 finish y",
            "z a spare y",
        ),
        ("z spare a(z spare) y(a)", "1 finish z, 2 finish a, 3 finish y", "z a y"),
        ("z spare a(z spare)", "1 finish z, 2 finish a", "z a"),
        ("z spare a(z spare)", "1 finish z, 2 fail a, 3 fail spare", "z a spare"),
        ("z spare(z) a(spare)", "1 finish z, 2 fail a, 3 finish spare", "a spare"),
        ("z spare(z) a(spare)", "1 fail a, 1 finish z, 3 finish spare", "z spare"),
        ("z spare(z) a(spare)", "1 fail a, 2 finish z, 3 finish spare", "z spare"),
    ],
)
def test_s10_the_path_goes_through_a_fallback_only_if_that_was_needed(graph, inputs, expected):
    trace = played(Desk().add(graph, a={"fallback": True}), f"0 start, {inputs}")
    assert [step.label for step in critical_path(trace)] == expected.split()


def test_s9_an_op_is_blocked_while_its_fallback_runs():
    desk = Desk().add("z spare a(z spare)", a={"fallback": True})
    trace = played(desk, "0 start, 100 finish z, 102 fail a, 107 finish spare")
    assert timing(trace, "a") == timing_of(*desk.find("a")) == Timing(blocked=105, run=2)
    assert timing(trace, "spare") == Timing(blocked=102, run=5)


def test_s10_the_paths_of_many_successful_runs_account_for_all_their_time():
    traces = [trace for seed in range(200) for trace in RandomPlay(seed).play()]
    traces = [trace for trace in traces if trace.status == "succeeded" and trace.settled]
    ops = [op for trace in traces for op in trace.ops.values()]
    assert any(op.fell_back_ns is not None for op in ops)
    assert any(op.parent for op in ops)
    for trace in traces:
        if not any(op.stalled_ns for op in trace.ops.values()):
            total = sum(sum(astuple(step.timing)[1:]) for step in critical_path(trace))
            assert round(total * NS_PER_SECOND) == trace.ops[trace.settled[-1]].settled_ns


def test_a_summary_lists_what_was_left_behind():
    inputs = "0 start, 1 effect a, 1 effect a, 2 fail a, 3 broke a#1, 4 done a#0"
    assert summarize(Desk().add("a").play(inputs)[-1]).left_behind == ["a#1"]
