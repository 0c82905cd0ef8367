"""After AURO (arXiv 2310.03984): a value-aligned state abstraction, and guarded optimism."""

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
from training.models.encoder import HIDDEN_WIDTH, QUERY_WIDTH, StateEncoder

_ABSTRACTION_WIDTH = 4
_OPTIMISM = 0.5


class StateAbstractionActor(nn.Module):
    """A continuous actor whose state includes a learnt, value-aligned embedding."""

    def __init__(self, context: TrainingContext) -> None:
        super().__init__()
        self.encoder = StateEncoder(context.profile)
        self.abstraction = nn.Linear(HIDDEN_WIDTH, _ABSTRACTION_WIDTH)
        self.continuous_actor = ContinuousActor(context, QUERY_WIDTH + _ABSTRACTION_WIDTH)

    def embed_state(self, query: Tensor, dense_features: Tensor) -> Tensor:
        return self.abstraction(self.encoder(query, dense_features))

    def build_state(self, query: Tensor, dense_features: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.embed_state(query, dense_features).detach()
        return torch.cat([query, embedding], dim=1), dense_features

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        return self.continuous_actor(*self.build_state(query, dense_features))


class Auro(Agent):
    actor: StateAbstractionActor

    def __init__(self, context: TrainingContext) -> None:
        super().__init__()
        self.actor = StateAbstractionActor(context)
        width = QUERY_WIDTH + _ABSTRACTION_WIDTH
        self.critics = nn.ModuleList([Critic(context, width), Critic(context, width)])

    def compute_values(self, query: Tensor, dense_features: Tensor, weights: Tensor) -> Tensor:
        """Return both critics' values [2, b]. They differ where the log has little data."""
        return torch.stack([critic(query, dense_features, weights) for critic in self.critics])

    def compute_loss(self, batch: Batch, target: Self) -> Tensor:
        state = target.actor.build_state(batch["query"], batch["dense_features"])
        next_state = target.actor.build_state(batch["next_query"], batch["next_dense_features"])
        ends_visit = batch["ends_visit"]
        next_value = target.compute_values(
            *next_state, target.actor.continuous_actor(*next_state)
        ).mean(dim=0)
        td_target = (
            -standardize_rewards(batch["return_days"], ends_visit)
            + torch.where(ends_visit, DISCOUNT, 1) * next_value
        )
        logged_values = self.compute_values(*state, batch["weights"])
        critic_loss = F.mse_loss(logged_values, td_target.expand_as(logged_values))

        # The optimism bonus applies only to weights valued no lower than the logged ones.
        weights, penalty = self.actor.continuous_actor.propose_weights(*state)
        first, second = target.compute_values(*state, weights)
        value, uncertainty = (first + second) / 2, (first - second).abs() / 2
        is_accepted = value >= logged_values.mean(dim=0)
        actor_loss = -(value + _OPTIMISM * uncertainty * is_accepted).mean() + penalty

        # The distance between two state embeddings is fitted to their values' difference.
        embedding = self.actor.embed_state(batch["query"], batch["dense_features"])
        distance = (embedding - embedding.roll(1, dims=0)).norm(dim=1)
        value_distance = (value - value.roll(1)).abs().detach()
        return critic_loss + actor_loss + F.mse_loss(distance, value_distance)
