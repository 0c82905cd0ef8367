"""The promotion rule, on samples with a known truth."""

import numpy as np
import pytest

from tests.support.off_policy_samples import create_samples, run_gate
from training.evaluation.gate import find_incumbent_problem
from training.evaluation.records import FusionDiagnostics
from training.settings import RunSettings


def create_diagnostics(replay_rate, reranked_rate=0.0):
    return FusionDiagnostics(
        replay_rate=replay_rate,
        reranked_rate=reranked_rate,
        actions=28,
        distinct_lists=28,
        list_overlap=0.7,
        changed_lists=1,
        score_spread={},
    )


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.1, "better"), (-0.1, "worse"), (0, "inconclusive")]
)
def test_verdict_follows_true_gain(gain, verdict):
    result = run_gate(create_samples(gain))
    assert result.satisfaction.verdict == verdict
    assert result.satisfaction.gain.low < gain < result.satisfaction.gain.high
    assert result.promotable == (verdict == "better")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"explore": 0}, "no exploration"),
        ({"propensity_factor": np.nan}, "no exploration"),
        ({"searches": 500}, "evaluation.min_effective_size"),
        ({"explored_actions": 10}, "evaluation.min_effective_size"),
        ({"propensity_factor": 0.5}, "importance weights"),
        ({"users": 10}, "10 held-out users"),
    ],
)
def test_log_without_overlap_is_unverifiable_for_any_gain(options, cause):
    result = run_gate(create_samples(0.3, **options))
    assert (result.satisfaction.verdict, result.satisfaction.gain) == ("unverifiable", None)
    assert cause in result.satisfaction.reason
    assert result.guardrails["revenue"].change is None
    assert not result.promotable


def test_gain_claimed_by_biased_outcome_model_is_rejected():
    # The log is too small to test the action alone, so its pool hides most of the model's error.
    logs = (create_samples(seed=seed, searches=4000, claimed_gain=0.3) for seed in range(40))
    results = [run_gate(log).satisfaction for log in logs]
    assert np.mean([result.gain.value for result in results]) > 0.15
    assert sum(result.verdict == "better" for result in results) <= 3


def test_small_gain_is_not_promoted_at_stricter_level():
    samples = create_samples(0.045)
    verdicts = [run_gate(samples, level).satisfaction.verdict for level in (0.02, 1e-9)]
    assert verdicts == ["better", "inconclusive"]


@pytest.mark.parametrize(
    ("options", "guardrails", "status", "promotable", "canary_eligible"),
    [
        ({"revenue_change": 0.05}, {}, "passed", True, False),
        ({"revenue_change": -0.3}, {}, "broken", False, False),
        ({"revenue_change": -0.3, "claimed_revenue_change": 0}, {}, "broken", False, False),
        ({"revenue_change": -0.04, "order_rate": 0.2}, {}, "exceeded", False, True),
        ({"order_rate": 0.01, "order_sigma": 1.5}, {}, "unproved", False, True),
        ({"revenue_change": -0.3}, {"max_loss": 1}, "off", True, False),
        ({"revenue_change": -0.3}, {"limits": {"revenue": 0.4}}, "passed", True, False),
        ({}, {"max_risk": 0.001, "max_loss": 0.01}, "unproved", False, True),
    ],
)
def test_guardrail_status_decides_promotion(
    options, guardrails, status, promotable, canary_eligible
):
    result = run_gate(create_samples(0.1, **options), guardrails=guardrails)
    assert result.satisfaction.verdict == "better"
    assert result.guardrails["revenue"].status == status
    assert (result.promotable, result.canary_eligible) == (promotable, canary_eligible)
    assert len(result.blockers) == (not promotable)


@pytest.mark.parametrize(
    ("gain", "revenue_change", "expected"),
    [(0.05, 0, True), (-0.05, 0, False), (0.05, -0.2, False)],
)
def test_without_exploration_predictions_decide_canary(gain, revenue_change, expected):
    result = run_gate(create_samples(gain, revenue_change, explore=0))
    assert result.guardrails["revenue"].predicted_change == pytest.approx(revenue_change, abs=1e-4)
    assert (result.promotable, result.canary_eligible) == (False, expected)


def test_equal_violation_rates_never_block_and_a_real_rise_does():
    def count_blocked(rates):
        logs = (
            create_samples(0.2, 0.2, s, searches=4000, violation_rates=rates) for s in range(30)
        )
        return sum(not run_gate(log).promotable for log in logs)

    assert count_blocked((0.01, 0.01)) == 0
    assert count_blocked((0.04, 0.01)) == 30


@pytest.mark.parametrize(
    ("replay_rate", "reranked_rate", "verdict"),
    [(0.1, 0, "unverifiable"), (0.1, 0.9, "better"), (None, 0, "better")],
)
def test_wrong_formula_is_unverifiable_and_later_stage_is_not(replay_rate, reranked_rate, verdict):
    diagnostics = create_diagnostics(replay_rate, reranked_rate)
    result = run_gate(create_samples(0.1, 0.1), diagnostics=diagnostics)
    assert (result.satisfaction.verdict, result.canary_eligible) == (verdict, False)


@pytest.mark.parametrize(
    ("production_weights", "served_objectives", "verdict"),
    [
        ((1, 1), None, "better"),
        ((1, 1), ("a", "b"), "better"),
        ((1, 1), ("b", "a"), "better"),
        ((1, 1), ("a", "c"), "unverifiable"),
        ((), None, "unverifiable"),
    ],
)
def test_unknown_or_incomparable_incumbent_is_unverifiable(
    production_weights, served_objectives, verdict
):
    fusion = {"objectives": ("a", "b"), "production_weights": production_weights}
    problem = find_incumbent_problem(RunSettings(fusion=fusion), "old", served_objectives)
    result = run_gate(create_samples(0.1, 0.1), incumbent_problem=problem)
    assert result.satisfaction.verdict == verdict
    assert (result.promotable, result.canary_eligible) == (verdict == "better", False)
