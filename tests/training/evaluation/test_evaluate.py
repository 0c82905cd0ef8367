"""A whole evaluation on a small examples table, with fixed weights as the policies."""

import json
from dataclasses import replace

import pytest

from safro.bundle import FixedWeights
from safro.fusion_settings import FusionSettings
from tests.support.synthetic_examples import (
    CANDIDATE_COUNT,
    IntentProblem,
    create_context,
    write_examples,
)
from training.evaluation.evaluate import create_fixed_weights, evaluate_challenger, evaluate_weights
from training.evaluation.records import Evaluation
from training.evaluation.significance import SignificanceLevel

BALANCED, IRRELEVANT = (0.4, 0.5, 0.1), (0.1, 0.1, 0.8)


def evaluate_vector(context, model, weights, served=None):
    policy = served and create_fixed_weights(context, served)
    return evaluate_policies(context, model, weights, policy)


def evaluate_policies(context, model, weights, served):
    return evaluate_challenger(
        context,
        create_fixed_weights(context, weights),
        served,
        "served" if served else "production",
        reward_model=model,
        outcome_model=model,
        significance=SignificanceLevel(1, 0.02),
    )


def add_item_ids(columns):
    item_ids = json.dumps([f"item{index}" for index in range(CANDIDATE_COUNT)])
    columns["item_ids"] = [item_ids] * len(columns["item_ids"])


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """The searches that `intent_model` was fitted on, with item ids for the example rankings."""
    lake = tmp_path_factory.mktemp("evaluation")
    write_examples(lake, IntentProblem(), edit_columns=add_item_ids)
    return lake


@pytest.fixture(scope="module")
def context(lake):
    """With a relevance threshold of 0. The best weights for this data violate the default."""
    return create_context(lake, IntentProblem())


def test_better_vector_passes_and_its_record_round_trips(context, intent_model):
    evaluation = evaluate_vector(context, intent_model, BALANCED)
    assert (evaluation.verdict, evaluation.incumbent) == ("better", "production")
    assert evaluation.guardrails["fun"].change.value > 0.1
    assert evaluation.diagnostics.replay_rate == 1
    assert evaluation.best_fixed.is_as_good
    assert Evaluation.model_validate_json(evaluation.model_dump_json()) == evaluation


def test_gain_is_against_incumbent_and_guardrails_against_production(context, intent_model):
    evaluation = evaluate_vector(context, intent_model, BALANCED, served=BALANCED)
    against_production = evaluate_vector(context, intent_model, BALANCED)
    assert (evaluation.verdict, evaluation.gain.value) == ("inconclusive", 0)
    assert (evaluation.incumbent, evaluation.canary_eligible) == ("served", False)
    assert evaluation.guardrails == against_production.guardrails


def test_incumbent_with_fewer_objectives_equals_a_weight_of_0(context, intent_model):
    first, _, last = context.fusion.objectives
    served = FixedWeights(FusionSettings(objectives=(last, first), production_weights=(0.8, 0.2)))
    evaluation = evaluate_policies(context, intent_model, BALANCED, served)
    expected = evaluate_vector(context, intent_model, BALANCED, served=(0.2, 0, 0.8))
    assert evaluation.incumbent == "served"
    assert evaluation.gain.value == pytest.approx(expected.gain.value)
    assert evaluation.offline == expected.offline


def test_run_that_omits_a_production_score_is_unverifiable(context, intent_model):
    production = FusionSettings(objectives=("fun", "price"), production_weights=(1, 1))
    settings = context.settings.model_copy(update={"deployed_production": production})
    evaluation = evaluate_vector(replace(context, settings=settings), intent_model, BALANCED)
    assert (evaluation.verdict, evaluation.canary_eligible) == ("unverifiable", False)
    assert "does not read price" in evaluation.reason


def test_rise_in_relevance_violations_blocks_better_vector(lake, intent_model):
    context = create_context(lake, IntentProblem(), reward={"relevance_threshold": 0.2})
    evaluation = evaluate_vector(context, intent_model, BALANCED)
    assert evaluation.violation_rise.low > 0.05
    assert not (evaluation.promotable or evaluation.canary_eligible)


def test_every_explored_search_is_kept_when_sampling(context, intent_model):
    changed = context.with_changes(evaluation={"max_searches": 1000})
    evaluation = evaluate_vector(changed, intent_model, BALANCED)
    counts = context.profile.searches
    assert evaluation.explored_searches == counts["test"] + counts["validation"] > 1000


def test_log_of_shown_results_only_is_estimated_without_the_model(context, intent_model):
    class ShownOnlyContext(type(context)):
        features = context.features  # the model's inputs stay those that it was fitted on

    features = context.profile.features.model_copy(update={"candidate_summary": False})
    profile = context.profile.model_copy(update={"features": features})
    shown_only = ShownOnlyContext(context.examples, context.settings, profile, context.seed)
    result = evaluate_weights(shown_only, BALANCED, intent_model)
    reference = evaluate_weights(context, BALANCED, intent_model)
    assert {overlap.pooling_correction for overlap in result.overlap.values()} == {0}
    assert result.gain.low < reference.gain.value < result.gain.high


def test_vector_outside_action_space_gets_wide_interval(context, intent_model):
    inside = evaluate_weights(context, IRRELEVANT, intent_model).gain
    outside = evaluate_weights(context, (-1, -1, 0.5), intent_model)
    assert outside.predicted_gain < -0.1
    assert outside.gain.high - outside.gain.low > 3 * (inside.high - inside.low)


def test_fusion_that_does_not_replay_the_log_is_unverifiable(context, intent_model):
    changed = context.with_changes(
        fusion={"scales": {"fun": 1e-3, "depth": 1e-3}}, evaluation={"min_replay_rate": 0.9}
    )
    evaluation = evaluate_vector(changed, intent_model, BALANCED)
    assert evaluation.diagnostics.replay_rate < 0.5
    assert (evaluation.verdict, evaluation.canary_eligible) == ("unverifiable", False)
