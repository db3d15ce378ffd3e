"""The judge and both back ends do what `@wpkernel/pipeline` was recorded doing."""

import json

import pytest

from issue_sim.backends.rehearsal import rehearse_script
from issue_sim.backends.simulator import play
from issue_sim.conformance.campaign import assert_lawful
from issue_sim.conformance.reference import steps
from issue_sim.model import from_dict
from tests.conformance.timed import Scenario, TimedEffect, TimedJudge, TimedRun, TimedTry, TimedWork


def recorded_runs(shared):
    lines = (shared / "recorded" / "pipeline-runs.jsonl").read_text("utf-8").splitlines()
    runs = [json.loads(line) for line in lines]
    assert len(runs) == 200
    return runs


def scenario_of(model):
    """Time goes in half seconds, since the aborts fall between the whole ones."""
    ops = model["ops"]
    plans = tuple(steps.OpPlan(label, op["port"], tuple(op["deps"])) for label, op in ops.items())
    work = {
        label: TimedWork(
            (TimedTry(2 * op["duration"], op.get("fails", False)),),
            tuple(TimedEffect(**effect) for effect in op.get("effects", ())),
            op.get("pauses", False),
        )
        for label, op in ops.items()
    }
    run = TimedRun(
        steps.Start(0, plans, model["on_fault"], model.get("window")),
        work,
        abort_at=round(2 * model["abort_at"]) if "abort_at" in model else None,
        on_pause=model["on_pause"],
    )
    return Scenario([steps.AddPort("open", None)], [run])


def fails(model, key, stage):
    label, request = key.split("#")
    return model["ops"][label]["effects"][int(request)].get("fails") == stage


def judged(model):
    events = TimedJudge(scenario_of(model)).play().seen

    def names(*kinds):
        return [event.name for event in events if event.kind in kinds]

    end = events[-1]
    return {
        "status": end.kind,
        "primary": end.detail[0] if end.kind == "failed" else None,
        "issued": names("issued"),
        "finished": names("retired", "faulted"),
        "ops": {name: kind for kind in ("retired", "faulted", "squashed") for name in names(kind)},
        "prepared": [key for key in names("prepare") if not fails(model, key, "prepare")],
        "committed": names("commit"),
        "compensated": names("compensate"),
    }


def test_the_judge_matches_every_recorded_run(shared):
    for run in recorded_runs(shared):
        assert judged(run["model"]) == run["expect"], run["model"]["name"]


def played(trace):
    return {
        "status": trace.status,
        "primary": trace.primary,
        "issued": list(trace.issued),
        "finished": [label for label in trace.settled if label in trace.issued],
        "ops": {label: op.status for label, op in trace.ops.items()},
        "prepared": list(trace.prepared),
        "committed": list(trace.committed),
        "compensated": list(trace.compensated),
    }


@pytest.mark.parametrize("player", [play, rehearse_script], ids=["simulator", "runtime"])
def test_each_back_end_matches_every_recorded_run(shared, player):
    for run in recorded_runs(shared):
        traces = player(from_dict(run["model"]).script(0))
        # The recording lists every call, and a trace those that succeeded.
        calls = run["expect"]["compensated"]
        undone = [key for key in calls if not fails(run["model"], key, "compensate")]
        expected = run["expect"] | {"compensated": undone}
        assert [played(trace) for trace in traces] == [expected], run["model"]["name"]
        assert_lawful(traces)
