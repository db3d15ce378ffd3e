"""A back end for any asyncio scheduler, which leaves only the call of that scheduler to write."""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

from issue_runtime.testing.virtual_loop import Ready, Select, VirtualLoop
from issue_sim.conformance.reference.plans import OpPlan
from issue_sim.conformance.reference.steps import AddPort, Event, Finish, Start, Step

_MOST_BUSY_TURNS = 1000


class _PollingLoop(VirtualLoop):
    """Time also passes on a loop that is never idle, because a scheduler polls with `sleep(0)`."""

    def __init__(self) -> None:
        self.turns = count(1)
        super().__init__()

    def take_turn(self, select: Select, idle: bool) -> Ready:
        """Real I/O, or else the next timer if the loop is idle or has been busy for long."""
        if idle:
            self.turns = count(1)
        return super().take_turn(select, idle or next(self.turns) % _MOST_BUSY_TURNS == 0)


class _WorkFailed(Exception):
    """A step asked for this."""


class AsyncBackend(ABC):
    """Subclass it with `run`, and check it under `Rules.SAFETY`.

    After each step the scheduler has one second of virtual time to react.
    """

    def __init__(self) -> None:
        self.ports: dict[str, Any] = {}
        self._runner = asyncio.Runner(loop_factory=_PollingLoop)
        self._gates: dict[tuple[int, str], asyncio.Future[Finish]] = {}
        self._runs: list[asyncio.Task[None]] = []
        self._observed: list[Event] = []

    def make_port(self, slots: int | None) -> Any:
        """What `self.ports` holds for a port, which all runs share. None means no bound."""
        return asyncio.Semaphore(slots or sys.maxsize)

    @abstractmethod
    async def run(self, ops: Sequence[OpPlan], work: Callable[[str], Awaitable[None]]) -> None:
        """Have the scheduler await `work(op.label)` for each op. Raise if it reports failure."""

    def take(self, step: Step) -> list[Event]:
        """Carry out the step, and return the events observed."""
        return self.take_together([step])

    def take_together(self, steps: Sequence[Step]) -> list[Event]:
        """Carry out all the steps in one turn of the loop."""
        self._observed = []
        self._runner.get_loop().run_until_complete(self._take(steps))
        return self._observed

    def close(self) -> None:
        """Cancel whatever is left, and close the loop."""
        for gate in self._gates.values():
            gate.cancel()
        self._runner.close()

    async def _take(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case AddPort():
                    self.ports[step.port] = self.make_port(step.slots)
                case Start():
                    self._runs.append(asyncio.create_task(self._report(step)))
                case Finish():
                    self._gates.pop((step.run, step.op)).set_result(step)
                case _:
                    raise ValueError(f"an AsyncBackend follows Rules.SAFETY, which has no {step}")
        await asyncio.sleep(1)

    async def _report(self, start: Start) -> None:
        try:
            await self.run(start.ops, partial(self._work, start.run))
        except Exception as error:
            # An error that no step asked for is likely the cause of what is found next.
            _, unasked = ExceptionGroup("errors", [error]).split(_WorkFailed)
            detail = tuple(map(repr, unasked.exceptions)) if unasked else ()
            self._observed.append(Event(start.run, "failed", detail=detail))
        else:
            self._observed.append(Event(start.run, "succeeded"))

    async def _work(self, run: int, label: str) -> None:
        self._observed.append(Event(run, "issued", label))
        gate = self._gates[run, label] = asyncio.get_running_loop().create_future()
        try:
            finish = await gate
        except asyncio.CancelledError:
            self._observed.append(Event(run, "cancelled", label))
            raise
        if finish.ending != "returns":
            raise _WorkFailed(label)
