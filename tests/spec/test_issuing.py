"""Rules I and S, as transcripts. Start here to see what the machine does."""

from issue_spec.trace import Cause, FailureTrace
from tests.spec.desk import Desk


def test_i1_an_op_issues_when_its_own_deps_have_retired():
    Desk().add("top quick(top) slow(top) next(quick) end(next slow)").follow("""
        0 start        | issue top
        1 finish top   | issue quick, issue slow
        2 finish quick | issue next
        3 finish next  |
        9 finish slow  | issue end
        9 finish end   | run succeeded
    """)


def test_g2_a_run_of_nothing_succeeds():
    Desk().add("").follow("4 start | run succeeded")


def test_i2_the_window_admits_the_lowest_ordinal_first():
    Desk().add("a b c(a) d", window=2).follow("""
        0 start    | issue a, issue b
        1 finish a | issue c
        2 fail b   | b faulted, issue d
    """)


def test_i3_a_port_serves_first_come_and_delays_no_other_port():
    Desk(p=1).add("a@p b@p c(a) d@p(c) e@p").follow("""
        0 start    | issue a
        1 finish a | issue b, issue c
        2 finish c |
        3 finish b | issue e
        4 finish e | issue d
    """)


def test_i4_runs_share_a_ports_bound_and_queue():
    Desk(p=1).add("a@p b@p(a)", "one").add("x@p", "two").follow("""
        0 start one | issue a
        1 start two |
        2 finish a  | issue x
        3 finish x  | issue b, two succeeded
        4 finish b  | one succeeded
    """)


def test_i5_one_input_issues_in_order_of_joining_across_ports():
    Desk(p=1, q=1).add("a@p b@q(a) c(a) d@p(a)").add("x@p", "other").follow("""
        0 start       | issue a
        0 start other |
        1 finish a    | issue x, issue b, issue c
    """)


def test_i6_an_issued_op_runs_though_the_one_before_it_fails_at_once():
    Desk().add("a b", on_fault="halt").follow("""
        0 start    | issue a, issue b
        0 fail a   | a faulted
        1 finish b | run failed
    """)


def test_s2_s3_a_fault_squashes_its_dependents_and_nothing_else():
    desk = Desk(p=1).add("a@p b(a) c@p d(b c) e(a d) f(c)")
    desk.follow("""
        0 start    | issue a
        1 fail a   | a faulted, b squashed, d squashed, e squashed, issue c
        2 finish c | issue f
        3 finish f | run failed
    """)
    assert {desk.traces[0].ops[label].cause for label in "bde"} == {Cause("upstream", "a")}


def test_s4_s6_a_halt_squashes_dependents_first_and_lets_issued_ops_finish():
    desk = Desk(p=1).add("a@p b@p c d(c) e(a)", on_fault="halt")
    desk.follow("""
        0 start    | issue a, issue c
        1 fail c   | c faulted, d squashed, b squashed, e squashed
        2 finish a | run failed
    """)
    causes = [desk.traces[0].ops[label].cause for label in "db"]
    assert causes == [Cause("upstream", "c"), Cause("halted", "c")]


def test_s5_an_abort_squashes_the_unissued_and_running_ops_keep_their_slots():
    desk = Desk(p=1).add("a@p b@p c(a) d", window=2).add("x@p", "other")
    desk.follow("""
        1 start          | issue a
        1 start other    |
        2 abort          | b squashed, c squashed, d squashed
        3 abort          |
        5 fail a aborted | a faulted, issue x, run aborted
    """)
    assert (desk.traces[0].aborted_ns, desk.traces[0].ops["b"].cause) == (1, Cause("aborted"))


def test_s5_a_signal_aborted_beforehand_issues_nothing():
    Desk().add("a b(a)").follow("0 start run aborted | a squashed, b squashed, run aborted")


def test_s7_s8_a_failure_outranks_an_abort_and_the_lowest_ordinal_is_primary():
    desk = Desk().add("a b")
    desk.follow("""
        0 start   | issue a, issue b
        1 abort   |
        2 fail b  | b faulted
        3 blame a | hook failure
        3 fail a  | a faulted, run failed
    """)
    ranked = FailureTrace("op", "a"), FailureTrace("hook", "a"), FailureTrace("op", "b")
    assert (desk.traces[0].primary, desk.traces[0].failures) == ("a", ranked)


def test_m3_an_observed_run_is_told_of_retirements_and_effects():
    Desk().add("a b(a)", observed=True).follow("""
        0 start     | issue a
        1 effect a  | a#0, a#0 prepared
        1 finish a  | a retired, issue b
        2 request b | b#0
        2 prepare b | prepare b#0
        3 broke b#0 | b#0 prepare_failed, prepared b
        3 fail b    | b faulted, compensate a#0
        4 done a#0  | a#0 compensated, run failed
    """)
