"""The SimPy back end under the kit: its work and participants end when a step says so."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from issue_sim.backends.simulator import SimpyBackend
from issue_sim.backends.work import Rank
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.steps import Event, OpPlan, RatePlan, Step, UndoPlan
from issue_spec import Trace, limits, machine
from issue_spec.limits import NS_PER_SECOND
from issue_spec.machine import Act, Entry, Group, Phase, Port, Run, Scheduler

# The kit's plans in the spec's terms: ordinals and nanoseconds


def nanoseconds(seconds: int | None) -> int | None:
    return None if seconds is None else seconds * NS_PER_SECOND


def rate_limits(rates: Sequence[RatePlan]) -> tuple[limits.RateLimit, ...]:
    return tuple(
        limits.RateLimit(r.limit, r.per * NS_PER_SECOND, r.unit, r.reserve, r.burst) for r in rates
    )


def undo_policy(plan: UndoPlan) -> limits.UndoPolicy:
    return limits.UndoPolicy(plan.parallel, _retry(plan), nanoseconds(plan.timeout))


def graph_of(listed: Sequence[OpPlan]) -> tuple[list[OpPlan], machine.Graph]:
    """The plans by ordinal, and their graph."""
    by_label = {plan.label: plan for plan in listed}
    plans, deps = machine.canonical_order(
        steps.entries(listed),
        lambda plan: [by_label[dep] for dep in plan.numbered_after],
        lambda plan: plan.label,
    )
    return plans, machine.Graph(deps, [_terms(plan) for plan in plans])


def _retry(plan: OpPlan | UndoPlan) -> limits.RetryPolicy | None:
    backoff_ns = plan.backoff * NS_PER_SECOND
    return limits.RetryPolicy(plan.attempts, backoff_ns) if plan.attempts > 1 else None


def _batch(plan: steps.BatchPlan) -> limits.BatchPolicy:
    cap = (("tokens", plan.max_tokens),) if plan.max_tokens else ()
    return limits.BatchPolicy("batch", plan.size, plan.max_wait * NS_PER_SECOND, max_spend=cap)


def _terms(plan: OpPlan) -> limits.Terms:
    terms = limits.Terms(
        priority=plan.priority,
        slots=1 if plan.computes_slots else plan.slots,
        computes_slots=bool(plan.computes_slots),
        spends=plan.spend is not None,
        timeout_ns=nanoseconds(plan.timeout),
        retry=_retry(plan),
        fan_out=plan.fan_out,
        max_wait_ns=nanoseconds(plan.max_wait),
        batch=_batch(plan.batch) if plan.batch else None,
        after=len(plan.after),
        conditional=plan.when is not None,
        always=plan.always,
        fallback=plan.fallback is not None,
        undo=plan.undo,
    )
    return limits.PLAIN if terms == limits.PLAIN else terms


# What stands in for user code


class Owner:
    """Answers the spec from a run's plans, and holds what waits for a step."""

    def __init__(self, start: steps.Start, ports: dict[str, Port]) -> None:
        self.number = start.run
        self.plans, graph = graph_of(start.ops)
        others = [tuple(ports[name] for name in plan.other_ports) for plan in self.plans]
        self.run = Run(
            graph,
            [ports[plan.port] for plan in self.plans],
            self,
            start.on_fault,
            start.window,
            observed=True,
            key=start.key,
            deadline_ns=nanoseconds(start.deadline),
            undo=undo_policy(start.undo) if start.undo else None,
            other_ports={op: own for op, own in enumerate(others) if own},
        )
        self.labels = machine.Labels(self.run, [plan.label for plan in self.plans].__iter__)
        self.aborted = start.aborted
        self.lengths: dict[int, int | None] = {}  # of the values so far
        self.work: dict[str, Work] = {}
        self.calls: dict[str, tuple[steps.Stage, Entry]] = {}
        self.receipts: set[Entry] = set()

    def spend_of(self, op: int) -> limits.Spend | None:
        spend = self.plans[op].spend
        return spend if isinstance(spend, dict) else None

    def slots_of(self, op: int) -> int | None:
        plan = self.plans[op]
        return None if plan.computes_slots == "raises" else plan.slots

    def is_wanted(self, op: int) -> bool | None:
        when = self.plans[op].when
        return when if isinstance(when, bool) else None

    def list_items(self, fan_out: int) -> int | None:
        count = self.lengths[fan_out] = self.lengths.get(self.run.graph.deps[fan_out][0])
        self.plans += [self.plans[fan_out]] * (count or 0)
        return count

    def gather(self, op: int) -> None:
        if fallback := self.plans[op].fallback:
            ordinal = [plan.label for plan in self.plans].index(fallback)
            self.lengths[op] = self.lengths.get(ordinal)


class Work:
    """An attempt. It gives the spec the inputs that the runtime would for the same steps."""

    def __init__(self, scheduler: Scheduler, owner: Owner, op: int) -> None:
        self.scheduler, self.owner, self.run, self.op = scheduler, owner, owner.run, op
        # The step whose prepares are under way, and the entry that `PrepareNow` waits for.
        self.step: steps.Finish | steps.PrepareNow | None = None
        self.awaited: Entry | None = None
        self.prepare_failed = False

    def take(self, step: steps.Finish | steps.PrepareNow, now: int) -> None:
        scheduler, run, op = self.scheduler, self.run, self.op
        is_preparing, self.step = self.step is not None, step
        for _ in range(step.effects):
            scheduler.request(run, op)
        if isinstance(step, steps.PrepareNow):
            self.awaited = scheduler.request(run, op)
            scheduler.prepare(run, op, now)
            return
        scheduler.work_ended(run, op, now, returned=step.ending == "returns")
        if is_preparing:
            return
        if step.effects and step.ending == "returns":
            scheduler.prepare(run, op, now)
        else:
            self.go_on(now)

    def cancel(self, now: int) -> None:
        if not isinstance(self.step, steps.Finish):
            self.end("returns" if self.owner.plans[self.op].swallows else "raises_abort", now)

    def end(self, ending: steps.Ending, now: int) -> None:
        self.take(steps.Finish(self.owner.number, self.owner.labels[self.op], ending), now)

    def prepare_ended(self, entry: Entry, ok: bool) -> None:
        self.prepare_failed = not ok
        if ok and entry is self.awaited:
            self.awaited = None

    def go_on(self, now: int) -> None:
        """No prepare is under way any more."""
        run, op, step = self.run, self.op, self.step
        if not isinstance(step, steps.Finish):
            self.step = None
            if step and self.awaited and not step.catches:
                self.end("fails" if self.prepare_failed else "raises_abort", now)
        elif run.has_timed_out(op) or (step.ending == "returns" and self.prepare_failed):
            self.scheduler.fail(run, op, now)
        elif step.ending == "returns":
            self.owner.lengths[op] = self.owner.plans[op].items
            self.scheduler.finish(run, op, now, step.pauses)
        else:
            by_stop, retryable = step.ending == "raises_abort", step.ending != "fails_for_good"
            self.scheduler.fail(run, op, now, by_stop, retryable)


class SimulatorBackend(SimpyBackend):
    """Our SimPy back end."""

    def __init__(self) -> None:
        super().__init__()
        self.ports: dict[str, Port] = {}
        self.owners: dict[int, Owner] = {}
        # The groups at work, each with the ops that it issued with.
        self.batches: dict[Group, list[tuple[Run, int]]] = {}
        self.observed: list[Event] = []
        self.traces: dict[int, Trace] = {}

    def take(self, step: Step) -> list[Event]:
        self.observed = []
        delay_ns = step.seconds * NS_PER_SECOND if isinstance(step, steps.Advance) else 0
        until = self.now + delay_ns
        self._next_input(partial(self._apply, step), delay_ns)
        while self.env.peek() <= until:
            self.env.step()
        return self.observed

    def close(self) -> None:
        """Nothing here outlives its last reference."""

    def _next_input(self, give: Callable[[int], None], delay_ns: int = 0) -> None:
        """Have an input given in an event of its own, ahead of the timers of its instant."""

        def handle() -> None:
            give(self.now)
            self.act()

        self.call_after(Rank.CANCELLED, delay_ns, handle)

    # Steps

    def _apply(self, step: Step, now: int) -> None:
        scheduler = self.scheduler
        match step:
            case steps.AddPort(name, slots, rates, per_key, max_pending):
                self.ports[name] = Port(
                    slots, name, rate_limits(rates), per_key=per_key, max_pending=max_pending
                )
            case steps.Resize():
                scheduler.resize(self.ports[step.port], step.slots, now)
            case steps.SetRates():
                scheduler.set_rates(self.ports[step.port], rate_limits(step.rates), now)
            case steps.SetHeadroom():
                scheduler.set_headroom(self.ports[step.port], step.amount, step.unit, now)
            case steps.Hold():
                scheduler.hold(self.ports[step.port], step.seconds * NS_PER_SECOND, now)
            case steps.Start():
                self._start(step, now)
            case steps.Finish() | steps.PrepareNow():
                self.owners[step.run].work[step.op].take(step, now)
            case steps.FinishBatch():
                self._finish_batch(list(self.batches)[step.nth], step, now)
            case steps.Correct():
                work = self.owners[step.run].work[step.op]
                scheduler.spent(work.run, work.op, step.spend, now)
            case steps.Answer():
                self._answer(self.owners[step.run], step.key, step.ok, now)
            case steps.Abort() if step.run not in self.traces:
                owner = self.owners[step.run]
                owner.aborted = True
                if owner.run.phase is not Phase.SUSPENDED:
                    scheduler.abort(owner.run, now)
            case steps.Resume():
                owner = self.owners[step.run]
                owner.aborted = owner.aborted and not step.new_signal
                if owner.aborted:
                    scheduler.abort(owner.run, now)
                scheduler.resume(owner.run, now)
            case steps.Abandon():
                scheduler.abandon(self.owners[step.run].run, now)

    def _start(self, start: steps.Start, now: int) -> None:
        owner = self.owners[start.run] = Owner(start, self.ports)
        if start.inside:
            number, label = start.inside
            outer = self.owners[number].work[label]
            machine.inherit(owner.run, outer.run, outer.op, now)
            outer.run.id = str(number)
            owner.run.inside = limits.Enclosing(outer.run.id, label, outer.run.attempt(outer.op))
        if start.aborted:
            self.scheduler.abort(owner.run, now)
        self.scheduler.start(owner.run, now)

    def _finish_batch(self, group: Group, step: steps.FinishBatch, now: int) -> None:
        ops = self.batches.pop(group)
        if step.spend:
            self.scheduler.spent(*next(iter(group.ops)), step.spend, now)
        for run, op in self.scheduler.end_group(group, now, returned=step.ending == "returns"):
            for act, _, issued in self.scheduler.actions:
                if act is Act.ISSUE_BATCH:  # This op's end may cancel some of its ops.
                    self.batches.setdefault(issued, list(issued.ops))
            if step.ending == "returns" and ops.index((run, op)) not in step.failing:
                run.owner.lengths[op] = 0
                self.scheduler.finish(run, op, now)
            else:
                self.scheduler.fail(run, op, now, retryable=step.ending != "fails_for_good")

    def _answer(self, owner: Owner, key: str, ok: bool, now: int) -> None:
        stage, entry = owner.calls.pop(key)
        if stage == "commit" and ok:
            owner.receipts.add(entry)
        if stage == "prepare":
            owner.work[owner.labels[entry.op]].prepare_ended(entry, ok)
        self.scheduler.called(owner.run, entry, now, ok)

    # Actions

    def _record(self, run: int, kind: str, name: str = "", detail: tuple[str, ...] = ()) -> None:
        self.observed.append(Event(run, kind, name, self.now // NS_PER_SECOND, detail))

    def act(self) -> None:
        for act, run, op in self.scheduler.actions:
            if act is Act.SETTLED:
                labels, cause = run.owner.labels, run.reasons.get(op, ())
                detail = (*cause[:1], *[labels[one] for one in cause[1:] if one is not None])
                self._record(run.owner.number, run.states[op].name.lower(), labels[op], detail)
        super().act()

    def begin_attempt(self, run: Run, op: int) -> None:
        owner: Owner = run.owner
        owner.work[owner.labels[op]] = Work(self.scheduler, owner, op)
        self._record(owner.number, "issued", owner.labels[op])

    def _call(self, owner: Owner, stage: steps.Stage, entry: Entry) -> None:
        key = owner.labels.key(entry)
        owner.calls[key] = stage, entry
        self._record(owner.number, stage, key, ("receipt",) if entry in owner.receipts else ())

    def carry_out(self, act: Act, run: Run, subject: Any) -> None:
        owner: Owner = run.owner
        if act is Act.ISSUE_BATCH:
            ops = self.batches.setdefault(subject, list(subject.ops))
            self._record(steps.NO_RUN, "batch", str(len(ops)))
        elif act is Act.PREPARE:
            self._call(owner, "prepare", subject)
        elif act in (Act.COMMIT, Act.COMPENSATE):
            self._call(owner, "commit" if act is Act.COMMIT else "compensate", subject)
        elif act is Act.PREPARED:
            self._next_input(owner.work[owner.labels[subject]].go_on)
        elif act is Act.CANCEL:
            for op in subject:
                self._cancel(owner, op)
        elif act is Act.CANCEL_CALL:
            self._next_input(partial(self._answer, owner, owner.labels.key(subject), False))
        else:
            super().carry_out(act, run, subject)

    def _cancel(self, owner: Owner, op: int) -> None:
        if (group := owner.run.group_of(op)) is None:
            self._next_input(owner.work[owner.labels[op]].cancel)
        elif self.batches.pop(group, None):
            self._next_input(partial(self._end_cancelled_batch, group))

    def _end_cancelled_batch(self, group: Group, now: int) -> None:
        for run, op in self.scheduler.end_group(group, now, returned=False):
            self.scheduler.fail(run, op, now, by_stop=True)

    def run_ended(self, run: Run) -> None:
        owner: Owner = run.owner
        failed = [failure.op for failure in run.ranked_failures()]
        if run.phase is Phase.ENDED:
            self.traces[owner.number] = machine.trace_of(run, owner.labels)
        else:
            several = run.pausers if len(run.pausers) > 1 else []
            failed = sorted(several, key=run.rank) + sorted(run.stalled, key=run.rank)
        self._record(owner.number, run.status, detail=tuple(owner.labels[op] for op in failed))
