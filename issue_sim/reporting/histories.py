"""The sections that only a history has: its record, its periods and a range of sizes."""

from collections.abc import Iterator
from math import inf

from issue_sim import formatting
from issue_sim.formatting import counted, duration
from issue_sim.reporting import charts
from issue_sim.reporting.charts import BLUE, GREEN, MUTED, RED, Chart, Pen, axis, tooltip, unit_for
from issue_sim.reporting.parts import Section, Table, rows_left_out
from issue_sim.reporting.points import header, in_words, varied
from issue_sim.results import Period, Plan, Record

_MOST_PERIODS = 12
_NO_SIZE = "no size will do"


def record_section(record: Record) -> Section:
    """The recorded mean and p95, each beside that of the replay."""
    sides = {
        Pen("Recorded", MUTED): (record.mean, record.p95),
        Pen("Replayed", BLUE): (record.replay_mean, record.replay_p95),
    }
    unit = unit_for(record.p95)
    times, figures = axis(f"run time in {unit.name}"), charts.named_rows(["mean", "p95"])
    chart = Chart("", height=200, xaxis=times, yaxis=figures, barmode="group")
    for pen, both in sides.items():
        chart.draw(pen, unit.scaled(both), [0, 1], map(duration, both), orientation="h")
    known = {port: size for port, size in record.slots.items() if size is not None}
    title = f"with {formatting.sizes(known)}" if 1 <= len(known) <= 2 else "as recorded"
    rows = [[pen.text.lower(), *map(duration, both)] for pen, both in sides.items()]
    table = Table([title, "mean", "p95"], rows)
    intro = "The runs as they really went, beside their replay at the recorded sizes."
    return Section("record", "The record and its replay", intro, [table], [chart])


def range_section(plan: Plan) -> Section:
    """The least and the most that each port may need, if a history cannot tell one size."""
    rows = [
        [port, f"{least:,}", _NO_SIZE if most is None else f"{most:,}"]
        for port, (least, most) in (plan.range or {}).items()
    ]
    table = Table(["port", "fewest", "cautious"], rows)
    intro = "A full pool does not explain the recorded waits, so the need lies in a range."
    return Section("range", "The range of sizes", intro, [table])


def periods_section(plan: Plan) -> Section:
    """What each week, day or hour needed. Of many, the table has those that needed most."""
    names = [*{name: None for period in plan.periods for name in varied(period)}]
    hardest = sorted(plan.periods, key=_hardness, reverse=True)[:_MOST_PERIODS]
    rows = []
    for period in sorted(hardest, key=lambda period: period.start):
        needs = varied(period)
        cells = [in_words(needs[name]) if name in needs else "" for name in names]
        verdict = _NO_SIZE if period.slots is None else ""
        rows.append([f"from {duration(period.start)}", f"{period.runs:,}", *cells, verdict])
    rows += rows_left_out(len(plan.periods) - len(hardest))
    headers = [plan.period or "", "runs", *(header(name, plan.slot) for name in names), ""]
    table = Table(headers, rows, note="Times count from the first arrival.")
    title = f"Will it hold for another {plan.period}?"
    intro = f"Each {plan.period} of the history was planned for by itself."
    return Section("periods", title, intro, [table], _period_charts(plan))


def _hardness(period: Period) -> float:
    amounts = (amount for amount in varied(period).values() if isinstance(amount, int | float))
    return inf if period.slots is None else sum(amounts)


def _period_charts(plan: Plan) -> Iterator[Chart]:
    ports = [*{port: None for period in plan.periods for port in period.slots or ()}]
    numbered = list(enumerate(plan.periods, 1))
    unmet = [number for number, period in numbered if period.slots is None]
    for port in ports[: charts.MOST_SUBJECTS]:
        noun, answer = plan.slot.get(port, "slot"), (plan.slots or {}).get(port)
        needs = {n: period.slots.get(port) or 0 for n, period in numbered if period.slots}
        periods = axis(plan.period or "", dtick=1 + len(numbered) // 13)
        chart = Chart(port, height=270, xaxis=periods, yaxis=axis(f"{noun}s"))
        tips = [tooltip(f"{plan.period} {n}", counted(size, noun)) for n, size in needs.items()]
        chart.draw(Pen(f"What one {plan.period} needed", BLUE), needs, needs.values(), tips)
        if unmet:
            tops = [1.15 * max(1, answer or 0, *needs.values())] * len(unmet)
            chart.draw(Pen("No size meets the targets", RED, "✕"), unmet, tops)
        if answer:
            chart.rule(Pen("The answer for the whole history", GREEN, "dashes"), "y", answer)
        yield chart
