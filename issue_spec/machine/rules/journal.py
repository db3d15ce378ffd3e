"""The effect journal: requests, entries, calls of participants, and undoing (J1 to J7, U1)."""

from collections import deque

from issue_spec.limits import Terms, UndoPolicy
from issue_spec.machine.graph import Graph
from issue_spec.machine.records import (
    NO_REQUESTS,
    Claim,
    Compensation,
    Entry,
    Failure,
    Ledger,
    Port,
    Run,
    Stage,
    Step,
    plus,
    put,
)
from issue_spec.machine.states import Act, EntryState, Phase
from issue_spec.trace import Call

# An entry's state after each call has succeeded, and after it has failed.
_STATES: dict[Stage, tuple[EntryState, EntryState]] = {
    "prepare": (EntryState.PREPARED, EntryState.PREPARE_FAILED),
    "commit": (EntryState.COMMITTED, EntryState.COMMIT_FAILED),
    "compensate": (EntryState.COMPENSATED, EntryState.COMPENSATE_FAILED),
    "undo": (EntryState.COMPENSATED, EntryState.COMPENSATE_FAILED),
}


def _ledger_of(run: Run, op: int) -> Ledger:
    if op not in run.ledgers:
        run.ledgers = put(run.ledgers, op, Ledger())
    return run.ledgers[op]


def _new_entry(run: Run, op: int) -> Entry:
    """The op's next request."""
    ledger = _ledger_of(run, op)
    ledger.requests += 1
    return Entry(op, ledger.requests - 1, run.attempt(op), ledger.requests - 1 - ledger.first)


def request(run: Run, op: int) -> Entry:
    """J1: a new entry waits to be prepared."""
    entry, ledger = _new_entry(run, op), run.ledgers[op]
    if ledger.waiting is NO_REQUESTS:
        ledger.waiting = deque()
    ledger.waiting.append(entry)
    return entry


def enter_undo(step: Step, run: Run, op: int) -> Entry:
    """U1: the work has acted already, so there is nothing to wait for."""
    entry = _new_entry(run, op)
    entry.is_undo = True
    begin_call(step, run, entry, "prepare")
    end_call(step, run, entry, "prepare", ok=True)
    return entry


def prepare_next(step: Step, run: Run, op: int) -> None:
    """J2: prepare the oldest waiting request. An abort, a timeout or a failure drops them all."""
    ledger = _ledger_of(run, op)
    is_dropping = ledger.closed or run.has_timed_out(op) or run.aborted_at is not None
    ledger.preparing = bool(ledger.waiting) and not is_dropping
    if ledger.preparing:
        entry = ledger.waiting.popleft()
        begin_call(step, run, entry, "prepare")
        step.actions.append((Act.PREPARE, run, entry))
    else:
        ledger.waiting = NO_REQUESTS  # Even an empty deque takes 600 bytes.
        step.actions.append((Act.PREPARED, run, op))


def entries_of(run: Run, op: int) -> list[Entry]:
    """The op's entries in the journal, by request."""
    prepared = run.ledgers[op].prepared if op in run.ledgers else []
    return sorted(prepared, key=lambda entry: entry.request)


def in_journal_order(run: Run) -> list[Entry]:
    """Every entry that is in the journal (J3)."""
    return [entry for op in sorted(run.ledgers, key=run.rank) for entry in entries_of(run, op)]


def begin_call(step: Step, run: Run, entry: Entry, stage: Stage) -> None:
    """Note that a participant is called. A retried compensation began with its first call."""
    at = step.now - run.origin
    entry.stage = stage
    if (entry, stage) not in run.calls:
        run.calls = put(run.calls, (entry, stage), Call(at, at, ok=False))


def end_call(step: Step, run: Run, entry: Entry, stage: Stage, ok: bool) -> None:
    """Note how a participant's call ended."""
    entry.stage = None
    entry.state = _STATES[stage][0 if ok else 1]
    call = Call(run.calls[entry, stage].began_ns, step.now - run.origin, ok)
    if stage == "prepare":
        del run.calls[entry, stage]  # Prepares are on record in the order in which they ended.
        ledger = run.ledgers[entry.op]
        if ok:
            ledger.prepared = plus(ledger.prepared, entry)
        else:
            ledger.closed = True
    elif not ok:
        failure = Failure("commit" if stage == "commit" else "compensate", entry.op, entry)
        run.failures = plus(run.failures, failure)
    run.calls[entry, stage] = call
    if run.observed:
        step.actions.append((Act.EFFECT, run, (entry, entry.state)))


# Undoing entries is itself a run, with an op for each (J5, L7, U2, U3). So retries, timeouts,
# ports and order need no rules of their own here.

# An op that only passes order on. It is skipped as soon as it is ready.
_JUNCTION = Terms(conditional=True, always=True)


def undo_attempt(step: Step, claim: Claim) -> Run:
    """L7: the failed attempt's entries leave the journal, and are compensated in reverse."""
    run, plan = claim.run, _Plan(claim.run)
    plan.add_chain(entries_of(run, claim.op), [])
    run.ledgers[claim.op].prepared.clear()
    return plan.start(step, Compensation(run, plan.entries, "undo", claim))


def undo_journal(step: Step, run: Run) -> Run:
    """J5, U3: compensate every entry, one by one in reverse or along the graph."""
    plan = _Plan(run)
    if run.undo is not None and run.undo.parallel:
        _follow_the_graph_back(plan, run)
    else:
        plan.add_chain(in_journal_order(run), [])
    return plan.start(step, Compensation(run, plan.entries, "compensate"))


def _follow_the_graph_back(plan: "_Plan", run: Run) -> None:
    """Dependents have higher ordinals, so each op finds those that it waits for in `undone`."""
    undone: dict[int, list[int]] = {}
    for op in reversed(range(len(run.graph.deps))):
        waits = [last for dependent in run.dependents[op] for last in undone[dependent]]
        if op in run.graph.stands_in_for:
            waits += undone[run.graph.stands_in_for[op]]
        waits = plan.join(waits)
        ports = run.ports_of(op)
        lasts = [
            last
            for own in reversed(run.children.get(op) or range(op, op + 1))
            for last in plan.add_chain(entries_of(run, own), waits, ports)
        ]
        undone[op] = plan.join(lasts)


class _Plan:
    """The graph of a compensation, in the making."""

    def __init__(self, run: Run) -> None:
        policy = run.undo or UndoPolicy()
        self.call = Terms(timeout_ns=policy.timeout_ns, retry=policy.retry, always=True)
        self.unbounded = Port(None)
        self.entries: list[Entry | None] = []
        self.deps: list[list[int]] = []
        self.ports: list[tuple[Port, ...]] = []

    def add_chain(
        self, entries: list[Entry], after: list[int], ports: tuple[Port, ...] = ()
    ) -> list[int]:
        """Compensate these in reverse. Return what to wait for, to come after them."""
        for entry in reversed(entries):
            after = self._add(entry, after, ports)
        return after

    def join(self, waits: list[int]) -> list[int]:
        """One op at most that stands for all these, so that the graph grows only linearly."""
        waits = list(dict.fromkeys(waits))
        return waits if len(waits) < 2 else self._add(None, waits, ())

    def _add(self, entry: Entry | None, after: list[int], ports: tuple[Port, ...]) -> list[int]:
        self.entries.append(entry)
        self.deps.append(after)
        self.ports.append(ports or (self.unbounded,))
        return [len(self.entries) - 1]

    def start(self, step: Step, compensation: Compensation) -> Run:
        of = compensation.of
        graph = Graph(self.deps, [self.call if entry else _JUNCTION for entry in self.entries])
        others = {op: ports[1:] for op, ports in enumerate(self.ports) if ports[1:]}
        firsts = [ports[0] for ports in self.ports]
        run = Run(graph, firsts, of.owner, key=of.key, other_ports=others)
        run.compensation, run.phase = compensation, Phase.LIVE
        run.origin, run.outer = of.origin, of.outer
        for op, entry in enumerate(self.entries):
            if entry is not None:
                entry.compensation = run, op
        for port in run.used_ports:
            port.runs[run] = None
        step.touch(run)
        return run
