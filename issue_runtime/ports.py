"""Ports as users hold them: `Port` and `OPEN`."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from types import SimpleNamespace
from typing import Any, Self

import anyio

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Context
from issue_runtime.api.nodes import NO_OPTIONS, NO_RUN_OPTIONS, Node, Options, RunOptions
from issue_runtime.api.options import Key, Rate, rate_limits
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.leases import AdoptedLimiter, SharedLimits
from issue_runtime.drivers.ctrl_c import defers_ctrl_c
from issue_runtime.engine.blocks import BlockRun
from issue_runtime.engine.layout import Layout
from issue_runtime.errors import Mismatch, Misuse
from issue_spec import machine
from issue_spec.limits import Spend


class Port:
    """A bound on how many ops run at once, and how fast they issue, shared by any number of runs.

    `slots=None` is unbounded. One key holds `per_key` slots at most, and an op that would wait
    behind `max_pending` of its key's is shed. With `shared`, the limits hold across processes.
    """

    __slots__ = ("__weakref__", "_binding", "_name", "_plain_block")

    def __init__(
        self,
        slots: int | None,
        *,
        name: str | None = None,
        rates: Iterable[Rate] = (),
        per_key: int | None = None,
        max_pending: int | None = None,
        shared: SharedLimits | None = None,
    ) -> None:
        if slots is not None:
            slots = arguments.whole_number("slots (or None for an unbounded port)", slots)
        if not isinstance(name, str | None):
            raise TypeError(f"a port's name is text, not {name!r}")
        if per_key is not None:
            per_key = arguments.whole_number("per_key", per_key)
        if max_pending is not None:
            max_pending = arguments.whole_number("max_pending", max_pending, least=0)
        spec = machine.Port(
            slots,
            name or "port",
            rate_limits(rates),
            per_key=per_key,
            max_pending=max_pending,
            shared=shared is not None,
        )
        self._name = name
        self._plain_block: Layout | None = None  # Shared by the blocks that have no options.
        self._binding = PortBinding(spec, is_named=bool(name))
        if shared is not None:
            if not isinstance(shared, SharedLimits):
                # Not its repr, which may be a URL with a password.
                raise TypeError(f"shared takes RedisLimits(url), not a {type(shared).__name__}")
            if not name:
                raise ValueError("a shared port needs a name, by which other processes find it")
            self._binding.lessor = shared._lessor(name, self._binding.set_full_keys)
            spec.id = f"shared:{name}"

    @classmethod
    def adopt(cls, limiter: "anyio.CapacityLimiter", *, name: str | None = None) -> Self:
        """A port whose slots are the tokens of a limiter that other code also uses (L4)."""
        if not isinstance(limiter, anyio.CapacityLimiter):
            raise TypeError(f"only an anyio.CapacityLimiter can be adopted, not {limiter!r}")
        port = cls(None, name=name)
        port._binding = PortBinding(machine.Port(None, name or "port", adopted=True), bool(name))
        port._binding.lessor = AdoptedLimiter(limiter)
        return port

    @property
    def name(self) -> str | None:
        """The name that traces give it."""
        return self._name

    def resize(self, slots: int) -> None:
        """Change the size. Running ops are never disturbed (L4)."""
        self._refuse_if_fixed("resized")
        size = arguments.whole_number("slots", slots, 0 if self._binding.spec.largest else 1)
        self._binding.change(lambda scheduler, port, now: scheduler.resize(port, size, now))

    def set_rates(self, rates: Iterable[Rate]) -> None:
        """Replace the rates at once. What was spent still counts (K7)."""
        self._refuse_if_fixed("given rates")
        limits = rate_limits(rates)
        self._binding.change(lambda scheduler, port, now: scheduler.set_rates(port, limits, now))

    def hold(self, seconds: float) -> None:
        """Issue nothing for this long, as a server's Retry-After asks (L4)."""
        self._refuse_if_fixed("held")
        duration_ns = arguments.nanoseconds("a hold", seconds)
        self._binding.change(lambda scheduler, port, now: scheduler.hold(port, duration_ns, now))
        if self._binding.lessor is not None:
            self._binding.lessor.hold(duration_ns)

    def set_headroom(self, amount: float, unit: str | None = None) -> None:
        """Lower what the rates of `unit`, or those on issues, have left now to this (L11).

        It is for a provider's own count, as in an `x-ratelimit-remaining` header.
        """
        self._refuse_if_fixed("given headroom")
        left, binding = arguments.amount("headroom", amount), self._binding
        rates = tuple(rate for rate in binding.spec.rates if rate.unit == unit)
        if not rates:
            kind = "on issues" if unit is None else f"of {unit!r}"
            raise Mismatch(f"{self!r} has no rate {kind}, and so no headroom to set")

        def lower(scheduler: machine.Scheduler, port: machine.Port, now: int) -> None:
            if any(rate.unit == unit for rate in port.rates):  # They may have changed meanwhile.
                scheduler.set_headroom(port, left, unit, now)

        binding.change(lower)
        if binding.lessor is not None:
            binding.lessor.set_headroom(left, unit, rates)

    def slot(
        self,
        *,
        key: Key = None,
        label: str | None = None,
        priority: int = 0,
        slots: int = 1,
        spend: Spend | None = None,
        max_wait: float | None = None,
    ) -> AbstractAsyncContextManager[Context[None]]:
        """Hold a slot for the length of an `async with` block, as a run of one op.

        Entering raises the error that would fault the op, such as `QueueFull`.
        """
        options = NO_OPTIONS
        if priority != 0 or slots != 1 or spend is not None or max_wait is not None:
            options = Options(priority=priority, slots=slots, spend=spend, max_wait=max_wait)
        is_plain = options is NO_OPTIONS and label is None and self is not OPEN  # Threads share it.
        layout = self._plain_block if is_plain else None
        if layout is None:
            port = SimpleNamespace(_binding=self._binding)  # Not itself, as it may keep this.
            layout = Layout({"slot": Node(_SlotBlock, (), port, label, options)})
            if is_plain:
                self._plain_block = layout
        block = _SlotBlock()
        block.run = BlockRun(layout, None, NO_RUN_OPTIONS if key is None else RunOptions(key=key))
        return block

    def _refuse_if_fixed(self, done: str) -> None:
        if self is OPEN:
            raise Misuse(f"OPEN cannot be {done}; give these ops a Port(None) of their own")
        if self._binding.spec.adopted:
            raise Misuse(f"an adopted limiter cannot be {done}; set its total_tokens instead")

    def __repr__(self) -> str:
        lessor = self._binding.lessor
        size = lessor.size() if isinstance(lessor, AdoptedLimiter) else self._binding.spec.slots
        return "OPEN" if self is OPEN else f"Port({size}, name={self._name!r})"


class _SlotBlock:
    """Leaving never waits, so no cancellation can keep the slot."""

    __slots__ = ("run",)

    run: BlockRun  # Set by `slot`, which saves the call of an `__init__`.

    @defers_ctrl_c
    async def __aenter__(self) -> Any:
        run = self.run
        if run.ask():
            try:
                await run.woken()
                if run.fatal is not None:
                    raise run.fatal
            except BaseException as error:
                run.leave(error)
                raise
        return run.enter()

    @defers_ctrl_c
    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self.run.leave(error)


OPEN = Port(None, name="open")
"""The unbounded port, which serves any number of loops."""
OPEN._binding.serves_all_loops = True
