"""Random ports and graphs. Numbers are few and small, so that ties and contention are common.

Every choice goes through a `Pick`, behind which stands Hypothesis or a seeded `Random`. The first
option is always the plainest, since that is what a failing case shrinks towards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from issue_sim.conformance.reference.steps import AddPort, OpPlan, RatePlan, Start
from issue_sim.conformance.rules import Rules

T = TypeVar("T")

OPEN = "open"
LABELS = "abcdefg"
SOMETIMES = (False, False, False, True)
RARELY = (False,) * 15 + (True,)

_RATES: tuple[tuple[RatePlan, ...], ...] = (
    (),
    (),
    (),
    (RatePlan(1, 2),),
    (RatePlan(2, 3),),
    (RatePlan(4, 2, "tokens"),),
    (RatePlan(3, 4), RatePlan(5, 3, "tokens")),
)
_SPENDS: tuple[dict[str, int] | Literal["raises"] | None, ...] = (
    *[None] * 10,
    *[{"tokens": amount} for amount in (1, 2, 2, 3, 3, 4, 5)],
    {"tokens": 2, "pages": 9},
    {"pages": 1},
    "raises",
)
_FAN_OUTS: tuple[Literal["strict", "tolerant"] | None, ...] = (*[None] * 5, "strict", "tolerant")
_ON_FAULT: tuple[Literal["squash", "halt"], ...] = ("squash", "squash", "halt")


class Pick(Protocol):
    def __call__(self, options: Sequence[T], /) -> T: ...


@dataclass(frozen=True)
class Chooser:
    """Makes the choices that `rules` allow."""

    pick: Pick
    rules: Rules

    def under(self, needed: Rules, options: Sequence[T]) -> T:
        """Any of the options if the back end follows the `needed` rules, else the first."""
        return self.pick(options) if needed in self.rules else options[0]

    def ports(self) -> list[AddPort]:
        names = ("p", "q") if self.pick((False, True)) else ("p",)
        return [
            AddPort(name, self.pick((1, 2, 2, 3, 3, 4)), self.under(Rules.RATES, _RATES))
            for name in names
        ] + [AddPort(OPEN, None)]

    def start(self, run: int, ports: Sequence[str]) -> Start:
        return Start(
            run,
            self.graph(ports),
            self.under(Rules.HALT, _ON_FAULT),
            self.under(Rules.WINDOWS, (None, None, None, 1, 2, 3)),
            self.under(Rules.ABORT, RARELY),
        )

    def graph(self, ports: Sequence[str]) -> tuple[OpPlan, ...]:
        """Ops need only earlier ones, but are listed in any order (G3). A dep may repeat."""
        listed: list[OpPlan] = []
        for count, label in enumerate(LABELS):
            if count and not self.pick((False, *[True] * 5)):
                break
            op = self.op(label, LABELS[:count], ports)
            listed.insert(self.pick((count, count, *range(count))), op)
        return tuple(listed)

    def op(self, label: str, earlier: Sequence[str], ports: Sequence[str]) -> OpPlan:
        wanted = self.pick((0, 0, 1, 1, 2, 3)) if earlier else 0
        deps = tuple(self.pick(earlier) for _ in range(wanted))
        attempts = self.under(Rules.RETRIES, (1, 1, 2, 3))
        return OpPlan(
            label,
            self.pick((ports[0], *ports)),
            deps,
            priority=self.under(Rules.PRIORITIES, (0, 0, 0, 0, 1, -1)),
            slots=self.under(Rules.CLAIMS, (*[1] * 9, 2, 2, 3)),
            spend=self.under(Rules.RATES, _SPENDS),
            timeout=self.under(Rules.TIMEOUTS, (None, None, None, None, 1, 2)),
            attempts=attempts,
            backoff=self.pick((0, 1, 2)) if attempts > 1 else 0,
            fan_out=self.under(Rules.FAN_OUT, _FAN_OUTS) if deps else None,
            items=self.under(Rules.FAN_OUT, (0, 1, 2, 2, 2, 3, 3, None)),
        )
