"""Building days of `examples` from `events`, with one shuffle from days to shards.

A map task matches a day's events and feedback to its labelled searches, using their keys only,
and streams the rows to their shards. A reduce task packs and writes its shards.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.arrays import split_by_code
from etl.engine.exchange import Exchange, Tables
from etl.engine.tasks import Stage, count_tasks, group_items
from etl.feedback import attribute_feedback
from etl.jobs.examples.day_inputs import SEARCH_SCHEMA, EventKeys, LabelInputs, find_searches
from etl.jobs.examples.packing import SEARCH_INDEX, pack_examples
from etl.labels.requests import fill_search_ids, find_requests
from etl.schemas import EVENTS, EXAMPLES, FEEDBACK
from etl.tables.data_files import DataFileWriter, iter_data_file, merge_batches, select_schema
from etl.tables.staged_results import read_staged_results
from safro.fusion import Fusion
from safro.fusion_settings import FusionSettings
from safro.lake.delta_files import DataFile
from safro.lake.example_records import Exclusion
from safro.lake.example_shards import get_first_shard, get_shard_day
from safro.lake.manifest import WeightOrders

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_SHARD, _TASK = "shard", "task"
_ROUTING_FIELDS = [(SEARCH_INDEX, pa.int64()), (_SHARD, pa.int64()), (_TASK, pa.int64())]
_SCHEMAS = {
    "searches": SEARCH_SCHEMA,
    "events": EVENTS.arrow_schema,
    "feedback": select_schema(FEEDBACK, ["item_id", "feedback"]),
}
_BY_SHARD = Exchange({n: pa.schema([*s, *_ROUTING_FIELDS]) for n, s in _SCHEMAS.items()}, _TASK)


@dataclass(frozen=True)
class DayBuild:
    """The inputs of one day."""

    labels: LabelInputs
    event_files: Sequence[DataFile]  # of the day, and of the next, where a request may continue
    competing_event_files: Sequence[DataFile]  # of other days whose requests may take the feedback
    feedback_files: Sequence[DataFile]
    byte_count: int  # an estimate of the day's events in memory
    shard_count: int


@dataclass(frozen=True)
class BuildOptions:
    """What all days of one build share."""

    fusion: FusionSettings
    feedback_names: Collection[str]
    attribution_window_s: float
    ambiguous_feedback: Sequence[str]  # see UntimedFeedback
    weight_orders: WeightOrders


@dataclass(frozen=True)
class BuiltShard:
    """The result of one shard."""

    day: date
    files: list[DataFile]
    exclusions: tuple[Exclusion, ...]


def build_days(
    spark: SparkSession, days: Sequence[DayBuild], options: BuildOptions, writer: DataFileWriter
) -> list[BuiltShard]:
    """Stage the examples of `days`, and return the result of each shard that has searches."""
    if not days:
        return []
    task_count = count_tasks(spark, sum(day.byte_count for day in days))
    shard_sizes = {
        get_first_shard(day.labels.day) + index: day.byte_count / day.shard_count
        for day in days
        for index in range(day.shard_count)
    }
    groups = group_items(list(shard_sizes), list(shard_sizes.values()), task_count)
    shard_tasks: dict[date, list[int]] = defaultdict(list)
    for task, shards in enumerate(groups):
        for shard in shards:
            shard_tasks[get_shard_day(shard)].append(task)
    routes = [(day, np.array(shard_tasks[day.labels.day])) for day in days]
    tasks = Stage.from_items(spark, group_items(routes, [d.byte_count for d in days], task_count))
    tables = tasks.flat_map(iter).flat_map(lambda route: _route_day(*route, options))
    write_shards = partial(_write_shards, options=options, writer=writer)
    return _BY_SHARD.shuffle([tables], len(groups)).flat_map(write_shards).collect()


def _route_day(
    day: DayBuild, shard_tasks: np.ndarray, options: BuildOptions
) -> Iterator[tuple[str, pa.Table]]:
    """Yield the day's searches, events and feedback, with the columns _ROUTING_FIELDS."""
    searches = day.labels.read_searches()
    shards = (searches["key_hash"].to_numpy() % np.uint64(day.shard_count)).astype(np.int64)

    def route_rows(rows: pa.Table, search_index: np.ndarray) -> pa.Table:
        if not (keep := search_index >= 0).all():
            rows, search_index = rows.filter(keep), search_index[keep]
        row_shards = shards[search_index]
        columns = (
            search_index,
            get_first_shard(day.labels.day) + row_shards,
            shard_tasks[row_shards],
        )
        for field, values in zip(_ROUTING_FIELDS, columns, strict=True):
            rows = rows.append_column(pa.field(*field), pa.array(values))
        return rows

    yield "searches", route_rows(searches, np.arange(searches.num_rows))

    event_keys = EventKeys.read_files([*day.event_files, *day.competing_event_files])
    index = find_requests(event_keys.keys)
    requests = event_keys.keys.take(index.first_rows)
    labelled_keys = requests.drop_columns("search_id").append_column(
        "search_id", fill_search_ids(requests)
    )
    request_searches = find_searches(labelled_keys, searches)
    row_searches = request_searches[index.row_requests][event_keys.row_keys]
    offset = 0
    for file in day.event_files:
        file_searches, offset = row_searches[offset : offset + file.rows], offset + file.rows
        for rows in iter_data_file(EVENTS, file) if (file_searches >= 0).any() else ():
            batch_searches, file_searches = np.split(file_searches, [rows.num_rows])
            yield "events", route_rows(rows, batch_searches)

    batches = (rows for file in day.feedback_files for rows in iter_data_file(FEEDBACK, file))
    search_ids, ambiguous = pc.unique(searches["search_id"]), pa.array([], pa.int64())
    if (staged := read_staged_results(options.ambiguous_feedback, None)) is not None:
        ambiguous = staged["row_hash"].combine_chunks()
    is_relevant = pc.field("search_id").isin(search_ids) & (
        pc.field("ts").is_valid() | ~pc.field("row_hash").isin(ambiguous)
    )
    for rows in merge_batches(batch.filter(is_relevant) for batch in merge_batches(batches)):
        indices = attribute_feedback(rows, requests, options.attribution_window_s)
        matched = np.flatnonzero(indices >= 0)
        rows = rows.select(_SCHEMAS["feedback"].names).take(matched)
        yield "feedback", route_rows(rows, request_searches[indices[matched]])


def _write_shards(
    tables: Tables, options: BuildOptions, writer: DataFileWriter
) -> list[BuiltShard]:
    """Pack and stage the shards that `_route_day` sent to one reduce task."""
    by_shard = {
        name: dict(split_by_code(rows, rows[_SHARD].to_numpy())) for name, rows in tables.items()
    }
    results = []
    for shard, searches in by_shard["searches"].items():
        searches = searches.sort_by(SEARCH_INDEX)
        inputs = []
        for table in (EVENTS, FEEDBACK):
            rows = by_shard[table.name].get(shard, tables[table.name].slice(0, 0))
            indices = np.searchsorted(searches[SEARCH_INDEX], rows[SEARCH_INDEX])
            inputs.append(rows.drop_columns(SEARCH_INDEX).append_column(SEARCH_INDEX, [indices]))
        events, feedback = inputs
        examples, exclusions = pack_examples(
            searches,
            events,
            feedback,
            Fusion(options.fusion),
            options.feedback_names,
            options.weight_orders,
        )
        files = writer.write_rows(EXAMPLES, examples)
        results.append(BuiltShard(searches["day"][0].as_py(), files, exclusions))
    return results
