"""Timed scenarios, and what the reference model makes of them. Nothing here knows the spec."""

from dataclasses import dataclass, field
from typing import NamedTuple

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge
from issue_sim.conformance.reference.world import World

ARRIVAL, ABORT = -2, -1  # I7: at one instant, these come before the rest
FOR_EVER = 10**30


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
        effects = self.work[label].effects
        return effects[int(request) % len(effects)]


@dataclass
class Scenario:
    ports: list[steps.AddPort]
    runs: list[TimedRun] = field(default_factory=list)


class TimedWorld(World):
    """Whatever begins sets a timer for the step that ends it."""

    def __init__(self, scenario):
        super().__init__()
        self.scenario = scenario
        self.judge = Judge(self)

    def play(self):
        for port in self.scenario.ports:
            self.judge.handle(port)
        for run in self.scenario.runs:
            self.after(run.arrival, run.start, ARRIVAL)
            if run.abort_at is not None:
                self.after(run.arrival + run.abort_at, steps.Abort(run.start.run), ABORT)
        self.judge.pass_time(FOR_EVER)
        return self

    def after(self, delay, step, rank=0):
        self.clock.set(self.clock.now + delay, lambda: self.judge.handle(step), rank)

    def present_try(self, op):
        tries = self.scenario.runs[op.run].work[op.label].tries
        return tries[min(op.attempts, len(tries)) - 1]

    def backoff(self, op):
        cut = self.scenario.runs[op.run].jitter * self.present_try(op).draw
        return super().backoff(op) * (1 - cut)

    def see(self, run, kind, name="", detail=()):
        super().see(run, kind, name, detail)
        timed = self.scenario.runs[run]
        if kind == "issued":
            op = next(op for op in self.judge.runs[run].ops if op.label == name)
            work = timed.work[name]
            duration, fails, _ = self.present_try(op)
            if op.plan.timeout is not None and op.plan.timeout <= duration:
                return
            returns = steps.Finish(run, name, "returns", len(work.effects), work.pauses)
            self.after(duration, steps.Finish(run, name, "fails") if fails else returns)
        elif kind in ("prepare", "commit", "compensate"):
            effect = timed.effect(name)
            self.after(getattr(effect, kind), steps.Answer(run, name, effect.fails != kind))
        elif kind == "suspended":
            step = steps.Resume(run) if timed.on_pause == "resume" else steps.Abandon(run)
            self.after(timed.pause_for, step)
