"""Rules B1 to B3, as transcripts. A fallback is written as its op's last dep."""

from issue_spec.limits import RetryPolicy
from issue_spec.trace import Cause, FailureTrace
from tests.spec.desk import Desk

ALWAYS, FALLS_BACK = {"always": True}, {"fallback": True}
YES, NO = {"when": True}, {"when": False}
TWICE = {"retry": RetryPolicy(2, backoff_ns=10)}


def failures(desk):
    return [failure.label for failure in desk.traces[-1].failures]


def test_i1_a_dep_under_after_gives_order():
    desk = Desk().add("a b c(a b)", c={"after": 1})
    desk.play("0 start, 1 finish a")
    desk.follow("2 finish b | issue c").follow("3 finish c | run succeeded")
    assert (desk.traces[0].ops["c"].after, desk.traces[0].ops["b"].after) == (("b",), ())


def test_b1_an_always_op_waits_for_any_settlement_and_squashing_stops_at_it():
    Desk().add("a b(a) c tidy(b c) next(tidy)", tidy=ALWAYS).follow("""
        0 start       | issue a, issue c
        1 fail a      | a faulted, b squashed
        2 finish c    | c retired, issue tidy
        3 finish tidy | tidy retired, issue next
        4 finish next | next retired, run failed
    """)


def test_b1_no_abort_or_cancellation_touches_it_or_its_retries():
    desk = Desk(p=1).add("a@p early tidy@p(a) next(tidy)", early=ALWAYS, tidy=ALWAYS | TWICE)
    desk.follow("""
         0 start          | issue a, issue early
         1 cancel         | next squashed, cancel a
         2 fail a aborted | a faulted, issue tidy
         3 fail tidy      | wake tidy at 13
         4 finish early   | early retired
        13 wake tidy      | issue tidy
        14 finish tidy    | tidy retired, run aborted
    """)


def test_b1_it_keeps_its_place_in_the_window_and_the_queue_through_a_halt():
    desk = Desk(p=1).add("a@p b@p c d e", on_fault="halt", window=2, b=ALWAYS, d=ALWAYS, e=ALWAYS)
    desk.follow("""
        0 start    | issue a
        1 fail a   | a faulted, c squashed, issue b, issue d
        2 finish b | b retired, issue e
    """)


def test_b1_a_pause_holds_it_and_abandoning_runs_it_before_the_journal_is_undone():
    Desk().add("a b(a) tidy(a)", tidy=ALWAYS).follow("""
        0 start       | issue a
        1 effect a    | a#0
        1 pause a     | a retired, run suspended
        2 abandon     | b squashed, issue tidy
        3 finish tidy | tidy retired, compensate a#0
        4 done a#0    | run abandoned
    """)


def test_b1_a_drain_that_ends_in_failure_is_lifted_for_it():
    desk = Desk().add("a b c(a) tidy(a) again", tidy=ALWAYS, again=ALWAYS | TWICE)
    desk.follow("""
         0 start        | issue a, issue b, issue again
         1 fail again   | wake again at 11
         2 pause a      | a retired, clear again
         3 fail b       | b faulted, c squashed, wake again at 11, issue tidy
         4 finish tidy  | tidy retired
        11 wake again   | issue again
        12 finish again | again retired, run failed
    """)
    assert desk.traces[0].pauses[0].ended_ns == 3


def test_b2_a_false_condition_skips_an_op_which_takes_no_slot():
    desk = Desk(p=1).add("z@p a b@p(a) c(b) d(a)", window=2, b=NO, d=YES)
    desk.follow("""
        0 start    | issue z, issue a
        1 finish a | b retired, issue c
        2 finish c | issue d
        3 finish d |
        3 finish z | run succeeded
    """)
    skipped, wanted = desk.traces[0].ops["b"], desk.traces[0].ops["d"]
    assert (skipped.skipped, skipped.attempts, skipped.settled_ns) == (True, (), 1)
    assert (wanted.conditional, wanted.skipped) == (True, False)


def test_b2_conditions_and_listings_are_asked_once_in_canonical_order():
    each = {"fan_out": "strict", "items": 2, **YES}
    desk = Desk().add("a b(a) f c", a=NO, b=YES | TWICE, f=each, c=YES, **{"f[0]": NO})
    desk.follow("0 start | a retired, f[0] retired, issue b, issue f[1], issue c")
    desk.play("1 fail b, 2 pause c, 3 finish f[1], 20 resume")
    asked = "when a, when b, list f, when f[0], when f[1], when c, gather f"
    assert ", ".join(desk.runs["run"].owner.asked) == asked


def test_b2_a_condition_that_raises_faults_its_op_and_later_ones_are_not_asked_after_a_halt():
    desk = Desk().add("a b", on_fault="halt", a={"when": None}, b=YES)
    desk.follow("0 start | a faulted, b squashed, run failed")
    assert desk.runs["run"].owner.asked == ["when a"]


def test_b3_a_fallback_runs_only_when_its_op_has_faulted_for_good():
    desk = Desk(p=1).add("spare a@p(spare) b(a)", on_fault="halt", window=1, a=FALLS_BACK | TWICE)
    desk.follow("""
         0 start        | issue a
         1 fail a       | wake a at 11
        11 wake a       | issue a
        12 effect a     | a#0
        13 fail a       | compensate a#0
        14 done a#0     | issue spare
        15 finish spare | spare retired, a retired, issue b
        16 finish b     | b retired, run succeeded
    """)
    op = desk.traces[0].ops["a"]
    assert (op.fallback, op.deps, op.fell_back_ns, op.settled_ns) == ("spare", (), 14, 15)
    assert desk.runs["run"].owner.asked == ["gather a"]


def test_b3_fallbacks_that_are_not_needed_are_skipped_or_squashed_with_their_op():
    def chain(**terms):
        return Desk().add("z last spare(last) a(z spare)", spare=FALLS_BACK, a=FALLS_BACK | terms)

    chain().follow("""
        0 start    | issue z
        1 finish z | z retired, issue a
        2 finish a | a retired, spare retired, last retired, run succeeded
    """)
    desk = chain(**NO)
    desk.play("0 start")
    desk.follow("1 finish z | z retired, a retired, spare retired, last retired, run succeeded")
    desk = chain()
    desk.play("0 start")
    desk.follow("1 fail z | z faulted, last squashed, spare squashed, a squashed, run failed")
    assert desk.traces[0].ops["last"].cause == Cause("upstream", "z")


def test_b3_when_all_fail_the_ops_own_failure_comes_first():
    desk = Desk().add("last spare(last) z a(spare) b(a)", spare=FALLS_BACK, a=FALLS_BACK)
    desk.follow("""
        0 start      | issue z, issue a
        1 fail a     | issue spare
        2 fail spare | issue last
        3 fail last  | last faulted, spare faulted, a faulted, b squashed
        4 fail z     | z faulted, run failed
    """)
    assert failures(desk) == ["z", "a", "spare", "last"]


def test_b3_a_refusal_falls_back_too_and_the_fallback_waits_for_its_own_deps():
    Desk(p=1).add("z spare(z) a@p(spare)", a=FALLS_BACK | {"slots": 2}).follow("""
        0 start        | issue z
        1 finish z     | z retired, issue spare
        2 finish spare | spare retired, a retired, run succeeded
    """)


def test_b3_an_op_whose_fallback_is_squashed_faults():
    for first, second, answers in [
        ("z", "a", ["z faulted, spare squashed", "a faulted, run failed"]),
        ("a", "z", ["", "z faulted, spare squashed, a faulted, run failed"]),
    ]:
        desk = Desk().add("z spare(z) a(spare)", a=FALLS_BACK)
        desk.play("0 start")
        desk.follow(f"1 fail {first} | {answers[0]}\n2 fail {second} | {answers[1]}")
        assert failures(desk) == ["z", "a"]


def test_b3_a_fallback_that_an_abort_ends_makes_no_failure_and_one_that_returns_still_counts():
    def fallen_back():
        desk = Desk(p=1).add("spare@p a(spare) b(a)", a=FALLS_BACK).add("z@p", "Z")
        desk.play("0 start, 0 start Z, 1 fail a")
        return desk

    fallen_back().follow("2 abort | spare squashed, b squashed, a faulted, run aborted")
    for end, answer in [
        ("fail spare aborted", "spare faulted, a faulted, run aborted"),
        ("finish spare", "spare retired, a retired, run aborted"),
    ]:
        desk = fallen_back()
        desk.play("2 finish z")
        desk.follow(f"3 abort | b squashed\n4 {end} | {answer}")


def test_b3_a_failed_undo_fails_the_run_though_the_fallback_retires():
    desk = Desk().add("spare a(spare)", a=FALLS_BACK)
    desk.play("0 start, 1 effect a, 2 fail a, 3 broke a#0, 4 finish spare")
    assert desk.traces[0].failures == (FailureTrace("compensate", "a"),)


def test_b3_a_pause_holds_a_fallback_and_a_fan_out_may_be_one():
    each = {"fan_out": "strict", "items": 1}
    Desk().add("f a(f) z", a=FALLS_BACK, f=each).follow("""
        0 start       | issue a, issue z
        1 pause z     | z retired
        2 fail a      | run suspended
        3 resume      | issue f[0]
        4 finish f[0] | f[0] retired, f retired, a retired, run succeeded
    """)
