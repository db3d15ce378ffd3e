"""An op's slot at an adopted limiter, which grants in its own order (L4)."""

from __future__ import annotations

from asyncio import CancelledError
from typing import TYPE_CHECKING

import anyio

from issue_runtime.drivers.jobs import Interruptible

if TYPE_CHECKING:
    from issue_runtime.engine.run import LiveRun


class Borrower(Interruptible):
    """A token belongs to its borrower, so every attempt has one of its own."""

    __slots__ = ("_limiter", "_op", "_run", "_wanted")

    def __init__(self, run: LiveRun, op: int) -> None:
        super().__init__()
        limiter = run.nodes[op].port._tenancy.limiter
        assert limiter is not None
        self._run = run
        self._op = op
        self._limiter = limiter
        self._wanted = True

    async def ask(self) -> None:
        """A chore that waits for a token, and tells the spec."""
        run, host = self._run, self._run.host
        if not self._wanted:
            return
        try:
            await self._borrow()
        except CancelledError:
            if self._wanted:  # Not by us, so the loop is shutting down.
                run.cancel()
            return
        except Exception as error:  # Such as a limiter that belongs to another kind of loop.
            run.cancel_for(error)
            return
        now = host.begin()
        if self._wanted:
            host.scheduler.grant(run.spec, self._op, now)
        else:
            self.release()
        host.act()

    async def _borrow(self) -> None:
        try:
            return self._limiter.acquire_on_behalf_of_nowait(self)
        except (anyio.WouldBlock, anyio.NoEventLoopError):
            pass
        try:
            await self._run.driver.wait(self._acquire(), self)
        finally:
            self._run.driver.shelter(self)

    async def _acquire(self) -> None:
        """Apart, as under `maybe` the limiter must not be touched until there is a loop."""
        await self._limiter.acquire_on_behalf_of(self)

    def unask(self) -> None:
        """The op has left the queue."""
        self._wanted = False
        self._run.driver.interrupt(self)

    def release(self) -> None:
        """Give the token back."""
        self._limiter.release_on_behalf_of(self)
