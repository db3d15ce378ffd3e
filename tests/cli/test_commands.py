import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from issue_sim.cli import outputs
from issue_spec import read_traces
from tests.shared_data import ROOT


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_run_prints_the_time_the_limit_the_ports_and_the_critical_path(command, model):
    text = command("run", model)
    assert "The run takes 3s. What limits it is waiting for a slot on p, 33% of the time." in text
    assert ["p", "2", "1.3", "2", "67%", "500ms"] in rows(text)
    assert ["split[3]", "p", "1s", "1s"] in rows(text)


def test_run_gives_its_figures_as_json(command, model):
    result = command("run", model, "--slots", "p=1", "--json")
    assert [result["wall"][figure] for figure in ("mean", "p50", "p95", "p99")] == [5] * 4
    port = result["ports"]["p"]
    assert (port["slots"], port["utilization"], port["queue"]["mean"]) == (1, 0.8, 1.5)
    assert result["overloaded"] is False
    port = command("run", model, "--slots", "p=open", "--json")["ports"]["p"]
    assert (port["slots"], port["utilization"]) == (None, None)


def test_an_overloaded_run_prints_no_percentile(command, model):
    model.write_text(model.read_text() + "arrivals = { every = 1, runs = 50 }")
    text = command("run", model)
    assert "Overloaded" in text and "p95" not in text and "95%" not in text
    assert command("run", model, "--json")["overloaded"] is True
    assert ["2", "overloaded"] in rows(command("sweep", model, "--vary", "p=2,5"))


def test_a_sweep_in_which_no_size_meets_the_target_exits_1(command, model):
    text = command("sweep", model, "--vary=p=1,open", "--target=max<2", exits=1)
    assert "No size tried meets" in text


def test_a_sweep_skips_the_middle_of_rows_that_read_alike(command, model):
    assert rows(command("sweep", model, "--vary", "p=3..64"))[-4:] == [
        ["3", "3s"],
        ["4", "2s"],
        ["..."],
        ["64", "2s"],
    ]


def test_plan_gives_the_size_beside_one_that_misses(command, model):
    result = command("plan", model, "--target", "p95<=3s", "--vary", "p=1..64", "--json")
    assert (result["feasible"], result["slots"]) == (True, {"p": 2})
    text = command("plan", model, "--target", "p95<=3s")
    assert "Use 2 slots on p" in text
    assert ["1", "5s", "misses"] in rows(text)


def test_an_impossible_plan_exits_1_and_says_why(command, model):
    assert "critical path" in command("plan", model, "--target", "p95<=1s", exits=1)
    assert command("plan", model, "--target", "p95<=1s", "--json", exits=1)["feasible"] is False


def test_report_on_a_written_trace_agrees_with_run(command, model):
    simulated = command("run", model, "--trace", "runs.jsonl", "--json")
    recorded = command("report", "runs.jsonl", "--perfetto", "events.json", "--json")
    assert recorded["wall"] == simulated["wall"]
    assert recorded["ports"] == simulated["ports"]
    assert json.loads(Path("events.json").read_text())["traceEvents"]


def test_report_counts_a_file_once_and_takes_two_simulations_for_no_rivals(command, model):
    for name in ("a.jsonl", "b.jsonl"):
        alone = command("run", model, "--trace", name, "--json")
    both = command("report", "a.jsonl", "b.jsonl", "./a.jsonl", "--json")
    assert (both["runs"], both["ports"]) == (2, alone["ports"])


def test_report_warns_of_a_torn_line_and_goes_on(command, model):
    command("run", model, "--trace", "runs.jsonl")
    line = Path("runs.jsonl").read_text()
    Path("runs.jsonl").write_text(line + line[:50])
    text = command("report", "runs.jsonl")
    assert "line 2 is cut short" in text and "1 recorded run" in text
    assert command("report", "runs.jsonl", "--json")["runs"] == 1


def test_rehearse_prints_the_real_runtime_beside_the_simulation(command, model):
    result = command("rehearse", model, "--speed", 200, "--trace", "runs.jsonl", "--json")
    assert result["simulated"]["wall"]["mean"] == 3
    assert result["wall"]["mean"] > 2.9  # Timers are never much early, however late.
    [trace] = read_traces("runs.jsonl")
    assert (trace.clock, trace.wall_ns / 1e9) == ("real", result["wall"]["mean"])
    assert ["simulated", "3s"] in rows(command("rehearse", model, "--speed", 200))


def test_a_rehearsal_of_a_history_gives_its_recorded_time(command, tmp_path):
    (tmp_path / "jobs.csv").write_text("name,start,end\na,10:00:00,10:00:03\n")
    result = command("rehearse", tmp_path / "jobs.csv", "--speed", 200, "--json")
    assert result["recorded"] == result["simulated"]["recorded"] == 3


@pytest.mark.parametrize(
    ("arguments", "exits"),
    [
        (["sweep", "--vary", "p=1..4,open"], 0),
        (["plan", "--target", "p95<=1"], 1),
        (["rehearse", "--speed", 500], 0),
    ],
)
def test_the_page_holds_the_conclusion(command, model, arguments, exits):
    result = command(*arguments, model, "--html", "page.html", "--json", exits=exits)
    assert result["conclusion"][:12] in Path("page.html").read_text(encoding="utf-8")


def test_a_sweep_in_which_every_run_fails_says_so_and_why(command):
    Path("wide.toml").write_text('ports.p.slots = 8\nops.a = {port = "p", duration = 1, slots = 8}')
    result = command("sweep", "wide.toml", "--vary", "p=1..3", "--json")
    assert result["conclusion"].startswith("No run succeeds")
    assert "claims 8 slots" in result["notes"][0]


def test_a_missing_extra_is_named_before_any_work(command, monkeypatch):
    monkeypatch.setattr(outputs, "find_spec", lambda name: None)
    assert "pip install '.[report]'" in command("run", "absent.toml", "--html", "x.html", exits=2)


def test_a_task_table_takes_its_options_and_reports_the_rows_left_out(command):
    table = "Étape;Wie lang\nbuild;10\ntest;soon\npack;5\n"
    Path("jobs.csv").write_bytes(table.encode("cp1252"))
    options = "--encoding", "cp1252", "--column", "name=Étape", "--column", "duration=Wie lang"
    text = command("run", "jobs.csv", *options)
    assert "1 row left out" in text
    assert "1 row left out" in " ".join(command("run", "jobs.csv", *options, "--json")["notes"])


def write_history(name, days):
    """On each day, as many jobs of a minute as its number all come at noon, and run in turn."""
    rows = [
        f"p,2026-01-0{day} 12:00:00,2026-01-0{day} 12:0{n}:00,2026-01-0{day} 12:0{n + 1}:00"
        for day in days
        for n in range(day)
    ]
    Path(name).write_text("\n".join(["pool,submitted,start,end", *rows]))


def test_a_plan_from_several_files_shows_the_record_and_each_period(command):
    write_history("early.csv", [1, 2])
    write_history("late.csv", [3, 4])
    question = "plan", "early.csv", "late.csv", "--target", "wait.max<=1m"
    result, printed = command(*question, "--json"), rows(command(*question))
    assert (result["slots"], result["safe"], result["period"]) == ({"p": 2}, {"p": 2}, "day")
    assert [each["slots"]["p"] for each in result["periods"]] == [1, 1, 2]
    assert ["recorded", "2m", "4m"] in printed and ["replayed", "2m", "4m"] in printed
    assert ["from", "2d", "3", "2"] in printed


@pytest.mark.parametrize(
    "arguments",
    [
        "run",
        "sweep --vary p=1..3",
        "plan --target p95<=3s",
        "compare --variant ports.p.slots=3",
        "headroom --target p95<=5s",
        "tradeoff",
    ],
)
def test_every_question_takes_our_own_traces(command, model, arguments):
    model.write_text(model.read_text() + "arrivals = { every = 10, runs = 20 }")
    command("run", model, "--no-gains", "--trace", "runs.jsonl")
    record = command(*arguments.split(), "runs.jsonl", "--json")["record"]
    assert (record["mean"], record["replay_mean"], record["slots"]["p"]) == (3, 3, 2)


@pytest.mark.parametrize("option", ["--trace", "--html"])
def test_no_output_replaces_a_file_of_a_folder_that_was_read(command, option):
    os.mkdir("history")
    write_history("history/jobs.csv", [1, 2])
    os.link("history/jobs.csv", "same.csv")
    before = Path("same.csv").read_text()
    for name in ("history/jobs.csv", "same.csv"):
        assert "also an input" in command("run", "history", option, name, exits=2)
    assert Path("history/jobs.csv").read_text() == before


def test_a_refused_verdict_exits_1_with_the_json_and_the_reason(command):
    Path("quota.toml").write_text(
        """
        ports.p = { slots = 8, max_pending = 0, rates = [{ limit = 5000, per = "1h" }] }
        ops.call = { port = "p", duration = 0.1 }
        arrivals = { rate = "7200/h", runs = 100 }
        """
    )
    for name, *more in (["plan"], ["headroom"], ["sweep", "--vary=p=8"]):
        options = "--target=shed<=1%", "--replications=2", "--json"
        assert "too short" in command(name, "quota.toml", *more, *options, exits=1)["unsupported"]


def test_an_answer_says_what_a_slot_is(command, model):
    text = command("plan", model, "--target=max<=3", "--set=ports.p.slot=GPU")
    assert "Use 2 GPUs on p" in text and "p (GPUs)" in text


def test_without_its_dependencies_the_command_says_so():
    code = "import sys; sys.modules['typer'] = None; from issue_sim.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (done.returncode, "needs typer" in done.stderr) == (2, True)


@pytest.mark.parametrize("name", ["ci", "llm", "release"])
def test_the_shipped_models_keep_up_and_fit_a_terminal(command, name):
    text = command("run", ROOT / "models" / f"{name}.toml", "--replications", 2, "--no-gains")
    assert "Overloaded" not in text
    assert all(len(line) <= 80 for line in text.splitlines() if "  " in line)


def test_labels_stay_text(command):
    label, port = "[bold]a[/red] :smile: \x1b[2J\r\n\u202e", "[/]\x07"
    ops = {label: {"port": port, "duration": 1, "count": 2, "fails": 0.5}}
    model = {"name": label, "ports": {port: {"slots": 1}}, "ops": ops}
    Path("m.json").write_text(json.dumps(model))
    text = command("run", "m.json", "--replications", 4)
    text += command("sweep", "m.json", "--vary", f"{port}=1,2", "--replications", 4)
    text += command("run", "m.json", "--slots", "\x1b[2J=1", exits=2)
    assert r"[bold]a[/red] :smile: \x1b[2J\r\n\u202e" in text and r"[/]\x07" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.toml", "absent.toml"),
        ("run .", "cannot be read"),
        ("run model.toml --slots q=1", "unknown port 'q'"),
        ("run model.toml --slots p=0", "1 or more"),
        ("run model.toml --slots p=1..3", "one size"),
        ("run model.toml --seed -1", "--seed"),
        ("run model.toml --trace model.toml", "also an input"),
        ("run model.toml --trace out --html out", "another output"),
        ("run model.toml --html no/such/page.html", "does not exist"),
        ("run model.toml --trace .", "folder"),
        ("run model.toml --column name", "ROLE=HEADER"),
        ("run model.toml --date-order ydm", "dmy, mdy or ymd"),
        ("run model.toml --dask=", "scheduler's address"),
        ("sweep model.toml", "--vary"),
        ("sweep model.toml --vary p=1..20000", "at most 10,000"),
        ("plan model.toml", "--target"),
        ("plan model.toml --target p95<=3furlongs", "unknown unit"),
        ("rehearse model.toml --speed 0", "--speed"),
        ("rehearse model.toml --speed nan", "--speed"),
        ("report model.toml", "line 2"),
        ("report model.toml --perfetto model.toml", "also an input"),
        ("report absent.jsonl", "absent.jsonl: No such file"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_writes_nothing(command, model, arguments, cause):
    before = model.read_text()
    assert cause in command(*arguments.split(), exits=2)
    assert (os.listdir(), model.read_text()) == (["model.toml"], before)


def test_starting_the_command_loads_nothing_heavy():
    code = "import sys, issue_sim.cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "scipy", "plotly", "distributed", "simpy", "anyio"} & set(loaded)
