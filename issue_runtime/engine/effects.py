"""Calls of participants: prepares within an attempt, commits and compensations after it."""

import logging
from asyncio import CancelledError
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import ref

import anyio

from issue_runtime.api.contexts import EffectContext, Participant, Receipt
from issue_runtime.api.uncancellable import Uncancellable
from issue_runtime.drivers.jobs import Call, Interruptible
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_runtime.engine.cancellation import catch_up
from issue_runtime.engine.nesting import enclosing_op
from issue_runtime.engine.state import Enclosing, RunState
from issue_runtime.engine.user_code import call_user
from issue_spec.machine import Entry, EntryState, Phase

_METHODS = ("prepare", "commit", "compensate")
_HARMLESS = (EntryState.PREPARE_FAILED, EntryState.COMPENSATED)


class Effect:
    """The user's side of an entry. `held` is the payload, and then what `prepare` made of it."""

    __slots__ = ("held", "participant", "prepared", "receipt")

    def __init__(self, participant: Any, payload: object) -> None:
        self.participant = participant
        self.held: Any = payload
        self.prepared = False
        self.receipt: Receipt[Any] | None = None


class UndoFunction:
    """An op's `undo` as a participant, of which the spec asks nothing else (U1)."""

    def __init__(self, undo: Callable[..., object]) -> None:
        self._undo = undo

    def compensate(self, ctx: EffectContext[Any], value: object, receipt: object) -> object:
        """See `Participant`."""
        if isinstance(self._undo, Uncancellable):
            return _undo_to_its_end(self._undo, ctx, value)
        return self._undo(ctx, value)


async def _undo_to_its_end(undo: Uncancellable, ctx: EffectContext[Any], value: object) -> None:
    """U2: a blocking call that returns has succeeded, even after its timeout."""
    returned: list[object] = []
    try:
        await undo.perform(returned.append, ctx, value)
    except anyio.get_cancelled_exc_class():
        if not returned:
            raise


async def commit(run: RunState, entry: Entry) -> None:
    """A job that commits one entry (J4)."""
    effect = run.effects[entry]
    value, error = await _call(run, entry, "commit", effect.held)
    if error is None:
        effect.receipt = Receipt(value)
    else:
        run.results.errors[entry, "commit"] = error
    _report(run, entry, error is None)


async def compensate(run: RunState, entry: Entry) -> None:
    """A job that makes one call to compensate an entry (J5, L7, U2)."""
    effect, undo = run.effects[entry], run.options.undo
    if entry.stage == "undo":  # That is done in the op's slot, so L9 applies.
        enclosing_op.set((run.weak, entry.op))
    else:  # It has a slot of its own under U3, and no outer run's deadline may cut it short (B6).
        assert entry.compensation is not None
        enclosing = Enclosing(run, *entry.compensation)
        enclosing_op.set(ref(enclosing))
    guard = run.guards[entry]
    _, error = await _call(run, entry, "compensate", effect.held, effect.receipt, guard=guard)
    run.driver.shield(guard)
    del run.guards[entry]
    if error is None:
        del run.effects[entry]
        run.results.errors.pop((entry, "compensate"), None)
        _report(run, entry, True)
        return
    if undo is not None and entry.has_timed_out:
        late = TimeoutError(f"undoing {run.results.labels.key(entry)!r} took over {undo.timeout} s")
        late.__cause__, error = error, late
    run.results.errors[entry, "compensate"] = error
    if undo is None or undo.retry is None:
        _report(run, entry, False)
    else:
        _report(run, entry, False, *undo.retry._judge(error, run.dispatcher.clock))


async def _call(
    run: RunState, entry: Entry, method: str, *arguments: object, guard: Interruptible | None = None
) -> tuple[Any, BaseException | None]:
    labels = run.results.labels
    ctx = EffectContext(run.opts, run.signal, labels.key(entry), labels.idempotency_key(entry))
    call = getattr(run.effects[entry].participant, method)
    return await call_user(run, call, ctx, *arguments, guard=guard)


def _report(run: RunState, entry: Entry, ok: bool, retry: bool = False, draw: float = 0.0) -> None:
    catch_up(run)
    dispatcher = run.dispatcher
    dispatcher.scheduler.called(run.spec, entry, dispatcher.begin(), ok, retry, draw)
    dispatcher.act()


class Requests:
    """One attempt's requests. `error` is that of the prepare that failed, if one did."""

    __slots__ = ("_aside", "_op", "_run", "_untold", "_waiting", "error")

    def __init__(self, run: RunState, op: int) -> None:
        self._run = run
        self._op = op
        self._untold: deque[Effect] = deque()  # Work in a thread may add, but not tell the spec.
        self._waiting: dict[Effect, anyio.Event] = {}
        self._aside: anyio.Event | None = None
        self.error: BaseException | None = None

    def add(self, participant: Participant, payload: object) -> Effect:
        """Take a request."""
        if missing := [name for name in _METHODS if not callable(getattr(participant, name, None))]:
            raise TypeError(f"{participant!r} is no participant; give it {', '.join(missing)}")
        effect = Effect(participant, payload)
        self._untold.append(effect)
        return effect

    def tell_spec(self) -> None:
        """Enter the requests so far."""
        run = self._run
        while self._untold:
            entry = run.dispatcher.scheduler.request(run.spec, self._op)
            run.effects[entry] = self._untold.popleft()

    @defers_ctrl_c
    async def prepare_now(self, participant: Participant, payload: object) -> Any:
        """L7. The prepare is a job aside, so that cancelling the work cannot cut it short."""
        effect, run = self.add(participant, payload), self._run
        self.tell_spec()
        done = self._waiting[effect] = anyio.Event()
        if self._aside is None:
            self._aside = anyio.Event()
            name = f"prepare {run.results.labels[self._op]}"
            run.driver.start(Call(copy_context(), name, partial(self._prepare_aside, self._aside)))
        await done.wait()
        if effect.prepared:
            return effect.held
        if self.error is not None:
            raise self.error
        run.signal.raise_if_aborted()
        raise CancelledError("the attempt has failed already")

    async def _prepare_aside(self, ended: anyio.Event) -> None:
        await self._prepare_as_asked()
        self._aside = None
        ended.set()
        while self._waiting:
            self._waiting.popitem()[1].set()

    async def prepare_all(self, error: BaseException | None) -> BaseException | None:
        """J2: the work or a hook has ended, with or without `error`. Return the attempt's error."""
        self.tell_spec()
        if error is not None:
            self._run.dispatcher.scheduler.drop_requests(self._run.spec, self._op)
        while self._aside is not None:
            with suppress(CancelledError):  # Meant for the work, or a shutdown that ends both.
                await self._aside.wait()
        await self._prepare_as_asked()
        return self.error if error is None else error

    async def _prepare_as_asked(self) -> None:
        run, dispatcher = self._run, self._run.dispatcher
        catch_up(run)
        dispatcher.scheduler.prepare(run.spec, self._op, dispatcher.begin())
        dispatcher.act()
        while (entry := run.to_prepare.pop(self._op, None)) is not None:
            effect = run.effects[entry]
            effect.held, error = await _call(run, entry, "prepare", effect.held)
            effect.prepared = error is None
            if error is not None:
                self.error = error
            elif run.spec.ledgers[self._op].waiting:
                await run.driver.checkpoint()
            _report(run, entry, error is None)
            if effect in self._waiting:
                self._waiting.pop(effect).set()


def not_undone(run: RunState) -> list[Entry]:
    """The entries that were prepared, or are being, and have not been compensated."""
    prepared = [entry for entry, stage in list(run.spec.calls) if stage == "prepare"]
    return [entry for entry in prepared if entry.state not in _HARMLESS]


def log_left_undone(run: RunState, why: str) -> None:
    """M6: log the entries that the run has not seen to their end."""
    if run.spec.phase is Phase.ENDED and run.spec.status == "succeeded" and not run.is_cancelled:
        return
    for entry in not_undone(run):
        logging.getLogger("issue_runtime").error(
            "effect %r was left undone, and no outcome can report it: %s",
            run.results.labels.key(entry),
            why,
            exc_info=run.results.errors.get((entry, "compensate")),
        )
