"""The one call that serves a group of batched ops (B5)."""

from collections.abc import Mapping
from contextvars import Context as Variables
from typing import Any, TypeVar

from issue_runtime.api.contexts import Context, Signal
from issue_runtime.drivers.jobs import Waits
from issue_runtime.engine import nesting
from issue_runtime.engine.attempt import Attempt
from issue_runtime.engine.state import RunState, Slot
from issue_runtime.errors import Misuse
from issue_spec.limits import Spend
from issue_spec.machine import Group

T = TypeVar("T")


class BatchAttempt(Attempt):
    """It serves many runs, so it has only the opts and context variables that all of them share.

    Its label is the batch's. No one run's signal or deadline speaks for all.
    """

    def __init__(self, group: Group) -> None:
        members = [Attempt(spec.owner, op) for spec, op in group.ops]
        super().__init__(members[0].run, members[0].op, group.policy.name)
        self._members = members
        self._group = group
        self._signal = Signal()
        self._items = [_item_of(member) for member in members]
        self._runs = list({member.run: None for member in members})
        if len(self._runs) > 1:
            self.context = _shared_variables(self._runs)
        for member in members:
            member.run.add_job(member.op, member)

    def perform(self) -> Waits:
        nesting.enter(self)
        batch, lent = self.options.batch, self._items.copy()
        assert batch is not None
        self.part = "work"
        if self.call(batch._work, [self.new_context(Context), lent]):
            yield self.wait(can_be_interrupted=True)
        if self.error is None:
            self.call(batch._results, [self.value, self._items, lent])
        self.part = None
        self._settle_members()

    def _settle_members(self) -> None:
        self.run.catch_up()
        run, error = self._remaining()[0].run, self.error
        run.driver.shield(self)
        run.dispatcher.scheduler.end_group(self._group, run.dispatcher.begin(), error is None)
        ended = [at for at, member in enumerate(self._members) if self._has(member)]
        run.dispatcher.act()
        for at in ended:
            member = self._members[at]
            failure = member.timeout_error(error)
            result = self.value[at] if failure is None else failure
            if isinstance(result, BaseException):
                member.fail(result)
            else:
                member.retire(result)
        # Leave no cycle, so that the runs go with their outcomes.
        self._group.handle = self.error = None

    def _has(self, member: Attempt) -> bool:
        """An op whose run was cancelled may have left."""
        return member.run.spec.group_of(member.op) is self._group

    def _remaining(self) -> list[Attempt]:
        return [member for member in self._members if self._has(member)]

    def slot(self) -> Slot | None:
        for member in self._members:
            if self._has(member):
                return member.slot()
        return None

    def tell_spent(self, spend: Spend) -> None:
        for member in self._remaining()[:1]:
            member.tell_spent(spend)

    @property
    def opts(self) -> Any:
        return self._shared("opts", [run.opts for run in self._runs])

    @property
    def answers(self) -> Mapping[str, Any]:
        return self._shared("answers", [run.results.answers for run in self._runs])

    def _shared(self, name: str, values: list[T]) -> T:
        if not all(_are_alike(value, values[0]) for value in values):
            raise Misuse(
                f"batch {self.name!r} serves runs whose {name} differ, so it has no ctx.{name}; "
                "put what each item needs in the item, or make a Batch for each tenant"
            )
        return values[0]

    @property
    def signal(self) -> Signal:
        return self._signal

    @property
    def index(self) -> int | None:
        return None

    @property
    def remaining(self) -> float | None:
        return None


def _item_of(member: Attempt) -> Any:
    if member.options.items and not member.options.terms.fan_out:
        return next(iter(member.options.items))
    return member.run.results.arguments(member.op, [])[0]


def _shared_variables(runs: list[RunState]) -> Variables:
    shared = Variables()
    for variable, value in runs[0].context.items():
        if all(_are_alike(run.context.get(variable, shared), value) for run in runs):
            shared.run(variable.set, value)
    return shared


def _are_alike(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and (one == other) is True)
    except Exception:  # Such as a container of arrays.
        return False
