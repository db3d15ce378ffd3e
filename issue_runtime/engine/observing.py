"""Delivery of a run's events to its observers, off the dispatch path (M3)."""

from __future__ import annotations

import logging
from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, cast

from issue_runtime.api.events import (
    EffectChanged,
    EffectState,
    Event,
    Observer,
    OpIssued,
    OpSettled,
    RunEnded,
)
from issue_runtime.drivers.jobs import Alarm, Interruptible, Routine
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import Entry, EntryState

if TYPE_CHECKING:
    from issue_runtime.engine.attempt import Attempt
    from issue_runtime.engine.run import LiveRun

GRACE_NS = NS_PER_SECOND

_run_ids = count(1)


@dataclass(frozen=True, slots=True)
class ObserverFailure:
    """An observer raised `error` when it was told of `event`."""

    error: BaseException
    observer: Observer
    event: Event


class Observers(Interruptible):
    """Events are noted as an input's actions are carried out, and posted when all have been."""

    def __init__(self, observers: tuple[Observer, ...]) -> None:
        super().__init__()
        for observer in observers:
            if not callable(observer):
                raise TypeError(f"an observer is a function of one event, not {observer!r}")
        self._observers = observers
        self._due: deque[Event] = deque()
        self._delivering = False
        self._run_id = next(_run_ids)
        self._noted: list[Event] = []
        self._limit: Alarm | None = None
        self._dismissed = False
        self.failures: list[ObserverFailure] = []

    def note_issue(self, run: LiveRun, attempt: Attempt, job: Routine) -> Routine:
        """Return the attempt's job, made to record how long it took to begin."""
        self._noted.append(OpIssued(run.results.labels[attempt.op], attempt.number, self._run_id))
        return job if run.host.clock.virtual else _time_launch(run, attempt.op, job)

    def note_settlement(self, run: LiveRun, op: int) -> None:
        """An op has settled, and its value has not been released yet."""
        settlement = run.results.settlement(op)
        self._noted.append(OpSettled(settlement.label, settlement, self._run_id))

    def note_effect(self, run: LiveRun, entry: Entry, state: EntryState) -> None:
        """A participant's call has ended."""
        labels, name = run.results.labels, cast(EffectState, state.name.lower())
        self._noted.append(EffectChanged(labels.key(entry), name, labels[entry.op], self._run_id))

    def note_end(self, run: LiveRun) -> None:
        """The run has ended, or is suspended."""
        run.results.labels.all()  # So that an observer may read the trace in another thread.
        self._noted.append(RunEnded(run.trace.status, run.trace, self._run_id))
        if run.cancelled:
            self.limit_wait(run)

    def post(self, run: LiveRun) -> None:
        """Deliver the noted events, starting behind the work that they led to."""
        events, self._noted = self._noted, []
        if events:
            run.start_chore(self._deliver(run, events))

    async def _deliver(self, run: LiveRun, events: list[Event]) -> None:
        self._due += events
        if self._delivering:
            return
        self._delivering = True
        while self._due:
            event = self._due.popleft()
            for observer in self._observers:
                self.owed_cancel = self._dismissed
                _, error = await run.call_user(observer, event, guard=self)
                run.driver.shelter(self)
                if error is not None:
                    self.failures.append(ObserverFailure(error, observer, event))
            if self._due:
                await run.driver.breathe()
        self._delivering = False

    def limit_wait(self, run: LiveRun) -> None:
        """A cancelled run has ended. An observer that hangs must not hold the cancellation up."""
        if self._limit is None:
            self._limit = Alarm(run.host.clock.now() + GRACE_NS, partial(self._dismiss, run))
            run.driver.arm(self._limit)

    def lift_limit(self) -> None:
        """All is delivered."""
        if self._limit is not None:
            self._limit.cancel()
            self._limit = None

    def _dismiss(self, run: LiveRun) -> None:
        """Cancel every wait of an observer from now on. Each still gets each event."""
        logging.getLogger("issue_runtime").warning("a cancelled run stopped waiting for observers")
        self._dismissed = True
        run.driver.interrupt(self)


async def _time_launch(run: LiveRun, op: int, job: Routine) -> None:
    run.host.scheduler.launched(run.spec, op, run.host.begin())
    run.host.act()
    await job
