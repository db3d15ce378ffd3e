"""Random quantities. Parameters are in the quantity's own unit: nanoseconds for a duration."""

import math
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.random import Generator
    from numpy.typing import NDArray

Z95 = 1.6448536269514722  # the 95th percentile of the standard normal distribution


class Exponential(Struct, frozen=True):
    """Memoryless: the gaps of a Poisson process."""

    mean: float

    def sample(self, rng: "Generator", size: int) -> "NDArray[np.float64]":
        return rng.exponential(self.mean, size)


class Lognormal(Struct, frozen=True):
    """Skewed to the right, and given by two percentiles."""

    p50: float
    p95: float

    @property
    def sigma(self) -> float:
        return math.log(self.p95 / self.p50) / Z95

    @property
    def mean(self) -> float:
        return self.p50 * math.exp(self.sigma**2 / 2)

    def sample(self, rng: "Generator", size: int) -> "NDArray[np.float64]":
        return self.p50 * rng.lognormal(0.0, self.sigma, size)


class Uniform(Struct, frozen=True):
    """Anything between two bounds, alike."""

    min: float
    max: float

    @property
    def mean(self) -> float:
        return (self.min + self.max) / 2

    def sample(self, rng: "Generator", size: int) -> "NDArray[np.float64]":
        return rng.uniform(self.min, self.max, size)


class Triangular(Struct, frozen=True):
    """Between two different bounds, and most often near `mode`."""

    min: float
    mode: float
    max: float

    @property
    def mean(self) -> float:
        return (self.min + self.mode + self.max) / 3

    def sample(self, rng: "Generator", size: int) -> "NDArray[np.float64]":
        return rng.triangular(self.min, self.mode, self.max, size)


class Empirical(Struct, frozen=True, cache_hash=True):
    """One of the samples, each as likely as the next."""

    samples: tuple[float, ...]

    @property
    def mean(self) -> float:
        return math.fsum(self.samples) / len(self.samples)

    def sample(self, rng: "Generator", size: int) -> "NDArray[np.float64]":
        import numpy as np

        picks = rng.integers(len(self.samples), size=size).tolist()
        return np.array([self.samples[pick] for pick in picks], dtype=np.float64)


Distribution = Exponential | Lognormal | Uniform | Triangular | Empirical
Whole = int | Distribution  # nanoseconds or a count; draws are rounded
Amount = float | Distribution


def mean(quantity: Whole | Amount) -> float:
    """The mean of a fixed or random quantity."""
    return quantity if isinstance(quantity, int | float) else quantity.mean


def scaled(quantity: Whole, factor: float) -> Whole:
    """The quantity whose values are `factor` times as large."""
    if isinstance(quantity, int):
        return round(quantity * factor)
    if isinstance(quantity, Empirical):
        return Empirical(tuple(sample * factor for sample in quantity.samples))
    return type(quantity)(*(parameter * factor for parameter in astuple(quantity)))


def is_fixed(quantity: Whole | Amount | None) -> bool:
    """Whether there is nothing to draw."""
    return quantity is None or isinstance(quantity, int | float)
