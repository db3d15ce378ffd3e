"""A `.ninja_log` and its build file, as a run for each build.

Ninja appends a line for each output as its step ends, with times that count from that build's
start. Nothing marks where a build begins. Now and then it rewrites the log in no order, keeping
each output's last line; CMake makes it do so whenever it regenerates.
"""

import re
from collections.abc import Iterator, Reversible, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from issue_sim.errors import InputError, naming, quoted
from issue_sim.history.pools import time_without_room
from issue_sim.history.records import UNKNOWN, History, Pool
from issue_sim.inputs import left_out, note_on
from issue_sim.inputs.jobs import Job, Run, deps_first, history_of_runs, linked, with_graph_checked
from issue_sim.inputs.ninja_file import PHONY, BuildFile, Step, canonical
from issue_sim.measure import Steps
from issue_sim.model import OPEN, STAGING
from issue_sim.model.files import ReadOptions

POOL = "jobs"

_OLDEST, _NEWEST = 5, 7  # versions of the log
_BY_LONGEST_CHAIN = 6  # The log of ninja 1.12, which changed the order of service.
_LINE = re.compile(r"(\d{1,12})\t(\d{1,12})\t(-?\d{1,20})\t([^\t]+)\t[0-9a-fA-F]+\s*")
_MS, _SECOND = 10**6, 10**9
_MOST_COMPARED = 100
_CONVINCING_SHARE = 0.25  # of all waiting, at the peak: then the peak was the limit


class _Line(NamedTuple):
    """`file_time` is the output's or, from version 6, mostly the step's start. 0 is unknown.

    It shows the `earliest` and the `latest` date at which the line's build can have begun.
    """

    ended: int
    started: int
    number: int
    output: str
    file_time: int
    earliest: int
    latest: int


def read_ninja(text: str, path: Path, options: ReadOptions) -> History:
    """The builds in the log at `path`, whose `text` this is. No command is run."""
    version, lines, notes = _read_log(text)
    rewritten = lines[: _count_rewritten(lines, version)]
    builds = list(filter(None, [rewritten, *_split(lines[len(rewritten) :], version)]))
    graphs = list(_graphs(builds, path, options))
    runs, gone = list[Run](), list[int]()
    for logged, graph in zip(builds, graphs, strict=True):
        gone += (line.number for line in logged if line.output not in graph.steps)
        known = [line for line in logged if line.output in graph.steps]
        for build in filter(None, [known] if logged is rewritten else _told_apart(known, graph)):
            with naming(graph.path):
                jobs = _jobs(build, graph, version)
            title = f"{path.resolve().parent.name} #{len(runs) + 1}"
            if logged is rewritten and not _is_one_build(build, jobs):
                notes.append(
                    "Ninja has rewritten the log, which mixed its earlier builds. Their steps are"
                    " played as one build, whose real time and -j are unknown."
                )
                for job in jobs:
                    job.started = job.ended = UNKNOWN
            else:
                _set_size(jobs)
            wall = max(job.ended for job in jobs)
            runs.append(Run(title, "ninja", jobs, min(0, wall), wall))
    if gone:
        notes.append(left_out(f"{graphs[-1].path.name} has no such output", gone))
    missing = [name for graph in dict.fromkeys(graphs) for name in graph.missing_dyndeps]
    notes += (*note_on("Missing dyndep files, whose deps are unknown", missing), *_notes(runs))
    pools = {_port(p): Pool(size, for_sale=False) for g in graphs for p, size in g.pools.items()}
    size = max(job.pool_size for run in runs for job in run.jobs)
    pools[POOL] = Pool(size or None, on_one_machine=True)
    history = history_of_runs("ninja", runs, pools=pools, alone=True, notes=tuple(notes))
    return with_graph_checked(history, graphs[-1].path.name, 0)


def _read_log(text: str) -> tuple[int, list[_Line], list[str]]:
    """Its version, its lines and notes."""
    header = re.match(r"\s*# ninja log v(\d{1,3})\b", text)
    if not header or (version := int(header[1])) < _OLDEST:
        raise InputError(f"a ninja log begins '# ninja log v{_OLDEST}', or with a later version")
    lines, damaged = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if (cells := _LINE.fullmatch(line)) and int(cells[1]) <= int(cells[2]):
            start, end, date = int(cells[1]) * _MS, int(cells[2]) * _MS, int(cells[3])
            # Windows counts hundreds of nanoseconds. The seconds of old versions are no use.
            date = date if date > 10**17 else date * 100 if date > 10**15 else 0
            output = canonical(cells[4])
            lines.append(_Line(end, start, number, output, date, date - end, date - start))
        elif line.strip() and not line.startswith("#"):
            damaged.append(number)
    if not lines:
        raise InputError("no step is recorded: a line has five fields with tabs between them")
    notes = [left_out("cut short or damaged", damaged)] if damaged else []
    if version > _NEWEST:
        notes.append(f"A log of version {version} is new to us: the order is that of ninja 1.13.")
    return version, lines, notes


def _error(file_time: int) -> int:
    """Files are dated by a coarse clock, and on some file systems to one or two seconds."""
    return 20 * _MS if file_time % _SECOND else 2 * _SECOND


def _split(lines: Sequence[_Line], version: int) -> Iterator[list[_Line]]:
    """A build ends where time runs back, an output comes again, or file times leap ahead."""
    build: dict[str, _Line] = {}
    ended = newest = newest_before = 0
    for line in lines:
        # In version 5 a step that copies or links a file has that file's old time.
        dated = version > _OLDEST or (newest > newest_before if newest_before else len(build) > 1)
        leaps = dated and newest and line.earliest > newest + _error(newest)
        runs_back = line.ended < ended and not _is_just_late(line, build.values(), ended)
        if runs_back or line.output in build or leaps:
            yield sorted(build.values())
            build, ended, newest, newest_before = {}, 0, 0, max(newest, newest_before)
        build[line.output] = line
        ended, newest = max(ended, line.ended), max(newest, line.file_time)
    yield sorted(build.values())


def _is_just_late(line: _Line, build: Reversible[_Line], ended: int) -> bool:
    """Whether a line was only written a little out of turn, and does not begin a build."""
    if ended - line.ended >= _SECOND:
        return False
    recent = list(islice(reversed(build), _MOST_COMPARED))
    if line.file_time and (began_by := max(each.latest for each in recent)) > 0:
        return line.earliest <= began_by + _error(line.file_time)
    return line.started >= min(each.ended for each in recent)  # so it is not a first step


def _count_rewritten(lines: Sequence[_Line], version: int) -> int:
    """How many of the first lines were rewritten: they repeat no output, and are out of order."""

    def began_before(line: _Line, date: int) -> bool:
        return line.latest + _error(line.file_time) < date

    outputs: set[str] = set()
    count = newest_before = newest_rewritten = 0
    for piece in _split(lines, version):
        if not outputs.isdisjoint(line.output for line in piece):
            break
        newest = max(line.file_time for line in piece)
        too_early = newest <= newest_before or all(began_before(x, newest_before) for x in piece)
        # A step that leaves no file, such as `install`, may have no file time.
        if outputs and too_early and (newest or not newest_before):
            count, newest_rewritten = len(outputs) + len(piece), max(newest, newest_before)
        outputs.update(line.output for line in piece)
        newest_before = max(newest, newest_before)
    # The last few may be in order by chance. Their build began before those others had ended.
    outputs = {line.output for line in lines[:count]}
    for line in lines[count:] if count else ():
        if line.output in outputs or not (line.file_time and began_before(line, newest_rewritten)):
            break
        outputs.add(line.output)
    return len(outputs)


def _graphs(builds: list[list[_Line]], log: Path, options: ReadOptions) -> Iterator[BuildFile]:
    """For each build, the build file that has most of its outputs."""
    read = cache(lambda file: BuildFile(file, options.encoding))
    usual = log.with_name("build.ninja")
    # CMake's Ninja Multi-Config writes a build file for each configuration, and they share a log.
    files = list(filter(Path.exists, [usual, *sorted(log.parent.glob("build-*.ninja"))]))
    if not (files := [options.build_file] if options.build_file else files):
        folder = log.resolve().parent  # A build file's `builddir` puts its log in a folder below.
        above = filter(Path.is_file, (each / usual.name for each in folder.parents))
        files = [file for file in islice(above, 1) if read(file).log_folder.resolve() == folder]
    if not files:
        cause = f"the graph is in the build file, and there is no {usual}"
        raise InputError(f"{cause}; name it with --build-file FILE")
    for lines in builds:
        lacking: dict[Path, list[str]] = {}
        for file in files:
            lacking[file] = [line.output for line in lines if line.output not in read(file).steps]
            if not lacking[file]:
                break
        file = min(lacking, key=lambda file: len(lacking[file]))
        if lines is builds[-1] and 2 * len(lacking[file]) >= len(lines):
            cause = f"it does not belong to {log}, whose last build made {quoted(lacking[file][0])}"
            raise InputError(f"{cause}; name the right one with --build-file FILE", file=file)
        yield read(file)


def _told_apart(lines: Sequence[_Line], graph: BuildFile) -> Iterator[list[_Line]]:
    """Where the log alone shows no new build, a step that an earlier one needed does."""
    build, upstream = list[_Line](), set[Step]()
    for line in lines:
        if (step := graph.steps[line.output]) in upstream:
            yield build
            build, upstream = [], set()
        build.append(line)
        to_visit = [step]
        while to_visit:
            to_visit += (deps := set(graph.deps_of(to_visit.pop())) - upstream)
            upstream |= deps
    yield build


def _jobs(lines: Sequence[_Line], graph: BuildFile, version: int) -> list[Job]:
    """Ninja serves in build-file order. From 1.12, the longest chain of commands goes first.

    That is `EdgeCmp`, and then `EdgePriorityLess` with `Plan::ComputeCriticalPath`, in its source.
    """
    origin, jobs = min(line.started for line in lines), dict[Step, Job]()
    for line in lines:
        step = graph.steps[line.output]
        job = jobs[step] = Job(str(step), POOL, line.ended - line.started, step.rule)
        job.started, job.ended = line.started - origin, line.ended - origin
        job.other_pools = (_port(step.pool),) if graph.pools.get(step.pool) else ()
    chains = dict.fromkeys(deps_first(jobs, graph.deps_of), 0)
    for step in chains:  # A phony target with a new input waits its turn. Others pass at once.
        if step.rule == PHONY and any(graph.steps.get(path) in jobs for path in step.inputs):
            jobs.setdefault(step, Job(str(step), POOL, kind=PHONY))
    for step in reversed(chains) if version >= _BY_LONGEST_CHAIN else ():
        chains[step] += step.rule != PHONY
        for dep in graph.deps_of(step):
            chains[dep] = max(chains[dep], chains[step])
    served = sorted(jobs, key=lambda step: (-chains[step], step.number))
    for place, step in enumerate(served):
        jobs[step].priority = len(served) - place
    return linked({step: jobs[step] for step in served}, graph.deps_of)


def _port(pool: str) -> str:
    return f"{pool} pool" if pool in (POOL, OPEN, STAGING) else pool


def _is_one_build(lines: Sequence[_Line], jobs: Sequence[Job]) -> bool:
    """Whether these lines of a rewritten log agree with the graph, and on when the build began."""
    dated = [line for line in lines if line.file_time]
    earliest = max((line.earliest for line in dated), default=0)
    latest = sorted(line.latest for line in dated) or [0]
    copied = len(dated) // 20  # A copy may keep the time of its original.
    return earliest <= latest[copied] + _SECOND and all(j.started >= j.deps_ended for j in jobs)


def _set_size(jobs: Sequence[Job]) -> None:
    """The log does not hold `-j`. It is the most steps at once, if others waited just then."""
    starts, ends, claims = np.array([(job.started, job.ended, 1) for job in jobs]).T
    ready = [job.started if job.other_pools else max(0, job.deps_ended) for job in jobs]
    since, use = np.minimum(ready, starts), Steps.of_spans(starts, ends, claims)
    at_peak = time_without_room(use, use.peak, since, starts, claims)
    if at_peak > _CONVINCING_SHARE * (starts - since).sum():
        for job in jobs:
            job.pool_size = use.peak if job.pool == POOL else 0


def _notes(runs: Sequence[Run]) -> Iterator[str]:
    if len(runs) > 1:
        steps = [sum(job.kind != PHONY for job in run.jobs) for run in runs]
        yield (
            f"The log holds {len(runs):,} builds of {min(steps):,} to {max(steps):,} steps."
            " Each is a run. To size a full build alone, delete the log and build again."
        )
    if len(sizes := sorted({job.pool_size for run in runs for job in run.jobs} - {0})) > 1:
        yield f"The builds ran at -j{sizes[0]} to -j{sizes[-1]}. All are played at one size."
