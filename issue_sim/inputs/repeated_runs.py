"""A run that was resumed or recalled has several traces, and only the last of them counts."""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator

from issue_sim.inputs.traces import Recording
from issue_spec.laws.repeats import latest_of_each
from issue_spec.laws.run import Run

MOST_OPS_HELD = 100_000


def without_resumed(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """A resumed run's trace holds all that its suspended one did (P4). Paused runs come last."""
    paused = []
    for each in recordings:
        if each.trace.pauses:
            paused.append(each)
        else:
            yield each
    runs = [Run(number, each.trace) for number, each in enumerate(paused)]
    yield from (paused[run.number] for run in latest_of_each(runs))


def without_recalled(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """A run that succeeded is undone and recorded again if its caller never hears of it (M6).

    The second trace comes soon after the first. So a long file is read only a little ahead.
    """
    held = OrderedDict[int, Recording]()
    successes: dict[int, list[int]] = defaultdict(list)
    ops_held = 0
    for position, each in enumerate(recordings):
        if (mark := _mark_of_success(each)) is None:
            pass
        elif each.trace.status == "succeeded":
            successes[mark].append(position)
        elif successes.get(mark):
            if (first := held.pop(successes[mark].pop(), None)) is None:
                late = "undoes a success too far above it, which still counts as one"
                warnings.warn(f"{each.title} {late}", stacklevel=2)
                continue
            ops_held -= len(first.trace.ops)
        held[position] = each
        ops_held += len(each.trace.ops)
        while held and (ops_held > MOST_OPS_HELD or not successes):
            _, oldest = held.popitem(last=False)
            ops_held -= len(oldest.trace.ops)
            yield oldest
    yield from held.values()


def _mark_of_success(recording: Recording) -> int | None:
    """What both traces of a recalled run share. None if it is neither, or had nothing to undo."""
    trace = recording.trace
    if not trace.effects or not (trace.status == "succeeded" or trace.recalled):
        return None
    settled = tuple((label, op.settled_ns or 0) for label, op in trace.ops.items())
    commits = tuple(effect.commit for effect in trace.effects)
    return hash((recording.clock, trace.started_ns, trace.name, trace.key, settled, commits))
