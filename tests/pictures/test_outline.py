"""What a page holds, without a browser."""

import json
from collections import Counter
from dataclasses import replace

import pytest

import issue_sim
from issue_sim import write_page
from issue_sim.conformance.choices import model_keys
from issue_sim.model import from_dict
from issue_sim.reporting import timeline
from issue_sim.reporting.outline import outline
from issue_spec.analysis import timing
from tests.pictures.eventful import eventful_traces
from tests.planning.models import exponential, graham, one_op
from tests.shared_data import ROOT


def sections(result):
    return {section.id: section for section in outline(result).sections}


def rules(chart):
    return [shape["x0" if "yref" in shape else "y0"] for shape in chart.layout["shapes"]]


def labels(chart):
    """The label of each point that has one, by its place."""
    return {
        place: text[3:-4]
        for series in chart.data
        for place, text in zip(series["x"], series.get("text", ()), strict=False)
        if text != "<b></b>"
    }


def test_a_row_is_split_as_the_ops_timing_is():
    seen = set()
    ops = {
        "call": {"port": "open", "duration": 1, "fails": True, "fallback": "spare"},
        "spare": {"port": "open", "duration": 2},
    }
    for trace in (*eventful_traces(), *issue_sim.simulate(from_dict({"ops": ops}))):
        for label, op in trace.ops.items():
            drawn = Counter()
            for stage, began_ns, ended_ns in timeline.stages(op, trace.wall_ns):
                assert began_ns == drawn.total()
                drawn[stage] += ended_ns - began_ns
            took, run_ns = timing(trace, label), drawn["running"] + drawn["failed"]
            parts = drawn["blocked"], drawn["held"], drawn["queued"], run_ns, drawn["backoff"]
            expected = took.blocked, took.held, took.queue, took.run, took.backoff
            assert tuple(part / 1e9 for part in parts) == expected
            seen |= set(drawn)
    assert seen == {"blocked", "held", "queued", "running", "failed", "backoff"}


def test_many_attempts_are_drawn_as_a_few():
    [trace] = issue_sim.simulate(one_op(1, 1, fails=True, retry={"attempts": 500, "backoff": 0}))
    spans = timeline.stages(trace.ops["job"], trace.wall_ns)
    assert (len(spans), spans[-1][2]) == (timeline.MOST_ATTEMPTS + 1, trace.wall_ns)


def test_a_sample_of_too_many_ops_keeps_the_critical_path_and_says_so(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_ROWS", 20)
    analysis = issue_sim.run(one_op(9, exponential(1), count=99), replications=1, gains=False)
    [chart] = sections(analysis)["timeline"].charts
    assert len(chart.rows) == 20 and "sample of 20" in chart.caption
    assert {step.label for step in analysis.critical_path} <= {row.label for row in chart.rows}


def test_the_curve_holds_the_sweeps_times_and_the_target():
    sweep = issue_sim.sweep(graham(), {"p": [3, 4, 5]}, "max<=13")
    [chart] = sections(sweep)["curve"].charts
    assert (chart.data[0]["x"], chart.data[0]["y"], rules(chart)) == ([3, 4, 5], [12, 15, 12], [13])


def test_a_size_is_drawn_as_its_outcome_says():
    plan = issue_sim.plan(graham(), "max<=15")
    assert [point.outcome for point in plan.points] == ["misses", "chosen", "meets"]
    [chart] = sections(plan)["curve"].charts
    drawn = {series["name"]: series["x"] for series in chart.data[1:]}
    assert drawn == {"Misses": [2], "The answer": [3], "Meets": [4]}


def test_only_the_safe_choice_is_marked_as_safe():
    ports = {"p": {"slots": 1}, "q": {"slots": 1}}
    ops = {name: {"port": name, "duration": 1, "count": 4} for name in ports}
    plan = issue_sim.plan(from_dict({"ports": ports, "ops": ops}), "max<=2")
    along_p, along_q = sections(replace(plan, safe={"p": 3, "q": 2}))["curve"].charts
    assert (labels(along_p), labels(along_q)) == ({3: "safe"}, {})


def test_each_workload_has_its_own_histogram_and_target():
    times = {"quick": 10, "slow": 100}
    workloads = {n: {"ops": {"job": {"port": "p", "duration": t}}} for n, t in times.items()}
    model = from_dict({"ports": {"p": {}}, "workloads": workloads})
    [quick, slow] = sections(issue_sim.plan(model, "slow:max<=120"))["distribution"].charts
    assert (rules(quick), rules(slow)) == ([], [110, 120])


def test_overload_shows_no_percentile():
    model = one_op(1, 20, {"every": 10, "runs": 50})
    analysis = issue_sim.run(model)
    assert outline(analysis).tiles[0].value == "Overloaded"
    assert [*map(rules, sections(analysis)["distribution"].charts)] == [[]]
    [chart] = sections(issue_sim.sweep(model, {"p": [1, 2]}))["curve"].charts
    assert chart.data[0]["y"] == [None, 20]


@pytest.mark.parametrize(
    "result",
    [
        lambda: issue_sim.report(eventful_traces()),
        lambda: issue_sim.run(one_op(1, 0, count=0)),
        lambda: issue_sim.run(one_op(1, "30000d", count=9), gains=False),
        lambda: issue_sim.plan(one_op(1, 1, fails=True), "p95<=0"),
        lambda: issue_sim.sweep(one_op(1, 3, {"every": 1, "runs": 9}), {"p": [1]}, analyse=True),
        lambda: issue_sim.sweep(graham(), {"p": [None]}),
    ],
    ids=["eventful", "no work", "centuries", "all fail", "all overloaded", "only unbounded"],
)
def test_odd_results_have_a_page(result, tmp_path):
    write_page(tmp_path / "page.html", result())
    assert (tmp_path / "page.html").read_text("utf-8").endswith("</html>")


def test_a_size_that_varies_is_drawn_as_it_was():
    model = one_op([3, 1], "1m", {"every": "1h", "runs": 48}, {"period": "1d"})
    [chart] = sections(issue_sim.run(model, gains=False))["load"].charts
    size = chart.data[-1]["y"]
    assert (size[0], size[150], rules(chart)) == (3, 1, [])


def test_models_with_every_key_have_a_page():
    for seed in range(25):
        analysis = issue_sim.run(from_dict(model_keys(seed)), replications=2, gains=False)
        for section in outline(analysis).sections:
            json.dumps([vars(chart) for chart in section.charts], allow_nan=False)


def test_headroom_marks_its_answers_and_tradeoff_says_what_its_labels_count():
    model = one_op(2, 1, arrivals={"rate": 1, "runs": 200})
    study = issue_sim.headroom(model, "p95<=3s", replications=4)
    [chart] = sections(study)["curve"].charts
    assert "most" in labels(chart)[study.traffic] and "safe" in labels(chart)[study.safe_traffic]
    levels = sections(issue_sim.tradeoff(model, ["p95<=1.5s", "p95<=3s"], replications=4))
    assert "A label gives the slots on p." in levels["curve"].intro


def test_waits_that_fall_to_nothing_leave_the_target_readable():
    model = issue_sim.load(ROOT / "models" / "ci-history.csv")
    curve = sections(issue_sim.plan(model, "wait.p95<=5m", neighbours=3))["curve"]
    [chart] = curve.charts
    assert (curve.title, chart.layout["yaxis"]["type"]) == ("Waiting by number of slots", "log")
    assert min(chart.data[0]["y"]) > 10 ** chart.layout["yaxis"]["range"][0]
    assert labels(chart) == {5: "safe", 6: "0s", 7: "0s"}
