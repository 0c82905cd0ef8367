"""The gain at each guardrail limit, and the best fixed vector."""

import numpy as np
import pytest

from training.evaluation.axes import FIRST_METRIC, SATISFACTION
from training.evaluation.offline import PredictionTable
from training.evaluation.records import Guardrail
from training.evaluation.tradeoff import compute_tradeoff, find_best_fixed_vector

ACTIONS = np.array([[1.0, 0], [0, 1]])


def create_guardrails(limit):
    unset = {"predicted_change": 0, "change": None, "lower_bound": None}
    return {"click": Guardrail(status="unproved", limit=limit, max_risk=0.1, **unset)}


def create_table(gains, click_loss):
    """Action 0 is production. Action 1 has `gains`, and the challenger takes it where positive."""
    of_actions = np.ones((len(gains), 2, FIRST_METRIC + 1))
    of_actions[:, 1, SATISFACTION] += gains
    of_actions[:, 1, FIRST_METRIC] -= click_loss
    of_policies = of_actions[:, [1, 0, 0]]
    of_policies[gains < 0, 0] = 1
    return PredictionTable(of_policies, of_actions, of_actions[:, :1])


def test_gain_at_each_limit_matches_closed_form():
    table = create_table(np.linspace(0, 0.2, 1000), click_loss=0.2)
    for point in compute_tradeoff(table, table, create_guardrails(0.02)):
        share = min(point.limit / 0.2, 1)  # of the searches, those with the largest gains
        assert point.gain == pytest.approx(0.1 * share * (2 - share), abs=2e-3)
        assert point.changes["click"] >= -point.limit - 1e-3


@pytest.mark.parametrize(("smallest_gain", "is_as_good"), [(0.1, True), (-0.1, False)])
def test_fixed_vector_matches_policy_only_for_homogeneous_requests(smallest_gain, is_as_good):
    table = create_table(np.linspace(smallest_gain, 0.2, 100), click_loss=0)
    fixed = find_best_fixed_vector(table, table, create_guardrails(0.02), ACTIONS)
    assert (fixed.weights, fixed.is_as_good) == ([0, 1], is_as_good)


def test_fixed_vector_past_a_limit_is_not_recommended():
    table = create_table(np.full(100, 0.1), click_loss=0.05)
    assert find_best_fixed_vector(table, table, create_guardrails(0.02), ACTIONS) is None
