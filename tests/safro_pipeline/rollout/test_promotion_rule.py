"""What the evidence proves on which day, and the probability of proving a false claim."""

from datetime import timedelta

import numpy as np
import pytest
from scipy.special import ndtri

from safro.lake.promotion_state import PromotionState
from safro.statistics.confidence_sequence import PLANNED_TAIL, compute_tail_probabilities
from safro.statistics.sums import ArmSums
from safro_pipeline.analysis.sequential.assessment import assess_arms
from safro_pipeline.rollout.analysis import AllocationPeriods, add_assessments, create_evidence
from safro_pipeline.rollout.promotion_rule import describe_gain, prove_guardrails
from safro_pipeline.rollout.settings import RolloutSettings
from safro_pipeline.rollout.transitions import StateEditor
from tests.support.assessments import create_assessment, create_effect
from tests.support.bundles import GRID
from tests.support.synthetic_rollouts import (
    DAYS,
    RULES,
    SCENARIOS,
    ModelEffect,
    Scenario,
    run_rollout,
    simulate_population,
    sum_arms,
)


@pytest.fixture
def editor():
    """The canary `new` runs beside the promoted model `old`, from the first of DAYS."""
    state = PromotionState(served=[GRID])
    editor = StateEditor(state, DAYS[0] - timedelta(days=1), RolloutSettings())
    editor.promote_model("old", "manual", "")
    editor.start_canary("new", "")
    return editor


def test_false_claim_is_proved_in_under_5_percent_of_brownian_tests():
    """Two independent comparisons can prove it: one at planned looks too, and both on any day."""
    days = np.arange(1, 57)
    scores = np.random.default_rng(0).normal(size=(2, 50_000, 56)).cumsum(axis=2) / np.sqrt(days)
    is_proved = (scores > -ndtri(compute_tail_probabilities(56, 0.05))).any(axis=0)
    is_proved[:, 13::14] |= scores[0, :, 13::14] > -ndtri(PLANNED_TAIL)
    assert 0.03 < is_proved[:, RolloutSettings().min_days - 1 :].any(axis=1).mean() < 0.05


@pytest.mark.parametrize(
    ("day_count", "is_proved"), [(14, False), (15, False), (27, False), (28, True), (30, True)]
)
def test_bounds_prove_nothing_between_planned_looks(editor, day_count, is_proved):
    """From day 15 on, the planned bounds would prove both claims, and the sequences neither."""
    evidence = create_evidence(editor.state, "canary", DAYS[day_count - 1], 28)
    for index, day in enumerate(DAYS[:day_count]):
        assessment = create_assessment(day, satisfaction=0.04 if index >= 14 else 0)
        assessment.metrics["click_per_search"] = create_effect(0, 0.15 if index >= 14 else 0.3)
        evidence.assessments.append(assessment)
    status = prove_guardrails(evidence).assessments[-1].guardrails["click"].status
    assert (status == "passed", bool(describe_gain(evidence, None, 0))) == (is_proved, is_proved)


def test_look_is_the_same_after_its_feedback_matures(editor):
    periods = AllocationPeriods.from_days(dict.fromkeys(DAYS[:20], editor.state.allocation))
    sums = sum_arms(simulate_population(0, 1.8), periods, Scenario())

    def assess_day_14(day_count):
        arms = []
        for arm in sums[2].select_days(slice(day_count)), sums[0].select_days(slice(day_count)):
            is_mature = np.arange(day_count)[:, None] < day_count - 3
            masked = {n: v * is_mature for n, v in arm.current.items() if n.endswith(":revenue")}
            arms.append(ArmSums(arm.current | masked, arm.prior))
        return assess_arms(*arms, DAYS[:day_count], RULES)[13].metrics["revenue_per_search"]

    assert assess_day_14(14) == assess_day_14(20)


def test_promoted_model_keeps_its_own_days_against_the_holdback(editor):
    allocations = dict.fromkeys(DAYS[:2], editor.state.changes[0].allocation)
    allocations |= dict.fromkeys(DAYS[2:9], editor.state.allocation)
    editor.promote_model("new", "rollout", "")
    periods = AllocationPeriods.from_days(allocations)
    scenario = Scenario(canary=ModelEffect(click_loss=0.4), promoted=ModelEffect(click_loss=-1))
    sums = sum_arms(simulate_population(0, 1.8), periods, scenario)
    empty = create_evidence(editor.state, "holdback", DAYS[8], 28)
    assessments = add_assessments(empty, sums, periods, RULES).assessments
    assert [assessment.day for assessment in assessments] == DAYS[2:9]
    assert assessments[-1].guardrails["click"].status == "violated"


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        (Scenario(ModelEffect(0.05)), "rollout"),
        (Scenario(ModelEffect(0.05), ModelEffect(0.05)), "rollout"),
        (SCENARIOS["retrained_no_gain"], "retire"),
        (SCENARIOS["canary_click_loss"], "abort"),
        (SCENARIOS["promoted_click_loss"], "auto_rollback"),
    ],
)
def test_simulated_rollout_usually_ends_as_it_should(scenario, expected):
    assert [run_rollout(seed, scenario)[0] for seed in range(3)].count(expected) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["no_gain", "revenue_loss", "retrained_no_gain"])
def test_at_most_5_percent_of_bad_canaries_are_promoted(name):
    assert [run_rollout(seed, SCENARIOS[name])[0] for seed in range(1000)].count("rollout") <= 50
