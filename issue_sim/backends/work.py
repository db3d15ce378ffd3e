"""What a script makes happen on either back end: ports follow schedules, and work takes time."""

from collections.abc import Callable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Final, Protocol

from issue_sim.errors import MAX_STEPS_PLAYED, InputError
from issue_sim.model.ports import PortModel, Schedule
from issue_sim.model.script import InnerRuns, RunScript, Script, Try
from issue_sim.model.validation import place_of
from issue_spec.machine import Port, StreamWindow

Callback = Callable[[], object]
Cancel = Callable[[], object]
Sizes = list[tuple[int, int]]  # from each time on, so many slots exist
Resize = Callable[[Port, int], object]


class Rank:
    """The order of timers within one instant (I7). The two back ends set some in another order."""

    CANCELLED: Final = -3  # Work that was cancelled ends.
    INNER: Final = -2  # An attempt starts, cancels or hears of a run inside it.
    SCHEDULE: Final = -1  # A port takes its next size.
    ARRIVAL: Final = 0
    ABORT: Final = 1
    REST: Final = 2  # All of the spec's timers, and the ends of work.
    AFTER_END: Final = 3  # A closed loop starts its next run.
    PORTS: Final = 4  # And upward: each port's slowed work in turn.
    AUTOSCALE: Final = 2**29  # Autoscalers decide when all else is done.


class Timers(Protocol):
    """A back end's clock, in the script's nanoseconds."""

    @property
    def now(self) -> int:
        """The time since the script began."""

    def call_after(self, rank: int, delay_ns: int, call: Callback) -> Cancel:
        """Set a timer, and return what cancels it."""


def _port_of(name: str, port: PortModel) -> Port:
    """The port at time 0."""
    slots, largest = port.slots, None
    if port.schedule:
        slots, largest = port.schedule.sizes[0], slots
    return Port(
        slots,
        name,
        port.rates,
        per_key=port.per_key,
        max_pending=port.max_pending,
        largest=largest,
        autoscale=port.autoscale,
    )


class ScriptedPorts:
    """The ports of one playing, the work at those that slow, and the sizes of those that autoscale.

    It resizes the ports that follow a schedule: but only during runs, so that a script ends.
    """

    def __init__(self, script: Script, timers: Timers, resize: Resize) -> None:
        self.by_name = ports = {name: _port_of(name, port) for name, port in script.ports.items()}
        self.sizes = {name: p.autoscaler.sizes for name, p in ports.items() if p.autoscaler}
        ranked = enumerate(script.ports.items(), Rank.PORTS)
        self.slowed = {name: SlowedWork(p.slowing, timers, n) for n, (name, p) in ranked if p.slows}
        self._schedules = {ports[n]: p.schedule for n, p in script.ports.items() if p.schedule}
        self._timers = timers
        self._resize = resize
        self._runs = 0
        self._steps = 0
        self._cancels: dict[Port, Cancel] = {}

    def before_run(self) -> None:
        """A run is about to start."""
        self._runs += 1
        if self._runs == 1 and self._schedules:
            for port, schedule in self._schedules.items():
                self._steps -= 1  # Only time adds to them.
                self._step(port, schedule)

    def after_run(self) -> None:
        """A run has ended."""
        self._runs -= 1
        while self._cancels and not self._runs:
            self._cancels.popitem()[1]()

    def _step(self, port: Port, schedule: Schedule) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS_PLAYED:
            cause = f"runs outlast the limit of {MAX_STEPS_PLAYED:,} steps; make the steps longer"
            raise InputError(cause, f"{place_of('ports', port.name)}.period")
        now = self._timers.now
        slots, until = schedule.at(now)
        step = partial(self._step, port, schedule)
        self._cancels[port] = self._timers.call_after(Rank.SCHEDULE, until - now, step)
        if slots != port.slots:
            self._resize(port, slots)


# Start a run inside the work, and return what cancels it. The callback hears if it succeeded.
StartRun = Callable[[RunScript, Callable[[bool], object]], Cancel]


def batch_try(tries: Sequence[Try]) -> Try:
    """The work of a batch whose ops have these tries. Each op then fails, or not, by its own."""
    duration_ns = tries[0].duration_ns + sum(each.item_ns for each in tries)
    return tries[0]._replace(duration_ns=duration_ns, fails=False)


class SlowedWork:
    """The work under way at a port where it goes more slowly the more slots are in use.

    All of it advances at one pace, so each piece ends at a fixed reading of `_progress`, and a
    change of pace moves one timer only.
    """

    def __init__(self, slowing: Callable[[int], float], timers: Timers, rank: int) -> None:
        self._slowing = slowing
        self._timers = timers
        self._rank = rank
        self._in_use = self._read_at = self._begun = 0
        self._progress = 0.0
        self._ends: list[tuple[float, int]] = []  # a heap, with each piece's number
        self._pieces: dict[int, tuple[int, Callback]] = {}
        self._cancel_timer: Cancel = lambda: None

    def begin(self, work_ns: int, slots: int, done: Callback) -> Cancel:
        """Call `done` when so much work is over, unless it is cancelled first."""
        self._add_slots(slots)
        self._begun += 1
        self._pieces[self._begun] = (slots, done)
        heappush(self._ends, (self._progress + work_ns, self._begun))
        self._set_timer()
        return partial(self._drop, self._begun)

    def _drop(self, number: int) -> None:
        if number in self._pieces:
            self._add_slots(-self._pieces.pop(number)[0])
            self._set_timer()

    def _end_first(self) -> None:
        number = self._ends[0][1]
        done = self._pieces[number][1]
        self._drop(number)
        done()

    def _add_slots(self, slots: int) -> None:
        """Bring the progress up to date, and change the pace."""
        now = self._timers.now
        if self._in_use:
            self._progress += (now - self._read_at) / self._slowing(self._in_use)
        else:
            self._progress = 0.0  # A small reading keeps its nanoseconds.
        self._read_at, self._in_use = now, self._in_use + slots

    def _set_timer(self) -> None:
        self._cancel_timer()
        while self._ends and self._ends[0][1] not in self._pieces:
            heappop(self._ends)
        if self._ends:
            work_ns = max(self._ends[0][0] - self._progress, 0.0)
            left_ns = round(work_ns * self._slowing(self._in_use))
            self._cancel_timer = self._timers.call_after(self._rank, left_ns, self._end_first)


class TimedWork:
    """One try, or one call of a participant. It always ends in a timer of its own.

    `done` is then called, and `failed` and `cancelled` say how it went.
    """

    def __init__(
        self,
        timers: Timers,
        this: Try,
        done: Callback,
        slowed: SlowedWork | None = None,
        slots: int = 1,
        start_run: StartRun | None = None,
    ) -> None:
        self.this = this
        self.failed = this.fails
        self.cancelled = False
        self._timers = timers
        self._done = done
        then: Callback = self._end
        if this.inner and start_run and not this.fails:
            then = partial(self._begin_turns, this.inner, start_run)
        self._stop: Cancel | _Turns | None = (
            slowed.begin(this.duration_ns, slots, then)
            if slowed
            else timers.call_after(Rank.REST, this.duration_ns, then)
        )

    def cancel(self) -> None:
        """End at once or, if there are runs inside, as soon as those have been cancelled."""
        if self.cancelled or self._stop is None:
            return
        self.cancelled = self.failed = True
        if isinstance(self._stop, _Turns):
            self._timers.call_after(Rank.CANCELLED, 0, self._stop.cancel)
        else:
            self._stop()
            self._timers.call_after(Rank.CANCELLED, 0, self._end)

    def _begin_turns(self, inner: InnerRuns, start_run: StartRun) -> None:
        self._stop = _Turns(inner, start_run, self._timers, self._end)

    def _end(self, succeeded: bool = True) -> None:
        self._stop = None
        self.failed |= not succeeded
        self._done()


class _Turns:
    """The runs inside an attempt. Each start or cancellation is an input, and so has its timer."""

    def __init__(
        self, inner: InnerRuns, start_run: StartRun, timers: Timers, done: Callable[[bool], object]
    ) -> None:
        self._inner = inner
        self._start_run = start_run
        self._timers = timers
        self._done = done
        self._started = 0
        self._window: StreamWindow[int] = StreamWindow(inner.window, inner.ordered)
        self._under_way: dict[int, Cancel] = {}
        self._to_cancel: list[int] = []
        self._failed = False
        self._is_due = False
        self._step_soon()

    def cancel(self) -> None:
        self._failed = True
        self._to_cancel = list(reversed(self._under_way))
        self._step_soon()

    def _ended(self, number: int, succeeded: bool) -> None:
        del self._under_way[number]
        self._window.end(number)
        while self._window.peek() is not None:
            self._window.take()
        self._failed |= not (succeeded or self._inner.tolerant)
        self._step_soon()

    def _step_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._timers.call_after(Rank.INNER, 0, self._step)

    def _step(self) -> None:
        self._is_due = False
        runs, number, under_way = self._inner.runs, self._started, self._under_way
        if self._to_cancel:
            self._step_soon()
            if cancel := under_way.get(self._to_cancel.pop()):
                cancel()
        elif number < len(runs) and self._window.has_room and not self._failed:
            self._step_soon()
            self._started += 1
            self._window.add(number)
            under_way[number] = self._start_run(runs[number], partial(self._ended, number))
        elif not under_way:
            self._is_due = True  # For good.
            self._done(not self._failed)
