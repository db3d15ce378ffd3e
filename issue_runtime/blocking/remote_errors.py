"""An error on its way back from a worker process. Many cannot make the trip by pickle alone."""

import pickle
import traceback
from contextlib import suppress
from typing import Any, NamedTuple


class RemoteTraceback(Exception):
    """Where an error was raised in its worker, as text."""


class PackedError(NamedTuple):
    """The whole error, and the parts to make a likeness from. Each is pickled by itself."""

    whole: bytes
    name: str
    module: str
    message: str
    where: str
    classes: list[bytes]
    attributes: dict[str, bytes]
    group: "tuple[str, list[PackedError]] | None"


def pack(error: BaseException) -> PackedError:
    """In the worker. This never fails, whatever the error holds."""
    kind, group = type(error), None
    if isinstance(error, BaseExceptionGroup):
        group = error.message, [pack(member) for member in error.exceptions]
    names = [*vars(error), *(("errno", "strerror") if isinstance(error, OSError) else ())]
    return PackedError(
        _dumps(error),
        kind.__name__,
        kind.__module__,
        _message(error),
        "".join(traceback.format_exception(error)),
        [_dumps(base) for base in kind.__mro__ if issubclass(base, BaseException)],
        {name: _dumps(getattr(error, name)) for name in names},
        group,
    )


def unpack(packed: PackedError) -> BaseException:
    """The error itself if it arrives unchanged, or else its likeness. Its cause says where."""
    error = _intact(packed)
    if error is None:
        error = _likeness(packed)
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{packed.where}"))
    return error


def _intact(packed: PackedError) -> BaseException | None:
    with suppress(Exception):
        error = pickle.loads(packed.whole)
        # A constructor may garble the message. One that shows an address differs harmlessly.
        same = _message(error) == packed.message or _dumps(error) == packed.whole
        if same and isinstance(error, BaseException) and type(error).__name__ == packed.name:
            return error
    return None


def _likeness(packed: PackedError) -> BaseException:
    """It is of a subclass with the same name, so that `except` and `Retry(on=...)` still match."""
    arguments: tuple[Any, ...] = (packed.message,)
    if packed.group:
        arguments = packed.group[0], [unpack(member) for member in packed.group[1]]
    body = {
        "__module__": packed.module,
        "__init__": lambda *_: None,
        "__str__": lambda _: packed.message,
        "__repr__": lambda _: f"{packed.name}({packed.message!r})",
    }
    for base in packed.classes:  # The last is BaseException, which always serves.
        with suppress(Exception):
            error: BaseException = type(packed.name, (pickle.loads(base),), body)(*arguments)
            error.args = arguments
            break
    for name, value in packed.attributes.items():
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
