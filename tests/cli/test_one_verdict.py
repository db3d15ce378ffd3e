"""The text, the JSON and the page of one call say the same."""

import html
import re
from pathlib import Path

import pytest

from issue_sim.formatting import duration, percent
from tests.shared_data import ROOT

QUEUE = """
ports.p = { slots = 3, price = 2 }
ops.job = { port = "p", duration = { dist = "exponential", mean = 1 }, fails = 0.01 }
arrivals = { rate = 2, runs = 100 }
"""


def words(markup):
    return html.unescape(re.sub(r"<[^>]*>", " ", re.sub("</?code>", "", markup))).split()


@pytest.fixture
def three_ways(command):
    """Gives the JSON, the rows of the page's tables, and the page without its scripts."""

    def call(*arguments):
        result = command(*arguments, "--json", "--html", "page.html")
        text = command(*arguments, "--html", "page.html")
        page = re.sub(r"(?s)<(script|style).*?</\1>", "", Path("page.html").read_text("utf-8"))
        rows = [words(row) for row in re.findall(r"<tr.*?</tr>", page)]
        _, conclusion, *blocks = text.split("\n\n")
        assert conclusion == result["conclusion"]
        assert words(re.search("<h1>(.*)</h1>", page)[1]) == conclusion.replace("`", "").split()
        lines = [line for block in blocks for line in block.splitlines()]
        notes = [line.removeprefix("Note: ") for line in lines if line.startswith("Note: ")]
        assert notes == result["notes"]
        printed = [line.split() for line in lines if not line.startswith("Note: ")]
        on_page = [sorted(set(row)) for row in rows]  # It puts the verdict first.
        assert printed and [row for row in printed if sorted(set(row)) not in on_page] == []
        return result, rows, " ".join(words(page))

    Path("queue.toml").write_text(QUEUE)
    return call


def test_a_plan_has_one_figure_and_one_verdict_for_each_size(three_ways):
    result, rows, page = three_ways("plan", "queue.toml", "--target=p90<=3", "--replications=20")
    for point, row in zip(result["points"], rows[1:], strict=False):
        assert row[:2] == [point["outcome"], str(point["slots"]["p"])]
        assert point["overloaded"] or row[3] == duration(point["verdicts"][0]["value"])
    [chosen] = [point for point in result["points"] if point["outcome"] == "chosen"]
    assert chosen == result["confirmation"] and chosen["slots"] == result["slots"]
    figure = duration(chosen["verdicts"][0]["value"])
    assert figure in result["conclusion"] and f"p90<=3 {figure}" in page
    assert not any("p95" in row for row in rows)


def test_a_sweep_with_no_price_shows_no_cost_and_a_typical_run_that_succeeded(three_ways):
    Path("failing.toml").write_text(QUEUE.replace("0.01", "0.7").replace(", price = 2", ""))
    _, _, page = three_ways("sweep", "failing.toml", "--vary=p=3..5", "--replications=3")
    assert "cost" not in page.lower()
    assert re.search(r"A typical run Took \S+ succeeded", page)


def test_workloads_have_their_own_tiles_and_a_port_one_wait(three_ways):
    model = ROOT / "models" / "llm.toml"
    result, rows, page = three_ways("run", model, "--replications=2", "--no-gains")
    for name, runs in result["workloads"].items():
        assert f"{name}: mean run time {duration(runs['wall']['mean'])}" in page
    assert "Mean run time" not in page
    wait = result["ports"]["llm"]["queue"]
    assert wait["for_rates"] and [row[-1] for row in rows if row[0] == "llm"] == [
        duration(wait["mean"])
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["compare", "--variant=more: ports.p.slots=4", "--variant=ops.job.fails=0"],
        ["headroom", "--target=p90<=4"],
        ["tradeoff", "--target=p90<=3", "--target=p90<=9"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_study_says_the_same_three_ways(three_ways, arguments):
    result, rows, _ = three_ways(*arguments, "queue.toml", "--replications=2")
    assert result["question"] == arguments[0]
    for point, row in zip(result["points"], rows[1:], strict=False):
        value = point["verdicts"][0]["value"] if point["verdicts"] else point["wall"]["p95"]
        assert point["overloaded"] or duration(value) in " ".join(row)


def test_tenants_the_share_shed_and_the_busy_hours_are_shown(three_ways):
    Path("serving.toml").write_text(
        """
        ports.p = { slots = 1, max_pending = 1 }
        ops.job = { port = "p", duration = "20m" }
        arrivals = { rate = ["1/h", "4/h"], period = "1d", runs = 60 }
        tenants = { big = 3, small = 1 }
        """
    )
    result, rows, page = three_ways("run", "serving.toml", "--replications=2", "--no-gains")
    [big] = [row for row in rows if row[:2] == ["tenant", "big"]]
    assert big[-1] == percent(result["tenants"]["big"]["shed"]) != "0%"
    worst = next(each for each in result["by_time"] if each["worst"])
    assert [worst["label"], "worst"] in [[row[0], row[-1]] for row in rows]
    assert "By time of arrival" in page and "small: mean run time" in page
