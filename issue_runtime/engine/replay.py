"""An op's value that is an iterator, which its first reader would use up for the others."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import count, cycle, repeat
from threading import RLock
from types import GeneratorType
from typing import Any

from issue_spec.machine import Graph


@lru_cache(256)
def can_run_out(kind: type) -> bool:
    """Whether values of this class are iterators, other than those that are made to be endless."""
    return hasattr(kind, "__next__") and kind not in (count, cycle, repeat)


def count_reads(graph: Graph, op: int) -> int:
    """How often other ops may be given the op's value. A dependent that may get it again is two."""
    reads = int(op in graph.stands_in_for)
    for dependent in graph.dependents[op]:
        terms, deps = graph.terms[dependent], graph.deps[dependent]
        if op in deps[: len(deps) - terms.after]:
            computes = terms.conditional or terms.spends or terms.computes_slots
            reads += 2 if computes or terms.retry or terms.fan_out else 1
    return reads


class Replay:
    """Keeps what an iterator gives, as it is asked for, so that each reader gets all of it.

    Readers may be in threads. One that `was_read` before must not pass for an empty one.
    """

    def __init__(self, source: Iterator[Any], was_read: bool) -> None:
        self._source = source
        self._was_read = was_read or (isinstance(source, GeneratorType) and not source.gi_frame)
        self._items: list[Any] = []
        self._error: BaseException | None = None
        self._is_over = False
        self._lock = RLock()

    def for_reader(self) -> Iterator[Any]:
        """Only a generator, `map` or the like can be replaced. A file is wanted for its methods."""
        is_plain = type(self._source).__module__ in ("builtins", "itertools")
        return iter(self) if is_plain else self._source

    def __iter__(self) -> Iterator[Any]:
        at = 0
        while at < len(self._items) or self._pull(at):
            yield self._items[at]
            at += 1
        if self._error is not None:
            raise self._error
        if self._was_read and not at:
            raise ValueError("this iterator has been used up; return a new one, or a list")

    def _pull(self, at: int) -> bool:
        """Return whether there is an item at this position."""
        with self._lock:
            if at == len(self._items) and not self._is_over:
                try:
                    self._items.append(next(self._source))
                except StopIteration:
                    self._is_over = True
                except BaseException as error:
                    self._is_over, self._error = True, error
            return at < len(self._items)
