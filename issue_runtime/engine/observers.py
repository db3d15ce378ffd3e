"""Delivery of a run's events to its observers, off the dispatch path (M3)."""

import logging
from collections import deque
from functools import partial
from itertools import count
from typing import Any, cast

from issue_runtime.api.events import (
    EffectChanged,
    EffectState,
    Event,
    Observer,
    ObserverFailure,
    OpIssued,
    OpQueued,
    OpSettled,
    RunEnded,
)
from issue_runtime.drivers.jobs import Alarm, Interruptible
from issue_runtime.engine.state import RunState
from issue_runtime.engine.user_code import call_user
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import Entry, EntryState

GRACE_NS = NS_PER_SECOND

_run_ids = count(1)

Due = tuple[Event, tuple[Observer, ...]]


class Observers:
    """Events are noted as an input's actions are carried out, and posted when all have been.

    Those of a port hear of the ops on it, and of the end of each run that uses it.
    """

    def __init__(self, of_run: tuple[Observer, ...], run: RunState) -> None:
        self._guard = Interruptible()
        self._of_process = everywhere
        self._of_run = of_run
        self._of_ports = {port: at.observers for port, at in run.bindings.items() if at.observers}
        self._due: deque[Due] = deque()
        self._is_delivering = False
        self._run_id = next(_run_ids)
        self._noted: list[Due] = []
        self._limit: Alarm | None = None
        self._is_dismissed = False
        self.failures: list[ObserverFailure] = []

    def note_queued(self, run: RunState, op: int) -> None:
        """An op has to wait."""
        label, attempt = run.results.labels[op], run.spec.attempt(op)
        self._note(run, op, OpQueued(label, attempt, self._run_id, **_shared_fields(run, op)))

    def note_issue(self, run: RunState, op: int) -> None:
        """An attempt has begun."""
        spec, label = run.spec, run.results.labels[op]
        waited = (spec.issued_at[op] - spec.queued_at[op]) / NS_PER_SECOND
        event = OpIssued(
            label, spec.attempt(op), self._run_id, waited=waited, **_shared_fields(run, op)
        )
        self._note(run, op, event)

    def note_settlement(self, run: RunState, op: int) -> None:
        """An op has settled, and its value has not been released yet."""
        labels, settlement = run.results.labels, run.results.settlement(op)
        names = tuple([labels[dep] for dep in run.spec.deps_of(op)])
        event = OpSettled(
            labels[op], settlement, self._run_id, deps=names, **_shared_fields(run, op)
        )
        self._note(run, op, event)

    def note_effect(self, run: RunState, entry: Entry, state: EntryState) -> None:
        """A participant's call has ended."""
        labels, name, op = run.results.labels, cast(EffectState, state.name.lower()), entry.op
        shared = _shared_fields(run, op)
        shared["run_key"] = shared.pop("key")
        self._note(
            run, op, EffectChanged(labels.key(entry), name, labels[op], self._run_id, **shared)
        )

    def note_end(self, run: RunState, trace: Trace) -> None:
        """The run has ended, or is suspended."""
        run.results.labels.all()  # So that an observer may read the trace in another thread.
        time = run.dispatcher.clock.wall_time()
        self._note(
            run, None, RunEnded(trace.status, trace, self._run_id, key=run.spec.key, time=time)
        )
        if run.is_cancelled:
            self.limit_wait(run)

    def _note(self, run: RunState, op: int | None, event: Event) -> None:
        # Those of one run may have been written for just the other four kinds of event.
        observers = (() if type(event) is OpQueued else self._of_run) + self._of_process
        if self._of_ports:
            for port in self._of_ports if op is None else run.spec.ports_of(op):
                observers += tuple([o for o in self._of_ports.get(port, ()) if o not in observers])
        if observers:
            self._noted.append((event, observers))

    def post(self, run: RunState) -> None:
        """Deliver the noted events, starting behind the work that they led to."""
        events, self._noted = self._noted, []
        if events:
            run.start_in_background(partial(self._deliver, run, events))

    async def _deliver(self, run: RunState, events: list[Due]) -> None:
        self._due += events
        if self._is_delivering:
            return
        self._is_delivering = True
        while self._due:
            event, observers = self._due.popleft()
            for observer in observers:
                self._guard.owed_cancel = self._is_dismissed
                _, error = await call_user(run, observer, event, guard=self._guard)
                run.driver.shield(self._guard)
                if error is not None:
                    self.failures.append(ObserverFailure(error, observer, event))
            if self._due:
                await run.driver.checkpoint()
        self._is_delivering = False

    def limit_wait(self, run: RunState) -> None:
        """A cancelled run has ended. An observer that hangs must not hold the cancellation up."""
        if self._limit is None:
            self._limit = Alarm(run.dispatcher.clock.now() + GRACE_NS, partial(self._dismiss, run))
            run.driver.arm(self._limit)

    def lift_limit(self) -> None:
        """All is delivered."""
        if self._limit is not None:
            self._limit.cancel()
            self._limit = None

    def _dismiss(self, run: RunState) -> None:
        """Cancel every wait of an observer from now on. Each still gets each event."""
        logging.getLogger("issue_runtime").warning("a cancelled run stopped waiting for observers")
        self._is_dismissed = True
        run.driver.interrupt(self._guard)


def _shared_fields(run: RunState, op: int) -> dict[str, Any]:
    time = run.dispatcher.clock.wall_time()
    return {"port": run.spec.ports[op].name, "key": run.spec.key, "time": time}


# Those of the whole process. Replaced, never changed, so that any thread may read it.
everywhere: tuple[Observer, ...] = ()
