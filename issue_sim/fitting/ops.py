"""The keys of one op of the model, from what its family did."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from issue_sim.errors import MAX_ATTEMPTS, MAX_COUNT
from issue_sim.fitting.distributions import (
    NoFormula,
    censored_lognormal,
    come_in_spells,
    differ_by,
    distribution_of,
    distribution_of_counts,
)
from issue_sim.fitting.document import Keys, Noted, about, as_name, exactly, four_figures, stated
from issue_sim.fitting.families import NO_DETAIL, Family
from issue_sim.formatting import counted
from issue_sim.history.records import UNKNOWN, Ending, History, means_by
from issue_sim.model import Effect, Floats
from issue_spec.limits import RetryPolicy

Value = TypeVar("Value", bound=Hashable)

# By the row of an attempt, the workload of each run inside it and whether that run succeeded.
RunsByAttempt = Mapping[int, list[tuple[str, bool]]]

_LONGEST_TURN = 12  # inner runs
_NEVER = 1e-6  # as a chance


def commonest(values: Iterable[Value]) -> Value:
    """Of those that are equally common, the first."""
    return Counter(values).most_common(1)[0][0]


def retry_keys(retry: RetryPolicy | None) -> Keys:
    """Without those that have their default."""
    keys: Keys = {"attempts": min(retry.attempts, MAX_ATTEMPTS)} if retry else {}
    if retry and retry.backoff_ns:
        longest = retry.max_backoff_ns is not None and exactly(retry.max_backoff_ns)
        keys |= stated(backoff=exactly(retry.backoff_ns), max_backoff=longest, jitter=retry.jitter)
        if retry.factor != RetryPolicy(1).factor:
            keys["factor"] = retry.factor
    return keys


class OpKeys:
    """The `rows` of a family that are attempts at work, and how each counts as having ended."""

    def __init__(self, history: History, family: Family, inner: RunsByAttempt) -> None:
        self.history, self.family, self.inner = history, family, inner
        jobs, first = history.jobs, family.ops[0]
        self.pools = [jobs.pool.at(first), *history.other_pools.get(first, ())]
        self.is_ours = history.pools[self.pools[0]].exact
        self.terms = commonest(history.details.get(n, NO_DETAIL).terms for n in family.ops.tolist())
        endings = jobs.ending[family.rows]
        worked = endings <= Ending.TIMED_OUT
        if self.is_ours:  # What never ran tells nothing of durations.
            worked &= endings != Ending.GAVE_UP
        self.rows, self.places = family.rows[worked], family.places[worked]
        self.durations = jobs.duration[self.rows].astype(np.float64)
        self.retries = self.rows[jobs.retry_of[self.rows] >= 0]
        rows = self.rows.tolist() if self.is_ours else []
        self.details = [history.details.get(row, NO_DETAIL) for row in rows]
        firsts = family.rows[jobs.retry_of[family.rows] < 0].tolist() if history.details else []
        self.first_details = [history.details.get(row, NO_DETAIL) for row in firsts]
        # The replay has given an attempt that was cut short the length of a whole one.
        self.endings = np.where(endings == Ending.CANCELLED, Ending.FINISHED, endings)[worked]
        if not self.is_ours:
            # Another engine's job took the time that it took, and fails only if it was retried.
            retried = np.isin(self.rows, jobs.retry_of[self.retries])
            self.endings = np.where(retried, Ending.FAILED, Ending.FINISHED)
        for n, row in enumerate(rows):
            # The model plays the runs inside an attempt, and they fail it or use up its time.
            own_fault = row in inner and all(succeeded for _, succeeded in inner[row])
            if row in inner and not (own_fault and self.endings[n] == Ending.FAILED):
                self.endings[n] = Ending.FINISHED

    def all(self, staged: bool, curves: bool) -> Keys:
        """Input counts only if it is `staged`. Without `curves`, durations are samples."""
        jobs, family, terms = self.history.jobs, self.family, self.terms
        keys = stated(**{key: [dep.label for dep in deps] for key, deps in family.links.items()})
        if "fallback" in keys:
            keys["fallback"] = keys["fallback"][0]
        keys["port"] = self.pools if self.pools[1:] else self.pools[0]
        keys |= self._width() | self._times(curves) | self._retry()
        keys |= self._spend() | self._effects() | self._inner_runs("count" in keys)
        wanted = [each.wanted for each in self.first_details if each.wanted is not None]
        if terms.conditional and wanted:
            keys["when"] = _share(sum(wanted), len(wanted), "time")
        claims = jobs.claim[self.rows if len(self.rows) else family.ops]
        return keys | stated(
            slots=claims.max() > 1 and distribution_of_counts(claims),
            priority=int(np.median(jobs.priority[family.ops])),
            timeout=terms.timeout_ns and exactly(terms.timeout_ns),
            max_wait=terms.max_wait_ns is not None and exactly(terms.max_wait_ns),
            always=terms.always,
            batch=self._batch(),
            input_bytes=staged and round(jobs.input_bytes[family.ops].mean()),
        )

    def _width(self) -> Keys:
        """An op that some runs lack is a fan-out that is at times empty, and passes order on."""
        family, fan_out = self.family, self.terms.fan_out
        keys: Keys = {"copies": int(family.widths[0])} if family.needs_copies else {}
        counts = family.widths.tolist()
        if fan_out:
            children = Counter(each.parent for each in self.first_details)
            listed = family.ops[self.history.jobs.ending[family.ops] == Ending.NO_WORK]
            counts = [children[op] for op in listed.tolist()] or [0]
        elif family.needs_copies or (max(counts) == 1 and not family.absent):
            return keys
        keys["count"] = distribution_of_counts(counts + [0] * family.absent)
        return keys | stated(tolerant=fan_out == "tolerant")

    def _times(self, curves: bool) -> Keys:
        """How long attempts take, and how often they fail or hang."""
        endings, timeout = self.endings, self.terms.timeout_ns or math.inf
        returned, failed = (self.durations[endings == e] for e in (Ending.FINISHED, Ending.FAILED))
        timed_out, ended = int(np.sum(endings == Ending.TIMED_OUT)), len(returned) + len(failed)
        keys: Keys = {}
        tail = None
        if not ended:
            longest = self.durations.max(initial=0)
            keys["duration"] = Noted(about(longest), "a guess: no attempt ran to its end")
        elif len(endings) == 1:  # Rounding could change which of two ops ends first.
            keys["duration"] = exactly(float(f"{self.durations[0]:.7g}"))
        else:
            whole, weights = returned if len(returned) else failed, None
            if timed_out:
                tail = censored_lognormal(whole, timeout, timed_out)
            elif (weights := self._weights(returned)) is not None:
                factors = weights[self.places[endings == Ending.FINISHED]]
                whole = returned[factors > 0] / factors[factors > 0]
            duration = tail or distribution_of(whole, below=timeout if curves else 0)
            keys["duration"] = Noted(duration, f"from {counted(len(whole), 'attempt')}")
            if weights is not None:
                written = list(map(four_figures, weights))
                keys["weights"] = Noted(written, "each one's time over the mean")
        if len(failed):
            keys["fails"] = _share(len(failed), ended, "attempt")
            in_time = endings != Ending.TIMED_OUT
            if differ_by(endings[in_time], self.durations[in_time]):
                keys["fails_after"] = distribution_of(failed, below=timeout)
        if timed_out and not tail:
            keys["times_out"] = _share(timed_out, ended + timed_out, "attempt")
        return keys

    def _weights(self, durations: Floats) -> Floats | None:
        """If the same child or copy is always the slow one, random draws would blur that."""
        places = self.places[self.endings == Ending.FINISHED]
        tally = np.bincount(places, minlength=self.places.max() + 1)
        firsts = np.bincount(self.places[self.history.jobs.retry_of[self.rows] < 0])
        if len(tally) < 2 or not tally.all() or np.ptp(firsts):
            return None
        means = np.bincount(places, durations) / tally
        if (self.terms.fan_out and self.family.needs_copies) or np.ptp(means) <= means.mean() / 100:
            return None
        # With one value for each place there is no telling, and they are taken to differ.
        within = np.var(durations - means_by(places, durations))
        if within and not (means.var() > within / 10 and differ_by(places, durations)):
            return None
        return np.asarray(means / means.mean())

    def _retry(self) -> Keys:
        if self.is_ours or not len(self.retries):
            # A retry may be for some kinds of error only, and a trace does not say which.
            known = [each.retried for each in self.details if each.retried is not None]
            final = self.terms.retry and False in known
            not_retried = final and _share(known.count(False), len(known), "failure")
            return stated(retry=retry_keys(self.terms.retry), not_retried=not_retried)
        # Another engine's job gets the usual wait, and attempts enough that no run fails.
        jobs, again = self.history.jobs, self.retries
        before = jobs.ended[jobs.retry_of[again]]
        after = np.where(jobs.queued[again] == UNKNOWN, jobs.started[again], jobs.queued[again])
        waits = (after - before)[(after != UNKNOWN) & (before != UNKNOWN)]
        attempts = math.ceil(math.log(_NEVER, len(again) / len(self.rows)))
        backoff_ns = max(0, int(np.median(waits))) if len(waits) else 0
        return {"retry": retry_keys(RetryPolicy(attempts, backoff_ns, factor=1))}

    def _batch(self) -> Keys | None:
        if not (batch := self.terms.batch):
            return None
        item_ns = max((each.item_ns for each in self.details), default=0)
        return stated(
            size=min(batch.size, MAX_COUNT),
            max_wait=exactly(batch.max_wait_ns),
            per_item=item_ns and about(item_ns),
            max_spend={as_name(unit): most for unit, most in batch.max_spend},
            name=as_name(f"{batch.name} {batch.serial}" if batch.serial else batch.name),
        )

    def _spend(self) -> Keys:
        """What was reserved and, where the work corrected that, what was spent."""
        history, spend, spent = self.history, {}, {}
        rates = [rate for pool in self.pools for rate in history.pools[pool].rates]
        corrected = {unit for each in self.details for unit in each.used or ()}
        for unit in sorted({*history.spend, *corrected}):
            reserved = history.spend[unit][self.rows] if unit in history.spend else 0 * self.rows
            if come_in_spells(reserved):
                raise NoFormula(f"ops that spend many {unit} come in spells")
            if reserved.any():
                # A claim over a rate's limit would fault its op.
                limits = (rate.burst or rate.limit for rate in rates if rate.unit == unit)
                most = max(min(limits, default=math.inf), reserved.max())
                spend[as_name(unit)] = distribution_of(reserved, partial(_at_most, most), most)
            if unit in corrected:
                pairs = zip(self.details, reserved.tolist(), strict=True)
                used = [(each.used or {}).get(unit, own) for each, own in pairs]
                spent[as_name(unit)] = distribution_of(used, four_figures)
        return stated(spend=spend, spent=spent)

    def _effects(self) -> Keys:
        """What the attempts that returned left behind: effects, an undo or a pause."""
        pairs = zip(self.details, self.endings.tolist(), strict=False)
        returned = [each for each, ending in pairs if ending == Ending.FINISHED]
        count = round(sum(len(each.effects) for each in returned) / max(1, len(returned)))
        seen = ([r.effects[n] for r in returned if n < len(r.effects)] for n in range(count))
        pauses = 2 * sum(each.pauses for each in returned) > len(returned)
        keys = stated(effects=list(map(_effect, seen)), pauses=pauses)
        if self.terms.undo:
            undo = _effect([each.undo for each in self.details if each.undo])
            time = undo.get("compensate", Noted("0s", "a guess: nothing was undone"))
            keys |= stated(undo=time, undo_fails=undo.get("chance"))
        return keys

    def _inner_runs(self, has_count: bool) -> Keys:
        """If the op has a count, `tolerant` is about its children and cannot be said of runs."""
        rows = self.rows.tolist() if self.inner else []
        names = [[name for name, _ in self.inner.get(row, ())] for row in rows]
        if not any(names):
            return {}
        turn = _turn(names)
        # Rounded so that the total stays right, where the runs are no whole number of turns.
        turns = np.diff((np.cumsum([0, *map(len, names)]) / len(turn)).round())
        returned = self.history.jobs.ending[self.rows] == Ending.FINISHED
        count = distribution_of_counts(turns[returned] if returned.any() else turns)
        keys: Keys = {"run": turn if turn[1:] else turn[0]}
        if count != 1:
            keys["turns"] = count
        if (window := max(each.window for each in self.details)) > 1:
            keys["window"] = window
            ordered = (each.ordered for each, own in zip(self.details, names, strict=True) if own)
            if all(ordered) and max(map(len, names)) > 2 * window:
                keys["ordered"] = Noted(True, "check this: equally long runs look ordered")
        return keys | stated(tolerant=not has_count and any(d.tolerant for d in self.details))


def _turn(rows: Sequence[list[str]]) -> list[str]:
    """The shortest list of workloads that all rows repeat."""
    longest = max(rows, key=len)
    for length in range(1, min(len(longest), _LONGEST_TURN) + 1):
        if all(name == longest[n % length] for row in rows for n, name in enumerate(row)):
            return longest[:length]
    raise NoFormula("nested runs come in no one order")


def _effect(observed: Sequence[Effect]) -> Keys:
    """A stage that took no time was not reached. A failed prepare counts as a failed attempt."""
    commits = [each for each in observed if each.commit_ns or each.fails == "commit"]
    compensations = [call for each in observed for call in each.compensations]
    times = {
        "prepare": [each.prepare_ns for each in observed],
        "commit": [each.commit_ns for each in commits],
        "compensate": [call.duration_ns for call in compensations],
    }
    keys = {stage: distribution_of(ns) for stage, ns in times.items() if any(ns)}
    if failures := sum(each.fails == "commit" for each in commits):
        calls = len(commits if any(times["commit"]) else observed)
        return keys | {"fails": "commit", "chance": four_figures(failures / calls)}
    if failures := sum(call.fails for call in compensations):
        return keys | {"fails": "compensate", "chance": four_figures(failures / len(compensations))}
    return keys


def _share(count: int, total: int, noun: str) -> Noted:
    return Noted(four_figures(count / total), f"{count:,} of {counted(total, noun)}")


def _at_most(most: float, amount: float) -> float:
    return min(four_figures(amount), float(most))
