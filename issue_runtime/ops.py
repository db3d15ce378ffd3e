"""What an op is (G1)."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Concatenate, Protocol, TypeVar

from issue_runtime.api.contexts import Context
from issue_runtime.ports import Port

T_co = TypeVar("T_co", covariant=True)
Opts_contra = TypeVar("Opts_contra", contravariant=True)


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
