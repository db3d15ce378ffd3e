"""Answers that could contradict their own tables, each other, or the whole of a history."""

from math import inf

import numpy as np
import pytest

import issue_sim
from tests.planning.models import one_op, queue

HOURLY = {"every": "1h", "runs": 25}


def requests(rare_at, gap=10, rare_duration=10):
    """Two hundred requests that take 10 s. One is of the workload `rare`."""
    rows = [{"application": "usual", "queued": n * gap, "duration": 10} for n in range(200)]
    rows[rare_at] |= {"application": "rare", "duration": rare_duration}
    return issue_sim.load([{"run": n, **row} for n, row in enumerate(rows)])


def held_back():
    """Each tenth job waited 5 minutes beside free slots, in a pool of unknown size."""
    rows = []
    for n in range(300):
        start = 60 * n + (300 if n % 10 == 0 else 0)
        rows.append({"queued": 60 * n, "start": start, "end": start + 100 + 20 * (n % 7)})
    return issue_sim.load(rows)


@pytest.mark.parametrize("rare_at", [60, 120, 199])
def test_headroom_passes_over_traffic_too_low_to_have_a_run_of_the_workload(rare_at):
    study = issue_sim.headroom(requests(rare_at, gap=1), "rare:max<=10s", slots={"default": 1})
    assert all("rare" in point.workloads or not point.workloads for point in study.points)
    assert all(point.verdicts for point in study.points)
    assert study.traffic is None or study.best.verdicts[0].value == 10
    assert study.traffic or "less has none of the runs" in study.conclusion


def test_less_traffic_does_not_meet_a_target_by_leaving_out_the_slow_run():
    study = issue_sim.headroom(requests(120, rare_duration=99), "max<=50s", slots={"default": 9})
    assert study.traffic is None
    assert "at any traffic" in study.conclusion
    assert "the max is 1m 39s" in study.conclusion


def test_headroom_names_one_kind_of_growth():
    model = issue_sim.load("models/ci-history.csv")
    for target in ("p95<=22m", "p95<=40m"):
        notes = issue_sim.headroom(model, target).notes
        assert sum(note.startswith("More traffic means") for note in notes) == 1


def test_less_traffic_never_looks_riskier_than_the_headroom_for_being_played_less():
    model = queue(10, {"dist": "exponential", "mean": 60}, 8 / 60, 1000)
    study = issue_sim.headroom(model, "wait.mean<=30s", effort=0.1)
    lighter = [point for point in study.points if point.settings["traffic"] < study.traffic]
    chances = [p.likelihood for p in lighter if p.replications < study.best.replications]
    assert chances
    assert all(each is None or each >= min(study.best.likelihood, 0.975) for each in chances)


def test_faster_slots_stay_faster_where_limits_are_lifted():
    model = one_op(1, "10m", HOURLY, {"slowdown": {"1": 0.5}}, count=2)
    assert "the max is 5m:" in issue_sim.plan(model, "max<=4m").conclusion
    assert issue_sim.tradeoff(model).points[0].slots == {"p": 2}
    [lifted] = [gain for gain in issue_sim.run(model).gains if gain.kind == "limits"]
    assert lifted.mean == pytest.approx(300)


def test_a_small_pool_is_found_where_only_it_is_fast_enough():
    model = one_op(8, "10m", None, {"slowdown": {"1": 0.2, "2": 2}}, count=2)
    assert issue_sim.plan(model, "max<=5m").slots == {"p": 1}


def test_each_question_says_that_a_pool_which_it_sizes_has_unexplained_waits():
    model = held_back()
    results = [
        issue_sim.sweep(model, {"default": [4, 8]}),
        issue_sim.compare(model, {"four": {"ports.default.slots": 4}}),
        issue_sim.tradeoff(model, "p95<=10m"),
    ]
    for result in results:
        assert result.conclusion.startswith("A full pool does not explain")
    assert "cautious end" in result.conclusion
    assert not any("has no size" in note for note in result.notes)


def test_an_unbounded_variant_saves_no_money():
    model = one_op(2, "10m", HOURLY, {"price": 2}, count=4)
    study = issue_sim.compare(model, {"open": {"ports.p.slots": None}})
    assert study.conclusion == 'The fastest is "open": the p95 falls by 10m.'
    assert [point.cost for point in study.points] == [4, inf]
    assert {each.statistic for each in study.differences} == {"p95", "mean"}


def test_a_cheaper_variant_is_set_against_the_one_that_it_follows():
    model = one_op(2, "10m", HOURLY, count=4)
    study = issue_sim.compare(model, {"more": {"ports.p.slots": 4}, "less": {"ports.p.slots": 1}})
    assert "fastest that takes fewer slots than the model as it is" in study.conclusion


def test_compare_says_that_the_model_itself_is_overloaded():
    study = issue_sim.compare(one_op(1, "2h", HOURLY), {"more": {"ports.p.slots": 3}})
    assert study.conclusion == 'The model as it is cannot keep up. The fastest is "more".'


def test_a_sweep_words_the_figure_in_its_table_and_only_the_sizes_that_it_tried():
    model = one_op(1, "10m", HOURLY, {"price": 1.5}, count=2)
    sweep = issue_sim.sweep(model, {"p": [1, 2], "ports.p.price": [2, 3]}, "wait.max<=1m")
    assert "The max wait is 10m with 1 slot on p" in sweep.conclusion
    assert "less than 2%" not in sweep.conclusion


def busy_queue():
    return one_op(10, {"dist": "exponential", "mean": 60}, {"rate": "8/m"})


def test_slots_that_no_run_uses_make_no_size_safe():
    for seed in range(3):
        plan = issue_sim.plan(busy_queue(), "p95<=190s", replications=5, seed=seed)
        assert plan.safe is None or plan.safe["p"] < 30


def test_no_size_above_the_safe_one_is_shown_as_less_sure():
    plan = issue_sim.plan(busy_queue(), "p95<=201s", effort=0.1, neighbours=3)
    larger = [point for point in plan.points if point.slots["p"] > plan.safe["p"]]
    assert larger
    assert not any(point.in_doubt for point in larger)


def test_the_usual_levels_start_from_the_best_that_what_varies_can_reach():
    rates = [{"limit": 1, "per": "10m"}]
    model = one_op(2, "10m", HOURLY, {"rates": rates}, count=2)
    study = issue_sim.tradeoff(model, vary={"ports.p.rates.0.limit": [1, 2]})
    assert [point.wall.p95 for point in study.points] == [600, 1200]
    study = issue_sim.tradeoff(one_op(2, "10m", HOURLY, count=4), vary={"p": [1, 2]})
    assert [point.slots["p"] for point in study.points] == [2, 1]
    assert "No size" not in study.conclusion


def test_a_safe_size_holds_in_each_period_with_the_keys_that_are_advised():
    """One hour's runs come in pairs. Only jobs that take half the time fit them on one slot."""
    times = [3600 * hour + 600 * n for hour in range(10) for n in range(6)] + [1, 601]
    model = issue_sim.load([{"name": "job", "queued": at, "duration": 100} for at in times])
    plan = issue_sim.plan(model, "p95<=100s", {"ops.job.duration": [100, 50]})
    assert (plan.slots, plan.settings) == ({"default": 1}, {"ops.job.duration": 100})
    assert plan.safe == {"default": 2}


def test_a_variant_may_take_a_workload_away():
    job = {"ops": {"job": {"port": "p", "duration": "10m"}}, "arrivals": HOURLY}
    keys = {"ports": {"p": {"slots": 1}}, "workloads": {"backfill": job, "chat": job}}
    study = issue_sim.compare(issue_sim.from_dict(keys), {"alone": {"workloads.backfill": None}})
    assert {(each.workload, each.change) for each in study.differences} == {("chat", -600)}


def test_values_to_vary_may_be_an_array_but_not_one_text_or_number():
    model = one_op(1, "10m", count=2)
    sweep = issue_sim.sweep(model, {"ops.job.count": np.arange(1, 3)})
    assert [point.wall.mean for point in sweep.points] == [600, 1200]
    for lone in ("1..3", 3):
        with pytest.raises(issue_sim.InputError, match="give a list or a range"):
            issue_sim.sweep(model, {"p": lone})


def test_a_plan_says_when_the_record_and_not_its_replay_rules_out_a_size():
    """The small tenant was served last. The replay, in which tenants take turns, spares it."""
    rows = []
    for hour in range(20):
        for n, tenant in enumerate(["big", "big", "big", "small"]):
            at = 3600 * hour
            times = {"queued": at + n, "start": at + 100 * n, "end": at + 100 * (n + 1)}
            rows.append({"tenant": tenant, "pool_size": 1, **times})
    plan = issue_sim.plan(issue_sim.load(rows), "small:p95<=350s")
    assert plan.slots == {"default": 2}
    assert "The recorded waits call for at least 2 slots on default." in plan.notes


def test_a_sweep_advises_no_size_that_a_plan_rules_out():
    model, target = held_back(), "p95<=10m"
    plan = issue_sim.plan(model, target)
    fewest, cautious = plan.range["default"]
    assert fewest < cautious
    assert issue_sim.sweep(model, {"default": range(1, cautious + 2)}, target).best == plan.slots
    too_few = issue_sim.sweep(model, {"default": [cautious - 1]}, target)
    assert "recorded waits" in too_few.unsupported


def test_a_pool_that_is_first_used_after_months_was_idle_until_then():
    rows = [
        {"pool": "early", "queued": 0, "duration": 10},
        {"pool": "late", "queued": 200 * 86_400, "duration": 10},
    ]
    ports = issue_sim.run(issue_sim.load(rows), gains=False).ports
    assert ports["late"].busy == pytest.approx(ports["early"].busy, abs=1e-6)


def test_a_size_is_a_whole_number_of_any_type():
    model = one_op(1, 10)
    assert issue_sim.run(model, slots={"p": np.int64(3)}).to_dict()["ports"]["p"]["slots"] == 3
    with pytest.raises(issue_sim.InputError, match=r"not 2\.5"):
        issue_sim.run(model, slots={"p": 2.5})
