"""Plays a script on the SimPy back end."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from simpy.core import EmptySchedule
from simpy.events import NORMAL, EventPriority

from issue_sim.backends.simpy_backend import (
    ABORT,
    AFTER_END,
    ARRIVAL,
    PORT_TIMERS,
    Alarm,
    SimpyBackend,
)
from issue_sim.backends.slowdown import SlowedWork
from issue_sim.model.script import (
    Effect,
    Loops,
    OpScript,
    RunScript,
    Script,
    Stage,
    Work,
    as_work,
)
from issue_spec import Trace
from issue_spec.limits import Spend
from issue_spec.machine import Act, Entry, Labels, Phase, Port, Run, trace_of


def play(script: Script) -> list[Trace]:
    """The trace of each run, in order of arrival."""
    return [trace for _, trace in sorted(play_each(script), key=lambda ended: ended[0])]


def play_each(script: Script) -> Iterator[tuple[int, Trace]]:
    """Each run's place in the order of arrival, and its trace, as the runs end."""
    return ((index, trace) for index, _, trace in play_runs(script))


def play_runs(script: Script) -> Iterator[tuple[int, RunScript, Trace]]:
    """As `play_each`, with each run's script."""
    simulator = _Simulator(script)
    step, ended = simulator.env.step, simulator.ended
    with suppress(EmptySchedule):
        while True:
            while not ended:
                step()
            yield from ended
            ended.clear()


class _Part:
    """One run's part of the script, which answers the spec in place of the user's values."""

    __slots__ = ("abort", "cancels", "effects", "index", "ops", "script")

    def __init__(self, index: int, script: RunScript) -> None:
        self.index = index
        self.script = script
        self.ops = list(script.ops)
        self.effects: dict[Entry, Effect] = {}
        self.abort: Alarm | None = None
        self.cancels: dict[int, Callable[[], None]] = {}

    def work(self, op: int) -> Work:
        script: OpScript = self.ops[op]  # type: ignore[assignment]  # A fan-out is never issued.
        return as_work(script)

    def spend_of(self, op: int) -> Spend:
        return self.work(op).spend or {}

    def list_items(self, fan_out: int) -> int:
        children: list[OpScript] = self.ops[fan_out]  # type: ignore[assignment]
        self.ops += children
        return len(children)

    def gather(self, fan_out: int) -> None:
        """Modelled work has no values."""


class _Simulator(SimpyBackend):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.ports = {
            name: Port(port.slots, name, port.rates) for name, port in script.ports.items()
        }
        self.slowed = {
            self.ports[name]: SlowedWork(
                port.slowdown, lambda: self.now, partial(self.call_after, rank)
            )
            for rank, (name, port) in enumerate(script.ports.items(), PORT_TIMERS)
            if port.slowdown
        }
        self.arrivals = iter(script.runs)
        self.loops = Loops()
        self.indexes = count()
        self.ended: list[tuple[int, RunScript, Trace]] = []
        self._expect_arrival()

    # Runs

    def _expect_arrival(self) -> None:
        if (arrival := next(self.arrivals, None)) is not None:
            Alarm(self.env, arrival.arrival_ns - self.now, self._arrive, arrival, ARRIVAL)

    def _arrive(self, alarm: Alarm) -> None:
        self._start(alarm)
        self._expect_arrival()

    def _start(self, alarm: Alarm) -> None:
        script: RunScript = alarm.subject
        part, workload = _Part(next(self.indexes), script), script.workload
        ports = list(map(self.ports.__getitem__, workload.ports))
        run = Run(workload.graph, ports, part, workload.on_fault, workload.window)
        if script.abort_at_ns is not None:
            part.abort = Alarm(self.env, script.abort_at_ns, self._abort, run, ABORT)
        self.scheduler.start(run, self.now)
        self.act()

    def _abort(self, alarm: Alarm) -> None:
        run: Run | None = alarm.subject
        if run is not None:
            self.scheduler.abort(run, self.now)
            self.act()

    def run_ended(self, run: Run) -> None:
        part: _Part = run.owner
        script, workload = part.script, part.script.workload
        if run.phase is Phase.SUSPENDED:
            Alarm(self.env, script.pause_for_ns, self._end_suspension, run)
            return
        if part.abort is not None:
            part.abort.subject = None
        run.owner = None
        labels = Labels(run, workload.labels.__iter__)
        self.ended.append((part.index, script, trace_of(run, labels, workload.name)))
        if script.then is not None and (following := self.loops.after(script)):
            Alarm(self.env, following.arrival_ns, self._start, following, EventPriority(AFTER_END))

    def _end_suspension(self, alarm: Alarm) -> None:
        run: Run = alarm.subject
        if run.owner.script.workload.on_pause == "resume":
            self.scheduler.resume(run, self.now)
        else:
            self.scheduler.abandon(run, self.now)
        self.act()

    # Attempts

    def begin_attempt(self, run: Run, op: int) -> None:
        script = run.owner.ops[op]
        is_slowed = self.slowed and run.ports[op] in self.slowed
        if type(script) is int and run.plain and not is_slowed:
            Alarm(self.env, script, self._finish, (run, op))
            return
        this = run.owner.work(op).try_number(run.attempt(op))
        done = partial(self._end_work, run, op)
        if is_slowed:
            cancel = self.slowed[run.ports[op]].begin(this.duration_ns, run.terms[op].slots, done)
        else:
            cancel = self.call_after(NORMAL, this.duration_ns, done)
        run.owner.cancels[op] = cancel

    def carry_out(self, act: Act, run: Run, subject: Any) -> None:
        if act is Act.CANCEL:
            for op in subject:
                self.call_after(ARRIVAL - 1, 0, partial(self._end_work, run, op))
        elif act is Act.PREPARE:
            duration_ns = run.owner.effects[subject].prepare_ns
            Alarm(self.env, duration_ns, self._end_call, (run, subject, "prepare"))
        elif act is Act.PREPARED:
            self.call_after(ARRIVAL - 1, 0, partial(self._end_attempt, run, subject))
        else:
            super().carry_out(act, run, subject)

    def _finish(self, alarm: Alarm) -> None:
        run, op = alarm.subject
        self.scheduler.finish(run, op, self.now)
        self.act()

    def _end_work(self, run: Run, op: int) -> None:
        run.owner.cancels.pop(op)()
        work: Work = run.owner.work(op)
        returned = op not in run.timed_out and not work.try_number(run.attempt(op)).fails
        self.scheduler.work_ended(run, op, self.now, returned)
        if returned and work.effects:
            for effect in work.effects:
                run.owner.effects[self.scheduler.request(run, op)] = effect
            self.scheduler.prepare(run, op, self.now)
            self.act()
        else:
            self._end_attempt(run, op)

    def _end_attempt(self, run: Run, op: int) -> None:
        work: Work = run.owner.work(op)
        this = work.try_number(run.attempt(op))
        if op in run.timed_out or this.fails or (op in run.ledgers and run.ledgers[op].closed):
            self.scheduler.fail(run, op, self.now, False, this.retryable, this.jitter)
        else:
            self.scheduler.finish(run, op, self.now, work.pauses)
        self.act()

    # Effects

    def begin_commit(self, run: Run, entry: Entry) -> None:
        duration_ns = run.owner.effects[entry].commit_ns
        Alarm(self.env, duration_ns, self._end_call, (run, entry, "commit"))

    def begin_compensation(self, run: Run, entry: Entry) -> None:
        duration_ns = run.owner.effects[entry].compensate_ns
        Alarm(self.env, duration_ns, self._end_call, (run, entry, "compensate"))

    def _end_call(self, alarm: Alarm) -> None:
        self._called(*alarm.subject)
        self.act()

    def _called(self, run: Run, entry: Entry, stage: Stage) -> bool:
        ok: bool = run.owner.effects[entry].fails != stage
        self.scheduler.called(run, entry, self.now, ok)
        return ok
