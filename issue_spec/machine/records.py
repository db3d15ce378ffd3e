"""All that the machine knows, as plain records. The rules that change them are in `rules`.

A run's state is flat lists by op. What only some runs have is in dicts and lists that begin as the
shared `NO_DICT` and `NO_LIST`, so add to those only with `put` and `plus`. The classes are written
out, since a dataclass is slow to import, and its `__init__` is not compiled. Only the two largest
have `__slots__`, which would gain the others next to nothing.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeVar

from issue_spec.limits import (
    Autoscale,
    BatchPolicy,
    CauseKind,
    Enclosing,
    Ending,
    FailureKind,
    OnFault,
    RateLimit,
    RefusalKind,
    RunStatus,
    Spend,
    UndoPolicy,
)
from issue_spec.machine.graph import Graph
from issue_spec.machine.meter import Amounts, Charge, amounts_of, meters_for, unscaled
from issue_spec.machine.states import (
    BLOCKED,
    NEW,
    READY,
    SUSPENDED,
    Act,
    EntryState,
    Phase,
    State,
    TimerKind,
)

K = TypeVar("K")
V = TypeVar("V")

Stage = Literal["prepare", "commit", "compensate", "undo"]
Obstacle = Literal["slots", "rate", "hold", "key", "server"]
Key = str | None
# Minus the priority, the ticket drawn on joining, the run and the op, which is the order of issue.
# An entry is stale once its op has another ticket.
QueueEntry = tuple[int, int, "Run", int]
# A lane in a heap: its rank, and its service and turn when it was put there, and that filing.
Place = tuple[int, int, int, int, "Lane"]
# B4: ops may share a group if they have the same batch, timeout and size.
GroupName = tuple[BatchPolicy, int | None, int]
NO_TICKET: Final = -1
OP_BITS: Final = 30  # No run has the memory for more ops.
OP_MASK: Final = (1 << OP_BITS) - 1
NO_DICT: Final[dict[Any, Any]] = {}
NO_LIST: Final[list[Any]] = []
NO_REQUESTS: Final[deque[Any]] = deque()


def put(into: dict[K, V], key: K, value: V) -> dict[K, V]:
    """The dict with this item, or a new one in place of `NO_DICT`."""
    if into is NO_DICT:
        return {key: value}
    into[key] = value
    return into


def plus(items: list[V], item: V) -> list[V]:
    """The list with this item at its end, or a new one in place of `NO_LIST`."""
    if items is NO_LIST:
        return [item]
    items.append(item)
    return items


# Ports


class Lane:
    """The ops of one key and priority that wait at a port. `live` of its entries are not stale.

    For K1, the key holds `held` slots, `slot_time` is as of `since`, and `count` numbers the
    present count. Of its places in heaps, only those of its latest `filing` are valid.
    """

    def __init__(self, rank: int, key: Key, held: int, turn: int) -> None:
        self.rank = rank
        self.key = key
        self.entries: deque[QueueEntry] = deque()
        self.held = held
        self.turn = turn
        self.is_served = False
        self.live = self.filing = self.count = self.since = self.slot_time = self.rate_time = 0


class Tier:
    """The lanes of one priority, K1's level, and a heap of the lanes that have been served."""

    def __init__(self) -> None:
        self.lanes: dict[Key, Lane] = {}
        self.level = 0
        self.served: list[Place] = []


class Queue:
    """Only `rules/queues.py` looks inside, but for `line`.

    That holds the entries for as long as all have one `rank` and `key`. Otherwise they are in the
    lanes of `tiers`, whose `places` are a heap. A lane at its key's limit is in that key's heap of
    those `passed_over` instead. Entries that are `insisting` (K8) stand apart.
    """

    def __init__(self) -> None:
        self.line: deque[QueueEntry] = deque()
        self.rank = self.stale = 0
        self.key: Key = None
        self.tiers: dict[int, Tier] = {}
        self.places: list[Place] = []
        self.passed_over: dict[Key, list[Place]] = {}
        self.insisting: list[QueueEntry] = []
        self.lane_count = self.last_number = self.counted_to = 0
        # The slots in use by rank and key, and their sum. Ops with neither hold all the rest.
        self.held: dict[tuple[int, Key], int] = {}
        self.held_apart = 0


class Autoscaler:
    """One port's slots: those that are `usable`, and with those still starting, all that `exist`.

    A start is never called off. Work takes the slot that was used last, so the others grow idle.
    `sizes` says how many existed from each time on.
    """

    def __init__(self, policy: Autoscale) -> None:
        self.policy = policy
        self.usable = self.exist = policy.size_for(0)
        self.sizes = [(0, self.exist)]
        self._starting: deque[tuple[int, int]] = deque()  # when they are usable, and how many
        self._idle: deque[tuple[int, int]] = deque()  # since when, and how many
        self._idle_count = 0

    def decide(self, wanted: int, now: int) -> int | None:
        """Ops hold or wait for `wanted` slots. Return when to decide again, if that stays so."""
        policy, size = self.policy, self.policy.size_for(wanted)
        if size > self.exist:
            self._starting.append((now + policy.startup_ns, size - self.exist))
            self.exist = size
        while self._starting and self._starting[0][0] <= now:
            self.usable += self._starting.popleft()[1]
        self._set_idle(max(self.usable - size, 0), now)
        while self._idle and self._idle[0][0] + policy.idle_ns <= now:
            dropped = self._idle.popleft()[1]
            self._idle_count -= dropped
            self.drop(dropped)
        if self.exist != self.sizes[-1][1]:
            self.sizes.append((now, self.exist))
        dues = [self._starting[0][0]] if self._starting else []
        dues += [self._idle[0][0] + policy.idle_ns] if self._idle else []
        return min(dues, default=None)

    def drop(self, slots: int) -> None:
        """So many usable slots exist no more."""
        self.usable -= slots
        self.exist -= slots

    def _set_idle(self, count: int, now: int) -> None:
        while self._idle_count > count:
            since, slots = self._idle.pop()
            self._idle_count -= slots
            if self._idle_count < count:
                self._idle.append((since, count - self._idle_count))
                self._idle_count = count
        if self._idle_count < count:
            self._idle.append((now, count - self._idle_count))
            self._idle_count = count


class PortRecord:
    """A port's limits from `at` on, or as a run found them. Runs share these.

    It names its port by `id`, so that they form no cycle. `serial` counts the port's changes.
    """

    def __init__(
        self, port: Port, at: int | None, headroom: tuple[float, str | None] | None = None
    ) -> None:
        self.port_id = id(port)
        self.at = at
        self.slots = port.slots
        self.rates = port.rates
        self.revision = port.revision
        self.held_until = port.held_until
        self.headroom = headroom
        self.serial = len(port.history)


class Port:
    """One bound, one queue and its rates, shared by any number of runs.

    Something outside leases out the slots of an `adopted` port (L4) or a `shared` one (K9). A port
    with a `largest` size judges claims by that, and may shrink to nothing.
    """

    __slots__ = (
        "active", "adopted", "as_found", "asked", "autoscale_timer", "autoscaler", "batches",
        "charged", "extra_slots", "full_keys", "grouped", "groups", "held_by_key", "held_until",
        "history", "id", "is_dirty", "largest", "lent_slots", "max_pending", "meters", "name",
        "obstacle", "pending", "per_key", "plain", "queue", "rates", "revision", "runs", "shared",
        "slots", "timer", "timer_run", "timer_ticket", "unlisted_until", "waiting",
        "waiting_groups",
    )  # fmt: skip

    def __init__(
        self,
        slots: int | None,
        name: str = "port",
        rates: Iterable[RateLimit] = (),
        adopted: bool = False,
        *,
        per_key: int | None = None,
        max_pending: int | None = None,
        shared: bool = False,
        largest: int | None = None,
        autoscale: Autoscale | None = None,
    ) -> None:
        self.name = name
        self.id: str | None = None
        self.autoscaler = None if autoscale is None else Autoscaler(autoscale)
        # Every action is some run's, so the autoscaler's timers have an empty one.
        self.timer_run: Run | None = None if autoscale is None else Run(Graph([]), [], None)
        self.slots: int | None = slots if autoscale is None else autoscale.size_for(0)
        self.largest: int | None = largest if autoscale is None else autoscale.max
        self.rates: tuple[RateLimit, ...] = tuple(rates)
        self.revision: int = 0  # How often the rates have changed.
        self.meters = meters_for(self.rates)
        self.per_key = per_key
        self.max_pending = max_pending
        self.adopted = adopted
        self.lent_slots: int | None = None  # An adopted limiter's size, as last heard.
        self.shared = shared
        self.held_until: int | None = None
        # Whether it is nothing but a number of slots.
        self.plain = not (self.rates or adopted or shared or per_key or max_pending is not None)
        self.charged = 0
        self.batches = 0
        # A port with a largest size changes too often to tell each run, so it keeps the record.
        self.history: list[PortRecord] = NO_LIST
        self.as_found = [PortRecord(self, None)]
        # Until when something may have held ops up that the runs' records do not show.
        self.unlisted_until: int | None = None
        self.vacate()

    @property
    def keeps_dates(self) -> bool:
        """Whether it remembers any time while it is idle, which `shift` would have to move."""
        return bool(self.meters) or self.held_until is not None or self.unlisted_until is not None

    def vacate(self) -> None:
        """Forget all runs and ops, as when their back end has died. Charges and holds stand."""
        self.active = 0
        self.pending = 0
        self.grouped = 0  # How many of those are batched.
        self.waiting_groups = 0
        self.extra_slots = 0  # What the pending ops claim beyond one slot each.
        self.is_dirty = False
        self.queue = Queue()
        self.obstacle: Obstacle | None = None
        self.timer: Timer | None = None
        self.timer_ticket = NO_TICKET  # That of the head for which the timer is set.
        self.autoscale_timer: Timer | None = None
        self.full_keys: frozenset[Key] = frozenset()  # K9: as the server has found them.
        self.asked: Lease | None = None
        self.runs: dict[Run, None] = {}
        self.held_by_key: dict[Key, int] = {}
        # For K3: the priorities of the waiting ops in order, by key and by run.
        self.waiting: dict[Key | Run, list[int]] = {}
        self.groups: dict[GroupName, Group] = {}


class Claim:
    """K8: an op's wait for several ports. It stands in the queues of those that it is `at`."""

    def __init__(self, first: Port) -> None:
        self.at: tuple[Port, ...] = (first,)
        self.visited = [first]
        self.insists = False


class Load:
    """B4: what would issue with `leader` under these `rates`, of a group's first `seen` ops."""

    def __init__(
        self, leader: tuple[Run, int], rates: tuple[RateLimit, ...], amounts: Amounts
    ) -> None:
        self.leader = leader
        self.rates = rates
        self.amounts = amounts
        self.ops: list[tuple[Run, int]] = []
        self.seen = 0
        self.has_room = True


class Group:
    """Batched ops, oldest first: those that wait together, or an attempt that serves several."""

    def __init__(self, port: Port, name: GroupName, ops: dict[tuple[Run, int], None]) -> None:
        self.port = port
        self.name = name
        self.ops = ops
        self.policy = name[0]
        self.spend: Amounts = {}  # B7: the sums of the units that have a cap.
        self.due = False
        self.timer: Timer | None = None
        self.load: Load | None = None  # A waiting head is looked at again whenever an op joins.
        self.holding: Holding | None = None
        self.handle: Any = None  # The back end's own note, here and below.


class Lease:
    """Slots that something outside grants, for an op and any that it takes along."""

    def __init__(
        self, port: Port, run: Run, op: int, ops: list[tuple[Run, int]], amounts: Amounts
    ) -> None:
        self.port = port
        self.run = run
        self.op = op
        self.ops = ops
        self.parts = amounts
        self.is_asked = True
        self.handle: Any = None

    @property
    def amounts(self) -> dict[str, float]:
        """What they spend."""
        return {unit: unscaled(parts) for unit, parts in self.parts.items()}


class Holding:
    """What an attempt holds, where that is more than slots of one plain port."""

    def __init__(
        self, ports: tuple[Port, ...], slots: int, key: Key, rank: int, lease: Lease | None
    ) -> None:
        self.ports = ports
        self.slots = slots
        self.key = key
        self.rank = rank
        self.lease = lease
        self.charges: list[tuple[Port, Charge]] = NO_LIST


class Timer:
    """It belongs to an op, to a run if it is a deadline, or else to its `port`."""

    def __init__(self, kind: TimerKind, due: int, run: Run, op: int, port: Port | None) -> None:
        self.kind = kind
        self.due = due
        self.run = run
        self.op = op
        self.port = port
        self.is_set = True
        self.handle: Any = None


# The journal


class Entry:
    """An op's request number `request`, which is number `position` of its attempt."""

    def __init__(self, op: int, request: int, attempt: int, position: int) -> None:
        self.op = op
        self.request = request
        self.attempt = attempt
        self.position = position
        self.is_undo = False
        self.state: EntryState = EntryState.WAITING
        self.stage: Stage | None = None
        self.compensation: tuple[Run, int] | None = None  # The op that stands for its undoing.

    @property
    def has_timed_out(self) -> bool:
        """Whether the present call to compensate it has (U2)."""
        return (
            self.compensation is not None and self.compensation[1] in self.compensation[0].timed_out
        )


class Ledger:
    """One op's part of the journal. Its attempt's requests began at number `first`.

    Once the attempt is `closed`, because it or a prepare has failed, requests are dropped.
    `failed` is that prepare's entry, unless it only raised the abort's reason.
    """

    def __init__(self) -> None:
        self.requests = 0
        self.first = 0
        self.waiting: deque[Entry] = NO_REQUESTS
        self.prepared: list[Entry] = []
        self.preparing = False
        self.closed = False
        self.failed: Entry | None = None


class Verdict(NamedTuple):
    """How an attempt failed, and the backoff before the next one if there is to be one."""

    ending: Ending
    backoff_ns: int | None


class Compensation(NamedTuple):
    """What makes a run the undoing of some entries `of` another: each op stands for one, or none.

    At the `stage` "undo" they are those of the `failed` attempt of an op (L7). At "compensate" they
    are the whole journal (J5).
    """

    of: Run
    entries: list[Entry | None]
    stage: Stage
    failed: tuple[int, Verdict] | None = None


# Runs


class Reason(NamedTuple):
    """Why ops are squashed, and the op whose failure led to it."""

    kind: CauseKind
    op: int | None = None


class Refusal(NamedTuple):
    """Why an op faulted outside any attempt. It has no `words` if the back end has the error."""

    kind: RefusalKind | None = None
    words: str | None = None


class Failure:
    """Something that fails the run, charged to an op. A participant's names its entry."""

    def __init__(self, kind: FailureKind, op: int, entry: Entry | None = None) -> None:
        self.kind = kind
        self.op = op
        self.entry = entry


class GroupRecord(NamedTuple):
    """This record and the next four never change. Each is its namesake in a trace, made cheaply."""

    number: int
    size: int
    leads: bool


class CorrectionRecord(NamedTuple):
    """L2."""

    at_ns: int
    spend: Spend


class AttemptRecord:
    """One visit to a port."""

    def __init__(
        self,
        queued_ns: int,
        issued_ns: int | None,
        ended_ns: int,
        ending: Ending,
        backoff_until_ns: int | None = None,
        corrections: tuple[CorrectionRecord, ...] = (),
        group: GroupRecord | None = None,
    ) -> None:
        self.queued_ns = queued_ns
        self.issued_ns = issued_ns
        self.ended_ns = ended_ns
        self.ending = ending
        self.backoff_until_ns = backoff_until_ns
        self.corrections = corrections
        self.group = group


class CallRecord(NamedTuple):
    """One call of a participant."""

    began_ns: int
    ended_ns: int
    ok: bool


class PauseRecord(NamedTuple):
    """P1, P4."""

    began_ns: int
    suspended_ns: int | None
    ended_ns: int | None


# What a run's lists begin with. Spelling one out would allocate it for each run.
_BLOCKED: Final = [BLOCKED]
_NO_TICKET: Final = [NO_TICKET]
_NONE: Final[list[int | None]] = [None]


class Run:
    """Ops are numbered by ordinal; children get the next free numbers as they appear.

    Times kept here count from `origin`, the run's start on the scheduler's clock.
    """

    __slots__ = (
        "abandoned", "abort_due", "aborted_at", "admitted", "agenda", "allowances", "amounts",
        "calls", "cancel_due", "cancelled_at", "children", "claims", "compensation",
        "computed_claims", "corrections", "deadline_ns", "deadline_timer", "dependents", "ended_at",
        "ended_work", "expired", "failed_attempts", "failures", "fallen_back", "fell_back_at",
        "graph", "group_records", "groups", "held", "holdings", "id", "inside", "issued",
        "issued_at", "key", "launches", "leases", "ledgers", "missing", "newly_ready", "observed",
        "on_fault", "origin", "other_ports", "outer", "owner", "parents", "past_visits",
        "paused_by", "pausers", "pauses", "phase", "plain", "port_log", "ports", "queued_at",
        "ready_at", "reasons", "recalled", "refusals", "running", "settled", "settled_at",
        "skipped", "slots", "spends", "stalled", "stalled_at", "states", "stopped", "terms",
        "tickets", "timed_out", "timers", "undo", "unlisted", "unsettled", "used_ports", "window",
    )  # fmt: skip

    def __init__(
        self,
        graph: Graph,
        ports: list[Port],
        owner: Any,
        on_fault: OnFault = "squash",
        window: int | None = None,
        observed: bool = False,
        *,
        key: Key = None,
        deadline_ns: int | None = None,
        undo: UndoPolicy | None = None,
        other_ports: dict[int, tuple[Port, ...]] | None = None,
    ) -> None:
        """`ports` has each op's first port. `owner` is an `Owner`, for the back end to find."""
        size = len(ports)
        has_no_deps = len(graph.roots) == size
        self.graph = graph
        self.owner = owner
        self.on_fault = on_fault
        self.window = window
        self.observed = observed
        self.key = key
        self.deadline_ns = deadline_ns
        self.undo = undo
        self.plain = graph.plain and window is None and not other_ports
        self.phase: Phase = NEW
        self.origin = 0

        self.ports = ports
        self.other_ports: dict[int, tuple[Port, ...]] = other_ports or NO_DICT
        self.used_ports = ports if size < 2 and not other_ports else _distinct(ports, other_ports)
        # Runs share these with their graph, until one has to change them.
        self.slots = graph.slots
        self.terms = graph.terms
        self.dependents = graph.dependents
        self.missing = graph.dep_counts if has_no_deps else graph.dep_counts.copy()
        self.states: list[State] = _BLOCKED * size
        self.tickets = _NO_TICKET * size
        self.unsettled = size
        self.admitted = 0
        self.running = 0
        self.newly_ready: list[int] = graph.roots.copy()
        self.held: list[int] = NO_LIST  # A heap of the ready ops, in `admitting`'s encoding.

        self.stopped: Reason | None = None
        self.abort_due = False
        self.cancel_due = False
        self.abandoned = False
        self.deadline_timer: Timer | None = None
        self.pausers: list[int] = NO_LIST
        self.stalled: list[int] = NO_LIST
        self.fallen_back: list[tuple[int, bool]] = NO_LIST  # Ops whose fallback has just settled.
        self.failures: list[Failure] = NO_LIST
        self.outer: tuple[Run, int] | None = None
        self.compensation: Compensation | None = None

        self.children: dict[int, range] = NO_DICT
        self.parents: dict[int, int] = NO_DICT
        self.spends: dict[int, Spend] = NO_DICT
        self.amounts: dict[int, Amounts] = NO_DICT  # The same, once a limit has needed them.
        self.computed_claims: dict[int, None] = NO_DICT
        self.claims: dict[int, Claim] = NO_DICT
        self.groups: dict[int, Group] = NO_DICT
        self.leases: dict[int, Lease] = NO_DICT
        self.holdings: dict[int, Holding] = NO_DICT
        self.timers: dict[int, Timer] = NO_DICT
        self.timed_out: dict[int, None] = NO_DICT
        self.ended_work: dict[int, None] = NO_DICT
        self.failed_attempts: dict[int, int] = NO_DICT
        self.allowances: dict[int, int] = NO_DICT  # U5: attempts made before the last resuming.
        self.ledgers: dict[int, Ledger] = NO_DICT
        self.agenda: list[Entry] = NO_LIST

        # The record, from which timings and the trace are made when somebody asks.
        self.ready_at: list[int | None] = graph.zeros if has_no_deps else _NONE * size
        self.queued_at: list[int] = graph.zeros
        self.issued_at: list[int] = graph.zeros
        self.settled_at: list[int] = graph.zeros
        self.issued: list[int] = NO_LIST
        self.settled: list[int] = NO_LIST
        self.past_visits: dict[int, tuple[AttemptRecord, ...]] = NO_DICT
        self.corrections: dict[int, list[CorrectionRecord]] = NO_DICT
        self.group_records: dict[int, GroupRecord] = NO_DICT
        self.launches: dict[int, int] = NO_DICT
        self.reasons: dict[int, Reason] = NO_DICT
        self.refusals: dict[int, Refusal] = NO_DICT
        self.skipped: dict[int, bool] = NO_DICT  # By each op whose `when` has answered.
        self.fell_back_at: dict[int, int] = NO_DICT
        self.stalled_at: dict[int, tuple[int, ...]] = NO_DICT
        self.calls: dict[tuple[Entry, Stage], CallRecord] = NO_DICT
        self.pauses: list[PauseRecord] = NO_LIST
        self.paused_by: list[int] = NO_LIST
        self.port_log: list[PortRecord] = NO_LIST
        self.unlisted: list[Port] = NO_LIST  # Ports of which that log may not tell all.
        self.aborted_at: int | None = None
        self.cancelled_at: int | None = None
        self.expired = False
        self.recalled = False
        self.ended_at = 0
        self.id: str | None = None
        self.inside: Enclosing | None = None

    def dated(self, times: list[int], op: int, at: int) -> list[int]:
        """One of the lists of times, with this one in it."""
        if times is self.graph.zeros:
            if not at:
                return times
            times = times.copy()
        times[op] = at
        return times

    def amounts_of(self, op: int) -> Amounts:
        """What the op spends. The caller must not change it."""
        if op in self.spends and op not in self.amounts:
            self.amounts = put(self.amounts, op, amounts_of(self.spends[op]))
        return self.amounts.get(op, NO_DICT)

    def note_ready(self, op: int, at: int) -> None:
        """I1."""
        self.states[op] = READY
        self.ready_at[op] = at
        self.newly_ready = plus(self.newly_ready, op)

    def note_settled(self, op: int, state: State, at: int) -> None:
        """S1."""
        self.states[op] = state
        self.settled_at = self.dated(self.settled_at, op, at)
        self.settled = plus(self.settled, op)
        self.unsettled -= 1

    # What follows from the record. Nothing here changes it.

    def rank(self, op: int) -> tuple[int, int]:
        """The sort key of canonical order, in which children come just before their fan-out."""
        parent = self.parents.get(op) if self.parents else None
        return (op, 0) if parent is None else (parent, op - self.children[parent].stop)

    def in_canonical_order(self) -> Sequence[int]:
        """All the ops."""
        ops = range(len(self.states))
        return sorted(ops, key=self.rank) if self.parents else ops

    def ports_of(self, op: int) -> tuple[Port, ...]:
        """All the op's ports. A child has those of its fan-out."""
        if not self.other_ports:
            return (self.ports[op],)
        return (self.ports[op], *self.other_ports.get(self.parents.get(op, op), ()))

    def waits_at(self, op: int) -> tuple[Port, ...]:
        """The ports in whose queues a waiting op stands (K8)."""
        return self.claims[op].at if op in self.claims else (self.ports[op],)

    def deps_of(self, op: int) -> tuple[int, ...]:
        """Those that it was given, or its fan-out was, and then any children."""
        return (*self.graph.deps[self.parents.get(op, op)], *self.children.get(op, ()))

    def holding_of(self, op: int) -> Holding | None:
        """What the op's attempt holds, alone or with its group."""
        return self.groups[op].holding if op in self.groups else self.holdings.get(op)

    def group_of(self, op: int) -> Group | None:
        """The group in which a batched op waits or runs."""
        return self.groups.get(op)

    def lease_of(self, op: int) -> Lease | None:
        """The lease under which the op's attempt runs, alone or with its group."""
        holding = self.holding_of(op)
        return None if holding is None else holding.lease

    def has_timed_out(self, op: int) -> bool:
        """Whether the op's present attempt has (L5)."""
        return op in self.timed_out

    def rank_in_queue(self, op: int) -> int:
        """Minus the op's priority, so that the least goes first."""
        return -self.terms[op].priority if self.graph.has_priorities else 0

    def is_tolerated(self, op: int) -> bool:
        """Whether the op is a child of a tolerant fan-out."""
        return op in self.parents and self.terms[self.parents[op]].fan_out == "tolerant"

    def is_stopped(self, op: int) -> bool:
        """Whether the run has stopped, and that concerns the op (B1)."""
        return self.stopped is not None and not self.terms[op].always

    def attempt(self, op: int) -> int:
        """The number of the op's present attempt, from 1."""
        return self.failed_attempts.get(op, 0) + 1

    def may_retry(self, op: int) -> bool:
        """Whether another attempt would follow a retryable failure of this one (L6)."""
        retry, made = self.terms[op].retry, self.attempt(op) - self.allowances.get(op, 0)
        return retry is not None and made < retry.attempts and not self.is_stopped(op)

    def time_left(self, now: int) -> int | None:
        """Until the deadline, if there is one."""
        return None if self.deadline_ns is None else max(self.origin + self.deadline_ns - now, 0)

    @property
    def status(self) -> RunStatus:
        """S7, for a run that has ended or is suspended."""
        if self.abandoned:
            return "abandoned"
        if self.failures:
            return "failed"
        if self.aborted_at is not None:
            return "aborted"
        return "suspended" if self.phase is SUSPENDED else "succeeded"

    def ranked_failures(self) -> list[Failure]:
        """S8: ops' failures in canonical order, then the commit, then compensations."""
        closing = [one for one in self.failures if one.kind in ("commit", "compensate")]
        of_ops = [one for one in self.failures if one.kind not in ("commit", "compensate")]
        # A commit begins only while nothing has failed, so time has ranked those already.
        return sorted(of_ops, key=self._failure_rank) + closing

    def _failure_rank(self, failure: Failure) -> tuple[tuple[int, int], int, bool]:
        op, depth = failure.op, 0
        while op in self.graph.stands_in_for:  # B3: behind the op that it stood in for.
            op, depth = self.graph.stands_in_for[op], depth + 1
        return self.rank(op), depth, failure.kind != "op"


def _distinct(ports: list[Port], other_ports: dict[int, tuple[Port, ...]] | None) -> list[Port]:
    found = dict.fromkeys(ports)
    if other_ports:
        found.update({port: None for own in other_ports.values() for port in own})
    return list(found)


class Step:
    """The input being handled: its time, what it has left to look at, and its actions so far."""

    def __init__(self, now: int) -> None:
        self.now = now
        self.actions: list[tuple[Act, Run, Any]] = []
        self.last_ticket = 0
        self.dirty: list[Port] = []  # Ports that may be able to issue.
        self.touched: dict[Run, None] = {}  # Runs that may have something to admit, or be idle.
        self.joined: list[tuple[Run, int]] = []  # Ops whose having to wait would matter (K3, M3).
        self.issuing_deferred = False
        self.deferred_at = now
        self.open_claims = 0  # How many ops wait for several ports.
        # L9: the nested runs, each with the ports that it needs while others are held for it.
        self.nested: dict[Run, list[tuple[Port, Port]]] = {}
        self.waits_for: dict[tuple[Port, Port], int] = {}
        self.may_deadlock = False

    def look_at(self, port: Port) -> None:
        """The port may be able to issue, once this input has admitted all it can."""
        if not port.is_dirty:
            port.is_dirty = True
            self.dirty.append(port)

    def set_timer(
        self, kind: TimerKind, due: int, run: Run, op: int, port: Port | None = None
    ) -> Timer:
        """Ask the back end for a timer."""
        timer = Timer(kind, due, run, op, port)
        self.actions.append((Act.SET_TIMER, run, timer))
        return timer

    def clear_timer(self, timer: Timer | None) -> None:
        """Stop a timer, if it is set."""
        if timer is not None and timer.is_set:
            timer.is_set = False
            self.actions.append((Act.CLEAR_TIMER, timer.run, timer))

    def set_op_timer(self, kind: TimerKind, due: int, run: Run, op: int) -> None:
        """Time an op's wait limit, timeout or backoff. It has one of them at most."""
        run.timers = put(run.timers, op, self.set_timer(kind, due, run, op))

    def clear_op_timer(self, run: Run, op: int) -> None:
        """Stop that timer."""
        if run.timers:
            self.clear_timer(run.timers.pop(op, None))
