"""What the planner answers with. Times are seconds, shares are fractions, intervals are 95%.

A field with `repr=False` serves only the words and the pictures, and is left out of the JSON too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from math import isfinite
from typing import Any, Literal

from issue_spec import PathStep, Timing, Trace

Interval = tuple[float, float]
Slots = Mapping[str, int | None]
# Values of model keys other than sizes, by dotted key, as in {"window": 64}.
Settings = Mapping[str, int | float | str]
PointOutcome = Literal["chosen", "meets", "misses", "overloaded"]
Row = dict[str, Any]

# A choice is safe if it is this likely to meet its targets, as when a 95% interval clears them.
SURE = 0.975
COST = "cost_per_month"  # the one statistic of a `Difference` that no target has


@dataclass(frozen=True)
class Wall:
    """Run times from arrival to end, of all runs after the warm-up, failed ones too.

    `intervals` has an entry for each figure that the replications can bound, and none of no width.
    An upper end may be infinite. Under overload `steady` is false: the figures then depend on how
    many runs were played, and predict nothing.
    """

    mean: float
    p50: float
    p95: float
    p99: float
    max: float
    intervals: Mapping[str, Interval] = field(default_factory=dict)
    steady: bool = True


@dataclass(frozen=True)
class Runs:
    """How many runs were measured, how long they took, and the share that ended each way.

    `shed` is the share that did not succeed after a port had turned one of their ops away.
    """

    runs: int
    wall: Wall
    shares: Mapping[str, float]
    shed: float = 0.0


@dataclass(frozen=True)
class Queue:
    """Mean wait per op at a port, and its parts: for a slot, and for a rate or a hold.

    `for_other` is the wait with slots free, for the `other` thing that is named, such as a batch to
    fill. An op that needs several ports waits at each of them.
    """

    mean: float
    for_slots: float
    for_rates: float
    for_other: float = 0.0
    other: str | None = None


@dataclass(frozen=True)
class RateUse:
    """One rate of a port. `utilization` and `offered_load` are fractions of its limit."""

    limit: float
    per: float
    unit: str | None
    utilization: float
    offered_load: float | None
    wait: float


@dataclass(frozen=True)
class PortUse:
    """One port. `offered_load` is the work that arrives, as a fraction of what the slots can serve.

    It is None unless runs keep arriving. `busy` is the mean number of slots in use, `peak` the
    most, and `waiting` the mean length of the queue. `slot` is what one is, such as "GPU".
    """

    slots: int | None
    utilization: float | None
    offered_load: float | None
    busy: float
    peak: int
    waiting: float
    queue: Queue
    rates: tuple[RateUse, ...] = ()
    overloaded: bool = False
    slot: str | None = None


@dataclass(frozen=True)
class OpUse:
    """One op, or all children of one fan-out.

    `critical` is the share of its workload's runs in which it is on the critical path, and
    `on_path` the seconds per run that it adds there. `run` and `queue` are means per op.
    A `nested` op is on no path itself: its time counts towards the op that it runs inside.

    `path` splits `on_path` by stage, and `work` is the slot-seconds that it holds in a run. It is
    the op `own_label` in the graph of the workload `owner`. `refused` says that a port refused it.
    """

    workload: str | None
    label: str
    port: str
    critical: float
    on_path: float
    run: float
    queue: float
    nested: bool = False
    path: Timing = field(default=Timing(), repr=False)
    work: float = field(default=0.0, repr=False)
    owner: str | None = field(default=None, repr=False)
    own_label: str = field(default="", repr=False)
    refused: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Gain:
    """What one change saved when it was simulated on the same draws. Negative is slower.

    It is measured on the runs of `workload`, or on all.
    """

    kind: Literal["slot", "rate", "window", "op", "limits"]
    name: str
    change: str
    mean: float
    p95: float
    interval: Interval | None = None
    workload: str | None = None


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` runs took from `edges[i]` to `edges[i + 1]`."""

    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class LoadCurve:
    """A port's mean busy slots and mean queue length from `edges[i]` to `edges[i + 1]`.

    `slots` is its mean size then, if that varies.
    """

    edges: tuple[float, ...]
    busy: tuple[float, ...]
    waiting: tuple[float, ...]
    slots: tuple[float, ...] = ()


@dataclass(frozen=True)
class TimeOfPeriod:
    """The runs that arrive from `begin` to `end` of a repeating period, such as an hour of a day.

    `share` is their part of all runs, and `wait` the mean time that their critical paths queue.
    `worst` marks the stretch that the conclusion names. `label` is such as "Mon 09:00".
    """

    label: str
    begin: float
    end: float
    share: float
    mean: float
    p95: float
    wait: float
    worst: bool = False


@dataclass(frozen=True)
class Example:
    """A run worth a timeline, and why: "A typical run", "A slow run".

    `origin` says where a recorded one can be found, as in "runs.jsonl, run 37".
    """

    title: str
    trace: Trace
    origin: str = ""


@dataclass(frozen=True)
class Record:
    """A history's run times as they were recorded, beside its replay on the recorded `slots`."""

    slots: Slots
    mean: float
    p95: float
    replay_mean: float
    replay_p95: float


@dataclass(frozen=True, kw_only=True)
class Result:
    """What every result has. `notes` are caveats, and `record` is that of a history.

    `unsupported` says why the runs played are too few to show the steady state, if they are.
    """

    name: str = ""
    conclusion: str = ""
    notes: tuple[str, ...] = ()
    record: Record | None = None
    unsupported: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return as_dict(self)


@dataclass(frozen=True, kw_only=True)
class Analysis(Runs, Result):
    """How long runs take, where the time goes, and what limits it.

    `path_time` splits the mean run's critical path by stage, and `journal_time` is the committing
    and compensating that follows it; `journal_times` has that by workload. `critical_path` is that
    of the first example. `workloads` is filled when there are several. `ops` is ranked by
    `on_path`. `examples` and `load` come from the first replications. `histograms` has each of the
    `workloads` and, under None, all runs. `recorded` is the real time of a replayed run. `random`
    is false if every seed gives the same. `by_time` is filled when arrivals repeat over a `period`.
    A rehearsal has its `speed`, and the `simulated` runs of the same draws.
    """

    source: Literal["simulated", "rehearsed", "recorded"]
    replications: int
    overloaded: bool
    ports: Mapping[str, PortUse]
    path_time: Timing
    critical_path: tuple[PathStep, ...]
    ops: tuple[OpUse, ...]
    workloads: Mapping[str, Runs] = field(default_factory=dict)
    tenants: Mapping[str, Runs] = field(default_factory=dict)
    gains: tuple[Gain, ...] = ()
    seed: int | None = None
    recorded: float | None = None
    journal_time: float = 0.0
    random: bool = True
    period: float | None = None
    by_time: tuple[TimeOfPeriod, ...] = ()
    speed: float | None = None
    simulated: "Analysis | None" = None
    journal_times: Mapping[str | None, float] = field(default_factory=dict, repr=False)
    nested_runs_wait: bool = field(default=False, repr=False)
    histograms: Mapping[str | None, Histogram] = field(default_factory=dict, repr=False)
    examples: tuple[Example, ...] = field(default=(), repr=False)
    load: Mapping[str, LoadCurve] = field(default_factory=dict, repr=False)

    def rows(self, table: Literal["ports", "ops", "gains", "workloads"] = "ports") -> list[Row]:
        """One of the tables as flat rows, fit for `pandas.DataFrame`."""
        if table in ("ops", "gains"):
            return [as_row(item) for item in getattr(self, table)]
        if table == "ports":
            return [{"port": name, **as_row(use)} for name, use in self.ports.items()]
        if table == "workloads":
            whole = Runs(self.runs, self.wall, self.shares, self.shed)
            workloads = self.workloads or {self.name: whole}
            return [{"workload": name, **as_row(runs)} for name, runs in workloads.items()]
        raise ValueError(f"no table {table!r}: choose ports, ops, gains or workloads")


@dataclass(frozen=True)
class Target:
    """`statistic` (mean, max, p95, ...) of one workload's run times, or of all, within `limit`.

    The statistic `shed` is a share of runs, and not a time. With a `tenant`, only its runs count.
    With `wait`, the statistic is of the ops' waits: at one `port`, or at all.
    """

    statistic: str
    limit: float
    workload: str | None = None
    strict: bool = False
    text: str = ""
    tenant: str | None = None
    wait: bool = False
    port: str | None = None


@dataclass(frozen=True)
class Verdict:
    """How one choice of sizes did against one target.

    A run that did not succeed counts as endless, so `value` and the interval's ends may be infinite
    (null in JSON). An overloaded choice meets no target. `likelihood` is the chance that endless
    replications would meet it, or None where nothing is random or too little was played to say.
    """

    target: Target
    value: float
    interval: Interval | None
    met: bool
    likelihood: float | None = None


@dataclass(frozen=True)
class Point:
    """One choice of sizes for the ports that vary, and of `settings` for any other keys that do.

    `cost` is per hour, of all bounded ports. `outcome` is the one word for it, or None if it keeps
    up and has no target. `likelihood` is the chance that it meets all targets, as in a `Verdict`.
    `slot` says what a slot is on the ports where that is known, such as "GPU". `unsupported` says
    why the runs played cannot show that it meets the targets.
    """

    slots: Slots
    cost: float
    wall: Wall
    shares: Mapping[str, float]
    overloaded: bool
    verdicts: tuple[Verdict, ...] = ()
    workloads: Mapping[str, Runs] = field(default_factory=dict)
    outcome: PointOutcome | None = None
    likelihood: float | None = None
    replications: int = 1
    shed: float = 0.0
    tenants: Mapping[str, Runs] = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    cost_per_month: float = 0.0
    cost_per_run: float = 0.0
    slot: Mapping[str, str] = field(default_factory=dict)
    unsupported: str | None = None

    @property
    def met(self) -> bool:
        """Whether every target is met."""
        return all(verdict.met for verdict in self.verdicts)

    @property
    def in_doubt(self) -> bool:
        """Whether it is a close call: more replications might well turn its outcome."""
        return self.likelihood is not None and 1 - SURE < self.likelihood < SURE


@dataclass(frozen=True, kw_only=True)
class Choices(Result):
    """A result that judges several `points`. Unless some port is `priced`, a cost counts slots."""

    points: tuple[Point, ...]
    priced: bool
    targets: tuple[Target, ...] = ()
    seed: int = 0

    def rows(self) -> list[Row]:
        """A flat row per point, fit for `pandas.DataFrame`."""
        return [as_row(point) for point in self.points]


@dataclass(frozen=True, kw_only=True)
class Sweep(Choices):
    """Run times at every combination of the sizes asked for, all on the same draws.

    `best`, with its `settings`, is the cheapest that meets the targets or, failing that, the one
    beyond which more slots gain little. `analysis`, if it was asked for, is of the runs there.
    """

    best: Slots
    settings: Settings
    replications: int
    random: bool
    analysis: Analysis | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Period:
    """One week, day or hour of a history: its `runs`, and the choice that they alone need.

    `start` counts from the first arrival. `slots` is None if no size meets the targets.
    """

    start: float
    runs: int
    slots: Slots | None
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Plan(Choices):
    """The cheapest sizes that meet the targets, or in `conclusion` why none do.

    `points` holds the answer, its neighbours and the `safe` sizes, each once; with no answer, the
    largest sizes and some below. `confirmation` is the answer's point, and `analysis` its runs in
    full (with no answer, the runs at the largest sizes). `replications` were played at the answer.

    `likelihood` is the chance that the answer meets the targets, or None where nothing is random
    or too little was played to say. If that is in doubt, `safe` is the next choice up that is not.
    The `unconfirmed` are cheaper choices that probably miss, but not surely. `exhaustive` says that
    every cheaper choice was tried or ruled out. An `unsupported` plan is not `feasible`.

    A plan from a history has `periods`, each a `period` long, and its `safe` is the most that the
    whole or any of them needed. If the history cannot tell one size, `range` has the least and the
    most that each port may need.
    """

    feasible: bool = False
    slots: Slots | None = None
    settings: Settings
    slot: Mapping[str, str]
    cost: float | None = None
    cost_per_month: float | None = None
    cost_per_run: float | None = None
    confirmation: Point | None = None
    likelihood: float | None = None
    safe: Slots | None = None
    safe_settings: Settings = field(default_factory=dict)
    unconfirmed: tuple[Slots, ...] = ()
    range: dict[str, tuple[int, int | None]] | None = None
    periods: tuple[Period, ...] = ()
    period: str | None = None
    exhaustive: bool
    tried: int
    replications: int
    random: bool
    analysis: Analysis

    def rows(self) -> list[Row]:
        """A flat row per point, fit for `pandas.DataFrame`."""
        return [{**as_row(point), "chosen": point.outcome == "chosen"} for point in self.points]


@dataclass(frozen=True)
class Difference:
    """A `variant`'s `statistic` of run times, or its `cost_per_month`, less the model's own."""

    variant: str
    statistic: str
    change: float
    interval: Interval | None
    workload: str | None = None
    tenant: str | None = None
    wait: bool = False
    port: str | None = None


@dataclass(frozen=True, kw_only=True)
class Study(Choices):
    """The answer of `compare`, `headroom` or `tradeoff`.

    Its `points` are the variants, some levels of traffic, or the plan for each level of service.
    `best` is the cheapest variant that meets the targets (with no targets or no prices, the
    fastest), or the point of most `traffic` that meets them. `safe_traffic` surely does.
    `variants` has the keys that each variant sets; the first point is the model as it is.
    """

    question: Literal["compare", "headroom", "tradeoff"]
    best: Point | None = None
    differences: tuple[Difference, ...] = ()
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    traffic: float | None = None
    safe_traffic: float | None = None


def as_dict(result: Any) -> dict[str, Any]:
    """A result's fields, as nested plain data."""
    return {part.name: _plain(getattr(result, part.name)) for part in fields(result) if part.repr}


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return as_dict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return value


def as_row(result: Any) -> Row:
    """A result's fields, as one flat row."""
    return dict(_cells("", as_dict(result)))


def _cells(column: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Nested values under dotted column names, such as `wall.p95` and `rates.0.limit`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _cells(f"{column}.{key}" if column else str(key), item)
    else:
        yield column, value
