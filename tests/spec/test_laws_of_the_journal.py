"""Each law of the effect journal, broken by as little as it takes."""

import pytest

from issue_spec.limits import RetryPolicy
from tests.spec.desk import Desk
from tests.spec.doctor import Doctor

PREPARED = "0 start, 1 effect b, 1 finish b, 2 effect a, 3 effect a"
BEFORE_ITS_TURN = "began before its turn, or after a failure"


def committed(**options):
    inputs = f"{PREPARED}, 4 finish a, 5 done a#0, 6 done a#1, 7 done b#0"
    return Doctor(Desk().add("a b"), inputs, **options)


def compensated(**options):
    inputs = f"{PREPARED}, 4 fail a, 5 done b#0, 6 done a#1, 7 done a#0"
    return Doctor(Desk().add("a b"), inputs, **options)


def undone():
    desk = Desk().add("a b", a={"retry": RetryPolicy(2, 1)})
    inputs = "0 start, 1 effect a, 2 fail a, 3 done a#0, 4 wake a, 5 effect a, 5 effect b"
    return Doctor(desk, f"{inputs}, 6 finish a, 6 finish b, 7 done a#1, 8 done b#0")


def test_the_lists_hold_the_calls_that_were_made():
    found = committed().finds({"prepared": ["a#0", "b#0", "a#1"]})
    assert found == [
        "J2 b 1: entry 'b#0': follows 'a#0' in 'prepared', whose time is 0.000000002 s"
    ]
    found = committed().finds({"effects.2.commit": None})
    assert found == ["J4 b 7: entry 'b#0': its count in 'committed' is 1, not 0"]
    found = compensated().finds({"compensated": ["b#0", "a#1"]})
    assert "J5 a 6: entry 'a#0': its count in 'compensated' is 0, not 1" in found


def test_only_an_op_that_ran_prepares_and_in_the_order_asked():
    doctor = committed(only_required_keys=True)
    swapped = doctor.finds({"prepared": ["b#0", "a#1", "a#0"], "wall_ns": 9})
    assert swapped == ["J2 a 4: prepared 'a#0' after 'a#1'"]
    assert "J2 a 4: prepared 'a#0' after 'a#0'" in doctor.finds({"prepared": ["a#0", "a#0"]})
    assert "J2 x#y 7: never ran, yet 'x#y#0' was prepared" in doctor.finds(
        {"prepared": ["a#0", "x#y#0"]}
    )
    assert "J2 b 7: never ran, yet 'b#0' was prepared" in doctor.finds({"ops.b.issued_ns": None})
    numbered = ["a#9", "a#10"]
    assert doctor.finds({"prepared": numbered, "committed": numbered}) == []


def test_a_label_may_have_the_keys_sign_in_it():
    doctor = Doctor(Desk().add("a b"), "0 start, 1 finish a, 1 finish b", only_required_keys=True)
    first, second = doctor.traces[0].to_dict()["ops"].values()
    labels, keys = ["the #2", "a"], ["the #2#0", "a#0"]
    edits = {"ops": {"the #2": first, "a": second}, "issued": labels, "settled": labels}
    assert doctor.finds({**edits, "prepared": keys, "committed": keys}) == []


@pytest.mark.parametrize("only_required_keys", [False, True])
def test_j4_entries_commit_in_journal_order_and_only_if_all_went_well(only_required_keys):
    doctor = committed(only_required_keys=only_required_keys)
    swapped = doctor.finds({"committed": ["a#0", "b#0", "a#1"]})
    assert "J4 b 7: 'b#0' was committed when 'a#1' was due" in swapped
    assert "J4 b 7: 'b#0' was never committed" in doctor.finds({"committed": ["a#0", "a#1"]})
    early = "J4 a 7: 'a#0' was committed when nothing was due"
    assert early in doctor.finds({"status": "suspended"})
    assert early in compensated(only_required_keys=only_required_keys).finds({"committed": ["a#0"]})


@pytest.mark.parametrize("only_required_keys", [False, True])
def test_j5_nothing_is_left_prepared(only_required_keys):
    doctor = compensated(only_required_keys=only_required_keys)
    assert "J5 a 7: 'a#0' was never compensated" in doctor.finds({"compensated": ["b#0", "a#1"]})
    forward = doctor.finds({"compensated": ["a#0", "a#1", "b#0"]})
    assert "J5 a 7: 'a#0' was compensated when 'b#0' was due" in forward
    needless = committed(only_required_keys=only_required_keys).finds({"compensated": ["b#0"]})
    assert "J5 b 7: 'b#0' was compensated when nothing was due" in needless


def test_calls_come_one_at_a_time_and_in_their_turn():
    doctor = committed()
    for edits, violation in [
        ({"effects.0.prepare.ended_ns": 4}, "J2 a 3: began to prepare 'a#1' before 'a#0' was done"),
        ({"effects.0.commit.began_ns": 3}, f"J4 a 3: the call for 'a#0' {BEFORE_ITS_TURN}"),
        ({"effects.1.commit.began_ns": 4}, f"J4 a 4: the call for 'a#1' {BEFORE_ITS_TURN}"),
        ({"effects.0.commit.ok": False}, f"J4 b 6: the call for 'b#0' {BEFORE_ITS_TURN}"),
        ({"wall_ns": 6}, "S6 b 7: the call for 'b#0' outlasted the run"),
        ({"aborted_ns": 5}, "J7 b 6: a call for 'b#0' began after the abort"),
        ({"aborted_ns": 2}, "J7 a 3: a call for 'a#1' began after the abort"),
    ]:
        assert violation in doctor.finds(edits)
    overlap = compensated().finds({"effects.1.compensate.began_ns": 4})
    assert overlap == [f"J5 a 4: the call for 'a#1' {BEFORE_ITS_TURN}"]


def test_prepares_and_undos_fall_in_the_ops_slot():
    doctor = undone()
    outside = "J2 a {}: a call for 'a#{}' fell outside the op's slot"
    assert doctor.finds({"effects.0.compensate.ended_ns": 4}) == [outside.format(1, 0)]
    assert doctor.finds({"effects.1.prepare.began_ns": 3}) == [outside.format(3, 1)]
    both = doctor.finds({"effects.0.attempt": 2, "effects.1.attempt": 3})
    assert both == [outside.format(1, 0), outside.format(5, 1)]


def test_a_retried_or_tolerated_attempt_is_undone():
    kept = {"effects.0.undone": False}
    assert "L7 a 3: 'a#0' was not undone when its attempt failed" in undone().finds(kept)
    desk = Desk().add("f", f={"fan_out": "tolerant", "items": 1})
    child = Doctor(desk, "0 start, 1 effect f[0], 2 fail f[0], 3 done f[0]#0")
    assert "L7 f[0] 3: 'f[0]#0' was not undone when its attempt failed" in child.finds(kept)


def test_participants_failures_are_kept_and_rank_last():
    inputs = f"{PREPARED}, 4 finish a, 5 broke a#0, 6 broke b#0, 7 done a#1, 8 done a#0"
    doctor = Doctor(Desk().add("a b"), inputs)
    commit, compensate = doctor.traces[0].to_dict()["failures"]
    assert doctor.finds({"failures": [commit]}) == ["S8 b 8: its compensate failure is not kept"]
    lost = doctor.finds({"failures": [compensate], "primary": "b"})
    assert lost == ["S8 a 8: its commit failure is not kept"]
    swapped = doctor.finds({"failures": [compensate, commit], "primary": "b"})
    assert swapped == ["S8 a 8: its failure outranks that of 'b'"]
    hook = {"kind": "hook", "label": "b"}
    outranked = doctor.finds({"failures": [commit, hook, compensate]})
    assert outranked == ["S8 b 8: its failure outranks that of 'a'"]
