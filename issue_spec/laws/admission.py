"""The way from ready to a port's queue: the window and pauses."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import zip_longest

from issue_spec.laws.run import Run, Violation
from issue_spec.laws.timeline import NEVER, Level, Wait, overtakings
from issue_spec.trace import Pause


def window_never_exceeded(run: Run) -> Iterator[Violation]:
    """I2, L6: an op has its place in the window while it is queued, running or in backoff."""
    window = run.trace.window
    if window is None or not run.detailed:
        return
    admitted = Level.of_spans(
        (visit.queued_ns, min(visit.backoff_until_ns or visit.ended_ns, next_ns), 1)
        for label in run.ops
        for visit, next_ns in zip(run.visits[label], _next_moves(run, label), strict=True)
    )
    last_to_join = {visit.queued_ns: label for label in run.ops for visit in run.visits[label]}
    for at_ns, label in last_to_join.items():
        if (count := admitted.at(at_ns)) > window:
            yield run.broke("I2", label, at_ns, f"makes {count} ops in a window of {window}")


def admitted_when_there_is_room(run: Run) -> Iterator[Violation]:
    """I1, I2: only a full window or a pause holds a ready op back."""
    if not run.detailed:
        return
    window = run.trace.window
    size = window or 1
    spans = [(pause.began_ns, _end_ns(pause), size) for pause in run.trace.pauses]
    if window:
        # A real timer is late, so a backoff may keep its place for longer than it was meant to.
        spans += [
            (visit.queued_ns, visit.ended_ns if visit.backoff_until_ns is None else next_ns, 1)
            for label in run.ops
            for visit, next_ns in zip(run.visits[label], _next_moves(run, label), strict=True)
        ]
    taken = Level.of_spans(spans)
    openings = [at_ns for at_ns in taken.moments if taken.at(at_ns) < size] + [NEVER]
    for wait, _ in _waits_for_admission(run):
        room_ns = max(wait.since_ns, 0)
        if taken.at(room_ns) >= size:
            room_ns = openings[bisect_left(openings, room_ns)]
        if room_ns < wait.until_ns:
            message = "was ready and not admitted, with no full window or pause to hold it"
            yield run.broke("I2", wait.who, room_ns, message)


def admitted_in_order(run: Run) -> Iterator[Violation]:
    """I2, L3: the window takes the highest priority first, then the lowest ordinal."""
    if run.trace.window is None or not run.detailed:
        return
    waits = list(_waits_for_admission(run))
    served = [wait for wait, admitted in waits if admitted]
    for wait, passed in overtakings([wait for wait, _ in waits], served):
        yield run.broke("I2", wait.who, wait.until_ns, f"was admitted ahead of {passed!r}")


def _next_moves(run: Run, label: str) -> list[int]:
    """For each of an op's visits, when it next joined its queue or settled."""
    visits = run.visits[label]
    return [*(visit.queued_ns for visit in visits), run.settled_ns(label)][1:]


def _waits_for_admission(run: Run) -> Iterator[tuple[Wait[str], bool]]:
    """Each span in which an op was ready and outside the window, and whether it then got in."""
    for label, op in run.ops.items():
        if op.fan_out:
            continue
        visits = run.visits[label]
        # An op with no deps is ready before anything at all is admitted.
        starts = [op.ready_ns if op.deps or not run.follows_its_deps(label) else -1]
        starts += [visit.ended_ns if visit.issued_ns is None else None for visit in visits]
        for since_ns, visit in zip_longest(starts, visits):
            if since_ns is not None:
                until_ns = run.settled_ns(label) if visit is None else visit.queued_ns
                # A fault takes it out of the line, even one that leaves it unsettled.
                faults = [at_ns for at_ns in (*op.stalled_ns, op.fell_back_ns) if at_ns is not None]
                left_ns = min([until_ns, *(at_ns for at_ns in faults if at_ns >= since_ns)])
                wait = Wait((-op.priority, run.ordinal[label]), since_ns, left_ns, label)
                yield wait, visit is not None and left_ns == until_ns


def pauses_drain_the_run(run: Run) -> Iterator[Violation]:
    """P1, P4: in a pause nothing issues or stays queued, and a suspended run holds no slot."""
    pauses = sorted(run.trace.pauses, key=lambda pause: pause.began_ns)
    beginnings = [pause.began_ns for pause in pauses]
    for label, op in run.ops.items():
        if op.pauses and op.status == "retired" and (at_ns := run.settled_ns(label)) < run.stop[0]:
            count = bisect_right(beginnings, at_ns)
            if not count or _end_ns(pauses[count - 1]) < at_ns:
                yield run.broke("P1", label, at_ns, "asked for a pause that never took hold")
        for visit in run.visits[label]:
            left_ns = visit.ended_ns if visit.issued_ns is None else visit.issued_ns
            count = bisect_left(beginnings, left_ns)
            if count and visit.queued_ns < _end_ns(pauses[count - 1]):
                yield run.broke("P1", label, left_ns, "was queued or issued during a pause")
            count = bisect_left(beginnings, visit.ended_ns)
            if count and visit.issued_ns is not None:
                pause = pauses[count - 1]
                at_rest_ns = NEVER if pause.suspended_ns is None else pause.suspended_ns
                if visit.issued_ns < at_rest_ns < visit.ended_ns:
                    yield run.broke("P4", label, at_rest_ns, "held a slot in a suspended run")


def _end_ns(pause: Pause) -> int:
    return NEVER if pause.ended_ns is None else pause.ended_ns
