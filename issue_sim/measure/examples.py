"""The few whole traces that are kept for timelines: a typical and a slow run of each workload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from issue_sim.measure.run_times import rank
from issue_sim.results import Example
from issue_spec import Trace

MOST_SAMPLES: Final = 4
_MOST_KEPT_OPS: Final = 50_000


class TraceSample:
    """Every so many of a workload's runs, thinned out as they come so that memory is bounded."""

    def __init__(self) -> None:
        self.offered = 0
        self._kept: list[tuple[Trace, str, Mapping[int, int]]] = []
        self._stride = 1

    def wants(self) -> bool:
        """Count a run, and say whether to `keep` it."""
        self.offered += 1
        return (self.offered - 1) % self._stride == 0

    def keep(self, trace: Trace, origin: str, holds: Mapping[int, int], ops: int) -> None:
        """`origin` says where it can be found, and `holds` are its workload's."""
        self._kept.append((trace, origin, holds))
        if len(self._kept) > max(2, _MOST_KEPT_OPS // (ops + 100)):
            self._kept = self._kept[::2]
            self._stride *= 2

    def examples(self, of_workload: str) -> list[Example]:
        """The median of the runs that succeeded, if any did, and the p95 of all."""
        ranked = sorted(self._kept, key=lambda run: run[0].wall_ns)
        whole = [run for run in ranked if run[0].status == "succeeded"] or ranked
        typical, slow = whole[rank(0.5, len(whole)) - 1], ranked[rank(0.95, len(ranked)) - 1]
        chosen = {"A run" if self.offered == 1 else "A typical run": typical}
        if slow[0].wall_ns > typical[0].wall_ns:
            chosen["A slow run"] = slow
        return [
            Example(title + of_workload, without_holds(trace, holds), origin)
            for title, (trace, origin, holds) in chosen.items()
        ]


def examples_of(samples: Mapping[str | None, TraceSample]) -> tuple[Example, ...]:
    """The examples of each workload, beginning with the one that had most runs."""
    examples: list[Example] = []
    for name, sample in sorted(samples.items(), key=lambda named: -named[1].offered):
        examples += sample.examples(f" of {name}" if name and len(samples) > 1 else "")
    return tuple(examples)


def without_holds(trace: Trace, holds: Mapping[int, int]) -> Trace:
    """A plain copy of the trace in which each of `Workload.holds` is its op's wait, or is gone.

    An op that followed a hold follows that hold's last dep instead.
    """

    def settled_ns(label: str) -> int:
        return trace.ops[label].settled_ns or 0

    labels = [label for label, op in trace.ops.items() if op.parent is None]
    is_wait = {labels[hold]: op >= 0 for hold, op in holds.items()}
    stands_for: dict[str, Sequence[str]] = {}
    ops = dict(trace.ops)
    for label, op in trace.ops.items() if holds else ():  # Deps come first.
        deps = tuple({each: None for dep in op.deps for each in stands_for.get(dep, (dep,))})
        if label in is_wait:
            # With all its deps, two stages of n ops would cost n squared.
            stands_for[label] = sorted(deps, key=settled_ns)[-1:]
            del ops[label]
            continue
        ready_ns, attempts = op.ready_ns, op.attempts
        if ready_ns is not None and deps != op.deps:
            ready_ns = max(map(settled_ns, deps), default=0)
            waits = [trace.ops[dep] for dep in op.deps if is_wait.get(dep)]
            wait_ns = sum([(wait.settled_ns or 0) - (wait.ready_ns or 0) for wait in waits])
            if attempts:
                first = replace(attempts[0], queued_ns=attempts[0].queued_ns - wait_ns)
                attempts, ready_ns = (first, *attempts[1:]), min(ready_ns, first.queued_ns)
        after = tuple([dep for dep in op.after if dep not in is_wait])
        ops[label] = replace(op, deps=deps, after=after, ready_ns=ready_ns, attempts=attempts)
    issued = tuple([label for label in trace.issued if label in ops])
    settled = tuple([label for label in trace.settled if label in ops])
    return replace(trace, ops=ops, issued=issued, settled=settled)
