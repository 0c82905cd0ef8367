from collections import Counter
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from safro import FusionSettings, Ranker
from safro.errors import InvalidRequestError
from safro.exploration import (
    UNIFORM_SHARE,
    Explorer,
    RelevanceConstraint,
    compute_exploration_probabilities,
)
from safro.fusion import Fusion, rank_candidates
from tests.support.bundles import GRID, SHOP, create_lake, set_served

SCORES = np.random.default_rng(0).random((12, 4))
RELEVANCE = RelevanceConstraint(objective="relevance", threshold=0.3, top_k=4)
DAY = date(2026, 3, 1)
COUNT = 6000
USER_IDS = [f"u{index}" for index in range(COUNT)]


def assert_propensities_are_frequencies(ranker, user_ids=None):
    batch = ranker.rank_batch(
        ["q"] * COUNT, [SCORES] * COUNT, explore=0.9, user_ids=user_ids, day=DAY
    )
    counts = Counter(zip(map(tuple, batch.weights), batch.propensities, strict=True))
    propensities = np.array([propensity for _, propensity in counts])
    assert propensities.sum() == pytest.approx(1)
    assert chisquare(list(counts.values()), propensities * COUNT).pvalue > 0.001
    return batch


@pytest.mark.parametrize("user_ids", [None, USER_IDS], ids=["random", "hashed"])
@pytest.mark.parametrize("weights", [(0.4, 0.2, 0.2, 0.2), (0.45, 0.15, 0.2, 0.2), (2, -1, 1, 3)])
def test_production_weights_explore_uniformly(weights, user_ids):
    settings = FusionSettings(objectives=GRID.objectives, production_weights=weights)
    batch = assert_propensities_are_frequencies(Ranker.from_weights(settings, seed=0), user_ids)
    assert batch.propensities.min() == pytest.approx(0.9 / len(Fusion(settings).actions))


def test_model_explores_without_adding_irrelevant_results(tmp_path):
    def count_violations(order):
        return (SCORES[order[:4], 3] < RELEVANCE.threshold).sum()

    counts = {}
    for name, relevance in {"constrained": RELEVANCE, "free": None}.items():
        ranker = Ranker.load(create_lake(tmp_path / name, GRID, relevance), "second", seed=0)
        batch = assert_propensities_are_frequencies(ranker, USER_IDS)
        counts[name] = max(map(count_violations, batch.orders))
    assert counts["constrained"] == count_violations(ranker.rank("q", SCORES).order)
    assert counts["constrained"] < counts["free"]


@pytest.mark.parametrize("settings", [GRID, SHOP])
def test_local_exploration_has_floor_and_smaller_steps(settings):
    actions = Fusion(settings).actions
    probabilities = compute_exploration_probabilities(actions, UNIFORM_SHARE)
    assert probabilities.sum(axis=1) == pytest.approx(1)
    assert probabilities.min() == pytest.approx(UNIFORM_SHARE / len(actions))
    directions = actions.weights / np.linalg.norm(actions.weights, axis=1, keepdims=True)
    distances = 1 - directions @ directions.T
    assert (probabilities * distances).sum(axis=1).mean() < distances.mean() / 2


@pytest.mark.parametrize(
    ("served", "expected_share"),
    [({"canary": "first"}, 1), ({"promoted": "first", "holdback_share": 0.3}, UNIFORM_SHARE)],
)
def test_all_arms_use_explorer_of_default_model(lake, served, expected_share):
    set_served(lake, **served)
    batch = Ranker.load(lake).rank_batch(
        ["q"] * 200, [SCORES] * 200, explore=1, user_ids=USER_IDS[:200], day=DAY
    )
    for model in ("production", "first"):
        smallest = batch.propensities[np.array(batch.models) == model].min()
        assert smallest == pytest.approx(expected_share / len(Fusion(SHOP).actions))


def test_exploration_repeats_for_one_user_query_and_day():
    def draw_weights(query="red sofa", day=DAY, user_id="u{}"):
        ranker = Ranker.from_weights(SHOP)
        decisions = (
            ranker.rank(query, SCORES, explore=1, user_id=user_id.format(n), day=day)
            for n in range(1, 9)
        )
        return [decision.weights.tolist() for decision in decisions]

    expected = draw_weights()
    assert draw_weights(" Red  SOFA") == draw_weights(day="2026-02-28T23:00-05:00") == expected
    assert draw_weights(user_id="{}") == draw_weights(user_id="{}.0") != expected
    assert draw_weights("blue sofa") != expected != draw_weights(day=DAY + timedelta(days=1))
    assert draw_weights(user_id="anonymous") != draw_weights(user_id="anonymous")
    days = [datetime.now(UTC), None, datetime.now(UTC)]
    before, default, after = (draw_weights(day=day) for day in days)
    assert default in (before, after)


def test_seed_fixes_exploration():
    def draw_weights(seed):
        ranker = Ranker.from_weights(GRID, seed=seed)
        return [ranker.rank("q", SCORES, explore=1).weights.tolist() for _ in range(20)]

    assert draw_weights(1) == draw_weights(1) != draw_weights(2)


@pytest.mark.parametrize("rate", [-0.1, 1.1, float("nan"), "0.1"])
def test_rate_must_be_probability(rate):
    with pytest.raises(InvalidRequestError):
        Ranker.from_weights(GRID).rank("q", SCORES, explore=rate)


@given(st.integers(0, 1000), st.integers(0, 15), st.floats(0, 0.9))
def test_allowed_actions_equal_those_of_full_rankings(seed, candidate_count, zero_share):
    fusion, rng = Fusion(SHOP), np.random.default_rng(seed)
    scores = rng.random((3, candidate_count, 4))
    scores[..., :3] *= rng.random((3, candidate_count, 3)) > zero_share
    terms, greedy = fusion.compute_terms(scores), rng.integers(len(fusion.actions), size=3)
    probabilities = Explorer(fusion, relevance=RELEVANCE).compute_probabilities(
        fusion.actions.weights[greedy], scores, terms, rate=1
    )
    for row, greedy_index in enumerate(greedy):
        tops = rank_candidates(terms[row], fusion.actions.weights)[:, : RELEVANCE.top_k]
        counts = (scores[row, tops, 3] < RELEVANCE.threshold).sum(axis=1)
        expected = (counts <= counts[greedy_index]) & (np.arange(len(counts)) != greedy_index)
        assert ((probabilities[row] > 0) == expected).all()
