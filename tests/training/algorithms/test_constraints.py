"""The greedy policy against the problem's true metrics."""

import numpy as np
import pytest

from safro.fusion import Fusion, rank_candidates
from safro.fusion_settings import FusionSettings
from tests.support.synthetic_examples import (
    SEEDS,
    SHOWN,
    TorchPolicy,
    TradeOffProblem,
    create_context,
    create_policy_trainer,
    keep_shown_candidates,
    write_examples,
)
from training.algorithms.constraints import ChangeEstimator, Constraints
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.algorithms.reward_table import ENGAGEMENT_SHARE
from training.context import gather_by_ranking
from training.models.export import export_bundle
from training.settings import GuardrailSettings

LIMIT = GuardrailSettings().max_loss
TOLERANCE = 0.01  # beyond a limit
QUICK = {"reward_model_epochs": 3, "policy_epochs": 2}
IS_LEARNER = np.arange(20_000) % 2 == 0


def sample_scores(problem):
    return problem.sample_scores(np.random.default_rng(1), len(IS_LEARNER))


def compute_true_metrics(problem, weights):
    """Return the satisfaction, clicks and revenue [searches, 3] under `weights`."""
    scores = sample_scores(problem)
    rankings = rank_candidates(Fusion(problem.fusion).compute_terms(scores), np.array(weights))
    shown = gather_by_ranking(scores, rankings[:, None, :SHOWN])[:, 0]
    amounts = [values.sum(axis=1) for values in problem.compute_expected_feedback(shown)]
    return np.column_stack([problem.compute_satisfaction(IS_LEARNER, shown), *amounts])


def compute_changes_of_weights(problem, weights):
    production = compute_true_metrics(problem, problem.fusion.production_weights)
    return compute_true_metrics(problem, weights).sum(axis=0) / production.sum(axis=0) - 1


def compute_true_changes(policy, problem=None):
    """Return the relative changes in satisfaction, clicks and revenue."""
    problem = problem or TradeOffProblem()
    queries = np.where(IS_LEARNER, "learn chess", "funny chess").tolist()
    terms = policy.fusion.compute_terms(sample_scores(problem))
    return compute_changes_of_weights(problem, policy.choose_weights(queries, [], None, terms))


@pytest.fixture(scope="module")
def optimal_changes(trade_off_context):
    """The changes under each intent's best action, by the documented reward on true metrics."""
    problem, actions = TradeOffProblem(), trade_off_context.policy_actions
    terms = np.stack([compute_true_metrics(problem, weights)[:, :2] for weights in actions], axis=1)
    rewards = terms / np.sqrt(terms.var(axis=1).mean(axis=0)) @ [1, ENGAGEMENT_SHARE]
    best = [rewards[rows].mean(axis=0).argmax() for rows in (IS_LEARNER, ~IS_LEARNER)]
    return compute_changes_of_weights(problem, actions[np.where(IS_LEARNER, *best)])


@pytest.fixture(scope="module")
def train_policy(trade_off_context, trade_off_model):
    return create_policy_trainer(trade_off_context, trade_off_model)


def test_satisfaction_rises_under_default_limits(train_policy):
    # One seed's gain depends on rounding, which decides how far `enforce_limits` falls back.
    gains = [compute_true_changes(train_policy(seed))[0] for seed in range(3)]
    assert min(gains) > 0
    assert np.mean(gains) > 0.03


def test_default_limits_hold(train_policy):
    assert compute_true_changes(train_policy())[1:].min() > -LIMIT - TOLERANCE


@pytest.mark.slow
@pytest.mark.xfail(reason="The feedback network misfits the step in order values on 10,000 rows.")
def test_default_limits_hold_for_every_seed(train_policy):
    changes = np.array([compute_true_changes(train_policy(seed))[1:] for seed in range(6)])
    assert changes.min() > -LIMIT - TOLERANCE


@pytest.mark.parametrize(
    "sections", [{"guardrails": {"max_loss": 1}}, {"training": {"constrained": False}}]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_unconstrained_policy_loses_feedback(train_policy, optimal_changes, sections, seed):
    # Limits would hold a loss at LIMIT, and without them it is the optimum's. Half of the distance
    # between the two tells these cases apart.
    satisfaction, *changes = compute_true_changes(train_policy(seed, **sections))
    tolerances = (-LIMIT - optimal_changes[1:]) / 2
    np.testing.assert_array_less(np.abs(changes - optimal_changes[1:]), tolerances)
    assert satisfaction > 0.1


def test_limits_apply_per_objective(train_policy):
    policy = train_policy(guardrails={"max_loss": 1, "limits": {"click": 0.1}})
    _, clicks, revenue = compute_true_changes(policy)
    assert -0.1 - TOLERANCE < clicks < -0.05
    assert revenue < -0.15


@pytest.mark.parametrize("seed", SEEDS)
def test_per_objective_limit_holds_where_it_binds(train_policy, optimal_changes, seed):
    limit = 2 * LIMIT
    policy = train_policy(seed, guardrails={"max_loss": 1, "limits": {"click": limit}})
    assert optimal_changes[1] < -limit - TOLERANCE < compute_true_changes(policy)[1]


@pytest.mark.parametrize("method", ["fixed", "drpo", "ddpg"])
def test_other_methods_meet_the_limits(train_policy, method):
    policy = train_policy(training={"method": method, "policy_epochs": 2})
    assert compute_true_changes(policy)[1:].min() > -LIMIT - TOLERANCE


def test_revenue_weight_raises_revenue(tmp_path, trade_off_model):
    write_examples(tmp_path, TradeOffProblem(), 10_000)
    reward = {"engagement_objectives": ["revenue"], "engagement_weight": 16}
    context = create_context(tmp_path, TradeOffProblem(), reward=reward, training=QUICK)
    policy = TorchPolicy(fit_policy(context, trade_off_model)[0], context)
    assert compute_true_changes(policy)[2] > 0.05


def test_enforce_limits_repairs_an_infeasible_actor(trade_off_context, trade_off_model):
    unguarded = trade_off_context.with_changes(guardrails={"max_loss": 1}, training=QUICK)
    policy, _ = fit_policy(unguarded, trade_off_model)
    estimator = ChangeEstimator(trade_off_context, trade_off_model)
    constraints = Constraints(trade_off_context, estimator)
    assert not constraints.is_feasible(policy.actor)
    constraints.enforce_limits(policy.actor)
    assert compute_true_changes(TorchPolicy(policy, unguarded))[1:].min() > -LIMIT - TOLERANCE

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
    assert min(clicks, revenue) > -LIMIT - TOLERANCE


def test_policy_trained_on_shown_results_ignores_the_candidates(tmp_path):
    problem = TradeOffProblem()
    write_examples(tmp_path, problem, edit_columns=keep_shown_candidates)
    context = create_context(tmp_path, problem, training=QUICK)
    bundle = export_bundle(fit_policy(context, train_reward_model(context)[0])[0], context, "run")
    rng, queries = np.random.default_rng(0), ["learn chess", "funny pasta"]
    few, many = (bundle.encode_inputs(queries, [], None, rng.random((2, n, 3))) for n in (2, 500))
    np.testing.assert_array_equal(few["numbers"], many["numbers"])
