"""The sizes of pools that a task table does not state, as far as its times give them away."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from issue_sim.model import RecordedRun
from issue_sim.model.parts import OPEN
from issue_sim.model.recorded import occupancy_of

# Any pool is at its peak now and then. At one that has no more slots, the waiting gathers there.
_CONVINCING_SHARE = 0.1


class Use(NamedTuple):
    """The most slots in use at once, and whether that seems to be all that there were."""

    peak: int
    full: bool


def use_of_unsized_pools(runs: Sequence[RecordedRun]) -> dict[str, Use]:
    """For each pool with times and no stated size."""
    sized = {pool for run in runs for pool, slots in run.pools.items() if slots} | {OPEN}
    pools = occupancy_of(runs)
    peaks = {pool: max(1, each.peak()) for pool, each in pools.items() if pool not in sized}
    return {
        pool: Use(peak, pools[pool].share_of_waiting_at(peak) >= _CONVINCING_SHARE)
        for pool, peak in peaks.items()
    }


def inferred_sizes(uses: Mapping[str, Use]) -> dict[str, int]:
    """The sizes of the pools that were full at times."""
    return {pool: use.peak for pool, use in uses.items() if use.full}


def with_sizes(runs: Iterable[RecordedRun], sizes: Mapping[str, int]) -> list[RecordedRun]:
    """The runs with these sizes for pools that have none, and room for their widest task."""
    sized = []
    for run in runs:
        pools = {pool: slots or sizes.get(pool) for pool, slots in run.pools.items()}
        for task in run.tasks:
            for pool in task.pools:
                if slots := pools[pool]:
                    pools[pool] = max(slots, task.claim)
        sized.append(replace(run, pools=pools))
    return sized
