"""A thread for each call under way, since a pool's size would be a bound that no port shows."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from issue_runtime.blocking.ending import Started

LONGEST_IDLE = 0.05

Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_idle: list[Inbox] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_new_thread(call: Callable[[], Any]) -> Started:
    """For the user's code, which may keep state by thread."""
    future: Future[Any] = Future()

    def run() -> None:
        if sniffio := sys.modules.get("sniffio"):  # The copied context says that a loop runs here.
            sniffio.current_async_library_cvar.set(None)
        _make(call, future)()

    Thread(target=copy_context().run, args=(run,), name="issue").start()
    return Started(future)


def in_any_thread(call: Callable[[], Any]) -> Started:
    """For our own, in a thread that has only just fallen idle if there is one."""
    future: Future[Any] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        # A daemon, as a Ctrl-C here may leave it with no call. Workers are joined at exit anyway.
        Thread(target=_serve, args=(inbox,), name="issue", daemon=True).start()
    inbox.put((partial(copy_context().run, call), future))
    return Started(future)


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            tell = _make(*inbox.get(timeout=LONGEST_IDLE))
        except Empty:
            with suppress(ValueError):  # Somebody has taken it, and a call is on its way.
                _idle.remove(inbox)
                return
            continue
        _idle.append(inbox)  # First, as the news may lead straight to the next call.
        tell()
        del tell


def _make(call: Callable[[], Any], future: Future[Any]) -> Callable[[], None]:
    """Make the call. Return what tells the future of its end."""
    try:
        return partial(future.set_result, call())
    except BaseException as error:
        return partial(future.set_exception, error)
