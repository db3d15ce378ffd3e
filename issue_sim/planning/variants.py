"""Which of several changes to a model is better, each played on the same draws."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, NamedTuple

from issue_sim.errors import InputError, quoted
from issue_sim.measure import formatting
from issue_sim.measure.bills import HOURS_A_MONTH, costs
from issue_sim.measure.demand import sample_without_limits
from issue_sim.measure.differences import Figure, difference
from issue_sim.measure.experiment import Experiment
from issue_sim.measure.results import Difference, Point, Study, Target
from issue_sim.measure.run_times import Batches
from issue_sim.model import Model, parse_settings, with_keys
from issue_sim.planning import caveats
from issue_sim.planning.analysis import name_of
from issue_sim.planning.points import Question, Trial
from issue_sim.planning.sizes import cost_of
from issue_sim.planning.targets import SURE, runs_of, value_of

UNCHANGED = "as it is"
MAX_VARIANTS = 50

_MOST_WORKLOADS = 4
_MORE_FAILURES = 0.02
_NAME = re.compile(r"""([^:="']+):(.*)""", re.DOTALL)
_SETTING = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")

Variants = Mapping[str, Mapping[str, Any]]


def parse_variants(texts: Iterable[str]) -> Variants:
    """Each `[NAME:] KEY=VALUE[; KEY=VALUE]...`."""
    variants = {}
    for text in texts:
        named = _NAME.fullmatch(text)
        name, keys = (named[1].strip(), named[2]) if named else (text.strip(), text)
        if name in variants:
            raise InputError(f"two variants are named {quoted(name)}", "--variant")
        try:
            variants[name] = parse_settings(filter(str.strip, _SETTING.findall(keys)))
        except InputError as error:
            raise _in_variant(name, error) from None
    return variants


def models_of(model: Model, variants: Variants) -> dict[str, Model]:
    """The model as it is, and then each variant of it."""
    if not 1 <= len(variants) <= MAX_VARIANTS:
        raise InputError(
            f"give 1 to {MAX_VARIANTS} variants, as in --variant 'more: ports.linux.slots=40'"
        )
    models = {UNCHANGED: model}
    for name, keys in variants.items():
        try:
            if name == UNCHANGED or not keys:
                raise InputError("give it a name of its own, and a KEY=VALUE to change")
            models[name] = with_keys(model, keys)
        except InputError as error:
            raise _in_variant(name, error) from None
    return {name: replace(each, draws_by_op=True) for name, each in models.items()}


def _in_variant(name: str, error: InputError) -> InputError:
    key = (error.place or "").removeprefix("--set").strip()
    return InputError(f"{key}: {error.cause}" if key else error.cause, f"variant {quoted(name)}")


class _Subject(NamedTuple):
    """A figure to compare. Only where it is `judged` does a failed run count as endless."""

    target: Target
    judged: bool


@dataclass(frozen=True)
class _Played:
    name: str
    trial: Trial

    def figure(self, subject: _Subject) -> tuple[Figure, int]:
        """The subject's value in some of the batches, and how many there are."""
        target, control = subject.target, self.trial.control
        batches = runs_of(target, self.trial.measurement).batches

        def value(places: Sequence[int]) -> float:
            fitting = control is not None and len(control.excess) == len(batches)
            part = control._replace(excess=control.excess[places]) if control and fitting else None
            times = Batches([batches[place] for place in places], part)
            if subject.judged:
                return value_of(target, times)
            return times.all.mean if target.statistic == "mean" else times.all.quantile(0.95)

        return value, len(batches)

    def value(self, subject: _Subject) -> float:
        figure, parts = self.figure(subject)
        return figure(range(parts))

    def monthly_cost(self, places: Sequence[int]) -> float:
        model, bills = self.trial.model, self.trial.measurement.bills
        hourly, _ = costs(model, cost_of(model, {}), (bills[place] for place in places))
        return HOURS_A_MONTH * hourly


def compare_models(experiments: Mapping[str, Experiment], targets: tuple[Target, ...]) -> Study:
    """Play each experiment's model, and set it against the first."""
    # A variant may bring randomness, or more ops, to a model that had none or few.
    counts = [each.replications for each in experiments.values() if each.model.is_random]
    replications, played = min(counts, default=1), []
    warnings: list[str] = []
    unchanged = experiments[UNCHANGED]
    sample = sample_without_limits(unchanged)
    for name, experiment in experiments.items():
        same_work = _work_of(experiment.model) == _work_of(unchanged.model)
        paired = replace(experiment, replications=replications)
        question = Question.of(paired, targets, replications, sample if same_work else None)
        question = replace(question, settings={"variant": name})
        trial = question.in_full(f"Playing {name}", {})
        played.append(_Played(name, trial))
        if name == UNCHANGED:
            warnings += caveats.about_warmup(trial.model, question.examine("Looking closer", trial))
    base, models = played[0], [each.trial.model for each in played]
    subjects = _subjects(base.trial.point, targets)
    # A port with no price would count as costing 1, and an unbounded one as costing nothing.
    priced = all(model.priced for model in models)
    differences = [
        found for each in played[1:] for found in _differences(base, each, subjects, priced)
    ]
    meeting = [each for each in played if targets and each.trial.point.met]
    cheapest = min(meeting, key=lambda each: each.trial.point.cost) if meeting and priced else None
    ranked = _fastest_first(played, subjects[0])
    best = cheapest if targets and priced else next(iter(ranked), None)
    points = [
        replace(each.trial.point, outcome="chosen") if each is cheapest else each.trial.point
        for each in played
    ]
    sentences = (
        _about_targets(meeting, cheapest, targets),
        _about_speed(base, ranked, subjects[0], differences),
        _about_saving(played, ranked, subjects[0], differences) if priced else "",
    )
    return Study(
        name=name_of(models[0]),
        question="compare",
        conclusion=" ".join(filter(None, sentences)),
        points=tuple(points),
        best=points[played.index(best)] if best else None,
        targets=targets,
        seed=unchanged.seed,
        priced=priced,
        notes=tuple(dict.fromkeys([*_notes(played), *warnings])),
        differences=tuple(differences),
    )


def _work_of(model: Model) -> object:
    return model.workloads, {name: port.overhead_ns for name, port in model.ports.items()}


def _subjects(base: Point, targets: Sequence[Target]) -> list[_Subject]:
    """What the targets are about or, with none, the p95 and the mean."""
    if targets:
        return [*{(t.statistic, t.workload, t.tenant): _Subject(t, True) for t in targets}.values()]
    busiest = sorted(base.workloads, key=lambda name: -base.workloads[name].runs)
    names: list[str | None] = [*busiest[:_MOST_WORKLOADS]] or [None]
    return [_Subject(Target(each, inf, name), False) for name in names for each in ("p95", "mean")]


def _against(before: _Played, after: _Played, subject: _Subject) -> Difference | None:
    """None if either has no steady figure."""
    if before.trial.point.overloaded or after.trial.point.overloaded:
        return None
    (old, parts), (new, new_parts) = before.figure(subject), after.figure(subject)
    if parts == new_parts:
        change, interval = difference(old, new, parts)
    else:
        change, interval = new(range(new_parts)) - old(range(parts)), None
    if not isfinite(change):
        return None
    target = subject.target
    return Difference(
        after.name, target.statistic, change, interval, target.workload, target.tenant
    )


def _differences(
    base: _Played, variant: _Played, subjects: Sequence[_Subject], priced: bool
) -> Iterator[Difference]:
    yield from filter(None, (_against(base, variant, subject) for subject in subjects))
    if priced:
        parts = len(base.trial.measurement.bills)
        change, interval = difference(base.monthly_cost, variant.monthly_cost, parts)
        yield Difference(variant.name, "cost_per_month", change, interval)


def _fails_more(each: _Played, base: _Played) -> bool:
    theirs, ours = (one.trial.point.shares["succeeded"] for one in (base, each))
    return ours < theirs - _MORE_FAILURES


def _fastest_first(played: Sequence[_Played], subject: _Subject) -> list[_Played]:
    """Those that keep up, and are not quick merely because their runs fail."""
    sound = [
        each
        for each in played
        if not (each.trial.point.overloaded or _fails_more(each, played[0]))
        and isfinite(each.value(subject))
    ]
    return sorted(sound, key=lambda each: each.value(subject))


def _called(each: _Played) -> str:
    return "the model as it is" if each.name == UNCHANGED else f'"{each.name}"'


def _about_targets(
    meeting: Sequence[_Played], cheapest: _Played | None, targets: Sequence[Target]
) -> str:
    if not targets:
        return ""
    wanted = formatting.listed(target.text for target in targets)
    if not meeting:
        return f"No variant meets {wanted}."

    def how_surely(each: _Played) -> str:
        chance = each.trial.point.likelihood
        in_doubt = chance is not None and chance < SURE
        return _called(each) + f" ({formatting.likelihood(chance)} likely)" * in_doubt

    if cheapest is None:
        return f"{wanted} is met by {formatting.listed(map(how_surely, meeting))}."
    return f"The cheapest that meets {wanted} is {how_surely(cheapest)}."


def _about_speed(
    base: _Played, ranked: Sequence[_Played], subject: _Subject, found: Sequence[Difference]
) -> str:
    if not ranked:
        return "Each is overloaded, or too few of its runs succeed."
    first, what = ranked[0], formatting.statistic(subject.target)
    rivals = [each for each in ranked[1:] if not _is_clear(_against(first, each, subject), each)]
    if rivals:
        names = formatting.listed(map(_called, [first, *rivals]))
        if all(each.value(subject) == first.value(subject) for each in rivals):
            return f"On {what}, {names} tie for fastest."
        return f"On {what}, {names} are fastest, and too close to call: raise --replications."
    if first is base:
        return f"No variant makes {what} better."
    return f"The fastest is {_called(first)}{_effects(first, subject, found)}."


def _is_clear(behind: Difference | None, rival: _Played) -> bool:
    if behind is None or behind.interval is None:
        alone = rival.trial.model.is_random and rival.trial.point.replications == 1
        return behind is not None and behind.change > 0 and not alone
    return behind.interval[0] > 0


def _about_saving(
    played: Sequence[_Played],
    ranked: Sequence[_Played],
    subject: _Subject,
    found: Sequence[Difference],
) -> str:
    cheapest = min(ranked, key=lambda each: each.trial.point.cost, default=played[0])
    if cheapest.trial.point.cost >= played[0].trial.point.cost:
        return ""
    effects = _effects(cheapest, subject, found)
    if effects and effects in _about_speed(played[0], ranked, subject, found):
        return "It also costs least."
    return f"{_called(cheapest)} costs least{effects}."


def _effects(each: _Played, subject: _Subject, found: Sequence[Difference]) -> str:
    """`: the p95 falls by 2m (95% interval 1m to 3m), for 300.00 more a month`."""
    target, parts = subject.target, []
    own = {
        (one.statistic, one.workload, one.tenant): one for one in found if one.variant == each.name
    }
    if time := own.get((target.statistic, target.workload, target.tenant)):
        parts.append(f"{formatting.statistic(target)} {_movement(target, time)}")
    if money := own.get(("cost_per_month", None, None)):
        amount = f"{formatting.cost(abs(money.change))} {'less' if money.change < 0 else 'more'}"
        about = "about " * bool(money.interval)
        if money.interval and money.interval[0] <= 0 <= money.interval[1]:
            parts.append("at a cost too close to tell from the model's own")
        else:
            parts.append(f"for {about}{amount} a month" if money.change else "at the same cost")
    return f": {', '.join(parts)}" if parts else ""


def _movement(target: Target, time: Difference) -> str:
    def size(amount: float) -> str:
        return formatting.figure(target, abs(amount))

    moves = f"{'falls' if time.change < 0 else 'rises'} by {size(time.change)}"
    if time.interval is None:
        return moves if time.change else "stays the same"
    low, high = time.interval
    if low <= 0 <= high:
        return f"does not clearly change (95% interval -{size(low)} to +{size(high)})"
    near, far = sorted(time.interval, key=abs)
    return f"{moves} (95% interval {size(near)} to {size(far)})"


def _notes(played: Sequence[_Played]) -> Iterator[str]:
    base = played[0]
    before = {(w.name, op.label): op for w in base.trial.model.workloads for op in w.ops}
    yield from caveats.about_source(base.trial.model)
    for each in played:
        model, point = each.trial.model, each.trial.point
        yield from caveats.about_sizes(model, [{}])
        yield from caveats.about_traffic(model)
        yield from caveats.about_claims(model)
        yield from caveats.about_streams(model, each.trial.measurement, overloaded=point.overloaded)
        if _fails_more(each, base):
            yield f"More runs fail with {_called(each)}, which can make it look faster than it is."
        yield from caveats.about_prices(model)
        for workload in model.workloads:
            for op in workload.ops:
                old = before.get((workload.name, op.label), op)
                if op.mean_count != old.mean_count and op.mean_duration_ns == old.mean_duration_ns:
                    yield (
                        f"{_called(each)} changes the count of {op.label} and not its duration, so"
                        " the amount of work changes too."
                    )
