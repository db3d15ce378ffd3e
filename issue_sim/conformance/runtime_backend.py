"""The runtime under the kit, on its virtual clock and with its public calls.

Issues and journal calls are recorded by the work and the participant themselves, so those orders
are the ones that user code saw, not the spec's account of them.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any

import issue_runtime as issue
from issue_runtime.testing.virtual_loop import REST, VirtualLoop
from issue_sim.conformance.choices import OPEN
from issue_sim.conformance.lockstep import Divergence
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.plans import OpPlan
from issue_sim.conformance.reference.steps import Event, Step
from issue_sim.conformance.translation import graph_of
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND

_CAUSES: dict[type, str] = {
    issue.UpstreamFault: "upstream",
    issue.Halted: "halted",
    issue.Aborted: "aborted",
    issue.Abandoned: "abandoned",
}


class _Failure(Exception):
    """A step asked for this."""


class _LastingFailure(Exception):
    """A step asked for this, and retries do not cover it."""


class _Run:
    """One run's user code: its work, its participant and its observer."""

    def __init__(self, backend: "RuntimeBackend", start: steps.Start) -> None:
        self.backend, self.start = backend, start
        self.signal = issue.Signal()
        self.suspension: issue.Suspension | None = None
        self.gates: dict[str, asyncio.Future[Any]] = {}

    def see(self, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        at = round(self.backend.loop.time())
        self.backend.seen.append(Event(self.start.run, kind, name, at, detail))

    async def next_step(self, name: str) -> Any:
        if self.backend.closing:
            raise _LastingFailure
        gate = self.gates[name] = self.backend.loop.create_future()
        return await gate

    def retire(self) -> Awaitable[issue.Outcome]:
        start, ops = self.start, dict[str, Any]()
        for plan in graph_of(start.ops)[0]:
            ops[plan.label] = self.build(plan, [ops[dep] for dep in plan.deps])
        if start.aborted:
            self.signal.abort()
        return issue.retire(
            {plan.label: ops[plan.label] for plan in start.ops},
            signal=self.signal,
            on_fault=start.on_fault,
            window=start.window,
            observers=[self.observe],
        )

    def build(self, plan: OpPlan, deps: list[Any]) -> Any:
        async def work(ctx: issue.Context[None], *values: object) -> object:
            await self.work(ctx)
            return None if plan.items is None else list(range(plan.items))

        def spend_that_raises(*values: object) -> dict[str, int]:
            raise _Failure

        options: dict[str, Any] = {
            "port": self.backend.ports[plan.port],
            "priority": plan.priority,
            "slots": plan.slots,
            "spend": spend_that_raises if plan.spend == "raises" else plan.spend,
            "timeout": plan.timeout,
        }
        if plan.attempts > 1:
            options["retry"] = issue.Retry(plan.attempts, plan.backoff, on=(_Failure, TimeoutError))
        if plan.fan_out:
            return issue.fan_out(work, *deps, tolerant=plan.fan_out == "tolerant", **options)
        return issue.op(work, *deps, **options)

    async def await_outcome(self, coming: Awaitable[issue.Outcome]) -> None:
        outcome = await coming
        self.suspension = outcome.suspension
        if outcome.suspension is None:
            self.backend.traces[self.start.run] = outcome.trace
        if outcome.observer_failures:
            raise Divergence(f"an event was not understood: {outcome.observer_failures}")
        if outcome.primary != (outcome.failures[0] if outcome.status == "failed" else None):
            raise Divergence(f"the primary failure of a {outcome.status} run is {outcome.primary}")
        self.see(outcome.status, detail=tuple(failure.label for failure in outcome.failures))

    async def work(self, ctx: issue.Context[None]) -> None:
        self.see("issued", ctx.label)
        while not isinstance(step := await self.next_step(ctx.label), steps.Finish):
            if isinstance(step, steps.Correct):
                ctx.spent(**step.spend)
                continue
            self.request(ctx, step.effects)
            try:
                await ctx.prepare(self, None)
            except Exception:
                if not step.catches:
                    raise
        self.request(ctx, step.effects)
        if step.pauses:
            ctx.pause()
        if step.ending == "raises_abort":
            ctx.signal.raise_if_aborted()
        if step.ending != "returns":
            raise _Failure if step.ending == "fails" else _LastingFailure

    def request(self, ctx: issue.Context[None], count: int) -> None:
        for _ in range(count):
            ctx.request(self, None)

    async def prepare(self, ctx: issue.EffectContext[None], payload: None) -> None:
        await self.call("prepare", ctx.label)

    async def commit(self, ctx: issue.EffectContext[None], prepared: None) -> None:
        await self.call("commit", ctx.label)

    async def compensate(
        self, ctx: issue.EffectContext[None], prepared: None, receipt: object
    ) -> None:
        await self.call("compensate", ctx.label, () if receipt is None else ("receipt",))

    async def call(self, stage: steps.Stage, key: str, detail: tuple[str, ...] = ()) -> None:
        self.see(stage, key, detail)
        if not (await self.next_step(key)).ok:
            raise _Failure

    def observe(self, event: issue.Event) -> None:
        match event:
            case issue.OpSettled(label, issue.Squashed(cause=cause)):
                blamed = (cause.label,) if hasattr(cause, "label") else ()
                self.see("squashed", label, (_CAUSES[type(cause)], *blamed))
            case issue.OpSettled(label, settlement):
                self.see(settlement.status, label)


class RuntimeBackend:
    """Our asyncio back end. Once every run has ended, no task may be left and no slot held."""

    def __init__(self) -> None:
        self.loop = VirtualLoop()
        self.ports: dict[str, issue.Port] = {}
        self.runs: dict[int, _Run] = {}
        self.tasks: list[asyncio.Task[None]] = []
        self.seen: list[Event] = []
        self.traces: dict[int, Trace] = {}
        self.closing = False

    def take(self, step: Step) -> list[Event]:
        self.seen = []
        self.loop.run_until_complete(self._take(step))
        for task in [task for task in self.tasks if task.done()]:
            self.tasks.remove(task)
            task.result()
        if len(self.traces) == len(self.runs):
            loads = issue.scoreboard(self.ports).values()
            if asyncio.all_tasks(self.loop) or any(load.active or load.pending for load in loads):
                raise Divergence("every run has ended, but a task or a slot is left")
        return self.seen

    def close(self) -> None:
        self.closing = True
        try:
            if self.tasks or len(self.traces) < len(self.runs):
                self.loop.run_until_complete(self._cut_short())
        finally:
            self.loop.close()

    async def _take(self, step: Step) -> None:
        match step:
            case steps.AddPort():
                rates = [issue.Rate(rate.limit, rate.per, rate.unit) for rate in step.rates]
                port = issue.Port(step.slots, name=step.port, rates=rates)
                self.ports[step.port] = issue.OPEN if step == steps.AddPort(OPEN, None) else port
            case steps.Resize():
                self.ports[step.port].resize(step.slots)
            case steps.Hold():
                self.ports[step.port].hold(step.seconds)
            case steps.Start():
                run = self.runs[step.run] = _Run(self, step)
                self._follow(run, run.retire())
            case steps.Advance():
                pass
            case steps.Together():
                raise ValueError(f"{step} is for a back end that has `take_together`")
            case _:
                self._tell(self.runs[step.run], step)
        await self._rest(step.seconds if isinstance(step, steps.Advance) else 0)

    def _tell(self, run: _Run, step: Step) -> None:
        match step:
            case steps.Finish() | steps.PrepareNow() | steps.Correct():
                run.gates.pop(step.op).set_result(step)
            case steps.Answer():
                run.gates.pop(step.key).set_result(step)
            case steps.Abort():
                run.signal.abort()
            case steps.Resume() if run.suspension is not None:
                if step.new_signal:
                    run.signal = issue.Signal()
                signal = run.signal if step.new_signal else None
                self._follow(run, issue.resume(run.suspension, signal=signal))
            case steps.Abandon() if run.suspension is not None:
                self._follow(run, issue.abandon(run.suspension))

    def _follow(self, run: _Run, coming: Awaitable[issue.Outcome]) -> None:
        run.suspension = None
        self.tasks.append(self.loop.create_task(run.await_outcome(coming)))

    async def _rest(self, seconds: int) -> None:
        """Return after so long, behind every other timer that is due by then."""
        rested = self.loop.create_future()
        self.loop.call_after_ns(seconds * NS_PER_SECOND, REST + 1, rested.set_result, None)
        await rested

    async def _cut_short(self) -> None:
        for number, run in self.runs.items():
            self._tell(run, steps.Abort(number))
            self._tell(run, steps.Abandon(number))
            for gate in run.gates.values():
                if not gate.done():
                    gate.set_exception(_LastingFailure())
        await self._rest(0)
