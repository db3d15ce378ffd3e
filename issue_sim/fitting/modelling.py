"""From recorded runs to a model file: formulas if they give the replay's answers, else the runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from issue_sim.backends import collected_rarely
from issue_sim.errors import InputError
from issue_sim.fitting.backtesting import Calibrator, TaskTimes, lacks_starts, relative_error
from issue_sim.fitting.checking import CLOSE, Check, Checker, Metric, Observed, quantile_or_mean
from issue_sim.fitting.distributions import NoFormula
from issue_sim.fitting.document import Keys, Noted, as_name, as_toml, plain
from issue_sim.fitting.formulas import formulas_for
from issue_sim.formatting import counted, some_of
from issue_sim.history.keys import to_keys
from issue_sim.history.records import Ending, Flags, History
from issue_sim.history.replay import Replay, replay
from issue_sim.inputs.loading import Source, read_history
from issue_sim.measure import tabulate
from issue_sim.model import Ints, Model, PortModel, ReadOptions, from_dict
from issue_spec.limits import NS_PER_SECOND

_FEWEST_TO_TRUST = 3  # runs


@dataclass(frozen=True)
class Agreement:
    """A workload's simulated runs, beside the recorded `runs` that it stands for.

    `recorded_succeeded` and `simulated_succeeded` are shares of the runs. If some runs `gave_up`
    waiting, the recorded figures are of the others only, while the model plays them all.
    """

    workload: str
    runs: int
    recorded_mean: float
    recorded_p95: float
    recorded_succeeded: float
    simulated_mean: float
    simulated_p95: float
    simulated_succeeded: float
    gave_up: int
    error: float  # of the mean


@dataclass(frozen=True)
class Fit:
    """A fitted model: ready to simulate, as a commented file, and as that file's plain data.

    `notes` say what was left out or assumed.
    """

    model: Model
    toml: str = field(repr=False)
    keys: Mapping[str, Any] = field(repr=False)
    runs: int
    agreement: tuple[Agreement, ...]
    notes: tuple[str, ...]
    checks: tuple[Check, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "runs": self.runs,
            "agreement": list(map(asdict, self.agreement)),
            "checks": list(map(asdict, self.checks)),
            "notes": list(self.notes),
            "model": self.keys,
        }


class _Draft(NamedTuple):
    """A model, the recorded `runs` of each workload, and what it gives at the recorded sizes."""

    model: Model
    document: Keys
    runs: Mapping[str, Ints]
    observed: Observed
    notes: Sequence[str]
    checks: Sequence[Check] = ()


@collected_rarely()
def fit(
    records: Source,
    *,
    every_op: bool = False,
    seed: int = 0,
    replications: int | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
    date_order: str | None = None,
    workflow: str | PathLike[str] | None = None,
    cores: int | None = None,
    build_file: str | PathLike[str] | None = None,
) -> Fit:
    """A model of recorded runs: traces, rows, a data frame, or the paths of files that hold them.

    Similar ops are merged, unless `every_op` is set. `seed` and `replications` are for the figures
    that are set beside the records, and never change the model. The rest are as for `load`.
    Raises `InputError` or `TraceError`.
    """
    options = ReadOptions.of(encoding, columns, date_order, workflow, cores, build_file)
    played, notes = _calibrated(replay(_with_writable_names(read_history(records, options))))
    try:
        draft = _by_formulas(played, every_op, seed, replications)
    except NoFormula as reason:
        draft = _as_recorded(played, str(reason))
    agreement = tuple(_agreement(played, draft))
    notes = [*draft.notes, *played.findings.notes(), *notes]
    notes += _doubts(played, agreement, draft.checks)
    title = f"Made by `issue-sim fit` from {counted(played.runs_played, 'recorded run')}."
    toml, keys = as_toml([title, *notes], draft.document), plain(draft.document)
    return Fit(draft.model, toml, keys, played.runs_played, agreement, (*notes,), (*draft.checks,))


def _with_writable_names(history: History) -> History:
    """A pool's name is a key of the file, and the replay's ports must be the model's."""
    if all(as_name(pool) == pool for pool in history.pools):
        return history
    column = replace(history.jobs.pool, texts=list(map(as_name, history.jobs.pool.texts)))
    return replace(
        history.with_jobs(pool=column),
        pools={as_name(name): pool for name, pool in history.pools.items()},
        other_pools={row: tuple(map(as_name, own)) for row, own in history.other_pools.items()},
    )


def _calibrated(played: Replay) -> tuple[Replay, list[str]]:
    """With overheads that make runs last as long as they did, where none could be measured."""
    history = played.history
    timed = np.flatnonzero(history.runs.wall > 0)
    if not (lacks_starts(history) and len(timed)):
        return played, []
    overheads = Calibrator(TaskTimes(history, {})).fit(timed)
    if not any(overheads):
        return played, ["The task times alone take as long as the runs: there is no overhead."]
    notes = [
        "The records do not say when tasks started, so the overheads are not measured. They are"
        " chosen to make the runs last as long as they did, and may not hold at other sizes."
    ]
    if all(overheads) and len(timed) < _FEWEST_TO_TRUST:
        notes.append("So few runs cannot tell `overhead` and `staging_per_gb` apart.")
    return played.with_file_keys(overheads.keys()), notes


def _by_formulas(played: Replay, every_op: bool, seed: int, replications: int | None) -> _Draft:
    """The shortest formulas that pass the check. Raises `NoFormula`."""
    if ports := played.kept | played.doubts:
        raise NoFormula(f"no formula explains the waits at {some_of(sorted(ports))}")
    checker, reason = None, "the graph is too large to list"
    for formulas in formulas_for(played, every_op=every_op):
        checker = checker or Checker(played, formulas.runs)
        try:
            model = from_dict(plain(formulas.document))
            by_size = checker.compared(model)
        except InputError as error:
            reason = f"formulas for them would be refused ({error})"
        except NoFormula as difference:
            reason = str(difference)
        else:
            if seed or replications:
                by_size = [(n, checker.played(model, n, seed, replications)) for n, _ in by_size]
            checks = [checker.check(*each) for each in by_size]
            own = next(observed for slots, observed in by_size if slots == checker.recorded)
            return _Draft(model, formulas.document, formulas.runs, own, [], checks)
    raise NoFormula(reason)


def _as_recorded(played: Replay, reason: str) -> _Draft:
    runs = played.work.runs
    by_name = {
        name: np.flatnonzero((runs.outer < 0) & runs.workload.equal(name))
        for name in runs.workload[runs.outer < 0].used()
    }
    observed = Observed([tabulate(played.script(), visits=False)], by_name)
    note = (
        f"The model keeps the recorded runs, since {reason}. It gives the same answers as the"
        " history, and still takes --set ops.NAME.KEY and --traffic."
    )
    document = to_keys(played)
    recorded = document["recorded"]
    recorded["count"] = Noted(recorded["count"], "put your own keys above this table")
    return _Draft(played, document, by_name, observed, [note])


def _agreement(played: Replay, draft: _Draft) -> Iterator[Agreement]:
    """For each workload that has timed runs. Those at the model's sizes count, if there are any."""
    history = played.history
    jobs, walls = history.jobs, history.runs.wall
    gave_up = np.zeros(len(walls), bool)
    gave_up[jobs.run[(jobs.ending == Ending.GAVE_UP) & ~history.in_exact_pools]] = True
    timed, alike = (walls >= 0) & ~gave_up, _had_the_sizes(history, played)
    failed = _failed(history)
    # The outermost runs are the same in what is played, but those inside them may not be.
    rows = np.zeros(len(played.work.runs), np.int64)
    rows[played.work.runs.outer < 0] = np.flatnonzero(history.runs.outer < 0)
    for name, played_rows in draft.runs.items():
        runs = rows[played_rows]
        own = runs[timed[runs] & alike[runs]] if (timed & alike)[runs].any() else runs[timed[runs]]
        if len(own) and (mean := Metric("time", name)) in draft.observed.values:
            seconds = walls[own] / NS_PER_SECOND
            times = quantile_or_mean(seconds), quantile_or_mean(seconds, 0.95)
            recorded = *times, 1 - float(failed[own].mean())
            simulated = draft.observed[mean], draft.observed[mean._replace(quantile=0.95)]
            succeeded = 1 - draft.observed[Metric("failed", name)]
            left, error = int(gave_up[runs].sum()), relative_error(simulated[0], recorded[0])
            yield Agreement(name, len(own), *recorded, *simulated, succeeded, left, error)


def _failed(history: History) -> Flags:
    """By run. Another engine's run failed if one of its jobs did, and was not tried again."""
    jobs, failed = history.jobs, np.zeros(len(history.runs), bool)
    last = (jobs.ending == Ending.FAILED) & ~history.in_exact_pools
    last[jobs.retry_of[jobs.retry_of >= 0]] = False
    failed[jobs.run[last]] = True
    failed[[run for run, settings in history.settings.items() if not settings.succeeded]] = True
    return failed


def _had_the_sizes(history: History, played: Replay) -> Flags:
    jobs = history.jobs
    ports = (played.ports.get(name, PortModel()) for name in jobs.pool.texts)
    slots = np.array([port.slots or 0 for port in ports])[jobs.pool.codes]
    return ~np.bincount(jobs.run, (jobs.pool_size > 0) & (jobs.pool_size != slots)).astype(bool)


def _doubts(
    played: Replay, agreement: Sequence[Agreement], checks: Sequence[Check]
) -> Iterator[str]:
    if played.runs_played < _FEWEST_TO_TRUST:
        yield f"{counted(played.runs_played, 'run')} cannot show how much runs vary; record more."
    if failed := int(_failed(played.history)[played.history.runs.outer < 0].sum()):
        yield (
            f"{counted(failed, 'run')} did not succeed. In the model, work that failed takes the"
            " time that it took, and only what is shed or times out misses a target."
        )
    # The model plays the runs that gave up too, so it should differ from the records.
    off = [each.workload for each in agreement if abs(each.error) > CLOSE]
    if off and not any(each.gave_up for each in agreement):
        yield f"The model does not reproduce the recorded mean of {some_of(off)}; check it."
    if unsure := [check for check in checks if check.verdict == "unsure"]:
        yield (
            f"At {counted(len(unsure), 'size')} the model and the replay differ, by no more than"
            " chance explains. A longer record would tell which is nearer the truth."
        )
