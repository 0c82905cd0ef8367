import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.synthetic_examples import TradeOffProblem, create_context, write_examples
from training.algorithms.reward_model import (
    load_reward_model,
    train_outcome_model,
    train_reward_model,
)
from training.context import TrainingContext, gather_by_ranking
from training.data.examples import Examples
from training.data.profile import DataProfile
from training.settings import RunSettings


def read_test_block(context):
    """Return a block, its encoded request, and its logged lists [b, 1, k]."""
    block = next(context.examples.read_blocks("test"))
    terms = context.fusion.compute_terms(block.scores)
    return (
        block,
        context.encode_request(block, terms),
        context.get_logged_ranking(block, terms)[:, None],
    )


def test_both_models_predict_the_labels_of_test_users(intent_context, intent_model):
    block, request, lists = read_test_block(intent_context)
    for model in (intent_model, train_outcome_model(intent_context)[0]):
        errors = model.predict_outcomes(request, lists)[:, 0, 0] - block.satisfaction
        assert np.mean(errors**2) < 0.3 * block.satisfaction.var()


def test_prediction_is_higher_with_the_better_candidate_first(intent_context, intent_model):
    block, request, _ = read_test_block(intent_context)
    objective = np.array(["learn" in query for query in block.query], int)
    ascending = block.scores[np.arange(len(block)), :, objective].argsort(axis=1)
    lists = np.stack([ascending[:, [-1, 0]], ascending[:, [0, -1]]], axis=1)
    best_first, worst_first = intent_model.predict_outcomes(request, lists)[..., 0].T
    assert (best_first > worst_first).all()


def test_predicted_amounts_match_observed_scale(trade_off_context, trade_off_model):
    block, request, lists = read_test_block(trade_off_context)
    shown = gather_by_ranking(block.scores, lists)[:, 0]
    expected = np.stack(TradeOffProblem().compute_expected_feedback(shown), axis=2).sum(axis=1)
    actual = trade_off_model.predict_amounts(request, lists)[:, 0]
    assert actual.mean(axis=0) == pytest.approx(expected.mean(axis=0), rel=0.1)
    is_cheap, is_expensive = shown[..., 2].max(axis=1) < 0.7, shown[:, 0, 2] > 0.9
    assert actual[is_expensive, 1].mean() > 20 * actual[is_cheap, 1].mean()

    members = trade_off_model.predict_member_amounts(request, lists)[:, :, 0].mean(axis=1)
    assert members.mean(axis=0) == pytest.approx(actual.mean(axis=0), rel=0.05)
    assert (members.std(axis=0) > 0).all()


def test_revenue_outlier_preserves_order_of_predictions(tmp_path):
    def add_outlier(columns):
        columns["feedback"][0, columns["positions"][0] == 1, 2] = 1e9
        columns["scores"][0, :, 2] = 0.1

    write_examples(tmp_path, TradeOffProblem(), edit_columns=add_outlier)
    context = create_context(tmp_path, TradeOffProblem())
    block, request, _ = read_test_block(context)
    ascending = block.scores[..., 2].argsort(axis=1)
    lists = np.stack([ascending[:, :2], ascending[:, -2:]], axis=1)
    amounts = train_reward_model(context)[0].predict_amounts(request, lists)
    cheap, expensive = amounts[..., 1].mean(axis=0)
    assert expensive > 5 * cheap


def test_stored_model_predicts_the_same(trade_off_context, trade_off_model):
    _, request, lists = read_test_block(trade_off_context)
    loaded = load_reward_model(trade_off_context, trade_off_model.to_bytes())
    for method in ("predict_outcomes", "predict_amounts"):
        expected, actual = (getattr(m, method)(request, lists) for m in (trade_off_model, loaded))
        np.testing.assert_array_equal(actual, expected)


def test_format_1_model_loads_and_gains_a_feedback_network(format_1):
    directory = format_1 / "lake" / "models" / "first"
    run = json.loads((directory / "run.json").read_text())
    examples = Examples(str(format_1 / "lake"), run["manifest"]["tables"]["examples"])
    settings = RunSettings(**run["settings"]).with_changes({"training": {"reward_model_epochs": 1}})
    context = TrainingContext(examples, settings, DataProfile(**run["data"]), run["seed"])
    data = (directory / "reward_model.safetensors").read_bytes()
    model = load_reward_model(context, data)

    stored = safetensors.numpy.load(data)
    np.testing.assert_array_equal(model.satisfaction.calibration_weights.detach(), stored["bend"])
    errors, amounts, totals = [], [], []
    for block in examples.read_blocks("test"):
        terms = context.fusion.compute_terms(block.scores)
        request = context.encode_request(block, terms)
        lists = context.get_logged_ranking(block, terms)[:, None]
        errors.append(model.predict_outcomes(request, lists)[:, 0, 0] - block.satisfaction)
        amounts.append(model.predict_amounts(request, lists)[:, 0])
        totals.append(context.get_metric_totals(block))
    recorded_mse = run["evaluation"]["fit"]["reward_model"]["mse"]
    assert np.mean(np.concatenate(errors) ** 2) == pytest.approx(recorded_mse, rel=1e-5)
    expected = np.concatenate(totals).mean(axis=0)
    assert np.concatenate(amounts).mean(axis=0) == pytest.approx(expected, rel=0.2)
