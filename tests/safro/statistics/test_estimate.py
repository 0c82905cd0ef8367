import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from safro.statistics.estimate import Estimate
from safro.statistics.intervals import BUCKETS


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


def test_difference_of_disjoint_clusters_has_welch_variance():
    values, is_first = np.random.default_rng(0).normal(size=25), np.arange(25) < 5
    first, second = (
        Estimate.from_ratio(values * rows, 1.0 * rows) for rows in (is_first, ~is_first)
    )
    expected = stats.sem(values[:5]) ** 2 + stats.sem(values[5:]) ** 2
    assert (first - second).variance == pytest.approx(expected)
    assert (first - second).cluster_count == 5


@given(st.integers(0, 1000))
def test_quotient_of_means_equals_ratio_of_sums(seed):
    sums = np.random.default_rng(seed).exponential(size=(30, 2))
    means = Estimate.from_ratio(sums, np.ones((30, 1)))
    actual, expected = means[0] / means[1], Estimate.from_ratio(*sums.T)
    assert (actual.value, actual.variance) == pytest.approx((expected.value, expected.variance))


def test_ratio_without_data_is_zero_and_has_no_clusters():
    estimate = Estimate.from_ratio(np.zeros(3), np.zeros(3))
    assert (estimate.value, estimate.variance, estimate.cluster_count) == (0, 0, 0)
