"""What a model is fitted to: the runs in one form, and their engine's overheads."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from issue_sim.fitting.records.from_tasks import observed_in_tasks
from issue_sim.fitting.records.from_traces import observed_in_traces
from issue_sim.fitting.records.observed import ObservedRun, commonest, in_order
from issue_sim.fitting.records.pools import Use, inferred_sizes, use_of_unsized_pools, with_sizes
from issue_sim.fitting.records.reading import History
from issue_sim.fitting.records.relabelling import with_steady_labels
from issue_sim.fitting.records.usage import Usage, usage_of
from issue_sim.fitting.results import FEWEST_TO_TRUST
from issue_sim.fitting.timing.batches import with_item_times
from issue_sim.fitting.timing.overheads import OtherEngine, Overheads, launch_overheads
from issue_sim.fitting.timing.slowdown import MANY_RUNS, slowdown_of, without_slowdowns
from issue_sim.measure.formatting import counted, shortened, some_of
from issue_sim.model import RecordedRun
from issue_sim.model.recorded import (
    about_unfinished,
    only_further_pools,
    with_drawn_durations,
    with_holds,
)
from issue_sim.model.script import Slowdown


@dataclass
class Evidence:
    """The runs in order, and what their engine and the load add to the work's own time.

    Their durations are those with no slowdown, and `usages` are as recorded.
    """

    name: str
    runs: list[ObservedRun]
    overheads: Overheads
    overhead_source: str
    uses: Mapping[str, Use] = field(default_factory=dict)
    not_for_sale: Set[str] = frozenset()
    usages: Mapping[str, Usage] = field(default_factory=dict)
    slowdowns: Mapping[str, Slowdown] = field(default_factory=dict)


def evidence_in(history: History) -> Evidence:
    """What had to be assumed is added to the history's notes."""
    evidence = _of_traces(history) if history.traces else _of_tasks(history)
    runs = with_steady_labels(evidence.runs, history.notes)
    usages = usage_of(runs)
    slowed = {port: each for port in usages if (each := slowdown_of(usages[port], runs))}
    by_pool = dict(evidence.overheads.by_pool)
    for port, each in slowed.items():
        if port in by_pool:  # A model slows the overhead with the work.
            by_pool[port] = round(
                by_pool[port] * each.alone_ns.sum() / usages[port].durations.sum()
            )
        history.notes.append(_about_slowdown(port, each.slowdown, len(runs)))
    return replace(
        evidence,
        runs=list(with_item_times(without_slowdowns(runs, usages, slowed), history.notes)),
        overheads=evidence.overheads._replace(by_pool=by_pool),
        usages=usages,
        slowdowns={port: each.slowdown for port, each in slowed.items()},
    )


def _about_slowdown(port: str, slowdown: Slowdown, runs: int) -> str:
    text = (
        f"Work on {shortened(port)} takes {slowdown.factors[-1]:.3g} times as long with"
        f" {slowdown.in_use[-1]:,} slots in use as with {slowdown.in_use[0]:,}."
        " Outside that range the model guesses: the trend goes on above it, and stops below it."
    )
    if runs < MANY_RUNS:
        text += f" In {counted(runs, 'run')}, another difference between them would look the same."
    return text


def _of_traces(history: History) -> Evidence:
    runs = in_order(observed_in_traces(history.traces, history.notes))
    source = "the runtime's own, from an issue to the work's start"
    return Evidence(history.name, runs, Overheads(launch_overheads(runs)), source)


def _of_tasks(history: History) -> Evidence:
    recorded = sorted(history.runs, key=lambda run: (run.started_ns or 0, run.name))
    uses = use_of_unsized_pools(recorded)
    recorded = with_sizes(with_drawn_durations(recorded), inferred_sizes(uses))
    history.notes += about_unfinished(recorded)
    overheads, source = _overheads(recorded, history.notes)
    if unbounded := [pool for run in recorded for pool, slots in run.pools.items() if not slots]:
        pools = some_of(dict.fromkeys(unbounded))
        history.notes.append(f"The records do not show the size of {pools}: it is unbounded here.")
    several = history.several_applications
    runs = in_order(observed_in_tasks(with_holds(recorded), by_application=several))
    name = history.name if several else commonest(sorted(run.application for run in recorded))
    return Evidence(name, runs, overheads, source, uses, only_further_pools(recorded))


def _overheads(runs: Sequence[RecordedRun], notes: list[str]) -> tuple[Overheads, str]:
    """Another engine's overheads, and how they were found."""
    engine = OtherEngine(runs)
    overheads = engine.overheads(range(len(runs)))
    if engine.measured:
        notes += engine.doubts()
        return overheads, "measured: from when a task could have started to when it did"
    timed = sum(bool(run.makespan_ns) for run in runs)
    if not timed:
        notes.append("No run says how long it took, so no overhead could be calibrated.")
    elif not any(overheads):
        notes.append("The task times alone take as long as the runs: there is no overhead.")
    else:
        notes.append(
            "The records do not say when tasks started, so the overheads are not measured. They are"
            " chosen to make the runs last as long as they did, and may not hold at other sizes."
        )
        if all(overheads) and timed < FEWEST_TO_TRUST:
            notes.append("So few runs cannot tell `overhead` and `staging_per_gb` apart.")
    return overheads, f"the engine's own for each task, calibrated on {counted(timed, 'run')}"
