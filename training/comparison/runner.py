"""One seed of the comparison: trains each variant from shared models, and measures it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from safro.bundle import Bundle
from safro.fusion import rank_candidates
from training.algorithms.policy_training import PolicyTrainer
from training.algorithms.reward_model import train_outcome_model, train_reward_model
from training.comparison.retention import RetentionSimulator
from training.comparison.variants import LEARNING_RATES, VARIANTS
from training.context import TrainingContext
from training.data.examples import Block
from training.data.users import sample_users
from training.evaluation.axes import CHALLENGER, FIRST_METRIC, SATISFACTION
from training.evaluation.evaluate import estimate_outcomes, estimate_policy
from training.models.export import export_bundle
from training.models.reward_model import RewardModel

_SAMPLE_SEARCHES = 15_000  # every policy is measured on the same searches


class ComparisonRunner:
    """Models are fitted on first use, so a seed whose results are all cached costs nothing."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context

    def select_learning_rate(self, name: str) -> float:
        """Return the rate that gives variant `name` the highest predicted validation label."""
        blocks = list(self._context.examples.read_blocks("validation", _SAMPLE_SEARCHES))
        return max(
            LEARNING_RATES,
            key=lambda rate: self._score_lists(self.train_variant(name, rate), blocks)[0],
        )

    def train_variant(self, name: str, learning_rate: float | None = None) -> Bundle:
        """Return the policy of variant `name`, by default at the configured learning rate."""
        settings = VARIANTS[name].build_settings(self._context.settings, learning_rate)
        context = replace(self._context, settings=settings)
        return export_bundle(self._trainer.fit_policy(context)[0], context, name)

    def compute_metrics(self, policy: Bundle) -> dict[str, float]:
        """Return the metrics on test users, by name; off-policy ones only if the log has them."""
        context, blocks = self._context, self._test_blocks
        predicted_label, ndcgs = self._score_lists(policy, blocks)
        samples, result = estimate_policy(context, policy, self._outcome_model, blocks)
        outcomes = samples.predicted[:, CHALLENGER, :FIRST_METRIC]
        metrics = {
            **{f"ndcg:{n}": v for n, v in zip(context.fusion.objectives, ndcgs, strict=True)},
            "ndcg": ndcgs.mean(),
            "reward_model": predicted_label,
            "judge": outcomes[:, SATISFACTION].mean(),
            "simulated_retention": self._simulator.predict_retention(blocks, outcomes),
        }
        for name, estimate in estimate_outcomes(result.satisfaction).items():
            metrics[f"off_policy_{name}"] = estimate.dr.challenger.value
        for name, guardrail in result.guardrails.items():
            metrics[f"change:{name}"] = guardrail.estimate
        return {name: float(value) for name, value in metrics.items()}

    def _score_lists(self, policy: Bundle, blocks: list[Block]) -> tuple[float, np.ndarray]:
        """Return the reward model's mean label, and each objective's mean NDCG [m]."""
        context, labels, ndcgs = self._context, [], []
        for block in blocks:
            terms = context.fusion.compute_terms(block.scores)
            weights = context.choose_weights(policy, block, terms)
            lists = rank_candidates(terms, weights)[:, None, : context.profile.top_k]
            outcomes = self._reward_model.predict_outcomes(
                context.encode_request(block, terms), lists
            )
            labels.append(outcomes[:, 0, SATISFACTION])
            ndcgs.append(context.compute_objective_ndcgs(block, lists)[:, 0])
        return np.concatenate(labels).mean(), np.concatenate(ndcgs).mean(axis=0)

    @cached_property
    def _test_blocks(self) -> list[Block]:
        return list(sample_users(self._context.examples, "test", _SAMPLE_SEARCHES))

    @cached_property
    def _reward_model(self) -> RewardModel:
        return train_reward_model(self._context)[0]

    @cached_property
    def _outcome_model(self) -> RewardModel:
        return train_outcome_model(self._context)[0]

    @cached_property
    def _trainer(self) -> PolicyTrainer:
        return PolicyTrainer(self._reward_model)

    @cached_property
    def _simulator(self) -> RetentionSimulator:
        return RetentionSimulator(self._context, self._outcome_model)
