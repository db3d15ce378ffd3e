"""`compare`, `headroom`, `tradeoff` and the search of a pool's bounds, against known answers."""

from math import log

import numpy as np
import pytest

import issue_sim
from issue_sim import InputError, from_dict
from issue_sim.measure import Batches, difference
from issue_sim.planning import search
from issue_sim.planning.variants import parse_variants
from tests.planning.models import (
    erlang_percentile,
    erlang_wait,
    exponential,
    lindley,
    one_op,
    queue,
)

HOURLY = {"every": "1h", "runs": 25}


def changes(study):
    return {(each.variant, each.statistic): each for each in study.differences}


def test_more_runners_faster_ones_and_more_shards_differ_as_worked_by_hand():
    """Six shards of ten minutes take two rounds on four runners."""
    model = one_op(4, "10m", HOURLY, {"price": 2}, count=6)
    study = issue_sim.compare(
        model,
        {
            "more": {"ports.p.slots": 6},
            "faster": {"ports.p.slowdown": {"1": 0.8}, "ports.p.price": 2.5},
            "shards": {"ops.job.count": 12, "ops.job.duration": "5m"},
        },
        "p95<=16m",
    )
    assert {key: each.change for key, each in changes(study).items()} == {
        ("more", "p95"): -600,
        ("more", "cost_per_month"): 2 * 2 * 730,
        ("faster", "p95"): -240,
        ("faster", "cost_per_month"): 4 * 0.5 * 730,
        ("shards", "p95"): -300,
        ("shards", "cost_per_month"): 0,
    }
    assert not any(each.interval for each in study.differences)
    assert study.best.settings == {"variant": "shards"} and study.best.cost_per_run == 8
    assert study.conclusion == (
        'The cheapest that meets p95<=16m is "shards".'
        ' The fastest is "more": the p95 falls by 10m, for 2,920 more a month.'
        ' "shards" is the fastest that costs less than "more": the p95 falls by 5m,'
        " at the same cost."
    )


def test_a_difference_covers_erlangs_and_is_that_of_the_figures_shown():
    study = issue_sim.compare(
        queue(5, exponential(1), 3, 300), {"more": {"ports.p.slots": 6}}, replications=20
    )
    truths = {
        "mean": erlang_wait(6, 3) - erlang_wait(5, 3),
        "p95": erlang_percentile(6, 3, 0.95) - erlang_percentile(5, 3, 0.95),
    }
    before, after = (point.wall for point in study.points)
    for name, truth in truths.items():
        found = changes(study)["more", name]
        low, high = found.interval
        assert low < truth < high < 0
        assert found.change == pytest.approx(getattr(after, name) - getattr(before, name))
        assert high - low < -2 * truth


@pytest.mark.parametrize("statistic", ["mean", "p95"])
def test_the_interval_of_a_difference_covers_the_truth_as_often_as_it_says(statistic):
    """One server at a load of 0.7 and of 0.6, on the same draws. Run times are exponential."""
    truth = (1 / 0.4 - 1 / 0.3) * (1 if statistic == "mean" else log(20))

    def figure(seed, load):
        rng = np.random.default_rng(seed)
        batches = [lindley(rng, load, 400) for _ in range(20)]

        def value(places):
            times = Batches([batches[place] for place in places]).all
            return times.mean if statistic == "mean" else times.quantile(0.95)

        return value

    intervals = [difference(figure(n, 0.7), figure(n, 0.6), 20)[1] for n in range(100)]
    covered = sum(low <= truth <= high for low, high in intervals)
    assert 90 <= covered <= 99


def test_variants_that_chance_could_swap_are_not_ranked():
    variants = {"same again": {"ops.job.duration": exponential(1), "arrivals.rate": 3.001}}
    study = issue_sim.compare(queue(9, exponential(1), 3, 100), variants, replications=10)
    assert "too close to call" in study.conclusion or "tie" in study.conclusion


def test_a_variant_that_fails_or_is_overloaded_is_never_the_fastest():
    variants = {
        "times out": {"ops.job.timeout": "1s"},
        "swamped": {"arrivals.every": "1s"},
        "more work": {"ops.job.count": 3},
    }
    study = issue_sim.compare(one_op(1, "1m", HOURLY, count=2), variants)
    assert study.best.settings == {"variant": "as it is"}
    assert not [each for each in study.differences if each.variant == "swamped"]
    notes = " ".join(study.notes)
    assert 'More runs fail with "times out"' in notes and "amount of work changes" in notes


def test_the_best_variant_meets_every_target_and_is_not_free_for_being_unbounded():
    variants = {"more": {"ports.p.slots": 2}, "endless": {"ports.p.slots": None}}
    study = issue_sim.compare(one_op(1, 10, port={"price": 2}, count=2), variants, "max<=10")
    assert study.best.settings == {"variant": "more"}

    variants = {"quick": {"ops.job.duration": 1}, "wide": {"ports.p.slots": 2}}
    study = issue_sim.compare(one_op(1, 10, count=2), variants, ["max<=20", "wait.max<=0"])
    assert study.best.settings == {"variant": "wide"}


def test_a_variant_keeps_the_sizes_that_it_does_not_name():
    model = one_op(1, "1m", HOURLY, {"price": 2}, count=4)
    study = issue_sim.compare(model, {"dearer": {"ports.p.price": 3}}, slots={"p": 4})
    assert [(point.cost, point.wall.mean) for point in study.points] == [(8, 60), (12, 60)]


def test_a_variant_of_a_replay_keeps_the_keys_that_were_set_before(tmp_path):
    (tmp_path / "jobs.csv").write_text("job,pool,duration\na,p,60\nb,p,60\n")
    model = issue_sim.load(tmp_path / "jobs.csv").with_keys({"ports.p.price": 5})
    study = issue_sim.compare(model, {"more": {"ports.p.slots": 2}}, slots={"p": 1})
    assert [(point.cost, point.wall.mean) for point in study.points] == [(5, 120), (10, 60)]


def test_a_schedule_and_autoscaling_cost_the_slot_hours_that_existed():
    """Each hour three slots start for 2 minutes, work for 10 and idle for 3."""
    autoscale = {"min": 0, "max": 8, "startup": "2m", "idle": "3m"}
    study = issue_sim.compare(
        one_op(3, "10m", HOURLY, {"price": 2}, count=3),
        {
            "night": {"ports.p.slots": [3, 1], "ports.p.period": "1d"},
            "auto": {"ports.p.autoscale": autoscale},
        },
    )
    assert [point.cost for point in study.points] == [6, 4, 1.5]
    auto = study.points[2]
    assert (auto.cost_per_month, auto.cost_per_run, auto.wall.mean) == (1095, 1.5, 720)
    assert '"auto" costs least: the p95 rises by 2m, for 3,285 less a month' in study.conclusion


def test_the_quiet_hours_of_a_period_are_paid_for_too():
    arrivals = {"rate": ["0/h", "50/h", "0/h", "0/h"], "period": "4h", "runs": 50}
    port = {"price": 1.5, "autoscale": {"min": 2, "max": 99}}
    model = from_dict(
        {"ports": {"p": port}, "ops": {"job": {"port": "p", "duration": "12m", "slots": 9}}}
        | {"arrivals": arrivals}
    )
    [point, _] = issue_sim.compare(model, {"x": {"ports.p.price": 3}}, replications=60).points
    busy_hours = 50 * 0.2 * 9
    assert point.cost == pytest.approx(1.5 * (busy_hours + 2 * 2.8) / 4, rel=0.06)


def test_a_schedule_that_is_too_small_on_average_is_overloaded():
    model = one_op([4, 0], "150m", HOURLY, {"period": "1d"})
    assert issue_sim.run(model, gains=False).overloaded


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b: x.y=1; z='p;q';", {"a b": {"x.y": 1, "z": "p;q"}}),
        ("abort_at=1:30", {"abort_at=1:30": {"abort_at": "1:30"}}),
    ],
)
def test_a_variant_is_a_name_and_keys(text, expected):
    assert parse_variants([text]) == expected


@pytest.mark.parametrize(
    ("seconds", "traffic", "words"),
    [
        (4, 2.5, "The headroom is 150%"),
        (20, 0.5, "There is no headroom"),
        (0.01, 64, "the most that was tried"),
        (21, None, "It misses max<=20s at any traffic"),
    ],
)
def test_even_arrivals_have_headroom_until_the_port_is_full(seconds, traffic, words):
    study = issue_sim.headroom(one_op(1, seconds, {"every": 10, "runs": 20}), "max<=20s")
    assert study.traffic == (traffic and pytest.approx(traffic, rel=0.01))
    assert words in study.conclusion


def test_the_headroom_of_a_single_server_is_what_theory_says():
    """A mean of 1 / (1 - rate) is 2.5 at a rate of 0.6, which is 1.5 times 0.4."""
    study = issue_sim.headroom(queue(1, exponential(1), 0.4, 200), "mean<=2.5s", replications=10)
    assert study.traffic == pytest.approx(1.5, rel=0.1)
    assert study.safe_traffic <= 1.5 and study.best.outcome == "chosen"


def test_each_level_costs_the_fewest_slots_that_meet_it():
    model = one_op(1, "10m", port={"price": 2}, count=12)
    study = issue_sim.tradeoff(model, [f"max<={each}m" for each in (60, 20, 5, 25, 30)])
    assert [(p.verdicts[0].target.limit / 60, p.slots["p"]) for p in study.points] == [
        (20, 6),
        (30, 4),
        (60, 2),
    ]
    assert [point.cost_per_month for point in study.points] == [8760, 5840, 2920]
    assert [point.cost_per_run for point in study.points] == pytest.approx([4, 4, 4])
    assert "No size meets max<=5m" in study.conclusion
    usual = issue_sim.tradeoff(model)
    assert [target.limit / 60 for target in usual.targets] == [11, 12, 13, 16, 22]
    assert [point.slots["p"] for point in usual.points] == [12, 6]


def test_a_level_that_is_a_close_call_is_called_one_as_a_plan_would():
    model = queue(1, exponential(1), 2.3, 200)
    limit = issue_sim.sweep(model, {"p": [3]}, replications=10).points[0].wall.p95 * 1.01
    plan = issue_sim.plan(model, f"p95<={limit:.3f}", replications=10)
    study = issue_sim.tradeoff(model, f"p95<={limit:.3f}", replications=10)
    assert study.points[0].likelihood == plan.likelihood
    assert f"a close call, {plan.likelihood:.0%} likely to hold" in study.conclusion
    assert "To be safe, use 4 slots on p" in study.notes[0]


def pool(arrivals=HOURLY, duration="10m"):
    autoscale = {"min": 0, "max": 1, "startup": "4m", "idle": "1m"}
    return one_op(None, duration, arrivals, {"price": 3, "autoscale": autoscale}, count=4)


@pytest.mark.parametrize("scans", [False, True], ids=["descent", "scan"])
@pytest.mark.parametrize(
    ("minutes", "least", "most", "slot_minutes"),
    [
        (10, 4, 4, 240),  # No time for a start.
        (14, 0, 4, 4 * 15),
        (24, 0, 2, 2 * 25),
        (44, 0, 1, 45),
    ],
)
def test_a_plan_finds_the_cheapest_min_and_max(
    monkeypatch, scans, minutes, least, most, slot_minutes
):
    monkeypatch.setattr(search, "_SMALL", 1 if scans else 0)
    plan = issue_sim.plan(pool(), f"max<={minutes}m")
    assert plan.settings == {"ports.p.autoscale.min": least, "ports.p.autoscale.max": most}
    assert plan.cost == plan.cost_per_run == pytest.approx(3 * slot_minutes / 60)
    assert plan.cost_per_month == pytest.approx(730 * plan.cost)
    assert [point.outcome for point in plan.points].count("chosen") == 1


def test_the_descent_comes_near_the_cheapest_of_all_on_irregular_arrivals(monkeypatch):
    monkeypatch.setattr(search, "_SMALL", 0)
    excess = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        model = pool({"at": np.sort(rng.integers(0, 7200, 8)).tolist()}, "6m")
        question = model, f"mean<={rng.integers(8, 14)}m", {"p.min": range(7), "p.max": range(1, 9)}
        found, best = issue_sim.plan(*question), issue_sim.plan(*question, exhaustive=True)
        assert found.feasible == best.feasible and not found.exhaustive
        excess += [found.cost / best.cost - 1] if best.feasible else []
    assert len(excess) >= 5 and max(excess) <= 0.02


def test_a_plan_finds_the_fewest_spare_slots():
    """Two slots that are kept ready run two shards at once, and the others start 4 minutes late."""
    vary = {"p.spare": range(9)}
    model = pool().with_keys({"ports.p.autoscale.max": 8})
    assert issue_sim.plan(model, "max<=10m", vary).settings["ports.p.autoscale.spare"] == 4
    assert issue_sim.plan(model, "wait.mean<=2m", vary).settings["ports.p.autoscale.spare"] == 2


def test_a_pools_bounds_can_be_limited_or_a_fixed_size_asked_for():
    plan = issue_sim.plan(pool(), "max<=24m", {"p.min": [1, 2], "p.max": range(1, 9)})
    assert list(plan.settings.values()) == [1, 2]
    assert issue_sim.plan(pool(), "max<=24m", {"p": range(1, 9)}).cost == 6
    assert not issue_sim.plan(pool(), "max<=9m").feasible


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        (lambda m: issue_sim.compare(m, {}), "1 to 50 variants"),
        (lambda m: issue_sim.compare(m, {"x": {"ports.q.slots": 1}}), "variant 'x'.*port 'q'"),
        (lambda m: issue_sim.headroom(m, "max<=9"), "no traffic to raise"),
        (lambda m: issue_sim.headroom(one_op(None, 1, HOURLY), "max<=9"), "no port has a limit"),
        (lambda m: issue_sim.headroom(m, []), "needs a target"),
        (lambda m: issue_sim.tradeoff(m, ["max<=9", "p50<=9"]), "level of one figure"),
        (lambda m: issue_sim.plan(m, "max<=9", {"p.min": [0, 1]}), "does not autoscale"),
        (lambda m: issue_sim.plan(pool(), "max<=9", {"p.max": [0, 1]}), "from 1 to"),
    ],
)
def test_a_question_that_has_no_meaning_is_refused(ask, cause):
    with pytest.raises(InputError, match=cause):
        ask(one_op(1, 1))
