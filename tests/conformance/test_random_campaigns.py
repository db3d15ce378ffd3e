"""The simulator, the runtime and the judge agree on random cases, which reach the rare paths."""

import re
from collections import Counter

from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from issue_sim.conformance import ConformanceMachine, Rules, RuntimeBackend, SimulatorBackend
from issue_sim.conformance.campaign import COUNTED_RULES, check_case
from tests.conformance.scripts import timed_case
from tests.shared_data import ROOT

# Rules of building a graph, those that every case obeys, and those that the judge leaves out.
NOT_COUNTED = {"G1", "G4", "G5", "I6", "S1", "S9", "S10", "J1", "J8", "K9", "L9"}
# A script has no user code, and changes no port. Random models have the nested runs.
NOT_IN_SCRIPTS = {"L4", "L11", "K7", "B6"}
REFERENCE = ROOT / "issue_sim/conformance/reference"
SITUATIONS = 91


def campaign(case, seeds):
    reached = set()
    for seed in seeds:
        try:
            reached |= case(seed)
        except Exception as error:
            error.add_note(f"Replay it with {case.__name__}({seed}).")
            raise
    return reached


def test_the_situations_cover_the_rules_of_the_spec():
    stated = re.findall(r"^\*\*([A-LN-Z]\d+)\*\*", (ROOT / "docs/spec.md").read_text("utf-8"), re.M)
    assert set(COUNTED_RULES) == set(stated) - NOT_COUNTED


def test_the_commands_cases_agree_and_reach_every_situation(caplog):
    reached = campaign(check_case, range(500))
    source = "".join(path.read_text("utf-8") for path in REFERENCE.glob("*.py"))
    assert reached >= set(re.findall(r'\("([A-Z]\d+)", "([^"]+)"', source))
    assert len(reached) == SITUATIONS  # The names of some are made as they are met.
    assert {rule for rule, _ in reached} == set(COUNTED_RULES)
    assert not caplog.records


def test_timed_scripts_full_of_ties_give_equal_traces():
    reached = {rule for rule, _ in campaign(timed_case, range(500))}
    assert reached == set(COUNTED_RULES) - NOT_IN_SCRIPTS


def test_the_state_machine_drives_both_back_ends_in_step_with_the_judge():
    reached = Counter()

    class BothBackends(ConformanceMachine):
        backends = (SimulatorBackend, RuntimeBackend)
        follows = Rules.EXTENDED

        def teardown(self):
            super().teardown()
            reached.update(self.lockstep.reached)

    # The kit shrinks a divergence by itself, in a fraction of the time.
    run_state_machine_as_test(
        BothBackends, settings=settings(max_examples=60, phases=[Phase.generate])
    )
    # Hypothesis draws other cases with each release, so only what it meets often is asked of it.
    assert {"contention", "abort during running", "commit", "skip", "tie"} <= set(reached)
