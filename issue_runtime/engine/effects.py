"""Calls of participants: prepares within an attempt, commits and compensations after it."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from collections import deque
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import anyio

from issue_runtime.api.contexts import EffectContext, Participant, Receipt
from issue_runtime.drivers.on_trio import defers_ctrl_c
from issue_runtime.engine.nesting import enclosing_op
from issue_spec.machine import Entry, EntryState, Phase

if TYPE_CHECKING:
    from issue_runtime.engine.run import LiveRun

_METHODS = ("prepare", "commit", "compensate")
_HARMLESS = (EntryState.PREPARE_FAILED, EntryState.COMPENSATED)


class Effect:
    """The user's side of an entry. `held` is the payload, and then what `prepare` made of it."""

    __slots__ = ("held", "participant", "prepared", "receipt")

    def __init__(self, participant: Participant, payload: object) -> None:
        self.participant = participant
        self.held: Any = payload
        self.prepared = False
        self.receipt: Receipt[Any] | None = None


async def commit(run: LiveRun, entry: Entry) -> None:
    """A job that commits one entry (J4)."""
    effect = run.effects[entry]
    ok, value = await _call(run, entry, "commit", effect.held)
    effect.receipt = Receipt(value) if ok else None
    run.report_call(entry, ok)


async def compensate(run: LiveRun, entry: Entry) -> None:
    """A job that compensates one entry (J5, L7)."""
    effect = run.effects[entry]
    if entry.stage == "undo":  # That is done in the op's slot, so L9 applies.
        enclosing_op.set((run.weak, entry.op))
    ok, _ = await _call(run, entry, "compensate", effect.held, effect.receipt)
    del run.effects[entry]
    run.report_call(entry, ok)


async def _call(run: LiveRun, entry: Entry, method: str, *arguments: object) -> tuple[bool, Any]:
    ctx = EffectContext(run.opts, run.signal, run.results.labels.key(entry))
    call = getattr(run.effects[entry].participant, method)
    value, error = await run.call_user(call, ctx, *arguments)
    if error is not None:
        run.results.errors[entry, method] = error
    return error is None, value


class Requests:
    """One attempt's requests. `error` is that of the prepare that failed, if one did."""

    __slots__ = ("_aside", "_op", "_run", "_untold", "_waiting", "dropped", "error")

    def __init__(self, run: LiveRun, op: int) -> None:
        self._run = run
        self._op = op
        self._untold: deque[Effect] = deque()  # Work in a thread may add, but not tell the spec.
        self._waiting: dict[Effect, anyio.Event] = {}
        self._aside: anyio.Event | None = None
        self.dropped = False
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
            run.effects[run.host.scheduler.request(run.spec, self._op)] = self._untold.popleft()

    @defers_ctrl_c
    async def prepare_now(self, participant: Participant, payload: object) -> Any:
        """L7. The prepare is a job aside, so that cancelling the work cannot cut it short."""
        effect, run = self.add(participant, payload), self._run
        self.tell_spec()
        done = self._waiting[effect] = anyio.Event()
        if self._aside is None:
            self._aside = anyio.Event()
            run.start_now((copy_context(), self._prepare_aside(self._aside)))
        await done.wait()
        if effect.prepared:
            return effect.held
        if self.error is not None:
            raise self.error
        run.signal.raise_if_aborted()
        raise CancelledError("the attempt has failed already")

    async def _prepare_aside(self, ended: anyio.Event) -> None:
        await self._prepare_told()
        self._aside = None
        ended.set()
        while self._waiting:
            self._waiting.popitem()[1].set()

    async def prepare_all(self) -> None:
        """J2: wait for any prepare aside, then prepare the rest, unless they are `dropped`."""
        while self._aside is not None:
            with suppress(CancelledError):  # Meant for the work, or a shutdown that ends both.
                await self._aside.wait()
        self.tell_spec()
        await self._prepare_told()

    async def _prepare_told(self) -> None:
        run, host = self._run, self._run.host
        while not self.dropped:
            host.read_inbox()
            entry = host.scheduler.next_prepare(run.spec, self._op, host.begin())
            host.act()
            if entry is None:
                return
            effect = run.effects[entry]
            effect.prepared, effect.held = await _call(run, entry, "prepare", effect.held)
            if not effect.prepared:
                self.error = run.results.errors.pop((entry, "prepare"))
            host.scheduler.called(run.spec, entry, host.begin(), effect.prepared)
            host.act()
            if effect in self._waiting:
                self._waiting.pop(effect).set()
            if run.spec.ledgers[self._op].waiting:
                await run.driver.breathe()


def log_left_undone(run: LiveRun, why: str) -> None:
    """M6: log the entries that were prepared, and that the run has not seen to their end."""
    if run.spec.phase is Phase.ENDED and run.spec.status == "succeeded":
        return
    for entry, stage in list(run.spec.calls):
        if stage == "prepare" and entry.state not in _HARMLESS:
            logging.getLogger("issue_runtime").error(
                "effect %r was left undone, and no outcome can report it: %s",
                run.results.labels.key(entry),
                why,
                exc_info=run.results.errors.get((entry, "compensate")),
            )
