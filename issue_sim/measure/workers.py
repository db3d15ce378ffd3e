"""Where jobs run: in this process, in processes of our own, or on the caller's executor."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from issue_sim.errors import InputError

Result = TypeVar("Result")
Progress = Callable[[str, float], None]

# Starting processes takes about this many seconds, so shorter work is done without them.
_START_UP = 0.5
# A search asks for a few short jobs at a time, which gain little, so they must add up to more.
_START_UPS_IN_ALL = 6
_JOBS_AHEAD = 2  # for each worker


def cores() -> int:
    """How many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    """Runs jobs and gives their results in order, so that no figure depends on where they ran."""

    def __init__(
        self, executor: Executor | None, count: int | None, progress: Progress | None
    ) -> None:
        if count is not None and count < 1:
            raise InputError(f"there must be at least one, not {count}", "workers")
        # More processes of our own than there are cores would only take memory.
        self.count = min(count or 1, cores()) if executor is None else count or cores()
        self.progress: Progress = progress or (lambda stage, done: None)
        self._executor = executor
        self._pool: ProcessPoolExecutor | None = None
        self._seconds_alone = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            # A job that is still running is wanted by nobody, and may be long. Before Python 3.14
            # a pool has no public way to end one.
            for process in list(self._pool._processes.values()):
                process.terminate()
            self._pool.shutdown(cancel_futures=True)

    def map(
        self, function: Callable[..., Result], jobs: Iterable[Any], is_long: bool, **local: Any
    ) -> Generator[Result, None, None]:
        """Each job's result. Only a call in this process gets the `local` arguments too.

        Our own processes start once the work has proved long, or at once if it `is_long`.
        """
        pending: deque[Future[Result]] = deque()
        patience = min(self._seconds_alone + _START_UP, _START_UPS_IN_ALL * _START_UP)
        try:
            for job in jobs:
                is_early = self._pool is None and not is_long and self._seconds_alone < patience
                if self._executor is None and (self.count == 1 or is_early):
                    began = time.thread_time()
                    result = function(job, **local)
                    self._seconds_alone += time.thread_time() - began
                    yield result
                    continue
                pending.append(self._submit(function, job))
                if len(pending) >= _JOBS_AHEAD * self.count:
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()
        finally:
            if self._pool is None:  # Our own pool's jobs end with its processes.
                for future in pending:
                    future.cancel()

    def _submit(self, function: Callable[..., Result], job: Any) -> Future[Result]:
        if self._executor is not None:
            return self._executor.submit(function, job)
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = ProcessPoolExecutor(self.count, context, _serve_the_parent)
        with _interrupts_deferred():
            return self._pool.submit(function, job)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """A process started in here inherits the deferral, so Ctrl-C cannot catch it starting up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve_the_parent() -> None:
    """Leave Ctrl-C to the parent, and never outlive it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
