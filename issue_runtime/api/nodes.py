"""Ops (G1) and the settings of runs as the runtime holds them: checked, in the spec's terms.

What users pass is typed as `Any`, or compiled code would refuse it before we could say why.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final
from uuid import UUID

from mypy_extensions import mypyc_attr

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Signal
from issue_runtime.api.events import Observer
from issue_runtime.api.options import (
    HOOKS,
    Batch,
    Retry,
    Spend,
    Undo,
    policy_of,
    timeout_ns,
    work_name,
)
from issue_runtime.dispatch.binding import PortBinding
from issue_runtime.errors import Mismatch, NotAnOp
from issue_spec.limits import PLAIN, FanOut, OnFault, Terms, misspelled_unit

# A service builds the same few again and again, and looking one up is cheaper.
_shared_terms: Final = lru_cache(256)(Terms)


@mypyc_attr(serializable=True)
class Options:
    """The keywords of `op`. `more_deps` follow its positional deps, in the spec's order."""

    def __init__(
        self,
        fan_out: FanOut | None = None,
        batch_work: Batch[Any, Any, Any] | None = None,
        other_ports: tuple[Any, ...] = (),
        /,
        *,
        deps: Any = None,
        after: Any = (),
        fallback: Any = None,
        middleware: Any = (),
        priority: Any = 0,
        slots: Any = 1,
        spend: Any = None,
        timeout: Any = None,
        retry: Any = None,
        max_wait: Any = None,
        when: Any = None,
        always: Any = False,
        undo: Any = None,
    ) -> None:
        self.names = () if deps is None else _parameter_names(deps)
        self.more_deps = () if deps is None else tuple(deps.values())
        after = arguments.as_tuple("after is a list of ops", after)
        self.more_deps += after if fallback is None else (*after, fallback)
        self.middleware = arguments.as_tuple("middleware is a list", middleware)
        for layer in self.middleware:
            if not any(hasattr(layer, hook) for hook in HOOKS):
                raise TypeError(f"{layer!r} is no middleware: it has none of {', '.join(HOOKS)}")
        for name, function in ("when", when), ("undo", undo):
            if function is not None:
                arguments.function(name, function)
        if fan_out and (always or fallback is not None):
            raise TypeError("a fan-out takes neither always nor fallback")
        if batch_work and (self.middleware or undo or slots != 1 or other_ports or deps):
            raise ValueError(
                "a batch is one call in one slot of one port, so its ops take no middleware, undo, "
                "slots, further ports or named deps"
            )
        self.other_ports = other_ports
        self.batch = batch_work
        self.items: Iterable[object] | None = None  # For a fan-out or batched op with no source.
        self.retry: Retry | None = retry
        self.when: Callable[..., object] | None = when
        self.undo: Callable[..., object] | None = undo
        self.slots: Callable[..., object] | None = slots if callable(slots) else None
        self.spend: Spend | None = (
            spend if spend is None or callable(spend) else arguments.spend(spend)
        )
        self.terms: Terms = _shared_terms(
            arguments.whole_number("priority", priority, least=None),
            arguments.whole_number("slots", slots) if self.slots is None else 1,
            spend is not None,
            timeout_ns(timeout),
            policy_of(retry),
            fan_out,
            None if max_wait is None else arguments.nanoseconds("max_wait", max_wait),
            None if batch_work is None else batch_work._policy,
            len(after),
            when is not None,
            bool(always),
            fallback is not None,
            undo is not None,
            self.slots is not None,
        )


def _parameter_names(deps: object) -> tuple[str, ...]:
    if not isinstance(deps, Mapping):
        raise TypeError("deps= maps parameter names to ops; list other deps right after the work")
    if not all(isinstance(name, str) for name in deps):
        raise TypeError(f"the keys of deps are parameter names, not {list(deps)!r}")
    return tuple(deps)


NO_OPTIONS: Final = Options()  # Shared by the many ops that have none.
NO_OPTIONS.terms = PLAIN


class RunOptions:
    """The keywords of `retire`."""

    def __init__(
        self,
        *,
        signal: Any = None,
        on_fault: Any = "squash",
        window: Any = None,
        observers: Any = (),
        key: Any = None,
        deadline: Any = None,
        undo: Any = None,
    ) -> None:
        if on_fault not in ("squash", "halt", "cancel", "suspend"):
            raise ValueError(
                f"on_fault is 'squash' or 'halt', or else 'cancel' or 'suspend', not {on_fault!r}"
            )
        if window is not None:
            window = arguments.whole_number("window (or None for no window)", window)
        if key is not None and not isinstance(key, (str, int, UUID)):
            raise TypeError(f"a key is text, a whole number or a UUID, not {key!r:.80}")
        if undo is not None and not isinstance(undo, Undo):
            raise TypeError(f"a run's undo must be given as Undo(...), not {undo!r}")
        self.observers: tuple[Observer, ...] = arguments.as_tuple("observers is a list", observers)
        for observer in self.observers:
            arguments.function("an observer", observer)
        self.signal = checked_signal(signal)
        self.on_fault: OnFault = on_fault
        self.window: int | None = window
        self.key = None if key is None else str(key)
        self.deadline_ns = None if deadline is None else arguments.nanoseconds("deadline", deadline)
        self.undo: Undo | None = undo


def checked_signal(signal: object) -> Signal | None:
    """Refuse what is neither a `Signal` nor None."""
    if signal is not None and not isinstance(signal, Signal):
        raise TypeError(f"signal must be a Signal, not {signal!r}")
    return signal


NO_RUN_OPTIONS: Final = RunOptions()


@mypyc_attr(serializable=True)
class Node:
    """What `op` and `fan_out` give. `port` is the first, if it has several."""

    def __init__(
        self, work: Any, deps: Sequence[Any], port: Any, label: object, options: Options
    ) -> None:
        arguments.function("work", work)
        if label is not None and not isinstance(label, str):
            raise TypeError(f"a label is text, not {label!r}")
        self.work: Callable[..., Any] = work
        self.deps = deps
        self.port: Any = port
        self.label: str | None = label
        self.options = options
        self.claimed = False
        binding = _binding_of(port)
        if options is NO_OPTIONS:
            return
        if binding.spec.adopted and (options.terms.slots > 1 or options.slots or options.batch):
            raise ValueError("an adopted limiter grants single slots; use a Port(n) to claim more")
        if isinstance(options.spend, dict):
            self.check_units(options.spend)

    def check_units(self, units: Collection[str]) -> None:
        """Refuse a spend in which a unit seems misspelled, as that would turn its limit off."""
        rates, batch = _binding_of(self.port).spec.rates, self.options.terms.batch
        for other in self.options.other_ports:
            rates += _binding_of(other).spec.rates
        if (rates or batch) and (words := misspelled_unit(units, rates, batch)) is not None:
            raise Mismatch(f"op {self.label or work_name(self.work)!r} {words}")

    def __repr__(self) -> str:
        return f"<op {self.label or work_name(self.work)!r} on {self.port!r}>"


def with_options(
    work: Any, deps: tuple[Any, ...], port: Any, label: Any, fan_out: FanOut | None, keywords: Any
) -> Node:
    """The node for a call of `op` or `fan_out`."""
    batch = work if isinstance(work, Batch) else None
    if batch is not None and len(deps) != 1:
        raise TypeError(f"an op of a batch has one dep, whose value is its item, not {len(deps)}")
    ports = _several_ports(port) if isinstance(port, (list, tuple)) and port else (port,)
    options = Options(fan_out, batch, ports[1:], **keywords)
    return Node(work, deps + options.more_deps, ports[0], label, options)


def _several_ports(given: Any) -> tuple[Any, ...]:
    """Without `OPEN`, where nothing has to wait, unless that leaves none."""
    ports = [port for port in given if not _binding_of(port).serves_all_loops] or given[:1]
    if len(set(ports)) < len(ports):
        raise ValueError("a port is listed twice; claim more of it with slots=")
    for port in ports:
        if len(ports) > 1 and _binding_of(port).lessor is not None:
            raise ValueError(
                f"{port!r} is adopted or shared, so it cannot be taken at once with another port; "
                "use `async with other.slot()` inside the work instead"
            )
    return tuple(ports)


def _binding_of(port: object) -> PortBinding:
    """All that the engine sees of a `Port`."""
    binding = getattr(port, "_binding", None)
    if not isinstance(binding, PortBinding):
        raise TypeError(f"port must be a Port, or OPEN for no bound, not {port!r}")
    return binding


# Ops that users make by hand

_PARTS: Final = ("label", "deps", "port", "work", "claimed")
# Not the other keywords, whose names such an object may well use for methods of its own.
_OPTIONS: Final = ("middleware", "priority", "slots", "spend", "timeout", "retry")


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
    if isinstance(op.deps, Mapping):
        given["deps"] = op.deps
    options = Options(**given) if given else NO_OPTIONS
    try:
        op.claimed = op.claimed
        return Node(op.work, (), op.port, op.label, options)
    except (AttributeError, TypeError) as error:
        raise NotAnOp(f"{op!r:.80} is no op: {error}") from None
