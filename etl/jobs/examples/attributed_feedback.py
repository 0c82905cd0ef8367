"""Staging the matched feedback of the days of `examples` that are rebuilt, with one shuffle."""

from collections.abc import Collection, Iterator
from datetime import date
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from etl.feedback.amounts import VALUE_SCHEMA
from etl.feedback.join import EVENT_COLUMNS, join_feedback
from etl.jobs.examples.day_inputs import SEARCH_KEY
from etl.jobs.examples.sources import ExampleSources
from etl.jobs.feedback.shuffle import select_matchable_events, shuffle_by_search
from etl.schemas import EVENTS, FEEDBACK
from etl.tables.snapshot import LakeSnapshot
from etl.tables.staged_results import write_staged_results

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def stage_attributed_feedback(
    spark: SparkSession, snapshot: LakeSnapshot, sources: ExampleSources, days: Collection[date]
) -> list[str]:
    """Return the locations of staged results: the values that join a request of each of `days`.

    They have VALUE_SCHEMA and the SEARCH_KEY of the request. Their item may not have been shown.
    """
    lake, rules, get_record = snapshot.lake, sources.feedback, sources.manifest.get_feedback_day
    files = [
        file
        for file in snapshot.list_files(FEEDBACK)
        if not get_record(file.partition["day"]).request_day_hashes.keys().isdisjoint(days)
    ]
    if not files:
        return []

    def stage_partition(tables: tuple[pa.Table, pa.Table]) -> Iterator[str]:
        join = join_feedback(*tables, rules)
        values = join.matched_values
        requests = join.requests.take(values["request_index"])
        rows = values.select(VALUE_SCHEMA.names)
        for name in SEARCH_KEY:
            rows = rows.append_column(name, requests[name])
        row_days = set(requests["day"].unique().to_pylist()).intersection(days)
        if row_days:
            parts = {day: rows.filter(pc.equal(requests["day"], day)) for day in row_days}
            yield write_staged_results(lake, parts)

    event_files = select_matchable_events(files, snapshot.list_files(EVENTS), rules)
    partitions = shuffle_by_search(spark, files, (event_files, EVENT_COLUMNS))
    return partitions.flat_map(stage_partition).collect()
