"""The durations, counts and amounts in a model file, fixed or random, checked and in their units.

Each function takes the key that it reads, to name it in an error.
"""

from collections.abc import Callable
from functools import partial

from issue_sim.errors import InputError, quoted
from issue_sim.model import distributions, schema
from issue_sim.model.distributions import Amount, Whole
from issue_sim.model.durations import parse_duration, parse_rate
from issue_sim.model.limits import MAX_AMOUNT, MAX_COUNT, MAX_FACTOR, MAX_P95_OVER_P50


def fixed_duration(written: schema.Value, key: str) -> int:
    """Nanoseconds."""
    return round(_parameter(parse_duration, written, key))


def positive_duration(written: schema.Value, key: str) -> int:
    """Nanoseconds, one at least."""
    if ns := fixed_duration(written, key):
        return ns
    raise InputError("this must be longer than zero", key)


def duration(written: schema.Duration, key: str) -> Whole:
    """Nanoseconds."""
    return _whole(_quantity(parse_duration, written, key))


def amount(written: float | schema.Dist, key: str) -> Amount:
    """So much of some unit."""
    return _quantity(partial(_number, MAX_AMOUNT), written, key)


def factor(written: float | schema.Dist, key: str) -> Amount:
    """So many times as much."""
    return _quantity(partial(_number, MAX_FACTOR), written, key)


def rate(written: schema.Value, key: str, *, or_zero: bool = False) -> float:
    """Events per second."""
    return _parameter(partial(parse_rate, or_zero=or_zero), written, key)


def size(written: float | schema.Dist, key: str) -> Whole:
    """Bytes."""
    return _whole(amount(written, key))


def count(written: int | schema.Dist, key: str) -> Whole:
    """A fan-out's width."""
    width = _whole(_quantity(partial(_number, MAX_COUNT), written, key))
    if isinstance(width, distributions.Uniform):
        # Draws are rounded, which would leave each end half the chance of the numbers between.
        return distributions.Uniform(round(width.min) - 0.5, round(width.max) + 0.5)
    return width


def _whole(quantity: Amount) -> Whole:
    return round(quantity) if isinstance(quantity, int | float) else quantity


def _number(most: int, written: schema.Value) -> float:
    if isinstance(written, str) or not 0 <= written <= most:
        raise InputError(f"expected a number from 0 up to {most:,.10g}, not {quoted(written)}")
    return written


def _parameter(parse: Callable[[schema.Value], float], written: schema.Value, key: str) -> float:
    try:
        return parse(written)
    except InputError as error:
        raise InputError(error.cause, key) from None


def _quantity(parse: Callable[[schema.Value], float], written: schema.Duration, key: str) -> Amount:
    """A distribution with one possible value comes back as that value: it needs no draws."""
    if isinstance(written, int | float | str):
        return _parameter(parse, written, key)
    if isinstance(written, schema.Empirical):
        samples = tuple(
            _parameter(parse, sample, f"{key}.samples[{index}]")
            for index, sample in enumerate(written.samples)
        )
        return samples[0] if min(samples) == max(samples) else distributions.Empirical(samples)

    names = written.__struct_fields__
    values = [_parameter(parse, getattr(written, name), f"{key}.{name}") for name in names]
    for index in range(1, len(values)):
        if values[index] < values[index - 1]:
            low, high = (
                f"{name} ({quoted(getattr(written, name))})"
                for name in names[index - 1 : index + 1]
            )
            raise InputError(f"{high} is below {low}", key)
    if isinstance(written, schema.Exponential):
        return distributions.Exponential(*values) if values[0] else 0
    if float(values[0]) == float(values[-1]):
        return values[0]
    if isinstance(written, schema.Uniform):
        return distributions.Uniform(*values)
    if isinstance(written, schema.Triangular):
        return distributions.Triangular(*values)
    if values[1] > values[0] * MAX_P95_OVER_P50:
        raise InputError(
            f"p50 must be above zero, and p95 at most {MAX_P95_OVER_P50:,} times p50", key
        )
    return distributions.Lognormal(*values)
