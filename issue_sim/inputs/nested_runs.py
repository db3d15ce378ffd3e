"""Which of a file's virtual runs started inside which. Each clock numbers its runs from 1."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from issue_sim.errors import InputError
from issue_sim.inputs.traces import Recording
from issue_spec import Trace

Nest = list[Recording]  # a run that is inside no other, and then all that ran inside it


def nests_in(of_file: Sequence[Recording]) -> list[Nest]:
    """In the order of their outermost runs."""
    inner: dict[int | None, list[int]] = defaultdict(list)
    for position, outer in enumerate(_outer_positions([each.trace for each in of_file])):
        inner[outer].append(position)
    nests = [[outermost] for outermost in inner[None]]
    for nest in nests:
        for position in nest:
            nest += inner.get(position, ())
    if sum(map(len, nests)) < len(of_file):
        cause = "some runs are inside one another, so these traces are damaged"
        raise InputError(cause, file=of_file[0].file)
    return [[of_file[position] for position in nest] for nest in nests]


def with_own_ids(nest: Nest) -> Iterator[Recording]:
    """The runs, with ids that those of no other nest have."""
    prefix = f"{nest[0].file} {nest[0].number} "
    for each in nest:
        own, inside = each.trace.id, each.trace.inside
        if own or inside:
            inside = inside and replace(inside, run=prefix + inside.run)
            each = each._replace(trace=replace(each.trace, id=own and prefix + own, inside=inside))
        yield each


def _outer_positions(traces: Sequence[Trace]) -> Iterator[int | None]:
    """A recorder lists an outer run after those inside it, and the simulator before them."""
    by_id = defaultdict(list)
    for position, trace in enumerate(traces):
        if trace.id and trace.status != "suspended":
            by_id[trace.id].append(position)
    outer_last = next((bool(each.inside) for each in traces if each.id or each.inside), False)
    for position, trace in enumerate(traces):
        same_id = by_id[trace.inside.run] if trace.inside else []
        at = bisect_left(same_id, position)
        nearest = same_id[max(at - 1, 0) : at + 1][:: -1 if outer_last else 1]
        yield next((n for n in nearest if n != position and _holds(traces[n], trace)), None)


def _holds(outer: Trace, inner: Trace) -> bool:
    has_the_op = inner.inside is not None and inner.inside.label in outer.ops
    return has_the_op and 0 <= inner.started_ns - outer.started_ns <= outer.wall_ns
