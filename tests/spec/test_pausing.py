"""Rules P, as transcripts."""

from issue_spec.limits import RetryPolicy
from issue_spec.trace import Cause, FailureTrace, Pause
from tests.spec.desk import Desk


def suspended():
    return (
        Desk(p=1)
        .add("a b@p c@p d(a)")
        .follow("""
        1 start    | issue a, issue b
        2 pause a  |
        3 effect b | b#0
        3 finish b | run suspended
    """)
    )


def test_p1_p4_a_pause_drains_the_run_and_resuming_admits_afresh():
    desk = suspended().follow("""
        7 resume   | issue c, issue d
        8 finish c |
        9 finish d | commit b#0
        9 done b#0 | run succeeded
    """)
    first, whole = desk.traces
    assert (first.ops["c"].status, first.pauses) == ("pending", (Pause(1, 2),))
    assert (whole.issued, whole.pauses) == (("a", "b", "c", "d"), (Pause(1, 2, 6),))


def test_j6_p4_abandoning_squashes_the_rest_and_compensates():
    desk = suspended().follow("""
        7 abandon   | c squashed, d squashed, compensate b#0
        7 abort     |
        8 broke b#0 | run abandoned
    """)
    trace = desk.traces[1]
    assert (trace.primary, trace.aborted_ns) == (None, None)
    assert trace.ops["c"].cause == Cause("abandoned")


def test_p4_resuming_under_an_aborted_signal_issues_nothing():
    suspended().follow("""
        7 resume run aborted | c squashed, d squashed, compensate b#0
        8 done b#0           | run aborted
    """)


def test_p1_a_pause_on_the_last_op_counts_and_a_run_may_pause_again():
    Desk().add("a b(a)").follow("""
        0 start   | issue a
        1 pause a | run suspended
        2 resume  | issue b
        3 pause b | run suspended
        4 resume  | run succeeded
    """)


def test_p2_a_fault_during_the_drain_halts_the_run():
    desk = Desk().add("a b c(a)")
    desk.follow("""
        0 start   | issue a, issue b
        1 pause a |
        2 fail b  | b faulted, c squashed, run failed
    """)
    assert desk.traces[0].ops["c"].cause == Cause("halted", "b")


def test_p3_several_pauses_suspend_the_run_together():
    desk = (
        Desk()
        .add("a b c(a b)")
        .follow("""
        0 start    | issue a, issue b
        1 pause b  |
        2 pause a  | run suspended
    """)
    )
    assert sorted(desk.runs["run"].pausers) == [0, 1]
    desk.follow("3 resume | issue c \n 4 finish c | run succeeded")


def test_p3_under_halt_two_pauses_fail_even_an_aborted_run():
    desk = Desk().add("a b c d(a)", on_fault="halt")
    desk.follow("""
        0 start   | issue a, issue b, issue c
        1 pause c |
        2 abort   | d squashed
        3 pause b |
        4 pause a | run failed
    """)
    assert desk.traces[0].failures == (FailureTrace("pause", "b"), FailureTrace("pause", "c"))
    assert desk.traces[0].pauses == (Pause(1),)


def test_l6_a_run_suspends_without_waiting_for_backoffs():
    short, long = ({"retry": RetryPolicy(2, backoff_ns)} for backoff_ns in (7, 20))
    Desk().add("a b c d e(d)", a=long, b=short, c=long).follow("""
         1 start   | issue a, issue b, issue c, issue d
         2 fail c  | wake c at 22
         3 fail b  | wake b at 10
         4 pause d | clear b, clear c
         5 fail a  | run suspended
        10 resume  | wake a at 25, wake c at 22, issue b, issue e
        22 wake c  | issue c
    """)
