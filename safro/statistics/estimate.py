"""Estimates with clustered standard errors, by the delta method.

One user's searches are not independent, but clusters of whole users are.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from safro.statistics.intervals import Interval


@dataclass(frozen=True)
class Estimate:
    """An array of estimates, and each cluster's first-order influence on them."""

    value: np.ndarray  # [...]
    influence: np.ndarray  # [clusters, ...]
    cluster_count: np.ndarray  # [...]: of the clusters that are not empty

    @classmethod
    def from_ratio(cls, numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
        """Return the ratios [...] of the totals of two sums [clusters, ...]; 0 without data."""
        numerators, denominators = np.broadcast_arrays(numerators, denominators)
        total = denominators.sum(axis=0)
        value = divide_or_zero(numerators.sum(axis=0), total)
        influence = divide_or_zero(numerators - value * denominators, total)
        return cls(value, influence, np.count_nonzero(denominators, axis=0))

    def __getitem__(self, index: int) -> Estimate:
        return Estimate(self.value[index], self.influence[:, index], self.cluster_count[index])

    def __sub__(self, other: Estimate) -> Estimate:
        """Each side keeps its own small-sample correction, and the smaller cluster count holds."""
        count = np.minimum(self.cluster_count, other.cluster_count)
        first, second = (
            side.influence * np.sqrt(_get_correction(side.cluster_count) / _get_correction(count))
            for side in (self, other)
        )
        return Estimate(self.value - other.value, first - second, count)

    def __mul__(self, factor: np.ndarray) -> Estimate:
        return Estimate(self.value * factor, self.influence * factor, self.cluster_count)

    def __truediv__(self, other: Estimate) -> Estimate:
        ratio = divide_or_zero(self.value, other.value)
        residual = self - other * ratio
        influence = divide_or_zero(residual.influence, other.value)
        return Estimate(ratio, influence, residual.cluster_count)

    @property
    def variance(self) -> np.ndarray:
        return self.compute_covariance(self) * _get_correction(self.cluster_count)

    @property
    def standard_error(self) -> np.ndarray:
        return np.sqrt(self.variance)

    def compute_covariance(self, other: Estimate) -> np.ndarray:
        """Return the covariances [...] with `other`, without a small-sample correction."""
        return np.vecdot(self.influence, other.influence, axis=0)

    def compute_critical_value(self, tail: float) -> float:
        """Return a scalar estimate's quantile of Student's t, with probability `tail` above it."""
        return float(stdtrit(max(int(self.cluster_count) - 1, 1), 1 - tail))

    def compute_interval(self, tail: float = 0.025, widening: float = 0.0) -> Interval:
        """Return a scalar estimate's interval: `tail` on each side, plus `widening` on each."""
        margin = self.compute_critical_value(tail) * float(self.standard_error) + widening
        return Interval.from_margin(float(self.value), margin)


def divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, with 0 where `denominator` is not positive."""
    return np.where(denominator > 0, numerator, 0) / np.where(denominator > 0, denominator, 1)


def _get_correction(cluster_count: np.ndarray) -> np.ndarray:
    return 1 + 1 / np.maximum(cluster_count - 1, 1)  # Bessel's
