"""Our own traces as observed runs, each with the runs that started inside it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from issue_sim.errors import InputError
from issue_sim.fitting.records.observed import ObservedRun
from issue_sim.fitting.records.timelines import TracedRun, on_one_set_of_ports
from issue_sim.fitting.records.trace_ops import Inside, ops_in
from issue_sim.inputs.clocks import on_one_clock
from issue_sim.inputs.port_names import PortNames
from issue_sim.inputs.traces import Recording
from issue_sim.measure.formatting import counted
from issue_sim.model.limits import MAX_RUN_DEPTH
from issue_sim.model.script import PortScript
from issue_spec import CycleError, Trace
from issue_spec.trace import PortTrace


def observed_in_traces(recordings: Sequence[Recording], notes: list[str]) -> list[ObservedRun]:
    """The outermost runs that ended, in the order given. What is left out is added to `notes`."""
    positions = {(each.file, each.number): position for position, each in enumerate(recordings)}
    runs = sorted(on_one_clock(recordings), key=lambda each: positions[each.file, each.number])
    ended = [each for each in runs if each.trace.status != "suspended" and each.trace.ops]
    if not ended:
        raise InputError("every run in these traces is still suspended or has no ops")
    if skipped := len(runs) - len(ended):
        notes.append(f"Left out: {counted(skipped, 'run')} still suspended or with no ops.")
    ports = [port for each in ended for port in each.trace.ports.values()]
    if any(port.changes for port in ports):
        notes.append("Left out: the resizing and holding of ports, and new rates, during runs.")
    if any(port.adopted for port in ports):
        notes.append("Left out: other code's use of an adopted limiter.")
    nesting = _Nesting(ended)
    if orphans := sum(ended[position].trace.inside is not None for position in nesting.outermost):
        notes.append(f"Taken to arrive alone: {counted(orphans, 'run')} inside unrecorded ones.")
    return on_one_set_of_ports([nesting.traced(position) for position in nesting.outermost], notes)


class _Nesting:
    """Which recordings, by their positions, ran inside which."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self._recordings = recordings
        traces = [each.trace for each in recordings]
        self._names = list(map(PortNames(traces).of, traces))
        by_id = {trace.id: position for position, trace in enumerate(traces)}
        self.outermost: list[int] = []
        self._inner: dict[int, list[int]] = defaultdict(list)
        for position, trace in enumerate(traces):
            outer = by_id.get(trace.inside.run) if trace.inside else None
            (self.outermost if outer is None else self._inner[outer]).append(position)
        if not self.outermost:
            raise InputError("every run is inside another, so these traces are damaged")

    def traced(self, position: int, depth: int = 0) -> TracedRun:
        recording, names = self._recordings[position], self._names[position]
        trace, title = recording.trace, recording.title
        if depth > MAX_RUN_DEPTH:
            raise InputError(f"runs are nested too deeply; the limit is {MAX_RUN_DEPTH}", title)
        limits = {
            (names[name], port.id)
            for name, port in trace.ports.items()
            if port.id and (port.slots or port.rates)
        }
        inside: dict[tuple[str, int], list[ObservedRun]] = defaultdict(list)
        inner = (self.traced(each, depth + 1) for each in self._inner.get(position, ()))
        for run, theirs, their_limits in sorted(inner, key=lambda each: each.trace.started_ns):
            if outer := theirs.inside:
                since_ns = theirs.started_ns - trace.started_ns
                inside[outer.label, outer.attempt].append(replace(run, started_ns=since_ns))
                limits.update(their_limits)
        return TracedRun(_run(title, trace, names, inside), trace, sorted(limits))


def _run(title: str, trace: Trace, names: Mapping[str, str], inside: Inside) -> ObservedRun:
    try:
        ops = ops_in(trace, names, inside)
    except CycleError as cycle:
        raise InputError(str(cycle), title) from None
    retries = [op.terms.retry for op in ops if op.terms.retry]
    waits = (ns for each in retries for ns in (each.backoff_ns, each.max_backoff_ns, each.factor))
    if any(number and number < 0 for number in (trace.wall_ns, trace.aborted_ns, *waits)):
        raise InputError("a time is negative, so this trace is damaged", title)
    ports = {
        name: port for runs in inside.values() for run in runs for name, port in run.ports.items()
    }
    # An outer run's end aborts those inside it, in the model too.
    aborted = not (trace.expired or trace.inside)
    return ObservedRun(
        title,
        trace.name,
        trace.started_ns,
        trace.wall_ns,
        ops,
        ports | {names[name]: _port(port) for name, port in trace.ports.items()},
        on_fault=trace.on_fault,
        window=trace.window,
        aborted_ns=trace.aborted_ns if aborted else None,
        suspensions_ns=[
            max(0, pause.ended_ns - pause.suspended_ns)
            for pause in trace.pauses
            if pause.ended_ns is not None and pause.suspended_ns is not None
        ],
        abandoned=trace.status == "abandoned",
        succeeded=trace.status == "succeeded",
        key=trace.key,
        deadline_ns=trace.deadline_ns,
        undo=trace.undo,
        stalls=max(len(op.stalled_ns) for op in trace.ops.values()),
    )


def _port(port: PortTrace) -> PortScript:
    """One that had no slots for a time gets the most that it is known to have had."""
    slots = port.largest or port.slots
    if slots == 0:
        slots = max([1, *(change.slots or 0 for change in port.changes)])
    return PortScript(slots, port.rates, per_key=port.per_key, max_pending=port.max_pending)
