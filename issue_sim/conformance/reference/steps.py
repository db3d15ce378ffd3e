"""The kit's words: the rules that a back end claims, the steps it takes and the events it causes.

Times are whole seconds.
"""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from enum import Flag, auto
from typing import Any, Literal, NamedTuple, dataclass_transform


class Rules(Flag):
    """Join members with `|`, and leave them out with `& ~`.

    `BASIC` is part of every choice: canonical order, readiness, ports that runs share, first come
    first served, a fault that squashes its dependents, and a run's status.

    `ALL` is the rules I, S, J, P and L1 to L8, and gains no members. `EXTENDED` adds the rest.

    `SAFETY` stands in place of all that, for a scheduler with an order of its own. It goes with no
    other members but two, which both include it: `FAIL_FAST` lets a run stop at its first fault,
    and under `NO_IDLE_SLOT` a ready op starts while its port has room.
    """

    BASIC = 0
    BLAME = auto()
    WINDOWS = auto()
    HALT = auto()
    ABORT = auto()
    EFFECTS = auto()
    PAUSES = auto()
    CLAIMS = auto()
    RATES = auto()
    PRIORITIES = auto()
    RESIZE = auto()
    HOLDS = auto()
    TIMEOUTS = auto()
    RETRIES = auto()
    ON_THE_SPOT = auto()
    FAN_OUT = auto()
    ALL = (
        BLAME | WINDOWS | HALT | ABORT | EFFECTS | PAUSES | CLAIMS | RATES | PRIORITIES | RESIZE
        | HOLDS | TIMEOUTS | RETRIES | ON_THE_SPOT | FAN_OUT
    )  # fmt: skip
    SAFETY = auto()
    FAIL_FAST = auto()
    KEYS = auto()
    SHEDDING = auto()
    DEADLINES = auto()
    RESERVES = auto()
    NEW_RATES = auto()
    SEVERAL_PORTS = auto()
    BRANCHES = auto()
    FALLBACKS = auto()
    BATCHES = auto()
    NESTING = auto()
    UNDO = auto()
    UNDO_POLICY = auto()
    CANCEL = auto()
    SUSPEND = auto()
    NO_IDLE_SLOT = auto()
    BUCKETS = auto()
    HEADROOM = auto()
    COMPUTED_CLAIMS = auto()
    BATCH_CAPS = auto()
    EXTENDED = (
        ALL | KEYS | SHEDDING | DEADLINES | RESERVES | NEW_RATES | SEVERAL_PORTS | BRANCHES
        | FALLBACKS | BATCHES | NESTING | UNDO | UNDO_POLICY | CANCEL | SUSPEND | BUCKETS
        | HEADROOM | COMPUTED_CLAIMS | BATCH_CAPS
    )  # fmt: skip


ANY_ORDER = Rules.SAFETY | Rules.FAIL_FAST | Rules.NO_IDLE_SLOT
# A back end that follows none of these needs no clock.
TIMED = (
    Rules.RATES | Rules.HOLDS | Rules.TIMEOUTS | Rules.RETRIES | Rules.SHEDDING | Rules.DEADLINES
    | Rules.NEW_RATES | Rules.BATCHES | Rules.UNDO_POLICY | Rules.KEYS
)  # fmt: skip


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, repr=False)
class Printable:
    """Each subclass is a frozen dataclass, which prints as the shortest code that makes it."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, repr=False)(cls)

    def __repr__(self) -> str:
        arguments = [
            repr(given) if field.default is MISSING else f"{field.name}={given!r}"
            for field in fields(self)
            if (given := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis would list every field."""
        printer.text(repr(self))


class RatePlan(Printable):
    """At most `limit` issues, or that much of `unit`, in any half-open span of `per`.

    Ops of negative priority leave the share `reserve` unused. With a `burst` it is a bucket.
    """

    limit: int
    per: int
    unit: str | None = None
    reserve: float = 0
    burst: int | None = None


class BatchPlan(Printable):
    """A batch. Ops of any runs that give equal plans share it. `max_tokens` is its `max_spend`."""

    size: int
    max_wait: int
    max_tokens: int | None = None


class UndoPlan(Printable):
    """How a run compensates. The backoff doubles each time."""

    parallel: bool = False
    attempts: int = 1
    backoff: int = 0
    timeout: int | None = None


class OpPlan(Printable):
    """One op of a graph.

    Its work waits for steps, and returns a list of `items` things (None: a value that cannot be
    listed). A fan-out has a child for each item of its first dep. The backoff doubles each time.
    Work that `swallows` a cancellation returns at once. An op that another names as its `fallback`
    is listed with the rest, but is no entry of the graph. Batched work returns empty lists. If it
    `computes_slots`, its claim is a function, which returns `slots` or raises.
    """

    label: str
    port: str
    deps: tuple[str, ...] = ()
    priority: int = 0
    slots: int = 1
    spend: dict[str, int] | Literal["raises"] | None = None
    timeout: int | None = None
    attempts: int = 1
    backoff: int = 0
    fan_out: Literal["strict", "tolerant"] | None = None
    items: int | None = 0
    other_ports: tuple[str, ...] = ()
    max_wait: int | None = None
    after: tuple[str, ...] = ()
    when: bool | Literal["raises"] | None = None
    always: bool = False
    fallback: str | None = None
    batch: BatchPlan | None = None
    undo: bool = False
    swallows: bool = False
    computes_slots: bool | Literal["raises"] = False

    @property
    def ports(self) -> tuple[str, ...]:
        """All that it needs at once."""
        return self.port, *self.other_ports

    @property
    def numbered_after(self) -> tuple[str, ...]:
        """The ops that come before it in canonical order (G3, B3)."""
        return *self.deps, *self.after, *([self.fallback] if self.fallback else [])


def entries(plans: Sequence[OpPlan]) -> list[OpPlan]:
    """The ops that the graph names, which are all but the fallbacks."""
    fallbacks = [plan.fallback for plan in plans]
    return [plan for plan in plans if plan.label not in fallbacks]


Ending = Literal["returns", "fails", "fails_for_good", "raises_abort"]
OnFault = Literal["squash", "halt", "cancel", "suspend"]
Stage = Literal["prepare", "commit", "compensate"]

NO_RUN = -1
OPEN = "open"  # the port with no bound


class AddPort(Printable):
    """Make a port for later runs to share. With `slots=None` it is unbounded."""

    port: str
    slots: int | None
    rates: tuple[RatePlan, ...] = ()
    per_key: int | None = None
    max_pending: int | None = None


class Start(Printable):
    """Start a run whose graph names `ops` in this order. `aborted` aborts its signal first.

    If it is `inside` an op, given by run and label, that op's work starts it and does not wait.
    """

    run: int
    ops: tuple[OpPlan, ...]
    on_fault: OnFault = "squash"
    window: int | None = None
    aborted: bool = False
    key: str | None = None
    deadline: int | None = None
    undo: UndoPlan | None = None
    inside: tuple[int, str] | None = None


class Finish(Printable):
    """The op's work asks for so many effects, perhaps for a pause, and ends.

    `fails_for_good` raises an error that the op's retries do not cover.
    """

    run: int
    op: str
    ending: Ending = "returns"
    effects: int = 0
    pauses: bool = False


class FinishBatch(Printable):
    """A batch's work ends. `nth` counts the batches at work from 0, the oldest first.

    It first replaces its charge with any `spend`. If it returns, its result at each position in
    `failing` is an error.
    """

    nth: int = 0
    ending: Literal["returns", "fails", "fails_for_good"] = "returns"
    failing: tuple[int, ...] = ()
    spend: dict[str, int] | None = None


class Cancel(Printable):
    """Cancel the task that awaits the run. Only an `AsyncBackend` is given this step."""

    run: int


class Together(Printable):
    """These ops' work ends in one tick, before the scheduler hears of any of them.

    For an `AsyncBackend` they may include a `Cancel`, and come so many `turns` of its loop apart.
    """

    finishes: tuple[Finish | Cancel, ...]
    turns: int = 0


class PrepareNow(Printable):
    """The op's work asks for so many effects, then prepares one more on the spot.

    If that raises, the work raises the same error, unless it `catches` it and waits for steps.
    """

    run: int
    op: str
    effects: int = 0
    catches: bool = False


class Correct(Printable):
    """The op's work replaces its charge for these units."""

    run: int
    op: str
    spend: dict[str, int]


class Answer(Printable):
    """The prepare, commit or compensation that is under way for this key returns, or raises."""

    run: int
    key: str
    ok: bool = True


class Abort(Printable):
    """Abort the run's signal."""

    run: int


class Resume(Printable):
    """Resume a suspended run, with the signal that it had or with a new one."""

    run: int
    new_signal: bool = False


class Abandon(Printable):
    """Abandon a suspended run."""

    run: int


class Advance(Printable):
    """Let time pass. No other step takes any."""

    seconds: int


class Resize(Printable):
    """Give a port a new size."""

    port: str
    slots: int


class Hold(Printable):
    """Keep a port from issuing for a time."""

    port: str
    seconds: int


class SetRates(Printable):
    """Give a port new rates."""

    port: str
    rates: tuple[RatePlan, ...]


class SetHeadroom(Printable):
    """Lower what the port's rates of this unit, or of issues, have left."""

    port: str
    amount: int
    unit: str | None = None


PortStep = Resize | Hold | SetRates | SetHeadroom
RunStep = Finish | PrepareNow | Correct | Answer | Abort | Cancel | Resume | Abandon
Step = AddPort | PortStep | Start | RunStep | FinishBatch | Together | Advance


class Event(NamedTuple):
    """Something that a user of the scheduler can see, `at` a time that is rounded down.

    | `kind` | `name` | `detail` |
    |---|---|---|
    | issued (an attempt's work begins) | the op | |
    | batch (a group's work begins; `run` is -1) | the number of its items | |
    | retired, faulted | the op | |
    | squashed | the op | upstream, halted, aborted or abandoned; then the op to blame, if any |
    | prepare, commit, compensate (the call begins) | the key | "receipt", if it is given one |
    | a run's status, such as succeeded | | the op of each failure, by rank |
    | suspended | | the ops that paused, if several did, and then the stalled ones |
    """

    run: int
    kind: str
    name: str = ""
    at: int = 0
    detail: tuple[str, ...] = ()
