"""From the keys of `[ops.NAME]` to an `OpModel`. An error's place counts from that table."""

from collections.abc import Mapping, Sequence

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.model import quantities, schema
from issue_sim.model.parts import OPEN, EffectModel, InnerModel, OpModel, PortModel
from issue_sim.model.quantities import duration, fixed_duration, positive_duration
from issue_sim.model.validation import place_of
from issue_spec.limits import PLAIN, BatchPolicy, FanOut, RetryPolicy, Terms

_NOT_IN_A_BATCH = ("effects", "pauses", "undo", "run")


def op_from(label: str, op: schema.Op, ports: Mapping[str, PortModel]) -> OpModel:
    """The op that these keys describe."""
    own_ports = tuple(port for port in names(op.port) if port != OPEN) or (OPEN,)
    _check(op, own_ports, ports)
    deps, fails_after = names(op.deps), op.fails_after
    return OpModel(
        label,
        own_ports[0],
        deps=deps,
        duration_ns=duration(op.duration or 0, "duration"),
        terms=_terms(label, op),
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
        other_ports=own_ports[1:],
        after=tuple(dep for dep in names(op.after) if dep not in deps) if op.after else (),
        fallback=op.fallback,
        when=1.0 if op.when is None else float(op.when),
        undo=None if op.undo is None else _undo(op.undo, float(op.undo_fails)),
        per_item_ns=duration(op.batch.per_item, "batch.per_item") if op.batch else 0,
        inner=_inner(op) if op.run else None,
    )


def names(written: str | Sequence[str]) -> tuple[str, ...]:
    """One name or several, each once."""
    return (written,) if isinstance(written, str) else tuple(dict.fromkeys(written))


def retry_from(retry: schema.Retry, key: str) -> RetryPolicy:
    """The policy under `key`."""
    longest = retry.max_backoff
    return RetryPolicy(
        retry.attempts,
        fixed_duration(retry.backoff, f"{key}.backoff"),
        retry.factor,
        None if longest is None else fixed_duration(longest, f"{key}.max_backoff"),
        retry.jitter,
    )


def _check(op: schema.Op, own_ports: Sequence[str], ports: Mapping[str, PortModel]) -> None:
    for port in own_ports:
        if port not in ports and port != OPEN:
            raise InputError(unknown("port", port, [*ports, OPEN]), "port")
    if op.duration is None and not op.run:
        raise InputError("the key 'duration' is missing")
    if op.weights and op.count is None and not op.copies:
        raise InputError("weights are for children or copies; add 'count' or 'copies'", "weights")
    if op.times_out and op.timeout is None:
        raise InputError("an attempt that never ends needs a 'timeout'", "times_out")
    if op.tolerant and op.count is None and not op.run:
        raise InputError("only a fan-out can be tolerant; add a count", "tolerant")
    if op.undo_fails and op.undo is None:
        raise InputError("this goes with 'undo' only", "undo_fails")
    if not op.run and (op.turns != 1 or op.window != 1 or op.ordered):
        raise InputError("'turns', 'window' and 'ordered' go with 'run' only")
    if op.count is not None and (op.fallback or op.always):
        raise InputError("a fan-out takes no 'fallback' or 'always'; use 'copies' instead")
    if op.batch:
        if op.slots > 1 or len(own_ports) > 1:
            raise InputError("a batch takes one slot of one port", "batch")
        for key in _NOT_IN_A_BATCH:
            if getattr(op, key) or (key == "undo" and op.undo is not None):
                raise InputError(f"batched work cannot have {key!r}", "batch")
    if len(own_ports) > 1:
        _check_schedules([name for name in own_ports if name in ports], ports, op.slots)


def _check_schedules(own_ports: Sequence[str], ports: Mapping[str, PortModel], claim: int) -> None:
    """An op whose ports never have room at the same time would wait for ever."""
    schedules = {name: schedule for name in own_ports if (schedule := ports[name].schedule)}
    if len(schedules) < 2:
        return
    shapes = {(len(sizes), period_ns) for sizes, period_ns in schedules.values()}
    steps = zip(*(schedule.sizes for schedule in schedules.values()), strict=False)
    if len(shapes) > 1 or all(min(sizes) < claim for sizes in steps):
        raise InputError(
            f"the schedules of {' and '.join(map(quoted, schedules))} need the same steps,"
            " and one in which all have room for the op",
            "port",
        )


def _terms(label: str, op: schema.Op) -> Terms:
    fan_out: FanOut | None = None
    if op.count is not None:
        fan_out = "tolerant" if op.tolerant else "strict"
    terms = Terms(
        op.priority,
        op.slots,
        bool(op.spend),
        None if op.timeout is None else positive_duration(op.timeout, "timeout"),
        retry_from(op.retry, "retry") if op.retry else None,
        fan_out,
        None if op.max_wait is None else fixed_duration(op.max_wait, "max_wait"),
        _batch(label, op.batch) if op.batch else None,
        conditional=op.when is not None,
        always=op.always,
        undo=op.undo is not None,
    )
    return PLAIN if terms == PLAIN else terms


def _batch(label: str, batch: schema.Batch) -> BatchPolicy:
    max_wait_ns = fixed_duration(batch.max_wait, "batch.max_wait")
    return BatchPolicy(batch.name or label, batch.size, max_wait_ns)


def _inner(op: schema.Op) -> InnerModel:
    workloads = (op.run,) if isinstance(op.run, str) else op.run or ()
    tolerant = op.tolerant and op.count is None
    turns = quantities.count(op.turns, "turns")
    return InnerModel(workloads, turns, op.window, op.ordered, tolerant)


def _undo(written: schema.Duration, fails: float) -> EffectModel:
    time = duration(written, "undo")
    return EffectModel(0, 0, time, "compensate", fails) if fails else EffectModel(0, 0, time)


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
