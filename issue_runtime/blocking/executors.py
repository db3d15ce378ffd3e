"""A call on a user's executor, and how to take it back if it has not begun."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from threading import Thread
from typing import Any
from uuid import uuid4

from issue_runtime.api.naming import work_name
from issue_runtime.blocking.ending import Started

DASK_POLL = 0.2


def submit(executor: Executor, call: Callable[[], Any]) -> Started:
    """Only the standard pools' `cancel` is trusted. Others report success while work goes on."""
    submission = _Submission(call)
    if type(executor).__module__.startswith("distributed."):
        return _submit_to_dask(executor, submission)
    future = executor.submit(submission)
    trusted = isinstance(executor, ThreadPoolExecutor | ProcessPoolExecutor)
    return Started(future, future.cancel if trusted else None)


class _Submission:
    """One call, sealed and unlike any other: Dask merges equal calls, and reads their arguments."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call
        self.__name__ = work_name(call)
        self.key = f"{self.__name__}-{uuid4().hex}"

    def __call__(self) -> Any:
        return self.call()


def _submit_to_dask(executor: Any, submission: _Submission) -> Started:
    future = executor.submit(submission, key=submission.key)
    client = getattr(executor, "_client", None)  # Dask has no public way from one to the other.
    if client is None:
        return Started(future)
    arguments = client, submission.key, future
    return Started(
        future,
        lambda: Thread(target=_cancel_once_idle, args=arguments, name="issue", daemon=True).start(),
    )


def _cancel_once_idle(client: Any, key: str, future: Future[Any]) -> None:
    """Cancel the task when no worker has it, as when they have all gone.

    It must be seen so twice, since a question can overtake the task on its way to the scheduler.
    """
    idle = 0
    with suppress(Exception):  # With the client or the scheduler gone, no end will be reported.
        while idle < 2:
            time.sleep(DASK_POLL)
            if future.done():
                return
            idle = 0 if any(key in keys for keys in client.processing().values()) else idle + 1
    future.cancel()
