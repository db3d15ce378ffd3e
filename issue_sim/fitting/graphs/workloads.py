"""Which runs are runs of one graph, and so make one workload of the model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from issue_sim.fitting.graphs.families import HARMLESS, Family, Outline, outline_of
from issue_sim.fitting.records.observed import ObservedRun, attempts_in, in_order, stem
from issue_sim.measure.formatting import counted, percent, some_of

MOST_GRAPHS = 50  # under one name
MOST_SIZES = 5
_FEWEST_RUNS_OF_A_SIZE = 10

Stems = frozenset[tuple[str, str, int]]


class Cohort(NamedTuple):
    """`runs` count toward its arrivals. The `outline` is of those that it `describes`."""

    runs: list[ObservedRun]
    describes: list[ObservedRun]
    outline: Outline


def cohorts_of(
    runs: Sequence[ObservedRun], notes: list[str], *, staged: bool, every_op: bool
) -> Iterator[Cohort]:
    """One for each graph or, where its size varies in a way that no `count` can say, a few."""
    by_name: dict[str | None, list[ObservedRun]] = defaultdict(list)
    for run in runs:
        by_name[run.name].append(run)
    for named in by_name.values():
        for alike in _by_graph(named, notes):
            outline = outline_of(alike, staged=staged, every_op=every_op)
            rigid = [family for family in outline.families if _is_rigid(family, alike)]
            if not rigid:
                yield Cohort(alike, alike, outline)
                continue
            for sized, typical in _by_size(alike, rigid):
                yield Cohort(sized, typical, outline_of(typical, staged=staged, every_op=every_op))


def _by_graph(runs: Sequence[ObservedRun], notes: list[str]) -> list[list[ObservedRun]]:
    """A run joins the commonest graph with which it shares most of its ops."""
    stems = {run: _stems(run) for run in runs}
    tally = Counter((stems[run], run.whole) for run in runs)
    known: list[Stems] = []
    owners: dict[tuple[Stems, bool], Stems | None] = {}
    for own, whole in sorted(tally, key=lambda key: (not key[1], -tally[key], -len(key[0]))):
        near = (
            graph
            for graph in known
            if 2 * len(own & graph) > len(own | graph) or (not whole and own <= graph)
        )
        owners[own, whole] = next(near, own if len(known) < MOST_GRAPHS else None)
        if owners[own, whole] == own and own not in known:
            known.append(own)
    graphs: dict[Stems | None, list[ObservedRun]] = defaultdict(list)
    for run in runs:
        graphs[owners[stems[run], run.whole]].append(run)
    if rare := graphs.pop(None, None):
        share = sum(map(_work_ns, rare)) / max(1, sum(map(_work_ns, runs)))
        notes.append(
            f"Left out: {counted(len(rare), 'run')} of graphs other than the {MOST_GRAPHS}"
            f" commonest, with {percent(share)} of the work. A plan will be too small by that much."
        )
    return list(graphs.values())


def _stems(run: ObservedRun) -> Stems:
    return frozenset((stem(op.kind), op.port, op.terms.slots) for op in run.ops)


def _work_ns(run: ObservedRun) -> int:
    return sum(one.duration_ns * op.terms.slots for op, _, one, _ in attempts_in([run]))


def _is_rigid(family: Family, runs: Sequence[ObservedRun]) -> bool:
    """Whether it needs a fixed number of copies, and the runs differ in theirs."""
    return family.needs_copies and (family.varies or family.absences(runs) > 0)


def _by_size(
    runs: Sequence[ObservedRun], rigid: Sequence[Family]
) -> Iterator[tuple[list[ObservedRun], list[ObservedRun]]]:
    """Classes of runs by size, each with its runs of the shape that is nearest to its mean."""
    shapes = {run: tuple(len(family.members.get(run, ())) for family in rigid) for run in runs}
    by_size = sorted(runs, key=lambda run: sum(shapes[run]))
    count = max(1, min(MOST_SIZES, len(runs) // _FEWEST_RUNS_OF_A_SIZE))
    classes: dict[tuple[int, ...], list[ObservedRun]] = defaultdict(list)
    for begin, end in pairwise(n * len(runs) // count for n in range(count + 1)):
        members = by_size[begin:end]
        tally = Counter(shapes[run] for run in [run for run in members if run.whole] or members)
        mean = fmean(map(sum, tally.elements()))
        _, _, typical = min((abs(sum(shape) - mean), -n, shape) for shape, n in tally.items())
        classes[typical] += members
    for typical, members in classes.items():
        yield in_order(members), [run for run in runs if shapes[run] == typical]


def about_shape(name: str, cohort: Cohort) -> Iterator[str]:
    """Where a workload's graph is not that of all its runs."""
    if not set(cohort.runs) <= set(cohort.describes):
        yield (
            f"The {len(cohort.runs):,} runs of {name} differ in size, so its ops are taken from"
            f" {counted(len(cohort.describes), 'run')} of middle size:"
            f" {some_of(run.title for run in cohort.describes)}."
        )
    if (distortion := cohort.outline.distortion) > HARMLESS:
        yield (
            f"The deps of {name} are simplified, which changed a run's time by up to"
            f" {distortion:.0%} at the sizes tried. --every-op keeps like ops apart."
        )
