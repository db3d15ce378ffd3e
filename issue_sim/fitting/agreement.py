"""A fitted model, simulated and set beside the runs that it was made from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from issue_sim.backends.simulator import play_each
from issue_sim.fitting.observed import ObservedRun
from issue_sim.fitting.results import Agreement
from issue_sim.measure.experiment import Experiment
from issue_sim.measure.run_times import rank
from issue_sim.measure.workers import Workers
from issue_sim.model import Model, draw
from issue_spec.limits import NS_PER_SECOND

_EFFORT = 100_000  # in ops

# How long a run took, and whether it succeeded.
End = tuple[int, bool]


def agreement_of(
    model: Model, recorded: Mapping[str, Sequence[ObservedRun]], seed: int, replications: int | None
) -> Iterator[Agreement]:
    """For each workload, by name, whose runs say how long they took."""
    experiment = Experiment.of(model, seed, replications, Workers(None, None, None))
    if replications is None:
        experiment = experiment.within(_EFFORT, fewest=1)
    ends: dict[str | None, list[End]] = defaultdict(list)
    for replication in range(experiment.replications):
        by_name: dict[str | None, list[tuple[int, End]]] = defaultdict(list)
        for index, trace in play_each(draw(model, seed, replication)):
            by_name[trace.name].append((index, (trace.wall_ns, trace.status == "succeeded")))
        for each in model.workloads:
            ends[each.name] += (
                end for _, end in sorted(by_name[each.name])[each.arrivals.warmup :]
            )
    for name, runs in recorded.items():
        if known := [(run.wall_ns, run.succeeded) for run in runs if run.wall_ns is not None]:
            yield Agreement(name, len(known), *_figures(known), *_figures(ends[name]))


def _figures(ends: Sequence[End]) -> tuple[float, float, float]:
    walls = sorted(wall_ns for wall_ns, _ in ends)
    mean = sum(walls) / (len(walls) * NS_PER_SECOND)
    p95 = walls[rank(0.95, len(walls)) - 1] / NS_PER_SECOND
    return mean, p95, fmean(succeeded for _, succeeded in ends)
