"""An analysis in words: how long runs take, and what limits them."""

from collections import defaultdict

from issue_sim.measure import formatting
from issue_sim.measure.detail import Detail
from issue_sim.measure.formatting import duration, percent, shortened, sizes
from issue_sim.measure.results import Analysis, PortUse, RateUse, Runs

_WORTH_A_MENTION, _LIMITING = 0.05, 0.3
_MOST_WORKLOADS_IN_WORDS = 3


def conclude(analysis: Analysis, detail: Detail) -> str:
    """Two or three sentences. Under overload they give no run time, since none is steady."""
    if analysis.overloaded:
        causes = [overload(name, use) for name, use in analysis.ports.items() if use.overloaded]
        return (
            f"Overloaded: {'; '.join(causes)}. "
            "The queue grows for as long as runs keep arriving, so there is no steady run time."
        )
    if not 1 < len(analysis.workloads) <= _MOST_WORKLOADS_IN_WORDS:
        limit = _limit(analysis, detail, None, analysis.wall.mean * analysis.runs)
        return f"{_how_long(analysis, '')} {limit}".strip()
    return " ".join(
        f"{_how_long(runs, f' of {name}')} "
        + _limit(analysis, detail, name, runs.wall.mean * runs.runs)
        for name, runs in analysis.workloads.items()
    )


def _how_long(runs: Analysis | Runs, of_workload: str) -> str:
    wall = runs.wall
    if runs.runs == 1:
        ending = max(runs.shares, key=runs.shares.__getitem__)
        how = "" if ending == "succeeded" else f" and ends {ending}"
        return f"The run{of_workload} takes {duration(wall.mean)}{how}."
    missed = 1 - runs.shares["succeeded"]
    return (
        f"A run{of_workload} takes {duration(wall.mean)} on average, "
        f"and 95% take at most {duration(wall.p95)}"
        + (f"; {percent(missed)} do not succeed." if missed else ".")
    )


def _limit(analysis: Analysis, detail: Detail, workload: str | None, seconds: float) -> str:
    """What the critical paths of these runs, which took `seconds` together, were spent on."""
    work: dict[str, float] = defaultdict(float)
    waits: dict[str, float] = defaultdict(float)
    queued = 0.0
    for key, op in detail.ops.items():
        if workload in (None, key.workload):
            work[key.label] += op.path_run
            queued += op.path_queue
            waits[waiting_for(key.port, analysis.ports[key.port])] += op.path_queue
            waits["being held by the window or a pause"] += op.path_held
            waits["backing off before retries"] += op.path_backoff
    if workload is None:
        waits["committing and undoing effects"] += analysis.journal_time * analysis.runs
    if not seconds or not work:
        return ""
    (op_label, op_time), (wait, wait_time) = (
        max(times.items(), key=lambda item: item[1]) for times in (work, waits)
    )
    if wait_time >= max(op_time, _LIMITING * seconds):
        return f"What limits it is {wait}, {percent(wait_time / seconds)} of the time."
    sentence = (
        "What limits it is the work on the critical path, "
        f"most of all {shortened(op_label)} ({percent(op_time / seconds)} of the time)"
    )
    if wait_time >= _WORTH_A_MENTION * seconds:
        return f"{sentence}; {wait} takes {percent(wait_time / seconds)}."
    if not queued:
        return f"{sentence}; nothing on that path waits for a port."
    return f"{sentence}; waiting for ports takes {percent(queued / seconds)}."


def waiting_for(name: str, port: PortUse) -> str:
    """What ops mostly wait for at this port."""
    if port.queue.for_slots >= port.queue.for_rates:
        return f"waiting for a slot on {name}"
    rate = max(port.rates, key=lambda rate: rate.wait, default=None)
    if rate is None or rate.wait < port.queue.for_rates / (len(port.rates) + 1):
        return f"waiting while {name} is held"
    return f"waiting for {_rate(name, rate)}"


def _rate(name: str, rate: RateUse) -> str:
    return f"the rate of {formatting.rate(rate.limit, rate.per, rate.unit)} on {name}"


def overload(name: str, port: PortUse) -> str:
    """Why this port cannot keep up."""
    rate = max(port.rates, key=lambda rate: rate.offered_load or 0, default=None)
    on_slots, on_rate = port.offered_load or 0, (rate.offered_load if rate else 0) or 0
    if rate and on_rate >= min(on_slots, 1):
        load, cause = on_rate, f"{_rate(name, rate)} lets through"
    else:
        load, cause = on_slots, f"{sizes({name: port.slots})} can serve"
    sentence = f"the work that arrives is {percent(load)} of what {cause}"
    return sentence if load > 0.98 else f"{sentence}, in pieces too large to fill all of that"
