"""The caller's side of a run: open it, wait for it, and see it out when cancelled (M6, M8)."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import anyio

from issue_runtime.api.errors import Misuse
from issue_runtime.api.signals import Signal
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.loops import call_from_any_thread, is_asyncio, running_loop
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_runtime.drivers.shielding import outlast
from issue_runtime.engine.host import Host, current_host
from issue_runtime.engine.run import LiveRun, Opening
from issue_spec.machine import Phase

T = TypeVar("T")


@defers_ctrl_c
def move_in(run: LiveRun, signal: Signal | None, abandoning: bool = False) -> None:
    """Give the run the host of this loop or thread, or raise with nothing changed."""
    run.move_in(current_host(), signal, abandoning)


# On a loop


@defers_ctrl_c
async def see_through(run: LiveRun, opening: Opening | None) -> None:
    """Open a run that has moved in, unless it began inline, and wait until it is done."""
    cancellation = await _wait_until_done(run, opening)
    if cancellation is None and run.fatal is None:
        return
    if not run.host.crashed:
        if _move_in_to_abandon(run):
            with anyio.CancelScope(shield=True):
                cancellation = await _wait_until_done(run, "abandon") or cancellation
        run.log_left_undone("the run was cancelled")
    error = run.fatal or cancellation
    assert error is not None
    raise error


async def _wait_until_done(run: LiveRun, opening: Opening | None) -> BaseException | None:
    """Wait, however often this task is cancelled. Return the cancellation that is to go on."""
    if run.done:
        return None
    host = run.host
    if host.driver is None:
        host.move_to(running_loop())
    assert host.driver is not None
    if opening is not None:
        run.open(opening, host.driver)
    if host.unattached:
        _attach_with_neighbours(run)
    try:
        await _woken(run)
        return None
    except GeneratorExit:
        raise
    except BaseException as error:
        cancellation = error
    run.cancel()
    if run.done:
        return cancellation
    done = anyio.Event()
    run.wake = done.set
    return await outlast(done) or cancellation


def _woken(run: LiveRun) -> Awaitable[object]:
    if is_asyncio(run.host.loop):  # Every run waits here, and a bare future is the cheapest wait.
        future = run.host.loop.create_future()
        run.wake = partial(_resolve, future)
        return future  # type: ignore[no-any-return]
    event = anyio.Event()
    run.wake = event.set
    return event.wait()


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


def _move_in_to_abandon(run: LiveRun) -> bool:
    """A cancelled run may have suspended, and nobody will ever get hold of the suspension."""
    if run.spec.phase is not Phase.SUSPENDED:
        return False
    try:
        move_in(run, None, abandoning=True)
    except Misuse:  # Another loop has taken one of its ports since.
        return False
    return True


# Under `maybe`


@defers_ctrl_c
def see_through_inline(
    run: LiveRun, opening: Opening, conclude: Callable[[LiveRun], T]
) -> T | Coroutine[Any, Any, T]:
    """The same without a loop for as long as that lasts, and then as an awaitable."""
    run.open(opening, InlineDriver())
    _drive_inline(run)
    if run.fatal is not None:
        _drop(run)
        raise run.fatal
    if run.done:
        return conclude(run)
    run.host.unattached[run] = None
    if run.host.driver is not None:  # It may hold slots that others need, so let it go on at once.
        _attach_with_neighbours(run)
    return _await_rest(_Unawaited(run), conclude)


def _drive_inline(run: LiveRun, give_up: bool = False) -> None:
    host = run.host
    assert isinstance(run.driver, InlineDriver)
    host.driving += 1
    try:
        run.driver.drive(host.read_inbox, give_up)
    except BaseException as error:
        host.crash(error)
        raise
    finally:
        host.driving -= 1


def _attach_with_neighbours(run: LiveRun) -> None:
    """Put the run on its host's loop, and with it any that hold slots which it may wait for."""
    host, ports = run.host, set[object]()
    neighbours = [run]
    while neighbours:
        for neighbour in neighbours:
            ports.update(neighbour.tenancies)
            _attach(neighbour, host)
        neighbours = [other for other in host.unattached if not ports.isdisjoint(other.tenancies)]


def _attach(run: LiveRun, host: Host) -> None:
    if isinstance(inline := run.driver, InlineDriver):
        assert host.driver is not None
        del host.unattached[run]
        run.driver = host.driver
        inline.hand_over(host.driver)
        host.driver.staff()


class _Unawaited:
    """Cancels its run if the awaitable is dropped, or its task cancelled, before it begins."""

    def __init__(self, run: LiveRun) -> None:
        self.run: LiveRun | None = run

    def __del__(self) -> None:
        if (run := self.run) is None:
            return
        host = run.host
        host.inbox.append(partial(_drop, run))
        # The collector may have broken in anywhere, so only an idle host is used at once.
        if host.loop is None and not host.driving and get_ident() == host.thread:
            host.read_inbox()
        else:
            call_from_any_thread(host.loop, host.read_inbox)


async def _await_rest(unawaited: _Unawaited, conclude: Callable[[LiveRun], T]) -> T:
    run = unawaited.run
    assert run is not None
    host = run.host
    if not run.done and (get_ident() != host.thread or host.loop not in (None, running_loop())):
        raise Misuse("await what `maybe` returns in the thread and on the loop where it began")
    unawaited.run = None
    await see_through(run, None)
    return conclude(run)


def _drop(run: LiveRun) -> None:
    """Nobody will wait for this run: cancel it, and undo what can be undone."""
    run.cancel()
    if isinstance(run.driver, InlineDriver) and not run.done:
        _drive_inline(run, give_up=True)
    run.wake = None
    if not run.done:
        run.wake = partial(_drop, run)
    elif _move_in_to_abandon(run):
        run.open("abandon", run.host.driver or InlineDriver())
        _drop(run)
    else:
        run.log_left_undone("nobody awaited the run")
