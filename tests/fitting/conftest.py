import pytest


@pytest.fixture(autouse=True)
def brief_simulations(monkeypatch, request):
    """`fit` simulates its formulas for a second or two, which only the tests of answers need."""
    if request.path.name != "test_answers.py":
        monkeypatch.setattr("issue_sim.fitting.checking._EFFORT", 4_000)
