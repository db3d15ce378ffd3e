"""`serial`: a list of steps with their undos, as one op with one entry in the journal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar, Unpack, overload

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Context, EffectContext, Gives, HookContext
from issue_runtime.api.options import Retry
from issue_runtime.blocking import BlockingWork
from issue_runtime.maybe import catching, sequentially, then
from issue_runtime.ops import AnyWork, Op, Undoer, op
from issue_runtime.ports import Port

T = TypeVar("T")
if TYPE_CHECKING:  # With defaults, a bare `Step` is any.
    import typing_extensions

    Value = typing_extensions.TypeVar("Value", covariant=True, default=Any)
    Needs = typing_extensions.TypeVar("Needs", contravariant=True, default=Any)
    Opts = typing_extensions.TypeVar("Opts", default=object)
else:
    Value, Needs, Opts = map(TypeVar, ["Value", "Needs", "Opts"])

_Undo = Callable[[EffectContext[Any], Any], object]
_Blocking = Callable[[Context[Any] | EffectContext[Any], Any], object]  # Its value is unchecked.
_Finished = list[tuple[_Undo, object]]


@dataclass(frozen=True)  # With slots, `Step[T, Opts](...)` raises on Python 3.11.
class Step(Generic[Value, Needs]):
    """`do(ctx, previous)` gives a value, and `undo(ctx, value)` takes it back. Async or plain."""

    do: "AnyWork[Needs, Gives[Value]]"
    undo: "Undoer[Needs, Value] | _Blocking | None" = None

    def __post_init__(self) -> None:
        arguments.function("a step's do", self.do)
        if self.undo is not None:
            arguments.function("a step's undo", self.undo)


class _Keywords(TypedDict, total=False):
    label: str | None
    timeout: float | None
    retry: Retry | None


@overload
def serial(
    steps: tuple[*tuple[Step[Any, Opts], ...], Step[T, Opts]],
    *deps: Op[Any, Opts],
    port: Port,
    **options: Unpack[_Keywords],
) -> Op[T, Opts]: ...
@overload
def serial(
    steps: Iterable[Step[Any, Opts]], *deps: Op[Any, Opts], port: Port, **options: Unpack[_Keywords]
) -> Op[Any, Opts]: ...
@overload
def serial(  # mypy cannot join the needs of a list's steps where they differ.
    steps: Iterable[Step], *deps: Op[Any, Any], port: Port, **options: Unpack[_Keywords]
) -> Op[Any, Any]: ...
def serial(
    steps: Iterable[Step],
    *deps: Op[Any, Any],
    port: Port,
    label: str | None = None,
    timeout: float | None = None,
    retry: Retry | None = None,
) -> Op[Any, Any]:
    """An op that does the steps in turn, the first on the dep values, and gives the last value.

    An abort stops it between steps. Compensating it undoes the finished steps in reverse.
    """
    listed = list(steps)
    for step in listed:
        if not isinstance(step, Step):
            raise TypeError(f"{step!r} is no step; write Step(do, undo)")
    runner = _Runner(listed)
    return op(
        runner.serial,
        *deps,
        port=port,
        label=label,
        middleware=[runner],
        timeout=timeout,
        retry=retry,
    )


class _Runner:
    """The op's work, middleware and participant. The entry is prepared before any step begins."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        self._finished: _Finished = []

    def before(self, ctx: HookContext[Any]) -> None:
        self._finished = []
        ctx.request(self, self._finished)

    def serial(self, ctx: Context[Any], *previous: object) -> Any:
        def do(step: Step) -> object:
            ctx.signal.raise_if_aborted()
            finish = partial(note, step)
            if isinstance(step.do, BlockingWork):  # It finishes even if it is cancelled (L5).
                return then(step.do.perform(finish, ctx, *previous), finish)
            return then(step.do(ctx, *previous), finish)

        def note(step: Step, value: object) -> None:
            nonlocal previous
            previous = (value,)
            if step.undo is not None:
                self._finished.append((step.undo, value))

        return then(sequentially(self._steps, do), lambda done: previous[0] if done else None)

    def prepare(self, ctx: EffectContext[Any], finished: _Finished) -> _Finished:
        return finished

    def commit(self, ctx: EffectContext[Any], finished: _Finished) -> None:
        """The steps have acted already."""

    def compensate(self, ctx: EffectContext[Any], finished: _Finished, receipt: object) -> object:
        errors: list[BaseException] = []

        def undo(step: tuple[_Undo, object]) -> object:
            return catching(BaseException, lambda: step[0](ctx, step[1]), errors.append)

        def raise_errors(_: object) -> None:
            for error in errors:
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    raise error
            if errors:
                raise errors[0] if len(errors) == 1 else BaseExceptionGroup("undos failed", errors)

        return then(sequentially(reversed(finished), undo), raise_errors)
