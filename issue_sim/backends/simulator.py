"""Plays a script on the SimPy back end."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count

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
    Try,
    Work,
    as_work,
)
from issue_spec import Trace
from issue_spec.limits import Spend
from issue_spec.machine import Entry, Labels, Phase, Port, Run, trace_of
from issue_spec.trace import Ending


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

    __slots__ = ("abort", "aborted", "effects", "index", "ops", "script")

    def __init__(self, index: int, script: RunScript) -> None:
        self.index = index
        self.script = script
        self.ops = list(script.ops)
        self.effects: dict[Entry, Effect] = {}
        self.abort: Alarm | None = None
        self.aborted = False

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
            run.owner.aborted = True
            if run.phase is not Phase.SUSPENDED:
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
            self.scheduler.resume(run, self.now, run.owner.aborted)
        else:
            self.scheduler.abandon(run, self.now)
        self.act()

    # Attempts

    def begin_attempt(self, run: Run, op: int) -> None:
        script = run.owner.ops[op]
        timeout_ns = run.terms[op].timeout_ns
        if self.slowed and run.ports[op] in self.slowed:
            self._begin_slowed(run, op)
            return
        if type(script) is int and timeout_ns is None:
            Alarm(self.env, script, self._finish, (run, op))
            return
        work: Work = run.owner.work(op)
        this = work.try_number(run.attempt(op))
        if timeout_ns is not None and timeout_ns <= this.duration_ns:
            Alarm(self.env, timeout_ns, self._end_work, (run, op, work, this, "timed_out"))
        else:
            ending = "failed" if this.fails else "returned"
            Alarm(self.env, this.duration_ns, self._end_work, (run, op, work, this, ending))

    def _begin_slowed(self, run: Run, op: int) -> None:
        work: Work = run.owner.work(op)
        this, terms = work.try_number(run.attempt(op)), run.terms[op]

        def end(ending: Ending) -> None:
            for cancel in cancels:
                cancel()
            self._end_attempt(run, op, work, this, ending)

        done = partial(end, "failed" if this.fails else "returned")
        cancels = [self.slowed[run.ports[op]].begin(this.duration_ns, terms.slots, done)]
        if terms.timeout_ns is not None:
            cancels.append(self.call_after(NORMAL, terms.timeout_ns, partial(end, "timed_out")))

    def _finish(self, alarm: Alarm) -> None:
        run, op = alarm.subject
        self.scheduler.finish(run, op, self.now)
        self.act()

    def _end_work(self, alarm: Alarm) -> None:
        self._end_attempt(*alarm.subject)

    def _end_attempt(self, run: Run, op: int, work: Work, this: Try, ending: Ending) -> None:
        if ending == "returned":
            for effect in work.effects:
                run.owner.effects[self.scheduler.request(run, op)] = effect
            self._prepare_next(run, op, work, this)
        else:
            self.scheduler.fail(run, op, self.now, ending, this.retryable, this.jitter)
        self.act()

    # Effects

    def _prepare_next(self, run: Run, op: int, work: Work, this: Try) -> None:
        entry = self.scheduler.next_prepare(run, op, self.now) if work.effects else None
        if entry is None:
            self.scheduler.finish(run, op, self.now, work.pauses)
        else:
            duration_ns = run.owner.effects[entry].prepare_ns
            Alarm(self.env, duration_ns, self._end_prepare, (run, entry, work, this))

    def _end_prepare(self, alarm: Alarm) -> None:
        run, entry, work, this = alarm.subject
        if self._called(run, entry, "prepare"):
            self._prepare_next(run, entry.op, work, this)
        else:
            self.scheduler.fail(run, entry.op, self.now, "failed", this.retryable, this.jitter)
        self.act()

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
