"""A short way through every command and library that we stand on.

CI runs it a second time, with the lowest versions that pyproject.toml allows.
"""

import os

import anyio
import pytest

import issue_runtime as issue
from issue_sim.cli.app import COMMANDS

MODEL = """
ports.p.slots = 2
arrivals = { rate = "60/h", runs = 30 }
ops.a = { port = "p", count = 3, duration = { dist = "exponential", mean = 5 } }
"""
TABLE = "run,name,start,end\n" + "".join(
    f"{day},build,{day} Jan 2025 10:00,{day} Jan 2025 10:0{day}\n" for day in range(1, 5)
)


@pytest.fixture
def typed(command, tmp_path):
    """Calls the command with a line as it is typed, beside `model.toml`."""
    (tmp_path / "model.toml").write_text(MODEL)
    return lambda line, exits=0: command(*line.split(), exits=exits)


def test_every_command_has_help(typed):
    assert all("--json" in typed(f"{each.__name__} --help") for each in COMMANDS)


def test_a_model_goes_to_traces_and_back(typed):
    assert "p95" in typed("run model.toml --replications 2 --trace runs.jsonl --html run.html")
    assert os.path.getsize("run.html")
    assert typed("check runs.jsonl").startswith("No violations in 30 runs")
    assert typed("report runs.jsonl --json")["wall"]["mean"] > 0
    assert "30 recorded runs" in typed("fit runs.jsonl --output fitted.toml")
    assert "Use 1 slot" in typed("plan fitted.toml --target p95<=1h --replications 2")


def test_a_table_with_dates_is_read(typed, tmp_path):
    (tmp_path / "jobs.csv").write_text(TABLE)
    assert "Over 4 runs" in typed("backtest jobs.csv")


def test_bad_input_gets_a_message(typed, tmp_path):
    (tmp_path / "bad.toml").write_text(MODEL.replace("count = 3", 'count = "x"'))
    assert "ops.a.count" in typed("run bad.toml", exits=2)
    assert "--replications" in typed("run model.toml --replications many", exits=2)
    assert "--slots" in typed("run model.toml --slots", exits=2)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_runtime_runs_on_an_adopted_limiter(backend):
    async def main():
        port = issue.Port.adopt(anyio.CapacityLimiter(1))
        slow = issue.op(lambda ctx: anyio.sleep(60), port=port, timeout=0.001)
        graph = {"slow": slow, "thread": issue.op(issue.in_thread(int), port=port)}
        return await issue.retire(graph)

    outcome = anyio.run(main, backend=backend)
    assert (type(outcome["slow"].error), outcome["thread"].value) == (TimeoutError, 0)
