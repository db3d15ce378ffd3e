"""One event loop's scheduler: the place where inputs go in and actions come out."""

from __future__ import annotations

import atexit
from asyncio import CancelledError
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident, local
from typing import TYPE_CHECKING

from issue_runtime.api.errors import Misuse
from issue_runtime.drivers.choice import driver_for
from issue_runtime.drivers.loops import (
    REAL_CLOCK,
    Loop,
    call_from_any_thread,
    clock_of,
    is_closed,
    running_loop,
)
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_spec.machine import Act, Scheduler

if TYPE_CHECKING:
    from issue_runtime.engine.run import LiveRun

_ISSUE = Act.ISSUE

# The hosts that have runs, by thread. A thread has more than one only if it juggles loops.
_hosts: dict[int, list[Host]] = {}
# The last one to fall idle, which a quiet service would otherwise build anew for each request.
_spare = local()


class Host:
    """Lives while its loop has runs. Runs under `maybe` may have one with no loop yet.

    An input is given as `scheduler.some_input(..., host.begin())`, followed by `host.act()`.
    In between the host is `deciding`, and what is posted waits in the `inbox`. A signal handler
    may post at any other line, so check whether an input still applies only after `begin`.
    """

    def __init__(self, loop: Loop) -> None:
        self.thread = get_ident()
        self.clock = clock_of(loop)
        self.scheduler = Scheduler(self.clock.now())
        self.runs: dict[LiveRun, None] = {}
        self.unattached: dict[LiveRun, None] = {}  # Begun under `maybe`, and waiting for a loop.
        self.inbox: deque[Callable[[], None]] = deque()
        self.deciding = False
        self.driving = 0  # How many runs under `maybe` are on this thread's stack.
        self.observed_runs = 0
        self.crashed = False
        self._settle_on(loop)

    def _settle_on(self, loop: Loop) -> None:
        self.loop = loop
        self.driver = None if loop is None else driver_for(loop, self.clock, self.crash)

    def move_to(self, loop: Loop) -> None:
        """Take up a loop, or leave one, with time going on unbroken."""
        self.clock = clock_of(loop).going_on_from(self.clock)
        self._settle_on(loop)

    # Inputs and actions

    def begin(self) -> int:
        """An input begins (I5). Return its time."""
        if self.crashed:  # Its ports may serve another loop by now. End the job that asks.
            raise CancelledError
        self.deciding = True
        return self.clock.now()

    def act(self, task_is_free: bool = False) -> None:
        """Carry out the input's actions. A task whose job ends with this takes the next itself."""
        actions = self.scheduler.actions
        for act, spec, subject in actions:
            if act is _ISSUE:
                spec.owner.issue(subject)
            else:
                spec.owner.carry_out(act, subject)
        if self.observed_runs:
            for _, spec, _ in actions:
                if spec.observed:
                    spec.owner.observers.post(spec.owner)
        actions.clear()
        if self.driver is not None and not task_is_free:
            self.driver.staff()
        self.deciding = False
        if self.inbox:
            self.read_inbox()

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
        # Also from this thread, as a signal handler may have found the loop asleep.
        call_from_any_thread(self.loop, self.read_inbox)

    def read_inbox(self) -> None:
        """Give the inputs that were posted."""
        inbox = self.inbox
        while inbox and not self.deciding and not self.is_dead:
            # Taken out first, so that the `act` of one does not recurse into the next.
            posted = []
            with suppress(IndexError):
                while True:
                    posted.append(inbox.popleft())
            for give_input in posted:
                give_input()

    # Runs

    def enter(self, run: LiveRun) -> None:
        """The run is under way here."""
        if not self.runs:
            _hosts.setdefault(self.thread, []).append(self)
        self.runs[run] = None
        self.observed_runs += run.spec.observed

    def leave(self, run: LiveRun) -> None:
        """The run has nothing more to do here."""
        del self.runs[run]
        self.observed_runs -= run.spec.observed
        self.unattached.pop(run, None)
        if not self.runs:
            _hosts[self.thread].remove(self)
            if not _hosts[self.thread]:
                del _hosts[self.thread]
            if self.clock is REAL_CLOCK:
                _spare.host = self
        elif self.loop is not None and len(self.unattached) == len(self.runs):
            self.move_to(None)  # Those that are left may yet be awaited on another loop.

    @property
    def is_dead(self) -> bool:
        """Whether nothing will ever run here again."""
        return self.crashed or is_closed(self.loop)

    def crash(self, error: BaseException) -> None:
        """Something broke in outside any job, such as a second Ctrl-C. Leave nobody waiting."""
        self.crashed = True
        for run in list(self.runs):
            run.give_up(error)


def current_host() -> Host:
    """The host of the running loop, or of this thread if there is none."""
    loop = running_loop()
    known = _hosts.get(get_ident(), ())
    for host in known:
        if host.loop is loop and not host.crashed:
            if host.deciding:
                raise Misuse("a run cannot start in a computed spend or a listing of items")
            return host
    for host in list(known):
        if host.is_dead:
            host.crash(Misuse("the run's event loop was closed"))
        elif host.loop is None and not host.driving:
            return host
    spare: Host | None = vars(_spare).pop("host", None)
    if spare is None or spare.loop is not loop or spare.runs or spare.crashed:
        return Host(loop)
    return spare


def live_runs() -> list[LiveRun]:
    """The runs that are under way in any thread."""
    return [run for host in _all_hosts() if not host.is_dead for run in list(host.runs)]


def _all_hosts() -> list[Host]:
    return [host for hosts in list(_hosts.values()) for host in list(hosts)]


@atexit.register
def _log_at_exit() -> None:
    """M6: a loop that was closed or left under its runs will never compensate them."""
    for host in _all_hosts():
        for run in list(host.runs) if host.loop is not None else ():
            run.log_left_undone("its event loop stopped")
