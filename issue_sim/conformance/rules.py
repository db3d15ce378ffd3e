"""How much of the rules a back end claims to follow."""

from collections.abc import Iterator
from enum import EnumType, Flag, auto
from typing import Any


class _ListsAll(EnumType):
    """`for rule in Rules` gives the members of `ALL`, which any exact back end can be asked for."""

    def __iter__(cls) -> Iterator[Any]:
        return iter(cls["ALL"])

    def __len__(cls) -> int:
        return len(cls["ALL"])


class Rules(Flag, metaclass=_ListsAll):
    """Join members with `|`, and leave them out with `& ~`.

    `BASIC` is part of every choice: canonical order, readiness, ports that runs share, first come
    first served, a fault that squashes its dependents, and a run's status.

    `ALL` is the rules I, S, J, P and L, and never grows, so a back end that claims it goes on
    passing. `EXTENDED` adds the rules K, B and U.

    `SAFETY` stands in place of all that, for a scheduler with an order of its own. It goes with no
    other member but `FAIL_FAST`, which includes it and lets a run stop at its first fault.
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
    EXTENDED = (
        ALL | KEYS | SHEDDING | DEADLINES | RESERVES | NEW_RATES | SEVERAL_PORTS | BRANCHES
        | FALLBACKS | BATCHES | NESTING | UNDO | UNDO_POLICY | CANCEL | SUSPEND
    )  # fmt: skip


ANY_ORDER = Rules.SAFETY | Rules.FAIL_FAST
# A back end that follows none of these needs no clock.
TIMED = (
    Rules.RATES | Rules.HOLDS | Rules.TIMEOUTS | Rules.RETRIES | Rules.SHEDDING | Rules.DEADLINES
    | Rules.NEW_RATES | Rules.BATCHES | Rules.UNDO_POLICY
)  # fmt: skip


def claimed(rules: Rules) -> Rules:
    """A bare `~Rules.HALT` means the rest of `ALL`, though it has every other member too."""
    return rules & Rules.ALL if ~Rules.ALL in rules else rules
