"""What a reader should know before trusting a result, a sentence each."""

from collections.abc import Iterator, Sequence

from issue_sim.measure.detail import Detail
from issue_sim.measure.formatting import counted, duration, listed, percent
from issue_sim.measure.replications import Measurement
from issue_sim.measure.results import Slots
from issue_sim.model import Model
from issue_spec.limits import NS_PER_SECOND

_MOST_NAMED = 3


def about_source(model: Model) -> Iterator[str]:
    """That a replay is no prediction, and what was left out or assumed in reading it."""
    if model.replay is None:
        return
    recorded_ns = model.replay.mean_recorded_ns
    several = len(model.replay.recorded_ns) > 1
    recorded = (
        ""
        if recorded_ns is None
        else f" The recorded {'runs took on average' if several else 'run took'}"
        f" {duration(recorded_ns / NS_PER_SECOND)}."
    )
    yield (
        f"This is a replay of task times, without the engine's own overheads.{recorded}"
        " `issue-sim fit` makes a calibrated model."
    )
    for remark in (*model.replay.left_out, *model.replay.notes):
        yield f"{str(remark).rstrip('.')}."


def about_sizes(model: Model, choices: Sequence[Slots]) -> Iterator[str]:
    """That a fitted model is asked about sizes which its records do not cover."""
    for name, port in model.ports.items():
        if port.recorded_slots is None:
            continue
        least, most = port.recorded_slots
        sizes = (choice.get(name, port.slots) for choice in choices)
        if any(size is None or not least <= size <= most for size in sizes):
            recorded = f"{least:,} to {most:,} slots" if least < most else counted(most, "slot")
            yield (
                f"This leaves the recorded range: {name} was recorded at {recorded}, and its work"
                " and overheads may differ at other sizes."
            )


def about_streams(model: Model, measurement: Measurement, *, overloaded: bool) -> Iterator[str]:
    """That the runs played may not show the steady state."""
    if not overloaded and measurement.rises(1.5):
        yield (
            "Run times were still rising when the arrivals ended, so the long-run figures are"
            " likely worse. Raise `runs` and `warmup`."
        )
    spans = {
        each.name: each.arrivals.runs / each.arrivals.per_second
        for each in model.workloads
        if each.arrivals.per_second
    }
    if spans and max(spans.values()) > 1.5 * min(spans.values()):
        short, long = (choose(spans, key=spans.__getitem__) for choose in (min, max))
        yield (
            f"Runs of {short} stop arriving after about {duration(spans[short])}, and those"
            f" of {long} go on for {duration(spans[long])}. Set `runs` so that both last as"
            " long, if they always share the ports."
        )
    if spans and (finite := [str(w.name) for w in model.workloads if w.name not in spans]):
        others = listed(finite) if len(finite) <= _MOST_NAMED else "several workloads"
        yield f"The offered load leaves out {others}, whose runs do not keep arriving."
    if model.is_random and measurement.replications == 1:
        yield "One replication gives no intervals, and another seed will give other figures."


def about_claims(model: Model) -> Iterator[str]:
    """That some op can never issue at these sizes."""
    for name in dict.fromkeys(op.port for op in model.ops() if op.terms.slots > 1):
        slots, widest = model.ports[name].slots, model.widest_claim(name)
        if slots is not None and widest > slots:
            yield (
                f"An op claims {widest:,} slots on {name}, which has only {slots:,}."
                " It faults at once, so its run looks shorter than it is."
            )


def about_failures(detail: Detail, runs: int) -> Iterator[str]:
    """Which ops fail the runs."""
    failing = [(key.label, op) for key, op in detail.ops.items() if op.failed_runs]
    failing.sort(key=lambda named: -named[1].failed_runs)
    causes = [
        label
        + (f" ({percent(op.failed_runs / runs)} of runs)" if runs > 1 else "")
        + (", which its port refused" if op.refused else "")
        for label, op in failing[:_MOST_NAMED]
    ]
    if len(failing) > _MOST_NAMED:
        causes.append(counted(len(failing) - _MOST_NAMED, "other op"))
    if causes:
        yield f"{'Runs fail' if runs > 1 else 'The run fails'} at {listed(causes)}."
