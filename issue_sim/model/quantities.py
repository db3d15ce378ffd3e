"""The values of a model's keys that need reading: times, and numbers that may be drawn."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta, structs

from issue_sim.errors import (
    MAX_AMOUNT,
    MAX_COUNT,
    MAX_DURATION_NS,
    MAX_FACTOR,
    MAX_P95_OVER_P50,
    MAX_SLOTS,
    InputError,
    quoted,
)
from issue_sim.model.distributions import (
    Distribution,
    Empirical,
    Exponential,
    Floats,
    Ints,
    Lognormal,
    Stream,
    Uniform,
    Value,
)
from issue_sim.model.files import parse_duration
from issue_sim.model.validation import read_at, validate


class Time:
    """A duration that cannot be a distribution."""

    def __init__(self, ns: int = 0) -> None:
        self.ns = ns

    @classmethod
    def read(cls, written: Any) -> Self:
        """From seconds, or from text such as `1h30m`."""
        return cls(Duration.read_fixed(written))


class PositiveTime(Time):
    """One that is a nanosecond at least."""

    def __init__(self, ns: int) -> None:
        if not ns:
            raise InputError("this must be longer than zero")
        super().__init__(ns)


class Quantity:
    """A `value` that is a number or a distribution.

    Each subclass says which type a `fixed` one is written in, and at which `most` draws are cut.
    """

    fixed: ClassVar[Any]
    most: ClassVar[int]

    def __init__(self, value: Any = 0) -> None:
        self.value = value
        self.is_fixed = isinstance(value, int | float)

    @property
    def mean(self) -> float:
        """Of its values."""
        return self._moments()[0]

    @property
    def variability(self) -> float:
        """The squared coefficient of variation: 0 if it is fixed, and 1 if it is exponential."""
        mean, variance, _ = self._moments()
        return variance / mean**2 if variance and mean**2 else 0.0

    @property
    def highest(self) -> float:
        """Its largest value or, if it has none, its 95th percentile."""
        return self._moments()[2]

    def _moments(self) -> tuple[float, float, float]:
        return (self.value, 0, self.value) if self.is_fixed else self.value.moments()

    def draw(self, stream: Stream, size: int) -> Floats:
        """So many values."""
        if self.is_fixed:
            return np.full(size, float(self.value))
        values: Floats = np.minimum(self.value.sample(stream, size), float(self.most))
        return values

    def draw_whole(self, stream: Stream, size: int) -> Ints:
        """So many values, rounded."""
        if self.is_fixed:
            return np.full(size, self.value, np.int64)
        return np.rint(self.draw(stream, size)).astype(np.int64)

    @classmethod
    def read(cls, written: Any) -> Self:
        """From the value of a key."""
        if isinstance(written, Mapping):
            return cls(cls._read_distribution(validate(written, Distribution)))  # type: ignore[arg-type]
        return cls(cls.read_fixed(written))

    @classmethod
    def read_fixed(cls, written: Any) -> Any:
        """The number that stands in place of a distribution."""
        return validate(written, cls.fixed)

    @classmethod
    def read_parameter(cls, written: Value) -> float:
        """A number inside a distribution."""
        if isinstance(written, str) or not 0 <= written <= cls.most:
            raise InputError(f"expected a number from 0 up to {cls.most:,}, not {quoted(written)}")
        return written

    @classmethod
    def _read_distribution(cls, written: Distribution) -> float | Distribution:
        """One with a single possible value comes back as that value, which needs no draws."""
        if isinstance(written, Empirical):
            numbered = enumerate(written.samples)
            samples = [read_at(f"samples[{n}]", cls.read_parameter, each) for n, each in numbered]
            return samples[0] if min(samples) == max(samples) else Empirical(tuple(samples))
        keys = structs.asdict(written)
        values = [read_at(key, cls.read_parameter, each) for key, each in keys.items()]
        for n in range(1, len(values)):
            if values[n] < values[n - 1]:
                low, high = (f"{key} ({quoted(keys[key])})" for key in list(keys)[n - 1 : n + 1])
                raise InputError(f"{high} is below {low}")
        least = 0 if isinstance(written, Exponential) else values[0]
        if float(least) == float(values[-1]):
            return least
        if isinstance(written, Lognormal) and values[1] > values[0] * MAX_P95_OVER_P50:
            raise InputError(f"p50 must be above zero, and above p95 / {MAX_P95_OVER_P50:,}")
        return type(written)(*values)


class Duration(Quantity):
    """In nanoseconds."""

    fixed, most = Value, MAX_DURATION_NS

    @classmethod
    def read_fixed(cls, written: Any) -> int:
        if isinstance(written, bool) or not isinstance(written, int | float | str):
            raise InputError(f"expected seconds, or text such as '1h30m', not {quoted(written)}")
        return parse_duration(written)

    read_parameter = read_fixed

    def scaled(self, factor: float) -> "Duration":
        """The duration that is `factor` times as long."""
        return Duration(round(self.value * factor) if self.is_fixed else self.value.scaled(factor))


class Amount(Quantity):
    """So much of some unit."""

    fixed, most = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)], MAX_AMOUNT


class Scale(Quantity):
    """So many times as long."""

    fixed, most = Annotated[float, Meta(gt=0, le=MAX_FACTOR)], MAX_FACTOR


class Count(Quantity):
    """A whole number, such as a fan-out's width."""

    fixed, most = Annotated[int, Meta(ge=0, le=MAX_COUNT)], MAX_COUNT

    def __init__(self, value: Any = 1) -> None:
        if isinstance(value, Uniform):
            # Draws are rounded, which would leave each end half the chance of the numbers between.
            low, high = value.numbers
            value = Uniform(round(low) - 0.5, round(high) + 0.5)
        super().__init__(round(value) if isinstance(value, float) else value)


class Group(Count):
    """A count of one or more."""

    fixed: ClassVar[Any] = Annotated[int, Meta(ge=1, le=MAX_COUNT)]

    def draw_whole(self, stream: Stream, size: int) -> Ints:
        return super().draw_whole(stream, size).clip(1)


class Claim(Group):
    """A number of slots."""

    fixed, most = Annotated[int, Meta(ge=1, le=MAX_SLOTS)], MAX_SLOTS
