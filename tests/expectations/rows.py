"""One valid row of each table, and edits of it."""

from tests.support.logs import get_day, get_time
from tests.support.tables import build_rows

_VALID_ROW = {
    **dict.fromkeys(["search_id", "item_id", "source", "reason", "content"], "x"),
    **dict.fromkeys(["reformulated", "quick_switch", "final", "automated"], False),
    **dict.fromkeys(["active_days_7", "active_days_28", "searches_7", "searches_28"], 1.0),
    **dict.fromkeys(["idle_days", "follow_up_rate", "mean_log_gap", "log_gap_sum"], 0.0),
    "user_id": "secret user",
    "query": "secret query",
    "ts": get_time(0),
    "last_ts": get_time(0),
    "day": get_day(0),
    "digest": "b2:" + "0" * 32,
    "searches": 1,
    "follow_ups": 0,
    "gap_s": 1.0,
    "baseline_s": 1.0,
    "baseline_source": "user",
    "retained": True,
    "satisfaction": 0.5,
    "propensity": 0.5,
    "split": "test",
    "row_hash": 0,
}
_VALID_BY_TABLE = {
    "events": {"item_ids": ["a"], "positions": [1], "scores": {"click": [0.5]}},
    "examples": {"context": "{}", "item_ids": '["a"]', "candidates": 1, "positions": bytes(4)}
    | dict.fromkeys(["scores", "feedback", "weights", "history"], bytes(8)),
}


def edit_valid_row(table, *edits):
    """Return one row for each of `edits`, which map columns to new values."""
    valid = _VALID_ROW | _VALID_BY_TABLE.get(table.name, {})
    return build_rows(table, [valid | edit for edit in edits])
