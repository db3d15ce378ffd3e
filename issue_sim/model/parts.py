"""A model as it stands in memory: checked, numbered, immutable and fit to be pickled."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.model import schema
from issue_sim.model.arrivals import Arrivals
from issue_sim.model.distributions import Amount, Whole, is_fixed, mean
from issue_sim.model.left_out import LeftOut
from issue_sim.model.limits import MAX_FACTOR, MAX_OPS_PLAYED, MAX_SLOTS
from issue_sim.model.script import Schedule, Slowdown, Stage, Workload
from issue_sim.model.traffic import multiplied
from issue_spec.limits import PLAIN, RateLimit, Terms
from issue_spec.machine.autoscaling import Autoscale

OPEN = "open"
STAGING = "staging"


@dataclass(frozen=True, slots=True)
class PortModel:
    """A port. `price` is per slot-hour. A `built_in` one has a size that is not for sale.

    `recorded_slots` is the least and the greatest size in the runs that the model was made from,
    and `recorded_use` the most slots that they had in use. With a `schedule` or `autoscale`,
    `slots` is the largest size.
    """

    slots: int | None = None
    price: float = 1.0
    overhead_ns: Whole = 0
    rates: tuple[RateLimit, ...] = ()
    built_in: bool = False
    recorded_slots: tuple[int, int] | None = None
    recorded_use: int | None = None
    slowdown: Slowdown | None = None
    per_key: int | None = None
    max_pending: int | None = None
    schedule: Schedule | None = None
    autoscale: Autoscale | None = None


class EffectModel(NamedTuple):
    """One request that an op makes."""

    prepare_ns: Whole = 0
    commit_ns: Whole = 0
    compensate_ns: Whole = 0
    fails: Stage | None = None
    chance: float = 1.0

    @property
    def is_random(self) -> bool:
        """Whether anything must be drawn."""
        return not all(map(is_fixed, self[:3])) or (self.fails is not None and self.chance < 1)


class InnerModel(NamedTuple):
    """An op's work runs these workloads, one after another, `turns` times. See `InnerRuns`."""

    workloads: tuple[str, ...]
    turns: Whole = 1
    window: int = 1
    ordered: bool = False
    tolerant: bool = False


class Tenant(NamedTuple):
    """A `share` of a workload's runs, with so many `keys`. The shares add up to 1."""

    name: str
    share: float
    keys: int = 1


class OpModel(msgspec.Struct, frozen=True, gc=False):
    """An op or, with a `count`, a fan-out, whose other fields then describe each child.

    `fails` and `times_out` are chances per attempt. Each drawn duration is multiplied by `scale`
    and by its weight: a copy has one, and children take the `weights` in turn. `port` is the first
    of its ports, and `when` the chance that it is not skipped.
    """

    label: str
    port: str
    deps: tuple[str, ...] = ()
    duration_ns: Whole = 0
    terms: Terms = PLAIN
    count: Whole | None = None
    spend: Mapping[str, Amount] | None = None
    fails: float = 0.0
    pauses: bool = False
    effects: tuple[EffectModel, ...] = ()
    input_bytes: Whole = 0
    scale: float = 1.0
    weights: tuple[float, ...] = ()
    fails_after_ns: Whole | None = None
    times_out: float = 0.0
    not_retried: float = 0.0
    other_ports: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    fallback: str | None = None
    when: float = 1.0
    undo: EffectModel | None = None
    per_item_ns: Whole = 0
    inner: InnerModel | None = None

    @property
    def only_takes_time(self) -> bool:
        """Whether a duration is all there is to say about one op's or one child's work."""
        goes_wrong = self.fails or self.times_out or self.terms.retry
        does_more = self.pauses or self.effects or self.spend or self.undo or self.inner
        return not (goes_wrong or does_more or self.per_item_ns or self.when < 1)

    @property
    def weight(self) -> float:
        """Its own weight, or the mean of its children's."""
        return sum(self.weights) / len(self.weights) if self.weights else 1

    @property
    def bare_ns(self) -> int | None:
        """Its fixed duration, if that is all there is to say about its work."""
        if not (self.only_takes_time and self.count is None and isinstance(self.duration_ns, int)):
            return None
        factor = self.scale * self.weight
        return self.duration_ns if factor == 1 else round(self.duration_ns * factor)

    @property
    def is_random(self) -> bool:
        """Whether anything of its own must be drawn."""
        amounts = (self.duration_ns, self.fails_after_ns, self.count, self.per_item_ns)
        others = (self.inner.turns if self.inner else 0, *(self.spend or {}).values())
        chances = (self.fails, self.times_out, self.not_retried, self.when)
        by_chance = self.jitters or any(0 < chance < 1 for chance in chances)
        return (
            by_chance
            or not all(map(is_fixed, (*amounts, *others)))
            or any(effect.is_random for effect in (*self.effects, self.undo) if effect)
        )

    @property
    def jitters(self) -> bool:
        """Whether its backoffs are cut at random."""
        retry = self.terms.retry
        return bool(retry and retry.jitter and retry.backoff_ns)

    @property
    def mean_count(self) -> float:
        """How many ops issue for this one: 1, or a fan-out's mean width."""
        return 1 if self.count is None else mean(self.count)

    @property
    def mean_duration_ns(self) -> float:
        """The mean of one attempt's work, without the port's overhead or a timeout."""
        return mean(self.duration_ns) * self.scale * self.weight


@dataclass(frozen=True, slots=True)
class WorkloadModel:
    """A graph and its arrivals. `ops` goes by ordinal, as `workload.labels` does.

    `abort_at_ns`, `pause_for_ns`, `scale` and one of the `samples` are drawn for each run. A sample
    has, by ordinal, the duration of an op or those of a fan-out's children. `inner_ops` and
    `inner_ports` are those of all the runs inside one of its own.

    Most ops of a large graph are bare: they take a fixed time and do nothing else. `bare_ns` has
    those times ready for every run, and a zero at each of the `elaborate` ordinals.
    """

    workload: Workload
    ops: Sequence[OpModel]
    arrivals: Arrivals = field(default_factory=Arrivals)
    abort_at_ns: Whole | None = None
    pause_for_ns: Whole = 0
    scale: Amount = 1.0
    samples: Sequence[Mapping[int, int | tuple[int, ...]]] = ()
    tenants: tuple[Tenant, ...] = ()
    inner_ops: float = 0.0
    inner_ports: frozenset[str] = frozenset()
    bare_ns: list[int] = field(init=False, repr=False)
    elaborate: list[int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        times = [op.bare_ns for op in self.ops]
        object.__setattr__(self, "bare_ns", [time or 0 for time in times])
        object.__setattr__(self, "elaborate", [op for op, time in enumerate(times) if time is None])

    @property
    def name(self) -> str | None:
        """The `name` of its traces. The recorded runs of one replay all share a name."""
        return self.workload.name

    @property
    def is_random(self) -> bool:
        """Whether anything of its own must be drawn."""
        settings = (self.abort_at_ns, self.pause_for_ns, self.scale)
        if self.arrivals.is_random or len(self.samples) > 1 or not all(map(is_fixed, settings)):
            return True
        if sum(tenant.keys for tenant in self.tenants) > 1:
            return True
        if (undo := self.workload.undo) and undo.retry and undo.retry.jitter:
            return True
        return any(self.ops[ordinal].is_random for ordinal in self.elaborate)

    def most_attempts(self, op: OpModel) -> int:
        """How often an op can be tried, counting each resuming after a fault (U5)."""
        rounds = 1 + self.workload.max_resumes if self.workload.on_fault == "suspend" else 1
        return rounds * (op.terms.retry.attempts if op.terms.retry else 1)

    @property
    def ops_per_run(self) -> float:
        """How many ops a run has, with fan-outs at their mean width, and the runs inside it."""
        children = sum(self.ops[ordinal].mean_count - 1 for ordinal in self.elaborate)
        return len(self.ops) + children + self.inner_ops


@dataclass(frozen=True, slots=True)
class Replay:
    """Marks a model as an uncalibrated replay of task times, with one workload a recorded run.

    `recorded_ns` is how long each really took, where known. `notes` say what had to be assumed.
    `ports` are as they were read from the records. If it is partly `drawn`, some durations or runs
    were picked at random, once and for every seed.
    """

    recorded_ns: tuple[int | None, ...]
    left_out: tuple[LeftOut, ...] = ()
    notes: tuple[str, ...] = ()
    ports: Mapping[str, PortModel] = field(default_factory=dict)
    drawn: bool = False

    @property
    def mean_recorded_ns(self) -> float | None:
        """The figure to set beside the simulated mean."""
        known = [wall for wall in self.recorded_ns if wall is not None]
        return sum(known) / len(known) if known else None

    def with_traffic(self, factor: float, workloads: int) -> "Replay":
        """The mark of a replay at other traffic, of which the recorded times say nothing."""
        how = "only some recorded runs are played, picked at random"
        if factor > 1:
            how = (
                "recorded runs are repeated at the same time on a like day. Where there is none, a"
                " copy follows its original, which makes the waits too long"
            )
        note = f"For {factor:g} times the traffic, {how}."
        notes, drawn = (*self.notes, note), self.drawn or bool(factor % 1)
        return replace(self, recorded_ns=(None,) * workloads, notes=notes, drawn=drawn)


@dataclass(frozen=True)
class Model:
    """Ports by name, `open` included if an op uses it, and the workloads that share them.

    It is `priced` if a port states a price, and has `traffic` times the runs that its `source` has.
    With `draws_by_op`, a change to one op leaves the draws of the others as they were.
    `inner` has the workloads that run inside ops, by name.
    """

    name: str | None
    ports: Mapping[str, PortModel]
    workloads: tuple[WorkloadModel, ...]
    replay: Replay | None = None
    priced: bool = False
    traffic: float = 1.0
    draws_by_op: bool = False
    inner: Mapping[str, WorkloadModel] = field(default_factory=dict)
    source: schema.ModelFile | None = field(default=None, compare=False)
    overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)  # of a replay

    def __repr__(self) -> str:
        ops = sum(len(workload.ops) for workload in self.workloads)
        return f"<Model {self.name!r}: {ops:,} ops on ports {', '.join(self.ports)}>"

    @cached_property
    def is_random(self) -> bool:
        """Whether two seeds can give different results."""
        if any(each.is_random for each in (*self.workloads, *self.inner.values())):
            return True
        return not all(is_fixed(port.overhead_ns) for port in self.ports.values())

    def ops(self) -> Iterator[OpModel]:
        """The ops of all workloads."""
        for workload in (*self.workloads, *self.inner.values()):
            yield from workload.ops

    def widest_claim(self, port: str) -> int:
        """The fewest slots on which no op of `port` faults for its claim (L1)."""
        ops = (op for op in self.ops() if op.port == port or port in op.other_ports)
        return max((op.terms.slots for op in ops), default=1)

    def with_slots(self, sizes: Mapping[str, int | None]) -> "Model":
        """The model with these ports at fixed sizes (None: unbounded), and the same draws."""
        ports = dict(self.ports)
        for name, slots in sizes.items():
            if name == OPEN and slots is not None:
                raise InputError(f"the port {OPEN!r} is always unbounded")
            if name not in ports:
                raise InputError(unknown("port", name, ports))
            if slots is not None and not 1 <= slots <= MAX_SLOTS:
                raise InputError(
                    f"port {quoted(name)} takes 1 to {MAX_SLOTS:,} slots, not {quoted(slots)}"
                )
            ports[name] = replace(ports[name], slots=slots, schedule=None, autoscale=None)
        return replace(self, ports=ports)

    def with_traffic(self, factor: float) -> "Model":
        """The model in which `factor` times as many runs arrive, in the same pattern."""
        if not 1 / MAX_FACTOR <= factor <= MAX_FACTOR:
            cause = f"choose a factor from {1 / MAX_FACTOR:f} to {MAX_FACTOR:,}, not {factor:g}"
            raise InputError(cause, "--traffic")
        if factor == 1:
            return self
        histories = defaultdict(list)
        for index, each in enumerate(self.workloads):
            histories[each.name].append(index)
        changed: dict[int, WorkloadModel] = {}
        for indexes in histories.values():
            try:
                arrivals = multiplied([self.workloads[n].arrivals for n in indexes], factor)
            except InputError as error:
                raise InputError(error.cause, "--traffic") from None
            for index, more in zip(indexes, arrivals, strict=True):
                if more is not None:
                    changed[index] = replace(self.workloads[index], arrivals=more)
        workloads = tuple(changed[index] for index in sorted(changed))
        played = sum(each.ops_per_run * each.arrivals.runs for each in workloads)
        if played > MAX_OPS_PLAYED:
            cause = f"a replication has {played:,.0f} ops, and the limit is {MAX_OPS_PLAYED:,}"
            raise InputError(cause, "--traffic")
        replay = self.replay and self.replay.with_traffic(factor, len(workloads))
        return replace(self, workloads=workloads, replay=replay, traffic=self.traffic * factor)

    def with_faster_op(self, label: str, scale: float, workload: str | None = None) -> "Model":
        """The model in which an op takes `scale` (0 to 1) of its time, from the same draws.

        That holds in every workload that has the op or, given its name, in that `workload` only.
        """
        if not 0 <= scale <= 1:
            raise InputError(f"a faster op takes from 0 to 1 of its time, not {scale}")

        def has_op(each: WorkloadModel) -> bool:
            return workload in (None, each.name) and label in each.workload.labels

        def faster(each: WorkloadModel) -> WorkloadModel:
            if not has_op(each):
                return each
            ops, ordinal = list(each.ops), each.workload.labels.index(label)
            ops[ordinal] = msgspec.structs.replace(ops[ordinal], scale=ops[ordinal].scale * scale)
            return replace(each, ops=ops)

        if not any(map(has_op, (*self.workloads, *self.inner.values()))):
            raise InputError(unknown("op", label, (op.label for op in self.ops())))
        inner = {name: faster(each) for name, each in self.inner.items()}
        return replace(self, workloads=tuple(map(faster, self.workloads)), inner=inner)
