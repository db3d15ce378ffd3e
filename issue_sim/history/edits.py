"""A history's work as the keys of a model change it, such as `ops.test.count`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from issue_sim.errors import MAX_DURATION_NS, InputError, quoted_list, unknown
from issue_sim.history.records import FINDINGS, Ending, History, JobDetail, RunSettings, stem
from issue_sim.history.scripts import with_short_names
from issue_sim.measure import Flags
from issue_sim.model import Ints, schema
from issue_sim.model.distributions import RandomStream
from issue_sim.model.ports import OPEN
from issue_sim.model.validation import place_of, read_at, validate
from issue_spec.limits import PLAIN, BatchPolicy

MAX_JOBS = 20_000_000

# The keys that change no job.
FILE_KEYS = ("ports", "staging_per_gb", "name", "format", "$schema")

_RUN_KEYS = ("ops", "scale", "window", "deadline", "on_fault")
_OP_KEYS = ("duration", "weights", "count", "port", "slots", "priority", "spend")
_TERM_KEYS = ("timeout", "max_wait", "retry", "batch", "window")


def edited(work: History, keys: Mapping[str, Any], ports: set[str]) -> History:
    """The runs with these keys, nested as in a model file. What they draw is drawn once."""
    own = {key: keys[key] for key in keys if key not in (*FILE_KEYS, "workloads")}
    work = _with_workload_keys(work, None, own, ports)
    for name, theirs in _table(keys.get("workloads", {}), "workloads").items():
        if name not in (names := work.runs.workload.used()):
            raise InputError(unknown("workload", name, names), "workloads")
        change = partial(_with_workload_keys, work, name, ports=ports)
        work = read_at(place_of("workloads", name), change, theirs)
    return work


def _table(keys: Any, place: str | None = None, known: tuple[str, ...] = ()) -> Mapping[str, Any]:
    if not isinstance(keys, Mapping):
        raise InputError("write a key as in ops.test.count or workloads.ci.ops.test.count", place)
    for key in keys:
        if known and key not in known:
            raise InputError(f"recorded runs take only {quoted_list(map(repr, known))} here", key)
    return keys


def _with_workload_keys(work: History, workload: str | None, keys: Any, ports: set[str]) -> History:
    keys = _table(keys, known=_RUN_KEYS)
    written = validate({key: keys[key] for key in keys if key != "ops"}, schema.Workload)
    runs = work.runs.outer < 0 if workload is None else work.runs.workload.equal(workload)
    for name, own in _table(keys.get("ops", {}), "ops").items():
        change = partial(_with_op_keys, work, workload, name, ports=ports)
        work = read_at(place_of("ops", name), change, own)
    if written.scale is not None:
        factors = written.scale.draw(RandomStream("scale"), len(runs))
        work = scaled(work, np.where(runs, factors, 1)[work.jobs.run])
    changes: dict[str, Any] = {key: keys[key] for key in ("window", "on_fault") if key in keys}
    if written.deadline is not None:
        changes["deadline_ns"] = written.deadline.ns
    changed = np.flatnonzero(runs).tolist() if changes else []
    settings = {run: work.settings.get(run, RunSettings())._replace(**changes) for run in changed}
    return replace(work, settings={**work.settings, **settings})


def check_jobs(jobs: float, place: str) -> None:
    """Refuse a replay that would not fit in memory."""
    if jobs > MAX_JOBS:
        raise InputError(f"that makes {jobs:,.0f} jobs, and the limit is {MAX_JOBS:,}", place)


def scaled(work: History, factors: Any) -> History:
    """With each job's own time multiplied by its factor."""
    factors = np.where(work.jobs.ending == Ending.NO_WORK, 1, factors)
    details = {
        row: detail._replace(item_ns=round(detail.item_ns * factors[row]))
        for row, detail in work.details.items()
        if detail.item_ns
    }
    durations = np.rint(np.minimum(work.jobs.duration * factors, MAX_DURATION_NS)).astype(np.int64)
    return replace(work.with_jobs(duration=durations), details={**work.details, **details})


def jobs_named(work: History, name: str, workload: str | None) -> Flags:
    """Those of this name or kind, or else those whose names add only a number or an id to it."""
    jobs = work.jobs
    own = jobs.name.equal(name) | jobs.kind.equal(name)
    own |= work.detailed(lambda detail: detail.parent >= 0 and own[detail.parent])
    if not own.any() and stem(name) and not any(map(str.isdigit, name)):
        own = jobs.name.among({text for text in jobs.name.texts if stem(text) == stem(name)})
    within = own & (workload is None or work.runs.workload.equal(workload)[jobs.run])
    own = within if within.any() else own
    if not own.any():
        raise InputError(unknown("op", name, jobs.name.used()))
    return own


def jobs_labelled(work: History, label: str, workload: str | None) -> Flags:
    """Those of an op in a replay, where names may be short and `test~2` is the second `test`."""
    played = with_short_names(work)
    names, (name, _, number) = played.jobs.name, label.rpartition("~")
    if label in names.texts or not (name in names.texts and number.isdecimal()):
        return jobs_named(played if label in names.texts else work, label, workload)
    own = jobs_named(played, name, workload) & names.equal(name)
    return own & np.equal(_places_in_runs(work, own), int(number) - 1)


def _places_in_runs(work: History, rows: Flags) -> Ints:
    """For each of these jobs, how many of them come before it in its run."""
    counted = np.concatenate([[0], np.cumsum(rows)])
    return np.asarray(counted[1:] - 1 - counted[work.first_jobs[work.jobs.run]])


def with_details(work: History, rows: Flags, change: Callable[[JobDetail], JobDetail]) -> History:
    """With the details of these jobs changed."""
    new = {row: change(work.details.get(row, JobDetail())) for row in np.flatnonzero(rows).tolist()}
    # Another engine's attempts stay jobs of their own, and each takes its time and goes on.
    plain = rows & ~work.detailed(lambda _: True)
    work = work.with_cells(plain & (work.jobs.ending < Ending.NO_WORK), ending=Ending.FINISHED)
    return replace(work.with_cells(plain, retry_of=-1), details={**work.details, **new})


def _with_op_keys(
    work: History, workload: str | None, name: str, keys: Any, ports: set[str]
) -> History:
    keys = _table(keys, known=_OP_KEYS + _TERM_KEYS)
    rows = jobs_named(work, name, workload)
    recorded = next((d.terms for row, d in work.details.items() if rows[row]), PLAIN)
    given = dict(keys)
    if recorded.batch and isinstance(given.get("batch"), Mapping):
        given["batch"] = {"size": recorded.batch.size, **given["batch"]}
    if recorded.retry and isinstance(given.get("retry"), Mapping):
        given["retry"] = {"attempts": recorded.retry.attempts, **given["retry"]}
    op, stream = validate({"port": OPEN, **given}, schema.Op), RandomStream("ops", name)
    if op.count is not None:
        counts = op.count.draw_whole(stream.part("count"), len(work.runs))
        work = _with_counts(work, rows, counts.tolist())
        rows = jobs_named(work, name, workload)
    jobs, spend = work.jobs, dict(work.spend)
    real = rows & (jobs.ending != Ending.NO_WORK)
    if op.duration is not None:
        drawn = op.duration.draw_whole(stream, len(jobs))
        work = work.with_cells(real, duration=drawn[real])
    if "slots" in keys:
        claims = op.slots.draw_whole(stream.part("slots"), len(jobs))
        work = work.with_cells(rows, claim=claims[rows])
    if "priority" in keys:
        work = work.with_cells(rows, priority=op.priority)
    if "port" in keys:
        if not isinstance(op.port, str) or op.port not in ports | {OPEN}:
            raise InputError(unknown("port", str(op.port), ports), "port")
        # What it waited for in its old pool says nothing of the new one.
        work = work.with_cells(rows, pool=op.port, wait=0, held=0, lag=0)
    for unit, amount in (op.spend or {}).items():
        amounts = amount.draw(stream.part("spend", unit), len(jobs))
        spend[unit] = np.where(rows, amounts, spend.get(unit, 0.0))
    work = replace(work, spend=spend)
    if op.weights:
        place = _places_in_runs(work, real & (jobs.retry_of < 0))
        work = scaled(work, np.where(rows, np.array(op.weights)[place % len(op.weights)], 1))
    if keys.keys() & _TERM_KEYS:
        work = with_details(work, rows, lambda detail: _detail(detail, name, op, keys))
    return work


def _detail(detail: JobDetail, name: str, op: schema.Op, keys: Mapping[str, Any]) -> JobDetail:
    terms = detail.terms
    if op.timeout is not None:
        terms = replace(terms, timeout_ns=op.timeout.ns)
    if op.max_wait is not None:
        terms = replace(terms, max_wait_ns=op.max_wait.ns)
    if op.retry:
        new = op.retry.policy()
        fields = {key if hasattr(new, key) else f"{key}_ns" for key in keys["retry"]}
        changes = {key: getattr(new, key) for key in fields}
        terms = replace(terms, retry=replace(terms.retry or new, **changes))
    if op.batch:
        batch = replace(terms.batch or BatchPolicy(name, 1, 0), size=op.batch.size)
        if "max_wait" in keys["batch"]:
            batch = replace(batch, max_wait_ns=op.batch.max_wait.ns)
        if op.batch.max_spend:
            batch = replace(batch, max_spend=tuple(sorted(op.batch.max_spend.items())))
        if "per_item" in keys["batch"]:
            detail = detail._replace(item_ns=round(op.batch.per_item.mean))
        terms = replace(terms, batch=batch)
    return detail._replace(terms=terms, window=op.window if "window" in keys else detail.window)


def _with_counts(work: History, rows: Flags, counts: list[int]) -> History:
    """Each run that has such jobs gets its count of them, repeating the recorded ones in turn."""
    jobs = work.jobs
    attempts: dict[int, list[list[int]]] = defaultdict(list)
    for row in np.flatnonzero(rows & ~work.fan_outs()).tolist():
        own = attempts[jobs.run.item(row)]
        if jobs.retry_of.item(row) < 0 or not own:
            own.append([])
        own[-1].append(row)
    check_jobs(sum(counts[run] for run in attempts), "count")
    copied: list[int] = []
    twins: list[dict[int, int]] = []  # for each new job, its rows by the rows that they copy
    stays = np.ones(len(jobs), bool)
    for run, own in attempts.items():
        stays[[row for each in own[max(counts[run], 1) :] for row in each]] = False
        for number in range(len(own), counts[run]):
            originals = own[number % len(own)]
            twins.append({row: len(jobs) + len(copied) + n for n, row in enumerate(originals)})
            copied += originals
    touching: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for job, dep in work.deps[:, rows[work.deps].any(axis=0)].T.tolist():
        for row in job, dep:
            touching[row].append((job, dep))
    deps = [
        (new.get(job, job), new.get(dep, dep))
        for new in twins
        for row in new
        for job, dep in touching[row]
    ]
    more = work.with_copies(np.array(copied, np.int64), list(dict.fromkeys(deps)))
    for new in twins:
        for row in new.values():
            more.jobs.retry_of[row] = new.get(more.jobs.retry_of.item(row), -1)
    # With a count of 0 one job stays, taking no time and no slot, so that order passes through it.
    emptied = [row for run, own in attempts.items() if not counts[run] for row in own[0]]
    nothing = dict.fromkeys(("duration", *FINDINGS), 0)
    more = more.with_cells(np.array(emptied, np.int64), pool=OPEN, **nothing)
    # A copy goes just after the last attempt of its original: past its deps, before its dependents.
    places = np.concatenate([np.arange(len(jobs)), [max(new) for new in twins for _ in new]])
    order = np.argsort(places, kind="stable")
    stays = np.concatenate([stays, np.ones(len(copied), bool)])
    return more.taken(rows=order[stays[order]])
