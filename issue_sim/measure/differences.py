"""By how much a figure differs between two variants that played the same draws."""

from collections.abc import Callable, Sequence
from math import isfinite, sqrt

import numpy as np

from issue_sim.measure.estimates import Estimate
from issue_sim.measure.results import Interval

MOST_GROUPS = 20

# A figure from some of the independent parts (batches or replications), given their places.
Figure = Callable[[Sequence[int]], float]


def difference(before: Figure, after: Figure, parts: int) -> tuple[float, Interval | None]:
    """`after` less `before`, and a 95% interval by the jackknife.

    Each group of parts is left out of both sides in turn, so the luck that they share cancels.
    Most of a difference can come from a few jams, so the interval leans as the groups do.
    """

    def change(places: Sequence[int]) -> float:
        return after(places) - before(places)

    whole, groups = change(range(parts)), min(parts, MOST_GROUPS)
    if groups < 2 or not isfinite(whole):
        return whole, None
    changes = [change([n for n in range(parts) if n % groups != out]) for out in range(groups)]
    if not all(map(isfinite, changes)):
        return whole, None
    error = sqrt(groups - 1) * float(np.std(changes))
    if error <= 1e-9 * abs(whole):
        return whole, None
    pulls = np.mean(changes) - np.array(changes)
    lean = float(np.sum((pulls / np.linalg.norm(pulls)) ** 3)) / 6
    return whole, Estimate(whole, error, groups - 1, lean).interval()
