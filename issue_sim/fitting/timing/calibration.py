"""Another engine's overheads, found from how long its runs took.

There are two terms: a time for each task, which holds the slot, and a time for each input byte,
paid by one task at a time.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from issue_sim.fitting.arrays import Floats, Wholes
from issue_sim.fitting.document import three_figures
from issue_sim.fitting.replays import replay_tasks
from issue_sim.model import RecordedRun
from issue_sim.model.assembly import BYTES_PER_GB
from issue_sim.model.limits import MAX_DURATION_NS

_MIXES = np.linspace(0, 1, 33)
_NEGLIGIBLE = 1e-4


class Costs(NamedTuple):
    """Another engine's two terms."""

    overhead_ns: int = 0
    staging_ns_per_gb: int = 0


class Calibrator:
    """Fits the two terms to any choice of some runs, sharing the simulations between choices.

    Run times are simulated where both terms are powers of two, and interpolated in between. Those
    points depend on no recorded time, so nothing of a run that is not chosen reaches the result.
    """

    def __init__(self, runs: Sequence[RecordedRun]) -> None:
        self._runs = runs
        self._recorded = np.array([run.makespan_ns or 0 for run in runs], dtype=np.float64)
        sizes = [sum(task.input_bytes for task in run.tasks) for run in runs]
        self._gigabytes = np.array(sizes, dtype=np.float64) / BYTES_PER_GB
        self._walls: dict[Costs, Floats] = {}

    def walls(self, costs: Costs) -> Floats:
        """How long every run takes with these terms."""
        if costs not in self._walls:
            self._walls[costs] = np.array(replay_tasks(self._runs, *costs), dtype=np.float64)
        return self._walls[costs]

    def fit(self, chosen: Iterable[int], *, staging_only: bool = False) -> Costs:
        """The terms with the least mean relative error on these runs.

        Errors count by their size and up to 100%, so that no odd run drags the result.
        """
        runs = np.array([index for index in chosen if self._recorded[index]], dtype=np.int64)
        if not len(runs) or np.median(self._errors(self.walls(Costs()), runs)) > -_NEGLIGIBLE:
            return Costs()
        rays = [self._alone(np.array([1.0, 0.0]), self._recorded[runs], runs)]
        if len(staged := runs[self._gigabytes[runs] > 0]):
            ceilings = self._recorded[staged] / self._gigabytes[staged]
            staging = self._alone(np.array([0.0, 1.0]), ceilings, staged)
            mixes = [1.0] if staging_only else _MIXES
            rays = [(1 - mix) * rays[0] + mix * staging for mix in mixes]
        rough = self._best(rays, runs)
        # One simulation there shows how far off the interpolation is.
        correction = (self.walls(_rounded(rough)) + 1) / (self._between(rough) + 1)
        return _rounded(self._along(rough, runs, correction)[0])

    def _alone(self, axis: Floats, ceilings: Floats, runs: Wholes) -> Floats:
        """One term at its best without the other. At its ceiling it would fill a run by itself."""
        size = 2.0 ** math.ceil(math.log2(min(max(np.median(ceilings), 1), MAX_DURATION_NS)))
        while size > 1 and np.median(self._errors(self._between(axis * size / 2), runs)) > 0:
            size /= 2
        return self._along(axis * size, runs)[0]

    def _best(self, rays: Sequence[Floats], runs: Wholes) -> Floats:
        """Where several mixes of the two terms do equally well, as on one run, their middle."""
        losses = np.array([self._along(ray, runs)[1] for ray in rays])
        tied = np.array(rays)[losses <= losses.min() + _NEGLIGIBLE]
        return self._along(tied.mean(axis=0), runs)[0]

    def _along(
        self, ray: Floats, runs: Wholes, correction: Floats | float = 1.0
    ) -> tuple[Floats, float]:
        """The best multiple of `ray`, and its loss."""

        def loss(scale: float) -> float:
            errors = self._errors(self._between(ray * scale) * correction, runs)
            return float(np.minimum(np.abs(errors), 1).mean())

        best = minimize_scalar(loss, bounds=(0, 2.5), method="bounded", options={"xatol": 1e-4})
        return ray * best.x, best.fun

    def _errors(self, walls: Floats, runs: Wholes) -> Floats:
        return walls[runs] / self._recorded[runs] - 1

    def _between(self, costs: Floats) -> Floats:
        walls = np.zeros(len(self._runs))
        for overhead_ns, near in _neighbours(costs[0]):
            for staging_ns, close in _neighbours(costs[1]):
                walls += near * close * self.walls(Costs(overhead_ns, staging_ns))
        return walls


def _neighbours(ns: float) -> list[tuple[int, float]]:
    """The powers of two around `ns`, with their weights."""
    if ns < 1:
        return [(0, 1.0)]
    below = 1 << (int(ns).bit_length() - 1)
    beyond = ns / below - 1
    return [(below, 1 - beyond), (2 * below, beyond)] if beyond else [(below, 1.0)]


def _rounded(costs: Floats) -> Costs:
    return Costs(*(min(round(three_figures(ns)), MAX_DURATION_NS) for ns in costs))
