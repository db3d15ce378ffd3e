import json

import pandas as pd
import pytest

import issue_sim
from issue_sim import from_dict
from issue_sim.planning import what_if
from tests.planning.models import exponential, graham, one_op, queue


def diamond(slots=2):
    ops = {
        "a": {"port": "open", "duration": 1},
        "short": {"port": "p", "duration": 2, "deps": ["a"]},
        "long": {"port": "p", "duration": 5, "deps": ["a"]},
        "z": {"port": "open", "duration": 4, "deps": ["short", "long"]},
    }
    return from_dict({"ports": {"p": {"slots": slots}, "idle": {"slots": 1}}, "ops": ops})


def saved(analysis):
    return {gain.change: gain.mean for gain in analysis.gains}


def test_one_fixed_run_is_simulated_once_and_accounted_for_exactly():
    analysis = issue_sim.run(diamond(1), replications=50)
    assert (analysis.replications, analysis.runs, analysis.wall.intervals) == (1, 1, {})
    assert analysis.wall.mean == analysis.wall.p50 == analysis.wall.p99 == 12
    assert [step.label for step in analysis.critical_path] == ["a", "long", "z"]
    assert (analysis.path_time.run, analysis.path_time.queue) == (10, 2)
    port = analysis.ports["p"]
    assert (port.utilization, port.queue.mean, port.peak) == (7 / 12, 1, 1)
    assert port.offered_load is None
    assert analysis.ports["open"].utilization is None
    assert analysis.ports["idle"].utilization == 0


def test_gains_are_what_simulating_the_change_saves():
    assert saved(issue_sim.run(diamond(1))) == pytest.approx(
        {
            "one more slot on p": 2,
            "no limit on any port": 2,
            "one more slot on idle": 0,
            "long takes 20% less time": 1,
            "z takes 20% less time": 0.8,
            "short takes 20% less time": 0.4,
            "a takes 20% less time": 0.2,
        }
    )
    assert saved(issue_sim.run(diamond(2)))["short takes 20% less time"] == 0


def test_a_slot_that_slows_the_run_is_a_negative_gain():
    assert saved(issue_sim.run(graham()))["one more slot on p"] == -3


def test_gains_on_a_large_graph_are_bounded_and_say_so(monkeypatch):
    ops = {f"op{n}": {"port": "p", "duration": 1 + n} for n in range(300)}
    model = from_dict({"ports": {"p": {"slots": 4}}, "ops": ops})
    analysis = issue_sim.run(model)
    assert sum(gain.kind == "op" for gain in analysis.gains) == 5
    assert "Of 300 ops" in analysis.notes[0]
    monkeypatch.setattr(what_if, "_MOST_EFFORT", 1000)
    analysis = issue_sim.run(model)
    assert len(analysis.gains) == 2
    assert "2 of 7 changes were simulated" in analysis.notes[-1]


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        (diamond(), "the work on the critical path, most of all long (50% of the time)"),
        (one_op(1, 1, count=10), "waiting for a slot on p, 90% of the time"),
        (
            one_op(9, 1, port={"rates": [{"limit": 2, "per": 10}]}, count=5),
            "waiting for the rate of 2 issues per 10s on p",
        ),
        (one_op(9, 1, settings={"window": 1}, count=5), "held by the window"),
        (one_op(1, 1, fails=True, retry={"attempts": 2, "backoff": 9}), "backing off"),
        (one_op(1, 1, effects=[{"commit": 9}]), "committing and undoing effects, 90%"),
    ],
)
def test_the_conclusion_names_what_limits_the_run(model, limit):
    assert limit in issue_sim.run(model, gains=False).conclusion


def test_waiting_is_split_between_the_slots_and_each_rate():
    rates = [{"limit": 100, "per": 10}, {"limit": 20, "per": 10, "unit": "tokens"}]
    # They issue at 0, 1 and 10: the third waits 2 for the slot, and then 8 for tokens.
    analysis = issue_sim.run(one_op(1, 1, port={"rates": rates}, count=3, spend={"tokens": 10}))
    port = analysis.ports["p"]
    assert (port.queue.for_slots, port.queue.for_rates) == pytest.approx((3 / 3, 8 / 3))
    assert [rate.wait for rate in port.rates] == pytest.approx([0, 8 / 3])
    assert [rate.utilization for rate in port.rates] == [3 / 200, 30 / 40]
    assert "10% more than 20 tokens per 10s on p" in saved(analysis)


def test_the_warm_up_loads_the_port_but_is_left_out_of_the_figures():
    analysis = issue_sim.run(one_op(1, 10, {"at": [0, 1, 2], "warmup": 1}))
    assert (analysis.runs, analysis.wall.mean, analysis.wall.max) == (2, 23.5, 28)
    assert analysis.ports["p"].utilization == 1
    assert analysis.ports["p"].queue.mean == 13.5


def test_failed_and_aborted_runs_are_timed_and_their_shares_stated():
    duration = {"dist": "uniform", "min": 0, "max": 10}
    arrivals = {"every": 100, "runs": 400}
    model = one_op(1, duration, arrivals, settings={"abort_at": 8}, fails=0.25)
    analysis = issue_sim.run(model, replications=5, gains=False)
    assert analysis.wall.mean == pytest.approx(5, rel=0.05)
    assert analysis.shares["failed"] == pytest.approx(0.25, abs=0.03)
    assert analysis.shares["aborted"] == pytest.approx(0.75 * 0.2, abs=0.03)
    assert "do not succeed" in analysis.conclusion


def test_each_op_has_its_share_of_the_critical_paths():
    ops = {
        "fixed": {"port": "open", "duration": 3},
        "random": {"port": "open", "duration": {"dist": "uniform", "min": 0, "max": 4}},
    }
    model = from_dict({"ops": ops, "arrivals": {"every": 10, "runs": 500}})
    analysis = issue_sim.run(model, replications=3, gains=False)
    critical = {op.label: op.critical for op in analysis.ops}
    assert critical == pytest.approx({"fixed": 0.75, "random": 0.25}, abs=0.03)


STREAM = {"every": 1, "runs": 100}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (one_op(2, 3, STREAM), "150% of what 2 slots on p can serve"),
        (one_op(2, 3, STREAM, settings={"abort_at": 4}), "150%"),
        (one_op(9, 1, STREAM, port={"rates": [{"limit": 5, "per": 10}]}), "200% of what the rate"),
        (one_op(1, 1.01, STREAM), "101%"),
        (queue(1, 1, 1, 100), "100%"),
    ],
    ids=["slots", "shed by aborts", "rate", "barely", "random at exactly full load"],
)
def test_overload_is_named_and_no_percentile_is_passed_off_as_steady(model, cause):
    analysis = issue_sim.run(model, replications=3)
    assert analysis.overloaded and analysis.ports["p"].overloaded
    assert analysis.conclusion.startswith("Overloaded") and cause in analysis.conclusion
    assert (analysis.wall.steady, analysis.wall.intervals, analysis.gains) == (False, {}, ())


def test_claims_that_do_not_pack_overload_a_port_below_its_size():
    ops = {"job": {"port": "p", "duration": 1.2, "slots": 3}}
    model = from_dict({"ports": {"p": {"slots": 4}}, "ops": ops, "arrivals": STREAM})
    analysis = issue_sim.run(model)
    assert analysis.ports["p"].offered_load == pytest.approx(0.9)
    assert analysis.overloaded
    assert not issue_sim.run(model, slots={"p": 6}).overloaded


@pytest.mark.parametrize(
    "model", [one_op(2, 2, STREAM), one_op(1, 5, {"at": [0, 0, 1, 2]}), one_op(1, 1, count=50)]
)
def test_a_port_that_just_keeps_up_or_a_finite_burst_is_no_overload(model):
    assert not issue_sim.run(model, gains=False).overloaded


def test_a_claim_that_can_never_fit_is_pointed_out():
    model = from_dict(
        {"ports": {"p": {"slots": 1}}, "ops": {"a": {"port": "p", "slots": 2, "duration": 1}}}
    )
    analysis = issue_sim.run(model)
    assert "ends failed" in analysis.conclusion
    assert "claims 2 slots on p, which has only 1" in analysis.notes[0]


def test_workloads_have_figures_of_their_own_and_their_loads_add_up():
    def workload(duration, every, runs):
        ops = {"job": {"port": "p", "duration": duration}}
        return {"ops": ops, "arrivals": {"every": every, "runs": runs}}

    workloads = {"quick": workload(1, 2, 100), "slow": workload(5, 10, 10)}
    analysis = issue_sim.run(from_dict({"ports": {"p": {"slots": 2}}, "workloads": workloads}))
    assert {name: runs.wall.mean for name, runs in analysis.workloads.items()} == {
        "quick": 1,
        "slow": 5,
    }
    assert analysis.ports["p"].offered_load == pytest.approx(0.5)
    assert saved(analysis)["slow: job takes 20% less time"] == 1
    assert any("Runs of slow stop arriving" in note for note in analysis.notes)


def test_a_batch_beside_a_stream_is_no_offered_load_and_that_is_said():
    ops = {"job": {"port": "p", "duration": 1}}
    workloads = {"live": {"ops": ops, "arrivals": STREAM}, "batch": {"ops": ops}}
    analysis = issue_sim.run(from_dict({"ports": {"p": {"slots": 2}}, "workloads": workloads}))
    assert analysis.ports["p"].offered_load == pytest.approx(0.5)
    assert "leaves out batch" in analysis.notes[0]


def test_a_fitted_model_says_when_it_leaves_the_recorded_range():
    model = one_op(4, 1, port={"recorded_slots": [4, 8]})
    assert not issue_sim.run(model).notes
    assert "recorded at 4 to 8 slots" in issue_sim.run(model, slots={"p": 2}).notes[0]
    assert "recorded at 4 to 8 slots" in issue_sim.sweep(model, {"p": [8, 9]}).notes[0]


def test_a_tail_with_too_few_runs_in_it_gets_no_interval():
    wall = issue_sim.run(one_op(1, exponential(1)), replications=100, gains=False).wall
    assert set(wall.intervals) == {"mean", "p50", "p95"}


def test_the_material_for_pictures_agrees_with_the_figures():
    analysis = issue_sim.run(queue(1, exponential(1), 0.5, 200), replications=1, gains=False)
    assert sum(analysis.histograms[None].counts) == analysis.runs == 180
    assert [example.trace.wall_ns / 1e9 for example in analysis.examples] == [
        analysis.wall.p50,
        analysis.wall.p95,
    ]
    busy = analysis.load["p"].busy
    assert sum(busy) / len(busy) == pytest.approx(analysis.ports["p"].busy, rel=1e-4)


def test_results_drop_into_json_and_data_frames():
    analysis = issue_sim.run(diamond(1))
    assert json.loads(json.dumps(analysis.to_dict())) == analysis.to_dict()
    assert pd.DataFrame(analysis.rows()).set_index("port").loc["p", "queue.mean"] == 1
    assert list(pd.DataFrame(analysis.rows("ops"))["label"]) == ["long", "z", "a", "short"]
    assert pd.DataFrame(analysis.rows("gains"))["mean"].max() == 2
    assert list(pd.DataFrame(analysis.rows("workloads"))["wall.p95"]) == [12]


def test_work_that_takes_no_time_divides_nothing_by_zero():
    analysis = issue_sim.run(one_op(1, 0, count=3))
    assert (analysis.wall.mean, analysis.ports["p"].utilization) == (0, 0)
    assert issue_sim.run(one_op(1, 1, count=0)).wall.mean == 0


@pytest.mark.parametrize(
    ("slots", "window", "limit"),
    [
        (2, 3, "is waiting for a slot on p: lifting that would save 33% of"),
        (3, 2, "is being held by the window: lifting that would save 33% of"),
        (
            2,
            2,
            "the window and waiting for a slot on p together: lifting that would save 92% of",
        ),
    ],
)
def test_the_limit_is_the_one_whose_lifting_gains_and_not_where_ops_wait(slots, window, limit):
    analysis = issue_sim.run(one_op(slots, 1, settings={"window": window}, count=24))
    assert analysis.path_time.held > 5 * analysis.path_time.queue
    assert limit in analysis.conclusion
    assert saved(analysis)["twice the window"] == (4 if window < slots else 0)


def test_replications_that_all_agree_give_no_interval():
    analysis = issue_sim.run(queue(50, 4.05, 1, 100), replications=6)
    assert analysis.wall.intervals == {}
    assert [gain.interval for gain in analysis.gains] == [None] * len(analysis.gains)


def test_a_tail_made_of_few_long_queues_has_no_upper_end_and_that_is_said():
    analysis = issue_sim.run(queue(1, exponential(1), 0.85, 300), replications=3, gains=False)
    assert analysis.wall.intervals["p99"][1] == float("inf")
    assert any("Too few slow runs" in note and "p99" in note for note in analysis.notes)
