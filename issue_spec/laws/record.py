"""A trace agrees with itself: its names, its orders, and the stages of each op."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from issue_spec.laws.run import Run, Violation, seconds
from issue_spec.trace import OpTrace


def names_are_known(run: Run) -> Iterator[Violation]:
    """G1 to G3. No other law can be applied to a trace that breaks this one."""
    for label, op in run.ops.items():
        for port in (op.port, *op.other_ports) if run.visits[label] else ():
            if port not in run.trace.ports:
                yield run.broke("G1", label, 0, f"its port {port!r} is not in the trace")
        if op.parent is not None and op.parent not in run.ops:
            yield run.broke("L8", label, 0, f"its fan-out {op.parent!r} is not in the trace")
        for dep in op.deps if op.fallback is None else (*op.deps, op.fallback):
            if dep not in run.ops:
                yield run.broke("G2", label, 0, f"its dep {dep!r} is not in the trace")
            elif run.ordinal[dep] >= run.ordinal[label]:
                yield run.broke("G3", label, 0, f"is not listed after its dep {dep!r}")


def one_settlement_each(run: Run) -> Iterator[Violation]:
    """S1, S6: every op settles once, in a way that fits what it did."""
    for label, op in run.ops.items():
        if (op.status == "pending") != (op.settled_ns is None):
            has = "no" if op.settled_ns is None else "a"
            yield run.broke("S1", label, op.settled_ns, f"is {op.status} with {has} settling time")
        elif op.status == "pending" and run.trace.status != "suspended":
            yield run.broke("S1", label, None, "never settled, though its run has ended")
        elif op.status not in (possible := _possible_statuses(run, label)):
            message = f"is {op.status}, but what it did leaves it {' or '.join(possible)}"
            yield run.broke("S1", label, op.settled_ns, message)


def _possible_statuses(run: Run, label: str) -> tuple[str, ...]:
    op = run.ops[label]
    if op.fell_back_ns is not None:
        return ("retired", "faulted", "pending")
    if op.skipped or (op.attempts and op.attempts[-1].ending == "returned" and not op.refused):
        return ("retired",)
    if op.refused:
        return ("faulted", "pending") if op.stalled_ns else ("faulted",)
    if op.fan_out:
        return ("retired", "squashed", "pending")
    if op.issued_ns is None:
        return ("squashed", "pending")
    if run.between_attempts(label) or op.stalled_ns:
        return ("faulted", "pending")
    return ("faulted",) if op.attempts else ("retired", "faulted")


def orders_follow_time(run: Run) -> Iterator[Violation]:
    """G2, S1: `issued` and `settled` list each op that got so far, once and in order of time."""
    issues = {label: op.issued_ns for label, op in run.ops.items()}
    settlements = {label: op.settled_ns for label, op in run.ops.items()}
    yield from lists_in_order(run, "G2", "issued", run.trace.issued, issues)
    yield from lists_in_order(run, "S1", "settled", run.trace.settled, settlements)


def lists_in_order(
    run: Run, rule: str, key: str, listed: Sequence[str], times: Mapping[str, int | None]
) -> Iterator[Violation]:
    """The list under `key` holds exactly the names that have a time, earliest first."""
    known = {name: at_ns for name, at_ns in times.items() if at_ns is not None}
    counts = Counter(listed)
    for name in {**known, **counts}:
        if counts[name] != (expected := int(name in known)):
            message = f"its count in {key!r} is {counts[name]}, not {expected}"
            yield run.broke(rule, name, known.get(name), message)
    for first, second in pairwise(name for name in listed if name in known):
        if known[second] < known[first]:
            message = f"follows {first!r} in {key!r}, whose time is {seconds(known[first])}"
            yield run.broke(rule, second, known[second], message)


def stages_follow_each_other(run: Run) -> Iterator[Violation]:
    """S6, S9: an op's stages lie one after another within the run, with no time unaccounted."""
    for label, op in run.ops.items():
        stages = [(at_ns, stage) for at_ns, stage in _stages(op) if at_ns is not None]
        for (before_ns, before), (at_ns, stage) in pairwise(stages):
            if at_ns < before_ns:
                message = f"{stage} before {before} at {seconds(before_ns)}"
                yield run.broke("S9", label, at_ns, message)
        last_ns, last = stages[-1]
        if last_ns > run.trace.wall_ns:
            yield run.broke("S6", label, last_ns, f"{last} after its run had ended")
        if op.attempts:
            issues = (visit.issued_ns for visit in op.attempts if visit.issued_ns is not None)
            if op.issued_ns != next(issues, None):
                yield run.broke("S9", label, op.issued_ns, "its issue is not its first attempt's")
            final = op.attempts[-1]
            decisive = final.issued_ns is not None and final.backoff_until_ns is None
            if decisive and final.ended_ns not in (op.settled_ns, op.fell_back_ns, *op.stalled_ns):
                yield run.broke("I5", label, final.ended_ns, "did not settle when its work ended")


def _stages(op: OpTrace) -> Iterator[tuple[int | None, str]]:
    yield 0, "its run started"
    yield op.ready_ns, "it was ready"
    if not op.attempts:
        yield op.issued_ns, "it issued"
    for visit in op.attempts:
        yield visit.queued_ns, "it joined its queue"
        yield visit.issued_ns, "it issued"
        yield visit.ended_ns, "it left its port"
    yield op.fell_back_ns, "it fell back"
    yield op.settled_ns, "it settled"
