import json
from datetime import UTC, datetime

import numpy as np
import pytest

from safro import FusionSettings, Ranker
from safro.errors import InvalidRequestError

SCORES = [[0.1, 0.9], [0.8, 0.1], [0.5, 0.5]]  # ranked 1, 2, 0
RANKER = Ranker.from_weights(
    FusionSettings(objectives=("click", "relevance"), production_weights=(0.7, 0.3))
)


def create_record(decision=None, **arguments):
    defaults = {"user_id": "007", "ts": datetime(2025, 1, 1, tzinfo=UTC), "item_ids": list("abc")}
    record = (decision or RANKER.rank("q", SCORES)).record(**defaults | arguments)
    return json.loads(json.dumps(record, allow_nan=False))


def get_results(record, *keys):
    return [tuple(result[key] for key in keys) for result in record["results"]]


def test_only_shown_results_have_feedback():
    record = create_record(shown=2, feedback={"click": {"c": 1}})
    actual = get_results(record, "item_id", "position", "click", "score_click")
    assert actual == [("b", 1, 0, 0.8), ("c", 2, 1, 0.5), ("a", None, None, 0.1)]


def test_record_names_model_and_exploration():
    context = {"age": np.float32(2), "app": {"version": "b"}, "income": np.nan}
    decision = RANKER.rank("q", SCORES, context, explore=1, user_id="u2", day="2025-01-01")
    record = create_record(decision, user_id=None, search_id=5)
    del record["results"]
    assert record == {
        "search_id": "5",
        "user_id": "u2",
        "ts": "2025-01-01T00:00:00+00:00",
        "query": "q",
        "context_age": 2,
        "context_app.version": "b",
        "context_income": None,
        "objectives": ["click", "relevance"],
        "weights": decision.weights.tolist(),
        "propensity": pytest.approx(1 / 5),
        "model": "production",
        "rollout": None,
        "explore": 1,
        "greedy_weights": [0.7, 0.3],
    }


def test_record_ignores_reused_buffers():
    scores, context = np.array(SCORES), {"device": "ios"}
    decision = RANKER.rank("q", scores, context)
    scores[:], context["device"] = 0, "tv"
    assert create_record(decision) == create_record() | {"context_device": "ios"}


@pytest.mark.parametrize(
    ("item_ids", "final_order"),
    [
        (["a", "b", "c"], ["a", "ad", "b"]),
        (["a", "b", "c"], [0, "ad", np.int64(1)]),
        (["2", "0", "1"], [0, "ad", 1]),
        (["2", "0", "1"], ["2", "ad", "0"]),
        ([70, 80, 90], [70, "ad", 80]),
        ([70, 80, 90], [0, "ad", 1]),
        ([0, 1, 2], [0, "ad", 1]),
    ],
)
def test_final_order_reorders_drops_and_pins(item_ids, final_order):
    feedback = {"click": {"ad": 1, item_ids[1]: 2}}
    record = create_record(item_ids=item_ids, final_order=final_order, feedback=feedback)
    first, second, third = map(str, item_ids)
    assert get_results(record, "item_id", "position", "score_click", "click") == [
        (first, 1, 0.1, 0),
        ("ad", 2, None, 1),
        (second, 3, 0.8, 2),
        (third, None, 0.5, None),
    ]


def test_shown_limits_final_order():
    record = create_record(final_order=["a", "c", "ad"], shown=1)
    assert get_results(record, "item_id", "position") == [("a", 1), ("b", None), ("c", None)]


@pytest.mark.parametrize(
    "arguments",
    [
        {"item_ids": ["a"]},
        {"user_id": None},
        {"shown": -1},
        {"final_order": ["a", 0]},
        {"final_order": [0, 3]},
        {"final_order": [0, 1], "item_ids": [2, 0, 1]},
    ],
)
def test_invalid_argument_is_refused(arguments):
    with pytest.raises(InvalidRequestError, match=next(iter(arguments))):
        create_record(**arguments)
