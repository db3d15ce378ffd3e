"""What every part of the engine knows of a run under way."""

from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import ref

from mypy_extensions import mypyc_attr

from issue_runtime.api.signals import Signal
from issue_runtime.api.terms import RunOptions
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.dispatcher import Dispatcher
from issue_runtime.drivers.jobs import Call, Driver, Interruptible
from issue_runtime.drivers.sequences import do_and_then
from issue_runtime.engine.layout import Layout
from issue_runtime.engine.results import Results
from issue_spec import machine


@mypyc_attr(weakrefs=True)
class Enclosing:
    """The op inside which a run was started or resumed.

    It is an op of `spec`, which is the run's own or, for a compensation, that of its undoing.
    """

    def __init__(self, run: "RunState", spec: machine.Run, op: int) -> None:
        self.run, self.spec, self.op = run, spec, op


@mypyc_attr(weakrefs=True)
class RunState:
    """It is bound to a dispatcher, opened and `done`: once, and once more for each suspension."""

    dispatcher: Dispatcher
    driver: Driver

    # Most runs leave these as they are.
    under_all = False
    is_cancelled = False
    fatal: BaseException | None = None  # To be raised in place of an outcome.
    callers_signal: Signal | None = None
    enclosing: Enclosing | None = None
    wake: Callable[[], object] | None = None
    done = False
    background_jobs = 0  # Those other than attempts and participants' calls.

    def __init__(self, graph: object, opts: object, options: RunOptions) -> None:
        self.layout = layout = Layout(graph)
        self.nodes, self.deps = layout.nodes, layout.graph.deps
        self.opts: Any = opts
        self.options = options
        self.context = copy_context()
        self.bindings: dict[machine.Port, PortBinding] = {}
        ports, other_ports = layout.spec_ports(self.bindings)
        self.spec = machine.Run(
            layout.graph,
            ports,
            self,
            options.on_fault,
            options.window,
            key=options.key,
            deadline_ns=options.deadline_ns,
            undo=options.undo_policy,
            other_ports=other_ports,
        )
        self.results = Results(layout, self.spec)
        # What can be cancelled: attempts by op, and compensations by entry.
        self.guards: dict[int | machine.Entry, Interruptible] = {}
        self.effects: dict[machine.Entry, Any] = {}
        self.to_prepare: dict[int, machine.Entry] = {}
        self.pause_reasons: dict[int, object] = {}
        self.posted: list[Callable[[], None]] = []  # Inputs that the spec has yet to be given.
        self.weak = ref(self)
        self.own_signals: list[Signal] = []

    @property
    def signal(self) -> Signal:
        """What `ctx.signal` is. Work that aborts it aborts the run, never the caller's signal."""
        if not self.own_signals:  # Two threads may get here. Both go on with the first.
            made = Signal()
            made._listeners[partial(_hear_work_abort, self.weak)] = None
            self.own_signals.append(made)
            if self.results.abort_reason is not None:
                self.own_signals[0].abort(self.results.abort_reason)
        return self.own_signals[0]

    def start_in_background(self, job: Callable[[], Awaitable[None]] | None) -> None:
        """Start a job that the caller is to wait for."""
        self.background_jobs += 1
        self.driver.start(
            Call(self.context, "issue", partial(do_and_then, job, self._end_background_job))
        )

    def _end_background_job(self) -> None:
        self.background_jobs -= 1
        if self.spec.phase not in machine.UNDER_WAY and not self.background_jobs and not self.done:
            self.be_done()

    def index_of(self, op: int) -> int | None:
        """The position of the op's item."""
        if op in self.spec.parents:
            return op - self.spec.children[self.spec.parents[op]].start
        return op if self.under_all else None

    # What the executor adds

    def be_done(self) -> None:
        """The run has ended or is suspended, and its background jobs are over."""
        raise NotImplementedError

    def hear_abort(self, reason: BaseException | None) -> None:
        """One of its signals has been aborted, in any thread."""
        raise NotImplementedError

    def stop_waiting_for_observers(self) -> None:
        """It has been cancelled after its end."""
        raise NotImplementedError


def _hear_work_abort(weak_run: ref[RunState]) -> None:
    run = weak_run()
    if run is not None and run.results.abort_reason is None:
        run.hear_abort(run.signal.reason)
