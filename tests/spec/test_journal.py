"""Rules J, and L7, as transcripts."""

from issue_spec.limits import RetryPolicy
from issue_spec.trace import FailureTrace
from tests.spec.desk import Desk

TWICE = {"retry": RetryPolicy(2, backoff_ns=10)}


def three_entries():
    desk = Desk().add("a b")
    desk.play("0 start, 1 effect b, 1 finish b, 2 effect a, 3 effect a")
    return desk


def test_j1_j2_requests_are_prepared_one_by_one_in_the_ops_slot():
    Desk(p=1).add("a@p b@p").follow("""
        0 start     | issue a
        0 request a | a#0
        0 request a | a#1
        1 prepare a | prepare a#0
        2 done a#0  | prepare a#1
        3 done a#1  | prepared a
        3 finish a  | issue b
        4 prepare b | prepared b
    """)


def test_j2_a_failed_prepare_skips_the_rest_and_is_not_compensated():
    Desk().add("a").follow("""
        0 start     | issue a
        0 effect a  | a#0
        0 request a | a#1
        0 request a | a#2
        1 prepare a | prepare a#1
        2 broke a#1 | prepared a
        2 prepare a | prepared a
        2 fail a    | a faulted, compensate a#0
        3 done a#0  | run failed
    """)


def test_j3_j4_entries_commit_in_journal_order_whenever_they_were_prepared():
    three_entries().follow("""
        4 finish a | commit a#0
        5 done a#0 | commit a#1
        6 done a#1 | commit b#0
        7 done b#0 | run succeeded
    """)


def test_s8_j5_a_failed_commit_compensates_every_entry_in_reverse_and_past_a_failure():
    desk = three_entries().follow("""
        4 finish a  | commit a#0
        5 done a#0  | commit a#1
        6 broke a#1 | compensate b#0
        7 broke b#0 | compensate a#1
        7 abort     |
        8 done a#1  | compensate a#0
        9 done a#0  | run failed
    """)
    assert desk.traces[0].failures == (FailureTrace("commit", "a"), FailureTrace("compensate", "b"))


def test_j7_an_abort_during_the_last_commit_still_compensates():
    Desk().add("a").follow("""
        0 start    | issue a
        1 effect a | a#0
        1 finish a | commit a#0
        2 abort    |
        3 done a#0 | compensate a#0
        4 done a#0 | run aborted
    """)


def test_j6_j7_after_an_abort_a_prepare_finishes_and_no_other_begins():
    Desk().add("a").follow("""
        0 start     | issue a
        0 request a | a#0
        0 request a | a#1
        1 prepare a | prepare a#0
        2 abort     |
        3 done a#0  | prepared a
        3 finish a  | compensate a#0
        4 broke a#0 | run failed
    """)


def test_j3_l7_a_failed_attempt_is_undone_in_its_slot_and_keys_count_on():
    Desk(p=1).add("a@p b@p", a=TWICE).follow("""
         0 start     | issue a
         1 effect a  | a#0
         1 effect a  | a#1
         1 request a | a#2
         2 fail a    | compensate a#1
         3 done a#1  | compensate a#0
         4 done a#0  | wake a at 14, issue b
         5 finish b  |
        14 wake a    | issue a
        15 effect a  | a#3
        15 finish a  | commit a#3
        16 done a#3  | run succeeded
    """)


def test_a_failed_prepare_spoils_only_its_own_attempt():
    Desk().add("a", a=TWICE).follow("""
         0 start     | issue a
         0 request a | a#0
         1 prepare a | prepare a#0
         2 broke a#0 | prepared a
         2 fail a    | wake a at 12
        12 wake a    | issue a
        13 finish a  | run succeeded
    """)


def test_l7_after_a_failed_undo_there_is_no_retry():
    Desk().add("a", a=TWICE).follow("""
        0 start     | issue a
        1 effect a  | a#0
        1 effect a  | a#1
        2 fail a    | compensate a#1
        3 broke a#1 | compensate a#0
        4 done a#0  | a faulted, run failed
    """)


def test_an_abort_during_an_undo_is_between_attempts():
    Desk().add("a b(a)", a=TWICE).follow("""
        0 start    | issue a
        1 effect a | a#0
        2 fail a   | compensate a#0
        3 abort    | b squashed
        4 done a#0 | a faulted, run aborted
    """)
