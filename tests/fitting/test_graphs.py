"""What `fit` makes of graphs: short, true to their deps, and fit to load whatever they hold."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import issue_runtime as issue
import issue_sim
from issue_sim.formatting import printable
from tests.fitting.records import (
    S,
    fitted,
    is_recorded,
    lognormal,
    one_after_another,
    op,
    simulated,
    wall,
)


def pipelines(width, duration=1):
    ops = {}
    for n in range(width):
        ops[f"fetch-{n}"] = op(duration)
        ops[f"parse-{n}"] = op(duration, "q", deps=f"fetch-{n}")
    return {**ops, "join": op(deps=[f"parse-{n}" for n in range(width)])}


def on_two_ports(ops, **keys):
    return simulated(ops, ports={"p": {"slots": 4}, "q": {"slots": 4}}, **keys)[0]


def tangle(size):
    chooser = random.Random(size)
    return {
        f"t{n}": op(
            chooser.randint(1, 40), deps=[f"t{d}" for d in chooser.sample(range(n), min(n, 2))]
        )
        for n in range(size)
    }


def test_a_thousand_tasks_make_a_short_model_that_keeps_their_pipelines():
    trace = on_two_ports(pipelines(500, lognormal(1, 2)))
    fit = fitted(trace)
    assert len(fit.toml.splitlines()) < 45
    assert fit.keys["ops"]["parse"]["paired_deps"] == ["fetch"]
    assert fit.keys["ops"]["join"]["deps"] == ["parse"]
    assert wall(fit.model) == approx(trace.wall_ns / S, rel=0.01)


def test_a_thousand_tasks_with_nothing_in_common_are_gathered_by_level():
    chooser = random.Random(1)
    names = ["".join(chooser.choices("ghijklmnop", k=9)) for _ in range(1_000)]
    fit = fitted(simulated({**dict.fromkeys(names, op()), "end": op(deps=names)}))
    assert [each.get("count") for each in fit.keys["ops"].values()] == [1_000, None]


def test_a_small_graph_keeps_its_names():
    assert list(fitted(on_two_ports(pipelines(3))).keys["ops"]) == list(pipelines(3))


@pytest.mark.parametrize("slots", [1, 4, 12])
def test_ops_stay_apart_where_gathering_them_would_change_the_run(slots):
    fit = fitted(simulated(tangle(60)))
    assert wall(fit.model, p=slots) == approx(simulated(tangle(60), slots)[0].wall_ns / S, rel=0.02)


def test_a_varying_number_of_like_ops_is_a_count():
    graphs = [{f"page-{n:04x}a1": op() for n in range(width)} for width in (2, 5, 5)]
    ops = fitted(one_after_another(simulated(graph)[0] for graph in graphs)).keys["ops"]
    assert ops == {"page": op("1s", count={"dist": "empirical", "samples": [2, 5, 5]})}


def test_an_op_that_some_runs_lack_is_at_times_empty_and_passes_the_order_on():
    usual = {"a": op(), "z": op(deps="a")}
    longer = {"a": op(), "extra": op(10, deps="a"), "z": op(deps="extra")}
    fit = fitted(one_after_another(simulated(ops)[0] for ops in [usual, longer, longer, longer]))
    assert fit.keys["ops"]["extra"]["count"] == {"dist": "empirical", "samples": [0, 1, 1, 1]}
    assert {issue_sim.simulate(fit.model, seed)[0].wall_ns / S for seed in range(30)} == {2, 12}


def test_pipelines_of_varying_number_are_kept_as_recorded():
    traces = one_after_another(on_two_ports(pipelines(width)) for width in [12, 40] * 10)
    fit = fitted(traces)
    assert is_recorded(fit)
    assert [each.error for each in fit.agreement] == [0]


def test_unnamed_graphs_are_told_apart_and_take_turns():
    graphs = [{"read": op(5), "answer": op(deps="read")}, {"backup": op(9, count=8)}]
    fit = fitted(one_after_another(simulated(ops)[0] for ops in [*graphs, graphs[0]]))
    assert list(fit.keys["workloads"]) == ["answer", "backup"]
    traces = issue_sim.simulate(fit.model.with_slots({"p": 1}))
    assert [trace.wall_ns / S for trace in traces] == [6, 6, 72]


def test_unnamed_graphs_keep_their_names_when_their_ops_must_stay_apart():
    fit = fitted(one_after_another(simulated(ops)[0] for ops in [tangle(60), {"backup": op(9)}]))
    assert [each.error for each in fit.agreement] == [0, 0]
    assert not is_recorded(fit)


def test_unnamed_ports_are_told_apart():
    async def main():
        small, large = issue.Port(1), issue.Port(7)
        graphs = [
            {"a": issue.op(lambda ctx: None, port=small)},
            {"b": issue.op(lambda ctx: None, port=large)},
        ]
        return [(await issue.retire(graph)).trace for graph in graphs]

    model = fitted(issue.testing.run(main())).model
    assert {each.label: model.ports[each.port].slots for each in model.ops()} == {"a": 1, "b": 7}


AWKWARD = ["", "open", "ops", "arrivals", "a.b", "a[0]", "a~2", "7", '"""', "\\", "\ud800", "\0"]
AWKWARD += ["\n[ports.x]", "\x7f\x1b[2J", "\u2028", "\U000e0001", '{"wall_ns": 1', "[" * 99]
NAMES = st.sampled_from(AWKWARD) | st.text(max_size=8)


@settings(max_examples=20, derandomize=True)
@given(labels=st.lists(NAMES, min_size=3, max_size=3, unique=True), port=NAMES, name=NAMES)
def test_the_file_loads_whatever_the_names_hold(tmp_path_factory, labels, port, name):
    [trace] = simulated({"a": op(), "b": op(2, deps="a"), "c": op(4, deps="b")})
    new = dict(zip(trace.ops, labels, strict=True))
    ops = {
        new[label]: replace(each, port=port, deps=tuple(new[dep] for dep in each.deps))
        for label, each in trace.ops.items()
    }
    fit = fitted(replace(trace, ops=ops, ports={port: trace.ports["p"]}, name=name))
    assert all(line == printable(line) for line in fit.toml.split("\n"))
    path = tmp_path_factory.getbasetemp() / "named.toml"
    path.write_text(fit.toml, encoding="utf-8")
    assert wall(issue_sim.load(path)) == 7


def test_a_large_tangle_is_listed_op_by_op():
    [trace] = simulated(tangle(300), slots=16)
    fit = fitted(trace)
    assert len(fit.keys["ops"]) == 300
    assert wall(fit.model) == trace.wall_ns / S


def test_every_op_is_listed_when_that_is_asked_for():
    trace = on_two_ports(pipelines(15))
    assert [len(fitted(trace, every_op=flag).keys["ops"]) for flag in (False, True)] == [3, 31]


def test_runs_that_disagree_about_an_order_are_kept_as_recorded():
    graphs = [{"a": op(), "b": op(deps="a")}, {"b": op(), "a": op(deps="b")}]
    assert is_recorded(fitted(one_after_another(simulated(ops)[0] for ops in graphs)))


@pytest.mark.parametrize("slots", [2, 16])
def test_one_build_is_a_short_model_that_keeps_its_order_at_other_sizes(slots):
    chance = random.Random(0)
    steps = {f"cc-{n}": op(chance.uniform(1, 9), priority=n * 7 % 300) for n in range(300)}
    build = {**steps, "link": op(20, deps=list(steps))}
    fit = fitted(simulated(build))
    assert list(fit.keys["ops"]) == ["cc", "link"]
    assert wall(fit.model, p=slots) == approx(simulated(build, slots)[0].wall_ns / S, rel=0.01)


def test_stages_of_a_table_become_deps():
    rows = [
        {"run": 1, "job": f"{stage}-{n}", "stage": stage, "start": start, "duration": 10}
        for stage, start in (("build", 0), ("test", 10))
        for n in range(40)
    ]
    assert fitted(rows).keys["ops"] == {
        "build": op("10s", "default", count=40),
        "test": op("10s", "default", count=40, deps=["build"]),
    }
