"""The effect of a treatment on a ratio metric, at each daily look: delta method and CUPED.

A look covers the days from the first through its own. A period is a run of days with one
allocation. Arms are compared within periods and the periods are then averaged, since pooling days
with different shares would confound the treatment with the calendar.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from safro.statistics.confidence_sequence import compute_tail_probabilities
from safro.statistics.metrics import RatioMetric
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.results import Effect
from training.evaluation.records import Interval

MIN_BUCKETS = 20  # an arm with fewer non-empty buckets, so about as few users, gets no interval
_SMALL_ARM_SHARE = 0.25


class _RatioSeries(NamedTuple):
    value: np.ndarray  # [looks]
    influence: np.ndarray  # [looks, buckets]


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
    arms = (treatment, control)  # the first axis of every [arms, ...] array
    day_count = len(control.current["assigned"])
    periods = [slice(*ends) for ends in pairwise([*period_starts, day_count])]
    denominators = np.array([arm.current[metric.denominator] for arm in arms])
    weights, sizes = _compute_period_weights(denominators.sum(axis=2), periods)
    bucket_counts = np.count_nonzero(denominators.cumsum(axis=1), axis=2)  # [arms, looks]

    outcomes, covariates = (
        [
            _average_ratios(sums[metric.numerator], sums[metric.denominator], periods, weights)
            for sums in columns
        ]
        for columns in ((treatment.current, control.current), (treatment.prior, control.prior))
    )
    means, variances = _adjust_by_covariate(outcomes, covariates, sizes)
    variances *= _divide_sums(bucket_counts, bucket_counts - 1)
    # A sample that misses the rare values underestimates its own variance. That is usual in a
    # small arm, and in any arm for a heavy-tailed metric, so the pooled variance is a floor.
    unit_variance = _divide_sums((variances * sizes**2).sum(axis=0), sizes.sum(axis=0))
    has_floor = (sizes < _SMALL_ARM_SHARE * sizes.sum(axis=0)) | metric.is_heavy_tailed
    variances = np.maximum(variances, has_floor * _divide_sums(unit_variance, sizes))

    degrees = _compute_welch_degrees(variances, bucket_counts)
    information_days = _count_information_days(treatment, control)
    sequential_critical, one_sided_critical = (
        -stdtrit(degrees, compute_tail_probabilities(information_days, level))
        for level in (alpha, 2 * alpha)
    )
    difference, error = means[0] - means[1], np.sqrt(variances.sum(axis=0))
    differences = _build_intervals(difference, error * sequential_critical)
    fixed_horizons = _build_intervals(difference, error * stdtrit(degrees, 0.975))
    relatives = _build_relative_intervals(means, variances, sequential_critical)
    sequential_bounds = _build_relative_intervals(means, variances, one_sided_critical)
    bounds = _build_relative_intervals(means, variances, stdtrit(degrees, 0.95))

    is_estimable = (bucket_counts.min(axis=0) >= MIN_BUCKETS) & np.isfinite(error + difference)
    return [
        Effect(
            control=outcomes[1].value[look],
            treatment=outcomes[0].value[look],
            difference=differences[look],
            fixed_horizon=fixed_horizons[look],
            relative=relatives[look],
            sequential_bounds=sequential_bounds[look],
            fixed_horizon_bounds=bounds[look],
        )
        if is_estimable[look] and sizes[0, look]
        else None
        for look in range(day_count)
    ]


def _compute_period_weights(
    daily_denominators: np.ndarray, periods: Sequence[slice]
) -> tuple[np.ndarray, np.ndarray]:
    """Return inverse-variance weights [periods, looks] and effective sizes [arms, looks].

    `daily_denominators` is [arms, days].
    """
    totals = np.zeros((len(periods), *daily_denominators.shape))
    for period_totals, days in zip(totals, periods, strict=True):
        period_totals[:, days] = daily_denominators[:, days]
    totals = totals.cumsum(axis=2)  # [periods, arms, looks]
    precisions = _divide_sums(totals.prod(axis=1), totals.sum(axis=1))
    weights = _divide_sums(precisions, precisions.sum(axis=0))
    return weights, _divide_sums(1, _divide_sums(weights[:, None] ** 2, totals).sum(axis=0))


def _average_ratios(
    numerator: np.ndarray, denominator: np.ndarray, periods: Sequence[slice], weights: np.ndarray
) -> _RatioSeries:
    """Return the weighted mean over periods of the ratio of two sums, each [days, buckets]."""
    value, influence = np.zeros(len(numerator)), np.zeros(numerator.shape)
    for days, period_weights in zip(periods, weights, strict=True):
        numerators, denominators = numerator[days].cumsum(axis=0), denominator[days].cumsum(axis=0)
        totals = denominators.sum(axis=1)
        ratios = _divide_sums(numerators.sum(axis=1), totals)
        residuals = (numerators - ratios[:, None] * denominators) * _divide_sums(1, totals)[:, None]
        # A look after the period's end sees the whole period.
        rows = np.minimum(np.arange(len(value) - days.start), len(ratios) - 1)
        value[days.start :] += period_weights[days.start :] * ratios[rows]
        influence[days.start :] += period_weights[days.start :, None] * residuals[rows]
    return _RatioSeries(value, influence)


def _adjust_by_covariate(
    outcomes: Sequence[_RatioSeries], covariates: Sequence[_RatioSeries], sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return CUPED's adjusted means and their variances, each [arms, looks].

    The slope is pooled over both arms' users, so that a small arm does not overfit it.
    """
    outcome_values, outcome_influence = map(np.array, zip(*outcomes, strict=True))
    covariate_values, covariate_influence = map(np.array, zip(*covariates, strict=True))
    covariance = np.vecdot(outcome_influence, covariate_influence)
    covariate_variance = np.vecdot(covariate_influence, covariate_influence)
    # A constant covariate has a variance of rounding errors, and an absent one has none.
    is_informative = (covariate_variance > 1e-20 * covariate_values**2).all(axis=0)
    slope = is_informative * _divide_sums(
        (covariance * sizes**2).sum(axis=0), (covariate_variance * sizes**2).sum(axis=0)
    )
    covariate_mean = _divide_sums((covariate_values * sizes).sum(axis=0), sizes.sum(axis=0))
    residuals = outcome_influence - slope[:, None] * covariate_influence
    means = outcome_values - slope * (covariate_values - covariate_mean)
    return means, np.vecdot(residuals, residuals)


def _compute_welch_degrees(variances: np.ndarray, bucket_counts: np.ndarray) -> np.ndarray:
    """Return the Welch-Satterthwaite degrees of freedom [looks] from inputs [arms, looks]."""
    spread = _divide_sums(variances**2, bucket_counts - 1).sum(axis=0)
    return np.maximum(_divide_sums(variances.sum(axis=0) ** 2, spread), MIN_BUCKETS - 1)


def _count_information_days(treatment: ArmSums, control: ArmSums) -> np.ndarray:
    """Return each look's information [looks], in days at the first day's split."""
    treated, untreated = (arm.current["assigned"].sum(axis=1) for arm in (treatment, control))
    balance = _divide_sums(treated * untreated, (treated + untreated) ** 2)
    return _divide_sums(balance.cumsum(), balance[np.argmax(balance > 0)])


def _build_intervals(values: np.ndarray, margins: np.ndarray) -> list[Interval]:
    return [
        Interval(value=value, low=value - margin, high=value + margin)
        for value, margin in zip(values.tolist(), margins.tolist(), strict=True)
    ]


def _build_relative_intervals(
    means: np.ndarray, variances: np.ndarray, critical_values: np.ndarray
) -> list[Interval | None]:
    """Return Fieller's interval of treatment / control - 1 at each look, None where unbounded.

    It holds the ratios r with (treatment - r * control)**2 <= z**2 * (v_t + r**2 * v_c). Unlike
    the delta method's interval, it keeps its level when the control is a small arm.
    """
    (treatment, control), (treatment_margin, control_margin) = means, variances * critical_values**2
    quadratic = np.where(control > 0, control**2 - control_margin, 0)
    discriminant = treatment**2 * control_margin + quadratic * treatment_margin
    center = _divide_sums(treatment * control, quadratic) - 1
    margin = _divide_sums(np.sqrt(np.maximum(discriminant, 0)), quadratic)
    rows = np.array(
        [_divide_sums(treatment, control) - 1, center - margin, center + margin, quadratic]
    )
    return [
        Interval(value=value, low=low, high=high) if coefficient > 0 else None
        for value, low, high, coefficient in rows.T.tolist()
    ]


def _divide_sums(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, with 0 where `denominator` is not positive."""
    return np.where(denominator > 0, numerator, 0) / np.where(denominator > 0, denominator, 1)
