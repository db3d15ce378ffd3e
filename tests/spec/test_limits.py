"""Rules L1 to L6, as transcripts."""

import pytest

from issue_spec.limits import (
    LONGEST_BACKOFF_NS,
    Autoscale,
    BatchPolicy,
    RateLimit,
    RetryPolicy,
    exact,
    misspelled_unit,
)
from issue_spec.machine import Port, shift
from issue_spec.machine.meter import ONE
from issue_spec.trace import PortChange
from tests.spec.desk import Desk

TWICE = {"retry": RetryPolicy(2, backoff_ns=10)}


def rated(limit, unit=None, slots=None):
    return Desk(p=Port(slots, "p", [RateLimit(limit, 10, unit)]))


def tokens(amount):
    return {"spend": {"tokens": amount}}


def test_l1_a_wide_head_waits_for_its_whole_claim_and_is_not_overtaken():
    Desk(p=4).add("a@p b@p c@p", a={"slots": 3}, b={"slots": 4}).follow("""
        0 start    | issue a
        1 finish a | issue b
        2 finish b | issue c
    """)


@pytest.mark.parametrize(
    ("port", "terms", "objection"),
    [
        (Port(3, "p"), {"slots": 4}, "claims 4 slots, but port 'p' has only 3"),
        (
            Port(3, "p", adopted=True),
            {"slots": 2},
            "claims 2 slots, but port 'p' grants one at a time",
        ),
        (
            Port(3, "p", [RateLimit(5, 10, "tokens")]),
            tokens(5.5),
            "claims 5.5 tokens, but a rate of port 'p' allows only 5 in its span",
        ),
        (Port(3), {"slots": 4}, "claims 4 slots, but port 'port' has only 3"),
        (Port(3, "p"), {"spend": None}, None),
    ],
)
def test_l1_a_claim_that_can_never_fit_faults_on_joining(port, terms, objection):
    desk = Desk(p=port).add("a@p b", a=terms).follow("0 start | a faulted, issue b")
    assert desk.runs["run"].refusals == {0: (None, objection)}


def test_l1_a_shrink_faults_the_queued_ops_that_no_longer_fit():
    wide = {"slots": 3}
    desk = Desk(p=3).add("a@p b@p c@p d", window=3, b=wide, c={"slots": 2})
    desk.add("x@p y@p", "other", on_fault="halt", x=wide, y=wide).follow("""
        0 start       | issue a
        0 start other |
        1 resize p 2  | b faulted, x faulted, y squashed, issue d, other failed
        2 finish a    | issue c
    """)
    assert desk.runs["run"].refusals == {1: (None, "claims 3 slots, but port 'p' has only 2")}


def test_l1_they_fault_in_queue_order():
    desk = Desk(p=2).add("a@p b@p", b={"slots": 2}).add("c@p", "C", c={"slots": 2, "priority": 1})
    desk.play("0 start, 0 start C")
    desk.follow("1 resize p 1 | c faulted, b faulted, C failed")


def test_l2_a_rate_counts_issues_in_a_half_open_span():
    rated(2).add("a@p b@p c@p d@p e@p").follow("""
         0 start    | wake p at 10, issue a, issue b
         0 finish a |
        10 wake p   | wake p at 20, issue c, issue d
        20 finish b | clear p, issue e
    """)


def test_a_rate_waits_for_just_enough_charges_to_expire():
    desk = rated(10, "tokens").add("a@p b@p(a) c@p(b)", a=tokens(4), b=tokens(4), c=tokens(6))
    desk.add("x@p", "other", x={**tokens(7), "priority": 1}).follow("""
        0 start       | issue a
        1 finish a    | issue b
        2 finish b    | wake p at 10
        3 start other | clear p, wake p at 11
        4 abort other | x squashed, clear p, wake p at 10, other aborted
    """)


def test_l2_charges_add_up_as_they_were_written():
    desk = rated(0.3, "tokens").add("a@p b@p c@p", a=tokens(0.1), b=tokens(0.2), c=tokens(0.1))
    desk.follow("0 start | wake p at 10, issue a, issue b")


def test_l2_a_corrected_charge_keeps_the_date_of_its_issue():
    desk = rated(10, "tokens").add("a@p b@p c@p(b) d@p(c)", a=tokens(8), b=tokens(5), d=tokens(1))
    desk.follow("""
         1 start             | wake p at 11, issue a
         2 spent a 1 pages   |
         3 spent a 5 tokens  | clear p, issue b
         4 spent b 20 tokens |
         5 finish b          | issue c
         6 finish c          | wake p at 13
        13 wake p            | issue d
        14 spent a 99 tokens |
    """)
    assert desk.ports["p"].meters[0].total == ONE


def test_l6_a_retry_pays_the_rates_again_but_its_spend_is_computed_once():
    desk = rated(5, "tokens").add("a@p", a={**tokens(4), "retry": RetryPolicy(2)})
    desk.follow("""
         0 start  | issue a
         1 fail a | wake a at 1
         1 wake a | wake p at 10
        10 wake p | issue a
    """)
    assert desk.runs["run"].owner.asked == ["spend a"]


def test_i4_an_idle_port_takes_its_charges_and_hold_to_another_clock():
    desk = rated(1).add("a@p")
    desk.play("1 start, 1 hold p 3, 2 finish a")
    shift(desk.ports["p"], 100)
    assert desk.ports["p"].held_until == 104
    Desk(p=desk.ports["p"]).add("b@p").follow("102 start | wake p at 111")
    unheld = Port(1)
    shift(unheld, 100)
    assert unheld.held_until is None


def test_l3_higher_priority_goes_first_in_the_queue_and_within_an_input():
    up, down = {"priority": 1}, {"priority": -1}
    Desk(p=1).add("a@p b@p c@p d e@p(d) f(d)", a=down, e=up, f={"priority": 2}).follow("""
        0 start    | issue b, issue d
        1 finish d | issue f
        2 finish b | issue e
        3 finish e | issue c
        4 finish c | issue a
    """)


def test_l3_higher_priority_goes_first_in_the_window():
    Desk().add("a b", window=1, b={"priority": 1}).follow("0 start | issue b")


@pytest.mark.parametrize("key", [None, "x"])
def test_ops_that_left_a_queue_are_forgotten_once_they_are_the_majority(key):
    desk = Desk(p=1).add("a@p b@p c@p(a)", key=key).add("x@p", "two", key=key)
    desk.add("z@p", "three", key=key).play("0 start, 0 start two, 0 start three, 1 abort three")
    queue = desk.ports["p"].queue

    def kept():
        return len(queue.line.waiters)

    assert kept() == 3
    desk.play("2 abort two")
    assert kept() == 1


def test_l4_a_resize_never_disturbs_running_ops():
    desk = Desk(p=None).add("a@p b@p c@p(a) d@p(a)")
    desk.follow("""
        1 start      | issue a, issue b
        2 resize p 1 |
        3 finish a   |
        4 resize p 2 | issue c
        5 finish b   | issue d
    """)
    port = desk.play("6 finish c, 6 finish d")[0].ports["p"]
    assert (port.slots, port.changes) == (None, (PortChange(1, 1), PortChange(3, 2)))


def test_l4_a_hold_can_be_extended_and_never_shortened():
    desk = Desk(p=1).add("a@p")
    desk.follow("""
        0 hold p 5 |
        1 start    | wake p at 5
        2 hold p 0 |
        3 hold p 4 | clear p, wake p at 7
        7 wake p   | issue a
        8 hold p 0 |
        8 finish a | run succeeded
    """)
    assert desk.traces[0].ports["p"].changes == (PortChange(0, 1, 4), PortChange(2, 1, 6))


def test_l4_an_adopted_limiter_grants_in_its_own_order():
    Desk(p=Port(1, "p", adopted=True)).add("a@p b@p").follow("""
        0 start    | ask a, ask b
        1 grant b  | issue b
        2 abort    | unask a, a squashed
        3 finish b | release b, run aborted
    """)


def test_l5_l6_a_timed_out_op_frees_its_slot_for_the_backoff_and_keeps_its_window_place():
    desk = Desk(p=1).add("a@p b@p c@p d@p", window=3, a={**TWICE, "timeout_ns": 5})
    desk.follow("""
         1 start          | wake a.timeout at 6, issue a
         6 wake a.timeout | cancel a
         6 fail a         | wake a at 16, issue b
        16 wake a         |
        17 finish b       | issue c
        18 finish c       | wake a.timeout at 23, issue a
        19 fail a         | clear a.timeout, a faulted, issue d
        20 finish d       | run failed
    """)
    assert [it.ending for it in desk.traces[0].ops["a"].attempts] == ["timed_out", "failed"]


def test_an_error_that_is_not_retryable_settles_the_op():
    Desk().add("a", a=TWICE).follow("""
        0 start     | issue a
        1 give_up a | a faulted, run failed
    """)


def test_l6_an_abort_between_attempts_faults_the_op_without_failing_the_run():
    Desk().add("a b(a)", a=TWICE).follow("""
        0 start  | issue a
        1 fail a | wake a at 11
        2 abort  | clear a, a faulted, b squashed, run aborted
    """)


def test_an_attempt_that_fails_after_an_abort_is_the_last():
    Desk().add("a", a=TWICE).follow("""
        0 start  | issue a
        1 abort  |
        2 fail a | a faulted, run failed
    """)


@pytest.mark.parametrize(
    ("policy", "attempt", "draw", "wait_ns"),
    [
        (RetryPolicy(9, 100), 1, 0.5, 100),
        (RetryPolicy(9, 100, factor=3), 3, 0, 900),
        (RetryPolicy(9, 100, max_backoff_ns=250), 3, 0, 250),
        (RetryPolicy(9, 100, jitter=0.5), 2, 0.5, 150),
        (RetryPolicy(9999, 100), 5000, 0, LONGEST_BACKOFF_NS),
        (RetryPolicy(9999), 5000, 0, 0),
    ],
)
def test_a_backoff_grows_to_its_limit_and_jitter_only_cuts_it(policy, attempt, draw, wait_ns):
    assert policy.wait_ns(attempt, draw) == wait_ns


def test_the_back_ends_draw_sets_the_jitter():
    jittery = {"retry": RetryPolicy(2, 100, jitter=1)}
    desk = Desk().add("a b", a=jittery, b=jittery)
    desk.play("0 start")
    desk.scheduler.fail(*desk.find("a"), 0, draw=0.25)
    desk.follow("0 fail b | wake a at 75, wake b at 100")


@pytest.mark.parametrize(("spare", "sizes"), [(0, [3, 3, 3, 3, 4, 5]), (2, [3, 3, 4, 5, 5, 5])])
def test_an_autoscaled_size_is_the_demand_and_the_spare_slots_within_its_bounds(spare, sizes):
    assert [Autoscale(3, 5, spare=spare).size_for(wanted) for wanted in range(6)] == sizes


def test_a_misspelled_unit_is_named_with_the_first_limited_one_that_is_omitted():
    rates = [RateLimit(5, 1), RateLimit(9, 1, "tokens"), RateLimit(9, 1, "words")]
    assert misspelled_unit(["token", "word"], rates) == (
        "spends 'token', which nothing limits, and omits 'tokens', which is limited; "
        "correct the unit, or also spend 0 of 'tokens'"
    )
    assert misspelled_unit(["tokens"], rates) is None
    assert misspelled_unit(["tokens", "words", "dollars"], rates) is None
    capped = BatchPolicy("b", 2, 0, max_spend=(("bytes", 9),))
    assert "omits 'bytes'" in misspelled_unit(["byte"], [], capped)


def test_l2_amounts_add_up_as_they_were_written():
    assert (exact(0.1) * 10, exact(0.5), type(exact(2.0))) == (1, 0.5, int)
