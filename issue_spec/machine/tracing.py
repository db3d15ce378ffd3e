"""A run's record, read back as labels, timings and a trace when somebody asks."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from inspect import isdatadescriptor
from typing import Any, Literal

from issue_spec.analysis import Timing, split_time
from issue_spec.machine.graph import Labeller
from issue_spec.machine.records import Entry, Port, Reason, Run
from issue_spec.machine.states import FAULTED, RETIRED, SQUASHED, STALLED
from issue_spec.trace import (
    Attempt,
    Cause,
    EffectTrace,
    FailureTrace,
    OpStatus,
    OpTrace,
    PortChange,
    PortTrace,
    Trace,
    deferred_trace,
)


class Labels:
    """The unique labels of a run's ops (G5, L8), worked out on first use."""

    __slots__ = ("_labeller", "_labels", "_run", "_wanted")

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
        if len(labels) == len(run.states):
            return labels
        if self._labeller is None:
            self._labeller = Labeller()
            for label in labels:
                self._labeller.take(label)
        take = self._labeller.take
        for child in range(len(labels), len(run.states)):
            parent = run.parents[child]
            labels.append(take(f"{labels[parent]}[{child - run.children[parent].start}]"))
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
    frozen = Run(run.graph, [], None)
    for name in dir(Run):  # A compiled class has no `__slots__` to go by.
        if isdatadescriptor(getattr(Run, name)) and name != "status" and name[0] != "_":
            value = getattr(run, name)
            setattr(frozen, name, value.copy() if isinstance(value, (list, dict)) else value)
    return frozen


def timing_of(run: Run, op: int) -> Timing:
    """S9, for an op that has settled or stalled."""
    until = run.stalled_at[op][-1] if run.states[op] is STALLED else run.settled_at[op]
    return split_time(run.ready_at[op], _visits(run, op), run.fell_back_at.get(op), until)


def trace_of(
    run: Run,
    labels: Labels,
    name: str | None = None,
    clock: Literal["real", "virtual"] = "virtual",
    epoch_ns: int = 0,
) -> Trace:
    """The trace of a run that has ended, or of a snapshot of a suspended one."""
    return deferred_trace(
        partial(_rest_of_trace, run, labels),
        started_ns=epoch_ns + run.origin,
        wall_ns=run.ended_at,
        status=run.status,
        name=name,
        clock=clock,
    )


def _rest_of_trace(run: Run, labels: Labels) -> dict[str, Any]:
    names = labels.all()
    take = Labeller().take
    port_names = {port: take(port.name) for port in run.used_ports}
    failures = tuple(FailureTrace(one.kind, names[one.op]) for one in run.ranked_failures())
    logs: dict[Port, list[PortChange]] = {port: [] for port in port_names}
    for port, at, slots, held_until, rates in run.port_log:
        logs[port].append(PortChange(at, slots, held_until, rates))
    pausers = set(run.paused_by)
    keys: dict[str, list[str]] = {"prepare": [], "commit": [], "compensate": []}
    for (entry, stage), call in run.calls.items():
        if call.ok or stage == "commit":
            keys["compensate" if stage == "undo" else stage].append(labels.key(entry))
    return {
        "primary": failures[0].label if failures and not run.abandoned else None,
        "ports": {port_names[port]: _port(port, logs[port]) for port in logs},
        "issued": tuple([names[op] for op in run.issued]),
        "settled": tuple([names[op] for op in run.settled]),
        "ops": {
            names[op]: _op(run, op, names, port_names, op in pausers)
            for op in run.in_canonical_order()
        },
        "prepared": tuple(keys["prepare"]),
        "committed": tuple(keys["commit"]),
        "compensated": tuple(keys["compensate"]),
        "on_fault": run.on_fault,
        "window": run.window,
        "aborted_ns": run.aborted_at,
        "pauses": tuple(run.pauses),
        "failures": failures,
        "effects": _effects(run, names),
        "key": run.key,
        "deadline_ns": run.deadline_ns,
        "expired": run.expired,
        "recalled": run.recalled,
        "cancelled_ns": run.cancelled_at,
        "undo": run.undo,
        "id": run.id,
        "inside": run.inside,
    }


def _visits(run: Run, op: int) -> tuple[Attempt, ...]:
    past = run.past_visits.get(op, ())
    if run.states[op] is not RETIRED or op in run.children:
        return past
    if run.skipped.get(op) or op in run.fell_back_at:
        return past
    queued, issued, ended = run.queued_at[op], run.issued_at[op], run.settled_at[op]
    corrections, group = run.corrections.get(op, ()), run.group_records.get(op)
    return (*past, Attempt(queued, issued, ended, "returned", None, corrections, group))


def _status(run: Run, op: int) -> OpStatus:
    state = run.states[op]
    if state is RETIRED:
        return "retired"
    return "faulted" if state is FAULTED else "squashed" if state is SQUASHED else "pending"


def _op(run: Run, op: int, names: list[str], port_names: dict[Port, str], pauses: bool) -> OpTrace:
    status, visits, terms = _status(run, op), _visits(run, op), run.terms[op]
    parent, reason = run.parents.get(op), run.reasons.get(op)
    given = run.graph.deps[op if parent is None else parent]
    deps = run.deps_of(op)
    refusal, fallback = run.refusals.get(op), run.graph.fallbacks.get(op)
    issues = [visit.issued_ns for visit in visits if visit.issued_ns is not None]
    return OpTrace(
        status=status,
        port=port_names[run.ports[op]],
        deps=tuple([names[dep] for dep in deps]),
        ready_ns=run.ready_at[op],
        issued_ns=issues[0] if issues else None,
        settled_ns=None if status == "pending" else run.settled_at[op],
        attempts=visits,
        slots=terms.slots,
        priority=terms.priority,
        spend=run.spends.get(op),
        timeout_ns=terms.timeout_ns,
        retry=terms.retry,
        fan_out=terms.fan_out,
        parent=None if parent is None else names[parent],
        index=None if parent is None else op - run.children[parent].start,
        cause=None if reason is None else _cause(reason, names),
        refused=refusal is not None,
        pauses=pauses,
        launch_ns=run.launches.get(op),
        other_ports=tuple([port_names[port] for port in run.ports_of(op)[1:]]),
        max_wait_ns=terms.max_wait_ns,
        refusal=None if refusal is None else refusal.kind,
        batch=terms.batch,
        after=tuple([names[dep] for dep in given[len(given) - terms.after :]]),
        conditional=terms.conditional,
        skipped=run.skipped.get(op, False),
        always=terms.always,
        fallback=None if fallback is None else names[fallback],
        fell_back_ns=run.fell_back_at.get(op),
        undo=terms.undo,
        stalled_ns=run.stalled_at.get(op, ()),
    )


def _cause(reason: Reason, names: list[str]) -> Cause:
    return Cause(reason.kind, None if reason.op is None else names[reason.op])


def _port(port: Port, log: list[PortChange]) -> PortTrace:
    before = [PortChange(0, log[0].slots, None, log[0].rates), *log]
    changes = tuple(
        change if change.rates != earlier.rates else replace(change, rates=None)
        for earlier, change in zip(before, log, strict=False)
        if (change.slots, change.rates) != (earlier.slots, earlier.rates)
        or change.held_until_ns not in (None, earlier.held_until_ns)
    )
    limits = (port.per_key, port.max_pending, port.shared, port.largest)
    return PortTrace(log[0].slots, log[0].rates or (), changes, port.adopted, port.id, *limits)


def _effects(run: Run, names: list[str]) -> tuple[EffectTrace, ...]:
    calls = run.calls
    entries = [entry for entry, stage in calls if stage == "prepare"]
    entries.sort(key=lambda entry: (run.rank(entry.op), entry.request))
    return tuple(
        EffectTrace(
            op=names[entry.op],
            request=entry.request,
            attempt=entry.attempt,
            prepare=calls[entry, "prepare"],
            commit=calls.get((entry, "commit")),
            compensate=calls.get((entry, "compensate")) or calls.get((entry, "undo")),
            undone=(entry, "undo") in calls,
            is_undo=entry.is_undo,
            undo_attempts=_undo_attempts(run, entry),
        )
        for entry in entries
    )


def _undo_attempts(run: Run, entry: Entry) -> tuple[Attempt, ...]:
    is_on_record = (entry, "compensate") in run.calls or (entry, "undo") in run.calls
    if run.undo is None or entry.compensation is None or not is_on_record:
        return ()
    return _visits(entry.compensation[0], entry.compensation[1])
