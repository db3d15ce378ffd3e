"""What `fit` says of single ops, from traces."""

from statistics import fmean

import pytest
from pytest import approx

import issue_sim
from issue_spec import Trace
from tests.fitting.histories import history
from tests.fitting.records import (
    S,
    fitted,
    lognormal,
    one_after_another,
    op,
    repeated,
    seconds,
    simulated,
)


def test_a_model_with_nothing_random_comes_back_key_for_key():
    ports = {"p": {"slots": 3, "rates": [{"limit": 900, "per": "1m", "unit": "tokens"}]}}
    retry = {"attempts": 3, "backoff": "1.5s", "factor": 3, "max_backoff": "4s", "jitter": 0.5}
    ops = {
        "a": op("2s", "open", pauses=True),
        "b": op("250ms", deps=["a"], count=7, tolerant=True, slots=2, spend={"tokens": 120}),
        "c": op("1h30m", deps=["a"], priority=4, timeout="2h", retry=retry),
        "d": op("1s", deps=["b", "c"], effects=[{"prepare": "20ms", "commit": "5ms"}]),
    }
    settings = {"name": "job", "on_fault": "halt", "window": 5, "pause_for": "2m", "ops": ops}
    fit = fitted(simulated(ports=ports, **settings))
    assert fit.keys == {**settings, "ports": {"p": {**ports["p"], "recorded_slots": [3, 3]}}}
    assert fit.agreement[0].error == 0


def test_waiting_is_no_part_of_a_duration():
    assert fitted(simulated({"a": op(count=30)}, slots=1)).keys["ops"]["a"]["duration"] == "1s"


def test_widths_and_rates_of_failure_are_recovered(monkeypatch):
    monkeypatch.undo()  # A brief check is too noisy for this.
    count = {"dist": "uniform", "min": 10, "max": 30}
    truth = op(lognormal(4, 9), count=count, fails=0.2, retry={"attempts": 9})
    fit = fitted(repeated({"a": truth}, 100))
    a = fit.keys["ops"]["a"]
    assert a["count"] == count
    assert a["fails"] == approx(0.2, abs=0.03)
    assert (seconds(a["duration"]["p50"]), seconds(a["duration"]["p95"])) == approx((4, 9), 0.05)
    assert not a.keys() & {"weights", "fails_after"}


def test_quick_failures_do_not_shorten_the_work():
    traces = repeated({"a": op(10, count=50, fails=0.3, fails_after="20ms", tolerant=True)}, 4)
    a = fitted(traces).keys["ops"]["a"]
    assert (a["duration"], a["fails_after"]) == ("10s", "20ms")


def test_work_that_hangs_is_a_chance_and_no_duration():
    fit = fitted(repeated({"a": op(1, count=20, timeout=30, times_out=0.1, tolerant=True)}, 30))
    a = fit.keys["ops"]["a"]
    assert (a["duration"], a["timeout"], a["times_out"]) == ("1s", "30s", approx(0.1, abs=0.03))
    assert "fails" not in a


def test_a_timeout_that_cuts_into_the_durations_does_not_bias_them():
    a = fitted(repeated({"a": op(lognormal(4, 9), count=20, timeout=5, tolerant=True)}, 40))
    duration = a.keys["ops"]["a"]["duration"]
    assert (seconds(duration["p50"]), seconds(duration["p95"])) == approx((4, 9), 0.1)


def test_a_deadline_is_found():
    ops = {"a": op(lognormal(4, 9)), "b": op(0, deps="a")}
    assert fitted(repeated(ops, 20, abort_at=5)).keys["abort_at"] == "5s"


def test_an_op_that_never_ran_is_kept_and_named():
    fit = fitted(simulated({"a": op(fails=True), "b": op(deps="a"), "c": op(deps="a", count=2)}))
    assert fit.keys["ops"]["a"] == op("1s", fails=1)
    assert fit.keys["ops"]["b"] == op("0s", deps=["a"])
    assert fit.toml.count("a guess: no attempt ran to its end") == 2


def test_an_effect_that_sometimes_fails_has_its_chance():
    effect = {"prepare": "1s", "commit": "2s", "compensate": "3s", "fails": "commit"}
    a = fitted(repeated({"a": op(effects=[{**effect, "chance": 0.3}])}, 200)).keys["ops"]["a"]
    assert a == op("1s", effects=[{**effect, "chance": approx(0.3, abs=0.07)}])


def test_an_abandoned_pause_comes_back():
    ops = {"a": op(pauses=True), "b": op(deps="a")}
    keys = fitted(simulated(ops, on_pause="abandon", pause_for=9)).keys
    assert (keys["on_pause"], keys["pause_for"]) == ("abandon", "9s")


def test_children_that_always_differ_in_the_same_way_get_weights():
    fit = fitted(repeated({"a": op(lognormal(2, 2.4), count=4, weights=[1, 1, 1, 5])}, 30))
    a = fit.keys["ops"]["a"]
    assert a["weights"] == approx([0.5, 0.5, 0.5, 2.5], rel=0.07)
    walls = [issue_sim.simulate(fit.model, seed)[0].wall_ns / S for seed in range(50)]
    assert fmean(walls) == approx(10, rel=0.05)


def test_a_trace_with_only_the_required_keys_can_be_fitted():
    times = {"ready_ns": 0, "issued_ns": 1_000, "settled_ns": 6_000}
    line = {"format": 1, "started_ns": 0, "wall_ns": 6_000, "status": "succeeded", "primary": None}
    line |= {"ports": {"p": {"slots": 8}}, "issued": ["a"], "settled": ["a"]}
    line |= {"ops": {"a": {"status": "retired", "port": "p", "deps": [], **times}}}
    trace = Trace.from_dict({**line, "prepared": [], "committed": [], "compensated": []})
    assert fitted(trace).keys["ops"] == {"a": op("5us")}


@pytest.mark.parametrize("sizes", [(2, 8), (8, 2)])
def test_the_size_is_the_last_runs_and_the_range_is_kept(sizes):
    traces = list(one_after_another(simulated({"a": op()}, slots)[0] for slots in sizes))
    fit = fitted(traces[::-1])
    assert fit.keys["ports"]["p"] == {"slots": sizes[-1], "recorded_slots": [2, 8]}
    outside = [issue_sim.run(fit.model, slots={"p": slots}, gains=False) for slots in (4, 9)]
    assert ["recorded range" in " ".join(each.notes) for each in outside] == [False, True]


def test_a_run_that_is_slow_throughout_has_a_scale():
    ops = {name: op(lognormal(1, 1.3)) for name in "abc"}
    scale = fitted(repeated(ops, 200, scale=lognormal(1, 2))).keys["scale"]
    assert scale["p95"] / scale["p50"] == approx(2, rel=0.12)


def test_a_slowdown_is_the_ports_and_no_part_of_the_durations(tmp_path, monkeypatch):
    monkeypatch.undo()  # A brief check is too noisy for this.
    keys = fitted(history(tmp_path / "ci.csv", 1, slowdown=0.1, days=1.5)).keys
    assert "scale" not in keys
    (least, _), *_, (most, factor) = keys["ports"]["linux"]["slowdown"].items()
    assert factor == approx((9 + int(most)) / (9 + int(least)), rel=0.15)
