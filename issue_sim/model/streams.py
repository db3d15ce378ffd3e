"""Endless streams of values, which NumPy draws a block at a time."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any
from zlib import crc32

from issue_sim.model.distributions import Amount, Distribution, Uniform, Whole
from issue_sim.model.limits import MAX_AMOUNT, MAX_DURATION_NS

if TYPE_CHECKING:
    import numpy as np
    from numpy.random import Generator
    from numpy.typing import NDArray

    Values = NDArray[np.float64]

_FIRST_BLOCK = 16
_LARGEST_BLOCK = 2_048
_MOST_DRAWN_AHEAD = 2**18  # over all streams, so that memory does not grow with the runs
_UNIT_INTERVAL = Uniform(0.0, 1.0)


class Streams:
    """The streams of one generator. Their values depend on the key and the order of reading only.

    NumPy is imported at the first draw, so a model with nothing random does without it.
    """

    def __init__(self, seed: int, *key: int) -> None:
        self._seed = seed % 2**128
        self._key = key
        self._streams: dict[tuple[Distribution, int, bool], Iterator[Any]] = {}

    def wholes(self, quantity: Whole, most: int = MAX_DURATION_NS) -> Iterator[int]:
        """Values of `quantity`, rounded, and cut off at `most`."""
        return repeat(quantity) if isinstance(quantity, int) else self._of(quantity, most, True)

    def amounts(self, quantity: Amount) -> Iterator[float]:
        """Values of `quantity`."""
        if isinstance(quantity, int | float):
            return repeat(quantity)
        return self._of(quantity, MAX_AMOUNT, False)

    def fractions(self, wanted: bool) -> Iterator[float]:
        """Values from [0, 1), or zeros if no draw is `wanted`."""
        return self.amounts(_UNIT_INTERVAL if wanted else 0.0)

    def block(self, distribution: Distribution, size: int, most: int = MAX_DURATION_NS) -> "Values":
        """The next values at once, cut off at `most`."""
        return distribution.sample(self._rng, size).clip(0, float(most))

    def part(self, name: int | str) -> "Streams":
        """Streams of their own, for the part with this number or name."""
        number = name if isinstance(name, int) else crc32(name.encode(errors="replace"))
        return Streams(self._seed, *self._key, number)

    @cached_property
    def _rng(self) -> "Generator":
        from numpy.random import PCG64, Generator, SeedSequence

        return Generator(PCG64(SeedSequence(self._seed, spawn_key=self._key)))

    def _of(self, distribution: Distribution, most: int, rounded: bool) -> Iterator[Any]:
        key = (distribution, most, rounded)
        if key not in self._streams:
            self._streams[key] = chain.from_iterable(self._blocks(*key))
        return self._streams[key]

    def _blocks(self, distribution: Distribution, most: int, rounded: bool) -> Iterator[list[Any]]:
        size = _FIRST_BLOCK
        while True:
            size = min(size, _LARGEST_BLOCK, 1 + _MOST_DRAWN_AHEAD // len(self._streams))
            block = self.block(distribution, size, most)
            yield (block.round().astype("int64") if rounded else block).tolist()
            size *= 4
