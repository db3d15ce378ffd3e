"""The attempt of a group: one call of a batch's work, then an input for each of its ops (B5)."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self
from weakref import ref

from issue_runtime.api.batches import Batch
from issue_runtime.api.signals import Signal
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.nesting import enclosing_op
from issue_runtime.engine.state import Enclosing, RunState
from issue_spec.limits import Spend
from issue_spec.machine import Group


class BatchAttempt(Attempt):
    """Its context is that of the oldest op, but no one run's signal or deadline speaks for all."""

    def __init__(self, group: Group, perform: Callable[[Any], Awaitable[None]]) -> None:
        members = [Attempt(spec.owner, op) for spec, op in group.ops]
        super().__init__(members[0].run, members[0].op, perform)
        self.refusal = "a batch"
        self.name = group.policy.name
        self._group = group
        self.members = members
        self._signal = Signal()
        self.items = [_item_of(member) for member in members]
        for member in members:
            member.run.guards[member.op] = member

    def begin(self) -> Batch[Any, Any, Any]:
        """The work is about to be called. Return whose."""
        enclosing_op.set(partial(_holder_of, ref(self)))
        options = self.run.nodes[self.op].options
        assert options is not None and options.batch is not None
        self.turn = "work"
        return options.batch

    def a_run(self) -> RunState:
        """One that still wants its result."""
        return self._remaining()[0].run

    def conclude(self, results: list[Any], error: BaseException | None) -> None:
        """The work has ended, with a result for each member."""
        self.end_turn()
        self.a_run().driver.shield(self)
        # All are told first, so that one op's fault cannot cancel another whose result is here.
        lateness = {
            member: member.end_work(None if error else (None,))
            for member in self.members
            if self._has(member)
        }
        for member, result in zip(self.members, results, strict=True):
            if member not in lateness:
                continue
            if (late := lateness[member]) is not None:
                late.__cause__, result = error, late
            if isinstance(result, BaseException):
                member.fail(result)
            else:
                member.retire(result)
        self._group.handle = None  # Leave no cycle, so that the runs go with their outcomes.

    def _has(self, member: Attempt) -> bool:
        """An op whose run was cancelled may have left."""
        return (member.run.spec, member.op) in self._group.ops

    def _remaining(self) -> list[Attempt]:
        return [member for member in self.members if self._has(member)]

    def give_up(self) -> Self:
        """It has timed out, or nobody wants any of its results. Return what to interrupt."""
        self._signal.abort("the batch was cancelled")
        return self

    @property
    def signal(self) -> Signal:
        return self._signal

    @property
    def index(self) -> int | None:
        return None

    @property
    def remaining(self) -> float | None:
        return None

    def tell_spent(self, spend: Spend) -> None:
        """L2, for the whole group."""
        for member in self._remaining()[:1]:
            member.tell_spent(spend)


def _holder_of(weak_work: ref[BatchAttempt]) -> Enclosing | None:
    """L9: any op that has not left the group holds its slot."""
    work = weak_work()
    for member in [] if work is None else work._remaining():
        return Enclosing(member.run, member.run.spec, member.op)
    return None


def _item_of(member: Attempt) -> Any:
    options = member.run.nodes[member.op].options
    if options is not None and options.items and not options.terms.fan_out:
        return next(iter(options.items))
    return member.run.results.first_argument(member.op)
