"""`Rules.SAFETY` accepts any sound order, and names the rule that a faulty scheduler breaks."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

import issue_runtime as issue
from issue_sim import conformance
from issue_sim.conformance import (
    Abort,
    AddPort,
    Cancel,
    CannotJudge,
    ConformanceMachine,
    Divergence,
    Finish,
    Lockstep,
    OpPlan,
    Rules,
    RuntimeBackend,
    Start,
    Together,
    play_case,
    write_cases,
)
from issue_sim.conformance.reference import judge
from tests.conformance import other_schedulers as others
from tests.conformance.other_schedulers import (
    SOUND,
    Countdown,
    Gather,
    TaskGroup,
    Waiting,
    campaign,
    on_ports,
)

NO_ASYNC_DAG = "async-dag needs Python 3.12 or later"

# Each with the rule that it breaks, and the ops that are left after shrinking.
BUGS = {
    "the bound is off by one": (judge.WITHIN_SIZE, 2),
    "each run has its own bound": (judge.WITHIN_SIZE, 2),
    "a fault leaks its slot": (judge.ALL_RUN, 2),
    "a fault counts as done": (judge.NOT_AFTER_FAULT, 2),
    "it stops at the first fault": (judge.ALL_RUN, 3),
    "a repeated dep is awaited twice": (judge.ALL_RUN, 2),
    "a repeated dep is counted off twice": (judge.AFTER_DEPS, 3),
    "only one end is seen in a tick": (judge.ALL_RUN, 3),
    "a join is started by each dep that ends in a tick": (judge.ONCE, 3),
    "the last op to end decides the status": (judge.STATUS, 2),
    "a skipped op is the only sign of failure": (judge.STATUS, 1),
    "it returns once the last op has started": (judge.ALL_RUN, 1),
}


def with_bug(bug):
    return type("Faulty", (Countdown,), {"bug": bug})


def divergence(backend, rules=None):
    """What the documented 100 seeds find."""
    with pytest.raises(Divergence) as caught:
        campaign(backend, rules)
    return caught.value


def assert_found(backend, rules, rule, ops):
    """Shrinking is greedy, so one of the first three failures may keep one op more than needed."""
    found = []
    for seed in range(100):
        try:
            with Lockstep(backend, rules=rules) as lockstep:
                play_case(lockstep, seed)
        except Divergence as error:
            found.append((error.rule, str(error).count("OpPlan(")))
            if found[-1] == (rule, ops) or len(found) == 3:
                break
    assert found[-1:] == [(rule, ops)]
    assert max(count for _, count in found) <= ops + 1


@pytest.mark.parametrize("backend", SOUND)
def test_a_sound_scheduler_passes_whatever_its_order_and_pace(backend):
    if issubclass(backend, others.AsyncDag):
        pytest.importorskip("async_dag", reason=NO_ASYNC_DAG)
    reached = campaign(backend, SOUND[backend], 24)
    assert {"same tick", "dep listed twice", "full port", "cancelled run"} <= set(reached)


def test_our_runtime_passes_as_any_other_scheduler_with_callers_that_cancel():
    class Ours(conformance.AsyncBackend):
        def make_port(self, slots):
            return issue.Port(slots)

        async def run(self, ops, work):
            async def perform(ctx, *values):
                await work(ctx.label)

            graph = {}
            for op in sorted(ops, key=lambda op: op.label):
                deps = [graph[dep] for dep in op.deps]
                graph[op.label] = issue.op(perform, *deps, port=self.ports[op.port])
            if (await issue.retire(graph)).status != "succeeded":
                raise RuntimeError

    assert campaign(Ours, Rules.NO_IDLE_SLOT)["cancelled work"]


def test_a_back_end_written_for_the_exact_rules_passes_as_it_is():
    reached = campaign(RuntimeBackend, Rules.NO_IDLE_SLOT, 20)
    assert reached["full port"]
    assert not {"same tick", "cancelled run"} & set(reached)


def test_a_scheduler_that_polls_without_sleeping_passes():
    class Spinning(Waiting):
        async def some_end(self, running):
            await asyncio.sleep(0)

    assert campaign(Spinning, count=1)


@pytest.mark.parametrize("scheduler", [TaskGroup, Gather, Waiting])
@pytest.mark.parametrize(
    ("semaphore", "rule", "ops"),
    [
        (others.KeepsItsSlotWhenCancelled, judge.ALL_RUN, 2),
        (others.DropsASlotHandedToACancelledWaiter, judge.ALL_RUN, 3),
        (others.FreesASlotThatItNeverHad, judge.WITHIN_SIZE, 3),
        (others.WakesOnlyTheFirstWaiter, judge.ALL_RUN, 3),
        (others.LosesAWakeUp, judge.ALL_RUN, 3),
    ],
)
def test_a_semaphore_that_is_unsafe_to_cancel_is_caught(scheduler, semaphore, rule, ops):
    rules = SOUND[scheduler] & Rules.FAIL_FAST or None
    assert_found(on_ports(scheduler, semaphore), rules, rule, ops)


@pytest.mark.parametrize(
    ("backend", "rules", "rule", "ops"),
    [
        (others.FreesTheSlotOfShieldedWork, None, judge.WITHIN_SIZE, 2),
        (others.CountsOnATaskToStart, None, judge.ALL_RUN, 3),
        (others.SwallowsTheCancellation, Rules.FAIL_FAST, judge.STATUS, 1),
        (others.OneQueueForAllPorts, Rules.NO_IDLE_SLOT, judge.NO_IDLE_SLOT, 3),
        (others.LevelByLevel, Rules.NO_IDLE_SLOT, judge.NO_IDLE_SLOT, 3),
    ],
)
def test_other_bugs_of_cancellation_and_idle_slots_are_caught(backend, rules, rule, ops):
    assert_found(backend, rules, rule, ops)


def test_the_printed_steps_of_a_lost_wake_up_are_a_regression_test():
    faulty = on_ports(Waiting, others.LosesAWakeUp)
    lines = [line.split(". ", 1) for line in str(divergence(faulty)).splitlines()]
    steps = [eval(line[1], vars(conformance)) for line in lines if line[0].strip().isdigit()]

    def take_all(backend):
        with Lockstep(backend) as lockstep:
            for step in steps:
                lockstep.take(step)

    take_all(Waiting)
    with pytest.raises(Divergence, match="does not start"):
        take_all(faulty)


class ThreadsWaitForTheLoop(Waiting):
    real_seconds = 60

    def make_port(self, slots):
        return ThreadPoolExecutor(slots)

    async def perform(self, op, work):
        loop = asyncio.get_running_loop()

        def in_a_thread():
            asyncio.run_coroutine_threadsafe(work(op.label), loop).result()

        await loop.run_in_executor(self.ports[op.port], in_a_thread)


class EachThreadHasALoop(ThreadsWaitForTheLoop):
    async def perform(self, op, work):
        await asyncio.wrap_future(self.ports[op.port].submit(lambda: asyncio.run(work(op.label))))


class ThreadsWaitForSlots(Waiting):
    real_seconds = 60

    def make_port(self, slots):
        return threading.Semaphore(slots or 100)

    async def perform(self, op, work):
        await asyncio.to_thread(self.ports[op.port].acquire)
        try:
            await work(op.label)
        finally:
            self.ports[op.port].release()


class AThreadIsItsTimer(Waiting):
    real_seconds = 60

    async def perform(self, op, work):
        loop, due = asyncio.get_running_loop(), asyncio.Event()
        threading.Timer(0.05, loop.call_soon_threadsafe, [due.set]).start()
        await due.wait()
        await super().perform(op, work)


class ReadsTheRealClock(Waiting):
    real_seconds = 60

    async def perform(self, op, work):
        due = time.monotonic() + 0.3
        while time.monotonic() < due:
            await asyncio.sleep(0.1)
        await super().perform(op, work)


@pytest.mark.parametrize(
    "backend",
    [
        ThreadsWaitForTheLoop,
        EachThreadHasALoop,
        ThreadsWaitForSlots,
        AThreadIsItsTimer,
        ReadsTheRealClock,
    ],
)
def test_a_scheduler_that_waits_outside_the_loop_is_refused_and_not_accused(backend):
    with pytest.raises(CannotJudge, match="thread"):
        campaign(backend)


def test_the_state_machine_refuses_such_a_scheduler_at_its_first_case():
    made = []

    class Machine(ConformanceMachine):
        backends = (lambda: made.append(None) or EachThreadHasALoop(),)

    with pytest.raises(CannotJudge):
        run_state_machine_as_test(Machine)
    assert len(made) == 1


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_under_its_rule_and_shrunk(bug):
    assert_found(with_bug(bug), None, *BUGS[bug])


def test_stopping_at_a_fault_needs_fail_fast():
    assert divergence(TaskGroup).rule == judge.ALL_RUN


def test_fail_fast_excuses_nothing_in_a_run_without_a_fault():
    found = divergence(with_bug("a repeated dep is awaited twice"), Rules.FAIL_FAST)
    assert found.rule == judge.ALL_RUN


def test_fail_fast_excuses_no_leaked_slot():
    found = divergence(with_bug("a fault leaks its slot"), Rules.FAIL_FAST)
    assert "nothing is at work" in str(found)


def test_async_dag_never_starts_an_op_that_lists_a_dep_twice():
    pytest.importorskip("async_dag", reason=NO_ASYNC_DAG)
    found = divergence(others.AsyncDag, Rules.FAIL_FAST)
    assert "succeeded, though" in str(found)
    assert "deps=('a', 'a')" in str(found)
    assert str(found).count("OpPlan(") == 2


@pytest.mark.parametrize(
    ("backend", "ops"),
    [(with_bug("a repeated dep is awaited twice"), 2), (on_ports(Waiting, others.LosesAWakeUp), 3)],
)
def test_the_state_machine_finds_as_much_and_shrinks_as_far(backend, ops):
    class Machine(ConformanceMachine):
        backends = (backend,)

    with pytest.raises(Divergence, match="every op that can run does") as caught:
        run_state_machine_as_test(Machine, settings=settings(phases=[Phase.generate]))
    assert str(caught.value).count("OpPlan(") == ops


def test_an_error_of_the_adapter_itself_is_shown():
    class Mistyped(TaskGroup):
        async def run(self, ops, work):
            raise KeyError("oops")

    assert "KeyError('oops')" in str(divergence(Mistyped))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Abort(0), "only plain"),
        (Cancel(1), "a run that has not ended"),
        (Finish(0, "a", effects=1), "only plain"),
        (Together((Finish(0, "a"), Finish(0, "a"))), "ends twice"),
        (Together((Finish(0, "a"), Finish(0, "b"))), "'b' is not at work"),
    ],
)
def test_a_step_that_safety_cannot_judge_is_refused(step, cause):
    with Lockstep(TaskGroup, rules=Rules.SAFETY) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(Start(0, (OpPlan("a", "p"), OpPlan("b", "p", ("a",)))))
        with pytest.raises(ValueError, match=cause):
            lockstep.take(step)
        lockstep.finish()


def test_safety_takes_one_back_end_no_other_rules_and_writes_no_cases(tmp_path):
    with pytest.raises(ValueError, match="one back end"):
        Lockstep(TaskGroup, TaskGroup, rules=Rules.SAFETY)
    with pytest.raises(ValueError, match="no other member"):
        Lockstep(TaskGroup, rules=Rules.SAFETY | Rules.HALT)
    with pytest.raises(ValueError, match="can claim only"):
        Lockstep(TaskGroup, rules=Rules.ALL)
    with pytest.raises(ValueError, match="no cases to write"):
        write_cases(tmp_path / "cases.jsonl", rules=Rules.SAFETY)
