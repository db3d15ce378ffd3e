"""What a model is fitted to: the runs in one form, and their engine's overheads."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from issue_sim.fitting.calibration import Calibrator, Overheads, launch_overheads
from issue_sim.fitting.document import Noted
from issue_sim.fitting.from_tasks import observed_in_tasks
from issue_sim.fitting.from_traces import observed_in_traces
from issue_sim.fitting.observed import ObservedRun, commonest, in_order
from issue_sim.fitting.pools import Use, inferred_sizes, use_of_unsized_pools, with_sizes
from issue_sim.fitting.port_keys import latest_ports
from issue_sim.fitting.reading import History
from issue_sim.fitting.remarks import FEWEST_TO_TRUST, some_of
from issue_sim.measure import formatting


@dataclass
class Evidence:
    """The runs in order, and what their engine adds to the work's own time."""

    name: str
    runs: list[ObservedRun]
    overheads: dict[str, Noted]
    foreign: Overheads = field(default_factory=Overheads)
    uses: Mapping[str, Use] = field(default_factory=dict)


def evidence_in(history: History) -> Evidence:
    """What had to be assumed is added to the history's notes."""
    return _of_traces(history) if history.traces else _of_tasks(history)


def _of_traces(history: History) -> Evidence:
    runs = in_order(observed_in_traces(history.traces, history.notes))
    comment = "the runtime's own, from an issue to the work's start"
    overheads = {port: Noted(ns, comment) for port, ns in launch_overheads(runs).items() if ns}
    return Evidence(history.name, runs, overheads)


def _of_tasks(history: History) -> Evidence:
    recorded = sorted(history.runs, key=lambda run: (run.started_ns or 0, run.name))
    uses = use_of_unsized_pools(recorded)
    recorded = with_sizes(recorded, inferred_sizes(uses))
    timed = sum(bool(run.makespan_ns) for run in recorded)
    terms = Calibrator(recorded).fit(range(len(recorded)))
    if not timed:
        history.notes.append("No run says how long it took, so no overhead could be calibrated.")
    elif not any(terms):
        history.notes.append("The task times alone take as long as the runs: there is no overhead.")
    elif all(terms) and timed < FEWEST_TO_TRUST:
        history.notes.append("So few runs cannot tell `overhead` and `staging_per_gb` apart.")
    if unbounded := [pool for run in recorded for pool, slots in run.pools.items() if not slots]:
        pools = some_of(dict.fromkeys(unbounded))
        history.notes.append(f"The records do not show the size of {pools}: it is unbounded here.")
    runs = in_order(observed_in_tasks(recorded, by_application=history.several_applications))
    comment = f"the engine's own for each task, calibrated on {formatting.counted(timed, 'run')}"
    overhead = Noted(terms.overhead_ns, comment)
    overheads = dict.fromkeys(latest_ports(runs), overhead) if terms.overhead_ns else {}
    name = commonest(sorted(run.application for run in recorded))
    return Evidence(
        history.name if history.several_applications else name, runs, overheads, terms, uses
    )
