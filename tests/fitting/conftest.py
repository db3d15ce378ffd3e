import pytest

from tests.cli.conftest import command

__all__ = ["command"]


@pytest.fixture(autouse=True)
def brief_simulations(monkeypatch):
    """`fit` simulates each model for a second or two, and no test here needs that precision."""
    monkeypatch.setattr("issue_sim.fitting.checks.agreement._EFFORT", 2_000)
    monkeypatch.setattr("issue_sim.fitting.keys.arrivals._STREAM_RUNS", 200)
