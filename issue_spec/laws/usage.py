"""What all the runs on one port did with it, on the clock that they share."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, takewhile
from typing import NamedTuple

from issue_spec.laws.run import NEVER, Run, Violation
from issue_spec.laws.sweeps import Amount, DatedAmounts, Level, Wait
from issue_spec.limits import exact
from issue_spec.trace import Attempt, PortTrace

Key = str | None


class KnownPort:
    """A port as a run knew it. Each issue is judged by that. An unbounded size is `NEVER`.

    Runs that saw no change, and found the port alike, share one.
    """

    def __init__(self, name: str, port: PortTrace, started_ns: int, is_new: bool) -> None:
        changes = sorted(port.changes, key=lambda change: change.at_ns)
        holds = [started_ns + (change.held_until_ns or 0) for change in changes]
        sizes = [port.slots, *(change.slots for change in changes)]
        self.name = name
        self.trace = port
        self.change_times = [started_ns + change.at_ns for change in changes]
        self.hold_ends = [-NEVER, *accumulate(holds, max)]
        # The rates at first, and after each of `rate_times`.
        self.rates = [port.rates, *(it.rates for it in changes if it.rates is not None)]
        self.rate_times = [started_ns + it.at_ns for it in changes if it.rates is not None]
        # Only a newer trace tells rates that were changed back from rates that have lasted.
        self.revisions = [(is_new * n, it) for n, it in enumerate(self.rates, port.revision)]
        self.lowerings = [(started_ns + it.at_ns, it) for it in changes if it.headroom is not None]
        self.has_rates = any(self.rates)
        self.has_timers = self.has_rates or any(change.held_until_ns for change in changes)
        self._sizes = [NEVER if size is None else size for size in sizes]
        self.largest_ever = max(self._sizes)
        self._largest: dict[int, int] = {}
        for at_ns, size in zip(self.change_times, self._sizes, strict=False):
            self._largest[at_ns] = max(size, self._largest.get(at_ns, size))

    def size_after(self, at_ns: int) -> int:
        """The size once everything at this instant has happened."""
        return self._sizes[bisect_right(self.change_times, at_ns)]

    def largest_size(self, at_ns: int) -> int:
        """The largest size that the port had during this instant."""
        if not self.change_times:
            return self.largest_ever
        return max(self.size_after(at_ns), self._largest.get(at_ns, 0))

    def held_until(self, before_ns: int) -> int:
        """The end of the holds that were placed before this instant."""
        return self.hold_ends[bisect_left(self.change_times, before_ns)]

    def rate_changes_by(self, at_ns: int) -> int:
        """Which of `rates` held once everything at this instant had happened."""
        return bisect_right(self.rate_times, at_ns)


class Visit:
    """An op's stay at the port, or its undo's (U3). It stopped waiting at `left_ns`.

    It `leads` if it issued for its own sake, and was not taken along (B4). It `keeps_its_place`
    if it stood in this port's queue for as long as it waited.
    """

    __slots__ = (
        "attempt", "ended_ns", "is_on_several", "is_undo", "issued", "keeps_its_place", "label",
        "leads", "left_ns", "op", "port", "priority", "queued_ns", "run", "slots",
    )  # fmt: skip

    def __init__(
        self, run: Run, label: str, attempt: Attempt, is_undo: bool, port: KnownPort
    ) -> None:
        op, started_ns, issued_ns = run.ops[label], run.trace.started_ns, attempt.issued_ns
        self.run = run
        self.label = label
        self.op = op
        self.attempt = attempt
        self.is_undo = is_undo
        self.port = port
        self.queued_ns = started_ns + attempt.queued_ns
        self.ended_ns = started_ns + attempt.ended_ns
        self.left_ns = self.ended_ns if issued_ns is None else started_ns + issued_ns
        self.issued = issued_ns is not None
        self.slots = 1 if is_undo else op.slots
        self.priority = 0 if is_undo else op.priority
        self.leads = attempt.group is None or attempt.group.leads
        self.is_on_several = bool(op.other_ports)
        self.keeps_its_place = op.batch is None and not op.other_ports

    @property
    def batch_size(self) -> int:
        """B8: the most ops that its group may have."""
        before = takewhile(lambda it: it is not self.attempt, self.run.visits[self.label])
        groups = [it.group for it in before if it.group is not None]
        if len(groups) > 1 and self.run.trace.rules > 1:
            return (groups[-1].size + 1) // 2
        return 1 if self.op.batch is None else self.op.batch.size

    def wait(self, *rank: Amount) -> "Wait[Visit]":
        """Its wait, in a line in which it has this rank."""
        return Wait(rank, self.queued_ns, self.left_ns, self)

    def broke(self, rule: str, at_ns: int, message: str) -> Violation:
        """A violation at a time on the shared clock."""
        return self.run.broke(rule, self.label, at_ns - self.run.trace.started_ns, message)

    def spend(self, unit: str) -> Amount:
        """What it spends of a unit, before any correction."""
        return 0 if self.is_undo else exact((self.op.spend or {}).get(unit, 0))


class Holding(NamedTuple):
    """One claim that the port granted: to one op, or to the members of a group that are seen."""

    visit: Visit
    members: list[Visit]
    ended_ns: int

    @property
    def is_whole(self) -> bool:
        group = self.visit.attempt.group
        return group is None or len(self.members) == group.size

    def charge(self, unit: str | None) -> Amount:
        """What it was charged at issue. A missing member may have corrected that to nothing."""
        if unit is None:
            return 1
        return sum(visit.spend(unit) for visit in self.members) if self.is_whole else 0


class Spending(NamedTuple):
    """At `at_ns`, the charge of an issue at `date_ns` was made or corrected by so much."""

    at_ns: int
    date_ns: int
    more: Amount
    is_correction: bool


class Usage:
    """The visits to one port, and whether they are all that it had."""

    def __init__(self, visits: list[Visit], known: list[KnownPort], complete: bool | None) -> None:
        """`known` is the port as each run knew it, even one that never visited it."""
        self.visits = visits
        self.issues = [visit for visit in visits if visit.issued]
        self.virtual = visits[0].run.trace.clock == "virtual"
        self.complete = self.virtual if complete is None else complete
        self.known = known
        self.adopted = any(port.trace.adopted for port in self.known)
        self.shared = any(port.trace.shared for port in self.known)
        self.per_key = max(port.trace.per_key or 0 for port in self.known)
        self.is_one_queue = all(visit.keeps_its_place for visit in visits)
        self.holdings = _holdings(self.issues)
        self.busy = slots_in_use(self.holdings)
        # Only a detailed trace says when its ops joined the queue.
        self.waits = [visit for visit in visits if visit.run.detailed]
        self.waits_by_key: defaultdict[Key, list[Visit]] = defaultdict(list)
        for visit in self.waits:
            self.waits_by_key[visit.run.trace.key].append(visit)

    @cached_property
    def holdings_by_key(self) -> defaultdict[Key, list[Holding]]:
        """B5: a group's slot counts against the key of the op that it was served for."""
        by_key = defaultdict(list)
        for holding in self.holdings:
            if holding.visit.leads:
                by_key[holding.visit.run.trace.key].append(holding)
        return by_key

    @cached_property
    def key_room(self) -> dict[Key, Level]:
        """K2: the slots that each key could take beyond its widest claim. It may be negative."""
        return {
            key: Level.of_spans(
                [(-NEVER, NEVER, self.per_key - max(visit.slots for visit in visits))]
                + [
                    (it.visit.left_ns, it.ended_ns, -it.visit.slots)
                    for it in self.holdings_by_key[key]
                ]
            )
            for key, visits in self.waits_by_key.items()
        }

    @cached_property
    def _key_issues(self) -> set[tuple[Key, int]]:
        return {(visit.run.trace.key, visit.left_ns) for visit in self.issues}

    def may_be_at_its_limit(self, key: Key, at_ns: int) -> bool:
        """Whether K2 may have passed over the key in some part of this instant."""
        if not self.per_key:
            return False
        return self.key_room[key].at(at_ns - 1) < 0 or (key, at_ns) in self._key_issues

    def charges(self, unit: str | None, *, at_most: bool) -> DatedAmounts:
        """The charges for a unit or for issues, as known at each time."""
        return DatedAmounts(
            (at_ns + (is_correction and more > 0 and not at_most), date_ns, more)
            for at_ns, date_ns, more, is_correction in self.changes(unit, at_most=at_most)
        )

    def changes(self, unit: str | None, *, at_most: bool) -> list[Spending]:
        """The charges for a unit or for issues, and their corrections.

        Within an instant, corrections come in the order that makes them the most, or the least.
        """
        changes = []
        for holding in self.holdings:
            amount, date_ns = holding.charge(unit), holding.visit.left_ns
            changes.append(Spending(date_ns, date_ns, amount, False))
            corrections = [
                (visit.run.trace.started_ns + correction.at_ns, exact(correction.spend[unit]))
                for visit in (holding.members if holding.is_whole else ())
                for correction in visit.attempt.corrections
                if unit is not None and unit in correction.spend
            ]
            if len(holding.members) > 1:
                corrections.sort(key=lambda it: (it[0], it[1] if at_most else -it[1]))
            for at_ns, corrected in corrections:
                changes.append(Spending(at_ns, date_ns, corrected - amount, True))
                amount = corrected
        return changes


def slots_in_use(holdings: list[Holding]) -> Level:
    """How many slots they held at each time."""
    return Level.of_spans((it.visit.left_ns, it.ended_ns, it.visit.slots) for it in holdings)


def _holdings(issues: list[Visit]) -> list[Holding]:
    holdings: list[Holding] = []
    places: dict[tuple[int, int], int] = {}
    for visit in issues:
        group, place = visit.attempt.group, len(holdings)
        if group is not None:
            place = places.setdefault((group.number, visit.left_ns), place)
        if place == len(holdings):
            holdings.append(Holding(visit, [visit], visit.ended_ns))
            continue
        leader, members, ended_ns = holdings[place]
        members.append(visit)
        leader = visit if visit.leads and not leader.leads else leader
        holdings[place] = Holding(leader, members, max(ended_ns, visit.ended_ns))
    return holdings


def usages_of(runs: Iterable[Run], complete: bool | None) -> list[Usage]:
    """The usage of each port that the runs visited."""
    known: defaultdict[object, list[KnownPort]] = defaultdict(list)
    visited: defaultdict[object, list[Visit]] = defaultdict(list)
    for run in runs:
        trace = run.trace
        ports = {}
        for name, port in trace.ports.items():
            identity = trace.clock, port.id, None if port.id else name
            alike = known[identity]
            if not alike or port.changes or (alike[-1].name, alike[-1].trace) != (name, port):
                alike.append(KnownPort(name, port, trace.started_ns, trace.rules > 1))
            ports[name] = alike[-1], visited[identity]
        for label, attempt, is_undo in _stays(run):
            op = run.ops[label]
            for name in (op.port, *op.other_ports):
                as_known, visits = ports[name]
                visits.append(Visit(run, label, attempt, is_undo, as_known))
    return [Usage(visits, known[port], complete) for port, visits in visited.items() if visits]


def _stays(run: Run) -> Iterator[tuple[str, Attempt, bool]]:
    """A run's visits in the order of its first attempts, and then its undos'."""
    labels: Iterable[str] = run.ops
    if len(run.ops) > 1:
        labels = sorted(labels, key=lambda label: run.issue_turn.get(label, NEVER))
    for label in labels:
        for attempt in run.visits[label]:
            yield label, attempt, False
    for effect in run.trace.effects if run.undoes_in_parallel else ():
        if not effect.undone and run.visits.get(effect.op):
            for attempt in effect.undo_attempts:
                yield effect.op, attempt, True
