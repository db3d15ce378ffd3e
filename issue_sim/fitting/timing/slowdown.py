"""Whether work takes longer the more slots are in use, and how long it would have taken alone.

A long attempt makes a queue, and so raises the use that it then meets. The evidence is therefore
only the use at each attempt's start, which its own length cannot have caused. The factors are
those that, once divided out, leave like attempts equally long whatever use they started in.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import stdtr

from issue_sim.fitting.arrays import Floats, Wholes, means_by
from issue_sim.fitting.records.observed import (
    ObservedOp,
    ObservedRun,
    ObservedTry,
    attempts_in,
    stem,
    with_tries,
)
from issue_sim.fitting.records.usage import Usage
from issue_sim.model.script import Slowdown

MANY_RUNS = 20  # With so many, a run that was slow throughout is no longer taken for evidence.

_FEWEST_KINDS = 4
_BEYOND_DOUBT = 0.0005
_SMALLEST_RISE = 1.05
_LARGEST_STEP = np.log(1_000)
_WORTH_A_BEND = 12  # a chi-square, with one degree of freedom
_LEVELS_COMPARED = 8
_RARE = 0.05  # of the evidence
_WINDOW = 30  # times the mean duration


class Slowed(NamedTuple):
    """A port's slowdown, and for each visit its duration without that and its factor at its end."""

    slowdown: Slowdown
    alone_ns: Floats
    last_factors: Floats


def slowdown_of(usage: Usage, runs: Sequence[ObservedRun]) -> Slowed | None:
    """None unless the records show it beyond doubt."""
    if usage.peak < 2:
        return None
    sample = _Sample(usage, runs)
    if not sample.rises() or sample.has_another_cause():
        return None
    # Some servers set a call's time as it arrives, and others share themselves out as it runs.
    best = max(map(sample.curve, (False, True)), key=sample.likelihood)
    least, most = np.quantile(sample.levels, [0.02, 0.98])
    return best if best.slowdown.at(most) >= _SMALLEST_RISE * best.slowdown.at(least) else None


def without_slowdowns(
    runs: Sequence[ObservedRun], usages: Mapping[str, Usage], slowed: Mapping[str, Slowed]
) -> list[ObservedRun]:
    """The runs as if each attempt had had its port to itself."""
    if not slowed:
        return list(runs)
    # An attempt with no times is taken to have been slowed as much as the others.
    usual = {port: slowed[port].alone_ns.sum() / usages[port].durations.sum() for port in slowed}
    durations = np.array(
        [one.duration_ns * usual.get(op.port, 1.0) for op, _, one, _ in attempts_in(runs)]
    )
    for port, each in slowed.items():
        durations[[visit.number for visit in usages[port].visits]] = each.alone_ns
    remaining = iter(durations.round().astype(np.int64).tolist())

    def alone(_: ObservedOp, one: ObservedTry) -> ObservedTry:
        duration_ns = next(remaining)
        return one if one.inner else one._replace(duration_ns=duration_ns)

    return [with_tries(run, alone) for run in runs]


class _Sample:
    """The attempts that returned, each compared with its like, and weighted by their usual time."""

    def __init__(self, usage: Usage, runs: Sequence[ObservedRun]) -> None:
        self._usage = usage
        self._at_starts = usage.at_starts()
        returned = np.array([each.attempt.is_timed for each in usage.visits])
        kinds = _kinds(usage, runs)
        usable = returned & (usage.durations > 0)
        self._chosen = usable & (np.bincount(kinds, usable)[kinds] > 1)
        self._kinds = np.unique(kinds[self._chosen], return_inverse=True)[1]
        self.levels = self._at_starts[self._chosen].astype(np.float64)
        self._weights = np.sqrt(means_by(self._kinds, usage.durations[self._chosen]))
        by_run = np.array([each.run for each in usage.visits])[self._chosen]
        self._clusters = by_run if len(np.unique(by_run)) >= MANY_RUNS else self._kinds

    def rises(self) -> bool:
        """Whether durations grow with the use by more than chance, cluster by cluster."""
        levels, times = self._deviations(self.levels), self._log_times(self._usage.durations)
        clusters = len(np.unique(self._clusters[np.abs(levels) > 1e-9]))
        if clusters < _FEWEST_KINDS or (covariance := levels @ times) <= 1e-9:
            return False
        residuals = times - levels * covariance / (levels @ levels)
        noise = np.linalg.norm(np.bincount(self._clusters, levels * residuals))
        score = covariance / max(float(noise), 1e-12) * np.sqrt(1 - 1 / clusters)
        return bool(stdtr(clusters - 1, -score) < _BEYOND_DOUBT)

    def has_another_cause(self) -> bool:
        """Whether work is just longer at some times, and so fills the port then.

        A true slowdown also shows within a stretch of time, when by chance more has just started.
        """
        starts, usual_ns = self._usage.starts, self._usage.durations.mean()
        ordered, own = np.sort(starts), starts[self._chosen]
        recent = np.searchsorted(ordered, own) - np.searchsorted(ordered, own - usual_ns)
        windows = np.unique(own // (_WINDOW * usual_ns), return_inverse=True)[1]
        cells = np.unique(windows * (self._kinds.max() + 1) + self._kinds, return_inverse=True)[1]
        levels, times = self._deviations(self.levels), self._log_times(self._usage.durations)
        chance = (recent - means_by(cells, recent.astype(np.float64))) * self._weights
        within = chance * (times - means_by(cells, times))
        expected = (chance @ levels) * (levels @ times) / (levels @ levels)
        noise = np.linalg.norm(np.bincount(self._clusters, within))
        return bool(expected > 0 and within.sum() < min(expected / 3, expected - 4 * noise))

    def curve(self, set_at_start: bool) -> Slowed:
        """A line over the recorded use, with a bend wherever that is clearly better.

        It is flat below that use, since carrying it on could promise a speed that nothing has had.
        """
        shares = np.linspace(0, 1, _LEVELS_COMPARED)
        steps = np.unique([*np.quantile(self.levels, shares), self.levels.mean()])
        ramps = [self._deviations(np.minimum(self.levels, step)) for step in steps[1:]]
        basis, sizes, _ = np.linalg.svd(np.column_stack(ramps), full_matrices=False)
        basis = basis[:, sizes > 1e-9 * sizes[0]]

        def best_through(*points: int) -> tuple[float, Slowed]:
            def left_over(rises: Floats) -> Floats:
                alone_ns = self._slowed(points, rises, set_at_start).alone_ns
                return np.asarray(self._log_times(alone_ns) @ basis)

            guess = np.full(len(points) - 1, 0.2)
            found = least_squares(left_over, guess, bounds=(0, _LARGEST_STEP), xtol=1e-5)
            return 2 * found.cost, self._slowed(points, found.x, set_at_start)

        convincing = np.abs(self._deviations(self.levels))
        least = np.quantile(self.levels, _RARE, weights=convincing, method="inverted_cdf")
        least = min(int(least), self._usage.peak - 1)
        points = {max(1, least), self._usage.peak}
        misfit, best = best_through(*sorted(points))
        bends = {round(step) for step in steps if step > least}
        while misfit > (enough := _WORTH_A_BEND * self._scatter(best)) and bends - points:
            bent = [best_through(*sorted({*points, bend})) for bend in sorted(bends - points)]
            less, better = min(bent, key=lambda each: each[0])
            if misfit - less <= enough:
                break
            misfit, best, points = less, better, set(better.slowdown.in_use)
        return best

    def likelihood(self, slowed: Slowed) -> float:
        """The log of the density of the recorded durations, if those alone are lognormal."""
        logs = np.log(np.maximum(slowed.alone_ns[self._chosen], 1e-3))
        squares = (logs - means_by(self._kinds, logs)) ** 2
        variances = means_by(self._kinds, squares) + squares.mean() / 10 + 1e-12
        return -float(np.sum(np.log(variances * slowed.last_factors[self._chosen] ** 2) / 2 + logs))

    def _scatter(self, slowed: Slowed) -> float:
        """How much like attempts still differ."""
        times = self._log_times(slowed.alone_ns)
        return float(times @ times / (len(times) - self._kinds.max() - 1))

    def _slowed(self, points: tuple[int, ...], rises: Floats, set_at_start: bool) -> Slowed:
        factors = np.exp(np.cumsum([0, *rises]))
        slowdown = Slowdown(points, tuple(factors.tolist()))
        if set_at_start:
            throughout = np.interp(self._at_starts, points, factors)
            return Slowed(slowdown, self._usage.durations / throughout, throughout)
        over_time = np.interp(self._usage.in_use, points, factors)
        return Slowed(slowdown, self._usage.progress(over_time), over_time[self._usage.ended - 1])

    def _log_times(self, durations: Floats) -> Floats:
        return self._deviations(np.log(np.maximum(durations[self._chosen], 1e-3)))

    def _deviations(self, values: Floats) -> Floats:
        return (values - means_by(self._kinds, values)) * self._weights


def _kinds(usage: Usage, runs: Sequence[ObservedRun]) -> Wholes:
    """Attempts are alike if they are of one op, or of ops whose labels never recur but for ids."""
    labels = Counter(each.op.label for each in usage.visits)
    numbers: dict[Hashable, int] = {}
    kinds = []
    for _, run, op, position, *_ in usage.visits:
        name = op.label if labels[op.label] > 1 or len(runs) < MANY_RUNS else stem(op.kind)
        kinds.append(
            numbers.setdefault((runs[run].name, name, position, op.terms.slots), len(numbers))
        )
    return np.array(kinds, dtype=np.int64)
