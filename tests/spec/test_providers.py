"""Limits as providers enforce them: buckets, their own count, and what a batch may hold."""

from dataclasses import replace
from fractions import Fraction

import pytest

from issue_spec import check_traces
from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy, misspelled_unit
from issue_spec.machine import Port, shift
from issue_spec.machine.meter import ONE, scaled
from issue_spec.machine.scheduler import Refused
from tests.spec.desk import Desk


def bucket(limit=3, per=10, burst=10, **more):
    return Desk(p=Port(None, "p", [RateLimit(limit, per, "t", burst=burst, **more)]))


def window():
    return Desk(p=Port(None, "p", [RateLimit(10, 100, "t")]))


def spending(**amounts):
    return {label: {"spend": {"t": amount}} for label, amount in amounts.items()}


def test_l10_a_bucket_starts_full_refills_exactly_and_holds_no_more_than_its_burst():
    desk = bucket().add("a@p b@p c@p d@p", **spending(a=10, b=1, c=1, d=1))
    desk.add("e@p f@p big@p", "late", **spending(e=10, f=0.3, big=11)).follow("""
          0 start      | wake p at 4, issue a
          4 wake p     | wake p at 7, issue b
          7 wake p     | wake p at 10, issue c
         10 wake p     | issue d
        999 start late | big faulted, wake p at 1000, issue e
    """)
    assert desk.ports["p"].meters[0].headroom(1009) == 3


@pytest.mark.parametrize("amount", [3, 0.1, 2 / 3, 1e-7 / 3, 1e22, 2.5e17, 123456.789012345])
def test_l2_an_amount_is_counted_exactly_as_it_was_written(amount):
    assert Fraction(scaled(amount), ONE) == Fraction(str(amount))


def test_l10_a_correction_counts_when_it_is_made_and_a_debt_is_repaid_first():
    bucket().add("a@p b@p c@p", **spending(a=10, b=6, c=3)).follow("""
        0 start        | wake p at 20, issue a
        0 spent a 4 t  | clear p, wake p at 10, issue b
        5 spent b 36 t | clear p, wake p at 110
    """)


def test_l10_k6_the_reserve_is_a_share_of_the_burst():
    low = {"priority": -1, "spend": {"t": 5}}
    bucket(reserve=0.5).add("a@p b@p", **spending(a=3), b=low).follow("""
        0 start | wake p at 10, issue a
    """)


@pytest.mark.parametrize(
    ("rate", "answer"),
    [
        ("3/10/t:10", ""),
        ("6/10/t:10", "clear p, wake p at 15"),
        ("6/20/t:13", "clear p, issue b"),
        ("10/50/t", "clear p, wake p at 50"),
    ],
)
def test_l10_k7_new_rates_take_over_what_a_bucket_has_used(rate, answer):
    desk = bucket(30, 100).add("a@p b@p", **spending(a=10, b=6))
    desk.follow(f"0 start | wake p at 20, issue a \n 10 rates p {rate} | {answer}")


def test_l10_k7_a_bucket_counts_the_issues_of_the_window_that_it_replaces():
    window().add("a@p b@p", **spending(a=10, b=6)).follow("""
         0 start             | wake p at 100, issue a
        10 rates p 3/10/t:10 | clear p, wake p at 20
    """)


def test_l10_k7_setting_the_same_rates_again_refills_no_bucket():
    rates = [RateLimit(100, 10, "t", burst=10), RateLimit(1, 10, "t", burst=20)]
    desk = Desk(p=Port(None, "p", rates)).add("a@p", **spending(a=10))
    desk.play("0 start, 10 rates p 100/10/t:10 1/10/t:20")
    assert [meter.headroom(10) for meter in desk.ports["p"].meters] == [10, 11]


def test_l10_i4_a_bucket_goes_with_its_port_to_another_clock():
    desk = bucket().add("a@p", **spending(a=10))
    desk.play("0 start, 0 finish a")
    shift(desk.ports["p"], 1000)
    assert desk.ports["p"].meters[0].headroom(1010) == 3


@pytest.mark.parametrize(("make", "due"), [(bucket, 20), (window, 110)])
def test_l11_headroom_is_lowered_never_raised_and_outlasts_the_same_rates(make, due):
    desk = make().add("a@p b@p(a)", **spending(a=1, b=5))
    desk.play("0 start, 10 headroom p 2 t, 10 headroom p 9 t")
    port = desk.ports["p"]
    desk.scheduler.set_rates(port, port.rates, 10)
    assert port.meters[0].headroom(10) == 2
    desk.follow(f"""
        10 finish a    | wake p at {due}
        {due} wake p   | issue b
        {due} finish b | run succeeded
    """)
    with pytest.raises(Refused):
        desk.give(f"{due} headroom p 1")


def test_k7_rates_that_were_changed_and_changed_back_unseen_raise_no_alarm():
    desk = window().add("a@p", **spending(a=10)).add("b@p", "B", **spending(b=10))
    desk.play("0 start, 1 finish a, 2 rates p, 3 rates p 10/100/t, 4 start B, 5 finish b")
    assert check_traces(desk.traces, complete=True) == []


def test_a_break_in_issuing_raises_no_alarm():
    desk = Desk("real", p=1).add("a@p b@p")
    desk.play("0 start, 1 defer on, 1 finish a, 5 defer off, 6 finish b")
    assert check_traces(desk.traces, complete=True) == []


def test_l4_holds_by_many_runs_take_room_in_proportion():
    desk = Desk(p=None)
    for n in range(100):
        desk.add(f"a{n}@p", f"r{n}").give(f"0 start r{n}")
    for n in range(100):
        desk.scheduler.hold(desk.ports["p"], 1, 2 * n)
    traces = desk.play(",".join(f"300 finish a{n}" for n in range(100)))
    assert sum(len(trace.ports["p"].changes) for trace in traces) == 32 * 100
    assert check_traces(traces, complete=True) == []


def test_l1_a_claim_is_computed_once_before_the_spend_and_may_fault_its_op():
    computed = {"claim": 2, "spend": {}, "retry": RetryPolicy(2)}
    desk = Desk(p=2).add("a@p b@p c@p d@p", a=computed, c={"claim": 3}, d={"claim": None})
    desk.follow("""
        0 start    | c faulted, d faulted, issue a
        1 fail a   | wake a at 1, issue b
        1 wake a   |
        2 finish b | issue a
        3 finish a | run failed
    """)
    assert desk.runs["run"].owner.asked == ["claim a", "spend a", "claim c", "claim d"]
    assert desk.traces[0].ops["a"].slots == 2


def test_b7_a_group_closes_before_it_would_pass_its_cap_and_a_larger_op_goes_alone():
    policy = BatchPolicy("embed", 9, 5, max_spend=(("t", 10),))
    amounts = spending(a=4, b=5, c=2, d=8, e=11, f=1)
    desk = Desk().add("a b c d e f", **{op: {"batch": policy, **it} for op, it in amounts.items()})
    assert [it for it in desk.give("0 start").split(", ") if "issue" in it] == [
        "issue a+b",
        "issue c+d",
        "issue e",
    ]
    desk.play("5 wake f.batch," + ",".join(f"6 finish {op}" for op in amounts))
    [trace] = desk.traces
    assert check_traces([trace]) == []
    dearer = replace(trace, ops={**trace.ops, "b": replace(trace.ops["b"], spend={"t": 7})})
    assert [found.rule for found in check_traces([dearer])] == ["B7"]


def test_b8_later_retries_halve_the_group_so_that_one_bad_item_sinks_only_itself():
    terms = {"fan_out": "tolerant", "items": 16, "retry": RetryPolicy(6, 1, factor=1)}
    desk = Desk().add("f", f=terms | {"batch": BatchPolicy("store", 16, 9)})
    sizes, answers = [], desk.give("0 start")
    for now in range(6):
        groups = [it.split()[1].split("+") for it in answers.split(", ") if it.startswith("issue")]
        [bad] = [group for group in groups if "f[5]" in group]
        sizes.append(len(bad))
        for op in [op for group in groups for op in group]:
            desk.give(f"{now} {'fail' if op in bad else 'finish'} {op}")
        answers = ", ".join(desk.give(f"{now + 1} wake {op}") for op in bad if now < 5)
    assert sizes == [16, 16, 8, 4, 2, 1]
    assert [label for label, op in desk.traces[0].ops.items() if op.status != "retired"] == ["f[5]"]
    assert check_traces(desk.traces) == []


@pytest.mark.parametrize(
    ("stop", "ending", "kinds"),
    [("wake a.timeout", "fail a", ["op", "prepare"]), ("cancel", "fail a aborted", ["prepare"])],
)
def test_j2_a_prepare_that_fails_after_its_attempt_was_stopped_is_a_failure(stop, ending, kinds):
    desk = Desk().add("a", a={"timeout_ns": 5})
    [trace] = desk.play(f"0 start, 1 request a, 1 prepare a, 5 {stop}, 6 broke a#0, 6 {ending}")
    entry = desk.entries["a#0"][1]
    assert (desk.runs["run"].ranked_failures()[-1].entry, entry.stage) == (entry, None)
    assert (trace.status, [failure.kind for failure in trace.failures]) == ("failed", kinds)
    assert check_traces([trace]) == []


def test_a_unit_is_misspelled_only_if_one_is_unknown_and_another_omitted():
    rates = [RateLimit(5, 1), RateLimit(9, 1, "tokens")]
    assert "spends 'token'" in misspelled_unit(["token"], rates)
    for spent in ([], ["tokens"], ["tokens", "dollars"]):
        assert misspelled_unit(spent, rates) is None
    assert misspelled_unit(["token"], rates[:1]) is None
    assert misspelled_unit(["bytes"], rates, BatchPolicy("b", 2, 0, 0, (("bytes", 9),))) is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("5 headroom p -0.5 t", "the port cannot have this headroom"),
        ("5 headroom p 1 words", "the port cannot have this headroom"),
        ("4 headroom p 1 t", "time cannot go back"),
    ],
)
def test_l11_a_refused_headroom_changes_nothing(given, words):
    desk = window().add("a@p", **spending(a=1))
    desk.play("5 start")
    with pytest.raises(Refused, match=f"^{words}$"):
        desk.give(given)
    assert desk.ports["p"].meters[0].headroom(5) == 9


def test_l11_headroom_lowers_each_rate_of_its_unit_and_no_other_and_puts_off_a_waiting_op():
    rates = [RateLimit(10, 10, "t", burst=10), RateLimit(50, 5, "t"), RateLimit(7, 99)]
    desk = Desk(p=Port(None, "p", rates)).add("a@p b@p", **spending(a=8, b=8))
    desk.follow("""
        0 start          | wake p at 6, issue a
        2 headroom p 0 t | clear p, wake p at 10
    """)
    assert [meter.headroom(2) for meter in desk.ports["p"].meters] == [0, 0, 6]


def test_b7_an_op_that_leaves_its_group_takes_its_own_spend_along():
    desk, batch = Desk(), BatchPolicy("embed", 9, 50, max_spend=(("t", 10),))
    for label, amount in {"a": 2, "b": 7, "c": 7, "d": 1}.items():
        desk.add(label, label.upper(), **{label: {"batch": batch, "spend": {"t": amount}}})
    desk.follow("""
        0 start A | wake a.batch at 50
        1 start B |
        2 abort B | b squashed, B aborted
        3 start C |
        4 start D | clear a.batch, issue a+c+d
    """)


def test_b7_an_op_that_spends_none_of_a_capped_unit_counts_as_nothing():
    batch = {"batch": BatchPolicy("b", 9, 5, max_spend=(("t", 3),))}
    desk = Desk().add(
        "a b c", a=batch | {"spend": {"t": 2}}, b=batch, c=batch | {"spend": {"t": 1}}
    )
    desk.follow("0 start | wake a.batch at 5, clear a.batch, issue a+b+c")


@pytest.mark.parametrize(("amount", "parts"), [(1e-40, 1), (1.5e-40, 2), (1e-300, 1)])
def test_l2_an_amount_that_is_too_small_to_count_is_rounded_up(amount, parts):
    assert scaled(amount) == parts


def test_l10_a_bucket_in_debt_holds_up_no_op_that_spends_none_of_its_unit():
    desk = bucket().add("a@p", **spending(a=1)).add("free@p big@p", "B", **spending(big=11))
    desk.play("0 start, 0 spent a 50 t")
    desk.follow("0 start B | big faulted, issue free")
    assert desk.runs["B"].refusals[1].words.endswith("allows only 10 in its burst")


def headroom(desk, now):
    return [meter.headroom(now) for meter in desk.ports["p"].meters]


def test_k7_a_rate_keeps_the_headroom_of_the_old_one_of_its_kind_unit_and_span():
    rates = [RateLimit(10, 100), RateLimit(10, 50, "t"), RateLimit(20, 100, "t")]
    desk = Desk(p=Port(None, "p", rates))
    desk.play("0 headroom p 4 t, 1 rates p 30/100/t 30/70/t 30/100 30/100/t:30")
    assert headroom(desk, 1) == [30 - 16, 30 - 6, 30, 30]


def test_l11_k7_a_lowering_keeps_its_place_among_the_issues():
    desk = window().add("a@p", **spending(a=1)).add("b@p", "B", **spending(b=1))
    desk.play("0 start, 10 headroom p 5 t, 20 start B, 30 rates p 20/100/t")
    assert [headroom(desk, now) for now in (30, 100, 110, 120)] == [[14], [15], [19], [20]]
    desk.add("c@p", "C").play("105 start C, 105 spent a 9 t, 105 spent b 3 t")
    assert headroom(desk, 105) == [13]


def test_i4_a_ports_charges_and_holds_go_with_it_to_another_clock():
    desk = bucket().add("a@p", **spending(a=9))
    desk.play("10 start, 10 finish a, 10 hold p 5")
    port = desk.ports["p"]
    port.unlisted_until = 12
    shift(port, 1000)
    assert (headroom(desk, 1020), port.unlisted_until, port.keeps_dates) == ([4], 1012, True)
    [trace] = Desk(p=port).add("b@p").play("1011 start, 1015 wake p, 1016 finish b")
    assert [change.held_until_ns for change in trace.ports["p"].changes] == [4]


def test_l4_only_the_newest_runs_record_a_hold_and_all_say_so():
    desk = Desk(p=None)
    for number in range(33):
        desk.add(f"a{number}@p", str(number))
        desk.scheduler.start(desk.runs[str(number)], 0)
    oldest, next_oldest = desk.play("0 hold p 5, 1 finish a0, 1 finish a1")
    assert (oldest.ports["p"].changes, len(next_oldest.ports["p"].changes)) == ((), 1)
    assert oldest.ports["p"].unlisted


def test_b7_a_group_is_due_when_it_reaches_any_of_its_caps():
    batch = {"batch": BatchPolicy("b", 9, 5, max_spend=(("t", 3), ("u", 1)))}
    Desk().add("a", a=batch | {"spend": {"t": 3}}).follow("0 start | issue a")
    desk = Desk().add("a b", a=batch | {"spend": {"u": 0.5}}, b=batch | {"spend": {"t": 1}})
    desk.follow("0 start | wake a.batch at 5")


def test_b4_k6_a_group_waits_for_its_summed_spend_within_what_its_leader_may_use():
    terms = {"batch": BatchPolicy("b", 3, 0), "spend": {"t": 2}, "priority": -1}
    desk = Desk(p=Port(None, "p", [RateLimit(10, 100, "t", reserve=0.5)]))
    desk.add("x@p", **spending(x=2)).add("a@p b@p c@p", "G", a=terms, b=terms, c=terms).follow("""
          0 start   | issue x
          1 start G | wake p at 100
        100 wake p  | wake p at 200, issue a+b
    """)


def test_j2_a_late_prepare_is_a_failure_if_a_failed_undo_calls_the_retry_off():
    desk = Desk().add("a", a={"timeout_ns": 5, "retry": RetryPolicy(2)})
    before = "0 start, 1 effect a, 1 request a, 1 prepare a, 5 wake a.timeout"
    [trace] = desk.play(f"{before}, 6 broke a#1, 6 fail a, 7 broke a#0")
    assert [failure.kind for failure in trace.failures] == ["op", "prepare", "compensate"]
