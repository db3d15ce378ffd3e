"""A run of one op whose work is the caller's own `async with` block."""

from asyncio import CancelledError
from contextlib import suppress

import anyio

from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.cancellation import cancel
from issue_runtime.engine.executor import LiveRun


class BlockRun(LiveRun):
    """It has an `attempt` for as long as the block holds its slot."""

    attempt: Attempt | None = None

    def issue(self, op: int) -> None:
        """The caller has a task already, and only needs waking."""
        if self.observers is not None:
            self._observe().note_issue(self, op)
        self.attempt = self.guards[op] = attempt = Attempt(self, op)
        attempt.refusal = "a slot's block"
        if self.wake is not None:
            self.wake()

    def end(self, error: BaseException | None) -> None:
        """The block is left, or was never entered."""
        if self.dispatcher.is_dead:
            return
        self.wake = _nobody_waits
        if error is not None and (self.attempt is None or _is_cancellation(error)):
            cancel(self)
            error = CancelledError()
        attempt, self.attempt = self.attempt, None
        if attempt is not None:
            attempt.turn = None
            if error is None:
                attempt.retire(None)
            else:
                attempt.fail(error)


def _is_cancellation(error: BaseException) -> bool:
    with suppress(anyio.NoEventLoopError):
        return isinstance(error, GeneratorExit | anyio.get_cancelled_exc_class())
    return True


def _nobody_waits() -> None:
    """A run with a `wake` ends on the spot, and needs no job for that."""
