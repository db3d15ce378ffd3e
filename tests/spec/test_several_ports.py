"""Rules K8 and K9, as transcripts."""

from issue_spec import check_traces
from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy
from issue_spec.machine import Port, waiting_for
from tests.spec.desk import Desk

UP, WIDE = {"priority": 1}, {"slots": 2}


def pending(desk):
    return desk.ports["p"].pending, desk.ports["q"].pending


def insisting(**ports):
    """x has been the head of both its ports, each time while the other was busy."""
    desk = Desk(**{"p": 1, "q": 1, **ports}).add("a@q", "A").add("x@p+q", "X").add("b@p", "B")
    desk.play("0 start A, 1 start X, 2 start B, 3 finish a")
    assert pending(desk) == (1, 1)
    return desk


def test_k8_an_op_takes_and_pays_at_all_its_ports_at_once():
    desk = Desk(p=2, q=Port(3, "q", [RateLimit(1, 10)])).add("x@p+q a@p b@q", x=WIDE)
    desk.follow("""
         0 start    | wake q at 10, issue x
         1 finish x | issue a
        10 wake q   | issue b
        11 finish a |
        11 finish b | run succeeded
    """)
    assert desk.traces[0].ops["x"].other_ports == ("q",)


def test_k8_it_holds_nothing_while_it_waits_and_keeps_its_time_of_joining():
    desk = (
        Desk(p=1, q=1)
        .add("a@p b@q x@p+q c@q d@p")
        .follow("""
        0 start    | issue a, issue b
        1 finish a | issue d
    """)
    )
    assert pending(desk) == (0, 2)
    desk.follow("""
        2 finish d |
        3 finish b | issue x
        4 finish x | issue c
    """)


def test_k8_an_op_that_insists_holds_up_the_others_and_so_cannot_starve():
    desk = (
        insisting()
        .add("c@q", "C")
        .add("d@p", "D")
        .follow("""
        4 start C  |
        4 start D  |
    """)
    )
    assert (waiting_for(desk.ports["p"]), waiting_for(desk.ports["q"])) == ("slots", "slots")
    desk.follow("""
        5 finish b | issue x, B succeeded
        6 finish x | issue c, issue d, X succeeded
    """)


def test_k8_only_a_higher_priority_passes_an_op_that_insists():
    insisting().add("c@q", "C", c=UP).follow("""
        4 start C  | issue c
        5 finish b | B succeeded
        6 finish c | issue x, C succeeded
    """)


def test_k8_an_op_that_insisted_and_left_holds_up_nothing():
    insisting().add("c@q", "C").follow("""
        4 start C  |
        5 abort X  | x squashed, issue c, X aborted
        6 finish b | B succeeded
        6 finish c | C succeeded
    """)


def test_k8_an_op_that_insists_waits_out_a_hold_at_its_other_port():
    desk = insisting().follow("""
        4 hold p 5 |
        5 finish b | wake p at 9, B succeeded
    """)
    assert waiting_for(desk.ports["p"]) == "hold"
    desk.follow("9 wake p | issue x")


def test_k8_opposite_orders_do_not_deadlock_and_the_older_op_goes_first():
    Desk(p=1, q=1).add("a@p b@q x@q+p y@p+q").follow("""
        0 start    | issue a, issue b
        1 finish a |
        2 finish b | issue x
        3 finish x | issue y
    """)


def test_k8_it_does_not_pass_an_older_head_that_is_wider():
    Desk(p=1, q=2).add("a@q wide@q x@p+q", wide=WIDE).follow("""
        0 start       | issue a
        1 finish a    | issue wide
        2 finish wide | issue x
    """)


def test_k8_its_keys_limit_at_any_port_holds_it():
    Desk(p=1, q=Port(9, "q", per_key=1)).add("a@q x@p+q b@p", key="k").follow("""
        0 start    | issue a, issue b
        1 finish b |
        2 finish a | issue x
    """)


def test_k8_a_claim_faults_if_any_port_is_or_becomes_too_small():
    desk = Desk(p=2, q=2, r=1).add("a@p x@p+q y@p+r", x=WIDE, y=WIDE)
    desk.follow("""
        0 start      | y faulted, issue a
        1 resize q 1 | x faulted
        2 finish a   | run failed
    """)


def test_k8_children_retries_and_wait_limits_have_all_the_ports():
    terms = {"fan_out": "strict", "items": 1, "retry": RetryPolicy(2), "max_wait_ns": 3}
    desk = Desk(p=9, q=1).add("f@p+q a@q", f=terms)
    desk.play("0 start")
    desk.follow("""
        1 fail f[0]            | wake f[0] at 1, issue a
        1 wake f[0]            | wake f[0].wait_limit at 4
        4 wake f[0].wait_limit | f[0] faulted, f squashed
        5 finish a             | run failed
    """)


def test_k8_an_op_is_shed_by_the_port_that_it_has_moved_to():
    desk = Desk(p=1, q=Port(1, "q", max_pending=1)).add("a@q b@q").add("x@p+q", "X")
    desk.follow("""
        0 start   | issue a
        1 start X | x faulted, X failed
    """)


def shared(slots=2, rates=()):
    return Desk(p=Port(slots, "p", rates, shared=True))


def test_k9_a_shared_port_asks_for_one_lease_at_a_time_and_gives_each_back():
    desk = shared().add("a@p b@p c@p").follow("0 start | ask a")
    assert waiting_for(desk.ports["p"]) == "server"
    desk.follow("""
        1 grant a  | issue a, ask b
        2 grant b  | issue b
        3 finish a | release a, ask c
        4 deny c   | c faulted
        5 fail b   | release b, b faulted, run failed
    """)
    assert desk.traces[0].ops["c"].refusal == "lease"


def test_k9_a_request_is_withdrawn_when_the_head_or_the_limits_change():
    shared().add("a@p").add("b@p", "B", b=UP).follow("""
        0 start       | ask a
        1 start B     | unask a, ask b
        2 abort B     | unask b, b squashed, ask a, B aborted
        3 rates p 5/9 | unask a, ask a
        3 resize p 3  | unask a, ask a
        4 hold p 2    | unask a, wake p at 6
        6 wake p      | ask a
        7 abort       | unask a, a squashed, run aborted
    """)


def test_k9_a_lease_is_for_the_group_that_waited_when_it_was_asked_for():
    batched = {"batch": BatchPolicy("b", 9, 0), "spend": {"tokens": 2}}
    desk = shared().add("a@p b@p", a=batched, b=batched).add("c@p", "C", c=batched)
    desk.follow("0 start | ask a")
    assert desk.leases["a"].amounts == {"tokens": 4}
    desk.follow("""
        1 start C  |
        2 grant a  | issue a+b, ask c
        3 finish a |
        3 finish b | release a, run succeeded
    """)


def test_k9_an_op_that_has_left_the_group_meanwhile_does_not_issue():
    batched = {"batch": BatchPolicy("b", 2, 5)}
    desk = shared().add("a@p", a=batched).add("b@p", "B", b=batched)
    desk.play("0 start, 0 start B, 1 abort B")
    desk.follow("2 grant a | issue a")


def test_k9_a_wait_limit_or_a_pause_ends_the_asking():
    shared().add("a@p b@p c", a={"max_wait_ns": 2}).follow("""
        0 start             | wake a.wait_limit at 2, ask a, issue c
        2 wake a.wait_limit | unask a, a faulted, ask b
        3 pause c           | unask b, b squashed, run failed
    """)


def test_k8_it_insists_at_whichever_port_it_comes_back_to():
    desk = Desk(p=1, q=1, r=1).add("a@q").add("x@p+q+r", "X").add("b@r", "B").add("c@q", "C")
    desk.add("d@p", "D").play("0 start, 1 start X, 2 start B, 3 finish a, 4 start C")
    desk.follow("""
        5 finish b | B succeeded
        6 start D  |
        7 finish c | issue x, C succeeded
    """)


def test_k8_moving_on_does_not_use_up_its_keys_turn():
    desk = Desk(p=1, q=1).add("a@p b@q").add("x@p+q c@p", "X", key="x").add("d@p", "D", key="d")
    desk.play("0 start, 1 start X, 2 start D")
    desk.follow("3 finish a | issue c")


def test_k8_one_that_insists_waits_for_the_rates_of_all_its_ports():
    rated = Port(1, "q", [RateLimit(5, 10, "tokens")])
    desk = Desk(p=1, q=rated).add("a@q", "A", a={"spend": {"tokens": 1}}).add("b@p", "B")
    desk.add("x@p+q", "X", x={"spend": {"tokens": 4}})
    desk.play("0 start A, 1 start X, 2 start B, 3 finish a, 3 rates q 4/10/tokens")
    desk.follow("""
         4 finish b | B succeeded
        10 wake q   | issue x
    """)


def test_k8_a_head_that_insists_ranks_before_one_that_joined_earlier():
    desk = Desk(p=1, q=1, r=1).add("c@r", "C").add("w@r+q", "W")
    desk.add("a@q", "A").add("x@p+q", "X").add("b@p", "B")
    desk.play("0 start C, 0 start W, 0 start A, 1 start X, 2 start B, 3 finish a")
    desk.follow("""
        4 finish c | C succeeded
        5 finish b | issue x, B succeeded
    """)


def test_i7_the_timers_of_ports_go_in_the_order_of_the_ops_that_wait():
    desk = Desk(p=Port(9, "p", [RateLimit(1, 10)]), q=Port(9, "q", [RateLimit(1, 10)]))
    desk.add("a@p b@q c@q d@p").follow("0 start | wake q at 10, wake p at 10, issue a, issue b")


def test_k8_an_op_that_has_insisted_leaves_every_queue():
    desk = (
        insisting()
        .add("c@q", "C")
        .follow("4 start C |\n5 abort X | x squashed, issue c, X aborted")
    )
    assert pending(desk) == (0, 0)


def test_k8_a_wait_behind_a_missing_run_that_insists_raises_no_alarm():
    desk = Desk(p=1, q=1).add("a@p+open", "seen").add("b@p", "B").add("c@q", "C")
    desk.add("wide@p+q+open", "missing").add("d@p", "D").add("late", "waits")
    desk.play("0 start seen, 1 finish a, 1 start B, 1 start C, 2 start missing, 3 finish b")
    desk.play("3 start D, 4 finish c, 5 start waits, 6 finish d, 7 finish wide, 8 finish late")
    traces = [trace for trace in desk.traces if trace.name in ("seen", "waits")]
    assert traces[1].ops["late"].issued_ns == 1
    assert check_traces(traces, complete=False) == []


def test_k8_ops_that_insist_go_by_priority_and_then_by_joining():
    desk = Desk(p=1, q=1).add("x@p+q", "X").add("a@p", "A").add("y@q+p", "Y", y={"priority": 1})
    desk.add("b@q", "B", b={"priority": 1})
    desk.play("0 hold q 2, 0 start X, 1 start A, 2 wake q, 3 start Y, 3 start B, 4 finish a")
    assert desk.runs["X"].claims[0].insists and desk.runs["Y"].claims[0].insists
    desk.follow("""
        5 finish b | issue y, B succeeded
        6 finish y | issue x, Y succeeded
    """)


def test_k9_a_granted_op_pays_the_rates_and_runs_under_its_lease():
    desk = Desk(p=Port(2, "p", [RateLimit(5, 10, "t")], shared=True))
    desk.add("a@p b@p c(a)", a={"spend": {"t": 4}}, b={"spend": {"t": 2}}).follow("""
        0 start   | ask a
        1 grant a | issue a, wake p at 11
    """)
    run = desk.runs["run"]
    assert [run.lease_of(op) for op in range(3)] == [desk.leases["a"], None, None]
