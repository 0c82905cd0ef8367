"""Training from the reward table, against DRPO that ranks and scores every sampled list anew.

Both use the same reward model, reward, network and searches, with no guardrails. The simulator
measures the gain of both.
"""

import time
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from benchmarks.simulated_lake import CANDIDATES, create_labelled_lake
from etl.tables.lake import Lake
from safro.fusion import rank_candidates
from safro_cli.simulator.true_metrics import serve_bundle
from safro_cli.simulator.truth import Yardstick
from safro_cli.simulator.world import World
from safro_pipeline.context import StepContext
from safro_pipeline.steps.examples import publish_examples
from safro_pipeline.steps.runs import create_training_context
from training.algorithms import objectives
from training.algorithms.constraints import ChangeEstimator
from training.algorithms.fitting import fit_parameters, seed_generators
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.algorithms.reward_table import RewardFunction, build_reward_table
from training.context import TrainingContext, gather_by_ranking
from training.data.disk_cache import Batch, DiskCachedDataset, convert_to_batch
from training.distributed import DEVICE
from training.models.export import export_bundle
from training.models.feature_dropout import FeatureDropout
from training.models.policy import DiscreteActor, PolicyNetwork
from training.models.reward_model import RewardModel

GAIN_TOLERANCE = 0.02  # as a share of the reachable gain
BUDGETS = sorted(product((5_000, 15_000, 50_000), (1, 3, 6)), key=np.prod)  # searches, epochs

TrainFunction = Callable[[TrainingContext, RewardModel], PolicyNetwork]


def main(lake_location: str | None = None, world: int = 0, candidates: int = CANDIDATES) -> None:
    lake = Lake(lake_location or str(create_labelled_lake(100_000)))
    with (step_context := StepContext(lake)).lock_lake():
        publish_examples(step_context)
    context = create_training_context(StepContext(lake, {"training": {"constrained": False}}), 0)
    yardstick, (model, _) = Yardstick(World(world, candidates)), train_reward_model(context)

    def time_training(train: TrainFunction, **training: int) -> tuple[float, float]:
        budgeted = context.with_changes(training=training)
        start = time.process_time()
        policy = train(budgeted, model)
        seconds = time.process_time() - start
        return seconds, yardstick.share_of_gain(serve_bundle(export_bundle(policy, context, "run")))

    def find_min_seconds(train: TrainFunction, target: float) -> float:
        runs = (time_training(train, policy_searches=rows, policy_epochs=n) for rows, n in BUDGETS)
        return next(seconds for seconds, gain in runs if gain >= target)

    seconds, gain = time_training(train_from_table)
    baseline_seconds, baseline_gain = time_training(train_without_table)
    assert gain >= baseline_gain - GAIN_TOLERANCE
    print(
        f"policy training, default budget: {baseline_seconds / seconds:.1f}x ({seconds:.1f} CPU s "
        f"for {gain:.0%} of the gain, {baseline_seconds:.1f} s for {baseline_gain:.0%})"
    )
    target = min(gain, baseline_gain) - GAIN_TOLERANCE
    seconds = find_min_seconds(train_from_table, target)
    baseline_seconds = find_min_seconds(train_without_table, target)
    print(
        f"policy training, least budget that reaches {target:.0%}: "
        f"{baseline_seconds / seconds:.1f}x ({seconds:.1f} CPU s, {baseline_seconds:.1f} s)"
    )


def train_from_table(context: TrainingContext, model: RewardModel) -> PolicyNetwork:
    return fit_policy(context, model)[0]


def train_without_table(context: TrainingContext, model: RewardModel) -> PolicyNetwork:
    settings = context.settings.training.model_copy(update={"method": "drpo"})
    rng, dropout, parts = seed_generators(context.seed), FeatureDropout(context.features), []
    relevance_index = context.fusion.objectives.index("relevance")
    for block in context.read_training_blocks(settings.policy_searches):
        terms = context.fusion.compute_terms(block.scores)
        request = context.encode_request(block, terms)
        is_violation = block.scores[..., relevance_index] < context.relevance_threshold
        parts.append(
            request | model.encode_state(request) | {"terms": terms, "is_violation": is_violation}
        )
    baselines = ChangeEstimator(context, model).baselines.astype(np.float32)
    sample = build_reward_table(context, model, context.read_training_blocks(500), baselines)
    reward_function = RewardFunction(context.settings, DiskCachedDataset(sample))
    is_engagement = np.isin(context.profile.observed, context.profile.engagement)
    actor = DiscreteActor(context).to(DEVICE)

    def compute_losses(batch: Batch) -> Iterator[Tensor]:
        rows = {name: values.cpu().numpy() for name, values in batch.items()}
        dense_features = dropout(batch["dense_features"])

        def compute_log_probabilities() -> Tensor:
            return actor.compute_logits(batch["query"], dense_features).log_softmax(dim=1)

        log_probabilities = compute_log_probabilities()
        actions = objectives.sample_actions(log_probabilities, settings.group_size)
        weights = context.policy_actions[actions.cpu().numpy()]
        lists = rank_candidates(rows["terms"][:, None], weights)[..., : context.profile.top_k]
        amounts = model.predict_amounts(rows, lists) / baselines
        reward_terms = {
            "satisfaction": model.predict_outcomes(rows, lists)[..., 0],
            "engagement": amounts[..., is_engagement].mean(axis=2),
            "violation": gather_by_ranking(rows["is_violation"], lists).any(axis=2),
        }
        rewards = reward_function(convert_to_batch(reward_terms))
        return objectives.compute_surrogate_losses(
            compute_log_probabilities, log_probabilities, actions, rewards, settings
        )

    optimizer = torch.optim.Adam(actor.parameters(), settings.learning_rate, fused=True)
    dataset = DiskCachedDataset(parts)
    fit_parameters(optimizer, compute_losses, dict, dataset, settings.policy_epochs, rng)
    return PolicyNetwork(model.satisfaction.query_encoder, actor).eval()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
