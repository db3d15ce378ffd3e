"""Runs inside ops: rule B6 and the deadlocks of L9, as transcripts."""

import pytest

from issue_spec.limits import BatchPolicy, Enclosing, RateLimit, RetryPolicy, UndoPolicy
from issue_spec.machine import Port
from tests.spec.desk import Desk


@pytest.mark.parametrize(
    ("terms", "own", "key", "deadline_ns"),
    [
        ({}, {}, "outer", 7),
        ({}, {"key": "own", "deadline_ns": 2}, "own", 2),
        ({}, {"deadline_ns": 50}, "outer", 7),
        ({"always": True}, {}, "outer", None),
        ({"batch": BatchPolicy("b", 1, 0)}, {}, None, None),
    ],
)
def test_b6_a_run_inside_an_op_takes_its_key_and_what_is_left_of_its_deadline(
    terms, own, key, deadline_ns
):
    desk = Desk().add("a", key="outer", deadline_ns=10, a=terms).add("x", "inner", **own)
    desk.play("1 start, 4 nest inner a, 5 finish x")
    desk.play("6 finish a")
    desk.follow("6 hold open 0 |")
    inner = desk.traces[0]
    assert (inner.key, inner.deadline_ns) == (key, deadline_ns)
    assert (inner.inside, desk.traces[1].id) == (Enclosing("run", "a"), "run")


def test_b6_an_inherited_key_takes_its_turn_and_a_compensation_has_no_deadline():
    desk = Desk(p=1).add("a", key="k", deadline_ns=10, a={"retry": RetryPolicy(2)})
    desk.add("y@p z@p w@p", "other").add("x@p", "inner")
    desk.play("0 start, 0 start other, 1 effect a, 2 fail a")
    desk.follow("""
        3 nest inner a |
        4 finish y     | issue x
    """)


def crossed(p=1, q=1, **inner):
    """a holds p and b holds q. The run inside a needs q, and the one inside b needs p."""
    desk = Desk(p=p, q=q).add("a@p b@q").add("x@q", "X").add("y@p", "Y", **inner)
    desk.play("0 start")
    return desk


def test_l9_the_op_that_closes_a_circle_of_waits_faults():
    desk = crossed().follow("""
        1 nest X a |
        2 nest Y b | y faulted, Y failed
        3 fail b   | b faulted, issue x
        4 finish x | X succeeded
        5 finish a | run failed
    """)
    assert desk.runs["Y"].refusals[0] == (
        "deadlock",
        "waits for port 'p', whose slots are held by ops that wait for runs inside them, "
        "in a circle; take the ports in one order everywhere",
    )


def test_l9_there_is_no_deadlock_while_another_holder_may_free_a_slot():
    desk = crossed(p=2).add("z@p", "Z")
    desk.follow("""
        0 start Z  | issue z
        1 nest X a |
        2 nest Y b |
        3 finish z | issue y, Z succeeded
    """)


def test_l9_a_circle_may_close_by_a_resize_a_keys_limit_or_a_wide_head():
    for size in (2, None):
        desk = crossed(p=size)
        desk.play("1 hold p 9, 1 nest X a, 2 nest Y b")
        assert desk.give("3 resize p 1").startswith("clear p, y faulted")
    desk = crossed(p=Port(9, "p", per_key=1))
    desk.follow("1 nest X a |\n2 nest Y b | y faulted, Y failed")
    desk = crossed(p=2).add("wide@p", "W", wide={"slots": 2})
    desk.follow("1 start W |\n1 nest X a |\n2 nest Y b | y faulted, Y failed")


def test_l9_a_circle_may_close_behind_a_wide_op_of_the_same_key():
    desk = crossed(p=Port(9, "p", per_key=2)).add("wide@p", "W", wide={"slots": 2})
    desk.follow("1 start W |\n1 nest X a |\n2 nest Y b | y faulted, Y failed")
    desk = crossed(p=Port(9, "p", per_key=2), y={"priority": 1}).add("w@p", "W", w={"slots": 2})
    desk.play("1 hold p 5, 1 start W, 1 nest X a")
    desk.follow("2 nest Y b | wake p at 6")


def test_l9_a_batch_holds_its_slot_under_the_key_of_the_op_that_was_served():
    pair = {"batch": BatchPolicy("pair", 2, 9)}
    desk = Desk(p=Port(9, "p", per_key=1), q=1).add("first@p b@q", key="k", first=pair)
    desk.add("a@p", "A", key="other", a=pair).add("x@q", "X").add("y@p", "Y")
    desk.play("0 start, 0 start A, 1 nest X a")
    desk.follow("2 nest Y b | y faulted, Y failed")


def test_l9_a_key_that_is_within_its_limit_is_in_no_circle():
    desk = crossed(p=Port(9, "p", per_key=2))
    desk.play("1 hold p 5, 1 nest X a")
    desk.follow("2 nest Y b | wake p at 6")
    desk = crossed(p=Port(9, "p", per_key=1), key="another")
    desk.play("1 hold p 5, 1 nest X a")
    desk.follow("2 nest Y b | wake p at 6")


def test_l9_a_circle_may_close_at_an_ops_second_port():
    desk = Desk(p=1, q=1, r=1).add("a@p b@q").add("x@q", "X").add("y@r+p", "Y")
    desk.play("0 start, 1 nest X a")
    desk.follow("2 nest Y b | y faulted, Y failed")


def test_l9_a_circle_may_pass_through_an_adopted_limiter_and_through_runs_within_runs():
    lent = Port(None, "p", adopted=True)
    lent.lent_slots = 1
    desk = crossed(p=lent).add("between", "B")
    desk.play("0 grant a, 1 nest X a, 2 nest B b")
    desk.follow("3 nest Y between | ask y, unask y, y faulted, Y failed")


def test_l9_an_op_that_only_waits_behind_a_circle_is_spared():
    desk = Desk(p=1, q=1, r=1).add("a@p b@q c@r").add("x@q", "X").add("z@p", "Z")
    desk.add("first y@p(first)", "Y").play("0 start, 1 nest X a, 1 nest Y b, 2 nest Z c")
    desk.follow("3 finish first | y faulted, Y failed")


def test_l9_a_parallel_undo_that_closes_a_circle_is_left_behind():
    desk = Desk(p=1, q=1).add("b@q z a@p(z)").add("x@q", "X")
    desk.add("y@p bad", "Y", undo=UndoPolicy(parallel=True))
    desk.play("0 start, 1 nest Y b, 1 effect y, 1 finish y, 2 finish z, 3 nest X a")
    desk.follow("4 fail bad | bad faulted, Y failed")
    assert [it.kind for it in desk.traces[0].failures] == ["op", "compensate"]


@pytest.mark.parametrize("size", [1, None])
def test_k8_an_op_stops_insisting_where_it_would_hold_up_a_run_that_its_slot_waits_for(size):
    desk = Desk(p=1, q=size).add("x@p+q", "X").add("a@p", "A").add("m n@q", "N")
    desk.play("0 hold q 2, 0 start X, 1 start A, 2 wake q")
    assert desk.runs["X"].claims[0].insists
    desk.follow("""
        3 nest N a | issue m, issue n
        4 finish m |
        4 finish n | N succeeded
        5 finish a | issue x, A succeeded
    """)


@pytest.mark.parametrize(("slots", "per_key"), [(2, None), (9, 2)])
def test_l9_a_circle_closes_only_when_all_that_hold_a_port_are_in_it(slots, per_key):
    port = Port(slots, "p", per_key=per_key)
    desk = Desk(p=port, q=1).add("a@p b@q c@p").add("x@q", "X").add("y@p", "Y").add("z@q", "Z")
    desk.play("0 start")
    desk.follow("""
        1 nest X a |
        2 nest Y b |
        3 nest Z c | z faulted, Z failed
    """)


def test_l9_each_of_two_circles_that_one_input_closes_is_broken():
    desk = Desk(p=2, q=1, r=1).add("a@p b@q c@r").add("x@q w@r", "X").add("y@p", "Y")
    desk.add("z@p", "Z").play("0 start, 0 hold p 9, 1 nest X a, 2 nest Y b, 3 nest Z c")
    answer = desk.give("4 resize p 1")
    assert [it for it in answer.split(", ") if "faulted" in it] == ["z faulted", "y faulted"]


def test_l9_a_circle_is_seen_after_a_port_has_got_a_bound_and_runs_have_come_and_gone():
    desk = crossed(p=None).add("w@q", "W")
    desk.play("1 nest W a, 1 nest X a, 2 resize p 1, 3 abort W")
    desk.follow("4 nest Y b | y faulted, Y failed")
    desk.play("5 abort X")
    assert not desk.scheduler.waits_for and not desk.scheduler.may_deadlock


def test_k8_an_op_also_stops_insisting_where_its_key_is_what_it_waits_for():
    desk = Desk(p=Port(None, "p", per_key=1), q=1).add("x@p+q", "X").add("a@p", "A")
    desk.add("n@q", "N").play("0 hold q 2, 0 start X, 1 start A, 2 wake q")
    assert desk.give("3 nest N a") == "issue n"


def test_k8_an_op_goes_on_insisting_while_the_slot_that_it_waits_for_will_be_freed():
    q = Port(1, "q", [RateLimit(9, 5, "t")])
    desk = Desk(p=1, q=q, r=1).add("x@p+q", "X").add("a@p b@r", "A").add("n@q", "N")
    desk.play("0 hold q 2, 0 start X, 1 start A, 2 wake q")
    desk.follow("""
        3 nest N b |
        4 finish a | issue x
    """)


def test_l9_deadlocks_are_looked_for_just_while_nested_runs_need_ports_in_a_circle():
    desk = Desk(p=3, q=3).add("a@p b@q").add("x@q", "X").add("w@q", "W").add("y@p", "Y")
    desk.add("z", "Z").play("0 start")
    steps = [("nest X a", False), ("nest W a", False), ("nest Y b", True), ("nest Z a", True)]
    steps += [("finish z", True), ("finish x", True), ("finish w", False), ("finish y", False)]
    for given, is_circle in steps:
        desk.give(f"1 {given}")
        assert desk.scheduler.may_deadlock is is_circle, given
    assert desk.scheduler.waits_for == {}
