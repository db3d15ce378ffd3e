"""An op's value that is an iterator, which its first reader would use up for the others."""

from collections.abc import AsyncIterator, Iterator
from functools import lru_cache
from itertools import count, cycle
from threading import RLock
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import anyio

from issue_spec.machine import Graph


@lru_cache(256)
def can_run_out(kind: type) -> bool:
    """Whether values of this class are iterators, other than those that are made to be endless."""
    return kind is AsyncGeneratorType or (hasattr(kind, "__next__") and kind not in (count, cycle))


def count_reads(graph: Graph, op: int) -> int:
    """How often other ops may be given the op's value. A dependent that may get it again is two."""
    reads = int(op in graph.stands_in_for)
    for dependent in graph.dependents[op]:
        terms, deps = graph.terms[dependent], graph.deps[dependent]
        if op in deps[: len(deps) - terms.after]:
            computes = terms.conditional or terms.spends or terms.computes_slots
            reads += 2 if computes or terms.retry or terms.fan_out else 1
    return reads


class SharedIterator:
    """Keeps what an iterator gives, as it is asked for, so that each reader gets all of it.

    Readers may be in threads. One that `was_read` before must not pass for an empty one.
    """

    def __init__(self, source: Any, was_read: bool) -> None:
        self._source = source
        self._was_read = was_read or (isinstance(source, GeneratorType) and not source.gi_frame)
        self._items: list[Any] = []
        self._error: BaseException | None = None
        self._is_over = False
        self._lock: Any = anyio.Lock() if isinstance(source, AsyncGeneratorType) else RLock()

    def for_reader(self) -> object:
        """Only a generator, `map` or the like can be replaced. A file is wanted for its methods."""
        if isinstance(self._source, AsyncGeneratorType):
            return aiter(self)
        is_plain = type(self._source).__module__ in ("builtins", "itertools")
        return iter(self) if is_plain else self._source

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._source, AsyncGeneratorType):
            raise TypeError("a fan-out cannot list an async generator; return a list")
        at = 0
        while at < len(self._items) or self._pull(at):
            yield self._items[at]
            at += 1

    def _pull(self, at: int) -> bool:
        with self._lock:
            if at == len(self._items) and not self._is_over:
                try:
                    self._items.append(next(self._source))
                except BaseException as error:
                    self._end(error, StopIteration)
        return self._has_item(at)

    async def __aiter__(self) -> AsyncIterator[Any]:
        at = 0
        while at < len(self._items) or await self._pull_async(at):
            yield self._items[at]
            at += 1

    async def _pull_async(self, at: int) -> bool:
        async with self._lock:
            if at == len(self._items) and not self._is_over:
                try:
                    self._items.append(await anext(self._source))
                except BaseException as error:
                    self._end(error, StopAsyncIteration)
        return self._has_item(at)

    def _end(self, error: BaseException, usual_end: type[Exception]) -> None:
        self._is_over = True
        if not isinstance(error, Exception):  # Such as a cancellation, which is this reader's own.
            self._error = RuntimeError("another reader was interrupted, which ended this iterator")
            raise error
        if not isinstance(error, usual_end):
            self._error = error
        elif self._was_read and not self._items:
            self._error = ValueError("this iterator has been used up; return a new one, or a list")

    def _has_item(self, at: int) -> bool:
        """An error is raised to each reader when it has had the items before that."""
        if at == len(self._items) and self._error is not None:
            raise self._error
        return at < len(self._items)
