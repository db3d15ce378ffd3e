"""Whether work takes longer the more slots are in use, and how long it would have taken alone.

A long job makes a queue, and so raises the use that it then meets. The evidence is therefore only
the use at each job's start, which its own length cannot have caused. The factors are those that,
once divided out, leave like jobs equally long whatever use they started in.
"""

from typing import NamedTuple

import numpy as np

from issue_sim.history.pools import PoolTimes
from issue_sim.history.records import Ending, History, Words, classes_of, means_by, stem
from issue_sim.measure import Steps
from issue_sim.model import Floats, Ints
from issue_sim.model.ports import Slowdown

MANY_RUNS = 20  # With so many, a run that was slow throughout is no longer taken for evidence.

_FEWEST_CLUSTERS = 4
_BEYOND_DOUBT = 3.3  # standard errors
_SPELLS = 30  # into which many runs are cut
_AGREEMENT = 3.7  # It takes the square of so many spells, even if no other disagrees.
_SMALLEST_RISE = 1.05
_WEAKEST_CORRELATION = 0.1  # Spells of longer work, which fill the pool, give a weak one too.
_LARGEST_STEP = np.log(1_000)
_WORTH_A_BEND = 12  # a chi-square, with one degree of freedom
_LEVELS_COMPARED = 8
_RARE = 0.05  # of the evidence
_WINDOW = 30  # times the mean duration


class Slowed(NamedTuple):
    """A pool's slowdown, and each job's time without it and its factor at its end."""

    slowdown: Slowdown
    alone: Floats
    last_factors: Floats


def on_cores(history: History, times: PoolTimes, cores: int) -> Floats:
    """Each job's time in its slots had it had a core for each, and not a share of so many."""
    ends, claims = history.jobs.ended[times.rows], history.jobs.claim[times.rows]
    use = Steps.of_spans(times.begins, ends, claims)
    return Steps(use.times, cores / np.maximum(use.levels, cores)).areas(times.begins, ends)


def slowdown_of(history: History, times: PoolTimes) -> Slowed | None:
    """None unless the record shows it beyond doubt."""
    if times.peak < 2:
        return None
    sample = _LikeJobs(history, times)
    if not sample.rises() or sample.has_another_cause():
        return None
    # Some servers set a call's time as it arrives, and others share themselves out as it runs.
    best = max(map(sample.curve, (False, True)), key=sample.likelihood)
    least, most = np.quantile(sample.levels, [0.02, 0.98])
    return best if best.slowdown.at(most) >= _SMALLEST_RISE * best.slowdown.at(least) else None


def _kinds(history: History, rows: Ints) -> Ints:
    """Jobs are alike if they have one name, or names that never recur but for ids."""
    jobs = history.jobs
    names = jobs.name.codes[rows]
    if len(history.runs) >= MANY_RUNS and (once := np.bincount(names)[names] == 1).any():
        stems = Words.of(list(map(stem, jobs.kind[rows[once]].tolist())), int(once.sum()))
        names[once] = -1 - stems.codes
    return classes_of(history.runs.workload.codes[jobs.run[rows]], names, jobs.claim[rows])


class _LikeJobs:
    """The jobs that finished, each compared with its like, and weighted by their usual time."""

    def __init__(self, history: History, times: PoolTimes) -> None:
        jobs, rows = history.jobs, times.rows
        ends, claims = jobs.ended[rows], jobs.claim[rows]
        self._use = use = Steps.of_spans(times.begins, ends, claims)
        self._steps = use.times.searchsorted([times.begins, ends])
        self._starts = (times.begins - times.begins.min()).astype(float)
        self._durations = (ends - times.begins).astype(float)
        # Just after each start, when jobs that start together all have.
        moments = times.begins + int(np.median(self._durations) / 100)
        self._at_starts = np.minimum(use.at(moments) + claims * (ends <= moments), use.peak)

        usable = (jobs.ending[rows] == Ending.FINISHED) & (self._durations > 0)
        usable &= ~history.detailed(lambda detail: detail.batch_size)[rows]
        usable &= ~np.isin(rows, history.runs.outer)
        kinds = _kinds(history, rows)
        self._chosen = usable & (np.bincount(kinds, usable)[kinds] > 1)
        self._kinds = classes_of(kinds[self._chosen])
        self.levels = self._at_starts[self._chosen].astype(float)
        self._weights = np.sqrt(means_by(self._kinds, self._durations[self._chosen]))
        by_run = classes_of(jobs.run[rows][self._chosen])
        self._runs = int(by_run.max(initial=0)) + 1
        self._clusters = by_run if self._runs >= MANY_RUNS else self._kinds

    def rises(self) -> bool:
        """Whether durations grow with the use by more than chance, by cluster-robust errors."""
        levels, times = self._deviations(self.levels), self._log_times(self._durations)
        clusters = np.count_nonzero(np.bincount(self._clusters, np.abs(levels) > 1e-9))
        weakest = _WEAKEST_CORRELATION * np.linalg.norm(levels) * np.linalg.norm(times)
        if clusters < _FEWEST_CLUSTERS or (covariance := levels @ times) <= weakest + 1e-9:
            return False
        if self._runs >= MANY_RUNS:
            # Like runs come together, as the jobs of an array do. So many spells must agree.
            spells = np.bincount(self._clusters * _SPELLS // self._runs, levels * times)
            return bool(covariance > _AGREEMENT * np.linalg.norm(spells))
        residuals = times - levels * covariance / (levels @ levels)
        noise = np.linalg.norm(np.bincount(self._clusters, levels * residuals))
        score = covariance / max(float(noise), 1e-12) * np.sqrt(1 - 1 / clusters)
        # Wallace's approximation turns Student's t into a normal score.
        return bool((clusters - 1.5) * np.log1p(score**2 / (clusters - 1)) > _BEYOND_DOUBT**2)

    def has_another_cause(self) -> bool:
        """Whether work is just longer at some times, and so fills the pool then.

        A true slowdown also shows within a stretch of time, when by chance more has just started.
        """
        usual = self._durations.mean()
        ordered, own = np.sort(self._starts), self._starts[self._chosen]
        recent = np.searchsorted(ordered, own) - np.searchsorted(ordered, own - usual)
        cells = classes_of((own // (_WINDOW * usual)).astype(np.int64), self._kinds)
        levels, times = self._deviations(self.levels), self._log_times(self._durations)
        chance = (recent - means_by(cells, recent.astype(float))) * self._weights
        within = chance * (times - means_by(cells, times))
        expected = (chance @ levels) * (levels @ times) / (levels @ levels)
        noise = np.linalg.norm(np.bincount(self._clusters, within))
        return bool(expected > 0 and within.sum() < min(expected / 2, expected - 3 * noise))

    def curve(self, set_at_start: bool) -> Slowed:
        """A line over the recorded use, with a bend wherever that is clearly better.

        It is flat below that use, since carrying it on could promise a speed that nothing has had.
        """
        from scipy.optimize import least_squares  # Few histories get this far.

        shares = np.linspace(0, 1, _LEVELS_COMPARED)
        steps = np.unique([*np.quantile(self.levels, shares), self.levels.mean()])
        ramps = [self._deviations(np.minimum(self.levels, step)) for step in steps[1:]]
        basis, sizes, _ = np.linalg.svd(np.column_stack(ramps), full_matrices=False)
        basis = basis[:, sizes > 1e-9 * sizes[0]]

        def best_through(*points: int) -> tuple[float, Slowed]:
            def left_over(rises: Floats) -> Floats:
                alone = self._slowed(points, rises, set_at_start).alone
                return np.asarray(self._log_times(alone) @ basis)

            guess = np.full(len(points) - 1, 0.2)
            found = least_squares(left_over, guess, bounds=(0, _LARGEST_STEP), xtol=1e-5)
            return 2 * found.cost, self._slowed(points, found.x, set_at_start)

        convincing = np.abs(self._deviations(self.levels))
        least = np.quantile(self.levels, _RARE, weights=convincing, method="inverted_cdf")
        least = min(int(least), self._use.peak - 1)
        points = {max(1, least), self._use.peak}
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
        logs = np.log(np.maximum(slowed.alone[self._chosen], 1e-3))
        squares = (logs - means_by(self._kinds, logs)) ** 2
        variances = means_by(self._kinds, squares) + squares.mean() / 10 + 1e-12
        return -float(np.sum(np.log(variances * slowed.last_factors[self._chosen] ** 2) / 2 + logs))

    def _scatter(self, slowed: Slowed) -> float:
        """How much like jobs still differ."""
        times = self._log_times(slowed.alone)
        return float(times @ times / (len(times) - self._kinds.max() - 1))

    def _slowed(self, points: tuple[int, ...], rises: Floats, set_at_start: bool) -> Slowed:
        factors = np.exp(np.cumsum([0, *rises]))
        slowdown = Slowdown(points, tuple(factors.tolist()))
        if set_at_start:
            throughout = np.interp(self._at_starts, points, factors)
            return Slowed(slowdown, self._durations / throughout, throughout)
        over_time, (began, ended) = np.interp(self._use.levels, points, factors), self._steps
        done = np.append(0, np.cumsum(np.diff(self._use.times) / over_time[:-1]))
        return Slowed(slowdown, done[ended] - done[began], over_time[ended - 1])

    def _log_times(self, durations: Floats) -> Floats:
        return self._deviations(np.log(np.maximum(durations[self._chosen], 1e-3)))

    def _deviations(self, values: Floats) -> Floats:
        return (values - means_by(self._kinds, values)) * self._weights
