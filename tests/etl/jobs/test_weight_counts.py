from collections import Counter

import pytest

from etl.jobs.label.weight_counts import count_weights, update_weight_counts
from etl.schemas import EVENTS
from safro.lake.manifest import Manifest
from tests.support.tables import build_rows

FIRST, SECOND = (0.8, -0.2), (0.5, 0.5)


def count_vectors(vectors):
    return count_weights(build_rows(EVENTS, [{"weights": v} for v in vectors])["weights"])


def test_only_finite_vectors_are_counted_after_rounding():
    vectors = [FIRST, (0.80000001, -0.2), (1, 0, 0), None, (), (None, 1), (float("inf"), 1)]
    assert +count_vectors(vectors) == {FIRST: 2, (1, 0, 0): 1}


@pytest.mark.parametrize(
    ("vectors", "expected"),
    [
        ([FIRST], FIRST),
        ([FIRST] * 9 + [SECOND], FIRST),
        ([FIRST] * 6 + [SECOND] * 4, None),
        ([FIRST] * 400 + [(1, n) for n in range(600)], FIRST),
        ([FIRST] * 400 + [(1, n) for n in range(3000)], None),
    ],
)
def test_weights_are_inferred_only_where_one_vector_dominates(vectors, expected):
    manifest = update_weight_counts(Manifest(), Counter(), count_vectors(vectors))
    assert (manifest.logged_weights, manifest.weighted_event_count) == (expected, len(vectors))


def test_removed_events_no_longer_count():
    manifest = update_weight_counts(Manifest(), Counter(), count_vectors([FIRST] * 9 + [SECOND]))
    manifest = update_weight_counts(manifest, count_vectors([FIRST] * 9), Counter())
    assert (manifest.logged_weights, manifest.frequent_weights) == (SECOND, (SECOND,))
