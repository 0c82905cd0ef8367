"""Objectives that should decrease, negative amounts, and days that are not mature."""

import numpy as np
import pytest

from safro_pipeline.report.summary import format_limit
from tests.support.off_policy_samples import create_samples, run_gate
from tests.support.synthetic_examples import (
    TradeOffProblem,
    create_context,
    create_policy_trainer,
    write_examples,
)
from tests.training.algorithms.test_constraints import LIMIT, TOLERANCE, compute_true_changes
from training.algorithms.reward_model import train_reward_model
from training.evaluation.axes import FIRST_METRIC

QUICK = {"reward_model_epochs": 3, "policy_epochs": 2}


class RefundProblem(TradeOffProblem):
    """The second objective counts refunds, which follow the score that satisfies.

    Their amounts are multiplied by `sign`.
    """

    def __init__(self, sign):
        super().__init__(self.fusion.model_copy(update={"objectives": ("quality", "refund", "x")}))
        self._sign = sign

    def compute_expected_feedback(self, shown_scores):
        return [shown_scores[..., 0] * [0.9, 0.45]]

    def sample_feedback(self, rng, is_learner, shown_scores):
        (rates,) = self.compute_expected_feedback(shown_scores)
        return {1: self._sign * (rng.random(rates.shape) < rates)}


@pytest.mark.parametrize(("sign", "direction"), [(1, "decrease"), (-1, "increase")])
def test_training_limits_a_rise_in_refunds(tmp_path, sign, direction):
    problem = RefundProblem(sign)
    write_examples(tmp_path, problem)
    sections = {"feedback": {"refund": {"direction": direction}}, "training": QUICK}
    reward = {"relevance_threshold": 0, "engagement_weight": 0}
    context = create_context(tmp_path, problem, reward=reward, **sections)
    train_policy = create_policy_trainer(context, train_reward_model(context)[0])
    assert compute_true_changes(train_policy(), problem)[1] < LIMIT + TOLERANCE
    assert compute_true_changes(train_policy(guardrails={"max_loss": 1}), problem)[1] > 5 * LIMIT


def negate_metric(samples):
    for name in ("observed", "predicted", "residuals", "corrections"):
        values = getattr(samples, name).copy()
        values[..., FIRST_METRIC] *= -1
        samples = samples._replace(**{name: values})
    return samples


@pytest.mark.parametrize(("sign", "direction"), [(1, "decrease"), (-1, "increase")])
@pytest.mark.parametrize(("refund_change", "status"), [(0.3, "broken"), (-0.3, "passed")])
def test_gate_blocks_more_refunds(sign, direction, refund_change, status):
    samples = create_samples(0.1, refund_change)
    result = run_gate(samples if sign > 0 else negate_metric(samples), direction=direction)
    guardrail = result.guardrails["revenue"]
    assert (guardrail.status, result.promotable) == (status, status == "passed")
    assert guardrail.change.low < sign * refund_change < guardrail.change.high
    assert guardrail.predicted_change == pytest.approx(sign * refund_change, abs=1e-4)
    assert format_limit(guardrail) == ("+2.0%" if direction == "decrease" else "-2.0%")


def test_gate_leaves_out_searches_that_are_not_mature():
    samples = create_samples(0.1, -0.3, claimed_revenue_change=0)
    is_immature = np.arange(len(samples.user)) % 2 == 0
    samples.observed[is_immature, FIRST_METRIC] = np.nan
    samples.residuals[is_immature, FIRST_METRIC] = np.nan
    result = run_gate(samples)
    change = result.guardrails["revenue"].change
    assert change.low < -0.3 < change.high < 0
    assert result.satisfaction.gain == run_gate(create_samples(0.1, -0.3)).satisfaction.gain
