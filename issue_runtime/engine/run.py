"""A run under way: it gives the spec its inputs, and turns the spec's actions into jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from typing import Any, Literal, TypeVar
from weakref import ref

from issue_runtime.api import arguments
from issue_runtime.api.errors import Aborted
from issue_runtime.api.events import Observer
from issue_runtime.api.signals import Signal
from issue_runtime.drivers.jobs import Alarm, Driver, Interruptible, Job, Routine
from issue_runtime.drivers.loops import is_closed
from issue_runtime.engine import effects, tenancy
from issue_runtime.engine.adopted import Borrower
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.host import Host
from issue_runtime.engine.layout import Layout
from issue_runtime.engine.nesting import Enclosing, find_enclosing, refuse_reentry
from issue_runtime.engine.observing import Observers
from issue_runtime.engine.results import Results
from issue_runtime.ports import OPEN
from issue_spec import Trace, machine
from issue_spec.limits import OnFault, Spend
from issue_spec.machine import UNDER_WAY, Act, Entry, Phase, Timer, trace_of

T = TypeVar("T")
Opening = Literal["start", "resume", "abandon"]

_END, _SETTLED = Act.END, Act.SETTLED
_EXITS = (KeyboardInterrupt, SystemExit)


class LiveRun:
    """It goes from `move_in` and `open` to `done`, once, and once more for each suspension.

    A *chore* is a job other than an attempt or a participant's call. The caller waits for those.
    """

    host: Host
    driver: Driver
    trace: Trace
    record: machine.Run  # What the outcome reads: `spec`, or a snapshot if that is suspended.

    def __init__(
        self,
        graph: Mapping[str, Any],
        opts: object,
        on_fault: OnFault,
        window: int | None,
        observers: Iterable[Observer],
    ) -> None:
        if on_fault not in ("squash", "halt"):
            raise ValueError(f"on_fault is 'squash' or 'halt', not {on_fault!r}")
        if window is not None:
            window = arguments.whole_number("window (or None for no window)", window)
        if not isinstance(observers, tuple | Iterable):
            raise TypeError(f"observers is a list of functions, not {observers!r}")
        observers = tuple(observers)
        self.observers = Observers(observers) if observers else None
        self.layout = layout = Layout(graph)
        self.nodes, self.deps = layout.nodes, layout.graph.deps
        self.opts: Any = opts
        self.under_all = False
        self.context = copy_context()

        ports = [node.port for node in layout.nodes]
        used = dict.fromkeys(ports)
        self.tenancies = [port._tenancy for port in used if port is not OPEN]
        # OPEN has no bound to share, so each run has its own, and no loop can own it.
        self.open_port = machine.Port(None, "open") if OPEN in used else None
        specs = {port: (port is OPEN and self.open_port) or port._tenancy.spec for port in used}
        spec_ports = list(map(specs.__getitem__, ports))
        self.spec = machine.Run(layout.graph, spec_ports, self, on_fault, window, bool(observers))
        self.results = Results(layout, self.spec)

        self.attempts: dict[int, Attempt] = {}
        self.borrowers: dict[int, Borrower] = {}
        self.effects: dict[Entry, effects.Effect] = {}
        self.pause_reasons: dict[int, object] = {}
        self.weak = ref(self)
        self.enclosing: Enclosing | None = None
        self.callers_signal: Signal | None = None
        # What `ctx.signal` is. Work that aborts it aborts the run, never the caller's signal.
        self.signal = Signal()
        self.signal._listeners[partial(_hear_work_abort, self.weak)] = None
        self.cancelled = False
        self.fatal: BaseException | None = None  # To be raised in place of an outcome.
        self.done = False
        self.wake: Callable[[], object] | None = None
        self._chores = 0

    # Inputs

    def move_in(self, host: Host, signal: Signal | None, abandoning: bool) -> None:
        """Take the ports and claim the ops, or raise with nothing changed."""
        if not isinstance(signal, Signal | None):
            raise TypeError(f"signal must be a Signal, not {signal!r}")
        is_new = self.spec.phase is Phase.NEW
        if is_new:
            self.layout.refuse_if_claimed()
        enclosing = find_enclosing()
        if enclosing is not None and not abandoning:
            refuse_reentry(self, enclosing)
        tenancy.move_in(self.tenancies, host)
        if is_new:
            self.layout.claim()
        else:
            self.spec.origin += host.clock.lead_over(self._last_seen)
        self.host, self.enclosing, self.done = host, enclosing, False
        if signal is not None:
            self.callers_signal = signal
        host.enter(self)

    def open(self, opening: Opening, driver: Driver) -> None:
        """Start, resume or abandon."""
        host = self.host
        self.driver = driver
        try:
            now = host.begin()
            if opening == "start":
                self._started_ns, self._is_virtual = host.clock.epoch_ns + now, host.clock.virtual
                host.scheduler.start(self.spec, now, aborted=self._listen())
            elif opening == "resume":
                host.scheduler.resume(self.spec, now, aborted=self._listen())
            else:
                host.scheduler.abandon(self.spec, now)
            host.act()
        except BaseException as error:
            host.crash(error)
            raise

    def _listen(self) -> bool:
        """Listen to the caller's signal. Return whether it, or the run's own, is aborted now."""
        reason = self.signal.reason
        if self.callers_signal is not None:
            self.callers_signal._listeners[self._hear_callers_abort] = None
            reason = self.callers_signal.reason if reason is None else reason
        if reason is not None:
            self._tell_work(reason)
        return reason is not None

    def _hear_callers_abort(self) -> None:
        assert self.callers_signal is not None
        self._post_abort(self.callers_signal.reason)

    def _post_abort(self, reason: BaseException | None) -> None:
        self.host.post(partial(self._abort, self.host, reason))

    def _abort(self, host: Host, reason: BaseException | None) -> None:
        """S5, unless it comes too late: the run may have ended, or gone on elsewhere."""
        if self.host is host and not self.done:
            now = host.begin()
            if self.results.abort_reason is None and self.spec.phase in UNDER_WAY:
                self._tell_work(reason)
                host.scheduler.abort(self.spec, now)
            host.act()

    def _tell_work(self, reason: BaseException | None) -> None:
        self.results.abort_reason = reason
        self.signal.abort(reason)

    def cancel(self) -> None:
        """M6: abort, and cancel the running work too."""
        was_cancelled, self.cancelled = self.cancelled, True
        if not was_cancelled and not self.done:
            self._abort(self.host, Aborted("the run was cancelled"))
            self._interrupt_work()
            if self.observers is not None and self.spec.phase not in UNDER_WAY:
                self.observers.limit_wait(self)

    def cancel_for(self, error: BaseException) -> None:
        """Cancel the run, and raise `error` to its caller when it has ended."""
        if self.fatal is None:
            self.fatal = error
        self.host.post(self.cancel)

    def _interrupt_work(self) -> None:
        for attempt in self.attempts.values():
            self.driver.interrupt(attempt)

    def report_call(self, entry: Entry, ok: bool) -> None:
        """A commit or a compensation has ended, and its job with it."""
        host = self.host
        host.read_inbox()
        host.scheduler.called(self.spec, entry, host.begin(), ok)
        host.act(self.driver is host.driver)

    def blame(self, op: int, error: BaseException) -> None:
        """M2: a hook raised."""
        self.results.errors[self.host.scheduler.blame(self.spec, op)] = error

    def _fire(self, timer: Timer) -> None:
        if not self.done:
            now = self.host.begin()
            if timer.handle is not None:
                self.host.scheduler.fire(timer, now)
            self.host.act()

    # The spec's questions, in the midst of an input (I5)

    def spend_of(self, op: int) -> Spend | None:
        """See `Owner`."""
        return self._answer(op, self.results.spend_of)

    def list_items(self, fan_out: int) -> int | None:
        """See `Owner`."""
        return self._answer(fan_out, self.results.list_items)

    def gather(self, fan_out: int) -> None:
        """See `Owner`."""
        self.results.gather(fan_out)

    def _answer(self, op: int, work_out: Callable[[int], T]) -> T | None:
        try:
            return self.context.copy().run(work_out, op)
        except BaseException as error:
            self.results.errors[op] = self.caught(error)
            return None

    # Actions

    def issue(self, op: int) -> None:
        """Start an attempt, in its own copy of the caller's context (M5)."""
        attempt = self.attempts[op] = Attempt(self, op)
        options = self.nodes[op].options
        job = attempt.perform() if options is None else attempt.perform_with(options)
        if self.observers is not None:
            job = self.observers.note_issue(self, attempt, job)
        self.driver.start((self.context.copy(), job))

    def carry_out(self, act: Act, subject: Any) -> None:
        """Any action but an issue."""
        if act is _END:
            self._end()
        elif act is _SETTLED:
            if self.observers is not None:
                self.observers.note_settlement(self, subject)
            self.results.release(subject)
        elif act is Act.COMMIT:
            self.driver.start((self.context.copy(), effects.commit(self, subject)))
        elif act is Act.COMPENSATE:
            self.driver.start((self.context.copy(), effects.compensate(self, subject)))
        elif act is Act.EFFECT:
            assert self.observers is not None
            self.observers.note_effect(self, *subject)
        elif act is Act.SET_TIMER:
            subject.handle = Alarm(subject.due, partial(self._fire, subject))
            self.driver.arm(subject.handle)
        elif act is Act.CLEAR_TIMER:
            subject.handle.cancel()
            subject.handle = None
        elif act is Act.ASK:
            self.borrowers[subject] = Borrower(self, subject)
            self.start_chore(self.borrowers[subject].ask())
        elif act is Act.UNASK:
            self.borrowers.pop(subject).unask()
        else:
            self.borrowers.pop(subject).release()

    def _end(self) -> None:
        spec, clock = self.spec, self.host.clock
        tenancy.move_out(self.tenancies, self.host)
        self._stop_listening()
        self.record = spec
        if spec.phase is Phase.SUSPENDED:
            self.record = spec.snapshot()
            self._last_seen = clock.sighting()
        self.trace = trace_of(
            self.record,
            self.results.labels,
            clock="virtual" if self._is_virtual else "real",
            epoch_ns=self._started_ns - spec.origin,
        )
        if self.observers is not None:
            self.observers.note_end(self)
        # A chore like any other, so that the caller goes on behind the work issued with it.
        self.start_chore(None)

    def _stop_listening(self) -> None:
        if self.callers_signal is not None:
            self.callers_signal._listeners.pop(self._hear_callers_abort, None)

    def start_chore(self, chore: Routine | None) -> None:
        """Start a job that the caller is to wait for."""
        self._chores += 1
        self.driver.start((self.context.copy(), self._do_chore(chore)))

    async def _do_chore(self, chore: Routine | None) -> None:
        if chore is not None:
            await chore
        self._chores -= 1
        if self.spec.phase not in UNDER_WAY and not self._chores and not self.done:
            self._be_done()

    def _be_done(self) -> None:
        self.done, self.enclosing = True, None
        if self.observers is not None:
            self.observers.lift_limit()
        if self.spec.phase is Phase.ENDED:
            self.spec.owner = None  # No cycle is left, so values go as soon as the outcome does.
        self.host.leave(self)
        if self.wake is not None:
            self.wake()

    def give_up(self, error: BaseException) -> None:
        """The host is dead, and nothing more can be done."""
        if self.fatal is None:
            self.fatal = error
        self.log_left_undone("its event loop stopped")
        self._stop_listening()
        if is_closed(self.host.loop):
            self.wake = None
        else:
            self._interrupt_work()
        self._be_done()

    def log_left_undone(self, why: str) -> None:
        """M6: no outcome will report on this run."""
        effects.log_left_undone(self, why)

    # What jobs share

    def index_of(self, op: int) -> int | None:
        """The position of the op's item."""
        if op in self.spec.parents:
            return op - self.spec.children[self.spec.parents[op]].start
        return op if self.under_all else None

    def start_now(self, job: Job) -> None:
        """Start a job that no input asked for."""
        self.driver.start(job)
        if self.host.driver is not None:
            self.host.driver.staff()

    async def call_user(
        self, function: Callable[..., Any], *args: Any, guard: Interruptible | None = None
    ) -> tuple[Any, BaseException | None]:
        """Call the user's code, plain or async (M8). Return its value and its error."""
        try:
            value = function(*args)
            if isawaitable(value):
                value = await self.driver.wait(value, guard)
        except BaseException as error:
            return None, self.caught(error)
        return value, None

    def caught(self, error: BaseException) -> BaseException:
        """What the user's code raised. Ctrl-C or an exit cancels the run, and is raised again."""
        if _is_closing(error):
            raise error
        if self.callers_signal is not None and error is self.callers_signal.reason:
            self._hear_callers_abort()  # The thread that aborted may not have told this run yet.
        elif error is not self.signal.reason and (wish := _wish_to_exit(error)) is not None:
            self.cancel_for(wish)
        return error


def _is_closing(error: BaseException) -> bool:
    """Whether the job itself is being closed, which raises in its frame and in no user's."""
    traceback = error.__traceback__
    return type(error) is GeneratorExit and traceback is not None and traceback.tb_next is None


def _wish_to_exit(error: BaseException) -> BaseException | None:
    """The KeyboardInterrupt or SystemExit in the error, which a nursery wraps in a group."""
    while isinstance(error, BaseExceptionGroup) and (exits := error.subgroup(_EXITS)) is not None:
        error = exits.exceptions[0]
    return error if isinstance(error, _EXITS) else None


def _hear_work_abort(weak_run: ref[LiveRun]) -> None:
    run = weak_run()
    if run is not None and run.results.abort_reason is None:
        run._post_abort(run.signal.reason)
