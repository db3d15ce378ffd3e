"""A fitted model, simulated and set beside the runs that it was made from."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from issue_sim.backends.simulator import play_runs
from issue_sim.fitting.records.observed import ObservedRun
from issue_sim.fitting.results import Agreement
from issue_sim.measure.experiment import Experiment
from issue_sim.measure.run_times import rank
from issue_sim.measure.workers import Workers
from issue_sim.model import Model, draw
from issue_spec.limits import NS_PER_SECOND

_EFFORT = 40_000  # in ops, for one size


class End(NamedTuple):
    """How one simulated run went."""

    workload: str | None
    replication: int
    started_ns: int
    wall_ns: int
    succeeded: bool


def simulated(model: Model, seed: int, replications: int | None, moments: int = 1) -> list[End]:
    """The runs after the warm-up. By default, as many as take so many `moments`."""
    experiment = Experiment.of(model, seed, replications, Workers(None, None, None))
    if replications is None:
        experiment = experiment.within(moments * _EFFORT, fewest=1)
    return [
        End(trace.name, replication, trace.started_ns, trace.wall_ns, trace.status == "succeeded")
        for replication in range(experiment.replications)
        for _, script, trace in play_runs(draw(model, seed, replication))
        if not (script.warmup or script.outer)
    ]


def agreement_of(
    model: Model, ends: Sequence[End], recorded: Mapping[str, Sequence[ObservedRun]]
) -> Iterator[Agreement]:
    """For each workload, by name, that has timed runs. Those at the model's sizes count, if any."""
    for name, runs in recorded.items():
        alike = [run for run in runs if has_sizes_of(model, run)] or runs
        known = [(run.wall_ns, run.succeeded) for run in alike if run.wall_ns is not None]
        played = [(end.wall_ns, end.succeeded) for end in ends if end.workload == name]
        if known and played:
            gave_up = sum(run.gave_up for run in runs)
            yield Agreement(name, len(known), *_figures(known), *_figures(played), gave_up)


def has_sizes_of(model: Model, run: ObservedRun) -> bool:
    """Whether the run had as many slots as the model has."""
    known = (name for name in run.ports if name in model.ports)
    return all(model.ports[name].slots == run.ports[name].slots for name in known)


def mean_and_p95(walls_ns: Sequence[int]) -> tuple[float, float]:
    """In seconds."""
    p95_ns = sorted(walls_ns)[rank(0.95, len(walls_ns)) - 1]
    return sum(walls_ns) / (len(walls_ns) * NS_PER_SECOND), p95_ns / NS_PER_SECOND


def _figures(ends: Sequence[tuple[int, bool]]) -> tuple[float, float, float]:
    walls_ns, succeeded = zip(*ends, strict=True)
    return *mean_and_p95(walls_ns), fmean(succeeded)
