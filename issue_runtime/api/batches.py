"""`Batch`: work that serves many ops in one call (B4, B5)."""

from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from itertools import count, islice
from typing import Any, Generic, TypeVar

from issue_runtime.api import arguments
from issue_runtime.api.contexts import Context
from issue_runtime.api.naming import work_name
from issue_spec.limits import BatchPolicy

Item = TypeVar("Item")
T = TypeVar("T")
Opts = TypeVar("Opts")

_serials = count(1)


class Batch(Generic[Item, T, Opts]):
    """The work of ops with one dep: `work(ctx, items)` gives a result for each item, in order.

    Ops that wait at a port go together once there are `size` of them, or the oldest has waited
    `max_wait` seconds. An exception among the results faults its op alone.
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
    ) -> None:
        if not callable(work):
            raise TypeError(f"work must be a function, not {work!r}; pass it without calling it")
        self.__name__ = work_name(work)
        self._work = work
        self._policy = BatchPolicy(
            self.__name__,
            arguments.whole_number("size", size),
            arguments.nanoseconds("max_wait", max_wait),
            next(_serials),
        )

    async def __call__(self, ctx: Context[Opts], item: Item, /) -> T:
        """Called by other work, and not as an op's own, it serves this one item at once."""
        given = self._work(ctx, [item])
        (result,) = self._results(await given if isawaitable(given) else given, 1)
        if isinstance(result, BaseException):
            raise result
        value: T = result
        return value

    def _results(self, given: Any, wanted: int) -> list[Any]:
        """What the work returned, as a list of the right length."""
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | dict):
            raise TypeError(f"batch {self.__name__!r} must return a list, not {given!r:.80}")
        results = list(islice(given, 1000 * wanted))
        if len(results) != wanted:
            raise ValueError(
                f"batch {self.__name__!r} was given {wanted} items and returned {len(results)} "
                "results; return one for each item, in order"
            )
        return results

    def __repr__(self) -> str:
        return f"<Batch {self.__name__!r} of up to {self._policy.size}>"
