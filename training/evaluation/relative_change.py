"""A guardrail metric's change from the production weights, relative to its magnitude there.

The interval is that of the doubly robust estimator, so it does not assume that the model of the
metric's amount is right. On a typical log it is several points wide, while a limit is 2%. The
point estimate therefore starts from the model's prediction, which is far less noisy, and moves
to the doubly robust value as the log grows or as the two disagree.
"""

from typing import NamedTuple

import numpy as np

from safro.statistics.intervals import Interval
from training.evaluation.estimators import FIRST, SECOND, PolicyPair, estimate_doubly_robust
from training.evaluation.pools import POOL_SHARES

BOUND_TAIL = 0.05
_PREDICTION_ERROR = 0.01  # the prior standard deviation of the model's error in a relative change
# The standard deviation of a pooling correction's error: a share of the correction, and a
# relative error that grows with the pool, in case the model misses a difference altogether.
_CORRECTION_ERROR = 0.5
_POOL_ERROR = 0.04 * POOL_SHARES
_UNMODELLED_POOL_ERROR = 0.3 * POOL_SHARES
_MAX_CAPPED_SEARCHES = 5


class RelativeChange(NamedTuple):
    interval: Interval
    lower_bound: float  # each is one-sided, at BOUND_TAIL
    upper_bound: float


def estimate_relative_change(
    pair: PolicyPair, target: int, predicted_change: float, min_effective_size: float
) -> RelativeChange | None:
    """Return the change of metric `target`, or None if the log supports no estimate."""
    observed = pair.samples.observed[:, target]
    if not (pair.differs.any() and observed.any()):
        return RelativeChange(Interval.from_margin(0, 0), 0, 0)
    residuals = pair.samples.residuals[:, target] - observed + cap_outliers(observed)
    shares, uses_model = pair.clusters.row_shares, bool(pair.samples.uses_model.all())
    spread = np.sqrt(shares @ (residuals - shares @ residuals) ** 2)
    pooling_errors = compute_pooling_errors(
        pair.pools.corrections[..., target], abs(shares @ cap_outliers(observed)), uses_model
    )
    errors = np.hypot(spread * pair.pools.noise, pooling_errors)
    pools = pair.choose_pools(errors, min_effective_size)
    chosen = ([FIRST, SECOND], pools)
    values = estimate_doubly_robust(pair, pools, target, residuals)
    baseline = abs(float(values.value[SECOND]))
    has_overlap = pair.pools.effective_size[chosen].min() >= min_effective_size
    sign = np.sign(shares @ observed)  # of the metric, which a usable estimate must share
    if not (
        has_overlap and pair.pools.is_balanced[chosen].all() and values.value[SECOND] * sign > 0
    ):
        return None

    change = (values[FIRST] - values[SECOND]) / (values[SECOND] * sign)
    # The few heavily weighted rows may by chance hold no large amount, which would understate
    # the standard error. The spread of all rows gives it a floor.
    importance = pair.get_importance(pools)
    noise_floor = spread * np.linalg.norm(shares * (importance[:, FIRST] - importance[:, SECOND]))
    standard_error = float(
        np.hypot(
            max(float(change.standard_error), noise_floor / baseline),
            np.linalg.norm(pooling_errors[chosen]) * pair.differing_share / baseline,
        )
    )
    value, margin = (
        float(change.value),
        change.compute_critical_value(0.025) * standard_error,
    )
    estimate = (
        _shrink_estimate(value, predicted_change, standard_error, margin) if uses_model else value
    )
    interval = Interval(value=estimate, low=value - margin, high=value + margin)
    bound_margin = change.compute_critical_value(BOUND_TAIL) * standard_error
    return RelativeChange(interval, value - bound_margin, value + bound_margin)


def compute_pooling_errors(
    corrections: np.ndarray, mean_amount: float, uses_model: bool = True
) -> np.ndarray:
    """Return the assumed standard deviation of the error of `corrections` [..., pools]."""
    pool_errors = _POOL_ERROR if uses_model else _UNMODELLED_POOL_ERROR
    return np.hypot(_CORRECTION_ERROR * corrections, pool_errors * mean_amount)


def cap_outliers(amounts: np.ndarray) -> np.ndarray:
    """Return `amounts` [b] with the largest few of each sign, at most 1% of them, capped.

    One order from a bot cannot then decide a promotion. The count is bounded, so the bias
    vanishes as the log grows.
    """
    low, high = (
        min(_MAX_CAPPED_SEARCHES, int(np.count_nonzero(has_sign)) // 100)
        for has_sign in (amounts < 0, amounts > 0)
    )
    return amounts.clip(*np.partition(amounts, [low, -1 - high])[[low, -1 - high]])


def _shrink_estimate(
    value: float, prediction: float, standard_error: float, margin: float
) -> float:
    """Return the precision-weighted mean of the doubly robust `value` and the `prediction`.

    A discrepancy beyond `margin` raises the prediction's variance, which keeps the result
    within `margin` of `value`.
    """
    discrepancy = value - prediction
    variance = max(_PREDICTION_ERROR**2, discrepancy**2 - margin**2)
    return prediction + discrepancy * variance / (variance + standard_error**2)
