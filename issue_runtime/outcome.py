"""What a run gives back: `Outcome`, and the `Suspension` of a paused one."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, overload

import issue_spec
from issue_runtime.api.errors import Misuse, SuspensionSpent
from issue_runtime.api.settlements import Settled
from issue_runtime.engine.observing import ObserverFailure
from issue_runtime.engine.run import LiveRun
from issue_runtime.ops import Op
from issue_spec import PathStep, Summary, Trace
from issue_spec.machine import SETTLED
from issue_spec.trace import RunStatus

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Failure:
    """Something that failed a run, and the label of the op that it is charged to (S8)."""

    label: str
    error: BaseException


class Suspension:
    """A paused run, live in this process, to be given once to `resume` or `abandon` (P4)."""

    __slots__ = ("__weakref__", "_runs", "label", "reason")

    def __init__(self, run: LiveRun) -> None:
        self._runs = [run]  # Popping is atomic, so two threads cannot both have it.
        op, self.reason = run.pause_reasons.popitem()
        self.label = run.results.labels[op]

    def _take(self) -> LiveRun:
        try:
            return self._runs.pop()
        except IndexError:
            raise SuspensionSpent(
                f"the suspension at {self.label!r} has been used; go on from the later outcome"
            ) from None

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a suspension is live and single-use, so it cannot be copied or pickled")

    def __del__(self) -> None:
        if self._runs and any(ledger.prepared for ledger in self._runs[0].spec.ledgers.values()):
            self._runs[0].log_left_undone("its suspension was dropped")  # Few see such warnings.
            warnings.warn(
                f"the suspension at {self.label!r} was dropped with effects still prepared; "
                "resume or abandon it",
                ResourceWarning,
                stacklevel=2,
            )

    def __repr__(self) -> str:
        return f"<Suspension at {self.label!r}: {self.reason!r}>"


class Outcome(Mapping[str, Settled[Any]]):
    """The settlements of the ops that the graph names, by name or, typed, by the op itself."""

    __slots__ = ("_record", "_results", "_settlements", "observer_failures", "suspension", "trace")

    def __init__(self, run: LiveRun) -> None:
        self._results = run.results
        self._record = run.record
        self._settlements: dict[int, Settled[Any]] = {}
        self.trace: Trace = run.trace
        self.suspension = Suspension(run) if run.trace.status == "suspended" else None
        failures = () if run.observers is None else run.observers.failures
        self.observer_failures: tuple[ObserverFailure, ...] = tuple(failures)

    @property
    def status(self) -> RunStatus:
        """The first that applies: abandoned, failed, aborted, suspended, succeeded (S7)."""
        return self.trace.status

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Every failure, by rank (S8)."""
        results = self._results
        return tuple(
            Failure(results.labels[failure.op], results.error_of(failure))
            for failure in self._record.ranked_failures()
        )

    @property
    def primary(self) -> Failure | None:
        """The first failure of a failed run."""
        return self.failures[0] if self.status == "failed" else None

    def raise_unless_succeeded(self) -> None:
        """Raise the primary error, the abort's reason or `Abandoned`, or say that it is paused."""
        if (primary := self.primary) is not None:
            raise primary.error
        if self.suspension is not None:
            raise Misuse(f"the run is suspended at {self.suspension.label!r}; resume or abandon it")
        if self._record.stopped is not None:
            raise self._results.cause(self._record.stopped)

    @overload
    def __getitem__(self, key: str) -> Settled[Any]: ...
    @overload
    def __getitem__(self, key: Op[T, Any]) -> Settled[T]: ...
    def __getitem__(self, key: object) -> Settled[Any]:
        op = self._ordinal(key)
        if op is None:
            raise KeyError(key)
        if op not in self._settlements:
            self._settlements[op] = self._results.settlement(op)
        return self._settlements[op]

    def _ordinal(self, key: Any) -> int | None:
        layout = self._results.layout
        op = layout.named_ordinals.get(id(key))
        if op is None and isinstance(key, Hashable) and key in layout.entries:
            op = layout.named_ordinals[id(layout.entries[key])]
        return op if op is not None and self._record.states[op] in SETTLED else None

    def __contains__(self, key: object) -> bool:
        return self._ordinal(key) is not None

    def __iter__(self) -> Iterator[str]:
        names = self._results.layout.entries
        return filter(self.__contains__, names) if self._record.unsettled else iter(names)

    def __len__(self) -> int:
        return sum(1 for _ in self) if self._record.unsettled else len(self._results.layout.entries)

    def __repr__(self) -> str:
        primary = self.primary
        blame = "" if primary is None else f" at {primary.label!r}: {primary.error!r}"
        return f"<Outcome {self.status}{blame}>"


def critical_path(outcome: Outcome) -> list[PathStep]:
    """The chain of ops that ends at the last one to settle (S10)."""
    return issue_spec.critical_path(outcome.trace)


def summarize(outcome: Outcome) -> Summary:
    """Where the run's time went."""
    return issue_spec.summarize(outcome.trace)
