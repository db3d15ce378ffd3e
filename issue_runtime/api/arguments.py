"""Checks of the numbers that users pass, so that misuse raises at the call."""

from collections.abc import Mapping
from numbers import Integral, Real

from issue_spec.limits import NS_PER_SECOND

LARGEST = 1e18


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """`value` as an int."""
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return int(value)


def amount(name: str, value: object, positive: bool = False) -> float:
    """`value` as a plain number that is finite and not negative."""
    if isinstance(value, bool) or not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = int(value) if isinstance(value, int | Integral) else float(value)
    if not 0 <= number <= LARGEST or (positive and not number):
        bound = "above 0" if positive else "0 or more"
        raise ValueError(f"{name} must be {bound} and at most {LARGEST:.0e}, not {value}")
    return number


def nanoseconds(name: str, seconds: object, positive: bool = False) -> int:
    """A duration in seconds, as the spec counts it."""
    return max(round(amount(f"{name}, in seconds,", seconds, positive) * NS_PER_SECOND), +positive)


def spend(units: object) -> dict[str, float]:
    """A private copy of `{unit: amount}`."""
    if not isinstance(units, Mapping) or not all(isinstance(unit, str) for unit in units):
        raise TypeError(f"a spend maps unit names to amounts, as {{'tokens': 900}}, not {units!r}")
    return {unit: amount(f"the spend of {unit!r}", value) for unit, value in units.items()}
