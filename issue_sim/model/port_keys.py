"""From the keys of `[ports.NAME]` to a `PortModel`. An error's place counts from that table."""

from issue_sim.errors import InputError
from issue_sim.model import schema
from issue_sim.model.parts import OPEN, PortModel
from issue_sim.model.quantities import duration, fixed_duration, positive_duration
from issue_sim.model.script import Schedule, Slowdown
from issue_spec.limits import RateLimit
from issue_spec.machine.autoscaling import Autoscale


def port_from(name: str, port: schema.Port) -> PortModel:
    """The port that these keys describe."""
    bounds = (port.slots, port.rates, port.autoscale, port.per_key, port.max_pending is not None)
    if name == OPEN and any(bounds):
        raise InputError(f"the port {OPEN!r} has no bound; give this one another name")
    schedule = _schedule(port)
    autoscale = _autoscale(port.autoscale) if port.autoscale else None
    slots = max(port.slots) if isinstance(port.slots, list) else port.slots
    recorded, slowdown = port.recorded_slots, sorted((port.slowdown or {}).items())
    return PortModel(
        autoscale.max if autoscale else slots,
        1.0 if port.price is None else port.price,
        duration(port.overhead, "overhead"),
        tuple(_rate(rate, f"rates[{index}]") for index, rate in enumerate(port.rates)),
        name == OPEN,
        (min(recorded), max(recorded)) if recorded else None,
        port.recorded_use,
        Slowdown(*zip(*slowdown, strict=True)) if slowdown else None,
        port.per_key,
        port.max_pending,
        schedule,
        autoscale,
    )


def _rate(rate: schema.Rate, place: str) -> RateLimit:
    if rate.unit is None and rate.limit < 1:
        cause = "a limit below 1 lets nothing issue; make 'per' longer instead"
        raise InputError(cause, f"{place}.limit")
    per_ns = positive_duration(rate.per, f"{place}.per")
    return RateLimit(rate.limit, per_ns, rate.unit, rate.reserve)


def _schedule(port: schema.Port) -> Schedule | None:
    if not isinstance(port.slots, list):
        if port.period is not None:
            raise InputError("this goes with a list of 'slots'", "period")
        return None
    if port.period is None:
        raise InputError("say how long a 'period' the list of slots stands for, such as '1d'")
    if port.autoscale:
        raise InputError("give either a list of 'slots' or 'autoscale'")
    if not any(port.slots):
        raise InputError("the port never has a slot", "slots")
    period_ns = positive_duration(port.period, "period")
    if period_ns < len(port.slots):
        raise InputError("each step must last a nanosecond at least", "period")
    return Schedule(tuple(port.slots), period_ns)


def _autoscale(keys: schema.Autoscale) -> Autoscale:
    if keys.max < keys.min:
        raise InputError(f"max ({keys.max:,}) is below min ({keys.min:,})", "autoscale")
    startup_ns = fixed_duration(keys.startup, "autoscale.startup")
    return Autoscale(keys.min, keys.max, startup_ns, fixed_duration(keys.idle, "autoscale.idle"))
