"""A model's ports, and the keys of `[ports.NAME]` that describe them."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from issue_sim.errors import MAX_SLOTS, InputError
from issue_sim.model import schema
from issue_sim.model.distributions import Distribution, Duration
from issue_sim.model.validation import each_entry
from issue_spec.limits import RateLimit
from issue_spec.machine import Autoscale

OPEN = "open"
STAGING = "staging"


class Slowdown(NamedTuple):
    """Work takes `factors[n]` times longer while `in_use[n]` slots are in use, in rising order."""

    in_use: tuple[int, ...]
    factors: tuple[float, ...]

    def at(self, in_use: float) -> float:
        """The factor: flat before the first point, and past the last rising as it last did."""
        high = min(bisect_left(self.in_use, in_use), len(self.in_use) - 1)
        if not high:
            return self.factors[0]
        rise = self.factors[high] - self.factors[high - 1]
        if in_use > self.in_use[high]:
            rise = max(rise, 0)
        run = self.in_use[high] - self.in_use[high - 1]
        return self.factors[high] + rise * (in_use - self.in_use[high]) / run


class Schedule(NamedTuple):
    """The sizes of a port in equal steps of a period, which repeats from time 0."""

    sizes: tuple[int, ...]
    period_ns: int

    @property
    def mean(self) -> float:
        """The mean size."""
        return sum(self.sizes) / len(self.sizes)

    def at(self, now: int) -> tuple[int, int]:
        """The size at this time, and when its step ends."""
        steps = len(self.sizes)
        step = now * steps // self.period_ns
        return self.sizes[step % steps], -(-(step + 1) * self.period_ns // steps)


@dataclass(frozen=True, slots=True)
class PortModel:
    """A port. `price` is per slot-hour. A `built_in` one has a size that is not for sale.

    `slots` is None if it is unbounded, and its largest size under a `schedule` or `autoscale`.
    `recorded_slots` is the least and the greatest size in the runs that the model was made from,
    and `recorded_use` the most slots that they had in use. `slot` is what one is, such as "GPU".
    """

    slots: int | None = None
    price: float = 1.0
    overhead_ns: int | Distribution = 0
    rates: tuple[RateLimit, ...] = ()
    built_in: bool = False
    recorded_slots: tuple[int, int] | None = None
    recorded_use: int | None = None
    slowdown: Slowdown | None = None
    per_key: int | None = None
    max_pending: int | None = None
    schedule: Schedule | None = None
    autoscale: Autoscale | None = None
    cores: int | None = None
    slot: str | None = None

    @property
    def overhead(self) -> Duration:
        """`overhead_ns`, ready to be drawn."""
        return Duration(self.overhead_ns)

    @property
    def slows(self) -> bool:
        """Whether the pace of its work depends on the slots in use."""
        return bool(self.slowdown or self.cores)

    def slowing(self, in_use: float) -> float:
        """How many times longer work takes while so many slots are in use."""
        sharing = max(1, in_use / self.cores) if self.cores else 1
        return sharing * (self.slowdown.at(in_use) if self.slowdown else 1)

    def load(self, busy: float) -> float:
        """Work that keeps so many slots `busy` at full pace, as a share of what all slots serve."""
        slots = self.slots or MAX_SLOTS
        return busy * self.slowing(slots) / (self.schedule.mean if self.schedule else slots)


def with_built_in_ports(declared: Mapping[str, PortModel], used: set[str]) -> dict[str, PortModel]:
    """The declared ports, and the built-in ones that are used without being declared."""
    ports = dict(declared)
    for name, slots in ((OPEN, None), (STAGING, 1)):
        if name in used:
            ports.setdefault(name, PortModel(slots, price=0.0, built_in=True))
    return ports


def ports_from(file: schema.ModelFile) -> dict[str, PortModel]:
    """The ports that a file declares."""
    return each_entry("ports", file.ports, _port)


def _port(name: str, port: schema.Port) -> PortModel:
    bounds = (port.slots, port.rates, port.autoscale, port.per_key, port.max_pending is not None)
    if name == OPEN and any(bounds):
        raise InputError(f"the port {OPEN!r} has no bound; give this one another name")
    slots, autoscale = max(port.slots) if isinstance(port.slots, list) else port.slots, None
    if pool := port.autoscale:
        slots, times_ns = pool.max, (pool.startup.ns, pool.idle.ns)
        autoscale = Autoscale(pool.min, pool.max, *times_ns, pool.spare, pool.single_use)
    recorded, slowdown = port.recorded_slots, sorted((port.slowdown or {}).items())
    return PortModel(
        slots,
        1.0 if port.price is None else port.price,
        port.overhead.value,
        tuple(RateLimit(r.limit, r.per.ns, r.unit, r.reserve, r.burst) for r in port.rates),
        name == OPEN,
        (min(recorded), max(recorded)) if recorded else None,
        port.recorded_use,
        Slowdown(*zip(*slowdown, strict=True)) if slowdown else None,
        port.per_key,
        port.max_pending,
        _schedule(port),
        autoscale,
        port.cores,
        port.slot,
    )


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
    if port.period.ns < len(port.slots):
        raise InputError("each step must last a nanosecond at least", "period")
    return Schedule(tuple(port.slots), port.period.ns)
