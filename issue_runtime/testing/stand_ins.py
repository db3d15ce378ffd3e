"""A run whose work, middleware and participants are wrapped, to note steps and inject faults.

This needs the engine, to leave the user's ops unchanged and to have the outcome of a cancelled run.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from inspect import isawaitable
from types import SimpleNamespace
from typing import Any

from issue_runtime.api.contexts import Context, EffectContext, HookContext, Signal
from issue_runtime.api.nodes import Node, RunOptions
from issue_runtime.api.options import HOOKS, Uncancellable
from issue_runtime.engine.executor import LiveRun
from issue_runtime.engine.lifecycle import run_to_end
from issue_runtime.outcome import Outcome
from issue_runtime.testing.stepped_loop import Call, SteppedLoop, current_call
from issue_runtime.testing.virtual_loop import sleep

_EFFECTS = {
    "prepare": ("prepare", "prepared"),
    "commit": ("commit", "committed"),
    "compensate": ("compensation", "compensated"),
}


class InjectedFault(Exception):
    """What `explore` makes work or a participant raise."""


async def awaited(value: Any) -> Any:
    """What a plain or an async function has given."""
    return await value if isawaitable(value) else value


class InterceptedRun:
    """The user's ops stay as they are, and key the outcome. Runs inside ops are not intercepted.

    `holds_to_try` names the holds that would give work more orders to end in. `last_errors` has, by
    label, the error of each op whose latest attempt raised.
    """

    def __init__(
        self,
        graph: object,
        opts: object,
        settings: Mapping[str, Any],
        loop: SteppedLoop,
        fault: Callable[[str], Exception],
    ) -> None:
        self._signal, self._is_stopped = Signal(), False
        self._run = run = LiveRun(graph, opts, RunOptions(signal=self._signal, **settings))
        self._schedule, self._note, self._fault = loop.schedule, loop.note, fault
        self.labels = run.results.labels.all()
        self.holds_to_try: dict[str, int] = {}
        self.under_way: dict[Call, None] = {}
        self.injected: list[BaseException] = []
        self.last_errors: dict[str, BaseException] = {}
        loop.schedule.remember((*self.labels, *map(tuple, run.layout.graph.deps)))
        run.layout.nodes = list(map(self._node, run.layout.nodes, self.labels))

    async def retire(self) -> Outcome:
        """As `retire`. Go on from a suspension with `resume` or `abandon`."""
        self._run.bind("start")
        await run_to_end(self._run, "start")
        return Outcome(self._run)

    def may_stop(self, when: str, under_way: bool = True) -> bool:
        """Abort or cancel the run here if the schedule says so, and return whether it does."""
        if self._is_stopped:
            return False
        if self._schedule.injects(f"abort {when}"):
            self._note("the run is aborted", chosen=True)
            self._signal.abort("aborted by explore")
        elif under_way and self._schedule.injects(f"cancel {when}"):
            self._note("the run is cancelled", chosen=True)
            self._run.post_cancel()  # As cancelling its caller would (M6), sparing the caller.
        else:
            return False
        self._is_stopped = True
        return True

    def _fault_for(self, where: str, in_undo: bool = False) -> Exception | None:
        if not self._schedule.injects(f"fault {where}", in_undo):
            return None
        self._note(f"a fault is injected {where}", chosen=True)
        self.injected.append(error := self._fault(f"injected {where}"))
        return error

    def _may_fault(self, where: str, in_undo: bool = False) -> None:
        if (error := self._fault_for(where, in_undo)) is not None:
            raise error

    @contextmanager
    def _calling(self, name: str, op: str) -> Iterator[Call]:
        current_call.set(call := Call(name, op))
        self.under_way[call] = None
        try:
            yield call
        except BaseException as error:
            self._note(f"{name} raises {type(error).__name__}")
            raise
        finally:
            del self.under_way[call]

    def _node(self, node: Node, label: str) -> Node:
        def attempt(work: Any, ctx: Context[Any], /, *args: Any, **named: Any) -> Awaitable[Any]:
            return self._work(label, ctx, partial(work, _WorkContext(ctx, self), *args, **named))

        if options := copy(node.options):
            options.middleware = tuple(map(self._layer, options.middleware))
            if options.undo is not None:
                options.undo = partial(self._effect, "compensate", options.undo)
            if options.batch is not None:  # The copies have one policy, so their ops still meet.
                options.batch = copy(options.batch)
                options.batch._work = partial(self._batch, options.batch._work)
        wrap = _Blocking if isinstance(node.work, Uncancellable) else partial
        return Node(wrap(attempt, node.work), node.deps, node.port, label, options)

    def _layer(self, layer: object) -> object:
        hooks = {kind: hook for kind in HOOKS if (hook := getattr(layer, kind, None)) is not None}
        return SimpleNamespace(**{kind: partial(self._hook, kind, hooks[kind]) for kind in hooks})

    def participant(self, real: object) -> Any:
        """What is no participant goes through as it is, for the runtime to refuse."""
        methods = {name: getattr(real, name, None) for name in _EFFECTS}
        wrapped = {name: partial(self._effect, name, method) for name, method in methods.items()}
        return SimpleNamespace(**wrapped) if all(map(callable, methods.values())) else real

    async def _work(self, label: str, ctx: Context[Any], work: Callable[[], Any]) -> Any:
        """An attempt. For a child, `label` is that of its fan-out."""
        self.last_errors.pop(ctx.label, None)
        with self._calling(_attempt_name(ctx), ctx.label) as call:
            if self._schedule.holds(hold := f"hold {label}"):
                call.held = True
                await sleep(0)
                call.held = False
            else:
                self._note(f"{call.name} begins")
            self._may_fault(f"as {call.name} begins")
            try:
                value = await awaited(work())
            except Exception as error:
                self.last_errors[ctx.label] = error
                raise
            finally:
                if not call.slept and not self._schedule.injected:
                    self.holds_to_try[hold] = 1
            self._may_fault(f"as {call.name} returns")
        self._note(f"{call.name} returns")
        return value

    async def _batch(self, work: Any, ctx: Context[Any], items: list[Any]) -> Any:
        results = await self._work(ctx.label, ctx, partial(work, ctx, items))
        if not isinstance(results, list | tuple):
            return results
        faults = (self._fault_for(f"in result {n} of {ctx.label}") for n in range(len(results)))
        return [own if fault is None else fault for own, fault in zip(results, faults, strict=True)]

    async def _hook(self, kind: str, hook: Any, ctx: HookContext[Any], *args: Any) -> None:
        with self._calling(f"the {kind} hook of {_attempt_name(ctx)}", ctx.label):
            await awaited(hook(_HookContext(ctx, self), *args))

    async def _effect(self, name: str, method: Any, ctx: EffectContext[Any], *args: Any) -> Any:
        """A participant's method. An op's `undo` is "compensate"."""
        (noun, done), in_undo = _EFFECTS[name], name == "compensate"
        with self._calling(f"the {noun} of {ctx.label}", ctx.label.rpartition("#")[0]) as call:
            self._may_fault(f"in {call.name}", in_undo)
            if not in_undo:
                self.may_stop(f"in {call.name}")
            value = await awaited(method(ctx, *args))
            self._may_fault(f"after {call.name}", in_undo)
        self._note(f"{ctx.label} is {done}")
        return value


def _attempt_name(ctx: HookContext[Any]) -> str:
    return ctx.label if ctx.attempt == 1 else f"{ctx.label} (attempt {ctx.attempt})"


class _Blocking(Uncancellable):
    """So that work in a thread is still undone if it returns after a cancellation (U1)."""

    def __init__(self, attempt: Callable[..., Awaitable[Any]], work: Any) -> None:
        self._attempt, self._work = attempt, work

    def __call__(self, ctx: Any, /, *args: Any, **named: Any) -> Awaitable[Any]:
        return self._attempt(self._work, ctx, *args, **named)

    async def perform(self, too_late: Any, ctx: Any, /, *args: Any, **named: Any) -> Any:
        return await self._attempt(partial(self._work.perform, too_late), ctx, *args, **named)


class _HookContext(HookContext[Any]):
    def __init__(self, real: HookContext[Any], run: InterceptedRun) -> None:
        super().__init__(real._attempt)
        self._intercepted = run.participant

    def request(self, participant: Any, payload: Any) -> None:
        super().request(self._intercepted(participant), payload)


class _WorkContext(_HookContext, Context[Any]):
    async def prepare(self, participant: Any, payload: Any) -> Any:
        return await super().prepare(self._intercepted(participant), payload)
