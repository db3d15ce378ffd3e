"""An op's options beyond its work, deps, port and label, checked and put in the spec's terms."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from issue_runtime.api import arguments
from issue_runtime.drivers.loops import Clock
from issue_spec.limits import FanOut, RetryPolicy, Terms

HOOKS = ("before", "after", "error", "cancel")

Spend = Mapping[str, float] | Callable[..., Mapping[str, float]]
ErrorKinds = type[BaseException] | tuple[type[BaseException], ...]


@dataclass(frozen=True, slots=True)
class Retry:
    """Up to `attempts` in all, for errors of the kinds in `on` (L6).

    The waits are `backoff` seconds, growing by `factor` up to `max_backoff`, and each is cut by
    a random fraction of up to `jitter`.
    """

    attempts: int
    backoff: float = 0.0
    factor: float = 2.0
    max_backoff: float | None = None
    jitter: float = 0.0
    on: ErrorKinds = Exception
    _policy: RetryPolicy = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        kinds = self.on if isinstance(self.on, tuple) else (self.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"on is an exception class or a tuple of them, not {self.on!r}")
        if arguments.amount("jitter", self.jitter) > 1:
            raise ValueError(f"jitter is a fraction from 0 to 1, not {self.jitter}")
        longest = self.max_backoff
        policy = RetryPolicy(
            arguments.whole_number("attempts, which counts the first,", self.attempts),
            arguments.nanoseconds("backoff", self.backoff),
            float(arguments.amount("factor", self.factor, positive=True)),
            None if longest is None else arguments.nanoseconds("max_backoff", longest),
            float(self.jitter),
        )
        object.__setattr__(self, "_policy", policy)

    def _draw(self, clock: Clock) -> float:
        """The chance that jitter needs. A rehearsal takes it from its script instead."""
        return clock.draw() if self.jitter else 0.0


class Options:
    """`names` are those of the last deps, whose values are passed by name."""

    __slots__ = ("items", "middleware", "names", "retry", "spend", "terms", "timeout")

    def __init__(
        self,
        names: tuple[str, ...] = (),
        fan_out: FanOut | None = None,
        middleware: Iterable[object] = (),
        priority: int = 0,
        slots: int = 1,
        spend: Spend | None = None,
        timeout: float | None = None,
        retry: Retry | None = None,
    ) -> None:
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"the keys of deps are parameter names, not {names!r}")
        if not isinstance(retry, Retry | None):
            raise TypeError(f"retry must be given as Retry(attempts, ...), not {retry!r}")
        if not isinstance(middleware, Iterable):
            raise TypeError(f"middleware is a list, not {middleware!r}")
        self.middleware = tuple(middleware)
        for layer in self.middleware:
            if not any(hasattr(layer, hook) for hook in HOOKS):
                raise TypeError(f"{layer!r} is no middleware: it has none of {', '.join(HOOKS)}")
        self.names = names
        self.items: Iterable[object] | None = None  # A rehearsed fan-out has no source.
        self.retry = retry
        self.timeout = timeout
        self.spend = spend if spend is None or callable(spend) else arguments.spend(spend)
        self.terms = Terms(
            arguments.whole_number("priority", priority, least=None),
            arguments.whole_number("slots", slots),
            spend is not None,
            None if timeout is None else arguments.nanoseconds("timeout", timeout, positive=True),
            None if retry is None else retry._policy,
            fan_out,
        )
