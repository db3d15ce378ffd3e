"""The tables of a playing, and the figures that come from them."""

from dataclasses import replace
from math import inf

import pytest

import issue_sim
from issue_sim.backends.rehearsal import rehearse_runs
from issue_sim.backends.simulator import play_runs
from issue_sim.conformance.choices import model_keys
from issue_sim.measure import Demand, Experiment, Workers, analyse_model, tabulate
from issue_sim.model import PortModel, RunScript, Script, Workload, from_dict
from issue_spec import PathStep, Timing
from issue_spec.machine import Graph

S = 10**9


def experiment(model, replications=1, **how):
    return replace(Experiment.of(model, 0, replications, Workers(None, 1, None)), **how)


def analysed(model, **how):
    trial = experiment(model, **how)
    measured = trial.measure("", model, in_detail=True)
    return analyse_model(model, measured, Demand.of(trial, measured), 0)


def numbers(data):
    if isinstance(data, dict | list):
        parts = [data[key] for key in sorted(data)] if isinstance(data, dict) else data
        return [number for part in parts for number in numbers(part)]
    return [data] if isinstance(data, int | float) else []


@pytest.mark.parametrize("seed", range(40))
def test_the_machines_lists_and_the_traces_give_the_same_figures(seed):
    model = from_dict(model_keys(seed))
    figures = []
    for how in ({}, {"play": play_runs}):
        analysis = analysed(model, **how)
        ops = tuple(sorted(analysis.ops, key=lambda op: (str(op.workload), op.label)))
        figures.append(numbers(replace(analysis, ops=ops, critical_path=()).to_dict()))
    assert figures[0] == pytest.approx(figures[1], abs=1e-6)


def test_replications_on_one_clock_add_up_to_what_they_do_alone():
    port = {"autoscale": {"max": 3, "startup": 1, "idle": 2}, "rates": [{"limit": 4, "per": 9}]}
    ops = {"a": {"port": "p", "count": 7, "duration": {"dist": "exponential", "mean": 2}}}
    model = from_dict({"ports": {"p": port}, "ops": ops})
    trial = experiment(model, 99)
    [together] = trial.measure_all(None, [model], range(40), in_detail=True)
    singly = [next(trial.measure_all(None, [model], [n], in_detail=True)) for n in range(40)]
    for number, one in enumerate(singly):
        assert together.bills[number] == pytest.approx(one.bills[number])
    for name in ("busy_area", "size_area", "queue_area", "slot_wait_ns"):
        parts = [getattr(one.detail.ports["p"], name) for one in singly]
        assert getattr(together.detail.ports["p"], name) == pytest.approx(sum(parts))


@pytest.mark.parametrize("player", [None, play_runs, lambda script: rehearse_runs(script, None)])
def test_a_hold_is_the_wait_of_its_op_and_no_op_itself(player):
    graph = Graph([(), (0,), (1,)])
    held = Workload("w", graph, ["delay", "hold", "a"], ["open", "open", "p"], holds={0: -1, 1: 2})

    class Held(issue_sim.Model):
        def script(self, seed=0, replication=0):
            return Script(self.ports, [RunScript(0, held, [5 * S, 3 * S, 2 * S])])

    ports = {"p": PortModel(1), "open": PortModel()}
    model = Held("w", ports, ())
    trial = Experiment(model, 0, 1, 1, Workers(None, 1, None), (None,), player)
    measured = trial.measure("", model, in_detail=True)
    [op] = (analysis := analyse_model(model, measured, Demand(), 0)).ops
    assert (op.label, op.queue, op.run, op.on_path) == ("a", 3, 2, 10)
    assert analysis.critical_path == (PathStep("a", Timing(held=5, queue=3, run=2)),)
    assert list(analysis.examples[0].trace.ops) == ["a"]
    assert (analysis.ports["p"].queue.mean, measured.waits().all.mean) == (3, 3)


def test_an_ops_wait_is_that_of_all_its_attempts_and_giving_up_is_a_miss():
    ops = {
        "retried": {"port": "p", "duration": 2, "fails": True, "retry": {"attempts": 2}},
        "second": {"port": "p", "duration": 3},
        "both": {"port": ["p", "q"], "duration": 1},
        "impatient": {"port": "p", "duration": 1, "max_wait": 1},
        "free": {"port": "q", "duration": 1},
    }
    model = from_dict({"ports": {"p": {"slots": 1}, "q": {"slots": 2}}, "ops": ops})
    measured = experiment(model, waits=(None, "p", "q")).measure("", model)

    def waits(port):
        times = measured.waits(port).all
        return [times.quantile((n + 1) / times.count, misses=True) for n in range(times.count)]

    assert (waits(None), waits("p"), waits("q")) == ([0, 2, 4, 5, inf], [2, 4, 5, inf], [0, 5])


@pytest.mark.parametrize(
    ("keys", "is_miss"),
    [({}, False), ({"deadline": 0.5}, True), ({"ops.a.slots": 2}, True)],
)
def test_a_recorded_failure_is_a_miss_only_for_lack_of_capacity(keys, is_miss):
    ops = {"a": {"port": "p", "duration": 1, "fails": True}}
    model = from_dict({"as_recorded": True, "ports": {"p": {"slots": 1}}, "ops": ops})
    assert tabulate(model.with_keys(keys).script()).runs.succeeded.tolist() == [not is_miss]


def test_the_demand_needs_no_second_playing_unless_work_was_cut_short():
    def playings(**op):
        ops = {"a": {"port": "p", "duration": 2, **op}}
        keys = {"ports": {"p": {"slots": 1}}, "ops": ops, "arrivals": {"every": 1, "runs": 50}}
        scripts = []
        analysis = analysed(from_dict(keys), play=lambda s: scripts.append(s) or play_runs(s))
        return len(scripts), analysis.ports["p"].offered_load

    assert (playings(), playings(max_wait=1)) == ((1, 2), (2, 2))


def test_an_op_that_never_joins_the_queue_does_not_lower_the_mean_wait():
    work = {"port": "p", "duration": 2}
    ops = {
        "first": work,
        "second": work,
        "wide": work | {"slots": 5, "count": 2, "tolerant": True},
    }
    model = from_dict({"ports": {"p": {"slots": 1}}, "ops": ops})
    for analysis in issue_sim.run(model, gains=False), issue_sim.report(issue_sim.simulate(model)):
        assert analysis.ports["p"].queue.mean == (0 + 2) / 2


def test_one_long_replication_shows_its_progress():
    keys = {"ops": {"a": {"port": "open", "duration": 1}}, "arrivals": {"every": 1, "runs": 20_000}}
    model, heard = from_dict(keys), []
    workers = Workers(None, 1, lambda stage, done: heard.append(done))
    Experiment.of(model, 0, None, workers).measure("Simulating", model)
    assert heard == sorted(heard)
    assert any(0 < done < 1 for done in heard)


def test_a_port_that_only_some_runs_of_an_op_need_has_their_mean_wait():
    def recorded(port, at):
        keys = {"ops": {"a": {"port": ["p", port], "duration": 2}}, "arrivals": {"at": at}}
        return issue_sim.simulate(from_dict(keys | {"ports": {"p": {}, port: {"slots": 1}}}))

    ports = issue_sim.report(recorded("acme", [0]) + recorded("zenith", [9, 9])).ports
    assert (ports["acme"].queue.mean, ports["zenith"].queue.mean) == (0, 1)
