"""The inputs of the shuffles by user from which the study and the comparison of arms are summed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, hash_strings
from etl.engine.tasks import NamedTables, ShuffleSource, UpstreamShuffle, count_tasks, plan_tasks
from etl.feedback import attribute_feedback, get_max_attribution_lag
from etl.jobs.examples.candidates import sum_feedback
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK, Table
from etl.tables.commits import LakeSnapshot
from etl.tables.data_files import iter_data_file, merge_batches, select_schema
from safro.lake.delta_files import DataFile
from safro.statistics.metrics import FEEDBACK_PREFIX

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

USER_KEY = "user_key"
_REQUEST_KEY = "request_key"
_EVENT_COLUMNS = (*REQUEST_COLUMNS, "day", "model", "item_ids", "positions", "feedback")
_FEEDBACK_COLUMNS = ("search_id", "item_id", "user_id", "ts", "feedback")
_LABEL_ROW_BYTES = 200  # in a task, intermediate arrays included
_COMPRESSION_RATIO = 2  # Arrow bytes of the columns read, per byte of a Parquet file


def hash_users(user_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a non-negative int64 [n] for each id. Its remainder by BUCKETS is the bucket."""
    # Mixed, or a team that assigns arms by xxhash64 would leave half of each arm's buckets empty.
    mixed = hash_strings(user_ids).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(33)).astype(np.int64)


def add_user_key(rows: pa.Table) -> pa.Table:
    """Return `rows` with the column USER_KEY, by which the users are partitioned."""
    return rows.append_column(USER_KEY, pa.array(hash_users(rows["user_id"])))


def count_user_partitions(spark: SparkSession, label_files: Sequence[DataFile]) -> int:
    """Return the number of partitions by USER_KEY for the users of `label_files`.

    It is a power of two, so that few tasks share a bucket, which bounds the size of their results.
    """
    task_count = count_tasks(spark, _LABEL_ROW_BYTES * sum(file.rows for file in label_files))
    return 1 << math.ceil(math.log2(task_count))


def plan_user_sources(
    spark: SparkSession, table: Table, files: Sequence[DataFile], columns: Sequence[str]
) -> list[ShuffleSource]:
    """Return sources that yield `columns` and USER_KEY of `files`, under the name of `table`."""
    return _plan_sources(spark, table, files, columns, add_user_key)


def plan_request_shuffle(
    spark: SparkSession,
    snapshot: LakeSnapshot,
    first_day: date,
    last_day: date,
    window_s: float,
    first_model_day: date = date.max,
) -> UpstreamShuffle:
    """Return the shuffle by search_id in which feedback, which may name no user, is attributed.

    It yields tables of (user_id, day, ts, USER_KEY) with one row per request: "requests", with
    `model`, from `first_model_day` on; and FEEDBACK_PREFIX + objective, with each non-zero `value`.
    """
    event_files = snapshot.list_files(EVENTS, first_day, last_day)
    earliest, latest = first_day - timedelta(days=1), last_day + get_max_attribution_lag(window_s)
    feedback_files = [
        file
        for file in snapshot.list_files(FEEDBACK)
        if earliest <= (file.partition.get("day") or first_day) <= latest
    ]
    byte_count = _COMPRESSION_RATIO * sum(file.size for file in (*event_files, *feedback_files))
    return UpstreamShuffle(
        _plan_sources(spark, EVENTS, event_files, _EVENT_COLUMNS, _add_request_key)
        + _plan_sources(spark, FEEDBACK, feedback_files, _FEEDBACK_COLUMNS, _add_request_key),
        _REQUEST_KEY,
        count_tasks(spark, byte_count),
        partial(_sum_request_feedback, window_s, first_model_day),
    )


def _plan_sources(
    spark: SparkSession,
    table: Table,
    files: Sequence[DataFile],
    columns: Sequence[str],
    add_key: Callable[[pa.Table], pa.Table],
) -> list[ShuffleSource]:
    def read_files(group: Sequence[DataFile]) -> NamedTables:
        batches = (rows for file in group for rows in iter_data_file(table, file, columns))
        for rows in merge_batches(batches):
            yield table.name, add_key(rows)

    groups = plan_tasks(spark, files, [_COMPRESSION_RATIO * file.size for file in files])
    return [partial(read_files, group) for group in groups]


def _add_request_key(rows: pa.Table) -> pa.Table:
    return rows.append_column(_REQUEST_KEY, pc.coalesce(rows["search_id"], rows["user_id"]))


def _sum_request_feedback(
    window_s: float, first_model_day: date, tables: Mapping[str, pa.Table]
) -> Iterator[tuple[str, pa.Table]]:
    if (events := tables.get(EVENTS.name)) is None:
        return
    feedback = tables.get(FEEDBACK.name, select_schema(FEEDBACK, _FEEDBACK_COLUMNS).empty_table())
    index = find_requests(events)
    requests = events.select(["user_id", "day", "ts", "search_id", "model"]).take(index.first_rows)
    attributed = attribute_feedback(feedback, requests, window_s)
    requests = add_user_key(requests.drop_columns("search_id"))
    yield "requests", requests.filter(pc.greater_equal(requests["day"], first_model_day))

    keys = (combine_chunks(rows["feedback"]).keys.unique() for rows in (events, feedback))
    if not (names := sorted({name for values in keys for name in values.to_pylist()})):
        return
    # Scores are most of an event's bytes and do not affect the sums, so they are not shuffled.
    scores = pa.nulls(events.num_rows, EVENTS.arrow_schema.field("scores").type)
    events = events.append_column("scores", scores)
    totals = sum_feedback(events, index.row_requests, len(requests), feedback, attributed, names)
    for name, values in zip(names, totals.T.astype(np.float64), strict=True):
        rows = requests.drop_columns("model").append_column("value", pa.array(values))
        yield FEEDBACK_PREFIX + name, rows.filter(np.isfinite(values) & (values != 0))
