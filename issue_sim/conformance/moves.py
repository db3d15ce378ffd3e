"""The steps that can come next, given where the judge stands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from issue_sim.conformance.choices import OPEN, SOMETIMES, Chooser
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.ops import Op
from issue_sim.conformance.reference.plans import OpPlan
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.safety import SafetyJudge
from issue_sim.conformance.refusals import can_nest
from issue_sim.conformance.rules import ANY_ORDER, TIMED, Rules

MOST_LIVE_RUNS = 3


@dataclass(frozen=True)
class Move:
    """One kind of step: what it can be aimed at, and how the rest of it is chosen.

    It is made if the back end follows any of `needs`. `weight` is its share of a seeded case.
    """

    targets: Callable[[Judge], Sequence[Any]]
    choose: Callable[[Chooser, Judge, Any], steps.Step]
    weight: int
    needs: Rules = Rules.BASIC

    def allowed(self, rules: Rules) -> bool:
        return not self.needs or bool(self.needs & rules)

    def step(self, chooser: Chooser, judge: Judge) -> steps.Step:
        return self.choose(chooser, judge, chooser.pick(self.targets(judge)))


def _live(judge: Judge) -> list[Run]:
    return [run for run in judge.runs.values() if run.phase != "ended"]


def _unused_run(judge: Judge) -> int:
    return max(judge.runs, default=-1) + 1


def _next_run(judge: Judge) -> list[int]:
    return [_unused_run(judge)] if len(_live(judge)) < MOST_LIVE_RUNS else []


def _at_work(judge: Judge) -> list[Op]:
    return [op for run in judge.runs.values() for op in run.ops if op.at_work]


def _batches(judge: Judge) -> range:
    return range(len(judge.batches_at_work()))


def _enclosing(judge: Judge) -> list[Op]:
    return [op for op in _at_work(judge) if can_nest(judge, op)] if _next_run(judge) else []


def _several_at_work(judge: Judge) -> list[list[Op]]:
    ops = _at_work(judge)
    return [ops] if isinstance(judge, SafetyJudge) and judge.same_tick and len(ops) > 1 else []


def _charged(judge: Judge) -> list[Op]:
    return [op for op in _at_work(judge) if judge.world.ports[op.plan.port].rates]


def _calls(*stages: str) -> Callable[[Judge], list[tuple[int, str]]]:
    return lambda judge: [
        (run.start.run, key)
        for run in _live(judge)
        for key, (stage, _) in run.journal.calls.items()
        if stage in stages
    ]


def _abortable(judge: Judge) -> list[int]:
    return [run.start.run for run in _live(judge) if not run.signal_aborted]


def _committing(judge: Judge) -> list[int]:
    return [run for run, _ in _calls("commit")(judge) if run in _abortable(judge)]


def _suspended(judge: Judge) -> list[int]:
    return [run.start.run for run in _live(judge) if run.phase == "suspended"]


def _changeable_ports(judge: Judge) -> list[str]:
    return [name for name in judge.world.ports if name != OPEN] if _live(judge) else []


def _delays(judge: Judge) -> list[int]:
    return [1, 1, 2, 3] if _live(judge) else []


def _start(chooser: Chooser, judge: Judge, run: int) -> steps.Step:
    return chooser.start(run, list(judge.world.ports))


def _start_inside(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    start = chooser.start(_unused_run(judge), list(judge.world.ports))
    return replace(start, inside=(op.run, op.label))


def _effects(chooser: Chooser) -> int:
    return chooser.under(Rules.EFFECTS, (0, 0, 1, 1, 2))


def _finish(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    return steps.Finish(op.run, op.label, "returns", _effects(chooser))


def _finish_batch(chooser: Chooser, judge: Judge, nth: int) -> steps.Step:
    positions = range(len(judge.batches_at_work()[nth].ops))
    if chooser.pick(SOMETIMES):
        return steps.FinishBatch(nth, chooser.pick(("fails", "fails_for_good")))
    return steps.FinishBatch(
        nth,
        failing=tuple(position for position in positions if chooser.pick(SOMETIMES)),
        spend=chooser.under(Rules.RATES, (None, None, {"tokens": 0}, {"tokens": 6})),
    )


def _together(chooser: Chooser, judge: Judge, at_work: list[Op]) -> steps.Step:
    others, finishes = list(at_work), []
    for _ in range(chooser.pick(range(2, len(others) + 1))):
        others.remove(op := chooser.pick(others))
        ending: steps.Ending = "fails" if chooser.pick(SOMETIMES) else "returns"
        finishes.append(steps.Finish(op.run, op.label, ending))
    return steps.Together(tuple(finishes))


def _pause(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    return steps.Finish(op.run, op.label, "returns", _effects(chooser), pauses=True)


def _fail(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    endings: list[steps.Ending] = ["fails", "fails"]
    # The rules do not say which error counts when work raises its own after a failed prepare.
    if not op.prepare_failed:
        if op.plan.attempts > 1:
            endings += ["fails", "fails", "fails_for_good"]
        if judge.runs[op.run].aborted:
            endings += ["raises_abort"] * 3
    pauses = chooser.under(Rules.PAUSES, SOMETIMES)
    return steps.Finish(op.run, op.label, chooser.pick(endings), _effects(chooser), pauses)


def _prepare_now(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    return steps.PrepareNow(op.run, op.label, chooser.pick((0, 0, 1)), chooser.pick(SOMETIMES))


def _correct(chooser: Chooser, judge: Judge, op: Op) -> steps.Step:
    return steps.Correct(op.run, op.label, {"tokens": chooser.pick((0, 1, 3, 6))})


def _answer(chooser: Chooser, judge: Judge, call: tuple[int, str]) -> steps.Step:
    return steps.Answer(*call, ok=chooser.pick((*[True] * 6, False)))


def _abort(chooser: Chooser, judge: Judge, run: int) -> steps.Step:
    return steps.Abort(run)


def _resume(chooser: Chooser, judge: Judge, run: int) -> steps.Step:
    return steps.Resume(run, new_signal=chooser.under(Rules.ABORT, (False, True)))


def _abandon(chooser: Chooser, judge: Judge, run: int) -> steps.Step:
    return steps.Abandon(run)


def _advance(chooser: Chooser, judge: Judge, seconds: int) -> steps.Step:
    return steps.Advance(seconds)


def _resize(chooser: Chooser, judge: Judge, port: str) -> steps.Step:
    return steps.Resize(port, chooser.pick((1, 1, 2, 3, 4)))


def _hold(chooser: Chooser, judge: Judge, port: str) -> steps.Step:
    return steps.Hold(port, chooser.pick((1, 2, 3)))


def _set_rates(chooser: Chooser, judge: Judge, port: str) -> steps.Step:
    return steps.SetRates(port, chooser.rates())


_JOURNAL = Rules.EFFECTS | Rules.ON_THE_SPOT
_SUSPENDING = Rules.PAUSES | Rules.SUSPEND
MOVES = {
    "start": Move(_next_run, _start, 3),
    "finish": Move(_at_work, _finish, 12),
    "fail": Move(_at_work, _fail, 5),
    "finish_batch": Move(_batches, _finish_batch, 6, Rules.BATCHES),
    "together": Move(_several_at_work, _together, 12, ANY_ORDER),
    "pause": Move(_at_work, _pause, 3, Rules.PAUSES),
    "prepare_on_the_spot": Move(_at_work, _prepare_now, 4, Rules.ON_THE_SPOT),
    "correct_charge": Move(_charged, _correct, 2, Rules.RATES),
    "prepare": Move(_calls("prepare"), _answer, 14, _JOURNAL),
    "commit": Move(_calls("commit"), _answer, 6, _JOURNAL),
    "compensate": Move(_calls("compensate"), _answer, 8, _JOURNAL | Rules.UNDO),
    "abort": Move(_abortable, _abort, 1, Rules.ABORT),
    # For Hypothesis, whose cases either never abort or abort long before any commit.
    "abort_a_commit": Move(_committing, _abort, 0, Rules.ABORT),
    "resume": Move(_suspended, _resume, 6, _SUSPENDING),
    "abandon": Move(_suspended, _abandon, 2, _SUSPENDING),
    "advance": Move(_delays, _advance, 4, TIMED),
    "resize": Move(_changeable_ports, _resize, 1, Rules.RESIZE),
    "hold": Move(_changeable_ports, _hold, 1, Rules.HOLDS),
    "set_rates": Move(_changeable_ports, _set_rates, 1, Rules.NEW_RATES),
    "start_inside": Move(_enclosing, _start_inside, 3, Rules.NESTING),
}


def succeed_all(judge: Judge, effects: int) -> Iterator[steps.Step]:
    """Steps in which work and prepares succeed, until none is under way."""
    while True:
        if calls := _calls("prepare")(judge):
            yield steps.Answer(*calls[0])
        elif ops := _at_work(judge):
            yield steps.Finish(ops[0].run, ops[0].label, effects=effects)
        elif _batches(judge):
            yield steps.FinishBatch()
        else:
            return


def finish_runs(judge: Judge) -> Iterator[steps.Step]:
    """Steps that bring every run to its end. Each is to be taken before the next is asked for."""
    while _live(judge):
        if calls := _calls("prepare", "commit", "compensate")(judge):
            yield steps.Answer(*calls[0])
        elif ops := _at_work(judge):
            yield steps.Finish(ops[0].run, ops[0].label)
        elif _batches(judge):
            yield steps.FinishBatch()
        elif runs := _suspended(judge):
            # An op that was refused would stall again for ever.
            stalled = judge.runs[runs[0]].those("stalled")
            yield steps.Abandon(runs[0]) if stalled else steps.Resume(runs[0])
        else:
            yield _to_next_timer(judge)


def fill_ports(judge: Judge) -> Iterator[steps.Step]:
    """A last run that uses every slot at once, which shows from outside that none has leaked."""
    ops = [
        OpPlan(f"{name}.{slot + 1}", name)
        for name, port in judge.world.ports.items()
        for slot in range(port.slots or 0)
    ]
    if ops:
        yield steps.Start(_unused_run(judge), tuple(ops))
    while judge.clock.timers:
        yield _to_next_timer(judge)
    yield from finish_runs(judge)


def _to_next_timer(judge: Judge) -> steps.Advance:
    return steps.Advance(min(timer.due for timer in judge.clock.timers) - judge.clock.now)
