"""What a record's times show of each pool: its size, its start-up, its waits and its slowdown."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from issue_sim.formatting import shortened
from issue_sim.history.records import UNKNOWN, Ending, History, Words, classes_of, means_by, stem
from issue_sim.measure import Flags, Steps
from issue_sim.model import Floats, Ints
from issue_sim.model.ports import OPEN, Slowdown
from issue_spec.limits import NS_PER_SECOND

# Any pool is at its peak now and then. At one that has no more slots, the waiting gathers there.
_WAITING_AT_THE_PEAK = 0.1
_OVERFULL = 0.01  # of all use; times that are rounded or a little off give less
_SIZES_TRIED = 12  # in each round of closing in on one
_LONGEST_STARTUP_NS = 600 * NS_PER_SECOND


def time_without_room(use: Steps, size: int, begins: Ints, ends: Ints, claims: Ints) -> float:
    """For how long in these spans, all told, their claims would not have fitted in that size."""
    total = 0.0
    for claim in np.unique(claims):
        is_full, own = Steps(use.times, use.levels + claim > size), claims == claim
        total += is_full.areas(begins[own], ends[own]).sum()
    return total


def _last_room(use: Steps, moments: Ints, most_in_use: Ints) -> Ints:
    """For each moment, the last time until it at which at most so many slots were in use."""
    steps, found = np.searchsorted(use.times, moments) - 1, moments.copy()
    for most in np.unique(most_in_use):
        own, roomy = most_in_use == most, np.flatnonzero(use.levels <= most)
        last = roomy[np.searchsorted(roomy, steps[own], "right") - 1]
        found[own] = np.minimum(moments[own], use.times[last + 1])
    return found


class PoolTimes(NamedTuple):
    """The jobs that have a start and an end in one pool. `JobColumns` explains the last four."""

    inferred: bool  # It has no stated size, but jobs waited while it was at its peak.
    peak: int
    rows: Ints
    begins: Ints  # when each took its slots
    startup: Ints
    waits: Ints
    held: Ints
    lags: Ints


def times_by_pool(history: History) -> dict[str, PoolTimes]:
    """For each pool whose jobs have times."""
    jobs, ready = history.jobs, history.ready
    queues = {name: _TimedJobs(history, name, own, ready) for name, own in _timed(history).items()}
    # A job cannot start before all its pools have room, so each is told of the others.
    free = np.full(len(jobs), UNKNOWN)
    for queue in queues.values():
        free[queue.rows] = np.maximum(free[queue.rows], queue.free(queue.sizes))
    startup, lags = np.zeros((2, len(jobs)), np.int64)
    for name, queue in queues.items():
        own = jobs.pool[queue.rows].equal(name)
        gaps = queue.usual_gaps(free[queue.rows], own)
        (lags if queue.lagging else startup)[queue.rows[own]] = gaps[own]
    return {name: each.times(startup[each.rows], lags[each.rows]) for name, each in queues.items()}


def _timed(history: History) -> dict[str, Ints]:
    """By pool, the jobs that held its slots from a known start to a known end."""
    jobs = history.jobs
    timed = (jobs.started != UNKNOWN) & (jobs.ended != UNKNOWN) & (jobs.ending < Ending.NO_WORK)
    timed &= ~history.detailed(lambda detail: not detail.leads)
    rows = {name: np.flatnonzero(history.users_of(name) & timed) for name in history.pools}
    return {name: own for name, own in rows.items() if len(own) and name != OPEN}


def with_possible_sizes(history: History) -> History:
    """A pool that ran clearly more than its one stated size gets the most that were in use."""
    for name, rows in _timed(history).items():
        jobs, pool, stated = history.jobs, history.pools[name], stated_sizes(history, name)[rows]
        if pool.exact or not stated.any() or np.ptp(stated):
            continue
        use = Steps.of_spans(jobs.started[rows], jobs.ended[rows], jobs.claim[rows])
        if use.share_above(stated[0]) > _OVERFULL:
            note = (
                f"{shortened(name)} is taken to have a size of {use.peak:,}, and not the stated"
                f" {stated[0]:,}: so many were in use."
            )
            history = replace(
                history.with_jobs(pool_size=np.where(jobs.pool.equal(name), 0, jobs.pool_size)),
                pools={**history.pools, name: replace(pool, slots=use.peak)},
            ).with_notes([note])
    return history


def stated_sizes(history: History, pool: str) -> Ints:
    """For each job, the size that the pool is said to have had, or 0."""
    jobs = history.jobs
    own = jobs.pool.equal(pool) & (jobs.pool_size > 0)
    return np.where(own, jobs.pool_size, history.pools[pool].slots or 0)


def by_sizes(history: History) -> list[Ints]:
    """The runs, in stretches that were recorded at the same sizes, inner ones with their outer."""
    jobs, runs = history.jobs, history.outermost[history.jobs.run]
    changes = np.zeros(len(history.runs), bool)
    for code in np.unique(jobs.pool.codes[jobs.pool_size > 0]):
        own = (jobs.pool.codes == code) & (jobs.pool_size > 0)
        sizes = np.zeros(len(history.runs), np.int64)
        np.maximum.at(sizes, runs[own], jobs.pool_size[own])
        users = np.flatnonzero(sizes)
        changes[users[1:][np.diff(sizes[users]) != 0]] = True
    stretch = np.cumsum(changes)[history.outermost]
    return np.split(np.argsort(stretch, kind="stable"), np.cumsum(np.bincount(stretch))[:-1])


class _TimedJobs:
    """The timed jobs of one pool, and the `sizes` that they met, as stated or as their times show.

    A job's *gap* runs from when it was ready and had room until its work began. If the pool is
    `lagging`, that is a delay on the way to the queue. Otherwise the job spent it in its slots.
    """

    def __init__(self, history: History, pool: str, rows: Ints, ready: Ints) -> None:
        jobs, stated = history.jobs, stated_sizes(history, pool)[rows]
        self.rows, self._exact, self._stated = rows, history.pools[pool].exact, bool(stated.any())
        self._ready, self._ends, self._claims = ready[rows], jobs.ended[rows], jobs.claim[rows]
        self._durations, starts = jobs.duration[rows], jobs.started[rows]
        self._began = starts if self._exact else self._ends - self._durations
        # A job with no submission and no dep may have waited for one that the record leaves out.
        self._known_ready = (jobs.queued[rows] != UNKNOWN) | np.isin(rows, history.deps[0])
        by_start, by_end = np.lexsort((self._ends, starts)), np.argsort(self._ends, kind="stable")
        self._taken = np.empty(len(rows), np.int64)
        self._taken[by_start] = np.cumsum(self._claims[by_start])
        self._freed, self._freed_at = np.cumsum(self._claims[by_end]), self._ends[by_end]

        use = None if self._stated else Steps.of_spans(starts, self._ends, self._claims)
        self.sizes = np.where(stated > 0, stated, use.peak if use else stated.max())
        self.lagging = not self._exact and self._hands_over_at_once()
        if use and not (self._exact or self.lagging):
            self.sizes[:] = self._likeliest_size(use)

    def free(self, sizes: Ints | int) -> Ints:
        """When enough jobs had ended for each to start, after all that started before it."""
        lacking = self._taken - sizes
        freed = self._freed_at.take(np.searchsorted(self._freed, lacking), mode="clip")
        return np.where(lacking > 0, freed, UNKNOWN)

    def _gaps(self, free: Ints | int) -> Ints:
        return np.maximum(self._began - np.maximum(self._ready, free), 0)

    def _scatter(self, free: Ints | int) -> float:
        """How much the gaps differ, of jobs that are known to have been ready."""
        gaps = (self._began - np.maximum(self._ready, free))[self._known_ready]
        return float(np.abs(gaps - np.median(gaps)).mean()) if len(gaps) else 0.0

    def _hands_over_at_once(self) -> bool:
        """Whether jobs that waited for a slot clearly began without the gap that others have."""
        free = self.free(self.sizes)
        gaps, waited = self._gaps(free), free > self._ready
        others = gaps[self._known_ready & ~waited]
        if not len(others) or (usual := np.median(others)) <= self._durations.mean() / 100:
            return False
        at_once, soon = (np.sum(gaps[waited] <= usual * share) for share in (0.1, 0.2))
        by_chance = max(soon - at_once, waited.sum() * np.mean(others <= usual * 0.1))
        return bool(at_once > 2 * by_chance + 4)

    def _likeliest_size(self, use: Steps) -> int:
        """The size at which the gaps are most alike. It need not be the most slots seen in use.

        Slots that are starting up are not seen, and clocks that are off show too many for a moment.
        """
        if not (at_peak := self._scatter(self.free(use.peak))):
            return use.peak
        least = bisect_left(range(use.peak), True, 1, key=lambda n: use.share_above(n) < _OVERFULL)
        most = Steps.of_spans(np.minimum(self._ready, self._began), self._ends, self._claims).peak
        below = self._most_alike(use.peak, min(least, use.peak))
        if self._scatter(self.free(below)) < at_peak / 2:
            return below
        return self._most_alike(use.peak, max(most, use.peak))

    def _most_alike(self, near: int, far: int) -> int:
        """The size between these with the least scatter, by closing in. The nearest wins a tie."""
        distances = np.geomspace(1, abs(far - near) + 1, _SIZES_TRIED) - 1
        sizes = near + np.sign(far - near) * distances
        while True:
            tried = list(dict.fromkeys(map(round, sizes.tolist())))
            best = int(np.argmin([self._scatter(self.free(size)) for size in tried]))
            near, far = tried[max(best - 1, 0)], tried[min(best + 1, len(tried) - 1)]
            if abs(far - near) <= 2:
                return int(tried[best])
            sizes = np.linspace(near, far, _SIZES_TRIED)

    def _shows_a_queue(self, free: Ints) -> bool:
        """Whether most jobs had to wait for room, or allowing for that makes their gaps alike."""
        mostly = bool(np.mean(free > self._ready) > 0.5)
        return mostly or self._scatter(free) < 0.9 * self._scatter(UNKNOWN)

    def usual_gaps(self, free: Ints, own: Flags) -> Ints:
        """Each job's start-up or lag: its gap if that is short and usual, and else their mean."""
        gaps, waited, mean_duration = self._gaps(free), free > self._ready, self._durations.mean()
        if self.lagging:
            gaps, telling = self._gaps(UNKNOWN), self._known_ready & ~waited
        else:
            telling = self._known_ready | waited
        if self._exact or not (telling := telling & own & (self._durations > 0)).any():
            return np.zeros_like(gaps)
        short, low, usual, high = np.quantile(gaps[telling], [0.1, 0.25, 0.5, 0.75])
        longest = 3 * short if high <= 2 * low else min(3 * short, mean_duration / 10)
        if usual <= 3 * low:
            longest = max(longest, min(3 * usual, mean_duration / 10))
        # Only a queue shows whether gaps hold slots. Without one, a long gap is a wait.
        if usual > mean_duration / 2 and not (self.lagging or self._shows_a_queue(free)):
            return np.zeros_like(gaps)
        plausible = gaps <= min(longest, _LONGEST_STARTUP_NS)
        mean = round(gaps[telling & plausible].mean()) if (telling & plausible).any() else 0
        return np.where(plausible, gaps, mean)

    def times(self, startup: Ints, lags: Ints) -> PoolTimes:
        """The pool's waits and size, if jobs had these start-up times and lags."""
        ready, claims, size = self._ready, self._claims, int(self.sizes.max())
        begins = self._began - startup
        waits, use = np.maximum(begins - ready, 0), Steps.of_spans(begins, self._ends, claims)
        waited, peak = waits > 0, use.peak if self._exact else min(use.peak, size)
        inferred = False
        if not (self._stated or self._exact):
            since = (ready + lags)[waited]
            at_peak = time_without_room(use, peak, since, begins[waited], claims[waited])
            inferred = at_peak > _WAITING_AT_THE_PEAK * np.sum(waits - lags + startup, dtype=float)
        if np.ptp(self.sizes):  # The slots that it lacked at times count as in use.
            order = np.argsort(begins, kind="stable")
            lacking = size - self.sizes[order[:-1]]
            spans = ((begins, begins[order[:-1]]), (self._ends, begins[order[1:]]))
            use = Steps.of_spans(*map(np.concatenate, (*spans, (claims, lacking))))
        room = begins.copy()
        room[waited] = _last_room(use, begins[waited], np.maximum(size - claims[waited], 0))
        # A nanosecond later, or the job would take the room from the one that really had it.
        held = np.clip(room + 1 - ready, 0, waits) * (room > ready)
        return PoolTimes(bool(inferred), peak, self.rows, begins, startup, waits, held, lags)


# Slowdown: whether work takes longer the more slots are in use, and how long it would take alone.
#
# A long job makes a queue, and so raises the use that it then meets. The evidence is therefore only
# the use at each job's start, which its own length cannot have caused. The factors are those that,
# once divided out, leave like jobs equally long whatever use they started in.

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
