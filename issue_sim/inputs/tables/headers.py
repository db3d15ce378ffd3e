"""Which column plays which role, going by the headers and by the tool that they give away."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from issue_sim.errors import InputError, folded, quoted, quoted_list, unknown
from issue_sim.model.files import UNITS

# Where a table has several of a role's headers, the earlier in this list wins.
_HEADERS = {
    "name": "task name, task, job name, name, job, step name, step, op, activity, task id, label",
    "step": "step name, steps name, step",
    "duration": "realtime, duration, task duration, job duration, run duration, run time, elapsed,"
    " elapsed raw, elapsed time, execution time, wall time, time taken",
    "start": "start, started, started at, start time, start date, start at, started on,"
    " start timestamp, begin, begin time",
    "end": "end, ended, ended at, end time, end date, end at, end timestamp, finish, finished,"
    " finished at, finished on, finish time, finish date, completed at, completion time,"
    " stop time, stopped at, stop, completed, complete",
    "run": "run id, run, dag run id, dag run, workflow run id, pipeline id, build id,"
    " build number, run number, run name, logical date, execution date, pipeline, build, build url",
    "deps": "deps, dependencies, dependency, depends on, depends, needs, upstream,"
    " upstream task ids, upstream tasks, parents, predecessors, requires, after",
    "pool": "pool, pool name, port, runner pool, queue, queue name, runs on, runner label,"
    " runner labels, labels, tag list, agent query rules, runner group name, runner group, runner,"
    " resource, partition",
    "queued": "queued, queued at, queued time, queued dttm, queued when, queued date, enqueued at,"
    " submitted, submitted at, submitted time, submit time, submit, submission time, arrival,"
    " arrival time, arrived, arrived at, received at, created at, created, creation time,"
    " scheduled at, run started at",
    "eligible": "eligible, eligible at, eligible time, runnable, runnable at, ready at",
    "wait": "queued duration, queue duration, queue time, wait, wait time, waiting time",
    "status": "conclusion, state, result, outcome, status",
    "slots": "pool slots, slots, cores, cpus, core count, alloc cpus, ncpus, num cpus, cpu count,"
    " vcpus, alloc tres",
    "priority": "priority weight, priority number, priority",
    "pool_size": "pool size",
    "input_bytes": "input bytes, bytes read",
    "application": "application, dag id, dag, workflow name, workflow, pipeline name,"
    " run pipeline name",
    "run_attempt": "run attempt",
    "stage": "stage, stage name",
    "id": "job id, id, task id, job id raw",
    "key": "tenant, tenant id, key",
}
# Columns that only qualify another one's cells, and so are no role that a flag could name.
_COMPANIONS = {
    "map_index": "map index, parallel group index",  # tells copies of a task from its retries
    "asked": "req cpus, req tres",  # the claim of a job that was allotted nothing
    "runner": "runner name, runner id",  # empty for a GitHub job that never ran
    "type": "type",  # of a Buildkite job
    "start_day": "start date, date",
    "end_day": "end date, finish date, date, start date",
    "queued_day": "queued date, date, start date",
}
_SPELLINGS = {
    role: headers.replace(" ", "").split(",") for role, headers in (_HEADERS | _COMPANIONS).items()
}
MOMENTS = ("start", "end", "queued", "eligible")
_TIMED = (*MOMENTS, "duration", "wait", "turnaround")
SPEND = "spend."
NUMERIC = (*_TIMED, "slots", "asked", "pool_size", "input_bytes", "priority", SPEND)  # as prefixes
PLAIN_TIMES = ("timestamp", "time", "datetime")  # These do not say what happened then.

# A table is from the first tool of which it has all the headers in any one group.
_SIGNS_OF_TOOLS = {
    "Slurm": "jobidraw, alloccpus, reqcpus, alloctres, reqtres, elapsedraw, cputimeraw",
    "Nextflow": "nativeid, taskid hash, realtime duration, realtime submit, realtime taskid,"
    " realtime hash, realtime %cpu",
    "Airflow": "dagid, queueddttm, queuedwhen, trynumber",
    "Jenkins": "number timestamp duration result",
    "Buildkite": "runnableat, agentqueryrules",
}
_DURATION_UNITS = {"Slurm": UNITS["s"], "Nextflow": UNITS["ms"], "Jenkins": UNITS["ms"]}
_KNOWN = set(PLAIN_TIMES).union(["number"], *_SPELLINGS.values())
_DATE_AND_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]")
_RESOURCE = re.compile(r"cpu|mem|node|billing|(?:gres|license|bb|fs)/[^\s*+]+")
_NUMBER = r"(?:[0-9]++\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"


class Column(NamedTuple):
    """`key` is the header without case or punctuation, and `stem` is that without any unit.

    Bare numbers count in `unit_ns`, if the header or the tool says. A sum has `terms`: factors,
    each with its column or None. One of Slurm's lists of resources has the `resource` to read.
    """

    header: str
    key: str = ""
    stem: str = ""
    unit_ns: int | None = None
    terms: tuple[tuple[float, "Column | None"], ...] = ()
    resource: str = ""

    @classmethod
    def of(cls, header: str) -> "Column":
        """The column with this header."""
        spaced = folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header))
        words = re.findall(r"[hms]+(?::[ms]+)+|[^\W_]+|%", spaced)
        unit_ns = unit_in(words[-1]) if words else None
        named = words[:-1] if unit_ns else words
        stem = "".join(word for word in named if word not in ("in", "utc"))
        if unit_ns and stem in ("", "time"):  # "minutes" or "time (s)" can only be how long it took
            stem = "elapsed"
        return cls(header, "".join(words), stem, unit_ns)

    @property
    def sources(self) -> list[str]:
        """The headers whose cells it needs."""
        return [part.header for _, part in self.terms if part] if self.terms else [self.header]


def unit_in(text: str) -> int | None:
    """The nanoseconds in the unit that `text` names, as `min`, `[s]` or `(mm:ss)` do."""
    word = folded(text).strip("()[].:")
    if re.fullmatch("h?h:mm|m?m:ss", word):
        return UNITS[word[0]]
    return UNITS.get(re.sub("^h?h:mm:ss$", "s", word))


def may_have_a_role(header: str, chosen: Mapping[str, str]) -> bool:
    """Whether a column's cells could be needed, whatever other headers there are."""
    column = Column.of(header)
    return (
        not _KNOWN.isdisjoint((column.key, column.stem, re.sub("^steps?", "", column.stem)))
        or header.startswith(SPEND)
        or any(column.key in Column.of(text).key for text in chosen.values())
    )


def tool_of(headers: Sequence[str]) -> str:
    """The name of the tool that wrote these headers, or "" if they do not tell."""
    exact, keys = set(map(folded, headers)), {Column.of(header).key for header in headers}
    if exact & {"jobid", "jobname"} and exact & {"elapsed", "submit", "partition", "ncpus"}:
        return "Slurm"
    if exact >= {"_class", "duration"}:  # It adds the first to whichever fields were asked for.
        return "Jenkins"
    if "realtime" not in exact:  # Many a table has a "real time" in seconds.
        keys.discard("realtime")
    for tool, groups in _SIGNS_OF_TOOLS.items():
        if any(keys.issuperset(group.split()) for group in groups.split(",")):
            return tool
    return ""


def roles_of(headers: Sequence[str], chosen: Mapping[str, str]) -> dict[str, Column]:
    """The columns by role. A role takes what is `chosen` for it, or else the best known header."""
    columns, roles = list(map(Column.of, headers)), dict[str, Column]()
    spends = {header: header for header in headers if header.startswith(SPEND)}
    for role, text in (spends | dict(chosen)).items():
        try:
            roles |= _chosen(role, text.strip(), columns)
        except InputError as error:
            raise InputError(error.cause, f"--column {role}") from None
    _add_known(roles, columns, chosen, tool_of(headers))
    if "duration" not in roles and not {"start", "end"} <= roles.keys():
        if any(map(_DATE_AND_TIME.match, headers)):
            raise InputError("there is no header; add a first line that names the columns")
        raise InputError(
            "no column is known to hold a duration, or start and end times; the headers are"
            f" {quoted_list(headers)}. Name it with --column duration=HEADER, or give a sum such as"
            " --column 'duration=0.5+0.03*HEADER'"
        )
    spelled = list(map(folded, headers))
    for header in (header for column in roles.values() for header in column.sources):
        if spelled.count(folded(header)) > 1:
            raise InputError(f"two columns are headed {quoted(header)}; rename one")
    return roles


def slot_of(column: Column | None) -> str | None:
    """What one slot is, if the column of the claims says."""
    text = (column.resource or folded(column.header)) if column else ""
    if "gpu" in text:
        return "GPU"
    if re.search("cpu|core|processor|tres", text):
        return "CPU"
    return {"mem": "GB", "node": "node", "nnodes": "node", "allocnodes": "node"}.get(text)


def _add_known(
    roles: dict[str, Column], columns: Sequence[Column], chosen: Mapping[str, str], tool: str
) -> None:
    """Give each role that was not chosen the best column that is still free."""
    by_key = {column.key: column for column in reversed(columns)}
    by_stem = {column.stem: column for column in reversed(columns)}
    # A column that is chosen for one of these can be the pool or the start too.
    taken = {c.header for role, c in roles.items() if not role.startswith(("key", "queued", SPEND))}

    def take(role: str, spellings: Sequence[str]) -> None:
        for column in map((by_stem if role in _TIMED else by_key).get, spellings):
            if column and column.header not in taken and role not in (*roles, *chosen):
                roles[role] = column
                taken.add(column.header)

    has_a_span = "start" in by_stem and by_stem.keys() & {"submit", "complete"}
    if tool == "Jenkins":
        take("start", ["timestamp"])
        take("run", ["number"])
    elif tool == "Nextflow" and ("duration" in chosen or "realtime" in by_stem or has_a_span):
        take("turnaround", ["duration"])  # It runs from "submit", so it includes the wait.
    for role in _HEADERS:
        if role in ("duration", "start", "end", "status") and "step" in roles:
            take(role, [step + each for step in ("step", "steps") for each in _SPELLINGS[role]])
        take(role, _SPELLINGS[role])
        if role == "step" and "number" in by_key and by_key.keys() & {"job", "jobname"}:
            take(role, ["name"])  # GitHub's own fields for a step, beside its job's name
    if roles.keys().isdisjoint(("start", "end", "run", "deps")):
        take("queued", PLAIN_TIMES)
    for role in _COMPANIONS:
        if column := next(filter(None, map(by_key.get, _SPELLINGS[role])), None):
            roles.setdefault(role, column)
    slots = roles.get("slots")
    if "slots" in chosen and slot_of(slots) != "CPU" and not (slots and slots.resource):
        roles.pop("asked", None)  # which counts CPUs
    for role in roles.keys() & {"duration", "turnaround"}:
        roles[role] = roles[role]._replace(unit_ns=roles[role].unit_ns or _DURATION_UNITS.get(tool))


def _chosen(role: str, text: str, columns: Sequence[Column]) -> dict[str, Column]:
    """What `--column ROLE=TEXT` means."""
    if role not in _HEADERS and not (role.startswith(SPEND) and role != SPEND):
        meant = [each for each in _HEADERS if Column.of(role).key in _SPELLINGS[each]]
        raise InputError(unknown("role", role, meant or [f"{SPEND}UNIT", *_HEADERS]))
    if not text:
        return {}
    if column := _find(text, columns):
        return {role: column}
    if role == "slots" and _RESOURCE.fullmatch(resource := text.casefold()):
        found = filter(None, (_find("AllocTRES", columns), _find("ReqTRES", columns)))
        if not (lists := [column._replace(resource=resource) for column in found]):
            raise InputError(f"{quoted(text)} is no header, and there is no AllocTRES or ReqTRES")
        return {"slots": lists[0], "asked": lists[-1]}
    if role.startswith(NUMERIC):
        return {role: _sum(text, columns)}
    raise InputError(unknown("column", text, (column.header for column in columns)))


def _find(text: str, columns: Sequence[Column]) -> Column | None:
    found = [column for column in columns if folded(column.header) == folded(text)]
    # An operator is no punctuation to overlook, or "a+b" could be the header "ab".
    if (key := Column.of(text).key) and not re.search(r"[+*]|^\W|\W$", text):
        found += (column for column in columns if column.key == key)
    return found[0] if found else None


def _sum(text: str, columns: Sequence[Column]) -> Column:
    """A sum of columns times numbers. A header may hold an operator, so the longest one wins."""
    no_sum = f"{quoted(text)} is no sum of columns times numbers, such as 0.5+0.03*tokens"
    headers = [column.header for column in columns]
    odd = sorted(filter(re.compile("[-+*/]").search, headers), key=len, reverse=True)
    operand = "|".join([*map(re.escape, odd), _NUMBER, "[^-+*/]*?"])
    step = rf"""(?i)([-+*/])[\s"'`]*+({operand})[\s"'`]*+(?=[-+*/]|$)"""
    terms: list[tuple[float, Column | None]] = []
    for operator, operand in re.findall(step, text if text[0] in "+-" else f"+{text}"):
        factor, column = (float(f"{operator}1"), None) if operator in "+-" else terms.pop()
        if re.fullmatch(_NUMBER, operand) and (float(operand) or operator != "/"):
            factor = factor / float(operand) if operator == "/" else factor * float(operand)
        elif column or operator == "/" or not operand:
            raise InputError(no_sum)
        elif not (column := _find(operand, columns)):
            raise InputError(no_sum if "(" in operand else unknown("column", operand, headers))
        terms.append((factor, column))
    return Column(text, terms=tuple(terms))
