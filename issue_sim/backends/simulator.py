"""Plays a script with the spec on SimPy's clock: inputs and actions become events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, Final, NamedTuple

import simpy
from mypy_extensions import mypyc_attr
from simpy.core import EmptySchedule

from issue_sim.backends import NEVER, collected_rarely
from issue_sim.backends.work import Cancel, Rank, ScriptedPorts, Sizes, TimedWork, batch_try
from issue_sim.errors import InputError, quoted_list
from issue_sim.model.schema import Stage
from issue_sim.model.script import Effect, Loops, RunScript, Script, Try, Work, Workload, as_work
from issue_spec import Trace
from issue_spec.limits import Enclosing, OnFault, Spend
from issue_spec.machine import (
    Act,
    Entry,
    Graph,
    Group,
    Labels,
    Phase,
    Port,
    Run,
    Scheduler,
    Timer,
    TimerKind,
    inherit,
    trace_of,
)

_NEWS: Final = (Act.SET_TIMER, Act.SETTLED, Act.EFFECT, Act.QUEUED, Act.EXPIRED)


@mypyc_attr(native_class=False)  # Its base class is not compiled.
class Alarm(simpy.Event):
    """A timeout with one callback, which finds what it is about in `subject`.

    It is the one kind of SimPy event that we use, since a process would schedule its timeout a step
    late, and so reorder ties.
    """

    __slots__ = ("callbacks", "env", "subject")

    callbacks: list[Any]
    subject: Any
    _ok = True
    _value = None

    __init__ = object.__init__  # Its maker fills it in, which is far quicker when compiled.

    def cancel(self) -> None:
        """Let it go off with no effect."""
        self.callbacks = []
        self.subject = None


@mypyc_attr(allow_interpreted_subclasses=True)
class SimpyBackend(ABC):
    """Carries out the spec's actions. A subclass says how long work takes and how it ends.

    After giving `scheduler` an input, call `act`.
    """

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self._schedule: Any = self.env.schedule
        self.ahead_ns = 0  # An arrival needs no event, so it may be this far past SimPy's clock.
        self.scheduler = Scheduler(now=0)

    @property
    def now(self) -> int:
        """The virtual time in nanoseconds. It stays an integer because every delay is one."""
        return self.env.now + self.ahead_ns  # type: ignore[return-value]

    def act(self) -> None:
        """Carry out the actions of the last input, in order."""
        actions = self.scheduler.actions
        if not actions:
            return
        for act, _, subject in actions:  # I7: timers are set before any work begins.
            if act is Act.SET_TIMER:
                timer: Timer = subject
                rank = Rank.AUTOSCALE if timer.kind is TimerKind.AUTOSCALE else Rank.REST
                delay_ns = timer.due - self.scheduler.now
                timer.handle = self.set_alarm(delay_ns, self._fire, timer, rank)
        for act, run, subject in actions:
            if act is Act.ISSUE:
                self.begin_attempt(run, subject)
            elif act is Act.END:
                self.run_ended(run)
            elif act is Act.CLEAR_TIMER:
                subject.handle.cancel()
            elif act not in _NEWS:
                self.carry_out(act, run, subject)
        actions.clear()

    def set_alarm(
        self, delay_ns: int, callback: Callable[[Any], object], subject: Any, rank: int = Rank.REST
    ) -> Alarm:
        """Like a `simpy.Timeout`, but with a `rank` among the events of its instant."""
        alarm: Alarm = Alarm()
        alarm.env = self.env
        alarm.callbacks = [callback]
        alarm.subject = subject
        self._schedule(alarm, rank, self.ahead_ns + delay_ns)
        return alarm

    def call_after(self, rank: int, delay_ns: int, call: Callable[[], object]) -> Cancel:
        """Set a timer, and return what cancels it."""
        return self.set_alarm(delay_ns, lambda _: call(), None, rank).cancel

    def _fire(self, alarm: Alarm) -> None:
        timer: Timer = alarm.subject
        timer.handle = None
        self.scheduler.fire(timer, self.now)
        self.act()

    # None of these three may give an input itself: that would be in the midst of another.

    @abstractmethod
    def begin_attempt(self, run: Run, op: int) -> None:
        """Arrange for the work to end."""

    @abstractmethod
    def run_ended(self, run: Run) -> None:
        """The run has ended, or is suspended."""

    def carry_out(self, act: Act, run: Run, subject: Any) -> None:
        """Any other action. One that a subclass does not handle must not pass unnoticed."""
        raise NotImplementedError(f"the simulator cannot carry out {act.name}")


class Playing(NamedTuple):
    """Each run's script and trace in order of starting, and the sizes of ports that autoscale."""

    runs: list[tuple[RunScript, Trace]]
    sizes: Mapping[str, Sizes]


def play(script: Script) -> list[Trace]:
    """The trace of each run, in order of starting."""
    return [trace for _, trace in play_runs(script).runs]


def play_runs(script: Script) -> Playing:
    """Like `play`, but also gives each run's script and the sizes of ports that autoscale."""
    simulator, runs = Simulator(script), {}
    with collected_rarely(NEVER):  # Every run is kept, so walking them would find nothing.
        while (ended := simulator.next_end()) is not None:
            runs[ended.index] = ended.script, ended.trace()
    return Playing([runs[index] for index in range(len(runs))], simulator.ports.sizes)


class ScriptedRun:
    """The owner of one run, which answers the spec from the script in place of the user's values.

    `index` is the run's place in the order of starting.
    """

    def __init__(self, index: int, script: RunScript, run: Run) -> None:
        self.index = index
        self.script = script
        self.run = run
        self.ops: Any = script.ops
        is_cut_short = run.deadline_ns is not None or run.on_fault == "cancel"
        self.may_cancel = is_cut_short or not run.graph.plain or script.outer is not None
        self.resumes = 0
        self.call_off_abort: Cancel | None = None
        self.on_end: Callable[[bool], object] | None = None
        # What each entry does, and the numbers of the calls to compensate it.
        self.effects: dict[Entry, tuple[Effect, Iterator[int]]] = {}
        # The `TimedWork` of each attempt and call or, if it only takes time, its `Alarm`.
        self.under_way: dict[int | Entry, Any] = {}
        self._labels: Labels | None = None

    @property
    def labels(self) -> Labels:
        if self._labels is None:
            self._labels = Labels(self.run, self.script.workload.labels.__iter__)
        return self._labels

    def trace(self) -> Trace:
        return trace_of(self.run, self.labels, self.script.workload.name)

    def work(self, op: int) -> Work:
        return as_work(self.ops[op])  # A fan-out is never issued.

    def spend_of(self, op: int) -> Spend:
        return self.work(op).spend or {}

    def slots_of(self, op: int) -> int:
        return self.work(op).slots

    def is_wanted(self, op: int) -> bool:
        return self.work(op).wanted

    def list_items(self, fan_out: int) -> int:
        children = self.ops[fan_out]
        if self.ops is self.script.ops:  # Other runs may share that list.
            self.ops = list(self.ops)
        self.ops += children
        return len(children)

    def gather(self, op: int) -> None:
        """Modelled work has no values."""


def _try_of_group(group: Group) -> Try:
    return batch_try([_try_of(run, op) for run, op in group.ops])


def _try_of(run: Run, op: int) -> Try:
    owner: ScriptedRun = run.owner
    return owner.work(op).try_number(run.attempt(op))


def _plain_ns(run: Run, op: int, work: Work) -> int | None:
    """The attempt's duration, if all it does is return."""
    if work.effects or work.pauses or work.spent:
        return None
    this = work.tries[0] if run.attempt(op) == 1 else _try_of(run, op)
    return None if this.fails or this.inner is not None else this.duration_ns


class _Layout:
    """A workload on one simulator's ports. Compiled, its fields are far quicker to read."""

    def __init__(self, workload: Workload, ports: dict[str, Port]) -> None:
        self.workload = workload
        self.graph: Graph = workload.graph
        self.ports = [ports[name] for name in workload.ports]
        others = workload.other_ports.items()
        self.other_ports = {op: tuple([ports[name] for name in own]) for op, own in others} or None
        self.on_fault: OnFault = workload.on_fault
        self.window = workload.window
        self.deadline_ns = workload.deadline_ns
        self.undo = workload.undo

    def new_run(self, key: str | None) -> Run:
        return Run(
            self.graph,
            self.ports,
            None,
            self.on_fault,
            self.window,
            key=key,
            deadline_ns=self.deadline_ns,
            undo=self.undo,
            other_ports=self.other_ports,
        )


class _PlainEnd:
    """The end of work that only takes time. Most events are of this kind, so they are reused."""

    owner: ScriptedRun

    def __init__(self, env: simpy.Environment) -> None:
        self.alarm = alarm = Alarm()
        self.op = self.due = 0
        alarm.env, alarm.subject = env, self


class Simulator(SimpyBackend):
    """One playing of a script, which goes on each time that `next_end` is called."""

    def __init__(self, script: Script) -> None:
        super().__init__()
        self.ports = ScriptedPorts(script, self, self._resize)
        self._step: Any = self.env.step
        self._peek: Any = self.env.peek
        self._event_ns = 0  # SimPy's time while arrivals remain. Asking it for that is slow.
        self._arrivals: Any = iter(script.runs)
        self._loops = Loops()
        self._started = 0
        self._ids = count(1)
        self._ended: list[ScriptedRun] = []
        self._layouts: dict[int, _Layout] = {}  # by the id of a workload
        self._layout: _Layout | None = None  # the last one used
        self._on_finish: list[Any] = [self._finish]
        self._spare_ends: list[_PlainEnd] = []
        self._next_arrival: RunScript | None = next(self._arrivals, None)

    def next_end(self) -> ScriptedRun | None:
        """Play on to a run that has ended and has not been returned yet, if there is one."""
        ended = self._ended
        try:
            while not ended:
                self._advance()
        except EmptySchedule:
            if stuck := [name for name, port in self.ports.by_name.items() if port.pending]:
                cause = "some runs never end: their ops wait for each other at"
                raise InputError(f"{cause} {quoted_list(stuck)}") from None
            return None
        return ended.pop()

    def _advance(self) -> None:
        """An arrival that comes before SimPy's next event needs no event of its own."""
        if (script := self._next_arrival) is not None:
            arrival_ns, due_ns = script.arrival_ns, self._peek()  # With no event, a float: inf.
            if not isinstance(due_ns, int) or arrival_ns < due_ns:
                self.ahead_ns = arrival_ns - self._event_ns
                self._arrive(script)
                return
            self._event_ns = due_ns
            if arrival_ns == self._event_ns:  # Their ranks must decide.
                self._next_arrival = None
                self.call_after(Rank.ARRIVAL, arrival_ns - self.now, partial(self._arrive, script))
        self.ahead_ns = 0
        self._step()

    def _resize(self, port: Port, slots: int) -> None:
        self.scheduler.resize(port, slots, self.now)
        self.act()

    # Runs

    def _arrive(self, script: RunScript) -> None:
        self._start(self._new_run(script), script.arrival_ns)
        self._next_arrival = next(self._arrivals, None)

    def _new_run(self, script: RunScript) -> ScriptedRun:
        workload, layout = script.workload, self._layout
        if layout is None or layout.workload is not workload:
            if id(workload) not in self._layouts:
                self._layouts[id(workload)] = _Layout(workload, self.ports.by_name)
            self._layout = layout = self._layouts[id(workload)]
        owner = ScriptedRun(self._started, script, layout.new_run(script.key))
        owner.run.owner = owner
        self._started += 1
        return owner

    def _start(self, owner: ScriptedRun, now: int) -> None:
        self.ports.before_run()
        if (abort_at_ns := owner.script.abort_at_ns) is not None:
            abort = partial(self._abort, owner.run)
            owner.call_off_abort = self.call_after(Rank.ABORT, abort_at_ns, abort)
        self.scheduler.start(owner.run, now)
        self.act()

    def _start_inside(
        self, outer: ScriptedRun, op: int, script: RunScript, on_end: Callable[[bool], object]
    ) -> Cancel:
        """B6. The run starts in a timer of its own, so that it cannot end before this returns."""
        owner = self._new_run(script.inside(outer.script))
        run, owner.on_end = owner.run, on_end
        inherit(run, outer.run, op, self.now)
        outer.run.id = outer_id = outer.run.id or str(next(self._ids))
        run.inside = Enclosing(outer_id, outer.labels[op], outer.run.attempt(op))
        run.outer = outer.run, op
        self.call_after(Rank.CANCELLED, 0, partial(self._start, owner, self.now))
        return partial(self._abort, run, cancel=True)

    def _abort(self, run: Run, cancel: bool = False) -> None:
        self.scheduler.abort(run, self.now, cancel=cancel)
        self.act()

    def run_ended(self, run: Run) -> None:
        owner: ScriptedRun = run.owner
        script = owner.script
        if run.phase is Phase.SUSPENDED:
            self.call_after(Rank.REST, script.pause_for_ns, partial(self._end_suspension, owner))
            return
        if owner.call_off_abort is not None:
            owner.call_off_abort()
        run.owner = None
        self._ended.append(owner)
        self.ports.after_run()
        if (on_end := owner.on_end) is not None:
            owner.on_end = None
            on_end(run.status == "succeeded")
        elif script.then is not None and (following := self._loops.after(script)):
            self.call_after(Rank.AFTER_END, following.arrival_ns, partial(self._follow, following))

    def _follow(self, script: RunScript) -> None:
        self._start(self._new_run(script), self.now)

    def _end_suspension(self, owner: ScriptedRun) -> None:
        run = owner.run
        owner.resumes += bool(run.stalled)
        if owner.script.workload.is_resumed(owner.resumes):
            self.scheduler.resume(run, self.now)
        else:
            self.scheduler.abandon(run, self.now)
        self.act()

    # Attempts

    def begin_attempt(self, run: Run, op: int) -> None:
        owner: ScriptedRun = run.owner
        script = owner.ops[op]
        duration_ns: int | None = script if type(script) is int else _plain_ns(run, op, script)
        is_slowed = bool(self.ports.slowed) and run.ports[op].name in self.ports.slowed
        if duration_ns is None or is_slowed or (not run.plain and run.terms[op].undo):
            self._begin_work(owner, op)
            return
        end = self._spare_ends.pop() if self._spare_ends else _PlainEnd(self.env)
        end.owner, end.op, end.due = owner, op, self.scheduler.now + duration_ns
        end.alarm.callbacks = self._on_finish
        self._schedule(end.alarm, Rank.REST, self.ahead_ns + duration_ns)
        if owner.may_cancel:
            owner.under_way[op] = end.alarm

    def _finish(self, alarm: Alarm) -> None:
        end: _PlainEnd = alarm.subject
        if end.owner.may_cancel:
            del end.owner.under_way[end.op]
        self._spare_ends.append(end)
        self.scheduler.finish(end.owner.run, end.op, end.due)
        self.act()

    def _begin_work(self, owner: ScriptedRun, op: int) -> None:
        run = owner.run
        this, slowed = _try_of(run, op), self.ports.slowed.get(run.ports[op].name)
        start_run = partial(self._start_inside, owner, op) if this.inner else None
        done = partial(self._end_work, owner, op)
        owner.under_way[op] = TimedWork(self, this, done, slowed, run.slots[op], start_run)

    def _cancel_work(self, run: Run, op: int) -> None:
        if (group := run.group_of(op)) is not None:
            group.handle.cancel()
            return
        owner: ScriptedRun = run.owner
        if isinstance(alarm := owner.under_way[op], Alarm):  # It does not end so plainly after all.
            alarm.cancel()
            self._begin_work(owner, op)
        owner.under_way[op].cancel()

    def _end_work(self, owner: ScriptedRun, op: int) -> None:
        run, work, now = owner.run, owner.work(op), self.now
        timed: TimedWork = owner.under_way.pop(op)
        if work.spent and not timed.failed:
            self.scheduler.spent(run, op, work.spent, now)
            self.act()
        for effect in () if timed.failed else work.effects:
            owner.effects[self.scheduler.request(run, op)] = effect, count(1)
        undo = self.scheduler.work_ended(run, op, now, not timed.failed)
        if undo is not None:
            owner.effects[undo] = work.undo, count(1)
        if timed.failed:
            self._fail(run, op, timed.this, timed.cancelled)
        elif work.effects:
            self.scheduler.prepare(run, op, now)
        else:
            self.scheduler.finish(run, op, now, work.pauses)
        self.act()

    def _fail(self, run: Run, op: int, this: Try, cancelled: bool = False) -> None:
        self.scheduler.fail(run, op, self.now, cancelled, this.retryable, this.jitter)

    def _begin_batch(self, group: Group) -> None:
        this = group.handle or _try_of_group(group)
        done = partial(self._end_batch, group)
        group.handle = TimedWork(self, this, done, self.ports.slowed.get(group.port.name))

    def _end_batch(self, group: Group) -> None:
        """B5: each op's end is an input, and no work begins until the last of them."""
        timed: TimedWork = group.handle
        group.handle = None
        ops = self.scheduler.end_group(group, self.now, not timed.cancelled)
        actions = self.scheduler.actions
        for run, op in ops:
            before = len(actions)
            if timed.cancelled:
                self._fail(run, op, timed.this, cancelled=True)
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
                self._cancel_work(run, op)
        elif act is Act.CANCEL_CALL:
            run.owner.under_way[subject].cancel()
        elif act is Act.PREPARE:
            self._begin_call(run, subject, "prepare")
        elif act is Act.COMMIT or act is Act.COMPENSATE:
            self._begin_call(run, subject, "commit" if act is Act.COMMIT else "compensate")
        elif act is Act.PREPARED:
            self.call_after(Rank.CANCELLED, 0, partial(self._end_preparing, run, subject))
        else:
            super().carry_out(act, run, subject)

    # Effects

    def _end_preparing(self, run: Run, op: int) -> None:
        if run.ledgers[op].closed:
            self._fail(run, op, _try_of(run, op))
        else:
            self.scheduler.finish(run, op, self.now, run.owner.work(op).pauses)
        self.act()

    def _begin_call(self, run: Run, entry: Entry, stage: Stage) -> None:
        owner: ScriptedRun = run.owner
        effect, numbers = owner.effects[entry]
        this = effect.call(stage, next(numbers) if stage == "compensate" else 1)
        owner.under_way[entry] = TimedWork(self, this, partial(self._end_call, run, entry))

    def _end_call(self, run: Run, entry: Entry) -> None:
        call: TimedWork = run.owner.under_way.pop(entry)
        self.scheduler.called(run, entry, self.now, not call.failed, True, call.this.jitter)
        self.act()
