"""Recorded runs take the keys of a model."""

from pathlib import Path

import pytest

import issue_sim
from tests.history.queues import EPOCH

BUILD = [
    ("build", "", 10),
    ("test-1", "build", 20),
    ("test-2", "build", 40),
    ("ship", "test-1;test-2", 5),
]


@pytest.fixture
def model(load):
    table = [(run, *job, "linux", EPOCH + 1_000 * run) for run in range(3) for job in BUILD]
    return load("run,name,needs,duration,pool,submitted", table)


def mean_with(model, keys):
    return issue_sim.compare(model, {"changed": keys}).points[1].wall.mean


@pytest.mark.parametrize(
    ("keys", "seconds"),
    [
        ({"ops.build.duration": "1m"}, 105),
        ({"ops.test-2.weights": [0.25]}, 35),
        ({"ops.test.weights": [3, 1]}, 75),
        ({"ops.test.count": 1}, 35),
        ({"ops.test.count": 0}, 15),
        ({"ops.test.count": 4, "ports.linux.slots": 1}, 135),
        ({"ops.test.slots": 2, "ports.linux.slots": 3}, 75),
        ({"ops.test-2.port": "mac", "ports.mac.overhead": 7}, 62),
        ({"ops.test-2.timeout": 30}, 40),
        ({"workloads.jobs.ops.ship.duration": 15}, 65),
        ({"ports": {"linux": {"slots": 1}}}, 75),
        ({"scale": 2}, 110),
        ({"window": 1}, 75),
        ({"deadline": 25}, 25),
        ({"ports.linux.overhead": 1}, 58),
        ({"ports.linux.rates": [{"limit": 1, "per": 100}]}, 305),
    ],
    ids=str,
)
def test_a_key_changes_every_recorded_run(model, keys, seconds):
    assert mean_with(model, keys) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ops.biuld.duration": 1}, "did you mean 'build'"),
        ({"ports.linus.slots": 1}, "did you mean 'linux'"),
        ({"ops.build.fails": 0.1}, "recorded runs take only"),
        ({"arrivals.rate": 1}, "recorded runs take only"),
        ({"ops.build.duration": "soon"}, "ops.build.duration"),
        (
            {"ports.linux.rates": [{"limit": 1, "per": 1, "unit": "tokens"}]},
            "no recorded job spends",
        ),
    ],
    ids=str,
)
def test_a_key_that_would_change_nothing_is_refused(model, keys, cause):
    with pytest.raises(issue_sim.InputError, match=cause):
        mean_with(model, keys)


@pytest.mark.parametrize(
    ("slots", "walls"), [(1, [18.75, 26.75]), (2, [12.75, 15.75]), (8, [9.75, 10.25])]
)
def test_recorded_runs_of_format_1_keep_their_meaning(slots, walls):
    """Each has a retry, a fan-out and an effect. They were recorded on 2 slots."""
    model = issue_sim.load(Path(__file__).with_name("recorded.toml"))
    wall = issue_sim.run(model, slots={"api": slots}, gains=False).wall
    assert (wall.mean, wall.max) == pytest.approx((sum(walls) / 2, max(walls)))


@pytest.mark.parametrize(
    ("old", "new"),
    [("2 2 0 3 3 3 1 2", "9 2 0 3 3 3 1 2"), (' 0.0 0.0 0.0"', '"'), ("2 0 6 2", "")],
)
def test_recorded_runs_that_were_edited_or_cut_short_are_refused(tmp_path, old, new):
    text = Path(__file__).with_name("recorded.toml").read_text()
    (path := tmp_path / "edited.toml").write_text(text.replace(old, new))
    with pytest.raises(issue_sim.InputError, match="run 'fit' again"):
        issue_sim.load(path)


def test_an_empty_value_removes_what_was_recorded():
    port = {"rates": [{"limit": 1, "per": 60}]}
    keys = {"ports": {"p": port}, "ops": {"a": {"port": "p", "duration": 1, "count": 2}}}
    model = issue_sim.load(issue_sim.simulate(issue_sim.from_dict(keys)))
    assert mean_with(model, {"ports.p.rates.0.per": 30}) == 31
    assert mean_with(model, {"ports.p.rates": None}) == 1
