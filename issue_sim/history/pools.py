"""What a record's times show of each pool: its size, its start-up time, and why jobs waited."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from issue_sim.formatting import shortened
from issue_sim.history.records import UNKNOWN, Ending, Flags, History, outermost
from issue_sim.measure import Steps
from issue_sim.model import Ints
from issue_sim.model.ports import OPEN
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
    queues = {
        name: _TimedJobs(history, name, rows, ready) for name, rows in _timed(history).items()
    }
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
    jobs, runs = history.jobs, outermost(history)[history.jobs.run]
    changes = np.zeros(len(history.runs), bool)
    for code in np.unique(jobs.pool.codes[jobs.pool_size > 0]):
        own = (jobs.pool.codes == code) & (jobs.pool_size > 0)
        sizes = np.zeros(len(history.runs), np.int64)
        np.maximum.at(sizes, runs[own], jobs.pool_size[own])
        users = np.flatnonzero(sizes)
        changes[users[1:][np.diff(sizes[users]) != 0]] = True
    stretch = np.cumsum(changes)[outermost(history)]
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
        sizes = near + np.sign(far - near) * (
            np.geomspace(1, abs(far - near) + 1, _SIZES_TRIED) - 1
        )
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
