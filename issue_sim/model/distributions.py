"""Streams of random numbers, and the distributions that a model file can name."""

import math
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import astuple
from numpy.random import PCG64, Generator
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# A number's range is checked when it is parsed, where the message can be better.
Value = Annotated[float, Meta(extra_json_schema={"minimum": 0})] | str

Z95 = 1.6448536269514722  # the 95th percentile of the standard normal distribution


class Stream:
    """An endless sequence of random numbers. Each depends only on the key and on its position.

    So what is drawn for one purpose never depends on what is drawn for another, or on when.
    """

    __slots__ = ("_key", "_start")

    def __init__(self, *key: object, start: int = 0) -> None:
        self._key = key
        self._start = start

    def part(self, *names: object) -> "Stream":
        """An independent stream, at the same position."""
        return Stream(*self._key, *names, start=self._start)

    def at(self, start: int) -> "Stream":
        """This stream, from that position on."""
        return Stream(*self._key, start=start)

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

    def sample(self, stream: Stream, size: int) -> Floats:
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

    def sample(self, stream: Stream, size: int) -> Floats:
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

    def sample(self, stream: Stream, size: int) -> Floats:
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

    def sample(self, stream: Stream, size: int) -> Floats:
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

    def sample(self, stream: Stream, size: int) -> Floats:
        return self.values[(stream.uniform(size) * len(self.values)).astype(np.int64)]


Distribution = Exponential | Lognormal | Uniform | Triangular | Empirical
