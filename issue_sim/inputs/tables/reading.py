"""From a task table's text to recorded runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from unicodedata import normalize

from issue_sim.errors import InputError, folded, quoted
from issue_sim.inputs.tables.deps import Linker, unbracketed
from issue_sim.inputs.tables.entries import Entry, EntryReader
from issue_sim.inputs.tables.sheet import Row, Sheet, read_sheet
from issue_sim.model.durations import UNITS
from issue_sim.model.files import ReadOptions
from issue_sim.model.parts import OPEN
from issue_sim.model.recorded import RecordedRun, Records, Task, check_graph, occupancy_of
from issue_spec.machine.graph import Labeller

DEFAULT_POOL = "default"

_MOST_POOLS_NOTED = 5


def read_table(text: str, name: str, options: ReadOptions) -> Records:
    """The runs in a table, in order of their first rows. `name` stands in for missing names."""
    sheet = read_sheet(text, options.columns)
    reader = EntryReader(sheet, options)
    if not reader.entries:
        raise InputError(f"no row can be used. {'. '.join(map(str, reader.left_out))}")
    usable = {entry.row.line: entry for entry in reader.entries}
    pools = _pool_names(reader.entries)
    linker = Linker(sheet)
    runs = []
    for rows in _rows_by_run(sheet.rows):
        if entries := [usable[row.line] for row in rows if row.line in usable]:
            runs.append(_run(name, entries, linker.link(rows, entries), pools))
    if not any(entry.dated for entry in reader.entries) and _all_overlap(runs):
        runs = [replace(run, started_ns=None) for run in runs]
    notes = (*reader.notes, *_graph_notes(sheet, linker, runs))
    return Records(tuple(runs), reader.left_out, notes, tuple(_pool_notes(runs)))


def _rows_by_run(rows: Sequence[Row]) -> list[list[Row]]:
    runs: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        cells = (row.cells.get(role, "") for role in ("application", "run", "run_attempt"))
        runs[tuple(" ".join(normalize("NFKC", cell).split()) for cell in cells)].append(row)
    return list(runs.values())


def _pool_names(entries: Sequence[Entry]) -> dict[str, str]:
    """Each cell's pool. Spellings that differ only in case are one pool, under the commonest."""
    names, by_fold = {}, dict[str, str]()
    for cell, _ in Counter(entry.row.cells.get("pool", "") for entry in entries).most_common():
        items = re.sub(r"""['"]""", "", unbracketed(cell)).split(",")
        name = ",".join(" ".join(item.split()) for item in items) or DEFAULT_POOL
        names[cell] = by_fold.setdefault(folded(name).rstrip("."), name)
    return names


def _run(
    table: str,
    entries: Sequence[Entry],
    deps: Mapping[int, Mapping[int, None]],
    pools: Mapping[str, str],
) -> RecordedRun:
    cells = entries[0].row.cells
    name = cells.get("run", table)
    if cells.get("run_attempt", "1") != "1":
        name += f" (attempt {cells['run_attempt']})"
    timed = [entry for entry in entries if entry.started_ns is not None]
    if len({entry.dated for entry in timed}) > 1:
        line = next(entry.row.line for entry in timed if not entry.dated)
        raise InputError("this time has no date, and others in its run have", f"line {line}")
    _check_one_day(timed, deps)
    times = [t for e in timed for t in (e.queued_ns, e.started_ns, e.ended_ns) if t is not None]
    origin = min(times, default=0)

    def since_origin(time: int | None) -> int | None:
        return None if time is None else time - origin

    labeller = Labeller()
    labels = {entry.row.line: labeller.take(entry.row.cells["name"]) for entry in entries}
    tasks = [
        Task(
            labels[entry.row.line],
            tuple(labels[line] for line in deps[entry.row.line]),
            pools[entry.row.cells.get("pool", "")],
            entry.duration_ns,
            entry.claim,
            input_bytes=entry.input_bytes,
            queued_ns=since_origin(entry.queued_ns),
            started_ns=since_origin(entry.started_ns),
            ended_ns=since_origin(entry.ended_ns),
            kind=entry.row.cells["name"],
            ending="failed" if entry.failed else "finished",
        )
        for entry in entries
    ]
    check_graph(tasks, f"run {quoted(name)}" if "run" in cells else None)
    sizes: dict[str, int | None] = {}
    for task, entry in zip(tasks, entries, strict=True):
        stated = max(sizes.get(task.pool) or 0, entry.pool_size or 0)
        sizes[task.pool] = stated if stated and task.pool != OPEN else None
    makespan_ns = max(times) - origin if len(timed) == len(entries) else None
    application = cells.get("application", table)
    return RecordedRun(name, application, tasks, sizes, makespan_ns, origin if timed else None)


def _check_one_day(timed: Sequence[Entry], deps: Mapping[int, Mapping[int, None]]) -> None:
    """Past midnight, times of day would make a short run seem to take nearly a day."""
    ends = {entry.row.line: entry.ended_ns or 0 for entry in timed if not entry.dated}
    for entry in timed:
        ready_ns = max((ends.get(dep, 0) for dep in deps[entry.row.line]), default=0)
        if ready_ns - (entry.started_ns or 0) > UNITS["d"] / 2:
            cause = "this task starts long before its deps end; if midnight lies between, add dates"
            raise InputError(cause, f"line {entry.row.line}")


def _all_overlap(runs: Sequence[RecordedRun]) -> bool:
    """Whether undated times seem to count from each run's own start, not from one origin."""
    starts = [run.started_ns or 0 for run in runs]
    return max(starts) < min((run.started_ns or 0) + (run.makespan_ns or 0) for run in runs)


def _graph_notes(sheet: Sheet, linker: Linker, runs: Sequence[RecordedRun]) -> Iterator[str]:
    if linker.by_stage:
        yield "There is no deps column, so tasks wait for the stage before theirs."
    elif "deps" not in sheet.columns and any(len(run.tasks) > 1 for run in runs):
        yield "With no deps column, no task waits for another; --column deps=HEADER names one."
    if linker.absent:
        yield (
            f"Deps on tasks that their run lacks were ignored: {len(linker.absent):,},"
            f" first on line {min(linker.absent)}."
        )
    if "run" not in sheet.columns and any(t.name != t.kind for run in runs for t in run.tasks):
        yield "Names repeat, but there is no run column; --column run=HEADER names one."
    if len(runs) > 1 and any(run.started_ns is None for run in runs):
        yield "The table does not say when each run began, so they are played one after another."


def _pool_notes(runs: Sequence[RecordedRun]) -> Iterator[str]:
    sized = {pool for run in runs for pool, slots in run.pools.items() if slots} | {OPEN}
    unsized = list({pool: None for run in runs for pool in run.pools if pool not in sized})
    if not unsized:
        return
    peaks = {pool: max(1, use.peak()) for pool, use in occupancy_of(runs).items()}
    shown = [
        quoted(pool) + (f" (at most {peaks[pool]:,} in use)" if pool in peaks else "")
        for pool in unsized[:_MOST_POOLS_NOTED]
    ]
    more = ", ..." if len(unsized) > len(shown) else ""
    yield f"The table gives no size for {', '.join(shown)}{more}: unbounded until --slots sets one."
