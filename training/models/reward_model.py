"""The reward model: predictions of the outcomes and the guardrail metrics of ranked lists.

Every method takes a `request` from `TrainingContext.encode_request`, and `lists` [b, a, k] of
candidate indices.
"""

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from training.context import MODELLED_OUTCOMES, gather_by_ranking
from training.data.disk_cache import Batch, Rows, convert_to_batch
from training.data.profile import DataProfile
from training.distributed import DEVICE
from training.models.feedback_network import FeedbackNetwork
from training.models.satisfaction_network import SatisfactionNetwork


class RewardModel(nn.Module):
    """The feedback network reads the satisfaction network's request embedding."""

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        self.satisfaction = SatisfactionNetwork(profile)
        self.feedback = FeedbackNetwork(profile)

    @torch.no_grad()
    def predict_outcomes(self, request: Rows, lists: np.ndarray) -> np.ndarray:
        """Return the expected outcomes [b, a, OUTCOMES]. The target stands in for the label."""
        baselines, values = self.satisfaction(convert_to_batch(request))
        effects = values @ self.satisfaction.compute_position_effects().transpose(0, 1).flatten(1)
        sums = _sum_over_lists(effects.unflatten(2, (-1, len(MODELLED_OUTCOMES))), lists)
        logits = baselines[:, None, : len(MODELLED_OUTCOMES)] + sums
        conditional, failure, *others = logits.sigmoid().unbind(dim=2)
        target = conditional * (1 - failure)
        return torch.stack([target, failure, *others, target], dim=2).cpu().numpy()

    def predict_amounts(self, request: Rows, lists: np.ndarray) -> np.ndarray:
        """Return the expected feedback per search [b, a, metrics], for `profile.observed`."""
        return self._predict_totals(request, lists, per_member=False)[0]

    def predict_member_amounts(self, request: Rows, lists: np.ndarray) -> np.ndarray:
        """Return `predict_amounts` of each ensemble member: [e, b, a, metrics]."""
        if lists[0].size < request["scores"].shape[1]:  # skip the candidates that are in no list
            scores = gather_by_ranking(request["scores"], lists.reshape(len(lists), 1, -1))[:, 0]
            request = request | {"scores": scores}
            lists = np.broadcast_to(np.arange(lists[0].size).reshape(lists.shape[1:]), lists.shape)
        return self._predict_totals(request, lists, per_member=True)

    @torch.no_grad()
    def embed_request(self, batch: Batch) -> Batch:
        """Return `batch` with the request `embedding` [b, width] in place of `characters`."""
        others = {name: values for name, values in batch.items() if name != "characters"}
        return others | {"embedding": self.satisfaction.embed_request(batch)}

    @torch.no_grad()
    def encode_state(self, request: Rows) -> Rows:
        """Return an actor's inputs: the `query` embedding [b, width] and the `dense_features`."""
        query = self.satisfaction.query_encoder(convert_to_batch(request)["characters"])
        return {"query": query.cpu().numpy(), "dense_features": request["dense_features"]}

    def to_bytes(self) -> bytes:
        """Return the parameters in the safetensors format."""
        return safetensors.torch.save(self.state_dict())

    @torch.no_grad()
    def _predict_totals(self, request: Rows, lists: np.ndarray, per_member: bool) -> np.ndarray:
        network, batch = self.feedback, self.embed_request(convert_to_batch(request))
        log_attraction, log_sizes = network(batch, per_member)
        values = (log_attraction + log_sizes).exp()
        exposures = network.compute_log_exposures(batch["displacements"], per_member).exp()
        weights = exposures * network.total_scales
        totals = _sum_over_lists(values.flatten(2)[:, :, None] * weights.flatten(2)[:, None], lists)
        totals = totals.view(*lists.shape[:2], *values.shape[2:]) @ network.output_signs
        totals += network.total_offsets
        return totals.movedim(2, 0).cpu().numpy()


def _sum_over_lists(values: Tensor, lists: np.ndarray) -> Tensor:
    """Return [b, a, d]: the sum over each list of `values` [b, n, k, d], by candidate and rank."""
    search_count, candidate_count, depth, width = values.shape
    if not width:
        return values.new_zeros(*lists.shape[:2], 0)
    starts = candidate_count * depth * np.arange(search_count)[:, None] + np.arange(lists.shape[2])
    rows = lists * depth
    rows += starts[:, None]
    indices = torch.from_numpy(rows).flatten(0, 1).to(DEVICE)
    sums = nn.functional.embedding_bag(indices, values.reshape(-1, width), mode="sum")
    return sums.view(*lists.shape[:2], width)
