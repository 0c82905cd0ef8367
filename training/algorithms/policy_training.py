"""Training a policy from a reward model, by the method that `training.method` names."""

import copy
from collections.abc import Callable, Hashable, Iterable

from torch import nn

from training.algorithms.baselines.agent import Agent, train_agent
from training.algorithms.baselines.auro import Auro
from training.algorithms.baselines.ddpg import Ddpg
from training.algorithms.baselines.rlur import Rlur
from training.algorithms.baselines.transitions import build_transitions
from training.algorithms.constraints import ChangeEstimator, Constraints
from training.algorithms.discrete_training import select_fixed_actor, train_discrete_actor
from training.algorithms.fitting import Curve
from training.algorithms.reward_model import VALIDATION_SEARCHES
from training.algorithms.reward_table import RewardTables, build_reward_table
from training.context import TrainingContext
from training.data.disk_cache import DiskCachedDataset, Rows
from training.distributed import DEVICE
from training.models.policy import BlendedActor, FixedActor, PolicyNetwork
from training.models.reward_model import RewardModel

MAX_TABLE_CELLS = 12_000_000  # searches * actions; bounds the reward table's time and memory
_AGENTS: dict[str, type[Agent]] = {"ddpg": Ddpg, "rlur": Rlur, "auro": Auro}


def fit_policy(context: TrainingContext, model: RewardModel) -> tuple[PolicyNetwork, Curve]:
    """Return the trained policy and its training curve."""
    return PolicyTrainer(model).fit_policy(context)


class PolicyTrainer:
    """Trains several policies on one set of examples and one reward model, sharing their data."""

    def __init__(self, model: RewardModel) -> None:
        self._model = model
        self._estimators: dict[float | None, ChangeEstimator] = {}  # by relevance threshold
        self._datasets: dict[Hashable, DiskCachedDataset] = {}

    def fit_policy(self, context: TrainingContext) -> tuple[PolicyNetwork, Curve]:
        """Return the policy for `context.settings`, and its training curve."""
        actor, curve = self._fit_actor(context)
        query_encoder = copy.deepcopy(self._model.satisfaction.query_encoder)
        return PolicyNetwork(query_encoder, actor).cpu().eval(), curve

    def _fit_actor(self, context: TrainingContext) -> tuple[nn.Module, Curve]:
        constraints = Constraints(context, self._get_estimator(context))
        match method := context.settings.training.method:
            case "production":
                return FixedActor(context.production_weights), []
            case "fixed":
                return select_fixed_actor(context, self._get_tables(context), constraints), []
            case "expectation" | "drpo" | "grpo":
                return train_discrete_actor(context, self._get_tables(context), constraints)
            case "ddpg" | "rlur" | "auro":
                buffer = self._get_dataset(
                    "transitions", lambda: [build_transitions(context, self._model)]
                )
                actor, curve = train_agent(_AGENTS[method], context, buffer)
                blended = BlendedActor(actor, context.production_weights).to(DEVICE)
                constraints.enforce_limits(blended)
                return blended, curve

    def _get_estimator(self, context: TrainingContext) -> ChangeEstimator:
        estimator = ChangeEstimator(context, self._model)  # reads nothing until it is used
        return self._estimators.setdefault(context.relevance_threshold, estimator)

    def _get_tables(self, context: TrainingContext) -> RewardTables:
        action_count = len(context.policy_actions)
        limit = min(context.settings.training.policy_searches, MAX_TABLE_CELLS // action_count)
        source = context.settings.reward.engagement_source
        key = (source, context.relevance_threshold, action_count, limit)

        def build_table(split: str) -> Iterable[Rows]:
            blocks = (
                context.read_training_blocks(limit)
                if split == "train"
                else context.examples.read_blocks(
                    "validation", min(VALIDATION_SEARCHES, limit // 4)
                )
            )
            baselines = self._get_estimator(context).baselines
            return build_reward_table(context, self._model, blocks, baselines)

        return RewardTables(
            self._get_dataset(("train", key), lambda: build_table("train")),
            self._get_dataset(("validation", key), lambda: build_table("validation")),
        )

    def _get_dataset(self, key: Hashable, build: Callable[[], Iterable[Rows]]) -> DiskCachedDataset:
        if key not in self._datasets:
            self._datasets[key] = DiskCachedDataset(build())
        return self._datasets[key]
