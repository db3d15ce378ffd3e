"""Targets and sizes as they are typed, and numbers as they are printed."""

from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from issue_sim import InputError, formatting
from issue_sim.planning.axes import parse_slots, parse_vary
from issue_sim.planning.targets import parse_target
from tests.planning.models import one_op

parse_ranges = partial(parse_vary, one_op(1, 1))


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("p95<=20m", ("p95", 1200, None, False)),
        (" P95 <= 20 min ", ("p95", 1200, None, False)),
        ("p99.9\N{LESS-THAN OR EQUAL TO}0:01:30", ("p99.9", 90, None, False)),
        ("median<1.5", ("p50", 1.5, None, True)),
        ("a:b<c>:mean<=1h", ("mean", 3600, "a:b<c>", False)),
    ],
)
def test_a_target_is_read_in_any_spelling(text, meaning):
    target = parse_target(text)
    assert (target.statistic, target.limit, target.workload, target.strict) == meaning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("p95", "in quotes"),
        ("p95>=3", "upper limit"),
        ("p0<=3", "percentile"),
        ("p999<=3", "p99.9"),
        ("<=3", "percentile"),
        ("p95<=", "no duration"),
        ("p95<=3 parsecs", "unknown unit"),
        ("p95<=-3", "negative"),
        ("wait<=3", "wait.p95"),
        ("wait.shed<=3%", "not waits"),
    ],
)
def test_a_bad_target_is_refused_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_target(text)


def test_sizes_are_read_as_lists_and_ranges():
    texts = ["a=1..3", "b = 8..24:8", "c=2, 4,OPEN", "d=e=5-6"]
    expected = {"a": [1, 2, 3], "b": [8, 16, 24], "c": [2, 4, None], "d=e": [5, 6]}
    assert parse_ranges(texts) == expected
    assert parse_slots(["a=3", "b=open"]) == {"a": 3, "b": None}


@pytest.mark.parametrize(
    "texts",
    [["a"], ["=3"], ["a="], ["a=-1"], ["a=1.5"], ["a=4..2"], ["a=1..4:0"], ["a=1..9999999999"]],
)
def test_bad_sizes_are_refused(texts):
    with pytest.raises(InputError, match="--vary"):
        parse_ranges(texts)


@given(st.text("p95.<=:m, -eo\n\N{SUPERSCRIPT TWO}", max_size=12))
def test_any_text_is_understood_or_refused(text):
    with suppress(InputError):
        assert parse_target(text).limit >= 0
    with suppress(InputError):
        assert all(parse_ranges([text]).values())


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.25, "250ms"),
        (0.9999, "1s"),
        (59.99, "1m"),
        (1144, "19m 04s"),
        (3599.9, "1h"),
        (-3, "-3s"),
    ],
)
def test_durations_round_up_into_the_next_unit(seconds, text):
    assert formatting.duration(seconds) == text


def test_a_share_is_not_rounded_to_none_or_all():
    assert list(map(formatting.percent, (0, 1e-5, 0.9999, 1))) == ["0%", "<0.1%", ">99.9%", "100%"]
