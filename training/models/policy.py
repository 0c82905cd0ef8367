"""The policy network: the reward model's query encoder, and an actor that outputs weights."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from training.context import TrainingContext
from training.models.encoder import HIDDEN_WIDTH, QueryEncoder, StateEncoder

_RELATION_WIDTH = 8
_FALLBACK_LOGIT_SCALE = 4.0  # the production action's logit bias at a fallback of 0.5


class PolicyNetwork(nn.Module):
    """The network that is exported to ONNX."""

    def __init__(self, query_encoder: QueryEncoder, actor: nn.Module) -> None:
        super().__init__()
        self.query_encoder, self.actor = query_encoder, actor

    def forward(self, characters: Tensor, dense_features: Tensor) -> Tensor:
        """Return the weights to serve [b, m]."""
        return self.actor(self.query_encoder(characters), dense_features)


def apply_traf(logits: Tensor, vectors: Tensor, gates: Tensor) -> Tensor:
    """Return the task-relation-aware fusion z'_i = g_i z_i + sum_j softmax_j(v_i . v_j) z_j.

    `logits` and the result are [b, m, steps], `vectors` [b, m, width], `gates` [b, m, 1].
    """
    return gates * logits + (vectors @ vectors.transpose(1, 2)).softmax(dim=-1) @ logits


class DiscreteActor(nn.Module):
    """One softmax over `context.policy_actions`, with or without TRAF."""

    step_membership: Tensor  # [m * steps, actions]
    action_weights: Tensor
    action_biases: Tensor

    def __init__(self, context: TrainingContext) -> None:
        super().__init__()
        actions, weights = context.fusion.actions, context.policy_actions.copy()
        self._objective_count, step_count = actions.levels.shape
        self._has_traf = context.settings.training.traf
        self._head_widths = [step_count, _RELATION_WIDTH, 1] if self._has_traf else [step_count]
        self._production_index = np.abs(weights - context.production_weights).sum(axis=1).argmin()
        if context.settings.training.constrained:  # an action may match only within a tolerance
            weights[self._production_index] = context.production_weights
        self.encoder = StateEncoder(context.profile)
        self.heads = nn.Linear(HIDDEN_WIDTH, self._objective_count * sum(self._head_widths))
        # Production weights that are not an action have no steps, so they need their own logit.
        self.production_head = nn.Linear(HIDDEN_WIDTH, 1) if len(weights) > len(actions) else None
        one_hot_steps = F.one_hot(torch.tensor(actions.steps), step_count)
        self.register_buffer("step_membership", one_hot_steps.flatten(1).T.float())
        self.register_buffer("action_weights", torch.tensor(weights))
        self.register_buffer("action_biases", torch.zeros(len(weights)))

    def compute_logits(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return the logits [b, actions]. An action's logit is the sum of its steps' logits."""
        state = self.encoder(query, dense_features)
        step_logits = self.heads(state).view(-1, self._objective_count, sum(self._head_widths))
        if self._has_traf:
            # Sliced, because ONNX cannot convert the operator of `split` to opset 17.
            count = self._head_widths[0]
            vectors, gates = step_logits[..., count:-1], step_logits[..., -1:].sigmoid()
            step_logits = apply_traf(step_logits[..., :count], vectors, gates)
        logits = step_logits.flatten(1) @ self.step_membership
        if self.production_head is not None:
            logits = torch.cat([logits, self.production_head(state)], dim=1)
        return logits + self.action_biases

    def set_fallback(self, fallback: float) -> None:
        """Bias the choice towards the production weights: never at 0, always at 1."""
        bias = _FALLBACK_LOGIT_SCALE * fallback / (1 - fallback + 1e-12)
        self.action_biases[self._production_index] = bias

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return the greedy action's weights [b, m]."""
        actions = self.compute_logits(query, dense_features).argmax(dim=1)
        return F.embedding(actions, self.action_weights)  # one ONNX operator, unlike indexing


class BlendedActor(nn.Module):
    """Interpolates between a continuous actor's weights and the production weights."""

    production_weights: Tensor
    fallback: Tensor

    def __init__(self, actor: nn.Module, production_weights: np.ndarray) -> None:
        super().__init__()
        self.actor = actor
        self.register_buffer("production_weights", torch.tensor(production_weights))
        self.register_buffer("fallback", torch.zeros(1, dtype=torch.float64))

    def set_fallback(self, fallback: float) -> None:
        """Set the production weights' share of the blend, from 0 to 1."""
        self.fallback.fill_(fallback)

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return the blended weights [b, m]."""
        weights = self.actor(query, dense_features).double()
        return (1 - self.fallback) * weights + self.fallback * self.production_weights


class FixedActor(nn.Module):
    """Outputs the same weights for every request."""

    weights: Tensor

    def __init__(self, weights: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(weights))

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return the weights [b, m]."""
        return self.weights.repeat(query.shape[0], 1)
