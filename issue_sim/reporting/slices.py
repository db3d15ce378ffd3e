"""Lays the attempts of many runs out on the slots of their ports.

A trace says how many slots an attempt held, not which, so each takes the lowest that are free.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import product
from typing import NamedTuple

from issue_spec.analysis import visits
from issue_spec.machine.graph import Labeller
from issue_spec.trace import Trace

# A port may count megabytes as slots. A wider claim is drawn on this many, and counted in full.
WIDEST_DRAWN_CLAIM = 256


def microseconds(ns: int) -> int:
    """Whole ones, which a viewer's floating point cannot round into overlaps."""
    return (ns + 500) // 1000


@dataclass(eq=False)
class Group:
    """One port's tracks, and by how much its slots in use and its queue change at each time."""

    name: str
    drawn_until_us: list[int] = field(default_factory=list)
    busy: Counter[int] = field(default_factory=Counter)
    queued: Counter[int] = field(default_factory=Counter)
    _free: list[int] = field(default_factory=list)
    _taken: list[tuple[int, int]] = field(default_factory=list)

    def take(self, count: int, began_ns: int, ended_ns: int) -> list[int]:
        """The lowest `count` tracks that are free at `began_ns`. Calls come in order of time."""
        while self._taken and self._taken[0][0] <= began_ns:
            heappush(self._free, heappop(self._taken)[1])
        while len(self._free) < count:
            heappush(self._free, len(self.drawn_until_us))
            self.drawn_until_us.append(0)
        tracks = [heappop(self._free) for _ in range(count)]
        for track in tracks:
            heappush(self._taken, (ended_ns, track))
        return tracks


_Batch = tuple[Group, int, int]  # its port, its number there, and when it issued


class _Placement(NamedTuple):
    """An attempt. Sorted, an op follows its deps, and an instant one leaves before others come.

    `place` counts its op's ports, and a `batch` keeps its one slot until its last op ends.
    """

    began_ns: int
    ended_ns: int
    run: int
    ordinal: int
    visit: int | None
    place: int
    label: str
    group: Group
    batch: _Batch | None = None


class Slice(NamedTuple):
    """An attempt as drawn, or with `visit` None the settling of an op that never held a slot."""

    run: int
    label: str
    visit: int | None
    attempt: int
    group: Group
    tracks: list[int]
    began_us: int
    ended_us: int


class Layout:
    """Times count from `origin_ns`, the start of the earliest run."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.origin_ns = min((trace.started_ns for trace in traces), default=0)
        self.ports: dict[tuple[bool, str], Group] = {}
        self.slotless = Group("Ops that held no slot")
        self.batched = Group("Ops that shared a batch's slot")
        self._batch_ends: dict[_Batch, int] = {}
        self._traces = traces
        self._names = Labeller()
        self._placements = sorted(
            placement for run in range(len(traces)) for placement in self._placements_of(run)
        )
        for (group, _, issued), ended in self._batch_ends.items():
            _add(group.busy, 1, issued, ended)

    def slices(self) -> Iterator[tuple[Slice, list[Slice]]]:
        """Each slice in order of time, with the slices of the deps that lead to it.

        Arrows attach only to a slice with some length, so each lasts a microsecond or more, and
        whatever must follow it moves along.
        """
        latest: defaultdict[int, dict[str, Slice]] = defaultdict(dict)
        for began_ns, ended_ns, run, _, visit, place, label, group, batch in self._placements:
            ops, drawn = self._traces[run].ops, latest[run]
            op = ops[label]
            waited_for = dict.fromkeys(() if label in drawn else op.deps)
            deps = [
                drawn[dep]
                for dep in waited_for
                if dep in drawn and _settled_by(ops[dep].settled_ns, self._in_run(run, began_ns))
            ]
            claim = 1 if visit is None else min(max(op.slots, 1), WIDEST_DRAWN_CLAIM)
            tracks = group.take(claim, began_ns, self._batch_ends[batch] if batch else ended_ns)
            began_us = max(
                microseconds(began_ns),
                *[group.drawn_until_us[track] for track in tracks],
                *[dep.ended_us for dep in deps],
            )
            ended_us = max(microseconds(ended_ns), began_us + 1)
            for track in tracks:
                group.drawn_until_us[track] = ended_us
            attempt = drawn[label].attempt + (not place) if label in drawn else 1
            piece = Slice(run, label, visit, attempt, group, tracks, began_us, ended_us)
            if not place:
                drawn[label] = piece
            yield piece, deps

    def _in_run(self, run: int, at_ns: int) -> int:
        return at_ns + self.origin_ns - self._traces[run].started_ns

    def _placements_of(self, run: int) -> Iterator[_Placement]:
        """The run's attempts. On the way, its visits are counted towards the load of each port."""
        trace = self._traces[run]
        start = trace.started_ns - self.origin_ns
        groups = {name: self._group(name, port.id) for name, port in trace.ports.items()}
        for ordinal, (label, op) in enumerate(trace.ops.items()):
            ports = enumerate(groups[port] for port in (op.port, *op.other_ports))
            for (place, group), (number, visit) in product(ports, enumerate(visits(op))):
                ended = start + visit.ended_ns
                issued = ended if visit.issued_ns is None else start + visit.issued_ns
                _add(group.queued, 1, start + visit.queued_ns, issued)
                if visit.issued_ns is None:
                    continue
                placement = _Placement(issued, ended, run, ordinal, number, place, label, group)
                if visit.group is None:
                    _add(group.busy, op.slots, issued, ended)
                    yield placement
                    continue
                batch = group, visit.group.number, issued
                if batch not in self._batch_ends:
                    yield placement._replace(batch=batch)
                elif not place:
                    yield placement._replace(group=self.batched)
                self._batch_ends[batch] = max(ended, self._batch_ends.get(batch, ended))
            if op.issued_ns is None and op.settled_ns is not None:
                settled = start + op.settled_ns
                yield _Placement(settled, settled, run, ordinal, None, 0, label, self.slotless)

    def _group(self, name: str, identity: str | None) -> Group:
        key = (False, name) if identity is None else (True, identity)
        if key not in self.ports:
            self.ports[key] = Group(f"Port {self._names.take(name)}")
        return self.ports[key]


def _settled_by(settled_ns: int | None, at_ns: int) -> bool:
    """A squashed op may have deps that were still running. It never waited for those."""
    return settled_ns is not None and settled_ns <= at_ns


def _add(changes: Counter[int], amount: int, began_ns: int, ended_ns: int) -> None:
    changes[microseconds(began_ns)] += amount
    changes[microseconds(ended_ns)] -= amount
