"""How the runs inside one attempt followed one another."""

from itertools import accumulate

from issue_sim.fitting.records.observed import ObservedTry


def window_of(one: ObservedTry) -> int:
    """The most runs that were under way inside the attempt at once."""
    changes = sorted(edge for begin, end in _spans(one) for edge in ((begin, 1), (end, -1)))
    return max([1, *accumulate(change for _, change in changes)])


def is_ordered(one: ObservedTry) -> bool:
    """Whether no run started until all that were a whole window before it had ended."""
    spans = _spans(one)
    all_ended = accumulate((end for _, end in spans), max)
    return all(
        begin >= end for (begin, _), end in zip(spans[window_of(one) :], all_ended, strict=False)
    )


def is_tolerant(one: ObservedTry) -> bool:
    """Whether the attempt returned although a run inside it did not succeed."""
    return one.ending == "returned" and not all(run.succeeded for run in one.inner)


def _spans(one: ObservedTry) -> list[tuple[int, int]]:
    """With a little taken off each end, since a run's start and end are read on two clocks."""
    return [
        ((r.started_ns or 0), (r.started_ns or 0) + (r.wall_ns or 0) * 99 // 100) for r in one.inner
    ]
