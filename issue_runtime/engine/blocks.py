"""What `Port.slot` gives: a context manager around a run of one op."""

from types import TracebackType

from issue_runtime.api.contexts import Context
from issue_runtime.api.nodes import Node
from issue_runtime.api.terms import RunOptions
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_runtime.engine.block_run import BlockRun
from issue_runtime.engine.nesting import enclosing_op
from issue_runtime.engine.opening import bind, open_on_loop, woken


class Block:
    """Leaving never waits, so no cancellation can keep the slot."""

    def __init__(self, node: Node, options: RunOptions) -> None:
        self._run = BlockRun({"slot": node}, None, options)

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
                run.end(error)
                raise
        if run.attempt is None:
            run.results.settlement(0).unwrap()
        assert run.attempt is not None
        run.attempt.turn = "work"
        self._outside = enclosing_op.get()
        run.attempt.enclose()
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
        self._run.end(error)
