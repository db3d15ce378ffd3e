import pytest
from hypothesis import given
from hypothesis import strategies as st

from issue_sim.errors import InputError
from issue_sim.model import parse_duration
from issue_sim.model.files import parse_rate

S = 10**9


@pytest.mark.parametrize(
    ("written", "ns"),
    [
        (0, 0),
        (0.1, S // 10),
        (1_000_000_000.1, 1_000_000_000_100_000_000),
        ("2", 2 * S),
        ("1e-9", 1),
        ("250ms", S // 4),
        (" 1.5 MIN ", 90 * S),
        ("1h30m", 5400 * S),
        ("1 hour, 2 minutes and 3 seconds", 3723 * S),
        ("5\N{MICRO SIGN}s", 5000),
        ("5\N{NO-BREAK SPACE}s", 5 * S),
        (".5d", 43_200 * S),
        ("1:02:03.5", 3723 * S + S // 2),
        ("1 day, 0:00:01", 86_401 * S),
        ("0 days 00:01:00", 60 * S),
        ("1-02:00:00", 93_600 * S),
        ("PT1H30M", 5400 * S),
        ("P1DT2S", 86_402 * S),
    ],
)
def test_a_duration_is_exact(written, ns):
    assert parse_duration(written) == ns


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("5 parsecs", "unknown unit 'parsecs'"),
        (-1, "negative"),
        ("-2s", "negative"),
        (float("nan"), "NaN"),
        (float("inf"), "100 years"),
        ("1e999s", "100 years"),
        (10**400, "100 years"),
        ("", "no duration"),
        ("nan", "no duration"),
        ("1h30", "no duration"),
        ("P1M", "no duration"),
        ("1 2s", "no duration"),
        ("1s 1s", "larger to smaller"),
        ("1:30", "h:mm or m:ss"),
        ("1,5s", "decimals with a point"),
        ("1" * 10_000, "no duration"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_duration_is_refused_with_its_cause(written, cause):
    with pytest.raises(InputError, match=cause):
        parse_duration(written)


@given(st.integers(0, 999), st.integers(0, 59), st.integers(0, 59), st.integers(0, 999))
def test_every_spelling_of_one_duration_agrees(h, m, s, ms):
    spellings = [f"{h}h{m}m{s}s{ms}ms", f"{h}:{m:02}:{s:02}.{ms:03}", f"PT{h}H{m}M{s}.{ms:03}S"]
    assert set(map(parse_duration, spellings)) == {((h * 60 + m) * 60 + s) * S + ms * 10**6}


@pytest.mark.parametrize(
    ("written", "per_second"),
    [("36/h", 0.01), ("3 per 5 min", 0.01), ("864 / Day", 0.01), (2.5, 2.5)],
)
def test_a_rate_is_read_per_second(written, per_second):
    assert parse_rate(written) == pytest.approx(per_second)


@pytest.mark.parametrize("written", ["40", "0/h", "1/0s", "40/fortnight", -1, float("nan")])
def test_a_bad_rate_is_refused(written):
    with pytest.raises(InputError):
        parse_rate(written)
