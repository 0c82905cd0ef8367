"""DDPG on immediate engagement: the paper's online control."""

from typing import Self

from torch import Tensor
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


class Ddpg(Agent):
    actor: ContinuousActor

    def __init__(self, context: TrainingContext) -> None:
        super().__init__()
        self.actor, self.critic = ContinuousActor(context), Critic(context)

    def compute_loss(self, batch: Batch, target: Self) -> Tensor:
        state = batch["query"], batch["dense_features"]
        next_state = batch["next_query"], batch["next_dense_features"]
        next_value = target.critic(*next_state, target.actor(*next_state))
        td_target = standardize_rewards(batch["engagement"]) + DISCOUNT * next_value
        critic_loss = F.mse_loss(self.critic(*state, batch["weights"]), td_target)

        weights, penalty = self.actor.propose_weights(*state)
        return critic_loss - target.critic(*state, weights).mean() + penalty
