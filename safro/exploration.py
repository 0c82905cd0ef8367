"""Exploration: the probability of each action around a greedy one, and sampling from it."""

import hashlib
import math
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from safro.actions import MAX_ACTIONS, Actions
from safro.fusion import Fusion, compute_sort_key_table, rank_candidates
from safro.text import normalize_query

# The share of local exploration that is uniform, so that every action keeps a propensity.
UNIFORM_SHARE = 0.2


class RelevanceConstraint(BaseModel):
    """A candidate in the top `top_k` whose `objective` score is under `threshold` violates it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    objective: str
    threshold: float
    top_k: int = Field(ge=1)


class ExplorationSample(NamedTuple):
    weights: np.ndarray  # [requests, objectives]
    propensities: np.ndarray  # [requests]


def compute_exploration_probabilities(actions: Actions, uniform_share: float) -> np.ndarray:
    """Return the probability [greedy action, action] of each draw, given that a request explores.

    `uniform_share` is spread over all actions, and the rest over the greedy action's neighbors.
    """
    local = actions.neighbors / actions.neighbors.sum(axis=1, keepdims=True)
    return uniform_share / len(actions) + (1 - uniform_share) * local


def hash_request(seed: int | None, day: date, user_id: str, query: str) -> tuple[float, float]:
    """Return two uniform numbers in [0, 1), equal for every request of one user, query and day."""
    text = f"{'' if seed is None else seed}:{day.isoformat()}:{user_id}:{normalize_query(query)}"
    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48


class Explorer:
    """Epsilon-greedy exploration, which is uniform if `uniform_share` is 1.

    A drawn action that violates `relevance` with more candidates than the greedy weights do is
    replaced by the greedy weights, whose propensity includes that probability.
    """

    def __init__(
        self,
        fusion: Fusion,
        uniform_share: float = 1.0,
        relevance: RelevanceConstraint | None = None,
    ) -> None:
        self.uniform_share, self.relevance = uniform_share, relevance
        self._fusion = fusion
        self._match_cached = lru_cache(MAX_ACTIONS)(self._match_action)  # policies repeat weights

    @cached_property
    def _draw_probabilities(self) -> np.ndarray:
        return compute_exploration_probabilities(self._fusion.actions, self.uniform_share)

    def compute_probabilities(
        self, greedy: np.ndarray, scores: np.ndarray, terms: np.ndarray, rate: float
    ) -> np.ndarray:
        """Return the probability [requests, actions] of serving each action instead of `greedy`.

        The remaining probability goes to `greedy` [requests, m], whose own column is 0.
        `scores` and `terms` are [requests, n, m].
        """
        draw_probabilities, is_served = self._find_draws(greedy, scores, terms)
        return rate * draw_probabilities * is_served

    def sample_weights(
        self,
        greedy: np.ndarray,
        scores: np.ndarray,
        terms: np.ndarray,
        rate: float,
        uniforms: np.ndarray,
    ) -> ExplorationSample:
        """Return the weights to serve and their propensities, for `uniforms` [requests, 2]."""
        draw_probabilities, is_served = self._find_draws(greedy, scores, terms)
        rows = np.arange(len(greedy))
        drawn = (draw_probabilities.cumsum(axis=1)[:, :-1] <= uniforms[:, 1:]).sum(axis=1)
        is_explored = (uniforms[:, 0] < rate) & is_served[rows, drawn]
        probabilities = rate * draw_probabilities * is_served
        return ExplorationSample(
            np.where(is_explored[:, None], self._fusion.actions.weights[drawn], greedy),
            np.where(is_explored, probabilities[rows, drawn], 1 - probabilities.sum(axis=1)),
        )

    def sample_action(
        self,
        greedy: np.ndarray,
        greedy_order: np.ndarray,
        scores: np.ndarray,
        terms: np.ndarray,
        rate: float,
        uniforms: Sequence[float],
    ) -> tuple[int | None, float]:
        """Return `sample_weights` of one request as (action, propensity). None is `greedy`."""
        nearest, is_equal = self._match_cached(tuple(greedy.tolist()))
        draw_probabilities = self._draw_probabilities[nearest]
        probabilities = rate * draw_probabilities
        if is_equal:
            probabilities[nearest] = 0
        if relevance := self.relevance:
            is_violating = self._find_violations(relevance, scores)
            max_count = np.count_nonzero(is_violating[greedy_order[: relevance.top_k]])
            if max_count < relevance.top_k and max_count < np.count_nonzero(is_violating):
                probabilities *= self._check_actions(terms, is_violating, max_count, relevance)
        if uniforms[0] < rate:
            drawn = int(draw_probabilities.cumsum()[:-1].searchsorted(uniforms[1], "right"))
            if probabilities[drawn]:
                return drawn, probabilities.item(drawn)
        return None, 1 - math.fsum(probabilities.tolist())

    def _find_draws(
        self, greedy: np.ndarray, scores: np.ndarray, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each draw's probability, and whether it replaces `greedy`: [requests, actions]."""
        actions = self._fusion.actions
        matches = [self._match_cached(tuple(weights)) for weights in greedy.tolist()]
        nearest, is_equal = np.array(matches, int).reshape(-1, 2).T
        is_served = np.ones((len(greedy), len(actions)), bool)
        is_served[np.arange(len(greedy)), nearest] = is_equal == 0
        if self.relevance is not None:
            is_served &= self._find_allowed_actions(self.relevance, greedy, scores, terms)
        return self._draw_probabilities[nearest], is_served

    def _match_action(self, weights: tuple[float, ...]) -> tuple[int, bool]:
        """Return the index of the action nearest to `weights`, and whether it equals them."""
        actions, vector = self._fusion.actions, np.array(weights)
        return int(actions.find_nearest(vector)), bool(actions.find_indices(vector) >= 0)

    def _find_allowed_actions(
        self,
        relevance: RelevanceConstraint,
        greedy: np.ndarray,
        scores: np.ndarray,
        terms: np.ndarray,
    ) -> np.ndarray:
        """Return whether each action shows at most `greedy`'s violations: [requests, actions]."""
        is_allowed = np.ones((len(greedy), len(self._fusion.actions)), bool)
        is_violating = self._find_violations(relevance, scores)
        greedy_top = rank_candidates(terms, greedy)[:, : relevance.top_k]
        max_counts = is_violating[np.arange(len(greedy))[:, None], greedy_top].sum(axis=1)
        can_worsen = max_counts < np.minimum(is_violating.sum(axis=1), relevance.top_k)
        for row in np.flatnonzero(can_worsen):
            is_allowed[row] = self._check_actions(
                terms[row], is_violating[row], max_counts[row], relevance
            )
        return is_allowed

    def _find_violations(self, relevance: RelevanceConstraint, scores: np.ndarray) -> np.ndarray:
        return scores[..., self._fusion.objectives.index(relevance.objective)] < relevance.threshold

    def _check_actions(
        self,
        terms: np.ndarray,
        is_violating: np.ndarray,
        max_count: int | np.integer,
        relevance: RelevanceConstraint,
    ) -> np.ndarray:
        """Return whether each action shows at most `max_count` violations of one request."""
        # No sort is needed: the first violation too many must rank below the top k.
        keys = compute_sort_key_table(terms, self._fusion.actions.weights)
        violating_keys = keys.compress(is_violating, axis=1)
        violating_keys.partition(max_count)
        ranks = (keys <= violating_keys[:, max_count, None]).sum(axis=1, dtype=np.int32)
        return ranks > relevance.top_k
