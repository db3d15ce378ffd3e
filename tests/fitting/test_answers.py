"""`fit` never changes the answer, and gives formulas wherever they keep it."""

import csv
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import issue_runtime as issue
import issue_sim
from tests.engines.reading import noted
from tests.fitting.histories import DAY, HOUR, history
from tests.fitting.records import fitted, is_recorded, lognormal, op, simulated, table


def saved(fit, folder):
    """The model as a later command gets it."""
    (path := folder / "fitted.toml").write_text(fit.toml, encoding="utf-8")
    return issue_sim.load(path)


def size(model, target, **options):
    return issue_sim.plan(model, target, neighbours=0, workers=1, **options).slots


def requests(starts, durations, **columns):
    return [
        {"submitted": round(float(at), 3), "duration": round(float(took), 3), "pool": "gpu"}
        | {name: values[n] for name, values in columns.items()}
        for n, (at, took) in enumerate(zip(starts, durations, strict=True))
    ]


def poisson(count, per_second, seed=0):
    chance = np.random.default_rng(seed)
    return np.cumsum(chance.exponential(1 / per_second, count)), chance.lognormal(0, 0.5, count)


def bursts(count, seed=0):
    """Twenty times as fast in every fifth hundred of requests."""
    starts, durations = poisson(count, 1, seed)
    gaps = np.diff(starts, prepend=0) / np.where(np.arange(count) // 100 % 5, 1, 20)
    return np.cumsum(gaps), durations


@pytest.mark.parametrize(("count", "per_second"), [(200, 1), (2_000, 3)])
def test_a_poisson_stream_gives_a_short_model_with_its_arrivals(tmp_path, count, per_second):
    rows = requests(*poisson(count, per_second, seed=1))
    fit = fitted(rows)
    assert fit.keys["arrivals"].keys() == {"rate"}
    assert len(fit.toml.splitlines()) < 30
    right = size(issue_sim.load(rows), "p95<=3.2s")
    assert size(saved(fit, tmp_path), "p95<=3.2s") == right
    assert right["gpu"] > per_second


def test_formulas_that_would_plan_a_slot_too_few_are_not_written(tmp_path):
    """By chance this stream has a long queue on four slots, which its own formulas seldom have."""
    rows = requests(*poisson(2_000, 3))
    assert size(saved(fitted(rows), tmp_path), "p95<=5s") == {"gpu": 5}


@pytest.mark.parametrize("with_starts", [False, True])
def test_bursts_are_kept_as_recorded(tmp_path, with_starts):
    starts, durations = bursts(1_000)
    columns = {"start": starts.round(3).tolist()} if with_starts else {}
    rows = requests(starts, durations, **columns)
    fit = fitted(rows)
    assert noted(fit, "keeps the recorded runs, since runs arrive in bursts")
    for target in ("p95<=3s", "wait.p95<=5s"):
        right = size(issue_sim.load(rows), target)
        assert size(saved(fit, tmp_path), target) == right
        assert right["gpu"] > 8


def test_recorded_runs_still_take_keys_and_traffic(command):
    starts, durations = bursts(500)
    table(
        Path("log.csv"),
        [("ask", at, f"{took:.3f}") for at, took in zip(starts.tolist(), durations, strict=True)],
        "job,submitted,duration",
    )
    assert "recorded" in command("fit", "log.csv", "-o", "m.toml", "--json")["model"]
    told = command("run", "m.toml", "--set", "ops.ask.duration=7", "--traffic", 2, "--json")
    assert (told["wall"]["mean"], told["runs"]) == (7, 1_000)


def test_a_small_effect_that_only_the_check_sees_keeps_the_runs():
    """Each long request is followed at once by another request, which then has to wait."""
    chance = np.random.default_rng(0)
    durations = chance.exponential(1, 3_000)
    gaps = np.sort(chance.exponential(2, 3_000))[::-1][np.argsort(np.argsort(durations))]
    fit = fitted(requests(np.cumsum(gaps) - gaps, durations))
    assert noted(fit, "formulas give a")
    assert is_recorded(fit)


def test_long_jobs_that_come_in_spells_keep_the_runs():
    starts, _ = poisson(1_000, 30 / HOUR)
    assert noted(fitted(requests(starts, np.where(starts % DAY < 4 * HOUR, 900, 30))), "in spells")


def test_durations_that_depend_only_on_tokens_are_no_slowdown(shared, tmp_path):
    with (shared / "histories" / "azure-code-timed.csv").open() as file:
        rows = [row | {"start": row["submitted"]} for row in csv.DictReader(file)]
    fit = fitted(rows)
    assert not noted(fit, "times as long")
    assert size(saved(fit, tmp_path), "p95<=5s") == {"gpu": 26}


def test_a_failed_build_took_the_time_that_it_took():
    starts, durations = poisson(300, 0.5)
    rows = requests(starts, durations, status=["failed", "success"] * 150)
    fit = fitted(rows)
    assert not is_recorded(fit)
    assert size(fit.model, "p95<=3.5s") == size(issue_sim.load(rows), "p95<=3.5s") == {"gpu": 2}


def test_a_failed_run_of_ours_took_the_time_that_it_took():
    work = {"a": op(lognormal(1, 2), fails=0.5)}
    traces = simulated(work, arrivals={"rate": 0.5, "runs": 300})
    fit = fitted(traces)
    assert fit.keys["ops"]["a"]["fails"] == approx(0.5, abs=0.1)
    assert size(fit.model, "p95<=3s") == size(issue_sim.load(traces), "p95<=3s") == {"p": 2}


def test_a_timeout_is_still_a_miss():
    work = {"a": op(1, timeout=2, times_out=0.3)}
    fit = fitted(simulated(work, arrivals={"rate": 0.5, "runs": 200}))
    assert not is_recorded(fit)
    assert not issue_sim.plan(fit.model, "p95<=1h", workers=1).feasible


def test_the_reservation_is_kept_beside_what_was_spent():
    async def work(ctx):
        await issue.testing.sleep(10)
        ctx.spent(tokens=40)

    async def main():
        port = issue.Port(50, name="p", rates=[issue.Rate(1_000, 60, "tokens")])
        graph = {f"ask-{n}": issue.op(work, port=port, spend={"tokens": 400}) for n in range(6)}
        return (await issue.retire(graph)).trace

    trace = issue.testing.run(main())
    fit = fitted(trace)
    ask = fit.keys["ops"]["ask-0"]
    assert (ask["spend"], ask["spent"]) == ({"tokens": 400}, {"tokens": 40})
    assert issue_sim.simulate(fit.model)[0].wall_ns == trace.wall_ns == 30 * 10**9


def test_a_batch_log_keeps_all_its_work_and_invents_none(tmp_path):
    chance = random.Random(0)
    starts, _ = poisson(1_500, 1 / 600)
    hours = [min(chance.lognormvariate(-1, 2.5), 120) for _ in starts]
    cpus = [chance.choice([1, 1, 2, *range(1, 80)]) for _ in starts]
    rows = requests(starts, np.array(hours) * HOUR, cpus=cpus, job=["job"] * len(starts))
    fit = fitted(rows)
    assert "workloads" not in fit.keys
    ours, theirs = (
        issue_sim.run(model, gains=False, workers=1)
        for model in (saved(fit, tmp_path), issue_sim.load(rows))
    )
    assert ours.ports["gpu"].busy == approx(theirs.ports["gpu"].busy, rel=0.05)
    assert ours.wall.max <= 120 * HOUR


@pytest.mark.parametrize("seed", range(3))
def test_wide_jobs_on_which_a_slot_gains_little_get_the_size_of_their_history(tmp_path, seed):
    chance = np.random.default_rng(seed)
    starts, durations = np.cumsum(chance.exponential(10, 1_500)), chance.exponential(50, 1_500)
    rows = requests(starts, durations, cpus=chance.choice([1, 1, 1, 2, 4, 8, 16], 1_500).tolist())
    right = size(issue_sim.load(rows), "p95<=240s")["gpu"]
    assert size(saved(fitted(rows), tmp_path), "p95<=240s")["gpu"] == approx(right, abs=1)


def test_a_log_with_spends_and_keys_keeps_both():
    starts, durations = poisson(600, 1)
    chance = random.Random(0)
    tokens = [chance.randint(100, 300) for _ in starts]
    rows = requests(starts, durations, used=tokens, user=chance.choices("aab", k=len(starts)))
    keys = fitted(rows, columns={"spend.tokens": "used", "key": "user"}).keys
    [ask] = keys["ops"].values()
    assert ask["spend"]["tokens"] == {
        "dist": "uniform",
        "min": approx(100, 0.1),
        "max": approx(300, 0.1),
    }
    assert keys["tenants"] == approx({"a": 2 / 3, "b": 1 / 3}, abs=0.05)


def test_a_key_that_floods_for_a_time_keeps_the_runs():
    traces = simulated({"a": op(lognormal(1, 2))}, arrivals={"rate": 1, "runs": 200})
    fit = fitted(replace(trace, key="ab"[n < 100]) for n, trace in enumerate(traces))
    assert noted(fit, "one key come in spells")


def test_runs_that_gave_up_are_demand_with_all_their_jobs(tmp_path):
    fit = fitted(history(tmp_path / "ci.csv", patience=900, slots=(2,), per_hour=14, days=2))
    assert noted(fit, "gave up before they ran")
    use = issue_sim.run(fit.model, slots={"linux": 30}, gains=False, workers=1).ports["linux"]
    assert use.busy == approx(14 * (180 + 3 * 300) / HOUR, rel=0.1)


def test_the_check_covers_sizes_that_turn_work_away_though_nothing_waits():
    ports = {"p": {"slots": 20, "max_pending": 0}}
    traces = simulated({"a": op(lognormal(1, 2))}, ports=ports, arrivals={"rate": 2, "runs": 200})
    assert {3, 4, 5} <= {check.slots["p"] for check in fitted(traces).checks}


def test_the_check_covers_the_least_size_that_keeps_up_and_no_bound(tmp_path):
    checks = fitted(history(tmp_path / "ci.csv", days=1.5, per_hour=11)).checks
    sizes = [check.slots["linux"] for check in checks]
    assert (sizes[0], sizes[-1]) == (4, None)
    assert [check.slots for check in checks if check.as_recorded] == [{"linux": 12}]


@pytest.mark.parametrize(
    ("name", "target", "right"),
    [
        ("azure-code-timed", "p95<=5s", {26}),
        ("bitcoin-ci-plain", "p95<=107m", {11, 12}),
        ("bitcoin-ci-plain", "linux.wait.p95<=10m", {18}),
    ],
)
def test_real_histories_get_their_right_sizes(shared, tmp_path, name, target, right):
    model = saved(fitted(shared / "histories" / f"{name}.csv"), tmp_path)
    others = {port: None for port in ("hosted", "mac", "windows") if "bitcoin" in name}
    slots = size(model, target, slots=others)
    assert slots.get("linux", slots.get("gpu")) in right


@pytest.mark.parametrize(
    ("name", "hours"),
    [("bitcoin-ci", {"p95": 122 / 60}), ("hpc2n-sacct", {"mean": 7.6, "p95": 32.8})],
)
def test_real_histories_take_as_long_as_recorded(shared, tmp_path, name, hours):
    fit = fitted(shared / "histories" / f"{name}.csv")
    wall = issue_sim.run(saved(fit, tmp_path), gains=False, workers=1).wall
    assert {key: getattr(wall, key) / HOUR for key in hours} == approx(hours, rel=0.1)


def test_a_burst_is_one_event_and_keeps_its_longest_job():
    rows = requests([0] * 40, poisson(40, 1)[1])
    assert size(fitted(rows).model, "max<=6s") == size(issue_sim.load(rows), "max<=6s")


def test_one_slow_build_in_a_few_is_not_averaged_away():
    chain = [f"step-{letter}" for letter in "ghijklmnop"]
    rows = [
        {"run": run, "job": job, "needs": chain[n - 1] if n else "", "duration": took}
        for run, took in enumerate([10, 10, 10, 10, 20])
        for n, job in enumerate(chain)
    ]
    assert issue_sim.run(fitted(rows).model, gains=False, workers=1).wall.p95 == 200


def test_an_incident_late_in_a_long_stream_is_not_lost():
    starts, durations = poisson(24_000, 2)
    durations[20_000:20_004] = 300
    assert is_recorded(fitted(requests(starts, durations)))


def test_a_few_long_jobs_are_not_planned_as_an_endless_stream():
    """They ask for over 11 slots, but the last comes before a queue can grow long."""
    rows = requests(np.arange(12) * 30, [150, 170, 190] * 4, cpus=[1, 1, 4] * 4)
    right = size(issue_sim.load(rows), "p95<=6m")
    assert size(fitted(rows).model, "p95<=6m") == right
    assert right == {"gpu": 10}


@pytest.mark.parametrize("seed", range(4))
def test_a_target_that_a_short_record_meets_with_ease_stays_within_reach(seed):
    starts, _ = poisson(150, 1, seed)
    rows = requests(starts, np.random.default_rng(seed).lognormal(0, 1, 150))
    least = issue_sim.run(issue_sim.load(rows), gains=False).wall.p95
    assert size(fitted(rows).model, f"p95<={1.12 * least}s")
