"""The calls that run a graph: `retire`, `resume`, `abandon`, `all`, and `run` for scripts."""

import asyncio
import os
import signal as signals
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from threading import current_thread, main_thread
from types import MappingProxyType
from typing import Any, Required, TypedDict, TypeVar, Unpack, overload

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Context, Gives, Signal
from issue_runtime.api.events import Observer
from issue_runtime.api.nodes import (
    NO_OPTIONS,
    NO_RUN_OPTIONS,
    Node,
    Options,
    RunOptions,
    checked_signal,
)
from issue_runtime.api.options import Batch, Key, Undo, work_name
from issue_runtime.api.settlements import Settled
from issue_runtime.drivers.ctrl_c import defers_ctrl_c
from issue_runtime.drivers.loops import call_from_any_thread, running_loop
from issue_runtime.engine.effects import not_undone
from issue_runtime.engine.executor import LiveRun, Opening
from issue_runtime.engine.lifecycle import run_to_end, undo_and_raise
from issue_runtime.errors import Aborted, Mismatch, Misuse, some_of
from issue_runtime.ops import Op
from issue_runtime.outcome import Outcome, Suspension
from issue_runtime.ports import Port
from issue_spec.limits import OnFault

T = TypeVar("T")
Item = TypeVar("Item")
Opts = TypeVar("Opts")


class SettingsButWindow(TypedDict, total=False):
    """Those that a stream passes to each of its runs. Its `window` is its own."""

    signal: Signal | None
    on_fault: OnFault
    observers: Iterable[Observer]
    key: Key
    deadline: float | None
    undo: Undo | None


class RunSettings(SettingsButWindow, total=False):
    """The keywords of `retire`."""

    window: int | None


@overload
async def retire(
    graph: Mapping[str, Op[object, None]], **settings: Unpack[RunSettings]
) -> Outcome: ...
@overload
async def retire(
    graph: Mapping[str, Op[object, Opts]], opts: Opts, **settings: Unpack[RunSettings]
) -> Outcome: ...
@defers_ctrl_c
async def retire(
    graph: Mapping[str, Op[object, Any]], opts: object = None, **settings: Unpack[RunSettings]
) -> Outcome:
    """Run the ops that `graph` names and all that they depend on. No op's failure is raised.

    After a fault, `on_fault` "halt" issues nothing more, "cancel" also cancels running work, and
    "suspend" keeps the run for `resume`. `window` bounds how many ops are admitted and unsettled
    at once. Ports are shared fairly between runs by `key`. `signal` aborts the run, and so does
    its `deadline`, in seconds. `observers` are told of its events, and `undo` says how it is
    undone. Cancelling this call cancels the work and compensates the effects.
    """
    run = LiveRun(graph, opts, RunOptions(**settings) if settings else NO_RUN_OPTIONS)
    del graph, settings
    run.start()
    try:  # This is `run_to_end`, without the memory of a second coroutine for each waiting run.
        await run.woken()
    except BaseException as error:
        await undo_and_raise(run, error)
    if run.fatal is not None:
        await undo_and_raise(run, run.fatal)
    return Outcome(run)


@defers_ctrl_c
async def resume(
    suspension: Suspension,
    *,
    signal: Signal | None = None,
    answers: Mapping[str, Any] | None = None,
) -> Outcome:
    """Go on with a paused run, under its old signal unless given a new one.

    `answers` go by the labels of its pauses. Later ops read them as `ctx.answers`.
    """
    run = take_up(suspension, "resume", signal, answers)
    await run_to_end(run, "resume")
    return Outcome(run)


@defers_ctrl_c
async def abandon(suspension: Suspension) -> Outcome:
    """Squash the rest of a paused run, and compensate its effects."""
    run = take_up(suspension, "abandon")
    await run_to_end(run, "abandon")
    return Outcome(run)


def take_up(
    suspension: Suspension,
    opening: Opening,
    signal: Signal | None = None,
    answers: Mapping[str, Any] | None = None,
) -> LiveRun:
    """Spend the suspension, unless it or its run is refused here."""
    if not isinstance(suspension, Suspension):
        raise TypeError(f"expected the .suspension of a suspended outcome, not {suspension!r}")
    checked_signal(signal)
    given = {} if answers is None else _checked_answers(suspension, answers)
    run = suspension._take()
    try:
        run.bind(opening)
    except BaseException:
        suspension._runs.append(run)
        raise
    if signal is not None:
        run.callers_signal = signal
    if given:
        run.results.answers = MappingProxyType({**run.results.answers, **given})
    return run


def _checked_answers(suspension: Suspension, answers: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(answers, Mapping):
        raise TypeError(f"answers maps the labels of pauses to values, not {answers!r:.80}")
    asked = dict(suspension.pauses)
    for label in answers:
        if label not in asked:
            pauses = f"its pauses are {some_of(list(asked))}" if asked else "it has no pause"
            raise Mismatch(f"no op {label!r} has paused this run; {pauses}")
    return dict(answers)


class _AllKeywords(TypedDict, total=False):
    port: Required[Port]
    signal: Signal | None
    key: Key


@overload
async def all(
    items: Iterable[Item],
    work: Callable[[Context[None], Item], Gives[T]],
    **keywords: Unpack[_AllKeywords],
) -> list[Settled[T]]: ...
@overload
async def all(
    items: Iterable[Item],
    work: Callable[[Context[Opts], Item], Gives[T]],
    *,
    opts: Opts,
    **keywords: Unpack[_AllKeywords],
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
    options = Options(None, work) if isinstance(work, Batch) else NO_OPTIONS
    name = work_name(Node(work, (), port, None, options).work)  # Checked even if there is no item.
    arguments.refuse_text(items, "all")
    given = {op: (item,) for op, item in enumerate(items)}
    graph = {f"{name}[{op}]": Node(work, (), port, None, options) for op in given}
    run = LiveRun(graph, opts, RunOptions(key=key, signal=signal))
    run.under_all, run.results.item_arguments = True, given
    await _start_and_finish(run)
    if run.observers is not None:
        run.observers.log_failures()
    return list(map(run.results.settlement, range(len(graph))))


@defers_ctrl_c
async def _start_and_finish(run: LiveRun) -> None:
    run.bind("start")
    await run_to_end(run, "start")


@overload
def run(graph: Mapping[str, Op[object, None]], **settings: Unpack[RunSettings]) -> Outcome: ...
@overload
def run(
    graph: Mapping[str, Op[object, Opts]], opts: Opts, **settings: Unpack[RunSettings]
) -> Outcome: ...
def run(
    graph: Mapping[str, Op[object, Any]], opts: object = None, **settings: Unpack[RunSettings]
) -> Outcome:
    """As `retire`, on a new asyncio loop.

    SIGINT or SIGTERM cancels the run and undoes it, and then raises `KeyboardInterrupt` or exits
    with 143. A second signal says what is being waited for. A third lists what is left, and exits.
    """
    if running_loop() is not None:
        raise Misuse("run has an event loop of its own; inside one, await retire instead")
    live = LiveRun(graph, opts, RunOptions(**settings))

    async def main() -> None:
        live.start()
        with _answering_signals(live):
            await run_to_end(live, None)
        await run_to_end(live, None)  # A signal may have come in between.

    asyncio.run(main())
    return Outcome(live)


@contextmanager
def _answering_signals(live: LiveRun) -> Iterator[None]:
    """Not by the loop's own handlers, which blocking work would keep from being heard."""
    from issue_runtime.snapshots import snapshot  # Only scripts pay for importing it.

    received = count(1)

    def answer(number: int, frame: object) -> None:
        nth = next(received)
        if nth == 1:
            _say("Cancelling the run, and undoing its effects.")
            wish = KeyboardInterrupt() if number == signals.SIGINT else SystemExit(143)
            live.fatal = live.fatal or wish
            # An abort is safe at any line, and blocking work sees it. Cancelling needs the loop.
            live.post_abort(Aborted("the run was cancelled"))
            call_from_any_thread(live.dispatcher.loop, live.post_cancel)
        elif nth == 2:
            _say(f"A third signal exits at once. Waiting for {snapshot()}")
        else:
            left = [repr(live.results.labels.key(entry)) for entry in not_undone(live)]
            _say(f"Not undone: {', '.join(left) or 'nothing'}. Still under way: {snapshot()}")
            with suppress(Exception):  # The signal may have come in the midst of a write.
                sys.stdout.flush()
            os._exit(128 + number)  # Any exception would wait for the very work that hangs.

    numbers = (signals.SIGINT, signals.SIGTERM) if current_thread() is main_thread() else ()
    earlier = {number: signals.getsignal(number) for number in numbers}
    heeded = [number for number, known in earlier.items() if known not in (None, signals.SIG_IGN)]
    for number in heeded:
        signals.signal(number, answer)
    try:
        yield
    finally:
        for number in heeded:
            signals.signal(number, earlier[number])


def _say(line: str) -> None:
    """Straight to the descriptor: a buffered stream may not be entered from a signal handler."""
    with suppress(OSError):
        os.write(2, f"{line}\n".encode(errors="backslashreplace"))
