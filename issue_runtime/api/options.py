"""What users build to give an op or a port: `Retry`, `Rate`, `Undo` and `Batch`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, MappingView, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from itertools import count, islice
from operator import is_
from typing import Any, Generic, TypeVar
from uuid import UUID

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Context
from issue_runtime.drivers.loops import Clock
from issue_spec.limits import BatchPolicy, RateLimit, RetryPolicy, UndoPolicy

Item = TypeVar("Item")
T = TypeVar("T")
Opts = TypeVar("Opts")

HOOKS = ("before", "after", "error", "cancel")

Spend = Mapping[str, float] | Callable[..., Mapping[str, float]]
Key = str | int | UUID | None
ErrorKinds = type[BaseException] | tuple[type[BaseException], ...]

_batch_serials = count(1)


@dataclass(frozen=True, slots=True)
class Retry:
    """Up to `attempts` in all, for errors of the kinds in `on`, or that pass it as a test (L6).

    The waits are `backoff` seconds, growing by `factor` up to `max_backoff`, and each is cut by
    a random fraction of up to `jitter`.
    """

    attempts: int
    backoff: float = 0.0
    factor: float = 2.0
    max_backoff: float | None = None
    jitter: float = 0.0
    on: ErrorKinds | Callable[[Any], object] = Exception
    _policy: RetryPolicy = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.on, type) or not callable(self.on):
            for kind in self.on if isinstance(self.on, tuple) else (self.on,):
                if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                    raise TypeError(
                        "on is an exception class, a tuple of them or a function of the error, "
                        f"not {self.on!r}"
                    )
        elif iscoroutinefunction(self.on):
            raise TypeError("on must be a plain function of the error, not an async one")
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

    def _judge(self, error: BaseException, clock: Clock) -> tuple[bool, float]:
        """Whether the error may be retried, and the random number that jitter needs."""
        return self._matches(error), clock.draw() if self.jitter else 0.0

    def _matches(self, error: BaseException) -> bool:
        if isinstance(self.on, type | tuple):
            if isinstance(error, self.on):
                return True
        elif isinstance(error, Exception) and not isinstance(error, ExceptionGroup):
            return bool(self.on(error))
        # A task group raises such a group.
        return isinstance(error, BaseExceptionGroup) and all(map(self._matches, error.exceptions))


@dataclass(frozen=True, slots=True, eq=False)
class Rate:
    """At most `limit` issues, or that much of `unit`, in any span of `per` seconds (L2).

    With `burst` it is a bucket instead, which holds that much, starts full, and refills evenly at
    `limit / per` (L10). Ops of negative priority may not use the share `reserve` of it (K6).
    """

    limit: float
    per: float
    unit: str | None = None
    reserve: float = 0.0
    burst: float | None = None
    _policy: RateLimit = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.unit, str | None):
            raise TypeError(f"a rate's unit is a name such as 'tokens', not {self.unit!r}")
        limit = arguments.amount("a rate's limit", self.limit, positive=True)
        burst = None if self.burst is None else arguments.amount("burst", self.burst, positive=True)
        if self.unit is None and burst is None and limit < 1:
            raise ValueError(f"no issue fits a limit of {limit}; allow 1 in a longer span instead")
        if self.unit is None and burst is not None and burst < 1:
            raise ValueError(f"no issue fits a burst of {burst}; make it 1 or more")
        if arguments.amount("reserve", self.reserve) >= 1:
            raise ValueError(f"reserve is a share from 0 to below 1, not {self.reserve}")
        per_ns = arguments.nanoseconds("per", self.per, positive=True)
        policy = RateLimit(limit, per_ns, self.unit, float(self.reserve), burst)
        object.__setattr__(self, "_policy", policy)

    def __eq__(self, other: object) -> bool:
        """To the nanosecond, so that a rate with `per=1 / 3` finds its headroom."""
        return isinstance(other, Rate) and self._policy == other._policy

    def __hash__(self) -> int:
        return hash(self._policy)


def rate_limits(rates: Iterable[Rate]) -> tuple[RateLimit, ...]:
    """A port's rates in the spec's terms."""
    rule = "rates is a list such as [Rate(500, per=60)]"
    listed = arguments.as_tuple(rule, rates)
    if not all(isinstance(rate, Rate) for rate in listed):
        raise TypeError(f"{rule}, not {rates!r}")
    return tuple(rate._policy for rate in listed)


@dataclass(frozen=True, slots=True)
class Undo:
    """How a run's entries are compensated (U2, U3). `retry` and `timeout` cover each call.

    With `parallel`, the calls go through their ops' ports, each as soon as those of its op's
    dependents are done. Otherwise they are made one by one, in reverse.
    """

    parallel: bool = False
    retry: Retry | None = None
    timeout: float | None = None
    _policy: UndoPolicy = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        policy = UndoPolicy(bool(self.parallel), policy_of(self.retry), timeout_ns(self.timeout))
        object.__setattr__(self, "_policy", policy)


def policy_of(retry: object) -> RetryPolicy | None:
    """A `Retry` in the spec's terms."""
    if retry is not None and not isinstance(retry, Retry):
        raise TypeError(f"retry must be given as Retry(attempts, ...), not {retry!r}")
    return None if retry is None else retry._policy


def timeout_ns(timeout: object) -> int | None:
    """A timeout in the spec's terms."""
    return None if timeout is None else arguments.nanoseconds("timeout", timeout, positive=True)


def work_name(work: object) -> str:
    """The label of an op that has no other (G5)."""
    while isinstance(work, partial):
        work = work.func
    return str(getattr(work, "__name__", type(work).__name__))


class Uncancellable:
    """Work that goes on to its end though it is cancelled, as in a thread."""

    async def perform(
        self, too_late: Callable[[Any], object] | None, ctx: Any, /, *args: Any, **named: Any
    ) -> Any:
        """Do the work. `too_late` is given what it returns after a cancellation."""
        raise NotImplementedError


class Batch(Generic[Item, T, Opts]):
    """The work of ops with one dep: `work(ctx, items)` gives a result for each item, in order.

    Ops that wait at a port go together once there are `size` of them, one more would take their
    summed `spend` over `max_spend`, or the oldest has waited `max_wait` seconds. An exception among
    the results faults its op alone.
    """

    def __init__(
        self,
        work: Callable[  # pyright keeps out of `T` only the very kinds that are named here.
            [Context[Opts], list[Item]],
            Awaitable[Iterable[T | Exception | BaseException]]
            | Iterable[T | Exception | BaseException],
        ],
        *,
        size: int,
        max_wait: float,
        max_spend: Mapping[str, float] | None = None,
    ) -> None:
        arguments.function("work", work)
        self.__name__ = work_name(work)
        self._work = work
        caps = {} if max_spend is None else arguments.spend(max_spend, "max_spend", positive=True)
        self._policy = BatchPolicy(
            self.__name__,
            arguments.whole_number("size", size),
            arguments.nanoseconds("max_wait", max_wait),
            next(_batch_serials),
            tuple(sorted(caps.items())),
        )

    async def __call__(self, ctx: Context[Opts], item: Item, /) -> T:
        """Called by other work, and not as an op's own, it serves this one item at once."""
        given = self._work(ctx, lent := [item])
        (result,) = self._results(await given if isawaitable(given) else given, [item], lent)
        if isinstance(result, BaseException):
            raise result
        value: T = result
        return value

    def _results(self, given: Any, items: list[Item], lent: list[Item]) -> list[Any]:
        """What the work has `given` for the `items`, of which it was `lent` a copy."""
        name = f"batch {self.__name__!r}"
        is_unordered = isinstance(given, Set) and not isinstance(given, Sequence | MappingView)
        is_misread = isinstance(given, str | bytes | bytearray | Mapping)  # As characters or keys.
        if not isinstance(given, Iterable) or is_misread or is_unordered:
            raise TypeError(
                f"{name} must return a list, in the order of its items, "
                f"not the {type(given).__name__} {given!r:.80}"
            )
        results = list(islice(given, 1000 * len(items)))
        if len(results) != len(items):
            raise ValueError(
                f"{name} was given {len(items)} items and returned {len(results)} results; "
                "return one for each item, in order"
            )
        is_changed = not all(map(is_, items, lent))
        if is_changed and sorted(map(id, items)) == sorted(map(id, lent)):
            raise ValueError(
                f"{name} reordered its list of items, so its results could go to the wrong ops; "
                "reorder a copy, and return the results in the order of the list"
            )
        return results

    def __repr__(self) -> str:
        return f"<Batch {self.__name__!r} of up to {self._policy.size}>"
