"""How `check_traces` reports, and that its short cuts for plain runs hide nothing."""

from dataclasses import replace

import pytest

from issue_spec import Violation, check_traces
from issue_spec.trace import Attempt, FailureTrace, Pause
from tests.spec.laws.log import Log

[SOUND] = Log("run a@p b@p(a) \n 0 issue a \n 3 finish a; issue b \n 9 finish b").traces()


def with_op(label, **changes):
    return replace(SOUND, ops={**SOUND.ops, label: replace(SOUND.ops[label], **changes)})


@pytest.mark.parametrize(
    ("at_ns", "time"),
    [(0, "0"), (10**10, "10"), (1_500_000_000, "1.5"), (1, "0.000000001"), (-(10**8), "-0.1")],
)
def test_a_violation_names_the_rule_the_op_and_the_time(at_ns, time):
    assert str(Violation("I1", 0, "a", at_ns, "was late")) == f"I1: 'a' at {time} s: was late"


def test_violations_come_by_run_and_then_by_time_and_one_that_cannot_be_judged_hides_none():
    late = replace(SOUND, wall_ns=1, status="aborted", started_ns=0)
    unknown = replace(SOUND, ops={"b": SOUND.ops["b"]})
    found = check_traces([unknown, SOUND, late, unknown])
    assert [(it.run, it.rule, it.at_ns) for it in found] == [
        (0, "G2", 0),
        (2, "S7", 1),
        (2, "S6", 3),
        (2, "S6", 9),
        (3, "G2", 0),
    ]


def test_by_default_only_a_virtual_clock_has_all_the_runs():
    log = Log("run a@p \n 0 queue a \n 1 issue a; finish a")
    assert [it.rule for it in check_traces(log.traces("virtual"))] == ["I3"]
    assert check_traces(log.traces("real")) == []


def test_two_clocks_share_no_port():
    assert check_traces([SOUND, replace(SOUND, clock="real")]) == []


@pytest.mark.parametrize(
    ("changes", "rule", "message"),
    [
        ({"port": "x"}, "G1", "its port 'x' is not in the trace"),
        ({"parent": "x"}, "L8", "its fan-out 'x' is not in the trace"),
        ({"deps": ("x",)}, "G2", "its dep 'x' is not in the trace"),
        ({"deps": ("a",)}, "G3", "is not listed after its dep 'a'"),
        ({"fallback": "b"}, "G3", "is not listed after its dep 'b'"),
    ],
)
def test_names_are_known_and_deps_come_first(changes, rule, message):
    assert check_traces([with_op("a", **changes)]) == [Violation(rule, 0, "a", 0, message)]


@pytest.mark.parametrize(
    ("wrong", "rule"),
    [
        (replace(SOUND, failures=(FailureTrace("hook", "a"),)), "S7"),
        (replace(SOUND, pauses=(Pause(9),)), "S7"),
        (replace(SOUND, expired=True), "K5"),
        (replace(SOUND, prepared=("a#0",)), "J2"),
        (replace(SOUND, committed=("a#0",)), "J4"),
        (replace(SOUND, compensated=("a#0",)), "J5"),
        (replace(SOUND, issued=("b", "a")), "I3"),
        (replace(SOUND, settled=("x", "a", "b")), "S1"),
        (replace(SOUND, wall_ns=8), "S6"),
        (with_op("a", pauses=True), "P1"),
        (with_op("a", stalled_ns=(1,)), "U5"),
        (with_op("a", refusal="lease"), "K9"),
        (with_op("a", refused=True), "S1"),
        (with_op("a", ready_ns=1), "S9"),
        (with_op("a", deps=("b",)), "G3"),
        (with_op("a", settled_ns=4), "I1"),
        (with_op("a", attempts=(Attempt(0, 0, 4, "returned"),)), "S9"),
    ],
)
def test_one_wrong_field_is_found_in_a_plain_run_even_behind_a_lawful_run_like_it(wrong, rule):
    alone = check_traces([wrong])
    assert rule in {it.rule for it in alone}
    behind = check_traces([replace(SOUND, started_ns=0), wrong])
    assert [replace(it, run=0) for it in behind] == alone
