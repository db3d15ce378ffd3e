"""A run that is resumed or recalled leaves several traces. Only its latest may count at a port."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from issue_spec.laws.run import Run
from issue_spec.trace import Trace


def latest_of_each(runs: list[Run]) -> list[Run]:
    """Leave out the traces that others extend."""
    extended = {*_resumed(runs), *_recalled(runs)}
    return [run for run in runs if run not in extended]


def _resumed(runs: list[Run]) -> Iterator[Run]:
    """P4, U5: a later trace has the same start, the same suspension and the same settlements."""
    if not any(map(_is_suspended, runs)):
        return
    suspended: dict[object, defaultdict[int, list[Run]]] = {}
    for run in sorted(runs, key=_progress):
        marks = _fingerprints(run.trace)
        # A trace with only the required keys does not date its suspensions.
        times = list(enumerate(pause.suspended_ns for pause in run.suspensions))
        stages: list[object] = [(marks[0], time) for time in times] or [(marks[0], None)]
        own, last = stages[-1], marks[-1]
        if _is_suspended(run):  # An equal trace is another run's.
            (stages if times else marks).pop()
        twins = (
            suspended[stage].get(mark)
            for stage in reversed(stages)
            if stage in suspended
            for mark in reversed(marks)
        )
        if earlier := next(filter(None, twins), None):
            yield earlier.pop()
        if _is_suspended(run):
            suspended.setdefault(own, defaultdict(list))[last].append(run)


def _recalled(runs: list[Run]) -> Iterator[Run]:
    """M6: a later trace has done the same, and was then aborted."""
    recalls = Counter(_success(run) for run in runs if run.trace.recalled)
    for run in runs if recalls else ():
        if run.trace.status == "succeeded" and recalls[mark := _success(run)]:
            recalls[mark] -= 1
            yield run


def _success(run: Run) -> int:
    return hash((_fingerprints(run.trace)[-1], run.trace.committed))


def _progress(run: Run) -> tuple[bool, int, int]:
    return not _is_suspended(run), len(run.suspensions), len(run.trace.settled)


def _is_suspended(run: Run) -> bool:
    return run.trace.status == "suspended"


def _fingerprints(trace: Trace) -> list[int]:
    """A hash of the run up to its start, and one up to each settlement."""
    ports = sorted(port.id or name for name, port in trace.ports.items())
    marks = [hash((trace.started_ns, trace.name, trace.key, *ports))]
    for label in trace.settled:
        if op := trace.ops.get(label):
            marks.append(hash((marks[-1], label, op.port, op.issued_ns, op.settled_ns, op.pauses)))
    return marks
