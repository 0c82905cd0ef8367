"""The inputs of the shuffles by user from which the study and the comparison of arms are summed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import combine_chunks, hash_strings
from etl.engine.exchange import Exchange, NamedTable, Tables
from etl.engine.tasks import Stage, count_tasks
from etl.feedback import attribute_feedback, get_max_attribution_lag
from etl.jobs.examples.candidates import sum_feedback
from etl.labels.requests import REQUEST_COLUMNS, find_requests
from etl.schemas import EVENTS, FEEDBACK, TABLES, Table
from etl.tables.data_files import select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import LakeSnapshot
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

USER_KEY = "user_key"
_REQUEST_KEY = "request_key"
_COLUMNS = {
    EVENTS.name: (*REQUEST_COLUMNS, "day", "model", "item_ids", "positions", "feedback"),
    FEEDBACK.name: ("search_id", "item_id", "user_id", "ts", "feedback"),
}
_BY_REQUEST = Exchange(
    {
        name: select_schema(TABLES[name], columns).append(pa.field(_REQUEST_KEY, pa.string()))
        for name, columns in _COLUMNS.items()
    },
    _REQUEST_KEY,
)
_REQUEST_SCHEMA = select_schema(EVENTS, ("user_id", "day", "ts"))
_REQUEST_SCHEMAS = {
    "requests": pa.schema([*_REQUEST_SCHEMA, ("model", pa.string())]),
    "amounts": pa.schema([*_REQUEST_SCHEMA, ("objective", pa.string()), ("value", pa.float64())]),
}
_LABEL_ROW_BYTES = 200  # in a task, intermediate arrays included
_COMPRESSION_RATIO = 2  # Arrow bytes of the columns read, per byte of a Parquet file


class UserSource(NamedTuple):
    """A stage of tables that have a `user_id`, and their schemas by name."""

    schemas: Mapping[str, pa.Schema]
    stage: Stage[NamedTable]


def hash_users(user_ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a non-negative int64 [n] for each id. Its remainder by BUCKETS is the bucket."""
    # Mixed, or a team that assigns arms by xxhash64 would leave half of each arm's buckets empty.
    mixed = hash_strings(user_ids).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(33)).astype(np.int64)


def count_user_partitions(spark: SparkSession, label_files: Sequence[DataFile]) -> int:
    """Return the number of partitions by USER_KEY for the users of `label_files`.

    It is a power of two, so that few tasks share a bucket, which bounds the size of their results.
    """
    task_count = count_tasks(spark, _LABEL_ROW_BYTES * sum(file.rows for file in label_files))
    return 1 << math.ceil(math.log2(task_count))


def scan_by_user(
    spark: SparkSession, table: Table, files: Sequence[DataFile], columns: Sequence[str]
) -> UserSource:
    """Return the source of `columns` of `files`, under the name of `table`."""
    batches = scan_files(spark, table, files, columns)
    schemas = {table.name: select_schema(table, columns)}
    return UserSource(schemas, batches.map(lambda rows: (table.name, rows)))


def shuffle_by_user(sources: Sequence[UserSource], partition_count: int) -> Stage[Tables]:
    """Return the partitions of `sources` by user. Each table gains the column USER_KEY."""
    schemas = {
        name: schema.append(pa.field(USER_KEY, pa.int64()))
        for source in sources
        for name, schema in source.schemas.items()
    }
    stages = [source.stage.map(_add_user_key) for source in sources]
    return Exchange(schemas, USER_KEY).shuffle(stages, partition_count)


def attribute_requests(
    spark: SparkSession,
    snapshot: LakeSnapshot,
    first_day: date,
    last_day: date,
    window_s: float,
    first_model_day: date = date.max,
) -> UserSource:
    """Return the result of a shuffle by search_id, which gives feedback its request's user.

    "requests" has one row per request from `first_model_day` on, and "amounts" one for each
    request and `objective` with a non-zero `value`.
    """
    event_files = snapshot.list_files(EVENTS, first_day, last_day)
    earliest, latest = first_day - timedelta(days=1), last_day + get_max_attribution_lag(window_s)
    feedback_files = [
        file
        for file in snapshot.list_files(FEEDBACK)
        if earliest <= (file.partition.get("day") or first_day) <= latest
    ]
    stages = [
        scan_files(spark, table, files, _COLUMNS[table.name]).map(partial(_add_request_key, table))
        for table, files in ((EVENTS, event_files), (FEEDBACK, feedback_files))
    ]
    byte_count = _COMPRESSION_RATIO * sum(file.size for file in (*event_files, *feedback_files))
    requests = _BY_REQUEST.shuffle(stages, count_tasks(spark, byte_count))
    sum_amounts = partial(_sum_request_feedback, window_s, first_model_day)
    return UserSource(_REQUEST_SCHEMAS, requests.flat_map(sum_amounts))


def _add_user_key(pair: NamedTable) -> NamedTable:
    name, rows = pair
    return name, rows.append_column(USER_KEY, pa.array(hash_users(rows["user_id"])))


def _add_request_key(table: Table, rows: pa.Table) -> NamedTable:
    keys = pc.coalesce(rows["search_id"], rows["user_id"])
    return table.name, rows.append_column(_REQUEST_KEY, keys)


def _sum_request_feedback(
    window_s: float, first_model_day: date, tables: Mapping[str, pa.Table]
) -> Iterator[tuple[str, pa.Table]]:
    events, feedback = tables[EVENTS.name], tables[FEEDBACK.name]
    if not events.num_rows:
        return
    index = find_requests(events)
    requests = events.select(["user_id", "day", "ts", "search_id", "model"]).take(index.first_rows)
    attributed = attribute_feedback(feedback, requests, window_s)
    yield "requests", requests.filter(pc.greater_equal(requests["day"], first_model_day))

    keys = (combine_chunks(rows["feedback"]).keys.unique() for rows in (events, feedback))
    if not (names := sorted({name for values in keys for name in values.to_pylist()})):
        return
    # Scores are most of an event's bytes and do not affect the sums, so they are not shuffled.
    scores = pa.nulls(events.num_rows, EVENTS.arrow_schema.field("scores").type)
    events = events.append_column("scores", scores)
    totals = sum_feedback(events, index.row_requests, len(requests), feedback, attributed, names)
    for name, values in zip(names, totals.T.astype(np.float64), strict=True):
        rows = requests.append_column("value", pa.array(values))
        rows = rows.filter(np.isfinite(values) & (values != 0))
        yield "amounts", rows.append_column("objective", pa.repeat(name, rows.num_rows))
