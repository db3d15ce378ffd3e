"""No port gives more than it has: slots, a key's share of them, rates and holds."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise

from issue_spec.laws.run import Violation, seconds
from issue_spec.laws.timeline import NEVER, Amount
from issue_spec.laws.usage import Holding, KnownPort, Usage, Visit, exact, slots_in_use
from issue_spec.limits import RateLimit

Rates = tuple[RateLimit, ...]


def slots_never_exceeded(usage: Usage) -> Iterator[Violation]:
    """I3, L1, L4, K8: no issue takes a port over the size that it had at that time."""
    for visit, taken in _slots_at_each_issue(usage.holdings):
        if taken > (size := visit.port.largest_size(visit.left_ns)):
            message = (
                f"its issue makes {taken} slots in use on {visit.port.name!r}, which has {size}"
            )
            yield visit.broke("I3", visit.left_ns, message)


def keys_keep_to_their_share(usage: Usage) -> Iterator[Violation]:
    """K2."""
    for key, holdings in usage.holdings_by_key.items() if usage.per_key else ():
        for visit, taken in _slots_at_each_issue(holdings):
            if taken > usage.per_key:
                message = (
                    f"its issue gives key {key!r} {taken} slots of {visit.port.name!r}, "
                    f"which allows a key {usage.per_key}"
                )
                yield visit.broke("K2", visit.left_ns, message)


def _slots_at_each_issue(holdings: list[Holding]) -> Iterator[tuple[Visit, Amount]]:
    busy = slots_in_use(holdings)
    to_come: Counter[int] = Counter()
    for visit, _, ended_ns in holdings:
        to_come[visit.left_ns] += visit.slots * (ended_ns > visit.left_ns)
    at_first = dict(to_come)
    for visit, _, ended_ns in holdings:
        at_ns = visit.left_ns
        if ended_ns > at_ns:
            to_come[at_ns] -= visit.slots
            yield visit, busy.at(at_ns) - to_come[at_ns]
        else:  # Work that took no time may have gone before all the rest of its instant.
            yield visit, busy.at(at_ns) - at_first[at_ns] + visit.slots


def holds_are_kept(usage: Usage) -> Iterator[Violation]:
    """L4: nothing issues while a port is held."""
    for visit in usage.issues:
        if visit.left_ns < visit.port.held_until(visit.left_ns):
            yield visit.broke("L4", visit.left_ns, f"issued while {visit.port.name!r} was held")


def rates_never_exceeded(usage: Usage) -> Iterator[Violation]:
    """L2, K6, K7: no issue takes a rate over its limit, by the charges known at that time."""
    if not any(port.has_rates for port in usage.known):
        return
    history = RateHistory(usage)
    charges = cache(partial(usage.charges, at_most=False))
    instants = defaultdict(list)
    for holding in usage.holdings:
        instants[holding.visit.left_ns].append(holding)
    for at_ns, holdings in sorted(instants.items()):
        rates, counted_ns = history.in_force(holdings[0].visit, at_ns)
        for rate in rates:
            payers = [it for it in holdings if it.charge(rate.unit) > 0]
            low = [it for it in payers if it.visit.leads and it.visit.priority < 0]
            total = charges(rate.unit).total(max(counted_ns, at_ns - rate.per_ns + 1), at_ns)
            # Those that may use the reserve may have been the last of this instant.
            low_total = total - _sum(payers, rate) + _sum(low, rate)
            if payers and total > exact(rate.limit):
                yield _overspent("L2", payers[-1].visit, rate, total, exact(rate.limit))
            elif low and low_total > limit_outside_reserve(rate):
                yield _overspent("K6", low[-1].visit, rate, low_total, limit_outside_reserve(rate))


def limit_outside_reserve(rate: RateLimit) -> Amount:
    """K6."""
    return exact(rate.limit) * (1 - exact(rate.reserve))


def _sum(holdings: list[Holding], rate: RateLimit) -> Amount:
    return sum(holding.charge(rate.unit) for holding in holdings)


def _overspent(rule: str, visit: Visit, rate: RateLimit, total: Amount, limit: Amount) -> Violation:
    message = (
        f"its issue makes {float(total):.12g} {rate.unit or 'issues'!r} within "
        f"{seconds(rate.per_ns)} on {visit.port.name!r}, which allows {float(limit):.12g}"
    )
    return visit.broke(rule, visit.left_ns, message + " outside its reserve" * (rule == "K6"))


class RateHistory:
    """K7: which rates a port had, as far as its runs saw. Equal ones are taken to have lasted."""

    def __init__(self, usage: Usage) -> None:
        seen: defaultdict[int, set[Rates]] = defaultdict(set)
        for visit in usage.issues:
            seen[visit.left_ns].add(visit.port.rates[visit.port.rate_changes_by(visit.left_ns)])
        self._changes: defaultdict[int, set[tuple[Rates, Rates]]] = defaultdict(set)
        for port in usage.known:
            for at_ns, change in zip(port.rate_times, pairwise(port.rates), strict=True):
                seen[at_ns].update(change)
                self._changes[at_ns].add(change)
        self._seen = seen
        self._times = sorted(seen)
        # For each of those times, the first since which no other rates were seen.
        self._since: list[int] = []
        for position, at_ns in enumerate(self._times):
            before_ns = self._times[max(position - 1, 0)]
            if len(seen[at_ns]) > 1:
                self._since.append(at_ns + 1)
            elif seen[at_ns] <= seen[before_ns]:
                self._since.append(self._since[-1] if position else -NEVER)
            else:
                self._since.append(at_ns)
        self._carried: dict[KnownPort, list[int]] = {}

    def in_force(self, visit: Visit, at_ns: int) -> tuple[Rates, int]:
        """The rates that surely held at this issue, and the first date that they surely counted."""
        if len(self._seen[at_ns]) > 1:
            return (), at_ns
        port = visit.port
        if port not in self._carried:
            self._carried[port] = list(self._carry(visit))
        position = port.rate_changes_by(at_ns)
        return port.rates[position], min(
            self._unchanged_since(at_ns), self._carried[port][position]
        )

    def _carry(self, visit: Visit) -> Iterator[int]:
        """For each of the rates that one run saw, the first date that they took over."""
        port, started_ns = visit.port, visit.run.trace.started_ns
        resumings = {started_ns + (pause.ended_ns or 0) for pause in visit.run.suspensions}
        since_ns = NEVER
        yield since_ns
        for at_ns, old in zip(port.rate_times, port.rates, strict=False):
            # One change may stand for all those of a suspension, and several hide their order.
            if at_ns in resumings or len(self._changes[at_ns]) > 1:
                since_ns = NEVER
            else:
                position = bisect_right(self._times, at_ns - 1) - 1
                if position >= 0 and self._seen[self._times[position]] == {old}:
                    since_ns = min(since_ns, self._since[position])
                longest_ns = max((rate.per_ns for rate in old), default=0)
                since_ns = max(since_ns, at_ns - longest_ns + 1)
            yield since_ns

    def _unchanged_since(self, at_ns: int) -> int:
        return self._since[bisect_right(self._times, at_ns) - 1]
