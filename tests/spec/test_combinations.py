"""Transcripts in which rules meet, or one applies for a second and third time."""

import pytest

from issue_spec.limits import RateLimit, RetryPolicy, UndoPolicy
from issue_spec.machine import Act, Graph, Phase, Port, Run, Scheduler
from issue_spec.trace import Correction
from tests.spec.desk import Desk
from tests.spec.random_play import RandomPlay

ONE_CHILD = {"fan_out": "strict", "items": 1}


def test_a_third_attempt_waits_longer_and_is_the_last():
    desk = Desk().add("a", a={"retry": RetryPolicy(3, backoff_ns=10)})
    desk.follow("""
         0 start  | issue a
         1 fail a | wake a at 11
        11 wake a | issue a
        12 fail a | wake a at 32
        32 wake a | issue a
        33 fail a | a faulted, run failed
    """)
    assert desk.runs["run"].phase is Phase.ENDED


def test_a_run_that_fails_in_a_drain_compensates_and_is_not_suspended():
    desk = Desk().add("a b")
    desk.play("0 start, 1 effect a, 1 pause a")
    desk.follow("2 fail b | b faulted, compensate a#0")
    assert desk.entries["a#0"][1].stage == "compensate"
    desk.follow("3 done a#0 | run failed")
    assert desk.runs["run"].phase is Phase.ENDED


def test_a_second_fault_squashes_nothing_twice():
    Desk().add("a b c(a b)").follow("""
        0 start  | issue a, issue b
        1 fail b | b faulted, c squashed
        2 fail a | a faulted, run failed
    """)


def test_a_child_keeps_its_fan_outs_place_among_pauses_and_backoffs():
    desk = Desk().add("f a", f=ONE_CHILD, on_fault="halt")
    assert desk.play("0 start, 1 pause a, 2 pause f[0]")[0].primary == "a"
    twice = {"retry": RetryPolicy(2, backoff_ns=10)}
    desk = Desk().add("f a b", f=ONE_CHILD | twice, a=twice)
    desk.play("0 start, 1 fail a, 1 fail f[0], 2 pause b")
    desk.follow("3 resume | wake f[0] at 11, wake a at 11")


def test_a_rate_takes_its_whole_limit_and_nothing_for_another_unit():
    desk = Desk(p=Port(None, "p", [RateLimit(5, 10, "tokens")]))
    desk.add("a@p b@p", a={"spend": {"tokens": 5}}, b={"spend": {"pages": 9}})
    desk.follow("0 start | issue a, issue b")


def test_every_correction_is_on_record_also_where_no_rate_counts_it():
    desk = Desk().add("a")
    [trace] = desk.play("0 start, 1 spent a 3 tokens, 2 spent a 4 pages, 3 finish a")
    corrections = Correction(1, {"tokens": 3}), Correction(2, {"pages": 4})
    assert trace.ops["a"].attempts[0].corrections == corrections


def test_an_adopted_limiter_may_grant_several_slots():
    Desk(p=Port(None, "p", adopted=True)).add("a@p b@p").follow("""
        0 start   | ask a, ask b
        1 grant a | issue a
        2 grant b | issue b
    """)


def test_each_hook_that_raises_is_a_failure_of_its_own():
    desk = Desk().add("a")
    desk.play("0 start")
    blamed = [desk.scheduler.blame(*desk.find("a")) for _ in range(3)]
    assert blamed == desk.runs["run"].failures


def test_two_ports_that_one_input_stirs_issue_in_order_of_joining():
    Desk(p=1).add("a@p b(a) c@p(a) d(a)").add("x@p", "gone").follow("""
        0 start      | issue a
        0 start gone |
        0 abort gone | x squashed, gone aborted
        1 finish a   | issue b, issue c, issue d
    """)


def test_a_port_passes_over_ops_that_have_left():
    desk = Desk(p=1).add("a@p b@p").add("x@p y@p", "gone").add("c@p d@p", "last")
    desk.play("0 start, 0 start gone, 0 start last, 1 abort gone")
    desk.follow("2 finish a | issue b")
    desk.follow("3 finish b | issue c, run succeeded")


def test_runs_of_one_graph_leave_it_as_it_was():
    graph, scheduler = Graph([[], [0]]), Scheduler(0)
    for owner in ("first", "second"):
        run = Run(graph, [Port(None)] * 2, owner)
        scheduler.start(run, 0)
        scheduler.finish(run, 0, 0)
        assert scheduler.actions == [(Act.ISSUE, run, 0), (Act.ISSUE, run, 1)]
        assert (run.owner, run.on_fault) == (owner, "squash")
        scheduler.actions.clear()


def test_several_aborts_count_as_one_while_issuing_is_deferred():
    desk = Desk(p=Port(1, "p", max_pending=2)).add("a@p").add("b@p", "B").add("c@p", "C")
    desk.add("d@p", "D").play("0 start, 0 start B, 0 start C")
    desk.follow("""
        1 defer on  |
        1 finish a  | run succeeded
        1 start D   |
        1 abort B   | b squashed, B aborted
        1 defer off | issue c
        2 finish c  | issue d, C succeeded
    """)


def test_a_ports_timer_goes_with_its_run_though_issuing_is_deferred():
    Desk(p=1).add("a@p").follow("""
        0 hold p 9  |
        0 start     | wake p at 9
        1 defer on  |
        1 abort     | clear p, a squashed, run aborted
        1 defer off |
    """)


def test_a_few_random_plays_keep_the_invariants():
    for seed in range(10, 70):
        assert RandomPlay(seed).play()


def test_p4_an_abort_of_a_suspended_run_counts_from_its_resuming_and_cancels_nothing():
    desk = Desk().add("a b(a)")
    desk.play("0 start, 1 pause a")
    desk.follow("2 abort |\n5 resume | b squashed, run aborted")
    assert (desk.traces[1].aborted_ns, desk.traces[1].cancelled_ns) == (5, None)


@pytest.mark.parametrize(("until", "unlisted"), [(1, False), (2, True)])
def test_a_break_in_issuing_is_on_record_only_if_time_passed_in_it(until, unlisted):
    desk = Desk(p=1).add("a@p b@p")
    desk.play(f"0 start, 1 defer on, 1 finish a, {until} defer on, {until} defer off, 3 finish b")
    assert desk.traces[0].ports["p"].unlisted is unlisted


def test_l7_an_op_that_is_being_undone_has_no_timeout_and_is_not_cancelled():
    desk = Desk().add("outer").add("a", "inner", a={"timeout_ns": 9, "retry": RetryPolicy(2)})
    desk.play("0 start, 0 nest inner outer, 1 effect a")
    desk.follow("""
        2 fail a       | clear a.timeout, compensate a#0
        3 cancel inner |
        4 done a#0     | a faulted, inner aborted
    """)
    assert desk.entries["a#0"][1].compensation[0].phase is Phase.ENDED


@pytest.mark.parametrize(
    ("terms", "inputs"), [({}, ""), ({"retry": RetryPolicy(2, 9)}, "5 wake a.timeout,")]
)
def test_j2_a_failed_prepare_that_is_the_ops_error_or_is_retried_is_no_failure(terms, inputs):
    desk = Desk().add("a", a={"timeout_ns": 5} | terms)
    desk.play(f"0 start, 1 request a, 1 prepare a, {inputs} 5 broke a#0, 5 fail a")
    assert "prepare" not in [failure.kind for failure in desk.runs["run"].failures]


def test_j4_j6_the_failure_of_a_commit_or_a_compensation_names_its_entry():
    desk = Desk().add("a")
    desk.play("0 start, 1 effect a, 1 finish a")
    run, entry = desk.entries["a#0"]
    assert run.phase is Phase.COMMITTING
    desk.play("2 broke a#0, 3 broke a#0")
    assert [failure.entry for failure in run.failures] == [entry, entry]


def test_b3_an_op_whose_fallback_is_stopped_between_attempts_is_no_failure():
    desk = Desk().add("spare a(spare)", spare={"retry": RetryPolicy(2, 9)}, a={"fallback": True})
    desk.play("0 start, 1 fail a, 2 fail spare")
    desk.follow("3 abort | clear spare, spare faulted, a faulted, run aborted")


def test_u3_a_fallback_is_undone_after_its_op_and_its_ops_dependents():
    undo = UndoPolicy(parallel=True)
    desk = Desk().add("z spare(z) a(spare) b(a) c(a) d(a)", undo=undo, a={"fallback": True})
    desk.play("0 start, 1 effect z, 1 finish z, 2 fail a, 3 finish spare, 4 effect b, 4 effect c")
    desk.play("5 finish b, 5 finish c")
    desk.follow("""
        6 fail d   | d faulted, compensate c#0, compensate b#0
        7 done c#0 |
        8 done b#0 | compensate z#0
    """)


def test_l4_an_adopted_limiter_takes_ops_of_any_priority_and_spend():
    desk = Desk(p=Port(None, "p", adopted=True)).add("a@p", a={"priority": -1, "spend": {"t": 1}})
    desk.follow("0 start | ask a")
    assert desk.leases["a"].amounts == {}


def test_k3_an_op_that_leaves_takes_its_own_priority_out_of_the_count():
    desk = Desk(p=Port(1, "p", max_pending=1)).add("a@p").add("low@p", "L")
    desk.add("high@p", "H", high={"priority": 1}).add("next@p", "N", next={"priority": 1})
    desk.play("0 start, 0 start L, 0 start H, 1 abort L")
    desk.follow("2 start N | next faulted, N failed")


def test_a_run_may_end_after_its_port_has_forgotten_it():
    desk = Desk(p=1).add("a@p b(a)")
    desk.play("0 start, 1 finish a")
    desk.ports["p"].vacate()
    desk.follow("2 finish b | run succeeded")
