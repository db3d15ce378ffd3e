"""A replication with every draw already made: what either back end is asked to play."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from issue_spec import Trace
from issue_spec.limits import OnFault, RateLimit, Spend, UndoPolicy
from issue_spec.machine import Graph
from issue_spec.machine.autoscaling import Autoscale

Stage = Literal["prepare", "commit", "compensate"]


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

    Any `compensations` say how each call of that stage goes, the last standing for all later ones.
    """

    prepare_ns: int = 0
    commit_ns: int = 0
    compensate_ns: int = 0
    fails: Stage | None = None
    compensations: Sequence[Try] = ()

    def call(self, stage: Stage, number: int = 1) -> Try:
        """How the call of this stage goes, counted from 1."""
        if stage == "compensate" and self.compensations:
            return self.compensations[min(number, len(self.compensations)) - 1]
        return Try(getattr(self, f"{stage}_ns"), self.fails == stage)


class Work(NamedTuple):
    """What an op does. The last of `tries` stands for all later ones.

    `spend`, `wanted` and `undo` are read only if the op's terms say that it has such a thing.
    """

    tries: Sequence[Try]
    effects: Sequence[Effect] = ()
    pauses: bool = False
    spend: Spend | None = None
    wanted: bool = True
    undo: Effect = Effect()

    def try_number(self, attempt: int) -> Try:
        """The try of this attempt, counted from 1."""
        return self.tries[min(attempt, len(self.tries)) - 1]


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

    def inside(self, run: "RunScript") -> "RunScript":
        """This run as a part of that one."""
        return self._replace(outer=run.outer or run, warmup=run.warmup, tenant=run.tenant)


Played = tuple[int, RunScript, Trace]  # The number is the run's place in the order of starting.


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


class Slowdown(NamedTuple):
    """Work takes `factors[n]` times longer while `in_use[n]` slots are in use, in rising order."""

    in_use: tuple[int, ...]
    factors: tuple[float, ...]

    def at(self, in_use: float) -> float:
        """The factor: flat before the first point, and past the last rising as it last did."""
        high = min(bisect_left(self.in_use, in_use), len(self.in_use) - 1)
        if not high:
            return self.factors[0]
        rise = self.factors[high] - self.factors[high - 1]
        if in_use > self.in_use[high]:
            rise = max(rise, 0)
        run = self.in_use[high] - self.in_use[high - 1]
        return self.factors[high] + rise * (in_use - self.in_use[high]) / run


class Schedule(NamedTuple):
    """The sizes of a port in equal steps of a period, which repeats from time 0."""

    sizes: tuple[int, ...]
    period_ns: int

    @property
    def mean(self) -> float:
        """The mean size."""
        return sum(self.sizes) / len(self.sizes)

    def at(self, now: int) -> tuple[int, int]:
        """The size at this time, and when its step ends."""
        steps = len(self.sizes)
        step = now * steps // self.period_ns
        return self.sizes[step % steps], -(-(step + 1) * self.period_ns // steps)


Sizes = list[tuple[int, int]]  # from each time on, so many slots exist


def mean_size(sizes: Sizes, begin_ns: int, end_ns: int) -> float:
    """The mean number of slots between two times. Its product with the span is their cost."""
    end_ns = max(end_ns, begin_ns + 1)
    spans = pairwise([*sizes, (end_ns, 0)])
    slot_ns = sum(
        slots * max(min(until, end_ns) - max(since, begin_ns), 0)
        for (since, slots), (until, _) in spans
    )
    return slot_ns / (end_ns - begin_ns)


class PortScript(NamedTuple):
    """A port's limits. `slots` is None if it is unbounded, and its largest size if that varies."""

    slots: int | None
    rates: tuple[RateLimit, ...] = ()
    slowdown: Slowdown | None = None
    per_key: int | None = None
    max_pending: int | None = None
    schedule: Schedule | None = None
    autoscale: Autoscale | None = None


class Script(NamedTuple):
    """Ports by name, `open` included if it is used, and runs in order of arrival.

    `runs` is read once, one run ahead of the clock, so it may be a generator. If `sizes` is given,
    playing fills it in for each port that autoscales.
    """

    ports: Mapping[str, PortScript]
    runs: Iterable[RunScript]
    sizes: dict[str, Sizes] | None = None
