"""The least and the most that a bucket can have used, by what its traces say."""

import pytest

from issue_spec.laws.capacity import Bucket
from issue_spec.laws.run import Run
from issue_spec.laws.usage import usages_of
from issue_spec.limits import RateLimit
from issue_spec.machine import Port
from tests.spec.desk import Desk

RATE = RateLimit(1, 1, "t", burst=10)


def bounds(inputs, at_ns, since_ns=-1, complete=True):
    """The least and the most that the bucket had used, if a spends 6 and b spends 3."""
    spends = {"a": {"spend": {"t": 6}}, "b": {"spend": {"t": 3}}}
    desk = Desk(p=Port(None, "p", [RATE])).add("a@p x b@p(x)", **spends)
    [trace] = desk.play(f"0 start, {inputs}, 50 finish a, 50 finish b")
    [usage] = [it for it in usages_of([Run(0, trace)], complete) if it.known[0].name == "p"]
    return tuple(Bucket(usage, RATE, at_most=it).used(since_ns, at_ns) for it in (False, True))


@pytest.mark.parametrize(
    ("inputs", "at_ns", "least", "most"),
    [
        ("2 finish x", 0, 6, 6),
        ("2 finish x", 2, 7, 7),
        ("2 finish x", 5, 4, 4),
        ("2 finish x", 20, 0, 0),
        # A rise may have come after the issue of its instant, and a refund before it.
        ("2 finish x, 2 spent a 6.5 t", 2, 7, 7.5),
        ("2 finish x, 2 spent a 6.5 t", 3, 6.5, 6.5),
        ("2 finish x, 2 spent a 5 t", 2, 6, 6),
        ("2 finish x, 2 spent a 0 t", 2, 1, 3),
        ("2 spent a 0 t, 2 finish x", 3, 0, 2),
        ("2 spent a 0 t, 9 finish x", 3, 0, 0),
        ("5 spent a 5.5 t, 9 finish x", 5, 0.5, 0.5),
        # So may a lowering of the headroom, which never raises it.
        ("2 finish x, 2 headroom p 0 t", 2, 7, 10),
        ("2 finish x, 3 headroom p 1 t", 4, 8, 8),
        ("2 finish x, 3 headroom p 9 t", 4, 5, 5),
    ],
)
def test_l10_l11_what_a_bucket_had_used_is_known_but_for_the_order_of_an_instant(
    inputs, at_ns, least, most
):
    assert bounds(inputs, at_ns) == (least, most)


def test_l11_a_refund_may_have_followed_the_lowering_of_its_instant():
    assert bounds("2 headroom p 0 t, 2 spent a 4 t, 20 finish x", 3)[0] == 7


@pytest.mark.parametrize(("since_ns", "used"), [(0, 8), (1, 2), (2, 2), (3, 0)])
def test_k7_a_bucket_that_was_full_at_some_time_counts_no_earlier_issue_or_its_rise(since_ns, used):
    assert bounds("2 finish x, 2 spent a 8 t", 3, since_ns) == (used, used)


@pytest.mark.parametrize(("corrected", "used"), [(5.5, 0), (6, 9), (6.5, 9)])
def test_l10_with_runs_missing_a_refund_leaves_nothing_known_of_a_bucket(corrected, used):
    inputs = f"1 spent a {corrected} t, 2 finish x, 3 headroom p 0 t"
    assert bounds(inputs, 4, complete=False)[0] == used
    assert bounds(inputs, 4)[0] == 9
