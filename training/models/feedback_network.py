"""Predicts the amount of each objective's feedback that a ranked list receives.

It is a position-based hurdle model. For a candidate at a rank,

    E[amount] = exposure(rank) * attraction(candidate, request) * size(candidate, request)

Exposure times attraction is the rate of positive feedback, fitted by Poisson regression. Size is
the mean of the positive amounts, fitted by gamma regression, so a large order counts by its ratio
to the prediction and not by its absolute error. Where an objective has negative amounts, such
as refunds, a second output predicts their magnitude, and is subtracted.

The output layers form an ensemble of e members, each fitted to a random half of the searches.
Their spread estimates the standard error of a prediction.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from training.context import compute_discounts
from training.data.disk_cache import Batch
from training.data.profile import DataProfile
from training.models.encoder import Standardizer
from training.models.satisfaction_network import REQUEST_WIDTH

MEMBER_COUNT = 6
_HIDDEN_WIDTH = 16
_MAX_SIZE_RATIO = 50.0  # an amount of more times its prediction has the gradient of this ratio
_MAX_LOG_SIZE = 15.0
_SHARED_RIDGE = 1.0  # 1 / (2 * prior variance)
_REQUEST_RIDGE = 20.0


class FeedbackNetwork(nn.Module):
    """Has an output for each objective in `profile.observed`, called a metric, and then one for
    the negative amounts of each in `profile.signed`.

    Unless `per_member`, a method averages the members' parameters, and e is 1.
    """

    base_logits: Tensor  # [outputs] of the attraction of an average candidate
    size_units: Tensor  # [outputs] geometric mean of the positive amounts
    total_scales: Tensor  # [outputs] observed over predicted total of the top k
    total_offsets: Tensor  # [metrics] mean feedback outside the top k, such as on pinned slots
    output_signs: Tensor  # [outputs, metrics] 1 or -1 at an output's metric, and otherwise 0
    discounts: Tensor

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        score_count, metric_count = len(profile.score_means), len(profile.observed)
        output_count = metric_count + len(profile.signed)
        self.standardizer = Standardizer(profile)
        self.candidate_layer = nn.Linear(3 * score_count, _HIDDEN_WIDTH)

        def create_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(*shape, MEMBER_COUNT, output_count))

        # An axis of length 2 holds the attraction logit, then the log size.
        self.biases = create_parameter(2)
        self.candidate_weights = create_parameter(3 * score_count + _HIDDEN_WIDTH, 2)
        self.request_weights = create_parameter(REQUEST_WIDTH + self.standardizer.width, 2)
        self.interaction_weights = create_parameter(REQUEST_WIDTH, score_count, 2)
        self.rank_effects = create_parameter(profile.top_k)
        self.displacement_effects = create_parameter()
        self.register_buffer("base_logits", torch.zeros(output_count))
        self.register_buffer("size_units", torch.ones(output_count))
        self.register_buffer("total_scales", torch.ones(output_count))
        self.register_buffer("total_offsets", torch.zeros(metric_count))
        signs = torch.from_numpy(get_output_signs(profile))
        self.register_buffer("output_signs", signs, persistent=False)
        self.register_buffer("discounts", torch.from_numpy(compute_discounts(profile.top_k)))

    def forward(self, request: Batch, per_member: bool) -> tuple[Tensor, Tensor]:
        """Return each candidate's log attraction and log size, both [b, n, e, outputs]."""
        scores, embedding = request["scores"], request["embedding"]
        summary = request["score_summary"][:, None].expand(-1, scores.shape[1], -1)
        inputs = torch.cat([scores, summary], dim=2)
        inputs = torch.cat([inputs, self.candidate_layer(inputs).tanh()], dim=2)
        request_inputs = torch.cat([embedding, self.standardizer(request["dense_features"])], dim=1)

        def apply_weights(values: Tensor, weights: Tensor) -> Tensor:
            return torch.tensordot(values, _select_members(weights, per_member), dims=1)

        baselines = apply_weights(request_inputs, self.request_weights)
        outputs = apply_weights(inputs, self.candidate_weights)
        slopes = apply_weights(embedding, self.interaction_weights)
        outputs = outputs + (scores @ slopes.flatten(2)).view_as(outputs)
        outputs = outputs + (baselines + _select_members(self.biases, per_member))[:, None]
        logits, log_sizes = outputs.unbind(dim=2)
        log_sizes = log_sizes.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE)
        return F.logsigmoid(logits + self.base_logits), log_sizes + self.size_units.log()

    def compute_log_exposures(self, displacements: Tensor, per_member: bool) -> Tensor:
        """Return the log exposure [b, k, e, outputs] of each rank."""
        by_rank = self.discounts.log()[:, None, None] + _select_members(
            self.rank_effects, per_member
        )
        slopes = _select_members(self.displacement_effects, per_member)
        return by_rank + displacements[..., None, None] * slopes

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean negative log-likelihood of the amounts, over searches and members."""
        log_attraction, log_sizes = self(batch, per_member=True)
        log_rates = log_attraction + self.compute_log_exposures(batch["displacements"], True)
        is_observed = batch["is_observed"] @ self.output_signs.abs().T
        weights = batch["member_weights"][..., None] * is_observed[:, None]
        rates = (batch["mask"][:, None] @ log_rates.exp().flatten(2)).view_as(weights)
        search, rank, output = (batch["amounts"] > 0).nonzero(as_tuple=True)
        log_amounts = batch["amounts"][search, rank, output, None].log()
        log_ratios = log_amounts - log_sizes[search, rank, :, output]
        capped = log_ratios.clamp(max=math.log(_MAX_SIZE_RATIO))
        gamma_losses = capped.exp() + _MAX_SIZE_RATIO * (log_ratios - capped) - log_ratios
        positive_losses = gamma_losses - log_rates[search, rank, :, output]
        total = (rates * weights).sum() + (positive_losses * weights[search, :, output]).sum()
        return total / batch["member_weights"].numel()

    def compute_penalty(self, search_count: int) -> Tensor:
        """Return the ridge penalty, which is stronger on effects that vary by request."""
        by_request = self.request_weights.square().sum() + self.interaction_weights.square().sum()
        members = (
            _SHARED_RIDGE * self.candidate_weights.square().sum() + _REQUEST_RIDGE * by_request
        )
        hidden = _SHARED_RIDGE * self.candidate_layer.weight.square().sum()
        return (hidden + members / MEMBER_COUNT) / search_count


def get_output_signs(profile: DataProfile) -> np.ndarray:
    """Return the matrix [outputs, metrics] that adds the network's outputs up to the metrics."""
    identity = np.eye(len(profile.observed), dtype=np.float32)
    return np.vstack([identity, -identity[np.isin(profile.observed, profile.signed)]])


def _select_members(parameter: Tensor, per_member: bool) -> Tensor:
    return parameter if per_member else parameter.mean(dim=-2, keepdim=True)
