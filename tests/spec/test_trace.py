"""A trace as data: format 1, and what is refused as no trace."""

import json
import pickle
from copy import copy
from dataclasses import replace
from fractions import Fraction
from types import MappingProxyType

import pytest

import issue_spec
from issue_spec import Trace, TraceError, check_traces, read_traces
from issue_spec.machine import Port, trace_of
from tests.spec.desk import Desk
from tests.spec.every_key import (
    KEYS,
    PROVIDERS_SAMPLE,
    SAMPLE,
    SAMPLES,
    SERVING_SAMPLE,
    first_keys,
    provider_keys,
    serving_keys,
)
from tests.spec.trace_lines import edited

LINES = [json.loads(line) for line in SAMPLE.read_text("utf-8").splitlines()]


def as_first_released(traces):
    return [replace(trace, rules=1) for trace in traces]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_stored_traces_open_whole_and_keep_the_laws(sample):
    stored = read_traces(sample)
    lines = [json.loads(line) for line in sample.read_text("utf-8").splitlines()]
    assert [each.to_dict() for each in stored] == lines
    assert check_traces(stored) == []


def test_the_same_runs_give_the_same_traces_today():
    stored, now = read_traces(SAMPLE), first_keys()
    # The first release listed a compensation that had failed.
    assert (stored[1].compensated, now[1].compensated) == (("a#0",), ())
    assert [stored[0], replace(stored[1], compensated=()), stored[2]] == as_first_released(now)
    assert read_traces(SERVING_SAMPLE) == as_first_released(serving_keys())
    assert read_traces(PROVIDERS_SAMPLE) == provider_keys()


def test_the_samples_have_every_key():
    text = "".join(sample.read_text("utf-8") for sample in SAMPLES)
    assert [key for key in KEYS if f'"{key}":' not in text] == []


def test_a_trace_means_the_same_in_any_order_of_keys():
    for trace in first_keys() + serving_keys() + provider_keys():
        read = Trace.from_dict(json.loads(json.dumps(trace.to_dict(), sort_keys=True)))
        assert (read, list(read.ops), list(read.ports)) == (
            trace,
            list(trace.ops),
            list(trace.ports),
        )
    assert "order" not in Desk().add("a").play("0 start, 1 finish a")[0].to_dict()
    line = provider_keys()[0].to_dict()
    for order in (["x"], ["x", "x"], ["x", "z"], [1, "x"], 5):
        assert refusal(line | {"order": order}) == "order: expected each label under ops, once"


def test_the_ports_of_a_trace_of_the_first_edition_keep_their_order():
    ports = dict(reversed(LINES[2]["ports"].items()))
    assert list(Trace.from_dict(LINES[2] | {"ports": ports}).ports) == list(ports)


def test_a_spend_may_be_any_mapping_of_any_numbers():
    [trace] = Desk().add("a").play("0 start, 1 finish a")
    trace.ops["a"].spend = MappingProxyType({"t": Fraction(1, 2)})
    assert trace.to_dict()["ops"]["a"]["spend"] == {"t": 0.5}


def test_unknown_keys_are_passed_over():
    line = edited(LINES[2], {"host": "web-1", "ops.ask.model": {"size": [1]}})
    assert Trace.from_dict(line) == Trace.from_dict(LINES[2])


def test_a_trace_that_is_built_on_first_use_is_a_value_like_any_other():
    for duplicate in (copy, lambda it: pickle.loads(pickle.dumps(it))):
        assert duplicate(first_keys()[0]) == replace(Trace.from_dict(LINES[0]), rules=2)
    fresh = first_keys()[2]
    assert not hasattr(fresh, "nonsense")
    assert (fresh.window, fresh.ops is fresh.ops) == (2, True)


def test_a_trace_tells_namesake_ports_apart_and_counts_from_its_clocks_epoch():
    desk = Desk(p=Port(1, "db"), q=Port(2, "db")).add("a@p b@q")
    desk.play("5 start, 6 finish a, 6 finish b")
    run = desk.runs["run"]
    plain, dated = trace_of(run, run.owner.labels), trace_of(run, run.owner.labels, epoch_ns=100)
    assert {name: port.slots for name, port in plain.ports.items()} == {"db": 1, "db~2": 2}
    assert (plain.ops["b"].port, plain.clock, plain.name) == ("db~2", "virtual", None)
    assert (plain.started_ns, dated.started_ns) == (5, 105)


def refusal(line):
    with pytest.raises(TraceError) as raised:
        Trace.from_dict(line)
    return str(raised.value)


def test_what_is_no_trace_of_this_format_is_refused():
    for line in ([], {}, {"format": "1"}, {"format": True}):
        assert refusal(line) == 'not a trace, which is an object with a whole number under "format"'
    assert refusal({"format": 2}) == "trace format 2 is unknown; this release reads 1"
    assert refusal(edited(LINES[2], {"ports.llm": {}})) == "ports.llm.slots: this key is required"
    assert refusal({"format": 1}) == "started_ns: this key is required"


def test_a_wrong_value_is_refused_by_its_place():
    for place, value, expected in [
        ("wall_ns", 1.5, "a whole number"),
        ("wall_ns", True, "a whole number"),
        ("wall_ns", None, "a whole number"),
        ("primary", 3, "text"),
        ("clock", "sundial", "one of the documented values"),
        ("clock", [], "text"),
        ("issued", "ask", "a list"),
        ("issued.1", None, "text"),
        ("ops", [], "an object"),
        ("ops.ask", 3, "an object"),
        ("ops.send.pauses", 1, "true or false"),
        ("ops.ask.pauses", 1, "true or false"),
        ("ops.ask.spend.tokens", "9", "a number"),
    ]:
        message = f"{place}: expected {expected}, found {value!r}"
        assert refusal(edited(LINES[2], {place: value})) == message
    assert refusal(edited(LINES[2], {"wall_ns": "9" * 999})).endswith(f"found '{'9' * 39}")


def test_a_number_that_nothing_could_be_computed_from_is_refused():
    for place, least in {
        "wall_ns": 0,
        "window": 1,
        "ports.llm.slots": 0,
        "ports.llm.changes.0.slots": 0,
        "ports.llm.rates.0.per_ns": 1,
        "ports.llm.rates.0.limit": 1e-28,
        "ops.ask.slots": 1,
        "ops.ask.spend.tokens": 0,
        "ops.ask.timeout_ns": 1,
        "ops.ask.launch_ns": 0,
        "ops.ask.attempts.0.corrections.0.spend.tokens": 0,
        "ops.ask.retry.attempts": 1,
        "ops.ask.retry.backoff_ns": 0,
        "ops.ask.retry.max_backoff_ns": 0,
        "ops.ask.retry.factor": 0,
        "ops.ask.retry.jitter": 0,
        "ops.each[0].index": 0,
        "effects.0.request": 0,
        "effects.0.attempt": 1,
    }.items():
        Trace.from_dict(edited(LINES[2], {place: least}))
        below = 0 if least else -1
        message = f"{place}: expected {least} or more, found {below}"
        assert refusal(edited(LINES[2], {place: below})) == message
    for place, value, expected in [
        ("ops.ask.retry.jitter", 1.5, "1 or less"),
        ("ops.ask.spend.tokens", float("inf"), "1e+28 or less"),
        ("ops.ask.spend.tokens", float("nan"), "0 or more"),
    ]:
        message = f"{place}: expected {expected}, found {value}"
        assert refusal(edited(LINES[2], {place: value})) == message
    for place, value in {"started_ns": 10**29, "ops.ask.ready_ns": -(10**29)}.items():
        bound = "1e+28 or less" if value > 0 else "-1e+28 or more"
        message = f"{place}: expected {bound}, found {value}"
        assert refusal(edited(LINES[2], {place: value})) == message
    assert Trace.from_dict(edited(LINES[2], {"ops.ask.retry.jitter": 1})).ops["ask"].retry.jitter


def test_a_name_that_leads_nowhere_is_refused():
    for place, message in {
        "issued.0": "issued: 'x' is not under ops",
        "settled.1": "settled: 'x' is not under ops",
        "effects.0.op": "effects: 'x' is not under ops",
        "ops.send.deps.0": "ops.send.deps: 'x' is not under ops",
        "ops.each[0].parent": "ops.each[0].parent: 'x' is not under ops",
        "ops.send.fallback": "ops.send.fallback: 'x' is not under ops",
        "ops.send.port": "ops.send.port: 'x' is not under ports",
    }.items():
        assert refusal(edited(LINES[2], {place: "x"})) == message


def test_names_that_load_on_first_use_are_listed_and_no_others_exist(monkeypatch):
    monkeypatch.delitem(vars(issue_spec), "read_traces")
    find, names = issue_spec.on_first_use(
        "issue_spec", {"analysis": ["analysis"], "trace_file": ["read_traces"]}
    )
    assert {"read_traces", "limits"} <= set(names())
    assert find("read_traces") is vars(issue_spec)["read_traces"] is read_traces
    assert find("analysis").__name__ == "issue_spec.analysis"
    with pytest.raises(AttributeError, match=r"^module 'issue_spec' has no attribute 'raed'$"):
        find("raed")
