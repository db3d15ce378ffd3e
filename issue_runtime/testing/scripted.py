"""What a program needs to play scripted work on the runtime, in the spec's own terms.

The simulator's rehearsal uses this beside the public names, and nothing else of the runtime. It
has what a script can say and a user cannot: a fan-out or a batched op with given items, the chance
that decides each retry, ports of size 0, timers with a rank, and a faster real clock.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol

from issue_runtime.api.contexts import Context, EffectContext
from issue_runtime.api.nodes import NO_OPTIONS, Node, Options
from issue_runtime.api.options import Batch, Retry, Undo
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.dispatch.dispatcher import current_dispatcher
from issue_runtime.drivers.loops import Clock
from issue_runtime.ops import Op
from issue_runtime.ports import Port
from issue_runtime.testing.virtual_loop import Ready, Select, SteeredLoop
from issue_spec import machine
from issue_spec.limits import NS_PER_SECOND, PLAIN, Spend, Terms, UndoPolicy

_VERDICT = "_scripted_verdict"


class HastenedLoop(SteeredLoop):
    """A loop on the real clock, which it reads from 0 and `speed` times faster."""

    def __init__(self, speed: float) -> None:
        self._speed, self._began_ns = speed, time.monotonic_ns()
        self.issue_clock = Clock(lambda: self.now_ns, source=object(), virtual=False)
        super().__init__()

    @property
    def now_ns(self) -> int:
        return int((time.monotonic_ns() - self._began_ns) * self._speed)

    def time(self) -> float:
        return self.now_ns / NS_PER_SECOND

    def take_turn(self, select: Select, timeout: float | None) -> Ready:
        return select(timeout and timeout / self._speed)

    def call_after_ns(self, delay_ns: int, rank: int, call: Callable[[], object]) -> asyncio.Handle:
        """As that of a `VirtualLoop`, but real timers have no ties to rank."""
        return self.call_later(delay_ns / NS_PER_SECOND, call)


class Item(Protocol):
    """The script of one op, or of one child of a fan-out. Its terms say which parts are read."""

    spend: Spend
    slots: int
    wanted: bool


class Calls(NamedTuple):
    """What stands for the user's functions. Each is given items, but `undo` the work's value."""

    work: Callable[[Context[None], Any], Awaitable[object]]
    batch: Callable[[Context[None], list[Any]], Awaitable[list[Any]]]
    undo: Callable[[EffectContext[None], Any], Awaitable[object]]


def op(
    calls: Calls,
    items: Sequence[Item],
    deps: Sequence[Op[Any, Any]],
    ports: Sequence[Port],
    terms: Terms,
) -> Op[Any, Any]:
    """An op with one item, or a fan-out with one for each child. No dep's value is passed on."""

    def of_item(read: Callable[[Item], Any]) -> Callable[..., Any]:
        return (lambda item, *_: read(item)) if terms.fan_out else (lambda *_: read(items[0]))

    def work(ctx: Context[None], *values: Any) -> Awaitable[object]:
        return calls.work(ctx, values[0] if terms.fan_out else items[0])

    options = NO_OPTIONS
    if terms != PLAIN or len(ports) > 1:
        batch = Batch(calls.batch, size=terms.batch.size, max_wait=0) if terms.batch else None
        options = Options(
            None,
            batch,
            tuple(ports[1:]),
            spend=of_item(lambda item: item.spend),
            when=of_item(lambda item: item.wanted),
            retry=_AS_SCRIPTED,
            undo=calls.undo if terms.undo else None,
        )
        options.terms, options.items = terms, items
        options.slots = of_item(lambda item: item.slots)
    return Node(work, tuple(deps), ports[0], None, options)


def port(spec: machine.Port) -> Port:
    """The port that stands for this one of the spec's."""
    made = Port(None, name=spec.name)
    made._binding = PortBinding(spec, is_named=bool(spec.name))
    return made


def undo(policy: UndoPolicy) -> Undo:
    """The option that stands for this policy."""
    timeout = None if policy.timeout_ns is None else policy.timeout_ns / NS_PER_SECOND
    made = Undo(retry=_AS_SCRIPTED, timeout=timeout)
    object.__setattr__(made, "_policy", policy)
    return made


def judged(error: BaseException, retryable: bool, jitter: float) -> BaseException:
    """The error, marked with whether it may be retried and with the chance that jitter needs."""
    setattr(error, _VERDICT, (retryable, jitter))
    return error


class _AsScripted(Retry):
    def _judge(self, error: BaseException, clock: Clock) -> tuple[bool, float]:
        # A timeout's cause is the error with which the work ended.
        return getattr(error, _VERDICT, None) or getattr(error.__cause__, _VERDICT, (True, 0.0))


_AS_SCRIPTED = _AsScripted(1)


def fire(timer: machine.Timer) -> None:
    """Give the input for a timer that belongs to no run, such as an autoscaler's."""
    dispatcher = current_dispatcher()
    now = dispatcher.begin()
    if timer.is_set:
        dispatcher.scheduler.fire(timer, max(now, timer.due))
    dispatcher.act()
