"""One label for an op that is called something else in nearly every run.

A graph's key renames its op, and a job may be named after its input. Such runs are of one graph.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from issue_sim.fitting.records.observed import ObservedRun, stem
from issue_sim.measure.formatting import counted
from issue_spec.machine.graph import Labeller

LABEL = "various"

_MOST_LABELS = 5  # at one position of one shape of graph, before the rare ones are taken for one
_COMMON = 0.1


def with_steady_labels(runs: Sequence[ObservedRun], notes: list[str]) -> list[ObservedRun]:
    """The runs, with the same label for the rare ones at each position in graphs of one shape."""
    if len({stem(op.kind) for run in runs for op in run.ops}) <= _MOST_LABELS:
        return list(runs)
    shapes: dict[Hashable, list[ObservedRun]] = defaultdict(list)
    for run in runs:
        shapes[run.name, *((op.ports, tuple(op.deps)) for op in run.ops)].append(run)
    changed, renamed = {}, set[str]()
    for alike in shapes.values():
        stems = [[stem(op.kind) for op in run.ops] for run in alike]
        varied = any(len(set(position)) > _MOST_LABELS for position in zip(*stems, strict=True))
        tally = Counter(each for row in stems for each in set(row))
        rare = {each for each, count in tally.items() if count < max(2, _COMMON * len(alike))}
        for run in alike if varied else ():
            labeller = Labeller()
            ops = [
                op if stem(op.kind) not in rare else op._replace(label=LABEL, kind=LABEL)
                for op in run.ops
            ]
            changed[run] = replace(
                run, ops=[op._replace(label=labeller.take(op.label)) for op in ops]
            )
        renamed |= rare if varied else set()
    if renamed:
        notes.append(
            f"Ops with {counted(len(renamed), 'rare name')} stand at the same places in like"
            f" graphs, and are called {LABEL!r}."
        )
    return [changed.get(run, run) for run in runs]
