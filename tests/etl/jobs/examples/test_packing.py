import json
from datetime import timedelta
from math import nan

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.packing import SEARCH_INDEX, pack_examples
from etl.schemas import EXAMPLES
from safro.fusion import Fusion
from tests.support.candidates import FUSION, build_events, build_feedback, create_event
from tests.support.logs import START
from tests.support.tables import build_rows
from training.data.block import Block, stack_candidates
from training.data.decoding import decode_rows

RESULTS = [("c", 1, (3, 0.25)), ("a", 2, (1, 0.25), 1), ("b", None, (2, 0.25))]
LATER = START + timedelta(seconds=30)


def pack_search(events, feedback=(), fusion=FUSION):
    """Return the Block of one search, or the (cause, column) for which it is excluded."""
    tables = [
        rows.append_column(SEARCH_INDEX, pa.array([0] * len(rows), pa.int64()))
        for rows in (build_events(events), build_feedback(feedback))
    ]
    searches = build_rows(EXAMPLES, [{"user_id": "u"}])
    orders = {2: FUSION.objectives, 3: ("quality", "price", "click")}
    examples, exclusions = pack_examples(
        searches, *tables, Fusion(fusion), FeedbackRules(1), {"click"}, orders
    )
    assert len(examples) + sum(exclusion.search_count for exclusion in exclusions) == 1
    if exclusions:
        return exclusions[0].cause, exclusions[0].column
    rows = decode_rows(examples.drop_columns(["day", "history"]).to_pandas())
    arrays = {name: pa.array(column).to_numpy(False) for name, column in rows.items()}
    arrays |= {name: np.stack(arrays[name]) for name in ("weights", "feedback_totals")}
    return Block(stack_candidates(arrays))


@given(st.permutations(RESULTS), st.booleans())
def test_candidates_are_sorted_by_item_id_in_flat_and_nested_logs(results, is_flat):
    block = pack_search(
        [create_event([r]) for r in results] if is_flat else [create_event(results)]
    )
    assert json.loads(block.item_ids[0]) == ["a", "b", "c"]
    assert block.scores.tolist() == [[[1, 0.25], [2, 0.25], [3, 0.25]]]
    assert block.positions.tolist() == [[2, 0, 1]]
    np.testing.assert_equal(block.feedback, [[[1, nan], [nan, nan], [0, nan]]])
    np.testing.assert_equal(block.feedback_totals, [[1, nan]])


def test_separate_feedback_counts_its_largest_value_on_shown_results():
    rows = [("a", 3), ("a", 2), ("b", 5), ("c", -4), ("unknown", 7)]
    block = pack_search([create_event(RESULTS)], rows)
    np.testing.assert_equal(block.feedback[0, :, 0], [3, nan, -4])
    assert block.feedback_totals[0, 0] == -1


@pytest.mark.parametrize("ad_id", ["ad", None, "a", "b"])
def test_pinned_slot_leaves_a_gap_and_adds_its_feedback(ad_id):
    results = [("a", 1, (1, 1), 1), (ad_id, 2, None, 4), ("c", 3, (1, 0)), ("b", None, (0, 0))]
    block = pack_search([create_event(results)])
    assert block.positions.tolist() == [[1, 0, 3]]
    np.testing.assert_equal(block.feedback[0, :, 0], [1, nan, 0])
    assert block.feedback_totals[0, 0] == 5


def test_separate_feedback_on_a_pinned_slot_counts_in_the_total():
    block = pack_search([create_event([("ad", 1, None), ("a", 2, (1, 1))])], [("ad", 2)])
    assert (block.feedback[0, 0, 0], block.feedback_totals[0, 0]) == (0, 2)


def test_impression_row_and_a_score_row_are_one_candidate():
    events = [
        create_event([("a", 1, None, 1)], scores=None),
        create_event([("a", None, (1, 2))], positions=None),
    ]
    block = pack_search(events)
    assert (block.positions.tolist(), block.scores.tolist()) == ([[1]], [[[1, 2]]])


def test_reranked_list_keeps_the_positions_that_were_shown():
    event = create_event([("a", 2, (9, 9)), ("b", 1, (1, 1))], weights=[0.5, 0.5], model="m")
    block = pack_search([event])
    assert (block.positions.tolist(), block.is_ranker_logged.tolist()) == ([[2, 1]], [True])


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([], ("no_candidates", "score_<objective>")),
        ([("ad", 1, None)], ("no_candidates", "score_<objective>")),
        ([("a", 1, (1, -2))], ("invalid_score", "score_quality")),
        ([("a", 1, (1e60, 1))], ("invalid_score", "score_click")),
        ([("a", 1, (None, 1))], ("missing_score", "score_click")),
        ([(None, 1, (1, 1))], ("missing_item_id", "item_id")),
        ([("a", 0, (1, 1)), ("b", 1, (1, 1))], ("invalid_position", "position")),
        ([("ad", 1, None), ("a", None, (1, 1))], ("nothing_shown", "position")),
    ],
)
def test_unusable_search_is_counted_with_its_cause(results, expected):
    assert pack_search([create_event(results)]) == expected


def test_score_validity_depends_on_the_transform():
    events = [create_event([("a", 1, (0, 1)), ("b", None, (1, -2)), ("c", None, (-0.5, 1))])]
    fusion = FUSION.model_copy(update={"transforms": {"click": "log", "quality": "linear"}})
    assert json.loads(pack_search(events).item_ids[0]) == ["a", "c"]
    assert json.loads(pack_search(events, fusion=fusion).item_ids[0]) == ["a", "b"]


@pytest.mark.parametrize("ts", [START, LATER])
@pytest.mark.parametrize(
    "changes",
    [
        {"results": [("c", 1, (9, 0.25)), *RESULTS[1:]]},
        {"results": [("a", 1, (1, 0.25)), ("c", 2, (3, 0.25))]},
        {"results": [("x", 1, (1, 1)), ("y", 2, (1, 1))]},
        {"results": RESULTS, "weights": [0.9, 0.1]},
    ],
)
def test_conflicting_versions_of_a_request_are_not_merged(changes, ts):
    events = [create_event(RESULTS, weights=[0.5, 0.5]), create_event(**changes, ts=ts)]
    assert pack_search(events) == ("conflict", "search_id")


def test_second_page_extends_the_list():
    block = pack_search([create_event(RESULTS), create_event([("b", 3, (2, 0.25), 1)], ts=LATER)])
    assert (block.positions.tolist(), block.feedback_totals[0, 0]) == ([[2, 3, 1]], 2)


@pytest.mark.parametrize("logged", [{}, {"weights": [1.0], "propensity": 0.0}])
def test_action_that_is_missing_or_unusable_is_nan(logged):
    block = pack_search([create_event(RESULTS, **logged)])
    assert np.isnan([*block.weights[0], block.propensity[0]]).all()
    assert (block.contexts, block.is_ranker_logged.tolist()) == ([{}], [False])


TEXT = st.text('a "\\\n\x00{,:é红😀', max_size=4)


@given(st.dictionaries(TEXT, TEXT, max_size=3), TEXT)
def test_json_columns_round_trip_any_text(context, item_id):
    block = pack_search([create_event([(item_id, 1, (1, 1))], context=context | {"absent": None})])
    assert (block.contexts, json.loads(block.item_ids[0])) == ([context], [item_id])


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        ({"weights": [1, 2]}, ([1, 2], False, 0.5)),
        ({"weights": [1, 2], "objectives": ["quality", "click"]}, ([2, 1], False, 0.5)),
        ({"weights": [1, 2], "objectives": ["price", "click"]}, ([2, 0], True, nan)),
        ({"weights": [0, 2], "objectives": ["price", "click"]}, ([2, 0], False, nan)),
        ({"weights": [1, 2, 3]}, ([3, 1], True, nan)),
    ],
)
def test_logged_weights_are_matched_to_the_objectives_by_name(logged, expected):
    block = pack_search([create_event(RESULTS, propensity=0.5, **logged)])
    actual = block.weights[0].tolist(), block.has_other_weights[0], block.propensity[0]
    np.testing.assert_equal(actual, expected)
