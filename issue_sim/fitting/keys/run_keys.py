"""The run settings of one workload of the model."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import median

from issue_sim.fitting.document import Noted, Table, about, as_name, exactly, figure
from issue_sim.fitting.keys.distributions import distribution_of
from issue_sim.fitting.keys.op_keys import retry_keys
from issue_sim.fitting.records.observed import Runs, commonest
from issue_sim.measure.formatting import counted
from issue_sim.model.limits import MAX_ATTEMPTS
from issue_sim.model.schema import DEFAULT_RESUMES

_LARGE_SHARE = 0.05  # A key with so many of a workload's runs, and more than a few, is named.
_A_FEW = 3
_OTHERS = "other keys"


def run_keys(runs: Runs, notes: list[str]) -> Table:
    """What holds for all of a run. Where runs differ, that is the commonest."""
    keys: Table = {}
    if (on_fault := commonest(run.on_fault for run in runs)) != "squash":
        keys["on_fault"] = on_fault
    if window := commonest(run.window for run in runs):
        keys["window"] = window
    keys |= _abort(runs, notes) | _suspensions(runs)
    if undo := commonest(run.undo for run in runs):
        settings = {
            "parallel": undo.parallel,
            "retry": undo.retry and retry_keys(undo.retry),
            "timeout": undo.timeout_ns and exactly(undo.timeout_ns),
        }
        keys["undo"] = {key: value for key, value in settings.items() if value}
    return keys


def deadline_keys(runs: Runs, notes: list[str], *, inner: bool) -> Table:
    """The deadlines of `inner` runs vary if they are inherited, which the model does too."""
    deadlines = Counter(run.deadline_ns for run in runs)
    usual, count = deadlines.most_common(1)[0]
    if 2 * count <= len(runs):
        if inner:
            return {}
        ordered = sorted(deadlines.elements(), key=lambda ns: float("inf") if ns is None else ns)
        usual = ordered[len(ordered) // 2]
    if len(deadlines) > 1 and not inner:
        notes.append("Deadlines differed between runs, and the model has the middle one.")
    return {} if usual is None else {"deadline": exactly(usual)}


def large_keys(workloads: Sequence[Runs]) -> set[str | None]:
    """The keys that get a tenant of their own, in every workload that has them."""
    return {
        key
        for runs in workloads
        for key, count in Counter(run.key for run in runs).items()
        if count >= max(_LARGE_SHARE * len(runs), min(_A_FEW, len(runs))) or key is None
    }


def tenant_keys(runs: Runs, large: Collection[str | None], notes: list[str]) -> Table:
    """Each large key's share of the runs, and the share that the small ones have between them."""
    tally = Counter(run.key for run in runs)
    if tally.keys() == {None}:
        return {}
    tenants: Table = {
        "no key" if key is None else as_name(key): figure(count / len(runs))
        for key, count in tally.most_common()
        if key in large
    }
    if small := [count for key, count in tally.items() if key not in large]:
        tenants[_OTHERS] = {"share": figure(sum(small) / len(runs)), "keys": len(small)}
    repeats = sum(earlier.key == later.key for earlier, later in pairwise(runs)) / len(runs)
    by_chance = sum(count**2 for count in tally.values()) / len(runs) ** 2
    if repeats > by_chance + max(0.1, 2 / len(runs) ** 0.5):
        notes.append(
            "Runs with one key came in spells, but the model mixes the keys at random. It will"
            " understate how long a key waits behind itself."
        )
    return {"tenants": tenants}


def _suspensions(runs: Runs) -> Table:
    if not (suspensions := [ns for run in runs for ns in run.suspensions_ns]):
        return {}
    keys: Table = {"pause_for": distribution_of(suspensions).written(about)}
    if stalled := [run for run in runs if run.stalls]:
        given_up = [run.stalls - 1 for run in stalled if run.abandoned]
        most = (
            commonest(given_up) if given_up else max(DEFAULT_RESUMES, *(r.stalls for r in stalled))
        )
        if most != DEFAULT_RESUMES:
            keys["max_resumes"] = min(most, MAX_ATTEMPTS)
    elif commonest(run.abandoned for run in runs if run.suspensions_ns):
        keys["on_pause"] = "abandon"
    return keys


def _abort(runs: Runs, notes: list[str]) -> Table:
    """Aborts that all came at one time, which no other run outlasted."""
    aborts = [run.aborted_ns for run in runs if run.aborted_ns is not None]
    if not aborts:
        return {}
    others = [run.wall_ns or 0 for run in runs if run.aborted_ns is None]
    if len(aborts) > 1 and max([*aborts, *others]) <= 1.1 * min(aborts):
        comment = f"{len(aborts):,} of {len(runs):,} runs were aborted then"
        return {"abort_at": Noted(about(median(aborts)), comment)}
    notes.append(f"Left out: the aborts of {counted(len(aborts), 'run')}, at no set time.")
    return {}
