from collections import Counter

import pytest

from etl.jobs.label.weight_counts import count_weights, update_weight_counts
from etl.schemas import EVENTS
from safro.lake.manifest import Manifest
from tests.support.tables import build_rows

FIRST, SECOND = (0.8, -0.2), (0.5, 0.5)
OBJECTIVES = ("a", "b")


def count_vectors(vectors, objectives=None):
    return count_weights(
        build_rows(EVENTS, [{"weights": v, "objectives": objectives} for v in vectors])
    )


def test_only_finite_vectors_are_counted_after_rounding():
    vectors = [FIRST, (0.80000001, -0.2), (1, 0, 0), None, (), (None, 1), (float("inf"), 1)]
    assert +count_vectors(vectors) == {((), FIRST): 2, ((), (1, 0, 0)): 1}


@pytest.mark.parametrize(
    ("vectors", "expected"),
    [
        ([FIRST], FIRST),
        ([FIRST] * 9 + [SECOND], FIRST),
        ([FIRST] * 6 + [SECOND] * 4, ()),
        ([FIRST] * 400 + [(1, n) for n in range(600)], FIRST),
        ([FIRST] * 400 + [(1, n) for n in range(3000)], ()),
    ],
)
def test_weights_are_inferred_only_where_one_vector_dominates(vectors, expected):
    manifest = update_weight_counts(Manifest(), Counter(), count_vectors(vectors))
    assert manifest.find_dominant_weights(OBJECTIVES) == expected
    assert manifest.weighted_event_count == len(vectors)


def test_removed_events_no_longer_count():
    manifest = update_weight_counts(Manifest(), Counter(), count_vectors([FIRST] * 9 + [SECOND]))
    manifest = update_weight_counts(manifest, count_vectors([FIRST] * 9), Counter())
    assert manifest.count_weights(OBJECTIVES) == {SECOND: 1}


def test_named_and_unnamed_weights_are_counted_together():
    manifest = Manifest(weight_orders={2: OBJECTIVES})
    for added in (
        count_vectors([FIRST] * 2),
        count_vectors([FIRST[::-1]] * 3, ["b", "a"]),
        count_vectors([SECOND], ["a", "c"]),
        count_vectors([FIRST[::-1]], ["b", "a"]),
    ):
        stored = Manifest.model_validate_json(manifest.model_dump_json())
        manifest = update_weight_counts(stored, Counter(), added)
    assert manifest.weight_objectives == ("b", "a")
    assert manifest.count_weights(OBJECTIVES) == {FIRST: 6, (): 1}
    assert manifest.count_weights(("c", "a", "b")) == {(0, *FIRST): 6, (0.5, 0.5, 0): 1}


@pytest.mark.parametrize(
    ("tables", "objectives", "expected"),
    [
        ({}, ("a", "c"), {2: ("a", "c")}),
        ({"examples": 0}, ("a", "c"), {2: ("a", "b")}),
        ({"examples": 0}, ("b", "a"), {2: ("b", "a")}),
        ({"examples": 0}, ("c", "b", "a"), {2: ("a", "b"), 3: ("c", "b", "a")}),
    ],
)
def test_unnamed_weights_keep_their_objectives_once_trained_on(tables, objectives, expected):
    manifest = Manifest(tables=tables, settings={"fusion": {"objectives": OBJECTIVES}})
    assert manifest.get_weight_orders(objectives) == expected
