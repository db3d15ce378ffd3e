"""Traces in Chrome's Trace Event Format: a process for each port, a thread for each slot.

A trace says how many slots an attempt held, not which, so each takes the lowest that are free.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, product
from os import PathLike
from typing import Any

from issue_spec.analysis import critical_path, visits
from issue_spec.atomic_write import atomic_write
from issue_spec.machine.graph import Labeller
from issue_spec.trace import Attempt, Trace

Event = dict[str, Any]

# A port may count megabytes as slots. A wider claim is drawn on this many, and counted in full.
WIDEST_DRAWN_CLAIM = 256
# An arrow's end belongs to the slice around it, so it lies this far inside, clear of a neighbour.
_INSET_US = 0.25
_RUNS = {"pid": 1, "tid": 1}


def write_perfetto(path: str | PathLike[str], traces: Iterable[Trace]) -> None:
    """Write the runs as trace events, for Perfetto.

    A file that is already there is replaced whole or not at all.
    """
    drawing, encode = _Drawing(list(traces)), json.JSONEncoder(separators=(",", ":")).encode
    with atomic_write(path) as file:
        file.write(f'{{"otherData":{{"origin_ns":"{drawing.origin_ns}"}},"traceEvents":[')
        for place, event in enumerate(drawing.events()):
            file.write((",\n" if place else "\n") + encode(event))
        file.write("\n]}\n")


def _microseconds(ns: int) -> int:
    """Whole microseconds, which a viewer's floating point cannot round into overlaps."""
    return (ns + 500) // 1000


def _heading(kind: str, track: Event, name: str, rank: int) -> Iterator[Event]:
    yield {"ph": "M", **track, "ts": 0, "name": f"{kind}_name", "args": {"name": name}}
    yield {"ph": "M", **track, "ts": 0, "name": f"{kind}_sort_index", "args": {"sort_index": rank}}


class _Process:
    """The tracks of a port, or those of ops with no slot, which are all called `track_name`."""

    def __init__(self, name: str, ids: Iterator[int], track_name: str = "") -> None:
        self.tracks: list[Event] = []
        self.drawn_until_us: list[int] = []
        self._name, self._track_name, self._ids, self._pid = name, track_name, ids, next(ids)
        self._free: list[int] = []
        self._taken: list[tuple[int, int]] = []
        self._changes = {"in use": Counter[int](), "queued": Counter[int]()}

    def take(self, slots: int, began_ns: int, ended_ns: int) -> list[int]:
        """The numbers of the lowest tracks that are free. Calls come in order of time."""
        self.count("in use", 0 if self._track_name else slots, began_ns, ended_ns)
        while self._taken and self._taken[0][0] <= began_ns:
            heappush(self._free, heappop(self._taken)[1])
        width = min(max(slots, 1), WIDEST_DRAWN_CLAIM)
        while len(self._free) < width:
            heappush(self._free, len(self.tracks))
            self.tracks.append({"pid": self._pid, "tid": next(self._ids)})
            self.drawn_until_us.append(0)
        numbers = [heappop(self._free) for _ in range(width)]
        for number in numbers:
            heappush(self._taken, (ended_ns, number))
        return numbers

    def count(self, counter: str, amount: int, began_ns: int, ended_ns: int) -> None:
        self._changes[counter][_microseconds(began_ns)] += amount
        self._changes[counter][_microseconds(ended_ns)] -= amount

    def events(self) -> Iterator[Event]:
        """Its names and its counters, once its slices are drawn."""
        whole = {"pid": self._pid, "tid": self._pid}
        if self.tracks or self._changes["queued"]:
            yield from _heading("process", whole, self._name, self._pid)
        for number, track in enumerate(self.tracks):
            yield from _heading("thread", track, self._track_name or f"slot {number + 1}", number)
        for name, unit in (("in use", "slots"), ("queued", "ops")):
            level = 0
            for at_us, change in sorted(self._changes[name].items()):
                if change:
                    level += change
                    yield {"ph": "C", "name": name, **whole, "ts": at_us, "args": {unit: level}}


@dataclass(slots=True)
class _Slice:
    """An op's attempt on one of its ports or, with no `visit`, the settling of one that had none.

    Its slots are free again at `freed_ns`, which for a batch is when the last of its ops ends.
    """

    run: int
    label: str
    process: _Process
    began_ns: int
    ended_ns: int
    freed_ns: int
    slots: int = 1
    visit: Attempt | None = None
    attempt: int = 0


class _Drawing:
    """Times count from `origin_ns`, the start of the earliest run."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.origin_ns = min((trace.started_ns for trace in traces), default=0)
        self._traces = traces
        self._starts = [trace.started_ns - self.origin_ns for trace in traces]
        self._critical = [{step.label for step in critical_path(trace)} for trace in traces]
        self._ids = count(len(traces) + 2)  # As on Linux, no two processes or threads share one.
        self._ports: dict[tuple[bool, str], _Process] = {}
        names = Labeller()
        for trace in traces:
            for name, port in trace.ports.items():
                if (key := (port.id is None, port.id or name)) not in self._ports:
                    self._ports[key] = _Process(f"Port {names.take(name)}", self._ids)
        self._batched = _Process("Ops that shared a batch's slot", self._ids, "batched")
        self._slotless = _Process("Ops that held no slot", self._ids, "settled")
        self._batches: dict[tuple[_Process, int, int], _Slice] = {}
        # By run and label: the track of the op's latest slice, and that slice's end.
        self._latest: dict[tuple[int, str], tuple[Event, int]] = {}

    def events(self) -> Iterator[Event]:
        yield from _heading("process", _RUNS, "Runs", 0)
        slices: list[_Slice] = []
        for run in range(len(self._traces)):
            yield from self._run_events(run)
            slices += self._slices(run)
        # So an op follows its deps, and an instant one leaves before others come.
        for piece in sorted(slices, key=lambda piece: (piece.began_ns, piece.ended_ns)):
            yield from self._slice_events(piece)
        for process in (*self._ports.values(), self._batched, self._slotless):
            yield from process.events()

    def _run_events(self, run: int) -> Iterator[Event]:
        """The run, with its commits and compensations. Only async events may overlap as runs do."""
        trace = self._traces[run]

        def edge(phase: str, name: str, at_ns: int, id: int = run + 1, **args: Any) -> Event:
            where = {**_RUNS, "ts": _microseconds(self._starts[run] + at_ns)}
            return {"ph": phase, "cat": "run", "name": name, "id": id, **where, "args": args}

        calls = [
            (call.began_ns, call.ended_ns, f"{stage} {effect.op}#{effect.request}", call.ok)
            for effect in trace.effects
            for stage, call in (("commit", effect.commit), ("compensate", effect.compensate))
            if call and not effect.undone
        ]
        yield edge("b", trace.name or "run", 0, run=run + 1, status=trace.status)
        nested_until_ns = 0
        for began_ns, ended_ns, name, ok in sorted(calls, key=lambda call: call[:2]):
            if began_ns >= nested_until_ns:
                id, nested_until_ns = run + 1, ended_ns
            else:  # Events of one id must nest, so the calls of a parallel undo need their own.
                id = next(self._ids)
            yield edge("b", name, began_ns, id, ok=ok)
            yield edge("e", name, ended_ns, id)
        yield edge("e", trace.name or "run", trace.wall_ns)

    def _slices(self, run: int) -> Iterator[_Slice]:
        """The slices of a run's ops. This also adds their waits to each port's queue."""
        trace, start = self._traces[run], self._starts[run]
        ports = {name: self._ports[p.id is None, p.id or name] for name, p in trace.ports.items()}
        for label, op in trace.ops.items():
            if op.issued_ns is None and op.settled_ns is not None:
                settled = start + op.settled_ns
                yield _Slice(run, label, self._slotless, settled, settled, settled)
            attempt = 0
            for visit, name in product(visits(op), (op.port, *op.other_ports)):
                port, ended = ports[name], start + visit.ended_ns
                issued = ended if visit.issued_ns is None else start + visit.issued_ns
                port.count("queued", 1, start + visit.queued_ns, issued)
                if visit.issued_ns is None:
                    continue
                attempt += name == op.port
                piece = _Slice(run, label, port, issued, ended, ended, op.slots, visit, attempt)
                if visit.group:  # The first op of a batch stands for it on the port.
                    first = self._batches.setdefault((port, visit.group.number, issued), piece)
                    first.freed_ns = max(first.freed_ns, ended)
                    piece.process = port if first is piece else self._batched
                yield piece

    def _slice_events(self, piece: _Slice) -> Iterator[Event]:
        """The slice on each of its tracks and, if it is its op's first, an arrow from each dep.

        Arrows attach only to a slice with some length, so each lasts a microsecond or more, and
        whatever must follow it moves along.
        """
        run, process, ops = piece.run, piece.process, self._traces[piece.run].ops
        is_first, deps = (run, piece.label) not in self._latest, []
        for dep in dict.fromkeys(ops[piece.label].deps if is_first else ()):
            settled_ns = ops[dep].settled_ns if (run, dep) in self._latest else None
            # A squashed op may have deps that were still running. It never waited for those.
            if settled_ns is not None and self._starts[run] + settled_ns <= piece.began_ns:
                deps.append(self._latest[run, dep])
        numbers = process.take(piece.slots, piece.began_ns, piece.freed_ns)
        earlier_ends = [process.drawn_until_us[n] for n in numbers] + [end for _, end in deps]
        began_us = max(_microseconds(piece.began_ns), *earlier_ends)
        ended_us = max(_microseconds(piece.ended_ns), began_us + 1)
        kind = "attempt" if piece.visit else "settlement"
        event = {"ph": "X", "cat": kind, "name": piece.label, "args": self._args(piece)}
        for number in numbers:
            process.drawn_until_us[number] = ended_us
            yield {**event, **process.tracks[number], "ts": began_us, "dur": ended_us - began_us}
        track = process.tracks[numbers[0]]
        self._latest[run, piece.label] = track, ended_us
        for dep_track, dep_end_us in deps:
            arrow = {"cat": "dep", "name": "dep", "id": next(self._ids)}
            yield {"ph": "s", **arrow, **dep_track, "ts": dep_end_us - _INSET_US}
            yield {"ph": "f", "bp": "e", **arrow, **track, "ts": began_us + _INSET_US}

    def _args(self, piece: _Slice) -> dict[str, Any]:
        op, visit = self._traces[piece.run].ops[piece.label], piece.visit
        is_critical = piece.label in self._critical[piece.run]
        args: dict[str, Any] = {"run": piece.run + 1, "status": op.status, "critical": is_critical}
        if visit and visit.issued_ns is not None:
            args |= {"attempt": piece.attempt, "ending": visit.ending, "slots": op.slots}
            args["queue_ns"] = visit.issued_ns - visit.queued_ns
            args["run_ns"] = visit.ended_ns - visit.issued_ns
        elif op.cause:
            args["cause"] = " ".join(filter(None, (op.cause.kind, op.cause.label)))
        return args
