"""The form in which the runtime holds an op (G1), whether `op` built it or the user did."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from issue_runtime.api.naming import work_name
from issue_runtime.api.options import Options
from issue_runtime.dispatch.binding import BoundPort
from issue_runtime.errors import NotAnOp

_PARTS = ("label", "deps", "port", "work", "claimed")
# Not the later options, whose names an op made by hand may well use for methods of its own.
_OPTIONS = ("middleware", "priority", "slots", "spend", "timeout", "retry")


class Node:
    """`options` is None for the many ops that have none. `port` is the first, if it has several."""

    __slots__ = ("claimed", "deps", "label", "options", "port", "work")

    def __init__(
        self,
        work: Callable[..., Any],
        deps: tuple[Any, ...],
        port: Any,
        label: str | None,
        options: Options | None,
    ) -> None:
        if not callable(work):
            raise TypeError(f"work must be a function, not {work!r}; pass it without calling it")
        if not isinstance(port, BoundPort):
            raise TypeError(f"port must be a Port, or OPEN for no bound, not {port!r}")
        if label is not None and not isinstance(label, str):
            raise TypeError(f"a label is text, not {label!r}")
        if options is not None:
            _check_ports(port, options)
        self.work = work
        self.deps = deps
        self.port: Any = port
        self.label = label
        self.options = options
        self.claimed = False

    def __repr__(self) -> str:
        return f"<op {self.label or work_name(self.work)!r} on {self.port!r}>"


class Uncancellable:
    """Work that goes on to its end though it is cancelled, as in a thread (L5)."""

    async def perform(
        self, too_late: Callable[[Any], object] | None, ctx: Any, /, *args: Any, **named: Any
    ) -> Any:
        """Do the work. `too_late` is given what it returns after a cancellation."""
        raise NotImplementedError


def _check_ports(first: BoundPort, options: Options) -> None:
    if first._binding.spec.adopted and (options.terms.slots > 1 or options.batch is not None):
        raise ValueError("an adopted limiter grants single slots; use a Port(n) to claim more")
    for port in (first, *options.other_ports) if options.other_ports else ():
        if not isinstance(port, BoundPort):
            raise TypeError(f"port must be a Port or a list of them, not a list with {port!r}")
        if port._binding.lessor is not None:
            raise ValueError(
                f"{port!r} is adopted or shared, so it cannot be taken at once with another port; "
                "use `async with other.slot()` inside the work instead"
            )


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
