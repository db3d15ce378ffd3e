"""The keys of an op whose work starts runs of its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from issue_sim.fitting.distributions import allowing_for, distribution_of_counts
from issue_sim.fitting.document import Table
from issue_sim.fitting.observed import ObservedRun, ObservedTry, commonest

_LONGEST_TURN = 12  # runs


def inner_keys(
    tries: Sequence[ObservedTry], workloads: Mapping[ObservedRun, str], counted: bool
) -> tuple[Table, bool]:
    """The keys, and whether they keep the order of the runs. `workloads` names each inner run's.

    If the op is `counted`, `tolerant` is about its children and cannot be said of the runs.
    """
    rows = [[workloads[run] for run in one.inner if run in workloads] for one in tries]
    if not any(rows):
        return {}, True
    turn, exact = _turn(rows)
    # Rounded so that the total stays right, where the runs are no whole number of turns.
    totals = [round(runs / len(turn)) for runs in accumulate(map(len, rows), initial=0)]
    turns = [after - before for before, after in pairwise(totals)]
    whole = [n for n, one in zip(turns, tries, strict=True) if one.ending == "returned"]
    cut = [n for n, one in zip(turns, tries, strict=True) if one.ending != "returned" and n]
    counts = allowing_for(cut, whole).round().astype(int).tolist() if whole else turns
    keys: Table = {"run": turn if turn[1:] else turn[0]}
    if (written := distribution_of_counts(counts).written(round)) != 1:
        keys["turns"] = written
    if (window := max(map(window_of, tries))) > 1:
        keys["window"] = window
        if all(map(is_ordered, tries)) and any(len(one.inner) > 2 * window for one in tries):
            keys["ordered"] = True
    if not counted and any(map(is_tolerant, tries)):
        keys["tolerant"] = True
    return keys, exact


def _turn(rows: Sequence[list[str]]) -> tuple[list[str], bool]:
    """The shortest list that all rows repeat or, failing that, one with their mix of workloads."""
    longest = max(rows, key=len)
    for length in range(1, min(len(longest), _LONGEST_TURN) + 1):
        if all(name == longest[n % length] for row in rows for n, name in enumerate(row)):
            return longest[:length], True
    tally = Counter(name for row in rows for name in row)
    unit = max(min(tally.values()), tally.total() / _LONGEST_TURN)
    usual = commonest(tuple(dict.fromkeys(row)) for row in rows if row)
    names = dict.fromkeys((*usual, *tally))
    return [name for name in names for _ in range(max(1, round(tally[name] / unit)))], False


def _spans(one: ObservedTry) -> list[tuple[int, int]]:
    """With a little taken off each end, since a run's start and end are read on two clocks."""
    return [
        ((r.started_ns or 0), (r.started_ns or 0) + (r.wall_ns or 0) * 99 // 100) for r in one.inner
    ]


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
