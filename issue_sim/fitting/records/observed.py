"""Recorded runs in the one form that fitting reads, whichever engine ran them."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from issue_sim.model.script import PortScript, Stage
from issue_spec.limits import OnFault, Spend, Terms, UndoPolicy
from issue_spec.trace import Ending

Value = TypeVar("Value", bound=Hashable)

# What tells like ops apart: a repeat's suffix, a hexadecimal id, or any number.
_SERIAL = re.compile(r"~\d+$|(?<![^\W_])(?=[a-f]{0,40}\d)[\da-f]{4,}+(?![^\W_])|\d+")


class ObservedTry(NamedTuple):
    """One attempt's work, without waits, effects, or the runtime's time to launch it.

    `jitter` is the draw that cut its backoff. `retried` is known only of a failure that could have
    been: one with attempts left, in a run that went on. `started_ns` counts from the run's
    start. One that never ran has a duration that was `drawn` from its like. In a batch, each op
    adds `item_ns`. The runs that the work started took `inner_ns`, and count from the outer start.
    """

    duration_ns: int
    ending: Ending = "returned"
    jitter: float = 0.0
    retried: bool | None = None
    started_ns: int | None = None
    drawn: bool = False
    batch_size: int = 0
    item_ns: int = 0
    inner: "Sequence[ObservedRun]" = ()
    inner_ns: int = 0

    @property
    def held_ns(self) -> int:
        """How long it held its slots."""
        return self.duration_ns + self.inner_ns

    @property
    def is_timed(self) -> bool:
        """Whether its duration is all of one attempt that returned, and was its alone."""
        return self.ending == "returned" and not (self.drawn or self.batch_size or self.inner)


# For each stage that was reached, how long each call took and whether it succeeded.
ObservedEffect = Mapping[Stage, Sequence[tuple[int, bool]]]


class ObservedWork(NamedTuple):
    """What one op or one child did. `effects` and `undo` are those of its last attempt.

    `wanted` is the answer of its `when`, if that was asked. One that was `shed` left its queue.
    """

    tries: Sequence[ObservedTry]
    effects: Sequence[ObservedEffect] = ()
    pauses: bool = False
    spend: Spend | None = None
    launch_ns: int | None = None
    wanted: bool | None = None
    undo: ObservedEffect | None = None
    shed: bool = False

    @property
    def duration_ns(self) -> int | None:
        """How long the attempt took that returned, if one did."""
        returned = self.tries and self.tries[-1].ending == "returned"
        return self.tries[-1].duration_ns if returned else None


class ObservedOp(NamedTuple):
    """An op with its one work, or a fan-out with its children's (None: it never got its items).

    `deps` are lower ordinals, in the order that `Terms` gives. `kind` is the label, or what the
    record says that like ops share. An op that `stands_in` is another's fallback.
    """

    label: str
    kind: str
    port: str
    deps: tuple[int, ...]
    terms: Terms
    works: Sequence[ObservedWork] | None
    input_bytes: int = 0
    other_ports: tuple[str, ...] = ()
    stands_in: bool = False

    @property
    def ports(self) -> tuple[str, ...]:
        """All that it takes its slots on."""
        return (self.port, *self.other_ports)


@dataclass(frozen=True, eq=False)
class ObservedRun:
    """One run. Those with a `started_ns` are on one clock, and shared their ports.

    Only runs with the same `name` can be of one workload. `title` is what a message calls it.
    One that is not `whole` may lack the ops that a failure or giving up kept from running.
    """

    title: str
    name: str | None
    started_ns: int | None
    wall_ns: int | None
    ops: Sequence[ObservedOp]
    ports: Mapping[str, PortScript]
    whole: bool = True
    on_fault: OnFault = "squash"
    window: int | None = None
    aborted_ns: int | None = None
    suspensions_ns: Sequence[int] = ()
    abandoned: bool = False
    succeeded: bool = True
    key: str | None = None
    deadline_ns: int | None = None
    undo: UndoPolicy | None = None
    stalls: int = 0

    @cached_property
    def works(self) -> list[tuple[ObservedOp, ObservedWork]]:
        """Every op's and every child's work."""
        return [(op, work) for op in self.ops for work in op.works or ()]

    @cached_property
    def inner(self) -> "list[ObservedRun]":
        """The runs that its ops started."""
        return [run for _, work in self.works for one in work.tries for run in one.inner]

    @property
    def is_complete(self) -> bool:
        """Whether it shows all the work of a run that goes well."""
        return self.whole and self.succeeded

    @property
    def gave_up(self) -> bool:
        """Whether some of its work left the queue without running."""
        return not self.whole and any(one.drawn for _, work in self.works for one in work.tries)


Runs = Sequence[ObservedRun]


def with_inner(runs: Iterable[ObservedRun]) -> Iterator[ObservedRun]:
    """The runs, and all that ran inside them."""
    for run in runs:
        yield run
        yield from with_inner(run.inner)


def attempts_in(
    runs: Iterable[ObservedRun], inside_ns: int | None = None
) -> Iterator[tuple[ObservedOp, int, ObservedTry, int]]:
    """Each attempt, inner ones too, with its op, its child's position and its own run's start.

    That start counts from the start of the outermost run.
    """
    for run in runs:
        origin_ns = 0 if inside_ns is None else inside_ns + (run.started_ns or 0)
        for op in run.ops:
            for position, work in enumerate(op.works or ()):
                for one in work.tries:
                    yield op, position, one, origin_ns
                    if one.inner:
                        yield from attempts_in(one.inner, origin_ns)


def with_tries(
    run: ObservedRun, change: Callable[[ObservedOp, ObservedTry], ObservedTry], deep: bool = True
) -> ObservedRun:
    """The run with each attempt changed, as `attempts_in` orders them. If `deep`, inner too."""

    def changed(op: ObservedOp, one: ObservedTry) -> ObservedTry:
        one = change(op, one)
        if deep and one.inner:
            return one._replace(inner=[with_tries(each, change) for each in one.inner])
        return one

    def of_op(op: ObservedOp) -> ObservedOp:
        works = [w._replace(tries=[changed(op, one) for one in w.tries]) for w in op.works or ()]
        return op._replace(works=works) if works else op

    return replace(run, ops=list(map(of_op, run.ops)))


@lru_cache(maxsize=2**16)
def stem(kind: str) -> str:
    """What `test-1`, `test-2` and `test-2~2` have in common."""
    return re.sub(r"[\W_]+", " ", _SERIAL.sub("", kind)).strip()


def commonest(values: Iterable[Value]) -> Value:
    """Of those that are equally common, the first."""
    return Counter(values).most_common(1)[0][0]


def in_order(runs: Iterable[ObservedRun]) -> list[ObservedRun]:
    """The runs by their starts, in an order that does not depend on how they were given."""
    return sorted(runs, key=lambda run: (run.started_ns or 0, run.wall_ns or 0, run.title))


def latest_ports(runs: Iterable[ObservedRun]) -> dict[str, PortScript]:
    """Each port as the last of these runs to use it found it."""
    return {name: port for run in runs for name, port in run.ports.items()}
