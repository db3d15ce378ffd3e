"""What is read off the machine: what ops and ports wait for, and what a trace records."""

from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy, UndoPolicy
from issue_spec.machine import (
    Port,
    holders_of,
    oldest_wait,
    only_visit,
    trace_of,
    visits_of,
    waiting_for,
    waits_of,
)
from issue_spec.trace import FailureTrace, PortChange
from tests.spec.desk import Desk

RETRY = {"retry": RetryPolicy(2, 9)}


def waits(desk, now, name="run"):
    """Each as "op: kind at port since time", and then "on ops" and "until time" if it has them."""
    labels = desk.runs[name].owner.labels
    return [
        f"{labels[it.op]}: {it.kind} at {it.port.name} since {it.since}"
        + (f" on {' '.join(labels[op] for op in it.on)}" if it.on != () else "")
        + (f" until {it.until}" if it.until is not None else "")
        for it in waits_of(desk.runs[name], now)
    ]


def test_i1_i2_an_op_waits_for_its_unsettled_deps_and_then_for_the_window():
    desk = Desk(p=1, q=1).add("a b@p(a) c@q(a) d@p(a b c)", window=1)
    desk.play("100 start, 103 finish a")
    assert waits(desk, 105) == [
        "b: running at p since 103",
        "c: window at q since 103",
        "d: deps at p since 100 on b c",
    ]


def test_l8_a_fan_out_waits_for_its_children_from_their_listing():
    desk = Desk(p=1).add("a each@p(a)", each={"fan_out": "strict", "items": 3})
    desk.play("100 start")
    assert waits(desk, 101)[1] == "each: deps at p since 100 on a"
    desk.play("103 finish a, 104 finish each[0]")
    assert waits(desk, 105) == [
        "each[1]: running at p since 104",
        "each[2]: slots at p since 103",
        "each: children at p since 103 on each[1] each[2]",
    ]


def test_b3_a_fallback_waits_for_its_op_and_then_the_op_for_its_fallback():
    desk = Desk(p=1, q=1).add("x spare@q(x) a@p(spare)", a={"fallback": True})
    desk.play("100 start")
    assert waits(desk, 101)[1] == "spare: deps at q since 100 on x a"
    desk.play("103 fail a")
    assert waits(desk, 105)[1:] == [
        "spare: deps at q since 100 on x",
        "a: fallback at p since 103 on spare",
    ]


def test_p1_p4_ops_wait_for_a_pause_from_when_they_left_their_queue_or_became_ready():
    desk = Desk(p=1).add("a@p b@p x c(x)")
    desk.play("100 start, 103 pause x")
    paused = ["b: pause at p since 103", "c: pause at open since 103"]
    assert waits(desk, 104) == ["a: running at p since 100", *paused]
    desk.play("105 finish a")
    assert waits(desk, 106) == paused


def test_l6_a_backoff_that_runs_out_in_a_drain_becomes_a_wait_for_the_pause():
    desk = Desk(p=1).add("a@p x y", a=RETRY)
    desk.play("100 start, 103 fail a")
    backoff = "a: backoff at p since 103 until 112"
    assert waits(desk, 112)[0] == backoff
    desk.play("104 pause x")
    assert waits(desk, 111)[0] == backoff
    assert waits(desk, 112)[0] == waits(desk, 120)[0] == "a: pause at p since 112"


def test_l7_an_op_is_undoing_in_its_slot_before_its_retry():
    desk = Desk(p=1).add("x a@p(x)", a=RETRY)
    desk.play("100 start, 101 finish x, 102 effect a, 103 fail a")
    assert waits(desk, 104) == ["a: undoing at p since 101"]
    assert holders_of(desk.ports["p"]) == [desk.find("a")]


def test_u5_an_op_is_stalled_since_its_latest_fault():
    desk = Desk(p=1).add("a@p", on_fault="suspend")
    for now in (103, 113, 123):
        desk.play(f"{now - 3} {'start' if now == 103 else 'resume'}, {now} fail a")
        assert waits(desk, now + 1) == [f"a: stalled at p since {now}"]


def test_l4_all_in_a_queue_wait_for_what_its_head_does():
    desk = Desk(p=2).add("a@p x b@p(x)")
    desk.play("99 hold p 11, 100 start, 103 finish x")
    assert waits(desk, 105) == [
        "a: hold at p since 100 until 110",
        "b: hold at p since 103 until 110",
    ]
    assert (waiting_for(desk.ports["p"]), oldest_wait(desk.ports["p"], 105)) == ("hold", 5)
    assert holders_of(desk.ports["p"]) == []


def test_k2_an_op_at_its_keys_limit_waits_for_that_whatever_the_head_does():
    desk = Desk(p=Port(2, "p", per_key=1)).add("x a@p b@p", key="k")
    desk.add("c@p", "C", key="other").add("d@p", "D", key="third")
    desk.play("100 start, 101 start C, 102 start D")
    assert waits(desk, 105)[2] == "b: key at p since 100"
    assert waits(desk, 105, "D") == ["d: slots at p since 102"]
    assert holders_of(desk.ports["p"]) == [desk.find("a"), desk.find("c")]


def test_b4_an_op_waits_for_its_batch_only_until_that_is_due():
    desk = Desk(p=1).add("a@p b@p", b={"batch": BatchPolicy("pair", 2, 5)})
    desk.play("100 start")
    assert waits(desk, 101)[1] == "b: batch at p since 100 until 105"
    desk.play("105 wake b.batch")
    assert waits(desk, 106)[1] == "b: slots at p since 100"


def test_k8_an_op_that_insists_waits_at_whichever_of_its_ports_has_no_room():
    desk = Desk(p=1, q=1).add("x@p+q").add("a@p", "A")
    desk.play("100 hold q 2, 100 start")
    assert waits(desk, 100) == ["x: hold at q since 100 until 102"]
    desk.play("101 start A, 102 wake q")
    assert waits(desk, 103) == ["x: slots at p since 100"]
    desk.play("104 hold q 6, 105 finish a")
    assert waits(desk, 106) == ["x: hold at q since 100 until 110"]


def test_k9_an_op_waits_for_the_server_or_for_an_adopted_limiters_slots():
    desk = Desk(p=Port(1, "p", shared=True), q=Port(None, "q", adopted=True)).add("a@p b@q")
    desk.play("100 start")
    assert waits(desk, 105) == ["a: server at p since 100", "b: slots at q since 100"]
    assert (waiting_for(desk.ports["q"]), oldest_wait(desk.ports["q"], 105)) == ("slots", 5)
    desk.play("106 grant b")
    assert (waiting_for(desk.ports["q"]), oldest_wait(desk.ports["q"], 107)) == (None, 0)


def test_only_an_op_that_plainly_retired_at_its_first_attempt_has_no_more_than_its_times():
    desk = Desk().add(
        "plain again corrected grouped skipped bad each",
        again=RETRY,
        grouped={"batch": BatchPolicy("one", 1, 0)},
        skipped={"when": False},
        each={"fan_out": "strict", "items": 0},
    )
    desk.play("100 start, 101 fail again, 101 fail bad, 102 spent corrected 1 t, 103 finish plain")
    desk.play("110 wake again, 111 finish again, 111 finish corrected, 111 finish grouped")
    run = desk.runs["run"]
    assert [only_visit(run, op) for op in range(7)] == [True] + [False] * 6
    assert [len(visits_of(run, op)) for op in range(7)] == [1, 2, 1, 1, 0, 1, 0]
    [only] = visits_of(run, 0)
    assert (only.queued_ns, only.issued_ns, only.ended_ns, only.ending) == (0, 0, 3, "returned")


def test_a_trace_records_the_runs_settings_and_how_it_ended():
    undo = UndoPolicy(timeout_ns=50)
    desk = Desk().add("a b c", on_fault="cancel", window=2, key="k", deadline_ns=9, undo=undo)
    [trace] = desk.play("100 start, 103 fail b, 109 wake run.deadline, 110 fail a aborted")
    assert (trace.on_fault, trace.window, trace.key, trace.undo) == ("cancel", 2, "k", undo)
    assert (trace.deadline_ns, trace.cancelled_ns, trace.aborted_ns) == (9, 3, 9)
    assert (trace.expired, trace.recalled, trace.rules) == (True, False, 2)
    assert (trace.issued, trace.settled) == (("a", "b"), ("b", "c", "a"))
    assert (trace.primary, trace.failures) == ("b", (FailureTrace("op", "b"),))


def test_m6_a_recalled_runs_trace_has_the_abort_and_its_port_as_it_was_then():
    desk = Desk(p=1).add("a@p")
    desk.play("100 start, 101 effect a, 101 finish a, 102 done a#0, 103 resize p 2")
    desk.follow("""
        104 recall   | compensate a#0
        105 done a#0 | run aborted
    """)
    first, second = desk.traces
    assert (first.recalled, first.aborted_ns, first.compensated) == (False, None, ())
    assert (second.recalled, second.aborted_ns, second.cancelled_ns) == (True, 4, None)
    assert second.prepared == second.committed == second.compensated == ("a#0",)
    assert second.ports["p"].changes == (PortChange(4, 2),)


def test_l4_l11_k7_a_trace_lists_each_change_of_its_port_from_the_runs_start():
    old, new = (RateLimit(5, 10),), (RateLimit(9, 10, "t"),)
    desk = Desk(p=Port(1, "p", old)).add("a@p").add("b@p", "late")
    desk.play("100 start, 101 headroom p 2, 102 resize p 3, 103 hold p 2, 104 hold p 1")
    desk.play("106 rates p 9/10/t, 107 headroom p 0 t, 108 finish a, 109 start late, 110 finish b")
    port, later = (trace.ports["p"] for trace in desk.traces)
    assert (port.slots, port.rates, port.revision) == (1, old, 0)
    assert port.changes == (
        PortChange(1, 1, headroom=2),
        PortChange(2, 3),
        PortChange(3, 3, held_until_ns=5),
        PortChange(6, 3, rates=new),
        PortChange(7, 3, headroom=0, unit="t"),
    )
    assert (later.slots, later.rates, later.revision, later.changes) == (3, new, 1, ())
    assert later.unlisted


def test_k8_an_op_that_insists_waits_at_its_second_port_if_that_one_is_full():
    desk = Desk(p=1, q=1).add("x@p+q").add("a@p", "A").add("b@q c@q", "B", c={"priority": 1})
    desk.play("100 hold q 2, 100 start, 101 start A, 102 wake q, 103 start B, 104 finish a")
    assert waits(desk, 105) == ["x: slots at q since 100"]


def test_a_change_of_a_port_is_not_in_the_trace_of_a_run_that_has_ended():
    desk = Desk(p=2).add("a@p").add("b@p", "B")
    desk.play("0 start, 0 start B, 1 finish a, 2 resize p 3")
    run = desk.runs["run"]
    assert trace_of(run, run.owner.labels).ports["p"].changes == ()


def test_l4_a_hold_that_is_over_or_adds_nothing_is_no_change():
    desk = Desk(p=Port(1, "p", largest=3)).add("a@p b(a)")
    desk.play("0 hold p 1, 1 start, 1 hold p 0, 2 resize p 2, 3 pause a, 4 resize p 3, 5 resume")
    port = desk.play("6 finish b")[1].ports["p"]
    assert port.changes == (PortChange(1, 2), PortChange(3, 3))


def test_a_port_waits_for_a_key_only_while_an_op_is_in_its_queue():
    desk = Desk(p=Port(2, "p", per_key=1)).add("a@p b@p", b={"batch": BatchPolicy("pair", 2, 5)})
    desk.play("0 start")
    assert waiting_for(desk.ports["p"]) is None
    desk.play("5 wake b.batch")
    assert waiting_for(desk.ports["p"]) == "key"
