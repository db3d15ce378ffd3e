"""What if: change the model, play the same draws again, and subtract.

That is how `run` finds what limits the runs, and what would shorten them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from heapq import nlargest
from itertools import chain, zip_longest
from math import inf
from typing import Any, Literal, NamedTuple

import numpy as np

from issue_sim import formatting
from issue_sim.errors import MAX_COUNT
from issue_sim.measure import Batches, Control, Experiment, Measurement, difference, without_limits
from issue_sim.model import Model
from issue_sim.model.ports import PortModel, Slowdown
from issue_sim.planning.conclusions import conclude, rate_wait, share_of_runs, slot_wait
from issue_sim.planning.targets import share_of, times_of, value_of
from issue_sim.results import Analysis, Gain, Interval, OpUse, Target

_MOST_OPS, _MOST_LIFTED = 5, 6
_OP_TIME_SAVED, _RATE_ADDED = 0.2, 0.1
_LITTLE = 0.05  # of the run time
# Past the first effort, in ops, changes are tried on fewer runs. Past the second, fewer are tried.
_EFFORT, _MOST_EFFORT = 120_000, 3_000_000
_FEWEST_REPLICATIONS = 3  # Differences on the same draws vary little.

ModelChange = Callable[[Model], Model]


class Resampled:
    """A target's statistic, over any of the batches of replications, so that it can be resampled.

    Only if the target has a limit does a run that did not succeed count as endless.
    """

    def __init__(self, of: Target, played: Measurement, control: Control | None = None) -> None:
        self._of, self._batches = of, times_of(of, played).batches
        self._control = control if control and len(control.excess) == len(self._batches) else None
        self._totals = np.array([(each.mean * each.count, each.count) for each in self._batches])
        self.all = range(len(self._batches))

    def over(self, places: Sequence[int]) -> float:
        """Its value in the batches at these places."""
        of, control = self._of, self._control
        is_plain_mean = of.statistic == "mean" and of.limit == inf
        if is_plain_mean and control is None:  # This spares sorting all the runs.
            seconds, runs = self._totals[list(places)].sum(0)
            return float(seconds / runs)
        part = control and control._replace(excess=control.excess[places])
        times = Batches([self._batches[place] for place in places], part)
        if of.limit < inf:
            return value_of(of, times)
        return times.all.mean if is_plain_mean else times.all.quantile(share_of(of))

    def less(self, other: "Resampled") -> tuple[float, Interval | None]:
        """The difference, with an interval if their batches pair up."""
        if self.all == other.all:
            return difference(other.over, self.over, len(self.all))
        return self.over(self.all) - other.over(other.all), None


class _Improvement(NamedTuple):
    kind: Literal["slot", "rate", "window", "op", "limits"]
    name: str
    text: str
    change: ModelChange
    workload: str | None = None


def with_what_ifs(
    analysis: Analysis, experiment: Experiment, measured: Measurement, *, gains: bool
) -> Analysis:
    """The analysis with the limit that is to blame and, if they are asked for, its `gains`."""
    model = experiment.model
    lifts = _lifts_to_tell_apart(model, analysis)
    wanted = _improvements(model, analysis) if gains else []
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

    found, queued = list(_gains(brief, measured, tried, analysis)), _holding_back(analysis)
    for name, port in model.ports.items():  # Where nothing waited, a slot more changes no run.
        if port.slots and not port.built_in and name not in queued:
            found.append(Gain("slot", name, f"one more {port.slot or 'slot'} on {name}", 0.0, 0.0))
    notes = list(analysis.notes)
    if tried and is_shorter:
        runs = formatting.counted(measured.of().all.count, "run")
        notes.append(f"The changes were tried on {runs}.")
    if len(analysis.ops) > _MOST_OPS:
        notes.append(f"Of {len(analysis.ops):,} ops, only the most promising were made faster.")
    if len(tried) < len(wanted):
        notes.append(f"To bound the work, {len(tried)} of {len(wanted)} changes were simulated.")
    return replace(analysis, gains=tuple(sorted(found, key=lambda g: -g.mean)), notes=tuple(notes))


def _with_port(name: str, model: Model, **changes: Any) -> Model:
    return replace(model, ports={**model.ports, name: replace(model.ports[name], **changes)})


def _best_pace(port: PortModel) -> Slowdown | None:
    """The port's least slowdown if that is below 1, which stands for faster slots."""
    least = min(port.slowdown.factors) if port.slowdown else 1
    return Slowdown((1,), (least,)) if least < 1 else None


def unhindered(model: Model) -> Model:
    """The model in which no port holds an op back, and each works at its best pace."""
    ports = {
        name: replace(port, slowdown=_best_pace(model.ports[name]))
        for name, port in without_limits(model).ports.items()
    }
    return replace(model, ports=ports)


# The bottleneck


def _lifts_to_tell_apart(model: Model, analysis: Analysis) -> dict[str, ModelChange]:
    """The limits to lift in turn. None is needed if the critical path shows the only one."""
    lifts = dict(list(_lifts(model, analysis))[:_MOST_LIFTED])
    # Waiting that a window, a slowdown or an inner run hides is not on the critical path as such.
    is_hidden = (
        analysis.path_time.held
        or any(op.nested for op in analysis.ops)
        or any(port.slows for port in model.ports.values())
        or any(use.queue.for_other for use in analysis.ports.values())
    )
    return lifts if len(lifts) > 1 or is_hidden else {}


def _lifts(model: Model, analysis: Analysis) -> Iterator[tuple[str, ModelChange]]:
    """Each limit that may matter: in the words of a conclusion, and the way to lift it."""
    is_held = bool(analysis.path_time.held)
    if is_held and model.with_window(None) is not model:
        yield "being held by the window", lambda model: model.with_window(None)
    if is_held and model.without_pauses() is not model:
        yield "being paused", lambda model: model.without_pauses()
    if model.with_stream_windows(MAX_COUNT) is not model:
        yield "being held by a stream's window", lambda model: model.with_stream_windows(MAX_COUNT)
    for name in sorted(analysis.ports, key=lambda name: -analysis.ports[name].waiting):
        port, use, with_port = model.ports[name], analysis.ports[name], partial(_with_port, name)
        # A limit that is reached but never waited for may only be hidden by the window.
        if port.slots and (use.queue.for_slots or (is_held and use.peak >= port.slots)):
            unbounded = partial(with_port, slots=None, schedule=None, autoscale=None)
            yield slot_wait(name, use), unbounded
        for rate, rate_use in zip(dict.fromkeys(port.rates), use.rates, strict=False):
            if rate_use.wait:
                yield rate_wait(name, rate_use), partial(_without_rate, name, rate)
        if port.per_key and use.queue.for_other:
            yield f"waiting for a key's limit on {name}", partial(with_port, per_key=None)
        if port.slows:
            unslowed = partial(with_port, slowdown=_best_pace(port), cores=None)
            yield f"slowing down under load on {name}", unslowed


def _without_rate(name: str, rate: object, model: Model) -> Model:
    return _with_port(name, model, rates=tuple(r for r in model.ports[name].rates if r != rate))


def _savings(
    experiment: Experiment,
    before: Measurement,
    lifts: Mapping[str, ModelChange],
    groups: Sequence[str | None],
) -> dict[str | None, dict[str, float]]:
    """For each workload and, under None, for all: the share of time that lifting a limit saves."""

    def saved(after: Measurement, group: str | None) -> float:
        mean = before.of(group).all.mean
        return 1 - after.of(group).all.mean / mean if mean else 0

    model, stage = experiment.model, "Lifting limits"
    results = experiment.measure_all(stage, [lift(model) for lift in lifts.values()])
    lifted = dict(zip(lifts, results, strict=True))
    savings = {group: {limit: saved(lifted[limit], group) for limit in lifts} for group in groups}
    weak = [group for group in groups if max(savings[group].values()) < _LITTLE]
    if weak and len(lifts) > 1:  # Limits that are about as tight hide behind one another.
        for lift in lifts.values():
            model = lift(model)
        after = experiment.measure(stage, model)
        for group in weak:
            if saved(after, group) > 2 * max(savings[group].values()):
                savings[group][f"{formatting.listed(lifts)} together"] = saved(after, group)
    return savings


# Gains


def _gains(
    experiment: Experiment, before: Measurement, tried: Sequence[_Improvement], analysis: Analysis
) -> Iterator[Gain]:
    models = [each.change(experiment.model) for each in tried]
    workloads: list[str | None] = [*analysis.workloads] or [None]
    for each, after in zip(tried, experiment.measure_all("Trying changes", models), strict=True):
        for workload in [each.workload] if each.workload else workloads:
            mean = Target("mean", inf, workload)
            saved, interval = Resampled(mean, before).less(Resampled(mean, after))
            p95 = before.of(workload).all.quantile(0.95) - after.of(workload).all.quantile(0.95)
            text = f"{workload}: {each.text}" if workload else each.text
            yield Gain(each.kind, each.name, text, saved, p95, interval, workload)


def _holding_back(analysis: Analysis) -> list[str]:
    """The ports at which anything waited or was refused, the longest queue first."""
    refusing = {op.port for op in analysis.ops if op.refused}
    names = [name for name, use in analysis.ports.items() if use.waiting or name in refusing]
    return sorted(names, key=lambda name: -analysis.ports[name].waiting)


def _eased_limits(model: Model, analysis: Analysis) -> Iterator[_Improvement]:
    if analysis.path_time.held and model.with_window(2) is not model:
        yield _Improvement("window", "", "twice the window", lambda model: model.with_window(2))
    if model.with_stream_windows(2) is not model:
        text = "twice a stream's window"
        yield _Improvement("window", "", text, lambda model: model.with_stream_windows(2))
    for name in (queued := _holding_back(analysis)):
        port = model.ports[name]
        if port.slots and not (port.built_in or port.schedule or port.autoscale):
            resized = partial(_with_port, name, slots=port.slots + 1)
            yield _Improvement("slot", name, f"one more {port.slot or 'slot'} on {name}", resized)
        for rate, use in zip(dict.fromkeys(port.rates), analysis.ports[name].rates, strict=False):
            if use.wait:
                higher = replace(rate, limit=round(rate.limit * (1 + _RATE_ADDED), 9))
                rates = tuple(higher if each == rate else each for each in port.rates)
                limit = formatting.rate(use.limit, use.per, use.unit)
                text = f"{_RATE_ADDED:.0%} more than {limit} on {name}"
                yield _Improvement("rate", name, text, partial(_with_port, name, rates=rates))
    if queued and any(p.slots or p.rates or p.per_key or p.slows for p in model.ports.values()):
        yield _Improvement("limits", "", "no limit on any port", unhindered)


def _improvements(model: Model, analysis: Analysis) -> list[_Improvement]:
    """Eased limits and faster ops by turns, since there may not be effort for all.

    An op's promise is its own time on the critical path, plus its part in the waiting at its port.
    A nested op is on no path, so all its time counts.
    """

    def promise(op: OpUse) -> float:
        port = analysis.ports[op.port]
        waiting = op.work * port.waiting / (port.busy or inf)
        own = op.work if op.nested else op.path.run
        return share_of_runs(analysis, op.workload) * (own + waiting)

    ops = [op for op in analysis.ops if op.work]
    if any(op.nested for op in ops):
        ops = [op for op in ops if model.has_own_work(op.own_label, op.owner)]
    faster = [_faster(model, analysis, op) for op in nlargest(_MOST_OPS, ops, key=promise)]
    by_turns = chain.from_iterable(zip_longest(_eased_limits(model, analysis), faster))
    return list(filter(None, by_turns))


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
