"""Cohorts: the users who were first exposed under one split.

Users who arrive early differ from those who arrive late. If the split changes in between, as in
a ramp, the arms differ in that way too, so they must be compared within cohorts.
"""

import numpy as np
from scipy.special import chdtrc

_ALPHA = 0.01  # of dividing days whose split is constant, which costs a little precision
_MAX_DEPTH = 5  # so at most 32 cohorts


def find_cohort_starts(counts: np.ndarray, depth: int = 0) -> list[int]:
    """Return the index of each cohort's first day, by binary segmentation with chi-squared tests.

    `counts` [days, arms] are the users first exposed on each day that has any.
    """
    counts = counts[:, counts.any(axis=0)]
    if depth == _MAX_DEPTH or min(counts.shape) < 2:
        return [0]
    shares, earlier = counts.sum(axis=0) / counts.sum(), counts.cumsum(axis=0)[:-1]
    sizes = earlier.sum(axis=1)
    statistics = ((earlier - sizes[:, None] * shares) ** 2 / shares).sum(axis=1)
    statistics /= sizes * (1 - sizes / counts.sum())
    if chdtrc(len(shares) - 1, statistics.max()) * len(statistics) > _ALPHA:
        return [0]
    cut = int(statistics.argmax()) + 1
    before, after = (find_cohort_starts(part, depth + 1) for part in (counts[:cut], counts[cut:]))
    return [*before, *(cut + start for start in after)]


def compute_cohort_weights(sizes: np.ndarray) -> np.ndarray:
    """Return weights [cohorts, 2] that give two arms of `sizes` [cohorts, 2] the same cohorts.

    A cohort counts by its precision, so not at all if it lacks an arm. An arm's weighted size is
    its effective sample size.
    """
    precisions = sizes.prod(axis=1) / np.maximum(sizes.sum(axis=1), 1)
    weights = precisions[:, None] / np.maximum(sizes, 1)
    if not weights.any():
        return weights
    return weights * (weights * sizes).sum(axis=0) / (weights**2 * sizes).sum(axis=0)
