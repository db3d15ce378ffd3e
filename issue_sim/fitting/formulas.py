"""The workloads of a model that describes a replay by formulas."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from issue_sim.errors import MAX_ATTEMPTS
from issue_sim.fitting import arrivals
from issue_sim.fitting.distributions import (
    NoFormula,
    come_in_spells,
    differ_by,
    distribution_of,
)
from issue_sim.fitting.document import Noted, Table, about, as_name, exactly, figure
from issue_sim.fitting.families import MOST_UNMERGED, Cohort, Family, Graphs, Merging
from issue_sim.fitting.ops import Inside, commonest, op_keys, retry_keys
from issue_sim.formatting import counted, duration, shortened
from issue_sim.history.records import Ending, History, Settings, means_by, outermost
from issue_sim.history.replay import Replay
from issue_sim.model import OPEN, Ints, parse_duration
from issue_sim.model.schema import DEFAULT_RESUMES
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine.graph import Labeller

_MOST_MERGED_BY_NAME = 200  # Beyond so many ops in the model, names are ignored.
_MOST_LISTED = 5_000  # ops, unless every op is asked for
_FEWEST_FOR_A_SCALE = 8  # runs
_LEAST_SCALE = 0.04  # the deviation of the log of a run's factor
_LARGE_SHARE = 0.05  # A key with so many of a workload's runs, and more than a few, is named.
_A_FEW = 3


class Formulas(NamedTuple):
    """The keys of each workload and, for those that arrive, their `runs` in the history.

    Putting `as_long` over a workload's arrivals makes it play as many runs as were recorded.
    `patterns` are sentences on where runs are not steady and independent. `period_ns` is the
    longest period of the arrivals, or 0.
    """

    workloads: dict[str, Table]
    runs: dict[str, Ints]
    as_long: dict[str, Table]
    patterns: list[str]
    keep_coming: bool
    period_ns: int


def formulas_for(replay: Replay, *, every_op: bool) -> Iterator[Formulas]:
    """Candidates, the shortest first. Raises `NoFormula` if the runs rule them all out."""
    history, staged = replay.work, bool(replay.staging_ns_per_gb)
    if len(history.runs) == 1:  # Its one sample of each job includes that job's own start-up.
        jobs = history.jobs
        means = means_by(jobs.pool.codes, jobs.startup.astype(np.float64)).round().astype(np.int64)
        history = history.with_jobs(duration=np.maximum(jobs.duration + jobs.startup - means, 0))
    graphs = Graphs(history)
    cohorts = graphs.cohorts()
    arriving = _arrivals(replay, [each for each in cohorts if not each.is_inner])

    for outlines in _outlines(graphs, cohorts, every_op, staged):
        yield (formulas := _formulas(history, cohorts, arriving, outlines, staged, curves=True))
        # A curve can pass for the durations and yet have too long a tail, which samples cannot.
        sampled = _formulas(history, cohorts, arriving, outlines, staged, curves=False)
        if sampled.workloads != formulas.workloads:
            yield sampled


def _outlines(
    graphs: Graphs, cohorts: Sequence[Cohort], every_op: bool, staged: bool
) -> Iterator[list[list[Family]]]:
    """The families of each cohort, ever less merged."""

    def merged(merging: Merging) -> list[list[Family]]:
        return [graphs.families(each, merging, staged=staged) for each in cohorts]

    def size(outlines: list[list[Family]]) -> int:
        return sum(map(len, outlines))

    if every_op or graphs.most_ops <= MOST_UNMERGED:
        yield merged("none")
        return
    by_name = merged("by name")
    by_level = merged("by level") if size(by_name) > _MOST_MERGED_BY_NAME else by_name
    if size(by_level) < size(by_name):
        yield by_level
    if size(by_name) <= _MOST_LISTED:
        yield by_name
    if graphs.most_ops <= _MOST_LISTED and size(by_name) < size(apart := merged("none")):
        yield apart


def _arrivals(replay: Replay, cohorts: Sequence[Cohort]) -> list[arrivals.Arrivals]:
    """Raises `NoFormula` also if the runs of a stream are not independent of each other."""
    jobs, runs = replay.work.jobs, replay.work.runs
    overhead_ns = max(port.overhead.mean for port in replay.ports.values())
    owners = outermost(replay.work)[jobs.run]
    serial_ns = np.bincount(owners, jobs.duration + overhead_ns, len(runs))
    work_ns = np.bincount(owners, jobs.duration * jobs.claim.astype(float), len(runs))
    walls = np.where(runs.wall > 0, runs.wall, serial_ns)
    shared = replay.loops.get(None)
    # A quota that runs share is used up over several, which one run alone would not show.
    has_quota = any(port.rates for port in replay.ports.values()) and not replay.work.alone
    if replay.runs_played == 1 or (shared and shared.clients == 1 and not has_quota):
        return arrivals.in_turns([len(each.runs) for each in cohorts], (walls + serial_ns).max())
    # The runs in one batch share its time, which is no spell.
    batched = any(each.batch_size for each in replay.work.details.values())
    found = []
    for _, own, _ in cohorts:
        name = runs.workload.at(own[0])
        if loop := shared or replay.loops.get(name):
            others = runs.outer < 0 if shared else runs.workload.equal(name)
            if len(own) < others.sum():
                raise NoFormula("the clients of a closed loop run several graphs")
            found.append(arrivals.in_a_loop(loop.clients, loop.think_ns, len(own)))
        else:
            found.append(arrivals.at_times(runs.start[own], runs.start[0], np.median(walls[own])))
        if not batched and come_in_spells(work_ns[own]):
            raise NoFormula("long runs come in spells")
    return found


def _formulas(
    history: History,
    cohorts: Sequence[Cohort],
    arriving: Sequence[arrivals.Arrivals],
    outlines: Sequence[list[Family]],
    staged: bool,
    *,
    curves: bool,
) -> Formulas:
    names = _names(history, cohorts, outlines)
    inside, large = _inside(history, cohorts, names), _large_keys(history, cohorts)
    period_ns = max(parse_duration(each.keys.get("period", 0)) for each in arriving)
    formulas = Formulas({}, {}, {}, [], any(each.gap_ns for each in arriving), period_ns)
    for number, (name, cohort, families) in enumerate(zip(names, cohorts, outlines, strict=True)):
        keys, unscaled = _run_settings(history, cohort), history
        if scaled := _scale(history, families):
            unscaled, scale = scaled
            keys["scale"] = Noted(scale, "a factor on all of a run")
            formulas.patterns.append(f"In {shortened(name)}, a run's ops are slow together.")
        if not cohort.is_inner:
            found = arriving[number]
            keys |= _tenants(history, cohort, large) | _arrival_keys(found, len(cohort.runs))
            formulas.runs[name], formulas.as_long[name] = cohort.runs, found.as_long
            if found.pattern:
                formulas.patterns.append(f"Runs of {shortened(name)} {found.pattern}.")
        runs = len(cohort.runs)
        keys["ops"] = {
            f.label: op_keys(unscaled, f, runs, inside, staged=staged, curves=curves)
            for f in families
        }
        formulas.workloads[name] = keys
    return formulas


def _names(
    history: History, cohorts: Sequence[Cohort], outlines: Sequence[list[Family]]
) -> list[str]:
    """A graph with no name goes by its last op that needs a slot, and if need be by its pool."""
    pools, labeller, names = history.jobs.pool, Labeller(), []
    lasts = [
        ([each for each in families if pools.at(each.ops[0]) != OPEN] or families)[-1]
        for families in outlines
    ]
    tally = Counter(last.label for last in lasts)
    for cohort, last in zip(cohorts, lasts, strict=True):
        label = last.label if tally[last.label] == 1 else f"{last.label} on {pools.at(last.ops[0])}"
        names.append(labeller.take(as_name(cohort.name or label)))
    return names


def _inside(history: History, cohorts: Sequence[Cohort], names: Sequence[str]) -> Inside:
    inner = (each for each in zip(cohorts, names, strict=True) if each[0].is_inner)
    by_row = defaultdict(list)
    for run, name in sorted((run, name) for cohort, name in inner for run in cohort.runs.tolist()):
        succeeded = history.settings.get(run, Settings()).succeeded
        by_row[int(history.runs.outer[run])].append((name, succeeded))
    return {
        row: ([name for name, _ in runs], all(succeeded for _, succeeded in runs))
        for row, runs in by_row.items()
    }


def _arrival_keys(found: arrivals.Arrivals, runs: int) -> Table:
    if not found.gap_ns:
        return {"arrivals": found.keys} if found.keys else {}
    rate = arrivals.written_rate(found.gap_ns)
    comment = f"From {counted(runs, 'run')} in {duration(runs * found.gap_ns / NS_PER_SECOND)}."
    return {
        "arrivals": Noted(found.keys, comment),
        "recorded_rate": Noted([rate, rate], "other traffic gets a warning"),
    }


def _scale(history: History, families: Sequence[Family]) -> tuple[History, object] | None:
    """If a run's ops are slow together, their times without that factor, and its distribution.

    The log of each time is split into a random effect of its run and a rest, with the variances
    that a one-way analysis gives. Each op keeps its mean.
    """
    jobs = history.jobs
    rows = np.concatenate([each.rows for each in families])
    kinds = np.repeat(np.arange(len(families)), [len(each.rows) for each in families])
    usable = (jobs.ending[rows] == Ending.FINISHED) & (jobs.duration[rows] > 0)
    rows, kinds = rows[usable], kinds[usable]
    _, firsts, runs = np.unique(jobs.run[rows], return_index=True, return_inverse=True)
    if not _FEWEST_FOR_A_SCALE <= len(firsts) < len(rows):
        return None
    durations = jobs.duration[rows].astype(np.float64)
    logs = np.log(durations) - means_by(kinds, np.log(durations))
    of_run = means_by(runs, logs)
    rests = logs - of_run
    within = rests @ rests / (len(rows) - len(firsts))
    shared = of_run.var() - within * len(firsts) / len(rows)
    if shared < _LEAST_SCALE**2 or not differ_by(runs, logs):
        return None
    scales = np.exp(of_run[firsts] * np.sqrt(shared / of_run[firsts].var()))
    wanted = (means_by(kinds, logs**2) - shared).clip(0)
    rests = np.exp(rests * np.sqrt(wanted / np.maximum(means_by(kinds, rests**2), 1e-12)))
    unscaled = jobs.duration.copy()
    unscaled[rows] = (means_by(kinds, durations) * rests / means_by(kinds, rests)).round()
    scale = distribution_of(scales / scales.mean()).written(figure)
    return history.with_jobs(duration=unscaled), scale


def _run_settings(history: History, cohort: Cohort) -> Table:
    """What only our own traces have. Where runs differ, the commonest setting wins."""
    if not history.settings:
        return {}
    runs = [history.settings.get(run, Settings()) for run in cohort.runs.tolist()]
    on_fault, undo = commonest(run.on_fault for run in runs), commonest(run.undo for run in runs)
    deadline_ns, count = Counter(run.deadline_ns for run in runs).most_common(1)[0]
    undoing = undo and {
        "parallel": undo.parallel,
        "retry": undo.retry and retry_keys(undo.retry),
        "timeout": undo.timeout_ns and exactly(undo.timeout_ns),
    }
    keys = {
        "on_fault": on_fault != "squash" and on_fault,
        "window": commonest(run.window for run in runs),
        # Those of inner runs vary if they are inherited, which the model does too.
        "deadline": deadline_ns is not None and 2 * count > len(runs) and exactly(deadline_ns),
        "undo": {key: value for key, value in (undoing or {}).items() if value},
        "abort_at": _abort(runs, history.runs.wall[cohort.runs]),
        "as_recorded": _failed_of_themselves(history, cohort, runs)
        and Noted(True, "a run whose work fails took the time that it took, and is no miss"),
    }
    return {key: value for key, value in keys.items() if value} | _suspensions(runs)


def _failed_of_themselves(history: History, cohort: Cohort, runs: Sequence[Settings]) -> bool:
    """Whether some run failed although nothing was shed or ran out of time."""
    jobs = history.jobs
    excused = set(jobs.run[np.isin(jobs.ending, [Ending.TIMED_OUT, Ending.GAVE_UP])].tolist())
    return not cohort.is_inner and any(
        not (own.succeeded or run in excused or history.runs.wall[run] >= (own.deadline_ns or inf))
        for run, own in zip(cohort.runs.tolist(), runs, strict=True)
    )


def _abort(runs: Sequence[Settings], walls: Ints) -> Noted | None:
    """Aborts that all came at one time, which no other run outlasted."""
    aborts = [run.abort_at_ns for run in runs if run.abort_at_ns is not None]
    others = walls[[run.abort_at_ns is None for run in runs]]
    if not aborts or max([*aborts, *others]) > 1.1 * min(aborts):
        return None
    comment = f"{len(aborts):,} of {counted(len(runs), 'run')} were aborted then"
    return Noted(about(float(np.median(aborts))), comment)


def _suspensions(runs: Sequence[Settings]) -> Table:
    keys: Table = {}
    if paused := [run for run in runs if run.pause_for_ns or run.on_pause == "abandon"]:
        keys["pause_for"] = distribution_of([run.pause_for_ns for run in paused]).written(about)
        if commonest(run.on_pause for run in paused) == "abandon":
            keys["on_pause"] = "abandon"
    if stalled := [run for run in runs if run.on_fault == "suspend"]:
        given_up = [run.stalls for run in stalled if not run.succeeded]
        most = commonest(given_up or [max(DEFAULT_RESUMES, *(run.stalls for run in stalled))])
        if most != DEFAULT_RESUMES:
            keys["max_resumes"] = min(most, MAX_ATTEMPTS)
    return keys


def _large_keys(history: History, cohorts: Sequence[Cohort]) -> set[str]:
    """The keys that get a tenant of their own, in every workload that has them."""
    return {""} | {
        key
        for _, runs, is_inner in cohorts
        for key, count in Counter(history.runs.key[runs].tolist()).items()
        if not is_inner and count >= max(_LARGE_SHARE * len(runs), min(_A_FEW, len(runs)))
    }


def _tenants(history: History, cohort: Cohort, large: set[str]) -> Table:
    """Each large key's share of the runs, and the share that the small ones have between them."""
    keys = history.runs.key[cohort.runs]
    tally = Counter(keys.tolist())
    if tally.keys() == {""}:
        return {}
    # The numbers of the keys are in no order, so they come in spells only if the keys do.
    if come_in_spells(keys.ranks() * 2_654_435_761 % 2**32):
        raise NoFormula("runs with one key come in spells")
    tenants: Table = {
        as_name(key or "no key"): figure(count / len(cohort.runs))
        for key, count in tally.most_common()
        if key in large
    }
    if small := [count for key, count in tally.items() if key not in large]:
        tenants["other keys"] = {"share": figure(sum(small) / len(cohort.runs)), "keys": len(small)}
    return {"tenants": tenants}
