"""One attempt of one op, as its context sees it, and the inputs that end it."""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from issue_runtime.api.contexts import Context, Participant
from issue_runtime.api.signals import Signal
from issue_runtime.drivers.jobs import Job
from issue_runtime.engine.cancellation import catch_up, post
from issue_runtime.engine.effects import Effect, Requests, UndoFunction
from issue_runtime.engine.nesting import enclosing_op
from issue_runtime.engine.state import RunState
from issue_runtime.errors import Misuse
from issue_spec.limits import NS_PER_SECOND, Spend


class Attempt(Job):
    """An `AttemptView`. `turn` says whose context may act now: the work's, a hook's or nobody's."""

    __slots__ = ("_perform", "number", "op", "pause", "refusal", "requests", "run", "turn")

    def __init__(
        self, run: RunState, op: int, perform: Callable[[Any], Awaitable[None]] | None = None
    ) -> None:
        """One that is a job has a coroutine function to `perform` it."""
        self.waiter = None
        self.owed_cancel = False
        self.context = run.context
        self.name = run.results.labels[op]
        self.run = run
        self.op = op
        self.number = run.spec.attempt(op) if run.spec.failed_attempts else 1
        self.turn: str | None = None
        self.requests: Requests | None = None
        self.pause: tuple[object] | None = None
        self.refusal: str | None = None  # What it is, if it can have no effects or pauses.
        self._perform = perform

    # The work

    def perform(self) -> Awaitable[None]:
        """See `Job`."""
        assert self._perform is not None
        return self._perform(self)

    def enclose(self) -> None:
        """L9: from here on, this task's code is part of the op."""
        enclosing_op.set((self.run.weak, self.op))

    def call_plain_work(self) -> Any:
        """Call the work of an op that has no options."""
        run = self.run
        self.enclose()
        self.turn = "work"
        work, deps, values = run.nodes[self.op].work, run.deps[self.op], run.results.values
        if not deps:  # The commonest calls are spelt out, as unpacking costs ten times more.
            return work(Context(self))
        if len(deps) == 1:
            return work(Context(self), values[deps[0]])
        return work(Context(self), *[values[dep] for dep in deps])

    def wait(self, awaitable: Any) -> Any:
        """What to await in place of something of the user's."""
        return self.run.driver.wait(awaitable, self)

    def end_turn(self) -> Requests | None:
        """The work or a hook has ended. Return any requests, which are to be prepared now (J2)."""
        self.turn = None
        catch_up(self.run)
        return self.requests

    def retire_if_plain(self, value: Any) -> bool:
        """Plain work has returned. Unless it has asked for effects, that is all."""
        if self.requests is not None:
            return False
        self.turn = self.waiter = None
        self.retire(value)
        return True

    # The end of the attempt

    def end_work(self, returned: tuple[object] | None) -> TimeoutError | None:
        """Tell the spec that the work is over, with a value or none. Return its error if late."""
        run, dispatcher = self.run, self.run.dispatcher
        options = run.nodes[self.op].options
        self.turn = None
        if self.requests is not None:
            self.requests.tell_spec()
        now = dispatcher.begin()
        entry = dispatcher.scheduler.work_ended(run.spec, self.op, now, returned is not None)
        if entry is not None:
            assert returned is not None and options is not None and options.undo is not None
            run.effects[entry] = Effect(UndoFunction(options.undo), returned[0])
        dispatcher.act()
        if options is None or self.op not in run.spec.timed_out:
            return None
        return TimeoutError(f"{self.name!r} timed out after {options.timeout} s")

    @property
    def is_cancelled(self) -> bool:
        """Whether the run has cancelled its work, this attempt's included."""
        return self.run.spec.cancelled_at is not None and not self.run.spec.terms[self.op].always

    def is_ended_by_stop(self, error: BaseException) -> bool:
        """Whether the attempt raised the abort's reason, or was cancelled with the run (S7)."""
        run = self.run
        if self.is_cancelled and isinstance(error, CancelledError):
            return True
        is_reason = error is run.results.abort_reason or error is run.fatal
        return is_reason and run.spec.aborted_at is not None

    def retire(self, value: Any) -> None:
        """The attempt's last input, if all went well."""
        run, op, dispatcher = self.run, self.op, self.run.dispatcher
        if dispatcher.inbox:
            catch_up(run)
        del run.guards[op]
        spec, results = run.spec, run.results
        results.values[op] = value
        if results.errors:  # M7: the traceback of an earlier attempt's error holds deps' values.
            results.errors.pop(op, None)
        if self.pause is not None:
            run.pause_reasons[op] = self.pause[0]
        dispatcher.scheduler.finish(spec, op, dispatcher.begin(), self.pause is not None)
        if results.readers is not None and not spec.observed and not spec.graph.branches:
            results.release(op)
        dispatcher.act()

    def fail(self, error: BaseException, further: list[BaseException] | None = None) -> None:
        """Its last input otherwise. `further` are the errors of hooks that failed behind it."""
        run, op, dispatcher = self.run, self.op, self.run.dispatcher
        catch_up(run)
        options = run.nodes[op].options
        retry = None if options is None else options.retry
        retryable, draw = (False, 0.0) if retry is None else retry._judge(error, dispatcher.clock)
        if further and not (retryable and run.spec.may_retry(op)):
            for hook_error in further:
                self.blame(hook_error)
        by_stop, stopped = self.is_ended_by_stop(error), run.spec.stopped
        if by_stop and stopped and isinstance(error, CancelledError) and not run.is_cancelled:
            error = run.results.cause(stopped)  # Unwrapping it must not cancel the caller.
        del run.guards[op]
        run.results.errors[op] = error
        dispatcher.scheduler.fail(run.spec, op, dispatcher.begin(), by_stop, retryable, draw)
        dispatcher.act()

    def blame(self, error: BaseException) -> None:
        """M2: a hook raised."""
        failure = self.run.dispatcher.scheduler.blame(self.run.spec, self.op)
        self.run.results.errors[failure] = error

    # What contexts ask for

    @property
    def opts(self) -> Any:
        """See `Context`, as for all that follows."""
        return self.run.opts

    @property
    def signal(self) -> Signal:
        return self.run.signal

    @property
    def label(self) -> str:
        return self.name

    @property
    def index(self) -> int | None:
        return self.run.index_of(self.op)

    @property
    def remaining(self) -> float | None:
        left = self.run.spec.time_left(self.run.dispatcher.clock.now())
        return None if left is None else left / NS_PER_SECOND

    def request(self, user: str, participant: Participant, payload: object) -> None:
        self._requests_for(user, "request").add(participant, payload)

    def prepare(self, participant: Participant, payload: object) -> Awaitable[Any]:
        return self._requests_for("work", "prepare").prepare_now(participant, payload)

    def ask_for_pause(self, reason: object) -> None:
        self._allow("work", "pause", needs_outcome=True)
        self.pause = (reason,)

    def correct_charge(self, spend: Spend) -> None:
        self._allow("work", "spent", needs_outcome=False)
        post(self.run, partial(self.tell_spent, spend))

    def tell_spent(self, spend: Spend) -> None:
        """L2, unless the attempt is over by now."""
        run, dispatcher = self.run, self.run.dispatcher
        if run.guards.get(self.op) is self:
            holding = run.spec.holding_of(self.op)
            if holding is not None and holding.lease is not None:
                holding.lease.handle.correct(spend)
            dispatcher.scheduler.spent(run.spec, self.op, spend, dispatcher.begin())
            dispatcher.act()

    def _requests_for(self, user: str, call: str) -> Requests:
        self._allow(user, call, needs_outcome=True)
        if self.requests is None:
            self.requests = Requests(self.run, self.op)
        return self.requests

    def _allow(self, user: str, call: str, needs_outcome: bool) -> None:
        if self.turn != user:
            when = "before the work returns" if user == "work" else "in a before or after hook"
            raise Misuse(f"ctx.{call} came too late for {self.name!r}; call it {when}")
        if needs_outcome and self.run.under_all:
            raise Misuse(f"all() has no outcome to report ctx.{call} on; use retire with fan_out")
        if needs_outcome and self.refusal is not None:
            raise Misuse(f"ctx.{call} is not for {self.refusal}; use it in an op of its own")
