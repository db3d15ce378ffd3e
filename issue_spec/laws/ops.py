"""The laws of a run's ops: their record, attempts, readiness, admission and nesting."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest

from issue_spec.laws.run import NEVER, Run, Violation, or_never, seconds
from issue_spec.laws.sweeps import Level, Wait, overtakings
from issue_spec.limits import Enclosing, RetryPolicy
from issue_spec.trace import Attempt, OpTrace

# A trace agrees with itself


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


# How many attempts, how far apart, and how long a wait for each


def retries_keep_their_terms(run: Run) -> Iterator[Violation]:
    """L5, L6, L8: attempts keep to the retry policy and the timeout.

    Each resuming of a stalled op brings a fresh allowance (U5).
    """
    for label, op in run.ops.items():
        attempts = run.attempts(label)
        if op.fan_out and attempts:
            yield run.broke("L8", label, op.issued_ns, "was issued, though it is a fan-out")
        series: list[list[Attempt]] = [[]]
        for attempt in attempts:
            series[-1].append(attempt)
            is_last = attempt.backoff_until_ns is None
            if is_last and len(series) <= len(op.stalled_ns) and attempt.ended_ns in op.stalled_ns:
                series.append([])
        # A refusal between attempts stalls an op too, and no attempt shows it.
        allowances = 1 + len(op.stalled_ns) - (len(series) - 1)
        for tries in series:
            for at_ns, message in broken_retries(run, tries, op.retry, allowances):
                yield run.broke("L6", label, at_ns, message)
        for at_ns, message in early_timeouts(attempts, op.timeout_ns):
            yield run.broke("L5", label, at_ns, message)


def broken_retries(
    run: Run, attempts: Sequence[Attempt], retry: RetryPolicy | None, allowances: int = 1
) -> Iterator[tuple[int | None, str]]:
    """No more attempts than allowed, each after a failure and its backoff."""
    if len(attempts) > (allowed := allowances * (retry.attempts if retry else 1)):
        yield attempts[0].issued_ns, f"made {len(attempts)} attempts, and may make {allowed}"
    for attempt, following in pairwise(attempts):
        due_ns = attempt.backoff_until_ns
        if due_ns is None or attempt.ending == "returned":
            yield following.issued_ns, "was tried again after its last attempt"
        elif following.queued_ns < due_ns and run.trace.clock == "virtual":
            # A real loop's timer may fire a little early.
            yield following.queued_ns, f"rejoined before its backoff ended at {seconds(due_ns)}"


def early_timeouts(
    attempts: Sequence[Attempt], timeout_ns: int | None
) -> Iterator[tuple[int, str]]:
    """An attempt times out no sooner than its timeout says."""
    for attempt in attempts:
        took_ns = attempt.ended_ns - (attempt.issued_ns or 0)
        if attempt.ending == "timed_out" and timeout_ns is not None and took_ns < timeout_ns:
            yield attempt.ended_ns, f"timed out before its timeout of {seconds(timeout_ns)}"


def waits_keep_their_limit(run: Run) -> Iterator[Violation]:
    """K4: an op faults when it has queued for its `max_wait`, and no sooner."""
    for label, op in run.ops.items():
        limit_ns = op.max_wait_ns
        if op.refusal == "wait_too_long":
            last = op.attempts[-1] if op.attempts else None
            waited_ns = last.ended_ns - last.queued_ns if last and last.issued_ns is None else -1
            if limit_ns is None or waited_ns < limit_ns:
                message = "faulted for its wait, but had not queued for its max_wait"
                yield run.broke("K4", label, op.settled_ns, message)
        if limit_ns is not None and run.trace.clock == "virtual":
            for visit in op.attempts:
                left_ns = visit.ended_ns if visit.issued_ns is None else visit.issued_ns
                if left_ns > visit.queued_ns + limit_ns:
                    message = f"queued for longer than its max_wait of {seconds(limit_ns)}"
                    yield run.broke("K4", label, visit.queued_ns + limit_ns, message)


def leases_are_for_one_port(run: Run) -> Iterator[Violation]:
    """K9: only a shared or an adopted port refuses a lease, and neither is one of several."""
    leased = {name for name, port in run.trace.ports.items() if port.shared or port.adopted}
    for label, op in run.ops.items():
        if op.refusal == "lease" and op.port not in leased:
            yield run.broke("K9", label, op.settled_ns, f"{op.port!r} has no lease to refuse it")
        if op.other_ports and not leased.isdisjoint((op.port, *op.other_ports)):
            message = "has several ports, and one of them is shared or adopted"
            yield run.broke("K9", label, op.ready_ns, message)


# Readiness, conditions and fallbacks


def deps_before_issue(run: Run) -> Iterator[Violation]:
    """I1, L8, B1, B3: an op is ready just when it has all it waits for, and gets nowhere before."""
    for label, op in run.ops.items():
        started = op.issued_ns is not None or op.status == "retired"
        if not started and op.ready_ns is None and op.status != "pending":
            continue
        if op.skipped and run.is_spare(label):
            continue
        times = {
            dep: run.settled_ns(dep) if op.always or run.delivered(dep) else NEVER
            for dep in op.deps
        }
        deps_ns = max(times.values(), default=0)
        due_ns = max(deps_ns, _called_on_ns(run, label))
        ready_ns = or_never(op.ready_ns)
        began_ns = run.settled_ns(label) if op.issued_ns is None else op.issued_ns
        out_of_turn = run.settle_turn.get(label, NEVER) < run.ready_turn[label]
        # A fan-out that has stalled lists its items only when the run is resumed.
        if op.parent is not None and run.ops[op.parent].stalled_ns and op.ready_ns is not None:
            due_ns = max(due_ns, ready_ns)
        if started and op.deps and (began_ns < deps_ns or out_of_turn):
            last = max(op.deps, key=lambda dep: (times[dep], run.settle_turn.get(dep, NEVER)))
            yield run.broke("I1", label, began_ns, f"went ahead before its dep {last!r} retired")
        elif due_ns != ready_ns and due_ns > deps_ns:
            yield run.broke("B3", label, op.ready_ns, "was not ready just when its op fell back")
        elif due_ns != ready_ns:
            when = "never all retired" if due_ns == NEVER else f"had retired at {seconds(due_ns)}"
            yield run.broke("I1", label, op.ready_ns, f"its ready time is wrong: its deps {when}")
        elif run.settled_ns(label) != ready_ns and not op.stalled_ns:
            if op.fan_out:
                yield run.broke("L8", label, due_ns, "did not settle with the last of its children")
            elif op.skipped:
                yield run.broke("B2", label, due_ns, "was not skipped as it became ready")


def _called_on_ns(run: Run, label: str) -> int:
    """When a fallback's op fell back, or that of a child's fan-out. Any other op waits for none."""
    served = run.stands_in_for.get(run.ops[label].parent or label)
    return 0 if served is None else or_never(run.ops[served].fell_back_ns)


def skipped_for_a_reason(run: Run) -> Iterator[Violation]:
    """B1, B2: only a `when` skips an op, which then never queues. None squashes an `always` op."""
    for label, op in run.ops.items():
        if op.skipped and not (op.conditional or run.is_spare(label)):
            message = "was skipped, but has no `when` and is no fallback that was not needed"
            yield run.broke("B2", label, op.settled_ns, message)
        if op.skipped and run.visits[label]:
            yield run.broke("B2", label, op.settled_ns, "was skipped, yet joined a queue")
        if op.always and op.status == "squashed":
            yield run.broke("B1", label, op.settled_ns, "was squashed, though it always runs")


def fallbacks_follow_their_ops(run: Run) -> Iterator[Violation]:
    """B3: an op that faults for good falls back if it can, and settles as its fallback does."""
    for label, op in run.ops.items():
        if op.fallback is None:
            if op.fell_back_ns is not None:
                yield run.broke("B3", label, op.fell_back_ns, "fell back, but has no fallback")
            continue
        other = run.ops[op.fallback]
        at_ns, its_ns = run.settled_ns(label), run.settled_ns(op.fallback)
        is_first = run.settle_turn.get(op.fallback, NEVER) <= run.settle_turn.get(label, NEVER)
        if op.fell_back_ns is not None:
            if any(visit.ending == "returned" for visit in op.attempts):
                yield run.broke("B3", label, op.fell_back_ns, "fell back, though its work returned")
            status = "faulted" if other.status == "squashed" else other.status
            if (op.status, at_ns, is_first) != (status, its_ns, True):
                message = f"did not settle as, and right after, its fallback {op.fallback!r} did"
                yield run.broke("B3", label, other.settled_ns, message)
        elif op.status == "faulted" and not (other.status == "squashed" and its_ns <= at_ns):
            yield run.broke("B3", label, at_ns, f"faulted without falling back on {op.fallback!r}")
        elif op.status != "pending":
            is_skipped = op.status == "retired" and other.skipped and its_ns == at_ns
            if not is_skipped and not (other.status == "squashed" and its_ns <= at_ns):
                message = f"was not skipped or squashed when {label!r} had no more need of it"
                yield run.broke("B3", op.fallback, at_ns, message)


# The way from ready to a port's queue: the window and pauses


def window_never_exceeded(run: Run) -> Iterator[Violation]:
    """I2, L6: an op has its place in the window while it is queued, running or in backoff."""
    window = run.trace.window
    if window is None or not run.detailed:
        return
    admitted = Level.of_spans(
        (visit.queued_ns, min(visit.backoff_until_ns or visit.ended_ns, next_ns), 1)
        for visit, next_ns in _with_next_moves(run)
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
    spans = [(pause.began_ns, or_never(pause.ended_ns), size) for pause in run.trace.pauses]
    if window:
        # A real timer is late, so a backoff may keep its place for longer than it was meant to.
        spans += [
            (visit.queued_ns, visit.ended_ns if visit.backoff_until_ns is None else next_ns, 1)
            for visit, next_ns in _with_next_moves(run)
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


def _with_next_moves(run: Run) -> Iterator[tuple[Attempt, int]]:
    """Each visit, and when its op next joined its queue or settled."""
    for label, visits in run.visits.items():
        for visit, following in zip_longest(visits, visits[1:]):
            yield visit, following.queued_ns if following else run.settled_ns(label)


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
            if not count or or_never(pauses[count - 1].ended_ns) < at_ns:
                yield run.broke("P1", label, at_ns, "asked for a pause that never took hold")
        for visit in run.visits[label]:
            left_ns = visit.ended_ns if visit.issued_ns is None else visit.issued_ns
            count = bisect_left(beginnings, left_ns)
            if count and visit.queued_ns < or_never(pauses[count - 1].ended_ns):
                yield run.broke("P1", label, left_ns, "was queued or issued during a pause")
            count = bisect_left(beginnings, visit.ended_ns)
            if count and visit.issued_ns is not None:
                at_rest_ns = or_never(pauses[count - 1].suspended_ns)
                if visit.issued_ns < at_rest_ns < visit.ended_ns:
                    yield run.broke("P4", label, at_rest_ns, "held a slot in a suspended run")


# Runs inside ops, where the outer run's trace is there too


def nested_runs_keep_to_their_ops(runs: Sequence[Run]) -> Iterator[Violation]:
    """B6: a run starts within the attempt that it names, and keeps to the outer deadline."""
    by_id = defaultdict(list)
    for run in runs:
        # A suspended trace may end before the attempt.
        if run.trace.id is not None and run.trace.status != "suspended":
            by_id[run.trace.clock, run.trace.id].append(run)
    for run in runs:
        if (inside := run.trace.inside) is not None:
            # Traces of several virtual clocks may have one id, and then any of them will do.
            faults = [
                _nesting_fault(run, outer, inside) for outer in by_id[run.trace.clock, inside.run]
            ]
            if faults and all(faults):
                yield run.ended_wrongly("B6", faults[0])


def _nesting_fault(run: Run, outer: Run, inside: Enclosing) -> str:
    attempts = outer.attempts(inside.label) if inside.label in outer.ops else []
    if len(attempts) < inside.attempt:
        return f"the run is inside attempt {inside.attempt} of {inside.label!r}, which never began"
    if run.trace.clock != "virtual":  # Each loop reads a real clock for itself.
        return ""
    attempt, op = attempts[inside.attempt - 1], outer.ops[inside.label]
    at_ns = run.trace.started_ns - outer.trace.started_ns
    if not (attempt.issued_ns or 0) <= at_ns <= attempt.ended_ns:
        return f"the run started when {inside.label!r}, which it is inside, was not running"
    # Inside a failed attempt, the run may be part of a compensation.
    is_exempt = op.always or op.batch or (attempt.ending != "returned" and outer.trace.effects)
    own_ns, outer_ns = run.trace.deadline_ns, outer.trace.deadline_ns
    if outer_ns is None or is_exempt or (own_ns is not None and own_ns <= max(outer_ns - at_ns, 0)):
        return ""
    return "the run's deadline is later than that of the run that it is inside"
