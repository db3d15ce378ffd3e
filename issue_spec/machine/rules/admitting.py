"""What may go in: ready ops into their run's window (I2, L1, L3, L8, B2), runs into a stream's."""

from collections import deque
from heapq import heappop, heappush
from typing import Generic, TypeVar

from issue_spec.machine.records import NO_LIST, OP_BITS, OP_MASK, Claim, Refusal, Run, Step, put
from issue_spec.machine.rules.capacity import claim_error
from issue_spec.machine.rules.settling import follow_fallbacks, refuse, retire
from issue_spec.machine.rules.waiting import join
from issue_spec.machine.states import State


def admit(step: Step, run: Run) -> None:
    """I2, L3: ready ops join their queues, by priority and then ordinal, as the window allows."""
    if run.plain and not run.pausers:
        for op in run.newly_ready:  # They are in order already, and nothing can object.
            join(step, Claim(run, op))
        run.newly_ready = NO_LIST
        return
    while True:
        if run.newly_ready or run.fallen_back:
            _line_up(step, run)
        if not run.held or run.pausers or run.admitted == run.window:
            return
        admit_op(step, run, heappop(run.held) & OP_MASK)


def admit_op(step: Step, run: Run, op: int) -> None:
    """L1: a ready op joins its port, unless its claim can never fit."""
    terms = run.terms[op]
    if (terms.computes_slots or terms.spends) and not _ask_for_claim(run, op):
        refuse(step, run, op, Refusal())
        return
    claim = Claim(run, op)
    if claim.slots > 1 or claim.amounts or claim.rank > 0:  # Any other fits every port.
        for port in claim.ports:
            if (error := claim_error(port, claim)) is not None:
                refuse(step, run, op, Refusal(None, error))
                return
    join(step, claim)


def _ask_for_claim(run: Run, op: int) -> bool:
    """L1: have the owner work out the op's slots and spend, once. Return whether it could."""
    terms = run.terms[op]
    if terms.computes_slots and op not in run.computed_slots:
        slots = run.owner.slots_of(op)
        if slots is None:
            return False
        if run.slots is run.graph.slots:
            run.slots = run.slots[:]
        run.slots[op] = slots
        run.computed_slots = put(run.computed_slots, op, None)
    if terms.spends and op not in run.spends:
        spend = run.owner.spend_of(op)
        if spend is None:
            return False
        run.spends = put(run.spends, op, spend)
    return True


def _line_up(step: Step, run: Run) -> None:
    """Line ops up for the window. Those with a question for the owner may make more ops ready."""
    undecided: list[tuple[tuple[int, int], int]] = []
    while True:
        if run.fallen_back:
            follow_fallbacks(step, run)
        for op in run.newly_ready:
            terms = run.terms[op]
            if terms.fan_out or (terms.conditional and op not in run.skipped):
                heappush(undecided, (run.rank(op), op))
            else:
                _hold(run, op)
        run.newly_ready = NO_LIST
        if not undecided:
            return
        op = heappop(undecided)[1]
        if run.states[op] is State.READY:  # Or the answer for an earlier one has halted the run.
            (_fan_out if run.terms[op].fan_out else _ask_condition)(step, run, op)


def _hold(run: Run, op: int) -> None:
    if run.held is NO_LIST:
        run.held = []
    # Priority, fan-out and op in one number, which compares far faster than a tuple.
    order = (-run.terms[op].priority << OP_BITS) + run.parents.get(op, op)
    heappush(run.held, (order << OP_BITS) + op)


def _ask_condition(step: Step, run: Run, op: int) -> None:
    """B2. In a compensation, only ops that stand for no entry are conditional."""
    is_wanted = run.compensation is None and run.owner.is_wanted(op)
    if is_wanted is None:
        refuse(step, run, op, Refusal())
        return
    run.skipped = put(run.skipped, op, not is_wanted)
    if is_wanted:
        _hold(run, op)
    else:
        retire(step, run, op)


def _fan_out(step: Step, run: Run, op: int) -> None:
    """L8: a fan-out is ready twice: to list its items, and to retire with its children's values."""
    if op not in run.children:
        count = run.owner.list_items(op)
        if count is None:
            refuse(step, run, op, Refusal())
            return
        _add_children(run, op, count, step.now - run.origin)
        if count:
            run.states[op] = State.BLOCKED
            run.ready_at[op] = None
            return
    run.owner.gather(op)
    retire(step, run, op)


def _add_children(run: Run, fan_out: int, count: int, at: int) -> None:
    """Append ready children, which become the fan-out's deps."""
    if not run.children:  # Until now these were shared with other runs of the graph.
        run.ports, run.terms, run.dependents = run.ports[:], run.terms[:], run.dependents[:]
        run.slots, run.missing, run.parents = run.slots[:], run.missing[:], {}
        run.ready_at, run.queued_at = run.ready_at[:], run.queued_at[:]
        run.issued_at, run.settled_at = run.issued_at[:], run.settled_at[:]
    children = range(len(run.states), len(run.states) + count)
    run.children = put(run.children, fan_out, children)
    run.parents.update(dict.fromkeys(children, fan_out))
    run.ports += [run.ports[fan_out]] * count
    run.terms += [run.graph.child_terms[fan_out]] * count
    run.slots += [run.slots[fan_out]] * count
    run.dependents += [(fan_out,)] * count
    run.states += [State.READY] * count
    run.claims += [None] * count
    run.ready_at += [at] * count
    for column in (run.missing, run.queued_at, run.issued_at, run.settled_at):
        column.extend([0] * count)
    run.missing[fan_out] = count
    run.unsettled += count
    run.newly_ready = [*run.newly_ready, *children]


T = TypeVar("T")


class StreamWindow(Generic[T]):
    """At most `size` runs are in hand: started, and not yet taken.

    They are taken once they have ended, in the order of starting if `ordered`, else of ending.
    """

    def __init__(self, size: int, ordered: bool) -> None:
        self.size = size
        self.ordered = ordered
        self.in_hand: dict[T, bool] = {}  # Whether each has ended, in the order of starting.
        self._next_out: deque[T] = deque()

    @property
    def has_room(self) -> bool:
        """Whether another run may start."""
        return len(self.in_hand) < self.size

    def add(self, run: T) -> None:
        """A run starts."""
        self.in_hand[run] = False
        if self.ordered:
            self._next_out.append(run)

    def end(self, run: T) -> None:
        """A run has ended. One that was dropped is of no more concern."""
        if self.in_hand.get(run) is False:
            self.in_hand[run] = True
            if not self.ordered:
                self._next_out.append(run)

    def peek(self) -> T | None:
        """The run that can be taken now, if there is one."""
        return self._next_out[0] if self._next_out and self.in_hand[self._next_out[0]] else None

    def take(self) -> T:
        """Hand over the run that `peek` gave, which makes room."""
        run = self._next_out.popleft()
        del self.in_hand[run]
        return run

    def drop_all(self) -> list[T]:
        """Forget the runs in hand, and return them in the order of starting."""
        runs = list(self.in_hand)
        self.in_hand.clear()
        self._next_out.clear()
        return runs
