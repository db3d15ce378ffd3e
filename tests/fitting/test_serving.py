"""Simulate, fit, simulate: each rule of serving, branching, nesting and undoing comes back."""

import pytest
from pytest import approx

import issue_runtime as issue
import issue_sim
from issue_sim.conformance.choices import model_keys
from tests.engines.reading import noted
from tests.fitting.records import fitted, lognormal, op, seconds

WORK = lognormal(1, 2)


def stream(ops, ports=None, rate=1, runs=200, inner=None, **keys):
    workload = {"ops": ops, "arrivals": {"rate": rate, "runs": runs}, **keys}
    workloads = {"workloads": {"main": workload, **inner}} if inner else workload
    return issue_sim.from_dict({"ports": ports or {"p": {"slots": 8}}, **workloads})


def refit(model):
    return fitted(issue_sim.simulate(model))


def figures(model, **slots):
    """The mean time of the outermost runs, and the share of them that succeed."""
    replications = 3 if model.runs_played < 1_000 else 1  # A fitted model plays long ones.
    played = issue_sim.run(model, slots=slots, gains=False, replications=replications, workers=1)
    return played.wall.mean, played.shares.get("succeeded", 0)


def test_limits_and_several_ports_come_back_as_they_were():
    rate = {"limit": 900, "per": "1m", "unit": "tokens", "reserve": 0.2}
    ports = {"p": {"slots": 4, "per_key": 2, "max_pending": 0}, "q": {"slots": 3, "rates": [rate]}}
    terms = {"port": ["p", "q"], "max_wait": "5s", "priority": -1, "spend": {"tokens": 2}}
    keys = refit(stream({"a": op("1s", **terms)}, ports, runs=30, deadline="9s")).keys
    assert keys["ops"] == {"a": op("1s", **terms)}
    assert keys["deadline"] == "9s"
    for name, port in ports.items():
        assert port.items() <= keys["ports"][name].items()


def test_large_tenants_keep_their_names_and_small_ones_their_number():
    tenants = {"big": 0.7, "small": {"share": 0.3, "keys": 20}}
    found = refit(stream({"a": op(WORK)}, tenants=tenants)).keys["tenants"]
    others = {"share": approx(0.3, abs=0.06), "keys": approx(20, abs=2)}
    assert found == {"big": approx(0.7, abs=0.06), "other keys": others}


@pytest.mark.parametrize(
    ("port", "terms", "keys"),
    [({"max_pending": 2}, {}, {}), ({}, {"max_wait": 2}, {}), ({}, {}, {"deadline": 5})],
)
def test_runs_that_were_turned_away_are_demand(port, terms, keys):
    ops = {"a": op(WORK, **terms), "b": op(WORK, "open", deps="a")}
    model = stream(ops, {"p": {"slots": 2, **port}}, rate=2.5, **keys)
    fit = refit(model)
    assert "fails" not in fit.keys["ops"]["a"]
    assert "abort_at" not in fit.keys
    assert figures(model)[1] < 0.8
    assert figures(fit.model, p=6) == approx(figures(model, p=6), rel=0.1)


def test_a_batch_takes_longer_with_each_op():
    batch = {"size": 8, "max_wait": "1s", "per_item": "100ms", "name": "embed"}
    model = stream({"a": op(lognormal(0.5, 0.7), batch=batch)}, rate=5)
    fit = refit(model)
    found = fit.keys["ops"]["a"]["batch"]
    assert {**found, "per_item": "100ms"} == batch
    assert seconds(found["per_item"]) == approx(0.1, rel=0.2)
    assert figures(fit.model, p=1) == approx(figures(model, p=1), rel=0.15)


def test_batches_of_one_size_cannot_show_how_their_time_grows():
    batch = {"size": 4, "max_wait": 1, "per_item": 1}
    fit = refit(stream({"a": op(2, count=4, batch=batch)}, rate=0.1, runs=20))
    assert fit.keys["ops"]["a"]["duration"] == "6s"
    assert noted(fit, "show no growth with size")


def test_batches_of_two_sizes_show_how_their_time_grows():
    def recorded(size, first):
        ops = {"a": op(2, count=4, batch={"size": size, "max_wait": 1, "per_item": 1})}
        arrivals = {"every": 20, "first": first, "runs": 10}
        return issue_sim.simulate(
            issue_sim.from_dict({"ports": {"p": {}}, "ops": ops, "arrivals": arrivals})
        )

    model = fitted([*recorded(2, 0), *recorded(4, 200)]).model
    assert figures(model.with_keys({"ops.a.batch.size": 1})) == (3, 1)


def test_branches_come_back():
    ops = {
        "check": op(1, when=0.3),
        "local": op(3),
        "ask": op(2, after=["check"], fails=0.25, fallback="local"),
        "tidy": op(1, deps=["ask"], always=True),
    }
    found = refit(stream(ops)).keys["ops"]
    assert found == {
        "check": op("1s", when=approx(0.3, abs=0.06)),
        "local": op("3s"),
        "ask": op("2s", after=["check"], fails=approx(0.25, abs=0.06), fallback="local"),
        "tidy": op("1s", deps=["ask"], always=True),
    }


def test_undo_settings_and_times_come_back(monkeypatch):
    monkeypatch.undo()  # A brief check is too noisy for this.
    undo = {"parallel": True, "retry": {"attempts": 3, "backoff": "1s"}, "timeout": "9s"}
    ops = {"book": op(1, undo=2, undo_fails=0.3), "pay": op(1, deps=["book"], fails=0.5)}
    keys = refit(stream(ops, {"p": {"slots": 6}}, undo=undo, on_fault="cancel")).keys
    assert (keys["undo"], keys["on_fault"]) == (undo, "cancel")
    assert keys["ops"]["book"] == op("1s", undo="2s", undo_fails=approx(0.3, abs=0.07))


def test_a_run_that_faults_suspend_is_resumed_as_often_as_it_was():
    settings = {"on_fault": "suspend", "max_resumes": 1, "pause_for": "4s"}
    keys = refit(stream({"a": op(1, fails=0.5)}, runs=100, **settings)).keys
    assert settings.items() <= keys.items()


@pytest.mark.parametrize("inside", [{}, {"window": 3}, {"window": 3, "ordered": True}])
def test_nested_runs_are_part_of_their_parent(inside):
    turns = {"dist": "uniform", "min": 2, "max": 9}
    agent = op("1s", "open", run=["think", "act"], turns=turns, **inside)
    inner = {"think": {"ops": {"llm": op(WORK)}}, "act": {"ops": {"tool": op(2, "open")}}}
    model = stream({"agent": agent}, rate=0.2, runs=60, inner=inner)
    traces = issue_sim.simulate(model)
    fit = fitted(traces)
    assert (fit.runs, fit.keys["workloads"]["main"]["ops"]) == (60, {"agent": agent})
    assert figures(fit.model, p=3) == approx(figures(model, p=3), rel=0.15)
    assert issue_sim.backtest(traces).median_error == 0


def test_a_loop_of_turns_on_the_runtime_can_be_sized():
    async def main():
        llm, traces = issue.Port(2, name="llm"), []

        async def agent(ctx):
            for _ in range(3):
                turn = {"ask": issue.op(lambda ctx: issue.testing.sleep(2), port=llm)}
                traces.append((await issue.retire(turn)).trace)

        for _ in range(4):
            traces.append((await issue.retire({"agent": issue.op(agent, port=issue.OPEN)})).trace)
        return traces

    fit = fitted([*issue.testing.run(main()), *issue.testing.run(main())])
    assert (fit.runs, next(fit.model.ops()).turns.value) == (8, 3)
    assert figures(fit.model) == (6, 1)


def test_whatever_a_model_can_do_can_be_fitted_and_backtested():
    for seed in range(20):
        try:
            traces = issue_sim.simulate(issue_sim.from_dict(model_keys(seed)))
        except issue_sim.InputError:  # Its runs deadlock.
            continue
        assert fitted(traces).runs == len(issue_sim.backtest(traces).runs), seed


def test_unnamed_ports_that_serve_like_ops_are_two_ports():
    async def main():
        ports = [issue.Port(1), issue.Port(7)] * 3
        graphs = [{"call": issue.op(lambda ctx: issue.testing.sleep(1), port=p)} for p in ports]
        return [(await issue.retire(graph)).trace for graph in graphs]

    traces = issue.testing.run(main())
    model = fitted(traces).model
    assert sorted(model.ports[each.port].slots for each in model.ops()) == [1, 7]
    assert [each.count for each in model.ops()] == [None, None]


def test_an_op_that_each_graph_renames_is_one_op():
    async def summarize(ctx):
        await issue.testing.sleep(2)

    async def main():
        names = [first + second for first in "ghijklmn" for second in "opqrstuv"]
        graphs = [{name: issue.op(summarize, port=issue.OPEN)} for name in names]
        return [(await issue.retire(graph)).trace for graph in graphs]

    fit = fitted(issue.testing.run(main()))
    assert list(fit.keys["ops"].values()) == [op("2s", "open")]
    assert fit.agreement[0].runs == 64


def test_a_bucket_and_a_cap_on_batches_come_back():
    rates = [{"limit": 600, "per": "1m", "unit": "tokens", "burst": 50}]
    batch = {"size": 8, "max_wait": "1s", "max_spend": {"tokens": 30}, "name": "a"}
    ops = {"a": op("1s", count=12, spend={"tokens": 10}, batch=batch)}
    keys = refit(stream(ops, {"p": {"slots": 2, "rates": rates}}, runs=1)).keys
    assert (keys["ports"]["p"]["rates"], keys["ops"]) == (rates, ops)


def test_a_computed_claim_is_a_distribution():
    slots = {"dist": "uniform", "min": 1, "max": 4}
    assert refit(stream({"a": op(WORK, slots=slots)})).keys["ops"]["a"]["slots"] == slots


def test_several_pauses_suspend_a_run_once():
    ops = {name: op("1s", pauses=True) for name in "ab"} | {"c": op("1s", deps=["a", "b"])}
    fit = refit(stream(ops, runs=1, pause_for="9s"))
    assert (fit.keys["ops"], fit.agreement[0].simulated_mean) == (ops, 11)
