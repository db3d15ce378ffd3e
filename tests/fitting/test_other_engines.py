"""Calibration on WfFormat instances and task tables."""

import math
import random

import pytest
from pytest import approx

import issue_sim
from issue_sim import InputError
from tests.engines.reading import noted
from tests.fitting.records import fitted, instance, seconds, table, wall

OVERHEAD, PER_GB = 7, 3


def makespan(width, gigabytes, cores=4):
    """Of `instance`, on an engine that stages one input at a time and adds to each task."""
    free = [0] * cores
    for n in range(1, width + 1):
        free = sorted([*free[1:], max(free[0], n * gigabytes * PER_GB) + 10 + OVERHEAD])
    return free[-1] + 10 + OVERHEAD


@pytest.fixture
def instances(tmp_path):
    shapes = [(24, 0.1), (8, 9), (40, 0.5), (30, 4), (16, 0), (12, 6), (50, 0.2)]
    return [
        instance(tmp_path / f"{n}.json", width, makespan(width, size), gigabytes=size)
        for n, (width, size) in enumerate(shapes)
    ]


def terms(fit):
    return seconds(fit.keys["ports"]["cores"]["overhead"]), seconds(fit.keys["staging_per_gb"])


def test_both_terms_are_recovered_and_written_as_keys(instances):
    fit = fitted(instances)
    assert terms(fit) == approx((OVERHEAD, PER_GB), rel=0.05)
    assert wall(fit.model, cores=2) == approx(makespan(24, 0.1, cores=2), rel=0.03)
    assert terms(fitted(instances[::-1])) == terms(fit)


@pytest.mark.parametrize("odd", [0.001, 100_000])
def test_an_odd_run_does_not_drag_the_terms(tmp_path, instances, odd):
    outlier = instance(tmp_path / "odd.json", 20, odd, gigabytes=1)
    assert terms(fitted([*instances, outlier])) == approx((OVERHEAD, PER_GB), rel=0.05)


def test_one_run_is_reproduced_with_a_warning(instances):
    fit = fitted(instances[3])
    assert wall(fit.model) == approx(makespan(30, 4), rel=0.01)
    assert any("cannot tell" in note for note in fit.notes)


def test_a_run_that_beats_its_replay_has_no_overhead(tmp_path):
    fit = fitted(instance(tmp_path / "quick.json", 8, makespan=5))
    assert "overhead" not in fit.keys["ports"]["cores"]
    assert any("does not reproduce" in note for note in fit.notes)


def test_a_backtest_predicts_where_the_replay_falls_short(instances):
    result = issue_sim.backtest(instances[::-1])
    assert [run.name for run in result.runs] == [path.name for path in instances[::-1]]
    assert result.median_error < 0.03
    assert result.replay_median_error > 0.4


def test_a_runs_own_time_has_no_part_in_its_prediction(tmp_path, instances):
    def predictions(recorded):
        held_out = instance(tmp_path / "held.json", 20, recorded, cores=9, gigabytes=2)
        return issue_sim.backtest([held_out, *instances[:2]]).runs

    usual, slow = predictions(150), predictions(15_000)
    assert usual[0].predicted == slow[0].predicted
    assert usual[1].predicted != slow[1].predicted
    assert [run.outside for run in usual] == [("cores",), (), ()]


def test_a_backtest_needs_two_runs_that_say_how_long_they_took(tmp_path, instances):
    with pytest.raises(InputError, match="two or more"):
        issue_sim.backtest([instances[0], instances[0]])
    durations = table(tmp_path / "t.csv", [(1, "a", 5), (2, "a", 7)], "run,task,duration")
    with pytest.raises(InputError, match="no run says how long"):
        issue_sim.backtest(durations)
    with pytest.raises(InputError, match="only one run says how long"):
        issue_sim.backtest([instances[0], instance(tmp_path / "untimed.json", 4, makespan=0)])
    assert fitted(durations).keys["ops"]["a"]["duration"]["samples"] == ["5s", "7s"]


def ci_history(path, runners, runs=60):
    """Runs of a build and three tests, first come, first served. A runner takes 5s to start."""
    chooser, rows, free, now, queue = random.Random(0), [], [0.0] * runners, 0.0, []
    for run in range(runs):
        queue.append((now := now + chooser.expovariate(1 / 100), run, "build"))
    while queue:
        queued, run, task = queue.pop(queue.index(min(queue)))
        start = max(queued, free[0]) + 5
        free = sorted([*free[1:], end := start + chooser.uniform(40, 70)])
        rows.append((run, task, "" if task == "build" else "build", queued, start, end))
        queue += [(end, run, f"test-{n}") for n in range(3) if task == "build"]
    chooser.shuffle(rows)
    return table(path, rows, "run,task,deps,queued,start,end")


def test_queued_times_give_away_the_size_of_a_pool(tmp_path):
    history = ci_history(tmp_path / "ci.csv", runners=4)
    fit = fitted(history)
    assert fit.keys["ports"]["default"]["slots"] == 4
    assert seconds(fit.keys["ports"]["default"]["overhead"]) == approx(5, rel=0.05)
    assert list(fit.keys["ops"]) == ["build", "test-0", "test-1", "test-2"]
    assert "rate" in fit.keys["arrivals"]
    assert issue_sim.backtest(ci_history(history, 4, runs=15)).median_error < 0.02


def test_a_pool_that_was_never_full_stays_unbounded(tmp_path):
    fit = fitted(ci_history(tmp_path / "ci.csv", runners=99))
    assert "slots" not in fit.keys["ports"]["default"]


def test_tables_that_each_count_from_zero_did_not_run_together(tmp_path):
    paths = [
        table(tmp_path / f"{n}.csv", [("a", 0, 10 + n, 1)], "task,start,end,pool size")
        for n in range(3)
    ]
    assert issue_sim.backtest(paths).median_error == 0
    assert "arrivals" not in fitted(paths).keys


def test_the_recorded_workflows_are_predicted_within_the_target(shared):
    errors = [
        abs(run.error)
        for application in ("1000genome", "epigenomics", "srasearch")
        for run in issue_sim.backtest((shared / "wfformat").glob(f"{application}-*")).runs
    ]
    assert len(errors) == 26
    assert sorted(errors)[math.ceil(len(errors) / 2)] <= 0.15


def test_an_overhead_that_could_not_be_measured_says_so(tmp_path):
    assert noted(fitted(instance(tmp_path / "i.json", 8, 60)), "not measured")


def test_each_pool_has_its_own_overhead(tmp_path):
    rows = [
        (run, pool, pool, at, at + gap, at + gap + 600)
        for run, at in enumerate([0.0, 5_000.0, 9_000.0])
        for pool, gap in (("linux", 2), ("mac", 20))
    ]
    ports = fitted(table(tmp_path / "t.csv", rows, "run,task,pool,queued,start,end")).keys["ports"]
    assert (ports["linux"]["overhead"], ports["mac"]["overhead"]) == ("2s", "20s")


def test_rows_that_were_tried_again_become_retries_that_fail_no_run(tmp_path):
    chance, rows = random.Random(0), []
    for run in range(100):
        at = 1_000.0 * run
        while chance.random() < 0.2:
            rows.append((run, "a", at, at + 2, "failed"))
            at += 32
        rows.append((run, "a", at, at + 10, "success"))
    fit = fitted(table(tmp_path / "t.csv", rows, "run,task,start,end,status"))
    a = fit.keys["ops"]["a"]
    assert (a["duration"], a["fails_after"], a["retry"]["backoff"]) == ("10s", "2s", "30s")
    assert (a["fails"], fit.agreement[0].simulated_succeeded) == (
        approx(1 - 100 / len(rows), 0.001),
        1,
    )


def test_the_cores_of_the_recording_machine_are_the_ports():
    rows = [{"job": f"cc-{n}", "start": 0, "end": 40, "pool size": 8, "run": 1} for n in range(8)]
    fit = fitted(rows, cores=2)
    assert fit.keys["ports"]["default"]["cores"] == 2
    assert [wall(fit.model, default=slots) for slots in (1, 2, 4)] == approx([80, 40, 40])
