"""Recorded runs with the work that they never got to do, which on more slots they would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from issue_sim.fitting.records.observed import ObservedOp, ObservedRun, ObservedWork

_MOST_TRIED = 50


def completed(runs: Sequence[ObservedRun]) -> Sequence[ObservedRun]:
    """For runs of one workload. What one lacks is taken from the others in turn.

    A run that gave up may lack the rows of its later ops, so it gets all those of a whole run.
    """
    if all(run.is_complete for run in runs):
        return runs
    whole = cycle([run for run in runs if run.whole] or runs)
    finished: dict[str, list[ObservedOp]] = defaultdict(list)
    for run in runs:
        for op in run.ops:
            if op.works and not any(map(_is_cut_short, op.works)):
                finished[op.label].append(op)
    others = {label: cycle(ops) for label, ops in finished.items()}

    def complete(run: ObservedRun) -> ObservedRun:
        if run.gave_up:
            return replace(run, ops=next(whole).ops)
        if run.succeeded:
            return run
        ops = [_filled(op, others[op.label]) if op.label in others else op for op in run.ops]
        return replace(run, ops=ops)

    return list(map(complete, runs))


def _is_cut_short(work: ObservedWork) -> bool:
    if not work.tries:
        return work.wanted is not False
    return work.shed or work.tries[-1].ending == "aborted"


def _filled(op: ObservedOp, others: Iterator[ObservedOp]) -> ObservedOp:
    if op.works is None:
        other = next(others)
        return op._replace(works=other.works) if other.terms.fan_out else op

    def like(work: ObservedWork) -> ObservedWork:
        """One that went on for longer than this one did, if there is any."""
        least_ns = sum(one.held_ns for one in work.tries)
        for other in islice(others, _MOST_TRIED):
            for each in other.works or ():
                if sum(one.held_ns for one in each.tries) >= least_ns:
                    return each
        return work

    return op._replace(works=[like(work) if _is_cut_short(work) else work for work in op.works])
