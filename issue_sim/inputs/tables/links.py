"""How rows belong together: which make one run, which are retries, and which wait for which."""

import json
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
from numpy import isnan

from issue_sim.errors import MAX_DEPS, InputError, folded, unknown
from issue_sim.history.records import Ending, Flags
from issue_sim.inputs.tables.rows import Rows, groups_of, mapped
from issue_sim.inputs.tables.sheet import BLANKS
from issue_sim.inputs.tables.values import DAY, HOUR
from issue_sim.model import Floats, Ints

_LONGEST_BACKOFF = HOUR
_MOST_DEPS_A_ROW = 16  # on average; more go through joins
# Tried in turn. A name such as "test (linux, 3.12)" has a comma that separates nothing.
_SEPARATORS = (r"[;|\n]", r"""['"]\s*,\s*['"]""", r"[;|,\s]", r"[;|\n]|,(?![^()]{0,100}\))")


def in_groups(rows: Flags, groups: Ints, *order: Ints | Floats) -> Iterator[list[int]]:
    """These rows, group by group, each sorted by the columns of `order`."""
    chosen = np.flatnonzero(rows)
    chosen = chosen[np.lexsort([key[chosen] for key in (*reversed(order), groups)])]
    cuts = np.flatnonzero(np.diff(groups[chosen], prepend=-1, append=-1)).tolist()
    listed = chosen.tolist()
    return (listed[begin:end] for begin, end in pairwise(cuts))


class Grouping:
    """The `run` of each row, by some number, and the row that it is a `retry_of`, or -1.

    In a table of `separate` jobs, each is a run. `reruns` counts the times that a row's run was
    begun again by hand.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows, words = rows, rows.words
        self._arrived = np.fmin(rows.queued, rows.start)
        self.separate = self._are_separate_jobs()
        if self.separate:
            self.run = self._each_job()
        else:
            self.run = groups_of(*map(words, ("application", "run", "run_attempt")))
        # A few runs with no time would leave all the others with no arrivals.
        timed = np.bincount(self.run, rows.used & ~isnan(self._arrived))[self.run] > 0
        if self.separate or 2 * (timed & rows.used).sum() > rows.used.sum():
            rows.leave_out(~timed, "nothing says when its run arrived")
        self.reruns, self.retry_of = np.zeros(len(timed), np.int64), np.full(len(timed), -1)
        self._find_attempts()

    def _are_separate_jobs(self) -> bool:
        """Whether a table is a history of jobs, and not the tasks of one run."""
        rows, sheet, arrived = self._rows, self._rows.sheet, self._arrived[self._rows.used]
        tied = any(rows.has(role).any() for role in ("run", "run_attempt", "stage"))
        tied |= "deps" in sheet.columns or "run" in sheet.chosen or sheet.tool == "Nextflow"
        if tied or isnan(arrived).all():
            return False
        if (rows.used & ~isnan(rows.queued) & (rows.ending != Ending.GAVE_UP)).any():
            return True
        names = rows.words("name")[rows.used].used()
        for_days = len(names) < len(arrived) and np.nanmax(arrived) - np.nanmin(arrived) > DAY
        return sheet.tool == "Slurm" or names == [""] or (for_days and "step" not in sheet.columns)

    def _each_job(self) -> Ints:
        """A job's steps stay together, and so do the attempts of one that was submitted anew."""
        rows = self._rows
        runs, has_id = np.arange(len(rows.used)), rows.has("id")
        rows.notes.append("Each row is a run of its own; --column run=HEADER groups them.")
        if isnan(rows.queued[rows.used]).all():
            rows.notes.append("Runs arrive as they start; --column queued=HEADER names arrivals.")
        failed = rows.used & has_id & (rows.ending == Ending.FAILED)
        if failed.any() or rows.has("step").any():
            jobs = groups_of(*map(rows.words, ("application", "name", "id")))
            runs = np.where(np.isin(jobs, jobs[failed]), len(runs) + jobs, runs)
            submitted = groups_of(jobs, np.where(has_id, 0, rows.queued))
            runs = np.where(rows.has("step"), 2 * len(runs) + submitted, runs)
        return runs

    def _find_attempts(self) -> None:
        """Look closely at the runs in which a task started again after a failure or long after."""
        rows, words = self._rows, self._rows.words
        name = words("name" if rows.has("name").any() else "id")
        # The jobs of a Slurm array share only their name.
        copy = words("id" if rows.sheet.tool == "Slurm" else "map_index")
        tasks, started = groups_of(self.run, name, words("step"), copy), ~isnan(rows.start)
        order = (rows.start, rows.end, rows.ending)
        repeated = np.flatnonzero(rows.used & started & (np.bincount(tasks)[tasks] > 1))
        repeated = repeated[np.lexsort([key[repeated] for key in (*order[::-1], tasks)])]
        pairs = np.array([repeated[:-1], repeated[1:]])
        earlier, later = pairs[:, tasks[pairs[0]] == tasks[pairs[1]]]
        by_hand = np.zeros(len(tasks), bool)
        by_hand[later] = self._is_by_hand(later, earlier) & rows.has("run")[later]
        suspects = self.run[later[by_hand[later] | (rows.ending[earlier] != Ending.FINISHED)]]
        runs = in_groups(rows.used & started & np.isin(self.run, suspects), self.run, *order)
        rows.remark(
            [row for run in runs for row in self._follow(run, tasks, by_hand)],
            "Tasks that were started again long after their run was over, and so were taken as"
            " rerun by hand, each of which begins a run of its own",
        )
        self.run = groups_of(self.run, self.reruns) if self.reruns.any() else self.run

    def _follow(self, run: list[int], tasks: Ints, by_hand: Flags) -> Iterator[int]:
        """Mark a run's retries, and yield each row at which it was rerun by hand while idle."""
        rows, busy_until, reruns = self._rows, -np.inf, 0
        failures: dict[int, int] = {}  # of each task so far: its row that awaits a retry, or -1
        for row, task in zip(run, tasks[run].tolist(), strict=True):
            if by_hand[row] and task in failures and busy_until <= self._arrived[row]:
                failures, reruns = {}, reruns + 1
                yield row
            failed = failures.setdefault(task, -1)
            if failed >= 0 and rows.end[failed] <= rows.start[row]:
                failures[task] = -1
                if not self._is_by_hand(row, failed):
                    self.retry_of[row] = failed
                elif isnan(rows.eligible[row]):  # It waits only for its time.
                    rows.eligible[row] = self._arrived[row]
            if rows.ending[row] != Ending.FINISHED:
                failures[task] = row
            self.reruns[row], busy_until = reruns, max(busy_until, rows.end[row])

    def _is_by_hand(self, row: Ints | int, earlier: Ints | int) -> np.bool_:
        """Whether a row came too long after an earlier one of its task to be the engine's retry."""
        rows = self._rows
        # With no submission, one after a finished namesake may just have waited for a slot.
        plain = (rows.ending[earlier] != Ending.FINISHED) | ~isnan(rows.queued[row])
        late = self._arrived[row] - rows.end[earlier] > _LONGEST_BACKOFF
        by_engine = rows.requeued[earlier] | (rows.sheet.tool in ("Slurm", "Nextflow"))
        return plain & late & ~by_engine  # type: ignore[no-any-return]


class Links:
    """Each of the `jobs` waits for the one beside it in `deps`. Both are rows, or else joins.

    A join stands between many rows and many others, which then need a dep each and not one for
    each pair. Joins are numbered on from the rows. Each has the run of its row in `joins`.
    """

    def __init__(self, rows: Rows, grouping: Grouping) -> None:
        self.rows, self.run = rows, grouping.run
        retries = np.flatnonzero(grouping.retry_of >= 0)
        self.jobs: list[int] = retries.tolist()
        self.deps: list[int] = grouping.retry_of[retries].tolist()
        self.joins: list[int] = []
        if (steps := rows.used & rows.has("step")).any():
            jobs = groups_of(self.run, rows.words("name"), rows.job_ids())
            timed = np.bincount(jobs, steps & isnan(rows.start))[jobs] == 0
            for job in in_groups(steps, jobs, *np.where(timed, [rows.start, rows.end], 0)):
                self.jobs += job[1:]
                self.deps += job[:-1]
            # A job keeps its runner from step to step, so nothing may pass its next one.
            rows.priority[self.jobs[len(retries) :]] = max(0, rows.priority.max()) + 1

    def wait(self, jobs: Sequence[int], deps: Sequence[int]) -> None:
        """Make each of these rows wait for all of those."""
        if len(jobs) * len(deps) > _MOST_DEPS_A_ROW * (len(jobs) + len(deps)):
            deps = [self._join(deps, jobs[0])]
        _check_deps(len(self.deps) + len(jobs) * len(deps))
        for job in jobs:
            self.jobs += [job] * len(deps)
            self.deps += deps

    def wait_for_ended(self, jobs: list[int], others: list[int], times: Floats) -> None:
        """Each job waits for those `others` that had ended by its time. Joins form a chain."""
        pairs = zip(self.rows.end[others].tolist(), others, strict=True)
        ends = sorted((end, row) for end, row in pairs if not math.isnan(end))
        counts = [bisect_right(ends, (time, np.inf)) for time in times[jobs].tolist()]
        chained = sum(counts) > _MOST_DEPS_A_ROW * (len(jobs) + len(others))
        deps, covered = list[int](), 0
        for count, job in sorted(zip(counts, jobs, strict=True)):
            if count > covered:
                deps, covered = deps + [row for _, row in ends[covered:count]], count
                deps = [self._join(deps, job)] if chained else deps
            self.wait([job], deps)

    def _join(self, deps: Sequence[int], row: int) -> int:
        self.joins.append(row)
        self.wait([join := len(self.run) + len(self.joins) - 1], deps)
        return join


def _check_deps(count: int) -> None:
    if count > MAX_DEPS:
        raise InputError(f"the tasks have more deps than the limit of {MAX_DEPS:,}")


def link_by_times(links: Links) -> None:
    """Without deps, a task waits for such others as had ended when it could start."""
    rows, tool = links.rows, links.rows.sheet.tool
    began = np.where(isnan(rows.start), rows.end, rows.start)
    held = rows.eligible > (0 if tool == "Buildkite" else rows.queued)
    if rows.has("stage").any():
        for stages in _stages(links, rows.words("stage").codes, rows.has("stage"), began):
            for earlier, later in pairwise(stages):
                links.wait_for_ended(later, earlier, began)
        what = "tasks wait for the stage before theirs"
        if not links.deps:
            what = "no task waits for another: stages need times to show their order"
    elif tool == "Nextflow" and "queued" in rows.columns:
        # It submits a task once that has its inputs and there is room, so it was ready before.
        # No task needs another of its own process, or of one that began later.
        processes = mapped(rows.words("name"), lambda name: _matrix_name(name) or name).codes
        for stages in _stages(links, processes, rows.used, rows.queued):
            earlier = []
            for stage in stages:
                links.wait_for_ended(stage, earlier, rows.queued)
                earlier += stage
            rows.queued[earlier] = rows.queued[earlier].min()
        what = (
            "the trace cannot tell what a task needed. It waits for all tasks of earlier"
            " processes that had ended when it was submitted, so more slots may gain more"
        )
    elif "eligible" in rows.columns and rows.has("run").any() and held[rows.used].any():
        for run in in_groups(rows.used & ~isnan(rows.end), links.run):
            worked = [row for row in run if rows.end[row] > began[row]]
            links.wait_for_ended([row for row in run if held[row]], worked, rows.eligible)
        what = "a job waits for those of its run that had ended when it became runnable"
    elif np.bincount(links.run, rows.used).max() > 1:
        what = f"no {'job' if 'step' in rows.columns else 'task'} waits for another"
    else:
        return
    rows.notes.append(f"There is no deps column (--column deps=HEADER names one), so {what}.")


def _stages(links: Links, stages: Ints, staged: Flags, began: Floats) -> Iterator[list[list[int]]]:
    """For each run, the rows of each of its stages, in the order in which those began."""
    rows, listed = links.rows, stages.tolist()
    order = (isnan(rows.start).astype(np.int64), began, rows.end, rows.words("name").ranks())
    for run in in_groups(staged & rows.used & ~isnan(began), links.run, *order):
        by_stage: dict[int, list[int]] = defaultdict(list)
        for row in run:
            by_stage[listed[row]].append(row)
        yield list(by_stage.values())


def link_by_names(links: Links) -> None:
    """Follow the deps column. Runs with the same cells have the same links, found only once."""
    rows, used = links.rows, links.rows.used
    names, ids, cells = map(rows.words, ("name", "id", "deps"))
    known = {folded(x): x for x in (*map(_matrix_name, names.texts), *ids.texts, *names.texts) if x}
    listed = [_names_in(cell, known) for cell in cells.texts]
    mentioned = {folded(name) for each in listed for name in each}
    for code in np.flatnonzero([not known.keys() >= set(map(folded, each)) for each in listed]):
        if (wrong := used & (cells.codes == code)).any():
            name = next(name for name in listed[code] if folded(name) not in known)
            place = rows.sheet.place(int(wrong.argmax()), rows.columns["deps"])
            raise InputError(unknown("task", name, known.values()), place)
    ids = mapped(ids, lambda id: folded(id) if folded(id) in mentioned else "")
    shapes, lacking = groups_of(names, ids, cells, used.astype(np.int64)), list[int]()
    by_shape: dict[bytes, list[tuple[list[int], list[int] | None]]] = {}
    for run in in_groups(np.ones_like(used), links.run, shapes):
        if (shape := shapes[run].tobytes()) not in by_shape:
            index = _index(names[np.array(run)].tolist(), ids[np.array(run)].tolist())
            needs = [listed[code] for code in cells.codes[run]]
            by_shape[shape] = list(_waits(needs, index, used[run].tolist()))
        for waiting, needed in by_shape[shape]:
            if needed is None:
                lacking += [run[at] for at in waiting]
            else:
                links.wait([run[at] for at in waiting], [run[at] for at in needed])
    rows.remark(lacking, "Deps on tasks that their run lacks were ignored")


def _waits(
    needs: list[list[str]], index: dict[str, list[int]], used: list[bool]
) -> Iterator[tuple[list[int], list[int] | None]]:
    """For each name, the rows of a run that wait for it, and its own rows if the run has any.

    A dep on a row that was left out passes to that row's own deps, which keeps the order.
    """

    def named(name: str) -> list[int]:
        return index.get(name) or index.get(folded(name), [])

    waiting: dict[str, list[int]] = defaultdict(list)
    for at in np.flatnonzero(used).tolist():
        for name in needs[at]:
            waiting[name].append(at)
    looked_at = 0
    for name, jobs in waiting.items():
        found, visited = named(name).copy(), set(named(name))
        for further in (each for at in found if not used[at] for each in needs[at]):
            found += (more := set(named(further)) - visited)
            visited |= more
        _check_deps(looked_at := looked_at + len(found))
        yield jobs, [at for at in found if used[at]] if found else None


def _names_in(cell: str, known: dict[str, str]) -> list[str]:
    """The first reading of a deps cell in which all names are known, or else the usual one."""
    if cell in BLANKS and folded(cell) not in known:
        return []
    for names in _readings(cell):
        if all(folded(name) in known for name in names):
            break
    return names


def _readings(cell: str) -> Iterator[list[str]]:
    yield [cell]
    with suppress(ValueError, RecursionError):
        if cell.startswith('["'):
            yield list(map(str, json.loads(cell)))
    for separator in _SEPARATORS:
        names = (name.strip().strip("'\"") for name in re.split(separator, listed_in(cell)))
        yield list(filter(None, names))


def listed_in(cell: str) -> str:
    """The inside of a list as JSON, Python or SQL prints it; any other text as it is."""
    return cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "{}", "()") else cell


def _index(names: Sequence[str], ids: Sequence[str]) -> dict[str, list[int]]:
    """Rows by what a dep may call them: best the exact name, then a loose one, an id, a matrix."""
    index: dict[str, list[int]] = {}
    for keys in map(folded, map(_matrix_name, names)), ids, map(folded, names), names:
        by_key: dict[str, list[int]] = defaultdict(list)
        for at, key in enumerate(keys):
            by_key[key].append(at)
        index |= by_key
    return index


def _matrix_name(name: str) -> str:
    """A workflow file's `needs` says "test" for the jobs that are listed as "test (linux)"."""
    stem, *bracket = re.split(r"\s\(", name, maxsplit=1)
    return stem if bracket else ""
