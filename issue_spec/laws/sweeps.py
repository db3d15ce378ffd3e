"""Sums and queues over time, each in n log n. Spans are half-open."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from heapq import heappop, heappush
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Generic, NamedTuple, Self, TypeVar

T = TypeVar("T")
Amount = int | Fraction


class Level:
    """A quantity that starts at zero and changes in steps, each a time and a difference."""

    def __init__(self, steps: Iterable[tuple[int, Amount]]) -> None:
        ordered = sorted(steps, key=itemgetter(0))
        self.moments = [step[0] for step in ordered]
        self._totals = [0, *accumulate([step[1] for step in ordered])]

    @classmethod
    def of_spans(cls, spans: Iterable[tuple[int, int, Amount]]) -> Self:
        """The sum of amounts that each count from one time until another."""
        lasting = [span for span in spans if span[0] < span[1]]
        rises = [(since_ns, amount) for since_ns, _, amount in lasting]
        return cls(rises + [(until_ns, -amount) for _, until_ns, amount in lasting])

    def at(self, at_ns: int) -> Amount:
        """The quantity once everything at this instant has happened."""
        return self._totals[bisect_right(self.moments, at_ns)]


class Area(Level):
    """A level that can also be summed over time."""

    def __init__(self, steps: Iterable[tuple[int, Amount]]) -> None:
        steps = list(steps)
        super().__init__(steps)
        self._weighted = Level((at_ns, at_ns * difference) for at_ns, difference in steps)

    def up_to(self, at_ns: int) -> Amount:
        """The integral of the level."""
        return at_ns * self.at(at_ns) - self._weighted.at(at_ns)


class DatedAmounts:
    """Amounts that each have a date, and may change later. Ask at times that never go back."""

    def __init__(self, changes: Iterable[tuple[int, int, Amount]]) -> None:
        """Each change is when it became known, the date that it concerns, and a difference."""
        self._coming = sorted(changes, reverse=True)
        self._dates = sorted({date for _, date, _ in self._coming})
        self._tree: list[Amount] = [0] * (len(self._dates) + 1)  # A Fenwick tree.

    def total(self, since_ns: int, at_ns: int) -> Amount:
        """The sum of those dated from one time on, as it was known at another."""
        tree = self._tree
        while self._coming and self._coming[-1][0] <= at_ns:
            _, date, difference = self._coming.pop()
            place = bisect_right(self._dates, date)
            while place:
                tree[place] += difference
                place -= place & -place
        total: Amount = 0
        place = bisect_left(self._dates, since_ns) + 1
        while place < len(tree):
            total += tree[place]
            place += place & -place
        return total


class Wait(NamedTuple, Generic[T]):
    """`who` stood in a line, in which the lowest rank goes first."""

    rank: tuple[Amount, ...]
    since_ns: int
    until_ns: int
    who: T


class Line(Generic[T]):
    """Finds the head of a line, at times that never go back."""

    def __init__(self, waits: Iterable[Wait[T]]) -> None:
        self._coming = sorted(waits, key=attrgetter("since_ns"), reverse=True)
        self._standing: list[tuple[tuple[Amount, ...], int, Wait[T]]] = []

    def head(self, joined_by_ns: int, staying_past_ns: int) -> Wait[T] | None:
        """The first of those who had joined by one time and had not left by another."""
        while self._coming and self._coming[-1].since_ns <= joined_by_ns:
            wait = self._coming.pop()
            heappush(self._standing, (wait.rank, len(self._coming), wait))
        while self._standing and self._standing[0][2].until_ns <= staying_past_ns:
            heappop(self._standing)
        return self._standing[0][2] if self._standing else None


def overtakings(waits: Sequence[Wait[T]], served: Iterable[Wait[T]]) -> Iterator[tuple[Wait[T], T]]:
    """Each of `served` that left the line while one ahead surely stood in it, and that one."""
    line = Line(wait for wait in waits if wait.since_ns < wait.until_ns)
    for wait in sorted(served, key=attrgetter("until_ns")):
        head = line.head(wait.until_ns - 1, wait.until_ns)
        if head is not None and head.rank < wait.rank:
            yield wait, head.who
