"""The reward table: every action's predicted effects on every request, reused by all epochs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from training.algorithms.fitting import compute_mean
from training.context import OUTCOMES, TrainingContext, compute_ndcg
from training.data.disk_cache import Batch, DiskCachedDataset, Rows
from training.data.examples import Block
from training.models.reward_model import RewardModel
from training.settings import RunSettings
from training.threads import map_in_threads

VIOLATION_PENALTY = 2.0
COMMON_SPREAD = 0.2  # the reward's standard deviation across a request's lists
ENGAGEMENT_SHARE = 0.25  # engagement's weight on the common scale, at an engagement_weight of 1


class RewardTables(NamedTuple):
    train: DiskCachedDataset
    validation: DiskCachedDataset


def build_reward_table(
    context: TrainingContext, model: RewardModel, blocks: Iterable[Block], baselines: np.ndarray
) -> Iterator[Rows]:
    """Yield the actor's inputs and these columns, for the a of `context.policy_actions`.

    - `satisfaction`, `engagement` and `violation` [b, a] are the terms of the reward.
    - `changes` [b, a, metrics + 1] are the constrained quantities, less their value under the
      production weights: each metric divided by its entry in `baselines`, then -`violation`.
    """
    weights = np.vstack([context.policy_actions, context.production_weights])
    is_engagement = np.isin(context.profile.observed, context.profile.engagement)

    def build_rows(block: Block) -> Rows:
        terms = context.fusion.compute_terms(block.scores)
        request, lists = context.encode_request(block, terms), context.rank_top_k(terms, weights)
        outcomes = model.predict_outcomes(request, lists[:, :-1])
        amounts = model.predict_amounts(request, lists) / baselines.astype(np.float32)
        violations = context.find_violations(block, lists)
        if context.settings.reward.engagement_source == "modelled":
            engagement = amounts[..., is_engagement].sum(axis=2) / max(int(is_engagement.sum()), 1)
        else:
            gains = np.nansum(context.get_feedback(block, context.profile.engagement), axis=-1)
            engagement = compute_ndcg(gains, lists)
        constrained = np.dstack([amounts, -violations.astype(np.float32)])
        changes = (constrained[:, :-1] - constrained[:, -1:]).clip(-1e4, 1e4)
        return model.encode_state(request) | {
            "satisfaction": outcomes[..., OUTCOMES.index("satisfaction")].copy(),
            "engagement": engagement[:, :-1],
            "violation": violations[:, :-1],
            "changes": changes.astype(np.float16),
        }

    return map_in_threads(build_rows, blocks)


class RewardFunction:
    """The weighted sum of the reward table's terms."""

    def __init__(self, run_settings: RunSettings, table: DiskCachedDataset) -> None:
        settings = run_settings.reward
        # The default threshold only bounds the violation rate, which a constraint does.
        is_constraint = run_settings.training.constrained and settings.relevance_threshold is None
        self._violation_penalty = 0.0 if is_constraint else VIOLATION_PENALTY
        weights = np.array([settings.satisfaction_weight, settings.engagement_weight])
        spreads = compute_mean(table, _compute_variances).sqrt().clamp(min=1e-5).cpu().numpy()
        if settings.common_scale:
            # Across a request's lists engagement varies more than satisfaction does.
            weights *= [1, ENGAGEMENT_SHARE]
            weights *= COMMON_SPREAD / (weights.sum() * spreads)
        self.spread = float(weights @ spreads)  # across a request's lists, without the penalty
        self._satisfaction_weight, self._engagement_weight = weights.tolist()

    def __call__(self, batch: Batch) -> Tensor:
        """Return the rewards [b, a]."""
        return (
            self._satisfaction_weight * batch["satisfaction"]
            + self._engagement_weight * batch["engagement"]
            - self._violation_penalty * batch["violation"]
        )


def _compute_variances(batch: Batch) -> Tensor:
    terms = torch.stack([batch["satisfaction"], batch["engagement"]], dim=1)
    return terms.var(dim=-1, correction=0)
