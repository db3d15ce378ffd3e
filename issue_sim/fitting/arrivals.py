"""The keys that say when the runs of each workload arrive. Times are nanoseconds, in order."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from issue_sim.fitting.distributions import (
    NoFormula,
    come_in_spells,
    differ_by,
    distribution_of,
    distribution_of_counts,
)
from issue_sim.fitting.document import (
    Keys,
    Noted,
    about,
    exactly,
    four_figures,
    plain,
    rounded,
    stated,
)
from issue_sim.history.records import FIRST_DATE_NS
from issue_sim.history.replay import Replay
from issue_sim.model import Floats, Ints, is_stream, schema, validate
from issue_sim.model.arrivals import arrivals_from
from issue_sim.model.files import UNITS

_HOUR, _DAY = UNITS["h"], UNITS["d"]
_MOST_LISTED = 200
_IN_BURSTS = "runs arrive in bursts"


def take_turns(replay: Replay) -> bool:
    """Whether each run had the ports to itself. A quota is shared even by runs that never meet."""
    has_quota = any(port.rates for port in replay.ports.values()) and not replay.work.alone
    loop = replay.loops.get(None)
    return replay.runs_played == 1 or bool(loop and loop.clients == 1 and not has_quota)


def arrivals_of(replay: Replay, workloads: Sequence[Ints]) -> Iterator[Keys]:
    """For the runs of each workload. Raises `NoFormula` also if they are not independent."""
    jobs, runs = replay.work.jobs, replay.work.runs
    owners = replay.work.outermost[jobs.run]
    serial_ns = np.bincount(owners, jobs.duration + jobs.startup, len(runs))
    work_ns = np.bincount(owners, jobs.duration * jobs.claim.astype(float), len(runs))
    walls = np.where(runs.wall > 0, runs.wall, serial_ns)
    if take_turns(replay):
        turn_ns = rounded(3 * (walls + serial_ns).max(), 1) or UNITS["s"]
        for turns in pairwise(accumulate(map(len, workloads), initial=0)):
            times = [exactly(n * turn_ns) for n in range(*turns)]
            yield {"arrivals": {"at": times}} if workloads[1:] else {}
        return
    # The runs in one batch share its time, which is no spell.
    batched = any(each.batch_size for each in replay.work.details.values())
    for own in workloads:
        name, shared = runs.workload.at(own[0]), replay.loops.get(None)
        if loop := shared or replay.loops.get(name):
            if len(own) < np.sum(runs.outer < 0 if shared else runs.workload.equal(name)):
                raise NoFormula("the clients of a closed loop run several graphs")
            keys = stated(concurrent=loop.clients, think=loop.think_ns and about(loop.think_ns))
        else:
            keys = _at_times(runs.start[own], runs.start[0], np.median(walls[own]))
        if not batched and come_in_spells(work_ns[own]):
            raise NoFormula("long runs come in spells")
        rate = arrivals_from(validate(plain(keys), schema.Arrivals)).per_second
        yield stated(arrivals=keys, recorded_rate=rate and [_rate(UNITS["s"] / rate)] * 2)


def _rate(gap_ns: float) -> str:
    """The rate of things that are so far apart."""
    unit = next((unit for unit in ("s", "min", "h") if UNITS[unit] >= gap_ns), "d")
    return f"{four_figures(UNITS[unit] / gap_ns)}/{unit}"


def _at_times(starts: Ints, first_ns: int, wall_ns: float) -> Keys:
    """For runs that take about `wall_ns`, in a history that begins at `first_ns`."""
    offsets = starts - first_ns
    if not is_stream(len(starts), int(np.ptp(starts)), round(wall_ns)):
        if len(starts) <= _MOST_LISTED:
            return {"at": list(map(exactly, offsets.tolist()))}
        if np.ptp(starts):
            raise NoFormula("the runs are one burst")
        return {"every": 0, "first": exactly(offsets[0]), "runs": len(starts)}
    times, sizes = _groups(offsets.astype(np.float64), wall_ns)
    # Unix time begins on a Thursday, and a model's week on a Monday.
    since_monday = (first_ns + (3 * _DAY if first_ns >= FIRST_DATE_NS else 0)) % (7 * _DAY)
    keys = _periodic(times + since_monday) or _steady(times)
    if sizes.max() == 1:
        return keys
    if come_in_spells(sizes) or differ_by((times // _HOUR % 24).astype(np.int64), np.log(sizes)):
        raise NoFormula(_IN_BURSTS)
    return keys | {"together": Noted(distribution_of_counts(sizes), "runs come in groups")}


def _groups(starts: Floats, wall_ns: float) -> tuple[Floats, Ints]:
    """The time of each arrival, and how many runs it brought.

    Runs came together if very short gaps are far commoner than slightly longer ones.
    """
    gaps = np.diff(starts)
    near = min(wall_ns / 20, gaps.mean() / 10)
    within = np.count_nonzero(gaps <= near)
    next_to = np.count_nonzero(gaps <= 2 * near) - within
    if _is_poisson(gaps) or within < len(gaps) / 20 or within < 4 * next_to + 8:
        return starts, np.ones(len(starts), np.int64)
    firsts = np.flatnonzero(np.append(True, gaps > near))
    return starts[firsts], np.diff(firsts, append=len(starts))


def _steady(times: Floats) -> Keys:
    gaps = np.diff(times)
    if not is_stream(len(times), gaps.sum()) or come_in_spells(gaps):
        raise NoFormula(_IN_BURSTS)
    if _is_poisson(gaps):
        return {"rate": _rate(float(gaps.mean()))}
    if gaps.std() > gaps.mean():
        raise NoFormula(_IN_BURSTS)
    phase_ns = times[0] % gaps.mean()
    return stated(every=distribution_of(gaps), first=phase_ns and about(phase_ns))


def _periodic(times: Floats) -> Keys | None:
    """Hourly rates over a day or a week, if they differ. Times count from a Monday's midnight."""
    first, last = int(times[0] // _HOUR), int(times[-1] // _HOUR)
    if last - first < 44 or _is_schedule(np.diff(times)):
        return None
    hours = np.arange(first, last + 1)
    counts = np.bincount((times // _HOUR).astype(np.int64) - first).astype(np.float64)
    by_day = np.bincount(hours // 24, counts)[first // 24 + 1 : -1]  # The whole days.
    # Square roots give counts the like variances that the test assumes.
    daily = differ_by(hours % 24, np.sqrt(counts))
    weekly = len(by_day) >= 12 and differ_by(np.arange(len(by_day)) % 7, np.sqrt(by_day))
    if not (daily or weekly):
        return None
    rates = np.full(24, counts.mean())
    if daily:
        rates = np.bincount(hours % 24, counts) / np.bincount(hours % 24)
    if weekly:
        weekdays = hours // 24 % 7
        factors = np.bincount(weekdays, counts) / np.bincount(weekdays, rates[hours % 24])
        rates = np.outer(factors, rates).ravel()
    # On a clock that runs at those rates, what is left must be steady and independent.
    expected = np.cumsum([0, *rates[hours % len(rates)]])
    gaps = np.diff(np.interp(times / _HOUR, np.arange(first, last + 2), expected))
    if not _is_poisson(gaps) or come_in_spells(gaps):
        raise NoFormula(_IN_BURSTS)
    period = Noted("7d", "from Monday") if weekly else Noted("1d", "from midnight")
    return {"rate": [f"{rounded(rate, 3):g}/h" if rate else 0 for rate in rates], "period": period}


def _is_schedule(gaps: Floats) -> bool:
    return bool(gaps.std() <= gaps.mean() / 3)


def _is_poisson(gaps: Floats) -> bool:
    """The gaps of a Poisson process deviate by as much as their mean."""
    reach = max(0.05, 3.5 / len(gaps) ** 0.5)
    return not _is_schedule(gaps) and bool(abs(gaps.std() / gaps.mean() - 1) < reach)
