"""The user buckets that one huge order or a crawler dominates.

A bucket is an outlier if its squared residual exceeds the sum of all smaller ones, in both arms:
it would hold most of the estimate's variance. The rule treats both arms alike, so it does not bias
an A/A test.
"""

import numpy as np

from safro.statistics.estimate import divide_or_zero
from safro.statistics.metrics import FEEDBACK_PREFIX

# More large amounts than this could be the treatment's effect, so they all count.
_MAX_AMOUNT_OUTLIERS = 5
_MAX_OUTLIER_FRACTION = 0.05  # of the buckets whose total is not 0
_MIN_SHARE = 0.01  # of its arm's total, for one outlier


def compute_outlier_shares(column: str, totals: np.ndarray, assigned: np.ndarray) -> np.ndarray:
    """Return each outlier's residual as a share of its arm's total, and 0 for the other buckets.

    `totals` of `column`, `assigned` user-days and the result are [buckets, arms, looks].
    """
    if np.array_equal(totals, assigned):
        return np.zeros_like(totals)
    rates = np.sort(np.where(assigned > 0, divide_or_zero(totals, assigned), np.inf), axis=0)
    median = np.take_along_axis(rates, np.count_nonzero(assigned, axis=0)[None] // 2, axis=0)
    residuals = np.abs(totals - np.nan_to_num(median, posinf=0) * assigned)
    squares = np.sort(residuals.reshape(-1, totals.shape[2]) ** 2, axis=0)
    max_count = _MAX_OUTLIER_FRACTION * np.count_nonzero(totals, axis=(0, 1))
    if column.startswith(FEEDBACK_PREFIX):
        max_count = np.minimum(max_count, _MAX_AMOUNT_OUTLIERS)
    is_dominant = 2 * squares > squares.cumsum(axis=0)
    is_dominant &= np.arange(len(squares), 0, -1)[:, None] <= max_count
    shares = divide_or_zero(residuals, np.abs(totals).sum(axis=0))
    is_outlier = residuals**2 >= np.where(is_dominant, squares, np.inf).min(axis=0)
    return np.where(is_outlier & (shares >= _MIN_SHARE), shares, 0)
