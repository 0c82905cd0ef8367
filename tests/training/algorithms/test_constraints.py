"""The exported greedy policy against the problem's true metrics."""

import numpy as np
import pytest

from safro.fusion import rank_candidates
from safro.fusion_settings import FusionSettings
from tests.support.synthetic_examples import (
    SHOWN,
    TradeOffProblem,
    create_bundle_trainer,
    create_context,
    keep_shown_candidates,
    write_examples,
)
from training.algorithms.constraints import ChangeEstimator, Constraints
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.context import gather_by_ranking
from training.models.export import export_bundle

TOLERANCE = 0.01  # beyond a limit
QUICK = {"reward_model_epochs": 3, "policy_epochs": 2}


def compute_true_changes(bundle, problem=None):
    """Return the relative changes in satisfaction, clicks and revenue."""
    problem = problem or TradeOffProblem()
    scores = problem.sample_scores(np.random.default_rng(1), 20_000)
    is_learner, terms = np.arange(len(scores)) % 2 == 0, bundle.fusion.compute_terms(scores)
    queries = np.where(is_learner, "learn chess", "funny chess").tolist()

    def compute_means(weights):
        shown = gather_by_ranking(scores, rank_candidates(terms, weights)[:, None, :SHOWN])[:, 0]
        amounts = [values.sum() for values in problem.compute_expected_feedback(shown)]
        return np.array([problem.compute_satisfaction(is_learner, shown).sum(), *amounts])

    production = compute_means(np.array(problem.fusion.production_weights))
    return compute_means(bundle.choose_weights(queries, [], None, terms)) / production - 1


@pytest.fixture(scope="module")
def train_bundle(trade_off_context, trade_off_model):
    return create_bundle_trainer(trade_off_context, trade_off_model)


def test_default_limits_hold_and_satisfaction_still_rises(train_bundle):
    satisfaction, clicks, revenue = compute_true_changes(train_bundle())
    assert satisfaction > 0.03
    assert min(clicks, revenue) > -0.02 - TOLERANCE


@pytest.mark.parametrize(
    "sections", [{"guardrails": {"max_loss": 1}}, {"training": {"constrained": False}}]
)
def test_unconstrained_policy_loses_feedback(train_bundle, sections):
    satisfaction, clicks, revenue = compute_true_changes(train_bundle(**sections))
    assert satisfaction > 0.1
    assert max(clicks, revenue) < -0.05


def test_limits_apply_per_objective(train_bundle):
    bundle = train_bundle(guardrails={"max_loss": 1, "limits": {"click": 0.1}})
    _, clicks, revenue = compute_true_changes(bundle)
    assert -0.1 - TOLERANCE < clicks < -0.05
    assert revenue < -0.15


@pytest.mark.parametrize("method", ["fixed", "drpo", "ddpg"])
def test_other_methods_meet_the_limits(train_bundle, method):
    bundle = train_bundle(training={"method": method, "policy_epochs": 2})
    assert compute_true_changes(bundle)[1:].min() > -0.02 - TOLERANCE


def test_revenue_weight_raises_revenue(tmp_path, trade_off_model):
    write_examples(tmp_path, TradeOffProblem(), 10_000)
    reward = {"engagement_objectives": ["revenue"], "engagement_weight": 16}
    context = create_context(tmp_path, TradeOffProblem(), reward=reward, training=QUICK)
    bundle = export_bundle(fit_policy(context, trade_off_model)[0], context, "run")
    assert compute_true_changes(bundle)[2] > 0.05


def test_enforce_limits_repairs_an_infeasible_actor(trade_off_context, trade_off_model):
    unguarded = trade_off_context.with_changes(guardrails={"max_loss": 1}, training=QUICK)
    policy, _ = fit_policy(unguarded, trade_off_model)
    estimator = ChangeEstimator(trade_off_context, trade_off_model)
    constraints = Constraints(trade_off_context, estimator)
    assert not constraints.is_feasible(policy.actor)
    constraints.enforce_limits(policy.actor)
    assert compute_true_changes(export_bundle(policy, unguarded, "run"))[1:].min() > -0.03

    policy.actor.set_fallback(1)  # the production weights are not on this problem's grid
    assert not compute_true_changes(export_bundle(policy, unguarded, "run")).any()


class SmoothPriceProblem(TradeOffProblem):
    """Order values rise smoothly from 5 to 500. A step is misfitted on a log this small."""

    def compute_order_values(self, revenue_scores):
        return 5 * 100**revenue_scores


NAMES = ("quality", "click", "revenue", "d", "e", "f", "g", "h")
FORMULAS = {
    "signed weights, zeros under log": FusionSettings(
        objectives=NAMES[:4],
        production_weights=(0.5, 1.0, 0.8, -0.2),
        transforms={"quality": "log", "click": "log", "revenue": "linear"},
    ),
    "eight objectives": FusionSettings(
        objectives=NAMES, production_weights=(1,) * 8, action_space="relative"
    ),
    "three logged arms": FusionSettings(
        objectives=NAMES[:3],
        production_weights=(1, 1, 1),
        action_space="logged",
        logged_weights=((1, 1, 1), (3, 1, 1), (1, 3, 3)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_other_formulas_gain_within_the_limits(tmp_path, name):
    problem = SmoothPriceProblem(FORMULAS[name], zero_share=0.05)
    write_examples(tmp_path, problem, 30_000)
    context = create_context(tmp_path, problem)
    bundle = export_bundle(fit_policy(context, train_reward_model(context)[0])[0], context, "run")
    satisfaction, clicks, revenue = compute_true_changes(bundle, problem)
    assert satisfaction > 0.01
    assert min(clicks, revenue) > -0.02 - TOLERANCE


def test_policy_trained_on_shown_results_ignores_the_candidates(tmp_path):
    problem = TradeOffProblem()
    write_examples(tmp_path, problem, edit_columns=keep_shown_candidates)
    context = create_context(tmp_path, problem, training=QUICK)
    bundle = export_bundle(fit_policy(context, train_reward_model(context)[0])[0], context, "run")
    rng, queries = np.random.default_rng(0), ["learn chess", "funny pasta"]
    few, many = (bundle.encode_inputs(queries, [], None, rng.random((2, n, 3))) for n in (2, 500))
    np.testing.assert_array_equal(few["numbers"], many["numbers"])
