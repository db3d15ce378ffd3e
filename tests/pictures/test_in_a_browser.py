import re
from dataclasses import replace
from functools import cache
from math import inf

import issue_sim
from issue_sim.inputs.traces import read_recordings
from issue_sim.model import from_dict
from issue_sim.planning.analyses import report_on
from issue_sim.reporting.timeline import STAGES
from issue_spec import write_traces
from tests.planning.models import exponential, one_op

HOSTILE = "</script><img src=x onerror=alert(1)><b>&lt;%{x}$a$"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
SHORT_AND_HOSTILE = "<a href='x'>&amp;</a>\x1b"


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def traces(page, selector):
    """What the first chart there holds, by the name of each trace."""
    found = page.locator(f"{selector} .plot").first.evaluate("plot => plot.data")
    return {trace.get("name"): trace for trace in found}


@cache
def small_plan():
    ops = {
        "split": {"port": "p", "duration": 1},
        "part": {"port": "p", "duration": exponential(1), "deps": ["split"], "count": 6},
    }
    model = from_dict({"ports": {"p": {"slots": 1, "price": 1234.5}}, "ops": ops})
    return issue_sim.plan(model, ["p50<=4s", "mean<=5s"], replications=100)


def test_a_plan_opens_with_its_conclusion_and_draws_every_chart(show):
    plan = small_plan()
    page = show(plan)

    assert texts(page, "h1") == [plan.conclusion]
    sections = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert sections == ["curve", "rest", "timeline", "distribution", "load", "path"]
    for section in {*sections} - {"rest"}:
        assert page.locator(f"#{section} .plot .trace").count() > 0
    assert {"target 4s", "target 5s"} <= {*texts(page, "#curve .shape-label-text")}
    label, chart = (
        page.locator(f"#curve {part}").first.bounding_box()
        for part in (".shape-label-text", ".plot")
    )
    assert label["x"] + label["width"] <= chart["x"] + chart["width"]
    assert texts(page, "#curve tr.marked td")[:2] == ["chosen", str(plan.slots["p"])]

    fills = page.eval_on_selector_all(
        "#timeline .bars .point path", "all => all.map(bar => getComputedStyle(bar).fill)"
    )
    for stage in ("blocked", "queued", "running"):
        assert f"rgb{tuple(bytes.fromhex(STAGES[stage].colour[1:]))}" in fills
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
    page.locator("#timeline .ytick", has_text="job[7777]").wait_for()
    [found] = texts(page, "#timeline output")
    assert re.fullmatch(r"job\[7777] \(1 of 1\): started at .+, ended at .+", found)
    assert {f"job[{n}]" for n in range(7770, 7785)} <= set(texts(page, "#timeline .ytick text"))


def test_an_interval_with_no_upper_end_is_drawn_to_the_top(show):
    plan = small_plan()
    first, *others = plan.points
    verdict = replace(first.verdicts[0], interval=(first.verdicts[0].value - 0.1, inf))
    page = show(replace(plan, points=(replace(first, verdicts=(verdict,) * 2), *others)))
    plot = page.locator("#curve .plot").first
    whisker, frame = (plot.locator(part).first.bounding_box() for part in (".yerror", ".nsewdrag"))
    assert whisker["y"] - frame["y"] < 0.1 * frame["height"]
    assert traces(page, "#curve")["The interval has no upper end"]["x"] == [first.slots["p"]]
    assert "no upper end" in texts(page, "#curve .legend")[0]


def test_a_report_names_its_slow_run_and_finds_and_times_an_op(show, tmp_path):
    runs = []
    for number, seconds in enumerate([70, 70, 190.25, 70]):
        ops = {
            "first": {"port": "open", "duration": 5},
            "the  Second": {"port": "open", "duration": seconds, "deps": ["first"]},
        }
        [trace] = issue_sim.simulate(from_dict({"ops": ops}))
        started_ns = (1_800_000_000 + 3600 * number) * 10**9
        runs.append(replace(trace, clock="real", started_ns=started_ns))
    write_traces(tmp_path / "runs.jsonl", runs)
    page = show(report_on(read_recordings([tmp_path / "runs.jsonl"]), None))
    slow = page.locator("#timeline figure", has_text="A slow run")
    caption = slow.locator("figcaption").text_content()
    assert "runs.jsonl, run 3, begun 2027-01-15 10:00:00 UTC" in caption

    slow.locator("input").fill("  the second ")
    slow.locator("input").press("Enter")
    band = slow.locator(".layer-below .shapelayer path").bounding_box()
    label = slow.locator(".ytick text", has_text="Second").bounding_box()
    assert band["y"] < label["y"] and label["y"] + label["height"] < band["y"] + band["height"]

    page.mouse.move(band["x"] + band["width"] / 2, band["y"] + band["height"] / 2)
    tooltip = slow.locator(".hovertext")
    assert "succeeded, criticalstarted at 5sended at 3m 15.25s" in tooltip.text_content()
    page.emulate_media(media="print")
    assert not tooltip.is_visible()
    page.emulate_media(media="screen")
    slow.locator("input").fill(" ")
    slow.locator(".layer-below .shapelayer path").wait_for(state="detached")


# The parts that reach past the right edge of the section that they are in.
CUT = """() => [...document.querySelectorAll("h1, td, th, .main-svg, .xtick, .tiles dd")]
    .filter((part) => part.getBoundingClientRect().right >
        Math.min(innerWidth, part.closest("section, header").getBoundingClientRect().right) + 1)
    .map((part) => part.textContent.slice(0, 40))"""
# The labels that a chart's toolbar lies over.
COVERED = """() => [...document.querySelectorAll(".plot")].flatMap((plot) => {
    const bar = plot.querySelector(".modebar").getBoundingClientRect();
    return [...plot.querySelectorAll(".main-svg text")].filter((label) => {
        const box = label.getBoundingClientRect();
        return box.width && box.right > bar.left && box.top < bar.bottom;
    }).map((label) => label.textContent);
})"""


def test_on_a_phone_nothing_is_cut_or_covered_and_a_chart_lets_the_page_scroll(show):
    page = show(small_plan(), **PHONE)
    assert page.evaluate(CUT) == [] and page.evaluate(COVERED) == []
    assert page.locator("#curve tr.marked td", has_text="chosen").is_visible()
    plot, touch = page.locator("#curve .plot").first, page.context.new_cdp_session(page)

    def swipe():
        plot.scroll_into_view_if_needed()
        box, before = plot.locator(".nsewdrag").first.bounding_box(), page.evaluate("scrollY")
        for step, kind in enumerate(["touchStart", *["touchMove"] * 6]):
            at = {"x": box["x"] + 60 + 8 * step, "y": box["y"] + box["height"] - 20 - 25 * step}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [at]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return before

    whole = plot.evaluate("plot => String(plot.layout.yaxis.range)")
    plot.locator("[data-title=Zoom]").tap()
    swipe()
    page.wait_for_function("() => document.querySelector('.plot').layout.dragmode === false")
    assert plot.evaluate("plot => String(plot.layout.yaxis.range)") != whole
    page.wait_for_function("before => scrollY > before", arg=swipe())


def test_on_a_phone_a_tap_keeps_the_range_and_the_op_and_a_swipe_leaves_no_tooltip(show):
    job = {"port": "p", "duration": 1, "count": 300}
    model = from_dict(
        {"ports": {"p": {"slots": 100}}, "ops": {"a rather long name for a job": job}}
    )
    page = show(issue_sim.run(model, gains=False), **PHONE)
    plot = page.locator("#timeline .plot").first
    assert plot.locator(".nsewdrag").bounding_box()["width"] > 200

    page.fill("#timeline input", "[150]")
    band = plot.locator(".layer-below .shapelayer path")
    band.scroll_into_view_if_needed()
    box, view = band.bounding_box(), "plot => String(plot.layout.yaxis.range)"
    found, x, y = plot.evaluate(view), box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.touchscreen.tap(x, y)
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert "job[150]" in plot.locator(".hovertext").text_content()
    assert plot.evaluate(view) == found

    touch = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", "touchMove", "touchMove"]):
        at = {"x": x, "y": y - 10 * step}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [at]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    plot.locator(".hovertext").wait_for(state="hidden")


def test_a_plan_from_a_history_draws_its_periods_its_record_and_its_safe_size(show):
    """In the last of three hours, jobs come three at a time."""
    times = [60 * n for n in range(180) for _ in range(3 if n >= 172 else 1)]
    rows = [{"pool": "p", "submitted": at, "start": at, "end": at + 30} for at in times]
    model = issue_sim.load(rows).with_keys({"ports.p.price": 1})
    page = show(issue_sim.plan(model, "p90<=30s"))
    assert page.locator("#periods .plot").evaluate("plot => plot.data[0].y") == [1, 1, 3]
    assert {*traces(page, "#record")} == {"Recorded", "Replayed"}
    assert "safe" in texts(page, "#curve .textpoint")
    assert "3 slots on p, for 2,190 a month" in texts(page, ".tiles .detail")


def brightness(page, selector, of):
    colour = page.locator(selector).first.evaluate("(part, of) => getComputedStyle(part)[of]", of)
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


def test_a_page_follows_the_theme_and_is_light_and_whole_on_paper(show):
    note = "Raise `runs`, or add --exhaustive."
    page = show(replace(small_plan(), notes=(note,)), color_scheme="dark")
    assert texts(page, ".notes code") == ["runs", "--exhaustive"]
    assert "`" not in page.locator("main").inner_text()
    assert page.evaluate(COVERED) == []
    assert brightness(page, "section", "backgroundColor") < 0.2
    assert brightness(page, "h1", "color") > 0.8 and brightness(page, ".xtick text", "fill") > 0.8

    # Printing lays the page out for the paper's width, and gives no script the time to redraw.
    page.add_style_tag(content="body { width: 680px }")
    page.emulate_media(media="print")
    assert page.evaluate(CUT) == []
    assert brightness(page, "section", "backgroundColor") == 1
    assert brightness(page, ".xtick text", "fill") < 0.2


def test_a_comparison_draws_its_costs_and_differences_with_names_as_text(show):
    model = one_op(2, exponential(1), port={"price": 2}, count=4)
    page = show(
        issue_sim.compare(model, {SHORT_AND_HOSTILE: {"ports.p.slots": 4}}, replications=40)
    )
    shown = r"<a href='x'>&amp;</a>\x1b"
    assert texts(page, "#curve .textpoint") == ["as it is", shown]
    assert texts(page, "#differences .ytick text") == [shown] * 3
    assert page.locator("#differences .xerror").count() >= 2
    assert page.locator("main svg a").count() == 0
    assert texts(page, "#changes td") == [shown, "ports.p.slots", "4"]
    assert "The model as it is" in texts(page, "#curve .legend")[0]
