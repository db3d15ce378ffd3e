"""Asking for the slots of an adopted (L4) or a shared (K9) port, and giving them back."""

from asyncio import CancelledError

from issue_runtime.dispatch.leases import Grant, LeaseRequest
from issue_runtime.drivers.jobs import Waits
from issue_runtime.engine.state import RunState
from issue_runtime.engine.user_code import RunJob
from issue_spec.limits import Spend
from issue_spec.machine import Lease


class Borrower(RunJob):
    """The runtime's side of one lease, and the background job that waits for its grant."""

    def __init__(self, run: RunState, lease: Lease) -> None:
        super().__init__(run, run.context, "issue")
        port, binding = lease.port, run.binding_of(lease.port)
        assert binding is not None and binding.lessor is not None
        self._request = LeaseRequest(
            lease.run.slots[lease.op],
            {unit: float(amount) for unit, amount in lease.amounts.items()},
            lease.run.terms[lease.op].priority < 0,
            port.slots,
            port.rates,
            lease.run.key,
            port.per_key,
        )
        self._lease, self._lessor = lease, binding.lessor
        self._grant: Grant | None = None

    def perform(self) -> Waits:
        if self._lease.is_asked:
            self.call(self._lessor.try_acquire, [self._request])
            if self.value is None and self.error is None:
                self.value = self._lessor.acquire(self._request)
                yield self.wait(can_be_interrupted=True)
                self.run.driver.shield(self)
            self._grant = self.value
            self._answer(self._refusal())
        self.run.end_background_job()

    def _refusal(self) -> BaseException | None:
        error = self.error
        if isinstance(error, CancelledError):
            if self._lease.is_asked:  # Not by us, so the loop is shutting down.
                self.run.cancel()
            return RuntimeError("the event loop is shutting down")
        if error is not None and self._lease.port.adopted:
            self.run.post_cancel(error)  # Such as a limiter that belongs to another kind of loop.
            return RuntimeError(error)
        return error

    def _answer(self, refusal: BaseException | None) -> None:
        run, lease, dispatcher = self.run, self._lease, self.run.dispatcher
        run.catch_up()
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

    def correct(self, spend: Spend) -> None:
        """L2."""
        if self._grant is not None:
            self._grant.correct(spend)

    def release(self) -> None:
        """Give the slots back."""
        grant, self._grant, self._lease.handle = self._grant, None, None
        if grant is not None:
            grant.release()
