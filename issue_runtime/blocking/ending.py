"""Waiting for work outside the loop until it has really ended (L5)."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from issue_runtime.drivers.loops import Loop, call_from_any_thread, running_loop
from issue_runtime.drivers.shielding import wait_out
from issue_spec import IssueError

T = TypeVar("T")

_under_way: dict[Future[Any], Loop] = {}


class WorkerDied(IssueError):
    """The thread or process that ran an op's work ended before the work did."""


async def result_of(
    future: Future[T], may_withdraw: bool, too_late: Callable[[T], object] | None
) -> T:
    """The future's result. A cancellation goes on only once the work is over.

    With `may_withdraw`, the future's own `cancel` is trusted for work that has not begun.
    `too_late` is given a result that the cancellation takes the place of.
    """
    ended, loop = anyio.Event(), running_loop()
    future.add_done_callback(lambda _: call_from_any_thread(loop, ended.set))
    _under_way[future] = loop
    try:
        await wait_out(ended, future.cancel if may_withdraw else None)
    except BaseException:
        if too_late and future.done() and not future.cancelled() and future.exception() is None:
            too_late(future.result())
        raise
    finally:
        del _under_way[future]
    error = future.exception()
    if isinstance(error, SystemExit | KeyboardInterrupt):  # It was the worker's, and is not ours.
        raise WorkerDied(f"the work was ended by {error!r}") from error
    if error is not None:  # `result` overlooks an error that is falsy.
        raise error
    value = future.result()
    if isinstance(value, Coroutine):
        value.close()
        raise TypeError("the function is async, so it does not block; give it to op as it is")
    return value


def is_awaited_on(loop: Loop) -> bool:
    """Whether the loop is waiting for blocking work, which takes real time on any clock."""
    return loop in list(_under_way.values())
