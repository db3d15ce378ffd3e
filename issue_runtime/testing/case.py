"""One case: build the graph, run it under a schedule on a loop of its own, and check it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

from issue_runtime.api.options import RunOptions
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import bind, run_to_end
from issue_runtime.errors import Misuse
from issue_runtime.outcome import Outcome
from issue_runtime.running import abandon, resume
from issue_runtime.testing.schedule import Schedule
from issue_runtime.testing.stand_ins import StandIns
from issue_runtime.testing.stepped_loop import SteppedLoop
from issue_spec.limits import OnFault

_CANCELLATIONS = 3


@dataclass(frozen=True, slots=True)
class Subject:
    """What is explored, in the words of `explore`."""

    build: Callable[..., Any]
    check: Callable[..., Any]
    state: Callable[[], Any] | None
    opts: object
    on_fault: OnFault
    window: int | None
    injections: int
    fault: Callable[[str], Exception]
    seed: int


@dataclass(frozen=True, slots=True)
class Case:
    """How it went. `failure` is what the check raised, or says how the run hung."""

    schedule: Schedule
    failure: BaseException | None
    status: str
    sleepless: dict[str, int]
    orders_left_out: bool


def play(subject: Subject, schedule: Schedule) -> Case:
    """Run one case. What `state` or `build` raises, or the runtime refuses, is raised here."""
    loop = SteppedLoop(subject.seed)
    stand_ins = StandIns(loop, schedule, subject.fault)
    loop.may_abort = stand_ins.may_abort
    main = loop.create_task(_build_run_check(subject, schedule, loop, stand_ins))
    try:
        loop.run_until_hung(main)
        if main.done():
            status, failure = main.result()
        elif loop.schedule is None:
            raise Misuse(f"state, build or check hangs: {loop.hang}")
        else:
            waiting = [call.name for call in stand_ins.under_way]
            names = ", ".join(waiting[:10]) + (", ..." if waiting[10:] else "")
            status = "hung"
            failure = AssertionError(f"the run hangs in {names or 'a queue'}: {loop.hang}")
        return Case(schedule, failure, status, stand_ins.sleepless, loop.orders_left_out)
    finally:
        _clear_away(loop, main)


async def _build_run_check(
    subject: Subject, schedule: Schedule, loop: SteppedLoop, stand_ins: StandIns
) -> tuple[str, BaseException | None]:
    state = () if subject.state is None else (await _awaited(subject.state()),)
    graph = await _awaited(subject.build(*state))
    opts = state[0] if state and subject.opts is None else subject.opts
    run = LiveRun(graph, opts, RunOptions(subject.on_fault, subject.window))
    stand_ins.enter(run)
    bind(run, "start", stand_ins.signal)
    loop.schedule = schedule
    outcome = await _see_to_the_end(run, stand_ins)
    loop.schedule = None
    return outcome.status, await _failure_of(subject.check, outcome, *state)


async def _failure_of(check: Callable[..., Any], *args: object) -> BaseException | None:
    try:
        if await _awaited(check(*args)) is False:
            return AssertionError("the check returned False")
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # `pytest.fail` raises no `Exception`.
        return error
    return None


async def _see_to_the_end(run: LiveRun, stand_ins: StandIns) -> Outcome:
    stand_ins.may_abort("before the start")
    await run_to_end(run, "start")
    outcome = Outcome(run)
    while (suspension := outcome.suspension) is not None:
        stand_ins.note(f"the run is suspended at {suspension.label}")
        if stand_ins.injects(f"abandon at {suspension.label}"):
            stand_ins.note("the run is abandoned", chosen=True)
            outcome = await abandon(suspension)
        else:
            stand_ins.may_abort(f"while suspended at {suspension.label}")
            stand_ins.note("the run is resumed")
            outcome = await resume(suspension)
    blame = "" if outcome.primary is None else f" at {outcome.primary.label}"
    stand_ins.note(f"the run ends: {outcome.status}{blame}")
    return outcome


async def _awaited(value: Any) -> Any:
    return await value if isawaitable(value) else value


def _clear_away(loop: SteppedLoop, main: "asyncio.Task[Any]") -> None:
    """Cancel the run first, so that it frees its slots and compensates, and then all the rest."""
    loop.schedule, loop.patience = None, 0
    try:
        _cancel(loop, set() if main.done() else {main})
        for _ in range(_CANCELLATIONS):
            _cancel(loop, asyncio.all_tasks(loop))
        if main.done() and not main.cancelled():
            main.exception()  # It is on its way to the caller, so asyncio need not log it.
    finally:
        loop.close()


def _cancel(loop: SteppedLoop, tasks: "set[asyncio.Task[Any]]") -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        loop.run_until_hung(asyncio.gather(*tasks, return_exceptions=True))
