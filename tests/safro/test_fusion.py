import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro import FusionSettings
from safro.errors import InvalidRequestError
from safro.fusion import Fusion, argsort_keys, compute_sort_key_table, rank_candidates


def create_fusion(*transforms, **settings):
    objectives = tuple("abcdefgh"[: len(transforms)])
    transforms = dict(zip(objectives, transforms, strict=True))
    return Fusion(FusionSettings(objectives=objectives, transforms=transforms, **settings))


def get_order(fusion, scores, weights):
    terms = fusion.compute_terms(np.array(scores, float))
    return rank_candidates(terms, np.array(weights, float)).tolist()


@given(
    st.lists(st.tuples(*[st.sampled_from([-0.05, 0, 0.3, 1, 250])] * 2), min_size=1, max_size=40)
)
def test_order_is_by_weighted_terms_and_ties_keep_input_order(scores):
    fused = [-0.3 * a + 0.7 * math.log1p(7 * b) for a, b in scores]
    expected = sorted(range(len(scores)), key=lambda index: -fused[index])
    fusion = create_fusion("linear", "log1p", scales={"b": 7})
    assert get_order(fusion, scores, [-0.3, 0.7]) == expected


@given(
    st.lists(
        st.tuples(*(st.sampled_from([0, 1, prime, prime**2]) for prime in (2, 3, 5))),
        min_size=1,
        max_size=20,
    ),
    st.tuples(*[st.integers(-2, 2)] * 3),
)
def test_log_ranks_as_product_of_powers(scores, weights):
    def compute_product(row):
        zero_powers = [power for score, power in zip(row, weights, strict=True) if not score]
        if any(zero_powers):
            return 0 if max(zero_powers) > 0 else math.inf
        return math.prod(Fraction(s) ** power for s, power in zip(row, weights, strict=True))

    expected = sorted(range(len(scores)), key=lambda index: -compute_product(scores[index]))
    assert get_order(create_fusion("log", "log", "log"), scores, weights) == expected


def test_logit_ranks_0_last_and_1_first():
    scores = [[0, 9], [0.5, 1], [1, -9], [0.9, 0]]
    assert get_order(create_fusion("logit", "linear"), scores, [1, 1]) == [2, 3, 1, 0]


def test_table_of_actions_equals_one_ranking_per_action():
    fusion = create_fusion("log", "logit", "linear", production_weights=(1, -2, 0.5))
    terms = fusion.compute_terms(np.random.default_rng(0).integers(5, size=(3, 12, 3)) / 4)
    table = rank_candidates(terms[:, None], fusion.actions.weights)
    for index, weights in enumerate(fusion.actions.weights):
        assert (table[:, index] == rank_candidates(terms, weights)).all()


@pytest.mark.parametrize(
    ("transform", "valid", "invalid"),
    [
        ("log1p", [-0.99, 0, 1e200], [-1, -3]),
        ("log", [0, 1e-300, 7], [-1e-9]),
        ("linear", [-1e9, 0], [-math.inf]),
        ("logit", [0, 0.5, 1], [-0.1, 1.01]),
    ],
)
def test_scores_outside_domain_are_refused(transform, valid, invalid):
    fusion, invalid = create_fusion("log1p", transform), [*invalid, math.nan, math.inf]
    scores = np.array([[0, score] for score in valid + invalid])
    expected = [[True, index < len(valid)] for index in range(len(scores))]
    assert fusion.find_valid_scores(scores).tolist() == expected
    assert not np.isnan(fusion.compute_terms(scores[: len(valid)])).any()
    for score in invalid:
        with pytest.raises(InvalidRequestError, match="Candidate 1 has the b score"):
            fusion.compute_terms(np.array([[0, 0], [0, score]]))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"production_weights": (2, 3)}, "grid"),
        ({"production_weights": (2, -3)}, "relative"),
        ({"transforms": {"a": "log"}}, "relative"),
        ({"transforms": {"a": "log"}, "action_space": "grid"}, "grid"),
    ],
)
def test_default_action_space(settings, expected):
    assert FusionSettings(objectives=("a", "b"), **settings).action_space == expected


def test_negative_weight_from_log_selects_relative_actions():
    settings = FusionSettings(objectives=("a", "b")).with_default_weights((1, -1))
    assert settings.action_space == "relative"


@pytest.mark.parametrize(
    "settings",
    [
        {"transforms": {"a": "sqrt"}},
        {"transforms": {"c": "log"}},
        {"production_weights": (0, 0)},
        {"production_weights": (1, 2, 3)},
        {"logged_weights": [(1, 2, 3)]},
        {"max_ratio": 1},
    ],
)
def test_invalid_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        FusionSettings(objectives=("a", "b"), **settings)


@given(st.integers(0, 2**32 - 1), st.integers(1, 30))
def test_key_table_gives_the_order_of_each_action_with_infinite_terms(seed, candidate_count):
    rng = np.random.default_rng(seed)
    terms, weights = rng.normal(size=(3, candidate_count, 4)), rng.normal(size=(5, 4))
    terms[rng.random(terms.shape) < 0.1] = -np.inf
    terms[rng.random(terms.shape) < 0.05] = np.inf
    weights[0, :2] = 0
    expected = rank_candidates(terms[:, None], weights)[..., :10]
    assert argsort_keys(compute_sort_key_table(terms, weights), 10).tolist() == expected.tolist()
