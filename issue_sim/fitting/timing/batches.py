"""The time of a batch, split into a part for the batch and a part for each of its ops."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from issue_sim.fitting.records.observed import (
    ObservedOp,
    ObservedRun,
    ObservedTry,
    attempts_in,
    with_tries,
)
from issue_sim.measure.formatting import counted, shortened

_BEYOND_DOUBT = 3  # standard errors


def with_item_times(runs: Sequence[ObservedRun], notes: list[str]) -> Sequence[ObservedRun]:
    """The runs with the `item_ns` of each batched attempt taken out of its duration."""
    batches: dict[tuple[str, str], list[ObservedTry]] = defaultdict(list)
    largest: dict[tuple[str, str], int] = {}
    for op, _, one, _ in attempts_in(runs):
        if op.terms.batch and one.batch_size and one.ending in ("returned", "failed"):
            batches[batch := _batch_of(op)].append(one)
            largest[batch] = max(largest.get(batch, 1), op.terms.batch.size)
    if not batches:
        return runs
    per_item = {
        batch: _per_item_ns(batch[1], largest[batch], tries, notes)
        for batch, tries in batches.items()
    }

    def split(op: ObservedOp, one: ObservedTry) -> ObservedTry:
        if not one.batch_size:
            return one
        item_ns = per_item.get(_batch_of(op), 0)
        rest_ns = max(0, one.duration_ns - one.batch_size * item_ns)
        return one._replace(duration_ns=rest_ns, item_ns=item_ns)

    return [with_tries(run, split) for run in runs]


def _batch_of(op: ObservedOp) -> tuple[str, str]:
    """Not by its size, so that recordings at several sizes show how its time grows."""
    return op.port, op.terms.batch.name if op.terms.batch else op.label


def _per_item_ns(name: str, largest: int, tries: Sequence[ObservedTry], notes: list[str]) -> int:
    """The slope of the batches' times against their sizes, each batch counting once."""
    sizes, times = np.array([(one.batch_size, one.duration_ns) for one in tries], np.float64).T
    weights, count = 1 / sizes, np.sum(1 / sizes)
    mean_size, mean_ns = (np.average(each, weights=weights) for each in (sizes, times))
    variation = weights @ (sizes - mean_size) ** 2
    if sizes.min() == sizes.max():
        if largest > 1:
            notes.append(
                f"Every batch of {shortened(name)} had {counted(int(sizes[0]), 'op')}, so the"
                " records cannot show how its time grows with its size. In the model it does not."
            )
        return 0
    slope = weights @ ((sizes - mean_size) * times) / variation
    misses = times - mean_ns - slope * (sizes - mean_size)
    error = np.sqrt(weights @ misses**2 / max(1, count - 2) / variation)
    if sizes.max() < largest or slope <= _BEYOND_DOUBT * error:
        notes.append(
            f"The batches of {shortened(name)} had {sizes.min():,.0f} to {sizes.max():,.0f} ops"
            + (" and show no growth with size" if slope <= _BEYOND_DOUBT * error else "")
            + ". The time of one of another size is a guess."
        )
    return round(min(slope, mean_ns / mean_size)) if slope > _BEYOND_DOUBT * error else 0
