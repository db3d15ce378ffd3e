"""A replication with every draw already made: what either back end is asked to play."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, Literal, NamedTuple

from issue_sim.model.ports import PortModel
from issue_sim.model.schema import Stage
from issue_spec.limits import OnFault, Spend, UndoPolicy
from issue_spec.machine import Graph


class Try(NamedTuple):
    """One attempt's work, its port's overhead included. `jitter` in [0, 1) cuts the backoff.

    The work ends with its `inner` runs. A batch takes the duration of its first op's try, and the
    `item_ns` of each.
    """

    duration_ns: int
    fails: bool = False
    jitter: float = 0.0
    retryable: bool = True
    item_ns: int = 0
    inner: "InnerRuns | None" = None


class InnerRuns(NamedTuple):
    """Runs inside an attempt, `window` at a time. Unless `tolerant`, all must succeed.

    If they are `ordered`, a run keeps its place in the window until all before it have ended.
    """

    runs: "Sequence[RunScript]"
    window: int = 1
    ordered: bool = False
    tolerant: bool = False


class Effect(NamedTuple):
    """One request of an attempt that returns.

    Any `compensations` say how each call of that stage goes, as `tries` and `later` do for work.
    """

    prepare_ns: int = 0
    commit_ns: int = 0
    compensate_ns: int = 0
    fails: Stage | None = None
    compensations: Sequence[Try] = ()
    later: Callable[[int], Try] | None = None

    def call(self, stage: Stage, number: int = 1) -> Try:
        """How the call of this stage goes, counted from 1."""
        if stage == "compensate" and (self.compensations or self.later):
            return _numbered(self.compensations, self.later, number)
        return Try(getattr(self, f"{stage}_ns"), self.fails == stage)


class Work(NamedTuple):
    """What an op does. Past its `tries`, `later` draws one by its number, or else the last repeats.

    `spend`, `wanted`, `undo` and `slots` are read only if the op's terms ask for them. An attempt
    that returns, outside a batch, corrects its charge to what it has `spent`.
    """

    tries: Sequence[Try]
    effects: Sequence[Effect] = ()
    pauses: bool = False
    spend: Spend | None = None
    wanted: bool = True
    undo: Effect = Effect()
    slots: int = 1
    spent: Spend | None = None
    later: Callable[[int], Try] | None = None

    def try_number(self, attempt: int) -> Try:
        """The try of this attempt, counted from 1."""
        return _numbered(self.tries, self.later, attempt)


def _numbered(tries: Sequence[Try], later: Callable[[int], Try] | None, number: int) -> Try:
    if number <= len(tries):
        return tries[number - 1]
    return later(number) if later else tries[-1]


# A bare number is work that takes so many nanoseconds and does nothing else.
OpScript = int | Work


def as_work(script: OpScript) -> Work:
    """The long form of an op's script."""
    return script if isinstance(script, Work) else Work((Try(script),))


@dataclass(frozen=True, slots=True)
class Workload:
    """A graph with its run settings. It is built once and shared by all its runs.

    `ports` has each op's first port. A run whose faults have suspended it more than `max_resumes`
    times is abandoned.

    `holds` are ops on `open` that stand for no work, and that measuring hides. Each maps to the op
    that it holds back, and its time counts as that op's wait; or to -1, if it is no wait.
    """

    name: str | None
    graph: Graph
    labels: Sequence[str]
    ports: Sequence[str]
    on_fault: OnFault = "squash"
    window: int | None = None
    on_pause: Literal["resume", "abandon"] = "resume"
    other_ports: Mapping[int, Sequence[str]] = field(default_factory=dict)
    deadline_ns: int | None = None
    undo: UndoPolicy | None = None
    max_resumes: int = 0
    holds: Mapping[int, int] = field(default_factory=dict)

    @property
    def used_ports(self) -> set[str]:
        """All that its ops need."""
        return set(self.ports).union(*self.other_ports.values())

    def ports_of(self, op: int) -> Sequence[str]:
        """All the ports of one op."""
        return (self.ports[op], *self.other_ports.get(op, ()))

    def is_resumed(self, stalls: int) -> bool:
        """Whether a suspended run goes on, if faults have suspended it so many times."""
        return self.on_pause == "resume" and stalls <= self.max_resumes


class RunScript(NamedTuple):
    """One run. `ops` goes by ordinal, and holds a list of children for each fan-out.

    A `warmup` run is left out of the figures. The first runs of a closed loop share one `then`:
    each end of a run of the loop starts the next of those, whose `arrival_ns` counts from that end.
    A back end names the `outer` run, the outermost, in the script of one that ran inside an op.

    Measuring returns the `tag`. A run that is played `as_recorded` is no miss if it fails or is
    aborted, unless it was shed or met its deadline: only those are faults of capacity.
    """

    arrival_ns: int
    workload: Workload
    ops: Sequence[OpScript | list[OpScript]]
    abort_at_ns: int | None = None
    pause_for_ns: int = 0
    warmup: bool = False
    then: "Iterable[RunScript] | None" = None
    tenant: str | None = None
    key: str | None = None
    outer: "RunScript | None" = None
    tag: int = 0
    as_recorded: bool = False

    def inside(self, run: "RunScript") -> "RunScript":
        """This run as a part of that one."""
        return self._replace(outer=run.outer or run, warmup=run.warmup, tenant=run.tenant)


def from_columns(kind: Any, **columns: Iterable[Any]) -> Iterator[Any]:
    """A named tuple of this `kind` for each row. It is several times quicker than calling it."""
    defaults = kind._field_defaults
    fields = [columns[name] if name in columns else repeat(defaults[name]) for name in kind._fields]
    return map(partial(tuple.__new__, kind), zip(*fields, strict=False))


class Loops:
    """How far one playing of a script has come in each closed loop."""

    def __init__(self) -> None:
        self._rests: dict[int, tuple[Iterable[RunScript], Iterator[RunScript]]] = {}

    def after(self, run: RunScript) -> RunScript | None:
        """The run that starts because this one has ended."""
        if run.then is None:
            return None
        if id(run.then) not in self._rests:
            self._rests[id(run.then)] = (run.then, iter(run.then))
        following = next(self._rests[id(run.then)][1], None)
        return following and following._replace(then=run.then)


class Script(NamedTuple):
    """Ports by name, `open` included if it is used, and runs in order of arrival.

    `runs` is read once, one run ahead of the clock, so it may be a generator.
    """

    ports: Mapping[str, PortModel]
    runs: Iterable[RunScript]
