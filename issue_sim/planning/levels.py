"""`tradeoff`: what each level of service costs, from the tightest to the loosest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil, floor, inf, log10
from operator import attrgetter
from typing import Unpack

from issue_sim import formatting
from issue_sim.errors import InputError
from issue_sim.history.replay import Replay
from issue_sim.model import Model
from issue_sim.planning.axes import Vary, with_choice
from issue_sim.planning.conclusions import about_sizes, close_call, unexplained
from issue_sim.planning.histories import cautious
from issue_sim.planning.plans import may_do_too, to_be_safe, why_not
from issue_sim.planning.search import Search
from issue_sim.planning.sizing import Planner
from issue_sim.planning.targets import subject, targets_for
from issue_sim.planning.trials import Keywords, Setup, Trials, set_up
from issue_sim.planning.what_if import unhindered
from issue_sim.results import Point, Study, Target

_USUAL_LEVELS = (1.05, 1.15, 1.3, 1.6, 2.2)  # times the best possible
_SHARE_OF_EFFORT = 0.3
_EFFORT_FOR_LEVELS = 30_000  # in ops
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1), ("ms", 1e-3), ("us", 1e-6))


def tradeoff(
    model: Model,
    levels: str | Iterable[str] = (),
    vary: Vary | None = None,
    *,
    effort: float = 1.0,
    **options: Unpack[Keywords],
) -> Study:
    """What `plan` answers for each of the `levels`, such as `["p95<=15m", "p95<=20m"]`.

    With none, it takes five round ones, from a little above the best p95 that slots can buy.
    A level that saves nothing on a tighter one is left out. The options are those of `run`.
    """
    with set_up(model, levels, effort, **options) as setup:
        planner = Planner.of(setup, vary)
        wanted = sorted(dict.fromkeys(setup.targets or _usual(planner)), key=attrgetter("limit"))
        if len(set(map(subject, wanted))) > 1:
            raise InputError("each target is a level of one figure, as in p95<=15m and p95<=20m")
        setup = replace(setup, targets=tuple(wanted))
        # The levels share their effort and their trials, and each starts from the last answer.
        share = _SHARE_OF_EFFORT / len(wanted) if wanted[1:] else 1
        searches, start = {}, None
        for level in wanted:
            own = replace(planner, setup=replace(setup, targets=(level,)), share=share)
            search = searches[level] = cautious(own, start).searches[0]
            start = None if search.best is None else search.answer.slots
        return _study(setup, searches)


def _best_p95(planner: Planner, trials: Trials) -> float:
    """The p95 with each named axis at its largest, and the other ports to size unbounded."""
    axes = [axis for axis in planner.named if axis.kind != "key"]
    model, _ = with_choice(trials.model, axes, tuple(axis.top for axis in axes))
    named, ideal = {axis.port for axis in axes if axis.kind != "quota"}, unhindered(model)
    endless = {
        name: replace(ideal.ports[name], rates=model.ports[name].rates)
        for name in planner.sized(model)
        if name not in named
    }
    model = replace(model, ports={**model.ports, **endless})
    measured = trials.experiment.within(_EFFORT_FOR_LEVELS).measure("Sizing up", model)
    return measured.of().all.quantile(0.95, misses=True)


def _usual(planner: Planner) -> tuple[Target, ...]:
    """Round limits on the p95, from a little above the best that the search can reach."""
    best = min(_best_p95(planner, trials) for trials in planner.variants)
    if not 0 < best < inf:
        cause = "over 5% of runs fail at any size" if best else "runs take no time"
        raise InputError(f"{cause}, so name the levels, as in --target 'p50<=20m'")
    limits = (_round_limit(best * factor) for factor in _USUAL_LEVELS)
    return targets_for(planner.setup.model, [f"p95<={limit}" for limit in limits])


def _round_limit(seconds: float) -> str:
    """A duration as text, rounded up to two figures in a unit of which it has five or more."""
    unit, size = next((each for each in _UNITS if seconds >= 5 * each[1]), _UNITS[-1])
    step = 10.0 ** (floor(log10(seconds / size)) - 1)
    return f"{ceil(round(seconds / size / step, 6)) * step:g}{unit}"


def _study(setup: Setup, searches: dict[Target, Search]) -> Study:
    # Unlike the setup's, a search's model knows which ports of a history have been given sizes.
    tightest = next(iter(searches.values()))
    model, last = tightest.model, None
    points, notes, unmet, unproven = [], [], [], {}
    for level, search in searches.items():
        if search.best is None:
            unmet.append(level)
        elif reason := search.answer.unsupported:
            unproven[level.text] = reason
        elif last and search.price >= last.price:
            notes.append(f"Nothing cheaper was found for {level.text}.")
        else:
            safe, last = search.safe(), search
            points.append(point := search.answer.point())
            if point.in_doubt:
                notes.append(f"{_takes(point)}. {to_be_safe(point, safe)}")
            notes += [f"{level.text}: {may_do_too(trial)}" for trial in search.doubtful()[:1]]
    sentences = list(_conclude(points, priced=model.priced))
    sized = {axis.port for axis in tightest.axes}
    if isinstance(model, Replay) and (doubts := model.findings.doubts & sized):
        sentences.insert(0, f"{unexplained(doubts)}: what follows is the cautious end.")
    if points and unmet:
        sentences.append(f"No size meets {formatting.listed(level.text for level in unmet)}.")
    if points and unproven:
        sentences.append(f"It is not known what {formatting.listed(unproven)} takes.")
    if unmet:  # The loosest shows why the tighter ones fail too.
        loosest = searches[unmet[-1]].answer
        (notes if points else sentences).append(why_not(loosest, loosest.analysis()))
    notes += [*model.notes, *about_sizes(model, [point.slots for point in points])]
    if not all(search.exhaustive for search in searches.values()):
        notes.append("A cheaper choice may have been passed over: raise --effort.")
    reason = next(iter(unproven.values()), None)
    study = Study(question="tradeoff", points=(*points,), priced=model.priced, unsupported=reason)
    return setup.answer(study, sentences, notes)


def _takes(point: Point) -> str:
    return f"{point.verdicts[0].target.text} takes {formatting.chosen(point)}{close_call(point)}"


def _monthly_cost(point: Point) -> str:
    monthly = formatting.cost(point.cost_per_month)
    return f"{point.verdicts[0].target.text} costs {monthly} a month{close_call(point)}"


def _conclude(points: Sequence[Point], *, priced: bool) -> Iterator[str]:
    price = _monthly_cost if priced else _takes
    if len(points) == 1:
        yield f"Meeting {price(points[0])}."
    elif points:
        tightest, loosest = points[0], points[-1]
        less = f", or {formatting.percent(1 - loosest.cost / tightest.cost)} less" if priced else ""
        yield f"Meeting {price(tightest)}, and {price(loosest)}{less}."
