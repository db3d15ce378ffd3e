"""The SimPy back end under the kit: its work and participants end when a step says so."""

from dataclasses import dataclass

from issue_sim.backends.simpy_backend import Alarm, SimpyBackend
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.steps import Event, Step
from issue_sim.conformance.translation import graph_of, rate_limits
from issue_spec import Trace
from issue_spec.limits import NS_PER_SECOND, Spend
from issue_spec.machine import Act, Entry, Labels, Phase, Port, Run, check_invariants, trace_of
from issue_spec.trace import Ending


@dataclass(eq=False)
class _Work:
    """An attempt. `last_step` tells what its prepares are for, and so what follows them."""

    run: Run
    op: int
    last_step: steps.Finish | steps.PrepareNow | None = None
    wanted: Entry | None = None
    preparing: bool = False
    prepare_failed: bool = False
    timed_out: bool = False
    failed: bool = False


class _Owner:
    """Answers the spec from a run's plans, and holds what waits for a step."""

    def __init__(self, start: steps.Start, ports: dict[str, Port]) -> None:
        self.number = start.run
        self.plans, graph = graph_of(start.ops)
        used = [ports[plan.port] for plan in self.plans]
        self.run = Run(graph, used, self, start.on_fault, start.window, observed=True)
        self.labels = Labels(self.run, [plan.label for plan in self.plans].__iter__)
        self.aborted = start.aborted
        self.work: dict[str, _Work] = {}
        self.calls: dict[str, Entry] = {}
        self.receipts: set[Entry] = set()

    def spend_of(self, op: int) -> Spend | None:
        spend = self.plans[op].spend
        return spend if isinstance(spend, dict) else None

    def list_items(self, fan_out: int) -> int | None:
        source = self.run.graph.deps[fan_out][0]
        children = self.run.children.get(source)
        count = self.plans[source].items if children is None else len(children)
        self.plans += [self.plans[fan_out]] * (count or 0)
        return count

    def gather(self, fan_out: int) -> None:
        """Only the number of a fan-out's values matters here."""


class SimulatorBackend(SimpyBackend):
    """Our SimPy back end. It also checks the spec's invariants after each step."""

    def __init__(self) -> None:
        super().__init__()
        self.ports: dict[str, Port] = {}
        self.owners: dict[int, _Owner] = {}
        self.seen: list[Event] = []
        self.traces: dict[int, Trace] = {}

    def take(self, step: Step) -> list[Event]:
        self.seen = []
        until = self.now
        match step:
            case steps.AddPort():
                self.ports[step.port] = Port(step.slots, step.port, rate_limits(step.rates))
            case steps.Resize():
                self.scheduler.resize(self.ports[step.port], step.slots, self.now)
            case steps.Hold():
                self.scheduler.hold(self.ports[step.port], step.seconds * NS_PER_SECOND, self.now)
            case steps.Advance():
                until += step.seconds * NS_PER_SECOND
                Alarm(self.env, until - self.now, lambda alarm: None, None)
            case steps.Start():
                owner = self.owners[step.run] = _Owner(step, self.ports)
                self.scheduler.start(owner.run, self.now, owner.aborted)
            case steps.Together():
                raise ValueError(f"{step} is for a back end that has `take_together`")
            case _:
                self._tell(self.owners[step.run], step)
        self.act()
        while self.env.peek() <= until:
            self.env.step()
        check_invariants(owner.run for owner in self.owners.values())
        self.owners = {key: owner for key, owner in self.owners.items() if key not in self.traces}
        return self.seen

    def close(self) -> None:
        """Nothing here outlives its last reference."""

    def _tell(self, owner: _Owner, step: Step) -> None:
        run, scheduler, now = owner.run, self.scheduler, self.now
        match step:
            case steps.Finish() | steps.PrepareNow():
                self._work_on(owner.work[step.op], step)
            case steps.Correct():
                scheduler.spent(run, owner.work[step.op].op, step.spend, now)
            case steps.Answer():
                self._answer(owner, owner.calls.pop(step.key), step.ok)
            case steps.Abort():
                owner.aborted = True
                if run.phase is not Phase.SUSPENDED:
                    scheduler.abort(run, now)
            case steps.Resume():
                owner.aborted = owner.aborted and not step.new_signal
                scheduler.resume(run, now, owner.aborted)
            case steps.Abandon():
                scheduler.abandon(run, now)

    def _see(self, run: Run, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        self.seen.append(Event(run.owner.number, kind, name, self.now // NS_PER_SECOND, detail))

    def act(self) -> None:
        for act, run, op in self.scheduler.actions:
            if act is Act.SETTLED:
                labels, cause = run.owner.labels, run.reasons.get(op, ())
                detail = (*cause[:1], *[labels[one] for one in cause[1:] if one is not None])
                self._see(run, run.states[op].name.lower(), labels[op], detail)
        super().act()

    def run_ended(self, run: Run) -> None:
        owner: _Owner = run.owner
        failed = tuple(owner.labels[failure.op] for failure in run.ranked_failures())
        self._see(run, run.status, detail=failed)
        if run.phase is Phase.ENDED:
            self.traces[owner.number] = trace_of(run, owner.labels)

    # Work

    def begin_attempt(self, run: Run, op: int) -> None:
        label = run.owner.labels[op]
        work = run.owner.work[label] = _Work(run, op)
        self._see(run, "issued", label)
        if (deadline := run.deadline(op)) is not None:
            Alarm(self.env, deadline - self.now, self._time_out, work)

    def _work_on(self, work: _Work, step: steps.Finish | steps.PrepareNow) -> None:
        work.last_step = step
        for _ in range(step.effects):
            self.scheduler.request(work.run, work.op)
        if isinstance(step, steps.PrepareNow):
            work.wanted = self.scheduler.request(work.run, work.op)
        elif step.ending != "returns":
            ending: Ending = "aborted" if step.ending == "raises_abort" else "failed"
            self._fail(work, ending, retryable=step.ending == "fails")
            return
        self._go_on(work)

    def _go_on(self, work: _Work) -> None:
        """Prepare the next request or, if there is none, do what the prepares came before."""
        run, step = work.run, work.last_step
        if work.timed_out:
            self._fail(work, "timed_out")
        elif entry := self.scheduler.next_prepare(run, work.op, self.now):
            work.preparing = True
            self._call(run, entry, "prepare")
        elif isinstance(step, steps.PrepareNow):
            if work.wanted is not None and not step.catches:
                self._fail(work, "failed" if work.prepare_failed else "aborted")
        elif work.prepare_failed:
            self._fail(work, "failed")
        else:
            self.scheduler.finish(run, work.op, self.now, step is not None and step.pauses)

    def _fail(self, work: _Work, ending: Ending, retryable: bool = True) -> None:
        work.failed = True
        self.scheduler.fail(work.run, work.op, self.now, ending, retryable)

    def _time_out(self, alarm: Alarm) -> None:
        work: _Work = alarm.subject
        if not work.failed and not isinstance(work.last_step, steps.Finish):
            work.timed_out = True
            if not work.preparing:
                self._fail(work, "timed_out")
                self.act()

    # Participants

    def begin_commit(self, run: Run, entry: Entry) -> None:
        self._call(run, entry, "commit")

    def begin_compensation(self, run: Run, entry: Entry) -> None:
        self._call(run, entry, "compensate")

    def _call(self, run: Run, entry: Entry, stage: steps.Stage) -> None:
        key = run.owner.labels.key(entry)
        run.owner.calls[key] = entry
        self._see(run, stage, key, ("receipt",) if entry in run.owner.receipts else ())

    def _answer(self, owner: _Owner, entry: Entry, ok: bool) -> None:
        stage = entry.stage
        if stage == "commit" and ok:
            owner.receipts.add(entry)
        self.scheduler.called(owner.run, entry, self.now, ok)
        if stage == "prepare":
            work = owner.work[owner.labels[entry.op]]
            work.preparing, work.prepare_failed = False, not ok
            if ok and entry is work.wanted:
                work.wanted = None
            self._go_on(work)
