"""What an op is (G1): the `Op` protocol, and the form in which the runtime holds one."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, Protocol, TypeVar

from issue_runtime.api.contexts import Context
from issue_runtime.api.errors import NotAnOp
from issue_runtime.api.options import Options
from issue_runtime.ports import Port

T_co = TypeVar("T_co", covariant=True)
Opts_contra = TypeVar("Opts_contra", contravariant=True)

_PARTS = ("label", "deps", "port", "work", "claimed")
_OPTIONS = ("middleware", "priority", "slots", "spend", "timeout", "retry")


class Op(Protocol[T_co, Opts_contra]):
    """Work that gives a `T_co` and needs opts of type `Opts_contra`.

    Any object of this shape is an op, and may have the other options of `op` as attributes.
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


class Node:
    """What `op` and `fan_out` build. `options` is None for the many ops that have none."""

    __slots__ = ("claimed", "deps", "label", "options", "port", "work")

    def __init__(
        self,
        work: Callable[..., Any],
        deps: tuple[Any, ...],
        port: Port,
        label: str | None,
        options: Options | None,
    ) -> None:
        if not callable(work):
            raise TypeError(f"work must be a function, not {work!r}; pass it without calling it")
        if not isinstance(port, Port):
            raise TypeError(f"port must be a Port, or OPEN for no bound, not {port!r}")
        if label is not None and not isinstance(label, str):
            raise TypeError(f"a label is text, not {label!r}")
        if options is not None and options.terms.slots > 1 and port._tenancy.limiter is not None:
            raise ValueError("an adopted limiter grants single slots; use a Port(n) to claim more")
        self.work = work
        self.deps = deps
        self.port = port
        self.label = label
        self.options = options
        self.claimed = False

    def __repr__(self) -> str:
        return f"<op {self.label or work_name(self.work)!r} on {self.port!r}>"


def work_name(work: object) -> str:
    """The label of an op that has no other (G5)."""
    while isinstance(work, partial):
        work = work.func
    return str(getattr(work, "__name__", type(work).__name__))


def deps_of(op: Any) -> Sequence[Any]:
    """The deps of anything that a graph holds, which is refused if it is no op (G4)."""
    if type(op) is Node:
        return op.deps
    if missing := [part for part in _PARTS if not hasattr(op, part)]:
        lacks = f"it has no {', '.join(missing)}" if len(missing) < len(_PARTS) else "use op(...)"
        raise NotAnOp(f"{op!r:.80} is no op; {lacks}")
    deps = op.deps
    if not isinstance(deps, Mapping | Sequence):
        raise NotAnOp(f"{op!r:.80} is no op; its deps must be a sequence or a mapping of ops")
    return list(deps.values() if isinstance(deps, Mapping) else deps)


def as_node(op: Any) -> Node:
    """The op itself or, for one made by hand, a checked reading of it."""
    if type(op) is Node:
        return op
    given = {name: value for name in _OPTIONS if (value := getattr(op, name, None)) is not None}
    names = tuple(op.deps) if isinstance(op.deps, Mapping) else ()
    options = Options(names, **given) if given or names else None
    try:
        op.claimed = op.claimed
        return Node(op.work, (), op.port, op.label, options)
    except (AttributeError, TypeError) as error:
        raise NotAnOp(f"{op!r:.80} is no op: {error}") from None
