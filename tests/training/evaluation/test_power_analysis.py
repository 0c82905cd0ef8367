"""The exploration advice."""

import numpy as np
import pytest

from tests.support.off_policy_samples import ACTION_COUNT, create_samples, run_gate
from training.evaluation.power_analysis import ExplorationProfile, estimate_sample_size
from training.evaluation.significance import compute_level
from training.settings import EvaluationSettings

NIGHTLY_LEVEL = compute_level(0.05, accrued_days=1)
PROFILE = ExplorationProfile(
    weight_moments=ACTION_COUNT / np.array([1, 1, 3, 5, 7]),
    losses=np.array([0.02, 0, 0, 0, 0, 0.05]),
)


def create_plan(gain, **options):
    samples = create_samples(gain, explore=0, **options)
    guardrails = run_gate(samples).guardrails
    return estimate_sample_size(
        samples, guardrails, PROFILE, EvaluationSettings(), held_out_share=1, daily_searches=1000
    ).plans[-1]


@pytest.mark.parametrize(("gain", "order_rate"), [(0.08, 0.9), (0.3, 0.5)])
def test_planned_searches_promote_under_nightly_testing(gain, order_rate):
    plan = create_plan(gain, order_rate=order_rate)

    def measure_power(searches):
        options = {"searches": searches, "explore": plan.explore, "order_rate": order_rate}
        logs = (create_samples(gain, 0, seed, **options) for seed in range(40))
        return np.mean([run_gate(log, NIGHTLY_LEVEL).promotable for log in logs])

    assert measure_power(plan.searches // 6) < 0.5 < 0.7 <= measure_power(plan.searches)


def test_plan_states_cost_in_satisfaction_and_each_metric():
    plan = create_plan(0.08)
    assert (plan.explore, plan.days) == (0.2, plan.searches // 1000)
    assert plan.cost == pytest.approx(0.004)
    assert plan.metric_costs == {"revenue": pytest.approx(0.2 * 0.05 / 0.5)}
