"""Slots that something outside leases out: an adopted limiter (L4), or a server (K9)."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import anyio

from issue_spec.limits import RateLimit, Spend
from issue_spec.machine import Obstacle


class LeaseRequest(NamedTuple):
    """What an op needs, and the limits that its port has in this process."""

    slots: int
    spend: Spend
    is_low_priority: bool
    port_slots: int | None
    rates: tuple[RateLimit, ...]
    key: str | None
    per_key: int | None


class Grant:
    """A lease that has been granted. Neither method may block or raise."""

    def release(self) -> None:
        """Give the slots back."""
        raise NotImplementedError

    def correct(self, spend: Spend) -> None:
        """Replace the charge for these units (L2)."""


class Lessor:
    """Whoever owns one port's slots."""

    def try_acquire(self, request: LeaseRequest) -> Grant | None:
        """A grant that needs no wait, and so no event loop."""
        return None

    async def acquire(self, request: LeaseRequest) -> Grant:
        """Wait for a grant. If cancelled, it must hold nothing. An error faults the op."""
        raise NotImplementedError

    def hold(self, duration_ns: int) -> None:
        """The port has been held (L4). Any thread may call this, and it must not block."""

    def set_headroom(self, amount: float, unit: str | None, rates: tuple[RateLimit, ...]) -> None:
        """The port's `rates` of this unit have no more than this left (L11). As for `hold`."""

    def waiting_for(self) -> Obstacle:
        """What the request under way waits for."""
        return "server"

    def headroom(self) -> Mapping[RateLimit, float]:
        """What each rate had left when last heard of."""
        return {}


class SharedLimits:
    """What `Port(shared=...)` takes."""

    def _lessor(self, name: str, set_full_keys: Callable[[frozenset[str | None]], None]) -> Lessor:
        """The owner of the slots of all ports with this name.

        It calls `set_full_keys`, from any thread, with the keys that are at `per_key` everywhere.
        """
        raise NotImplementedError


class AdoptedLimiter(Lessor):
    """It grants single slots, in its own order."""

    def __init__(self, limiter: "anyio.CapacityLimiter") -> None:
        self.limiter = limiter

    def try_acquire(self, request: LeaseRequest) -> Grant | None:
        token = _Token(self.limiter)
        try:
            self.limiter.acquire_on_behalf_of_nowait(token)
        except (anyio.WouldBlock, anyio.NoEventLoopError):
            return None
        return token

    async def acquire(self, request: LeaseRequest) -> Grant:
        token = _Token(self.limiter)
        await self.limiter.acquire_on_behalf_of(token)
        return token

    def size(self) -> int | None:
        """How many tokens it has, or None if there is no end to them."""
        total = self.limiter.total_tokens
        return None if total == float("inf") else int(total)


class _Token(Grant):
    """A limiter's token belongs to its borrower, so every attempt has one of its own."""

    def __init__(self, limiter: "anyio.CapacityLimiter") -> None:
        self._limiter = limiter

    def release(self) -> None:
        self._limiter.release_on_behalf_of(self)
