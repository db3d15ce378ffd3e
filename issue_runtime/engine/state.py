"""What every part of the engine knows of a run, and how any of them aborts or cancels it."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import ref

from mypy_extensions import mypyc_attr

from issue_runtime.api.contexts import Signal
from issue_runtime.api.nodes import RunOptions
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.dispatcher import Dispatched, Dispatcher
from issue_runtime.drivers.jobs import Driver, Job
from issue_runtime.drivers.on_loop import Wakeup
from issue_runtime.engine.layout import Layout
from issue_runtime.engine.results import EMPTY, Results
from issue_runtime.errors import Aborted
from issue_spec import machine
from issue_spec.machine import UNDER_WAY, Entry


class Slot:
    """An op whose code is running in its slot.

    It is an op of `spec`, which is the run's own or, for a compensation, that of its undoing.
    """

    def __init__(self, run: "RunState", spec: machine.Run, op: int) -> None:
        self.run, self.spec, self.op = run, spec, op


@mypyc_attr(weakrefs=True)
class RunState(Dispatched):
    """A run's shared state. Each start or resume binds it to a dispatcher until it is `done`.

    Many runs may be waiting, so each makes its parts only when it first uses them.
    """

    dispatcher: Dispatcher
    driver: Driver

    def __init__(self, layout: Layout, opts: object, options: RunOptions) -> None:
        self.layout = layout
        self.opts: Any = opts
        self.options = options
        self.context = copy_context()
        self.bindings: tuple[PortBinding, ...] = ()
        self.open_port: machine.Port | None = None  # `OPEN` has no bound to share between runs.
        ports, other_ports = self._find_ports()
        self.spec = machine.Run(
            layout.graph,
            ports,
            self,
            options.on_fault,
            options.window,
            key=options.key,
            deadline_ns=options.deadline_ns,
            undo=None if options.undo is None else options.undo._policy,
            other_ports=other_ports,
        )
        self._results: Results | None = None
        self.effects: dict[Entry, Any] = EMPTY
        # What is under way: attempts by op, and commits and compensations by entry.
        self.jobs: dict[int | Entry, Job] = EMPTY
        self.background_jobs = 0  # Any others, which the caller is to wait for too.
        self.callers_signal = options.signal
        self._own_signal: Signal | None = None
        self._posted: list[Callable[[], None]] | None = None
        self.under_all = False
        self.is_cancelled = False
        self.fatal: BaseException | None = None  # To be raised in place of an outcome.
        self.enclosing: Slot | None = None  # That in which it was started or resumed.
        self.wake: Wakeup | None = None  # Its caller's.
        self.done = False

    def _find_ports(self) -> tuple[list[machine.Port], dict[int, tuple[machine.Port, ...]] | None]:
        """Each op's first port and any others, as the spec knows them. Set the `bindings` too."""
        nodes = self.layout.nodes
        if len(nodes) == 1 and not nodes[0].options.other_ports:
            binding: PortBinding = nodes[0].port._binding
            if not binding.serves_all_loops:
                self.bindings = binding.alone or (binding,)
                return binding.spec_alone, None
        found: dict[PortBinding, None] = {}
        firsts: list[machine.Port] = []
        others: dict[int, tuple[machine.Port, ...]] = {}
        for op, node in enumerate(nodes):
            is_as_last = op > 0 and node.port is nodes[op - 1].port
            firsts.append(firsts[-1] if is_as_last else self._spec_port(node.port, found))
            if more := node.options.other_ports:
                others[op] = tuple([self._spec_port(port, found) for port in more])
        self.bindings = tuple(found)
        return firsts, others

    def _spec_port(self, port: Any, found: dict[PortBinding, None]) -> machine.Port:
        binding: PortBinding = port._binding
        if not binding.serves_all_loops:
            found[binding] = None
            return binding.spec
        if self.open_port is None:
            self.open_port = machine.Port(None, "open")
        return self.open_port

    def binding_of(self, port: machine.Port) -> PortBinding | None:
        """That of one of the run's ports, unless it stands for `OPEN`."""
        return next((binding for binding in self.bindings if binding.spec is port), None)

    @property
    def results(self) -> Results:
        """Its values and errors."""
        if self._results is None:
            self._results = Results(self.layout, self.spec)
        return self._results

    def part_with_results(self) -> None:
        """Leave the results to the outcome: an error's traceback leads here, making a cycle."""
        given, self._results = self.results, Results(self.layout, self.spec)
        self._results.abort_reason, self._results.answers = given.abort_reason, given.answers

    def add_effect(self, entry: Entry, effect: object) -> None:
        """Keep the user's side of an entry."""
        self.effects = self.effects or {}
        self.effects[entry] = effect

    def add_job(self, of: int | Entry, job: Job) -> None:
        """An attempt or a participant's call is under way."""
        if self.jobs is EMPTY:
            self.jobs = {}
        self.jobs[of] = job

    def call_soon(self, call: Callable[[], None] | None) -> None:
        """Make the call behind the work that has been issued, and not be `done` until then."""
        self.background_jobs += 1
        self.driver.call_soon(partial(self._call_in_background, call))

    def _call_in_background(self, call: Callable[[], None] | None) -> None:
        if call is not None:
            call()
        self.end_background_job()

    def end_background_job(self) -> None:
        """One of the `background_jobs` is over."""
        self.background_jobs -= 1
        if not self.background_jobs and self.spec.phase not in UNDER_WAY and not self.done:
            self.be_done()

    # Inputs from anywhere: another thread, a signal handler, or the midst of an input

    def post(self, give_input: Callable[[], None]) -> None:
        """Give an input about the run once that is safe, and before its next at the latest."""
        made: list[Callable[[], None]] = []
        # No thread is switched to within this line, so two that get here append to one list.
        self._posted = posted = made if self._posted is None else self._posted
        posted.append(give_input)
        self.dispatcher.post(partial(self._read_posted, self.dispatcher))

    def catch_up(self) -> None:
        """Before an input about the run: give those that were posted, and its own in any case."""
        if self.dispatcher.inbox:
            self.dispatcher.read_inbox()
        if self._posted and not self.dispatcher.deciding:
            self._read_posted(self.dispatcher)

    def _read_posted(self, dispatcher: Dispatcher) -> None:
        while self._posted and dispatcher is self.dispatcher:
            try:
                give_input = self._posted.pop(0)
            except IndexError:  # A signal handler has been here since the list was looked at.
                return
            give_input()

    # Aborting (S5) and cancelling (M6)

    @property
    def signal(self) -> Signal:
        """What `ctx.signal` is. Work that aborts it aborts the run, never the caller's signal."""
        if self._own_signal is None:
            made = Signal()
            made._listeners[partial(_hear_own_abort, ref(self))] = None
            # Two threads may get here. None is switched to within this line, so both get the first.
            self._own_signal = signal = made if self._own_signal is None else self._own_signal
            if self.results.abort_reason is not None:
                signal.abort(self.results.abort_reason)
        return self._own_signal

    def listen(self) -> bool:
        """Listen to the caller's signal. Return whether it, or the run's own, is aborted now."""
        reason = None if self._results is None else self._results.abort_reason
        if self._own_signal is not None:
            reason = self._own_signal.reason
        if self.callers_signal is not None:
            self.callers_signal._listeners[self._hear_callers_abort] = None
            reason = self.callers_signal.reason if reason is None else reason
        if reason is not None:
            self.tell_work(reason)
        return reason is not None

    def stop_listening(self) -> None:
        """The caller's signal may long outlive the run."""
        if self.callers_signal is not None:
            self.callers_signal._listeners.pop(self._hear_callers_abort, None)

    def _hear_callers_abort(self) -> None:
        assert self.callers_signal is not None
        self.post_abort(self.callers_signal.reason)

    def tell_work(self, reason: BaseException | None) -> None:
        """The run is being aborted."""
        self.results.abort_reason = reason
        if self._own_signal is not None:
            self._own_signal.abort(reason)

    def is_abort_reason(self, error: BaseException) -> bool:
        """Whether the run has been aborted with this very error (S7)."""
        is_reason = error is self.results.abort_reason or error is self.fatal
        return is_reason and self.spec.aborted_at is not None

    def post_abort(self, reason: BaseException | None) -> None:
        """Abort the run, from anywhere."""
        self.post(partial(self._abort, self.dispatcher, reason, False))

    def post_cancel(self, fatal: BaseException | None = None) -> None:
        """Cancel the run from anywhere. Any `fatal` error is raised to its caller at its end."""
        if self.fatal is None:
            self.fatal = fatal
        self.post(self.cancel)

    def cancel(self) -> None:
        """Abort, and cancel the running work too."""
        was_cancelled, self.is_cancelled = self.is_cancelled, True
        if not was_cancelled and not self.done:
            self.catch_up()
            self._abort(self.dispatcher, Aborted("the run was cancelled"), True)
            if self.spec.phase not in UNDER_WAY and not self.done:
                self.limit_wait_for_observers()

    def _abort(self, dispatcher: Dispatcher, reason: BaseException | None, cancels: bool) -> None:
        """Unless it comes too late: the run may have ended, or gone on elsewhere."""
        if self.dispatcher is dispatcher and not self.done:
            now, is_first = dispatcher.begin(), self.results.abort_reason is None
            if self.spec.phase in UNDER_WAY and (is_first or cancels):
                if is_first:
                    self.tell_work(reason)
                dispatcher.scheduler.abort(self.spec, now, cancels)
            dispatcher.act()

    # What the executor adds

    def begin_attempt(self, op: int) -> None:
        """One of its attempts begins, in the present context."""
        raise NotImplementedError

    def limit_wait_for_observers(self) -> None:
        """It is cancelled, and has ended."""
        raise NotImplementedError

    def be_done(self) -> None:
        """It has ended or is suspended, and its background jobs are over."""
        raise NotImplementedError


def _hear_own_abort(weak_run: ref[RunState]) -> None:
    run = weak_run()
    if run is not None and run.results.abort_reason is None:
        run.post_abort(run.signal.reason)
