"""All that the machine knows, as plain records. The rules that change them are in `rules`.

A run's state is flat lists by op. What only some ops have is in dicts that stay empty otherwise.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from issue_spec.limits import BatchPolicy, OnFault, RateLimit, Spend, UndoPolicy
from issue_spec.machine.actions import Act, TimerKind
from issue_spec.machine.graph import Graph
from issue_spec.machine.meter import Amounts, Charge, Meter
from issue_spec.machine.states import BLOCKED, NEW, SUSPENDED, EntryState, Phase, State
from issue_spec.trace import (
    Attempt,
    Call,
    CauseKind,
    Correction,
    Enclosing,
    Ending,
    FailureKind,
    GroupTrace,
    Pause,
    RefusalKind,
    RunStatus,
)

Stage = Literal["prepare", "commit", "compensate", "undo"]
Obstacle = Literal["slots", "rate", "hold", "key", "server"]
Key = str | None
# Minus the priority, the ticket drawn on joining, the run and the op, which is the order of issue.
# An entry is stale once its op has another ticket.
QueueEntry = tuple[int, int, "Run", int]
NO_TICKET = -1


# Ports


@dataclass(eq=False, slots=True)
class Lane:
    """The ops of one key and priority that wait at a port. `live` of its entries are not stale."""

    rank: int
    key: Key
    entries: deque[QueueEntry]
    live: int = 0
    turn: int = 0


class Queue:
    """Only `rules/queues.py` looks inside, but for `line`.

    That holds all entries for as long as they are plain. Otherwise they are in `lanes`, whose
    turns are a heap, or are `insisting` (K8). Lanes at their key's limit are in its heap of
    those `passed_over`.
    """

    __slots__ = ("insisting", "lanes", "last_turn", "line", "passed_over", "stale", "turns")

    def __init__(self) -> None:
        self.line: deque[QueueEntry] = deque()
        self.stale = 0
        self.lanes: dict[tuple[int, Key], Lane] = {}
        self.turns: list[tuple[int, int, Lane]] = []
        self.last_turn = 0
        self.passed_over: dict[Key, list[tuple[int, int, Lane]]] = {}
        self.insisting: list[QueueEntry] = []


class Port:
    """One bound, one queue and its rates, shared by any number of runs.

    Something outside leases out the slots of an `adopted` port (L4) or a `shared` one (K9). A port
    with a `largest` size judges claims by that, and may shrink to nothing.
    """

    __slots__ = (
        "active", "adopted", "asked", "batches", "charged", "groups", "held_by_key", "held_until",
        "id", "largest", "lent_slots", "max_pending", "meters", "name", "obstacle", "pending",
        "per_key", "plain", "queue", "rates", "runs", "shared", "slots", "timer", "timer_ticket",
        "waiting",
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
    ) -> None:
        self.name = name
        self.id: str | None = None
        self.slots = slots
        self.largest = largest
        self.rates = tuple(rates)
        self.meters = [Meter(rate) for rate in self.rates]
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
        self.vacate()

    def vacate(self) -> None:
        """Forget all runs and ops, as when their back end has died. Charges and holds stand."""
        self.active = 0
        self.pending = 0
        self.queue = Queue()
        self.obstacle: Obstacle | None = None
        self.timer: Timer | None = None
        self.timer_ticket = NO_TICKET  # That of the head for which the timer is set.
        self.asked: Lease | None = None
        self.runs: dict[Run, None] = {}
        self.held_by_key: dict[Key, int] = {}
        # For K3: how many ops wait, by key and priority, and by run and priority.
        self.waiting: dict[Key | Run, dict[int, int]] = {}
        self.groups: dict[tuple[BatchPolicy, int | None], Group] = {}


@dataclass(eq=False, slots=True)
class Claim:
    """K8: an op's wait for several ports. It stands in the queues of those that it is `at`."""

    at: tuple[Port, ...]
    visited: list[Port]
    insists: bool = False


@dataclass(eq=False, slots=True)
class Load:
    """B4: what would issue with `leader` under these `rates`, of a group's first `seen` ops."""

    leader: tuple[Run, int]
    rates: tuple[RateLimit, ...]
    amounts: Amounts
    ops: list[tuple[Run, int]] = field(default_factory=list)
    seen: int = 0
    has_room: bool = True


@dataclass(eq=False, slots=True)
class Group:
    """Batched ops, oldest first: those that wait together, or an attempt that serves several."""

    port: Port
    policy: BatchPolicy
    ops: dict[tuple[Run, int], None]
    due: bool = False
    timer: Timer | None = None
    load: Load | None = None  # A head that waits is looked at again whenever an op joins.
    holding: Holding | None = None
    handle: Any = None  # The back end's own note, here and below.


@dataclass(eq=False, slots=True)
class Lease:
    """Slots that something outside grants, for an op and any that it takes along."""

    port: Port
    run: Run
    op: int
    ops: list[tuple[Run, int]]
    amounts: Amounts
    is_asked: bool = True
    handle: Any = None


@dataclass(eq=False, slots=True)
class Holding:
    """What an attempt holds, where that is more than slots of one plain port."""

    ports: Sequence[Port]
    slots: int
    key: Key
    charges: list[tuple[Port, Charge]]
    lease: Lease | None = None
    priority: int = 0


@dataclass(eq=False, slots=True)
class Timer:
    """It belongs to an op, except for a deadline. One of the kind RATE also has a `port`."""

    kind: TimerKind
    due: int
    run: Run
    op: int
    port: Port | None = None
    is_set: bool = True
    handle: Any = None


# The journal


@dataclass(eq=False, slots=True)
class Entry:
    """An op's request number `request`, which is number `position` of its attempt."""

    op: int
    request: int
    attempt: int
    position: int
    is_undo: bool = False
    state: EntryState = EntryState.WAITING
    stage: Stage | None = None
    compensation: tuple[Run, int] | None = None  # The op that stands for its compensation.

    @property
    def has_timed_out(self) -> bool:
        """Whether the present call to compensate it has (U2)."""
        return (
            self.compensation is not None and self.compensation[1] in self.compensation[0].timed_out
        )


@dataclass(eq=False, slots=True)
class Ledger:
    """One op's part of the journal. Its attempt's requests began at number `first`.

    Once the attempt is `closed`, because it or a prepare has failed, requests are dropped.
    """

    requests: int = 0
    first: int = 0
    waiting: deque[Entry] = field(default_factory=deque)
    prepared: list[Entry] = field(default_factory=list)
    preparing: bool = False
    closed: bool = False


class Verdict(NamedTuple):
    """How an attempt failed, and the backoff before the next one if there is to be one."""

    ending: Ending
    backoff_ns: int | None


@dataclass(eq=False, slots=True)
class Compensation:
    """What makes a run the undoing of some entries `of` another: each op stands for one, or none.

    They are those of the failed attempt of `op` (L7), or else the whole journal (J5).
    """

    of: Run
    entries: list[Entry | None]
    op: int | None = None
    verdict: Verdict | None = None


# Runs


class Reason(NamedTuple):
    """Why ops are squashed, and the op whose failure led to it."""

    kind: CauseKind
    op: int | None = None


class Refusal(NamedTuple):
    """Why an op faulted outside any attempt. It has no `words` if the back end has the error."""

    kind: RefusalKind | None = None
    words: str | None = None


@dataclass(eq=False, slots=True)
class Failure:
    """Something that fails the run, charged to an op. A participant's names its entry."""

    kind: FailureKind
    op: int
    entry: Entry | None = None


class Run:
    """Ops are numbered by ordinal; children get the next free numbers as they appear.

    Times kept here count from `origin`, the run's start on the scheduler's clock.
    """

    __slots__ = (
        "abandoned", "abort_due", "aborted_at", "admitted", "agenda", "allowances", "calls",
        "cancel_due", "cancelled_at", "children", "claims", "compensation", "corrections",
        "deadline_ns", "deadline_timer", "dependents", "ended_at", "ended_work", "expired",
        "failed_attempts", "failures", "fallen_back", "fell_back_at", "graph", "group_records",
        "groups", "held", "holdings", "id", "inside", "issued", "issued_at", "key", "launches",
        "leases", "ledgers", "missing", "newly_ready", "observed", "on_fault", "origin",
        "other_ports", "outer", "owner", "parents", "past_visits", "paused_by", "pausers", "pauses",
        "phase", "plain", "port_log", "ports", "queued_at", "ready_at", "reasons", "recalled",
        "refusals", "running", "settled", "settled_at", "skipped", "spends", "stalled",
        "stalled_at", "states", "stopped", "terms", "tickets", "timed_out", "timers", "undo",
        "unsettled", "used_ports", "window",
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
        self.graph = graph
        self.owner = owner
        self.on_fault = on_fault
        self.window = window
        self.observed = observed
        self.key = key
        self.deadline_ns = deadline_ns
        self.undo = undo
        self.plain = graph.plain and window is None and key is None and not other_ports
        self.phase: Phase = NEW
        self.origin = 0

        self.ports = ports
        self.other_ports = {} if other_ports is None else other_ports
        self.used_ports: dict[Port, None] = dict.fromkeys(ports)
        if other_ports:
            self.used_ports.update({port: None for own in other_ports.values() for port in own})
        self.terms = graph.terms
        self.dependents = graph.dependents
        self.states: list[State] = [BLOCKED] * size
        self.missing = graph.dep_counts.copy()
        self.tickets = [NO_TICKET] * size
        self.unsettled = size
        self.admitted = 0
        self.running = 0
        self.newly_ready: list[int] = []
        self.held: list[tuple[int, int, int]] = []

        self.stopped: Reason | None = None
        self.abort_due = False
        self.cancel_due = False
        self.abandoned = False
        self.deadline_timer: Timer | None = None
        self.pausers: list[int] = []
        self.stalled: list[int] = []
        self.fallen_back: list[tuple[int, bool]] = []  # Ops whose fallback has just settled.
        self.failures: list[Failure] = []
        self.outer: tuple[Run, int] | None = None
        self.compensation: Compensation | None = None

        self.children: dict[int, range] = {}
        self.parents: dict[int, int] = {}
        self.spends: dict[int, Spend] = {}
        self.claims: dict[int, Claim] = {}
        self.groups: dict[int, Group] = {}
        self.leases: dict[int, Lease] = {}
        self.holdings: dict[int, Holding] = {}
        self.timers: dict[int, Timer] = {}
        self.timed_out: dict[int, None] = {}
        self.ended_work: dict[int, None] = {}
        self.failed_attempts: dict[int, int] = {}
        self.allowances: dict[int, int] = {}  # The attempts made before the last resuming (U5).
        self.ledgers: dict[int, Ledger] = {}
        self.agenda: list[Entry] = []

        # The record, from which timings and the trace are made when somebody asks.
        self.ready_at: list[int | None] = [None] * size
        self.queued_at = [0] * size
        self.issued_at = [0] * size
        self.settled_at = [0] * size
        self.issued: list[int] = []
        self.settled: list[int] = []
        self.past_visits: dict[int, tuple[Attempt, ...]] = {}
        self.corrections: dict[int, tuple[Correction, ...]] = {}
        self.group_records: dict[int, GroupTrace] = {}
        self.launches: dict[int, int] = {}
        self.reasons: dict[int, Reason] = {}
        self.refusals: dict[int, Refusal] = {}
        self.skipped: dict[int, bool] = {}  # By each op whose `when` has answered.
        self.fell_back_at: dict[int, int] = {}
        self.stalled_at: dict[int, tuple[int, ...]] = {}
        self.calls: dict[tuple[Entry, Stage], Call] = {}
        self.pauses: list[Pause] = []
        self.paused_by: list[int] = []
        self.port_log: list[tuple[Port, int, int | None, int | None, tuple[RateLimit, ...]]] = []
        self.aborted_at: int | None = None
        self.cancelled_at: int | None = None
        self.expired = False
        self.recalled = False
        self.ended_at = 0
        self.id: str | None = None
        self.inside: Enclosing | None = None

    # What follows from the record. Nothing here changes it.

    def rank(self, op: int) -> tuple[int, int]:
        """The sort key of canonical order, in which children come just before their fan-out."""
        parent = self.parents.get(op)
        return (op, 0) if parent is None else (parent, op - self.children[parent].stop)

    def in_canonical_order(self) -> Sequence[int]:
        """All the ops."""
        ops = range(len(self.states))
        return sorted(ops, key=self.rank) if self.parents else ops

    def ports_of(self, op: int) -> tuple[Port, ...]:
        """All the op's ports. A child has those of its fan-out."""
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
        of_ops = sorted([one for one in self.failures if one.entry is None], key=self._failure_rank)
        # A commit begins only while nothing has failed, so time has ranked the rest already.
        return of_ops + [failure for failure in self.failures if failure.entry is not None]

    def _failure_rank(self, failure: Failure) -> tuple[tuple[int, int], int, bool]:
        op, depth = failure.op, 0
        while op in self.graph.stands_in_for:  # B3: behind the op that it stood in for.
            op, depth = self.graph.stands_in_for[op], depth + 1
        return self.rank(op), depth, failure.kind != "op"


class Step:
    """The input being handled: its time, what it has left to look at, and its actions so far."""

    __slots__ = (
        "actions", "dirty", "issuing_deferred", "joined", "last_ticket", "may_deadlock", "nested",
        "now", "open_claims", "touched", "waits_for",
    )  # fmt: skip

    def __init__(self, now: int) -> None:
        self.now = now
        self.actions: list[tuple[Act, Run, Any]] = []
        self.last_ticket = 0
        self.dirty: dict[Port, None] = {}  # Ports that may be able to issue.
        self.touched: dict[Run, None] = {}  # Runs that may have something to admit, or be idle.
        self.joined: list[tuple[Run, int]] = []  # Ops whose having to wait would matter (K3, M3).
        self.issuing_deferred = False
        self.open_claims = 0  # How many ops wait for several ports.
        # L9: the nested runs, each with the ports that it needs while others are held for it.
        self.nested: dict[Run, list[tuple[Port, Port]]] = {}
        self.waits_for: dict[tuple[Port, Port], int] = {}
        self.may_deadlock = False
