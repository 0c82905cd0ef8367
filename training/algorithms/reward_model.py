"""Fitting a reward model to the logged lists, and loading a stored one."""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.optim import Adam

from training.algorithms.fitting import (
    MAX_EPOCH_ROWS,
    Curve,
    compute_mean,
    count_rows,
    fit_parameters,
    seed_generators,
)
from training.context import MODELLED_OUTCOMES, TrainingContext, gather_by_ranking
from training.data.disk_cache import Batch, DiskCachedDataset, Rows
from training.data.examples import Block
from training.distributed import DEVICE
from training.models.feedback_network import MEMBER_COUNT, get_output_signs
from training.models.reward_model import RewardModel
from training.threads import map_in_threads

__all__ = ["RewardModel", "load_reward_model", "train_outcome_model", "train_reward_model"]

VALIDATION_SEARCHES = 5_000  # for the training curves
_LEARNING_RATE = 0.01
_FEEDBACK_ROWS = 250_000  # the feedback network converges after reading this many
_EMBEDDED_ROWS = 2000  # at a time
# A large epsilon keeps Adam from giving a rare n-gram as long a step as a frequent one.
_NGRAM_OPTIONS = {"lr": 0.03, "eps": 1e-3}

# The renamed components of a format 1 parameter name.
_FORMAT_1_NAMES = {
    "query": "query_encoder",
    "grams": "ngram_embeddings",
    "standardise": "standardizer",
    "circumstances": "dense_projection",
    "taste": "score_weight_head",
    "need_level": "request_baseline_head",
    "user_level": "user_baseline_head",
    "curves": "calibration_layer",
    "bend": "calibration_weights",
    "attention": "position_logits",
    "examination": "examination_logits",
    "effects": "value_effects",
}


def train_reward_model(
    context: TrainingContext, limit: int | None = None
) -> tuple[RewardModel, Curve]:
    """Return the model fitted to `limit` searches of the training users, and its training curve.

    By default it reads as many as its epochs can use.
    """
    validation = context.examples.read_blocks("validation", VALIDATION_SEARCHES)
    limit = limit or MAX_EPOCH_ROWS * context.settings.training.reward_model_epochs
    return _train_model(context, context.read_training_blocks(limit), validation, context.seed)


def train_outcome_model(context: TrainingContext) -> tuple[RewardModel, Curve]:
    """Return a model fitted to the validation users, and its training curve.

    Its errors are independent of the reward model's, so a policy cannot have exploited them.
    """
    blocks = context.examples.read_blocks("validation", context.settings.evaluation.max_searches)
    validation = context.examples.read_blocks("train", VALIDATION_SEARCHES)
    return _train_model(context, blocks, validation, context.seed + 1)


def load_reward_model(context: TrainingContext, data: bytes) -> RewardModel:
    """Return the model that `RewardModel.to_bytes` serialized.

    A format 1 file has only the satisfaction network, so the feedback network is fitted now.
    """
    rng, state = seed_generators(context.seed), safetensors.torch.load(data)
    model = RewardModel(context.profile).to(DEVICE)
    if "term_means" not in state:
        model.load_state_dict(state)
        return model
    model.satisfaction.load_state_dict(
        {
            ".".join(_FORMAT_1_NAMES.get(part, part) for part in name.split(".")): values
            for name, values in state.items()
            if name not in ("term_means", "term_scales")  # the profile has them too
        }
    )
    context = context.with_changes(training={"half_life_days": 0})  # as the other network had
    dataset = _cache_logged_lists(context, context.read_training_blocks())
    _fit_feedback_network(context, model, dataset, 1.0, rng)
    return model


def _train_model(
    context: TrainingContext, blocks: Iterable[Block], validation_blocks: Iterable[Block], seed: int
) -> tuple[RewardModel, Curve]:
    rng = seed_generators(seed)
    model = RewardModel(context.profile).to(DEVICE)
    dataset = _cache_logged_lists(context, blocks)
    validation = _cache_logged_lists(context, validation_blocks)
    network, search_count = model.satisfaction, count_rows(dataset)
    ngrams = network.query_encoder.ngram_embeddings
    others = [parameter for parameter in network.parameters() if parameter is not ngrams]
    mean_weight = compute_mean(dataset, lambda batch: batch["recency"]).item()

    def compute_loss(batch: Batch) -> Tensor:
        weighted = (network.compute_losses(batch) * batch["recency"]).mean() / mean_weight
        return weighted + network.compute_penalty(search_count)

    groups: list[dict[str, Any]] = [{"params": others}, {"params": ngrams, **_NGRAM_OPTIONS}]
    curve = fit_parameters(
        Adam(groups, _LEARNING_RATE, fused=True),
        lambda batch: [compute_loss(batch)],
        lambda: {"validation_loss": compute_mean(validation, network.compute_losses).item()},
        dataset,
        context.settings.training.reward_model_epochs,
        rng,
    )
    _fit_feedback_network(context, model, dataset, mean_weight, rng)
    return model, curve


def _fit_feedback_network(
    context: TrainingContext,
    model: RewardModel,
    logged: DiskCachedDataset,
    mean_weight: float,
    rng: np.random.Generator,
) -> None:
    if not context.profile.observed:
        return
    # Half of the members count a search twice and the others not at all: half-sample replication.
    half_sample = np.arange(MEMBER_COUNT, dtype=np.float32) % 2 * 2

    def embed_batch(batch: Batch) -> Rows:
        rows = {name: values.cpu().numpy() for name, values in model.embed_request(batch).items()}
        weights = rng.permuted(np.tile(half_sample, (len(rows["mask"]), 1)), axis=1)
        return rows | {"member_weights": weights * rows["recency"][:, None] / mean_weight}

    batches = islice(logged.iter_batches(_EMBEDDED_ROWS), _FEEDBACK_ROWS // _EMBEDDED_ROWS)
    dataset = DiskCachedDataset(map(embed_batch, batches))
    network, search_count = model.feedback, count_rows(dataset)

    def summarize_amounts(batch: Batch) -> Tensor:
        amounts = batch["amounts"]
        log_amounts = torch.where(amounts > 0, amounts, 1).log()
        return torch.stack([(amounts > 0).float(), log_amounts], dim=1).mean(dim=2)

    def summarize_totals(batch: Batch) -> Tensor:
        log_exposures = network.compute_log_exposures(batch["displacements"], per_member=False)
        amounts = sum(network(batch, per_member=False), log_exposures).exp()[:, :, 0]
        predicted = (amounts * batch["mask"][..., None]).sum(dim=1)
        totals = torch.stack([predicted, batch["amounts"].sum(dim=1)], dim=1)
        return totals * (batch["is_observed"] @ network.output_signs.abs().T)[:, None]

    rates, log_amounts = compute_mean(dataset, summarize_amounts)
    network.base_logits.copy_((rates / network.discounts.mean()).clamp(1e-9, 0.5).logit())
    network.size_units.copy_((log_amounts / rates.clamp(min=1e-12)).exp())
    epoch_count = -(-_FEEDBACK_ROWS // min(search_count, MAX_EPOCH_ROWS))
    fit_parameters(
        Adam(network.parameters(), _LEARNING_RATE, fused=True),
        lambda batch: [network.compute_loss(batch) + network.compute_penalty(search_count)],
        dict,
        dataset,
        min(context.settings.training.reward_model_epochs, epoch_count),
        rng,
    )
    # The robust loss underestimates a heavy tail. This restores the mean of the logged totals.
    predicted, top_k_totals = compute_mean(dataset, summarize_totals)
    totals = compute_mean(dataset, lambda batch: batch["totals"] * batch["is_observed"])
    observed_share = compute_mean(dataset, lambda batch: batch["is_observed"]).clamp(min=1e-12)
    network.total_scales.copy_(top_k_totals / predicted.clamp(min=1e-30))
    network.total_offsets.copy_((totals - top_k_totals @ network.output_signs) / observed_share)


def _cache_logged_lists(context: TrainingContext, blocks: Iterable[Block]) -> DiskCachedDataset:
    return DiskCachedDataset(map_in_threads(partial(_encode_logged_lists, context), blocks))


def _encode_logged_lists(context: TrainingContext, block: Block) -> Rows:
    """Return the requests with their logged top k and its feedback, padded to `profile.top_k`."""
    terms = context.fusion.compute_terms(block.scores)
    request, totals = context.encode_request(block, terms), context.get_metric_totals(block)
    ranking = context.get_logged_ranking(block, terms)[:, None]
    auxiliary = context.get_feedback(block, context.profile.auxiliary)
    amounts = np.nan_to_num(context.get_feedback(block, context.profile.observed))
    is_observed = np.isfinite(totals) & (block.positions > 0).any(axis=1, keepdims=True)
    outcomes = context.get_outcomes(block)[:, : len(MODELLED_OUTCOMES)]
    outcomes[:, MODELLED_OUTCOMES.index("reformulation")] = context.find_failures(block)
    rows = request | {
        "outcomes": outcomes,
        "recency": context.compute_recency_weights(block),
        "totals": np.nan_to_num(totals).astype(np.float32),
        "is_observed": is_observed.astype(np.float32),
    }
    for name, values, padding in [
        ("scores", request["scores"], 0),
        ("mask", np.ones(block.positions.shape), 0),
        ("engaged", np.where(np.isnan(auxiliary), np.nan, auxiliary > 0), np.nan),
        ("amounts", np.maximum(amounts @ get_output_signs(context.profile).T, 0), 0),
    ]:
        shape = (len(block), context.profile.top_k, *values.shape[2:])
        rows[name] = np.full(shape, padding, np.float32)
        rows[name][:, : ranking.shape[-1]] = gather_by_ranking(values, ranking)[:, 0]
    return rows
