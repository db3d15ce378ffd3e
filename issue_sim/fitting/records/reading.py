"""The records that `fit` and `backtest` are given: traces, or the runs of another engine."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from issue_sim.errors import InputError
from issue_sim.inputs.loading import holds_traces, read_records
from issue_sim.inputs.traces import Recording, as_recordings, read_recordings
from issue_sim.model import ReadOptions, RecordedRun
from issue_sim.model.parts import STAGING
from issue_spec import TornTraceWarning, Trace

Record = Trace | str | os.PathLike[str]

FIRST_DATE_NS = 10**17  # A start before 1973 is an offset from its own table's origin.


@dataclass
class History:
    """Either `traces` or another engine's `runs`, in the order given."""

    name: str = "recorded"
    traces: list[Recording] = field(default_factory=list)
    runs: list[RecordedRun] = field(default_factory=list)
    several_applications: bool = False
    notes: list[str] = field(default_factory=list)


def read_history(records: Record | Iterable[Record], options: ReadOptions | None) -> History:
    """Read every file once. Raises `InputError` or `TraceError`."""
    given = [records] if isinstance(records, Trace | str | os.PathLike) else list(records)
    paths = [Path(each) for each in given if not isinstance(each, Trace)]
    history = History(paths[0].stem if len(paths) == 1 else History.name)
    history.traces += as_recordings(each for each in given if isinstance(each, Trace))
    files = {os.path.realpath(path): path for path in paths}
    if len(files) < len(paths):
        history.notes.append("A file that was given twice was read once.")
    for path in files.values():
        if holds_traces(path):
            _add_traces(history, path)
        else:
            _add_runs(history, path, options, alone=len(files) == 1)
        if history.traces and history.runs:
            cause = "traces cannot be mixed with another engine's runs, whose overheads differ"
            raise InputError(cause, file=path)
    if not (history.traces or history.runs):
        raise InputError("there are no recorded runs")
    return history


def _add_traces(history: History, path: Path) -> None:
    with warnings.catch_warnings(record=True) as torn:
        warnings.simplefilter("always", TornTraceWarning)
        history.traces += read_recordings([path])
    for each in torn:
        warnings.warn(each.message, stacklevel=4)
    if torn:
        history.notes.append(f"{path.name}: torn lines left out: {len(torn):,}.")


def _add_runs(history: History, path: Path, options: ReadOptions | None, alone: bool) -> None:
    records = read_records(path, options)
    has_bytes = any(task.input_bytes for run in records.runs for task in run.tasks)
    for run in records.runs:
        dated = (run.started_ns or 0) >= FIRST_DATE_NS
        # Only dates put several tables on one clock.
        if records.own_machines or not (alone or dated):
            run = replace(run, started_ns=None)
        history.runs.append(_clear_of_staging(run) if has_bytes else run)
    history.several_applications |= len({run.application for run in records.runs}) > 1
    history.notes += (f"{path.name}: {rows}." for rows in records.left_out)
    history.notes += (note for note in records.notes if note not in history.notes)


def _clear_of_staging(run: RecordedRun) -> RecordedRun:
    """Input is brought in on the port `staging`, so a pool of that name needs another."""
    if STAGING not in run.pools:
        return run
    names = {pool: f"{pool} pool" if pool == STAGING else pool for pool in run.pools}
    tasks = [
        task._replace(
            pool=names[task.pool], further_pools=tuple(map(names.__getitem__, task.further_pools))
        )
        for task in run.tasks
    ]
    return replace(run, tasks=tasks, pools={names[pool]: run.pools[pool] for pool in names})
