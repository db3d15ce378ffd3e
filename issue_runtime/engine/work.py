"""The job of an attempt: call the op's work, inside its middleware."""

import warnings
from functools import partial
from inspect import isawaitable
from operator import itemgetter
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from issue_runtime.api.contexts import Context
from issue_runtime.api.nodes import Uncancellable
from issue_runtime.engine import middleware
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.nesting import enclosing_op
from issue_runtime.engine.user_code import call_user, caught


class PlainWork(Attempt):
    """That of an op with no options. Only a fault or an effect takes it the long way."""

    __slots__ = ()

    async def perform(self) -> None:
        """See `Job`."""
        run, op = self.run, self.op
        enclosing_op.set((run.weak, op))
        work, deps, values = run.nodes[op].work, run.deps[op], run.results.values
        self.turn = "work"
        error = None
        try:
            if not deps:  # The commonest calls are spelt out, as unpacking costs ten times more.
                value = work(Context(self))
            elif len(deps) == 1:
                value = work(Context(self), values[deps[0]])
            else:
                value = work(Context(self), *itemgetter(*deps)(values))
            if type(value) is CoroutineType or isawaitable(value):
                value = await run.driver.wait(value, self)
            elif type(value) is AsyncGeneratorType:
                _warn_of_generator(self.name)
        except BaseException as raised:
            value, error = None, caught(run, raised)
        if error is None and self.requests is None:
            self.turn = self.waiter = None
            self.retire(value)
        else:
            await _conclude(self, value, error, (value,) if error is None else None, [])


class Work(Attempt):
    """That of any op."""

    __slots__ = ()

    async def perform(self) -> None:
        """See `Job`."""
        run, op = self.run, self.op
        enclosing_op.set((run.weak, op))
        if run.spec.observed and not run.dispatcher.clock.virtual:
            run.dispatcher.scheduler.launched(run.spec, op, run.dispatcher.begin())
            run.dispatcher.act()
        options = run.nodes[op].options
        entered: list[Any] = []
        value = error = None
        late_values: list[Any] = []
        if options is not None and options.middleware:
            entered, error = await middleware.enter(self, options.middleware)
        if error is None and op not in run.spec.timed_out:
            work = run.nodes[op].work
            if options is not None and options.undo and isinstance(work, Uncancellable):
                work = partial(work.perform, late_values.append)  # U1: it has acted all the same.
            self.turn = "work"
            value, error = await call_user(run, self.call, work, guard=self)
            if error is None:
                late_values.append(value)
        await _conclude(self, value, error, (late_values[0],) if late_values else None, entered)

    def call(self, work: Any) -> Any:
        """Call the work with its deps' values."""
        value = self.run.results.call(work, self.op, Context(self))
        if type(value) is AsyncGeneratorType:
            _warn_of_generator(self.name)
        return value


async def _conclude(
    attempt: Attempt,
    value: Any,
    error: BaseException | None,
    returned: tuple[object] | None,
    entered: list[Any],
) -> None:
    attempt.run.driver.shield(attempt)
    if (late := attempt.end_work(returned)) is not None:
        late.__cause__, error = error, late
    error = await attempt.prepare_requests(error)
    further: list[BaseException] = []
    if entered:
        error, further = await middleware.leave(attempt, entered, value, error)
    if error is None:
        attempt.retire(value)
    else:
        attempt.fail(error, further)


def _warn_of_generator(label: str) -> None:
    warnings.warn(
        f"the work of {label!r} is an async generator, so its body would run outside the op's slot "
        "and timeout; return a list, or read it inside `async with port.slot()`",
        RuntimeWarning,
        stacklevel=1,
    )
