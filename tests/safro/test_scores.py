"""Scores by name, and deployments whose policies have different objectives."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safro import Ranker
from safro.bundle_export import export_deployment
from safro.deployment import read_lake_deployment
from safro.errors import InvalidRequestError
from safro.lake.promotion_state import PromotionState
from safro.lake.registry import Registry
from tests.support.bundles import (
    OBJECTIVES,
    SHOP,
    add_run_with_objectives,
    create_lake,
    set_served,
)

NAMES = (*OBJECTIVES, "fresh")
COLUMNS = dict(zip(NAMES, np.random.default_rng(0).random((5, 20)).tolist(), strict=True))
RUN_OBJECTIVES = {
    "added": ("fresh", *OBJECTIVES),
    "retired": ("relevance", "click", "bm25"),
    "reordered": OBJECTIVES[::-1],
    "replaced": ("bm25", "click", "fresh", "relevance"),
}
RECORD_ARGUMENTS = {"user_id": "u1", "ts": "2026-03-01T10:00:00Z", "item_ids": range(20)}


def create_evolving_lake(directory):
    lake = create_lake(directory)
    for run_id, objectives in RUN_OBJECTIVES.items():
        add_run_with_objectives(lake, run_id, objectives)
    set_served(lake)
    return lake


def create_array(names):
    return np.column_stack([COLUMNS[name] for name in names])


def assert_ranked_by_name(decision, passed_names):
    """Compare with the formula, evaluated on the scores that the caller meant."""
    weights = dict(zip(decision.objectives, decision.weights, strict=True))
    terms = {name: np.array(COLUMNS[name]) for name in passed_names}
    if decision.model == "production":
        terms |= {name: np.log(terms[name]) for name in {"bm25", "revenue"} & set(terms)}
        terms["click"] = np.log(terms["click"] / (1 - terms["click"]))
    fused = sum(weights.get(name, 0) * values for name, values in terms.items())
    assert decision.order.tolist() == np.argsort(-fused).tolist()
    assert set(decision.missing_scores) == set(weights) - set(passed_names)
    record = decision.record(**RECORD_ARGUMENTS)
    assert dict(zip(record["objectives"], record["weights"], strict=True)) == weights
    for result in record["results"]:
        scores = {key: value for key, value in result.items() if key.startswith("score_")}
        assert scores == {f"score_{n}": COLUMNS[n][int(result["item_id"])] for n in passed_names}


@given(st.permutations(OBJECTIVES))
def test_named_scores_equal_array(names):
    ranker, arguments = Ranker.from_weights(SHOP), {"explore": 0.5, "user_id": "u1"}
    by_name = ranker.rank("q", {name: COLUMNS[name] for name in names}, **arguments)
    by_index = ranker.rank("q", create_array(OBJECTIVES), **arguments)
    assert by_name.record(**RECORD_ARGUMENTS) == by_index.record(**RECORD_ARGUMENTS)
    assert (by_name.scores == by_index.scores).all()


def test_unread_score_is_logged_whatever_its_values():
    scores = {"new": [-5, None, np.inf]} | {name: [0.5] * 3 for name in OBJECTIVES}
    decision = Ranker.from_weights(SHOP).rank("q", scores)
    record = decision.record(**RECORD_ARGUMENTS | {"item_ids": "abc"})
    json.dumps(record, allow_nan=False)
    assert [result["score_new"] for result in record["results"]] == [-5, None, None]
    assert record["objectives"] == list(OBJECTIVES)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({name.replace("click", "clik"): [0.5] for name in NAMES}, r"lacks \['click'\]"),
        (COLUMNS | {"fresh": [1]}, "one length"),
        (COLUMNS | {"fresh": ["new"] * 20}, "numbers"),
        (COLUMNS | {"click": [None] * 20}, "click score nan"),
        (COLUMNS | {1: COLUMNS["fresh"]}, "text"),
        (COLUMNS | dict.fromkeys(map(str, range(28)), COLUMNS["fresh"]), "at most 32"),
        (dict.fromkeys(OBJECTIVES, 0.5), "list of numbers"),
        ({}, "each name"),
        (create_array(NAMES), "pass a mapping"),
    ],
)
def test_malformed_scores_are_refused(scores, message):
    with pytest.raises(InvalidRequestError, match=message):
        Ranker.from_weights(SHOP).rank("q", scores)


def test_batch_has_a_column_for_each_objective_of_any_arm(tmp_path):
    lake = create_evolving_lake(tmp_path)
    set_served(lake, "retired", canary="added", holdback_share=0.3)
    ranker, user_ids = Ranker.load(lake), [f"u{index}" for index in range(30)]
    batch = ranker.rank_batch(["q"] * 30, [COLUMNS] * 30, explore=0.5, user_ids=user_ids)
    assert set(batch.models) == {"production", "retired", "added"}
    for row, user_id in enumerate(user_ids):
        decision = ranker.rank("q", COLUMNS, explore=0.5, user_id=user_id)
        weights = dict(zip(decision.objectives, decision.weights, strict=True))
        assert batch.weights[row].tolist() == [weights.get(name, 0) for name in batch.objectives]
        assert batch.orders[row].tolist() == decision.order.tolist()


def test_policy_that_gets_none_of_its_scores_refuses_the_request(lake):
    ranker = Ranker.load(lake)
    add_run_with_objectives(lake, "renamed", tuple("abcd"))
    set_served(lake, "renamed")
    ranker.reload()
    assert ranker.rank("q", []).objectives == tuple("abcd")
    with pytest.raises(InvalidRequestError, match=r"lacks \['a', 'b', 'c', 'd'\]"):
        ranker.rank("q", create_array(OBJECTIVES))


def test_array_keeps_its_meaning_after_the_withdrawn_run_is_deleted(tmp_path):
    lake = create_evolving_lake(tmp_path)
    set_served(lake, "added")
    shutil.rmtree(lake / "models/added")
    set_served(lake)
    names = RUN_OBJECTIVES["added"]
    assert_ranked_by_name(Ranker.load(lake).rank("q", create_array(names)), names)


@pytest.mark.parametrize("is_named", [False, True])
def test_only_an_inferred_order_can_be_corrected(lake, is_named):
    registry, reordered = Registry(lake), SHOP.model_copy(update={"objectives": OBJECTIVES[::-1]})
    registry.save_promotion_state(PromotionState(served=[SHOP], is_production_named=is_named))
    registry.save_promotion_state(PromotionState(served=[reordered]))
    assert Ranker.load(lake).objectives == (OBJECTIVES if is_named else OBJECTIVES[::-1])


MODELS = st.sampled_from([None, *RUN_OBJECTIVES])


@settings(max_examples=15)
@given(st.lists(st.tuples(MODELS, MODELS), min_size=1, max_size=4))
def test_every_caller_is_served_across_reloads_and_restarts(tmp_path_factory, deployments):
    directory = tmp_path_factory.mktemp("evolving")
    lake, bundle = create_evolving_lake(directory / "lake"), str(directory / "bundle")
    running = Ranker.load(lake)
    array_callers, named_callers = {len(OBJECTIVES): OBJECTIVES}, {NAMES, OBJECTIVES}
    for promoted, canary in [*deployments, (None, None)]:
        allocation = set_served(lake, promoted, canary, holdback_share=0.3, canary_share=0.5)
        for model in allocation.models:
            objectives = RUN_OBJECTIVES.get(model, OBJECTIVES)
            array_callers.setdefault(len(objectives), objectives)
            named_callers.add(objectives)
        running.reload()
        export_deployment(read_lake_deployment(Registry(lake)), bundle)
        users = {allocation.assign_model(f"u{index}"): f"u{index}" for index in range(30)}
        callers = [(names, create_array(names)) for names in array_callers.values()]
        callers += [(names, {n: COLUMNS[n] for n in names}) for names in named_callers]
        for ranker in (running, Ranker.load(lake), Ranker.from_bundle(bundle)):
            assert ranker.objectives in array_callers.values()
            for model, user_id in users.items():
                for names, scores in callers:
                    decision = ranker.rank("q", scores, explore=0.5, user_id=user_id)
                    assert decision.model == model
                    assert_ranked_by_name(decision, names)
