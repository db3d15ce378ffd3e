"""The terms on which ops, ports and runs are scheduled, and the words for how they end.

Times are integer nanoseconds.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal

if TYPE_CHECKING:
    from fractions import Fraction

NS_PER_SECOND: Final = 1_000_000_000
LONGEST_BACKOFF_NS: Final = 100 * 365 * 86_400 * NS_PER_SECOND

OnFault = Literal["squash", "halt", "cancel", "suspend"]
FanOut = Literal["strict", "tolerant"]
Spend = Mapping[str, float]

RunStatus = Literal["abandoned", "failed", "aborted", "suspended", "succeeded"]
OpStatus = Literal["retired", "faulted", "squashed", "pending"]
Ending = Literal["returned", "failed", "timed_out", "aborted", "withdrawn"]
CauseKind = Literal["upstream", "halted", "aborted", "abandoned"]
RefusalKind = Literal["queue_full", "wait_too_long", "deadlock", "lease"]
FailureKind = Literal["op", "hook", "prepare", "pause", "commit", "compensate"]


@dataclass(frozen=True, slots=True)
class RateLimit:
    """At most `limit` issues, or that much of `unit`, in any half-open span of `per_ns`.

    With `burst` it is a bucket of that size, which refills at that pace (L10). A limit on issues,
    or its burst, is 1 or more, so an op with plain terms fits every port. `reserve` is the share
    that ops of negative priority may not use (K6).
    """

    limit: float | int  # A whole number stays one in a trace file, and exact.
    per_ns: int
    unit: str | None = None
    reserve: float = 0.0
    burst: float | int | None = None


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """How often an op is tried, the first attempt included, and how long it waits in between."""

    attempts: int
    backoff_ns: int = 0
    factor: float = 2.0
    max_backoff_ns: int | None = None
    jitter: float = 0.0

    def wait_ns(self, attempt: int, draw: float) -> int:
        """The backoff after attempt number `attempt`, given a random `draw` from [0, 1)."""
        longest = LONGEST_BACKOFF_NS if self.max_backoff_ns is None else self.max_backoff_ns
        try:
            wait = min(self.backoff_ns * float(self.factor) ** (attempt - 1), longest)
        except OverflowError:
            wait = longest if self.backoff_ns else 0
        return round(wait * (1 - self.jitter * draw))


@dataclass(frozen=True, slots=True)
class UndoPolicy:
    """How a run's entries are compensated (U2, U3)."""

    parallel: bool = False
    retry: RetryPolicy | None = None
    timeout_ns: int | None = None


@dataclass(frozen=True, slots=True)
class BatchPolicy:
    """B4. Ops share a batch if their policies are equal, so `serial` tells namesakes apart."""

    name: str
    size: int
    max_wait_ns: int
    serial: int = 0
    max_spend: tuple[tuple[str, float], ...] = ()  # B7: units and their caps, sorted.


@dataclass(frozen=True, slots=True)
class Autoscale:
    """Slots are added while ops wait, usable after `startup_ns`, and dropped after `idle_ns`.

    `spare` slots are kept on top of those wanted. A `single_use` slot goes when its op frees it.
    """

    min: int
    max: int
    startup_ns: int = 0
    idle_ns: int = 0
    spare: int = 0
    single_use: bool = False

    def size_for(self, wanted: int) -> int:
        """How many slots are to exist while ops hold or wait for so many."""
        return min(max(wanted + self.spare, self.min), self.max)


@dataclass(frozen=True, slots=True)
class Enclosing:
    """The attempt inside which a run started (B6). `run` is the `id` of its trace."""

    run: str
    label: str
    attempt: int = 1


@dataclass(frozen=True, slots=True)
class Terms:
    """What an op asks for beyond one slot, once. A fan-out's terms apply to each child.

    `fallback` says that the op's last dep is its fallback. The `after` deps before that give no
    value.
    """

    priority: int = 0
    slots: int = 1
    spends: bool = False
    timeout_ns: int | None = None
    retry: RetryPolicy | None = None
    fan_out: FanOut | None = None
    max_wait_ns: int | None = None
    batch: BatchPolicy | None = None
    after: int = 0
    conditional: bool = False
    always: bool = False
    fallback: bool = False
    undo: bool = False
    computes_slots: bool = False  # The owner says how many, in place of `slots` (L1).


PLAIN: Final = Terms()


def exact(amount: float | int) -> "int | Fraction":
    """`amount` as it was written, so that ten charges of 0.1 fit a limit of 1."""
    if amount == int(amount):
        return int(amount)
    from fractions import Fraction  # It is slow to import, and the runtime has no use for it.

    return Fraction(str(amount))


def misspelled_unit(
    spent: Collection[str], rates: Iterable[RateLimit], batch: BatchPolicy | None = None
) -> str | None:
    """Why an op with these units is refused, if it is. `rates` are those of all its ports.

    An op may omit a limited unit, or name one that nothing limits. Doing both is taken for a slip.
    """
    limited = {rate.unit for rate in rates if rate.unit is not None}
    if batch is not None:
        limited.update(unit for unit, _ in batch.max_spend)
    unknown = [unit for unit in spent if unit not in limited]
    if not unknown or not (omitted := sorted(limited.difference(spent))):
        return None
    return (
        f"spends {unknown[0]!r}, which nothing limits, and omits {omitted[0]!r}, which is limited; "
        f"correct the unit, or also spend 0 of {omitted[0]!r}"
    )
