"""What if: change the model, play the same draws again, and subtract.

That is how `run` finds what limits the runs and what would shorten them, and how `compare` sets
variants against each other.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain, zip_longest
from math import inf, isfinite
from typing import Any, Literal, NamedTuple

import numpy as np

from issue_sim import formatting
from issue_sim.errors import MAX_COUNT, InputError, quoted
from issue_sim.measure import (
    HOURS_A_MONTH,
    Batches,
    Control,
    Experiment,
    Measurement,
    difference,
    without_limits,
)
from issue_sim.model import Model, parse_settings
from issue_sim.planning.conclusions import (
    Savings,
    about_prices,
    about_sizes,
    close_call,
    conclude,
    name_of,
    rate_wait,
    refusal,
    share_of_runs,
    slot_wait,
)
from issue_sim.planning.targets import share_of, subject, targets_for, times_of, value_of
from issue_sim.planning.trials import Options, Trial, Trials
from issue_sim.results import (
    COST,
    Analysis,
    Difference,
    Gain,
    Interval,
    OpUse,
    Point,
    Study,
    Target,
)

_MOST_OPS, _MOST_LIFTED = 5, 6
_OP_TIME_SAVED, _RATE_ADDED = 0.2, 0.1
_LITTLE = 0.05  # of the run time
# Past the first effort, in ops, changes are tried on fewer runs. Past the second, fewer are tried.
_EFFORT, _MOST_EFFORT = 120_000, 3_000_000
_FEWEST_REPLICATIONS = 3  # Differences on the same draws vary little.

Change = Callable[[Model], Model]


class Played(NamedTuple):
    """One side of a difference. The `control` corrects it for how crowded its arrivals were."""

    measurement: Measurement
    control: Control | None = None


def figure(played: Played, subject: Target) -> tuple[Callable[[Sequence[int]], float], int]:
    """The subject's value in some of the batches of replications, and how many batches there are.

    Only if the subject has a limit does a run that did not succeed count as endless.
    """
    batches, control = times_of(subject, played.measurement).batches, played.control
    if control is not None and len(control.excess) != len(batches):
        control = None
    is_plain_mean = subject.statistic == "mean" and subject.limit == inf
    totals = np.array([(batch.mean * batch.count, batch.count) for batch in batches])

    def value(places: Sequence[int]) -> float:
        if is_plain_mean and control is None:  # This spares sorting all the runs.
            seconds, runs = totals[list(places)].sum(0)
            return float(seconds / runs)
        part = control and control._replace(excess=control.excess[places])
        times = Batches([batches[place] for place in places], part)
        if subject.limit < inf:
            return value_of(subject, times)
        return times.all.mean if is_plain_mean else times.all.quantile(share_of(subject))

    return value, len(batches)


def subtract(before: Played, after: Played, subject: Target) -> tuple[float, Interval | None]:
    """The subject's value `after` less that `before`, with its interval."""
    (old, parts), (new, new_parts) = figure(before, subject), figure(after, subject)
    if parts == new_parts:
        return difference(old, new, parts)
    return new(range(new_parts)) - old(range(parts)), None


class _Improvement(NamedTuple):
    kind: Literal["slot", "rate", "window", "op", "limits"]
    name: str
    text: str
    change: Change
    workload: str | None = None


def with_what_ifs(
    analysis: Analysis, experiment: Experiment, measured: Measurement, *, gains: bool
) -> Analysis:
    """The analysis with the limit that is to blame and, if they are asked for, its `gains`."""
    model = experiment.model
    lifts = _lifts_to_tell_apart(model, analysis)
    ops = _promising_ops(model, analysis) if gains else []
    on_ports = list(_port_improvements(model, analysis)) if gains else []
    on_ops = [_faster(model, analysis, op) for op in ops[:_MOST_OPS]]
    wanted = list(filter(None, chain.from_iterable(zip_longest(on_ports, on_ops))))
    # As many replications are played with gains as without, so that the conclusion is the same.
    changes = len(lifts) + len(analysis.ports) + min(len(analysis.ops), _MOST_OPS) + 2
    brief = experiment.abridged(_EFFORT / changes, _FEWEST_REPLICATIONS)
    tried = wanted[: int(_MOST_EFFORT / (brief.effort * brief.replications))]
    is_shorter = brief.effort * brief.replications < experiment.effort * experiment.replications
    if is_shorter and (lifts or tried):
        measured = brief.measure("Trying changes", brief.model)
    if lifts:
        savings = _savings(brief, measured, lifts, [None, *analysis.workloads])
        analysis = replace(analysis, conclusion=conclude(analysis, savings))
    if not gains:
        return analysis

    results = brief.measure_all("Trying changes", [each.change(brief.model) for each in tried])
    workloads: list[str | None] = [*analysis.workloads] or [None]
    found = [
        _gain(improvement, workload, measured, after)
        for improvement, after in zip(tried, results, strict=True)
        for workload in ([improvement.workload] if improvement.workload else workloads)
    ]
    found += _nothing_to_gain(model, analysis)
    notes = []
    if tried and is_shorter:
        notes.append(
            f"The changes were tried on {formatting.counted(measured.of().all.count, 'run')}."
        )
    if len(ops) > _MOST_OPS and tried:
        notes.append(
            f"Of {len(ops):,} ops, a faster one was tried for the"
            f" {sum(each.kind == 'op' for each in tried)} with most time on the critical path"
            " or on a port with a queue."
        )
    if len(tried) < len(wanted):
        notes.append(f"To bound the work, {len(tried)} of {len(wanted)} changes were simulated.")
    ranked = tuple(sorted(found, key=lambda gain: -gain.mean))
    return replace(analysis, gains=ranked, notes=(*analysis.notes, *notes))


def _with_size(name: str, slots: int | None, model: Model) -> Model:
    return model.with_slots({name: slots})


def _with_port(name: str, changes: Mapping[str, Any], model: Model) -> Model:
    return replace(model, ports={**model.ports, name: replace(model.ports[name], **changes)})


# The bottleneck


def _lifts_to_tell_apart(model: Model, analysis: Analysis) -> dict[str, Change]:
    """There are none if runs wait for one limit at most, and the critical path shows that."""
    lifts = dict(list(_lifts(model, analysis))[:_MOST_LIFTED])
    # Waiting that a window, a slowdown or an inner run hides is not on the critical path as such.
    is_hidden = (
        analysis.path_time.held
        or any(op.nested for op in analysis.ops)
        or any(port.slows for port in model.ports.values())
        or any(use.queue.for_other for use in analysis.ports.values())
    )
    return lifts if len(lifts) > 1 or is_hidden else {}


def _lifts(model: Model, analysis: Analysis) -> Iterator[tuple[str, Change]]:
    """Each limit that may matter: in the words of a conclusion, and the way to lift it."""
    is_held = bool(analysis.path_time.held)
    if is_held and model.with_window(None) is not model:
        yield "being held by the window", lambda model: model.with_window(None)
    if is_held and model.without_pauses() is not model:
        yield "being paused", lambda model: model.without_pauses()
    if model.with_stream_windows(MAX_COUNT) is not model:
        yield "being held by a stream's window", lambda model: model.with_stream_windows(MAX_COUNT)
    for name in sorted(analysis.ports, key=lambda name: -analysis.ports[name].waiting):
        port, use = model.ports[name], analysis.ports[name]
        # A limit that is reached but never waited for may only be hidden by the window.
        if port.slots and (use.queue.for_slots or (is_held and use.peak >= port.slots)):
            yield slot_wait(name, use), partial(_with_size, name, None)
        for rate, rate_use in zip(dict.fromkeys(port.rates), use.rates, strict=False):
            if rate_use.wait:
                yield rate_wait(name, rate_use), partial(_without_rate, name, rate)
        if port.per_key and use.queue.for_other:
            yield (
                f"waiting for a key's limit on {name}",
                partial(_with_port, name, {"per_key": None}),
            )
        if port.slows:
            unslowed = partial(_with_port, name, {"slowdown": None, "cores": None})
            yield f"slowing down under load on {name}", unslowed


def _without_rate(name: str, rate: object, model: Model) -> Model:
    rates = tuple(other for other in model.ports[name].rates if other != rate)
    return _with_port(name, {"rates": rates}, model)


def _savings(
    experiment: Experiment,
    before: Measurement,
    lifts: Mapping[str, Change],
    groups: Sequence[str | None],
) -> dict[str | None, Savings]:
    """For each workload and, under None, for all: what lifting each limit would save."""
    model, stage = experiment.model, "Lifting limits"

    def saved(after: Measurement, group: str | None) -> float:
        mean = before.of(group).all.mean
        return 1 - after.of(group).all.mean / mean if mean else 0

    savings: dict[str | None, dict[str, float]] = {group: {} for group in groups}
    lifted = experiment.measure_all(stage, [lift(model) for lift in lifts.values()])
    for limit, after in zip(lifts, lifted, strict=True):
        for group in groups:
            savings[group][limit] = saved(after, group)
    weak = [group for group in groups if max(savings[group].values()) < _LITTLE]
    if weak and len(lifts) > 1:
        # Limits that are about as tight hide behind one another.
        after = experiment.measure(stage, reduce(lambda so, lift: lift(so), lifts.values(), model))
        for group in weak:
            if saved(after, group) > 2 * max(savings[group].values()):
                savings[group][f"{formatting.listed(lifts)} together"] = saved(after, group)
    return dict(savings)


# Gains


def _holding_back(analysis: Analysis) -> list[str]:
    """The ports at which anything waited or was refused, the longest queue first."""
    refusing = {op.port for op in analysis.ops if op.refused}
    names = [name for name, use in analysis.ports.items() if use.waiting or name in refusing]
    return sorted(names, key=lambda name: -analysis.ports[name].waiting)


def _port_improvements(model: Model, analysis: Analysis) -> Iterator[_Improvement]:
    if analysis.path_time.held and model.with_window(2) is not model:
        yield _Improvement("window", "", "twice the window", lambda model: model.with_window(2))
    if model.with_stream_windows(2) is not model:
        text = "twice a stream's window"
        yield _Improvement("window", "", text, lambda model: model.with_stream_windows(2))
    queued = _holding_back(analysis)
    if not any(
        port.slots or port.rates or port.per_key or port.slows for port in model.ports.values()
    ):
        return
    for name in queued:
        port = model.ports[name]
        if port.slots is not None and not (port.built_in or port.schedule or port.autoscale):
            resized = partial(_with_size, name, port.slots + 1)
            yield _Improvement("slot", name, _one_more(model, name), resized)
        rates = list(dict.fromkeys(port.rates))
        for rate, use in zip(rates, analysis.ports[name].rates, strict=False):
            if use.wait:
                higher = replace(rate, limit=round(rate.limit * (1 + _RATE_ADDED), 9))
                raised = tuple(higher if each == rate else each for each in rates)
                limit = formatting.rate(use.limit, use.per, use.unit)
                text = f"{_RATE_ADDED:.0%} more than {limit} on {name}"
                yield _Improvement("rate", name, text, partial(_with_port, name, {"rates": raised}))
    if queued:
        yield _Improvement("limits", "", "no limit on any port", without_limits)


def _one_more(model: Model, port: str) -> str:
    return f"one more {model.ports[port].slot or 'slot'} on {port}"


def _nothing_to_gain(model: Model, analysis: Analysis) -> Iterator[Gain]:
    """Where nothing waited, one more slot leaves every run as it was."""
    queued = _holding_back(analysis)
    for name, port in model.ports.items():
        if port.slots and not port.built_in and name not in queued:
            yield Gain("slot", name, _one_more(model, name), 0.0, 0.0)


def _promising_ops(model: Model, analysis: Analysis) -> list[OpUse]:
    """Ranked by their own time on the critical path, plus their part in the waiting on it.

    A nested op is on no path, so all its time counts.
    """
    waited: dict[str, float] = defaultdict(float)
    worked: dict[str, float] = defaultdict(float)
    for op in analysis.ops:
        nested_wait = op.work * op.queue / op.run if op.nested and op.run else 0
        waited[op.port] += share_of_runs(analysis, op.workload) * (op.path.queue + nested_wait)
        worked[op.port] += share_of_runs(analysis, op.workload) * op.work

    def promise(op: OpUse) -> float:
        own = (op.work if op.nested else op.path.run) + waited[op.port] * op.work / worked[op.port]
        return share_of_runs(analysis, op.workload) * own

    ops = [op for op in analysis.ops if op.work]
    if any(op.nested for op in ops):
        ops = [op for op in ops if model.has_own_work(op.own_label, op.owner)]
    return sorted(ops, key=promise, reverse=True)


def _faster(model: Model, analysis: Analysis, op: OpUse) -> _Improvement:
    encloses = any(each.run and each.label == op.own_label for each in model.ops())
    text = f"{op.label}'s own work" if encloses else op.label
    return _Improvement(
        "op",
        op.label,
        f"{text} takes {_OP_TIME_SAVED:.0%} less time",
        lambda model: model.with_faster_op(op.own_label, 1 - _OP_TIME_SAVED, op.owner),
        op.workload if analysis.workloads else None,
    )


def _gain(
    improvement: _Improvement, workload: str | None, before: Measurement, after: Measurement
) -> Gain:
    saved, interval = subtract(Played(after), Played(before), Target("mean", inf, workload))
    return Gain(
        improvement.kind,
        improvement.name,
        f"{workload}: {improvement.text}" if workload else improvement.text,
        mean=saved,
        p95=before.of(workload).all.quantile(0.95) - after.of(workload).all.quantile(0.95),
        interval=interval,
        workload=workload,
    )


UNCHANGED = "as it is"
MAX_VARIANTS = 50

_NAME = re.compile(r"""([^:="']+):(.*)""", re.DOTALL)
_SETTING = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;])+""")
_MOST_WORKLOADS = 4
_MORE_FAILURES = 0.02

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


def _models_of(model: Model, variants: Variants) -> dict[str, Model]:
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
            models[name] = model.with_keys(keys)
        except InputError as error:
            raise _in_variant(name, error) from None
    return models


def _in_variant(name: str, error: InputError) -> InputError:
    key = (error.place or "").removeprefix("--set").strip()
    return InputError(f"{key}: {error.cause}" if key else error.cause, f"variant {quoted(name)}")


@dataclass(frozen=True, eq=False)
class _Variant:
    """A variant that has been played. It is ranked by the figure `measure`."""

    name: str
    trial: Trial
    point: Point
    measure: Target

    def __str__(self) -> str:
        return "the model as it is" if self.name == UNCHANGED else f'"{self.name}"'

    @property
    def played(self) -> Played:
        return Played(self.trial.measurement, self.trial.control)

    @cached_property
    def value(self) -> float:
        value_in, parts = figure(self.played, self.measure)
        return value_in(range(parts))

    @property
    def price(self) -> tuple[int, float]:
        """Its unbounded ports, which no cost counts, and its cost."""
        return sum(port.slots is None for port in self.trial.model.ports.values()), self.point.cost

    def monthly_cost(self, replications: Sequence[int]) -> float:
        return HOURS_A_MONTH * self.trial.costs(replications)[0]

    def fails_more_than(self, other: "_Variant") -> bool:
        return self.point.shares["succeeded"] < other.point.shares["succeeded"] - _MORE_FAILURES

    def less(self, other: "_Variant", of: Target) -> Difference | None:
        """None if either has no steady figure."""
        if self.point.overloaded or other.point.overloaded:
            return None
        change, interval = subtract(other.played, self.played, of)
        whose = of.workload, of.tenant, of.wait, of.port
        found = Difference(self.name, of.statistic, change, interval, *whose)
        return found if isfinite(change) else None


def compare_variants(
    model: Model, variants: Variants, texts: Sequence[str], options: Options
) -> Study:
    """Play the model and each variant, and set them against the model."""
    models = _models_of(model, variants)
    targets, *_ = [targets_for(each, texts) for each in models.values()]
    # A variant may bring randomness, or more ops, to a model that had none or few.
    counts = [options.experiment(each).replications for each in models.values() if each.is_random]
    options = replace(options, replications=min(counts, default=1))
    trials = [
        trial
        for name, each in models.items()
        for trial in Trials(each, targets, options).in_full(
            f"Playing {name}", [{}], {"variant": name}, targets
        )
    ]
    points = [trial.point() for trial in trials]
    subjects = _subjects(points[0], targets)
    played = [_Variant(*each, subjects[0]) for each in zip(models, trials, points, strict=True)]
    # A port with no price would count as costing 1, and an unbounded one as costing nothing.
    priced = all(each.priced for each in models.values())
    differences = [
        found for each in played[1:] for found in _differences(played[0], each, subjects, priced)
    ]
    meeting = [each for each in played if targets and each.point.met]
    supported = [each for each in meeting if not each.point.unsupported]
    cheapest = min(supported, key=lambda each: each.point.cost) if supported and priced else None
    ranked = _fastest_first(played)
    best = cheapest if targets and priced else next(iter(ranked), None)
    shown = {each: each.point for each in played}
    if cheapest:
        shown[cheapest] = replace(cheapest.point, outcome="chosen")
    unsupported = meeting[0].point.unsupported if meeting and not supported else None
    sentences = [
        *_about_targets(supported, cheapest, targets),
        *_about_time_and_cost(played[0], ranked, differences, priced=priced),
    ]
    return Study(
        name=name_of(model),
        question="compare",
        conclusion=refusal(unsupported) if unsupported else " ".join(sentences),
        points=tuple(shown.values()),
        best=shown[best] if best and not unsupported else None,
        targets=targets,
        seed=options.seed,
        priced=priced,
        notes=tuple(dict.fromkeys(_notes(played))),
        differences=tuple(differences),
        variants={name: dict(keys) for name, keys in variants.items()},
        unsupported=unsupported,
    )


def _subjects(base: Point, targets: Sequence[Target]) -> list[Target]:
    """What the targets are about or, with none, the p95 and the mean."""
    if targets:
        return list({subject(target): target for target in targets}.values())
    busiest = sorted(base.workloads, key=lambda name: -base.workloads[name].runs)
    names: list[str | None] = [*busiest[:_MOST_WORKLOADS]] or [None]
    return [Target(statistic, inf, name) for name in names for statistic in ("p95", "mean")]


def _differences(
    base: _Variant, variant: _Variant, subjects: Sequence[Target], priced: bool
) -> Iterator[Difference]:
    yield from filter(None, (variant.less(base, each) for each in subjects))
    if priced:
        parts = min(len(each.trial.measurement.bills) for each in (base, variant))
        yield Difference(
            variant.name, COST, *difference(base.monthly_cost, variant.monthly_cost, parts)
        )


def _fastest_first(played: Sequence[_Variant]) -> list[_Variant]:
    """Those that keep up, and are not quick merely because their runs fail."""
    sound = [
        each
        for each in played
        if not (each.point.overloaded or each.fails_more_than(played[0])) and isfinite(each.value)
    ]
    return sorted(sound, key=lambda each: (each.value, each.price))


# Words


def _about_targets(
    meeting: Sequence[_Variant], cheapest: _Variant | None, targets: Sequence[Target]
) -> Iterator[str]:
    if not targets:
        return
    wanted = formatting.listed(target.text for target in targets)
    if cheapest:
        yield f"The cheapest that meets {wanted} is {cheapest}{close_call(cheapest.point)}."
    elif meeting:
        names = formatting.listed(f"{each}{close_call(each.point)}" for each in meeting)
        yield f"{wanted} is met by {names}."
    else:
        yield f"No variant meets {wanted}."


def _about_time_and_cost(
    base: _Variant, ranked: Sequence[_Variant], found: Sequence[Difference], *, priced: bool
) -> Iterator[str]:
    """The fastest, and then each that no other beats on both time and cost."""
    if not ranked:
        yield "Each is overloaded, or too few of its runs succeed."
        return
    first, what = ranked[0], formatting.statistic(base.measure)
    rivals = [each for each in ranked[1:] if not _is_clearly_slower(each, first)]
    names = formatting.listed(map(str, [first, *rivals]))
    if rivals and all(each.value == first.value for each in rivals):
        yield f"On {what}, {names} tie for fastest."
    elif rivals:
        yield f"On {what}, {names} are fastest, and too close to call: raise --replications."
    elif first is base:
        yield f"No variant makes {what} better."
    else:
        yield f"The fastest is {first}{_effects(first, found)}."

    unbeaten = [first]
    for each in ranked[1:]:
        if each.price < unbeaten[-1].price:
            unbeaten.append(each)
    cheapest = unbeaten[-1] if priced and unbeaten[-1].point.cost < base.point.cost else None
    for each in unbeaten[1:]:
        if each is not cheapest and each is not base:
            cheaper = "costs less" if priced else "takes fewer slots"
            yield f"{each} is the fastest that {cheaper} than that{_effects(each, found)}."
    if cheapest is first and not rivals:
        yield "It also costs least."
    elif cheapest:
        yield f"{cheapest} costs least{_effects(cheapest, found)}."


def _is_clearly_slower(rival: _Variant, first: _Variant) -> bool:
    behind = rival.less(first, first.measure)
    if behind is None or behind.interval is None:
        is_one_draw = rival.trial.model.is_random and rival.point.replications == 1
        return behind is not None and behind.change > 0 and not is_one_draw
    return behind.interval[0] > 0


def _effects(variant: _Variant, found: Sequence[Difference]) -> str:
    """`: the p95 falls by 2m (95% interval 1m to 3m), for 300.00 more a month`."""
    target, parts = variant.measure, []
    own = {
        Target(
            one.statistic, inf, one.workload, tenant=one.tenant, wait=one.wait, port=one.port
        ): one
        for one in found
        if one.variant == variant.name
    }
    if time := own.get(subject(target)):
        parts.append(f"{formatting.statistic(target)} {_movement(target, time)}")
    if money := own.get(Target(COST, inf)):
        amount = f"{formatting.cost(abs(money.change))} {'less' if money.change < 0 else 'more'}"
        if money.interval and money.interval[0] <= 0 <= money.interval[1]:
            parts.append("at a cost too close to tell from the model's own")
        elif money.interval:
            parts.append(f"for about {amount} a month")
        else:
            parts.append(f"for {amount} a month" if money.change else "at the same cost")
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


def _notes(played: Sequence[_Variant]) -> Iterator[str]:
    base = played[0]
    for each in played:
        model = each.trial.model
        yield from (*model.notes, *about_sizes(model, [{}]), *about_prices(model))
        if each.point.unsupported:
            yield f"The figures of {each} may be low. {each.point.unsupported}"
        if each.fails_more_than(base):
            yield f"More runs fail with {each}, which can make it look faster than it is."
        for old, op in zip(base.trial.model.ops(), model.ops(), strict=False):
            is_as_long = (op.label, op.mean_duration_ns) == (old.label, old.mean_duration_ns)
            if is_as_long and op.mean_count != old.mean_count:
                yield (
                    f"{each} changes the count of {op.label} and not its duration, so the amount"
                    " of work changes too."
                )
    if base.trial.model.is_random and base.point.replications == 1:
        yield "One replication gives no intervals, and another seed will give other figures."
