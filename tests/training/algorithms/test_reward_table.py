import numpy as np
import pytest

from training.algorithms.reward_table import RewardFunction, build_reward_table
from training.data.disk_cache import DiskCachedDataset, convert_to_batch
from training.settings import RunSettings


def build_table(context, model):
    block = next(context.examples.read_blocks("test"))
    (table,) = build_reward_table(context, model, [block], np.ones(len(context.profile.observed)))
    return block, table


def compute_rewards(terms, **settings):
    rows = {
        name: np.array([row], np.float32) for name, row in {**terms, "dense_features": [0]}.items()
    }
    reward_function = RewardFunction(RunSettings(reward=settings), DiskCachedDataset([rows]))
    return reward_function(convert_to_batch(rows))[0].cpu().numpy()


def test_logged_engagement_is_zero_without_feedback(intent_context, intent_model):
    context = intent_context.with_changes(reward={"engagement_source": "logged"})
    block, table = build_table(context, intent_model)
    has_feedback = np.nansum(block.feedback, axis=(1, 2)) > 0
    assert 0 < has_feedback.mean() < 1
    np.testing.assert_array_equal(table["engagement"].any(axis=1), has_feedback)


def test_off_grid_production_is_an_action_only_if_constrained(trade_off_context, trade_off_model):
    action_count = len(trade_off_context.fusion.actions)
    _, table = build_table(trade_off_context, trade_off_model)
    assert table["changes"].any(axis=(0, 2)).tolist() == [True] * action_count + [False]
    unconstrained = trade_off_context.with_changes(training={"constrained": False})
    assert build_table(unconstrained, trade_off_model)[1]["changes"].shape[1] == action_count


def test_paper_reward_is_the_sum_of_its_terms():
    terms = {"satisfaction": [0.5, 0.4], "engagement": [0.25, 1], "violation": [0, 1]}
    assert compute_rewards(terms, common_scale=False, relevance_threshold=0.2) == pytest.approx(
        [0.75, -0.6]
    )


@pytest.mark.parametrize(("weight", "best_action"), [(1, 0), (3, 0), (5, 1)])
def test_common_scale_removes_the_units_of_the_terms(weight, best_action):
    terms = {"satisfaction": [0.51, 0.5], "engagement": [0, 1], "violation": [0, 0]}
    assert compute_rewards(terms, engagement_weight=weight).argmax() == best_action
