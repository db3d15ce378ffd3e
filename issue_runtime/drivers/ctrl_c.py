"""Keeping Ctrl-C out of our own code, where it could leave a run half changed (M6).

asyncio turns a first Ctrl-C into a cancellation. On Trio, or with no loop, it may come at any line.
"""

import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from types import FrameType, FunctionType
from typing import Any, Self, TypeVar, cast

import issue_spec

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

# On Trio

_to_protect: list[Callable[..., Any]] = []


def defers_ctrl_c(function: Function) -> Function:
    """In this function, Trio keeps a Ctrl-C until the next await."""

    def in_a_frame(*args: Any) -> Any:
        return function(*args)

    # Trio goes by frames, and compiled code has none.
    protected: Any = function if isinstance(function, FunctionType) else in_a_frame
    _to_protect.append(protected)
    return cast(Function, protected)


async def allowing_ctrl_c(awaitable: Awaitable[T]) -> T:
    """Ctrl-C may break in here, as it may in any other async code of the user's."""
    return await awaitable


def protect_from_ctrl_c() -> None:
    """Tell Trio of those functions, now that it is in use. Its system tasks are safe already."""
    lowlevel = sys.modules["trio"].lowlevel
    while _to_protect:
        lowlevel.enable_ki_protection(_to_protect.pop())
        lowlevel.disable_ki_protection(allowing_ctrl_c)


# With no loop

_RUNTIME = os.path.dirname(os.path.dirname(__file__))
_OURS = (
    os.path.dirname(issue_spec.__file__) + os.sep,
    *[os.path.join(_RUNTIME, part, "") for part in ("api", "dispatch", "drivers", "engine")],
)

_deferring: list["DeferredCtrlC"] = []


def invoke(function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """A frame by which a Ctrl-C can tell that it has come in the user's code, which may raise."""
    return function(*args, **named)


class DeferredCtrlC:
    """Within it, a first Ctrl-C is raised in the user's code, and otherwise only noted."""

    is_pressed = False
    _is_active = _has_installed = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            self._has_installed = handler is signal.default_int_handler
            self._is_active = self._has_installed or handler is _on_ctrl_c
        if self._is_active:
            _deferring.append(self)
        if self._has_installed:
            signal.signal(signal.SIGINT, _on_ctrl_c)
        return self

    def __exit__(self, *raised: object) -> None:
        # The user's work may have installed a handler of its own, which stays.
        if self._has_installed and signal.getsignal(signal.SIGINT) is _on_ctrl_c:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._is_active:
            _deferring.remove(self)


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    if not _deferring or _deferring[-1].is_pressed or _is_in_users_code(frame):
        raise KeyboardInterrupt
    _deferring[-1].is_pressed = True


def _is_in_users_code(innermost: FrameType | None) -> bool:
    frame = innermost
    while frame is not None and not frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame is None or (frame is not innermost and frame.f_code is invoke.__code__)
