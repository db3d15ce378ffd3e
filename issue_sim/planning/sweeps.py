"""`sweep`: every combination of sizes, and what the curve shows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import inf, prod
from typing import Unpack

from issue_sim.errors import InputError
from issue_sim.formatting import chosen, figure, listed, percent, statistic
from issue_sim.history.replay import Replay
from issue_sim.model import Model
from issue_sim.planning.axes import Axis, Vary, axes_in, combinations
from issue_sim.planning.conclusions import about_prices, about_sizes, close_call
from issue_sim.planning.histories import least_sizes
from issue_sim.planning.sizing import Planner
from issue_sim.planning.trials import Keywords, Setup, Trial, Trials, set_up
from issue_sim.results import Point, Settings, Slots, Sweep, Target

MAX_POINTS = 10_000
_EFFORT = 2_000_000  # in ops
_NEARLY = 1.02
_MOST_NAMED = 3
_RULED_OUT = "The recorded waits suggest that so few slots miss the targets, as `plan` explains."


def sweep(
    model: Model,
    vary: Vary,
    targets: str | Iterable[str] = (),
    *,
    analyse: bool = False,
    **options: Unpack[Keywords],
) -> Sweep:
    """Run times at every combination of the sizes in `vary`, such as `{"llm": range(1, 65)}`.

    `vary` may also give values for any model key, as in `{"window": [8, 64]}`. Each point is judged
    against any `targets`. `analyse` adds an `Analysis` of the best point. The other options
    are those of `run`.
    """
    with set_up(model, targets, **options) as setup:
        if not (axes := axes_in(setup.model, vary, setup.fixed)):
            raise InputError("name a port to vary, as in --vary llm=1..64")
        variants = combinations(setup.model, [axis for axis in axes if axis.kind != "size"])
        if (count := prod(len(axis.values) for axis in axes)) > MAX_POINTS:
            raise InputError(
                f"these sizes make {count:,} points, and a sweep takes at most {MAX_POINTS:,}:"
                " take steps, as in 8..64:8, or let `plan` search them"
            )
        sizes = {axis.port: axis.values for axis in axes if axis.kind == "size"}
        choices = [dict(zip(sizes, each, strict=True)) for each in product(*sizes.values())]
        played: dict[Trial, Point] = {}
        for variant, settings in variants:
            played |= _play(setup, variant, settings, choices, _EFFORT / count)
        if setup.targets and isinstance(setup.model, Replay):
            played = _checked_against_record(played, setup, axes)
        points, trial = list(played.values()), _best(played)
        best, model = played[trial], trial.model
        unsupported = best.unsupported if setup.targets else None
        notes = [*model.notes, *about_sizes(model, choices), *about_prices(model)]
        if not unsupported and (low := [point for point in points if point.unsupported]):
            notes.append(f"With {chosen(low[-1])} the figures may be low. {low[-1].unsupported}")
        result = Sweep(
            unsupported=unsupported,
            points=tuple(points),
            priced=model.priced,
            best=best.slots,
            settings=best.settings,
            replications=trial.played,
            random=model.is_random,
            analysis=trial.analysis() if analyse else None,
        )
        sentences = () if unsupported else _conclude(points, best)
        return replace(setup, model=model).answer(result, sentences, notes)


def _play(
    setup: Setup, model: Model, settings: Settings, choices: Sequence[Slots], effort: float
) -> dict[Trial, Point]:
    """Play each choice with that `effort`, and again with more runs if a verdict needs them."""
    count = setup.replications or setup.experiment(model).within(effort).replications
    trials = Trials(replace(setup, replications=count), model, settings)
    played = {trial: trial.point() for trial in trials.in_full("Sweeping", choices)}
    longer = _best(played).longer() if setup.targets else None
    return _play(setup, longer, settings, choices, effort) if longer else played


def _checked_against_record(
    played: dict[Trial, Point], setup: Setup, axes: Sequence[Axis]
) -> dict[Trial, Point]:
    """Mark the points that meet the targets in the replay, but which `plan` would not advise."""
    bounded = [
        replace(axis, values=[n for n in axis.values if n]) if axis.kind == "size" else axis
        for axis in axes
    ]
    if not any(axis.kind == "size" for axis in axes) or not all(axis.values for axis in bounded):
        return played
    least = least_sizes(Planner(setup, bounded, []).for_model(setup.model))
    for trial, point in played.items():
        if point.met and any((point.slots.get(name) or inf) < n for name, n in least.items()):
            played[trial] = replace(point, unsupported=_RULED_OUT)
    return played


def _cheapest_first(point: Point) -> tuple[float, ...]:
    """The order of preference: by cost, then the fewest slots."""
    sizes = [size or inf for size in point.slots.values()]
    return point.cost, sum(sizes), *sizes


def _success(point: Point) -> float:
    return point.shares["succeeded"]


def _sound(points: Sequence[Point]) -> list[Point]:
    """The points that keep up, and are not quick merely because their runs fail."""
    steady = [point for point in points if not point.overloaded]
    most = max(map(_success, steady), default=0)
    return [point for point in steady if _success(point) * _NEARLY >= most]


def _p95(point: Point) -> float:
    return point.wall.p95


def _tabled(point: Point) -> float:
    """The figure that its table shows: that of the first target, or else the p95."""
    return point.verdicts[0].value if point.verdicts else point.wall.p95


def _knee(points: Sequence[Point], of: Callable[[Point], float] = _p95) -> Point:
    """The cheapest point whose figure is nearly the least."""
    least = min(map(of, points))
    return min((each for each in points if of(each) <= least * _NEARLY), key=_cheapest_first)


def _best(played: dict[Trial, Point]) -> Trial:
    """The cheapest that meets the targets, else the knee of the curve, else the largest."""
    points = list(played.values())
    meeting, sound = [each for each in points if each.verdicts and each.met], _sound(points)
    meeting = [each for each in meeting if each.unsupported != _RULED_OUT] or meeting
    best = min(meeting, key=_cheapest_first, default=_knee(sound) if sound else points[-1])
    return next(trial for trial, point in played.items() if point is best)


def _conclude(points: Sequence[Point], best: Point) -> Iterator[str]:
    steady = [point for point in points if not point.overloaded]
    if not steady:
        yield "Overloaded at every size tried: there is no steady run time."
        return
    if not _success(safest := max(steady, key=_success)):
        yield "No run succeeds at any size tried, so these times are not those of whole runs."
        return
    if best.verdicts:
        yield from _about_targets(points, best)
    sound = _sound(points)
    if finite := [point for point in sound if _tabled(point) < inf]:
        yield _about_curve(finite)
    if len(steady) < len(points):
        yield f"It is overloaded at {len(points) - len(steady):,} of the {len(points):,} points."
    if failing := sorted(steady, key=_success)[: min(len(steady) - len(sound), _MOST_NAMED)]:
        *many, few = (f"{percent(1 - _success(p))} with {chosen(p)}" for p in (*failing, safest))
        yield f"Of the runs, {listed(many)} do not succeed, against {few}."


def _about_curve(points: Sequence[Point]) -> str:
    """The figure at the cheapest point, and where it levels off."""
    first, knee = min(points, key=_cheapest_first), _knee(points, _tabled)
    target = first.verdicts[0].target if first.verdicts else Target("p95", inf)
    is_fixed = first.wall.p50 == first.wall.max and not first.verdicts
    name = "run time" if is_fixed else statistic(target).removeprefix("the ")
    ends = [first] if knee is first else [first, knee]
    curve = ", and ".join(f"{figure(target, _tabled(each))} with {chosen(each)}" for each in ends)
    alike = (each for each in points if each.settings == knee.settings)
    has_larger = any(_cheapest_first(each) > _cheapest_first(knee) for each in alike)
    return f"The {name} is {curve}{'; larger sizes tried gain less than 2%' if has_larger else ''}."


def _about_targets(points: Sequence[Point], best: Point) -> Iterator[str]:
    targets = listed(verdict.target.text for verdict in best.verdicts)
    if best.met:
        yield f"The cheapest way to meet {targets} is {chosen(best)}{close_call(best)}."
    else:
        yield f"No size tried meets {targets}."
    cheaper = (each for each in points if each.cost <= best.cost or not best.met)
    if doubtful := [each for each in cheaper if each.in_doubt and not each.met]:
        likeliest = chosen(max(doubtful, key=lambda point: point.likelihood or 0))
        yield f"The miss with {likeliest} is a close call, which `plan` spends more effort on."
