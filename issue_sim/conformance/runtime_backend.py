"""The runtime under the kit, on its virtual clock and with its public calls.

Work and participants wait for steps. They record issues and journal calls themselves, so those
orders are the ones that user code saw, not the spec's account of them.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from graphlib import TopologicalSorter
from typing import Any

import issue_runtime as issue
from issue_runtime.testing.virtual_loop import REST, VirtualLoop
from issue_sim.backends.rehearsal import ScriptedFault, scripted_faults_unlogged
from issue_sim.conformance.lockstep import Divergence
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.steps import BatchPlan, Event, OpPlan, RatePlan, Step
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND

_CAUSES: dict[type, str] = {
    issue.UpstreamFault: "upstream",
    issue.Halted: "halted",
    issue.Aborted: "aborted",
    issue.DeadlineExceeded: "aborted",
    issue.Abandoned: "abandoned",
}


class _LastingFault(ScriptedFault):
    """Retries do not cover it."""


class _PassingFault(ScriptedFault):
    """Retries cover it."""


def _retry(plan: OpPlan | steps.UndoPlan) -> issue.Retry | None:
    """The errors to retry can be given as classes or as a test, and each way gets its share."""
    retried = _PassingFault, TimeoutError, issue.Aborted, issue.DeadlineExceeded
    if plan.attempts > 2:
        return issue.Retry(plan.attempts, plan.backoff, on=lambda error: isinstance(error, retried))
    return issue.Retry(plan.attempts, plan.backoff, on=retried) if plan.attempts > 1 else None


def _rates(plans: Sequence[RatePlan]) -> list[issue.Rate]:
    return [issue.Rate(r.limit, r.per, r.unit, r.reserve, burst=r.burst) for r in plans]


def _fail(*values: object) -> Any:
    raise _PassingFault


def _end_as(ending: steps.Ending) -> None:
    if ending != "returns":
        raise _PassingFault if ending == "fails" else _LastingFault


class RuntimeBackend:
    """Our asyncio back end. Once every run has ended, no task may be left and no slot held."""

    def __init__(self) -> None:
        self.loop = VirtualLoop()
        self.ports: dict[str, issue.Port] = {}
        self.batches: dict[BatchPlan, issue.Batch[Any, Any, Any]] = {}
        self.runs: dict[int, _UserRun] = {}
        self.gates: dict[object, asyncio.Future[Any]] = {}  # by which user code waits for steps
        self.observed: list[Event] = []
        self.traces: dict[int, Trace] = {}
        self.closing = False

    def take(self, step: Step) -> list[Event]:
        self.observed = []
        self.loop.run_until_complete(self._take(step))
        ended = [run.task.result() for run in self.runs.values() if run.task.done()]
        if len(ended) == len(self.runs):
            loads = issue.scoreboard(self.ports).values()
            if asyncio.all_tasks(self.loop) or any(load.active or load.pending for load in loads):
                raise Divergence("every run has ended, but a task or a slot is left")
        return self.observed

    def close(self) -> None:
        """From now on, work and calls fail at once."""
        self.closing = True
        for gate in [gate for gate in self.gates.values() if not gate.done()]:
            gate.set_exception(_LastingFault())
        for run in self.runs.values():
            self.loop.call_soon(run.signal.abort)
        # `always` ops and compensations may yet wait for rates and holds.
        with closing(self.loop):
            self.loop.run_until_complete(self._take(steps.Advance(3600)))

    async def _take(self, step: Step) -> None:
        """Return behind every timer that is due by the step's end."""
        rested, seconds = asyncio.Event(), step.seconds if isinstance(step, steps.Advance) else 0
        with scripted_faults_unlogged():
            self._apply(step)
            self.loop.call_after_ns(seconds * NS_PER_SECOND, REST + 1, rested.set)
            await rested.wait()

    def _apply(self, step: Step) -> None:
        match step:
            case steps.AddPort() if step == steps.AddPort(steps.OPEN, None):
                self.ports[step.port] = issue.OPEN
            case steps.AddPort(name, slots, rates, per_key, max_pending):
                self.ports[name] = issue.Port(
                    slots, name=name, rates=_rates(rates), per_key=per_key, max_pending=max_pending
                )
            case steps.Resize():
                self.ports[step.port].resize(step.slots)
            case steps.SetRates():
                self.ports[step.port].set_rates(_rates(step.rates))
            case steps.SetHeadroom():
                self.ports[step.port].set_headroom(step.amount, step.unit)
            case steps.Hold():
                self.ports[step.port].hold(step.seconds)
            case steps.Start(inside=None):
                self.runs[step.run] = _UserRun(self, step)
            case steps.Start():
                self.gates[step.inside].set_result(step)
            case steps.Finish(run, name) | steps.PrepareNow(run, name) | steps.Correct(run, name):
                self.gates[run, name].set_result(step)
            case steps.Answer():
                self.gates[step.run, step.key].set_result(step)
            case steps.FinishBatch():
                batches = [name for name in self.gates if isinstance(name, issue.Context)]
                self.gates[batches[step.nth]].set_result(step)
            case steps.Resume() | steps.Abandon():
                self.gates[step.run].set_result(step)
            case steps.Abort():
                self.runs[step.run].signal.abort()

    def record(self, run: int, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        self.observed.append(Event(run, kind, name, int(self.loop.time()), detail))

    async def next_step(self, name: object) -> Any:
        if self.closing:
            raise _LastingFault
        self.gates[name] = self.loop.create_future()
        try:
            return await self.gates[name]
        finally:
            del self.gates[name]

    def batch_of(self, plan: BatchPlan) -> issue.Batch[Any, Any, Any]:
        cap = {"tokens": plan.max_tokens} if plan.max_tokens else None
        batch = issue.Batch(self.batch, size=plan.size, max_wait=plan.max_wait, max_spend=cap)
        return self.batches.setdefault(plan, batch)

    async def batch(self, ctx: issue.Context[None], items: list[object]) -> list[object]:
        self.record(steps.NO_RUN, "batch", str(len(items)))
        step: steps.FinishBatch = await self.next_step(ctx)
        if step.spend:
            ctx.spent(**step.spend)
        _end_as(step.ending)
        return [_PassingFault() if place in step.failing else [] for place in range(len(items))]


class _UserRun:
    """A user's code for one run: its caller, its work, its participant and its observer."""

    def __init__(self, backend: RuntimeBackend, start: steps.Start) -> None:
        self.backend, self.number = backend, start.run
        self.signal = issue.Signal()
        self.answers: dict[str, object] = {}
        # The `ctx.key` of each entry whose latest compensation has not returned.
        self.uncompensated: dict[str, str] = {}
        self.task = asyncio.create_task(self.play(start))

    async def play(self, start: steps.Start) -> None:
        ops, plans, undo = dict[str, Any](), {plan.label: plan for plan in start.ops}, start.undo
        for label in TopologicalSorter({n: plans[n].numbered_after for n in plans}).static_order():
            ops[label] = self.build(plans[label], ops)
        if start.aborted:
            self.signal.abort()
        outcome = await issue.retire(
            {plan.label: ops[plan.label] for plan in steps.entries(start.ops)},
            signal=self.signal,
            on_fault=start.on_fault,
            window=start.window,
            observers=[self.observe],
            key=start.key,
            deadline=start.deadline,
            undo=issue.Undo(undo.parallel, _retry(undo), undo.timeout) if undo else None,
        )
        self.report(outcome)
        while outcome.suspension is not None:
            self.report(outcome := await self.go_on(outcome.suspension))
        self.backend.traces[self.number] = outcome.trace

    async def go_on(self, suspension: issue.Suspension) -> issue.Outcome:
        try:
            step = await self.backend.next_step(self.number)
        except _LastingFault:
            step = steps.Abandon(self.number)
        if isinstance(step, steps.Abandon):
            return await issue.abandon(suspension)
        signal = issue.Signal() if step.new_signal else None
        answers = {label: object() for label, _ in suspension.pauses}
        self.signal, self.answers = signal or self.signal, self.answers | answers
        return await issue.resume(suspension, signal=signal, answers=answers)

    def report(self, outcome: issue.Outcome) -> None:
        if outcome.observer_failures:
            raise Divergence(f"an event was not understood: {outcome.observer_failures}")
        if outcome.primary != (outcome.failures[0] if outcome.status == "failed" else None):
            raise Divergence(f"the primary failure of a {outcome.status} run is {outcome.primary}")
        if sorted(each.key for each in outcome.left_behind) != sorted(self.uncompensated.values()):
            raise Divergence(f"{outcome.left_behind} is left behind, not {self.uncompensated}")
        pauses = outcome.suspension.pauses if outcome.suspension else ()
        several = [str(reason) for _, reason in pauses if len(pauses) > 1]  # Each is its label.
        detail = (*several, *[each.label for each in outcome.failures])
        self.backend.record(self.number, outcome.status, "", detail)

    def observe(self, event: issue.Event) -> None:
        match event:
            case issue.OpSettled(label, issue.Squashed(cause=cause)):
                blamed = (cause.label,) if hasattr(cause, "label") else ()
                self.backend.record(self.number, "squashed", label, (_CAUSES[type(cause)], *blamed))
            case issue.OpSettled(label, settlement):
                self.backend.record(self.number, settlement.status, label)

    def build(self, plan: OpPlan, ops: dict[str, Any]) -> Any:
        async def work(ctx: issue.Context[None], *values: object) -> object:
            try:
                await self.work(ctx)
            except asyncio.CancelledError:
                if not plan.swallows:
                    raise
            return None if plan.items is None else list(range(plan.items))

        options: dict[str, Any] = {
            "label": plan.label,
            "port": [self.backend.ports[name] for name in plan.ports],
            "priority": plan.priority,
            "slots": plan.slots,
            "spend": _fail if plan.spend == "raises" else plan.spend,
            "timeout": plan.timeout,
            "retry": _retry(plan),
            "max_wait": plan.max_wait,
            "after": [ops[label] for label in plan.after],
            "undo": self.undo if plan.undo else None,
        }
        if plan.computes_slots:
            options["slots"] = _fail if plan.computes_slots == "raises" else lambda *_: plan.slots
        if plan.when is not None:
            options["when"] = _fail if plan.when == "raises" else lambda *_: plan.when
        does: Callable[..., Any] = self.backend.batch_of(plan.batch) if plan.batch else work
        deps = [ops[label] for label in plan.deps]
        if plan.fan_out:
            return issue.fan_out(does, *deps, tolerant=plan.fan_out == "tolerant", **options)
        fallback = ops[plan.fallback] if plan.fallback else None
        return issue.op(does, *deps, always=plan.always, fallback=fallback, **options)

    async def work(self, ctx: issue.Context[None]) -> None:
        # An answer is a user's value, which no rule reads. So it is checked here.
        kind = "issued" if ctx.answers == self.answers else "issued with the wrong answers"
        self.backend.record(self.number, kind, ctx.label)
        while True:
            step = await self.backend.next_step((self.number, ctx.label))
            if isinstance(step, steps.Finish | steps.PrepareNow):
                for _ in range(step.effects):
                    ctx.request(self, None)
            match step:
                case steps.Correct():
                    ctx.spent(**step.spend)
                case steps.Start():
                    self.backend.runs[step.run] = _UserRun(self.backend, step)
                case steps.PrepareNow(catches=catches):
                    with suppress(Exception) if catches else nullcontext():
                        await ctx.prepare(self, None)
                case steps.Finish():
                    if step.pauses:
                        ctx.pause(ctx.label)
                    if step.ending == "raises_abort":
                        ctx.signal.raise_if_aborted()
                    return _end_as(step.ending)

    async def prepare(self, ctx: issue.EffectContext[None], payload: None) -> None:
        await self.call("prepare", ctx.label)

    async def commit(self, ctx: issue.EffectContext[None], prepared: None) -> None:
        await self.call("commit", ctx.label)

    async def compensate(self, ctx: issue.EffectContext[None], _: object, receipt: object) -> None:
        self.uncompensated[ctx.label] = ctx.key
        await self.call("compensate", ctx.label, () if receipt is None else ("receipt",))
        del self.uncompensated[ctx.label]

    async def undo(self, ctx: issue.EffectContext[None], value: object) -> None:
        await self.compensate(ctx, value, None)

    async def call(self, stage: steps.Stage, key: str, detail: tuple[str, ...] = ()) -> None:
        self.backend.record(self.number, stage, key, detail)
        if not (await self.backend.next_step((self.number, key))).ok:
            raise _PassingFault
