"""Setting a run going: bind it to a dispatcher and its ports, open it, and put it on a loop."""

from collections.abc import Awaitable
from typing import Literal, cast

from issue_runtime.dispatch import binding
from issue_runtime.dispatch.dispatcher import current_dispatcher
from issue_runtime.drivers.inline import InlineDriver
from issue_runtime.drivers.jobs import Driver
from issue_runtime.drivers.loops import running_loop
from issue_runtime.drivers.on_loop import new_wakeup
from issue_runtime.engine import nesting
from issue_runtime.engine.executor import LiveRun
from issue_runtime.errors import Aborted, Misuse
from issue_spec.machine import Phase

Opening = Literal["start", "resume", "abandon", "recall"]  # The spec's input that does it.


def start(run: LiveRun) -> None:
    """Start a new run on the running loop, or raise with no change."""
    bind(run, "start")
    open_on_loop(run, "start")


def woken(run: LiveRun) -> Awaitable[object]:
    """A wait for the next time that the run wakes its caller."""
    run.wake, waiting = new_wakeup(run.driver)
    return waiting


def bind(run: LiveRun, opening: Opening) -> None:
    """Give the run this loop's or thread's dispatcher and its ports, or raise with no change.

    The caller defers Ctrl-C from here until the run is open.
    """
    dispatcher, spec, enclosing = current_dispatcher(), run.spec, nesting.present_slot()
    if opening == "start":
        run.layout.refuse_if_claimed()
    if opening in ("start", "resume"):
        nesting.refuse_reentry(run, enclosing)
    needs_ports = opening != "recall" or (spec.undo is not None and spec.undo.parallel)
    if needs_ports:
        binding.bind(run.bindings, dispatcher)
    if opening == "start":
        for op in run.layout.ops:
            op.claimed = True
        if enclosing is not None:
            nesting.inherit(run, enclosing)
    else:
        assert run.results.last_reading is not None
        spec.origin += dispatcher.clock.lead_over(run.results.last_reading)
        spec.owner = run
    if enclosing is not None and enclosing.run.dispatcher is dispatcher:
        spec.outer = (enclosing.spec, enclosing.op)
    run.dispatcher, run.has_ports, run.enclosing = dispatcher, needs_ports, enclosing
    run.done, run.wake = False, None
    dispatcher.enter(run)


def bind_to_undo(run: LiveRun) -> Opening | None:
    """Bind a run that suspended or succeeded just before its caller was cancelled.

    Nobody will get its outcome, so return the opening that undoes it, or None if there is none.
    """
    run.is_cancelled = True
    is_suspended = run.spec.phase is Phase.SUSPENDED
    has_committed = run.spec.status == "succeeded" and bool(run.spec.ledgers)
    if run.dispatcher.crashed or not (is_suspended or has_committed):
        return None
    opening: Opening = "abandon" if is_suspended else "recall"
    try:
        bind(run, opening)
    except Misuse:  # Another loop has taken one of its ports since.
        return None
    return opening


def open_run(run: LiveRun, opening: Opening, driver: Driver) -> None:
    """Give the input that sets a bound run going."""
    dispatcher, scheduler, spec = run.dispatcher, run.dispatcher.scheduler, run.spec
    run.driver = driver
    try:
        now = dispatcher.begin()
        if opening in ("start", "resume") and run.listen():
            scheduler.abort(spec, now)
        if opening == "start":
            scheduler.start(spec, now)
        elif opening == "resume":
            if spec.time_left(now) == 0:
                run.results.note_unfinished()
            scheduler.resume(spec, now)
        elif opening == "abandon":
            scheduler.abandon(spec, now)
        else:
            run.tell_work(Aborted("the run was cancelled"))
            scheduler.recall(spec, now)
        dispatcher.act()
    except BaseException as error:
        dispatcher.crash(error)
        raise


def open_on_loop(run: LiveRun, opening: Opening | None) -> None:
    """Put a bound run on the running loop. It needs no `opening` if it began with no loop."""
    dispatcher = run.dispatcher
    if dispatcher.driver is None:
        dispatcher.move_to(running_loop())
    assert dispatcher.driver is not None
    if opening is not None:
        open_run(run, opening, dispatcher.driver)
    if dispatcher.unattached:
        _attach_with_neighbours(run, dispatcher.driver)


def _attach_with_neighbours(run: LiveRun, driver: Driver) -> None:
    """Hand over to the loop's driver the run, and any others that hold slots which it may want."""
    unattached, ports = cast(dict[LiveRun, None], run.dispatcher.unattached), set[object]()
    neighbours = [run]
    while neighbours:
        for neighbour in neighbours:
            ports.update(neighbour.bindings)
            if isinstance(inline := neighbour.driver, InlineDriver):
                del unattached[neighbour]
                neighbour.driver = driver
                inline.hand_over(driver)
        neighbours = [other for other in unattached if not ports.isdisjoint(other.bindings)]
