"""The commits and the compensations, which come after a run's last op and are part of its time."""

from collections.abc import Iterator
from typing import NamedTuple

from issue_spec.trace import Call, Trace


class ClosingStage(NamedTuple):
    """From the first call's start to the last one's end. A parallel undo's calls overlap."""

    name: str
    began_ns: int
    ended_ns: int
    calls: list[Call]


def closing_stages(trace: Trace) -> Iterator[ClosingStage]:
    """Those of the two stages that the run had."""
    kept = [effect for effect in trace.effects if not effect.undone]
    for name, calls in (
        ("committing", [effect.commit for effect in kept if effect.commit]),
        ("compensating", [effect.compensate for effect in kept if effect.compensate]),
    ):
        if calls:
            began_ns = min(call.began_ns for call in calls)
            yield ClosingStage(name, began_ns, max(call.ended_ns for call in calls), calls)
