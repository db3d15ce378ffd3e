"""Models with every key, and many ties, have one trace on the simulator and on the runtime."""

import json
import logging
import re
from collections import Counter

import pytest
from hypothesis import given, settings

import issue_sim
from issue_sim.conformance import Divergence, models
from issue_sim.conformance.campaign import assert_equal, assert_lawful, check_model
from issue_sim.conformance.choices import model_keys
from tests.shared_data import ROOT


def reached_by(trace):
    yield trace.status
    yield from (name for name in ("expired", "inside", "key") if getattr(trace, name))
    if trace.inside and trace.cancelled_ns is not None:
        yield "inner run cancelled"
    if any(change.slots == 0 for port in trace.ports.values() for change in port.changes):
        yield "no slots"
    if any(len(effect.undo_attempts) > 1 for effect in trace.effects):
        yield "undo retried"
    for op in trace.ops.values():
        yield op.refusal
        yield from (n for n in ("skipped", "fell_back_ns", "stalled_ns") if getattr(op, n))
        for attempt in op.attempts:
            if attempt.group and attempt.group.size > 1:
                yield f"batch {attempt.ending}"
            if op.other_ports and (attempt.issued_ns or 0) > attempt.queued_ns:
                yield "waited for several ports"


def traces_on_both(model):
    traces = issue_sim.simulate(model)
    assert_equal(traces, issue_sim.rehearse(model))
    assert_lawful(traces)
    return traces


@settings(max_examples=25)
@given(models())
def test_the_strategy_gives_models_on_which_both_back_ends_agree(model):
    assert traces_on_both(model)


def test_random_models_use_every_key_that_changes_what_is_played():
    schema = json.loads((ROOT / "docs/model.schema.json").read_text("utf-8"))
    keys = {key for table in schema["$defs"].values() for key in table.get("properties", ())}
    used = re.findall(r"'(\w+)':", str([model_keys(seed) for seed in range(200)]))
    only_describe = {"$schema", "format", "slot", "recorded_slots", "recorded_use", "recorded_rate"}
    assert keys - set(used) == only_describe | {"recorded", "as_recorded"}


def test_a_model_on_which_they_differ_is_shrunk(monkeypatch):
    sound = issue_sim.rehearse
    monkeypatch.setattr(issue_sim, "rehearse", lambda model: sound(model.with_slots({"p": 9})))
    with pytest.raises(Divergence, match=r"differ at traces\[0\]") as caught:
        check_model(model_keys(0))
    assert caught.value.__notes__[0].count('"port"') <= 2


def test_seeded_models_reach_the_rare_paths_and_log_no_modelled_failure(caplog):
    reached = Counter()
    for seed in range(100):
        for trace in traces_on_both(issue_sim.from_dict(model_keys(seed))):
            reached.update(reached_by(trace))
    wanted = {
        "abandoned",
        "aborted",
        "batch failed",
        "batch returned",
        "expired",
        "fell_back_ns",
        "inner run cancelled",
        "key",
        "no slots",
        "queue_full",
        "skipped",
        "stalled_ns",
        "undo retried",
        "wait_too_long",
        "waited for several ports",
    }
    assert not wanted - reached.keys()
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize("refused", [{"max_wait": 0}, {"slots": 2}])
def test_a_refusal_in_a_cancelled_inner_run_is_not_logged(refused, caplog):
    inner = {"a": {"port": "p", "duration": 9}, "b": {"port": "p", "duration": 1} | refused}
    outer = {"deadline": 2, "ops": {"a": {"port": "open", "run": "inner"}}}
    workloads = {"outer": outer, "inner": {"ops": inner}}
    traces = traces_on_both(
        issue_sim.from_dict({"ports": {"p": {"slots": 1}}, "workloads": workloads})
    )
    assert traces[1].ops["b"].status == "faulted"
    assert not caplog.records
