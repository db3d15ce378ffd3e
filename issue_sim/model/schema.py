"""The keys of a model file. Their types read them, check them and make the JSON Schema."""

import json
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, field

from issue_sim.errors import (
    MAX_AMOUNT,
    MAX_ATTEMPTS,
    MAX_COUNT,
    MAX_EFFECTS,
    MAX_FACTOR,
    MAX_OPS,
    MAX_RUNS,
    MAX_SLOTS,
    MAX_STEPS_IN_A_PERIOD,
    InputError,
)
from issue_sim.model.distributions import (
    Amount,
    Count,
    Distribution,
    Duration,
    PositiveCount,
    PositiveTime,
    Quantity,
    Scale,
    SlotCount,
    Time,
    Value,
)
from issue_spec.limits import OnFault, RetryPolicy, UndoPolicy

T = TypeVar("T")
Stage = Literal["prepare", "commit", "compensate"]

DEFAULT_RUNS = 1_000
DEFAULT_RESUMES = 3
DEFAULT_ROUNDS = 20  # a closed loop plays at least so many runs for each that is under way


def _about(description: str) -> Meta:
    return Meta(description=description)


class _Keys(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, gc=False):
    pass


Copies = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
Factor = Annotated[float, Meta(gt=0, le=MAX_FACTOR)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Limit = Annotated[float, Meta(gt=0, le=MAX_AMOUNT)]
Name = Annotated[str, Meta(min_length=1)]
Names = Annotated[tuple[Name, ...], Meta(min_length=1)]
Number = Annotated[float, Meta(ge=0, le=MAX_AMOUNT)]
Slots = Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
Size = Annotated[int, Meta(ge=0, le=MAX_SLOTS)]
Times = Annotated[list[Time], Meta(max_length=MAX_RUNS)]
Weight = Annotated[float, Meta(ge=0, le=MAX_COUNT)]
Steps = Annotated[list[T], Meta(min_length=1, max_length=MAX_STEPS_IN_A_PERIOD)]  # of a period
Range = Annotated[list[T], Meta(min_length=2, max_length=2)]
_NO_TIME = field(default_factory=Time)
_NO_DURATION = field(default_factory=Duration)


class Rate(_Keys):
    """At most `limit` issues, or that much of `unit`, in any span of length `per`."""

    limit: Limit
    per: PositiveTime
    unit: Name | None = None
    reserve: Annotated[float, Meta(ge=0, lt=1), _about("Kept from negative priorities.")] = 0.0
    burst: Annotated[Limit | None, _about("Makes it a bucket that holds so much.")] = None

    def __post_init__(self) -> None:
        if self.unit is None and self.burst is None and self.limit < 1:
            raise InputError("a limit below 1 lets nothing issue; make 'per' longer", "limit")
        if self.unit is None and self.burst is not None and self.burst < 1:
            raise InputError("a burst below 1 lets nothing issue", "burst")


class Autoscale(_Keys, kw_only=True):
    """Slots are added while ops wait, are usable after `startup`, and go after `idle` unused."""

    min: Size = 0
    max: Slots
    startup: Time = _NO_TIME
    idle: Time = _NO_TIME
    spare: Annotated[Size, _about("The slots kept idle on top of the busy ones.")] = 0
    single_use: Annotated[bool, _about("A slot serves one attempt, and then goes.")] = False

    def __post_init__(self) -> None:
        for key, least in (("min", self.min), ("spare", self.spare)):
            if self.max < least:
                raise InputError(f"max ({self.max:,}) is below {key} ({least:,})")


class Port(_Keys):
    """A bound on work that all runs share."""

    slots: Annotated[Slots | Steps[Size] | None, _about("Left out: unbounded.")] = None
    period: Annotated[PositiveTime | None, _about("What a list of slots spans.")] = None
    autoscale: Autoscale | None = None
    per_key: Annotated[Slots | None, _about("The most slots that one key holds.")] = None
    max_pending: Annotated[Size | None, _about("Ops behind so many of their key are shed.")] = None
    price: Annotated[Number | None, _about("Per slot-hour. Left out: 1.")] = None
    overhead: Annotated[Duration, _about("Added to each attempt, holding the slot.")] = _NO_DURATION
    rates: list[Rate] = field(default_factory=list)
    recorded_slots: Annotated[Range[Slots] | None, _about("The sizes that `fit` saw.")] = None
    recorded_use: Annotated[Slots | None, _about("The most that it saw in use.")] = None
    slowdown: Annotated[dict[Slots, Factor] | None, _about("Factors, by slots in use.")] = None
    cores: Annotated[Slots | None, _about("Work shares so many, a core for each slot.")] = None
    slot: Annotated[Name | None, _about("What answers call a slot, such as 'GPU'.")] = None


class Retry(_Keys):
    """The first wait is `backoff`, and each later one `factor` times as long."""

    attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS), _about("The first included.")]
    backoff: Time = _NO_TIME
    factor: Number = 2.0
    max_backoff: Time | None = None
    jitter: Annotated[Fraction, _about("A wait is cut by up to this fraction.")] = 0.0

    def policy(self) -> RetryPolicy:
        """As the spec takes it."""
        longest_ns = self.max_backoff.ns if self.max_backoff else None
        return RetryPolicy(self.attempts, self.backoff.ns, self.factor, longest_ns, self.jitter)


class Effect(_Keys):
    """How long each call of the participant takes, and which one fails."""

    prepare: Duration = _NO_DURATION
    commit: Duration = _NO_DURATION
    compensate: Duration = _NO_DURATION
    fails: Stage | None = None
    chance: Annotated[Fraction, _about("How often a commit or compensation fails.")] = 1.0

    def __post_init__(self) -> None:
        if self.chance < 1 and self.fails in (None, "prepare"):
            raise InputError(
                "say which call 'fails' with this chance, a commit or a compensation."
                " A prepare that fails at times is part of the op's own 'fails'",
                "chance",
            )


class Batch(_Keys):
    """Ops that wait together issue as one, which takes `duration` and `per_item` for each."""

    size: Copies
    max_wait: Annotated[Time, _about("How long the oldest op waits for others.")] = _NO_TIME
    per_item: Duration = _NO_DURATION
    name: Annotated[Name | None, _about("Shares the batch. Left out: the op's name.")] = None
    max_spend: Annotated[dict[Name, Limit] | None, _about("The most that its ops spend.")] = None


class Undo(_Keys):
    """How a run's effects are compensated."""

    parallel: Annotated[bool, _about("As the graph allows, through the ops' ports.")] = False
    retry: Retry | None = None
    timeout: Annotated[PositiveTime | None, _about("For one call.")] = None

    def policy(self) -> UndoPolicy:
        """As the spec takes it."""
        retry = self.retry.policy() if self.retry else None
        return UndoPolicy(self.parallel, retry, self.timeout.ns if self.timeout else None)


class Tenant(_Keys):
    """A share of the runs, spread evenly over so many keys."""

    share: Factor
    keys: Slots = 1


class Op(_Keys):
    """One op or, with `count`, a fan-out whose other keys describe each child."""

    port: Annotated[Name | Names, _about("One or several of `ports`, or the unbounded `open`.")]
    duration: Annotated[Duration | None, _about("Seconds, '1h30m' or a distribution.")] = None
    deps: Annotated[tuple[str, ...] | str, _about("The ops that must retire first.")] = ()
    after: Annotated[tuple[str, ...] | str, _about("Deps that give no value.")] = ()
    when: Annotated[Fraction | bool | None, _about("The chance that it is not skipped.")] = None
    always: Annotated[bool, _about("It runs however its deps and its run fare.")] = False
    fallback: Annotated[Name | None, _about("The op that runs if this one faults.")] = None
    count: Annotated[Count | None, _about("Makes a fan-out of so many children.")] = None
    copies: Annotated[Copies | None, _about("Stands for so many like ops.")] = None
    paired_deps: Annotated[tuple[str, ...] | str, _about("Each copy waits for its share.")] = ()
    weights: Annotated[tuple[Weight, ...], _about("Scale each child's or copy's time.")] = ()
    tolerant: Annotated[bool, _about("A child's fault fails nothing.")] = False
    slots: Annotated[SlotCount, _about("The slots that it claims.")] = field(
        default_factory=SlotCount
    )
    priority: Annotated[int, Meta(ge=-(10**9), le=10**9), _about("Higher goes first.")] = 0
    spend: Annotated[dict[Name, Amount] | None, _about("By unit, for rates.")] = None
    spent: Annotated[dict[Name, Amount] | None, _about("Corrects `spend` at the end.")] = None
    fails: Annotated[Fraction | bool, _about("The chance per attempt, or true.")] = False
    fails_after: Annotated[Duration | None, _about("The time of an attempt that fails.")] = None
    timeout: Annotated[PositiveTime | None, _about("For one attempt, from its issue.")] = None
    times_out: Annotated[Fraction, _about("The chance that an attempt never ends.")] = 0.0
    max_wait: Annotated[Time | None, _about("It faults after so long in a queue.")] = None
    batch: Batch | None = None
    retry: Retry | None = None
    not_retried: Annotated[Fraction, _about("The share of failures that `retry` lets be.")] = 0.0
    pauses: Annotated[bool, _about("The run pauses when this op retires.")] = False
    effects: Annotated[tuple[Effect, ...], Meta(max_length=MAX_EFFECTS)] = ()
    undo: Annotated[Duration | None, _about("The time to undo it, if the run fails.")] = None
    undo_fails: Annotated[Fraction | bool, _about("The chance per call, or true.")] = False
    run: Annotated[Name | Names | None, _about("The workloads that its work runs.")] = None
    turns: Annotated[Count | None, _about("How many times it runs them. Left out: 1.")] = None
    window: Annotated[Slots, _about("The most of those runs at once.")] = 1
    ordered: Annotated[bool, _about("A run leaves that window after all earlier ones.")] = False
    input_bytes: Annotated[Amount | None, _about("Charged at `staging_per_gb`.")] = None


class Arrivals(_Keys):
    """When runs arrive. Give one of `rate`, `every`, `at`, `concurrent` and `samples`."""

    rate: Annotated[Value | Steps[Value] | None, _about("Poisson, such as '40/h'.")] = None
    every: Annotated[Duration | None, _about("The gap between runs.")] = None
    first: Annotated[Time | None, _about("With `every`, the first arrival. Left out: 0.")] = None
    at: Annotated[list[Time], Meta(min_length=1, max_length=MAX_RUNS)] | None = None
    concurrent: Annotated[Copies | None, _about("So many runs are always under way.")] = None
    think: Annotated[Duration | None, _about("With `concurrent`, from an end to a start.")] = None
    samples: Annotated[Steps[Times] | None, _about("Each `period` plays one list.")] = None
    period: Annotated[PositiveTime | None, _about("What a list of rates or a sample spans.")] = None
    together: Annotated[PositiveCount, _about("The runs of one arrival.")] = field(
        default_factory=PositiveCount
    )
    runs: Annotated[int, Meta(ge=1, le=MAX_RUNS), _about("Per replication.")] | None = None
    warmup: Annotated[int, Meta(ge=0), _about("Runs left out of the figures.")] | None = None


class Workload(_Keys):
    """A graph, its run settings and its arrivals."""

    on_fault: Annotated[OnFault | None, _about("Left out: squash.")] = None
    window: Annotated[Slots | None, _about("The most ops admitted and unsettled.")] = None
    abort_at: Annotated[Duration | None, _about("From each run's start.")] = None
    deadline: Annotated[Time | None, _about("Aborts a run, and cancels its work.")] = None
    tenants: Annotated[dict[Name, Factor | Tenant] | None, _about("Shares of the runs.")] = None
    undo: Undo | None = None
    max_resumes: Annotated[int, Meta(ge=0, le=MAX_ATTEMPTS), _about("Left out: 3.")] | None = None
    on_pause: Annotated[Literal["resume", "abandon"] | None, _about("Left out: resume.")] = None
    pause_for: Annotated[Duration | None, _about("How long a suspension lasts.")] = None
    scale: Annotated[Scale | None, _about("A factor on all durations of a run.")] = None
    samples: Annotated[
        list[dict[Name, Value | list[Value]]] | None,
        _about("Recorded runs, as durations by op. Each run plays one of them at random."),
    ] = None
    as_recorded: Annotated[bool | None, _about("A run that fails counts by its time.")] = None
    recorded_rate: Annotated[Range[Value] | None, _about("The rates that `fit` saw.")] = None
    ops: Annotated[dict[Name, Op], Meta(max_length=MAX_OPS)] = field(default_factory=dict)
    arrivals: Annotated[Arrivals | None, _about("Left out: one run.")] = None


class ModelFile(Workload):
    """Ports, and either one workload or several under `workloads`."""

    schema: Annotated[str | None, _about("For editors.")] = field(default=None, name="$schema")
    format: Annotated[Literal[1], _about("The version of the file format.")] = 1
    name: str | None = None
    ports: dict[Name, Port] = field(default_factory=dict)
    workloads: dict[Name, Workload] = field(default_factory=dict)
    staging_per_gb: Annotated[Time, _about("To bring in 10^9 `input_bytes`.")] = _NO_TIME
    recorded: Annotated[dict[str, Any] | None, _about("The runs that `fit` kept.")] = None


def json_schema() -> str:
    """What docs/model.schema.json holds."""
    [file, _], definitions = msgspec.json.schema_components(
        [ModelFile, Distribution], schema_hook=_schema_of
    )
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return json.dumps({"$schema": dialect, **file, "$defs": definitions}, indent=2)


def _schema_of(kind: type[Time | Quantity]) -> dict[str, Any]:
    [written], _ = msgspec.json.schema_components(
        [kind.fixed | Distribution if issubclass(kind, Quantity) else Value]
    )
    return written
