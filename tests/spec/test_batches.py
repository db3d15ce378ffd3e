"""Rules B4 and B5, as transcripts."""

from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy
from issue_spec.machine import Port, oldest_wait, waiting_for
from issue_spec.trace import GroupTrace
from tests.spec.desk import Desk

PAIR = {"batch": BatchPolicy("pair", 2, 5)}
AT_ONCE = {"batch": BatchPolicy("three", 3, 0)}


def one_run_each(desk, labels, terms, **settings):
    for label in labels:
        desk.add(f"{label}@p", label.upper(), **{label: terms}, **settings)
    return desk


def test_b4_a_group_goes_when_it_is_full_or_its_oldest_has_waited():
    desk = one_run_each(Desk(p=9), "abc", PAIR).follow("1 start A | wake a.batch at 6")
    assert (waiting_for(desk.ports["p"]), oldest_wait(desk.ports["p"], 3)) == (None, 2)
    desk.follow("""
        2 start B      | clear a.batch, issue a+b
        3 start C      | wake c.batch at 8
        8 wake c.batch | issue c
        9 finish a     | A succeeded
        9 fail b       | b faulted, B failed
        9 finish c     | C succeeded
    """)
    groups = [op.attempts[0].group for trace in desk.traces for op in trace.ops.values()]
    assert groups == [GroupTrace(1, 2, leads=True), GroupTrace(1, 2), GroupTrace(2, 1, leads=True)]


def test_b4_a_due_group_fills_while_it_queues_and_never_beyond_its_size():
    desk = one_run_each(Desk(p=1).add("z@p"), "abcd", AT_ONCE)
    desk.play("0 start, 1 start A, 2 start B, 3 start C, 4 start D")
    desk.follow("""
        5 finish z | issue a+b+c, run succeeded
        6 finish a | A succeeded
        6 finish b | B succeeded
        6 finish c | issue d, C succeeded
    """)


def test_b4_a_group_that_is_not_due_holds_up_nothing_and_other_terms_make_other_groups():
    other = {"batch": BatchPolicy("pair", 2, 5, serial=1)}
    desk = Desk(p=1, q=1).add(
        "a@p b@p c@p d@q z@p", a=PAIR, b=other, c=PAIR | {"timeout_ns": 1}, d=PAIR
    )
    desk.follow("""
        0 start | wake a.batch at 5, wake b.batch at 5, wake c.batch at 5, wake d.batch at 5,
                | issue z
    """)


def test_b4_when_the_oldest_leaves_the_wait_is_that_of_the_next():
    three = {"batch": BatchPolicy("three", 3, 5)}
    one_run_each(Desk(p=1), "abcd", three).follow("""
        1 start A | wake a.batch at 6
        2 start B |
        3 abort B | b squashed, B aborted
        4 start C |
        5 abort A | clear a.batch, wake c.batch at 9, a squashed, A aborted
        6 abort C | clear c.batch, c squashed, C aborted
    """)


def test_b4_the_summed_spend_stays_within_what_a_rate_allows():
    desk = Desk(p=Port(9, "p", [RateLimit(10, 20, "tokens")]))
    spends = {
        it: AT_ONCE | {"spend": {"tokens": n}} for it, n in zip("abc", (6, 5, 1), strict=True)
    }
    desk.add("a@p b@p c@p", **spends).follow("""
         0 start            | wake p at 20, issue a
         1 spent a 4 tokens | clear p, issue b+c
         2 finish a         |
         3 finish b         |
         3 finish c         | run succeeded
    """)


def test_b4_its_ops_wait_from_the_first_as_far_as_limits_go():
    desk = Desk(p=Port(1, "p", max_pending=1)).add("a@p", a=PAIR | {"max_wait_ns": 3})
    desk.add("b@p", "B", b={"batch": BatchPolicy("other", 2, 5)}).follow("""
        0 start             | wake a.wait_limit at 3, wake a.batch at 5
        1 start B           | wake b.batch at 6, clear b.batch, b faulted, B failed
        3 wake a.wait_limit | clear a.batch, a faulted, run failed
    """)


def test_b4_a_pause_or_a_smaller_rate_takes_an_op_out_of_its_group():
    desk = Desk(p=1).add("a@p z", a=PAIR).add("b@p", "B", b=PAIR | {"spend": {"tokens": 9}})
    desk.follow("""
        0 start              | wake a.batch at 5, issue z
        1 pause z            | clear a.batch, run suspended
        2 start B            | wake b.batch at 7
        3 rates p 5/9/tokens | clear b.batch, b faulted, B failed
    """)


def test_b5_a_group_has_one_slot_and_one_charge_under_the_key_and_priority_that_was_served():
    desk = Desk(p=Port(2, "p", [RateLimit(3, 50)], per_key=1))
    desk.add("a@p", "A", key="x", a=PAIR).add("b@p", "B", key="y", b=PAIR | {"priority": 1})
    desk.add("c@p", "C", key="y").add("d@p", "D", key="x").play("0 start A")
    desk.follow("""
        1 start B  | clear a.batch, issue a+b
        2 start C  |
        2 start D  | issue d
        3 finish b | B succeeded
        4 finish a | issue c, A succeeded
    """)


def test_b5_a_group_times_out_as_one_and_each_op_retries_by_itself():
    terms = AT_ONCE | {"timeout_ns": 4}
    desk = Desk(p=1).add("a@p b@p", a=terms | {"retry": RetryPolicy(2, 1)}, b=terms)
    desk.follow("""
        0 start          | wake a.timeout at 4, wake b.timeout at 4, issue a+b
        4 wake a.timeout | clear b.timeout, cancel a
        4 fail a         | wake a at 5
        4 fail b         | b faulted
        5 wake a         | wake a.timeout at 9, issue a
        6 finish a       | clear a.timeout, run failed
    """)
    assert desk.traces[0].ops["b"].attempts[0].ending == "timed_out"


def test_b5_cancelling_one_run_leaves_the_others_their_results_and_the_last_cancels_the_work():
    desk = one_run_each(Desk(p=1), "ab", PAIR | {"timeout_ns": 9})
    desk.play("0 start A, 0 start B")
    desk.follow("""
        1 cancel A       | clear a.timeout, a faulted, A aborted
        2 cancel B       | cancel b
        3 fail b aborted | clear b.timeout, b faulted, B aborted
    """)


def test_b5_an_op_that_leaves_its_group_makes_its_always_dependent_ready():
    desk = Desk(p=1).add("a@p b@p tidy(a)", a=PAIR, b=PAIR, tidy={"always": True})
    desk.play("0 start")
    desk.follow("1 cancel | a faulted, cancel b, issue tidy")


def spending(amount, **terms):
    return {**AT_ONCE, "spend": {"tokens": amount}, **terms}


def test_b4_a_group_pays_only_for_those_that_go_and_may_just_reach_the_limit():
    desk = Desk(p=Port(9, "p", [RateLimit(5, 10, "tokens")]))
    desk.add("a@p b@p c@p", a=AT_ONCE, b=spending(5), c=spending(1)).follow("""
         0 start  | wake p at 10, issue a+b
        10 wake p | issue c
    """)


def test_b4_who_goes_along_is_decided_anew_when_the_rates_or_the_one_served_change():
    def waiting():
        desk = Desk(p=Port(1, "p", [RateLimit(5, 10, "tokens")]))
        desk.add("z@p").add("a@p b@p", "A", a=spending(2), b=spending(2))
        desk.add("c@p", "C", c=spending(3, priority=1)).play("0 start, 1 start A")
        return desk

    assert waiting().give("2 finish z") == "issue a+b, run succeeded"
    desk = waiting().follow("2 rates p 3/10/tokens |")
    assert desk.give("3 finish z") == "issue a, run succeeded"
    desk = waiting().follow("2 start C |")
    assert desk.give("3 finish z") == "issue a+c, run succeeded"


def test_b4_the_next_oldest_is_timed_from_when_it_joined():
    three = {"batch": BatchPolicy("three", 3, 5)}
    desk = Desk(p=1).add("a@p", a=three).add("z b@p(z)", "B", b=three)
    desk.play("1 start, 1 start B, 3 finish z")
    assert oldest_wait(desk.ports["p"], 4) == 3
    desk.follow("4 abort | clear a.batch, wake b.batch at 8, a squashed, run aborted")
    assert oldest_wait(desk.ports["p"], 4) == 1


def test_b5_all_of_a_group_hear_that_its_work_is_over_before_one_fault_can_cancel_another():
    terms = PAIR | {"timeout_ns": 9}
    desk = Desk().add("a b", on_fault="cancel", a=terms, b=terms)
    desk.play("0 start")
    run = desk.runs["run"]
    assert desk.scheduler.end_group(run.group_of(0), 3, returned=True) == [(run, 0), (run, 1)]
    assert desk.scheduler.now == 3
    desk.follow("""
        3 fail a   | clear a.timeout, clear b.timeout, a faulted
        3 finish b | run failed
    """)
    assert desk.traces[0].ops["b"].status == "retired"


def test_b5_u1_a_groups_ops_have_something_to_undo_only_if_its_work_returned():
    for returned, answer in ((True, "a faulted, compensate a#0"), (False, "a faulted, run failed")):
        desk = Desk().add("a", a=AT_ONCE | {"undo": True})
        desk.play("0 start")
        desk.scheduler.end_group(desk.runs["run"].group_of(0), 3, returned)
        assert desk.give("3 fail a") == answer
