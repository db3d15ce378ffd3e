from math import inf

import pytest
from scipy import stats

from issue_sim.measure import BATCHES
from issue_sim.measure.estimates import student_cdf, student_quantile


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, BATCHES - 1])
def test_students_distribution_is_scipys(freedom):
    truth = stats.t(freedom)
    for value in -3, 0, 0.01, 1, 2.5, 8, 1e3, 1e200, inf:
        assert student_cdf(freedom, value) == pytest.approx(truth.cdf(value), abs=1e-13)
    for chance in 0.1, 0.975:
        assert student_quantile(freedom, chance) == pytest.approx(truth.ppf(chance), rel=1e-9)
