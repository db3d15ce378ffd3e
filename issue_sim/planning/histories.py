"""What a plan from a history adds: a range of sizes if it is unclear, and each period's needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from issue_sim import formatting
from issue_sim.history.findings import error_of
from issue_sim.history.replay import Replay
from issue_sim.model.files import UNITS
from issue_sim.planning.conclusions import more_than, unexplained
from issue_sim.planning.search import Search
from issue_sim.planning.sizing import Planner, Span
from issue_sim.planning.trials import Trial
from issue_sim.results import Period, Plan, Settings, Slots, Target
from issue_spec.limits import NS_PER_SECOND

_PERIODS = {"week": UNITS["w"], "day": UNITS["d"], "hour": UNITS["h"]}
_FEWEST_PERIODS = 3
_SHARE_WHEN_BRIEF = 0.1  # of a plan's effort
_SAME = 1e-6
# The keys of which more is surely no worse.
_AMOUNTS = (".limit", ".burst", ".autoscale.min", ".autoscale.max", ".autoscale.spare")


class Cautious(NamedTuple):
    """The `searches` of a `planner` whose answer holds under each reading of the recorded waits.

    `hopeful` is the answer under the most hopeful reading, if there are several.
    """

    planner: Planner
    searches: list[Search]
    hopeful: Mapping[str, int]


def cautious(planner: Planner, start: Slots | None = None) -> Cautious:
    """Run the planner's searches. A history with unexplained waits gets those of both readings.

    If policy caused the waits, they persist, so more slots gain little. If only some of the slots
    were usable, fewer slots lose much.
    """
    model = planner.setup.model
    if not isinstance(model, Replay):
        return Cautious(planner, planner.searches(start), {})
    found, sized = model.findings, frozenset(planner.sized(model))
    searches, at_least = planner.searches(), {}
    if blamed := _blamed(model, planner, sized, _answer(searches)):
        at_least = {name: found.least_size(name) + 1 for name in blamed}
        model = replace(model, held=model.doubts | blamed)
        planner = replace(planner.for_model(model), at_least=at_least)
        searches = planner.searches()
    if not (doubts := sorted(sized & model.doubts)):
        return Cautious(planner, searches, {})

    # A pool that was never seen full may have been smaller than its peak for most of the time.
    known = {name: size for name, size in at_least.items() if found.ports[name].slots}
    plain = planner.for_model(replace(model, held=model.doubts - sized))
    hopeful = _answer(replace(plain, at_least=known, share=_SHARE_WHEN_BRIEF).searches())
    least = {name: size or 1 for name, size in hopeful.slots.items()} if hopeful else {}
    if not (least and (held := _answer(searches))):
        return Cautious(planner, searches, least)
    for name in doubts:
        size = ceil(least.get(name, 0) / found.usable_share(name))
        recorded = found.ports[name].slots or found.times[name].peak
        if _is_as_recorded(model) and (held.slots.get(name) or inf) <= recorded:
            size = min(size, recorded)  # Whatever made it wait, the record met the targets.
        at_least[name] = max(size, at_least.get(name, 1))
    least = {name: min(size, held.slots[name] or 1) for name, size in least.items()}
    planner = replace(planner, at_least=at_least)
    return Cautious(planner, planner.searches(), least)


def least_sizes(planner: Planner) -> dict[str, float]:
    """The cautious size of each port whose recorded waits rule smaller ones out."""
    planner, searches, _ = cautious(planner)
    answer = _answer(searches)
    return {name: (answer and answer.slots.get(name)) or inf for name in planner.at_least}


def _answer(searches: Sequence[Search]) -> Trial | None:
    return None if searches[0].best is None else searches[0].answer


def _played(planner: Planner, slots: Slots) -> Trial:
    """The trial of these sizes, in the planner's first variant."""
    trials = planner.variants[0]
    trial = trials.trial(trials.model.with_slots(slots), slots, {}, planner.setup.targets)
    trial.look()
    return trial


def _is_as_recorded(model: Replay) -> bool:
    """Whether its traffic and its settings are the record's, but for sizes and prices."""
    return model.work is model.findings.work and all(
        replace(model.ports[name], slots=port.slots, price=port.price) == port
        for name, port in model.findings.ports.items()
    )


def _blamed(
    model: Replay, planner: Planner, sized: frozenset[str], answer: Trial | None
) -> frozenset[str]:
    """The ports whose waits made the record miss the targets, unless the answer enlarges one."""
    found, record = model.findings, model.record
    if not (record and _is_as_recorded(model)) or (answer and answer.settings):
        return frozenset()
    unchanged = {n for n, port in found.ports.items() if model.ports[n].slots == port.slots}
    waited = found.waited_at & (sized | unchanged)
    sizes = answer.slots if answer else {}
    suspects = frozenset(n for n in waited & sized if (sizes.get(n) or 0) <= found.least_size(n))
    # Serving jobs in another order may keep these figures, and yet favour one tenant or workload.
    is_of_all = not any(each.workload or each.tenant for each in planner.setup.targets)
    replays_exactly = is_of_all and abs(error_of(record)) < _SAME
    if not suspects or (replays_exactly and not (found.doubts | found.of_unknown_size) & sized):
        return frozenset()

    def meets(waits: frozenset[str]) -> bool:
        lifted = model.with_slots(dict.fromkeys(waited - waits))
        return _played(planner.for_model(lifted.with_recorded_waits(waits)), {}).met

    if meets(waited):
        return frozenset()
    # If no one port's waits are to blame, those of several are.
    cures = frozenset(name for name in waited if meets(waited - {name})) or waited
    return frozenset() if (cures & sized) - suspects else cures & suspects


def with_history(plan: Plan, model: Replay, planner: Planner, hopeful: Mapping[str, int]) -> Plan:
    """The plan with its range if it has one, each period's needs, and the size that is safe."""
    most = plan.slots or {}
    ends = {name: (min(n, most.get(name) or n), most.get(name)) for name, n in hopeful.items()}
    if any(low != high for low, high in ends.values()):
        plan = replace(plan, range=ends)
    unit, spans = _period_spans(model)
    # What a period needs with another window, say, is not what it needs with the one advised.
    fixed = {key: value for key, value in plan.settings.items() if not key.endswith(_AMOUNTS)}
    variants = [each for each in planner.variants if fixed.items() <= each.settings.items()]
    brief = replace(planner, variants=variants, at_least={}, share=_SHARE_WHEN_BRIEF)
    periods = tuple(_period(plan, model, brief, span) for span in spans)
    plan = replace(plan, periods=periods, period=unit if periods else None)
    if plan.confirmation and not plan.range:
        slots, settings = _most_needed(plan)
        points = plan.points
        if not settings and all(point.slots != slots for point in points):
            safe = _played(brief, slots).point()
            points = tuple(sorted((*points, safe), key=lambda point: point.cost))
        plan = replace(plan, safe=slots, safe_settings=settings, points=points)
    return plan


def _period_spans(model: Replay) -> tuple[str, list[Span]]:
    """Cut the history into weeks or days, if it has three, or else hours. Half of one counts."""
    length = 0 if model.work.alone else int(np.ptp(model.starts))
    counts = {name: (2 * length + unit) // (2 * unit) for name, unit in _PERIODS.items()}
    name = next((name for name, count in counts.items() if count >= _FEWEST_PERIODS), "hour")
    return name, [(n * _PERIODS[name], (n + 1) * _PERIODS[name]) for n in range(counts[name])]


def _period(plan: Plan, model: Replay, planner: Planner, span: Span) -> Period:
    starts, begin = model.starts, span[0] / NS_PER_SECOND
    runs = int(np.ptp(np.searchsorted(starts - starts[0], span)))
    if not runs:
        return Period(begin, 0, dict.fromkeys(plan.slots or planner.sized(model), 0))
    answer = _answer(planner.searches(span=span)) if runs < len(starts) else plan.confirmation
    if answer is None:
        return Period(begin, runs, None)
    return Period(begin, runs, answer.slots, answer.settings)


def _most_needed(plan: Plan) -> tuple[Slots, Settings]:
    """The largest sizes and amounts that the whole history or any period needed."""
    slots, settings = dict(plan.slots or {}), dict(plan.settings)
    for period in plan.periods:
        for name, size in (period.slots or {}).items():
            if name in slots:
                slots[name] = max(slots[name] or 0, size or 0)
        for key, value in period.settings.items():
            if key.endswith(_AMOUNTS):
                settings[key] = max(settings[key], value)
    return slots, settings


# Words


def about_range(plan: Plan, model: Replay) -> Iterator[str]:
    """A sentence on the two readings of the history, with the size that the hopeful one needs."""
    if plan.range:
        fewest = formatting.sizes({name: low for name, (low, _) in plan.range.items()}, plan.slot)
        opening = unexplained(model.doubts & {*plan.range})
        if plan.feasible:
            yield f"{opening}: as few as {fewest} may do, and what follows is the cautious end."
        else:
            yield f"{opening}: it takes at least {fewest}, and the cautious end was not found."


def about_periods(plan: Plan) -> Iterator[str]:
    """Sentences on whether any week, day or hour needed more than the whole history."""
    if len(plan.periods) < 2:
        return
    if missed := sum(period.slots is None for period in plan.periods):
        periods = formatting.counted(len(plan.periods), str(plan.period))
        yield f"In {missed:,} of its {periods}, no size meets the targets."
    if plan.safe is not None and plan.confirmation:
        if safe := more_than(plan.confirmation, plan.safe, plan.safe_settings):
            yield f"The hardest {plan.period} needed more: to be safe, use {safe}."
        else:
            yield f"No {'other ' if missed else ''}{plan.period} needed more."


def about_startup(model: Replay, targets: Sequence[Target]) -> Iterator[str]:
    """A warning that a target on waits leaves out start-up, which the recorded waits include."""
    for name, times in model.findings.times.items():
        limits = [each.limit for each in targets if each.wait and each.port in (None, name)]
        if limits and (startup := times.startup.mean() / NS_PER_SECOND) > min(limits) / 10:
            yield (
                f"A job on {formatting.shortened(name)} also takes {formatting.duration(startup)}"
                " to start once it has a slot. No size shortens that, and it is not counted as"
                " waiting."
            )
