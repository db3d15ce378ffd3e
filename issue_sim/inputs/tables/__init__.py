"""Task tables: other systems' history, a row for each task, as CSV, JSON, SWF or Python rows.

A table goes from a `Sheet` of text to `Rows` of values, which get a `Grouping` into runs and
`Links` to their deps. Here those become a history.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import isnan

from issue_sim.errors import InputError, folded, quoted
from issue_sim.history.assembling import history_of, jobs_of, runs_of
from issue_sim.history.records import UNKNOWN, Ending, History, JobColumns, Pool, Words
from issue_sim.inputs.tables.headers import MOMENTS, Column, slot_of
from issue_sim.inputs.tables.links import Grouping, Links, link_by_names, link_by_times, listed_in
from issue_sim.inputs.tables.rows import Rows, groups_of, mapped
from issue_sim.inputs.tables.sheet import Sheet, check_rows
from issue_sim.inputs.tables.values import DAY, NS_PER_US, has_dates
from issue_sim.model import OPEN, Floats, Ints
from issue_sim.model.files import DateOrder

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")
_COUNT = re.compile(  # a header's key, such as that of num_gpu or requested_number_of_processors
    r"(?:req|requested)?(?:(?:n|num|numberof)(?:[cg]pu|core|proc|processor|node)s?"
    r"|(?:[cg]pu|core|proc|processor|node)(?:s|num|count))"
)
_Linker = Callable[[Links], None]


def read_table(
    sheet: Sheet, name: str, date_order: DateOrder | None = None, link: _Linker | None = None
) -> History:
    """The runs in a table. `name` stands in for missing names, and `link` for a deps column."""
    parts = _parts(Rows(sheet, date_order), name, link)
    sheet.cells.clear()  # Cells and rows are freed before the history sorts its own columns.
    return history_of(name, **parts)


def _parts(rows: Rows, name: str, link: _Linker | None) -> dict[str, Any]:
    """The arguments of `history_of`."""
    if not (rows.used & (rows.ending != Ending.GAVE_UP)).any():
        cause = "no job ever ran." if rows.used.any() else "no row can be used."
        raise InputError(" ".join([cause, *rows.about_left_out(), *dict.fromkeys(rows.notes)]))
    grouping = Grouping(rows)
    links = Links(rows, grouping)
    if link:
        link(links)
    elif "deps" in rows.columns:
        link_by_names(links)
    elif not grouping.separate:
        link_by_times(links)
    sources, jobs, deps = _jobs(rows, grouping, links)
    firsts = np.empty(jobs.run.max() + 1, np.int64)  # some row of each run
    firsts[jobs.run] = sources
    runs = runs_of(
        jobs,
        workload=mapped(rows.words("application"), lambda text: text or name)[firsts],
        title=_titles(rows, grouping, firsts, name),
        key=_keys(rows, sources, firsts[jobs.run])[firsts],
    )
    # Offsets in which all runs overlap count from each run's own start, not from one origin.
    alone = not (grouping.separate or rows.dated) and len(runs) > 1
    alone = alone and bool(runs.start.max() < (runs.start + np.maximum(runs.wall, 0)).min())
    if len(runs) > 1 and (alone or (runs.start == UNKNOWN).any()):
        rows.notes.append(
            "The table does not say when each run began, so they are played one after another;"
            " --column queued=HEADER names their submissions."
        )
    sizes = np.zeros(len(jobs.pool.texts), np.int64)
    np.maximum.at(sizes, jobs.pool.codes, jobs.pool_size)
    slot = slot_of(rows.columns.get("slots") or rows.columns.get("asked"))
    pools = zip(jobs.pool.texts, sizes.tolist(), strict=True)
    hints = (*_hints(rows, grouping), *_unused_times(rows, _deps_ended(rows, links)))
    return {
        "jobs": jobs,
        "runs": runs,
        "deps": deps,
        "pools": {pool: Pool(n or rows.sheet.size, slot) for pool, n in pools if pool != OPEN},
        "spend": {u: n[sources] * (jobs.ending != Ending.NO_WORK) for u, n in rows.spend.items()},
        "alone": alone,
        "notes": tuple(dict.fromkeys((*rows.about_left_out(), *rows.notes, *hints))),
    }


def _jobs(rows: Rows, grouping: Grouping, links: Links) -> tuple[Ints, JobColumns, Ints]:
    """Each job's row in the table, the jobs with the joins last, and the pairs of their deps."""
    used, copies = np.flatnonzero(rows.used), _further_tasks(rows)
    joins = np.arange(len(links.joins)) + len(rows.used)
    sources = np.concatenate([used, copies, np.array(links.joins, np.int64)])
    is_join = np.arange(len(sources)) >= len(sources) - len(joins)
    places = np.full(len(rows.used) + len(joins) + 1, -1)  # The last maps -1 to itself.
    places[used], places[joins] = np.arange(len(used)), np.flatnonzero(is_join)
    run = grouping.run[sources]
    if grouping.separate:
        run[len(used) : len(used) + len(copies)] = -1 - np.arange(len(copies))

    def column(values: Ints, of_a_join: int = 0) -> Ints:
        if not len(joins) and (values == values[0]).all():  # which then takes no memory
            return np.broadcast_to(values[0], len(sources))
        return np.where(is_join, of_a_join, values[sources])

    deps = places[np.array([links.jobs, links.deps], np.int64).T]
    ended = column(_in_ns(rows.end), UNKNOWN)
    for join, dep in deps[is_join[deps[:, 0]]].tolist():
        ended[join] = max(ended[join], ended[dep])
    jobs = jobs_of(
        run=groups_of(run),
        name=_names(rows, grouping)[sources].where(is_join, "joined"),
        pool=_pool_names(rows)[sources].where(is_join, OPEN),
        pool_size=column(rows.pool_size),
        claim=column(rows.claim, 1),
        priority=column(rows.priority),
        duration=column(_in_ns(rows.duration)),
        queued=column(_in_ns(rows.queued), UNKNOWN),
        eligible=column(_in_ns(rows.eligible), UNKNOWN),
        started=column(_in_ns(rows.start), UNKNOWN),
        ended=ended,
        ending=column(rows.ending, Ending.NO_WORK),
        input_bytes=column(rows.input_bytes),
        retry_of=column(places[grouping.retry_of], -1),
    )
    return sources, jobs, deps


def _further_tasks(rows: Rows) -> Ints:
    """The tasks of a Slurm array that never started share a row, with an id like 7_[2-9,12-20:2%4].

    Here that row stands once for each task but the first.
    """
    is_slurm = rows.sheet.tool == "Slurm"
    waiting = np.flatnonzero(rows.used & (rows.ending == Ending.GAVE_UP) & is_slurm)
    further = np.zeros(len(waiting), np.int64)
    for at, id in enumerate(rows.words("id")[waiting].tolist()):
        ranges = _RANGE.findall(id.partition("_[")[2].partition("%")[0])
        tasks = sum(len(range(int(a), int(b or a) + 1, int(step or 1))) for a, b, step in ranges)
        further[at] = max(0, tasks - 1)
    check_rows(int(rows.used.sum() + further.sum()))
    return np.repeat(waiting, further)


def _in_ns(times: Floats) -> Ints:
    """In two parts, since a float cannot hold a date in nanoseconds."""
    fractions, wholes = np.modf(np.nan_to_num(times).clip(-9e15, 9e15))
    ns = wholes.astype(np.int64) * NS_PER_US + np.rint(fractions * NS_PER_US).astype(np.int64)
    return np.where(isnan(times), UNKNOWN, ns)


def _names(rows: Rows, grouping: Grouping) -> Words:
    """A step goes by its own name, with its job's in front if that alone would not tell."""
    by_id = not (grouping.separate or rows.has("name").any())
    names = mapped(rows.words("id" if by_id else "name"), lambda name: name or "job")
    if not rows.has("step").any():
        return names
    pairs = list(zip(names.tolist(), rows.words("step").tolist(), strict=True))
    jobs = Counter(step for _, step in set(pairs))
    telling = {step for step in jobs if step and jobs[step] == 1 and not step.isdigit()}
    full = [step if step in telling else f"{job} / {step}" if step else job for job, step in pairs]
    return Words.of(full, len(full))


def _titles(rows: Rows, grouping: Grouping, firsts: Ints, table: str) -> Words:
    """What messages call the runs of these rows."""
    if grouping.separate:
        return rows.words("id" if "id" in rows.columns else "name")[firsts]
    names, attempts = (rows.words(role)[firsts].tolist() for role in ("run", "run_attempt"))
    titles = [
        (name or table)
        + (f" (attempt {attempt})" if attempt not in ("", "1") else "")
        + (f" (rerun {rerun})" if rerun else "")
        for name, attempt, rerun in zip(names, attempts, grouping.reruns[firsts], strict=True)
    ]
    return Words.of(titles, len(titles))


def _pool_names(rows: Rows) -> Words:
    """The same labels, in any order or case, are one pool, under their commonest spelling."""
    pools, names = mapped(rows.words("pool"), _labels), rows.words("name").codes
    gave_up, stated = rows.ending == Ending.GAVE_UP, rows.has("pool")
    # A job that never ran may name no runner, or every partition that it would have taken.
    unsure = gave_up & (~stated | (rows.sheet.tool == "Slurm")) & stated.any()
    if unsure.any() or re.search("=|[0-9]{6}|codebuild", "".join(pools.texts)):
        cells = list(map(_without_run, pools.tolist(), rows.words("run").tolist()))
        alike = np.flatnonzero(~gave_up & np.isin(names, names[unsure & ~stated]))
        uses = Counter((names[row], cells[row]) for row in alike)
        usual = dict(sorted(uses, key=lambda pair: (uses[pair], pair)))  # The last of a name wins.
        for row in np.flatnonzero(unsure):
            cells[row] = cells[row].partition(",")[0] or usual.get(names[row], "")
        pools = Words.of(cells, len(cells))
    counts = np.bincount(pools.codes[rows.used], minlength=len(pools.texts))
    by_labels = {_as_set(""): "default"}
    for *_, text in sorted(zip(-counts, map(str.swapcase, pools.texts), pools.texts, strict=True)):
        by_labels.setdefault(_as_set(text), text)
    return mapped(pools, lambda text: by_labels[_as_set(text)])


def _labels(cell: str) -> str:
    labels = re.sub(r"""['"]""", "", listed_in(cell)).split(",")
    return ",".join(" ".join(label.split()) for label in labels)


def _as_set(labels: str) -> frozenset[str]:
    return frozenset(label.strip(" .") for label in re.split("[,;|]", folded(labels))) - {""}


def _without_run(labels: str, run: str) -> str:
    """RunsOn and CodeBuild put the run's id, and maybe its attempt, in a label of a shared pool."""
    if run and run in labels and re.search("^[0-9]{6}|runs-on=|run-id=|codebuild-", run + labels):
        return re.sub(rf"(?<![^\W_]){re.escape(run)}(-[0-9]+)?(?![^\W_])", "RUN", labels, count=1)
    return labels


def _keys(rows: Rows, sources: Ints, others: Ints) -> Words:
    """Each row's key, if these rows have the same as those `others` of their runs."""
    keys, chosen = rows.words("key"), "key" in rows.sheet.chosen
    differing = sources[keys.codes[sources] != keys.codes[others]]
    if len(differing) and chosen:
        place = rows.sheet.place(differing[0], rows.columns["key"])
        cause = "a run has one key, and this row's differs from others of its run"
        raise InputError(f"{cause}; --column run=HEADER names the runs", place)
    if not (len(differing) or chosen) and len(keys.texts) > 1:
        rows.notes.append("Tenants take turns at a full pool; --column key= ignores them.")
    return rows.words("") if len(differing) else keys


def _deps_ended(rows: Rows, links: Links) -> Floats:
    """When the last of each row's deps ended. Times of day that pass midnight are refused."""
    pairs, ended = np.array([links.jobs, links.deps], np.int64), np.full(len(rows.used), np.nan)
    jobs, deps = pairs[:, (pairs < len(ended)).all(axis=0)]
    np.fmax.at(ended, jobs, rows.end[deps])
    if not rows.dated and (early := ended - rows.start > DAY / 2).any():
        cause = "this task starts long before its deps end; if midnight lies between, add dates"
        raise InputError(cause, rows.sheet.place(int(early.argmax())))
    return ended


def _hints(rows: Rows, grouping: Grouping) -> Iterator[str]:
    """Flags and fields that the table may need."""
    sheet, columns, names = rows.sheet, rows.columns, rows.words("name")[rows.used]
    one_run = not (grouping.separate or "run" in columns)
    if one_run and sheet.tool != "Nextflow" and len(names.used()) < len(names.codes):
        yield (
            "The whole table is one run, though names repeat. --column run=HEADER names its runs,"
            " and --column queued=HEADER the time at which each row arrived."
        )
    if columns.keys().isdisjoint(("slots", "asked")) and "slots" not in sheet.chosen:
        counts = [header for header in sheet.headers if _COUNT.fullmatch(Column.of(header).key)]
        if flags := " or ".join(f"--column 'slots={header}'" for header in counts):
            yield f"Each job takes one slot, whatever its size. To count by size, add {flags}."
    if sheet.tool == "Slurm":
        if columns.keys().isdisjoint(("id", "pool")) and rows.words("name").equal("batch").any():
            yield "Without JobID or Partition, srun's steps count as jobs; use sacct -X."
        lists = (cells for header, cells in sheet.cells.items() if "tres" in header.casefold())
        if "slots" not in sheet.chosen and any("gres/gpu" in cells for cells in lists):
            yield "A slot is a CPU. To size the GPUs, add --column slots=gres/gpu."
    if sheet.tool == "Nextflow" and columns.get("duration", Column("")).key == "duration":
        yield "'duration' includes the wait; add realtime to trace.fields."


def _unused_times(rows: Rows, deps_ended: Floats) -> Iterator[str]:
    """Columns whose times mostly lie well between when jobs seemed ready and when they started."""
    waits = (rows.start - np.fmax(np.fmax(rows.queued, rows.eligible), deps_ended))[rows.used]
    taken = {header for column in rows.columns.values() for header in column.sources}
    untimed = rows.columns.keys().isdisjoint(MOMENTS)
    for header in sorted(rows.sheet.cells.keys() - taken) if rows.dated or untimed else ():
        with suppress(InputError), np.errstate(all="ignore"):
            left = (rows.start - (times := rows.values.times(Column(header))))[rows.used]
            before_starts = (left < 0).mean() <= 1 / 10 and (left > 0).any()
            if not (has_dates(times) and (untimed or before_starts)):
                continue
            explained = np.nansum((waits - left.clip(0)).clip(0)) / (np.nansum(waits.clip(0)) or 1)
            unused = f"The column {quoted(header)} is not used"
            if "queued" not in rows.columns:
                yield f"{unused}. If it has the submissions, add --column 'queued={header}'."
            elif explained > 1 / 4:
                yield (
                    f"{unused}, but would explain {explained:.0%} of the waits. If a job could not"
                    f" start before that time, add --column 'eligible={header}'."
                )
