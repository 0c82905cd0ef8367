"""Shared parts of the actor-critic methods: a continuous actor, a critic and the training loop."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.swa_utils import get_ema_multi_avg_fn

from training.algorithms.fitting import Curve, fit_parameters, seed_generators
from training.context import TrainingContext
from training.data.disk_cache import Batch, DiskCachedDataset
from training.distributed import DEVICE
from training.models.encoder import HIDDEN_WIDTH, QUERY_WIDTH, StateEncoder
from training.models.feature_dropout import FeatureDropout

DISCOUNT = 0.9
_TARGET_DECAY = 0.97
_SATURATION_PENALTY = 0.01


class ContinuousActor(nn.Module):
    """Outputs a convex combination of the actions, so its weights stay within their ranges."""

    actions: Tensor

    def __init__(self, context: TrainingContext, query_width: int = QUERY_WIDTH) -> None:
        super().__init__()
        self.register_buffer("actions", torch.tensor(context.fusion.actions.weights).float())
        self.encoder = StateEncoder(context.profile, query_width)
        self.direction_head = nn.Linear(HIDDEN_WIDTH, self.actions.shape[1])

    def propose_weights(self, query: Tensor, dense_features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights [b, m], and a penalty that keeps the softmax from saturating."""
        direction = self.direction_head(self.encoder(query, dense_features))
        mixture = (direction @ _normalize_weights(self.actions).T).softmax(dim=1)
        return mixture @ self.actions, _SATURATION_PENALTY * direction.square().mean()

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return the weights [b, m]."""
        return self.propose_weights(query, dense_features)[0]


class Critic(nn.Module):
    """The action-value function."""

    def __init__(self, context: TrainingContext, query_width: int = QUERY_WIDTH) -> None:
        super().__init__()
        self.encoder = StateEncoder(context.profile, query_width)
        self.head = nn.Sequential(
            nn.Linear(HIDDEN_WIDTH + len(context.fusion.objectives), HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, 1),
        )

    def forward(self, query: Tensor, dense_features: Tensor, weights: Tensor) -> Tensor:
        """Return the value [b] of each request under `weights` [b, m]."""
        inputs = torch.cat(
            [self.encoder(query, dense_features), _normalize_weights(weights)], dim=1
        )
        return self.head(inputs)[:, 0]


class Agent(nn.Module, ABC):
    """An actor with the networks that train it."""

    actor: nn.Module

    @abstractmethod
    def compute_loss(self, batch: Batch, target: Self) -> Tensor:
        """Return the sum of all networks' losses. `target` is the frozen moving average of self."""


def train_agent(
    agent_class: type[Agent], context: TrainingContext, buffer: DiskCachedDataset
) -> tuple[nn.Module, Curve]:
    """Return the actor trained on the transitions in `buffer`, and its training curve."""
    settings, rng = context.settings.training, seed_generators(context.seed)
    agent, dropout = agent_class(context).to(DEVICE), FeatureDropout(context.features)
    target = copy.deepcopy(agent).requires_grad_(False)
    target_parameters, parameters = list(target.parameters()), list(agent.parameters())
    update_average = get_ema_multi_avg_fn(_TARGET_DECAY)

    def compute_losses(batch: Batch) -> Iterator[Tensor]:
        yield agent.compute_loss(
            batch | {"dense_features": dropout(batch["dense_features"])}, target
        )
        update_average(target_parameters, parameters, None)

    optimizer = Adam(parameters, settings.learning_rate, fused=True)
    curve = fit_parameters(optimizer, compute_losses, dict, buffer, settings.policy_epochs, rng)
    return agent.actor, curve


def standardize_rewards(rewards: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return `rewards` [b] standardized over the rows in `mask`, and 0 in the other rows."""
    weights = torch.ones_like(rewards) if mask is None else mask.float()
    row_count = weights.sum().clamp(min=1)
    centered = (rewards - rewards @ weights / row_count) * weights
    return centered / (centered @ centered / row_count).sqrt().clamp(min=1e-6)


def _normalize_weights(weights: Tensor) -> Tensor:
    """Remove the scale, which does not affect the order. Equal positive weights map to 0."""
    return weights / weights.abs().mean(dim=1, keepdim=True).clamp(min=1e-6) - 1
