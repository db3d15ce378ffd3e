"""Copies, weights, and attempts that do not take the op's duration."""

from statistics import fmean

import pytest

import issue_sim
from issue_sim.errors import InputError
from issue_sim.model import from_dict
from tests.planning.models import op

S = 10**9


def trace_of(**ops):
    return issue_sim.simulate(from_dict({"ops": ops}))[0]


def times(trace):
    return [(a.ended_ns - a.issued_ns) / S for each in trace.ops.values() for a in each.attempts]


@pytest.mark.parametrize(
    ("theirs", "ours", "shares"),
    [
        (2, 2, [[0], [1]]),
        (4, 2, [[0, 1], [2, 3]]),
        (2, 4, [[0], [0], [1], [1]]),
        (5, 2, [[0, 1], [2, 3, 4]]),
    ],
)
def test_a_copy_waits_for_its_share_of_a_paired_dep(theirs, ours, shares):
    trace = trace_of(a=op(copies=theirs), b=op(copies=ours, paired_deps="a"))
    deps = [trace.ops[f"b[{index}]"].deps for index in range(ours)]
    assert deps == [tuple(f"a[{index}]" for index in share) for share in shares]


def test_a_plain_dep_stands_for_all_copies_whatever_else_is_named_like_them():
    trace = trace_of(**{"a": op(copies=2), "a[0]": op(), "b": op(deps="a")})
    assert trace.ops["b"].deps == ("a[0]~2", "a[1]")


@pytest.mark.parametrize("many", ["count", "copies"])
@pytest.mark.parametrize("extra", [{}, {"retry": {"attempts": 2}}])
def test_weights_are_taken_in_turn(many, extra):
    model = from_dict({"ops": {"a": op(duration=2, weights=[1, 3], **{many: 3}, **extra)}})
    assert times(issue_sim.simulate(model)[0]) == [2, 6, 2]


def test_a_failing_attempt_can_take_a_time_of_its_own():
    trace = trace_of(a=op(count=50, tolerant=True, fails=0.5, fails_after=0.25))
    children = [each for each in trace.ops.values() if each.parent]
    endings = {(child.status, child.settled_ns / S) for child in children}
    assert endings == {("retired", 1), ("faulted", 0.25)}


def test_an_attempt_that_never_ends_is_timed_out_and_tried_again():
    trace = trace_of(a=op(count=500, times_out=0.2, timeout=9, retry={"attempts": 20}))
    assert trace.status == "succeeded"
    assert set(times(trace)) == {1, 9}
    assert fmean(time == 9 for time in times(trace)) == pytest.approx(0.2, abs=0.05)


def test_a_call_fails_by_chance_on_both_back_ends_alike():
    ops = {"a": op(effects=[{"fails": "commit", "chance": 0.25}])}
    model = from_dict({"ops": ops, "arrivals": {"every": 1, "first": 7, "runs": 200}})
    traces = issue_sim.simulate(model)
    assert fmean(trace.status == "failed" for trace in traces) == pytest.approx(0.25, abs=0.08)
    assert traces[0].started_ns == 7 * S
    assert issue_sim.rehearse(model) == traces


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ({"a": op(weights=[1])}, "ops.a.weights: .*add 'count' or 'copies'"),
        ({"a": op(times_out=0.1)}, "ops.a.times_out: .*needs a 'timeout'"),
        ({"a": op(effects=[{"chance": 0.1}])}, "say which call"),
        ({"a": op(effects=[{"fails": "prepare", "chance": 0.1}])}, "the op's own 'fails'"),
        ({"abc": op(), "b": op(paired_deps="abd")}, "ops.b: unknown op 'abd'; did you mean 'abc'"),
        ({"a": op(count=2), "b": op(copies=2, paired_deps="a")}, "give it 'copies' instead"),
        ({"a": op(copies=2, paired_deps="a")}, "cycle"),
        ({"a": op(copies=10**5), "b": op(copies=10**5, deps="a")}, "10,000,000,000 deps"),
        ({name: op(copies=10**6) for name in "abc"}, "3,000,000 ops"),
    ],
)
def test_keys_that_make_no_sense_together_are_refused(ops, message):
    with pytest.raises(InputError, match=message):
        from_dict({"ops": ops})


def test_some_failures_and_timeouts_are_not_retried_on_both_back_ends_alike():
    keys = {"fails": 0.5, "times_out": 0.3, "timeout": 2, "retry": {"attempts": 50}}
    model = from_dict({"ops": {"a": op(count=300, tolerant=True, not_retried=0.25, **keys)}})
    [trace] = issue_sim.simulate(model)
    visits = [visit for each in trace.ops.values() for visit in each.attempts]
    for ending in ("failed", "timed_out"):
        final = fmean(visit.backoff_until_ns is None for visit in visits if visit.ending == ending)
        assert final == pytest.approx(0.25, abs=0.1)
    assert issue_sim.rehearse(model) == [trace]


@pytest.mark.parametrize("speed", [0, -1, float("nan"), float("inf")])
def test_a_rehearsal_refuses_an_impossible_speed(speed):
    with pytest.raises(InputError, match="choose from"):
        issue_sim.rehearse(from_dict({"ops": {"a": op()}}), speed=speed)
