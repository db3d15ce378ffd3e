"""A replication with every draw already made: what either back end is asked to play."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from issue_spec.limits import OnFault, RateLimit, Spend
from issue_spec.machine import Graph

Stage = Literal["prepare", "commit", "compensate"]


class Try(NamedTuple):
    """One attempt's work, its port's overhead included. `jitter` in [0, 1) cuts the backoff."""

    duration_ns: int
    fails: bool = False
    jitter: float = 0.0
    retryable: bool = True


class Effect(NamedTuple):
    """One request of an attempt that returns."""

    prepare_ns: int = 0
    commit_ns: int = 0
    compensate_ns: int = 0
    fails: Stage | None = None


class Work(NamedTuple):
    """What an op does. The last of `tries` stands for all later ones.

    `spend` is read only if the op's terms say that it spends.
    """

    tries: Sequence[Try]
    effects: Sequence[Effect] = ()
    pauses: bool = False
    spend: Spend | None = None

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
    """A graph with its run settings. It is built once and shared by all its runs."""

    name: str | None
    graph: Graph
    labels: Sequence[str]
    ports: Sequence[str]
    on_fault: OnFault = "squash"
    window: int | None = None
    on_pause: Literal["resume", "abandon"] = "resume"


class RunScript(NamedTuple):
    """One run. `ops` goes by ordinal, and holds a list of children for each fan-out.

    A `warmup` run is left out of the figures. The first runs of a closed loop share one `then`:
    each end of a run of the loop starts the next of those, whose `arrival_ns` counts from that end.
    """

    arrival_ns: int
    workload: Workload
    ops: Sequence[OpScript | list[OpScript]]
    abort_at_ns: int | None = None
    pause_for_ns: int = 0
    warmup: bool = False
    then: "Iterable[RunScript] | None" = None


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


class PortScript(NamedTuple):
    """A port's size (None: unbounded) and rates."""

    slots: int | None
    rates: tuple[RateLimit, ...] = ()
    slowdown: Slowdown | None = None


class Script(NamedTuple):
    """Ports by name, `open` included if it is used, and runs in order of arrival.

    `runs` is read once, one run ahead of the clock, so it may be a generator.
    """

    ports: Mapping[str, PortScript]
    runs: Iterable[RunScript]
