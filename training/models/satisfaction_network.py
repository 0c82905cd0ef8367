"""Predicts the label and the other outcomes of a search from the request and the ranked list.

A logit is the request's baseline plus the list's effect, so that a user who is satisfied by any
list is not credited to the list. The effect is a position-weighted sum of candidate values.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from training.context import MODELLED_OUTCOMES, compute_discounts
from training.data.disk_cache import Batch
from training.data.profile import DataProfile
from training.models.encoder import QUERY_WIDTH, QueryEncoder, Standardizer

_HIDDEN_WIDTH = 32
REQUEST_WIDTH = QUERY_WIDTH + _HIDDEN_WIDTH
_NGRAM_LASSO = 0.015
_DENSE_LASSO = 0.15
_RIDGE = 12.0
_AUXILIARY_WEIGHT = 2.5


class SatisfactionNetwork(nn.Module):
    """A candidate has v values: one for satisfaction, and one per auxiliary objective."""

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        objective_count, feedback_count = len(profile.score_means), len(profile.auxiliary)
        self.query_encoder, self.standardizer = QueryEncoder(profile), Standardizer(profile)
        dense_width = self.standardizer.width
        baseline_count = len(MODELLED_OUTCOMES) + feedback_count
        self.dense_projection = nn.Linear(dense_width, QUERY_WIDTH, bias=False)
        self.dense_projection.weight.data *= 0.1
        self.interactions = nn.Linear(QUERY_WIDTH, _HIDDEN_WIDTH)
        self.score_weight_head = nn.Linear(REQUEST_WIDTH, objective_count * (1 + feedback_count))
        self.request_baseline_head = nn.Linear(REQUEST_WIDTH, baseline_count)
        self.user_baseline_head = nn.Sequential(
            nn.Linear(dense_width, _HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTH, baseline_count),
        )
        self.calibration_layer = nn.Linear(objective_count, 2 * objective_count)
        self.calibration_weights = nn.Parameter(torch.zeros(2 * objective_count, objective_count))
        discounts = torch.from_numpy(compute_discounts(profile.top_k))
        self.position_logits = nn.Parameter(discounts.log())
        self.examination_logits = nn.Parameter(torch.logit(0.9 * discounts))
        # [v, MODELLED_OUTCOMES]. The initial signs make the first value mean satisfaction.
        effects = [[0.2, -1.0, 0.1, 0.0]] + [[0.0, 0.0, 0.0, 1.0]] * feedback_count
        self.value_effects = nn.Parameter(torch.tensor(effects))

    def embed_request(self, request: Batch) -> Tensor:
        """Return the request embedding [b, REQUEST_WIDTH]."""
        dense = self.dense_projection(self.standardizer(request["dense_features"]))
        embedding = self.query_encoder(request["characters"]) + dense
        return torch.cat([embedding, self.interactions(embedding).relu()], dim=1)

    def forward(self, request: Batch) -> tuple[Tensor, Tensor]:
        """Return the baseline logits [b, outcomes + v - 1] and the candidate values [b, n, v]."""
        embedding, scores = self.embed_request(request), request["scores"]
        calibrated = scores + self.calibration_layer(scores).tanh() @ self.calibration_weights
        score_weights = self.score_weight_head(embedding).view(len(scores), scores.shape[2], -1)
        baselines = self.user_baseline_head(self.standardizer(request["dense_features"]))
        return baselines + self.request_baseline_head(embedding), calibrated @ score_weights

    def compute_position_effects(self) -> Tensor:
        """Return what a candidate's values add to the outcomes' logits: [k, v, MODELLED_OUTCOMES].

        The satisfaction logit is conditional on no failure, which sets the target to 0. The
        reformulation logit is that of a failure; see `TrainingContext.find_failures`.
        """
        return self.position_logits.softmax(dim=0)[:, None, None] * self.value_effects

    def compute_losses(self, batch: Batch) -> Tensor:
        """Return the cross-entropy [b] of the logged lists' outcomes and engagement."""
        baselines, values = self(batch)
        listed_values = (values * batch["mask"][..., None]).flatten(1)
        effects = listed_values @ self.compute_position_effects().flatten(0, 1)
        logits = baselines[:, : len(MODELLED_OUTCOMES)] + effects
        satisfaction, reformulation, retention, engagement = F.binary_cross_entropy_with_logits(
            logits, batch["outcomes"], reduction="none"
        ).unbind(dim=1)
        # A label between 0 and 1 has about half the variance of a binary one: weight it twice.
        reformulated = batch["outcomes"][:, MODELLED_OUTCOMES.index("reformulation")]
        label_loss = reformulation + 2 * satisfaction * (1 - reformulated)
        # Auxiliary task, a position-based click model. Per-candidate feedback identifies the
        # n-grams that matter from fewer searches than the label does.
        attraction = (baselines[:, None, len(MODELLED_OUTCOMES) :] + values[..., 1:]).sigmoid()
        probability = self.examination_logits.sigmoid()[:, None] * attraction
        engaged = batch["engaged"]
        click_losses = F.binary_cross_entropy(probability, engaged.nan_to_num(), reduction="none")
        click_loss = (click_losses * ~engaged.isnan()).sum(dim=2).mean(dim=1)
        return label_loss + _AUXILIARY_WEIGHT * click_loss + 0.25 * (retention + engagement)

    def compute_penalty(self, search_count: int) -> Tensor:
        """Return a group lasso on the n-grams and dense features, plus a ridge on the heads.

        Without the lasso, frequent uninformative n-grams fit the label's noise before the few
        informative ones are learnt.
        """
        lasso = _NGRAM_LASSO * self.query_encoder.ngram_embeddings.norm(dim=1).sum()
        lasso += _DENSE_LASSO * self.dense_projection.weight.norm(dim=0).sum()
        heads = (self.interactions, self.score_weight_head, self.request_baseline_head)
        ridge = _RIDGE * sum(layer.weight.square().sum() for layer in heads)
        return lasso / search_count**0.5 + ridge / search_count
