"""The planner against results that are not ours."""

from collections import Counter
from math import log

import numpy as np
import pytest

import issue_sim
from issue_sim.measure import Batches, Experiment, Workers
from tests.planning.models import (
    erlang_percentile,
    erlang_wait,
    exponential,
    lindley,
    one_op,
    pollaczek_khinchine,
    queue,
)


def covers(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.fixture(scope="module")
def three_servers():
    return issue_sim.run(queue(3, exponential(1), 1.8, 2500), replications=10, gains=False)


def test_several_servers_wait_as_erlang_c_says(three_servers):
    wall, port = three_servers.wall, three_servers.ports["p"]
    assert covers(wall.intervals["mean"], 1 + erlang_wait(3, 1.8))
    assert covers(wall.intervals["p95"], erlang_percentile(3, 1.8, 0.95))
    assert wall.mean == pytest.approx(1 + erlang_wait(3, 1.8), rel=0.04)
    assert wall.p95 == pytest.approx(erlang_percentile(3, 1.8, 0.95), rel=0.05)
    assert port.queue.mean == pytest.approx(erlang_wait(3, 1.8), rel=0.12)
    assert port.utilization == pytest.approx(0.6, abs=0.015)
    assert port.offered_load == pytest.approx(0.6, abs=0.015)


def test_the_runs_present_obey_littles_law(three_servers):
    port = three_servers.ports["p"]
    assert port.busy + port.waiting == pytest.approx(1.8 * three_servers.wall.mean, rel=0.02)
    assert port.waiting == pytest.approx(1.8 * port.queue.mean, rel=0.02)


@pytest.mark.parametrize(
    ("service", "second_moment"),
    [(1, 1), ({"dist": "uniform", "min": 0, "max": 2}, 4 / 3)],
    ids=["M/D/1", "M/G/1"],
)
def test_one_server_waits_as_pollaczek_and_khinchine_say(service, second_moment):
    analysis = issue_sim.run(queue(1, service, 0.5, 2000), replications=8, gains=False)
    wait = pollaczek_khinchine(0.5, 1, second_moment)
    assert analysis.ports["p"].queue.mean == pytest.approx(wait, rel=0.08)
    assert covers(analysis.wall.intervals["mean"], 1 + wait)


def test_intervals_of_simulated_runs_cover_the_truth_about_as_often_as_stated():
    model, covered = one_op(1, exponential(1), {"every": 1000, "runs": 12}), Counter()
    for seed in range(200):
        measured = Experiment.of(model, seed, 8, Workers(None, 1, None)).measure("", model)
        intervals = measured.of().figures(steady=True).wall.intervals
        covered["mean"] += covers(intervals["mean"], 1)
        covered["p50"] += covers(intervals["p50"], log(2))
    assert 0.91 <= covered["mean"] / 200 <= 0.99
    assert 0.91 <= covered["p50"] / 200 <= 0.99


def test_intervals_hold_when_runs_in_a_replication_are_correlated():
    rng, covered, trials = np.random.default_rng(0), Counter(), 300
    truth = {"mean": 1 / 0.3, "p50": log(2) / 0.3, "p95": log(20) / 0.3}
    for _ in range(trials):
        wall = Batches([lindley(rng, 0.7, 600) for _ in range(10)]).figures(steady=True).wall
        covered.update(name for name in truth if covers(wall.intervals[name], truth[name]))
    for name in truth:
        assert 0.91 <= covered[name] / trials <= 0.99, name
