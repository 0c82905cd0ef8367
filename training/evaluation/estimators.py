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
from scipy import sparse

from safro.statistics.estimate import Estimate, divide_or_zero
from training.evaluation.axes import CHALLENGER
from training.evaluation.samples import OffPolicySamples

_MEAN_WEIGHT_TOLERANCE = 0.1
_MAX_CLUSTERS = 4096  # more users share clusters, which keeps the variance estimate unbiased

FIRST, SECOND = range(2)  # the `pair` axis: the challenger, and the policy it is compared with
PoolPair = tuple[int, int]


class UserClusters:
    """Groups rows by `users` [rows]. Each row counts by its `sample_weights` [rows]."""

    def __init__(self, users: np.ndarray, sample_weights: np.ndarray) -> None:
        distinct_users, user_indices = np.unique(users, return_inverse=True)
        self.user_count = len(distinct_users)
        self.row_shares = sample_weights / sample_weights.sum()
        cells = (user_indices % _MAX_CLUSTERS, np.arange(len(users)))
        self._shares = sparse.csr_array((self.row_shares, cells))  # [clusters, rows]

    def compute_mean(self, values: np.ndarray) -> Estimate:
        """Return the weighted mean [...] of `values` [rows, ...]."""
        sums = (self._shares @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
        shares = self._shares.sum(axis=1).reshape(-1, *[1] * (values.ndim - 1))
        return Estimate.from_ratio(sums, shares)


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


def compute_effective_size(weights: np.ndarray) -> np.ndarray:
    """Return the effective sample size [...] of importance `weights` [rows, ...]."""
    weights = weights.astype(np.float64)
    return divide_or_zero(weights.sum(axis=0) ** 2, (weights**2).sum(axis=0))


def estimate_ips(pair: PolicyPair, pools: PoolPair, target: int) -> Estimate:
    """Return both policies' values [pair] by inverse propensity scoring."""
    observed = pair.samples.observed[:, target, None]
    return pair.clusters.compute_mean(pair.get_importance(pools) * observed)


def estimate_snips(pair: PolicyPair, pools: PoolPair, target: int) -> Estimate:
    """Return both policies' values [pair] by self-normalised inverse propensity scoring."""
    mean_weight = pair.clusters.compute_mean(pair.get_importance(pools))
    return estimate_ips(pair, pools, target) / mean_weight


def estimate_doubly_robust(
    pair: PolicyPair, pools: PoolPair, target: int, residuals: np.ndarray | None = None
) -> Estimate:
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
