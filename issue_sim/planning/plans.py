"""`plan`: the answer of a search beside its neighbours, or why there is none."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from math import inf
from typing import Unpack

from issue_sim import formatting
from issue_sim.errors import InputError
from issue_sim.formatting import listed
from issue_sim.history.replay import Replay
from issue_sim.model import Model, PortModel
from issue_sim.planning import conclusions
from issue_sim.planning.axes import Choice, Vary
from issue_sim.planning.histories import (
    about_periods,
    about_range,
    about_startup,
    cautious,
    with_history,
)
from issue_sim.planning.search import Search
from issue_sim.planning.sizing import Planner
from issue_sim.planning.targets import times_of
from issue_sim.planning.trials import Keywords, Trial, set_up
from issue_sim.results import SURE, Analysis, Plan, Point, Target, Verdict

ONLY_AS_PLAYED = "That holds for the runs played, and more runs may bring a worse one."

_DEAR = 30_000  # ops in a playing, from which a larger size is not played only to be shown
_MOST_NAMED = 3
_OFTEN = 0.5  # of runs
_RATE_BINDS = "No number of slots lifts a rate."


def plan(
    model: Model,
    targets: str | Iterable[str],
    vary: Vary | None = None,
    *,
    neighbours: int = 1,
    exhaustive: bool = False,
    effort: float = 1.0,
    **options: Unpack[Keywords],
) -> Plan:
    """The cheapest sizes that meet all `targets`, such as `"p95<=20m"`, or why none do.

    Unless `vary` names ports, it sizes each bounded one that `slots` does not fix: of one that
    autoscales, `PORT.min` and `PORT.max`. The answer has up to so many `neighbours` on each side.
    `exhaustive` tries every cheaper choice. `effort` multiplies the work that a close call may
    take. Given `replications`, the answer gets that many, and no choice more. The other options
    are those of `run`.
    """
    with set_up(model, targets, effort, **options) as setup:
        if not setup.targets:
            raise InputError("a plan needs a target, as in --target 'p95<=20m'")
        planner, searches, hopeful = cautious(Planner.of(setup, vary, exhaustive=exhaustive))
        result, sentences, notes = _plan(searches, neighbours)
        if isinstance(model := planner.setup.model, Replay):
            result = with_history(result, model, planner, hopeful)
            sentences = [*about_range(result, model), *sentences, *about_periods(result)]
            sentences += about_startup(model, setup.targets)
            if planner.at_least and not result.range:
                least = formatting.sizes(planner.at_least, result.slot)
                notes.append(f"The recorded waits call for at least {least}.")
        return planner.setup.answer(result, sentences, notes)


def _plan(searches: list[Search], neighbours: int) -> tuple[Plan, list[str], list[str]]:
    """The figures, the sentences of the conclusion, and the notes."""
    search, *others = searches
    trial, model = search.answer, search.answer.model
    feasible = search.best is not None and not trial.unsupported
    safe = search.safe() if feasible else None
    chosen = trial.point(chosen=feasible)
    points = _points(search, neighbours, chosen, safe) + [each.answer.point() for each in others]
    analysis = trial.analysis()
    notes = [*_about_search(search, len(others)), *analysis.notes]
    result = Plan(
        points=tuple(sorted(points, key=lambda point: point.cost) if others else points),
        priced=model.priced,
        settings=chosen.settings if feasible else search.trials.settings,
        slot=chosen.slot,
        exhaustive=all(each.exhaustive for each in searches),
        tried=sum(len(each.tried) for each in searches),
        replications=trial.played,
        random=model.is_random,
        analysis=analysis,
        unsupported=trial.unsupported,
    )
    if not feasible:
        return result, [] if trial.unsupported else [why_not(trial, analysis)], notes
    result = replace(
        result,
        feasible=True,
        slots=chosen.slots,
        cost=chosen.cost,
        cost_per_month=chosen.cost_per_month,
        cost_per_run=chosen.cost_per_run,
        confirmation=chosen,
        likelihood=chosen.likelihood,
        safe=safe.slots if safe else None,
        safe_settings=safe.settings if safe else {},
        unconfirmed=tuple(each.slots for each in search.doubtful() if each.slots),
    )
    sentences = [*_advice(model, chosen, safe), conclusions.worst_times(analysis)]
    return result, sentences, [*notes, *conclusions.about_prices(model)]


def _points(search: Search, reach: int, answer: Point, safe: Trial | None) -> list[Point]:
    """The answer, its neighbours and the safe choice, each once and the cheapest first."""
    choices = {search.centre, *_neighbours(search, reach)}
    choices.update(choice for choice, trial in search.tried.items() if trial is safe)
    points = {}  # by name, since choices past an autoscaler's `max` are all the same
    for trial in map(search.trial, sorted(choices, key=search.rank)):
        point = beside(answer, trial, safe)
        points[formatting.chosen(point)] = point
    points[formatting.chosen(answer)] = answer
    return list(points.values())


def _neighbours(search: Search, reach: int) -> Iterator[Choice]:
    """Choices within `reach` of the answer or, with no answer, part of the way up each axis.

    They decide nothing, so a short look does unless it is at odds with the answer.
    """
    centre, model = search.centre, search.model
    most = search.answer.usual if search.best is None else search.answer.played
    is_dear = reach == 1 and not model.is_random and model.ops_played > _DEAR
    for (axis, place), step in product(enumerate(centre), range(-reach, reach + 1)):
        if search.best is None:
            step = ((place + 1) >> abs(step)) - place
        neighbour = search.moved(centre, axis, step)
        if neighbour == centre or (step > 0 and is_dear and neighbour not in search.tried):
            continue
        trial = search.trial(neighbour)
        if step < 0 and trial.met:
            trial.settle(most)
        while step > 0 and not (trial.met or trial.overloaded) and trial.played < most:
            trial.play_on(most)
        yield neighbour


def beside(answer: Point, trial: Trial, safe: Trial | None) -> Point:
    """Another trial's point, to be shown beside the answer.

    One that meets the targets on fewer replications loses a low chance or a wide interval, which
    would make it look riskier than the answer only because it was played less.
    """
    point = trial.point()
    if not point.met or trial is safe or point.replications >= answer.replications:
        return point
    is_sure = (point.likelihood or 0) >= (SURE if safe else min(SURE, answer.likelihood or 0))
    verdicts = []
    for each in point.verdicts:
        is_clear = each.interval is not None and each.interval[1] <= each.target.limit
        each = each if is_clear else replace(each, interval=None)
        verdicts.append(each if is_sure else replace(each, likelihood=None))
    return replace(point, likelihood=point.likelihood if is_sure else None, verdicts=(*verdicts,))


# The answer in words


def _advice(model: Model, chosen: Point, safe: Trial | None) -> Iterator[str]:
    """The answer and its figures. If it is in doubt, how likely it is, and the `safe` choice."""
    amounts = map(formatting.cost, (chosen.cost, chosen.cost_per_month, chosen.cost_per_run))
    cost = ", at a cost of {} an hour ({} a month, {} a run)".format(*amounts)
    yield f"Use {formatting.chosen(chosen)}{cost if model.priced else ''}."
    targets = listed(verdict.target.text for verdict in chosen.verdicts)
    yield f"That meets {targets}: {listed(map(_with_interval, chosen.verdicts))}."
    if not model.is_random:
        if not isinstance(model, Replay):  # A history's periods say how far it can be trusted.
            yield "The model has no randomness, so there is no interval."
    elif chosen.replications == 1:
        yield "One replication cannot say how sure that is."
    else:
        if chosen.likelihood is not None and chosen.likelihood < SURE:
            yield f"It is a close call, {formatting.likelihood(chosen.likelihood)} likely to hold."
            yield to_be_safe(chosen, safe)
        if any(verdict.likelihood is None for verdict in chosen.verdicts):
            yield ONLY_AS_PLAYED


def _figure(verdict: Verdict) -> str:
    target = verdict.target
    return f"{formatting.statistic(target)} is {formatting.figure(target, verdict.value)}"


def _with_interval(verdict: Verdict) -> str:
    interval = formatting.figure_span(verdict.target, verdict.interval)
    return f"{_figure(verdict)} (95% interval {interval})" if interval else _figure(verdict)


def to_be_safe(chosen: Point, safe: Trial | None) -> str:
    """What to change after a close call."""
    if safe is None:
        return "No size that was searched is sure to hold."
    return f"To be safe, use {conclusions.more_than(chosen, safe.slots, safe.settings)}."


def may_do_too(trial: Trial) -> str:
    """A note that this cheaper choice was not ruled out."""
    return (
        f"With {formatting.choice(trial.slots, trial.settings)} it is"
        f" {formatting.likelihood(trial.likelihood)} likely to be met too. More --effort may tell."
    )


def _about_search(search: Search, other_variants: int) -> Iterator[str]:
    """What the search took for granted, and what it left in doubt."""
    if other_variants and search.best is not None:
        yield (
            f"Each of {other_variants + 1:,} values of {listed(search.trials.settings)} was planned"
            " for. Of those that cost the same, the first that surely meets the targets is chosen."
        )
    for name in search.answer.slots:
        if search.model.ports[name].schedule or search.model.ports[name].autoscale:
            yield f"This is for a fixed size of {name}. `compare` sets one against sizes that vary."
    if search.axes:
        doubt = " A cheaper choice may have been missed: --exhaustive tries them all."
        yield f"Searched {listed(map(str, search.axes))}.{'' if search.exhaustive else doubt}"
    yield from map(may_do_too, search.doubtful()[:_MOST_NAMED])


# Why there is none


def why_not(largest: Trial, analysis: Analysis) -> str:
    """Why no size meets the targets, from the `largest` choice and its `analysis`."""
    if analysis.overloaded:
        names = [name for name, use in analysis.ports.items() if use.overloaded]
        reason = " ".join(_overload(largest, analysis, name) for name in names)
    elif largest.met:
        reason = f"The recorded waits call for more than {formatting.chosen(largest.point())}."
    else:
        reason = with_no_limits(largest, analysis) or _waiting(largest, analysis)
    return f"No sizes meet {listed(target.text for target in largest.targets)}. {reason}"


def _overload(largest: Trial, analysis: Analysis, name: str) -> str:
    port, use, demand = largest.model.ports[name], analysis.ports[name], largest.draws.demand
    sentence = f"It is overloaded: {conclusions.overload(name, use)}."
    if demand.overloads(name, PortModel(rates=port.rates)):
        return f"{sentence} {_RATE_BINDS}"
    if port.slows:
        return f"{sentence} Its work slows down as more slots are in use."
    if use.slots and (fewest := demand.fewest_slots(name, port)) > use.slots:
        needed = formatting.counted(fewest, port.slot or "slot")
        return f"{sentence} It needs at least {needed}: let it --vary that far."
    return sentence


def with_no_limits(largest: Trial, analysis: Analysis) -> str | None:
    """The reason, if a target is missed even when no port bounds anything."""
    ideal = largest.trials.without_limits([verdict.target for verdict in largest.missed])
    if ideal.met:
        return None
    verdict, target = ideal.missed[0], ideal.missed[0].target
    if verdict.value == inf:
        times = times_of(target, ideal.measurement).all
        share = formatting.percent(times.unsuccessful / times.count)
        return (
            f"Even with no waiting at any port, {share} of {'ops' if target.wait else 'runs'} do"
            " not succeed, and each of those is a miss. Make them rarer, or aim at a percentile"
            " that allows for them."
        )
    if target.wait or target.statistic == "shed":
        return f"Even with no limit on any port, {_figure(verdict)}: slots are not the cause."
    if any(port.waiting for port in analysis.ports.values()):
        analysis = ideal.analysis()
    reason = f"Even with no waiting at any port, {_figure(verdict)}: {_too_slow(target, analysis)}."
    if ideal.model.with_stream_windows(2) is not ideal.model:
        return f"{reason} A stream's window may also hold it back."
    return reason


def _too_slow(target: Target, ideal: Analysis) -> str:
    ops = [op for op in ideal.ops if target.workload in (None, op.workload)]
    shares = {op.workload: conclusions.share_of_runs(ideal, op.workload) for op in ops}
    if sum(shares[op.workload] * (op.path.held - op.path.run) for op in ops) > 0:
        return "most of that time its ops are held by the run's own window, or by a pause"
    too_long = "the critical path is too long"
    steps = dict.fromkeys(op.label for op in ops if op.critical >= _OFTEN)
    too_long += f", most of all {formatting.some_of(steps)}" if steps else ""
    # No limit is left, so only a batch or a wait that was recorded can keep an op back.
    if any(port.queue.other and port.queue.for_other for port in ideal.ports.values()):
        return f"{too_long}. Ops still wait for batches to fill, so try a shorter `max_wait`"
    if any(op.queue for op in ops):
        return f"{too_long}, with the recorded waits that no full pool explains"
    return too_long


def _waiting(largest: Trial, analysis: Analysis) -> str:
    """The port at which the runs of a target lose most time, even at the largest choice."""
    missed, lost = largest.missed[0], dict.fromkeys(analysis.ports, 0.0)
    target = missed.target
    result = "too many runs fail or are aborted" if missed.value == inf else _figure(missed)
    opening = f"At best, with {formatting.chosen(largest.point())}, {result}"
    for name, use in analysis.ports.items():  # One that turns work away has no queue to show it.
        if any((rate.offered_load or 0) > 1 for rate in use.rates):
            return f"{opening}, as {conclusions.overload(name, use)}. {_RATE_BINDS}"
    for op in analysis.ops:
        if target.workload in (None, op.workload) and target.port in (None, op.port):
            # An op inside another is on no critical path of the outer run.
            lost[op.port] += op.queue * (1 if op.nested or target.wait else op.critical)
    if not lost[name := max(lost, key=lost.__getitem__)]:
        return f"{opening}."
    use = analysis.ports[name]
    if use.queue.for_other > max(use.queue.for_slots, use.queue.for_rates):
        advice = "More of its slots would not help."
    elif use.queue.for_rates > use.queue.for_slots:
        advice = _RATE_BINDS
    else:
        advice = f"Let {name} --vary{' further' if name in largest.slots else ' too'}."
    return f"{opening}, and the time goes on {conclusions.main_wait(name, use)}. {advice}"
