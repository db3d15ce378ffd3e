"""`issue-sim conform`."""

import subprocess
import sys
from functools import partial

import pytest

from issue_sim.conformance import Hold, RuntimeBackend


@pytest.fixture
def conform(command):
    return partial(command, "conform")


@pytest.fixture
def the_runtime_ignores_holds(monkeypatch):
    sound = RuntimeBackend.take
    monkeypatch.setattr(
        RuntimeBackend, "take", lambda self, step: [] if type(step) is Hold else sound(self, step)
    )


def test_it_counts_the_cases_that_reached_each_rule(conform):
    apart = [conform("--cases", "1", "--seed", seed, "--json") for seed in "345"]
    whole = conform("--cases", "3", "--seed", "3", "--json")
    assert (whole["cases"], whole["divergence"]) == (3, None)
    assert whole["reached"]
    for rule in [*whole["reached"], *whole["not_reached"]]:
        assert whole["reached"].get(rule, 0) == sum(rule in one["reached"] for one in apart)


def test_it_says_which_rules_few_cases_missed(conform):
    said = conform("--cases", "2")
    assert "agree on 2 cases" in said
    assert "Not reached: " in said


def test_a_divergence_exits_1_with_a_shrunk_case_and_its_seed(conform, the_runtime_ignores_holds):
    result = conform("--json", exits=1)
    seed, message = result["divergence"]["seed"], result["divergence"]["message"]
    assert result["cases"] == seed + 1
    assert message.count("Hold(") == 1
    assert len(message.splitlines()) < 20
    assert message in conform("--seed", str(seed), "--cases", "1", exits=1)


def test_a_back_end_that_raises_has_diverged(conform, monkeypatch):
    monkeypatch.setattr(RuntimeBackend, "take", lambda self, step: {}["oops"])
    assert "KeyError: 'oops'" in conform(exits=1)


def test_no_cases_are_refused_since_they_could_not_fail(conform):
    conform("--cases", "0", exits=2)


def test_it_needs_no_extra():
    program = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from issue_sim.cli.check import conform\n"
        "conform(cases=1)\n"
        "from issue_sim.conformance import models"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "agree on 1 case." in done.stdout
    assert "pip install '.[conformance]'" in done.stderr
