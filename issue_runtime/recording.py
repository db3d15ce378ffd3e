"""An observer that appends each run's trace to a file, from a thread of its own."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from issue_runtime.api.events import BuiltInObserver, Event, RunEnded
from issue_runtime.errors import log
from issue_spec import IssueError
from issue_spec.trace_file import trace_line

if sys.platform != "win32":
    import fcntl

MOST_WAITING = 100_000
_PAUSE = 0.05  # Between writes, since waking for each line would cost more than making it.


class RecordingFailed(IssueError):
    """Traces could not be written, and those runs are lost."""


class Recorder(BuiltInObserver):
    """What `record_to` returns: an observer."""

    wants = (RunEnded,)

    def __init__(self, file: "_TraceFile", name: str | None) -> None:
        self._file = file
        self._name = name

    def __call__(self, event: Event) -> None:
        # A suspended run is recorded when it ends for good, since that trace holds all of it.
        if isinstance(event, RunEnded) and event.status != "suspended":
            self._file.add(trace_line(event.trace, self._name))
            self._file.raise_failure()

    def flush(self) -> None:
        """Block until the runs that have ended are in the file. Raises `RecordingFailed`."""
        self._file.write_waiting()
        self._file.raise_failure()


def record_to(path: str | os.PathLike[str], *, name: str | None = None) -> Recorder:
    """An observer that appends each run's trace to the JSON Lines file `path`, under `name`.

    It may be made once or for each run. The first call for a path raises `OSError` if the file
    cannot be written. A later failure is logged, and is an observer failure of the next run to end.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"a run's name is text, not {name!r}")
    absolute = os.path.abspath(path)
    if absolute not in _files:
        open(absolute, "a+b", buffering=0).close()
        _files.setdefault(absolute, _TraceFile(absolute))
    return Recorder(_files[absolute], name)


class _TraceFile:
    """The lines on their way to one file.

    Its thread lives only while there is work. It is no daemon, so the process waits for it at exit.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self.reset()

    def reset(self) -> None:
        """Also after a fork: the waiting lines are the parent's to write."""
        self._lock = threading.RLock()
        self._writing = threading.Lock()  # Never taken by a run, as a disk may hang.
        self._waiting: list[str] = []
        self._has_thread = False
        self._lost = 0
        self._error: Exception | None = None

    def add(self, line: str) -> None:
        with self._lock:
            if len(self._waiting) >= MOST_WAITING:
                self._lose(1, RecordingFailed(f"{MOST_WAITING:,} runs wait to be written"))
                return
            self._waiting.append(line)
            if self._has_thread:
                return
            self._has_thread = True
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                threading.Thread(target=self._serve, name="issue-record", daemon=False).start()
                return
        self._serve(pause=0)  # The process is exiting, or can start no more threads.

    def _serve(self, pause: float = _PAUSE) -> None:
        while True:
            self.write_waiting()
            time.sleep(pause)
            with self._lock:
                if not self._waiting:
                    self._has_thread = False
                    return

    def write_waiting(self) -> None:
        """All at once, so that a thread which a busy loop starves of turns still keeps up."""
        with self._writing:
            if lines := self._waiting.copy():
                try:
                    _append(self._path, "".join(lines).encode())
                except Exception as error:
                    self._lose(len(lines), error)
                del self._waiting[: len(lines)]

    def _lose(self, runs: int, error: Exception) -> None:
        """It is logged, as a `slot` block has no outcome and a service may never read one."""
        log.error("cannot record to %s: %s; runs lost: %d", self._path, error, runs)
        with self._lock:
            self._lost += runs
            self._error = error

    def raise_failure(self) -> None:
        with self._lock:
            lost, error = self._lost, self._error
            self._lost, self._error = 0, None
        if error is not None:
            raise RecordingFailed(f"{self._path}: {error}; runs lost: {lost:,}") from error


def _append(path: str, lines: bytes) -> None:
    """The file is opened anew each time, so it may be moved aside while the service runs."""
    with open(path, "a+b", buffering=0) as file:  # A child forked meanwhile has nothing to flush.
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            unwritten = memoryview(b"\n" + lines if _ends_torn(file) else lines)
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        finally:
            if sys.platform != "win32":  # Closing would leave the lock with a child forked since.
                fcntl.flock(file, fcntl.LOCK_UN)


def _ends_torn(file: BinaryIO) -> bool:
    if not file.seekable() or not file.seek(0, os.SEEK_END):
        return False
    file.seek(-1, os.SEEK_END)
    return file.read(1) != b"\n"


def _reset_all() -> None:
    for file in _files.values():
        file.reset()


_files: dict[str, _TraceFile] = {}
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_all)
