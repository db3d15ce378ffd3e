"""The types of an op (G1), of its work and of its keywords."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    Never,
    ParamSpec,
    Protocol,
    Required,
    TypeAlias,
    TypedDict,
    TypeVar,
)

from issue_runtime.api.contexts import Context, EffectContext
from issue_runtime.api.options import Retry
from issue_runtime.ports import Port

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Opts = TypeVar("Opts")
Opts_contra = TypeVar("Opts_contra", contravariant=True)
Value_contra = TypeVar("Value_contra", contravariant=True)
Values = ParamSpec("Values")


class Op(Protocol[T_co, Opts_contra]):
    """Work that gives a `T_co` and needs opts of type `Opts_contra`.

    Any object of this shape is an op. It may also have `middleware`, `priority`, `slots`, `spend`,
    `timeout` and `retry` as attributes.
    """

    claimed: bool

    @property
    def label(self) -> str | None: ...
    @property
    def deps(self) -> "Sequence[Op[Any, Any]] | Mapping[str, Op[Any, Any]]": ...
    @property
    def port(self) -> Port: ...
    @property
    def work(self) -> Callable[Concatenate[Context[Opts_contra], ...], Awaitable[T_co] | T_co]: ...


# These are protocols because mypy, given a `Callable`, infers the opts from the deps alone.


class _Work(Protocol[Opts_contra, Values, T_co]):
    def __call__(
        self, ctx: Context[Opts_contra], /, *values: Values.args, **named: Values.kwargs
    ) -> T_co: ...


class ItemWork(Protocol[Opts_contra, Value_contra, T_co]):
    def __call__(
        self, ctx: Context[Opts_contra], item: Value_contra, /, *values: Any, **named: Any
    ) -> T_co: ...


class Variadic(Protocol[Opts_contra, Value_contra, T_co]):
    def __call__(self, ctx: Context[Opts_contra], /, *values: Value_contra) -> T_co: ...


class Undoer(Protocol[Opts_contra, Value_contra]):
    def __call__(self, ctx: EffectContext[Opts_contra], value: Value_contra, /) -> object: ...


class _Named(Protocol[T_co]):
    @property
    def __name__(self) -> T_co: ...


# When a call fits no overload, mypy lists them all, unless one fits with its type arguments erased.
# A function never fits a protocol with `__call__` in that test. It fits `_Named`, but only there.
Work: TypeAlias = _Work[Opts_contra, Values, T_co] | _Named[Never]
AnyWork: TypeAlias = _Work[Opts_contra, ..., T_co]


class Keywords(TypedDict, Generic[T, Opts, Values], total=False):
    """Those that `op` and `fan_out` share."""

    port: Required[Port | Sequence[Port]]
    label: str | None
    middleware: Iterable[object]
    priority: int
    slots: int | Callable[..., int]
    spend: Mapping[str, float] | Callable[Values, Mapping[str, float]] | None
    timeout: float | None
    retry: Retry | None
    max_wait: float | None
    after: Iterable[Op[object, Opts]]
    undo: Undoer[Opts, T] | None


class OfOp(Keywords[T, Opts, Values], total=False):
    fallback: Op[T, Opts] | None


class OnValues(OfOp[T, Opts, Values], total=False):
    always: Literal[False]


class Plain(OnValues[T, Opts, Values], total=False):
    when: None
