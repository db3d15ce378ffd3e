"""A port's rates: what was charged in their last spans, and when more will fit (L2, K6, K7)."""

from collections import deque
from collections.abc import Iterable
from fractions import Fraction

from issue_spec.limits import RateLimit, Spend

Amount = int | Fraction
Amounts = dict[str, Amount]


def exact(amount: float | int) -> Amount:
    """`amount` as it was written, so that ten charges of 0.1 fit a limit of 1."""
    whole = int(amount)
    return whole if whole == amount else Fraction(str(amount))


def amounts_of(spend: Spend | None) -> Amounts:
    """A spend in exact amounts."""
    return {unit: exact(amount) for unit, amount in spend.items()} if spend else {}


class Charge:
    """What a port's issue number `serial` spent."""

    __slots__ = ("amounts", "at", "serial")

    def __init__(self, serial: int, at: int, amounts: Amounts) -> None:
        self.serial = serial
        self.at = at
        self.amounts = amounts


class Meter:
    """A sliding span, since a bucket or a fixed window lets bursts of twice the limit through."""

    __slots__ = ("_last_answer", "charges", "limit", "low_limit", "rate", "total")

    def __init__(self, rate: RateLimit, charges: Iterable[Charge] = ()) -> None:
        self.rate = rate
        self.limit: Amount = exact(rate.limit)
        self.low_limit: Amount = self.limit * (1 - exact(rate.reserve))
        self.charges = deque(charges)
        self.total: Amount = 0
        for charge in self.charges:
            self.total += self.cost(charge.amounts)
        # A blocked head asks again at every input, and the answer takes a walk to find.
        self._last_answer: tuple[Amount, int] | None = None

    def cost(self, amounts: Amounts) -> Amount:
        """What an issue that spends so much costs here."""
        return 1 if self.rate.unit is None else amounts.get(self.rate.unit, 0)

    def limit_for(self, priority: int) -> Amount:
        """K6."""
        return self.low_limit if priority < 0 else self.limit

    def expire(self, now: int) -> None:
        """Stop counting the charges whose span is over."""
        while self.charges and self.charges[0].at + self.rate.per_ns <= now:
            self.total -= self.cost(self.charges.popleft().amounts)
            self._last_answer = None

    def fits_at(self, amounts: Amounts, priority: int, now: int) -> int:
        """The first time, from `now` on, at which they fit. They must not exceed the limit."""
        self.expire(now)
        cost = self.cost(amounts)
        excess = self.total + cost - self.limit_for(priority)
        if excess <= 0 or not cost:
            return now
        if self._last_answer is None or self._last_answer[0] != excess:
            left, due = excess, now
            for charge in self.charges:
                left -= self.cost(charge.amounts)
                if left <= 0:
                    due = charge.at + self.rate.per_ns
                    break
            self._last_answer = (excess, due)
        return self._last_answer[1]

    def add(self, charge: Charge) -> None:
        """Count an issue."""
        self.charges.append(charge)
        self.total += self.cost(charge.amounts)

    def correct(self, charge: Charge, amounts: Amounts) -> None:
        """The charge is about to have these amounts. It keeps the date of its issue."""
        if self.charges and charge.serial >= self.charges[0].serial:
            self.total += self.cost(amounts) - self.cost(charge.amounts)
            self._last_answer = None

    def headroom(self, now: int) -> float:
        """How much more would fit now. This changes nothing, so any thread may ask."""
        left = self.limit - self.total
        for charge in list(self.charges):
            if charge.at + self.rate.per_ns > now:
                break
            left += self.cost(charge.amounts)
        return float(min(max(left, 0), self.limit))

    def forget_answer(self) -> None:
        """The charges have moved to another clock."""
        self._last_answer = None


def counted_charges(meters: list[Meter]) -> list[Charge]:
    """Every charge that any of a port's meters counts. Each counts the latest so many."""
    longest = max([meter.charges for meter in meters], key=len, default=None)
    return list(longest or ())
