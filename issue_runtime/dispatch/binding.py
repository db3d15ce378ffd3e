"""Which loop a port is bound to while it is busy (I4), and its passage from one to the next."""

import os
from collections.abc import Callable
from functools import partial
from itertools import count
from threading import RLock
from typing import Any

from issue_runtime.dispatch.dispatcher import Dispatcher
from issue_runtime.dispatch.leases import AdoptedLimiter, Lessor
from issue_runtime.drivers.loops import Clock, ClockReading, clock_of, running_loop
from issue_runtime.errors import Misuse
from issue_spec.machine import Port, Scheduler, shift

Change = Callable[[Scheduler, Port, int], None]

_lock = RLock()  # It guards every binding's `dispatcher`, and the ports that have none.
_serials = count(1)


class PortBinding:
    """The spec's port, and the dispatcher whose runs are using it."""

    def __init__(self, spec: Port, is_named: bool) -> None:
        self.spec = spec
        self.lessor: Lessor | None = None
        self.observers: dict[object, Callable[[Any], object]] = {}
        self.dispatcher: Dispatcher | None = None
        self.serves_all_loops = False
        # The many waiting runs of one op share their list of ports, and their tuple of bindings.
        self.spec_alone = [spec]
        self.alone: tuple[PortBinding, ...] = ()  # Only while it is busy, as this is a cycle.
        self._runs = 0
        self._is_named = is_named
        self._serial = next(_serials)
        self._last_dispatcher: Dispatcher | None = None
        self._last_reading: ClockReading | None = None

    def change(self, change: Change) -> None:
        """Give an input about the port, from any thread."""
        with _lock:
            self.release_if_dead()
            dispatcher = self.dispatcher
            if dispatcher is None:
                clock = clock_of(running_loop())
                self._follow(clock)
                now = clock.now()
                change(Scheduler(now), self.spec, now)
                self._last_reading = clock.reading()
                return
            # Under the lock, so that the dispatcher cannot be gone before it has read this.
            dispatcher.inbox.append(partial(self._change_on, dispatcher, change))
        dispatcher.notice_inbox()

    def _change_on(self, dispatcher: Dispatcher, change: Change) -> None:
        if self.dispatcher is dispatcher:
            change(dispatcher.scheduler, self.spec, dispatcher.begin())
            dispatcher.act()
        else:
            self.change(change)

    def set_full_keys(self, keys: frozenset[str | None]) -> None:
        """K9: these keys are at `per_key` on a shared port, counting all processes."""
        self.change(lambda scheduler, port, now: scheduler.set_full_keys(port, keys, now))

    def now(self) -> int:
        """The time on the clock by which the port's charges are dated."""
        if (dispatcher := self.dispatcher) is not None:
            return dispatcher.clock.now()
        clock, last = clock_of(running_loop()), self._last_reading
        return clock.now() - (0 if last is None else clock.lead_over(last))

    def release_if_dead(self) -> None:
        """Forget the ops of a loop that died under them."""
        with _lock:
            if self.dispatcher is not None and self.dispatcher.is_dead:
                self.spec.vacate()
                self.dispatcher, self._runs = None, 0

    def _follow(self, clock: Clock) -> None:
        """Charges and holds keep the time that they have left, also on another clock."""
        if self._last_reading is not None and (lead := clock.lead_over(self._last_reading)):
            shift(self.spec, lead)


def bind(bindings: tuple[PortBinding, ...], dispatcher: Dispatcher) -> None:
    """A run of the dispatcher is about to use all these ports, or is refused them all."""
    if not all(binding.dispatcher is dispatcher for binding in bindings):
        with _lock:
            _take_over([one for one in bindings if one.dispatcher is not dispatcher], dispatcher)
    for binding in bindings:  # While a live dispatcher has a port, no other thread changes it.
        if isinstance(binding.lessor, AdoptedLimiter):
            binding.spec.lent_slots = binding.lessor.size()
        binding._runs += 1


def _take_over(bindings: list[PortBinding], dispatcher: Dispatcher) -> None:
    for binding in bindings:
        if binding.dispatcher is not None and not binding.dispatcher.is_dead:
            raise Misuse(
                f"port {binding.spec.name!r} is busy on another event loop or thread; "
                "make a Port for each loop, or send this run to that loop"
            )
    for binding in bindings:
        if binding.dispatcher is not None:
            binding.release_if_dead()
        binding.dispatcher, binding.alone = dispatcher, (binding,)
        binding._follow(dispatcher.clock)
        if binding._last_dispatcher is not dispatcher and not binding.spec.shared:
            binding._last_dispatcher = dispatcher
            binding.spec.id = dispatcher.clock.port_id(binding._serial, binding._is_named)


def release(bindings: tuple[PortBinding, ...], dispatcher: Dispatcher) -> None:
    """A run of the dispatcher has done with these ports."""
    for binding in bindings:
        binding._runs -= 1
        if not binding._runs:
            with _lock:
                binding.dispatcher, binding.alone = None, ()
                keeps_dates = binding.spec.keeps_dates
                binding._last_reading = dispatcher.clock.reading() if keeps_dates else None


def _renew_lock() -> None:
    """A thread that a forked child does not have may have been holding it."""
    global _lock
    _lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
