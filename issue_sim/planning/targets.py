"""Targets such as `p95<=20m`: reading them, and judging run times or waits against them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf, nextafter
from statistics import NormalDist

from issue_sim.errors import InputError, placing, quoted, unknown
from issue_sim.measure import Batches, Control, Measurement
from issue_sim.model import Model, parse_duration
from issue_sim.results import SURE, Interval, Target, Verdict
from issue_spec.limits import NS_PER_SECOND

# A verdict is looked at again and again as replications come in, so each look may risk little.
# Replications that missed the rare long queues look both better and surer, so a pass risks least.
_RISK, _RISK_OF_A_PASS = 0.01, 0.0025
_USUAL_TAIL = 0.05
_SHARES_TOLERATE = 5  # times what run times do, since a share moves that much more with the size
_LONGEST_TEXT = 1_000
_COMPARISON = re.compile(r"(<=|=<|\N{LESS-THAN OR EQUAL TO}|<)")
_PERCENTILE = re.compile(r"p([0-9]{1,3}(?:\.[0-9]{1,6})?)")
_WAIT = re.compile(r"(?:(.*)\.)?\s*wait\s*\.([^.]*(?:\.[0-9]+)?)", re.IGNORECASE | re.DOTALL)
_SHARE = re.compile(r"([0-9]*\.?[0-9]+)\s*(%?)")
_NAMED = ("mean", "max", "shed")
_SYNONYMS = {"median": "p50", "average": "mean", "avg": "mean", "p100": "max"}
_HOW = "write one like 'p95<=20m' or 'wait.mean<=90s', in quotes so that the shell leaves < alone"


def parse_target(text: str) -> Target:
    """`[WORKLOAD:][[PORT.]wait.]STATISTIC<=DURATION`, or `[WORKLOAD:]shed<=SHARE`."""
    *before, limit = _COMPARISON.split(text[:_LONGEST_TEXT])
    if not before or len(text) > _LONGEST_TEXT:
        raise InputError(f"a target is an upper limit on run times or waits; {_HOW}")
    whose, _, figure = "".join(before[:-1]).rpartition(":")
    wait = _WAIT.fullmatch(figure.strip())
    statistic = _parse_statistic(wait[2] if wait else figure)
    if wait and statistic == "shed":
        raise InputError("runs are shed, and not waits: write 'shed<=1%'")
    return Target(
        statistic,
        _parse_share(limit) if statistic == "shed" else parse_duration(limit) / NS_PER_SECOND,
        workload=whose.strip() or None,
        strict=before[-1] == "<",
        text=text.strip(),
        wait=wait is not None,
        port=wait[1].strip() if wait and wait[1] else None,
    )


def _parse_statistic(text: str) -> str:
    statistic = text.strip().casefold()
    statistic = _SYNONYMS.get(statistic, statistic)
    percentile = _PERCENTILE.fullmatch(statistic)
    if statistic not in _NAMED and not (percentile and 0 < float(percentile[1]) <= 100):
        raise InputError(
            f"{quoted(statistic)} is not mean, max or a percentile such as p95 or p99.9, or shed;"
            " for waiting, write wait.p95 or PORT.wait.p95"
        )
    return statistic


def _parse_share(text: str) -> float:
    match = _SHARE.fullmatch(text.strip())
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) >= 1:
        raise InputError(f"{quoted(text.strip())} is no share below 100%, such as 1% or 0.01")
    return share


def targets_for(model: Model, texts: str | Iterable[str]) -> tuple[Target, ...]:
    """The targets, checked against the model's ports, workloads and tenants."""
    targets = []
    for text in [texts] if isinstance(texts, str) else texts:
        with placing(f"target {quoted(text)}"):
            targets.append(_with_owner(model, _with_port(model, parse_target(text))))
    return tuple(targets)


def _with_port(model: Model, target: Target) -> Target:
    """The target with its port checked. Colons in a port's name may have been misread."""
    if target.port is None:
        return target
    parts = [*(target.workload.split(":") if target.workload else ()), target.port]
    for cut in reversed(range(len(parts))):
        if (port := ":".join(parts[cut:])) in model.used_ports:
            return replace(target, workload=":".join(parts[:cut]) or None, port=port)
    if target.port in model.ports:
        raise InputError(f"no op uses the port {quoted(target.port)}")
    raise InputError(unknown("port", target.port, model.ports))


def _with_owner(model: Model, target: Target) -> Target:
    """The target with its prefix read as a workload, a tenant or `WORKLOAD:TENANT`, in turn."""
    if target.workload is None:
        return target
    workloads = [name for name in model.workload_names if name]
    meanings: dict[str, tuple[str | None, str | None]] = {
        n: (None, n) for n in model.tenants_of(None)
    }
    for name in workloads:
        if target.workload.startswith(f"{name}:"):
            meanings |= {f"{name}:{tenant}": (name, tenant) for tenant in model.tenants_of(name)}
    kind = "workload or tenant" if meanings else "workload"
    meanings |= {name: (name, None) for name in workloads}
    if target.workload not in meanings:
        cause = unknown(kind, target.workload, meanings)
        if model.traffic < 1 and not model.is_random:
            cause = f"among the runs that are left at {model.traffic:g} times the traffic, {cause}"
        raise InputError(cause)
    workload, tenant = meanings[target.workload]
    return replace(target, workload=workload, tenant=tenant)


def subject(target: Target) -> Target:
    """What the target limits. It is equal for targets that differ only in their limits."""
    return replace(target, limit=inf, strict=False, text="")


def times_of(target: Target, measurement: Measurement, control: Control | None = None) -> Batches:
    """The run times or the waits that the target is about."""
    if target.wait:
        return measurement.waits(target.port, target.workload, control, target.tenant)
    return measurement.of(target.workload, control, target.tenant)


def is_measured(target: Target, measurement: Measurement) -> bool:
    """Whether any of the runs or ops that the target is about were played."""
    try:
        times_of(target, measurement)
    except InputError:
        return False
    return True


def share_of(target: Target) -> float:
    """The share of runs that must succeed. For a mean or a maximum, one miss is too many."""
    return 1.0 if target.statistic in _NAMED else float(target.statistic[1:]) / 100


def value_of(target: Target, times: Batches) -> float:
    """The target's statistic, with a run that did not succeed counted as endless."""
    if target.statistic == "shed":
        return float(times.all.shed / times.all.count)
    if target.statistic == "mean":
        return inf if times.all.unsuccessful else times.all.mean
    return times.all.quantile(share_of(target), misses=True)


def allows(target: Target, value: float) -> bool:
    """Whether the statistic may have this value."""
    return value < target.limit if target.strict else value <= target.limit


def judge(target: Target, times: Batches, *, overloaded: bool) -> Verdict:
    """How these runs did against the target."""
    value = value_of(target, times)
    if overloaded:
        return Verdict(target, value, None, met=False)
    interval = None if value == inf else _interval(target, times, value)
    chance = _chance(target, times, target.limit)
    if chance is not None and interval and interval[0] < target.limit < interval[1]:
        chance = _no_surer_than(interval, value, target.limit, chance)
    return Verdict(target, value, interval, allows(target, value), chance)


def _no_surer_than(interval: Interval, value: float, limit: float, chance: float) -> float:
    """The `chance`, moved towards a half if an interval that holds the limit shows more doubt."""
    end = interval[1] if value <= limit else interval[0]
    if end in (value, inf):
        return chance
    normal = NormalDist()
    by_interval = normal.cdf((limit - value) / abs(end - value) * normal.inv_cdf(SURE))
    return min(chance, by_interval) if value <= limit else max(chance, by_interval)


def _interval(target: Target, times: Batches, value: float) -> Interval | None:
    if target.statistic == "mean":
        return times.mean_interval()
    if target.statistic != "shed":
        return times.quantile_interval(share_of(target), misses=True)
    if not times.several:
        return None
    # Even if no run was shed, a few in as many again might be.
    low, high = times.shed(min(max(value, 2.5 / times.all.count), 0.5)).interval()
    return max(low, 0.0), min(high, 1.0)


def _chance(target: Target, times: Batches, limit: float) -> float | None:
    """How likely it is that endless replications would keep the statistic within `limit`.

    The longest of endless runs has no estimate, nor has the chance that none of them is shed.
    """
    if times.several and target.statistic == "shed" and limit:
        return times.shed(min(limit, 0.5)).chance_within(limit)
    if not times.several or (target.statistic != "mean" and share_of(target) == 1):
        return None
    if target.statistic == "mean":
        return 0.0 if times.all.unsuccessful else times.mean().chance_within(limit)
    tail = 1 - share_of(target)
    limit = nextafter(limit, 0) if target.strict else limit
    return times.beyond(limit, tail, misses=True).chance_within(tail)


def is_clear(verdict: Verdict, times: Batches, tolerance: float) -> bool:
    """Whether the verdict is unlikely to be wrong by more than `tolerance` of the limit."""
    target = verdict.target
    tolerance = min(tolerance * _SHARES_TOLERATE, 1) if target.statistic == "shed" else tolerance
    limit = target.limit * (1 + tolerance if verdict.met else 1 - tolerance)
    tail = 1 - share_of(target)
    if not verdict.met and tail and times.odds_beyond(limit, tail) > 1 / _RISK:
        return True
    highest = verdict.interval[1] if verdict.met and verdict.interval and tail else 0
    if target.limit * (1 + 3 * tolerance) < highest < inf:
        return False  # The answer would be shown with an interval that reaches far past.
    chance = _chance(target, times, limit)
    return chance is None or (1 - chance < _RISK_OF_A_PASS if verdict.met else chance < _RISK)


def tail_of(targets: Sequence[Target], seen: Measurement) -> float | None:
    """The share of slowest runs that decide the targets, or None if those are about means.

    It is the share that may miss a limit or, if more were `seen` to, that share.
    """
    tails = []
    for target in targets:
        if target.statistic == "shed":
            tails.append(max(_USUAL_TAIL, min(value_of(target, times_of(target, seen)), 0.5)))
        elif target.statistic != "mean":
            times = times_of(target, seen).all
            missing = 1 - times.within(target.limit, misses=False) / times.count
            tails.append(max(1 - share_of(target) or _USUAL_TAIL, min(missing, 0.5)))
    return min(tails, default=None if targets else _USUAL_TAIL)
