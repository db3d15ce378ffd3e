"""The simulator, the runtime and the judge agree on random cases, which reach the rare paths."""

from collections import Counter

from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from issue_sim.conformance import ConformanceMachine
from tests.conformance.campaigns import BACKENDS, assert_traces_agree, stepped_case, timed_case

# Hypothesis draws other cases with each release, so only what it meets often is asked of it.
COMMON = {
    "contention",
    "contention between runs",
    "full window",
    "tie",
    "dep listed twice",
    "abort during queued",
    "abort during running",
    "abort during commit",
    "double pause",
    "resume",
    "abandon",
    "retry",
    "rate wait",
    "timeout",
    "refused claim",
    "fan-out",
}
RARE = {
    "abort during backoff",
    "abort during prepare",
    "abort during compensate",
    "failed prepare",
    "failed commit",
    "failed compensate",
    "stop between attempts",
    "undo in the slot",
    "empty fan-out",
    "tolerated fault",
}
NOT_IN_SCRIPTS = {"hold", "corrected charge", "prepare on the spot", "shrink below a claim"}


def campaign(case, seeds):
    reached = Counter()
    for seed in seeds:
        try:
            reached += case(seed)
        except Exception as error:
            error.add_note(f"Replay it with {case.__name__}({seed}).")
            raise
    return reached


def test_the_state_machine_drives_both_back_ends_in_step_with_the_judge():
    reached = Counter()

    class BothBackends(ConformanceMachine):
        backends = BACKENDS

        def teardown(self):
            super().teardown()
            if self.lockstep.in_step:
                assert_traces_agree(self.lockstep)
            reached.update(self.lockstep.reached)

    run_state_machine_as_test(BothBackends, settings=settings(max_examples=300))
    assert COMMON - set(reached) == set()


def test_seeded_steps_give_the_same_orders_and_traces():
    assert set(campaign(stepped_case, range(500))) == COMMON | RARE | NOT_IN_SCRIPTS


def test_timed_scripts_full_of_ties_give_equal_traces():
    assert set(campaign(timed_case, range(1500))) == COMMON | RARE
