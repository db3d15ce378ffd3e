"""The calls that run a graph: `retire`, `resume`, `abandon` and `all`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypedDict, TypeVar, Unpack, overload

from issue_runtime.algebra import Gives
from issue_runtime.api.contexts import Context
from issue_runtime.api.events import Observer
from issue_runtime.api.settlements import Settled
from issue_runtime.api.signals import Signal
from issue_runtime.engine.run import LiveRun
from issue_runtime.engine.waiting import move_in, see_through
from issue_runtime.ops import Node, Op, work_name
from issue_runtime.outcome import Outcome, Suspension
from issue_runtime.ports import Port
from issue_spec.limits import OnFault

T = TypeVar("T")
Item = TypeVar("Item")
Opts = TypeVar("Opts")


class RunSettings(TypedDict, total=False):
    """The keywords of `retire`, for its overloads."""

    signal: Signal | None
    on_fault: OnFault
    window: int | None
    observers: Iterable[Observer]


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
) -> Outcome:
    """Run the ops that `graph` names and all that they depend on. No op's failure is raised.

    `on_fault="halt"` issues nothing more after a fault. `window` bounds how many ops are admitted
    and unsettled at once. Cancelling this call cancels the work and compensates the effects.
    """
    run = LiveRun(graph, opts, on_fault, window, observers)
    move_in(run, signal)
    await see_through(run, "start")
    return Outcome(run)


async def resume(suspension: Suspension, *, signal: Signal | None = None) -> Outcome:
    """Go on with a paused run, under its old signal unless given a new one."""
    run = take_up(suspension, signal)
    await see_through(run, "resume")
    return Outcome(run)


async def abandon(suspension: Suspension) -> Outcome:
    """Squash the rest of a paused run, and compensate its effects."""
    run = take_up(suspension, None, abandoning=True)
    await see_through(run, "abandon")
    return Outcome(run)


def take_up(suspension: Suspension, signal: Signal | None, abandoning: bool = False) -> LiveRun:
    """Spend the suspension, unless its run is refused here."""
    if not isinstance(suspension, Suspension):
        raise TypeError(f"expected the .suspension of a suspended outcome, not {suspension!r}")
    run = suspension._take()
    try:
        move_in(run, signal, abandoning)
    except BaseException:
        suspension._runs.append(run)
        raise
    return run


async def all(
    items: Iterable[Item],
    work: Callable[[Context[Opts], Item], Gives[T]],
    *,
    port: Port,
    opts: Opts | None = None,
    signal: Signal | None = None,
) -> list[Settled[T]]:
    """Call `work(ctx, item)` for each item, as one run, and give the settlements in item order."""
    name = work_name(Node(work, (), port, None, None).work)  # Checked even if there is no item.
    graph = {
        f"{name}[{index}]": Node(partial(_with_item, work, item), (), port, None, None)
        for index, item in enumerate(items)
    }
    run = LiveRun(graph, opts, "squash", None, ())
    run.under_all = True
    move_in(run, signal)
    await see_through(run, "start")
    return list(map(run.results.settlement, range(len(graph))))


def _with_item(work: Callable[..., Any], item: object, ctx: Context[Any]) -> Any:
    return work(ctx, item)
