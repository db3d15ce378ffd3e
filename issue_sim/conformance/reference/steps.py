"""What a back end is told (steps) and what it is seen to do (events). Times are whole seconds."""

from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal, NamedTuple

Ending = Literal["returns", "fails", "fails_for_good", "raises_abort"]
Stage = Literal["prepare", "commit", "compensate"]


@dataclass(frozen=True, repr=False)
class _Brief:
    """Prints as the code that makes it, without the fields that have their default."""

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


@dataclass(frozen=True, repr=False)
class RatePlan(_Brief):
    """At most `limit` issues, or that much of `unit`, in any half-open span of `per`."""

    limit: int
    per: int
    unit: str | None = None


@dataclass(frozen=True, repr=False)
class OpPlan(_Brief):
    """One op of a graph.

    Its work waits for steps, and returns a list of `items` things (None: a value that cannot be
    listed). A fan-out has a child for each item of its first dep. The backoff doubles each time.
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

    def without(self, label: str, instead: tuple[str, ...] = ()) -> "OpPlan":
        """This op in a graph that has lost another."""
        deps = [each for dep in self.deps for each in (instead if dep == label else [dep])]
        return replace(self, deps=tuple(deps))


@dataclass(frozen=True, repr=False)
class AddPort(_Brief):
    """Make a port for later runs to share. With `slots=None` it is unbounded."""

    port: str
    slots: int | None
    rates: tuple[RatePlan, ...] = ()


@dataclass(frozen=True, repr=False)
class Start(_Brief):
    """Start a run whose graph names `ops` in this order. `aborted` aborts its signal first."""

    run: int
    ops: tuple[OpPlan, ...]
    on_fault: Literal["squash", "halt"] = "squash"
    window: int | None = None
    aborted: bool = False


@dataclass(frozen=True, repr=False)
class Finish(_Brief):
    """The op's work asks for so many effects, perhaps for a pause, and ends.

    `fails_for_good` raises an error that the op's retries do not cover.
    """

    run: int
    op: str
    ending: Ending = "returns"
    effects: int = 0
    pauses: bool = False


@dataclass(frozen=True, repr=False)
class Together(_Brief):
    """These ops' work ends in one tick, before the scheduler hears of any of them."""

    finishes: tuple[Finish, ...]


@dataclass(frozen=True, repr=False)
class PrepareNow(_Brief):
    """The op's work asks for so many effects, then prepares one more on the spot.

    If that raises, the work raises the same error, unless it `catches` it and waits for steps.
    """

    run: int
    op: str
    effects: int = 0
    catches: bool = False


@dataclass(frozen=True, repr=False)
class Correct(_Brief):
    """The op's work replaces its charge for these units."""

    run: int
    op: str
    spend: dict[str, int]


@dataclass(frozen=True, repr=False)
class Answer(_Brief):
    """The prepare, commit or compensation that is under way for this key returns, or raises."""

    run: int
    key: str
    ok: bool = True


@dataclass(frozen=True, repr=False)
class Abort(_Brief):
    """Abort the run's signal."""

    run: int


@dataclass(frozen=True, repr=False)
class Resume(_Brief):
    """Resume a suspended run, with the signal that it had or with a new one."""

    run: int
    new_signal: bool = False


@dataclass(frozen=True, repr=False)
class Abandon(_Brief):
    """Abandon a suspended run."""

    run: int


@dataclass(frozen=True, repr=False)
class Advance(_Brief):
    """Let time pass. No other step takes any."""

    seconds: int


@dataclass(frozen=True, repr=False)
class Resize(_Brief):
    """Give a port a new size."""

    port: str
    slots: int


@dataclass(frozen=True, repr=False)
class Hold(_Brief):
    """Keep a port from issuing for a time."""

    port: str
    seconds: int


Step = (
    AddPort
    | Start
    | Finish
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
)


class Event(NamedTuple):
    """Something that a user of the scheduler can see.

    | `kind` | `name` | `detail` |
    |---|---|---|
    | issued (an attempt's work begins) | the op | |
    | retired, faulted | the op | |
    | squashed | the op | upstream, halted, aborted or abandoned; then the op to blame, if any |
    | prepare, commit, compensate (the call begins) | the key | "receipt", if it is given one |
    | succeeded, failed, aborted, suspended, abandoned | | the op of each failure, by rank |
    """

    run: int
    kind: str
    name: str = ""
    at: int = 0
    detail: tuple[str, ...] = ()
