"""Request encoders: the query as hashed words and character n-grams, and the dense features."""

import torch
from torch import Tensor, nn

from safro.text import FIRST_IDEOGRAPH
from training.data.profile import DataProfile

QUERY_WIDTH = 16
HIDDEN_WIDTH = 64
_BUCKET_COUNT = 16_381  # a prime
_HASH_MULTIPLIER = 65_599
_SPACE = ord(" ")
_MAX_WORDS = 12  # later words count only through their trigrams
# Unrelated words share trigrams. A low weight makes the lasso prefer whole words, and leaves the
# trigrams for what many rare words have in common.
_TRIGRAM_WEIGHT = 0.3


class QueryEncoder(nn.Module):
    """The sum of the embeddings of a query's hashed parts, learnt by the reward model.

    The parts are its words, its trigrams, and its bigrams in scripts that have no spaces. Unless
    `profile.query_words`, as in format 1, they are all bigrams and trigrams, weighted equally.
    """

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        self._has_words = profile.query_words
        # Zero initialization makes a part that training never saw have no effect.
        self.ngram_embeddings = nn.Parameter(torch.zeros(_BUCKET_COUNT, QUERY_WIDTH))

    def forward(self, characters: Tensor) -> Tensor:
        """Return the embeddings [b, QUERY_WIDTH] of code points [b, length]."""
        codes = characters.long()
        if not self._has_words:
            bigrams = codes[:, :-1] * _HASH_MULTIPLIER + codes[:, 1:]
            trigrams = bigrams[:, :-1] * _HASH_MULTIPLIER + codes[:, 2:]
            return self._sum_embeddings(torch.cat([bigrams, trigrams], dim=1) % _BUCKET_COUNT)
        # Each operator here adds about 1% to the time of `Ranker.rank`.
        first, middle, last = codes[:, :-2], codes[:, 1:-1], codes[:, 2:]
        bigrams = first * _HASH_MULTIPLIER + middle
        trigrams = (bigrams * _HASH_MULTIPLIER + last) % _BUCKET_COUNT * (middle > _SPACE)
        # A word's hash is the sum of its trigrams' squares, which needs no loop over characters.
        word_indices = (middle == _SPACE).cumsum(dim=1)
        words = (middle - middle).scatter_add(1, word_indices, trigrams * trigrams)[:, :_MAX_WORDS]
        bigrams = bigrams * (torch.minimum(first, middle) >= FIRST_IDEOGRAPH)
        whole_parts = self._sum_embeddings(torch.cat([words, bigrams], dim=1) % _BUCKET_COUNT)
        return whole_parts + _TRIGRAM_WEIGHT * self._sum_embeddings(trigrams)

    def _sum_embeddings(self, buckets: Tensor) -> Tensor:
        return nn.functional.embedding(buckets, self.ngram_embeddings, padding_idx=0).sum(dim=1)


class Standardizer(nn.Module):
    """Standardizes the dense features, and appends a missing-value indicator for each."""

    means: Tensor
    scales: Tensor

    def __init__(self, profile: DataProfile) -> None:
        super().__init__()
        self.register_buffer("means", torch.tensor(profile.number_means))
        self.register_buffer("scales", torch.tensor(profile.number_scales))
        self.width = 2 * len(profile.number_means)

    def forward(self, dense_features: Tensor) -> Tensor:
        """Return [b, width] from `dense_features` [b, columns]."""
        is_missing = dense_features.isnan()
        standardized = ((dense_features - self.means) / self.scales).clamp(-4, 4)
        return torch.cat([standardized.masked_fill(is_missing, 0), is_missing.float()], dim=1)


class StateEncoder(nn.Module):
    """The hidden layers of an actor or a critic."""

    def __init__(self, profile: DataProfile, query_width: int = QUERY_WIDTH) -> None:
        super().__init__()
        self.standardizer = Standardizer(profile)
        self.layers = nn.Sequential(
            nn.Linear(query_width + self.standardizer.width, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
        )

    def forward(self, query: Tensor, dense_features: Tensor) -> Tensor:
        """Return [b, HIDDEN_WIDTH] from the query embedding and the dense features."""
        return self.layers(torch.cat([query, self.standardizer(dense_features)], dim=1))
