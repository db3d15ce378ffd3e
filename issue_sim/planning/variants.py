"""`compare`: variants of a model, played on the same draws and set against it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from math import inf, isfinite
from typing import Any, Unpack

from issue_sim import formatting
from issue_sim.errors import InputError, quoted
from issue_sim.measure import HOURS_A_MONTH, difference
from issue_sim.model import Model, parse_settings
from issue_sim.planning.conclusions import about_prices, about_sizes, close_call
from issue_sim.planning.targets import subject, targets_for
from issue_sim.planning.trials import Keywords, Setup, Trials, set_up
from issue_sim.planning.what_if import Resampled
from issue_sim.results import COST, Difference, Study, Target

UNCHANGED = "as it is"
MAX_VARIANTS = 50

_NAME = re.compile(r"""([^:="']+):(.*)""", re.DOTALL)
_SETTING = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")
_MOST_WORKLOADS = 4
_MORE_FAILURES = 0.02

Variants = Mapping[str, Mapping[str, Any]]


def parse_variants(texts: Iterable[str]) -> Variants:
    """Read the values of `--variant`, each `[NAME:] KEY=VALUE[; KEY=VALUE]...`."""
    variants = {}
    for text in texts:
        named = _NAME.fullmatch(text)
        name, keys = (named[1].strip(), named[2]) if named else (text.strip(), text)
        if name in variants:
            raise InputError(f"two variants are named {quoted(name)}", "--variant")
        with _blaming(name):
            variants[name] = parse_settings(filter(str.strip, _SETTING.findall(keys)))
    return variants


@contextmanager
def _blaming(variant: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        key = (error.place or "").removeprefix("--set").strip()
        cause = f"{key}: {error.cause}" if key else error.cause
        raise InputError(cause, f"variant {quoted(variant)}") from None


class _Variant:
    """A variant that has been played, beside the `base`, which is the model as it is."""

    def __init__(self, setup: Setup, name: str, model: Model, base: "_Variant | None") -> None:
        [self.trial] = Trials(setup, model, {"variant": name}).in_full(f"Playing {name}", [{}])
        self.name, self.model, self.point, self.base = name, model, self.trial.point(), base or self
        # No cost counts an unbounded port, so it comes before the cost.
        self.unbounded = {n for n, port in model.ports.items() if not (port.slots or port.built_in)}
        self.price = len(self.unbounded), self.point.cost
        succeeded = self.point.shares["succeeded"]
        self.fails_more = succeeded < self.base.point.shares["succeeded"] - _MORE_FAILURES
        self.subjects: Sequence[Target] = ()  # They are known once all have been played.

    def __str__(self) -> str:
        return "the model as it is" if self is self.base else f'"{self.name}"'

    def _figure(self, of: Target) -> Resampled:
        return Resampled(of, self.trial.measurement, self.trial.judged.control)

    @cached_property
    def value(self) -> float:
        figure = self._figure(self.subjects[0])
        return figure.over(figure.all)

    def less(self, other: "_Variant", of: Target) -> Difference | None:
        """This variant's figure less the other's, or None if either has no steady one."""
        if self.point.overloaded or other.point.overloaded:
            return None
        change, interval = self._figure(of).less(other._figure(of))
        whose = of.workload, of.tenant, of.wait, of.port
        found = Difference(self.name, of.statistic, change, interval, *whose)
        return found if isfinite(change) else None

    @cached_property
    def extra_times(self) -> list[Difference | None]:
        """The difference from the base in each of the `subjects`."""
        return [self.less(self.base, of) for of in self.subjects]

    @cached_property
    def extra_cost(self) -> Difference | None:
        """The difference from the base in monthly cost, or None if either cost is unknown."""
        if inf in (self.point.cost, self.base.point.cost):
            return None
        parts = min(len(each.trial.measurement.bills) for each in (self.base, self))
        return Difference(self.name, COST, *difference(self.base._monthly, self._monthly, parts))

    def _monthly(self, replications: Sequence[int]) -> float:
        return HOURS_A_MONTH * self.trial.costs(replications)[0]


def compare(
    model: Model, variants: Variants, targets: str | Iterable[str] = (), **options: Unpack[Keywords]
) -> Study:
    """How each variant differs from the model in run time and cost, on the same draws.

    A variant is a name and the model keys that it changes: `{"more": {"ports.linux.slots": 40}}`.
    The options are those of `run`.
    """
    with set_up(model, targets, **options) as setup:
        played = _play(setup, variants)
    priced = all(each.model.priced for each in played)  # A port with no price would count as 1.
    sized = {name for each in played for name, port in each.model.ports.items() if port.slots}
    for each in played:
        if each.unbounded & sized:  # Its cost would leave out a port that others pay for.
            each.point = replace(each.point, cost=inf, cost_per_month=inf, cost_per_run=inf)
    differences: list[Difference] = []
    for each in played[1:]:
        differences += filter(None, [*each.extra_times, each.extra_cost if priced else None])
    meeting = [each for each in played if setup.targets and each.point.met]
    proven = [each for each in meeting if not each.point.unsupported]
    unsupported = meeting[0].point.unsupported if meeting and not proven else None
    sound = [each for each in played if not (each.point.overloaded or each.fails_more)]
    ranked = sorted((each for each in sound if isfinite(each.value)), key=_fastest_first)
    if priced and setup.targets:
        best = min(proven, key=lambda each: each.price, default=None)
        if best:
            best.point = replace(best.point, outcome="chosen")
    else:
        best = min(proven or ranked, key=_fastest_first, default=None)
    sentences = [*_about_targets(proven, setup.targets), *_about_time_and_cost(ranked, priced)]
    if ranked and played[0].point.overloaded:
        sentences.insert(0, "The model as it is cannot keep up.")
    study = Study(
        question="compare",
        points=tuple(each.point for each in played),
        priced=priced,
        best=best.point if best and not unsupported else None,
        differences=tuple(differences),
        variants={name: dict(keys) for name, keys in variants.items()},
        unsupported=unsupported,
    )
    notes = (note for each in played for note in _notes(each))
    # A history's caveats depend on which of its ports have been given sizes.
    model = setup.model.with_slots(dict.fromkeys(sized & setup.model.used_ports))
    return replace(setup, model=model).answer(study, () if unsupported else sentences, notes)


def _play(setup: Setup, variants: Variants) -> list[_Variant]:
    """The model as it is, and then each variant of it."""
    if not 1 <= len(variants) <= MAX_VARIANTS:
        example = "--variant 'more: ports.linux.slots=40'"
        raise InputError(f"give 1 to {MAX_VARIANTS} variants, as in {example}")
    models = {}
    for name, keys in variants.items():
        with _blaming(name):
            if name == UNCHANGED or not keys:
                raise InputError("give it a name of its own, and a KEY=VALUE to change")
            models[name] = setup.model.with_keys(keys)
            targets_for(models[name], [target.text for target in setup.targets])
    # A variant may bring randomness, or more ops, to a model that had none or few.
    random = [each for each in (setup.model, *models.values()) if each.is_random]
    counts = [setup.experiment(each).replications for each in random]
    setup = replace(setup, replications=min(counts, default=1))
    base = _Variant(setup, UNCHANGED, setup.model, None)
    played = [base, *(_Variant(setup, name, model, base) for name, model in models.items())]
    subjects = _subjects(setup.targets, played)
    for each in played:
        each.subjects = subjects
    return played


def _subjects(targets: Sequence[Target], played: Sequence[_Variant]) -> list[Target]:
    """The figures to compare, of which the first ranks the variants.

    With no targets, they are the p95 and the mean of the busiest workloads that all variants have.
    """
    if targets:
        return list({subject(target): target for target in targets}.values())
    workloads = played[0].point.workloads
    shared = [name for name in workloads if all(name in v.trial.measurement.runs for v in played)]
    shared.sort(key=lambda name: -workloads[name].runs)
    names: list[str | None] = [*shared[:_MOST_WORKLOADS]] or [None]
    return [Target(statistic, inf, name) for name in names for statistic in ("p95", "mean")]


def _fastest_first(variant: _Variant) -> tuple[float, tuple[int, float]]:
    return variant.value, variant.price


# Words


def _about_targets(meeting: Sequence[_Variant], targets: Sequence[Target]) -> Iterator[str]:
    if not targets:
        return
    wanted = formatting.listed(target.text for target in targets)
    if cheapest := next((each for each in meeting if each.point.outcome == "chosen"), None):
        yield f"The cheapest that meets {wanted} is {cheapest}{close_call(cheapest.point)}."
    elif meeting:
        names = formatting.listed(f"{each}{close_call(each.point)}" for each in meeting)
        yield f"{wanted} is met by {names}."
    else:
        yield f"No variant meets {wanted}."


def _about_time_and_cost(ranked: Sequence[_Variant], priced: bool) -> Iterator[str]:
    """The fastest, and then each that no other beats on both time and cost."""
    if not ranked:
        yield "Each is overloaded, or too few of its runs succeed."
        return
    first, base, what = ranked[0], ranked[0].base, formatting.statistic(ranked[0].subjects[0])
    rivals = [each for each in ranked[1:] if not _is_clearly_slower(each, first)]
    names = formatting.listed(map(str, [first, *rivals]))
    if rivals:
        is_tie = all(each.value == first.value for each in rivals)
        close = "are fastest, and too close to call: raise --replications"
        yield f"On {what}, {names} {'tie for fastest' if is_tie else close}."
    elif first is base:
        yield f"No variant makes {what} better."
    else:
        yield f"The fastest is {first}{_changes(first, priced)}."

    unbeaten = [first]
    for each in ranked[1:]:
        if each.price < unbeaten[-1].price:
            unbeaten.append(each)
    for dearer, each in pairwise([first, *unbeaten]):
        saves = each.price < base.price and each.point.cost < base.point.cost
        if priced and each is unbeaten[-1] and saves:
            is_said = each is first and not rivals
            least = f"{each} costs least{_changes(each, priced)}."
            yield "It also costs least." if is_said else least
        elif each not in (first, base):
            cheaper = "costs less" if priced else "takes fewer slots"
            yield f"{each} is the fastest that {cheaper} than {dearer}{_changes(each, priced)}."


def _is_clearly_slower(rival: _Variant, first: _Variant) -> bool:
    behind = rival.less(first, first.subjects[0])
    if behind is None or (rival.model.is_random and rival.point.replications == 1):
        return False
    return (behind.interval[0] if behind.interval else behind.change) > 0


def _changes(variant: _Variant, priced: bool) -> str:
    """`: the p95 falls by 2m (95% interval 1m to 3m), for 300.00 more a month`."""
    target, parts = variant.subjects[0], []
    if time := variant.extra_times[0]:
        parts.append(f"{formatting.statistic(target)} {_movement(target, time)}")
    if priced and (extra := variant.extra_cost):
        change, (low, high) = extra.change, extra.interval or (0, 0)
        amount = f"{formatting.cost(abs(change))} {'less' if change < 0 else 'more'}"
        if low < 0 < high or not change:
            parts.append(f"at {'about ' if low else ''}the same cost")
        else:
            parts.append(f"for {'about ' if low else ''}{amount} a month")
    return f"{':' if time else ','} {', '.join(parts)}" if parts else ""


def _movement(target: Target, time: Difference) -> str:
    size = formatting.figure(target, abs(time.change))
    moves = f"{'falls' if time.change < 0 else 'rises'} by {size}"
    if time.interval is None:
        return moves if time.change else "stays the same"
    low, high = (formatting.figure(target, abs(end)) for end in time.interval)
    if time.interval[0] <= 0 <= time.interval[1]:
        return f"does not clearly change (95% interval -{low} to +{high})"
    return f"{moves} (95% interval {f'{high} to {low}' if time.change < 0 else f'{low} to {high}'})"


def _notes(variant: _Variant) -> Iterator[str]:
    model = variant.model
    yield from (*model.notes, *about_sizes(model, [{}]), *about_prices(model))
    if variant.point.unsupported:
        yield f"The figures of {variant} may be low. {variant.point.unsupported}"
    if variant.fails_more:
        yield f"More runs fail with {variant}, which can make it look faster than it is."
    for old, op in zip(variant.base.model.ops(), model.ops(), strict=False):
        is_as_long = (op.label, op.mean_duration_ns) == (old.label, old.mean_duration_ns)
        if is_as_long and op.mean_count != old.mean_count:
            yield (
                f"{variant} changes the count of {op.label} and not its duration, so the amount"
                " of work changes too."
            )
    if model.is_random and variant.point.replications == 1:
        yield "One replication gives no intervals, and another seed will give other figures."
