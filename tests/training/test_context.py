from dataclasses import replace
from datetime import date, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro.features import FeatureSpec
from safro.history import HISTORY_FEATURES
from training.context import compute_displacements, compute_ndcg
from training.data.block import Block
from training.data.profiling import normalize_scores


@given(st.lists(st.integers(0, 3), min_size=3, max_size=8), st.data())
def test_compute_ndcg_equals_its_definition(gains, data):
    ranking = data.draw(st.permutations(range(len(gains))))[:3]

    def compute_dcg(values):
        return sum(value / np.log2(index + 2) for index, value in enumerate(values[:3]))

    ideal = compute_dcg(sorted(gains, reverse=True))
    expected = compute_dcg([gains[index] for index in ranking]) / (ideal or 1)
    actual = compute_ndcg(np.array([gains], float), np.array([[ranking]]))[0, 0]
    assert actual == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([2, 0, 1, 3, 4], [1, 2, 3, 4]),
        ([4, 1, 3, 0, 0], [1, 3, 4, 5]),  # a pinned slot at 2, and rank 4 was not shown
        ([3, 2], [2, 3, 4, 5]),
        ([0, 0], [1, 2, 3, 4]),
    ],
)
def test_compute_displacements_counts_pinned_slots(positions, expected):
    displacements = compute_displacements(np.array([positions]), depth=4)[0]
    assert np.exp(displacements) * [1, 2, 3, 4] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("daily_searches", "half_life_days", "expected"),
    [(10_000, 14, [1, 0.5, 0.25]), (40_000 / 28, 14, [1, 0.5**0.5, 0.5]), (10_000, 0, [1, 1, 1])],
)
def test_recency_weight_halves_by_days_or_else_by_searches(
    intent_context, daily_searches, half_life_days, expected
):
    days = [date(2026, 1, 1) + timedelta(days=offset) for offset in range(29)]
    context = replace(
        intent_context.with_changes(training={"half_life_days": half_life_days}),
        examples=SimpleNamespace(
            list_days=lambda: days, count_searches=lambda _: daily_searches * len(days)
        ),
    )
    block = Block({"day": np.array(days[::-14]), "candidates": np.ones(3)})
    assert context.compute_recency_weights(block) == pytest.approx(expected)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False), st.floats(1e-9, 1e9))
def test_normalize_scores_is_a_finite_asinh(score, knee):
    [actual] = normalize_scores(np.array([score], np.float32), np.array([knee]))
    assert actual == pytest.approx(np.arcsinh(np.clip(score / knee, -1e18, 1e18)), 1e-5, 1e-30)


def test_choose_weights_matches_the_history_features_of_a_policy_by_name(intent_context):
    block = next(intent_context.examples.read_blocks("test"))
    spec = FeatureSpec(history=("tenure", HISTORY_FEATURES[3], HISTORY_FEATURES[1]))
    policy = SimpleNamespace(
        features=SimpleNamespace(spec=spec),
        choose_weights=lambda queries, contexts, histories, terms: histories,
    )
    histories = intent_context.choose_weights(policy, block, None)
    assert np.isnan(histories[:, 0]).all()
    np.testing.assert_array_equal(histories[:, 1:], block.history[:, [3, 1]])
