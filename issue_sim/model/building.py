"""From a model file's keys to a model, with the checks that span several keys."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from issue_sim.errors import InputError, folded, quoted, unknown
from issue_sim.model import quantities, schema
from issue_sim.model.arrival_keys import arrivals_from
from issue_sim.model.arrivals import Arrivals
from issue_sim.model.assembly import number_ops, with_built_in_ports, with_staging
from issue_sim.model.copies import with_copies
from issue_sim.model.limits import MAX_OPS, MAX_OPS_PLAYED, MAX_STEPS
from issue_sim.model.nesting import linked, with_inner_ops
from issue_sim.model.op_keys import names, op_from, retry_from
from issue_sim.model.parts import (
    Model,
    OpModel,
    PortModel,
    Tenant,
    WorkloadModel,
)
from issue_sim.model.port_keys import port_from
from issue_sim.model.quantities import duration, fixed_duration, positive_duration
from issue_sim.model.validation import place_of, validate
from issue_spec.limits import UndoPolicy

Written = TypeVar("Written")
Built = TypeVar("Built")

FORMAT = 1

_LIKELY_TYPO = 0.83  # 'token' is this close to 'tokens'; 'input_tokens' to 'output_tokens' is not


def from_dict(data: Mapping[str, Any]) -> Model:
    """The model that a file with these keys describes. Raises `InputError`."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        cause = (
            f"this release reads format {FORMAT}, not {quoted(version)}; upgrade issue-scheduler"
        )
        raise InputError(cause, "format")
    file = validate(data, schema.ModelFile)
    for key in ("ops", "arrivals", "samples", "recorded_rate"):
        if file.workloads and getattr(file, key):
            raise InputError(f"beside workloads, this belongs under workloads.NAME.{key}", key)
    ports = ports_from(file)
    _settings(file, file)  # Or a workload would be blamed for an error in them.
    workloads, inner = _workloads(file, ports)
    everything = [*workloads, *inner.values()]
    _check_size(workloads, inner.values(), "workloads" if file.workloads else "ops")
    _check_units(ports, everything)
    priced = any(port.price is not None for port in file.ports.values())
    ports = with_built_in_ports(ports, {p for each in everything for p in each.workload.used_ports})
    return Model(file.name, ports, tuple(workloads), priced=priced, inner=inner, source=file)


def ports_from(file: schema.ModelFile) -> dict[str, PortModel]:
    """The ports that a file declares."""
    return dict(zip(file.ports, _each("ports", file.ports, port_from), strict=True))


def _each(
    table: str, entries: Mapping[str, Written], build: Callable[[str, Written], Built]
) -> list[Built]:
    """Build each entry of a table, and put the entry's place before that of an error."""
    built = []
    for name, entry in entries.items():
        try:
            built.append(build(name, entry))
        except InputError as error:
            raise _under(place_of(table, name), error) from None
    return built


def _under(table: str, error: InputError) -> InputError:
    return InputError(error.cause, ".".join(filter(None, (table, error.place))))


def _workloads(
    file: schema.ModelFile, ports: Mapping[str, PortModel]
) -> tuple[list[WorkloadModel], dict[str, WorkloadModel]]:
    """Those that arrive, and those that run inside ops, which the top level's settings pass by."""
    staging_ns = fixed_duration(file.staging_per_gb, "staging_per_gb")
    inside = {
        name
        for written in (file, *file.workloads.values())
        for op in written.ops.values()
        if op.run
        for name in names(op.run)
    }
    for name in sorted(inside - file.workloads.keys()):
        raise InputError(f"an op runs the {unknown('workload', name, file.workloads)}", "workloads")

    def build(name: str | None, written: schema.Workload) -> WorkloadModel:
        return _workload(name, written, file, ports, staging_ns)

    def build_inner(name: str, written: schema.Workload) -> WorkloadModel:
        return _workload(name, written, written, ports, staging_ns)

    nested = {name: written for name, written in file.workloads.items() if name in inside}
    inner = linked(dict(zip(nested, _each("workloads", nested, build_inner), strict=True)))
    arriving = {n: each for n, each in file.workloads.items() if n not in inside or each.arrivals}
    workloads = _each("workloads", arriving, build) or [build(file.name, file)]
    return [with_inner_ops(each, inner) for each in workloads], inner


def _workload(
    name: str | None,
    written: schema.Workload,
    top: schema.Workload,
    ports: Mapping[str, PortModel],
    staging_ns: int,
) -> WorkloadModel:
    """A run setting that the workload leaves out is taken from the `top`."""
    if not written.ops:
        raise InputError("there are no ops; add one, as in [ops.NAME]", "ops")
    listed = _each("ops", written.ops, lambda label, op: op_from(label, op, ports))
    ops = with_copies(listed, written.ops)
    try:
        arrivals = arrivals_from(written.arrivals) if written.arrivals else Arrivals()
    except InputError as error:
        raise _under("arrivals", error) from None
    if rates := [quantities.rate(rate, "recorded_rate") for rate in written.recorded_rate or ()]:
        arrivals = replace(arrivals, recorded_rate=(min(rates), max(rates)))
    graph, ordered = number_ops(name, with_staging(ops, staging_ns), "ops")
    of_runs, drawn = _settings(written, top)
    samples = _samples(written.samples or (), ordered)
    return WorkloadModel(replace(graph, **of_runs), ordered, arrivals, samples=samples, **drawn)


def _settings(
    written: schema.Workload, top: schema.Workload
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run settings: those that a `Workload` has, and those that are drawn for each run."""

    def setting(
        key: str, read: Callable[[Any, str], Any] | None = None, default: Any = None
    ) -> Any:
        value = getattr(top if getattr(written, key) is None else written, key)
        return default if value is None else read(value, key) if read else value

    return {
        "on_fault": setting("on_fault", default="squash"),
        "window": setting("window"),
        "on_pause": setting("on_pause", default="resume"),
        "deadline_ns": setting("deadline", fixed_duration),
        "undo": setting("undo", _undo),
        "max_resumes": setting("max_resumes", default=schema.DEFAULT_RESUMES),
    }, {
        "abort_at_ns": setting("abort_at", duration),
        "pause_for_ns": setting("pause_for", duration, 0),
        "scale": setting("scale", quantities.factor, 1.0),
        "tenants": setting("tenants", _tenants, ()),
    }


def _undo(undo: schema.Undo, key: str) -> UndoPolicy:
    timeout_ns = None if undo.timeout is None else positive_duration(undo.timeout, f"{key}.timeout")
    retry = retry_from(undo.retry, f"{key}.retry") if undo.retry else None
    return UndoPolicy(undo.parallel, retry, timeout_ns)


def _tenants(written: Mapping[str, float | schema.Tenant], _: str) -> tuple[Tenant, ...]:
    tenants = {
        name: each if isinstance(each, schema.Tenant) else schema.Tenant(share=each)
        for name, each in written.items()
    }
    total = sum(each.share for each in tenants.values())
    return tuple(Tenant(name, each.share / total, each.keys) for name, each in tenants.items())


def _check_units(ports: Mapping[str, PortModel], workloads: Sequence[WorkloadModel]) -> None:
    """A unit that no rate names is free, so a slip in its spelling would quietly lift a limit."""
    ops = (each.ops[ordinal] for each in workloads for ordinal in each.elaborate)
    spent: dict[str, set[str]] = defaultdict(set)
    for op in ops:
        for name in (op.port, *op.other_ports):
            spent[name].update(op.spend or ())
    for name, port in ports.items():
        free = {folded(unit): unit for unit in spent[name] - {rate.unit for rate in port.rates}}
        for index, rate in enumerate(port.rates):
            if rate.unit is None or rate.unit in spent[name]:
                continue
            for near in difflib.get_close_matches(folded(rate.unit), free, 1, _LIKELY_TYPO):
                raise InputError(
                    f"no op spends {quoted(rate.unit)}; did you mean {quoted(free[near])}?",
                    f"{place_of('ports', name)}.rates[{index}].unit",
                )


def _check_size(
    workloads: Sequence[WorkloadModel], inner: Iterable[WorkloadModel], place: str
) -> None:
    """So far a fan-out is one op, and nothing has been built for its children."""
    ops = sum(each.ops_per_run for each in workloads)
    played = sum(each.ops_per_run * each.arrivals.runs for each in workloads)
    steps = 0.0
    for each in (*workloads, *inner):
        for op in map(each.ops.__getitem__, each.elaborate):
            steps += op.mean_count * (each.most_attempts(op) + len(op.effects))
    for size, limit, what in (
        (ops, MAX_OPS, "ops, counting children"),
        (steps, MAX_STEPS, "possible attempts and effects"),
        (played, MAX_OPS_PLAYED, "ops over all its runs"),
    ):
        if size > limit:
            raise InputError(f"the model has {size:,.0f} {what}, and the limit is {limit:,}", place)


def _samples(
    written: Sequence[Mapping[str, schema.Value | list[schema.Value]]], ops: Sequence[OpModel]
) -> list[dict[int, int | tuple[int, ...]]]:
    ordinals = {op.label: ordinal for ordinal, op in enumerate(ops)}
    samples: list[dict[int, int | tuple[int, ...]]] = [{} for _ in written]
    for index, sample in enumerate(written):
        for label, time in sample.items():
            place = place_of(f"samples[{index}]", label)
            if label not in ordinals:
                raise InputError(unknown("op", label, ordinals), place)
            if isinstance(time, list) != (ops[ordinals[label]].count is not None):
                raise InputError("give a list for an op with a 'count', and else one time", place)
            samples[index][ordinals[label]] = (
                tuple(fixed_duration(each, place) for each in time)
                if isinstance(time, list)
                else fixed_duration(time, place)
            )
    return samples
