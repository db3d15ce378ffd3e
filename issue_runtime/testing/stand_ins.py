"""Stand-ins for a run's work, middleware and participants, which note steps and inject faults."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from inspect import isawaitable
from types import SimpleNamespace
from typing import Any

from issue_runtime.api.contexts import Context, EffectContext, HookContext, Participant
from issue_runtime.api.nodes import Node
from issue_runtime.api.options import HOOKS
from issue_runtime.api.signals import Signal
from issue_runtime.engine.executor import LiveRun
from issue_runtime.testing.schedule import Schedule
from issue_runtime.testing.stepped_loop import Call, SteppedLoop, current_call
from issue_runtime.testing.virtual_loop import sleep

_METHODS = {
    "prepare": ("prepare", "prepared"),
    "commit": ("commit", "committed"),
    "compensate": ("compensation", "compensated"),
}


class InjectedFault(Exception):
    """What `explore` makes work, a prepare or a commit raise."""


class StandIns:
    """Those of one case. `sleepless` names the holds that would give work more orders to end in."""

    def __init__(
        self, loop: SteppedLoop, schedule: Schedule, fault: Callable[[str], Exception]
    ) -> None:
        self._loop = loop
        self._schedule = schedule
        self._fault = fault
        self.signal = Signal()
        self.sleepless: dict[str, int] = {}
        self.under_way: dict[Call, None] = {}

    def enter(self, run: LiveRun) -> None:
        """Stand in for the run's ops. The user's own stay as they are, and key the outcome."""
        labels = run.results.labels.all()
        self._schedule.remember((tuple(labels), tuple(map(tuple, run.deps))))
        run.nodes = run.layout.nodes = list(map(self._node, run.nodes, labels))

    def note(self, text: str, chosen: bool = False) -> None:
        """Add a step, unless the case is over and only being cleared away."""
        if self._loop.schedule is not None:
            self._schedule.note(self._loop.now_ns, text, chosen)

    def injects(self, name: str) -> bool:
        """Likewise."""
        return self._loop.schedule is not None and self._schedule.injects(name)

    def may_abort(self, when: str) -> bool:
        """Abort the run here if the schedule says so, and return whether it does."""
        if self.signal.aborted or not self.injects(f"abort {when}"):
            return False
        self.note("the run is aborted", chosen=True)
        self.signal.abort("aborted by explore")
        return True

    def _may_fault(self, where: str) -> None:
        if self.injects(f"fault {where}"):
            self.note(f"a fault is injected {where}", chosen=True)
            raise self._fault(f"injected {where}")

    async def _call(self, call: Call, function: Callable[[], Any], ends: str | None) -> Any:
        current_call.set(call)
        self.under_way[call] = None
        try:
            value = function()
            if isawaitable(value):
                value = await value
        except BaseException as error:
            self.note(f"{call.name} raises {type(error).__name__}")
            raise
        finally:
            del self.under_way[call]
        if ends is not None:
            self.note(ends)
        return value

    # Work and middleware

    def _node(self, node: Node, label: str) -> Node:
        options = node.options
        if options is not None and options.middleware:
            options = copy(options)
            options.middleware = tuple(map(self._layer, options.middleware))
        work = partial(self._attempt, node.work, f"hold {label}")
        return Node(work, node.deps, node.port, label, options)

    async def _attempt(
        self, work: Callable[..., Any], hold: str, ctx: Context[Any], /, *args: Any, **named: Any
    ) -> Any:
        call = Call(_attempt_name(ctx), ctx.label)

        async def perform() -> Any:
            if self._schedule.holds(hold):
                call.held = True
                await sleep(0)
                call.held = False
            else:
                self.note(f"{call.name} begins")
            self._may_fault(f"as {call.name} begins")
            try:
                value = work(_WorkContext(ctx, self), *args, **named)
                value = await value if isawaitable(value) else value
            finally:
                if not call.slept and not self._schedule.injected:
                    self.sleepless[hold] = 1
            self._may_fault(f"as {call.name} returns")
            return value

        return await self._call(call, perform, f"{call.name} returns")

    def _layer(self, layer: object) -> object:
        hooks = {kind: hook for kind in HOOKS if (hook := getattr(layer, kind, None)) is not None}
        return SimpleNamespace(**{kind: partial(self._hook, kind, hooks[kind]) for kind in hooks})

    async def _hook(
        self, kind: str, hook: Callable[..., Any], ctx: HookContext[Any], *args: Any
    ) -> None:
        call = Call(f"the {kind} hook of {_attempt_name(ctx)}", ctx.label)
        await self._call(call, partial(hook, _HookContext(ctx, self), *args), None)

    # Participants

    def participant(self, real: Participant, op: str) -> Any:
        """What is no participant goes through as it is, for the runtime to refuse."""
        if not all(callable(getattr(real, method, None)) for method in _METHODS):
            return real
        return SimpleNamespace(**{name: partial(self._serve, real, op, name) for name in _METHODS})

    async def _serve(
        self, real: Participant, op: str, method: str, ctx: EffectContext[Any], *args: Any
    ) -> Any:
        noun, done = _METHODS[method]
        call = Call(f"the {noun} of {ctx.label}", op)

        def serve() -> Any:
            if method != "compensate":
                self._may_fault(f"in {call.name}")
                self.may_abort(f"in {call.name}")
            return getattr(real, method)(ctx, *args)

        return await self._call(call, serve, f"{ctx.label} is {done}")


def _attempt_name(ctx: HookContext[Any]) -> str:
    return ctx.label if ctx.attempt == 1 else f"{ctx.label} (attempt {ctx.attempt})"


class _HookContext(HookContext[Any]):
    def __init__(self, real: HookContext[Any], stand_ins: StandIns) -> None:
        super().__init__(real._attempt)
        self._stand_ins = stand_ins

    def request(self, participant: Participant, payload: object) -> None:
        super().request(self._stand_ins.participant(participant, self.label), payload)


class _WorkContext(_HookContext, Context[Any]):
    async def prepare(self, participant: Participant, payload: object) -> Any:
        return await super().prepare(self._stand_ins.participant(participant, self.label), payload)
