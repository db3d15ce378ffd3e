"""One case: the judge and the back ends take each step, and their events are compared."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from graphlib import CycleError, TopologicalSorter
from math import ceil
from typing import Any, Protocol, Self

from issue_sim.conformance.async_backend import AsyncBackend
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.judge import Judge, SafetyJudge
from issue_sim.conformance.reference.run import Run
from issue_sim.conformance.reference.steps import ANY_ORDER, OPEN, Event, OpPlan, Rules, Step


class Backend(Protocol):
    """A scheduler under test, with work and participants that wait for the kit's steps.

    Under `Rules.SAFETY`, one that also has `take_together(finishes)` is given work that ends in
    the same tick.
    """

    def take(self, step: Step) -> Iterable[Event]:
        """Carry out the step, let everything happen that then can, and return the events."""

    def close(self) -> None:
        """Release what is held. It is called once, in the middle of a case if that diverged."""


class Divergence(AssertionError):
    """A back end broke `rule`. The message lists the steps that led there."""

    def __init__(self, *message: object, rule: str = "") -> None:
        super().__init__(*message)
        self.rule = rule


class Impossible(ValueError):
    """The step cannot come next, and has changed nothing."""


class Lockstep:
    """One case. As a context manager it makes the back ends, and closes them.

    Without `rules`, an `AsyncBackend` is held to `Rules.SAFETY`, and any other to `Rules.ALL`.
    """

    def __init__(self, *backends: Callable[[], Backend], rules: Rules | None = None) -> None:
        self.makers = backends
        self.backends: list[Backend] = []
        self.transcript: list[tuple[Step, list[Event]]] = []
        self.step_failed = False
        # Only a failure that is new is worth confirming in real time.
        self.confirms = True
        with ExitStack() as stack:
            for make in backends:
                self.backends.append(make())
                stack.callback(self.backends[-1].close)
            self.rules, self.judge = _rules_and_judge(self.backends, rules)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def reached(self) -> Counter[str]:
        """How often the case met each rare situation, such as "tie" or "double pause"."""
        return Counter({name: count for (_, name), count in self.judge.world.reached.items()})

    def take(self, step: Step) -> list[Event]:
        """Give everyone the step, and return the events that it led to. Raises `Divergence`."""
        try:
            _check_step(self.judge, step)
        except Impossible as reason:
            raise Impossible(f"{step} cannot come next: {reason}") from None
        events = self._comparable(self.judge.take(step))
        self.transcript.append((step, events))
        self.step_failed = True
        for backend in self.backends:
            observed = self._observe(backend, step)
            if isinstance(self.judge, SafetyJudge):
                self._check_safety(self.judge, backend, observed)
            elif observed != events:
                self._compare(backend, events, self._comparable(observed))
        self.step_failed = False
        return events

    def finish(self) -> None:
        """Bring every run to its end, and then show that no slot has leaked, by using them all."""
        self.end_runs()
        ops = [
            OpPlan(f"{name}.{slot + 1}", name)
            for name, port in self.judge.ports.items()
            for slot in range(port.slots or 0)
        ]
        if ops:
            self.take(steps.Start(max(self.judge.runs, default=-1) + 1, tuple(ops)))
        while self.judge.world.timers:
            self.take(_to_next_timer(self.judge))
        self.end_runs()

    def end_runs(self) -> None:
        """Let all work and all calls succeed, until every run has ended."""
        while self.judge.live() or self.judge.at_work():
            self.take(next(_ways_on(self.judge)))

    def steps_so_far(self) -> str:
        """Each as code, with its events."""
        shown = "what was seen" if self.rules & ANY_ORDER else "what the rules expect"
        lines = [f"The steps, each with {shown}:"]
        for number, (step, events) in enumerate(self.transcript, 1):
            lines.append(f"{number:3}. {step}")
            if events:
                lines.append(f"       -> {_describe(events)}")
        return "\n".join(lines)

    def _observe(self, backend: Any, step: Step) -> list[Event]:
        try:
            if isinstance(step, steps.Together):
                apart = {"turns": step.turns} if step.turns else {}
                return list(backend.take_together(step.finishes, **apart))
            return list(backend.take(step))
        except BaseException as error:  # Also the Ctrl-C, or the test's timeout, that ends a hang.
            name = type(backend).__name__
            error.add_note(f"{name} did not return from the last step. {self.steps_so_far()}")
            raise

    def _comparable(self, events: list[Event]) -> list[Event]:
        if Rules.BLAME in self.rules:
            return events
        return [e if e.kind == "compensate" else e._replace(detail=()) for e in events]

    def _compare(self, backend: Backend, expected: list[Event], observed: list[Event]) -> None:
        wanted, got = _orders(expected), _orders(observed)
        if differing := [order for order in wanted | got if wanted.get(order) != got.get(order)]:
            name, rule = type(backend).__name__, _RULES_OF_ORDER[differing[0].split()[0]]
            lines = [f"{name} diverged from the rules at step {len(self.transcript)}"]
            for order in differing:
                lines.append(f"  {order}, expected: {_describe(wanted.get(order, []))}")
                lines.append(f"  {order}, but seen: {_describe(got.get(order, []))}")
            divergence = Divergence("\n".join([*lines, self.steps_so_far()]), rule=rule)
            divergence.add_note(f"See the rules for {rule}, in docs/spec.md.")
            raise divergence

    def _check_safety(self, judge: SafetyJudge, backend: Backend, observed: list[Event]) -> None:
        """A delay is a violation only once the scheduler has had all the time that it wants."""
        self.transcript[-1][1].extend(observed)
        while not (violation := next(judge.violations(observed), None)):
            if not (violation := next(judge.delays(), None)):
                return
            if not isinstance(backend, AsyncBackend):
                break
            if not (observed := backend.wait_for_events(self.confirms)):
                break
            self.transcript[-1][1].extend(observed)
        heading = f"{type(backend).__name__} broke the rule that {violation.rule}"
        lines = heading, f"  {violation.what}", self.steps_so_far()
        raise Divergence("\n".join(lines), rule=violation.rule)


def _rules_and_judge(backends: list[Backend], rules: Rules | None) -> tuple[Rules, Judge]:
    is_async = any(isinstance(backend, AsyncBackend) for backend in backends)
    if rules is None:
        rules = Rules.SAFETY if is_async else Rules.ALL
    if not rules & ANY_ORDER:
        if is_async:
            raise ValueError("an AsyncBackend can claim only SAFETY, FAIL_FAST and NO_IDLE_SLOT")
        return rules, Judge()
    if rules not in ANY_ORDER:
        raise ValueError("SAFETY, FAIL_FAST and NO_IDLE_SLOT go with no other member of Rules")
    if len(backends) != 1:
        raise ValueError("Rules.SAFETY takes one back end, since the steps follow its order")
    same_tick = hasattr(backends[0], "take_together")
    fail_fast, no_idle_slot = Rules.FAIL_FAST in rules, Rules.NO_IDLE_SLOT in rules
    return rules, SafetyJudge(fail_fast, no_idle_slot, same_tick, cancels=is_async)


def _ways_on(judge: Judge) -> Iterator[Step]:
    """Steps that bring runs nearer to their end, the best first."""
    yield from (steps.Answer(run.number, key) for run in judge.live() for key in run.journal.calls)
    yield from (steps.Finish(op.run, op.label) for op in judge.at_work())
    yield from (steps.FinishBatch() for _ in judge.batches_at_work())
    for run in judge.live():
        if run.phase == "suspended":  # An op that was refused would stall again for ever.
            yield steps.Abandon(run.number) if run.those("stalled") else steps.Resume(run.number)
    yield _to_next_timer(judge)


def _to_next_timer(judge: Judge) -> steps.Advance:
    world = judge.world
    return steps.Advance(ceil(min(timer.due for timer in world.timers.values()) - world.now))


# Comparing and describing events

_ORDER_OF_KIND = {
    **dict.fromkeys(("issued", "batch"), "issues"),
    **dict.fromkeys(("retired", "faulted", "squashed"), "settlements"),
    **dict.fromkeys(("prepare", "commit", "compensate"), "journal"),
}
_RULES_OF_ORDER = {
    "issues": "issuing (I, L and K)",
    "settlements": "settling (S and B)",
    "journal": "the journal (J and U)",
    "status": "the end of a run (S6 to S8, and P)",
}


def _orders(events: list[Event]) -> dict[str, list[Event]]:
    """Issues have one order across all runs. The rules fix the other orders within a run only."""
    orders: dict[str, list[Event]] = {}
    for event in events:
        order = _ORDER_OF_KIND.get(event.kind, "status")
        name = order if order == "issues" else f"{order} of run {event.run}"
        orders.setdefault(name, []).append(event)
    return orders


def _describe(events: list[Event]) -> str:
    def one(event: Event) -> str:
        subject = f"{event.run}/{event.name}" if event.name else f"run {event.run}"
        if event.kind == "batch":
            subject = f"of {event.name}"
        detail = f" ({' '.join(event.detail)})" if event.detail else ""
        return f"{event.kind} {subject}{detail}" + (f" at {event.at}" if event.at else "")

    return ", ".join(map(one, events)) or "nothing"


# Whether a step can come next. The kit's own always can, but not those cut or written by hand.


def _need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Impossible(otherwise)


def _check_step(judge: Judge, step: Step) -> None:
    safety = judge if isinstance(judge, SafetyJudge) else None
    _need(not safety or _is_plain(step), "Rules.SAFETY has only plain ports, ops and endings")
    if isinstance(step, steps.PortStep):
        _need(step.port in judge.ports, f"there is no port {step.port!r}")
    match step:
        case steps.AddPort() | steps.Resize() if step.slots is not None and step.slots < 1:
            raise Impossible("a port has 1 or more slots")
        case steps.AddPort():
            _need(step.port not in judge.ports, f"there is a port {step.port!r} already")
        case steps.Advance() | steps.Hold():
            _need(step.seconds >= 0, "time cannot go back")
        case steps.SetHeadroom():
            units = [rate.plan.unit for rate in judge.ports[step.port].rates]
            _need(step.unit in units, f"there is no port {step.port!r} with a rate of that unit")
        case steps.Start():
            _check_start(judge, step)
        case steps.FinishBatch():
            _need(0 <= step.nth < len(judge.batches_at_work()), "there is no such batch at work")
        case steps.Cancel():
            can = safety and step.run in safety.cancellable()
            _need(can, "it needs an AsyncBackend, and a run that has not ended or been cancelled")
        case steps.Together():
            _need(safety and safety.same_tick, "it needs Rules.SAFETY, and `take_together`")
            _need(not step.turns or (safety and safety.cancels), "only an AsyncBackend has turns")
            ending = [(end.run, end.op) for end in step.finishes if isinstance(end, steps.Finish)]
            _need(len(set(ending)) == len(ending), "an op ends twice")
            for each in step.finishes:
                _check_step(judge, each)
        case _ if isinstance(step, steps.RunStep):
            _need(step.run in judge.runs, f"there is no run {step.run}")
            _check_step_of_run(judge.runs[step.run], step)


def _is_plain(step: Step) -> bool:
    match step:
        case steps.AddPort(port, slots):
            return step == steps.AddPort(port, slots)
        case steps.Start(run, ops):
            return step == steps.Start(run, tuple(OpPlan(op.label, op.port, op.deps) for op in ops))
        case steps.Finish(run, op):
            return step in (steps.Finish(run, op), steps.Finish(run, op, "fails"))
    return isinstance(step, steps.Together | steps.Cancel)


def _check_step_of_run(run: Run, step: steps.RunStep) -> None:
    match step:
        case steps.Finish(ending="raises_abort") if not run.aborted:
            raise Impossible("the run is not aborted")
        case steps.Finish() | steps.PrepareNow() | steps.Correct():
            at_work = [op.label for op in run.ops if op.at_work]
            _need(step.op in at_work, f"{step.op!r} is not at work")
        case steps.Answer():
            _need(step.key in run.journal.calls, f"no call is under way for {step.key!r}")
        case steps.Resume() | steps.Abandon():
            _need(run.phase == "suspended", "the run is not suspended")


def _check_start(judge: Judge, start: steps.Start) -> None:
    needs = {plan.label: plan.numbered_after for plan in start.ops}
    _need(start.run not in judge.runs, f"there is a run {start.run} already")
    _need(len(needs) == len(start.ops), "a label is used twice")
    if start.inside and start.inside not in enclosing_ops(judge):
        raise Impossible(f"{start.inside} is not at work on the port {OPEN!r}, or is nested itself")
    for plan in start.ops:
        for port in plan.ports:
            _need(port in judge.ports, f"there is no port {port!r}")
        for dep in plan.numbered_after:
            _need(dep in needs, f"there is no op {dep!r}")
        _check_op(plan, [op for op in start.ops for dep in needs[op.label] if dep == plan.label])
    try:
        TopologicalSorter(needs).prepare()
    except CycleError:
        raise Impossible("the ops form a cycle") from None


def _check_op(plan: OpPlan, dependents: list[OpPlan]) -> None:
    name, is_fallback = repr(plan.label), any(op.fallback == plan.label for op in dependents)
    _need(len(set(plan.ports)) == len(plan.ports), f"{name} names a port twice")
    _need(OPEN not in plan.ports or not plan.other_ports, f"{name} has {OPEN!r} among several")
    if is_fallback:
        _need(len(dependents) == 1, f"the fallback {name} serves one op alone")
        _need(not (plan.always or plan.fan_out), f"the fallback {name} is `always` or a fan-out")
    if plan.fan_out:
        _need(plan.deps, f"the fan-out {name} needs a dep to list its items")
        _need(not (plan.always or plan.fallback), f"the fan-out {name} has `always` or a fallback")
    if plan.batch:
        is_wide = plan.slots > 1 or plan.computes_slots or plan.other_ports
        _need(len(plan.deps) == 1 and not is_wide, f"the batched {name} needs one dep and one slot")
        _need(not (plan.undo or plan.swallows), f"the batched {name} has `undo` or `swallows`")


def enclosing_ops(judge: Judge) -> list[tuple[int, str]]:
    """Those that can start a run inside them. The kit nests only where L9 has nothing to refuse."""
    outermost = [op for op in judge.at_work() if not judge.runs[op.run].start.inside]
    return [(op.run, op.label) for op in outermost if op.plan.ports == (OPEN,)]
