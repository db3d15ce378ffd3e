"""All that the machine knows, as plain records. The rules that change them are in `rules`.

What only some records have is in dicts and lists that begin as the shared `NO_DICT` and `NO_LIST`,
so add to those only with `put` and `plus`. The classes are written out, since a dataclass is slow
to import, and its `__init__` is not compiled. A `handle` is for the back end's own use.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal, NamedTuple, TypeVar

from issue_spec import limits
from issue_spec.limits import Autoscale, BatchPolicy, OnFault, RateLimit, Spend, UndoPolicy
from issue_spec.machine.graph import Graph
from issue_spec.machine.meter import Amounts, Charge, amounts_of, meters_for, unscaled
from issue_spec.machine.queues import Key, Queue, Waiter
from issue_spec.machine.states import Act, EntryState, Phase, State, TimerKind
from issue_spec.trace import Attempt, Call, Correction, GroupTrace, Pause

K = TypeVar("K")
V = TypeVar("V")

Stage = Literal["prepare", "commit", "compensate", "undo"]
Obstacle = Literal["slots", "rate", "hold", "key", "server"]
# B4: ops may share a group if they have the same batch, timeout and size.
GroupName = tuple[BatchPolicy, int | None, int]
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
        since = now
        while self._idle_count > count:
            since, slots = self._idle.pop()
            self._idle_count -= slots
        if self._idle_count < count:
            self._idle.append((since, count - self._idle_count))
            self._idle_count = count


class PortRecord:
    """A port's limits from `at` on, for the traces of the runs that share this record.

    It names its port by `id`, so that they form no cycle. `serial` counts the port's `history`.
    """

    def __init__(self, port: Port, at: int) -> None:
        self.port_id = id(port)
        self.at = at
        self.slots = port.slots
        self.rates = port.rates
        self.revision = port.revision
        self.held_until = port.held_until
        self.serial = len(port.history)
        self.headroom: float | int | None = None
        self.unit: str | None = None


class Port:
    """One bound, one queue and its rates, shared by any number of runs.

    Something outside leases out the slots of an `adopted` port (L4) or a `shared` one (K9). A port
    with a `largest` size judges claims by that, and may shrink to nothing.
    """

    id: str | None = None
    lent_slots: int | None = None  # An adopted limiter's size, as last heard.
    held_until: int | None = None
    revision = 0  # How often the rates have changed.
    charged = 0  # How many issues have paid a rate.
    batches = 0  # How many groups have issued.
    # A port with a largest size changes too often to tell each run, so it keeps the record.
    history: list[PortRecord] = NO_LIST
    # Until when something may have held ops up that the runs' records do not show.
    unlisted_until: int | None = None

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
        self.autoscaler = None if autoscale is None else Autoscaler(autoscale)
        # Every action is some run's, so the autoscaler's timers have an empty one.
        self.timer_run: Run | None = None if autoscale is None else Run(Graph([]), [], None)
        self.slots: int | None = slots if autoscale is None else autoscale.size_for(0)
        self.largest: int | None = largest if autoscale is None else autoscale.max
        self.rates: tuple[RateLimit, ...] = tuple(rates)
        self.meters = meters_for(self.rates)
        self.per_key = per_key
        self.max_pending = max_pending
        self.adopted = adopted
        self.shared = shared
        # Whether it is nothing but a number of slots.
        self.plain = not (self.rates or adopted or shared or per_key or max_pending is not None)
        self.as_found = [PortRecord(self, 0)]  # New runs share this as their `port_log`.
        self.vacate()

    def vacate(self) -> None:
        """Forget all runs and ops, as when their back end has died. Charges and holds stand."""
        self.runs: dict[Run, None] = {}
        self.active = 0  # The slots in use.
        self.pending = 0  # The ops that wait,
        self.claimed = 0  # the slots that they claim,
        self.sharing = 0  # and how many of them would share the slot of an older one (B5).
        self.queue: Queue[Claim] = Queue(self.slots is not None, self.per_key)
        self.groups: dict[GroupName, Group] = {}  # Those that ops may still join.
        self.waiting: dict[Key | Run, list[int]] = {}  # K3: sorted ranks, by key and by run.
        self.is_dirty = False
        self.obstacle: Obstacle | None = None  # What holds up the head.
        self.asked: Lease | None = None
        self.timer: Timer | None = None
        self.timer_ticket = 0  # That of the head for which the timer is set.
        self.autoscale_timer: Timer | None = None

    @property
    def keeps_dates(self) -> bool:
        """Whether it remembers any time while it is idle, which `shift` would have to move."""
        return bool(self.meters) or self.held_until is not None or self.unlisted_until is not None


# Admitted ops


class Claim(Waiter):
    """An op's visit to its ports: from joining, through an attempt, to the end of any backoff."""

    amounts: Amounts = NO_DICT  # What it spends.
    left: tuple[Port, ...] = ()  # K8: the ports in whose queues it has stood before.
    timer: Timer | None = None  # Its wait limit, timeout or backoff.
    group: Group | None = None
    group_trace: GroupTrace | None = None
    lease: Lease | None = None  # Asked for, or granted.
    charges: list[tuple[Port, Charge]] = NO_LIST
    corrections: list[Correction] = NO_LIST
    timed_out = False
    work_ended = False
    ending: limits.Ending = "returned"
    backoff_ns: int | None = None  # Set if it has failed, and is to be retried.

    def __init__(self, run: Run, op: int) -> None:
        self.run = run
        self.op = op
        self.key = run.key
        self.ports = run.ports_of(op)
        self.at = self.ports  # K8: those in whose queues it stands.
        if not run.plain:
            self.at = self.ports if len(self.ports) == 1 else self.ports[:1]
            self.rank, self.slots = -run.terms[op].priority, run.slots[op]
            self.amounts = amounts_of(run.spends[op]) if op in run.spends else NO_DICT

    @property
    def is_waiting(self) -> bool:
        """Whether it has neither issued nor left."""
        return self.run.claims[self.op] is self and self.run.states[self.op] is State.QUEUED

    @property
    def joined_at(self) -> int:
        """On the scheduler's clock."""
        return self.run.origin + self.run.queued_at[self.op]

    @property
    def holder(self) -> Claim:
        """The claim that has the slots, charges and lease of this one's attempt (B5)."""
        return self if self.group is None else self.group.leader or self

    def record(self, at: int, backoff_until: int | None = None) -> None:
        """Put the visit on its run's record, as it ends."""
        run, op = self.run, self.op
        issued = None if self.ending == "withdrawn" else run.issued_at[op]
        visit = Attempt(run.queued_at[op], issued, at, self.ending, backoff_until)
        visit.corrections, visit.group = tuple(self.corrections), self.group_trace
        run.visits = put(run.visits, op, (*run.visits.get(op, ()), visit))


class Group:
    """Batched ops, oldest first: those that wait together, or an attempt that serves several."""

    handle: Any = None
    due = False
    timer: Timer | None = None
    load: Load | None = None  # Kept, as a waiting head is looked at again whenever an op joins.
    leader: Claim | None = None  # Once it has issued, the op whose turn it was.

    def __init__(self, port: Port, name: GroupName, claims: Iterable[Claim] = ()) -> None:
        self.port = port
        self.name = name
        self.policy = name[0]
        self.claims = dict.fromkeys(claims)
        self.spend: Amounts = {}  # B7: the sums of the units that have a cap.

    @property
    def ops(self) -> list[tuple[Run, int]]:
        """Those that are still in it."""
        return [(claim.run, claim.op) for claim in self.claims]


class Load:
    """B4: those of a group's first `seen` claims that would issue with `leader`."""

    def __init__(self, leader: Claim, revision: int) -> None:
        self.leader = leader
        self.revision = revision  # Of the port's rates.
        self.claims: list[Claim] = []
        self.amounts = leader.amounts
        self.seen = 0
        self.has_room = True


class Lease:
    """Slots that something outside grants, for an op and the `claims` that would issue with it."""

    is_asked = True
    handle: Any = None

    def __init__(self, claim: Claim, claims: list[Claim], parts: Amounts) -> None:
        self.port = claim.ports[0]
        self.run = claim.run
        self.op = claim.op
        self.claims = claims
        self.parts = parts

    @property
    def amounts(self) -> dict[str, float]:
        """What they spend."""
        return {unit: unscaled(parts) for unit, parts in self.parts.items()}


class Timer:
    """It belongs to an op, to a run if it is a deadline, or else to its `port`."""

    is_set = True
    handle: Any = None

    def __init__(self, kind: TimerKind, due: int, run: Run, op: int, port: Port | None) -> None:
        self.kind = kind
        self.due = due
        self.run = run
        self.op = op
        self.port = port


# The journal


class Entry:
    """An op's request number `request`, which is number `position` of its attempt."""

    state: EntryState = EntryState.WAITING
    is_undo = False
    stage: Stage | None = None  # That of the call under way.
    compensation: tuple[Run, int] | None = None  # The op that stands for its undoing.

    def __init__(self, op: int, request: int, attempt: int, position: int) -> None:
        self.op = op
        self.request = request
        self.attempt = attempt
        self.position = position

    @property
    def has_timed_out(self) -> bool:
        """Whether the present call to compensate it has (U2)."""
        undoing = self.compensation
        return undoing is not None and undoing[0].has_timed_out(undoing[1])


class Ledger:
    """One op's part of the journal. Its attempt's requests began at number `first`.

    Once the attempt is `closed`, because it or a prepare has failed, requests are dropped.
    `failed` is that prepare's entry, unless it only raised the abort's reason.
    """

    requests = 0
    first = 0
    waiting: deque[Entry] = NO_REQUESTS
    prepared: list[Entry] = NO_LIST
    preparing = False
    closed = False
    failed: Entry | None = None


class Compensation(NamedTuple):
    """What makes a run the undoing of some entries `of` another: each op stands for one, or none.

    At the `stage` "undo" they are those of a `failed` attempt (L7). At "compensate" they
    are the whole journal (J5).
    """

    of: Run
    entries: list[Entry | None]
    stage: Stage
    failed: Claim | None = None


# Runs


class Reason(NamedTuple):
    """Why ops are squashed, and the op whose failure led to it."""

    kind: limits.CauseKind
    op: int | None = None


class Refusal(NamedTuple):
    """Why an op faulted outside any attempt. It has no `words` if the back end has the error."""

    kind: limits.RefusalKind | None = None
    words: str | None = None


class Failure:
    """Something that fails the run, charged to an op. A participant's names its entry."""

    def __init__(self, kind: limits.FailureKind, op: int, entry: Entry | None = None) -> None:
        self.kind = kind
        self.op = op
        self.entry = entry


# What a run's lists begin with. Spelling one out would allocate it for each run.
_BLOCKED: Final = [State.BLOCKED]
_NONE: Final[list[Any]] = [None]


class Run:
    """Ops are numbered by ordinal; children get the next free numbers as they appear.

    Times kept here count from `origin`, the run's start on the scheduler's clock.
    """

    origin = 0
    admitted = 0
    running = 0
    is_touched = False
    held: list[int] = NO_LIST  # A heap of the ready ops, in `admitting`'s encoding.
    stopped: Reason | None = None
    abort_due = False
    cancel_due = False
    abandoned = False
    deadline_timer: Timer | None = None
    pausers: list[int] = NO_LIST  # The ops whose pauses are in force.
    stalled: list[int] = NO_LIST
    fallen_back: list[tuple[int, bool]] = NO_LIST  # Ops whose fallback has just settled.
    failures: list[Failure] = NO_LIST
    outer: tuple[Run, int] | None = None  # The op that it runs inside.
    compensation: Compensation | None = None
    children: dict[int, range] = NO_DICT
    parents: dict[int, int] = NO_DICT
    spends: dict[int, Spend] = NO_DICT
    computed_slots: dict[int, None] = NO_DICT
    failed_attempts: dict[int, int] = NO_DICT
    forgiven: dict[int, int] = NO_DICT  # U5: those of them before the last resuming.
    ledgers: dict[int, Ledger] = NO_DICT
    agenda: list[Entry] = NO_LIST  # The entries yet to commit, last first.

    # The record, from which timings and the trace are made when somebody asks.
    issued: list[int] = NO_LIST
    settled: list[int] = NO_LIST
    # An op that retires at its first visit has only its times in the lists below, and any group.
    visits: dict[int, tuple[Attempt, ...]] = NO_DICT
    group_traces: dict[int, GroupTrace] = NO_DICT
    launches: dict[int, int] = NO_DICT
    reasons: dict[int, Reason] = NO_DICT
    refusals: dict[int, Refusal] = NO_DICT
    skipped: dict[int, bool] = NO_DICT  # By each op whose `when` has answered.
    fell_back_at: dict[int, int] = NO_DICT
    stalled_at: dict[int, tuple[int, ...]] = NO_DICT
    calls: dict[tuple[Entry, Stage], Call] = NO_DICT
    pauses: list[Pause] = NO_LIST
    paused_by: list[int] = NO_LIST
    port_log: list[PortRecord] = NO_LIST
    unlisted: list[Port] = NO_LIST  # Ports of which that log may not tell all.
    aborted_at: int | None = None
    cancelled_at: int | None = None
    ended_at = 0
    expired = False
    recalled = False
    id: str | None = None
    inside: limits.Enclosing | None = None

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
        self.phase: Phase = Phase.NEW
        self.ports = ports
        self.other_ports: dict[int, tuple[Port, ...]] = other_ports or NO_DICT
        if other_ports:
            ports = ports + [port for own in other_ports.values() for port in own]
        self.used_ports = ports if len(ports) < 2 else list(dict.fromkeys(ports))
        # Runs share these with their graph, until one has to change them.
        self.slots = graph.slots
        self.terms = graph.terms
        self.dependents = graph.dependents
        self.missing = graph.dep_counts if has_no_deps else graph.dep_counts.copy()
        self.ready_at: list[int | None] = graph.zeros if has_no_deps else _NONE * size
        self.queued_at: list[int] = graph.zeros
        self.issued_at: list[int] = graph.zeros
        self.settled_at: list[int] = graph.zeros

        self.states: list[State] = _BLOCKED * size
        self.claims: list[Claim | None] = _NONE * size
        self.unsettled = size
        self.newly_ready = graph.roots.copy()
        for op in graph.roots:
            self.states[op], self.ready_at[op] = State.READY, 0

    def dated(self, times: list[int], op: int, at: int) -> list[int]:
        """One of the lists of times, with this one in it."""
        if times is self.graph.zeros:
            if not at:
                return times
            times = times.copy()
        times[op] = at
        return times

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
        if not self.other_ports:
            return (self.ports[op],)
        return (self.ports[op], *self.other_ports.get(self.parents.get(op, op), ()))

    def deps_of(self, op: int) -> tuple[int, ...]:
        """Those that it was given, or its fan-out was, and then any children."""
        return (*self.graph.deps[self.parents.get(op, op)], *self.children.get(op, ()))

    def claim_of(self, op: int) -> Claim:
        """That of an admitted op."""
        claim = self.claims[op]
        assert claim is not None
        return claim

    def group_of(self, op: int) -> Group | None:
        """The group in which a batched op waits or runs."""
        return None if (claim := self.claims[op]) is None else claim.group

    def lease_of(self, op: int) -> Lease | None:
        """The lease under which the op's attempt runs, alone or with its group."""
        return None if (claim := self.claims[op]) is None else claim.holder.lease

    def has_timed_out(self, op: int) -> bool:
        """Whether the op's present attempt has (L5)."""
        return (claim := self.claims[op]) is not None and claim.timed_out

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
        retry, made = self.terms[op].retry, self.attempt(op) - self.forgiven.get(op, 0)
        return retry is not None and made < retry.attempts and not self.is_stopped(op)

    def time_left(self, now: int) -> int | None:
        """Until the deadline, if there is one."""
        return None if self.deadline_ns is None else max(self.origin + self.deadline_ns - now, 0)

    @property
    def status(self) -> limits.RunStatus:
        """S7, for a run that has ended or is suspended."""
        if self.abandoned:
            return "abandoned"
        if self.failures:
            return "failed"
        if self.aborted_at is not None:
            return "aborted"
        return "suspended" if self.phase is Phase.SUSPENDED else "succeeded"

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


class Step:
    """The input being handled: its time, what it has left to look at, and its actions so far."""

    def __init__(self, now: int) -> None:
        self.now = now
        self.actions: list[tuple[Act, Run, Any]] = []
        self.last_ticket = 0
        self.touched: list[Run] = []
        self.dirty: list[Port] = []
        self.waits: dict[Port, tuple[Claim, int]] = {}  # Heads that only wait until a time.
        self.joined: list[Claim] = []  # Those whose having to wait would matter (K3, M3).
        self.issuing_deferred = False
        self.deferred_at = now
        self.open_claims: dict[Claim, None] = {}  # Those that wait for several ports (K8).
        # L9: the nested runs, each with the ports that it needs while others are held for it.
        self.nested: dict[Run, list[tuple[Port, Port]]] = {}
        self.waits_for: dict[tuple[Port, Port], int] = {}
        self.may_deadlock = False

    def touch(self, run: Run) -> None:
        """The run may have something to admit, or be idle."""
        if not run.is_touched:
            run.is_touched = True
            self.touched.append(run)

    def look_at(self, port: Port) -> None:
        """The port may be able to issue, once this input has admitted all it can."""
        if not port.is_dirty:
            port.is_dirty = True
            self.dirty.append(port)

    def set_timer(
        self, kind: TimerKind, due: int, run: Run, op: int = -1, port: Port | None = None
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
