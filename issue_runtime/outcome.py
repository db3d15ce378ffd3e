"""What a run gives back: `Outcome`, and the `Suspension` of a paused one."""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar, cast, overload

import issue_spec
from issue_runtime.api.events import ObserverFailure
from issue_runtime.api.settlements import Faulted, Retired, Settled, Squashed
from issue_runtime.engine.executor import LiveRun
from issue_runtime.errors import Halted, Misuse, SuspensionSpent, UpstreamFault
from issue_runtime.ops import Op
from issue_spec import PathStep, Summary, Trace
from issue_spec.machine import SETTLED, Phase
from issue_spec.trace import RunStatus

T = TypeVar("T")

MOST_NAMED = 20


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

    `label` and `reason` are those of its pause, or else its first stalled op and its error (U5).
    """

    __slots__ = ("__weakref__", "_runs", "label", "reason")

    def __init__(self, run: LiveRun, stalled: tuple[Failure, ...]) -> None:
        self._runs = [run]  # Popping is atomic, so two threads cannot both have it.
        if run.pause_reasons:
            op, self.reason = run.pause_reasons.popitem()
            self.label = run.results.labels[op]
        else:
            self.label, self.reason = stalled[0].label, stalled[0].error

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

    __slots__ = (
        "_record",
        "_results",
        "_settlements",
        "_stalled",
        "_started",
        "_trace",
        "left_behind",
        "observer_failures",
        "suspension",
    )

    def __init__(self, run: LiveRun) -> None:
        self._results = run.results
        self._record = record = run.record
        self._settlements: dict[int, Settled[Any]] = {}
        self._trace = run.trace
        self._started = run.started_ns, run.is_virtual
        self._stalled: tuple[Failure, ...] = ()
        self.suspension: Suspension | None = None
        if record.phase is Phase.SUSPENDED:
            self._note_stalled()
            self.suspension = Suspension(run, self._stalled)
        self.left_behind: tuple[LeftBehind, ...] = _left_behind(run) if record.failures else ()
        failures = () if run.observers is None else run.observers.failures
        self.observer_failures: tuple[ObserverFailure, ...] = tuple(failures)

    def _note_stalled(self) -> None:
        """U5: they show as faulted here, whatever becomes of them when the run goes on."""
        results = self._results
        for op in sorted(self._record.stalled, key=self._record.rank):
            self._settlements[op] = results.settlement(op)
        self._stalled = tuple(
            [Failure(one.label, cast(Faulted, one).error) for one in self._settlements.values()]
        )

    @property
    def trace(self) -> Trace:
        """What happened, with no user values."""
        if self._trace is None:
            self._trace = self._results.trace(self._record, *self._started)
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
        return self.failures[0] if self.status == "failed" else None

    def raise_unless_succeeded(self) -> None:
        """Raise the primary error, the abort's reason or `Abandoned`, or say that it is paused."""
        if self.suspension is not None:
            message = f"the run is suspended at {self.suspension.label!r}; resume or abandon it"
            raise _noted(self._stalled[0].error, message) if self._stalled else Misuse(message)
        if (primary := self.primary) is not None:
            raise self._naming_what_is_left(primary.error)
        if self._record.stopped is not None:
            raise self._naming_what_is_left(self._results.cause(self._record.stopped))

    def _naming_what_is_left(self, error: BaseException) -> BaseException:
        for entry in self.left_behind[:MOST_NAMED]:
            _noted(error, f"left behind: {entry.key!r}, whose undo raised {entry.error!r}")
        if self.left_behind[MOST_NAMED:]:
            _noted(error, f"and {len(self.left_behind) - MOST_NAMED} more; see outcome.left_behind")
        return error

    @overload
    def value(self, key: str) -> Any: ...
    @overload
    def value(self, key: Op[T, Any]) -> T: ...
    def value(self, key: Any) -> Any:
        """The op's value if the run succeeded. Otherwise raise the error at the root of it all."""
        settlement = self[key] if self.suspension is None else None
        if isinstance(settlement, Faulted):
            error = settlement.error
            if isinstance(error, Halted):  # U4: its work was cancelled for another op's fault.
                error = error.__cause__ or error
            raise self._naming_what_is_left(error)
        if isinstance(settlement, Squashed) and isinstance(
            settlement.cause, UpstreamFault | Halted
        ):
            raise self._naming_what_is_left(settlement.cause.__cause__ or settlement.cause)
        self.raise_unless_succeeded()
        return cast(Retired[Any], settlement).value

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
        if op is None or op in self._settlements or self._record.states[op] in SETTLED:
            return op
        return None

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


def _noted(error: BaseException, note: str) -> BaseException:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    return error


def critical_path(outcome: Outcome) -> list[PathStep]:
    """The chain of ops that ends at the last one to settle (S10)."""
    return issue_spec.critical_path(outcome.trace)


def summarize(outcome: Outcome) -> Summary:
    """Where the run's time went."""
    return issue_spec.summarize(outcome.trace)
