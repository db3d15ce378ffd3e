import numpy as np
import pytest
from pytest import approx

from issue_sim.fitting.distributions import (
    come_in_spells,
    distribution_of,
    distribution_of_counts,
)
from issue_sim.fitting.document import about, exactly
from issue_sim.model import parse_duration
from tests.fitting.records import S, op, simulated


def draws(name, *parameters):
    return getattr(np.random.default_rng(1), name)(*parameters, size=2_000)


SHAPES = [
    ("lognormal", draws("lognormal", 1, 0.6)),
    ("uniform", draws("uniform", 2, 9)),
    ("exponential", draws("exponential", 3)),
    ("empirical", draws("normal", 10, 1) + 20 * draws("binomial", 1, 0.3)),
    ("empirical", draws("lognormal", 1, 0.3) + 300 * draws("binomial", 1, 0.01)),
]


@pytest.mark.parametrize(("dist", "values"), SHAPES)
def test_the_shape_is_found_and_the_mean_and_the_tail_are_kept(dist, values):
    written = distribution_of(values, float)
    assert written["dist"] == dist
    [trace] = simulated({"a": op(written, count=5_000)}, slots=None)
    again = [each.settled_ns / S for each in trace.ops.values() if each.parent]
    assert np.mean(again) == approx(values.mean(), rel=0.15)
    assert np.quantile(again, 0.95) == approx(np.quantile(values, 0.95), rel=0.08)


def test_no_curve_reaches_past_a_limit_that_the_values_kept():
    values = draws("lognormal", 1, 0.6).clip(0, 9)
    assert max(distribution_of(values, float, below=9.1)["samples"]) <= 9


def test_a_rare_count_is_not_rounded_away():
    assert distribution_of_counts([0] * 98 + [1] * 2)["samples"] == [0] * 49 + [1]


@pytest.mark.parametrize("ns", [0, 1, 999, 10**6, 60 * 10**9, 61 * 10**9, 10**12 + 1, 10**18 + 7])
def test_times_are_read_back_as_written(ns):
    assert parse_duration(exactly(ns)) == ns
    assert parse_duration(about(ns)) == approx(ns, rel=0.001)


def test_chance_alone_makes_no_spells():
    values = draws("exponential", 1)
    assert not any(come_in_spells(values[:count]) for count in range(50, 2_000, 50))
    assert come_in_spells(values * np.repeat([1, 1.5], 1_000))
