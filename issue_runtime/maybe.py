"""The forms that stay synchronous, with no event loop, until something has to be awaited (M8)."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar, Unpack, cast, overload

import anyio

from issue_runtime.api.contexts import Gives, Signal
from issue_runtime.api.nodes import RunOptions
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import run_inline
from issue_runtime.errors import log
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome, Suspension
from issue_runtime.running import RunSettings, take_up

if TYPE_CHECKING:
    from typing_extensions import TypeIs

__all__ = [
    "Direct",
    "MaybeAwaitable",
    "Pending",
    "abandon",
    "adopt",
    "all",
    "attempt",
    "is_awaitable",
    "resume",
    "retire",
    "sequentially",
    "then",
]

Opts = TypeVar("Opts")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")

MaybeAwaitable: TypeAlias = Awaitable[T] | T


@dataclass(frozen=True, slots=True)
class Direct(Generic[T_co]):
    """A value that is there already."""

    value: T_co
    kind: Literal["direct"] = field(default="direct", init=False, repr=False)


@dataclass(frozen=True, slots=True)
class Pending(Generic[T_co]):
    """A value that has to be awaited."""

    awaitable: Awaitable[T_co]
    kind: Literal["pending"] = field(default="pending", init=False, repr=False)


def is_awaitable(x: object) -> TypeIs[Awaitable[Any]]:
    """Whether `await x` would work."""
    return isawaitable(x)


def adopt(x: Gives[T]) -> Direct[T] | Pending[T]:
    """Examine `x` once, for a `match` on the answer."""
    return Pending(cast("Awaitable[T]", x)) if is_awaitable(x) else Direct(x)


def then(x: Gives[A], fn: Callable[[A], Gives[T]]) -> MaybeAwaitable[T]:
    """`fn` of the value of `x`."""

    async def later(awaitable: Awaitable[Any]) -> T:
        return await _value_of(fn(await awaitable))

    return later(x) if is_awaitable(x) else cast("MaybeAwaitable[T]", fn(x))


def attempt(
    fn: Callable[[], Gives[A]], on_error: Callable[[Exception], Gives[B]]
) -> MaybeAwaitable[A | B]:
    """The value of `fn()` or, if that raises now or when it is awaited, of `on_error(error)`."""
    return cast("MaybeAwaitable[A | B]", catching(Exception, fn, on_error))


def catching(
    kind: type[BaseException], fn: Callable[[], object], on_error: Callable[[Any], object]
) -> Any:
    """`attempt`, for any kind of error."""

    async def later(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except GeneratorExit:
            raise
        except kind as error:
            return await _value_of(on_error(error))

    try:
        result = fn()
    except kind as error:
        return on_error(error)
    return later(result) if is_awaitable(result) else result


def sequentially(items: Iterable[A], fn: Callable[[A], Gives[T]]) -> MaybeAwaitable[list[T]]:
    """The values of `fn` for each item, each call made when the one before it has ended."""
    values: list[T] = []

    async def later(awaitable: Awaitable[Any], rest: Iterator[A]) -> list[T]:
        values.append(await awaitable)
        for item in rest:
            values.append(await _value_of(fn(item)))
        return values

    for item in (rest := iter(items)):
        result = fn(item)
        if is_awaitable(result):
            return later(result, rest)
        values.append(result)
    return values


@overload
def all(a: Gives[A], /) -> MaybeAwaitable[tuple[A]]: ...
@overload
def all(a: Gives[A], b: Gives[B], /) -> MaybeAwaitable[tuple[A, B]]: ...
@overload
def all(a: Gives[A], b: Gives[B], c: Gives[C], /) -> MaybeAwaitable[tuple[A, B, C]]: ...
@overload
def all(
    a: Gives[A], b: Gives[B], c: Gives[C], d: Gives[D], /
) -> MaybeAwaitable[tuple[A, B, C, D]]: ...
@overload
def all(
    a: Gives[A], b: Gives[B], c: Gives[C], d: Gives[D], e: Gives[E], /
) -> MaybeAwaitable[tuple[A, B, C, D, E]]: ...
@overload
def all(
    a: Gives[A], b: Gives[B], c: Gives[C], d: Gives[D], e: Gives[E], f: Gives[F], /
) -> MaybeAwaitable[tuple[A, B, C, D, E, F]]: ...
@overload
def all(*xs: Gives[T]) -> MaybeAwaitable[tuple[T, ...]]: ...
def all(*xs: Any) -> Any:
    """The values by position, awaited side by side. The first error cancels the other waits."""
    pending = {id(x): x for x in xs if isawaitable(x)}
    return _gather(xs, pending) if pending else xs


async def _gather(xs: tuple[Any, ...], pending: dict[int, Awaitable[Any]]) -> tuple[Any, ...]:
    values: dict[int, Any] = {}
    errors: list[BaseException] = []

    async def collect(awaitable: Awaitable[Any]) -> None:
        try:
            values[id(awaitable)] = await awaitable
        except BaseException as error:
            errors.append(error)
            group.cancel_scope.cancel()
            if isinstance(error, anyio.get_cancelled_exc_class() | GeneratorExit):
                raise

    try:
        async with anyio.create_task_group() as group:
            for awaitable in pending.values():
                group.start_soon(collect, awaitable)
    finally:
        for awaitable in pending.values():
            if isinstance(awaitable, Coroutine):  # Its task may have been cancelled unstarted.
                awaitable.close()
    for error in errors[1:]:
        if isinstance(error, Exception) and error is not errors[0]:
            log.warning("maybe.all raises only its first error, and not this", exc_info=error)
    if errors:
        raise errors[0]
    return tuple(values.get(id(x), x) for x in xs)


async def _value_of(x: Gives[T]) -> T:
    return cast(T, await x) if is_awaitable(x) else x


# Runs


@overload
def retire(
    graph: Mapping[str, Op[object, None]], **settings: Unpack[RunSettings]
) -> MaybeAwaitable[Outcome]: ...
@overload
def retire(
    graph: Mapping[str, Op[object, Opts]], opts: Opts, **settings: Unpack[RunSettings]
) -> MaybeAwaitable[Outcome]: ...
def retire(
    graph: Mapping[str, Op[object, Any]], opts: object = None, **settings: Unpack[RunSettings]
) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.retire`, giving the outcome itself if nothing had to be awaited."""
    run = LiveRun(graph, opts, RunOptions(**settings))

    def bound() -> LiveRun:
        run.bind("start")
        return run

    return run_inline(bound, "start", Outcome)


def resume(
    suspension: Suspension,
    *,
    signal: Signal | None = None,
    answers: Mapping[str, Any] | None = None,
) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.resume`, likewise."""
    return run_inline(lambda: take_up(suspension, "resume", signal, answers), "resume", Outcome)


def abandon(suspension: Suspension) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.abandon`, likewise."""
    return run_inline(lambda: take_up(suspension, "abandon"), "abandon", Outcome)
