"""A port's rates: what they have counted, and when more will fit (L2, L10, L11, K6, K7)."""

from collections import deque
from collections.abc import Sequence
from typing import Final

from issue_spec.limits import RateLimit, Spend

# Amounts are whole numbers of tiny parts, as fractions would cost ten times as much to add up.
DECIMALS: Final = 40
ONE: Final[int] = 10**DECIMALS
Amount = int
Amounts = dict[str, Amount]


def scaled(amount: float | int) -> Amount:
    """`amount` as it was written, in parts of which `ONE` make 1."""
    if isinstance(amount, int):
        return amount * ONE
    digits, _, exponent = str(amount).partition("e")
    whole, _, decimals = digits.partition(".")
    parts, shift = int(whole + decimals) * ONE, int(exponent or 0) - len(decimals)
    return int(parts * 10**shift if shift >= 0 else -(-parts // 10**-shift))


def unscaled(amount: Amount) -> float:
    """The nearest float to so many parts."""
    return amount / ONE


def amounts_of(spend: Spend) -> Amounts:
    """A spend in parts."""
    return {unit: scaled(amount) for unit, amount in spend.items()}


class Charge:
    """What a port's issue number `serial` spent, or by how much one rate was `lowered` before it.

    For K1, it added `rate_time` to the count of its key that has the number `count`.
    """

    count = 0
    rate_time = 0

    def __init__(self, serial: int, at: int, amounts: Amounts, lowered: Amount = 0) -> None:
        self.serial = serial
        self.at = at
        self.amounts = amounts
        self.lowered = lowered


class Meter:
    """One rate, as a sliding window: it counts the charges of the last `per_ns`."""

    used_at = 0  # Only a bucket has this date.

    def __init__(self, rate: RateLimit) -> None:
        self.rate = rate
        self.unit = rate.unit
        self.per_ns = rate.per_ns
        self.pace: Amount = scaled(rate.limit)
        self.limit: Amount = self.pace if rate.burst is None else scaled(rate.burst)
        self.low_limit: Amount = self.limit * (ONE - scaled(rate.reserve)) // ONE
        self.charges: deque[Charge] = deque()
        self.total: Amount = 0
        # A blocked head asks again at every input, and the answer takes a walk to find.
        self._last_answer: tuple[Amount, Charge] | None = None

    def cost(self, amounts: Amounts) -> Amount:
        """What an issue that spends so much costs here."""
        return ONE if self.unit is None else amounts.get(self.unit, 0)

    def _size(self, charge: Charge) -> Amount:
        return charge.lowered or self.cost(charge.amounts)

    def limit_for(self, priority: int) -> Amount:
        """K6: an op of negative priority may not use the reserve."""
        return self.low_limit if priority < 0 else self.limit

    def time_for(self, amount: Amount) -> int:
        """How long the rate takes to allow so much, rounded up."""
        return -(-amount * self.per_ns // self.pace)

    def expire(self, now: int) -> None:
        """Stop counting the charges whose span is over."""
        while self.charges and self.charges[0].at + self.per_ns <= now:
            self.total -= self._size(self.charges.popleft())
            self._last_answer = None

    def fits_at(self, amounts: Amounts, priority: int, now: int) -> int:
        """The first time, from `now` on, at which they fit. They must not exceed the limit."""
        self.expire(now)
        cost = self.cost(amounts)
        excess = self.total + cost - self.limit_for(priority)
        if excess <= 0 or not cost:
            return now
        if self._last_answer is None or self._last_answer[0] != excess:
            left = excess
            for charge in self.charges:
                left -= self._size(charge)
                if left <= 0:
                    break
            self._last_answer = (excess, charge)
        return self._last_answer[1].at + self.per_ns

    def add(self, charge: Charge) -> None:
        """Count an issue."""
        self.charges.append(charge)
        self.total += self._size(charge)

    def correct(self, charge: Charge, amounts: Amounts, now: int) -> None:
        """The charge is about to have these amounts. It keeps the date of its issue."""
        if self.charges and charge.serial >= self.charges[0].serial:
            self.total += self.cost(amounts) - self.cost(charge.amounts)
            self._last_answer = None

    def lower(self, headroom: Amount, next_serial: int, now: int) -> None:
        """L11: charge the difference, if more than `headroom` is left."""
        self.expire(now)
        if (excess := self.limit - self.total - headroom) > 0:
            self.add(Charge(next_serial, now, {}, excess))

    def headroom(self, now: int) -> float:
        """How much more would fit now. This changes nothing, so any thread may ask."""
        left = self.limit - self.total
        for charge in list(self.charges):
            if charge.at + self.per_ns > now:
                break
            left += self._size(charge)
        return unscaled(min(max(left, 0), self.limit))

    def take_over(self, issues: list[Charge], predecessor: "Meter | None", now: int) -> None:
        """K7: count what the rates that this one replaces did."""
        lowerings = [it for it in predecessor.charges if it.lowered] if predecessor else []
        for charge in sorted(lowerings + issues, key=lambda charge: charge.serial):
            self.add(charge)


class Bucket(Meter):
    """L10. It keeps the window's charges only for any rates that replace it.

    `used` is as of `used_at`, and is multiplied by `per_ns` so that refilling takes no division.
    """

    used: Amount = 0

    def _used(self, now: int) -> Amount:
        return max(self.used - max(now - self.used_at, 0) * self.pace, 0)

    def _set_used(self, used: Amount, now: int) -> None:
        self.used_at, self.used = now, max(used, 0)

    def fits_at(self, amounts: Amounts, priority: int, now: int) -> int:
        cost = self.cost(amounts)
        excess = self._used(now) + (cost - self.limit_for(priority)) * self.per_ns
        return max(now - (-excess // self.pace), now) if cost else now

    def add(self, charge: Charge) -> None:
        self.expire(charge.at)
        super().add(charge)
        self._set_used(self._used(charge.at) + self._size(charge) * self.per_ns, charge.at)

    def correct(self, charge: Charge, amounts: Amounts, now: int) -> None:
        super().correct(charge, amounts, now)
        more = self.cost(amounts) - self.cost(charge.amounts)
        self._set_used(self._used(now) + more * self.per_ns, now)

    def lower(self, headroom: Amount, next_serial: int, now: int) -> None:
        self._set_used(max(self._used(now), (self.limit - headroom) * self.per_ns), now)

    def headroom(self, now: int) -> float:
        return unscaled(max(self.limit - self._used(now) // self.per_ns, 0))

    def take_over(self, issues: list[Charge], predecessor: Meter | None, now: int) -> None:
        super().take_over(issues, predecessor, now)
        if isinstance(predecessor, Bucket):
            self._set_used(-(-predecessor._used(now) * self.per_ns // predecessor.per_ns), now)


def exceeded_meter(meters: list[Meter], amounts: Amounts, priority: int) -> Meter | None:
    """A rate that never allows so much."""
    for meter in meters:
        if meter.cost(amounts) > meter.limit_for(priority):
            return meter
    return None


def meters_for(rates: Sequence[RateLimit], old: Sequence[Meter] = (), now: int = 0) -> list[Meter]:
    """A meter for each rate, which takes over what the `old` ones count (K7)."""
    issues: list[Charge] = []
    for meter in old:
        meter.expire(now)
        # Each counts the latest so many, so the longest list has them all.
        issues = max(issues, [it for it in meter.charges if not it.lowered], key=len)
    meters = [Meter(rate) if rate.burst is None else Bucket(rate) for rate in rates]
    for meter in meters:
        alike = [it for it in old if type(it) is type(meter) and it.unit == meter.unit]
        alike = [it for it in alike if it.per_ns == meter.per_ns] or alike
        meter.take_over(issues, alike[0] if alike else None, now)
    return meters
