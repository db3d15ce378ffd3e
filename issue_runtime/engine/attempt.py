"""Attempts: what their contexts may ask, how they end, and the calls of work or of a batch."""

import warnings
from asyncio import CancelledError
from collections.abc import Awaitable, Mapping
from contextvars import Context as Variables
from functools import partial
from logging import DEBUG
from types import AsyncGeneratorType
from typing import Any, Final, TypeVar

from issue_runtime.api.contexts import Context, HookContext, Part, Signal
from issue_runtime.api.nodes import NO_OPTIONS
from issue_runtime.api.options import Uncancellable
from issue_runtime.drivers.jobs import Waits
from issue_runtime.engine import nesting
from issue_runtime.engine.effects import Effect, Requests
from issue_runtime.engine.results import take_named
from issue_runtime.engine.state import RunState, Slot
from issue_runtime.engine.user_code import RunJob, judge
from issue_runtime.errors import Misuse, log
from issue_spec.limits import NS_PER_SECOND, Spend
from issue_spec.machine import Group

T = TypeVar("T")

_new: Final[Any] = object.__new__


class Attempt(RunJob):
    """One try at an op. `part` says whether its work, a hook or neither may use `ctx` now.

    Only its subclasses get a task. This itself stands for an op of a batch, or for a slot's block.
    """

    def __init__(self, run: RunState, op: int, name: str = "") -> None:
        super().__init__(run, run.context, name)
        self.op = op
        self.options = run.layout.nodes[op].options
        self.number = run.spec.attempt(op) if run.spec.failed_attempts else 1
        self.part: Part | None = None
        self.requests: Requests | None = None
        self._pause: tuple[object] | None = None

    def slot(self) -> Slot | None:
        return Slot(self.run, self.run.spec, self.op)

    def new_context(self, kind: type) -> Any:
        """`kind(self)`, without the cost of a call of interpreted code."""
        ctx = _new(kind)
        ctx._attempt = self
        return ctx

    # What a context gives. `Context` explains each.

    @property
    def opts(self) -> Any:
        return self.run.opts

    @property
    def answers(self) -> Mapping[str, Any]:
        return self.run.results.answers

    @property
    def signal(self) -> Signal:
        return self.run.signal

    @property
    def label(self) -> str:
        return self.name or self.run.results.labels[self.op]

    @property
    def index(self) -> int | None:
        spec = self.run.spec
        if self.op in spec.parents:
            return self.op - spec.children[spec.parents[self.op]].start
        return self.op if self.run.under_all else None

    @property
    def remaining(self) -> float | None:
        left = self.run.spec.time_left(self.run.dispatcher.clock.now())
        return None if left is None else left / NS_PER_SECOND

    def request(self, part: Part, participant: Any, payload: object) -> None:
        self._requests_for(part, "request").add(participant, payload)

    def prepare(self, participant: Any, payload: object) -> tuple[Awaitable[object], Any]:
        requests = self._requests_for("work", "prepare")
        effect = requests.add(participant, payload)
        return requests.prepare_aside(effect), partial(requests.result, effect)

    def _requests_for(self, part: Part, call: str) -> Requests:
        self._allow(part, call)
        if self.requests is None:
            self.requests = Requests(self.run, self.op)
        return self.requests

    def pause(self, reason: object) -> None:
        self._allow("work", "pause")
        self._pause = (reason,)

    def spent(self, spend: Spend) -> None:
        self._allow("work", "spent")
        if not self.run.spec.spends.get(self.op, {}).keys() >= spend.keys():
            self.run.layout.nodes[self.op].check_units(spend)
        self.run.post(partial(self.tell_spent, spend))

    def tell_spent(self, spend: Spend) -> None:
        """L2: tell the spec what was really spent, unless the attempt has ended."""
        run, dispatcher = self.run, self.run.dispatcher
        if run.jobs.get(self.op) is self:
            if (lease := run.spec.lease_of(self.op)) is not None:
                lease.handle.correct(spend)
            dispatcher.scheduler.spent(run.spec, self.op, spend, dispatcher.begin())
            dispatcher.act()

    def _allow(self, part: Part, call: str) -> None:
        if self.part != part:
            when = "before the work returns" if part == "work" else "in a before or after hook"
            raise Misuse(f"ctx.{call} came too late for {self.label!r}; call it {when}")
        if call != "spent" and self.run.under_all:
            raise Misuse(f"all() has no outcome to report ctx.{call} on; use retire with fan_out")
        if call != "spent" and not isinstance(self, WorkAttempt):
            raise Misuse(f"ctx.{call} is not for a batch or a slot's block; use an op of its own")

    # The end of the attempt

    def timeout_error(self, cause: BaseException | None) -> BaseException | None:
        """L5: the error of work that has ended with this one, or with none."""
        timeout_ns = self.options.terms.timeout_ns
        if timeout_ns is None or not self.run.spec.has_timed_out(self.op):
            return cause
        late = TimeoutError(f"{self.label!r} timed out after {timeout_ns / NS_PER_SECOND:g} s")
        late.__cause__ = cause
        return late

    def is_cancelled(self) -> bool:
        """Whether the run has cancelled its work, this attempt's included."""
        return self.run.spec.cancelled_at is not None and not self.options.terms.always

    def is_ended_by_stop(self, error: BaseException) -> bool:
        """Whether the attempt raised the abort's reason, or was cancelled with the run (S7)."""
        is_cancellation = self.is_cancelled() and isinstance(error, CancelledError)
        return is_cancellation or self.run.is_abort_reason(error)

    def retire(self, value: Any) -> None:
        """The attempt's last input, if all went well."""
        run, op, dispatcher = self.run, self.op, self.run.dispatcher
        run.catch_up()
        del run.jobs[op]
        spec, results = run.spec, run.results
        results.keep(op, value)
        if results.errors:  # M7: the traceback of an earlier attempt's error holds deps' values.
            results.errors.pop(op, None)
        if self._pause is not None:
            results.pause_reasons = results.pause_reasons or {}
            results.pause_reasons[op] = self._pause[0]
        dispatcher.scheduler.finish(spec, op, dispatcher.begin(), self._pause is not None)
        if not spec.observed and not spec.graph.branches:  # Otherwise `Act.SETTLED` follows.
            results.release(op)
        dispatcher.act()

    def fail(self, error: BaseException, further: list[BaseException] | None = None) -> None:
        """Its last input otherwise. `further` are the errors of hooks that failed behind it."""
        run, op, dispatcher = self.run, self.op, self.run.dispatcher
        run.catch_up()
        retryable, draw = judge(run, self.options.retry if run.spec.may_retry(op) else None, error)
        if log.isEnabledFor(DEBUG):
            fate = "is retried" if retryable else "faults"
            log.debug("op %r raised %r in attempt %d, and %s", self.label, error, self.number, fate)
        for hook_error in further if further and not retryable else []:
            self.blame(hook_error)
        by_stop, stopped = self.is_ended_by_stop(error), run.spec.stopped
        if by_stop and stopped and isinstance(error, CancelledError) and not run.is_cancelled:
            error = run.results.cause(stopped)  # Unwrapping it must not cancel the caller.
        del run.jobs[op]
        run.results.errors[op], self.error = error, None  # Its traceback leads back here.
        dispatcher.scheduler.fail(run.spec, op, dispatcher.begin(), by_stop, retryable, draw)
        dispatcher.act()

    def blame(self, error: BaseException) -> None:
        """M2: a hook raised."""
        failure = self.run.dispatcher.scheduler.blame(self.run.spec, self.op)
        self.run.results.errors[failure] = error


class WorkAttempt(Attempt):
    """Calls one op's work inside its middleware (M1, M2). `error` is its failure so far."""

    def __init__(self, run: RunState, op: int) -> None:
        is_lone = len(run.layout.nodes) == 1
        super().__init__(run, op, run.layout.lone_label() if is_lone else run.results.labels[op])
        self._entered = 0  # How many layers of middleware are to be unwound.
        self._further: list[BaseException] | None = None  # Of hooks that failed behind its error.
        self._late_values: list[object] | None = None

    def perform(self) -> Waits:
        run, layers = self.run, self.options.middleware
        nesting.enter(self)
        run.begin_attempt(self.op)
        if layers:
            yield from self._enter(layers)
        has_returned = False
        if not self.has_failed() and not run.spec.has_timed_out(self.op):
            if self._call_work():
                yield self.wait(can_be_interrupted=True)
            has_returned = not self.has_failed()
        value, self.part = self.value, None
        if has_returned and self._ends_with_work():
            self.waiter = None
        else:
            self._end_work(has_returned)
            if self.requests is not None:
                yield from self.requests.prepare_all(self)
            if self._entered:
                yield from self._leave(layers[: self._entered][::-1], value)
        if self.error is None:
            self.retire(value)
        else:
            self.fail(self.error, self._further)

    def _call_work(self) -> bool:
        work = self.run.layout.nodes[self.op].work
        args = self.run.results.arguments(self.op, [self.new_context(Context)])
        named = take_named(args, self.options.names)
        if self.options.undo is not None and isinstance(work, Uncancellable):
            self._late_values = []  # U1: if it returns, it has acted all the same.
            work, args = work.perform, [self._late_values.append, *args]
        self.part = "work"
        if self.call(work, args, named):
            return True
        if type(self.value) is AsyncGeneratorType:
            self.call(_warn_of_generator, [self.name, self.value])
        return False

    def _ends_with_work(self) -> bool:
        """Whether nothing is left to do or to go wrong, so that the spec needs no `work_ended`."""
        options = self.options
        return self.requests is None and (
            options is NO_OPTIONS
            or not (options.middleware or options.undo or options.terms.timeout_ns is not None)
        )

    def _end_work(self, has_returned: bool) -> None:
        run, dispatcher = self.run, self.run.dispatcher
        run.driver.shield(self)
        if self._late_values and not has_returned:
            has_returned, self.value = True, self._late_values[0]
        if self.requests is not None:
            self.requests.tell_spec()
        entry = dispatcher.scheduler.work_ended(run.spec, self.op, dispatcher.begin(), has_returned)
        if entry is not None:
            run.add_effect(entry, Effect(self.options.undo, self.value))
        dispatcher.act()
        self.error = self.timeout_error(self.error)
        run.catch_up()

    # Middleware

    def _call_hook(self, layer: object, kind: str, args: list[Any]) -> bool:
        """Like `call`. A layer need not have the hook."""
        self.error, hook = None, getattr(layer, kind, None)
        return hook is not None and self.call(hook, [self.new_context(HookContext), *args])

    def _enter(self, layers: tuple[Any, ...]) -> Waits:
        run = self.run
        for layer in layers:
            self.part = "hook"
            if self._call_hook(layer, "before", []):
                yield self.wait(can_be_interrupted=True)
                run.driver.shield(self)
            self.part = None
            self.is_cancel_due |= self.is_cancelled()  # The hook may have swallowed it.
            self._entered += not self.has_failed()
            run.catch_up()
            if self.requests is not None:
                yield from self.requests.prepare_all(self)
            if self.has_failed() or run.spec.has_timed_out(self.op):
                return

    def _leave(self, layers: tuple[Any, ...], value: Any) -> Waits:
        reason, error = self._reason_to_cancel(), self.error
        for layer in layers if reason is None and error is None else ():
            self.part = "hook"
            if self._call_hook(layer, "after", [value]):
                yield self.wait()
            self.part = None
            if error is not None:
                if self.error is not None:
                    self._further = [*(self._further or []), self.error]
                self.error = error
            if self.requests is not None:
                yield from self.requests.prepare_all(self)
            error = self.error
        kind, news = ("error", error) if reason is None else ("cancel", reason)
        for layer in layers if news is not None else ():
            if self._call_hook(layer, kind, [news]):
                yield self.wait()
            if self.error is not None:
                self.blame(self.error)
        self.error = error

    def _reason_to_cancel(self) -> BaseException | None:
        """What the `cancel` hooks are given, if the layers are to unwind by those."""
        stopped, results = self.run.spec.stopped, self.run.results
        if self.error is None:
            return None if self.options.terms.always else results.abort_reason
        if stopped is None or not self.is_ended_by_stop(self.error):
            return None
        return results.cause(stopped) if results.abort_reason is None else results.abort_reason


def _warn_of_generator(label: str, generator: object) -> object:
    warnings.warn(
        f"the work of {label!r} is an async generator, so its body would run outside the op's slot "
        "and timeout; return a list, or read it inside `async with port.slot()`",
        RuntimeWarning,
        stacklevel=1,
    )
    return generator


class BatchAttempt(Attempt):
    """The one call that serves a group of batched ops (B5). Its label is the batch's.

    It has only the opts and context variables that all its runs share, and no run's signal.
    """

    def __init__(self, group: Group) -> None:
        members = [Attempt(spec.owner, op) for spec, op in group.ops]
        super().__init__(members[0].run, members[0].op, group.policy.name)
        self._members = members
        self._group = group
        self._signal = Signal()
        self._items = [_item_of(member) for member in members]
        self._runs = list({member.run: None for member in members})
        if len(self._runs) > 1:
            self.context = _shared_variables(self._runs)
        for member in members:
            member.run.add_job(member.op, member)

    def perform(self) -> Waits:
        nesting.enter(self)
        batch, lent = self.options.batch, self._items.copy()
        assert batch is not None
        self.part = "work"
        if self.call(batch._work, [self.new_context(Context), lent]):
            yield self.wait(can_be_interrupted=True)
        if self.error is None:
            self.call(batch._results, [self.value, self._items, lent])
        self.part = None
        self._settle_members()

    def _settle_members(self) -> None:
        self.run.catch_up()
        run, error = self._remaining()[0].run, self.error
        run.driver.shield(self)
        run.dispatcher.scheduler.end_group(self._group, run.dispatcher.begin(), error is None)
        ended = [at for at, member in enumerate(self._members) if self._has(member)]
        run.dispatcher.act()
        for at in ended:
            member = self._members[at]
            failure = member.timeout_error(error)
            result = self.value[at] if failure is None else failure
            if isinstance(result, BaseException):
                member.fail(result)
            else:
                member.retire(result)
        # Leave no cycle, so that the runs go with their outcomes.
        self._group.handle = self.error = None

    def _has(self, member: Attempt) -> bool:
        """An op whose run was cancelled may have left."""
        return member.run.spec.group_of(member.op) is self._group

    def _remaining(self) -> list[Attempt]:
        return [member for member in self._members if self._has(member)]

    def slot(self) -> Slot | None:
        for member in self._members:
            if self._has(member):
                return member.slot()
        return None

    def tell_spent(self, spend: Spend) -> None:
        for member in self._remaining()[:1]:
            member.tell_spent(spend)

    @property
    def opts(self) -> Any:
        return self._shared("opts", [run.opts for run in self._runs])

    @property
    def answers(self) -> Mapping[str, Any]:
        return self._shared("answers", [run.results.answers for run in self._runs])

    def _shared(self, name: str, values: list[T]) -> T:
        if not all(_are_alike(value, values[0]) for value in values):
            raise Misuse(
                f"batch {self.name!r} serves runs whose {name} differ, so it has no ctx.{name}; "
                "put what each item needs in the item, or make a Batch for each tenant"
            )
        return values[0]

    @property
    def signal(self) -> Signal:
        return self._signal

    @property
    def index(self) -> int | None:
        return None

    @property
    def remaining(self) -> float | None:
        return None


def _item_of(member: Attempt) -> Any:
    if member.options.items and not member.options.terms.fan_out:
        return next(iter(member.options.items))
    return member.run.results.arguments(member.op, [])[0]


def _shared_variables(runs: list[RunState]) -> Variables:
    shared = Variables()
    for variable, value in runs[0].context.items():
        if all(_are_alike(run.context.get(variable, shared), value) for run in runs):
            shared.run(variable.set, value)
    return shared


def _are_alike(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and (one == other) is True)
    except Exception:  # Such as a container of arrays.
        return False
