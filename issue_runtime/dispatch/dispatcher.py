"""One event loop's scheduler: the place where inputs go in and actions come out."""

import atexit
import os
from asyncio import CancelledError, _get_running_loop
from collections import deque
from collections.abc import Callable
from threading import get_ident, local
from typing import Any, Final

from mypy_extensions import mypyc_attr

from issue_runtime.drivers import loops
from issue_runtime.drivers.ctrl_c import defers_ctrl_c
from issue_runtime.drivers.loops import Loop, clock_of, running_loop
from issue_runtime.drivers.on_loop import driver_for
from issue_runtime.errors import Misuse
from issue_spec.machine import Act, Scheduler

MOST_POSTED_PER_TURN: Final = 256


@mypyc_attr(weakrefs=True)
class Dispatched:
    """What a dispatcher needs of a run, which is the `owner` of its record in the spec."""

    def issue(self, op: int) -> None:
        """Start an attempt."""
        raise NotImplementedError

    def carry_out(self, act: Act, subject: Any) -> None:
        """Any action but an issue. `Act` says what the subject of each is."""
        raise NotImplementedError

    def after_actions(self) -> None:
        """An input's actions have all been carried out. It is asked for by `follow_up`."""
        raise NotImplementedError

    def give_up(self, error: BaseException) -> None:
        """The dispatcher is dead, and nothing more can be done."""
        raise NotImplementedError

    def log_unreported(self, why: str) -> None:
        """M6: no outcome will report on this run, so log what went wrong and what is left."""
        raise NotImplementedError


class Dispatcher:
    """Lives while its loop has runs. Runs under `maybe` may have one with no loop yet.

    An input is given as `scheduler.some_input(..., dispatcher.begin())`, followed by `act()`.
    In between it is `deciding`, and what is posted waits in the `inbox`. A signal handler may
    post at any other line, so check whether an input still applies only after `begin`.
    """

    def __init__(self, loop: Loop) -> None:
        self.thread = get_ident()
        self.clock = clock_of(loop)
        self.scheduler = Scheduler(self.clock.now())
        self.runs: dict[Dispatched, None] = {}
        self.unattached: dict[Dispatched, None] = {}  # Begun under `maybe`, and wanting a loop.
        self._following_up: dict[Dispatched, None] = {}
        self.inbox: deque[Callable[[], None]] = deque()
        self.deciding = False
        self.driving = 0  # How many runs under `maybe` are on this thread's stack.
        self.crashed = False
        self._is_reading = False
        self._take_loop(loop)

    def _take_loop(self, loop: Loop) -> None:
        self.loop = loop
        self._now = self.clock.now
        self._is_closed = loop.is_closed if loops.is_asyncio(loop) else None
        self.driver = None if loop is None else driver_for(loop, self.clock, self.crash)
        self._read_this_turn = 0
        self._next_turn_is_due = False

    def move_to(self, loop: Loop) -> None:
        """Take up a loop, or leave one, with time going on unbroken."""
        self.clock = clock_of(loop).going_on_from(self.clock)
        self._take_loop(loop)

    # Inputs and actions

    def begin(self) -> int:
        """An input begins (I5). Return its time."""
        if self.crashed:  # Its ports may serve another loop by now. End the job that asks.
            raise CancelledError
        self.deciding = True
        return self._now()

    def act(self) -> None:
        """Carry out the input's actions."""
        actions = self.scheduler.actions
        for act, spec, subject in actions:
            owner: object = spec.owner
            if not isinstance(owner, Dispatched):  # That of an autoscaler's timers.
                spec.owner.carry_out(act, subject)
            elif act is Act.ISSUE:
                owner.issue(subject)
            else:
                owner.carry_out(act, subject)
        actions.clear()
        if self._following_up:
            for run in self._following_up:
                run.after_actions()
            self._following_up.clear()
        self.deciding = False
        if self.inbox:
            self.read_inbox()

    def follow_up(self, run: Dispatched) -> None:
        """Call the run's `after_actions` at the end of this input."""
        self._following_up[run] = None

    @defers_ctrl_c
    def post(self, give_input: Callable[[], None]) -> None:
        """Give an input from anywhere: at once if that is safe, else as soon as it is."""
        self.inbox.append(give_input)
        self.notice_inbox()

    @defers_ctrl_c
    def notice_inbox(self) -> None:
        """Have the inbox read, from anywhere."""
        if get_ident() == self.thread:
            self.read_inbox()
        self.wake()  # Also from this thread, as a signal handler may have found the loop asleep.

    def wake(self) -> None:
        """Have the inbox read in the loop's next turn."""
        if not self._next_turn_is_due:
            self._next_turn_is_due = True
            loops.call_from_any_thread(self.loop, self._take_next_turn)

    def _take_next_turn(self) -> None:
        self._next_turn_is_due, self._read_this_turn = False, 0
        self.read_inbox()

    def read_inbox(self) -> None:
        """Give the inputs that were posted, but not so many in one turn that the loop stalls."""
        inbox = self.inbox
        while inbox and not self.deciding and not self._is_reading and not self.is_dead:
            self._is_reading = True  # Or the `act` of one input would recurse into the next.
            try:
                while inbox and (self.loop is None or self._read_this_turn < MOST_POSTED_PER_TURN):
                    self._read_this_turn += 1
                    inbox.popleft()()
                # Those that are left may be aborts, after which nothing of their runs may issue.
                if (is_behind := bool(inbox)) != self.scheduler.issuing_deferred:
                    self.scheduler.defer_issuing(is_behind, self.begin())
                    self.act()
            finally:
                self._is_reading = False
            if is_behind:
                self.wake()
                return

    # Runs

    def enter(self, run: Dispatched) -> None:
        """The run is under way here."""
        if not self.runs:
            _busy[self] = None
        self.runs[run] = None

    def leave(self, run: Dispatched) -> None:
        """The run has nothing more to do here."""
        del self.runs[run]
        if self.unattached:
            self.unattached.pop(run, None)
        if not self.runs:
            _busy.pop(self, None)
        elif self.loop is not None and len(self.unattached) == len(self.runs):
            self.move_to(None)  # Those that are left may yet be awaited on another loop.

    @property
    def is_dead(self) -> bool:
        """Whether nothing will ever run here again."""
        return self.crashed or self.has_closed_loop()

    def has_closed_loop(self) -> bool:
        """asyncio's may be closed under running tasks. Trio always waits for those."""
        return self._is_closed is not None and bool(self._is_closed())

    def crash(self, error: BaseException) -> None:
        """An error, such as a second Ctrl-C, came outside any job. Leave nobody waiting."""
        self.crashed = True
        for run in list(self.runs):
            run.give_up(error)


# The dispatchers that have runs. A thread has more than one only if it juggles loops.
_busy: Final[dict[Dispatcher, None]] = {}
# The one that each thread used last, which a quiet service would otherwise build for each request.
_latest: Final = local()


def current_dispatcher() -> Dispatcher:
    """The running loop's dispatcher, or this thread's if no loop is running."""
    loop = _get_running_loop() or running_loop()
    latest: Dispatcher | None = getattr(_latest, "dispatcher", None)
    if latest is not None and (latest.loop is not loop or latest.crashed):
        latest = None
    if latest is not None and (latest.runs or not _busy):
        dispatcher = latest
    else:
        dispatcher = _busy_dispatcher(loop) or latest or Dispatcher(loop)
        _latest.dispatcher = dispatcher if dispatcher.clock is loops.REAL_CLOCK else None
    if dispatcher.deciding:
        raise Misuse("a run cannot start while an option is computed or items are listed")
    return dispatcher


def _busy_dispatcher(loop: Loop) -> Dispatcher | None:
    """This thread's dispatcher for the loop, or else one that has runs but no loop yet."""
    thread = get_ident()
    known = [dispatcher for dispatcher in list(_busy) if dispatcher.thread == thread]
    for dispatcher in known:
        if dispatcher.loop is loop and not dispatcher.crashed:
            return dispatcher
    for dispatcher in known:
        if dispatcher.is_dead:
            dispatcher.crash(Misuse("the run's event loop was closed"))
        elif dispatcher.loop is None and not dispatcher.driving:
            return dispatcher
    return None


def live_runs() -> list[Dispatched]:
    """The runs that are under way in any thread."""
    return [run for each in list(_busy) if not each.is_dead for run in list(each.runs)]


@atexit.register
def _log_at_exit() -> None:
    """M6: a loop that was closed or left under its runs will never compensate them."""
    for dispatcher in list(_busy):
        for run in list(dispatcher.runs) if dispatcher.loop is not None else ():
            run.log_unreported("its event loop stopped")


def _forget_the_parents_runs() -> None:
    """A forked child has none of the parent's loops or other threads, and so not their runs."""
    _latest.dispatcher = None
    for dispatcher in list(_busy):
        if dispatcher.loop is not None or dispatcher.thread != get_ident():
            dispatcher.crashed = True
            del _busy[dispatcher]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_runs)
