"""Plays a script on the SimPy back end."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from simpy.core import EmptySchedule

from issue_sim.backends import sizing
from issue_sim.backends.alarm import Alarm
from issue_sim.backends.garbage import NEVER, collected_rarely
from issue_sim.backends.simpy_backend import SimpyBackend
from issue_sim.backends.slowdown import slowed_ports
from issue_sim.backends.timers import ABORT, AFTER_END, ARRIVAL, CANCELLED, Cancel
from issue_sim.backends.work import Performance, batch_try
from issue_sim.errors import InputError, listed
from issue_sim.model.script import (
    Effect,
    Loops,
    OpScript,
    Played,
    RunScript,
    Script,
    Stage,
    Try,
    Work,
    Workload,
    as_work,
)
from issue_spec import Trace
from issue_spec.limits import Spend
from issue_spec.machine import Act, Entry, Group, Labels, Phase, Port, Run, inherit, trace_of
from issue_spec.trace import Enclosing


def play(script: Script) -> list[Trace]:
    """The trace of each run, in order of starting."""
    with collected_rarely(NEVER):  # Every run is kept, so walking them would find nothing.
        traces = {index: trace for index, _, trace in play_runs(script)}
    return [traces[index] for index in range(len(traces))]


def play_each(script: Script) -> Iterator[tuple[int, Trace]]:
    """Each run's place in the order of starting, and its trace, as the runs end."""
    for index, _, trace in play_runs(script):  # mypyc would make an expression into a list.
        yield index, trace


def play_runs(script: Script) -> Iterator[Played]:
    """As `play_each`, with each run's script."""
    simulator = _Simulator(script)
    step, ended = simulator.env.step, simulator.ended
    with suppress(EmptySchedule):
        while True:
            while not ended:
                step()
            yield from ended
            ended.clear()
    if stuck := [name for name, port in simulator.ports.items() if port.pending]:
        raise InputError(f"some runs never end: their ops wait for each other at {listed(stuck)}")


class _Part:
    """One run's part of the script, which answers the spec in place of the user's values."""

    abort: Alarm | None = None
    labels: Labels | None = None
    on_end: Callable[[bool], object] | None = None
    resumes = 0

    def __init__(self, index: int, script: RunScript, is_simple: bool) -> None:
        """In a run that `is_simple`, nothing slows or cancels work but an op's own timeout."""
        self.index = index
        self.script = script
        self.is_simple = is_simple
        self.ops = script.ops
        self.effects: dict[Entry, tuple[Effect, Iterator[int]]] = {}  # and its calls' numbers
        self.performances: dict[int | Entry, Performance] = {}

    def work(self, op: int) -> Work:
        script: OpScript = self.ops[op]  # type: ignore[assignment]  # A fan-out is never issued.
        return as_work(script)

    def spend_of(self, op: int) -> Spend:
        return self.work(op).spend or {}

    def is_wanted(self, op: int) -> bool:
        return self.work(op).wanted

    def list_items(self, fan_out: int) -> int:
        children: list[OpScript] = self.ops[fan_out]  # type: ignore[assignment]
        if self.ops is self.script.ops:  # Other runs may share that list.
            self.ops = list(self.ops)
        self.ops += children  # type: ignore[operator]
        return len(children)

    def gather(self, op: int) -> None:
        """Modelled work has no values."""

    def labels_of(self, run: Run) -> Labels:
        self.labels = self.labels or Labels(run, self.script.workload.labels.__iter__)
        return self.labels


def _try_of_group(group: Group) -> Try:
    return batch_try([_try_of(run, op) for run, op in group.ops])


def _try_of(run: Run, op: int) -> Try:
    work: Work = run.owner.work(op)
    return work.try_number(run.attempt(op))


def _plain_ns(run: Run, op: int) -> int | None:
    """The attempt's duration, if all it does is return. Most attempts of a flaky op do."""
    work: Work = run.owner.ops[op]
    this = work.tries[0] if len(work.tries) == 1 else _try_of(run, op)
    return None if this.fails or this.inner or work.effects or work.pauses else this.duration_ns


class _Simulator(SimpyBackend):
    def __init__(self, script: Script) -> None:
        super().__init__()
        self.ports = {name: sizing.port_of(name, port) for name, port in script.ports.items()}
        self.slowed = slowed_ports(script, self)
        schedules = sizing.Schedules(script, self.ports, self, self._resize)
        self.schedules = schedules if schedules.of_ports else None
        self.after_input = [
            port.look for port in sizing.autoscaled(script, self.ports, self, self._resize)
        ]
        self.arrivals = iter(script.runs)
        self.loops = Loops()
        self.indexes = count()
        self.ids = count(1)
        self.ended: list[Played] = []
        self._last: tuple[Workload | None, list[Port], dict[int, tuple[Port, ...]]] = (None, [], {})
        self._expect_arrival()

    def _resize(self, port: Port, slots: int) -> None:
        self.scheduler.resize(port, slots, self.now)
        self.act()

    # Runs

    def _expect_arrival(self) -> None:
        if (arrival := next(self.arrivals, None)) is not None:
            self.set_alarm(arrival.arrival_ns - self.now, self._arrive, arrival, ARRIVAL)

    def _arrive(self, alarm: Alarm) -> None:
        self._start(self._new_run(alarm.subject))
        self._expect_arrival()

    def _new_run(self, script: RunScript) -> Run:
        workload = script.workload
        if workload is not self._last[0]:
            find = self.ports.__getitem__
            others = {op: tuple(map(find, own)) for op, own in workload.other_ports.items()}
            self._last = workload, list(map(find, workload.ports)), others
        _, ports, others = self._last
        cancels = workload.deadline_ns is not None or workload.on_fault == "cancel" or script.outer
        return Run(
            workload.graph,
            ports,
            _Part(next(self.indexes), script, not (cancels or self.slowed)),
            workload.on_fault,
            workload.window,
            key=script.key,
            deadline_ns=workload.deadline_ns,
            undo=workload.undo,
            other_ports=others,
        )

    def _start(self, run: Run) -> None:
        part: _Part = run.owner
        if self.schedules:
            self.schedules.before_run()
        if part.script.abort_at_ns is not None:
            part.abort = self.set_alarm(part.script.abort_at_ns, self._abort, run, ABORT)
        self.scheduler.start(run, self.now)
        self.act()

    def _start_inside(
        self, outer: Run, op: int, script: RunScript, on_end: Callable[[bool], object]
    ) -> Cancel:
        """B6. The run starts in a timer of its own, so that it cannot end before this returns."""
        part: _Part = outer.owner
        run = self._new_run(script.inside(part.script))
        run.owner.on_end = on_end
        inherit(run, outer, op, self.now)
        outer.id = outer.id or str(next(self.ids))
        run.inside = Enclosing(outer.id, part.labels_of(outer)[op], outer.attempt(op))
        run.outer = outer, op
        self.call_after(CANCELLED, 0, partial(self._start, run))
        return partial(self._cancel_run, run)

    def _abort(self, alarm: Alarm) -> None:
        self.scheduler.abort(alarm.subject, self.now)
        self.act()

    def _cancel_run(self, run: Run) -> None:
        self.scheduler.abort(run, self.now, cancel=True)
        self.act()

    def run_ended(self, run: Run) -> None:
        part: _Part = run.owner
        script = part.script
        if run.phase is Phase.SUSPENDED:
            self.set_alarm(script.pause_for_ns, self._end_suspension, run)
            return
        if part.abort is not None:
            part.abort.cancel()
        run.owner = None
        trace = trace_of(run, part.labels_of(run), script.workload.name)
        self.ended.append((part.index, script, trace))
        if self.schedules:
            self.schedules.after_run()
        if part.on_end is not None:
            part.on_end(run.status == "succeeded")
        elif script.then is not None and (following := self.loops.after(script)):
            self.set_alarm(following.arrival_ns, self._follow, following, AFTER_END)

    def _follow(self, alarm: Alarm) -> None:
        self._start(self._new_run(alarm.subject))

    def _end_suspension(self, alarm: Alarm) -> None:
        run: Run = alarm.subject
        part: _Part = run.owner
        part.resumes += bool(run.stalled)
        if part.script.workload.is_resumed(part.resumes):
            self.scheduler.resume(run, self.now)
        else:
            self.scheduler.abandon(run, self.now)
        self.act()

    # Attempts

    def begin_attempt(self, run: Run, op: int) -> None:
        part: _Part = run.owner
        script, terms = part.ops[op], run.terms[op]
        if part.is_simple and terms.timeout_ns is None and not terms.undo:
            duration_ns = script if type(script) is int else _plain_ns(run, op)
            if duration_ns is not None:
                self.set_alarm(duration_ns, self._finish, (run, op))
                return
        this, slowed = _try_of(run, op), self.slowed.get(run.ports[op].name)
        start_run = partial(self._start_inside, run, op) if this.inner else None
        done = partial(self._end_work, run, op)
        part.performances[op] = Performance(self, this, done, slowed, terms.slots, start_run)

    def _finish(self, alarm: Alarm) -> None:
        attempt: tuple[Run, int] = alarm.subject
        run, op = attempt
        scheduler = self.scheduler
        scheduler.finish(run, op, self.env.now)  # type: ignore[arg-type]
        if scheduler.actions or self.after_input:
            self.act()

    def _end_work(self, run: Run, op: int) -> None:
        part: _Part = run.owner
        work, performance = part.work(op), part.performances.pop(op)
        for effect in () if performance.failed else work.effects:
            part.effects[self.scheduler.request(run, op)] = effect, count(1)
        undo = self.scheduler.work_ended(run, op, self.now, not performance.failed)
        if undo is not None:
            part.effects[undo] = work.undo, count(1)
        if performance.failed:
            self._fail(run, op, performance.this, performance.cancelled)
        elif work.effects:
            self.scheduler.prepare(run, op, self.now)
        else:
            self.scheduler.finish(run, op, self.now, work.pauses)
        self.act()

    def _fail(self, run: Run, op: int, this: Try, cancelled: bool = False) -> None:
        self.scheduler.fail(run, op, self.now, cancelled, this.retryable, this.jitter)

    def _begin_batch(self, group: Group) -> None:
        this = group.handle or _try_of_group(group)
        done = partial(self._end_batch, group)
        group.handle = Performance(self, this, done, self.slowed.get(group.port.name))

    def _end_batch(self, group: Group) -> None:
        """B5: each op's end is an input, and no work begins until the last of them."""
        performance: Performance = group.handle
        group.handle, ops = None, list(group.ops)
        for run, op in ops:
            self.scheduler.work_ended(run, op, self.now, not performance.cancelled)
        actions = self.scheduler.actions
        for run, op in ops:
            before = len(actions)
            if performance.cancelled:
                self._fail(run, op, performance.this, cancelled=True)
            elif (this := _try_of(run, op)).fails:
                self._fail(run, op, this)
            else:
                self.scheduler.finish(run, op, self.now)
            for act, _, issued in actions[before:]:
                if act is Act.ISSUE_BATCH:  # It works for these ops, whoever is cancelled next.
                    issued.handle = _try_of_group(issued)
        self.act()

    def carry_out(self, act: Act, run: Run, subject: Any) -> None:
        if act is Act.ISSUE_BATCH:
            self._begin_batch(subject)
        elif act is Act.CANCEL:
            for op in subject:
                (run.groups[op].handle if op in run.groups else run.owner.performances[op]).cancel()
        elif act is Act.CANCEL_CALL:
            run.owner.performances[subject].cancel()
        elif act is Act.PREPARE:
            self._begin_call(run, subject, "prepare")
        elif act is Act.PREPARED:
            self.call_after(CANCELLED, 0, partial(self._end_preparing, run, subject))
        else:
            super().carry_out(act, run, subject)

    # Effects

    def _end_preparing(self, run: Run, op: int) -> None:
        if run.ledgers[op].closed:
            self._fail(run, op, _try_of(run, op))
        else:
            self.scheduler.finish(run, op, self.now, run.owner.work(op).pauses)
        self.act()

    def begin_commit(self, run: Run, entry: Entry) -> None:
        self._begin_call(run, entry, "commit")

    def begin_compensation(self, run: Run, entry: Entry) -> None:
        self._begin_call(run, entry, "compensate")

    def _begin_call(self, run: Run, entry: Entry, stage: Stage) -> None:
        part: _Part = run.owner
        effect, numbers = part.effects[entry]
        this = effect.call(stage, next(numbers) if stage == "compensate" else 1)
        part.performances[entry] = Performance(self, this, partial(self._end_call, run, entry))

    def _end_call(self, run: Run, entry: Entry) -> None:
        call: Performance = run.owner.performances.pop(entry)
        self.scheduler.called(run, entry, self.now, not call.failed, True, call.this.jitter)
        self.act()
