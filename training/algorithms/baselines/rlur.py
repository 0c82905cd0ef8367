"""RLUR (arXiv 2302.01724): minimizes return time, with a second critic of immediate feedback."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from training.algorithms.baselines.agent import (
    DISCOUNT,
    Agent,
    ContinuousActor,
    Critic,
    standardize_rewards,
)
from training.context import TrainingContext
from training.data.disk_cache import Batch
from training.models.encoder import HIDDEN_WIDTH, StateEncoder

_SHORT_RETURN_QUANTILE = 0.6
_MAX_NORMALIZED_RETURN = 3.0  # in multiples of the user's expected return time
_NOVELTY_BONUS = 0.1
_FEEDBACK_WEIGHT = 0.3  # relative to the return time


class Rlur(Agent):
    actor: ContinuousActor

    def __init__(self, context: TrainingContext) -> None:
        super().__init__()
        self.actor = ContinuousActor(context)
        self.return_critic, self.feedback_critic = Critic(context), Critic(context)
        self.user_encoder = StateEncoder(context.profile)
        self.short_return_head = nn.Linear(HIDDEN_WIDTH, 1)
        self.random_encoder = StateEncoder(context.profile)
        self.predictor_encoder = StateEncoder(context.profile)

    def compute_loss(self, batch: Batch, target: Self) -> Tensor:
        state = batch["query"], batch["dense_features"]
        next_state = batch["next_query"], batch["next_dense_features"]
        logged, ends_visit = batch["weights"], batch["ends_visit"]
        next_weights = target.actor(*next_state)

        # Only a visit's last search has a return time, and only it discounts.
        return_time, classifier_loss = self._normalize_return_time(batch)
        next_value = target.return_critic(*next_state, next_weights)
        td_target = (
            standardize_rewards(return_time, ends_visit)
            + torch.where(ends_visit, DISCOUNT, 1.0) * next_value
        )
        return_loss = F.mse_loss(self.return_critic(*state, logged), td_target)

        # Random network distillation: novelty is the error in predicting a random network.
        errors = self.predictor_encoder(*state) - self.random_encoder(*state).detach()
        novelty = errors.square().mean(dim=1)
        bonus = _NOVELTY_BONUS * standardize_rewards(novelty.detach())
        next_value = target.feedback_critic(*next_state, next_weights)
        td_target = standardize_rewards(batch["engagement"]) + bonus + DISCOUNT * next_value
        feedback_loss = F.mse_loss(self.feedback_critic(*state, logged), td_target)

        weights, penalty = self.actor.propose_weights(*state)
        cost = target.return_critic(*state, weights)
        cost = cost - _FEEDBACK_WEIGHT * target.feedback_critic(*state, weights)
        auxiliary_loss = classifier_loss + novelty.mean()
        return return_loss + feedback_loss + auxiliary_loss + cost.mean() + penalty

    def _normalize_return_time(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the return time [b] over a bound on its expectation, and the bound's loss."""
        days, ends_visit = batch["return_days"], batch["ends_visit"]
        short_return_days = days.masked_fill(~ends_visit, torch.nan).nanquantile(
            _SHORT_RETURN_QUANTILE
        )
        short_return_days = short_return_days.nan_to_num(1.0)  # no visit ended in this batch
        user_state = self.user_encoder(batch["query"], batch["dense_features"])
        logits = self.short_return_head(user_state)[:, 0]
        loss = F.binary_cross_entropy_with_logits(
            logits, (days < short_return_days).float(), ends_visit.float()
        )
        expected = (1 - logits.detach().sigmoid()).clamp(min=1e-3) * short_return_days
        return (days / expected).clamp(max=_MAX_NORMALIZED_RETURN), loss
