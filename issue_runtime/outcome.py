"""What a run gives back: `Outcome`, and the `Suspension` of a paused one."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, TypeVar, overload

import issue_spec
from issue_runtime.api.contexts import Signal
from issue_runtime.api.events import ObserverFailure
from issue_runtime.api.settlements import Faulted, Settled
from issue_runtime.engine.executor import LiveRun
from issue_runtime.errors import Halted, Misuse, SuspensionSpent, naming_op, noted
from issue_runtime.ops import Op
from issue_spec import Trace, machine
from issue_spec.limits import RunStatus
from issue_spec.machine import SETTLED, Phase, State

T = TypeVar("T")

MOST_NAMED = 20  # Of the entries that were left behind, in the notes of an error.


@dataclass(frozen=True, slots=True)
class Failure:
    """Something that failed a run, and the label of the op that it is charged to (S8)."""

    label: str
    error: BaseException


@dataclass(frozen=True, slots=True)
class LeftBehind:
    """An entry of the op `label` whose compensation failed (U2). `key` is its `ctx.key`.

    `prepared` is what its `prepare` returned or, for an `undo`, the op's value.
    """

    key: str
    label: str
    prepared: Any
    error: BaseException


class Suspension:
    """A run that is live in this process, to be given once to `resume` or `abandon` (P4).

    `pauses` has the label and reason of each op that paused it. `label` and `reason` are those of
    the first, or else of its first stalled op and its error (U5).
    """

    __slots__ = ("__weakref__", "_runs", "label", "pauses", "reason")

    def __init__(self, run: LiveRun, stalled: tuple[Failure, ...]) -> None:
        self._runs = [run]  # Popping is atomic, so two threads cannot both have it.
        reasons, run.results.pause_reasons = run.results.pause_reasons, {}
        self.pauses: tuple[tuple[str, Any], ...] = tuple(
            (run.results.labels[op], reasons[op]) for op in sorted(reasons, key=run.spec.rank)
        )
        first = self.pauses[0] if self.pauses else (stalled[0].label, stalled[0].error)
        self.label: str = first[0]
        self.reason: Any = first[1]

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
            self._runs[0].log_unreported("its suspension was dropped")  # Few see such warnings.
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

    # Most runs leave these as they are.
    suspension: Suspension | None = None
    left_behind: tuple[LeftBehind, ...] = ()
    observer_failures: tuple[ObserverFailure, ...] = ()
    _stalled: tuple[Failure, ...] = ()
    _trace: Trace | None = None
    _signal: Signal | None = None

    def __init__(self, run: LiveRun) -> None:
        self._results = run.results
        self._record = record = run.record
        if record.phase is Phase.SUSPENDED:
            self._stalled = self._note_stalled()
            self.suspension = Suspension(run, self._stalled)
        if run.observers is not None:
            self._trace = run.observed_trace
            self.observer_failures = tuple(run.observers.failures)
        if record.stopped is not None:
            self._signal = run.callers_signal
        if record.failures:  # It has ended, then.
            self.left_behind = _left_behind(run)
            run.part_with_results()

    @cached_property
    def _settlements(self) -> dict[int, Settled[Any]]:
        return {}

    def _note_stalled(self) -> tuple[Failure, ...]:
        """U5: they show as faulted here, whatever becomes of them when the run goes on."""
        results, ops = self._results, sorted(self._record.stalled, key=self._record.rank)
        self._settlements.update({op: results.settlement(op) for op in ops})
        for op in ops[:1]:
            naming_op(results.fault_of(op), results.labels[op], results.last_attempt(op))
        return tuple(Failure(results.labels[op], results.fault_of(op)) for op in ops)

    @property
    def trace(self) -> Trace:
        """What happened, with no user values."""
        if self._trace is None:
            self._trace = self._results.trace(self._record)
        return self._trace

    @property
    def status(self) -> RunStatus:
        """The first that applies: abandoned, failed, aborted, suspended, succeeded (S7)."""
        return self._record.status

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Every failure, by rank (S8), or the stalled ops of a suspended run (U5)."""
        results = self._results
        return self._stalled or tuple(
            Failure(results.labels[failure.op], results.error_of(failure))
            for failure in self._record.ranked_failures()
        )

    @property
    def primary(self) -> Failure | None:
        """The first failure of a failed run."""
        if self.status != "failed":
            return None
        first = self._record.ranked_failures()[0]
        return Failure(self._results.labels[first.op], self._error_of(first))

    def _error_of(self, failure: machine.Failure) -> BaseException:
        results, entry = self._results, failure.entry
        attempt = results.last_attempt(failure.op) if entry is None else entry.attempt
        return naming_op(results.error_of(failure), results.labels[failure.op], attempt)

    def raise_unless_succeeded(self) -> None:
        """Raise the primary error, the abort's reason or `Abandoned`, or say that it is paused."""
        if self.suspension is not None:
            message = f"the run is suspended at {self.suspension.label!r}; resume or abandon it"
            raise noted(self._stalled[0].error, message) if self._stalled else Misuse(message)
        if (primary := self.primary) is not None:
            raise self._naming_what_is_left(primary.error)
        if self._record.stopped is not None:
            cause = self._naming_what_is_left(self._results.cause(self._record.stopped))
            if self._signal is not None and cause is self._signal.reason:
                self._signal.raise_if_aborted()  # Without the frames of other runs that raised it.
            raise cause

    def _naming_what_is_left(self, error: BaseException) -> BaseException:
        for entry in self.left_behind[:MOST_NAMED]:
            noted(error, f"left behind: {entry.key!r}, whose undo raised {entry.error!r}")
        if self.left_behind[MOST_NAMED:]:
            noted(error, f"and {len(self.left_behind) - MOST_NAMED} more; see outcome.left_behind")
        return error

    @overload
    def value(self, key: str) -> Any: ...
    @overload
    def value(self, key: Op[T, Any]) -> T: ...
    def value(self, key: Any) -> Any:
        """The op's value if the run succeeded. Otherwise raise the error at the root of it all."""
        op = self._results.layout.find(key)
        if op is not None and self._record.status == "succeeded":
            return self._results.value(op)
        if self.suspension is None:
            own = self[key]
            # U4: an op that faulted as `Halted` was cancelled by another op's fault.
            if isinstance(own, Faulted) and not isinstance(own.error, Halted):
                raise self._naming_what_is_left(naming_op(own.error, own.label, own._attempt))
            if op in self._blame:
                raise self._naming_what_is_left(self._error_of(self._blame[op]))
        self.raise_unless_succeeded()
        raise AssertionError("a run that has not succeeded raises")

    @cached_property
    def _blame(self) -> dict[int, machine.Failure]:
        """For each op that was squashed because of failures upstream, the first by rank (S8)."""
        record, blame = self._record, {}
        for failure in record.ranked_failures():
            reached = [failure.op] if failure.kind == "op" else []
            while reached:
                for dependent in record.dependents[reached.pop()]:
                    if record.states[dependent] is State.SQUASHED and dependent not in blame:
                        blame[dependent] = failure
                        reached.append(dependent)
        return {op: blame[op] for op in blame if record.reasons[op].op is not None}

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
        op = self._results.layout.find(key)
        if op is None or op in self._settlements or self._record.states[op] in SETTLED:
            return op
        return None

    def __contains__(self, key: object) -> bool:
        return self._ordinal(key) is not None

    def __iter__(self) -> Iterator[str]:
        names = self._results.layout.names
        return filter(self.__contains__, names) if self._record.unsettled else iter(names)

    def __len__(self) -> int:
        return sum(1 for _ in self) if self._record.unsettled else len(self._results.layout.names)

    def __repr__(self) -> str:
        primary = self.primary
        blame = "" if primary is None else f" at {primary.label!r}: {primary.error!r}"
        left = f", {len(self.left_behind)} left behind" if self.left_behind else ""
        return f"<Outcome {self.status}{blame}{left}>"


def _left_behind(run: LiveRun) -> tuple[LeftBehind, ...]:
    results, labels = run.results, run.results.labels
    return tuple(
        LeftBehind(
            labels.idempotency_key(entry),
            labels[entry.op],
            run.effects[entry].held,
            results.error_of(failure),
        )
        for failure in run.record.failures
        if failure.kind == "compensate" and (entry := failure.entry) is not None
    )


def critical_path(outcome: Outcome) -> "list[issue_spec.PathStep]":
    """The chain of ops that ends at the last one to settle (S10)."""
    return issue_spec.critical_path(outcome.trace)


def summarize(outcome: Outcome) -> "issue_spec.Summary":
    """Where the run's time went."""
    return issue_spec.summarize(outcome.trace)
