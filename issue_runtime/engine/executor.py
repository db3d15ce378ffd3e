"""A run under way: it answers the spec's questions, and has a handler for each of its actions."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from issue_runtime.api.terms import RunOptions
from issue_runtime.dispatch import binding
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.jobs import Alarm, Call, Interruptible
from issue_runtime.drivers.loops import ClockReading, is_closed
from issue_runtime.engine import cancellation, effects, observers, work
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.batches import BatchAttempt
from issue_runtime.engine.leases import Borrower
from issue_runtime.engine.observers import Observers
from issue_runtime.engine.state import RunState
from issue_runtime.engine.user_code import caught
from issue_spec import Trace, machine
from issue_spec.limits import Spend
from issue_spec.machine import Act, Entry, EntryState, Group, Lease, Phase, Timer

T = TypeVar("T")


class LiveRun(RunState):
    """The spec's `Owner`, and the dispatcher's `Dispatched`."""

    bound: list[PortBinding]  # The ports that it has bound for the present.
    started_ns: int
    is_virtual: bool
    last_reading: ClockReading
    record: machine.Run  # What the outcome reads: `spec`, or a snapshot if that may go on.
    trace: Trace | None = None  # Made only for observers. The outcome makes it if asked.
    observers: Observers | None = None
    is_ending = False

    def __init__(self, graph: object, opts: object, options: RunOptions) -> None:
        super().__init__(graph, opts, options)
        is_observed = bool(options.observers or observers.everywhere)
        for port in self.bindings.values():
            is_observed = is_observed or bool(port.observers)
        if is_observed:
            self.observers = Observers(options.observers, self)
            self.spec.observed = True

    # The spec's questions, in the midst of an input (I5)

    def spend_of(self, op: int) -> Spend | None:
        """See `Owner`."""
        return self._answer(op, self.results.spend_of)

    def is_wanted(self, op: int) -> bool | None:
        """See `Owner`."""
        return self._answer(op, self.results.is_wanted)

    def list_items(self, fan_out: int) -> int | None:
        """See `Owner`."""
        return self._answer(fan_out, self.results.list_items)

    def gather(self, op: int) -> None:
        """See `Owner`."""
        self.results.gather(op)

    def _answer(self, op: int, work_out: Callable[[int], T]) -> T | None:
        try:
            return self.context.copy().run(work_out, op)
        except BaseException as error:
            self.results.errors[op] = caught(self, error)
            return None

    # Actions

    def issue(self, op: int) -> None:
        """Start an attempt."""
        if self.observers is not None:
            self._observe().note_issue(self, op)
        elif self.nodes[op].options is None and type(self.driver) is not InlineDriver:
            self.guards[op] = plain = Attempt(self, op, work.perform_plain)
            self.driver.start(plain)
            return
        self.guards[op] = attempt = Attempt(self, op, work.perform)
        self.driver.start(attempt)

    def carry_out(self, act: Act, subject: Any) -> None:
        """Any action but an issue. One that has no handler raises."""
        _HANDLERS[act](self, subject)

    def after_actions(self) -> None:
        """All the actions of an input have been carried out."""
        if self.observers is not None:
            self.observers.post(self)
        if self.is_ending:
            self.is_ending = False
            if self.wake is None or self.background_jobs or self.driver.has_backlog():
                # As a job, so that the caller goes on behind the work that was issued before.
                self.start_in_background(None)
            else:
                self.be_done()

    def _observe(self) -> Observers:
        assert self.observers is not None
        self.dispatcher.following_up[self] = None
        return self.observers

    def _issue_batch(self, group: Group) -> None:
        group.handle = BatchAttempt(group, work.perform_batch)
        for spec, op in group.ops:
            if spec.observed:
                spec.owner._observe().note_issue(spec.owner, op)
        self.driver.start(group.handle)

    def _cancel(self, ops: list[int]) -> None:
        groups = self.spec.groups
        guards = [groups[op].handle.give_up() if op in groups else self.guards[op] for op in ops]
        cancellation.interrupt(self, guards)

    def _prepare(self, entry: Entry) -> None:
        """The job that asked for this makes the call, so that it is in the work's context."""
        self.to_prepare[entry.op] = entry

    def _end_preparing(self, op: int) -> None:
        self.to_prepare.pop(op, None)

    def _commit(self, entry: Entry) -> None:
        name = f"commit {self.results.labels.key(entry)}"
        self.driver.start(Call(self.context, name, partial(effects.commit, self, entry)))

    def _compensate(self, entry: Entry) -> None:
        name = f"compensate {self.results.labels.key(entry)}"
        self.guards[entry] = Interruptible()
        self.driver.start(Call(self.context, name, partial(effects.compensate, self, entry)))

    def _cancel_call(self, entry: Entry) -> None:
        self.driver.interrupt(self.guards[entry])

    def _set_timer(self, timer: Timer) -> None:
        timer.handle = Alarm(timer.due, partial(self.fire, timer))
        self.driver.arm(timer.handle)

    def _clear_timer(self, timer: Timer) -> None:
        timer.handle.cancel()

    def fire(self, timer: Timer) -> None:
        """One of the spec's timers is due."""
        if not self.done:
            cancellation.catch_up(self)
            now = self.dispatcher.begin()
            if timer.is_set:
                self.dispatcher.scheduler.fire(timer, now)
            self.dispatcher.act()

    def _ask(self, lease: Lease) -> None:
        lease.handle = Borrower(self, lease)
        self.start_in_background(lease.handle.ask)

    def _unask(self, lease: Lease) -> None:
        self.driver.interrupt(lease.handle.guard)

    def _release(self, lease: Lease) -> None:
        lease.handle.release()

    def _expired(self, _: None) -> None:
        cancellation.tell_work(self, self.results.cause(machine.Reason("aborted")))

    def _queued(self, op: int) -> None:
        self._observe().note_queued(self, op)

    def _settled(self, op: int) -> None:
        self.guards.pop(op, None)  # It may have left its group.
        if self.observers is not None:
            self._observe().note_settlement(self, op)
        self.results.release(op)

    def _effect_changed(self, change: tuple[Entry, EntryState]) -> None:
        self._observe().note_effect(self, *change)

    def _end(self, _: None) -> None:
        spec = self.record = self.spec
        binding.release(self.bound, self.dispatcher)
        self.stop_listening()
        if spec.phase is Phase.SUSPENDED or spec.ledgers:  # It may be resumed, or recalled.
            self.last_reading = self.dispatcher.clock.reading()
            if spec.phase is Phase.SUSPENDED or spec.observed:
                self.record = machine.snapshot(spec)
        if self.observers is not None:
            self.trace = self.results.trace(self.record, self.started_ns, self.is_virtual)
            self.observers.note_end(self, self.trace)
        self.is_ending = True
        self.dispatcher.following_up[self] = None

    # Signals

    def listen(self) -> bool:
        """Listen to the caller's signal. Return whether it, or the run's own, is aborted now."""
        reason = self.own_signals[0].reason if self.own_signals else self.results.abort_reason
        if self.callers_signal is not None:
            self.callers_signal._listeners[self._hear_callers_abort] = None
            reason = self.callers_signal.reason if reason is None else reason
        if reason is not None:
            cancellation.tell_work(self, reason)
        return reason is not None

    def stop_listening(self) -> None:
        """The caller's signal may long outlive the run."""
        if self.callers_signal is not None:
            self.callers_signal._listeners.pop(self._hear_callers_abort, None)

    def _hear_callers_abort(self) -> None:
        assert self.callers_signal is not None
        self.hear_abort(self.callers_signal.reason)

    def hear_abort(self, reason: BaseException | None) -> None:
        """See `RunState`."""
        cancellation.post_abort(self, reason)

    # The end

    def stop_waiting_for_observers(self) -> None:
        """See `RunState`."""
        if self.observers is not None:
            self.observers.limit_wait(self)

    def be_done(self) -> None:
        """See `RunState`."""
        self.done, self.enclosing = True, None
        if self.observers is not None:
            self.observers.lift_limit()
        if self.spec.phase is Phase.ENDED:  # Leave no cycle, so that values go with the outcome.
            self.spec.owner = self.record.owner = None
        self.dispatcher.leave(self)
        if self.wake is not None:
            self.wake()

    def give_up(self, error: BaseException) -> None:
        """The dispatcher is dead, and nothing more can be done."""
        if self.fatal is None:
            self.fatal = error
        self.log_left_undone("its event loop stopped")
        self.stop_listening()
        if is_closed(self.dispatcher.loop):
            self.wake = None
        else:
            for op, guard in self.guards.items():
                if isinstance(op, int):
                    self.driver.interrupt(guard)
        self.record = self.spec
        self.be_done()

    def log_left_undone(self, why: str) -> None:
        """M6: no outcome will report on this run."""
        effects.log_left_undone(self, why)


_HANDLERS: dict[Act, Callable[[LiveRun, Any], None]] = {
    Act.ISSUE_BATCH: LiveRun._issue_batch,
    Act.CANCEL: LiveRun._cancel,
    Act.PREPARE: LiveRun._prepare,
    Act.PREPARED: LiveRun._end_preparing,
    Act.COMMIT: LiveRun._commit,
    Act.COMPENSATE: LiveRun._compensate,
    Act.CANCEL_CALL: LiveRun._cancel_call,
    Act.SET_TIMER: LiveRun._set_timer,
    Act.CLEAR_TIMER: LiveRun._clear_timer,
    Act.ASK: LiveRun._ask,
    Act.UNASK: LiveRun._unask,
    Act.RELEASE: LiveRun._release,
    Act.EXPIRED: LiveRun._expired,
    Act.QUEUED: LiveRun._queued,
    Act.SETTLED: LiveRun._settled,
    Act.EFFECT: LiveRun._effect_changed,
    Act.END: LiveRun._end,
}
