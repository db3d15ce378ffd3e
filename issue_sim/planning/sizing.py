"""Setting up the searches of a plan: which ports to size, over what range, and from what guess."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, inf, sqrt
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from issue_sim.errors import MAX_SLOTS, InputError, quoted
from issue_sim.history.replay import Replay
from issue_sim.measure import Steps, Tables
from issue_sim.model import Floats, Ints, Model
from issue_sim.planning.axes import AUTOSCALING, Axis, Choice, Vary, axes_in, combinations
from issue_sim.planning.search import NEAR, ROUGH, Search
from issue_sim.planning.targets import allows, is_measured, share_of
from issue_sim.planning.trials import Setup, Trials
from issue_sim.results import SURE, Slots, Target
from issue_spec.limits import NS_PER_SECOND

_QUOTAS_APART = 0.01  # where chance would hide a finer difference
_MOST_LENGTHENINGS = 3

Span = tuple[int, int]  # of a history, in nanoseconds from its first arrival


@dataclass(frozen=True)
class Planner:
    """Finds the cheapest choice for the setup's model. Its copies share what has been played.

    It searches the `named` axes and, unless those size a port, the ports that are for sale. It does
    so for each of the `variants`, which are the combinations of any other keys that vary. It spends
    a `share` of the usual effort, and advises no size below `at_least`.
    """

    setup: Setup
    named: list[Axis]
    variants: list[Trials]
    exhaustive: bool = False
    share: float = 1
    at_least: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, setup: Setup, vary: Vary | None, *, exhaustive: bool = False) -> Self:
        """The planner that searches what `vary` names."""
        named = axes_in(setup.model, vary or {}, setup.fixed)
        planner = cls(setup, named, [], exhaustive).for_model(setup.model)
        if not (named or planner.sized(setup.model)):
            cause = "there is no port to size: every op is on 'open' or on a port in --slots"
            raise InputError(cause)
        resized = [axis.port for axis in named if axis.kind == "size"]
        for axis in named:
            if axis.kind == "size" and None in axis.values:
                raise InputError(f"a plan buys slots, so {quoted(axis.port)} cannot vary to 'open'")
            if axis.kind in AUTOSCALING and (
                axis.port in resized
                or not all(each.model.ports[axis.port].autoscale for each in planner.variants)
            ):
                example = f"""--set 'ports.{axis.port}.autoscale={{min=0, max=8, startup="1m"}}'"""
                raise InputError(f"{quoted(axis.port)} does not autoscale; try {example}")
        return planner

    def for_model(self, model: Model) -> Self:
        """The same planner for another model, of which nothing has been played."""
        setup, variants = replace(self.setup, model=model), []
        for each, settings in combinations(model, [a for a in self.named if a.kind == "key"]):
            # A replay drops the recorded waits of a port once that has been given a size.
            ports = [*self.sized(each), *(axis.port for axis in self.named if axis.port)]
            sized = replace(each.with_slots(dict.fromkeys(ports)), ports=each.ports)
            variants.append(Trials(setup, sized, settings))
        return replace(self, setup=setup, variants=variants)

    @property
    def _named_ports(self) -> list[str]:
        return [axis.port for axis in self.named if axis.kind not in ("key", "quota")]

    def sized(self, model: Model) -> list[str]:
        """The ports to size: those that are named, or else the bounded ones, or else all."""
        used = model.used_ports - {*self.setup.fixed}
        names = [name for name, port in model.ports.items() if name in used and not port.built_in]
        bounded = [name for name in names if model.ports[name].slots]
        return list(dict.fromkeys(self._named_ports)) or bounded or names

    def searches(self, start: Slots | None = None, span: Span | None = None) -> list[Search]:
        """Run a search for each variant, and return them with the best first.

        With chance they `start` at these sizes. With a `span`, only the runs in it are played.
        """
        found = []
        for number, trials in enumerate(self.variants):
            search = self._search(trials, start, span)
            for _ in range(_MOST_LENGTHENINGS):
                if (longer := search.answer.longer()) is None:
                    break
                trials = self.variants[number] = Trials(trials.setup, longer, trials.settings)
                search = self._search(trials, search.answer.slots, span)
            found.append(search)
        met = [each for each in found if each.best is not None]
        met.sort(key=lambda search: (search.price, (search.answer.likelihood or 1) < SURE))
        # Of those that miss by as much, the last value tends to be the largest.
        missed = (each for each in reversed(found) if each.best is None)
        return [*met, *sorted(missed, key=lambda search: search.answer.excess)]

    def _search(self, whole: Trials, start: Slots | None, span: Span | None) -> Search:
        trials, targets = whole, self.setup.targets
        if span:
            trials = Trials(self.setup, cast(Replay, whole.model).between(*span), whole.settings)
            targets = tuple(each for each in targets if _applies(each, trials))
        model = trials.model
        axes = [self._bounded(axis, trials, targets) for axis in self._axes(whole, model)]
        search = Search(trials, axes, targets, self.share)
        sizes = [axis for axis in axes if axis.kind in ("size", "max")]
        if any(axis.values[-1] < self.at_least.get(axis.port, 0) for axis in sizes):
            return search
        if any(axis.kind != "size" for axis in axes):
            guess, step = search.top, ROUGH
        elif model.is_random or not axes:
            guess, step = _guess_from_load(trials, axes, start)
        else:
            guess, step = tuple(_fluid_guess(whole, span, axis, targets) for axis in axes), NEAR
            # It is likely to be the answer, which then need not be played again to be analysed.
            search.trial(guess, in_detail=not span)
        search.run(guess, step, exhaustive=self.exhaustive)
        return search

    def _axes(self, whole: Trials, model: Model) -> list[Axis]:
        """The axes to search. A port with no range goes from its widest claim to twice its peak."""
        axes = [axis for axis in self.named if axis.kind != "key"]
        for name in () if self._named_ports else self.sized(whole.model):
            port = model.ports[name]
            fewest = max(model.widest_claim(name), self.at_least.get(name, 1))
            most = min(max(fewest, 2 * whole.sample.peak(name), port.slots or 0), MAX_SLOTS)
            if port.autoscale:
                axes.append(Axis.of_port(name, "min", range(most + 1)))
            kind = "max" if port.autoscale else "size"
            axes.append(Axis.of_port(name, kind, range(fewest, most + 1)))
        return axes

    def _bounded(self, axis: Axis, trials: Trials, targets: Sequence[Target]) -> Axis:
        """The axis with its floor at the least size on which the port gets through its work."""
        model = trials.model
        if axis.kind == "quota" and model.is_random:
            return axis.thinned(_QUOTAS_APART)
        if axis.kind not in ("size", "max"):
            return axis
        axis = replace(axis, values=axis.values[axis.place_of(self.at_least.get(axis.port, 1)) :])
        keeps_up = trials.draws(model).demand.fewest_slots(axis.port, model.ports[axis.port])
        in_time = _fewest_for_one_run(trials, axis.port, targets)
        return replace(axis, floor=axis.place_of(max(keeps_up, in_time)))


def _applies(target: Target, part: Trials) -> bool:
    """Whether a part of a history has anything that the target is about."""
    if target.port and (target.workload or target.tenant):
        return is_measured(target, part.sample)  # Only playing shows whose ops come to a port.
    return (
        (target.workload is None or target.workload in part.model.workload_names)
        and (target.tenant is None or target.tenant in part.model.tenants_of(target.workload))
        and (target.port is None or target.port in part.model.used_ports)
    )


def _fewest_for_one_run(trials: Trials, port: str, targets: Sequence[Target]) -> int:
    """A lower bound on the size: a lone run takes at least its work divided by the port's size."""
    model = trials.model
    limits = [each.limit for each in targets if not each.wait and each.statistic != "shed"]
    is_plain = not (model.is_random or model.order_matters or model.ports[port].slowdown)
    if model.runs_played != 1 or not is_plain or not min(limits, default=0):
        return 1
    runs = trials.sample.of().figures(steady=False)
    if runs.shares["succeeded"] < 1:  # What a failure cuts short depends on the order.
        return 1
    return ceil(trials.sample.busy(port) * runs.wall.mean / min(limits) * (1 - 1e-6))


# First guesses. They save playing, and decide nothing.


def _guess_from_load(
    trials: Trials, axes: Sequence[Axis], start: Slots | None
) -> tuple[Choice, float]:
    """Where to begin, and by what share of each value that may be off."""
    if start and start.keys() == {axis.port for axis in axes}:
        return tuple(axis.place_of(start[axis.port] or MAX_SLOTS) for axis in axes), NEAR
    # Square-root staffing: a pool needs the slots that are busy, and about their root more.
    busy = {axis.port: max(trials.sample.busy(axis.port), 1) for axis in axes}
    places = (axis.place_of(busy[axis.port] + sqrt(busy[axis.port])) for axis in axes)
    return tuple(places), 0.4 / sqrt(max(busy.values(), default=1))


def _fluid_guess(whole: Trials, span: Span | None, axis: Axis, targets: Sequence[Target]) -> int:
    """The least place that meets the targets by a fluid approximation, from runs with no limits.

    Work beyond the size piles up. An op waits for the pile that it finds to drain, and for one op
    to end for each slot by which the port is over its size.
    """
    tables = cast(Tables, whole.sample.tables)
    visits, runs = tables.visits, tables.runs
    since_ns, (begin_ns, end_ns) = runs.arrival_ns - runs.arrival_ns.min(), span or (0, inf)
    in_span = (begin_ns <= since_ns) & (since_ns < end_ns)
    rows = np.flatnonzero((visits.port == tables.ports.index(axis.port)) & in_span[visits.run])
    rows = rows[visits.issued_ns[rows].argsort(kind="stable")]
    starts_ns, ends_ns, slots = visits.issued_ns[rows], visits.freed_ns[rows], visits.slots[rows]
    if not slots.any():
        return axis.floor
    in_use = Steps.of_spans(starts_ns, ends_ns, slots)
    steps, work_ns = in_use.times.searchsorted(starts_ns), in_use.area_until(in_use.times)
    # An op does not find those that start at the same time but after it.
    so_far = slots.cumsum()
    found = in_use.levels[steps] - so_far[starts_ns.searchsorted(starts_ns, "right") - 1] + so_far
    usual_ns = work_ns[-1] / so_far[-1]
    checks = [
        _fluid_test(tables, in_span, rows, each) for each in targets if each.statistic != "shed"
    ]

    def would_do(place: int) -> bool:
        size = axis.values[place]
        ahead_ns = work_ns - size * in_use.times
        pile_ns = (ahead_ns - np.minimum.accumulate(ahead_ns))[steps]
        waits_ns = np.maximum(pile_ns + (found - size) * usual_ns, 0) / size
        return all(check(waits_ns) for check in checks)

    most = axis.place_of(in_use.levels.max())
    place = bisect_left(range(most), True, key=would_do) if would_do(most) else axis.top
    return max(place, axis.floor)


def _fluid_test(
    tables: Tables, chosen: NDArray[np.bool_], rows: Ints, target: Target
) -> Callable[[Floats], bool]:
    """Whether the `chosen` runs meet the target if the visits in `rows` wait so much longer."""
    visits, runs = tables.visits, tables.runs
    counts = runs.counted & chosen
    if target.workload is not None:
        counts &= runs.workload == tables.workloads.index(target.workload)
    if target.tenant is not None:
        counts &= runs.tenant == tables.tenants.index(target.tenant)
    before_ns, places = runs.wall_ns, visits.run[rows]
    if target.wait:
        before_ns, places, counts = visits.issued_ns - visits.queued_ns, rows, counts[visits.run]
        if target.port is not None:
            counts &= visits.port == tables.ports.index(target.port)
    counted = np.flatnonzero(counts)

    def is_met(waits_ns: Floats) -> bool:
        longest_ns = np.zeros(len(counts))
        np.maximum.at(longest_ns, places, waits_ns)
        times = (before_ns[counted] + longest_ns[counted]) / NS_PER_SECOND
        if not len(times) or target.statistic == "mean":
            return not len(times) or allows(target, float(times.mean()))
        return allows(target, float(np.quantile(times, share_of(target), method="inverted_cdf")))

    return is_met
