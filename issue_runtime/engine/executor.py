"""A run under way: it opens, answers the spec's questions, carries out its actions, and ends."""

from collections.abc import Awaitable, Callable
from functools import partial
from logging import DEBUG, ERROR, WARNING
from typing import Any, Final, Literal, TypeVar, cast

from issue_runtime.api.events import OpIssued, OpQueued, OpSettled, RunEnded
from issue_runtime.api.nodes import RunOptions
from issue_runtime.dispatch import binding
from issue_runtime.dispatch.dispatcher import current_dispatcher
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.jobs import Alarm, Driver, Job
from issue_runtime.drivers.loops import running_loop
from issue_runtime.drivers.on_loop import new_wakeup, wake
from issue_runtime.engine import effects, nesting
from issue_runtime.engine.attempt import Attempt, BatchAttempt, WorkAttempt
from issue_runtime.engine.borrowing import Borrower
from issue_runtime.engine.layout import Layout
from issue_runtime.engine.observers import observers_of
from issue_runtime.engine.state import RunState
from issue_runtime.engine.user_code import caught
from issue_runtime.errors import Aborted, Misuse, log
from issue_spec import Trace, machine
from issue_spec.limits import Spend
from issue_spec.machine import Act, Entry, Group, Lease, Phase, Timer

T = TypeVar("T")
Opening = Literal["start", "resume", "abandon", "recall"]  # The input that sets a run going.

MOST_FAILURES_LOGGED: Final = 20
MOST_INTERRUPTS_PER_TURN: Final = 256


class LiveRun(RunState):
    """Answers the spec as its `Owner`, and takes the dispatcher's actions as a `Dispatched`."""

    def __init__(self, graph: object, opts: object, options: RunOptions) -> None:
        super().__init__(graph if isinstance(graph, Layout) else Layout(graph), opts, options)
        self.record = self.spec  # What the outcome reads: `spec`, or a snapshot if that may go on.
        self.observed_trace: Trace | None = None  # Otherwise the outcome makes it, if asked.
        self._has_ports = False  # Whether it has bound them for the present.
        self._is_ending = False
        self.observers = observers_of(self)
        self.spec.observed = self.observers is not None and self.observers.wants != {RunEnded}

    # Setting it going: it is bound to a dispatcher and its ports, and then opened

    def start(self) -> None:
        """Start a new run on the running loop, or raise with no change."""
        self.bind("start")
        self.open_on_loop("start")

    def woken(self) -> Awaitable[object]:
        """A wait for the next time that the run wakes its caller."""
        self.wake, waiting = new_wakeup(self.driver)
        return waiting

    def bind(self, opening: Opening) -> None:
        """Give the run this loop's or thread's dispatcher and its ports, or raise with no change.

        The caller defers Ctrl-C from here until the run is open.
        """
        dispatcher, spec, enclosing = current_dispatcher(), self.spec, nesting.present_slot()
        if opening == "start":
            self.layout.refuse_if_claimed()
        if opening in ("start", "resume"):
            nesting.refuse_reentry(self, enclosing)
        needs_ports = opening != "recall" or (spec.undo is not None and spec.undo.parallel)
        if needs_ports:
            binding.bind(self.bindings, dispatcher)
        if opening == "start":
            for op in self.layout.ops:
                op.claimed = True
            if enclosing is not None:
                nesting.inherit(self, enclosing)
        else:
            assert self.results.last_reading is not None
            spec.origin += dispatcher.clock.lead_over(self.results.last_reading)
            spec.owner = self
        if enclosing is not None and enclosing.run.dispatcher is dispatcher:
            spec.outer = (enclosing.spec, enclosing.op)
        self.dispatcher, self._has_ports, self.enclosing = dispatcher, needs_ports, enclosing
        self.done, self.wake = False, None
        dispatcher.enter(self)

    def bind_to_undo(self) -> Opening | None:
        """Bind a run that suspended or succeeded just before its caller was cancelled.

        Nobody will get its outcome, so return the opening that undoes it, or None if there is none.
        """
        self.is_cancelled = True
        is_suspended = self.spec.phase is Phase.SUSPENDED
        has_committed = self.spec.status == "succeeded" and bool(self.spec.ledgers)
        if self.dispatcher.crashed or not (is_suspended or has_committed):
            return None
        opening: Opening = "abandon" if is_suspended else "recall"
        try:
            self.bind(opening)
        except Misuse:  # Another loop has taken one of its ports since.
            return None
        return opening

    def open(self, opening: Opening, driver: Driver) -> None:
        """Give the input that sets a bound run going."""
        dispatcher, scheduler, spec = self.dispatcher, self.dispatcher.scheduler, self.spec
        self.driver = driver
        try:
            now = dispatcher.begin()
            if opening in ("start", "resume") and self.listen():
                scheduler.abort(spec, now)
            if opening == "start":
                scheduler.start(spec, now)
            elif opening == "resume":
                if spec.time_left(now) == 0:
                    self.results.note_unfinished()
                scheduler.resume(spec, now)
            elif opening == "abandon":
                scheduler.abandon(spec, now)
            else:
                self.tell_work(Aborted("the run was cancelled"))
                scheduler.recall(spec, now)
            dispatcher.act()
        except BaseException as error:
            dispatcher.crash(error)
            raise

    def open_on_loop(self, opening: Opening | None) -> None:
        """Put a bound run on the running loop. It needs no `opening` if it began with no loop."""
        dispatcher = self.dispatcher
        if dispatcher.driver is None:
            dispatcher.move_to(running_loop())
        assert dispatcher.driver is not None
        if opening is not None:
            self.open(opening, dispatcher.driver)
        if dispatcher.unattached:
            self._attach_with_neighbours(dispatcher.driver)

    def _attach_with_neighbours(self, driver: Driver) -> None:
        """Give the loop's driver this run, and any others that hold slots which it may want."""
        unattached, ports = cast(dict[LiveRun, None], self.dispatcher.unattached), set[object]()
        neighbours = [self]
        while neighbours:
            for neighbour in neighbours:
                ports.update(neighbour.bindings)
                if isinstance(inline := neighbour.driver, InlineDriver):
                    del unattached[neighbour]
                    neighbour.driver = driver
                    inline.hand_over(driver)
            neighbours = [other for other in unattached if not ports.isdisjoint(other.bindings)]

    # The spec's questions, in the midst of an input (I5)

    def spend_of(self, op: int) -> Spend | None:
        return self._answer(op, self.results.spend_of)

    def slots_of(self, op: int) -> int | None:
        return self._answer(op, self.results.slots_of)

    def is_wanted(self, op: int) -> bool | None:
        return self._answer(op, self.results.is_wanted)

    def list_items(self, fan_out: int) -> int | None:
        return self._answer(fan_out, self.results.list_items)

    def gather(self, op: int) -> None:
        self.results.gather(op)

    def _answer(self, op: int, work_out: Callable[[int], T]) -> T | None:
        try:
            return self.context.copy().run(work_out, op)
        except BaseException as error:
            self.results.errors[op] = caught(self, error)
            return None

    # Actions

    def issue(self, op: int) -> None:
        self.observe(op, OpIssued)
        self._start(op, WorkAttempt(self, op))

    def _start(self, of: int | Entry, job: Job) -> None:
        self.add_job(of, job)
        self.driver.start(job)

    def observe(self, op: int, kind: type) -> None:
        """Note an event of this class for the observers."""
        if self.observers is not None:
            self.observers.note(self, op, kind)

    def begin_attempt(self, op: int) -> None:
        if self.observers is not None:
            if not self.dispatcher.clock.virtual:
                self.dispatcher.scheduler.launched(self.spec, op, self.dispatcher.begin())
                self.dispatcher.act()
            self.observers.enter(self, op)

    def carry_out(self, act: Act, subject: Any) -> None:
        if act is Act.END:
            self._end()
        elif act is Act.SETTLED:
            self._settled(subject)
        elif act is Act.SET_TIMER:
            subject.handle = alarm = Alarm(subject.due, partial(self._fire, subject))
            self.driver.arm(alarm)
        elif act is Act.CLEAR_TIMER:
            subject.handle.cancel()
        elif act is Act.QUEUED:
            self.observe(subject, OpQueued)
        elif act is Act.ISSUE_BATCH:
            self._issue_batch(subject)
        elif act is Act.CANCEL:
            self._interrupt([self._job_to_cancel(op) for op in subject])
        elif act is Act.EXPIRED:
            self.tell_work(self.results.cause(machine.Reason("aborted")))
        elif isinstance(subject, Lease):
            self._carry_out_on_lease(act, subject)
        else:
            self._carry_out_on_effect(act, subject)

    def _carry_out_on_lease(self, act: Act, lease: Lease) -> None:
        if act is Act.ASK:
            lease.handle = Borrower(self, lease)
            self.background_jobs += 1
            self.driver.start(lease.handle)
        elif act is Act.UNASK:
            self.driver.interrupt(lease.handle)
        else:
            assert act is Act.RELEASE
            lease.handle.release()

    def _carry_out_on_effect(self, act: Act, subject: Any) -> None:
        if act is Act.PREPARE:
            self._ask_to_prepare(subject.op, subject)
        elif act is Act.PREPARED:
            self._ask_to_prepare(subject, None)
        elif act is Act.COMMIT:
            self._start(subject, effects.Commit(self, subject))
        elif act is Act.COMPENSATE:
            self._start(subject, effects.Compensation(self, subject))
        elif act is Act.CANCEL_CALL:
            self.driver.interrupt(self.jobs[subject])
        else:
            assert act is Act.EFFECT and self.observers is not None
            self.observers.note_effect(self, subject[0], subject[1])

    def _ask_to_prepare(self, op: int, entry: Entry | None) -> None:
        """The job that asked for this makes the call, so that it is in the work's context."""
        attempt = self.jobs[op]
        assert isinstance(attempt, Attempt) and attempt.requests is not None
        attempt.requests.to_prepare = entry

    def _issue_batch(self, group: Group) -> None:
        group.handle = attempt = BatchAttempt(group)
        for spec, op in group.ops:
            owner: LiveRun = spec.owner
            owner.observe(op, OpIssued)
        self.driver.start(attempt)

    def _job_to_cancel(self, op: int) -> Job:
        if (group := self.spec.group_of(op)) is None:
            return self.jobs[op]
        batch: BatchAttempt = group.handle
        batch.signal.abort("the batch was cancelled")
        return batch

    def _interrupt(self, jobs: list[Job], first: int = 0) -> None:
        """Not so many in one turn that the loop stalls."""
        rest = first + MOST_INTERRUPTS_PER_TURN
        for job in jobs[first:rest]:
            self.driver.interrupt(job)
        if rest < len(jobs):
            self.call_soon(partial(self._interrupt, jobs, rest))

    def _fire(self, timer: Timer) -> None:
        if not self.done:
            self.catch_up()
            now = self.dispatcher.begin()
            if timer is self.spec.deadline_timer:
                self.results.note_unfinished()
            if timer.is_set:
                self.dispatcher.scheduler.fire(timer, now)
            self.dispatcher.act()

    def _settled(self, op: int) -> None:
        self.jobs.pop(op, None)  # It may have left its group.
        if op in self.spec.refusals and log.isEnabledFor(DEBUG):
            log.debug("op %r faults with %r", self.results.labels[op], self.results.fault_of(op))
        self.observe(op, OpSettled)
        self.results.release(op)

    # The end

    def _end(self) -> None:
        spec = self.record = self.spec
        results, clock = self.results, self.dispatcher.clock
        if results.last_reading is None:  # It has not ended before, so its origin has not moved.
            results.started_ns = clock.epoch_ns + spec.origin
            results.clock = "virtual" if clock.virtual else "real"
        if self._has_ports:
            binding.release(self.bindings, self.dispatcher)
        self.stop_listening()
        if spec.phase is Phase.SUSPENDED or spec.ledgers:  # It may be resumed, or recalled.
            results.last_reading = clock.reading()
            if spec.phase is Phase.SUSPENDED or self.observers is not None:
                self.record = machine.snapshot(spec)
            if results.errors:
                effects.log_unseen_errors(self)
        if self.observers is not None and RunEnded in self.observers.wants:
            self.observed_trace = trace = results.trace(self.record)
            self.observers.note_end(self, trace)
        if self.is_cancelled:
            self.limit_wait_for_observers()
        self._is_ending = True
        self.dispatcher.follow_up(self)

    def after_actions(self) -> None:
        if self.observers is not None:
            self.observers.post(self)
        if self._is_ending:
            self._is_ending = False
            if self.wake is None or self.driver.has_backlog():
                self.call_soon(None)  # The caller goes on behind the work that was issued before.
            elif not self.background_jobs:
                self.be_done()

    def limit_wait_for_observers(self) -> None:
        if self.observers is not None:
            self.observers.limit_wait(self)

    def be_done(self) -> None:
        self.done, self.enclosing = True, None
        if self.observers is not None:
            self.observers.lift_limit()
        if self.spec.phase is Phase.ENDED:  # Leave no cycle, so that values go with the outcome.
            self.spec.owner = self.record.owner = None
        self.dispatcher.leave(self)
        wake(self.wake)

    def give_up(self, error: BaseException) -> None:
        if self.fatal is None:
            self.fatal = error
        self.log_unreported("its event loop stopped")
        self.stop_listening()
        if self.dispatcher.has_closed_loop():
            self.wake = None
        else:
            for op, job in self.jobs.items():
                if isinstance(op, int):
                    self.driver.interrupt(job)
        self.record = self.spec
        self.be_done()

    def log_unreported(self, why: str) -> None:
        spec, results = self.spec, self.results
        if self.observers is not None:
            self.observers.log_failures()
        if spec.phase is Phase.ENDED and spec.status == "succeeded" and not self.is_cancelled:
            return
        failures = [one for one in spec.ranked_failures() if one.kind != "compensate"]
        for at, failure in enumerate(failures):
            is_half_done = failure.kind == "prepare"
            if is_half_done or at < MOST_FAILURES_LOGGED:
                words = "op %r failed, and no outcome can report it: %s"
                label, cause = results.labels[failure.op], results.error_of(failure)
                log.log(ERROR if is_half_done else WARNING, words, label, why, exc_info=cause)
        for entry in effects.not_undone(self):
            words = "effect %r was left undone, and no outcome can report it: %s"
            error = results.errors.get((entry, "compensate"))
            log.error(words, results.labels.key(entry), why, exc_info=error)
