from dataclasses import replace

import numpy as np
import pytest

from safro.fusion import rank_candidates
from tests.support.synthetic_examples import (
    SEEDS,
    SHOWN,
    IntentProblem,
    TorchPolicy,
    compute_mean_weights,
    create_context,
    create_policy_trainer,
    write_examples,
)
from training.algorithms.baselines.transitions import link_searches
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.context import gather_by_ranking
from training.models.export import export_bundle

FUN, DEPTH, RELEVANCE = range(3)


@pytest.fixture(scope="module")
def train_policy(intent_context, intent_model):
    return create_policy_trainer(intent_context, intent_model)


@pytest.mark.parametrize(
    ("method", "traf"),
    [
        ("expectation", True),
        ("drpo", True),
        ("grpo", False),
        ("ddpg", False),
        pytest.param("rlur", False, marks=pytest.mark.slow),
        pytest.param("auro", False, marks=pytest.mark.slow),
    ],
)
def test_each_method_learns_the_weights_of_each_intent(train_policy, method, traf):
    policy = train_policy(training={"method": method, "traf": traf})
    learner, viewer = (compute_mean_weights(policy, verb) for verb in ("learn", "funny"))
    assert min(learner[DEPTH], viewer[FUN]) > 0.55
    assert [learner.sum(), viewer.sum()] == pytest.approx([1, 1], abs=1e-5)
    assert min(*learner, *viewer) > 0.1 - 1e-5


def test_production_method_serves_the_production_weights(train_policy):
    policy = train_policy(training={"method": "production"})
    weights = policy.choose_weights(["a", "b"], [], None, np.ones((2, 4, 3)))
    assert weights.tolist() == [list(IntentProblem.fusion.production_weights)] * 2


def test_fixed_method_serves_the_majority_intent(tmp_path):
    write_examples(tmp_path, IntentProblem(), 2000, learner_share=0.9)
    training = {"method": "fixed", "reward_model_epochs": 2}
    context = create_context(tmp_path, IntentProblem(), training=training)
    policy = TorchPolicy(fit_policy(context, train_reward_model(context)[0])[0], context)
    assert compute_mean_weights(policy, "funny").tolist() == pytest.approx([0.2, 0.7, 0.1])


@pytest.mark.parametrize("threshold", [None, 0.4])
@pytest.mark.parametrize("seed", SEEDS)
def test_relevance_violations_rise_by_at_most_the_limit(train_policy, threshold, seed):
    policy = train_policy(seed, reward={"relevance_threshold": threshold})
    context, scores = (
        policy.context,
        IntentProblem().sample_scores(np.random.default_rng(1), 20_000),
    )
    queries, terms = ["learn chess", "funny chess"] * 10_000, context.fusion.compute_terms(scores)

    def find_violations(weights):
        lists = rank_candidates(terms, weights)[:, None, :SHOWN]
        lowest = gather_by_ranking(scores[..., RELEVANCE], lists).min(axis=(1, 2))
        return 1.0 * (lowest < context.relevance_threshold)

    def compute_rises(trained):
        weights = trained.choose_weights(queries, [], None, terms)
        return find_violations(weights) - find_violations(context.production_weights)

    # Training keeps its estimate of the rise one standard error inside the limit, so a true rise
    # of two beyond it is a three-sigma event.
    rises = compute_rises(policy)
    standard_error = rises.std() / np.sqrt(context.profile.searches["train"])
    max_rise = context.settings.evaluation.max_violation_rise + 2 * standard_error
    assert rises.mean() < max_rise < compute_rises(train_policy(seed)).mean()
    assert (
        compute_mean_weights(policy, "learn")[DEPTH] > compute_mean_weights(policy, "funny")[DEPTH]
    )


@pytest.mark.parametrize("threshold", [None, 0.4])
def test_relevance_threshold_is_exported(train_policy, intent_context, threshold):
    policy = train_policy(
        reward={"relevance_threshold": threshold}, training={"method": "production"}
    )
    bundle = export_bundle(policy.network, policy.context, "run")
    expected = threshold or intent_context.profile.relevance_threshold
    assert bundle.manifest.relevance.threshold == expected > 0


@pytest.mark.slow
def test_seed_determines_the_policy(intent_context):
    def compute_digest(seed):
        training = {"method": "drpo", "policy_epochs": 1, "reward_model_epochs": 1}
        context = replace(intent_context.with_changes(training=training), seed=seed)
        policy, _ = fit_policy(context, train_reward_model(context)[0])
        return export_bundle(policy, context, "run").manifest.sha256

    assert compute_digest(3) == compute_digest(3) != compute_digest(4)


def test_link_searches_pairs_each_search_with_the_same_users_next():
    states = np.array([[20], [11], [10], [12]])
    rows = link_searches(
        {
            "user": np.array([2, 1, 1, 1]),
            "ts": np.array([5, 7, 6, 8]),
            "gap_s": np.array([np.nan, 86_400, 60, np.nan]),
            "query": states,
            "dense_features": states,
        }
    )
    assert rows["query"].ravel().tolist() == [10, 11, 12, 20]
    assert rows["next_query"].ravel().tolist() == [11, 12, 12, 20]
    assert rows["ends_visit"].tolist() == [False, True, True, True]
    assert rows["return_days"][1:].tolist() == [1, 7, 7]
