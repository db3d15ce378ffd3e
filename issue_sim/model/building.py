"""From a model file's keys to its workloads and ops, with the checks that span several keys."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import chain

from msgspec import structs

from issue_sim.errors import (
    MAX_DEPS,
    MAX_OPS,
    MAX_OPS_PLAYED,
    MAX_RUN_DEPTH,
    MAX_STEPS,
    InputError,
    quoted,
    unknown,
)
from issue_sim.model import schema
from issue_sim.model.arrivals import Arrivals, arrivals_from
from issue_sim.model.distributions import Duration
from issue_sim.model.files import parse_duration, parse_rate
from issue_sim.model.ports import OPEN, STAGING, PortModel
from issue_sim.model.script import Workload
from issue_sim.model.validation import each_entry, place_of, read_at
from issue_sim.model.workloads import OpModel, WorkloadModel
from issue_spec import errors
from issue_spec.limits import PLAIN, BatchPolicy, Terms, misspelled_unit
from issue_spec.machine.graph import Graph, Labeller, canonical_order

BYTES_PER_GB = 10**9

_NOT_IN_A_BATCH = ("effects", "pauses", "undo", "run", "spent")


def workloads_from(
    file: schema.ModelFile, ports: Mapping[str, PortModel]
) -> tuple[list[WorkloadModel], dict[str, WorkloadModel]]:
    """Those that arrive, and by name those that run inside ops, the innermost first."""
    for key in ("ops", "arrivals", "samples", "recorded_rate"):
        if file.workloads and getattr(file, key):
            raise InputError(f"beside workloads, this belongs under workloads.NAME.{key}", key)
    inner: dict[str, WorkloadModel] = {}

    def build(name: str | None, keys: schema.Workload) -> WorkloadModel:
        ops = _ops(keys.ops, ports, file.staging_per_gb.ns)
        return _workload(name, ops, keys, inner)

    def add_inner(name: str, keys: schema.Workload) -> None:
        inner[name] = build(name, keys)
        if keys.on_fault == "suspend" or any(op.pauses for op in keys.ops.values()):
            raise InputError("a workload that runs inside an op cannot pause or suspend")

    each_entry("workloads", {name: file.workloads[name] for name in _inner_names(file)}, add_inner)
    arriving = {
        name: _with_defaults(keys, file)
        for name, keys in file.workloads.items()
        if name not in inner or keys.arrivals
    }
    workloads = [*each_entry("workloads", arriving, build).values()] or [build(file.name, file)]
    check_size(workloads, inner.values(), "workloads" if file.workloads else "ops")
    return workloads, inner


def check_size(
    workloads: Sequence[WorkloadModel], inner: Iterable[WorkloadModel] = (), place: str = ""
) -> None:
    """Refuse a model that is too large, before anything is built for the children of fan-outs."""
    ops = sum(each.ops_per_run for each in workloads)
    played = sum(each.ops_per_run * each.arrivals.runs for each in workloads)
    steps = 0.0
    for each in (*workloads, *inner):
        for op in each.elaborate_ops():
            steps += op.mean_count * (each.most_attempts(op) + len(op.effects))
    for size, limit, what in (
        (ops, MAX_OPS, "ops, counting children"),
        (steps, MAX_STEPS, "possible attempts and effects"),
        (played, MAX_OPS_PLAYED, "ops over all its runs"),
    ):
        if size > limit:
            raise InputError(f"the model has {size:,.0f} {what}, and the limit is {limit:,}", place)


def _inner_names(file: schema.ModelFile) -> list[str]:
    """The workloads that ops run, each after those that it runs itself."""

    def run_by(keys: schema.Workload) -> list[str]:
        return [name for op in keys.ops.values() if op.run for name in _names(op.run)]

    runs = {name: run_by(keys) for name, keys in file.workloads.items()}
    inside = {*run_by(file), *chain(*runs.values())}
    for name in sorted(inside - runs.keys()):
        raise InputError(f"an op runs the {unknown('workload', name, runs)}", "workloads")
    depths: dict[str, int] = {}
    try:
        for name in TopologicalSorter({n: runs[n] for n in runs if n in inside}).static_order():
            depths[name] = 1 + max((depths[needed] for needed in runs[name]), default=0)
    except CycleError as error:
        cycle = " runs ".join(map(quoted, reversed(error.args[1])))
        raise InputError(f"a workload cannot run inside itself: {cycle}", "workloads") from None
    if max(depths.values(), default=0) > MAX_RUN_DEPTH:
        raise InputError(f"runs are nested too deeply; the limit is {MAX_RUN_DEPTH}", "workloads")
    return list(depths)


def _with_defaults(keys: schema.Workload, top: schema.Workload) -> schema.Workload:
    left_out = (key for key, value in structs.asdict(keys).items() if value is None)
    return structs.replace(keys, **{key: getattr(top, key) for key in left_out})


def _workload(
    name: str | None,
    ops: Sequence[OpModel],
    keys: schema.Workload,
    inner: Mapping[str, WorkloadModel],
) -> WorkloadModel:
    """`inner` has the workloads that its ops run."""
    by_label = {op.label: op for op in ops}
    try:
        ops, deps = canonical_order(
            ops, lambda op: [by_label[n] for n in op.needs], lambda op: op.label
        )
    except errors.CycleError as cycle:
        raise InputError(str(cycle), "ops") from None
    workload = Workload(
        name,
        Graph(deps, [op.terms for op in ops]),
        labels=[op.label for op in ops],
        ports=[op.port for op in ops],
        other_ports={n: op.other_ports for n, op in enumerate(ops) if op.other_ports},
        on_fault=keys.on_fault or "squash",
        window=keys.window,
        on_pause=keys.on_pause or "resume",
        deadline_ns=keys.deadline.ns if keys.deadline else None,
        undo=keys.undo.policy() if keys.undo else None,
        max_resumes=schema.DEFAULT_RESUMES if keys.max_resumes is None else keys.max_resumes,
    )
    return WorkloadModel(
        workload,
        ops,
        read_at("arrivals", arrivals_from, keys.arrivals) if keys.arrivals else Arrivals(),
        structs.replace(keys, ops={}, arrivals=None, samples=None),
        list(_samples(keys, ops)),
        sorted(read_at("recorded_rate", parse_rate, rate) for rate in keys.recorded_rate or ()),
        *_inside(ops, inner),
    )


def _samples(keys: schema.Workload, ops: Sequence[OpModel]) -> Iterator[dict[int, list[int]]]:
    ordinals = {op.label: ordinal for ordinal, op in enumerate(ops)}

    def times_ns(label: str, written: float | str | list[float | str]) -> list[int]:
        if label not in ordinals:
            raise InputError(unknown("op", label, ordinals))
        if isinstance(written, list) != bool(ops[ordinals[label]].count):
            raise InputError("give a list for an op with a 'count', and else one time")
        return list(map(parse_duration, written if isinstance(written, list) else [written]))

    for index, sample in enumerate(keys.samples or ()):
        by_label = each_entry(f"samples[{index}]", sample, times_ns)
        yield {ordinals[label]: times for label, times in by_label.items()}


def _inside(
    ops: Sequence[OpModel], inner: Mapping[str, WorkloadModel]
) -> tuple[float, frozenset[str]]:
    """How many ops the runs inside these ops have, and which ports they need."""
    count, ports = 0.0, frozenset[str]()
    for op in ops:
        for name in op.run:
            needed = inner[name].inner_ports | inner[name].workload.used_ports
            for port in sorted(needed & set(op.ports) - {OPEN}):
                raise InputError(
                    f"{quoted(name)} needs port {quoted(port)} while {quoted(op.label)} holds a"
                    " slot there, which could deadlock (L9); put that op on another port"
                )
            count += op.mean_count * op.mean_turns * inner[name].ops_per_run
            ports |= needed
    return count, ports


# Ops


def _ops(
    written: Mapping[str, schema.Op], ports: Mapping[str, PortModel], staging_ns_per_gb: int
) -> list[OpModel]:
    """The ops that these keys describe, in the order listed."""
    if not written:
        raise InputError("there are no ops; add one, as in [ops.NAME]", "ops")
    ops = each_entry("ops", written, lambda label, keys: _op(label, keys, ports))
    _check_links(ops)
    labeller = Labeller()
    for label in ops:
        labeller.take(label)
    copied = _copies(ops, labeller)
    return list(_staged(copied, staging_ns_per_gb, labeller) if staging_ns_per_gb else copied)


def _names(written: str | Sequence[str]) -> tuple[str, ...]:
    """One name or several, each once."""
    return (written,) if written and isinstance(written, str) else tuple(dict.fromkeys(written))


def _op(label: str, keys: schema.Op, ports: Mapping[str, PortModel]) -> OpModel:
    _check_keys(keys)
    op = OpModel(label=label, **structs.asdict(keys))
    op.port, *others = [port for port in _names(keys.port) if port != OPEN] or [OPEN]
    op.other_ports = tuple(others)
    op.deps = _names(keys.deps)
    op.after = tuple(dep for dep in _names(keys.after) if dep not in op.deps)
    op.paired_deps = tuple(dep for dep in _names(keys.paired_deps) if dep not in op.deps + op.after)
    op.run = (keys.run,) if isinstance(keys.run, str) else keys.run or ()
    op.duration = keys.duration or Duration()
    op.when = 1.0 if keys.when is None else keys.when
    terms = Terms(
        priority=op.priority,
        slots=max(op.slots.value, 1) if op.slots.is_fixed else 1,
        computes_slots=not op.slots.is_fixed,
        spends=bool(op.spend),
        timeout_ns=op.timeout.ns if op.timeout else None,
        retry=op.retry.policy() if op.retry else None,
        fan_out=("tolerant" if op.tolerant else "strict") if op.count else None,
        max_wait_ns=op.max_wait.ns if op.max_wait else None,
        batch=_batch(label, op.batch) if op.batch else None,
        after=len(op.after),
        conditional=keys.when is not None,
        always=op.always,
        fallback=bool(op.fallback),
        undo=bool(op.undo),
    )
    op.terms = PLAIN if terms == PLAIN else terms
    _check_ports(op, ports)
    return op


def _batch(label: str, batch: schema.Batch) -> BatchPolicy:
    max_spend = tuple(sorted((batch.max_spend or {}).items()))
    return BatchPolicy(batch.name or label, batch.size, batch.max_wait.ns, max_spend=max_spend)


def _check_keys(op: schema.Op) -> None:
    if not (op.duration or op.run):
        raise InputError("the key 'duration' is missing")
    if op.weights and not (op.count or op.copies):
        raise InputError("weights are for children or copies; add 'count' or 'copies'", "weights")
    if op.times_out and not op.timeout:
        raise InputError("an attempt that never ends needs a 'timeout'", "times_out")
    if op.tolerant and not (op.count or op.run):
        raise InputError("only a fan-out can be tolerant; add a count", "tolerant")
    if op.undo_fails and not op.undo:
        raise InputError("this goes with 'undo' only", "undo_fails")
    if not op.run and ((op.turns and op.turns.value != 1) or op.window != 1 or op.ordered):
        raise InputError("'turns', 'window' and 'ordered' go with 'run' only")
    if op.count and (op.fallback or op.always):
        raise InputError("a fan-out takes no 'fallback' or 'always'; use 'copies' instead")
    for key in _NOT_IN_A_BATCH if op.batch else ():
        if getattr(op, key):
            raise InputError(f"batched work cannot have {key!r}", "batch")


def _check_ports(op: OpModel, ports: Mapping[str, PortModel]) -> None:
    for name in op.ports:
        if name not in ports and name != OPEN:
            raise InputError(unknown("port", name, [*ports, OPEN]), "port")
    if op.batch and (op.terms.slots > 1 or op.terms.computes_slots or op.other_ports):
        raise InputError("a batch takes one slot of one port", "batch")
    if op.spend or op.spent:
        rates = [rate for name in op.ports if name in ports for rate in ports[name].rates]
        spend = op.spend or {}
        for key, units in (("spend", spend), ("spent", spend | (op.spent or {}))):
            if cause := misspelled_unit(units, rates, op.terms.batch):
                raise InputError(f"the op {cause}", key)
    if op.other_ports:  # If they never have room at the same time, the op would wait for ever.
        schedules = {name: schedule for name in op.ports if (schedule := ports[name].schedule)}
        shapes = {(len(sizes), period_ns) for sizes, period_ns in schedules.values()}
        steps = zip(*(schedule.sizes for schedule in schedules.values()), strict=False)
        if len(schedules) > 1 and (len(shapes) > 1 or max(map(min, steps)) < op.terms.slots):
            names = " and ".join(map(quoted, schedules))
            cause = "need the same steps, and one in which all have room for the op"
            raise InputError(f"the schedules of {names} {cause}", "port")


def _check_links(ops: Mapping[str, OpModel]) -> None:
    """The ops that each one names, and how many deps their copies will have."""
    uses = Counter(name for op in ops.values() for name in op.needs + op.paired_deps)
    widths, links = {label: op.copies or 1 for label, op in ops.items()}, 0
    for label, op in ops.items():
        for name in op.needs + op.paired_deps:
            if name not in ops:
                others = (other for other in ops if other != label)
                raise InputError(unknown("op", name, others), place_of("ops", label))
        if cause := _why_unlinked(op, ops, uses):
            raise InputError(cause, place_of("ops", label))
        links += widths[label] * sum(widths[dep] for dep in op.deps + op.after)
        links += sum(max(widths[label], widths[dep]) for dep in op.paired_deps)
    for size, limit, what in ((sum(widths.values()), MAX_OPS, "ops"), (links, MAX_DEPS, "deps")):
        if size > limit and any(op.copies for op in ops.values()):
            raise InputError(f"the copies make {size:,} {what}, and the limit is {limit:,}", "ops")


def _why_unlinked(op: OpModel, ops: Mapping[str, OpModel], uses: Counter[str]) -> str | None:
    for dep in op.paired_deps:
        if ops[dep].count and not ops[dep].copies:
            return f"the children of {quoted(dep)} cannot be paired; give it 'copies' instead"
    if not op.fallback:
        return None
    if (ops[op.fallback].copies or 1) != (op.copies or 1):
        return "an op and its fallback need as many 'copies'"
    if ops[op.fallback].always:
        return f"{quoted(op.fallback)} is its fallback, so it cannot run always"
    if uses[op.fallback] > 1:
        return f"{quoted(op.fallback)} is its fallback, so no op can need it otherwise"
    return None


def _copies(ops: Mapping[str, OpModel], labeller: Labeller) -> Iterator[OpModel]:
    """The ops, each that has `copies` replaced by them, `label[0]` and so on."""
    if not any(op.copies or op.paired_deps for op in ops.values()):
        yield from ops.values()
        return
    labels = {
        label: [labeller.take(f"{label}[{index}]") for index in range(op.copies or 0)] or [label]
        for label, op in ops.items()
    }
    for op in ops.values():
        deps = tuple(copy for dep in op.deps for copy in labels[dep])
        after = tuple(copy for dep in op.after for copy in labels[dep])
        common = structs.replace(op, after=after, copy_of=op.label)
        common.terms = replace(op.terms, after=len(after)) if after else op.terms
        for index, label in enumerate(ours := labels[op.label]):
            paired = (_share(labels[dep], index, len(ours)) for dep in op.paired_deps)
            copy = structs.replace(common, label=label, deps=(*deps, *chain(*paired)))
            copy.fallback = op.fallback and labels[op.fallback][index]
            if op.weights and not op.count:
                copy.weights = (op.weights[index % len(op.weights)],)
            yield copy


def _share(labels: Sequence[str], index: int, shares: int) -> Sequence[str]:
    """One of so many equal shares of the labels. None is empty."""
    first = index * len(labels) // shares
    return labels[first : max(first + 1, (index + 1) * len(labels) // shares)]


def _staged(ops: Iterable[OpModel], ns_per_gb: int, labeller: Labeller) -> Iterator[OpModel]:
    """Before each op that has input, an op that brings it in, on the port `staging`."""
    for op in ops:
        size = op.input_bytes.value if op.input_bytes else 0
        if size := round(size) if isinstance(size, int | float) else size:
            label = labeller.take(f"{op.label} ({STAGING})")
            # Bytes stand in for the duration, and `scale` turns them into nanoseconds.
            yield OpModel(
                label=label,
                port=STAGING,
                deps=op.deps + op.after,
                duration=Duration(size),
                scale=ns_per_gb / BYTES_PER_GB,
                copy_of=op.copy_of and f"{op.copy_of}\0{STAGING}",
            )
            op.deps += (label,)
        yield op
