"""Waiting for work outside the loop until it has really ended (L5)."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple

from issue_runtime.drivers.loops import Loop, call_from_any_thread, running_loop
from issue_runtime.drivers.shielding import new_event, wait_out
from issue_spec import IssueError

_under_way: dict[Future[Any], Loop] = {}


class WorkerDied(IssueError):
    """The thread, process or executor that had an op's work ended before the work did."""


class Started(NamedTuple):
    """Work outside the loop. `withdraw` has the future cancelled unless the work is running."""

    future: Future[Any]
    withdraw: Callable[[], object] | None = None


async def result_of(work: Started, too_late: Callable[[Any], object] | None) -> Any:
    """The work's result. A cancellation goes on only once the work is over.

    `too_late` is given a result that the cancellation takes the place of.
    """
    future, withdraw = work
    loop = running_loop()
    ended = new_event(loop)
    future.add_done_callback(lambda _: call_from_any_thread(loop, ended.set))
    _under_way[future] = loop
    try:
        await wait_out(ended, withdraw)
    except BaseException:
        if too_late and future.done() and not future.cancelled() and future.exception() is None:
            too_late(future.result())
        raise
    finally:
        del _under_way[future]
    if future.cancelled():
        raise WorkerDied(
            "the executor dropped the work: it was shut down, or its Dask client was closed or "
            "lost its scheduler"
        )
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
