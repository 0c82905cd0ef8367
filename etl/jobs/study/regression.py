"""Cross-validated least squares from each user bucket's Gram matrix, so no row reaches the driver.

The columns of a Gram matrix are the controls, then the labels, then the outcome.
"""

from collections.abc import Mapping

import numpy as np

from etl.jobs.study.cohort import Cohort
from safro.statistics.estimate import Estimate
from safro.statistics.intervals import BUCKETS

# How many of the columns of `build_controls` each nested model reads.
CONTROL_COUNTS = {"none": 1, "prior": 16, "next_day": 20, "horizon": 28}

_FOLD_COUNT = 8
_RIDGE = 1e-8  # controls may be collinear in a short log


def build_controls(
    days: np.ndarray,
    active_days: Mapping[str, np.ndarray],
    searches: Mapping[str, np.ndarray],
    retained: np.ndarray,
    cohort: Cohort,
) -> np.ndarray:
    """Return the controls [user-days, columns], from each user-day's counts by span.

    They include quadratic and interaction terms of activity, so that the label's coefficient does
    not absorb a nonlinear activity effect.
    """

    def compute_rates(*spans: str) -> list[np.ndarray]:
        lengths = (cohort.count_in_span(cohort.valid_days, days, span) for span in spans)
        day_count = np.maximum(1, sum(lengths))
        active = sum(active_days[span] for span in spans) / day_count
        daily_searches = sum(searches[span] for span in spans) / day_count
        level = np.log1p(daily_searches)
        return [active, level, active**2, level**2, active * level, -np.expm1(-daily_searches)]

    past = compute_rates("past")
    inverse_length = 1 / cohort.count_in_span(cohort.valid_days, days, "past")
    prior = [
        np.log1p(searches["today"]),
        1 / searches["today"],
        *compute_rates("week")[:2],
        *compute_rates("month")[:2],
        *past,
        *(inverse_length * column for column in (1, *past[:2])),
    ]
    next_day = [retained * column for column in (1, inverse_length, *past[:2])]
    horizon = [*compute_rates("horizon")[:2], *compute_rates("past", "horizon")]
    return np.column_stack([np.ones(len(days)), *prior, *next_day, *horizon])


def residualize_on(grams: np.ndarray, controls: str) -> Residuals:
    """Return what the model `controls` leaves unexplained, from `grams` [BUCKETS, w, w]."""
    count = CONTROL_COUNTS[controls]
    targets = np.arange(max(CONTROL_COUNTS.values()), grams.shape[1])
    columns = np.append(np.arange(count), targets)
    grams = grams[:, columns][:, :, columns]
    held_out = np.empty((BUCKETS, len(targets), len(targets)))
    slopes = np.empty((BUCKETS, len(targets) - 1))
    for fold in range(_FOLD_COUNT):
        is_test = np.arange(BUCKETS) % _FOLD_COUNT == fold
        train = grams[~is_test].sum(axis=0)
        ridge = _RIDGE * np.diag(np.diag(train)[:count] + 1)
        coefficients = np.linalg.solve(train[:count, :count] + ridge, train[:count, count:])
        to_residuals = np.vstack([-coefficients, np.eye(len(targets))])
        held_out[is_test] = to_residuals.T @ grams[is_test] @ to_residuals
        residual_gram = to_residuals.T @ train @ to_residuals
        # At alpha 0 with no reformulations, a label equals `retained` and its residual is 0.
        variances = np.diag(residual_gram)[:-1] + _RIDGE * train[0, 0]
        slopes[is_test] = residual_gram[-1, :-1] / variances
    return Residuals(held_out, slopes)


class Residuals:
    """Each bucket's sums of products of the held-out residuals of the labels and the outcome."""

    def __init__(self, grams: np.ndarray, slopes: np.ndarray) -> None:
        self.squared_error = grams[:, -1, -1]
        self._covariance = grams[:, -1, :-1].T
        self._variance = np.diagonal(grams, axis1=1, axis2=2)[:, :-1].T
        self._removed_error = 2 * slopes.T * self._covariance - slopes.T**2 * self._variance

    def estimate_gain(self, label_index: int) -> Estimate:
        """Return the share of the squared error that the label removes."""
        return Estimate.from_ratio(self._removed_error[label_index], self.squared_error)

    def estimate_slope(self, label_index: int) -> Estimate:
        """Return the outcome's regression coefficient on the label."""
        return Estimate.from_ratio(self._covariance[label_index], self._variance[label_index])

    def compute_gain_at(self, slope: float, label_index: int) -> float:
        """Return the gain that the label would have if its true coefficient were `slope`."""
        return float(slope**2 * self._variance[label_index].sum() / self.squared_error.sum())
