"""The per-search arrays that every off-policy estimate is computed from. axes.py names the axes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from safro.actions import match_weights
from safro.fusion import rank_candidates
from training.data.users import hash_block_users
from training.evaluation.pools import POOL_COUNT

if TYPE_CHECKING:
    from training.algorithms.reward_model import RewardModel
    from training.evaluation.ranked_batch import RankedBatch


class PolicyChoices(NamedTuple):
    """What each policy would do. None of it depends on the logged action."""

    weights: np.ndarray  # [b, policies, m]
    differs: np.ndarray  # [b, policies]: its list is not the challenger's
    violates: np.ndarray  # [b, policies]: its list violates the relevance threshold
    predicted: np.ndarray  # [b, policies, targets]
    uses_model: np.ndarray  # [b]: predictions are valid control variates
    first_pool: np.ndarray  # [b, policies, actions]: an action is in this pool and all later ones
    pool_sizes: np.ndarray  # [b, policies, pools from 1 on]
    corrections: np.ndarray  # [b, policies, pools, targets]: own prediction minus the pool's


class LoggedActions(NamedTuple):
    user: np.ndarray  # [b], a hash
    sample_weight: np.ndarray  # [b]
    weights: np.ndarray  # [b, m]
    action: np.ndarray  # [b]: the index of `weights` among the actions, or -1
    propensity: np.ndarray  # [b]
    observed: np.ndarray  # [b, targets]; a metric is NaN on a day that is not mature for it
    predicted: np.ndarray  # [b, targets], for the logged weights


class OffPolicySamples(NamedTuple):
    """Fields that PolicyChoices or LoggedActions has too mean the same."""

    user: np.ndarray
    sample_weight: np.ndarray
    is_randomized: np.ndarray  # [b]: it has weights and a propensity strictly between 0 and 1
    differs: np.ndarray
    violates: np.ndarray
    observed: np.ndarray
    predicted: np.ndarray  # [b, policies, targets]
    uses_model: np.ndarray
    residuals: np.ndarray  # [b, targets]: observed minus the logged weights' control variate
    importance: np.ndarray  # [b, policies, pools]
    corrections: np.ndarray


def build_samples(batch: RankedBatch, model: RewardModel) -> OffPolicySamples:
    """Return the samples of `batch`. `model` must not have been fitted on its users."""
    context, block = batch.context, batch.block
    # Predict the replayed list and not the shown one: a control variate may depend on the
    # logged action, but not on what a later stage did with it.
    replayed = rank_candidates(batch.terms, context.get_logged_weights(block))
    of_policies, of_actions, of_logged = batch.predict_targets(
        model, batch.lists, batch.action_lists, replayed[:, None, : context.profile.top_k]
    )
    logged = LoggedActions(
        user=hash_block_users(block),
        sample_weight=block.sample_weight,
        weights=block.weights,
        action=context.fusion.actions.find_indices(block.weights),
        propensity=block.propensity,
        observed=np.column_stack([context.get_outcomes(block), context.get_metric_totals(block)]),
        predicted=of_logged[:, 0],
    )
    return compute_importance(build_choices(batch, of_policies, of_actions), logged)


def build_choices(
    batch: RankedBatch, of_policies: np.ndarray, of_actions: np.ndarray
) -> PolicyChoices:
    """Return each policy's choices, given predictions [b, policies or actions, targets]."""
    members = batch.pool_members
    pool_sizes = members.sum(axis=3, dtype=np.float32)
    of_pools = members.astype(np.float32) @ of_actions[:, None] / pool_sizes[..., None]
    corrections = np.pad(of_policies[:, :, None] - of_pools, [(0, 0), (0, 0), (1, 0), (0, 0)])
    return PolicyChoices(
        weights=batch.weights,
        differs=batch.differs,
        violates=batch.context.find_violations(batch.block, batch.lists),
        predicted=of_policies,
        uses_model=np.full(len(batch.block), batch.has_all_candidates),
        first_pool=POOL_COUNT - members.sum(axis=2, dtype=np.int8),
        pool_sizes=pool_sizes,
        corrections=corrections * batch.has_all_candidates,
    )


def compute_importance(choices: PolicyChoices, logged: LoggedActions) -> OffPolicySamples:
    """Return samples whose importance weight is P(pool picks the logged action) / propensity."""
    propensity = logged.propensity
    is_randomized = (propensity > 0) & (propensity < 1) & np.isfinite(logged.weights).all(axis=1)
    first_pool = choices.first_pool[np.arange(len(propensity)), :, logged.action, None]
    is_member = (logged.action >= 0)[:, None, None] & (first_pool <= np.arange(1, POOL_COUNT))
    is_own = match_weights(logged.weights, choices.weights)[..., None]
    probabilities = np.concatenate([is_own, is_member / choices.pool_sizes], axis=2)
    inverse = np.divide(1, propensity, out=np.zeros(len(propensity)), where=is_randomized)
    return OffPolicySamples(
        user=logged.user,
        sample_weight=logged.sample_weight,
        is_randomized=is_randomized,
        differs=choices.differs,
        violates=choices.violates,
        observed=logged.observed,
        predicted=choices.predicted,
        uses_model=choices.uses_model,
        residuals=logged.observed - logged.predicted * choices.uses_model[:, None],
        importance=(probabilities * inverse[:, None, None]).astype(np.float32),
        corrections=choices.corrections,
    )


def compute_predicted_means(samples: OffPolicySamples) -> np.ndarray:
    """Return the model's mean prediction [policies, targets], which needs no exploration."""
    return np.average(samples.predicted, axis=0, weights=samples.sample_weight)


def select_observed_rows(samples: OffPolicySamples, target: int) -> OffPolicySamples:
    """Return the samples in which `target` was observed."""
    is_observed = np.isfinite(samples.observed[:, target])
    return samples if is_observed.all() else select_rows(samples, is_observed)


def concatenate_columns[Columns: Any](parts: Iterable[Columns]) -> Columns:
    """Return one named tuple of arrays with the rows of all `parts`."""
    parts = list(parts)
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def select_rows[Columns: Any](columns: Columns, rows: np.ndarray | slice) -> Columns:
    """Return the named tuple of arrays `columns`, with each array indexed by `rows`."""
    return type(columns)(*(column[rows] for column in columns))
