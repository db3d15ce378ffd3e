"""Runs of one clock, arranged as runs of one set of ports, which is all that a model has."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from issue_sim.fitting.records.observed import ObservedRun
from issue_sim.inputs.clocks import overfill
from issue_sim.model.occupancy import Occupancy
from issue_spec import Trace

_SLACK = 0.01  # A new process may start before the old one has ended.


class TracedRun(NamedTuple):
    """A run, its trace, and the name and id of each port that limits it or the runs inside it."""

    run: ObservedRun
    trace: Trace
    bounds: Sequence[tuple[str, str]]


def on_one_set_of_ports(observed: Sequence[TracedRun], notes: list[str]) -> list[ObservedRun]:
    """The runs in the order given, with starts at which they can have shared their ports."""
    starts = [each.trace.started_ns for each in observed]
    if _same_names_overlap(observed):
        notes.append("The runs did not all share one set of ports; the model is of one set.")
        starts = _set_after_set(observed)
    if overfill(each.trace for each in observed) or _nothing_shows_a_shared_start(observed):
        notes.append("Nothing shows that these runs shared ports, so each is taken to run alone.")
        return [replace(each.run, started_ns=None) for each in observed]
    return [replace(each.run, started_ns=ns) for each, ns in zip(observed, starts, strict=True)]


def _span(traces: Iterable[Trace]) -> tuple[int, int]:
    starts, ends = zip(*((t.started_ns, t.started_ns + t.wall_ns) for t in traces), strict=True)
    return min(starts), max(ends)


def _same_names_overlap(observed: Sequence[TracedRun]) -> bool:
    """Whether two ports of one name were in service at once, as in a server's processes."""
    users: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for each in observed:
        for port in each.bounds:
            users[port].append(each.trace)
    same_name: dict[str, Occupancy] = defaultdict(Occupancy)
    for (name, _), traces in users.items():
        begin, end = _span(traces)
        same_name[name].add(0, begin, begin, end, 1)
    return any(each.share_above(1) > _SLACK for each in same_name.values())


def _set_after_set(observed: Sequence[TracedRun]) -> list[int]:
    """Starts as if each set of ports came into service when the one before had left it."""
    owners: dict[tuple[str, str] | None, list[int]] = {}
    sets: list[list[int]] = []
    for index, each in sorted(enumerate(observed), key=lambda pair: pair[1].trace.started_ns):
        ports: list[tuple[str, str] | None] = [*each.bounds] or [None]
        users = next((owners[port] for port in ports if port in owners), None)
        if users is None:
            sets.append(users := [])
        users.append(index)
        owners |= dict.fromkeys(ports, users)
    starts, now = [0] * len(observed), 0
    for users in sets:
        begin, end = _span(observed[index].trace for index in users)
        for index in users:
            starts[index] = now + observed[index].trace.started_ns - begin
        now += end - begin
    return starts


def _nothing_shows_a_shared_start(observed: Sequence[TracedRun]) -> bool:
    """Runs that all start at 0 and never wait may be a burst, but more likely ran apart."""
    visits = (visit for each in observed for op in each.trace.ops.values() for visit in op.attempts)
    return (
        len(observed) > 1
        and not any(each.trace.started_ns for each in observed)
        and all(visit.issued_ns in (None, visit.queued_ns) for visit in visits)
    )
