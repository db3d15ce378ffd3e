"""Ports as users hold them: `Port`, `OPEN`, `Rate` and `scoreboard`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isinf

from anyio import CapacityLimiter

from issue_runtime.api import arguments
from issue_runtime.api.errors import Misuse
from issue_runtime.engine.host import live_runs
from issue_runtime.engine.tenancy import Tenancy
from issue_spec import machine
from issue_spec.limits import RateLimit


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `limit` issues, or that much of `unit`, in any span of `per` seconds (L2)."""

    limit: float
    per: float
    unit: str | None = None

    def __post_init__(self) -> None:
        self._for_spec()

    def _for_spec(self) -> RateLimit:
        if not isinstance(self.unit, str | None):
            raise TypeError(f"a rate's unit is a name such as 'tokens', not {self.unit!r}")
        limit = arguments.amount("a rate's limit", self.limit, positive=True)
        if self.unit is None and limit < 1:
            raise ValueError(f"no issue fits a limit of {limit}; allow 1 in a longer span instead")
        return RateLimit(limit, arguments.nanoseconds("per", self.per, positive=True), self.unit)


class Port:
    """A bound on how many ops run at once, and how fast they issue, shared by any number of runs.

    `slots=None` is unbounded.
    """

    __slots__ = ("__weakref__", "_name", "_tenancy")

    def __init__(
        self, slots: int | None, *, name: str | None = None, rates: Iterable[Rate] = ()
    ) -> None:
        if slots is not None:
            slots = arguments.whole_number("slots (or None for an unbounded port)", slots)
        if not isinstance(name, str | None):
            raise TypeError(f"a port's name is text, not {name!r}")
        listed = list(rates) if isinstance(rates, Iterable) else [None]
        limits = [rate._for_spec() for rate in listed if isinstance(rate, Rate)]
        if len(limits) != len(listed):
            raise TypeError(f"rates is a list such as [Rate(500, per=60)], not {rates!r}")
        self._name = name
        self._tenancy = Tenancy(machine.Port(slots, name or "port", limits), named=bool(name))

    @classmethod
    def adopt(cls, limiter: CapacityLimiter, *, name: str | None = None) -> Port:
        """A port whose slots are the tokens of a limiter that other code also uses (L4)."""
        if not isinstance(limiter, CapacityLimiter):
            raise TypeError(f"only an anyio.CapacityLimiter can be adopted, not {limiter!r}")
        port = cls(None, name=name)
        port._tenancy.limiter = limiter
        port._tenancy.spec.adopted = True
        return port

    @property
    def name(self) -> str | None:
        """The name that traces give it."""
        return self._name

    def resize(self, slots: int) -> None:
        """Change the size. Running ops are never disturbed (L4)."""
        self._refuse_if_fixed("resized")
        size = arguments.whole_number("slots", slots)
        self._tenancy.change(lambda scheduler, port, now: scheduler.resize(port, size, now))

    def hold(self, seconds: float) -> None:
        """Issue nothing for this long, as a server's Retry-After asks (L4)."""
        self._refuse_if_fixed("held")
        duration_ns = arguments.nanoseconds("a hold", seconds)
        self._tenancy.change(lambda scheduler, port, now: scheduler.hold(port, duration_ns, now))

    def _refuse_if_fixed(self, done: str) -> None:
        if self is OPEN:
            raise Misuse(f"OPEN cannot be {done}; give these ops a Port(None) of their own")
        if self._tenancy.limiter is not None:
            raise Misuse(f"an adopted limiter cannot be {done}; set its total_tokens instead")

    def _load(self) -> PortLoad:
        if self is OPEN:
            ports = [run.open_port for run in live_runs() if run.open_port is not None]
            return PortLoad(sum(port.active for port in ports), 0, None)
        self._tenancy.evict_if_dead()
        spec, limiter = self._tenancy.spec, self._tenancy.limiter
        if limiter is None:
            return PortLoad(spec.active, spec.pending, spec.slots)
        size = None if isinf(limiter.total_tokens) else int(limiter.total_tokens)
        return PortLoad(limiter.borrowed_tokens, limiter.statistics().tasks_waiting, size)

    def __repr__(self) -> str:
        return "OPEN" if self is OPEN else f"Port({self._load().max}, name={self._name!r})"


OPEN = Port(None, name="open")
"""The unbounded port, which serves any number of loops."""


@dataclass(frozen=True, slots=True)
class PortLoad:
    """Slots in use, ops in the queue, and the size (None if unbounded)."""

    active: int
    pending: int
    max: int | None


def scoreboard(ports: Mapping[str, Port]) -> dict[str, PortLoad]:
    """Each port's load at this moment. An adopted limiter's includes that of its other users."""
    return {name: port._load() for name, port in ports.items()}
