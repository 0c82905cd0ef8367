"""The effect of a treatment on a ratio metric, at each daily look, adjusted by CUPED.

A look covers the days from the first through its own. A period is a run of days with one
allocation. Arms are compared within periods and the periods are then averaged, since pooling days
with different shares would confound the treatment with the calendar.
"""

from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
from scipy.special import stdtrit

from safro.statistics.confidence_sequence import PLANNED_TAIL, compute_tail_probabilities
from safro.statistics.estimate import Estimate, divide_or_zero
from safro.statistics.intervals import Effect, Interval
from safro.statistics.metrics import RatioMetric
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.outliers import compute_outlier_shares

MIN_BUCKETS = 20  # an arm with fewer non-empty buckets, so about as few users, gets no interval
_SMALL_ARM_SHARE = 0.25


def estimate_effects(
    metric: RatioMetric,
    treatment: ArmSums,
    control: ArmSums,
    period_starts: Sequence[int] = (0,),
    alpha: float = 0.05,
) -> list[Effect | None]:
    """Return the effect on `metric` at each look, or None where an arm has too few users.

    Args:
        metric: The ratio to compare.
        treatment: The treated arm's sums.
        control: The control arm's sums, over the same days.
        period_starts: The index of each period's first day, ascending from 0.
        alpha: The probability that the confidence sequence ever misses the true effect.
    """
    day_count = len(control.current["assigned"])
    periods = list(pairwise([*(start for start in period_starts if start < day_count), day_count]))

    def accumulate_column(*arms: np.ndarray) -> np.ndarray:
        """Return each period's running totals [buckets, periods, arms, looks]."""
        totals = np.zeros((arms[0].shape[1], len(periods), 2, day_count))
        for (index, (start, stop)), arm in product(enumerate(periods), range(2)):
            totals[:, index, arm, start:stop] = arms[arm][start:stop].cumsum(axis=0).T
            totals[:, index, arm, stop:] = totals[:, index, arm, stop - 1, None]
        return totals

    columns = metric.numerator, metric.denominator
    sums = [
        accumulate_column(treated[column], untreated[column])
        for treated, untreated in (
            (treatment.current, control.current),
            (treatment.prior, control.prior),
        )
        for column in columns
    ]
    totals = [column.sum(axis=0) for column in sums[:2]]
    plain_means = (divide_or_zero(*totals) * _compute_period_weights(totals[1])[0]).sum(axis=0)
    assigned = accumulate_column(treatment.current["assigned"], control.current["assigned"])
    assigned = assigned.sum(axis=1)
    outlier_shares = [
        compute_outlier_shares(column, column_sums.sum(axis=1), assigned)
        for column, column_sums in zip(columns, sums, strict=False)
    ]
    if (is_outlier := np.add(*outlier_shares) > 0).any():
        sums = [column * ~is_outlier[:, None] for column in sums]
    numerators, denominators, *prior = sums
    weights, sizes = _compute_period_weights(denominators.sum(axis=0))
    bucket_counts = np.count_nonzero(denominators.any(axis=1), axis=0)  # [arms, looks]
    outcome, covariate = (
        Estimate(ratios.value.sum(axis=0), ratios.influence.sum(axis=1), bucket_counts)
        for pair in ((numerators, denominators), prior)
        for ratios in [Estimate.from_ratio(*pair) * weights]
    )
    means, variances = _adjust_by_covariate(outcome, covariate, sizes)
    # A sample that misses the rare values underestimates its own variance. That is usual in a
    # small arm, and in any arm for a heavy-tailed metric, so the pooled variance is a floor.
    unit_variance = divide_or_zero((variances * sizes**2).sum(axis=0), sizes.sum(axis=0))
    has_floor = (sizes < _SMALL_ARM_SHARE * sizes.sum(axis=0)) | metric.is_heavy_tailed
    variances = np.maximum(variances, has_floor * divide_or_zero(unit_variance, sizes))

    degrees = _compute_welch_degrees(variances, bucket_counts)
    sequential_critical, one_sided_critical = (
        -stdtrit(degrees, compute_tail_probabilities(day_count, level))
        for level in (alpha, 2 * alpha)
    )
    difference, error = means[0] - means[1], np.sqrt(variances.sum(axis=0))
    sequential_margin, fixed_margin = error * sequential_critical, error * stdtrit(degrees, 0.975)
    relatives, sequential_bounds, bounds, planned_bounds = (
        _build_relative_intervals(means, variances, critical_values)
        for critical_values in (
            sequential_critical,
            one_sided_critical,
            stdtrit(degrees, 0.95),
            stdtrit(degrees, 1 - PLANNED_TAIL),
        )
    )

    numerator_shares = outlier_shares[0].sum(axis=0).T.tolist()
    is_estimable = (bucket_counts.min(axis=0) >= MIN_BUCKETS) & np.isfinite(error + difference)
    return [
        Effect(
            control=plain_means[1, look],
            treatment=plain_means[0, look],
            difference=Interval.from_margin(difference[look], sequential_margin[look]),
            fixed_horizon=Interval.from_margin(difference[look], fixed_margin[look]),
            relative=relatives[look],
            sequential_bounds=sequential_bounds[look],
            fixed_horizon_bounds=bounds[look],
            planned_bounds=planned_bounds[look],
            outlier_shares=numerator_shares[look],
        )
        if is_estimable[look] and sizes[0, look]
        else None
        for look in range(day_count)
    ]


def _compute_period_weights(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return inverse-variance weights [periods, 1, looks] and effective sizes [arms, looks], from
    the denominator's `totals` [periods, arms, looks]."""
    precisions = divide_or_zero(totals.prod(axis=1), totals.sum(axis=1))[:, None]
    weights = divide_or_zero(precisions, precisions.sum(axis=0))
    return weights, divide_or_zero(1, divide_or_zero(weights**2, totals).sum(axis=0))


def _adjust_by_covariate(
    outcome: Estimate, covariate: Estimate, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return CUPED's adjusted means and their variances. Every array is [arms, looks].

    The slope is pooled over both arms' users, so that a small arm does not overfit it.
    """
    covariance, variance = (side.compute_covariance(covariate) for side in (outcome, covariate))
    # A constant covariate has a variance of rounding errors, and an absent one has none.
    is_informative = (variance > 1e-20 * covariate.value**2).all(axis=0)
    slope = is_informative * divide_or_zero(
        (covariance * sizes**2).sum(axis=0), (variance * sizes**2).sum(axis=0)
    )
    covariate_mean = divide_or_zero((covariate.value * sizes).sum(axis=0), sizes.sum(axis=0))
    adjusted = outcome - covariate * slope
    return adjusted.value + slope * covariate_mean, adjusted.variance


def _compute_welch_degrees(variances: np.ndarray, bucket_counts: np.ndarray) -> np.ndarray:
    """Return the Welch-Satterthwaite degrees of freedom [looks] from inputs [arms, looks]."""
    spread = divide_or_zero(variances**2, bucket_counts - 1).sum(axis=0)
    return np.maximum(divide_or_zero(variances.sum(axis=0) ** 2, spread), MIN_BUCKETS - 1)


def _build_relative_intervals(
    means: np.ndarray, variances: np.ndarray, critical_values: np.ndarray
) -> list[Interval | None]:
    """Return Fieller's interval of (treatment - control) / |control| at each look, or None.

    It holds the ratios r with (treatment - r * control)**2 <= z**2 * (v_t + r**2 * v_c). Unlike
    the delta method's interval, it keeps its level when the control is a small arm.
    """
    sign = np.where(means[1] < 0, -1, 1)
    treatment, control = means * sign
    treatment_margin, control_margin = variances * critical_values**2
    quadratic = control**2 - control_margin  # the interval is unbounded unless this is positive
    discriminant = treatment**2 * control_margin + quadratic * treatment_margin
    center = sign * (divide_or_zero(treatment * control, quadratic) - 1)
    margin = divide_or_zero(np.sqrt(np.maximum(discriminant, 0)), quadratic)
    change = sign * (divide_or_zero(treatment, control) - 1)
    rows = np.array([change, center - margin, center + margin, quadratic])
    return [
        Interval(value=value, low=low, high=high) if coefficient > 0 else None
        for value, low, high, coefficient in rows.T.tolist()
    ]
