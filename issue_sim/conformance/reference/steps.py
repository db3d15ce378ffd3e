"""What a back end is told (steps) and what it is seen to do (events). Times are whole seconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from issue_sim.conformance.reference.plans import Brief, OpPlan, RatePlan, UndoPlan

Ending = Literal["returns", "fails", "fails_for_good", "raises_abort"]
OnFault = Literal["squash", "halt", "cancel", "suspend"]
Stage = Literal["prepare", "commit", "compensate"]

NO_RUN = -1


@dataclass(frozen=True, repr=False)
class AddPort(Brief):
    """Make a port for later runs to share. With `slots=None` it is unbounded."""

    port: str
    slots: int | None
    rates: tuple[RatePlan, ...] = ()
    per_key: int | None = None
    max_pending: int | None = None


@dataclass(frozen=True, repr=False)
class Start(Brief):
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


@dataclass(frozen=True, repr=False)
class Finish(Brief):
    """The op's work asks for so many effects, perhaps for a pause, and ends.

    `fails_for_good` raises an error that the op's retries do not cover.
    """

    run: int
    op: str
    ending: Ending = "returns"
    effects: int = 0
    pauses: bool = False


@dataclass(frozen=True, repr=False)
class FinishBatch(Brief):
    """A batch's work ends. `nth` counts the batches at work from 0, the oldest first.

    It first replaces its charge with any `spend`. If it returns, its result at each position in
    `failing` is an error.
    """

    nth: int = 0
    ending: Literal["returns", "fails", "fails_for_good"] = "returns"
    failing: tuple[int, ...] = ()
    spend: dict[str, int] | None = None


@dataclass(frozen=True, repr=False)
class Together(Brief):
    """These ops' work ends in one tick, before the scheduler hears of any of them."""

    finishes: tuple[Finish, ...]


@dataclass(frozen=True, repr=False)
class PrepareNow(Brief):
    """The op's work asks for so many effects, then prepares one more on the spot.

    If that raises, the work raises the same error, unless it `catches` it and waits for steps.
    """

    run: int
    op: str
    effects: int = 0
    catches: bool = False


@dataclass(frozen=True, repr=False)
class Correct(Brief):
    """The op's work replaces its charge for these units."""

    run: int
    op: str
    spend: dict[str, int]


@dataclass(frozen=True, repr=False)
class Answer(Brief):
    """The prepare, commit or compensation that is under way for this key returns, or raises."""

    run: int
    key: str
    ok: bool = True


@dataclass(frozen=True, repr=False)
class Abort(Brief):
    """Abort the run's signal."""

    run: int


@dataclass(frozen=True, repr=False)
class Resume(Brief):
    """Resume a suspended run, with the signal that it had or with a new one."""

    run: int
    new_signal: bool = False


@dataclass(frozen=True, repr=False)
class Abandon(Brief):
    """Abandon a suspended run."""

    run: int


@dataclass(frozen=True, repr=False)
class Advance(Brief):
    """Let time pass. No other step takes any."""

    seconds: int


@dataclass(frozen=True, repr=False)
class Resize(Brief):
    """Give a port a new size."""

    port: str
    slots: int


@dataclass(frozen=True, repr=False)
class Hold(Brief):
    """Keep a port from issuing for a time."""

    port: str
    seconds: int


@dataclass(frozen=True, repr=False)
class SetRates(Brief):
    """Give a port new rates."""

    port: str
    rates: tuple[RatePlan, ...]


Step = (
    AddPort
    | Start
    | Finish
    | FinishBatch
    | Together
    | PrepareNow
    | Correct
    | Answer
    | Abort
    | Resume
    | Abandon
    | Advance
    | Resize
    | Hold
    | SetRates
)


class Event(NamedTuple):
    """Something that a user of the scheduler can see.

    | `kind` | `name` | `detail` |
    |---|---|---|
    | issued (an attempt's work begins) | the op | |
    | batch (a group's work begins; `run` is -1) | the number of its items | |
    | retired, faulted | the op | |
    | squashed | the op | upstream, halted, aborted or abandoned; then the op to blame, if any |
    | prepare, commit, compensate (the call begins) | the key | "receipt", if it is given one |
    | a run's status, such as succeeded | | the op of each failure, by rank, or each stalled op |
    """

    run: int
    kind: str
    name: str = ""
    at: int = 0
    detail: tuple[str, ...] = ()
