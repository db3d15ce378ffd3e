"""Rules U, and the recall of M6, as transcripts."""

from issue_spec.limits import RateLimit, RetryPolicy, UndoPolicy
from issue_spec.machine import Phase, Port, timing_of
from issue_spec.trace import Call, Cause, FailureTrace, Pause
from tests.spec.desk import Desk

UNDO, PARALLEL = {"undo": True}, UndoPolicy(parallel=True)
TWICE = {"retry": RetryPolicy(2, backoff_ns=10)}


def test_u1_an_undo_is_the_next_request_and_commits_with_no_call():
    desk = (
        Desk()
        .add("a", a=UNDO)
        .follow("""
        0 start      | issue a
        1 request a  | a#0
        2 returned a | a#1
        2 prepare a  | prepare a#0
        3 done a#0   | prepared a
        3 finish a   | commit a#0
        4 done a#0   | run succeeded
    """)
    )
    [trace] = desk.traces
    assert (trace.prepared, trace.committed) == (("a#1", "a#0"), ("a#0", "a#1"))


def test_u1_work_that_returns_after_an_abort_or_its_timeout_is_undone():
    Desk().add("a b", a=UNDO, b=UNDO).follow("""
        0 start      | issue a, issue b
        1 abort      |
        2 returned a | a#0
        2 finish a   |
        3 raised b   |
        3 fail b     | b faulted, compensate a#0
        4 done a#0   | run failed
    """)
    desk = (
        Desk("real")
        .add("a", a=UNDO | TWICE | {"timeout_ns": 2})
        .follow("""
         0 start      | wake a.timeout at 2, issue a
         3 returned a | a#0, clear a.timeout
         3 fail a     | compensate a#0
         4 done a#0   | wake a at 14
        14 wake a     | wake a.timeout at 16, issue a
        16 returned a | a#1, clear a.timeout
        17 finish a   | run succeeded
    """)
    )
    assert desk.traces[0].ops["a"].attempts[0].ending == "timed_out"


def test_j3_an_idempotency_key_counts_within_the_attempt():
    desk = Desk().add("a", a=TWICE)
    desk.play("0 start, 1 request a, 1 request a, 2 fail a, 12 wake a, 13 request a, 13 request a")
    labels = desk.runs["run"].owner.labels
    keys = [labels.idempotency_key(entry) for _, entry in desk.entries.values()]
    assert (list(desk.entries), keys) == (["a#0", "a#1", "a#2", "a#3"], ["a#0", "a#1"] * 2)


def test_l5_no_prepare_begins_after_a_timeout_or_once_the_work_has_raised():
    Desk().add("a b", a={"timeout_ns": 2}).follow("""
        0 start          | wake a.timeout at 2, issue a, issue b
        1 request a      | a#0
        1 request a      | a#1
        1 prepare a      | prepare a#0
        2 wake a.timeout | cancel a
        3 done a#0       | prepared a
        4 request b      | b#0
        4 raised b       |
        4 prepare b      | prepared b
    """)


def test_u2_a_compensation_is_retried_and_timed_and_at_last_left_behind():
    desk = Desk().add("a", undo=UndoPolicy(retry=RetryPolicy(2, 10), timeout_ns=3))
    desk.play("0 start, 0 effect a, 0 effect a")
    desk.follow("""
         1 fail a           | a faulted, wake a#1.timeout at 4, compensate a#1
         4 wake a#1.timeout | cancel_call a#1
    """)
    assert [entry.has_timed_out for _, entry in desk.entries.values()] == [False, True]
    desk.follow("""
         5 broke a#1        | wake a#1 at 15
         6 abort            |
        15 wake a#1         | wake a#1.timeout at 18, compensate a#1
        16 broke a#1        | clear a#1.timeout, wake a#0.timeout at 19, compensate a#0
        19 wake a#0.timeout | cancel_call a#0
        20 done a#0         | run failed
    """)
    [trace] = desk.traces
    assert (trace.compensated, trace.failures[1:]) == (("a#0",), (FailureTrace("compensate", "a"),))
    assert [it.compensate for it in trace.effects] == [Call(16, 20, True), Call(1, 16, False)]
    assert [it.ending for it in trace.effects[1].undo_attempts] == ["timed_out", "failed"]


def test_u2_the_policy_covers_an_undo_before_a_retry_which_keeps_its_slot():
    desk = Desk(p=1).add("a@p b@p", a=TWICE, undo=UndoPolicy(True, RetryPolicy(3, 1)))
    desk.play("0 start, 0 effect a")
    desk.follow("""
        1 fail a      | compensate a#0
        2 broke a#0   | wake a#0 at 3
        3 wake a#0    | compensate a#0
        4 give_up a#0 | a faulted, issue b
        5 finish b    | run failed
    """)
    assert [call.issued_ns for call in desk.traces[0].effects[0].undo_attempts] == [1, 3]


def test_u3_an_entry_waits_only_for_later_entries_and_dependents_however_indirect():
    desk = Desk().add("net gap(net) vm(gap) db(net) logs bad", undo=PARALLEL)
    desk.play("""
        0 start, 1 effect net, 1 finish net, 1 finish gap, 2 effect vm, 2 effect vm, 2 finish vm,
        2 effect db, 2 finish db, 2 effect logs, 2 finish logs
    """)
    desk.follow("""
        3 fail bad    | bad faulted, compensate logs#0, compensate db#0, compensate vm#1
        4 done vm#1   | compensate vm#0
        5 broke db#0  |
        6 done vm#0   | compensate net#0
        7 done net#0  |
        8 done logs#0 | run failed
    """)


def test_u3_children_are_undone_side_by_side_and_a_fallback_after_its_ops_dependents():
    terms = {"a": {"fallback": True}, "f": {"fan_out": "strict", "items": 2}}
    desk = Desk().add("spare a(spare) f(a) last(f)", undo=PARALLEL, **terms)
    desk.play("""
        0 start, 1 fail a, 2 effect spare, 2 finish spare, 3 effect f[0], 3 effect f[1],
        3 finish f[0], 3 finish f[1], 4 effect last
    """)
    desk.follow("""
        5 fail last    | last faulted, compensate last#0
        6 done last#0  | compensate f[1]#0, compensate f[0]#0
        7 done f[0]#0  |
        8 done f[1]#0  | compensate spare#0
        9 done spare#0 | run failed
    """)


def test_u3_entries_queue_at_their_ops_ports_with_one_slot_and_the_key_and_are_never_shed():
    port = Port(2, "p", [RateLimit(9, 99, "tokens")], per_key=2, max_pending=0)
    terms = {"slots": 2, "priority": -1, "spend": {"tokens": 9}}
    desk = Desk(p=port, q=1).add("a@p+q b@p(a)", key="x", undo=PARALLEL, b=terms)
    desk.add("y@q", "Y").add("z@p", "Z", key="x", z={"slots": 2})
    desk.play("0 start, 1 effect a, 1 finish a, 2 effect b, 2 pause b, 3 start Y, 3 start Z")
    desk.follow("""
        4 abandon  |
        5 finish z | compensate b#0, Z succeeded
        6 done b#0 |
        7 finish y | compensate a#0, Y succeeded
        8 done a#0 | run abandoned
    """)
    assert desk.traces[-1].effects[1].compensate == Call(5, 6, True)


def test_u3_the_last_entry_frees_its_slot_for_another_run():
    desk = Desk(p=1).add("a@p", undo=PARALLEL).add("z@p", "Z")
    desk.play("0 start, 1 effect a, 2 fail a, 3 start Z")
    assert desk.runs["run"].phase is Phase.COMPENSATING
    desk.follow("4 done a#0 | issue z, run failed")


def test_u3_an_entry_that_is_refused_its_lease_is_left_behind():
    desk = Desk(p=Port(1, "p", shared=True)).add("a@p", undo=PARALLEL)
    desk.play("0 start, 0 grant a, 1 effect a")
    desk.follow("""
        2 fail a   | release a, a faulted, ask a#0
        3 deny a#0 | run failed
    """)
    assert desk.traces[0].effects[0].compensate == Call(3, 3, False)


def test_u4_a_failure_halts_and_then_cancels():
    desk = (
        Desk(p=1)
        .add("a@p b@p c d(c) e", on_fault="cancel")
        .follow("""
        0 start          | issue a, issue c, issue e
        1 fail c         | c faulted, d squashed, b squashed, cancel a e
        2 fail a aborted | a faulted
        3 finish e       | run failed
    """)
    )
    [trace] = desk.traces
    assert (trace.failures, trace.ops["b"].cause) == (
        (FailureTrace("op", "c"),),
        Cause("halted", "c"),
    )


def test_u4_a_refusal_cancels_too_but_not_a_fault_that_is_tolerated():
    terms = {"f": {"fan_out": "tolerant", "items": 1}, "wide": {"slots": 2}}
    Desk(p=1).add("f a wide@p(f)", on_fault="cancel", **terms).follow("""
        0 start     | issue f[0], issue a
        1 fail f[0] | f[0] faulted, f retired, wide faulted, cancel a
    """)


def stalled():
    desk = Desk().add("z a b(a) c", on_fault="suspend", window=2, a=TWICE)
    return desk.follow("""
         0 start    | issue z, issue a
         1 effect z | z#0
         1 fail a   | wake a at 11
        11 wake a   | issue a
        12 effect a | a#0
        12 fail a   | compensate a#0
        13 done a#0 | issue c
        14 finish z |
        15 finish c | run suspended
    """)


def test_u5_a_fault_stalls_and_resuming_gives_a_fresh_allowance_and_backoff():
    desk = stalled()
    assert timing_of(desk.runs["run"], 1).held == 0
    desk.follow("""
        20 resume   | issue a
        21 fail a   | wake a at 31
        31 wake a   | issue a
        32 fail a   | run suspended
        33 resume   | issue a
        34 finish a | issue b
        35 finish b | commit z#0
        36 done z#0 | run succeeded
    """)
    first, _, whole = desk.traces
    assert (first.ops["a"].status, first.failures, first.pauses) == (
        "pending",
        (),
        (Pause(15, 15),),
    )
    assert whole.ops["a"].stalled_ns == (13, 32)


def test_u5_abandoning_or_aborting_faults_the_stalled_ops_as_failures():
    for given, status in [("abandon", "abandoned"), ("resume run aborted", "failed")]:
        desk = stalled().follow(f"""
            20 {given}  | a faulted, b squashed, compensate z#0
            21 done z#0 | run {status}
        """)
        assert desk.traces[1].failures == (FailureTrace("op", "a"),)


def test_u5_after_an_abort_no_more_stall():
    Desk().add("a b", on_fault="suspend").follow("""
        0 start  | issue a, issue b
        1 fail a |
        2 abort  | a faulted
        3 fail b | b faulted, run failed
    """)


def test_u5_a_refused_op_stalls_and_may_fit_when_resumed():
    desk = (
        Desk(p=1)
        .add("a@p", on_fault="suspend", a={"slots": 2})
        .follow("""
        0 start      | run suspended
        1 resize p 2 |
        2 resume     | issue a
        3 finish a   | run succeeded
    """)
    )
    assert [trace.ops["a"].refused for trace in desk.traces] == [True, False]


def test_u5_a_failed_undo_halts_the_run_when_it_comes_to_rest():
    desk = Desk().add("a b(a) c", on_fault="suspend")
    desk.play("0 start, 1 effect a, 2 fail a, 3 broke a#0")
    desk.follow("4 finish c | a faulted, b squashed, run failed")


def test_u5_a_fallback_is_tried_first_and_it_is_the_fallback_that_stalls():
    Desk().add("spare a(spare)", on_fault="suspend", a={"fallback": True}).follow("""
        0 start        | issue a
        1 fail a       | issue spare
        2 fail spare   | run suspended
        3 resume       | issue spare
        4 finish spare | spare retired, a retired, run succeeded
    """)


def test_m6_a_run_that_had_succeeded_is_recalled_and_undone():
    desk = Desk(p=1).add("a@p", undo=PARALLEL).add("z@p", "Z").add("b", "plain")
    desk.play("0 start, 0 start Z, 1 effect a, 1 finish a, 2 done a#0, 2 start plain, 2 finish b")
    desk.follow("""
        3 recall plain | plain aborted
        3 recall       |
        4 resize p 2   | compensate a#0
        5 done a#0     | run aborted
        6 finish z     | Z succeeded
    """)


def test_u3_a_parallel_undo_waits_under_the_runs_key():
    desk = Desk(p=Port(9, "p", per_key=1)).add("a@p z", key="k", undo=PARALLEL, a=UNDO)
    desk.add("b@p", "B", key="k").play("0 start, 1 returned a, 1 finish a, 2 start B")
    desk.follow("""
        3 fail z   | z faulted
        4 finish b | compensate a#0, B succeeded
    """)


def test_u5_an_op_that_stalled_with_no_attempt_has_all_its_attempts_on_resuming():
    desk = Desk(p=1).add("a@p", on_fault="suspend", a=TWICE | {"slots": 2})
    desk.play("0 start, 1 resize p 2, 2 resume")
    desk.follow("""
         3 fail a | wake a at 13
        13 wake a | issue a
        14 fail a | run suspended
    """)


def test_u2_a_compensations_backoff_is_cut_by_its_draw():
    policy = UndoPolicy(retry=RetryPolicy(2, backoff_ns=10, jitter=1.0))
    for draw, due in (((), 13), ((True, 0.5), 8)):
        desk = Desk().add("a", undo=policy)
        desk.play("0 start, 1 effect a, 2 fail a")
        desk.scheduler.called(*desk.entries["a#0"], 3, False, *draw)
        assert [timer.due for _, _, timer in desk.scheduler.actions] == [due]
