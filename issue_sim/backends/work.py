"""Scripted work, which stands for the user's code on both back ends: it takes time, and ends."""

from collections.abc import Callable, Sequence
from functools import partial

from issue_sim.backends.slowdown import SlowedWork
from issue_sim.backends.timers import CANCELLED, INNER, REST, Cancel, Timers
from issue_sim.model.script import InnerRuns, RunScript, Try

# Start a run inside the work, and return what cancels it. The callback hears if it succeeded.
StartRun = Callable[[RunScript, Callable[[bool], object]], Cancel]


def batch_try(tries: Sequence[Try]) -> Try:
    """The work of a batch whose ops have these tries. Each op then fails, or not, by its own."""
    duration_ns = tries[0].duration_ns + sum(each.item_ns for each in tries)
    return tries[0]._replace(duration_ns=duration_ns, fails=False)


class Performance:
    """One try, or one call of a participant. It always ends in a timer of its own.

    `done` is then called, and `failed` and `cancelled` say how it went.
    """

    __slots__ = ("_done", "_stop", "_timers", "cancelled", "failed", "this")

    def __init__(
        self,
        timers: Timers,
        this: Try,
        done: Callable[[], object],
        slowed: SlowedWork | None = None,
        slots: int = 1,
        start_run: StartRun | None = None,
    ) -> None:
        self.this = this
        self.failed = this.fails
        self.cancelled = False
        self._timers = timers
        self._done = done
        then: Callable[[], object] = self._end
        if this.inner and start_run and not this.fails:
            then = partial(self._begin_turns, this.inner, start_run)
        self._stop: Cancel | _Turns | None = (
            slowed.begin(this.duration_ns, slots, then)
            if slowed
            else timers.call_after(REST, this.duration_ns, then)
        )

    def cancel(self) -> None:
        """End at once or, if there are runs inside, as soon as those have been cancelled."""
        if self.cancelled or self._stop is None:
            return
        self.cancelled = self.failed = True
        if isinstance(self._stop, _Turns):
            self._timers.call_after(CANCELLED, 0, self._stop.cancel)
        else:
            self._stop()
            self._timers.call_after(CANCELLED, 0, self._end)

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
        self._failed |= not (succeeded or self._inner.tolerant)
        self._step_soon()

    def _step_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._timers.call_after(INNER, 0, self._step)

    def _step(self) -> None:
        self._is_due = False
        runs, window, ordered, _ = self._inner
        number, under_way = self._started, self._under_way
        in_window = number - next(iter(under_way), number) if ordered else len(under_way)
        if self._to_cancel:
            self._step_soon()
            if cancel := under_way.get(self._to_cancel.pop()):
                cancel()
        elif number < len(runs) and in_window < window and not self._failed:
            self._step_soon()
            self._started += 1
            under_way[number] = self._start_run(runs[number], partial(self._ended, number))
        elif not under_way:
            self._is_due = True  # For good.
            self._done(not self._failed)
