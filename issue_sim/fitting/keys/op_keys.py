"""The keys of one op of the model, from what its family did."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from issue_sim.fitting.document import Noted, Table, about, as_name, exactly, figure, three_figures
from issue_sim.fitting.graphs.families import MOST_LISTED, Family
from issue_sim.fitting.keys.distributions import (
    allowing_for,
    differ,
    distribution_of,
    distribution_of_counts,
    tail_past,
    weights_of,
)
from issue_sim.fitting.keys.inner_runs import inner_keys
from issue_sim.fitting.records.observed import (
    ObservedEffect,
    ObservedRun,
    ObservedTry,
    ObservedWork,
    commonest,
)
from issue_sim.measure.formatting import counted
from issue_sim.model.limits import MAX_ATTEMPTS, MAX_COUNT
from issue_sim.model.script import PortScript, Stage
from issue_spec.limits import RateLimit, RetryPolicy, Terms

_STAGES: tuple[Stage, ...] = ("prepare", "commit", "compensate")

# By what there is to say, the labels of the ops that it is said of.
Remarks = dict[str, list[str]]


class Context(NamedTuple):
    """What an op's keys depend on in the rest of the model. `workloads` names each inner run's."""

    ports: Mapping[str, PortScript]
    staged: bool
    workloads: Mapping[ObservedRun, str]
    remarks: Remarks


def op_keys(family: Family, runs: Sequence[ObservedRun], context: Context) -> Table:
    """`runs` are all that the workload describes, those without this family too."""
    ports, staged, workloads, remarks = context
    ops = family.ops
    works = [work for op in ops for work in op.works or ()]
    port, terms = ops[0].port, commonest(op.terms for op in ops)
    keys = _deps(family)
    keys["port"] = list(map(as_name, ops[0].ports)) if ops[0].other_ports else as_name(port)
    keys |= _width(family, runs, terms)
    weights = _weights(family, terms) if keys.keys() & {"count", "copies"} else None
    keys |= _attempts(works, weights, terms.timeout_ns)
    tries = [one for work in works for one in work.tries]
    inner, in_order = inner_keys(tries, workloads, "count" in keys)
    keys |= inner | _terms(terms) | _batch(terms, tries) | _not_retried(works) | _when(works)
    keys |= _spend(works, [rate for name in ops[0].ports for rate in ports[name].rates])
    if terms.undo:
        keys |= _undo([work.undo for work in works if work.undo])
    returned = [work for work in works if work.duration_ns is not None]
    if effects := _effects(returned, works):
        keys["effects"] = effects
    pausing = sum(work.pauses for work in returned)
    if 2 * pausing > len(returned):
        keys["pauses"] = True
    if staged and any(op.input_bytes for op in ops):
        keys["input_bytes"] = round(three_figures(fmean(op.input_bytes for op in ops)))

    options = {replace(each, spends=False) for each in {op.terms for op in ops if op.works}}
    endings = set(map(_own_ending, tries))
    for holds, remark in (
        (not endings - {"aborted"}, "No attempt ran to its end, so the duration is a guess"),
        (not in_order, "The runs inside came in no one order, and only their mix is kept"),
        (
            terms.undo and not any("compensate" in (work.undo or ()) for work in works),
            "Nothing was undone, so undoing takes no time in the model",
        ),
        (len(options) > 1, "Options varied; the commonest are kept"),
        (
            0 < pausing < len(returned),
            "A pause was asked for only at times; the usual case is kept",
        ),
        (len({len(w.effects) for w in returned}) > 1, "The number of effects varied; it is fixed"),
    ):
        if holds:
            remarks.setdefault(remark, []).append(family.label)
    return keys


def _deps(family: Family) -> Table:
    fallback = family.fallback
    deps = [dep for dep in family.deps if dep is not fallback]
    lists = {
        "deps": [dep for dep in deps if not family.comes_after(dep)],
        "after": [dep for dep in deps if family.comes_after(dep)],
        "paired_deps": family.paired_deps,
    }
    keys: Table = {key: [dep.label for dep in each] for key, each in lists.items() if each}
    return {**keys, "fallback": fallback.label} if fallback else keys


def _width(family: Family, runs: Sequence[ObservedRun], terms: Terms) -> Table:
    keys: Table = {"copies": family.width} if family.needs_copies else {}
    if not family.is_counted(runs):
        return keys
    absent = [0] * family.absences(runs)
    if terms.fan_out:
        counts = [len(op.works) for op in family.ops if op.works is not None] + absent or [0]
    else:
        counts = [*map(len, family.members.values()), *absent]
    count = distribution_of_counts(counts).written(round)
    if absent:
        count = Noted(count, f"in {len(family.members):,} of {len(runs):,} runs")
    return {**keys, "count": count, **({"tolerant": True} if terms.fan_out == "tolerant" else {})}


def _weights(family: Family, terms: Terms) -> list[float] | None:
    """If the same child or copy is always the slow one, random draws would blur that."""
    rows = [
        [work for op in members for work in run.ops[op].works or ()]
        for run, members in family.members.items()
    ]
    if len({len(row) for row in rows}) > 1 or not 1 < len(rows[0]) <= MOST_LISTED:
        return None
    if terms.fan_out and family.width > 1:
        return None
    if len(rows) == 1 and (terms.fan_out or len(next(iter(family.members)).ops) > MOST_LISTED):
        return None
    if any(one.ending == "timed_out" for row in rows for work in row for one in work.tries):
        return None
    positions = zip(*rows, strict=True)
    return weights_of(
        [[w.duration_ns for w in each if w.duration_ns is not None] for each in positions]
    )


def _attempts(
    works: Sequence[ObservedWork], weights: list[float] | None, timeout: int | None
) -> Table:
    """How long attempts take and how they end. Only those that returned give a duration."""
    times: dict[str, list[float]] = defaultdict(list)
    weighted: dict[str, list[float]] = defaultdict(list)
    for index, work in enumerate(works):
        weight = weights[index % len(weights)] if weights else 1
        for one in work.tries:
            times[ending := _own_ending(one)].append(one.duration_ns)
            if weight:
                weighted[ending].append(one.duration_ns / weight)
    returned, failed, timed_out = (len(times[end]) for end in ("returned", "failed", "timed_out"))
    keys: Table = {}
    if returned or failed:
        whole = allowing_for(weighted["aborted"], weighted["returned"] or weighted["failed"])
        tail = tail_past(timeout, timed_out, whole) if timeout and timed_out else None
        distribution = tail or distribution_of(whole, timeout or math.inf)
        source = f"from {counted(len(whole), 'attempt')}"
        source += f", and {timed_out:,} that timed out" if tail else ""
        keys["duration"] = Noted(distribution.written(about), source)
    else:
        tail, longest = None, max([0, *times["aborted"], *times["timed_out"]])
        keys["duration"] = Noted(about(longest), "at least: no attempt ran to its end")
    if weights:
        keys["weights"] = Noted(weights, "each one's time, over the mean")
    if failed:
        keys["fails"] = _chance(failed, returned + failed)
        if returned and differ(times["failed"], times["returned"]):
            # The shape of what takes so little of the time is not worth the reading.
            slight = sum(times["failed"]) < sum(times["returned"]) / 20
            values = [fmean(times["failed"])] if slight else times["failed"]
            keys["fails_after"] = distribution_of(values, timeout or math.inf).written(about)
    if timeout and timed_out and not tail:
        keys["times_out"] = _chance(timed_out, returned + failed + timed_out)
    return keys


def _own_ending(one: ObservedTry) -> str:
    """The model plays the runs inside an attempt, and they fail it or use up its time again."""
    if one.inner and (one.ending != "failed" or not all(run.succeeded for run in one.inner)):
        return "returned"
    return one.ending


def _when(works: Sequence[ObservedWork]) -> Table:
    if not (answers := [work.wanted for work in works if work.wanted is not None]):
        return {}
    comment = f"skipped {answers.count(False):,} of {counted(len(answers), 'time')}"
    return {"when": Noted(figure(fmean(answers)), comment)}


def _batch(terms: Terms, tries: Sequence[ObservedTry]) -> Table:
    if not (batch := terms.batch):
        return {}
    keys: Table = {"size": min(batch.size, MAX_COUNT), "max_wait": exactly(batch.max_wait_ns)}
    if item_ns := max((one.item_ns for one in tries), default=0):
        keys["per_item"] = about(item_ns)
    name = f"{batch.name} {batch.serial}" if batch.serial else batch.name
    return {"batch": {**keys, "name": as_name(name)}}


def _undo(observed: Sequence[ObservedEffect]) -> Table:
    effect = _effect(observed)
    keys = {"undo": effect.get("compensate", "0s")}
    return {**keys, "undo_fails": effect["chance"]} if "fails" in effect else keys


def _chance(count: int, attempts: int) -> Noted:
    return Noted(figure(count / attempts), f"{count:,} of {counted(attempts, 'attempt')}")


def _not_retried(works: Sequence[ObservedWork]) -> Table:
    """A retry may be for some kinds of error only, and a trace does not say which."""
    known = [one.retried for work in works for one in work.tries if one.retried is not None]
    if not (final := known.count(False)):
        return {}
    comment = f"{final:,} of {counted(len(known), 'failure')} with attempts left"
    return {"not_retried": Noted(figure(final / len(known)), comment)}


def _terms(terms: Terms) -> Table:
    keys: Table = {
        "slots": terms.slots if terms.slots > 1 else None,
        "priority": terms.priority,
        "timeout": terms.timeout_ns and exactly(terms.timeout_ns),
        "max_wait": terms.max_wait_ns is not None and exactly(terms.max_wait_ns),
        "retry": terms.retry and retry_keys(terms.retry),
        "always": terms.always,
    }
    return {key: value for key, value in keys.items() if value}


def retry_keys(retry: RetryPolicy) -> Table:
    """Without those that have their default."""
    keys: Table = {"attempts": min(retry.attempts, MAX_ATTEMPTS)}
    if retry.backoff_ns:
        keys["backoff"] = exactly(retry.backoff_ns)
        if retry.factor != RetryPolicy(1).factor:
            keys["factor"] = retry.factor
        if retry.max_backoff_ns is not None:
            keys["max_backoff"] = exactly(retry.max_backoff_ns)
        if retry.jitter:
            keys["jitter"] = retry.jitter
    return keys


def _spend(works: Sequence[ObservedWork], rates: Sequence[RateLimit]) -> Table:
    """The true amounts, where the work gave them. A unit that no rate names changes nothing."""
    spends = [work.spend or {} for work in works if work.tries]
    amounts = {}
    for unit in dict.fromkeys(unit for spend in spends for unit in spend):
        limits = [rate.limit for rate in rates if rate.unit == unit]
        if limits or not any(rate.unit for rate in rates):
            most = min(limits, default=math.inf)  # A larger claim would fault its op.
            spent = [min(spend.get(unit, 0), most) for spend in spends]
            amounts[as_name(unit)] = distribution_of(spent, most).written(partial(_at_most, most))
    return {"spend": amounts} if amounts else {}


def _at_most(most: float, amount: float) -> float:
    return min(figure(amount), most)


def _effects(returned: Sequence[ObservedWork], works: Sequence[ObservedWork]) -> list[Table]:
    count = round(fmean(len(work.effects) for work in returned)) if returned else 0
    return [_effect([w.effects[n] for w in works if n < len(w.effects)]) for n in range(count)]


def _effect(observed: Sequence[ObservedEffect]) -> Table:
    """A failed prepare fails its attempt, and is counted there."""
    calls = {
        stage: [call for each in observed for call in each.get(stage, ())] for stage in _STAGES
    }
    keys: Table = {
        stage: distribution_of(times).written(about)
        for stage in _STAGES
        if any(times := [ns for ns, _ in calls[stage]])
    }
    for stage in _STAGES[1:]:
        if failures := sum(not ok for _, ok in calls[stage]):
            return {**keys, "fails": stage, "chance": figure(failures / len(calls[stage]))}
    return keys
