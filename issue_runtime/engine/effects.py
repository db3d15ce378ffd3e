"""Calls of participants: prepares within an attempt, commits and compensations after it."""

from asyncio import CancelledError
from collections.abc import Awaitable
from contextvars import copy_context
from typing import Any, Final

from issue_runtime.api.contexts import EffectContext, Receipt
from issue_runtime.api.options import Uncancellable
from issue_runtime.drivers.jobs import Waits
from issue_runtime.drivers.on_loop import Wakeup, new_wakeup, wake
from issue_runtime.engine import nesting
from issue_runtime.engine.state import RunState, Slot
from issue_runtime.engine.user_code import RunJob, judge
from issue_runtime.errors import log
from issue_spec.machine import Entry, EntryState

_METHODS: Final = ("prepare", "commit", "compensate")
_HARMLESS: Final = (EntryState.PREPARE_FAILED, EntryState.COMPENSATED)


class Effect:
    """The user's side of an entry. `held` is the payload, and then what `prepare` made of it.

    The participant of an op's `undo` is that function, of which the spec asks nothing else (U1).
    """

    def __init__(self, participant: Any, payload: object) -> None:
        self.participant = participant
        self.held: Any = payload
        self.is_prepared = False
        self.receipt: Receipt[Any] | None = None
        self.wake: Wakeup | None = None  # That of work that waits for the prepare.
        self.unseen_error: BaseException | None = None  # A prepare's, until somebody is given it.
        self._ctx: EffectContext[Any] | None = None

    def arguments(self, run: RunState, entry: Entry) -> list[Any]:
        """The first two of each call."""
        if self._ctx is None:
            labels = run.results.labels
            label, key = labels.key(entry), labels.idempotency_key(entry)
            self._ctx = EffectContext(run.opts, run.signal, label, key)
        return [self._ctx, self.held]


class Commit(RunJob):
    """Commits one entry (J4)."""

    def __init__(self, run: RunState, entry: Entry) -> None:
        super().__init__(run, run.context, f"commit {run.results.labels.key(entry)}")
        self._entry = entry

    def perform(self) -> Waits:
        run, entry = self.run, self._entry
        effect: Effect = run.effects[entry]
        if self.call(effect.participant.commit, effect.arguments(run, entry)):
            yield self.wait()
        del run.jobs[entry]
        if self.error is None:
            effect.receipt = Receipt(self.value)
        else:
            run.results.errors[entry, "commit"] = self.error
        _report(run, entry, self.error is None)


class Compensation(RunJob):
    """Makes one call to compensate an entry (J5, L7, U2)."""

    def __init__(self, run: RunState, entry: Entry) -> None:
        super().__init__(run, run.context, f"compensate {run.results.labels.key(entry)}")
        self._entry = entry

    def slot(self) -> Slot | None:
        """A failed attempt is undone in its op's slot. Otherwise this has its own (U3)."""
        run, entry = self.run, self._entry
        if entry.stage == "undo":
            return Slot(run, run.spec, entry.op)
        return None if entry.compensation is None else Slot(run, *entry.compensation)

    def perform(self) -> Waits:
        run, entry = self.run, self._entry
        nesting.enter(self)
        effect: Effect = run.effects[entry]
        function, args = effect.participant, effect.arguments(run, entry)
        late_values: list[object] = []
        if not entry.is_undo:
            function, args = function.compensate, [*args, effect.receipt]
        elif isinstance(function, Uncancellable):  # U2: returning is success, even after a timeout.
            function, args = function.perform, [late_values.append, *args]
        if self.call(function, args):
            yield self.wait(can_be_interrupted=True)
            run.driver.shield(self)
        del run.jobs[entry]
        if self.error is None or late_values:
            del run.effects[entry]
            run.results.errors.pop((entry, "compensate"), None)
            _report(run, entry, True)
        else:
            self._fail(self.error)

    def _fail(self, error: BaseException) -> None:
        run, entry, undo = self.run, self._entry, self.run.options.undo
        key = run.results.labels.key(entry)
        if undo is not None and entry.has_timed_out:
            late = TimeoutError(f"undoing {key!r} took over {undo.timeout} s")
            late.__cause__, error = error, late
        log.debug("undoing %r raised %r", key, error)
        run.results.errors[entry, "compensate"] = error
        retryable, draw = judge(run, None if undo is None else undo.retry, error)
        _report(run, entry, False, retryable, draw)


def _report(
    run: RunState,
    entry: Entry,
    ok: bool,
    retryable: bool = False,
    draw: float = 0.0,
    by_stop: bool = False,
) -> None:
    run.catch_up()
    dispatcher = run.dispatcher
    dispatcher.scheduler.called(run.spec, entry, dispatcher.begin(), ok, retryable, draw, by_stop)
    dispatcher.act()


class Requests:
    """One attempt's requests. `to_prepare` is the entry that the spec wants prepared now.

    The attempt's own job prepares them when its work or a hook has returned. Those that the work
    waits for are prepared *aside*, in another job, so that cancelling the work spares them (L7).
    """

    def __init__(self, run: RunState, op: int) -> None:
        self._run = run
        self._op = op
        self.to_prepare: Entry | None = None
        self._untold: list[Effect] = []  # Work in a thread may add, but not tell the spec.
        self._has_waiting = False
        self._after_aside: list[Wakeup] = []  # It is empty unless a job is preparing aside.
        self._failed: Entry | None = None

    def add(self, participant: Any, payload: object) -> Effect:
        """Take a request."""
        if missing := [name for name in _METHODS if not callable(getattr(participant, name, None))]:
            raise TypeError(f"{participant!r} is no participant; give it {', '.join(missing)}")
        effect = Effect(participant, payload)
        self._untold.append(effect)
        return effect

    def tell_spec(self) -> None:
        """Enter the requests so far."""
        run, untold = self._run, self._untold[:]
        del self._untold[: len(untold)]
        for effect in untold:
            run.add_effect(run.dispatcher.scheduler.request(run.spec, self._op), effect)
            self._has_waiting = True

    def prepare_aside(self, effect: Effect) -> Awaitable[object]:
        """Return the wait for the end of this effect's prepare."""
        self.tell_spec()
        if not self._after_aside:
            self._run.driver.start(_PreparingAside(self))
        effect.wake, waiting = new_wakeup(self._run.driver)
        self._after_aside.append(effect.wake)
        return waiting

    def result(self, effect: Effect) -> Any:
        """What that prepare gave. It raises if that failed, or was never made."""
        if effect.is_prepared:
            return effect.held
        if (error := self._take_error()) is not None:
            raise error
        self._run.signal.raise_if_aborted()
        raise CancelledError("the attempt has failed already")

    def prepare_all(self, job: RunJob) -> Waits:
        """J2: the work or a hook has ended with `job.error`, which a failed prepare may become."""
        run, error = self._run, job.error
        self.tell_spec()
        if error is not None:
            run.dispatcher.scheduler.drop_requests(run.spec, self._op)
        while self._after_aside:  # A cancellation here was meant for the work, or will end both.
            wakeup, waiting = new_wakeup(run.driver)
            self._after_aside.append(wakeup)
            yield run.driver.wait(waiting)
        if self._has_waiting:
            yield from self._prepare_as_asked(job)
        job.error = self._take_error() if error is None else error

    def _prepare_as_asked(self, job: RunJob) -> Waits:
        run, dispatcher = self._run, self._run.dispatcher
        run.catch_up()
        dispatcher.scheduler.prepare(run.spec, self._op, dispatcher.begin())
        dispatcher.act()
        while (entry := self.to_prepare) is not None:
            effect: Effect = run.effects[entry]
            if job.call(effect.participant.prepare, effect.arguments(run, entry)):
                yield job.wait()
            effect.held, effect.is_prepared, error = job.value, job.error is None, job.error
            by_stop = False
            if error is not None:
                run.catch_up()
                by_stop = run.is_abort_reason(error)
                self._failed, run.results.errors[entry, "prepare"] = entry, error
                effect.unseen_error = None if by_stop else error
            elif run.spec.ledgers[self._op].waiting and run.driver.owes_turn():
                yield run.driver.give_turn()
            _report(run, entry, error is None, by_stop=by_stop)
            wake(effect.wake)
        self._has_waiting = False

    def _take_error(self) -> BaseException | None:
        """That of the prepare that failed, if one did, to be given to the work or the attempt."""
        if self._failed is None:
            return None
        self._run.effects[self._failed].unseen_error = None
        return self._run.results.errors[self._failed, "prepare"]


class _PreparingAside(RunJob):
    def __init__(self, requests: Requests) -> None:
        run = requests._run
        super().__init__(run, copy_context(), f"prepare {run.results.labels[requests._op]}")
        self._requests = requests

    def perform(self) -> Waits:
        yield from self._requests._prepare_as_asked(self)
        for wakeup in self._requests._after_aside:
            wake(wakeup)
        self._requests._after_aside.clear()


def not_undone(run: RunState) -> list[Entry]:
    """The entries that were prepared, or are being, and have not been compensated."""
    prepared = [entry for entry, stage in list(run.spec.calls) if stage == "prepare"]
    return [entry for entry in prepared if entry.state not in _HARMLESS]


def log_unseen_errors(run: RunState) -> None:
    """J2: log each prepare that raised after its work had ended otherwise, and is no failure."""
    reported = {failure.entry for failure in run.spec.failures}
    for entry, effect in run.effects.items():
        error, effect.unseen_error = effect.unseen_error, None
        if error is not None and entry not in reported:
            words = "the prepare of %r raised after its op's work had ended, and may be half done"
            log.error(words, run.results.labels.key(entry), exc_info=error)
