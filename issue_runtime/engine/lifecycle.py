"""The caller's side of a run: wait for it, and undo it when cancelled (M6).

Under `maybe`, a run goes on the caller's stack for as long as it can, and is then awaited (M8).
"""

from collections.abc import Callable, Coroutine
from functools import partial
from threading import get_ident
from typing import Any, NoReturn, TypeVar

from issue_runtime.drivers.ctrl_c import DeferredCtrlC, defers_ctrl_c
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.loops import running_loop
from issue_runtime.drivers.tasks import new_event, outlast
from issue_runtime.engine.executor import LiveRun, Opening
from issue_runtime.errors import Misuse

T = TypeVar("T")


@defers_ctrl_c
async def run_to_end(run: LiveRun, opening: Opening | None) -> None:
    """Open a bound run, unless it began inline, and wait until it is done."""
    if not run.done:
        run.open_on_loop(opening)
        try:
            await run.woken()
        except BaseException as error:
            await undo_and_raise(run, error)
    if run.fatal is not None:
        await undo_and_raise(run, run.fatal)


@defers_ctrl_c
async def undo_and_raise(run: LiveRun, error: BaseException) -> NoReturn:
    """The wait for the run has ended in a cancellation, or in an error that replaces an outcome."""
    if isinstance(error, GeneratorExit):
        raise error
    cancelled = await cancel_and_undo([run])
    raise run.fatal or cancelled or error


@defers_ctrl_c
async def cancel_and_undo(runs: list[LiveRun]) -> BaseException | None:
    """Cancel and undo runs whose outcomes nobody will get. Return any cancellation of this wait."""
    for run in runs:
        run.wake = None
        if not run.done:
            run.post_cancel()
    cancelled = None
    for run in runs:
        cancelled = await _outlast(run) or cancelled
        if (undoing := run.bind_to_undo()) is not None:
            run.open_on_loop(undoing)
    for run in runs:
        cancelled = await _outlast(run) or cancelled
        if not run.dispatcher.crashed:
            run.log_unreported("the run was cancelled")
    return cancelled


async def _outlast(run: LiveRun) -> BaseException | None:
    """Wait, however often this task is cancelled. Return the last cancellation, if any."""
    if run.done:
        return None
    done = new_event(run.dispatcher.loop)
    run.wake = done.set
    return await outlast(done)


# Under `maybe`


@defers_ctrl_c
def run_inline(
    bound_run: Callable[[], LiveRun], opening: Opening, conclude: Callable[[LiveRun], T]
) -> T | Coroutine[Any, Any, T]:
    """Run until the end or the first real wait. Give `conclude(run)`, or an awaitable of it."""
    with DeferredCtrlC() as ctrl_c:
        run = bound_run()
        run.open(opening, InlineDriver())
        _drive(run, ctrl_c)
        if run.fatal is not None:
            _drop(run)
            raise run.fatal
    if ctrl_c.is_pressed:
        _drop(run)
        raise KeyboardInterrupt
    if run.done:
        return conclude(run)
    run.dispatcher.unattached[run] = None
    if run.dispatcher.driver is not None:  # It may hold slots that others need, so let it go on.
        run.open_on_loop(None)
    return _await_rest(_Unawaited(run), conclude)


def _drive(run: LiveRun, ctrl_c: DeferredCtrlC | None = None, give_up: bool = False) -> None:
    dispatcher = run.dispatcher

    def between_jobs() -> None:
        if ctrl_c is not None and ctrl_c.is_pressed and run.fatal is None:
            run.fatal = KeyboardInterrupt()
            run.cancel()
        dispatcher.read_inbox()
        deadline = run.spec.deadline_timer  # With no loop, no alarm rings.
        if deadline is not None and deadline.is_set and deadline.due <= dispatcher.clock.now():
            deadline.handle.go_off()

    assert isinstance(run.driver, InlineDriver)
    dispatcher.driving += 1
    try:
        run.driver.drive(between_jobs, give_up)
    except BaseException as error:
        dispatcher.crash(error)
        raise
    finally:
        dispatcher.driving -= 1


class _Unawaited:
    """Cancels its run if the awaitable is dropped, or its task cancelled, before it begins."""

    def __init__(self, run: LiveRun) -> None:
        self.run: LiveRun | None = run

    def __del__(self) -> None:
        if (run := self.run) is None:
            return
        dispatcher = run.dispatcher
        dispatcher.inbox.append(partial(_drop, run))
        # The collector may have broken in anywhere, so only an idle dispatcher is used at once.
        if dispatcher.loop is None and not dispatcher.driving and get_ident() == dispatcher.thread:
            dispatcher.read_inbox()
        else:
            dispatcher.wake()


async def _await_rest(unawaited: _Unawaited, conclude: Callable[[LiveRun], T]) -> T:
    run = unawaited.run
    assert run is not None
    dispatcher = run.dispatcher
    is_here = get_ident() == dispatcher.thread and dispatcher.loop in (None, running_loop())
    if not run.done and not is_here:
        raise Misuse("await what `maybe` returns in the thread and on the loop where it began")
    unawaited.run = None
    await run_to_end(run, None)
    return conclude(run)


def _drop(run: LiveRun) -> None:
    """Nobody will wait for this run: cancel it, and undo what can be undone."""
    run.wake = None
    run.cancel()
    if isinstance(run.driver, InlineDriver) and not run.done:
        _drive(run, give_up=True)
    if not run.done:
        run.wake = partial(run.dispatcher.post, partial(_drop, run))
    elif (opening := run.bind_to_undo()) is not None:
        was_inline = isinstance(run.driver, InlineDriver)
        run.open(opening, (not was_inline and run.dispatcher.driver) or InlineDriver())
        _drop(run)
    else:
        run.log_unreported("nobody awaited the run")
