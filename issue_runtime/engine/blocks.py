"""A run of one op whose work is the caller's own `async with` block."""

from asyncio import CancelledError
from contextlib import suppress
from types import TracebackType

import anyio

from issue_runtime.api.contexts import Context
from issue_runtime.api.nodes import Node
from issue_runtime.api.options import RunOptions
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.cancellation import cancel
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import bind, open_on_loop, woken
from issue_runtime.engine.nesting import enclosing_op


class _BlockAttempt(Attempt):
    __slots__ = ()

    refusal = "a slot's block"


class _BlockRun(LiveRun):
    attempt: Attempt | None = None

    def issue(self, op: int) -> None:
        """The caller has a task already, and only needs waking."""
        if self.observers is not None:
            self._observe().note_issue(self, op)
        self.attempt = self.guards[op] = _BlockAttempt(self, op)
        if self.wake is not None:
            self.wake()


class Block:
    """What `Port.slot` gives. Leaving never waits, so no cancellation can keep the slot."""

    def __init__(self, node: Node, options: RunOptions) -> None:
        self._run = _BlockRun({"slot": node}, None, options)

    @defers_ctrl_c
    async def __aenter__(self) -> Context[None]:
        run = self._run
        bind(run, "start")
        open_on_loop(run, "start")
        if run.attempt is None:
            try:
                await woken(run)
                if run.fatal is not None:
                    raise run.fatal
            except BaseException as error:
                self._end(error)
                raise
        if run.attempt is None:
            run.results.settlement(0).unwrap()
        assert run.attempt is not None
        run.attempt.turn = "work"
        self._outside = enclosing_op.get()
        enclosing_op.set((run.weak, 0))
        return Context(run.attempt)

    @defers_ctrl_c
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Not by a token: a generator that streams in the block may be closed from another context.
        if enclosing_op.get() == (self._run.weak, 0):
            enclosing_op.set(self._outside)
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        run = self._run
        if run.dispatcher.is_dead:
            return
        run.wake = _nobody_waits
        if error is not None and (run.attempt is None or _is_cancellation(error)):
            cancel(run)
            error = CancelledError()
        attempt, run.attempt = run.attempt, None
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
