"""The keywords of an op and of a run, checked and put in the spec's terms.

What users pass is typed as `Any`, or compiled code would refuse it before we could say why.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Final
from uuid import UUID

from mypy_extensions import mypyc_attr

from issue_runtime.api import arguments
from issue_runtime.api.batches import Batch
from issue_runtime.api.events import Observer
from issue_runtime.api.options import (
    HOOKS,
    Retry,
    Spend,
    Undo,
    check_observer,
    policy_of,
    timeout_ns,
)
from issue_spec.limits import FanOut, OnFault, Terms

# A service builds the same few again and again, and looking one up is cheaper.
_shared_terms: Final = lru_cache(256)(Terms)


@mypyc_attr(serializable=True)
class Options:
    """An op's. Its deps are those passed by position, by `names`, the `after` ones, a fallback."""

    __slots__ = (
        "batch", "items", "middleware", "names", "other_ports", "retry", "spend", "terms",
        "timeout", "undo", "when",
    )  # fmt: skip

    def __init__(
        self,
        names: tuple[Any, ...] = (),
        fan_out: FanOut | None = None,
        *,
        other_ports: tuple[Any, ...] = (),
        batch: Batch[Any, Any, Any] | None = None,
        after: int = 0,
        fallback: bool = False,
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
        if names and not all(isinstance(name, str) for name in names):
            raise TypeError(f"the keys of deps are parameter names, not {names!r}")
        if middleware != () and not isinstance(middleware, Iterable):
            raise TypeError(f"middleware is a list, not {middleware!r}")
        self.middleware = tuple(middleware)
        for layer in self.middleware:
            if not any(hasattr(layer, hook) for hook in HOOKS):
                raise TypeError(f"{layer!r} is no middleware: it has none of {', '.join(HOOKS)}")
        for name, function in ("when", when), ("undo", undo):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        if batch is not None and (self.middleware or undo or slots != 1 or other_ports or names):
            raise ValueError(
                "a batch is one call in one slot of one port, so its ops take no middleware, undo, "
                "slots, further ports or named deps"
            )
        self.names = names
        self.other_ports = other_ports
        self.batch = batch
        self.items: Iterable[object] | None = None  # Those of a fan-out that has no source.
        self.retry: Retry | None = retry
        self.timeout: object = timeout
        self.when: Callable[..., object] | None = when
        self.undo: Callable[..., object] | None = undo
        self.spend: Spend | None = (
            spend if spend is None or callable(spend) else arguments.spend(spend)
        )
        self.terms: Terms = _shared_terms(
            arguments.whole_number("priority", priority, least=None),
            arguments.whole_number("slots", slots),
            spend is not None,
            timeout_ns(timeout),
            policy_of(retry),
            fan_out,
            None if max_wait is None else arguments.nanoseconds("max_wait", max_wait),
            None if batch is None else batch._policy,
            after,
            when is not None,
            bool(always),
            fallback,
            undo is not None,
        )


class RunOptions:
    """A run's, but for its signal."""

    __slots__ = ("deadline_ns", "key", "observers", "on_fault", "undo", "undo_policy", "window")

    def __init__(
        self,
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
        if not isinstance(observers, tuple) and not isinstance(observers, Iterable):
            raise TypeError(f"observers is a list of functions, not {observers!r}")
        if key is not None and not isinstance(key, str | int | UUID):
            raise TypeError(f"a key is text, a whole number or a UUID, not {key!r:.80}")
        if undo is not None and not isinstance(undo, Undo):
            raise TypeError(f"a run's undo must be given as Undo(...), not {undo!r}")
        self.on_fault: OnFault = on_fault
        self.window: int | None = window
        self.observers: tuple[Observer, ...] = tuple(observers)
        for observer in self.observers:
            check_observer(observer)
        self.key = None if key is None else str(key)
        self.deadline_ns = None if deadline is None else arguments.nanoseconds("deadline", deadline)
        self.undo: Undo | None = undo
        self.undo_policy = None if undo is None else undo._policy
