"""A model fails as often as its records did, by formulas or else as recorded."""

import pytest
from pytest import approx

import issue_runtime as issue
import issue_sim
from tests.fitting.records import fitted, lognormal, one_after_another, op, repeated, simulated


def recorded(build, runs):
    async def main():
        return [(await issue.retire({"a": build(run)})).trace for run in range(runs)]

    return issue.testing.run(main())


def failing(error, seconds=1):
    async def work(ctx):
        await issue.testing.sleep(seconds)
        if error:
            raise error

    return work


def success(fit):
    [each] = fit.agreement
    return each.recorded_succeeded, each.simulated_succeeded


@pytest.mark.parametrize("trouble", [failing(ValueError), failing(None, seconds=99)])
def test_errors_that_were_not_retried_are_not_retried_in_the_model(trouble):
    options = {"port": issue.OPEN, "timeout": 5, "retry": issue.Retry(3, on=ConnectionError)}
    traces = recorded(lambda run: issue.op(failing(None) if run % 5 else trouble, **options), 50)
    fit = fitted(traces, replications=10)
    assert fit.keys["ops"]["a"]["not_retried"] == 1
    assert success(fit) == (0.8, approx(0.8, abs=0.06))
    assert issue_sim.backtest(traces).median_error == 0


def test_a_retry_that_the_end_of_the_run_prevented_says_nothing():
    ops = {"a": op(2, fails=True, retry={"attempts": 3})}
    assert "not_retried" not in fitted(simulated(ops, abort_at=1)).keys["ops"]["a"]
    halted = simulated({**ops, "b": op(fails=True)}, on_fault="halt")
    assert "not_retried" not in fitted(halted).keys["ops"]["a"]


def test_a_spend_that_raised_is_a_failure():
    def build(run):
        return issue.op(failing(None), port=issue.OPEN, spend=lambda: {"t": 1 / (run % 2)})

    fit = fitted(recorded(build, 20), replications=10)
    assert success(fit) == (0.5, approx(0.5, abs=0.08))
    assert not any("Options varied" in note for note in fit.notes)


def test_no_fitted_spend_is_too_large_for_its_rate():
    ports = {"p": {"rates": [{"limit": 5_000, "per": 1, "unit": "tokens"}]}}
    traces = repeated({"a": op(count=50, spend={"tokens": lognormal(1e3, 2_250)})}, 8, ports=ports)
    succeeded = [trace for trace in traces if trace.status == "succeeded"]
    assert max(fitted(succeeded).keys["ops"]["a"]["spend"]["tokens"]["samples"]) <= 5_000


def test_the_p95_is_the_one_that_report_gives():
    traces = list(one_after_another(simulated({"a": op(time)})[0] for time in [100, *[1] * 9]))
    assert fitted(traces).agreement[0].recorded_p95 == issue_sim.report(traces).wall.p95 == 100


def test_work_that_fails_on_every_retry_is_kept_as_recorded():
    """A formula would draw each attempt afresh."""
    options = {"port": issue.OPEN, "retry": issue.Retry(3)}
    traces = recorded(lambda run: issue.op(failing(not run % 5 and OSError), **options), 100)
    assert success(fitted(traces)) == (0.8, 0.8)
