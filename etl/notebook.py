"""Labels from a DataFrame, in the caller's own Spark session and with no lake."""

from collections.abc import Iterator, Mapping
from datetime import date, datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
from pydantic import TypeAdapter
from pyspark.sql import DataFrame

from etl.engine.exchange import Exchange, NamedTable, Tables, reduce_by_key
from etl.engine.tasks import Batches, Stage, count_tasks
from etl.ingest.frames import prepare_frame
from etl.ingest.parser import ParsedBatch, RowParser
from etl.ingest.statistics import IngestStatistics, check_statistics, merge_statistics
from etl.labels.kernel import KERNEL_COLUMNS, LabelKernel
from etl.labels.population import (
    build_day_contexts,
    complete_labels,
    merge_day_parts,
    split_by_day,
    summarize_day,
)
from etl.labels.relatedness import prepare_relatedness
from etl.labels.through import UserSketch, infer_through, merge_sketches, sketch_days
from etl.labels.window import LabelWindow
from etl.schemas import ACTIVITY, EVENTS, LABELS, SEARCHES, USER_DAYS, Table
from etl.settings import InputSettings, LabelSettings, TimeZone
from etl.tables.data_files import merge_batches, select_schema

_ROW_BYTES = 256  # in a task, intermediate arrays included
_BY_USER = Exchange(
    {table.name: select_schema(table, KERNEL_COLUMNS[table.name]) for table in (EVENTS, ACTIVITY)},
    "user_id",
)
_PARTIAL_LABELS = Table(
    "partial_labels",
    SEARCHES.columns
    | USER_DAYS.columns
    | {"gap_s": "double", "normalized_query": "string", "next_query": "string"}
    | dict.fromkeys(("reformulated", "quick_switch", "returned"), "boolean"),
    SEARCHES.key,
)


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
    stages: list[Stage[NamedTable]] = []
    statistics: IngestStatistics = {}
    sketches: dict[Any, UserSketch] = {}
    for name, source in {"log": log, "activity": activity}.items():
        if source is not None:
            frame, parser = prepare_frame(source, name, input_settings, timezone)
            # It is read twice. Spark frees a checkpoint when the last reference to it is gone.
            stage = Stage.from_frame(frame.localCheckpoint()).flat_map(partial(_parse_rows, parser))
            totals = reduce_by_key(stage.flat_map(_summarize_batch), _merge_totals)
            stages.append(stage.map(lambda batch: (batch.table.name, batch.rows)))
            statistics |= totals.pop(None, {})
            sketches |= totals
    check_statistics(statistics, input_settings)
    if not sketches:
        return spark.createDataFrame(LABELS.arrow_schema.empty_table(), LABELS.ddl)

    through = through or infer_through(sketches, datetime.now(ZoneInfo(timezone)).date())
    relatedness = prepare_relatedness(spark, settings)
    kernel = LabelKernel(settings, relatedness, LabelWindow.cover_from(through))
    task_count = count_tasks(spark, _ROW_BYTES * sum(s.row_count for s in statistics.values()))
    users = _BY_USER.shuffle(stages, task_count).flat_map(partial(_label_users, kernel))
    partial_labels = users.to_frame(_PARTIAL_LABELS.ddl).localCheckpoint()
    days = Stage.from_frame(partial_labels).flat_map(_split_days)
    summaries = reduce_by_key(
        days.map(lambda pair: (pair[0], summarize_day(pair[1]))),
        lambda _, parts: merge_day_parts(parts, settings),
        task_count,
    )
    contexts = build_day_contexts(summaries, {}, through, settings)
    return days.flat_map(
        lambda pair: complete_labels(pair[1], contexts[pair[0]], settings).to_batches()
    ).to_frame(LABELS.ddl)


def _parse_rows(parser: RowParser, batches: Batches) -> Iterator[ParsedBatch]:
    for rows in merge_batches(map(pa.table, batches)):
        yield from parser.parse_table(rows)


def _summarize_batch(batch: ParsedBatch) -> Iterator[tuple[date | None, Any]]:
    """Yield the statistics under None, and the sketch of each day's searching users."""
    yield None, batch.statistics
    yield from sketch_days(batch.rows) if batch.table == EVENTS else ()


def _merge_totals(day: date | None, parts: Iterator[Any]) -> Any:
    return merge_sketches(*parts) if day else merge_statistics(parts)


def _label_users(kernel: LabelKernel, tables: Tables) -> Batches:
    if (rows := kernel.label_users(tables).partial_labels) is not None:
        schema = _PARTIAL_LABELS.arrow_schema
        yield from rows.select(schema.names).cast(schema).to_batches()


def _split_days(batches: Batches) -> Iterator[tuple[date, pa.Table]]:
    for rows in merge_batches(map(pa.table, batches)):
        yield from split_by_day(rows.cast(_PARTIAL_LABELS.arrow_schema))
