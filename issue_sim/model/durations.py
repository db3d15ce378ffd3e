"""Durations and rates as people write them: `250ms`, `1.5 min`, `1h30m`, `1:30:00`, `40/h`."""

import re
from decimal import Decimal

from issue_sim.errors import InputError, quoted
from issue_sim.model.limits import MAX_DURATION_NS, MAX_YEARS
from issue_spec.limits import NS_PER_SECOND

_SPELLINGS = {
    1: "ns nanosecond nanoseconds nanos",
    10**3: "us \N{GREEK SMALL LETTER MU}s microsecond microseconds micros",
    10**6: "ms msec msecs millisecond milliseconds millis",
    NS_PER_SECOND: "s sec secs second seconds",
    60 * NS_PER_SECOND: "m min mins minute minutes",
    3_600 * NS_PER_SECOND: "h hr hrs hour hours",
    86_400 * NS_PER_SECOND: "d day days",
    604_800 * NS_PER_SECOND: "w wk week weeks",
}
UNITS = {name: ns for ns, names in _SPELLINGS.items() for name in names.split()}

_LONGEST_TEXT = 100
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_BARE = re.compile(_NUMBER)
_TERM = re.compile(rf"({_NUMBER})\s*([^\W\d_]+)(?:,?\s+(?:and\s+)?)?")
_DAYS = r"([0-9]+)(?: ?d(?:ays?)?,? |-)"
_CLOCK = re.compile(rf"(?:{_DAYS})?([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")
_ISO = re.compile(rf"p(?=.)({_NUMBER}d)?(?:t(?=.)({_NUMBER}h)?({_NUMBER}m)?({_NUMBER}s)?)?")
_RATE = re.compile(rf"({_NUMBER})\s*(?:/|per\s)\s*(.+)")


def parse_duration(value: float | str, unit_ns: int = NS_PER_SECOND) -> int:
    """Nanoseconds, from text or from a number, which counts in seconds or else in `unit_ns`."""
    if isinstance(value, str):
        exact = _parse_text(value, unit_ns)
    elif value != value:
        raise InputError("a duration cannot be NaN")
    elif value < 0:
        raise InputError(f"a duration cannot be negative, and {quoted(value)} is")
    else:
        # A float's shortest spelling is what the user wrote, so 0.1 is 100,000,000 ns exactly.
        exact = value * unit_ns if isinstance(value, int) else Decimal(str(value)) * unit_ns
    if exact > MAX_DURATION_NS:
        raise InputError(f"{quoted(value)} is longer than the limit of {MAX_YEARS} years")
    return round(exact)


def parse_rate(value: float | str, *, or_zero: bool = False) -> float:
    """Events per second, from a number or from text such as `40/h` or `3 per 5 min`."""
    per_second = value
    if or_zero and isinstance(value, str) and value.strip() == "0":
        return 0.0
    if isinstance(per_second, str):
        match = len(per_second) <= _LONGEST_TEXT and _RATE.fullmatch(per_second.strip().casefold())
        if not match:
            raise InputError(f"{quoted(value)} is no rate; write one like '40/h' or '3 per 5 min'")
        events, span = match.groups()
        span_ns = parse_duration(f"1{span}" if span.isalpha() else span)
        per_second = float(events) * NS_PER_SECOND / span_ns if span_ns else float("inf")
    if or_zero and per_second == 0:
        return 0.0
    if not NS_PER_SECOND / MAX_DURATION_NS <= per_second <= NS_PER_SECOND:
        raise InputError(
            f"a rate lies between one in {MAX_YEARS} years and one a nanosecond,"
            f" and {quoted(value)} does not"
        )
    return per_second


def _parse_text(written: str, unit_ns: int) -> Decimal | int:
    text = written.strip().casefold()
    if not text or len(text) > _LONGEST_TEXT:
        raise _no_duration(written)
    if _BARE.fullmatch(text):
        return Decimal(text) * unit_ns
    if re.match(r"-\s*[0-9.]", text):
        raise InputError(f"a duration cannot be negative, and {quoted(written)} is")
    if clock := _CLOCK.fullmatch(text):
        text = "{}d{}h{}m{}s".format(*clock.groups("0"))
    elif iso := _ISO.fullmatch(text):
        text = "".join(iso.groups(""))
    total, position, last_unit_ns = Decimal(0), 0, None
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise _no_duration(written)
        number, unit = term.groups()
        if unit not in UNITS:
            raise InputError(
                f"unknown unit {quoted(unit)} in {quoted(written)}; use ns, us, ms, s, m, h, d or w"
            )
        if last_unit_ns is not None and UNITS[unit] >= last_unit_ns:
            raise InputError(f"the units in {quoted(written)} must go from larger to smaller")
        total += Decimal(number) * UNITS[unit]
        position, last_unit_ns = term.end(), UNITS[unit]
    return total


def _no_duration(written: str) -> InputError:
    if re.fullmatch(r"\s*\d+:\d\d(\.\d+)?\s*", written):
        advice = "it could be h:mm or m:ss, so write h:mm:ss"
    elif re.search(r"\d,\d", written):
        advice = "write decimals with a point, and thousands with no separator"
    else:
        advice = "write one like '250ms', '1.5 min' or '1h30m'"
    return InputError(f"{quoted(written)} is no duration; {advice}")
