"""The coroutines of attempts: each calls an op's work inside its middleware, or a batch's."""

import warnings
from functools import partial
from inspect import isawaitable
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from issue_runtime.api.contexts import Context
from issue_runtime.api.uncancellable import Uncancellable
from issue_runtime.engine import middleware
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.batches import BatchAttempt
from issue_runtime.engine.user_code import call_user, caught


async def perform_plain(attempt: Attempt) -> None:
    """For an op with no options. Only a fault or an effect takes it the long way."""
    error = None
    try:
        value = attempt.call_plain_work()
        if type(value) is CoroutineType or isawaitable(value):
            value = await attempt.wait(value)
        elif type(value) is AsyncGeneratorType:
            _warn_of_generator(attempt.name)
    except BaseException as raised:
        value, error = None, caught(attempt.run, raised)
    if error is not None or not attempt.retire_if_plain(value):
        await _conclude(attempt, value, error, (value,) if error is None else None, [])


async def perform(attempt: Attempt) -> None:
    """For any op."""
    run, op = attempt.run, attempt.op
    attempt.enclose()
    if run.spec.observed and not run.dispatcher.clock.virtual:
        run.dispatcher.scheduler.launched(run.spec, op, run.dispatcher.begin())
        run.dispatcher.act()
    options = run.nodes[op].options
    entered: list[Any] = []
    value = error = None
    late_values: list[Any] = []
    if options is not None and options.middleware:
        entered, error = await middleware.enter(attempt, options.middleware)
    if error is None and op not in run.spec.timed_out:
        work = run.nodes[op].work
        if options is not None and options.undo and isinstance(work, Uncancellable):
            work = partial(work.perform, late_values.append)  # U1: it has acted all the same.
        attempt.turn = "work"
        value, error = await call_user(run, call_work, attempt, work, guard=attempt)
        if error is None:
            late_values.append(value)
    await _conclude(attempt, value, error, (late_values[0],) if late_values else None, entered)


def call_work(attempt: Attempt, work: Any) -> Any:
    """Call the work with its deps' values."""
    value = attempt.run.results.call(work, attempt.op, Context(attempt))
    if type(value) is AsyncGeneratorType:
        _warn_of_generator(attempt.name)
    return value


async def perform_batch(attempt: BatchAttempt) -> None:
    """For a group (B5)."""
    batch = attempt.begin()
    try:
        results = batch._work(Context(attempt), attempt.items)
        if isawaitable(results):
            results = await attempt.wait(results)
        results, error = batch._results(results, len(attempt.members)), None
    except BaseException as raised:
        results, error = [raised] * len(attempt.members), caught(attempt.a_run(), raised)
    attempt.conclude(results, error)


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
    if (requests := attempt.end_turn()) is not None:
        error = await requests.prepare_all(error)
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
