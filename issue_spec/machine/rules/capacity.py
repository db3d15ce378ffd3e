"""What a port has, whether that serves a claim, and the taking and freeing of it (L1 to L4)."""

from itertools import islice
from typing import Final

from issue_spec.limits import RateLimit
from issue_spec.machine.meter import Amounts, Charge, exceeded_meter, meters_for, scaled, unscaled
from issue_spec.machine.records import (
    Autoscaler,
    Claim,
    Obstacle,
    Port,
    PortRecord,
    Run,
    Step,
    plus,
)
from issue_spec.machine.states import Act, TimerKind

# Every op may hold its port or set its headroom, so telling every run would take the square.
MOST_RUNS_TOLD: Final = 32
FOR_EVER: Final = 2**126


def claim_error(port: Port, claim: Claim) -> str | None:
    """Why the op can never be issued here, if so (L1)."""
    slots, priority = claim.slots, -claim.rank
    size = port.slots if port.largest is None else port.largest
    if port.adopted and slots > 1:
        return f"claims {slots} slots, but port {port.name!r} grants one at a time"
    if size is not None and slots > size:
        return f"claims {slots} slots, but port {port.name!r} has only {size}"
    if port.per_key is not None and slots > port.per_key:
        return f"claims {slots} slots, but port {port.name!r} gives one key only {port.per_key}"
    if (meter := exceeded_meter(port.meters, claim.amounts, priority)) is None:
        return None
    cost, limit = meter.cost(claim.amounts), meter.limit_for(priority)
    span = "in its span" if meter.rate.burst is None else "in its burst"
    return (
        f"claims {unscaled(cost):.15g} {meter.rate.unit or 'issue'}, but a rate of "
        f"port {port.name!r} allows only {unscaled(limit):.15g} {span}"
        + (", outside its reserve" if limit < meter.limit else "")
    )


def obstacle(port: Port, claim: Claim, amounts: Amounts, now: int) -> tuple[Obstacle | None, int]:
    """What keeps the port from serving the op now and, if that is only time, until when."""
    if port.queue.is_over_key_limit(claim):
        return "key", now
    if port.slots is not None and port.active + claim.slots > port.slots:
        return "slots", now
    due = now
    for meter in port.meters:
        due = max(due, meter.fits_at(amounts, -claim.rank, now))
    if port.held_until is not None and port.held_until > now:
        return "hold", max(due, port.held_until)
    return ("rate" if due > now else None), due


def take(step: Step, claim: Claim, amounts: Amounts) -> None:
    """Take the op's slots and pay the rates, at all its ports."""
    for port in claim.ports:
        port.active += claim.slots
        port.queue.note_held(claim, claim.slots, step.now)
        if len(claim.ports) > 1:
            step.look_at(port)
        if port.meters:
            port.charged += 1
            charge = Charge(port.charged, step.now, amounts)
            claim.charges = plus(claim.charges, (port, charge))
            for meter in port.meters:
                meter.add(charge)
            if port.queue.tiers:
                longest = max([meter.per_ns for meter in port.meters]) * (port.slots or 1)
                port.queue.note_charged(claim, charge, _rate_time(port, amounts), longest)


def free(step: Step, claim: Claim, by: Run) -> None:
    """Give the slots back, as an op of the run `by` ends. The charges stand."""
    for port in claim.ports:
        port.active -= claim.slots
        port.queue.note_held(claim, -claim.slots, step.now)
        if port.per_key is not None and port.meters:
            port.queue.raise_to_level(claim)
        if (autoscaler := port.autoscaler) is not None and autoscaler.policy.single_use:
            autoscaler.drop(claim.slots)
            resize(step, port, autoscaler.usable)
        if autoscaler is not None or port.pending:
            step.look_at(port)
    if claim.lease is not None:
        step.actions.append((Act.RELEASE, by, claim.lease))
        claim.lease = None


def correct(step: Step, claim: Claim, corrected: Amounts) -> None:
    """L2: replace the charges for these units."""
    for port, charge in claim.charges:
        amounts = charge.amounts | corrected
        for meter in port.meters:
            meter.correct(charge, amounts, step.now)
        charge.amounts = amounts
        port.queue.note_corrected(claim, charge, _rate_time(port, amounts))
        step.look_at(port)


def _rate_time(port: Port, amounts: Amounts) -> int:
    """K1: what a charge adds to its key's service."""
    size = port.slots or 1
    return max([0] + [meter.time_for(meter.cost(amounts) * size) for meter in port.meters])


# Changes of a port


def resize(step: Step, port: Port, slots: int) -> None:
    """L4: give the port another size."""
    port.queue.advance_clock(step.now)
    port.slots, port.queue.has_size = slots, True
    _record_change(step, port, len(port.runs))


def set_rates(step: Step, port: Port, rates: tuple[RateLimit, ...]) -> None:
    """K7: new meters take over what the old ones count."""
    port.revision += 1
    port.plain = False
    port.rates, port.meters = rates, meters_for(rates, port.meters, step.now)
    _record_change(step, port, len(port.runs))


def hold(step: Step, port: Port, duration_ns: int) -> None:
    """L4: a hold counts only if it ends later than any before it."""
    if duration_ns and (port.held_until is None or port.held_until < step.now + duration_ns):
        port.held_until, port.plain = step.now + duration_ns, False
        _record_change(step, port, MOST_RUNS_TOLD)


def set_headroom(step: Step, port: Port, amount: float | int, unit: str | None) -> None:
    """L11: lower what each rate of the unit has left."""
    for meter in port.meters:
        if meter.unit == unit:
            meter.lower(scaled(amount), port.charged + 1, step.now)
    note_unlisted(port, FOR_EVER)  # Runs that start later cannot know of it.
    change = _record_change(step, port, MOST_RUNS_TOLD)
    change.headroom, change.unit = amount, unit


def shift(port: Port, by: int) -> None:
    """I4: move an idle port to a clock that is `by` ahead."""
    for charge in {charge for meter in port.meters for charge in meter.charges}:
        charge.at += by
    for meter in port.meters:
        meter.used_at += by
    if port.held_until is not None:
        port.held_until += by
    if port.unlisted_until is not None:
        port.unlisted_until += by
    port.as_found = [PortRecord(port, 0)]


# Autoscaling


def autoscale_at(step: Step, port: Port, due: int) -> None:
    """Have the autoscaler decide at the end of an instant.

    So a slot that is freed and taken again in one instant was never idle, and no op waited for it.
    """
    timer = port.autoscale_timer
    if timer is None or not timer.is_set or timer.due != due:
        step.clear_timer(timer)
        assert port.timer_run is not None
        port.autoscale_timer = step.set_timer(TimerKind.AUTOSCALE, due, port.timer_run, port=port)


def autoscale(step: Step, port: Port, autoscaler: Autoscaler) -> None:
    """The autoscaler decides, by the slots that ops hold or wait for. A group wants one."""
    due = autoscaler.decide(port.active + port.claimed - port.sharing, step.now)
    if autoscaler.usable != port.slots:
        resize(step, port, autoscaler.usable)  # After which it decides again.
    elif due is not None:
        autoscale_at(step, port, due)


# The record of a run's ports, for its trace


def enter_ports(run: Run, now: int) -> None:
    """The run starts, or goes on, and notes how it finds its ports."""
    for port in run.used_ports:
        port.runs[run] = None
    if run.port_log:
        run.port_log = run.port_log + [PortRecord(port, now) for port in run.used_ports]
    elif len(run.used_ports) == 1:
        run.port_log = run.used_ports[0].as_found
    else:
        run.port_log = [port.as_found[0] for port in run.used_ports]


def leave_port(run: Run, port: Port) -> None:
    """The run has ended, or is suspended."""
    port.runs.pop(run, None)  # The port may have been vacated.
    if port.history:
        _tell(run, port.history[-1])
    if port.unlisted_until is not None and port.unlisted_until >= run.origin:
        run.unlisted = plus(run.unlisted, port)


def note_unlisted(port: Port, until: int) -> None:
    """Something holds ops up here that not every run's record shows."""
    if port.unlisted_until is None or port.unlisted_until < until:
        port.unlisted_until = until


def _record_change(step: Step, port: Port, most_told: int) -> PortRecord:
    """Put the change on the record of the port's newest runs, or in its own history."""
    step.look_at(port)
    change = PortRecord(port, step.now)
    port.as_found = [change]
    if port.largest is not None:
        change.serial += 1
        port.history = plus(port.history, change)
    else:
        for run in islice(reversed(port.runs), most_told):
            _tell(run, change)
        if len(port.runs) > most_told:
            note_unlisted(port, step.now)
    return change


def _tell(run: Run, change: PortRecord) -> None:
    is_shared = len(run.port_log) < 2
    run.port_log = plus(run.port_log[:] if is_shared else run.port_log, change)
