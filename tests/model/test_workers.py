import gc
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import issue_sim
from issue_sim.backends import collected_rarely
from issue_sim.measure import BATCHES, Experiment, Workers, experiment, run_times, workers
from issue_sim.measure.run_times import RunTimes
from issue_spec import check_traces
from tests.planning.models import exponential, one_op, queue

MODEL = queue(2, exponential(1), 1.5, 60)


def test_a_seed_gives_one_result_wherever_it_is_computed(monkeypatch):
    monkeypatch.setattr(workers, "_START_UP", 0)
    before = set(multiprocessing.active_children())  # Other tests' `in_process` workers.
    alone = issue_sim.run(MODEL, seed=3, replications=25)
    assert issue_sim.run(MODEL, seed=3, replications=25, workers=2) == alone
    assert set(multiprocessing.active_children()) <= before
    assert issue_sim.run(MODEL, seed=4, replications=25, gains=False).wall != alone.wall


def test_a_search_is_the_same_however_far_its_workers_run_ahead():
    alone = issue_sim.plan(MODEL, "p95<=3.5", replications=8)
    with ThreadPoolExecutor(2) as executor:
        assert (
            issue_sim.plan(MODEL, "p95<=3.5", replications=8, executor=executor, workers=9) == alone
        )


def test_the_first_replication_is_what_simulate_gives():
    walls = [trace.wall_ns / 1e9 for trace in issue_sim.simulate(MODEL, seed=5)[6:]]
    wall = issue_sim.run(MODEL, seed=5, replications=1, gains=False).wall
    assert wall.mean == pytest.approx(np.mean(walls))
    assert wall.p95 == np.quantile(walls, 0.95, method="inverted_cdf")


def test_a_real_rehearsal_stretched_by_an_odd_speed_breaks_no_law():
    retry = {"attempts": 3, "backoff": 0.7, "factor": 1.3}
    port, arrivals = {"rates": [{"limit": 5, "per": 3}]}, {"rate": 4, "runs": 60}
    model = one_op(2, exponential(1), arrivals, port, fails=0.3, timeout=2, retry=retry)
    assert check_traces(issue_sim.rehearse(model, speed=333.3)) == []


def test_jobs_are_drawn_only_a_little_ahead_of_their_results():
    drawn = []
    jobs = (drawn.append(n) or n for n in range(1000))
    with ThreadPoolExecutor(1) as executor:
        for job, result in enumerate(Workers(executor, 3, None).map(abs, jobs, False)):
            assert result == job and len(drawn) <= job + 6


def test_no_more_processes_are_started_than_there_are_cores():
    assert Workers(None, 100_000, None).count == workers.cores()


def test_what_is_kept_does_not_grow_with_the_replications(monkeypatch):
    monkeypatch.setattr(run_times, "MOST_EXACT_TIMES", 10)
    monkeypatch.setattr(experiment, "_JOB_EFFORT", 1)
    monkeypatch.setattr("issue_sim.measure.measurement._MOST_BILLS", 10)
    model = one_op(1, {"dist": "uniform", "min": 1000, "max": 1001}, {"every": 2000, "runs": 20})

    def kept(replications):
        draws = Experiment.of(model, 0, replications, Workers(None, 1, None))
        return len(pickle.dumps(draws.measure("", model)))

    assert kept(20 * BATCHES) < 1.1 * kept(4 * BATCHES)


def test_rounding_many_run_times_keeps_the_figures():
    walls = np.random.default_rng(0).lognormal(20, 1, 200_000).astype(int)
    first, *others = (RunTimes.of(part, np.ones(len(part), bool)) for part in np.split(walls, 10))
    times = sum(others, first)
    assert len(times.seconds) < 30_000
    assert times.mean == pytest.approx(walls.mean() / 1e9, rel=1e-12)
    assert times.quantile(0.99) == pytest.approx(np.quantile(walls, 0.99) / 1e9, rel=5e-4)


def test_progress_goes_from_nothing_to_all_in_each_stage():
    seen = []
    issue_sim.run(MODEL, replications=4, progress=lambda stage, done: seen.append((stage, done)))
    assert [done for stage, done in seen if stage == "Simulating"] == [0, 0.25, 0.5, 0.75, 1]


def test_the_collector_is_left_as_it_was_however_threads_overlap():
    before, first, second = gc.get_threshold(), collected_rarely(), collected_rarely()
    with ExitStack() as ending_later, first:
        ending_later.enter_context(second)
        assert gc.get_threshold()[0] > before[0]
    assert gc.get_threshold() == before
