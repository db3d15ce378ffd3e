"""Calling the user's code, plain or async, and making sense of what it raises (M6, M8)."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from inspect import isawaitable
from types import CoroutineType
from typing import Any, Final

from issue_runtime.api.options import Retry
from issue_runtime.drivers.ctrl_c import invoke
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.jobs import Job
from issue_runtime.engine.state import RunState, Slot
from issue_runtime.errors import log

_EXITS: Final = (KeyboardInterrupt, SystemExit)
_PLAIN_TYPES: Final = {bool, int, float, str, bytes, tuple, list, dict}


class RunJob(Job):
    """A job of a run. It calls the user's code as `if job.call(...): yield job.wait()`.

    After that, `value` is what the code gave and `error` what it raised.
    """

    def __init__(self, run: RunState, context: Context, name: str) -> None:
        super().__init__(context, name)
        self.run = run
        self.error: BaseException | None = None

    def call(
        self, function: Callable[..., Any], args: list[Any], named: dict[str, Any] | None = None
    ) -> bool:
        """Return whether what the function gave has yet to be awaited."""
        self.value = self.error = None
        try:
            if isinstance(self.run.driver, InlineDriver):
                value = invoke(function, *args, **(named or {}))
            else:
                value = function(*args) if named is None else function(*args, **named)
        except BaseException as error:
            self._keep_error(error)
            return False
        self.value = value
        if type(value) is CoroutineType:
            return True
        return value is not None and type(value) not in _PLAIN_TYPES and isawaitable(value)

    def wait(self, can_be_interrupted: bool = False) -> Awaitable[Any]:
        """What to yield in place of the awaitable that a `call` gave."""
        return self.run.driver.wait(self.value, self if can_be_interrupted else None)

    def has_failed(self) -> bool:
        """For a test that a call follows. Compiled code would go on taking `error` for None."""
        return self.error is not None

    def slot(self) -> Slot | None:
        """The slot that its code is in, if any (L9)."""
        return None

    def catch(self, error: BaseException) -> None:
        traceback = error.__traceback__
        if type(error) is GeneratorExit and traceback is not None and traceback.tb_next is None:
            raise error  # The job itself is being closed, which raises in no frame of the user's.
        self._keep_error(error)

    def _keep_error(self, error: BaseException) -> None:
        slot = self.slot()  # A batch's first run may have left it.
        self.value, self.error = None, caught(self.run if slot is None else slot.run, error)


def caught(run: RunState, error: BaseException) -> BaseException:
    """What the user's code raised. Ctrl-C or an exit cancels the run, and is raised again."""
    if run.callers_signal is not None and error is run.callers_signal.reason:
        run.post_abort(error)  # The thread that aborted may not have told this run yet.
    elif (wish := _wish_to_exit(error)) is not None and error is not run.signal.reason:
        run.post_cancel(wish)
    return error


def _wish_to_exit(error: BaseException) -> BaseException | None:
    """The KeyboardInterrupt or SystemExit in the error, which a nursery wraps in a group."""
    while isinstance(error, BaseExceptionGroup) and (exits := error.subgroup(_EXITS)) is not None:
        error = exits.exceptions[0]
    return error if isinstance(error, _EXITS) else None


def judge(run: RunState, retry: Retry | None, error: BaseException) -> tuple[bool, float]:
    """L6: whether the error may be retried, and the random number that jitter needs."""
    try:
        return (False, 0.0) if retry is None else retry._judge(error, run.dispatcher.clock)
    except BaseException as raised:
        log.error("a retry's test raised, so %r is not retried", error, exc_info=raised)
        caught(run, raised)
        return False, 0.0
