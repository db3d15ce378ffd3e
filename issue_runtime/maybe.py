"""The forms that stay synchronous, with no event loop, until something has to be awaited (M8)."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

from issue_runtime.algebra import (
    Direct,
    MaybeAwaitable,
    Pending,
    adopt,
    all,
    attempt,
    is_awaitable,
    sequentially,
    then,
)
from issue_runtime.api.events import Observer
from issue_runtime.api.signals import Signal
from issue_runtime.engine.run import LiveRun
from issue_runtime.engine.waiting import move_in, see_through_inline
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome, Suspension
from issue_runtime.running import RunSettings, take_up
from issue_spec.limits import OnFault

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


@overload
def retire(
    graph: Mapping[str, Op[object, None]], **settings: Unpack[RunSettings]
) -> MaybeAwaitable[Outcome]: ...
@overload
def retire(
    graph: Mapping[str, Op[object, Opts]], opts: Opts, **settings: Unpack[RunSettings]
) -> MaybeAwaitable[Outcome]: ...
def retire(
    graph: Mapping[str, Op[object, Any]],
    opts: object = None,
    *,
    signal: Signal | None = None,
    on_fault: OnFault = "squash",
    window: int | None = None,
    observers: Iterable[Observer] = (),
) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.retire`, giving the outcome itself if nothing had to be awaited."""
    run = LiveRun(graph, opts, on_fault, window, observers)
    move_in(run, signal)
    return see_through_inline(run, "start", Outcome)


def resume(suspension: Suspension, *, signal: Signal | None = None) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.resume`, likewise."""
    return see_through_inline(take_up(suspension, signal), "resume", Outcome)


def abandon(suspension: Suspension) -> MaybeAwaitable[Outcome]:
    """`issue_runtime.abandon`, likewise."""
    return see_through_inline(take_up(suspension, None, abandoning=True), "abandon", Outcome)
