"""Delivery of a run's events to its observers, behind the work that they led to (M3)."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Final

from issue_runtime.api import events
from issue_runtime.api.events import BuiltInObserver, Observer, ObserverFailure
from issue_runtime.drivers.jobs import Alarm, Waits
from issue_runtime.engine.state import RunState
from issue_runtime.engine.user_code import RunJob, caught
from issue_runtime.errors import log
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import Entry, EntryState, Port

GRACE_NS: Final = NS_PER_SECOND  # How long a cancelled run waits for its observers.
MOST_CALLS_WITHOUT_TASK: Final = 16
MOST_FAILURES_LOGGED: Final = 3

_run_ids: Final = count(1)
_new: Final[Any] = object.__new__
_set: Final[Any] = object.__setattr__

everywhere: Final[dict[object, Observer]] = {}  # Those of the whole process.


class _Entering:
    """No event, but wanted like one: the call of a `BuiltInObserver`'s `enter`."""


class _Listener:
    """An observer, the classes of event that it wants, and any one port that it watches."""

    def __init__(self, observer: Any, port: Port | None, wants: tuple[type, ...]) -> None:
        self.observer, self.port, self.wants = observer, port, wants
        if isinstance(observer, BuiltInObserver):
            has_enter = type(observer).enter is not BuiltInObserver.enter
            self.wants = (*observer.wants, _Entering) if has_enter else observer.wants


# A run's own observers may have been written for just these.
_USUAL: Final = (events.OpIssued, events.OpSettled, events.EffectChanged, events.RunEnded)
_ALL: Final = (*_USUAL, events.OpQueued)


def observers_of(run: RunState) -> "Observers | None":
    """Those of the run, the process and the run's ports, unless there is none."""
    listeners = [_Listener(observer, None, _USUAL) for observer in run.options.observers]
    if everywhere:  # Copied, since any thread may change it.
        listeners += [_Listener(observer, None, _ALL) for observer in everywhere.copy().values()]
    for binding in run.bindings:
        if binding.observers:
            for observer in binding.observers.copy().values():
                listeners.append(_Listener(observer, binding.spec, _ALL))
    return Observers(listeners) if listeners else None


class Observers:
    """Events are noted as an input's actions are carried out, and posted when all have been.

    Those of a port hear of the ops on it, and of the end of each run that uses it. An event is
    built only if somebody wants it. Methods are given the run, as keeping it would make a cycle.
    """

    def __init__(self, listeners: list[_Listener]) -> None:
        self._listeners = listeners
        self.wants = {kind for listener in listeners for kind in listener.wants}
        self._run_id: int = next(_run_ids)
        self._noted: list[tuple[Any, Observer]] = []
        self.delivery: _Delivery | None = None  # The one that has a task.
        self._limit: Alarm | None = None
        self.is_dismissed = False
        self.failures: list[ObserverFailure] = []

    def note(self, run: RunState, op: int, kind: type) -> None:
        """An op has to wait, is issued, or has settled and not yet released any value."""
        if audience := self._audience(run, op, kind):
            self._note(run, self._of_op(run, op, kind), audience)

    def enter(self, run: RunState, op: int) -> list[Callable[[], object]]:
        """The attempt begins in the present context. Return what would restore that."""
        exits: list[Callable[[], object]] = []
        for observer in self._audience(run, op, _Entering):
            event = self._of_op(run, op, events.OpIssued)
            try:
                if (leave := observer.enter(event)) is not None:
                    exits.append(leave)
            except BaseException as error:
                self.failures.append(ObserverFailure(caught(run, error), observer, event))
        return exits

    def note_effect(self, run: RunState, entry: Entry, state: EntryState) -> None:
        """A participant's call has ended."""
        if audience := self._audience(run, entry.op, events.EffectChanged):
            event = self._of_op(run, entry.op, events.EffectChanged)
            key = run.results.labels.key(entry)
            vars(event).update(key=key, run_key=run.spec.key, state=state.name.lower())
            self._note(run, event, audience)

    def note_end(self, run: RunState, trace: Trace) -> None:
        """The run has ended, or is suspended."""
        run.results.labels.all()  # So that an observer may read the trace in another thread.
        event = self._event(run, events.RunEnded, {"status": trace.status, "trace": trace})
        self._note(run, event, self._audience(run, None, events.RunEnded))

    def _of_op(self, run: RunState, op: int, kind: type) -> Any:
        spec, labels = run.spec, run.results.labels
        fields: dict[str, Any] = {"label": labels[op], "port": spec.ports[op].name}
        if kind is events.OpSettled:
            fields["settlement"] = run.results.settlement(op)
            fields["deps"] = tuple([labels[dep] for dep in spec.deps_of(op)])
        elif kind is not events.EffectChanged:
            fields["attempt"] = spec.attempt(op)
        if kind is events.OpIssued:
            fields["waited"] = (spec.issued_at[op] - spec.queued_at[op]) / NS_PER_SECOND
        return self._event(run, kind, fields)

    def _event(self, run: RunState, kind: type, fields: dict[str, Any]) -> Any:
        fields["run_id"], fields["key"] = self._run_id, run.spec.key
        fields["time"] = run.dispatcher.clock.wall_time()
        event = _new(kind)  # The `__init__` of a frozen dataclass would take three times as long.
        _set(event, "__dict__", fields)
        return event

    def _audience(self, run: RunState, op: int | None, kind: type) -> list[Any]:
        """Who wants this news of the op, or else of the run."""
        audience: list[Any] = []
        for listener in self._listeners if kind in self.wants else []:
            port, observer = listener.port, listener.observer
            if kind in listener.wants and (
                port is None
                or (observer not in audience and (op is None or port in run.spec.ports_of(op)))
            ):
                audience.append(observer)
        return audience

    def _note(self, run: RunState, event: Any, audience: list[Any]) -> None:
        for observer in audience:
            self._noted.append((event, observer))
        run.dispatcher.follow_up(run)

    def post(self, run: RunState) -> None:
        """Deliver the noted events, starting behind the work that they led to."""
        if self._noted:
            noted, self._noted = self._noted, []
            run.call_soon(partial(self._deliver, run, noted))

    def _deliver(self, run: RunState, noted: list[tuple[Any, Observer]]) -> None:
        if self.delivery is not None:
            self.delivery.due.extend(noted)
            return
        delivery = _Delivery(run, self, noted)
        if delivery.context.run(delivery.needs_task):
            self.delivery = delivery
            run.background_jobs += 1
            run.driver.start(delivery)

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
        log.warning("a cancelled run stopped waiting for observers")
        self.is_dismissed = True
        if self.delivery is not None:
            run.driver.interrupt(self.delivery)

    def log_failures(self) -> None:
        """No outcome will carry them."""
        failures, self.failures = self.failures, []
        errors = [failure for failure in failures if isinstance(failure.error, Exception)]
        for failure in errors[:MOST_FAILURES_LOGGED]:
            words = "an observer raised at %r, and no outcome can report it"
            log.error(words, type(failure.event).__name__, exc_info=failure.error)


class _Delivery(RunJob):
    """Makes the calls that are `due`, in turn. A call stays first in line until it has ended."""

    def __init__(self, run: RunState, of: Observers, due: list[tuple[Any, Observer]]) -> None:
        super().__init__(run, run.context.copy(), "issue")
        self.due = deque(due)
        self._of = of
        self._is_waiting = False

    def needs_task(self) -> bool:
        """Make a few calls, until one has to be awaited. Return whether any is left."""
        for _ in range(min(len(self.due), MOST_CALLS_WITHOUT_TASK)):
            event, observer = self.due[0]
            self._is_waiting = self.call(observer, [event])
            if self._is_waiting:
                break
            self._end_call()
        return bool(self.due)

    def _end_call(self) -> None:
        event, observer = self.due.popleft()
        if self.error is not None:
            self._of.failures.append(ObserverFailure(self.error, observer, event))

    def perform(self) -> Waits:
        while self.due:
            if self._is_waiting or self.call(self.due[0][1], [self.due[0][0]]):
                self._is_waiting, self.is_cancel_due = False, self._of.is_dismissed
                yield self.wait(can_be_interrupted=True)
                self.run.driver.shield(self)
            self._end_call()
            if self.run.driver.owes_turn():
                yield self.run.driver.give_turn()
        self._of.delivery = None
        self.run.end_background_job()
