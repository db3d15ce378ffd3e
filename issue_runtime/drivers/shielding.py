"""Waits that no cancellation cuts short."""

from asyncio import CancelledError
from collections.abc import Callable

import anyio


async def wait_out(ended: anyio.Event, when_cancelled: Callable[[], object] | None = None) -> None:
    """Wait for the event, however often this task is cancelled; then let the cancellation go on."""
    try:
        await ended.wait()
        return
    except GeneratorExit:
        raise
    except BaseException as error:
        cancellation = error
    if when_cancelled is not None:
        when_cancelled()
    raise await outlast(ended) or cancellation


async def outlast(ended: anyio.Event) -> BaseException | None:
    """Wait for the event under a shield. Return the last cancellation that came through it.

    Those are asyncio's own, and Ctrl-C on Trio. Unlike a scope's, they are raised only once.
    """
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not ended.is_set():
            try:
                await ended.wait()
            except (CancelledError, KeyboardInterrupt) as error:
                cancellation = error
    return cancellation
