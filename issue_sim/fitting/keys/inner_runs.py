"""The keys of an op whose work starts runs of its own."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from issue_sim.fitting.document import Noted, Table
from issue_sim.fitting.keys.distributions import allowing_for, distribution_of_counts
from issue_sim.fitting.records.nesting import is_ordered, is_tolerant, window_of
from issue_sim.fitting.records.observed import ObservedRun, ObservedTry, commonest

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
            keys["ordered"] = Noted(True, "check this: runs that take equally long look ordered")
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
