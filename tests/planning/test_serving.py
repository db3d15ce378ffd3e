"""Tenants, shedding, batches, streams, and ops on several ports."""

import json

import pytest

import issue_sim
from issue_sim import InputError, from_dict
from issue_sim.conformance.choices import model_keys
from tests.planning.models import erlang_b, exponential, one_op

NO_QUEUE = one_op(2, exponential(1), {"rate": 3, "runs": 150, "warmup": 10}, {"max_pending": 0})


def test_a_port_that_sheds_is_not_overloaded_and_sheds_what_erlang_b_says():
    analysis = issue_sim.run(NO_QUEUE, replications=10, gains=False)
    assert not analysis.overloaded and analysis.ports["p"].offered_load > 1.4
    assert analysis.shed == analysis.shares["failed"] == pytest.approx(erlang_b(2, 3), abs=0.03)
    assert "are shed" in analysis.conclusion


def test_a_plan_takes_a_target_on_the_share_shed():
    assert erlang_b(5, 3) > 0.1 > 0.06 > erlang_b(6, 3)
    plan = issue_sim.plan(NO_QUEUE, "shed<=8%", replications=5)
    [verdict] = plan.confirmation.verdicts
    assert plan.slots == {"p": 6}
    assert verdict.interval[0] < erlang_b(6, 3) < verdict.interval[1]
    assert "the share shed is" in plan.conclusion
    assert json.loads(json.dumps(plan.to_dict()))["confirmation"]["verdicts"][0]["met"] is True


def test_a_run_that_fails_by_itself_is_not_shed():
    model = one_op(9, 1, {"every": 1, "runs": 10}, {"max_pending": 0}, fails=True)
    assert issue_sim.run(model).shed == 0


FLOOD = one_op(
    2,
    1,
    {"rate": 6, "runs": 120, "warmup": 20},
    {"max_pending": 4},
    settings={"tenants": {"big": 0.9, "small": 0.1}},
)


def test_each_tenant_has_figures_and_targets_of_its_own():
    tenants = issue_sim.run(FLOOD, replications=4, gains=False).tenants
    assert tenants["big"].shed > 0.6 and tenants["small"].shed < 0.1
    assert tenants["small"].runs == pytest.approx(4 * 10, rel=0.4)
    quiet, everyone = (
        issue_sim.plan(FLOOD, f"{who}p95<=2s", replications=3) for who in ("small:", "")
    )
    assert quiet.slots["p"] < 6 <= everyone.slots["p"]
    assert quiet.confirmation.verdicts[0].target.tenant == "small"
    assert "the p95 of small" in quiet.conclusion


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("smal:p95<=1", "unknown workload or tenant"),
        ("shed<=5", "no share"),
        ("shed<=1s", "no share"),
    ],
)
def test_a_target_that_makes_no_sense_is_refused(target, cause):
    with pytest.raises(InputError, match=cause):
        issue_sim.plan(FLOOD, target)


def test_an_op_on_several_ports_is_load_on_each():
    ops = {"both": {"port": ["a", "b"], "duration": 1}}
    ports = {"a": {"slots": 4}, "b": {"slots": 2}}
    model = from_dict({"ports": ports, "ops": ops, "arrivals": {"every": 1, "runs": 20}})
    ports = issue_sim.run(model).ports
    assert [(use.busy, use.offered_load) for use in ports.values()] == [(1, 0.25), (1, 0.5)]
    assert issue_sim.plan(model.with_traffic(2.5), "max<=1").slots == {"a": 3, "b": 3}


def test_the_port_that_is_full_is_blamed_for_an_op_that_waits_at_two():
    ops = {"both": {"port": ["a", "b"], "duration": 1, "count": 8}}
    analysis = issue_sim.run(
        from_dict({"ports": {"a": {"slots": 8}, "b": {"slots": 1}}, "ops": ops})
    )
    a, b = (use.queue for use in analysis.ports.values())
    assert (a.for_slots, a.for_other, b.for_slots, b.for_other) == (0, 3.5, 3.5, 0)
    assert "waiting for a slot on b" in analysis.conclusion


def batched(size, max_wait, every="250ms", **port):
    batch = {"size": size, "max_wait": max_wait, "per_item": "100ms"}
    return one_op(1, "400ms", {"every": every, "runs": 80}, port, batch=batch)


def test_a_batch_is_one_slot_and_one_request():
    analysis = issue_sim.run(batched(4, 10, rates=[{"limit": 100, "per": 50}]))
    port = analysis.ports["p"]
    assert (port.peak, port.offered_load) == (1, pytest.approx(0.8))
    assert port.utilization == pytest.approx(0.8, abs=0.025)
    assert (port.rates[0].utilization, port.rates[0].offered_load) == pytest.approx((0.2, 0.5))
    assert port.queue.mean == pytest.approx(0.375)
    assert port.queue.other == "a batch to fill" and port.queue.for_other > 0.05


def test_a_port_is_overloaded_only_if_full_batches_cannot_keep_up():
    assert not issue_sim.run(batched(4, 0)).overloaded
    assert issue_sim.run(batched(2, 10)).overloaded


def test_the_size_and_wait_of_a_batch_can_vary():
    vary = {"ops.job.batch.size": [2, 4], "ops.job.batch.max_wait": ["100ms", "5s"]}
    sweep = issue_sim.sweep(batched(1, 0), vary)
    assert [point.overloaded for point in sweep.points] == [True, True, False, False]
    plan = issue_sim.plan(batched(1, 0), "max<=2", vary)
    assert (plan.slots, plan.settings["ops.job.batch.size"]) == ({"p": 1}, 4)


def test_a_plan_that_misses_for_the_wait_of_a_batch_says_so():
    model = one_op(1, 1, {"every": 60, "runs": 10}, batch={"size": 8, "max_wait": 30})
    assert "try a shorter `max_wait`" in issue_sim.plan(model, "max<=5").conclusion
    assert "max_wait" not in issue_sim.plan(one_op(1, 9), "max<=5").conclusion


def test_runs_shed_while_a_batch_fills_are_not_blamed_on_the_critical_path():
    batch = {"size": 8, "max_wait": 30}
    model = one_op(1, 1, {"every": 60, "runs": 10}, batch=batch, max_wait=5)
    assert "slots are not the cause" in issue_sim.plan(model, "shed<=1%").conclusion


def stream(slots, window):
    workloads = {
        "job": {"ops": {"all": {"port": "open", "run": "item", "turns": 12, "window": window}}},
        "item": {"ops": {"embed": {"port": "p", "duration": 1}}},
    }
    return from_dict({"ports": {"p": {"slots": slots}}, "workloads": workloads})


def test_the_runs_of_a_stream_count_as_ops_of_the_run_around_them():
    analysis = issue_sim.run(stream(6, 2))
    assert (analysis.runs, analysis.wall.mean, analysis.ports["p"].busy) == (1, 6, 2)
    assert [op.label for op in analysis.ops] == ["all", "item: embed"]
    assert (
        "What limits it is being held by a stream's window: lifting that would save 67%"
        in analysis.conclusion
    )
    assert "What limits it is waiting for a slot on p" in issue_sim.run(stream(2, 6)).conclusion


def test_it_is_a_streams_own_ops_that_are_made_faster():
    analysis = issue_sim.run(stream(6, 2))
    assert [op.nested for op in analysis.ops] == [False, True]
    faster = {gain.change: gain.mean for gain in analysis.gains if gain.kind == "op"}
    assert faster == {"item: embed takes 20% less time": pytest.approx(1.2)}
    assert (analysis.gains[0].change, analysis.gains[0].mean) == ("twice a stream's window", 3)
    assert "A stream's window may" in issue_sim.plan(stream(6, 2), "max<=5").conclusion


def test_the_waits_of_nested_runs_are_not_passed_off_as_work():
    workloads = {
        "job": {"ops": {"all": {"port": "open", "duration": 99, "run": "item", "turns": 2}}},
        "item": {"ops": {name: {"port": "p", "duration": 1} for name in "ab"}},
    }
    model = from_dict({"ports": {"p": {"slots": 1}}, "workloads": workloads})
    analysis, recorded = issue_sim.run(model), issue_sim.report(issue_sim.simulate(model))
    for conclusion in analysis.conclusion, recorded.conclusion:
        assert "the waits of nested runs count as the work" in conclusion
    assert analysis.gains[0].change == "all's own work takes 20% less time"


@pytest.mark.parametrize(
    "model", [stream(2, 6), one_op(2, 1, {"concurrent": 6, "runs": 40})], ids=["nested", "bare"]
)
def test_a_recorded_stream_keeps_its_port_full_but_is_no_overload(model):
    analysis = issue_sim.report(issue_sim.simulate(model))
    assert not analysis.overloaded and analysis.ports["p"].offered_load is None
    assert analysis.ports["p"].utilization == 1


@pytest.mark.parametrize(("every", "load"), [(2, 1.5), (4, 0.75)])
def test_a_recorded_agents_load_is_that_of_its_sessions(every, load):
    loop = {"port": "open", "run": "turn", "turns": 3}
    workloads = {
        "session": {"ops": {"loop": loop}, "arrivals": {"every": every, "runs": 40}},
        "turn": {"ops": {"call": {"port": "p", "duration": 1}}},
    }
    model = from_dict({"ports": {"p": {"slots": 1}}, "workloads": workloads})
    analysis = issue_sim.report(issue_sim.simulate(model))
    assert analysis.ports["p"].offered_load == pytest.approx(load)
    assert analysis.overloaded == (load > 1)


@pytest.mark.parametrize(("parallel", "seconds"), [(True, 400), (False, 1600)])
def test_the_time_of_an_undo_counts_once_however_many_calls_overlap(parallel, seconds):
    ops = {
        "vm": {"port": "api", "count": 8, "duration": 10, "undo": 200},
        "dns": {"port": "api", "duration": 5, "deps": ["vm"], "fails": True},
    }
    workloads = {
        "stack": {"ops": ops, "undo": {"parallel": parallel}},
        "ping": {"ops": {"ping": {"port": "open", "duration": 1}}},
    }
    analysis = issue_sim.run(from_dict({"ports": {"api": {"slots": 4}}, "workloads": workloads}))
    assert analysis.workloads["stack"].wall.mean == 25 + seconds
    assert analysis.journal_time == seconds / 2
    share = seconds / (25 + seconds)
    assert f"committing and undoing effects, {share:.0%} of the time" in analysis.conclusion


@pytest.mark.parametrize(("parallel", "on_slots", "on_rate"), [(True, 1.3, 0.3), (False, 0.3, 0.2)])
def test_a_parallel_undo_is_part_of_its_ports_load(parallel, on_slots, on_rate):
    ops = {
        "vm": {"port": "api", "duration": 5, "undo": 20},
        "dns": {"port": "api", "duration": 1, "deps": ["vm"], "fails": True},
    }
    ports = {"api": {"slots": 2, "rates": [{"limit": 1, "per": 1}]}}
    keys = {"undo": {"parallel": parallel}, "arrivals": {"every": 10, "runs": 20}}
    analysis = issue_sim.run(from_dict({"ports": ports, "ops": ops, **keys}), gains=False)
    port = analysis.ports["api"]
    assert (port.offered_load, port.rates[0].offered_load) == pytest.approx((on_slots, on_rate))
    assert analysis.overloaded == parallel


def test_a_streams_window_can_vary():
    plan = issue_sim.plan(stream(1, 1), "max<=3", {"workloads.job.ops.all.window": [2, 4, 8]})
    assert (plan.slots, [*plan.settings.values()]) == ({"p": 4}, [4])


def test_the_use_of_a_schedule_is_of_the_slots_that_existed():
    day = {"samples": [["1h"]], "period": "24h", "runs": 3, "warmup": 1}
    port = issue_sim.run(one_op([2, 0, 4], "4h", day, {"period": "24h"})).ports["p"]
    assert (port.slots, port.utilization) == (4, pytest.approx(4 / 48))


@pytest.mark.parametrize("seed", range(12))
def test_any_model_gets_figures_that_add_up(seed):
    analysis = issue_sim.run(from_dict(model_keys(seed)), replications=2)
    for use in analysis.ports.values():
        parts = use.queue.for_slots + use.queue.for_rates + use.queue.for_other
        assert parts == pytest.approx(use.queue.mean)
        assert use.peak <= (use.slots or use.peak)
