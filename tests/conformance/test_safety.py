"""`Rules.SAFETY` accepts any sound order, and names the rule that a faulty scheduler breaks."""

import asyncio

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from issue_sim.conformance import (
    Abort,
    AddPort,
    ConformanceMachine,
    Divergence,
    Finish,
    Lockstep,
    OpPlan,
    Rules,
    Start,
    Together,
    write_cases,
)
from issue_sim.conformance.reference import safety
from issue_sim.conformance.runtime_backend import RuntimeBackend
from tests.conformance import other_schedulers as others
from tests.conformance.other_schedulers import SOUND, Countdown, Graphlib, campaign

NO_ASYNC_DAG = "async-dag needs Python 3.12 or later"

# Each with the rule that it breaks, and the ops that are left after shrinking.
BUGS = {
    "the bound is off by one": (safety.WITHIN_SIZE, 2),
    "each run has its own bound": (safety.WITHIN_SIZE, 2),
    "a fault leaks its slot": (safety.ALL_RUN, 2),
    "a fault counts as done": (safety.NOT_AFTER_FAULT, 2),
    "it stops at the first fault": (safety.ALL_RUN, 3),
    "a repeated dep is awaited twice": (safety.ALL_RUN, 2),
    "a repeated dep is counted off twice": (safety.AFTER_DEPS, 3),
    "only one end is seen in a tick": (safety.ALL_RUN, 3),
    "a join is started by each dep that ends in a tick": (safety.ONCE, 3),
    "the last op to end decides the status": (safety.STATUS, 2),
    "a skipped op is the only sign of failure": (safety.STATUS, 1),
    "it returns once the last op has started": (safety.ALL_RUN, 1),
}


def with_bug(bug):
    return type("Faulty", (Countdown,), {"bug": bug})


def divergence(backend, rules=Rules.SAFETY):
    with pytest.raises(Divergence) as caught:
        campaign(backend, rules, 300)
    return caught.value


@pytest.mark.parametrize("backend", SOUND)
def test_a_sound_scheduler_passes_whatever_its_order(backend):
    if issubclass(backend, others.AsyncDag):
        pytest.importorskip("async_dag", reason=NO_ASYNC_DAG)
    assert {"same tick", "dep listed twice", "full port"} <= set(
        campaign(backend, SOUND[backend], 40)
    )


def test_a_back_end_written_for_the_exact_rules_passes_as_it_is():
    assert "same tick" not in campaign(RuntimeBackend, Rules.SAFETY, 20)


def test_a_scheduler_that_polls_without_sleeping_passes():
    class Spinning(Graphlib):
        async def run(self, ops, work):
            task = asyncio.create_task(super().run(ops, work))
            while not task.done():
                await asyncio.sleep(0)
            await task

    assert campaign(Spinning, Rules.FAIL_FAST, 1)


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_under_its_rule_and_shrunk(bug):
    found = divergence(with_bug(bug))
    assert (found.rule, str(found).count("OpPlan(")) == BUGS[bug]


def test_stopping_at_a_fault_needs_fail_fast():
    assert divergence(Graphlib).rule == safety.ALL_RUN


@pytest.mark.parametrize("bug", ["a fault leaks its slot", "a repeated dep is awaited twice"])
def test_fail_fast_excuses_nothing_in_a_run_without_a_fault(bug):
    assert divergence(with_bug(bug), Rules.FAIL_FAST).rule == safety.ALL_RUN


def test_async_dag_never_starts_an_op_that_lists_a_dep_twice():
    pytest.importorskip("async_dag", reason=NO_ASYNC_DAG)
    found = divergence(others.AsyncDag, Rules.FAIL_FAST)
    assert "succeeded, though" in str(found)
    assert "deps=('a', 'a')" in str(found)
    assert str(found).count("OpPlan(") == 2


def test_the_state_machine_shrinks_as_far():
    class Machine(ConformanceMachine):
        backends = (with_bug("a repeated dep is awaited twice"),)
        follows = Rules.SAFETY

    with pytest.raises(Divergence, match="every op that can run does") as caught:
        run_state_machine_as_test(Machine, settings=settings(phases=[Phase.generate]))
    assert str(caught.value).count("OpPlan(") == 2


def test_an_error_of_the_adapter_itself_is_shown():
    class Mistyped(Graphlib):
        async def run(self, ops, work):
            raise KeyError("oops")

    assert "KeyError('oops')" in str(divergence(Mistyped))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Abort(0), "only plain"),
        (Finish(0, "a", effects=1), "only plain"),
        (Together((Finish(0, "a"), Finish(0, "a"))), "ends twice"),
        (Together((Finish(0, "a"), Finish(0, "b"))), "'b' is not at work"),
    ],
)
def test_a_step_that_safety_cannot_judge_is_refused(step, cause):
    with Lockstep(Graphlib, rules=Rules.SAFETY) as lockstep:
        lockstep.take(AddPort("p", 1))
        lockstep.take(Start(0, (OpPlan("a", "p"), OpPlan("b", "p", ("a",)))))
        with pytest.raises(ValueError, match=cause):
            lockstep.take(step)
        lockstep.finish()


def test_safety_takes_one_back_end_no_other_rules_and_writes_no_cases(tmp_path):
    with pytest.raises(ValueError, match="one back end"):
        Lockstep(Graphlib, Graphlib, rules=Rules.SAFETY)
    with pytest.raises(ValueError, match="no other member"):
        Lockstep(Graphlib, rules=Rules.SAFETY | Rules.HALT)
    with pytest.raises(ValueError, match="no cases to write"):
        write_cases(tmp_path / "cases.jsonl", rules=Rules.SAFETY)


def test_a_bare_complement_means_the_rest_of_all():
    with Lockstep(Graphlib, rules=~Rules.HALT) as lockstep:
        assert lockstep.rules == Rules.ALL & ~Rules.HALT
