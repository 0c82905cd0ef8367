import numpy as np
import pytest

from etl.labels.conflicts import digest_versions, mark_conflicts
from etl.schemas import EVENTS
from tests.support.logs import get_time
from tests.support.tables import build_rows

NESTED = {
    "ts": get_time(0),
    "item_ids": ["a", "b", "c"],
    "positions": [2, 1, None],
    "scores": [("click", [0.1, 0.2, 0.05])],
    "weights": [0.5, 0.5],
    "propensity": 0.8,
}
FLAT = NESTED | {"item_ids": ["a"], "positions": [1], "scores": [("click", [0.1])]}


@pytest.mark.parametrize(
    ("first", "changes", "expected"),
    [
        (NESTED, {"scores": [("click", [0.1, 0.2, 0.06])]}, True),
        (NESTED, {"positions": [1, 2, None]}, True),
        (NESTED, {"positions": [None, 1, 2]}, True),
        (NESTED, {"weights": [0.4, 0.6]}, True),
        (NESTED, {"propensity": 0.1}, True),
        (NESTED, {"feedback": [("click", [1.0, 0.0, None])]}, False),
        (NESTED, {"weights": None}, False),
        (NESTED, {"item_ids": ["d", "e", "f"], "positions": [3, 4, None]}, False),
        (NESTED, {"item_ids": ["b"], "positions": [1], "scores": None}, False),
        (NESTED, {"ts": get_time(0, 9), "weights": [0.4, 0.6]}, False),
        (FLAT, {"scores": [("click", [0.3])]}, True),
        (FLAT, {"positions": [2]}, True),
        (FLAT, {"item_ids": ["b"]}, True),
        (FLAT, {"item_ids": ["b"], "positions": [2], "scores": [("click", [0.3])]}, False),
        (FLAT | {"positions": None}, {"item_ids": ["b"]}, False),
        (FLAT, {"item_ids": None, "positions": None, "scores": None}, False),
    ],
)
def test_later_version_of_a_request_is_marked_as_conflict(first, changes, expected):
    digests = digest_versions(build_rows(EVENTS, [first, first | changes]))
    assert mark_conflicts(digests, np.array([0, 0])).tolist() == [False, expected]
    assert mark_conflicts(digests, np.array([0, 0]), np.array([1, 0])).tolist() == [expected, False]
    assert not mark_conflicts(digests, np.array([0, 1])).any()
