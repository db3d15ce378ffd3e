from pathlib import Path

import pytest

from issue_spec import write_traces
from tests.fitting.records import instance, op, repeated


@pytest.fixture
def traces(tmp_path):
    write_traces(tmp_path / "runs.jsonl", repeated({"a": op(count=8)}, 3))
    return "runs.jsonl"


@pytest.mark.parametrize("output", ["model.toml", "model.json"])
def test_a_fitted_model_answers_for_other_sizes(command, traces, output):
    told = command("fit", traces, "--output", output, "--json")
    assert (told["output"], told["runs"], told["agreement"][0]["error"]) == (output, 3, 0)
    assert command("run", output, "--slots", "p=1", "--json")["wall"]["mean"] == 8


def test_nothing_is_overwritten_unasked(command, traces):
    Path("model.toml").write_text("mine")
    assert "--force" in command("fit", traces, "-o", "model.toml", exits=2)
    assert Path("model.toml").read_text() == "mine"
    assert "Wrote model.toml" in command("fit", traces, "-o", "model.toml", "--force")
    assert "also an input" in command("fit", traces, "-o", traces, "--force", exits=2)


def test_a_torn_line_costs_that_run_and_is_reported(command, traces):
    Path(traces).write_bytes(Path(traces).read_bytes()[:-40])
    told = command("fit", traces, "-o", "model.toml")
    assert "line 3 is cut short" in told
    assert "2 recorded runs" in told


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.jsonl", None, "No such file"),
        ("x.jsonl", "", "no whole trace"),
        ("x.jsonl", "[1]", "not a trace"),
        ("x.toml", "ops = {}", "expected recorded runs"),
        ("x.csv", "task,duration\na,1", "cannot be mixed"),
    ],
)
def test_bad_records_are_named_and_nothing_is_written(command, traces, name, content, message):
    if content is not None:
        Path(name).write_text(content)
    for told in (
        command("fit", traces, name, "-o", "model.toml", exits=2),
        command("backtest", traces, name, exits=2),
    ):
        assert name in told
        assert message in told
    assert not Path("model.toml").exists()


def test_a_name_that_would_not_load_is_refused(command, traces):
    assert "ends in .toml" in command("fit", traces, "-o", "model.csv", exits=2)


def test_backtest_prints_the_prediction_beside_the_replay(command, tmp_path):
    paths = [instance(tmp_path / f"{width}.json", width, 5 * width + 20) for width in (8, 4)]
    told = command("backtest", *paths, "--json")
    assert [(run["recorded"], run["predicted"], run["replay"]) for run in told["runs"]] == [
        (60, 60, 30),
        (40, 40, 20),
    ]
    assert (told["median_error"], told["replay_median_error"]) == (0, 0.5)
    assert "8.json 1m 1m +0.0% 30s -50.0%" in " ".join(command("backtest", *paths).split())


def test_the_seed_moves_the_check_and_not_the_model(command):
    write_traces("runs.jsonl", repeated({"a": op({"dist": "exponential", "mean": 1})}, 20))
    fit = ("fit", "runs.jsonl", "-o", "m.toml", "--force", "--json", "--replications", 5)
    one, again, other = (command(*fit, "--seed", seed) for seed in (1, 1, 2))
    assert one == again
    assert one["model"] == other["model"]
    assert one["agreement"] != other["agreement"]


def test_a_file_that_the_records_name_is_not_overwritten(command):
    Path("build.ninja").write_text("include rules.toml\nbuild a: cc\n")
    Path("rules.toml").write_text(rules := "rule cc\n  command = true\n")
    Path(".ninja_log").write_text("# ninja log v5\n0\t1000\t1\ta\tabc\n")
    assert "also an input" in command("fit", ".ninja_log", "-o", "rules.toml", "--force", exits=2)
    assert Path("rules.toml").read_text() == rules
