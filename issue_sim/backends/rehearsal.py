"""Plays a script on the real runtime, with sleeps for work."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import issue_runtime as issue
from issue_runtime.api.nodes import Node
from issue_runtime.api.options import Options
from issue_runtime.drivers.loops import REAL_CLOCK, Clock
from issue_runtime.testing.virtual_loop import ABORT, ARRIVAL, REST, VirtualLoop, wake
from issue_sim.backends.slowdown import Cancel, SlowedWork
from issue_sim.errors import InputError
from issue_sim.model.script import Effect, Loops, OpScript, RunScript, Script, Try, as_work
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND, PLAIN, Spend, Terms

MIN_SPEED, MAX_SPEED = 1e-3, 1e9

_AFTER_END, _PORT_TIMERS = REST + 1, REST + 2  # as in the simulator

# What decides about a retry after this attempt, which each attempt sets in its own context.
_this_try: ContextVar[Try] = ContextVar("try")

# A trace's other times are instants.
_LENGTHS_OF_TIME = {"per_ns", "timeout_ns", "backoff_ns", "max_backoff_ns", "launch_ns"}


def check_speed(speed: float | None) -> None:
    """Refuse a speed at which the real clock cannot play a script."""
    if speed is not None and not MIN_SPEED <= speed <= MAX_SPEED:
        raise InputError(f"choose from {MIN_SPEED:g} to {MAX_SPEED:,.0f}, not {speed:g}", "--speed")


class ScriptedFault(Exception):
    """The script says that this work, or this call of a participant, fails."""


def rehearse_script(script: Script, speed: float | None = None) -> list[Trace]:
    """The traces of `rehearse_runs`."""
    return [trace for _, _, trace in rehearse_runs(script, speed)]


def rehearse_runs(script: Script, speed: float | None) -> list[tuple[int, RunScript, Trace]]:
    """Each run's place in the order of arrival, its script and its trace, in that order.

    Without a `speed` the clock is virtual. With one it is real, the script is played that many
    times faster, and the traces' times are stretched back.
    """
    check_speed(speed)
    if speed is None:
        return issue.testing.run(_Rehearsal(script, 1.0).play())
    began_ns = REAL_CLOCK.epoch_ns + REAL_CLOCK.now()
    played = asyncio.run(_Rehearsal(script, speed).play())
    return [(index, run, _stretched(trace, speed, began_ns)) for index, run, trace in played]


class _Rehearsal:
    def __init__(self, script: Script, speed: float) -> None:
        self.script = script
        self.speed = speed
        self.ports = {
            name: issue.Port(
                port.slots,
                name=name,
                rates=[issue.Rate(r.limit, self.seconds(r.per_ns), r.unit) for r in port.rates],
            )
            for name, port in script.ports.items()
        }
        self.slowed = {
            name: SlowedWork(port.slowdown, self.now_ns, partial(self.call_after, rank))
            for rank, (name, port) in enumerate(script.ports.items(), _PORT_TIMERS)
            if port.slowdown
        }
        self.began = 0.0
        self.group = asyncio.TaskGroup()
        self.loops = Loops()
        self.indexes = count()
        self.traces: dict[int, tuple[RunScript, Trace]] = {}

    def seconds(self, duration_ns: int) -> float:
        return duration_ns / NS_PER_SECOND / self.speed

    def call_after(self, rank: int, delay_ns: int, call: Callable[[], object]) -> Cancel:
        loop = asyncio.get_running_loop()
        if isinstance(loop, VirtualLoop):
            return loop.call_after_ns(delay_ns, rank, call).cancel
        return loop.call_later(self.seconds(delay_ns), call).cancel

    async def sleep(self, duration_ns: int, rank: int = REST) -> None:
        await _wait(partial(self.call_after, rank, duration_ns))

    def now_ns(self) -> int:
        loop = asyncio.get_running_loop()
        if isinstance(loop, VirtualLoop):
            return loop.now_ns
        return round((loop.time() - self.began) * self.speed * NS_PER_SECOND)

    async def play(self) -> list[tuple[int, RunScript, Trace]]:
        self.began = asyncio.get_running_loop().time()
        async with self.group:
            for run in self.script.runs:
                graph = self.graph(run)
                await self.sleep(run.arrival_ns - self.now_ns(), ARRIVAL)
                self.group.create_task(self.play_loop(run, graph))
        return [(index, *self.traces[index]) for index in range(len(self.traces))]

    async def play_loop(self, run: RunScript, graph: dict[str, Node]) -> None:
        """A run and, in a closed loop, those that follow it."""
        while True:
            index = next(self.indexes)
            self.traces[index] = (run, await self.play_run(run, graph))
            if (following := self.loops.after(run)) is None:
                return
            run, graph = following, self.graph(following)
            await self.sleep(run.arrival_ns, _AFTER_END)

    async def play_run(self, run: RunScript, graph: dict[str, Node]) -> Trace:
        workload, signal = run.workload, issue.Signal()
        abort_ns = run.abort_at_ns
        cancel = None if abort_ns is None else self.call_after(ABORT, abort_ns, signal.abort)
        outcome = await issue.retire(
            graph, signal=signal, on_fault=workload.on_fault, window=workload.window
        )
        while (suspension := outcome.suspension) is not None:
            await self.sleep(run.pause_for_ns)
            go_on = issue.resume if workload.on_pause == "resume" else issue.abandon
            outcome = await go_on(suspension)
        if cancel is not None:
            cancel()
        return replace(outcome.trace, name=workload.name)

    def graph(self, run: RunScript) -> dict[str, Node]:
        workload = run.workload
        nodes: list[Node] = []
        for op, script in enumerate(run.ops):
            deps = tuple([nodes[dep] for dep in workload.graph.deps[op]])
            options = self.options(workload.graph.terms[op], script)
            # A child is handed its own part of the script as its item.
            work: Callable[..., Awaitable[None]]
            work = partial(self.work, workload.ports[op], workload.graph.terms[op].slots)
            if not isinstance(script, list):
                work = partial(_with_script, work, script)
            nodes.append(Node(work, deps, self.ports[workload.ports[op]], None, options))
        return dict(zip(workload.labels, nodes, strict=True))

    def options(self, terms: Terms, script: OpScript | list[OpScript]) -> Options | None:
        if terms == PLAIN:
            return None
        retry = None
        if (policy := terms.retry) is not None:
            longest = None if policy.max_backoff_ns is None else self.seconds(policy.max_backoff_ns)
            backoff = self.seconds(policy.backoff_ns)
            retry = _ScriptedRetry(
                policy.attempts, backoff, policy.factor, longest, policy.jitter, _Retryable
            )
        spend = _spend_of if isinstance(script, list) else _spend_of(script)
        options = Options(
            fan_out=terms.fan_out,
            priority=terms.priority,
            slots=terms.slots,
            spend=spend if terms.spends else None,
            timeout=None if terms.timeout_ns is None else self.seconds(terms.timeout_ns),
            retry=retry,
        )
        options.items = script if isinstance(script, list) else None
        return options

    async def work(
        self, port: str, slots: int, ctx: issue.Context[None], script: OpScript, *_: object
    ) -> None:
        work = as_work(script)
        this = work.try_number(ctx.attempt)
        _this_try.set(this)
        if port in self.slowed:
            await _wait(partial(self.slowed[port].begin, this.duration_ns, slots))
        else:
            await self.sleep(this.duration_ns)
        if this.fails:
            raise ScriptedFault(ctx.label)
        for effect in work.effects:
            ctx.request(self, effect)
        if work.pauses:
            ctx.pause()

    # The rehearsal is also the one participant.

    async def prepare(self, ctx: issue.EffectContext[None], effect: Effect) -> Effect:
        await self.take(effect.prepare_ns, effect.fails == "prepare")
        return effect

    async def commit(self, ctx: issue.EffectContext[None], effect: Effect) -> None:
        await self.take(effect.commit_ns, effect.fails == "commit")

    async def compensate(self, ctx: issue.EffectContext[None], effect: Effect, _: object) -> None:
        await self.take(effect.compensate_ns, effect.fails == "compensate")

    async def take(self, duration_ns: int, fails: bool) -> None:
        await self.sleep(duration_ns)
        if fails:
            raise ScriptedFault


async def _wait(begin: Callable[[Callable[[], object]], Cancel]) -> None:
    """Begin something that calls back when it is done, and wait for that."""
    woken = asyncio.get_running_loop().create_future()
    cancel = begin(partial(wake, woken))
    try:
        await woken
    finally:
        cancel()


def _with_script(
    work: Callable[..., Awaitable[None]], script: OpScript, ctx: issue.Context[None], *_: object
) -> Awaitable[None]:
    return work(ctx, script)


class _AsScripted(type):
    def __instancecheck__(cls, error: object) -> bool:
        return _this_try.get().retryable


class _Retryable(Exception, metaclass=_AsScripted):
    """Any error of an attempt that the script lets be retried, the runtime's timeout included."""


class _ScriptedRetry(issue.Retry):
    def _judge(self, error: BaseException, clock: Clock) -> tuple[bool, float]:
        return _this_try.get().retryable, _this_try.get().jitter


def _spend_of(script: OpScript, *_: object) -> Spend:
    return as_work(script).spend or {}


def _stretched(trace: Trace, speed: float, began_ns: int) -> Trace:
    """Every time in a trace is under a key that ends in `_ns`.

    Instants are rounded on the clock that all runs share, so that none changes places with another.
    """
    times, over = speed.as_integer_ratio()
    start_ns = trace.started_ns - began_ns
    started_ns = start_ns * times // over

    def stretch(value: Any, name: str = "") -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            parts = {p.name: stretch(getattr(value, p.name), p.name) for p in fields(value)}
            return replace(value, **parts)
        if isinstance(value, tuple):
            return tuple(map(stretch, value))
        if isinstance(value, dict):
            return {key: stretch(item) for key, item in value.items()}
        if value is None or not name.endswith("_ns"):
            return value
        if name in _LENGTHS_OF_TIME:
            return value and max(1, value * times // over)
        return (start_ns + value) * times // over - started_ns

    stretched: Trace = stretch(trace)
    return replace(stretched, started_ns=started_ns)
