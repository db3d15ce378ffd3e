"""`fit` finds the patterns that a history has, invents none, and checks its model."""

import random

import numpy as np
import pytest
from pytest import approx

import issue_sim
from issue_sim.fitting.keys import patterns
from tests.fitting.histories import DAY, HOUR, history
from tests.fitting.records import S, fitted, lognormal, op, simulated, table


@pytest.fixture
def fit_of(tmp_path):
    return lambda **keys: fitted(history(tmp_path / "ci.csv", **{"days": 2, **keys}))


def jobs(path, starts, name="a", slots=8):
    """One job of ten minutes for each start, none of which waits."""
    rows = [(n, name, float(at), float(at), float(at + 600), slots) for n, at in enumerate(starts)]
    return table(path, rows, "run,job,queued,start,end,pool size")


def poisson(per_hour, days, seed=0):
    times = np.cumsum(
        np.random.default_rng(seed).exponential(HOUR / per_hour, per_hour * 30 * days)
    )
    return times[times < days * DAY]


def noted(fit, text):
    return any(text in note for note in fit.notes)


@pytest.mark.parametrize("slots", [4, 12])
def test_steady_and_independent_records_get_no_pattern(fit_of, slots):
    fit = fit_of(slots=(slots,), days=3)
    assert fit.keys["arrivals"].keys() == {"rate", "runs", "warmup"}
    assert not fit.keys.keys() & {"scale", "samples"}
    assert "slowdown" not in fit.keys["ports"]["linux"]
    assert "disagree" not in [check.verdict for check in fit.checks]


def test_chance_alone_makes_no_pattern_of_arrivals():
    for seed in range(40):
        times = poisson(1 + seed % 12, 2 + seed % 20, seed) * S
        assert patterns.period_in(times) is None
        assert patterns.groups_in(times, 600 * S).sizes.max() == 1
        assert patterns.loop_in(times, np.full(len(times), 3_000.0 * S)) is None
        assert not patterns.come_in_bursts(np.diff(times))


def test_times_cut_to_the_minute_are_no_groups(tmp_path):
    fit = fitted(jobs(tmp_path / "t.csv", poisson(30, 1) // 60 * 60, slots=99))
    assert fit.keys["arrivals"].keys() == {"rate", "runs", "warmup"}


def test_a_daily_peak_is_found_at_its_hour(fit_of):
    arrivals = fit_of(daily=True, days=4, tests=0).model.workloads[0].arrivals
    assert arrivals.period_ns == DAY * S
    assert np.argmax(arrivals.rates) in range(11, 16)
    assert arrivals.per_second * HOUR == approx(10, rel=0.1)


def test_a_week_begins_on_monday(fit_of):
    rates = fit_of(weekly=True, days=21, per_hour=3, tests=0).model.workloads[0].arrivals.rates
    assert np.reshape(rates, (7, 24)).mean(axis=1) * HOUR == approx([3.9] * 5 + [0.75] * 2, rel=0.3)


def test_groups_are_found(fit_of):
    arrivals = fit_of(groups=(1, 5), tests=0).model.workloads[0].arrivals
    assert (arrivals.group, arrivals.per_second * HOUR) == approx((3, 10), rel=0.2)


def test_a_nightly_batch_stays_at_its_hour(tmp_path):
    nightly = [day * DAY + 2 * HOUR for day in range(6) for _ in range(30)]
    fit = fitted(jobs(tmp_path / "t.csv", sorted([*poisson(2, 6), *nightly]), slots=99))
    assert [day.count("2h") for day in fit.keys["arrivals"]["samples"]] == [30] * 6


def test_bursts_are_played_as_recorded_days(fit_of):
    assert len(fit_of(bursts=True, days=4, tests=0).keys["arrivals"]["samples"]) == 4


def test_workflows_that_one_push_starts_arrive_together(tmp_path):
    rows = [
        (name, n, name, at, at + 600)
        for n, at in enumerate(poisson(3, 3).tolist())
        for name in ("lint", "test")
    ]
    model = fitted(table(tmp_path / "t.csv", rows, "workflow,run,job,start,end")).model
    traces = issue_sim.simulate(model)
    lint, test = ([t.started_ns for t in traces if t.name == name] for name in ("lint", "test"))
    assert lint == test != []


@pytest.mark.parametrize("think", [{}, {"think": "3s"}])
def test_a_closed_loop_is_no_stream(think):
    arrivals = {"concurrent": 6, "runs": 150, **think}
    fit = fitted(simulated({"a": op(lognormal(2, 4))}, arrivals=arrivals))
    assert {**fit.keys["arrivals"], "runs": 150, "warmup": 0} == {**arrivals, "warmup": 0}
    assert {check.verdict for check in fit.checks} == {"agree"}


def test_a_run_that_is_slow_throughout_has_a_scale(fit_of):
    fit = fit_of(scale=0.5)
    scale = fit.keys["scale"]
    assert scale["p95"] / scale["p50"] == approx(np.exp(1.645 * 0.5), rel=0.12)
    assert fit.agreement[0].simulated_p95 == approx(fit.agreement[0].recorded_p95, rel=0.15)
    assert "slowdown" not in fit.keys["ports"]["linux"]


def test_what_no_one_factor_holds_is_played_as_whole_runs(fit_of):
    for trace in issue_sim.simulate(fit_of(linked=True).model.with_slots({"linux": None})):
        build = trace.ops["build"]
        assert build.settled_ns < 300 * S or len(trace.issued) == 10


@pytest.mark.parametrize(
    "keys", [{}, {"set_at_start": True}, {"clients": 6, "slots": (3, 10), "days": 1}]
)
def test_a_slowdown_is_found_and_taken_out_of_the_durations(fit_of, keys):
    model = fit_of(slowdown=0.1, **keys).model
    for in_use in (3, 8):
        factor = model.ports["linux"].slowdown.at(in_use)
        seconds = factor * next(model.ops()).mean_duration_ns / S
        assert seconds == approx(180 * (0.9 + in_use / 10), rel=0.08)


@pytest.mark.parametrize("growth", [0, 0.04])
def test_two_recordings_of_one_build_show_a_slowdown(tmp_path, growth):
    chance, paths = random.Random(0), []
    for slots in (2, 8):
        free, rows = [0] * slots, []
        for n in range(32):
            start, *free = sorted(free)
            free.append(start + (50 + n) * (1 + growth * (slots - 1)) * chance.uniform(0.95, 1.05))
            rows.append((f"model-{n}", f"{start:.2f}", f"{free[-1]:.2f}", slots))
        paths.append(table(tmp_path / f"{slots}.csv", rows, "task,start,end,pool size"))
    fit = fitted(paths)
    slowdown = fit.model.ports["default"].slowdown
    factors = [slowdown.at(1), slowdown.at(8)] if slowdown else [1, 1]
    assert factors == approx([1, (1 + 7 * growth) / (1 + growth)], rel=0.04)
    assert abs(fit.agreement[0].error) < 0.05


def test_runs_that_gave_up_are_demand_with_all_their_jobs(fit_of):
    fit = fit_of(patience=900, slots=(2,), per_hour=14)
    assert fit.model.workloads[0].arrivals.per_second * HOUR == approx(14, rel=0.1)
    assert [each.count for each in fit.model.ops()] == [None] * 4
    assert noted(fit, "gave up before they ran")
    assert noted(fit, "grows without end")


def test_the_check_covers_smaller_and_larger_sizes(fit_of):
    checks = fit_of().checks
    assert [check.slots["linux"] for check in checks][-2:] == [12, 24]
    assert checks[0].slots["linux"] < 6
    assert [check.as_recorded for check in checks][-2:] == [True, False]


def test_the_check_says_when_to_trust_the_replay(tmp_path):
    """Long jobs come in spells, which a model with independent runs cannot say."""
    starts = poisson(30, 2).tolist()
    rows = [
        (n, "a", at, at + (900 if at % DAY < 4 * HOUR else 30), 20) for n, at in enumerate(starts)
    ]
    fit = fitted(table(tmp_path / "t.csv", rows, "run,job,start,end,pool size"), replications=10)
    assert "slowdown" not in fit.keys["ports"]["default"]
    assert fit.checks[0].verdict == "disagree"
    assert noted(fit, "trust the replay")


def test_the_check_says_when_to_trust_neither(tmp_path):
    rows = [(n, "a", 1e4 * n, 1e4 * n + (9e3 if n == 7 else 0), 60) for n in range(40)]
    assert noted(
        fitted(table(tmp_path / "t.csv", rows, "run,job,queued,start,duration")), "neither"
    )


def test_jobs_with_many_names_are_all_load(tmp_path):
    names = [first + second for first in "ghijklmnop" for second in "qrstuvwxyz"]
    rows = [(n, names[n % 100], at, at + 600) for n, at in enumerate(poisson(10, 1).tolist())]
    fit = fitted(table(tmp_path / "t.csv", rows, "run,job,start,end"))
    assert (list(fit.keys["ops"]), fit.agreement[0].runs) == (["various"], len(rows))
