"""A `.ninja_log` and its build file, as a run for each build.

Ninja appends a line for each output as its step ends, with times that count from that build's
start. Nothing marks where a build begins. Now and then it rewrites the log in no order, keeping
each output's last line; CMake makes it do so whenever it regenerates.
"""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Reversible, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from issue_sim.errors import MAX_FILE_BYTES, MAX_NESTING, InputError, naming, quoted, unknown
from issue_sim.history.assembling import Job, RecordedRun, deps_first, history_of_runs, linked
from issue_sim.history.pools import time_without_room
from issue_sim.history.records import UNKNOWN, History, Pool
from issue_sim.inputs import left_out, note_on, with_graph_checked
from issue_sim.measure import Steps
from issue_sim.model import OPEN, STAGING
from issue_sim.model.files import ReadOptions, read_text

POOL = "jobs"
PHONY = "phony"

_NAME = r"[A-Za-z0-9_.-]+"
_LINE = re.compile(r" *#.*\n?|((?:[^$\n]++|\$[\s\S]?)*+)\n?")
_CONTINUATION = re.compile(r"(\$\$)|\$\n *")
_BINDING = re.compile(rf" *({_NAME}) *= *(.*)")
_WORD = re.compile(r"\|[|@]?|:|(?:[^$ :|]++|\$.?)++")
_ESCAPE = re.compile(rf"\$(?:([$ :^])|\{{({_NAME})\}}|([A-Za-z0-9_-]+))?")
_MOST_CHARACTERS = 4 * MAX_FILE_BYTES  # of all files and all that their variables expand to
_FILE_CHARACTERS = 4_096  # what any file counts for, so that their number is limited too


_OLDEST, _NEWEST = 5, 7  # versions of the log
_BY_LONGEST_CHAIN = 6  # The log of ninja 1.12, which changed the order of service.
_LOG_LINE = re.compile(r"(\d{1,12})\t(\d{1,12})\t(-?\d{1,20})\t([^\t]+)\t[0-9a-fA-F]+\s*")
_MS, _SECOND = 10**6, 10**9
_MOST_COMPARED = 100
_CONVINCING_SHARE = 0.25  # of all waiting, at the peak: then the peak was the limit


# The build file. Ninja's own tools show neither pools nor the order of the steps, and some of them
# rewrite the log.


@dataclass(eq=False, slots=True)
class BuildStep:
    """A `build` statement. `number` is its place among them, with includes in their places."""

    number: int
    rule: str
    outputs: list[str]
    inputs: list[str]
    order_only: list[str]
    pool: str
    dyndep: str

    def __str__(self) -> str:
        return self.outputs[0]


class _Scope(NamedTuple):
    variables: ChainMap[str, str]
    rules: ChainMap[str, dict[str, str]]


class BuildFile:
    """`steps` by each of their outputs, and `pools` with their depths, where 0 is no limit."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding, self._characters = path, encoding, 0
        self.pools, self._found = {"console": 1}, list[BuildStep]()
        self._read(path, scope := _Scope(ChainMap(), ChainMap({PHONY: {}, "dyndep": {}})))
        self.log_folder = path.parent / scope.variables.get("builddir", "")
        self.steps = {output: step for step in reversed(self._found) for output in step.outputs}
        # Fortran and C++ modules have their deps written during the build, in the same syntax.
        dyndeps = sorted({step.dyndep for step in self._found if step.dyndep})
        self.missing_dyndeps = [name for name in dyndeps if not (path.parent / name).is_file()]
        self._found = []
        for name in set(dyndeps).difference(self.missing_dyndeps):
            self._read(path.parent / name, scope)
        for more in self._found:
            if step := self.steps.get(more.outputs[0]):
                step.inputs += more.inputs
                self.steps.update(dict.fromkeys(more.outputs, step))

    def deps_of(self, step: BuildStep) -> list[BuildStep]:
        """The steps that make its inputs of any kind."""
        deps = map(self.steps.get, (*step.inputs, *step.order_only))
        # Old versions of CMake wrote phony targets that name themselves.
        return [dep for dep in deps if dep and not (dep is step and step.rule == PHONY)]

    def _read(self, path: Path, scope: _Scope, depth: int = 0) -> None:
        with naming(path):
            if depth > MAX_NESTING:
                raise InputError(f"it includes itself, or includes nest over {MAX_NESTING} deep")
            is_empty = depth and path.is_file() and not path.stat().st_size
            text = "" if is_empty else read_text(path, self._encoding)
            self._count(len(text) + _FILE_CHARACTERS)
            for line, statement, bindings in _statements(text):
                try:
                    self._apply(statement, bindings, scope, depth)
                except InputError as error:
                    raise error if error.file else InputError(error.cause, f"line {line}") from None

    def _apply(self, statement: str, bindings: dict[str, str], scope: _Scope, depth: int) -> None:
        keyword, _, rest = statement.partition(" ")
        if keyword == "build":
            self._found.append(self._step(rest, bindings, scope))
        elif keyword == "rule":
            scope.rules[rest.strip()] = bindings
        elif keyword == "pool":
            slots = self._expanded(bindings.get("depth", ""), scope.variables.get).strip()
            if not re.fullmatch("[0-9]{1,9}", slots):
                raise InputError("a pool needs a line such as 'depth = 4'")
            self.pools[rest.strip()] = int(slots)
        elif keyword in ("include", "subninja"):
            path = self.path.parent / self._expanded(rest.strip(), scope.variables.get)
            own = _Scope(scope.variables.new_child(), scope.rules.new_child())
            self._read(path, own if keyword == "subninja" else scope, depth + 1)
        elif binding := _BINDING.fullmatch(statement):
            scope.variables[binding[1]] = self._expanded(binding[2], scope.variables.get)
        elif keyword != "default":
            raise InputError(f"{quoted(statement)} is no statement of ninja's")

    def _step(self, text: str, bindings: dict[str, str], scope: _Scope) -> BuildStep:
        def variable(name: str) -> str:
            return self._expanded(bindings.get(name, f"${{{name}}}"), scope.variables.get)

        def setting(name: str) -> str:
            """A step's own value goes before its rule's, and that before the file's."""
            of_rule = None if name in bindings else scope.rules[rule].get(name)
            return variable(name) if of_rule is None else self._expanded(of_rule, variable)

        words = _WORD.findall(text)
        colon = words.index(":") if ":" in words[:-1] else 0
        if not colon or words[0].startswith("|"):
            raise InputError("write 'build OUTPUTS: RULE INPUTS'")
        if (rule := words.pop(colon + 1)) not in scope.rules:
            raise InputError(unknown("rule", rule, scope.rules))
        if (pool := setting("pool")) and pool not in self.pools:
            raise InputError(unknown("pool", pool, self.pools))
        step = BuildStep(len(self._found), rule, [], [], [], pool, setting("dyndep"))
        paths, lists = step.outputs, {":": step.inputs, "||": step.order_only, "|@": []}
        for word in words:  # A validation, after |@, is no dep.
            if word in lists:
                paths = lists[word]
            elif word != "|":
                paths.append(canonical(self._expanded(word, variable)))
        return step

    def _expanded(self, text: str, variable: Callable[[str], str | None]) -> str:
        def value(escape: re.Match[str]) -> str:
            if not escape.lastindex:
                raise InputError("a '$' that stands for itself is written '$$'")
            self._count(len(found := escape[1] or variable(escape[2] or escape[3]) or ""))
            return found

        return _ESCAPE.sub(value, text) if "$" in text else text

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            limit = _MOST_CHARACTERS >> 20
            raise InputError(f"with its includes and variables it passes the limit of {limit} MiB")


def canonical(path: str) -> str:
    """A path as the log has it. On Windows the build file may have either kind of slash."""
    return posixpath.normpath(path.replace("\\", "/"))


def _statements(text: str) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each line that is not indented: its number, its text and the bindings indented under it."""
    statement: tuple[int, str, dict[str, str]] | None = None
    number = 1
    for match in _LINE.finditer(text):
        line = _CONTINUATION.sub(r"\1", line) if "\n" in (line := match[1] or "") else line
        if line[:1].strip():
            if statement:
                yield statement
            statement = number, line, {}
        elif statement and (binding := _BINDING.fullmatch(line)):
            statement[2][binding[1]] = binding[2]
        elif line.strip():
            cause = "an indented line has spaces and then NAME = VALUE, under a statement"
            raise InputError(cause, f"line {number}")
        number += match[0].count("\n")
    if statement:
        yield statement


# The log


class _LogLine(NamedTuple):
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
    runs, gone = list[RecordedRun](), list[int]()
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
            runs.append(RecordedRun(title, "ninja", jobs, min(0, wall), wall))
    if gone:
        notes.append(left_out(f"{graphs[-1].path.name} has no such output", gone))
    missing = [name for graph in dict.fromkeys(graphs) for name in graph.missing_dyndeps]
    notes += (*note_on("Missing dyndep files, whose deps are unknown", missing), *_notes(runs))
    pools = {_port(p): Pool(size, for_sale=False) for g in graphs for p, size in g.pools.items()}
    size = max(job.pool_size for run in runs for job in run.jobs)
    pools[POOL] = Pool(size or None, on_one_machine=True)
    history = history_of_runs("ninja", runs, pools=pools, alone=True, notes=tuple(notes))
    return with_graph_checked(history, graphs[-1].path.name, 0)


def _read_log(text: str) -> tuple[int, list[_LogLine], list[str]]:
    """Its version, its lines and notes."""
    header = re.match(r"\s*# ninja log v(\d{1,3})\b", text)
    if not header or (version := int(header[1])) < _OLDEST:
        raise InputError(f"a ninja log begins '# ninja log v{_OLDEST}', or with a later version")
    lines, damaged = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if (cells := _LOG_LINE.fullmatch(line)) and int(cells[1]) <= int(cells[2]):
            start, end, date = int(cells[1]) * _MS, int(cells[2]) * _MS, int(cells[3])
            # Windows counts hundreds of nanoseconds. The seconds of old versions are no use.
            date = date if date > 10**17 else date * 100 if date > 10**15 else 0
            output = canonical(cells[4])
            lines.append(_LogLine(end, start, number, output, date, date - end, date - start))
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


def _split(lines: Sequence[_LogLine], version: int) -> Iterator[list[_LogLine]]:
    """A build ends where time runs back, an output comes again, or file times leap ahead."""
    build: dict[str, _LogLine] = {}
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


def _is_just_late(line: _LogLine, build: Reversible[_LogLine], ended: int) -> bool:
    """Whether a line was only written a little out of turn, and does not begin a build."""
    if ended - line.ended >= _SECOND:
        return False
    recent = list(islice(reversed(build), _MOST_COMPARED))
    if line.file_time and (began_by := max(each.latest for each in recent)) > 0:
        return line.earliest <= began_by + _error(line.file_time)
    return line.started >= min(each.ended for each in recent)  # so it is not a first step


def _count_rewritten(lines: Sequence[_LogLine], version: int) -> int:
    """How many of the first lines were rewritten: they repeat no output, and are out of order."""

    def began_before(line: _LogLine, date: int) -> bool:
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


def _graphs(builds: list[list[_LogLine]], log: Path, options: ReadOptions) -> Iterator[BuildFile]:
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


def _told_apart(lines: Sequence[_LogLine], graph: BuildFile) -> Iterator[list[_LogLine]]:
    """Where the log alone shows no new build, a step that an earlier one needed does."""
    build, upstream = list[_LogLine](), set[BuildStep]()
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


def _jobs(lines: Sequence[_LogLine], graph: BuildFile, version: int) -> list[Job]:
    """Ninja serves in build-file order. From 1.12, the longest chain of commands goes first.

    That is `EdgeCmp`, and then `EdgePriorityLess` with `Plan::ComputeCriticalPath`, in its source.
    """
    origin, jobs = min(line.started for line in lines), dict[BuildStep, Job]()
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


def _is_one_build(lines: Sequence[_LogLine], jobs: Sequence[Job]) -> bool:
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


def _notes(runs: Sequence[RecordedRun]) -> Iterator[str]:
    if len(runs) > 1:
        steps = [sum(job.kind != PHONY for job in run.jobs) for run in runs]
        yield (
            f"The log holds {len(runs):,} builds of {min(steps):,} to {max(steps):,} steps."
            " Each is a run. To size a full build alone, delete the log and build again."
        )
    if len(sizes := sorted({job.pool_size for run in runs for job in run.jobs} - {0})) > 1:
        yield f"The builds ran at -j{sizes[0]} to -j{sizes[-1]}. All are played at one size."
