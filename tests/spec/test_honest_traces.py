"""No false alarm: whatever the machine really does keeps the laws, however little of it is seen."""

from issue_spec import check_traces
from tests.spec.doctor import minimal
from tests.spec.random_play import RandomPlay


def assert_lawful(seeds):
    for seed in seeds:
        play = RandomPlay(seed, clock="real" if seed % 2 else "virtual")
        traces = play.play()
        assert check_traces(traces, complete=True) == [], seed
        assert check_traces(traces[1::2], complete=False) == [], seed
        if not play.features:  # What is left is windows, halts, aborts, pauses and effects.
            assert check_traces(map(minimal, traces), complete=True) == [], seed


def test_many_random_inputs_break_no_invariant_and_no_law():
    assert_lawful(range(10, 1000))


def test_a_few_do_not_either():
    """These are quick enough to face every mutant."""
    assert_lawful(range(10))
