"""Work that goes more slowly the more slots are in use. Both back ends time it with this."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from issue_sim.backends.timers import PORTS, Cancel, Timers
from issue_sim.model.script import Script, Slowdown


def slowed_ports(script: Script, timers: Timers) -> "dict[str, SlowedWork]":
    """The work at each of the script's ports that has a slowdown."""
    ports = enumerate(script.ports.items(), PORTS)
    return {name: SlowedWork(p.slowdown, timers, rank) for rank, (name, p) in ports if p.slowdown}


class SlowedWork:
    """The work under way at one port.

    All of it advances at one pace, so each piece ends at a fixed reading of `_progress`, and a
    change of pace moves one timer only.
    """

    def __init__(self, slowdown: Slowdown, timers: Timers, rank: int) -> None:
        self._slowdown = slowdown
        self._timers = timers
        self._rank = rank
        self._in_use = 0
        self._progress = 0.0
        self._read_at = 0
        self._numbers = count()
        self._ends: list[tuple[float, int]] = []
        self._pieces: dict[int, tuple[int, Callable[[], object]]] = {}
        self._cancel_timer: Cancel | None = None

    def begin(self, work_ns: int, slots: int, done: Callable[[], object]) -> Cancel:
        """Call `done` when so much work is over, unless it is cancelled first."""
        self._advance()
        number = next(self._numbers)
        self._in_use += slots
        self._pieces[number] = (slots, done)
        heappush(self._ends, (self._progress + work_ns, number))
        self._set_timer()
        return lambda: self._drop(number)

    def _drop(self, number: int) -> None:
        if number in self._pieces:
            self._advance()
            self._in_use -= self._pieces.pop(number)[0]
            self._set_timer()

    def _end_first(self) -> None:
        number = self._ends[0][1]
        done = self._pieces[number][1]
        self._drop(number)
        done()

    def _advance(self) -> None:
        now = self._timers.now
        if self._pieces:
            self._progress += (now - self._read_at) / self._slowdown.at(self._in_use)
        else:
            self._progress = 0.0  # A small reading keeps its nanoseconds.
        self._read_at = now

    def _set_timer(self) -> None:
        if self._cancel_timer is not None:
            self._cancel_timer()
            self._cancel_timer = None
        while self._ends and self._ends[0][1] not in self._pieces:
            heappop(self._ends)
        if self._ends:
            left_ns = (self._ends[0][0] - self._progress) * self._slowdown.at(self._in_use)
            delay_ns = max(round(left_ns), 0)
            self._cancel_timer = self._timers.call_after(self._rank, delay_ns, self._end_first)
