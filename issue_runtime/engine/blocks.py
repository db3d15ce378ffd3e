"""What `Port.slot` is: a run of one op whose work is the caller's own `async with` block."""

import sys
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any

from issue_runtime.api.contexts import Context
from issue_runtime.api.events import OpIssued
from issue_runtime.drivers.on_loop import wake
from issue_runtime.engine import nesting
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.executor import LiveRun
from issue_spec.machine import Phase


class BlockRun(LiveRun):
    """It has an `attempt` for as long as the block holds its slot."""

    attempt: Attempt | None = None
    _exits: list[Callable[[], object]] | None = None

    def ask(self) -> bool:
        """Join the port. Return whether the caller has to wait until it is woken."""
        self.layout.nodes[0].claimed = self.spec.phase is not Phase.NEW  # Blocks may share it.
        self.start()
        return self.attempt is None

    def issue(self, op: int) -> None:
        """The caller has a task already, and only needs waking."""
        self.observe(op, OpIssued)
        self.attempt = attempt = Attempt(self, op)
        self.add_job(op, attempt)
        wake(self.wake)

    def enter(self) -> Any:
        """The block begins, unless the op was refused. Return its context."""
        attempt = self.attempt
        if attempt is None:
            return self.results.settlement(0).unwrap()
        attempt.part, attempt.value = "work", self.driver.current_task()
        nesting.enter_block(attempt)
        if self.observers is not None:
            self._exits = self.observers.enter(self, 0)
        return attempt.new_context(Context)

    def leave(self, error: BaseException | None) -> None:
        """The block has been left, or was never entered."""
        # A generator that streams in the block may be closed from another context.
        if self._exits and (slot := nesting.present_slot()) is not None and slot.run is self:
            while self._exits:
                self._exits.pop()()
        if self.dispatcher.is_dead:
            return
        self.wake = _nobody_waits
        if error is not None and (self.attempt is None or _is_cancellation(error)):
            self.cancel()
            error = CancelledError()
        attempt, self.attempt = self.attempt, None
        if attempt is not None:
            attempt.part = attempt.value = None
            if error is None:
                attempt.retire(None)
            else:
                attempt.fail(error)

    def be_done(self) -> None:
        super().be_done()
        if self.observers is not None:
            self.observers.log_failures()


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, (CancelledError, GeneratorExit)):
        return True
    return "trio" in sys.modules and isinstance(error, sys.modules["trio"].Cancelled)


def _nobody_waits() -> None:
    """A run with a `wake` ends on the spot, and needs no later call for that."""
