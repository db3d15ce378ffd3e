"""What an engine adds to its tasks' own times: measured where the records show it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from issue_sim.fitting.document import three_figures
from issue_sim.fitting.records.observed import ObservedRun, with_inner
from issue_sim.fitting.replays import replay_tasks
from issue_sim.fitting.timing.calibration import Calibrator, Costs
from issue_sim.fitting.timing.gaps import Gap, gaps_in
from issue_sim.measure.formatting import counted, duration, shortened
from issue_sim.model import RecordedRun
from issue_spec.limits import NS_PER_SECOND

# Each of these is a share of the tasks' own time.
_WORTH_EXPLAINING = 0.02
_ALWAYS_PLAUSIBLE = 0.1
_SUSPICIOUS = 0.5

_FAR_OUT = 5  # times the 90th percentile of the gaps


class Overheads(NamedTuple):
    """A time for each task, by pool, and a time for each 10^9 input bytes."""

    by_pool: Mapping[str, int]
    staging_ns_per_gb: int = 0


def launch_overheads(runs: Iterable[ObservedRun]) -> dict[str, int]:
    """By port, our runtime's mean time from an issue to the work's start."""
    launches: dict[str, list[int]] = defaultdict(list)
    for run in with_inner(runs):
        for op, work in run.works:
            if work.launch_ns is not None:
                launches[op.port].append(work.launch_ns)
    return {port: round(fmean(times)) for port, times in launches.items()}


class OtherEngine:
    """Finds another engine's overheads from any choice of its runs.

    If most tasks have a start and an end, they are `measured` from the gaps before those starts.
    Otherwise they are calibrated, so that the replays take as long as the runs did.
    """

    def __init__(self, runs: Sequence[RecordedRun]) -> None:
        self._runs = runs
        self._gaps = list(gaps_in(runs))
        tasks = (task for run in runs for task in run.tasks)
        ran = sum(task.ending != "gave up" and task.duration_ns > 0 for task in tasks)
        self.measured = 2 * len(self._gaps) >= ran
        self._has_input = any(task.input_bytes for run in runs for task in run.tasks)
        self._walls: dict[tuple[frozenset[tuple[str, int]], int], list[int]] = {}
        self._calibrator = None if self.measured else Calibrator(runs)

    def overheads(self, chosen: Sequence[int]) -> Overheads:
        """From the runs with these indices only."""
        if self._calibrator:
            overhead_ns, staging_ns = self._calibrator.fit(chosen)
            pools = (pool for run in self._runs for pool in run.pools if overhead_ns)
            return Overheads(dict.fromkeys(pools, overhead_ns), staging_ns)
        by_pool = self._gaps_by_pool(chosen)
        if self._has_input:
            # Bringing in input lengthens some gaps, so only what most share is for each task.
            usual = {pool: round(median(gap.ns for gap in gaps)) for pool, gaps in by_pool.items()}
            gaps = [gap for gaps in by_pool.values() for gap in gaps]
            if sum(gap.ns - usual[gap.pool] for gap in gaps) > _WORTH_EXPLAINING * _work_ns(gaps):
                costs = Calibrator(self._lengthened(usual)).fit(chosen, staging_only=True)
                if costs.staging_ns_per_gb:
                    return Overheads(usual, costs.staging_ns_per_gb)
        return Overheads({pool: _mean_ns(_plausible(gaps)) for pool, gaps in by_pool.items()})

    def walls(self, overheads: Overheads) -> Sequence[float]:
        """How long every run takes with these overheads."""
        by_pool, staging_ns = overheads
        if self._calibrator:
            costs = Costs(max(by_pool.values(), default=0), staging_ns)
            return list(self._calibrator.walls(costs))
        key = (frozenset((pool, ns) for pool, ns in by_pool.items() if ns), staging_ns)
        if key not in self._walls:
            self._walls[key] = replay_tasks(self._lengthened(by_pool), 0, staging_ns)
        return self._walls[key]

    def doubts(self) -> Iterator[str]:
        """Where tasks waited for a reason that may be no overhead at all."""
        for pool, gaps in self._gaps_by_pool(range(len(self._runs))).items():
            kept = _plausible(gaps)
            odd_ns = sum(gap.ns for gap in gaps) - sum(gap.ns for gap in kept)
            if odd_ns > _WORTH_EXPLAINING * _work_ns(gaps):
                yield (
                    f"Left out: the long waits of {counted(len(gaps) - len(kept), 'task')} on"
                    f" {shortened(pool)}, {duration(odd_ns / NS_PER_SECOND)} in all, for which the"
                    " records show no cause."
                )
            if sum(gap.ns for gap in kept) > _SUSPICIOUS * _work_ns(kept):
                yield (
                    f"Tasks waited {duration(_mean_ns(kept) / NS_PER_SECOND)} on average although"
                    f" {shortened(pool)} seemed to have room. That is taken for an overhead that"
                    " holds a slot, which is wrong if they waited for work that is not recorded."
                )

    def _gaps_by_pool(self, chosen: Iterable[int]) -> dict[str, list[Gap]]:
        runs = set(chosen)
        by_pool = defaultdict(list)
        for gap in self._gaps:
            if gap.run in runs:
                by_pool[gap.pool].append(gap)
        return by_pool

    def _lengthened(self, by_pool: Mapping[str, int]) -> list[RecordedRun]:
        return [
            replace(
                run,
                tasks=[
                    task._replace(duration_ns=task.duration_ns + by_pool.get(task.pool, 0))
                    for task in run.tasks
                ],
            )
            for run in self._runs
        ]


def _plausible(gaps: Sequence[Gap]) -> list[Gap]:
    """Without the few that are far longer than the rest, such as waits for an approval."""
    ninetieth = sorted(gap.ns for gap in gaps)[len(gaps) * 9 // 10]
    longest_ns = max(_FAR_OUT * ninetieth, _ALWAYS_PLAUSIBLE * _work_ns(gaps) / len(gaps))
    return [gap for gap in gaps if gap.ns <= longest_ns]


def _mean_ns(gaps: Sequence[Gap]) -> int:
    return round(three_figures(fmean(gap.ns for gap in gaps)))


def _work_ns(gaps: Iterable[Gap]) -> int:
    return sum(gap.duration_ns for gap in gaps)
