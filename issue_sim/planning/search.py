"""The search for the cheapest choice along some axes that meets the targets.

It descends from a guess, one axis after another, and then tries the largest choices that are
cheaper. A choice that misses rules out all that are no larger on any axis. In a random model this
is done three times, on ever more replications, so that most go to the choices that decide. Where
more slots may be slower, cheaper choices that were ruled out are tried after all.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice, product
from math import inf, prod, sqrt
from operator import le
from typing import Literal

from issue_sim.measure import MAX_REPLICATIONS
from issue_sim.planning.axes import AUTOSCALING, Axis, Choice, sizes_in, with_choice
from issue_sim.planning.targets import is_measured
from issue_sim.planning.trials import Trial, Trials, fixed_cost
from issue_sim.results import SURE, Target

EFFORT = 5_000_000  # in ops
NEAR, ROUGH = 0.005, 0.15  # the first step from a good and a poor guess, as a share of each value

_FEWEST_IN_FULL = 10  # choices that the effort pays for, however large the model
_EFFORT_PER_TRIAL, _EFFORT_PER_RIVAL = 100, 2
_SHARE_IF_AUTOSCALING = 0.4  # Its close calls differ little in cost, and there are many.
_RAISES = (1, 2, 4, 8, 10**9)  # places by which one axis goes up, so that others may come down
_PROMISING = 0.85  # the likelihood from which a choice is played on, to see whether it is safe
_FEW = 10  # replications, from which a choice may be called sure
_SMALL = 0.2  # of the effort, within which all choices of an autoscaler are played
_STEPS_UP = 6
_MANY_RUNS = 30

Depth = Literal["look", "brief", "close"]
Rank = tuple[Choice, float, int, Choice]


class Search:
    """A search that may spend a `share` of the usual effort. It leaves its answer in `best`.

    A close call gets half of the effort that is left, and half of the usual replications at
    least. Once all is spent few new rivals are tried, and `exhaustive` is cleared if any were left.
    """

    def __init__(
        self, trials: Trials, axes: Sequence[Axis], targets: Sequence[Target], share: float
    ) -> None:
        self.trials, self.model, self.axes, self.targets = trials, trials.model, axes, targets
        self.floor, self.top = tuple(each.floor for each in axes), tuple(each.top for each in axes)
        # Then a choice has no cost until it has been played.
        self.autoscales = any(axis.kind in AUTOSCALING for axis in axes)
        self.best: Choice | None = None
        self.tried: dict[Choice, Trial] = {}
        self.exhaustive = not self.autoscales
        self._depth: Depth = "brief"
        self._verdicts: dict[Choice, bool] = {}  # at this depth
        self._misses: list[Choice] = []

        share *= _SHARE_IF_AUTOSCALING if self.autoscales else 1
        self._effort_in_full = trials.experiment.replications * trials.experiment.effort
        least = _FEWEST_IN_FULL * self._effort_in_full * (share if self.model.is_random else 1)
        self._effort = max(EFFORT * share, least) * trials.setup.effort
        self._deadline = trials.ops_played + self._effort
        self._dearest_first = sorted(range(len(axes)), key=self._cheapness)

    def _cheapness(self, number: int) -> tuple[bool, bool, float]:
        """Quotas have no price, and an idle slot is always paid for while a high `max` is not."""
        axis = self.axes[number]
        price = self.model.ports[axis.port].price if axis.port else 0
        return (axis.kind == "quota") == self.model.priced, axis.kind == "max", -price

    def run(self, start: Choice, first_step: float, *, exhaustive: bool = False) -> None:
        """Search from a guess, which may be off by the `first_step`, as a share of each value."""
        effort_for_all = prod(top + 1 for top in self.top) * self._effort_in_full
        if self.autoscales and (exhaustive or effort_for_all <= _SMALL * self._effort):
            self.best = self._scan(None, to_the_end=True)
            return
        best: Choice | None = tuple(map(max, start, self.floor))
        only_sizes = all(axis.kind == "size" for axis in self.axes)
        depths: list[Depth] = ["look", "brief", "close"] if self.model.is_random else ["brief"]
        for depth in depths:
            self._depth, self._verdicts = depth, {}
            self._misses = [miss for miss in self._misses if self.tried[miss].is_clear]
            best = self._descend(best or self.top, first_step)
            first_step = first_step if best is None else NEAR
        best = self._confirmed(best)
        may_be_slower = exhaustive or (only_sizes and self.model.more_slots_may_be_slower)
        if may_be_slower and not (best is None and self._is_impossible()):
            best = self._scan(best, to_the_end=True) if exhaustive else self._rechecked(best)
        self.best = best

    def rank(self, choice: Choice) -> Rank:
        """The order of preference: by cost, and then the fewest slots.

        With no prices to weigh them against slots, the least quotas come before either.
        """
        places = () if self.model.priced else zip(self.axes, choice, strict=True)
        quotas = tuple(place for axis, place in places if axis.kind == "quota")
        if self.autoscales:
            trial = self.trial(choice)
            trial.extend(1 if trial.overloaded else trial.usual)
            return quotas, trial.costs()[0], 0, choice
        slots = sizes_in(self.axes, choice)
        return quotas, fixed_cost(self.model, slots), sum(slots.values()), choice

    def moved(self, choice: Choice, axis: int, step: int) -> Choice:
        """The choice with one axis so many places on, or at its end."""
        return _placed(choice, axis, min(max(choice[axis] + step, 0), self.top[axis]))

    # The answer, once it has run

    @property
    def centre(self) -> Choice:
        """The answer or, with none, the largest choice."""
        return self.top if self.best is None else self.best

    @property
    def answer(self) -> Trial:
        """The trial of the `centre`."""
        return self.trial(self.centre)

    @property
    def price(self) -> tuple[Choice, float]:
        """Any quotas that come before the answer's cost, and that cost."""
        return self.rank(self.centre)[0], self.answer.costs()[0]

    def safe(self) -> Trial | None:
        """After a close call, the nearest choice up that surely meets the targets."""
        if self.best is None or _likelihood(self.answer) >= SURE:
            return None
        most = self.trials.setup.replications or max(self.answer.played, _FEW)
        unsure = set()
        for trial in map(self.trial, self._upward(self.best)):
            trial.extend(0 if trial.overloaded else min(_FEW, trial.usual))
            while _likelihood(trial) < SURE and trial.played < most:
                if _likelihood(trial) < _PROMISING and trial.played >= trial.usual:
                    break
                trial.play_on(most)
            # One whose runs went exactly as those of a smaller one is surer only by chance.
            runs = trial.played, trial.measurement.of().all.mean
            if _likelihood(trial) >= SURE and runs not in unsure:
                return trial
            unsure.add(runs)
        return None

    def _upward(self, choice: Choice) -> Iterator[Choice]:
        """The choice with one axis a place up, and then with all axes ever more places up."""
        axes, steps = range(len(choice)), [1] * len(choice)
        yield from sorted({self.moved(choice, axis, 1) for axis in axes} - {choice}, key=self.rank)
        for _ in range(_STEPS_UP):
            for axis in axes:
                choice = self.moved(choice, axis, steps[axis])
                steps[axis] = self._longer(steps[axis], axis, choice)
            yield choice

    def doubtful(self) -> list[Trial]:
        """The cheaper choices that probably miss, but not surely. The likeliest is first."""
        if self.best is None or self.autoscales:
            return []
        bar, misses = self.rank(self.best), dict.fromkeys(self._misses)
        cheaper = [self.tried[miss] for miss in misses if self.rank(miss) < bar]
        doubtful = (trial for trial in cheaper if _likelihood(trial) > 1 - SURE)
        return sorted(doubtful, key=_likelihood, reverse=True)

    # Playing

    def trial(self, choice: Choice, *, in_detail: bool = False) -> Trial:
        """What has been played of the choice, which is at least a first look."""
        if choice not in self.tried:
            stage = f"Searching: {len(self.tried):,} tried"
            self.trials.setup.workers.progress(stage, min(1, 1 - self._left / self._effort))
            self._deadline -= _EFFORT_PER_TRIAL
            model, settings = with_choice(self.model, self.axes, choice)
            trial = self.trials.trial(model, sizes_in(self.axes, choice), settings, self.targets)
            if in_detail:
                trial.extend(1, in_detail=True)
            trial.look()
            if model.traffic < self.model.traffic:  # It may have no run of a rare workload.
                trial.targets = [t for t in self.targets if is_measured(t, trial.measurement)]
            self.tried[choice] = trial
        return self.tried[choice]

    @property
    def _left(self) -> float:
        return self._deadline - self.trials.ops_played

    def _most(self, trial: Trial, *, in_full: bool) -> int:
        """The most replications that the trial may get at the present depth."""
        if self._depth == "look":
            return trial.played
        fewest = trial.usual if in_full else min(trial.usual, max(_FEW, trial.usual // 2))
        if self._depth == "brief":
            return fewest
        if self.trials.setup.replications:
            return trial.usual
        affordable = trial.played + self._left / 2 / trial.draws.experiment.effort
        return int(max(fewest, min(affordable, MAX_REPLICATIONS)))

    def _settle(self, choice: Choice, *, in_full: bool) -> bool:
        trial = self.trial(choice)
        trial.settle(self._most(trial, in_full=in_full), in_full=in_full)
        self._verdicts[choice] = trial.met
        if not trial.met:
            self._misses.append(choice)
        return trial.met

    def _meets(self, choice: Choice) -> bool:
        if choice not in self._verdicts:
            self._settle(choice, in_full=self.autoscales and self._depth != "look")
        return self._verdicts[choice]

    def _holds(self, choice: Choice) -> bool:
        """Whether it meets the targets on enough replications to be the answer."""
        return self._verdicts.get(choice, True) and self._settle(choice, in_full=True)

    def _will_do(self, choice: Choice) -> bool:
        return not _is_under(choice, self._misses) and self._meets(choice)

    # Descending

    def _descend(self, start: Choice, first_step: float) -> Choice | None:
        """Go up until a choice meets the targets, and then down to the cheapest that does."""
        best, steps = start, self._steps(start, first_step)
        while not (self._meets(best) if best == self.top else self._will_do(best)):
            if best == self.top:
                return None
            if best != start:
                steps = [self._longer(step, axis, best) for axis, step in enumerate(steps)]
            for axis, step in enumerate(steps):
                best = self.moved(best, axis, step)
        best = self._lowered(best, steps)
        while self._depth != "look" and (better := self._cheaper_than(best)) is not None:
            best = better
        return best

    def _confirmed(self, best: Choice | None) -> Choice | None:
        while best is not None and not self._holds(best):
            best = self._descend(best, NEAR)
        return best

    def _steps(self, choice: Choice, share: float) -> list[int]:
        return [axis.places_in(share, n) for axis, n in zip(self.axes, choice, strict=True)]

    def _longer(self, step: int, axis: int, choice: Choice) -> int:
        """Twice the step, unless that more than doubles the value: more traffic is dear to play."""
        return min(2 * step, self.axes[axis].places_in(0.75, choice[axis]))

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
                if self._will_do(_placed(choice, axis, place)):
                    if choice[axis] != start[axis]:
                        step = max(step, self._longer(step, axis, choice))
                    choice = _placed(choice, axis, place)
                else:
                    too_low = place
        return choice

    def _below(self, choice: Choice) -> list[Choice]:
        """The choices that are one place lower on one axis, and not under its floor."""
        axes = range(len(choice))
        return [self.moved(choice, axis, -1) for axis in axes if choice[axis] > self.floor[axis]]

    def _cheaper_than(self, best: Choice) -> Choice | None:
        """A cheaper choice that meets the targets, if there is one."""
        better = self._traded(best) if self.autoscales else self._better_rival(best)
        if better is not None or not self.model.is_random:
            return better
        # The answer is shown beside these, so chance may leave none of them looking better.
        for below in self._below(best):
            if self.trial(below).met and self._meets(below) and self.rank(below) < self.rank(best):
                return self._lowered(below)
        return None

    def _traded(self, best: Choice) -> Choice | None:
        """A cheaper choice for an autoscaler, found by raising one axis to lower others."""
        for step, axis in product(_RAISES, self._dearest_first):
            if (raised := self.moved(best, axis, step)) != best:
                if step == 1:
                    self._meets(raised)
                self._lowered(raised, spared=axis)
                met = (choice for choice, met in self._verdicts.items() if met)
                if (cheapest := min(met, key=self.rank)) != best:
                    return cheapest
        return None

    def _better_rival(self, best: Choice) -> Choice | None:
        """A cheaper choice that meets the targets, found by trying the rivals of `best`.

        The rivals are the largest choices that cost less. If they all miss, so does any smaller.
        """
        if len(best) < 2:
            return None
        bar, few, least = self.rank(best), 2 * len(best), self.floor
        if len(list(islice(self._rivals(least, self._dearest_first, bar), few + 1))) > few:
            least = tuple(self._least(best, axis) for axis in range(len(best)))
        for number, rival in enumerate(self._rivals(least, self._dearest_first, bar)):
            self._deadline -= _EFFORT_PER_RIVAL
            # The effort bounds how many rivals there may be, but the first few are always tried.
            if self._left < 0 and number >= _FEWEST_IN_FULL and rival not in self.tried:
                self.exhaustive = False
                break
            if self._will_do(rival):
                return self._lowered(rival)
        return None

    def _least(self, best: Choice, axis: int) -> int:
        """A place below which the axis surely misses, however large the others are."""
        place, step = best[axis] - 1, 1
        while place >= self.floor[axis]:
            if _is_under(probe := _placed(self.top, axis, place), self._misses):
                break
            trial = self.trial(probe)
            trial.settle(trial.usual // 2)
            if not trial.met and trial.is_clear:
                self._misses.append(probe)
                break
            place, step = place - step, step * 2
        return max(place + 1, self.floor[axis])

    def _rivals(self, choice: Choice, axes: Sequence[int], bar: Rank) -> Iterator[Choice]:
        """The ways to raise these `axes`, the last as far as it goes, and stay below the `bar`."""
        axis, *others = axes
        places = range(self.top[axis] + 1)
        end = bisect_left(places, bar, key=lambda n: self.rank(_placed(choice, axis, n)))
        for place in reversed(places[choice[axis] : end]):
            raised = _placed(choice, axis, place)
            fullest = tuple(self.top[n] if n in others else at for n, at in enumerate(raised))
            if self.rank(fullest) < bar:
                yield fullest  # All that are left lie within it.
                return
            yield from self._rivals(raised, others, bar)

    # Where more slots may be slower

    def _is_impossible(self) -> bool:
        """Whether it is certain that no choice will do, when the largest does not."""
        largest, slows = self.trial(self.top), any(port.slows for port in self.model.ports.values())
        is_overloaded = largest.draws.demand.exceeds(largest.model) and not slows
        return is_overloaded or self.trials.miss_with_no_limits(self.targets)

    def _rechecked(self, best: Choice | None) -> Choice | None:
        """The answer, after trying the cheaper choices that may do although a larger one misses.

        A lucky order of ops gains much in one run, but little over many. There the figures fall
        with the size and may rise again, so only the choices near the lowest edge are tried.
        """
        is_blind = best is None and all(trial.excess == inf for trial in self.tried.values())
        if is_blind or self.model.runs_played < _MANY_RUNS:
            return self._scan(best, to_the_end=False)
        better = self._downhill() if best is None else self._below_narrow_misses(best)
        while better is not None:
            self._misses = [miss for miss in self._misses if not _is_under(better, [miss])]
            best = self._confirmed(self._descend(better, NEAR))
            better = None if best is None else self._below_narrow_misses(best)
        return best

    def _downhill(self) -> Choice | None:
        """A choice that meets the targets, by a compass search from the narrowest miss."""
        choice = min(self.tried, key=lambda each: self.tried[each].excess)
        steps = self._steps(choice, 0.25)
        while not self._holds(choice):
            moves = product(range(len(choice)), (-1, 1))
            around = (self.moved(choice, axis, sign * steps[axis]) for axis, sign in moves)
            nearest = min([choice, *around], key=lambda each: self.trial(each).excess)
            if nearest == choice:
                if max(steps, default=1) == 1:
                    return None
                steps = [max(step // 2, 1) for step in steps]
            choice = nearest
        return choice

    def _below_narrow_misses(self, best: Choice) -> Choice | None:
        """A cheaper choice that meets the targets. Only a wide miss rules out those under it."""
        margin, bar = 2 / sqrt(self.model.runs_played), self.rank(best)
        wide = [miss for miss in self._misses if self.tried[miss].excess > margin]
        narrow = [miss for miss in self._misses if miss not in wide and self.rank(miss) < bar]
        narrow.append(best)
        for choice in narrow:
            for below in self._below(choice):
                if below in narrow or _is_under(below, wide):
                    continue
                if self._left < 0 and below not in self.tried:
                    self.exhaustive = False
                    return None
                if self._holds(below):
                    return below
                (wide if self.tried[below].excess > margin else narrow).append(below)
        return None

    def _scan(self, best: Choice | None, *, to_the_end: bool) -> Choice | None:
        """The answer, by trying each choice that is cheaper than `best`, the cheapest first."""
        self.exhaustive = True
        self._depth = "close" if self.model.is_random else "brief"
        if self.autoscales:
            choices = product(*(range(top + 1) for top in self.top))
            return min(filter(self._holds, choices), key=self.rank, default=None)
        frontier = [(self.rank(self.floor), 0)]
        while frontier:
            (*_, choice), last_raised = heapq.heappop(frontier)
            if choice == best or (self._left < 0 and not to_the_end):
                self.exhaustive = choice == best
                break
            if self._holds(choice):
                return choice
            # Raising axes only from left to right reaches each choice once.
            for axis in range(last_raised, len(choice)):
                if choice[axis] < self.top[axis]:
                    heapq.heappush(frontier, (self.rank(self.moved(choice, axis, 1)), axis))
        return best


def _likelihood(trial: Trial) -> float:
    return float(trial.met) if trial.likelihood is None else trial.likelihood


def _placed(choice: Choice, axis: int, place: int) -> Choice:
    return *choice[:axis], place, *choice[axis + 1 :]


def _is_under(choice: Choice, others: Sequence[Choice]) -> bool:
    """Whether one of the others is at least as large on every axis."""
    return any(all(map(le, choice, other)) for other in others)
