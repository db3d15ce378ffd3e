"""Plays a script on the real runtime, with timers for work."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import issue_runtime as issue
from issue_runtime.errors import Misuse
from issue_runtime.testing import scripted
from issue_runtime.testing.virtual_loop import VirtualLoop, refuse_running_loop
from issue_sim.backends.simulator import Playing
from issue_sim.backends.work import Cancel, Rank, ScriptedPorts, TimedWork, batch_try
from issue_sim.errors import InputError
from issue_sim.model.script import Effect, Loops, RunScript, Script, Try, Work, as_work
from issue_spec import IssueError, Trace, machine

_OpsByLabel = dict[str, issue.Op[Any, Any]]

MIN_SPEED, MAX_SPEED = 1e-3, 1e9


class ScriptedFault(Exception):
    """The script says that this work, or this call of a participant, fails."""


def check_speed(speed: float | None) -> None:
    """Refuse a speed at which the real clock cannot play a script."""
    if speed is not None and not MIN_SPEED <= speed <= MAX_SPEED:
        raise InputError(f"choose from {MIN_SPEED:g} to {MAX_SPEED:,.0f}, not {speed:g}", "--speed")


def rehearse_script(script: Script, speed: float | None = None) -> list[Trace]:
    """The traces of `rehearse_runs`."""
    return [trace for _, trace in rehearse_runs(script, speed).runs]


def rehearse_runs(script: Script, speed: float | None) -> Playing:
    """On a virtual clock or, given a `speed`, on the real one. Times are always the script's."""
    check_speed(speed)
    refuse_running_loop("rehearse")
    rehearsal = _Rehearsal(script, speed)
    with scripted_faults_unlogged(), asyncio.Runner(loop_factory=lambda: rehearsal.loop) as runner:
        runner.run(rehearsal.play())
    runs = [rehearsal.traces[index] for index in sorted(rehearsal.traces)]
    return Playing(runs, rehearsal.scripted_ports.sizes)


@contextmanager
def scripted_faults_unlogged() -> Iterator[None]:
    """The runtime logs errors that reach no caller. Those that a script asks for are no news."""
    logger, thread = logging.getLogger("issue_runtime"), threading.get_ident()

    def is_news(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        is_scripted = isinstance(error, ScriptedFault | TimeoutError | IssueError)
        return record.thread != thread or not is_scripted or isinstance(error, Misuse)

    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


class _Item:
    """One op or child of a `run`, and how many attempts it has made."""

    def __init__(self, run: RunScript, ordinal: int, work: Work) -> None:
        terms = run.workload.graph.terms[ordinal]
        self.run, self.ordinal, self.work = run, ordinal, work
        self.spend, self.wanted = work.spend or {}, work.wanted
        self.slots = work.slots if terms.computes_slots else terms.slots
        self.attempts = 0

    def next_try(self) -> Try:
        self.attempts += 1
        return self.work.try_number(self.attempts)


@dataclass(slots=True)
class _Request:
    """An effect of the try `this`, and how many calls have tried to compensate it."""

    effect: Effect
    this: Try
    calls: int = 0


class _Rehearsal:
    def __init__(self, script: Script, speed: float | None) -> None:
        self.script = script
        self.scripted_ports = ScriptedPorts(script, self, self.resize)
        specs = self.scripted_ports.by_name
        for spec in specs.values():
            if spec.timer_run is not None:
                spec.timer_run.owner = self
        self.ports = {name: scripted.port(spec) for name, spec in specs.items()}
        self.calls = scripted.Calls(self.work, self.batch, self.compensate)
        self.group = asyncio.TaskGroup()
        self.loops = Loops()
        self.indexes = count()
        self.traces: dict[int, tuple[RunScript, Trace]] = {}
        self.loop = VirtualLoop() if speed is None else scripted.HastenedLoop(speed)

    # Time and ports

    @property
    def now(self) -> int:
        return self.loop.now_ns

    def call_after(self, rank: int, delay_ns: int, call: Callable[[], object]) -> Cancel:
        return self.loop.call_after_ns(delay_ns, rank, call).cancel

    async def sleep(self, duration_ns: int, rank: int = Rank.REST) -> None:
        woken = asyncio.Event()
        self.call_after(rank, duration_ns, woken.set)
        await woken.wait()

    def resize(self, port: machine.Port, slots: int) -> None:
        self.ports[port.name].resize(slots)

    def carry_out(self, act: machine.Act, timer: machine.Timer) -> None:
        """Set or clear an autoscaler's timer, which belongs to no run."""
        if act is machine.Act.SET_TIMER:
            delay_ns = max(timer.due - self.now, 0)
            timer.handle = self.call_after(Rank.AUTOSCALE, delay_ns, partial(scripted.fire, timer))
        else:
            timer.handle()

    # Runs

    async def play(self) -> None:
        """Returns nothing, as some versions of asyncio take the `repr` of a main task's result."""
        async with self.group:
            for run in self.script.runs:
                graph = self.graph(run)
                await self.sleep(run.arrival_ns - self.now, Rank.ARRIVAL)
                self.group.create_task(self.play_loop(run, graph))

    async def play_loop(self, run: RunScript, graph: _OpsByLabel) -> None:
        """A run and, in a closed loop, those that follow it."""
        while True:
            await self.play_run(run, graph)
            if (following := self.loops.after(run)) is None:
                return
            run, graph = following, self.graph(following)
            await self.sleep(run.arrival_ns, Rank.AFTER_END)

    def start_inside(
        self, outer: RunScript, context: Context, run: RunScript, on_end: Callable[[bool], object]
    ) -> Cancel:
        def ended(task: "asyncio.Task[Trace]") -> None:
            on_end(not task.cancelled() and task.result().status == "succeeded")

        run = run.inside(outer)
        task = self.group.create_task(self.play_run(run, self.graph(run)), context=context.copy())
        task.add_done_callback(ended)
        return task.cancel

    async def play_run(self, run: RunScript, graph: _OpsByLabel) -> Trace:
        index, workload, signal = next(self.indexes), run.workload, issue.Signal()

        def keep(trace: Trace) -> Trace:
            self.traces[index] = run, replace(trace, name=workload.name)
            return trace

        def keep_if_cancelled(event: issue.Event) -> None:
            if isinstance(event, issue.RunEnded):
                keep(event.trace)

        deadline_ns, abort_ns = workload.deadline_ns, run.abort_at_ns
        self.scripted_ports.before_run()
        cancel = None if abort_ns is None else self.call_after(Rank.ABORT, abort_ns, signal.abort)
        try:
            outcome = await issue.retire(
                graph,
                signal=signal,
                on_fault=workload.on_fault,
                window=workload.window,
                observers=[keep_if_cancelled] if run.outer else (),
                key=run.key,
                deadline=None if deadline_ns is None else deadline_ns / 1e9,
                undo=scripted.undo(workload.undo) if workload.undo else None,
            )
            return keep((await self.see_through_pauses(run, outcome)).trace)
        finally:
            if cancel is not None:
                cancel()
            self.scripted_ports.after_run()

    async def see_through_pauses(self, run: RunScript, outcome: issue.Outcome) -> issue.Outcome:
        resumes = stalls = 0
        while (suspension := outcome.suspension) is not None:
            await self.sleep(run.pause_for_ns)
            before, stalls = stalls, sum(len(op.stalled_ns) for op in outcome.trace.ops.values())
            resumes += stalls > before
            go_on = issue.resume if run.workload.is_resumed(resumes) else issue.abandon
            outcome = await go_on(suspension)
        return outcome

    def graph(self, run: RunScript) -> _OpsByLabel:
        workload, graph = run.workload, run.workload.graph
        ops: list[issue.Op[Any, Any]] = []
        for op, script in enumerate(run.ops):
            scripts = script if isinstance(script, list) else [script]
            items = [_Item(run, op, as_work(each)) for each in scripts]
            deps = [ops[dep] for dep in graph.deps[op]]
            deps += [ops[graph.fallbacks[op]]] if op in graph.fallbacks else []
            ports = [self.ports[name] for name in workload.ports_of(op)]
            ops.append(scripted.op(self.calls, items, deps, ports, graph.terms[op]))
        return dict(zip(workload.labels, ops, strict=True))

    # Work

    async def perform(self, this: Try, item: _Item | None = None) -> None:
        """Raise if it fails. A cancellation goes on only when the work has ended."""
        ended = asyncio.Event()
        if item is None:
            timed = TimedWork(self, this, ended.set)
        else:
            workload = item.run.workload
            slowed = self.scripted_ports.slowed.get(workload.ports[item.ordinal])
            start_run = partial(self.start_inside, item.run, copy_context())
            timed = TimedWork(self, this, ended.set, slowed, item.slots, start_run)
        error: BaseException | None = None
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError as cancelled:
                error = error or cancelled
                timed.cancel()
        if error or timed.failed:
            raise scripted.judged(error or ScriptedFault(), this.retryable, this.jitter)

    async def work(self, ctx: issue.Context[None], item: _Item) -> _Request:
        this = item.next_try()
        await self.perform(this, item)
        if item.work.spent:
            ctx.spent(**item.work.spent)
        for effect in item.work.effects:
            ctx.request(self, _Request(effect, this))
        if item.work.pauses:
            ctx.pause()
        return _Request(item.work.undo, this)

    async def batch(self, ctx: issue.Context[None], items: list[_Item]) -> list[Any]:
        tries = [item.next_try() for item in items]
        await self.perform(batch_try(tries), items[0])
        return [
            scripted.judged(ScriptedFault(), this.retryable, this.jitter) if this.fails else None
            for this in tries
        ]

    # The rehearsal is also the one participant.

    async def prepare(self, ctx: issue.EffectContext[None], request: _Request) -> _Request:
        duration_ns, fails, *_ = request.effect.call("prepare")
        await self.perform(Try(duration_ns, fails, request.this.jitter, request.this.retryable))
        return request

    async def commit(self, ctx: issue.EffectContext[None], request: _Request) -> None:
        await self.perform(request.effect.call("commit"))

    async def compensate(
        self, ctx: issue.EffectContext[None], request: _Request, *_: object
    ) -> None:
        request.calls += 1
        await self.perform(request.effect.call("compensate", request.calls))
