import issue_sim
from issue_sim.model import from_dict
from issue_sim.reporting import style
from tests.planning.models import exponential, one_op

HOSTILE = "</script><img src=x onerror=alert(1)><b>&lt;%{x}$a$"
SHORT_AND_HOSTILE = "<a href='x'>&amp;</a>\x1b"


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def traces(page, selector):
    """What the first chart there holds, by the name of each trace."""
    found = page.locator(f"{selector} .plot").first.evaluate("plot => plot.data")
    return {trace.get("name"): trace for trace in found}


def test_a_plan_opens_with_its_conclusion_and_draws_every_chart(show):
    ops = {
        "split": {"port": "p", "duration": 1},
        "part": {"port": "p", "duration": exponential(1), "deps": ["split"], "count": 6},
    }
    model = from_dict({"ports": {"p": {"slots": 1}}, "ops": ops})
    plan = issue_sim.plan(model, "p50<=4s", replications=100)
    page = show(plan)

    assert texts(page, "h1") == [plan.conclusion]
    sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert sections == ["curve", "timeline", "load", "distribution", "path"]
    for section in sections[:-1]:
        assert page.locator(f"#{section} .plot .trace").count() > 0
    assert texts(page, "#curve .shape-label-text") == ["target 4s"]
    label, chart = (
        page.locator(f"#curve {part}").bounding_box() for part in (".shape-label-text", ".plot")
    )
    assert label["x"] + label["width"] <= chart["x"] + chart["width"]
    assert texts(page, "#curve tr.marked td")[0] == str(plan.slots["p"])

    fills = page.eval_on_selector_all(
        "#timeline .bars .point path", "all => all.map(bar => getComputedStyle(bar).fill)"
    )
    for stage in ("blocked", "queued", "running"):
        assert f"rgb{tuple(bytes.fromhex(style.STAGES[stage].colour[1:]))}" in fills
    bold = page.locator("#timeline .plot").first.locator(".ytick tspan").all_text_contents()
    assert set(bold) == {step.label for step in plan.analysis.critical_path}

    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 380")


def test_markup_in_names_stays_text(show):
    work = {"port": HOSTILE, "duration": 1}
    ops = {SHORT_AND_HOSTILE: work, HOSTILE: {**work, "deps": [SHORT_AND_HOSTILE]}}
    workloads = {HOSTILE: {"ops": ops}, "other": {"ops": {"b": work}}}
    model = from_dict({"name": HOSTILE, "ports": {HOSTILE: {"slots": 1}}, "workloads": workloads})
    page = show(issue_sim.sweep(model, {HOSTILE: [1, 2]}, f"{HOSTILE}:max<=2", analyse=True))

    assert page.title().startswith(HOSTILE) and HOSTILE in texts(page, "h1")[0]
    assert HOSTILE in texts(page, "#path td")
    assert r"<a href='x'>&amp;</a>\x1b" in texts(page, "#timeline .ytick text")
    assert texts(page, "#curve .xtitle")[0].startswith("slots on </script><img src=x")
    plot = page.locator("#timeline figure", has_text=f"A run of {HOSTILE}").locator(".plot")
    plot.evaluate("plot => Plotly.Fx.hover(plot, {xval: 1.5, yval: 1})")
    assert HOSTILE in plot.locator(".hovertext").text_content()
    assert page.locator("main img, main svg a").count() == 0


def test_ten_thousand_ops_draw_few_shapes_and_any_one_can_be_found(show):
    analysis = issue_sim.run(one_op(50, exponential(1), count=10_000), replications=1, gains=False)
    page = show(analysis)

    assert page.locator("#timeline svg *").count() < 4_000
    drawn = traces(page, "#timeline")
    assert drawn["critical"]["y"][0] in drawn["running"]["y"]

    page.fill("#timeline input", "job[7777]")
    page.press("#timeline input", "Enter")
    page.locator("#timeline .ytick", has_text="job[7777]").wait_for()
    assert texts(page, "#timeline output") == ["job[7777] (1 of 1)"]
    assert {f"job[{n}]" for n in range(7770, 7785)} <= set(texts(page, "#timeline .ytick text"))
