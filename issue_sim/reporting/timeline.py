"""One run as a row per op, each split into the stages that it went through."""

from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from random import Random
from typing import NamedTuple

from issue_sim.formatting import counted, duration, listed, printable, shortened
from issue_sim.reporting import charts
from issue_sim.reporting.charts import BLUE, INK, RED, Chart, Pen, axis, literal, tooltip, unit_for
from issue_sim.reporting.parts import Section
from issue_sim.results import Example
from issue_spec.analysis import critical_path, timing, visits
from issue_spec.limits import NS_PER_SECOND
from issue_spec.trace import OpTrace, Trace

MOST_ROWS = 20_000
MOST_ATTEMPTS = 12
_END_OF_DATES_NS = 2**63

STAGES = {
    "blocked": Pen("Blocked: waiting for its deps", charts.PALE_GREY),
    "held": Pen("Held by the window or a pause", charts.PALE_BLUE),
    "queued": Pen("Queued at its port", charts.ORANGE),
    "running": Pen("Running", BLUE),
    "failed": Pen("Running an attempt that failed", RED),
    "backoff": Pen("Backoff before a retry", charts.PINK),
    "retrying": Pen("Further attempts, not drawn singly", "#8a5a78"),
    "committing": Pen("Committing effects", charts.GREEN),
    "compensating": Pen("Compensating (undoing) effects", charts.PURPLE),
}
_MARKS = {
    "retired": Pen("", BLUE, "|"),  # So that an op too brief for a bar still shows.
    "path": Pen("", INK, "line"),
    "critical": Pen("Critical path: the chain of ops that ended last", INK, "◆"),
    "squashed": Pen("Never started", charts.MUTED, "○"),
    "faulted": Pen("Failed for good", RED, "✕"),
}
_STATUSES = {
    "retired": "succeeded",
    "faulted": "failed",
    "squashed": "never started",
    "pending": "not ended",
}


class TimelineRow(NamedTuple):
    """A row as the page's script reads it. Times are in the unit of the axis.

    `label` and `times` are plain text, for the search box. The `ticks`, for wide and for narrow
    screens, and the `tip` are for Plotly. `step` is the row's place on the critical path.
    """

    label: str
    times: str
    ticks: tuple[str, str]
    tip: str
    status: str
    step: int | None
    spans: Sequence[tuple[str, float, float]]


def timeline_section(examples: Sequence[Example]) -> Section:
    """A timeline of each example."""
    intro = (
        "A row for each op (one step of work) in the order they started. An op waits for its deps, "
        "then for a slot on its port (a pool of runners, connections or the like), and then runs."
    )
    return Section("timeline", "Timeline", intro, charts=map(_chart, examples))


def _chart(example: Example) -> Chart:
    trace = example.trace
    wall = trace.wall_ns / NS_PER_SECOND
    unit = unit_for(wall)
    unit_ns = unit.size * NS_PER_SECOND
    rows = list(_rows(trace, unit_ns))
    caption = f"Took {duration(wall)}, {trace.status}; {counted(len(trace.ops), 'op')}."
    if example.origin:
        caption += f" It is {example.origin}{_date(trace)}."
    if len(trace.ops) > MOST_ROWS:
        caption += f" A sample of {MOST_ROWS:,} is shown; --perfetto writes them all."
    end, margin = wall / unit.size or 1, max(0.5, len(rows) / 100)
    chart = Chart(
        example.title,
        caption,
        height=min(640, 90 + 22 * max(len(rows), 2)),
        xaxis=axis(f"{unit.name} since the run began", range=[-0.008 * end, 1.015 * end]),
        yaxis=axis("", range=[len(rows) - 1 + margin, -margin], showgrid=False),
    )
    chart.rows = rows
    used = {"path", "critical", *(row.status for row in rows)}
    used |= {stage for row in rows for stage, _, _ in row.spans}
    for name, pen in (STAGES | _MARKS).items():
        if name in used:  # The page's script fills the series of this name.
            chart.draw(pen, [], [], name=name, orientation="h")
    if trace.aborted_ns is not None:
        chart.rule(Pen("", RED), "x", trace.aborted_ns / unit_ns, "aborted")
    return chart


def _rows(trace: Trace, unit_ns: float) -> Iterator[TimelineRow]:
    """A row for each op, and then one each for the committing and the undoing."""

    def row(
        label: str, lines: Sequence[str], spans: Sequence[tuple[str, int, int]], status: str = ""
    ) -> TimelineRow:
        drawn = [(stage, began / unit_ns, ended / unit_ns) for stage, began, ended in spans]
        times = ", ".join(line for line in lines if line.startswith(("started at", "ended at")))
        ticks, tip = (literal(label, 32), literal(label, 11)), tooltip(label, *lines)
        plain = printable(shortened(label, charts.LONGEST_LABEL))
        return TimelineRow(
            plain, times, ticks, tip, status, steps.get(label) if status else None, drawn
        )

    steps = {step.label: place for place, step in enumerate(critical_path(trace))}
    for label in _shown(trace, steps):
        op = trace.ops[label]
        yield row(label, _facts(trace, label, label in steps), stages(op, trace.wall_ns), op.status)
    kept = [effect for effect in trace.effects if not effect.undone]
    for label, stage, calls in (
        ("(commit)", "committing", [effect.commit for effect in kept if effect.commit]),
        ("(undo)", "compensating", [effect.compensate for effect in kept if effect.compensate]),
    ):
        if not calls:
            continue
        began, ended = min(call.began_ns for call in calls), max(call.ended_ns for call in calls)
        failed = sum(not call.ok for call in calls)
        effects = counted(len(calls), "effect") + (f", {failed:,} failed" if failed else "")
        yield row(label, [effects, *_times(began, ended)], [(stage, began, ended)])


def stages(op: OpTrace, wall_ns: int) -> list[tuple[str, int, int]]:
    """Each stage with its beginning and end, from the run's start until the op settled."""
    until_ns = wall_ns if op.settled_ns is None else op.settled_ns
    ends = [("blocked", until_ns if op.ready_ns is None else op.ready_ns)]
    attempts = visits(op)
    for number, attempt in enumerate(attempts, 1):
        if MOST_ATTEMPTS <= number < len(attempts):
            continue
        waited_until = attempt.ended_ns if attempt.issued_ns is None else attempt.issued_ns
        ends.append(("retrying" if number > MOST_ATTEMPTS else "held", attempt.queued_ns))
        ends.append(("queued", waited_until))
        ends.append(("running" if attempt.ending == "returned" else "failed", attempt.ended_ns))
        ends.append(("backoff", attempt.backoff_until_ns or 0))
    ends.append(("held", until_ns if op.fell_back_ns is None else op.fell_back_ns))
    ends.append(("blocked", until_ns))  # On its fallback.
    found, now = [], 0
    for stage, ended_ns in ends:
        if (ended_ns := min(ended_ns, until_ns)) > now:
            found.append((stage, now, ended_ns))
            now = ended_ns
    return found


def _shown(trace: Trace, critical: Collection[str]) -> list[str]:
    """Labels in order of starting. Of too many, a sample that favours critical and failed ops."""

    def start(label: str) -> int:
        op = trace.ops[label]
        return next(at for at in (op.issued_ns, op.settled_ns, trace.wall_ns) if at is not None)

    def dullness(label: str) -> tuple[bool, bool, float]:
        return label not in critical, trace.ops[label].status != "faulted", random.random()

    random = Random(0)
    kept = set(sorted(trace.ops, key=dullness)[:MOST_ROWS])
    return sorted((label for label in trace.ops if label in kept), key=start)


def _facts(trace: Trace, label: str, is_critical: bool) -> list[str]:
    """The lines of an op's tooltip."""
    op, took = trace.ops[label], timing(trace, label)
    batch = op.attempts[-1].group if op.attempts else None
    attempts = sum(visit.issued_ns is not None for visit in op.attempts)
    facts = [
        "fan-out" if op.fan_out else f"on {listed(map(shortened, (op.port, *op.other_ports)))}",
        "skipped" if op.skipped else _STATUSES[op.status],
        (op.refusal or "").replace("_", " "),
        f"fell back to {op.fallback}" if op.fell_back_ns is not None else "",
        f"in a batch of {batch.size:,}" if batch else "",
        counted(op.slots, "slot") if op.slots > 1 and not op.fan_out else "",
        counted(attempts, "attempt") if attempts > 1 else "",
        "critical" if is_critical else "",
    ]
    times = zip(
        ("blocked", "held", "queued", "running", "backoff"),
        (took.blocked, took.held, took.queue, took.run, took.backoff),
        strict=True,
    )
    return [
        ", ".join(filter(None, facts)),
        f"cause: {op.cause.label or op.cause.kind}" if op.cause else "",
        *_times(op.issued_ns, op.settled_ns),
        *(f"{stage} {duration(seconds)}" for stage, seconds in times if seconds),
    ]


def _times(began_ns: int | None, ended_ns: int | None) -> list[str]:
    ends = {"started": began_ns, "ended": ended_ns}
    return [f"{name} at {_moment(ns)}" for name, ns in ends.items() if ns is not None]


def _moment(ns: int) -> str:
    """A time in a run, exact enough to tell the start of a short op from its end."""
    if ns < 60 * NS_PER_SECOND:
        return f"{ns / NS_PER_SECOND:.6f}".rstrip("0").rstrip(".") + "s"
    minutes, milliseconds = divmod(round(ns / 10**6), 60_000)
    hours = f"{minutes // 60}h " if minutes >= 60 else ""
    return f"{hours}{minutes % 60}m {milliseconds / 1000:g}s"


def _date(trace: Trace) -> str:
    if trace.clock != "real" or not 0 <= trace.started_ns < _END_OF_DATES_NS:
        return ""
    began = datetime.fromtimestamp(trace.started_ns // NS_PER_SECOND, UTC)
    return f", begun {began:%Y-%m-%d %H:%M:%S} UTC"
