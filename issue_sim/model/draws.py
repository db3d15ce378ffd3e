"""From a model and a seed to a script.

What is drawn, and in which order, depends on neither a port's size nor an op's `scale`. So
candidates that differ only in those are compared on the same work.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice, repeat
from operator import add, attrgetter

import msgspec

from issue_sim.model.distributions import is_fixed
from issue_sim.model.limits import MAX_COUNT
from issue_sim.model.parts import Arrivals, EffectModel, Model, OpModel, PortModel, WorkloadModel
from issue_sim.model.script import (
    Effect,
    OpScript,
    PortScript,
    RunScript,
    Script,
    Try,
    Work,
    Workload,
)
from issue_sim.model.streams import Streams

Drawn = OpScript | list[OpScript]  # for one op, or for each child of a fan-out


def draw(model: Model, seed: int = 0, replication: int = 0) -> Script:
    """One replication. Its runs are drawn as they are read, and can be read once."""
    runs = [
        map(
            RunScript,
            _arrival_times(each.arrivals, Streams(seed, replication, index, 0)),
            _settings(each, Streams(seed, replication, index, 1)),
            _graphs(each, model.ports, Streams(seed, replication, index, 2)),
        )
        for index, each in enumerate(model.workloads)
    ]
    ports = {name: PortScript(port.slots, port.rates) for name, port in model.ports.items()}
    return Script(ports, heapq.merge(*runs, key=attrgetter("arrival_ns")))


def _arrival_times(arrivals: Arrivals, streams: Streams) -> Iterator[int]:
    if arrivals.gap_ns is None:
        return iter(arrivals.at_ns)
    first_ns = None if arrivals.poisson else arrivals.at_ns[0]
    times = accumulate(streams.wholes(arrivals.gap_ns), initial=first_ns)
    return islice(times, arrivals.runs)


def _settings(each: WorkloadModel, streams: Streams) -> Iterator[Workload]:
    if is_fixed(each.abort_at_ns) and is_fixed(each.pause_for_ns):
        return repeat(each.workload)
    aborts = repeat(None) if each.abort_at_ns is None else streams.wholes(each.abort_at_ns)
    return (
        replace(each.workload, abort_at_ns=abort_at_ns, pause_for_ns=pause_for_ns)
        for abort_at_ns, pause_for_ns in zip(
            aborts, streams.wholes(each.pause_for_ns), strict=False
        )
    )


def _graphs(
    each: WorkloadModel, ports: Mapping[str, PortModel], streams: Streams
) -> Iterator[Sequence[Drawn]]:
    """Each run's ops. All runs share what is fixed, which is often the whole list."""
    overheads = {name: port.overhead_ns for name, port in ports.items() if port.overhead_ns}
    if not overheads and not each.elaborate:
        return repeat(each.bare_ns)

    fixed: list[Drawn] = list(each.bare_ns)
    elaborate = set(each.elaborate)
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
        scripts = _drawn_for(op, ports[op.port], streams)
        if op.is_random or not is_fixed(ports[op.port].overhead_ns):
            drawn[ordinal] = scripts
        else:
            fixed[ordinal] = next(scripts)
    return _filled(fixed, drawn) if drawn else repeat(fixed)


def _filled(fixed: list[Drawn], drawn: Mapping[int, Iterator[Drawn]]) -> Iterator[list[Drawn]]:
    while True:
        ops = fixed.copy()
        for ordinal, scripts in drawn.items():
            ops[ordinal] = next(scripts)
        yield ops


def _drawn_for(op: OpModel, port: PortModel, streams: Streams) -> Iterator[Drawn]:
    works = _times if op.only_takes_time else _works
    if op.count is None:
        return works(op, port, streams)
    counts = streams.wholes(op.count, MAX_COUNT)
    if not op.weights:
        children: Iterator[OpScript] = works(op, port, streams)
        return (list(islice(children, count)) for count in counts)
    weighted = (msgspec.structs.replace(op, weights=(weight,)) for weight in op.weights)
    places: list[Iterator[OpScript]] = [works(each, port, streams) for each in weighted]
    return ([next(place) for place in islice(cycle(places), count)] for count in counts)


def _times(op: OpModel, port: PortModel, streams: Streams) -> Iterator[int]:
    times = streams.wholes(op.duration_ns)
    if (factor := op.scale * op.weight) != 1:
        times = (round(time * factor) for time in times)
    return map(add, times, streams.wholes(port.overhead_ns)) if port.overhead_ns else times


def _works(op: OpModel, port: PortModel, streams: Streams) -> Iterator[Work]:
    each = [_effect(effect, streams) for effect in op.effects]
    effects = zip(*each, strict=False) if each else repeat(())
    return map(Work, _tries(op, port, streams), effects, repeat(op.pauses), _spends(op, streams))


def _tries(op: OpModel, port: PortModel, streams: Streams) -> Iterator[Sequence[Try]]:
    """The attempts of one op after another, each up to the one that is sure to be its last."""
    durations, overheads = streams.wholes(op.duration_ns), streams.wholes(port.overhead_ns)
    failures = None if op.fails_after_ns is None else streams.wholes(op.fails_after_ns)
    chances, jitters = streams.fractions(0 < op.fails < 1), streams.fractions(op.jitters)
    finals = streams.fractions(0 < op.not_retried < 1)
    hangs = streams.fractions(0 < op.times_out < 1)
    varies = op.is_random or not is_fixed(port.overhead_ns)
    attempts = op.terms.retry.attempts if op.terms.retry and varies else 1
    timeout_ns = op.terms.timeout_ns or float("inf")
    doomed = any(effect.fails == "prepare" for effect in op.effects)
    while True:
        tries = []
        for _ in range(attempts):
            duration_ns, overhead_ns = next(durations), next(overheads)
            if op.weights:
                duration_ns = round(duration_ns * op.weight)
            fails = next(chances) < op.fails
            scaled_ns = duration_ns if op.scale == 1 else round(duration_ns * op.scale)
            if fails and failures:
                scaled_ns = next(failures)
            if next(hangs) < op.times_out:
                duration_ns = scaled_ns = op.terms.timeout_ns or 0
            retryable = next(finals) >= op.not_retried
            tries.append(Try(scaled_ns + overhead_ns, fails, next(jitters), retryable))
            # An op that is made faster must use up the same draws, so the unscaled time decides.
            if not (fails or doomed or duration_ns + overhead_ns >= timeout_ns):
                break
        yield tries


def _effect(effect: EffectModel, streams: Streams) -> Iterator[Effect]:
    chances = streams.fractions(effect.chance < 1)
    effects = map(
        Effect,
        streams.wholes(effect.prepare_ns),
        streams.wholes(effect.commit_ns),
        streams.wholes(effect.compensate_ns),
        (effect.fails if chance < effect.chance else None for chance in chances),
    )
    return effects if effect.is_random else repeat(next(effects))


def _spends(op: OpModel, streams: Streams) -> Iterator[Mapping[str, float] | None]:
    if not op.spend:
        return repeat(None)
    units = op.spend
    amounts = zip(*map(streams.amounts, units.values()), strict=False)
    spends = (dict(zip(units, drawn, strict=True)) for drawn in amounts)
    return repeat(next(spends)) if all(map(is_fixed, units.values())) else spends
