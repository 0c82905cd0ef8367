"""The estimate of a guardrail metric's relative change."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from tests.support.off_policy_samples import create_samples
from training.evaluation.axes import FIRST_METRIC, PRODUCTION_POLICY
from training.evaluation.estimators import PolicyPair
from training.evaluation.relative_change import estimate_relative_change


def estimate_change(samples, predicted_change=0.0):
    pair = PolicyPair(samples, PRODUCTION_POLICY)
    return estimate_relative_change(pair, FIRST_METRIC, predicted_change, 100)


@pytest.mark.parametrize(("order_rate", "order_sigma"), [(0.5, 0.3), (0.1, 1.5)])
def test_lower_bound_covers_true_loss_with_biased_model(order_rate, order_sigma):
    options = {"order_rate": order_rate, "order_sigma": order_sigma, "claimed_revenue_change": 0}
    logs = (create_samples(0, -0.1, seed, searches=2000, **options) for seed in range(1000))
    changes = [estimate_change(log) for log in logs]
    assert np.mean([change.lower_bound >= -0.1 for change in changes]) <= 0.05
    assert np.mean([c.interval.low <= -0.1 <= c.interval.high for c in changes]) >= 0.94


def test_estimate_is_less_noisy_than_interval_when_model_is_right():
    intervals = [estimate_change(create_samples(seed=seed)).interval for seed in range(30)]
    centers = [(interval.low + interval.high) / 2 for interval in intervals]
    assert np.std([interval.value for interval in intervals]) < 0.5 * np.std(centers)


@hypothesis_settings(max_examples=25)
@given(st.floats(-0.5, 0.5), st.floats(-0.5, 0.5))
def test_estimate_lies_in_its_interval_for_any_prediction(true_change, predicted_change):
    samples = create_samples(0, true_change, searches=4000, claimed_revenue_change=predicted_change)
    interval, lower_bound, upper_bound = estimate_change(samples, predicted_change)
    assert interval.low <= interval.value <= interval.high
    assert interval.low < lower_bound < upper_bound < interval.high


def test_loss_is_detected_despite_revenue_outlier():
    samples = create_samples(0, -0.3, claimed_revenue_change=0)
    row = samples.importance[:, 0, 0].argmax()
    samples.observed[row, FIRST_METRIC] += 1e6
    samples.residuals[row, FIRST_METRIC] += 1e6
    assert estimate_change(samples).interval.high < -0.2


def test_metric_that_is_always_zero_has_no_change():
    assert estimate_change(create_samples(order_rate=0)).lower_bound == 0
