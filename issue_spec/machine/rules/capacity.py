"""Whether a port can serve a claim, and the taking and freeing of it (L1, L2, L4, K2, K6, K7)."""

from issue_spec.limits import RateLimit, Spend
from issue_spec.machine.actions import Act
from issue_spec.machine.meter import Amounts, Charge, Meter, amounts_of, counted_charges
from issue_spec.machine.records import Holding, Lease, Obstacle, Port, Run, Step
from issue_spec.machine.rules import queues


def claim_error(port: Port, run: Run, op: int) -> str | None:
    """Why the op can never be issued here, if so (L1)."""
    slots, priority = run.terms[op].slots, run.terms[op].priority
    size = port.slots if port.largest is None else port.largest
    if port.adopted and slots > 1:
        return f"claims {slots} slots, but port {port.name!r} grants one at a time"
    if size is not None and slots > size:
        return f"claims {slots} slots, but port {port.name!r} has only {size}"
    if port.per_key is not None and slots > port.per_key:
        return f"claims {slots} slots, but port {port.name!r} gives one key only {port.per_key}"
    if not port.meters:
        return None
    amounts = amounts_of(run.spends.get(op))
    meter = exceeded_meter(port, amounts, priority)
    if meter is None:
        return None
    limit = meter.limit_for(priority)
    return (
        f"claims {float(meter.cost(amounts)):.15g} {meter.rate.unit or 'issue'}, but a rate of "
        f"port {port.name!r} allows only {float(limit):.15g} in its span"
        + (", outside its reserve" if limit < meter.limit else "")
    )


def exceeded_meter(port: Port, amounts: Amounts, priority: int) -> Meter | None:
    """A rate that never allows so much."""
    for meter in port.meters:
        if meter.cost(amounts) > meter.limit_for(priority):
            return meter
    return None


def obstacle(
    port: Port, run: Run, op: int, amounts: Amounts, now: int
) -> tuple[Obstacle | None, int]:
    """What keeps the port from serving the op now and, if that is only time, until when."""
    terms = run.terms[op]
    if queues.is_over_key_limit(port, run, op):
        return "key", now
    if port.slots is not None and port.active + terms.slots > port.slots:
        return "slots", now
    due = now
    for meter in port.meters:
        due = max(due, meter.fits_at(amounts, terms.priority, now))
    if port.held_until is not None and port.held_until > now:
        return "hold", max(due, port.held_until)
    return ("rate" if due > now else None), due


def take(step: Step, run: Run, op: int, amounts: Amounts, lease: Lease | None) -> Holding:
    """Take the op's slots and pay the rates, at all its ports."""
    terms = run.terms[op]
    holding = Holding(run.ports_of(op), terms.slots, run.key, [], lease, terms.priority)
    for port in holding.ports:
        port.active += holding.slots
        if port.per_key is not None:
            port.held_by_key[run.key] = port.held_by_key.get(run.key, 0) + holding.slots
        if port.meters:
            port.charged += 1
            charge = Charge(port.charged, step.now, amounts)
            holding.charges.append((port, charge))
            for meter in port.meters:
                meter.add(charge)
    return holding


def free(step: Step, run: Run, holding: Holding) -> None:
    """Give the slots back. The charges stand."""
    for port in holding.ports:
        port.active -= holding.slots
        if port.per_key is not None:
            if held := port.held_by_key.pop(holding.key) - holding.slots:
                port.held_by_key[holding.key] = held
            queues.note_freed(port, holding.key, holding.priority)
        if port.pending and not port.adopted:
            step.dirty[port] = None
    if holding.lease is not None:
        step.actions.append((Act.RELEASE, run, holding.lease))


def correct(step: Step, holding: Holding, spend: Spend) -> None:
    """L2: replace the charges for these units."""
    for port, charge in holding.charges:
        amounts = charge.amounts | amounts_of(spend)
        for meter in port.meters:
            meter.correct(charge, amounts)
            if meter.rate.unit in spend:
                step.dirty[port] = None
        charge.amounts = amounts


def set_rates(port: Port, rates: tuple[RateLimit, ...], now: int) -> None:
    """K7."""
    for meter in port.meters:
        meter.expire(now)
    counted = counted_charges(port.meters)
    port.rates, port.meters = rates, [Meter(rate, counted) for rate in rates]
    port.plain = False


def shift(port: Port, by: int) -> None:
    """I4: move an idle port to a clock that is `by` ahead."""
    for charge in counted_charges(port.meters):
        charge.at += by
    for meter in port.meters:
        meter.forget_answer()
    if port.held_until is not None:
        port.held_until += by


def put_on_record(run: Run, port: Port, now: int) -> None:
    """Note the port's size, hold and rates for the run's trace."""
    until = port.held_until
    held_until = None if until is None or until <= now else until - run.origin
    run.port_log.append((port, now - run.origin, port.slots, held_until, port.rates))
