"""Traces from files, and the one decision about which of them are of one clock.

Real clocks all tell Unix time. Virtual ones all start at 0, so each file has its own, and a file
may even hold several.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from issue_sim.errors import InputError
from issue_sim.model.occupancy import Occupancy
from issue_spec import Trace, check_traces
from issue_spec.trace_file import iter_traces

_SLACK = 0.01  # The clocks of two event loops disagree a little.


class Recording(NamedTuple):
    """A trace, the file that it came from if any, and its number there, from 1."""

    trace: Trace
    file: Path | None
    number: int

    @property
    def clock(self) -> tuple[str, Path | None]:
        """Recordings that differ in this are surely of different clocks."""
        return self.trace.clock, self.file if self.trace.clock == "virtual" else None


def read_recordings(files: Iterable[Path]) -> Iterator[Recording]:
    """Each file once, a run at a time."""
    for file in {file.resolve(): file for file in files}.values():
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
    """Each run once, with virtual clocks laid end to end. Only runs that paused change order."""
    return _latest_of_each(_end_to_end(_without_recalls(recordings)))


def split_where_time_restarts(of_file: Sequence[Recording]) -> list[list[Recording]]:
    """One file's virtual runs, cut wherever a new clock may begin. A clock may be cut too often.

    Runs are written in order of their starts or of their ends, so a step back in both is a sign.
    So is a run that starts when a clock does, and never waited for another.
    """
    parts = [[of_file[0]]]
    for (last, *_), each in pairwise(of_file):
        run = each.trace
        ends_earlier = run.started_ns + run.wall_ns < last.started_ns + last.wall_ns
        starts_afresh = run.started_ns in (0, of_file[0].trace.started_ns)
        if run.started_ns <= last.started_ns and (
            ends_earlier or (starts_afresh and not check_traces([run], complete=True))
        ):
            parts.append([])
        parts[-1].append(each)
    return parts


def overfill(traces: Iterable[Trace]) -> bool:
    """Whether some port would be over its size, had these runs shared a clock."""
    uses: dict[tuple[str, str | None], Occupancy] = defaultdict(Occupancy)
    sizes: dict[tuple[str, str | None], float] = defaultdict(float)
    for trace in traces:
        for name, port in trace.ports.items():
            all_sizes = (port.slots, *(change.slots for change in port.changes))
            largest = max(slots or float("inf") for slots in all_sizes)
            sizes[name, port.id] = max(sizes[name, port.id], largest)
        for op in trace.ops.values():
            use = uses[op.port, trace.ports[op.port].id]
            for visit in op.attempts:
                shares_a_slot = visit.group and not visit.group.leads
                if (issued_ns := visit.issued_ns) is not None and not shares_a_slot:
                    use.add(trace.started_ns, issued_ns, issued_ns, visit.ended_ns, op.slots)
    return any(use.share_above(sizes[port]) > _SLACK for port, use in uses.items())


def _without_recalls(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """A run that succeeded is recorded again if its caller was cancelled before hearing (M6).

    The first trace holds all its work. To prefer the second, every trace would have to be kept.
    """
    succeeded: Counter[int] = Counter()
    for each in recordings:
        trace = each.trace
        if trace.committed and trace.status in ("succeeded", "aborted"):
            commits = tuple(effect.commit for effect in trace.effects)
            ends = tuple((label, op.settled_ns) for label, op in trace.ops.items())
            mark = hash((each.clock, trace.started_ns, trace.name, commits, ends))
            if trace.status == "succeeded":
                succeeded[mark] += 1
            elif succeeded[mark]:
                succeeded[mark] -= 1
                continue
        yield each


def _end_to_end(recordings: Iterable[Recording]) -> Iterator[Recording]:
    shift_ns = until_ns = 0
    for (kind, _), of_file in groupby(recordings, lambda each: each.clock):
        if kind == "real":
            yield from of_file
            continue
        shift_ns = until_ns
        for each, on_a_new_clock in _restarts(of_file):
            shift_ns = until_ns if on_a_new_clock else shift_ns
            started_ns = each.trace.started_ns + shift_ns
            until_ns = max(until_ns, started_ns + each.trace.wall_ns)
            yield each._replace(trace=replace(each.trace, started_ns=started_ns))


def _restarts(recordings: Iterable[Recording]) -> Iterator[tuple[Recording, bool]]:
    """Runs that start at 0 each begin a clock, if their ports cannot have held them together."""
    at_zero: list[Trace] = []
    apart = continues = False
    for starts_at_zero, neighbours in groupby(recordings, lambda each: not each.trace.started_ns):
        if not starts_at_zero:
            yield from ((each, False) for each in neighbours)
            continue
        block = list(neighbours)
        if not apart:
            at_zero += (each.trace for each in block if each.trace.status != "suspended")
            apart = len(at_zero) > 1 and overfill(at_zero)
        for each in block:
            yield each, apart and not continues
            continues = each.trace.status == "suspended"


def _latest_of_each(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """A resumed run's trace holds all that its suspended one did (P4)."""
    paused: dict[tuple[int, str | None], list[Recording]] = defaultdict(list)
    for each in recordings:
        if each.trace.pauses:
            paused[each.trace.started_ns, each.trace.name].append(each)
        else:
            yield each
    for alike in paused.values():
        yield from (each for each in alike if not _is_extended(each.trace, alike))


def _is_extended(trace: Trace, others: Sequence[Recording]) -> bool:
    return trace.status == "suspended" and any(
        later.pauses[: len(trace.pauses)][-1].began_ns == trace.pauses[-1].began_ns
        and later.settled[: len(trace.settled)] == trace.settled
        and (later.status != "suspended" or len(later.pauses) > len(trace.pauses))
        for later, *_ in others
    )
