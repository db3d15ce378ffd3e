"""What user code is handed: a `Signal`, and a context for work, middleware or a participant."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from issue_runtime.api import arguments
from issue_runtime.drivers.ctrl_c import defers_ctrl_c
from issue_runtime.drivers.loops import call_from_any_thread, running_loop
from issue_runtime.drivers.tasks import new_event
from issue_runtime.errors import Aborted
from issue_spec.limits import Spend


class Signal:
    """Aborts the runs that are given it, and tells their work. The first reason stands."""

    __slots__ = ("__weakref__", "_listeners", "_reasons")

    def __init__(self) -> None:
        # No lock, which a signal handler could deadlock on: appending is atomic.
        self._reasons: list[tuple[BaseException, TracebackType | None]] = []
        self._listeners: dict[Callable[[], None], None] = {}

    @property
    def aborted(self) -> bool:
        """Whether `abort` has been called."""
        return bool(self._reasons)

    @property
    def reason(self) -> BaseException | None:
        """What it was aborted with, or None."""
        return self._reasons[0][0] if self._reasons else None

    def abort(self, reason: object = None) -> None:
        """Abort. A reason that is no exception is wrapped in `Aborted`."""
        if self._reasons:
            return
        error = reason if isinstance(reason, BaseException) else Aborted(reason)
        self._reasons.append((error, error.__traceback__))
        for listener in list(self._listeners):
            listener()

    def raise_if_aborted(self) -> None:
        """Raise the reason, if there is one. That faults an op without failing its run."""
        if self._reasons:
            error, traceback = self._reasons[0]
            raise error.with_traceback(traceback)  # Or each raise would lengthen it for good.

    async def wait(self) -> None:
        """Return once aborted."""
        loop = running_loop()
        event = new_event(loop)

        def wake() -> None:
            call_from_any_thread(loop, event.set)

        self._listeners[wake] = None
        try:
            if self._reasons:
                event.set()
            await event.wait()
        finally:
            del self._listeners[wake]

    def __repr__(self) -> str:
        return f"<Signal aborted: {self.reason!r}>" if self._reasons else "<Signal>"


Opts_co = TypeVar("Opts_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
Item = TypeVar("Item")
T = TypeVar("T")
Done = TypeVar("Done")
Part = Literal["work", "hook"]  # The part of an attempt that a context is for.

# What a function gives, if it may be async. mypy infers T from an awaitable only if the alias is
# recursive, and pyright from a coroutine that gives Any only if that is named apart.
Gives: TypeAlias = Coroutine[Any, Any, T] | Awaitable["Gives[T]"] | T

if TYPE_CHECKING:  # With defaults, a bare `Participant` is any.
    import typing_extensions

    Payload = typing_extensions.TypeVar("Payload", contravariant=True, default=Any)
    Prepared = typing_extensions.TypeVar("Prepared", default=Any)
    Committed = typing_extensions.TypeVar("Committed", default=Any)
    Needs = typing_extensions.TypeVar("Needs", contravariant=True, default=Any)
else:
    Payload, Prepared, Committed, Needs = map(
        TypeVar, ["Payload", "Prepared", "Committed", "Needs"]
    )


@dataclass(frozen=True, init=False)  # The `__init__` that it would get takes twice as long.
class EffectContext(Generic[Opts_co]):
    """For a participant, an undo, and a buffer's flush.

    `label` names the journal's entry. So does `key`, which is the same in every attempt of the op.
    """

    opts: Opts_co
    signal: Signal
    label: str
    key: str = ""

    def __init__(self, opts: Opts_co, signal: Signal, label: str, key: str = "") -> None:
        vars(self).update(opts=opts, signal=signal, label=label, key=key or label)


@dataclass(frozen=True, slots=True)
class Receipt(Generic[T_co]):
    """What `commit` returned, as `compensate` is given it."""

    value: T_co


class Participant(Protocol[Payload, Prepared, Committed, Needs]):
    """Prepares, commits and compensates one kind of effect (J1). Each method may be async.

    `Needs` is the type of the opts that it reads.
    """

    def prepare(self, ctx: EffectContext[Needs], payload: Payload, /) -> Gives[Prepared]: ...
    def commit(self, ctx: EffectContext[Needs], prepared: Prepared, /) -> Gives[Committed]: ...
    def compensate(
        self, ctx: EffectContext[Needs], prepared: Prepared, receipt: Receipt[Committed] | None, /
    ) -> object: ...


class AttemptView(Protocol):
    """What a context reads and calls of the engine's attempt."""

    opts: Any
    answers: Mapping[str, Any]
    signal: Signal
    label: str
    number: int
    index: int | None
    remaining: float | None

    def request(self, part: Part, participant: Participant, payload: object) -> None: ...
    def prepare(
        self, participant: Participant, payload: object
    ) -> tuple[Awaitable[object], Callable[[], Any]]: ...
    def pause(self, reason: object) -> None: ...
    def spent(self, spend: Spend) -> None: ...


class HookContext(Generic[Opts_co]):
    """For middleware."""

    __slots__ = ("_attempt",)
    _part: Part = "hook"

    def __init__(self, attempt: AttemptView) -> None:
        self._attempt = attempt

    @property
    def opts(self) -> Opts_co:
        """The very object that was given to `retire`. A batch has it if all its runs share it."""
        opts: Opts_co = self._attempt.opts
        return opts

    @property
    def answers(self) -> Mapping[str, Any]:
        """What `resume` has been given so far, by the label of the op that paused."""
        return self._attempt.answers

    @property
    def signal(self) -> Signal:
        """The run's signal, aborted when the caller's is or the run is cancelled."""
        return self._attempt.signal

    @property
    def label(self) -> str:
        """The op's label, unique in its run."""
        return self._attempt.label

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._attempt.number

    @property
    def remaining(self) -> float | None:
        """The seconds left until the run's deadline, or None if it has none (K5)."""
        return self._attempt.remaining

    def request(self, participant: Participant[Item, T, Done, Opts_co], payload: Item) -> None:
        """Ask for an effect, to be prepared when the work or the hook returns (J2)."""
        self._attempt.request(self._part, participant, payload)


class Context(HookContext[Opts_co]):
    """For work. All but `prepare` may be used from any thread, until the work returns."""

    __slots__ = ()
    _part = "work"

    @property
    def index(self) -> int | None:
        """The item's position, in a child of a fan-out or under `all`."""
        return self._attempt.index

    @defers_ctrl_c
    async def prepare(self, participant: Participant[Item, T, Done, Opts_co], payload: Item) -> T:
        """Prepare an effect now, after any waiting requests, and return what that gives (L7)."""
        ended, result = self._attempt.prepare(participant, payload)
        await ended
        prepared: T = result()
        return prepared

    def pause(self, reason: object = None) -> None:
        """Ask for the run to be suspended once this op has retired (P1)."""
        self._attempt.pause(reason)

    def spent(self, **units: float) -> None:
        """Replace this attempt's charge with the true amounts (L2)."""
        self._attempt.spent(arguments.spend(units))
