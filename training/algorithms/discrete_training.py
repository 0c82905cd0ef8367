"""Fitting an actor that chooses among discrete actions to the reward table."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam

from training.algorithms import objectives
from training.algorithms.constraints import Constraints, LagrangeMultipliers
from training.algorithms.fitting import Curve, compute_mean, fit_parameters, seed_generators
from training.algorithms.reward_table import RewardFunction, RewardTables
from training.context import TrainingContext
from training.data.disk_cache import Batch
from training.distributed import DEVICE
from training.models.feature_dropout import FeatureDropout
from training.models.policy import DiscreteActor, FixedActor

_MAX_FIXED_CANDIDATES = 20  # each costs one pass over the constraints' sample


def select_fixed_actor(
    context: TrainingContext, tables: RewardTables, constraints: Constraints
) -> FixedActor:
    """Return the feasible action with the highest mean reward, else the production weights."""
    reward_function = RewardFunction(context.settings, tables.train)
    rewards = compute_mean(tables.train, reward_function).cpu().numpy()
    changes = compute_mean(tables.train, lambda batch: batch["changes"].float()).cpu().numpy()
    meets_targets = (changes >= constraints.compute_targets(None))[:, constraints.is_active]
    candidates = [index for index in np.argsort(-rewards) if meets_targets[index].all()]
    for index in candidates[:_MAX_FIXED_CANDIDATES]:
        actor = FixedActor(context.policy_actions[index]).to(DEVICE)
        if constraints.is_feasible(actor):
            return actor
    return FixedActor(context.production_weights)


def train_discrete_actor(
    context: TrainingContext, tables: RewardTables, constraints: Constraints
) -> tuple[DiscreteActor, Curve]:
    """Return an actor that maximizes the reward subject to `constraints`, and its curve.

    Each batch takes a dual step on the multipliers, then a primal step on the Lagrangian.
    """
    settings, rng = context.settings.training, seed_generators(context.seed)
    actor, dropout = DiscreteActor(context).to(DEVICE), FeatureDropout(context.features)
    reward_function = RewardFunction(context.settings, tables.train)
    multipliers = LagrangeMultipliers(constraints, tables.train, reward_function.spread)
    objective = (
        objectives.compute_expectation_losses
        if settings.method == "expectation"
        else objectives.compute_sampled_losses
    )

    def compute_losses(batch: Batch) -> Iterator[Tensor]:
        query, dense_features = batch["query"], dropout(batch["dense_features"])
        with torch.no_grad():
            greedy = actor.compute_logits(query, dense_features).argmax(dim=1)
        multipliers.update_multipliers(batch["changes"][torch.arange(len(greedy)), greedy])
        return objective(
            lambda: actor.compute_logits(query, dense_features).log_softmax(dim=1),
            multipliers.compute_lagrangian(reward_function(batch), batch["changes"]),
            settings,
        )

    def compute_metrics(batch: Batch) -> Tensor:
        logits = actor.compute_logits(batch["query"], batch["dense_features"])
        rewards = reward_function(batch).gather(1, logits.argmax(dim=1, keepdim=True))
        return torch.column_stack([rewards, objectives.compute_entropy(logits.log_softmax(dim=1))])

    def end_epoch() -> dict[str, float]:
        multipliers.update_targets(actor)
        reward, entropy = compute_mean(tables.validation, compute_metrics).tolist()
        return {"validation_reward": reward, "entropy": entropy}

    optimizer = Adam(actor.parameters(), settings.learning_rate, fused=True)
    curve = fit_parameters(
        optimizer, compute_losses, end_epoch, tables.train, settings.policy_epochs, rng
    )
    constraints.enforce_limits(actor)
    return actor, curve
