"""Fixed and random quantities: as a model file writes them, in their own units, and drawn."""

import math
from collections.abc import Mapping
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict, astuple
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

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
from issue_sim.model.files import parse_duration
from issue_sim.model.validation import read_at, validate

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# A number's range is checked when it is parsed, where the message can be better.
Value = Annotated[float, Meta(extra_json_schema={"minimum": 0})] | str

Z95 = 1.6448536269514722  # the 95th percentile of the standard normal distribution


class RandomStream:
    """An endless sequence of random numbers. Each depends only on the key and on its position.

    So what is drawn for one purpose never depends on what is drawn for another, or on when.
    """

    __slots__ = ("_key", "_start")

    def __init__(self, *key: object, start: int = 0) -> None:
        self._key = key
        self._start = start

    def part(self, *names: object) -> "RandomStream":
        """An independent stream, at the same position."""
        return RandomStream(*self._key, *names, start=self._start)

    def at(self, start: int) -> "RandomStream":
        """This stream, from that position on."""
        return RandomStream(*self._key, start=start)

    def uniform(self, size: int, each: int = 1) -> Floats:
        """Numbers from [0, 1): `each` of them for every one of `size` positions."""
        bits = PCG64(_HashedKey(self._key))  # type: ignore[arg-type]  # Documented, but not typed.
        if self._start:
            bits.advance(self._start * each)
        return Generator(bits).random(size * each)


class _HashedKey(ISeedSequence):
    """A `SeedSequence` takes longer to make than most of our streams take to draw."""

    def __init__(self, key: tuple[object, ...]) -> None:
        self._text = ascii(key).encode()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        word = np.dtype(dtype)
        return np.frombuffer(
            blake2b(self._text, digest_size=n_words * word.itemsize).digest(), word
        )


class _Distribution(
    Struct, tag_field="dist", tag=str.lower, forbid_unknown_fields=True, frozen=True, dict=True
):
    """Once it is read, its parameters are numbers in the quantity's unit: nanoseconds for a time.

    `moments` gives the mean, the variance, and the largest value or else the 95th percentile.
    """

    @cached_property
    def numbers(self) -> tuple[Any, ...]:
        return astuple(self)

    def scaled(self, factor: float) -> Self:
        return type(self)(*(number * factor for number in self.numbers))


class Exponential(_Distribution, frozen=True):
    """Memoryless, with this mean."""

    mean: Value

    def moments(self) -> tuple[float, float, float]:
        [mean] = self.numbers
        return mean, mean**2, 3 * mean

    def sample(self, stream: RandomStream, size: int) -> Floats:
        values: Floats = -self.numbers[0] * np.log1p(-stream.uniform(size))
        return values


class Lognormal(_Distribution, frozen=True):
    """Skewed to the right, with this median and 95th percentile."""

    p50: Value
    p95: Value

    @property
    def sigma(self) -> float:
        p50, p95 = self.numbers
        return math.log(p95 / p50) / Z95

    def moments(self) -> tuple[float, float, float]:
        p50, p95 = self.numbers
        mean = p50 * math.exp(self.sigma**2 / 2)
        return mean, mean**2 * math.expm1(self.sigma**2), p95

    def sample(self, stream: RandomStream, size: int) -> Floats:
        """By the Box-Muller transform, which takes the same two numbers for every value."""
        pairs = stream.uniform(size, 2)
        normal = np.sqrt(-2 * np.log1p(-pairs[::2])) * np.cos(2 * math.pi * pairs[1::2])
        values: Floats = self.numbers[0] * np.exp(self.sigma * normal)
        return values


class Uniform(_Distribution, frozen=True):
    """Anything from min to max, alike."""

    min: Value
    max: Value

    def moments(self) -> tuple[float, float, float]:
        low, high = self.numbers
        return (low + high) / 2, (high - low) ** 2 / 12, high

    def sample(self, stream: RandomStream, size: int) -> Floats:
        low, high = self.numbers
        values: Floats = low + (high - low) * stream.uniform(size)
        return values


class Triangular(_Distribution, frozen=True):
    """From min to max, and most often near mode."""

    min: Value
    mode: Value
    max: Value

    def moments(self) -> tuple[float, float, float]:
        low, mode, high = self.numbers
        variance = ((high - low) ** 2 - (mode - low) * (high - mode)) / 18
        return (low + mode + high) / 3, variance, high

    def sample(self, stream: RandomStream, size: int) -> Floats:
        low, mode, high = map(float, self.numbers)
        below = stream.uniform(size) * (high - low)
        rising = low + np.sqrt(below * (mode - low))
        falling = high - np.sqrt((high - low - below) * (high - mode))
        return np.where(below < mode - low, rising, falling)


class Empirical(_Distribution, frozen=True):
    """One of the samples, each as likely as the next."""

    samples: Annotated[tuple[Value, ...], Meta(min_length=1)]

    @cached_property
    def values(self) -> Floats:
        return np.sort(np.array(self.samples, float))

    def scaled(self, factor: float) -> Self:
        return type(self)(tuple((self.values * factor).tolist()))

    def moments(self) -> tuple[float, float, float]:
        return float(self.values.mean()), float(self.values.var()), float(self.values[-1])

    def sample(self, stream: RandomStream, size: int) -> Floats:
        return self.values[(stream.uniform(size) * len(self.values)).astype(np.int64)]


Distribution = Exponential | Lognormal | Uniform | Triangular | Empirical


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

    def draw(self, stream: RandomStream, size: int) -> Floats:
        """So many values."""
        if self.is_fixed:
            return np.full(size, float(self.value))
        values: Floats = np.minimum(self.value.sample(stream, size), float(self.most))
        return values

    def draw_whole(self, stream: RandomStream, size: int) -> Ints:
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
        keys = asdict(written)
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
        # Format 1 takes empty text for no time.
        return parse_duration(written.strip() or 0 if isinstance(written, str) else written)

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


class PositiveCount(Count):
    """A count of one or more."""

    fixed: ClassVar[Any] = Annotated[int, Meta(ge=1, le=MAX_COUNT)]

    def draw_whole(self, stream: RandomStream, size: int) -> Ints:
        return super().draw_whole(stream, size).clip(1)


class SlotCount(PositiveCount):
    """A number of slots."""

    fixed, most = Annotated[int, Meta(ge=1, le=MAX_SLOTS)], MAX_SLOTS
