"""The simulator, the runtime and the judge agree on random cases, which reach the rare paths."""

from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from issue_sim.conformance import ConformanceMachine, Rules
from tests.conformance.campaigns import (
    BACKENDS,
    assert_traces_agree,
    extended_case,
    extended_timed_case,
    stepped_case,
    timed_case,
)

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
EXTENDED_COMMON = {
    "always op after a stop",
    "cancelled work",
    "deadline",
    "fallback not needed",
    "key at its limit",
    "move to another port",
    "replaced op",
    "skip",
    "stalled op",
    "undo of an op",
    "wait too long",
}
EXTENDED_RARE = {
    "cancelled out of a group",
    "charge under new rates",
    "compensations side by side",
    "faulted fallback",
    "full group",
    "group of several runs",
    "group split by a rate",
    "inherited deadline",
    "inherited key",
    "insisting",
    "late member of a group",
    "late return",
    "new rates below a claim",
    "queue full",
    "resume of a stalled op",
    "resumed too late",
    "retry of a compensation",
    "saved by a fallback",
    "squashed fallback",
    "stop while stalled",
    "timeout of a compensation",
    "turn of a later key",
    "wait for a reserve",
}


def campaign(case, seeds):
    reached = Counter()
    for seed in seeds:
        try:
            reached += case(seed)
        except Exception as error:
            error.add_note(f"Replay it with {case.__name__}({seed}).")
            raise
    return reached


@pytest.mark.parametrize(
    ("rules", "wanted"), [(Rules.ALL, COMMON), (Rules.EXTENDED, EXTENDED_COMMON)]
)
def test_the_state_machine_drives_both_back_ends_in_step_with_the_judge(rules, wanted):
    reached = Counter()

    class BothBackends(ConformanceMachine):
        backends = BACKENDS
        follows = rules

        def teardown(self):
            super().teardown()
            if self.lockstep.in_step:
                assert_traces_agree(self.lockstep)
            reached.update(self.lockstep.reached)

    # The kit shrinks a divergence by itself, in a fraction of the time.
    run_state_machine_as_test(
        BothBackends, settings=settings(max_examples=100, phases=[Phase.generate])
    )
    assert wanted - set(reached) == set()


def test_seeded_steps_give_the_same_orders_and_traces():
    assert set(campaign(stepped_case, range(200))) == COMMON | RARE | NOT_IN_SCRIPTS


def test_seeded_steps_under_the_extended_rules_give_the_same_orders_and_traces():
    assert set(campaign(extended_case, range(400))) >= EXTENDED_COMMON | EXTENDED_RARE


def test_timed_scripts_full_of_ties_give_equal_traces():
    assert set(campaign(timed_case, range(500))) == COMMON | RARE


def test_timed_scripts_under_the_extended_rules_give_equal_traces():
    missed = (EXTENDED_COMMON | EXTENDED_RARE) - set(campaign(extended_timed_case, range(300)))
    # A script changes no rates and swallows no cancellation. Random models have the nested runs.
    assert missed <= {
        "cancelled out of a group",
        "charge under new rates",
        "inherited deadline",
        "inherited key",
        "late return",
        "new rates below a claim",
    }


@pytest.mark.parametrize(
    ("seed", "situation"),
    [
        (36972, "full group"),  # B5: work begins after all of a group's settlements.
        (42262, "full group"),
        (104010, "resume"),
        (54134, "tie"),  # But before cancelled work ends.
        (50989, "timeout of a compensation"),  # I5: a port's issue comes before a run's end.
        (90501, "always op after a stop"),  # B1: lifting a pause sets a backoff's timer anew.
        (258151, "cancelled out of a group"),  # I6: even by the input that issued it.
        (643659, "skip"),  # U4: a `when` is called before work is cancelled.
        (815916, "double pause"),  # I5: timeouts are set round by round.
        (24768, "timeout of a compensation"),  # Those of a parallel undo too.
        (69260, "queue full"),  # B3: an op settles after the other refusals of the moment.
    ],
)
def test_the_judge_agrees_on_orders_that_only_a_soak_meets(seed, situation):
    assert extended_timed_case(seed, most_runs=2)[situation]


def test_b5_a_group_has_the_ops_that_issued_though_the_next_settlement_cancels_some():
    assert extended_case(807646, moves=25)["cancelled out of a group"]
