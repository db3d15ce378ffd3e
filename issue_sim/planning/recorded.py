"""The analysis of runs that really happened."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from issue_sim.errors import InputError
from issue_sim.inputs.port_names import PortNames
from issue_sim.inputs.traces import Recording
from issue_sim.measure.demand import Demand
from issue_sim.measure.detail import DetailReader
from issue_sim.measure.formatting import counted
from issue_sim.measure.replications import Measurement
from issue_sim.measure.results import Analysis
from issue_sim.measure.run_times import RunTimes
from issue_sim.model.arrivals import is_stream
from issue_sim.model.parts import PortModel
from issue_sim.planning.analysis import analyse, port_use
from issue_spec.limits import NS_PER_SECOND

# A record is one replication. With this many runs, its stretches stand in for several.
_FEWEST_FOR_INTERVALS = 100
_STRETCHES = 10


class _Head(NamedTuple):
    started_ns: int
    wall_ns: int
    status: str


def analyse_traces(recordings: Iterable[Recording], name: str | None) -> Analysis:
    """Read the traces once, in any order. They are grouped into workloads by their names."""
    reader = DetailReader(for_pictures=True)
    heads: defaultdict[str | None, list[_Head]] = defaultdict(list)
    names, nested = PortNames(), 0
    for trace, file, number in recordings:
        reader.read(
            names.renamed(trace), origin=f"{file}, run {number}" if file else f"run {number}"
        )
        heads[trace.name].append(_Head(trace.started_ns, trace.wall_ns, trace.status))
        nested += trace.inside is not None
    if not heads:
        raise InputError("there is no run to report on")
    reader.end_replication()
    for runs in heads.values():
        runs.sort()
    times = {workload: _in_stretches(runs) for workload, runs in heads.items()}
    measurement = Measurement(1, times, detail=reader.result())

    demand, ports = _demand(heads, measurement), {}
    for port, totals in measurement.detail.ports.items():
        fixed = PortModel(totals.slots, rates=tuple(totals.rates)) if totals.uniform else None
        overloaded = fixed is not None and demand.overloads(port, fixed)
        ports[port] = port_use(port, totals, measurement, demand, fixed, overloaded)
    [only_name] = heads if len(heads) == 1 else [None]
    title = only_name or name or "recorded runs"
    analysis = analyse(title, "recorded", measurement, ports)
    notes = list(analysis.notes)
    if analysis.wall.intervals:
        notes.append(f"The intervals take {_STRETCHES} stretches of the record to be independent.")
    if nested:
        notes.append(
            f"Counted as runs of their own: {counted(nested, 'run')} that started inside ops. To"
            " those ops their waits look like work. `fit` makes them part of the outer runs."
        )
    return replace(analysis, notes=tuple(notes))


def _in_stretches(runs: list[_Head]) -> dict[int, RunTimes]:
    count = _STRETCHES if len(runs) >= _FEWEST_FOR_INTERVALS else 1
    cuts = [n * len(runs) // count for n in range(count + 1)]
    stretches = [runs[begin:end] for begin, end in pairwise(cuts)]
    return {
        batch: RunTimes.of([run.wall_ns for run in stretch], [run.status for run in stretch])
        for batch, stretch in enumerate(stretches)
    }


def _demand(heads: Mapping[str | None, list[_Head]], measurement: Measurement) -> Demand:
    """The work that arrived from the first start to the last. A burst of runs is no stream."""
    count = sum(map(len, heads.values()))
    first = min(runs[0] for runs in heads.values())
    span_ns = max(runs[-1].started_ns for runs in heads.values()) - first.started_ns
    if not is_stream(count, span_ns, first.wall_ns):
        return Demand()
    seconds = span_ns / NS_PER_SECOND * count / (count - 1)
    return Demand.at_rates({name: len(runs) / seconds for name, runs in heads.items()}, measurement)
