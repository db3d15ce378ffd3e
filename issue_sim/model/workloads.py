"""A model's graphs as they stand in memory: checked, numbered, and fit to be pickled."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from issue_sim.model import schema
from issue_sim.model.arrivals import Arrivals
from issue_sim.model.distributions import Duration, Quantity
from issue_sim.model.script import Workload
from issue_spec.limits import PLAIN, Terms


class OpModel(schema.Op, kw_only=True):
    """An op's keys, in one spelling each, and its place in the graph.

    `port` is the first of its ports. Each drawn duration is multiplied by `scale` and by a weight:
    a copy has one, and children take the `weights` in turn. `copy_of` is the label that the copies
    of one op were made from.
    """

    label: str
    port: str
    duration: Duration
    other_ports: tuple[str, ...] = ()
    deps: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    paired_deps: tuple[str, ...] = ()
    run: tuple[str, ...] = ()
    when: float = 1.0
    terms: Terms = PLAIN
    scale: float = 1.0
    copy_of: str | None = None

    @property
    def ports(self) -> tuple[str, ...]:
        """All that it needs."""
        return (self.port, *self.other_ports)

    @property
    def needs(self) -> tuple[str, ...]:
        """The labels of its deps of every kind, in the order that `Terms` expects."""
        return self.deps + self.after + ((self.fallback,) if self.fallback else ())

    @property
    def has_extras(self) -> bool:
        """Whether its `Work` has more than tries."""
        asks = self.spend or self.spent or self.when < 1 or self.terms.computes_slots
        return bool(asks or self.pauses or self.effects or self.undo)

    @property
    def is_bare(self) -> bool:
        """Whether it is one op that takes a fixed time, and does nothing else."""
        goes_wrong = self.fails or self.times_out or self.jitters
        is_many = self.count or self.run or self.per_item
        return self.duration.is_fixed and not (goes_wrong or is_many or self.has_extras)

    @property
    def is_random(self) -> bool:
        """Whether anything of its own must be drawn."""
        drawn: list[Quantity | None] = [self.duration, self.fails_after, self.per_item, self.undo]
        drawn += [self.count, self.slots, self.turns]
        drawn += [*(self.spend or {}).values(), *(self.spent or {}).values()]
        chances = [self.fails, self.times_out, self.not_retried, self.when, self.undo_fails]
        for effect in self.effects:
            drawn += [effect.prepare, effect.commit, effect.compensate]
            chances.append(effect.chance)
        by_chance = self.jitters or any(0 < chance < 1 for chance in chances)
        return by_chance or not all(each.is_fixed for each in drawn if each)

    @property
    def jitters(self) -> bool:
        """Whether its backoffs are cut at random."""
        return bool(self.retry and self.retry.jitter and self.retry.backoff.ns)

    @property
    def per_item(self) -> Duration | None:
        """What it adds to the time of its batch, if anything."""
        return self.batch.per_item if self.batch and self.batch.per_item.value else None

    @property
    def mean_count(self) -> float:
        """How many ops issue for this one: 1, or a fan-out's mean width."""
        return self.count.mean if self.count else 1

    @property
    def mean_turns(self) -> float:
        """How often an attempt runs the workloads in `run`."""
        return self.turns.mean if self.turns else 1

    @property
    def weight(self) -> float:
        """Its own weight, or the mean of its children's."""
        return sum(self.weights) / len(self.weights) if self.weights else 1

    @property
    def mean_duration_ns(self) -> float:
        """The mean of one attempt's work, without the port's overhead or a timeout."""
        return self.duration.mean * self.scale * self.weight


@dataclass(frozen=True)
class WorkloadModel:
    """A graph and its arrivals. `ops` goes by ordinal, as `workload.labels` does.

    `settings` are its run settings, with the top level's as defaults. Each of the `samples` has,
    by ordinal, the duration of an op or those of a fan-out's children. `inner_ops` and
    `inner_ports` are those of all the runs inside one of its own. `recorded_rate` is per second.
    """

    workload: Workload
    ops: Sequence[OpModel]
    arrivals: Arrivals
    settings: schema.Workload
    samples: Sequence[Mapping[int, list[int]]]
    recorded_rate: Sequence[float]
    inner_ops: float
    inner_ports: frozenset[str]

    @property
    def name(self) -> str | None:
        """The `name` of its traces."""
        return self.workload.name

    @cached_property
    def families(self) -> dict[Hashable, list[int]]:
        """The ordinals of ops that are drawn together: copies, and the bare ops of each port."""
        families: dict[Hashable, list[int]] = defaultdict(list)
        for ordinal, op in enumerate(self.ops):
            if op.is_bare:
                is_redrawn = op.timeout is not None and self.most_attempts(op) > 1
                families[op.port, is_redrawn].append(ordinal)
            else:
                families[op.copy_of or op.label].append(ordinal)
        return dict(families)

    def elaborate_ops(self) -> Iterator[OpModel]:
        """Those that are not bare, as most ops of a large graph are."""
        families = (ordinals for key, ordinals in self.families.items() if isinstance(key, str))
        return (self.ops[ordinal] for ordinals in families for ordinal in ordinals)

    @property
    def tenants(self) -> dict[str, schema.Tenant]:
        """Each in its long form."""
        return {
            name: each if isinstance(each, schema.Tenant) else schema.Tenant(share=each)
            for name, each in (self.settings.tenants or {}).items()
        }

    @property
    def is_random(self) -> bool:
        """Whether anything of its own must be drawn."""
        own, undo = self.settings, self.workload.undo
        return (
            self.arrivals.is_random
            or len(self.samples) > 1
            or not all(each.is_fixed for each in (own.abort_at, own.pause_for, own.scale) if each)
            or sum(tenant.keys for tenant in self.tenants.values()) > 1
            or bool(undo and undo.retry and undo.retry.jitter)
            or any(op.is_random for op in self.elaborate_ops())
        )

    def most_attempts(self, op: OpModel) -> int:
        """How often an op can be tried, counting each resuming after a fault (U5)."""
        rounds = 1 + self.workload.max_resumes if self.workload.on_fault == "suspend" else 1
        return rounds * (op.retry.attempts if op.retry else 1)

    @cached_property
    def ops_per_run(self) -> float:
        """How many ops a run has, with fan-outs at their mean width, and the runs inside it."""
        children = sum(op.mean_count - 1 for op in self.elaborate_ops())
        return len(self.ops) + children + self.inner_ops
