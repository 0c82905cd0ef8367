"""A lake with only `examples`, whose values all follow from each search's number."""

from datetime import date

import numpy as np
from deltalake import DeltaTable, WriterProperties, write_deltalake

from etl.schemas import EXAMPLES
from safro.history import HISTORY_FEATURES
from safro.lake.example_shards import get_first_shard
from safro.lake.manifest import Manifest
from tests.support.tables import build_rows

ROW_COUNTS = {date(2026, 3, 1): 1000, date(2026, 3, 2): 3000, date(2026, 3, 3): 2000}
OBJECTIVES = ("click", "relevance")


def get_scores(number):
    """Return [1 to 3 candidates, objectives]."""
    return number + np.arange(2 * (1 + number % 3), dtype="<f4").reshape(-1, 2)


def write_numbered_examples(lake, row_counts=ROW_COUNTS):
    """Publish a new version. `bucket` is the search's number, and every tenth one is explored."""
    days = [day for day, count in row_counts.items() for _ in range(count)]
    rows = [
        {
            "search_id": str(number),
            "bucket": number,
            "day": day,
            "query": "q" * (number % 7),
            "candidates": len(scores := get_scores(number)),
            "scores": scores.tobytes(),
            "feedback": (-scores).tobytes(),
            "positions": np.arange(1, len(scores) + 1, dtype="<i4").tobytes(),
            "history": np.full(len(HISTORY_FEATURES), number, "<f4").tobytes(),
            "weights": bytes(8),
            "feedback_totals": bytes(8),
            "propensity": 0.8 if number % 10 else 0.01,
            "satisfaction": number / len(days),
            "split": "train",
            "shard": get_first_shard(day),
        }
        for number, day in enumerate(days)
    ]
    write_deltalake(
        location := f"{lake}/examples",
        build_rows(EXAMPLES, rows),
        partition_by=["split", "shard"],
        mode="overwrite",
        writer_properties=WriterProperties(max_row_group_size=500),
    )
    Manifest(
        tables={"examples": DeltaTable(location).version()},
        settings={"fusion": {"objectives": OBJECTIVES}},
    ).write(str(lake))
