"""The one search: for the cheapest choice along some axes that meets the targets.

It descends from a guess, one axis after another, and then tries the largest choices that are
cheaper. A choice that misses rules out all that are nowhere larger. Where chance plays a part this
is done three times, on ever more replications, so that most go to the choices that decide. Where
more slots may be slower, cheaper choices that were ruled out are tried after all.
"""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from math import ceil, inf, prod, sqrt
from operator import le
from typing import Any, Literal

import numpy as np

from issue_sim.errors import MAX_SLOTS
from issue_sim.measure import MAX_REPLICATIONS, Steps, Tables, rank
from issue_sim.model import Floats, Ints, Model
from issue_sim.planning.axes import Axis, Choice, Space, fixed_cost
from issue_sim.planning.targets import allows, share_of
from issue_sim.planning.trials import Trial, Trials
from issue_sim.results import SURE, Slots, Target
from issue_spec.limits import NS_PER_SECOND

EFFORT = 5_000_000  # in ops
_FEWEST_IN_FULL = 10  # choices that the effort pays for, however large the model
_EFFORT_PER_TRIAL, _EFFORT_PER_RIVAL = 100, 2
NEAR = 0.005  # the first step from a good guess, as a share of each value
_RAISES = (1, 2, 4, 8, 10**9)  # places by which one axis goes up, so that others may come down
_PROMISING = 0.85  # the likelihood from which a choice is played on, to see whether it is safe
_FEW = 10  # replications, from which a choice may be called sure
_STEPS_OUTWARD = 6
_MANY_RUNS = 30

Depth = Literal["look", "brief", "close"]
Rank = tuple[Choice, float, int, Choice]


class Search:
    """A search of a `space`. It may spend a `share` of the usual effort.

    A close call gets half of the effort that is left, and half of the usual replications at
    least. Once all is spent few new rivals are tried, and `exhaustive` is cleared if any were left.
    """

    def __init__(
        self,
        space: Space,
        trials: Trials,
        targets: Sequence[Target],
        floor: Choice | None = None,
        share: float = 1,
    ) -> None:
        """No choice below the `floor` on any axis can meet the targets."""
        self.space, self.trials, self.targets = space, trials, tuple(targets)
        self.top, self.floor = space.top, floor or (0,) * len(space.axes)
        self.tried: dict[Choice, Trial] = {}
        self.exhaustive = not space.autoscales
        self.scanned = False
        self.slows = any(port.slows for port in space.model.ports.values())
        self._depth: Depth = "brief"
        self._verdicts: dict[Choice, bool] = {}  # at this depth
        self.misses: list[Choice] = []
        experiment, ports = trials.experiment, space.model.ports
        least = _FEWEST_IN_FULL * experiment.replications * experiment.effort
        least *= share if space.model.is_random else 1
        self._effort = max(EFFORT * share, least) * trials.options.effort
        self._spent_before = trials.spent
        # Quotas have no price, and an idle slot is paid for all the time while a high `max` is not.
        self._quotas_first = not space.model.priced
        self._dearest_first = sorted(
            range(len(space.axes)),
            key=lambda n: (
                (space.axes[n].kind == "quota") != self._quotas_first,
                space.axes[n].kind == "max",
                -ports[space.axes[n].port].price if space.axes[n].port else 0,
            ),
        )

    def cheapest(self, start: Choice, first_step: float) -> Choice | None:
        """The answer, if more slots are no slower. The `first_step` is a share of each value."""
        depths: list[Depth] = ["brief"]
        if self.space.model.is_random:
            depths = ["look", "brief", "close"]
        best: Choice | None = start
        for depth in depths:
            self._depth, self._verdicts = depth, {}
            self.misses = [miss for miss in self.misses if self.tried[miss].is_clear]
            best = self._descend(best or self.top, first_step)
            first_step = first_step if best is None else NEAR
        return self._confirmed(best)

    def _confirmed(self, best: Choice | None) -> Choice | None:
        while best is not None and not self._holds(best):
            best = self._descend(best, NEAR)
        return best

    def rank(self, choice: Choice) -> Rank:
        """The order of preference: by cost, and then the fewest slots.

        With no prices to weigh them against slots, the least quotas come before either.
        """
        places = zip(self.space.axes, choice, strict=True)
        quotas = tuple(n for axis, n in places if axis.kind == "quota" and self._quotas_first)
        slots = self.space.slots(choice)
        if self.space.autoscales:
            trial = self.trial(choice)
            trial.extend(1 if trial.overloaded else trial.usual)
            return quotas, trial.costs()[0], 0, choice
        return quotas, fixed_cost(self.space.model, slots), sum(slots.values()), choice

    def moved(self, choice: Choice, axis: int, step: int) -> Choice:
        """The choice with one axis so many places on, or at its end."""
        return _with(choice, axis, min(max(choice[axis] + step, 0), self.top[axis]))

    # Playing

    def trial(self, choice: Choice) -> Trial:
        """What has been played of the choice, which is at least a first look."""
        if choice not in self.tried:
            stage = f"Searching: {len(self.tried):,} tried"
            self.trials.options.workers.progress(stage, min(1, 1 - self._left / self._effort))
            self.trials.spent += _EFFORT_PER_TRIAL
            self.tried[choice] = self.trials.trial(*self.space.at(choice), self.targets)
            self.tried[choice].look()
        return self.tried[choice]

    @property
    def _left(self) -> float:
        return self._effort - (self.trials.spent - self._spent_before)

    def _most(self, trial: Trial, *, in_full: bool) -> int:
        """The replications that it may come to now."""
        if self._depth == "look":
            return trial.played
        if self.trials.options.replications and self._depth == "close":
            return trial.usual
        fewest = trial.usual if in_full else min(trial.usual, max(_FEW, trial.usual // 2))
        affordable = trial.played + self._left / 2 / trial.draws.experiment.effort
        more = min(affordable, MAX_REPLICATIONS) if self._depth == "close" else 0
        return int(max(fewest, more))

    def _meets(self, choice: Choice) -> bool:
        if choice not in self._verdicts:
            self._settle(choice, in_full=self.space.autoscales and self._depth != "look")
        return self._verdicts[choice]

    def _holds(self, choice: Choice) -> bool:
        """Whether it meets the targets on enough replications to be the answer."""
        return self._verdicts.get(choice, True) and self._settle(choice, in_full=True)

    def _settle(self, choice: Choice, *, in_full: bool) -> bool:
        trial = self.trial(choice)
        trial.settle(self._most(trial, in_full=in_full), in_full=in_full)
        self._verdicts[choice] = trial.met
        if not trial.met:
            self.misses.append(choice)
        return trial.met

    def _will_do(self, choice: Choice) -> bool:
        is_ruled_out = any(_within(choice, miss) for miss in self.misses)
        return not is_ruled_out and self._meets(choice)

    # Descending

    def _descend(self, start: Choice, first_step: float) -> Choice | None:
        steps = [
            axis.places_in(first_step, n) for axis, n in zip(self.space.axes, start, strict=True)
        ]
        best = start
        while not (self._meets(best) if best == self.top else self._will_do(best)):
            if best == self.top or self._is_past_the_best(best):
                return None
            if best != start:
                steps = [self._longer(step, axis, best) for axis, step in enumerate(steps)]
            best = tuple(map(min, (n + s for n, s in zip(best, steps, strict=True)), self.top))
        best = self._lowered(best, steps)
        while self._depth != "look" and (better := self._cheaper_than(best)) is not None:
            best = better
        return best

    def _is_past_the_best(self, choice: Choice) -> bool:
        """Whether work slows down so much that a smaller choice came far nearer to the targets."""
        if choice not in self.tried or not self.slows:
            return False
        least = min(trial.excess for other, trial in self.tried.items() if _within(other, choice))
        return 0 < least < self.tried[choice].excess / 2 - 0.5

    def _longer(self, step: int, axis: int, choice: Choice) -> int:
        """Twice the step, unless that more than doubles the value: more traffic is dear to play."""
        return min(2 * step, self.space.axes[axis].places_in(0.75, choice[axis]))

    def _lowered(
        self, choice: Choice, steps: Sequence[int] | None = None, spared: int | None = None
    ) -> Choice:
        """A choice that meets, with one axis after another as low as will do.

        The `spared` axis comes last, and only if another came down.
        """
        start = choice
        for axis in sorted(self._dearest_first, key=lambda axis: axis == spared):
            if axis == spared and choice == start:
                break
            step, too_low = steps[axis] if steps else 1, self.floor[axis] - 1
            while choice[axis] - too_low > 1:
                place = max(choice[axis] - step, (choice[axis] + too_low) // 2)
                if self._will_do(_with(choice, axis, place)):
                    if choice[axis] != start[axis]:
                        step = max(step, self._longer(step, axis, choice))
                    choice = _with(choice, axis, place)
                else:
                    too_low = place
        return choice

    def _cheaper_than(self, best: Choice) -> Choice | None:
        """A cheaper choice that meets the targets, if there is one."""
        better = self._traded(best) if self.space.autoscales else self._better_rival(best)
        if better is not None or not self.space.model.is_random:
            return better
        # The answer is shown beside these, so chance may leave none of them looking better.
        for axis, place in enumerate(best):
            below = _with(best, axis, place - 1)
            looks_better = place > self.floor[axis] and self.trial(below).met
            if looks_better and self._meets(below) and self.rank(below) < self.rank(best):
                return self._lowered(below)
        return None

    def _better_rival(self, best: Choice) -> Choice | None:
        for number, rival in enumerate(self._rivals(best) if len(best) > 1 else ()):
            self.trials.spent += _EFFORT_PER_RIVAL
            # The effort bounds how many rivals there may be, but the first few are always tried.
            if self._left < 0 and number >= _FEWEST_IN_FULL and rival not in self.tried:
                self.exhaustive = False
                break
            if self._will_do(rival):
                return self._lowered(rival)
        return None

    def _traded(self, best: Choice) -> Choice | None:
        """Where costs come from playing, choices have no order: raise one axis to lower others."""
        for step, axis in product(_RAISES, self._dearest_first):
            if (raised := self.moved(best, axis, step)) != best:
                if step == 1:
                    self._meets(raised)
                self._lowered(raised, spared=axis)
                met = (choice for choice, met in self._verdicts.items() if met)
                if (cheapest := min(met, key=self.rank)) != best:
                    return cheapest
        return None

    def _rivals(self, best: Choice) -> Iterator[Choice]:
        """Choices that are cheaper than `best`, with one at least as large as any that could do."""
        bar, few = self.rank(best), 2 * len(best)
        least = self.floor
        if len(list(islice(self._filled(least, self._dearest_first, bar), few + 1))) > few:
            least = tuple(self._least(best, axis) for axis in range(len(best)))
        return self._filled(least, self._dearest_first, bar)

    def _least(self, best: Choice, axis: int) -> int:
        """A place below which the axis surely misses, however large the others are."""
        place, step = best[axis] - 1, 1
        while place >= self.floor[axis]:
            probe = _with(self.top, axis, place)
            if any(_within(probe, miss) for miss in self.misses):
                break
            trial = self.trial(probe)
            trial.settle(trial.usual // 2)
            if not trial.met and trial.is_clear:
                self.misses.append(probe)
                break
            place, step = place - step, step * 2
        return max(place + 1, self.floor[axis])

    def _filled(self, choice: Choice, axes: Sequence[int], bar: Rank) -> Iterator[Choice]:
        """The ways to raise these `axes`, the last as far as it goes, and stay below the `bar`."""
        axis, *others = axes
        places = range(self.top[axis] + 1)
        end = bisect_left(places, bar, key=lambda n: self.rank(_with(choice, axis, n)))
        for place in reversed(places[choice[axis] : end]):
            raised = _with(choice, axis, place)
            fullest = tuple(self.top[n] if n in others else at for n, at in enumerate(raised))
            if self.rank(fullest) < bar:
                yield fullest  # All that are left lie within it.
                return
            yield from self._filled(raised, others, bar)

    # Where more slots may be slower

    def rechecked(self, best: Choice | None) -> Choice | None:
        """The answer, after trying the cheaper choices that may do although a larger one misses.

        A lucky order of ops gains much in one run, but little over many. There the figures fall
        with the size and may rise again, so only the choices near the lowest edge are tried.
        """
        is_blind = best is None and all(trial.excess == inf for trial in self.tried.values())
        if is_blind or self.space.model.runs_played < _MANY_RUNS:
            return self.scan(best, to_the_end=False)
        better = self._downhill() if best is None else self._below_narrow_misses(best)
        while better is not None:
            self.misses = [miss for miss in self.misses if not _within(better, miss)]
            best = self._confirmed(self._descend(better, NEAR))
            better = None if best is None else self._below_narrow_misses(best)
        return best

    def _downhill(self) -> Choice | None:
        """A choice that meets the targets, by a compass search from the narrowest miss."""

        def excess(choice: Choice) -> float:
            return self.trial(choice).excess

        choice = min(self.tried, key=excess)
        steps = [axis.places_in(0.25, n) for axis, n in zip(self.space.axes, choice, strict=True)]
        while not self._holds(choice):
            moves = product(range(len(choice)), (-1, 1))
            around = (self.moved(choice, axis, sign * steps[axis]) for axis, sign in moves)
            if (nearest := min([choice, *around], key=excess)) != choice:
                choice = nearest
            elif max(steps, default=1) > 1:
                steps = [max(step // 2, 1) for step in steps]
            else:
                return None
        return choice

    def _below_narrow_misses(self, best: Choice) -> Choice | None:
        margin, bar = 2 / sqrt(self.space.model.runs_played), self.rank(best)
        wide = [miss for miss in self.misses if self.tried[miss].excess > margin]
        narrow = [miss for miss in self.misses if miss not in wide and self.rank(miss) < bar]
        narrow.append(best)
        seen = set(narrow)
        for choice in narrow:
            for axis, place in enumerate(choice):
                below = _with(choice, axis, place - 1)
                if place <= self.floor[axis] or below in seen:
                    continue
                seen.add(below)
                if any(_within(below, miss) for miss in wide):
                    continue
                if self._left < 0 and below not in self.tried:
                    self.exhaustive = False
                    return None
                if self._holds(below):
                    return below
                (wide if self.tried[below].excess > margin else narrow).append(below)
        return None

    def scan(self, best: Choice | None, *, to_the_end: bool) -> Choice | None:
        """The answer, by trying each choice that is cheaper than `best`, the cheapest first."""
        self.exhaustive = self.scanned = True
        if self.space.model.is_random:
            self._depth = "close"
        if self.space.autoscales:
            choices = product(*(range(top + 1) for top in self.top))
            return min(filter(self._holds, choices), key=self.rank, default=None)
        for choice in self._by_rank():
            if choice == best:
                break
            if self._left < 0 and not to_the_end:
                self.exhaustive = False
                break
            if self._holds(choice):
                return choice
        return best

    @property
    def is_small(self) -> bool:
        """Whether playing every choice in full takes little of the effort."""
        experiment = self.trials.experiment
        choices = prod(top + 1 for top in self.top)
        return choices * experiment.effort * experiment.replications <= self._effort / 5

    def _by_rank(self) -> Iterator[Choice]:
        """Every choice. Raising axes only from left to right repeats none."""
        frontier = [(self.rank(self.floor), 0)]
        while frontier:
            (*_, choice), last_raised = heapq.heappop(frontier)
            yield choice
            for axis in range(last_raised, len(choice)):
                if choice[axis] < self.top[axis]:
                    heapq.heappush(frontier, (self.rank(self.moved(choice, axis, 1)), axis))

    # Around the answer

    def nearest_sure(self, answer: Choice, direction: Literal[1, -1] = 1) -> Choice | None:
        """The nearest choice up that surely meets the targets, or down that surely misses them.

        That choice up is the safe one. It is the answer itself, unless that is a close call.
        """
        most = self.trials.options.replications or max(self.trial(answer).played, _FEW)
        for choice in self._outward(answer, direction):
            trial = self.trial(choice)
            trial.extend(0 if trial.overloaded else min(_FEW, trial.usual))
            while (chance := _chance_of(trial, met=direction > 0)) < SURE:
                if trial.played >= most or (chance < _PROMISING and trial.played >= trial.usual):
                    break
                trial.play_on(most)
            else:
                return choice
        return None

    def _outward(self, choice: Choice, direction: int) -> Iterator[Choice]:
        """The choice, it with one axis a place on, and then with all axes ever more places on."""
        yield choice
        axes = range(len(choice))
        singly = {self.moved(choice, axis, direction) for axis in axes} - {choice}
        yield from sorted(singly, key=self.rank)
        steps = [1] * len(choice)
        for _ in range(_STEPS_OUTWARD):
            for axis in axes:
                choice = self.moved(choice, axis, direction * steps[axis])
                steps[axis] = self._longer(steps[axis], axis, choice)
            yield choice


def _chance_of(trial: Trial, *, met: bool) -> float:
    chance = float(trial.met) if trial.likelihood is None else trial.likelihood
    return chance if met else 1 - chance


def _with(choice: Choice, axis: int, place: int) -> Choice:
    return *choice[:axis], place, *choice[axis + 1 :]


def _within(choice: Choice, other: Choice) -> bool:
    return all(map(le, choice, other))


_ROUGH = 0.15


def for_sale(model: Model, fixed: Slots) -> list[str]:
    """The ports that a plan sizes unless others are named: the bounded ones, or else all."""
    used = model.used_ports - {*fixed}
    names = [name for name, port in model.ports.items() if name in used and not port.built_in]
    return [name for name in names if model.ports[name].slots] or names


def axes_for(trials: Trials, named: Sequence[Axis], fixed: Slots, at_least: Slots) -> list[Axis]:
    """The `named` axes and, unless those size a port, one for each port that is for sale.

    It goes from the port's widest claim to twice what the port ever used.
    """
    model, whole, axes = trials.model, trials.whole, list(named)
    for name in for_sale(whole.model, fixed) if all(axis.kind == "quota" for axis in named) else ():
        fewest, port = max(model.widest_claim(name), at_least.get(name) or 1), model.ports[name]
        most = min(max(fewest, 2 * whole.sample.peak(name), port.slots or 0), MAX_SLOTS)
        if port.autoscale:
            axes.append(Axis.of_port(name, "min", range(most + 1)))
        axes.append(
            Axis.of_port(name, "max" if port.autoscale else "size", range(fewest, most + 1))
        )
    return [
        replace(axis, values=axis.values[axis.place_of(at_least.get(axis.port) or 1) :])
        if axis.kind in ("size", "max")
        else axis
        for axis in axes
    ]


def floor_of(space: Space, trials: Trials, targets: Sequence[Target]) -> Choice:
    """On each axis, the least place at which the port can get through its work."""
    model, demand = space.model, trials.draws(space.model).demand
    places = []
    for axis in space.axes:
        if axis.kind in ("size", "max"):
            keeps_up = demand.fewest_slots(axis.port, model.ports[axis.port])
            places.append(axis.place_of(max(keeps_up, _fewest_for_one_run(trials, axis, targets))))
        else:
            places.append(0)
    return tuple(places)


def _fewest_for_one_run(trials: Trials, axis: Axis, targets: Sequence[Target]) -> int:
    """A run takes at least its work on a port divided by the port's size."""
    model = trials.model
    limits = [each.limit for each in targets if not each.wait and each.statistic != "shed"]
    is_plain = not (model.is_random or model.order_matters or model.ports[axis.port].slowdown)
    if model.runs_played != 1 or not is_plain or not limits or not min(limits):
        return 1
    runs = trials.sample.of().figures(steady=False)
    if runs.shares["succeeded"] < 1:  # What a failure cuts short depends on the order.
        return 1
    return ceil(trials.sample.busy(axis.port) * runs.wall.mean / min(limits) * (1 - 1e-6))


def first_guess(
    space: Space, trials: Trials, targets: Sequence[Target], start: Slots | None
) -> tuple[Choice, float]:
    """Where to begin, and by what share of each value that may be off."""
    if any(axis.kind != "size" for axis in space.axes):
        return space.top, _ROUGH
    is_random, ports = space.model.is_random, [axis.port for axis in space.axes]
    if start and start.keys() == {*ports} and (is_random or trials.has(start, space.settings)):
        return tuple(axis.place_of(start[axis.port] or MAX_SLOTS) for axis in space.axes), NEAR
    if is_random or not ports:
        # Square-root staffing: a pool needs the slots that are busy, and about their root more.
        busy = {port: max(trials.sample.busy(port), 1) for port in ports}
        sizes = (axis.place_of(busy[axis.port] + sqrt(busy[axis.port])) for axis in space.axes)
        return tuple(sizes), 0.4 / sqrt(max(busy.values(), default=1))
    tables = trials.whole.sample.tables
    assert tables is not None
    if trials.part:
        tables = _between(tables, trials.part.begin_ns, trials.part.end_ns)
    return tuple(_likely_place(tables, axis, targets) for axis in space.axes), NEAR


def _between(tables: Tables, begin_ns: int, end_ns: int) -> Tables:
    """The runs that arrive in this span, and their visits."""
    runs, visits = tables.runs, tables.visits
    times_ns = runs.arrival_ns - runs.arrival_ns.min()
    chosen = (begin_ns <= times_ns) & (times_ns < end_ns)
    own_runs: list[Any] = [column[chosen] for column in runs]
    rows, renumbered = chosen[visits.run], visits._replace(run=chosen.cumsum()[visits.run] - 1)
    own_visits: list[Any] = [column[rows] for column in renumbered]
    return replace(tables, runs=type(runs)(*own_runs), visits=type(visits)(*own_visits))


def _likely_place(tables: Tables, axis: Axis, targets: Sequence[Target]) -> int:
    """The least size that would meet the targets by a fluid approximation, which decides nothing.

    Work beyond the size piles up. An op waits for the pile that it finds to drain, and for one op
    to end for each slot by which the port is over its size.
    """
    visits = tables.visits
    rows = np.flatnonzero(visits.port == tables.ports.index(axis.port))
    rows = rows[visits.issued_ns[rows].argsort(kind="stable")]
    starts_ns, ends_ns, slots = visits.issued_ns[rows], visits.freed_ns[rows], visits.slots[rows]
    if not slots.any():
        return 0
    in_use = Steps.of_spans(starts_ns, ends_ns, slots)
    steps, work_ns = in_use.times.searchsorted(starts_ns), in_use.area_until(in_use.times)
    # An op does not find those that start at the same time but after it.
    so_far = slots.cumsum()
    found = in_use.levels[steps] - so_far[starts_ns.searchsorted(starts_ns, "right") - 1] + so_far
    usual_ns = work_ns[-1] / so_far[-1]
    checks = [_check(tables, rows, target) for target in targets if target.statistic != "shed"]

    def would_do(place: int) -> bool:
        size = axis.values[place]
        ahead_ns = work_ns - size * in_use.times
        pile_ns = (ahead_ns - np.minimum.accumulate(ahead_ns))[steps]
        waits_ns = np.maximum(pile_ns + (found - size) * usual_ns, 0) / size
        return all(check(waits_ns) for check in checks)

    most = axis.place_of(in_use.levels.max())
    return bisect_left(range(most), True, key=would_do) if would_do(most) else axis.top


def _check(tables: Tables, rows: Ints, target: Target) -> Callable[[Floats], bool]:
    """Whether the target would be met if the visits in these `rows` waited so much longer."""
    visits, runs = tables.visits, tables.runs
    counts = runs.counted.copy()
    for name, names, codes in (
        (target.workload, tables.workloads, runs.workload),
        (target.tenant, tables.tenants, runs.tenant),
    ):
        if name is not None:
            counts &= codes == list(names).index(name)
    before_ns, places = runs.wall_ns, visits.run[rows]
    if target.wait:
        before_ns, places, counts = visits.issued_ns - visits.queued_ns, rows, counts[visits.run]
        if target.port is not None:
            counts &= visits.port == tables.ports.index(target.port)

    def is_met(waits_ns: Floats) -> bool:
        longest_ns = np.zeros(len(counts))
        np.maximum.at(longest_ns, places, waits_ns)
        times = (before_ns + longest_ns)[counts] / NS_PER_SECOND
        if not len(times):
            return True
        if target.statistic == "mean":
            return allows(target, float(times.mean()))
        place = rank(share_of(target), len(times)) - 1
        return allows(target, float(np.partition(times, place)[place]))

    return is_met
