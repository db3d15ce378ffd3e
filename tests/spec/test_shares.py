"""Rules K1 and K2 in figures: each key's slot time and rate time, and the port's level."""

import pytest

from issue_spec.limits import RateLimit
from issue_spec.machine import Port
from tests.spec.desk import Desk


def two_keys(port, **tokens):
    """a, b and c have the key x, and d, e and f the key y. All wait until the time 1."""
    spends = {op: {"spend": {"t": amount}} for op, amount in tokens.items()}
    desk = Desk(p=port).add("a@p b@p c@p", "X", key="x", **spends)
    desk.add("d@p e@p f@p", "Y", key="y", **spends)
    desk.play("0 hold p 1, 0 start X, 0 start Y, 1 wake p")
    return desk


def counts(desk):
    queue = desk.ports["p"].queue
    lanes = queue.tiers[0].lanes
    return {key: (queue._slot_time(lane), lane.rate_time) for key, lane in lanes.items()}


def test_k1_keys_with_equal_service_take_turns():
    two_keys(1).follow("""
        1 finish a | issue d
        1 finish d | issue b
        1 finish b | issue e
    """)


def test_k1_when_a_keys_last_op_issues_the_level_is_that_of_the_least_served():
    desk = two_keys(1)
    desk.play("11 finish a, 31 finish d, 32 finish b")
    assert counts(desk) == {"y": (20, 0)}
    assert desk.ports["p"].queue.tiers[0].level == 20


@pytest.mark.parametrize(("slots", "rate_time"), [(None, 34), (2, 67)])
def test_k1_rate_time_is_the_charge_over_the_pace_times_the_size_rounded_up(slots, rate_time):
    desk = two_keys(Port(slots, "p", [RateLimit(3, 100, "t")]), a=1, b=3, e=3)
    assert counts(desk) == {"x": (0, rate_time), "y": (0, 0)}


def test_k1_slot_time_leads_rate_time_by_no_more_than_the_size_times_the_span():
    desk = two_keys(Port(2, "p", [RateLimit(10, 100, "t")]), b=3)
    desk.follow("1001 finish a | issue b")
    assert counts(desk) == {"x": (1000, 800 + 60), "y": (1000, 0)}


def test_k1_slot_time_counts_from_when_the_port_gets_a_size():
    desk = two_keys(Port(None, "p", per_key=1))
    desk.play("10 resize p 2, 15 finish a")
    assert counts(desk) == {"x": (5, 0), "y": (5, 0)}


def test_k2_a_key_that_was_at_its_limit_has_saved_no_rate_time():
    desk = two_keys(Port(None, "p", [RateLimit(100, 100, "t")], per_key=1), a=1, b=1, d=10, e=10)
    desk.play("2 finish d, 3 finish a")
    assert counts(desk) == {"x": (10, 11), "y": (0, 20)}


def test_k2_a_keys_wide_op_holds_up_its_lower_priorities_only():
    desk = Desk(p=Port(9, "p", per_key=2)).add("a@p", key="x")
    desk.add("wide@p low@p", "W", key="x", wide={"slots": 2, "priority": 1})
    desk.add("high@p", "H", key="x", high={"priority": 2}).follow("""
        0 start   | issue a
        0 start W |
        0 start H | issue high
    """)
