"""Seeded cases: random steps that follow where the judge stands, played or written as JSON."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

from issue_sim.conformance.async_backend import CannotJudge
from issue_sim.conformance.choices import SOMETIMES, Chooser
from issue_sim.conformance.lockstep import Lockstep, enclosing_ops
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import SafetyJudge
from issue_sim.conformance.reference.state import Op
from issue_sim.conformance.reference.steps import ANY_ORDER, OPEN, TIMED, Rules, Step
from issue_sim.conformance.shrinking import smallest
from issue_spec.atomic_write import atomic_write

FORMAT = 1
_MOST_LIVE_RUNS = 3
_HAND_OVERS_EVERY = 8
# Whether a cancellation comes before the end of some work, and by how many turns of the loop. A
# slot changes hands within one turn, and which one that is depends on the scheduler's layers.
_NEAR_AN_END = (*[(False, turns) for turns in range(10)], *[(True, turns) for turns in range(5)])


def play_case(lockstep: Lockstep, seed: int, moves: int = 40) -> None:
    """Make up to so many random moves, then finish. The seed and the rules decide them all.

    A case that fails is shrunk, on fresh back ends, and the smallest one is what is raised.
    """
    try:
        player = Player(lockstep, seed)
        player.open()
        for _ in range(0 if player.tests_hand_overs else player.random.randint(1, moves)):
            player.move()
        lockstep.finish()
    except CannotJudge:
        raise
    except Exception as found:
        shrunk = smallest(lockstep, found).error
        shrunk.add_note(f"Found with seed {seed}, at step {len(lockstep.transcript)}.")
        raise shrunk from None


def write_cases(
    path: str | os.PathLike[str], count: int = 1000, *, rules: Rules = Rules.ALL, seed: int = 0
) -> None:
    """Write a JSON Lines file: a case a line, as steps with the events that each must cause."""
    if count < 1:
        raise ValueError(f"count is 1 or more, not {count}")
    if rules & ANY_ORDER:
        raise ValueError("Rules.SAFETY expects no particular events, so it has no cases to write")
    with atomic_write(path) as file:
        file.writelines(json.dumps(_case(each, rules)) + "\n" for each in range(seed, seed + count))


def _case(seed: int, rules: Rules) -> dict[str, Any]:
    with Lockstep(rules=rules) as lockstep:
        play_case(lockstep, seed)
    written = [
        {"step": type(step).__name__, **asdict(step), "expect": [e._asdict() for e in events]}
        for step, events in lockstep.transcript
    ]
    return {"format": FORMAT, "seed": seed, "rules": [r.name for r in rules], "steps": written}


class _Move(NamedTuple):
    """A step that can come next, for a back end that follows the rule that it `needs`."""

    weight: int
    step: Step
    needs: Rules = Rules.BASIC


class Player:
    """Takes the random steps of one seed."""

    def __init__(self, lockstep: Lockstep, seed: int) -> None:
        self.lockstep, self.judge, self.rules = lockstep, lockstep.judge, lockstep.rules
        self.safety = self.judge if isinstance(self.judge, SafetyJudge) else None
        cancels = self.safety is not None and self.safety.cancels
        self.tests_hand_overs = cancels and (seed + 1) % _HAND_OVERS_EVERY == 0
        self.random = Random(seed)
        self.chooser = Chooser(self.random, lockstep.rules, may_crowd=True)
        self.pick, self.under = self.random.choice, self.chooser.under

    def open(self) -> None:
        """Add the ports. A crowded case also starts its runs, and makes all their ops ready."""
        if self.safety and self.tests_hand_overs:
            self._cancel_at_hand_overs(self.safety)
            return
        for port in self.chooser.ports():
            self.lockstep.take(port)
        for run in range(_MOST_LIVE_RUNS if self.chooser.crowded else 0):
            self.lockstep.take(self.chooser.start(run, list(self.judge.ports)))
            if self.judge.runs[run].op("a").at_work:
                self.lockstep.take(steps.Finish(run, "a"))

    def move(self) -> None:
        """Take one step. Some step is always possible: with no live run, a start."""
        others = self._in_one_tick(self.safety) if self.safety else self._of_ports()
        moves = [*self._of_runs(), *self._of_work(), *others]
        moves = [move for move in moves if move.needs in self.rules]
        step = self.random.choices(moves, [move.weight for move in moves])[0].step
        if isinstance(step, steps.Start):  # A graph takes long to draw, so this one is empty.
            step = replace(self.chooser.start(step.run, list(self.judge.ports)), inside=step.inside)
        self.lockstep.take(step)

    def _of_runs(self) -> Iterator[_Move]:
        live, pick, unused = self.judge.live(), self.pick, max(self.judge.runs, default=-1) + 1
        if len(live) < _MOST_LIVE_RUNS:
            yield _Move(3, steps.Start(unused, ()))
            if ops := enclosing_ops(self.judge):
                yield _Move(3, steps.Start(unused, (), inside=pick(ops)), Rules.NESTING)
        if runs := [run.number for run in live if not run.signal_aborted]:
            yield _Move(1, steps.Abort(pick(runs)), Rules.ABORT)
        if runs := [run.number for run in live if run.phase == "suspended"]:
            yield _Move(6, steps.Resume(pick(runs), self.under(Rules.ABORT, (False, True))))
            yield _Move(2, steps.Abandon(pick(runs)))
        calls = [call for run in live for call in run.journal.calls.values()]
        # Few runs get as far as a commit, so those fail more often.
        for stage, weight, odds in ("prepare", 14, 6), ("commit", 6, 2), ("compensate", 8, 6):
            if entries := [entry for its_stage, entry in calls if its_stage == stage]:
                entry, ok = pick(entries), pick((*[True] * odds, False))
                yield _Move(weight, steps.Answer(entry.op.run, entry.key, ok))

    def _of_work(self) -> Iterator[_Move]:
        pick, under = self.pick, self.under
        if ops := self.judge.at_work():
            op, effects = pick(ops), under(Rules.EFFECTS, (0, 0, 1, 1, 2))
            finish = partial(steps.Finish, op.run, op.label)
            yield _Move(12, finish("returns", effects))
            yield _Move(3, finish("returns", effects, pauses=True), Rules.PAUSES)
            ending = pick(self._ways_to_fail(op))
            yield _Move(5, finish(ending, effects, under(Rules.PAUSES, SOMETIMES)))
            prepare = steps.PrepareNow(op.run, op.label, pick((0, 0, 1)), pick(SOMETIMES))
            yield _Move(4, prepare, Rules.ON_THE_SPOT)
            if self._counts_tokens(op):
                yield _Move(2, steps.Correct(op.run, op.label, {"tokens": pick((0, 1, 3, 6))}))
        if batches := self.judge.batches_at_work():
            nth = self.random.randrange(len(batches))
            ops = self.judge.batches[batches[nth]]
            failing = tuple(position for position in range(len(ops)) if pick(SOMETIMES))
            spends = [None, None, {"tokens": 0}, {"tokens": 6}]
            spend = pick(spends) if all(map(self._counts_tokens, ops)) else None
            yield _Move(4, steps.FinishBatch(nth, "returns", failing, spend))
            yield _Move(2, steps.FinishBatch(nth, pick(("fails", "fails", "fails_for_good"))))

    def _ways_to_fail(self, op: Op) -> list[steps.Ending]:
        run = self.judge.runs[op.run]
        endings: list[steps.Ending] = ["fails", "fails"]
        # The rules do not say which error counts when work raises its own after a failed prepare.
        if op.plan.attempts > 1 and not run.attempts[op].prepare_failed:
            endings += ["fails", "fails", "fails_for_good"]
        if run.aborted:
            endings += ["raises_abort"] * 3
        return endings

    def _counts_tokens(self, op: Op) -> bool:
        """The runtime takes a correction of any other unit for a misspelling."""
        rates = self.judge.ports[op.plan.port].rates
        is_counted = bool(op.plan.spend) or any(rate.plan.unit for rate in rates)
        return is_counted and Rules.RATES in self.rules

    def _of_ports(self) -> Iterator[_Move]:
        if not self.judge.live():
            return
        pick, ports = self.pick, self.judge.ports
        port = pick([name for name in ports if name != OPEN])
        if self.rules & TIMED:
            yield _Move(4, steps.Advance(pick((1, 1, 2, 3))))
        yield _Move(1, steps.Resize(port, pick((1, 1, 2, 3, 4))), Rules.RESIZE)
        yield _Move(1, steps.Hold(port, pick((1, 2, 3))), Rules.HOLDS)
        if Rules.NEW_RATES in self.rules:
            yield _Move(1, steps.SetRates(port, self.chooser.rates()))
        if limited := [(name, rate.plan.unit) for name in ports for rate in ports[name].rates]:
            port, unit = pick(limited)
            yield _Move(1, steps.SetHeadroom(port, pick((0, 0, 1, 3)), unit), Rules.HEADROOM)

    def _in_one_tick(self, judge: SafetyJudge) -> Iterator[_Move]:
        ops, pick = judge.at_work(), self.pick
        if judge.same_tick and len(ops) > 1:
            finishes = [
                steps.Finish(op.run, op.label, "fails" if pick(SOMETIMES) else "returns")
                for op in self.random.sample(ops, self.random.randint(2, len(ops)))
            ]
            yield _Move(12, steps.Together(tuple(finishes)))
        if runs := judge.cancellable():
            cancel = steps.Cancel(pick(runs))
            is_alone = not ops or pick(SOMETIMES)
            yield _Move(2, cancel if is_alone else _near_end(cancel, pick(ops), pick(_NEAR_AN_END)))

    def _cancel_at_hand_overs(self, judge: SafetyJudge) -> None:
        """Runs queue for one slot, and one is cancelled at each instant of the hand-over in turn.

        No run starts until those have ended, since a newcomer could make up for a lost wake-up.
        """
        self.lockstep.take(steps.AddPort("slot", 1))
        place, labels = self.pick((1, 1, 1, 0, 2)), self.pick(("a", "a", "ab"))
        for timing in _NEAR_AN_END:
            first = len(judge.runs)
            for run in range(first, first + 3):
                self.lockstep.take(steps.Start(run, tuple(steps.OpPlan(n, "slot") for n in labels)))
            if (ops := judge.at_work()) and first + place in judge.cancellable():
                self.lockstep.take(_near_end(steps.Cancel(first + place), ops[0], timing))
            self.lockstep.end_runs()


def _near_end(cancel: steps.Cancel, op: Op, timing: tuple[bool, int]) -> Step:
    finish, (cancel_first, turns) = steps.Finish(op.run, op.label), timing
    return steps.Together((cancel, finish) if cancel_first else (finish, cancel), turns)
