"""From a workload and a stream of random numbers to its runs, a block of them at a time.

Each quantity of each op has a stream of its own, in which each run, child and attempt has its
position. So no draw depends on a port's size, on another op, or on how many runs are played.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from issue_sim.errors import MAX_DURATION_NS
from issue_sim.model import schema
from issue_sim.model.distributions import Amount, Count, Duration, Floats, Ints, RandomStream
from issue_sim.model.ports import PortModel
from issue_sim.model.script import Effect, InnerRuns, OpScript, RunScript, Try, Work, from_columns
from issue_sim.model.workloads import OpModel, WorkloadModel

_OPS_IN_A_BLOCK, _RUNS_IN_A_BLOCK = 8_192, 2_048
_MOST_DRAWN_APART = 100  # bare ops
_FIRST_INNER_BLOCK = 8  # runs

Drawn = OpScript | list[OpScript]  # for one op, or for each child of a fan-out
Columns = dict[str, Any]  # by the name of a field, its value for each run or item


class Source(NamedTuple):
    """What a workload's draws depend on. Of the ports, only overheads and slowing matter."""

    workload: WorkloadModel
    ports: Mapping[str, PortModel]
    inner: Mapping[str, WorkloadModel]
    stream: RandomStream


@dataclass(frozen=True, slots=True)
class _Replication:
    """The runs that arrive at these times, past those `skipped`. Each reader draws them anew."""

    source: Source
    times_ns: Any
    warmup: int
    skipped: int = 0

    def __iter__(self) -> Iterator[RunScript]:
        draws, times_ns = _Runs(self.source), self.times_ns
        warmups = chain(repeat(True, self.warmup), repeat(False))
        blocks = (times_ns[n : n + draws.block] for n in range(0, len(times_ns), draws.block))
        runs = chain.from_iterable(draws.next(each.tolist(), warmups) for each in blocks)
        return islice(runs, self.skipped, None) if self.skipped else runs


def first_runs(source: Source, times_ns: Any, warmup: int) -> Iterator[RunScript]:
    """The runs that arrive at these times and wait for no other to end, drawn as they are read."""
    runs = iter(_Replication(source, times_ns, warmup))
    if concurrent := source.workload.arrivals.concurrent:
        rest = _Replication(source, times_ns, warmup, concurrent)
        return (run._replace(then=rest) for run in islice(runs, concurrent))
    return runs


def _inner_runs(source: Source) -> Iterator[RunScript]:
    """As many as are read."""
    draws, size = _Runs(source), _FIRST_INNER_BLOCK
    while True:
        size = min(size, draws.block)
        yield from draws.next([0] * size, repeat(False))
        size *= 4


class _Block(NamedTuple):
    """So many runs from the `first` on, with each one's scale and sample if it has such things."""

    first: int
    size: int
    scales: Floats | None = None
    samples: Sequence[Mapping[int, list[int]]] = ()


class _Runs:
    """The runs of one workload in one replication, in order."""

    def __init__(self, source: Source) -> None:
        each = source.workload
        self.block = max(1, int(_OPS_IN_A_BLOCK / max(each.ops_per_run, len(each.ops))))
        self.block = min(self.block, _RUNS_IN_A_BLOCK)
        self._source = source
        self._drawn = 0
        self._fixed: list[Drawn] = [0] * len(each.ops)  # All runs share what never varies.
        self._varying: list[_Family] = []
        for key, ordinals in _families(source):
            family = _Family(source._replace(stream=source.stream.part("op", key)), ordinals)
            if family.varies:
                self._varying.append(family)
                continue
            for ordinal, script in zip(ordinals, family.next(_Block(0, 1)), strict=True):
                self._fixed[ordinal] = script

    def next(self, arrivals_ns: list[int], warmups: Iterator[bool]) -> Iterator[RunScript]:
        each, first, size = self._source.workload, self._drawn, len(arrivals_ns)
        settings, stream = each.settings, self._source.stream.at(first)
        self._drawn += size
        picks = stream.part("sample").uniform(size).tolist() if each.samples else []
        samples = [each.samples[int(pick * len(each.samples))] for pick in picks]
        scales = settings.scale.draw(stream.part("scale"), size) if settings.scale else None
        columns = _tenants(each.tenants, stream, size) if settings.tenants else {}
        for key, time in (("abort_at_ns", settings.abort_at), ("pause_for_ns", settings.pause_for)):
            if time:
                columns[key] = time.draw_whole(stream.part(key), size).tolist()
        return from_columns(
            RunScript,
            arrival_ns=arrivals_ns,
            workload=repeat(each.workload),
            ops=self._ops(_Block(first, size, scales, samples)),
            warmup=warmups,
            as_recorded=repeat(bool(settings.as_recorded)),
            **columns,
        )

    def _ops(self, block: _Block) -> Iterable[Sequence[Drawn]]:
        if not self._varying:
            return repeat(self._fixed)
        columns: list[Iterable[Drawn]] = list(map(repeat, self._fixed))
        for family in self._varying:
            scripts, width = family.next(block), len(family.ordinals)
            for place, ordinal in enumerate(family.ordinals):
                columns[ordinal] = scripts[place::width]
        return zip(*columns, strict=False)


def _families(source: Source) -> Iterator[tuple[Hashable, list[int]]]:
    """Bare ops draw a random overhead each by itself, as other ops do, unless they are many."""
    ops = source.workload.ops
    for key, ordinals in source.workload.families.items():
        first = ops[ordinals[0]]
        draws = first.is_bare and not source.ports[first.port].overhead.is_fixed
        if draws and len(ordinals) <= _MOST_DRAWN_APART:
            yield from ((ops[ordinal].label, [ordinal]) for ordinal in ordinals)
        else:
            yield key, ordinals


def _tenants(tenants: Mapping[str, schema.Tenant], stream: RandomStream, size: int) -> Columns:
    """Each run's tenant and key."""
    bounds = np.cumsum([tenant.share for tenant in tenants.values()])
    picks = (bounds[:-1] / bounds[-1]).searchsorted(stream.part("tenant").uniform(size), "right")
    names = np.array(list(tenants), object)[picks].tolist()
    keys = [
        name if tenants[name].keys == 1 else f"{name}[{int(chance * tenants[name].keys)}]"
        for name, chance in zip(names, stream.part("key").uniform(size).tolist(), strict=True)
    ]
    return {"tenant": names, "key": keys}


class _Family:
    """Ops that differ only in their deps and in factors on their time. `op` stands for them all."""

    def __init__(self, source: Source, ordinals: list[int]) -> None:
        each = source.workload
        ops = [each.ops[ordinal] for ordinal in ordinals]
        self.source, self.ordinals = source, ordinals
        self.op = op = ops[0]
        self.port = source.ports[op.port]
        self._scales = np.array([op.scale for op in ops])
        self._weights = np.array(list(map(_weight, ops)), float)
        is_undone = each.workload.undo and (op.effects or op.undo)
        by_run = each.samples or each.settings.scale or op.run or is_undone
        self.varies = bool(by_run or op.is_random or not self.port.overhead.is_fixed)
        self.redraws = self.varies and each.most_attempts(op) > 1
        self.inner_runs = self.inner_streams(source.stream)
        self._drawn = 0

    def inner_streams(self, stream: RandomStream) -> list[Iterator[RunScript]]:
        """The runs of each workload that the op runs."""
        _, ports, inner, _ = self.source
        parts = ((inner[name], stream.part("run", n)) for n, name in enumerate(self.op.run))
        return [_inner_runs(Source(each, ports, inner, own)) for each, own in parts]

    def next(self, block: _Block) -> Sequence[Drawn]:
        """The script of each op in the block's first run, then in its second, and so on."""
        op, width = self.op, len(self.ordinals)
        stream = self.source.stream.part("count").at(block.first * width)
        counts = (op.count or Count(1)).draw_whole(stream, block.size * width)
        recorded_ns: list[float] = []
        for place, times in enumerate(each.get(n) for each in block.samples for n in self.ordinals):
            counts[place] = counts[place] if times is None else len(times)
            recorded_ns += times or [np.nan] * counts[place]
        runs, members = np.divmod(np.arange(len(counts)).repeat(counts), width)
        weights, ends = self._weights[members], counts.cumsum()
        if op.count and op.weights:
            child = np.arange(ends[-1]) - (ends - counts).repeat(counts)
            weights *= np.array(op.weights)[child % len(op.weights)]
        run_scales = 1.0 if block.scales is None else block.scales[runs]
        scales = self._scales[members] * run_scales
        scripts = _Items(self, self._drawn, weights, scales, run_scales, recorded_ns).scripts()
        self._drawn += len(scripts)
        if not op.count:
            return scripts
        bounds = ends.tolist()
        return list(map(scripts.__getitem__, map(slice, [0, *bounds], bounds)))


def _weight(op: OpModel) -> float:
    """A fixed duration counts as one more factor, so that bare ops of any length are one family."""
    return (op.duration.mean if op.duration.is_fixed else 1) * (1 if op.count else op.weight)


@dataclass
class _Items:
    """What a family draws for one block. An *item* is one op in one run, or one of its children.

    A time in `recorded_ns` that is not NaN replaces the drawn one and its weight. Later attempts
    are drawn only if a back end asks for them.
    """

    family: _Family
    first: int
    weights: Floats
    scales: Floats
    run_scales: Floats | float
    recorded_ns: list[float]
    later_tries: dict[int, Columns] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.op, self.size = self.family.op, len(self.weights)
        self.stream = self.family.source.stream.at(self.first)

    def scripts(self) -> list[OpScript]:
        family, op, first = self.family, self.op, self._tries(1)
        columns = {name: column.tolist() for name, column in first.items()}
        may_be_late = op.timeout and family.redraws
        if not (op.has_extras or op.run or op.per_item or op.times_out or may_be_late):
            # Only its own failure can end such an attempt early, and most have none.
            scripts: list[OpScript] = columns["duration_ns"]
            for item in np.flatnonzero(first.get("fails", ())).tolist():
                this = Try(**{name: column[item] for name, column in columns.items()})
                later = partial(self._try, item) if family.redraws else None
                scripts[item] = Work((this,), later=later)
            return scripts
        if op.run:
            columns["inner"] = [self._inner(n, family.inner_runs) for n in columns.pop("turns")]
        return list(from_columns(Work, tries=zip(from_columns(Try, **columns)), **self._extras()))

    def _tries(self, attempt: int) -> Columns:
        """The fields of that attempt's `Try` that matter to this op, each as an array."""
        op, port = self.op, self.family.port
        stream, size, times = self.stream.part(attempt), self.size, self.weights
        if not op.duration.is_fixed:
            times = times * op.duration.draw(stream.part("duration"), size)
        if self.recorded_ns:
            times = np.where(np.isnan(self.recorded_ns), times, self.recorded_ns)
        durations_ns = _rounded(times * self.scales)
        columns: Columns = {}
        if op.fails:
            columns["fails"] = stream.part("fails").uniform(size) < op.fails
            if op.fails_after:
                failing_ns = self._times(op.fails_after, stream.part("fails_after"))
                durations_ns = np.where(columns["fails"], failing_ns, durations_ns)
        if op.times_out and op.timeout:
            hangs = stream.part("times_out").uniform(size) < op.times_out
            durations_ns[hangs] = MAX_DURATION_NS if port.slows else op.timeout.ns
        if port.overhead_ns:
            durations_ns += port.overhead.draw_whole(stream.part("overhead"), size)
        if op.not_retried:
            columns["retryable"] = stream.part("not_retried").uniform(size) >= op.not_retried
        if op.jitters:
            columns["jitter"] = stream.part("jitter").uniform(size)
        if op.per_item:
            item_ns = op.per_item.draw(stream.part("per_item"), size)
            columns["item_ns"] = _rounded(item_ns * self.scales)
        if op.run:
            columns["turns"] = (op.turns or Count(1)).draw_whole(stream.part("turns"), size)
        return {"duration_ns": durations_ns, **columns}

    def _try(self, item: int, attempt: int) -> Try:
        if attempt not in self.later_tries:
            self.later_tries[attempt] = self._tries(attempt)
        fields = {name: column.item(item) for name, column in self.later_tries[attempt].items()}
        if self.op.run:
            stream = self.family.source.stream.part(attempt, self.first + item)
            fields["inner"] = self._inner(fields.pop("turns"), self.family.inner_streams(stream))
        return Try(**fields)

    def _inner(self, turns: int, workloads: list[Iterator[RunScript]]) -> InnerRuns:
        op, runs = self.op, [next(each) for _ in range(turns) for each in workloads]
        return InnerRuns(runs, op.window, op.ordered, op.tolerant and not op.count)

    def _extras(self) -> Columns:
        """The fields of `Work` beside its tries."""
        op, stream, size = self.op, self.stream, self.size
        columns: Columns = {"pauses": repeat(op.pauses)}
        if self.family.redraws:
            columns["later"] = map(partial, repeat(self._try), range(size))
        if op.effects:
            effects = (self._effects(n, effect) for n, effect in enumerate(op.effects))
            columns["effects"] = zip(*effects, strict=True)
        if op.undo:
            undo = schema.Effect(compensate=op.undo, fails="compensate", chance=op.undo_fails)
            columns["undo"] = self._effects("undo", undo)
        if op.when < 1:
            columns["wanted"] = (stream.part("when").uniform(size) < op.when).tolist()
        if op.terms.computes_slots:
            columns["slots"] = op.slots.draw_whole(stream.part("slots"), size).tolist()
        for name, units in (("spend", op.spend), ("spent", op.spent)):
            if units:
                columns[name] = _spends(units, stream.part(name), size)
        return columns

    def _effects(self, name: object, effect: schema.Effect) -> Iterator[Effect]:
        stream, size = self.stream.part("effect", name), self.size
        columns: Columns = {
            f"{stage}_ns": self._times(getattr(effect, stage), stream.part(f"{stage}_ns")).tolist()
            for stage in ("prepare", "commit", "compensate")
        }
        if effect.fails:
            fails = (stream.part("fails").uniform(size) < effect.chance).tolist()
            columns["fails"] = [effect.fails if does else None for does in fails]

        @cache
        def compensations(number: int) -> list[Try]:
            own, chance = stream.part(number), effect.chance if effect.fails == "compensate" else 0
            durations_ns = self._times(effect.compensate, own).tolist()
            fails = (own.part("fails").uniform(size) < chance).tolist()
            return list(map(Try, durations_ns, fails, own.part("jitter").uniform(size).tolist()))

        if (undo := self.family.source.workload.workload.undo) and undo.retry:
            columns["later"] = [partial(_call, compensations, item) for item in range(size)]
        return from_columns(Effect, **columns)

    def _times(self, time: Duration, stream: RandomStream) -> Ints:
        """Durations that take their run's scale."""
        if isinstance(self.run_scales, float):
            return time.draw_whole(stream, self.size)
        return _rounded(time.draw(stream, self.size) * self.run_scales)


def _call(calls: Callable[[int], list[Try]], item: int, number: int) -> Try:
    return calls(number)[item]


def _rounded(times_ns: Floats) -> Ints:
    return np.rint(np.minimum(times_ns, float(MAX_DURATION_NS))).astype(np.int64)


def _spends(
    units: Mapping[str, Amount], stream: RandomStream, size: int
) -> Iterable[Mapping[str, Any]]:
    if all(each.is_fixed for each in units.values()):
        return repeat({unit: each.value for unit, each in units.items()})
    amounts = (each.draw(stream.part(unit), size).tolist() for unit, each in units.items())
    return map(dict, map(partial(zip, units), zip(*amounts, strict=True)))
