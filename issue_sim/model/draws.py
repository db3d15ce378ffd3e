"""From a model and a seed to a script.

What is drawn, and in which order, depends on neither a port's size nor an op's `scale`. So
candidates that differ only in those are compared on the same work.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, cycle, islice, repeat
from operator import add, attrgetter
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from issue_sim.model.arrivals import Arrival
from issue_sim.model.distributions import Whole, is_fixed
from issue_sim.model.flattening import flattened
from issue_sim.model.limits import MAX_COUNT, MAX_DURATION_NS
from issue_sim.model.parts import EffectModel, Model, OpModel, PortModel, Tenant, WorkloadModel
from issue_sim.model.script import (
    Effect,
    InnerRuns,
    OpScript,
    PortScript,
    RunScript,
    Script,
    Try,
    Work,
)
from issue_sim.model.streams import Streams
from issue_spec.limits import RetryPolicy

if TYPE_CHECKING:
    from issue_sim.model.streams import Values

Drawn = OpScript | list[OpScript]  # for one op, or for each child of a fan-out


def draw(model: Model, seed: int = 0, replication: int = 0, *, flat: bool = False) -> Script:
    """One replication. Its runs are drawn as they are read, and can be read once.

    A `flat` one tells only when and how each run ends, and is for a model that never sheds.
    """
    runs = [_first_runs(model, seed, replication, n, flat) for n in range(len(model.workloads))]
    return Script(port_scripts(model), heapq.merge(*runs, key=attrgetter("arrival_ns")))


def port_scripts(model: Model) -> dict[str, PortScript]:
    """The ports of any replication."""
    return {
        name: PortScript(*[getattr(port, key) for key in PortScript._fields])
        for name, port in model.ports.items()
    }


def arrival_times(model: Model, seed: int, replication: int, workload: int) -> "Values":
    """When the runs of the workload with this index arrive, without drawing their ops."""
    return model.workloads[workload].arrivals.times(*_for_arrivals(seed, replication, workload))


def _for_arrivals(seed: int, replication: int, workload: int) -> tuple[Streams, Streams]:
    return Streams(seed, replication, workload, 0), Streams(seed, replication)


def _first_runs(
    model: Model, seed: int, replication: int, index: int, flat: bool
) -> Iterator[RunScript]:
    """Those that wait for no other run to end."""
    runs = partial(_runs, model, seed, replication, index, flat)
    if concurrent := model.workloads[index].arrivals.concurrent:
        rest = _RestOfLoop(runs, concurrent)
        return (run._replace(then=rest) for run in islice(runs(), concurrent))
    return runs()


@dataclass(frozen=True, slots=True)
class _RestOfLoop:
    """Drawn again for each reader, so that a script can be played more than once."""

    runs: Callable[[], Iterator[RunScript]]
    concurrent: int

    def __iter__(self) -> Iterator[RunScript]:
        return islice(self.runs(), self.concurrent, None)


def _runs(model: Model, seed: int, replication: int, index: int, flat: bool) -> Iterator[RunScript]:
    each = model.workloads[index]
    arrivals = each.arrivals.draw(*_for_arrivals(seed, replication, index))
    runs = _drawn_runs(model, each, Streams(seed, replication, index), arrivals)
    return flattened(each, runs) if flat else runs


def _drawn_runs(
    model: Model, each: WorkloadModel, streams: Streams, arrivals: Iterable[Arrival]
) -> Iterator[RunScript]:
    settings, work, whole, keys = map(streams.part, (1, 2, 3, 4))
    aborts = repeat(None) if each.abort_at_ns is None else settings.wholes(each.abort_at_ns)
    pauses, tenants = settings.wholes(each.pause_for_ns), _tenants(each.tenants, keys)
    graphs, workload = _graphs(model, each, work, whole), each.workload
    for at_ns, warmup in arrivals:
        ops, abort_ns, pause_ns = next(graphs), next(aborts), next(pauses)
        yield RunScript(at_ns, workload, ops, abort_ns, pause_ns, warmup, None, *next(tenants))


def _tenants(
    tenants: Sequence[Tenant], streams: Streams
) -> Iterator[tuple[str, str] | tuple[None, None]]:
    """Each run's tenant and key."""
    if not tenants:
        return repeat((None, None))
    bounds = list(accumulate(tenant.share for tenant in tenants[:-1]))
    picks = streams.fractions(sum(tenant.keys for tenant in tenants) > 1)
    picked = (tenants[bisect_right(bounds, pick)] for pick in picks)
    return (
        (name, name if keys == 1 else f"{name}[{int(next(picks) * keys)}]")
        for name, _, keys in picked
    )


@dataclass(slots=True)
class _Run:
    """What holds for the whole of the run that is being drawn.

    `recorded_ns` is what its sample says about the op or the child that is being drawn.
    """

    scale: float = 1.0
    recorded_ns: int | None = None
    sample: Mapping[int, int | tuple[int, ...]] = field(default_factory=dict)

    def scaled(self, duration_ns: float) -> int:
        return min(round(duration_ns * self.scale), MAX_DURATION_NS)


def _graphs(
    model: Model, each: WorkloadModel, streams: Streams, whole: Streams
) -> Iterator[Sequence[Drawn]]:
    """Each run's ops. All runs share what is fixed, which is often the whole list."""
    ports = model.ports
    overheads = {name: port.overhead_ns for name, port in ports.items() if port.overhead_ns}
    run = _Run() if each.samples or each.scale != 1 else None
    if not (overheads or each.elaborate or run):
        return repeat(each.bare_ns)

    fixed: list[Drawn] = list(each.bare_ns)
    elaborate = set(range(len(fixed)) if run else each.elaborate)
    if overheads:
        for ordinal, port in enumerate(each.workload.ports):
            overhead_ns = overheads.get(port, 0)
            if isinstance(overhead_ns, int):
                fixed[ordinal] = each.bare_ns[ordinal] + overhead_ns
            else:
                elaborate.add(ordinal)
    drawn: dict[int, Iterator[Drawn]] = {}
    for ordinal in sorted(elaborate):
        op = each.ops[ordinal]
        own = streams.part(op.label) if model.draws_by_op else streams
        scripts = _drawn_for(op, ordinal, _Source(model, each, ports[op.port], own, run))
        undone = each.workload.undo and (op.effects or op.undo)
        if run or undone or _varies(op, ports[op.port]):
            drawn[ordinal] = scripts
        else:
            fixed[ordinal] = next(scripts)
    graphs = _filled(fixed, drawn) if drawn else repeat(fixed)
    return _as_wholes(graphs, run, each, whole) if run else graphs


def _varies(op: OpModel, port: PortModel) -> bool:
    return op.is_random or op.inner is not None or not is_fixed(port.overhead_ns)


def _filled(fixed: list[Drawn], drawn: Mapping[int, Iterator[Drawn]]) -> Iterator[list[Drawn]]:
    while True:
        ops = fixed.copy()
        for ordinal, scripts in drawn.items():
            ops[ordinal] = next(scripts)
        yield ops


def _as_wholes(
    graphs: Iterator[list[Drawn]], run: _Run, each: WorkloadModel, streams: Streams
) -> Iterator[list[Drawn]]:
    """Draw each run's scale and sample before its ops, which read them from `run`."""
    picks = streams.fractions(len(each.samples) > 1)
    for run.scale in streams.amounts(each.scale):
        if each.samples:
            run.sample = each.samples[int(next(picks) * len(each.samples))]
        yield next(graphs)


class _Source(NamedTuple):
    """What an op's draws depend on. There is no `run` if all runs are drawn alike."""

    model: Model
    workload: WorkloadModel
    port: PortModel
    streams: Streams
    run: _Run | None


def _drawn_for(op: OpModel, ordinal: int, source: _Source) -> Iterator[Drawn]:
    works = _times if op.only_takes_time else _works
    if source.run:
        return _sampled(op, ordinal, source, source.run)
    if op.count is None:
        return works(op, source)
    counts = source.streams.wholes(op.count, MAX_COUNT)
    if not op.weights:
        children: Iterator[OpScript] = works(op, source)
        return (list(islice(children, count)) for count in counts)
    places = _by_weight(op, source)
    return ([next(place) for place in islice(cycle(places), count)] for count in counts)


def _by_weight(op: OpModel, source: _Source) -> list[Iterator[OpScript]]:
    works = _times if op.only_takes_time else _works
    weighted = [msgspec.structs.replace(op, weights=(weight,)) for weight in op.weights]
    return [works(each, source) for each in weighted or [op]]


def _sampled(op: OpModel, ordinal: int, source: _Source, run: _Run) -> Iterator[Drawn]:
    places = _by_weight(op, source)
    for count in source.streams.wholes(1 if op.count is None else op.count, MAX_COUNT):
        recorded = run.sample.get(ordinal)
        times = recorded if isinstance(recorded, tuple) else repeat(recorded, count)
        scripts = []
        for place, run.recorded_ns in zip(cycle(places), times):
            scripts.append(next(place))
        yield scripts[0] if op.count is None else scripts


def _durations(op: OpModel, source: _Source, factor: float) -> Iterator[int]:
    """The times of one attempt's work after another, each multiplied by `factor`."""
    times, run = source.streams.wholes(op.duration_ns), source.run
    weight = op.weight
    if run:
        return (
            run.scaled(factor * (time * weight if run.recorded_ns is None else run.recorded_ns))
            for time in times
        )
    factor *= weight
    return times if factor == 1 else (round(time * factor) for time in times)


def _times(op: OpModel, source: _Source) -> Iterator[int]:
    times, overhead_ns = _durations(op, source, op.scale), source.port.overhead_ns
    return map(add, times, source.streams.wholes(overhead_ns)) if overhead_ns else times


def _works(op: OpModel, source: _Source) -> Iterator[OpScript]:
    drawn = _tries(op, source)
    if not (op.effects or op.undo or op.spend or op.pauses or op.when < 1):
        return (tries if isinstance(tries, int) else Work(tries) for tries in drawn)
    in_full = ([Try(tries)] if isinstance(tries, int) else tries for tries in drawn)
    each = [_effect(effect, source) for effect in op.effects]
    effects = zip(*each, strict=False) if each else repeat(())
    wanted = (chance < op.when for chance in source.streams.fractions(0 < op.when < 1))
    undos = _effect(op.undo, source) if op.undo else repeat(Effect())
    spends = _spends(op, source.streams)
    return map(Work, in_full, effects, repeat(op.pauses), spends, wanted, undos)


def _tries(op: OpModel, source: _Source) -> Iterator[int | list[Try]]:
    """The attempts of one op after another, each up to the one that is sure to be its last.

    A bare number stands for one attempt that only takes that long, as most of a flaky op's do.
    """
    _, workload, port, streams, run = source
    durations, overheads = _durations(op, source, 1), streams.wholes(port.overhead_ns)
    failures = None if op.fails_after_ns is None else streams.wholes(op.fails_after_ns)
    chances, jitters = streams.fractions(0 < op.fails < 1), streams.fractions(op.jitters)
    finals = streams.fractions(0 < op.not_retried < 1)
    hangs = streams.fractions(0 < op.times_out < 1)
    items, inners = _scaled(op.per_item_ns, source), _inner_runs(op, source)
    attempts = workload.most_attempts(op) if _varies(op, port) else 1
    timeout_ns = op.terms.timeout_ns or float("inf")
    # Whether an attempt may fail for a reason that is not drawn here.
    may_fail = op.inner or any(effect.fails == "prepare" for effect in op.effects)
    if op.terms.timeout_ns and (port.slowdown or op.terms.batch):
        may_fail = True
    draws_more = op.times_out or op.not_retried or op.jitters or op.per_item_ns
    is_brief = not (draws_more or may_fail or op.terms.timeout_ns)
    while True:
        tries: list[Try] = []
        while len(tries) < attempts:
            duration_ns, overhead_ns = next(durations), next(overheads)
            fails = next(chances) < op.fails
            scaled_ns = duration_ns if op.scale == 1 else round(duration_ns * op.scale)
            if is_brief and not (fails or tries):
                break
            if fails and failures:
                scaled_ns = run.scaled(next(failures)) if run else next(failures)
            if next(hangs) < op.times_out:
                duration_ns = scaled_ns = op.terms.timeout_ns or 0
                if port.slowdown:
                    scaled_ns = MAX_DURATION_NS
            retryable = next(finals) >= op.not_retried
            jitter, item_ns = next(jitters), round(next(items) * op.scale)
            tries.append(
                Try(scaled_ns + overhead_ns, fails, jitter, retryable, item_ns, next(inners))
            )
            # An op that is made faster must use up the same draws, so the unscaled time decides.
            if not (fails or may_fail or duration_ns + overhead_ns >= timeout_ns):
                break
        yield tries or scaled_ns + overhead_ns


def _inner_runs(op: OpModel, source: _Source) -> Iterator[InnerRuns | None]:
    if op.inner is None:
        return repeat(None)
    names, turns, window, ordered, tolerant = op.inner
    model, streams = source.model, source.streams.part(op.label)
    each = [
        _drawn_runs(model, model.inner[name], streams.part(index), repeat((0, False)))
        for index, name in enumerate(names)
    ]
    return (
        InnerRuns([next(runs) for _ in range(count) for runs in each], window, ordered, tolerant)
        for count in source.streams.wholes(turns, MAX_COUNT)
    )


def _scaled(quantity: Whole, source: _Source) -> Iterator[int]:
    times = source.streams.wholes(quantity)
    return map(source.run.scaled, times) if source.run else times


def _effect(effect: EffectModel, source: _Source) -> Iterator[Effect]:
    chances = source.streams.fractions(effect.chance < 1)
    effects = map(
        Effect,
        _scaled(effect.prepare_ns, source),
        _scaled(effect.commit_ns, source),
        _scaled(effect.compensate_ns, source),
        (effect.fails if chance < effect.chance else None for chance in chances),
    )
    undo = source.workload.workload.undo
    if undo and undo.retry:
        return _with_retries(effects, undo.retry, undo.timeout_ns, source.streams)
    return effects if source.run or effect.is_random else repeat(next(effects))


def _with_retries(
    effects: Iterator[Effect], retry: RetryPolicy, timeout_ns: int | None, streams: Streams
) -> Iterator[Effect]:
    """Each further call of a compensation goes as the first call of another draw would."""
    jitters = streams.fractions(retry.jitter > 0)
    for effect in effects:
        calls: list[Try] = []
        for drawn in chain([effect], islice(effects, retry.attempts - 1)):
            calls.append(call := drawn.call("compensate")._replace(jitter=next(jitters)))
            if not call.fails and (timeout_ns is None or call.duration_ns < timeout_ns):
                break
        yield effect._replace(compensations=calls)


def _spends(op: OpModel, streams: Streams) -> Iterator[Mapping[str, float] | None]:
    if not op.spend:
        return repeat(None)
    units = op.spend
    amounts = zip(*map(streams.amounts, units.values()), strict=False)
    spends = (dict(zip(units, drawn, strict=True)) for drawn in amounts)
    return repeat(next(spends)) if all(map(is_fixed, units.values())) else spends
