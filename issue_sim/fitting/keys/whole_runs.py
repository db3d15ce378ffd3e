"""Whether the ops of a run are slow or many together, and the keys that say so."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from issue_sim.fitting.arrays import Floats, Wholes, means_by
from issue_sim.fitting.document import Noted, Table, about, figure
from issue_sim.fitting.graphs.families import Family
from issue_sim.fitting.keys.distributions import distribution_of
from issue_sim.fitting.records.observed import (
    ObservedOp,
    ObservedRun,
    ObservedTry,
    ObservedWork,
    with_tries,
)

_FEWEST_RUNS = 8
_BEYOND_DOUBT = 4  # standard errors
_WORTH_MODELLING = 0.04  # the deviation of a run's factor
_LARGE_SHARE = 0.1  # a family's share of the work
_MOST_SAMPLES = 200
_FEWEST_SAMPLES = 40
_MOST_TIMES_LISTED = 10_000


class Whole(NamedTuple):
    """Keys of the workload, the runs and families left for its ops' keys, and what was found."""

    keys: Table
    runs: Sequence[ObservedRun]
    families: Sequence[Family]
    finding: str = ""


def as_wholes(runs: Sequence[ObservedRun], families: Sequence[Family]) -> Whole:
    """A `scale` if one factor explains how durations move together, and else `samples` of runs."""
    independent = Whole({}, runs, families)
    if len(runs) < _FEWEST_RUNS or all(len(run.works) < 2 for run in runs):
        return independent
    times = _Times(runs, families)
    if not len(times.runs):
        return independent
    shared = _covariance(times.runs, times.deviations, times.weights)
    by_count = times.counts_move_together()
    if not (shared or by_count):
        return independent
    by_one_factor = shared > 0 and not by_count and times.share_one_factor(shared)
    if not by_one_factor and (samples := _samples(runs, families)):
        finding = "move together in a way that no one factor holds, so whole runs are played"
        keys = {"samples": Noted(samples, f"{len(samples)} of {len(runs):,} recorded runs")}
        return Whole(keys, runs, families, finding)
    return _scaled(runs, families, times, shared) if shared > 0 else independent


class _Times:
    """For each work that returned, how far the log of its time is from that of its like."""

    def __init__(self, runs: Sequence[ObservedRun], families: Sequence[Family]) -> None:
        positions = {run: position for position, run in enumerate(runs)}
        self._counts = np.zeros((len(runs), len(families)))
        self.works: list[ObservedWork] = []
        rows, first_kind = [], 0
        for number, family in enumerate(families):
            by_run = {run: _works(family, run) for run in family.members}
            widths = set(map(len, by_run.values()))
            for run, works in by_run.items():
                self._counts[positions[run], number] = len(works)
                for position, work in enumerate(works):
                    if work.duration_ns and work.tries[-1].is_timed:
                        kind = first_kind + (position if len(widths) == 1 else 0)
                        rows.append((positions[run], number, kind, work.duration_ns))
                        self.works.append(work)
            first_kind += max(1, *widths)
        self.runs, self.families, kinds, durations = np.array(rows, np.int64).reshape(-1, 4).T
        self.kinds = np.unique(kinds, return_inverse=True)[1]
        self.weights = means_by(self.kinds, durations.astype(np.float64))
        self.deviations = np.log(durations) - means_by(self.kinds, np.log(durations))
        self._complete = np.array([run.is_complete for run in runs])

    def counts_move_together(self) -> bool:
        """Whether a run with many ops of one family has many of another, or longer ones."""
        counts = self._counts[self._complete]
        if len(counts) < _FEWEST_RUNS or not np.ptp(counts, axis=0).any():
            return False
        families, runs = self._counts.shape[1], len(self._counts)
        tally = np.maximum(1, np.bincount(self.families, minlength=families))
        usual = np.bincount(self.families, self.weights, families) / tally
        slower = np.bincount(self.runs, self.weights * self.deviations, runs)[self._complete]
        # What each cause adds to a run's work, as a share of the mean work.
        parts = np.column_stack([(counts - counts.mean(axis=0)) * usual, slower - slower.mean()])
        parts /= max(1.0, counts.mean(axis=0) @ usual)
        rows = np.repeat(np.arange(len(parts)), parts.shape[1])
        excess = _covariance(rows, parts.ravel(), np.ones(parts.size), least=0)
        pairs = parts.shape[1] * (parts.shape[1] - 1)
        return bool(abs(excess) * pairs > max(_WORTH_MODELLING**2, parts.var(axis=0).sum() / 10))

    def share_one_factor(self, shared: float) -> bool:
        """Whether each weighty family moves with the rest of its run about as much as all do."""
        weighted = self.weights * self.deviations
        rest = np.bincount(self.runs, weighted)[self.runs] - weighted
        rest_weight = np.bincount(self.runs, self.weights)[self.runs] - self.weights
        for family in np.unique(self.families):
            own = self.families == family
            if (
                self.weights[own].sum() >= _LARGE_SHARE * self.weights.sum()
                and rest_weight[own].any()
            ):
                products = np.bincount(self.runs[own], (weighted * rest)[own])
                pairs = np.bincount(self.runs[own], (self.weights * rest_weight)[own])
                found = products.sum() / pairs.sum()
                noise = np.linalg.norm(products - found * pairs) / pairs.sum()
                too_steady = self.deviations[own].var() < 0.7 * shared
                if too_steady or abs(found - shared) > max(0.3 * shared, 3 * noise):
                    return False
        return True


def _covariance(
    runs: Wholes, deviations: Floats, weights: Floats, least: float = _WORTH_MODELLING**2
) -> float:
    """Between two values of one run, or 0 if it is below `least` or could be chance."""
    values = weights * deviations
    sums, squares, fourths = (np.bincount(runs, values**power) for power in (1, 2, 4))
    pairs = np.bincount(runs, weights) ** 2 - np.bincount(runs, weights**2)
    used = pairs > 1e-9 * pairs.max(initial=0)
    if used.sum() < _FEWEST_RUNS:
        return 0.0
    products = (sums**2 - squares)[used] / pairs[used]
    # What the sum would vary by if each value were as likely to have the other sign.
    noise = np.sqrt(np.sum(2 * (squares**2 - fourths).clip(0)[used] / pairs[used] ** 2))
    found = float(products.mean())
    return found if abs(products.sum()) > _BEYOND_DOUBT * noise and abs(found) > least else 0.0


def _scaled(
    runs: Sequence[ObservedRun], families: Sequence[Family], times: _Times, shared: float
) -> Whole:
    """Split each time into its run's factor and a rest, keeping its kind's mean and variance."""
    weighted = means_by(times.runs, times.weights * times.deviations)
    of_run = weighted / means_by(times.runs, times.weights)
    logs = of_run[np.unique(times.runs, return_index=True)[1]]
    scales = np.exp(logs * np.sqrt(shared / logs.var()))
    rests = times.deviations - of_run
    wanted = (means_by(times.families, times.deviations**2) - shared).clip(0)
    rests = np.exp(rests * np.sqrt(wanted / np.maximum(means_by(times.families, rests**2), 1e-12)))
    durations = (times.weights * rests / means_by(times.kinds, rests)).round().astype(np.int64)
    lasts = (id(work.tries[-1]) for work in times.works)
    changed = dict(zip(lasts, durations.tolist(), strict=True))

    def unscaled(_: ObservedOp, one: ObservedTry) -> ObservedTry:
        return one._replace(duration_ns=changed.get(id(one), one.duration_ns))

    new = {run: with_tries(run, unscaled, deep=False) for run in runs}
    scale = distribution_of(scales / scales.mean()).written(figure)
    low, high = np.quantile(scales, [0.05, 0.95])
    return Whole(
        {"scale": Noted(scale, "a factor on all of a run")},
        list(new.values()),
        [replace(f, members={new[run]: ops for run, ops in f.members.items()}) for f in families],
        f"move together: those of a slow run are {high / low:.2g} times those of a quick one",
    )


def _samples(runs: Sequence[ObservedRun], families: Sequence[Family]) -> list[Table]:
    """One run from each equal share of the runs by work, stretched to that share's mean work."""
    complete = [run for run in runs if run.is_complete]
    work = {run: sum(each.duration_ns or 0 for _, each in run.works) for run in complete}
    complete.sort(key=work.__getitem__)
    size = max((len(run.works) for run in complete), default=1) or 1
    count = min(len(complete), _MOST_SAMPLES, max(_FEWEST_SAMPLES, _MOST_TIMES_LISTED // size))
    if count < _FEWEST_RUNS or any(family.needs_copies for family in families):
        return []
    counted = {family: family.is_counted(runs) for family in families}
    samples = []
    for share in range(count):
        alike = complete[share * len(complete) // count : (share + 1) * len(complete) // count]
        run = alike[len(alike) // 2]
        factor = sum(map(work.__getitem__, alike)) / len(alike) / max(1, work[run])
        sample: Table = {}
        for family in families:
            times = [each.duration_ns for each in _works(family, run)]
            written = [about(ns * factor) for ns in times if ns is not None]
            # An op that was skipped or failed is left out, and so draws its own time.
            if len(written) == len(times) and (counted[family] or written):
                sample[family.label] = written if counted[family] else written[0]
        samples.append(sample)
    return samples


def _works(family: Family, run: ObservedRun) -> list[ObservedWork]:
    return [work for op in family.members.get(run, ()) for work in run.ops[op].works or ()]
