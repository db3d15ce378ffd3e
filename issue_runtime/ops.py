"""What an op is (G1), and `op` and `fan_out`, which build ops and run nothing.

Their overloads make a dep of the wrong type an error, and carry each dep's need of opts along.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    Never,
    ParamSpec,
    Protocol,
    Required,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from issue_runtime.api.contexts import Context, EffectContext, Gives
from issue_runtime.api.nodes import NO_OPTIONS, Node, with_options
from issue_runtime.api.options import Batch, Retry
from issue_runtime.api.settlements import Settled
from issue_runtime.ports import Port
from issue_spec.limits import FanOut

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Needs = TypeVar("Needs")
Opts_contra = TypeVar("Opts_contra", contravariant=True)
Value_contra = TypeVar("Value_contra", contravariant=True)
Values = ParamSpec("Values")


class Op(Protocol[T_co, Opts_contra]):
    """Work that gives a `T_co` and needs opts of type `Opts_contra`.

    Any object of this shape is an op. It may also have `middleware`, `priority`, `slots`, `spend`,
    `timeout` and `retry` as attributes.
    """

    claimed: bool

    @property
    def label(self) -> str | None: ...
    @property
    def deps(self) -> Sequence[Op[Any, Any]] | Mapping[str, Op[Any, Any]]: ...
    @property
    def port(self) -> Port: ...
    @property
    def work(self) -> Callable[Concatenate[Context[Opts_contra], ...], Awaitable[T_co] | T_co]: ...


# These are protocols because mypy, given a `Callable`, infers the opts from the deps alone.


class _Work(Protocol[Opts_contra, Values, T_co]):
    def __call__(
        self, ctx: Context[Opts_contra], /, *values: Values.args, **named: Values.kwargs
    ) -> T_co: ...


class ItemWork(Protocol[Opts_contra, Value_contra, T_co]):
    def __call__(
        self, ctx: Context[Opts_contra], item: Value_contra, /, *values: Any, **named: Any
    ) -> T_co: ...


class Variadic(Protocol[Opts_contra, Value_contra, T_co]):
    def __call__(self, ctx: Context[Opts_contra], /, *values: Value_contra) -> T_co: ...


class Undoer(Protocol[Opts_contra, Value_contra]):
    def __call__(self, ctx: EffectContext[Opts_contra], value: Value_contra, /) -> object: ...


class _Named(Protocol[T_co]):
    @property
    def __name__(self) -> T_co: ...


# When a call fits no overload, mypy lists them all, unless one fits with its type arguments erased.
# A function never fits a protocol with `__call__` in that test. It fits `_Named`, but only there.
Work: TypeAlias = _Work[Opts_contra, Values, T_co] | _Named[Never]
AnyWork: TypeAlias = _Work[Opts_contra, ..., T_co]


class Keywords(TypedDict, Generic[T, Needs, Values], total=False):
    """Those that `op` and `fan_out` share."""

    port: Required[Port | Sequence[Port]]
    label: str | None
    middleware: Iterable[object]
    priority: int
    slots: int | Callable[..., int]
    spend: Mapping[str, float] | Callable[Values, Mapping[str, float]] | None
    timeout: float | None
    retry: Retry | None
    max_wait: float | None
    after: Iterable[Op[object, Needs]]
    undo: Undoer[Needs, T] | None


class OfOp(Keywords[T, Needs, Values], total=False):
    fallback: Op[T, Needs] | None


class OnValues(OfOp[T, Needs, Values], total=False):
    always: Literal[False]


class Plain(OnValues[T, Needs, Values], total=False):
    when: None


if TYPE_CHECKING:
    import typing_extensions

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


# fmt: off
@overload
def op(
    work: Work[Opts, [], Gives[T]], /, *, when: None = None, always: bool = False,
    **options: Unpack[OfOp[T, Opts, []]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A], Gives[T]], a: Op[A, Opts], /, **options: Unpack[Plain[T, Opts, [A]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], /,
    **options: Unpack[Plain[T, Opts, [A, B]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts], /,
    **options: Unpack[Plain[T, Opts, [A, B, C]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts],
    d: Op[D, Opts], /, **options: Unpack[Plain[T, Opts, [A, B, C, D]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D, E], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts],
    d: Op[D, Opts], e: Op[E, Opts], /, **options: Unpack[Plain[T, Opts, [A, B, C, D, E]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D, E, F], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts],
    d: Op[D, Opts], e: Op[E, Opts], f: Op[F, Opts], /,
    **options: Unpack[Plain[T, Opts, [A, B, C, D, E, F]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D, E, F, G], Gives[T]], a: Op[A, Opts], b: Op[B, Opts],
    c: Op[C, Opts], d: Op[D, Opts], e: Op[E, Opts], f: Op[F, Opts], g: Op[G, Opts], /,
    **options: Unpack[Plain[T, Opts, [A, B, C, D, E, F, G]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D, E, F, G, H], Gives[T]], a: Op[A, Opts], b: Op[B, Opts],
    c: Op[C, Opts], d: Op[D, Opts], e: Op[E, Opts], f: Op[F, Opts], g: Op[G, Opts], h: Op[H, Opts],
    /, **options: Unpack[Plain[T, Opts, [A, B, C, D, E, F, G, H]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Variadic[Opts, A, Gives[T]], /, *each: Op[A, Opts],
    **options: Unpack[Plain[T, Opts, ...]],
) -> Op[T, Opts]: ...
# An op that is skipped has the value None.
@overload
def op(
    work: Work[Opts, [], Gives[T]], /, *, when: Callable[[], object] | None, always: bool = False,
    **options: Unpack[OfOp[T, Opts, []]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: Work[Opts, [A], Gives[T]], a: Op[A, Opts], /, *, when: Callable[[A], object] | None,
    **options: Unpack[OnValues[T, Opts, [A]]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], /, *,
    when: Callable[[A, B], object] | None, **options: Unpack[OnValues[T, Opts, [A, B]]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts], /, *,
    when: Callable[[A, B, C], object] | None, **options: Unpack[OnValues[T, Opts, [A, B, C]]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: Work[Opts, [A, B, C, D], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], c: Op[C, Opts],
    d: Op[D, Opts], /, *, when: Callable[[A, B, C, D], object] | None,
    **options: Unpack[OnValues[T, Opts, [A, B, C, D]]],
) -> Op[T | None, Opts]: ...
# An op that always runs is given settlements.
@overload
def op(
    work: Work[Opts, [Settled[A]], Gives[T]], a: Op[A, Opts], /, *, always: bool,
    **options: Unpack[OfOp[T, Opts, [Settled[A]]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [Settled[A], Settled[B]], Gives[T]], a: Op[A, Opts], b: Op[B, Opts], /, *,
    always: bool, **options: Unpack[OfOp[T, Opts, [Settled[A], Settled[B]]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [Settled[A], Settled[B], Settled[C]], Gives[T]], a: Op[A, Opts],
    b: Op[B, Opts], c: Op[C, Opts], /, *, always: bool,
    **options: Unpack[OfOp[T, Opts, [Settled[A], Settled[B], Settled[C]]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [Settled[A], Settled[B], Settled[C], Settled[D]], Gives[T]], a: Op[A, Opts],
    b: Op[B, Opts], c: Op[C, Opts], d: Op[D, Opts], /, *, always: bool,
    **options: Unpack[OfOp[T, Opts, [Settled[A], Settled[B], Settled[C], Settled[D]]]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Variadic[Opts, Settled[A], Gives[T]], /, *each: Op[A, Opts], always: Literal[True],
    **options: Unpack[OfOp[T, Opts, ...]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: Work[Opts, [Settled[A]], Gives[T]], a: Op[A, Opts], /, *,
    when: Callable[[Settled[A]], object] | None, always: bool,
    **options: Unpack[OfOp[T, Opts, [Settled[A]]]],
) -> Op[T | None, Opts]: ...
# Types cannot match names to parameters, and the rarest forms leave deps unchecked too.
@overload
def op(
    work: AnyWork[Opts, Gives[T]], /, *first: Op[Any, Opts], deps: Mapping[str, Op[Any, Opts]],
    when: None = None, always: bool = False, **options: Unpack[OfOp[T, Opts, ...]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: AnyWork[Opts, Gives[T]], /, *first: Op[Any, Opts], deps: Mapping[str, Op[Any, Opts]],
    when: Callable[..., object] | None, always: bool = False, **options: Unpack[OfOp[T, Opts, ...]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: AnyWork[Opts, Gives[T]], a: Op[Any, Opts], b: Op[Any, Opts], c: Op[Any, Opts],
    d: Op[Any, Opts], e: Op[Any, Opts], /, *more: Op[Any, Opts], when: Callable[..., object] | None,
    **options: Unpack[OnValues[T, Opts, ...]],
) -> Op[T | None, Opts]: ...
@overload
def op(
    work: AnyWork[Opts, Gives[T]], a: Op[Any, Opts], b: Op[Any, Opts], c: Op[Any, Opts],
    d: Op[Any, Opts], e: Op[Any, Opts], /, *more: Op[Any, Opts], always: bool,
    **options: Unpack[OfOp[T, Opts, ...]],
) -> Op[T, Opts]: ...
@overload
def op(
    work: AnyWork[Opts, Gives[T]], a: Op[Any, Opts], b: Op[Any, Opts], /, *more: Op[Any, Opts],
    when: Callable[..., object] | None, always: bool, **options: Unpack[OfOp[T, Opts, ...]],
) -> Op[T | None, Opts]: ...
# fmt: on
def op(
    work: Any,
    *positional_deps: Op[Any, Any],
    port: Port | Sequence[Port],
    label: str | None = None,
    **options: Any,
) -> Op[Any, Any]:
    """An op that calls `work(ctx, *dep_values)` once its deps have retired and `port` has room.

    The values of `deps` are passed by name, and those of `after` not at all. `spend` is
    `{unit: amount}`, or a function of the dep values that gives one. `timeout` and `max_wait` are
    in seconds, for each attempt. The op is skipped unless `when(*dep_values)`. `fallback` is an op
    that runs if this one faults. With `always`, it runs however its deps settle, and is given
    their settlements. `undo(ctx, value)` is called if the run does not succeed.
    """
    if not options and type(port) is Port and type(work) is not Batch:
        return Node(work, positional_deps, port, label, NO_OPTIONS)
    return with_options(work, positional_deps, port, label, None, options)


# fmt: off
@overload
def fan_out(
    work: Work[Opts, [Item], Gives[T]], source: Op[Iterable[Item], Opts], /, *,
    tolerant: Literal[False] = False, when: None = None,
    **options: Unpack[Keywords[T, Opts, [Item]]],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts], /, *,
    tolerant: Literal[False] = False, when: None = None,
    **options: Unpack[Keywords[T, Opts, [Item, A]]],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A, B], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts],
    b: Op[B, Opts], /, *, tolerant: Literal[False] = False, when: None = None,
    **options: Unpack[Keywords[T, Opts, [Item, A, B]]],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item], Gives[T]], source: Op[Iterable[Item], Opts], /, *,
    tolerant: Literal[True], when: None = None, **options: Unpack[Keywords[T, Opts, [Item]]],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts], /, *,
    tolerant: Literal[True], when: None = None, **options: Unpack[Keywords[T, Opts, [Item, A]]],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A, B], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts],
    b: Op[B, Opts], /, *, tolerant: Literal[True], when: None = None,
    **options: Unpack[Keywords[T, Opts, [Item, A, B]]],
) -> Op[list[Settled[T]], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item], Gives[T]], source: Op[Iterable[Item], Opts], /, *,
    tolerant: Literal[False] = False, when: Callable[[Item], object] | None,
    **options: Unpack[Keywords[T, Opts, [Item]]],
) -> Op[list[T | None], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts], /, *,
    tolerant: Literal[False] = False, when: Callable[[Item, A], object] | None,
    **options: Unpack[Keywords[T, Opts, [Item, A]]],
) -> Op[list[T | None], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A, B], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts],
    b: Op[B, Opts], /, *, tolerant: Literal[False] = False,
    when: Callable[[Item, A, B], object] | None, **options: Unpack[Keywords[T, Opts, [Item, A, B]]],
) -> Op[list[T | None], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item], Gives[T]], source: Op[Iterable[Item], Opts], /, *, tolerant: bool,
    when: Callable[[Item], object] | None = None, **options: Unpack[Keywords[T, Opts, [Item]]],
) -> Op[list[Any], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts], /, *,
    tolerant: bool, when: Callable[[Item, A], object] | None = None,
    **options: Unpack[Keywords[T, Opts, [Item, A]]],
) -> Op[list[Any], Opts]: ...
@overload
def fan_out(
    work: Work[Opts, [Item, A, B], Gives[T]], source: Op[Iterable[Item], Opts], a: Op[A, Opts],
    b: Op[B, Opts], /, *, tolerant: bool, when: Callable[[Item, A, B], object] | None = None,
    **options: Unpack[Keywords[T, Opts, [Item, A, B]]],
) -> Op[list[Any], Opts]: ...
@overload
def fan_out(
    work: ItemWork[Opts, Item, Gives[T]], source: Op[Iterable[Item], Opts], a: Op[Any, Opts],
    b: Op[Any, Opts], c: Op[Any, Opts], /, *more: Op[Any, Opts], tolerant: Literal[False] = False,
    when: None = None, **options: Unpack[Keywords[T, Opts, ...]],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: ItemWork[Opts, Item, Gives[T]], source: Op[Iterable[Item], Opts], a: Op[Any, Opts],
    b: Op[Any, Opts], c: Op[Any, Opts], /, *more: Op[Any, Opts], tolerant: bool = False,
    when: Callable[..., object] | None = None, **options: Unpack[Keywords[T, Opts, ...]],
) -> Op[list[Any], Opts]: ...
@overload
def fan_out(
    work: ItemWork[Opts, Item, Gives[T]], source: Op[Iterable[Item], Opts], /,
    *first: Op[Any, Opts], deps: Mapping[str, Op[Any, Opts]], tolerant: Literal[False] = False,
    when: None = None, **options: Unpack[Keywords[T, Opts, ...]],
) -> Op[list[T], Opts]: ...
@overload
def fan_out(
    work: ItemWork[Opts, Item, Gives[T]], source: Op[Iterable[Item], Opts], /,
    *first: Op[Any, Opts], deps: Mapping[str, Op[Any, Opts]], tolerant: bool = False,
    when: Callable[..., object] | None = None, **options: Unpack[Keywords[T, Opts, ...]],
) -> Op[list[Any], Opts]: ...
# fmt: on
def fan_out(
    work: Any,
    source: Op[Iterable[Any], Any],
    *positional_deps: Op[Any, Any],
    port: Port | Sequence[Port],
    tolerant: bool = False,
    label: str | None = None,
    **options: Any,
) -> Op[list[Any], Any]:
    """One child for each item of `source`'s value, calling `work(ctx, item, *dep_values)` (L8).

    Its value lists the children's values or, if `tolerant`, their settlements. The options of
    `op`, but for `fallback` and `always`, apply to each child; functions get the item first, too.
    """
    kind: FanOut = "tolerant" if tolerant else "strict"
    return with_options(work, (source, *positional_deps), port, label, kind, options)
