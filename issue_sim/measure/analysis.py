"""From the sums of a measurement to the figures of an `Analysis`, with no conclusion yet."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from math import inf
from typing import Literal

import numpy as np

from issue_sim.backends import collected_rarely
from issue_sim.errors import InputError
from issue_sim.formatting import counted, duration, listed, percent
from issue_sim.measure.demand import Demand
from issue_sim.measure.detail import DAY, HOUR, WEEK, Detail, MeasuredPeriods, detail_of
from issue_sim.measure.estimates import Control
from issue_sim.measure.measurement import Measurement, run_times_of
from issue_sim.measure.run_times import PERCENTILES
from issue_sim.measure.tables import RunTable
from issue_sim.measure.tabulating import OpKey, OpTotals, Tabulator
from issue_sim.model import Ints, Model, PortModel, is_stream
from issue_sim.results import Analysis, OpUse, PortUse, Queue, RateUse, Runs, TimeOfPeriod
from issue_spec import Timing, Trace, critical_path
from issue_spec.limits import NS_PER_SECOND

_MOST_NAMED = 3
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_FEWEST_IN_WORST_STEP = 5  # runs
_NEARLY_WORST = 0.75
_STILL_RISING = 1.5
# A record is one replication. With this many runs, its stretches stand in for several.
_FEWEST_FOR_INTERVALS = 100
_STRETCHES = 10


def analyse_model(
    model: Model,
    detailed: Measurement,
    demand: Demand,
    seed: int,
    source: Literal["simulated", "rehearsed"] = "simulated",
    whole: tuple[Measurement, Control | None] | None = None,
) -> Analysis:
    """The analysis of a model's replications.

    The run times are those of the `whole`, if more were played than were measured in detail.
    """
    played, control = whole or (detailed, None)
    overloaded, period = demand.overloaded_ports(model, played), MeasuredPeriods.of(model)
    ports = {
        name: _port_use(name, detailed, demand, port, name in overloaded)
        for name, port in model.ports.items()
    }
    analysis = _analyse(model.name or "model", detailed, ports, played, control)
    if period and not overloaded:
        by_time = _by_time(detailed.detail, period)
        analysis = replace(analysis, period=period.length_ns / NS_PER_SECOND, by_time=by_time)
    return replace(
        analysis,
        source=source,
        notes=(*_about_chance(model, analysis, played), *analysis.notes),
        seed=seed,
        random=model.is_random or source == "rehearsed",
        # Too short a playing can still show an overload, since its empty start only flatters.
        unsupported=None if overloaded else model.why_unsteady(),
    )


def analyse_traces(traces: Iterable[tuple[Trace, str]], name: str | None) -> Analysis:
    """The analysis of recorded runs, in any order, each with the place where it can be found."""
    tabulator, count = Tabulator(paths=True, examples=True), 0
    with collected_rarely():
        for trace, origin in traces:
            tabulator.read_recorded(trace, origin)
            count += 1
    if not count:
        raise InputError("there is no run to report on")
    tables = tabulator.tables()
    run_times = run_times_of(tables, _stretches(tables.runs))
    measured = Measurement(1, run_times, detail=detail_of(tables, None))
    title = (tables.workloads[0] if len(tables.workloads) == 1 else None) or name or "recorded runs"
    analysis = _analyse(title, measured, _recorded_ports(tables.runs, measured), measured, None)
    notes = list(analysis.notes)
    if analysis.wall.intervals:
        notes.append(f"The intervals take {_STRETCHES} stretches of the record to be independent.")
    if nested := int(tables.runs.nested.sum()):
        notes.append(
            f"Counted as runs of their own: {counted(nested, 'run')} that started inside ops. To"
            " those ops their waits look like work. `fit` makes them part of the outer runs."
        )
    return replace(analysis, notes=tuple(notes))


def _stretches(runs: RunTable) -> Ints:
    """For each run, the stretch of its workload's runs in which it started."""
    order = np.lexsort((runs.wall_ns, runs.arrival_ns, runs.workload))
    counts = np.bincount(runs.workload)
    place = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    own = counts.repeat(counts)
    stretches = np.empty(len(order), np.int64)
    stretches[order] = np.where(own >= _FEWEST_FOR_INTERVALS, place * _STRETCHES // own, 0)
    return stretches


def _recorded_ports(runs: RunTable, measured: Measurement) -> dict[str, PortUse]:
    """A port has an offered load if runs kept arriving and its limits never changed."""
    order = np.lexsort((runs.wall_ns, runs.arrival_ns))
    order = order[~runs.nested[order]]  # A nested run starts when its op does, so it is no arrival.
    starts_ns, walls_ns, count = runs.arrival_ns[order], runs.wall_ns[order], len(order)
    demand, pile_up = Demand(), False
    if count and is_stream(count, span_ns := float(np.ptp(starts_ns)), walls_ns[0]):
        seconds = span_ns / NS_PER_SECOND * count / (count - 1)
        demand = Demand.at_rates({name: n / seconds for name, n in measured.runs.items()}, measured)
        # Runs that start as others end, as a stream's do, keep a port full without overloading it.
        ended = np.sort(starts_ns + walls_ns).searchsorted(starts_ns, "right")
        under_way = np.arange(count) - ended
        pile_up = under_way[count // 2 :].max() > under_way[: count // 2].max()
    ports = {}
    for name, totals in measured.detail.ports.items():
        slots = None if totals.last_sizes[-1] == inf else int(totals.last_sizes[-1])
        port = PortModel(slots, rates=tuple(totals.rates))
        is_full = demand.overloads(name, port)
        is_known = len(totals.sizes) == len(totals.last_sizes) == 1 and (pile_up or not is_full)
        own = demand if is_known else Demand()
        ports[name] = _port_use(name, measured, own, port, own.overloads(name, port))
    return ports


def by_workload(measured: Measurement, control: Control | None, *, steady: bool) -> dict[str, Runs]:
    """Each workload's own figures, if there are several."""
    names = sorted(filter(None, measured.runs)) if len(measured.runs) > 1 else []
    return {name: measured.of(name, control).figures(steady=steady) for name in names}


def by_tenant(measured: Measurement, control: Control | None, *, steady: bool) -> dict[str, Runs]:
    """Each tenant's own figures, over all workloads."""
    names = sorted({group.tenant for group in measured.run_times if group.tenant})
    return {name: measured.of(None, control, name).figures(steady=steady) for name in names}


def _analyse(
    name: str,
    detailed: Measurement,
    ports: Mapping[str, PortUse],
    played: Measurement,
    control: Control | None,
) -> Analysis:
    steady = not any(port.overloaded for port in ports.values())
    figures = played.of(None, control).figures(steady=steady)
    workloads = by_workload(played, control, steady=steady)
    detail, runs = detailed.detail, detailed.runs
    ops = [_op_use(key, op, runs[key.workload]) for key, op in detail.ops.items()]
    return Analysis(
        name=name,
        source="recorded",
        conclusion="",
        replications=played.replications,
        runs=figures.runs,
        wall=figures.wall,
        shares=figures.shares,
        shed=figures.shed,
        overloaded=not steady,
        workloads=workloads,
        tenants=by_tenant(played, control, steady=steady),
        ports=ports,
        ops=tuple(sorted(ops, key=lambda op: -op.on_path)),
        critical_path=tuple(critical_path(detail.examples[0].trace)),
        path_time=_path(detail.ops.values(), sum(runs.values())),
        journal_time=_seconds(sum(detail.closing_ns.values()), sum(runs.values())),
        journal_times={name: _seconds(detail.closing_ns.get(name, 0), runs[name]) for name in runs},
        nested_runs_wait=detail.nested_wait_ns > 0,
        notes=tuple(_about_failures(detail, sum(runs.values()))),
        histograms={name: played.of(name, control).all.histogram() for name in (None, *workloads)},
        examples=detail.examples,
        load=detail.load,
    )


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _seconds(total_ns: float, count: float) -> float:
    """The mean of so many times."""
    return _ratio(total_ns, count) / NS_PER_SECOND


def _path(ops: Iterable[OpTotals], runs: int) -> Timing:
    """What these ops add to the mean run's critical path."""
    each = [(op.path_held_ns, op.path_queue_ns, op.path_run_ns, op.path_backoff_ns) for op in ops]
    return Timing(0.0, *(_seconds(sum(stage), runs) for stage in zip(*each, strict=True)))


def _op_use(key: OpKey, op: OpTotals, runs: int) -> OpUse:
    path = _path([op], runs)
    return OpUse(
        key.workload,
        f"{key.inner}: {key.label}" if key.inner else key.label,
        key.port,
        critical=op.critical_runs / runs,
        on_path=path.held + path.queue + path.run + path.backoff,
        run=_seconds(op.run_ns, op.ops),
        queue=_seconds(op.queue_ns, op.ops),
        nested=key.inner is not None,
        path=path,
        work=_seconds(op.slot_ns, runs),
        owner=key.inner or key.workload,
        own_label=key.label,
        refused=op.refused > 0,
    )


def _port_use(
    name: str, detailed: Measurement, demand: Demand, port: PortModel, overloaded: bool
) -> PortUse:
    totals = detailed.detail.ports[name]
    for_rates_ns = max(0.0, totals.wait_ns - totals.slot_wait_ns - totals.other_wait_ns)
    # Work goes on in slots that a port has given up.
    utilization = min(1.0, _ratio(totals.busy_area, totals.size_area))
    return PortUse(
        slots=port.slots,
        utilization=utilization if totals.size_area < inf else None,
        offered_load=demand.on_slots(name, port),
        busy=detailed.busy(name),
        peak=detailed.peak(name),
        waiting=_ratio(totals.queue_area, detailed.detail.measured_ns),
        queue=Queue(
            mean=_seconds(totals.wait_ns, totals.ops),
            for_slots=_seconds(totals.slot_wait_ns, totals.ops),
            for_rates=_seconds(for_rates_ns, totals.ops),
            for_other=_seconds(totals.other_wait_ns, totals.ops),
            other=" or ".join(sorted(totals.other_causes)) if totals.other_wait_ns else None,
        ),
        rates=tuple(
            RateUse(
                limit=rate.limit,
                per=rate.per_ns / NS_PER_SECOND,
                unit=rate.unit,
                utilization=_ratio(use.charged, use.allowed),
                offered_load=demand.on_rate(name, rate),
                wait=_seconds(use.wait_ns, totals.ops),
            )
            for rate, use in totals.rates.items()
        ),
        overloaded=overloaded,
        slot=port.slot,
    )


def time_of_period(seconds: float, period: float) -> str:
    """`09:00` of a day, `Mon 09:00` of a week, or how far into any other period."""
    if period not in (DAY, WEEK):
        return duration(seconds)
    hours = round(seconds / HOUR)
    return f"{hours:02}:00" if period == DAY else f"{_DAYS[hours // 24 % 7]} {hours % 24:02}:00"


def _by_time(detail: Detail, period: MeasuredPeriods) -> tuple[TimeOfPeriod, ...]:
    """A row for each step in which runs arrived."""
    seconds, steps = period.length_ns / NS_PER_SECOND, sorted(detail.by_time.items())
    runs = sum(times.count for _, (times, _) in steps)
    waits = {step: _seconds(wait_ns, times.count) for step, (times, wait_ns) in steps}
    sure = {step: waits[step] for step, (times, _) in steps if times.count >= _FEWEST_IN_WORST_STEP}
    worst, rows = _worst(sure, period.steps), []
    for step, (times, _) in steps:
        begin, end = (seconds * edge / period.steps for edge in (step, step + 1))
        name = time_of_period(begin, seconds)
        figures = times.count / runs, times.mean, times.quantile(0.95), waits[step]
        rows.append(TimeOfPeriod(name, begin, end, *figures, step in worst))
    return tuple(rows)


def _worst(waits: dict[int, float], steps: int) -> set[int]:
    """The steps around the longest wait that are nearly as bad, unless most steps are."""
    if not any(waits.values()):
        return set()
    peak = max(waits, key=waits.__getitem__)
    worst = {peak}
    for direction in (1, -1):
        step = (peak + direction) % steps
        while step not in worst and waits.get(step, 0) >= _NEARLY_WORST * waits[peak]:
            worst.add(step)
            step = (step + direction) % steps
    return worst if len(worst) < len(waits) and 2 * len(worst) <= steps else set()


def _about_chance(model: Model, analysis: Analysis, played: Measurement) -> Iterator[str]:
    """Why the figures are less sure than they look."""
    times, intervals = played.of(), analysis.wall.intervals
    thin = [
        name
        for name, share in PERCENTILES.items()
        if not times.has_tail(share) or inf in intervals.get(name, ())
    ]
    if thin and times.several and not analysis.overloaded:
        yield f"Too few slow runs were played to bound the {listed(thin)}: raise --replications."
    if played.trend.rises(_STILL_RISING) and not analysis.overloaded:
        yield (
            "Run times were still rising when the arrivals ended, so the long-run figures are"
            " likely worse. Raise `runs` and `warmup`."
        )
    if model.is_random and played.replications == 1:
        yield "One replication gives no intervals, and another seed will give other figures."


def _about_failures(detail: Detail, runs: int) -> Iterator[str]:
    """Which ops fail the runs."""
    failing = {key: op for key, op in detail.ops.items() if op.failed_runs}
    is_ambiguous = len({key.label for key in failing}) < len(failing)
    failed, causes = sum(op.failed_runs for op in failing.values()), []
    for key, op in sorted(failing.items(), key=lambda item: (-item[1].failed_runs, str(item[0]))):
        cause = f"{key.workload}: {key.label}" if is_ambiguous else key.label
        if len(failing) > 1:
            cause += f" ({percent(op.failed_runs / failed)} of the failed runs)"
        causes.append(f"{cause}, which its port refused" if op.refused else cause)
    if others := causes[_MOST_NAMED:]:
        causes[_MOST_NAMED:] = [counted(len(others), "other op")]
    if causes:
        yield f"{'Runs fail' if runs > 1 else 'The run fails'} at {listed(causes)}."
