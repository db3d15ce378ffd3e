"""Each law of a port, over all the runs that shared it, broken by as little as it takes."""

from dataclasses import replace

import pytest

from issue_spec import check_traces
from issue_spec.limits import RateLimit, RetryPolicy
from issue_spec.machine import Port
from tests.spec.desk import Desk
from tests.spec.doctor import Doctor, minimal, visit

IN_VAIN = "waited though 'p' had room, unless runs are missing here"
TOO_MANY = "its issue makes {} slots in use on 'p', which has {}"


def two_runs(clock="virtual", **options):
    """The second starts at 11, and waits for the first until 14."""
    desk = Desk(clock, p=1).add("a@p", "one").add("b@p", "two")
    return Doctor(desk, "10 start one, 11 start two, 14 finish a, 19 finish b", **options)


def rated(limit, unit=None, clock="virtual", slots=None):
    return Desk(clock, p=Port(slots, "p", [RateLimit(limit, 10, unit)]))


def tokens(amount, **terms):
    return {"spend": {"tokens": amount}, **terms}


@pytest.mark.parametrize("only_required_keys", [False, True])
def test_i3_slots_are_never_exceeded(only_required_keys):
    doctor = two_runs(only_required_keys=only_required_keys)
    assert f"I3 b 2: {TOO_MANY.format(2, 1)}" in doctor.finds({"ops.b.issued_ns": 2})
    assert doctor.finds({"ops.b.slots": 3}) == [f"I3 b 3: {TOO_MANY.format(3, 1)}"]


def test_of_the_ops_of_one_instant_those_over_the_size_are_named():
    desk = Desk(p=9).add("z a@p b@p c@p none@p", c={"slots": 2})
    doctor = Doctor(desk, "0 start, 0 finish none, 1 finish a, 1 finish b, 1 finish c, 1 finish z")
    over = [f"I3 b 0: {TOO_MANY.format(2, 1)}", f"I3 c 0: {TOO_MANY.format(4, 1)}"]
    assert doctor.finds({"ports.p.slots": 1}) == over


def test_work_that_takes_no_time_needs_a_slot_too():
    desk = Desk(p=2).add("a@p b c@p(b)")
    doctor = Doctor(desk, "0 start, 1 finish b, 1 finish c, 2 finish a")
    assert doctor.finds({"ports.p.slots": 1}) == [f"I3 c 1: {TOO_MANY.format(2, 1)}"]


def test_namesakes_with_other_ids_or_clocks_are_other_ports():
    early = visit("b", issued=0)
    assert f"I3 b 0: {TOO_MANY.format(2, 1)}" in two_runs().finds(early)
    assert two_runs().finds({**early, "ports.p.id": "2"}) == []
    assert two_runs().finds({**early, "clock": "real"}) == []
    assert two_runs().finds({**early, "ports.p.adopted": True}) == []
    desk = Desk(p=1, q=1).add("a@p b@q")
    doctor = Doctor(desk, "0 start, 1 finish a, 1 finish b")
    same = doctor.finds({"ports.p.id": "1", "ports.q.id": "1"})
    assert same == ["I3 b 0: its issue makes 2 slots in use on 'q', which has 1"]


def test_each_issue_is_judged_by_the_size_at_its_time():
    desk = Desk(p=1).add("a@p b@p")
    doctor = Doctor(desk, "5 start, 7 resize p 2, 7 resize p 1, 9 finish a, 9 finish b")
    over = [f"I3 b 2: {TOO_MANY.format(2, 1)}"]
    assert doctor.finds({"ports.p.changes": []}) == over
    for at_ns in (1, 3):
        moved = {"ports.p.changes.0.at_ns": at_ns, "ports.p.changes.1.at_ns": at_ns}
        assert doctor.finds(moved) == over
    grown = [{"at_ns": 2, "slots": 1}, {"at_ns": 1, "slots": 2}]
    assert doctor.finds({"ports.p.changes": grown}) == [f"I3 b 1: {IN_VAIN}"]


def test_a_rate_of_issues_is_never_exceeded():
    doctor = Doctor(rated(1).add("a@p b@p"), "5 start, 6 finish a, 15 wake p, 16 finish b")
    over = "L2 b 9: its issue makes 2 'issues' within 0.00000001 s on 'p', which allows 1"
    assert doctor.finds(visit("b", issued=9)) == [over]


def test_a_rate_is_judged_by_the_charges_known_at_the_time():
    desk = rated(1, "tokens").add("a@p b@p free@p", a=tokens(0.8), b=tokens(0.7))
    inputs = "5 start, 6 spent a 1 pages, 6 spent a 0.5 tokens, 8 spent a 0.3 tokens"
    doctor = Doctor(desk, f"{inputs}, 8 spent a 9 tokens, 9 finish a, 9 finish b, 9 finish free")
    over = "L2 b 3: its issue makes {} 'tokens' within 0.00000001 s on 'p', which allows 1"
    corrections = "ops.a.attempts.0.corrections"
    assert doctor.finds({f"{corrections}.2.spend.tokens": 0.31}) == [over.format(1.01)]
    assert doctor.finds({corrections: []}) == [over.format(1.5)]
    risen = [{"at_ns": 0, "spend": {"tokens": 0.3}}, {"at_ns": 2, "spend": {"tokens": 0.4}}]
    assert over.format(1.1) in doctor.finds({corrections: risen})


def test_nothing_issues_during_a_hold():
    doctor = Doctor(Desk(p=1).add("a@p"), "4 hold p 4, 5 start, 8 wake p, 9 finish a")
    assert doctor.finds(visit("a", issued=2)) == ["L4 a 2: issued while 'p' was held"]
    assert doctor.finds(visit("a", issued=4)) == [f"I3 a 3: {IN_VAIN}"]


def test_only_a_higher_priority_overtakes():
    desk = Desk(p=1).add("a@p b@p", "one").add("c@p", "two", c={"priority": 1})
    inputs = "10 start one, 12 start two, 13 finish a, 14 finish c, 15 finish b"
    doctor = Doctor(desk, inputs)
    ahead = "I3 c 1: issued before 'b' of another run, which was ahead in the queue"
    assert doctor.finds({"ops.b.priority": 1, "ops.a.priority": 1}) == [ahead]
    desk = Desk(p=1).add("a@p b@p c@p(a)", a={"priority": 2}, c={"priority": 1})
    unserved = Doctor(desk, "0 start, 1 finish a, 2 abort, 3 finish c")
    ahead = "I3 c 1: issued before 'b', which was ahead in the queue"
    assert unserved.finds({"ops.c.priority": 0}) == [ahead]


def test_i3_no_slot_is_left_free_beside_an_op_that_could_use_it():
    late = visit("b", issued=4)
    assert two_runs().finds(late) == [f"I3 b 3: {IN_VAIN}"]
    desk = Desk(p=3).add("a@p b@p c(a)", a={"slots": 2}, b={"slots": 2})
    doctor = Doctor(desk, "0 start, 1 finish a, 5 finish b, 5 finish c")
    assert doctor.finds({"ports.p.slots": 4}) == [f"I3 b 0: {IN_VAIN}"]
    desk = Desk(p=1).add("a@p b@p c@p")
    doctor = Doctor(desk, "0 start, 2 finish a, 4 finish b, 6 finish c")
    each = doctor.finds(visit("b", issued=3) | visit("c", issued=5))
    assert each == [f"I3 b 2: {IN_VAIN}", f"I3 c 4: {IN_VAIN}"]


def test_a_free_slot_is_known_only_from_every_run_that_shared_the_port():
    late = visit("b", issued=4)
    assert two_runs().finds(late, complete=False) == []
    assert two_runs("real").finds(late) == []
    assert two_runs("real").finds(late, complete=True) == [f"I3 b 3: {IN_VAIN}"]
    assert two_runs("real").finds({"ports.p.slots": None}) == [f"I3 b 0: {IN_VAIN}"]
    desk = Desk("real", p=1).add("a@p b@p c@p(a) d@p(c)")
    inputs = "0 start, 1 finish a, 2 finish b, 3 finish c, 4 resize p 9, 9 finish d"
    unbounded = {"ports.p.changes.0.slots": None, **visit("d", issued=5)}
    assert Doctor(desk, inputs).finds(unbounded) == [f"I3 d 4: {IN_VAIN}"]


def test_a_wait_for_a_rate_ends_when_the_charge_expires_unless_the_timer_is_real():
    inputs = "0 start, 1 finish a, 10 wake p, 16 finish b"
    late = visit("b", issued=11)
    assert Doctor(rated(1).add("a@p b@p"), inputs).finds(late) == [f"I3 b 10: {IN_VAIN}"]
    assert Doctor(rated(1, clock="real").add("a@p b@p"), inputs).finds(late, complete=True) == []
    doctor = Doctor(rated(5, "tokens").add("a@p b@p", a=tokens(4), b=tokens(2)), inputs)
    assert doctor.finds({"ops.b.spend.tokens": 1}) == [f"I3 b 0: {IN_VAIN}"]
    overspent = [{"at_ns": 0, "spend": {"tokens": 9}}]
    free = {"ops.b.spend": None, "ops.a.attempts.0.corrections": overspent}
    assert doctor.finds(free) == [f"I3 b 0: {IN_VAIN}"]


def test_one_input_issues_in_order_across_ports():
    swapped = {"issued": ["b", "a"]}
    inputs = "0 start, 1 finish a, 1 finish b"
    disorder = ["I5 b 0: issued before 'a', which was admitted first and had a slot"]
    assert Doctor(Desk(p=1).add("a b@p"), inputs).finds(swapped, complete=False) == disorder
    bounded = Doctor(Desk(p=1).add("a@p b"), inputs)
    assert bounded.finds(swapped) == disorder
    assert bounded.finds(swapped, complete=False) == []
    desk = Desk(p=1).add("z@p a@p(z) b(z)", z={"retry": RetryPolicy(2)})
    inputs = "0 start, 1 fail z, 1 wake z, 2 finish z, 3 finish a, 3 finish b"
    assert Doctor(desk, inputs).finds({"issued": ["z", "b", "a"]}) == []


@pytest.mark.parametrize("form", [replace, minimal])
def test_a_suspended_trace_counts_once_beside_those_that_extend_it(form):
    desk = Desk(p=1).add("a@p b@p(a) c@p(b)")
    inputs = "0 start, 1 pause a, 2 resume, 3 pause b, 4 resume, 5 pause c, 6 resume"
    traces = list(map(form, desk.play(inputs)))
    assert check_traces(traces) == check_traces(traces[::-1]) == check_traces(traces[::3]) == []
    first, *_, last = traces
    doubled = [[first, first], [last, first, first], [first, last, last]]
    doubled.append([first, replace(last, name="another")])
    for traces in doubled:
        assert {it.rule for it in check_traces(traces)} == {"I3"}
