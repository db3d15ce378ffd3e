"""Transcripts in which rules meet, or one applies for a second and third time."""

from issue_spec.limits import RateLimit, RetryPolicy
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
