"""`headroom`: how much more traffic a model's ports take before a target is missed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Unpack

from issue_sim import formatting
from issue_sim.errors import MAX_OPS_PLAYED, MAX_RUNS, InputError
from issue_sim.history.replay import Replay
from issue_sim.model import FEWEST_IN_A_STREAM, Model
from issue_sim.planning.axes import Axis
from issue_sim.planning.conclusions import close_call
from issue_sim.planning.plans import ONLY_AS_PLAYED, beside, with_no_limits
from issue_sim.planning.search import ROUGH, Search
from issue_sim.planning.trials import ROUGHER, Keywords, Trial, Trials, set_up
from issue_sim.results import SURE, Analysis, Point, Study

_LEAST, _TODAY, _MOST = 3, 100, 6400  # in percent of the model's traffic
# Every level near the edge is a close call, and the next is as good an answer.
_SHARE_OF_EFFORT = 0.08


def headroom(
    model: Model, targets: str | Iterable[str], *, effort: float = 1.0, **options: Unpack[Keywords]
) -> Study:
    """The most traffic, as a multiple of the model's, at which all `targets` are met.

    The options are those of `run`.
    """
    with set_up(model, targets, effort, **options) as setup:
        model = setup.model
        if not setup.targets:
            raise InputError("headroom needs a target, as in --target 'p95<=20m'")
        search = _search(Trials(setup, model, {}), _levels(model))
        answer, best, safe = search.answer, None, None
        if search.best is not None and not answer.unsupported:
            safe = answer if (answer.likelihood or 0) >= SURE else search.safe()
            safe = safe if safe and _is_judged(safe) else None
            best = answer.point(chosen=True)
        analysis = answer.analysis()
        notes = [note for note in analysis.notes if not note.startswith(ROUGHER)]
        notes.append("The search takes it that more traffic is no faster.")
        is_full = best and best.settings["traffic"] == 1  # With more, the analysis has this note.
        if is_full and isinstance(model, Replay) and not model.loops:
            notes.append(model.about_growth())
        study = Study(
            question="headroom",
            points=tuple(_points(search, best, safe)),
            priced=model.priced,
            best=best,
            traffic=float(best.settings["traffic"]) if best else None,
            safe_traffic=float(safe.settings["traffic"]) if safe else None,
            unsupported=answer.unsupported,
        )
        sentences = () if answer.unsupported else _conclude(search, study, analysis)
        return setup.answer(study, sentences, notes)


def _levels(model: Model) -> Axis:
    """Whole percents that can be played: 1% apart or, where chance would hide that, 2%."""
    if model.runs_played < FEWEST_IN_A_STREAM:
        cause = f"give the model [arrivals] of {FEWEST_IN_A_STREAM} runs or more"
        raise InputError(f"there is no traffic to raise: {cause}")
    if not any(p.slots or p.rates or p.slows or p.per_key for p in model.ports.values()):
        raise InputError("no port has a limit, so any traffic fits: give one a size with --slots")
    room = min(MAX_OPS_PLAYED / model.ops_played, MAX_RUNS / model.runs_played)
    most = max(_TODAY, min(_MOST, int(0.9 * _TODAY * room)))
    percents = list(range(_LEAST, _TODAY + 1))
    while percents[-1] < most:
        step = percents[-1] // (50 if model.is_random else 100)
        percents.append(min(percents[-1] + step, most))
    return Axis("traffic", "traffic", values=[percent / _TODAY for percent in reversed(percents)])


def _search(trials: Trials, axis: Axis) -> Search:
    """Search the levels, and again without those that meet the targets only by lacking runs."""
    targets, today = trials.setup.targets, axis.values.index(1)
    search = Search(trials, [axis], targets, _SHARE_OF_EFFORT)
    search.run((today,), ROUGH)
    [level] = search.centre
    if level > today and trials.miss_with_no_limits(targets):
        level = today + 1  # Less traffic then meets them only if it lacks the slow runs.
    elif _is_judged(search.answer):
        return search
    return _search(trials, replace(axis, values=axis.values[:level]))


def _is_judged(trial: Trial) -> bool:
    """Whether its level of traffic has runs for each of the targets."""
    return len(trial.targets) == len(trial.trials.setup.targets)


def _points(search: Search, best: Point | None, safe: Trial | None) -> Iterator[Point]:
    """The levels that the words name and any others that agree with the answer, in rising order."""
    shown = {(search.axes[0].values.index(1),), search.centre, search.moved(search.centre, 0, -1)}
    for level, trial in search.tried.items():
        if trial.met == (search.best is not None and level > search.best):
            shown.add(level)
    for trial in filter(_is_judged, map(search.trial, sorted(shown, reverse=True))):
        if best is None:
            yield trial.point()
        else:
            yield best if trial is search.answer else beside(best, trial, safe)


def _conclude(search: Search, study: Study, analysis: Analysis) -> Iterator[str]:
    best, safe = study.best, study.safe_traffic
    wanted = formatting.listed(target.text for target in search.targets)
    traffic = float(search.answer.settings["traffic"])
    level = f"{traffic:g} times the traffic"
    if best is None:
        if search.trials.miss_with_no_limits(search.targets):
            yield f"It misses {wanted} at any traffic."
            yield with_no_limits(search.answer, analysis) or ""
        else:
            why = ", and less has none of the runs in question" if traffic > _LEAST / _TODAY else ""
            yield f"It misses {wanted} even at {level}{why}."
        return
    if per_second := search.model.runs_per_second:
        hourly = float(f"{3600 * per_second * traffic:.3g}")
        level += f", or {formatting.number(hourly)} runs an hour"
    level += close_call(best)
    if search.best == search.floor:
        yield f"It still meets {wanted} at {level}, the most that was tried."
    elif traffic < 1:
        yield f"There is no headroom: it meets {wanted} only up to {level}."
    else:
        yield f"The headroom is {traffic - 1:,.0%}: it meets {wanted} up to {level}."
    if best.in_doubt:
        yield f"It surely meets at {safe:g} times." if safe else "No level tried is sure to meet."
    if search.model.is_random and any(each.likelihood is None for each in best.verdicts):
        yield ONLY_AS_PLAYED
    waits = {name: port.queue.mean for name, port in analysis.ports.items() if port.queue.mean}
    if len(analysis.ports) > 1 and waits:
        yield f"Ops then wait longest on {max(waits, key=waits.__getitem__)}."
