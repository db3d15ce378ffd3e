"""What is read off the machine's state when somebody asks: labels, timings, traces and waits.

Nothing here changes that state.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final, Literal, NamedTuple

from issue_spec import trace
from issue_spec.limits import PLAIN, OpStatus
from issue_spec.machine.graph import Labeller
from issue_spec.machine.records import (
    NO_DICT,
    NO_LIST,
    Claim,
    Entry,
    Obstacle,
    Port,
    PortRecord,
    Run,
)
from issue_spec.machine.states import IN_SLOT, SETTLED, Phase, State
from issue_spec.trace import Attempt, EffectTrace, OpTrace, PortChange, PortTrace, Timing, Trace

_STATUSES: Final[dict[State, OpStatus]] = {
    State.RETIRED: "retired",
    State.FAULTED: "faulted",
    State.SQUASHED: "squashed",
}


class Labels:
    """The unique labels of a run's ops (G5, L8), worked out on first use."""

    def __init__(self, run: Run, wanted: Callable[[], Iterable[str]]) -> None:
        """`wanted` gives the label that each op of the graph would like, by ordinal."""
        self._run = run
        self._wanted = wanted
        self._labeller: Labeller | None = None  # Only children need one that lasts.
        self._labels: list[str] = []

    def all(self) -> list[str]:
        """Every op's label, the children so far included."""
        labels, run = self._labels, self._run
        if not labels:
            labels += self._wanted()
            if len(set(labels)) < len(labels):
                labels[:] = map(Labeller().take, labels[:])
        for child in range(len(labels), len(run.states)):
            self._labeller = self._labeller or Labeller(labels)
            parent = run.parents[child]
            index = child - run.children[parent].start
            labels.append(self._labeller.take(f"{labels[parent]}[{index}]"))
        return labels

    def __getitem__(self, op: int) -> str:
        return self._labels[op] if op < len(self._labels) else self.all()[op]

    def key(self, entry: Entry) -> str:
        """J3's `label#k`."""
        return f"{self[entry.op]}#{entry.request}"

    def idempotency_key(self, entry: Entry) -> str:
        """The same, but with k counted within the attempt."""
        return f"{self[entry.op]}#{entry.position}"


def snapshot(run: Run) -> Run:
    """A copy whose record stays as it is when the run goes on."""
    frozen = Run(run.graph, run.ports, None)
    fields: Any = run.__getstate__()  # A compiled class has no `__dict__`.
    for name, value in fields.items():
        is_own = isinstance(value, (list, dict)) and value is not NO_DICT and value is not NO_LIST
        setattr(frozen, name, value.copy() if is_own else value)
    return frozen


def only_visit(run: Run, op: int) -> bool:
    """Whether the op retired at its first visit, of which its times in the run's lists say all."""
    if run.states[op] is not State.RETIRED or (run.visits and op in run.visits):
        return False
    if run.plain:
        return True
    is_spared = op in run.children or op in run.fell_back_at or run.skipped.get(op)
    return not is_spared and op not in run.group_traces


def visits_of(run: Run, op: int) -> tuple[Attempt, ...]:
    """The op's visits to its port that are over."""
    if (group := run.group_traces.get(op)) is None and not only_visit(run, op):
        return run.visits.get(op, ())
    queued, issued, ended = run.queued_at[op], run.issued_at[op], run.settled_at[op]
    return (Attempt(queued, issued, ended, "returned", None, (), group),)


def timing_of(run: Run, op: int) -> Timing:
    """S9, for an op that has settled or stalled."""
    until = run.stalled_at[op][-1] if run.states[op] is State.STALLED else run.settled_at[op]
    return trace.split_time(run.ready_at[op], visits_of(run, op), run.fell_back_at.get(op), until)


def trace_of(
    run: Run,
    labels: Labels,
    name: str | None = None,
    clock: Literal["real", "virtual"] = "virtual",
    epoch_ns: int = 0,
) -> Trace:
    """The trace of a run that has ended, or of a snapshot of a suspended one."""
    head = {
        "started_ns": epoch_ns + run.origin,
        "wall_ns": run.ended_at,
        "status": run.status,
        "name": name,
        "clock": clock,
    }
    return trace.deferred_trace(head, partial(_rest_of_trace, run, labels))


def _rest_of_trace(run: Run, labels: Labels) -> dict[str, Any]:
    names, labeller, pausers = labels.all(), Labeller(), set(run.paused_by)
    port_names = {port: labeller.take(port.name) for port in run.used_ports}
    logs: dict[int, list[PortRecord]] = {id(port): [] for port in port_names}
    for record in run.port_log:
        logs[record.port_id].append(record)
    failures = run.ranked_failures() if run.failures else []
    return {
        "primary": names[failures[0].op] if failures and not run.abandoned else None,
        "ports": {name: _port(run, port, logs[id(port)]) for port, name in port_names.items()},
        "issued": tuple([names[op] for op in run.issued]),
        "settled": tuple([names[op] for op in run.settled]),
        "ops": {
            names[op]: _op(run, op, names, port_names, op in pausers)
            for op in run.in_canonical_order()
        },
        "prepared": _keys(run, labels, ("prepare",)),
        "committed": _keys(run, labels, ("commit",)),
        "compensated": _keys(run, labels, ("compensate", "undo")),
        "on_fault": run.on_fault,
        "window": run.window,
        "aborted_ns": run.aborted_at,
        "pauses": tuple(run.pauses),
        "failures": tuple([trace.FailureTrace(one.kind, names[one.op]) for one in failures]),
        "effects": _effects(run, names) if run.calls else (),
        "key": run.key,
        "deadline_ns": run.deadline_ns,
        "expired": run.expired,
        "cancelled_ns": run.cancelled_at,
        "undo": run.undo,
        "id": run.id,
        "inside": run.inside,
        "recalled": run.recalled,
        "rules": trace.RULES,
    }


def _keys(run: Run, labels: Labels, stages: tuple[str, ...]) -> tuple[str, ...]:
    """A call that failed is listed only if it was a commit."""
    keys = [
        labels.key(entry)
        for (entry, stage), call in run.calls.items()
        if stage in stages and (call.ok or stage == "commit")
    ]
    return tuple(keys)


def _op(run: Run, op: int, names: list[str], port_names: dict[Port, str], pauses: bool) -> OpTrace:
    made = OpTrace.__new__(OpTrace)  # Its `__init__` would set thirty fields.
    made.status, made.port = _STATUSES.get(run.states[op], "pending"), port_names[run.ports[op]]
    made.deps, visits = tuple([names[dep] for dep in run.deps_of(op)]), visits_of(run, op)
    made.ready_ns = run.ready_at[op]
    made.issued_ns = next((it.issued_ns for it in visits if it.issued_ns is not None), None)
    made.settled_ns = None if made.status == "pending" else run.settled_at[op]
    made.attempts, made.pauses, made.launch_ns = visits, pauses, run.launches.get(op)
    made.skipped, made.stalled_ns = run.skipped.get(op, False), run.stalled_at.get(op, ())
    if run.terms[op] is not PLAIN:
        _add_terms(made, run, op, names)
    if run.other_ports:
        made.other_ports = tuple([port_names[port] for port in run.ports_of(op)[1:]])
    if (parent := run.parents.get(op)) is not None:
        made.parent, made.index = names[parent], op - run.children[parent].start
    if (reason := run.reasons.get(op)) is not None:
        made.cause = trace.Cause(reason.kind, None if reason.op is None else names[reason.op])
    if (refusal := run.refusals.get(op)) is not None:
        made.refused, made.refusal = True, refusal.kind
    return made


def _add_terms(made: OpTrace, run: Run, op: int, names: list[str]) -> None:
    terms, given = run.terms[op], run.graph.deps[run.parents.get(op, op)]
    made.slots, made.spend, made.priority = run.slots[op], run.spends.get(op), terms.priority
    made.timeout_ns, made.max_wait_ns = terms.timeout_ns, terms.max_wait_ns
    made.retry, made.batch, made.fan_out = terms.retry, terms.batch, terms.fan_out
    made.conditional, made.always, made.undo = terms.conditional, terms.always, terms.undo
    made.after = tuple([names[dep] for dep in given[len(given) - terms.after :]])
    if (fallback := run.graph.fallbacks.get(op)) is not None:
        made.fallback, made.fell_back_ns = names[fallback], run.fell_back_at.get(op)


def _port(run: Run, port: Port, log: list[PortRecord]) -> PortTrace:
    first = log[0]
    if port.history:
        log = [first, *port.history[first.serial : log[-1].serial]]
    changes = []
    before, held_before = first, None
    for record in log:
        at = run.origin if record is first else record.at
        until = record.held_until
        held = None if until is None or until <= at else until - run.origin
        rates = record.rates if record.revision != before.revision else None
        headroom, unit = (None, None) if record is first else (record.headroom, record.unit)
        is_held_anew = held is not None and held != held_before
        if (
            record.slots != before.slots
            or is_held_anew
            or rates is not None
            or headroom is not None
        ):
            changes.append(PortChange(at - run.origin, record.slots, held, rates, headroom, unit))
        before, held_before = record, held
    made = PortTrace(first.slots, first.rates, tuple(changes), port.adopted, port.id)
    made.per_key, made.max_pending, made.shared = port.per_key, port.max_pending, port.shared
    made.largest, made.revision, made.unlisted = port.largest, first.revision, port in run.unlisted
    return made


def _effects(run: Run, names: list[str]) -> tuple[EffectTrace, ...]:
    entries = [entry for entry, stage in run.calls if stage == "prepare"]
    entries.sort(key=lambda entry: (run.rank(entry.op), entry.request))
    return tuple([_effect(run, entry, names[entry.op]) for entry in entries])


def _effect(run: Run, entry: Entry, label: str) -> EffectTrace:
    calls = run.calls
    made = EffectTrace(label, entry.request, entry.attempt, calls[entry, "prepare"])
    made.commit = calls.get((entry, "commit"))
    made.compensate = calls.get((entry, "compensate")) or calls.get((entry, "undo"))
    made.undone, made.is_undo = (entry, "undo") in calls, entry.is_undo
    if run.undo is not None and entry.compensation is not None and made.compensate is not None:
        made.undo_attempts = visits_of(*entry.compensation)
    return made


# What ops and ports are waiting for

WaitKind = Literal[
    "deps", "children", "fallback", "window", "pause", "stalled", "backoff", "batch", "running",
    "undoing", Obstacle,
]  # fmt: skip


class Wait(NamedTuple):
    """What an unsettled op waits for, with times on the scheduler's clock.

    `on` are the ops of its run that it waits for. A fallback waits for the op that it serves.
    """

    op: int
    kind: WaitKind
    since: int
    port: Port
    on: tuple[int, ...] = ()
    until: int | None = None


def waits_of(run: Run, now: int) -> list[Wait]:
    """A wait for each unsettled op, in canonical order."""
    return [_wait(run, op, now) for op in run.in_canonical_order() if run.states[op] not in SETTLED]


def _wait(run: Run, op: int, now: int) -> Wait:
    state, port, origin = run.states[op], run.ports[op], run.origin
    last = run.visits[op][-1] if op in run.visits else None
    if state is State.BLOCKED:
        on = tuple([dep for dep in run.deps_of(op) if run.states[dep] not in SETTLED])
        if op in run.children:
            listed_at = run.ready_at[run.children[op][0]] or 0
            return Wait(op, "children", origin + listed_at, port, on)
        if op in run.graph.stands_in_for and run.graph.stands_in_for[op] not in run.fell_back_at:
            on += (run.graph.stands_in_for[op],)
        return Wait(op, "deps", origin, port, on)
    if state is State.READY:
        since = (run.ready_at[op] or 0) if last is None else last.ended_ns
        is_paused = run.pausers or run.phase is Phase.SUSPENDED
        return Wait(op, "pause" if is_paused else "window", origin + since, port)
    if state is State.QUEUED:
        return _wait_at_port(run.claim_of(op))
    if state is State.BACKOFF:
        assert last is not None and last.backoff_until_ns is not None
        until = origin + last.backoff_until_ns
        if run.pausers and until <= now:
            return Wait(op, "pause", until, port)
        return Wait(op, "backoff", origin + last.ended_ns, port, (), until)
    if state is State.FALLING_BACK:
        return Wait(op, "fallback", origin + run.fell_back_at[op], port, (run.graph.fallbacks[op],))
    if state is State.STALLED:
        return Wait(op, "stalled", origin + run.stalled_at[op][-1], port)
    return Wait(
        op, "running" if state is State.RUNNING else "undoing", origin + run.issued_at[op], port
    )


def _wait_at_port(claim: Claim) -> Wait:
    """An op behind the head waits for whatever the head does."""
    op, since, group, port = claim.op, claim.joined_at, claim.group, claim.at[0]
    if group is not None and not group.due and group.timer is not None:
        return Wait(op, "batch", since, port, (), group.timer.due)
    for other in claim.at:  # K8: one that insists is best explained by a port that has no room.
        is_full = other.slots is not None and other.active + claim.slots > other.slots
        if is_full or other.timer is not None or other.queue.is_over_key_limit(claim):
            port = other
            break
    if port.queue.is_over_key_limit(claim):
        return Wait(op, "key", since, port)
    until = None if port.timer is None else port.timer.due
    return Wait(op, waiting_for(port) or "slots", since, port, (), until)


def holders_of(port: Port) -> list[tuple[Run, int]]:
    """The ops that are in the port's slots. Those of a run with a `compensation` are undos."""
    return [
        (run, op)
        for run in list(port.runs)
        if run.running
        for op, state in enumerate(run.states)
        if state in IN_SLOT and port in run.ports_of(op)
    ]


def waiting_for(port: Port) -> Obstacle | None:
    """What holds the port's head up. Ops that only wait for their batch to fill are no head."""
    return None if not port.pending else "slots" if port.adopted else port.obstacle


def oldest_wait(port: Port, now: int) -> int:
    """How long the op that has waited longest has done so. It is the first of some line."""
    firsts = port.queue.waiters(only_firsts=True)
    for group in list(port.groups.values()):
        firsts += list(group.claims)[:1]
    for run in list(port.runs) if port.adopted else ():
        firsts += [it for it in run.claims[:] if it and it.is_waiting and port in it.ports]
    return max(now - min([claim.joined_at for claim in firsts], default=now), 0)
