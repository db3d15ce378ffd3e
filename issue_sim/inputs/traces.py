"""Traces from files as one record: each run once, on one clock, with one name for each port.

Real clocks all tell Unix time. Virtual ones all start at 0, so each file has its own, and a file
may even hold several. Each clock numbers its runs from 1.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from issue_sim.errors import InputError
from issue_sim.measure import Steps
from issue_sim.model import OPEN
from issue_sim.model.files import mark_read
from issue_spec import Trace, check_traces
from issue_spec.laws import latest_of_each
from issue_spec.laws.run import Run
from issue_spec.machine.graph import Labeller
from issue_spec.trace_file import iter_traces

SLACK = 0.01  # Two event loops' clocks disagree a little, and a new process may overlap the old.
_UNNAMED = re.compile(r"port(~\d+)?")


class Recording(NamedTuple):
    """A trace, the file that it came from if any, and its number there, from 1."""

    trace: Trace
    file: Path | None
    number: int

    @property
    def clock(self) -> tuple[str, Path | None]:
        """Recordings that differ in this are surely of different clocks."""
        return self.trace.clock, self.file if self.trace.clock == "virtual" else None

    @property
    def title(self) -> str:
        """What a message calls it."""
        return f"{self.file.name if self.file else 'run'} #{self.number}"

    def moved(self, by_ns: int, prefix: str = "") -> "Recording":
        """The run so much later, with this `prefix` before the ids that it has or mentions."""
        trace, inside = self.trace, self.trace.inside
        if by_ns or trace.id or inside:
            inside = inside and replace(inside, run=prefix + inside.run)
            id = trace.id and prefix + trace.id
            trace = replace(trace, started_ns=trace.started_ns + by_ns, id=id, inside=inside)
        return Recording(trace, self.file, self.number)


def end_of(trace: Trace) -> int:
    """When a run ended, on its clock."""
    return trace.started_ns + trace.wall_ns


def read_recordings(files: Iterable[Path]) -> Iterator[Recording]:
    """Each file once, a run at a time."""
    for file in {file.resolve(): file for file in files}.values():
        mark_read(file)
        number = 0
        try:
            for number, trace in enumerate(iter_traces(file), 1):
                yield Recording(trace, file, number)
        except OSError as error:
            raise InputError(error.strerror or "cannot be read", file=file) from None
        if not number:
            raise InputError("there is no whole trace in this file", file=file)


def as_recordings(traces: Iterable[Trace]) -> Iterator[Recording]:
    """Traces that came from no file."""
    return (Recording(trace, None, number) for number, trace in enumerate(traces, 1))


def on_one_clock(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """Each run once, with virtual clocks laid end to end, and no two runs with one id."""
    until_ns, held = 0, []
    for (kind, _), of_file in groupby(recordings, lambda each: each.clock):
        if kind == "virtual":
            for runs in _by_clock(_latest(list(of_file))):
                yield from (x.moved(until_ns, f"{runs[0].file} {runs[0].number} ") for x in runs)
                until_ns += max(end_of(each.trace) for each in runs)
            continue
        for each in of_file:
            if each.trace.pauses or each.trace.effects:  # It may be resumed or recalled.
                held.append(each)
            else:
                yield each
    yield from _latest(held)


def _latest(recordings: Sequence[Recording]) -> Sequence[Recording]:
    """A run that was resumed (P4) or recalled (M6) has a later trace that holds all of it."""
    if not any(each.trace.pauses or each.trace.recalled for each in recordings):
        return recordings
    runs = [Run(number, each.trace) for number, each in enumerate(recordings)]
    return [recordings[run.number] for run in latest_of_each(runs)]


def _by_clock(of_file: Sequence[Recording]) -> Iterator[list[Recording]]:
    """The runs of each clock. A cut is real if an id comes again, or if runs clash without it."""
    parts, cuts, seen, after_ids = split_where_time_restarts(of_file), [0], set[str](), 0
    for position, ids in enumerate(map(_ids, parts)):
        if not seen.isdisjoint(ids):
            cuts.append(after_ids)
            seen.clear()
        seen |= ids
        after_ids = position + 1 if ids else after_ids
    for begin, end in pairwise([*cuts, len(parts)]):
        runs = list(chain.from_iterable(parts[begin:end]))
        clash = end - begin > 1 and overfill(each.trace for each in runs)
        yield from parts[begin:end] if clash else [runs]


def split_where_time_restarts(of_file: Sequence[Recording]) -> list[list[Recording]]:
    """One file's virtual runs, cut wherever a new clock may begin. A clock may be cut too often."""
    parts, seen = list[list[Recording]](), set[str]()
    first = last = None
    for runs in _stretches(of_file):
        outer = [each.trace for each in runs if not each.trace.inside] or [runs[0].trace]
        first = first or outer[0]
        if not last or not seen.isdisjoint(_ids(runs)) or _restarts(outer[0], last, first):
            parts.append([])
            seen.clear()
        parts[-1] += runs
        seen |= _ids(runs)
        last = outer[-1]
    return parts


def _ids(runs: Iterable[Recording]) -> set[str]:
    return {each.trace.id for each in runs if each.trace.id and each.trace.status != "suspended"}


def _stretches(of_file: Sequence[Recording]) -> list[list[Recording]]:
    """The shortest stretches of a file that part no run from the one that it started inside.

    A recorder lists an outer run after those inside it, and the simulator before them.
    """
    nested = (each.trace for each in of_file if each.trace.id or each.trace.inside)
    step = next((1 if trace.inside else -1 for trace in nested), 1)
    to_come = Counter(each.trace.id for each in of_file if each.trace.status != "suspended")
    stretches, awaited = list[list[Recording]](), set[str | None]()
    for each in of_file[::step]:
        if not awaited:
            stretches.append([])
        stretches[-1].append(each)
        if (trace := each.trace).status != "suspended":
            to_come[trace.id] -= 1
            awaited.discard(trace.id)
        if trace.inside and to_come[trace.inside.run]:
            awaited.add(trace.inside.run)
    return [runs[::step] for runs in stretches[::step]]


def _restarts(run: Trace, last: Trace, first: Trace) -> bool:
    """Runs are written in order of their starts or of their ends, so a step back in both is a sign.

    So is a run that starts when a clock does, and never waited for another.
    """
    resumes = last.status == "suspended" and run.started_ns == last.started_ns
    if resumes or run.started_ns > last.started_ns:
        return False
    if end_of(run) < end_of(last):
        return True
    return run.started_ns in (0, first.started_ns) and not check_traces([run], complete=True)


def overfill(traces: Iterable[Trace]) -> bool:
    """Whether some port would be over its size, had these runs shared a clock."""
    uses: dict[tuple[str, str | None], list[tuple[int, int, int]]] = defaultdict(list)
    sizes: dict[tuple[str, str | None], float] = defaultdict(float)
    for trace in traces:
        for name, port in trace.ports.items():
            for slots in (port.slots, *(change.slots for change in port.changes)):
                sizes[name, port.id] = max(sizes[name, port.id], np.inf if slots is None else slots)
        for op in trace.ops.values():
            for visit in op.attempts:
                if visit.issued_ns is not None and (not visit.group or visit.group.leads):
                    span = trace.started_ns + visit.issued_ns, trace.started_ns + visit.ended_ns
                    for name in (op.port, *op.other_ports):
                        uses[name, trace.ports[name].id].append((*span, op.slots))
    columns = {port: np.array(use, float).T for port, use in uses.items()}
    return any(Steps.of_spans(*columns[port]).share_above(sizes[port]) > SLACK for port in uses)


class PortNames:
    """A program may make its port anew for each run or at each start, and it is still one port.

    So an unnamed port is a known one if it has the same role, or if it serves some of the same ops
    and that one is no longer in use. Traces given `ahead` show how long each stays in use.
    """

    def __init__(self, ahead: Iterable[Trace] = ()) -> None:
        self._labeller = Labeller()
        self._labeller.take(OPEN)
        self._names: dict[object, str] = {}  # by a port's own name, its id, its role or an op
        self._latest_id: dict[str, str] = {}
        self._used_until: dict[str | None, int] = defaultdict(int)
        for trace in ahead:
            self._note_use(trace)

    def renamed(self, trace: Trace) -> Trace:
        """The trace with the names that its ports have in all runs."""
        self._note_use(trace)
        names: dict[str, str] = {}
        for name, port in trace.ports.items():
            if name == OPEN and not (port.slots or port.rates):
                names[name] = OPEN
            elif port.id is not None and _UNNAMED.fullmatch(name):
                names[name] = self._of_unnamed(trace, name, port.id, names.values())
            else:
                names[name] = self._names.get(name) or self._labeller.take(name or "port")
                self._names[name] = names[name]
        if all(old == new for old, new in names.items()):
            return trace
        ops = {
            label: replace(
                op, port=names[op.port], other_ports=tuple(names[p] for p in op.other_ports)
            )
            for label, op in trace.ops.items()
        }
        return replace(trace, ops=ops, ports={names[old]: trace.ports[old] for old in names})

    def _of_unnamed(self, trace: Trace, name: str, id: str, taken: Collection[str]) -> str:
        if (found := self._names.get(("id", id))) and found not in taken:
            return found
        labels = (label for label, op in trace.ops.items() if name in (op.port, *op.other_ports))
        ops = sorted({re.sub(r"\d+", "", label) for label in labels})
        role = (name, trace.name, tuple(ops), trace.ports[name].slots, trace.ports[name].rates)
        serving = filter(None, (self._names.get((name, op)) for op in ops))
        idle = (x for x in serving if self._used_until[self._latest_id[x]] <= trace.started_ns)
        known = (each for each in (self._names.get(role), *idle) if each and each not in taken)
        found = next(known, None) or self._labeller.take("port")
        self._names["id", id] = self._names[role] = found
        self._latest_id[found] = id
        for op in ops:
            self._names.setdefault((name, op), found)
        return found

    def _note_use(self, trace: Trace) -> None:
        for name, port in trace.ports.items():
            if name.startswith("port"):
                self._used_until[port.id] = max(self._used_until[port.id], end_of(trace))
