"""A model: what can be asked of it, how it can be changed, and how it is read from keys."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

from msgspec import structs, to_builtins
from numpy.typing import NDArray

from issue_sim.errors import MAX_FACTOR, MAX_SLOTS, InputError, quoted, unknown
from issue_sim.formatting import duration, some_of
from issue_sim.model import schema
from issue_sim.model.arrivals import Arrivals
from issue_sim.model.building import check_size, workloads_from
from issue_sim.model.distributions import RandomStream
from issue_sim.model.draws import Source, first_runs
from issue_sim.model.ports import OPEN, PortModel, ports_from, with_built_in_ports
from issue_sim.model.script import Script
from issue_sim.model.steady_state import SteadyState
from issue_sim.model.validation import blaming_set, read_at, set_keys, validate
from issue_sim.model.workloads import OpModel, WorkloadModel

FORMAT = 1

_NEAR_THE_RECORD = 1.1


@dataclass(frozen=True)
class Model:
    """Ports by name, `open` included if an op uses it, and the workloads that share them.

    It is `priced` if a port states a price, and has `traffic` times the runs of its `source` keys.
    `inner` has the workloads that run inside ops, by name. The replay of a history is a subclass
    with no workloads, so whoever is given a model asks it through its methods.
    """

    name: str | None
    ports: Mapping[str, PortModel]
    workloads: tuple[WorkloadModel, ...]
    priced: bool = False
    traffic: float = 1.0
    inner: Mapping[str, WorkloadModel] = field(default_factory=dict)
    source: Mapping[str, Any] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        ops = sum(len(workload.ops) for workload in self.workloads)
        return f"<Model {self.name!r}: {ops:,} ops on ports {', '.join(self.ports)}>"

    # Drawing

    def script(self, seed: int = 0, replication: int = 0) -> Script:
        """One replication. Its runs are drawn as they are read, and can be read once."""
        runs = []
        for index, each in enumerate(self.workloads):
            stream = RandomStream(int(seed) % 2**128, int(replication), self._stream_name(each))
            times = self.arrivals(seed, replication, index)
            runs.append(first_runs(Source(each, self.ports, self.inner, stream), *times))
        merged = heapq.merge(*runs, key=attrgetter("arrival_ns")) if runs[1:] else runs[0]
        return Script(self.ports, merged)

    def arrivals(self, seed: int, replication: int, index: int) -> tuple[NDArray[Any], int]:
        """When the runs of the workload with this index arrive, and how many are the warm-up."""
        each = self.workloads[index]
        shared = RandomStream(int(seed) % 2**128, int(replication), "arrivals")
        return each.arrivals.times(shared.part(self._stream_name(each)), shared)

    def _stream_name(self, each: WorkloadModel) -> str | None:
        """A lone workload bears the name of the model or its file, which must change no draw."""
        return each.name if len(self.workloads) > 1 else None

    # Questions

    @cached_property
    def is_random(self) -> bool:
        """Whether two seeds can give different results."""
        fixed_ports = all(port.overhead.is_fixed for port in self.ports.values())
        return not fixed_ports or any(each.is_random for each in self._graphs)

    @property
    def _graphs(self) -> tuple[WorkloadModel, ...]:
        return (*self.workloads, *self.inner.values())

    def ops(self) -> Iterator[OpModel]:
        """The ops of all workloads."""
        return (op for each in self._graphs for op in each.ops)

    @property
    def runs_played(self) -> int:
        """The runs that arrive in one replication, on average."""
        return sum(each.arrivals.runs for each in self.workloads)

    @property
    def ops_played(self) -> float:
        """The ops of one replication, on average."""
        return sum(each.arrivals.runs * each.ops_per_run for each in self.workloads)

    def runs_measured(self, workload: str | None = None) -> int:
        """The runs of one replication after the warm-up: of this workload, or of all."""
        chosen = [each.arrivals for each in self.workloads if workload in (None, each.name)]
        return sum(arrivals.runs - arrivals.warmup for arrivals in chosen)

    @property
    def runs_per_second(self) -> float | None:
        """The long-run rate of runs, if those of every workload keep arriving."""
        rates = [each.arrivals.per_second or 0 for each in self.workloads]
        return sum(rates) if rates and all(rates) else None

    @property
    def workload_names(self) -> tuple[str | None, ...]:
        """Those of the workloads that arrive."""
        return tuple(dict.fromkeys(each.name for each in self.workloads))

    def tenants_of(self, workload: str | None) -> tuple[str, ...]:
        """The names of the tenants of this workload, or of all."""
        chosen = (each for each in self.workloads if workload in (None, each.name))
        return tuple(dict.fromkeys(tenant for each in chosen for tenant in each.tenants))

    @property
    def used_ports(self) -> set[str]:
        """The ports that some op needs."""
        return {port for each in self._graphs for port in each.workload.used_ports}

    @property
    def shedding_ports(self) -> set[str]:
        """The ports that turn work away, or at which it gives up."""
        ports = {name for name, port in self.ports.items() if port.max_pending is not None}
        ports.update(*(op.ports for op in self.ops() if op.max_wait))
        for each in self.workloads:
            if each.workload.deadline_ns is not None:
                ports |= each.workload.used_ports | each.inner_ports
        return ports

    def widest_claim(self, port: str) -> int:
        """The fewest slots on which the ops of `port` do not fault for their claims."""
        return int(max([1, *(op.slots.highest for op in self.ops() if port in op.ports)]))

    def has_own_work(self, label: str, workload: str | None) -> bool:
        """Whether the op does more than start the runs inside it."""
        ops = (op for each in self._graphs if each.name == workload for op in each.elaborate_ops())
        return not any(op.label == label and op.run and op.duration.value == 0 for op in ops)

    @property
    def order_matters(self) -> bool:
        """Whether runs may be faster with limits than without.

        A window, a pause or a batch depends on the order of ops, and a refusal may save time.
        """
        return any(each.workload.window for each in self.workloads) or any(
            op.pauses
            or op.batch
            or op.fallback
            or (op.count and op.tolerant and (op.slots.highest >= 2 or op.spend))
            for op in self.ops()
        )

    @property
    def more_slots_may_be_slower(self) -> bool:
        """Where work varies at random, the orders that make more slots slower average out."""
        varies = any(not op.duration.is_fixed for op in self.ops())
        return not varies or self.order_matters or any(port.slows for port in self.ports.values())

    def why_unsteady(self) -> str | None:
        """Why a replication is too short to show the steady state at these sizes, if it is."""
        return self._steady_state.why_not_shown(strictly=self.lengthened() is not self)

    @cached_property
    def _steady_state(self) -> SteadyState:
        return SteadyState(self.workloads, self.inner, self.ports)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know before trusting its figures, a sentence each."""
        return (*_about_arrivals(self), *_about_claims(self))

    # Changes. Each leaves the draws as they were, as far as it can.

    def with_slots(self, sizes: Mapping[str, int | None]) -> Self:
        """The model with these ports at fixed sizes (None: unbounded), and the same runs."""
        ports = dict(self.ports)
        for name, slots in sizes.items():
            if name == OPEN and slots is not None:
                raise InputError(f"the port {OPEN!r} is always unbounded")
            if name not in ports:
                raise InputError(unknown("port", name, ports))
            if slots is not None and not (1 <= slots <= MAX_SLOTS and slots % 1 == 0):
                cause = f"takes 1 to {MAX_SLOTS:,} slots, not {quoted(slots)}"
                raise InputError(f"port {quoted(name)} {cause}")
            size = slots and int(slots)  # It may come from a data frame.
            ports[name] = replace(ports[name], slots=size, schedule=None, autoscale=None)
        return replace(self, ports=ports)

    def lengthened(self) -> Self:
        """The model with enough runs for the steady state at its present sizes.

        It is the same object if it has enough, or if its file says how many.
        """
        if self._steady_state.why_not_shown(strictly=True) is None:
            return self
        longer = self._with_derived_runs()
        return longer if longer.runs_played > self.runs_played else self

    def shortened(self, share: float) -> Self:
        """The model with only that share of its runs, if those still show its steady state."""
        if not self.runs_per_second:
            return self
        short = self._with_arrivals(each.arrivals.shortened(share) for each in self.workloads)
        is_steady = short.runs_per_second and not short._steady_state.why_not_shown(strictly=True)
        return short if is_steady else self

    def _with_arrivals(self, arrivals: Iterable[Arrivals]) -> Self:
        """The model whose workloads have these, in order."""
        pairs = zip(self.workloads, arrivals, strict=True)
        return replace(self, workloads=tuple(replace(each, arrivals=new) for each, new in pairs))

    def _with_derived_runs(self) -> Self:
        return self._with_arrivals(self._steady_state.derived(self.traffic))

    def with_traffic(self, factor: float) -> Self:
        """The model in which `factor` times as many runs arrive, in the same pattern."""
        check_traffic(factor)
        if factor == 1:
            return self
        try:
            more = self._with_arrivals(w.arrivals.with_traffic(factor) for w in self.workloads)
            changed = replace(more, traffic=self.traffic * factor)._with_derived_runs()
            check_size(changed.workloads)
        except InputError as error:
            raise InputError(error.cause, "--traffic") from None
        return changed

    def with_keys(self, settings: Mapping[str, Any]) -> "Model":
        """The model with these dotted keys set or, by None, removed.

        Its traffic stays as it is, and so does each port that no key names.
        """
        if not settings:
            return self
        keys: dict[str, Any] = to_builtins(self.source)
        for name, port in keys.get("ports", {}).items():
            if not (self.ports[name].schedule or self.ports[name].autoscale):
                port |= {"slots": self.ports[name].slots, "period": None, "autoscale": None}
        paths = set_keys(keys, settings)
        with blaming_set():
            changed = _as_written(keys)
        named = {path[1] if path[1:] else None for path in paths if path[0] == "ports"}
        ports = {
            name: port if named & {name, None} else self.ports.get(name, port)
            for name, port in changed.ports.items()
        }
        changed = replace(changed, name=changed.name or self.name, ports=ports)
        # A key of one or two steps under `workloads` stands for whole ones, with their arrivals.
        moves_runs = ("arrivals" in p or (p[0] == "workloads" and not p[2:]) for p in paths)
        if any(moves_runs) or changed.workload_names != self.workload_names:
            return changed._with_derived_runs().with_traffic(self.traffic)
        changed = changed._with_arrivals(each.arrivals for each in self.workloads)
        read_at("--set", check_size, changed.workloads)
        return replace(changed, traffic=self.traffic).lengthened()

    def with_faster_op(self, label: str, scale: float, workload: str | None = None) -> Self:
        """The model in which an op takes `scale` (0 to 1) of its time.

        That holds in every workload that has the op or, given its name, in that `workload` only.
        """
        if not 0 <= scale <= 1:
            raise InputError(f"a faster op takes from 0 to 1 of its time, not {scale}")

        def faster(each: WorkloadModel) -> WorkloadModel:
            if workload not in (None, each.name) or label not in each.workload.labels:
                return each
            ops, ordinal = list(each.ops), each.workload.labels.index(label)
            ops[ordinal] = structs.replace(ops[ordinal], scale=ops[ordinal].scale * scale)
            return replace(each, ops=ops)

        if (changed := self._with_each(faster)) is self:
            raise InputError(unknown("op", label, (op.label for op in self.ops())))
        return changed

    def with_window(self, factor: int | None) -> Self:
        """The model with each window so many times as wide or, by None, with none."""

        def widened(each: WorkloadModel) -> WorkloadModel:
            if not (window := each.workload.window):
                return each
            return replace(each, workload=replace(each.workload, window=factor and window * factor))

        return self._with_each(widened)

    def with_stream_windows(self, factor: int) -> Self:
        """The model with each stream's window so many times as wide. A loop of turns is none."""

        def widened(each: WorkloadModel) -> WorkloadModel:
            if all(op.window == 1 for op in each.elaborate_ops()):
                return each
            ops = [
                structs.replace(op, window=op.window * factor) if op.window > 1 else op
                for op in each.ops
            ]
            return replace(each, ops=ops)

        return self._with_each(widened)

    def without_pauses(self) -> Self:
        """The model in which a suspension takes no time."""

        def prompt(each: WorkloadModel) -> WorkloadModel:
            if not (each.settings.pause_for and each.settings.pause_for.value):
                return each
            return replace(each, settings=structs.replace(each.settings, pause_for=None))

        return self._with_each(prompt)

    def _with_each(self, change: Callable[[WorkloadModel], WorkloadModel]) -> Self:
        """It is the same object if no workload changes."""
        workloads = tuple(map(change, self.workloads))
        inner = {name: change(each) for name, each in self.inner.items()}
        pairs = zip((*workloads, *inner.values()), self._graphs, strict=True)
        if all(new is old for new, old in pairs):
            return self
        return replace(self, workloads=workloads, inner=inner)


def from_dict(data: Mapping[str, Any]) -> Model:
    """The model that a file with these keys describes. Raises `InputError`."""
    return _as_written(data)._with_derived_runs()


def model_file(data: Mapping[str, Any]) -> schema.ModelFile:
    """The keys of a model file, each checked by itself."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        cause = f"this release reads format {FORMAT}, not {quoted(version)}; upgrade it"
        raise InputError(cause, "format")
    return validate(data, schema.ModelFile)


def _as_written(data: Mapping[str, Any]) -> Model:
    file = model_file(data)
    if file.recorded is not None:
        raise InputError("recorded runs cannot be added to a model that has ops", "recorded")
    ports = ports_from(file)
    workloads, inner = workloads_from(file, ports)
    priced = any(port.price is not None for port in file.ports.values())
    # A copy, which the caller's later changes cannot reach.
    source = to_builtins(data, enc_hook=lambda odd: str(odd) if isinstance(odd, str) else dict(odd))
    model = Model(file.name, ports, tuple(workloads), priced=priced, inner=inner, source=source)
    return replace(model, ports=with_built_in_ports(ports, model.used_ports))


def check_traffic(factor: float) -> None:
    """Refuse a factor that is out of range."""
    if not 1 / MAX_FACTOR <= factor <= MAX_FACTOR:
        cause = f"choose a factor from {1 / MAX_FACTOR:f} to {MAX_FACTOR:,}, not {factor:g}"
        raise InputError(cause, "--traffic")


def _about_arrivals(model: Model) -> Iterator[str]:
    spans = {}
    for each in model.workloads:
        runs = f"runs of {each.name}" if each.name else "runs"
        if users := each.arrivals.concurrent:
            yield (
                f"In a closed loop of {users:,}, slow {runs} only make fewer start, so no size is"
                " ever overloaded by them."
            )
        if not (rate := each.arrivals.per_second):
            continue
        spans[each.name] = each.arrivals.runs / rate
        least, most = each.recorded_rate or (rate, rate)
        nearest = min(max(rate, least), most)
        if not 1 / _NEAR_THE_RECORD <= rate / nearest <= _NEAR_THE_RECORD:
            yield (
                f"This leaves the recorded range: {runs} arrive {rate / nearest:.2g} times as often"
                " as they were recorded to, and their work may differ under such a load."
            )
    if spans and max(spans.values()) > 1.5 * min(spans.values()):
        short, long = (choose(spans, key=spans.__getitem__) for choose in (min, max))
        yield (
            f"Runs of {short} stop arriving after about {duration(spans[short])}, and those"
            f" of {long} go on for {duration(spans[long])}. Set `runs` so that both last as"
            " long, if they always share the ports."
        )
    if spans and (finite := [str(w.name) for w in model.workloads if w.name not in spans]):
        yield f"The offered load leaves out {some_of(finite)}, whose runs do not keep arriving."


def _about_claims(model: Model) -> Iterator[str]:
    for name, port in model.ports.items():
        if port.slots is not None and (widest := model.widest_claim(name)) > port.slots:
            yield (
                f"An op claims {widest:,} slots on {name}, which has only {port.slots:,}."
                " It faults at once, so its run looks shorter than it is."
            )
