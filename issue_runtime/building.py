"""`op` and `fan_out`, which build ops and run nothing (G1).

The overloads make a dep of the wrong type an error, and carry each dep's need of opts along.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from issue_runtime.api.nodes import NO_OPTIONS, Node, with_options
from issue_runtime.api.options import Batch
from issue_runtime.ops import AnyWork, ItemWork, Keywords, OfOp, OnValues, Op, Plain, Variadic, Work
from issue_runtime.ports import Port
from issue_spec.limits import FanOut

if TYPE_CHECKING:
    import typing_extensions

    from issue_runtime.api.contexts import Gives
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
