"""Labels from a DataFrame, in the caller's own Spark session and with no lake."""

import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime
from functools import partial, reduce
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from etl.engine.tasks import count_tasks, decode_partition, encode_partitions
from etl.ingest.frames import prepare_frame
from etl.ingest.parser import RowParser
from etl.ingest.statistics import check_statistics, merge_statistics
from etl.labels.kernel import KERNEL_COLUMNS, LabelKernel
from etl.labels.population import (
    DayContext,
    build_day_contexts,
    complete_labels,
    split_by_day,
    summarize_day,
)
from etl.labels.relatedness import prepare_relatedness
from etl.labels.through import infer_through, merge_daily_sketches, sketch_users
from etl.labels.window import LabelWindow
from etl.schemas import EVENTS, LABELS
from etl.settings import InputSettings, LabelSettings, TimeZone
from etl.tables.data_files import merge_batches

# Between stages, a row holds a pickled pair: a table with its name, and totals for the driver.
_STAGE_SCHEMA = "payload binary, totals binary"
_MESSAGE_SCHEMA = "partition int, name string, message binary"


def label_searches(
    log: DataFrame,
    settings: LabelSettings | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    time_format: str | None = None,
    timezone: str = "UTC",
    through: date | None = None,
    activity: DataFrame | None = None,
) -> DataFrame:
    """Return one labelled row per search, as `safro label` would write to `labels`.

    Args:
        log: One row per request or per candidate, with at least a user, a time and a query.
        settings: The constants of the label rules; by default, those of `safro label`.
        columns: SaFRO's column names mapped to the log's, as in `{"user_id": "AnonID"}`.
        time_format: A Spark datetime pattern, for times that are neither ISO 8601 nor epoch.
        timezone: Where days begin, and the zone of times that carry none.
        through: The last complete day; by default, the one that `safro label` would infer.
        activity: `user_id` and `ts` of anything else that counts as a return.

    Raises:
        safro.errors.InputError: A column is missing, or over 1% of the rows are unreadable.

    The session needs no Delta JARs, and none of its settings is changed.
    """
    spark, settings = log.sparkSession, settings or LabelSettings()
    TypeAdapter(TimeZone).validate_python(timezone)
    input_settings = InputSettings(columns=dict(columns or {}), time_format=time_format)
    frames = [prepare_frame(log, "log", input_settings, timezone)]
    if activity is not None:
        frames.append(prepare_frame(activity, "activity", input_settings, timezone))
    stages = [
        frame.mapInArrow(partial(_parse_batches, parser), _STAGE_SCHEMA) for frame, parser in frames
    ]
    parsed, totals = _run_stage(reduce(DataFrame.union, stages))
    check_statistics(merge_statistics(statistics for statistics, _, _ in totals), input_settings)
    sketches = merge_daily_sketches(pair for _, pairs, _ in totals for pair in pairs)
    if not sketches:
        return spark.createDataFrame(LABELS.arrow_schema.empty_table(), LABELS.ddl)

    through = through or infer_through(sketches, datetime.now(ZoneInfo(timezone)).date())
    relatedness = prepare_relatedness(spark, settings)
    kernel = LabelKernel(settings, relatedness, LabelWindow.cover_from(through))
    partition_count = count_tasks(spark, sum(byte_count for _, _, byte_count in totals))
    messages = parsed.mapInArrow(partial(_encode_messages, partition_count), _MESSAGE_SCHEMA)
    partitions = messages.repartition(partition_count, F.col("partition"))
    drafts, totals = _run_stage(
        partitions.mapInArrow(partial(_label_partition, kernel), _STAGE_SCHEMA)
    )

    summaries = defaultdict(list)
    for day, summary in totals:
        summaries[day].append(summary)
    contexts = build_day_contexts(summaries, {}, through, settings)
    return drafts.mapInArrow(partial(_complete_partition, contexts, settings), LABELS.ddl)


def _run_stage(stage: DataFrame) -> tuple[DataFrame, list[Any]]:
    """Compute `stage` once. Return its payloads, which stay on the executors, and its totals."""
    stage = stage.localCheckpoint()  # Spark frees it when the last reference is gone
    totals = [pickle.loads(row.totals) for row in stage.select("totals").collect()]
    return stage.select("payload"), totals


def _parse_batches(
    parser: RowParser, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for source in merge_batches(pa.table(batch) for batch in batches):
        for batch in parser.parse_table(source):
            rows = batch.rows.select(KERNEL_COLUMNS[batch.table.name]).combine_chunks()
            days = split_by_day(rows.select(["day", "user_id"])) if batch.table == EVENTS else ()
            sketches = [(day, sketch_users(day_rows["user_id"])) for day, day_rows in days]
            yield _pack_row((batch.table.name, rows), (batch.statistics, sketches, 2 * rows.nbytes))


def _encode_messages(
    partition_count: int, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for name, rows in _unpack_payloads(batches):
        for index, message in encode_partitions(rows, "user_id", partition_count):
            columns = [pa.array([index], pa.int32()), [name], [message]]
            yield pa.record_batch(columns, ["partition", "name", "message"])


def _label_partition(
    kernel: LabelKernel, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    messages = defaultdict(list)
    for row in (row for batch in batches for row in batch.to_pylist()):
        messages[row["partition"]].append((row["name"], row["message"]))
    while messages:  # Spark may put several partitions in one task
        drafts = kernel.label_users(decode_partition(messages.popitem()[1])).drafts
        for day, rows in split_by_day(drafts) if drafts is not None else ():
            # `take` copies the slice, which would otherwise be pickled with its whole buffers.
            yield _pack_row((day, rows.take(np.arange(len(rows)))), (day, summarize_day(rows)))


def _complete_partition(
    contexts: Mapping[date, DayContext], settings: LabelSettings, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for day, drafts in _unpack_payloads(batches):
        yield from complete_labels(drafts, contexts[day], settings).to_batches()


def _pack_row(payload: tuple[Any, pa.Table], totals: Any) -> pa.RecordBatch:
    return pa.record_batch([[pickle.dumps(payload)], [pickle.dumps(totals)]], ["payload", "totals"])


def _unpack_payloads(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, pa.Table]]:
    return (pickle.loads(payload.as_py()) for batch in batches for payload in batch["payload"])
