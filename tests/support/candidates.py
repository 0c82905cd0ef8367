"""Building rows of `events` and `feedback` that have candidates."""

import numpy as np
import pyarrow as pa

from etl.feedback.amounts import VALUE_SCHEMA
from etl.schemas import EVENTS
from safro.fusion import Fusion, rank_candidates
from safro.fusion_settings import FusionSettings
from tests.support.logs import START
from tests.support.tables import build_rows

FUSION = FusionSettings(objectives=("click", "quality"))


def create_event(results, **columns):
    """Return an event whose `results` are (item id, position, scores[, clicks]) tuples."""
    scores = [result[2] or (None, None) for result in results]
    return {
        "user_id": "u",
        "query": "q",
        "search_id": "s",
        "ts": START,
        "item_ids": [result[0] for result in results],
        "positions": [result[1] for result in results],
        "scores": {name: [s[j] for s in scores] for j, name in enumerate(FUSION.objectives)},
        "feedback": {"click": [result[3] if len(result) > 3 else None for result in results]},
    } | columns


def build_events(events):
    """Return the events as a table, each with a different `row_hash`."""
    return build_rows(EVENTS, [{"row_hash": index} | event for index, event in enumerate(events)])


def build_feedback(rows):
    """Return (item id, clicks) tuples as attributed values with no time."""
    values = [{"objective": "click", "item_id": i, "time_us": -1, "amount": n} for i, n in rows]
    return pa.Table.from_pylist(values, VALUE_SCHEMA)


def simulate_events(settings, weights, *, count=200, shown=5, low=0.01, high=0.99, seed=0):
    """Return events with 12 candidates each, which are ranked by the formula `settings`."""
    scores = np.random.default_rng(seed).uniform(low, high, (count, 12, len(weights))).round(5)
    orders = rank_candidates(Fusion(settings).compute_terms(scores), np.array(weights))
    return [
        {
            "user_id": f"u{index}",
            "query": "q",
            "ts": START,
            "weights": list(weights),
            "item_ids": [f"i{item}" for item in order],
            "positions": [rank + 1 if rank < shown else None for rank in range(len(order))],
            "scores": dict(zip(settings.objectives, scores[index, order].T.tolist(), strict=True)),
        }
        for index, order in enumerate(orders)
    ]
