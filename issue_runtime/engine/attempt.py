"""One attempt of an op: call its work, and tell the spec how that ended."""

from __future__ import annotations

from asyncio import CancelledError
from inspect import isawaitable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from issue_runtime.api.contexts import Context
from issue_runtime.api.errors import Misuse
from issue_runtime.drivers.jobs import Alarm, Interruptible
from issue_runtime.engine import middleware
from issue_runtime.engine.effects import Requests
from issue_runtime.engine.nesting import enclosing_op
from issue_spec.limits import Spend
from issue_spec.trace import Ending

if TYPE_CHECKING:
    from issue_runtime.api.options import Options
    from issue_runtime.engine.run import LiveRun


class Attempt(Interruptible):
    """`turn` says whose context may act now: the work's, a hook's, or nobody's."""

    __slots__ = ("number", "op", "pause", "requests", "run", "timed_out", "turn")

    def __init__(self, run: LiveRun, op: int) -> None:
        self.waiter = None
        self.owed_cancel = False
        self.run = run
        self.op = op
        self.number = run.spec.attempt(op) if run.spec.failed_attempts else 1
        self.turn: str | None = None
        self.requests: Requests | None = None
        self.pause: tuple[object] | None = None
        self.timed_out = False

    async def perform(self) -> None:
        """The job of an op with no options. Only a fault or an effect takes it the long way."""
        run, op = self.run, self.op
        enclosing_op.set((run.weak, op))
        work, deps, values = run.nodes[op].work, run.deps[op], run.results.values
        self.turn = "work"
        error = None
        try:
            if not deps:  # The commonest calls are spelt out, as unpacking costs ten times more.
                value = work(Context(self))
            elif len(deps) == 1:
                value = work(Context(self), values[deps[0]])
            else:
                value = work(Context(self), *[values[dep] for dep in deps])
            if type(value) is CoroutineType or isawaitable(value):
                value = await run.driver.wait(value, self)
        except BaseException as raised:
            value, error = None, run.caught(raised)
        if error is None and self.requests is None and not run.cancelled:
            self.turn = self.waiter = None
            self._retire(value)
        else:
            await self._conclude(None, value, error, [])

    async def perform_with(self, options: Options) -> None:
        """The job of an op with options: perhaps a timeout (L5) and middleware (M1)."""
        run, op = self.run, self.op
        enclosing_op.set((run.weak, op))
        deadline = run.spec.deadline(op)
        alarm = None if deadline is None else Alarm(deadline, self._time_out)
        if alarm is not None:
            run.driver.arm(alarm)
        value = None
        entered, error = await middleware.enter(self, options.middleware)
        if error is None and not self.timed_out:
            self.turn = "work"
            work = run.nodes[op].work
            value, error = await run.call_user(
                run.results.call, work, op, Context(self), guard=self
            )
        if alarm is not None:
            alarm.cancel()
            # Work that blocks the loop keeps the alarm from ringing, and is late all the same.
            self.timed_out |= run.host.clock.now() > alarm.due
        if self.timed_out:
            late = TimeoutError(f"{run.results.labels[op]!r} timed out after {options.timeout} s")
            late.__cause__, error = error, late
        await self._conclude(options, value, error, entered)

    def _time_out(self) -> None:
        self.timed_out = True
        self.run.driver.interrupt(self)

    async def _conclude(
        self, options: Options | None, value: Any, error: BaseException | None, entered: list[Any]
    ) -> None:
        self.run.driver.shelter(self)
        error = await self.prepare_requests(error)
        further: list[BaseException] = []
        if entered:
            error, further = await middleware.leave(self, entered, value, error)
        if error is None:
            # M7: the traceback of an earlier attempt's error holds the deps' values.
            self.run.results.errors.pop(self.op, None)
            self._retire(value)
        else:
            self._fail(options, error, further)

    async def prepare_requests(self, error: BaseException | None) -> BaseException | None:
        """J2: the work or a hook has ended, with or without `error`. Return the attempt's error."""
        self.turn = None
        self.run.host.read_inbox()
        if self.requests is None:
            return error
        self.requests.dropped |= error is not None
        await self.requests.prepare_all()
        return self.requests.error if error is None else error

    def is_aborts_doing(self, error: BaseException) -> bool:
        """Whether the attempt raised the abort's reason, or was cancelled with the run (S7)."""
        run = self.run
        cancelled = run.cancelled and isinstance(error, CancelledError)
        return cancelled or error is run.results.abort_reason or error is run.fatal

    # The attempt's last input. Its task takes the next job as soon as that is given.

    def _retire(self, value: Any) -> None:
        run, op, host = self.run, self.op, self.run.host
        if host.inbox:
            host.read_inbox()
        del run.attempts[op]
        results = run.results
        results.values[op] = value
        if self.pause is not None:
            run.pause_reasons[op] = self.pause[0]
        host.scheduler.finish(run.spec, op, host.begin(), self.pause is not None)
        if results.readers is not None and run.observers is None:
            results.release(op)
        host.act(run.driver is host.driver)

    def _fail(
        self, options: Options | None, error: BaseException, further: list[BaseException]
    ) -> None:
        run, op, host = self.run, self.op, self.run.host
        host.read_inbox()
        retry = None if options is None else options.retry
        retryable = retry is not None and isinstance(error, retry.on)
        if not (retryable and run.spec.may_retry(op)):
            for hook_error in further:
                run.blame(op, hook_error)
        ending: Ending = "timed_out" if self.timed_out else "failed"
        if self.is_aborts_doing(error):
            ending = "aborted"
        del run.attempts[op]
        run.results.errors[op] = error
        draw = 0.0 if retry is None else retry._draw(host.clock)
        host.scheduler.fail(run.spec, op, host.begin(), ending, retryable, draw)
        host.act(run.driver is host.driver)

    # What contexts ask for

    def effects_for(self, user: str, call: str) -> Requests:
        """The attempt's requests, if `user` may add to them now."""
        self._allow(user, call, needs_outcome=True)
        if self.requests is None:
            self.requests = Requests(self.run, self.op)
        return self.requests

    def ask_for_pause(self, reason: object) -> None:
        """P1."""
        self._allow("work", "pause", needs_outcome=True)
        self.pause = (reason,)

    def correct_charge(self, spend: Spend) -> None:
        """L2, from any thread."""
        self._allow("work", "spent", needs_outcome=False)
        run, host = self.run, self.run.host

        def give_input() -> None:
            if run.attempts.get(self.op) is self:
                host.scheduler.spent(run.spec, self.op, spend, host.begin())
                host.act()

        host.post(give_input)

    def _allow(self, user: str, call: str, needs_outcome: bool) -> None:
        if self.turn != user:
            when = "before the work returns" if user == "work" else "in a before or after hook"
            label = self.run.results.labels[self.op]
            raise Misuse(f"ctx.{call} came too late for {label!r}; call it {when}")
        if needs_outcome and self.run.under_all:
            raise Misuse(f"all() has no outcome to report ctx.{call} on; use retire with fan_out")
