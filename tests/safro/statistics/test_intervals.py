import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safro.statistics.intervals import BUCKETS, Estimate


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=40).filter(lambda xs: len(set(xs)) > 1))
def test_one_user_per_bucket_gives_student_t_interval(values):
    actual = Estimate.from_ratio(np.array(values, float), np.ones(len(values))).compute_interval()
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (actual.low, actual.high) == pytest.approx(tuple(expected))


def test_interval_covers_with_correlated_searches():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(400):
        searches = rng.geometric(0.05, 1000)
        failures = rng.binomial(searches, rng.beta(1, 3, 1000))
        buckets = rng.integers(BUCKETS, size=1000)
        estimate = Estimate.from_ratio(
            np.bincount(buckets, failures), np.bincount(buckets, searches)
        )
        interval = estimate.compute_interval()
        covered_count += interval.low < 0.25 < interval.high
    assert 0.92 < covered_count / 400 < 0.98


def test_one_bucket_gives_no_interval():
    assert Estimate.from_ratio(np.array([3.0, 0]), np.array([5.0, 0])).compute_interval() is None
