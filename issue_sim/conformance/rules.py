"""How much of the rules a back end claims to follow."""

from enum import Flag, auto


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
