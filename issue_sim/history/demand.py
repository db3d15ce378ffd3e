"""The work that a history asked for, whatever its slots did to it.

A lack of slots keeps jobs from running, and makes the runs of a closed loop come later.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from math import inf
from typing import NamedTuple

import numpy as np

from issue_sim.formatting import counted, percent, shortened
from issue_sim.history.records import TIMES, UNKNOWN, Ending, History, stem
from issue_sim.measure import Flags
from issue_sim.model import Floats, Ints
from issue_sim.model.ports import OPEN
from issue_spec.limits import NS_PER_SECOND

_BEYOND_DOUBT = 3  # standard errors
_FEWEST_BATCHES = 4
_LENT_DETAILS = ("effects", "undo", "item_ns", "used")
_TIME_TO_STOP_NS = 300 * NS_PER_SECOND  # what GitHub gives a cancelled job
_FEWEST_ROUNDS = 4
_MOST_THINKING = 200  # clients that are between two runs
_MOST_RUNS_READ = 5_000


def completed(history: History) -> History:
    """With a duration for each job that never ran, and the jobs that would have followed it."""
    history = _with_item_times(history)
    if not _unfinished(history).any():
        return history
    history = _with_drawn_durations(_with_later_jobs(_with_whole_runs(history)))
    jobs = history.jobs
    until_cancelled = np.clip(jobs.ended - history.ready - jobs.startup, 0, jobs.duration)
    cancelled = _called_off(history)
    return history.with_jobs(duration=np.where(cancelled, until_cancelled, jobs.duration))


def as_it_went(history: History) -> History:
    """The history to set beside the record: there, a job that gave up only waits until it did."""
    jobs, runs = history.jobs, history.runs
    if not (gave_up := (jobs.ending == Ending.GAVE_UP) & ~history.in_exact_pools).any():
        return completed(history)
    timed = np.bincount(jobs.run, (jobs.ended == UNKNOWN) & (jobs.ending < Ending.NO_WORK)) == 0
    walls = np.where(timed & (runs.wall == UNKNOWN), jobs.last_ends() - runs.start, runs.wall)
    history = replace(history, runs=replace(runs, wall=walls))
    waits = (np.maximum(jobs.ended, ready := history.ready) - ready)[gave_up]
    history = history.with_cells(gave_up, pool=OPEN, duration=waits, ending=Ending.NO_WORK)
    return completed(history.with_cells(gave_up, startup=0, lag=0))


def about_unfinished(history: History) -> Iterator[str]:
    """The share of the jobs that gave up or were cancelled, in a history that is `completed`."""
    jobs = history.jobs
    real = ~jobs.pool.equal(OPEN) & (jobs.ending < Ending.NO_WORK)
    work = jobs.duration.astype(float) * jobs.claim * real

    def share(ending: Ending) -> str:
        own = real & (jobs.ending == ending)
        of_work = percent(work[own].sum() / (work.sum() or 1))
        return f"{own.sum():,} of {counted(int(real.sum()), 'job')} ({of_work} of the work)"

    if (real & (jobs.ending == Ending.GAVE_UP)).any():
        yield (
            f"{share(Ending.GAVE_UP)} gave up before they ran. They count as demand, as do the jobs"
            " after them, with durations drawn once from like jobs that finished."
        )
    if (real & (jobs.ending == Ending.CANCELLED) & ~history.in_exact_pools).any():
        yield (
            f"{share(Ending.CANCELLED)} were cancelled while running. They count for as long as"
            " they held their slots."
        )


def _unfinished(history: History) -> Flags:
    """The jobs that need a drawn duration. Our own cancellations are played again, so those do."""
    ending = history.jobs.ending
    never_ran = (ending == Ending.GAVE_UP) | (ending == Ending.NOT_REACHED)
    return np.asarray(never_ran | ((ending == Ending.CANCELLED) & history.in_exact_pools))


def _called_off(history: History) -> Flags:
    """The jobs that left the queue for no lack of slots, and so would only have run until then.

    They left just as a running job of their run failed or was cancelled. Or they left as soon as
    they were ready while their run went on, as jobs do that turn out not to be needed.
    """
    jobs, finished = history.jobs, history.jobs.ending == Ending.FINISHED
    stopped_at = jobs.last_ends(np.isin(jobs.ending, [Ending.CANCELLED, Ending.FAILED]))[jobs.run]
    with_its_run = abs(jobs.ended - stopped_at.astype(float)) <= _TIME_TO_STOP_NS
    a_moment = jobs.duration[finished].mean() / 100 if finished.any() else 0
    not_needed = jobs.ended <= history.ready + a_moment
    not_needed &= jobs.ended < jobs.last_ends(finished)[jobs.run]
    left = (jobs.ending == Ending.GAVE_UP) & (jobs.ended != UNKNOWN) & ~history.in_exact_pools
    return np.asarray(left & (with_its_run | not_needed))


def _with_drawn_durations(history: History) -> History:
    """An unfinished job lasts as long as a longer one that finished, and is most like it."""
    jobs, rows = history.jobs, np.flatnonzero(_unfinished(history))
    finished = np.flatnonzero(jobs.ending == Ending.FINISHED)
    durations, details = jobs.duration.copy(), dict(history.details)
    chance, workloads = np.random.default_rng(0), history.runs.workload
    spend = {unit: amounts.copy() for unit, amounts in history.spend.items()}
    durations[rows] += 1
    of_workload = jobs.pool.codes * len(workloads.texts) + workloads.codes[jobs.run]
    stems = np.unique(list(map(stem, jobs.kind.texts)), return_inverse=True)[1][jobs.kind.codes]
    likenesses = (
        of_workload * len(jobs.kind.texts) + jobs.kind.codes,
        of_workload * len(jobs.kind.texts) + stems,
        jobs.pool.codes,
        np.zeros(len(jobs), np.int64),
    )
    for level, likeness in enumerate(likenesses):
        # Sorted by likeness and then duration, the longer like jobs of each row lie side by side.
        both = np.concatenate([finished, rows])
        ranks = np.unique(jobs.duration[both], return_inverse=True)[1]
        groups = np.unique(likeness[both], return_inverse=True)[1] * len(both)
        order = np.argsort(known := (groups + ranks)[: len(finished)], kind="stable")
        own = groups[len(finished) :]
        low = np.searchsorted(known[order], own + ranks[len(finished) :])
        high = np.searchsorted(known[order], own + len(both))
        found = low < high
        own, like = rows[found], finished[order[chance.integers(low[found], high[found])]]
        durations[own] = np.maximum(jobs.duration[like], durations[own])
        if level < 2:  # Only a job of its kind shows what else it would have done.
            for amounts in spend.values():
                amounts[own] = np.where(amounts[own] > 0, amounts[own], amounts[like])
            for row, other in zip(own.tolist(), like.tolist(), strict=True):
                if other in details and row in details:
                    lent = {name: getattr(details[other], name) for name in _LENT_DETAILS}
                    details[row] = details[row]._replace(**lent)
        # One that ran for longer than any of its like keeps its time.
        rows = rows[~found & (jobs.ending[rows] != Ending.CANCELLED)]
    return replace(history.with_jobs(duration=durations), details=details, spend=spend)


def _with_whole_runs(history: History) -> History:
    """A run that was shed or too late does not show its fan-outs' children or the runs inside it.

    So a run of its workload that succeeded stands in for it.
    """
    jobs, runs, nests = history.jobs, history.runs, history.outermost
    cut, unknown = np.zeros(len(runs), bool), np.zeros(len(runs), bool)
    cut[nests[jobs.run[jobs.ending == Ending.GAVE_UP]]] = True
    failed = [run for run, settings in history.settings.items() if not settings.succeeded]
    late = [run for run in failed if runs.wall[run] >= (history.settings[run].deadline_ns or inf)]
    cut[late] = True
    like_outer = np.isin(jobs.name.codes, jobs.name.codes[runs.outer[runs.outer >= 0]])
    like_outer |= history.fan_outs()
    unknown[nests[jobs.run[like_outer & _unfinished(history) & (jobs.started == UNKNOWN)]]] = True
    chosen = np.flatnonzero(runs.outer < 0)
    lacking, whole = (cut & unknown)[chosen], ~(cut | np.isin(nests, failed))[chosen]
    if not lacking.any():
        return history
    lenders, workloads = chosen.copy(), runs.workload.codes[chosen]
    for code in np.intersect1d(workloads[lacking], workloads[whole]):
        own = lacking & (workloads == code)
        lenders[own] = np.resize(chosen[whole & (workloads == code)], own.sum())
    history = history.repeated(lenders, runs.start[chosen])
    outer, now, own_runs = history.runs.outer < 0, history.runs, runs.taken(chosen)
    now.key.codes[outer], now.title.codes[outer] = own_runs.key.codes, own_runs.title.codes
    now.wall[outer] = own_runs.wall
    return history


def _with_later_jobs(history: History) -> History:
    """A table has no rows for the jobs after one that gave up, so a like run lends its own."""
    jobs, runs, first = history.jobs, history.runs, history.first_jobs.tolist()
    left = (jobs.ending == Ending.GAVE_UP) & ~history.in_exact_pools
    gave_up = np.flatnonzero(left & ~_called_off(history))
    if not (len(gave_up) and history.deps.size):
        return history
    names = (runs.workload.codes[jobs.run] * len(jobs.name.texts) + jobs.name.codes).tolist()
    in_whole_run = np.bincount(jobs.run, left)[jobs.run] == 0
    lenders: dict[int, list[int]] = defaultdict(list)
    for row in np.flatnonzero(in_whole_run & np.isin(names, np.take(names, gave_up))).tolist():
        lenders[names[row]].append(int(jobs.run[row]))
    in_turn = {name: cycle(each) for name, each in lenders.items()}
    needs: dict[int, list[int]] = defaultdict(list)
    for job, dep in history.deps.T.tolist():
        needs[job].append(dep)

    lent, owners, deps = list[int](), list[int](), list[tuple[int, int]]()
    left_in: dict[int, set[int]] = defaultdict(set)
    for row in gave_up.tolist():
        left_in[int(jobs.run[row])].add(names[row])
    for run, unrun in left_in.items():
        rows = {names[row]: row for row in range(first[run], first[run + 1])}
        for lender in islice(in_turn.get(min(unrun), ()), 1):
            for row in range(first[lender], first[lender + 1]):
                follows = any(names[dep] in unrun for dep in needs.get(row, ()))
                if follows and names[row] not in rows:
                    unrun.add(names[row])
                    copy = rows[names[row]] = len(jobs) + len(lent)
                    deps += [(copy, rows[names[dep]]) for dep in needs[row] if names[dep] in rows]
                    lent.append(row)
                    owners.append(run)
    history = history.with_copies(np.array(lent, np.int64), deps)
    new, untimed = np.arange(len(jobs), len(history.jobs)), dict.fromkeys(TIMES, UNKNOWN)
    return history.with_cells(new, run=owners, retry_of=-1, wait=0, held=0, **untimed).taken()


def _with_item_times(history: History) -> History:
    """Split each batch's time into a part for the batch and a part for each of its ops."""
    jobs = history.jobs
    batches: dict[tuple[str, str], list[int]] = defaultdict(list)
    for row, detail in history.details.items():
        # Not by its size, so that recordings at several sizes show how its time grows.
        if detail.terms.batch and detail.batch_size:
            batches[jobs.pool.at(row), detail.terms.batch.name].append(row)
    durations, details, notes = jobs.duration.copy(), dict(history.details), []
    for (_, name), rows in batches.items():
        sizes = np.array([details[row].batch_size for row in rows])
        whole = jobs.ending[rows] <= Ending.FAILED
        item_ns = _slope(sizes[whole], durations[rows][whole])
        own = np.minimum(item_ns, durations[rows] // sizes)  # No batch grows past its record.
        durations[rows] -= sizes * own
        for row, each in zip(rows, own.tolist(), strict=True):
            details[row] = details[row]._replace(item_ns=each)
        largest = max(batch.size for row in rows if (batch := details[row].terms.batch))
        if sizes.max() < largest or (largest > 1 and not item_ns):
            ops = f"{sizes.min():,} to " if sizes.min() < sizes.max() else ""
            growth = "" if item_ns else " and show no growth with size"
            notes.append(
                f"The batches of {shortened(name)} had {ops}{counted(int(sizes.max()), 'op')}"
                f"{growth}. The time of one of another size is a guess."
            )
    return replace(history.with_jobs(duration=durations), details=details).with_notes(notes)


def _slope(sizes: Ints, times: Ints) -> int:
    """Of times against sizes by least squares, each batch counting once, or 0 if it is in doubt."""
    weights = 1 / sizes
    if weights.sum() < _FEWEST_BATCHES or not np.ptp(sizes):
        return 0
    line, covariance = np.polyfit(sizes, times, 1, w=np.sqrt(weights), cov="unscaled")
    variance = weights @ (times - np.polyval(line, sizes)) ** 2 / (weights.sum() - 2)
    is_clear = line[0] > _BEYOND_DOUBT * np.sqrt(variance * covariance[0, 0])
    return round(min(float(line[0]), float(weights @ times) / len(sizes))) if is_clear else 0


class Loop(NamedTuple):
    """A closed loop: so many clients, each starting a run `think_ns` after its last has ended."""

    clients: int
    think_ns: int = 0


def loops_in(history: History) -> dict[str | None, Loop]:
    """By workload, the clients that run only that. Under None are clients that run any."""
    runs = history.runs.taken(history.runs.outer < 0)
    if len(runs) < 2:
        return {}
    if history.alone:
        return {None: Loop(1)}

    def times(own: Flags) -> tuple[Floats, Floats] | None:
        starts, walls = runs.start[own][:_MOST_RUNS_READ], runs.wall[own][:_MOST_RUNS_READ]
        timed = len(starts) > 1 and (walls != UNKNOWN).all()
        return ((starts - starts[0]).astype(float), walls.astype(float)) if timed else None

    everything = times(np.ones(len(runs), bool))
    if everything and (loop := _one_at_a_time(*everything) or _loop(*everything)):
        return {None: loop}
    codes = runs.workload.codes
    frequent = np.flatnonzero(np.bincount(codes) >= 2 * _FEWEST_ROUNDS).tolist()
    found = {runs.workload.texts[n]: times(codes == n) for n in frequent if (codes != n).any()}
    return {name: loop for name, own in found.items() if own and (loop := _loop(*own))}


def _one_at_a_time(starts: Floats, walls: Floats) -> Loop | None:
    """A loop of one, if each run closely followed the last, and not because a clock set it off."""
    idle, wall, gaps = starts[1:] - (starts + walls)[:-1], np.median(walls), np.diff(starts)
    by_clock = len(starts) >= _FEWEST_ROUNDS and gaps.std() < 0.2 * walls.std()
    if idle.min() < -wall / 100 or np.median(idle) > wall / 4 or by_clock:
        return None
    return Loop(1, max(0, round(np.median(idle)))) if wall else None


def _loop(starts: Floats, walls: Floats) -> Loop | None:
    """With n clients, the k-th start follows the (k - n)-th end, always by the same time."""
    ends, wall, gaps = np.sort(starts + walls), np.median(walls), np.diff(starts)
    ended = np.searchsorted(ends, starts + gaps.mean() / 100, "right")
    fewest = int(np.quantile(np.arange(1, len(starts) + 1) - ended, 0.95, method="higher"))
    most = min(fewest + _MOST_THINKING, len(starts) // _FEWEST_ROUNDS)
    if fewest < 2 or most < fewest or not wall:
        return None
    tried = range(fewest, most + 1)
    lags = np.array([np.quantile(starts[n:] - ends[:-n], [0.1, 0.5, 0.9]) for n in tried])
    best = int(np.argmin((lags[:, 2] - lags[:, 0]).round()))
    clients, (short, usual, long) = tried[best], lags[best]
    if long - short > min(gaps.mean() * clients**0.5 / 4, (wall + usual) / 10):
        return None
    # Runs that come by the clock and take a fixed time look the same.
    began_together = starts[clients - 1] <= wall / 10
    by_chance = gaps.std() > gaps.mean() / 3 and long - short < walls.std() / 4
    if by_chance or (began_together and usual <= wall / 20):
        return Loop(clients, max(0, round(usual)))
    return None
