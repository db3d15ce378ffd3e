"""`issue-sim check`, and what the commands that read traces make of wrong ones."""

import asyncio
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import issue_runtime as issue
from issue_sim import load, simulate
from issue_sim.cli.app import app
from issue_spec import write_traces
from tests.shared_data import ROOT
from tests.spec.desk import Desk
from tests.spec.every_key import SAMPLE
from tests.spec.laws.log import Log

LOOKED_FOR = "Slots left free were not looked for"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, exits=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exits, result.output
    return result


def two_runs(clock="virtual", issue=2):
    """Lines of two runs. The second starts at 1 s, and the first frees the slot at 2 s."""
    log = Log(f"""
        run a@p; run b@p
        0 issue a
        {10**9} start b; queue b
        {int(issue * 10**9)} issue b
        {2 * 10**9} finish a
        {4 * 10**9} finish b
    """)
    return [trace.to_dict() for trace in log.traces(clock)]


def save(name, *lines):
    Path(name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return name


def test_lawful_runs_pass():
    assert command("check", SAMPLE).output == "No violations in 3 runs.\n"
    found = json.loads(command("check", SAMPLE, SAMPLE, "--json").stdout)
    assert found == {"runs": 3, "complete": True, "violations": []}


def test_a_violation_names_the_file_the_run_the_rule_the_op_and_the_time():
    save("runs.jsonl", *two_runs(issue=1.5))
    message = "its issue makes 2 slots in use on 'p', which has 1"
    assert command("check", "runs.jsonl", exits=1).output.splitlines() == [
        f"runs.jsonl, run 2: I3: 'b' at 0.5 s: {message}",
        "1 violation in 2 runs.",
    ]
    found = json.loads(command("check", "runs.jsonl", "--json", exits=1).stdout)
    assert found["violations"] == [
        {"rule": "I3", "op": "b", "time": 0.5, "message": message, "file": "runs.jsonl", "run": 2}
    ]


def test_files_from_a_real_clock_are_judged_together():
    first, second = two_runs("real", issue=1)
    files = save("one.jsonl", first), save("two.jsonl", second)
    assert command("check", *files, exits=1).output.startswith("two.jsonl, run 1: I3: 'b' at 0 s")


def test_simulations_are_judged_apart_though_they_all_start_at_zero():
    for seed in (1, 2):
        write_traces(f"{seed}.jsonl", simulate(load(ROOT / "models/release.toml"), seed))
    assert command("check", "1.jsonl", "2.jsonl").output.startswith("No violations")


@pytest.mark.parametrize("arrivals", [False, True])
def test_simulations_in_one_file_raise_no_false_alarm(arrivals):
    text = 'ports.p.slots = 2\nops.a.port = "p"\nops.a.count = 3\n'
    text += 'ops.a.duration = { dist = "exponential", mean = 2 }\n'
    Path("model.toml").write_text(text + 'arrivals = { rate = "900/h", runs = 20 }' * arrivals)
    write_traces(
        "all.jsonl", [run for seed in range(3) for run in simulate(load("model.toml"), seed)]
    )
    result = command("check", "all.jsonl", "--json")
    assert json.loads(result.stdout)["complete"]
    assert "several virtual clocks, and judged in 3 parts" in result.stderr
    assert "slots in use" in command("check", "all.jsonl", "--one-clock", exits=1).output


@pytest.mark.parametrize("slots", [1, 2])
def test_bursts_recorded_by_two_tests_raise_no_false_alarm(slots):
    recorder = issue.record_to("runs.jsonl")

    async def burst():
        port = issue.Port(slots, name="p")
        graphs = [{"a": issue.op(lambda ctx: asyncio.sleep(1), port=port)} for _ in range(3)]
        await asyncio.gather(*(issue.retire(graph, observers=[recorder]) for graph in graphs))

    for _ in range(2):
        issue.testing.run(burst)
    recorder.flush()
    assert "No violations in 6 runs." in command("check", "runs.jsonl").output


def test_a_second_clock_hides_no_true_violation():
    save("runs.jsonl", *two_runs(), *two_runs(issue=1.5))
    found = json.loads(command("check", "runs.jsonl", "--json", exits=1).stdout)
    assert [(each["run"], each["rule"]) for each in found["violations"]] == [(4, "I3")]


def test_a_free_slot_counts_only_if_no_run_is_missing():
    save("real.jsonl", two_runs("real")[1])
    assert LOOKED_FOR in command("check", "real.jsonl").output
    assert (
        "waited though 'p' had room" in command("check", "real.jsonl", "--complete", exits=1).output
    )
    save("simulated.jsonl", two_runs()[1])
    assert "unless runs are missing" in command("check", "simulated.jsonl", exits=1).output
    assert LOOKED_FOR in command("check", "simulated.jsonl", "--partial").output


def test_a_torn_line_is_a_missing_run():
    first, second = map(json.dumps, two_runs())
    Path("runs.jsonl").write_text(f"{second}\n{first[:50]}")
    result = command("check", "runs.jsonl", "--json")
    assert json.loads(result.stdout) == {"runs": 1, "complete": False, "violations": []}
    assert result.stderr == "issue-sim: runs.jsonl: line 2 is cut short; that run is left out\n"


def test_a_long_list_is_cut_and_labels_stay_text():
    [trace] = Desk().add("a").play("0 start, 1 finish a")
    line = json.loads(json.dumps(trace.to_dict()).replace('"a"', '"[red]\\u001b[2J"'))
    output = command("check", save("runs.jsonl", *[{**line, "wall_ns": 0}] * 52), exits=1).output
    assert output.count("S6: '[red]\\x1b[2J'") == 50
    assert output.endswith("... and 2 more; --json lists them all.\n52 violations in 52 runs.\n")


@pytest.mark.parametrize("name", ["check", "report"])
def test_bad_input_exits_2_and_names_the_cause(name):
    write_traces("empty.jsonl", [])
    port = {"slots": 1, "rates": [{"limit": 5, "per_ns": 0}]}
    save("rate.jsonl", {**two_runs()[0], "ports": {"p": port}})
    for file, cause in {
        "absent.jsonl": "No such file or directory",
        "empty.jsonl": "there is no whole trace in this file",
        "rate.jsonl": "line 1: ports.p.rates.0.per_ns: expected 1 or more, found 0",
        ROOT / "models/ci.toml": "line 1, column 1: this is no trace file",
    }.items():
        result = command(name, file, "--json", exits=2)
        assert result.stderr.startswith(f"issue-sim: error: {file}: {cause}")
        assert not result.stdout
