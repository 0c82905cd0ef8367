"""Feature dropout, so that a policy also handles new users and missing context values."""

import torch
from torch import Tensor

from safro.features import Features
from training.distributed import DEVICE

_HISTORY_DROPOUT_RATE = 0.3
_CONTEXT_DROPOUT_RATE = 0.05


class FeatureDropout:
    """Replaces the history, or a context field, of random requests by its missing value."""

    def __init__(self, features: Features) -> None:
        group_count = len(features.optional)
        self._rates = torch.full((group_count,), _CONTEXT_DROPOUT_RATE, device=DEVICE)
        self._rates[0] = _HISTORY_DROPOUT_RATE
        self._group_masks = torch.zeros(group_count, len(features.columns), device=DEVICE)
        for group, columns in enumerate(features.optional):
            self._group_masks[group, columns] = 1
        self._missing_values = torch.tensor(features.blank, dtype=torch.float32, device=DEVICE)

    def __call__(self, dense_features: Tensor) -> Tensor:
        """Return `dense_features` [b, columns] with random groups of columns dropped."""
        is_dropped = torch.rand(len(dense_features), len(self._rates), device=DEVICE) < self._rates
        return torch.where(
            is_dropped.float() @ self._group_masks > 0, self._missing_values, dense_features
        )

    def drop_history(self, dense_features: Tensor) -> Tensor:
        """Return `dense_features` [b, columns] as they would be for new users."""
        return torch.where(self._group_masks[0] > 0, self._missing_values, dense_features)
