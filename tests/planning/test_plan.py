from itertools import product
from math import inf

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import issue_sim
from issue_sim import InputError, from_dict
from issue_sim.planning import search
from tests.planning.models import (
    erlang_percentile,
    exponential,
    graham,
    one_op,
    pollaczek_khinchine,
    queue,
)


@st.composite
def two_port_models(draw):
    ops = {}
    for n in range(draw(st.integers(2, 9))):
        ops[f"op{n}"] = {
            "port": "ab"[n % 2] if n < 2 else draw(st.sampled_from("ab")),
            "duration": draw(st.integers(0, 9)),
            "deps": draw(st.lists(st.sampled_from(list(ops)), max_size=2, unique=True))
            if n
            else [],
            "slots": draw(st.sampled_from([1, 1, 1, 2])),
        }
    ports = {name: {"slots": 1, "price": draw(st.sampled_from([0, 0.1, 1, 3]))} for name in "ab"}
    window = draw(st.sampled_from([{}, {}, {"window": 3}]))
    return from_dict({**window, "ports": ports, "ops": ops})


@settings(max_examples=60)
@given(two_port_models(), st.data())
def test_the_plan_is_what_brute_force_finds(model, data):
    seconds = {}
    for a, b in product(range(1, 5), repeat=2):
        [trace] = issue_sim.simulate(model.with_slots({"a": a, "b": b}))
        seconds[a, b] = trace.wall_ns // 10**9 if trace.status == "succeeded" else inf
    limit = max(
        0, data.draw(st.sampled_from(sorted(set(seconds.values())))) - data.draw(st.integers(0, 1))
    )
    limit = min(limit, 1000)
    price_a, price_b = (model.ports[name].price for name in "ab")
    costs = [a * price_a + b * price_b for (a, b), time in seconds.items() if time <= limit]

    plan = issue_sim.plan(model, f"p95<={limit}", {"a": range(1, 5), "b": range(1, 5)})

    assert plan.exhaustive
    assert plan.feasible == bool(costs)
    if costs:
        assert plan.cost == pytest.approx(min(costs))
        assert seconds[plan.slots["a"], plan.slots["b"]] <= limit


@pytest.mark.parametrize("sizes", [range(1, 5), range(1, 65)])
def test_an_answer_below_a_size_that_misses_is_found(sizes):
    plan = issue_sim.plan(graham(), "max<=12", {"p": sizes})
    assert plan.slots == {"p": 3}
    assert [(point.slots["p"], point.met) for point in plan.points] == [
        (2, False),
        (3, True),
        (4, False),
    ]


def test_a_sweep_shows_where_more_slots_are_slower():
    sweep = issue_sim.sweep(graham(), {"p": [5, 4, None, 3, 3]})
    frame = pd.DataFrame(sweep.rows())
    assert list(frame["wall.mean"]) == [12, 15, 12, 12]
    assert list(frame["slots.p"][:3]) == [3, 4, 5]


def test_the_best_of_a_sweep_is_the_cheapest_that_meets_the_target_or_else_the_knee():
    model, sizes = one_op(1, 1, count=4), {"p": range(1, 9)}
    assert issue_sim.sweep(model, sizes).best == {"p": 4}
    sweep = issue_sim.sweep(model, sizes, "max<=2", analyse=True)
    assert (sweep.best, sweep.analysis.ports["p"].slots) == ({"p": 2}, 2)


def test_every_size_sees_the_same_draws():
    model = one_op(1, exponential(1), {"every": 1000, "runs": 20})
    first, second = issue_sim.sweep(model, {"p": [1, 50]}, replications=4).points
    assert first.wall == second.wall


@pytest.mark.parametrize("target", ["p95<=4", "mean<=1.5", "p50<=1.1"])
def test_dropping_hopeless_sizes_early_gives_the_answer_of_a_full_sweep(target):
    model, sizes = queue(1, exponential(1), 2.5, 200), {"p": range(1, 8)}
    sweep = issue_sim.sweep(model, sizes, target, replications=6)
    plan = issue_sim.plan(model, target, sizes, replications=6)
    best = min((point for point in sweep.points if point.met), key=lambda point: point.cost)
    assert plan.slots == best.slots
    assert plan.confirmation.met and plan.confirmation in plan.points


def test_without_ranges_it_finds_the_size_that_erlang_c_gives():
    assert erlang_percentile(5, 4.2, 0.95) > 4 > erlang_percentile(6, 4.2, 0.95)
    plan = issue_sim.plan(queue(1, exponential(1), 4.2, 600), "p95<=4", replications=6)
    assert plan.slots == {"p": 6}
    assert list(pd.DataFrame(plan.rows())["chosen"][:3]) == [False, True, False]


def test_all_targets_are_met_each_on_its_own_workload():
    workloads = {
        name: {"ops": {"job": {"port": name, "duration": 1, "count": 12}}} for name in ("x", "y")
    }
    model = from_dict({"ports": {"x": {"slots": 1}, "y": {"slots": 1}}, "workloads": workloads})
    assert issue_sim.plan(model, ["x:max<=3", "y:max<=6"]).slots == {"x": 4, "y": 2}
    assert issue_sim.plan(model, ["x:max<3", "y:max<=6"], slots={"y": 5}).slots == {"x": 6}


@pytest.mark.parametrize("statistic", ["mean", "p50", "p95", "max"])
def test_no_plan_wins_by_failing_fast(statistic):
    model = one_op(1, 10, settings={"abort_at": 15}, count=4)
    assert issue_sim.run(model).wall.mean == 20
    assert issue_sim.plan(model, f"{statistic}<=60").slots == {"p": 4}


def test_an_overloaded_size_is_no_answer_however_loose_the_target():
    assert issue_sim.plan(one_op(1, 2.5, {"every": 1, "runs": 10}), "p95<=1h").slots == {"p": 3}


RATE = {"rates": [{"limit": 2, "per": 10}]}


@pytest.mark.parametrize(
    ("model", "vary", "reason"),
    [
        (graham(), None, "the p95 is 12s: the critical path is too long, most of all T9 and T1"),
        (one_op(1, 1, port=RATE, count=5), None, "waiting for the rate of 2 issues per 10s on p"),
        (
            one_op(1, 1, {"every": 1, "runs": 10}, port=RATE),
            None,
            "No number of slots lifts a rate",
        ),
        (one_op(1, 4.5, {"every": 1, "runs": 10}), {"p": [1, 2]}, "at least 5 slots"),
        (one_op(1, 4, count=9), {"p": [1, 2]}, "Let p --vary further"),
        (one_op(1, 4, settings={"window": 1}, count=9), None, "held by the run's own window"),
        (one_op(1, 1, fails=True), None, "100% of runs do not succeed"),
    ],
)
def test_an_impossible_target_says_why(model, vary, reason):
    plan = issue_sim.plan(model, "p95<=10", vary)
    assert (plan.feasible, plan.slots, plan.cost) == (False, None, None)
    assert reason in plan.conclusion


def three_stages(**op):
    stages = zip("abc", ([], ["a"], ["b"]), strict=True)
    ops = {name: {"port": name, "deps": deps, **op} for name, deps in stages}
    ports = {"a": {"price": 1}, "b": {"price": 2}, "c": {"price": 5}}
    return from_dict({"ports": ports, "ops": ops})


def test_a_search_too_large_to_prove_still_answers_and_says_so(monkeypatch):
    monkeypatch.setattr(search, "EFFORT", 60_000)
    model = three_stages(duration=1, count=12)
    plan = issue_sim.plan(model, "max<=6")
    assert not plan.exhaustive and "--exhaustive" in plan.notes[0]
    proven = issue_sim.plan(model, "max<=6", exhaustive=True)
    assert proven.exhaustive and proven.tried > plan.tried
    assert plan.cost == proven.cost == 12 * 1 + 6 * 2 + 4 * 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": []}, "needs a target"),
        ({"targets": "chat:p95<=1"}, "unknown workload 'chat'"),
        ({"vary": {"q": [1]}}, "unknown port 'q'"),
        ({"vary": {"p": []}}, "sizes to try"),
        ({"vary": {"p": [0, 1]}}, "not 0"),
        ({"vary": {"p": [1.5]}}, "whole numbers"),
        ({"vary": {"p": [1], "ports.p.slots": [2]}}, "given twice"),
        ({"vary": {"p": range(1, 10**12)}}, "sizes to try"),
        ({"vary": {"p": [1, None]}}, "cannot vary to 'open'"),
        ({"vary": {"p": [1]}, "slots": {"p": 2}}, "cannot both"),
        ({"slots": {"p": 2}}, "no port to size"),
        ({"replications": 0}, "replications"),
        ({"seed": -1}, "seed"),
        ({"effort": 0}, "effort"),
        ({"workers": 0}, "workers"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        issue_sim.plan(graham(), **{"targets": "p95<=20", **options})


# By Erlang C, the p95 is 5.09 on three slots and 3.28 on four.
STREAM = queue(1, exponential(1), 2.3, 200)


def test_a_close_call_says_how_likely_it_is_and_names_a_safe_size():
    limit = issue_sim.sweep(STREAM, {"p": [3]}, replications=10).points[0].wall.p95 * 1.01
    plan = issue_sim.plan(STREAM, f"p95<={limit:.3f}", replications=10)
    assert (plan.slots, plan.safe) == ({"p": 3}, {"p": 4})
    assert 0.5 <= plan.likelihood < 0.8
    assert f"{plan.likelihood:.0%} likely to hold. To be safe, use 4 slots on p" in plan.conclusion
    assert plan.analysis.wall == plan.confirmation.wall
    assert [point.slots["p"] for point in plan.points] == [2, 3, 4]


def test_effort_goes_where_the_answer_is_in_doubt(monkeypatch):
    monkeypatch.setattr(search, "EFFORT", 0)
    clear = issue_sim.plan(STREAM, "p95<=20", effort=0.5)
    assert (clear.slots, clear.safe, clear.replications) == ({"p": 3}, None, 20)
    close = (issue_sim.plan(STREAM, "p95<=5.1", {"p": [3, 4]}, effort=n) for n in (0.01, 0.5))
    little, more = (plan.points[0].replications for plan in close)
    assert little <= 20 and more > 40


def test_weighing_replications_by_their_crowding_narrows_an_interval_that_still_holds():
    model, gains, held = queue(1, 1, 0.7, 300), [], 0
    for seed in range(5):
        options = {"replications": 12, "seed": seed}
        plain = issue_sim.run(model, gains=False, **options).wall.intervals["mean"]
        low, high = issue_sim.sweep(model, {"p": [1]}, **options).points[0].wall.intervals["mean"]
        held += low < 1 + pollaczek_khinchine(0.7, 1, 1) < high
        gains.append((plain[1] - plain[0]) / (high - low))
    assert held >= 4 and sorted(gains)[2] > 2


def test_the_search_over_three_ports_finds_what_trying_every_choice_does():
    model = three_stages(duration={"dist": "uniform", "min": 0.999, "max": 1}, count=6)
    ranges = dict.fromkeys("abc", range(1, 7))
    for limit in (4, 6, 9):
        found, proven = (
            issue_sim.plan(model, f"mean<={limit}", ranges, replications=1, exhaustive=exhaustive)
            for exhaustive in (False, True)
        )
        assert found.slots == proven.slots and found.tried < proven.tried


def test_a_sure_verdict_has_no_known_end_of_its_interval_across_the_limit():
    sweeps = (
        issue_sim.sweep(STREAM, {"p": [3, 4]}, f"p95<={n}", replications=6)
        for n in (2, 3, 4, 6, 30)
    )
    sure = [point.verdicts[0] for each in sweeps for point in each.points if not point.in_doubt]
    assert {verdict.met for verdict in sure} == {False, True}
    for verdict in sure:
        (low, high), limit = verdict.interval, verdict.target.limit
        assert (high < limit or high == inf) if verdict.met else low > limit


def test_the_replications_that_are_asked_for_are_played():
    plan = issue_sim.plan(STREAM, "p95<=20", replications=1)
    assert {point.replications for point in plan.points} == {1}


def test_a_port_with_no_price_beside_one_with_a_price_is_pointed_out():
    ops = {name: {"port": name, "duration": 1} for name in "ab"}
    model = from_dict({"ports": {"a": {"slots": 1, "price": 3}, "b": {"slots": 1}}, "ops": ops})
    for result in (issue_sim.plan(model, "max<=1"), issue_sim.sweep(model, {"a": [1]})):
        assert any("counts b at 1 a slot" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("by_rate", [False, True])
def test_a_load_of_exactly_one_is_an_overload_though_its_sample_is_lighter(by_rate, seed):
    model = one_op(8, exponential(60), {"rate": "8/m"})
    if by_rate:
        rates = {"rates": [{"limit": 800, "per": 60, "unit": "tokens"}]}
        model = one_op(8, 1, {"rate": "8/m"}, rates, spend={"tokens": exponential(100)})
    assert issue_sim.run(model, replications=1, seed=seed, gains=False).overloaded


def test_work_that_faults_cut_short_does_not_overload_a_port():
    model = one_op(8, exponential(60), {"rate": "8/m", "runs": 300}, timeout=90)
    assert not issue_sim.run(model, replications=1, gains=False).overloaded
