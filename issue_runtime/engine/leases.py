"""Asking whoever owns a port's slots for a lease, and telling the spec the answer (L4, K9)."""

from asyncio import CancelledError

from issue_runtime.dispatch.leases import Grant, LeaseRequest
from issue_runtime.drivers.jobs import Interruptible
from issue_runtime.engine.cancellation import cancel, cancel_for, catch_up
from issue_runtime.engine.state import RunState
from issue_spec.limits import Spend
from issue_spec.machine import Lease


class Borrower:
    """The runtime's side of one lease."""

    __slots__ = ("_grant", "_lease", "_lessor", "_request", "_run", "guard")

    def __init__(self, run: RunState, lease: Lease) -> None:
        self.guard = Interruptible()
        port, terms = lease.port, lease.run.terms[lease.op]
        lessor = run.bindings[port].lessor
        assert lessor is not None
        spend = {unit: float(amount) for unit, amount in lease.amounts.items()}
        self._request = LeaseRequest(
            terms.slots,
            spend,
            terms.priority < 0,
            port.slots,
            port.rates,
            lease.run.key,
            port.per_key,
        )
        self._run, self._lease, self._lessor = run, lease, lessor
        self._grant: Grant | None = None

    async def ask(self) -> None:
        """A background job that waits for the grant."""
        run, lease, dispatcher = self._run, self._lease, self._run.dispatcher
        if not lease.is_asked:
            return
        refusal: Exception | None = None
        try:
            self._grant = self._lessor.try_acquire(self._request) or await self._wait()
        except CancelledError:
            if lease.is_asked:  # Not by us, so the loop is shutting down.
                cancel(run)
            if not lease.is_asked:
                return
            refusal = RuntimeError("the event loop is shutting down")
        except Exception as error:
            if lease.port.adopted:  # Such as a limiter that belongs to another kind of loop.
                cancel_for(run, error)
            refusal = RuntimeError(error) if lease.port.adopted else error
        catch_up(run)
        now = dispatcher.begin()
        if not lease.is_asked:
            self.release()
        elif refusal is None:
            dispatcher.scheduler.grant(lease, now)
        else:
            undoing = lease.run.compensation
            subject = lease.op if undoing is None else (undoing.entries[lease.op], "compensate")
            run.results.errors[subject] = refusal
            dispatcher.scheduler.deny(lease, now)
        dispatcher.act()

    async def _wait(self) -> Grant:
        try:
            return await self._run.driver.wait(self._acquire(), self.guard)
        finally:
            self._run.driver.shield(self.guard)

    async def _acquire(self) -> Grant:
        """Apart, as under `maybe` the lessor must not be touched until there is a loop."""
        return await self._lessor.acquire(self._request)

    def correct(self, spend: Spend) -> None:
        """L2."""
        if self._grant is not None:
            self._grant.correct(spend)

    def release(self) -> None:
        """Give the slots back."""
        grant, self._grant, self._lease.handle = self._grant, None, None
        if grant is not None:
            grant.release()
