"""From a model file's keys to a model, with the checks that span several keys."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from issue_sim.errors import InputError, folded, quoted, unknown
from issue_sim.model import quantities, schema
from issue_sim.model.arrival_keys import arrivals_from
from issue_sim.model.arrivals import Arrivals
from issue_sim.model.assembly import number_ops, with_built_in_ports, with_staging
from issue_sim.model.copies import with_copies
from issue_sim.model.limits import MAX_OPS, MAX_OPS_PLAYED, MAX_STEPS
from issue_sim.model.parts import (
    OPEN,
    EffectModel,
    Model,
    OpModel,
    PortModel,
    WorkloadModel,
)
from issue_sim.model.quantities import duration, fixed_duration, positive_duration
from issue_sim.model.script import Slowdown
from issue_sim.model.validation import place_of, validate
from issue_spec.limits import PLAIN, FanOut, RateLimit, RetryPolicy, Terms

Written = TypeVar("Written")
Built = TypeVar("Built")

FORMAT = 1

_LIKE_A_SLIP = 0.83  # 'token' is this close to 'tokens'; 'input_tokens' to 'output_tokens' is not


def from_dict(data: Mapping[str, Any]) -> Model:
    """The model that a file with these keys describes. Raises `InputError`."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if isinstance(version, int) and version > FORMAT:
        cause = (
            f"this release reads format {FORMAT}, not {quoted(version)}; upgrade issue-scheduler"
        )
        raise InputError(cause, "format")
    file = validate(data, schema.ModelFile)
    for key in ("ops", "arrivals", "samples"):
        if file.workloads and getattr(file, key):
            raise InputError(f"beside workloads, this belongs under workloads.NAME.{key}", key)
    ports = ports_from(file)
    for key in ("abort_at", "pause_for", "staging_per_gb"):  # Or a workload would be blamed.
        duration(getattr(file, key) or 0, key)
    quantities.factor(file.scale or 1.0, "scale")

    def build(name: str | None, written: schema.Workload) -> WorkloadModel:
        return _workload(name, written, file, ports)

    workloads = _each("workloads", file.workloads, build) or [build(file.name, file)]
    _check_size(workloads, "workloads" if file.workloads else "ops")
    _check_units(ports, workloads)
    used = {port for each in workloads for port in each.workload.ports}
    priced = any(port.price is not None for port in file.ports.values())
    ports = with_built_in_ports(ports, used)
    return Model(file.name, ports, tuple(workloads), priced=priced, source=file)


def ports_from(file: schema.ModelFile) -> dict[str, PortModel]:
    """The ports that a file declares."""
    return dict(zip(file.ports, _each("ports", file.ports, _port), strict=True))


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


def _port(name: str, port: schema.Port) -> PortModel:
    if name == OPEN and (port.slots or port.rates):
        raise InputError(f"the port {OPEN!r} has no bound; give this one another name")
    rates = []
    for index, rate in enumerate(port.rates):
        if rate.unit is None and rate.limit < 1:
            cause = "a limit below 1 lets nothing issue; make 'per' longer instead"
            raise InputError(cause, f"rates[{index}].limit")
        per_ns = positive_duration(rate.per, f"rates[{index}].per")
        rates.append(RateLimit(rate.limit, per_ns, rate.unit))
    sizes = port.recorded_slots
    return PortModel(
        port.slots,
        1.0 if port.price is None else port.price,
        duration(port.overhead, "overhead"),
        tuple(rates),
        name == OPEN,
        (min(sizes), max(sizes)) if sizes else None,
        port.recorded_use,
        Slowdown(*zip(*sorted(port.slowdown.items()), strict=True)) if port.slowdown else None,
    )


def _workload(
    name: str | None,
    written: schema.Workload,
    file: schema.ModelFile,
    ports: Mapping[str, PortModel],
) -> WorkloadModel:
    """A run setting that the workload leaves out is taken from the top of the `file`."""
    if not written.ops:
        raise InputError("there are no ops; add one, as in [ops.NAME]", "ops")
    listed = _each("ops", written.ops, lambda label, op: _op(label, op, ports))
    ops = with_copies(listed, written.ops)
    try:
        arrivals = arrivals_from(written.arrivals) if written.arrivals else Arrivals()
    except InputError as error:
        raise _under("arrivals", error) from None
    staging_ns = fixed_duration(file.staging_per_gb, "staging_per_gb")
    graph, ordered = number_ops(name, with_staging(ops, staging_ns), "ops")

    def setting(key: str) -> Any:
        return getattr(file if getattr(written, key) is None else written, key)

    workload = replace(
        graph,
        on_fault=setting("on_fault") or "squash",
        window=setting("window"),
        on_pause=setting("on_pause") or "resume",
    )
    return WorkloadModel(
        workload,
        ordered,
        arrivals,
        None if setting("abort_at") is None else duration(setting("abort_at"), "abort_at"),
        duration(setting("pause_for") or 0, "pause_for"),
        quantities.factor(setting("scale") or 1.0, "scale"),
        _samples(written.samples or (), ordered),
    )


def _check_units(ports: Mapping[str, PortModel], workloads: Sequence[WorkloadModel]) -> None:
    """A unit that no rate names is free, so a slip in its spelling would quietly lift a limit."""
    ops = (each.ops[ordinal] for each in workloads for ordinal in each.elaborate)
    spent: dict[str, set[str]] = defaultdict(set)
    for op in ops:
        spent[op.port].update(op.spend or ())
    for name, port in ports.items():
        free = {folded(unit): unit for unit in spent[name] - {rate.unit for rate in port.rates}}
        for index, rate in enumerate(port.rates):
            if rate.unit is None or rate.unit in spent[name]:
                continue
            for near in difflib.get_close_matches(folded(rate.unit), free, 1, _LIKE_A_SLIP):
                raise InputError(
                    f"no op spends {quoted(rate.unit)}; did you mean {quoted(free[near])}?",
                    f"{place_of('ports', name)}.rates[{index}].unit",
                )


def _check_size(workloads: Sequence[WorkloadModel], place: str) -> None:
    """So far a fan-out is one op, and nothing has been built for its children."""
    ops = steps = played = 0.0
    for each in workloads:
        elaborate = [each.ops[ordinal] for ordinal in each.elaborate]
        ops += each.ops_per_run
        played += each.ops_per_run * each.arrivals.runs
        for op in elaborate:
            attempts = op.terms.retry.attempts if op.terms.retry else 1
            steps += op.mean_count * (attempts + len(op.effects))
    for size, limit, what in (
        (ops, MAX_OPS, "ops, counting children"),
        (steps, MAX_STEPS, "possible attempts and effects"),
        (played, MAX_OPS_PLAYED, "ops over all its runs"),
    ):
        if size > limit:
            raise InputError(f"the model has {size:,.0f} {what}, and the limit is {limit:,}", place)


def _op(label: str, op: schema.Op, ports: Mapping[str, PortModel]) -> OpModel:
    if op.port not in ports and op.port != OPEN:
        raise InputError(unknown("port", op.port, [*ports, OPEN]), "port")
    if op.weights and op.count is None and not op.copies:
        raise InputError("weights are for children or copies; add 'count' or 'copies'", "weights")
    if op.times_out and op.timeout is None:
        raise InputError("an attempt that never ends needs a 'timeout'", "times_out")
    fails_after = op.fails_after
    return OpModel(
        label,
        op.port,
        deps=(op.deps,) if isinstance(op.deps, str) else tuple(dict.fromkeys(op.deps)),
        duration_ns=duration(op.duration, "duration"),
        terms=_terms(op),
        count=None if op.count is None else quantities.count(op.count, "count"),
        spend={
            unit: quantities.amount(amount, place_of("spend", unit))
            for unit, amount in op.spend.items()
        }
        if op.spend
        else None,
        fails=float(op.fails),
        pauses=op.pauses,
        effects=tuple(map(_effect, op.effects, range(len(op.effects)))) if op.effects else (),
        input_bytes=quantities.size(op.input_bytes, "input_bytes") if op.input_bytes else 0,
        weights=op.weights,
        fails_after_ns=None if fails_after is None else duration(fails_after, "fails_after"),
        times_out=op.times_out,
        not_retried=op.not_retried,
    )


def _terms(op: schema.Op) -> Terms:
    fan_out: FanOut | None = None
    if op.count is not None:
        fan_out = "tolerant" if op.tolerant else "strict"
    elif op.tolerant:
        raise InputError("only a fan-out can be tolerant; add a count", "tolerant")
    timeout_ns = None if op.timeout is None else positive_duration(op.timeout, "timeout")
    if not (op.priority or op.slots > 1 or op.spend or timeout_ns or op.retry or fan_out):
        return PLAIN
    retry = _retry(op.retry) if op.retry else None
    return Terms(op.priority, op.slots, bool(op.spend), timeout_ns, retry, fan_out)


def _retry(retry: schema.Retry) -> RetryPolicy:
    longest = retry.max_backoff
    return RetryPolicy(
        retry.attempts,
        fixed_duration(retry.backoff, "retry.backoff"),
        retry.factor,
        None if longest is None else fixed_duration(longest, "retry.max_backoff"),
        retry.jitter,
    )


def _effect(effect: schema.Effect, index: int) -> EffectModel:
    if effect.chance < 1 and effect.fails in (None, "prepare"):
        cause = (
            "say which call 'fails' with this chance, a commit or a compensation."
            " A prepare that fails at times is part of the op's own 'fails'"
        )
        raise InputError(cause, f"effects[{index}].chance")
    return EffectModel(
        duration(effect.prepare, f"effects[{index}].prepare"),
        duration(effect.commit, f"effects[{index}].commit"),
        duration(effect.compensate, f"effects[{index}].compensate"),
        effect.fails,
        effect.chance,
    )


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
