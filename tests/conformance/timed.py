"""Timed scenarios, and what the reference model makes of them. Nothing here knows the spec."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.state import World

FOR_EVER = 10**30
MAX_RESUMES = 1


class TimedTry(NamedTuple):
    duration: int
    fails: bool = False
    draw: float = 0.0


class TimedEffect(NamedTuple):
    prepare: int = 0
    commit: int = 0
    compensate: int = 0
    fails: str | None = None


class TimedWork(NamedTuple):
    """The last of `tries` stands for all later ones."""

    tries: tuple[TimedTry, ...]
    effects: tuple[TimedEffect, ...] = ()
    pauses: bool = False
    undo: TimedEffect | None = None


@dataclass
class TimedRun:
    """`work` goes by label, and includes the children of fan-outs."""

    start: steps.Start
    work: dict[str, TimedWork]
    arrival: int = 0
    abort_at: int | None = None
    on_pause: str = "resume"
    pause_for: int = 0
    jitter: float = 0.0

    def effect(self, key):
        label, request = key.split("#")
        work = self.work[label]
        effects = [*work.effects, *([work.undo] if work.undo else [])]
        return effects[int(request) % len(effects)]


@dataclass
class Scenario:
    ports: list[steps.AddPort]
    runs: list[TimedRun] = field(default_factory=list)


class TimedWorld(World):
    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario

    def present_try(self, op):
        tries = self.scenario.runs[op.run].work[op.label].tries
        return tries[min(op.attempts, len(tries)) - 1]

    def backoff(self, op):
        cut = self.scenario.runs[op.run].jitter * self.present_try(op).draw
        return super().backoff(op) * (1 - Fraction(cut))


class TimedJudge(Judge):
    """Whatever begins sets a timer for the step that ends it. `seen` has exact times."""

    def __init__(self, scenario):
        super().__init__(TimedWorld(scenario))
        self.scenario = scenario
        self.seen, self.new_groups = [], []
        self.put_off = None
        self.stalls = Counter()

    def play(self):
        for port in self.scenario.ports:
            self.take(port)
        for run in self.scenario.runs:  # I7: arrivals come first, and then aborts.
            self.after(run.arrival, run.start)
        for run in self.scenario.runs:
            if run.abort_at is not None:
                self.after(run.arrival + run.abort_at, steps.Abort(run.start.run))
        self.pass_time(FOR_EVER)
        return self

    def after(self, delay, step):
        self.after_unless_cut_short(delay, lambda: step)

    def after_unless_cut_short(self, delay, step_if_going_on):
        """The step is made when it is due. There is none for what was cancelled or timed out."""

        def end():
            if step := step_if_going_on():
                self.apply(step)

        set_timer = partial(self.world.set_timer, end, self.world.now + delay, end)
        set_timer() if self.put_off is None else self.put_off.append(set_timer)

    def finish_batch(self, issue, step):
        super().finish_batch(issue, step)
        self.put_off_work()

    def time_out(self, issue):
        super().time_out(issue)
        if len(issue.remaining) > 1:
            self.put_off_work()

    def put_off_work(self):
        """B5: work begins only when all the ops of a group that has ended have settled."""

        def begin_what_was_put_off():
            for set_timer in self.put_off:
                set_timer()
            self.put_off = None

        self.put_off = []
        self.world.next_inputs.append(begin_what_was_put_off)

    def begin(self, issue):
        super().begin(issue)
        if issue.head.group:
            self.new_groups.append(issue)

    def conclude(self):
        self.events = []
        super().conclude()
        for run, kind, name, _, detail in self.events:
            self.seen.append(steps.Event(run, kind, name, self.world.now, detail))
            if kind == "issued":
                self.begin_work(self.runs[run].op(name))
            elif kind == "batch":
                self.begin_batch(self.new_groups.pop(0))
            elif kind in ("prepare", "commit", "compensate"):
                self.begin_call(run, kind, name)
            elif kind == "suspended":
                timed = self.scenario.runs[run]
                self.stalls[run] += bool(self.runs[run].those("stalled"))
                resumes = timed.on_pause == "resume" and self.stalls[run] <= MAX_RESUMES
                self.after(timed.pause_for, steps.Resume(run) if resumes else steps.Abandon(run))

    def begin_work(self, op):
        work, attempt = self.scenario.runs[op.run].work[op.label], op.attempts
        duration, fails, _ = self.world.present_try(op)
        step = steps.Finish(op.run, op.label, "returns", len(work.effects), work.pauses)
        if fails:
            step = steps.Finish(op.run, op.label, "fails")
        self.after_unless_cut_short(
            duration, lambda: op.at_work and op.attempts == attempt and step
        )

    def begin_batch(self, issue):
        tries = [self.world.present_try(op) for op in self.batches[issue]]
        failing = tuple(position for position, one in enumerate(tries) if one.fails)
        for op in issue.ops:  # It has issued even if the same input has cancelled it since.
            self.seen.append(steps.Event(op.run, "issued", op.label, self.world.now))

        def step():
            at_work = self.batches_at_work()
            return issue in at_work and steps.FinishBatch(at_work.index(issue), failing=failing)

        self.after_unless_cut_short(tries[0].duration, step)

    def begin_call(self, run, stage, key):
        effect, calls = self.scenario.runs[run].effect(key), self.runs[run].journal.calls
        answer, call = steps.Answer(run, key, effect.fails != stage), calls[key]
        self.after_unless_cut_short(
            getattr(effect, stage), lambda: calls.get(key) is call and answer
        )
