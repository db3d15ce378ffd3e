"""A ratio estimated from independent batches, and how far from it the truth may lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import cbrt, sqrt
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from issue_sim.measure import student
from issue_sim.measure.results import Interval

Floats = NDArray[np.float64]

_LEAST_WEIGHT = 0.05
_NORMAL = 1.96


class Control(NamedTuple):
    """A quantity that moves with the run times, and whose true mean is nearly known.

    `excess` is how far each batch lies above that mean, and `error` the standard error that the
    mean itself gives their sum.
    """

    excess: Floats
    error: float

    def weights(self) -> Floats:
        """Weights about 1 for the batches, under which they have no excess in all."""
        centred = self.excess - self.excess.mean()
        weights: Floats = 1 - self.excess.sum() * centred / (centred @ centred)
        weights = weights.clip(_LEAST_WEIGHT)
        return weights / float(weights.mean())


@dataclass(frozen=True)
class Estimate:
    """`value` with its standard `error`, on so many degrees of `freedom`.

    A queue has rare long jams, and a sample that missed them looks too sure. So Student's
    distribution is stretched on the side to which the batches `lean` (Hall's cubic transformation).
    It is never surer than a normal distribution with the `least` error.
    """

    value: float
    error: float
    freedom: int
    lean: float = 0.0
    least: float = 0.0

    def interval(self) -> Interval:
        """The 95% interval."""
        near, lean = student.quantile(self.freedom, 0.975), abs(self.lean)
        far = (1 - cbrt(1 - 6 * lean * (near + lean))) / (2 * lean) if lean > 1e-6 else near
        below, above = (near, far) if self.lean > 0 else (far, near)
        below, above = (max(each * self.error, _NORMAL * self.least) for each in (below, above))
        return self.value - below, self.value + above

    def chance_within(self, limit: float) -> float:
        """How likely it is that the truth is at most `limit`."""
        gap, sure = limit - self.value, 1.0
        if self.error:
            errors, lean = abs(gap) / self.error, abs(self.lean)
            if gap * self.lean > 0:
                stretched = errors - 2 * lean * errors**2 + 4 / 3 * lean**2 * errors**3 - lean
                errors = min(errors, max(0.0, stretched))
            sure = student.below(self.freedom, errors)
        if self.least:
            sure = min(sure, NormalDist().cdf(abs(gap) / self.least))
        return sure if gap >= 0 else 1 - sure


def ratio(
    totals: Sequence[float], counts: Sequence[float], control: Control | None = None
) -> Estimate:
    """All totals over all counts, from two batches or more, or from three with a `control`."""
    batches = len(counts)
    weights = np.ones(batches) if control is None else control.weights()
    count = float(weights @ counts)
    value = float(weights @ totals) / count
    residuals = np.array(totals) - value * np.array(counts)
    leverage, inherited = np.full(batches, 1 / batches), 0.0
    if control is not None:
        centred = control.excess - control.excess.mean()
        slope = residuals @ centred / (centred @ centred)
        residuals = residuals - residuals.mean() - slope * centred
        leverage += centred**2 / (centred @ centred)
        inherited = float(slope) * control.error
    # A batch pulls the fit toward itself, which hides that part of its residual.
    parts = weights * residuals / np.sqrt((1 - leverage).clip(1e-9))
    spread = sqrt(parts @ parts)
    if spread <= abs(value) * count * 1e-12:
        spread = 0.0
    lean = float(np.sum((parts / spread) ** 3)) / 6 if spread else 0.0
    freedom = batches - (1 if control is None else 2)
    return Estimate(value, sqrt(spread**2 + inherited**2) / count, freedom, lean)
