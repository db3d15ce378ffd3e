"""How many slots of each port the records show in use, over time."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from issue_sim.fitting.arrays import Floats, Wholes
from issue_sim.fitting.records.observed import ObservedOp, ObservedRun, ObservedTry, attempts_in


class Visit(NamedTuple):
    """An attempt, with its `number` in `attempts_in` and its child's `position`.

    `run` is the index of the outermost run, from whose start `started_ns` counts.
    """

    number: int
    run: int
    op: ObservedOp
    position: int
    attempt: ObservedTry
    started_ns: int


class Usage:
    """The attempts on one port that have a start. `in_use[n]` holds from `times[n]` to the next.

    `began` and `ended` are each visit's positions in `times`.
    """

    def __init__(self, visits: Sequence[Visit], origins: Sequence[int]) -> None:
        self.visits = visits
        starts = [origins[each.run] + each.started_ns for each in visits]
        self.starts = np.array(starts, dtype=np.float64)
        self.durations = np.array([each.attempt.held_ns for each in visits], dtype=np.float64)
        self.claims = np.array([each.op.terms.slots for each in visits], dtype=np.int64)
        edges = np.concatenate([self.starts, self.starts + self.durations])
        self.times, positions = np.unique(edges, return_inverse=True)
        self.began, self.ended = np.split(positions, 2)
        changes = np.bincount(positions, np.concatenate([self.claims, -self.claims]))
        self.in_use: Wholes = np.cumsum(changes).round().astype(np.int64)

    @property
    def peak(self) -> int:
        """The most slots in use at once."""
        return max(1, int(self.in_use.max()))

    @property
    def usual(self) -> int:
        """Half of all work was done with at most so many slots in use."""
        order = np.argsort(self.in_use[:-1])
        work = np.cumsum((np.diff(self.times) * self.in_use[:-1])[order])
        return int(self.in_use[order[np.searchsorted(work, work[-1] / 2)]]) if len(work) else 1

    def at_starts(self) -> Wholes:
        """The slots in use just after each start, when attempts that start together all have."""
        moments = self.starts + np.median(self.durations) / 100
        in_use = self.in_use[np.searchsorted(self.times, moments, "right") - 1]
        over = self.starts + self.durations <= moments
        levels: Wholes = np.minimum(in_use + self.claims * over, self.peak)
        return levels

    def progress(self, factors: Floats) -> Floats:
        """The work that each attempt did, if it was `factors[n]` times slower at `times[n]`."""
        done: Floats = np.concatenate([[0], np.cumsum(np.diff(self.times) / factors[:-1])])
        return done[self.ended] - done[self.began]


def usage_of(runs: Sequence[ObservedRun]) -> dict[str, Usage]:
    """For each port whose attempts have times. A run with no known start overlaps no other."""
    by_port: dict[str, list[Visit]] = defaultdict(list)
    lengths = [0] * len(runs)
    numbers = count()
    for index, run in enumerate(runs):
        for (op, position, one, origin_ns), number in zip(
            attempts_in([run]), numbers, strict=False
        ):
            if one.started_ns is not None:
                started_ns = origin_ns + one.started_ns
                by_port[op.port].append(Visit(number, index, op, position, one, started_ns))
                lengths[index] = max(lengths[index], started_ns + one.held_ns)
    first = min((run.started_ns for run in runs if run.started_ns is not None), default=0)
    origins, earliest = [], 0
    for run, length in zip(runs, lengths, strict=True):
        if run.started_ns is None:
            earliest -= 2 * length
        origins.append(earliest if run.started_ns is None else run.started_ns - first)
    return {port: Usage(visits, origins) for port, visits in by_port.items()}
