"""The jobs that GitHub's API lists, as a task table whose deps come from their workflow file.

GitHub does not publish its order of service. It is taken to be first come, first served.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache, partial
from glob import escape
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from issue_sim.errors import MAX_NESTING, InputError, naming, quoted, unknown
from issue_sim.history.assembling import deps_first
from issue_sim.history.records import History
from issue_sim.inputs import note_on, with_graph_checked
from issue_sim.inputs.tables import read_table
from issue_sim.inputs.tables.links import Links, in_groups
from issue_sim.inputs.tables.rows import Rows
from issue_sim.inputs.tables.sheet import objects_sheet
from issue_sim.model.files import read_text
from issue_sim.model.validation import place_of, validate

_CALL = " / "  # between the names of a job and of one in the workflow that it calls
_EXPRESSION = re.compile(r"\$\{\{(.{0,1000}?)\}\}", re.DOTALL)
_MOST_CHARACTERS = 2**21
_MOST_LEVELS = 10  # GitHub's own limit on workflows that call workflows
_MOST_CUTS = 20
_MOST_VALUES = 10_000  # of a matrix; aliases can make a short file stand for billions
_CLOCK_ERROR_NS = 5 * 10**9
_NOT_SAVED = "(not saved)"
_ENDINGS = ("cancelled", "failure", "timed_out")  # With any other conclusion, a job finished.


# The workflow


class _Strategy(Struct, rename="kebab"):
    matrix: Any = None
    max_parallel: str = ""


class _Definition(Struct, eq=False):
    """The keys of a workflow's job that bear on order. Every scalar is read as text."""

    name: str = ""
    needs: tuple[str, ...] | str = ()
    uses: str = ""
    strategy: _Strategy = field(default_factory=_Strategy)
    environment: Any = None
    concurrency: Any = None
    deps: list[Any] = []  # the definitions that `needs` names, filled in after reading

    @property
    def limit(self) -> int:
        """How many legs may run at once, or 0 if the file gives no number."""
        text = self.strategy.max_parallel
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


class _Workflow(Struct):
    jobs: Annotated[dict[str, _Definition], Meta(min_length=1)]
    name: str = ""
    concurrency: Any = None


class _Match(NamedTuple):
    """The job behind a listed name, and then each that it called, as far as the files tell.

    Each of these `levels` has the part of the name before the job, the job, and its leg's name.
    They are not `complete` if a file is missing, or if the rest of the name is `ambiguous`.
    """

    levels: list[tuple[str, _Definition, str]]
    complete: bool
    ambiguous: bool


def _read_workflow(path: Path, encoding: str | None) -> _Workflow:
    with naming(path):
        workflow = validate(_parse_yaml(read_text(path, encoding)), _Workflow)
        ids, needs = {id.casefold(): id for id in workflow.jobs}, {}
        for id, job in workflow.jobs.items():
            names = job.needs.split() if isinstance(job.needs, str) else job.needs
            if absent := [name for name in names if name.casefold() not in ids]:
                raise InputError(unknown("job", absent[0], ids.values()), place_of("jobs", id))
            needs[id] = [ids[name.casefold()] for name in names]
            job.deps = [workflow.jobs[need] for need in needs[id]]
        deps_first(needs, needs.__getitem__)  # which refuses a cycle
    return workflow


def _match(read: Callable[[Path], _Workflow], path: Path, name: str) -> _Match:
    """Workflows that the one at `path` calls are looked for beside it."""
    levels, callers = list[tuple[str, _Definition, str]](), ""
    while len(best := _best_fits(read(path), name.removeprefix(callers))) == 1:
        [(job, leg)] = best
        levels.append((callers, job, leg))
        path, callers = path.parent / Path(job.uses).name, callers + leg + _CALL
        goes_on = len(callers) < len(name) and len(levels) < _MOST_LEVELS
        if not (goes_on and job.uses.startswith(("./", "$/")) and path.is_file()):
            return _Match(levels, complete=not job.uses, ambiguous=False)
    return _Match(levels, complete=False, ambiguous=bool(best))


def _best_fits(workflow: _Workflow, name: str) -> list[tuple[_Definition, str]]:
    """The jobs whose own names account for the most of `name`, each with that part of it."""
    heads = [name[: cut.start()] for cut in islice(re.finditer(_CALL, name), _MOST_CUTS)]
    fits = defaultdict(list)
    for id, job in workflow.jobs.items():
        for head in [*heads, name] if job.uses else [name]:
            if (fit := _fit(head, job.name or id, job.strategy.matrix)) is not None:
                # Of two jobs that fit alike, the one that calls a workflow explains more.
                fits[fit, head != name].append((job, head))
                break
    return fits[max(fits)] if fits else []


def _fit(name: str, template: str, matrix: Any) -> int | None:
    """How many characters of `name` the template explains, or None if it cannot give that name.

    GitHub adds a matrix's values in brackets, and cuts a long name short with three dots.
    """
    pieces = _EXPRESSION.split(template.strip())
    texts, expressions = pieces[::2], pieces[1::2]
    pattern = "*".join(escape(text.strip() if expressions else text) for text in texts)
    kept = name.removesuffix("...")
    if kept != name and (texts[0].startswith(kept) or (expressions and kept.startswith(texts[0]))):
        pattern = "*"
    with_values = bool(matrix) and fnmatchcase(name, f"{pattern} (*")
    if not (with_values or fnmatchcase(name, pattern)):
        return None
    keys = re.findall(r"matrix\.([\w-]+)", " ".join(expressions))
    found: dict[str, int] = {}
    for key, value in islice(_matrix_values(matrix), _MOST_VALUES):
        if (key in keys if keys else with_values) and isinstance(value, str) and value in name:
            found[key] = max(found.get(key, 0), len(value))
    return sum(map(len, texts)) + sum(found.values()) + (name == template) * len(name)


def _matrix_values(matrix: Any) -> Iterator[tuple[str, Any]]:
    """Each key with each of its values, as far as the file spells them out."""
    for key, items in matrix.items() if isinstance(matrix, dict) else ():
        for item in items if isinstance(items, list) and key != "exclude" else ():
            added = key == "include" and isinstance(item, dict)
            for name, value in item.items() if added else [(key, item)]:
                for part in value.values() if isinstance(value, dict) else [value]:
                    yield name, part


def _parse_yaml(text: str) -> Any:
    import yaml  # It is slow to load, and most commands do without it.

    # Both build only text, lists and tables. The first allows tabs where YAML and GitHub do.
    loader = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"a workflow is at most {_MOST_CHARACTERS >> 20} MiB")
    try:
        depth = 0
        for event in yaml.parse(text, loader):  # Loading recurses, in C.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise InputError(f"it nests too deeply; the limit is {MAX_NESTING} levels")
        data = yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else None
        raise InputError(f"not valid YAML: {error.problem}", place) from None
    except yaml.YAMLError:
        raise InputError("not valid YAML: it has a control character") from None
    if not isinstance(data, dict) or not isinstance(data.get("jobs"), dict):
        raise InputError("this is no workflow of GitHub Actions: it has no table of 'jobs'")
    return data


# The jobs


class _Job(Struct):
    """The keys that we use. A job that never got a runner has a null or empty `runner_name`."""

    run_id: int
    name: str
    labels: tuple[str, ...]
    started_at: str | None
    completed_at: str | None
    created_at: str | None = None
    id: int | None = None
    run_attempt: int = 1
    status: str = "completed"
    conclusion: str | None = None
    workflow_name: str | None = None
    runner_name: str | None = _NOT_SAVED
    runner_group_name: str | None = None
    steps: list[Any] | None = None

    @property
    def attempt(self) -> tuple[int, int]:
        return self.run_id, self.run_attempt


class Page(Struct):
    """Some jobs of a run that has so many."""

    jobs: list[_Job]
    total_count: int = 0


def is_github(item: Any) -> bool:
    """Whether this JSON value is a job of GitHub's, or a page of them."""
    keys = set(item) if isinstance(item, dict) else set()
    if "jobs" in keys:
        jobs = item["jobs"] if isinstance(item["jobs"], list) else []
        return "total_count" in keys or any(map(is_github, jobs[:1]))
    return keys >= {"run_id", "labels", "completed_at"} or "databaseId" in keys


def pages_in(items: Iterable[Any]) -> Iterator[Page]:
    """`--paginate` writes page after page, `--slurp` a list of them, and `--jq` bare jobs."""
    for number, item in enumerate(items, 1):
        try:
            is_page = isinstance(item, dict) and "jobs" in item
            yield validate(item, Page) if is_page else Page([validate(item, _Job)])
        except InputError as error:
            raise InputError(
                f"this is not the API's list of a run's jobs ({error}); use"
                " gh api --paginate 'repos/OWNER/REPO/actions/runs/RUN/jobs?filter=all'",
                f"object {number}",
            ) from None


def read_github(pages: list[Page], path: Path, encoding: str | None) -> History:
    """The runs of the jobs on these pages, whose workflow is at `path`."""
    read = cache(partial(_read_workflow, encoding=encoding))
    name, remarks = read(path).name or path.stem, defaultdict[str, list[str]](list)
    jobs = list(_usable_jobs(pages, remarks))
    matches = list(map(cache(partial(_match, read, path)), (job.name for job in jobs)))
    known: dict[tuple[int, int], dict[str, bool]] = defaultdict(dict)  # by attempt and name
    for job, match in zip(jobs, matches, strict=True):
        known[job.attempt][job.name] = bool(match.levels or match.ambiguous)
        for doubt in _doubts(job, match):
            remarks[doubt].append(job.name)
    for run, attempt in known:
        if attempt > 1:
            remarks["Reruns, each played as a run of its own"].append(str(run))
        if (run, 1) not in known:
            remarks["Reruns saved without their first attempt (use ?filter=all)"].append(str(run))
    notes = [note for what, names in remarks.items() for note in note_on(what, names)]
    if not jobs:
        raise InputError(" ".join(["no job ran to its end.", *notes]))
    if not any(all(each.values()) for each in known.values()):
        unmatched = next(job.name for job in jobs if not known[job.attempt][job.name])
        cause = f"it has no job {quoted(unmatched)}, so it is not the workflow of these runs"
        raise InputError(cause, file=path)
    if read(path).concurrency and len(known) > 1:
        notes.append("The workflow's `concurrency` is not played: no run waits for another.")
    ours = {attempt for attempt, each in known.items() if 2 * sum(each.values()) > len(each)}
    sheet = objects_sheet((_row(job, name if job.attempt in ours else None) for job in jobs), {})
    sheet.lines, sheet.counted = np.array([job.id or 0 for job in jobs]), "job"
    history = read_table(sheet, name, link=partial(_link, matches))
    history = history.with_notes([*notes, *_about_shared_runners(jobs)])
    return with_graph_checked(history, path.name, _CLOCK_ERROR_NS)


def _usable_jobs(pages: list[Page], remarks: dict[str, list[str]]) -> Iterator[_Job]:
    """Each job that asked for a runner in a run that ended, once. The others get `remarks`."""
    # A run that was saved twice may have been under way the first time.
    listed = [job for page in pages for job in page.jobs]
    listed.sort(key=lambda job: job.status == "completed")
    jobs = {job.id or repr(job): job for job in listed}.values()
    found = Counter(job.run_id for job in jobs)
    stated = {page.jobs[0].run_id: page.total_count for page in pages if page.jobs}
    what = "Runs that lack some of their jobs, and so seem too light (save them with --paginate)"
    remarks[what] = [str(run) for run in stated if found[run] < stated[run]]
    under_way = {job.attempt for job in jobs if job.status != "completed"}
    for job in jobs:
        if job.attempt in under_way:
            remarks["Jobs left out as their run was still under way"].append(job.name)
        elif job.conclusion == "skipped":
            remarks["Skipped jobs"].append(job.name)
        elif not (job.labels or job.runner_group_name):
            remarks["Jobs left out as they asked for no runner"].append(job.name)
        else:
            yield job


def _doubts(job: _Job, match: _Match) -> Iterator[str]:
    """How the replay may take a job differently from how it was."""
    if job.run_attempt == 1 and job.started_at and (job.created_at or "") > job.started_at:
        yield "Jobs with reversed timestamps, taken as created at their start"
    if not match.complete:
        yield (
            "Jobs that no workflow file at hand has, or that several of its jobs could be, which"
            " wait for those that had ended at their creation"
        )
    if any(each.environment or each.concurrency for _, each, _ in match.levels):
        yield "Jobs with an `environment` or `concurrency`, whose waits for those are not played"
    if any(each.strategy.max_parallel and not each.limit for _, each, _ in match.levels):
        yield "Jobs whose `max-parallel` is no plain number, and is ignored"


def _about_shared_runners(jobs: Iterable[_Job]) -> Iterator[str]:
    served = defaultdict(set)
    for job in jobs:
        if job.runner_name and job.runner_name != _NOT_SAVED and "self-hosted" in job.labels:
            served[job.runner_name].add(frozenset(map(str.casefold, job.labels)))
    what = "Each set of labels is sized as if it had its own runners. Runners that served several"
    return note_on(what, [runner for runner in served if len(served[runner]) > 1])


def _row(job: _Job, workflow: str | None) -> dict[str, Any]:
    # A job that billing blocks, or that queues for a day, fails with no runner and no steps.
    never_ran = job.conclusion == "cancelled" or (job.conclusion == "failure" and not job.steps)
    return {
        "workflow": workflow or job.workflow_name or "other workflows",
        "run": job.run_id,
        "run attempt": job.run_attempt,
        "name": job.name,
        "labels": job.labels or job.runner_group_name,
        "conclusion": job.conclusion if job.conclusion in _ENDINGS else "",
        "runner name": job.runner_name or ("" if never_ran else _NOT_SAVED),
        "created": job.created_at or job.started_at,
        "started": job.started_at,
        "completed": job.completed_at,
    }


def _link(matches: list[_Match], links: Links) -> None:
    """Give the jobs of each run their deps. Those that the files do not explain go by times."""
    rows = links.rows
    for run in in_groups(rows.used, links.run, rows.queued):
        legs: dict[tuple[str, _Definition], dict[str | int, list[int]]] = defaultdict(dict)
        ambiguous = [row for row in run if matches[row].ambiguous]
        for row in run:
            (levels, complete, _), siblings = matches[row], run
            for callers, job, leg in levels:
                siblings = legs[callers, job].setdefault(leg if job.uses else row, [])
                siblings.append(row)
            if complete:  # What it needs may be among the ambiguous jobs.
                siblings = ambiguous if any(job.deps for _, job, _ in levels) else []
            if earlier := [other for other in siblings if rows.queued[other] < rows.queued[row]]:
                links.wait_for_ended([row], earlier, rows.queued)
        members = {key: [row for leg in legs[key].values() for row in leg] for key in legs}
        for (callers, job), own in legs.items():
            needs, needed = job.deps.copy(), []
            for need in needs:
                needed += members.get((callers, need), [])
                if (callers, need) not in legs:  # Needs pass through a job that did not run.
                    needs += [further for further in need.deps if further not in needs]
            links.wait(members[callers, job], needed)
            for later, earlier in _successions(own.values(), job.limit, rows):
                links.wait(later, earlier)


def _successions(
    legs: Iterable[list[int]], limit: int, rows: Rows
) -> Iterator[tuple[list[int], list[int]]]:
    """Under `max-parallel`, each leg past the limit and the one whose place it took.

    The limit holds within a run. A port would also make the legs of different runs wait.
    """
    places: list[tuple[float, list[int]]] = []
    for leg in sorted(legs, key=lambda x: min(rows.end[x] - rows.duration[x])) if limit else ():
        if len(places) == limit:
            yield leg, heapq.heappop(places)[1]
        heapq.heappush(places, (rows.end[leg].max(), leg))
