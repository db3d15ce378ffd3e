"""Calling the user's code, plain or async, and making sense of what it raises (M6, M8)."""

from collections.abc import Callable
from inspect import isawaitable
from typing import Any

from issue_runtime.drivers.jobs import Interruptible
from issue_runtime.engine.cancellation import cancel_for
from issue_runtime.engine.state import RunState

_EXITS = (KeyboardInterrupt, SystemExit)


async def call_user(
    run: RunState, function: Callable[..., Any], *args: Any, guard: Interruptible | None = None
) -> tuple[Any, BaseException | None]:
    """Return the function's value and its error."""
    try:
        value = invoke(function, args)
        if isawaitable(value):
            value = await run.driver.wait(value, guard)
    except BaseException as error:
        return None, caught(run, error)
    return value, None


def invoke(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """A frame by which a Ctrl-C can tell that it has come in the user's code."""
    return function(*args)


def caught(run: RunState, error: BaseException) -> BaseException:
    """What the user's code raised. Ctrl-C or an exit cancels the run, and is raised again."""
    if _is_closing(error):
        raise error
    if run.callers_signal is not None and error is run.callers_signal.reason:
        run.hear_abort(error)  # The thread that aborted may not have told this run yet.
    elif (wish := _wish_to_exit(error)) is not None and error is not run.signal.reason:
        cancel_for(run, wish)
    return error


def _is_closing(error: BaseException) -> bool:
    """Whether the job itself is being closed, which raises in its frame and in no user's."""
    traceback = error.__traceback__
    return type(error) is GeneratorExit and traceback is not None and traceback.tb_next is None


def _wish_to_exit(error: BaseException) -> BaseException | None:
    """The KeyboardInterrupt or SystemExit in the error, which a nursery wraps in a group."""
    while isinstance(error, BaseExceptionGroup) and (exits := error.subgroup(_EXITS)) is not None:
        error = exits.exceptions[0]
    return error if isinstance(error, _EXITS) else None
