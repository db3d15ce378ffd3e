"""Worker processes, each with one call at a time, so that a death faults one op only.

`anyio.to_process` would not keep L5: asyncio's own cancellation kills its worker in mid-call. It
also discards what the work prints, hides why a worker died, and starts new workers for each loop.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from threading import RLock
from typing import Any

from issue_runtime.blocking.calls import WorkerDied

MOST_IDLE = os.cpu_count() or 1
_ADVICE = "define it at the top of a module, outside `if __name__`, and pass it plain data"


class RemoteTraceback(Exception):
    """Where an error was raised in its worker, as text."""


class _PackedError:
    """An error on its way back from a worker. Many cannot make the trip by pickle alone.

    So the parts from which to make a likeness go too, each pickled by itself. Packing never fails.
    """

    def __init__(self, error: BaseException) -> None:
        kind = type(error)
        self.whole = _dumps(error)
        self.name, self.module, self.message = kind.__name__, kind.__module__, _message(error)
        self.where = "".join(traceback.format_exception(error))
        self.classes = [_dumps(base) for base in kind.__mro__ if issubclass(base, BaseException)]
        names = [*vars(error), *(("errno", "strerror") if isinstance(error, OSError) else ())]
        self.attributes = {name: _dumps(getattr(error, name)) for name in names}
        self.group: tuple[str, list[_PackedError]] | None = None
        if isinstance(error, BaseExceptionGroup):
            self.group = error.message, [_PackedError(member) for member in error.exceptions]

    def unpack(self) -> BaseException:
        """The error itself if it arrives unchanged, or else its likeness. Its cause says where."""
        if (error := self._intact()) is None:
            error = self._likeness()
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{self.where}"))
        return error

    def _intact(self) -> BaseException | None:
        with suppress(Exception):
            error = pickle.loads(self.whole)
            # A constructor may garble the message. One that shows an address differs harmlessly.
            same = _message(error) == self.message or _dumps(error) == self.whole
            if same and isinstance(error, BaseException) and type(error).__name__ == self.name:
                return error
        return None

    def _likeness(self) -> BaseException:
        """It is of a subclass with the same name, so that `except` and `Retry` still match."""
        arguments: tuple[Any, ...] = (self.message,)
        if self.group:
            arguments = self.group[0], [member.unpack() for member in self.group[1]]
        body = {
            "__module__": self.module,
            "__init__": lambda *_: None,
            "__str__": lambda _: self.message,
            "__repr__": lambda _: f"{self.name}({self.message!r})",
        }
        for base in self.classes:  # The last is BaseException, which always serves.
            with suppress(Exception):
                error: BaseException = type(self.name, (pickle.loads(base),), body)(*arguments)
                error.args = arguments
                break
        for name, value in self.attributes.items():
            with suppress(Exception):
                setattr(error, name, pickle.loads(value))
        return error


def _dumps(value: object) -> bytes:
    """What cannot be pickled becomes bytes that cannot be unpickled, so both fail in one place."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return b""


def _message(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


# In the caller's process


class _Worker:
    def __init__(self) -> None:
        # A fork would copy the loop, and locks that threads hold.
        spawn = multiprocessing.get_context("spawn")
        with _no_fork:
            self.pipe, far_end = spawn.Pipe()
            self.process = spawn.Process(target=_serve, args=(far_end,), name="issue")
            with far_end:
                self.process.start()
            _workers.add(self)
        # At exit this runs before `multiprocessing` waits for its children.
        self._hang_up = Finalize(self, self.pipe.close, exitpriority=0)

    def accepts(self, request: bytes) -> bool:
        """Hand the call over. If the worker does not confirm that, the work has not begun."""
        try:
            self.pipe.send_bytes(request)
            self.pipe.recv_bytes()
        except (EOFError, OSError):
            return False
        return True

    def dismiss(self) -> int | None:
        with _no_fork:
            self._hang_up()
        self.process.join()
        _workers.discard(self)
        return self.process.exitcode


_workers: set[_Worker] = set()
_idle: list[_Worker] = []
_no_fork = RLock()  # So that a forked child knows of every pipe that it has a copy of.


def _forget_workers() -> None:
    """In a forked child, whose copies of the pipes would keep the parent's workers from ending."""
    global _no_fork
    for worker in _workers:
        worker.pipe.close()
        # Else the child tries to join it at exit. There is no public way to disown a process.
        getattr(multiprocessing.process, "_children", set()).discard(worker.process)
    _workers.clear()
    _idle.clear()
    _no_fork = RLock()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _no_fork.acquire(),
        after_in_parent=lambda: _no_fork.release(),
        after_in_child=_forget_workers,
    )


def call_in_process(call: Callable[[], Any], name: str) -> Any:
    """Make the call in an idle worker or a new one, and block until it has ended."""
    pickled = _pickled(call, f"{name} or its arguments", _ADVICE)
    worker = _hand_over(pickle.dumps((name, sys.path, os.getcwd(), pickled)))
    try:
        reply = worker.pipe.recv()
    except (EOFError, OSError):
        raise WorkerDied(f"the process that ran {name} {_fate(worker.dismiss())}") from None
    if len(_idle) < MOST_IDLE:
        _idle.append(worker)
    else:
        worker.dismiss()
    if isinstance(reply, _PackedError):
        raise reply.unpack()
    return _unpickled(reply, f"what {name} returned", "return plain data")


def _hand_over(request: bytes) -> _Worker:
    """Workers that died idle are replaced. If a new one dies too, the caller finds it dead."""
    with suppress(IndexError):
        while not (worker := _idle.pop()).accepts(request):
            worker.dismiss()
        return worker
    worker = _Worker()
    worker.accepts(request)
    return worker


def _fate(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"died of signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"died with exit code {exit_code}"


def _pickled(value: object, what: str, advice: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise pickle.PicklingError(f"{what} cannot be pickled ({error}); {advice}") from error


def _unpickled(pickled: bytes, what: str, advice: str) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        raise pickle.UnpicklingError(f"{what} cannot be unpickled ({error}); {advice}") from error


# In the worker


def _serve(pipe: Connection) -> None:
    """Answer calls until the other end hangs up. Ctrl-C reaches only the work itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            request = pipe.recv()
            pipe.send_bytes(b"accepted")
            pipe.send(_answer(*request))
            del request  # An idle worker holds no arguments.


def _answer(name: str, path: list[str], folder: str, call: bytes) -> bytes | _PackedError:
    try:
        sys.path[:] = path
        os.chdir(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            value = _unpickled(call, f"{name} or its arguments", _ADVICE)()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            with suppress(AttributeError, OSError, ValueError):  # There may be no such stream.
                sys.stdout.flush()
        return _pickled(value, f"what {name} returned", "return plain data")
    except BaseException as error:
        return _PackedError(error)
