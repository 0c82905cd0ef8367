"""The off-policy estimators, their pools and their standard errors."""

import numpy as np
import pytest

from tests.support.off_policy_samples import create_samples
from training.evaluation import pools
from training.evaluation.axes import CHALLENGER, INCUMBENT, SATISFACTION
from training.evaluation.estimators import (
    FIRST,
    SECOND,
    PolicyPair,
    UserClusters,
    compute_effective_size,
    estimate_doubly_robust,
    estimate_ips,
    estimate_snips,
)
from training.evaluation.samples import select_rows

OWN_WEIGHTS = (0, 0)


def test_ips_and_snips_with_one_huge_weight():
    samples, weights = create_samples(searches=100), np.array([1.0] * 99 + [1000])
    samples.importance[:, CHALLENGER] = weights[:, None]
    samples.observed[:, SATISFACTION] = weights > 1
    pair = PolicyPair(samples, INCUMBENT)
    assert estimate_ips(pair, OWN_WEIGHTS, SATISFACTION).value[FIRST] == pytest.approx(10)
    snips = estimate_snips(pair, OWN_WEIGHTS, SATISFACTION)
    assert snips.value[FIRST] == pytest.approx(1000 / 1099)
    assert compute_effective_size(weights) == pytest.approx(1.21, abs=5e-3)


def test_doubly_robust_estimate_corrects_wrong_model():
    samples = create_samples(0.1, searches=100_000, users=10_000, explore=0.9, claimed_gain=-0.3)
    values = estimate_doubly_robust(PolicyPair(samples, INCUMBENT), OWN_WEIGHTS, SATISFACTION)
    assert values.value == pytest.approx([0.5, 0.4], abs=0.02)


def test_sample_weights_undo_subsampling_of_unexplored_searches():
    samples = create_samples(0.1, searches=100_000, users=10_000)
    is_greedy = samples.importance[:, INCUMBENT, 0] > 0
    samples.sample_weight[is_greedy] = 10
    samples = select_rows(samples, ~is_greedy | (np.arange(100_000) % 10 == 0))
    values = estimate_ips(PolicyPair(samples, INCUMBENT), (5, 0), SATISFACTION)
    assert values.value == pytest.approx([0.5, 0.4], abs=0.02)


def test_identical_lists_give_difference_of_exactly_zero():
    samples = create_samples(searches=1000)._replace(differs=np.zeros((1000, 3), bool))
    values = estimate_doubly_robust(PolicyPair(samples, INCUMBENT), (3, 0), SATISFACTION)
    assert (values[FIRST] - values[SECOND]).standard_error == 0


def test_repeated_searches_of_a_user_do_not_narrow_interval():
    values = np.random.default_rng(0).normal(size=400)
    clusters = UserClusters(np.arange(400).repeat(25), np.ones(10_000))
    standard_error = clusters.compute_mean(values.repeat(25)).standard_error
    assert standard_error == pytest.approx(values.std(ddof=1) / 20)


def test_first_pool_has_exactly_the_allowed_actions_with_the_same_list():
    lists = np.array([[[0, 1, 2], [0, 2, 1], [0, 1, 2], [3, 4, 5]]])
    similarity = pools.compute_list_similarity(lists[:, 0], lists)
    same, swapped, _, disjoint = similarity[0]
    assert 1 == same > swapped > disjoint == 0
    for is_allowed, expected in [([1, 1, 1, 1], [1, 0, 1, 0]), ([0, 1, 0, 1], [0, 1, 0, 0])]:
        members = pools.find_pool_members(similarity, np.array([is_allowed], bool))
        assert members[0, 0].tolist() == expected
