"""The shuffle that brings rows of `feedback` together with the events of their `search_id`."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.engine.exchange import Exchange, NamedTable
from etl.engine.tasks import Stage, count_tasks
from etl.feedback.rules import FeedbackRules
from etl.schemas import EVENTS, FEEDBACK, Table
from etl.tables.data_files import select_schema
from etl.tables.scan import scan_files
from etl.tables.snapshot import select_days
from safro.lake.delta_files import DataFile

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_KEY = pa.field("search_key", pa.string())
_MIN_ROW_BYTES = 128
_COMPRESSION_RATIO = 2  # Arrow bytes of the columns read, per byte of a Parquet file


def shuffle_by_search(
    spark: SparkSession,
    feedback_files: Sequence[DataFile],
    *event_scans: tuple[Sequence[DataFile], Sequence[str]],
) -> Stage[tuple[pa.Table, pa.Table]]:
    """Return each partition's (feedback, events), by `search_id` in any case, or else by user.

    Each of `event_scans` is (files, columns). The first has every column, and those that another
    lacks are null in its rows.
    """
    keyed_schemas = {
        FEEDBACK.name: FEEDBACK.arrow_schema.append(_KEY),
        EVENTS.name: select_schema(EVENTS, event_scans[0][1]).append(_KEY),
    }

    def add_key(table: Table, rows: pa.Table) -> NamedTable:
        keys = pc.ascii_lower(pc.coalesce(rows["search_id"], rows["user_id"]))
        parts = keyed_schemas[table.name].empty_table(), rows.append_column(_KEY, keys)
        return table.name, pa.concat_tables(parts, promote_options="default")

    scans = [(EVENTS, *scan) for scan in event_scans]
    scans.append((FEEDBACK, feedback_files, FEEDBACK.arrow_schema.names))
    scans = [scan for scan in scans if scan[1]] or scans[:1]
    stages = [scan_files(spark, *scan).map(partial(add_key, scan[0])) for scan in scans]
    files = [file for _, scanned_files, _ in scans for file in scanned_files]
    byte_count = sum(max(_COMPRESSION_RATIO * f.size, _MIN_ROW_BYTES * f.rows) for f in files)
    partitions = Exchange(keyed_schemas, _KEY.name).shuffle(stages, count_tasks(spark, byte_count))
    return partitions.map(lambda tables: (tables[FEEDBACK.name], tables[EVENTS.name]))


def select_matchable_events(
    feedback_files: Sequence[DataFile], event_files: Sequence[DataFile], rules: FeedbackRules
) -> list[DataFile]:
    """Return the `event_files` whose requests a row of `feedback_files` may join."""
    days = {file.partition["day"] for file in feedback_files}
    if not days:
        return []
    if None in days:
        return list(event_files)
    return select_days(event_files, min(days) - rules.max_lag, max(days) + timedelta(days=1))
