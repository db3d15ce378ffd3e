"""The calls that run a graph: `retire`, `resume`, `abandon` and `all`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, overload

from issue_runtime.algebra import Gives
from issue_runtime.api.contexts import Context
from issue_runtime.api.events import Observer
from issue_runtime.api.naming import work_name
from issue_runtime.api.nodes import Node
from issue_runtime.api.options import Key, Undo
from issue_runtime.api.settlements import Settled
from issue_runtime.api.signals import Signal
from issue_runtime.api.terms import RunOptions
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import run_to_end
from issue_runtime.engine.opening import Opening, bind
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome, Suspension
from issue_runtime.ports import Port
from issue_spec.limits import OnFault

T = TypeVar("T")
Item = TypeVar("Item")
Opts = TypeVar("Opts")

_USUAL = RunOptions()


class RunSettings(TypedDict, total=False):
    """The keywords of `retire`, for its overloads."""

    signal: Signal | None
    on_fault: OnFault
    window: int | None
    observers: Iterable[Observer]
    key: Key
    deadline: float | None
    undo: Undo | None


@overload
async def retire(
    graph: Mapping[str, Op[object, None]], **settings: Unpack[RunSettings]
) -> Outcome: ...
@overload
async def retire(
    graph: Mapping[str, Op[object, Opts]], opts: Opts, **settings: Unpack[RunSettings]
) -> Outcome: ...
async def retire(
    graph: Mapping[str, Op[object, Any]],
    opts: object = None,
    *,
    signal: Signal | None = None,
    on_fault: OnFault = "squash",
    window: int | None = None,
    observers: Iterable[Observer] = (),
    key: Key = None,
    deadline: float | None = None,
    undo: Undo | None = None,
) -> Outcome:
    """Run the ops that `graph` names and all that they depend on. No op's failure is raised.

    After a fault, `on_fault` "halt" issues nothing more, "cancel" also cancels running work, and
    "suspend" keeps the run for `resume`. `window` bounds how many ops are admitted and unsettled
    at once. Runs take turns at ports by `key`. After `deadline` seconds the run is aborted.
    Cancelling this call cancels the work and compensates the effects.
    """
    options = _USUAL
    if (on_fault, window, observers, key, deadline, undo) != ("squash", None, (), None, None, None):
        options = RunOptions(on_fault, window, observers, key, deadline, undo)
    run = LiveRun(graph, opts, options)
    bind(run, "start", signal)
    await run_to_end(run, "start")
    return Outcome(run)


async def resume(suspension: Suspension, *, signal: Signal | None = None) -> Outcome:
    """Go on with a paused run, under its old signal unless given a new one."""
    run = take_up(suspension, "resume", signal)
    await run_to_end(run, "resume")
    return Outcome(run)


async def abandon(suspension: Suspension) -> Outcome:
    """Squash the rest of a paused run, and compensate its effects."""
    run = take_up(suspension, "abandon")
    await run_to_end(run, "abandon")
    return Outcome(run)


def take_up(suspension: Suspension, opening: Opening, signal: Signal | None = None) -> LiveRun:
    """Spend the suspension, unless its run is refused here."""
    if not isinstance(suspension, Suspension):
        raise TypeError(f"expected the .suspension of a suspended outcome, not {suspension!r}")
    run = suspension._take()
    try:
        bind(run, opening, signal)
    except BaseException:
        suspension._runs.append(run)
        raise
    return run


@overload
async def all(
    items: Iterable[Item],
    work: Callable[[Context[None], Item], Gives[T]],
    *,
    port: Port,
    signal: Signal | None = None,
    key: Key = None,
) -> list[Settled[T]]: ...
@overload
async def all(
    items: Iterable[Item],
    work: Callable[[Context[Opts], Item], Gives[T]],
    *,
    port: Port,
    opts: Opts,
    signal: Signal | None = None,
    key: Key = None,
) -> list[Settled[T]]: ...
async def all(
    items: Iterable[Item],
    work: Callable[[Context[Any], Item], Gives[T]],
    *,
    port: Port,
    opts: object = None,
    signal: Signal | None = None,
    key: Key = None,
) -> list[Settled[T]]:
    """Call `work(ctx, item)` for each item, as one run, and give the settlements in item order."""
    name = work_name(Node(work, (), port, None, None).work)  # Checked even if there is no item.
    graph = {
        f"{name}[{index}]": Node(partial(_with_item, work, item), (), port, None, None)
        for index, item in enumerate(items)
    }
    run = LiveRun(graph, opts, RunOptions(key=key))
    run.under_all = True
    bind(run, "start", signal)
    await run_to_end(run, "start")
    return list(map(run.results.settlement, range(len(graph))))


def _with_item(work: Callable[..., Any], item: object, ctx: Context[Any]) -> Any:
    return work(ctx, item)
