"""Which loop a port belongs to while it is busy (I4), and its passage from one to the next."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from itertools import count
from threading import RLock
from typing import TYPE_CHECKING

from issue_runtime.api.errors import Misuse
from issue_runtime.drivers.loops import Clock, Sighting, clock_of, running_loop
from issue_spec.machine import Port, Scheduler

if TYPE_CHECKING:
    from anyio import CapacityLimiter

    from issue_runtime.engine.host import Host

Change = Callable[[Scheduler, Port, int], None]

_lock = RLock()
_serials = count(1)


class Tenancy:
    """The spec's port, and the host whose runs are using it."""

    __slots__ = ("_last_seen", "_named", "_runs", "_serial", "host", "limiter", "spec")

    def __init__(self, spec: Port, named: bool) -> None:
        self.spec = spec
        self.limiter: CapacityLimiter | None = None
        self.host: Host | None = None
        self._runs = 0
        self._named = named
        self._serial = next(_serials)
        self._last_seen: Sighting | None = None

    def change(self, change: Change) -> None:
        """Give an input about the port, from any thread."""
        with _lock:
            self.evict_if_dead()
            host = self.host
            if host is None:
                self._change_idle(change)
                return
            # Under the lock, so that the host cannot move out and be gone before it has read this.
            host.inbox.append(partial(self._change_on, host, change))
        host.notice_inbox()

    def _change_idle(self, change: Change) -> None:
        clock = clock_of(running_loop())
        self._follow(clock)
        now = clock.now()
        change(Scheduler(now), self.spec, now)
        self._last_seen = clock.sighting()

    def _change_on(self, host: Host, change: Change) -> None:
        if self.host is host:
            change(host.scheduler, self.spec, host.begin())
            host.act()
        else:
            self.change(change)

    def evict_if_dead(self) -> None:
        """Forget the ops of a loop that died under them."""
        with _lock:
            if self.host is not None and self.host.is_dead:
                self.spec.vacate()
                self.host, self._runs = None, 0

    def _follow(self, clock: Clock) -> None:
        """Charges and holds keep the time that they have left, also on another clock."""
        if self._last_seen is not None and (lead := clock.lead_over(self._last_seen)):
            self.spec.shift(lead)


def move_in(tenancies: Collection[Tenancy], host: Host) -> None:
    """A run of `host` is about to use all these ports, or is refused them all."""
    with _lock:
        for tenancy in tenancies:
            if tenancy.host is None or tenancy.host is host:
                continue
            tenancy.evict_if_dead()
            if tenancy.host is not None:
                raise Misuse(
                    f"port {tenancy.spec.name!r} is busy on another event loop or thread; "
                    "make a Port for each loop, or send this run to that loop"
                )
        for tenancy in tenancies:
            if tenancy.host is not host:
                tenancy._follow(host.clock)
                tenancy.host = host
                tenancy.spec.id = host.clock.port_id(tenancy._serial, tenancy._named)
            tenancy._runs += 1


def move_out(tenancies: Collection[Tenancy], host: Host) -> None:
    """A run of `host` has done with these ports."""
    with _lock:
        for tenancy in tenancies:
            tenancy._runs -= 1
            if not tenancy._runs:
                tenancy.host = None
                if tenancy.spec.timed:
                    tenancy._last_seen = host.clock.sighting()
