"""The search for the cheapest sizes that meet the targets.

More slots can be slower, so sizes are tried in order of cost and the first that passes is the
answer: the same that trying them all would give. Only if that takes more than a set effort does
the search fall back on bisection, and then it says so.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import combinations, tee

from issue_sim.measure.replications import Measurement
from issue_sim.measure.results import Point
from issue_sim.model import Model
from issue_sim.planning.points import Question
from issue_sim.planning.sizes import cost_of

EFFORT = 4_000_000  # in ops
_EFFORT_PER_CHOICE = 100

# For each port that varies, a place in its list of sizes.
Choice = tuple[int, ...]


class Search:
    """A search among `ranges`, which list each port's sizes in rising order.

    A choice passes if it meets the targets on the question's draws, and again on fresh ones.
    """

    def __init__(self, question: Question, ranges: Mapping[str, Sequence[int]]) -> None:
        self.question = question
        self.fresh = replace(question, experiment=question.experiment.fresh())
        self.ranges = ranges
        self.largest: Choice = tuple(len(sizes) - 1 for sizes in ranges.values())
        self.met: dict[Choice, bool] = {}
        self.points: dict[Choice, Point] = {}
        self.unconfirmed: list[Choice] = []
        self.exhaustive = True
        self._spent = 0.0

    def slots(self, choice: Choice) -> dict[str, int]:
        places = zip(self.ranges.items(), choice, strict=True)
        return {port: sizes[place] for (port, sizes), place in places}

    def model(self, choice: Choice) -> Model:
        return self.question.experiment.model.with_slots(self.slots(choice))

    def cheapest(self, effort: float) -> Choice | None:
        """The cheapest choice that passes. Clears `exhaustive` if `effort` cannot prove it so."""
        smallest = (0,) * len(self.largest)
        answer = self._first_to_pass(self._by_cost(smallest), effort / 3)
        if self.exhaustive or not self._meets(self.largest):
            return answer
        self.exhaustive = True  # There is an answer to be found, which is worth more effort.
        answer = self._first_to_pass(self._by_cost(smallest), effort * 2 / 3)
        if self.exhaustive:
            return answer
        # If fresh draws refute the best guess, take small steps up from it, and then large ones.
        guess = self._narrow_down(effort / 3)
        answer = self._first_to_pass(self._by_cost(guess), effort / 6)
        return answer or self._first_to_pass(self._diagonal(guess), effort)

    def _rank(self, choice: Choice) -> tuple[float, int, Choice]:
        slots = self.slots(choice)
        return cost_of(self.question.experiment.model, slots), sum(slots.values()), choice

    def _by_cost(self, smallest: Choice) -> Iterator[Choice]:
        """Every choice from `smallest` up. Growing ports only from left to right repeats none."""
        frontier = [(self._rank(smallest), 0)]
        while frontier:
            (*_, choice), last_grown = heapq.heappop(frontier)
            yield choice
            for port in range(last_grown, len(choice)):
                if choice[port] < self.largest[port]:
                    grown = _with(choice, port, choice[port] + 1)
                    heapq.heappush(frontier, (self._rank(grown), port))

    def _first_to_pass(self, choices: Iterable[Choice], effort: float) -> Choice | None:
        experiment, before = self.question.experiment, self._spent
        open_choices, in_turn = tee(filter(self._is_open, choices))
        screened = experiment.screen(map(self.model, open_choices), self.question.is_lost)
        with closing(screened):
            for (model, measurement), choice in zip(screened, in_turn, strict=False):
                if self._judge(choice, model, measurement) and self._is_confirmed(choice):
                    return choice
                done = (self._spent - before) / effort
                experiment.workers.progress(f"Searching: {len(self.met):,} tried", done)
                if done > 1:
                    self.exhaustive = False
                    break
        return None

    def _is_open(self, choice: Choice) -> bool:
        return self.met.get(choice, True) and choice not in self.unconfirmed

    def _judge(self, choice: Choice, model: Model, measurement: Measurement) -> bool:
        self._spend(measurement)
        self.met[choice] = self.question.is_met(model, measurement)
        if self.met[choice]:
            self.points[choice] = self.question.point(self.slots(choice), measurement)
        return self.met[choice]

    def _spend(self, measurement: Measurement) -> None:
        self._spent += measurement.replications * self.question.experiment.effort
        self._spent += _EFFORT_PER_CHOICE

    def _is_confirmed(self, choice: Choice) -> bool:
        self.fresh.experiment.workers.progress("Confirming", 1)
        [(model, measurement)] = self.fresh.experiment.screen(
            [self.model(choice)], self.fresh.is_lost
        )
        self._spend(measurement)
        if not (confirmed := self.fresh.is_met(model, measurement)):
            self.unconfirmed.append(choice)
        return confirmed

    # The fallback, which takes it that more slots are no slower.

    def _narrow_down(self, effort: float) -> Choice:
        """Find some choice that meets the targets, and then trade slots of one port for another."""
        ports = range(len(self.largest))
        corner = tuple(self._shrunk(self.largest, port, 0)[port] for port in ports)
        diagonal = list(self._diagonal(corner))
        best = diagonal[bisect_left(diagonal, True, hi=len(diagonal) - 1, key=self._meets)]
        until, previous = self._spent + effort, None
        while best != previous:
            previous = best
            for pair in combinations(ports, 2):
                best = self._traded(best, corner, *pair, until)
        return best

    def _traded(self, best: Choice, corner: Choice, one: int, other: int, until: float) -> Choice:
        """For each size of `one` port, try the most of the `other` that would still be cheaper."""
        for place in range(corner[one], self.largest[one] + 1):
            moved = _with(best, one, place)
            cheaper = self._count_cheaper(moved, other, than=best)
            if cheaper <= corner[other] or self._spent > until:
                break
            if self._meets(choice := _with(moved, other, cheaper - 1)):
                best = self._shrunk(choice, other, corner[other])
        return best

    def _count_cheaper(self, choice: Choice, port: int, than: Choice) -> int:
        places = range(self.largest[port] + 1)
        return bisect_left(
            places, self._rank(than), key=lambda n: self._rank(_with(choice, port, n))
        )

    def _shrunk(self, choice: Choice, port: int, least: int) -> Choice:
        """A choice that meets the targets, with one port as small as still does."""
        smaller = range(choice[port])
        place = bisect_left(smaller, True, least, key=lambda n: self._meets(_with(choice, port, n)))
        return _with(choice, port, place)

    def _meets(self, choice: Choice) -> bool:
        if choice not in self.met:
            experiment = self.question.experiment
            experiment.workers.progress(f"Narrowing down: {len(self.met):,} tried", 1)
            [screened] = experiment.screen([self.model(choice)], self.question.is_lost)
            self._judge(choice, *screened)
        return self.met[choice]

    def _diagonal(self, choice: Choice) -> Iterator[Choice]:
        yield choice
        while choice != self.largest:
            choice = tuple(min(n + 1, top) for n, top in zip(choice, self.largest, strict=True))
            yield choice


def _with(choice: Choice, port: int, place: int) -> Choice:
    return *choice[:port], place, *choice[port + 1 :]
