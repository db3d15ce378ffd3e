"""`op` and `fan_out`, which build ops and run nothing (G1).

The overloads make a wrong producer a type error, and carry each dep's need of opts along.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from issue_runtime.api.options import Options, Retry, Spend
from issue_runtime.ops import Node, Op
from issue_runtime.ports import Port
from issue_spec.limits import FanOut

if TYPE_CHECKING:
    from typing import Required

    import typing_extensions

    from issue_runtime.algebra import Gives
    from issue_runtime.api.contexts import Context
    from issue_runtime.api.settlements import Settled

    T = TypeVar("T")
    Opts = typing_extensions.TypeVar("Opts", default=object)  # For work that names no need.
    Item = TypeVar("Item")
    A = TypeVar("A")
    B = TypeVar("B")
    C = TypeVar("C")
    D = TypeVar("D")
    E = TypeVar("E")
    F = TypeVar("F")
    G = TypeVar("G")
    H = TypeVar("H")
    Opts_contra = TypeVar("Opts_contra", contravariant=True)
    Dep_contra = TypeVar("Dep_contra", contravariant=True)
    T_co = TypeVar("T_co", covariant=True)

    class Variadic(Protocol[Opts_contra, Dep_contra, T_co]):
        def __call__(self, ctx: Context[Opts_contra], /, *values: Dep_contra) -> T_co: ...

    class Keywords(TypedDict, total=False):
        port: Required[Port]
        label: str | None
        middleware: Iterable[object]
        priority: int
        slots: int
        spend: Spend | None
        timeout: float | None
        retry: Retry | None


@overload
def op(
    work: Callable[[Context[Opts]], Gives[T]], /, **options: Unpack[Keywords]
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A], Gives[T]], a: Op[A, Opts], /, **options: Unpack[Keywords]
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C, D], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    d: Op[D, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C, D, E], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    d: Op[D, Opts],
    e: Op[E, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C, D, E, F], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    d: Op[D, Opts],
    e: Op[E, Opts],
    f: Op[F, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C, D, E, F, G], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    d: Op[D, Opts],
    e: Op[E, Opts],
    f: Op[F, Opts],
    g: Op[G, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[[Context[Opts], A, B, C, D, E, F, G, H], Gives[T]],
    a: Op[A, Opts],
    b: Op[B, Opts],
    c: Op[C, Opts],
    d: Op[D, Opts],
    e: Op[E, Opts],
    f: Op[F, Opts],
    g: Op[G, Opts],
    h: Op[H, Opts],
    /,
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Variadic[Opts, A, Gives[T]], /, *each: Op[A, Opts], **options: Unpack[Keywords]
) -> Op[T, Opts]: ...
@overload
def op(
    work: Callable[Concatenate[Context[Opts], ...], Gives[T]],
    /,
    *first: Op[Any, Opts],
    deps: Mapping[str, Op[Any, Opts]],
    **options: Unpack[Keywords],
) -> Op[T, Opts]: ...
def op(
    work: Callable[..., Any],
    *positional_deps: Op[Any, Any],
    port: Port,
    deps: Mapping[str, Op[Any, Any]] | None = None,
    label: str | None = None,
    middleware: Iterable[object] = (),
    priority: int = 0,
    slots: int = 1,
    spend: Spend | None = None,
    timeout: float | None = None,
    retry: Retry | None = None,
) -> Op[Any, Any]:
    """An op that calls `work(ctx, *dep_values)` once its deps have retired and `port` has room.

    The values of `deps` are passed by name. `spend` is `{unit: amount}`, or a function of the
    dep values that gives one. `timeout` is in seconds, for each attempt.
    """
    unlimited = spend is None and timeout is None and retry is None
    if unlimited and deps is None and middleware == () and priority == 0 and slots == 1:
        return Node(work, positional_deps, port, label, None)
    names, named_deps = _by_name(deps)
    options = Options(names, None, middleware, priority, slots, spend, timeout, retry)
    return Node(work, positional_deps + named_deps, port, label, options)


@overload
def fan_out(
    work: Callable[[Context[Opts], Item], Gives[T]],
    source: Op[Iterable[Item], Opts],
    /,
    *,
    tolerant: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Callable[[Context[Opts], Item, A], Gives[T]],
    source: Op[Iterable[Item], Opts],
    a: Op[A, Opts],
    /,
    *,
    tolerant: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Callable[[Context[Opts], Item, A, B], Gives[T]],
    source: Op[Iterable[Item], Opts],
    a: Op[A, Opts],
    b: Op[B, Opts],
    /,
    *,
    tolerant: Literal[False] = False,
    **options: Unpack[Keywords],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Callable[[Context[Opts], Item], Gives[T]],
    source: Op[Iterable[Item], Opts],
    /,
    *,
    tolerant: Literal[True],
    **options: Unpack[Keywords],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Callable[[Context[Opts], Item, A], Gives[T]],
    source: Op[Iterable[Item], Opts],
    a: Op[A, Opts],
    /,
    *,
    tolerant: Literal[True],
    **options: Unpack[Keywords],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Callable[[Context[Opts], Item, A, B], Gives[T]],
    source: Op[Iterable[Item], Opts],
    a: Op[A, Opts],
    b: Op[B, Opts],
    /,
    *,
    tolerant: Literal[True],
    **options: Unpack[Keywords],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Callable[Concatenate[Context[Opts], Item, ...], object],
    source: Op[Iterable[Item], Opts],
    a: Op[Any, Opts],
    b: Op[Any, Opts],
    c: Op[Any, Opts],
    /,
    *more: Op[Any, Opts],
    tolerant: bool = False,
    **options: Unpack[Keywords],
) -> Op[list[Any], Opts]: ...
@overload
def fan_out(
    work: Callable[Concatenate[Context[Opts], Item, ...], object],
    source: Op[Iterable[Item], Opts],
    /,
    *first: Op[Any, Opts],
    deps: Mapping[str, Op[Any, Opts]],
    tolerant: bool = False,
    **options: Unpack[Keywords],
) -> Op[list[Any], Opts]: ...
def fan_out(
    work: Callable[..., Any],
    source: Op[Iterable[Any], Any],
    *positional_deps: Op[Any, Any],
    port: Port,
    tolerant: bool = False,
    deps: Mapping[str, Op[Any, Any]] | None = None,
    label: str | None = None,
    middleware: Iterable[object] = (),
    priority: int = 0,
    slots: int = 1,
    spend: Spend | None = None,
    timeout: float | None = None,
    retry: Retry | None = None,
) -> Op[list[Any], Any]:
    """One child for each item of `source`'s value, calling `work(ctx, item, *dep_values)` (L8).

    Its value lists the children's values or, if `tolerant`, their settlements. The options of
    `op` apply to each child; a computed `spend` gets the item first, too.
    """
    names, named_deps = _by_name(deps)
    kind: FanOut = "tolerant" if tolerant else "strict"
    options = Options(names, kind, middleware, priority, slots, spend, timeout, retry)
    return Node(work, (source, *positional_deps, *named_deps), port, label, options)


def _by_name(deps: object) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    if deps is None:
        return (), ()
    if not isinstance(deps, Mapping):
        raise TypeError("deps= maps parameter names to ops; list other deps right after the work")
    return tuple(deps), tuple(deps.values())
