"""A virtual loop on which a schedule, and not the time, says which sleep ends next.

A sleep may end late and never early, and every other timer fires on time. So whatever happens
here could happen on a real clock too.
"""

import asyncio
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextvars import ContextVar
from dataclasses import dataclass, field
from heapq import heappop
from random import Random
from typing import Any, NamedTuple, TypeVar

from issue_runtime.drivers.jobs import Alarm
from issue_runtime.testing.virtual_loop import Ready, Select, Timer, VirtualLoop, sleep, wake
from issue_spec import machine
from issue_spec.limits import NS_PER_SECOND

T = TypeVar("T")

MOST_STEPS_SHOWN = 100
MOST_FREE_WAITS = 8  # A call's later waits end in turn, or one that polls would have no last case.
MOST_MOVES = 100_000
MOST_BUSY_TURNS = 1_000  # Code that spins on `asyncio.sleep(0)` never leaves the loop idle.
REAL_WAIT = 10.0  # Real seconds to wait for a thread, a process or a socket.

# The choices that are not 0, by the name of their point. They are all that a replay needs.
Picks = Mapping[str, int]


class ChoicePoint(NamedTuple):
    """A place with `width` ways to go on. Way 0 is the one that an undisturbed run takes.

    `injected` and `steps` count what came before it, and `past` is a digest of all that.
    """

    name: str
    width: int
    choice: int
    injected: int
    steps: int
    past: int


class Step(NamedTuple):
    """Something that happened. It is `chosen` if an undisturbed run would have gone otherwise."""

    at_ns: int
    text: str
    chosen: bool


@dataclass
class Schedule:
    """Follows the `given` picks. Past the first `fixed` points, `random` draws the order instead.

    Before and after the run it is not `on`: it then disturbs nothing, and records nothing.
    """

    given: Picks
    most_injections: int
    is_skipped: Callable[[str], object]
    random: Random | None = None
    fixed: int = 0
    on: bool = False
    injected: int = 0
    undo_has_failed: bool = False
    past: int = 0
    names: Counter[str] = field(default_factory=Counter)
    picks: dict[str, int] = field(default_factory=dict)
    points: list[ChoicePoint] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def order(self, name: str, width: int) -> int:
        """Which of so many waits ends next."""
        if width <= 1 or not self.on:
            return 0
        name = self._numbered(name)
        if self.random is not None and len(self.points) >= self.fixed:
            return self._choose(name, width, self.random.randrange(width))
        choice = self.given.get(name, 0)
        return self._choose(name, width, choice if choice < width else 0)

    def injects(self, name: str, in_undo: bool = False) -> bool:
        """Whether this fault, timeout, abort, cancellation or abandonment happens.

        It takes one to set off the undoing, so one more may come `in_undo`.
        """
        if not self.on or not self.most_injections or self.is_skipped(name):
            return False
        name = self._numbered(name)
        is_spent = self.undo_has_failed if in_undo else self.injected >= self.most_injections
        if is_spent or not self._choose(name, 2, int(name in self.given)):
            return False
        self.undo_has_failed |= in_undo
        self.injected += not in_undo
        return True

    def holds(self, name: str) -> bool:
        """Whether this work is held before it begins. That is settled before the case starts."""
        if name in self.given:
            self.picks[name] = 1
        return name in self.given

    def remember(self, fact: object) -> None:
        """Add something that two cases with the same choices must agree on."""
        self.past = hash((self.past, fact))

    def _numbered(self, name: str) -> str:
        """A batch, a compensation or a suspension may come again."""
        self.names[name] += 1
        return name if self.names[name] == 1 else f"{name}, time {self.names[name]}"

    def _choose(self, name: str, width: int, choice: int) -> int:
        self.remember((name, width))
        self.points.append(
            ChoicePoint(name, width, choice, self.injected, len(self.steps), self.past)
        )
        if choice:
            self.picks[name] = choice
        return choice

    def __str__(self) -> str:
        lines, last = list[str](), len(self.steps)
        for number, (at_ns, text, chosen) in enumerate(self.steps, 1):
            if last <= MOST_STEPS_SHOWN or chosen or not 10 < number <= last - 20:
                mark, seconds = "*" if chosen else " ", at_ns / NS_PER_SECOND
                shown = text if text.isprintable() else repr(text)[1:-1]  # Labels are users' text.
                lines.append(f"{mark} {number:3}  {seconds:7g} s  {shown}")
            elif lines[-1] != "  ...":
                lines.append("  ...")
        return "\n".join(lines)


@dataclass(eq=False, slots=True)
class Call:
    """One call of the user's work, hook or participant, as part of the op labelled `op`."""

    name: str
    op: str
    waits: int = 0
    slept: bool = False
    held: bool = False


current_call: ContextVar[Call] = ContextVar("current_call")


class _Wait(NamedTuple):
    """What a timer is for. Only if it is `free` may others pass it.

    It may cut short what it `limits`: an op's label or a batch's name, or "" for anything. If it
    ends a sleep, `sleeper` is the label of the op that sleeps.
    """

    description: str
    limits: str | None = None
    is_of_undo: bool = False
    free: bool = True
    sleeper: str | None = None


_RUNTIME_WAITS: dict[machine.TimerKind | None, _Wait] = {
    machine.TimerKind.DEADLINE: _Wait("the deadline passes", ""),
    machine.TimerKind.WAIT_LIMIT: _Wait("an op has queued for its max_wait", ""),
    machine.TimerKind.BATCH: _Wait("a batch has waited for its max_wait"),
}


def _wait_of_runtime(alarm: Alarm) -> _Wait:
    timer = next(iter(getattr(alarm.ring, "args", ())), None)
    if not isinstance(timer, machine.Timer) or timer.kind is not machine.TimerKind.TIMEOUT:
        other = _Wait("a backoff, or a wait for a rate or a hold, ends")
        return _RUNTIME_WAITS.get(getattr(timer, "kind", None), other)
    spec, op = timer.run, timer.op
    while not spec.compensation and (outer := spec.owner.enclosing) is not None:
        spec, op = outer.spec, outer.op  # A timeout in a nested run counts as the outer op's.
    if spec.compensation:
        return _Wait("the time of a compensation is up", "", is_of_undo=True)
    batch = (options := spec.owner.layout.nodes[op].options) and options.batch
    name = batch.__name__ if batch else str(spec.owner.results.labels[op])
    return _Wait(f"the time of {name} is up", name)


class SteppedLoop(VirtualLoop):
    """Each time it falls idle it makes a *move*: it ends one wait. With none left, it stops."""

    def __init__(self, seed: int, schedule: Schedule) -> None:
        super().__init__(seed)
        self.schedule = schedule
        self.may_stop: Callable[[str], bool] = lambda when: False
        self.real_wait = REAL_WAIT
        self.hang: str | None = None
        self.orders_left_out = False
        self._sleeps: list[Timer] = []  # in order; other timers stay in the heap
        self._waits: dict[int, _Wait] = {}
        self._background = Call("a task outside the graph", op="(none)")
        self._moves = self._busy_turns = 0

    def note(self, text: str, chosen: bool = False) -> None:
        """Add a step to the schedule."""
        if self.schedule.on:
            self.schedule.steps.append(Step(self.now_ns, text, chosen))
            self.schedule.remember((self.now_ns, text))

    def add_timer(self, timer: Timer) -> None:
        wait = self._waits[timer.number] = self._wait_of(timer)
        if wait.sleeper is None or not wait.free:
            super().add_timer(timer)
        else:  # It stands there until the sleep's future is done, or cancelled.
            insort(sleeps := self._sleeps, timer)
            timer.args[0].add_done_callback(lambda _: sleeps.pop(bisect_left(sleeps, timer)))

    def _wait_of(self, timer: Timer) -> _Wait:
        if timer.args and isinstance(timer.args[0], Alarm):
            return _wait_of_runtime(timer.args[0])
        call = timer.context.get(current_call, self._background)
        call.waits += self.schedule.on
        free, name = call.waits <= MOST_FREE_WAITS, getattr(timer.callback, "__name__", "")
        # Our sleep, or that of asyncio, which is AnyIO's too.
        if timer.callback is not wake and name != "_set_result_unless_cancelled":
            return _Wait(f"a timer that {call.name} set fires", call.op, free=free)
        call.slept |= free
        does = "begins" if call.held else "wakes"
        return _Wait(f"{call.name} {does}", free=free, sleeper=call.op)

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> "asyncio.Future[T]":
        """Threads race, so a result is handed over only when a sleep of zero has ended too."""
        result, turn = super().run_in_executor(executor, func, *args), self.create_future()
        self.call_later(0, wake, turn)

        async def in_turn() -> T:
            await asyncio.gather(result, turn, return_exceptions=True)
            return result.result()

        return self.create_task(in_turn())

    async def hold_blocking_work(self) -> None:
        """Threads and processes race, so each starts on a move of its own."""
        await sleep(0)

    def run_until_hung(self, task: asyncio.Future[Any]) -> None:
        """Run until the task is done, or else until `hang` says why it never will be."""
        self.hang, self._moves, self._busy_turns = None, 0, 0
        task.add_done_callback(stop := lambda _: self.stop())
        try:
            self.run_forever()
        finally:
            task.remove_done_callback(stop)

    def take_turn(self, select: Select, timeout: float | None) -> Ready:
        self._busy_turns += 1
        if (ready := select(0)) or (timeout == 0 and self._busy_turns <= MOST_BUSY_TURNS):
            return ready
        if self.awaits_blocking_work() and (ready := select(self.real_wait)):
            return ready
        if max(self._moves, self._busy_turns) > MOST_MOVES:
            self.hang = f"it is still going after {MOST_MOVES:,} waits"
        elif self._sleeps or self.next_timer():
            self._move()
        elif timeout != 0 and not (self.could_be_woken() and (ready := select(self.real_wait))):
            self.hang = "nothing is left that could wake it"
        if self.hang is not None:
            self.stop()
        return ready

    def _move(self) -> None:
        self._moves, self._busy_turns = self._moves + 1, 0
        if self.may_stop(f"at move {self._moves}"):
            return
        other = self.next_timer()
        due_first = bisect_left(self._sleeps, other) if other else len(self._sleeps)
        choice = self._choose(other, due_first) if self.schedule.on else 0
        self.fire(timer := self._sleeps[choice] if choice < due_first else heappop(self._timers))
        description = self._waits.pop(timer.number).description
        self.note(f"{description}, out of turn" if choice else description, chosen=choice > 0)

    def _choose(self, other: Timer | None, due_first: int) -> int:
        """One of the sleeps that are due before the other timer or, as `due_first`, that timer."""
        move, wait = f"move {self._moves}", self._waits[other.number] if other else None
        sleepers = (self._waits[self._sleeps[at].number].sleeper for at in range(due_first))
        if wait and not wait.free:
            rivals = (t for t in self._timers if t is not other and not t.handle.cancelled())
            self.orders_left_out |= bool(self._sleeps) or any(rivals)
        elif wait and any(wait.limits in ("", sleeper) for sleeper in sleepers):
            # The work could be in time, so its timeout is no mere order of events, but a fault.
            kind = "undo timeout" if wait.is_of_undo else "timeout"
            if self.schedule.injects(f"{kind} at {move}", wait.is_of_undo):
                return due_first
        elif wait:
            return self.schedule.order(move, due_first + 1)
        return self.schedule.order(move, due_first)
