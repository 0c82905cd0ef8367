"""The comparison by user type, context value and popular query, and a few example rankings."""

import json
from collections import defaultdict

import numpy as np

from safro.features import normalize_context_value
from safro.statistics.intervals import Interval
from safro.text import normalize_query
from training.context import OUTCOMES, TrainingContext
from training.evaluation.axes import CHALLENGER, INCUMBENT
from training.evaluation.estimators import (
    FIRST,
    SECOND,
    PolicyPair,
    compute_effective_size,
    estimate_doubly_robust,
)
from training.evaluation.gate import SatisfactionResult
from training.evaluation.ranked_batch import RankedBatch
from training.evaluation.records import ExampleRanking, RankedItems, Segment, SegmentType
from training.evaluation.samples import OffPolicySamples, select_rows

_QUERY_SAMPLE_SEARCHES = 30_000
_MAX_QUERIES = 10
_MAX_CONTEXT_VALUES = 24
_MAX_VALUES_PER_FIELD = 8
_MAX_RANKINGS = 3


class SegmentAccumulator:
    """Records which segments each search belongs to. Add batches in the order of the samples."""

    def __init__(self, context: TrainingContext) -> None:
        self._min_effective_size = context.settings.evaluation.min_effective_size
        self._queries = _find_popular_queries(context)
        self._context_values = [
            (field.name, value)
            for field in context.profile.features.context
            for value in field.categories[:_MAX_VALUES_PER_FIELD]
        ][:_MAX_CONTEXT_VALUES]
        self._labels: list[tuple[SegmentType, str]] = [
            ("user", "new users"),
            ("user", "returning users"),
        ]
        self._labels += [("context", f"{name} = {value}") for name, value in self._context_values]
        self._labels += [("query", query) for query in self._queries]
        self._memberships: list[np.ndarray] = []  # each [b, segments]
        self._weight_sums = np.zeros((len(self._labels), len(context.fusion.objectives)))
        self.rankings: dict[str, ExampleRanking] = {}

    def add_batch(self, batch: RankedBatch) -> None:
        """Add the searches of `batch` to their segments."""
        block = batch.block
        is_new = np.isnan(block.history[:, 0])
        queries = np.array([normalize_query(query) for query in block.query], object)
        values = {
            name: np.array([normalize_context_value(c.get(name)) for c in block.contexts], object)
            for name in dict(self._context_values)
        }
        columns = [is_new, ~is_new]
        columns += [values[name] == value for name, value in self._context_values]
        columns += [queries == query for query in self._queries]
        self._memberships.append(membership := np.column_stack(columns))
        self._weight_sums += (membership.T * block.sample_weight) @ batch.weights[:, CHALLENGER]
        for query in self._queries[:_MAX_RANKINGS]:
            rows = np.flatnonzero((queries == query) & batch.differs[:, INCUMBENT])
            if len(rows) and query not in self.rankings:
                self.rankings[query] = _build_example_ranking(query, batch, int(rows[0]))

    def build_segments(
        self, samples: OffPolicySamples, result: SatisfactionResult
    ) -> list[Segment]:
        """Return each non-empty segment, with gains where its effective sample size allows."""
        return [
            Segment(
                kind=segment_type,
                name=name,
                searches=int(is_member.sum()),
                weights=(weight_sums / samples.sample_weight[is_member].sum()).tolist(),
                gains=self._estimate_gains(result, is_member[samples.is_randomized]),
            )
            for (segment_type, name), is_member, weight_sums in zip(
                self._labels, np.concatenate(self._memberships).T, self._weight_sums, strict=True
            )
            if is_member.any()
        ]

    def _estimate_gains(
        self, result: SatisfactionResult, is_member: np.ndarray
    ) -> dict[str, Interval]:
        if not (result.pair and result.gain):
            return {}
        overall, pools = result.pair, result.pools
        importance = overall.get_importance(pools) * overall.samples.sample_weight[:, None]
        sizes = compute_effective_size(importance[is_member & overall.differs])
        if sizes.min() < self._min_effective_size:
            return {}
        pair = PolicyPair(select_rows(overall.samples, is_member), INCUMBENT)
        values = (estimate_doubly_robust(pair, pools, target) for target in range(len(OUTCOMES)))
        gains = ((value[FIRST] - value[SECOND]).compute_interval() for value in values)
        return dict(zip(OUTCOMES, gains, strict=True))


def _find_popular_queries(context: TrainingContext) -> list[str]:
    """Return the queries with the most users. A rare query may identify its user: never one."""
    settings, users = context.settings.evaluation, defaultdict(set)
    limit = min(_QUERY_SAMPLE_SEARCHES, settings.max_searches)
    for block in context.examples.read_blocks("test", limit):
        for user, query in zip(block.user_id, block.query, strict=True):
            users[normalize_query(query)].add(user)
    popular = [query for query in users if len(users[query]) >= settings.min_query_users]
    return sorted(popular, key=lambda query: (-len(users[query]), query))[:_MAX_QUERIES]


def _build_example_ranking(query: str, batch: RankedBatch, row: int) -> ExampleRanking:
    item_ids = json.loads(batch.block.item_ids[row])
    challenger, incumbent = (
        RankedItems(
            weights=batch.weights[row, policy].tolist(),
            items=[str(item_ids[index]) for index in batch.lists[row, policy]],
        )
        for policy in (CHALLENGER, INCUMBENT)
    )
    return ExampleRanking(query=query, challenger=challenger, incumbent=incumbent)
