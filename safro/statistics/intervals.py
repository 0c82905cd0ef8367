"""Fixed-horizon intervals with users as units, from sums over a fixed number of user buckets.

A user's searches are not independent, but buckets are, and the driver sees only the buckets.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

BUCKETS = 256


class Interval(BaseModel):
    """A point estimate and its confidence interval, 95% unless stated otherwise."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class Estimate:
    """A value and each bucket's influence on it, whose norm is the delta-method standard error."""

    value: float
    influence_values: np.ndarray  # [buckets]
    bucket_count: int  # of the buckets that contain a user

    @classmethod
    def from_ratio(cls, numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
        """Return the ratio of the totals of `numerator` and `denominator`, each [buckets]."""
        bucket_count, total = int(np.count_nonzero(denominator)), denominator.sum()
        if bucket_count < 2:
            return cls(np.nan, np.zeros(len(numerator)), bucket_count)
        value = numerator.sum() / total
        correction = np.sqrt(bucket_count / (bucket_count - 1))
        return cls(value, (numerator - value * denominator) / total * correction, bucket_count)

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(
            self.value - other.value,
            self.influence_values - other.influence_values,
            min(self.bucket_count, other.bucket_count),
        )

    def compute_interval(self) -> Interval | None:
        """Return Student's 95% interval, or None if fewer than two buckets contain users."""
        if self.bucket_count < 2:
            return None
        margin = stdtrit(self.bucket_count - 1, 0.975) * np.linalg.norm(self.influence_values)
        return Interval(value=self.value, low=self.value - margin, high=self.value + margin)
