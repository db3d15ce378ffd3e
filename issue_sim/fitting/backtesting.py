"""Another engine's overheads, fitted to how long its runs took, and tested on runs left out.

There are two terms: a time for each task, which holds the slot, and a time for each input byte,
paid by one task at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, inf, log2
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from issue_sim.backends import collected_rarely
from issue_sim.errors import MAX_DURATION_NS, InputError
from issue_sim.fitting.document import Keys, exactly, rounded
from issue_sim.formatting import counted, listed, some_of
from issue_sim.history.demand import about_unfinished, as_it_went, completed
from issue_sim.history.pools import PoolTimes, by_sizes, times_by_pool
from issue_sim.history.records import UNKNOWN, Ending, History
from issue_sim.history.replay import Replay, replay
from issue_sim.inputs.loading import Source, read_history
from issue_sim.model import BYTES_PER_GB, OPEN, STAGING, Floats, Ints, ReadOptions
from issue_spec.limits import NS_PER_SECOND

_MIXES = np.linspace(0, 1, 33)
_NEGLIGIBLE = 1e-4
# Every calibration is followed by a replay of all runs, since they may have shared their ports.
_MOST_LEFT_OUT_SINGLY, _FOLDS = 100, 10


class Overheads(NamedTuple):
    """A time for each task, by pool, and a time for each 10^9 input bytes."""

    by_pool: tuple[tuple[str, int], ...] = ()
    staging_ns_per_gb: int = 0

    def keys(self) -> Keys:
        """As a model file has them."""
        keys: Keys = {"ports": {pool: {"overhead": exactly(ns)} for pool, ns in self.by_pool}}
        if self.staging_ns_per_gb:
            keys["staging_per_gb"] = exactly(self.staging_ns_per_gb)
        return keys


class Stretch(NamedTuple):
    """Runs that were recorded at the same `sizes`, of the pools that they used."""

    runs: Ints
    sizes: Mapping[str, int | None]
    replay: Replay


def lacks_starts(history: History) -> bool:
    """Whether overheads cannot be measured, since most jobs do not say when they started."""
    jobs = history.jobs
    ran = (jobs.ending < Ending.GAVE_UP) & ~history.in_exact_pools
    return bool(2 * np.sum(ran & (jobs.started == UNKNOWN)) > ran.sum())


class TaskTimes:
    """Plays each run with its own task times, at its own sizes or else at the `inferred` ones."""

    def __init__(self, history: History, inferred: Mapping[str, int]) -> None:
        self.history = history
        if ((history.jobs.ending == Ending.GAVE_UP) & ~history.in_exact_pools).any():
            history = as_it_went(history)
        self.stretches = []
        for runs in by_sizes(history):
            own = history.taken(runs) if len(runs) < len(history.runs) else history
            played, jobs = replay(own, measured=False), own.jobs
            sizes = {pool: played.ports[pool].slots for pool in played.used_ports - {OPEN}}
            for pool in sizes:
                stated = int(jobs.pool_size[jobs.pool.equal(pool)].max(initial=0))
                if history.pools[pool].exact and stated:
                    sizes[pool] = stated
                sizes[pool] = sizes[pool] or inferred.get(pool)
            self.stretches.append(Stretch(runs, sizes, played.with_slots(sizes)))
        self._walls: dict[Overheads, Floats] = {}

    def walls(self, overheads: Overheads) -> Floats:
        """How long each outermost run takes with these overheads, by its row."""
        if overheads not in self._walls:
            walls = self._walls[overheads] = np.zeros(len(self.history.runs))
            for runs, sizes, played in self.stretches:
                keys = overheads.keys()
                for pool, slots in sizes.items():
                    keys["ports"].setdefault(pool, {})["slots"] = slots
                own = (played.with_file_keys(keys) if any(overheads) else played).walls()
                walls[runs[self.history.runs.outer[runs] < 0]] = own[played.work.runs.outer < 0]
        return self._walls[overheads]


class Calibrator:
    """Fits the two terms to any choice of some runs, sharing the simulations between choices.

    Run times are simulated where both terms are powers of two, and interpolated in between. Those
    points depend on no recorded time, so nothing of a run that is not chosen reaches the result.
    """

    def __init__(self, times: TaskTimes) -> None:
        self._times, history = times, times.history
        self._recorded = history.runs.wall.astype(np.float64)
        sizes = np.bincount(history.jobs.run, history.jobs.input_bytes) / BYTES_PER_GB
        # Input is brought in on the port `staging`, which a recorded pool must not be taken for.
        self._gigabytes = 0 * sizes if STAGING in history.pools else sizes
        self._pools = [name for name, pool in history.pools.items() if pool.for_sale]

    def fit(self, runs: Ints) -> Overheads:
        """The terms with the least mean relative error on these timed runs.

        Errors count by their size and up to 100%, so that no odd run drags the result.
        """
        if np.median(self._errors(self._times.walls(Overheads()), runs)) > -_NEGLIGIBLE:
            return Overheads()
        rays = [self._alone(np.array([1.0, 0.0]), self._recorded[runs], runs)]
        if len(staged := runs[self._gigabytes[runs] > 0]):
            ceilings = self._recorded[staged] / self._gigabytes[staged]
            staging = self._alone(np.array([0.0, 1.0]), ceilings, staged)
            rays = [(1 - mix) * rays[0] + mix * staging for mix in _MIXES]
        rough = self._best(rays, runs)
        # One simulation there shows how far off the interpolation is.
        correction = (self._times.walls(self._rounded(rough)) + 1) / (self._between(rough) + 1)
        return self._rounded(self._along(rough, runs, correction)[0])

    def _alone(self, axis: Floats, ceilings: Floats, runs: Ints) -> Floats:
        """One term at its best without the other. At its ceiling it would fill a run by itself."""
        size = 2.0 ** ceil(log2(min(max(np.median(ceilings), 1), MAX_DURATION_NS)))
        while size > 1 and np.median(self._errors(self._between(axis * size / 2), runs)) > 0:
            size /= 2
        return self._along(axis * size, runs)[0]

    def _best(self, rays: Sequence[Floats], runs: Ints) -> Floats:
        """Where several mixes of the two terms do equally well, as on one run, their middle."""
        losses = np.array([self._along(ray, runs)[1] for ray in rays])
        tied = np.array(rays)[losses <= losses.min() + _NEGLIGIBLE]
        return self._along(tied.mean(axis=0), runs)[0]

    def _along(
        self, ray: Floats, runs: Ints, correction: Floats | float = 1.0
    ) -> tuple[Floats, float]:
        """The best multiple of `ray`, and its loss."""
        from scipy.optimize import minimize_scalar  # Slow to import, and seldom needed.

        def loss(scale: float) -> float:
            errors = self._errors(self._between(ray * scale) * correction, runs)
            return float(np.minimum(np.abs(errors), 1).mean())

        best = minimize_scalar(loss, bounds=(0, 2.5), method="bounded", options={"xatol": 1e-4})
        return ray * best.x, best.fun

    def _errors(self, walls: Floats, runs: Ints) -> Floats:
        return walls[runs] / self._recorded[runs] - 1

    def _between(self, terms: Floats) -> Floats:
        walls = np.zeros(len(self._recorded))
        for overhead_ns, near in _neighbours(terms[0]):
            for staging_ns, close in _neighbours(terms[1]):
                walls += near * close * self._times.walls(self._overheads(overhead_ns, staging_ns))
        return walls

    def _rounded(self, terms: Floats) -> Overheads:
        return self._overheads(*(min(round(rounded(ns, 3)), MAX_DURATION_NS) for ns in terms))

    def _overheads(self, overhead_ns: int, staging_ns: int) -> Overheads:
        pools = [pool for pool in self._pools if overhead_ns and pool != OPEN]
        return Overheads(tuple((pool, overhead_ns) for pool in pools), staging_ns)


def _neighbours(ns: float) -> list[tuple[int, float]]:
    """The powers of two around `ns`, with their weights."""
    if ns < 1:
        return [(0, 1.0)]
    below = 1 << (int(ns).bit_length() - 1)
    beyond = ns / below - 1
    return [(below, 1 - beyond), (2 * below, beyond)] if beyond else [(below, 1.0)]


def relative_error(predicted: float, recorded: float) -> float:
    """By what share of the recorded time a prediction is too long or, if negative, too short."""
    return (predicted - recorded) / max(recorded, 1 / NS_PER_SECOND)


@dataclass(frozen=True)
class Prediction:
    """One run. `replay` plays its task times alone; `predicted` adds the terms of the other runs.

    Times are seconds, and errors are fractions. `overhead` goes by port. `outside` names the ports
    whose size lies outside those runs' range.
    """

    name: str
    recorded: float
    predicted: float
    replay: float
    error: float
    replay_error: float
    overhead: Mapping[str, float]
    staging_per_gb: float
    outside: tuple[str, ...]


@dataclass(frozen=True)
class Backtest:
    """Each recorded run predicted from the others, in the order given.

    The medians are of the errors' sizes. `scope` says which sizes of pool that has tested.
    """

    runs: tuple[Prediction, ...]
    median_error: float
    replay_median_error: float
    scope: str
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return vars(self) | {"runs": [dict(vars(run)) for run in self.runs], "notes": [*self.notes]}


@collected_rarely()
def backtest(
    records: Source,
    *,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    workflow: str | PathLike[str] | None = None,
    cores: int | None = None,
    build_file: str | PathLike[str] | None = None,
) -> Backtest:
    """Play each run's own task times, with overheads that were fitted to the other runs.

    The arguments are as for `fit`. Raises `InputError` or `TraceError`.
    """
    options = ReadOptions.of(encoding, columns, date_order, workflow, cores, build_file)
    history = read_history(records, options)
    timed, pools = _timed_runs(history), times_by_pool(history)
    inferred = {name: each.peak for name, each in pools.items() if each.inferred}
    times = TaskTimes(history, inferred)
    fit = Calibrator(times).fit if lacks_starts(history) else partial(_measured, history, pools)
    folds = len(timed) if len(timed) <= _MOST_LEFT_OUT_SINGLY else _FOLDS
    by_run: dict[int, Prediction] = {}
    for fold in range(folds):
        others = np.delete(timed, slice(fold, None, folds))
        by_run |= _predictions(times, timed[fold::folds], others, fit(others))
    runs = tuple(map(by_run.__getitem__, timed.tolist()))

    notes = [*history.notes, *about_unfinished(completed(history))]
    if untimed := int(np.sum(history.runs.outer < 0)) - len(runs):
        notes.append(f"Left out: {counted(untimed, 'run')} whose whole time is not recorded.")
    if inferred:
        notes.append(f"The size of {listed(inferred)} was inferred from all the runs.")
    if folds < len(runs):
        notes.append(f"Each run was left out together with every {folds}th other one.")
    if outside := [run for run in runs if run.outside]:
        ports = listed(dict.fromkeys(port for run in outside for port in run.outside))
        notes.append(
            f"For {counted(len(outside), 'run')} the prediction leaves the recorded range:"
            f" the other runs never had so many slots, or so few, on {ports}."
        )
    medians = np.median(np.abs([(run.error, run.replay_error) for run in runs]), axis=0).tolist()
    return Backtest(runs, medians[0], medians[1], _scope(times.stretches), tuple(notes))


def _timed_runs(history: History) -> Ints:
    outermost = history.runs.outer < 0
    timed = np.flatnonzero(outermost & (history.runs.wall >= (1 if lacks_starts(history) else 0)))
    if len(timed) < 2:
        raise InputError(
            "a backtest predicts each run from the others, so it needs two or more, and"
            f" {'only one' if len(timed) else 'no'} run says how long it took; a task table needs"
            " start or end times, and a WfFormat instance its makespan"
        )
    return timed


def _measured(history: History, pools: Mapping[str, PoolTimes], runs: Ints) -> Overheads:
    """Each pool's mean start-up time in these runs."""
    jobs = history.jobs
    chosen, means = np.isin(jobs.run, runs, kind="table"), {}
    for name, times in pools.items():
        startup = times.startup[(chosen & jobs.pool.equal(name))[times.rows]]
        if startup.any():
            means[name] = round(rounded(startup.mean(), 3))
    return Overheads(tuple(means.items()))


def _predictions(
    times: TaskTimes, held_out: Ints, others: Ints, overheads: Overheads
) -> dict[int, Prediction]:
    runs, by_pool = times.history.runs, dict(overheads.by_pool)
    walls = np.array([runs.wall, times.walls(overheads), times.walls(Overheads())]) / NS_PER_SECOND
    staging = overheads.staging_ns_per_gb / NS_PER_SECOND
    seen = _sizes_seen(each for each in times.stretches if np.isin(each.runs, others).any())
    predictions = {}
    for stretch, sizes, _ in times.stretches:
        overhead = {pool: by_pool.get(pool, 0) / NS_PER_SECOND for pool in sorted(sizes)}
        outside = tuple(
            pool
            for pool in overhead
            if not (pool in seen and min(seen[pool]) <= (sizes[pool] or inf) <= max(seen[pool]))
        )
        own = np.intersect1d(held_out, stretch, assume_unique=True)
        rows = zip(own.tolist(), runs.title[own].tolist(), *walls[:, own].tolist(), strict=True)
        for run, title, recorded, predicted, replayed in rows:
            errors = relative_error(predicted, recorded), relative_error(replayed, recorded)
            figures = (recorded, predicted, replayed, *errors, overhead, staging, outside)
            predictions[run] = Prediction(title or f"run #{run + 1}", *figures)
    return predictions


def _sizes_seen(stretches: Iterable[Stretch]) -> dict[str, set[float]]:
    seen: dict[str, set[float]] = {}
    for stretch in stretches:
        for pool, slots in stretch.sizes.items():
            seen.setdefault(pool, set()).add(slots or inf)
    return seen


def _scope(stretches: Iterable[Stretch]) -> str:
    if varied := sorted(pool for pool, sizes in _sizes_seen(stretches).items() if len(sizes) > 1):
        return (
            f"This tests the recorded sizes of {some_of(varied)}, with each run's own task times."
            " It does not test whether tasks take longer at another size."
        )
    return (
        "This tests only the size that it was fitted on, since all runs had the same slots. It says"
        " nothing about any other size: to test one, record a run at that size."
    )
