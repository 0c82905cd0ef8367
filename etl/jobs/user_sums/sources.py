"""The inputs of the shuffles by user from which the study and the comparison of arms are summed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import hash_strings
from etl.engine.exchange import Exchange, NamedTable, Tables
from etl.engine.tasks import Stage, count_tasks
from etl.feedback.attribution import MatchOutcome
from etl.feedback.join import (
    EVENT_COLUMNS,
    LISTING_COLUMNS,
    FeedbackJoin,
    join_feedback,
    list_feedback_names,
)
from etl.feedback.rules import FeedbackRules
from etl.jobs.examples.candidate_feedback import compute_amounts
from etl.jobs.examples.candidates import merge_candidates
from etl.jobs.feedback.shuffle import select_matchable_events, shuffle_by_search
from etl.schemas import EVENTS, FEEDBACK, Table
from etl.tables.data_files import select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import LakeSnapshot, exclude_files
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

USER_KEY = "user_key"
_EVENT_COLUMNS = (*EVENT_COLUMNS, *LISTING_COLUMNS, "model", "feedback")
_REQUEST_SCHEMA = select_schema(EVENTS, ("user_id", "day", "ts"))
_REQUEST_SCHEMAS = {
    "requests": pa.schema([*_REQUEST_SCHEMA, ("model", pa.string())]),
    "amounts": pa.schema([*_REQUEST_SCHEMA, ("objective", pa.string()), ("value", pa.float64())]),
    "matches": pa.schema([*_REQUEST_SCHEMA, ("objective", pa.string()), ("matched", pa.bool_())]),
}
_LABEL_ROW_BYTES = 200  # in a task, intermediate arrays included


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
    rules: FeedbackRules,
    first_model_day: date = date.max,
) -> UserSource:
    """Return the result of a shuffle by search_id, which gives feedback its request's user.

    "requests" has one row per request from `first_model_day` on, and "amounts" one for each
    request and `objective` with a non-zero `value`, mature or not. "matches" has one for each
    non-zero value of the `feedback` table, under the request that it joins or is nearest to, or
    else under its own user and time.
    """
    one_day, lag = timedelta(days=1), rules.max_lag
    feedback_files = [
        file
        for file in snapshot.list_files(FEEDBACK)
        if first_day - one_day <= (file.partition["day"] or first_day) <= last_day + lag
    ]
    event_files = snapshot.list_files(EVENTS, first_day, last_day + one_day)
    # Other days' requests may take a row by reusing its id, so their keys are read too.
    matchable = select_matchable_events(feedback_files, snapshot.list_files(EVENTS), rules)
    other_scan = exclude_files(matchable, event_files), EVENT_COLUMNS
    partitions = shuffle_by_search(spark, feedback_files, (event_files, _EVENT_COLUMNS), other_scan)
    is_in_range = (pc.field("day") >= first_day) & (pc.field("day") <= last_day)
    tables = partitions.flat_map(lambda pair: sum_request_feedback(*pair, rules, first_model_day))
    return UserSource(_REQUEST_SCHEMAS, tables.map(lambda t: (t[0], t[1].filter(is_in_range))))


def sum_request_feedback(
    feedback: pa.Table, events: pa.Table, rules: FeedbackRules, first_model_day: date
) -> Iterator[NamedTable]:
    """Yield the tables of `attribute_requests` for one partition."""
    join = join_feedback(feedback, events, rules)
    requests = join.requests
    yield "requests", requests.filter(pc.greater_equal(requests["day"], first_model_day))
    yield "matches", _list_matches(feedback, join)
    if not (events.num_rows and (names := list_feedback_names([events, feedback]))):
        return
    candidates = merge_candidates(events, join.row_requests, len(requests), ())
    totals = compute_amounts(events, candidates, join.matched_values, names, rules).by_request
    for name, values in zip(names, totals.T, strict=True):
        rows = requests.append_column("value", pa.array(values)).filter(values != 0)
        yield "amounts", rows.append_column("objective", pa.repeat(name, rows.num_rows))


def _list_matches(feedback: pa.Table, join: FeedbackJoin) -> pa.Table:
    request_index, rows = (join.values[name].to_numpy() for name in ("request_index", "row"))
    keys = pa.concat_tables(t.select(_REQUEST_SCHEMA.names) for t in (join.requests, feedback))
    matches = keys.take(np.where(request_index >= 0, request_index, len(join.requests) + rows))
    is_matched = pc.equal(join.values["outcome"], int(MatchOutcome.MATCHED))
    matches = matches.append_column("objective", join.values["objective"])
    return matches.append_column("matched", is_matched).drop_null()


def _add_user_key(pair: NamedTable) -> NamedTable:
    name, rows = pair
    return name, rows.append_column(USER_KEY, pa.array(hash_users(rows["user_id"])))
