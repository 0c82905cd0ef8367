"""Feedback with no time, which may belong to a request of any day."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, to_integers
from etl.engine.tasks import count_tasks, group_items, shuffle_tables
from etl.feedback import AMBIGUOUS, attribute_feedback
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK, Table
from etl.tables.data_files import iter_data_file, merge_batches
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_COLUMNS = {
    EVENTS.name: [*REQUEST_COLUMNS, "day"],
    FEEDBACK.name: ["search_id", "user_id", "ts", "row_hash", "feedback"],
}
_KEY_ROW_BYTES = 100


@dataclass(frozen=True)
class UntimedFeedback:
    """Where the rows belong."""

    day_hashes: Counter[date]  # a hash of the rows attributed to each day's requests
    day_names: set[tuple[date, str]]  # the feedback columns of those rows
    ambiguous: np.ndarray  # `row_hash` of the rows that fit several requests


def locate_untimed_feedback(
    spark: SparkSession, feedback_files: Sequence[DataFile], event_files: Sequence[DataFile]
) -> UntimedFeedback:
    """Attribute the rows of `feedback_files` among all requests, in one shuffle by `search_id`."""
    results = []
    if feedback_files:
        files = [*((FEEDBACK, f) for f in feedback_files), *((EVENTS, f) for f in event_files)]
        row_counts = [file.rows for _, file in files]
        task_count = count_tasks(spark, sum(row_counts) * _KEY_ROW_BYTES)
        sources = [partial(_read_keys, g) for g in group_items(files, row_counts, task_count)]
        results = shuffle_tables(spark, sources, "search_id", task_count, _attribute_partition)
    day_hashes: Counter[date] = Counter()
    for result in results:
        day_hashes.update(result.day_hashes)
    ambiguous = np.concatenate([np.empty(0, np.int64), *(result.ambiguous for result in results)])
    day_names = {pair for result in results for pair in result.day_names}
    return UntimedFeedback(day_hashes, day_names, ambiguous)


def _read_keys(files: Sequence[tuple[Table, DataFile]]) -> Iterator[tuple[str, pa.Table]]:
    for table in (FEEDBACK, EVENTS):
        columns, selected = _COLUMNS[table.name], [file for t, file in files if t == table]
        batches = (rows for file in selected for rows in iter_data_file(table, file, columns))
        for rows in merge_batches(batches):
            rows = rows.filter(pc.field("search_id").is_valid())
            if table == EVENTS:  # a flat log repeats each key
                rows = rows.group_by(columns, use_threads=False).aggregate([])
            yield table.name, rows


def _attribute_partition(tables: dict[str, pa.Table]) -> UntimedFeedback:
    if len(tables) < len(_COLUMNS):
        return UntimedFeedback(Counter(), set(), np.empty(0, np.int64))
    feedback, events = tables[FEEDBACK.name], tables[EVENTS.name]
    requests = events.take(find_requests(events).first_rows)
    indices = attribute_feedback(feedback, requests, window_s=0)
    row_hashes, is_matched = to_integers(feedback["row_hash"]), indices >= 0
    # Sums of 32-bit hashes cannot overflow, so they do not depend on the partitioning.
    matched = pa.table(
        {"day": requests["day"].take(indices[is_matched]), "hash": row_hashes[is_matched] % 2**32}
    )
    sums = matched.group_by("day").aggregate([("hash", "sum")]).to_pydict()
    day_hashes = Counter(dict(zip(sums["day"], sums["hash_sum"], strict=True)))
    maps = combine_chunks(feedback["feedback"].filter(is_matched))
    entry_rows = np.repeat(np.arange(len(maps)), np.diff(maps.offsets))
    names = pa.table({"day": matched["day"].take(entry_rows), "name": maps.keys})
    pairs = names.group_by(["day", "name"]).aggregate([]).to_pylist()
    day_names = {(pair["day"], pair["name"]) for pair in pairs}
    return UntimedFeedback(day_hashes, day_names, row_hashes[indices == AMBIGUOUS])
