"""The parts that steps describe: rates, batches, ops and a policy for undoing."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any, Literal


@dataclass(frozen=True, repr=False)
class Brief:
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
class RatePlan(Brief):
    """At most `limit` issues, or that much of `unit`, in any half-open span of `per`.

    Ops of negative priority leave the share `reserve` unused.
    """

    limit: int
    per: int
    unit: str | None = None
    reserve: float = 0


@dataclass(frozen=True, repr=False)
class BatchPlan(Brief):
    """A batch. Ops of any runs that give equal plans share it."""

    size: int
    max_wait: int


@dataclass(frozen=True, repr=False)
class UndoPlan(Brief):
    """How a run compensates. The backoff doubles each time."""

    parallel: bool = False
    attempts: int = 1
    backoff: int = 0
    timeout: int | None = None


@dataclass(frozen=True, repr=False)
class OpPlan(Brief):
    """One op of a graph.

    Its work waits for steps, and returns a list of `items` things (None: a value that cannot be
    listed). A fan-out has a child for each item of its first dep. The backoff doubles each time.
    Work that `swallows` a cancellation returns at once. An op that another names as its `fallback`
    is listed with the rest, but is no entry of the graph. Batched work returns empty lists.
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

    @property
    def ports(self) -> tuple[str, ...]:
        """All that it needs at once."""
        return self.port, *self.other_ports

    @property
    def numbered_after(self) -> tuple[str, ...]:
        """The ops that come before it in canonical order (G3, B3)."""
        return *self.deps, *self.after, *([self.fallback] if self.fallback else [])

    def without(self, label: str, instead: tuple[str, ...] = ()) -> "OpPlan":
        """This op in a graph that has lost another."""
        deps = [each for dep in self.deps for each in (instead if dep == label else [dep])]
        return replace(
            self,
            deps=tuple(deps),
            after=tuple(each for each in self.after if each != label),
            fallback=None if self.fallback == label else self.fallback,
        )


def entries(plans: Sequence[OpPlan]) -> list[OpPlan]:
    """The ops that the graph names, which are all but the fallbacks."""
    fallbacks = [plan.fallback for plan in plans]
    return [plan for plan in plans if plan.label not in fallbacks]
