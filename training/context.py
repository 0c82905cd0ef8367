"""A run's data and settings, and the arrays that every stage derives from a block of examples.

Shapes: b searches, n candidates, m objectives, a lists per search, k list depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np

from safro.bundle import Policy
from safro.features import Features
from safro.fusion import Fusion, argsort_keys, compute_sort_key_table, rank_candidates
from training import distributed
from training.data.examples import Block, Examples
from training.data.profile import DataProfile
from training.data.profiling import get_production_weights, normalize_scores
from training.settings import RunSettings

# "satisfaction" is the target that `reward.target` selects, and "label" is the stored column.
MODELLED_OUTCOMES = ("satisfaction", "reformulation", "retention", "engagement")
OUTCOMES = (*MODELLED_OUTCOMES, "label")
_MAX_SORTED_CELLS = 60_000  # b * a * n at a time, so that the sort keys stay in the CPU cache
_MIN_HALF_LIFE_SEARCHES = 40_000  # so that a small log loses little of its data
_QUERY_PADDING = 4  # two spaces and two zeros


@dataclass(frozen=True)
class TrainingContext:
    """The examples, settings, data profile and seed that determine a policy."""

    examples: Examples
    settings: RunSettings
    profile: DataProfile
    seed: int

    @cached_property
    def fusion(self) -> Fusion:
        return Fusion(self.settings.fusion)

    @cached_property
    def features(self) -> Features:
        return Features(self.profile.features, self.fusion.objectives)

    @cached_property
    def production_weights(self) -> np.ndarray:
        return get_production_weights(self.settings.fusion)

    @cached_property
    def policy_actions(self) -> np.ndarray:
        """The weights [a, m] that a discrete policy chooses from.

        In constrained training the production weights are appended if they are not an action.
        """
        actions = self.fusion.actions
        has_production = actions.find_indices(self.production_weights) >= 0
        if has_production or not self.settings.training.constrained:
            return actions.weights
        return np.vstack([actions.weights, self.production_weights])

    @property
    def relevance_threshold(self) -> float | None:
        """The configured threshold, else the profile's; None without a relevance objective."""
        configured = self.settings.reward.relevance_threshold
        if self.profile.relevance is None:
            return None
        return self.profile.relevance_threshold if configured is None else configured

    def with_changes(self, **changes: dict[str, Any]) -> Self:
        """Return a copy with changed settings, given by section. The profile is not rebuilt."""
        return replace(self, settings=self.settings.with_changes(changes))

    def read_training_blocks(self, limit: int | None = None) -> Iterator[Block]:
        """Return this process's shard of the training split; `limit` is for all processes."""
        return self.examples.read_blocks(
            "train",
            limit,
            cur_shard=distributed.get_rank(),
            shard_count=distributed.get_world_size(),
        )

    def encode_request(self, block: Block, terms: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs of the reward model, none of which depends on the logged action.

        `characters` [b, length] and `dense_features` [b, columns] are also the policy's inputs.
        `scores` [b, n, m] are standardized, `score_summary` [b, 2m] has their mean and standard
        deviation, and `displacements` [b, k] is log(display position / rank), which is positive
        below a pinned slot.
        """
        characters = self.features.encode_queries(block.query)
        padding = self.features.spec.query_characters + _QUERY_PADDING - characters.shape[1]
        knees = self.profile.score_knees
        scores = terms if knees is None else normalize_scores(block.scores, np.array(knees))
        scores = ((scores - self.profile.score_means) / self.profile.score_scales).clip(-6, 6)
        scores = scores.astype(np.float32)
        mean_weights = np.full(block.candidates, 1 / block.candidates, np.float32)
        means = mean_weights @ scores  # ten times as fast as a mean over a middle axis
        deviations = np.sqrt(mean_weights @ np.square(scores - means[:, None]))
        return {
            "characters": np.pad(characters, [(0, 0), (0, padding)]),
            "dense_features": self.features.encode_dense_features(
                block.history, block.contexts, terms
            ),
            "scores": scores,
            "score_summary": np.hstack([means, deviations]),
            "displacements": compute_displacements(block.positions, self.profile.top_k),
        }

    def choose_weights(self, policy: Policy, block: Block, terms: np.ndarray) -> np.ndarray:
        """Return the greedy weights [b, m] of `policy`, which may read other history features."""
        columns = dict(zip(self.profile.features.history, block.history.T, strict=True))
        unknown = np.full(len(block), np.nan)
        histories = np.column_stack([columns.get(n, unknown) for n in policy.features.spec.history])
        return policy.choose_weights(block.query, block.contexts, histories, terms)

    def rank_top_k(self, terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the lists [b, a, k] for `terms` [b, n, m] under each of `weights` [a, m]."""
        size = max(_MAX_SORTED_CELLS // (terms.shape[1] * len(weights)), 1)
        lists = [
            argsort_keys(compute_sort_key_table(chunk, weights), self.profile.top_k)
            for chunk in np.split(terms, range(size, len(terms), size))
        ]
        return np.concatenate(lists)

    def get_logged_weights(self, block: Block) -> np.ndarray:
        """Return the logged weights [b, m], or the production weights where none were logged."""
        return np.where(np.isnan(block.weights), self.production_weights, block.weights)

    def get_logged_ranking(self, block: Block, terms: np.ndarray) -> np.ndarray:
        """Return the top k [b, k]: the shown candidates, then the others in fused order.

        Scroll depth is an outcome, so the list's length must not depend on it.
        """
        replayed = rank_candidates(terms, self.get_logged_weights(block))
        positions = np.take_along_axis(block.positions, replayed, axis=1)
        shown_first = np.where(positions > 0, positions, np.inf).argsort(axis=1, kind="stable")
        return np.take_along_axis(replayed, shown_first[:, : self.profile.top_k], axis=1)

    def get_feedback(self, block: Block, objectives: tuple[str, ...]) -> np.ndarray:
        """Return the feedback [b, n, objectives]; NaN where it was not observed."""
        return block.feedback[..., self.get_columns(objectives)]

    def get_metric_totals(self, block: Block) -> np.ndarray:
        """Return the guardrail metrics [b, metrics]: feedback summed over each search, or NaN."""
        return block.feedback_totals[:, self.get_columns(self.profile.observed)]

    def compute_recency_weights(self, block: Block) -> np.ndarray:
        """Return each search's weight [b] in the reward model's loss, 1 on the newest day."""
        half_life = self.settings.training.half_life_days
        if not (half_life and self._days):
            return np.ones(len(block), np.float32)
        daily_searches = self.examples.count_searches("train") / len(self._days)
        half_life = max(half_life, _MIN_HALF_LIFE_SEARCHES / daily_searches)
        ages = (np.datetime64(self._days[-1]) - block.day).astype(np.float32).clip(min=0)
        return np.exp2(-ages / np.float32(half_life))

    def find_failures(self, block: Block) -> np.ndarray:
        """Return whether the target of each search [b] is 0 because of the search after it."""
        if self.profile.counts_switches_as_failures(self.settings.reward.target):
            return block.reformulated | block.quick_switch
        return block.reformulated

    def get_outcomes(self, block: Block) -> np.ndarray:
        """Return the outcomes [b, OUTCOMES].

        Engagement is the share of the mature engagement objectives that had positive feedback.
        """
        feedback = self.get_feedback(block, self.profile.engagement)
        observed_counts = np.isfinite(feedback).any(axis=1).sum(axis=1)
        engagement = (feedback > 0).any(axis=1).sum(axis=1) / observed_counts.clip(min=1)
        target = block.satisfaction * ~self.find_failures(block)
        columns = [target, block.reformulated, block.retained, engagement, block.satisfaction]
        return np.column_stack(columns).astype(np.float32)

    def compute_objective_ndcgs(self, block: Block, lists: np.ndarray) -> np.ndarray:
        """Return NDCG [b, a, m] against each objective's feedback, or its score if it has none."""
        has_feedback = [name in self.profile.observed for name in self.fusion.objectives]
        gains = np.where(has_feedback, block.feedback, block.scores).transpose(2, 0, 1)
        return np.stack([compute_ndcg(objective, lists) for objective in gains], axis=-1)

    def find_violations(self, block: Block, lists: np.ndarray) -> np.ndarray:
        """Return whether each of `lists` [b, a, k] has a score below the relevance threshold."""
        if self.profile.relevance is None or self.relevance_threshold is None:
            return np.zeros(lists.shape[:2], bool)
        relevance = block.scores[..., self.fusion.objectives.index(self.profile.relevance)]
        return gather_by_ranking(relevance < self.relevance_threshold, lists).any(axis=-1)

    def get_columns(self, objectives: tuple[str, ...]) -> list[int]:
        """Return the index of each of `objectives` among the run's."""
        return [self.fusion.objectives.index(name) for name in objectives]

    @cached_property
    def _days(self) -> list[date]:
        return self.examples.list_days()


def gather_by_ranking(values: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return candidates' `values` [b, n, ...] in the order of `lists`: [b, a, k, ...]."""
    search_count, candidate_count = values.shape[:2]
    flattened = values.reshape(search_count * candidate_count, *values.shape[2:])
    return flattened.take(lists + candidate_count * np.arange(search_count)[:, None, None], axis=0)


def compute_displacements(positions: np.ndarray, depth: int) -> np.ndarray:
    """Return log(display position / rank) [b, depth] from `positions` [b, n], 0 if not shown.

    Ranks past the last shown candidate keep its number of preceding pinned slots.
    """
    ranks = np.arange(1, depth + 1)
    shown = np.sort(np.where(positions > 0, positions, np.nan), axis=1)[:, :depth]
    shown = np.pad(shown, [(0, 0), (0, depth - shown.shape[1])], constant_values=np.nan)
    pinned_counts = np.maximum.accumulate(np.fmax(shown - ranks, 0), axis=1)
    return np.log1p(pinned_counts / ranks).astype(np.float32)


def compute_ndcg(gains: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """Return NDCG [b, a] of `lists` [b, a, k]. `gains` [b, n] that are NaN or negative count as 0.

    A search with no positive gain has an NDCG of 0.
    """
    gains, discounts = np.fmax(gains, 0), compute_discounts(lists.shape[-1])
    ideal = -np.sort(-gains, axis=1)[:, : len(discounts)] @ discounts
    return gather_by_ranking(gains, lists) @ discounts / np.where(ideal > 0, ideal, 1)[:, None]


def compute_discounts(depth: int) -> np.ndarray:
    """Return the DCG discounts [depth]."""
    return 1 / np.log2(np.arange(2, depth + 2, dtype=np.float32))
