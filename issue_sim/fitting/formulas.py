"""The keys of a model that describes a replay by formulas."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import or_
from typing import NamedTuple

import numpy as np

from issue_sim.errors import MAX_ATTEMPTS
from issue_sim.fitting.arrivals import arrivals_of
from issue_sim.fitting.distributions import NoFormula, come_in_spells, differ_by, distribution_of
from issue_sim.fitting.document import Keys, Noted, about, as_name, exactly, four_figures, stated
from issue_sim.fitting.families import Cohort, Family, Graphs
from issue_sim.fitting.ops import OpKeys, RunsByAttempt, commonest, retry_keys
from issue_sim.history.records import Ending, History, RunSettings, means_by
from issue_sim.history.replay import Replay, port_keys
from issue_sim.model import OPEN, STAGING, Ints, PortModel
from issue_sim.model.schema import DEFAULT_RESUMES
from issue_spec.machine.graph import Labeller

_FEWEST_FOR_A_SCALE = 8  # runs
_LEAST_SCALE = 0.04  # the deviation of the log of a run's factor
_LARGE_SHARE = 0.05  # A key with so many of a workload's runs, and more than a few, is named.
_A_FEW = 3


class Formulas(NamedTuple):
    """A model file's keys, and the `runs` in the history of each workload that arrives."""

    document: Keys
    runs: dict[str, Ints]


def formulas_for(replay: Replay, *, every_op: bool) -> Iterator[Formulas]:
    """Candidates, the shortest first. Raises `NoFormula` if the runs rule them all out."""
    history, staged = replay.work, bool(replay.staging_ns_per_gb)
    if len(history.runs) == 1:  # Its one sample of each job includes that job's own start-up.
        jobs = history.jobs
        means = means_by(jobs.pool.codes, jobs.startup.astype(np.float64)).round().astype(np.int64)
        history = history.with_jobs(duration=np.maximum(jobs.duration + jobs.startup - means, 0))
    graphs = Graphs(history, staged)
    cohorts = graphs.cohorts()  # Those that arrive come first.
    arriving = [each.runs for each in cohorts if not each.is_inner]
    traffic = list(map(or_, arrivals_of(replay, arriving), _tenants(history, arriving)))
    names: list[str] = []
    for outlines in graphs.outlines(cohorts, every_op):
        names = names or _names(history, cohorts, outlines)  # The same for every candidate.
        inner, tried = _inner_runs(history, cohorts, names), None
        # A curve can pass for the durations and yet have too long a tail, which samples cannot.
        for curves in (True, False):
            workloads = {}
            for name, cohort, families in zip(names, cohorts, outlines, strict=True):
                unscaled, scale = _scale(history, families)
                ops = {f.label: OpKeys(unscaled, f, inner).all(staged, curves) for f in families}
                workloads[name] = _run_settings(history, cohort) | stated(scale=scale, ops=ops)
            for name, keys in zip(names, traffic, strict=False):
                workloads[name] |= keys
            if workloads != tried:
                runs, tried = dict(zip(names, arriving, strict=False)), workloads
                yield Formulas(_document(replay, workloads), runs)


def _document(replay: Replay, workloads: dict[str, Keys]) -> Keys:
    use_can_grow = any("recorded_rate" in keys for keys in workloads.values())
    ports = {
        name: _port_keys(port, use_can_grow)
        for name, port in replay.ports.items()
        if name != OPEN and not (name == STAGING and port.built_in)
    }
    staging_ns = replay.staging_ns_per_gb
    top = stated(staging_per_gb=staging_ns and about(staging_ns), ports=ports)
    if len(workloads) > 1:
        return {"name": as_name(replay.history.name), **top, "workloads": workloads}
    [(name, keys)] = workloads.items()
    return {"name": name, **top, **keys}


def _port_keys(port: PortModel, use_can_grow: bool) -> Keys:
    """Those of the replay, as a person would write them."""
    written = {
        "overhead": port.overhead_ns and Noted(about(port.overhead.mean), "start-up, in a slot"),
        "rates": [
            stated(limit=r.limit, per=exactly(r.per_ns), reserve=r.reserve, burst=r.burst)
            | stated(unit=r.unit is not None and as_name(r.unit))
            for r in port.rates
        ],
        "slowdown": {str(n): four_figures(f) for n, f in zip(*port.slowdown or (), strict=True)},
        "recorded_use": use_can_grow and port.recorded_use,
    }
    return port_keys(port, {key: value or None for key, value in written.items()})


def _names(
    history: History, cohorts: Sequence[Cohort], outlines: Sequence[list[Family]]
) -> list[str]:
    """A graph with no name goes by its last op that needs a slot."""
    pools, labeller, names = history.jobs.pool, Labeller(), []
    for cohort, families in zip(cohorts, outlines, strict=True):
        last = ([each for each in families if pools.at(each.ops[0]) != OPEN] or families)[-1]
        names.append(labeller.take(as_name(cohort.name or last.label)))
    return names


def _inner_runs(history: History, cohorts: Sequence[Cohort], names: Sequence[str]) -> RunsByAttempt:
    inner = (each for each in zip(cohorts, names, strict=True) if each[0].is_inner)
    by_row = defaultdict(list)
    for run, name in sorted((run, name) for cohort, name in inner for run in cohort.runs.tolist()):
        succeeded = history.settings.get(run, RunSettings()).succeeded
        by_row[int(history.runs.outer[run])].append((name, succeeded))
    return dict(by_row)


def _scale(history: History, families: Sequence[Family]) -> tuple[History, Noted | None]:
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
        return history, None
    durations = jobs.duration[rows].astype(np.float64)
    logs = np.log(durations) - means_by(kinds, np.log(durations))
    of_run = means_by(runs, logs)
    rests = logs - of_run
    within = rests @ rests / (len(rows) - len(firsts))
    shared = of_run.var() - within * len(firsts) / len(rows)
    if shared < _LEAST_SCALE**2 or not differ_by(runs, logs):
        return history, None
    scales = np.exp(of_run[firsts] * np.sqrt(shared / of_run[firsts].var()))
    wanted = (means_by(kinds, logs**2) - shared).clip(0)
    rests = np.exp(rests * np.sqrt(wanted / np.maximum(means_by(kinds, rests**2), 1e-12)))
    unscaled = (means_by(kinds, durations) * rests / means_by(kinds, rests)).round()
    scale = Noted(
        distribution_of(scales / scales.mean(), four_figures), "a run's ops are slow together"
    )
    return history.with_cells(rows, duration=unscaled), scale


def _run_settings(history: History, cohort: Cohort) -> Keys:
    """What only our own traces have. Where runs differ, the commonest setting wins."""
    if not history.settings:
        return {}
    jobs, runs = (
        history.jobs,
        [history.settings.get(n, RunSettings()) for n in cohort.runs.tolist()],
    )
    on_fault, undo = commonest(run.on_fault for run in runs), commonest(run.undo for run in runs)
    # Those of inner runs vary if they are inherited, which the model does too.
    deadline_ns, count = Counter(run.deadline_ns for run in runs).most_common(1)[0]
    paused = [run for run in runs if run.pause_for_ns or run.on_pause == "abandon"]
    keys = stated(
        on_fault=on_fault != "squash" and on_fault,
        window=commonest(run.window for run in runs),
        deadline=deadline_ns is not None and 2 * count > len(runs) and exactly(deadline_ns),
        pause_for=paused and distribution_of([run.pause_for_ns for run in paused]),
        on_pause=paused and commonest(run.on_pause for run in paused) == "abandon" and "abandon",
    )
    if undo:
        timeout = undo.timeout_ns and exactly(undo.timeout_ns)
        keys["undo"] = stated(parallel=undo.parallel, retry=retry_keys(undo.retry), timeout=timeout)
    if on_fault == "suspend":
        given_up = [run.stalls for run in runs if run.on_fault == on_fault and not run.succeeded]
        most = commonest(given_up or [max(DEFAULT_RESUMES, *(run.stalls for run in runs))])
        keys["max_resumes"] = min(most, MAX_ATTEMPTS)
    aborts = [run.abort_at_ns for run in runs if run.abort_at_ns is not None]
    others = history.runs.wall[cohort.runs][[run.abort_at_ns is None for run in runs]]
    if aborts and max([*aborts, *others]) <= 1.1 * min(aborts):  # All came at one time.
        keys["abort_at"] = about(float(np.median(aborts)))
    # Runs that were shed or ran out of time stay misses.
    cut_short = set(jobs.run[np.isin(jobs.ending, [Ending.TIMED_OUT, Ending.GAVE_UP])].tolist())
    failed = (n for n, run in zip(cohort.runs.tolist(), runs, strict=True) if not run.succeeded)
    walls, deadline = history.runs.wall, deadline_ns or np.inf
    if not cohort.is_inner and any(n not in cut_short and walls[n] < deadline for n in failed):
        keys["as_recorded"] = Noted(True, "a run whose work fails takes its time, and is no miss")
    return keys


def _tenants(history: History, workloads: Sequence[Ints]) -> Iterator[Keys]:
    """The share of each workload's runs by key. Keys that are large in none are lumped together."""
    keys = history.runs.key
    tallies = [Counter(keys[runs].tolist()) for runs in workloads]
    large = {""}
    for tally in tallies:
        least = max(_LARGE_SHARE * tally.total(), min(_A_FEW, tally.total()))
        large |= {key for key, count in tally.items() if count >= least}
    for runs, tally in zip(workloads, tallies, strict=True):
        # The hashed keys are in no order, so they come in spells only if the keys do.
        if come_in_spells(keys[runs].ranks() * 2_654_435_761 % 2**32):
            raise NoFormula("runs with one key come in spells")
        named = ((key or "no key", count) for key, count in tally.most_common() if key in large)
        tenants: Keys = {as_name(key): four_figures(count / len(runs)) for key, count in named}
        if small := [count for key, count in tally.items() if key not in large]:
            tenants["other keys"] = {
                "share": four_figures(sum(small) / len(runs)),
                "keys": len(small),
            }
        yield {} if tally.keys() == {""} else {"tenants": tenants}
