"""Patterns of arrivals, and load that changes how long work takes."""

import pickle
from collections import Counter
from copy import deepcopy
from itertools import pairwise
from random import Random
from statistics import fmean, variance

import pytest

import issue_sim
from issue_sim.backends.simulator import play
from issue_sim.conformance.campaign import assert_equal, assert_lawful
from issue_sim.model import from_dict, parse_settings

S = 10**9
HOUR, DAY = 3_600 * S, 86_400 * S
DAILY = {"rate": [0] * 8 + ["4/h"] * 4 + ["40/h"] * 4 + ["4/h"] * 8, "period": "1d"}  # 208 a day
ONE_TO_THREE = {"dist": "empirical", "samples": [1, 2, 3]}


def model_of(arrivals=None, port=None, settings=None, **op):
    return from_dict(
        {
            "ports": {"p": port or {}},
            "ops": {"a": {"port": "p", "duration": 1, **op}},
            "arrivals": arrivals,
            **(settings or {}),
        }
    )


def times(model, seed=0):
    return [run.arrival_ns for run in model.script(seed).runs]


def spans(model):
    return [(t.started_ns / S, (t.started_ns + t.wall_ns) / S) for t in issue_sim.simulate(model)]


def test_each_step_of_a_period_has_its_rate():
    arrived = times(model_of({**DAILY, "runs": 208 * 50}))
    by_hour = Counter(time % DAY // HOUR for time in arrived)
    truth = {hour: 2_000 if 12 <= hour < 16 else 200 for hour in range(8, 24)}
    assert by_hour == pytest.approx(truth, rel=0.2)
    by_day = Counter(time // DAY for time in arrived)
    assert variance(by_day.values()) == pytest.approx(208, rel=0.5)


def test_the_warm_up_and_the_replication_are_whole_periods():
    model = model_of({**DAILY, "runs": 500, "warmup": 10})
    arrivals = model.workloads[0].arrivals
    assert (arrivals.warmup, arrivals.runs) == (208, 624)
    assert arrivals.per_second == pytest.approx(208 / 86_400)
    days = {(run.arrival_ns // DAY, run.warmup) for run in model.script().runs}
    assert days == {(0, True), (1, False), (2, False)}


def test_a_replication_is_never_empty():
    model = model_of({"rate": ["1/w", 0], "period": "1d", "runs": 1})
    assert all(times(model, seed) for seed in range(30))


def test_an_arrival_brings_a_group():
    assert times(model_of({"every": 5, "runs": 5, "together": 2})) == [0, 0, 5 * S, 5 * S, 10 * S]
    assert times(model_of({"at": [0, 1], "together": 2})) == [0, 0, S, S]
    model = model_of({"rate": 1, "runs": 4_000, "together": {"dist": "exponential", "mean": 1}})
    rate = model.workloads[0].arrivals.per_second
    assert 4_000 * S / times(model)[-1] == pytest.approx(rate, rel=0.05)


def test_workloads_play_the_same_recorded_day():
    days = {"samples": [["1h"], ["2h", "3h"]], "period": "1d", "runs": 60}
    workload = {"ops": {"a": {"port": "open", "duration": 1}}, "arrivals": days}
    arrived = Counter(times(from_dict({"workloads": {"x": workload, "y": workload}})))
    assert set(arrived.values()) == {2}
    hours = {tuple(t % DAY // HOUR for t in arrived if t // DAY == day) for day in range(40)}
    assert hours == {(1,), (2, 3)}


def test_a_closed_loop_starts_a_run_as_one_ends():
    model = model_of({"concurrent": 2, "runs": 5}, {"slots": 1})
    assert spans(model) == [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5)]
    assert spans(model_of({"concurrent": 1, "runs": 3, "think": 2})) == [(0, 1), (3, 4), (6, 7)]
    script = model.script()
    script = script._replace(runs=list(script.runs))
    assert play(script) == play(script) == issue_sim.simulate(model)


def test_one_scale_holds_for_the_whole_of_a_run():
    model = model_of({"every": 1, "runs": 50}, {"overhead": 10}, {"scale": ONE_TO_THREE}, count=2)
    assert {tuple(run.ops[0]) for run in model.script().runs} == {
        (n * S,) * 2 for n in (11, 12, 13)
    }
    assert spans(model_of(settings={"scale": 2}, effects=[{"commit": 3}])) == [(0, 8)]


def test_a_run_plays_one_recorded_run_whole():
    ops = {"a": {"port": "open", "duration": 9}, "b": {"port": "open", "duration": 9, "count": 1}}
    samples = [{"a": 1, "b": [2, 3]}, {"a": 4, "b": []}, {"a": 5}]
    model = from_dict({"ops": ops, "samples": samples, "arrivals": {"every": 1, "runs": 40}})
    drawn = {(a // S, *(b // S for b in bs)) for a, bs in (run.ops for run in model.script().runs)}
    assert drawn == {(1, 2, 3), (4,), (5, 9)}


@pytest.mark.parametrize(("count", "seconds"), [(1, 10), (4, 13), (7, 16), (10, 19)])
def test_work_slows_with_the_slots_in_use(count, seconds):
    model = model_of(port={"slowdown": {"1": 1, "7": 1.6}}, duration=10, count=count)
    assert spans(model) == [(0, seconds)]


def test_running_work_changes_pace_as_others_come_and_go():
    # Alone for 4 s, then 6 s of work at half pace; the second has 4 s left to do alone.
    model = model_of({"at": [0, 4]}, {"slowdown": {1: 1, 2: 2}}, duration=10)
    assert spans(model) == [(0, 16), (4, 20)]


def test_slowed_work_meets_its_timeout():
    model = model_of(port={"slowdown": {1: 1, 2: 2}}, duration=10, count=2, timeout=20)
    [trace] = issue_sim.simulate(model)
    assert (trace.status, trace.wall_ns) == ("failed", 20 * S)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "arrivals",
    [
        {"concurrent": 3, "runs": 20, "think": {"dist": "empirical", "samples": [0, 0, 1]}},
        {"rate": [0.1, 0.4], "period": 30, "runs": 20, "together": ONE_TO_THREE},
    ],
)
def test_rehearsal_gives_the_simulated_traces(arrivals, seed):
    work = {"duration": ONE_TO_THREE, "timeout": 6, "retry": {"attempts": 2, "backoff": 1}}
    keys = {
        "ports": {"p": {"slots": 4, "slowdown": {1: 1, 3: 2}}, "q": {"slowdown": {1: 1, 2: 2}}},
        "ops": {
            "a": {"port": "p", "count": 2, **work},
            "b": {"port": "p", "slots": 2, "deps": "a", "duration": 0},
            "c": {"port": "q", **work},
            "d": {"port": "open", **work},
        },
        "scale": {"dist": "empirical", "samples": [1, 2]},
        "arrivals": arrivals,
    }
    simulated = issue_sim.simulate(from_dict(keys), seed)
    assert_equal(simulated, issue_sim.rehearse(from_dict(keys), seed))
    assert_lawful(simulated)


def test_more_traffic_fills_the_same_span():
    steady = model_of({"every": 10, "runs": 20, "warmup": 2}).with_traffic(2.5)
    assert (times(steady), steady.workloads[0].arrivals.warmup) == ([*range(0, 200 * S, 4 * S)], 5)
    daily = times(model_of({**DAILY, "runs": 2_080}).with_traffic(3))
    assert (len(daily), daily[-1] // DAY) == (pytest.approx(6_240, rel=0.05), 9)
    assert times(model_of({"concurrent": 4}).with_traffic(1.5)) == [0] * 6
    assert times(model_of({"at": [*range(0, 900, 10)]}).with_traffic(2)) == [
        *range(0, 900 * S, 5 * S)
    ]
    assert len(issue_sim.simulate(model_of(), traffic=3)) == 3


def two_weeks():
    """Poisson arrivals from 9:00 to 17:00, a tenth as many at weekends. It starts at 0."""
    random = Random(1)
    days = [(day, 240 if day % 7 < 5 else 24) for day in range(14)]
    return [0, 14 * 86_400] + [
        day * 86_400 + random.uniform(9, 17) * 3_600 for day, runs in days for _ in range(runs)
    ]


@pytest.mark.parametrize("factor", [0.5, 2, 2.7])
def test_a_history_keeps_its_pattern_and_gets_no_burstier(factor):
    history = two_weeks()
    arrived = times(model_of({"at": history}).with_traffic(factor))
    assert len(arrived) == round(len(history) * factor)
    assert sum(not 9 <= time % DAY / HOUR < 17 for time in arrived) < 12
    weekdays = [time for time in arrived if time // DAY % 7 < 5 and 9 <= time % DAY / HOUR < 17]
    assert len(weekdays) == pytest.approx(2_400 * factor, rel=0.03)
    counts = Counter(time // (HOUR // 2) for time in weekdays).values()
    assert variance(counts) / fmean(counts) == pytest.approx(1, abs=0.3)
    assert all(a <= b for a, b in pairwise(arrived))


@pytest.mark.parametrize("factor", [1.5, 2, 4])
def test_a_single_day_gets_taller_peaks_and_no_larger_chance_clusters(factor):
    random = Random(2)
    history = [random.uniform(0, 20_000) for _ in range(4_000)]
    history += [random.uniform(50_000, 50_100) for _ in range(200)]
    arrived = times(model_of({"at": history}).with_traffic(factor))
    counts = Counter(time // (20 * S) for time in arrived)
    steady = [counts[n] for n in range(1_000)]
    assert variance(steady) / fmean(steady) == pytest.approx(1, abs=0.2)
    assert sum(counts[n] for n in range(2_500, 2_506)) == pytest.approx(200 * factor, rel=0.05)
    assert not any(counts[n] for n in range(1_002, 2_500))


def test_any_key_can_be_set():
    model = model_of({"every": 1, "runs": 10}, {"rates": [{"limit": 1, "per": 1}]}, effects=[{}])
    texts = ["ops.a.count=12", "ops.a.duration = 1 min", "ports.p.rates[0].limit=7"]
    texts += ["ops.'a'.effects.0.commit=01:00:00", "arrivals.every=", "arrivals.rate=40/h"]
    changed = model.with_traffic(2).with_keys(parse_settings(texts))
    [op] = changed.ops()
    assert (op.count.value, op.duration.value, op.effects[0].commit.value) == (12, 60 * S, HOUR)
    assert changed.ports["p"].rates[0].limit == 7
    assert changed.workloads[0].arrivals.per_second == pytest.approx(80 / 3_600)
    assert model.with_slots({"p": 3}).with_keys({"ops.a.count": 2}).ports["p"].slots == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ops.a.count", "write KEY=VALUE"),
        ("ops.aa.count=2", "--set ops.aa.count: unknown op 'aa'; did you mean 'a'?"),
        ("ops.a.cuont=2", "--set ops.a.cuont: unknown key 'cuont'; did you mean 'count'?"),
        ("ops.a.duration.p50=2", "'duration' is one value"),
        ("ops.a.deps=[1", "not valid TOML"),
        ("ops..a=1", "write a key as in"),
        ("ports.p.rates[0].limit=1", "ports.p.rates: expected a list"),
        ("arrivals.rate=[1, 2]", "say how long a 'period'"),
        ("arrivals={rate = [0], period = 1}", "nothing ever arrives"),
        ("arrivals={rate = 1, period = 1}", "arrivals.period: this goes with a list"),
        ("arrivals={samples = [[2]], period = 1}", "past its end"),
        ("arrivals={concurrent = 5, runs = 2}", "cannot keep 5 under way"),
        ("arrivals={rate = [1e6], period = '1d'}", "the limit is 10,000,000"),
        ("ports.p.slowdown={0 = 1}", "ports.p.slowdown.0: expected a whole number >= 1"),
        ("samples=[{a = [1]}]", "give a list for an op with a 'count'"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(text, message):
    with pytest.raises(issue_sim.InputError) as caught:
        model_of().with_keys(parse_settings([text]))
    assert message in str(caught.value)


def test_a_copy_of_a_model_takes_keys_as_the_model_does():
    port = {"slots": 4, "price": 2, "rates": [{"limit": 1, "per": 2}]}
    model = from_dict({"ports": {"p": port}, "ops": {"a": {"port": "p", "duration": 1}}})
    for copy in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        changed = copy.with_keys({"ports.p.slots": 8, "ops.a.duration": 3})
        assert changed.ports == model.with_slots({"p": 8}).ports
        assert next(changed.ops()).duration.value == 3 * S
