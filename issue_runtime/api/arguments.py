"""Checks of what users pass, so that misuse raises at the call."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, Final

from issue_spec.limits import NS_PER_SECOND

LARGEST: Final = 1e18


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """`value` as an int."""
    if type(value) is int:
        number = value
    elif isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
    else:
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if least is not None and number < least:
        raise ValueError(f"{name} must be {least} or more, not {value}")
    return number


def amount(name: str, value: object, positive: bool = False) -> float:
    """`value` as a plain number that is finite and not negative."""
    number: Any = value
    if type(value) is not int and type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        number = int(value) if isinstance(value, Integral) else float(value)
    if not 0 <= number <= LARGEST or (positive and not number):
        bound = "above 0" if positive else "0 or more"
        raise ValueError(f"{name} must be {bound} and at most {LARGEST:.0e}, not {value}")
    checked: float = number
    return checked


def nanoseconds(name: str, seconds: object, positive: bool = False) -> int:
    """A duration in seconds, as the spec counts it."""
    return max(round(amount(f"{name}, in seconds,", seconds, positive) * NS_PER_SECOND), +positive)


def spend(units: Any, name: str = "spend", positive: bool = False) -> dict[str, float]:
    """A private copy of `{unit: amount}`."""
    if not isinstance(units, (dict, Mapping)) or not all(isinstance(unit, str) for unit in units):
        raise TypeError(f"a {name} maps unit names to amounts, as {{'tokens': 900}}, not {units!r}")
    return {unit: amount(f"the {name} of {unit!r}", units[unit], positive) for unit in units}


def function(name: str, value: object) -> None:
    """Refuse what cannot be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.80}; pass it without calling it")


def as_tuple(rule: str, given: Any) -> tuple[Any, ...]:
    """`given` as a tuple. The `rule` says what it should have been."""
    if not isinstance(given, (tuple, list)) and (
        not isinstance(given, Iterable) or isinstance(given, (str, Mapping))
    ):
        raise TypeError(f"{rule}, not {given!r:.80}")
    return tuple(given)


def refuse_text(items: object, taker: str) -> None:
    """Text is iterable, but nobody means a call for each of its characters."""
    if isinstance(items, (str, bytes, bytearray)):
        raise TypeError(
            f"{taker} was given a {type(items).__name__}, which would make a call per character; "
            "give it a list, such as [text] or list(text)"
        )
