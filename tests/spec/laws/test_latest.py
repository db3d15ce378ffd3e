"""A run that leaves several traces takes its slots once, and a twin of it is another run."""

from dataclasses import replace

import pytest

from issue_spec import check_traces
from issue_spec.laws.latest import latest_of_each
from issue_spec.laws.run import Run
from issue_spec.limits import BatchPolicy
from tests.spec.desk import Desk
from tests.spec.trace_lines import minimal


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


def test_u5_each_suspension_counts_once_though_nothing_settled_in_between():
    desk = Desk(p=1).add("a@p", on_fault="suspend")
    traces = desk.play("0 start, 1 fail a, 2 resume, 3 fail a, 4 resume, 5 finish a")
    assert check_traces(traces) == check_traces(traces[1::-1]) == []


def test_u5_a_run_that_stays_suspended_is_not_taken_for_its_twin():
    desk = Desk(p=1).add("a@p", on_fault="suspend").add("b@p", "twin")
    traces = desk.play("0 start, 0 start twin, 1 fail a, 2 finish b")
    assert check_traces([replace(trace, name=None) for trace in traces]) == []


def test_m6_a_recalled_trace_counts_in_place_of_the_one_that_had_succeeded():
    first, second = (
        Desk(p=1)
        .add("a@p")
        .play("0 start, 1 effect a, 1 finish a, 2 done a#0, 2 recall, 3 done a#0")
    )
    assert check_traces([first, second]) == check_traces([second, first]) == []
    for traces in ([first, first, second], [first, replace(second, recalled=False)]):
        assert {it.rule for it in check_traces(traces)} == {"I3"}


def test_m6_the_success_of_a_twin_at_another_port_is_not_taken_for_the_recalled_one():
    twin = Desk(q=1).add("a@q").play("0 start, 1 finish a")
    traces = Desk(p=1).add("a@p").play("0 start, 1 finish a, 1 recall")
    assert check_traces([*twin, *traces]) == []


def test_m6_a_twin_that_is_aborted_as_it_ends_is_not_taken_for_a_recall():
    pair = {"batch": BatchPolicy("pair", 2, 5)}
    desk = Desk(p=1).add("a@p", a=pair).add("b@p", "twin", b=pair)
    desk.runs["twin"].owner.name = "run"
    first, twin = desk.play("0 start, 0 start twin, 1 abort twin, 1 finish a, 1 finish b")
    twin = replace(twin, ops={"a": twin.ops["b"]}, issued=("a",), settled=("a",))
    assert check_traces([first, twin], complete=True) == []


def test_m6_a_twin_whose_last_op_ended_otherwise_is_not_taken_for_the_recalled_run():
    def traces(inputs):
        return Desk(p=2).add("a@p b@p").play(f"0 start, 1 finish a, {inputs}")

    [twin], (first, recalled) = traces("3 finish b"), traces("2 finish b, 4 recall")
    runs = [Run(number, trace) for number, trace in enumerate([twin, first, recalled])]
    assert latest_of_each(runs) == [runs[0], runs[2]]
