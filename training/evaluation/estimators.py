"""Off-policy estimators of a policy's mean outcome per search.

For a search with observed outcome y, importance weight w (see samples.py) and a model's
predictions q(policy) and q(logged action):

    inverse propensity scoring (IPS)   mean(w * y)
    self-normalised IPS (SNIPS)        mean(w * y) / mean(w)
    doubly robust (DR)                 mean(q(policy) + w * (y - q(logged action)))

With w of the policy's own weights, the doubly robust estimator is unbiased whatever q is, and a
good q lowers its variance. With w of a pool of similar actions it has a lower variance still. It
is then an unbiased estimate of the pool's value plus the pooling correction,
mean(q(policy) - q(pool)), which is the only part that a wrong model can bias.
"""

from typing import NamedTuple

import numpy as np

from training.evaluation.axes import CHALLENGER
from training.evaluation.samples import OffPolicySamples
from training.evaluation.standard_errors import (
    ClusteredEstimate,
    UserClusters,
    compute_effective_size,
)

_MEAN_WEIGHT_TOLERANCE = 0.1

FIRST, SECOND = range(2)  # the `pair` axis: the challenger, and the policy it is compared with
PoolPair = tuple[int, int]


class PoolStatistics(NamedTuple):
    """Of each pool of a pair's two policies, over the searches where their lists differ."""

    effective_size: np.ndarray  # [pair, pools]
    mean_weight: np.ndarray  # [pair, pools]: 1 if the propensities are right
    is_balanced: np.ndarray  # [pair, pools]: mean_weight is consistent with 1
    noise: np.ndarray  # [pair, pools]: the standard error per unit of residual spread
    corrections: np.ndarray  # [pair, pools, targets]


class PolicyPair:
    """The challenger and `baseline`, on `samples` that are all randomized.

    Where both give the same list they share an importance weight, so their difference is 0.
    """

    def __init__(self, samples: OffPolicySamples, baseline: int) -> None:
        self.samples, self.policies = samples, [CHALLENGER, baseline]
        self.differs = samples.differs[:, baseline]
        self.clusters = UserClusters(samples.user, samples.sample_weight)
        self.differing_share = float(self.clusters.row_shares @ self.differs)
        self.pools = self._compute_pool_statistics()

    def choose_pools(self, errors: np.ndarray, min_effective_size: float) -> PoolPair:
        """Return each policy's usable pool with the smallest of `errors` [pair, pools].

        A policy with no usable pool gets the one with the largest effective sample size.
        """
        sizes = self.pools.effective_size
        is_usable = self.pools.is_balanced & (sizes >= min_effective_size)
        best = np.where(is_usable, errors, np.inf).argmin(axis=1)
        first, second = np.where(is_usable.any(axis=1), best, sizes.argmax(axis=1)).tolist()
        return first, second

    def get_importance(self, pools: PoolPair) -> np.ndarray:
        """Return the importance weights [b, pair] under `pools`."""
        first, second = self.samples.importance[:, self.policies, pools].T
        return np.column_stack([np.where(self.differs, first, second), second])

    def compute_pooling_correction(self, pools: PoolPair, target: int) -> float:
        """Return the part of the doubly robust difference that comes from the model alone."""
        first, second = self.pools.corrections[[FIRST, SECOND], pools, target]
        return float(first - second) * self.differing_share

    def _compute_pool_statistics(self) -> PoolStatistics:
        rows = np.flatnonzero(self.differs if self.differs.any() else ~self.differs)
        samples, cells = self.samples, np.ix_(rows, self.policies)
        clusters = UserClusters(samples.user[rows], samples.sample_weight[rows])
        mean_weight = clusters.compute_mean(samples.importance[cells])
        tolerance = _MEAN_WEIGHT_TOLERANCE + 3 * mean_weight.standard_error
        contributions = samples.importance[cells] * clusters.row_shares[:, None, None]
        row_shares = np.zeros(len(self.differs), np.float32)
        row_shares[rows] = clusters.row_shares
        return PoolStatistics(
            effective_size=compute_effective_size(contributions),
            mean_weight=mean_weight.value,
            is_balanced=np.abs(mean_weight.value - 1) <= tolerance,
            noise=np.linalg.norm(contributions, axis=0),
            corrections=np.tensordot(row_shares, samples.corrections, 1)[self.policies],
        )


def estimate_ips(pair: PolicyPair, pools: PoolPair, target: int) -> ClusteredEstimate:
    """Return both policies' values [pair] by inverse propensity scoring."""
    observed = pair.samples.observed[:, target, None]
    return pair.clusters.compute_mean(pair.get_importance(pools) * observed)


def estimate_snips(pair: PolicyPair, pools: PoolPair, target: int) -> ClusteredEstimate:
    """Return both policies' values [pair] by self-normalised inverse propensity scoring."""
    mean_weight = pair.clusters.compute_mean(pair.get_importance(pools))
    return estimate_ips(pair, pools, target) / mean_weight


def estimate_doubly_robust(
    pair: PolicyPair, pools: PoolPair, target: int, residuals: np.ndarray | None = None
) -> ClusteredEstimate:
    """Return both policies' values [pair] by the doubly robust estimator.

    `residuals` [b] replaces the samples' own, for a caller that caps outliers.
    """
    samples = pair.samples
    residuals = samples.residuals[:, target] if residuals is None else residuals
    # Move the model's mean error into its prediction, where no importance weight multiplies it.
    offset = pair.clusters.row_shares @ residuals
    predicted = samples.predicted[:, pair.policies, target] * samples.uses_model[:, None] + offset
    return pair.clusters.compute_mean(
        predicted + pair.get_importance(pools) * (residuals - offset)[:, None]
    )
