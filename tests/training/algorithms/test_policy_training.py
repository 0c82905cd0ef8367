from dataclasses import replace

import numpy as np
import pytest

from tests.support.synthetic_examples import (
    IntentProblem,
    compute_mean_weights,
    create_bundle_trainer,
    create_context,
    write_examples,
)
from training.algorithms.baselines.transitions import link_searches
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.models.export import export_bundle

FUN, DEPTH, RELEVANCE = range(3)


@pytest.fixture(scope="module")
def train_bundle(intent_context, intent_model):
    return create_bundle_trainer(intent_context, intent_model)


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
def test_each_method_learns_the_weights_of_each_intent(train_bundle, method, traf):
    bundle = train_bundle(training={"method": method, "traf": traf})
    learner, viewer = (compute_mean_weights(bundle, verb) for verb in ("learn", "funny"))
    assert min(learner[DEPTH], viewer[FUN]) > 0.55
    assert [learner.sum(), viewer.sum()] == pytest.approx([1, 1], abs=1e-5)
    assert min(*learner, *viewer) > 0.1 - 1e-5


def test_production_method_serves_the_production_weights(train_bundle):
    bundle = train_bundle(training={"method": "production"})
    weights = bundle.choose_weights(["a", "b"], [], None, np.ones((2, 4, 3)))
    assert weights.tolist() == [list(IntentProblem.fusion.production_weights)] * 2


def test_fixed_method_serves_the_majority_intent(tmp_path):
    write_examples(tmp_path, IntentProblem(), 2000, learner_share=0.9)
    training = {"method": "fixed", "reward_model_epochs": 2}
    context = create_context(tmp_path, IntentProblem(), training=training)
    bundle = export_bundle(fit_policy(context, train_reward_model(context)[0])[0], context, "run")
    assert compute_mean_weights(bundle, "funny").tolist() == pytest.approx([0.2, 0.7, 0.1])


@pytest.mark.parametrize("threshold", [None, 0.4])
def test_relevance_threshold_is_respected_and_exported(train_bundle, intent_context, threshold):
    bundle = train_bundle(reward={"relevance_threshold": threshold})
    assert compute_mean_weights(bundle, "learn")[RELEVANCE] > 0.35  # 0.1 with no threshold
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
